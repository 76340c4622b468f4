"""Keeps TensorFlow's start-up messages off stderr, in the commands and in worker processes."""

from __future__ import annotations

import contextlib
import importlib.machinery
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any


def quiet_tensorflow() -> None:
    """Silences TensorFlow, whenever it is imported, unless TF_CPP_MIN_LOG_LEVEL=0 asks for more."""
    # Level 3 keeps only the last words of a crash, since a missing GPU is logged as an error.
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "0" and sys.stderr is not None:
        logging.getLogger("tensorflow").addFilter(lambda record: record.levelno >= logging.ERROR)
        sys.meta_path.insert(0, _QuietImport())


class _QuietImport:
    """Closes stderr off while TensorFlow loads, when it logs whatever the level is."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = name == "tensorflow" and importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.loader:
            spec.loader.exec_module = _without_stderr()(spec.loader.exec_module)
        return spec or None


@contextlib.contextmanager
def _without_stderr() -> Iterator[None]:
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)

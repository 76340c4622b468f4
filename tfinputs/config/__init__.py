"""Configs: TOML files whose tables are the arguments of sources, ops and input functions."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from tfinputs.config.pipeline import Pipeline

if TYPE_CHECKING:
    from tfinputs.input_fn import InputFn

__all__ = ["load_config"]


def load_config(path: str | os.PathLike[str], *, overrides: Iterable[str] = ()) -> InputFn:
    """Returns the input function that a TOML file describes.

    Each override is `key=value`, as in "input.batch_size=64". Paths in the file are relative to
    the file, and paths in overrides to the working folder.
    """
    return Pipeline.from_file(path, overrides).input_fn

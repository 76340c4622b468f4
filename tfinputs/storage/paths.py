"""Paths as users write them: with `~`, with `file://`, or with the scheme of a remote store."""

from __future__ import annotations

import os
from collections.abc import Sequence

from tfinputs.errors import ConfigError

Path = str | os.PathLike[str]
Paths = Path | Sequence[Path]


def normalized(path: Path) -> str:
    """Returns `path` as text, without `file://` and with `~` expanded."""
    if not isinstance(path, (str, os.PathLike)):
        raise ConfigError(f"{path!r:.80} is not a path. Give a string or a pathlib.Path.")
    return os.path.expanduser(os.fspath(path).removeprefix("file://"))


def is_remote(path: str) -> bool:
    """Returns whether a normalized path has a scheme, such as `gs://`."""
    return "://" in path


def absolute(path: Path) -> str:
    """Returns `path` normalized, and independent of the working directory."""
    path = normalized(path)
    return path.rstrip("/") if is_remote(path) else os.path.abspath(path)


def local(path: Path, needed_by: str) -> str:
    """Returns `path` normalized, or raises if it is remote."""
    if is_remote(path := normalized(path)):
        raise ConfigError(f"{path} is not a local file, as {needed_by} needs. Copy or mount it.")
    return path

"""Configs: TOML files whose tables are the arguments of sources, ops and input functions."""

from __future__ import annotations

from collections.abc import Iterable

from tfinputs.config.loading import Config
from tfinputs.input_fn import InputFn
from tfinputs.storage.paths import Path

__all__ = ["load_config"]


def load_config(path: Path, *, overrides: Iterable[str] = ()) -> InputFn:
    """Returns the input function that a TOML file describes.

    Each override is `key=value`, as in "input.batch_size=64". Paths in the file are relative to
    the file, and paths in overrides to the working folder.
    """
    return Config.from_file(path, overrides).input_fn

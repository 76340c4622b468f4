"""The path of a recipe that reads a single file."""

from __future__ import annotations

from tfinputs.errors import ConfigError
from tfinputs.storage import globs, paths, store


def one_file(path: paths.Path) -> str:
    """Returns the absolute path of the single local file that `path` names."""
    if store.of(*globs.listed(path)).is_local:
        files = globs.expand(path)
        if len(files) == 1:
            return files[0]
    raise ConfigError(f"{path} is not one local file. Name a single file on this machine.")

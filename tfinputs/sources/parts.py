"""Where a source's rows come from: its files, and the episodes, volumes or groups in them."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class PartTable:
    """Runs of consecutive rows that belong together. Some may be empty.

    Attributes:
        starts: The first row of each part, and then the number of rows, as int64.
        files: The paths of the files.
        file_numbers: For each part, its place in `files`. None: each file is one part.
        names: For each part, its path inside its file, as text or bytes. None: they have none.
        skips: For each part, how many of its first rows the source leaves out. None: none.
    """

    starts: np.ndarray
    files: Sequence[str] = ("",)
    file_numbers: np.ndarray | None = None
    names: Sequence[str] | np.ndarray | None = None
    skips: np.ndarray | None = None

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the part of each row, and its number there."""
        parts = self.starts.searchsorted(indices, "right") - 1
        return parts, indices - self.starts[parts] + (
            0 if self.skips is None else self.skips[parts]
        )

    def file_of(self, part: int) -> str:
        return os.fspath(self.files[part if self.file_numbers is None else self.file_numbers[part]])

    def name_of(self, part: int) -> str:
        name = "" if self.names is None else self.names[part]
        return name.decode(errors="replace") if isinstance(name, bytes) else str(name)

    def describe(self, part: int) -> str:
        """Returns how a message names a part."""
        name = self.name_of(part)
        return f"{name!r} of {self.file_of(part)}" if name else self.file_of(part)

"""NumPy arrays as a source."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from tfinputs.sources.base import Source, check_indices
from tfinputs.spec import Feature, Spec
from tfinputs.storage.files import take_rows


@dataclasses.dataclass(frozen=True, eq=False)
class Arrays(Source):
    """Arrays in memory that share their first axis."""

    data: Any

    def __len__(self) -> int:
        return len(next(iter(self.data.values())))

    @property
    def spec(self) -> Spec:
        return {name: Feature(array.shape[1:], array.dtype) for name, array in self.data.items()}

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> dict[str, np.ndarray]:
        indices = check_indices(self, indices)
        return {name: take_rows(array, indices) for name, array in self.data.items()}

    def _is_stored(self) -> bool:
        return True

    def _is_in_memory(self) -> bool:
        return True

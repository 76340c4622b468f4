"""disentanglement_lib's `images` and `state_space`, for programs that use them directly."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.random import RandomState


@dataclasses.dataclass(frozen=True)
class LazyImages:
    """Is indexed like an array of all the images, and reads only those that are asked for."""

    shape: tuple[int, ...]
    dtype: np.dtype
    _read: Callable[[np.ndarray], np.ndarray] = dataclasses.field(repr=False)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, key: Any) -> np.ndarray:
        first, *rest = key if isinstance(key, tuple) else (key,)
        if first is Ellipsis or first is None:
            return self[:][key]
        if isinstance(first, slice):
            return self._rows(np.arange(*first.indices(len(self))))[(slice(None), *rest)]
        rows = np.asarray(first)
        if rows.dtype.kind not in "iu" or ((rows < 0) | (rows >= len(self))).any():
            rows = np.arange(len(self))[first]  # NumPy's own rules for masks, signs and errors.
        return self._rows(rows.ravel())[(np.arange(rows.size).reshape(rows.shape), *rest)]

    def _rows(self, indices: np.ndarray) -> np.ndarray:
        return self._read(indices).reshape(len(indices), *self.shape[1:])


@dataclasses.dataclass(frozen=True)
class StateSpace:
    """The factors' sizes, and which factors are exposed. Draws come in the original's order."""

    factor_sizes: Sequence[int]
    latent_factor_indices: list[int]

    @property
    def num_factors(self) -> int:
        return len(self.factor_sizes)

    @property
    def num_latent_factors(self) -> int:
        return len(self.latent_factor_indices)

    @property
    def observation_factor_indices(self) -> list[int]:
        return sorted({*range(self.num_factors)} - {*self.latent_factor_indices})

    def sample_latent_factors(self, num: int, random_state: RandomState) -> np.ndarray:
        sizes = [self.factor_sizes[factor] for factor in self.latent_factor_indices]
        columns = [random_state.randint(size, size=num) for size in sizes]
        return np.stack(columns, axis=1).astype(np.int64)

    def sample_all_factors(self, latent_factors: Any, random_state: RandomState) -> np.ndarray:
        classes = np.zeros((len(latent_factors), self.num_factors), np.int64)
        classes[:, self.latent_factor_indices] = latent_factors
        for factor in self.observation_factor_indices:
            classes[:, factor] = random_state.randint(self.factor_sizes[factor], size=len(classes))
        return classes

"""Batches as trax takes them: tuples of NumPy arrays, squeezed, widened and cut into chunks."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfinputs import Buckets, ConfigError
from tfinputs.recipes.toolkit import tf

WEIGHTS = "mask"  # trax's feature of loss weights. Not `_mask`, which marks real rows.


# Named tuples, because JAX takes those for containers but any other tuple subclass for a leaf.
class Pair(collections.namedtuple("Pair", "input target")):
    real: np.ndarray | None = None


class Triple(collections.namedtuple("Triple", "input target mask")):
    real: np.ndarray | None = None


class Member:
    """How the feature `name`, whose batches are `like` a tensor, becomes a member of the tuple."""

    def __init__(
        self, name: str, like: tf.Tensor, squeeze: bool, n_chunks: int, buckets: Buckets | None
    ) -> None:
        shape, self._n_chunks = tuple(like.shape.as_list()[1:]), n_chunks
        self.squeezed = squeeze and shape[-1:] == (1,)
        self._shape = shape[:-1] if self.squeezed else shape
        self._dtype = np.dtype(np.int32 if like.dtype == tf.uint8 else like.dtype.as_numpy_dtype)
        if not n_chunks:
            return
        if not self._shape:
            raise ConfigError(
                f"n_chunks is {n_chunks}, but {name!r} is one value for each example and has no "
                "length to split. Use n_chunks=0."
            )
        padded_to = buckets.lengths if buckets and name in (buckets.keys or ()) else ()
        for length in padded_to if self._shape[0] is None else [self._shape[0]]:
            if length % n_chunks:
                raise ConfigError(
                    f"n_chunks is {n_chunks}, which does not divide the length {length} of "
                    f"{name!r}. Choose an n_chunks, or bucket lengths, that fit."
                )

    def declared(self) -> tuple[Any, Any]:
        """Returns the shape and dtype of what `delivered` returns."""
        if not self._n_chunks:
            return self._shape, self._dtype
        length, *rest = self._shape
        chunk = (length and length // self._n_chunks, *rest)
        return (chunk,) * self._n_chunks, (self._dtype,) * self._n_chunks

    def delivered(self, array: np.ndarray, real: Any) -> Any:
        """Returns `array` as it is declared, with zeros in the rows that are not `real`."""
        array = (array[..., 0] if self.squeezed else array).astype(self._dtype, copy=False)
        if not real.all():
            array = array.copy()
            array[~real] = b"" if array.dtype == object else 0
        if not self._n_chunks:
            return array
        if extra := -array.shape[1] % self._n_chunks:  # A batch padded only to its longest row.
            array = np.pad(array, [(0, extra * (axis == 1)) for axis in range(array.ndim)])
        return tuple(np.split(array, self._n_chunks, axis=1))


def members_of(
    names: Sequence[str], like: Sequence[tf.Tensor], n_chunks: int, buckets: Buckets | None = None
) -> list[Member]:
    """Returns the input, the target and any weights. These lose a last axis if the target does."""
    members: list[Member] = []
    for name, tensor in zip(names, like, strict=False):
        squeeze = members[1].squeezed if len(members) == 2 else bool(members)
        members.append(Member(name, tensor, squeeze, n_chunks, buckets))
    return members


def as_tuple(members: Sequence[Member], arrays: Sequence[np.ndarray], mask: Any) -> Pair | Triple:
    """Returns one batch. `mask` marks its real rows, or is None if all are."""
    real = np.ones(len(arrays[1]), bool) if mask is None else mask
    # A padding row keeps a real input: one of zeros could give NaN, which no weight hides.
    values = map(Member.delivered, members, arrays, (np.True_, real, real))
    batch = Pair(*values) if len(members) == 2 else Triple(*values)
    batch.real = real
    return batch

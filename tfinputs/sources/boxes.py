"""Finds the shapes of large examples, and reads boxes of them, through whatever wraps them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tfinputs.dense.arrays import unstack
from tfinputs.errors import DamageError
from tfinputs.sources import base, scan
from tfinputs.sources.base import Source
from tfinputs.sources.join import Joined
from tfinputs.sources.mixture import Mixture
from tfinputs.sources.read_plans import starts_of
from tfinputs.sources.subset import Subset, grouped
from tfinputs.spec import length_key, varying_axes
from tfinputs.storage import row_major
from tfinputs.storage.row_store import RowStore

_SLAB_VALUES = 2**24


def _holders(
    source: Source, name: str, indices: np.ndarray
) -> Iterator[tuple[Source, np.ndarray, np.ndarray]]:
    """Yields the innermost sources that have `name` as `source` does, with positions and rows."""
    if isinstance(source, Joined):
        yield from _holders(source.children[name in source.names], name, indices)
    elif isinstance(source, Subset) or (isinstance(source, Mixture) and not source.class_names):
        for child, positions, rows in source.anchors(indices):
            for holder, inner, its_rows in _holders(child, name, rows):
                yield holder, positions[inner], its_rows
    else:
        yield source, np.arange(len(indices)), indices


def shapes(source: Source, name: str) -> np.ndarray:
    """Returns the shape of `name` in each example, or -1 if damaged. Reads no rows if it can."""
    feature, count = source.spec[name], len(source)
    fixed = np.broadcast_to(
        np.array([size or 0 for size in feature.shape]), (count, len(feature.shape))
    )
    if not (axes := varying_axes(feature)):
        return fixed
    found = fixed.copy()
    for holder, positions, rows in _holders(source, name, np.arange(count)):
        if (known := holder.shapes(name, rows)) is None:
            break
        found[positions] = known
    else:
        return found
    found[:, axes], damaged = scan.scan(
        source.narrowed([name]),
        f"Measuring {name}",
        lambda batch: batch[length_key(name)].reshape(-1, len(axes)),
        np.zeros(len(axes), np.int32),
        key=["shapes", name],
    )
    found[damaged] = -1
    return found


def read(
    source: Source,
    indices: np.ndarray,
    seeds: np.ndarray,
    boxes: Mapping[str, tuple[np.ndarray, np.ndarray]],
) -> dict[str, list[np.ndarray]]:
    """Returns a box of each example. `boxes` has, by feature, their corners and sizes."""
    found, rest = {name: [np.empty(0)] * len(indices) for name in boxes}, []
    for name, (corners, sizes) in boxes.items():
        for holder, positions, rows in _holders(source, name, indices):
            if (cut := holder.read_boxes(name, rows, corners[positions], sizes[positions])) is None:
                rest.append(name)
                break
            for position, box in zip(positions.tolist(), cut, strict=True):
                found[name][position] = box
    if not rest:
        return found
    # One whole example at a time. It is read once for all its boxes, unless it depends on the seed.
    narrow = source.narrowed(rest)
    is_fixed = narrow.traits.stored and (not narrow.decodes or narrow.traits.deterministic_decode)
    for positions in grouped(indices if is_fixed else np.arange(len(indices)))[1][: len(indices)]:
        batch = base.load(narrow, indices[positions[:1]], seeds[positions[:1]])
        for name in rest:
            (whole,), (corners, sizes) = unstack(name, narrow.spec[name], batch), boxes[name]
            for at in positions.tolist():
                slices = tuple(map(slice, corners[at], corners[at] + sizes[at]))
                found[name][at] = whole[slices].copy()
    return found


def slabs(source: Source, name: str, example: int, shape: np.ndarray) -> Iterator[np.ndarray]:
    """Yields all of one example's feature, which has that `shape`, in pieces of its first axis."""
    index, height = np.array([example]), max(_SLAB_VALUES // max(math.prod(shape[1:]), 1), 1)
    for start in range(0, shape[0], height):
        corner, size = np.zeros((1, len(shape)), np.int64), shape[None].astype(np.int64)
        corner[0, 0], size[0, 0] = start, min(height, shape[0] - start)
        yield read(source, index, index, {name: (corner, size)})[name][0]


class Copy:
    """A feature that its first read decodes into the cache folder, for all later ones."""

    def __init__(self, source: Source, name: str, shapes: np.ndarray) -> None:
        self._source, self._name, self._shapes, self._damaged = source, name, shapes, False
        self._dtype = source.spec[name].dtype
        self._offsets = starts_of(shapes.prod(axis=1) * self._dtype.itemsize)
        key = ["boxes", source.cache_identity(), name]
        self._store = RowStore(source.traits.resources, key, self._produce, name=repr(name))

    def _produce(self) -> Iterator[tuple[Any, Any]]:
        for example, shape in enumerate(self._shapes):
            for slab in slabs(self._source, self._name, example, shape):
                yield slab.tobytes(), [slab.nbytes]

    def read(self, indices: np.ndarray, corners: np.ndarray, sizes: np.ndarray) -> Any:
        """Returns None if the data is damaged: only the boxes that touch that place must fail."""
        if self._damaged:
            return None
        columns = self._offsets[indices], self._shapes[indices], corners, sizes
        rows = zip(*(column.tolist() for column in columns), strict=True)
        boxes = ((at, self._dtype, shape, corner, size) for at, shape, corner, size in rows)
        try:
            return row_major.read_boxes(lambda _, *ranges: self._store.gather(*ranges), boxes)
        except DamageError:
            self._damaged = True
            return None


def copies(source: Source, shapes: Mapping[str, np.ndarray]) -> dict[str, Copy]:
    """Returns copies of the compressed features, if they exceed the memory and fit the disk."""
    sizes = {n: s.prod(axis=1).sum() * source.spec[n].dtype.itemsize for n, s in shapes.items()}
    found, resources = {}, source.traits.resources
    for name in shapes if sum(sizes.values()) > resources.memory else ():
        narrow = source.narrowed([name])
        arrays = narrow.storage_layout().get("datasets", ())
        is_packed = any(a["filters"] and a["plan"] in ("boxes", "chunks") for a in arrays)
        fits = sizes[name] * 1.01 < resources.disk and source.spec[name].dtype.kind in "biufc"
        if is_packed and fits and narrow.traits.stored and narrow.cache_identity():
            found[name] = Copy(narrow, name, shapes[name])
    return found

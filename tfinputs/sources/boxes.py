"""Finds the shapes of large examples, and reads boxes of them, through whatever wraps them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tfinputs.dense.arrays import unstack
from tfinputs.sources import base, scan
from tfinputs.sources.base import Source
from tfinputs.sources.damage import raise_damage
from tfinputs.sources.join import Joined
from tfinputs.sources.mixture import Mixture
from tfinputs.sources.subset import Subset, grouped
from tfinputs.spec import length_key, varying_axes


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
    """Returns the shape of `name` in each example. Reads rows only if no catalogue has it."""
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
    if len(damaged):  # Nobody knows how many tiles they have.
        raise_damage(source, damaged)
    return found


def read(
    source: Source,
    names: list[str],
    indices: np.ndarray,
    seeds: np.ndarray,
    boxes: dict[str, tuple[np.ndarray, np.ndarray]],
) -> dict[str, list[np.ndarray]]:
    """Returns a box of each example, for each of `names`. `boxes` has their corners and sizes."""
    found: dict[str, list[np.ndarray]] = {}
    for name in names:
        rows_of = found[name] = [np.empty(0)] * len(indices)
        corners, sizes = boxes[name]
        for holder, positions, rows in _holders(source, name, indices):
            if (cut := holder.read_boxes(name, rows, corners[positions], sizes[positions])) is None:
                del found[name]
                break
            for position, box in zip(positions.tolist(), cut, strict=True):
                rows_of[position] = box
    if not (rest := [name for name in names if name not in found]):
        return found
    # One whole example at a time. It is read once for all its boxes, unless it depends on the seed.
    narrow = source.narrowed(rest)
    found |= {name: [np.empty(0)] * len(indices) for name in rest}
    is_fixed = narrow.traits.stored and (not narrow.decodes or narrow.traits.deterministic_decode)
    for positions in grouped(indices if is_fixed else np.arange(len(indices)))[1][: len(indices)]:
        batch = base.load(narrow, indices[positions[:1]], seeds[positions[:1]])
        for name in rest:
            (whole,), (corners, sizes) = unstack(name, narrow.spec[name], batch), boxes[name]
            for at in positions.tolist():
                found[name][at] = whole[
                    tuple(map(slice, corners[at], corners[at] + sizes[at]))
                ].copy()
    return found

"""The one way to go through a source: in chunks sized in bytes, in parallel, and past damage."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfinputs import order
from tfinputs._process import parallel_map, progress
from tfinputs.dense import sizing
from tfinputs.errors import ConfigError, DamageError
from tfinputs.resources import thread_count
from tfinputs.sources import base
from tfinputs.sources.base import Source
from tfinputs.sources.damage import bisected, loader
from tfinputs.spec import Arrays, length_key
from tfinputs.storage import cache

LONGEST = 2**28  # The limit on a packed row or a bucket: 90 minutes of sound at 48 kHz.

_GROWTH = 8
_STORED_ROWS = 4096  # The most in one read, of rows that are cheap and all of one size.
_OTHER_ROWS = 256  # Fewer of the others, since one long row pads all the rest of its read.
_READS_PER_THREAD = 4  # In each round, so that the threads seldom wait for one another.

Read = Callable[[np.ndarray], Arrays]


def chunks(
    source: Source,
    what: str | None = None,
    *,
    indices: np.ndarray | range | None = None,
    read: Read | None = None,
    parallel: bool = True,
) -> Iterator[tuple[np.ndarray, Arrays | DamageError]]:
    """Yields, in order, indices and their decoded batch, or one damaged index and its error.

    A spec does not tell the size of rows that vary. So this starts with one row, and reads more
    in each round until a round takes `sizing.CHUNK_BYTES`, whatever the number of threads.

    Args:
        source: The examples.
        what: The title of a progress bar. None shows no bar.
        indices: The examples to read, if not all.
        read: Returns the batch for some indices, in place of the source's reading and decoding.
        parallel: Whether to read ahead on the source's threads.
    """
    read = read or loader(source)
    traits, sizes = source.traits, [feature.nbytes for feature in source.stored_spec.values()]
    threads = thread_count(traits.resources) if parallel else 1
    most = _STORED_ROWS if traits.stored and None not in sizes else _OTHER_ROWS
    ahead = most * threads * _READS_PER_THREAD if threads > 1 else most
    indices = range(len(source)) if indices is None else indices
    total, start, rows = len(indices), 0, 1
    with progress(what, total) if what else contextlib.nullcontext() as bar:
        while start < total:
            stop = min(start + rows, total)
            these = order.as_array(indices[start:stop])
            step = min(most, -(-len(these) // threads))
            reads = np.split(these, range(step, len(these), step))
            row_bytes = sum(filter(None, sizes))
            for found in parallel_map(functools.partial(bisected, read), reads, threads):
                for part, batch in found:
                    if not isinstance(batch, DamageError):
                        row_bytes = max(row_bytes, sizing.nbytes(batch.values()) // len(part))
                    yield part, batch
                    if bar is not None:
                        bar.update(len(part))
            start, rows = stop, min(rows * _GROWTH, ahead, sizing.rows_per_chunk(row_bytes))


def cached(source: Source, kind: str, build: Callable[[], Arrays], *facts: Any) -> Arrays:
    """Returns what `build` makes of `source` and `facts`, from the cache if it has an identity."""
    if not (identity := source.cache_identity()):
        return build()
    return cache.cached_arrays(source.traits.resources, kind, [identity, *facts], build)


class Scanned(NamedTuple):
    """A value for each example, and the ascending indices of the damaged ones, whose value is 0."""

    values: np.ndarray
    damaged: np.ndarray


def scan(
    source: Source,
    what: str,
    pick: Callable[[Arrays], np.ndarray],
    like: np.ndarray,
    *,
    key: Any = None,
    read: Read | None = None,
) -> Scanned:
    """Returns `pick(batch)` for all examples: for each, a small value of the type and shape `like`.

    Numbers are cached if there is a `key`, which is JSON that names `pick`, and the source has a
    `cache_identity`. They may then be read-only. `what` and `read` are as in `chunks`.
    """

    def filled(values: np.ndarray, indices: np.ndarray | None = None) -> Arrays:
        damaged = []
        for these, batch in chunks(source, what, indices=indices, read=read):
            if isinstance(batch, DamageError):
                damaged.append(these[0])
            else:
                values[these] = pick(batch)
        return {"values": values, "damaged": np.array(damaged, np.int64)}

    def build() -> Arrays:
        return filled(np.zeros((len(source), *like.shape), like.dtype))

    if key is None or like.dtype.kind not in "biuf" or not source.cache_identity():
        return Scanned(**build())
    found = cached(source, "scan-v2", build, key, like.dtype.str)
    if len(found["damaged"]):
        # What looked like damage to an earlier job may have been a fault of its disk or network.
        found = filled(found["values"].copy(), found["damaged"])
    return Scanned(**found)


def column(source: Source, name: str, needed_by: str) -> Scanned:
    """Returns a feature that has one value for each example, as evaluation reads it."""
    feature = base.require_feature(source, name, needed_by)
    if any(size != 1 for size in feature.shape):
        raise ConfigError(
            f"{needed_by} needs one value for each example, but {name!r} is {feature!r}. Name "
            "another feature, or derive one with source.map."
        )
    return scan(
        source.for_evaluation().narrowed([name]),
        f"Reading {name}",
        lambda batch: batch[name].reshape(-1),
        np.zeros((), feature.dtype),
        key=["column", name],
    )


def row_lengths(source: Source, batch: Arrays, name: str) -> np.ndarray:
    """Returns the real size of each row's first axis in a decoded batch."""
    if (fixed := source.spec[name].shape[0]) is not None:
        return np.full(len(batch[name]), fixed, np.int32)
    return batch[length_key(name)].reshape(len(batch[name]), -1)[:, 0]


def lengths(source: Source, names: Sequence[str]) -> Scanned:
    """Returns the first axis of each feature of each example, as (examples, features)."""
    names = tuple(names)
    for name in names:
        if not base.require_feature(source, name, "Bucketing or packing").shape:
            raise ConfigError(f"The feature {name!r} is a scalar and has no length. Name another.")
    known = vars(source).setdefault("_measured_lengths", {})
    if names not in known or len(known[names].damaged):
        narrow = source.narrowed(names)
        known[names] = scan(
            narrow,
            "Measuring lengths",
            lambda batch: np.stack([row_lengths(narrow, batch, name) for name in names], axis=1),
            np.zeros(len(names), np.int32),
            key=["lengths", names],
        )
    return known[names]

"""Fingerprints of sources. Resume states hold them, so they must never change."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tfinputs import hashing
from tfinputs.dense import sizing
from tfinputs.dense.arrays import zeros
from tfinputs.errors import DamageError
from tfinputs.spec import STRING, Arrays

if TYPE_CHECKING:
    from tfinputs.sources.base import Source

RUN_ROWS = 64
_RUNS = 16

# Which record files stand for themselves by their sizes: None, "all" or "declared remote".
_by_sizes: contextvars.ContextVar[str | None] = contextvars.ContextVar("by_sizes", default=None)


def takes_sizes(*, declared_remote: bool) -> bool:
    """Returns whether record files are to give their sizes, in place of their checksums."""
    return _by_sizes.get() == "all" or (declared_remote and _by_sizes.get() is not None)


def by_sizes(source: Source, which: str = "all") -> str:
    """Returns the fingerprint for a stream whose checksums it would take a download to learn."""
    context = contextvars.copy_context()
    context.run(_by_sizes.set, which)
    return context.run(source.fingerprint)


def matches(source: Source, saved: Any, download: bool) -> bool:
    """Returns whether a state's fingerprint is of `source`, in any form that a state can have."""
    return (
        saved == by_sizes(source)
        or saved == by_sizes(source, "declared remote")  # As version 0.1.0 read TFDS by index.
        or (download and saved == source.fingerprint())
    )


def of_source(source: Source) -> str:
    """Returns a hash of 1,024 rows from 16 places, or of all rows if there are no more."""
    size = len(source)
    run, runs = min(size, RUN_ROWS), min(_RUNS, -(-size // RUN_ROWS))
    starts = [(size - run) * i // max(runs - 1, 1) for i in range(runs)]
    return of_runs(functools.partial(_chunks, source, start + np.arange(run)) for start in starts)


def _chunks(source: Source, indices: np.ndarray) -> Iterator[Arrays]:
    seeds = hashing.fold(0, indices)
    sizes = [feature.nbytes for feature in source.stored_spec.values()]
    if None in sizes:
        sizes = [sizing.nbytes(source.read(indices[:1], seeds[:1]).values())]
    rows = sizing.rows_per_chunk(sum(filter(None, sizes)))
    for start in range(0, len(indices), rows):
        yield source.read(indices[start : start + rows], seeds[start : start + rows])


def of_runs(runs: Iterable[Callable[[], Iterator[Arrays]]]) -> str:
    """Returns a hash of runs of rows. Each is a function that yields its rows as dense batches."""
    digest = hashlib.sha256()
    for read in runs:
        with contextlib.suppress(DamageError):  # The job itself raises it, or skips the row.
            digest = _with_run(digest.copy(), read)
    return digest.hexdigest()[:16]


def _with_run(digest: Any, read: Callable[[], Iterator[Arrays]]) -> Any:
    """Hashes a run as if it were one padded batch, feature by feature, without holding it whole."""
    shapes: dict[str, tuple[int, ...]] = {}
    sizes: collections.Counter[str] = collections.Counter()
    kept = collections.defaultdict(list)  # A feature that is too large to keep is read again.
    for batch in read():
        for name, array in batch.items():
            shapes[name] = tuple(map(max, shapes.get(name, array.shape[1:]), array.shape[1:]))
            sizes[name] += sizing.nbytes([array])
            if sizes[name] <= sizing.CHUNK_BYTES:
                kept[name].append(array)
    for name, shape in sorted(shapes.items()):
        opening = b"["  # Strings are hashed as the `repr` of one list of rows.
        for array in kept[name] if sizes[name] <= sizing.CHUNK_BYTES else (b[name] for b in read()):
            padded = zeros((len(array), *shape), array.dtype)
            padded[tuple(map(slice, array.shape))] = array
            if array.dtype == STRING:
                digest.update(opening + repr(padded.tolist())[1:-1].encode())
                opening = b", "
            else:
                digest.update(padded.reshape(-1).view(np.uint8))
        if array.dtype == STRING:
            digest.update(b"]")
    return digest

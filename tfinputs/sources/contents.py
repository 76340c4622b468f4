"""A checksum of the rows under a source, for the formats whose `fingerprint` only samples them."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator

import numpy as np

from tfinputs import hashing
from tfinputs._process import parallel_map, progress
from tfinputs.dense.arrays import unstack
from tfinputs.errors import DamageError
from tfinputs.resources import thread_count
from tfinputs.sources import scan
from tfinputs.sources.base import Source
from tfinputs.spec import STRING, Arrays
from tfinputs.storage import cache

# Resume states hold the checksum, so these numbers must not change.
_RUN_BYTES = 2**23
_RUNS = 2**8  # Of one feature. A larger one is sampled by this many runs, evenly spaced.
_UNKNOWN_BYTES = 256  # What a string or a varying axis counts as.

_THREADS = 4  # Each holds a chunk of rows, so their number must not follow the cores.


def innermost(source: Source) -> Iterator[Source]:
    """Yields the sources under `source` that hold no other.

    Unlike `wrapper.leaves`, it also enters a holder that is no `Wrapper`, such as an `Indexable` of
    a source. Which sources it finds decides the checksum, so that must not change.
    """
    held = [value if isinstance(value, tuple) else (value,) for value in vars(source).values()]
    children = {id(x): x for values in held for x in values if isinstance(x, Source)}
    if not children:
        yield source
    for child in children.values():
        yield from innermost(child)


def checksum(source: Source) -> str:
    """Returns text that changes with any row, however the files are laid out or compressed."""
    # The fingerprints of record files cover every row, and computed rows may not repeat.
    sampled = [leaf for leaf in innermost(source) if leaf.traits.stored and not leaf.stream_parts()]
    sampled = [leaf for leaf in sampled if not hasattr(leaf, "fingerprints_every_row")]
    sums = {_of_feature(leaf, name) for leaf in sampled for name in leaf.stored_spec}
    return hashlib.sha256(b"".join(sorted(sums))).hexdigest()[:16]


def _of_feature(leaf: Source, name: str) -> bytes:
    def build() -> Arrays:
        sums = own(name) if own else run_checksums(leaf, name)
        return {"sum": np.frombuffer(hashlib.sha256(name.encode() + sums).digest(), np.uint8)}

    own = getattr(leaf, "run_checksums", None)  # A format that keeps them, as in its index.
    if own or (identity := leaf.narrowed([name]).cache_identity()) is None:
        return build()["sum"].tobytes()
    found = cache.cached_arrays(leaf.traits.resources, "checksum-v2", [identity, name], build)
    return found["sum"].tobytes()


def run_checksums(leaf: Source, name: str) -> bytes:
    """Returns the hashes of runs of a feature's rows, end to end. Its name does not count."""
    source, feature = leaf.narrowed([name]), leaf.stored_spec[name]
    values = math.prod(_UNKNOWN_BYTES if size is None else size for size in feature.shape)
    row_bytes = values * (_UNKNOWN_BYTES if feature.dtype == STRING else feature.dtype.itemsize)
    rows = max(_RUN_BYTES // max(row_bytes, 1), 1)
    runs = -(-len(leaf) // rows)
    taken = min(runs, max(_RUNS * _RUN_BYTES // max(row_bytes, _RUN_BYTES), 1))

    def of_run(number: int) -> bytes:
        start, digest = (runs - 1) * number // max(taken - 1, 1) * rows, hashlib.sha256()
        for _, batch in scan.chunks(
            source,
            indices=range(start, min(start + rows, len(leaf))),
            read=lambda indices: source.read(indices, hashing.fold(0, indices)),
            parallel=False,
        ):
            if isinstance(batch, DamageError):  # For the job itself to raise or skip.
                digest.update(b"damaged")
            elif None in feature.shape:  # Row by row, since padding depends on the chunks.
                for row in unstack(name, feature, batch):
                    digest.update(repr(row.shape).encode() + _bytes(row))
            else:
                digest.update(_bytes(batch[name]))
        bar.update()
        return digest.digest()

    threads = min(thread_count(leaf.traits.resources), _THREADS)
    with progress(f"Checksumming {name}", taken, "runs") as bar:
        return b"".join(parallel_map(of_run, range(taken), threads))


def _bytes(array: np.ndarray) -> bytes:
    if array.dtype == STRING:
        return b"".join([b"%d:%b" % (len(text), text) for text in array.flat])
    return array.tobytes()

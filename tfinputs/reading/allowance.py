"""How much a pipeline may have in flight. It follows the memory budget, not the cores."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools

import numpy as np

from tfinputs.errors import DataError
from tfinputs.resources import thread_count
from tfinputs.sources.base import Source
from tfinputs.sources.python import Generator
from tfinputs.spec import STRING

_SHARE_OF_BUDGET = 8  # Batches in flight may take this fraction of `Resources.memory`.
_LEAST_BYTES = 64 * 2**20
_SAMPLES = 4
_LARGEST_KEPT = 2**25 - 2**16
# A shuffle buffer decides the order, so its size must not depend on `Resources`.
_BUFFER_BYTES, _BUFFER_ROWS = 256 * 2**20, 10_000


@dataclasses.dataclass(frozen=True)
class Allowance:
    """The threads of a pipeline, and the batches that they may work on at once."""

    threads: int
    batches: int

    @classmethod
    def of(cls, source: Source, streams: bool, rows: int, output_bytes: int) -> Allowance:
        """Returns the allowance for batches of `rows` rows that each become `output_bytes`."""
        resources = source.traits.resources
        if (threads := thread_count(resources)) <= 2:  # Two calls are always allowed.
            return cls(threads, 0)
        batch_bytes = rows * (row_bytes(source, streams) + output_bytes)
        allowed = max(resources.memory // _SHARE_OF_BUDGET, _LEAST_BYTES)
        return cls(threads, allowed // max(batch_bytes, 1))

    def calls(self, batches_each: int = 1) -> int:
        """Returns how many calls may run at once."""
        return min(self.threads, max(self.batches // batches_each, 2))

    def threads_per_call(self, computes: bool) -> int:
        """Returns the threads for one call. Where few batches fit, spare cores share their work.

        Every thread of a pool costs memory, as glibc keeps the large buffers that it last freed.
        So a call gets no more than it can use, which is few unless it `computes`.
        """
        return min(self.threads // self.calls(), 8 if computes else 2)


def keep_freed_memory(batch_bytes: int) -> None:
    """Has glibc reuse the memory of a few large batches, and not map it anew for each.

    It keeps at hand twice the largest block that was ever freed, counting only those under
    32 MiB. With just the batches to go by, faulting pages in can take half of a pipeline's time.
    """
    if batch_bytes < _LARGEST_KEPT:
        np.empty(min(4 * batch_bytes, _LARGEST_KEPT), np.uint8)


def row_bytes(source: Source, streams: bool) -> int:
    """Returns about how large a decoded example is, from the spec or else from a few examples."""
    sizes = [feature.nbytes for feature in source.spec.values()]
    known = sum(size or 0 for size in sizes)
    if None not in sizes:
        return known
    if streams and not isinstance(source, Generator):  # Reading one by index would scan the files.
        parts = source.stream_parts()
        assert parts is not None
        return max(known, sum(parts.sizes) // max(len(source), 1) if parts.declared else 0)
    largest = known
    with contextlib.suppress(DataError):  # It is for the job itself to raise or skip.
        spread = () if streams else np.linspace(0, len(source) - 1, _SAMPLES).astype(int)
        for example in (
            itertools.islice(source, _SAMPLES) if streams else (source[i] for i in spread)
        ):
            arrays = [np.asarray(example[n], f.dtype) for n, f in source.spec.items()]
            size = sum(sum(map(len, a.flat)) if a.dtype == STRING else a.nbytes for a in arrays)
            largest = max(largest, size)
    return largest


def shuffle_buffer_rows(source: Source) -> int:
    """Returns the default size of a stream's shuffle buffer."""
    return max(min(_BUFFER_ROWS, _BUFFER_BYTES // max(row_bytes(source, True), 1)), 1)

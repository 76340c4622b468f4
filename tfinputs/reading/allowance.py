"""How much a pipeline may have in flight. It follows the memory budget, not the cores."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools

import numpy as np

from tfinputs.dense import sizing
from tfinputs.errors import DataError
from tfinputs.resources import thread_count
from tfinputs.sources.base import Source, load
from tfinputs.sources.python import Generator
from tfinputs.sources.wrapper import leaves
from tfinputs.spec import STRING, row_bytes

_SHARE_OF_BUDGET = 8  # Batches in flight may take this fraction of `Resources.memory`.
_LEAST_BYTES = 64 * 2**20
_BYTES_PER_CALL = 4 * 2**20
_RECORD_BYTES_PER_CALL = 8 * 2**20  # Parsing holds the GIL for a millisecond a call, at any size.
_TRANSFORMED_BYTES_PER_CALL = 28 * 2**20  # From 32 MiB on, glibc maps fresh pages for every buffer.
_LARGEST_KEPT = 2**25 - 2**16
_LEAST_KEPT = 2**24  # For strings and the bodies of requests, which no spec measures.
_BATCHES_PER_CALL = 16
_REMOTE_ROWS = 512  # In flight: twice the most requests, so that one slow answer stops no others.
_MOST_WAITING = 16  # Calls that are made early, and mostly wait. Each takes a thread.
_PLANNED_BYTES = 16  # A row's index and its seed.
_GUESSED_BYTES = 4096  # Of a row that cannot be measured.
_SAMPLES = 4
# A shuffle buffer decides the order, so its size must not depend on `Resources`.
_BUFFER_BYTES, _BUFFER_ROWS = 256 * 2**20, 10_000


@dataclasses.dataclass(frozen=True)
class Allowance:
    """The threads of a pipeline, and the batches that they may work on at once.

    Attributes:
        threads: Those that may compute.
        batches: How many fit in memory while they are read and transformed.
        per_call: How many one call into Python reads, so that small ones share its cost.
        together: How many can be read and transformed as one. For small batches, that saves more
            than the ops cost.
        ahead: How many are worth reading before they are needed, as their reads mostly wait.
    """

    threads: int
    batches: int
    per_call: int
    together: int
    ahead: int

    @classmethod
    def of(
        cls, source: Source, streams: bool, rows: int, output_bytes: int, window: int
    ) -> Allowance:
        """Returns the allowance for batches of `rows` rows that each become `output_bytes`.

        `window` is how many rows of a block order are fetched at a time. One window is fetched
        while the next is parsed and another is delivered.
        """
        resources, stored = source.traits.resources, source.stored_spec
        threads = thread_count(resources)
        is_remote = not (streams or window) and any(leaf.traits.remote for leaf in leaves(source))
        ahead = -(-(_REMOTE_ROWS if is_remote else 2 * window) // rows)

        @functools.cache
        def measured(decoded: bool) -> int:
            if known := row_bytes(source.spec if decoded else stored):
                return known
            found = _streamed_row_bytes(source) if streams else _sampled_row_bytes(source, decoded)
            return found or _GUESSED_BYTES

        batches, per_call = 0, 1
        if threads > 2 or ahead:  # Two calls are always allowed.
            each = rows * (measured(source.decodes) + output_bytes)
            batches = max(resources.memory // _SHARE_OF_BUDGET, _LEAST_BYTES) // max(each, 1)
        # A batch is padded to its own longest row, so only fixed shapes can be read as one.
        if source.traits.stored and not (
            is_remote or any(None in f.shape for f in stored.values())
        ):
            is_parsed = row_bytes(stored) and source.stream_parts()
            each = rows * (measured(False) + _PLANNED_BYTES)
            fitting = (_RECORD_BYTES_PER_CALL if is_parsed else _BYTES_PER_CALL) // each
            per_call = max(1, min(_BATCHES_PER_CALL, fitting))
        # A stream has more threads, and glibc keeps the buffers of each.
        most = _TRANSFORMED_BYTES_PER_CALL // (4 if streams else 1)
        fitting = most // (rows * (output_bytes + _PLANNED_BYTES))
        together = max(min(2 * per_call, fitting), 1) if per_call > 1 else 1
        if resources.threads and batches:  # Threads that were asked for get smaller calls to share.
            each_thread = max(batches // threads, 1)
            per_call, together = min(per_call, each_thread), min(together, each_thread)
        return cls(threads, batches, per_call, together, ahead)

    def calls(self, batches_each: int = 1) -> int:
        """Returns how many calls may compute at once."""
        return min(self.threads, max(self.batches // batches_each, 2))

    def reads(self, batches_each: int = 1) -> int:
        """Returns how many calls may read at once, with those that only wait for storage."""
        # A call that waits, or is done, holds its rows in only one of their two forms.
        fitting = 2 * self.batches // batches_each
        early = min(1 + -(-self.ahead // batches_each), fitting, _MOST_WAITING)
        return max(self.calls(batches_each), early)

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
    wanted = min(4 * batch_bytes, _LARGEST_KEPT) if batch_bytes < _LARGEST_KEPT else 0
    np.empty(max(wanted, _LEAST_KEPT), np.uint8)


def _sampled_row_bytes(source: Source, decoded: bool) -> int:
    rows = np.linspace(0, len(source) - 1, _SAMPLES).astype(np.int64)
    with contextlib.suppress(Exception):  # It is for the job itself to raise or skip.
        batch = load(source, rows, rows) if decoded else source.read(rows, rows)
        return sizing.nbytes(batch.values()) // _SAMPLES
    return 0


def _streamed_row_bytes(source: Source) -> int:
    """Returns about how large a decoded example is, without reading by index.

    The order of a stream depends on the result.
    """
    sizes = [feature.nbytes for feature in source.spec.values()]
    largest = sum(size or 0 for size in sizes)
    if None not in sizes:
        return largest
    if not isinstance(source, Generator):
        parts = source.stream_parts()
        assert parts is not None
        return max(largest, sum(parts.sizes) // max(len(source), 1) if parts.declared else 0)
    with contextlib.suppress(DataError):  # It is for the job itself to raise.
        for example in itertools.islice(source, _SAMPLES):
            arrays = [np.asarray(example[n], f.dtype) for n, f in source.spec.items()]
            size = sum(sum(map(len, a.flat)) if a.dtype == STRING else a.nbytes for a in arrays)
            largest = max(largest, size)
    return largest


def shuffle_buffer_rows(source: Source) -> int:
    """Returns the default size of a stream's shuffle buffer."""
    return max(min(_BUFFER_ROWS, _BUFFER_BYTES // max(_streamed_row_bytes(source), 1)), 1)

"""Runs a conversion's tasks on this machine: in this process, or in a pool of workers."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import io
import time
from collections.abc import Sequence
from typing import Any

import cloudpickle

from tfinputs import _workers
from tfinputs._process import log
from tfinputs.conversion.jobs import Job, Task
from tfinputs.errors import DataError, Error

_MOST_BYTES = 2**28  # Each worker gets a copy of what the source holds in memory.
_BRIEF_SECONDS = 10  # A worker takes a few seconds to import TensorFlow, so less work needs none.
_WARM_UP_SECONDS = 1  # Before this, the pace says little about the rest.


class _CannotShip(Exception):
    """The jobs do not work in another process as they do in this one."""


class _LimitedBuffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MOST_BYTES:
            raise _CannotShip("it holds too much in memory to copy")
        return super().write(data)


class _TooSlow(Exception):
    """The tasks would end sooner on workers."""


def run_if_brief(jobs: Sequence[Job], tasks: Sequence[Task], bar: Any) -> None:
    """Runs `tasks` in this process, but stops as soon as their pace calls for workers."""
    start, begun = time.monotonic(), 0

    def report(rows: int) -> None:
        bar.update(rows)
        allowed = max(_BRIEF_SECONDS * begun / len(tasks), _WARM_UP_SECONDS)
        # The last task is always finished here, since workers could not share it.
        if time.monotonic() - start > allowed and begun < len(tasks):
            raise _TooSlow

    with contextlib.suppress(_TooSlow):
        for job, task in tasks:
            begun += 1
            jobs[job].run(task, report)


def run(jobs: Sequence[Job], tasks: Sequence[Task], workers: int, bar: Any) -> None:
    """Runs `tasks` on up to `workers` processes, or in this one if the jobs cannot leave it."""
    if (count := min(workers, len(tasks))) > 1:
        try:
            return _run_in_pool(jobs, tasks, count, bar)
        except _CannotShip as reason:
            log.warning("Converting in one process, since the source must stay: %s.", reason)
    for job, task in tasks:
        jobs[job].run(task, bar.update)


def _run_in_pool(jobs: Sequence[Job], tasks: Sequence[Task], count: int, bar: Any) -> None:
    pickled, digests = _LimitedBuffer(), [job.digest() for job in jobs]
    try:
        cloudpickle.dump((jobs, digests), pickled)
    except _CannotShip:
        raise
    except Exception as error:  # An object may refuse with any exception.
        raise _CannotShip(f"it does not pickle ({error})") from None
    pool = _workers.pool(count, pickled.getvalue())
    try:
        futures = [pool.submit(_run_in_worker, *task) for task in tasks]
        for future in concurrent.futures.as_completed(futures):
            bar.update(future.result())
    except concurrent.futures.BrokenExecutor as error:
        raise Error(
            "A worker process died, perhaps for lack of memory. Run the conversion again, with "
            "fewer workers."
        ) from error
    finally:
        pool.shutdown(kill_workers=True)


@functools.cache
def _shipped_jobs() -> Sequence[Job]:
    """In a worker, returns the jobs, once it is sure that they give the parent's records."""
    try:
        jobs, digests = _workers.shared()
        same = [job.digest() for job in jobs] == digests
    except Exception as error:
        raise _CannotShip(f"another process cannot use it ({error!r})") from None
    if not same:
        raise _CannotShip("another process gets other values from it")
    return jobs


def _run_in_worker(job: int, task: int) -> int:
    jobs = _shipped_jobs()
    try:
        return jobs[job].run(task)
    except Error:
        raise
    except Exception as error:  # One of the user's own classes might not survive pickling.
        raise DataError(f"Reading the source raised {error!r}.") from error

"""Runs a conversion's tasks: in this process, in a pool of workers, or on Apache Beam."""

from __future__ import annotations

import concurrent.futures
import functools
import importlib.util
import io
import os
import shlex
import time
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle

from tfinputs import _workers
from tfinputs._process import log, progress
from tfinputs.conversion.jobs import Job, Shards, Task, write_records
from tfinputs.errors import ConfigError, DataError, Error
from tfinputs.storage import store

_MOST_BYTES = 2**28  # Each worker gets a copy of what the source holds in memory.
_BRIEF_SECONDS = 10  # A worker takes a few seconds to import TensorFlow, so less work needs none.
_WARM_UP_SECONDS = 1  # Before this, the pace says little about the rest.


class _CannotShip(Exception):
    """The jobs do not work in another process as they do in this one."""


class _LimitedBuffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MOST_BYTES:
            raise MemoryError("it holds too much in memory to copy")
        return super().write(data)


class _TooSlow(Exception):
    """The tasks would end sooner on workers."""


def run(what: str, jobs: Sequence[Job], *, workers: int | None, cores: int, beam: Any) -> None:
    """Writes the files that `jobs` still lack, with Beam if `beam` holds its options."""
    tasks = _left(jobs)
    if done := sum(len(job.paths) for job in jobs) - len(tasks):
        log.info("%s: going on after %d finished files.", what, done)
    if beam is None:
        bounds = {i: job.bounds for i, job in enumerate(jobs) if isinstance(job, Shards)}
        rows = sum(bounds[j][t + 1] - bounds[j][t] for j, t in tasks) if bounds else None
        with progress(what, rows) as bar:
            if not workers and cores > 1:
                tasks = _run_if_brief(jobs, tasks, bar)
            _run_locally(jobs, tasks, min(workers or cores, len(tasks)), bar)
    elif tasks:
        _run_on_beam(jobs, tasks, beam)
    for job, task in _left(jobs):
        raise DataError(
            f"{jobs[job].paths[task]} has not appeared. Give an output folder that the workers "
            "and this machine share."
        )


def _left(jobs: Sequence[Job]) -> list[Task]:
    """Returns the tasks whose files are missing."""
    tasks = []
    for place, job in enumerate(jobs):
        done = set(store.list_folder(os.path.dirname(job.paths[0])))
        tasks += [(place, i) for i, p in enumerate(job.paths) if os.path.basename(p) not in done]
    return tasks


def _write(jobs: Sequence[Job], task: Task, report: Callable[[int], object] = int) -> int:
    job, number = jobs[task[0]], task[1]
    return write_records(job.paths[number], job.batches(number), report)


def _run_if_brief(jobs: Sequence[Job], tasks: list[Task], bar: Any) -> list[Task]:
    """Runs `tasks` in this process until their pace calls for workers, and returns the rest."""
    start = time.monotonic()

    def report(rows: int) -> None:
        bar.update(rows)
        allowed = max(_BRIEF_SECONDS * (done + 1) / len(tasks), _WARM_UP_SECONDS)
        # The last task is always finished here, since workers could not share it.
        if time.monotonic() - start > allowed and done + 1 < len(tasks):
            raise _TooSlow

    for done, task in enumerate(tasks):
        before = bar.n
        try:
            _write(jobs, task, report)
        except _TooSlow:
            bar.update(before - bar.n)
            return tasks[done:]
    return []


def _run_locally(jobs: Sequence[Job], tasks: Sequence[Task], workers: int, bar: Any) -> None:
    """Runs `tasks` on `workers` processes, or in this one if the jobs cannot leave it."""
    if workers > 1:
        try:
            return _run_in_pool(jobs, tasks, workers, bar)
        except _CannotShip as reason:
            log.warning("Converting in one process, since the source must stay: %s.", reason)
    for task in tasks:
        _write(jobs, task, bar.update)


def _digests(jobs: Sequence[Job]) -> list[str]:
    """Returns hashes of a few records, which tell whether another process would agree."""
    return [job.rows.sample()[0] for job in jobs if isinstance(job, Shards)]


def _run_in_pool(jobs: Sequence[Job], tasks: Sequence[Task], count: int, bar: Any) -> None:
    pickled, digests = _LimitedBuffer(), _digests(jobs)
    try:
        cloudpickle.dump((jobs, digests), pickled)
    except Exception as error:  # An object may refuse with any exception.
        raise _CannotShip(f"it does not pickle ({error})") from None
    pool = _workers.pool(count, pickled.getvalue())
    try:
        futures = [pool.submit(_run_in_worker, task) for task in tasks]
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
        same = _digests(jobs) == digests
    except Exception as error:
        raise _CannotShip(f"another process cannot use it ({error!r})") from None
    if not same:
        raise _CannotShip("another process gets other values from it")
    return jobs


def _run_in_worker(task: Task) -> int:
    jobs = _shipped_jobs()
    try:
        return _write(jobs, task)
    except Error:
        raise
    except Exception as error:  # One of the user's own classes might not survive pickling.
        raise DataError(f"Reading the source raised {error!r}.") from error


def beam_options_of(words: Any) -> Any:
    """Returns Beam's pipeline options for a command line, whole or in words."""
    if importlib.util.find_spec("apache_beam") is None:
        raise Error(
            "beam_options needs Apache Beam. In the tfinputs checkout, run "
            "`pip install '.[beam]'`; or leave the options out, to convert on local processes."
        )
    from apache_beam.options import pipeline_options

    try:
        words = shlex.split(words) if isinstance(words, str) else list(words)
        if not all(isinstance(word, str) for word in words):
            raise TypeError
        options = pipeline_options.PipelineOptions(words)
        standard = options.view_as(pipeline_options.StandardOptions)
    except (TypeError, ValueError, SystemExit):
        raise ConfigError(
            f"beam_options is {words!r}; give Beam's flags, as in ['--runner=FnApiRunner']."
        ) from None
    standard.runner = standard.runner or "FnApiRunner"  # Beam's own default downloads a program.
    return options


def _run_on_beam(jobs: Sequence[Job], tasks: Sequence[Task], options: Any) -> None:
    import apache_beam as beam

    try:
        with beam.Pipeline(options=options) as pipeline:
            # Reshuffled, or a runner may keep all the tasks on one worker.
            spread = pipeline | beam.Create(tasks) | beam.Reshuffle()
            spread | "Write" >> beam.Map(lambda task: _write(jobs, task))
    except Error:
        raise
    except Exception as error:
        cause = (str(error).strip().splitlines() or [repr(error)])[-1]
        raise DataError(f"The Beam pipeline failed: {cause}") from error

"""Runs a conversion's tasks: in this process, in a pool of workers, or on Apache Beam."""

from __future__ import annotations

import concurrent.futures
import functools
import importlib.util
import io
import os
import shlex
import time
from collections.abc import Sequence
from typing import Any

import cloudpickle

from tfinputs import _workers
from tfinputs._process import log, progress
from tfinputs.conversion.tasks import Serializer, Task
from tfinputs.errors import ConfigError, DataError, Error
from tfinputs.storage import store

_MOST_BYTES = 2**28  # Each worker gets a copy of what the source holds in memory.
_BRIEF_SECONDS = 10  # A worker takes a few seconds to import TensorFlow, so less work needs none.
_WARM_UP_SECONDS = 1  # Before this, the pace says little about the rest.


class _CannotShip(Exception):
    """The tasks do not work in another process as they do in this one."""


class _LimitedBuffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MOST_BYTES:
            raise MemoryError("it holds too much in memory to copy")
        return super().write(data)


class _TooSlow(Exception):
    """The tasks would end sooner on workers."""


def run(
    what: str,
    tasks: Sequence[Task],
    probes: Sequence[Serializer] = (),
    *,
    workers: int | None,
    cores: int,
    beam: Any,
) -> None:
    """Runs the tasks whose files are missing, with Beam if `beam` holds its options.

    Local workers are trusted only if they get the same sample from each of `probes`.
    """
    left = _left(tasks)
    if done := len(tasks) - len(left):
        log.info("%s: going on after %d finished files.", what, done)
    if beam is None:
        with progress(what, sum(task.rows for task in left) or None) as bar:
            if not workers and cores > 1:
                left = _run_while_brief(left, bar)
            if (count := min(workers or cores, len(left))) > 1:
                try:
                    _run_in_pool(left, probes, count, bar)
                except _CannotShip as why:
                    log.warning("Converting in one process, since the source must stay: %s.", why)
            for task in _left(left):
                task.run(bar.update)
    elif left:
        _run_on_beam(left, beam)
    if missing := _left(left):
        raise DataError(
            f"{missing[0].path} has not appeared. Give an output folder that the workers and this "
            "machine share."
        )


def _left(tasks: Sequence[Task]) -> list[Task]:
    folders = {os.path.dirname(task.path) for task in tasks}
    done = {os.path.join(folder, name) for folder in folders for name in store.list_folder(folder)}
    return [task for task in tasks if task.path not in done]


def _run_while_brief(tasks: list[Task], bar: Any) -> list[Task]:
    """Runs `tasks` in this process until their pace calls for workers, and returns the rest."""
    start = time.monotonic()

    def report(rows: int) -> None:
        bar.update(rows)
        allowed = max(_BRIEF_SECONDS * (done + 1) / len(tasks), _WARM_UP_SECONDS)
        if time.monotonic() - start > allowed:
            raise _TooSlow

    for done, task in enumerate(tasks[:-1]):  # Workers could not share the last one.
        before = bar.n
        try:
            task.run(report)
        except _TooSlow:
            bar.update(before - bar.n)
            return tasks[done:]
    return tasks[-1:]


def _run_in_pool(tasks: list[Task], probes: Sequence[Serializer], count: int, bar: Any) -> None:
    pickled, samples = _LimitedBuffer(), [(probe, probe.sample()) for probe in probes]
    try:
        cloudpickle.dump((tasks, samples), pickled)
    except Exception as error:  # An object may refuse with any exception.
        raise _CannotShip(f"it does not pickle ({error})") from None
    pool = _workers.pool(count, pickled.getvalue())
    try:
        futures = [pool.submit(_run_in_worker, number) for number in range(len(tasks))]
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
def _shipped_tasks() -> Sequence[Task]:
    """In a worker, returns the tasks, once it is sure that they give the parent's records."""
    try:
        tasks, samples = _workers.shared()
        if all(probe.sample() == sample for probe, sample in samples):
            return tasks
    except Exception as error:
        raise _CannotShip(f"another process cannot use it ({error!r})") from None
    raise _CannotShip("another process gets other values from it")


def _run_in_worker(number: int) -> int:
    try:
        return _shipped_tasks()[number].run()
    except (Error, _CannotShip):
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


def _run_on_beam(tasks: Sequence[Task], options: Any) -> None:
    import apache_beam as beam

    try:
        with beam.Pipeline(options=options) as pipeline:
            # Reshuffled, or a runner may keep all the tasks on one worker.
            spread = pipeline | beam.Create(range(len(tasks))) | beam.Reshuffle()
            spread | "Write" >> beam.Map(lambda number: tasks[number].run())
    except Error:
        raise
    except Exception as error:
        cause = (str(error).strip().splitlines() or [repr(error)])[-1]
        raise DataError(f"The Beam pipeline failed: {cause}") from error

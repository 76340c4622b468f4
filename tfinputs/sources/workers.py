"""Runs users' Python code on rows: in this process, or on `Resources.processes` workers.

The workers are loky's processes, which take lambdas and do not run the main script again. Its
executor is not used: that refuses work once the main thread has returned, and at exit it waits for
every task. Only the code and the rows are sent, so a worker imports no TensorFlow.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import multiprocessing
import multiprocessing.connection
import os
import pickle
import queue
import threading
import traceback
import uuid
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from tfinputs._process import PerProcess, check_cancelled, retrying
from tfinputs._workers import follow_parent
from tfinputs.dense.arrays import join
from tfinputs.errors import ConfigError, DataError, Error
from tfinputs.resources import Resources
from tfinputs.sources import user_code
from tfinputs.spec import Arrays

_POLL_SECONDS = 0.1

# Takes indices, a dense batch of what it needs for them, and a lock to hold around users' code.
Job = Callable[[np.ndarray, Arrays, Any], Arrays]


class Runner:
    """Calls a job where `resources` say. `always_lock` keeps threads from sharing it."""

    def __init__(
        self, job: Job, resources: Resources, name: str, *, always_lock: bool = False
    ) -> None:
        self.job, self.name, self.key = job, name, uuid.uuid4().int
        self._resources, self._always_lock = resources, always_lock
        self._pool: PerProcess[_Pool] = PerProcess()
        if resources.processes:
            self.pickled()  # A job that cannot be sent is an error now.

    def with_job(self, job: Job, processes: int) -> Runner:
        resources = dataclasses.replace(self._resources, processes=processes)
        return Runner(job, resources, self.name, always_lock=self._always_lock)

    def pickled(self) -> bytes:
        import cloudpickle

        try:
            return cloudpickle.dumps(self.job)
        except Exception as error:
            raise ConfigError(
                f"{self.name} cannot be sent to worker processes: {error!r}. Open files and "
                "connections on first use in each process, and leave them out of __getstate__; or "
                "leave out Resources(processes=)."
            ) from None

    def __call__(self, indices: np.ndarray, batch: Arrays) -> Arrays:
        count = self._resources.processes
        # A daemon, such as one of our workers or PyTorch's, may not start processes.
        if not count or not len(indices) or multiprocessing.current_process().daemon:
            lock = user_code.one_at_a_time(self._resources, always=self._always_lock)
            return self.job(indices, batch, lock)
        pool = self._pool.get(lambda: _pools.setdefault((os.getpid(), count), _Pool(count)))
        return pool.run(self, indices, batch)


class _Worker:
    """One process, which answers one request at a time. It ends when this object is dropped."""

    def __init__(self) -> None:
        import loky.backend

        context = loky.backend.get_context("loky")
        self._pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end, os.getpid()), daemon=True)
        self.process.start()
        far_end.close()
        self._known: weakref.WeakSet[Runner] = weakref.WeakSet()

    def fileno(self) -> int:
        return self._pipe.fileno()

    def send(self, runner: Runner, arguments: bytes) -> None:
        job = None if runner in self._known else runner.pickled()
        self._known.add(runner)
        with contextlib.suppress(OSError):  # If it has died, `receive` says so.
            self._pipe.send((runner.key, job, [each.key for each in self._known]))
            self._pipe.send_bytes(arguments)

    def receive(self, name: str) -> bytes:
        try:
            return self._pipe.recv_bytes()
        except (EOFError, OSError):
            self.process.join(1)
            raise DataError(
                f"A worker process of {name} died with the exit status {self.process.exitcode} "
                "(-9: killed, often for lack of memory; -11: a crash in compiled code). Lower "
                "Resources(processes=), or leave it out to see the failure in this process."
            ) from None


class _Pool:
    """The workers that all sources with one number of processes share. Each starts on first use."""

    def __init__(self, count: int) -> None:
        self._count, self._turn = count, threading.Lock()
        self._callers: set[int] = set()
        self._idle: queue.SimpleQueue[_Worker | None] = queue.SimpleQueue()
        for _ in range(count):
            self._idle.put(None)

    def run(self, runner: Runner, indices: np.ndarray, batch: Arrays) -> Arrays:
        """Returns the job's result, for which several workers each take a slice of the rows."""
        self._callers.add(threading.get_ident())
        try:
            # Each slice costs a round trip, so all callers together make two for each worker.
            rows = -(-len(indices) // min(self._count, -(-2 * self._count // len(self._callers))))
            slices = [slice(start, start + rows) for start in range(0, len(indices), rows)]
            requests = [(indices[s], {name: batch[name][s] for name in batch}) for s in slices]
            answers = self._exchange(runner, [pickle.dumps(request, 5) for request in requests])
        finally:
            self._callers.discard(threading.get_ident())
        parts = []
        for result, trace in map(pickle.loads, answers):
            if trace:
                raise result from RuntimeError(f"In a worker process:\n{trace}")
            parts.append(result)
        return join(parts)

    def _exchange(self, runner: Runner, requests: list[bytes]) -> list[bytes]:
        busy: dict[Any, int] = {}
        answers = [b""] * len(requests)
        try:
            with self._turn:  # Or two callers could each hold some workers and wait for the rest.
                for number, request in enumerate(requests):
                    busy[worker := self._take()] = number
                    worker.send(runner, request)
            while busy:
                check_cancelled()
                ready: list[Any] = multiprocessing.connection.wait(list(busy), _POLL_SECONDS)
                for worker in ready:
                    answers[busy[worker]] = worker.receive(runner.name)
                    del busy[worker]
                    self._idle.put(worker)
        finally:
            for worker in busy:  # After Ctrl-C or a death. Its answer would reach the next caller.
                worker.process.terminate()
                self._idle.put(None)
        return answers

    def _take(self) -> _Worker:
        while True:
            check_cancelled()
            try:
                return self._idle.get(timeout=_POLL_SECONDS) or _Worker()
            except queue.Empty:
                continue
            except OSError as error:
                self._idle.put(None)
                raise DataError(
                    f"A worker process could not start: {error}. Lower Resources(processes=)."
                ) from None


_pools: weakref.WeakValueDictionary[tuple[int, int], _Pool] = weakref.WeakValueDictionary()


def _serve(pipe: Any, parent: int) -> None:
    """Is a worker: answers each request with a result, or with an error and its traceback."""
    follow_parent(parent)
    jobs: dict[int, Any] = {}
    with contextlib.suppress(EOFError, OSError):  # The parent has dropped this worker, or ended.
        while True:
            (key, job, wanted), arguments = pipe.recv(), pickle.loads(pipe.recv_bytes())
            jobs = {known: jobs.get(known, job) for known in wanted}
            try:
                if isinstance(jobs[key], bytes):
                    jobs[key] = pickle.loads(jobs[key])
                call = functools.partial(jobs[key], *arguments, contextlib.nullcontext())
                answer: Any = retrying(call), None
            except Exception as error:
                # A job reports its own failures, so any other is from loading it.
                advice = "Make it importable there, or leave out Resources(processes=)."
                failure = ConfigError(f"A worker cannot load its function: {error!r}. {advice}")
                answer = error if isinstance(error, Error) else failure, traceback.format_exc()
            pipe.send_bytes(pickle.dumps(answer, 5))

"""Runs tasks on local processes.

`multiprocessing` does not serve. A fork can hang once TensorFlow has threads, and its other ways
of starting run the user's script again in every worker.
"""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import io
import json
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from tfinputs._process import log
from tfinputs.conversion.jobs import Job, Task
from tfinputs.errors import DataError, Error

_MOST_BYTES = 2**28  # Each worker gets a copy of what the source holds in memory.
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from tfinputs.conversion.workers import serve; serve()"
)


class _CannotShip(Exception):
    """The jobs do not work in another process as they do in this one."""


class _Limited(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MOST_BYTES:
            raise _CannotShip("it holds too much in memory to copy")
        return super().write(data)


def _load(packed: bytes, digests: list[str]) -> Sequence[Job]:
    try:
        jobs = pickle.loads(packed)
        same = [job.digest() for job in jobs] == digests
    except Exception as error:  # A function of the main script, say.
        raise _CannotShip(f"another process cannot use it ({error!r})") from None
    if not same:
        raise _CannotShip("another process gets other values from it")
    return jobs


def serve() -> None:
    """Is a worker: loads the jobs from stdin, and then answers each task that follows."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What the user's code prints must not pass for an answer.
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        with contextlib.suppress(Exception):
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        os._exit(0)  # The parent has finished, or was killed.

    threading.Thread(target=listen, daemon=True).start()
    jobs: Sequence[Job] = ()
    while True:
        request = requests.get()
        answer: Any = None
        try:
            if jobs:
                answer = jobs[request[0]].run(request[1])
            else:
                jobs = _load(*request)
        except (Error, _CannotShip) as error:
            answer = error if isinstance(error, _CannotShip) else DataError(str(error))
        except Exception as error:
            answer = DataError(f"Reading the source raised {error!r}.")
        pickle.dump(answer, answers)
        answers.flush()


def _ask(worker: subprocess.Popen[bytes], request: Any) -> Any:
    assert worker.stdin is not None and worker.stdout is not None
    try:
        pickle.dump(request, worker.stdin)
        worker.stdin.flush()
        answer = pickle.load(worker.stdout)
    except (OSError, EOFError):
        raise Error(
            f"A worker process ended with the status {worker.wait()}, perhaps for lack of memory. "
            "Run the conversion again, with fewer workers."
        ) from None
    if isinstance(answer, Exception):
        raise answer
    return answer


def _on_workers(
    jobs: Sequence[Job], tasks: Sequence[Task], count: int, report: Callable[[int], object]
) -> None:
    packed = _Limited()
    try:
        pickle.dump(jobs, packed, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise _CannotShip(f"it does not pickle ({error})") from None
    greeting = packed.getvalue(), [job.digest() for job in jobs]
    waiting = collections.deque(tasks)

    def drive(worker: subprocess.Popen[bytes]) -> None:
        _ask(worker, greeting)
        with contextlib.suppress(IndexError):
            while True:
                report(_ask(worker, waiting.popleft()))

    def stop(worker: subprocess.Popen[bytes]) -> None:
        worker.kill()
        worker.wait()

    command = [sys.executable, "-c", _START, json.dumps(list(map(str, sys.path)))]
    environment = {"TF_CPP_MIN_LOG_LEVEL": "2", **os.environ, "CUDA_VISIBLE_DEVICES": ""}
    with contextlib.ExitStack() as pipes, contextlib.ExitStack() as running:
        pool = running.enter_context(concurrent.futures.ThreadPoolExecutor(count))
        drivers = []
        for _ in range(count):
            worker = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=environment,
                start_new_session=True,  # Ctrl-C is for this process, which then stops them.
            )
            running.callback(stop, worker)
            pipes.callback(_close, worker)
            drivers.append(pool.submit(drive, worker))
        for driver in concurrent.futures.as_completed(drivers):
            driver.result()


def _close(worker: subprocess.Popen[bytes]) -> None:
    for pipe in filter(None, (worker.stdin, worker.stdout)):
        with contextlib.suppress(OSError):
            pipe.close()


def run(
    jobs: Sequence[Job], tasks: Sequence[Task], workers: int, report: Callable[[int], object]
) -> None:
    """Runs `tasks` on up to `workers` processes, or in this one if the jobs cannot leave it."""
    if min(workers, len(tasks)) > 1:
        try:
            return _on_workers(jobs, tasks, min(workers, len(tasks)), report)
        except _CannotShip as reason:
            log.warning("Converting in one process, since the source must stay: %s.", reason)
    for job, task in tasks:
        jobs[job].run(task, report)

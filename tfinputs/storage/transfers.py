"""Runs requests to object stores: many at once, retried and hedged, on one event loop."""

from __future__ import annotations

import asyncio
import atexit
import collections
import concurrent.futures
import contextlib
import dataclasses
import errno
import functools
import math
import os
import random
import re
import resource
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, NoReturn, TypeVar

from tfinputs._process import Cancelled, PerProcess, check_cancelled, log
from tfinputs.resources import Resources

T = TypeVar("T")

DEADLINE = 120.0  # Seconds for which a failing request is tried again.
FIRST_DEADLINE = 10.0  # For a server that has never answered, whose address may be wrong.
_WARN_AFTER = 5.0
_MOST_HEDGES = 16  # In a burst. Over time, one for every ten answers.
_RATE = 6400  # The requests a second that the default number in flight allows for.
_LEAST_REQUESTS, _MOST_REQUESTS = 32, 256
_SHARE_OF_BUDGET, _LEAST_BYTES = 8, 32 * 2**20  # Of `Resources.memory`, for bodies under way.

_ERRNOS = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT}


class Failure(OSError):
    """A request's failure, in words of our own: obstore's quote URLs and bodies, with secrets."""

    status = 0  # HTTP's, if the server answered.
    passing = False
    remedy = "Check the address, the network and any proxy."

    @classmethod
    def of(cls, error: BaseException, path: str) -> Failure:
        text, status, passing = str(error), 0, False
        if found := re.search(r"status code: (\d{3})([\w ']*)", text):
            code = re.search(r"<Code>(\w+)</Code>", text)
            status, why = int(found[1]), f"HTTP {found[1]}{found[2]}"
            why += f" ({code[1]})" if code else ""
            passing = status in (408, 429) or status >= 500 or why.endswith("(RequestTimeout)")
        elif "redirect without LOCATION" in text:
            status, why = 301, "HTTP 301, so the bucket is in another region"
        elif re.search(r"non-partial|Range request not supported|Requested \d+\.\.|-Range", text):
            status, why = 200, "the server ignores Range, and sends other bytes than those needed"
        else:
            passing = "HTTP error" in text or "response body" in text
            causes = re.findall(r'(?:message|error): "(.*)"|(TimedOut|InvalidCertificate)', text)
            why = (
                "".join(causes[-1]) if causes else re.split(" - |error: ", text.split("\n")[0])[-1]
            )
            why = re.sub(r"https?://\S+", "the server", why)
        # No errno that `_process.retrying` knows, or it would multiply the deadline.
        failure = cls(_ERRNOS.get(status, errno.ECONNABORTED), why, path)
        failure.status, failure.passing = status, passing
        return failure


class Server:
    """One bucket or host, and how long it takes to answer."""

    def __init__(self) -> None:
        self.answered = False
        self.fastest = math.inf
        self._times: dict[int, collections.deque[float]] = {}
        self._patience: dict[int, float] = {}
        self._hedges, self._count, self._warned = float(_MOST_HEDGES), 0, -math.inf

    def _note(self, kind: int, seconds: float) -> None:
        self.fastest = min(self.fastest, seconds)
        times = self._times.setdefault(kind, collections.deque(maxlen=128))
        times.append(seconds)
        self._count += 1
        self._hedges = min(self._hedges + 0.1, _MOST_HEDGES)
        if len(times) >= 8 and (len(times) < 16 or self._count % 16 == 0):
            self._patience[kind] = 1.5 * sorted(times)[len(times) * 9 // 10] + 0.01

    async def ask(self, path: str, send: Callable[[], Awaitable[T]], size: int | None = None) -> T:
        """Returns `await send()`, trying until the deadline. With a `size`, it may be hedged."""
        began, pause = math.inf, 0.02
        while True:
            try:
                result = await (send() if size is None else self._hedged(send, size))
                self.answered = True
                return result
            except Exception as error:
                failure = Failure.of(error, path)
            self.answered |= bool(failure.status)
            if not failure.passing:
                raise failure
            now, deadline = time.monotonic(), DEADLINE if self.answered else FIRST_DEADLINE
            began = min(began, now)  # From the first failure, as an upload may take hours.
            if now - began > deadline:
                failure.strerror = f"{failure.strerror}, in every attempt for {deadline:g} s"
                raise failure
            if now - began > _WARN_AFTER and now - self._warned > DEADLINE / 4:
                self._warned = now
                log.warning("%s: %s. Trying for up to %g s.", path, failure.strerror, deadline)
            await asyncio.sleep(random.uniform(0.5, 1) * (pause := min(2 * pause, 5)))

    async def _hedged(self, send: Callable[[], Awaitable[T]], size: int) -> T:
        """Sends the request again while it takes much longer than others of its size."""
        kind = max(size.bit_length(), 16) // 2
        race = _Race(self, send, self._patience.get(kind, 1 + size / 2**20))
        began = time.monotonic()
        try:
            result = await send()
        except asyncio.CancelledError:
            if not race.won:
                raise
            result = race.won[0]
        finally:
            race.end()
        self._note(kind, time.monotonic() - began)
        return result

    def may_hedge(self) -> bool:
        """A server that is slow for everybody must not get every request twice."""
        self._hedges -= (allowed := self._hedges >= 1)
        return allowed


class _Race:
    """Up to two more copies of the current task's request. One that succeeds interrupts it."""

    def __init__(self, server: Server, send: Callable[[], Awaitable[Any]], patience: float) -> None:
        self.server, self.send, self.patience = server, send, patience
        self.task: Any = asyncio.current_task()
        self.copies: list[asyncio.Task[None]] = []
        self.won: list[Any] = []
        self.timer = asyncio.get_running_loop().call_later(patience, self._late)

    def _late(self) -> None:
        if self.server.may_hedge():
            self.copies.append(asyncio.create_task(self._copy()))
        if len(self.copies) < 2:
            self.timer = asyncio.get_running_loop().call_later(2 * self.patience, self._late)

    async def _copy(self) -> None:
        with contextlib.suppress(Exception):  # The first one's failure is the one that counts.
            self.won.append(await self.send())
            self.task.cancel()

    def end(self) -> None:
        self.timer.cancel()
        while self.copies:
            self.copies.pop().cancel()


Job = tuple[Server, int, Callable[[], Coroutine[Any, Any, None]]]  # With the bytes that it moves.


@dataclasses.dataclass
class _Call:
    waiting: collections.deque[Job]
    done: asyncio.Future[None]
    running: set[asyncio.Task[None]]


class _Gate:
    """Bounds the requests and bytes in flight, for all who have equal `Resources`."""

    def __init__(self, resources: Resources) -> None:
        self.wanted = resources.requests
        self.room = max(resources.memory // _SHARE_OF_BUDGET, _LEAST_BYTES)
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]  # Each request takes a socket.
        self.most = min(_MOST_REQUESTS, files // 4) if files > 0 else _MOST_REQUESTS
        self.requests = self.bytes = 0
        self.calls: collections.deque[_Call] = collections.deque()

    def _is_full(self, server: Server, size: int) -> bool:
        latency = server.fastest if server.fastest < math.inf else 0
        limit = self.wanted or min(max(_RATE * latency, _LEAST_REQUESTS), self.most)
        return self.requests >= limit or self.room - size < self.bytes > 0

    def _start(self) -> None:
        """Starts jobs in the order of their calls, so that the oldest batch is ready first."""
        while self.calls:
            if not (call := self.calls[0]).waiting or call.done.done():
                self.calls.popleft()
            elif self._is_full(*call.waiting[0][:2]):
                return
            else:
                _, size, job = call.waiting.popleft()
                call.running.add(task := asyncio.create_task(job()))
                task.add_done_callback(functools.partial(self._ended, call, size))
                self.requests, self.bytes = self.requests + 1, self.bytes + size

    def _ended(self, call: _Call, size: int, task: asyncio.Task[None]) -> None:
        self.requests, self.bytes = self.requests - 1, self.bytes - size
        call.running.remove(task)
        if task.cancelled():
            call.done.cancel()
        elif (error := task.exception()) and not call.done.done():
            call.done.set_exception(error)
        elif not (call.done.done() or call.running or call.waiting):
            call.done.set_result(None)
        self._start()

    async def run(self, jobs: Sequence[Job]) -> None:
        call = _Call(collections.deque(jobs), asyncio.get_running_loop().create_future(), set())
        self.calls.append(call)
        self._start()
        try:
            await call.done
        finally:
            for task in call.running:
                task.cancel()


class _Loop:
    def __init__(self) -> None:
        self.loop, self.exiting = asyncio.new_event_loop(), False
        self.gates: dict[Resources, _Gate] = {}
        self.last = 0.0
        threading.Thread(target=self.loop.run_forever, name="requests", daemon=True).start()
        atexit.register(self._drain, os.getpid())

    def _drain(self, pid: int) -> None:
        """Ends all requests: obstore's threads abort the process if they call a closing Python."""
        self.exiting = True
        if pid == os.getpid():
            for task in (tasks := asyncio.all_tasks(self.loop)):
                self.loop.call_soon_threadsafe(task.cancel)
            if tasks or time.monotonic() < self.last + 0.1:
                time.sleep(0.1)


_loop: PerProcess[_Loop] = PerProcess()


def _unwind() -> NoReturn:
    """Leaves a call at the program's end. A daemon thread is gone before it could complain."""
    for _ in range(200):
        check_cancelled()
        time.sleep(0.01)
    raise Cancelled


def run(work: Coroutine[Any, Any, T]) -> T:
    """Returns the result of `work`. Ctrl-C, or closing the reader, ends it and its requests."""
    own = _loop.get(_Loop)
    if own.exiting and threading.current_thread() is not threading.main_thread():
        work.close()
        _unwind()
    future = asyncio.run_coroutine_threadsafe(work, own.loop)
    try:
        while not concurrent.futures.wait([future], 0.1).done:
            check_cancelled()
        if future.cancelled():
            _unwind()
        return future.result()
    finally:
        future.cancel()
        own.last = time.monotonic()


def run_all(jobs: Sequence[Job], resources: Resources) -> None:
    """Runs the jobs, as many at once as `resources` allow. The first error ends them all."""
    if jobs:
        run(_loop.get(_Loop).gates.setdefault(resources, _Gate(resources)).run(jobs))

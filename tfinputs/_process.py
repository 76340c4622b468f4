"""State that belongs to one process: open files, locks, threads, and progress on the terminal."""

from __future__ import annotations

import _thread
import atexit
import concurrent.futures
import contextlib
import errno
import gc
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

log = logging.getLogger("tfinputs")

# What a network disk reports during an outage, and the seconds to wait before each new attempt.
_PASSING = {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.ECONNRESET}
_PAUSES = (0.05, 0.25, 1.0)


class PerProcess(Generic[T]):
    """Holds a value that is made on first use, and again after a fork or a pickle.

    The maker is passed to `get`, not stored, so an owner that passes its own method forms no
    reference cycle and releases its files as soon as it is dropped.
    """

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}
        self._values: dict[int, T] = {}

    def get(self, make: Callable[[], T]) -> T:
        pid = os.getpid()
        if pid not in self._values:
            # A lock for each process: the parent's may have been held at the fork.
            with self._locks.setdefault(pid, threading.RLock()):
                if pid not in self._values:
                    self._values[pid] = make()
        return self._values[pid]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return PerProcess, ()


class _Callbacks:
    """The calls that TensorFlow's threads are making into Python.

    A thread that is inside one when the interpreter shuts down can never finish, and the
    iterator's destructor would wait for it for ever. So the process first lets them drain.
    """

    QUIET = 0.05  # Seconds without a call, after which the buffers are taken to be full.

    def __init__(self) -> None:
        self.running: set[int] = set()
        self.last = 0.0
        self.exiting = False
        self.collector: int | None = None
        atexit.register(self.drain, os.getpid())
        gc.callbacks.append(self.note_collection)

    def note_collection(self, phase: str, info: Any) -> None:
        self.collector = threading.get_ident() if phase == "start" else None

    def drain(self, pid: int) -> None:
        self.exiting = True
        # Not for a thread that is collecting garbage: see `release`.
        while pid == os.getpid() and (
            self.running - {self.collector} or time.monotonic() < self.last + self.QUIET
        ):
            time.sleep(self.QUIET / 5)


_callbacks: PerProcess[_Callbacks] = PerProcess()


@contextlib.contextmanager
def callback() -> Iterator[None]:
    """Wraps Python work on one of TensorFlow's threads, so that the process can exit."""
    calls = _callbacks.get(_Callbacks)
    if calls.exiting:
        raise RuntimeError("The process is exiting.")
    calls.running.add(threading.get_ident())
    try:
        yield
    finally:
        calls.last = time.monotonic()
        calls.running.discard(threading.get_ident())


def release(iterators: list[Any]) -> None:
    """Empties a list of tf.data iterators, but never on a thread that one of them waits for.

    An iterator's destructor waits for the calls under way, and Python's garbage collector can run
    in any of them, or on a thread that holds a lock which they need.
    """
    calls = _callbacks.get(_Callbacks)
    if threading.get_ident() in (calls.collector, *calls.running.copy()):
        _thread.start_new_thread(iterators.clear, ())  # `threading` takes locks that may be held.
    else:
        iterators.clear()


def retrying(read: Callable[[], T]) -> T:
    """Returns `read()`, which is called again if it fails on an I/O error that may pass."""
    for pause in _PAUSES:
        try:
            return read()
        except Exception as error:
            cause: BaseException | None = error
            while cause is not None and getattr(cause, "errno", None) not in _PASSING:
                cause = cause.__context__
            if cause is None:
                raise
            log.warning("%s Trying again in %g s.", error, pause)
        time.sleep(pause)
    return read()


def parallel_map(function: Callable[[T], R], items: Iterable[T], threads: int) -> list[R]:
    """Returns `function` of each item, in order, computed on up to `threads` threads.

    Starting threads costs about 0.1 ms each, so give it a few large items, not many small ones.
    """
    items = list(items)
    if min(threads, len(items)) <= 1:
        return [function(item) for item in items]
    pool = concurrent.futures.ThreadPoolExecutor(threads, thread_name_prefix="tfinputs")
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)  # After an error or Ctrl-C, start nothing more.


def progress(what: str, total: int | None, unit: str = "examples") -> Any:
    """Returns a tqdm bar on stderr, shown only on a terminal and only for slow work."""
    import tqdm

    return tqdm.tqdm(
        desc=what,
        total=total,
        unit=unit if unit == "B" else f" {unit}",
        unit_scale=True,
        disable=None,
        leave=False,
        delay=0.5,
    )

"""State that belongs to one process: locks, threads, cancellation, and progress on the terminal."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import contextvars
import ctypes
import errno
import functools
import gc
import itertools
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

log = logging.getLogger("tfinputs")

INTERRUPTED = "The read was interrupted."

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


class Cancellation:
    """Ends a reader's calls: those that begin before the time `until` stop at their next check."""

    def __init__(self) -> None:
        self.until = -math.inf


class Cancelled(BaseException):
    """Unwinds a cancelled call. Like KeyboardInterrupt, it passes any `except Exception`."""


_call: contextvars.ContextVar[tuple[Cancellation, float]] = contextvars.ContextVar("call")


def check_cancelled() -> None:
    """Raises if this thread works for a reader that has been closed or interrupted."""
    if (call := _call.get(None)) is not None and call[1] <= call[0].until:
        raise Cancelled


_on_interrupt: PerProcess[list[tuple[float, Callable[[], None]]]] = PerProcess()


def after_interrupt(seconds: float, action: Callable[[], None]) -> None:
    """Has another thread call `action` so long after each Ctrl-C, even if Python cannot notice it.

    Nothing is called if an event loop has asked for the signals, or the program handles them.
    """
    _on_interrupt.get(list).append((seconds, action))
    with contextlib.suppress(ValueError):  # Only the main thread may ask for signals.
        if (pipe := signal.set_wakeup_fd(-1)) == -1:
            signals, pipe = os.pipe()
            os.set_blocking(pipe, False)
            threading.Thread(target=_watch, args=[signals], daemon=True).start()
        signal.set_wakeup_fd(pipe, warn_on_full_buffer=False)


def _watch(signals: int) -> None:
    while numbers := os.read(signals, 64):
        ends_job = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if signal.SIGINT in numbers and ends_job:
            pressed = time.monotonic()
            for seconds, action in sorted(_on_interrupt.get(list), key=lambda entry: entry[0]):
                time.sleep(max(pressed + seconds - time.monotonic(), 0))
                action()


class _Callbacks:
    """The calls that TensorFlow's threads are making into Python, and three hangs they can cause.

    An iterator's `next` and its destructor both wait, inside TensorFlow, for the calls under way.
    """

    QUIET = 0.05  # Seconds without a call, after which the buffers are taken to be full.
    PATIENCE = 0.5  # Seconds that a call may go on after Ctrl-C, and again at exit.

    def __init__(self) -> None:
        self.running: dict[int, tuple[Cancellation, float]] = {}
        self.last, self.exiting = 0.0, False
        self.collector: int | None = None
        self.iterator_class: Any = None

    def guard(self, iterator_class: Any, before_cancelling: Callable[[], None]) -> None:
        if self.iterator_class is not None:
            return
        self.iterator_class = iterator_class
        atexit.register(self._drain, os.getpid())
        gc.callbacks.append(self._note_collection)
        iterator_class.__del__ = lambda iterator: self._hand_over(vars(iterator))
        after_interrupt(self.PATIENCE, functools.partial(self._cancel_slow, before_cancelling))

    def _cancel_slow(self, before_cancelling: Callable[[], None]) -> None:
        """Cancels the calls that keep the main thread, which waits for one, from seeing Ctrl-C."""
        now = time.monotonic()
        for cancellation, began in list(self.running.values()):
            if began < now - self.PATIENCE / 2:
                before_cancelling()
                cancellation.until = max(cancellation.until, now + 1)

    def _note_collection(self, phase: str, info: Any) -> None:
        self.collector = threading.get_ident() if phase == "start" else None

    def _hand_over(self, attributes: Any) -> None:
        """Has another thread destroy an iterator that the garbage collector found.

        The collector can run inside one of that iterator's calls, or under a lock that they need.
        """
        if not self.exiting and self.collector == threading.get_ident():
            held = [attributes.pop("_iterator_resource", None)]
            _thread.start_new_thread(held.clear, ())  # `threading` takes locks that may be held.

    def _drain(self, pid: int) -> None:
        """Ends all calls before the interpreter shuts down, after which none could finish."""
        self.exiting, deadline = True, time.monotonic() + self.PATIENCE
        while pid == os.getpid() and (self.running or time.monotonic() < self.last + self.QUIET):
            for cancellation, _ in list(self.running.values()):
                cancellation.until = math.inf
            if time.monotonic() > deadline:  # A call is stuck, so no destructor may wait for it.
                for value in gc.get_objects():
                    if self.iterator_class in type(value).__mro__:
                        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
                return
            time.sleep(self.QUIET / 5)


_callbacks: PerProcess[_Callbacks] = PerProcess()


def guard_callbacks(iterator_class: Any, before_cancelling: Callable[[], None]) -> None:
    """Keeps calls from hanging Ctrl-C, the collector or the exit. Give it `tf.data.Iterator`."""
    _callbacks.get(_Callbacks).guard(iterator_class, before_cancelling)


@contextlib.contextmanager
def callback(cancellation: Cancellation | None = None) -> Iterator[None]:
    """Wraps Python work on one of TensorFlow's threads, so that it can be cancelled."""
    calls, thread = _callbacks.get(_Callbacks), threading.get_ident()
    calls.running[thread] = call = cancellation or Cancellation(), time.monotonic()
    outer = _call.set(call)
    try:
        if calls.exiting:
            raise Cancelled
        check_cancelled()
        yield
    finally:
        _call.reset(outer)
        calls.last = time.monotonic()
        del calls.running[thread]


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


_helpers: PerProcess[set[threading.Thread]] = PerProcess()


def parallel_map(function: Callable[[T], R], items: Iterable[T], threads: int) -> list[R]:
    """Returns `function` of each item, in order, computed by this thread and some helpers.

    Helpers are started only while the whole process has fewer than `threads`, so calls that nest
    or run side by side do not multiply them. Each costs about 0.1 ms to start, so give this a few
    large items. It uses no executor, as those refuse work once the main thread has returned.
    """
    items, turns = list(items), itertools.count()
    results: list[Any] = [None] * len(items)
    errors: dict[int, BaseException] = {}

    def work() -> None:
        while not errors and (turn := next(turns)) < len(items):
            try:
                check_cancelled()
                results[turn] = function(items[turn])
            except BaseException as error:
                errors[turn] = error

    active = _helpers.get(set)
    helpers = [
        threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True)
        for _ in range(min(threads - len(active), threads - 1, len(items) - 1))
    ]
    active.update(helpers)
    try:
        for helper in helpers:
            helper.start()
        work()
        for helper in helpers:
            helper.join()
    finally:
        active.difference_update(helpers)
    if errors:
        raise errors[min(errors)]
    return results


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

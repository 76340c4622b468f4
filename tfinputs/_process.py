"""State that belongs to one process: open files, locks, threads, and progress on the terminal."""

from __future__ import annotations

import concurrent.futures
import logging
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

log = logging.getLogger("tfinputs")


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

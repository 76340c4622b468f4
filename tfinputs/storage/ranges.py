"""Reads many byte ranges of local files: with one system call where Linux allows it.

A memory map would be faster still, but a file that shrinks under a map kills the process with
a bus error, and mapped pages count as the process's memory. A Python loop of `pread` hands the
GIL back and forth for every row. Linux's kernel AIO (`io_submit`) has none of these faults: on an
ordinary file it simply performs a list of reads.
"""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import errno
import itertools
import os
import platform
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tfinputs._process import PerProcess, log
from tfinputs.errors import ConfigError

try:
    import resource
except ModuleNotFoundError:
    raise ConfigError("tfinputs does not support Windows. Run it under WSL 2.") from None

# The numbers of io_setup, io_destroy, io_submit and io_getevents.
_SYSCALLS = {"x86_64": (206, 207, 209, 208), "aarch64": (0, 1, 2, 4)}.get(platform.machine())
_SETUP, _DESTROY, _SUBMIT, _GET_EVENTS = _SYSCALLS or (0, 0, 0, 0)
# All processes of a machine share fs.aio-max-nr, by default 65,536 reads. One process takes
# _DEPTH of them for each thread that reads at the same moment, up to _MOST_CONTEXTS threads.
_DEPTH = 256
_MOST_CONTEXTS = 32
_FEW = 8  # Up to this many ranges, setting up the list costs more than it saves.

_libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" and _SYSCALLS else None
_libc_with_gil = _libc and ctypes.PyDLL(None, use_errno=True)


class Ranges(NamedTuple):
    """Range i is `sizes[i]` bytes at `offsets[i]` in `files[i]`, and goes to `out[starts[i]:]`."""

    files: np.ndarray
    offsets: np.ndarray
    sizes: np.ndarray
    starts: np.ndarray


# Gets a file's number, size and version after a read, and raises if the file has changed.
Check = Callable[[int, int, int | str], None]
# Reads ranges into a buffer, checks their files, and returns how many bytes of each there were.
Gather = Callable[[Ranges, np.ndarray, Check], np.ndarray]


def _syscall(number: int, *arguments: int, waits: bool = True) -> int:
    """Unless the call `waits`, it keeps the GIL: getting that back would take longer."""
    library = _libc if waits else _libc_with_gil
    assert library is not None
    while (result := library.syscall(*map(ctypes.c_long, (number, *arguments)))) < 0:
        if (code := ctypes.get_errno()) != errno.EINTR:
            raise OSError(code, os.strerror(code))
    return result


class _Contexts:
    """The AIO contexts of some open files, made on demand and destroyed with this object."""

    def __init__(self) -> None:
        self.idle: list[int] = []
        self.slots = threading.Semaphore(_MOST_CONTEXTS)
        self.refused = False
        # Destroying a context takes tens of milliseconds, and an exit frees them all anyway.
        weakref.finalize(self, _destroy_later, self.idle, os.getpid()).atexit = False

    def submit(self, requests: np.ndarray, done: np.ndarray) -> None:
        """Performs `struct iocb` requests as far as the kernel agrees; `done` gets their bytes."""
        with self.slots:  # Further threads wait their turn.
            context = ctypes.c_ulong(0)
            with contextlib.suppress(IndexError):
                context.value = self.idle.pop()
            try:
                if not context.value:
                    _syscall(_SETUP, _DEPTH, ctypes.addressof(context))
                _perform(context.value, requests, done)
            except BaseException as error:
                _destroy([context.value])  # It may hold events that the next read must not get.
                if not isinstance(error, OSError):
                    raise
                self.refused = True
                log.warning(
                    "The kernel refused asynchronous reads (%s), so small rows are read one by "
                    "one, at about half the speed. Raise fs.aio-max-nr, or allow the io_* system "
                    "calls in this container.",
                    error.strerror,
                )
            else:
                self.idle.append(context.value)


def _perform(context: int, requests: np.ndarray, done: np.ndarray) -> None:
    pointers = requests.ctypes.data + np.arange(0, requests.nbytes, 64)
    events = np.empty((len(requests), 4), np.int64)
    pointers_at, events_at = pointers.ctypes.data, events.ctypes.data
    sent = ended = 0
    while ended < len(requests):
        if sent == ended:
            sent += _syscall(
                _SUBMIT, context, min(_DEPTH, len(requests) - sent), pointers_at + 8 * sent
            )
        waiting, room = sent - ended, events_at + 32 * ended
        # On most file systems the reads have ended by now.
        got = _syscall(_GET_EVENTS, context, 0, waiting, room, 0, waits=False)
        got = got or _syscall(_GET_EVENTS, context, waiting, waiting, room, 0)
        if not got:
            raise OSError(errno.EIO, "no read ended")
        ended += got
    done[events[:, 0]] = np.maximum(events[:, 2], 0)


def _destroy(contexts: list[int]) -> None:
    for context in filter(None, contexts):
        with contextlib.suppress(OSError):
            _syscall(_DESTROY, context)


def _destroy_later(contexts: list[int], pid: int) -> None:
    if contexts and pid == os.getpid():  # A forked child does not inherit them.
        with contextlib.suppress(RuntimeError):  # Python is ending, which frees them too.
            _thread.start_new_thread(_destroy, (contexts,))  # A finalizer must take no lock.


def read_ranges(contexts: _Contexts, wanted: Ranges, out: np.ndarray) -> np.ndarray:
    """Reads ranges of file descriptors, and returns how many bytes of each the file had."""
    descriptors, offsets, sizes, starts = wanted
    if len(sizes) and (min(starts.min(), sizes.min()) < 0 or (starts + sizes).max() > out.nbytes):
        raise ValueError("A range lies outside the buffer.")  # The kernel would not check.
    done = np.zeros(len(sizes), np.int64)
    # The kernel refuses a whole list for one impossible offset, as a damaged index may hold.
    if _libc and len(sizes) > _FEW and not contexts.refused and not (offsets >> 62).any():
        requests = np.zeros((len(sizes), 8), np.int64)
        requests[:, 0] = np.arange(len(sizes))
        requests[:, 2] = descriptors << 32  # Below it: opcode 0, which is pread, and priority 0.
        requests[:, 3] = out.ctypes.data + starts
        requests[:, 4] = sizes
        requests[:, 5] = offsets
        contexts.submit(requests, done)
    for i in np.flatnonzero(done < sizes).tolist():
        target = out[starts[i] : starts[i] + sizes[i]].data
        while done[i] < sizes[i]:
            got = os.preadv(int(descriptors[i]), [target[done[i] :]], int(offsets[i] + done[i]))
            if not got:
                break
            done[i] += got
    return done


def open_file_limit() -> int:
    """Returns how many files the process may have open, or a negative number for no limit."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


class _Descriptor:
    """Closes with its last reference, so the pool can drop a file that a thread still reads."""

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number).atexit = False


class _Pool:
    """The open files of all sources: at most half of what the process may open."""

    def __init__(self) -> None:
        limit = open_file_limit()
        self.capacity = 4096 if limit < 0 else min(max(limit // 4, 8), 4096)
        self.open: dict[tuple[int, int], _Descriptor] = {}
        self.lock = threading.RLock()
        # A wide read holds `group` files at a time, and four such reads may run together.
        self.group = self.capacity // 4
        self.wide_reads = threading.Semaphore(4)
        # All sources share the contexts, which last as long as any of the sources does.
        self.contexts: Callable[[], _Contexts | None] = lambda: None

    def get(self, key: tuple[int, int], path: str) -> _Descriptor:
        descriptor = self.open.get(key)
        if descriptor is None:
            descriptor = _Descriptor(path)
            with self.lock:
                if len(self.open) >= self.capacity:
                    del self.open[next(iter(self.open))]
                self.open[key] = descriptor
        return descriptor


_pool: PerProcess[_Pool] = PerProcess()
_owners = itertools.count()


def _forget(owner: int) -> None:
    pool = _pool.get(_Pool)
    with pool.lock:
        for key in list(pool.open):
            if key[0] == owner:
                pool.open.pop(key, None)


class OpenFiles:
    """One source's files in the pool. They are closed when this object is dropped."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths, self._owner, self._pool = paths, next(_owners), _pool.get(_Pool)
        self._contexts = self._pool.contexts() or _Contexts()
        self._pool.contexts = weakref.ref(self._contexts)
        weakref.finalize(self, _forget, self._owner).atexit = False

    def fill(self, wanted: Ranges, out: np.ndarray, check: Check) -> np.ndarray:
        """Is the `Gather` of these files."""
        files, pool = wanted.files, self._pool
        distinct = np.unique(files[np.flatnonzero(np.diff(files, prepend=-1))])
        done = np.empty_like(files)
        with pool.wide_reads if len(distinct) > 2 else contextlib.nullcontext():
            for low in range(0, len(distinct), pool.group):
                group = distinct[low : low + pool.group]
                whole = len(group) == len(distinct)
                these = slice(None) if whole else (files >= group[0]) & (files <= group[-1])
                try:
                    held = {f: pool.get((self._owner, f), self._paths[f]) for f in group.tolist()}
                    numbers = np.array([descriptor.number for descriptor in held.values()])
                    where = numbers[group.searchsorted(files[these])]
                    some = Ranges(where, *(column[these] for column in wanted[1:]))
                    done[these] = read_ranges(self._contexts, some, out)
                    # After the read, so that no byte written meanwhile is ever delivered.
                    for file in held:
                        status = os.fstat(held[file].number)
                        check(file, status.st_size, status.st_mtime_ns)
                    held.clear()
                except OSError as error:
                    _forget(self._owner)  # A stale descriptor of a network disk would stay so.
                    error.filename = error.filename or self._paths[group[0]]
                    raise
        return done

"""Reads many byte ranges with one system call where Linux allows it, else one call for each.

A memory map would be faster still, but a file that shrinks under a map kills the process with
a bus error, and mapped pages count as the process's memory. A Python loop of `pread` hands the
interpreter lock back and forth for every row. Linux's `io_submit` has none of these faults: on
an ordinary file it simply performs a list of reads.
"""

from __future__ import annotations

import ctypes
import os
import platform
import sys

import numpy as np

from tfinputs._process import PerProcess

# The numbers of io_setup, io_submit and io_getevents.
_SYSCALLS = {"x86_64": (206, 209, 208), "aarch64": (0, 2, 4)}.get(platform.machine())
_DEPTH = 512  # Reads in one call. All processes share fs.aio-max-nr, by default 65,536.
_FEW = 8  # Up to this many ranges, setting up the list costs more than it saves.

_idle_contexts: PerProcess[list[int]] = PerProcess()
_libc = ctypes.CDLL(None) if sys.platform == "linux" and _SYSCALLS else None


def _syscall(number: int, *arguments: int) -> int:
    assert _libc is not None
    return _libc.syscall(*map(ctypes.c_long, (number, *arguments)))


def _submit(requests: np.ndarray, done: np.ndarray) -> None:
    """Performs `struct iocb` requests as far as the kernel agrees to; `done` gets their bytes."""
    assert _SYSCALLS is not None
    setup, submit, get_events = _SYSCALLS
    idle = _idle_contexts.get(list)
    try:
        context = idle.pop()
    except IndexError:
        made = ctypes.c_ulong(0)
        if _syscall(setup, _DEPTH, ctypes.addressof(made)) != 0:
            return
        context = made.value
    pointers = requests.ctypes.data + np.arange(0, requests.nbytes, 64)
    events = np.empty((len(requests), 4), np.int64)
    pointers_at, events_at = pointers.ctypes.data, events.ctypes.data
    finished = 0
    while finished < len(requests):
        count = min(_DEPTH, len(requests) - finished)
        count = _syscall(submit, context, count, pointers_at + 8 * finished)
        if count <= 0:
            break
        while count:  # Only a signal makes this return early.
            got = max(0, _syscall(get_events, context, count, count, events_at + 32 * finished, 0))
            finished += got
            count -= got
    idle.append(context)
    done[events[:finished, 0]] = np.maximum(events[:finished, 2], 0)


def read_ranges(
    descriptors: np.ndarray,
    offsets: np.ndarray,
    sizes: np.ndarray,
    out: np.ndarray,
    starts: np.ndarray,
) -> np.ndarray:
    """Reads range i into `out[starts[i]:]`, and returns how many bytes of each the file had."""
    if len(sizes) and (min(starts.min(), sizes.min()) < 0 or (starts + sizes).max() > out.nbytes):
        raise ValueError("A range lies outside the buffer.")  # The kernel would not check.
    done = np.zeros(len(sizes), np.int64)
    if _libc is not None and len(sizes) > _FEW:
        requests = np.zeros((len(sizes), 8), np.int64)
        requests[:, 0] = np.arange(len(sizes))
        requests[:, 2] = descriptors << 32  # Below it: opcode 0, which is pread, and priority 0.
        requests[:, 3] = out.ctypes.data + starts
        requests[:, 4] = sizes
        requests[:, 5] = offsets
        _submit(requests, done)
    for i in np.flatnonzero(done < sizes).tolist():
        target = out[starts[i] : starts[i] + sizes[i]].data
        while done[i] < sizes[i]:
            got = os.preadv(int(descriptors[i]), [target[done[i] :]], int(offsets[i] + done[i]))
            if not got:
                break
            done[i] += got
    return done

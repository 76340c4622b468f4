"""Pools of worker processes, which share one Python object and end with their parent.

They are loky's, since a fork can hang once TensorFlow has threads, and the other start methods of
`multiprocessing` run the user's script again in every worker.
"""

from __future__ import annotations

import functools
import os
import pickle
import signal
import threading
import time
from typing import Any

from tfinputs._quiet import quiet_tensorflow

_PARENT_CHECK_SECONDS = 0.2

_pickled = b""


def pool(count: int, pickled: bytes) -> Any:
    """Returns an executor of `count` processes, in each of which `shared()` loads `pickled`.

    End it with `shutdown(kill_workers=True)`. Its workers see no GPU and leave Ctrl-C to this
    process. The futures of one that dies raise `concurrent.futures.BrokenExecutor`.
    """
    import loky

    environment = {"CUDA_VISIBLE_DEVICES": ""}
    return loky.ProcessPoolExecutor(
        count, initializer=_start, initargs=(os.getpid(), pickled), env=environment
    )


@functools.cache
def shared() -> Any:
    """In a worker, returns the pool's object. An error in loading it fails the calling task."""
    return pickle.loads(_pickled)


def follow_parent(parent: int) -> None:
    """Makes this process a quiet worker, which leaves Ctrl-C to `parent` and ends when it does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    quiet_tensorflow()
    threading.Thread(target=_exit_with, args=[parent], daemon=True).start()


def _start(parent: int, pickled: bytes) -> None:
    global _pickled
    _pickled = pickled
    follow_parent(parent)


def _exit_with(parent: int) -> None:
    """Ends this worker once its parent is gone. After a SIGKILL, loky's would wait for ever."""
    while os.getppid() == parent:
        time.sleep(_PARENT_CHECK_SECONDS)
    os._exit(1)

"""How a command behaves as a process: it ends promptly after Ctrl-C."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
from typing import NoReturn

INTERRUPTED = 128 + signal.SIGINT
PIPE_CLOSED = 128 + signal.SIGPIPE
_GRACE_SECONDS = 1.5


def stop_soon_after_interrupt() -> None:
    """Ends the process shortly after Ctrl-C, even if native code keeps Python from noticing."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)

    def watch() -> None:
        while os.read(reading, 1) != bytes([signal.SIGINT]):
            pass
        time.sleep(_GRACE_SECONDS)  # For KeyboardInterrupt to unwind and clean up, if it can.
        os._exit(INTERRUPTED)

    threading.Thread(target=watch, name="tfinputs-interrupt", daemon=True).start()


def end_now(status: int) -> NoReturn:
    """Exits without waiting for reading threads."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    if status == INTERRUPTED:  # By the signal itself, which tells a shell's loop to stop too.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    os._exit(status)

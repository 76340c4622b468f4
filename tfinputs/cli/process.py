"""How a command behaves as a process: without TensorFlow's chatter, and prompt after Ctrl-C."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

INTERRUPTED = 128 + signal.SIGINT
PIPE_CLOSED = 128 + signal.SIGPIPE
_GRACE_SECONDS = 2.0

# What TensorFlow's C++ writes before it reads TF_CPP_MIN_LOG_LEVEL, or logs as errors though
# nothing is wrong. Any other line passes.
NOISE = "|".join(
    [
        r"^WARNING: All log messages before absl::InitializeLog",
        r"^I\d{4} [\d:.]+ +\d+ \S+:\d+\]",
        r"^\d{4}-\d\d-\d\d [\d:.]+: I ",
        r"\] Unable to register cu\w+ factory",
        r"\] oneDNN supports \w+ only on platforms with",
        r"\] computation placer already registered",
        r"failed call to cuInit: .*(CUDA_ERROR_NO_DEVICE|UNKNOWN ERROR \(303\))",
    ]
)
_FILTER = """
import os, re, sys
noise = re.compile(sys.argv[1].encode())
for line in sys.stdin.buffer:
    if not noise.search(line):
        try:
            os.write(1, line)
        except OSError:
            pass
"""


@contextlib.contextmanager
def quiet_tensorflow() -> Iterator[None]:
    """Keeps TensorFlow's start-up lines off stderr, unless TF_CPP_MIN_LOG_LEVEL=0 asks for them.

    Native code writes through a filter, and Python straight to the terminal. The filter is a
    process, not a thread, so that the last words of a crash still come out.
    """
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2") == "0" or sys.stderr is None:
        yield
        return
    logging.getLogger("tensorflow").addFilter(lambda record: record.levelno >= logging.ERROR)
    python_stderr, terminal = sys.stderr, os.dup(2)
    sieve = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _FILTER, NOISE],
        stdin=subprocess.PIPE,
        stdout=terminal,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # Out of Ctrl-C's reach; it ends when its input does.
    )
    assert sieve.stdin is not None
    os.dup2(sieve.stdin.fileno(), 2)
    sieve.stdin.close()
    # Left open: log handlers that are made from now on keep this stream until the exit.
    sys.stderr = os.fdopen(
        terminal, "w", buffering=1, encoding=python_stderr.encoding, errors="backslashreplace"
    )
    try:
        yield
    finally:
        os.dup2(terminal, 2)
        with contextlib.suppress(subprocess.TimeoutExpired):
            sieve.wait(0.3)  # A worker process may hold the pipe a little longer.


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

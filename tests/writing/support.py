"""Real failures for the tests of writers: a disk that fills, and a kill at each step."""

import contextlib
import itertools
import os
import resource
import signal
import sys

CHANGES = ("os.rename", "os.remove", "os.link", "os.mkdir", "os.rmdir", "os.chmod")


@contextlib.contextmanager
def room_for(size):
    """Makes the system refuse to let any file grow beyond `size` bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def changed_path(event, arguments):
    """Returns the path that an audit event changes, or "" if it changes none."""
    if event not in CHANGES or (event == "os.mkdir" and os.path.exists(arguments[0])):
        return ""
    path = str(arguments[1 if event in ("os.rename", "os.link") else 0])
    if not os.path.isabs(path) and arguments[-1] not in (None, -1):  # Within an open folder.
        return os.path.join(os.readlink(f"/proc/self/fd/{arguments[-1]}"), path)
    return os.path.abspath(path)


def killed_at(step, work, folder, *, in_scratch=True):
    """Runs `work` in a fork that gets SIGKILL before that change to a file. Returns if it did.

    Changes are counted from 0, and only those within `folder`. Without `in_scratch`, those within
    an atomic write's scratch folder are passed over, since no reader or rerun looks there.
    """
    if (child := os.fork()) == 0:
        steps = itertools.count()

        def watch(event, arguments):
            path = changed_path(event, arguments)
            counts = path.startswith(str(folder)) and (in_scratch or ".partial" not in path)
            if counts and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)  # A fork that hangs must fail the test.
            sys.addaudithook(watch)
            work()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def contents(folder):
    return {path.name: path.is_dir() or path.read_bytes() for path in folder.iterdir()}


def mode(path):
    return path.stat().st_mode & 0o777

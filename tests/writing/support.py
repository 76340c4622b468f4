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


def shows(event, arguments):
    """Returns whether a change alters what a reader or a rerun finds, unlike one in scratch."""
    path = str(arguments[1 if event in ("os.rename", "os.link") else 0])
    if path[0] != "/" and arguments[-1] not in (None, -1):  # It is relative to an open folder.
        path = os.path.join(os.readlink(f"/proc/self/fd/{arguments[-1]}"), path)
    return ".partial" not in path and not (event == "os.mkdir" and os.path.exists(path))


def killed_at(step, work, folder, counts=lambda event, arguments: True):
    """Runs `work` in a fork that gets SIGKILL before that change to a file. Returns if it did.

    Changes are counted from 0, and only those within `folder` for which `counts` is true.
    """
    if (child := os.fork()) == 0:
        steps = itertools.count()

        def watch(event, arguments):
            # A relative name is one within a folder that is being deleted.
            path = str(arguments[0]) if event in CHANGES else "/"
            inside = path.startswith(str(folder)) or path[0] != "/"
            if inside and counts(event, arguments) and next(steps) == step:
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

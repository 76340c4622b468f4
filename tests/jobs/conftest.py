"""Processes for tests: plain ones, ones on a private network, and one with eight devices."""

import functools
import multiprocessing
import shutil
import subprocess

import pytest

from tests.jobs import programs
from tests.jobs.support import PATIENCE, Program


@pytest.fixture
def start(tmp_path):
    """Starts a Program, which is killed when the test ends."""
    started = []

    def start(function, *arguments, **options):
        log = tmp_path / f"{function.__name__}-{len(started)}.log"
        started.append(Program(function, *arguments, log=log, **options))
        return started[-1]

    yield start
    for program in started:
        program.kill()


@pytest.fixture
def start_confined(start):
    """Like `start`, on a network of only loopback: TensorFlow's servers listen on every address."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        pytest.skip(f"needs a network namespace, and so the program {missing[0]}")
    hold = "ip link set lo up && echo ready && exec cat"
    with subprocess.Popen(
        ["unshare", "--map-root-user", "--net", "sh", "-c", hold],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as holder:
        if (answer := holder.stdout.readline().strip()) != "ready":
            pytest.skip(f"needs a network namespace, which this system refuses: {answer}")
        enter = ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]
        yield functools.partial(start, prefix=enter)


@pytest.fixture(scope="session")
def on_eight_devices(tmp_path_factory):
    """Calls a function in a process whose TensorFlow has eight logical CPUs."""
    dumps = str(tmp_path_factory.mktemp("xla"))
    with multiprocessing.get_context("spawn").Pool(1, programs.use_eight_devices, [dumps]) as pool:
        yield lambda function, *arguments: pool.apply_async(function, arguments).get(PATIENCE)

"""Nothing hangs, and what is in flight follows the budget."""

import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import tfinputs
from tests.helpers import ROOT
from tfinputs.resources import cpu_quota

SLOW = """
import signal, time
from tfinputs import Feature, Generator, Indexable, InputFn, Resources

signal.signal(signal.SIGINT, signal.default_int_handler)

class Slow:
    def __len__(self):
        return 10**6
    def __getitem__(self, index):
        if index == 70:
            print("reading", flush=True)
        time.sleep(SECONDS if index >= 70 else 0.001)
        return index

spec = {"data": Feature((), "int64")}
"""


def python(code):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=ROOT, text=True, capture_output=True, timeout=100)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "seconds"),
    [
        ("Indexable(Slow(), features=spec, resources=Resources(threads=1))", 10**6),
        ("Generator(Slow, features=spec)", 0.01),
    ],
)
def test_a_program_can_end_while_a_read_is_under_way(source, seconds):
    result = python(f"""{SLOW}
SECONDS = 0
train = InputFn({source}, batch_size=64, training=True, shuffle=False)
SECONDS = {seconds}
batches = iter(train())
next(batches)
time.sleep(1)
print("end")
""")
    assert (result.returncode, result.stdout.split()[-1]) == (0, "end"), result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("iterator", ["train.numpy()", "iter(train())"])
def test_ctrl_c_ends_a_job_whose_batch_would_take_hours(iterator):
    code = f"""{SLOW}
SECONDS = 0.1
source = Indexable(Slow(), features=spec, resources=Resources(threads=1))
train = InputFn(source, batch_size=10**5, training=True, shuffle=False)
def job():
    batches = {iterator}
    next(batches)
job()
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, text=True, **pipes) as job:
        try:
            assert job.stdout.readline() == "reading\n"
            job.send_signal(signal.SIGINT)
            assert job.communicate(timeout=120)[1].splitlines()[-1] == "KeyboardInterrupt"
        finally:
            job.kill()


@pytest.mark.slow
def test_a_reading_thread_can_collect_its_own_iterator():
    result = python("""
import gc, threading
from tfinputs import Feature, Indexable, InputFn

class Collects:
    def __init__(self):
        self.reading, self.dropped, self.collected = (threading.Event() for _ in range(3))
    def __len__(self):
        return 100
    def __getitem__(self, index):
        if index == 2:
            self.reading.set()
            self.dropped.wait()
            gc.collect()
            self.collected.set()
        return index

gc.disable()
for start in (InputFn.numpy, lambda train: iter(train())):
    data = Collects()
    source = Indexable(data, features={"data": Feature((), "int64")})
    cycle = [start(InputFn(source, batch_size=1, training=True, shuffle=False))]
    cycle.append(cycle)
    next(cycle[0])
    data.reading.wait()
    del cycle
    data.dropped.set()
    print(data.collected.wait(60))
""")
    assert (result.returncode, result.stdout.split()) == (0, ["True", "True"]), result.stderr


@pytest.mark.slow
def test_a_forked_child_works_or_is_refused_at_once():
    result = python("""
import multiprocessing, tfinputs

train = tfinputs.InputFn(tfinputs.Arrays({"x": [7]}), batch_size=1, training=True)

def trial():
    try:
        print(next(train.numpy())["x"][0], flush=True)
    except tfinputs.Error as error:
        print("spawn" in str(error), flush=True)

for _ in range(2):
    child = multiprocessing.get_context("fork").Process(target=trial)
    child.start()
    child.join()
    trial()
""")
    assert result.stdout.split() == ["7", "7", "True", "7"], result.stderr


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_a_containers_quota_is_read(tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path) == cores


@pytest.mark.parametrize(("row_bytes", "calls"), [(8, 12), (20 * 2**20, 2)])
def test_reads_in_flight_follow_the_budget_and_not_the_threads(row_bytes, calls):
    started, release = threading.Semaphore(0), threading.Event()

    class Waits(tfinputs.Source):
        def __init__(self):
            self.spec = {"x": tfinputs.Feature((row_bytes,), "uint8")}
            self.traits = tfinputs.Traits(resources=tfinputs.Resources(threads=12))

        def __len__(self):
            return 100

        def read(self, indices, seeds):
            started.release()
            release.wait()
            return {"x": np.zeros((len(indices), row_bytes), np.uint8)}

    with tfinputs.InputFn(Waits(), batch_size=1, training=True).numpy() as batches:
        asking = threading.Thread(target=next, args=[batches])
        asking.start()
        try:
            assert all(started.acquire(timeout=60) for _ in range(calls))
            assert not started.acquire(timeout=0.3)
        finally:
            release.set()
            asking.join()


def test_a_streams_default_buffer_is_sized_in_bytes():
    def buffer_rows(size):
        source = tfinputs.Generator(lambda: ({"x": bytes(size)} for _ in range(3)))
        return tfinputs.InputFn(source, batch_size=1, training=True).pipeline.buffer_rows

    assert (buffer_rows(10), buffer_rows(2**20)) == (10_000, 256)

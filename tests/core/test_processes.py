"""`Resources(processes=)`: users' Python code on worker processes."""

import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import tfinputs
from tests.helpers import take
from tfinputs import Arrays, Indexable, InputFn, Resources

TWO = Resources(processes=2)


@pytest.fixture(scope="module")
def where():
    """A source that tells where it runs. While it lives, all tests share its workers."""
    return Arrays({"x": np.arange(8)}, resources=TWO).map(
        lambda _: {"pid": os.getpid(), "tensorflow": "tensorflow" in sys.modules}
    )


def read(source, count=8):
    return source.read(np.arange(count), np.arange(count))


def test_rows_are_shared_among_workers_that_import_no_tensorflow(where):
    batch = read(where)
    assert len(set(batch["pid"]) - {os.getpid()}) == 2
    assert not batch["tensorflow"].any()


def test_batches_and_states_are_the_same_as_without_workers(where):
    def train(resources):
        items = Indexable([{"x": i, "text": "w" * i} for i in range(21)], resources=resources)
        source = items.map(lambda e, rng: {**e, "noise": rng.random(rng.integers(1, 9))})
        return InputFn(source, batch_size=5, training=True)

    alone, shared = train(Resources()), train(TWO)
    np.testing.assert_equal(take(shared.numpy(), 9), take(alone.numpy(), 9))
    assert shared.state(3).to_json() == alone.state(3).to_json()


def test_errors_keep_their_class_and_the_workers_traceback(where):
    class Items(list):
        def __getitem__(self, index):
            if index == 6:
                raise tfinputs.DamageError("Item 6 is corrupt.")
            return 1 // index

    source = Indexable(Items(range(8)), features={"data": where.spec["pid"]}, resources=TWO)
    with pytest.raises(tfinputs.DamageError, match="Item 6"):
        source[6]
    with pytest.raises(tfinputs.DataError, match="Item 0 .*ZeroDivisionError") as raised:
        read(source)
    assert "in __getitem__" in str(raised.value.__cause__)


def test_what_cannot_be_sent_is_refused_at_once():
    lock = threading.Lock()
    with pytest.raises(tfinputs.ConfigError, match="cannot be sent to worker processes.*lock"):
        Arrays({"x": [1]}, resources=TWO).map(lambda _: lock.locked())


def test_a_worker_that_dies_is_an_error_and_is_replaced(where):
    parent = os.getpid()
    source = where.map(lambda e: e if os.getpid() == parent else os._exit(7))
    with pytest.raises(tfinputs.DataError, match="worker process .* exit status 7"):
        source[0]
    assert len(set(read(where)["pid"])) == 2


SCRIPT = """
import os, signal, time, tfinputs
signal.signal(signal.SIGINT, signal.default_int_handler)
parent = os.getpid()
def slow(example):
    if os.getpid() != parent:
        print(os.getpid(), flush=True)
        time.sleep(600)
    return example
tfinputs.Arrays({"x": [1]}, resources=tfinputs.Resources(processes=1)).map(slow)[0]
"""


@pytest.mark.parametrize("end", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_the_workers_of_a_script_without_a_main_guard_end_with_it(tmp_path, end):
    (tmp_path / "job.py").write_text(SCRIPT)
    with subprocess.Popen([sys.executable, tmp_path / "job.py"], stdout=subprocess.PIPE) as job:
        assert int(job.stdout.readline()) != job.pid
        job.send_signal(end)
        job.communicate(timeout=60)  # The pipe ends only when the worker has closed it too.


@pytest.mark.parametrize(
    "wrap", [lambda s: s, lambda s: Indexable(s, resources=Resources(threads=1))]
)
def test_closing_an_iterator_stops_a_slow_function_between_examples(wrap):
    calls, started = [], threading.Event()

    def slow(example):
        if armed and (calls.append(example) or len(calls) > 200):
            started.set()
            time.sleep(0.05)
        return example

    armed = False
    source = wrap(Arrays({"x": np.arange(1000)}, resources=Resources(threads=1)).map(slow))
    batches = InputFn(source, batch_size=200, training=True).numpy()
    armed = True
    next(batches)
    assert started.wait(60)
    batches.close()
    assert len(calls) < 400

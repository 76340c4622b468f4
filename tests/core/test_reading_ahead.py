"""Calls are sized by the bytes of real rows, and reads that wait do not depend on the cores."""

import threading

import numpy as np
import pytest

from tests.helpers import take
from tfinputs import Blocks, Feature, InputFn, Mixture, Resources, Source, Traits

PATIENCE = 20  # Seconds that only a failing test takes.


class Watched(Source):
    """Calls `on_read` with the indices of each read."""

    def __init__(self, on_read, *, size=0, **traits):
        self.on_read, self.size = on_read, size
        self.spec = {"id": Feature((), "int64"), **({"x": Feature((), "string")} if size else {})}
        self.traits = Traits(stored=True, resources=Resources(threads=1, memory=0), **traits)

    def __len__(self):
        return 2**16

    def read(self, indices, seeds):
        self.on_read(indices)
        return {"id": indices, "x": np.full(len(indices), b"x" * self.size, object)}


@pytest.mark.parametrize(("size", "rows"), [(100, 16 * 8), (2**19, 8)])
def test_several_batches_share_a_call_only_if_their_strings_are_short(size, rows):
    reads = []
    take(InputFn(Watched(reads.append, size=size), batch_size=8, training=True).numpy(), 1)
    assert max(map(len, reads)) == rows


def test_threads_that_are_asked_for_all_read_although_memory_is_short():
    together = threading.Barrier(32)  # Calls of the usual 4 MiB would leave room for 17.
    source = Watched(lambda indices: len(indices) > 4 and together.wait(PATIENCE), size=2**15)
    source.traits = Traits(stored=True, resources=Resources(threads=32, memory=0))
    with InputFn(source, batch_size=8, training=True).numpy() as batches:
        next(batches)
        together.abort()


def test_remote_batches_are_read_side_by_side_but_the_first_alone(monkeypatch):
    monkeypatch.setattr("tfinputs.reading.indexed._FIRST_CALL_SECONDS", PATIENCE)
    together, second_began, reads = threading.Barrier(6), threading.Event(), []

    def on_read(indices):
        reads.append(indices)
        if len(reads) == 1:
            assert not second_began.wait(0.1)
        elif len(reads) <= 7:
            second_began.set()
            together.wait(PATIENCE)

    fn = InputFn(Watched(on_read, remote=True), batch_size=8, training=True)
    assert take(fn.numpy(), 7)[0]["id"].tolist() == reads[0].tolist()


def test_the_next_window_of_blocks_is_read_before_it_is_needed():
    rows, ahead = [], threading.Event()

    def on_read(indices):
        rows.append(len(indices))
        if sum(rows) > 2 * 2048:
            ahead.set()

    order = Blocks(256, lanes=1, window=8)
    source = Watched(on_read, concurrent=True)
    with InputFn(source, batch_size=8, training=True, shuffle=order).numpy() as batches:
        next(batches)
        assert ahead.wait(PATIENCE)
    assert rows[0] == 1024  # A concurrent source is asked for half a window at once.


def test_the_remote_sources_of_a_mixture_are_read_side_by_side():
    together = threading.Barrier(3)
    mixture = Mixture([Watched(lambda _: together.wait(PATIENCE), remote=True) for _ in range(3)])
    indices = np.array([2**17 + 5, 1, 2**16 + 3])
    assert mixture.read(indices, indices)["id"].tolist() == [5, 1, 3]

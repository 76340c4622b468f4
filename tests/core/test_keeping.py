"""What training keeps in memory stays within one budget, and a block is one read."""

import threading
import tracemalloc

import h5py
import numpy as np
import pytest

import tfinputs
from tfinputs import Blocks, Feature, Resources, order
from tfinputs.sources import keeping


class Counted(tfinputs.Source):
    """A user's own stored source, whose row i is filled with i, and which notes its reads."""

    def __init__(self, size, width=1, memory=2**29, unreadable=()):
        self.size, self.width, self.unreadable, self.reads = size, width, unreadable, []
        self.spec = {"x": Feature((width,), "int64")}
        self.traits = tfinputs.Traits(stored=True, resources=Resources(memory=memory))

    def __len__(self):
        return self.size

    def read(self, indices, seeds):
        self.reads.append(indices)
        if np.isin(indices, self.unreadable).any():
            raise tfinputs.DataError("A row has another type.")
        return {"x": np.repeat(indices[:, None], self.width, axis=1)}


def epoch(source, blocks=None, number=0):
    """Reads in a shuffled order, and returns each row's first value in stored order."""
    size = len(source)
    positions = number * size + np.arange(size)
    indices = (
        order.block_epochs(positions, size, 0, blocks)
        if blocks
        else order.epochs(positions, size, 0)
    )
    values = np.empty(size, np.int64)
    for these in np.split(indices, range(32, size, 32)):
        values[these] = source.read(these, these)["x"][:, 0]
    return values.tolist()


def test_a_small_source_of_a_users_own_is_read_once_by_any_number_of_threads():
    source = Counted(1000)
    kept, results = keeping.keep_rows(source), []
    threads = [threading.Thread(target=lambda: results.append(epoch(kept))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    source.reads.clear()
    assert results == [epoch(kept, number=1)] * 4 == [list(range(1000))] * 4
    assert not source.reads


def test_a_read_of_the_wrong_type_is_reported_and_not_cast():
    source = Counted(10)
    source.spec = {"x": Feature((1,), "uint8")}
    with pytest.raises(tfinputs.DataError, match="must return 'x'"):
        next(tfinputs.InputFn(source, batch_size=2, training=True).numpy())


def test_the_sources_of_a_mixture_share_a_budget():
    sources = [Counted(100, memory=2500) for _ in range(5)]  # Each takes 1,200 bytes.
    kept = keeping.keep_rows(tfinputs.Mixture(sources))
    for _ in range(2):
        for source in sources:
            source.reads.clear()
        assert epoch(kept) == list(range(100)) * 5
    assert [bool(source.reads) for source in sources] == [False, False, True, True, True]


def test_read_plans_and_kept_rows_fit_the_budget_together(tmp_path):
    rows = np.repeat(np.arange(250), 500).reshape(250, 500)  # 1 MB.
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=rows, chunks=(25, 500), compression="gzip")
    np.savez_compressed(tmp_path / "a.npz", x=rows)
    resources = Resources(memory=2_500_000, cache_dir=tmp_path)
    kinds = [(tfinputs.HDF5, "a.h5"), (tfinputs.Arrays, "a.npz")] * 3
    sources = [kind(tmp_path / name, resources=resources) for kind, name in kinds]
    epoch(keeping.keep_rows(tfinputs.Mixture(sources[2:])).select([0, 250, 500, 750]))  # Imports.
    tracemalloc.start()
    kept = keeping.keep_rows(tfinputs.Mixture(sources))
    assert epoch(kept) == list(range(250)) * 6
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 2_000_000 < held < resources.memory


@pytest.mark.parametrize(
    "derive",
    [
        lambda source: source,
        lambda source: source.partition(0.9)[0],
        lambda source: source.partition(0.9)[1],
        lambda source: source.select(range(7, 3000, 2)).partition(0.5)[0],
        lambda source: source.map(lambda row: row, spec=source.spec).partition(0.9)[0],
    ],
)
def test_a_block_is_one_read_of_consecutive_rows_in_every_epoch(derive):
    stored, blocks = Counted(3000), Blocks(20, lanes=2, window=2)
    source = derive(stored)
    expected, kept = epoch(source), keeping.keep_blocks(source, blocks, 1)
    for number in range(2):
        stored.reads.clear()
        assert epoch(kept, blocks, number) == expected
        assert len(stored.reads) == -(-len(source) // 20)
        assert all((np.diff(indices) == 1).all() for indices in stored.reads)


@pytest.mark.parametrize("rows", [np.delete(np.arange(100), 31), np.arange(99, 31, -1)])
def test_blocks_never_fail_for_a_row_that_was_left_out(rows):
    blocks, source = Blocks(10, lanes=2, window=2), Counted(100, unreadable=[31]).select(rows)
    assert epoch(keeping.keep_blocks(source, blocks, 1), blocks) == rows.tolist()


def test_blocks_that_do_not_fit_are_read_by_rows(monkeypatch, caplog):
    monkeypatch.setattr(keeping, "LEAST_BLOCK_BYTES", 0)
    blocks, source = Blocks(50, lanes=2, window=8), Counted(800, 500, memory=500_000)
    kept = keeping.keep_blocks(source, blocks, 1)
    assert epoch(kept, blocks) == list(range(800))
    indices = order.block_epochs(np.arange(64), 800, 0, blocks)
    tracemalloc.start()
    kept.read(indices, indices)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 400_000 < held < 500_000  # Two blocks of the sixteen.
    assert caplog.text.count("Raise Resources(memory=...)") == 1


def test_rows_of_a_users_own_source_are_kept_by_an_input_function():
    source = Counted(64)
    batches = tfinputs.InputFn(source, batch_size=8, training=True).numpy()
    for _ in range(400):
        next(batches)
    assert sum(map(len, source.reads)) < 1000


def test_each_source_of_a_weighted_mixture_is_read_in_its_own_blocks():
    sources = [Counted(1005), Counted(2003)]
    mixture = tfinputs.Mixture(sources, weights=[1, 2])
    train = tfinputs.InputFn(mixture, batch_size=8, training=True, shuffle=Blocks(10, lanes=2))
    with train.numpy() as batches:
        next(batches)
    for source in sources:
        assert source.reads
        for read in source.reads:
            blocks = np.isin(np.arange(len(source)) // 10, read // 10)
            assert read.tolist() == np.flatnonzero(blocks).tolist()
    assert max(map(len, sources[1].reads)) > 10  # Several at once, for a bucket's sake.

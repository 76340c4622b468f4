"""What the scans under derived sources promise: they pass damage, and take little memory."""

import hashlib
import tracemalloc
from typing import ClassVar

import numpy as np
import pytest
import tensorflow as tf

import tfinputs
from tests.helpers import take
from tfinputs import Arrays, Buckets, Feature, InputFn, Mixture, order
from tfinputs.dense import sizing
from tfinputs.sources import contents, packing

DAMAGED = {0, 17}


class Rows(tfinputs.Source):
    """Example i has the number i, a class, a name, and 1 + i % 4 times `width` ids."""

    spec: ClassVar = {
        "i": Feature((), "int64"),
        "y": Feature((), "int64"),
        "name": Feature((), "string"),
        "ids": Feature((None,), "int64"),
    }
    traits = tfinputs.Traits(stored=True)

    def __init__(self, size=40, damaged=(), width=1):
        self.size, self.damaged, self.width, self.reads = size, set(damaged), width, 0

    def __len__(self):
        return self.size

    def read(self, indices, seeds):
        assert indices.dtype == np.int64
        self.reads += len(indices)
        if bad := self.damaged.intersection(indices.tolist()):
            raise tfinputs.DamageError(f"Row {min(bad)} is corrupt.")
        sizes = ((1 + indices % 4) * self.width).astype(np.int32)
        ids = (np.arange(sizes.max(initial=0)) < sizes[:, None]) * (indices[:, None] + 1)
        names = np.array([b"'%d" % i for i in indices], object)
        return {"i": indices, "y": indices % 5, "name": names, "ids": ids, "_length_ids": sizes}


def delivered(batches):
    """Returns the number of each real example, packed or not."""
    rows = [row for batch in batches for row in batch["ids"][batch.get("_mask", slice(None))]]
    return sorted(int(i) - 1 for row in rows for i in np.unique(row) if i)


@pytest.mark.parametrize(
    ("derive", "options"),
    [
        (lambda s: s.pack({"ids": 8}), {}),
        (lambda s: s.balance("y"), {}),
        (lambda s: Mixture(list(s.partition(0.6, group="y"))), {}),
        (lambda s: s.filter(lambda e: e["y"] < 5).map(dict), {"buckets": Buckets([2, 4])}),
        (lambda s: s.map(dict).filter(lambda e: True).pack(8), {}),
    ],
)
def test_a_derived_source_skips_damage_only_on_request(derive, options):
    source, rest = derive(Rows(damaged=DAMAGED)), sorted(set(range(40)) - DAMAGED)
    with pytest.raises(tfinputs.DamageError, match="Row (0|17) is corrupt"):
        InputFn(source, batch_size=4, **options)
    both = InputFn(source, batch_size=8, on_error="skip", **options)
    assert delivered(both.numpy(mode="eval")) == rest
    assert len(both.skipped) == 2
    assert set(delivered(take(both.numpy(mode="train"), 20))) == set(rest)


@pytest.mark.parametrize(
    ("derive", "lost"),
    [
        (lambda s: s.select(range(39, -1, -1)), DAMAGED),
        (lambda s: s.cache().map(dict).cache(), DAMAGED),
        (lambda s: s.with_origin().join({"y": range(5), "w": range(5)}, on="y"), DAMAGED),
        (lambda s: Arrays({"w": range(40)}).join(s), DAMAGED),
        (lambda s: Arrays({"i": range(40)}).join(s, on="i"), DAMAGED),
        (lambda s: Mixture(list(s.partition(0.5, stratify="y"))), DAMAGED),
        (lambda s: Mixture(list(s.partition(0.5, hash="name"))), DAMAGED),
        (lambda s: s.windows({"y": [0, 1]}, pad="edge"), DAMAGED | {16}),
        (lambda s: s.pack({"ids": 100}, split=True), DAMAGED),
        (lambda s: s.cache().pack({"ids": 100}, split=True), DAMAGED),
        (lambda s: s.map(with_square).patches("x", size=[1, 1], foreground="x"), DAMAGED),
        (lambda s: s.map(with_square).tiles("x", size=[2, 2]), DAMAGED),
        (lambda s: s.patches("ids", size=[1]), DAMAGED),
        (lambda s: s.tiles("ids", size=[1]), DAMAGED),
        (lambda s: tfinputs.Indexable(s), DAMAGED),
    ],
)
def test_skipping_loses_only_what_is_made_from_damage(derive, lost):
    source = derive(Rows(damaged=DAMAGED))
    with pytest.raises(tfinputs.DamageError, match="Row (0|17) is corrupt"):
        list(source)
    test = InputFn(source, batch_size=64, training=False, on_error="skip")
    assert set(delivered(test.numpy())) == set(range(40)) - lost


def with_square(example):
    return {**example, "x": np.ones((2, 2))}


def test_an_example_that_a_filter_could_not_read_is_never_delivered():
    source = Rows(damaged=[3])
    even = source.filter(lambda example: example["i"] % 2 == 0)
    source.damaged.clear()
    test = InputFn(even, batch_size=8, training=False, on_error="skip")
    assert delivered(test.numpy()) == list(range(0, 40, 2))


@pytest.mark.parametrize("derive", [lambda s: s.filter(lambda e: True), lambda s: s.map(dict)])
def test_a_row_that_does_not_decode_is_damage_under_a_derived_source(derive):
    class Texts(Rows):
        def decode(self, batch):
            number = tf.strings.to_number(tf.where(batch["i"] == 17, "x", "0"), tf.int64)
            return {**batch, "y": number}

    source = derive(Texts())
    with pytest.raises(tfinputs.DataError, match="convert string"):
        list(InputFn(source, batch_size=8, training=False).numpy())
    test = InputFn(source, batch_size=8, training=False, on_error="skip")
    assert delivered(test.numpy()) == [i for i in range(40) if i != 17]


def test_damage_leaves_the_held_out_groups_as_they_were():
    whole, damaged = (Rows(damaged=d).partition(0.6, group="y")[1] for d in ((), DAMAGED))
    assert [e["i"] for e in damaged] == [e["i"] for e in whole if e["i"] not in DAMAGED]
    with pytest.raises(tfinputs.DamageError):  # It may lack an example.
        InputFn(damaged, batch_size=2)


def test_groups_are_read_once_where_there_is_a_cache(tmp_path):
    class Known(Rows):
        def cache_identity(self):
            return str(tmp_path)

    first, second = Known(), Known()
    np.testing.assert_equal(*(s.balance("y").weighted_groups() for s in (first, second)))
    assert (first.reads, second.reads) == (40, 0)


@pytest.mark.parametrize("chunk_bytes", [1, 300, 2**20])
def test_hashes_do_not_depend_on_the_size_of_chunks(monkeypatch, chunk_bytes):
    source, expected = Rows(50), hashlib.sha256()
    for _, array in sorted(source.read(np.arange(50), None).items()):
        expected.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
    checksum = contents.checksum(source)
    monkeypatch.setattr(sizing, "CHUNK_BYTES", chunk_bytes)
    assert source.fingerprint() == expected.hexdigest()[:16]
    assert tfinputs.Generator(source.__iter__).fingerprint() == source.fingerprint()
    assert contents.checksum(source) == checksum != contents.checksum(Rows(50, width=2))


@pytest.mark.parametrize(
    "work",
    [
        lambda s: s.fingerprint(),
        contents.checksum,
        lambda s: s.filter(lambda example: True),
        lambda s: s.map(dict),
        lambda s: s.map(lambda example: {"y": example["y"]}).balance("y"),
        lambda s: tfinputs.Indexable(s),
        lambda s: tfinputs.Generator(s.__iter__).fingerprint(),
    ],
)
@pytest.mark.slow
def test_large_rows_are_held_a_few_at_a_time(monkeypatch, work):
    monkeypatch.setattr(sizing, "CHUNK_BYTES", 2**20)
    work(Rows())  # Imports take memory too.
    tracemalloc.start()
    work(Rows(64, width=2**15))  # Rows of up to 1 MiB.
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 * 2**20


def test_a_loop_of_selections_stays_flat_and_small():
    source = Rows(10**12).select(range(5, 10**12)).select(slice(None, None, 2)).select(slice(300))
    assert source.fingerprint().endswith("[range(0, 999999999995, 2)][range(0, 300)]")
    for _ in range(200):
        source = source.select(np.arange(1, len(source)))
    assert [e["i"] for e in source.select(slice(1, None, -1))] == [407, 405]
    assert Rows(1000).partition(0.5)[0].indices.nbytes == 1000


@pytest.mark.parametrize(
    ("wrap", "times"),
    [
        (lambda s: Mixture([s]), 5000),
        (lambda s: Mixture([s, s]), 60),
        (lambda s: s.map(dict), 5000),
    ],
)
@pytest.mark.slow
def test_absurd_nesting_is_refused(wrap, times):
    source = Arrays({"x": [1]})
    with pytest.raises(tfinputs.ConfigError, match="nested 100 deep"):
        for _ in range(times):
            source = wrap(source)
    assert source[0] == {"x": 1}


def test_deep_mixtures_have_a_fingerprint_and_traits():
    source = Rows(2)
    for _ in range(40):
        source = Mixture([source])
    assert source.traits.stored and source.fingerprint()


def test_absurd_lengths_are_refused():
    for make in (
        lambda: Buckets([10**12]),
        lambda: Rows().pack(10**12),
        lambda: InputFn(Rows(), batch_size=2, buckets=Buckets([2, 10**9])),
    ):
        with pytest.raises(tfinputs.ConfigError, match="above the limit"):
            make()
    assert InputFn(Rows(), batch_size=8, training=False, buckets=Buckets([4, 10**9])).steps() == 5


def packed_plainly(sizes, room):
    """The definition of a packing, which looks at every kind of example for each choice."""
    queues = {kind: [] for kind in sorted(set(map(tuple, sizes.tolist())))}
    for i in order.permute(np.arange(len(sizes)), len(sizes), 0).tolist():
        queues[tuple(sizes[i])].append(i)
    scale, rows = np.maximum((room.max() * 32 // room) ** 2 // 32, 1), []
    while any(queues.values()):
        taken, free = {}, room
        while kinds := [k for k in queues if taken.get(k, 0) < len(queues[k]) and all(k <= free)]:
            best = max(kinds, key=(free * scale).dot)
            taken[best] = taken.get(best, 0) + (1 if any(best) else len(queues[best]))
            free = free - best
        for _ in range(min(len(queues[kind]) // count for kind, count in taken.items())):
            rows.append([queues[kind].pop(0) for kind in taken for _ in range(taken[kind])])
    return rows


@pytest.mark.parametrize("room", [[30], [6, 6], [40, 9], [5, 12, 3]])
def test_the_search_by_cells_packs_as_the_definition_does(monkeypatch, room):
    monkeypatch.setattr(packing, "_SMALLEST_CELL", 1)
    sizes = np.random.default_rng(0).integers(np.add(room, 1), size=(120, len(room)))
    found = packing.pack(sizes, np.array(room))
    rows = [row.tolist() for row in np.split(found["members"], found["starts"][1:-1])]
    assert rows == packed_plainly(sizes, np.array(room))

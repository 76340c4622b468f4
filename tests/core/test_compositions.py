"""Random pipelines against an oracle in plain Python.

A pipeline is drawn from four tables: SOURCES, WRAPPERS, ORDERS and OPS. A new feature joins with
one entry, which builds it and says in plain Python what it does. Each entry is in at least one of
the usual pipelines. To try more of them:

    TFINPUTS_COMPOSITIONS=300 pytest -m slow tests/core/test_compositions.py
"""

import collections
import dataclasses
import functools
import json
import os
import random

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import tfinputs
from tests.helpers import take
from tfinputs import Feature, ops
from tfinputs.sources import mixture

SPEC = {
    "id": Feature((), "int64"),
    "label": Feature((), "int64"),
    "image": Feature((4, 5, 3), "uint8"),
    "tokens": Feature((None,), "int64"),
}
LONGEST = 8  # No example has more tokens, even after packing.


def example(number):
    """Returns the example with this id. Its tokens are its id, to show what a row is made of."""
    image = (np.arange(60) * 7 + number).astype("uint8").reshape(4, 5, 3)
    tokens = np.full(1 + number * number % 5, number)
    return {"id": number, "label": number % 7 % 3, "image": image, "tokens": tokens}


@dataclasses.dataclass(frozen=True)
class Data:
    """A source, and what the oracle expects of it.

    Attributes:
        source: What is tested.
        rows: Its examples, in order.
        group_of: For a weighted source, the group of each id. Each group runs its own epochs.
        weights: The weight of each group.
        held_out: The tokens that a partition has put on the other side.
    """

    source: tfinputs.Source
    rows: list
    group_of: dict | None = None
    weights: dict | None = None
    held_out: frozenset = frozenset()

    def derive(self, source, rows, **changes):
        return dataclasses.replace(self, source=source, rows=rows, **changes)

    @property
    def ids(self):
        return [row["id"] for row in self.rows]


# A source's entry stores `rows` in `folder`, and returns the source that reads them.


def columns(rows, names=SPEC):
    return {name: [row[name] for row in rows] for name in names}


def arrays(rows, folder):
    return tfinputs.Arrays(columns(rows))


def npz(rows, folder):
    np.savez_compressed(folder / "rows.npz", **columns(rows, ["id", "label", "image"]))
    stored = tfinputs.Arrays(folder / "rows.npz")
    with_tokens = stored.map(lambda row: {**row, "tokens": example(row["id"])["tokens"]}, spec=SPEC)
    return with_tokens


def hdf5(rows, folder):
    for number, part in enumerate([rows[:9], rows[9:]]):
        with h5py.File(folder / f"{number}.h5", "w") as file:
            for name, values in columns(part, ["id", "label", "image"]).items():
                file.create_dataset(name, data=values, compression="gzip" if number else None)
            tokens = file.create_dataset("tokens", len(part), h5py.vlen_dtype("int64"))
            for index, row in enumerate(part):
                tokens[index] = row["tokens"]
    return tfinputs.HDF5(folder / "*.h5")


def tfrecords(rows, folder, compression=""):
    for number, part in enumerate([rows[:4], rows[4:15], rows[15:]]):
        with tf.io.TFRecordWriter(str(folder / f"rows-0000{number}-of-00003"), compression) as file:
            for row in part:
                record = tf.train.Example()
                for name in SPEC:
                    values = np.ravel(row[name]).tolist()
                    record.features.feature[name].int64_list.value.extend(values)
                file.write(record.SerializeToString())
    return tfinputs.TFRecords(folder, features=SPEC)


def converted(rows, folder):
    tfinputs.convert(tfinputs.Indexable(rows), folder / "rows", shards=2, shuffle=False, workers=1)
    return tfinputs.TFDS(folder / "rows")


def plain_lists(rows):
    return [{name: np.asarray(row[name]).tolist() for name in SPEC} for row in rows]


def parquet(rows, folder):
    pq.write_table(pa.Table.from_pylist(plain_lists(rows)), folder / "a.parquet", row_group_size=7)
    return tfinputs.Table(folder, features=SPEC)


def json_lines(rows, folder):
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, plain_lists(rows))))
    return tfinputs.JSONLines(folder, features=SPEC)


SOURCES = {
    "arrays": arrays,
    "npz": npz,
    "hdf5": hdf5,
    "tfrecords": tfrecords,
    "gzip": functools.partial(tfrecords, compression="GZIP"),
    "tfds": converted,
    "parquet": parquet,
    "json lines": json_lines,
    "indexable": lambda rows, _: tfinputs.Indexable(rows),
    "generator": lambda rows, _: tfinputs.Generator(lambda: iter(rows)),
}
STREAMED = ["generator", "tfrecords", "gzip", "tfds"]
INDEXED = [name for name in SOURCES if name != "generator"]


# A wrapper's entry returns the derived Data, or None if it does not apply to `data`. `other()`
# gives a source that shares no id with any other.


def select(data, rng, other):
    size = len(data.rows)
    chosen = rng.choice([range(size)[1::2], range(size)[::-1], rng.choices(range(size), k=size)])
    return data.derive(data.source.select(chosen), [data.rows[index] for index in chosen])


def filter_(data, rng, other):
    modulus = rng.randint(2, 4)
    source = data.source.filter(lambda row: row["id"] % modulus, features=["id"])
    return data.derive(source, [row for row in data.rows if row["id"] % modulus])


def map_(data, rng, other):
    def inverted(row):
        return {**row, "image": 255 - row["image"]}

    return data.derive(data.source.map(inverted, spec=SPEC), list(map(inverted, data.rows)))


def partition(data, rng, other, group=None):
    key = group or "id"
    if len({row[key] for row in data.rows}) < 2:
        return None
    sides = list(data.source.partition(rng.uniform(0.3, 0.7), seed=rng.randrange(9), group=group))
    rng.shuffle(sides)
    # The cut is the library's to choose. It must only be a cut.
    kept, held = ({int(row[key]) for row in side} for side in sides)
    assert not kept & held
    assert len(sides[0]) + len(sides[1]) == len(data.rows)
    tokens = {token for row in data.rows if row[key] in held for token in row["tokens"]}
    rows = [row for row in data.rows if row[key] in kept]
    return data.derive(sides[0], rows, held_out=data.held_out | tokens)


def balance(data, rng, other):
    if data.weights:
        return None
    labels = {row["id"]: row["label"] for row in data.rows}
    weights = dict.fromkeys(labels.values(), 1)
    return data.derive(data.source.balance("label"), data.rows, group_of=labels, weights=weights)


def concatenate(data, rng, other):
    if data.weights:
        return None
    second = other()
    return data.derive(tfinputs.Mixture([data.source, second.source]), data.rows + second.rows)


def mix(data, rng, other):
    if data.weights:
        return None
    second, weights = other(), [rng.randint(1, 3), rng.randint(1, 3)]
    return data.derive(
        tfinputs.Mixture([data.source, second.source], weights=weights),
        data.rows + second.rows,
        group_of={**dict.fromkeys(data.ids, 0), **dict.fromkeys(second.ids, 1)},
        weights=dict(enumerate(weights)),
    )


def pack(data, rng, other):
    if data.weights or len(set(data.ids)) < len(data.rows):
        return None

    def sequences(row):
        segments = row["tokens_segment_ids"]
        return [tuple(row["tokens"][segments == n]) for n in range(1, segments.max() + 1)]

    def as_example(row):
        return {**example(row["tokens"][0]), "tokens": np.concatenate(sequences(row))}

    packed = data.source.pack({"tokens": LONGEST})
    # Which sequences share a row is the library's to choose. Each must be there once, and whole.
    found = [sequence for row in packed for sequence in sequences(row)]
    assert sorted(found) == sorted(tuple(row["tokens"]) for row in data.rows)
    return data.derive(packed.map(as_example, spec=SPEC), list(map(as_example, packed)))


def joined(data, rng, other):
    ids = sorted(set(data.ids), reverse=True)
    source = data.source.with_origin().join({"id": ids, "new": [n % 3 for n in ids]}, on="id")
    source = source.map(lambda row: {n: row["new" if n == "label" else n] for n in SPEC}, spec=SPEC)
    return data.derive(source, [{**row, "label": row["id"] % 3} for row in data.rows])


def windows(data, rng, other):
    if data.weights:
        return None
    source = data.source.windows({"twice": {"of": "image", "at": [0, 0]}}, across=True)
    source = source.map(
        lambda row: {n: row[n] for n in SPEC} | {"image": row["twice"][1]}, spec=SPEC
    )
    return data.derive(source, data.rows)


def tiles(data, rng, other):
    if data.weights:
        return None
    source = data.source.tiles("image", size=(4, 5), axes=(0, 1))
    return data.derive(source.map(lambda row: {n: row[n] for n in SPEC}, spec=SPEC), data.rows)


def cache(data, rng, other):
    try:
        return data.derive(data.source.cache(), data.rows)
    except tfinputs.ConfigError as error:
        assert "cache_key" in str(error)  # The maps of these tables have none.
        return None


WRAPPERS = {
    "select": select,
    "filter": filter_,
    "map": map_,
    "partition": partition,
    "partition by group": functools.partial(partition, group="label"),
    "balance": balance,
    "concatenate": concatenate,
    "mix": mix,
    "pack": pack,
    "join": joined,
    "windows": windows,
    "tiles": tiles,
    "cache": cache,
}


# An order's entry returns InputFn's arguments, or None if it does not apply to `data`.


def shuffled(data, rng):
    return {"batch_size": rng.choice([4, 8, 12])}


def unshuffled(data, rng):
    return {**shuffled(data, rng), "shuffle": False}


def blocks(data, rng):
    order = tfinputs.Blocks(rng.randint(1, 4), lanes=4, window=rng.randint(1, 3))
    is_balanced = any(isinstance(part, mixture.Balanced) for part in mixture.within(data.source))
    return None if is_balanced else {**shuffled(data, rng), "shuffle": order}


def scheduled(data, rng):
    return {"batch_size": {0: 4, rng.randint(1, 5): 12, 7: 8}}


def buckets(data, rng):
    return {"buckets": tfinputs.Buckets([2, LONGEST], batch_sizes=[8, 4])}


def streamed(data, rng):
    return {"batch_size": rng.choice([4, 8]), "read": "streamed", "cycle_length": 2}


ORDERS = {f.__name__: f for f in (shuffled, unshuffled, blocks, scheduled, buckets, streamed)}


# An op's entry is the op, the feature that it changes, and a function from that feature's value to
# all that it may become in training. Evaluation must give the first of those. A pipeline's ops keep
# the order of this table.


def crops(image):
    corners = [(1, 1), *np.ndindex(3, 3)]
    return [image[top : top + 2, left : left + 3] for top, left in corners]


OPS = {
    "RandomFlip": (ops.RandomFlip("image"), "image", lambda x: [x, x[:, ::-1]]),
    "TrainingOnly": (
        ops.TrainingOnly(ops.RandomFlip("image", vertical=True)),
        "image",
        lambda x: [x, x[::-1]],
    ),
    "RandomCrop": (ops.RandomCrop("image", (2, 3)), "image", crops),
    "Rescale": (ops.Rescale("image", -1.0, 1.0), "image", lambda x: [x / 127.5 - 1]),
    "Transpose": (ops.Transpose("image", (2, 0, 1)), "image", lambda x: [x.transpose(2, 0, 1)]),
    "ApplyPerExample": (
        ops.ApplyPerExample(lambda row: {**row, "tokens": row["tokens"][::-1]}),
        "tokens",
        lambda x: [x[::-1]],
    ),
    "PadOrTrim": (ops.PadOrTrim("tokens", 3), "tokens", lambda x: [x[:3]]),
    "Lookup": (ops.Lookup("label", [0]), "label", lambda x: [1 + (x == 0)]),
    "Apply": (
        ops.Apply(lambda batch: {**batch, "label": 2 - batch["label"]}),
        "label",
        lambda x: [2 - x],
    ),
    "OneHot": (ops.OneHot("label", 3), "label", lambda x: [np.eye(3)[x]]),
    # It adds a feature that the oracle ignores, but that resuming must repeat.
    "RandomNormal": (ops.RandomNormal("noise", (2,)), "id", lambda x: [x]),
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Returns the Data of a source's name. Each has its own ids, and a size of its own."""

    @functools.cache
    def make(name):
        number = list(SOURCES).index(name)
        rows = [example(100 * number + n) for n in range(1, 20 + number)]
        return Data(SOURCES[name](rows, tmp_path_factory.mktemp(name)), rows)

    return make


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The names of a pipeline's entries, and the seed of their arguments."""

    source: str
    wrappers: tuple
    order: str
    ops: tuple
    seed: int

    def __str__(self):
        return "-".join([str(self.seed), self.source, *self.wrappers, self.order, *self.ops])


def draw_recipe(seed):
    """Takes one entry of each table in turn, so that none is missed, and the others at random."""
    rng = random.Random(seed)

    def in_turn(table, turn=seed):
        return list(table)[turn % len(table)]

    chosen = {in_turn(OPS), *rng.sample(list(OPS), rng.choice([0, 0, 1, 2]))}
    order = in_turn(ORDERS)
    streams_before = sum(in_turn(ORDERS, turn) == "streamed" for turn in range(seed))
    if order == "streamed":  # A stream cannot be wrapped.
        source, wrappers = in_turn(STREAMED, streams_before), ()
    else:
        source, first = (in_turn(table, seed - streams_before) for table in (INDEXED, WRAPPERS))
        wrappers = (first, *rng.choices(list(WRAPPERS), k=rng.randint(0, 3)))
    return Recipe(source, wrappers, order, tuple(name for name in OPS if name in chosen), seed)


def build(recipe, stored):
    """Returns the Data and InputFn's arguments. An entry that does not apply is passed over."""
    rng = random.Random(recipe.seed)
    others = [name for name in INDEXED if name != recipe.source]
    rng.shuffle(others)
    data = stored(recipe.source)
    for name in recipe.wrappers:
        derived = WRAPPERS[name](data, rng, lambda: stored(others.pop()))
        if derived is not None and derived.rows:
            data = derived
    options = ORDERS[recipe.order](data, rng) or shuffled(data, rng)
    return data, {**options, "seed": recipe.seed, "ops": [OPS[name][0] for name in recipe.ops]}


def rows_of(batch):
    """Returns a batch's real rows, without the padding of their tokens."""
    rows = []
    for index in np.flatnonzero(batch.get("_mask", np.ones(len(batch["id"])))):
        row = {name: values[index] for name, values in batch.items() if name != "_mask"}
        length = row.pop("_length_tokens")
        assert not row["tokens"][length:].any()
        rows.append({**row, "tokens": row["tokens"][:length]})
    return rows


def read(input_fn, hosts, steps=None):
    """Returns each host's batches. All must have as many, with as many rows at each step."""
    shares = [take(input_fn.numpy(shard=(host, hosts)), steps) for host in range(hosts)]
    assert len({tuple(len(batch["id"]) for batch in share) for share in shares}) == 1
    return shares


def in_step_order(shares):
    return [row for step in zip(*shares, strict=True) for batch in step for row in rows_of(batch)]


def assert_values(rows, data, recipe, training):
    expected = {row["id"]: row for row in data.rows}
    for row in rows:
        for name, value in expected[row["id"]].items():
            possible = [value]
            for _, key, outcomes in map(OPS.get, recipe.ops):
                if key == name:
                    possible = [result for each in possible for result in outcomes(each)]
            assert any(
                np.shape(each) == np.shape(row[name]) and abs(each - row[name]).max() < 1e-5
                for each in possible[: None if training else 1]
            ), f"{name} of {row['id']} is {row[name]}"


def ids_by_step(shares):
    return [np.concatenate([batch["id"] for batch in step]) for step in zip(*shares, strict=True)]


def assert_whole_epochs(steps, members):
    """Asserts that after each step, no member has begun an epoch before another ended the last."""
    members, seen = collections.Counter(members), collections.Counter()
    for ids in steps:
        seen.update(ids)
        epochs = seen.total() // members.total()
        assert all(epochs <= seen[number] / n <= epochs + 1 for number, n in members.items()), seen


def assert_fair(steps, data, options):
    """Asserts that each example comes once an epoch, and each group as often as it should."""
    lengths = options["buckets"].lengths if "buckets" in options else []
    pools = collections.defaultdict(list)  # Each bucket of each group runs its own epochs.
    for row in data.rows:
        group = data.group_of[row["id"]] if data.weights else None
        pools[group, np.searchsorted(lengths, len(row["tokens"]))].append(row["id"])
    group_sizes = collections.Counter(group for (group, _), ids in pools.items() for _ in ids)
    weights = {group: data.weights[group] if data.weights else 1 for group in group_sizes}
    for (group, _), members in pools.items():
        own = [[number for number in ids if number in members] for ids in steps]
        assert_whole_epochs(own, members)
        share = weights[group] / sum(weights.values()) * len(members) / group_sizes[group]
        slack = 12 if lengths else 3  # Buckets take turns by the batch, and groups by the row.
        assert sum(map(len, own)) == pytest.approx(share * sum(map(len, steps)), abs=slack)


RECIPES = [draw_recipe(seed) for seed in range(int(os.environ.get("TFINPUTS_COMPOSITIONS", 14)))]


def test_every_entry_is_in_a_pipeline():
    used = {name for r in RECIPES for name in (r.source, *r.wrappers, r.order, *r.ops)}
    assert used == {*SOURCES, *WRAPPERS, *ORDERS, *OPS}, "Raise the number of RECIPES."


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
@pytest.mark.slow
def test_a_random_pipeline_agrees_with_the_oracle(recipe, stored):
    data, options = build(recipe, stored)
    rng = random.Random(-recipe.seed)
    is_streamed = options.get("read") == "streamed"
    hosts, other_hosts = rng.choices([(1, 2), (2, 1), (2, 4)], weights=[4, 4, 1])[0]
    other_hosts = hosts if is_streamed else other_hosts  # A stream resumes on the same hosts only.

    train = tfinputs.InputFn(data.source, training=True, **options)
    steps = 2 * train.steps() + 3
    shares = read(train, hosts, steps)
    rows = in_step_order(shares)
    assert not data.held_out & {token for row in rows for token in row["tokens"]}
    assert_values(rows, data, recipe, training=True)
    if is_streamed:  # Each host runs the epochs of its own share.
        owned = [{row["id"] for row in in_step_order([share])} for share in shares]
        assert sorted(number for own in owned for number in own) == sorted(data.ids)
        for share, own in zip(shares, owned, strict=True):
            assert_whole_epochs(ids_by_step([share]), own)
    else:
        assert_fair(ids_by_step(shares), data, options)

    step = rng.randrange(1, steps)
    state = tfinputs.ResumeState.from_json(train.state(step, hosts=hosts).to_json())
    resumed = train.resume(state, hosts=other_hosts)
    expected = in_step_order([share[step:] for share in shares])
    np.testing.assert_equal(in_step_order(read(resumed, other_hosts, steps - step)), expected)

    hosts, pad = rng.choice([(1, None), (1, True), (2, None)])
    shares = read(dataclasses.replace(resumed, training=False, pad=pad), hosts)
    rows = in_step_order(shares)
    assert_values(rows, data, recipe, training=False)
    keeps_order = "buckets" not in options and not (is_streamed and hosts > 1)
    ordered = list if keeps_order else sorted
    assert ordered(row["id"] for row in rows) == ordered(data.ids)
    if hosts == 1 and not pad:
        assert all(batch["_mask"].all() for batch in shares[0])

"""Click logs: defaults, ragged lists, and the models that take them."""

import dataclasses
import importlib.util

import numpy as np
import pytest
import tensorflow as tf

from examples import clicks
from tests.helpers import global_batches, take
from tests.tfrecord.files import WAYS, evaluated, example, write
from tfinputs import ConfigError, DataError, Feature, InputFn, TFRecords, ops
from tfinputs.sources.tfrecord import parse_numpy

ROWS = list(clicks.made_up_rows(60))
DECLARED = {name: Feature((), "float32", default=-7.0) for name in clicks.NUMBERS} | {
    name: Feature((None,), "string") for name in clicks.LISTS
}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return clicks.write_records(tmp_path_factory.mktemp("clicks") / "log.tfrecord", len(ROWS))


def tags(name):
    return [[tag.encode() for tag in row.get(name, ())] for row in ROWS]


@pytest.mark.parametrize("way", WAYS)
def test_a_default_stands_for_an_absent_empty_or_kindless_feature(tmp_path, way):
    records = [
        example(n=[1], pair=[1.5, 2.5], word=[b"a"]),
        example(other=[0]),
        example(n=[], pair=None, word=None),
        example(n=[0], pair=[0.0, 0.0], word=[b""]),
    ]
    features = {
        "n": Feature((), "int32", default=-1),
        "pair": Feature((2,), "float32", default=[8, 9]),
        "word": Feature((), "string", default="é"),
        "nowhere": Feature((), "bool", default=True),
    }
    batch = evaluated(TFRecords(write(tmp_path / "a", records), features=features), way)
    assert {name: values.tolist() for name, values in batch.items()} == {
        "n": [1, -1, -1, 0],
        "pair": [[1.5, 2.5], [8, 9], [8, 9], [0, 0]],
        "word": [b"a", "é".encode(), "é".encode(), b""],
        "nowhere": [True] * 4,
    }


def test_a_default_hides_neither_a_misspelt_name_nor_a_wrong_shape(tmp_path):
    path = write(tmp_path / "a", [example(price=[1.0]), example(price=[1.0, 2.0])])
    with pytest.raises(ConfigError, match="Did you mean 'price'"):
        TFRecords(path, features={"prices": Feature((), "float32", default=0)})
    with pytest.raises(DataError, match=r"record 1.*the shape \(2,\)"):
        TFRecords(path, features={"price": Feature((), "float32", default=0)})


@pytest.mark.parametrize(
    ("shape", "dtype", "default"),
    [((None,), "int64", 0), ((), "int64", 0.5), ((), "uint8", -1), ((), "string", 0),
     ((), "float32", "0"), ((2,), "float32", [1, 2, 3])],
)  # fmt: skip
def test_a_default_must_be_a_value_of_its_feature(shape, dtype, default):
    with pytest.raises(ConfigError, match="has the default"):
        Feature(shape, dtype, default=default)


def test_a_changed_default_is_noticed_on_resume(log):
    def train(default):
        source = TFRecords(log, features={"i0": Feature((), "float32", default=default)})
        return InputFn(source, batch_size=4, training=True)

    train(0.0).resume(train(0.0).state(3))
    with pytest.raises(ConfigError, match="Cannot resume"):
        train(1.0).resume(train(0.0).state(3))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.slow
def test_ragged_lists_hold_what_was_written(log, way):
    steps = [ops.Rename({"c1": "renamed"}), ops.PadOrTrim("c2", 2)]
    source, lists = TFRecords(log, features=DECLARED), ["c0", "renamed", "c2"]
    fn = InputFn(source, batch_size=60, training=False, read=way, ops=steps, ragged=lists)
    (batch,) = fn()
    assert batch["c0"].to_list() == tags("c0") and "_length_c0" not in batch
    assert batch["renamed"].to_list() == tags("c1")
    assert batch["c2"].to_list() == [row[:2] for row in tags("c2")]
    assert batch["i3"].numpy().tolist() == [np.float32(row.get("i3", -7)) for row in ROWS]
    assert next(fn.numpy())["_length_c0"].tolist() == list(map(len, tags("c0")))


def test_ragged_refuses_at_once_what_it_cannot_give(log):
    source = TFRecords(log, features={"c0": None})
    with pytest.raises(ConfigError, match="Did you mean 'c0'"):
        InputFn(source, batch_size=4, ragged=["c00"])
    with pytest.raises(ConfigError, match="A TPU takes no ragged"):
        steps = [ops.Hash("c0", 9), ops.PadOrTrim("c0", 3)]
        InputFn(source, batch_size=4, ragged=["c0"], tpu=True, ops=steps)


def test_wide_records_are_parsed_by_tensorflow_with_the_same_batches(log, monkeypatch):
    fn = InputFn(TFRecords(log).select(slice(5, 55)), batch_size=8, training=True)
    in_numpy = global_batches(dataclasses.replace(fn, on_error="skip"), steps=3)
    monkeypatch.delattr(parse_numpy.ExampleParser, "read")
    np.testing.assert_equal(take(fn.numpy(), 3), in_numpy)


def test_a_column_that_the_samples_lacked_is_not_lost_in_wide_records(tmp_path):
    row = {f"c{n}": [b"a"] for n in range(8)}
    path = write(tmp_path / "a", [example(**row)] * 3)
    source = TFRecords(path)
    path = write(tmp_path / "b", [example(**row), example(**row, late=[1])])
    vars(source)["_records"] = TFRecords(path)._records
    with pytest.raises(DataError, match="record 1 has the feature 'late'"):
        evaluated(source, "indexed")


def _parquet(path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = list(clicks.made_up_rows(2000))
    names = [*clicks.NUMBERS, *clicks.LISTS, "clicked"]
    pq.write_table(pa.table({name: [row.get(name) for row in rows] for name in names}), path)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("name", ["log.tfrecord", "log.parquet"])
def test_the_example_learns_with_keras(tmp_path, name):
    path = (_parquet if name.endswith("parquet") else clicks.write_records)(tmp_path / name)
    assert clicks.with_keras(*clicks.inputs(path), steps=60) > 0.8  # Guessing gives 0.67.


@pytest.mark.slow
@pytest.mark.estimator
@pytest.mark.skipif(not importlib.util.find_spec("tensorflow_estimator"), reason="needs 2.15")
def test_the_example_learns_with_a_canned_estimator(tmp_path):
    train, test = clicks.inputs(clicks.write_records(tmp_path / "log.tfrecord"))
    assert clicks.with_estimator(train, test, steps=100) > 0.8
    assert isinstance(test().element_spec[0]["c0"], tf.RaggedTensorSpec)

"""A missing label is never trained on or scored as a class, and jobs that need none go on."""

import dataclasses

import h5py
import keras
import numpy as np
import pytest

from tests.cli.support import tfinputs_command, write_hdf5, write_records
from tfinputs import HDF5, Arrays, DataError, InputFn, Table, TFRecords, ops
from tfinputs._tf import tf

X = np.arange(4, dtype=np.float32)[:, None]
REFUSAL = r"label \W+y\W+ is missing in some examples"


def categories(folder):
    """As AnnData stores them."""
    path = write_hdf5(folder / "a.h5ad", x=X)
    with h5py.File(path, "a") as file:
        group = file.create_group("y")
        group.attrs["encoding-type"] = "categorical"
        group.update(categories=["B", "T"], codes=np.int8([0, 1, -1, 1]))
    return HDF5(path, features=["x", "y"])


def table(folder):
    (folder / "a.csv").write_text("x,y\n0,0\n1,1\n2,\n3,1\n")
    return Table(folder / "a.csv")


def records(folder):
    rows = [{"x": 0, "y": 0}, {"x": 1, "y": 1}, {"x": 2}, {"x": 3, "y": 1}]
    return TFRecords(write_records(folder / "a", rows))


def labels(source, mode="eval", **options):
    fn = InputFn(source, batch_size=4, label="y", shuffle=False, **options)
    with fn.numpy(mode=mode) as batches:
        return next(batches)[1].ravel().tolist()


@pytest.mark.parametrize("make", [categories, table, records])
def test_it_is_refused_and_each_remedy_works(tmp_path, make):
    source = make(tmp_path)
    for mode in ("train", "eval"):
        with pytest.raises(DataError, match=f"{REFUSAL}.* reads as -1"):
            labels(source, mode)
    assert labels(source, "infer") == labels(source, allow_unlabelled=True) == [0, 1, -1, 1]
    assert labels(source.filter(lambda e: np.any(e["y"] >= 0))) == [0, 1, 1]


def test_a_stream_for_estimator_or_a_strategy_refuses_it_too(tmp_path):
    fn = InputFn(records(tmp_path), batch_size=4, training=False, label="y", read="streamed")
    with pytest.raises(tf.errors.OpError, match=REFUSAL):
        list(fn())


def test_preview_shows_it(tmp_path):
    records(tmp_path)
    words = "--set=input.label=y", f"--out={tmp_path / 'a.png'}"
    assert tfinputs_command("preview", tmp_path / "a", *words).status == 0


def test_it_is_followed_through_a_new_name_and_dtype(tmp_path):
    renamed = categories(tmp_path).map(lambda example: {"kind": example["y"]})
    with pytest.raises(DataError, match=REFUSAL):
        labels(renamed, ops=[ops.Rename({"kind": "y"}), ops.Cast("y", "float32")])


def test_real_labels_of_minus_one_and_marks_that_an_op_replaces_pass(tmp_path):
    assert labels(Arrays({"y": np.array([-1, 1])})) == [-1, 1]
    named = np.array([-1, 1], h5py.enum_dtype({"no": -1, "yes": 1}, "i1"))
    assert labels(HDF5(write_hdf5(tmp_path / "b.h5", y=named))) == [-1, 1]
    source = categories(tmp_path)
    signs = ops.Apply(lambda batch: {"y": 2 * batch["y"] - 1})
    assert labels(source.select([0, 1]), ops=[signs]) == [-1, 1]
    assert labels(source, ops=[ops.Apply(lambda batch: {"y": batch["y"] + 1})]) == [1, 2, 0, 2]


def test_keras_predicts_without_labels_and_scores_only_what_its_loss_ignores(tmp_path):
    test = InputFn(categories(tmp_path), batch_size=1, training=False)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2, "softmax")])
    model.compile("sgd", "mse")
    dataset = test.keras(y="y")
    predictions = model.predict(dataset, verbose=0)
    with pytest.raises(tf.errors.OpError, match=REFUSAL):
        model.evaluate(dataset, verbose=0)
    np.testing.assert_allclose(predictions, model(X), rtol=1e-5)  # It still has its weights.
    train = dataclasses.replace(test, training=True, batch_size=4)
    with pytest.raises(tf.errors.OpError, match=REFUSAL):
        next(iter(train.keras(y="y", model=model)))
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(ignore_class=-1))
    assert sorted(next(iter(train.keras(y="y", model=model)))[1].numpy()) == [-1, 0, 1, 1]

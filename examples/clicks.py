"""Predicts clicks from 13 numbers and 26 lists of strings, of which some are missing.

    python examples/clicks.py [--path=clicks/*.parquet] [--estimator]

The data is TFRecord or Parquet with the columns i0 to i12, c0 to c25 and clicked. Without a path,
it makes up a small log. `--estimator` trains a canned Estimator, and needs TensorFlow 2.15.
"""

from __future__ import annotations

import pathlib
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
from absl import app, flags

import tfinputs
from tfinputs import ops

NUMBERS, LISTS = [f"i{n}" for n in range(13)], [f"c{n}" for n in range(26)]
IDS = 1000


def made_up_rows(count: int) -> Iterator[dict[str, Any]]:
    """Yields rows in which a click follows from one number and one tag. A tenth is missing."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        row: dict[str, Any] = dict(zip(NUMBERS, rng.normal(size=13).tolist(), strict=True))
        for name, tags in zip(LISTS, rng.integers(8, size=(26, 3)), strict=True):
            row[name] = [f"tag{tag}" for tag in tags[: rng.integers(1, 4)]]
        row = {name: value for name, value in row.items() if rng.random() > 0.1}
        yield {**row, "clicked": int(row.get("i0", 0) > 1 or "tag0" in row.get("c0", ()))}


def write_records(path: pathlib.Path, count: int = 2000) -> pathlib.Path:
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(path)) as writer:
        for row in made_up_rows(count):
            example = tf.train.Example()
            for name, value in row.items():
                feature = example.features.feature[name]
                if name in LISTS:
                    feature.bytes_list.value.extend(tag.encode() for tag in value)
                else:
                    (feature.float_list if name in NUMBERS else feature.int64_list).value.append(
                        value
                    )
            writer.write(example.SerializeToString())
    return path


def inputs(path: Any) -> tuple[tfinputs.InputFn, tfinputs.InputFn]:
    """Returns the input functions for training and for evaluation."""
    seen, unseen = tfinputs.open(path).partition(0.8)
    steps = [
        ops.Stack(NUMBERS, into="dense", default=0.0),
        ops.Lookup(LISTS[:13], seen.vocabulary(LISTS[:13], size=IDS - 2)),
        ops.Hash(LISTS[13:], IDS),
    ]
    shared: dict[str, Any] = {"batch_size": 128, "label": "clicked", "ops": steps, "ragged": LISTS}
    return (
        tfinputs.InputFn(seen, training=True, **shared),
        tfinputs.InputFn(unseen, training=False, **shared),
    )


def with_keras(train: tfinputs.InputFn, test: tfinputs.InputFn, steps: int) -> float:
    """Returns the accuracy of a sum of embeddings on the held-out rows."""
    import tensorflow as tf

    class Model(tf.keras.Model):
        def __init__(self) -> None:
            super().__init__()
            self.tables = [tf.keras.layers.Embedding(IDS, 1) for _ in LISTS]
            self.dense = tf.keras.layers.Dense(1)

        def call(self, features: dict[str, Any]) -> tf.Tensor:
            logits = self.dense(features["dense"])
            for name, table in zip(LISTS, self.tables, strict=True):
                logits += tf.reduce_sum(tf.ragged.map_flat_values(table, features[name]), axis=1)
            return tf.sigmoid(logits)

    tf.keras.utils.set_random_seed(0)
    model = Model()
    model.compile(tf.keras.optimizers.Adam(0.05), "binary_crossentropy", metrics=["accuracy"])
    model.fit(train.keras(model=model), steps_per_epoch=steps, shuffle=False, verbose=0)
    return model.evaluate(test.keras(), verbose=0)[1]


def with_estimator(train: tfinputs.InputFn, test: tfinputs.InputFn, steps: int) -> float:
    """Returns the accuracy of a canned linear model on the held-out rows."""
    import tensorflow as tf

    columns = [tf.feature_column.categorical_column_with_identity(name, IDS) for name in LISTS]
    columns.append(tf.feature_column.numeric_column("dense", [len(NUMBERS)]))
    with tempfile.TemporaryDirectory() as folder:
        model = tf.estimator.LinearClassifier(columns, model_dir=folder)
        return model.train(train, steps=steps).evaluate(test)["accuracy"]


def main(argv: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        train, test = inputs(
            flags.FLAGS.path or write_records(pathlib.Path(folder, "log.tfrecord"))
        )
        fit = with_estimator if flags.FLAGS.estimator else with_keras
        print(f"Accuracy on held-out rows: {fit(train, test, 8 * train.steps()):.1%}")


if __name__ == "__main__":
    flags.DEFINE_string("path", None, "TFRecord or Parquet files. Default: a made-up log.")
    flags.DEFINE_bool("estimator", False, "Train a canned Estimator in place of a Keras model.")
    app.run(main)

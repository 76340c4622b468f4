"""Trains on Fashion-MNIST stored as HDF5, as TFRecords and as a TFDS dataset.

    sudo apt-get install dataset-fashion-mnist
    python examples/fashion_mnist.py [--data_dir=DIR]

Only the source differs between the three. Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland
Vollgraf of Zalando Research, under the MIT licence.
"""

from __future__ import annotations

import contextlib
import gzip
import pathlib
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
from absl import app, flags

import tfinputs
from tfinputs import ops

DEBIAN_FOLDER = pathlib.Path("/usr/share/datasets/fashion-mnist")
CLASSES = "top trouser pullover dress coat sandal shirt sneaker bag boot".split()  # noqa: SIM905


def load(split: str, folder: pathlib.Path = DEBIAN_FOLDER) -> tuple[np.ndarray, np.ndarray]:
    """Returns the images and labels of "train" or "test" from the original files."""
    prefix = "train" if split == "train" else "t10k"
    try:
        images = gzip.decompress((folder / f"{prefix}-images-idx3-ubyte.gz").read_bytes())
        labels = gzip.decompress((folder / f"{prefix}-labels-idx1-ubyte.gz").read_bytes())
    except FileNotFoundError as error:
        sys.exit(f"{error.filename} is missing. Run `apt-get install dataset-fashion-mnist`.")
    return (
        np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28),
        np.frombuffer(labels, np.uint8, offset=8).astype(np.int64),
    )


# First, three ways in which a researcher might have stored it, none of which uses tfinputs.


def write_hdf5(path: pathlib.Path, images: np.ndarray, labels: np.ndarray, **layout: Any) -> None:
    with h5py.File(path, "w") as file:
        file.create_dataset("image", data=images, **layout)
        file.create_dataset("label", data=labels)


def write_tfrecords(folder: pathlib.Path, images: Any, labels: np.ndarray, shards: int = 8) -> None:
    """Writes `images`, arrays or encoded bytes, as the features "image" and "label"."""
    import tensorflow as tf

    folder.mkdir(exist_ok=True)
    for shard, rows in enumerate(np.array_split(np.arange(len(labels)), shards)):
        with tf.io.TFRecordWriter(str(folder / f"data-{shard:05d}-of-{shards:05d}")) as writer:
            for row in rows:
                example = tf.train.Example()
                example.features.feature["image"].bytes_list.value.append(bytes(images[row]))
                example.features.feature["label"].int64_list.value.append(labels[row])
                writer.write(example.SerializeToString())


def write_tfds(
    data_dir: pathlib.Path, splits: dict[str, tuple[np.ndarray, np.ndarray]], **options: Any
) -> None:
    """Prepares the dataset "local_fashion_mnist", with PNG images like the catalogue's."""
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True

    def examples(images: np.ndarray, labels: np.ndarray) -> Iterator[tuple[int, dict[str, Any]]]:
        for row, (image, label) in enumerate(zip(images, labels, strict=True)):
            yield row, {"image": image[..., None], "label": label}

    features = {
        "image": tfds.features.Image(shape=(28, 28, 1)),
        "label": tfds.features.ClassLabel(names=CLASSES),
    }
    tfds.dataset_builders.store_as_tfds_dataset(
        "local_fashion_mnist",
        "1.0.0",
        tfds.features.FeaturesDict(features),
        {split: examples(*arrays) for split, arrays in splits.items()},
        data_dir=data_dir,
        download_config=tfds.download.DownloadConfig(try_download_gcs=False),
        disable_shuffling=True,
        **options,
    )


def sources(folder: pathlib.Path, split: str) -> dict[str, tfinputs.Source]:
    """Returns the same examples from each of the three formats."""
    raw = tfinputs.Feature((28, 28), "uint8", encoding="raw")
    return {
        "HDF5": tfinputs.HDF5(folder / f"{split}.h5"),
        "TFRecords": tfinputs.TFRecords(
            folder / split, features={"image": raw, "label": tfinputs.Feature((), "int64")}
        ),
        "TFDS": tfinputs.TFDS("local_fashion_mnist", split=split, data_dir=folder / "tfds"),
    }


def train_and_test(
    train_source: tfinputs.Source, test_source: tfinputs.Source
) -> tuple[float, int]:
    """Returns the test accuracy of a small network, and how many examples it was tested on."""
    import tensorflow as tf

    flatten = [ops.Rescale("image", -1.0, 1.0), ops.Reshape("image", (784,))]
    train = tfinputs.InputFn(
        train_source, batch_size=256, training=True, label="label", ops=flatten
    )
    test = tfinputs.InputFn(test_source, batch_size=256, training=False, label="label", ops=flatten)

    epochs = 4
    tf.keras.utils.set_random_seed(0)
    model = tf.keras.Sequential(
        [tf.keras.layers.Dense(256, activation="relu"), tf.keras.layers.Dense(len(CLASSES))]
    )
    model.compile(
        tf.keras.optimizers.Adam(
            tf.keras.optimizers.schedules.CosineDecay(2e-3, epochs * train.steps())
        ),
        tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        weighted_metrics=["accuracy"],  # Plain `metrics` would count the padding rows.
    )
    model.fit(train.keras(), epochs=epochs, steps_per_epoch=train.steps(), shuffle=False, verbose=2)
    accuracy = model.evaluate(test.keras(), return_dict=True, verbose=0)["accuracy"]
    return accuracy, sum(int(features["_mask"].sum()) for features, _ in test.numpy())


def main(argv: list[str]) -> None:
    splits = {split: load(split, pathlib.Path(flags.FLAGS.original)) for split in ("train", "test")}
    with contextlib.ExitStack() as stack:
        name = flags.FLAGS.data_dir or stack.enter_context(tempfile.TemporaryDirectory())
        folder = pathlib.Path(name).expanduser()
        if not (folder / "tfds" / "local_fashion_mnist" / "1.0.0").exists():
            folder.mkdir(parents=True, exist_ok=True)
            for split, arrays in splits.items():
                write_hdf5(folder / f"{split}.h5", *arrays)
                write_tfrecords(folder / split, *arrays)
            write_tfds(folder / "tfds", splits)
        tests = sources(folder, "test")
        for name, source in sources(folder, "train").items():
            accuracy, counted = train_and_test(source, tests[name])
            print(f"{name}: test accuracy {accuracy:.2%} on {counted:,} examples")


if __name__ == "__main__":
    flags.DEFINE_string("data_dir", None, "Where to keep the three copies. Default: nowhere.")
    flags.DEFINE_string("original", str(DEBIAN_FOLDER), "The folder of the original .gz files.")
    app.run(main)

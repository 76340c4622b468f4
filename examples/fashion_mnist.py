"""Trains on Fashion-MNIST stored as HDF5, as TFRecords and as a TFDS dataset.

    sudo apt-get install dataset-fashion-mnist
    python examples/fashion_mnist.py [--data_dir=DIR] [--formats=HDF5,TFRecords,TFDS]

Only the source differs between the three. With --data_dir, a run that is killed goes on from its
last epoch when started again, and ends with the same weights.

Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research, under the MIT
licence.
"""

from __future__ import annotations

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
FORMATS = ["HDF5", "TFRecords", "TFDS"]
SPLITS = ("train", "test")
EPOCHS = 4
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


def write(name: str, folder: pathlib.Path, original: pathlib.Path) -> None:
    """Makes `folder`, with both splits in the format `name`. A kill leaves no half of it."""
    splits = {split: load(split, original) for split in SPLITS}
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        partial = pathlib.Path(scratch, name)
        partial.mkdir()
        if name == "TFDS":
            write_tfds(partial, splits)
        for split, arrays in splits.items():
            if name == "HDF5":
                write_hdf5(partial / f"{split}.h5", *arrays)
            elif name == "TFRecords":
                write_tfrecords(partial / split, *arrays)
        partial.rename(folder)


def source(name: str, folder: pathlib.Path, split: str) -> tfinputs.Source:
    """Returns the same examples from any of the three formats."""
    if name == "HDF5":
        return tfinputs.HDF5(folder / f"{split}.h5")
    if name == "TFRecords":
        image = tfinputs.Feature((28, 28), "uint8", encoding="raw")
        features = {"image": image, "label": tfinputs.Feature((), "int64")}
        return tfinputs.TFRecords(folder / split, features=features)
    return tfinputs.TFDS("local_fashion_mnist", split=split, data_dir=folder)


def train_and_test(name: str, folder: pathlib.Path) -> None:
    """Trains a small network, saves it as model.keras in `folder`, and prints its test accuracy."""
    import keras

    flatten = [ops.Rescale("image", -1.0, 1.0), ops.Reshape("image", (784,))]
    train, test = (
        tfinputs.InputFn(
            source(name, folder, split),
            batch_size=256,
            training=split == "train",
            label="label",
            ops=flatten,
        )
        for split in SPLITS
    )

    keras.utils.set_random_seed(0)
    dense = keras.layers.Dense
    model = keras.Sequential([keras.Input((784,)), dense(256, "relu"), dense(len(CLASSES))])
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(2e-3, EPOCHS * train.steps())),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    model.fit(
        train.keras(model=model),
        epochs=EPOCHS,
        steps_per_epoch=train.steps(),
        callbacks=[keras.callbacks.BackupAndRestore(str(folder / "backup"))],
        shuffle=False,
        verbose=2,
    )
    model.save(folder / "model.keras")
    accuracy = model.evaluate(test.keras(), return_dict=True, verbose=0)["accuracy"]
    counted = sum(len(labels) for _, labels in test.numpy())
    print(f"{name}: test accuracy {accuracy:.2%} on {counted:,} examples")


def main(argv: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        root = pathlib.Path(flags.FLAGS.data_dir or scratch).expanduser()
        root.mkdir(parents=True, exist_ok=True)
        for name in flags.FLAGS.formats:
            folder = root / f"fashion_mnist_{name.lower()}"
            if not folder.exists():
                write(name, folder, pathlib.Path(flags.FLAGS.original))
            train_and_test(name, folder)


if __name__ == "__main__":
    flags.DEFINE_string("data_dir", None, "Where to keep the data and models. Default: nowhere.")
    flags.DEFINE_list("formats", FORMATS, "The formats to train from.")
    flags.register_validator("formats", set(FORMATS).issuperset, f"Choose from {FORMATS}.")
    flags.DEFINE_string("original", str(DEBIAN_FOLDER), "The folder of the original .gz files.")
    app.run(main)

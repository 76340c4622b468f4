"""The GAN's input function against the usual tf.data pipeline, with a small shuffle buffer."""

from __future__ import annotations

import pathlib
from typing import Any

import numpy as np

from benchmarks import data
from benchmarks.harness import Contender, Ratio, Workload, example_keys, made, one_epoch_of

BATCH, NOISE, CLASSES, SHARDS = 64, 128, 1000, 4
# So few records stay in the processor's cache, which makes this the classic pipeline's best speed.
BUFFER = 500
CLASSIC = f"classic: interleave, a buffer of {BUFFER}, parse each, batch"


def shards(folder: pathlib.Path) -> pathlib.Path:
    """12,000 raw images of 128 x 128 x 3: 590 MB, more than tfinputs would keep in memory."""
    from tfinputs.sources.tfrecord.writing import RecordWriter, serialize_example

    def write(path: pathlib.Path) -> None:
        examples = list(zip(*data.gan_examples(), strict=True))
        for shard in range(SHARDS):
            with RecordWriter(path / f"made_train-{shard:05d}-of-{SHARDS:05d}.tfrecords") as file:
                for image, label in examples[shard::SHARDS]:
                    file.write(serialize_example({"image_raw": image.tobytes(), "label": label}))

    return made(folder / "gan-shards", write)


def ours(folder: pathlib.Path) -> Any:
    from tfinputs.recipes import gan

    return gan.InputFunction(True, NOISE, "made", CLASSES, shards(folder))({"batch_size": BATCH})


def classic(folder: pathlib.Path) -> Any:
    import tensorflow as tf

    def parse(record: Any) -> Any:
        types = {"image_raw": tf.string, "label": tf.int64}
        schema = {name: tf.io.FixedLenFeature([], dtype) for name, dtype in types.items()}
        example = tf.io.parse_single_example(record, schema)
        image = tf.reshape(tf.io.decode_raw(example["image_raw"], tf.uint8), (128, 128, 3))
        return tf.cast(image, tf.float32) * (2 / 255) - 1, tf.cast(example["label"], tf.int32)

    def with_noise(images: Any, labels: Any) -> Any:
        noise = tf.random.normal((BATCH, NOISE))
        fake = tf.random.uniform((BATCH,), 0, CLASSES, tf.int64)
        return {"real_images": images, "random_noise": noise, "fake_labels": fake}, labels

    files = tf.data.Dataset.list_files(str(shards(folder) / "*.tfrecords"), seed=0)
    records = files.interleave(tf.data.TFRecordDataset, SHARDS, num_parallel_calls=tf.data.AUTOTUNE)
    examples = records.shuffle(BUFFER).repeat().map(parse, num_parallel_calls=tf.data.AUTOTUNE)
    return examples.batch(BATCH, drop_remainder=True).map(with_noise).prefetch(tf.data.AUTOTUNE)


def keys(batch: Any) -> list[int]:
    features, labels = batch
    if features["random_noise"].shape != (BATCH, NOISE) or len(features["fake_labels"]) != BATCH:
        raise AssertionError("The noise or the fake labels have the wrong shape.")
    return example_keys(np.rint((features["real_images"] + 1) * 127.5).astype(np.uint8), labels)


WORKLOADS = [
    Workload(
        "gan",
        "The GAN recipe: raw 128 x 128 x 3, with noise and fake labels, batch 64",
        shards,
        [
            Contender("tfinputs", ours, ("tensorflow", "tfinputs.recipes.gan")),
            Contender(CLASSIC, classic),
        ],
        checker=lambda folder: one_epoch_of(example_keys(*data.gan_examples()), keys),
        targets=[Ratio(2, [CLASSIC])],
    )
]

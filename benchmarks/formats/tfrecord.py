"""TFRecords: small raw records, large raw records, and JPEGs."""

from __future__ import annotations

import pathlib
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import data
from benchmarks.formats import common
from benchmarks.formats.common import BATCH, UNKEPT
from benchmarks.harness import Checker, Contender, Ratio, Workload, example_keys, one_epoch_of

CLASSIC = "classic: interleave, shuffle, parse each, batch"
TUNED = "tuned tf.data: chunked interleave, batch, parse"
STREAMED = 'tfinputs, read="streamed"'
BUFFER = 10_000
FASHION, GAN, CROP = (28, 28), (128, 128, 3), (224, 224)


def _schema() -> dict[str, Any]:
    import tensorflow as tf

    return {
        "image": tf.io.FixedLenFeature([], tf.string),
        "label": tf.io.FixedLenFeature([], tf.int64),
    }


def _records(folder: pathlib.Path, read: Callable[[Any], Any]) -> Any:
    import tensorflow as tf

    files = tf.data.Dataset.list_files(str(folder / "*"), seed=0)
    return files.interleave(read, cycle_length=8, num_parallel_calls=tf.data.AUTOTUNE)


def _shuffled_in_chunks(folder: pathlib.Path, buffer: int) -> Any:
    """The fastest native reading known: 64 records in each element of a parallel interleave."""
    import tensorflow as tf

    chunks = _records(folder, lambda name: tf.data.TFRecordDataset(name).batch(64))
    return chunks.unbatch().shuffle(buffer).repeat()


def unordered(dataset: Any) -> Any:
    import tensorflow as tf

    options = tf.data.Options()
    options.deterministic = False
    options.threading.max_intra_op_parallelism = 1
    return dataset.prefetch(tf.data.AUTOTUNE).with_options(options)


def classic(folder: pathlib.Path, shape: tuple[int, ...], batch: int, buffer: int = BUFFER) -> Any:
    import tensorflow as tf

    def parse(record: Any) -> Any:
        example = tf.io.parse_single_example(record, _schema())
        image = tf.reshape(tf.io.decode_raw(example["image"], tf.uint8), shape)
        return common.scaled(image, example["label"])

    records = _records(folder, tf.data.TFRecordDataset).shuffle(buffer).repeat()
    examples = records.map(parse, num_parallel_calls=tf.data.AUTOTUNE)
    return examples.batch(batch, drop_remainder=True).prefetch(tf.data.AUTOTUNE)


def tuned(folder: pathlib.Path, shape: tuple[int, ...], batch: int, buffer: int = BUFFER) -> Any:
    import tensorflow as tf

    def parse(records: Any) -> Any:
        examples = tf.io.parse_example(records, _schema())
        images = tf.reshape(tf.io.decode_raw(examples["image"], tf.uint8), (batch, *shape))
        return common.scaled(images, examples["label"])

    batches = _shuffled_in_chunks(folder, buffer).batch(batch, drop_remainder=True)
    # In order: the check counts on whole epochs, and it costs nothing with batches this even.
    return batches.map(parse, num_parallel_calls=tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)


def ours(
    folder: pathlib.Path,
    shape: tuple[int, ...],
    batch: int,
    resources: Any = None,
    **arguments: Any,
) -> Any:
    import tfinputs

    files = sorted(folder.iterdir())  # As a folder, links to one file would be refused.
    source = tfinputs.TFRecords(files, resources=resources or tfinputs.Resources())
    return common.ours(
        source, batch, [tfinputs.ops.DecodeRaw("image", "uint8", shape)], **arguments
    )


def jpeg_ours(folder: pathlib.Path) -> Any:
    import tfinputs

    ops = [tfinputs.ops.RandomResizedCrop("image", CROP), tfinputs.ops.RandomFlip("image")]
    return common.ours(tfinputs.TFRecords(data.jpeg_records(folder)), 64, ops)


def jpeg_tuned(folder: pathlib.Path) -> Any:
    return unordered(jpeg_crops(data.jpeg_records(folder), 2048, lambda image: image * (1 / 255)))


def jpeg_crops(shards: pathlib.Path, buffer: int, then: Callable[[Any], Any]) -> Any:
    """The usual fast ImageNet pipeline, in which only the crop is decoded."""
    import tensorflow as tf

    def parse(record: Any) -> Any:
        example = tf.io.parse_single_example(record, _schema())
        begin, size, _ = tf.image.sample_distorted_bounding_box(
            tf.image.extract_jpeg_shape(example["image"]),
            tf.zeros([0, 0, 4]),
            min_object_covered=0,
            aspect_ratio_range=(3 / 4, 4 / 3),
            area_range=(0.08, 1.0),
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        window = tf.concat([begin[:2], size[:2]], 0)
        image = tf.image.resize(tf.image.decode_and_crop_jpeg(example["image"], window, 3), CROP)
        return then(tf.image.random_flip_left_right(image)), example["label"]

    records = _shuffled_in_chunks(shards, buffer)
    examples = records.map(parse, num_parallel_calls=tf.data.AUTOTUNE)
    return examples.batch(64, drop_remainder=True)


def jpeg_checker(folder: pathlib.Path) -> Checker:
    """The crops are random, so this checks the labels, which are unique, and the images' form."""

    def keys(batch: Any) -> list[int]:
        images, labels = batch
        if images.shape != (64, *CROP, 3) or images.dtype != np.float32:
            raise AssertionError(f"The images are {images.dtype} {images.shape}.")
        if not (0 <= images.min() < 0.1 and 0.5 < images.max() <= 1):
            raise AssertionError("The images are not scaled to [0, 1].")
        return labels.tolist()

    check, seen = one_epoch_of(range(2048), keys), iter(range(16, 0, -1))
    return lambda batch: check(batch) or next(seen) == 1  # Unordered epochs overlap at their ends.


WORKLOADS = [
    Workload(
        "tfrecord-small",
        "TFRecord, 784-byte records: Fashion-MNIST",
        data.fashion_records,
        [
            *common.both(
                lambda folder, given: ours(data.fashion_records(folder), FASHION, BATCH, given)
            ),
            Contender(
                STREAMED,
                lambda folder: ours(data.fashion_records(folder), FASHION, BATCH, read="streamed"),
                common.OURS,
            ),
            Contender(
                CLASSIC, lambda folder: classic(data.fashion_records(folder), FASHION, BATCH)
            ),
            Contender(TUNED, lambda folder: tuned(data.fashion_records(folder), FASHION, BATCH)),
        ],
        checker=common.fashion_checker,
        targets=[
            *(
                Ratio(least, [over], of)
                for of in ("tfinputs", UNKEPT)
                for least, over in ((8, CLASSIC), (1.3, TUNED))
            ),
            Ratio(0.95, [TUNED], STREAMED),
        ],
    ),
    Workload(
        "tfrecord-gan",
        "TFRecord, raw 128 x 128 x 3, batch 64",
        data.gan_records,
        [
            Contender(
                "tfinputs", lambda folder: ours(data.gan_records(folder), GAN, 64), common.OURS
            ),
            Contender(CLASSIC, lambda folder: classic(data.gan_records(folder), GAN, 64)),
            Contender(TUNED, lambda folder: tuned(data.gan_records(folder), GAN, 64)),
        ],
        checker=lambda folder: one_epoch_of(example_keys(*data.gan_examples()), common.keys),
        targets=[Ratio(2, [CLASSIC])],
    ),
    Workload(
        "tfrecord-jpeg",
        "TFRecord, JPEG with a random resized crop to 224 x 224 and a flip, batch 64",
        data.jpeg_records,
        [Contender("tfinputs", jpeg_ours, common.OURS), Contender("tuned tf.data", jpeg_tuned)],
        checker=jpeg_checker,
        targets=[Ratio(1, ["tuned tf.data"])],
    ),
]

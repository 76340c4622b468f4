"""The GAN's input function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tfinputs import ConfigError, DataError, Feature, InputFn, Resources, TFRecords, ops
from tfinputs.recipes.gan import layout
from tfinputs.recipes.gan.layout import IMAGE, LABEL
from tfinputs.recipes.toolkit import Path, Paths, check_int


def _scalar_samples(files: Paths, resources: Resources) -> dict[str, list[tuple[Any, str]]]:
    """Returns some values of each scalar feature, each with its file and record."""
    try:
        batch, places = TFRecords(files, resources=resources).samples()
    except DataError:  # Other features may be odd; a fault that matters is met again.
        return {}
    return {
        name: list(zip(values.tolist(), places, strict=True))
        for name, values in batch.items()
        if values.ndim == 1
    }


def _image_shape(
    samples: dict[str, list[tuple[Any, str]]], image_size: int | Sequence[int] | None
) -> list[int]:
    """Returns the shape from `image_size`, else the size fields, else the usual one."""
    shape = [*layout.height_and_width(layout.USUAL_SIZE if image_size is None else image_size), 3]
    for axis, name in enumerate(layout.SIZES):
        sizes = [(size, place) for size, place in samples.get(name, []) if isinstance(size, int)]
        if sizes and (image_size is None or name == "depth"):
            shape[axis] = sizes[0][0]
        for size, place in sizes:
            if size != shape[axis] or size < 1:
                raise DataError(
                    f"{place} has the {name} {size}, but images of shape {tuple(shape)} are "
                    "expected. Correct image_size, or write all images at one size."
                )
    for image, place in samples.get(IMAGE, []):
        if isinstance(image, bytes) and len(image) != np.prod(shape):
            raise DataError(
                f"{place}: {IMAGE!r} has {len(image)} bytes, but raw pixels of shape "
                f"{tuple(shape)} take {np.prod(shape)}. Give the right image_size; for PNG or JPEG "
                "images, write shards with tfinputs.recipes.gan.write_shards."
            )
    return shape


def InputFunction(
    is_training: bool,
    noise_dim: int,
    dataset_name: str,
    num_classes: int,
    data_dir: Path = "./dataset",
    cycle_length: int = 64,
    shuffle_buffer_size: int = 100000,
    *,
    files: Paths | None = None,
    image_size: int | Sequence[int] | None = None,
    resources: Resources | None = None,
    **options: Any,
) -> InputFn:
    """Returns an `InputFn` of `(features, labels)`.

    The features are `real_images` (float32, from -1 to 1), `random_noise` (standard normal) and
    `fake_labels` (uniform; int64, or int32 for a TPU). The labels are int32.

    Args:
        is_training: True: the training files, shuffled, for ever. False: the test files, once,
            in order. Where shapes must be equal, or with `pad=True`, the last batch is padded, and
            `_mask` marks the real rows.
        noise_dim: The size of each row's noise.
        dataset_name: If names in `data_dir` start with it, only those files are read.
        num_classes: Stored and fake labels are from 0 to one less than this.
        data_dir: The folder of `*.tfrecords` files, local or remote.
        cycle_length: Files read at a time, when they are streamed.
        shuffle_buffer_size: Rows mixed at a time, when they are streamed.
        files: The files to read, in place of those that `data_dir` and their names would choose.
        image_size: A number, or (height, width). None: the records' size fields, else 128.
        resources: Limits on memory, threads and the cache.
        **options: Arguments of `InputFn`, such as `seed`, `start_step`, `batch_size`, `tpu` and
            `read`. Any `ops` run after the recipe's own.
    """
    if is_training not in (True, False):
        raise ConfigError(f"is_training is {is_training!r}; give True or False.")
    if not isinstance(dataset_name, str):
        raise ConfigError(f"dataset_name is {dataset_name!r}; give a name such as 'imagenet'.")
    noise_dim = check_int("noise_dim", noise_dim)
    num_classes = check_int("num_classes, of int32 labels,", num_classes, most=2**31)
    if taken := options.keys() & {"source", "training", "label"}:
        raise ConfigError(f"The GAN recipe sets {min(taken)!r} itself. Leave it out.")
    resources = resources or Resources()
    if files is None:
        files = layout.files_of(data_dir, dataset_name, is_training)
    samples = _scalar_samples(files, resources)
    for label, place in samples.get(LABEL, []):
        if isinstance(label, int) and not 0 <= label < num_classes:
            raise DataError(
                f"{place} has the label {label}, but num_classes is {num_classes}. Labels are "
                "from 0 to num_classes - 1; correct one or the other."
            )
    features = {
        IMAGE: Feature(_image_shape(samples, image_size), "uint8", encoding="raw"),
        LABEL: Feature((), "int64"),
    }
    steps = [
        ops.CheckRange(LABEL, 0, num_classes - 1),
        ops.Cast(LABEL, "int32"),
        ops.Rename({IMAGE: "real_images"}),
        ops.Rescale("real_images", -1.0, 1.0),
        ops.RandomNormal("random_noise", (noise_dim,)),
        ops.RandomInteger("fake_labels", num_classes),
        *options.pop("ops", ()),
    ]
    return InputFn(
        TFRecords(files, features=features, resources=resources),
        training=bool(is_training),
        label=LABEL,
        ops=steps,
        tpu_ops=[ops.Cast("fake_labels", "int32"), *options.pop("tpu_ops", ())],
        cycle_length=cycle_length,
        shuffle_buffer_size=shuffle_buffer_size,
        **options,
    )

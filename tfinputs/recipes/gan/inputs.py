"""The GAN's input function."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfinputs import ConfigError, DataError, Feature, InputFn, Resources, Source, TFRecords, ops
from tfinputs.recipes.gan import layout
from tfinputs.recipes.gan.layout import IMAGE, LABEL
from tfinputs.recipes.toolkit import Path, Paths, Records, ShuffledRecords, check_int, globs, tf

Samples = dict[str, list[tuple[Any, str]]]  # Values of each scalar feature, with their records.


def _samples(files: Paths, resources: Resources) -> Samples:
    try:
        batch, places = TFRecords(files, resources=resources).samples()
    except DataError:  # Features that we do not read may be odd. Reading reports any real fault.
        return {}
    scalars = {name: values.tolist() for name, values in batch.items() if values.ndim == 1}
    return {name: list(zip(values, places, strict=True)) for name, values in scalars.items()}


def _image_shape(samples: Samples, image_size: int | Sequence[int] | None) -> list[int]:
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


@dataclasses.dataclass(frozen=True)
class RawPixels:
    """The usual `parser`. It is there to be wrapped: the recipe itself parses whole batches."""

    shape: tuple[int, ...]

    def __call__(self, record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        types = {IMAGE: tf.string, LABEL: tf.int64}
        schema = {name: tf.io.FixedLenFeature([], dtype) for name, dtype in types.items()}
        example = tf.io.parse_single_example(record, schema)
        pixels = tf.reshape(tf.io.decode_raw(example[IMAGE], tf.uint8), self.shape)
        return tf.cast(pixels, tf.float32) * (2 / 255) - 1, tf.cast(example[LABEL], tf.int32)


Parser = Callable[[Any], tuple[Any, Any]]


@dataclasses.dataclass(frozen=True)
class _Recipe:
    """What makes the source and the first ops from the files and the parser."""

    noise_dim: int
    num_classes: int
    image_size: int | Sequence[int] | None
    resources: Resources

    def parts(self, files: Paths, parser: Parser | None) -> tuple[Source, list[Any], Parser]:
        """Returns the source, the ops, and the parser that they amount to."""
        labels = [ops.CheckRange(LABEL, 0, self.num_classes - 1), ops.Cast(LABEL, "int32")]
        draws = [
            ops.RandomNormal("random_noise", (self.noise_dim,)),
            ops.RandomInteger("fake_labels", self.num_classes),
        ]
        if parser is not None and not isinstance(parser, RawPixels):
            parse = ops.ApplyPerExample(functools.partial(_parsed, parser))
            return Records(files, resources=self.resources), [parse, *labels, *draws], parser
        samples = _samples(files, self.resources)
        for label, place in samples.get(LABEL, []):
            if isinstance(label, int) and not 0 <= label < self.num_classes:
                raise DataError(
                    f"{place} has the label {label}, but num_classes is {self.num_classes}. Labels "
                    "are from 0 to num_classes - 1; correct one or the other."
                )
        shape = tuple(_image_shape(samples, self.image_size))
        features = {IMAGE: Feature(shape, "uint8", encoding="raw"), LABEL: Feature((), "int64")}
        images = [ops.Rename({IMAGE: "real_images"}), ops.Rescale("real_images", -1.0, 1.0)]
        source = ShuffledRecords(files, features=features, resources=self.resources)
        return source, [*labels, *images, *draws], RawPixels(shape)


def _parsed(parser: Parser, example: dict[str, Any]) -> dict[str, Any]:
    image, label = parser(example["record"])
    return {"real_images": image, LABEL: tf.reshape(label, [])}


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class _Fields(InputFn):
    data_files: list[str]
    parser: Parser
    _recipe: _Recipe = dataclasses.field(repr=False)
    # The files and the parser that `source` was made from, and how many of `ops` came with it.
    _made: tuple[Any, Parser, int] = dataclasses.field(repr=False)


class GanInputFn(_Fields):
    """An InputFn with the original's attributes, of which `data_files` and `parser` may change."""

    is_training = property(lambda self: self.training)
    noise_dim = property(lambda self: self._recipe.noise_dim)
    num_classes = property(lambda self: self._recipe.num_classes)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("data_files", "parser"):
            raise dataclasses.FrozenInstanceError(
                f"Only data_files and parser can be replaced. Give {name} to InputFunction."
            )
        vars(self)[name] = value

    def __getattribute__(self, name: str) -> Any:
        # The source is rebuilt on use and not on assignment: new files may be readable only by a
        # parser that is assigned next, and `data_files` can be edited in place.
        if name in ("source", "ops", "pipeline"):
            own = vars(self)
            files, parser, count = own["_made"]
            if (now := globs.listed(self.data_files)) != files or self.parser is not parser:
                source, steps, parser = self._recipe.parts(now, self.parser)
                own.update(source=source, ops=(*steps, *own["ops"][count:]), parser=parser)
                own.update(_made=(now, parser, len(steps)))
                own.pop("pipeline", None)
        return super().__getattribute__(name)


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
    `fake_labels` (uniform; int64, or int32 for a TPU). The labels are int32. The result's
    `data_files` and `parser(record) -> (image, label)` can be replaced, as in the original.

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
    recipe = _Recipe(noise_dim, num_classes, image_size, resources or Resources())
    if files is None:
        files = layout.files_of(data_dir, dataset_name, is_training)
    source, steps, parser = recipe.parts(files, None)
    return GanInputFn(
        source,
        data_files=globs.listed(files),
        parser=parser,
        _recipe=recipe,
        _made=(globs.listed(files), parser, len(steps)),
        training=bool(is_training),
        label=LABEL,
        ops=[*steps, *options.pop("ops", ())],
        tpu_ops=[ops.Cast("fake_labels", "int32"), *options.pop("tpu_ops", ())],
        cycle_length=cycle_length,
        shuffle_buffer_size=shuffle_buffer_size,
        **options,
    )

"""A dataset's training and evaluation examples, and what is known about its features."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sized
from typing import Any, NamedTuple

import numpy as np

import tfinputs
from tfinputs import ConfigError, DataError
from tfinputs.recipes.streams.bindings import configurable
from tfinputs.recipes.streams.preprocessing import Tensors, Transformed, preprocessed
from tfinputs.recipes.streams.presets import no_preprocess
from tfinputs.recipes.streams.settings import Settings
from tfinputs.recipes.toolkit import (
    Path,
    check_choice,
    choices,
    length_key,
    normalized,
    plain,
    preparing,
    tf,
    unpadded,
)

# An image problem's preprocessing is in its code and not in its files. These are the problems that
# do no more than standardize, and those that leave the pixels alone.
_STANDARDIZED = re.compile(r"image_(mnist|mnist_tune|fashion_mnist|cifar(10|20|100)_plain)")
_AS_STORED = re.compile(
    rf"{_STANDARDIZED.pattern}_rev"
    r"|image_(cifar(10|20|100)_plain_gen|imagenet(32|64)_gen|celebahq(128|256))(_dmol)?(_rev)?"
)
_ROWS_AT_A_TIME = 64
_OF_SPLITS = ("video_num_input_frames", "video_num_target_frames", "too_short", "standardize")


class FeatureInfo(NamedTuple):
    """One example's feature. `n_classes` is the number of labels or ids, if it has any."""

    shape: tuple[int | None, ...]
    n_classes: int | None
    dtype: np.dtype

    @property
    def num_classes(self) -> int | None:
        """TFDS's name for `n_classes`."""
        return self.n_classes


class Stream(NamedTuple):
    """One stream's examples after preprocessing. Without `input_key`, all features are wanted."""

    source: tfinputs.Source
    input_key: str | None
    target_key: str
    training: bool


# The examples to train and to evaluate on, and the input's and target's names if declared.
Splits = tuple[tfinputs.Source, tfinputs.Source, Any]


def download_and_prepare(dataset_name: str, data_dir: Path | None = None) -> str:
    """Returns the folder to read a dataset from.

    A `data_dir` is only expanded: `prepare` fills one. Without it, the dataset is prepared in the
    default folder, unless it is there already.
    """
    return normalized(data_dir) if data_dir else preparing.prepare(dataset_name)


def _training_size(size: int, holdout: float) -> int:
    held = round(size * holdout)
    if not 0 < held < size:
        raise ConfigError(
            f"eval_holdout_size={holdout} of {size:,} examples leaves one side empty. Give a "
            "fraction that holds out at least one example and keeps one."
        )
    return size - held


def _tfds_splits(dataset_name: str, data_dir: Path | None, holdout: float) -> Splits:
    split = functools.partial(tfinputs.TFDS, dataset_name, data_dir=data_dir)
    train = split(split="train")
    keys = train.metadata["supervised_keys"]
    if not (keys and len(keys) >= 2 and all(isinstance(key, str) for key in keys[:2])):
        keys = None
    if holdout:
        cut = _training_size(len(train), holdout)
        return split(split=f"train[:{cut}]"), split(split=f"train[{cut}:]"), keys
    known = train.metadata["splits"]
    for name in ("validation", "test"):
        if name in known:
            return train, split(split=name), keys
    raise DataError(
        f"{dataset_name} has no 'validation' or 'test' split to evaluate on. "
        f"{choices('validation', known)} Give eval_holdout_size to hold out part of 'train'."
    )


def _standardized(example: Tensors) -> Tensors:
    return {**example, "inputs": tf.image.per_image_standardization(example["inputs"])}


def _standardized_batch(batch: Tensors, seeds: Any) -> Tensors:
    if length_key("inputs") in batch:  # Padding must not count in an image's mean.
        return tfinputs.ops.ApplyPerExample(_standardized)(batch, seeds)
    return _standardized(batch)


def _standardizes(problem: str, is_preprocessed: bool) -> bool:
    """Returns whether an image problem standardizes, or raises if only its code could tell."""
    if _STANDARDIZED.fullmatch(problem):
        return True
    if is_preprocessed or _AS_STORED.fullmatch(problem):
        return False
    raise ConfigError(
        f"The files of {problem} do not say how its code preprocesses the images. Give "
        "standardize=True for mean 0 and variance 1, which is Tensor2Tensor's default, or "
        "standardize=False for the stored pixels. If it also resizes or augments, give `ops` too."
    )


def _t2t_splits(problem: str, data_dir: Path, settings: Settings) -> Splits:
    split = functools.partial(
        tfinputs.T2T,
        problem,
        data_dir=data_dir,
        input_frames=settings.video_num_input_frames,
        target_frames=settings.video_num_target_frames,
        too_short=settings.too_short,
    )
    train = split(split="train")
    keys = ("inputs" if "inputs" in train.spec else "targets", "targets")
    if settings.eval_holdout_size:
        cut = _training_size(len(train), settings.eval_holdout_size)
        return train.select(slice(cut)), train.select(slice(cut, None)), keys
    return train, split(split="dev"), keys


def _splits(dataset_name: str, data_dir: Path | None, settings: Settings) -> Splits:
    if (problem := preparing.problem_of(dataset_name)) is None:
        train, held, keys = _tfds_splits(dataset_name, data_dir, settings.eval_holdout_size)
    else:
        folder = data_dir or preparing.default_data_dir(dataset_name)
        train, held, keys = _t2t_splits(problem, folder, settings)
    has_images = problem is not None and train.metadata["kind"] == "image"
    standardize = settings.standardize
    if standardize is None and has_images:
        changes = settings.ops or settings.preprocess_fun not in (None, no_preprocess)
        standardize = _standardizes(str(problem), bool(changes))
    if not standardize:
        return train, held, keys
    if not has_images or len(train.spec["inputs"].shape) != 3:
        raise ConfigError(
            "standardize is for Tensor2Tensor problems whose inputs are images, which "
            f"{dataset_name} is not. Leave it out, and give `ops` or `preprocess_fun`."
        )
    return Transformed(train, _standardized_batch), Transformed(held, _standardized_batch), keys


def prepared(
    source: tfinputs.Source, input_name: str | None, target: str, training: bool, settings: Settings
) -> Stream:
    """Returns the examples of `source` in the order and the form that `settings` ask for."""
    check_choice("target_name", target, source.spec)
    if not training and settings.eval_shuffle_files:
        keys = tfinputs.hashing.fold(settings.seed, np.arange(len(source)))
        source = source.select(np.argsort(keys, kind="stable"))
    target_key = target
    if settings.preprocess_fun not in (None, no_preprocess):
        if input_name == target:  # The function may make the two differ.
            target_key = f"{target}_target"
        source = preprocessed(source, settings.preprocess_fun, training, target, target_key)
    if input_name is not None and not settings.ops:  # An op may yet make it.
        check_choice("input_name", input_name, source.spec)
    return Stream(source, input_name, target_key, training)


def streams_of(
    dataset_name: str, data_dir: Path | None, input_name: str | None, settings: Settings
) -> Callable[[str], Stream]:
    """Returns a function from "train", "train_eval" or "eval" to that stream, made only once."""
    train, held, keys = _splits(dataset_name, data_dir, settings)
    keys = keys or (None, None)
    input_name, target = input_name or keys[0], settings.target_name or keys[1]
    if not input_name or not target:
        raise ConfigError(
            f"{dataset_name} does not say which features are its input and target "
            f"(supervised_keys). Give input_name and target_name, of {list(train.spec)}."
        )

    @functools.cache
    def stream(which: str) -> Stream:
        source = held if which == "eval" else train
        return prepared(source, input_name, target, which == "train", settings)

    return stream


def _largest_id(source: tfinputs.Source, name: str) -> int:
    select = tfinputs.ops.Select([name])
    scan = tfinputs.InputFn(source, batch_size=1024, training=False, ops=[select])
    return max(int(batch[name].max(initial=0)) for batch in scan.numpy(shard=(0, 1)))


def _n_classes(train: tfinputs.Source, held: tfinputs.Source, name: str) -> int | None:
    metadata = train.metadata
    if declared := metadata.get("n_classes", {}).get(name):
        return declared
    for kind in ("class_names", "vocabularies"):
        known = metadata.get(kind, {}).get(name)
        if size := len(known) if isinstance(known, Sized) else getattr(known, "vocab_size", None):
            return size
    if "n_classes" in metadata and train.spec[name].dtype == np.int64:
        # A problem that others generated says this only in its code, so ask the data.
        return 1 + max(_largest_id(source, name) for source in (train, held))
    return None


def _unpadded(spec: dict[str, tfinputs.Feature], row: Tensors) -> Tensors:
    example = {}
    for name, feature in spec.items():
        example[name] = row[name]
        if None in feature.shape:
            lengths = tf.reshape(row[length_key(name)], [-1])
            example[name] = unpadded(row[name], feature.shape, lengths)
    return example


def _one_pass(source: tfinputs.Source, shuffle: bool, settings: Settings) -> tf.data.Dataset:
    reader = tfinputs.InputFn(
        source, batch_size=_ROWS_AT_A_TIME, seed=settings.seed, read=settings.read
    )
    whole = tf.distribute.InputContext()  # In every process: `shuffle_and_batch_data` shards it.
    batches = reader(mode="train" if shuffle else "infer", input_context=whole)
    rows = batches.unbatch().take(len(source))
    if any(None in feature.shape for feature in source.spec.values()):
        rows = rows.map(plain(functools.partial(_unpadded, source.spec)))
    rows = rows.apply(tf.data.experimental.assert_cardinality(len(source)))
    rows._tfinputs_origin = source, shuffle, settings.eval_holdout_size  # For `origin_of`.
    return rows


def origin_of(dataset: Any) -> tuple[tfinputs.Source, bool | None, float]:
    """Returns the source behind a dataset, its switch for shuffling, and its eval_holdout_size."""
    if isinstance(dataset, tfinputs.Source):
        return dataset, None, 0
    if not hasattr(dataset, "_tfinputs_origin"):
        raise ConfigError(
            "Batches are planned on indices, so the dataset must be a tfinputs.Source or come "
            "straight from train_and_eval_dataset. Move any map or filter into preprocess_fun."
        )
    return dataset._tfinputs_origin


@configurable
def train_and_eval_dataset(
    dataset_name: str,
    data_dir: Path | None,
    eval_holdout_size: float = 0,
    train_shuffle_files: bool = True,
    eval_shuffle_files: bool = False,
    **settings: Any,
) -> tuple[
    tf.data.Dataset, tf.data.Dataset, dict[str, FeatureInfo], tuple[list[str], list[str]] | None
]:
    """Returns (train, eval, feature info, ([input name], [target name])) of a prepared dataset.

    Each dataset is one pass of single examples: shuffled by `seed` if its switch is on, else in
    stored order. The names are None if a TFDS dataset declares none. `settings` are `seed`, `read`,
    `standardize`, `too_short` and the two frame counts, which `Settings` explains.
    """
    for name in settings:
        check_choice("A setting of train_and_eval_dataset", name, ("seed", "read", *_OF_SPLITS))
    chosen = Settings(eval_holdout_size=eval_holdout_size, **settings)
    train, held, keys = _splits(dataset_name, data_dir, chosen)
    info = {
        name: FeatureInfo(feature.shape, _n_classes(train, held, name), feature.dtype)
        for name, feature in train.spec.items()
    }
    training = _one_pass(train, train_shuffle_files, chosen)
    evaluation = _one_pass(held, eval_shuffle_files, chosen)
    return training, evaluation, info, keys and ([keys[0]], [keys[1]])

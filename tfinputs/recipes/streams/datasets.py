"""A dataset's training and evaluation examples, and what is known about its features."""

from __future__ import annotations

import dataclasses
import functools
import numbers
import re
from collections.abc import Sized
from typing import Any, NamedTuple

import numpy as np

import tfinputs
from tfinputs import ConfigError, DataError
from tfinputs.recipes.streams.preprocessing import Tensors, Transformed
from tfinputs.recipes.toolkit import (
    Path,
    choices,
    default_data_dir,
    length_key,
    normalized,
    plain,
    prepare,
    problem_of,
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


class FeatureInfo(NamedTuple):
    """One example's feature. `n_classes` is the number of labels or ids, if it has any."""

    shape: tuple[int | None, ...]
    n_classes: int | None
    dtype: np.dtype

    @property
    def num_classes(self) -> int | None:
        """TFDS's name for `n_classes`."""
        return self.n_classes


class Window(NamedTuple):
    """The arguments of `tfinputs.T2T` that make an example of a video."""

    input_frames: int
    target_frames: int
    too_short: str


@dataclasses.dataclass(frozen=True)
class Splits:
    """The examples to train and evaluate on, and the input's and target's names if declared."""

    train: tfinputs.Source
    eval: tfinputs.Source
    keys: tuple[str, str] | None


def download_and_prepare(dataset_name: str, data_dir: Path | None = None) -> str:
    """Returns the folder to read a dataset from.

    A `data_dir` is only expanded: `prepare` fills one. Without it, the dataset is prepared in the
    default folder, unless it is there already.
    """
    return normalized(data_dir) if data_dir else prepare(dataset_name)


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
    keys = keys and (keys[0], keys[1])
    if holdout:
        cut = _training_size(len(train), holdout)
        return Splits(split(split=f"train[:{cut}]"), split(split=f"train[{cut}:]"), keys)
    known = train.metadata["splits"]
    for name in ("validation", "test"):
        if name in known:
            return Splits(train, split(split=name), keys)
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


def _t2t_splits(problem: str, data_dir: Path, holdout: float, window: Window) -> Splits:
    def split(name: str) -> tfinputs.Source:
        return tfinputs.T2T(problem, data_dir=data_dir, split=name, **window._asdict())

    train = split("train")
    keys = ("inputs" if "inputs" in train.spec else "targets", "targets")
    if holdout:
        cut = _training_size(len(train), holdout)
        return Splits(train.select(slice(cut)), train.select(slice(cut, None)), keys)
    return Splits(train, split("dev"), keys)


def open_splits(
    dataset_name: str,
    data_dir: Path | None,
    holdout: float,
    window: Window,
    standardize: bool | None,
    *,
    is_preprocessed: bool = False,
) -> Splits:
    """Returns the splits. `is_preprocessed` says that the user brings their own preprocessing."""
    if not isinstance(holdout, numbers.Real) or not 0 <= holdout < 1:
        raise ConfigError(f"eval_holdout_size is {holdout!r}; give a fraction from 0 to below 1.")
    if (problem := problem_of(dataset_name)) is None:
        splits = _tfds_splits(dataset_name, data_dir, holdout)
    else:
        folder = data_dir or default_data_dir(dataset_name)
        splits = _t2t_splits(problem, folder, holdout, window)
    has_images = problem is not None and splits.train.metadata["kind"] == "image"
    if standardize is None:
        standardize = has_images and _standardizes(str(problem), is_preprocessed)
    if not standardize:
        return splits
    if not has_images or len(splits.train.spec["inputs"].shape) != 3:
        raise ConfigError(
            "standardize is for Tensor2Tensor problems whose inputs are images, which "
            f"{dataset_name} is not. Leave it out, and give `ops` or `preprocess_fun`."
        )
    train, held = (Transformed(side, _standardized_batch) for side in (splits.train, splits.eval))
    return Splits(train, held, splits.keys)


def permuted(source: tfinputs.Source, seed: int) -> tfinputs.Source:
    """Returns the same examples in one fixed random order."""
    keys = tfinputs.hashing.fold(seed, np.arange(len(source)))
    return source.select(np.argsort(keys, kind="stable"))


def _largest_id(source: tfinputs.Source, name: str) -> int:
    select = tfinputs.ops.Select([name])
    scan = tfinputs.InputFn(source, batch_size=1024, training=False, ops=[select])
    return max(int(batch[name].max(initial=0)) for batch in scan.numpy(shard=(0, 1)))


def _n_classes(splits: Splits, name: str) -> int | None:
    metadata = splits.train.metadata
    if declared := metadata.get("n_classes", {}).get(name):
        return declared
    for kind in ("class_names", "vocabularies"):
        known = metadata.get(kind, {}).get(name)
        if size := len(known) if isinstance(known, Sized) else getattr(known, "vocab_size", None):
            return size
    if "n_classes" in metadata and splits.train.spec[name].dtype == np.int64:
        # A problem that others generated says this only in its code, so ask the data.
        return 1 + max(_largest_id(source, name) for source in (splits.train, splits.eval))
    return None


def _unpadded(spec: dict[str, tfinputs.Feature], row: Tensors) -> Tensors:
    example = {}
    for name, feature in spec.items():
        example[name] = row[name]
        if None in feature.shape:
            lengths = tf.reshape(row[length_key(name)], [-1])
            example[name] = unpadded(row[name], feature.shape, lengths)
    return example


def _one_pass(source: tfinputs.Source, shuffle: bool, seed: int, holdout: float) -> tf.data.Dataset:
    reader = tfinputs.InputFn(source, batch_size=_ROWS_AT_A_TIME, seed=seed)
    whole = tf.distribute.InputContext()  # In every process: `shuffle_and_batch_data` shards it.
    batches = reader(mode="train" if shuffle else "infer", input_context=whole)
    rows = batches.unbatch().take(len(source))
    if any(None in feature.shape for feature in source.spec.values()):
        rows = rows.map(plain(functools.partial(_unpadded, source.spec)))
    rows = rows.apply(tf.data.experimental.assert_cardinality(len(source)))
    rows._tfinputs_origin = source, shuffle, holdout  # For `origin_of`.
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


def train_and_eval_dataset(
    dataset_name: str,
    data_dir: Path | None,
    eval_holdout_size: float = 0,
    train_shuffle_files: bool = True,
    eval_shuffle_files: bool = False,
    *,
    seed: int = 0,
    video_num_input_frames: int = 1,
    video_num_target_frames: int = 15,
    too_short: str = "error",
    standardize: bool | None = None,
) -> tuple[
    tf.data.Dataset, tf.data.Dataset, dict[str, FeatureInfo], tuple[list[str], list[str]] | None
]:
    """Returns (train, eval, feature info, ([input name], [target name])) of a prepared dataset.

    Each dataset is one pass of single examples: shuffled by `seed` if its switch is on, else in
    stored order. The names are None if a TFDS dataset declares none. `Settings` explains the rest.
    """
    window = Window(video_num_input_frames, video_num_target_frames, too_short)
    splits = open_splits(dataset_name, data_dir, eval_holdout_size, window, standardize)
    info = {
        name: FeatureInfo(feature.shape, _n_classes(splits, name), feature.dtype)
        for name, feature in splits.train.spec.items()
    }
    return (
        _one_pass(splits.train, train_shuffle_files, seed, eval_holdout_size),
        _one_pass(splits.eval, eval_shuffle_files, seed, eval_holdout_size),
        info,
        None if splits.keys is None else ([splits.keys[0]], [splits.keys[1]]),
    )

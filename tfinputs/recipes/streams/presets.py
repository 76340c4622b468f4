"""trax's own values of `preprocess_fun`. Each also takes a plain `tf.data.Dataset` of pairs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tfinputs.recipes.streams.bindings import configurable
from tfinputs.recipes.streams.preprocessing import Tensors
from tfinputs.recipes.toolkit import plain, tf

Result = tuple[Any, Any]  # The dataset, and the shapes of its features and its target.


def _no_longer_than(dataset: Any, limit: int, length: Callable[..., Any]) -> Any:
    return dataset.filter(plain(lambda *pair: length(*pair) <= limit)) if limit > 0 else dataset


def _of_target(features: Tensors, target: Any) -> Any:
    return tf.shape(target)[0]


def no_preprocess(dataset: Any, training: bool, shapes: Any) -> Result:
    """Changes nothing."""
    return dataset, shapes


@configurable
def c4_preprocess(dataset: Any, training: bool, shapes: Any, max_target_length: int = -1) -> Result:
    """The code points of `text` as `inputs`, `targets` and target. Drops longer ones."""

    def code_points(features: Tensors, _: Any) -> tuple[Tensors, Any]:
        ids = tf.cast(tf.strings.unicode_decode(features["text"], "UTF-8"), tf.int64)
        return {**features, "inputs": ids, "targets": ids}, ids

    dataset = _no_longer_than(dataset.map(plain(code_points)), max_target_length, _of_target)
    return dataset, ({**shapes[0], "inputs": (None,), "targets": (None,)}, (None,))


@configurable
def lm1b_preprocess(
    dataset: Any,
    training: bool,
    shapes: Any,
    max_target_length: int = -1,
    max_eval_target_length: int = -1,
) -> Result:
    """Drops examples whose target is longer than the mode's limit."""
    limit = max_target_length if training else max_eval_target_length
    return _no_longer_than(dataset, limit, _of_target), shapes


@configurable
def wmt_preprocess(
    dataset: Any, training: bool, shapes: Any, max_length: int = -1, max_eval_length: int = -1
) -> Result:
    """Drops examples whose `inputs` or target is longer than the mode's limit."""

    def longer(features: Tensors, target: Any) -> Any:
        return tf.maximum(tf.shape(features["inputs"])[0], tf.shape(target)[0])

    return _no_longer_than(dataset, max_length if training else max_eval_length, longer), shapes


@configurable
def wmt_concat_preprocess(
    dataset: Any, training: bool, shapes: Any, max_length: int = -1, max_eval_length: int = -1
) -> Result:
    """`wmt_preprocess`, and then `inputs`, a 0 and the target as one, with a loss on the target."""

    def joined(features: Tensors, target: Any) -> tuple[Tensors, Any]:
        given = tf.pad(features["inputs"], [[0, 1]])
        ids = tf.concat([given, target], 0)
        mask = tf.concat([tf.zeros_like(given), tf.ones_like(target)], 0)
        return {**features, "inputs": ids, "mask": mask}, ids

    dataset, _ = wmt_preprocess(dataset, training, shapes, max_length, max_eval_length)
    return dataset.map(plain(joined)), ({**shapes[0], "inputs": (None,), "mask": (None,)}, (None,))


@configurable
def concat_preprocess(dataset: Any, training: bool, shapes: Any, pad_symbol: int = 0) -> Result:
    """`inputs` and the target as one sequence, each after a `pad_symbol`."""

    def joined(features: Tensors, target: Any) -> tuple[Tensors, Any]:
        mark = tf.constant([pad_symbol], target.dtype)
        ids = tf.concat([mark, features["inputs"], mark, target], 0)
        return {**features, "inputs": ids}, ids

    return dataset.map(plain(joined)), ({**shapes[0], "inputs": (None,)}, (None,))


def cifar10_no_augmentation_preprocess(dataset: Any, training: bool, shapes: Any) -> Result:
    """`image` as float32 from 0 to 1."""

    def scaled(features: Tensors, target: Any) -> tuple[Tensors, Any]:
        return {**features, "image": tf.cast(features["image"], tf.float32) / 255}, target

    return dataset.map(plain(scaled)), shapes


@configurable
def bair_robot_pushing_hparams(
    hparams: Any = None, video_num_input_frames: int = 1, video_num_target_frames: int = 15
) -> tuple[int, int] | None:
    """Sets the frame counts on `hparams`, or returns them if there is none.

    To change what a stream delivers, give `inputs` the settings of the same names.
    """
    if hparams is None:
        return video_num_input_frames, video_num_target_frames
    hparams.video_num_input_frames = video_num_input_frames
    hparams.video_num_target_frames = video_num_target_frames
    return None


def _frames_as_one_sequence(features: Tensors, targets: Any) -> tuple[Tensors, Any]:
    given, wanted = tf.reshape(features["inputs"], [-1]), tf.reshape(targets, [-1])
    pixels = tf.cast(tf.concat([given, wanted], 0), tf.int32)
    mask = tf.concat([tf.zeros_like(given, tf.float32), tf.ones_like(wanted, tf.float32)], 0)
    return {**features, "inputs": pixels, "targets": pixels, "mask": mask}, pixels


def bair_robot_pushing_preprocess(dataset: Any, training: bool, shapes: Any) -> Result:
    """A `preprocess_fun`: all frames as one int32 sequence, with no loss on the input frames."""
    flat = (sum(int(np.prod(shapes[0][name])) for name in ("inputs", "targets")),)
    flat_shapes = dict.fromkeys(("inputs", "targets", "mask"), flat)
    return dataset.map(plain(_frames_as_one_sequence)), (flat_shapes, flat)

"""NumPy streams of TFDS datasets and Tensor2Tensor problems: a replacement for trax's `inputs`.

A dataset's name that starts with `t2t_` is a Tensor2Tensor problem; any other is TFDS's.
"""

from tfinputs.recipes.streams import bindings
from tfinputs.recipes.streams.batching import input_fn, shuffle_and_batch_data
from tfinputs.recipes.streams.bundle import Inputs, inputs
from tfinputs.recipes.streams.datasets import (
    FeatureInfo,
    download_and_prepare,
    train_and_eval_dataset,
)
from tfinputs.recipes.streams.plain_datasets import batch_fn, dataset_to_stream
from tfinputs.recipes.streams.presets import (
    bair_robot_pushing_hparams,
    bair_robot_pushing_preprocess,
    c4_preprocess,
    cifar10_no_augmentation_preprocess,
    concat_preprocess,
    lm1b_preprocess,
    no_preprocess,
    wmt_concat_preprocess,
    wmt_preprocess,
)
from tfinputs.recipes.streams.settings import Settings
from tfinputs.recipes.toolkit import preparing

prepare = preparing.prepare

__all__ = [
    "FeatureInfo",
    "Inputs",
    "Settings",
    "bair_robot_pushing_hparams",
    "bair_robot_pushing_preprocess",
    "batch_fn",
    "c4_preprocess",
    "cifar10_no_augmentation_preprocess",
    "concat_preprocess",
    "dataset_to_stream",
    "download_and_prepare",
    "input_fn",
    "inputs",
    "lm1b_preprocess",
    "no_preprocess",
    "prepare",
    "shuffle_and_batch_data",
    "train_and_eval_dataset",
    "wmt_concat_preprocess",
    "wmt_preprocess",
]

bindings.register(
    *(batch_fn, inputs, shuffle_and_batch_data, train_and_eval_dataset),
    *(globals()[name] for name in __all__ if name.endswith(("_preprocess", "_hparams"))),
)

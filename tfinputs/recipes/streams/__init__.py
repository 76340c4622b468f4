"""NumPy streams of TFDS datasets and Tensor2Tensor problems: a replacement for trax's `inputs`.

A dataset's name that starts with `t2t_` is a Tensor2Tensor problem; any other is TFDS's.
"""

from tfinputs.recipes.streams.batching import input_fn, shuffle_and_batch_data
from tfinputs.recipes.streams.bundle import Inputs, inputs
from tfinputs.recipes.streams.datasets import (
    FeatureInfo,
    download_and_prepare,
    train_and_eval_dataset,
)
from tfinputs.recipes.streams.preprocessing import (
    bair_robot_pushing_hparams,
    bair_robot_pushing_preprocess,
)
from tfinputs.recipes.streams.settings import Settings
from tfinputs.recipes.toolkit import prepare

__all__ = [
    "FeatureInfo",
    "Inputs",
    "Settings",
    "bair_robot_pushing_hparams",
    "bair_robot_pushing_preprocess",
    "download_and_prepare",
    "input_fn",
    "inputs",
    "prepare",
    "shuffle_and_batch_data",
    "train_and_eval_dataset",
]

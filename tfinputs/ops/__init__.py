"""Ops: `op(batch, seeds)` in TensorFlow, on a whole batch, and random draws for your own."""

from tfinputs.ops.base import Op, TrainingOnly
from tfinputs.ops.boxes import Boxes
from tfinputs.ops.color import ColorJitter
from tfinputs.ops.crops import CenterCrop, RandomCrop, RandomFlip
from tfinputs.ops.draws import integers, normal, uniform
from tfinputs.ops.functions import Apply, ApplyPerExample
from tfinputs.ops.mixing import Mix, RandomErase
from tfinputs.ops.noise import AddNoise, RandomInteger, RandomNormal
from tfinputs.ops.policy import RandAugment
from tfinputs.ops.raw import DecodeRaw
from tfinputs.ops.resizing import DecodeImage, RandomResizedCrop, Resize, ResizeShortSide
from tfinputs.ops.shapes import PadOrTrim, Rename, Reshape, Select, Transpose
from tfinputs.ops.tables import Hash, Lookup, Stack
from tfinputs.ops.tokens import NextToken
from tfinputs.ops.values import Cast, CheckRange, Normalize, OneHot, Rescale
from tfinputs.ops.warping import RandomAffine

__all__ = [
    "AddNoise",
    "Apply",
    "ApplyPerExample",
    "Boxes",
    "Cast",
    "CenterCrop",
    "CheckRange",
    "ColorJitter",
    "DecodeImage",
    "DecodeRaw",
    "Hash",
    "Lookup",
    "Mix",
    "NextToken",
    "Normalize",
    "OneHot",
    "Op",
    "PadOrTrim",
    "RandAugment",
    "RandomAffine",
    "RandomCrop",
    "RandomErase",
    "RandomFlip",
    "RandomInteger",
    "RandomNormal",
    "RandomResizedCrop",
    "Rename",
    "Rescale",
    "Reshape",
    "Resize",
    "ResizeShortSide",
    "Select",
    "Stack",
    "TrainingOnly",
    "Transpose",
    "integers",
    "normal",
    "uniform",
]

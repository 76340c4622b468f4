"""Ops: `op(batch, seeds)` in TensorFlow, on a whole batch, and random draws for your own."""

from tfinputs.ops.base import Op
from tfinputs.ops.draws import integers, normal, uniform
from tfinputs.ops.functions import Apply, ApplyPerExample
from tfinputs.ops.noise import AddNoise, RandomInteger, RandomNormal
from tfinputs.ops.raw import DecodeRaw
from tfinputs.ops.shapes import PadOrTrim, Rename, Reshape, Select, Transpose
from tfinputs.ops.values import Cast, CheckRange, Normalize, OneHot, Rescale

__all__ = [
    "AddNoise",
    "Apply",
    "ApplyPerExample",
    "Cast",
    "CheckRange",
    "DecodeRaw",
    "Normalize",
    "OneHot",
    "Op",
    "PadOrTrim",
    "RandomInteger",
    "RandomNormal",
    "Rename",
    "Rescale",
    "Reshape",
    "Select",
    "Transpose",
    "integers",
    "normal",
    "uniform",
]

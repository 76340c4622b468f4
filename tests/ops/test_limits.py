"""Absurd arguments are refused at once, and row loops have a bound."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from tests.ops.helpers import padded, run, traced
from tfinputs import ConfigError, ops

NESTED = functools.reduce(lambda inner, _: [inner], range(10_000), 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ops.Resize("x", 10**6),
        lambda: ops.DecodeImage("x", size=(10**5, 10**4)),
        lambda: ops.ResizeShortSide("x", 10**5, crop=8),
        lambda: ops.RandomResizedCrop("x", 8, short_side=10**5),
        lambda: ops.RandomCrop("x", 8, padding=10**5),
        lambda: ops.OneHot("x", 2 * 10**9),
        lambda: ops.PadOrTrim("x", (10**5, 10**5)),
        lambda: ops.Reshape("x", (-1, 10**20)),
        lambda: ops.DecodeRaw("x", "uint8", (2**16, 2**16)),
        lambda: ops.RandomNormal("x", (1000,) * 3),
        lambda: ops.RandomInteger("x", 2**63),
        lambda: ops.Transpose("x", list(range(10**5))),
        lambda: ops.Normalize("x", np.broadcast_to(0.0, (10**5, 10**5)), 1),
        lambda: ops.Normalize("x", NESTED, 1),
        lambda: ops.Select(NESTED),
        lambda: functools.reduce(lambda op, _: ops.TrainingOnly(op), range(999), ops.Select("x")),
        lambda: ops.uniform([0], (10**5, 10**5)),
    ],
)
def test_an_absurd_argument_is_refused_against_a_limit(make):
    with pytest.raises(ConfigError, match="the limit of"):
        make()


def test_a_number_beyond_floats_is_refused():
    with pytest.raises(ConfigError, match="give a finite number"):
        ops.AddNoise("x", 10**400)


def test_large_arguments_that_users_bring_are_taken():
    assert ops.Resize("x", (4320, 7680)).size == (4320, 7680)
    assert ops.OneHot("x", 10**6).depth == 10**6
    assert ops.DecodeRaw("x", "uint8", (1024,) * 3).shape == (1024,) * 3


def test_a_row_loop_has_few_rows_in_progress_on_any_number_of_cores():
    batch = padded(x=[np.zeros((5, 6)), np.zeros((7, 8))])
    operations = traced([ops.Resize("x", 4)], batch).graph.get_operations()
    assert [op.get_attr("parallel_iterations") for op in operations if "While" in op.type] == [8]


def test_a_batch_of_no_rows_passes_through_loops_and_checks():
    steps = [
        ops.CheckRange("x", 0.25, 0.75),
        ops.ApplyPerExample(lambda example: {"x": tf.range(example["x"])}),
    ]
    tf.compat.v1.disable_tensor_equality()  # As under Estimator, where `==` compares identity.
    try:
        result = run(steps, {"x": np.zeros(0, np.int32)}, seeds=np.zeros(0, np.int64))
    finally:
        tf.compat.v1.enable_tensor_equality()
    assert result["x"].shape == (0, 0) and result["_length_x"].shape == (0,)

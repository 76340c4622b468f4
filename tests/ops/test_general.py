"""Ops on names, shapes and values."""

import dataclasses
import pickle

import numpy as np
import pytest

from tests.ops.helpers import padded, run, static_shape, strings
from tfinputs import ConfigError, DataError, ops

equal = np.testing.assert_equal
TEXT = padded(x=[[1, 0, 2], [3]], y=[7, 8])


def test_select_and_rename_carry_lengths():
    assert sorted(run([ops.Select("x")], TEXT)) == ["_length_x", "x"]
    assert sorted(run([ops.Select(["y"])], TEXT)) == ["y"]
    swapped = run([ops.Rename({"x": "y", "y": "x"})], TEXT)
    equal(swapped, {"y": TEXT["x"], "_length_y": [3, 1], "x": [7, 8]})


def test_pad_or_trim_is_static_and_keeps_real_lengths():
    equal(run([ops.PadOrTrim("x", 2)], TEXT), TEXT | {"x": [[1, 0], [3, 0]], "_length_x": [2, 1]})
    equal(run([ops.PadOrTrim("x", 4)], TEXT), TEXT | {"x": [[1, 0, 2, 0], [3, 0, 0, 0]]})
    assert static_shape([ops.PadOrTrim("x", 4)], TEXT, "x") == [2, 4]
    words = run([ops.PadOrTrim("x", 2)], {"x": strings(b"a")[None]})
    assert words["x"].tolist() == [[b"a", b""]] and list(words) == ["x"]
    images = run([ops.PadOrTrim("x", [2, 4])], padded(x=[np.ones((1, 5)), np.ones((3, 2))]))
    equal([images["_length_x"], images["x"].sum(2)], [[[1, 4], [2, 2]], [[4, 0], [2, 2]]])


def test_pad_or_trim_turns_all_padding_and_nothing_else_into_its_value():
    equal(run([ops.PadOrTrim("x", 4, -1)], TEXT), TEXT | {"x": [[1, 0, 2, -1], [3, -1, -1, -1]]})
    words = run([ops.PadOrTrim("x", 2, "<pad>")], {"x": strings(b"a")[None]})
    assert words["x"].tolist() == [[b"a", b"<pad>"]]
    for value in (-1, 0.5, "a", np.nan):
        with pytest.raises(ConfigError, match="uint8, which cannot hold"):
            run([ops.PadOrTrim("x", 2, value)], {"x": np.uint8([[1]])})


def test_a_training_only_op_keeps_its_draws_and_does_nothing_in_evaluation():
    batch, noise = {"x": np.zeros((3, 2), "f4")}, ops.AddNoise("x", 1.0)
    for op in (noise, lambda batch, seeds: {"x": ops.uniform(seeds, [2])}):
        equal(run([noise, ops.TrainingOnly(op)], batch), run([noise, op], batch))
        equal(run([ops.TrainingOnly(op)], batch, training=False), batch)


def test_padding_is_followed_through_static_shapes_and_transposes():
    batch = padded(x=[np.zeros((1, 3)), np.zeros((2, 3))])
    steps = [ops.PadOrTrim("x", 3), ops.Transpose("x", (1, 0)), ops.Normalize("x", -1, 1)]
    equal(run(steps, batch), {"x": [[[1, 0, 0]] * 3, [[1, 1, 0]] * 3], "_length_x": [1, 2]})
    batch = padded(x=[np.zeros((1, 3)), np.zeros((2, 4))])
    equal(run([ops.Transpose("x", (1, 0))], batch)["_length_x"], [[3, 1], [4, 2]])


def test_reshape():
    batch = {"x": np.arange(12).reshape(2, 6)}
    equal(run([ops.Reshape("x", [3, -1])], batch)["x"], batch["x"].reshape(2, 3, 2))
    equal(run([ops.Reshape("x", [])], {"x": [[4], [5]]})["x"], [4, 5])
    pairs = [ops.Reshape("x", [-1, 2])]
    result = run(pairs, padded(x=[[1, 2, 3, 4], [5, 6]]))
    equal(result, {"x": [[[1, 2], [3, 4]], [[5, 6], [0, 0]]], "_length_x": [2, 1]})
    with pytest.raises(DataError, match="has 3 values, which is not a multiple of 2"):
        run(pairs, TEXT)


@pytest.mark.parametrize(
    ("values", "stored", "wanted", "wrong"),
    [
        ([-(2**31), 2**31 - 1], "int64", "int32", 2**40),
        ([0, 255], "int32", "uint8", -1),
        ([0, 127], "uint8", "int8", 128),
        ([0, 2**63 - 1], "uint64", "int64", 2**63),
        ([0, 2**31 - 1], "uint32", "int32", 2**31),
        ([0, 5], "int8", "uint64", -5),
        ([0, 255], "float32", "uint8", 256),
        ([-(2**31), 1], "float32", "int32", 2**31),
        ([-(2**63), 1], "float64", "int64", 2**63),
        ([0, 1], "float16", "int32", np.nan),
    ],
)
def test_casts_never_wrap(values, stored, wanted, wrong):
    result = run([ops.Cast("x", wanted)], {"x": np.array(values, stored)})["x"]
    assert result.dtype == wanted and result.tolist() == list(map(int, values))
    shown = wrong if "int" in stored else ".*"
    with pytest.raises(DataError, match=f"'x' holds {shown}, which {wanted} cannot hold"):
        run([ops.Cast("x", wanted)], {"x": np.array([*values, wrong, *values], stored)})


@pytest.mark.parametrize("dtype", ["uint8", "int32", "float32", "float64"])
@pytest.mark.parametrize("ends", [(0, 1), (-1, 1), (-0.5, 0.5), (1, 0)])
def test_rescale_hits_both_ends(dtype, ends):
    result = run([ops.Rescale("x", *ends)], {"x": np.arange(256).astype(dtype)})["x"]
    assert result.dtype == ("float64" if dtype == "float64" else "float32")
    assert (result[0], result[-1]) == ends
    np.testing.assert_allclose(result, np.linspace(*ends, 256), atol=2e-7)


def test_a_byte_is_scaled_alike_wherever_it_lies_in_the_batch():
    batch = {"x": np.tile(np.arange(256, dtype=np.uint8), (3, 1))[:, 3:]}
    rows = run([ops.Normalize("x", 33.3, 78.6)], batch)["x"]
    equal(rows, rows[[0, 0, 0]])
    equal(run([ops.Normalize("x", 33.3, 78.6)], {"x": batch["x"][:1, :3]})["x"], rows[:1, :3])


def test_scaling_takes_other_ranges_and_channels_and_keeps_padding_zero():
    equal(run([ops.Rescale("x", -1, 1, (0, 2))], TEXT)["x"], [[0, -1, 1], [2, 0, 0]])
    equal(run([ops.Rescale("x", -1, 1, (0, 1))], {"x": [True, False]})["x"], [1, -1])
    for dtype in ("uint8", "int64"):
        batch = {"x": np.array([[[3, 10]]], dtype)}
        equal(run([ops.Normalize("x", [1, 2], [2, 4])], batch)["x"], [[[1, 2]]])
        equal(run([ops.Normalize("x", 2, 4)], batch)["x"], [[[0.25, 2]]])


def test_normalize_takes_statistics_for_channels_first():
    mean, batch = np.reshape([1, 3], (2, 1, 1)), {"x": np.full((2, 2, 1, 2), 5, "u1")}
    equal(run([ops.Normalize("x", mean, 2)], batch)["x"], [[[[2, 2]], [[1, 1]]]] * 2)
    with pytest.raises(ConfigError, match="does not end in 2 x 1 x 1"):
        run([ops.Normalize("x", mean, 2)], {"x": np.ones((2, 1, 2))})


def test_one_hot_checks_labels_and_leaves_padding_zero():
    result = run([ops.OneHot("x", 4)], TEXT)["x"]
    equal(result, np.eye(5, 4)[[[1, 0, 2], [3, 4, 4]]])
    for wrong in (3, -1):
        with pytest.raises(DataError, match=f"'y' holds {wrong}, which is outside 0 to 2"):
            run([ops.OneHot("y", 3)], {"y": [0, wrong]})


def test_check_range_includes_its_ends_and_ignores_padding():
    batch = padded(x=[[1, 9], [5]], y=np.float32([0, 0.1]))
    equal(run([ops.CheckRange("x", 1, 9), ops.CheckRange("y", -np.inf, 0.1)], batch), batch)
    with pytest.raises(DataError, match="'x' holds 9, which is outside 1 to 8"):
        run([ops.CheckRange("x", 1, 8), ops.Select("y")], batch)
    with pytest.raises(DataError, match="holds -?nan"):
        run([ops.CheckRange("x", 0, 1)], {"x": [0.0] * 40 + [np.nan] + [0.0] * 40})
    with pytest.raises(DataError, match="holds 7"):
        run([ops.CheckRange("x", 300, 400)], {"x": np.uint8([7])})


@pytest.mark.parametrize("dtype", ["uint8", "bool", "int16", "uint64", "float16", "float32"])
def test_decode_raw(dtype):
    arrays = (np.arange(12).reshape(2, 3, 2) % 5).astype(dtype)
    result = run([ops.DecodeRaw("x", dtype, [3, 2])], {"x": strings(*map(bytes, arrays))})["x"]
    assert result.dtype == dtype
    equal(result, arrays)


def test_decode_raw_of_varying_length_and_of_the_wrong_length():
    varying = [ops.DecodeRaw("x", "uint16", [-1])]
    result = run(varying, {"x": strings(b"\1\0\0\1", b"")})
    equal(result, {"x": [[1, 256], [0, 0]], "_length_x": [2, 0]})
    assert run(varying, {"x": strings(b"")})["x"].shape == (1, 0)
    with pytest.raises(DataError, match="'x' has 3 bytes.*a multiple of 2"):
        run(varying, {"x": strings(b"ab", b"abc")})
    with pytest.raises(DataError, match="'x' has 5 bytes.* take 4"):
        run([ops.DecodeRaw("x", "uint8", [2, 2])], {"x": strings(b"abcd", b"abcde")})


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (ops.Select("xx"), "no feature 'xx'. Did you mean 'x'"),
        (ops.Rename({"x": "y"}), "two features would be named 'y'"),
        (ops.Reshape("y", [2]), "of 1 values"),
        (ops.Reshape("x", [3]), "padding would be mixed"),
        (ops.Transpose("x", [1, 0]), "order of its 1 axes"),
        (ops.PadOrTrim("y", 3), "0 in all"),
        (ops.Normalize("y", [1, 2], 1), "does not end in 2"),
        (ops.Rescale("s", 0, 1), "holds strings.*DecodeImage"),
        (ops.DecodeImage("y"), "not one string"),
        (ops.RandomFlip("x"), r"Give \(height, width\)"),
    ],
)
def test_an_op_that_does_not_suit_the_batch_says_so(op, message):
    with pytest.raises(ConfigError, match=f"^{type(op).__name__}.*{message}"):
        run([op], TEXT | {"s": strings(b"a", b"b")})


# Each op with arguments as TOML gives them, and wrong values for some.
ARGUMENTS = {
    "Boxes": (["x", "y"], {"format": "yx", "of": "x", "along": ["y"]}),
    "Hash": (["x", 9], {"buckets": 1}),
    "Lookup": (["x", ["a"]], {"vocabulary": 3}),
    "RandomAffine": (["x"], {"scale": (0, 1), "axes": 0, "nearest": "y", "degrees": -1}),
    "Stack": ([["x", "y"]], {"into": "_z", "default": "0"}),
    "AddNoise": (["x", 1], {"stddev": -1, "training_only": "no"}),
    "Apply": ([dict], {"fn": "dict"}),
    "ApplyPerExample": ([dict], {"fn": None}),
    "Cast": (["x", "bfloat16"], {"dtype": "string", "key": 3}),
    "CenterCrop": ([["x"], [2, 3]], {"size": [1, 2, 3], "keys": []}),
    "CheckRange": (["x", 0, 1], {"low": 2, "high": float("nan")}),
    "ColorJitter": (["x"], {"hue": 0.6, "contrast": -1, "value_range": [1, 1]}),
    "DecodeImage": (["x", 3, [2, 2]], {"channels": 2, "size": 0}),
    "DecodeRaw": (["x", "int32", [2]], {"dtype": ">i4", "shape": [2, -1]}),
    "Mix": (["x", "y"], {"among": 1, "mixup": -1, "label": "x"}),
    "RandAugment": (["x"], {"magnitude": 31, "layers": 1.5}),
    "RandomErase": (["x"], {"rate": 2, "scale": [0, 1]}),
    "NextToken": (["x"], {"key": 3}),
    "Normalize": (["x", [0, 1], [1, 2]], {"std": [1, 0], "mean": []}),
    "OneHot": (["x", 3], {"depth": 2.5}),
    "PadOrTrim": (["x", [2, 3]], {"length": 0, "value": [1]}),
    "RandomCrop": ([["x", "y"], 2], {"keys": ["x", "x"], "padding": -1}),
    "RandomFlip": ([["x"]], {"rate": 2, "vertical": "yes"}),
    "RandomInteger": (["x", 3], {"count": 0, "key": "_x"}),
    "RandomNormal": (["x", [3]], {"shape": [-1]}),
    "RandomResizedCrop": (["x", [4, 4]], {"scale": [0, 1], "ratio": [2, 1], "short_side": 3}),
    "Rename": ([{"x": "y"}], {"names": {"x": "_mask"}}),
    "Rescale": (["x", 0, 1, [0, 9]], {"low": 1, "high": "1", "from_range": [3]}),
    "Reshape": (["x", [-1, 2]], {"shape": [-1, -1]}),
    "Resize": ([["x"], [2, 2]], {"nearest": ["y"]}),
    "ResizeShortSide": (["x", 4], {"crop": 5, "size": [4, 4]}),
    "Select": ([["x"]], {"keys": [1]}),
    "TrainingOnly": ([ops.Select("x")], {"op": ops.Select}),
    "Transpose": (["x", [1, 0]], {"axes": [1, 2]}),
}


@pytest.mark.parametrize(
    "name", [name for name in ops.__all__ if name[0].isupper() and name != "Op"]
)
def test_every_op_is_a_frozen_value_that_checks_its_arguments(name):
    arguments, wrong = ARGUMENTS[name]
    op = getattr(ops, name)(*arguments)
    assert len({op, pickle.loads(pickle.dumps(op)), dataclasses.replace(op)}) == 1
    for field, value in wrong.items():
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(op, field, value)
        with pytest.raises(ConfigError, match=f"^{name}"):
            dataclasses.replace(op, **{field: value})


def test_resize_takes_its_method_by_position():
    assert ops.Resize("x", 8, "bicubic", True) == ops.Resize(
        "x", 8, method="bicubic", antialias=True
    )

"""Everyday pipelines in which a mask, padding or a large number is easily spoiled."""

import numpy as np
import pytest
import tensorflow as tf

from tests.ops.helpers import padded, run
from tfinputs import Arrays, ConfigError, InputFn, ops

IMAGES = np.random.default_rng(0).integers(256, size=(4, 8, 8, 3), dtype=np.uint8)
MASKS = IMAGES[..., 0] % 3
TOKENS = padded(x=[[1, 2, 3], [5]])


def first(steps, label, values):
    source = Arrays({"image": IMAGES, label: values})
    return next(InputFn(source, batch_size=4, training=True, label=label, ops=steps).numpy())


def test_large_integers_keep_their_differences():
    times = {"x": 1_700_000_000 + np.arange(4)}
    assert run([ops.Normalize("x", 1_700_000_000, 2)], times)["x"].tolist() == [0, 0.5, 1, 1.5]
    scaled = run([ops.Rescale("x", 0, 1, (1_700_000_000, 1_700_000_004))], times)
    assert scaled["x"].tolist() == [0, 0.25, 0.5, 0.75]


@pytest.mark.parametrize("name", ["y", "mask"])
@pytest.mark.parametrize("form", [None, ops.Apply, ops.ApplyPerExample])
def test_a_label_for_each_pixel_is_flipped_with_its_image(name, form):
    later = [form(lambda given: {**given, name: given[name] * 1})] if form else []
    with pytest.raises(ConfigError, match="Name both in keys"):
        first([ops.RandomFlip("image"), *later], name, MASKS)
    features, labels = first([ops.RandomFlip(["image", name]), *later], name, MASKS)
    assert np.array_equal(features["image"][..., 0] % 3, labels)


def test_a_mask_of_floats_keeps_its_values():
    masks = MASKS.astype(np.float32)
    with pytest.raises(ConfigError, match="nearest='mask'"):
        first([ops.Resize(["image", "mask"], 5)], "mask", masks)
    _, labels = first([ops.Resize(["image", "mask"], 5, nearest="mask")], "mask", masks)
    assert set(labels.flat) == {0, 1, 2}


def test_the_id_of_a_landmark_is_no_coordinate():
    steps = [ops.OneHot("landmark_id", 4), ops.RandomFlip("image")]
    assert first(steps, "landmark_id", np.arange(4))[1].sum(axis=0).tolist() == [1] * 4


def test_padding_that_an_op_has_changed_becomes_the_value():
    steps = [ops.Apply(lambda batch: {**batch, "x": batch["x"] + 1}), ops.PadOrTrim("x", 4)]
    assert run(steps, TOKENS)["x"].tolist() == [[2, 3, 4, 0], [6, 0, 0, 0]]


def test_a_feature_made_of_a_padded_one_is_padded():
    def tag(given):
        return {**given, "y": given["x"] % 2}

    pad = ops.PadOrTrim("y", 4, value=-1)
    with pytest.raises(ConfigError, match="ApplyPerExample"):
        run([ops.Apply(tag), pad], TOKENS)
    tags = run([ops.ApplyPerExample(tag), pad], TOKENS)["y"]
    assert tags.tolist() == [[1, 0, 1, -1], [1, -1, -1, -1]]


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x[:, -1],
        lambda x: x[..., ::-1, :],
        lambda x: tf.image.resize(x, (2, 2)),
        lambda x: tf.image.resize(x, (2, 2), antialias=True),
        lambda x: tf.image.adjust_contrast(x, 0.5),
    ],
)
def test_what_depends_on_the_end_of_a_padded_axis_is_refused(change):
    batch = padded(x=[IMAGES[0], IMAGES[1, :5, :6]])
    with pytest.raises(ConfigError, match="takes padding for values"):
        run([ops.Apply(lambda given: {"x": change(given["x"])})], batch)


def test_the_channels_of_padded_images_may_be_reversed():
    batch = padded(x=[IMAGES[0], IMAGES[1, :5, :6]])
    result = run([ops.Apply(lambda given: {**given, "x": given["x"][..., ::-1]})], batch)
    assert np.array_equal(result["x"], batch["x"][..., ::-1])

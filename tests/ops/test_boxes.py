"""Boxes follow their image. Each box is painted in a channel of its own, and found again."""

import numpy as np
import pytest
import tensorflow as tf

import tfinputs
from tests.helpers import global_batches, real_rows
from tests.ops.helpers import encode, padded, run, traced
from tfinputs import ConfigError, DataError, InputFn, ops

equal, close = np.testing.assert_equal, np.testing.assert_allclose
BOXES = np.array([[0.0, 0.0, 0.2, 0.3], [0.3, 0.4, 0.7, 0.6], [0.8, 0.7, 1.0, 0.9]], np.float32)
DECLARED = ops.Boxes("boxes", along="classes")


def example(row):
    height, width, count = 60 + 10 * (row % 2), 90 - 10 * (row % 3), (row + 3) % 4
    image = np.zeros((height, width, 3), np.uint8)
    for channel, box in enumerate(BOXES[:count]):
        top, left, bottom, right = np.round(box * ([height, width] * 2)).astype(int)
        image[top:bottom, left:right, channel] = 255
    return {"image": image, "boxes": BOXES[:count], "classes": np.arange(count)}


def batch_of(rows):
    return padded(**{name: [example(row)[name] for row in range(rows)] for name in example(0)})


def require_painted(result, tolerance):
    """Checks each box against its paint, and returns how many there are."""
    for row, image in enumerate(result["image"]):
        height, width = result.get("_length_image", [image.shape[:2]] * 99)[row]
        count = result["_length_boxes"][row]
        assert result["_length_classes"][row] == count and not result["boxes"][row, count:].any()
        found = dict(zip(result["classes"][row, :count], result["boxes"][row], strict=False))
        for channel in range(3):
            y, x = np.nonzero(image[:, :, channel] > 150)
            if len(y):
                painted = [y.min(), x.min(), y.max() + 1, x.max() + 1]
                close(found[channel] * ([height, width] * 2), painted, atol=tolerance)
            elif channel in found:  # A sliver.
                assert min((found[channel][2:] - found[channel][:2]) * [height, width]) <= tolerance
    return result["_length_boxes"].sum()


@pytest.mark.parametrize(
    ("steps", "training", "drops"),
    [
        ([ops.RandomFlip("image", axes=(0, 1))], True, False),
        (
            [
                ops.Resize("image", (40, 64)),
                ops.RandomFlip("image"),
                ops.Normalize("image", [0] * 3, 1),
            ],
            True,
            False,
        ),
        ([ops.CenterCrop("image", 30)], True, True),
        ([ops.RandomCrop("image", 40, padding=9)], True, True),
        ([ops.RandomResizedCrop("image", 30)], True, True),
        ([ops.RandomResizedCrop("image", 30, short_side=60)], False, True),
        ([ops.PadOrTrim("image", (45, 100)), ops.RandomFlip("image")], True, True),
        ([ops.RandomAffine("image", scale=(1, 2), shift=0.2)], True, True),
        ([ops.RandomAffine("image", 30, (0.5, 0.6))], True, False),
    ],
)
def test_boxes_and_their_classes_follow_every_op_that_moves_pixels(steps, training, drops):
    batch = batch_of(12)
    count = require_painted(run([DECLARED, *steps], batch, training=training), 1.9)
    assert 0 < count < 18 if drops else count == 18


@pytest.mark.parametrize(
    ("form", "box", "expected"),
    [
        ("yxyx", [0.1, 0.3, 0.5, 0.9], [0.1, 0.0, 0.5, 0.9]),
        ("xyxy", [0.3, 0.1, 0.9, 0.5], [0.0, 0.1, 0.9, 0.5]),
        ("xywh", [0.3, 0.1, 0.6, 0.4], [0.0, 0.1, 0.9, 0.4]),
        ("cxcywh", [0.6, 0.3, 0.6, 0.4], [0.45, 0.3, 0.9, 0.4]),
    ],
)
def test_every_format_is_kept(form, box, expected):
    steps = [ops.Boxes("b", "x", form), ops.CenterCrop("x", 10), ops.RandomFlip("x", rate=1)]
    close(run(steps, {"x": np.zeros((1, 10, 20, 3)), "b": [box]})["b"], [expected], atol=1e-6)


@pytest.mark.slow
def test_boxes_follow_through_renaming_and_padding_on_any_number_of_hosts():
    steps = [
        DECLARED,
        ops.Rename({"image": "x", "classes": "y"}),
        ops.PadOrTrim("boxes", 4),
        ops.PadOrTrim("y", 5, -1),
        ops.RandomResizedCrop("x", 30),
        ops.Rename({"x": "image", "y": "classes"}),
    ]
    source = tfinputs.Indexable([example(row) for row in range(8)])
    train = InputFn(source, batch_size=8, training=True, ops=steps)
    (batch,) = global_batches(train, steps=1)
    equal(global_batches(train, hosts=2, steps=1), [batch])
    assert 0 < require_painted(batch, 1.9) == np.sum(batch["classes"] >= 0) < 12
    require_painted(real_rows(InputFn(source, batch_size=3, training=False, ops=steps)), 1.9)


def test_boxes_follow_an_image_that_is_still_a_jpeg():
    rows = [{**example(row), "image": encode(example(row)["image"])} for row in range(8)]
    steps = [DECLARED, ops.RandomResizedCrop("image", 30), ops.RandomFlip("image")]
    train = InputFn(tfinputs.Indexable(rows), batch_size=8, training=True, ops=steps)
    assert require_painted(next(train.numpy()), 1.9) > 0


def doubled(batch):
    return {**batch, "boxes": batch["boxes"] * 2}


def without_classes(batch):
    return {name: tf.identity(v) for name, v in batch.items() if "classes" not in name}


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([ops.Boxes("boxes")], "'classes' seems to have an entry for each box"),
        ([ops.RandomFlip("image"), DECLARED], "put ops.Boxes before"),
        ([DECLARED, ops.Transpose("image", (1, 0, 2))], "cannot follow"),
        ([DECLARED, ops.RandomAffine("image", axes=(0, 1, 2))], "cannot follow"),
        ([DECLARED, ops.Normalize("boxes", 0, 2), ops.RandomFlip("image")], "Declare them again"),
        ([DECLARED, ops.Apply(doubled), ops.CenterCrop("image", 9)], "Declare them again"),
        ([DECLARED, ops.ApplyPerExample(doubled), ops.RandomFlip("image")], "Declare them again"),
        ([DECLARED, ops.Apply(without_classes), ops.RandomFlip("image")], "Declare them again"),
        ([ops.Boxes("classes", along=[])], r"Give \(boxes, 4\)"),
    ],
)
def test_what_boxes_cannot_follow_is_refused(steps, message):
    with pytest.raises(ConfigError, match=message):
        run(steps, batch_of(4))


def on_image(function):
    return lambda batch, *_: {**batch, "image": function(batch["image"])}


def mirrored_if_bright(batch):
    bright = tf.reduce_max(batch["image"]) > 0
    return tf.cond(bright, lambda: on_image(tf.image.flip_left_right)(batch), lambda: dict(batch))


ONE = {name: value[None] for name, value in example(0).items()}
FLIP = on_image(tf.image.flip_left_right)


@pytest.mark.parametrize(
    "op",
    [
        FLIP,
        ops.Apply(FLIP),
        ops.Apply(tf.function(FLIP)),
        ops.Apply(on_image(lambda x: x[:, 5:])),
        ops.Apply(on_image(lambda x: tf.roll(x, 3, 2))),
        ops.Apply(on_image(lambda x: tf.concat([x, x], 2))),
        ops.Apply(on_image(tf.image.transpose)),
        ops.Apply(on_image(lambda x: tf.numpy_function(np.fliplr, [x], x.dtype))),
        ops.Apply(lambda b: {"x": b["image"][..., ::-1, :], "y": tf.cast(b["boxes"], tf.float16)}),
        ops.Apply(lambda batch: tf.map_fn(FLIP, dict(batch))),
        ops.ApplyPerExample(mirrored_if_bright),
        ops.TrainingOnly(ops.ApplyPerExample(on_image(lambda x: tf.pad(x, [[4, 0]] * 3)))),
    ],
)
def test_a_users_op_that_moves_pixels_and_not_their_boxes_is_refused(op):
    for later in ([], [ops.Apply(doubled)]):
        with pytest.raises(ConfigError, match="leaves its boxes 'boxes' where they were"):
            traced([DECLARED, op, *later], ONE)


def test_boxes_are_not_left_behind_by_an_image_that_a_users_op_has_renamed():
    renamed = ops.Apply(lambda b: {"x": b["image"], "boxes": b["boxes"]})
    with pytest.raises(ConfigError, match="leaves its boxes"):
        traced([DECLARED, renamed, ops.Apply(lambda b: {**b, "x": b["x"][:, ::-1]})], ONE)


def test_a_users_op_may_change_colours_or_move_the_boxes_itself():
    def mirrored(example):
        top, left, bottom, right = tf.unstack(example["boxes"], axis=1)
        return {**FLIP(example), "boxes": tf.stack([top, 1 - right, bottom, 1 - left], 1)}

    in_place = [
        lambda x: tf.image.adjust_contrast(x, 1.1),
        lambda x: tf.reverse(x[..., ::-1], [-1]),
        lambda x: tf.stack(tf.unstack(x, axis=-1), -1),
        lambda x: tf.maximum(x, tf.image.rgb_to_grayscale(x) // 2),
        lambda x: tf.image.resize(x, (30, 45), antialias=True),
        lambda x: 60 * tf.image.per_image_standardization(x) + 60,
    ]
    unseen = on_image(lambda x: tf.map_fn(lambda image: image + 1, x))
    steps = [
        DECLARED,
        *(ops.Apply(on_image(function)) for function in in_place),
        ops.Apply(unseen),
        DECLARED,
        ops.ApplyPerExample(mirrored),
        ops.Apply(lambda batch: tf.map_fn(mirrored, dict(batch))),
    ]
    assert require_painted(run(steps, ONE), 1.9) == 3


def test_boxes_in_pixels_and_lists_of_another_length_are_errors():
    batch = batch_of(4)
    with pytest.raises(DataError, match="counts pixels"):
        run([DECLARED], {**batch, "boxes": batch["boxes"] * 60})
    with pytest.raises(DataError, match="one entry for each box"):
        run([DECLARED], {**batch, "_length_classes": batch["_length_classes"][::-1]})

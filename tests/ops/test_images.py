"""Crops, flips, resizing, decoding and colour."""

import re

import numpy as np
import pytest
import tensorflow as tf

from tests.ops.helpers import (
    bilinear,
    decode,
    encode,
    padded,
    picture,
    run,
    static_shape,
    strings,
    traced,
)
from tfinputs import ConfigError, DataError, ops
from tfinputs._tf import as_error

close = np.testing.assert_allclose
equal = np.testing.assert_array_equal


def grid(height, width):
    """Returns an image whose pixel at (y, x) is (y + 1, x + 1), so that zero is padding."""
    return np.stack(np.mgrid[1 : height + 1, 1 : width + 1], -1).astype(np.uint8)


def test_center_crop_takes_each_rows_own_centre():
    assert run([ops.CenterCrop("x", [1, 2])], {"x": np.arange(20).reshape(1, 4, 5)})[
        "x"
    ].tolist() == [[[6, 7]]]
    batch, crop = padded(x=[grid(4, 9), grid(7, 3)]), [ops.CenterCrop("x", 2)]
    result = run(crop, batch)
    assert list(result) == ["x"] and static_shape(crop, batch, "x") == [2, 2, 2, 2]
    equal(result["x"], [grid(4, 9)[1:3, 3:5], grid(7, 3)[2:4, :2]])


@pytest.mark.parametrize("size", [2, 70])  # Gathered, and sliced in a loop.
def test_random_crop_reaches_every_real_place_with_one_draw_for_all_features(size):
    images = [grid(size + 1, size + 2), grid(size + 3, size)] * 40
    batch = padded(x=images, mask=[image[..., 0] * 3 + image[..., 1] for image in images])
    result = run([ops.RandomCrop(["x", "mask"], size)], batch)
    corners = result["x"][:, 0, 0].astype(int) - 1
    assert set(map(tuple, corners[::2])) == {(y, x) for y in range(2) for x in range(3)}
    assert set(map(tuple, corners[1::2])) == {(y, 0) for y in range(4)}
    equal(result["x"], grid(size, size) + corners[:, None, None])
    equal(result["mask"], result["x"][..., 0] * 3 + result["x"][..., 1])


def test_random_crop_with_padding_shifts_in_zeros_and_is_central_in_evaluation():
    batch, crop = {"x": np.ones((100, 3, 3), np.uint8)}, [ops.RandomCrop("x", 3, padding=1)]
    assert set(run(crop, batch)["x"].sum((1, 2))) == {4, 6, 9}
    equal(run(crop, batch, training=False)["x"], batch["x"])


def test_a_clip_has_one_crop_and_one_flip():
    clips = np.tile(grid(5, 6), (20, 3, 1, 1, 1))
    steps = [ops.RandomCrop("x", 4), ops.RandomFlip("x"), ops.RandomResizedCrop("x", 3)]
    result = run(steps, {"x": clips})["x"]
    assert result.shape == (20, 3, 3, 3, 2) and len(np.unique(result, axis=0)) > 10
    equal(result, result[:, [0, 0, 0]])


def test_clips_of_varying_length_keep_their_lengths():
    batch = padded(x=[np.tile(grid(4, 6), (n, 1, 1, 1)) for n in (1, 3)])
    result = run([ops.Resize("x", (2, 3)), ops.RandomCrop("x", 2), ops.RandomFlip("x")], batch)
    assert result["_length_x"].tolist() == [1, 3]
    assert result["x"].all((2, 3, 4)).tolist() == [[True, False, False], [True] * 3]


def test_an_image_smaller_than_the_crop_is_refused():
    with pytest.raises(ConfigError, match="RandomCrop.*'x' is 4 x 9, too small"):
        run([ops.RandomCrop("x", 5)], {"x": np.zeros((1, 4, 9))})
    for crop in (ops.CenterCrop("x", 4), ops.RandomCrop("x", 4)):
        with pytest.raises(DataError, match="'x' is 7 x 3, too small.*ResizeShortSide"):
            run([crop], padded(x=[grid(4, 9), grid(7, 3)]))


def test_features_that_share_a_crop_must_be_equally_large():
    with pytest.raises(ConfigError, match="'x' is 4 x 4, but its 'y' is 4 x 5"):
        run([ops.RandomCrop(["x", "y"], 2)], {"x": np.zeros((1, 4, 4)), "y": np.zeros((1, 4, 5))})
    batch = {"x": np.zeros((2, 4, 4)), **padded(y=[np.zeros((4, 4)), np.zeros((4, 5))])}
    for crop in (ops.RandomCrop, ops.RandomResizedCrop):
        with pytest.raises(DataError, match="'x' is 4 x 4, but its 'y' is 4 x 5"):
            run([crop(["x", "y"], 2)], batch)


@pytest.mark.parametrize("vertical", [False, True])
@pytest.mark.parametrize("shapes", [[(3, 4)], [(3, 5), (4, 3)]])
def test_flips_mirror_the_real_part_of_about_half_the_rows(shapes, vertical):
    images = [grid(*shapes[i % len(shapes)]) for i in range(200)]
    batch = padded(x=images, y=[image[..., 0] > image[..., 1] for image in images])
    flip = [ops.RandomFlip(["x", "y"], vertical=vertical)]
    result = run(flip, batch)
    flipped = result["x"][:, 0, 0].max(1) > 1
    assert 75 < flipped.sum() < 125
    mirrored = [np.flip(x, 1 - vertical) if f else x for x, f in zip(images, flipped, strict=True)]
    equal(result["x"], padded(x=mirrored)["x"])
    equal(result["y"], result["x"][..., 0] > result["x"][..., 1])
    np.testing.assert_equal(run(flip, batch, training=False), batch)


@pytest.mark.parametrize("shapes", [[(6, 9), (6, 9)], [(6, 9), (11, 5)]])
def test_resize_is_bilinear_on_each_rows_real_size_and_nearest_on_request(shapes):
    images = [picture(*shape) for shape in shapes]
    batch = padded(x=images, mask=[grid(*shape).astype(np.uint32) for shape in shapes])
    resize = [ops.Resize(["x", "mask"], (4, 7), nearest="mask")]
    result = run(resize, batch)
    assert sorted(result) == ["mask", "x"] and static_shape(resize, batch, "mask") == [2, 4, 7, 2]
    assert (result["x"].dtype, result["mask"].dtype) == (np.float32, np.uint32)
    close(result["x"], [bilinear(image, 4, 7) for image in images], atol=1e-3)
    assert result["mask"][0, :, 0, 0].tolist() == [1, 3, 4, 6]


def test_an_empty_image_cannot_be_resized():
    with pytest.raises(DataError, match="'x' is 0 x 3"):
        run([ops.Resize("x", 2)], padded(x=[np.ones((2, 3)), np.ones((0, 3))]))


def test_the_short_side_is_resized_in_integer_arithmetic():
    assert static_shape([ops.ResizeShortSide("x", 48)], {"x": np.zeros((1, 187, 187))}, "x") == [
        1,
        48,
        48,
    ]
    images = [picture(187, 187), picture(240, 320), picture(9, 4)]
    result = run([ops.ResizeShortSide("x", 48)], padded(x=images))
    assert result["_length_x"].tolist() == [[48, 48], [48, 64], [108, 48]]
    expected = [bilinear(x, *size) for x, size in zip(images, result["_length_x"], strict=True)]
    close(result["x"], padded(x=expected)["x"], atol=1e-2)


def test_a_strip_that_would_take_gigabytes_is_refused():
    files = strings(encode(picture(9, 9), "PNG"), encode(picture(1, 10_000), "PNG"))
    with pytest.raises(DataError, match="'x' is 1 x 10000, and would become over 65,536 long"):
        run([ops.ResizeShortSide("x", 256, crop=224)], {"x": files})


def test_short_side_with_a_crop_is_the_same_for_arrays_padded_arrays_and_files():
    image, resize = picture(240, 320), [ops.ResizeShortSide("x", 64, crop=64)]
    expected = bilinear(image, 64, 86)[:, 11:75]
    for batch in (
        {"x": image[None]},
        padded(x=[image, picture(300, 70)]),
        {"x": strings(encode(image, "PNG"))},
    ):
        close(run(resize, batch)["x"][0], expected, atol=1e-2)


KINDS = [("JPEG", "RGB"), ("JPEG", "L"), ("JPEG", "CMYK"), ("PNG", "RGB"), ("PNG", "L")]
KINDS += [("PNG", "RGBA"), ("PNG", "P"), ("GIF", "P"), ("BMP", "RGB"), ("BMP", "P")]
FILES = [encode(picture(40 + 3 * i, 70 - 4 * i, i), *kind) for i, kind in enumerate(KINDS)]


@pytest.mark.parametrize(("channels", "mode"), [(3, "RGB"), (1, "L"), (4, "RGBA")])
def test_every_kind_of_file_decodes_as_pillow_reads_it(channels, mode):
    result = run([ops.DecodeImage("x", channels, palette="colors")], {"x": strings(*FILES)})
    expected = padded(x=[np.atleast_3d(decode(file, mode)) for file in FILES])
    assert result["x"].dtype == np.uint8
    equal(result["_length_x"], expected["_length_x"])
    close(result["x"][:3].astype(int), expected["x"][:3], atol=7)  # TensorFlow's DCT is coarser.
    close(result["x"][3:].astype(int), expected["x"][3:], atol=channels == 1)


def test_decoding_to_a_size_is_static():
    batch, steps = {"x": strings(*FILES)}, [ops.DecodeImage("x", size=[8, 5])]
    assert static_shape(steps, batch, "x") == [len(FILES), 8, 5, 3]
    close(run(steps, batch)["x"], [bilinear(decode(file), 8, 5) for file in FILES], atol=7)


@pytest.mark.parametrize("training", [True, False])
def test_cropping_while_decoding_equals_cropping_afterwards(training):
    files, crop = FILES * 3, [ops.RandomResizedCrop("x", 21)]
    fused = run([ops.Select("x"), *crop], {"x": strings(*files)}, training=training)["x"]
    equal(fused, run([ops.DecodeImage("x"), *crop], {"x": strings(*files)}, training=training)["x"])
    if not training:
        close(fused[0], bilinear(decode(files[0]), 24, 42)[1:22, 10:31], atol=7)


@pytest.mark.parametrize("op", [ops.DecodeImage("x"), ops.RandomResizedCrop("x", 8)])
def test_what_is_no_image_is_an_error(op):
    function = traced([op], {"x": strings(*FILES[:2])})
    problems = {file: f"'x' has no JPEG .* its {len(file)} bytes" for file in (b"<html/>", b"")}
    problems |= dict.fromkeys((FILES[0][:40], FILES[3][:10], FILES[3][:200]), "cut short")
    for wrong, problem in problems.items():
        with pytest.raises(tf.errors.OpError) as error:
            function({"x": tf.constant([FILES[0], wrong])}, tf.zeros(2, tf.int64))
        assert re.search(problem, str(as_error(error.value)))


def boxes_of(op, height, width, rows):
    """Returns top, left, height and width, read from the corners of enlarged crops."""
    result = run([op], {"x": np.tile(grid(height, width), (rows, 1, 1, 1))})["x"].astype(int)
    return np.concatenate([result[:, 0, 0] - 1, result[:, -1, -1] - result[:, 0, 0] + 1], 1).T


def test_random_boxes_cover_their_scales_ratios_and_places():
    op = ops.RandomResizedCrop("x", 60, scale=[0.1, 0.4], ratio=[0.5, 2], nearest="x")
    top, left, height, width = boxes_of(op, 60, 60, 600)
    close(np.quantile(height * width / 3600, [0, 0.5, 1]), [0.1, 0.25, 0.4], atol=0.02)
    close(np.quantile(np.log2(width / height), [0, 0.5, 1]), [-1, 0, 1], atol=0.12)
    assert (top.min(), left.min(), (top + height).max(), (left + width).max()) == (0, 0, 60, 60)
    assert abs(np.corrcoef(top / (60 - height), left / (60 - width))[0, 1]) < 0.15


def test_where_no_box_fits_the_central_one_is_taken():
    op = ops.RandomResizedCrop("x", 12, scale=(0.9, 1), nearest="x")
    assert boxes_of(op, 6, 100, 2).T.tolist() == [[0, 46, 6, 8]] * 2
    assert boxes_of(op, 100, 1, 1).T.tolist() == [[49, 0, 1, 1]]


LUMA = np.array([0.299, 0.587, 0.114])
DULL = picture(6, 5) // 4 + 60  # Far from the ends of the range, so that nothing is clipped.


@pytest.mark.parametrize(
    ("argument", "centre"),
    [("brightness", 0), ("contrast", (DULL @ LUMA).mean()), ("saturation", DULL @ LUMA[:, None])],
)
def test_jitter_scales_the_distance_from_black_mean_grey_or_own_grey(argument, centre):
    batch = padded(x=[DULL] * 200 + [picture(7, 8)])
    result = run([ops.ColorJitter("x", **{argument: 0.4})], batch)["x"][:200]
    assert not result[:, 6:].any() and not result[:, :, 5:].any()
    before, after = DULL - centre, result[:, :6, :5] - centre
    factors = (before * after).sum((1, 2, 3)) / (before.astype(float) ** 2).sum()
    close(after, factors[:, None, None, None] * before, atol=0.01)
    close([factors.min(), factors.max()], [0.6, 1.4], atol=0.03)


def test_hue_turns_colours_and_keeps_their_luma():
    result = run([ops.ColorJitter("x", hue=0.25)], {"x": np.tile(DULL, (200, 1, 1, 1))})["x"]
    close(result @ LUMA - DULL @ LUMA, 0, atol=1e-3)

    def chroma(rgb):
        return 0.492 * (rgb[..., 2] - rgb @ LUMA) + 0.877j * (rgb[..., 0] - rgb @ LUMA)

    turns = chroma(result)[:, 0, 0] / chroma(DULL)[0, 0]
    close(np.abs(turns), 1, atol=1e-3)
    close(np.quantile(np.angle(turns), [0, 1]), [-np.pi / 2, np.pi / 2], atol=0.1)


def test_jitter_clips_serves_any_range_and_only_casts_in_evaluation():
    batch, strengths = {"x": np.tile(picture(32, 32), (30, 1, 1, 1))}, (0.9, 0.9, 0.9, 0.2)
    result = run([ops.ColorJitter("x", *strengths)], batch)["x"]
    assert (result.min(), result.max()) == (0, 255)
    jitter = ops.ColorJitter("x", *strengths, value_range=(-1, 1))
    close(run([jitter], {"x": batch["x"] / 127.5 - 1})["x"], result / 127.5 - 1, atol=1e-4)
    fixed = run([jitter], batch, training=False)["x"]
    assert fixed.dtype == np.float32 and (fixed == batch["x"]).all()
    grey = run([ops.ColorJitter("x", *strengths)], {"x": batch["x"][..., 0]})["x"]
    coloured = run([ops.ColorJitter("x", *strengths)], {"x": batch["x"][..., [0, 0, 0]]})["x"]
    close(grey, coloured[..., 1], atol=0.01)

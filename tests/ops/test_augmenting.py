"""RandAugment against Pillow, and RandomErase and Mix against their papers."""

import dataclasses

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

import tfinputs
from examples import photos
from tests.helpers import ROOT, global_batches, real_rows
from tests.ops.helpers import padded, picture, run, traced
from tfinputs import ConfigError, InputFn, hashing, ops
from tfinputs.ops.policy import OPERATIONS

equal, close = np.testing.assert_equal, np.testing.assert_allclose


def photo(height, width, channels=3):
    grain = np.random.default_rng(0).integers(-7, 8, (height, width, 3)) + np.array([0, 30, -20])
    return (picture(height, width) * 0.7 + 30 + grain).astype(np.uint8)[:, :, :channels]


def by_pillow(pixels, choice, magnitude):
    image = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[:, :, 0])
    level, grey = magnitude / 30 * (-1) ** (choice % 2), "#808080"

    def affine(*matrix):
        return image.transform(image.size, Image.AFFINE, matrix, fillcolor=grey)

    result = {
        "identity": lambda: image,
        "shear_x": lambda: affine(1, 0.3 * level, 0, 0, 1, 0),
        "shear_y": lambda: affine(1, 0, 0, 0.3 * level, 1, 0),
        "translate_x": lambda: affine(1, 0, int(150 / 331 * level * image.width), 0, 1, 0),
        "translate_y": lambda: affine(1, 0, 0, 0, 1, int(150 / 331 * level * image.height)),
        "rotate": lambda: image.rotate(30 * level, fillcolor=grey),
        "posterize": lambda: ImageOps.posterize(image, 8 - round(4 * abs(level))),
        "solarize": lambda: ImageOps.solarize(image, 255 * (1 - abs(level))),
        "autocontrast": lambda: ImageOps.autocontrast(image),
        "equalize": lambda: ImageOps.equalize(image),
    }.get(name := OPERATIONS[choice // 2])
    result = (
        result() if result else getattr(ImageEnhance, name.title())(image).enhance(1 + 0.9 * level)
    )
    return np.asarray(result).reshape(pixels.shape)


def choices_of(seeds, layer=0):
    return hashing.randint(hashing.fold(seeds, 0), 28, layer)


# A seed for each choice.
SEEDS = np.unique(choices_of(np.arange(500)), return_index=True)[1]


@pytest.mark.parametrize(
    ("shapes", "magnitude", "way"),
    [
        ([(30, 41)], 9, "DynamicStitch"),
        ([(30, 41, 1)], 30, "DynamicStitch"),
        ([(61, 72)], 17, "While"),
        ([(30, 41), (45, 22), (2, 1)], 9, "While"),
    ],
)
@pytest.mark.slow
def test_each_operation_of_randaugment_is_pillows(shapes, magnitude, way):
    images = [photo(*shape) for shape in shapes for _ in SEEDS]
    batch, op = padded(image=images), ops.RandAugment("image", 1, magnitude)
    assert any(way in node.type for node in traced([op], batch).graph.get_operations())
    result = run([op], batch, seeds=np.tile(SEEDS, len(shapes)))["image"]
    assert result.dtype == np.uint8 and len(SEEDS) == 28
    for row, (image, got) in enumerate(zip(images, result, strict=True)):
        (height, width, _), name = image.shape, OPERATIONS[row % 28 // 2]
        errors = np.abs(got[:height, :width].astype(int) - by_pillow(image, row % 28, magnitude))
        # Pillow blends in floats, and a turn or shear may fall either side of a pixel's edge.
        if name.startswith(("shear", "rotate")):
            assert np.mean(errors > 0) < 0.06, name
        else:
            assert errors.max() <= 1 and errors.mean() < 0.11, name
        assert not got[height:].any() and not got[:, width:].any()


@pytest.mark.slow
def test_randaugment_applies_its_layers_in_turn_to_all_frames_in_the_features_range():
    image, seeds = photo(24, 31), np.arange(40)
    steps = [ops.Rescale("video", -1, 1), ops.RandAugment("video", 3)]
    result, clips = (run(steps, {"video": [[image] * n] * 40})["video"] for n in (1, 2))
    equal(clips[:, 0], clips[:, 1])
    drawn = hashing.randint(hashing.fold(seeds, 1)[:, None], 28, np.arange(3))
    errors = []
    for choices, clip in zip(drawn, result, strict=True):
        expected = image
        for choice in choices:
            expected = by_pillow(expected, choice, 9)
        errors.append(np.abs((clip + 1) * 127.5 - expected).mean())
    assert np.median(errors) < 0.01 and max(errors) < 2


def test_boxes_follow_randaugment_and_masks_are_refused():
    image = np.zeros((40, 50, 3), np.uint8)
    image[12:24, 15:35] = 255
    batch = {"image": [image] * 12, "boxes": [[0.3, 0.3, 0.6, 0.7]] * 12}
    seeds = np.unique(hashing.randint(hashing.fold(np.arange(500), 1), 28), return_index=True)[1]
    result = run([ops.Boxes("boxes"), ops.RandAugment("image", 1, 15)], batch, seeds=seeds[:12])
    for pixels, box in zip(result["image"], result["boxes"], strict=True):
        y, x = np.nonzero(pixels[:, :, 0] == 255)
        close(box * [40, 50, 40, 50], [y.min(), x.min(), y.max() + 1, x.max() + 1], atol=1)
    source = tfinputs.Arrays({"image": image[None], "mask": image[None, :, :, 0]})
    with pytest.raises(ConfigError, match="'mask' would no longer match 'image'. Leave this op"):
        InputFn(source, batch_size=1, training=True, label="mask", ops=[ops.RandAugment("image")])


def test_erasing_fills_one_rectangle_of_the_drawn_area_with_uniform_noise():
    op = ops.RandomErase("x", 0.5, scale=(0.1, 0.3), ratio=(1, 2), value_range=(0, 1))
    result = run([op], {"x": np.full((600, 40, 50, 3), -1, np.float32)})["x"]
    erased = result[(result >= 0).any((1, 2, 3))] >= 0
    heights, widths = erased.any((2, 3)).sum(1), erased.any((1, 3)).sum(1)
    equal(erased.sum((1, 2, 3)), heights * widths * 3)
    assert abs(len(erased) - 300) < 40 and erased.any((0, 1)).all() and erased.any((0, 2)).all()
    close(np.quantile(heights * widths / 2000, [0, 0.5, 1]), [0.1, 0.2, 0.3], atol=0.02)
    close(np.quantile(heights / widths, [0, 0.5, 1]), [1, 2**0.5, 2], atol=0.1)
    noise = result[result >= 0]
    close(np.quantile(noise, [0, 0.25, 0.5, 1]), [0, 0.25, 0.5, 1], atol=0.01)
    assert abs(np.corrcoef(noise[1:], noise[:-1])[0, 1]) < 0.01


def test_erasing_keeps_to_each_channels_range_and_each_rows_real_size():
    steps = [ops.Normalize("x", [0, 100, 255], 255), ops.RandomErase("x", 1, scale=(0.3, 0.5))]
    images = [np.zeros((side, 90 - side, 3), np.uint8) for side in (60, 30)]
    result = run(steps, padded(x=images))["x"]
    close(result[0, :, :30].max((0, 1)), [1, 155 / 255, 0], atol=0.01)
    assert not result[0, :, 30:].any() and not result[1, 30:].any()
    equal(run(steps, {"x": images[1:]}, seeds=[1])["x"][0], result[1, :30])
    first = run([steps[0], ops.Transpose("x", (2, 0, 1)), steps[1]], {"x": images[:1]})["x"]
    close(first.max((0, 2, 3)), [1, 155 / 255, 0], atol=0.01)


def mixed(op, rows):
    """Returns what `op` makes of plain images whose value and class are their place in a run."""
    places = np.arange(rows) % op.among
    images = np.broadcast_to(places[:, None, None, None], (rows, 20, 30, 1)).astype(np.uint8)
    result = run([ops.OneHot("y", op.among), op], {"x": images, "y": places})
    close(result["x"].mean((1, 2, 3)), result["y"] @ np.arange(op.among), atol=1e-4)
    close(result["y"].sum(1), 1, atol=1e-6)
    return result["x"][..., 0], places[:, None, None], result["y"][np.arange(rows), places]


@pytest.mark.parametrize("alpha", [0.2, 0.8, 8])
def test_mixup_averages_images_and_labels_by_a_weight_from_the_beta_distribution(alpha):
    images, _, weights = mixed(ops.Mix("x", "y", alpha, 0, among=4), 8000)
    assert not np.ptp(images, axis=(1, 2)).any()
    expected, shares = (
        np.random.default_rng(0).beta(alpha, alpha, 10**5),
        np.linspace(0.02, 0.98, 25),
    )
    close(*((values[:, None] < shares).mean(0) for values in (weights, expected)), atol=0.02)


def test_cutmix_pastes_a_rectangle_and_weighs_the_labels_by_its_area():
    images, places, weights = mixed(ops.Mix("x", "y", 0, 1), 4000)
    pasted = images != places
    equal(pasted.sum((1, 2)), pasted.any(1).sum(1) * pasted.any(2).sum(1))
    close(weights, 1 - pasted.mean((1, 2)), atol=1e-6)
    rng, area = np.random.default_rng(0), 1
    share = np.sqrt(1 - rng.beta(1, 1, 10**5))
    for side in (20, 30):  # As in the paper's algorithm.
        centre, half = rng.uniform(0, side, 10**5), side * share / 2
        area *= (np.minimum(centre + half, side) - np.maximum(centre - half, 0)) / side
    close(np.quantile(1 - weights, [0.2, 0.5, 0.8]), np.quantile(area, [0.2, 0.5, 0.8]), atol=0.03)
    images, _, _ = mixed(ops.Mix("x", "y"), 4000)
    assert 0.45 < np.mean(np.ptp(images, axis=(1, 2)) > 0) < 0.53


def test_smoothing_spreads_a_share_over_all_classes_but_not_over_padding():
    result = run([ops.OneHot("y", 4, 0.2)], padded(y=[[1, 3], [0]]))["y"]
    close(result, [[[0.05, 0.85, 0.05, 0.05], [0.05] * 3 + [0.85]], [[0.85] + [0.05] * 3, [0] * 4]])


RECIPE = [
    ops.RandomAffine("image", 10),
    ops.RandAugment("image"),
    ops.Normalize("image", [120, 110, 100], 60),
    ops.RandomErase("image", 0.5),
    ops.OneHot("label", 12, smoothing=0.1),
    ops.Mix("image", "label", among=2),
]


@pytest.mark.parametrize(
    ("side", "steps"),
    [
        (13, RECIPE[2:]),
        *(pytest.param(side, RECIPE, marks=pytest.mark.slow) for side in (13, 67)),
    ],
)
@pytest.mark.slow
def test_the_recipe_is_identical_on_any_number_of_hosts_and_off_in_evaluation(side, steps):
    images = np.stack([picture(side, side, seed) for seed in range(12)])
    source = tfinputs.Arrays({"image": images, "label": np.arange(12)})
    train = InputFn(source, batch_size=4, training=True, ops=steps)
    whole = global_batches(train, steps=6)
    equal(global_batches(dataclasses.replace(train, start_step=1), hosts=2, steps=5), whole[1:])
    with pytest.raises(ConfigError, match="a batch has 1 rows, so a run of 2 would be cut"):
        global_batches(train, hosts=4, steps=1)
    result = real_rows(InputFn(source, batch_size=5, training=False, ops=steps))
    close(result["image"], (images - [120.0, 110, 100]) / 60, atol=1e-6)
    equal(result["label"], np.eye(12))


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"x": np.zeros((8, 5, 5)), "y": np.arange(8)}, "Put ops.OneHot before"),
        ({"x": np.zeros((8, 5, 5)), "y": np.zeros((8, 5, 5, 2))}, "Give cutmix=0"),
        (padded(x=[np.zeros((5, n)) for n in range(1, 9)], y=np.zeros(8)), "varies in size"),
    ],
)
def test_what_cannot_be_mixed_is_refused(batch, message):
    with pytest.raises(ConfigError, match=message):
        run([ops.Mix("x", "y")], batch)


@pytest.mark.slow
def test_the_modern_imagenet_config_serves_training_and_evaluation(tmp_path, monkeypatch):
    (tmp_path / "train").mkdir()
    photos.write_patterns(tmp_path / "train")
    monkeypatch.setenv("DATA_DIR", str(tmp_path))
    config, small = ROOT / "configs/imagenet_modern.toml", ["input.batch_size=8"]
    features, labels = next(tfinputs.load_config(config, overrides=small).numpy())
    assert features["image"].shape == (8, 224, 224, 3) and np.abs(features["image"]).max() < 2.7
    close([labels.sum(1), labels[:, 3:].sum(1)], [[1] * 8, [0.0997] * 8], atol=1e-5)
    test = tfinputs.load_config(config, overrides=[*small, "input.training=false"])
    equal(next(test.numpy())[1], np.eye(1000)[[0] * 8])


@pytest.mark.slow
def test_the_example_learns_from_a_class_folder(tmp_path):
    assert photos.train(photos.write_patterns(tmp_path), size=24, steps=100) > 0.9

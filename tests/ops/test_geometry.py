"""Affine maps, resizing methods and EXIF orientation, against Pillow and by hand."""

import io
import itertools

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.ops.helpers import padded, picture, run, strings
from tfinputs import ConfigError, hashing, ops

equal, close = np.testing.assert_equal, np.testing.assert_allclose


def noise(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def by_channel(function, image):
    """Applies Pillow to each channel as floats, so that it does not round."""
    planes = [Image.fromarray(plane) for plane in np.moveaxis(image, 2, 0).astype(np.float32)]
    return np.stack([function(plane) for plane in planes], 2)


@pytest.mark.parametrize("sides", [[(12, 17)] * 3, [(33, 40)] * 3, [(12, 17), (20, 9), (5, 6)]])
def test_an_affine_map_is_pillows_for_the_drawn_angle_scale_and_shift(sides):
    images = [picture(*side, seed) for seed, side in enumerate(sides)]
    masks = [noise(*side) for side in sides]
    fills = {"image": 7, "mask": 255}
    op = ops.RandomAffine(["image", "mask"], 40, (0.7, 1.4), 0.2, nearest="mask", fill=fills)
    result = run([op], padded(image=images, mask=masks))
    assert (result["image"].dtype, result["mask"].dtype) == (np.float32, np.uint8)
    for row, (height, width) in enumerate(sides):
        seed = hashing.fold(row, 0)
        scale = 0.7 + 0.7 * hashing.uniform(seed)[0]
        down, right = 0.4 * hashing.uniform(seed, [1, 2**32 + 1]) - 0.2
        angle = np.radians(np.linspace(-40, 40, 4097)[hashing.randint(seed, 4097, 2)[0]])
        cos, sin = np.cos(angle) * scale, np.sin(angle) * scale
        forward = [[cos, sin, width * (0.5 + right)], [-sin, cos, height * (0.5 + down)], [0, 0, 1]]
        to_centre = [[1, 0, -width / 2], [0, 1, -height / 2], [0, 0, 1]]
        arguments = (
            (width, height),
            Image.AFFINE,
            np.linalg.inv(np.dot(forward, to_centre))[:2].ravel(),
        )
        expected = by_channel(
            lambda plane, a=arguments: plane.transform(*a, Image.BILINEAR, fillcolor=7), images[row]
        )
        close(result["image"][row, :height, :width], expected, atol=0.01)
        expected = Image.fromarray(masks[row]).transform(*arguments, fillcolor=255)
        assert np.mean(result["mask"][row, :height, :width] != expected) < 0.005
        assert not result["image"][row, height:].any() and not result["mask"][row, :, width:].any()


def test_a_volume_turns_rigidly_about_its_centre_and_its_labels_go_with_it():
    # Each voxel holds its own coordinates, which linear interpolation keeps exactly.
    places = np.indices((12, 14, 16), np.float32)
    batch = {"raw": [places] * 4, "label": [np.arange(places[0].size).reshape(12, 14, 16)] * 4}
    keys, axes = ["raw", "label"], (-3, -2, -1)
    op = ops.RandomAffine(keys, 30, (2, 2), axes=axes, nearest="label")
    result = run([op], batch)
    centred = (places.reshape(3, -1).T - [5.5, 6.5, 7.5]) / 2
    turns = []
    for raw, label in zip(result["raw"], result["label"], strict=True):
        sources = raw.reshape(3, -1).T - [5.5, 6.5, 7.5]
        inner = np.linalg.norm(centred, axis=1) < 5
        turns.append(turn := np.linalg.lstsq(centred[inner], sources[inner], rcond=None)[0])
        close(centred[inner] @ turn, sources[inner], atol=1e-4)
        close([*(turn @ turn.T).ravel(), np.linalg.det(turn)], [*np.eye(3).ravel(), 1], atol=1e-4)
        assert (
            np.abs(np.unravel_index(label, label.shape) - raw).reshape(3, -1)[:, inner].max()
            < 0.501
        )
    assert np.all(np.ptp(turns, axis=0)[~np.eye(3, dtype=bool)] > 0.05)
    in_plane = run([ops.RandomAffine("raw", (30, 0, 0), (2, 2), axes=axes)], batch)["raw"]
    close(in_plane[:, 0], [5.5 + (places[0] - 5.5) / 2] * 4, atol=1e-4)
    equal(run([op], batch, training=False), {name: np.array(v) for name, v in batch.items()})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ops.RandomAffine("image", (-10, 10)), "Give one number"),
        (lambda: ops.RandomAffine("image", shift=8), "share of a side"),
        (lambda: ops.RandomAffine("image", axes=(0, 2)), "follow one another"),
        (lambda: ops.RandomAffine(["image", "mask"], 10), "nearest='mask'"),
        (lambda: ops.RandomAffine(["image", "mask"], nearest="mask", fill=9), "dict by feature"),
        (lambda: ops.RandomAffine("mask", nearest="mask", fill=-1), "cannot hold the fill"),
        (lambda: ops.RandomAffine(["image", "small"]), "differ in size"),
        (lambda: ops.Resize("image", 4, method="nearest"), "name the feature in nearest"),
        (lambda: ops.RandomResizedCrop("image", 4, orient=True), "decoded already"),
    ],
)
def test_what_would_be_wrong_is_refused(make, message):
    batch = {"image": noise(1, 8, 8, 3), "mask": noise(1, 8, 8), "small": noise(1, 6, 8, 3)}
    with pytest.raises(ConfigError, match=message):
        run([make()], batch)


@pytest.mark.parametrize("method", ["bilinear", "bicubic"])
def test_antialiased_resizing_is_pillows_in_every_op_that_resizes(method):
    image, how = noise(40, 60, 3), {"method": method, "antialias": True}
    Image.fromarray(image).save(file := io.BytesIO(), "PNG")
    batch = {"a": [image], "b": [image], "c": strings(file.getvalue()), "d": [image], "e": [image]}
    steps = [
        ops.Resize("a", (10, 15), **how),
        ops.ResizeShortSide("b", 10, **how),
        ops.DecodeImage("c", size=(10, 15), **how),
        ops.RandomResizedCrop("d", (10, 15), scale=(1, 1), ratio=(1.5, 1.5), **how),
        ops.Resize("e", (90, 70), method=method),  # Enlarging needs no antialiasing.
    ]
    for value in run(steps, batch).values():
        size, kind = value.shape[2:0:-1], Image.Resampling[method.upper()]
        expected = by_channel(lambda plane, s=size, k=kind: plane.resize(s, k), image)
        close(value[0], expected.clip(0, 255), atol=0.01)
    central = ops.RandomResizedCrop("a", 10, short_side=10, **how)
    equal(run([central], batch, training=False)["a"], run(steps[:1], batch)["a"][:, :, 2:12])


def tagged(orientation, kind, endian):
    exif = Image.Exif()
    exif.endian, exif[0x010F], exif[0x0112] = endian, "maker", orientation
    image = Image.fromarray(picture(16, 24))
    image.save(file := io.BytesIO(), kind, exif=exif, quality=98, subsampling=0)
    return file.getvalue()


@pytest.mark.slow
def test_orient_turns_images_upright_as_pillow_does():
    files = [tagged(*case) for case in itertools.product(range(10), ["JPEG", "PNG"], "<>")]
    Image.fromarray(picture(16, 24)).save(plain := io.BytesIO(), "JPEG", quality=98, subsampling=0)
    files += [plain.getvalue(), tagged(6, "JPEG", "<").replace(b"II*\0\x08\0", b"II*\0\xff\xff")]
    upright = [np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(f)))) for f in files[:-1]]
    pixels, encoded = padded(x=[*upright, upright[-1]]), {"x": strings(*files)}
    result = run([ops.DecodeImage("x", orient=True)], encoded)
    equal(result["_length_x"], pixels["_length_x"])
    close(result["x"].astype(int), pixels["x"], atol=6)
    for training in (True, False):
        got = run([ops.RandomResizedCrop("x", 8, orient=True)], encoded, training=training)
        close(
            got["x"], run([ops.RandomResizedCrop("x", 8)], result, training=training)["x"], atol=1
        )
    equal(run([ops.DecodeImage("x")], encoded)["_length_x"], [[16, 24]] * len(files))

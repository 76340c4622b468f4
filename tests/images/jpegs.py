"""JPEGs of every kind, written by Pillow. Nothing here imports TensorFlow."""

import io

import numpy as np
from PIL import Image


def picture(height, width, seed=0):
    """Returns RGB with smooth parts, noise and saturated edges."""
    rng = np.random.default_rng(seed)
    coarse = rng.integers(256, size=(height // 9 + 2, width // 9 + 2, 3), dtype=np.uint8)
    pixels = np.array(Image.fromarray(coarse).resize((width, height), Image.BICUBIC))
    pixels[: height // 3] ^= rng.integers(32, size=pixels[: height // 3].shape, dtype=np.uint8)
    pixels[:, : width // 4] = 255 * rng.integers(2, size=(height, width // 4, 3), dtype=np.uint8)
    return pixels


def encoded(pixels, mode="RGB", kind="JPEG", **options):
    Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def _with_frame(file, place, values):
    at = file.index(b"\xff\xc0") + place
    return file[:at] + values + file[at + len(values) :]


def _halved_downwards(pixels):
    """Returns 4:4:0, which Pillow cannot write. Its MCUs are those of 4:2:2, stood on end."""
    height, width = pixels.shape[:2]
    lying = np.resize(pixels, (-(-height // 16) * 8, -(-width // 8) * 16, 3))
    sides = height.to_bytes(2, "big") + width.to_bytes(2, "big")
    return _with_frame(encoded(lying, subsampling=1), 5, sides + b"\3\1\x12")


def _with_thumbnail(pixels):
    file, small = encoded(pixels), b"Exif\0\0" + encoded(picture(8, 8))
    return file[:2] + b"\xff\xe1" + (len(small) + 2).to_bytes(2, "big") + small + file[2:]


# What the compiled module decodes itself.
PLAIN = {
    "4:4:4": lambda pixels: encoded(pixels, subsampling=0, quality=92),
    "4:2:2": lambda pixels: encoded(pixels, subsampling=1),
    "4:2:0": lambda pixels: encoded(pixels, subsampling=2, quality=90),
    "4:4:0": _halved_downwards,
    "grey": lambda pixels: encoded(pixels, "L"),
    "grey with factors": lambda pixels: _with_frame(encoded(pixels, "L"), 11, b"\x22"),
    "quality 100": lambda pixels: encoded(pixels, subsampling=0, quality=100),
    "quality 1": lambda pixels: encoded(pixels, quality=1),
    "16-bit tables": lambda pixels: encoded(pixels, qtables=[[3, *[300] * 63]] * 2),
    "optimised": lambda pixels: encoded(pixels, optimize=True, quality=97),
    "restarts": lambda pixels: encoded(pixels, restart_marker_blocks=3),
    "restarts by row": lambda pixels: encoded(pixels, subsampling=0, restart_marker_rows=1),
    "trailing bytes": lambda pixels: encoded(pixels) + b"\0\xff\xd8more\0",
    "thumbnail": _with_thumbnail,
}

OTHERS = {
    "progressive": lambda pixels: encoded(pixels, progressive=True),
    "CMYK": lambda pixels: encoded(pixels, "CMYK"),
    "stored as RGB": lambda pixels: encoded(pixels, keep_rgb=True),
    "garbage before the end": lambda pixels: encoded(pixels)[:-2] + b"\xff\xff\xff\xd9",
    "a scan that ends early": lambda pixels: encoded(pixels, quality=95)[:-9] + b"\xff\xd9",
    "PNG": lambda pixels: encoded(pixels, kind="PNG"),
    "palette PNG": lambda pixels: encoded(pixels, "P", "PNG"),
    "GIF": lambda pixels: encoded(pixels, "P", "GIF"),
    "BMP": lambda pixels: encoded(pixels, kind="BMP"),
}


def random_box(rng, height, width):
    top, bottom = sorted(rng.choice(height + 1, 2, replace=False))
    left, right = sorted(rng.choice(width + 1, 2, replace=False))
    return [top, left, bottom - top, right - left]

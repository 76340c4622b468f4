"""Reads the image files that a recipe's writer starts from."""

from __future__ import annotations

import io
import pathlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from tfinputs import DataError, Resources
from tfinputs.recipes.toolkit import Path, image_catalogue, parallel_map, thread_count

# Not all that Pillow knows: for some, such as EPS, it would run another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_FAILURES = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


def visible(folder: pathlib.Path) -> list[pathlib.Path]:
    """Returns what a folder holds, sorted by name, but for hidden files."""
    return sorted(path for path in folder.iterdir() if not image_catalogue.is_hidden(path.name))


def on_all_cores(function: Callable[..., Any], *columns: Iterable[Any]) -> list[Any]:
    """Like `map`, on threads: Pillow releases the GIL while it decodes and resizes."""
    rows = zip(*columns, strict=True)
    return parallel_map(lambda row: function(*row), rows, thread_count(Resources()))


def read_rgb(path: Path, data: bytes | None = None) -> Image.Image:
    """Returns an image, told by content, upright and as 8-bit RGB. `data` is the file, if read."""
    try:
        with Image.open(path if data is None else io.BytesIO(data), formats=_FORMATS) as file:
            # A camera's JPEG may hold further views of its picture, which Pillow calls MPO.
            if file.format != "MPO" and getattr(file, "is_animated", False):
                raise ValueError("it holds several frames, and each needs a file of its own")
            if file.mode == "F" or (file.mode, file.format) == ("I", "TIFF"):
                raise ValueError("its values have no fixed range, as those of 8 or 16 bits do")
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # 16 bits, which `convert` would clip to white.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return image.convert("RGB")
    except _FAILURES as error:
        raise DataError(
            f"Cannot read the image {path}: {error}. Save it as a JPEG or PNG, or remove it."
        ) from None

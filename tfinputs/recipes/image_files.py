"""Finds and reads the image files that a recipe's writer starts from."""

from __future__ import annotations

import io
import mimetypes
import pathlib

import numpy as np
from PIL import Image, ImageOps

from tfinputs import DataError
from tfinputs.recipes.toolkit import Path, image_catalogue

# Not all that Pillow knows: for some, such as EPS, it would run another program.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")

_FAILURES = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


def visible(folder: pathlib.Path) -> list[pathlib.Path]:
    """Returns what a folder holds, sorted by name, but for hidden files."""
    found = (path for path in folder.iterdir() if not image_catalogue.is_hidden(path.name))
    return sorted(found, key=lambda path: path.name)


def media_type(path: pathlib.Path) -> str:
    """Returns what a file's name says that it is: "image", "video", "text" and so on, or ""."""
    return (mimetypes.guess_type(f"x{path.suffix.lower()}")[0] or "").partition("/")[0]


def is_image(path: pathlib.Path) -> bool:
    """Returns whether a file is an image by its name or its content, even one we cannot read."""
    if not path.exists():
        raise DataError(f"The link {path} leads nowhere. Mend it or remove it.")
    return path.is_file() and image_catalogue.is_image(str(path))


def files_below(top: pathlib.Path) -> list[pathlib.Path]:
    """Returns the visible files in `top` and below it, sorted, taking each folder once."""
    names = image_catalogue.walk(str(top))[0]
    return sorted((top / name for name in names), key=lambda path: path.parts)


def read_rgb(path: Path, data: bytes | None = None) -> Image.Image:
    """Returns an image, told by content, upright and as 8-bit RGB. `data` is the file, if read."""
    try:
        with Image.open(path if data is None else io.BytesIO(data), formats=FORMATS) as file:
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

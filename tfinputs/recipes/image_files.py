"""Finds and reads the image files that a recipe's writer starts from."""

from __future__ import annotations

import mimetypes
import pathlib
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageOps

from tfinputs import DataError
from tfinputs.recipes.toolkit import Path

# Not all that Pillow knows: for some, such as EPS, it would run another program.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")

# Suffixes of images that the system's table of media types may lack.
_SUFFIXES = {".webp", ".jfif", ".pgm", ".avif", ".heic", ".jp2", ".jxl", ".exr", ".tga", ".dcm"}
_FAILURES = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


def visible(folder: pathlib.Path) -> list[pathlib.Path]:
    """Returns what a folder holds, sorted by name, but for hidden files."""
    found = (path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))
    return sorted(found, key=lambda path: path.name)


def media_type(path: pathlib.Path) -> str:
    """Returns what a file's name says that it is: "image", "video", "text" and so on, or ""."""
    suffix = path.suffix.lower()
    kind = "image" if suffix in _SUFFIXES else mimetypes.guess_type(f"x{suffix}")[0] or ""
    return kind.partition("/")[0]


def is_image(path: pathlib.Path) -> bool:
    """Returns whether a file is an image by its name or its content, even one we cannot read."""
    if not path.exists():
        raise DataError(f"The link {path} leads nowhere. Mend it or remove it.")
    if not path.is_file() or media_type(path) == "image":
        return path.is_file()
    with path.open("rb") as file:
        if file.read(4).startswith((b"\xff\xd8\xff", b"\x89PNG")):  # Even if the rest is damaged.
            return True
        try:
            Image.open(file, formats=FORMATS)
        except _FAILURES as error:
            return isinstance(error, Image.DecompressionBombError)
    return True


def files_below(top: pathlib.Path) -> list[pathlib.Path]:
    """Returns the visible files in `top` and below it, sorted, taking each folder once."""
    root = top.resolve()
    seen = {root, *root.parents, *(above.resolve() for above in top.absolute().parents)}
    links: list[pathlib.Path] = []

    def walk(folder: pathlib.Path) -> Iterator[pathlib.Path]:
        for path in visible(folder):
            if not path.is_dir():
                yield path
            elif path.is_symlink():
                links.append(path)
            elif path.resolve() not in seen:
                seen.add(path.resolve())
                yield from walk(path)

    # Links come last, so that a folder keeps its own name. Following one may add to the list.
    files = list(walk(top))
    for link in links:
        if link.resolve() not in seen:
            seen.add(link.resolve())
            files += walk(link)
    return sorted(files, key=lambda path: path.parts)


def read_rgb(path: Path) -> Image.Image:
    """Returns an image, told by content, upright and as 8-bit RGB."""
    try:
        with Image.open(path, formats=FORMATS) as file:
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

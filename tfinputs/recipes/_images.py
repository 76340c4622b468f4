"""Reads the image files that a recipe's writer starts from."""

from __future__ import annotations

import numpy as np
from PIL import Image, ImageOps

from tfinputs.errors import DataError
from tfinputs.storage.paths import Path

# Not all that Pillow knows: for some, such as EPS, it would run another program.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")


def read_rgb(path: Path) -> Image.Image:
    """Returns an image, told by content, upright and as 8-bit RGB."""
    try:
        with Image.open(path, formats=FORMATS) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # 16 bits, which `convert` would clip to white.
                image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
            return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"Cannot read the image {path}: {error}. Mend it or remove it.") from None

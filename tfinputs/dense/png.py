"""Decodes a batch of small PNG images of one shape as a single tall image.

Setting up a decoder costs more than a small image's pixels do. A PNG is a zlib stream of rows,
each filtered against the row above, and the first against a row of zeros. So the inflated images,
with a row of zeros between them, are the rows of one valid image.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Sequence

import deflate
import numpy as np

_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_END = b"\0\0\0\0IEND\xaeB`\x82"
_KINDS = {1: (0, "L"), 2: (4, "LA"), 3: (2, "RGB"), 4: (6, "RGBA")}  # By channels.
_FIRST_CHUNK = 33
_CHUNK = struct.Struct(">I4s")


def _stream(image: bytes, header: bytes) -> bytes:
    """Returns the zlib stream of an image that has `header` and otherwise only pixels."""
    if not (image.startswith(header) and image.endswith(_END)):
        raise ValueError
    stream, at, end = b"", _FIRST_CHUNK, len(image) - len(_END)
    while at < end:
        size, kind = _CHUNK.unpack_from(image, at)
        if kind != b"IDAT":  # Transparency, say, which can change the values.
            raise ValueError
        stream += image[at + 8 : at + 8 + size]
        at += size + 12
    return stream


def header_of(height: int, width: int, channels: int) -> bytes:
    """Returns how a plain 8-bit PNG of this shape starts."""
    return _START + struct.pack(">2I5B", width, height, 8, _KINDS[channels][0], 0, 0, 0)


def decode(images: Sequence[bytes], height: int, width: int, channels: int) -> np.ndarray | None:
    """Returns the uint8 pixels, or None unless all are plain 8-bit PNGs of just this shape."""
    from PIL import Image

    header, mode = header_of(height, width, channels), _KINDS[channels][1]
    zeros = bytes(1 + width * channels)  # A row starts with the number of its filter.
    size = height * len(zeros)
    try:
        rows = [deflate.zlib_decompress(_stream(image, header), size) for image in images]
        if {len(image) for image in rows} != {size}:
            return None
        stored = zlib.compress(zeros.join([b"", *rows]), 0)
        tall = Image.frombytes(mode, (width, (height + 1) * len(rows)), stored, "zip", mode)
    except (ValueError, OSError, deflate.DeflateError):
        return None
    return np.asarray(tall).reshape(len(rows), height + 1, width, channels)[:, 1:]

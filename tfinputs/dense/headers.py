"""Sees from an image file's framing, without decoding it, whether it is whole and how large."""

from __future__ import annotations

import contextlib
import struct
import zlib


def sides(file: bytes, sequential: bool) -> tuple[int, int] | None:
    """Returns the height and width of a JPEG or PNG, zeros for other formats, or None if in doubt.

    Unless `sequential`, only progressive JPEGs are trusted.
    """
    with contextlib.suppress(struct.error):
        if file.startswith(b"\xff\xd8"):
            return _of_jpeg(file, (0xFFC0, 0xFFC1, 0xFFC2) if sequential else (0xFFC2,))
        if file.startswith(b"\x89PNG\r\n\x1a\n"):
            return _of_png(file)
        if file.startswith((b"BM", b"RIFF")):
            at, before = (2, 0) if file.startswith(b"BM") else (4, 8)
            return (0, 0) if struct.unpack_from("<I", file, at)[0] + before == len(file) else None
    return (0, 0) if file.startswith(b"GIF") and file.endswith(b"\0;") else None


def _of_jpeg(file: bytes, frames: tuple[int, ...]) -> tuple[int, int] | None:
    at, found = 2, None
    while True:
        marker, size, bits, height, width = struct.unpack_from(">HHBHH", file, at)
        if marker == 0xFFDA:  # The scan. Bytes may follow its end marker.
            return found if file.rfind(b"\xff\xd9", at) > 0 else None
        if marker in frames and bits == 8 and height and width:
            found = height, width
        elif marker not in (0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE) and marker >> 4 != 0xFFE:
            return None
        at += 2 + size


def _of_png(file: bytes) -> tuple[int, int] | None:
    at, name, view = 8, b"", memoryview(file)
    while name != b"IEND":
        size, name = struct.unpack_from(">I4s", file, at)
        start, at = at + 4, at + 12 + size
        if struct.unpack_from(">I", file, at - 4)[0] != zlib.crc32(view[start : at - 4]):
            return None
    width, height = struct.unpack_from(">ii", file, 16)
    return (height, width) if min(height, width) > 0 else None

"""Text files as people save them."""

from __future__ import annotations

import bz2
import gzip
import io
import itertools
import lzma
import os
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any

import webencodings

from tfinputs._process import check_cancelled
from tfinputs.errors import DataError, Error
from tfinputs.storage import store
from tfinputs.storage.foreign import foreign

LONGEST_LINE = 2**26

_BLOCK_BYTES = 2**19  # Small enough for a block and its temporaries to stay in a core's cache.


class UnpackingError(DataError):
    """A compressed file is cut or corrupt."""


def decode(data: bytes, path: str, refusal: type[Error]) -> str:
    """Returns the text of a file in UTF-8, or in UTF-16 with a byte order mark."""
    try:
        return webencodings.decode(data, "utf-8", "strict")[0]
    except UnicodeDecodeError as error:
        raise refusal(_not_utf8(path, 1, error)) from None


def _not_utf8(path: str, first_line: int, error: UnicodeDecodeError) -> str:
    line = first_line + error.object.count(b"\n", 0, error.start)  # `object` lacks the mark.
    return f"{path}, line {line}, is not UTF-8. Save the file as UTF-8."


def suffix(path: str) -> str:
    """Returns a name's last suffix in lower case, not counting that of its compression."""
    return os.path.splitext(re.sub(r"\.(gz|bz2|xz|zstd?)$", "", path.lower()))[1]


def _unpacked(file: IO[bytes]) -> Any:
    head = file.read(10)
    file.seek(0)
    if head.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow

        return pyarrow.CompressedInputStream(pyarrow.PythonFile(file, "r"), "zstd")
    for magic, module in {rb"\x1f\x8b": gzip, rb"BZh\d1AY&SY": bz2, rb"\xfd7zXZ": lzma}.items():
        if re.match(magic, head):
            return module.open(file)
    return file


def _pieces(path: str) -> Iterator[bytes]:
    with store.open(path) as file:
        try:
            stream = _unpacked(file)
            while piece := stream.read(_BLOCK_BYTES):
                check_cancelled()
                yield piece
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            if store.is_io_error(error):
                raise
            raise UnpackingError(
                f"{path} cannot be unpacked: {error}. Copy or write it again."
            ) from error


def blocks(path: str, errors: str = "strict") -> Iterator[tuple[int, bytes]]:
    """Yields the number of a line, and some whole lines from it on: UTF-8, each ending in LF.

    The file may be compressed, is encoded as for `decode`, and has any kind of line ends.
    With errors="surrogateescape", bytes that are not UTF-8 stay as they are.
    """
    line, rest = 1, bytearray()
    try:
        for data in _utf8(path, errors):
            # Zeros are UTF-8, but are not text.
            if line == 1 and errors == "strict" and data.count(0) > len(data) // 4:
                raise DataError(
                    foreign(path) or f"{path} is not UTF-8 text. Save the file as UTF-8."
                )
            cut = data.rfind(b"\n") + 1
            if len(rest) + (data.find(b"\n") if cut else len(data)) > LONGEST_LINE:
                raise DataError(
                    f"{path}, line {line}, is over the limit of {LONGEST_LINE:,} bytes. Break it "
                    "into several lines."
                )
            if cut:
                yield line, b"".join([rest, data[:cut]])
                line, rest = line + data.count(b"\n"), bytearray()
            rest += data[cut:]
    except UnicodeDecodeError as error:
        is_binary = line == 1 and b"\0" in error.object
        raise DataError((is_binary and foreign(path)) or _not_utf8(path, line, error)) from None


def _utf8(path: str, errors: str) -> Iterator[bytes]:
    """Yields a file's text in pieces, with LF for each line end, and one more after the last."""
    pieces, _ = webencodings.iter_decode(_pieces(path), "utf-8", errors)
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    return (newlines.decode(piece).encode(errors=errors) for piece in itertools.chain(pieces, "\n"))

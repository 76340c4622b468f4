"""Text files as people save them."""

from __future__ import annotations

import codecs

from tfinputs.errors import Error


def decode(data: bytes, path: str, refusal: type[Error]) -> str:
    """Returns the text of a file in UTF-8, or in UTF-16 with a byte order mark."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1  # `object` lacks UTF-8's mark.
        raise refusal(f"{path}, line {line}, is not UTF-8. Save the file as UTF-8.") from None

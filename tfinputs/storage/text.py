"""Text files as people save them."""

from __future__ import annotations

import webencodings

from tfinputs.errors import Error


def decode(data: bytes, path: str, refusal: type[Error]) -> str:
    """Returns the text of a file in UTF-8, or in UTF-16 with a byte order mark."""
    try:
        return webencodings.decode(data, "utf-8", "strict")[0]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1  # `object` lacks the mark.
        raise refusal(f"{path}, line {line}, is not UTF-8. Save the file as UTF-8.") from None

"""What commands print. Names and attributes come from files, so all of it is made printable."""

from __future__ import annotations

import json
import math
import re
import sys
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TextIO

import tqdm

_WIDEST_COLUMN = 40


def printable(text: str) -> str:
    """Returns `text` with control characters, line breaks among them, as visible escapes."""
    if text.isprintable():
        return text
    # Python holds the bytes of a file's name that are not UTF-8 as surrogates. Show the bytes.
    text = re.sub("[\udc80-\udcff]", lambda found: f"\\x{ord(found[0]) - 0xDC00:02x}", text)
    return "".join(
        c if c.isprintable() or unicodedata.category(c) == "Zs" else ascii(c)[1:-1] for c in text
    )


def show(text: str = "", *, file: TextIO | None = None) -> None:
    """Prints lines of text."""
    print("\n".join(map(printable, text.split("\n"))), file=file, flush=True)


def complain(message: str, *, kind: str = "error") -> None:
    """Prints one line to stderr."""
    line = " ".join(part.strip() for part in message.strip().split("\n"))
    print(f"tfinputs: {kind}: {printable(line)}", file=sys.stderr, flush=True)


def table(rows: Iterable[Sequence[Any]], *, indent: int = 2) -> str:
    """Returns rows as aligned columns. A long cell pushes the rest of its own row along."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [
        max((len(cell) for cell in column if len(cell) <= _WIDEST_COLUMN), default=0)
        for column in zip(*cells, strict=True)
    ]
    padded = ("  ".join(map(str.ljust, row, widths)) for row in cells)
    return "\n".join((" " * indent + line).rstrip() for line in padded)


def jsonable(value: Any) -> Any:
    """Returns `value` in the types of strict JSON, where NaN and infinities are strings."""
    if hasattr(value, "tolist"):  # NumPy's, which `--help` need not wait for.
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(jsonable(key)): jsonable(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [jsonable(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if value is None or isinstance(value, (str, int, float)) else str(value)


def show_json(value: Any) -> None:
    print(json.dumps(jsonable(value), indent=2), flush=True)  # ASCII, so controls are escaped.


def size(count: float) -> str:
    """Returns a number of bytes in the unit that suits it."""
    return tqdm.tqdm.format_sizeof(count, "B")

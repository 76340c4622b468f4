"""One CSV file as columns of text, with the line at which each row starts.

Rows are cut here, and cells by pyarrow. Its reader counts no lines, and takes a stray quote to mean
that the next rows are one cell. Python's reader does neither, but is several times slower.
"""

from __future__ import annotations

import contextlib
import csv
import io
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfinputs.errors import DataError
from tfinputs.sources.arrow_columns import pa, pc
from tfinputs.storage import text

MISSING = r"(?i:|na|n/a|#n/a|<na>|nan|null|none|\\N|\?)"
NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?")
_TOTAL = re.compile(r"(?i)((grand )?totals?|sum):?")


class Dialect(NamedTuple):
    """How a file is written."""

    separator: str  # One character, and a space if one follows it.
    quoted: bool
    above: int = 0  # The lines before the first example.
    names: Sequence[str] = ()
    found_at: int | None = None  # The header's line, unless the user gave it.

    @property
    def opening_quote(self) -> str:
        """A pattern for a quote at the start of a cell."""
        mark = re.escape(self.separator[0])
        spaced = f'|(?<={mark} ")' if self.separator[1:] else ""
        return rf'"(?:(?<![^{mark}\n]"){spaced})'


def records(path: str, dialect: Dialect) -> Iterator[tuple[np.ndarray, pa.Array]]:
    """Yields the first lines and the bytes of some rows, but for empty ones."""
    # Writers quote the missing value of a lone column, to tell it from an empty row.
    content = rf'[^\s"{re.escape(dialect.separator[0])}]' + '|^""' * (len(dialect.names) == 1)
    rest, rest_line = bytearray(), 0  # A row whose quoted cell has not ended yet.
    for line, block in text.blocks(path):
        if len(rest) > text.LONGEST_LINE:
            break
        if rest and b'"' not in block:
            rest += block
            continue
        line, block = rest_line if rest else line, b"".join([rest, block])
        if (above := dialect.above + 1 - line) > 0:
            line, block = line + above, b"".join(block.split(b"\n", above)[above:])
        starts = np.append(0, np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")) + 1)
        # The lines that start a row are those with an even number of edges before them.
        edges = _quoted_edges(path, line, block, starts, dialect)
        firsts = np.flatnonzero(np.searchsorted(edges, starts, "right") % 2 == 0)
        rest, rest_line = bytearray(block[starts[firsts[-1]] :]), line + int(firsts[-1])
        rows = _slices(block, starts[firsts])
        filled = pc.match_substring_regex(rows, content)
        if filled.true_count:
            yield line + firsts[:-1][filled.to_numpy(False)], rows.filter(filled)
    if rest:
        raise _stray_quote(path, rest_line)


def _quoted_edges(
    path: str, line: int, block: bytes, starts: np.ndarray, dialect: Dialect
) -> list[int]:
    """Returns where quoted cells start and end in a block, if one of them may span lines."""
    mark = re.escape(dialect.separator[0])
    cell = f'("([^"]|"")*"|([^"{mark}][^{mark}]*)?)'
    if not dialect.quoted or b'"' not in block:
        return []
    # To see that each line is a whole row is far quicker than to visit each cell.
    if not dialect.separator[1:]:
        whole = pc.match_substring_regex(_slices(block, starts), rf"^{cell}({mark}{cell})*\n$")
        if not whole.false_count:
            return []
    edges: list[int] = []
    pattern = rf'(?s){dialect.opening_quote}[^"]*(?:""[^"]*)*(?:(") *(.))?'.encode()
    for match in re.finditer(pattern, block):
        closing, after = match.groups()
        if closing and after not in (b"\n", dialect.separator[0].encode()):
            raise _stray_quote(path, line + block.count(b"\n", 0, match.start()))
        edges += match.start() + 1, match.end() + (not closing)
    return edges


def _slices(data: bytes, offsets: np.ndarray) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def _stray_quote(path: str, line: int) -> DataError:
    return DataError(
        f"{path}, line {line}: a cell starts with a quote but does not end with one. Mend it, or "
        "give Table quoted=False if quotes are ordinary text in this file."
    )


def cells_of(row: bytes, dialect: Dialect) -> list[str]:
    """Returns the cells of one row, cut short and stripped, to judge what kind of row it is."""
    plain = f'[^"{re.escape(dialect.separator[0])}]'
    reader = csv.reader(
        io.StringIO(re.sub(f"({plain}{{1000}}){plain}+", r"\1", row.decode())),
        delimiter=dialect.separator[0],
        skipinitialspace=bool(dialect.separator[1:]),
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
    )
    with contextlib.suppress(csv.Error):  # A cell is too long for it.
        return [cell.strip() for cell in next(reader)]
    return [""]


def blocks(
    path: str, dialect: Dialect, keys: Collection[str]
) -> Iterator[tuple[np.ndarray, dict[str, pa.Array]]]:
    """Yields the lines of some rows, and their cells in the columns `keys`."""
    import pyarrow.csv

    separator, total = dialect.separator[0], None
    # Arrow would keep the space after a separator. Those inside a quoted cell must stay.
    spaces = f'({dialect.opening_quote}(?:[^"]|"")*")|(?<={re.escape(separator)}) '.encode()
    for lines, rows in records(path, dialect):
        data = b"".join(rows.to_numpy(False))
        wrong: list[pyarrow.csv.InvalidRow] = []
        table = pyarrow.csv.read_csv(
            pa.BufferReader(re.sub(spaces, rb"\1", data) if dialect.separator[1:] else data),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(data) + 1, column_names=list(dialect.names)
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                quote_char='"' if dialect.quoted else False,
                newlines_in_values=True,
                invalid_row_handler=lambda row, wrong=wrong: wrong.append(row) or "skip",
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(keys, pa.string()), include_columns=list(keys)
            ),
        )
        if wrong:
            raise DataError(
                f"{path}, line {lines[wrong[0].number - 1]}, has {wrong[0].actual_columns} cells "
                f"between its {separator!r}, but the header has {len(dialect.names)}. Mend that "
                "line, or give Table the right `separator`, or `header` as the number of its line."
            )
        yield lines, {key: table[key].combine_chunks() for key in keys}
        last = cells_of(rows[-1].as_py(), dialect)
        is_total = _TOTAL.fullmatch(last[0]) and ("" in last or any(map(NUMBER.fullmatch, last)))
        total = lines[-1] if is_total else None
    if total and dialect.found_at:
        raise DataError(
            f"{path}, line {total}, seems to be a row of totals. Delete it, or give Table "
            f"header={dialect.found_at} to take every line below that for an example."
        )

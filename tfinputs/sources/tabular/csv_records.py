"""One CSV file as columns of text, with the line at which each row starts."""

from __future__ import annotations

import collections
import contextlib
import csv
import io
import itertools
import os
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfinputs.errors import DataError
from tfinputs.sources.arrow_columns import pa, pc
from tfinputs.storage import text

_SEPARATORS = "\t;|,"  # If the header and the rows agree on two, the other is more often text.
_HEAD = 50  # The header is looked for among this many rows.
_TOTAL = re.compile(r"(?i)((grand )?totals?|sum):?")
MISSING = r"(?i:|na|n/a|#n/a|<na>|nan|null|none|\\N|\?)"
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?")


class Dialect(NamedTuple):
    """How a file is written. Rows start after the line `header`."""

    separator: str  # One character, and a space if one follows it.
    quoted: bool
    header: int = 0
    names: Sequence[str] = ()
    is_found: bool = False  # Whether the header was looked for, and not given.


def _sniffed(block: bytes) -> str:
    """Returns the separator that Python's sniffer finds in the first rows that agree on one."""
    unquoted = (
        re.sub(r'"[^"]*"', "x", block.decode(errors="replace")).replace("'", "").replace('"', "")
    )
    # Only separators are left, since the sniffer takes long over long lines.
    lines = [re.sub(r"[^,\t;| ][^,\t;|]*", "x", line) for line in unquoted.split("\n", _HEAD)[:-1]]
    lines = [line for line in lines if "x" in line]
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    for start in range(len(lines) // 2 + 1):
        with contextlib.suppress(csv.Error):
            found = sniffer.sniff("\n".join(lines[start : start + 5]), _SEPARATORS)
            return found.delimiter + " " * found.skipinitialspace
    return "\t" if b"\t" in block.partition(b"\n")[0] else ","


def records(path: str, dialect: Dialect) -> Iterator[tuple[np.ndarray, pa.Array]]:
    """Yields the first lines and the bytes of some rows, but for empty ones.

    Arrow's reader counts no lines, and takes a stray quote to mean that the next rows are one cell.
    """
    separator = re.escape(dialect.separator[0]).encode()
    before = rb'(?<![^%b\n]")' % separator
    if dialect.separator[1:]:
        before = rb'(?:%b|(?<=%b "))' % (before, separator)
    quoted = re.compile(rb'"%b[^"]*(?:""[^"]*)*(?:(") *(.))?' % before, re.DOTALL)
    plain = '("([^"]|"")*"|([^"{0}][^{0}]*)?)'.format(separator.decode())
    one_row = rf"^{plain}({separator.decode()}{plain})*\n$"
    rest, open_line = bytearray(), 0  # A row whose quoted cell has not ended yet.
    for line, block in text.blocks(path):
        if len(rest) > text.LONGEST_LINE:
            break
        if rest and b'"' not in block:
            rest += block
            continue
        line, block = open_line if rest else line, b"".join([rest, block])
        if (above := dialect.header + 1 - line) > 0:
            line, block = line + above, b"".join(block.split(b"\n", above)[above:])
        ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")) + 1
        edges: list[int] = []
        is_plain = not dialect.quoted or b'"' not in block
        if not is_plain and not dialect.separator[1:]:  # Far quicker than to visit each cell.
            lines = _slices(block, np.append(0, ends))
            is_plain = not pc.match_substring_regex(lines, one_row).false_count
        for cell in () if is_plain else quoted.finditer(block):
            edges += cell.start() + 1, cell.end() + (not cell[1])
            if cell[1] and cell[2] not in (b"\n", dialect.separator[0].encode()):
                raise _stray_quote(path, line + block.count(b"\n", 0, cell.start()))
        whole = np.flatnonzero(np.searchsorted(np.array(edges), ends, "right") % 2 == 0)
        offsets = np.append(0, ends[whole])
        rest, open_line = bytearray(block[offsets[-1] :]), line + int(np.append(-1, whole)[-1]) + 1
        rows = _slices(block, offsets)
        # Writers quote the missing value of a lone column, to tell it from an empty row.
        lone = '|^""' if len(dialect.names) == 1 else ""
        filled = pc.match_substring_regex(rows, rf'[^\s"{separator.decode()}]{lone}')
        if len(rows := rows.filter(filled)):
            yield line + np.append(0, whole + 1)[:-1][filled.to_numpy(False)], rows
    if rest:
        raise _stray_quote(path, open_line)


def _slices(data: bytes, offsets: np.ndarray) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def _stray_quote(path: str, line: int) -> DataError:
    return DataError(
        f"{path}, line {line}: a cell starts with a quote but does not end with one. Mend it, or "
        "pass quoted=False if quotes are ordinary text in this file."
    )


def _cells(row: bytes, dialect: Dialect) -> list[str]:
    """Returns the cells of a row near the header, each cut short."""
    plain = f'[^"{re.escape(dialect.separator[0])}]'
    short = re.sub(f"({plain}{{1000}}){plain}+", r"\1", row.decode())
    reader = csv.reader(
        io.StringIO(short),
        delimiter=dialect.separator[0],
        skipinitialspace=bool(dialect.separator[1:]),
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
    )
    with contextlib.suppress(csv.Error):  # A cell is too long for it.
        return [cell.strip() for cell in next(reader)]
    return []


def dialect_of(
    path: str, separator: str | None, quoted: bool, header: int | Sequence[str] | None
) -> Dialect:
    """Returns how a file is written. What is not given is found, or refused as ambiguous."""
    above = header - 1 if isinstance(header, int) else 0
    if separator is None:
        lines = (line for _, block in text.blocks(path) for line in io.BytesIO(block))
        separator = _sniffed(
            b"".join(line[: 2**16] for line in itertools.islice(lines, above, above + 20 * _HEAD))
        )
    dialect = Dialect(separator, quoted, above)
    if not isinstance(header, (int, type(None))):
        return dialect._replace(names=header)
    head = (pair for each in records(path, dialect) for pair in zip(*each, strict=True))
    rows = [(int(line), row.as_py()) for line, row in itertools.islice(head, _HEAD)]
    if not rows:
        raise DataError(f"{path} holds no rows. Copy or write it again.")
    cells = [_cells(row, dialect) for _, row in rows]
    at = 0 if header else _header(path, [line for line, _ in rows], cells)
    names = [name or f"column_{i + 1}" for i, name in enumerate(cells[at])]
    if twice := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise DataError(
            f"{path}, line {rows[at][0]}, names two columns {twice[0]!r}. Rename one, or pass the "
            "names as header=[...] if that line is a row."
        )
    return dialect._replace(
        header=rows[at][0] + rows[at][1].count(b"\n") - 1, names=names, is_found=not header
    )


def _header(path: str, lines: list[int], rows: list[list[str]]) -> int:
    """Returns the first row that names all columns in use, if only titles are above it."""
    width = collections.Counter(map(len, reversed(rows))).most_common(1)[0][0]
    full = [i for i, row in enumerate(rows) if len(row) == width]
    used = [j for j in range(1, width) if any(rows[i][j] for i in full)]  # An index has no name.
    at = next((i for i in full if all(rows[i][j] for j in used)), full[0])
    # A title is a phrase in one cell, or anything that an empty row sets apart.
    above = [cell for cell in rows[at - 1] if cell] if at else []
    is_title = len(above) == 1 and (width > 2 or re.search(r"[ =]", above[0]))
    if at and not is_title and lines[at] == lines[at - 1] + 1 and not _heads_numbers(rows[at:]):
        if len(rows[0]) != width:
            raise DataError(
                f"Line {lines[0]} or line {lines[at]} of {path} may be its header, as they differ "
                f"in their number of cells. Pass header={lines[0]} or header={lines[at]}, and "
                "`separator` if that is the cause."
            )
        at = 0  # It leaves some columns without a name.
    if len(below := rows[at + 1 :]) > 1 and all(below[0]) and not _numbers(below[0]):
        # A title may have as many cells as the header, above all where the columns are few.
        is_apart = lines[at + 1] > lines[at] + 1 and lines[at + 2] == lines[at + 1] + 1
        is_padded = width == 2 and not rows[at][1]
        if _heads_numbers(below) and (is_apart or is_padded):
            at += 1
        elif _heads_numbers(below) or is_padded or (is_apart and " " in rows[at][0]):
            raise DataError(
                f"Line {lines[at]} of {path} may be its header, or a title above line "
                f"{lines[at + 1]}. Pass header={lines[at]} or header={lines[at + 1]}."
            )
    if sign := _sign_of_a_row(rows[at], [row for row in rows[at + 1 :] if len(row) == width]):
        raise DataError(
            f"{path}, line {lines[at]}, holds {sign}, so it may be a row and not the "
            f"header. Pass header={lines[at]} if it is the header, or else the {width} names, as "
            "in header=['label', ...]."
        )
    return at


def _numbers(cells: Sequence[str]) -> list[str]:
    return list(filter(_NUMBER.fullmatch, cells))


def _heads_numbers(rows: list[list[str]]) -> bool:
    """Returns whether the first row is all words, with only numbers below most of them."""
    if not all(rows[0]) or any(
        re.search(rf"^\W*(\d|(?i:inf|infinity)$)|^{MISSING}$", cell) for cell in rows[0]
    ):
        return False
    columns = list(zip(*rows[1:], strict=False))
    return 2 * sum(len(_numbers(cells)) == len(cells) for cells in columns) >= len(rows[0])


def _sign_of_a_row(names: list[str], rows: list[list[str]]) -> str | None:
    if numbers := _numbers(names):
        return f"the number {numbers[0]}"
    for name, cells in zip(names, zip(*rows, strict=True), strict=False):
        suffix = os.path.splitext(name)[1]
        if (name and name in cells) or (suffix and all(cell.endswith(suffix) for cell in cells)):
            return f"{name!r}, like the cells below it"
    return None


def blocks(
    path: str, dialect: Dialect, keys: Collection[str]
) -> Iterator[tuple[np.ndarray, dict[str, pa.Array]]]:
    """Yields the lines of some rows, and their cells in the columns `keys`."""
    import pyarrow.csv

    separator, total = dialect.separator[0], None
    for lines, rows in records(path, dialect):
        data = b"".join(rows.to_numpy(False))
        if dialect.separator[1:]:
            cell = rb'((?:(?<=%b )|(?<![^%b\n]))"(?:[^"]|"")*")|(?<=%b) ' % (
                (re.escape(separator).encode(),) * 3
            )
            data = re.sub(cell, rb"\1", data)
        wrong: list[pyarrow.csv.InvalidRow] = []
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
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
                "line, or pass the right `separator`, or `header` as the number of its line."
            )
        yield lines, {key: table[key].combine_chunks() for key in keys}
        last = _cells(rows[-1].as_py(), dialect) or [""]
        total = lines[-1] if _TOTAL.fullmatch(last[0]) and ("" in last or _numbers(last)) else None
    if total and dialect.is_found:
        raise DataError(
            f"{path}, line {total}, seems to be a row of totals. Delete it, or pass "
            f"header={dialect.header} to take every line below that for an example."
        )

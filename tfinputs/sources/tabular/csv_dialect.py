"""Finds a CSV file's separator and header from its first rows, or names what is ambiguous.

No library does this safely: pyarrow takes the first line for the header whatever it holds, and
`csv.Sniffer.has_header` guesses from the lengths of cells.
"""

from __future__ import annotations

import collections
import contextlib
import csv
import io
import itertools
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from tfinputs.errors import DataError
from tfinputs.sources.tabular.csv_records import MISSING, NUMBER, Dialect, cells_of, records
from tfinputs.storage import text

_SEPARATORS = "\t;|,"  # If the header and the rows agree on two, the other is more often text.
_HEAD = 50  # The header is looked for among this many rows.
_MOST_UNIT_ROWS = 3
_MANY_ROWS = 8  # Among fewer, an example often stands out by chance.

# A number in any style, a date, a time or a boolean: what cannot be a name or a unit.
_VALUE = re.compile(r"[-+−(]?\.?\d[\d.,:/ 'TZ)+-]*([eE][-+]?\d+)?|(?i:[-+]?inf(inity)?|true|false)")
_NO_VALUE = re.compile(MISSING)
# In a table that is all text, only its wording tells a header from a row.
_USUAL_NAME = re.compile(
    r"(?i)(\w+[ _])?(id|key|(file|first|last|sur)?name|file|path|url|image|label|class|category"
    r"|type|group|split|target|text|sentence|caption|description|comment|question|answer|date|word"
    r"|tag|title|author|species|status|sex|gender)"
)
_TITLE_WORDING = re.compile(rb"(?i)\b((19|20)\d\d|list|table|report|survey|summary|exported)\b|:")


class _Row(NamedTuple):
    line: int
    text: bytes
    cells: list[str]

    @property
    def last_line(self) -> int:
        return self.line + self.text.count(b"\n") - 1


def dialect_of(
    path: str,
    separator: str | None,
    quoted: bool,
    header: int | Sequence[str] | None,
    skip: int | None,
) -> Dialect:
    """Returns how a file is written, given `Table`'s arguments. An empty file has no names."""
    above = header - 1 if isinstance(header, int) else 0
    dialect = Dialect(separator or _separator(path, above), quoted, above)
    if not isinstance(header, (int, type(None))):
        return dialect._replace(names=header, above=skip or 0)
    found = (pair for each in records(path, dialect) for pair in zip(*each, strict=True))
    rows = [
        _Row(int(line), row.as_py(), cells_of(row.as_py(), dialect))
        for line, row in itertools.islice(found, _HEAD)
    ]
    if not rows:
        return dialect
    if header is None:
        rows = _from_header(path, rows, skip)
    if skip is None and (count := _unit_rows(rows[1:])):
        raise DataError(
            f"{path}, line {rows[1].line}, has words above columns of numbers, so it may hold "
            f"units. Give Table skip={rows[count].last_line - rows[0].last_line} to leave out the "
            "lines under the header, or skip=0 if it is an example."
        )
    names = [name or f"column_{i + 1}" for i, name in enumerate(rows[0].cells)]
    if twice := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise DataError(
            f"{path}, line {rows[0].line}, names two columns {twice[0]!r}. Rename one, or give "
            "Table the names as header=[...] if that line is a row."
        )
    found_at = None if header else rows[0].line
    return dialect._replace(above=rows[0].last_line + (skip or 0), names=names, found_at=found_at)


def _separator(path: str, above: int) -> str:
    """Returns what Python's sniffer finds in the first rows, after `above` lines, that agree."""
    lines = (line[: 2**16] for _, block in text.blocks(path) for line in io.BytesIO(block))
    head = b"".join(itertools.islice(lines, above, above + 20 * _HEAD)).decode(errors="replace")
    unquoted = re.sub(r'"[^"]*"', "x", head).replace("'", "").replace('"', "")
    # Only separators are left, since the sniffer takes long over long lines.
    rows = [re.sub(r"[^,\t;| ][^,\t;|]*", "x", row) for row in unquoted.split("\n", _HEAD)[:-1]]
    rows = [row for row in rows if "x" in row]
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    for start in range(len(rows) // 2 + 1):
        with contextlib.suppress(csv.Error):
            found = sniffer.sniff("\n".join(rows[start : start + 5]), _SEPARATORS)
            return found.delimiter + " " * found.skipinitialspace
    if not rows:  # A spreadsheet saves empty cells too.
        return next((mark for mark in _SEPARATORS if mark in head), ",")
    return "\t" if "\t" in head.partition("\n")[0] else ","


def _from_header(path: str, rows: list[_Row], skip: int | None) -> list[_Row]:
    """Returns the header and the rows below it."""
    rows = _from_full_row(path, rows)
    if len(rows) > 2 and _may_be_names(rows[1]):  # A title may have as many cells as the header.
        first, second, third = rows[:3]
        if (
            _are_apart(first, second)
            and not _are_apart(second, third)
            and _outdoes(rows[1:], first)
        ):
            rows = rows[1:]
        elif skip is None and _may_be_title(first, rows[1:]):
            units = _unit_rows(rows[1:])
            other = f"skip={rows[units].last_line - first.last_line} if it holds units; else skip=0"
            raise DataError(
                f"Line {first.line} of {path} may be its header, or a title above line "
                f"{second.line}. Give Table header={second.line} if that line has the names; "
                f"{other if units else f'else header={first.line}'}."
            )
    if sign := _sign_of_a_row(rows[0].cells, _columns(rows[1:], len(rows[0].cells))):
        raise DataError(
            f"{path}, line {rows[0].line}, holds {sign}, so it may not be the header. Give Table "
            f"header={rows[0].line} if it is, the header's line if it is a title, or else the "
            f"{len(rows[0].cells)} names, as in header=['label', ...]."
        )
    return rows


def _from_full_row(path: str, rows: list[_Row]) -> list[_Row]:
    """Leaves out the titles that have fewer or more cells than the table has columns in use."""
    width = collections.Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]
    wide = [i for i, row in enumerate(rows) if len(row.cells) == width]
    used = [j for j in range(1, width) if any(rows[i].cells[j] for i in wide)]  # Not an index.
    at = next((i for i in wide if all(rows[i].cells[j] for j in used)), wide[0])
    if not at or _are_apart(rows[at - 1], rows[at]):
        return rows[at:]
    above = [cell for cell in rows[at - 1].cells if cell]
    if len(above) == 1 and (width > 2 or re.search("[ =]", above[0])):  # A phrase in one cell.
        return rows[at:]
    if _may_be_names(rows[at]) and _outdoes(rows[at:], rows[0]):
        return rows[at:]
    if len(rows[0].cells) != width or _may_be_names(rows[at]):
        raise DataError(
            f"Line {rows[0].line} or line {rows[at].line} of {path} may be its header, as they "
            f"differ in their number of cells. Give Table header={rows[0].line} or "
            f"header={rows[at].line}, and `separator` if that is the cause."
        )
    return rows  # The header leaves some columns without a name.


def _may_be_title(first: _Row, below: list[_Row]) -> bool:
    """Returns whether the next row seems the better header, or both it and `first` seem odd."""
    if _outdoes(below, first):
        return True
    columns = _columns(below, len(first.cells))
    # The next row is an example if it has a code or a path where all the others do.
    is_example = any(all(re.search(r"[\d./@]", cell) for cell in cells) for cells in columns)
    if is_example or _usual_names(first):
        return False
    if not any(" " in cell for cell in first.cells):
        return len(below) >= _MANY_ROWS and _stands_out(below)
    is_prose = _TITLE_WORDING.search(first.text) or (
        b", " in first.text and b", " not in below[0].text
    )
    return bool(is_prose) or _are_apart(first, below[0]) or _stands_out(below)


def _are_apart(upper: _Row, lower: _Row) -> bool:
    return lower.line > upper.last_line + 1


def _columns(rows: Sequence[_Row], width: int) -> list[tuple[str, ...]]:
    return list(zip(*(row.cells for row in rows if len(row.cells) == width), strict=True))


def _may_be_names(row: _Row) -> bool:
    """Returns whether all cells are a few words. The first and the last may also be empty."""
    cells = row.cells[not row.cells[0] : len(row.cells) - (not row.cells[-1])]
    return bool(cells) and not any(
        _VALUE.fullmatch(cell) or _NO_VALUE.fullmatch(cell) or cell.count(" ") > 3 for cell in cells
    )


def _usual_names(row: _Row) -> int:
    return sum(bool(_USUAL_NAME.fullmatch(cell)) for cell in row.cells)


def _outdoes(rows: list[_Row], rival: _Row) -> bool:
    """Returns whether the first of `rows` is more like a header than `rival`, a row above it."""
    is_worded_so = _usual_names(rows[0]) > max(map(_usual_names, [rival, *rows[1:]]))
    return is_worded_so or _unit_rows(rows) > 0


def _unit_rows(rows: Sequence[_Row]) -> int:
    """Returns how many of the first rows have words in the columns that then hold only values."""
    depths = []
    for cells in _columns(rows, len(rows[0].cells)) if rows else ():
        values = [i for i, cell in enumerate(cells) if _VALUE.fullmatch(cell)]
        words = [i for i, c in enumerate(cells) if not (i in values or _NO_VALUE.fullmatch(c))]
        depth = max(words, default=-1) + 1
        if values and depth <= min(values[0], len(values), _MOST_UNIT_ROWS):
            depths += [depth] * (depth > 0 or values[0] == 0)
    # One word among the first row's numbers is only an odd cell.
    return max(depths, default=0) if 2 * depths.count(0) <= len(depths) else 0


def _stands_out(rows: Sequence[_Row]) -> bool:
    """Returns whether a first cell is written unlike all below it, or is alone among repeats."""
    for cell, *cells in _columns(rows, len(rows[0].cells)):
        for trait in (r"^[A-Z]", r"\d", r"[ ./@]"):
            if all(bool(re.search(trait, c)) != bool(re.search(trait, cell)) for c in cells):
                return True
        if cell not in cells and min(collections.Counter(cells).values(), default=0) > 1:
            return True
    return False


def _sign_of_a_row(names: list[str], columns: list[tuple[str, ...]]) -> str | None:
    if number := next(filter(NUMBER.fullmatch, names), None):
        return f"the number {number}"
    for name, cells in zip(names, columns, strict=False):
        suffix = os.path.splitext(name)[1]
        if (name and name in cells) or (suffix and all(cell.endswith(suffix) for cell in cells)):
            return f"{name!r}, like the cells below it"
    return None

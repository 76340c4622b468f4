"""CSV files: the type that holds every cell of a column, and the cells in that type."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from tfinputs._process import progress
from tfinputs.errors import DataError
from tfinputs.sources import arrow_columns
from tfinputs.sources.arrow_columns import Block, Column, Wanted, pa, pc
from tfinputs.sources.tabular import csv_dialect, csv_records
from tfinputs.sources.tabular.csv_records import MISSING, Dialect
from tfinputs.sources.unpacked import each_file
from tfinputs.spec import STRING, Feature
from tfinputs.storage.files import Files

_EXPONENT = r"([eE][+-]?\d+)?"
# Each cell is of the first kind that it matches. A number with a leading zero is a code, not a sum.
_KINDS = {
    "whole": r"\+?(0|[1-9]\d{0,17})",
    "missing": MISSING,
    "negative": r"[-−](0|[1-9]\d{0,17})",
    "code": r"[-+]?\d+",
    "power": r"[-+−]?(\d+[eE][+-]?\d{1,3}|(?i:inf|infinity))",
    "grouped.": r"[-+−]?[1-9]\d{0,2}\.\d{3}",
    "grouped,": r"[-+−]?[1-9]\d{0,2},\d{3}",
    ".": rf"[-+−]?(\d+\.\d*|\.\d+){_EXPONENT}",
    ",": rf"[-+−]?\d+,\d+{_EXPONENT}",
    "styled": r"[-+−]?\d{1,3}([,. '\x{a0}\x{202f}]\d{3})+([.,]\d+)?|\([\d.,]+\)|[\d.,]+-",
    "bool": r"(?i:true|false)",
    "text": r"(?s:.*)",
}
_MOSTLY = 0.8  # Among this share of numbers, text is taken for a mistake. So is a lone cell of it.

# For each kind in a column: how many cells are of it, the first of them, and that one's place.
Seen = dict[str, tuple[int, str, str]]


def _matching(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")


def _note(seen: Seen, cells: pa.Array, place: Callable[[int], str]) -> None:
    cells = pc.utf8_trim_whitespace(cells)
    left, counts = pc.value_counts(cells).flatten()
    for kind, pattern in _KINDS.items():
        if len(left) and (found := _matching(left, pattern)).true_count:
            first = left.filter(found)[0]
            old = seen.get(kind) or (0, first.as_py()[:60], place(pc.index(cells, first).as_py()))
            seen[kind] = (old[0] + pc.sum(counts.filter(found)).as_py(), *old[1:])
            left, counts = left.filter(pc.invert(found)), counts.filter(pc.invert(found))


def _feature(key: str, seen: Seen, decimal: str) -> Feature:
    numbers = seen.keys() & {"whole", "negative", "power", decimal, f"grouped{decimal}"}
    others = seen.keys() - numbers - {"missing"}
    if others == {"bool"} and not numbers:
        dtype = "bool"
    elif others or not numbers:
        count, rest = (sum(seen[kind][0] for kind in kinds) for kinds in (numbers, others))
        rival = others & {".", ",", "grouped.", "grouped,", "styled"}
        is_slip = count >= _MOSTLY * (count + rest) or rest == 1 < count or rival == others
        if others and is_slip and "code" not in seen:
            _, cell, place = seen[min(others)]
            raise DataError(
                f"{place}: {key!r} holds numbers, but {cell!r} is not a plain one with the "
                f"decimal mark {decimal!r}. Mend it, give Table another `decimal`, or in its "
                "`features` leave the column out or declare it as Feature((), 'string')."
            )
        dtype = "string"
    else:
        dtype = "int64" if numbers <= {"whole", "negative"} else "float64"
    return arrow_columns.inferred((), dtype, "missing" in seen, "negative" in seen)


class CSV:
    """Some files with the same columns, in any order. `keys` are those of the first that has any.

    Args:
        files: The files, of which some may be empty.
        cached: Returns what a function finds out about the files, given JSON that names it.
        decimal: The decimal mark, if it is given.
        settings: The other arguments of `csv_dialect.dialect_of`.
    """

    def __init__(
        self,
        files: Files,
        cached: Callable[[Any, Callable[[], Any]], Any],
        decimal: str | None,
        *settings: Any,
    ) -> None:
        def find() -> list[Dialect]:
            return [csv_dialect.dialect_of(path, *settings) for _, path in each_file(files)]

        self._files, self._cached, self._decimal = files, cached, decimal
        self._dialects = [Dialect(*each) for each in cached("dialects", find)]
        self._first = next((i for i, each in enumerate(self._dialects) if each.names), 0)
        self.keys = list(self._dialects[self._first].names)
        spelt = {key.casefold(): key for key in self.keys}
        for file, dialect in enumerate(self._dialects if len(spelt) == len(self.keys) else ()):
            names = [spelt.get(name.casefold(), name) for name in dialect.names]
            if len(set(names)) == len(names):  # Letter case may differ from file to file.
                self._dialects[file] = dialect._replace(names=names)

    def _blocks(self, keys: Collection[str]) -> Iterator[Block]:
        for file, path in each_file(self._files):
            dialect = self._dialects[file]
            if dialect.names and (absent := [key for key in keys if key not in dialect.names]):
                raise DataError(
                    f"{path} lacks the column {absent[0]!r}, which "
                    f"{self._files.paths[self._first]} has. Leave it out with `features`, or read "
                    "those files apart."
                )
            for lines, cells in csv_records.blocks(path, dialect, keys):
                yield lambda i, path=path, lines=lines: f"{path}, line {lines[i]}", cells

    def row_counts(self) -> list[int]:
        found = map(csv_records.records, self._files.paths, self._dialects)
        return [sum(len(lines) for lines, _ in blocks) for blocks in found]

    def _scan(self, keys: Sequence[str]) -> dict[str, Seen]:
        """Looks at every cell, so that no later one can hold a surprise."""
        seen: dict[str, Seen] = {key: {} for key in keys}
        with progress("Finding the types of columns", None, "rows") as bar:
            for place, cells in self._blocks(keys):
                for key in keys:
                    _note(seen[key], cells[key], place)
                bar.update(len(cells[keys[0]]))
        return seen

    def columns(self, wanted: Wanted) -> dict[str, Column]:
        keys = list(dict(wanted.values()))
        seen = self._cached(keys, lambda: self._scan(keys))
        texts = {key for key, given in wanted.values() if given and given.dtype == STRING}
        numeric = [s for k, s in seen.items() if k not in texts and not s.keys() & {"text", "code"}]
        self._decimal = self._decimal or self._decimal_mark(numeric)
        columns = {
            name: Column(key, declared or _feature(key, seen[key], self._decimal))
            for name, (key, declared) in wanted.items()
            # A separator at the end of each line makes a column without a name or a value.
            if declared or not key.startswith("column_") or seen[key].keys() - {"missing"}
        }
        self._dtypes = {key: feature.dtype for key, feature in columns.values()}
        return columns

    def _decimal_mark(self, numeric: Sequence[Seen]) -> str:
        """Where commas do not separate cells, they may be the decimal mark."""
        kinds = {kind: seen[kind] for seen in numeric for kind in seen}
        separator = self._dialects[self._first].separator[0]
        if separator == "," or "." in kinds:
            return "."
        if "," in kinds:
            return ","
        if unclear := kinds.get("grouped,") or (separator == ";" and kinds.get("grouped.")):
            raise DataError(
                f"{unclear[2]}: {unclear[1]!r} may have decimals or thousands. Give Table the "
                "decimal mark, as in decimal=',' or decimal='.'."
            )
        return "."

    def batches(self, keys: Collection[str]) -> Iterator[Block]:
        for place, cells in self._blocks(keys):
            yield place, {key: self._cleaned(key, cells[key]) for key in keys}

    def _cleaned(self, key: str, cells: pa.Array) -> pa.Array:
        """Returns cells as text that Arrow casts to the column's type."""
        if self._dtypes[key] == STRING:
            return pc.if_else(pc.equal(cells, ""), None, cells)
        cells = pc.utf8_ltrim(pc.utf8_trim_whitespace(cells), "+")
        cells = pc.if_else(_matching(cells, MISSING), None, pc.replace_substring(cells, "−", "-"))
        if self._decimal == ",":  # A point is then no decimal mark, and must fail to be cast.
            cells = pc.replace_substring(pc.replace_substring(cells, ".", "'"), ",", ".")
        if self._dtypes[key].kind in "iu":  # Beside a missing number, pandas writes 3 as 3.0.
            cells = pc.replace_substring_regex(cells, r"\.0*$", "")
        return cells

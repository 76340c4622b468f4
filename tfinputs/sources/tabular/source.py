"""Table: the rows of Parquet or CSV files."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tfinputs._process import PerProcess
from tfinputs.dense.gathering import merged
from tfinputs.errors import ConfigError, DataError, check_choice, check_int
from tfinputs.sources import arrow_columns, base, cells, inference, subset
from tfinputs.sources.arrow_columns import Column, Features
from tfinputs.sources.tabular.csv_types import CSV
from tfinputs.sources.tabular.parquet import MAGIC, Parquet
from tfinputs.sources.unpacked import Unpacked
from tfinputs.spec import STRING, Arrays, Feature
from tfinputs.storage import store, text
from tfinputs.storage.row_store import RowStore

SUFFIXES = (".csv", ".tsv")


def _is_parquet(path: str) -> bool:
    if text.suffix(path) in (".parquet", ".pq", *SUFFIXES):
        return text.suffix(path) not in SUFFIXES
    with store.open(path) as file:
        return file.read(len(MAGIC)) == MAGIC


def recognises(path: str) -> bool:
    return text.suffix(path) in SUFFIXES or _is_parquet(path)


def _produce(reader: Any, columns: dict[str, Column], *groups: Any) -> Iterator[tuple[Any, Any]]:
    layout = cells.Layout({name: column.feature for name, column in columns.items()})
    for block in reader.batches(list(dict(columns.values())), *groups):
        yield layout.encode(arrow_columns.flat_rows(columns, block))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Table(Unpacked):
    """A feature for each column of Parquet or CSV files.

    Attributes:
        paths: A file, glob or folder, or a list of those. CSV may be compressed.
        features: None reads all columns, a struct's field as "outer/inner". A list of names reads
            those. A dict gives each as a `Feature`, as the column that it comes from, or as None.
        separator: Of CSV. None: whichever of comma, tab, semicolon and bar the rows agree on.
        header: The number of the line with the names, or the names if there is none. None: found.
        skip: How many lines under the header, such as units, are no examples. None: none, and a
            line that seems to hold units is an error.
        quoted: Whether a quote at the start of a cell opens a quoted cell.
        decimal: The decimal mark, "." or ",". None: found.
        resources: Limits on the copy from which rows are read by index. Parquet that is too large
            for it is read a row group at a time.
    """

    features: Features = None
    separator: str | None = None
    header: int | Sequence[str] | None = None
    skip: int | None = None
    quoted: bool = True
    decimal: str | None = None
    # The keys of a `join`, in lower case. CSV's stay text, as 1.10 is not 1.1.
    _texts: Sequence[str] = dataclasses.field(default=(), repr=False)

    _columns: dict[str, Column] = dataclasses.field(init=False, repr=False)
    _reader: CSV | Parquet = dataclasses.field(init=False, repr=False)
    _count: int | None = dataclasses.field(default=None, init=False, repr=False)
    _groups: _RowGroups | None = dataclasses.field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        self._check_settings()
        self._find_files(SUFFIXES, recognises)
        paths = self._files.paths
        parquet = [path for path in paths if _is_parquet(path)]
        if 0 < len(parquet) < len(paths):
            other = next(path for path in paths if path not in parquet)
            raise DataError(
                f"{parquet[0]} is Parquet and {other} is not. Give a glob for one kind."
            )
        reader: Any = (
            Parquet(self._files) if parquet else CSV(self._files, self._cached, *self._settings())
        )
        if not reader.keys:
            raise self._no_rows()
        wanted = arrow_columns.wanted(self.features, reader.keys, str(self), self._notes)
        if not parquet:
            wanted |= {n: (n, Feature((), STRING)) for n in wanted if n.lower() in self._texts}
        columns = reader.columns(wanted)
        vars(self).update(_reader=reader, _columns=columns)
        produce = functools.partial(_produce, reader, columns)
        if parquet:
            vars(self).update(_count=sum(group.rows for group in reader.groups))
            if (size := reader.size(dict(wanted.values()))) > self.resources.disk and self._key():
                vars(self).update(_groups=_RowGroups(self, produce, reader.groups, size))
        spec = {name: column.feature for name, column in columns.items()}
        self._keep(spec, produce, self.cache_identity()[2:], count=self._count)

    def _check_settings(self) -> None:
        if self.skip is not None:
            check_int("skip", self.skip, least=0)
        if self.decimal is not None:
            check_choice("decimal", self.decimal, ".,")
        if (mark := self.separator) is not None and not (
            isinstance(mark, str)
            and mark.isascii()
            and mark[1:] in ("", " ")
            and mark[:1] not in '\n\r"'
        ):
            raise ConfigError(f"separator is {mark!r}; give one character, such as ';' or '\\t'.")
        if not isinstance(names := self.header, (list, tuple, type(None))):
            check_int("header, if it is not a list of names,", names)
        elif names is not None and not 0 < len(names) == len({n for n in names if type(n) is str}):
            raise ConfigError(f"header is {names!r}; give another string for each column.")

    def _settings(self) -> list[Any]:
        return [self.decimal, self.separator, self.quoted, self.header, self.skip]

    def _cached(self, facts: Any, build: Callable[[], Any]) -> Any:
        return super()._cached([self._settings(), facts], build)

    def _row_counts(self) -> list[int]:
        return self._reader.row_counts()

    def __len__(self) -> int:
        return len(self._store) if self._count is None else self._count

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        if self._groups is None:
            return super().read(indices, seeds)
        decode = functools.partial(self._layout.decode, self.spec)
        return self._groups.read(base.check_indices(self, indices), decode)

    def cache_identity(self) -> Any:
        columns = arrow_columns.identity(self._columns)
        return ["Table", self._files.identities, self._settings(), columns]


class _RowGroups:
    """Reads whole row groups, and keeps the latest that fit the memory."""

    def __init__(self, table: Table, produce: Any, groups: list[Any], size: int) -> None:
        self._name, self._resources, self._size = str(table), table.resources, size
        self._produce, self._groups = produce, groups
        self._starts = np.cumsum([0, *(group.rows for group in groups)])
        self._rows = max(group.rows for group in groups)
        self._most = max(table.resources.memory * len(table) // (size * self._rows), 2)
        self._kept: PerProcess[tuple[Any, Any]] = PerProcess()

    def _group(self, number: int) -> RowStore:
        def make(number: int) -> RowStore:
            resources = dataclasses.replace(self._resources, memory=2**62)  # One must be held.
            produce = functools.partial(self._produce, [self._groups[number]])
            return RowStore(resources, None, produce, name=self._name)

        lock, kept = self._kept.get(
            lambda: (threading.Lock(), functools.lru_cache(self._most)(make))
        )
        with lock:
            return kept(number)

    def read(self, indices: np.ndarray, decode: Callable[..., Arrays]) -> Arrays:
        if not len(indices):
            return decode(*self._group(0).read(indices))
        numbers, places = subset.grouped(self._starts.searchsorted(indices, "right") - 1)
        rows = sum(self._groups[number].rows for number in numbers)
        if len(numbers) > self._most and inference.SAMPLES < len(indices) < rows // 8:
            raise ConfigError(
                f"A full shuffle of {self._name} would decode a row group for every few rows. Pass "
                f"shuffle=Blocks({self._rows}) to InputFn, or Resources(disk=...) with room for "
                f"a copy of about {self._size:,} bytes."
            )
        parts = [
            decode(*self._group(number).read(indices[these] - self._starts[number]))
            for number, these in zip(numbers.tolist(), places, strict=True)
        ]
        return merged(parts, places)

"""Parquet files: their columns from the footers, and their rows a part of a row group at a time."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import urllib.parse
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfinputs.dense import sizing
from tfinputs.errors import DataError, Error
from tfinputs.sources import arrow_columns
from tfinputs.sources.arrow_columns import Block, Column, Wanted, is_list, pa, pc
from tfinputs.spec import STRING
from tfinputs.storage import store
from tfinputs.storage.files import Files

MAGIC = b"PAR1"
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class Group(NamedTuple):
    """A row group. `first` is the number of its first row in its file."""

    file: int
    number: int
    first: int
    rows: int


def _leaves(name: str, values: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """Yields a column as lists and plain values. A list of structs gives a list for each field."""
    kind = values.type
    if isinstance(kind, pa.BaseExtensionType):
        yield from _leaves(name, values.storage)
    elif pa.types.is_dictionary(kind):
        yield from _leaves(name, values.dictionary_decode())
    elif pa.types.is_struct(kind):
        for field, inner in zip(kind, values.flatten(), strict=True):
            yield from _leaves(f"{name}/{field.name}", inner)
    elif pa.types.is_map(kind):
        yield from _leaves(
            name, values.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
        )
    elif is_list(kind) and not pa.types.is_primitive(kind.value_type):
        ends = np.append(0, np.cumsum(pc.list_value_length(values).fill_null(0), dtype=np.int64))
        for key, inner in _leaves(name, values.flatten()):
            yield key, pa.LargeListArray.from_arrays(ends, inner)
    else:
        yield name, values


def _dtype(kind: pa.DataType) -> Any:
    if pa.types.is_temporal(kind):
        return np.int64
    if pa.types.is_decimal(kind):
        return np.float64
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_()
    return kind.to_pandas_dtype() if is_number else STRING


def _partitions(paths: Sequence[str]) -> dict[str, pa.Array]:
    """Returns the columns that Hive and Spark keep in folders' names, a value for each file."""
    common = os.path.commonprefix(list(paths)).rfind("/")  # noqa: RUF071 (keeps "gs://")
    named = [dict(re.findall(r"/([^/=]+)=([^/]*)(?=/)", path[common:])) for path in paths]
    columns = {}
    for key in [key for key in named[0] if all(key in each for each in named)]:
        texts = [urllib.parse.unquote(each[key]) for each in named]
        values = pa.array([None if text == _HIVE_NULL else text for text in texts], pa.string())
        is_whole = pc.all(pc.match_substring_regex(values, r"^(0|-?[1-9]\d{0,17})$")).as_py()
        columns[key] = values.cast(pa.int64()) if is_whole else values
    return columns


class Parquet:
    """Some files with the same columns. `keys` are those of the first, a field as "outer/inner"."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self.groups: list[Group] = []
        self._types: list[dict[str, pa.DataType]] = []
        self._outer: dict[str, str] = {}
        self._gaps: dict[str, bool | None] = {}  # None: the footers do not say.
        self._negatives: set[str] = set()
        self._bytes: dict[str, int] = {}
        for file in range(len(files.paths)):
            with self._opened(file) as opened:
                self._note(file, opened.metadata, opened.schema_arrow)
        named = _partitions(files.paths)
        self._partitions = {key: named[key] for key in named if key not in self._outer}
        for key, values in self._partitions.items():
            self._gaps[key] = bool(values.null_count)
            self._negatives |= {key for value in values.to_pylist() if str(value)[:1] == "-"}
            for types in self._types:
                types[key] = values.type
        self.keys = list(self._types[0])

    @contextlib.contextmanager
    def _opened(self, file: int) -> Iterator[Any]:
        import pyarrow.parquet

        with store.open(path := self._files.paths[file]) as stream:
            try:
                # Without reading ahead, no thread of Arrow's calls into Python.
                options = {"pre_buffer": False, "page_checksum_verification": True}
                yield pyarrow.parquet.ParquetFile(stream, buffer_size=2**22, **options)
            except Error:
                raise
            except (pa.ArrowException, OSError, UnicodeError) as error:
                if store.is_io_error(error):
                    raise
                self._files.check_unchanged(file)
                why = str(error).strip().rstrip(".")
                raise DataError(f"{path} is damaged: {why}. Copy or write it again.") from None
        self._files.check_unchanged(file)

    def _note(self, file: int, footer: Any, schema: pa.Schema) -> None:
        types, first = {}, 0
        for field in schema:
            for key, values in _leaves(field.name, pa.nulls(0, field.type)):
                if key in types:
                    path = self._files.paths[file]
                    raise DataError(f"{path} has two columns {key!r}. Rename one of them.")
                types[key], self._outer[key] = values.type, field.name
        self._types.append(types)
        for number in range(footer.num_row_groups):
            group = footer.row_group(number)
            self.groups += [Group(file, number, first, group.num_rows)] * bool(group.num_rows)
            first += group.num_rows
            for i, key in enumerate(types if group.num_rows else ()):
                chunk = group.column(i)
                size = max(chunk.total_uncompressed_size, 8 * chunk.num_values) + 4 * group.num_rows
                self._bytes[key] = self._bytes.get(key, 0) + size
                facts = chunk.statistics
                gaps = bool(facts.null_count) if facts and facts.has_null_count else None
                if gaps or (self._gaps.setdefault(key, False) is False and gaps is None):
                    self._gaps[key] = gaps
                is_whole = chunk.physical_type in ("INT32", "INT64")
                if is_whole and facts and facts.has_min_max and facts.min_raw < 0:
                    self._negatives.add(key)

    def _type(self, key: str) -> pa.DataType:
        """Returns the type of a column that holds its values in all files."""
        schema = pa.schema({key: pa.null()})
        for path, types in zip(self._files.paths, self._types, strict=True):
            with contextlib.suppress(KeyError, pa.ArrowException):
                both = [schema, pa.schema({key: types[key]})]
                schema = pa.unify_schemas(both, promote_options="permissive")
                continue
            raise DataError(
                f"{key!r} is {schema.types[0]} in {self._files.paths[0]}, but "
                f"{types.get(key, 'absent')} in {path}. Leave it out with `features`, or read "
                "those files apart."
            )
        return schema.types[0]

    def columns(self, wanted: Wanted) -> dict[str, Column]:
        self._common = {key: self._type(key) for key, _ in wanted.values()}
        numbers = [k for k, t in self._common.items() if not is_list(t) and _dtype(t) != STRING]
        if unknown := [key for key in numbers if self._gaps.get(key, False) is None]:
            self._negatives.update(unknown)
            for _, arrays in self.batches(unknown):
                self._gaps.update({key: True for key in unknown if arrays[key].null_count})
        columns = {}
        for name, (key, declared) in wanted.items():
            kind, shape = self._common[key], []
            gaps = bool(self._gaps.get(key))
            while is_list(kind):
                shape.append(None if gaps else getattr(kind, "list_size", None))
                kind = kind.value_type
            feature = arrow_columns.inferred(shape, _dtype(kind), gaps, key in self._negatives)
            columns[name] = Column(key, declared or feature)
        return columns

    def row_counts(self) -> list[int]:
        ends = {group.file: group.first + group.rows for group in self.groups}
        return [ends.get(file, 0) for file in range(len(self._files.paths))]

    def size(self, keys: Collection[str]) -> int:
        """Returns about how many bytes these columns take when they are unpacked."""
        return sum(self._bytes.get(key, 0) for key in keys)

    def batches(self, keys: Collection[str], groups: list[Group] | None = None) -> Iterator[Block]:
        outer = list(dict.fromkeys(self._outer[key] for key in keys if key in self._outer))
        row_bytes = self.size(keys) // max(sum(group.rows for group in self.groups), 1)
        rows = min(sizing.rows_per_chunk(4 * row_bytes), 2**14)
        for file, these in itertools.groupby(groups or self.groups, lambda group: group.file):
            with self._opened(file) as opened:
                for _, number, first, _ in these:
                    for batch in opened.iter_batches(rows, [number], outer, use_threads=False):
                        columns = map(_leaves, batch.schema.names, batch.columns)
                        arrays, path = dict(itertools.chain(*columns)), self._files.paths[file]
                        for key, values in self._partitions.items():
                            arrays[key] = pa.repeat(values[file], batch.num_rows)
                        yield (
                            lambda i, path=path, first=first: f"{path}, row {first + i}",
                            {key: arrays[key].cast(self._common[key]) for key in keys},
                        )
                        first += batch.num_rows

"""Turns a batch of records into dense arrays, in NumPy. `parse_tf.py` does so in TensorFlow."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from tfinputs._tf import tf
from tfinputs.dense.arrays import join, split_rows
from tfinputs.errors import DamageError, DataError
from tfinputs.sources.tfrecord import schema, wire
from tfinputs.sources.tfrecord.records import Payloads, Records
from tfinputs.sources.tfrecord.schema import Field
from tfinputs.sources.tfrecord.templates import Templates
from tfinputs.spec import Arrays, length_key

T = TypeVar("T")
Where = Callable[[int], str]  # Names a row's file and record.

_LARGE_ROW = 2**13  # From this many bytes, moving rows one by one beats one more copy of them all.
_HELD_BYTES = 2**26  # Of the records that one read holds at a time, unless it keeps most of them.
_STEP_VALUES = 2**15  # Features are parsed together up to this many, which stay in the CPU's cache.


class NotAnExample(DamageError):
    """A record whose checksum is right, but which protobuf cannot read."""

    def __init__(self, message: str, row: int = 0) -> None:
        super().__init__(message)
        self.row = row


def _rewritten(record: bytes) -> bytes | None:
    """Returns a record as protobuf itself writes it, or None if protobuf cannot read it."""
    parse = tf.train.SequenceExample.FromString  # An Example is one without feature lists.
    from google.protobuf.message import DecodeError

    try:
        message = parse(record)
    except (DecodeError, UnicodeDecodeError):
        return None
    # Other messages may parse too: as unknown fields, or with nested messages for names.
    size = message.ByteSize()
    message.DiscardUnknownFields()
    features, lists = message.context.feature, message.feature_lists.feature_list
    has_values = any(value.ByteSize() for value in (*features.values(), *lists.values()))
    if message.ByteSize() < size and not has_values:
        return None
    if any(min(name, default="") < " " for name in (*features, *lists)):
        return None
    return message.SerializeToString() or None


def with_entries(payloads: Payloads, where: Where, use: Callable[[wire.Entries], T]) -> T:
    """Returns `use` of the records' entries, after rewriting those records that need it."""
    rewritten: set[int] = set()
    while True:
        try:
            return use(wire.Entries(payloads))
        except wire.Irregular as irregular:
            records = payloads.as_bytes()
            for row in np.unique(irregular.rows % len(records)).tolist():
                records[row] = None if row in rewritten else _rewritten(records[row])
                if records[row] is None:
                    raise NotAnExample("".join(schema.no_example(where(row))), row) from None
                rewritten.add(row)
            payloads = Payloads.of(records.tolist())


def _padded(values: np.ndarray, lengths: np.ndarray, missing: float | None) -> np.ndarray:
    dense = split_rows(values, lengths)
    if missing is not None:
        dense[lengths == 0] = missing
    return dense


def _moved_to_front(data: np.ndarray, starts: np.ndarray, size: int) -> np.ndarray:
    """Returns the ranges end to end in `data` itself, which spares a copy and stays aligned."""
    view = data.data
    for row, start in enumerate(starts.tolist()):
        view[row * size : (row + 1) * size] = view[start : start + size]
    return data[: len(starts) * size]


def _cast(
    field: Field, values: np.ndarray, rows_of: Callable[[], np.ndarray], where: Where
) -> np.ndarray:
    dtype = field.stored.dtype
    with np.errstate(over="ignore"):
        cast = values.astype(dtype, copy=False)
    if field.kind == wire.INT64 and dtype != np.int64:
        wrong = (cast.astype(np.int64) != values) | ((values < 0) & (dtype.kind == "u"))
        if wrong.any():
            i = wrong.argmax()
            raise schema.error(field.misfit(where(rows_of()[i]), "the value ", values[i]))
    return cast


def _check_steps(
    field: Field, column: wire.Values, widths: np.ndarray, steps: np.ndarray, where: Where
) -> None:
    wrong = np.zeros(len(steps), bool) if field.varies else steps != field.stored.shape[0]
    shown = np.zeros_like(steps)
    shown[column.step_rows] = widths
    if field.width is not None:
        odd = widths != field.width
        wrong[column.step_rows[odd]] = True
        shown[column.step_rows[odd]] = widths[odd]
    if wrong.any():
        row = int(wrong.argmax())
        raise schema.error(field.list_misfit(where(row), steps[row], shown[row]))


def _dense(field: Field, column: wire.Values, rows: int, where: Where, *, last: bool) -> Arrays:
    """Returns one feature and its lengths. The `last` one may overwrite the records."""
    pieces, stored = column.pieces, field.stored
    kinds = column.step_kinds[column.piece_steps]
    if (wrong := kinds != field.kind).any():
        i = wrong.argmax()
        found = f"{wire.KIND_NAMES[kinds[i]]} values"
        raise schema.error(field.misfit(where(pieces.rows[i]), found))
    values, counts = (None, pieces.sizes) if field.is_raw else column.values(field.kind)
    totals = np.bincount(pieces.rows, counts, rows).astype(np.int64)
    if field.in_list and not field.is_raw:
        widths, steps = column.widths(counts), np.bincount(column.step_rows, minlength=rows)
        _check_steps(field, column, widths, steps, where)
    else:
        wrong = totals % field.unit > 0 if field.varies else totals != field.unit
        if (wrong := wrong & (totals > 0) if field.has_default else wrong).any():
            row = int(wrong.argmax())
            raise schema.error(field.count_misfit(where(row), totals[row]))

    if values is not None:
        values = _cast(field, values, lambda: np.repeat(pieces.rows, counts), where)
    elif not field.is_raw:
        values = Payloads(column.data, pieces.starts, pieces.ends).as_bytes()
    else:
        if last and len(pieces) == rows and not field.varies and field.unit >= _LARGE_ROW:
            values = _moved_to_front(column.data, pieces.starts, field.unit)
        else:
            values = wire.joined(column.data, pieces.starts, counts)
        values = values != 0 if stored.dtype == bool else values.view(stored.dtype)

    if field.step_lengths:
        return _ragged(field, values, widths, steps)
    if field.has_default:
        dense = field.feature.defaults(rows)
        dense[totals > 0] = values.reshape(-1, *stored.shape)
        return {field.name: dense}
    if not field.varies:
        return {field.name: values.reshape(rows, *stored.shape)}
    lengths = totals // field.unit
    dense = _padded(values.reshape(-1, *stored.shape[1:]), lengths, field.missing)
    return {field.name: dense, length_key(field.name): lengths.astype(np.int32)}


def _ragged(field: Field, values: np.ndarray, widths: np.ndarray, steps: np.ndarray) -> Arrays:
    """Returns a feature list whose steps differ in length."""
    assert field.step_lengths
    lengths = split_rows(widths.astype(np.int32), steps)
    widest = lengths.max(axis=1, initial=0)
    dense = split_rows(_padded(values, widths, field.missing), steps)
    batch = {field.name: dense, field.step_lengths: lengths}
    if not field.varies:
        return {**batch, length_key(field.name): widest}
    counted = steps.astype(np.int32)
    both = np.stack([counted, widest], axis=1)
    return {**batch, length_key(field.name): both, length_key(field.step_lengths): counted}


class ExampleParser:
    """Parses `fields` into dense batches. If it is `closed`, any other feature is an error."""

    def __init__(self, fields: Sequence[Field], *, closed: bool) -> None:
        alike, alone = collections.defaultdict(list), []
        for field in fields:
            if field.is_column:
                alike[field.stored, repr(field.feature.default)].append(field)
            else:
                alone.append(field)
        # The largest raw feature comes last, so that it may take over the records' memory.
        alone.sort(key=lambda field: field.unit if field.is_raw else 0)
        self._groups = [*alike.values(), *([field] for field in alone)]
        in_list = {field.key: field.in_list for group in self._groups for field in group}
        self._numbers = {key: number for number, key in enumerate(in_list)}
        self._keys = [key.encode() for key in in_list]
        self._in_list = np.array(list(in_list.values()))
        self._row_bytes = sum(field.stored.nbytes or 0 for field in fields)
        self._closed = closed
        fixed = all(field.stored.nbytes and not field.in_list for field in fields)
        self._templates = Templates(self._keys, closed) if fixed else None

    def read(self, records: Records, indices: np.ndarray) -> Arrays:
        """Returns the batch of the records at `indices`, which are known to be in range."""
        most = max(_HELD_BYTES, 2 * len(indices) * self._row_bytes)
        if len(indices) > 1 and records.index.sizes(indices).sum() > most:
            return join([self.read(records, half) for half in np.array_split(indices, 2)])
        return self.parse(records.payloads(indices), lambda row: records.where(indices[row]))

    def parse(self, payloads: Payloads, where: Where) -> Arrays:
        """Returns the batch of `payloads`, perhaps overwriting them."""
        batch = functools.partial(self._batch, len(payloads.starts), where)
        if self._templates and (values_of := self._templates.by_key(payloads)):
            with contextlib.suppress(wire.Irregular):
                return batch(values_of)
        return with_entries(payloads, where, lambda entries: batch(self._by_key(entries, where)))

    def check_keys(self, payloads: Payloads, where: Where) -> None:
        """Raises if the parser is closed, and a record has a feature that it does not know."""
        if self._closed:
            with_entries(payloads, where, lambda entries: self._numbered(entries, where))

    def _by_key(self, entries: wire.Entries, where: Where) -> wire.ByKey:
        return entries.by_key(self._numbered(entries, where))

    def _numbered(self, entries: wire.Entries, where: Where) -> np.ndarray:
        found = entries.numbered(self._keys)
        unknown = (found < 0) & self._closed
        misplaced = (found >= 0) & (self._in_list[found] != entries.in_list)
        for wrong, message in (unknown, schema.unknown_feature), (misplaced, schema.misplaced):
            if wrong.any():
                entry = min(wrong.nonzero()[0].tolist(), key=entries.rows.__getitem__)
                name = entries.key(entry).decode(errors="replace")
                raise schema.error(message(where(entries.rows[entry]), name))
        return found

    def _batch(self, rows: int, where: Where, values_of: wire.ByKey) -> Arrays:
        def dense(field: Field, count: int, where: Where) -> Arrays:
            values = values_of(self._numbers[field.key], count, field.in_list)
            return _dense(field, values, count * rows, where, last=field is self._groups[-1][0])

        def together(fields: Sequence[Field]) -> Arrays:
            if len(fields) == 1:
                return dense(fields[0], 1, where)
            try:
                (values,) = dense(fields[0], len(fields), str).values()
            except DataError:
                for field in fields:  # One by one, so that the error names the feature and record.
                    dense(field, 1, where)
                raise
            values = values.reshape(len(fields), rows, *values.shape[1:])
            return dict(zip((field.name for field in fields), values, strict=True))

        batch = {}
        for group in self._groups:
            most = max(_STEP_VALUES // max(rows * group[0].unit, 1), 1)
            for start in range(0, len(group), most):
                batch.update(together(group[start : start + most]))
        return batch

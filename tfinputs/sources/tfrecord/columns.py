"""Turns a batch of records into dense arrays, in NumPy. `parsing.py` does so in TensorFlow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from tfinputs._tf import tf
from tfinputs.dense.arrays import zeros
from tfinputs.errors import DamageError
from tfinputs.sources.tfrecord import schema, wire
from tfinputs.sources.tfrecord.records import Payloads
from tfinputs.sources.tfrecord.schema import Field
from tfinputs.spec import Arrays, length_key

T = TypeVar("T")
Where = Callable[[int], str]  # Names a row's file and record.

_LARGE_ROW = 2**13  # From this many bytes, moving rows one by one beats one more copy of them all.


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
            for row in irregular.rows.tolist():
                records[row] = None if row in rewritten else _rewritten(records[row])
                if records[row] is None:
                    raise NotAnExample("".join(schema.no_example(where(row))), row) from None
                rewritten.add(row)
            payloads = Payloads.of(records.tolist())


def _padded(values: np.ndarray, lengths: np.ndarray, missing: float | None = None) -> np.ndarray:
    """Returns `values` cut along their first axis into rows of `lengths`, padded."""
    longest = lengths.max(initial=0)
    dense = zeros((len(lengths), longest, *values.shape[1:]), values.dtype)
    dense[np.arange(longest) < lengths[:, None]] = values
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
        for i in np.flatnonzero(wrong)[:1]:
            raise schema.error(field.misfit(where(rows_of()[i]), "the value ", values[i]))
    return cast


def _check_steps(
    field: Field, column: wire.Column, widths: np.ndarray, steps: np.ndarray, where: Where
) -> None:
    wrong = np.zeros(len(steps), bool) if field.varies else steps != field.stored.shape[0]
    shown = np.zeros_like(steps)
    shown[column.step_rows] = widths
    if field.width is not None:
        odd = widths != field.width
        wrong[column.step_rows[odd]] = True
        shown[column.step_rows[odd]] = widths[odd]
    for row in np.flatnonzero(wrong)[:1]:
        raise schema.error(field.list_misfit(where(row), steps[row], shown[row]))


def _dense(field: Field, column: wire.Column, rows: int, where: Where, *, last: bool) -> Arrays:
    """Returns one feature and its lengths. The `last` one may overwrite the records."""
    pieces, stored = column.pieces, field.stored
    kinds = column.step_kinds[column.piece_steps]
    for i in (kinds != field.kind).nonzero()[0][:1]:
        found = f"{wire.KIND_NAMES[kinds[i]]} values"
        raise schema.error(field.misfit(where(pieces.rows[i]), found))
    values, counts = (None, pieces.sizes) if field.is_raw else column.values(field.kind)
    totals = np.bincount(pieces.rows, counts, rows).astype(np.int64)
    if field.in_list and not field.is_raw:
        widths, steps = column.widths(counts), np.bincount(column.step_rows, minlength=rows)
        _check_steps(field, column, widths, steps, where)
    else:
        wrong = totals % field.unit if field.varies else totals != field.unit
        for row in wrong.nonzero()[0][:1]:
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
    if not field.varies:
        return {field.name: values.reshape(rows, *stored.shape)}
    lengths = totals // field.unit
    dense = _padded(values.reshape(-1, *stored.shape[1:]), lengths, field.missing)
    return {field.name: dense, length_key(field.name): lengths.astype(np.int32)}


def _ragged(field: Field, values: np.ndarray, widths: np.ndarray, steps: np.ndarray) -> Arrays:
    """Returns a feature list whose steps differ in length."""
    assert field.step_lengths
    lengths = _padded(widths.astype(np.int32), steps)
    widest = lengths.max(axis=1, initial=0)
    dense = _padded(_padded(values, widths, field.missing), steps)
    batch = {field.name: dense, field.step_lengths: lengths}
    if not field.varies:
        return {**batch, length_key(field.name): widest}
    counted = steps.astype(np.int32)
    both = np.stack([counted, widest], axis=1)
    return {**batch, length_key(field.name): both, length_key(field.step_lengths): counted}


def parse(
    payloads: Payloads,
    fields: Sequence[Field],
    where: Where,
    *,
    closed: bool,
    offsets: Arrays | None = None,
) -> Arrays:
    """Returns `fields` as a dense batch, perhaps overwriting `payloads`.

    With `closed`, any other feature is an error. `offsets` gets the place in each record of
    every feature that is in one piece in all of them.
    """
    keys = sorted({field.key.encode() for field in fields})
    numbers = {key.decode(): number for number, key in enumerate(keys)}
    in_list = np.zeros(len(keys) + 1, bool)  # The last stands for features that are not wanted.
    in_list[[numbers[field.key] for field in fields if field.in_list]] = True
    ordered = sorted(fields, key=lambda field: field.unit if field.is_raw else 0)

    def use(entries: wire.Entries) -> Arrays:
        found, batch = entries.numbered(keys), {}
        if offsets:  # Of an attempt that met an irregular record.
            offsets.clear()
        for entry in (found < 0).nonzero()[0][:1] if closed else ():
            name = entries.key(entry).decode(errors="replace")
            raise schema.error(schema.stranger(where(entries.rows[entry]), name))
        for entry in ((found >= 0) & (in_list[found] != entries.in_list)).nonzero()[0][:1]:
            name = keys[found[entry]].decode()
            raise schema.error(schema.misplaced(where(entries.rows[entry]), name))
        for field in ordered:
            column = entries.column(found == numbers[field.key], field.in_list)
            last = field is ordered[-1]
            batch.update(_dense(field, column, len(payloads.starts), where, last=last))
            whole = column.data is payloads.data and len(column.pieces) == len(payloads.starts)
            if offsets is not None and whole and not field.varies:
                offsets[field.name] = column.pieces.starts - payloads.starts
        return batch

    return with_entries(payloads, where, use)

"""Turns a batch of records into dense tensors with native ops: `parse_numpy.py`, for streaming."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfinputs._tf import check, tf
from tfinputs.dense.tensors import decode_raw
from tfinputs.sources.tfrecord import schema, wire
from tfinputs.sources.tfrecord.schema import Field
from tfinputs.spec import Batch, length_key

_DTYPES = {wire.BYTES: "string", wire.FLOAT: "float32", wire.INT64: "int64"}
# Beyond this many columns, our own checks of each would take longer than parsing does. TensorFlow
# then checks their sizes, and its message also names the file, the record and the feature.
_MOST_CHECKED = 64


def _refuse(wrong: tf.Tensor, message: Callable[[tf.Tensor], Sequence[Any]]) -> Any:
    """Returns an op that fails if any of the vector `wrong` is true.

    `message` gives the parts of the text from a vector of the first such position, or of none.
    """
    first = tf.reshape(tf.where(wrong), [-1])[:1]
    return check(tf.size(first) < 1, *message(first))


def _owner(splits: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
    return tf.searchsorted(splits, positions, side="right") - 1


def _check_steps(field: Field, parsed: tf.RaggedTensor, places: tf.Tensor) -> list[Any]:
    splits = parsed.row_splits
    steps, widths = parsed.row_lengths(), parsed.values.row_lengths()

    def misfit(row: tf.Tensor, step: tf.Tensor) -> Sequence[Any]:
        width = tf.gather(tf.pad(widths, [[0, 1]]), step)  # The last row may have no step.
        return field.list_misfit(tf.gather(places, row), tf.gather(steps, row), width)

    checks = []
    if field.width is not None:
        wrong = tf.not_equal(widths, field.width)
        checks.append(_refuse(wrong, lambda step: misfit(_owner(splits, step), step)))
    if not field.varies:
        wrong = tf.not_equal(steps, field.stored.shape[0])
        checks.append(_refuse(wrong, lambda row: misfit(row, tf.gather(splits, row))))
    return checks


def _check_range(field: Field, values: tf.Tensor, splits: tf.Tensor, places: tf.Tensor) -> Any:
    dtype = field.stored.dtype
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return _refuse(
        (values < low) | (values > min(high, 2**63 - 1)),
        lambda i: field.misfit(
            tf.gather(places, _owner(splits, i)), "the value ", tf.gather(values, i)
        ),
    )


def _numbers_in(strings: tf.Tensor, sizes: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Returns the numbers whose memory is `strings`, end to end."""
    alike = tf.equal(tf.reduce_min(sizes), tf.reduce_max(sizes))  # If so, joining is a wasted copy.
    strings = tf.cond(alike, lambda: strings, lambda: tf.strings.reduce_join(strings)[None])
    return decode_raw(strings, dtype)


def _marked(field: Field, dense: tf.Tensor, lacking: tf.Tensor) -> tf.Tensor:
    """Returns `dense` with the field's mark, if it has one, in the rows or steps `lacking`."""
    if field.missing is None:
        return dense
    return tf.where(lacking[..., None], tf.constant(field.missing, dense.dtype), dense)


def _ragged(field: Field, parsed: tf.RaggedTensor) -> Batch:
    """Returns a feature list whose steps differ in length."""
    assert field.step_lengths
    widths = tf.cast(parsed.values.row_lengths(), tf.int32)
    lengths = parsed.with_values(widths).to_tensor()
    widest = tf.maximum(tf.reduce_max(lengths, axis=1), 0)
    lacking = parsed.with_values(tf.equal(widths, 0)).to_tensor()
    batch = {field.name: _marked(field, parsed.to_tensor(), lacking), field.step_lengths: lengths}
    if not field.varies:
        return {**batch, length_key(field.name): widest}
    steps = tf.cast(parsed.row_lengths(), tf.int32)
    both = tf.stack([steps, widest], axis=1)
    return {**batch, length_key(field.name): both, length_key(field.step_lengths): steps}


def _dense(field: Field, parsed: tf.RaggedTensor, places: tf.Tensor) -> Batch:
    values, splits = parsed.flat_values, parsed.row_splits
    shape, dtype = field.stored.shape, tf.as_dtype(field.stored.dtype)
    if field.in_list:
        splits = tf.gather(parsed.values.row_splits, splits)
    if field.is_raw:
        sizes = tf.cast(tf.strings.length(values), tf.int64)
        splits = tf.gather(tf.pad(tf.cumsum(sizes), [[1, 0]]), splits)
    totals = splits[1:] - splits[:-1]  # The values, or the raw bytes, of each row.

    def misfit(row: tf.Tensor) -> Sequence[Any]:
        return field.count_misfit(tf.gather(places, row), tf.gather(totals, row))

    if field.in_list and not field.is_raw:
        checks = _check_steps(field, parsed, places)
    elif field.varies:
        checks = [_refuse(totals % field.unit > 0, misfit)]
    else:
        checks = [_refuse(tf.not_equal(totals, field.unit), misfit)]
    if field.kind == wire.INT64 and dtype != tf.int64:
        checks.append(_check_range(field, values, splits, places))

    with tf.control_dependencies(checks):
        values = tf.identity(values)
    values = _numbers_in(values, sizes, dtype) if field.is_raw else tf.cast(values, dtype)
    if field.step_lengths:
        return _ragged(field, parsed.with_flat_values(values))
    if not field.varies:
        return {field.name: tf.reshape(values, [-1, *shape])}
    values = tf.reshape(values, [-1, *shape[1:]])
    rows = tf.RaggedTensor.from_row_splits(values, splits // field.unit, validate=False)
    lengths = tf.cast(totals // field.unit, tf.int32)
    dense = _marked(field, rows.to_tensor(), tf.equal(lengths, 0))
    return {field.name: dense, length_key(field.name): lengths}


def _check_keys(records: tf.Tensor, fields: Sequence[Field], places: tf.Tensor) -> list[Any]:
    """Returns ops that fail on a feature that is not among `fields`, or is in the wrong map."""

    def inner(messages: tf.Tensor, kind: str, *names: str) -> Any:
        return tf.io.decode_proto(messages, f"tensorflow.{kind}", names, [tf.string] * len(names))

    # The entries of both maps are a key and a message, so the two can be read as one. The op
    # refuses an empty input, hence the extra entry.
    context, lists = inner(records, "SequenceExample", "context", "feature_lists").values
    maps = tf.concat([tf.strings.reduce_join(part, axis=1) for part in (context, lists)], 0)
    counts, (entries,) = inner(maps, "Features", "feature")
    real = tf.where(tf.range(tf.shape(entries)[1]) < counts)
    entries = tf.concat([tf.gather_nd(entries, real), [b""]], 0)
    keys = inner(entries, "Features.FeatureEntry", "key").values[0][:-1, 0]
    in_list = {field.key: field.in_list for field in fields}
    # The known names come first, so any key that is numbered beyond them is unknown.
    numbers = tf.unique(tf.concat([list(in_list), keys], 0)).idx[len(in_list) :]
    known, size = numbers < len(in_list), tf.size(records, tf.int64)
    expected = tf.gather(list(in_list.values()), tf.where(known, numbers, 0))

    def entry(i: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.gather(places, tf.gather(real[:, 0], i) % size), tf.gather(keys, i)

    misplaced = known & tf.not_equal(expected, real[:, 0] >= size)
    return [
        _refuse(misplaced, lambda i: schema.misplaced(*entry(i))),
        _refuse(~known, lambda i: schema.unknown_feature(*entry(i))),
    ]


def parse(records: tf.Tensor, fields: Sequence[Field], places: tf.Tensor, *, closed: bool) -> Batch:
    """Returns `fields` as a dense batch. `places` name the records, for errors."""
    columns = [f for f in fields if f.is_column and f.stored.dtype in schema.DTYPES.values()]
    renamed = {field.key for field in fields if field.stored_as}  # Those may be parsed twice.
    fixed = {f.name: f for f in columns if len(columns) > _MOST_CHECKED and f.key not in renamed}
    plain: dict[str, Any] = {}
    lists: dict[str, Any] = {}
    for field in fields:
        (lists if field.in_list else plain)[field.key] = (
            tf.io.FixedLenFeature(field.stored.shape, _DTYPES[field.kind])
            if field.name in fixed
            else tf.io.RaggedFeature(_DTYPES[field.kind], row_splits_dtype=tf.int64)
        )
    # TensorFlow's error for a record of another kind has no place, and is often not even text.
    tags = tf.strings.substr(records, 0, 1)[:, None]
    foreign = tf.reduce_all(tf.not_equal(tags, [b"", b"\x0a", b"\x12"]), axis=1)
    is_example = _refuse(foreign, lambda row: schema.no_example(tf.gather(places, row)))
    with tf.control_dependencies([is_example]):
        records = tf.identity(records)
    with tf.control_dependencies(_check_keys(records, fields, places) if closed else []):
        records = tf.identity(records)
    parsed = tf.io.parse_example(records, plain, example_names=places) if plain else {}
    if lists:
        parsed |= tf.io.parse_sequence_example(records, None, lists, example_names=places)[1]
    batch = {}
    for field in fields:
        value = parsed[field.key]
        batch.update({field.name: value} if field.name in fixed else _dense(field, value, places))
        for name, feature in field.spec(stored=True).items():
            batch[name].set_shape([records.shape[0], *feature.shape])
    return batch

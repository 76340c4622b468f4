"""Turns a batch of records into dense tensors with native ops: `parse_numpy.py`, for streaming."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfinputs._tf import check, tf
from tfinputs.dense.tensors import decode_raw
from tfinputs.sources.tfrecord import schema, sizes_tf, wire
from tfinputs.sources.tfrecord.schema import Field
from tfinputs.spec import Batch, length_key

_DTYPES = {wire.BYTES: "string", wire.FLOAT: "float32", wire.INT64: "int64"}
# Beyond this many columns, our own checks of each would take longer than parsing does. TensorFlow
# then checks their sizes, and its message also names the file, the record and the feature.
_MOST_CHECKED = 64
_MOST_SIZED = 16  # Features. With more, adding up their sizes is no faster than reading the keys.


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


def _numbers_in(strings: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Returns the numbers whose memory is `strings`, end to end."""
    sizes = tf.strings.length(strings)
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


def _counted(fields: Sequence[Field], splits: Sequence[tf.Tensor], places: tf.Tensor) -> Any:
    """Returns each field's number of items in each row, once all are checked in a few ops."""
    stacked = tf.stack(splits)
    totals = stacked[:, 1:] - stacked[:, :-1]
    units = np.array([[field.unit] for field in fields], np.int64)
    varies = np.array([[field.varies] for field in fields])
    required = np.array([[not field.varies and not field.has_default] for field in fields])
    counts = totals // units
    wrong = (
        tf.not_equal(counts * units, totals) | (~varies & (counts > 1)) | (required & (counts < 1))
    )

    def misfit(first: tf.Tensor) -> Sequence[Any]:
        which, row = first // tf.size(places, tf.int64), first % tf.size(places, tf.int64)
        found = tf.gather(places, row), tf.gather(tf.reshape(totals, [-1]), first)
        messages = [field.count_misfit(*found) for field in fields]
        # Each message is its place, a text, its count and another text.
        cut = [next(i for i, part in enumerate(m) if part is found[1]) for m in messages]
        before = ["".join(m[1:i]) for m, i in zip(messages, cut, strict=True)]
        after = ["".join(m[i + 1 :]) for m, i in zip(messages, cut, strict=True)]
        return found[0], tf.gather(before, which), found[1], tf.gather(after, which)

    with tf.control_dependencies([_refuse(tf.reshape(wrong, [-1]), misfit)]):
        return tf.unstack(tf.cast(counts, tf.int32), len(fields))


def _splits(field: Field, parsed: tf.RaggedTensor) -> tf.Tensor:
    """Returns where each row starts among the field's values or, if it is raw, its bytes."""
    splits = parsed.row_splits
    if field.in_list:
        splits = tf.gather(parsed.values.row_splits, splits)
    if field.is_raw:
        sizes = tf.cast(tf.strings.length(parsed.flat_values), tf.int64)
        splits = tf.gather(tf.pad(tf.cumsum(sizes), [[1, 0]]), splits)
    return splits


def _dense(
    field: Field, parsed: tf.RaggedTensor, splits: tf.Tensor, lengths: Any, places: tf.Tensor
) -> Batch:
    """Returns one feature. Its `lengths` come from `_counted`, but for a feature list's."""
    values, shape, dtype = parsed.flat_values, field.stored.shape, tf.as_dtype(field.stored.dtype)
    checks = _check_steps(field, parsed, places) if lengths is None else [lengths]
    if field.kind == wire.INT64 and dtype != tf.int64:
        checks.append(_check_range(field, values, splits, places))
    with tf.control_dependencies(checks):
        values = tf.identity(values)
    values = _numbers_in(values, dtype) if field.is_raw else tf.cast(values, dtype)
    if field.step_lengths:
        return _ragged(field, parsed.with_flat_values(values))
    if field.has_default:
        values = tf.concat([field.feature.defaults(1), tf.reshape(values, [-1, *shape])], 0)
        return {field.name: tf.gather(values, tf.cumsum(lengths) * lengths)}
    if not field.varies:
        return {field.name: tf.reshape(values, [-1, *shape])}
    if field.unit > 1 or len(shape) > 1:
        values, splits = tf.reshape(values, [-1, *shape[1:]]), splits // field.unit
    if lengths is None:
        lengths = tf.cast(splits[1:] - splits[:-1], tf.int32)
    rows = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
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
    columns = [field for field in columns if not field.has_default]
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
    by_size = closed and not lists and len(plain) <= _MOST_SIZED
    checks = _check_keys(records, fields, places) if closed and not by_size else []
    with tf.control_dependencies(checks):
        records = tf.identity(records)
    parsed = tf.io.parse_example(records, plain, example_names=places) if plain else {}
    if by_size:

        def checked() -> tf.Tensor:
            with tf.control_dependencies(_check_keys(records, fields, places)):
                return tf.identity(places)

        places = tf.cond(sizes_tf.accounted_for(records, parsed), lambda: places, checked)
    if lists:
        parsed |= tf.io.parse_sequence_example(records, None, lists, example_names=places)[1]
    splits = {f.name: _splits(f, parsed[f.key]) for f in fields if f.name not in fixed}
    flat = [f for f in fields if f.name in splits and (f.is_raw or not f.in_list)]
    counted = _counted(flat, [splits[f.name] for f in flat], places) if flat else ()
    lengths = {field.name: each for field, each in zip(flat, counted, strict=True)}
    batch = {}
    for field in fields:
        if field.name in fixed:
            batch[field.name] = parsed[field.key]
        else:
            own = splits[field.name], lengths.get(field.name)
            batch |= _dense(field, parsed[field.key], *own, places)
        for name, feature in field.spec(stored=True).items():
            batch[name].set_shape([records.shape[0], *feature.shape])
    return batch

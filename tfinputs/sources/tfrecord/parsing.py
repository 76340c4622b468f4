"""Turns a batch of records into dense tensors with native ops: `columns.py`, for streaming."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfinputs._tf import check, tf
from tfinputs.sources.tfrecord import schema, wire
from tfinputs.sources.tfrecord.schema import Field
from tfinputs.spec import Batch, length_key

_DTYPES = {wire.BYTES: "string", wire.FLOAT: "float32", wire.INT64: "int64"}


def refuse(wrong: tf.Tensor, message: Callable[[Callable[[tf.Tensor], tf.Tensor]], Any]) -> Any:
    """Returns an op that fails if any of the vector `wrong` is true.

    `message` gives the parts of the text, with a function that picks the culprit from a vector.
    """
    first = tf.reshape(tf.where(wrong), [-1])[:1]
    return check(tf.size(first) < 1, *message(lambda vector: tf.gather(vector, first)))


def _checks(field: Field, parsed: tf.RaggedTensor, places: tf.Tensor) -> list[Any]:
    lengths, checks = parsed.row_lengths(), []
    if field.in_list and not field.is_raw:
        widths = parsed.values.row_lengths()
        rows = parsed.value_rowids()
        if field.width is not None:
            at, steps = tf.gather(places, rows), tf.gather(lengths, rows)
            checks.append(
                refuse(
                    tf.not_equal(widths, field.width),
                    lambda of: field.list_misfit(of(at), of(steps), of(widths)),
                )
            )
        if not field.varies:
            widest = tf.maximum(tf.math.unsorted_segment_max(widths, rows, parsed.nrows()), 0)
            checks.append(
                refuse(
                    tf.not_equal(lengths, field.stored.shape[0]),
                    lambda of: field.list_misfit(of(places), of(lengths), of(widest)),
                )
            )
    else:
        totals = _totals(field, parsed)
        wrong = totals % field.unit > 0 if field.varies else tf.not_equal(totals, field.unit)
        checks.append(refuse(wrong, lambda of: field.count_misfit(of(places), of(totals))))
    dtype = field.stored.dtype
    if field.kind == wire.INT64 and dtype != np.int64:
        low, high = (0, 1) if dtype == bool else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        flat = parsed.merge_dims(1, -1)
        values, owners = flat.values, tf.gather(places, flat.value_rowids())
        checks.append(
            refuse(
                (values < low) | (values > min(high, 2**63 - 1)),
                lambda of: field.misfit(of(owners), "the value ", of(values)),
            )
        )
    return checks


def _totals(field: Field, parsed: tf.RaggedTensor) -> tf.Tensor:
    """Returns the values, or the raw bytes, of each row."""
    flat = parsed.merge_dims(1, -1)
    if not field.is_raw:
        return flat.row_lengths()
    sizes = tf.cast(tf.strings.length(flat.values), tf.int64)
    return tf.math.unsorted_segment_sum(sizes, flat.value_rowids(), flat.nrows())


def _raw(field: Field, parsed: tf.RaggedTensor, totals: tf.Tensor) -> tf.Tensor:
    flat = parsed.merge_dims(1, -1)
    strings = tf.cond(
        tf.reduce_all(tf.equal(flat.row_lengths(), 1)),
        lambda: flat.values,
        lambda: tf.strings.unsorted_segment_join(flat.values, flat.value_rowids(), flat.nrows()),
    )
    dtype = tf.as_dtype(field.stored.dtype)
    if field.varies:  # The op refuses a length of 0.
        longest = tf.maximum(tf.reduce_max(totals), 0)
        size = tf.cast(tf.maximum(longest, 1), tf.int32)
        data = tf.raw_ops.DecodePaddedRaw(input_bytes=strings, fixed_length=size, out_type=tf.uint8)
        data, shape = data[:, :longest], [longest // field.unit, *field.stored.shape[1:]]
    else:
        data, shape = tf.io.decode_raw(strings, tf.uint8), list(field.stored.shape)
    data = tf.reshape(data, [flat.nrows(), *shape, *([dtype.size] if dtype.size > 1 else [])])
    return tf.not_equal(data, 0) if dtype == tf.bool else tf.bitcast(data, dtype)


def _dense(field: Field, parsed: tf.RaggedTensor) -> Batch:
    shape, totals = field.stored.shape, _totals(field, parsed)
    if not field.is_raw:
        parsed = tf.cast(parsed, tf.as_dtype(field.stored.dtype))
    if field.step_lengths:
        lengths = tf.cast(parsed.row_lengths(axis=2), tf.int32).to_tensor()
        steps = tf.cast(parsed.row_lengths(), tf.int32)
        widest = tf.maximum(tf.reduce_max(lengths, axis=1), 0)
        batch = {field.name: parsed.to_tensor(), field.step_lengths: lengths}
        if not field.varies:
            return {**batch, length_key(field.name): widest}
        both = tf.stack([steps, widest], axis=1)
        return {**batch, length_key(field.name): both, length_key(field.step_lengths): steps}
    lengths = totals // field.unit
    if field.is_raw:
        dense = _raw(field, parsed, totals)
    elif field.varies:
        values = tf.reshape(parsed.flat_values, [-1, *shape[1:]])
        dense = tf.RaggedTensor.from_row_lengths(values, lengths, validate=False).to_tensor()
    else:
        dense = tf.reshape(parsed.flat_values, [-1, *shape])
    if not field.varies:
        return {field.name: dense}
    return {field.name: dense, length_key(field.name): tf.cast(lengths, tf.int32)}


def _check_keys(records: tf.Tensor, fields: Sequence[Field], places: tf.Tensor) -> list[Any]:
    """Returns ops that fail on a feature that is not among `fields`."""

    def inner(messages: tf.Tensor, kind: str, name: str) -> tuple[tf.Tensor, tf.Tensor]:
        sizes, (values,) = tf.io.decode_proto(messages, f"tensorflow.{kind}", [name], [tf.string])
        return sizes[:, 0], values

    known, checks = tf.constant([field.name for field in fields]), []
    for outer, kind, name, entry in (
        ("context", "Features", "feature", "FeatureEntry"),
        ("feature_lists", "FeatureLists", "feature_list", "FeatureListEntry"),
    ):
        maps = tf.strings.reduce_join(inner(records, "SequenceExample", outer)[1], axis=1)
        counts, entries = inner(maps, kind, name)
        real = tf.where(tf.sequence_mask(counts, tf.shape(entries)[1]))
        entries = tf.concat([tf.gather_nd(entries, real), [b""]], 0)  # The op refuses to get none.
        keys = inner(entries, f"{kind}.{entry}", "key")[1][:-1, 0]
        # Known names come first, so any key numbered beyond them is a stranger.
        numbers = tf.unique(tf.concat([known, keys], 0))[1][len(fields) :]
        owners = tf.gather(places, real[:, 0])
        checks.append(
            refuse(numbers >= len(fields), lambda of: schema.stranger(of(owners), of(keys)))  # noqa: B023
        )
    return checks


def parse(records: tf.Tensor, fields: Sequence[Field], places: tf.Tensor, *, closed: bool) -> Batch:
    """Returns `fields` as a dense batch. `places` name the records, for errors."""
    plain, lists = (
        {
            field.name: tf.io.RaggedFeature(_DTYPES[field.kind], row_splits_dtype=tf.int64)
            for field in fields
            if field.in_list == in_list
        }
        for in_list in (False, True)
    )
    parsed = tf.io.parse_example(records, plain, example_names=places) if plain else {}
    if lists:
        parsed |= tf.io.parse_sequence_example(records, None, lists, example_names=places)[1]
    checks = _check_keys(records, fields, places) if closed else []
    checks += [op for field in fields for op in _checks(field, parsed[field.name], places)]
    batch = {}
    with tf.control_dependencies(checks):
        for field in fields:
            batch.update(_dense(field, parsed[field.name]))
            for name, feature in field.spec(stored=True).items():
                batch[name].set_shape([records.shape[0], *feature.shape])
    return batch

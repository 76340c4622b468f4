"""From a stored batch to an element of the dataset: decode, ops, casts, the mask and the label."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tfinputs._tf import tf
from tfinputs.account import DECODE
from tfinputs.dense.graph import DRY_RUN, checked, in_dry_run
from tfinputs.dense.tensors import padded_to
from tfinputs.errors import ConfigError, choices
from tfinputs.meter import Done
from tfinputs.ops import captures, ranges, rendering, tokens
from tfinputs.ops.base import BuiltIn
from tfinputs.ops.labels import holds_points
from tfinputs.ops.notes import Note, notes_of
from tfinputs.ops.run import run_ops, with_padded_axes
from tfinputs.ragged import with_lists
from tfinputs.sources.base import Source
from tfinputs.sources.images.access import SourceAccess
from tfinputs.spec import MASK, Batch, with_lengths

# What a reader adds to the features of a batch.
SEEDS = "_seeds"  # int64, one for each row.
INDICES = "_indices"  # Of the examples. Only a reader in Python gives them, and only with strings.
PLACES = "_places"  # "PATH, record N" of each row, for errors. Only a stream gives them.
BUCKET_LENGTH = "_bucket_length"  # The length to pad to, only with buckets.

# Gets a batch before and after the ops, and returns the second with checks on its values.
Guard = Callable[[Batch, Batch], Batch]

_TPU_CASTS = {
    "uint8": "int32",
    "int16": "int32",
    "uint16": "int32",
    "uint64": "int64",
    "float16": "float32",
    "float64": "float32",
    "complex128": "complex64",
}


class Traced(NamedTuple):
    """What tracing shows of a transform."""

    row_bytes: int  # Of the output, with a string or an axis that varies counted as 1.
    row_wise: bool  # Whether several batches can go through it as one, and be split afterwards.
    needs_sample: bool  # Whether an op has left something for `value_ranges` to judge.
    computes: bool  # Whether it does more than simple passes over memory.


@dataclasses.dataclass(frozen=True)
class Transform:
    """Turns a batch as it was read into an element of the dataset."""

    source: Source
    ops: Sequence[Any]
    training: bool
    label: str | Sequence[str] | None
    tpu: bool
    keep_uint8: bool
    bucket_keys: Sequence[str]
    ragged: Sequence[str] = ()
    sparse: bool = False  # Whether the `ragged` features become sparse tensors instead.
    guard: Guard | None = None

    def __call__(self, stored: Batch, done: Done = lambda *_: None) -> Any:
        stored = dict(stored)
        seeds, mask = stored.pop(SEEDS), stored.pop(MASK, None)
        length, indices = stored.pop(BUCKET_LENGTH, None), stored.pop(INDICES, None)
        places = stored.pop(PLACES, None)
        batch = self.decoded(stored, seeds.shape[0])
        for name in self.bucket_keys:
            batch[name] = _pad_to_bucket(name, batch[name], length[0])
        done(DECODE)
        with rendering.hosted(SourceAccess(self.source), indices, places):
            return self.after_decoding(batch, seeds, mask, done)

    def decoded(self, stored: Batch, rows: int | None) -> Batch:
        batch = dict(self.source.decode(dict(stored)))
        for name, feature in with_lengths(self.source.spec).items():
            batch[name].set_shape([rows, *feature.shape])
        return batch

    def after_decoding(
        self, batch: Batch, seeds: tf.Tensor, mask: tf.Tensor | None, done: Done | None = None
    ) -> Any:
        decoded = with_padded_axes(batch, self.source.spec)
        ops = tokens.with_mask(self.ops, mask)
        batch = run_ops(ops, decoded, seeds, training=self.training, done=done)
        batch = self._with_checked_labels(batch)
        batch = self.guard(decoded, batch) if self.guard else batch
        captures.copy_into_graph()
        if self.tpu:
            batch = {name: self.for_tpu(name, value) for name, value in batch.items()}
        if self.tpu and self.ragged:
            raise ConfigError("A TPU takes no ragged tensors. Use ops.PadOrTrim in their place.")
        batch = with_lists(batch, self.ragged, sparse=self.sparse)
        if mask is not None:
            batch[MASK] = mask
        if self.label is None:
            return batch
        labels = pick(batch, self.label, "label")
        for name in names(self.label):
            del batch[name]
        return batch, labels

    def _dry_run(self, rows: int, done: Done | None = None) -> Any:
        # A bare FuncGraph, unlike tf.function, leaves TensorFlow's devices unstarted, so that a
        # strategy or a TPU can still be set up afterwards.
        with tf.__internal__.FuncGraph(DRY_RUN).as_default():
            batch = {
                name: tf.raw_ops.Placeholder(
                    dtype=tf.as_dtype(feature.dtype), shape=[rows, *feature.shape]
                )
                for name, feature in with_lengths(self.source.spec).items()
            }
            seeds = tf.raw_ops.Placeholder(dtype=tf.int64, shape=[rows])
            return self.after_decoding(batch, seeds, None, done)

    def notes(self) -> Mapping[str, Note]:
        """Returns what the ops know of each feature once they have run."""
        seen: list[Mapping[str, Note]] = [{}]
        self._dry_run(8, lambda _, batch: seen.append(notes_of(batch)))
        return seen[-1]

    def shapes(self) -> dict[str, list[int | None]]:
        """Returns the shape of each feature of one example after the ops, with None if padded."""
        batch = dataclasses.replace(self, label=None)._dry_run(8)
        shapes = {name: value.shape.as_list()[1:] for name, value in batch.items()}
        for name, note in self.notes().items():
            for axis in note.padded or ():  # `PadOrTrim` makes such an axis static.
                shapes[name][axis - 1] = None
        return shapes

    def trace(self, rows: int) -> Traced:
        """Traces the ops once, so that a mistake is an error now and not in the middle of a job."""
        with ranges.recorded() as assumptions:
            results = tf.nest.flatten(self._dry_run(rows))
        return Traced(
            sum(map(_row_bytes, results)),
            not self.source.decodes
            and all(isinstance(op, BuiltIn) and op._row_wise for op in self.ops)
            and all(t.shape.is_fully_defined() and t.dtype != tf.string for t in results),
            bool(assumptions),
            self.source.decodes or not all(map(_is_elementwise, self.ops)),
        )

    def _with_checked_labels(self, batch: Batch) -> Batch:
        """Refuses labels that ops have blended, or left in place while moving their image."""
        result = dict(batch)
        for name, note in notes_of(batch).items():
            value = batch[name]
            if not (name in names(self.label) if self.label else holds_points(name, value)):
                continue
            if note.doubt and in_dry_run():
                raise ConfigError(note.doubt)
            if note.doubt_in_pixels:
                # Only the first two columns are sure to be coordinates; a class may follow them.
                places = value[..., :2] if value.shape.rank > 2 else value
                fits = tf.reduce_all(~(tf.cast(places, tf.float32) > 2))
                result[name] = checked(value, fits, note.doubt_in_pixels)
        return result

    def _is_static(self, name: str, value: tf.Tensor) -> bool:
        # Buckets vary the batch axis and one more, but only within a fixed set of shapes.
        unbucketed = self.source.spec.get(name) if name not in self.bucket_keys else None
        varies = unbucketed is not None and None in unbucketed.shape
        return value.shape[2 if self.bucket_keys and not varies else 1 :].is_fully_defined()

    def require_static_shapes(self) -> None:
        """Raises unless all slices of a global batch have one shape, whichever rows they hold."""
        for name, value in dataclasses.replace(self, label=None)._dry_run(8).items():
            if not self._is_static(name, value):
                raise ConfigError(
                    f"The feature {name!r} has the shape {value.shape}, and each process would pad "
                    "it to its own longest row. Fix the shape with ops.PadOrTrim, Buckets or "
                    "source.pack."
                )

    def for_tpu(self, name: str, value: tf.Tensor) -> tf.Tensor:
        """Returns a feature in a dtype that a TPU takes, or raises if it cannot take it."""
        if value.dtype == tf.string:
            raise ConfigError(
                f"The feature {name!r} is a string, which a TPU cannot take. Leave it out with "
                "ops.Select or the source's `features`, or decode it with ops.DecodeRaw or "
                "ops.DecodeImage."
            )
        if not self._is_static(name, value):
            raise ConfigError(
                f"The feature {name!r} has the shape {value.shape}, but a TPU needs it static. "
                "Fix it with ops.PadOrTrim, or ops.Resize for an image, or leave it out."
            )
        if value.dtype == tf.uint64:
            fits = tf.reduce_all(tf.bitcast(value, tf.int64) >= 0)
            message = f"The uint64 feature {name!r} exceeds int64, a TPU's widest. Leave it out."
            value = checked(value, fits, message)
        if value.dtype == tf.uint8 and self.keep_uint8:
            return value
        return tf.cast(value, _TPU_CASTS.get(value.dtype.name, value.dtype))


def _is_elementwise(op: Any) -> bool:
    return isinstance(op, BuiltIn) and type(op)._fusable is not BuiltIn._fusable


def _row_bytes(value: tf.Tensor) -> int:
    shape = value.shape[1:] if value.shape.rank else ()  # `tf.numpy_function` gives no rank.
    return math.prod(size or 1 for size in shape) * (value.dtype.size or 1)


def _pad_to_bucket(name: str, value: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    have = tf.shape(value)[1]
    value = checked(
        value,
        have <= length,
        *(f"The feature {name!r} has a row of length ", have, " in the bucket of ", length),
        ". Lengths must not change from one read to the next.",
    )
    return padded_to(value, {1: length})


def names(keys: str | Sequence[str]) -> Sequence[str]:
    return [keys] if isinstance(keys, str) else keys


def pick(batch: Batch, keys: str | Sequence[str], argument: str) -> Any:
    """Returns one feature for a name, and a dict for several names."""
    for name in names(keys):
        if name not in batch:
            raise ConfigError(
                f"{argument} names {name!r}, which is not a feature after the ops. "
                f"{choices(name, batch)}"
            )
    return batch[keys] if isinstance(keys, str) else {name: batch[name] for name in keys}

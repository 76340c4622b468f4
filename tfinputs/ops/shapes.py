"""Ops that choose, name and shape features, and leave their values alone."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs._tf import tf
from tfinputs.dense.graph import checked, first, row_count
from tfinputs.dense.tensors import filled, padded_to
from tfinputs.ops import boxes, padding
from tfinputs.ops.base import BuiltIn, Keys, OfKey
from tfinputs.ops.images import Pixels, plane_of
from tfinputs.ops.notes import Note, note_of, noted, renamed_notes, replaced
from tfinputs.spec import Batch, check_name, length_key, valid_key


@dataclasses.dataclass(frozen=True, repr=False)
class Select(BuiltIn):
    """Keeps the features `keys` and their lengths. As the first op, it spares reading the rest."""

    keys: Keys

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        kept = {key: self._get(batch, key) for key in self.keys}
        beside = [*map(length_key, self.keys), *map(valid_key, self.keys)]
        kept |= {name: batch[name] for name in beside if name in batch}
        return noted(kept, renamed_notes(batch, dict.fromkeys(batch.keys() - kept.keys())))


@dataclasses.dataclass(frozen=True, repr=False)
class Rename(BuiltIn):
    """Renames features and their lengths, all at once, by a dict from old names to new."""

    names: Mapping[str, str]

    def _check_arguments(self) -> None:
        if not isinstance(self.names, Mapping) or not self.names:
            raise self._refuse("give a dict from old names to new ones.")
        self._set(names=dict(self.names))
        owner = repr(self)
        for old, new in self.names.items():
            self._name(old)
            check_name(new, owner)

    def __hash__(self) -> int:
        return hash(frozenset(self.names.items()))

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        names = {k(old): k(new) for old, new in self.names.items() for k in (length_key, valid_key)}
        for old, new in self.names.items():
            self._get(batch, old)
            names[old] = new
        renamed: Batch = {}
        for old, value in batch.items():
            if (new := names.get(old, old)) in renamed:
                raise self._refuse(
                    f"two features would be named {new!r}. Choose another name, or drop one with "
                    "ops.Select."
                )
            renamed[new] = value
        return noted(renamed, renamed_notes(batch, names))


@dataclasses.dataclass(frozen=True, repr=False)
class Reshape(OfKey):
    """Gives each example's feature the `shape`, of which one size may be -1.

    Of a feature that varies, only the first axis may vary, and the new shape starts with -1.
    """

    shape: Sequence[int]

    def _check_arguments(self) -> None:
        self._set(shape=self._shape(self.shape))

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        value = self._ranked(batch, self.key)
        boxes.require_none(self, batch, self.key)
        sizes, old = padding.measured_sizes(self, batch, self.key), tuple(value.shape[1:])
        given = abs(math.prod(self.shape))
        if None not in old:
            shape = tuple(math.prod(old) // given if n == -1 else n for n in self.shape)
            if math.prod(shape) != math.prod(old):
                raise self._refuse(
                    f"each {self.key!r} has the shape {old}, of {math.prod(old)} values. Give a "
                    "shape that holds as many."
                )
            last = max(sizes, default=0)
            sizes = sizes if shape[:last] == old[:last] else {}
            value = tf.reshape(value, [row_count(value), *shape])
            return padding.put(batch, self.key, value, sizes, plane=None)
        if not sizes:  # A user's op has lost the static shape.
            value = tf.reshape(value, [row_count(value), *self.shape])
            return replaced(batch, self.key, value, plane=None)
        if list(sizes) != [1] or None in old[1:] or self.shape[:1] != (-1,):
            raise self._refuse(
                f"{self.key!r} has the varying shape {old}, and its padding would be mixed into "
                "the values. Keep the varying axis first, as -1, or use ops.PadOrTrim before."
            )
        counts = sizes[1] * math.prod(old[1:])
        wrong = counts % given > 0
        value = checked(
            value,
            ~tf.reduce_any(wrong),
            f"{self!r}: an example has ",
            first(counts, wrong),
            f" values, which is not a multiple of {given}. Correct the shape or the data.",
        )
        lengths = counts // given
        value = tf.reshape(value, [row_count(value), tf.shape(value)[1] * math.prod(old[1:])])
        longest = tf.shape(value)[1] // given  # Not that of the rows: a bucket's shape is fixed.
        value = tf.reshape(
            value[:, : longest * given], [row_count(value), longest, *self.shape[1:]]
        )
        return padding.put(batch, self.key, value, {1: lengths}, plane=None)


@dataclasses.dataclass(frozen=True, repr=False)
class Transpose(OfKey):
    """Reorders an example's axes, counted without the batch's: (2, 0, 1) puts channels first."""

    axes: Sequence[int]

    def _check_arguments(self) -> None:
        self._set(axes=self._ints("axes", self.axes, least=0))
        if sorted(self.axes) != list(range(len(self.axes))):
            raise self._refuse(f"give each of the axes 0 to {len(self.axes) - 1} once.")

    def _fusable(self, batch: Batch) -> Sequence[str]:
        return [self.key]

    def _passes(self, value: tf.Tensor) -> int:
        return 0 if list(self.axes) == sorted(self.axes) else 4

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        value = self._ranked(batch, self.key)
        if value.shape.rank != len(self.axes) + 1:
            raise self._refuse(
                f"each {self.key!r} has the shape {value.shape[1:]}. Give an order of its "
                f"{value.shape.rank - 1} axes; the batch's axis is not counted."
            )
        order = [0, *(axis + 1 for axis in self.axes)]
        if boxes.following(batch, self.key):
            height, width = plane_of(self, batch, self.key, given=False)
            if order.index(height) + 1 != order.index(width):
                boxes.require_none(self, batch, self.key)
            batch = replaced(batch, self.key, value, plane=(height, width))
        sizes = {order.index(a): size for a, size in padding.real_sizes(batch, self.key).items()}
        moved = sorted(map(order.index, note_of(batch, self.key).plane or ()))
        plane = tuple(moved) if moved and moved[0] + 1 == moved[1] else None
        ends: Any = note_of(batch, self.key).range
        if ends is not None and np.ndim(ends[0]):  # It has one for each channel.
            ends = tuple(np.array(end, ndmin=len(self.axes)).transpose(self.axes) for end in ends)
        value = tf.transpose(value, order)
        return padding.put(batch, self.key, value, sizes, plane=plane, range=ends)


@dataclasses.dataclass(frozen=True, repr=False)
class PadOrTrim(OfKey):
    """Makes a shape static, by adding `value` at the end or cutting the end off.

    `length` is for the axis that varies, or a tuple if several do; if none does, it is for the
    first. `_length_x` goes on saying how much is real. All padding becomes `value`; for strings,
    0 stands for the empty one.
    """

    length: int | Sequence[int]
    value: Any = 0

    def _check_arguments(self) -> None:
        lengths = self._ints("length", self.length)
        if not lengths:
            raise self._refuse("give a length.")
        self._set(length=lengths if lengths[1:] else lengths[0])
        if isinstance(self.value, np.generic):
            self._set(value=self.value.item())
        if not isinstance(self.value, (int, float, str, bytes)):
            raise self._refuse("give a number or a string as value.")

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        value = self._ranked(batch, self.key)
        sizes, lengths = padding.real_sizes(batch, self.key), self._ints("length", self.length)
        note = note_of(batch, self.key)
        unmeasured = padding.varying(value.shape) if note.unmeasured else ()
        axes = list(sizes or unmeasured or range(1, value.shape.rank)[: len(lengths)])
        if len(axes) != len(lengths):
            raise self._refuse(
                f"each {self.key!r} has the shape {value.shape[1:]}. Give one length for each "
                f"axis to pad: {len(axes)} in all."
            )
        wanted, tie = dict(zip(axes, lengths, strict=True)), note.tie
        if boxes.following(batch, self.key):
            images = Pixels(self, batch, self.key)
            # Boxes count across the real part, which only lengths tell from the padding.
            kept = [
                tf.minimum(side, wanted[axis]) if axis in sizes else wanted.get(axis, side)
                for axis, side in zip(images.axes, images.sides, strict=True)
            ]
            batch = boxes.cropped(batch, images, [0, 0, *kept], images.sides)
        value = value[tuple(slice(wanted.get(axis)) for axis in range(value.shape.rank))]
        sizes = {axis: tf.minimum(size, wanted[axis]) for axis, size in sizes.items()}
        filler = self._filler(value.dtype)
        if self.value:
            padding.measured_sizes(self, batch, self.key)
        if self.value or note.fill or (note.fill is None and not note.marked):
            value, note = filled(value, sizes, filler), Note(fill=self.value)
        value = padded_to(value, wanted, filler)
        batch = padding.put(
            batch, self.key, value, sizes, fill=note.fill, marked=note.marked, tie=tie
        )
        # A mark fills its whole row, so the new padding takes it from the old.
        return padding.marked_again(batch, self.key, value[..., :1]) if note.marked else batch

    def _filler(self, dtype: tf.DType) -> tf.Tensor:
        if self.value == 0:
            return tf.zeros([], dtype)
        if not padding.can_hold(dtype, self.value):
            raise self._refuse(
                f"{self.key!r} is {dtype.name}, which cannot hold {self.value!r}. Give another "
                "value, or use ops.Cast first."
            )
        return tf.constant(np.array(self.value, dtype.as_numpy_dtype), dtype)

"""RandAugment (Cubuk et al., 2019), with Pillow's operations in integer arithmetic.

Integers make a row's result the same whether it is compiled or not, alone or among others.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfinputs._tf import tf
from tfinputs.dense.graph import in_dry_run, sizes_of
from tfinputs.dense.rows import stack_rows
from tfinputs.dense.tensors import padded_to
from tfinputs.ops import boxes, draws, fusion, labels, padding, ranges, warping
from tfinputs.ops.base import BYTES, Augmentation, OfKey, Range
from tfinputs.ops.color import color_images
from tfinputs.ops.images import Pixels
from tfinputs.spec import Batch

_STRONGEST, _MOST_LAYERS = 30, 16
_GREY = 128  # What comes from outside the image.
_BITS = 16  # After the point, in a fixed-point factor.
_LUMA = 19595, 38470, 7471  # ITU-R BT.601, as such factors.
_LEVELS = np.arange(256, dtype=np.int32)

# Up to this many values in a row, sorting rows by operation is cheaper than a step of a loop.
_MOST_GROUPED = 64 * 64 * 3

# A choice is twice an operation's place here, plus 1 for its negative direction.
OPERATIONS = (
    *("identity", "shear_x", "shear_y", "translate_x", "translate_y", "rotate"),
    *("brightness", "posterize", "solarize", "contrast", "autocontrast", "equalize"),
    *("color", "sharpness"),
)
_KERNEL_OF = np.array([0, 1, 1, 1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 5], np.int32).repeat(2)

# From bytes as [rows, frames, height, width, channels], and each row's choice and affine map.
Kernel = Callable[["tf.Tensor", "tf.Tensor", "tf.Tensor"], "tf.Tensor"]


@dataclasses.dataclass(frozen=True, repr=False)
class RandAugment(OfKey, Augmentation):
    """Applies `layers` operations to each RGB or grey image, each drawn from the paper's 14.

    `magnitude` runs from 0 to 30. The operations work on 256 levels of `value_range`, which is as
    for `ColorJitter`, and the result has the input's dtype. In evaluation nothing changes.
    """

    layers: int = 2
    magnitude: float = 9
    _: dataclasses.KW_ONLY
    value_range: Range = BYTES

    def _check_arguments(self) -> None:
        self._set(layers=self._int("layers", self.layers, least=0, most=_MOST_LAYERS))
        if not 0 <= self.magnitude <= _STRONGEST:
            raise self._refuse(f"give a magnitude from 0 to {_STRONGEST}.")

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        batch = labels.left_behind(self, batch, [self.key], masks=True)
        batch, (low, high) = ranges.of_input(self, batch)
        images = color_images(self, batch)
        sides = tf.cast(images.per_row(*images.sides), tf.float32)
        layers = []
        for layer in range(self.layers):
            choices = tf.cast(draws.integers(seeds, len(_KERNEL_OF), draw=layer), tf.int32)
            layers.append((choices, maps := self._maps(choices, sides)))
            batch = boxes.warped(batch, images, maps)
        value, step, as_is = images.value, (high - low) / 255, (low, high) == (0, 255)

        def to_bytes(value: tf.Tensor) -> tf.Tensor:
            levels = tf.round((tf.cast(value, tf.float32) - low) * (1 / step))
            return tf.cast(tf.clip_by_value(levels, 0, 255), tf.uint8)

        def from_bytes(value: tf.Tensor) -> tf.Tensor:
            value = (tf.cast(value, tf.float32) + low / step) * step
            return tf.cast(value if images.dtype.is_floating else tf.round(value), images.dtype)

        if not (as_is and images.dtype == tf.uint8):
            images.value = fusion.compiled_for(value, to_bytes)(value)
        small = (value.shape[1:].num_elements() or math.inf) <= _MOST_GROUPED
        result = (self._by_kernel if small and not images.sizes else self._by_row)(images, layers)
        result = result if as_is else fusion.compiled_for(value, from_bytes)(result)
        result = images.like_feature(tf.cast(result, images.dtype))
        return padding.refilled(self, batch, self.key, result)

    def _by_kernel(self, images: Pixels, layers: Sequence[tuple[Any, Any]]) -> tf.Tensor:
        """Runs each kernel once a layer, on all the rows that have drawn it."""
        value, kernels = images.value, self._kernels(lambda function: function)
        for choices, maps in layers:
            columns = tf.range(images.rows), value, choices, maps
            kinds = tf.gather(_KERNEL_OF, choices)
            rows, *parts = (tf.dynamic_partition(c, kinds, len(kernels)) for c in columns)
            results = [kernel(*given) for kernel, *given in zip(kernels, *parts, strict=True)]
            value = tf.ensure_shape(tf.dynamic_stitch(rows, results), value.shape)
        return value

    def _by_row(self, images: Pixels, layers: Sequence[tuple[Any, Any]]) -> tf.Tensor:
        """Takes one row at a time through all layers, while it is in the CPU's cache."""
        if in_dry_run():
            return images.value
        # Each function is wrapped once, so that all layers share its compiled code.
        compiled = functools.cache(functools.partial(fusion.compiled_for, images.value))
        kernels = self._kernels((lambda function: function) if images.sizes else compiled)
        _, *shape = sizes_of(images.value)

        def one(row: tf.Tensor) -> tf.Tensor:
            if images.sizes:  # Frames may be padded too.
                frames = images.sizes[1][row] if images.before and 1 in images.sizes else None
                value = images.row(row)[None, :frames]
            else:
                value = tf.gather(images.value, [row])
            for layer in layers:
                choice, maps = (tf.gather(column, [row]) for column in layer)
                branches = [functools.partial(kernel, value, choice, maps) for kernel in kernels]
                result = tf.switch_case(tf.gather(_KERNEL_OF, choice[0]), branches)
                value = tf.ensure_shape(result, value.shape)
            return padded_to(value[0], dict(enumerate(shape))) if images.sizes else value[0]

        return stack_rows(one, images.rows, tf.uint8, shape)

    def _maps(self, choices: tf.Tensor, sides: tf.Tensor) -> tf.Tensor:
        """Returns each row's affine map, which is the identity for an operation on colours."""
        matrices = np.tile(np.eye(2), (len(OPERATIONS), 2, 1, 1))
        shifts = np.zeros((len(OPERATIONS), 2, 2))
        at, signed = OPERATIONS.index, np.array([1, -1]) * self.magnitude / _STRONGEST
        matrices[at("shear_x"), :, 1, 0] = matrices[at("shear_y"), :, 0, 1] = 0.3 * signed
        shifts[at("translate_x"), :, 1] = shifts[at("translate_y"), :, 0] = 150 / 331 * signed
        cos, sin = np.cos(np.radians(30 * signed)), np.sin(np.radians(30 * signed))
        matrices[at("rotate")] = np.array([[cos, sin], [-sin, cos]]).transpose(2, 0, 1).round(7)
        matrix = tf.gather(matrices.reshape(-1, 2, 2).astype("f4"), choices)
        shift = tf.gather(shifts.reshape(-1, 2).astype("f4"), choices) * sides
        # A turn is about the centre, a shear about the top left corner, a shift by whole pixels.
        centred = sides / 2 - tf.reduce_sum(matrix * tf.expand_dims(sides / 2, 1), axis=2)
        turns = tf.equal(choices // 2, at("rotate"))[:, None]
        offset = tf.where(turns, centred, tf.sign(shift) * tf.floor(tf.abs(shift)))
        return tf.concat([matrix, tf.expand_dims(offset, 2)], 2)

    def _kernels(self, compiled: Callable[[Any], Any]) -> list[Kernel]:
        strength = self.magnitude / _STRONGEST
        factors = np.round((1 + np.array([0.9, -0.9]) * strength) * 2**_BITS).astype(np.int32)
        # For each choice: a factor, the bits to keep, and the level from which to invert.
        curves = np.tile(np.array([2**_BITS, 255, 256], np.int32), (len(OPERATIONS), 2, 1))
        at = OPERATIONS.index
        curves[at("brightness"), :, 0] = factors
        curves[at("posterize"), :, 1] = 256 - 2 ** round(4 * strength)
        curves[at("solarize"), :, 2] = math.ceil(255 * (1 - strength))

        def factor(choices: tf.Tensor) -> tf.Tensor:
            return tf.gather(factors, choices % 2)

        def warp(value: tf.Tensor, choices: tf.Tensor, maps: tf.Tensor) -> tf.Tensor:
            return compiled(_warped)(value, warping.coordinates(maps, sizes_of(value)[2:4]))

        def fixed(value: tf.Tensor, choices: tf.Tensor, maps: tf.Tensor) -> tf.Tensor:
            return compiled(_curved)(value, tf.gather(curves.reshape(-1, 3), choices))

        def adapted(value: tf.Tensor, choices: tf.Tensor, maps: tf.Tensor) -> tf.Tensor:
            shape = [sizes_of(value)[0], value.shape[-1], 256]
            counts = tf.raw_ops.Bincount(
                arr=compiled(_bins)(value), size=math.prod(shape), weights=tf.zeros([0], tf.int32)
            )
            table = compiled(_adapted_tables)(tf.reshape(counts, shape), choices, factor(choices))
            return compiled(_looked_up)(value, table)

        return [
            lambda value, choices, maps: value,
            warp,
            fixed,
            adapted,
            lambda value, choices, maps: compiled(_saturated)(value, factor(choices)),
            lambda value, choices, maps: _framed(
                value, compiled(_sharpened)(value, factor(choices))
            ),
        ]


def _warped(value: tf.Tensor, terms: Sequence[tf.Tensor]) -> tf.Tensor:
    sides = tf.stack([sizes_of(value)[2:4]])
    return warping.resampled(value, terms, sides, nearest=True, fill=_GREY)


def _curved(value: tf.Tensor, curves: tf.Tensor) -> tf.Tensor:
    factor, bits, level = tf.unstack(tf.reshape(curves, [-1, 1, 3]), axis=2)
    rows, *shape = sizes_of(value)
    flat = tf.reshape(tf.cast(value, tf.int32), [rows, math.prod(shape)])
    flat = tf.minimum(tf.bitwise.right_shift(flat * factor, _BITS), 255)
    flat = tf.where(flat < level, tf.bitwise.bitwise_and(flat, bits), 255 - flat)
    return tf.reshape(tf.cast(flat, tf.uint8), [rows, *shape])


def _bins(value: tf.Tensor) -> tf.Tensor:
    """Returns each byte's place in a flat table of [rows, channels, 256]."""
    rows, frames, height, width, channels = sizes_of(value)
    # Whole lines, since broadcasting along a short last axis is slow.
    lines = tf.reshape(tf.cast(value, tf.int32), [rows, frames * height, width * channels])
    tile = np.tile if isinstance(width, int) else tf.tile
    starts = tf.range(rows)[:, None, None] * (channels * 256)
    starts += tile(np.arange(channels, dtype=np.int32) * 256, [width])
    return tf.reshape(lines + starts, [-1])


def _looked_up(value: tf.Tensor, tables: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.gather(tf.reshape(tables, [-1]), _bins(value)), sizes_of(value))


def _adapted_tables(counts: tf.Tensor, choices: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
    """Returns the tables of contrast, autocontrast or equalize, from [rows, channels, 256]."""
    counts, levels = tf.cast(counts, tf.int64), _LEVELS.astype(np.int64)
    total = tf.reduce_sum(counts, 2, keepdims=True)
    low = tf.reduce_min(tf.where(counts > 0, levels, levels[-1]), 2, keepdims=True)
    high = tf.reduce_max(tf.where(counts > 0, levels, levels[0]), 2, keepdims=True)
    stretched = tf.where(high > low, (levels - low) * 255 // tf.maximum(high - low, 1), levels)
    step = tf.reduce_sum(counts * tf.cast(levels < high, tf.int64), 2, keepdims=True) // 255
    spread = (step // 2 + tf.cumsum(counts, 2, exclusive=True)) // tf.maximum(step, 1)
    luma = np.array(_LUMA if counts.shape[1] == 3 else [2**_BITS], np.int64)[:, None]
    mean = tf.reduce_sum(counts * (levels * luma), [1, 2], keepdims=True) // tf.maximum(total, 1)
    grey = tf.cast((mean + 2 ** (_BITS - 1)) // 2**_BITS, tf.int32)
    operation = tf.reshape(choices // 2, [-1, 1, 1])
    equalized = tf.where(step > 0, spread, levels)
    table = tf.where(tf.equal(operation, OPERATIONS.index("equalize")), equalized, stretched)
    return tf.where(
        tf.equal(operation, OPERATIONS.index("contrast")),
        _blended(grey, _LEVELS, factors),
        tf.cast(tf.clip_by_value(table, 0, 255), tf.uint8),
    )


def _blended(base: tf.Tensor, value: Any, factors: tf.Tensor) -> tf.Tensor:
    """Returns bytes that lie each row's factor times as far from `base` as `value` does."""
    factors = tf.reshape(factors, [-1] + [1] * (base.shape.rank - 1))
    result = base + tf.bitwise.right_shift((value - base) * factors, _BITS)
    return tf.cast(tf.clip_by_value(result, 0, 255), tf.uint8)


def _saturated(value: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
    if value.shape[-1] == 1:
        return value
    planes = tf.unstack(tf.cast(value, tf.int32), axis=-1)
    total = sum(plane * weight for plane, weight in zip(planes, _LUMA, strict=True))
    grey = tf.bitwise.right_shift(total + 2 ** (_BITS - 1), _BITS)
    return tf.stack([_blended(grey, plane, factors) for plane in planes], axis=-1)


def _sharpened(value: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
    """Blends the lines within the border with a 3 x 3 mean whose centre counts five times."""
    rows, frames, height, width, channels = sizes_of(value)
    lines = tf.reshape(tf.cast(value, tf.int16), [rows, frames, height, width * channels])
    tall = lines[:, :, :-2] + lines[:, :, 1:-1] + lines[:, :, 2:]
    total = tall[..., : -2 * channels] + tall[..., channels:-channels] + tall[..., 2 * channels :]
    centre = lines[:, :, 1:-1, channels:-channels]
    total, centre = tf.cast(total + 4 * centre, tf.int32), tf.cast(centre, tf.int32)
    smooth = tf.bitwise.right_shift((total + 6) * 5042, _BITS)  # Divides by 13.
    return _blended(smooth, centre, factors)


def _framed(value: tf.Tensor, inner: tf.Tensor) -> tf.Tensor:
    """Returns `value` with all but its border taken from what `_sharpened` gives."""
    rows, frames, height, width, channels = sizes_of(value)
    lines = tf.reshape(value, [rows, frames, height, width * channels])
    middle = lines[:, :, 1:-1]
    middle = tf.concat([middle[..., :channels], inner, middle[..., -channels:]], 3)
    whole = tf.concat([lines[:, :, :1], middle[..., : width * channels], lines[:, :, -1:]], 2)
    return tf.reshape(whole[:, :, :height], sizes_of(value))

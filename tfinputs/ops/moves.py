"""Sees from its graph whether a user's op may have moved an image's pixels without its boxes."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs._tf import tf
from tfinputs.ops import graphs
from tfinputs.ops.notes import Note
from tfinputs.spec import Batch

_UNRELATED, _KEPT, _CHANGED = range(3)  # What an op's tensor is to one that the op was given.

# Operations that change colours or take statistics, and move no pixel. Any other may move some.
_IN_PLACE = re.compile(
    f"{graphs.ELEMENTWISE}|RGBToHSV|HSVToRGB|Bitcast|Dequantize|MatMul|ExpandDims|Squeeze|Reshape"
    "|(De|En)code(Jpeg|Png|Bmp|Image).*|All|Any|Max|Mean|Min|Prod|Sum"
)
_COPIES = re.compile("Identity|EnsureShape|Cast|TensorList.*")  # The lists are those of tf.map_fn.


def stranded_boxes(
    name: str,
    operations: Sequence[Any],
    before: Batch,
    after: Batch,
    notes: Mapping[str, Note],
    *,
    batched: bool,
) -> Iterator[tuple[str, str]]:
    """Yields each feature of `after` that holds boxes which were left behind, and the refusal.

    The op called `name` has made `after` of `before` by `operations`. It is trusted if it computes
    new boxes. `batched` says whether the features have an axis of rows.
    """
    for key, note in notes.items():
        if not (tie := note.tie):
            continue
        # Boxes that an op has changed since may count pixels, and then resizing spoils them too.
        in_place = functools.partial(_in_place, rank=3 + batched, resizing=not tie.stale)
        images = [tie.of]
        if tie.of not in before:  # A user's op has renamed it.
            images = [n for n in before if n != key and (before[n].shape.rank or 0) > 1 + batched]
        moved = False
        for image in images:
            pixels = _fates(operations, before[image], in_place)
            if image in after:
                moved |= pixels(after[image]) != _KEPT
            else:
                moved |= _CHANGED in [pixels(v) for v in after.values() if v.shape.rank != batched]
        boxes = _fates(operations, before[key], lambda each: _COPIES.fullmatch(each.type))
        for new in [key] if key in after else after:
            if moved and boxes(after[new]) == _KEPT:
                refusal = (
                    f"The op {name} may move the pixels of {tie.of!r}, and leaves its boxes "
                    f"{key!r} where they were. Move them in that op too. If it moves no pixel, say "
                    "so by declaring the boxes again with ops.Boxes, directly after it."
                )
                yield new, refusal


def _fates(
    operations: Sequence[Any], source: tf.Tensor, keeps: Callable[[Any], Any]
) -> Callable[[tf.Tensor], int]:
    """Returns whether each tensor is made of `source`, and only by operations that it `keeps`."""

    def step(operation: Any, given: list[int]) -> int:
        if not any(given) or operation.type in ("Shape", "Size", "Rank", "ZerosLike", "OnesLike"):
            return _UNRELATED
        return max(given) if keeps(operation) else _CHANGED

    return graphs.propagate(operations, [(source, _KEPT)], step, _UNRELATED, loops=True)


def _in_place(operation: Any, *, rank: int, resizing: bool) -> bool:
    """Returns whether `operation` leaves each pixel at its share of the height and the width.

    An image with channels has at least `rank` axes.
    """
    kind, inputs, shape = operation.type, operation.inputs, operation.inputs[0].shape
    axes: Any = None  # Those along which it moves values.
    match kind:
        case "ResizeBilinear" | "ResizeBicubic" | "ResizeArea" | "ResizeNearestNeighbor":
            return resizing
        case "ScaleAndTranslate":
            return resizing and np.array_equal(tf.get_static_value(inputs[3]), [0, 0])
        case "Conv2D" | "DepthwiseConv2dNative":  # A blur.
            return operation.get_attr("padding") == b"SAME"
        case "Transpose" if (order := tf.get_static_value(inputs[1])) is not None:
            others = [axis for axis in order.tolist() if axis != len(order) - 1]
            if others == sorted(others):
                axes = [-1] * (order.tolist() != sorted(order))
        case "StridedSlice":
            axes = list(graphs.sliced_axes(operation))
        case "ConcatV2" | "GatherV2" | "ReverseV2":
            axes = tf.get_static_value(inputs[-1])
        case "Split":
            axes, shape = tf.get_static_value(inputs[0]), inputs[1].shape
        case "Pack" | "Unpack":
            axes = operation.get_attr("axis")
            shape = operation.outputs[0].shape if kind == "Pack" else shape
        case _:
            return bool(_IN_PLACE.fullmatch(kind))
    has_channels = (shape.rank or 0) >= rank and shape[-1] in (1, 2, 3, 4)
    channels = {-1, shape.rank - 1} if has_channels else set()
    return axes is not None and {*np.ravel(axes).tolist()} <= channels

"""The ops' way to `dense/photos.py`, where the pipeline runs in this process.

One call into Python decodes and resizes a batch. A flip, a jitter and a scale that follow it join
that call: each op is traced as usual, which checks it, and then its result is replaced by that of a
call that does more. TensorFlow prunes the calls that nothing uses.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tfinputs._tf import call_python, tf
from tfinputs.dense import compiled
from tfinputs.dense.decoder import Decoder
from tfinputs.dense.photos import Access, Photos, Resize
from tfinputs.ops.base import BuiltIn
from tfinputs.ops.color import ColorJitter
from tfinputs.ops.crops import RandomFlip
from tfinputs.ops.images import Encoded, Images
from tfinputs.ops.notes import noted, notes_of
from tfinputs.ops.values import Normalize, Rescale
from tfinputs.spec import Batch

_UNSCALED = (0, 0, 0), (1, 1, 1)


@dataclasses.dataclass(frozen=True)
class _Scope:
    access: Access
    indices: tf.Tensor
    latest: dict[str, _Call] = dataclasses.field(default_factory=dict)  # By feature.


_scope = contextvars.ContextVar[_Scope | None]("scope", default=None)


@contextlib.contextmanager
def hosted(access: Access, indices: tf.Tensor | None) -> Iterator[None]:
    """Lets the ops that are traced within call Python, if the `indices` of their rows are known."""
    token = _scope.set(None if indices is None else _Scope(access, indices))
    try:
        yield
    finally:
        _scope.reset(token)


def files(op: BuiltIn, batch: Batch, decoder: Decoder, orient: bool, plain: bool) -> Encoded:
    """Returns the view of a feature of files. It is `plain` if `Colour` has what `op` needs."""
    scope = _scope.get()
    if scope is None:
        return Encoded(op, batch, decoder, orient)
    view = Colour if plain and decoder.is_rgb and not orient else Hosted
    return view(op, batch, decoder, orient, scope)


class Hosted(Encoded):
    """Files that Python measures, and so names if they are cut short. The graph decodes them."""

    def __init__(
        self, op: BuiltIn, batch: Batch, decoder: Decoder, orient: bool, scope: _Scope
    ) -> None:
        self.op, self.scope = op, scope
        super().__init__(op, batch, decoder, orient)

    @functools.cached_property
    def _sides(self) -> tf.Tensor:
        return self.call(Photos.sides, [], tf.int32, [2])

    def _checked_kinds(self) -> Any:
        with tf.control_dependencies([self._sides]):
            return super()._checked_kinds()

    def _stored_sides(self) -> tf.Tensor:
        return self._sides

    def call(
        self, function: Callable[..., Any], inputs: Sequence[Any], dtype: Any, shape: Sequence[Any]
    ) -> tf.Tensor:
        """Returns `function` of the batch's `Photos` and of `inputs`: a value for each row."""
        access, decoder = self.scope.access, self._decoder

        def call(files: np.ndarray, indices: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
            return function(Photos(access, decoder, files, indices), *arrays)

        inputs = [self._files, self.scope.indices, *inputs]
        result = call_python(call, inputs, dtype, stateful=False)
        result.set_shape([self._files.shape[0], *shape])
        return result


class Colour(Hosted):
    """Files that Python decodes too, to RGB."""

    def _checked_kinds(self) -> Any:
        return None

    def without_tensors(self) -> Images:
        """Returns the facts that a function in Python may keep, as it outlives the graph."""
        vars(facts := Images()).update(key=self.key, dtype=self.dtype, note=self.note)
        return facts

    def _whole(self) -> tf.Tensor:
        return tf.pad(self._sides, [[0, 0], [2, 0]])

    def whole(self) -> tf.Tensor:
        """Returns all frames, padded to the largest."""
        return self.call(Photos.pixels, [self._whole()], tf.uint8, [None, None, 3])[:, None]

    def resampled(
        self,
        boxes: tf.Tensor | None,
        sides: Sequence[Any],
        corner: Sequence[Any],
        size: Sequence[int],
        resize: Resize,
        bilinear: bool,
    ) -> tf.Tensor:
        """Returns the frames of `size` at `corner`, in each box once it is resized to `sides`."""
        boxes = self._whole() if boxes is None else boxes
        geometry = tf.concat([self.per_row(0, 0), boxes, self.per_row(*sides, *corner)], 1)
        own = bilinear and compiled.available()
        call = _Call(self, geometry, tuple(size), None if own else resize)
        if own and not tf.executing_eagerly():
            self.scope.latest[self.key] = call
        return call.result()[:, None]


@dataclasses.dataclass(frozen=True)
class _Call:
    """What one call is to do. `geometry` and `flips` are the columns of `compiled.JOB`."""

    images: Colour
    geometry: tf.Tensor
    size: tuple[int, ...]
    resize: Resize | None
    flips: tuple[Any, Any] = (0, 0)
    jitters: tf.Tensor | None = None
    scale: Any = _UNSCALED

    def result(self) -> tf.Tensor:
        size, resize, scale = self.size, self.resize, self.scale  # The function outlives the graph.

        def resized(photos: Photos, jobs: np.ndarray, jitters: Any = None) -> np.ndarray:
            return photos.resized(jobs.view(compiled.JOB)[:, 0], size, resize, jitters, scale)

        jobs = tf.concat([self.geometry, self.images.per_row(*self.flips)], 1)
        inputs = [jobs] if self.jitters is None else [jobs, self.jitters]
        return self.images.call(resized, inputs, tf.float32, [*size, 3])

    def followed_by(self, op: Any, seeds: tf.Tensor) -> _Call | None:
        """Returns the call that does the work of `op` too, if there is one."""
        if type(op) is RandomFlip and op.axes is None:
            flips = list(self.flips)
            flips[not op.vertical] ^= tf.cast(op._draw(seeds)[0], tf.int32)
            return dataclasses.replace(self, flips=(flips[0], flips[1]))
        if type(op) is ColorJitter and not op._random:
            return self
        if self.scale is not _UNSCALED:
            return None
        if type(op) is ColorJitter and self.jitters is None:
            (low, high), (matrix, offset, weight) = op.value_range, op._terms(seeds, 3)
            rest = offset - weight * low, weight, 0 * weight + low, 0 * weight + high
            jitters = tf.concat([tf.reshape(matrix, [-1, 9]), tf.stack(rest, 1)], 1)
            return dataclasses.replace(self, jitters=jitters)
        if type(op) in (Rescale, Normalize):
            terms = op._shift_and_factor()
            if all(np.shape(term) in ((), (1,), (3,)) for term in terms):
                return dataclasses.replace(self, scale=[np.broadcast_to(t, 3) for t in terms])
        return None


def joined(first: Any, op: Any, batch: Batch, seeds: tf.Tensor) -> Batch | None:
    """Returns `batch` after `op`, if that can join the calls that the op `first` has made."""
    scope = _scope.get()
    if scope is None or type(op) not in (RandomFlip, ColorJitter, Rescale, Normalize):
        return None
    calls = {
        key: call
        for key in (op.keys if type(op) is RandomFlip else [op.key])
        if key in scope.latest
        and scope.latest[key].images.op is first
        and batch[key].shape.rank == 4  # Not if the op has made windows of what it decoded.
        and (call := scope.latest[key].followed_by(op, seeds))
    }
    if not calls:
        return None
    scope.latest.update(calls)
    batch = op(batch, seeds)
    return noted({**batch, **{key: call.result() for key, call in calls.items()}}, notes_of(batch))

"""Lets ops decode image files in Python (`dense/photos.py`), if the pipeline runs in this process.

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
from tfinputs.dense.graph import row_count
from tfinputs.dense.photos import HANDLE, Access, Photos
from tfinputs.dense.rows import stack_rows
from tfinputs.ops.base import BuiltIn
from tfinputs.ops.color import ColorJitter
from tfinputs.ops.crops import RandomFlip
from tfinputs.ops.images import Encoded, at
from tfinputs.ops.notes import noted, notes_of
from tfinputs.ops.values import Normalize, Rescale
from tfinputs.spec import Batch

_WORTH_A_CALL = 2**14  # Bytes. For a smaller file, a call into Python costs more than it saves.


@dataclasses.dataclass(frozen=True)
class _Scope:
    access: Access
    indices: tf.Tensor | None
    places: tf.Tensor | None
    latest: dict[str, _Call] = dataclasses.field(default_factory=dict)  # By feature.


_scope = contextvars.ContextVar[_Scope | None]("scope", default=None)


@contextlib.contextmanager
def hosted(access: Access, indices: tf.Tensor | None, places: Any = None) -> Iterator[None]:
    """Tells the ops that are traced within where their rows come from.

    With the rows' `indices`, they may call Python. A stream has none, but may have `places`: a
    string for each row that names its file and record.
    """
    token = _scope.set(_Scope(access, indices, places))
    try:
        yield
    finally:
        _scope.reset(token)


def of_rows(rows: tf.Tensor) -> contextlib.AbstractContextManager[None]:
    """Is like `hosted`, for a batch that is made from these `rows` of the current one."""
    if (scope := _scope.get()) is None:
        return contextlib.nullcontext()
    return hosted(scope.access, at(scope.indices, rows), at(scope.places, rows))


def files(op: BuiltIn, batch: Batch, decoder: Decoder, orient: bool) -> Encoded:
    """Returns the view of a feature of files."""
    if (scope := _scope.get()) and scope.indices is not None:
        return Hosted(op, batch, decoder, orient, scope)
    return Encoded(op, batch, decoder, orient, scope and scope.places)


class Hosted(Encoded):
    """Files that Python measures, and decodes where that is faster. The graph does the rest."""

    def __init__(
        self, op: BuiltIn, batch: Batch, decoder: Decoder, orient: bool, scope: _Scope
    ) -> None:
        self.op, self.scope = op, scope
        self._rgb = decoder.channels == 3 and decoder.dtype != "uint16"
        super().__init__(op, batch, decoder, orient, None)

    def call(
        self, function: Callable[..., Any], inputs: Sequence[Any], dtype: Any, rows: Any = None
    ) -> tf.Tensor:
        """Returns `function` of the `Photos` of some `rows`, or of all, and of `inputs`."""
        access, decoder = self.scope.access, self._decoder

        def call(files: np.ndarray, indices: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
            return function(Photos(access, decoder, files, indices), *arrays)

        own = [v if rows is None else tf.gather(v, rows) for v in (self._files, self._indices)]
        return call_python(call, [*own, *inputs], dtype, stateful=False)

    def _checked_kinds(self) -> Any:
        self._indices, rows = self._for_files(self.scope.indices, -1), row_count(self._files)
        self._table = tf.reshape(self.call(Photos.measure, [], tf.int32), [rows, 3])
        self._lengths = tf.strings.length(self._files)
        with tf.control_dependencies([self._table]):  # Its error names the example.
            return self._decoder.kinds(self._files, self._subject, whole=True)

    def _stored_sides(self) -> tf.Tensor:
        sides = self._table[:, :2]
        return tf.cond(tf.reduce_all(sides > 0), lambda: sides, super()._stored_sides)

    def _decoded(self, row: tf.Tensor, box: tf.Tensor | None) -> tf.Tensor:
        in_graph = functools.partial(super()._decoded, row, box)
        if not (self._rgb and (compiled.available() or self.scope.access.has_pixels)):
            return in_graph()
        facts, length = at(self._table, row), at(self._lengths, row)

        def in_python() -> tf.Tensor:
            given = tf.pad(facts[:2], [[2, 0]]) if box is None else box
            pixels = self.call(Photos.pixels, [given], tf.uint8, row[None])
            return tf.ensure_shape(pixels, [None, None, 3])

        worth = (length >= _WORTH_A_CALL) | tf.equal(length, HANDLE.itemsize)
        return tf.cond(worth & (facts[2] > 0), in_python, in_graph)

    @property
    def resamples(self) -> bool:
        return self._rgb and self._turns is None and compiled.available()

    def resampled(
        self, boxes: Any, sides: Any, corner: Any, size: Any, one: Callable[[Any], tf.Tensor]
    ) -> tf.Tensor:
        """Returns the frames of `size` at `corner`, in each box once it is resized to `sides`.

        That is bilinear. `one` does it for a row in the graph, and gets what Python declines.
        """
        plain, self._rgb = self._table[:, 2] > 0, False  # So that `one` asks Python no more.
        rest = tf.cast(tf.where(~plain)[:, 0], tf.int32)
        others = stack_rows(lambda i: one(at(rest, i))[0], tf.size(rest), tf.float32, [*size, 3])
        kinds = tf.where(plain, compiled.JPEG, compiled.RESIZED)
        if boxes is None:  # The box of a RESIZED job is not used, but must not be empty.
            boxes = tf.pad(tf.maximum(self._table[:, :2], 1), [[0, 0], [2, 0]])
        geometry = tf.concat([self.per_row(kinds, 0), boxes, self.per_row(*sides, *corner)], 1)
        self.scope.latest[self.key] = call = _Call(self, geometry, others)
        return call.result()[:, None]


@dataclasses.dataclass(frozen=True)
class _Call:
    """What one call is to do. `geometry` and `flips` are the columns of `compiled.JOB`."""

    images: Hosted
    geometry: tf.Tensor
    others: tf.Tensor
    flips: tuple[Any, Any] = (0, 0)
    jitters: tf.Tensor | None = None
    scale: Any = compiled.UNSCALED

    def result(self) -> tf.Tensor:
        images, scale = self.images, self.scale

        def resized(photos: Photos, jobs: np.ndarray, *more: np.ndarray) -> np.ndarray:
            return photos.resized(jobs.view(compiled.JOB)[:, 0], more[0], more[1], scale)

        jobs = tf.concat([self.geometry, images.per_row(*self.flips)], 1)
        jitters = tf.zeros([0]) if self.jitters is None else self.jitters
        result = images.call(resized, [jobs, self.others, jitters], tf.float32)
        result.set_shape([jobs.shape[0], *self.others.shape[1:]])
        return result

    def followed_by(self, op: Any, seeds: tf.Tensor) -> _Call | None:
        """Returns the call that does the work of `op` too, if there is one."""
        if type(op) is RandomFlip and op.axes is None:
            flips = list(self.flips)
            flips[not op.vertical] ^= tf.cast(op._draw(seeds)[0], tf.int32)
            return dataclasses.replace(self, flips=(flips[0], flips[1]))
        if type(op) is ColorJitter and not op._random:
            return self
        if self.scale is not compiled.UNSCALED:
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

"""An op that applies another in training alone."""

from __future__ import annotations

import dataclasses

from tfinputs._tf import tf
from tfinputs.ops.base import BuiltIn, Nothing, Op
from tfinputs.spec import Batch


@dataclasses.dataclass(frozen=True, repr=False)
class TrainingOnly(BuiltIn):
    """Applies `op` in training, with the draws that it would have in this place, and else not."""

    op: Op

    def _check_arguments(self) -> None:
        if not callable(self.op) or isinstance(self.op, type):
            raise self._refuse("give an op, such as ops.AddNoise('x', 0.1) or ops.Apply(fn).")

    @property
    def _row_wise(self) -> bool:  # type: ignore[override]
        return isinstance(self.op, BuiltIn) and self.op._row_wise

    def for_evaluation(self) -> Op:
        return Nothing()

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        return self.op(batch, seeds)

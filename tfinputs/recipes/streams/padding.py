"""The rows that fill up an evaluation batch. A loop written for trax counts every row it is given.

So there are as few as the devices allow, their targets and weights are 0, and where even that would
not hide them, they are refused.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Container
from typing import Any

import tfinputs
from tfinputs import ConfigError
from tfinputs.recipes.streams.preprocessing import Tensors
from tfinputs.recipes.toolkit import length_key, tf

WEIGHTS = "mask"  # trax's feature of loss weights. Not `_mask`, which marks real rows.


@dataclasses.dataclass(frozen=True)
class Padding:
    """How evaluation's last batches are filled.

    Attributes:
        n_devices: A batch must divide among this many devices.
        processes: With several, all batches are full, so that every process has the same shapes.
        requested: The user asked for full batches, and so knows to leave out their padding.
    """

    n_devices: int
    processes: int
    requested: bool

    @property
    def is_needed(self) -> bool:
        return self.requested or self.n_devices * self.processes > 1

    @property
    def is_trimmed(self) -> bool:
        """Whether a full batch is cut back to the fewest rows that the devices can share."""
        return self.is_needed and not self.requested and self.processes == 1

    def trimmed(self, batch: Any, real_rows: Any) -> Any:
        """Returns a batch of arrays or tensors, cut to the next multiple of `n_devices`."""
        rows = -(-real_rows // self.n_devices) * self.n_devices
        return {name: values[:rows] for name, values in batch.items()}

    def refuse_if_countable(
        self, input_fn: tfinputs.InputFn, features: Container[str], target: str, remedy: str
    ) -> None:
        """Raises if an evaluation would hold padding rows that look like examples of class 0."""
        # A target that varies in length is padded with 0 anyway, which its reader must ignore.
        is_marked = WEIGHTS in features or length_key(target) in features
        if input_fn.training or self.requested or not self.is_needed or is_marked:
            return
        if input_fn.buckets is None:
            counts, sizes = [len(input_fn.source)], [input_fn.batch_size]
        else:
            counts = [len(members) for members in input_fn.pipeline.bucketed.members]
            sizes = list(input_fn.buckets.batch_sizes or ())
        units = [self.n_devices] * len(counts) if self.is_trimmed else sizes
        if extra := sum(-count % (unit or 1) for count, unit in zip(counts, units, strict=True)):
            raise ConfigError(
                f"To share {sum(counts):,} evaluation examples among "
                f"{self.n_devices * self.processes} devices takes {extra} rows of padding, which "
                f"would be counted as examples whose {target!r} is 0. {remedy}"
            )

    def as_pair(self, batch: Tensors, target: str) -> tuple[Tensors, tf.Tensor]:
        """Returns (features, target) of a batch of tensors, with 0 as the padding rows' target."""
        if "_mask" not in batch or not self.is_needed:
            return batch, batch[target]
        if self.is_trimmed:
            batch = self.trimmed(batch, tf.math.count_nonzero(batch["_mask"]))

        def zeroed(values: tf.Tensor) -> tf.Tensor:
            return tf.compat.v1.where(batch["_mask"], values, tf.zeros_like(values))  # By row.

        weights = {WEIGHTS: zeroed(batch[WEIGHTS])} if WEIGHTS in batch else {}
        return {**batch, **weights}, zeroed(batch[target])

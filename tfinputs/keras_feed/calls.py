"""Lets a dataset see which call of Keras reads it, so that it can refuse a wrong use.

Keras tells a dataset nothing, and `fit`, `evaluate` and `predict` iterate over it alike. So the
call is found on the stack, by the names of those methods and of their arguments.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np

from tfinputs._tf import call_python, plain, tf
from tfinputs.errors import Error

PEEK = 8  # Outside Keras, an iterator that takes no more batches than this is only having a look.


@dataclasses.dataclass(frozen=True)
class Call:
    """A running call of Keras on a dataset.

    Attributes:
        method: "fit", "evaluate", "predict", or a layer's "adapt".
        model: The model whose method it is.
        peeking: Whether Keras only wants a batch's shapes, and will then start again.
        steps: The `steps` of `evaluate` or `predict`.
        state: On the JAX back end, the values that the call has taken out of the model's variables.
    """

    method: str
    model: Any
    peeking: bool = False
    steps: int | None = None
    state: Sequence[Sequence[Any]] = ()

    def run(self, function: Callable[[Call], None]) -> None:
        """Calls `function`. If that refuses the call, the model keeps its weights."""
        try:
            function(self)
        except Error:
            self.restore_weights()
            raise

    def restore_weights(self) -> None:
        """Puts `state` back in the model, before an error ends the call.

        On JAX, Keras empties the variables before it asks for the first batch, and would fill them
        again only after the last.
        """
        if self.state:
            groups = [self.model.trainable_variables, self.model.non_trainable_variables]
            groups += [self.model.optimizer.variables] if self.method == "fit" else []
            groups.append(self.model.metrics_variables)
            for variables, values in zip(groups, self.state, strict=False):
                for variable, value in zip(variables, values, strict=True):
                    variable.assign(value)


def _keeping_weights(batches: Iterator[Any]) -> Iterator[Any]:
    """Yields `batches`. If one cannot be read, the model that reads them keeps its weights."""
    try:
        yield from batches
    except tf.errors.OpError:
        if (call := _call_in(sys._getframe())) is not None:
            call.restore_weights()
        raise


def _call_in(frame: FrameType | None) -> Call | None:
    """Returns the innermost call of Keras on this stack, if its input is a dataset."""
    peeking = False
    while frame is not None:
        name, module = frame.f_code.co_name, frame.f_globals.get("__name__", "")
        if module.startswith(("keras.", "tf_keras.")):
            if ".callbacks" in module:  # A callback reads on its own account.
                return None
            peeking = peeking or name.endswith("_symbolic_build")
            if name == "adapt":  # A layer takes its statistics, which is no training.
                return Call(name, None)
            if name in ("fit", "evaluate", "predict"):
                given = frame.f_locals
                reads = isinstance(
                    given.get("x"), (tf.data.Dataset, tf.distribute.DistributedDataset)
                )
                call = Call(
                    name, given["self"], peeking, given.get("steps"), given.get("state", ())
                )
                return call if reads else None
        frame = frame.f_back
    return None


def running() -> Call | None:
    """Returns the call of Keras that is reading a dataset, on any thread."""
    return next(filter(None, map(_call_in, sys._current_frames().values())), None)


def is_predicting() -> bool:
    """Returns whether Keras is reading a dataset for its inputs alone."""
    return (call := running()) is not None and call.method in ("predict", "adapt")


class Watched(tf.data.Dataset):
    """The elements of `batches`, with functions that are told of each new iterator.

    Args:
        batches: The dataset.
        check: Raises if a call of Keras must not read it. It may run twice for one iterator.
        use: Runs once for each pass: a `fit`, or outside Keras more than `PEEK` batches.
        renew: If given, each iterator reads the dataset that this returns.
    """

    def __init__(
        self,
        batches: tf.data.Dataset,
        check: Callable[[Call], None],
        use: Callable[[], None],
        renew: Callable[[], tf.data.Dataset] | None = None,
    ) -> None:
        def at_start_and_after_peek(turn: int) -> np.ndarray:
            """Returns how many batches come before the next turn; -1 for all."""
            call = running()
            if turn and call is None:
                use()
            elif not turn and call is not None:
                call.run(check)
                if call.method == "fit" and not call.peeking:
                    call.run(lambda call: use())
            return np.array(-1 if turn else PEEK, np.int64)

        # That function is part of the graph, so it also runs when Keras, a strategy or the user
        # has wrapped this dataset in another. Choosing from one dataset costs no call per batch.
        zeros = tf.data.Dataset.from_tensor_slices(np.zeros(1024, np.int64)).repeat()
        choices = tf.data.Dataset.range(2).flat_map(
            plain(lambda turn: zeros.take(call_python(at_start_and_after_peek, [turn], tf.int64)))
        )
        watched = tf.data.Dataset.choose_from_datasets([batches], choices)
        if (count := batches.cardinality()) != tf.data.UNKNOWN_CARDINALITY:
            watched = watched.apply(tf.data.experimental.assert_cardinality(count))
        self._batches, self._check, self._renew = watched, check, renew
        self.own_share: Callable[[int, int], tf.data.Dataset] | None = None
        super().__init__(watched._variant_tensor)

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._batches]

    @property
    def element_spec(self) -> Any:
        return self._batches.element_spec

    def __iter__(self) -> Any:
        # From inside the graph, only the text of the error would reach the caller.
        if (call := _call_in(sys._getframe())) is not None:
            call.run(self._check)
        batches = super().__iter__() if self._renew is None else iter(self._renew())
        on_jax = call is not None and tf.keras.backend.backend() == "jax"
        return _keeping_weights(batches) if on_jax else batches

    def rebatch(self, batch_size: Any, *args: Any, **kwargs: Any) -> tf.data.Dataset:
        """As for any dataset, but a `shard` of the result reads only the rows that it keeps.

        That pair of calls is how `keras.distribution` gives each process its part of a batch.
        """
        parts, own_share = super().rebatch(batch_size, *args, **kwargs), self.own_share
        rows, plain_shard = tf.nest.flatten(self.element_spec)[0].shape[0], parts.shard

        def shard(num_shards: int, index: int, name: str | None = None) -> tf.data.Dataset:
            if own_share is not None and batch_size * num_shards == rows:
                return own_share(index, num_shards)
            return plain_shard(num_shards, index, name)

        parts.shard = shard
        return parts

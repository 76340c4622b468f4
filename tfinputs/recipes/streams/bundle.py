"""`inputs`: three streams of NumPy tuples, and the shapes and dtypes that they deliver."""

from __future__ import annotations

import collections
import dataclasses
import functools
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfinputs import ConfigError
from tfinputs.recipes.streams import datasets
from tfinputs.recipes.streams.batching import Batcher
from tfinputs.recipes.streams.bindings import configurable
from tfinputs.recipes.streams.preprocessing import features_after
from tfinputs.recipes.streams.settings import Settings, settings_from
from tfinputs.recipes.streams.tuples import WEIGHTS, Pair, Triple, as_tuple, members_of
from tfinputs.recipes.toolkit import Path, check_int, choices, leave_gpus_alone, padding_of, tf

_STREAMS = "train_stream train_eval_stream eval_stream"
_DECLARED = "input_shape input_dtype target_shape target_dtype"
# The functions of trax whose arguments are our settings.
_BOUND = "train_and_eval_dataset shuffle_and_batch_data batch_fn bair_robot_pushing_hparams"


class Inputs(collections.namedtuple("Inputs", f"{_STREAMS} {_DECLARED}")):  # type: ignore[misc]
    """A dataset's streams. Each is a function that returns a new generator of batches.

    An evaluation starts at its first batch each time. Training goes on where it was left.

    A batch is `(input, target)`, or `(input, target, mask)` if the features hold `mask`. Its
    attribute `real` marks the rows that are not evaluation's padding. Shapes leave out the batch
    axis, and have None where they vary.

    `Inputs(train_stream, eval_stream=None, train_eval_stream=None)`, the later form, takes the
    shapes and dtypes from a training batch for one device.
    """

    __slots__ = ()

    def __new__(cls, *fields: Any, **named: Any) -> Inputs:
        if len(fields) + len(named) > 3:
            return super().__new__(cls, *fields, **named)
        return super().__new__(cls, *_peeked(*fields, **named))


def _peeked(train_stream: Any, eval_stream: Any = None, train_eval_stream: Any = None) -> Any:
    first, second, *_ = next(iter(train_stream(1)))
    streams = train_stream, train_eval_stream or train_stream, eval_stream or train_stream
    return *streams, first.shape[1:], first.dtype, second.shape[1:], second.dtype


class _Stream:
    """One stream for one number of devices."""

    def __init__(
        self, stream: datasets.Stream, settings: Settings, n_devices: int, n_chunks: int
    ) -> None:
        self._settings, self._batcher = settings, Batcher(stream, settings, n_devices)
        input_fn = self._batcher.input_fn
        features = features_after(stream.source, input_fn.ops, stream.training)
        self._names = [str(stream.input_key), stream.target_key]
        for name in self._names:
            if name not in features:
                raise ConfigError(f"The ops leave no feature {name!r}. {choices(name, features)}")
        self._names += [WEIGHTS] * (WEIGHTS in features)
        like = [features[name] for name in self._names]
        if not settings.weights:
            remedy = (
                "Give weights=True for a third array that is 0 there, or pad=True if your code "
                "counts only the rows that batch.real marks."
            )
            self._batcher.refuse_countable_padding(features, remedy)
        elif WEIGHTS not in features:
            like.append(tf.TensorSpec(like[1].shape, tf.float32))
        self.members = members_of([*self._names, WEIGHTS], like, n_chunks, input_fn.buckets)
        self.first_step = input_fn.start_step or 0
        self.step_size = sum(self._batcher.sizes)  # In proportion to the examples of a step.

    def _as_tuple(self, batch: dict[str, np.ndarray]) -> Pair | Triple:
        batch = self._batcher.trimmed(batch, np.count_nonzero)
        arrays = [batch[name] for name in self._names]
        if len(arrays) < len(self.members):  # The weights are ours to make.
            arrays.append(~padding_of(self._names[1], batch, self._batcher.input_fn.source.spec))
        return as_tuple(self.members, arrays, batch.get("_mask"))

    def batches(self, skipped_steps: int = 0) -> Iterator[Pair | Triple]:
        input_fn = self._batcher.input_fn
        if skipped_steps:
            input_fn = dataclasses.replace(input_fn, start_step=self.first_step + skipped_steps)
        while True:
            yield from map(self._as_tuple, input_fn.numpy(shard=self._settings.shard))
            if not self._settings.repeat_eval:
                return


class _TrainingPosition:
    """How far training has come. All generators of `train_stream` take their batches from here.

    trax calls `train_stream` anew whenever it likes, and gets other batches each time.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._taken = 0  # The sum of `step_size` over the batches that were delivered.
        self._open: tuple[_Stream, Iterator[Pair | Triple]] | None = None

    def seek(self, stream: _Stream, step: int) -> None:
        with self._lock:
            self._open, self._taken = None, (step - stream.first_step) * stream.step_size

    def _next(self, stream: _Stream) -> Pair | Triple:
        # Left as None if reading fails, so that the next call tries the same batch again.
        current, self._open = self._open, None
        if current is None or current[0] is not stream:
            # Rounded down, so that peeking at one device's batch skips no batch of all devices.
            self._taken -= self._taken % stream.step_size
            current = stream, stream.batches(self._taken // stream.step_size)
        batch = next(current[1])
        self._open, self._taken = current, self._taken + stream.step_size
        return batch

    def batches(self, stream: _Stream) -> Iterator[Pair | Triple]:
        while True:
            with self._lock:
                batch = self._next(stream)
            yield batch


@configurable
def _inputs(
    n_devices: int | None,
    dataset_name: str,
    data_dir: Path | None = None,
    input_name: str | None = None,
    n_chunks: int | str = 0,
    **settings: Any,
) -> Inputs:
    if isinstance(n_chunks, str):  # The last form has target_name in this place.
        settings["target_name"], n_chunks = n_chunks, 0
    chosen = settings_from(settings, *_BOUND.split())
    n_chunks = check_int("n_chunks", n_chunks, least=0)
    usual = 1 if n_devices is None else check_int("n_devices", n_devices)
    leave_gpus_alone()  # Now, because preprocessing starts TensorFlow before any stream does.
    folder = datasets.download_and_prepare(dataset_name, data_dir)
    streams = datasets.streams_of(dataset_name, folder, input_name, chosen)
    position = _TrainingPosition()

    @functools.cache
    def stream(which: str, devices: int) -> _Stream:
        return _Stream(streams(which), chosen, devices, n_chunks)

    def batches(which: str, n_devices: int = usual) -> Iterator[Any]:
        return stream(which, n_devices).batches()

    def train_stream(n_devices: int = usual, *, start_step: int | None = None) -> Iterator[Any]:
        if start_step is not None:
            position.seek(stream("train", n_devices), check_int("start_step", start_step, least=0))
        return position.batches(stream("train", n_devices))

    train = stream("train", usual)
    stream("eval", usual)  # What is wrong with it is an error now, and not after hours of training.
    return Inputs(
        train_stream,
        functools.partial(batches, "train_eval"),
        functools.partial(batches, "eval"),
        *train.members[0].declared(),
        *train.members[1].declared(),
    )


def inputs(*arguments: Any, **keywords: Any) -> Inputs:
    """Returns a dataset's `Inputs`, after `download_and_prepare`. It has two forms:

        inputs(n_devices, dataset_name, data_dir=None, input_name=None, n_chunks=0, **settings)
        inputs(dataset_name, data_dir=None, input_name=None, n_chunks=0, **settings)

    In the second, each stream takes `n_devices`. Batch sizes are multiples of it.

    Args:
        dataset_name: A TFDS name, or `t2t_` and a problem's name.
        data_dir: Where it is prepared. None: the default folder, where it is prepared if need be.
        input_name: The input feature, in place of the one that the dataset declares.
        n_chunks: Above 0, each array becomes a tuple of that many equal parts along axis 1.
        settings: Those of `Settings`. What is left out may be bound by gin, as in trax.
    """
    if "n_devices" not in keywords and (not arguments or isinstance(arguments[0], str)):
        arguments = (None, *arguments)
    return _inputs(*arguments, **keywords)

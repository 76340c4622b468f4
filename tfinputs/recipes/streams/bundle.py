"""`inputs`: three streams of NumPy tuples, and the shapes and dtypes that they deliver."""

from __future__ import annotations

import collections
import dataclasses
import functools
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tfinputs import ConfigError
from tfinputs.recipes.streams import datasets
from tfinputs.recipes.streams.batching import WEIGHTS, Batcher
from tfinputs.recipes.streams.bindings import configurable
from tfinputs.recipes.streams.preprocessing import features_after
from tfinputs.recipes.streams.settings import Settings, settings_from
from tfinputs.recipes.toolkit import Path, check_int, choices, leave_gpus_alone, padding_of, tf

Shape = tuple[int | None, ...]


_STREAMS = "train_stream train_eval_stream eval_stream"
_DECLARED = "input_shape input_dtype target_shape target_dtype"
# The functions of trax whose arguments are our settings.
_BOUND = (
    "train_and_eval_dataset",
    "shuffle_and_batch_data",
    "batch_fn",
    "bair_robot_pushing_hparams",
)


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


# Named tuples, because JAX takes those for containers but any other tuple subclass for a leaf.
class Pair(collections.namedtuple("Pair", "input target")):
    real: np.ndarray | None = None


class Triple(collections.namedtuple("Triple", "input target mask")):
    real: np.ndarray | None = None


class _Part:
    """How one feature becomes a member of the tuple."""

    def __init__(
        self, name: str, like: tf.Tensor, squeeze: bool, n_chunks: int, bucket_lengths: Any
    ) -> None:
        self.name, self._n_chunks = name, n_chunks
        shape: Shape = tuple(like.shape.as_list()[1:])
        self.squeezed = squeeze and shape[-1:] == (1,)
        self._shape = shape[:-1] if self.squeezed else shape
        self._dtype = np.dtype(np.int32 if like.dtype == tf.uint8 else like.dtype.as_numpy_dtype)
        if not n_chunks:
            return
        if not self._shape:
            raise ConfigError(
                f"n_chunks is {n_chunks}, but {name!r} is one value for each example and has no "
                "length to split. Use n_chunks=0."
            )
        for length in bucket_lengths if self._shape[0] is None else [self._shape[0]]:
            if length % n_chunks:
                raise ConfigError(
                    f"n_chunks is {n_chunks}, which does not divide the length {length} of "
                    f"{name!r}. Choose an n_chunks, or bucket lengths, that fit."
                )

    def declared(self) -> tuple[Any, Any]:
        """Returns the shape and dtype of what `delivered` returns."""
        if not self._n_chunks:
            return self._shape, self._dtype
        length, *rest = self._shape
        chunk = (length and length // self._n_chunks, *rest)
        return (chunk,) * self._n_chunks, (self._dtype,) * self._n_chunks

    def whole(self, batch: Mapping[str, np.ndarray]) -> np.ndarray:
        array = batch[self.name].astype(self._dtype, copy=False)
        return array[..., 0] if self.squeezed else array

    def delivered(self, array: np.ndarray, real: Any = np.True_) -> Any:
        """Returns `array` in chunks, with zeros in the rows that are not `real`."""
        if not real.all():
            array = array.copy()
            array[~real] = b"" if array.dtype == object else 0
        if not self._n_chunks:
            return array
        if extra := -array.shape[1] % self._n_chunks:  # A batch padded only to its longest row.
            array = np.pad(array, [(0, extra * (axis == 1)) for axis in range(array.ndim)])
        return tuple(np.split(array, self._n_chunks, axis=1))


class _Stream:
    """One stream for one number of devices."""

    def __init__(
        self, stream: datasets.Stream, settings: Settings, n_devices: int, n_chunks: int
    ) -> None:
        self._settings, self._batcher = settings, Batcher(stream, settings, n_devices)
        input_fn = self._batcher.input_fn
        features = features_after(stream.source, input_fn.ops, stream.training)
        buckets = input_fn.buckets

        def part(name: str, squeeze: bool) -> _Part:
            if name not in features:
                raise ConfigError(f"The ops leave no feature {name!r}. {choices(name, features)}")
            lengths = buckets.lengths if buckets and name in (buckets.keys or ()) else ()
            return _Part(name, features[name], squeeze, n_chunks, lengths)

        self.input, self.target = part(str(stream.input_key), False), part(stream.target_key, True)
        self._mask = part(WEIGHTS, self.target.squeezed) if WEIGHTS in features else None
        if not self._settings.weights:
            remedy = (
                "Give weights=True for a third array that is 0 there, or pad=True if your code "
                "counts only the rows that batch.real marks."
            )
            self._batcher.refuse_countable_padding(features, remedy)
        sizes: Any = buckets.batch_sizes if buckets else [input_fn.batch_size]
        self.first_step = input_fn.start_step or 0
        # In proportion to the examples that a step takes.
        self.step_size = sum(size or 0 for size in sizes or ())

    def _as_tuple(self, batch: dict[str, np.ndarray]) -> Pair | Triple:
        batch = self._batcher.trimmed(batch, np.count_nonzero)
        target = self.target.whole(batch)
        real = batch["_mask"] if "_mask" in batch else np.ones(len(target), bool)
        # A padding row keeps a real input: one of zeros could give NaN, which no weight hides.
        members = [
            self.input.delivered(self.input.whole(batch)),
            self.target.delivered(target, real),
        ]
        if self._mask is not None:
            members.append(self._mask.delivered(self._mask.whole(batch), real))
        elif self._settings.weights:
            padding = padding_of(self.target.name, batch, self._batcher.input_fn.source.spec)
            weights = np.logical_not(padding).astype(np.float32).reshape(target.shape)
            members.append(self.target.delivered(weights, real))
        result = Pair(*members) if len(members) == 2 else Triple(*members)
        result.real = real
        return result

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
            # Rounded down: a look at one small batch must not cost a larger batch its turn.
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
    chosen = settings_from(settings, *_BOUND)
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
        *train.input.declared(),
        *train.target.declared(),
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

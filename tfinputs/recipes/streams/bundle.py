"""`inputs`: three streams of NumPy tuples, and the shapes and dtypes that they deliver."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

import tfinputs
from tfinputs._tf import tf
from tfinputs.errors import ConfigError, check_int, choices
from tfinputs.recipes.streams import batching
from tfinputs.recipes.streams.preparing import download_and_prepare
from tfinputs.spec import length_key
from tfinputs.storage.paths import Path

Shape = tuple[int | None, ...]


class Inputs(NamedTuple):
    """A dataset's streams. Each is a function that returns a new generator of batches.

    A batch is `(input, target)`, or `(input, target, mask)` if the features hold `mask`. Its
    attribute `real` marks the rows that are not evaluation's padding. Shapes leave out the batch
    axis, and have None where they vary.
    """

    train_stream: Callable[..., Iterator[Any]]
    train_eval_stream: Callable[..., Iterator[Any]]
    eval_stream: Callable[..., Iterator[Any]]
    input_shape: Any
    input_dtype: Any
    target_shape: Any
    target_dtype: Any


# Named tuples, because JAX takes those for containers but any other tuple subclass for a leaf.
class Pair(collections.namedtuple("Pair", "input target")):
    real: np.ndarray | None = None


class Triple(collections.namedtuple("Triple", "input target mask")):
    real: np.ndarray | None = None


class _Part:
    """How one feature becomes a member of the tuple."""

    def __init__(
        self, name: str, like: tf.TensorSpec, squeeze: bool, n_chunks: int, bucket_lengths: Any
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

    def delivered(self, array: np.ndarray) -> Any:
        if not self._n_chunks:
            return array
        if extra := -array.shape[1] % self._n_chunks:  # A batch padded only to its longest row.
            array = np.pad(array, [(0, extra * (axis == 1)) for axis in range(array.ndim)])
        return tuple(np.split(array, self._n_chunks, axis=1))


def _without_padding_rows(array: np.ndarray, real: np.ndarray) -> np.ndarray:
    if real.all():
        return array
    array = array.copy()
    array[~real] = b"" if array.dtype == object else 0
    return array


class _Stream:
    """One stream for one number of devices."""

    def __init__(self, prepared: batching.Prepared, n_devices: int, n_chunks: int) -> None:
        self._settings = prepared.settings
        self._input_fn = prepared.input_fn(n_devices)
        self._spec = prepared.source.spec
        with tf.Graph().as_default():  # Of its own: only the types are wanted.
            features = self._input_fn().element_spec
        buckets: tfinputs.Buckets | None = self._input_fn.buckets

        def part(name: str, squeeze: bool) -> _Part:
            if name not in features:
                raise ConfigError(f"The ops leave no feature {name!r}. {choices(name, features)}")
            lengths = buckets.lengths if buckets and name in (buckets.keys or ()) else ()
            return _Part(name, features[name], squeeze, n_chunks, lengths)

        assert prepared.input_key is not None
        self.input, self.target = part(prepared.input_key, False), part(prepared.target_key, True)
        has_mask = batching.MASK in features
        self._mask = part(batching.MASK, self.target.squeezed) if has_mask else None

    def _position_weights(self, batch: Mapping[str, np.ndarray], shape: Any) -> np.ndarray:
        """Returns 1 at the real positions of the target, and 0 at its padding."""
        weights = np.ones(shape, np.float32)
        lengths = batch.get(length_key(self.target.name))
        if lengths is not None:
            stored = self._spec.get(self.target.name)
            axes = [i for i, n in enumerate(stored.shape if stored else (), 1) if n is None]
            for axis, ends in zip(axes or [1], lengths.reshape(len(weights), -1).T, strict=False):
                beyond = np.arange(weights.shape[axis]) >= ends[:, None]
                np.moveaxis(weights, axis, 1)[beyond] = 0
        return weights

    def _as_tuple(self, batch: Mapping[str, np.ndarray]) -> Pair | Triple:
        target = self.target.whole(batch)
        real = batch["_mask"] if "_mask" in batch else np.ones(len(target), bool)
        # A padding row keeps a real input: one of zeros could give NaN, which no weight hides.
        members = [
            self.input.delivered(self.input.whole(batch)),
            self.target.delivered(_without_padding_rows(target, real)),
        ]
        if self._mask is not None:
            members.append(
                self._mask.delivered(_without_padding_rows(self._mask.whole(batch), real))
            )
        elif self._settings.weights:
            weights = self._position_weights(batch, target.shape)
            members.append(self.target.delivered(_without_padding_rows(weights, real)))
        result = Pair(*members) if len(members) == 2 else Triple(*members)
        result.real = real
        return result

    def batches(self) -> Iterator[Pair | Triple]:
        while True:
            yield from map(self._as_tuple, self._input_fn.numpy(shard=self._settings.shard))
            if not self._settings.repeat_eval:
                return


def _inputs(
    n_devices: int | None,
    dataset_name: str,
    data_dir: Path | None = None,
    input_name: str | None = None,
    n_chunks: int = 0,
    **settings: Any,
) -> Inputs:
    chosen = batching.settings_from(settings)
    check_int("n_chunks", n_chunks, least=0)
    usual = 1 if n_devices is None else check_int("n_devices", n_devices)
    folder = download_and_prepare(dataset_name, data_dir)
    dataset = batching.Dataset(dataset_name, folder, input_name, chosen)

    @functools.cache
    def stream(which: str, devices: int) -> _Stream:
        return _Stream(dataset.stream(which), devices, n_chunks)

    def batches(which: str, n_devices: int = usual) -> Iterator[Any]:
        return stream(which, n_devices).batches()

    train = stream("train", usual)
    stream("eval", usual)  # What is wrong with it is an error now, and not after hours of training.
    return Inputs(
        functools.partial(batches, "train"),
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
        settings: Those of `Settings`.
    """
    if "n_devices" not in keywords and (not arguments or isinstance(arguments[0], str)):
        arguments = (None, *arguments)
    return _inputs(*arguments, **keywords)

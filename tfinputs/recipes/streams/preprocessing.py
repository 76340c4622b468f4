"""trax's preprocessing functions, run on a source so that order and resuming stay exact."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import tfinputs
from tfinputs import ConfigError, DataError, Derived, Error
from tfinputs.recipes.toolkit import PerProcess, tf, with_lengths

_SAMPLES = 8  # Examples by whose results a resume state knows a function. It must not change.

Tensors = dict[str, Any]
Preprocess = Callable[[Any, bool, Any], tuple[Any, Any]]


def features_after(source: tfinputs.Source, ops: Sequence[Any], training: bool = False) -> Tensors:
    """Returns a batch after `ops`, as symbolic tensors: an InputFn traces its ops as it is made."""
    seen: Tensors = {}
    last = tfinputs.ops.Apply(lambda batch: seen.update(batch) or batch)
    tfinputs.InputFn(source, training=training, ops=[*ops, last])
    return seen


@dataclasses.dataclass(frozen=True, eq=False)
class Transformed(Derived):
    """A source with an op as part of its decoding, so that buckets see the lengths after it."""

    op: Callable[[Tensors, Any], Tensors]
    _traced: PerProcess = dataclasses.field(default_factory=PerProcess, init=False, repr=False)

    @property
    def _signature(self) -> dict[str, tf.TensorSpec]:
        dense = with_lengths(self.source.spec)
        return {name: tf.TensorSpec([None, *f.shape], f.dtype) for name, f in dense.items()}

    def _apply(self, batch: Tensors) -> Tensors:
        for name, tensor in self._signature.items():
            batch[name].set_shape(tensor.shape)
        return self.op(dict(batch), tf.zeros(tf.shape(next(iter(batch.values())))[:1], tf.int64))

    def _trace(self) -> Any:
        return tf.function(self._apply, autograph=False).get_concrete_function(self._signature)

    @functools.cached_property
    def spec(self) -> dict[str, tfinputs.Feature]:
        return {
            name: tfinputs.Feature(value.shape.as_list()[1:], value.dtype)
            for name, value in features_after(self.source, [self.op]).items()
            if not name.startswith("_")
        }

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> dict[str, np.ndarray]:
        return self.source.read(indices, seeds)

    def decode(self, batch: Tensors) -> Tensors:
        batch = self.source.decode(batch)
        # Measuring lengths is eager, and would otherwise call Python for each example.
        apply = self._traced.get(self._trace) if tf.executing_eagerly() else self._apply
        return apply(batch)

    def fingerprint(self) -> str:
        return self.source.fingerprint()

    def sample_results(self) -> str:
        """Returns a hash of some results, by which a resume state notices another function.

        A hash of its code would also refuse a job whose Python or TensorFlow has been upgraded.
        """
        digest = hashlib.sha256()
        for index in np.unique(np.linspace(0, len(self) - 1, _SAMPLES).astype(int)):
            with contextlib.suppress(DataError):  # For the job itself to raise or skip.
                for name, value in sorted(self[index].items()):
                    value = np.asarray(value, self.spec[name].dtype)
                    if value.dtype.kind in "biuO":
                        digest.update(repr(value.tolist()).encode())
                    else:  # Roughly, since the last bits differ between machines.
                        digest.update(b"%.2e" % np.abs(value).sum(dtype=np.float64))
        return digest.hexdigest()[:16]


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """What a preprocessing function is given for a dataset: pairs of (features, target)."""

    source: tfinputs.Source
    target_name: str
    functions: tuple[Callable[..., Any], ...] = ()

    def map(self, function: Callable[..., Any], *_: Any, **__: Any) -> Examples:
        """Like `Dataset.map`. Arguments for parallelism are ignored: the pipeline sets that."""
        return dataclasses.replace(self, functions=(*self.functions, function))

    def filter(self, predicate: Callable[..., Any]) -> Examples:
        """Like `Dataset.filter`, but it reads the data once, now."""
        op = _per_example(lambda example: {"keep": predicate(*self.pair(example))})
        scan = tfinputs.InputFn(self.source, batch_size=256, training=False, ops=[op])
        kept = [batch["keep"] for batch in scan.numpy(shard=(0, 1), mode="infer")]
        return dataclasses.replace(self, source=self.source.select(np.concatenate(kept)))

    def pair(self, example: Tensors) -> tuple[Tensors, Any]:
        pair = dict(example), example[self.target_name]
        for function in self.functions:
            pair = function(*pair)
        return pair

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(tf.data.Dataset, name):
            raise AttributeError(name)
        raise _Unsupported(
            f"preprocess_fun uses dataset.{name}, but only map and filter keep examples in their "
            "places. Shuffling, repeating and batching are done for you; for anything else, "
            "build a tfinputs.Source and give it to shuffle_and_batch_data."
        )


class _Unsupported(ConfigError, AttributeError):
    """Also an AttributeError, so that `hasattr` goes on working."""


def _per_example(function: Callable[[Tensors], Tensors]) -> tfinputs.ops.Op:
    function.__qualname__ = "preprocess_fun"  # What the op's errors call it.
    return tfinputs.ops.ApplyPerExample(function)


def preprocessed(
    source: tfinputs.Source, function: Preprocess, training: bool, target_name: str, target_key: str
) -> tfinputs.Source:
    """Returns `source` after a trax preprocessing function, with its target as `target_key`."""
    shapes = {name: feature.shape for name, feature in source.spec.items()}
    name = getattr(function, "__name__", repr(function))
    try:
        # Eagerly, so that a table which it builds serves in every graph that reads the data.
        with tf.__internal__.eager_context.eager_mode():
            result = function(
                Examples(source, target_name), training, (shapes, shapes[target_name])
            )
        if not (isinstance(result, tuple) and result and isinstance(result[0], Examples)):
            raise ConfigError(f"preprocess_fun {name} must return (dataset, shapes).")

        def as_features(example: Tensors) -> Tensors:
            features, target = result[0].pair(example)
            return {**features, target_key: target}

        transformed = Transformed(result[0].source, _per_example(as_features))
        transformed.spec  # noqa: B018 (a broken function is an error now)
    except Error as error:
        if "ops." in str(error):  # It recommends an op, which a preprocess_fun cannot call.
            raise ConfigError(f"{error} Only an op can do so: give it as ops=[...].") from error
        raise
    except Exception as error:
        raise ConfigError(
            f"preprocess_fun {name} failed on the features {source.spec}: "
            f"{type(error).__name__}: {error}"
        ) from error
    return transformed

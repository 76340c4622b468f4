"""The dataset that `InputFn.keras` returns.

This module chooses the share, the features and the weights. `progress` counts the batches that a
model has taken, `padding` refuses models that would count padding, and `calls` finds out which
call of Keras reads the dataset. Importing those imports TensorFlow.
"""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tfinputs._tf import leave_gpus_alone, tf
from tfinputs.callers import Caller, share_of, with_labels
from tfinputs.dense.roles import CLASSES, role_of
from tfinputs.errors import ConfigError
from tfinputs.pipeline import EVAL, INFER, TRAIN, Pipeline
from tfinputs.share import Share, is_coordinator, require_one_process
from tfinputs.spec import MASK, Batch, length_key
from tfinputs.transform import names, pick

if TYPE_CHECKING:
    from tfinputs.input_fn import InputFn
    from tfinputs.keras_feed.calls import Call

Keys = str | Sequence[str] | None

_SAMPLED_BATCHES = 64  # The most training batches that are searched for padding in a label.

# The pipelines that have been trained on from step 0, with neither `model` nor `start_step`.
_USED: weakref.WeakSet[Pipeline] = weakref.WeakSet()

_NO_SKIPPED_PREDICTIONS = (
    "With on_error='skip', predict could not say which examples its answers are for. Use "
    "on_error='raise', or loop over numpy(mode='infer'), whose _mask marks the sound rows."
)
_NO_SECOND_PASS = (
    "This input function has been trained on already, and would give the same batches again from "
    "step 0. To go on with the next batch, call keras(model=model) for every fit. To start again "
    "on purpose, as for a new model, give InputFn(start_step=0)."
)


def dataset(
    fn: InputFn, x: Keys, y: Keys, weight: str | None, model: Any, mode: str, input_context: Any
) -> tf.data.Dataset:
    """Returns the batches of `fn` as Keras takes them. See `InputFn.keras`."""
    if tf.keras.backend.backend() != "tensorflow":
        leave_gpus_alone()
    if model is not None and not isinstance(model, tf.keras.Model):
        raise ConfigError(f"model is a {type(model).__name__}; give the keras.Model to be fed.")
    if mode == INFER and fn.on_error == "skip":
        raise ConfigError(_NO_SKIPPED_PREDICTIONS)
    if weight is not None and not (isinstance(weight, str) and (y or fn.label)):
        raise ConfigError(f"weight is {weight!r}; give one feature's name, and a `label` or y=.")
    if y and fn.ops and mode != INFER:  # As for `label`: a mask that no longer fits its image.
        for name, note in fn.pipeline.transform(mode == TRAIN, False).notes().items():
            if note.doubt and name in names(y) and role_of(name) == CLASSES:
                raise ConfigError(note.doubt)

    def feed(share: Share, *, divided: bool, several: bool = False) -> tf.data.Dataset:
        own = _Feed(fn, mode, share, x, y or fn.label, None if mode == INFER else weight, model)
        return own.for_keras(divided=divided, several=several)

    distribution = getattr(tf.keras, "distribution", None)  # Keras 2 has none.
    distribution = distribution and distribution.distribution()
    if input_context is not None:
        return feed(share_of(fn, input_context=input_context), divided=True)
    if distribution is None:
        if mode == TRAIN and fn.service is None:
            require_one_process(
                "Set a keras.distribution or make the strategy first, or give keras(input_context="
                "tf.distribute.InputContext(world size, rank, world size)) as this one's shard.",
                strategies=True,
            )
        # A tf.distribute strategy divides a short batch by itself, as it does for arrays.
        return feed(share_of(fn), divided=False)

    several = distribution.device_mesh.devices.size > 1

    def own_share(index: int, count: int) -> tf.data.Dataset:
        return feed(share_of(fn, shard=(index, count)), divided=True, several=several)

    if getattr(distribution, "num_processes", 1) > 1 and not distribution.auto_shard_dataset:
        return own_share(distribution.data_shard_id, distribution.num_data_shards)
    whole = feed(share_of(fn), divided=False, several=several)
    whole.own_share = own_share
    return whole


@dataclasses.dataclass(frozen=True)
class _Feed(Caller):
    """The arguments of one call of `InputFn.keras`."""

    x: Keys
    y: Keys
    weight: str | None
    model: Any
    shapes: dict[str, Any] = dataclasses.field(default_factory=dict)  # Known once they are traced.

    def for_keras(self, *, divided: bool, several: bool) -> tf.data.Dataset:
        """Returns the share's batches. With `several`, devices split each batch evenly."""
        from tfinputs.keras_feed import calls, padding, progress

        fn, mode, pipeline, is_remote = self.fn, self.mode, self.fn.pipeline, is_coordinator()
        self.check_remote()
        pad = mode == EVAL and self.pads(split=several)
        weight = self._weight() if pad else None
        tokens = self._tokens_per_row() if mode == EVAL and self.weight else None
        first, counted = self.first_step(), None
        if mode == TRAIN and self.model is not None:
            counted = progress.progress_of(self.model)
            first = counted.next_place(fn.start_step)[0]
        start = first if counted is None else functools.partial(counted.start, fn.start_step)
        build = functools.partial(
            self.dataset,
            start_step=start,
            pad=pad,
            divided=divided,
            convert=self._converter(weight, tokens),
            guard=self.label_guard(
                self.y,
                ignored=padding.ignored_classes(self.model),
                is_predicting=calls.is_predicting if mode == EVAL and not is_remote else None,
            ),
            lists="ragged",
            meter=None if is_remote else pipeline.new_meter(),
            times_waiting=True,
        )
        batches = build()
        spec = batches.element_spec
        labels = tf.nest.flatten(spec[1]) if isinstance(spec, tuple) else []
        zero_padded, remedy = self._zero_padded_labels(), _remedy(fn)
        once = mode == TRAIN and counted is None and fn.start_step is None
        served = counted is not None and fn.service is not None
        steps = 0 if weight is None and tokens is None else pipeline.steps(self.share)
        is_even = tokens is None or self.shapes[str(self.weight)][1:].is_fully_defined()
        skips = mode == EVAL and fn.on_error == "skip"

        # TensorFlow may keep these functions for ever, so they hold neither the model nor the data.
        key, start_step = weakref.ref(pipeline), fn.start_step
        given = None if self.model is None else weakref.ref(self.model)

        def check(call: Call) -> None:
            if call.method == "adapt":
                return
            if call.method == "predict":
                if skips:
                    raise ConfigError(_NO_SKIPPED_PREDICTIONS)
                if weight is not None:
                    raise ConfigError(
                        "This dataset is padded for evaluate, so predict would also answer for its "
                        "padding rows. Use keras(mode='infer')."
                    )
                return
            if weight is not None:
                padding.check_rows(call.model, labels, remedy)
            if tokens is not None:
                padding.check_tokens(call.model, is_even)
            if call.steps is not None and 0 < call.steps < steps:
                raise ConfigError(
                    f"The weights of this padded evaluation fit all its {steps} steps, not "
                    f"{call.steps}. Give steps={steps}, or evaluate a smaller source."
                )
            for name, zero_is_class in zero_padded.items():
                padding.check_label(call.model, name, zero_is_class)
            if call.method == "fit" and once and key() in _USED:
                raise ConfigError(_NO_SECOND_PASS)
            if call.method == "fit" and counted and given:
                if given() is not call.model:
                    raise ConfigError(
                        "This dataset counts the batches of another model than the one being "
                        "fitted. Call keras(model=) again, with the model whose fit you call."
                    )
                if not call.peeking:  # Its callbacks may yet restore the model.
                    counted.require_known(start_step)

        def use() -> None:
            if served and callable(start) and start() != first:
                raise ConfigError(
                    "The model has moved on since keras(model=) started this job of tf.data "
                    "service. Restore the model first, and call keras(model=) again for each fit."
                )
            if once and (used := key()) is not None:
                if used in _USED:
                    raise ConfigError(_NO_SECOND_PASS)
                _USED.add(used)

        if getattr(self.model, "loss", None) is not None:  # It is compiled, so refuse it now.
            check(calls.Call("evaluate", self.model))
        if is_remote:  # The workers cannot call Python in this process.
            if counted is not None:
                raise ConfigError(
                    "Remote workers cannot ask the model where to start. Leave model= out, and "
                    "give InputFn(start_step=) the number of steps taken."
                )
            return batches
        return calls.Watched(batches, check, use, build if served else None)

    def _weight(self) -> float | None:
        """Returns the weight of a real row in a padded evaluation. None: no row is padding.

        Keras divides its loss by all the rows, so the real ones must weigh as much as all.
        """
        delivered, real = self.fn.pipeline.evaluation_rows(self.share)
        if self.fn.on_error == "skip":  # Damaged rows are padding too, and only reading finds them.
            masks = self._sample(EVAL, lambda features: features[MASK])
            real = sum(int(mask.sum()) for mask in masks.as_numpy_iterator())
        if delivered == real:
            return None
        if self.first_step():
            raise ConfigError(
                "Keras keeps no partial scores. Evaluate without resume or start_step."
            )
        if self.model is None or self.y is None:
            raise ConfigError(
                f"This evaluation has {delivered - real} padding rows, which Keras could count. "
                "To evaluate, call keras(model=model) with a `label` or y=, and compile metrics as "
                f"weighted_metrics=; or {_remedy(self.fn)}. To predict, use keras(mode='infer')."
            )
        return delivered / real

    def _tokens_per_row(self) -> float | None:
        """Returns the mean number of real places in a row, if the weights only mark padding."""
        rows = real = places = 0
        sample = self._sample(EVAL, lambda features: pick(features, str(self.weight), "weight"))
        for weights in sample.as_numpy_iterator():
            if weights.ndim < 2 or ((weights != 0) & (weights != 1)).any():
                return None
            rows, real, places = (
                rows + len(weights),
                real + (weights == 1).sum(),
                places + weights.size,
            )
        is_even = sample.element_spec.shape[1:].is_fully_defined()
        return None if not real or (is_even and real == places) else real / rows

    def _converter(self, weight: float | None, tokens: float | None) -> Callable[[Any], Any]:
        """Returns the function from an element to x, (x, y) or (x, y, weights).

        Keras divides its loss by all places. With `tokens`, the real ones weigh as much as all.
        """
        from tfinputs.keras_feed import padding

        def convert(element: Any) -> Any:
            features = with_labels(element, self.fn.label)
            self.shapes.update({name: value.shape for name, value in features.items()})
            inputs = pick(features, self._inputs(features), "x")
            if self.mode == INFER or self.y is None:
                return inputs
            targets = pick(features, self.y, "y")
            if weight is None and self.weight is None:
                return inputs, targets
            weights = 1.0 if weight is None else tf.cast(features[MASK], tf.float32) * weight
            if self.weight is not None:
                given = tf.cast(pick(features, self.weight, "weight"), tf.float32)
                if tokens is not None:
                    given *= tf.cast(tf.reduce_prod(tf.shape(given)[1:]), tf.float32) / tokens
                weights = given * tf.reshape(weights, [-1] + [1] * (given.shape.rank - 1))
                weights.set_shape(given.shape)
                if given.shape.rank > 1 or weight is None:
                    return inputs, targets, tf.nest.map_structure(lambda _: weights, targets)
            spread = functools.partial(padding.row_weights, weights, model=self.model)
            return inputs, targets, tf.nest.map_structure(spread, targets)

        return convert

    def _inputs(self, features: Batch) -> str | Sequence[str]:
        """Returns `x`, or else the names of the features that are neither labels nor ours."""
        if self.x is not None:
            return self.x
        labels = [*names(self.fn.label or ()), self.weight]
        found = [name for name in features if not name.startswith("_") and name not in labels]
        found = [name for name in found if name not in names(self.y or ())] or found
        return found[0] if len(found) == 1 else found

    def _sample(self, mode: str, choose: Callable[[Batch], Any]) -> tf.data.Dataset:
        """Returns what `choose` takes from the features of each whole global batch."""
        return self.fn.pipeline.dataset(
            share_of(self.fn),
            mode,
            start_step=0,
            pad=False,
            tpu=self.tpu,
            divided=False,
            convert=lambda element: choose(with_labels(element, self.fn.label)),
        )

    def _zero_padded_labels(self) -> dict[str, bool]:
        """Returns the labels that are padded with zeros, each with whether 0 is also a class.

        A label whose lengths or weights are given to Keras is left to the model.
        """
        from tfinputs.keras_feed import padding

        given = [*names(self.x or ()), *names(self.y or ())]
        found: dict[str, bool] = {}
        if self.mode == INFER or (self.weight and self.shapes[self.weight].rank > 1):
            return found
        for name in names(self.y or ()):
            if name in self.fn.ragged:
                continue
            if length_key(name) in self.shapes:
                unmasked = length_key(name) not in given
            else:  # An op has made it, and any lengths may be its own.
                is_sequence = self.shapes[name].rank == 2 and self.shapes[name][1] is None
                unmasked = is_sequence and not any(key.startswith(length_key("")) for key in given)
            if unmasked:
                mode = EVAL if self.fn.service else self.mode
                sample = self._sample(mode, functools.partial(padding.with_lengths, name))
                sample = sample.take(_SAMPLED_BATCHES if self.mode == TRAIN else -1)
                is_padded, zero_is_class = padding.zero_padded(sample.as_numpy_iterator())
                if is_padded:
                    found[name] = zero_is_class
        return found


def _remedy(fn: InputFn) -> str:
    """Returns the ways to evaluate without padding rows."""
    unpadded = "leave pad=True out" if fn.pad else "evaluate on one replica, without tpu=True"
    return f"use a batch size that divides the number of examples, or {unpadded}"

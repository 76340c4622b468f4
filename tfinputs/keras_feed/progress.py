"""Counts the batches that a Keras model has taken, and saves the count with the model.

Neither side knows that number. `optimizer.iterations` misses batches under gradient accumulation
and loss scaling, and starts again at each `compile`; the dataset is read ahead of the model. So a
trained model that has no count is refused, until the user says where it is to go on.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tfinputs._tf import tf
from tfinputs.errors import ConfigError
from tfinputs.keras_feed import calls

_NAME = "_tfinputs_progress"  # The model's attribute, and so the entry in its checkpoints.
_SAVED = "_tfinputs_saved"  # The attribute of a model that was loaded from a SavedModel.
# In a saved optimizer's name: the step less the optimizer's own count, the origin, and that count.
_TAG = re.compile(r"_tfinputs_(-?\d+)_(-?\d+)(?:_(\d+))?$")
_NONE = -1
_NOWHERE = (_NONE, _NONE)


class Progress(tf.train.experimental.PythonState):
    """One model's place in the stream of training batches.

    Attributes:
        place: The step of the next batch, and the `start_step` from which it was counted. Each is
            `_NONE` if there is none. Checkpoints hold this pair.
        implied: The step for want of a count: 0 for a new model, or what `initial_epoch` says.
            None: the model has been trained, on nobody knows how many batches.
        reading: The place of the iterator that feeds the model. None: it takes other data.
    """

    def __init__(self) -> None:
        self.place = _NOWHERE
        self.implied: int | None = 0
        self.reading: tuple[int, int] | None = None

    def next_place(self, start_step: int | None) -> tuple[int, int]:
        """Returns where a new iterator starts. A `start_step` that is new to the model wins."""
        step, origin = self.place
        if start_step not in (None, origin):
            return start_step, start_step
        return (self.implied or 0) if step == _NONE else step, origin

    def require_known(self, start_step: int | None) -> None:
        """Raises unless the model's count, or else the user, says where to start."""
        if self.place[0] == _NONE and start_step is None and self.implied is None:
            raise ConfigError(
                "The model has been trained, but has no count of its batches, so they could be "
                "repeated or skipped. To go on from saved weights, call keras(model=model) before "
                "load_weights; or give InputFn(start_step=) the number of steps taken, or fit its "
                "initial_epoch= and steps_per_epoch=. To start this data from its beginning, as "
                "for fine-tuning, give InputFn(start_step=0)."
            )

    def start(self, start_step: int | None) -> int:
        """Returns the first step of a new iterator, whose batches are counted from now on."""
        if calls.running() is None:  # Keras may only be peeking; `fit` is checked by its feed.
            self.require_known(start_step)
        self.reading = self.next_place(start_step)
        return self.reading[0]

    def advance(self, batches: int) -> None:
        if self.reading is not None:
            self.place = self.reading = (self.reading[0] + batches, self.reading[1])

    def serialize(self) -> str:
        return " ".join(map(str, self.place))

    def deserialize(self, string_value: str) -> None:
        step, origin = map(int, string_value.split())
        self.place = (step, origin)


class _InWeights(tf.keras.losses.Loss):
    """Puts a `Progress` in the model's `.weights.h5` and `.keras` files.

    Keras saves the attributes that are layers, optimizers, metrics or losses. Of these only a loss
    has no other effect on the model. A model without this attribute passes over its entry.
    """

    def __init__(self, progress: Progress) -> None:
        super().__init__(name="tfinputs_progress")
        self.progress = progress

    def save_own_variables(self, store: Any) -> None:
        store["0"] = np.array(self.progress.place, np.int64)

    def load_own_variables(self, store: Any) -> None:
        self.progress.place = (int(store["0"][0]), int(store["0"][1])) if len(store) else _NOWHERE
        self.progress.implied = None


class _Counted:
    """A model's `train_function`, which also counts the batches that it takes."""

    def __init__(self, function: Callable[..., Any], progress: Progress) -> None:
        self._function, self._progress = function, progress
        self.batches_per_call: Callable[[], int] = lambda: 1

    def __call__(self, *arguments: Any) -> Any:
        result = self._function(*arguments)
        self._progress.advance(self.batches_per_call())
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)


def progress_of(model: Any) -> Progress:
    """Returns the model's `Progress`, and on the first call makes the model keep it."""
    if _NAME not in vars(model):
        _attach(model)
    progress = vars(model)[_NAME].progress
    progress.implied = _implied_step(model)
    return progress


def _attach(model: Any) -> None:
    progress = Progress()
    make_train_function, get_compile_config = model.make_train_function, model.get_compile_config
    tag, steps = _TAG.search(getattr(_inner_optimizer(model), "name", "")), _optimizer_steps(model)
    if tag and int(tag[3] or steps) == steps:  # Otherwise it has had other weights or data since.
        progress.place = (max(steps + int(tag[1]), 0), int(tag[2]))
    if (saved := getattr(model, _SAVED, None)) is not None:
        progress.place = tuple(saved.place.numpy().tolist())

    # Wrapping `fit` itself would come too late for `model.fit(train.keras(model=model))`, where
    # Python has looked the method up already. Every `fit` calls this before its first step.
    def make_counted_train_function(*args: Any, **kwargs: Any) -> _Counted:
        function = make_train_function(*args, **kwargs) or model.train_function
        counted = function if isinstance(function, _Counted) else _Counted(function, progress)
        vars(model)["train_function"] = counted
        if hasattr(model, "_track_trackable"):
            # For TensorFlow's checkpoints. One that was restored earlier fills it in now.
            model._track_trackable(progress, _NAME, overwrite=True)
        caller = sys._getframe(1)
        if caller.f_code.co_name == "fit":
            counted.batches_per_call = lambda: _steps_per_execution(model)
            _prepare_fit(model, progress, caller.f_locals)
        else:
            counted.batches_per_call = lambda: 1
        return counted

    # `load_model` makes a new model without our attribute. The optimizer's name does reach it, so
    # the file's copy of that name holds the place.
    def get_tagged_compile_config() -> Any:
        config, (step, origin) = get_compile_config(), progress.place
        if step != _NONE and config and config.get("optimizer"):
            if isinstance(config["optimizer"], str):
                config["optimizer"] = tf.keras.optimizers.serialize(_inner_optimizer(model))
            optimizer = config["optimizer"]["config"]
            optimizer = optimizer.get("inner_optimizer", {}).get("config", optimizer)
            name, steps = _TAG.sub("", optimizer["name"]), _optimizer_steps(model)
            optimizer["name"] = f"{name}_tfinputs_{step - steps}_{origin}_{steps}"
        return config

    def children_to_save(save_type: Any = "checkpoint", **kwargs: Any) -> Any:
        children = type(model)._trackable_children(model, save_type, **kwargs)
        # A SavedModel cannot restore a Python value, so it gets a variable.
        if save_type == "savedmodel" and children.pop(_NAME, None) and _is_keras_2(model):
            with tf.init_scope():
                children[_SAVED] = tf.__internal__.tracking.AutoTrackable()
                children[_SAVED].place = tf.Variable(progress.place, False, dtype=tf.int64)
        return children

    # Not with setattr, through which Keras would track them as parts of the model.
    vars(model).update(
        {
            _NAME: _InWeights(progress),
            "make_train_function": make_counted_train_function,
            "get_compile_config": get_tagged_compile_config,
            "_trackable_children": children_to_save,
        }
    )


def _prepare_fit(model: Any, progress: Progress, arguments: Mapping[str, Any]) -> None:
    """Gets ready for the call of `fit` that has these arguments."""
    progress.reading = None
    initial_epoch, epoch_steps = arguments["initial_epoch"], arguments["steps_per_epoch"] or 0
    if not _is_keras_2(model):  # Keras 3 ends an epoch only after a whole execution.
        epoch_steps += -epoch_steps % _steps_per_execution(model)

    def settle(logs: Any) -> None:
        epoch = getattr(model, "_initial_epoch", None) or initial_epoch
        progress.implied = _implied_step(model, epoch * epoch_steps)

    # As the last callback, it runs after BackupAndRestore has restored the model.
    arguments["callbacks"].callbacks.append(
        tf.keras.callbacks.LambdaCallback(on_train_begin=settle)
    )


def _implied_step(model: Any, earlier_steps: int = 0) -> int | None:
    """Returns `Progress.implied`, given the steps of the epochs before `initial_epoch`."""
    if earlier_steps:
        return max(_optimizer_steps(model), earlier_steps)
    return None if _is_trained(model) else 0


def _is_trained(model: Any) -> bool:
    """Returns whether the model's optimizer has taken a step, or its last bias has left 0.

    Loading weights leaves no other trace: Keras passes over those of an optimizer that is not
    built yet. Pretrained layers under a new head count as a new model.
    """
    biases = [
        layer.bias
        for layer in model._flatten_layers()
        if getattr(layer, "bias", None) is not None
        and type(getattr(layer, "bias_initializer", None)).__name__ == "Zeros"
        and not getattr(layer, "unit_forget_bias", False)  # An LSTM starts some at 1.
    ]
    count_nonzero = getattr(tf.keras, "ops", np).count_nonzero  # It also takes a sharded weight.
    return _optimizer_steps(model) > 0 or any(count_nonzero(bias + 0) for bias in biases[-1:])


def _is_keras_2(model: Any) -> bool:
    return hasattr(model, "_train_counter")


def _steps_per_execution(model: Any) -> int:
    # Keras 2 lowers its variable for the last call of an epoch.
    return (
        int(model._steps_per_execution.numpy()) if _is_keras_2(model) else model.steps_per_execution
    )


def _inner_optimizer(model: Any) -> Any:
    optimizer = getattr(model, "optimizer", None)
    return getattr(optimizer, "inner_optimizer", optimizer)


def _optimizer_steps(model: Any) -> int:
    """Returns how many batches' gradients the optimizer has applied or accumulated."""
    if (optimizer := _inner_optimizer(model)) is None:
        return 0
    accumulates = getattr(optimizer, "gradient_accumulation_steps", None)
    return int((optimizer._iterations if accumulates else optimizer.iterations).numpy())

"""What an input function must know of the Estimator that calls it, and Estimator does not pass."""

from __future__ import annotations

import inspect
import os
import sys
from typing import TYPE_CHECKING, Any

from tfinputs._tf import tf
from tfinputs.errors import ConfigError
from tfinputs.share import Share
from tfinputs.storage import store

if TYPE_CHECKING:
    from tfinputs.input_fn import InputFn

_PACKAGE = "tensorflow_estimator.python.estimator"


def calling_estimator() -> Any:
    """Returns the Estimator whose method has called us, through any wrappers; else None.

    A wrapper such as `lambda: train()` hides the config, and with it the step to start at.
    """
    module, frame = sys.modules.get(f"{_PACKAGE}.estimator"), inspect.currentframe()
    while module is not None and frame is not None:
        is_theirs = frame.f_globals.get("__name__", "").startswith(_PACKAGE)
        if is_theirs and isinstance(caller := frame.f_locals.get("self"), module.Estimator):
            return caller
        frame = frame.f_back
    return None


def is_canned(estimator: Any) -> bool:
    """Returns whether `estimator` has one of TensorFlow's own models, which ignore `_mask`."""
    return any(kind.__module__.startswith(f"{_PACKAGE}.canned") for kind in type(estimator).__mro__)


def checkpoint_step(model_dir: str) -> int:
    """Returns the step of the newest checkpoint in `model_dir`, else 0."""
    # Not the graph's global step: under a distribution strategy the input graph has none.
    checkpoint = tf.train.latest_checkpoint(model_dir)
    return int(tf.train.load_variable(checkpoint, "global_step")) if checkpoint else 0


def checked(fn: InputFn, share: Share, model_dir: str) -> InputFn:
    """Returns `fn`, checked against the state beside the checkpoint, which it writes if need be."""
    from tfinputs import resume

    # One input function may join several of ours. They are told apart by their turn in the graph.
    turns = tf.compat.v1.get_collection_ref(f"tfinputs_calls_{share.index}")
    path = os.path.join(model_dir, f"tfinputs-state-{len(turns)}.json")
    if not tf.compat.v1.executing_eagerly_outside_functions():
        turns.append(path)
    step = checkpoint_step(model_dir)
    # A remote fingerprint would download the whole dataset before each job.
    sizes = {"batch_size": share.global_batch, "hosts": share.count, "download": False}
    if step and fn.start_step is None and store.exists(path):
        state = resume.ResumeState.load(path)
        state.step = step
        remedy = f"delete {path}"
        return resume.resumed(fn, state, allow_changes=False, remedy=remedy, **sizes)  # type: ignore[arg-type]
    if share.index == 0:
        resume.state_of(fn, step, **sizes).save(path)  # type: ignore[arg-type]
    return fn


def refuse_padding(estimator: Any, delivered: int, real: int) -> None:
    if delivered != real:
        raise ConfigError(
            f"This evaluation must be padded from {real:,} to {delivered:,} rows, and "
            f"{type(estimator).__name__} would count the padding. Give it weight_column='_mask' "
            "and the InputFn pad=True, or evaluate on one replica."
        )

"""The dataset for a call of an input function: by Estimator, by a strategy, or by the user."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tfinputs._tf import tf
from tfinputs.callers import Caller, share_of
from tfinputs.errors import ConfigError
from tfinputs.pipeline import EVAL, INFER, TRAIN
from tfinputs.reading import Start
from tfinputs.share import Share, remote_worker, require_one_process, run_config, tpu_context
from tfinputs.storage import store

if TYPE_CHECKING:
    from tfinputs.input_fn import InputFn

_PACKAGE = "tensorflow_estimator.python.estimator"


def dataset(
    fn: InputFn, params: Mapping[str, Any] | None, mode: str, config: Any, input_context: Any
) -> tf.data.Dataset:
    """Returns the caller's share of the batches of `fn`."""
    estimator, on_tpu = _calling_estimator(), tpu_context(params) is not None
    config = run_config(params, config) or getattr(estimator, "config", None)
    share = share_of(fn, params, config=config, input_context=input_context, training=mode == TRAIN)
    if on_tpu and fn.buckets is not None:
        raise ConfigError("TPUEstimator takes one shape. Use source.pack or ops.PadOrTrim.")
    if on_tpu and mode == TRAIN and fn.pipeline.batch_changes:
        raise ConfigError(
            "TPUEstimator takes one batch size for each job. Give it a single number, or follow "
            "the schedule with TPUStrategy or JAX."
        )
    divided = on_tpu or input_context is not None or share.count > 1
    if mode == TRAIN and not divided and fn.service is None:
        require_one_process(
            "Call it with input_context=tf.distribute.InputContext(world size, rank, world size) "
            "as its shard, or with InputContext() if the same batches are meant.",
            strategies=True,
        )
    start: Start | None = None
    if mode == TRAIN and (model_dir := getattr(config, "model_dir", None)):
        if fn.start_step is None:
            # Asked again whenever Estimator recovers a session, if Python is there to ask.
            latest = functools.partial(_checkpoint_step, str(model_dir))
            start = latest() if remote_worker(params) else latest
        fn = _checked(fn, share, str(model_dir))
    caller = Caller(fn, mode, share, on_tpu=on_tpu)
    caller.check_remote(params)
    # TensorFlow's own models ignore `_mask`, and their feature columns take no ragged tensors.
    canned = any(c.__module__.startswith(f"{_PACKAGE}.canned") for c in type(estimator).__mro__)
    if canned and mode == EVAL and caller.pads() and fn.pad is None:
        delivered, real = fn.pipeline.evaluation_rows(share)
        if delivered != real:
            raise ConfigError(
                f"This evaluation must be padded from {real:,} to {delivered:,} rows, and "
                f"{type(estimator).__name__} would count the padding. Give it weight_column="
                "'_mask' and the InputFn pad=True, or evaluate on one replica."
            )
    if canned and mode == INFER and fn.on_error == "skip":
        raise ConfigError("Each row needs its own prediction. Predict with on_error='raise'.")
    return caller.dataset(
        start_step=caller.first_step() if start is None else start,
        pad=caller.pads(),
        guard=caller.label_guard(fn.label),
        divided=divided,
        lists="sparse" if canned else "ragged",
    )


def _calling_estimator() -> Any:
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


def _checkpoint_step(model_dir: str) -> int:
    """Returns the step of the newest checkpoint in `model_dir`, else 0."""
    # Not the graph's global step: under a distribution strategy the input graph has none.
    checkpoint = tf.train.latest_checkpoint(model_dir)
    return int(tf.train.load_variable(checkpoint, "global_step")) if checkpoint else 0


def _checked(fn: InputFn, share: Share, model_dir: str) -> InputFn:
    """Returns `fn`, checked against the state beside the checkpoint, which it writes if need be."""
    from tfinputs import resume

    # One input function may join several of ours. They are told apart by their turn in the graph.
    turns = tf.compat.v1.get_collection_ref(f"tfinputs_calls_{share.index}")
    path = os.path.join(model_dir, f"tfinputs-state-{len(turns)}.json")
    if not tf.compat.v1.executing_eagerly_outside_functions():
        turns.append(path)
    step = _checkpoint_step(model_dir)
    sizes: dict[str, Any] = {"batch_size": share.global_batch, "hosts": share.count}
    if step and fn.start_step is None and store.exists(path):
        state = resume.ResumeState.load(path)
        state.step = step
        saved, remedy = state.to_json(), f"delete {path}"
        fn = resume.resumed(fn, state, allow_changes=False, remedy=remedy, **sizes)
        if share.index == 0 and state.to_json() != saved:  # A schedule's future has changed.
            state.save(path)
    elif share.index == 0:
        resume.state_of(fn, step, **sizes).save(path)
    return fn

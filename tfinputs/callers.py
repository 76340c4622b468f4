"""The rules for whoever calls an input function: its mode, its share, its padding and its start."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tfinputs import unlabelled
from tfinputs._tf import tf
from tfinputs.errors import ConfigError, check_choice
from tfinputs.pipeline import EVAL, INFER, TRAIN
from tfinputs.reading import service
from tfinputs.share import Share, has_parameter_servers, remote_worker, share_for
from tfinputs.transform import Guard, names

if TYPE_CHECKING:
    from tfinputs.input_fn import InputFn


def mode_for(fn: InputFn, mode: str | None) -> str:
    """Returns the mode of a call that gives `mode`, or raises if that and `training` disagree."""
    if mode is None:
        if fn.training is None:
            raise ConfigError(
                "Neither `training` nor `mode` says whether this is training. Give InputFn("
                "training=True or False), or call it with mode='train', 'eval' or 'infer'."
            )
        return usual_mode(fn)
    check_choice("mode", mode, (TRAIN, EVAL, INFER))
    if mode == TRAIN and fn.training is False:
        raise ConfigError(
            "This input function has training=False, but is called with mode='train'. Train "
            "on one that has training=True; with shuffle=False it keeps the stored order."
        )
    return mode


def usual_mode(fn: InputFn) -> str:
    """Returns the mode that states and commands assume: training, unless `fn` says not."""
    return EVAL if fn.training is False else TRAIN


def share_of(fn: InputFn, params: Mapping[str, Any] | None = None, **caller: Any) -> Share:
    """Returns the share of the `caller` that `share_for` describes; by default, whole batches."""
    size = fn._batch_sizes.get(0)
    if fn.buckets and fn.buckets.batch_sizes:  # They overrule any other.
        size = None if (params or {}).get("batch_size") else fn.buckets.batch_sizes[0]
    return share_for(size, params, **caller)


def with_labels(element: Any, label: str | Sequence[str] | None) -> dict[str, Any]:
    """Returns an element of an input function that has this `label` as one dict of features."""
    features, labels = ({}, element) if label is None else element
    return {**({label: labels} if isinstance(label, str) else labels), **features}


@dataclasses.dataclass(frozen=True)
class Caller:
    """One call of an input function. Making it refuses a resumed stream on other hosts."""

    fn: InputFn
    mode: str
    share: Share
    on_tpu: bool = dataclasses.field(default=False, kw_only=True)  # Whether it is TPUEstimator.

    def __post_init__(self) -> None:
        fn, then, hosts = self.fn, self.fn._resumed, self.share.count
        if then is None or then.step != fn.start_step or then.training != (self.mode == TRAIN):
            return
        if fn.pipeline.streams and then.hosts not in (None, hosts):
            raise ConfigError(
                f"Cannot resume {fn.source} at step {then.step}: it is streamed, and "
                f"the number of hosts was {then.hosts} and is now {hosts}, so examples would "
                "be lost and repeated. Use as many hosts, or resume with allow_changes=True. With "
                "read='indexed', a job can resume on any number."
            )

    @property
    def tpu(self) -> bool:
        return self.on_tpu if self.fn.tpu is None else self.fn.tpu

    def pads(self, split: bool = False) -> bool:
        """Returns whether an evaluation is padded. With `split`, devices divide each batch."""
        if self.tpu and self.fn.pad is False:
            raise ConfigError("A TPU needs batches of one size. Leave pad=False out.")
        needed = self.tpu or split or self.share.rows_per_batch < self.share.global_batch
        return needed if self.fn.pad is None else self.fn.pad

    def first_step(self) -> int:
        """Returns the step to start at. An evaluation starts late only from its own state."""
        step, then = self.fn.start_step or 0, self.fn._resumed
        if self.mode == TRAIN or not step:
            return step
        if then is not None and then.step == step:
            return 0 if then.training else step
        if self.fn.training is False:
            raise ConfigError(
                f"start_step={step} would leave the first examples out of this "
                "evaluation. Give start_step=None, or to go on with an evaluation that was "
                "stopped, use test.resume(test.state(step))."
            )
        return 0

    def check_remote(self, params: Mapping[str, Any] | None = None) -> None:
        """Raises unless a dataset built here gives this caller its own rows, wherever it runs."""
        pipeline, training = self.fn.pipeline, self.mode == TRAIN
        if (worker := remote_worker(params)) is None or (training and pipeline.service):
            return
        if training and has_parameter_servers():
            raise ConfigError(
                "ParameterServerStrategy does not tell its workers apart, so all would train on "
                "the same batches. Give service=, the address of a tf.data service."
            )
        reason = service.obstacle(pipeline.transform(training, False))
        if reason or not pipeline.streams:
            remedy = reason or "Give read='streamed'."
            raise ConfigError(f"This pipeline would run on {worker}. {remedy}")

    def label_guard(self, labels: Any, **excuses: Any) -> Guard | None:
        """Returns `unlabelled.guard` of the labels, if this call must have them."""
        if self.mode == INFER or self.fn.allow_unlabelled:
            return None
        return unlabelled.guard(self.fn.pipeline.source, names(labels or ()), **excuses)

    def dataset(self, **options: Any) -> tf.data.Dataset:
        """Returns the caller's batches. `options` are those of `Pipeline.dataset`."""
        return self.fn.pipeline.dataset(self.share, self.mode, tpu=self.tpu, **options)

"""InputFn: the arguments of a pipeline, and the ways in which frameworks call it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tfinputs import estimator_feed, keras_feed, plan, schedules
from tfinputs._process import log
from tfinputs._tf import tf
from tfinputs.batches import Batches, by_device
from tfinputs.buckets import Buckets
from tfinputs.callers import Caller, mode_for, share_of, usual_mode
from tfinputs.dense import statistics
from tfinputs.errors import ConfigError, DamageError, DataError, check_choice, check_int
from tfinputs.jax_feed import Placement
from tfinputs.ops.shapes import Select
from tfinputs.order import Blocks
from tfinputs.pipeline import EVAL, INFER, TRAIN, Pipeline
from tfinputs.reading import service
from tfinputs.share import MOST_ROWS, Share, is_input_context, require_one_process, share_for
from tfinputs.sources import mixture, sequential
from tfinputs.sources.base import Source
from tfinputs.spec import Batch

if TYPE_CHECKING:
    from tfinputs.account import Account
    from tfinputs.resume import Resumed, ResumeState

# The limits keep every position in the stream, the step times the batch size, within int64.
_RANGES = {
    "start_step": (0, 2**35),
    "seed": (-(2**63), None),
    "cycle_length": (1, 2**20),
    "shuffle_buffer_size": (1, 2**32),
}


@dataclasses.dataclass(frozen=True)
class InputFn:
    """A callable that returns a `tf.data.Dataset` of batches from `source`.

    The batch at a step depends only on these arguments and the step.

    Attributes:
        source: The examples.
        batch_size: The global batch size. None: the caller's `params["batch_size"]`. A dict is a
            schedule: each size holds from that training step on, and evaluation uses the first.
        training: True: endless and shuffled. False: once, in stored order. None: the caller's
            `mode` decides. A `mode` of "eval" or "infer" always evaluates.
        seed: Decides the order and every random draw. It must be the same on all hosts.
        label: A feature's name gives `(features, labels)`, and several names a dict of labels.
            None gives one dict of features.
        allow_unlabelled: Delivers examples that lack their label, with a mark such as -1 in its
            place. Otherwise training and evaluation refuse them.
        ops: Applied in turn to each batch, as `op(batch, seeds)`.
        tpu: Makes every shape static and every dtype one that a TPU takes, or refuses. None: on
            under TPUEstimator's context.
        tpu_ops: Applied after `ops`, and only with `tpu`.
        pad: Whether evaluation is padded to whole steps, with `_mask` marking the real rows. None:
            only where shapes or step counts must be equal, as on several replicas or a TPU.
        keep_uint8: With `tpu`, leaves uint8 as it is: a quarter of the bytes of int32.
        ragged: Lists to deliver as `tf.RaggedTensor`s, or sparse tensors for a canned Estimator.
            `numpy` and `jax` have neither, and keep them padded.
        start_step: The first step of training. None: that of Estimator's checkpoint, else 0.
        shuffle: False keeps stored order in training too; `Blocks` reads whole blocks.
        buckets: Batches examples of similar length together.
        on_error: "skip" goes past damaged rows: training draws another, evaluation omits it.
        read: "indexed", "streamed", or "auto" for what suits the source.
        cycle_length: Files that streamed training reads at a time.
        shuffle_buffer_size: Rows that streamed training mixes at a time. None: 10,000, or as many
            as fit in 256 MiB.
        service: The address of a tf.data service dispatcher, whose workers then do the training
            pipeline's work. Evaluation stays in this process.
    """

    source: Source
    _: dataclasses.KW_ONLY
    batch_size: int | Mapping[int, int] | None = None
    training: bool | None = None
    seed: int = 0
    label: str | Sequence[str] | None = None
    allow_unlabelled: bool = False
    ops: Sequence[Callable[[Batch, Any], Batch]] = ()
    tpu: bool | None = None
    tpu_ops: Sequence[Callable[[Batch, Any], Batch]] = ()
    pad: bool | None = None
    keep_uint8: bool = False
    ragged: Sequence[str] = ()
    start_step: int | None = None
    shuffle: bool | Blocks = True
    buckets: Buckets | None = None
    on_error: str = "raise"
    read: str = "auto"
    cycle_length: int = 16
    shuffle_buffer_size: int | None = None
    service: str | None = None
    # A field, so that `dataclasses.replace` keeps it. Only `resume` sets it.
    _resumed: Resumed | None = dataclasses.field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        self._check_arguments()
        pipeline = self.pipeline
        # A state may yet say that this job streams, and then nothing must be downloaded for it.
        may_stream = self.read == "auto" and not self._needs_index()
        if not (pipeline.streams or (may_stream and sequential.needs_download(self.source))):
            with contextlib.suppress(*[DamageError] if self.on_error == "skip" else []):
                self.source.check_intact()
            if len(self.source) == 0:
                raise DataError(f"{self.source} has no examples. Check the data.")
            if self.buckets is not None:
                damaged = pipeline.bucketed.damaged.tolist()
                (set() if pipeline.skipped is None else pipeline.skipped).update(damaged)
        # A wrong op is an error now, and not in the middle of a job.
        pipeline.traced(self.training is not False, bool(self.tpu), self._batch_sizes.get(0, 8))
        if self.service is not None:
            service.check(self.service, pipeline.transform(True, bool(self.tpu)))
        log.info("Reading %s %s.", str(self.source), pipeline.read)

    def _check_arguments(self) -> None:
        if not isinstance(self.source, Source):
            raise ConfigError(
                f"source is a {type(self.source).__name__}, not a tfinputs.Source. Wrap a path in "
                "tfinputs.open, arrays in tfinputs.Arrays, and an object in tfinputs.Indexable."
            )
        size = functools.partial(check_int, "batch_size", most=MOST_ROWS)
        if isinstance(self.batch_size, Mapping):
            object.__setattr__(
                self, "batch_size", schedules.checked("batch_size", self.batch_size, size)
            )
        elif self.batch_size is not None:
            object.__setattr__(self, "batch_size", size(self.batch_size))
        for name, (least, most) in _RANGES.items():
            if (value := getattr(self, name)) is not None or name in ("seed", "cycle_length"):
                object.__setattr__(self, name, check_int(name, value, least=least, most=most))
        for name in ("training", "tpu", "pad", "allow_unlabelled"):
            if getattr(self, name) not in (True, False, None):
                raise ConfigError(f"{name} is {getattr(self, name)!r}; give True, False or None.")
        if not isinstance(self.shuffle, (bool, Blocks)):
            raise ConfigError(f"shuffle is {self.shuffle!r}; give True, False or tfinputs.Blocks.")
        if not isinstance(self.buckets, (Buckets, type(None))):
            raise ConfigError(f"buckets is {self.buckets!r}; give tfinputs.Buckets or None.")
        if self.buckets and self.buckets.batch_sizes and self.batch_size:
            raise ConfigError("Buckets.batch_sizes takes the place of batch_size. Leave one out.")
        if (
            self.buckets
            and max(len(self._batch_sizes), len(mixture.weights_by_position(self.source))) > 1
        ):
            raise ConfigError("Buckets cannot follow a schedule. Use source.pack in their place.")
        if isinstance(self.shuffle, Blocks):
            parts = mixture.within(self.source)
            if self.buckets or any(isinstance(part, mixture.Balanced) for part in parts):
                raise ConfigError("Buckets and `balance` have no block order. Use shuffle=True.")
            for rows in self._batch_sizes.values():
                plan.check_lanes(self.shuffle, rows, 1)
        for name in ("ops", "tpu_ops"):
            if not isinstance(ops := getattr(self, name), Sequence) or not all(map(callable, ops)):
                raise ConfigError(f"{name} is {ops!r}; give a list of ops, from tfinputs.ops.")
            object.__setattr__(self, name, tuple(ops))
        ragged = [self.ragged] if isinstance(self.ragged, str) else self.ragged
        if not isinstance(ragged, Sequence) or not all(isinstance(name, str) for name in ragged):
            raise ConfigError(f"ragged is {ragged!r:.80}; give a list of the features' names.")
        object.__setattr__(self, "ragged", tuple(dict.fromkeys(ragged)))
        check_choice("on_error", self.on_error, ("raise", "skip"))
        check_choice("read", self.read, ("auto", "indexed", "streamed"))

    def __call__(
        self, params: Any = None, mode: Any = None, config: Any = None, input_context: Any = None
    ) -> tf.data.Dataset:
        """Returns the caller's share of the batches. Estimator and tf.distribute call this."""
        if is_input_context(params):  # distribute_datasets_from_function passes it first.
            params, input_context = None, params
        if params is not None and not isinstance(params, Mapping):
            raise ConfigError(f"params is {params!r}; give a dict such as {{'batch_size': 256}}.")
        return estimator_feed.dataset(self, params, mode_for(self, mode), config, input_context)

    def keras(
        self,
        x: str | Sequence[str] | None = None,
        y: str | Sequence[str] | None = None,
        *,
        weight: str | None = None,
        model: Any = None,
        mode: str | None = None,
        input_context: Any = None,
    ) -> tf.data.Dataset:
        """Returns a dataset for `fit`, `evaluate` or `predict`.

        `x` and `y` are a feature's name, or several for a dict. By default `y` is the label and
        `x` the other features. `weight` names the sample weights. With `model`, each `fit` goes
        on after the batches that the model has taken. An evaluation that must be padded needs
        `model` too.
        """
        return keras_feed.dataset(self, x, y, weight, model, mode_for(self, mode), input_context)

    def numpy(
        self,
        *,
        shard: tuple[int, int] | None = None,
        devices: int | None = None,
        mode: str | None = None,
    ) -> Batches:
        """Returns an iterator of batches of read-only NumPy arrays.

        `shard=(rank, world)` gives one process's slice of each global batch. With `devices`,
        that slice is split again, along a new first axis of that size.
        """
        mode = mode_for(self, mode)
        if shard is None and mode == TRAIN:
            require_one_process("Pass shard=(rank, world size), or shard=(0, 1) if that is meant.")
        share = share_of(self, shard=shard)
        if devices is None:
            return self._batches([share], mode, lambda batch: batch)
        devices = check_int("devices", devices)
        split = functools.partial(by_device, devices)
        return self._batches([share], mode, split, pieces=share.count * devices)

    def jax(self, sharding: Any, *, mode: str | None = None) -> Batches:
        """Returns an iterator of global `jax.Array`s with a `jax.sharding.Sharding`.

        This process reads only the rows that its own devices hold.
        """
        placement, mode = Placement(sharding), mode_for(self, mode)
        shares = [share_of(self, shard=(index, placement.count)) for index in placement.indices]
        if placement.count > 1:
            self.pipeline.transform(mode == TRAIN, False).require_static_shapes()
        return self._batches(shares, mode, placement.assemble, pieces=placement.pieces)

    def _batches(
        self, shares: Sequence[Share], mode: str, assemble: Callable[..., Any], pieces: int = 0
    ) -> Batches:
        """Returns the batches of `shares`. With `pieces`, devices hold that many equal parts."""
        if pieces:
            if mode == INFER or (mode == EVAL and self.pad is False):
                raise ConfigError(
                    "Unpadded batches cannot be split by device. Use mode='eval' without "
                    "pad=False, and keep the rows that `_mask` marks."
                )
            for size in (*self.pipeline.batch_sizes(shares[0]), *self._batch_sizes.values()):
                share_for(size, shard=(0, pieces))
        callers = [Caller(self, mode, share) for share in shares]
        pad, guard = callers[0].pads(split=bool(pieces)), callers[0].label_guard(self.label)

        def state(step: int) -> ResumeState:
            if mode == TRAIN or usual_mode(self) == EVAL:
                return self.state(step, hosts=shares[0].count)
            evaluation = dataclasses.replace(self, training=False, start_step=None)
            return evaluation.state(step, hosts=shares[0].count)

        return Batches(
            callers[0].first_step(),
            datasets=lambda **options: [
                caller.dataset(pad=pad, guard=guard, divided=True, **options) for caller in callers
            ],
            assemble=assemble,
            state=state,
            errors=self.pipeline.errors,
            meter=self.pipeline.new_meter,
        )

    def account(self) -> Account:
        """Returns the running account of the latest call of `keras`, `numpy` or `jax`."""
        if not self.pipeline.meters:
            raise ConfigError(
                "Only the batches of keras(), numpy() and jax() keep an account, in the process "
                "that reads them. For another job, measure its input with tfinputs.bench."
            )
        return self.pipeline.meters[0].account()

    def steps(self, batch_size: int | None = None) -> int:
        """Returns the global steps of one pass over the data, counting a last partial one.

        Pass `batch_size` if it comes from `params`. A schedule counts only with `training=True`.
        """
        return self.pipeline.steps(share_of(self, {"batch_size": batch_size}), bool(self.training))

    def statistics(self, names: str | Sequence[str]) -> dict[str, statistics.Statistics]:
        """Returns the mean, std, min, max and count of features after the ops, for the last axis.

        It takes one evaluation pass, whose result depends on no batch size or number of hosts.
        """
        once = InputFn(
            self.source,
            batch_size=statistics.batch_size(self.source.spec),
            training=False,
            seed=self.seed,
            ops=[*self.ops, Select(names)],
            on_error=self.on_error,
        )
        shapes = once.pipeline.transform(False, False).shapes()
        return statistics.of_batches(once.numpy(), {n: shapes[n] for n in once.ops[-1].keys})  # type: ignore[attr-defined]

    def state(
        self, step: int, *, batch_size: int | None = None, hosts: int | None = None
    ) -> ResumeState:
        """Returns what to save beside a checkpoint that was made after `step` steps.

        Pass `batch_size` if it comes from `params`. `hosts` matters only to streamed reading,
        and is by default the number for which this input function's dataset is built.
        """
        from tfinputs import resume

        return resume.state_of(self, step, batch_size=batch_size, hosts=hosts)

    def resume(
        self,
        state: ResumeState,
        *,
        batch_size: int | None = None,
        hosts: int | None = None,
        allow_changes: bool = False,
    ) -> InputFn:
        """Returns this input function from the state's step on.

        Data or settings that differ from the state's are refused, unless `allow_changes`.
        """
        from tfinputs import resume

        return resume.resumed(
            self, state, batch_size=batch_size, hosts=hosts, allow_changes=allow_changes
        )

    @property
    def skipped(self) -> list[int]:
        """The indices of the damaged examples that this process has gone past so far."""
        return sorted((self.pipeline.skipped or set()).copy())

    @property
    def dropped(self) -> int:
        """How many examples are left out for being longer than the last bucket."""
        return 0 if self.buckets is None else self.pipeline.bucketed.dropped

    @functools.cached_property
    def pipeline(self) -> Pipeline:
        """What builds the datasets. It is for tfinputs' own commands, and may change."""
        return Pipeline(
            source=self.source.for_evaluation() if self.training is False else self.source,
            ops=self.ops,
            label=self.label,
            keep_uint8=self.keep_uint8,
            ragged=self.ragged,
            seed=self.seed,
            shuffle=self.shuffle,
            buckets=self.buckets,
            batch_changes={step: size for step, size in self._batch_sizes.items() if step},
            streams=self._streams,
            cycle_length=self.cycle_length,
            shuffle_buffer_size=self.shuffle_buffer_size,
            service=self.service,
            tpu_ops=self.tpu_ops,
            unevenness=self._resumed.unevenness if self._resumed else 0.0,
            skipped=set() if self.on_error == "skip" else None,
        )

    def _needs_index(self) -> list[str]:
        """Returns the settings that only indexed reading can serve."""
        needs = {
            "buckets": self.buckets is not None,
            "on_error='skip'": self.on_error == "skip",
            "a block order": isinstance(self.shuffle, Blocks),
            "a schedule of batch sizes": len(self._batch_sizes) > 1,
        }
        return [name for name, wanted in needs.items() if wanted]

    @property
    def _streams(self) -> bool:
        needed = self._needs_index()
        if self.service is not None and self.read == "indexed":
            raise ConfigError("tf.data service needs streamed reading. Leave `read` out.")
        if self.read != "streamed" and self.service is None:
            return self.read == "auto" and not needed and self.source.traits.streamed
        if needed or self.source.stream_parts() is None:
            raise ConfigError(
                f"Streamed reading cannot serve {needed[0] if needed else str(self.source)}"
                ". Use read='indexed', or write streamable shards first with "
                "`tfinputs convert TARGET --out=DIR`."
            )
        return True

    @property
    def _batch_sizes(self) -> Mapping[int, int]:
        """The batch size by the step from which on it holds. Empty if the caller gives it."""
        given = self.batch_size
        return {0: given} if isinstance(given, int) else given or {}

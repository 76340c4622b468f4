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
from tfinputs.dense import statistics
from tfinputs.errors import ConfigError, DamageError, DataError, check_choice, check_int
from tfinputs.jax_feed import Placement
from tfinputs.ops.shapes import Select
from tfinputs.order import Blocks
from tfinputs.pipeline import EVAL, INFER, TRAIN, Pipeline
from tfinputs.reading import service
from tfinputs.share import (
    MOST_ROWS,
    Share,
    has_parameter_servers,
    is_input_context,
    remote_worker,
    require_one_process,
    share_for,
)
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
        for name in ("training", "tpu", "pad"):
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
        return estimator_feed.dataset(self, params, self._mode(mode), config, input_context)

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
        return keras_feed.dataset(
            self, x, y, weight, model=model, mode=mode, input_context=input_context
        )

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
        mode = self._mode(mode)
        if shard is None and mode == TRAIN:
            require_one_process("Pass shard=(rank, world size), or shard=(0, 1) if that is meant.")
        share = share_for(self._batch_size(None), shard=shard)
        if devices is None:
            return self._batches([share], mode, lambda batch: batch)
        devices = check_int("devices", devices)
        split = functools.partial(by_device, devices)
        return self._batches([share], mode, split, pieces=share.count * devices)

    def jax(self, sharding: Any, *, mode: str | None = None) -> Batches:
        """Returns an iterator of global `jax.Array`s with a `jax.sharding.Sharding`.

        This process reads only the rows that its own devices hold.
        """
        placement, size = Placement(sharding), self._batch_size(None)
        shares = [share_for(size, shard=(index, placement.count)) for index in placement.indices]
        if placement.count > 1:
            self.pipeline.transform(self._mode(mode) == TRAIN, False).require_static_shapes()
        return self._batches(shares, self._mode(mode), placement.assemble, pieces=placement.pieces)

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
        self._check_hosts(shares[0], mode)
        tpu = bool(self.tpu)
        build = functools.partial(
            self.pipeline.dataset,
            mode=mode,
            pad=bool(pieces) or self._pads(shares[0], tpu),
            tpu=tpu,
            divided=True,
        )

        def state(step: int) -> ResumeState:
            if (mode == TRAIN) == (self.training is not False):
                return self.state(step, hosts=shares[0].count)
            evaluation = dataclasses.replace(self, training=False, start_step=None)
            return evaluation.state(step, hosts=shares[0].count)

        return Batches(
            self._first_step(mode),
            datasets=lambda **options: [build(share, **options) for share in shares],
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
        params = {"batch_size": batch_size}
        return self.pipeline.steps(share_for(self._batch_size(params), params), bool(self.training))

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

    def _batch_size(self, params: Mapping[str, Any] | None) -> int | None:
        if self.buckets and self.buckets.batch_sizes:  # They overrule any other.
            return None if (params or {}).get("batch_size") else self.buckets.batch_sizes[0]
        return self._batch_sizes.get(0)

    def _mode(self, mode: str | None) -> str:
        if mode is None:
            if self.training is None:
                raise ConfigError(
                    "Neither `training` nor `mode` says whether this is training. Give InputFn("
                    "training=True or False), or call it with mode='train', 'eval' or 'infer'."
                )
            return TRAIN if self.training else EVAL
        check_choice("mode", mode, (TRAIN, EVAL, INFER))
        if mode == TRAIN and self.training is False:
            raise ConfigError(
                "This input function has training=False, but is called with mode='train'. Train "
                "on one that has training=True; with shuffle=False it keeps the stored order."
            )
        return mode

    def _pads(self, share: Share, tpu: bool) -> bool:
        """Returns whether an evaluation for this caller is padded."""
        if tpu and self.pad is False:
            raise ConfigError("A TPU needs batches of one size. Leave pad=False out.")
        needed = tpu or share.rows_per_batch < share.global_batch
        return needed if self.pad is None else self.pad

    def _first_step(self, mode: str) -> int:
        """Returns the step to start at. An evaluation starts late only from its own state."""
        if mode == TRAIN or not self.start_step:
            return self.start_step or 0
        if self._resumed is not None and self._resumed.step == self.start_step:
            return 0 if self._resumed.training else self.start_step
        if self.training is False:
            raise ConfigError(
                f"start_step={self.start_step} would leave the first examples out of this "
                "evaluation. Give start_step=None, or to go on with an evaluation that was "
                "stopped, use test.resume(test.state(step))."
            )
        return 0

    def _check_hosts(self, share: Share, mode: str) -> None:
        """Raises if a resumed stream would go on among another number of hosts than it had."""
        then = self._resumed
        if then is None or then.step != self.start_step or then.training != (mode == TRAIN):
            return
        if self.pipeline.streams and then.hosts not in (None, share.count):
            raise ConfigError(
                f"Cannot resume {self.source} at step {then.step}: it is streamed, and "
                f"the number of hosts was {then.hosts} and is now {share.count}, so examples would "
                "be lost and repeated. Use as many hosts, or resume with allow_changes=True. With "
                "read='indexed', a job can resume on any number."
            )

    def _check_share(
        self, share: Share, mode: str, params: Mapping[str, Any] | None = None
    ) -> None:
        """Raises unless a dataset built here gives this caller its own rows, wherever it runs."""
        self._check_hosts(share, mode)
        if (worker := remote_worker(params)) is None or (mode == TRAIN and self.service):
            return
        if mode == TRAIN and has_parameter_servers():
            raise ConfigError(
                "ParameterServerStrategy does not tell its workers apart, so all would train on "
                "the same batches. Give service=, the address of a tf.data service."
            )
        reason = service.obstacle(self.pipeline.transform(mode == TRAIN, False))
        if reason or not self.pipeline.streams:
            remedy = reason or "Give read='streamed'."
            raise ConfigError(f"This pipeline would run on {worker}. {remedy}")

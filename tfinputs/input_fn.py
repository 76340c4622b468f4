"""InputFn: joins a source, an order, a share and ops in a tf.data.Dataset."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tfinputs import consumers, plan
from tfinputs._process import log
from tfinputs._tf import plain, tf
from tfinputs.buckets import Bucketed, BucketPlan, Buckets, padded_keys
from tfinputs.errors import ConfigError, DamageError, DataError, check_choice, check_int
from tfinputs.finish import Finish
from tfinputs.ops.run import push_down
from tfinputs.order import Blocks
from tfinputs.reading import indexed, streamed, with_options
from tfinputs.resources import thread_count
from tfinputs.share import (
    Share,
    checkpoint_step,
    is_input_context,
    run_config,
    runs_remotely,
    share_for,
    tpu_context,
)
from tfinputs.sources import remembered
from tfinputs.sources.base import Source
from tfinputs.spec import Batch

if TYPE_CHECKING:
    from tfinputs.resume import ResumeState

TRAIN, EVAL, INFER = "train", "eval", "infer"  # Estimator's modes are these plain strings.


@dataclasses.dataclass(frozen=True)
class InputFn:
    """A callable that returns a `tf.data.Dataset` of batches from `source`.

    The batch at a step depends only on these arguments and the step.

    Attributes:
        source: The examples.
        batch_size: The global batch size. None: the caller's `params["batch_size"]`.
        training: True: endless and shuffled. False: once, in stored order, padded to whole steps,
            with `_mask` marking the real rows. None: the caller's `mode` decides.
        seed: Decides the order and every random draw. It must be the same on all hosts.
        label: A feature's name gives `(features, labels)`, and several names a dict of labels.
            None gives one dict of features.
        ops: Applied in turn to each batch, as `op(batch, seeds)`.
        tpu: Makes every shape static and every dtype one that a TPU takes, or refuses. None: on
            under TPUEstimator's context.
        keep_uint8: With `tpu`, leaves uint8 as it is: a quarter of the bytes of int32.
        start_step: The first step to deliver. None: that of Estimator's checkpoint, else 0. An
            evaluation that `mode` asks for always starts at 0.
        shuffle: False keeps stored order in training too; `Blocks` reads whole blocks.
        buckets: Batches examples of similar length together.
        on_error: "skip" goes past damaged rows: training draws another, evaluation clears `_mask`.
        read: "indexed", "streamed", or "auto" for what suits the source.
        cycle_length: Files that streamed training reads at a time.
        shuffle_buffer_size: Rows that streamed training mixes at a time.
        service: The address of a tf.data service dispatcher, whose workers then do the training
            pipeline's work. Evaluation stays in this process.
    """

    source: Source
    _: dataclasses.KW_ONLY
    batch_size: int | None = None
    training: bool | None = None
    seed: int = 0
    label: str | Sequence[str] | None = None
    ops: Sequence[Callable[[Batch, Any], Batch]] = ()
    tpu: bool | None = None
    keep_uint8: bool = False
    start_step: int | None = None
    shuffle: bool | Blocks = True
    buckets: Buckets | None = None
    on_error: str = "raise"
    read: str = "auto"
    cycle_length: int = 16
    shuffle_buffer_size: int = 10_000
    service: str | None = None

    def __post_init__(self) -> None:
        self._check_arguments()
        if not self._streams:
            with contextlib.suppress(*[DamageError] if self.on_error == "skip" else []):
                self.source._check_whole()
            if len(self.source) == 0:
                raise DataError(f"{self.source._describe()} has no examples. Check the data.")
            if self.buckets is not None:
                self._skipped.update(self._bucketed.damaged.tolist())
        self._finished_row_bytes  # noqa: B018 (a wrong op is an error now)
        if self.service is not None:
            from tfinputs.reading import service

            service.check(self.service, self._finish(True, bool(self.tpu)))
        log.info("Reading %s %s.", self.source._describe(), self._way)

    def _check_arguments(self) -> None:
        if not isinstance(self.source, Source):
            raise ConfigError(
                f"source is a {type(self.source).__name__}, not a tfinputs.Source. Wrap a path in "
                "tfinputs.open, arrays in tfinputs.Arrays, and an object in tfinputs.Indexable."
            )
        for name, least in (("batch_size", 1), ("start_step", 0)):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check_int(name, getattr(self, name), least=least))
        for name, least in (("seed", -(2**63)), ("cycle_length", 1), ("shuffle_buffer_size", 1)):
            object.__setattr__(self, name, check_int(name, getattr(self, name), least=least))
        for name in ("training", "tpu"):
            if getattr(self, name) not in (True, False, None):
                raise ConfigError(f"{name} is {getattr(self, name)!r}; give True, False or None.")
        if not isinstance(self.shuffle, (bool, Blocks)):
            raise ConfigError(f"shuffle is {self.shuffle!r}; give True, False or tfinputs.Blocks.")
        if not isinstance(self.buckets, (Buckets, type(None))):
            raise ConfigError(f"buckets is {self.buckets!r}; give tfinputs.Buckets or None.")
        if self.buckets and self.buckets.batch_sizes and self.batch_size:
            raise ConfigError("Buckets.batch_sizes takes the place of batch_size. Leave one out.")
        if isinstance(self.shuffle, Blocks):
            if self.buckets is not None or self.source._groups() is not None:
                raise ConfigError("Buckets and mixtures have no block order. Use shuffle=True.")
            plan.check_lanes(self.shuffle, self.batch_size or self.shuffle.lanes, 1)
        if not isinstance(self.ops, Sequence) or not all(map(callable, self.ops)):
            raise ConfigError(f"ops is {self.ops!r}; give a list of ops, from tfinputs.ops.")
        object.__setattr__(self, "ops", tuple(self.ops))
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
        mode, config = self._mode(mode), run_config(params, config)
        share = share_for(
            self._batch_size(params), params, config, input_context, training=mode == TRAIN
        )
        on_tpu = tpu_context(params) is not None
        if on_tpu and self.buckets is not None:
            raise ConfigError("TPUEstimator takes one shape. Use source.pack or ops.PadOrTrim.")
        tpu = on_tpu if self.tpu is None else self.tpu
        if runs_remotely(params):
            from tfinputs.reading import service

            reason = service.obstacle(self._finish(mode == TRAIN, tpu))
            if reason or not self._streams:
                remedy = reason or "Give read='streamed'."
                raise ConfigError(f"TPUEstimator runs this pipeline on the TPU's hosts. {remedy}")
        divided = on_tpu or input_context is not None or share.count > 1
        return self._build(share, mode, tpu, config, divided=divided)[0]

    def keras(
        self,
        x: str | Sequence[str] | None = None,
        y: str | Sequence[str] | None = None,
        *,
        mode: str | None = None,
        input_context: Any = None,
    ) -> tf.data.Dataset:
        """Returns a dataset for `fit`, `evaluate` or, with `mode="infer"`, `predict`.

        `x` and `y` are a feature's name, or several for a dict. By default `y` is the label and
        `x` the other features. Evaluation adds weights that make the default loss and
        `weighted_metrics` exact in spite of padding.
        """
        mode = self._mode(mode)
        weight = 1.0
        if mode == EVAL:
            delivered, real = self._evaluation_rows()
            weight = delivered / real
        convert = functools.partial(
            consumers.for_keras, label=self.label, x=x, y=y, weight=weight, targets=mode != INFER
        )
        share = share_for(self._batch_size(None), input_context=input_context)
        divided = input_context is not None
        return self._build(share, mode, bool(self.tpu), divided=divided, convert=convert)[0]

    def numpy(
        self,
        *,
        shard: tuple[int, int] | None = None,
        devices: int | None = None,
        mode: str | None = None,
    ) -> Iterator[Any]:
        """Returns an iterator of batches of read-only NumPy arrays.

        `shard=(rank, world)` gives one process's slice of each global batch. With `devices`,
        that slice is split again, along a new first axis of that size.
        """
        mode = self._mode(mode)
        if shard is None:
            consumers.warn_if_one_of_many()
        share = share_for(self._batch_size(None), shard=shard)
        if devices is not None:
            if mode == INFER:
                raise ConfigError("Unpadded batches cannot be split by device. Use mode='eval'.")
            for size in self._batch_sizes(share):
                share_for(size, shard=(0, share.count * check_int("devices", devices)))
        return consumers.numpy_batches(
            lambda: self._build(share, mode, bool(self.tpu), divided=shard is not None), devices
        )

    def steps(self, batch_size: int | None = None) -> int:
        """Returns the global steps of one pass over the data, counting a last partial one.

        Pass `batch_size` if it comes from `params`.
        """
        params = {"batch_size": batch_size}
        share = share_for(self._batch_size(params), params)
        if self.buckets is not None:
            return BucketPlan(share, self._bucketed, self.seed, False, False).epoch_steps
        return -(-len(self.source) // share.global_batch)

    def state(self, step: int, *, batch_size: int | None = None, hosts: int = 1) -> ResumeState:
        """Returns what to save beside a checkpoint that was made after `step` steps.

        Pass `batch_size` if it comes from `params`. `hosts` matters only to streamed reading.
        """
        from tfinputs import resume

        return resume.state_of(self, step, batch_size, hosts)

    def resume(
        self,
        state: ResumeState,
        *,
        batch_size: int | None = None,
        hosts: int = 1,
        allow_changes: bool = False,
    ) -> InputFn:
        """Returns this input function from the state's step on.

        Data or settings that differ from the state's are refused, unless `allow_changes`.
        """
        from tfinputs import resume

        step = resume.checked_step(self, state, batch_size, hosts, allow_changes)
        return dataclasses.replace(self, start_step=step)

    @property
    def skipped(self) -> list[int]:
        """The indices of the damaged examples that this process has gone past so far."""
        return sorted(self._skipped.copy())

    @property
    def dropped(self) -> int:
        """How many examples are left out for being longer than the last bucket."""
        return 0 if self.buckets is None else self._bucketed.dropped

    @functools.cached_property
    def _skipped(self) -> set[int]:
        return set()

    @functools.cached_property
    def _bucketed(self) -> Bucketed:
        assert self.buckets is not None
        return Bucketed(self.buckets, self.source, self.on_error == "skip")

    @functools.cached_property
    def _streams(self) -> bool:
        needs = {
            "buckets": self.buckets is not None,
            "on_error='skip'": self.on_error == "skip",
            "a block order": isinstance(self.shuffle, Blocks),
        }
        needed = [name for name, wanted in needs.items() if wanted]
        if self.service is not None and self.read == "indexed":
            raise ConfigError("tf.data service needs streamed reading. Leave `read` out.")
        if self.read != "streamed" and self.service is None:
            return self.read == "auto" and not needed and self.source._prefers_streaming()
        if needed or self.source._parts() is None:
            raise ConfigError(
                f"Streamed reading cannot serve {needed[0] if needed else self.source._describe()}"
                ". Use read='indexed', or write streamable shards first with "
                "`tfinputs convert TARGET --out=DIR`."
            )
        return True

    @property
    def _way(self) -> str:
        return "streamed" if self._streams else "indexed"

    @functools.cached_property
    def _pushed_down(self) -> tuple[Source, Sequence[Any]]:
        return push_down(self.source, self.ops)

    @functools.cached_property
    def _finished_row_bytes(self) -> int | None:
        finish = self._finish(self.training is not False, bool(self.tpu))
        return finish.rehearse(self.batch_size or 8)

    @functools.cached_property
    def _training_source(self) -> Source:
        """The source with its memory of rows, which outlives each dataset that is made from it."""
        return remembered.remembering(self._pushed_down[0])

    def _batch_size(self, params: Mapping[str, Any] | None) -> int | None:
        if self.buckets and self.buckets.batch_sizes:  # They overrule any other.
            return None if (params or {}).get("batch_size") else self.buckets.batch_sizes[0]
        return self.batch_size

    def _batch_sizes(self, share: Share) -> Sequence[int]:
        return (self.buckets and self.buckets.batch_sizes) or [share.global_batch]

    def _evaluation_rows(self) -> tuple[int, int]:
        """Returns how many rows an evaluation delivers, and how many of them are real."""
        sizes = self._batch_sizes(share_for(self._batch_size(None)))
        counts = list(map(len, self._bucketed.members)) if self.buckets else [len(self.source)]
        sizes = sizes if len(sizes) == len(counts) else [sizes[0]] * len(counts)
        padded = sum(-(-count // size) * size for count, size in zip(counts, sizes, strict=True))
        return padded, sum(counts)

    def _mode(self, mode: str | None) -> str:
        if mode is not None:
            check_choice("mode", mode, (TRAIN, EVAL, INFER))
        if self.training is not None:
            return TRAIN if self.training else INFER if mode == INFER else EVAL
        if mode is None:
            raise ConfigError(
                "Neither `training` nor `mode` says whether this is training. Give "
                "InputFn(training=True or False), or call it with mode='train', 'eval' or 'infer'."
            )
        return mode

    def _start_step(self, mode: str, config: Any) -> int:
        if mode == TRAIN:
            return checkpoint_step(config) if self.start_step is None else self.start_step
        if self.training is None or not self.start_step:
            return 0
        log.warning("This evaluation leaves out its first %d steps (start_step).", self.start_step)
        return self.start_step

    def _finish(self, training: bool, tpu: bool) -> Finish:
        source, ops = self._pushed_down
        source = source if training else source.for_evaluation()
        keys = padded_keys(self.buckets, self.source) if self.buckets else ()
        return Finish(source, ops, training, self.label, tpu, self.keep_uint8, keys)

    def _reader(self, source: Source, share: Share, mode: str, start_step: int) -> indexed.Reader:
        rows: plan.Plan
        if self.buckets is not None:
            if mode == INFER:
                raise ConfigError("Buckets would reorder the predictions. Leave `buckets` out.")
            rows = BucketPlan(share, self._bucketed, self.seed, mode == TRAIN, bool(self.shuffle))
        elif mode == TRAIN:
            rows = plan.Training(share, len(source), source._groups(), self.seed, self.shuffle)
        else:
            rows = plan.Evaluation(share, len(source), self.seed)
        end = None if rows.steps is None else rows.steps * share.batches_per_step
        if mode == INFER and isinstance(rows, plan.Evaluation):
            end = rows.real_batches()
        afresh = source
        if mode == TRAIN and isinstance(self.shuffle, Blocks):
            afresh = remembered.in_blocks(source, self.shuffle, share.count)
            source = remembered.in_blocks(source, self.shuffle, share.count)
        elif mode == TRAIN:
            source, afresh = self._training_source, remembered.remembering(source)
        skips = self.on_error == "skip"
        return indexed.Reader(
            source,
            rows,
            first=start_step * share.batches_per_step,
            end=end,
            rows=None if self.buckets or mode == INFER else share.rows_per_batch,
            masked=mode == EVAL or (mode == INFER and skips),
            bucketed=self.buckets is not None,
            trim=mode == INFER,
            skipped=self._skipped if skips else None,
            finished_row_bytes=self._finished_row_bytes,
            afresh=afresh,
        )

    def _stream(self, source: Source, share: Share, mode: str, start_step: int) -> streamed.Stream:
        parts = source._parts()
        assert parts is not None
        if mode != TRAIN:
            return streamed.evaluation(
                parts, share, seed=self.seed, start_step=start_step, pad=mode == EVAL
            )
        return streamed.training(
            parts,
            share,
            seed=self.seed,
            start_step=start_step,
            shuffle=bool(self.shuffle),
            cycle_length=self.cycle_length,
            buffer_size=self.shuffle_buffer_size,
            threads=thread_count(source._resources),
        )

    def _build(
        self,
        share: Share,
        mode: str,
        tpu: bool,
        config: Any = None,
        *,
        divided: bool,
        convert: Callable[[Any], Any] = lambda element: element,
    ) -> tuple[tf.data.Dataset, indexed.Reader | None]:
        finish = self._finish(mode == TRAIN, tpu)
        source, start_step = finish.source, self._start_step(mode, config)
        if self.service is not None and mode == TRAIN:
            from tfinputs.reading import service

            served = service.training(
                self.service,
                source,
                share,
                lambda stored: convert(finish(stored)),
                seed=self.seed,
                start_step=start_step,
                shuffle=bool(self.shuffle),
                cycle_length=self.cycle_length,
                buffer_size=self.shuffle_buffer_size,
            )
            return served, None
        threads = thread_count(source._resources)
        reader = None if self._streams else self._reader(source, share, mode, start_step)
        if reader is not None and reader.groups:
            dataset = reader.finished_together(lambda stored: convert(finish(stored)))
            # One more, or slicing a finished call would wait for the reads that follow it.
            return with_options(dataset, threads + 1, divided=divided), reader
        if reader is None:
            stream = self._stream(source, share, mode, start_step)
        else:
            stream = streamed.Stream(reader.dataset(), dict)
        dataset = stream.batches.map(
            plain(lambda *read: convert(finish(stream.stored(*read)))),
            num_parallel_calls=threads,
            deterministic=True,
        ).prefetch(2 * share.batches_per_step)
        return with_options(dataset, 2 * threads, divided=divided), reader

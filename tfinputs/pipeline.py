"""Builds the tf.data.Dataset of one caller: plan, read, decode, ops, prefetch."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from tfinputs import plan, schedules, value_ranges
from tfinputs._process import Cancellation
from tfinputs._tf import plain, prepare_process, tf
from tfinputs.buckets import Bucketed, BucketPlan, Buckets, padded_keys
from tfinputs.errors import ConfigError, Error
from tfinputs.meter import Done, Meter
from tfinputs.order import Blocks, Groups
from tfinputs.push_down import push_down, with_handles
from tfinputs.reading import (
    Start,
    indexed,
    service,
    slices,
    stacked,
    stop_at_first_error,
    streamed,
    with_options,
)
from tfinputs.reading.allowance import Allowance, keep_freed_memory, shuffle_buffer_rows
from tfinputs.resources import thread_count
from tfinputs.share import Share
from tfinputs.sources import keeping, mixture, sequential
from tfinputs.sources.base import Source
from tfinputs.sources.tfrecord import unparsed
from tfinputs.sources.wrapper import decoding_in_read
from tfinputs.spec import MASK, Batch
from tfinputs.transform import Guard, Traced, Transform

TRAIN, EVAL, INFER = "train", "eval", "infer"  # Estimator's modes are these plain strings.

# How packed sequences name their segment ids and their positions: ours, and Tensor2Tensor's.
_PACKING_SUFFIXES = {"_segment_ids": "_positions", "_segmentation": "_position"}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Pipeline:
    """The checked arguments of an `InputFn`, and what is worked out from them only once.

    Attributes:
        batch_changes: The global batch size of training from later steps on.
        streams: Whether reading is streamed, and not indexed.
        tpu_ops: Run after `ops`, and only for a TPU.
        unevenness: By how much streamed hosts may differ in their number of rows.
        skipped: The damaged examples passed so far. None: damage is an error.
        hosts: The number of hosts for which a stream was last built, if one was.
        descriptions: What resume states have said of this pipeline.
        errors: The latest error of an indexed read. TensorFlow passes on only its text.
        meters: That of the latest iterator, or dataset for Keras.
    """

    source: Source
    ops: Sequence[Any]
    label: str | Sequence[str] | None
    keep_uint8: bool
    ragged: Sequence[str]
    seed: int
    shuffle: bool | Blocks
    buckets: Buckets | None
    batch_changes: Mapping[int, int]
    streams: bool
    cycle_length: int
    shuffle_buffer_size: int | None
    service: str | None
    tpu_ops: Sequence[Any]
    unevenness: float
    skipped: set[int] | None
    hosts: list[int] = dataclasses.field(default_factory=list)
    descriptions: dict[Any, dict[str, Any]] = dataclasses.field(default_factory=dict)
    _traces: dict[tuple[bool, bool], Traced] = dataclasses.field(default_factory=dict)
    errors: list[Error] = dataclasses.field(default_factory=list)
    meters: list[Meter] = dataclasses.field(default_factory=list)

    @property
    def read(self) -> str:
        return "streamed" if self.streams else "indexed"

    @functools.cached_property
    def bucketed(self) -> Bucketed:
        assert self.buckets is not None
        return Bucketed(self.buckets, self.source, self.skipped is not None)

    @functools.cached_property
    def weights(self) -> dict[int, Groups]:
        """The groups that training draws from, by the example from which on they hold."""
        return mixture.weights_by_position(self.source)

    def batch_schedule(self, share: Share) -> dict[int, int]:
        """Returns the global batch size of training, by the step from which on it holds."""
        return {0: share.global_batch, **self.batch_changes}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "errors": [], "meters": []}  # Neither is sure to pickle.

    def new_meter(self) -> Meter:
        self.meters[:] = [meter := Meter(len(self.ops) + len(self.tpu_ops))]
        return meter

    @functools.cached_property
    def _pushed_down(self) -> tuple[Source, Sequence[Any]]:
        source, ops = push_down(self.source, self.ops)
        if not self.streams:
            source = decoding_in_read(source, skipping=self.skipped is not None)
        return source, ops

    @functools.cached_property
    def buffer_rows(self) -> int:
        """The rows in a stream's shuffle buffer."""
        return self.shuffle_buffer_size or shuffle_buffer_rows(self.source)

    @functools.cached_property
    def _training_source(self) -> Source:
        """The source with its memory of rows, which outlives each dataset that is made from it."""
        return keeping.keep_rows(self._pushed_down[0])

    def batch_sizes(self, share: Share) -> Sequence[int]:
        """Returns the global batch size of each bucket, or the only one."""
        return (self.buckets and self.buckets.batch_sizes) or [share.global_batch]

    def steps(self, share: Share, training: bool = False) -> int:
        """Returns the global steps of one pass over the data."""
        if self.buckets is not None:
            return BucketPlan(share, self.bucketed, self.seed, False, False).epoch_steps
        sizes = self.batch_schedule(share) if training else {0: share.global_batch}
        return schedules.steps_for(sizes, sequential.count(self.source, self.streams))

    def evaluation_rows(self, share: Share) -> tuple[int, int]:
        """Returns how many rows a padded evaluation delivers in all, and how many are real."""
        sizes = self.batch_sizes(share)
        members = self.bucketed.evaluated.members if self.buckets else [self.source]
        counts = list(map(len, members))
        sizes = sizes if len(sizes) == len(counts) else [sizes[0]] * len(counts)
        padded = sum(-(-count // size) * size for count, size in zip(counts, sizes, strict=True))
        return padded, sum(counts)

    def transform(self, training: bool, tpu: bool) -> Transform:
        """Returns the step from a batch as it was read to an element of the dataset."""
        source, ops = self._pushed_down
        source = source if training else source.for_evaluation()
        keys = padded_keys(self.buckets, self.source) if self.buckets else ()
        ops = (*ops, *self.tpu_ops) if tpu else ops
        return Transform(source, ops, training, self.label, tpu, self.keep_uint8, keys)

    def traced(self, training: bool, tpu: bool, rows: int) -> Traced:
        """Returns what a dry run of the transform shows, or raises for a wrong op."""
        if (training, tpu) not in self._traces:
            self._traces[training, tpu] = dataclasses.replace(
                self.transform(training, tpu), ragged=self.ragged
            ).trace(rows)
        return self._traces[training, tpu]

    def _reader(
        self,
        source: Source,
        share: Share,
        mode: str,
        start_step: Start,
        pad: bool,
        cancellation: Cancellation | None,
        allowance: Allowance,
        meter: Meter | None,
    ) -> indexed.Reader:
        """Returns the indexed reader of `source`, which has the rows of this pipeline's own."""
        full_shuffle = mode == TRAIN and self.shuffle is True
        sequential.check_indexed(self.source, full_shuffle, skipping=self.skipped is not None)
        rows: plan.Plan
        if self.buckets is not None:
            if mode == INFER:
                raise ConfigError("Buckets would reorder the predictions. Leave `buckets` out.")
            rows = BucketPlan(share, self.bucketed, self.seed, mode == TRAIN, bool(self.shuffle))
        elif mode == TRAIN:
            rows = plan.Training(
                share,
                len(source),
                self.seed,
                self.shuffle,
                weights=self.weights,
                sizes=self.batch_schedule(share),
            )
        else:
            rows = plan.Evaluation(share, len(source), self.seed)
        unused = source
        if mode == TRAIN and isinstance(self.shuffle, Blocks):
            unused = keeping.keep_blocks(source, self.shuffle, share.count)
            source = keeping.keep_blocks(source, self.shuffle, share.count)
        elif mode == TRAIN:
            unused = keeping.keep_rows(source)
            own = source is self._pushed_down[0]
            source = self._training_source if own else keeping.keep_rows(source)
        return indexed.Reader(
            source,
            rows,
            start_step=start_step,
            pad=pad,
            masked=mode == EVAL or (mode == INFER and self.skipped is not None),
            drop_damaged=mode == EVAL and not pad,
            skipped=self.skipped,
            errors=self.errors,
            unused=unused,
            cancellation=cancellation or Cancellation(),
            allowance=allowance,
            timers=meter,
        )

    def _stream(
        self,
        source: Source,
        share: Share,
        mode: str,
        start_step: Start,
        pad: bool,
        together: int,
    ) -> streamed.Stream:
        """Returns the streamed reading of `source`, which has the rows of this pipeline's own."""
        parts = source.stream_parts()
        assert parts is not None
        self.hosts[:] = [share.count]
        if mode != TRAIN:
            assert not callable(start_step)
            return streamed.evaluation(
                parts, share, seed=self.seed, start_step=start_step, pad=pad, masked=mode == EVAL
            )
        return streamed.training(
            parts,
            share,
            streamed.training_pieces(parts, share, self.unevenness),
            seed=self.seed,
            start_step=start_step,
            together=together,
            shuffle=bool(self.shuffle),
            cycle_length=self.cycle_length,
            buffer_size=self.buffer_rows,
            threads=thread_count(source.traits.resources),
        )

    def dataset(
        self,
        share: Share,
        mode: str,
        *,
        start_step: Start,
        pad: bool,
        tpu: bool,
        divided: bool,
        convert: Callable[[Any], Any] = lambda element: element,
        guard: Guard | None = None,
        cancellation: Cancellation | None = None,
        lists: str = "padded",
        meter: Meter | None = None,
        times_waiting: bool = False,
    ) -> tf.data.Dataset:
        """Returns the caller's `share` of the batches.

        Args:
            share: Which rows of each global batch to deliver.
            mode: "train", "eval" or "infer".
            start_step: The first step. In training it may be a function, which each new iterator
                calls once, when its first batch is asked for.
            pad: Whether an evaluation is padded to whole steps. Other modes are never padded.
            tpu: Whether to apply a TPU's rules for shapes and dtypes.
            divided: Whether `share` is already one worker's, so that no strategy may shard it.
            convert: A last function of each element. It must treat each row by itself.
            guard: Checks each batch's values, such as its labels, after the ops.
            cancellation: Ends the reads under way.
            lists: The form of the `ragged` features: "padded", "ragged" or "sparse".
            meter: Keeps the account. The dataset must then run in this process.
            times_waiting: Whether the dataset also tells `meter` how long its consumer waits.
        """
        prepare_process()
        training, pad, rows = mode == TRAIN, pad and mode == EVAL, share.rows_per_batch
        traced, dense = self.traced(training, tpu, rows), self.transform(training, tpu)
        if traced.needs_sample:
            value_ranges.check(dense, streamed=self.streams)
        transform = self._in_job(dense, lists, guard)
        watch = meter.delivered if meter and times_waiting else lambda batches: batches

        def element(stored: Batch, done: Done = lambda *_: None) -> Any:
            return convert(transform(_without_padded_segments(stored) if pad else stored, done))

        if self.service is not None and training:
            return watch(self._served(self.service, transform.source, share, element, start_step))
        keep_freed_memory(rows * traced.row_bytes)
        source, parse = transform.source, cast(Callable[..., Batch], dict)
        if not self.streams and self.skipped is None:
            source, parse = unparsed.split(source)
        window = 0
        if training and isinstance(blocks := self.shuffle, Blocks):
            window = blocks.lanes // share.count * blocks.window * blocks.size
        allowance = Allowance.of(source, self.streams, rows, traced.row_bytes, window)
        is_even = training and not (self.buckets or self.batch_changes)
        count = allowance.together if is_even and traced.row_wise else 1

        def work(*read: Any) -> Any:
            staged = meter.staged if meter else lambda work: work(lambda *_: None)
            result = staged(lambda done: element(parse(*read), done))
            return result if count == 1 else stacked(result, count, rows)

        if self.streams:
            read, parse = self._stream(source, share, mode, start_step, pad, count)
            read = meter.streamed(read) if meter else read
            batches = read.map(plain(work), allowance.calls(count), deterministic=True)
        else:
            reader = self._reader(
                source, share, mode, start_step, pad, cancellation, allowance, meter
            )
            batches = reader.transformed(work, count)
        if cancellation is None:  # Else the caller itself drops an iterator that has failed.
            batches = stop_at_first_error(batches)
        if count > 1:
            # One thread more than the readers use. Without it, splitting a ready group into
            # batches queues behind the next reads, and the training loop waits.
            threads = allowance.reads(count) + 1
            return with_options(slices(watch(batches)), threads, 1, divided=divided)
        each = allowance.threads_per_call(traced.computes)
        threads = allowance.reads() + allowance.calls() * each
        batches = watch(batches.prefetch(2 * share.batches_per_step))
        return with_options(batches, threads, each, divided=divided)

    def _in_job(self, transform: Transform, lists: str, guard: Guard | None) -> Transform:
        """Returns `transform` with what only a running job needs of it."""
        source, ops = transform.source, transform.ops
        if not self.streams and self.buckets is None:
            source, ops = with_handles(source, ops)
        ragged = () if lists == "padded" else self.ragged
        return dataclasses.replace(
            transform, source=source, ops=ops, ragged=ragged, sparse=lists == "sparse", guard=guard
        )

    def _served(
        self,
        address: str,
        source: Source,
        share: Share,
        element: Callable[[Batch], Any],
        start_step: Start,
    ) -> tf.data.Dataset:
        return service.training(
            *(address, source, share, element),
            seed=self.seed,
            start_step=start_step() if callable(start_step) else start_step,
            shuffle=bool(self.shuffle),
            cycle_length=self.cycle_length,
            buffer_size=self.buffer_rows,
        )


def _without_padded_segments(stored: Batch) -> Batch:
    """Empties packed sequences in padding rows, since models weight their loss by segment id."""
    stored = dict(stored)
    for name in list(stored):
        for segments, positions in _PACKING_SUFFIXES.items():
            tokens = name.removesuffix(segments)
            if tokens != name and stored[name].dtype.is_integer:
                for key in stored.keys() & {name, tokens, tokens + positions}:
                    real = tf.reshape(stored[MASK], [-1] + [1] * (stored[key].shape.rank - 1))
                    emptied = tf.where(real, stored[key], tf.zeros([], stored[key].dtype))
                    stored[key] = tf.ensure_shape(emptied, stored[key].shape)
    return stored

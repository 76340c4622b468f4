"""trax's batching rules, as an InputFn."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import tfinputs
from tfinputs import ConfigError
from tfinputs.recipes.streams import datasets
from tfinputs.recipes.streams.bindings import configurable
from tfinputs.recipes.streams.preprocessing import Tensors
from tfinputs.recipes.streams.settings import Settings, batching, settings_from
from tfinputs.recipes.streams.tuples import WEIGHTS
from tfinputs.recipes.toolkit import (
    Path,
    check_choice,
    check_int,
    length_key,
    plain,
    require_one_process,
    tf,
)


class Batcher:
    """One stream's InputFn for `n_devices`, and the rows that fill up its evaluation batches.

    A loop written for trax counts every row that it is given. So there are as few such rows as the
    devices allow, their targets and weights are 0, and where even that would not hide them, they
    are refused. With several processes all batches are full, so that each has the same shapes.
    """

    def __init__(self, stream: datasets.Stream, settings: Settings, n_devices: int) -> None:
        source, input_key, self.target, training = stream
        self._n_devices = check_int("n_devices", n_devices)
        spec, processes = source.spec, settings.shard[1] if settings.shard else 1
        self._devices, self._asked = n_devices * processes, settings.pad
        self._trims = n_devices > 1 and processes == 1 and not settings.pad
        wanted = [self.target, *(spec if input_key is None else [input_key, WEIGHTS])]
        names = [name for name in dict.fromkeys(wanted) if name in spec]
        keys = [name for name in names if spec[name].shape[:1] == (None,)]
        lengths, own = batching(settings, n_devices, training, spec[self.target].shape, bool(keys))
        self.sizes = [size * processes for size in own]  # Of each bucket's global batches.
        bucketing: Any = {"batch_sizes": self.sizes, "keys": keys, "overlong": settings.overlong}
        self.input_fn = tfinputs.InputFn(
            source,
            training=training,
            seed=settings.seed,
            # Selecting spares reading the rest, but the user's ops may need it.
            ops=settings.ops or [tfinputs.ops.Select(names)],
            start_step=settings.start_step if training else 0,
            pad=settings.pad or self._devices > 1 or None,
            shuffle=settings.train_shuffle_files,
            shuffle_buffer_size=settings.shuffle_buffer_size,
            read=settings.read,
            batch_size=None if lengths else self.sizes[0],
            buckets=tfinputs.Buckets(lengths, **bucketing) if lengths else None,
        )

    def refuse_countable_padding(self, features: Tensors, remedy: str) -> None:
        """Raises if an evaluation would hold padding rows that look like examples of class 0."""
        # A target that varies in length is padded with 0 anyway, which its reader must ignore.
        fn, is_marked = self.input_fn, WEIGHTS in features or length_key(self.target) in features
        if fn.training or self._asked or self._devices == 1 or is_marked:
            return
        unit = self._n_devices if self._trims else math.lcm(*self.sizes)
        buckets = fn.buckets and dataclasses.replace(fn.buckets, batch_sizes=None)
        examples = len(fn.source) - fn.dropped
        if extra := unit * tfinputs.InputFn(fn.source, buckets=buckets).steps(unit) - examples:
            raise ConfigError(
                f"To share {examples:,} evaluation examples among {self._devices} devices takes up "
                f"to {extra} rows of padding, which would be counted as examples whose "
                f"{self.target!r} is 0. {remedy}"
            )

    def trimmed(self, batch: Tensors, count: Callable[[Any], Any]) -> Tensors:
        """Returns a batch with no more padding than the devices need. `count` sums a mask."""
        if not self._trims or "_mask" not in batch:
            return batch
        rows = -(-count(batch["_mask"]) // self._n_devices) * self._n_devices
        return {name: values[:rows] for name, values in batch.items()}

    def as_pair(self, batch: Tensors) -> tuple[Tensors, tf.Tensor]:
        """Returns (features, target) of a batch of tensors, with 0 as the padding rows' target."""
        if "_mask" not in batch or not self.input_fn.pad:
            return batch, batch[self.target]
        batch = self.trimmed(batch, tf.math.count_nonzero)

        def zeroed(values: tf.Tensor) -> tf.Tensor:
            return tf.compat.v1.where(batch["_mask"], values, tf.zeros_like(values))  # By row.

        weights = {WEIGHTS: zeroed(batch[WEIGHTS])} if WEIGHTS in batch else {}
        return {**batch, **weights}, zeroed(batch[self.target])


def input_fn(
    dataset_name: str,
    *,
    data_dir: Path | None = None,
    stream: str = "train",
    n_devices: int = 1,
    input_name: str | None = None,
    settings: Settings | None = None,
) -> tfinputs.InputFn:
    """Returns the InputFn behind the stream "train", "train_eval" or "eval" of a prepared dataset.

    Its batches are dicts of features as they were read. Use it for tf.data, for resume states,
    and in configs.
    """
    check_choice("stream", stream, ("train", "train_eval", "eval"))
    settings = settings or Settings()
    streams = datasets.streams_of(dataset_name, data_dir, input_name, settings)
    return Batcher(streams(stream), settings, n_devices).input_fn


@configurable
def shuffle_and_batch_data(
    dataset: Any,
    target_names: Sequence[str],
    features_info: Any,
    training: bool,
    n_devices: int,
    shuffle_buffer_size: int = 1024,
    preprocess_fun: Callable[..., Any] | None = None,
    **settings: Any,
) -> tf.data.Dataset:
    """Returns batches of (features, target) of a source, or of `train_and_eval_dataset`'s dataset.

    `settings` are those of `Settings`. `features_info` is not needed: the source knows its own.
    Evaluation's features hold `_mask`, which marks the real rows.
    """
    source, shuffled, holdout = datasets.origin_of(dataset)
    if isinstance(target_names, str) or len(target_names) != 1:
        raise ConfigError(f"target_names is {target_names!r}; give a list of one name.")
    if shuffled is not None:
        settings.setdefault("train_shuffle_files" if training else "eval_shuffle_files", shuffled)
    settings.update(shuffle_buffer_size=shuffle_buffer_size, preprocess_fun=preprocess_fun)
    chosen = settings_from(settings, "batch_fn")
    if chosen.eval_holdout_size not in (0, holdout):
        raise ConfigError(
            f"eval_holdout_size is {chosen.eval_holdout_size}, but shuffle_and_batch_data batches "
            "all that it is given, so nothing would be held out. Give it to "
            "train_and_eval_dataset instead, or split a source with source.partition."
        )
    if training and chosen.shard is None:
        require_one_process(
            "Give shard=(rank, world size), or (0, 1) if that is meant.", strategies=True
        )
    stream = datasets.prepared(source, None, target_names[0], training, chosen)
    batcher, shard = Batcher(stream, chosen, n_devices), chosen.shard
    context = shard and tf.distribute.InputContext(shard[1], shard[0], shard[1])
    batches = batcher.input_fn(input_context=context)
    remedy = "Give pad=True, and use features['_mask'] as the rows' weights."
    batcher.refuse_countable_padding(batches.element_spec, remedy)
    batches = batches.map(plain(batcher.as_pair))
    return batches.repeat() if chosen.repeat_eval and not training else batches

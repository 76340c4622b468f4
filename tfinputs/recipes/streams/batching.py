"""trax's batching rules, as an InputFn."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tfinputs
from tfinputs import ConfigError
from tfinputs.recipes.streams import datasets, preprocessing
from tfinputs.recipes.streams.padding import WEIGHTS, Padding
from tfinputs.recipes.toolkit import (
    Path,
    check_choice,
    check_int,
    choices,
    plain,
    require_one_process,
    tf,
)

STREAMS = ("train", "train_eval", "eval")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """What trax takes from gin, under the same names, and a few more.

    Attributes:
        eval_holdout_size: Above 0, evaluate on this last fraction of the training split.
        train_shuffle_files: False trains in stored order.
        eval_shuffle_files: True evaluates in one fixed random order.
        preprocess_fun: `function(dataset, training, shapes)`, returning `(dataset, shapes)`. It may
            `map` and `filter` pairs of (features, target).
        shuffle_buffer_size: Used only for data that is streamed; all else is shuffled in full.
        batch_size_per_device: Times `n_devices`, the training batch size.
        batch_size: The training batch size of one process, in place of that.
        eval_batch_size: The evaluation batch size of one process.
        bucket_length: The middle one of the default buckets' lengths.
        buckets: `(boundaries, batch_sizes)`. Rows are padded to a boundary less one.
        buckets_include_inputs_in_length: No effect: the longer of input and target always counts.
        batch_shuffle_size: No effect: the buckets' turns are mixed already.
        max_eval_length: The last default bucket in evaluation. None: 32 times `bucket_length`.
        video_num_input_frames: The frames of a video's input.
        video_num_target_frames: The frames of its target, which follow those.
        too_short: A video with fewer frames is an "error", or with "skip" is left out.
        target_name: The target feature, in place of the one that the dataset declares.
        overlong: An example beyond the last bucket is an "error", or with "drop" is left out.
        ops: tfinputs ops for each batch, after `preprocess_fun`.
        seed: Decides the order, and what `ops` draw. The same in all processes.
        shard: (this process's number, how many there are), so that each gets its own examples.
        start_step: The first step of the training stream. None: an Estimator's own, else 0.
        repeat_eval: Makes the evaluation streams start again when they end.
        weights: Makes every batch (input, target, weights), with 0 for all padding.
        pad: Fills every evaluation batch to its full size, for code that leaves the padding out.
        standardize: Whether each image of a Tensor2Tensor problem gets mean 0 and variance 1.
            None: as the problem's name, or else `preprocess_fun` and `ops`, say.
    """

    eval_holdout_size: float = 0
    train_shuffle_files: bool = True
    eval_shuffle_files: bool = False
    preprocess_fun: Callable[..., Any] | None = None
    shuffle_buffer_size: int = 1024
    batch_size_per_device: int = 32
    batch_size: int | None = None
    eval_batch_size: int = 32
    bucket_length: int = 32
    buckets: Sequence[Sequence[int]] | None = None
    buckets_include_inputs_in_length: bool = False
    batch_shuffle_size: int = 128
    max_eval_length: int | None = None
    video_num_input_frames: int = 1
    video_num_target_frames: int = 15
    too_short: str = "error"
    target_name: str | None = None
    overlong: str = "error"
    ops: Sequence[Callable[..., Any]] = ()
    seed: int = 0
    shard: tuple[int, int] | None = None
    start_step: int | None = None
    repeat_eval: bool = False
    weights: bool = False
    pad: bool = False
    standardize: bool | None = None

    def __post_init__(self) -> None:
        for name in ("batch_size_per_device", "eval_batch_size", "bucket_length"):
            check_int(name, getattr(self, name))
        for name in ("batch_size", "max_eval_length"):
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name))
        check_choice("overlong", self.overlong, ("error", "drop"))
        shard = self.shard or (0, 1)
        if not _is_pair(shard) or not 0 <= shard[0] < shard[1]:
            raise ConfigError(
                f"shard is {shard!r}; give (this process's number, how many there are)."
            )
        if self.buckets and not (
            _is_pair(self.buckets)
            and all(hasattr(part, "__len__") for part in self.buckets)
            and 0 < len(self.buckets[0]) == len(self.buckets[1]) - 1
        ):
            raise ConfigError(
                f"buckets is {self.buckets!r}; give (boundaries, batch_sizes), with one more "
                "batch size than there are boundaries."
            )


def _is_pair(value: Any) -> bool:
    return isinstance(value, Sequence) and len(value) == 2


def settings_from(keywords: Mapping[str, Any]) -> Settings:
    known = [field.name for field in dataclasses.fields(Settings)]
    for name in keywords:
        if name not in known:
            raise ConfigError(f"There is no setting {name!r}. {choices(name, known, most=30)}")
    return Settings(**keywords)


def _default_buckets(settings: Settings, size: int, training: bool) -> dict[int, int]:
    """Returns the batch size for each length: the same number of tokens in every batch."""
    middle = settings.bucket_length
    sizes = {middle * quarters // 4: size * 4 // quarters for quarters in (1, 2, 4, 8, 16, 32)}
    last, last_size = middle * 16, size // 16
    if not training:
        last = settings.max_eval_length or middle * 32
        last_size = size // last
    return {**{length: n for length, n in sizes.items() if 0 < length < last}, last: last_size}


def _batching(
    spec: Mapping[str, tfinputs.Feature],
    names: Sequence[str],
    settings: Settings,
    n_devices: int,
    training: bool,
) -> dict[str, Any]:
    """Returns InputFn's arguments for the features `names`, of which the first is the target."""
    processes = settings.shard[1] if settings.shard else 1

    def for_devices(size: int) -> int:
        return max(size // n_devices, 1) * n_devices

    size = settings.batch_size or settings.batch_size_per_device * n_devices
    size = for_devices(size if training else settings.eval_batch_size)
    varying = [name for name in names if spec[name].shape[:1] == (None,)]
    if settings.buckets:
        lengths = [
            check_int("A bucket's boundary", end, least=2) - 1 for end in settings.buckets[0]
        ]
        sizes = [check_int("A bucket's batch size", n) for n in settings.buckets[1]]
        if not varying:  # Then all examples fall in one bucket, and there is nothing to pad.
            length = (*spec[names[0]].shape, 0)[0] or 0
            return {"batch_size": for_devices(sizes[sum(n < length for n in lengths)]) * processes}
    elif settings.buckets is None and names[0] in varying:
        default = _default_buckets(settings, size, training)
        lengths, sizes = list(default), list(default.values())
    else:
        return {"batch_size": size * processes}
    sizes = [for_devices(n) * processes for n in sizes[: len(lengths)]]
    return {
        "buckets": tfinputs.Buckets(
            lengths, batch_sizes=sizes, keys=varying, overlong=settings.overlong
        )
    }


@dataclasses.dataclass(frozen=True)
class Prepared:
    """One stream's examples after preprocessing. Without `input_key`, all features are wanted."""

    source: tfinputs.Source
    input_key: str | None
    target_key: str
    training: bool
    settings: Settings

    def padding(self, n_devices: int) -> Padding:
        return Padding(n_devices, (self.settings.shard or (0, 1))[1], self.settings.pad)

    def input_fn(self, n_devices: int) -> tfinputs.InputFn:
        settings, spec = self.settings, self.source.spec
        wanted = spec if self.input_key is None else [self.input_key, WEIGHTS]
        names = list(dict.fromkeys([self.target_key, *(name for name in wanted if name in spec)]))
        n_devices = check_int("n_devices", n_devices)
        return tfinputs.InputFn(
            self.source,
            training=self.training,
            seed=settings.seed,
            # Selecting spares reading the rest, but the user's ops may need it.
            ops=settings.ops or [tfinputs.ops.Select(names)],
            start_step=settings.start_step if self.training else 0,
            pad=self.padding(n_devices).is_needed or None,
            shuffle=settings.train_shuffle_files,
            shuffle_buffer_size=settings.shuffle_buffer_size,
            **_batching(spec, names, settings, n_devices, self.training),
        )


def _require(name: str, argument: str, source: tfinputs.Source) -> None:
    if name not in source.spec:
        raise ConfigError(
            f"{argument} is {name!r}, which is not a feature. {choices(name, source.spec)}"
        )


def _prepared(
    source: tfinputs.Source,
    input_name: str | None,
    target_name: str,
    training: bool,
    settings: Settings,
) -> Prepared:
    _require(target_name, "target_name", source)
    target_key = target_name
    if settings.preprocess_fun is not None:
        if input_name == target_name:  # The function may make the two differ.
            target_key = f"{target_name}_target"
        source = preprocessing.preprocessed(
            source, settings.preprocess_fun, training, target_name, target_key
        )
    if input_name is not None and not settings.ops:  # An op may yet make it.
        _require(input_name, "input_name", source)
    return Prepared(source, input_name, target_key, training, settings)


class Dataset:
    """A dataset's three streams, each preprocessed when it is first wanted."""

    def __init__(
        self, dataset_name: str, data_dir: Path | None, input_name: str | None, settings: Settings
    ) -> None:
        window = datasets.Window(
            settings.video_num_input_frames, settings.video_num_target_frames, settings.too_short
        )
        splits = datasets.open_splits(
            dataset_name,
            data_dir,
            settings.eval_holdout_size,
            window,
            settings.standardize,
            is_preprocessed=bool(settings.ops) or settings.preprocess_fun is not None,
        )
        declared = splits.keys or (None, None)
        input_name, target_name = input_name or declared[0], settings.target_name or declared[1]
        if input_name is None or target_name is None:
            raise ConfigError(
                f"{dataset_name} does not say which features are its input and target "
                f"(supervised_keys). Give input_name and target_name, of {list(splits.train.spec)}."
            )

        def stream(which: str) -> Prepared:
            source = splits.eval if which == "eval" else splits.train
            if which != "train" and settings.eval_shuffle_files:
                source = datasets.permuted(source, settings.seed)
            return _prepared(source, input_name, target_name, which == "train", settings)

        self.stream = functools.cache(stream)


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
    check_choice("stream", stream, STREAMS)
    dataset = Dataset(dataset_name, data_dir, input_name, settings or Settings())
    return dataset.stream(stream).input_fn(n_devices)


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
    chosen = settings_from(
        {**settings, "shuffle_buffer_size": shuffle_buffer_size, "preprocess_fun": preprocess_fun}
    )
    if chosen.eval_holdout_size not in (0, holdout):
        raise ConfigError(
            f"eval_holdout_size is {chosen.eval_holdout_size}, but shuffle_and_batch_data batches "
            "all that it is given, so nothing would be held out. Give it to "
            "train_and_eval_dataset instead, or split a source with source.partition."
        )
    if not training and chosen.eval_shuffle_files:
        source = datasets.permuted(source, chosen.seed)
    context = None
    if chosen.shard is not None:
        index, count = chosen.shard
        context = tf.distribute.InputContext(count, index, count)
    elif training:
        require_one_process(
            "Give shard=(rank, world size), or (0, 1) if that is meant.", strategies=True
        )
    prepared = _prepared(source, None, target_names[0], training, chosen)
    reader, padding = prepared.input_fn(n_devices), prepared.padding(n_devices)
    batches = reader(input_context=context)
    remedy = "Give pad=True, and use features['_mask'] as the rows' weights."
    padding.refuse_if_countable(reader, batches.element_spec, prepared.target_key, remedy)
    batches = batches.map(plain(lambda batch: padding.as_pair(batch, prepared.target_key)))
    return batches.repeat() if chosen.repeat_eval and not training else batches

"""trax's settings, and the batch sizes and buckets that follow from them."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tfinputs import ConfigError
from tfinputs.recipes.streams import bindings
from tfinputs.recipes.toolkit import check_choice, check_int, choices

# The settings that are arguments of trax's `batch_fn`, in their order there.
BATCH_FN = (
    *("batch_size_per_device", "batch_size", "eval_batch_size", "bucket_length", "buckets"),
    *("buckets_include_inputs_in_length", "batch_shuffle_size", "max_eval_length"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """What trax takes from gin, under the same names, and a few more.

    Attributes:
        eval_holdout_size: Above 0, evaluate on this last fraction of the training split.
        train_shuffle_files: False trains in stored order.
        eval_shuffle_files: True evaluates in one fixed random order.
        preprocess_fun: `function(dataset, training, shapes)`, returning `(dataset, shapes)`. It may
            `map` and `filter` pairs of (features, target).
        read: As for `InputFn`. "indexed" gives from a bucket the batches of a local copy.
        shuffle_buffer_size: Used only for data that is streamed; all else is shuffled in full.
        batch_size_per_device: Times `n_devices`, the training batch size.
        batch_size: The training batch size of one process, in place of that.
        eval_batch_size: The evaluation batch size of one process.
        bucket_length: The middle one of the default buckets' lengths.
        buckets: `(boundaries, batch_sizes)`. Rows are padded to a boundary less one.
        buckets_include_inputs_in_length: No effect: the longer of input and target always counts.
        batch_shuffle_size: Only for `batch_fn`; elsewhere the buckets' turns are mixed already.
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
    read: str = "auto"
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
        sizes = ["batch_size_per_device", "batch_size", "eval_batch_size"]
        for name in (*sizes, "bucket_length", "max_eval_length"):
            if getattr(self, name) is not None or getattr(Settings, name) is not None:
                check_int(name, getattr(self, name))
        if not isinstance(holdout := self.eval_holdout_size, numbers.Real) or not 0 <= holdout < 1:
            raise ConfigError(
                f"eval_holdout_size is {holdout!r}; give a fraction from 0 to below 1."
            )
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


def settings_from(keywords: Mapping[str, Any], *functions: str) -> Settings:
    """Returns the settings `keywords`, over what gin has bound for trax's `functions`."""
    keywords = {**bindings.bound(*functions), **keywords}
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


def batching(
    settings: Settings, n_devices: int, training: bool, target: Sequence[int | None], varies: bool
) -> tuple[list[int], list[int]]:
    """Returns the buckets' lengths and one process's batch sizes; or no lengths, and one size.

    `target` is the target's shape, and `varies` says whether the length of any feature does.
    """

    def for_devices(size: int) -> int:
        return max(size // n_devices, 1) * n_devices

    size = settings.batch_size or settings.batch_size_per_device * n_devices
    size, length = for_devices(size if training else settings.eval_batch_size), (*target, 0)[0]
    if settings.buckets:
        ends, given = settings.buckets
        lengths = [check_int("A bucket's boundary", end, least=2) - 1 for end in ends]
        sizes = [for_devices(check_int("A bucket's batch size", n)) for n in given]
        if length is None or varies:
            return lengths, sizes[:-1]
        return [], [sizes[sum(end < length for end in lengths)]]  # All are in one bucket.
    if settings.buckets is None and length is None:
        default = _default_buckets(settings, size, training)
        return list(default), list(map(for_devices, default.values()))
    return [], [size]

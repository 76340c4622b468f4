"""Length buckets: a fixed set of batch shapes, the same one on every host at each step."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfinputs import hashing, order, plan
from tfinputs._process import log
from tfinputs.dense import sizing
from tfinputs.errors import ConfigError, DataError, check_choice, check_int
from tfinputs.share import Share
from tfinputs.sources import scan
from tfinputs.sources.base import Source, require_feature
from tfinputs.sources.damage import raise_damage


@dataclasses.dataclass(frozen=True)
class Buckets:
    """Batches examples of similar length, zero-padded to the first of `lengths` that holds them.

    Attributes:
        lengths: Ascending.
        batch_sizes: The global batch size of each bucket. None: the input function's, for all.
        keys: The features to pad; the longest decides. None: all whose first axis varies.
        overlong: An example beyond the last length is an "error", or with "drop" is counted,
            reported and left out.
    """

    lengths: Sequence[int]
    _: dataclasses.KW_ONLY
    batch_sizes: Sequence[int] | None = None
    keys: Sequence[str] | None = None
    overlong: str = "error"

    def __post_init__(self) -> None:
        sizes = tuple(check_int("A bucket's length", n, most=2**31 - 1) for n in self.lengths)
        if not sizes or any(low >= high for low, high in itertools.pairwise(sizes)):
            raise ConfigError(f"Buckets.lengths is {sizes}; give ascending lengths.")
        object.__setattr__(self, "lengths", sizes)
        if self.batch_sizes is not None:
            batches = tuple(check_int("A bucket's batch size", size) for size in self.batch_sizes)
            if len(batches) != len(sizes):
                raise ConfigError(
                    f"Buckets has {len(sizes)} lengths but {len(batches)} batch sizes. Give one "
                    "for each length."
                )
            object.__setattr__(self, "batch_sizes", batches)
        if self.keys is not None:
            keys = (self.keys,) if isinstance(self.keys, str) else tuple(self.keys)
            object.__setattr__(self, "keys", keys)
        check_choice("Buckets.overlong", self.overlong, ("error", "drop"))


def padded_keys(buckets: Buckets, source: Source) -> Sequence[str]:
    varying = [name for name, feature in source.spec.items() if feature.shape[:1] == (None,)]
    if not (buckets.keys or varying):
        raise ConfigError(
            f"No feature of {source} varies in length, so there is nothing to bucket. "
            "Leave `buckets` out."
        )
    for name in buckets.keys or ():
        shape = require_feature(source, name, "Buckets").shape
        if name not in varying:
            raise ConfigError(
                f"Buckets pads the first axis, but that of {name!r}, of the shape {shape}, does "
                "not vary. Leave it out of `keys`, or move the axis that varies to the front with "
                "source.map."
            )
    return buckets.keys or varying


class Bucketed:
    """The examples of a source, sorted into buckets."""

    def __init__(self, buckets: Buckets, source: Source, skip_damage: bool) -> None:
        self.buckets, self._source, self._skip_damage = buckets, source, skip_damage
        measured, self.damaged = scan.lengths(source, padded_keys(buckets, source))
        if len(self.damaged) and not skip_damage:
            raise_damage(source, self.damaged)
        longest = measured.max(axis=1)
        overlong = np.flatnonzero(longest > buckets.lengths[-1])
        self.dropped = len(overlong)
        if self.dropped:
            what = (
                f"{self.dropped:,} of the {len(source):,} examples of {source} are "
                f"longer than the last bucket ({buckets.lengths[-1]}), first example {overlong[0]}"
            )
            if buckets.overlong == "error":
                raise DataError(
                    f"{what}. Add a bucket of {longest.max()}, or set overlong='drop' in Buckets."
                )
            log.warning("%s; they are left out.", what)
        bucket = np.searchsorted(buckets.lengths, longest)
        bucket[self.damaged] = len(buckets.lengths)  # Like the overlong, they are in no bucket.
        self._bucket = sizing.compact(bucket, len(buckets.lengths))
        self._groups = source.weighted_groups() or ([range(len(source))], [1.0])
        self.members = [
            sizing.compact(np.flatnonzero(self._bucket == i), len(source))
            for i in range(len(buckets.lengths))
        ]
        if not any(map(len, self.members)):
            raise DataError(f"No example of {source} fits a bucket. Add longer ones.")
        for length, members in zip(buckets.lengths, self.members, strict=True):
            if len(members):  # A far larger bucket that stays empty costs nothing.
                check_int("The length of a bucket in use", length, most=scan.LONGEST)

    @functools.cached_property
    def evaluated(self) -> Bucketed:
        """The same examples as evaluation reads them, where they may have other lengths."""
        source = self._source.for_evaluation()
        return self if source is self._source else Bucketed(self.buckets, source, self._skip_damage)

    def groups(self, bucket: int) -> tuple[list[np.ndarray], list[float]]:
        """Returns the part of each of the source's groups in a bucket, and that part's weight."""
        found, weights = [], []
        for group, weight in zip(*self._groups, strict=True):
            members = order.as_array(group)
            inside = members[self._bucket[members] == bucket]
            if len(inside) and weight:
                found.append(sizing.compact(inside, len(self._bucket)))
                weights.append(weight * len(inside) / len(members))
        return found, weights


class BucketPlan(plan.Plan):
    """Each step takes one bucket's next batch: by a schedule, or in evaluation each once."""

    def __init__(
        self, share: Share, bucketed: Bucketed, seed: int, training: bool, shuffle: bool
    ) -> None:
        self.share, self._seed, self._training = share, seed, training
        bucketed = bucketed if training else bucketed.evaluated
        self._lengths, self._members = bucketed.buckets.lengths, bucketed.members
        sizes = bucketed.buckets.batch_sizes or [share.global_batch] * len(self._lengths)
        self._shares = [share.resized(size) for size in sizes]
        self._draws: list[Any] = []
        rates = []
        for bucket, size in enumerate(sizes):
            groups, weights = bucketed.groups(bucket)
            key = hashing.fold(seed, plan.BUCKETS, bucket)
            self._draws.append(order.Draws(groups, weights, key, shuffle) if groups else None)
            rates.append(sum(weights) / size)  # So that all buckets end their epochs together.
        self._schedule = order.Schedule(rates, hashing.fold(seed, plan.ORDER))
        # Evaluation takes the batches in the order of their first examples, not bucket by bucket,
        # so that its first steps are a fair sample too.
        firsts = [members[::size] for members, size in zip(self._members, sizes, strict=True)]
        batches = [np.c_[np.full(len(own), n), : len(own)] for n, own in enumerate(firsts)]
        self._evaluated = np.concatenate(batches)[np.argsort(np.concatenate(firsts))]
        self.epoch_steps = len(self._evaluated)
        self.steps = None if training else self.epoch_steps

    def _bucket_at(self, batch: int) -> tuple[int, int]:
        """Returns the bucket of a batch's step, and how many steps that bucket had before."""
        step = batch // self.share.batches_per_step
        if self._training:
            bucket, before = self._schedule.at(np.array([step]))
            return int(bucket[0]), int(before[0])
        return tuple(self._evaluated[step].tolist())

    def rows(self, first: int, count: int) -> plan.Rows:
        assert count == 1, "Batches of different shapes cannot be read together."
        bucket, before = self._bucket_at(first)
        share, members, length = self._shares[bucket], self._members[bucket], self._lengths[bucket]
        positions = before * share.global_batch + plan.slots(share, first, 1)[1]
        if self._training:
            seeds = hashing.fold(self._seed, plan.TRAINING_SEEDS, bucket, positions)
            return plan.Rows(self._draws[bucket].at(positions), seeds, None, length)
        indices = members[np.minimum(positions, len(members) - 1)].astype(np.int64)
        seeds = hashing.fold(self._seed, plan.EVALUATION_SEEDS, indices)
        return plan.Rows(indices, seeds, positions < len(members), length)

    def substitutes(self, first: int, seeds: np.ndarray) -> np.ndarray:
        members = self._members[self._bucket_at(first)[0]]
        return members[hashing.randint(seeds, len(members))].astype(np.int64)

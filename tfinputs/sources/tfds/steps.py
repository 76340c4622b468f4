"""The steps of an RLDS dataset as rows. Each record is an episode, which is cut before decoding."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs._tf import call_on_cpu, tf
from tfinputs.dense.arrays import join
from tfinputs.dense.tensors import Padded
from tfinputs.errors import DamageError, DataError
from tfinputs.sources import base, scan, sizing
from tfinputs.sources.base import Origin, Source, Traits
from tfinputs.sources.damage import raise_damage
from tfinputs.sources.parts import PartTable
from tfinputs.sources.tfds import padded
from tfinputs.sources.tfds.leaves import Leaf
from tfinputs.sources.tfrecord import streaming
from tfinputs.sources.tfrecord.streaming import PLACE, RECORD
from tfinputs.spec import STRING, Arrays, Batch, Feature, Spec

_EPISODE, _STEP, _SIZE = "_episode", "_step", "_size"


def _is_step(leaf: Leaf) -> bool:
    return leaf.name.startswith("steps/") and bool(leaf.outer)


def _taken(items: Padded, shape: tuple[int | None, ...], places: tf.Tensor) -> Padded:
    """Returns the items, or parts of them, at `places`. `shape` is what is left of theirs."""
    sizes = None
    if count := shape.count(None):
        assert items.sizes is not None
        sizes = tf.gather(items.sizes, places[:, 0])[:, -count:]
    return Padded(tf.gather_nd(items.values, places), shape, sizes)


def _decode(leaf: Leaf, parsed: Batch, batch: Batch) -> dict[str, Padded]:
    """Returns a leaf's features for some steps of the parsed episodes."""
    episodes, steps = batch[_EPISODE], batch[_STEP]
    if _is_step(leaf) and len(leaf.outer) == 1 and not leaf._takes_sequences:
        chosen = {}
        for key in leaf.stored:
            items, counts = leaf._items(key, parsed)
            message = f"An episode has more or fewer of {leaf.name!r} than of its other steps."
            counts = padded.require(tf.equal(counts, batch[_SIZE]), counts, message)
            places = tf.gather(tf.cumsum(counts, exclusive=True), episodes) + steps
            chosen[key] = _taken(items, items.shape, places[:, None])
        return leaf._decode_items(chosen, tf.gather(parsed[PLACE], episodes))
    places = tf.stack([episodes, steps][: 1 + _is_step(leaf)], axis=1)
    whole = leaf.decode(parsed).items()
    return {key: _taken(items, items.shape[_is_step(leaf) :], places) for key, items in whole}


@dataclasses.dataclass(frozen=True, eq=False)
class Steps(Source):
    """Each step of `episodes`, a `TFDS`, with the features of the step and those of its episode.

    Attributes:
        starts: The first step of each episode, and then the number of steps.
    """

    episodes: Any
    starts: np.ndarray = dataclasses.field(repr=False)

    def __len__(self) -> int:
        return int(self.starts[-1])

    @functools.cached_property
    def spec(self) -> Spec:
        picks = self.episodes._picks
        return {
            name: Feature(feature.shape[_is_step(picks[name][0]) :], feature.dtype)
            for name, feature in self.episodes.spec.items()
        }

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self.episodes.metadata

    def part_table(self) -> PartTable:
        return self._table

    @functools.cached_property
    def _table(self) -> PartTable:
        split = self.episodes._split
        files, numbers = split.records.locate(split.rows(np.arange(len(split))))
        return PartTable(self.starts, split.records.files, files, numbers)

    @functools.cached_property
    def _episodes_at_once(self) -> int:
        records = self.episodes._split.records
        return sizing.rows_per_chunk(records.storage_layout()["bytes"] // len(records))

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        # Windows overlap, and pad by repeating a step: each is decoded once.
        rows, back = np.unique(base.check_indices(self, indices), return_inverse=True)
        episodes, steps = self._table.locate(rows)
        firsts = np.unique(episodes, return_index=True)[1]
        cuts = firsts[self._episodes_at_once :: self._episodes_at_once]
        parts = list(map(self._read, np.split(episodes, cuts), np.split(steps, cuts)))
        return {name: values[back] for name, values in join(parts).items()}

    def _read(self, episodes: np.ndarray, steps: np.ndarray) -> Arrays:
        distinct, numbers = np.unique(episodes, return_inverse=True)
        split = self.episodes._split
        rows = split.rows(distinct)
        stored = split.records.read(rows, rows)
        stored[PLACE] = streaming.place(*split.records.locate(rows))
        sizes = self.starts[distinct + 1] - self.starts[distinct]
        for name, values in ((_EPISODE, numbers), (_STEP, steps), (_SIZE, sizes)):
            stored[name] = values.astype(np.int32)
        try:
            return call_on_cpu(self._decode, stored)
        except DataError as error:
            raise DamageError(f"A step of {self.episodes} cannot be decoded: {error}") from None

    def _decode(self, batch: Batch) -> Batch:
        leaves = self.episodes._leaves
        wanted = {key: f for leaf in leaves for key, f in leaf.parse_spec().items()}
        parsed = tf.io.parse_example(batch[RECORD], wanted)
        parsed[PLACE] = streaming.where(self.episodes._split.records.files, batch[PLACE])
        decoded = {leaf: _decode(leaf, parsed, batch) for leaf in leaves}
        named = (decoded[leaf][key].named(n) for n, (leaf, key) in self.episodes._picks.items())
        return {name: value for features in named for name, value in features.items()}

    def narrowed(self, names: Sequence[str]) -> Source:
        return dataclasses.replace(self, episodes=self.episodes.narrowed(names))

    @property
    def traits(self) -> Traits:
        own = self.episodes.traits
        return Traits(stored=own.deterministic_decode, resources=own.resources)

    def row_origins(self, indices: np.ndarray) -> list[Origin]:
        return self.episodes.row_origins(self._table.locate(indices)[0])

    def check_intact(self) -> None:
        self.episodes.check_intact()

    def fingerprint(self) -> str:
        return f"{self.episodes.fingerprint()}.steps"

    def cache_identity(self) -> Any:
        episodes = self.episodes.cache_identity()
        return episodes and [episodes, "steps"]

    def storage_layout(self) -> dict[str, Any]:
        return self.episodes.storage_layout()

    def __str__(self) -> str:
        return f"the steps of {self.episodes}"


def of(episodes: Any) -> Source:
    """Returns the steps of a `TFDS` that has features under "steps", or else that itself."""
    names = [name for name, (leaf, _) in episodes._picks.items() if _is_step(leaf)]
    if not names:
        return episodes

    def cost(name: str) -> tuple[bool, int]:
        feature = episodes.spec[name]
        return feature.dtype == STRING, Feature(feature.shape[1:], feature.dtype).nbytes or 2**62

    # Counted as stored, so that no image is decoded for it.
    leaf, _ = episodes._picks[name := min(names, key=cost)]
    counted = episodes._with({name: (leaf.skipped(), next(iter(leaf.skipped().spec)))})
    sizes, damaged = scan.lengths(counted, [name])
    if len(damaged):  # Nobody knows how many windows they have.
        raise_damage(counted, damaged)
    return Steps(episodes, np.concatenate([[0], np.cumsum(sizes[:, 0], dtype=np.int64)]))

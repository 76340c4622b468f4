"""The steps of an RLDS dataset as rows. Each record is an episode, which is cut before decoding."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from tfinputs._tf import call_on_cpu, tf
from tfinputs.dense import sizing
from tfinputs.dense.arrays import join
from tfinputs.dense.tensors import Padded, Shape
from tfinputs.errors import DamageError, DataError
from tfinputs.sources import base, scan
from tfinputs.sources.base import Origin, Traits
from tfinputs.sources.damage import raise_damage
from tfinputs.sources.parts import PartTable
from tfinputs.sources.tfds import padded
from tfinputs.sources.tfds.leaves import Leaf, Picks
from tfinputs.sources.tfds.split import SplitSource
from tfinputs.sources.tfrecord.streaming import PLACE
from tfinputs.spec import STRING, Arrays, Batch, Feature


def is_step(leaf: Leaf) -> bool:
    return leaf.name.startswith("steps/") and bool(leaf.outer)


def _taken(items: Padded, shape: Shape, places: Any) -> Padded:
    """Returns the items, or parts of them, at `places`. `shape` is what is left of theirs."""
    count = shape.count(None)
    sizes = tf.gather(items.sizes, places[:, 0])[:, -count:] if count else None
    return Padded(tf.gather_nd(items.values, places), shape, sizes)


def _decode(places: np.ndarray, sizes: np.ndarray, leaf: Leaf, parsed: Batch) -> dict[str, Padded]:
    """Returns a leaf at `places`, each a parsed episode and a step. `sizes` are the episodes'."""
    if not is_step(leaf) or len(leaf.outer) > 1 or leaf.takes_sequences:
        axes, whole = int(is_step(leaf)), leaf.decode(parsed)
        return {key: _taken(x, x.shape[axes:], places[:, : 1 + axes]) for key, x in whole.items()}
    chosen, rows = {}, (np.cumsum(sizes) - sizes)[places[:, :1]] + places[:, 1:]
    for key in leaf.stored:
        items, counts = leaf.items(key, parsed)
        message = f"An episode has more or fewer of {leaf.name!r} than of its other steps."
        chosen[key] = _taken(items, items.shape, padded.require(counts == sizes, rows, message))
    return leaf._decode_items(chosen, tf.gather(parsed[PLACE], places[:, 0]))


def _lengths(episodes: SplitSource) -> np.ndarray:
    """Returns the number of steps in each episode, from the feature that is cheapest to read."""

    def cost(name: str) -> tuple[bool, int]:
        feature = episodes.spec[name]
        return feature.dtype == STRING, Feature(feature.shape[1:], feature.dtype).nbytes or 2**62

    name = min((name for name, (leaf, _) in episodes._picks.items() if is_step(leaf)), key=cost)
    stored = episodes._picks[name][0].skipped()  # So that no image is decoded for it.
    counted = episodes._with({name: (stored, next(iter(stored.spec)))})
    sizes, damaged = scan.lengths(counted, [name])
    if len(damaged):  # Nobody knows how many windows they have.
        raise_damage(counted, damaged)
    return sizes[:, 0]


class Steps(SplitSource):
    """Each step of `episodes`, a `TFDS`, with the features of the step and those of its episode."""

    def __init__(self, episodes: SplitSource) -> None:
        self._open(episodes._records, episodes._runs, episodes._picks)
        traits = Traits(stored=self._is_deterministic, resources=self._records.resources)
        vars(self).update(metadata=episodes.metadata, traits=traits)
        self._name = f"the steps of {episodes}"
        starts = np.pad(np.cumsum(_lengths(episodes), dtype=np.int64), (1, 0))
        self._table = PartTable(starts, self._runs.files, *self._locate(np.arange(len(episodes))))
        record_bytes = self._records.storage_layout()["bytes"] // len(self._records)
        self._episodes_at_once = sizing.rows_per_chunk(record_bytes)

    def _pick(self, picks: Picks) -> None:
        super()._pick(picks)
        for name, feature in self.spec.items():
            self.spec[name] = Feature(feature.shape[is_step(picks[name][0]) :], feature.dtype)

    def __len__(self) -> int:
        return int(self._table.starts[-1])

    def __str__(self) -> str:
        return self._name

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
        stored, starts = self._unparsed(distinct), self._table.starts
        places, sizes = np.stack([numbers, steps], axis=1), starts[distinct + 1] - starts[distinct]
        decode = functools.partial(_decode, places, sizes)
        try:
            return call_on_cpu(lambda batch: self._parse(batch, decode), stored)
        except DataError as error:
            raise DamageError(f"One of {self} cannot be decoded: {error}") from None

    def part_table(self) -> PartTable:
        return self._table

    def row_origins(self, indices: np.ndarray) -> list[Origin]:
        return super().row_origins(self._table.locate(indices)[0])

    def fingerprint(self) -> str:
        return f"{super().fingerprint()}.steps"

"""Measures how well the batches that training really delivers are mixed."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from tfinputs.checks.report import Report
from tfinputs.checks.scan import ScannedRows
from tfinputs.dense import sizing
from tfinputs.input_fn import InputFn
from tfinputs.order import Blocks
from tfinputs.share import Share
from tfinputs.sources.base import Source
from tfinputs.spec import STRING
from tfinputs.transform import pick

_MOST_COLUMNS = 16  # Of one feature, such as the factors of dSprites.
_MOST_CLASSES = 100_000
_STEPS = 100
_FEWEST_ROWS = 32  # Smaller batches are judged several at a time.
_PERFECT_SHUFFLES = 100
_LONGEST_CLASS_NAME = 200


def needs_measuring(input_fn: InputFn) -> bool:
    """Returns False for a permutation of all indices, which the stored order cannot affect."""
    return input_fn.pipeline.streams or input_fn.shuffle is not True


class Columns:
    """The values of the features that the data might be sorted by; of large data, a sample."""

    def __init__(self, source: Source, labels: Sequence[str]) -> None:
        small = [
            name
            for name, feature in source.spec.items()
            if None not in feature.shape
            and 0 < math.prod(feature.shape) <= _MOST_COLUMNS  # type: ignore[arg-type]
            and feature.dtype.kind in "biufO"
        ]
        self.labels = [name for name in labels if name in small]
        self.rows = 0
        self._rng, self._rate, self._bytes = np.random.default_rng(0), 1.0, 0
        self.parts: dict[str, list[np.ndarray]] = {name: [] for name in self.labels or small}

    def see(self, rows: ScannedRows) -> None:
        self.rows += len(rows.indices)
        sampled = self._rng.random(len(rows.indices)) < self._rate
        for name in list(self.parts):
            values = rows.decoded[name]
            if values.dtype == STRING and max(map(len, values.flat)) > _LONGEST_CLASS_NAME:
                del self.parts[name]  # Text or encoded images, which would fill the memory.
            else:
                self.parts[name].append(values.reshape(len(values), -1)[sampled])
                self._bytes += sizing.nbytes(self.parts[name][-1:])
        if self._bytes > sizing.CHUNK_BYTES:  # Halve the sample, and the rate from now on.
            self._rate, self._bytes = self._rate / 2, self._bytes // 2
            for name, parts in self.parts.items():
                self.parts[name] = [self._rng.permutation(np.concatenate(parts))[::2].copy()]


def _delivered(input_fn: InputFn, names: Sequence[str], rows: int) -> dict[str, np.ndarray]:
    """Returns the first `rows` values of each feature in training's order, before any op."""
    own, size = input_fn.pipeline, input_fn._batch_sizes.get(0, _FEWEST_ROWS)
    # The same order, over fewer features. A default shuffle buffer would grow with smaller rows.
    pipeline = dataclasses.replace(
        own,
        source=own.source if own.buckets else own.source.narrowed(names),
        ops=(),
        label=None,
        batch_changes={},
        shuffle_buffer_size=own.buffer_rows if own.streams else None,
    )
    dataset = pipeline.dataset(
        Share(size, 0, 1, size),
        "train",
        start_step=0,
        pad=False,
        tpu=False,
        divided=True,
        convert=lambda batch: pick(batch, names, "label"),
    )
    return next(dataset.rebatch(rows).as_numpy_iterator())


def _classes(
    stored: np.ndarray, delivered: np.ndarray, is_label: bool
) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns a class for each stored and delivered value; None for ids and constants."""
    distinct = np.unique(stored)
    if len(distinct) > min(len(stored) // 4, _MOST_CLASSES):
        if not is_label or stored.dtype == STRING:
            return None
        distinct = np.unique(np.sort(stored)[:: max(len(stored) // 10, 1)])  # Tenths of its range.
    if len(distinct) < 2:
        return None
    classes = [np.searchsorted(distinct[1:], values, "right") for values in (stored, delivered)]
    return classes[0], classes[1]


def _sameness(batches: np.ndarray) -> float:
    """Returns the chance that two rows of one batch are of one class."""
    steps, size = batches.shape
    apart = batches + np.arange(steps)[:, None] * (batches.max() + 1)
    counts = np.unique(apart, return_counts=True)[1]
    return float((counts * (counts - 1)).sum() / (steps * size * (size - 1)))


def too_alike(stored: np.ndarray, batches: np.ndarray) -> tuple[float, float] | None:
    """Returns the sameness of `batches` and of perfect ones, if the gap is real and matters."""
    found = _sameness(batches)
    perfect = float(np.square(np.bincount(stored) / len(stored)).sum())
    # The first condition serves many classes; the second few, or very unequal ones.
    if found < 2 * perfect and found - perfect < (1 - perfect) / 4:
        return None
    rng = np.random.default_rng(0)
    by_chance = (_sameness(rng.choice(stored, batches.shape)) for _ in range(_PERFECT_SHUFFLES))
    return None if any(sameness >= found for sameness in by_chance) else (found, perfect)


def measure(input_fn: InputFn, columns: Columns, report: Report) -> None:
    size = max(input_fn._batch_sizes.get(0, 0), _FEWEST_ROWS)
    steps = min(_STEPS, max(columns.rows // size, 1))
    delivered = _delivered(input_fn, list(columns.parts), steps * size) if columns.parts else {}
    measured, weak = 0, []
    for name, values in delivered.items():
        stored = np.concatenate(columns.parts[name])
        values = values.reshape(len(values), -1)[: steps * size]
        for column in range(stored.shape[1]):
            classes = _classes(stored[:, column], values[:, column], name in columns.labels)
            if classes is not None:
                measured += 1
                if gap := too_alike(classes[0], classes[1].reshape(steps, size)):
                    title = repr(name) if stored.shape[1] == 1 else f"{name!r}[{column}]"
                    weak.append((gap[0] - gap[1], title, *gap))
    if not measured:
        report.skip("no feature with classes to measure by; give --label", "shuffle")
    if weak:
        _, title, found, perfect = max(weak)
        report.add(
            "shuffle",
            f"The shuffle is too weak for data that is sorted by {title}: in the first {steps} "
            f"batches, two examples of a batch have the same value {found:.1%} of the time, "
            f"against {perfect:.1%} in a full shuffle.",
            _remedy(input_fn),
        )


def _remedy(input_fn: InputFn) -> str:
    if isinstance(input_fn.shuffle, Blocks):
        return "Use smaller blocks or a wider window, or shuffle = true."
    if not input_fn.shuffle:
        return "Set shuffle = true."
    return (
        'Set read = "indexed", raise shuffle_buffer_size and cycle_length, or write shuffled '
        "shards with `tfinputs convert TARGET --out=DIR`."
    )

"""One pass over every example, which goes past those that cannot be read and reports them."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tfinputs import hashing
from tfinputs._process import progress
from tfinputs._tf import as_error, tf
from tfinputs.checks.report import Report, counted
from tfinputs.checks.streaming import Window
from tfinputs.errors import DamageError, DataError
from tfinputs.ops.run import run_ops, with_padded_axes
from tfinputs.sources import base
from tfinputs.sources.damage import damaged_rows
from tfinputs.sources.wrapper import Derived
from tfinputs.spec import STRING, Arrays, Batch, with_lengths

MOST_BAD_ROWS = 1000  # Each takes a read of its own to find, so the scan gives up after these.
_BATCH_BYTES = 16 * 2**20
_UNKNOWN_ROW_BYTES = 2**16
_FAULTS = {
    "damage": (
        "cannot be read",
        'Copy or write the data again. Until then, on_error = "skip" takes a job past them.',
    ),
    "schema": (
        "cannot be decoded as the others are",
        "Write those examples again, or give `features` a schema that all of them fit.",
    ),
    "pipeline": ("cannot pass the ops", "Correct those examples, or the op."),
}


class _Refused(DamageError):
    """A row that is intact but unusable. It passes for damage so that `damaged_rows` finds it."""

    def __init__(self, check: str, error: DataError) -> None:
        super().__init__(str(error))
        self.check = check


@dataclasses.dataclass(frozen=True)
class Rows:
    """Sound examples, as the source gives them and as the ops leave them."""

    indices: np.ndarray
    decoded: Arrays
    finished: Arrays


@dataclasses.dataclass(frozen=True, eq=False)
class _Through(Derived):
    """A source whose `read` does all that a job would do to a row."""

    ops: Sequence[Any]
    training: bool

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        return self.rows(indices, seeds).finished

    def rows(self, indices: np.ndarray, seeds: np.ndarray) -> Rows:
        try:
            decoded = base.load(self.source, indices, seeds)
        except DamageError:
            raise
        except DataError as error:
            raise _Refused("schema", error) from None
        if not self.ops:
            return Rows(indices, decoded, decoded)
        try:
            batch = self._run_ops(decoded, seeds)
        except tf.errors.OpError as error:
            raise _Refused("pipeline", as_error(error)) from None
        return Rows(indices, decoded, {name: value.numpy() for name, value in batch.items()})

    @functools.cached_property
    def _run_ops(self) -> Any:
        """The ops as a graph, as a job runs them, traced once for batches of any size."""
        signature = {
            name: tf.TensorSpec([None, *feature.shape], tf.as_dtype(feature.dtype))
            for name, feature in with_lengths(self.spec).items()
        }

        def run(batch: Batch, seeds: tf.Tensor) -> Batch:
            batch = with_padded_axes(batch, self.spec)
            return dict(run_ops(self.ops, batch, seeds, training=self.training))

        return tf.function(
            run,
            input_signature=[signature, tf.TensorSpec([None], tf.int64)],
            autograph=False,
        )


def _rows_at_a_time(source: base.Source) -> int:
    row_bytes = sum(
        _UNKNOWN_ROW_BYTES
        if None in feature.shape or feature.dtype == STRING
        else math.prod(size or 0 for size in feature.shape) * feature.dtype.itemsize
        for feature in source.spec.values()
    )
    return min(max(_BATCH_BYTES // max(row_bytes, 1), 64 if row_bytes < 2**22 else 1), 4096)


class Scan:
    """Iterates over a source's sound rows. `whole` then says whether it came to the end."""

    def __init__(
        self,
        source: base.Source,
        ops: Sequence[Any],
        report: Report,
        what: str,
        *,
        training: bool = False,
    ) -> None:
        source = source.for_evaluation()
        self._rows = _rows_at_a_time(source)
        parts = source.stream_parts()
        # Streamed, remote or compressed shards need no local copy, for which there may be no room.
        streams = source.traits.streamed or getattr(parts, "compressed", False)
        self._window = Window(source, parts, self._rows) if parts and streams else None
        self._source = _Through(source if self._window is None else self._window, ops, training)
        self._report, self._what = report, what
        self._bad: dict[str, list[tuple[int, str]]] = {}
        self.whole = True

    def __iter__(self) -> Iterator[Rows]:
        reached = 0
        for indices in self._by_index() if self._window is None else self._by_shard(self._window):
            if sum(map(len, self._bad.values())) >= MOST_BAD_ROWS:
                self.whole = False
                break
            yield from self._sound(indices)
            reached += len(indices)
        self._report.examples += reached
        for check, bad in self._bad.items():
            self._add(check, bad, reached)
        if self._window is None and "damage" not in self._bad:
            try:
                self._source.check_intact()  # For damage that belongs to no row.
            except DamageError as error:
                self._report.add_error("damage", error)

    def _by_index(self) -> Iterator[np.ndarray]:
        with progress("Scanning", len(self._source)) as bar:
            for indices in base.index_batches(len(self._source), self._rows):
                yield indices
                bar.update(len(indices))

    def _by_shard(self, window: Window) -> Iterator[np.ndarray]:
        """A stream cannot go past damage, so this reports the first in each shard."""
        errors = []
        with progress("Scanning", sum(window.sizes), "B") as bar:
            for part, size in enumerate(window.sizes):
                try:
                    for indices in window.advance(part):
                        yield indices
                        bar.set_postfix_str(counted(len(window)), refresh=False)
                        bar.update(0)
                except tf.errors.OpError as error:
                    errors.append(as_error(error))
                bar.update(size)
        if errors:
            self._report.add(
                "damage",
                f"{len(errors):,} of {counted(len(window.sizes), 'shard')} in {self._what} cannot "
                f"be read to the end. The first: {errors[0]}",
                _FAULTS["damage"][1],
            )

    def _sound(self, indices: np.ndarray) -> Iterator[Rows]:
        seeds = hashing.fold(0, indices)
        try:
            rows = self._source.rows(indices, seeds)
        except DamageError as together:
            errors = damaged_rows(self._source, indices, seeds)
            if not errors:  # Each half is sound alone, so the rows disagree with one another.
                errors = {0: together}
            for position, error in sorted(errors.items()):
                bad = self._bad.setdefault(getattr(error, "check", "damage"), [])
                bad.append((int(indices[position]), str(error)))
            rest = np.delete(indices, list(errors))
            if len(rest):
                yield from self._sound(rest)
        else:
            yield rows

    def _add(self, check: str, bad: list[tuple[int, str]], reached: int) -> None:
        fault, remedy = _FAULTS[check]
        among = f"{'' if self.whole else 'the first '}{counted(reached)}"
        self._report.add(
            check,
            f"{len(bad):,} of {among} in {self._what} {fault}: {listed([i for i, _ in bad])}. "
            f"The first: {bad[0][1]}",
            remedy,
        )


def listed(indices: Sequence[int], most: int = 5) -> str:
    """Returns ascending indices as a few runs, such as "examples 3, 8 to 11"."""
    runs = np.split(np.asarray(indices), np.flatnonzero(np.diff(indices) != 1) + 1)
    words = [f"{run[0]}" if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs[:most]]
    noun = "example" if len(indices) == 1 else "examples"
    return f"{noun} {', '.join(words)}{' and more' if len(runs) > most else ''}"

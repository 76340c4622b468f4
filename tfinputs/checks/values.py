"""Checks of the values themselves: NaN, labels out of range, and integers too wide for a TPU."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from tfinputs.checks.labels import class_names, vocabulary_sizes
from tfinputs.checks.report import Job, Report, counted
from tfinputs.checks.scan import Rows
from tfinputs.errors import ConfigError
from tfinputs.sources.base import Source


@dataclasses.dataclass
class _Tally:
    """How many rows have some fault, and the first of them."""

    first: int
    value: float
    count: int = 0


def _tally(
    tallies: dict[str, _Tally], name: str, rows: Rows, values: np.ndarray, wrong: np.ndarray
) -> None:
    if wrong.any():
        where = np.flatnonzero(wrong.reshape(len(wrong), -1).any(axis=1))
        first = _Tally(int(rows.indices[where[0]]), values[wrong].flat[0].item())
        tallies.setdefault(name, first).count += len(where)


class NotFinite:
    """Finds NaN and infinity in what the model gets, and tells the data's from the ops'."""

    def __init__(self) -> None:
        self._found: dict[str, _Tally] = {}
        self._stored = False

    def see(self, rows: Rows) -> None:
        for name, values in rows.finished.items():
            wrong = _not_finite(values)
            if wrong.any():
                _tally(self._found, name, rows, values, wrong)
                self._stored |= any(_not_finite(array).any() for array in rows.decoded.values())

    def conclude(self, report: Report) -> None:
        for name, tally in self._found.items():
            report.add(
                "nan",
                f"{name!r} has NaN or infinity in {counted(tally.count)}, first {tally.value} in "
                f"example {tally.first}{'' if self._stored else ', made by the ops'}.",
                "Correct the values, or drop those examples with source.filter. A single NaN "
                "spoils every weight that it reaches."
                if self._stored
                else "The stored values are finite: look for a division by 0 or a narrow dtype.",
            )


def _not_finite(values: np.ndarray) -> np.ndarray:
    is_float = values.dtype.kind in "fc" or values.dtype.name == "bfloat16"
    return ~np.isfinite(values) if is_float else np.zeros(0, bool)


class LabelRange:
    """Finds labels that are not whole numbers from 0 to the number of classes, less one."""

    def __init__(self, source: Source, labels: Sequence[str], job: Job) -> None:
        self._classes = {name: len(known) for name, known in class_names(source).items() if known}
        self._classes.update(vocabulary_sizes(source))
        if job.num_classes is not None:
            if not labels:
                raise ConfigError("--num_classes needs to know the label. Name it with --label.")
            self._classes.update(dict.fromkeys(labels, job.num_classes))
        self._asked = labels if job.num_classes is not None else ()
        self._found: dict[str, _Tally] = {}
        self._seen: set[str] = set()

    def see(self, rows: Rows) -> None:
        for name, classes in self._classes.items():
            values = rows.finished.get(name)
            stored = rows.decoded.get(name)
            if stored is not None and (values is None or values.ndim > stored.ndim):
                values = stored  # Renamed, or made one-hot.
            if values is not None and values.dtype.kind in "biuf":
                self._seen.add(name)
                wrong = (values < 0) | (values >= classes)
                if values.dtype.kind == "f" and values.shape[1:] != (classes,):  # Not soft labels.
                    wrong |= values != np.floor(values)
                _tally(self._found, name, rows, values, wrong)
            elif name in self._asked:
                raise ConfigError(
                    f"--num_classes needs a numeric label, and {name!r} is none. Name one of "
                    f"{', '.join(map(repr, rows.finished))} with --label."
                )

    def conclude(self, report: Report) -> None:
        if not self._seen:
            report.skip("give --num_classes", "labels")
        for name, tally in self._found.items():
            classes = self._classes[name]
            remedy = "Correct the labels, or the number of classes."
            if tally.value == classes:
                remedy = "If the labels count from 1, subtract 1. Otherwise add the missing class."
            elif tally.value == -1:
                remedy = "-1 usually means unlabelled: use another split, or source.filter."
            report.add(
                "labels",
                f"{name!r} is not a class from 0 to {classes - 1} in {counted(tally.count)}, first "
                f"{tally.value} in example {tally.first}.",
                remedy,
            )


class TooWide:
    """Finds uint64 values that int64, a TPU's widest integer, cannot hold."""

    def __init__(self) -> None:
        self._found: dict[str, _Tally] = {}

    def see(self, rows: Rows) -> None:
        for name, values in rows.finished.items():
            if values.dtype == np.uint64:
                _tally(self._found, name, rows, values, values >= np.uint64(2**63))

    def conclude(self, report: Report) -> None:
        for name, tally in self._found.items():
            report.add(
                "tpu",
                f"{name!r} exceeds int64, a TPU's widest integer, in {counted(tally.count)}, first "
                f"{tally.value} in example {tally.first}.",
                "Leave it out with ops.Select or the source's `features`.",
            )

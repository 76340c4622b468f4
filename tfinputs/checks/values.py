"""Checks of the values themselves: NaN, missing labels, and labels out of range."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from tfinputs.checks.labels import class_names, vocabulary_sizes
from tfinputs.checks.report import JobFacts, Report, counted
from tfinputs.checks.scan import ScannedRows
from tfinputs.errors import ConfigError
from tfinputs.sources.base import Source
from tfinputs.spec import Arrays, length_key


@dataclasses.dataclass
class _Tally:
    """How many rows have some fault, and the first of them."""

    first: int
    value: float
    count: int = 0


def _tally(
    tallies: dict[str, _Tally], name: str, rows: ScannedRows, values: np.ndarray, wrong: np.ndarray
) -> None:
    if wrong.any():
        where = np.flatnonzero(wrong.reshape(len(wrong), -1).any(axis=1))
        first = _Tally(int(rows.indices[where[0]]), values[wrong].flat[0].item())
        tallies.setdefault(name, first).count += len(where)


class NotFinite:
    """Finds NaN and infinity in what the model gets, and tells the data's from the ops'."""

    def __init__(self, where: str = "") -> None:
        self._found: dict[str, _Tally] = {}
        self._stored = False
        self._where = where

    def see(self, rows: ScannedRows) -> None:
        for name, values in rows.transformed.items():
            wrong = _not_finite(values)
            if wrong.any():
                _tally(self._found, name, rows, values, wrong)
                self._stored |= any(_not_finite(array).any() for array in rows.decoded.values())

    def conclude(self, report: Report) -> None:
        origin = "" if self._stored else ", made by the ops"
        for name, tally in self._found.items():
            report.add(
                "nan",
                f"{name!r}{self._where} has NaN or infinity in {counted(tally.count)}, first "
                f"{tally.value} in example {tally.first}{origin}.",
                "Correct the values, or drop those examples with source.filter. A single NaN "
                "spoils every weight that it reaches."
                if self._stored
                else "The stored values are finite: look for a division by 0 or a narrow dtype.",
            )


def _not_finite(values: np.ndarray) -> np.ndarray:
    is_float = values.dtype.kind in "fc" or values.dtype.name == "bfloat16"
    return ~np.isfinite(values) if is_float else np.zeros(0, bool)


def _padding(name: str, batch: Arrays, values: np.ndarray) -> np.ndarray:
    """Returns where a list of labels is padded, which `PadOrTrim` may do with any value."""
    lengths = batch.get(length_key(name))
    if lengths is None or values.ndim < 2:
        return np.zeros((), bool)
    padding = np.zeros(values.shape, bool)
    for axis, sizes in enumerate(lengths.reshape(len(values), -1).T, 1):
        beyond = np.arange(values.shape[axis]) >= sizes[:, None]
        padding |= np.expand_dims(beyond, [a for a in range(1, values.ndim) if a != axis])
    return padding


def _lacking(name: str, rows: ScannedRows) -> np.ndarray:
    """Returns which rows lack a feature, as TFDS and TFRecords mark that."""
    batch, none = rows.decoded, np.zeros(len(rows.indices), bool)
    if f"{name}/present" in batch:
        return ~batch[f"{name}/present"].astype(bool)
    if length_key(name) not in batch or batch[name].dtype.kind not in "if":
        return none
    # An empty list is padded with zeros, and a missing value is -1 or NaN.
    empty = ~batch[length_key(name)].reshape(len(none), -1).any(axis=1)
    return np.asarray(empty & batch[name].any(axis=tuple(range(1, batch[name].ndim))))


class MissingLabels:
    """Finds examples that lack a label. That takes no number of classes."""

    def __init__(self, labels: Sequence[str], where: str = "") -> None:
        self._labels, self._where = labels, where
        self._found: dict[str, _Tally] = {}

    def see(self, rows: ScannedRows) -> None:
        for name in self._labels:
            lacking = _lacking(name, rows)
            _tally(self._found, name, rows, lacking, lacking)

    def conclude(self, report: Report) -> None:
        for name, tally in self._found.items():
            report.add(
                "labels",
                f"{name!r}{self._where} is missing in {counted(tally.count)}, first in example "
                f"{tally.first}.",
                "Label those examples, or drop them with source.filter or a `select` step.",
            )


class LabelRange:
    """Finds labels that are not whole numbers from 0 to the number of classes, less one."""

    def __init__(
        self, source: Source, labels: Sequence[str], job: JobFacts, where: str = ""
    ) -> None:
        self._labels, self._where = labels, where
        named = {name: known for name, known in class_names(source).items() if known}
        self._classes = {name: max(known) + 1 for name, known in named.items()}
        self._classes.update(vocabulary_sizes(source))
        if job.num_classes is not None:
            if not labels:
                raise ConfigError("--num_classes needs to know the label. Name it with --label.")
            self._classes.update(dict.fromkeys(labels, job.num_classes))
        self._asked = labels if job.num_classes is not None else ()
        # An enum's numbers may start anywhere and have gaps.
        self._listed = {
            name: sorted(known)
            for name, known in named.items()
            if sorted(known) != list(range(len(known))) and name not in self._asked
        }
        self._found: dict[str, _Tally] = {}
        self._seen: set[str] = set()

    def see(self, rows: ScannedRows) -> None:
        for name, classes in self._classes.items():
            batch, stored = rows.transformed, rows.decoded.get(name)
            if stored is not None and (name not in batch or batch[name].ndim > stored.ndim):
                batch = rows.decoded  # Renamed, or made one-hot.
            values = batch.get(name)
            if values is not None and values.dtype.kind in "biuf":
                self._seen.add(name)
                wrong = (values < 0) | (values >= classes)
                if values.dtype.kind == "f" and values.shape[1:] != (classes,):  # Not soft labels.
                    wrong |= values != np.floor(values)
                if name in self._listed:
                    wrong = ~np.isin(values, self._listed[name])
                if name not in self._labels:
                    wrong &= values != -1  # An attribute may well be unknown.
                wrong[_lacking(name, rows)] = False  # `MissingLabels` reports those.
                _tally(self._found, name, rows, values, wrong & ~_padding(name, batch, values))
            elif name in self._asked:
                raise ConfigError(
                    f"--num_classes needs a numeric label, and {name!r} is none. Name one of "
                    f"{', '.join(map(repr, rows.transformed))} with --label."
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
            among = (
                f"of {self._listed[name]}" if name in self._listed else f"from 0 to {classes - 1}"
            )
            report.add(
                "labels",
                f"{name!r}{self._where} is not a class {among} in "
                f"{counted(tally.count)}, first {tally.value} in example {tally.first}.",
                remedy,
            )

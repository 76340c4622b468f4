"""Checks of the values themselves: NaN, missing labels, and labels out of range."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfinputs.checks.labels import class_names, vocabulary_sizes
from tfinputs.checks.report import JobFacts, Report, counted
from tfinputs.checks.scan import ScannedRows
from tfinputs.dense.arrays import padding_of
from tfinputs.errors import ConfigError
from tfinputs.sources.base import Source
from tfinputs.spec import Arrays, length_key


def _not_finite(values: np.ndarray) -> np.ndarray:
    is_float = values.dtype.kind in "fc" or values.dtype.name == "bfloat16"
    return ~np.isfinite(values) if is_float else np.zeros(0, bool)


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


class Values:
    """Finds NaN and infinity in what the model gets, and labels that are missing or no class."""

    def __init__(self, source: Source, labels: Sequence[str], job: JobFacts, where: str) -> None:
        self._spec, self._where = source.spec, where
        self._required = () if job.allow_unlabelled else labels  # Those that no example may lack.
        self._asked = labels if job.num_classes is not None else ()
        if job.num_classes is not None and not labels:
            raise ConfigError("--num_classes needs to know the label. Name it with --label.")
        # A range for each feature, or a list: an enum's numbers may start anywhere and have gaps.
        self._classes: dict[str, Sequence[int]] = {
            name: range(len(known)) if sorted(known) == [*range(len(known))] else sorted(known)
            for name, known in class_names(source).items()
            if known
        }
        sizes = {**vocabulary_sizes(source), **dict.fromkeys(self._asked, job.num_classes or 0)}
        self._classes.update({name: range(size) for name, size in sizes.items()})
        # By fault and feature: how many rows have it, and the first of them with its value.
        self._counts: collections.Counter[tuple[str, str]] = collections.Counter()
        self._first: dict[tuple[str, str], tuple[int, Any]] = {}
        self._stored_nan = self._saw_classes = False

    def _tally(self, fault: str, name: str, rows: ScannedRows, values: Any, wrong: Any) -> None:
        if wrong.any():
            where = rows.indices[wrong.reshape(len(wrong), -1).any(axis=1)]
            self._first.setdefault((fault, name), (where[0], values[wrong].flat[0].item()))
            self._counts[fault, name] += len(where)

    def see(self, rows: ScannedRows) -> None:
        for name, values in rows.transformed.items():
            if (wrong := _not_finite(values)).any():
                self._tally("nan", name, rows, values, wrong)
                self._stored_nan |= any(_not_finite(x).any() for x in rows.decoded.values())
        for name in self._required:
            self._tally("missing", name, rows, lacking := _lacking(name, rows), lacking)
        for name, classes in self._classes.items():
            batch, stored = rows.transformed, rows.decoded.get(name)
            if stored is not None and (name not in batch or batch[name].ndim > stored.ndim):
                batch = rows.decoded  # Renamed, or made one-hot.
            if name in batch and batch[name].dtype.kind in "biuf":
                self._saw_classes = True
                wrong = self._outside(name, batch, classes)
                wrong[_lacking(name, rows)] = False
                self._tally("range", name, rows, batch[name], wrong)
            elif name in self._asked:
                raise ConfigError(
                    f"--num_classes needs a numeric label, and {name!r} is none. Name one of "
                    f"{', '.join(map(repr, rows.transformed))} with --label."
                )

    def _outside(self, name: str, batch: Arrays, classes: Sequence[int]) -> np.ndarray:
        values, count = batch[name], len(classes)
        wrong = (values < 0) | (values >= count)
        if not isinstance(classes, range):
            wrong = ~np.isin(values, classes)
        elif values.dtype.kind == "f" and values.shape[1:] != (count,):  # Not soft labels.
            wrong |= values != np.floor(values)
        if name not in self._required:
            wrong &= values != -1  # An attribute may well be unknown.
        return wrong & ~padding_of(name, batch, self._spec)  # `PadOrTrim` pads with any value.

    def conclude(self, report: Report) -> None:
        if not self._saw_classes:
            report.skip("give --num_classes", "labels")
        for (fault, name), (first, value) in self._first.items():
            examples = counted(self._counts[fault, name])
            found = f"in {examples}, first {value} in example {first}"
            if fault == "missing":
                problem = f"is missing in {examples}, first in example {first}"
                remedy = "Label those examples, or drop them with source.filter or a `select` step."
            elif fault == "nan" and self._stored_nan:
                problem = f"has NaN or infinity {found}"
                remedy = (
                    "Correct the values, or drop those examples with source.filter. A single NaN "
                    "spoils every weight that it reaches."
                )
            elif fault == "nan":
                problem = f"has NaN or infinity {found}, made by the ops"
                remedy = "The stored values are finite: look for a division by 0 or a narrow dtype."
            else:
                known = self._classes[name]
                among = f"from 0 to {known[-1]}" if isinstance(known, range) else f"of {known}"
                problem = f"is not a class {among} {found}"
                remedy = "Correct the labels, or the number of classes."
                if value == known[-1] + 1:
                    remedy = "If the labels count from 1, subtract 1. Otherwise add the class."
                elif value == -1:
                    remedy = "-1 usually means unlabelled: use another split, or source.filter."
            check = "nan" if fault == "nan" else "labels"
            report.add(check, f"{name!r}{self._where} {problem}.", remedy)

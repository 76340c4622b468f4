"""Compares training and evaluation data: their features and classes, and examples in both."""

from __future__ import annotations

import array
import hashlib
import math
from collections.abc import Sequence

import numpy as np

from tfinputs.checks.labels import numbered
from tfinputs.checks.report import Report, counted
from tfinputs.checks.scan import ScannedRows
from tfinputs.dense.arrays import unstack
from tfinputs.errors import DataError
from tfinputs.sources import mixture, origins
from tfinputs.sources.base import Source
from tfinputs.sources.hdf5.source import HDF5
from tfinputs.sources.numbering import first_conflict
from tfinputs.sources.patches import Patches, Tiles
from tfinputs.sources.windows import Windows
from tfinputs.sources.wrapper import leaves
from tfinputs.spec import STRING, Feature, Spec

_CONTENT_VALUES = 16  # An array of at least so many numbers is content, not an id or a label.
_SCAN_ROWS = 1000  # HDF5 files of fewer rows are each a scan or an episode. Shards have more.


def _agree(one: Feature, other: Feature) -> bool:
    """An axis that is inferred from samples may be fixed in one sample and vary in another."""
    if one.dtype != other.dtype or len(one.shape) != len(other.shape):
        return False
    return all(a == b or None in (a, b) for a, b in zip(one.shape, other.shape, strict=True))


def compare_specs(training: Spec, evaluation: Spec, report: Report) -> bool:
    """Reports each feature that differs, and returns whether none does."""
    before = len(report.findings)
    for name in {**training, **evaluation}:
        one, other = training.get(name), evaluation.get(name)
        if one is None or other is None or not _agree(one, other):
            report.add(
                "schema",
                f"{name!r} is {one or 'missing'} in the training data and {other or 'missing'} in "
                "the evaluation data.",
                "Write both alike, or pick the features they share with `features`.",
            )
    return len(report.findings) == before


def compare_classes(training: Source, evaluation: Source, report: Report) -> None:
    """Reports features whose numbers stand for other classes or tokens in the evaluation data."""
    trained, evaluated = numbered(training), numbered(evaluation)
    for name in filter(evaluated.__contains__, trained):
        ours, theirs = trained[name], evaluated[name]
        if (n := first_conflict(ours, theirs)) is not None:
            report.add(
                "labels",
                f"In {name!r}, {n} stands for {ours.get(n, 'nothing')!r} in the training data and "
                f"for {theirs[n]!r} in the evaluation data.",
                "Write both with one list of classes, or one vocabulary.",
            )


def compare_parts(training: Source, evaluation: Source, report: Report) -> None:
    """Reports episodes, scans and the like that give examples to both sides."""
    is_cut = any(isinstance(x, (Windows, Patches, Tiles)) for x in mixture.within(training))
    files = [leaf for leaf in leaves(training) if isinstance(leaf, HDF5)]
    if not (is_cut or files or any(not leaf.stream_parts() for leaf in leaves(training))):
        return  # The files of records are mere shards.
    try:
        shared = sorted(origins.used_parts(training) & origins.used_parts(evaluation))
    except DataError:  # The scan reports what cannot be read.
        return
    parts, noun, group = (
        [f"{name} of {file}" for file, name in shared if name],
        "part",
        origins.PART,
    )
    # One file on both sides is a plain split of rows, or the place of a cut in time.
    if not parts and len(shared) > 1 and (is_cut or files):
        parts, noun, group = [file for file, _ in shared], "file", origins.FILE
        rows = np.concatenate([np.diff(leaf.part_table().starts) for leaf in leaves(training)])
        if not is_cut and np.median(rows) >= _SCAN_ROWS:
            report.unseen.append(
                f"Whether the {len(parts):,} files that are on both sides are mere shards. If each "
                "is one scan or subject, partition by file."
            )
            return
    if parts:
        report.add(
            "overlap",
            f"Both training and evaluation have examples of {counted(len(parts), noun)}, first "
            f"{parts[0]}. The rows of one episode or scan are nearly alike.",
            "Scores will look better than they are. Split with "
            f"source.with_origin().partition(fraction, group={group!r}).",
            places=parts,
        )


def content_names(training: Spec, evaluation: Spec, labels: Sequence[str]) -> list[str]:
    """Returns the features that make two examples the same: a copy may get a new id or label."""
    shared = [n for n in training if n in evaluation and _agree(training[n], evaluation[n])]
    inputs = [name for name in shared if name not in labels] or shared
    arrays = [
        name
        for name in inputs
        if training[name].dtype != STRING
        and len(training[name].shape) > (1 if None in training[name].shape else 0)
        and math.prod(size or _CONTENT_VALUES for size in training[name].shape) >= _CONTENT_VALUES
    ]
    return arrays or [name for name in inputs if not _is_id(name)] or inputs


def _is_id(name: str) -> bool:
    word = name.lower().replace("_", "/").rsplit("/", 1)[-1]
    return word in ("id", "index", "idx", "key", "name", "filename", "path") or name.startswith(
        "origin/"
    )


class Digests:
    """64 bits of a hash of each example's content."""

    def __init__(self, spec: Spec, names: Sequence[str]) -> None:
        self.spec = {name: spec[name] for name in names}
        self.indices, self.digests = array.array("q"), array.array("Q")

    def see(self, rows: ScannedRows) -> None:
        columns = [unstack(name, feature, rows.decoded) for name, feature in self.spec.items()]
        for values in zip(*columns, strict=True):
            digest = hashlib.sha256()
            for value in (np.asarray(v, STRING if isinstance(v, bytes) else None) for v in values):
                for part in value.flat if value.dtype == STRING else [value.tobytes()]:
                    digest.update(repr((value.shape, len(part))).encode())
                    digest.update(part)
            self.digests.frombytes(digest.digest()[:8])
        self.indices.extend(rows.indices.tolist())


def compare(training: Digests, evaluation: Digests, report: Report) -> None:
    trained, evaluated = np.asarray(training.digests), np.asarray(evaluation.digests)
    shared = np.flatnonzero(np.isin(evaluated, trained))
    if len(shared):
        twin = training.indices[np.argmax(trained == evaluated[shared[0]])]
        report.add(
            "overlap",
            f"{len(shared):,} of {counted(len(evaluated))} for evaluation "
            f"({len(shared) / len(evaluated):.2%}) also occur in training, with the same "
            f"{', '.join(map(repr, training.spec))}; the first is example "
            f"{evaluation.indices[shared[0]]}, equal to training example {twin}.",
            "Scores will look better than they are. Remove the copies from one side, or split with "
            "source.partition(group=...), which keeps related examples together.",
        )

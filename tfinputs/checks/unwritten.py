"""Finds rows of HDF5 files that were never written, and so read as the fill value."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from tfinputs.checks.report import Report, counted
from tfinputs.errors import DataError
from tfinputs.sources.base import Source
from tfinputs.sources.wrapper import leaves

if TYPE_CHECKING:
    import h5py

_CHECK = "unwritten"
_SAMPLES = 32  # ScannedRows that show how usual a blank one is.
_STEP_BYTES = 2**24
_FEWEST_VALUES = 8  # In a row. A few zeros, such as a label, are ordinary.
_CHANCE = 0.05  # Blank rows at the end are reported if so many are less likely than this.


def _blank(dataset: h5py.Dataset, rows: slice | list[int]) -> np.ndarray:
    """Returns whether each of `rows` holds nothing but the fill value."""
    values = dataset[rows]
    fill = np.frombuffer(np.array(dataset.fillvalue, values.dtype).tobytes(), np.uint8)
    return (values.view(np.uint8).reshape(len(values), -1, len(fill)) == fill).all(axis=(1, 2))


def _blank_from(dataset: h5py.Dataset) -> int:
    """Returns where the blank rows at the end begin. Reads little more than those."""
    end, step = len(dataset), 1
    while end:
        blank = _blank(dataset, slice(max(end - step, 0), end))
        if not blank.all():
            return end - int(blank[::-1].argmin())
        end -= len(blank)
        step = min(2 * step, max(1, _STEP_BYTES * len(dataset) // dataset.nbytes))
    return 0


def _blank_end(datasets: list[h5py.Dataset]) -> int | None:
    """Returns the row from which all `datasets` are blank, if that is unlikely to be chance.

    HDF5 does not record which rows of a contiguous dataset, or of a stored chunk, were written.
    """
    rows = len(datasets[0])
    if sum(dataset.size for dataset in datasets) < _FEWEST_VALUES * rows:
        return None
    start = max(map(_blank_from, datasets))
    if start in (0, rows):
        return None
    sample = np.unique(np.linspace(0, start - 1, _SAMPLES).astype(int)).tolist()
    blank = np.all([_blank(dataset, sample) for dataset in datasets], axis=0)
    return start if ((blank.sum() + 1) / (len(sample) + 2)) ** (rows - start) < _CHANCE else None


def _findings(file: str, paths: list[str]) -> Iterator[tuple[int, str]]:
    """Yields the first unwritten row and an account of it."""
    from tfinputs.sources.hdf5 import unwritten
    from tfinputs.sources.hdf5.opening import opened

    with opened(file) as tree:
        datasets = {path: tree[path.encode("utf-8", "surrogateescape")] for path in paths}
        runs = {path: unwritten.written(dataset) for path, dataset in datasets.items()}
        rows = {path: sum(map(len, found)) for path, found in runs.items()}
        # A sparse mask is by design if it declares its fill value and its examples exist.
        exist = any(rows[path] == len(datasets[path]) for path in paths)
        for path, dataset in datasets.items():
            if rows[path] < len(dataset) and not (exist and unwritten.declares_fill(dataset)):
                first = runs[path][0].stop if runs[path] and not runs[path][0].start else 0
                missing = counted(len(dataset) - rows[path], "row")
                yield first, f"{path!r} in {file} has {missing} never written, first row {first}"
                return
        numbers = [d for d in datasets.values() if d.dtype.kind in "biufc" and d.size]
        if len(set(map(len, numbers))) != 1:
            return
        # A writer may store all the labels first, and then stop among the images.
        largest = max(numbers, key=lambda dataset: dataset.nbytes)
        alone = len(numbers) > 1 and not unwritten.declares_fill(largest)
        for what, these in [
            (file, numbers),
            *[(f"{largest.name[1:]!r} in {file}", [largest])] * alone,
        ]:
            if (start := _blank_end(these)) is not None:
                yield start, f"{what} is blank from row {start} to its end, as if never written"
                return


def report(source: Source, report: Report) -> None:
    """Adds a finding for each HDF5 file under `source` that has rows which were never written."""
    from tfinputs.sources.hdf5.source import HDF5

    sources = [part for part in leaves(source) if isinstance(part, HDF5)]
    files = collections.defaultdict(list)
    for part in sources:
        for dataset in () if part.allow_unwritten else part.stored_datasets():
            files[dataset.file].append(dataset.path)
    if not files:
        report.skip("allow_unwritten is set" if sources else "the data is not HDF5", _CHECK)
    for file, paths in files.items():
        try:
            found = list(_findings(file, paths))
        except DataError:  # The scan reports what cannot be read.
            report.skip("some rows cannot be read", _CHECK)
            continue
        for first, problem in found:
            report.add(
                _CHECK,
                f"{problem}; such rows read as the fill value.",
                f"Finish writing the file from row {first}. If the rows are meant so, or you leave "
                "them out with source.select, pass allow_unwritten=True.",
            )

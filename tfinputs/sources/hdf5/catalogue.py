"""Opens each file once, and notes as plain data all that reading its parts needs.

The result is what the cache and the shared index hold, so a change to it needs a new `KIND`. It is
arrays of numbers and names, and under "about" the bytes of some JSON.
"""

from __future__ import annotations

import collections
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tfinputs._process import check_cancelled, progress
from tfinputs.errors import ConfigError, DataError, choices
from tfinputs.sources import layouts
from tfinputs.sources.array_features import (
    ArrayColumn,
    Entry,
    choose_columns,
    common_length,
    entries,
    without_side_tables,
)
from tfinputs.sources.hdf5 import anndata, conventions, coordinates, remote, tree
from tfinputs.sources.hdf5.agreement import Agreement
from tfinputs.sources.hdf5.columnar import DatasetsWriter
from tfinputs.sources.hdf5.constants import ConstantWriter
from tfinputs.sources.hdf5.datasets import StoredDataset
from tfinputs.sources.hdf5.open_part import OpenPart
from tfinputs.sources.hdf5.opening import is_matlab, pinned
from tfinputs.sources.hdf5.parts import PartFinder
from tfinputs.sources.parts import PartTable
from tfinputs.sources.read_plans import starts_of
from tfinputs.spec import Arrays
from tfinputs.storage.files import Files

KIND = "hdf5-catalogue-v2"

_AHEAD = 64  # Remote files whose first blocks are fetched together.


class Request(NamedTuple):
    """The arguments of `HDF5` that decide what is read, as JSON."""

    features: list[tuple[str, str]] | None
    parts: list[str] | None
    whole: bool
    unpack: bool
    missing: dict[str, float]
    transpose: bool | list[str] | None
    allow_unwritten: bool


def member_key(path: str, member: str) -> str:
    """Returns the name among a catalogue's arrays of one member of the sparse matrix `path`."""
    return f"{path}\0{member}"


def _found_columns(
    catalog: OpenPart, notes: list[str], from_matlab: bool
) -> dict[str, ArrayColumn]:
    """Returns the columns of a part for which no features are named, side tables included."""

    def arrays() -> dict[str, Entry]:
        return entries(catalog, (column.array for column in chosen.values()))

    def without(paths: list[str], why: str) -> dict[str, ArrayColumn]:
        kept = {name: column for name, column in chosen.items() if column.array not in paths}
        notes.extend(f"{path!r} is left out: {why}." for path in paths if kept)
        return kept or chosen

    if catalog.paths() == ["."]:
        return choose_columns(catalog, [("data", ".")], notes)
    readable = entries(catalog, catalog.paths())
    layouts.check_not_sparse(catalog.name, readable)
    if not (catalog.complete and anndata.is_anndata(catalog.file)):
        layouts.check_not_in_parts(catalog.name, readable, catalog.complete, catalog.part)
    chosen = choose_columns(catalog, None, notes)
    if catalog.whole:
        return chosen
    fixed = coordinates.off_axis({path: catalog.dataset(path) for path in arrays()})
    chosen = without(fixed, "its first dimension is not that of the examples")
    scalars = [path for path, entry in arrays().items() if entry.shape == (1, 1)]
    return without(scalars * from_matlab, "it is a single value")


def _check_written(dataset: StoredDataset, is_alone: bool) -> None:
    """Raises if a writer stopped before the end of a dataset."""
    if (first := dataset.stopped_at) is None:
        return
    stored = dataset.as_stored()
    height = (stored.chunks or (1,))[0]  # The last stored chunk may itself be only partly written.
    sure = max(0, first - height * (height > 1))
    keep = f" and keep the rows before with .select(range({sure}))"
    raise DataError(
        f"Rows {first:,} to {stored.entry.shape[0] - 1:,} of {dataset} were never written, and "
        "would read as zeros. Finish writing the file; or pass "
        f"allow_unwritten=True{keep * (is_alone and sure > 0)}."
    )


class _Scan:
    """Is shown each part. The first decides the features."""

    def __init__(self, request: Request, first: OpenPart, is_alone: bool) -> None:
        self._request, self._is_alone, self._notes = request, is_alone, list[str]()
        self._from_matlab = is_matlab(first.file, first.filename)
        self._own_names = tree.attribute(first.file, "class_names") is not None
        chosen = self._choose(first)
        paths = dict.fromkeys(column.array for column in chosen.values())
        self._constants = {
            path: (ConstantWriter(path), first.is_attribute(path))
            for path in paths
            if first.is_constant(path)
        }
        self._paths = [path for path in paths if path not in self._constants]
        if not (self._paths or request.whole):
            raise DataError(
                f"{next(iter(paths))!r} in {first.name} is a single value, with no axis of "
                "examples; it is in `metadata`. To have it in each example, name a dataset with "
                "rows beside it, or pass whole=True."
            )
        known = [path.strip("/") for path in self._paths]
        for path in request.transpose if isinstance(request.transpose, list) else ():
            if path not in known:
                raise ConfigError(
                    f"transpose names {path!r}, which is not read. {choices(path, known)}"
                )
        for name in request.missing:
            if name not in chosen:
                raise ConfigError(f"missing names {name!r}, no feature. {choices(name, chosen)}")
        self._agreement = Agreement(chosen, self._constants, request.unpack, request.missing)
        self._writers: dict[str, DatasetsWriter] = collections.defaultdict(DatasetsWriter)
        self._linked: dict[str, None] = {}
        self._sizes: list[int] = []

    def _choose(self, catalog: OpenPart) -> dict[str, ArrayColumn]:
        def arrays() -> dict[str, Entry]:
            found = entries(catalog, (column.array for column in chosen.values()))
            return {path: entry for path, entry in found.items() if entry.shape}

        pairs = self._request.features
        if pairs is None:
            chosen = _found_columns(catalog, self._notes, self._from_matlab)
        else:
            chosen = choose_columns(catalog, pairs, self._notes)
        if catalog.whole:
            return chosen
        if self._from_matlab and self._request.transpose is None and arrays():
            conventions.check_matlab_axes(
                catalog.name, {path: entry.shape for path, entry in arrays().items()}
            )
        if pairs is None:
            chosen = without_side_tables(catalog, chosen, self._notes)
            common_length(catalog, chosen)
            layouts.check_one_split(catalog.name, arrays())
        return chosen

    def _note(self, catalog: OpenPart, key: str, path: str, joined: bool) -> StoredDataset:
        found = catalog.locate(path, joined)
        for dataset in found:
            if not self._request.allow_unwritten:
                _check_written(dataset, self._is_alone and len(found) == 1 and not joined)
            place = tree.inside(catalog.part, path)
            self._writers[key].add(len(self._sizes), dataset, catalog.filename, place)
            self._linked.update((file, None) for file in dataset.files if file != catalog.filename)
        return found[0]

    def add(self, catalog: OpenPart) -> None:
        for path, (writer, is_attribute) in self._constants.items():
            writer.add(catalog.constant(path, is_attribute), catalog.name)
        size = self._agreement.add(catalog)
        for path in self._paths:
            if self._note(catalog, path, path, False).sparse:
                for member in anndata.SPARSE_MEMBERS:
                    self._note(catalog, member_key(path, member), f"{path}/{member}", True)
        self._sizes.append(size)

    def finish(self, files: Files, numbers: list[int], names: list[str]) -> Arrays:
        agreement, features = self._agreement, {}
        arrays = {
            "starts": starts_of(self._sizes),
            "variants": np.array(agreement.variants, np.int32),
        }
        parts = PartTable(arrays["starts"], files.paths, np.array(numbers), names)
        if self._request.parts is not None:
            arrays |= {
                "files": np.array(numbers, np.int32),
                "names": np.array([*map(tree.encoded, names)]),
            }
        for path, (writer, _) in self._constants.items():
            features[path], values = writer.finish(parts)
            arrays |= {f"{name}:{path}": array for name, array in values.items()}
        for path, datasets in self._writers.items():
            arrays |= {f"{name}:{path}": array for name, array in datasets.finish().items()}
        columns = agreement.columns(features)
        # The file's own attribute of that name keeps its place, as long as it is true.
        hidden = self._own_names and not agreement.class_names.keys() & set(agreement.changed)
        classes = {} if hidden else agreement.class_names
        about = {
            "columns": columns,
            "kinds": {path: datasets.kinds for path, datasets in self._writers.items()},
            "class_names": {name: list(table.items()) for name, table in classes.items()},
            "changed": agreement.changed,
            "notes": self._notes,
            "matlab": self._from_matlab,
            "linked": list(self._linked),
        }
        return {**arrays, "about": np.frombuffer(json.dumps(about).encode(), np.uint8)}


def _first_blocks(files: Files) -> Iterator[np.ndarray | None]:
    for start in range(0, len(files.paths), _AHEAD):
        numbers = range(start, min(start + _AHEAD, len(files.paths)))
        local = files.store.is_local
        yield from [None] * len(numbers) if local else remote.first_blocks(files, numbers)


def scan(files: Files, request: Request) -> Arrays:
    """Returns the catalogue of `files`, or raises if they make no source."""
    finder, found = PartFinder(request.parts), None
    is_alone = len(files.paths) == 1 and request.parts is None and not request.whole
    numbers, names = list[int](), list[str]()
    unit, total = ("parts", None) if request.parts else ("files", len(files.paths))
    with progress(f"Opening {unit}", total, unit) as bar:
        for number, first in enumerate(_first_blocks(files)):
            name = files.paths[number]
            with pinned(files, number, first) as file:
                for part in finder.within(file, name):
                    check_cancelled()
                    transposed = request.transpose or False
                    catalog = OpenPart(file, name, transposed, part, request.whole)
                    found = found or _Scan(request, catalog, is_alone)
                    found.add(catalog)
                    numbers.append(number)
                    names.append(part)
                    bar.update()
            if files.store.is_local:  # What was noted of a file must be what is pinned.
                files.check_unchanged(number)
    shown = files.paths[0] + " or the other files" * (len(files.paths) > 1)
    finder.check_all_met(shown)
    if found is None:
        raise DataError(f"parts={request.parts} lists no part of {shown}. Name other parts.")
    return found.finish(files, numbers, names)


def about(catalogue: Arrays) -> dict[str, Any]:
    return json.loads(catalogue["about"].tobytes())


def of_path(catalogue: Mapping[str, np.ndarray], path: str) -> Arrays:
    """Returns the arrays that describe the datasets or the constant at `path`."""
    split = ((key.partition(":"), array) for key, array in catalogue.items())
    return {name: array for (name, colon, owner), array in split if colon and owner == path}

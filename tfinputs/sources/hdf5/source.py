"""HDF5 files as a source."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfinputs._process import progress
from tfinputs.errors import ConfigError, DamageError, DataError, choices
from tfinputs.resources import Resources
from tfinputs.sources import columns
from tfinputs.sources.columns import Column, Features, Table
from tfinputs.sources.hdf5 import datasets, plans, tree
from tfinputs.sources.hdf5.opening import is_matlab, opened, recognises
from tfinputs.spec import Arrays
from tfinputs.storage.files import Files
from tfinputs.storage.paths import Paths, expand, is_remote

__all__ = ["HDF5", "recognises"]

_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5")


def _is_wanted(path: str) -> bool:
    """Also by name, so that a damaged file in a folder is an error, and not left out."""
    return is_remote(path) or path.lower().endswith(_SUFFIXES) or recognises(path)


def _check_alike(catalog: datasets.Catalog, chosen: Mapping[str, Column], first: str) -> None:
    """Raises unless a further file has the same features as the first."""
    for column in chosen.values():
        path = "/".join((column.array, *column.fields))
        entry = catalog.find(column.array)
        if entry is None:
            raise DataError(
                f"{catalog.name} lacks {path!r}, which {first} has. "
                f"{choices(path, catalog.paths())}"
            )
        found = entry.problem or columns.leaves(entry).get(column.fields, "has other fields")
        if found != column.feature:
            raise DataError(
                f"The files disagree: {path!r} is {column.feature!r} in {first}, but "
                f"{found if isinstance(found, str) else f'is {found!r}'} in {catalog.name}. Write "
                "them alike, or leave it out of `features`."
            )


class _Opened(Table):
    """What construction works out. Declared here, so that none of it is a dataclass field."""

    _given: list[str]
    _files: Files
    _arrays: dict[str, plans.Joined]
    _metadata: tree.Metadata


@dataclasses.dataclass(frozen=True, eq=False)
class HDF5(_Opened):
    """Datasets that share their first axis, in one HDF5 file or several.

    Attributes:
        paths: A file, a folder, a glob, or a list of them. Files are joined end to end.
        features: Paths of datasets, or a dict from feature names to paths. A column of a compound
            dataset is "table/column". None: the datasets that the file has.
        resources: The budgets from which each dataset's read plan is chosen.
    """

    paths: Paths
    _: dataclasses.KW_ONLY
    features: Features = None
    resources: Resources = dataclasses.field(default_factory=Resources)

    def __post_init__(self) -> None:
        listed = self.paths if isinstance(self.paths, (list, tuple)) else [self.paths]
        for path in listed:
            if isinstance(path, str) and is_remote(path.removeprefix("file://")):
                raise ConfigError(f"{path} is not a local file, as HDF5 needs. Copy or mount it.")
        given = Files(expand(self.paths, _is_wanted))
        chosen: dict[str, Column] = {}
        found: dict[str, list[datasets.Dataset]] = {}
        size, notes = 0, list[str]()
        with progress("Opening files", len(given.paths), "files") as bar:
            for name in given.paths:
                with opened(name) as file:
                    catalog = datasets.Catalog(file, name)
                    if chosen:
                        _check_alike(catalog, chosen, given.paths[0])
                    else:
                        chosen = self._choose(catalog, notes)
                    size += columns.common_length(catalog, chosen)
                    for path in dict.fromkeys(column.array for column in chosen.values()):
                        found.setdefault(path, []).extend(datasets.locate(file, name, path))
                bar.update()
        linked = [name for parts in found.values() for part in parts for name in part.files]
        files = Files(list(dict.fromkeys(given.paths + linked)))
        for number in range(len(given.paths)):  # What was noted of a file must be what is pinned.
            given.check_unchanged(number)
        arrays = plans.plan(found, files, self.resources)
        self._set(_given=given.paths, _files=files, _arrays=arrays, _metadata=tree.Metadata(files))
        notes += [plan.note for array in arrays.values() for plan in array.plans if plan.note]
        self._start(chosen, size, notes)

    def _choose(self, catalog: datasets.Catalog, notes: list[str]) -> dict[str, Column]:
        if self.features is not None:
            return columns.choose(catalog, self.features, notes)
        catalog.check_found()
        return columns.without_side_tables(catalog, columns.choose(catalog, None, notes), notes)

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The first file's attributes, as "path/of/node/name", and its scalar datasets."""
        return self._metadata

    def _read_array(self, array: str, indices: np.ndarray, wanted: dict[str, Column]) -> Arrays:
        return self._arrays[array].read(indices, wanted)

    def _plans(self) -> list[plans.Plan]:
        return [plan for array in self._by_array() for plan in self._arrays[array].plans]

    def _describe(self) -> str:
        more = f" and {len(self._given) - 1:,} more" if len(self._given) > 1 else ""
        return f"HDF5({os.path.basename(self._given[0])}{more})"

    def _check_whole(self) -> None:
        sizes = dict(zip(self._files.paths, self._files.sizes, strict=True))
        for plan in self._plans():
            for dataset in plan.stored.datasets:
                if dataset.offset is None:
                    continue
                end = dataset.offset + dataset.entry.shape[0] * dataset.entry.row_bytes
                if end > sizes[dataset.holder]:
                    raise DamageError(
                        f"{dataset.holder} is truncated: {dataset.path!r} ends at offset {end:,}, "
                        f"the file at {sizes[dataset.holder]:,}. Copy or write it again."
                    )

    def _is_in_memory(self) -> bool:
        return all(plan.name == "memory" for plan in self._plans())

    def _identity(self) -> Any:
        return ["HDF5", self._given, self._files.identities, self._column_identity()]

    def _layout(self) -> dict[str, Any]:
        described = [plan.describe() for plan in self._plans()]
        notes = [tree.MATLAB_NOTE] * is_matlab(self._given[0]) + self._notes
        return columns.layout("HDF5", self._files, described, notes)

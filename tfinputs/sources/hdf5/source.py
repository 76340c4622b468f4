"""HDF5 files as a source."""

from __future__ import annotations

import collections
import copy
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import h5py
import numpy as np

from tfinputs._process import progress
from tfinputs.errors import ConfigError, DamageError, DataError, choices
from tfinputs.resources import Resources
from tfinputs.sources import layouts
from tfinputs.sources.hdf5 import conventions, datasets, matlab, netcdf, tree, unwritten
from tfinputs.sources.hdf5.agreement import Agreement
from tfinputs.sources.hdf5.joined import Joined
from tfinputs.sources.hdf5.opening import check_closed, is_matlab, opened, recognises
from tfinputs.sources.hdf5.readers import NamedFiles
from tfinputs.sources.table import Table
from tfinputs.sources.table_features import (
    Entry,
    Features,
    TableColumn,
    choose_columns,
    common_length,
    entries,
    without_side_tables,
)
from tfinputs.spec import Arrays
from tfinputs.storage.files import Files
from tfinputs.storage.globs import expand, listed
from tfinputs.storage.listing import data_files
from tfinputs.storage.paths import Paths, local

__all__ = ["HDF5", "recognises"]

_OLDEST_LIBRARY = (1, 14, 3)
_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5")


def _is_wanted(path: str) -> bool:
    """Also by name, so that a damaged file in a folder is an error, and not left out."""
    return path.lower().endswith(_SUFFIXES) or recognises(path)


def _check_written(found: Mapping[str, list[datasets.StoredDataset]]) -> None:
    """Raises if a writer stopped before the end of a dataset."""
    for parts in found.values():
        for part in parts:
            if part.stopped_at is None:
                continue
            # The last stored chunk may itself be only partly written.
            height = (part.chunks or (1,))[0]
            sure = max(0, part.stopped_at - height * (height > 1))
            keep = f" and keep the rows before with .select(range({sure}))"
            raise DataError(
                f"Rows {part.stopped_at:,} to {part.entry.shape[0] - 1:,} of {part} were never "
                "written, and would read as zeros. Finish writing the file; or pass "
                f"allow_unwritten=True{keep * (len(parts) == 1 and sure > 0)}."
            )


@dataclasses.dataclass(frozen=True, eq=False)
class HDF5(Table):
    """Datasets that share their first axis, in one HDF5 file or several.

    Attributes:
        paths: A file, a folder, a glob, or a list of them. Files are joined end to end.
        features: Paths of datasets, or a dict from feature names to paths. A column of a compound
            dataset is "table/column". None: the datasets that the file has.
        unpack: Whether to give the values that a file means: netCDF's packed, unsigned and missing
            values decoded, and classes numbered alike in all files. False: the stored values.
        transpose: True, or paths of datasets, to reverse their axes, so that MATLAB's rows are the
            examples. None is like False, but refuses MATLAB arrays that seem to need it.
        allow_unwritten: Whether rows at the end that were never written may read as zeros.
        resources: The budgets from which each dataset's read plan is chosen.
    """

    paths: Paths
    _: dataclasses.KW_ONLY
    features: Features = None
    unpack: bool = True
    transpose: bool | Sequence[str] | None = None
    allow_unwritten: bool = False
    resources: Resources = dataclasses.field(default_factory=Resources)

    def __post_init__(self) -> None:
        if h5py.version.hdf5_version_tuple < _OLDEST_LIBRARY:
            raise ConfigError(
                f"This h5py uses HDF5 {h5py.version.hdf5_version}, which can misreport where "
                "chunks lie. Install one with HDF5 1.14.3 or later: pip install -U h5py"
            )
        paths = [local(path, "HDF5") for path in listed(self.paths)]
        for name in ("unpack", "allow_unwritten"):
            if not isinstance(getattr(self, name), bool):
                raise ConfigError(f"{name} is {getattr(self, name)!r}; give True or False.")
        given, transposed = Files(data_files(paths, _is_wanted)), self._transposed()
        found: dict[str, list[datasets.StoredDataset]] = {}
        size, notes = 0, list[str]()
        with progress("Opening files", len(given.paths), "files") as bar:
            for number, name in enumerate(given.paths):
                check_closed(name)
                with opened(name) as file:
                    catalog = datasets.DatasetCatalog(file, name, transposed)
                    if not number:
                        chosen = self._choose(catalog, notes)
                        agreement = Agreement(chosen, self.unpack)
                        own_names = tree.attribute(file, "class_names") is not None
                    size += agreement.add(catalog)
                    for path in dict.fromkeys(column.array for column in chosen.values()):
                        found.setdefault(path, []).extend(catalog.locate(path))
                bar.update()
        for path in () if isinstance(transposed, bool) else transposed:
            if path not in (known := [array.strip("/") for array in found]):
                raise ConfigError(
                    f"transpose names {path!r}, which is not read. {choices(path, known)}"
                )
        linked = [name for parts in found.values() for part in parts for name in part.files]
        files = NamedFiles(list(dict.fromkeys(given.paths + linked)))
        for name in files.paths[len(given.paths) :]:
            check_closed(name)
        for number in range(len(given.paths)):  # What was noted of a file must be what is pinned.
            given.check_unchanged(number)
        if not self.allow_unwritten:
            _check_written(found)
        chosen = agreement.columns()
        arrays = {path: Joined(found[path], files, self.resources) for path in found}
        # The file's own attribute of that name keeps its place, as long as it is true.
        hidden = own_names and not agreement.class_names.keys() & set(agreement.changed)
        metadata = tree.Metadata(files, {} if hidden else agreement.class_names)
        self._set(_given=given.paths, _files=files, _arrays=arrays, _metadata=metadata)
        self._set(_changed=agreement.changed)
        self._start(chosen, {path: array.readers for path, array in arrays.items()}, size, notes)

    @staticmethod
    def describe_file(paths: Paths, most: int | None) -> dict[str, Any]:
        """Returns up to `most` nodes of the first of `paths`, for `inspect`."""
        return tree.describe(expand(paths, recognises)[0], most=most)

    def _transposed(self) -> bool | list[str]:
        given = False if self.transpose is None else self.transpose
        if isinstance(given, bool):
            return given
        if isinstance(given, (list, tuple)) and all(isinstance(path, str) for path in given):
            return [path.strip("/") for path in given]
        raise ConfigError(f"transpose is {given!r}; give True, False or a list of datasets.")

    def _choose(self, catalog: datasets.DatasetCatalog, notes: list[str]) -> dict[str, TableColumn]:
        def arrays() -> dict[str, Entry]:
            return entries(catalog, (column.array for column in chosen.values()))

        def without(paths: list[str], why: str) -> dict[str, TableColumn]:
            kept = {name: column for name, column in chosen.items() if column.array not in paths}
            notes.extend(f"{path!r} is left out: {why}." for path in paths if kept)
            return kept or chosen

        from_matlab = is_matlab(catalog.name)
        if self.features is None:
            readable = entries(catalog, catalog.paths())
            layouts.check_not_sparse(catalog.name, readable)
            if not (catalog.complete and conventions.is_anndata(catalog.file)):
                layouts.check_not_in_parts(catalog.name, readable, catalog.complete)
        chosen = choose_columns(catalog, self.features, notes)
        if self.features is None:
            coordinates = netcdf.off_axis({path: catalog.dataset(path) for path in arrays()})
            chosen = without(coordinates, "its first dimension is not that of the examples")
            scalars = [path for path, entry in arrays().items() if entry.shape == (1, 1)]
            chosen = without(scalars * from_matlab, "it is a single value")
        if from_matlab and self.transpose is None:
            matlab.check_axes(catalog.name, {path: entry.shape for path, entry in arrays().items()})
        if self.features is None:
            chosen = without_side_tables(catalog, chosen, notes)
            common_length(catalog, chosen)
            layouts.check_one_split(catalog.name, arrays())
        return chosen

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The first file's attributes, as "path/of/node/name", and its scalar datasets.

        "class_names" has the names of each feature's classes, where the files give them.
        """
        return self._metadata

    @property
    def unpacked(self) -> tuple[str, ...]:
        """The features whose values `unpack=False` would change."""
        return tuple(name for name in self._changed if name in self._columns)

    def fingerprint(self) -> str:
        if self.unpacked:
            return super().fingerprint()
        # Without netCDF's default fill value as NaN: states hold the hash of the stored values.
        stored = copy.copy(self)
        stored._set(
            _columns={n: dataclasses.replace(c, recode=None) for n, c in self._columns.items()}
        )
        return Table.fingerprint(stored)

    def _read_array(
        self, array: str, indices: np.ndarray, wanted: dict[str, TableColumn]
    ) -> Arrays:
        return self._arrays[array].read(indices, wanted, self._plans)

    def _datasets(self) -> list[datasets.StoredDataset]:
        return [dataset for plan in self.read_plans() for dataset in plan.reader.datasets]

    def unwritten_rows(self) -> Iterator[tuple[int, str]]:
        """Yields, for `check`, a file's first row that was never written, and an account of it."""
        paths = collections.defaultdict(list)
        for dataset in self._datasets():
            paths[dataset.file].append(dataset.path)
        for file in paths:
            yield from unwritten.findings(file, paths[file])

    def __str__(self) -> str:
        more = f" and {len(self._given) - 1:,} more" if len(self._given) > 1 else ""
        return f"HDF5({os.path.basename(self._given[0])}{more})"

    def check_intact(self) -> None:
        for dataset in self._datasets():
            if dataset.offset is None:
                continue
            end = dataset.offset + dataset.entry.shape[0] * dataset.entry.row_bytes
            if end > (size := self._files.sizes[self._files.numbers[dataset.holder]]):
                raise DamageError(
                    f"{dataset.holder} is truncated: {dataset.path!r} ends at offset {end:,}, "
                    f"the file at {size:,}. Copy or write it again."
                )

    def cache_identity(self) -> Any:
        arguments = [self.unpack, self._transposed()]
        return ["HDF5", self._given, self._files.identities, self._column_identity(), arguments]

    def storage_layout(self) -> dict[str, Any]:
        return self._layout("HDF5", self._files, [tree.MATLAB_NOTE] * is_matlab(self._given[0]))

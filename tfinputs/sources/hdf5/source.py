"""HDF5 files as a source."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import h5py
import numpy as np

from tfinputs.errors import ConfigError, DamageError
from tfinputs.resources import Resources
from tfinputs.sources import contents, numbering
from tfinputs.sources.array_features import ArrayColumn, Features, Recode, requested
from tfinputs.sources.array_source import ArraySource
from tfinputs.sources.hdf5 import (
    anndata,
    catalogue,
    classes,
    conventions,
    encoded,
    netcdf,
    unwritten,
)
from tfinputs.sources.hdf5.columnar import Datasets, NamedFiles, digest
from tfinputs.sources.hdf5.concatenated import Concatenated
from tfinputs.sources.hdf5.constants import Constant
from tfinputs.sources.hdf5.description import Metadata
from tfinputs.sources.hdf5.memo import Memo, Recorder
from tfinputs.sources.hdf5.opening import check_closed, recognises
from tfinputs.sources.hdf5.parts import patterns
from tfinputs.sources.parts import PartTable
from tfinputs.spec import Arrays, Feature
from tfinputs.storage.index import Index, Section
from tfinputs.storage.listing import data_files
from tfinputs.storage.paths import Path, Paths, is_remote, listed_once

__all__ = ["HDF5", "recognises"]

_OLDEST_LIBRARY = (1, 14, 3)
_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".h5ad")
_CACHED_FROM = 16  # Files. Fewer are opened faster than a cache is.


def is_wanted(path: str) -> bool:
    """Also by name, so that a damaged file in a folder is an error, and not left out."""
    suffixes = (*_SUFFIXES, ".nc", ".nc4", ".mat") if is_remote(path) else _SUFFIXES
    return path.lower().endswith(suffixes) or recognises(path)


def _column(
    name: str, record: Mapping[str, Any], parts: PartTable, variants: np.ndarray
) -> ArrayColumn:
    """Returns the column that `Agreement` has described."""
    feature = Feature(record["shape"], record["dtype"])
    recodes: list[Recode] = [encoded.as_bytes] if "encoded" in record else []
    if "packings" in record:
        packings = [
            p and netcdf.Packing._make([np.dtype(p[0]), *p[1:4], tuple(p[4]), *p[5:]])
            for p in record["packings"]
        ]
        fill = record.get("fill")
        recodes.append(netcdf.Unpacker(packings, parts, variants, name, feature.dtype, fill))
    if "tables" in record:
        tables, names = list(map(dict, record["tables"])), dict(record["names"])
        recodes.append(classes.Renumberer(tables, names, parts, variants, record["array"]))
    return ArrayColumn(record["array"], tuple(record["fields"]), feature, tuple(recodes))


@dataclasses.dataclass(frozen=True, eq=False)
class HDF5(ArraySource):
    """Datasets that share their first axis, in the parts of one HDF5 file or several.

    Attributes:
        paths: A file, a folder, a glob, or a list of them, on a disk or in a bucket.
        features: Paths from a part, or a dict from feature names to paths. A column of a compound
            dataset is "table/column", an attribute "@name" or "node/@name", and the part itself
            ".". None: the datasets that the first part has.
        parts: The groups or datasets in each file whose rows are joined end to end: a glob, a list
            of paths, or the path of a dataset that lists their names. None: each file is a part.
        whole: Whether each part is one example.
        unpack: Whether to give the values that a file means: netCDF's packed, unsigned and missing
            values decoded, and classes numbered alike in all files. False: the stored values.
        missing: By feature, the number to give where the file marks a value as missing. Without
            one, floats get NaN, and an integer that could pass for an ordinary one is an error.
        transpose: True, or paths of datasets, to reverse their axes, so that MATLAB's rows are the
            examples. None is like False, but refuses MATLAB arrays that seem to need it.
        allow_unwritten: Whether rows at the end that were never written may read as zeros.
        index: What `tfinputs.index` wrote. None: the one beside the data, if there is one.
        resources: The budgets from which each dataset's read plan is chosen.
    """

    paths: Paths
    _: dataclasses.KW_ONLY
    features: Features = None
    parts: str | Sequence[str] | None = None
    whole: bool = False
    unpack: bool = True
    missing: Mapping[str, float] | None = None
    transpose: bool | Sequence[str] | None = None
    allow_unwritten: bool = False
    index: Path | None = None
    resources: Resources = dataclasses.field(default_factory=Resources)
    _request: catalogue.Request = dataclasses.field(init=False, repr=False)
    _files: NamedFiles = dataclasses.field(init=False, repr=False)
    _index: Index = dataclasses.field(init=False, repr=False)
    _memo: Memo = dataclasses.field(init=False, repr=False)
    _about: dict[str, Any] = dataclasses.field(init=False, repr=False)
    _parts: PartTable = dataclasses.field(init=False, repr=False)
    _metadata: Metadata = dataclasses.field(init=False, repr=False)

    @listed_once()
    def __post_init__(self) -> None:
        if h5py.version.hdf5_version_tuple < _OLDEST_LIBRARY:
            raise ConfigError(
                f"This h5py uses HDF5 {h5py.version.hdf5_version}, which can misreport where "
                "chunks lie. Install one with HDF5 1.14.3 or later: pip install -U h5py"
            )
        for name in ("whole", "unpack", "allow_unwritten"):
            if not isinstance(getattr(self, name), bool):
                raise ConfigError(f"{name} is {getattr(self, name)!r}; give True or False.")
        given = NamedFiles(data_files(self.paths, is_wanted), resources=self.resources)
        request = catalogue.Request(
            None if self.features is None else requested(self.features, given.paths[0]),
            patterns(self.parts),
            self.whole,
            self.unpack,
            self._fills(),
            None if self.transpose is None else self._transposed(),
            self.allow_unwritten,
        )
        index = Index(given, self.index, self.resources)
        self._set(_request=request, _files=given, _index=index)
        self._open(Memo(given, self.resources, self._index))

    def _open(self, memo: Memo) -> None:
        given = files = memo.files
        for path in given.paths:
            check_closed(path)
        scan = functools.partial(catalogue.scan, given, self._request)
        slow = self.parts is not None or len(given.paths) >= _CACHED_FROM
        found = memo.get(catalogue.KIND, self._request, scan, slow=slow)
        if (about := catalogue.about(found))["linked"]:  # Those files may have changed since.
            about = catalogue.about(found := scan())
            every = list(dict.fromkeys(given.paths + about["linked"]))
            files = NamedFiles(every, resources=self.resources)
            memo = Memo(files, self.resources)
            for path in about["linked"]:
                check_closed(path)
        parts = PartTable(found["starts"], given.paths, found.get("files"), found.get("names"))

        def datasets(key: str, path: str) -> Datasets:
            return Datasets(path, about["kinds"][key], catalogue.of_path(found, key), parts, files)

        def array(path: str) -> Concatenated | Constant:
            if path not in about["kinds"]:
                return Constant(catalogue.of_path(found, path), parts.starts)
            keys = {m: catalogue.member_key(path, m) for m in anndata.SPARSE_MEMBERS}
            members = [datasets(k, f"{path}/{m}") for m, k in keys.items() if k in about["kinds"]]
            return Concatenated(datasets(path, path), members, memo, self.resources)

        records = about["columns"]
        columns = {name: _column(name, r, parts, found["variants"]) for name, r in records.items()}
        arrays = {path: array(path) for path in dict.fromkeys(c.array for c in columns.values())}
        names = {name: numbering.as_metadata(dict(t)) for name, t in about["class_names"].items()}
        self._set(_parts=parts, _memo=memo, _about=about, _metadata=Metadata(files, names))
        self._start(columns, arrays, int(parts.starts[-1]), about["notes"])

    def _fills(self) -> dict[str, float]:
        given = {} if self.missing is None else self.missing
        if given and not self.unpack:
            raise ConfigError(
                "With unpack=False no value is missing. Leave out that, or `missing`."
            )
        if not isinstance(given, Mapping) or not all(isinstance(n, Real) for n in given.values()):
            raise ConfigError(f"missing is {given!r}; give numbers by feature, as {{'label': -1}}.")
        return {name: np.asarray(number).item() for name, number in given.items()}

    def _transposed(self) -> bool | list[str]:
        given = False if self.transpose is None else self.transpose
        if isinstance(given, bool):
            return given
        if isinstance(given, (list, tuple)) and all(isinstance(path, str) for path in given):
            return [path.strip("/") for path in given]
        raise ConfigError(f"transpose is {given!r}; give True, False or a list of datasets.")

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The first file's attributes, as "path/of/node/name", and its scalar datasets.

        "class_names" has the names of each feature's classes, where the files give them.
        """
        return self._metadata

    @property
    def unpacked(self) -> tuple[str, ...]:
        """The features whose values `unpack=False` would change."""
        return tuple(name for name in self._about["changed"] if name in self._columns)

    def part_table(self) -> PartTable:
        return self._parts

    def _meaning(self, name: str) -> Any:
        """Returns JSON that decides a feature's values, given the files."""
        request = self._request
        arguments = request.parts, request.whole, request.unpack, request.transpose or False
        return [self._about["columns"][name], digest(arguments)]

    def _remembered(self, kind: str, key: Any, build: Any, slow: bool = True) -> bytes:
        def arrays() -> Arrays:
            return {"bytes": np.frombuffer(build(), np.uint8)}

        return self._memo.get(kind, key, arrays, slow=slow, of_values=True)["bytes"].tobytes()

    def fingerprint(self) -> str:
        key = [[name, self._meaning(name)] for name in sorted(self._columns)]
        return self._remembered("hdf5-fingerprint-v1", key, self._fingerprint, False).decode()

    def _fingerprint(self) -> bytes:
        if self.whole:  # 1,024 whole examples may be all of the data.
            every = [[name, self._sample(name, 16, 2**16)] for name in sorted(self._columns)]
            return digest(every)[:16].encode()
        stored = copy.copy(self)
        # States hold the hash of the stored values, unless attributes change those. So netCDF's
        # default fill value, which no attribute declares, must not become NaN here.
        if not self.unpacked:
            columns = {n: dataclasses.replace(c, recodes=()) for n, c in self._columns.items()}
            stored._set(_columns=columns)
        return ArraySource.fingerprint(stored).encode()

    def _sample(self, name: str, count: int, most: int) -> str:
        """Returns a hash of `count` examples, of each at most `most` values about its middle."""
        places = np.arange(count := min(count, len(self))) * (len(self) - 1) // max(count - 1, 1)
        source, shapes, sums = self.narrowed([name]), self.shapes(name, places), list[Any]()
        for i, index in enumerate(places[:, None]):
            try:
                if shapes is None:
                    sums.append(repr([x.tolist() for x in source.read(index, index).values()]))
                    continue
                size = shapes[i].copy()
                while size.prod(dtype=float) > most:
                    size[size.argmax()] //= 2
                corner = (shapes[i] - size) // 2
                boxes = self.read_boxes(name, index, corner[None], size[None])
                box = tuple(map(slice, corner, corner + size))
                values = boxes[0] if boxes else source.read(index, index)[name][0][box]
                sums.append(digest(shapes[i], np.asarray(values)))
            except DamageError:  # For the job itself to raise or skip.
                sums.append("damaged")
        return digest(sums)

    def run_checksums(self, name: str) -> bytes:
        """Returns what `contents.run_checksums` does, from the index if that has it."""

        def build() -> bytes:
            shapes = self.shapes(name, np.arange(len(self))) if self.whole else None
            if shapes is None or shapes.prod(axis=1, dtype=float).max() <= 2**20:
                return contents.run_checksums(self, name)
            return self._sample(name, 256, 2**21).encode()  # A volume may not even fit memory.

        return self._remembered("hdf5-checksum-v1", self._meaning(name), build)

    def shared_index(self) -> Index:
        return self._index

    def index_sections(self) -> Iterable[Section]:
        fresh, recorder = copy.copy(self), Recorder(self._files, self.resources)
        fresh._open(recorder)
        for array in fresh._concatenated():
            array.locate_rows()
        fresh.fingerprint()
        for name in fresh._columns:
            fresh.run_checksums(name)
        return recorder.sections()

    def _concatenated(self) -> list[Concatenated]:
        arrays = (self._arrays[path] for path in self._by_array())
        return [array for array in arrays if isinstance(array, Concatenated)]

    def unwritten_rows(self) -> Iterable[tuple[int, str]] | None:
        if self.allow_unwritten:
            return None
        paths = collections.defaultdict(list)
        # Among many short parts some end in blank rows by chance, and a volume's mask has gaps.
        for array in () if self.parts is not None or self.whole else self._concatenated():
            for dataset in (dataset for dataset in array.datasets if not dataset.sparse):
                paths[dataset.file].append(dataset.path)
        return (found for file in paths for found in unwritten.findings(file, paths[file]))

    def __str__(self) -> str:
        paths = self._parts.files
        more = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
        return f"HDF5({os.path.basename(paths[0])}{more})"

    def check_intact(self) -> None:
        for datasets in (array.datasets for array in self._concatenated()):
            ends = np.where(datasets.offsets < 0, 0, datasets.offsets + datasets.stored_bytes())
            sizes = np.array(datasets.files.sizes)[datasets.holders]
            if (is_cut := ends > sizes).any():
                i = is_cut.argmax()
                raise DamageError(
                    f"{datasets[i].holder} is truncated: {datasets[i].path!r} ends at offset "
                    f"{int(ends[i]):,}, the file at {sizes[i]:,}. Copy or write it again."
                )

    def cache_identity(self) -> Any:
        meanings = digest([[name, self._meaning(name)] for name in self._columns])
        return ["HDF5", len(self._parts.files), self._memo.files.digest, meanings]

    def storage_layout(self) -> dict[str, Any]:
        layout = self._layout(
            "HDF5", self._memo.files, [conventions.MATLAB_NOTE] * self._about["matlab"]
        )
        return layout if self.parts is None else {**layout, "parts": len(self._parts.starts) - 1}

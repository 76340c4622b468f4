"""How and where a dataset is stored, also if it is virtual or lies in other files."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from typing import Any

import h5py
import numpy as np

from tfinputs.errors import DataError
from tfinputs.sources.array_features import Entry
from tfinputs.sources.hdf5 import anndata, conventions, filters, heaps, tree, unwritten
from tfinputs.sources.hdf5.opening import FAILURES, cause, opened
from tfinputs.storage import store
from tfinputs.storage.paths import is_remote
from tfinputs.storage.ranges import open_file_limit

MAX_CHUNK_BYTES = 2**30
MAX_VIRTUAL_DEPTH = 16

_TRANSPOSED_BYTES = 2**24  # Of the rows that are read together from a transposed dataset.


@dataclasses.dataclass(frozen=True)
class StoredDataset:
    """One dataset of one file."""

    file: str
    path: str
    entry: Entry
    holder: str  # The file with its bytes: another, behind an external link.
    offset: int | None = None  # Of contiguous rows that are stored as NumPy holds them.
    chunks: tuple[int, ...] = ()
    filters: tuple[filters.Filter, ...] = ()
    raw_chunks: bool = False  # Whether chunks can be found and decoded without h5py.
    others: tuple[str, ...] = ()  # Further files that h5py reads for it.
    transposed: bool = False  # Whether `entry` and `chunks` have the stored axes reversed.
    whole: bool = False  # Whether it is one row, so that `entry` and `chunks` have gained an axis.
    sparse: bool = False  # Whether it is the group of a CSR matrix, and `entry` the dense array.
    stopped_at: int | None = None  # The first row that its writer did not get to.
    cwd: str = dataclasses.field(default_factory=os.getcwd, compare=False)  # HDF5 looks there too.

    def __str__(self) -> str:
        return f"{self.path!r} in {self.file}"

    @property
    def files(self) -> tuple[str, ...]:
        return (self.file, self.holder, *self.others)

    @property
    def grid(self) -> tuple[int, ...]:
        """The number of chunks along each axis."""
        return tuple(-(-n // c) for n, c in zip(self.entry.shape, self.chunks, strict=True))

    def as_stored(self) -> StoredDataset:
        """Returns it without the axis that `whole` adds."""
        if not self.whole:
            return self
        entry = Entry(self.entry.shape[1:], self.entry.dtype)
        return dataclasses.replace(self, entry=entry, chunks=self.chunks[1:], whole=False)


def entry_of(node: tree.Node | None) -> Entry | None:
    """Returns the array that a node stands for, or None if it is none."""
    if node and node.problem:
        return Entry(problem=node.problem, essential=node.link is None)
    if not node or not isinstance(node.target, (h5py.Dataset, h5py.Group)):
        return None
    marked = anndata.sparse_rows(node) or conventions.unreadable(node)
    if marked or isinstance(node.target, h5py.Group):
        return marked
    try:
        return Entry(node.target.shape or (), node.target.dtype)
    except FAILURES as error:
        return Entry(problem=f"has a type that NumPy lacks ({cause(error)})")


@functools.lru_cache(maxsize=256)
def _needs_no_conversion(encoded: bytes) -> bool:
    stored = h5py.h5t.decode(encoded)
    dtype = stored.dtype
    return not dtype.hasobject and stored.equal(h5py.h5t.py_create(dtype, logical=True))


def _is_as_numpy_holds_it(dataset: h5py.Dataset) -> bool:
    """Returns whether h5py would convert nothing: no padding of strings, no odd precision."""
    return _needs_no_conversion(dataset.id.get_type().encode())


def _source_file(name: str, holder: str, where: str) -> str:
    """Returns the file that a virtual dataset means by `name`, looking where HDF5 looks."""
    if name == ".":
        return holder
    if "%b" in name.replace("%%", ""):
        raise DataError(
            f"{where} names its files by the pattern {name}, so a missing one would go unnoticed. "
            "Give those files to HDF5 as a glob instead."
        )
    name, folder = name.replace("%%", "%"), os.path.dirname(holder)
    short = os.path.basename(name) if os.path.isabs(name) else name
    if is_remote(holder):  # It leads neither out of its bucket, nor to a file on this machine.
        *root, key = holder.split("/", 3)
        expected = "/".join(root) + os.path.normpath(os.path.join(f"/{key}", "..", short))
        if store.exists(expected):
            return expected
    else:
        expected, prefixes = os.path.join(folder, name), os.environ.get("HDF5_VDS_PREFIX", "")
        folders = [*filter(None, prefixes.replace("${ORIGIN}", folder).split(os.pathsep)), folder]
        folders += ["", os.path.dirname(os.path.realpath(holder))]
        for place in [name] * os.path.isabs(name) + [os.path.join(f, short) for f in folders]:
            if os.path.isfile(place):
                return os.path.abspath(place)
    raise DataError(f"{where} is virtual, and its file {expected} is missing. Put it back.")


def _whole_rows(space: Any, shape: tuple[int, ...]) -> range | None:
    """Returns the rows that a selection covers, if it is just some consecutive, whole rows."""
    if space.get_select_type() == h5py.h5s.SEL_ALL:
        return range(shape[0])
    if (bounds := space.get_select_bounds()) is None:
        return None
    rows = range(bounds[0][0], bounds[1][0] + 1)
    return rows if space.get_select_npoints() == len(rows) * math.prod(shape[1:]) else None


def _is_endless(space: Any) -> bool:
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return False
    return any(h5py.h5s.UNLIMITED in part for part in space.get_regular_hyperslab())


def _virtual(found: StoredDataset, creation: Any, depth: int) -> list[StoredDataset]:
    """Checks a virtual dataset's sources, for which HDF5 would give fill values in silence.

    Returns those sources if it only joins them end to end, since they read faster.
    """
    if depth >= MAX_VIRTUAL_DEPTH:
        raise DataError(
            f"{found} is virtual, and its sources form a cycle or nest more than "
            f"{MAX_VIRTUAL_DEPTH} deep, which is the limit. Point it at stored datasets."
        )
    shape, others = found.entry.shape, list[str]()
    placed: list[tuple[range | None, list[StoredDataset]]] = []
    known: dict[tuple[str, str], tuple[Entry, list[StoredDataset]]] = {}
    for i in range(creation.get_virtual_count()):
        file = _source_file(creation.get_virtual_filename(i), found.holder, str(found))
        path = creation.get_virtual_dsetname(i).replace("%%", "%")
        if (file, path) not in known:
            with opened(file) as source:
                entry = entry_of(tree.find(source, path))
                if entry is None or entry.problem:
                    raise DataError(
                        f"{found} is virtual, and its source {path!r} in {file} "
                        f"{entry.problem if entry else 'is missing'}. Put it back."
                    )
                known[file, path] = entry, locate(source[tree.encoded(path)], file, path, depth + 1)
            others += [file, *(name for part in known[file, path][1] for name in part.files)]
        entry, parts = known[file, path]
        taken, filled = creation.get_virtual_srcspace(i), creation.get_virtual_vspace(i)
        if _is_endless(taken) or _is_endless(filled):
            placed.append((None, parts))
            continue
        fits = filled.get_select_npoints() <= math.prod(entry.shape)
        if taken.get_select_type() == h5py.h5s.SEL_HYPERSLABS:
            last = taken.get_select_bounds()[1]
            fits = len(last) == len(entry.shape) and bool(np.less(last, entry.shape).all())
        if not fits:
            raise DataError(
                f"{found} is virtual, and takes more from {path!r} in {file} than its shape "
                f"{entry.shape} holds. Put the right file back."
            )
        alike = entry.shape and (entry.shape[1:], entry.dtype) == (shape[1:], found.entry.dtype)
        whole = alike and filled.get_select_npoints() == math.prod(entry.shape)
        placed.append((_whole_rows(filled, shape) if whole else None, parts))
    tiles = sorted((rows.start, rows.stop, i) for i, (rows, _) in enumerate(placed) if rows)
    starts, stops = [tile[0] for tile in tiles], [tile[1] for tile in tiles]
    if len(tiles) == len(placed) and [0, *stops] == [*starts, shape[0]]:
        return [part for *_, i in tiles for part in placed[i][1]] or [found]
    if is_remote(found.holder):
        raise heaps.not_in_bucket(found.path, found.file)
    files, limit = tuple(dict.fromkeys(others)), open_file_limit()
    if 0 <= limit < 2 * len(files):  # HDF5 takes a file that it cannot open for a missing one.
        raise DataError(
            f"{found} is virtual, and may need its {len(files):,} files open at once. Allow "
            f"that with `ulimit -n {2 * len(files)}`."
        )
    for file, path in known if found.entry.dtype.hasobject else ():
        with opened(file) as source:
            heaps.check_rows(source[tree.encoded(path)])
    return [dataclasses.replace(found, others=files)]


def _external_files(found: StoredDataset, creation: Any) -> tuple[str, ...]:
    """Returns the plain files that hold a dataset's bytes; HDF5 would pad a short one."""
    prefix = os.environ.get("HDF5_EXTFILE_PREFIX", "")
    prefix = prefix.replace("${ORIGIN}", os.path.dirname(found.holder))
    left, paths = math.prod(found.entry.shape) * found.entry.dtype.itemsize, []
    for i in range(creation.get_external_count()):
        name, offset, size = creation.get_external(i)
        if not (size := min(size, left)):
            continue
        path = os.path.abspath(os.path.join(prefix, os.fsdecode(name)))
        if not os.path.isfile(path) or os.path.getsize(path) < offset + size:
            raise DataError(
                f"{found} keeps {size:,} bytes at offset {offset:,} of {path}, which is missing "
                "or too short. Put it back, or set HDF5_EXTFILE_PREFIX to its folder."
            )
        left -= size
        paths.append(path)
    return tuple(paths)


def check_links(file: h5py.File, dataset: StoredDataset) -> None:
    """Raises if a change of the working folder has changed which files HDF5 would read."""
    if len(set(dataset.files)) == 1 or dataset.cwd == os.getcwd():
        return
    target = getattr(tree.find(file, dataset.path), "target", None)
    found = locate(target, dataset.file, dataset.path) if isinstance(target, h5py.Dataset) else []
    if {dataset.file, *(name for part in found for name in part.files)} != set(dataset.files):
        raise DataError(
            f"{dataset} links to files that were found from the working folder {dataset.cwd}, "
            "which has changed. Stay there, or put those files beside it."
        )


def as_one(
    parts: list[StoredDataset], name: str, path: str, entry: Entry, transposed: bool, whole: bool
) -> StoredDataset:
    """Returns what `locate` has found as a single dataset, which has the axes of `entry`."""
    first = parts[0]
    if not transposed and len(parts) == 1 and (first.file, first.path) == (name, path):
        chunks = (1,) * whole + first.chunks if first.chunks else ()
        return dataclasses.replace(first, entry=entry, chunks=chunks, whole=whole)
    if is_remote(name) and any((part.file, part.path) != (name, path) for part in parts):
        raise heaps.not_in_bucket(path, name)
    chunks = ()
    if transposed and not whole:
        # Its plan decodes whole stored chunks, and enough to make the seeks worthwhile.
        stored = (first.chunks or (1,))[-1]
        height = stored * max(1, _TRANSPOSED_BYTES // max(1, stored * entry.row_bytes))
        chunks = (height, *(max(1, size) for size in entry.shape[1:]))
    others = tuple({file: 0 for part in parts for file in part.files if file != name})
    # It has no offset and no raw chunks, since only h5py can read it.
    found = StoredDataset(name, path, entry, first.holder, None, chunks, first.filters)
    return dataclasses.replace(found, others=others, transposed=transposed, whole=whole)


def locate(dataset: h5py.Dataset, name: str, path: str, depth: int = 0) -> list[StoredDataset]:
    """Returns the stored datasets that, end to end, are `dataset`, at `path` in the file `name`."""
    entry = Entry(dataset.shape or (), dataset.dtype)
    creation = dataset.id.get_create_plist()
    layout, holder = creation.get_layout(), os.fsdecode(h5py.h5f.get_name(dataset.id))
    in_bucket = is_remote(holder)
    holder = name if holder == name or in_bucket else os.path.abspath(holder)
    is_external = creation.get_external_count()
    if in_bucket and is_external:
        raise heaps.not_in_bucket(path, name)
    # The size first: after a user block, an unwritten dataset has a made-up offset.
    if (
        layout == h5py.h5d.CONTIGUOUS
        and not is_external
        and dataset.id.get_storage_size() == math.prod(entry.shape) * entry.dtype.itemsize > 0
        and _is_as_numpy_holds_it(dataset)
    ):
        return [StoredDataset(name, path, entry, holder, dataset.id.get_offset())]
    stopped_at = unwritten.stopped_at(dataset) if entry.shape else None
    found = StoredDataset(name, path, entry, holder, stopped_at=stopped_at)
    if layout == h5py.h5d.VIRTUAL:
        return _virtual(found, creation, depth)
    if layout == h5py.h5d.CHUNKED:
        chunks, steps = creation.get_chunk(), filters.pipeline(creation)
        size = math.prod(chunks) * dataset.id.get_type().get_size()
        if steps and size > MAX_CHUNK_BYTES:
            raise DataError(
                f"{found} has chunks of {size:,} bytes, above the limit of {MAX_CHUNK_BYTES:,}. "
                "Write it with smaller chunks, with h5repack for one."
            )
        raw = filters.can_decode(steps) and unwritten.lists_chunks_right(dataset)
        raw = raw and size <= MAX_CHUNK_BYTES and _is_as_numpy_holds_it(dataset)
        filters.load_plugins(steps)
        if not raw or depth:  # h5py may have to read the sources of a virtual dataset.
            filters.require(steps, str(found))
        return [dataclasses.replace(found, chunks=chunks, filters=steps, raw_chunks=raw)]
    if is_external:
        return [dataclasses.replace(found, others=_external_files(found, creation))]
    return [found]

"""One part of an open file: its datasets, attributes and single values, by their paths."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

import h5py
import numpy as np

from tfinputs.errors import ConfigError, DataError, choices
from tfinputs.sources.array_features import ArrayCatalog, ArrayColumn, Entry
from tfinputs.sources.hdf5 import anndata, conventions, datasets, heaps, tree
from tfinputs.sources.hdf5.datasets import StoredDataset
from tfinputs.spec import Feature

MAX_FOUND = 1000  # Names that are looked at when no features are given.


class OpenPart(ArrayCatalog):
    """The datasets of one part of an open file, by their paths from there.

    Those that are `transposed` have their axes reversed. With `whole`, each is one row.
    """

    def __init__(
        self,
        file: h5py.File,
        filename: str,
        transposed: Collection[str] | bool,
        part: str = "",
        whole: bool = False,
    ) -> None:
        self.file, self.filename, self.part, self.whole = file, filename, part, whole
        self.name = f"{part!r} of {filename}" if part else filename
        self._transposed = transposed
        self._nodes: dict[str, tree.Node | None] = {}
        self._entries: dict[str, Entry | None] = {}
        self._paths: list[str] | None = None
        self.complete = True  # Whether `paths` looked at every node.

    def _is_transposed(self, path: str) -> bool:
        return self._transposed is True or path.strip("/") in (self._transposed or ())

    def node(self, path: str) -> tree.Node | None:
        if path not in self._nodes:
            self._nodes[path] = tree.find(self.file, tree.inside(self.part, path))
        return self._nodes[path]

    def _note(self, path: str, node: tree.Node | None) -> Entry | None:
        entry = datasets.entry_of(node)
        if node and entry and not entry.problem:
            is_turned = self._is_transposed(path)
            if isinstance(node.target, h5py.Group) and (is_turned or self.whole):
                problem = "is a sparse matrix, which is read only by its rows. Leave out `whole` "
                entry = Entry(problem=f"{problem}and `transpose`", essential=True)
            elif self.whole and node.target.shape is None:
                entry = Entry(problem="is empty: it has no shape")
            elif is_turned or self.whole:
                shape = (1,) * self.whole + entry.shape[:: -1 if is_turned else 1]
                entry = Entry(shape, entry.dtype, is_cut=self.whole)
        self._entries[path] = entry
        return entry

    def find(self, path: str) -> Entry | None:
        if path not in self._entries:
            self._note(path, self.node(path))
        return self._entries[path]

    def dataset(self, path: str) -> Any:
        node = self.node(path)
        assert node is not None
        return node.target

    def paths(self) -> list[str]:
        if self._paths is not None:
            return self._paths
        paths = self._paths = []
        if self.part and not isinstance(getattr(self.node("."), "target", None), h5py.Group):
            paths.append(".")
            return paths
        in_anndata, closed = anndata.is_anndata(self.file), tuple[str, ...]()
        for count, node in enumerate(tree.walk(self.file, self.part)):
            if count > MAX_FOUND:
                self.complete = False
                break
            if node.path.startswith(closed) or conventions.is_bookkeeping(node, in_anndata):
                continue
            entry = self._note(node.path, node)
            if entry and (entry.problem or entry.shape):
                paths.append(node.path)
                if not isinstance(node.target, h5py.Dataset):  # A sparse matrix's members, say.
                    closed += (f"{node.path}/".lstrip("/"),)
        return paths

    def _owner(self, path: str) -> tuple[tree.Node | None, str]:
        """Returns the node that would have the attribute `path`, and the attribute's name."""
        at = path.find("/@") + 1 if "/@" in path else 0 if path[:1] == "@" else path.rfind("/") + 1
        node = self.node(path[:at].rstrip("/") or ("." if self.part and not at else "/"))
        return node if node and node.target is not None else None, path[at:].removeprefix("@")

    def explain(self, path: str) -> str:
        node, (owner, name) = self.node(path), self._owner(path)
        if node and isinstance(node.target, h5py.Group):
            return "That is a group; name the datasets in it. "
        if owner and name in owner.marks:
            return f"That is an attribute; name it {path.removesuffix(name) + '@' + name!r}. "
        return ""

    def is_attribute(self, path: str) -> bool:
        return "/@" in f"/{path}" and self.node(path) is None

    def is_constant(self, path: str) -> bool:
        """Returns whether `path` is one value for the whole part, which the catalogue can hold."""
        if self.is_attribute(path):
            return True
        entry = self.find(path)
        if not entry or entry.problem or len(entry.shape) > self.whole:
            return False
        # A part's one string of fixed size may well be an image, which is data like any other.
        is_text = h5py.check_string_dtype(entry.dtype) and (entry.dtype.hasobject or not self.whole)
        return bool(is_text) or entry.dtype.kind in "biufc"

    def constant(self, path: str, is_attribute: bool) -> Any:
        """Returns the value of an attribute or of a scalar dataset."""
        if not is_attribute:
            if not self.is_constant(path):
                raise DataError(f"{self.name} lacks the single value {path!r}, which others have.")
            value = heaps.read_all(self.dataset(path))
            return "" if isinstance(value, h5py.Empty) else value
        owner, name = self._owner(path)
        if not owner or not h5py.h5a.exists(owner.target.id, tree.encoded(name)):
            known = (
                [path.removesuffix(name) + mark for mark in sorted(owner.marks)] if owner else []
            )
            raise ConfigError(f"{self.name} has no attribute {path!r}. {choices(path, known)}")
        value = heaps.read_attribute(owner.target, name)
        if np.shape(value) == (1,) and "_NCProperties" in self.file.attrs:  # netCDF has no scalars.
            return value[0]
        return "" if isinstance(value, h5py.Empty) else value

    def columns_at(self, name: str, path: str) -> Iterator[tuple[str, ArrayColumn]]:
        if (node := self.node(path)) and anndata.is_categorical(node):
            path = f"{path.rstrip('/')}/codes"
        if self.is_constant(path):  # This feature stands in until all parts have been seen.
            value = np.asarray(self.constant(path, self.is_attribute(path)))
            dtype = value.dtype if value.dtype.kind in "biufc" else bytes
            yield name, ArrayColumn(path, (), Feature(value.shape, dtype))
        else:
            yield from super().columns_at(name, path)

    def locate(self, path: str, joined: bool = False) -> list[StoredDataset]:
        """Returns the stored datasets that, end to end, are `path`; just one, if `joined`."""
        entry, target, name = self.find(path), self.dataset(path), self.filename
        assert entry is not None
        place = tree.inside(self.part, path)
        if isinstance(target, h5py.Group):
            return [StoredDataset(name, place, entry, name, sparse=True)]
        parts = datasets.locate(target, name, place)
        is_turned = len(entry.shape) > 1 + self.whole and self._is_transposed(path)
        if not (is_turned or self.whole or joined):
            return parts
        return [datasets.as_one(parts, name, place, entry, is_turned, self.whole)]

"""What an HDF5 file says beside its rows: a source's `metadata`, and the tree for `inspect`."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import h5py

from tfinputs.sources.array_features import as_python
from tfinputs.sources.hdf5 import conventions, filters, tree
from tfinputs.sources.hdf5.opening import FAILURES, cause, check_closed, is_matlab, opened, pinned
from tfinputs.storage.files import Files
from tfinputs.storage.paths import absolute

_STORAGE = {0: "compact", 1: "contiguous", 2: "chunked", 3: "virtual"}


def _attributes(target: Any) -> dict[str, Any]:
    return {as_python(name): tree.value_of(target, name) for name in target.attrs}


def _is_scalar(target: Any) -> bool:
    return isinstance(target, h5py.Dataset) and not target.shape


class Metadata(Mapping[str, Any]):
    """Every attribute as "path/of/node/name", and every scalar dataset by its path.

    An attribute that shares its name with a scalar dataset beside it is "path/of/node/@name".
    Looking up a key opens only that node; listing the keys walks the file, once. Any
    `class_names` are given under that key.
    """

    def __init__(self, files: Files, class_names: Mapping[str, Any]) -> None:
        self._files = files
        self._known = {"class_names": class_names} if class_names else {}

    @functools.cached_property
    def _everything(self) -> dict[str, Any]:
        self._files.check_unchanged(0)
        return describe(self._files.paths[0])["metadata"] | self._known

    def _look_up(self, file: h5py.File, key: str) -> list[Any]:
        node = tree.find(file, key)
        if node and _is_scalar(node.target):
            return [tree.value_of(node.target)]
        parts = key.split("/")
        for cut in reversed(range(len(parts))):  # An attribute's name may hold slashes.
            node, name = tree.find(file, "/".join(parts[:cut])), "/".join(parts[cut:])
            if node and node.target is not None:
                attributes = _attributes(node.target)
                for candidate in (name, name.removeprefix("@")):
                    if candidate in attributes:
                        return [attributes[candidate]]
        return []

    def __getitem__(self, key: str) -> Any:
        if key in self._known:
            return self._known[key]
        if key in vars(self).get("_everything", ()):
            return self._everything[key]
        if isinstance(key, str):
            self._files.check_unchanged(0)
            with pinned(self._files, 0) as file:
                for value in self._look_up(file, key):
                    return value
        raise KeyError(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._everything)

    def __len__(self) -> int:
        return len(self._everything)

    def __repr__(self) -> str:
        return repr(self._everything)


def _described(node: tree.Node) -> dict[str, Any]:
    target = node.target
    kinds = {h5py.Group: "group", h5py.Dataset: "dataset", h5py.Datatype: "datatype"}
    found: dict[str, Any] = {
        "path": as_python(node.path) or "/",
        "kind": kinds.get(type(target), "dangling" if node.link else "damaged"),
        "attributes": {} if target is None else _attributes(target),
    }
    extras = {"link": node.link, "problem": node.problem, "same_as": as_python(node.same_as)}
    found.update({key: value for key, value in extras.items() if value is not None})
    if isinstance(target, h5py.Dataset):
        creation = target.id.get_create_plist()
        found.update(shape=target.shape, chunks=target.chunks, dtype=None)
        found["storage"] = _STORAGE.get(creation.get_layout())
        found["filters"] = [step.name for step in filters.pipeline(creation)]
        try:
            found["dtype"] = tree.dtype_text(target.dtype)
        except FAILURES as error:
            found["problem"] = f"has a type that NumPy lacks ({cause(error)})"
    if _is_scalar(target):
        found["value"] = tree.value_of(target)
    return found


def _flattened(nodes: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the scalars and attributes of described nodes, under the keys of `Metadata`."""
    scalars = {node["path"]: node["value"] for node in nodes if "value" in node}
    found = dict(scalars)
    for node in nodes:
        prefix = "" if node["path"] == "/" else f"{node['path']}/"
        for name, value in node["attributes"].items():
            found[f"{prefix}{'@' * (prefix + name in scalars)}{name}"] = value
    return found


def describe(path: str | os.PathLike[str], *, most: int | None = None) -> dict[str, Any]:
    """Returns the file's tree, also for a file that makes no source.

    The keys are "path", "bytes", "nodes", "complete" (False if `most` cut the nodes short),
    "metadata" and "notes". A node has "path", "kind" and "attributes", and may have "link",
    "same_as" and "problem". A dataset also has "shape", "dtype", "storage", "chunks" and
    "filters", and a scalar its "value".
    """
    path = absolute(path)
    check_closed(path)
    with opened(path) as file:
        walked = tree.walk(file)
        nodes = [_described(node) for node in itertools.islice(walked, most)]
        complete = next(walked, None) is None
        notes = [conventions.MATLAB_NOTE] if is_matlab(file, path) else []
    notes += [f"{node['path']!r} {node['problem']}." for node in nodes if "problem" in node]
    return {
        "path": path,
        "bytes": Files([path]).sizes[0],
        "nodes": sorted(nodes, key=lambda node: (node["path"] != "/", node["path"].split("/"))),
        "complete": complete,
        "metadata": _flattened(nodes),
        "notes": notes,
    }

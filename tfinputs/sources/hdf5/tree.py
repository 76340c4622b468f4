"""The tree of an HDF5 file: its nodes, links and attributes. Reads no array."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import h5py
import numpy as np

from tfinputs.errors import DataError
from tfinputs.sources.hdf5 import filters, heaps
from tfinputs.sources.hdf5.opening import (
    FAILURES,
    account,
    cause,
    check_closed,
    is_matlab,
    opened,
    pinned,
    raise_if_io,
)
from tfinputs.sources.table_features import as_python
from tfinputs.storage.files import Files
from tfinputs.storage.paths import absolute, is_remote

MAX_DEPTH = 256

MATLAB_NOTE = (
    "MATLAB wrote this file, so the axes are reversed: its 4 x 3 x 10 array is 10 rows of (3, 4), "
    "or 4 rows of (3, 10) with transpose=True."
)

_STORAGE = {0: "compact", 1: "contiguous", 2: "chunked", 3: "virtual"}


@dataclasses.dataclass(frozen=True)
class Node:
    """One name in the tree. `target` is None if it leads nowhere, for the reason in `problem`."""

    path: str
    target: Any
    link: str | None = None  # Where a soft or external link points.
    problem: str | None = None
    same_as: str | None = None  # For a group that was met before, and is not entered again.

    @functools.cached_property
    def marks(self) -> set[str]:
        """The names of its attributes."""
        found: list[bytes] = []
        h5py.h5a.iterate(self.target.id, found.append, order=h5py.h5.ITER_NATIVE)
        return set(map(text, found))


def text(name: str | bytes) -> str:
    """Returns a name as text that `encoded` turns back into the same bytes."""
    return name.decode("utf-8", "surrogateescape") if isinstance(name, bytes) else str(name)


def encoded(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")


def inside(part: str, path: str) -> str:
    """Returns the path in the file of what is at `path` in a part. "." is the part itself."""
    if not part or path.startswith("/"):
        return path
    return part if path == "." else f"{part}/{path.removeprefix('./')}"


def names(group: h5py.Group) -> list[str]:
    found: list[bytes] = []
    group.id.links.iterate(found.append)  # One pass; iterating a Group starts anew each time.
    return list(map(text, found))


def in_bucket(node: Any) -> bool:
    return is_remote(os.fsdecode(h5py.h5f.get_name(node.id)))


def _open(group: h5py.Group, path: bytes) -> Any:
    if not (is_far := in_bucket(group)):
        heaps.check_header(group, path)
    target = h5py.h5o.open(group.id, path)
    # HDF5 looks for a linked file in the same object, and may find a node of that name there.
    if is_far and target.fileno != group.id.fileno:
        raise KeyError(path)
    return heaps.wrapped(target)


def node_at(group: h5py.Group, name: bytes, path: str) -> Node:
    """Returns the child `name` of `group`, which must have such a link."""
    kind = group.id.links.get_info(name).type
    link = None
    if kind == h5py.h5l.TYPE_SOFT:
        link = as_python(group.id.links.get_val(name))
    elif kind == h5py.h5l.TYPE_EXTERNAL:
        link = ":".join(as_python(group.id.links.get_val(name)))
    try:
        return Node(path, _open(group, name), link)
    except FAILURES as error:
        raise_if_io(error)
        if link is None:
            return Node(path, None, problem=account(error))
        if kind == h5py.h5l.TYPE_EXTERNAL and in_bucket(group):
            problem = f"links to {link}, and links are not followed in a bucket. Name that file"
            return Node(path, None, link, problem)
        what = "a cycle of links" if "too many links" in str(error) else "a dangling link"
        return Node(path, None, link, f"is {what}: {link} cannot be opened")


def find(file: h5py.File, path: str) -> Node | None:
    """Returns the node at `path`, or the broken link on the way there, without a walk."""
    levels = list(filter(None, path.split("/")))
    if "." in levels or "\0" in path:
        return None
    with contextlib.suppress(*FAILURES):  # The steps below find out what is wrong.
        return Node("/".join(levels), _open(file, encoded("/".join(levels) or "/")))
    node = Node("", file["/"])
    for name in levels:
        if node.problem:
            break
        if not (isinstance(node.target, h5py.Group) and node.target.id.links.exists(encoded(name))):
            return None
        node = node_at(node.target, encoded(name), f"{node.path}/{name}".lstrip("/"))
    return node


def _address(group: h5py.Group) -> tuple[str, Any]:
    return os.path.realpath(h5py.h5f.get_name(group.id)), h5py.h5g.get_objinfo(group.id).objno


def walk(file: h5py.File, top: str = "") -> Iterator[Node]:
    """Yields the group `top`, as "", and every name below it. Enters each group once."""
    start = encoded(f"{top}/")
    yield Node("", file[start])
    seen = {_address(file[start]): "/"}
    # Paths, not groups: each open group of an external file would hold a descriptor.
    waiting = collections.deque([("", start)])
    linked: collections.deque[tuple[Node, bytes]] = collections.deque()

    def entered(node: Node, place: bytes) -> Node:
        first = seen.setdefault(_address(node.target), node.path)
        if first != node.path:
            return dataclasses.replace(node, same_as=first)
        if node.path.count("/") >= MAX_DEPTH:
            raise DataError(
                f"{file.filename} nests groups more than {MAX_DEPTH} deep, which is the limit. "
                "Name the datasets with `features`, or flatten the file."
            )
        waiting.append((node.path, place + b"/"))
        return node

    while waiting or linked:
        if not waiting:  # Links come last, so that a group is listed under its own name.
            node, place = linked.popleft()
            yield entered(dataclasses.replace(node, target=file[place]), place)
            continue
        path, place = waiting.popleft()
        group = file[place]
        for name in map(encoded, names(group)):
            node = node_at(group, name, f"{path}/{text(name)}".lstrip("/"))
            if not isinstance(node.target, h5py.Group):
                yield node
            elif node.link is None:
                yield entered(node, place + name)
            else:
                linked.append((dataclasses.replace(node, target=None), place + name))


def _value(owner: Any, name: str | None = None) -> Any:
    """Returns an attribute of `owner`, or else its value, with references as their paths."""

    def resolved(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(resolved, value))
        if isinstance(value, h5py.Reference):
            return as_python(h5py.h5r.get_name(value, owner.id)) if value else None
        return None if isinstance(value, h5py.Empty) else value

    try:
        stored = heaps.read_all(owner) if name is None else heaps.read_attribute(owner, name)
        return resolved(as_python(stored))
    except FAILURES as error:
        raise_if_io(error)
        return f"<unreadable: {cause(error)}>"


def attribute(target: Any, name: str) -> Any:
    """Returns a node's attribute, or None. A lone number is given as such, not as an array."""
    value = _value(target, name) if name in target.attrs else None
    if isinstance(value, np.ndarray):
        return value.item() if value.size == 1 else value.tolist()
    return value


def _attributes(target: Any) -> dict[str, Any]:
    return {as_python(name): _value(target, name) for name in target.attrs}


def is_scalar(target: Any) -> bool:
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
        node = find(file, key)
        if node and is_scalar(node.target):
            return [_value(node.target)]
        parts = key.split("/")
        for cut in reversed(range(len(parts))):  # An attribute's name may hold slashes.
            node, name = find(file, "/".join(parts[:cut])), "/".join(parts[cut:])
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


def dtype_text(dtype: np.dtype) -> str:
    if h5py.check_string_dtype(dtype):
        return "string" if dtype.hasobject else f"string[{dtype.itemsize}]"
    if h5py.check_ref_dtype(dtype):
        return "reference"
    if (inner := h5py.check_vlen_dtype(dtype)) is not None:
        return f"list of {dtype_text(np.dtype(inner))}"
    if dtype.names:
        return "{" + ", ".join(f"{name}: {dtype_text(dtype[name])}" for name in dtype.names) + "}"
    if dtype.subdtype:
        return f"{dtype_text(dtype.subdtype[0])}{list(dtype.shape)}"
    return dtype.name + " big-endian" * (dtype.byteorder == ">")


def _described(node: Node) -> dict[str, Any]:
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
            found["dtype"] = dtype_text(target.dtype)
        except FAILURES as error:
            found["problem"] = f"has a type that NumPy lacks ({cause(error)})"
    if is_scalar(target):
        found["value"] = _value(target)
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
        walked = walk(file)
        nodes = [_described(node) for node in itertools.islice(walked, most)]
        complete = next(walked, None) is None
        notes = [MATLAB_NOTE] if is_matlab(file, path) else []
    notes += [f"{node['path']!r} {node['problem']}." for node in nodes if "problem" in node]
    return {
        "path": path,
        "bytes": Files([path]).sizes[0],
        "nodes": sorted(nodes, key=lambda node: (node["path"] != "/", node["path"].split("/"))),
        "complete": complete,
        "metadata": _flattened(nodes),
        "notes": notes,
    }

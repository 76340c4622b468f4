"""The tree of an HDF5 file: its nodes, links and attributes. Reads no array."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from tfinputs.errors import DataError
from tfinputs.sources.array_features import as_python
from tfinputs.sources.hdf5 import heaps
from tfinputs.sources.hdf5.opening import FAILURES, account, cause, raise_if_io

MAX_DEPTH = 256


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


def _open(group: h5py.Group, path: bytes) -> Any:
    if not (is_far := heaps.in_bucket(group)):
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
        if kind == h5py.h5l.TYPE_EXTERNAL and heaps.in_bucket(group):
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


def value_of(owner: Any, name: str | None = None) -> Any:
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
    value = value_of(target, name) if name in target.attrs else None
    if isinstance(value, np.ndarray):
        return value.item() if value.size == 1 else value.tolist()
    return value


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

"""How AnnData stores sparse matrices, categories, nullable columns and the names of genes."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection

import h5py
import numpy as np

from tfinputs.errors import DataError
from tfinputs.sources.array_features import Entry
from tfinputs.sources.hdf5 import heaps, tree

# These do not have a row for each cell.
NOT_OF_CELLS = re.compile(r"(raw/)?(var|varm|varp|uns)(/|$)|obs/(__categories/|[^/]+/categories$)")

SPARSE_MEMBERS = ("data", "indices", "indptr")


def is_anndata(file: h5py.File) -> bool:
    return tree.attribute(file, "encoding-type") == "anndata" or all(
        name in file for name in ("X", "obs", "var")
    )


def encoding(node: tree.Node) -> str:
    """Returns what AnnData says that a group stands for, in today's words."""
    if "h5sparse_format" in node.marks:
        return f"{tree.attribute(node.target, 'h5sparse_format')}_matrix"
    return str("encoding-type" in node.marks and tree.attribute(node.target, "encoding-type"))


def is_categorical(node: tree.Node) -> bool:
    """Returns whether a node is AnnData's group of `codes` and `categories`."""
    return isinstance(node.target, h5py.Group) and encoding(node) == "categorical"


def sparse_rows(node: tree.Node) -> Entry | None:
    """Returns the dense array that a group stands for, if it is AnnData's CSR matrix."""
    if not isinstance(node.target, h5py.Group) or encoding(node) != "csr_matrix":
        return None
    shape = tree.attribute(node.target, "shape") or tree.attribute(node.target, "h5sparse_shape")
    data, indices, starts = members = [node.target.get(name) for name in SPARSE_MEMBERS]
    if (
        np.shape(shape) == (2,)
        and all(isinstance(member, h5py.Dataset) and member.ndim == 1 for member in members)
        and (len(data), len(starts)) == (len(indices), shape[0] + 1)
        and data.dtype.kind in "biufc"
        and {indices.dtype.kind, starts.dtype.kind} <= {"i", "u"}
    ):
        return Entry((int(shape[0]), int(shape[1])), data.dtype)
    problem = "is a sparse matrix whose members do not fit its shape. Write it again"
    return Entry(problem=problem, essential=True)


def genes(file: h5py.File, path: str) -> tuple[str, str] | None:
    """Returns the group that names the columns of the matrix `path`, and a hash of those names."""
    if not (path in ("X", "raw/X") or path.startswith("layers/")) or not is_anndata(file):
        return None
    group = "raw/var" if path == "raw/X" else "var"
    index = tree.attribute(file[group], "_index") if group in file else None
    node = index and (
        tree.find(file, f"{group}/{index}/values") or tree.find(file, f"{group}/{index}")
    )
    if not node or not isinstance(node.target, h5py.Dataset):
        return None
    return group, hashlib.sha256(repr(heaps.read_all(node.target).tolist()).encode()).hexdigest()


def check_none_missing(dataset: h5py.Dataset, path: str, read: Collection[str], where: str) -> None:
    """Raises for a nullable column, which stores 0 for a missing value, unless its mask is read."""
    if not path.endswith("/values") or (mask := f"{path.removesuffix('values')}mask") in read:
        return
    is_nullable = str(tree.attribute(dataset.parent, "encoding-type")).startswith("nullable")
    if is_nullable and heaps.read_all(dataset.parent["mask"]).any():
        raise DataError(
            f"{where} has missing values, stored as ordinary ones. Add {mask!r}, which is true for "
            "those, to `features`, and leave their rows out with source.filter."
        )

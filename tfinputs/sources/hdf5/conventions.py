"""What MATLAB, pandas, PyTables, AnnData and netCDF mean by the marks that they put on nodes."""

from __future__ import annotations

import re

import h5py
import numpy as np

from tfinputs.sources.hdf5 import tree
from tfinputs.sources.table_features import Entry

# In an AnnData file, these do not have a row for each cell.
_NOT_OF_CELLS = re.compile(r"(raw/)?(var|varm|varp|uns)(/|$)|obs/(__categories/|[^/]+/categories$)")

SPARSE_MEMBERS = ("data", "indices", "indptr")


def is_anndata(file: h5py.File) -> bool:
    return tree.attribute(file, "encoding-type") == "anndata" or all(
        name in file for name in ("X", "obs", "var")
    )


def _encoding(node: tree.Node) -> str:
    """Returns what AnnData says that a group stands for, in today's words."""
    if "h5sparse_format" in node.marks:
        return f"{tree.attribute(node.target, 'h5sparse_format')}_matrix"
    return str("encoding-type" in node.marks and tree.attribute(node.target, "encoding-type"))


def is_categorical(node: tree.Node) -> bool:
    """Returns whether a node is AnnData's group of `codes` and `categories`."""
    return isinstance(node.target, h5py.Group) and _encoding(node) == "categorical"


def sparse_rows(node: tree.Node) -> Entry | None:
    """Returns the dense array that a group stands for, if it is AnnData's CSR matrix."""
    if not isinstance(node.target, h5py.Group) or _encoding(node) != "csr_matrix":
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


def unreadable(node: tree.Node) -> Entry | None:
    """Returns the problem of a group or dataset whose stored numbers are not what it means."""
    marks = node.marks
    if isinstance(node.target, h5py.Group):
        if "pandas_type" in marks:
            problem = (
                "is a pandas store, whose columns lie in blocks, some of them pickled. If you "
                "trust the file, load it with frame = pandas.read_hdf(path, "
                f"{node.path or '/'!r}), and use tfinputs.Arrays(dict(pandas.DataFrame(frame)))"
            )
        elif "MATLAB_sparse" in marks:
            problem = "is a sparse matrix, which tfinputs cannot read yet. Save full() of it"
        elif _encoding(node) == "csc_matrix":
            problem = (
                "is a sparse matrix stored by columns, so one row is spread over all of it. Store "
                "it by rows: adata.X = adata.X.tocsr(), then adata.write_h5ad(path)"
            )
        elif all(name in node.target for name in SPARSE_MEMBERS):
            problem = (
                "is a sparse matrix that does not say which axis it is stored by. Load it with the "
                "library that wrote it, and save it as CSR with anndata"
            )
        else:
            return None
        return Entry(problem=problem, essential=True)
    if "MATLAB_empty" in marks and tree.attribute(node.target, "MATLAB_empty"):
        return Entry(problem="is empty: MATLAB stored only its size")
    if "MATLAB_object_decode" in marks:
        kind = tree.attribute(node.target, "MATLAB_class")
        problem = (
            f"is a MATLAB {kind} object, which only MATLAB can read. Save its values as numeric "
            "arrays, with table2array or double"
        )
        return Entry(problem=problem, essential=True)
    if "PSEUDOATOM" in marks and tree.attribute(node.target, "PSEUDOATOM") == "object":
        return Entry(problem="is pickled, and unpickling could run code", essential=True)
    return None


def is_bookkeeping(node: tree.Node, in_anndata: bool) -> bool:
    """Returns whether a node is the writing library's own, or is known to hold no examples."""
    if node.path.startswith(("#refs#/", "#subsystem#/")) or "/_i_" in f"/{node.path}":
        return True
    if in_anndata and _NOT_OF_CELLS.match(node.path):
        return True
    name = node.target is not None and tree.attribute(node.target, "NAME")
    return isinstance(name, str) and name.startswith("This is a netCDF dimension but not")

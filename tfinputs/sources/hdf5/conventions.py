"""What MATLAB, pandas, PyTables, AnnData and netCDF mean by the marks that they put on nodes."""

from __future__ import annotations

import re

import h5py

from tfinputs.sources.hdf5 import tree
from tfinputs.sources.layouts import SPARSE
from tfinputs.sources.table_features import Entry

# In an AnnData file, these do not have a row for each cell.
_NOT_OF_CELLS = re.compile(r"(raw/)?(var|varm|varp|uns)(/|$)|obs/(__categories/|[^/]+/categories$)")


def is_anndata(file: h5py.File) -> bool:
    return tree.attribute(file, "encoding-type") == "anndata" or all(
        name in file for name in ("X", "obs", "var")
    )


def is_categorical(target: object) -> bool:
    """Returns whether a node is AnnData's group of `codes` and `categories`."""
    return isinstance(target, h5py.Group) and (
        tree.attribute(target, "encoding-type") == "categorical"
    )


def unreadable(node: tree.Node) -> Entry | None:
    """Returns the problem of a group or dataset whose stored numbers are not what it means."""
    marks = node.target.attrs
    if isinstance(node.target, h5py.Group):
        if "pandas_type" in marks:
            problem = (
                "is a pandas store, whose columns lie in blocks, some of them pickled. If you "
                "trust the file, load it with frame = pandas.read_hdf(path, "
                f"{node.path or '/'!r}), and use tfinputs.Arrays(dict(pandas.DataFrame(frame)))"
            )
        elif "MATLAB_sparse" in marks:
            problem = "is a sparse matrix, which tfinputs cannot read yet. Save full() of it"
        elif tree.attribute(node.target, "encoding-type") in ("csr_matrix", "csc_matrix"):
            problem = SPARSE.format(load="Load it with anndata.read_h5ad. Give")
        elif all(name in node.target for name in ("data", "indices", "indptr")):
            problem = SPARSE.format(load="Build it with h5py and scipy.sparse. Give")
        else:
            return None
        return Entry(problem=problem, essential=True)
    if tree.attribute(node.target, "MATLAB_empty"):
        return Entry(problem="is empty: MATLAB stored only its size")
    if "MATLAB_object_decode" in marks:
        kind = tree.attribute(node.target, "MATLAB_class")
        problem = (
            f"is a MATLAB {kind} object, which only MATLAB can read. Save its values as numeric "
            "arrays, with table2array or double"
        )
        return Entry(problem=problem, essential=True)
    if tree.attribute(node.target, "PSEUDOATOM") == "object":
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

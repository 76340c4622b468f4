"""What MATLAB, pandas, PyTables, AnnData and netCDF mean by the marks that they put on nodes."""

from __future__ import annotations

import math
from collections.abc import Mapping

import h5py

from tfinputs.errors import ConfigError
from tfinputs.sources.array_features import Entry
from tfinputs.sources.hdf5 import anndata, tree

MATLAB_NOTE = (
    "MATLAB wrote this file, so the axes are reversed: its 4 x 3 x 10 array is 10 rows of (3, 4), "
    "or 4 rows of (3, 10) with transpose=True."
)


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
        elif anndata.encoding(node) == "csc_matrix":
            problem = (
                "is a sparse matrix stored by columns, so one row is spread over all of it. Store "
                "it by rows: adata.X = adata.X.tocsr(), then adata.write_h5ad(path)"
            )
        elif all(name in node.target for name in anndata.SPARSE_MEMBERS):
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
    if in_anndata and anndata.NOT_OF_CELLS.match(node.path):
        return True
    name = node.target is not None and tree.attribute(node.target, "NAME")
    return isinstance(name, str) and name.startswith("This is a netCDF dimension but not")


def check_matlab_axes(file: str, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Raises if the stored `shapes` suggest that some have the examples on their last axis.

    MATLAB stores its axes reversed. A table with a row for each example therefore has the examples
    on its last stored axis, and a stack of images, height x width x N, has them on its first.
    """
    largest = max(shapes.values(), key=math.prod)
    first, last = largest[0], largest[-1]

    def having(size: int) -> int:
        return sum(size in (shape[0], shape[-1]) for shape in shapes.values())

    # Where the other arrays do not tell, there are usually more examples than values on an axis.
    is_tall = last > first if len(largest) < 3 else last > 2 * max(largest[:-1])
    rows = last if (having(last), is_tall) > (having(first), False) else first
    turned = [path for path, shape in shapes.items() if shape[-1] == rows != shape[0]]
    if not turned or rows == 1:
        return
    turned += [path for path, shape in shapes.items() if shape == (rows, rows)]
    sizes = ", ".join(f"{p!r} is {' x '.join(map(str, shapes[p][::-1]))}" for p in turned[:6])
    argument = True if len(turned) == len(shapes) else turned
    raise ConfigError(
        f"In the MATLAB file {file}, {sizes}. MATLAB stores its axes reversed, so if these are "
        f"{rows:,} examples, they lie on the last axis. Pass transpose={argument} to read "
        "MATLAB's rows as the examples, or transpose=False for its last axis."
    )

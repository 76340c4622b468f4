"""HDF5 as labs store it: sparse cells, and catalogues of many files or groups."""

from __future__ import annotations

import functools
import pathlib
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import h5py
import numpy as np

from benchmarks.formats import common
from benchmarks.formats.common import BATCH
from benchmarks.harness import Checker, Contender, Limit, Ratio, Workload, made, one_epoch_of

CELLS, GENES, EXPRESSED = 30_000, 20_000, 1500
FILES, GROUPS = 10_000, 100_000
BACKED, SORTED = "anndata backed, shuffled rows", "anndata backed, sorted batches"
UNKEPT = "tfinputs, nothing kept"


def _counts() -> Any:
    """Returns counts as a sequencer gives them: few genes in each cell, and mostly ones."""
    import scipy.sparse

    rng = np.random.default_rng(0)
    gaps = rng.integers(1, 2 * GENES // EXPRESSED - 2, (CELLS, EXPRESSED), np.int32)
    columns = np.cumsum(gaps, axis=1, dtype=np.int32)
    kept = columns < rng.integers(GENES // 2, GENES, (CELLS, 1))
    values = rng.geometric(0.6, kept.sum()).astype(np.float32)
    starts = np.concatenate([[0], np.cumsum(kept.sum(axis=1))])
    return scipy.sparse.csr_matrix((values, columns[kept], starts), (CELLS, GENES))


def cells(folder: pathlib.Path, compression: str | None) -> pathlib.Path:
    def write(path: pathlib.Path) -> None:
        import anndata
        import pandas

        data = anndata.AnnData(_counts())
        data.obs["cell_type"] = pandas.Categorical([f"type {i % 20:02}" for i in range(CELLS)])
        data.write_h5ad(path, compression=compression)

    return made(folder / f"cells-{compression}.h5ad", write)


def ours(compression: str | None, folder: pathlib.Path, **limits: int) -> Any:
    import tfinputs

    source = tfinputs.HDF5(
        cells(folder, compression),
        features={"x": "X", "label": "obs/cell_type"},
        resources=tfinputs.Resources(**limits),
    )
    return tfinputs.InputFn(source, batch_size=BATCH, training=True, label="label").keras()


def backed(compression: str | None, sort: bool, folder: pathlib.Path) -> Iterator[Any]:
    import anndata

    data = anndata.read_h5ad(cells(folder, compression), backed="r")
    matrix, labels = data.X, data.obs["cell_type"].cat.codes.to_numpy()
    for indices in common.permutations(CELLS, BATCH):
        indices = np.sort(indices) if sort else indices
        yield matrix[indices].toarray(), labels[indices]


def _keys(batch: Any) -> list[int]:
    return [zlib.crc32(row, int(label)) for row, label in zip(*batch, strict=True)]


def cells_checker(folder: pathlib.Path) -> Checker:
    def write(path: pathlib.Path) -> None:
        counts, labels = _counts(), np.arange(CELLS) % 20
        steps = [slice(start, start + 500) for start in range(0, CELLS, 500)]
        np.save(path, np.ravel([_keys((counts[rows].toarray(), labels[rows])) for rows in steps]))

    return one_epoch_of(np.load(made(folder / "cells-keys.npy", write)).tolist(), _keys)


def _cells_workload(name: str, compression: str | None) -> Workload:
    return Workload(
        name,
        f"Shuffled rows of a CSR h5ad, {CELLS:,} x {GENES:,}, {compression or 'uncompressed'}",
        lambda folder: cells(folder, compression),
        [
            Contender("tfinputs", functools.partial(ours, compression), common.OURS),
            *[Contender(UNKEPT, functools.partial(ours, compression, memory=0), common.OURS)]
            * bool(compression),
            Contender(BACKED, functools.partial(backed, compression, False), ["anndata"]),
            Contender(SORTED, functools.partial(backed, compression, True), ["anndata"]),
        ],
        checker=cells_checker,
        targets=[Ratio(5, [BACKED, SORTED])],
    )


def many_files(folder: pathlib.Path) -> pathlib.Path:
    def write(path: pathlib.Path) -> None:
        path.mkdir()
        for i in range(FILES):
            with h5py.File(path / f"episode_{i}.h5", "w") as file:
                file["x"], file.attrs["label"] = np.full((2 + i % 7, 4), i, np.float32), i

    return made(folder / "hdf5-many-files", write)


def many_groups(folder: pathlib.Path) -> pathlib.Path:
    def write(path: pathlib.Path) -> None:
        space, scalar = h5py.h5s.create_simple((4,)), h5py.h5s.create(h5py.h5s.SCALAR)
        with h5py.File(path, "w", libver="latest") as file:
            data = file.create_group("data").id
            for i in range(GROUPS):  # By h5py's low level, which is several times as fast.
                group = h5py.h5g.create(data, b"trace_%d" % i)
                dataset = h5py.h5d.create(group, b"x", h5py.h5t.NATIVE_FLOAT, space)
                dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, np.full(4, i, np.float32))
                h5py.h5a.create(group, b"label", h5py.h5t.NATIVE_INT64, scalar).write(np.array(i))

    return made(folder / f"hdf5-{GROUPS}-groups.h5", write)


def _opening(locate: Callable[[pathlib.Path], pathlib.Path], **arguments: Any) -> Any:
    def batches(folder: pathlib.Path) -> Iterator[Any]:
        import tfinputs

        source = tfinputs.HDF5(locate(folder), features=["x", "@label"], **arguments)
        rows = np.random.default_rng(0).integers(len(source), size=BATCH)
        yield source.read(rows, rows)

    return batches


def _check_labels(batch: Any) -> None:
    np.testing.assert_array_equal(batch["x"], batch["@label"][:, None].repeat(4, axis=1))


def _catalogue_workload(name: str, what: str, batches: Any) -> Workload:
    return Workload(
        name,
        f"A second opening of {what}, and one shuffled read",
        lambda folder: next(batches(folder)),
        [Contender("tfinputs", batches, ["tfinputs.sources.hdf5.source"])],
        checker=lambda folder: _check_labels,
        targets=[Limit("first", most=1)],
        once=True,
    )


WORKLOADS = [
    _cells_workload("h5ad-plain", None),
    _cells_workload("h5ad-gzip", "gzip"),
    _catalogue_workload("catalogue-files", f"{FILES:,} HDF5 files", _opening(many_files)),
    _catalogue_workload(
        "catalogue-groups",
        f"{GROUPS:,} HDF5 groups",
        _opening(many_groups, parts="data/*", whole=True),
    ),
]

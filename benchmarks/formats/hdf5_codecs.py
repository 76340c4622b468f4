"""HDF5 rows under each compression, and the cost of many files."""

from __future__ import annotations

import pathlib
from collections.abc import Callable, Iterator
from typing import Any

import h5py
import numpy as np

import tfinputs
from benchmarks.formats import common
from benchmarks.harness import Checker, Contender, Ratio, Workload, made, one_epoch_of

_ROWS = 10_000
_CODECS = ("gzip", "zstd", "blosc", "lz4", "lzf")
_IMPORTS = ("tfinputs.sources.hdf5.source", "numcodecs")
_FILES = {1000: "1,000 files, ten times", 10_000: "10,000 files"}


def _rows(count: int) -> np.ndarray:
    """Returns rows of 784 bytes, half of them zero, that start with their own number."""
    rng = np.random.default_rng(0)
    rows = rng.integers(0, 64, (count, 784), np.uint8) * (np.arange(784) % 28 < 14)
    rows[:, :4] = np.arange(count, dtype="<u4")[:, None].view(np.uint8)
    return rows


def _numbers(batch: np.ndarray) -> list[int]:
    return batch[:, :4].copy().view("<u4").ravel().tolist()


def _checker(folder: pathlib.Path) -> Checker:
    return one_epoch_of(range(_ROWS), _numbers)


def _compressed(folder: pathlib.Path) -> pathlib.Path:
    def write(path: pathlib.Path) -> None:
        import hdf5plugin

        plugins = {"zstd": hdf5plugin.Zstd(), "blosc": hdf5plugin.Blosc(), "lz4": hdf5plugin.LZ4()}
        with h5py.File(path, "w") as file:
            for name in _CODECS:
                options = plugins.get(name, {"compression": name})
                file.create_dataset(name, data=_rows(_ROWS), chunks=(1, 784), **options)

    return made(folder / "codecs.h5", write)


def _shuffled(name: str) -> Callable[[pathlib.Path], Iterator[Any]]:
    def batches(folder: pathlib.Path) -> Iterator[Any]:
        source = tfinputs.HDF5(_compressed(folder), features=[name])
        return (source.read(rows, rows)[name] for rows in common.permutations(_ROWS, 250))

    return batches


def _many_files(folder: pathlib.Path) -> pathlib.Path:
    def write(path: pathlib.Path) -> None:
        path.mkdir()
        for number, row in enumerate(_rows(_ROWS)):
            with h5py.File(path / f"{number}.h5", "w") as file:
                file["x"] = row[None]

    return made(folder / "many-files", write)


def _open_and_read(files: int) -> Callable[[pathlib.Path], Iterator[Any]]:
    def batches(folder: pathlib.Path) -> Iterator[Any]:
        root = _many_files(folder)
        for first in range(0, _ROWS, files):
            source = tfinputs.HDF5([root / f"{first + n}.h5" for n in range(files)])
            for rows in np.random.default_rng(0).permutation(files).reshape(-1, 250):
                yield source.read(rows, rows)["x"]

    return batches


WORKLOADS = [
    Workload(
        "hdf5-codecs",
        "Shuffled HDF5 rows of 784 bytes, each compressed by itself",
        _compressed,
        [Contender(name, _shuffled(name), _IMPORTS) for name in _CODECS],
        checker=_checker,
        targets=[Ratio(1 / 1.5, over=["gzip"], of=name) for name in ("zstd", "blosc", "lz4")],
    ),
    Workload(
        "hdf5-files",
        "Opening and reading 10,000 HDF5 files, as one source or as ten",
        _many_files,
        [Contender(name, _open_and_read(files), _IMPORTS[:1]) for files, name in _FILES.items()],
        checker=_checker,
        targets=[Ratio(0.8, over=[_FILES[1000]], of=_FILES[10_000], measure="seconds")],
        once=True,
        rounds=1,
    ),
]

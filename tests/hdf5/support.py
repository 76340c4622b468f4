"""What the tests of HDF5 and Arrays share."""

import pathlib
import subprocess
import sys
import textwrap

import h5py
import numpy as np

from tests.helpers import ROOT
from tfinputs import Resources
from tfinputs.dense.arrays import unstack

# For tall chunks, each leads to another plan.
BUDGETS = {
    "memory": Resources(),
    "disk": Resources(memory=0),
    "neither": Resources(memory=0, disk=0),
}


def write(path, **datasets):
    """Writes arrays, or (array, options) pairs, and returns the path."""
    with h5py.File(path, "w") as file:
        for name, value in datasets.items():
            data, options = value if isinstance(value, tuple) else (value, {})
            file.create_dataset(name, data=data, **options)
    return path


def gzipped(data, *chunks, **options):
    return data, {"chunks": chunks, "compression": "gzip", **options}


def read(source, indices=None):
    indices = np.arange(len(source)) if indices is None else np.array(indices, np.int64)
    return source.read(indices, np.zeros_like(indices))


def plans(source):
    return [dataset["plan"] for dataset in source.storage_layout()["datasets"]]


def noise(*shape, dtype="u1", seed=0):
    return np.random.default_rng(seed).integers(0, 100, shape).astype(dtype)


def assert_rows(source, batch, name, expected):
    """Checks a feature's dtype and shape against the spec, and its rows against `expected`."""
    feature = source.spec[name]
    assert batch[name].dtype == feature.dtype
    if None in feature.shape:
        rows = unstack(name, feature, batch)
        assert [row.tolist() for row in rows] == [np.asarray(row).tolist() for row in expected]
    else:
        assert batch[name].shape == (len(expected), *feature.shape) == expected.shape
        np.testing.assert_array_equal(batch[name], expected)


def flip(path, offset, mask=0xFF):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ mask]))


def chunk_at(path, name, corner):
    with h5py.File(path) as file:
        return file[name].id.get_chunk_info_by_coord(corner)


def cached_copies(folder):
    return [path for path in pathlib.Path(folder).glob("rows-v1/*") if path.suffix != ".lock"]


def run(code, *arguments):
    """Runs Python in a new process, and returns what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout

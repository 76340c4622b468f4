"""Makes data for the commands, and runs them in this process."""

import contextlib
import dataclasses
import io
import json

import h5py
import numpy as np

from tfinputs.cli import main
from tfinputs.sources.tfrecord.writing import RecordWriter, serialize_example


@dataclasses.dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda word: 1 / 0)  # NaN is not JSON.

    @property
    def error(self):
        """The single line of a failure."""
        assert self.status != 0
        assert self.err.startswith("tfinputs: error: ") and self.err.count("\n") == 1, self.err
        return self.err


def tfinputs_command(*words):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main.run([str(word) for word in words])
    return Result(status, out.getvalue(), err.getvalue())


def images(count, shape=(8, 8), seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *shape), np.uint8)


def write_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def write_records(path, examples):
    with RecordWriter(path) as writer:
        for example in examples:
            writer.write(serialize_example(example))
    return path


def flip_byte(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0xFF
    path.write_bytes(data)

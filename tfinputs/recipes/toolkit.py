"""The only internals that recipes may use, beside the public names of `tfinputs`.

A test holds recipes to this list, which users should not rely on. Keep it short: what a recipe
needs beyond it, a user's own loader probably needs too, and then it should be public.

    Arguments and messages   check_choice, check_int, choices, log, progress
    Threads and processes    PerProcess, parallel_map, require_one_process, thread_count
    TensorFlow               tf (imported on first use), leave_gpus_alone, plain
    Dense batches            aligned_empty, length_key, padding_of, unpadded, with_lengths
    Sources                  Computed, Windows, check_indices
    Paths and files          Files, Path, Paths, atomic, cache, globs, listing, normalized,
                             one_file, store, text
    Formats                  NpyFile, Records, write_records, ShuffledRecords, h5py_file,
                             image_catalogue, opening (of HDF5 files), serialize_example
    Named datasets           preparing
"""

# ruff: noqa: F401

from __future__ import annotations

import h5py as _h5py

from tfinputs import ConfigError, preparing
from tfinputs._process import PerProcess, log, parallel_map, progress
from tfinputs._tf import leave_gpus_alone, plain, tf
from tfinputs.conversion.tasks import write_records
from tfinputs.dense.arrays import padding_of
from tfinputs.dense.gathering import aligned_empty
from tfinputs.dense.tensors import unpadded
from tfinputs.errors import check_choice, check_int, choices
from tfinputs.resources import thread_count
from tfinputs.share import require_one_process
from tfinputs.sources.base import check_indices
from tfinputs.sources.hdf5 import opening
from tfinputs.sources.images import catalogue as image_catalogue
from tfinputs.sources.npy import NpyFile
from tfinputs.sources.tfrecord.records import Records
from tfinputs.sources.tfrecord.source import ShuffledRecords
from tfinputs.sources.tfrecord.writing import serialize_example
from tfinputs.sources.windows import Windows
from tfinputs.sources.wrapper import Computed
from tfinputs.spec import length_key, with_lengths
from tfinputs.storage import atomic, cache, globs, listing, store, text
from tfinputs.storage.files import Files
from tfinputs.storage.paths import Path, Paths, normalized


def one_file(path: Path) -> str:
    """Returns the absolute path, or the URL, of the single file that `path` names."""
    if len(files := globs.expand(path)) == 1:
        return files[0]
    raise ConfigError(f"{path} names {len(files)} files. Name a single one.")


def h5py_file(path: str) -> _h5py.File:
    """Opens an HDF5 file of any store, for a user's own reading."""
    return _h5py.File(path if store.of(path).is_local else store.of(path).open(path), "r")

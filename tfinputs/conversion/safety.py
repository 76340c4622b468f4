"""Refuses, before the work is done, a conversion that would spoil its input or not read back."""

from __future__ import annotations

import dataclasses
import fnmatch
import glob
import os
import pathlib
import tempfile
from collections.abc import Sequence

import numpy as np

from tfinputs.conversion.metadata import Description
from tfinputs.errors import ConfigError
from tfinputs.sources import base
from tfinputs.sources.base import Source
from tfinputs.sources.tfds.source import TFDS
from tfinputs.sources.tfrecord.writing import RecordWriter
from tfinputs.sources.wrapper import leaves
from tfinputs.storage import atomic
from tfinputs.storage.paths import absolute


def check_apart(source: Source, shard: str) -> None:
    """Raises if `source` is a folder or glob that would take in the new file `shard`."""
    for leaf in leaves(source):
        # Only a source of record files, which can be streamed, would take shards for its own.
        given = getattr(leaf, "paths", ()) if leaf.stream_parts() else ()
        for path in [given] if isinstance(given, (str, os.PathLike)) else given:
            if _matches(absolute(path), shard):
                raise ConfigError(
                    f"The new shards in {os.path.dirname(shard)} would become part of the input "
                    f"{path}, which would then give each example twice. Give another folder."
                )


def _matches(path: str, file: str) -> bool:
    # The file system does not look at the scheme, so remote paths lose nothing here.
    path, file = os.path.realpath(path), os.path.realpath(file)
    if path == os.path.dirname(file) or not glob.has_magic(path):
        return path == os.path.dirname(file)
    if "**" in path:
        return fnmatch.fnmatchcase(file, path.replace("**/", "*"))
    return pathlib.PurePath(file).match(path)


def check_reads_back(description: Description, records: Sequence[bytes]) -> None:
    """Raises unless a dataset of a few `records` opens with the features of `description`."""
    trial = dataclasses.replace(description, splits={"train": ([len(records)], 0)})
    with atomic.explained(tempfile.gettempdir()), tempfile.TemporaryDirectory() as folder:
        with RecordWriter(os.path.join(folder, *trial.shards())) as writer:
            for record in records:
                writer.write(record)
        for name, data in trial.files().items():
            pathlib.Path(folder, name).write_bytes(data)
        try:
            back = TFDS(folder)
            base.load(back, np.arange(len(records)), np.zeros(len(records), np.int64))
            for name, feature in trial.spec.items():
                found = back.spec.get(name)
                if found is None or (found.shape, found.dtype) != (feature.shape, feature.dtype):
                    raise ValueError(f"{name!r} would come back as {found}")
        except Exception as error:  # TFDS fails on what it cannot hold in too many ways to list.
            raise trial.unstorable(error) from error

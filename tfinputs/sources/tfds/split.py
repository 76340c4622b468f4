"""A split, slice or union of splits, as runs of records in a dataset's files."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfinputs.errors import ConfigError, DataError, choices
from tfinputs.resources import Resources
from tfinputs.sources.base import Parts
from tfinputs.sources.tfds.array_records import ArrayRecords
from tfinputs.sources.tfds.prepared import first_line, shard_path, tfds
from tfinputs.sources.tfrecord.records import Records
from tfinputs.spec import Batch
from tfinputs.storage import store
from tfinputs.storage.paths import Path


def _instructions(info: Any, split: Any) -> list[Any]:
    if not isinstance(split, (str, tfds.core.splits.AbstractSplit)):
        raise ConfigError(f"split is {split!r}; give one, such as 'train[:90%]' or 'train+test'.")
    for piece in split.split("+") if isinstance(split, str) else ():
        name = re.sub(r"\[.*", "", piece).strip()
        if name != "all" and name not in info.splits:
            raise ConfigError(
                f"{info.full_name} has no split {name!r}. {choices(name, info.splits)}"
            )
    try:
        return list(info.splits[split].file_instructions)
    except (ValueError, TypeError, KeyError, NotImplementedError) as error:
        cause = first_line(ValueError(str(error).strip().splitlines()[-1].split(". See ")[0]))
        raise ConfigError(
            f"The split {split!r} does not work on {info.full_name}: {cause} Slices look like "
            "'train[:90%]', 'train[100:200]' or 'train[:2shard]'."
        ) from None


def _refuse_repeats(runs: Sequence[Any], what: str) -> None:
    spans = sorted((run.filename, run.skip, run.skip + run.take) for run in runs if run.take)
    for (file, _, end), (next_file, start, _) in itertools.pairwise(spans):
        if file == next_file and start < end:
            raise ConfigError(
                f"{what} names some examples twice, first record {start} of {file}. Give `split` "
                "slices that do not overlap, or weigh them as the sources of a tfinputs.Mixture."
            )


def _refuse_missing(files: Sequence[str], what: str) -> None:
    listing = functools.cache(lambda folder: set(store.list_folder(folder, denied_ok=True)))
    unlisted = [f for f in files if os.path.basename(f) not in listing(os.path.dirname(f))]
    if unlisted and not store.exists(unlisted[0]):  # A folder may be readable and yet not listable.
        raise DataError(
            f"{what} lacks {len(unlisted):,} of its {len(files):,} shards, first {unlisted[0]}. "
            "Copy the missing shards, or prepare the data again."
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """Runs of `records`. Run i is `takes[i]` records of file `files[i]`, after `skips[i]`."""

    records: Records | ArrayRecords
    files: np.ndarray
    skips: np.ndarray
    takes: np.ndarray

    @classmethod
    def of(cls, info: Any, split: Any, index: Path | None, resources: Resources) -> Split:
        """Returns the runs that TFDS itself would read, in its order."""
        runs = _instructions(info, split)
        what = f"The split {split!r} of {info.full_name}"
        if not runs:
            raise DataError(
                f"{what} has no examples, by its metadata. Give a larger slice, or prepare the "
                "data again."
            )
        runs = [dataclasses.replace(run, filename=shard_path(info, run.filename)) for run in runs]
        _refuse_repeats(runs, what)
        counts = {run.filename: run.examples_in_shard for run in runs}
        _refuse_missing(list(counts), what)
        storage = info.file_format.value if info.file_format else "tfrecord"
        records: Records | ArrayRecords
        if storage == "tfrecord":
            records = Records(
                list(counts), counts=list(counts.values()), index_path=index, resources=resources
            )
        elif storage == "array_record":
            records = ArrayRecords(list(counts), list(counts.values()), resources)
        else:
            raise DataError(
                f"{info.full_name} is stored as {storage}, which is not supported. Prepare it with "
                "file_format='tfrecord' or 'array_record'."
            )
        numbers = {path: number for number, path in enumerate(counts)}
        table = [(numbers[run.filename], run.skip, run.take) for run in runs]
        return cls(records, *np.array(table, np.int64).T)

    @functools.cached_property
    def _ends(self) -> np.ndarray:
        return np.cumsum(self.takes)

    @functools.cached_property
    def _shifts(self) -> np.ndarray:
        return self.records.firsts[self.files] + self.skips - (self._ends - self.takes)

    def __len__(self) -> int:
        return int(self._ends[-1])

    def rows(self, indices: np.ndarray) -> np.ndarray:
        """Returns where the split's examples at `indices` lie in `records`."""
        return indices + self._shifts[np.searchsorted(self._ends, indices, side="right")]

    def runs(self) -> list[list[int]]:
        return [self.files.tolist(), self.skips.tolist(), self.takes.tolist()]

    def parts(self, parse: Callable[[Batch], Batch]) -> Parts | None:
        if not isinstance(self.records, Records):
            return None
        return dataclasses.replace(self.records.parts(parse), runs=np.array(self.runs()).T)

"""A split, slice or union of splits: runs of records in a dataset's files, as a source."""

from __future__ import annotations

import copy
import dataclasses
import functools
import hashlib
import itertools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfinputs._tf import tf
from tfinputs.dense.tensors import Padded
from tfinputs.errors import ConfigError, DataError, choices
from tfinputs.resources import Resources
from tfinputs.sources.base import Origin, Source
from tfinputs.sources.parts import PartTable
from tfinputs.sources.subset import grouped
from tfinputs.sources.tfds.array_records import ArrayRecords
from tfinputs.sources.tfds.builders import shard_path
from tfinputs.sources.tfds.leaves import CUSTOM, IMAGE, Leaf, Picks
from tfinputs.sources.tfds.prepared import first_line, tfds
from tfinputs.sources.tfrecord import streaming
from tfinputs.sources.tfrecord.records import Records
from tfinputs.sources.tfrecord.streaming import PLACE, RECORD
from tfinputs.sources.wrapper import decoded_bytes
from tfinputs.spec import Arrays, Batch
from tfinputs.storage import store
from tfinputs.storage.paths import Path

# What the files answer for themselves. ArrayRecord has its own index, and so only the first.
_OF_RECORDS = ("check_intact", "check_full_shuffle", "shared_index", "index_sections")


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


def open_split(
    info: Any, split: Any, index: Path | None, resources: Resources
) -> tuple[Records | ArrayRecords, PartTable]:
    """Returns a split's files, and the runs of their records that TFDS would read, in its order."""
    what = f"The split {split!r} of {info.full_name}"
    if not (runs := _instructions(info, split)):
        raise DataError(
            f"{what} has no examples, by its metadata. Give a larger slice, or prepare the data "
            "again."
        )
    runs = [dataclasses.replace(run, filename=shard_path(info, run.filename)) for run in runs]
    _refuse_repeats(runs, what)
    by_file = {run.filename: run.examples_in_shard for run in runs}
    files, counts = list(by_file), list(by_file.values())
    _refuse_missing(files, what)
    records: Records | ArrayRecords
    if (storage := info.file_format.value if info.file_format else "tfrecord") == "tfrecord":
        records = Records(files, counts=counts, index_path=index, resources=resources)
    elif storage == "array_record":
        records = ArrayRecords(files, counts, resources)
    else:
        raise DataError(
            f"{info.full_name} is stored as {storage}, which is not supported. Prepare it with "
            "file_format='tfrecord' or 'array_record'."
        )
    numbers = {path: number for number, path in enumerate(files)}
    places, skips, takes = np.array([(numbers[r.filename], r.skip, r.take) for r in runs]).T
    return records, PartTable(np.cumsum([0, *takes]), records.files, places, skips=skips)


class SplitSource(Source):
    """Some features of a split's records: what a `TFDS` and its `Steps` have in common."""

    _records: Records | ArrayRecords
    _runs: PartTable
    _picks: Picks

    def _open(self, records: Records | ArrayRecords, runs: PartTable, picks: Picks) -> None:
        own = {name: getattr(records, name) for name in _OF_RECORDS if hasattr(records, name)}
        vars(self).update(own, _records=records, _runs=runs)
        self._pick(picks)

    def _pick(self, picks: Picks) -> None:
        spec = {name: leaf.spec[key] for name, (leaf, key) in picks.items()}
        vars(self).update(_picks=picks, spec=spec)

    def _with(self, picks: Picks) -> Source:
        """Returns this source with other features of the same records."""
        twin = copy.copy(self)
        twin._pick(picks)
        return twin

    def narrowed(self, names: Sequence[str]) -> Source:
        return self._with({name: self._picks[name] for name in names}) if names else self

    @property
    def _leaves(self) -> list[Leaf]:
        return list(dict.fromkeys(leaf for leaf, _ in self._picks.values()))

    @property
    def _is_deterministic(self) -> bool:
        return all(leaf.kind != CUSTOM for leaf in self._leaves)  # Others' code may be random.

    @functools.cached_property
    def _run_table(self) -> np.ndarray:
        """Three rows: each run's file, the records before it there, and its own records."""
        return np.array([self._runs.file_numbers, self._runs.skips, np.diff(self._runs.starts)])

    def _locate(self, examples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the file of each of the split's `examples`, and its record's number there."""
        runs, numbers = self._runs.locate(examples)
        return self._run_table[0, runs], numbers

    def _unparsed(self, examples: np.ndarray) -> Arrays:
        files, numbers = self._locate(examples)
        rows = self._records.firsts[files] + numbers
        return {**self._records.read(rows, rows), PLACE: streaming.place(files, numbers)}

    def _parse(
        self, batch: Batch, decode: Callable[[Leaf, Batch], dict[str, Padded]] | None = None
    ) -> Batch:
        """Returns the features of `_unparsed` records. `decode` stands in for `Leaf.decode`."""
        wanted = {key: f for leaf in self._leaves for key, f in leaf.parse_spec().items()}
        parsed = tf.io.parse_example(batch[RECORD], wanted)
        parsed[PLACE] = streaming.where(self._records.files, batch[PLACE])
        done = {x: decode(x, parsed) if decode else x.decode(parsed) for x in self._leaves}
        named = (done[leaf][key].named(name) for name, (leaf, key) in self._picks.items())
        return {name: value for features in named for name, value in features.items()}

    def fingerprint(self) -> str:
        runs = hashlib.sha256(repr(self._run_table.tolist()).encode()).hexdigest()[:8]
        return f"{self._records.fingerprint()}[{runs}]"

    def cache_identity(self) -> Any:
        if (records := self._records.cache_identity()) is None or not self._is_deterministic:
            return None
        keys = [key for _, key in self._picks.values()]
        return [type(self).__name__, records, self._run_table.tolist(), keys, repr(self.spec)]

    def row_origins(self, indices: np.ndarray) -> list[Origin]:
        files, numbers = self._locate(indices)
        groups = zip(*grouped(files), strict=False)
        return [Origin(self._records.files[file], at, numbers[at]) for file, at in groups]

    def storage_layout(self) -> dict[str, Any]:
        layout = self._records.storage_layout()
        layout["storage"] = f"TFDS, {layout['storage']}"
        if self.traits.streamed:
            layout["plan"] = f"stream; with read='indexed', {layout['plan']}"
        elif size := decoded_bytes(self):
            layout["plan"] += "; training decodes each once and keeps it in memory"
            layout["memory"] = layout.get("memory", 0) + size
        layout["notes"] = [
            f"{name!r} holds images of varying size, which are padded to the largest of a batch. "
            f"It is cheaper to give decoders = {{{key!r}: 'skip'}} and let an image op decode."
            for name, (leaf, key) in self._picks.items()
            if leaf.kind == IMAGE and None in leaf.spec[key].shape[-3:]
        ]
        return layout

"""convert: any source as shuffled, evenly sized TFRecord shards with TFDS metadata."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import tfinputs
from tfinputs.conversion import encoding, folders, metadata, tasks
from tfinputs.conversion import workers as running
from tfinputs.conversion.metadata import Description
from tfinputs.conversion.tasks import MOST_SHARDS, Serializer
from tfinputs.errors import ConfigError, DataError, check_int
from tfinputs.resources import thread_count
from tfinputs.sources import indexing
from tfinputs.sources.base import Source
from tfinputs.sources.mapped import require_unweighted
from tfinputs.sources.sequential import sequential_parts
from tfinputs.sources.tfds.source import TFDS
from tfinputs.sources.tfrecord.records import Records
from tfinputs.sources.wrapper import Wrapper
from tfinputs.storage import atomic, index
from tfinputs.storage.cache import cache_folder
from tfinputs.storage.files import Files
from tfinputs.storage.paths import Path, absolute, is_remote

__all__ = ["convert"]


def convert(
    source: Source | Mapping[str, Source],
    out: Path,
    *,
    split: str | None = None,
    shards: int | None = None,
    shuffle: bool = True,
    seed: int = 0,
    workers: int | None = None,
    beam_options: Sequence[str] | str | None = None,
    overwrite: bool = False,
) -> None:
    """Writes `source` into the folder `out`, which `tfinputs.TFDS` and TFDS itself then read.

    The shards depend only on the source, `shards`, `shuffle` and `seed`. If the work is cut short,
    the folder holds what it held or the whole result. The same call then goes on from the finished
    shards if the source is known to be unchanged, and otherwise starts again.

    Args:
        source: The examples, or a dict of them by the name of their split.
        out: A folder, local or remote. One from an earlier conversion gains the new splits.
        split: The name of the split. None: the source's own, else "train".
        shards: The files of each split. None: one for about every 64 MiB.
        shuffle: False keeps the stored order.
        seed: Decides the order, and whatever the source draws at random.
        workers: Local processes. None: one for each of the source's threads, which follow the
            cores and the container's quota; or none, if the work turns out to be brief.
        beam_options: Apache Beam's flags, to run there instead. An empty list runs Beam locally.
        overwrite: Replaces splits that `out` has already.
    """
    sources = splits_of(source, split)
    if not isinstance(out, (str, os.PathLike)) or not os.fspath(out):
        raise ConfigError(f"out is {out!r}; give a folder.")
    for name, switch in (("shuffle", shuffle), ("overwrite", overwrite)):
        if not isinstance(switch, bool):
            raise ConfigError(f"{name} is {switch!r}; give True or False.")
    shards = None if shards is None else check_int("shards", shards, most=MOST_SHARDS)
    seed = check_int("seed", seed, least=-(2**63))
    if workers is not None and beam_options is not None:
        raise ConfigError("Beam chooses its own workers. Give workers or beam_options, not both.")
    resources = next(iter(sources.values())).traits.resources
    run = functools.partial(
        running.run,
        workers=None if workers is None else check_int("workers", workers),
        cores=thread_count(resources),
        beam=None if beam_options is None else running.beam_options_of(beam_options),
    )
    folder = absolute(out)
    if re.search("[\ud800-\udfff]", folder):
        raise ConfigError(
            f"The path {os.fsencode(folder)!r} is not UTF-8, so TensorFlow and TFDS could not "
            "read it. Give another folder."
        )
    with folders.held(folder), contextlib.ExitStack() as stack:
        spills = None
        if is_remote(folder) and beam_options is None:  # Only Beam's workers are on other machines.
            with atomic.explained(home := cache_folder(resources)):
                home.mkdir(parents=True, exist_ok=True)
                spills = stack.enter_context(atomic.scratch(home))
        output = folders.Output(folder)
        _Conversion(output, shards, shuffle, seed, overwrite, run, spills).write(sources)
    outer = index.rebuilding.set(True)  # An earlier index may describe shards that are gone.
    try:
        indexing.index(TFDS(folder, split="+".join(sources), resources=resources))
    finally:
        index.rebuilding.reset(outer)


def _own_split(source: Source) -> str:
    """Returns the name of the split that `source` reads, if there is just one, or else "train"."""
    if isinstance(source, Wrapper) and not hasattr(source, "split"):
        splits = set(map(_own_split, source.children))
        return splits.pop() if len(splits) == 1 else "train"
    named = re.fullmatch(r"([\w-]+)(\[[^+]*\])?", str(getattr(source, "split", "")))
    return named[1] if named and named[1] != "all" else "train"


def splits_of(source: Any, split: Any) -> dict[str, Source]:
    """Returns the sources to convert, checked, by the name of their split."""
    if isinstance(source, Source):
        source = {_own_split(source) if split is None else split: source}
    elif isinstance(source, Mapping) and split is not None:
        raise ConfigError("A dict of sources names its own splits. Leave `split` out.")
    sources = dict(source) if isinstance(source, Mapping) else {}
    if not sources or not all(isinstance(each, Source) for each in sources.values()):
        raise ConfigError(
            f"convert was given {source!r:.80}; give a source, such as tfinputs.open(path), or a "
            "dict of sources by split."
        )
    for name, each in sources.items():
        if not isinstance(name, str) or not re.fullmatch(r"[\w-]+", name, re.A) or name == "all":
            raise ConfigError(
                f"{name!r} cannot name a split. Use letters, digits, '_' and '-', and not 'all'."
            )
        require_unweighted(each, "convert")
    return sources


@dataclasses.dataclass(frozen=True)
class _Conversion:
    output: folders.Output
    shards: int | None
    shuffle: bool
    seed: int
    overwrite: bool
    run: Callable[..., None]  # `workers.run`, with its options.
    spills: str | None  # Where streams are copied. None: beside the unfinished shards.

    def write(self, given: Mapping[str, Source]) -> None:
        out, before = self.output.out, self.output.before
        self._check_new(given.keys() - self.output.added.keys())  # Before any reading.
        for split, source in given.items():
            folders.check_apart(source, os.path.join(out, f"{before.prefix(split)}00000-of-00001"))
        encoded = {split: encoding.with_encoded_images(source) for split, source in given.items()}
        sources = {split: pair[0] for split, pair in encoded.items()}
        kept = {split: sizes for split, sizes in before.splits.items() if split not in given}
        spec = encoding.joined(
            {**dict.fromkeys(kept, before.spec), **{s: pair[1] for s, pair in encoded.items()}}
        )
        if kept and spec != before.spec:
            raise ConfigError(
                f"{out} holds {', '.join(kept)} with the features {before.spec}, and the new "
                f"data needs {spec}. Convert all splits in one call, or declare the axes that vary."
            )
        noted = metadata.joined(before.metadata if kept else {}, list(given.values()), spec)
        after = dataclasses.replace(before, spec=spec, metadata=noted, splits=kept)
        self.output.check_free(after.files())
        keys = {split: self._key(source, after) for split, source in sources.items()}
        # A run that was killed while it published a new split may be repeated without `overwrite`.
        self._check_new(split for split in keys if self.output.added.get(split) != keys[split])
        splits = kept | self._write_shards(sources, after, keys)
        unshuffled = [s for s in before.unshuffled if s in kept] + [*keys] * (not self.shuffle)
        self.output.publish(dataclasses.replace(after, splits=splits, unshuffled=unshuffled), keys)

    def _check_new(self, splits: Iterable[str]) -> None:
        for split in sorted(splits):
            if split in self.output.before.splits and not self.overwrite:
                raise ConfigError(
                    f"{self.output.out} has the split {split!r} already. Name another split or "
                    "folder, or replace it with --overwrite (in Python, overwrite=True)."
                )

    def _key(self, source: Source, after: Description) -> str:
        """Returns a hash of the arguments, and of what can be told quickly about the source."""
        facts: list[Any] = [tfinputs.__version__, after.name, self.shards, self.shuffle, self.seed]
        facts += [encoding.as_json(after.spec), source.cache_identity()]
        if sequential_parts(source):
            facts.append(source.cache_identity() or source.fingerprint())
        else:
            source.check_intact()
            self._check_size(source)
            sample = Serializer(source, after.spec, self.seed).sample()
            facts += [len(source), source.fingerprint(), sample]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]

    def _check_size(self, source: Source) -> None:
        if len(source) == 0:
            raise DataError(f"{source} has no examples. Check the data.")
        if len(source) < (self.shards or 1):
            raise ConfigError(
                f"{len(source):,} examples cannot fill {self.shards:,} shards. Ask for fewer."
            )

    def _write_shards(
        self, sources: Mapping[str, Source], after: Description, keys: Mapping[str, str]
    ) -> dict[str, tuple[list[int], int]]:
        """Writes each split into its work folder, and returns its shards' lengths and bytes."""
        prefixes, copies, shards, readers = {}, {}, {}, []
        for split, source in sources.items():
            # Without an identity, a change in rows that no sample shows would leave old shards in.
            work = self.output.work_folder(split, keys[split], resume=bool(source.cache_identity()))
            prefixes[split] = f"{work}/{after.prefix(split)}"
            copies[split] = tasks.spills(source, after.spec, f"{self.spills or work}/.{split}")
        self.run("Copying the stream", [task for own in copies.values() for task in own])
        for split, source in sources.items():
            rows = Serializer(source, after.spec, self.seed)
            if paths := [task.path for task in copies[split]]:
                spilled = Records(paths, resources=source.traits.resources)
                self._check_size(spilled)
                rows = Serializer(spilled, None, self.seed)
            shards[split] = rows.shards(prefixes[split], self.shards, self.shuffle)
            self.output.check_free(os.path.basename(task.path) for task in shards[split])
            after.check_reads_back(rows.at(np.arange(min(len(rows.source), 2))))
            readers.append(rows)
        self.run("Writing shards", [task for own in shards.values() for task in own], readers)
        return {
            split: ([task.rows for task in own], sum(Files([task.path for task in own]).sizes))
            for split, own in shards.items()
        }

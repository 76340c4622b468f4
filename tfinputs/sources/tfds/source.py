"""TFDS: a prepared TensorFlow dataset as a source."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs.errors import ConfigError
from tfinputs.resources import Resources
from tfinputs.sources.base import Source, Traits, check_indices
from tfinputs.sources.parts import PartTable
from tfinputs.sources.stream_parts import Parts
from tfinputs.sources.tfds import builders, leaves, prepared, steps, tree
from tfinputs.sources.tfds.leaves import Picks
from tfinputs.sources.tfds.prepared import tfds
from tfinputs.sources.tfds.split import SplitSource, open_split
from tfinputs.sources.tfrecord.parse_numpy import ExampleParser
from tfinputs.sources.tfrecord.records import Records
from tfinputs.sources.tfrecord.streaming import PLACE
from tfinputs.spec import Arrays, Batch, Feature, Spec
from tfinputs.storage.paths import Path, absolute, is_remote, listed_once

__all__ = ["TFDS"]


def recognises(path: Path) -> bool:
    """Returns whether `path` is the folder of a prepared dataset, a config or a version."""
    return prepared.holds_dataset(absolute(path))


def from_name(text: str) -> dict[str, Any] | None:
    """Returns the arguments that read `text` as a dataset's name, if it has the form of one."""
    if not prepared.looks_like_name(text):
        return None
    # Without a `data_dir`, a folder of that name in the working folder would be read.
    pinned = {"data_dir": prepared.default_data_dir()} if os.path.isdir(text) else {}
    return {"dataset": text, **pinned}


def _renamed(keys: Any, names: Mapping[str, str]) -> Any:
    """Returns supervised keys, in any nesting, with their new names."""
    if isinstance(keys, Mapping):
        return {key: _renamed(value, names) for key, value in keys.items()}
    if isinstance(keys, (tuple, list)):
        return tuple(_renamed(key, names) for key in keys)
    return names.get(keys, keys)


def _metadata(info: Any, picks: Picks, notes: Mapping[str, Any]) -> dict[str, Any]:
    kept, folder = dict(notes.get("metadata", {})), absolute(info.data_dir)
    class_names, vocabularies, sample_rates = {}, {}, {}
    kept_rates = kept.pop("sample_rates", {})
    for name, (leaf, key) in picks.items():
        connector = leaf.connector
        is_audio = isinstance(connector, tfds.features.Audio) and key == leaf.name
        if rate := connector.sample_rate if is_audio else kept_rates.get(key):
            sample_rates[name] = rate
        if key in kept.get("class_names", ()):
            names = kept["class_names"][key]
            has_gaps = isinstance(names, dict)  # Then JSON has turned the numbers into text.
            class_names[name] = {int(n): text for n, text in names.items()} if has_gaps else names
        elif key != leaf.name or leaf.kind != leaves.PLAIN:
            continue
        elif isinstance(connector, tfds.features.ClassLabel) and connector.num_classes:
            if names := builders.class_names(folder, key, connector):
                class_names[name] = names
        elif isinstance(connector, tfds.features.Text) and connector.encoder:
            vocabularies[name] = connector.encoder
    new_names = {key: name for name, (_, key) in picks.items()}
    own = prepared.read_json(os.path.join(folder, prepared.METADATA))
    optional = {"vocabularies": vocabularies, "sample_rates": sample_rates, "builder": own}
    return {
        **kept,
        "name": info.name,
        "config": info.config_name or None,
        "version": str(info.version),
        "description": info.description,
        "citation": info.citation,
        "splits": {name: split.num_examples for name, split in info.splits.items()},
        "supervised_keys": _renamed(info.supervised_keys, new_names),
        "class_names": class_names,
        **{key: value for key, value in optional.items() if value},
    }


@dataclasses.dataclass(frozen=True, eq=False)
class TFDS(SplitSource):
    """A split of a dataset that TFDS or `tfinputs.convert` has prepared. It downloads nothing.

    Nested features are named by their path, as in "objects/label".

    Attributes:
        dataset: `name[/config][:version]`, a prepared folder, or a builder. Without a version,
            the newest on disk.
        split: A split, slice or union as TFDS writes them, such as "train[:90%]+test".
        data_dir: Where a name is looked up. None: `$TFDS_DATA_DIR`, else ~/tensorflow_datasets.
        features: The features or groups to read, or a dict that also renames them. None: all.
        decoders: As for `tfds.load`; and "skip" stands for `tfds.decode.SkipDecoding()`.
        index: What `tfinputs.index` wrote. None: the one beside the shards, if there is one.
        resources: Limits on memory, threads and the cache.
    """

    dataset: str | Any
    _: dataclasses.KW_ONLY
    split: str | Any = "train"
    data_dir: Path | None = None
    features: Sequence[str] | Mapping[str, str] | None = None
    decoders: Mapping[str, Any] | None = None
    index: Path | None = None
    resources: Resources = dataclasses.field(default_factory=Resources)

    _streams: bool = dataclasses.field(init=False, repr=False)
    _name: str = dataclasses.field(init=False, repr=False)
    # If all features are plain numbers, this parses them in `read`. Otherwise `decode` does.
    _parser: ExampleParser | None = dataclasses.field(init=False, repr=False)

    @listed_once()
    def __post_init__(self) -> None:
        if not isinstance(self.resources, Resources):
            raise ConfigError(f"resources is {self.resources!r}; give a tfinputs.Resources.")
        if not isinstance(self.data_dir, (str, os.PathLike, type(None))):
            raise ConfigError(f"data_dir is {self.data_dir!r}; give one folder.")
        info = builders.find(self.dataset, self.data_dir).info
        notes = prepared.conversion_notes(absolute(info.data_dir))
        name = f"TFDS({info.full_name}, {self.split})"
        found = tree.leaves_of(info.features, self.decoders, name, notes.get("flattened", {}))
        picks = tree.picked(found, self.features, name)
        records, runs = open_split(info, self.split, self.index, self.resources)
        # A stream mixes only neighbours, so the records must have been shuffled when written.
        in_order = info.disable_shuffling or any(
            f"-{split}.tfrecord-" in os.path.basename(file)
            for split in notes.get("unshuffled", ())
            for file in records.files
        )
        streams = isinstance(records, Records) and is_remote(records.files[0]) and not in_order
        vars(self).update(_streams=streams, _name=name, metadata=_metadata(info, picks, notes))
        self._open(records, runs, picks)

    def _pick(self, picks: Picks) -> None:
        super()._pick(picks)
        fields = [leaf.field for leaf in self._leaves if leaf.field is not None]
        plain = len(fields) == len(self._leaves) and isinstance(self._records, Records)
        vars(self).update(_parser=ExampleParser(fields, closed=False) if plain else None)

    def __len__(self) -> int:
        return int(self._runs.starts[-1])

    def __str__(self) -> str:
        return self._name

    @property
    def decodes(self) -> bool:
        return self._parser is None

    @property
    def stored_spec(self) -> Spec:
        return {**self._records.spec, PLACE: Feature((), np.int64)} if self.decodes else self.spec

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        indices, records = check_indices(self, indices), self._records
        if self._parser is None or not isinstance(records, Records):
            return self._unparsed(indices)
        files, numbers = self._locate(indices)
        batch = self._parser.read(records, records.checked(records.firsts[files] + numbers))
        return {name: batch[key] for name, (_, key) in self._picks.items()}

    def decode(self, batch: Batch) -> Batch:
        return self._parse(batch) if self.decodes else batch

    @property
    def traits(self) -> Traits:
        return dataclasses.replace(
            self._records.traits,
            stored=True,
            streamed=self._streams,
            deterministic_decode=self._is_deterministic,
            resources=self.resources,
        )

    def part_table(self) -> PartTable:
        return self._runs

    def unrolled(self) -> Source:
        return steps.Steps(self) if any(map(steps.is_step, self._leaves)) else self

    def with_encoded_images(self) -> tuple[Source, Spec]:
        images, picks = {}, dict(self._picks)
        for name, (leaf, key) in self._picks.items():
            if leaf.kind == leaves.IMAGE and len(leaf.outer) < 2 and len(leaf.connector.shape) == 3:
                images[name], picks[name] = leaf.spec[key], (leaf.skipped(), key)
        return self._with(picks), images

    def stream_parts(self) -> Parts | None:
        if not isinstance(self._records, Records):
            return None
        parts = self._records.parts(dict if self.decodes else self._parse)
        return dataclasses.replace(parts, runs=self._run_table.T)

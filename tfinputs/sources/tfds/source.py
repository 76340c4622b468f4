"""TFDS: a prepared TensorFlow dataset as a source."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs._tf import tf
from tfinputs.errors import ConfigError, choices
from tfinputs.resources import Resources
from tfinputs.sources import base
from tfinputs.sources.base import Origin, Parts, Source, Traits
from tfinputs.sources.parts import PartTable
from tfinputs.sources.subset import grouped
from tfinputs.sources.tfds import leaves, prepared, steps
from tfinputs.sources.tfds.leaves import Leaf
from tfinputs.sources.tfds.prepared import tfds
from tfinputs.sources.tfds.split import Split
from tfinputs.sources.tfrecord import streaming
from tfinputs.sources.tfrecord.parse_numpy import ExampleParser
from tfinputs.sources.tfrecord.records import Records
from tfinputs.sources.tfrecord.streaming import PLACE, RECORD
from tfinputs.sources.wrapper import decoded_bytes
from tfinputs.spec import Arrays, Batch, Feature, Spec, check_name
from tfinputs.storage.index import Index, Section
from tfinputs.storage.paths import Path, absolute, is_remote, listed_once

__all__ = ["TFDS"]

Picks = dict[str, tuple[Leaf, str]]  # Each delivered feature's leaf, and its name there.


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


def _under(name: str, group: str) -> bool:
    return name == group or name.startswith(f"{group}/")


def _picks(found: Sequence[Leaf], features: Any, owner: str) -> Picks:
    if features is None:
        features = [leaf.name for leaf in found]
    pairs: list[tuple[Any, Any]] = []
    if isinstance(features, Mapping):
        pairs = list(features.items())
    elif isinstance(features, (list, tuple)):
        pairs = [(name, name) for name in features]
    if not pairs or not all(isinstance(name, str) for pair in pairs for name in pair):
        raise ConfigError(
            f"features is {features!r:.80}; give a list of names, or a dict from new names to "
            "the dataset's."
        )
    picks: Picks = {}
    by_name = {leaf.name: [leaf] for leaf in found}
    for new, old in pairs:
        check_name(new, owner)
        # An exact name first: "image" is a feature beside "image/filename", and not its group.
        near = by_name.get(old) or [c for c in found if _under(c.name, old) or _under(old, c.name)]
        keys = [(leaf, key) for leaf in near for key in leaf.spec if _under(key, old)]
        if not keys:
            raise ConfigError(f"{owner} has no feature {old!r}. {choices(old, by_name)}")
        for leaf, key in keys:
            name = new + key[len(old) :]
            if picks.setdefault(name, (leaf, key))[1] != key:
                raise ConfigError(f"features gives two features the name {name!r}. Rename one.")
    return picks


def _renamed(keys: Any, names: Mapping[str, str]) -> Any:
    """Returns supervised keys, in any nesting, with their new names."""
    if isinstance(keys, Mapping):
        return {key: _renamed(value, names) for key, value in keys.items()}
    if isinstance(keys, (tuple, list)):
        return tuple(_renamed(key, names) for key in keys)
    return names.get(keys, keys)


def _metadata(info: Any, picks: Picks, notes: Mapping[str, Any]) -> dict[str, Any]:
    kept = dict(notes.get("metadata", {}))
    class_names, vocabularies, sample_rates = {}, {}, {}
    for name, (leaf, key) in picks.items():
        connector = leaf.connector
        is_audio = isinstance(connector, tfds.features.Audio) and key == leaf.name
        if rate := connector.sample_rate if is_audio else kept.get("sample_rates", {}).get(key):
            sample_rates[name] = rate
        if key in kept.get("class_names", ()):
            names = kept["class_names"][key]
            has_gaps = isinstance(names, dict)  # Then JSON has turned the numbers into text.
            class_names[name] = {int(n): text for n, text in names.items()} if has_gaps else names
        elif key != leaf.name or leaf.kind != leaves.PLAIN:
            continue
        elif isinstance(connector, tfds.features.ClassLabel) and connector.num_classes:
            folder = absolute(info.data_dir)
            if names := prepared.class_names(folder, key, connector):
                class_names[name] = names
        elif isinstance(connector, tfds.features.Text) and connector.encoder:
            vocabularies[name] = connector.encoder
    new_names = {key: name for name, (_, key) in picks.items()}
    kept.pop("sample_rates", None)
    own = prepared.read_json(os.path.join(absolute(info.data_dir), prepared.METADATA))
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
class TFDS(Source):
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

    _split: Split = dataclasses.field(init=False, repr=False)
    _picks: Picks = dataclasses.field(init=False, repr=False)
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
        info = prepared.find_builder(self.dataset, self.data_dir).info
        notes = prepared.conversion_notes(absolute(info.data_dir))
        name = f"TFDS({info.full_name}, {self.split})"
        found = leaves.leaves_of(info.features, self.decoders, name, notes.get("flattened", {}))
        picks = _picks(found, self.features, name)
        split = Split.of(info, self.split, self.index, self.resources)
        # A stream mixes only neighbours, so the records must have been shuffled when written.
        is_shuffled = not info.disable_shuffling and isinstance(split.records, Records)
        is_shuffled &= not any(
            f"-{unshuffled}.tfrecord-" in os.path.basename(file)
            for unshuffled in notes.get("unshuffled", ())
            for file in split.records.files
        )
        vars(self).update(_streams=is_shuffled and is_remote(split.records.files[0]))
        vars(self).update(_name=name, _split=split, metadata=_metadata(info, picks, notes))
        self._pick(picks)

    def _pick(self, picks: Picks) -> None:
        vars(self).update(_picks=picks)
        spec = {name: leaf.spec[key] for name, (leaf, key) in picks.items()}
        fields = [leaf.field for leaf in self._leaves if leaf.field is not None]
        plain = len(fields) == len(self._leaves) and isinstance(self._split.records, Records)
        vars(self).update(spec=spec, _parser=ExampleParser(fields, closed=False) if plain else None)

    def _with(self, picks: Picks) -> TFDS:
        """Returns this source with other features of the same records."""
        twin = copy.copy(self)
        twin._pick(picks)
        return twin

    @property
    def _leaves(self) -> list[Leaf]:
        return list(dict.fromkeys(leaf for leaf, _ in self._picks.values()))

    def __len__(self) -> int:
        return len(self._split)

    @property
    def stored_spec(self) -> Spec:
        unparsed = {**self._split.records.spec, PLACE: Feature((), np.int64)}
        return unparsed if self.decodes else self.spec

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        rows = self._split.rows(base.check_indices(self, indices))
        records = self._split.records
        if self._parser is None:
            return {**records.read(rows, seeds), PLACE: streaming.place(*records.locate(rows))}
        assert isinstance(records, Records)
        batch = self._parser.read(records, records.checked(rows))
        return {name: batch[key] for name, (_, key) in self._picks.items()}

    def decode(self, batch: Batch) -> Batch:
        return self._parse(batch) if self.decodes else batch

    def _parse(self, batch: Batch) -> Batch:
        wanted = {key: f for leaf in self._leaves for key, f in leaf.parse_spec().items()}
        parsed = tf.io.parse_example(batch[RECORD], wanted)
        parsed[PLACE] = streaming.where(self._split.records.files, batch[PLACE])
        decoded = {leaf: leaf.decode(parsed) for leaf in self._leaves}
        named = (decoded[leaf][key].named(name) for name, (leaf, key) in self._picks.items())
        return {name: value for features in named for name, value in features.items()}

    def fingerprint(self) -> str:
        runs = hashlib.sha256(repr(self._split.runs()).encode()).hexdigest()[:8]
        return f"{self._split.records.fingerprint()}[{runs}]"

    def __str__(self) -> str:
        return self._name

    def check_intact(self) -> None:
        self._split.records.check_intact()

    def check_full_shuffle(self) -> None:
        if isinstance(self._split.records, Records):
            self._split.records.check_full_shuffle()

    def shared_index(self) -> Index:
        return self._tfrecords.shared_index()

    def index_sections(self) -> Iterator[Section]:
        return self._tfrecords.index_sections()

    @property
    def _tfrecords(self) -> Records:
        if not isinstance(self._split.records, Records):
            raise ConfigError(f"{self} is ArrayRecord, which has its own index. Read it as it is.")
        return self._split.records

    @property
    def traits(self) -> Traits:
        custom = any(leaf.kind == leaves.CUSTOM for leaf in self._leaves)  # It may be random.
        return Traits(
            stored=True,
            streamed=self._streams,
            deterministic_decode=not custom,
            resources=self.resources,
        )

    @property
    def decodes(self) -> bool:
        return self._parser is None

    def cache_identity(self) -> Any:
        records = self._split.records.cache_identity()
        if records is None or not self.traits.deterministic_decode:
            return None
        keys = [key for _, key in self._picks.values()]
        return ["TFDS", records, self._split.runs(), keys, repr(self.spec)]

    def row_origins(self, indices: np.ndarray) -> list[Origin]:
        records = self._split.records
        files, numbers = records.locate(self._split.rows(indices))
        groups = zip(*grouped(files), strict=False)
        return [Origin(records.files[file], places, numbers[places]) for file, places in groups]

    def part_table(self) -> PartTable:
        split = self._split
        starts = np.cumsum([0, *split.takes])
        return PartTable(starts, split.records.files, split.files, skips=split.skips)

    def unrolled(self) -> Source:
        return steps.of(self)

    def narrowed(self, names: Sequence[str]) -> Source:
        return self._with({name: self._picks[name] for name in names}) if names else self

    def with_encoded_images(self) -> tuple[Source, Spec]:
        images, picks = {}, dict(self._picks)
        for name, (leaf, key) in self._picks.items():
            if leaf.kind == leaves.IMAGE and len(leaf.outer) < 2 and len(leaf.connector.shape) == 3:
                images[name], picks[name] = leaf.spec[key], (leaf.skipped(), key)
        return self._with(picks), images

    def stream_parts(self) -> Parts | None:
        return self._split.parts(dict if self.decodes else self._parse)

    def storage_layout(self) -> dict[str, Any]:
        layout = self._split.records.storage_layout()
        layout["storage"] = f"TFDS, {layout['storage']}"
        if self._streams:
            layout["plan"] = f"stream; with read='indexed', {layout['plan']}"
        elif size := decoded_bytes(self):
            layout["plan"] += "; training decodes each once and keeps it in memory"
            layout["memory"] = layout.get("memory", 0) + size
        layout["notes"] = [
            f"{name!r} holds images of varying size, which are padded to the largest of a batch. "
            f"It is cheaper to give decoders = {{{key!r}: 'skip'}} and let an image op decode."
            for name, (leaf, key) in self._picks.items()
            if leaf.kind == leaves.IMAGE and None in leaf.spec[key].shape[-3:]
        ]
        return layout

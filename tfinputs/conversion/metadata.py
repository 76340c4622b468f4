"""What a converted folder says about itself: TFDS's metadata, and our notes beside it."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import os
import pathlib
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs._tf import tf
from tfinputs.conversion import encoding
from tfinputs.conversion.tasks import write_records
from tfinputs.errors import ConfigError, DataError
from tfinputs.sources import base, numbering
from tfinputs.sources.base import Source
from tfinputs.sources.tfds import prepared
from tfinputs.sources.tfds.prepared import tfds
from tfinputs.sources.tfds.source import TFDS
from tfinputs.spec import Feature, Spec
from tfinputs.storage import atomic
from tfinputs.storage.paths import absolute

# Vocabularies are not stored, but a hash of each is, to tell whether a later split agrees.
_DIGESTS = "vocabulary_digests"


@dataclasses.dataclass(frozen=True)
class Description:
    """A converted dataset. `splits` gives the lengths of each one's shards, and their bytes."""

    name: str
    version: str
    spec: Spec
    metadata: Mapping[str, Any]
    splits: Mapping[str, tuple[list[int], int]]
    # Not TFDS's `disable_shuffling`: that is for all splits, and forbids `shuffle_files`.
    unshuffled: Sequence[str] = ()

    @classmethod
    def new(cls, out: str) -> Description:
        """Returns a dataset without splits. The folder gives it its name, as TFDS expects."""
        home, last = os.path.split(out)
        versioned = re.fullmatch(r"((0|[1-9][0-9]*)\.){2}(0|[1-9][0-9]*)", last)
        words = re.findall("[a-z0-9]+", (os.path.basename(home) if versioned else last).lower())
        name = "_".join(words if words and words[0][0].isalpha() else ["data", *words])
        return cls(name, last if versioned else "1.0.0", {}, {}, {})

    @classmethod
    def of(cls, info: Any) -> Description:
        """Returns the converted dataset that TFDS's `info` describes."""
        folder = absolute(info.data_dir)
        notes = prepared.conversion_notes(folder)
        splits = {name: (s.shard_lengths, int(s.num_bytes)) for name, s in info.splits.items()}
        try:
            spec = {name: Feature(**fields) for name, fields in notes["features"].items()}
            noted = {**notes["metadata"], "class_names": dict(notes["metadata"]["class_names"])}
        except (KeyError, TypeError, AttributeError):
            raise DataError(f"{folder}/{prepared.NOTES} is damaged. Give another folder.") from None
        return cls(info.name, str(info.version), spec, noted, splits, notes.get("unshuffled", ()))

    def prefix(self, split: str) -> str:
        """Returns what the names of a split's shards start with."""
        return f"{self.name}-{split}.tfrecord-"

    def shards(self) -> dict[str, str]:
        """Returns the split of each shard, by the name of its file."""
        return {
            f"{self.prefix(split)}{shard:05d}-of-{len(lengths):05d}": split
            for split, (lengths, _) in self.splits.items()
            for shard in range(len(lengths))
        }

    @contextlib.contextmanager
    def _written(self) -> Iterator[str]:
        """Yields a temporary folder that holds the metadata files."""
        with atomic.explained(tempfile.gettempdir()), tempfile.TemporaryDirectory() as folder:
            try:
                self._write(folder)
                yield folder
            except (OSError, atomic.WriteError):
                raise
            except Exception as error:  # TFDS fails on what it cannot hold in too many ways.
                raise ConfigError(
                    f"TFDS's format cannot hold the features {self.spec}: "
                    f"{prepared.first_line(error)} Rename, change or leave out that feature, with "
                    "`features` or source.map."
                ) from error

    def files(self) -> dict[str, bytes]:
        """Returns the metadata files by name, each after all those that it refers to."""
        with self._written() as folder:
            last = [prepared.FEATURES, prepared.NOTES, prepared.INFO]
            names = [*sorted(set(os.listdir(folder)) - set(last)), *last]
            return {name: pathlib.Path(folder, name).read_bytes() for name in names}

    def check_reads_back(self, records: Sequence[bytes]) -> None:
        """Raises unless a dataset of a few `records` opens with these features."""
        trial = dataclasses.replace(self, splits={"train": ([len(records)], 0)})
        with trial._written() as folder:
            write_records(os.path.join(folder, *trial.shards()), [records])
            back = TFDS(folder)
            base.load(back, np.arange(len(records)), np.zeros(len(records), np.int64))
            for name, feature in self.spec.items():
                found = back.spec.get(name)
                if found is None or (found.shape, found.dtype) != (feature.shape, feature.dtype):
                    raise ValueError(f"{name!r} would come back as {found}")

    def _write(self, folder: str) -> None:
        identity = tfds.core.DatasetIdentity(
            name=self.name, version=tfds.core.Version(self.version), data_dir=folder, module_name=""
        )
        keys = self.metadata.get("supervised_keys")
        info = tfds.core.DatasetInfo(
            builder=identity,
            features=encoding.tfds_features(self.spec, self.metadata["class_names"]),
            supervised_keys=keys and tuple(keys),
            description=self.metadata.get("description"),
            citation=self.metadata.get("citation"),
        )
        info.set_file_format("tfrecord")
        splits = [tfds.core.SplitInfo(name, *sizes) for name, sizes in self.splits.items()]
        info.set_splits(tfds.core.SplitDict(splits))
        info.write_to_directory(folder)
        notes = {
            "version": prepared.NOTES_VERSION,
            "features": encoding.as_json(self.spec),
            "flattened": {n: f.shape for n, f in self.spec.items() if encoding.is_flattened(f)},
            "metadata": self.metadata,
            "unshuffled": sorted(self.unshuffled),
        }
        with open(os.path.join(folder, prepared.NOTES), "w") as file:
            json.dump(notes, file, indent=2)


def joined(before: Mapping[str, Any], sources: Sequence[Source], spec: Spec) -> dict[str, Any]:
    """Returns the metadata of a folder that gains `sources`. What was there counts first."""
    result: dict[str, Any] = {}
    classes: dict[str, dict[int, str]] = {}
    digests: dict[str, str] = {}
    for metadata in (before, *(_kept(source, spec) for source in sources)):
        result = {**metadata, **result}
        for name, names in metadata.get("class_names", {}).items():
            pairs = names.items() if isinstance(names, Mapping) else enumerate(names)
            own = {int(label): text for label, text in pairs}
            classes[name] = _united(name, classes.get(name, {}), own)
        for name, digest in metadata.get(_DIGESTS, {}).items():
            if digests.setdefault(name, digest) != digest:
                raise ConfigError(
                    f"The splits number {name!r} by different vocabularies, so one id would mean "
                    "two things. Open all with the same one, or use another folder."
                )
    result["class_names"] = {
        name: list(names.values()) if list(names) == list(range(len(names))) else names
        for name, names in classes.items()
    }
    return {**result, _DIGESTS: digests} if digests else result


def _united(name: str, known: Mapping[int, str], own: Mapping[int, str]) -> dict[int, str]:
    """Returns the class names of two splits by label, or raises if they disagree."""
    if (label := numbering.first_conflict(known, own)) is not None:
        union = list(dict.fromkeys([*known.values(), *own.values()]))
        listed = repr(union) if len(union) <= 20 else "all_names"
        raise ConfigError(
            f"The splits give the classes of {name!r} different names, so the label {label} "
            "would mean two things. Renumber each new split, as with tfinputs.Mixture("
            f"[source], class_names={{{name!r}: {listed}}}), or use another folder."
        )
    return dict(sorted({**known, **own}.items()))


def _digest(vocabulary: Any) -> str:
    def plain(value: Any) -> Any:
        if hasattr(value, "tolist"):
            return value.tolist()
        return repr(value if isinstance(value, bytes) else type(value))

    text = json.dumps(numbering.entries_of(vocabulary), default=plain)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _kept(source: Source, spec: Spec) -> dict[str, Any]:
    """Returns the part of a source's metadata that goes with its converted data."""
    metadata = source.metadata
    result: dict[str, Any] = {"class_names": numbering.classes_of(source, {})}
    vocabularies = {**source.numberings(), **numbering.table_of(metadata, "vocabularies")}
    if digests := {name: _digest(own) for name, own in vocabularies.items() if name in spec}:
        result[_DIGESTS] = digests
    for name in ("description", "citation"):
        if isinstance(metadata.get(name), str):
            result[name] = metadata[name]
    if isinstance(rates := metadata.get("sample_rates"), Mapping):
        result["sample_rates"] = {name: int(rates[name]) for name in spec if name in rates}
    keys: Any = metadata.get("supervised_keys")
    is_tuple = isinstance(keys, (tuple, list)) and len(keys) in (2, 3)
    if is_tuple and all(isinstance(name, str) and name in spec for name in tf.nest.flatten(keys)):
        result["supervised_keys"] = list(keys)
    return result

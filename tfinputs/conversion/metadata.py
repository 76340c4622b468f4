"""What a converted folder says about itself: TFDS's metadata, and our notes beside it."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tfinputs.conversion import encoding
from tfinputs.errors import ConfigError, DataError
from tfinputs.sources.tfds import prepared
from tfinputs.sources.tfds.columns import flat
from tfinputs.spec import Spec


@dataclasses.dataclass(frozen=True)
class Description:
    """A converted dataset. `splits` gives the lengths of each one's shards, and their bytes."""

    name: str
    version: str
    spec: Spec
    metadata: Mapping[str, Any]
    splits: Mapping[str, tuple[list[int], int]]

    @classmethod
    def of(cls, out: str) -> Description:
        """Returns what `out` holds. A new folder gives the dataset its name, as TFDS expects."""
        notes = prepared.conversion_notes(out)
        if not notes:
            home, last = os.path.split(out)
            versioned = re.fullmatch(r"((0|[1-9][0-9]*)\.){2}(0|[1-9][0-9]*)", last)
            words = re.findall("[a-z0-9]+", (os.path.basename(home) if versioned else last).lower())
            name = "_".join(words if words and words[0][0].isalpha() else ["data", *words])
            return cls(name, last if versioned else "1.0.0", {}, {}, {})
        info = prepared.find_builder(out).info
        splits = {name: (s.shard_lengths, int(s.num_bytes)) for name, s in info.splits.items()}
        try:
            spec = encoding.from_json(notes["features"])
            return cls(info.name, str(info.version), spec, notes["metadata"], splits)
        except (KeyError, TypeError, AttributeError):
            raise DataError(f"{out}/{prepared.NOTES} is damaged. Give another folder.") from None

    def write(self, folder: str) -> None:
        import tensorflow_datasets as tfds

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
        }
        with open(os.path.join(folder, prepared.NOTES), "w") as file:
            json.dump(notes, file, indent=2)


def joined(given: Sequence[Mapping[str, Any]], spec: Spec) -> dict[str, Any]:
    """Returns the metadata of a folder from that of its splits. The earlier ones count first."""
    result: dict[str, Any] = {}
    class_names: dict[str, list[str]] = {}
    for metadata in (_kept(each, spec) for each in given):
        result = {**metadata, **result}
        for name, names in metadata["class_names"].items():
            if class_names.setdefault(name, names) != names:
                raise ConfigError(
                    f"The splits give the classes of {name!r} different names, so one label would "
                    "mean two things. Align the labels, or use another folder."
                )
    return {**result, "class_names": class_names}


def _kept(metadata: Mapping[str, Any], spec: Spec) -> dict[str, Any]:
    """Returns the part of a source's metadata that goes with its converted data, as JSON."""
    given = metadata.get("class_names")
    result: dict[str, Any] = {
        "class_names": {
            name: [n.decode(errors="replace") if isinstance(n, bytes) else str(n) for n in names]
            for name, names in (given.items() if isinstance(given, Mapping) else ())
            if name in spec
        }
    }
    for name in ("description", "citation"):
        if isinstance(metadata.get(name), str):
            result[name] = metadata[name]
    keys = metadata.get("supervised_keys")
    if isinstance(keys, (tuple, list)) and len(keys) in (2, 3):
        names = flat(dict(zip("xyw", keys, strict=False))).values()
        if all(isinstance(name, str) and name in spec for name in names):
            result["supervised_keys"] = list(keys)
    return result

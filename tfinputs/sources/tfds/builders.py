"""Opens a prepared dataset's builder, without the network and without code that the data names."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
import re
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfinputs._process import parallel_map
from tfinputs.errors import ConfigError, DataError, Error
from tfinputs.sources.tfds import prepared
from tfinputs.sources.tfds.prepared import FEATURES, INFO, NOTES, first_line, read_json, tfds
from tfinputs.storage import store
from tfinputs.storage.files import Files
from tfinputs.storage.paths import Path, absolute, is_remote, listed_once
from tfinputs.storage.text import decode

_DESCRIBING = re.compile(r".*\.(json|txt|subwords|tokens|metadata)")
_MOST_DESCRIBING_BYTES = 2**28
_MOST_NUMBERED_CLASSES = 1_000_000  # More classes without names do not get their numbers as names.


def _feature_classes(node: Any) -> Iterator[str]:
    """Yields the feature classes that a description names, in any of TFDS's three forms."""
    for key, value in node.items() if isinstance(node, dict) else ():
        if not isinstance(value, str):
            yield from _feature_classes(value)
        elif key in ("type", "pythonClassName", "python_class_name"):
            yield value
        elif key in ("json", "content"):
            yield from _feature_classes(json.loads(value))


def _refuse_foreign_code(folder: str, description: Any) -> None:
    """Raises where TFDS would import, and so run, a module that a data file names."""
    for name in _feature_classes(description):
        imported = name in tfds.features.FeatureConnector._registered_features
        if not imported and not name.startswith("tensorflow_datasets."):
            raise DataError(
                f"{folder} has a feature of the class {name!r}, and data may not choose code to "
                "run. If you trust that class, import its module first."
            )


def _from_code(folder: str, info: dict[str, Any]) -> Any:
    """Returns a builder for a folder that does not describe its features, as before TFDS 4."""
    name, version = info["name"], info["version"]
    known = prepared.builder_class(name)
    shards = os.path.join(folder, "*-train.*")
    remedy = f"Prepare it again, or read a split's shards, as in tfinputs.TFRecords({shards!r})."
    if known is None:
        raise DataError(f"{folder} has no {FEATURES}, and TFDS has no code for {name!r}. {remedy}")
    home, config = os.path.dirname(folder), None
    if known.BUILDER_CONFIGS:
        home, config = os.path.dirname(home), info.get("configName") or os.path.basename(home)
    try:
        builder = known(data_dir=os.path.dirname(home), config=config, version=version)
    except (AssertionError, ValueError) as error:
        raise DataError(
            f"{folder} has no usable {FEATURES}, and TFDS's code does not describe it: "
            f"{first_line(error)} {remedy}"
        ) from None
    if absolute(builder.info.data_dir) != folder:  # Moved, or renamed.
        builder.info.read_from_directory(folder)
    return builder


def _names(folder: str, *expected: str) -> list[str]:
    """Returns the names in a folder; if it cannot be listed, those of `expected` that are there."""

    def is_there(name: str) -> bool:
        return store.exists(os.path.join(folder, name), denied_ok=True)

    if names := store.list_folder(folder, denied_ok=True):
        return names
    return list(itertools.compress(expected, parallel_map(is_there, expected, len(expected))))


def class_names(folder: str, feature: str, label: Any) -> list[str]:
    """Returns the names of a ClassLabel's classes, read anew where TFDS misread their file."""
    names = label._int2str
    if names and len(names) == label.num_classes and names[0].isprintable():
        return list(names)
    pattern = re.escape(feature).replace("/", "[-.]") + r"\.labels\.txt"
    listed = _names(folder, f"{feature.replace('/', '-')}.labels.txt")
    if not (file := next((name for name in listed if re.fullmatch(pattern, name)), None)):
        return list(label.names) if label.num_classes <= _MOST_NUMBERED_CLASSES else []
    text = decode(store.read_bytes(path := os.path.join(folder, file)), path, DataError)
    names = [line.strip() for line in re.split(r"[\r\n]", text) if line.strip()]
    if len(names) != label.num_classes:
        raise DataError(
            f"{path} has {len(names):,} names for the {label.num_classes:,} classes of "
            f"{feature!r}. Give it one line for each class, in order, and nothing else."
        )
    return names


@contextlib.contextmanager
def _mirrored(folder: str) -> Iterator[str]:
    """Yields a local folder with a remote one's metadata. TFDS has no client for most stores."""
    names = list(filter(_DESCRIBING.fullmatch, _names(folder, INFO, FEATURES, NOTES)))
    files = Files([os.path.join(folder, name) for name in names if name != prepared.METADATA])
    files = files.only([i for i, size in enumerate(files.sizes) if size <= _MOST_DESCRIBING_BYTES])
    data = files.gather(np.arange(len(files.paths)), np.zeros(len(files.paths)), files.sizes)
    with tempfile.TemporaryDirectory() as root:
        # TFDS's code looks for name/config/version.
        os.makedirs(local := os.path.join(root, *re.findall(r"[\w-][^/]*", folder)[-3:]))
        for path, content in zip(files.paths, np.split(data, np.cumsum(files.sizes)), strict=False):
            content.tofile(os.path.join(local, os.path.basename(path)))
        try:
            yield local
        except Error as error:
            raise type(error)(str(error).replace(local, folder)) from error.__cause__


def _open(folder: str) -> Any:
    with _mirrored(folder) if is_remote(folder) else contextlib.nullcontext(folder) as local:
        moved = read_json(os.path.join(local, INFO)).get(prepared.MOVED)
        if isinstance(moved, str) and re.fullmatch(r"\w+", moved):
            return _open(os.path.join(folder, prepared.UNFINISHED, moved))
        builder = _open_local(local)
    if local != folder:  # The shards are not in the mirror.
        builder.info._identity = dataclasses.replace(builder.info._identity, data_dir=folder)
    return builder


def _open_local(folder: str) -> Any:
    prepared.conversion_notes(folder)  # First, as a newer format may be why the rest would fail.
    info, features = (read_json(os.path.join(folder, name)) for name in (INFO, FEATURES))
    if not all(isinstance(info.get(key), str) for key in ("name", "version")):
        raise DataError(f"{folder}/{INFO} gives no name and version, so TFDS did not write it.")
    try:
        for description in (features, info.get("features")):
            _refuse_foreign_code(folder, description)
        # Only the code knows the class of a text encoder.
        has_encoder = re.search(r'use_encoder\\*": true', json.dumps(features))
        described = (features or "features" in info) and not has_encoder
        with prepared.offline():
            return tfds.builder_from_directory(folder) if described else _from_code(folder, info)
    except Error:
        raise
    except Exception as error:  # TFDS fails on bad metadata in too many ways to list.
        for path in (os.path.join(folder, name) for name in (INFO, FEATURES)):
            if store.exists(path) and json.detect_encoding(store.read_bytes(path)) != "utf-8":
                raise DataError(
                    f"TFDS cannot read the encoding of {path}. Save it as UTF-8, without a byte "
                    "order mark."
                ) from error
        raise DataError(
            f"TFDS cannot open {folder}: {first_line(error)} Copy or prepare the data again."
        ) from error


def shard_path(info: Any, filename: str) -> str:
    """Returns where a shard lies, given the name that TFDS has for it."""
    folder, path = absolute(info.data_dir), absolute(filename)
    if is_remote(path) or not is_remote(folder):
        return path
    mirror = next(iter(info.splits.values())).filename_template.data_dir
    return os.path.join(folder, os.path.relpath(path, mirror))


@listed_once()
def find(dataset: Any, data_dir: Path | None = None) -> Any:
    """Returns the prepared builder that a name, a folder or a builder means.

    Raises NotPreparedError, with the command to run, if it only has yet to be prepared.
    """
    if isinstance(dataset, (str, os.PathLike)):
        return _open(prepared.find_folder(dataset, data_dir))
    if not isinstance(dataset, tfds.core.DatasetBuilder):
        raise ConfigError(f"TFDS was given {dataset!r:.80}; give a name, a folder or a builder.")
    folder = absolute(dataset.info.data_dir)
    if not dataset.info.splits and store.exists(os.path.join(folder, INFO)):
        dataset.info.read_from_directory(folder)  # It was prepared after the builder was made.
    if not dataset.info.splits or not any(map(store.exists, (folder, absolute(dataset.data_dir)))):
        config = dataset.builder_config and dataset.builder_config.name
        name = prepared.full_name(dataset.name, config, str(dataset.version))
        raise prepared.not_prepared(name, absolute(dataset.data_dir_root))
    return dataset

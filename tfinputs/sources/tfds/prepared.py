"""Finds a prepared dataset on disk and opens its builder, without touching the network.

`tfds.builder` is no use here: it may ask a bucket or a community catalog about a name, and it
imports hundreds of dataset modules to open one folder.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fnmatch
import importlib
import itertools
import json
import os
import re
import shlex
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfinputs._process import parallel_map
from tfinputs.errors import ConfigError, DataError, Error, choices
from tfinputs.storage import store
from tfinputs.storage.files import Files
from tfinputs.storage.paths import Path, absolute, is_remote, listed_once
from tfinputs.storage.text import decode

INFO = "dataset_info.json"
FEATURES = "features.json"
NOTES = "tfinputs.json"  # What `convert` writes beside TFDS's metadata.
NOTES_VERSION = 1
METADATA = "metadata.json"  # What a builder noted itself.
UNFINISHED = ".unfinished"  # The folder in which `convert` keeps its work until all is done.
MOVED = "tfinputsMovedTo"  # In INFO while `convert` replaces files: where the whole dataset lies.

_VERSION = re.compile(r"[0-9]+\.[0-9]+\.[0-9]+")
_SHARD = re.compile(r"[0-9]-of-[0-9]|\.tfrec|^part-[0-9]")
_NAME = re.compile(r"[A-Za-z]\w*(/[\w.,=+-]+)?(:[\d*]+\.[\d*]+\.[\d*]+)?", re.ASCII)
_SUFFIXES = (".h5", ".hdf5", ".mat", ".npy", ".npz", ".tfrecord", ".tfrecords", ".gz", ".toml")
_DESCRIBING = re.compile(r".*\.(json|txt|subwords|tokens|metadata)")
_MOST_DESCRIBING_BYTES = 2**28
_MOST_NUMBERED_CLASSES = 1_000_000  # More classes without names do not get their numbers as names.
_settings = threading.RLock()


class _Lazy:
    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("tensorflow_datasets"), name)


tfds: Any = _Lazy()  # Imported on first use, so that commands start quickly.


class NotPreparedError(DataError):
    """TFDS knows the dataset, but that config and version of it are not on disk."""


def read_json(path: str) -> dict[str, Any]:
    """Returns the JSON object in a file, or an empty one if there is no such file."""
    if not store.exists(path, denied_ok=path.endswith((NOTES, METADATA))):
        return {}
    try:
        content = json.loads(store.read_bytes(path))
        if not isinstance(content, dict):
            raise ValueError("it holds no JSON object")
    except (ValueError, RecursionError) as error:
        raise DataError(f"Cannot read {path}: {error}. Copy or prepare the data again.") from None
    return content


def conversion_notes(folder: str) -> dict[str, Any]:
    """Returns what `convert` noted in a folder: nothing, if it did not write it."""
    path = os.path.join(folder, NOTES)
    if not store.exists(path, denied_ok=True):
        return {}
    notes = read_json(path)
    if notes.get("version") != NOTES_VERSION:
        raise DataError(
            f"{path} has the format version {notes.get('version')!r}, and this tfinputs reads "
            f"version {NOTES_VERSION}. Upgrade tfinputs, or convert the data again."
        )
    return notes


def default_data_dir() -> str:
    """Returns `$TFDS_DATA_DIR` as it is now (TFDS reads it once), else TFDS's usual folder."""
    return absolute(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")


@contextlib.contextmanager
def offline() -> Iterator[None]:
    """Keeps builders from looking in TFDS's bucket, and then restores the user's setting."""
    gcs_utils = tfds.core.utils.gcs_utils
    with _settings:
        before, gcs_utils._is_gcs_disabled = gcs_utils._is_gcs_disabled, True
        try:
            yield
        finally:
            gcs_utils._is_gcs_disabled = before


def looks_like_name(text: str) -> bool:
    """Returns whether `text` has the form name/config:version, and not that of a file."""
    return bool(_NAME.fullmatch(text)) and not text.lower().endswith(_SUFFIXES)


def parse_name(text: str) -> tuple[str, str | None, str | None]:
    """Returns the dataset, config and version in `name[/config][:version]`."""
    try:
        name, arguments = tfds.core.naming.parse_builder_name_kwargs(text)
    except (ValueError, AttributeError):  # The second is how TFDS fails here on Python 3.10.
        raise ConfigError(
            f"{text!r} is neither a folder nor a TFDS name. Give a prepared dataset's folder, or "
            "a name of the form name[/config][:1.2.3]."
        ) from None
    if name.namespace:
        raise ConfigError(
            f"{text!r} names a community dataset, which TFDS can only look up on the network. "
            "Prepare it with TFDS, then give its folder or its builder."
        )
    if set(arguments) - {"config", "version"}:
        raise ConfigError(f"{text!r} has arguments for the builder. Give the builder itself.")
    config, version = (arguments.get(key) for key in ("config", "version"))
    return name.name, None if config is None else str(config), version and str(version)


def builder_class(name: str) -> Any:
    """Returns the class of a dataset that TFDS ships or the user has imported, else None."""
    try:
        return tfds.core.registered.imported_builder_cls(name)
    except tfds.core.registered.DatasetNotFoundError:
        return None
    except (ImportError, TypeError, AssertionError) as error:  # The last two: an abstract class.
        raise DataError(f"TFDS cannot load the code of {name!r}: {first_line(error)}") from error


def unknown_dataset(name: str, also: Any = ()) -> ConfigError:
    """Returns the error for a name that is neither one of TFDS's nor one of `also`."""
    known = {*tfds.core.registered.list_imported_builders(), *also}
    return ConfigError(
        f"There is no folder or TFDS dataset named {name!r}. {choices(name, known, most=3)}"
    )


def first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".") + "."


def _versions(folder: str) -> list[str]:
    """Returns the prepared versions directly in `folder`, the newest last."""
    named = filter(_VERSION.fullmatch, store.list_folder(folder, denied_ok=not is_remote(folder)))
    found = [version for version in named if store.exists(os.path.join(folder, version, INFO))]
    return sorted(found, key=lambda version: [int(part) for part in version.split(".")])


def variants(folder: str) -> dict[str, list[str]]:
    """Returns the prepared versions of each config in a dataset's folder; "" is no config."""
    # In a bucket each look is a round trip, and a folder of shards must not cost one for each.
    names = store.list_folder(folder, denied_ok=not is_remote(folder))
    configs = ["", *(name for name in names if not _SHARD.search(name))]
    found = {config: _versions(os.path.join(folder, config)) for config in configs}
    return {config: versions for config, versions in found.items() if versions}


def _default_config(folder: str, name: str, configs: Any) -> str:
    if "" in configs or not configs:
        return ""
    noted = read_json(os.path.join(folder, ".config", "metadata.json")).get("default_config_name")
    if noted:
        return str(noted)
    known = builder_class(name)
    if known is not None and known.BUILDER_CONFIGS:
        return known.default_builder_config.name
    return next(iter(configs)) if len(configs) == 1 else ""


def _full_name(name: str, config: str | None, version: str | None) -> str:
    return name + (f"/{config}" if config else "") + (f":{version}" if version else "")


def prepare_command(name: str, data_dir: str) -> str:
    return f"tfinputs prepare --dataset_name={shlex.quote(name)} --data_dir={shlex.quote(data_dir)}"


def _not_prepared(text: str, data_dir: str, held: str = "") -> NotPreparedError:
    command = prepare_command(text, data_dir)
    return NotPreparedError(f"{text} is not prepared in {data_dir}{held}. Run: {command}")


def _missing(text: str, data_dir: str) -> Error:
    """Returns the true reason why no folder was found for a name."""
    name, config, _ = parse_name(text)
    found = variants(os.path.join(data_dir, name))
    known = builder_class(name)
    if known is None and not found:
        # "downloads" may hold a million files.
        folders = set(store.list_folder(data_dir, denied_ok=True)) - {"downloads"}
        return unknown_dataset(name, [f for f in folders if variants(os.path.join(data_dir, f))])
    configs = {*found, *(known.builder_configs if known else ())} - {""}
    if config and config not in configs:
        return ConfigError(f"{name} has no config {config!r}. {choices(config, configs)}")
    listed = ", ".join(_full_name(name, each, v) for each in found for v in found[each])
    if known is None:
        return DataError(f"{data_dir} lacks {text}, but holds {listed}. Name one of those.")
    return _not_prepared(text, data_dir, f", which holds {listed}" if listed else "")


def _data_dirs(data_dir: Path | None) -> list[str]:
    if data_dir:
        return [absolute(data_dir)]
    added = set(map(absolute, tfds.core.utils.file_utils.list_data_dirs()))
    added -= {absolute(tfds.core.constants.DATA_DIR)}
    return [default_data_dir(), *sorted(added)]  # The user's, from `tfds.core.add_data_dir`.


def _folder_of_name(text: str, data_dir: Path | None) -> str:
    name, config, version = parse_name(text)
    roots = _data_dirs(data_dir)
    for root in roots:
        home = os.path.join(root, name)
        inside = os.path.join(home, config or _default_config(home, name, variants(home)))
        if versions := fnmatch.filter(_versions(inside), version or "*"):
            return os.path.join(inside, versions[-1])
    raise _missing(text, roots[0])


def _own_variants(folder: str) -> dict[str, list[str]]:
    """Like `variants`, but none for a folder that merely has datasets among its contents."""
    found = variants(folder)
    if found and "" not in found:
        config, versions = next(iter(found.items()))
        name = read_json(os.path.join(folder, config, versions[-1], INFO)).get("name")
        return found if name == os.path.basename(folder) else {}
    return found


def holds_dataset(folder: str) -> bool:
    """Returns whether `folder` is a prepared version, or the folder of a dataset or config."""
    marks = (os.path.join(folder, name) for name in (INFO, UNFINISHED))
    return any(map(store.exists, marks)) or bool(_own_variants(folder))


def _folder_of_path(folder: str) -> str:
    if store.exists(os.path.join(folder, INFO)):
        return folder
    if store.exists(os.path.join(folder, UNFINISHED)):
        raise DataError(f"The conversion into {folder} has not finished. Run it again to go on.")
    found = _own_variants(folder)
    if not found:
        what = f"holds no {INFO}" if store.exists(folder) else "does not exist"
        raise DataError(f"{folder} {what}. Give the folder of a prepared TFDS dataset.")
    if len(found) > 1 and "" not in found:
        raise ConfigError(f"{folder} holds {', '.join(found)}. Give the folder of one of them.")
    config, versions = next(iter(found.items()))
    return os.path.join(folder, config, versions[-1])


def find_folder(dataset: Path, data_dir: Path | None = None) -> str:
    """Returns the folder of the prepared version that a name or a path means."""
    text = os.fspath(dataset)
    is_path = not isinstance(dataset, str) or re.match(r"[/~.]|.*://", text)
    if is_path or (text and not data_dir and holds_dataset(absolute(text))):
        return _folder_of_path(absolute(text))
    return _folder_of_name(text, data_dir)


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
    known = builder_class(name)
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
    """Returns the names of a ClassLabel's classes. TFDS passes over any fault in their file."""
    names = label._int2str
    if not names or len(names) != label.num_classes:
        pattern = re.escape(feature).replace("/", "[-.]") + r"\.labels\.txt"
        listed = _names(folder, f"{feature.replace('/', '-')}.labels.txt")
        if not (files := [name for name in listed if re.fullmatch(pattern, name)]):
            return list(label.names) if label.num_classes <= _MOST_NUMBERED_CLASSES else []
        path = os.path.join(folder, files[0])
        lines = re.split(r"[\r\n]", decode(store.read_bytes(path), path, DataError))
        names = [line.strip() for line in lines if line.strip()]
        if len(names) != label.num_classes:
            raise DataError(
                f"{path} has {len(names):,} names for the {label.num_classes:,} classes of "
                f"{feature!r}. Give it one line for each class, in order, and nothing else."
            )
    return [names[0].removeprefix("\ufeff"), *names[1:]]


@contextlib.contextmanager
def _mirrored(folder: str) -> Iterator[str]:
    """Yields a local folder with a remote one's metadata. TFDS has no client for most stores."""
    names = list(filter(_DESCRIBING.fullmatch, _names(folder, INFO, FEATURES, NOTES)))
    files = Files([os.path.join(folder, name) for name in names if name != METADATA])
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
        moved = read_json(os.path.join(local, INFO)).get(MOVED)
        if isinstance(moved, str) and re.fullmatch(r"\w+", moved):
            return _open(os.path.join(folder, UNFINISHED, moved))
        builder = _open_local(local)
    if local != folder:
        builder.info._identity = dataclasses.replace(builder.info._identity, data_dir=folder)
    return builder


def _open_local(folder: str) -> Any:
    conversion_notes(folder)  # A newer format is the true cause of whatever else would fail.
    info, features = (read_json(os.path.join(folder, name)) for name in (INFO, FEATURES))
    if not all(isinstance(info.get(key), str) for key in ("name", "version")):
        raise DataError(f"{folder}/{INFO} gives no name and version, so TFDS did not write it.")
    try:
        for description in (features, info.get("features")):
            _refuse_foreign_code(folder, description)
        # Only the code knows the class of a text encoder.
        has_encoder = re.search(r'use_encoder\\*": true', json.dumps(features))
        described = (features or "features" in info) and not has_encoder
        with offline():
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
def find_builder(dataset: Any, data_dir: Path | None = None) -> Any:
    """Returns the prepared builder that a name, a folder or a builder means.

    Raises NotPreparedError, with the command to run, if it only has yet to be prepared.
    """
    if isinstance(dataset, (str, os.PathLike)):
        return _open(find_folder(dataset, data_dir))
    if not isinstance(dataset, tfds.core.DatasetBuilder):
        raise ConfigError(f"TFDS was given {dataset!r:.80}; give a name, a folder or a builder.")
    folder = absolute(dataset.info.data_dir)
    if not dataset.info.splits and store.exists(os.path.join(folder, INFO)):
        dataset.info.read_from_directory(folder)  # It was prepared after the builder was made.
    if not dataset.info.splits or not any(map(store.exists, (folder, absolute(dataset.data_dir)))):
        config = dataset.builder_config and dataset.builder_config.name
        name = _full_name(dataset.name, config, str(dataset.version))
        raise _not_prepared(name, absolute(dataset.data_dir_root))
    return dataset

"""Finds a prepared dataset on disk, without touching the network.

`tfds.builder` is no use here: it may ask a bucket or a community catalog about a name, and it
imports hundreds of dataset modules to open one folder.
"""

from __future__ import annotations

import contextlib
import fnmatch
import importlib
import json
import os
import re
import shlex
import threading
from collections.abc import Iterator
from typing import Any

from tfinputs.errors import ConfigError, DataError, Error, choices
from tfinputs.storage import store
from tfinputs.storage.paths import Path, absolute, is_remote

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


def first_line(error: Exception) -> str:
    """Returns the start of another library's error, as a sentence for one of ours."""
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


def full_name(name: str, config: str | None, version: str | None) -> str:
    return name + (f"/{config}" if config else "") + (f":{version}" if version else "")


def prepare_command(name: str, data_dir: str) -> str:
    return f"tfinputs prepare --dataset_name={shlex.quote(name)} --data_dir={shlex.quote(data_dir)}"


def not_prepared(text: str, data_dir: str, held: str = "") -> NotPreparedError:
    command = prepare_command(text, data_dir)
    return NotPreparedError(f"{text} is not prepared in {data_dir}{held}. Run: {command}")


def _missing(text: str, data_dir: str) -> Error:
    """Returns the reason why no folder was found for a name."""
    name, config, _ = parse_name(text)
    found = variants(os.path.join(data_dir, name))
    known = builder_class(name)
    if known is None and not found:
        # "downloads" may hold a million files.
        folders = set(store.list_folder(data_dir, denied_ok=True)) - {"downloads"}
        names = {folder for folder in folders if variants(os.path.join(data_dir, folder))}
        hint = choices(name, {*names, *tfds.core.registered.list_imported_builders()}, most=3)
        return ConfigError(f"There is no folder or TFDS dataset named {name!r}. {hint}")
    configs = {*found, *(known.builder_configs if known else ())} - {""}
    if config and config not in configs:
        return ConfigError(f"{name} has no config {config!r}. {choices(config, configs)}")
    listed = ", ".join(full_name(name, each, v) for each in found for v in found[each])
    if known is None:
        return DataError(f"{data_dir} lacks {text}, but holds {listed}. Name one of those.")
    return not_prepared(text, data_dir, f", which holds {listed}" if listed else "")


def _folder_of_name(text: str, data_dir: Path | None) -> str:
    name, config, version = parse_name(text)
    roots = [absolute(data_dir) if data_dir else default_data_dir()]
    if not data_dir:  # Then also those that the user gave to `tfds.core.add_data_dir`.
        added = set(map(absolute, tfds.core.utils.file_utils.list_data_dirs()))
        roots += sorted(added - {absolute(tfds.core.constants.DATA_DIR)})
    for home in (os.path.join(root, name) for root in roots):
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

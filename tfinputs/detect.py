"""Picks the source for a path or a name, by what the files hold."""

from __future__ import annotations

import builtins
import importlib
import os
import re
from typing import Any

import tfinputs
from tfinputs.errors import ConfigError, DataError, choices
from tfinputs.sources.base import Source
from tfinputs.storage import formats, listing, paths, store

__all__ = ["open"]

# Formats with a signature come first: a TFRecord file is known only by its first checksum.
_FILE_FORMATS = {"HDF5": "hdf5.source", "Arrays": "arrays", "TFRecords": "tfrecord.source"}
_TFDS_NAME = re.compile(r"[A-Za-z]\w*(/[\w.,=+-]+)?(:[\d*]+\.[\d*]+\.[\d*]+)?", re.ASCII)
_SUFFIXES = (".h5", ".hdf5", ".mat", ".npy", ".npz", ".tfrecord", ".tfrecords", ".gz", ".toml")
_MOST_LOOKED_AT = 64


def open(target: paths.Paths, **arguments: Any) -> Source:
    """Returns the source for `target`, made with `arguments`.

    `target` is a file, a glob, a folder, `name@N` or a list of those, told apart by content and
    not by suffix; or the name of a TFDS dataset; or `t2t_` and the name of a problem.
    """
    from tfinputs.config import catalog

    kind, first, implied = identify(target, named="data_dir" in arguments)
    known = list(catalog.parameters(getattr(tfinputs, kind)))[1:]
    for name in arguments:
        if name not in known:
            raise ConfigError(f"{target} is {kind}, which takes no {name}. {choices(name, known)}")
    return getattr(tfinputs, kind)(first, **{**implied, **arguments})


def identify(target: paths.Paths, *, named: bool = False) -> tuple[str, Any, dict[str, Any]]:
    """Returns the name of the source's class, its first argument, and any that `target` implies.

    With `named`, a dataset's name is one even if the working folder holds something so called.
    """
    if isinstance(target, str) and looks_like_tfds_name(target):
        is_path = os.path.exists(target) or os.path.isdir(os.path.dirname(target))
        if named or not is_path:
            if not target.startswith("t2t_"):
                return "TFDS", target, {}
            from tfinputs.sources.tfds.prepared import default_data_dir

            return "T2T", target.removeprefix("t2t_"), {"data_dir": default_data_dir()}
    if isinstance(target, (str, os.PathLike)):
        path = paths.normalized(target)
        if store.is_folder(path):
            if _recognises("tfds.source", path):
                return "TFDS", path, {}
            if found := _t2t_problem(path):
                return "T2T", found, {"data_dir": path}
    listed = listing.Listing(target)
    kind = _format_of(listed, target)
    if kind != "Arrays":
        return kind, target, {}
    arrays = [file for file in listed.files if _recognises(_FILE_FORMATS[kind], file)]
    if len(arrays) > 1:
        raise ConfigError(
            f"{target} names {len(arrays)} NumPy files, and Arrays reads one. Name one, or join "
            "several with tfinputs.Mixture."
        )
    return kind, arrays[0], {}


def looks_like_tfds_name(text: str) -> bool:
    """Returns whether `text` has the form name/config:version, and not that of a file."""
    return bool(_TFDS_NAME.fullmatch(text)) and not text.lower().endswith(_SUFFIXES)


def _recognises(module: str, path: str) -> bool:
    return importlib.import_module(f"tfinputs.sources.{module}").recognises(path)


def _t2t_problem(folder: str) -> str | None:
    """Returns the one problem whose shards `folder` holds, if they are Tensor2Tensor's."""
    from tfinputs.sources.t2t.folder import Folder

    problems = Folder(folder).stems if _recognises("t2t.source", folder) else []
    if len(problems) > 1:
        raise ConfigError(
            f"{folder} holds the problems {', '.join(problems)}. Name one, as t2t_{problems[0]}, "
            "and give the folder as data_dir."
        )
    return problems[0] if problems else None


def _format_of(listed: listing.Listing, target: Any) -> str:
    """Returns the one format among a spread of the files. Files of no format are left to it."""
    files = listed.files
    found: dict[str, str] = {}
    stride = -(-len(files) // _MOST_LOOKED_AT)
    for offset in range(stride):  # Further rounds only while nothing is known: empty shards, say.
        for file in files[offset::stride]:
            for kind, module in _FILE_FORMATS.items():
                if _has_content(file) and _recognises(module, file):
                    found.setdefault(kind, file)
                    break
            if found and paths.is_remote(file):
                break  # Each look is a round trip.
        if found:
            break
    if len(found) > 1:
        kinds = " and ".join(f"{kind} ({os.path.basename(f)})" for kind, f in found.items())
        raise DataError(f"{target} holds {kinds}. Give a file, or a glob that matches one kind.")
    if not found:
        raise _unknown(listed, target)
    return next(iter(found))


def _has_content(file: str) -> bool:
    if paths.is_remote(file):
        return True
    if not os.path.exists(file):
        raise DataError(f"{file} is a link to nothing. Fetch its data, or remove the link.")
    if not os.path.isfile(file):  # Opening a pipe would wait for ever.
        raise DataError(f"{file} is not a regular file. Save the data to a file, and name that.")
    try:
        with builtins.open(file, "rb") as opened:
            return bool(opened.read(1))
    except OSError as error:
        raise DataError(f"Cannot read {file}: {error.strerror}. Check its permissions.") from None


def _unknown(listed: listing.Listing, target: Any) -> DataError:
    for match in listed.matches:
        if error := listing.no_data(match):
            return error
    files = listed.files
    if not files:
        return DataError(f"{target} holds no data files. Check the path.")
    one = len(files) == 1 and bool(listed.named)
    if not any(map(_has_content, files)):
        what = f"{files[0]} is" if one else f"All files of {target} are"
        return DataError(f"{what} empty. Copy or write the data again.")
    if one and files[0].lower().endswith(".toml"):
        return DataError(f"{files[0]} is a config, not data. Use tfinputs.load_config.")
    if paths.is_remote(files[0]):
        return DataError(
            f"{target} is not TFRecord, the one format that is read remotely. Copy or mount HDF5 "
            "and NumPy files."
        )
    what = f"{files[0]} is not" if one else f"No file of {target} is"
    return DataError(
        formats.foreign(files[0])
        or f"{what} HDF5, TFRecord, .npy or .npz, or else its first bytes are damaged. For another "
        "format, wrap its reader in tfinputs.Indexable."
    )

"""Picks the source for a path or a name, by what the files hold."""

from __future__ import annotations

import inspect
import os
from typing import Any

from tfinputs.errors import ConfigError, DataError, choices
from tfinputs.sources import suffixes
from tfinputs.sources.base import Source
from tfinputs.sources.formats import FORMATS, source_class
from tfinputs.storage import listing, paths, store
from tfinputs.storage.foreign import foreign

_MOST_LOOKED_AT = 64


@paths.listed_once()
def open(target: paths.Paths, **arguments: Any) -> Source:
    """Returns the source for `target`, made with `arguments`.

    `target` is a file, a glob, a folder, `name@N` or a list of those, told apart by content, or
    for text and tables by suffix; or the name of a TFDS dataset; or `t2t_` and a problem's name.
    """
    kind, implied = identify(target, named="data_dir" in arguments)
    known = argument_names(kind)[1:]
    for name in arguments:
        if name not in known:
            raise ConfigError(f"{target} is {kind}, which takes no {name}. {choices(name, known)}")
    return source_class(kind)(**{**implied, **arguments})


def argument_names(kind: str) -> list[str]:
    """Returns the arguments of a format's source. The first says where the data is."""
    return [name for name in inspect.signature(source_class(kind)).parameters if name[0] != "_"]


@paths.listed_once()
def identify(target: paths.Paths, *, named: bool = False) -> tuple[str, dict[str, Any]]:
    """Returns the name of the source's class, and the arguments that `target` stands for.

    With `named`, a dataset's name is one even if the working folder holds something so called.
    """
    if isinstance(target, str) and (
        named or not (os.path.exists(target) or os.path.isdir(os.path.dirname(target)))
    ):
        for kind in reversed(FORMATS):
            if arguments := FORMATS[kind].from_name(target):
                return kind, arguments
    if isinstance(target, (str, os.PathLike)) and _is_folder(path := paths.normalized(target)):
        for kind, entry in FORMATS.items():
            if entry.reads == "folder" and entry.module.recognises(path):
                from_folder = getattr(entry.module, "from_folder", None)
                return kind, from_folder(path) if from_folder else {argument_names(kind)[0]: path}
    listed = listing.Listing(target)
    kind = _format_of(listed, target)
    if FORMATS[kind].reads == "file":
        files = list(filter(FORMATS[kind].module.recognises, listed.files))
        if len(files) > 1:
            raise ConfigError(
                f"{target} names {len(files)} {FORMATS[kind].title} files, and {kind} reads one. "
                "Name one, or join several with tfinputs.Mixture."
            )
        target = files[0]
    return kind, {argument_names(kind)[0]: target}


def _is_folder(path: str) -> bool:
    if paths.is_web(path) and path not in paths.urls:  # Only a known name can show a folder there.
        return store.exists(f"{path.rstrip('/')}/dataset_info.json", denied_ok=True)
    return store.is_folder(path)


def _format_of(listed: listing.Listing, target: Any) -> str:
    """Returns the one format among a spread of the files. Files of no format are left to it."""
    files = listed.files
    found: dict[str, str] = {}
    stride = -(-len(files) // _MOST_LOOKED_AT)
    for offset in range(stride):  # Further rounds only while nothing is known: empty shards, say.
        for file in filter(_has_content, files[offset::stride]):
            for kind, entry in FORMATS.items():
                if entry.reads != "folder" and not entry.suffixes and entry.module.recognises(file):
                    found.setdefault(kind, file)
                    break
            if found and not store.of(file).is_local:
                break  # Each look is a round trip.
        if found:
            break
    if len(found) > 1:
        kinds = " and ".join(f"{kind} ({os.path.basename(f)})" for kind, f in found.items())
        raise DataError(f"{target} holds {kinds}. Give a file, or a glob that matches one kind.")
    if (chosen := next(iter(found), None) or suffixes.format_of(target)) is None:
        raise _unknown(listed, target)
    return chosen


def _has_content(file: str) -> bool:
    if not store.of(file).is_local:
        return store.stat(file).size > 0
    if not os.path.exists(file):
        raise DataError(f"{file} is a link to nothing. Fetch its data, or remove the link.")
    if not os.path.isfile(file):  # Opening a pipe would wait for ever.
        raise DataError(f"{file} is not a regular file. Save the data to a file, and name that.")
    with store.open(file) as opened:
        return bool(opened.read(1))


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
    what = f"{files[0]} is not" if one else f"No file of {target} is"
    *others, last = (e.title for e in FORMATS.values() if e.reads != "folder" and not e.suffixes)
    return DataError(
        foreign(files[0])
        or f"{what} {', '.join(others)} or {last}, or else its first bytes are damaged. For "
        "another format, wrap its reader in tfinputs.Indexable."
    )

"""Picks among the formats that are known by suffix. Such files often only accompany other data."""

from __future__ import annotations

import os

from tfinputs.errors import DataError
from tfinputs.sources.formats import FORMATS
from tfinputs.storage import globs, listing, store, text
from tfinputs.storage.paths import Paths

_BY_SUFFIX = {suffix: kind for kind, entry in FORMATS.items() for suffix in entry.suffixes}


def format_of(target: Paths) -> str | None:
    """Returns the format of `target`, unless it may hold other data: in subfolders, or damaged."""
    listed = listing.Listing(target, suffixes=_BY_SUFFIX)
    files = list(filter(listing.may_be_data, listed.files))
    if not files:  # Then they are all of the kind that notes are.
        folders = (match.path for match in listed.matches if store.is_folder(match.path))
        if any(globs.files_matching(os.path.join(globs.escape(f), "*", "*")) for f in folders):
            return None
    found: dict[str | None, str] = {}
    for file in files or listed.files:
        kind = _BY_SUFFIX.get(text.suffix(file))
        if kind not in found and (kind is None or FORMATS[kind].module.recognises(file)):
            found[kind] = file
    if None in found or not found:
        return None
    if len(found) > 1:
        kinds = " and ".join(f"{kind} ({os.path.basename(f)})" for kind, f in found.items())
        raise DataError(f"{target} holds {kinds}. Give a file, or a glob that matches one kind.")
    return next(iter(found))

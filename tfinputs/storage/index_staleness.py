"""What an index notes of each file, and how it tells a copy of that file from a changed one."""

from __future__ import annotations

import functools
import hashlib
import itertools
import operator
import os
import re
from collections.abc import Sequence

import numpy as np

from tfinputs._process import check_cancelled, parallel_map, progress
from tfinputs.errors import ConfigError
from tfinputs.resources import Resources, thread_count
from tfinputs.spec import Arrays
from tfinputs.storage import cache, store
from tfinputs.storage.files import Files
from tfinputs.storage.index_file import BLOCK_BYTES, PROBES, Entry, Opened
from tfinputs.storage.paths import is_remote

_PROBE_BYTES = 512
# Of the copies whose store does not vouch for them, the newest are checked best: this many bytes
# of local ones are read whole, and this many remote ones are probed at their end.
_SUMMED_BYTES, _PROBED_OBJECTS = 2**28, 12
# An index of up to this size is summed, to learn what its store's ETags are.
_WITNESS_BYTES = 2**24


def short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def likeness(path: str, entry: Entry) -> tuple[int, int]:
    """Returns how many last parts the names share, and prefers an entry that has no others."""
    backwards = [name.split("/")[::-1] for name in (path, entry.name)]
    shared = itertools.takewhile(bool, map(operator.eq, *backwards))
    return sum(shared), -len(backwards[1])


def _etag_as_md5(now: store.Stat) -> str:
    """Returns what is an object's MD5, unless it was uploaded in parts or is encrypted."""
    found = re.fullmatch(r'"?([0-9a-f]{32})"?', str(now.version))
    return found[1] if found else ""


def _md5(path: str) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    with store.open(path) as file:
        while block := file.read(BLOCK_BYTES):
            check_cancelled()
            digest.update(block)
    return digest.hexdigest()


def _probe(files: Files, probes: Sequence[tuple[int, int]]) -> list[int]:
    """Returns the CRC of each pair of a file and the number of a probe."""
    numbers, places = np.array(probes, np.int64).reshape(-1, 2).T
    whole = np.array(files.sizes, np.int64)[numbers]
    sizes = np.minimum(whole, _PROBE_BYTES)
    return files.crcs(numbers, (whole - sizes) * places // (PROBES - 1), sizes)


def _etags_are_md5(opened: Opened, files: Files) -> bool:
    """Returns whether ETags that all differ from the MD5s show change, and not encryption."""
    own = opened.file.identities[0]
    if _etag_as_md5(own) and own.size <= _WITNESS_BYTES:
        return _etag_as_md5(own) == _md5(own.path)
    return len(files.paths) == 1  # Many files hardly all change, and keep their sizes.


def changed_files(
    opened: Opened, files: Files, entries: dict[int, Entry], resources: Resources
) -> tuple[set[int], set[int]]:
    """Returns the files that differ from their entries, and those that were only probed."""
    seen = files.identities
    changed = {file for file, entry in entries.items() if entry.size != seen[file].size}
    summed = {file for file, e in entries.items() if e.md5 == _etag_as_md5(seen[file]) != ""}
    copies, whole, left = [], [], _SUMMED_BYTES
    etags_are_md5 = functools.cache(lambda: bool(summed) or _etags_are_md5(opened, files))
    for file in sorted(entries.keys() - changed - summed, key=lambda f: -seen[f].changed):
        now, then = seen[file], entries[file]
        here = then.place == short_hash(now.path)
        if here and now.version and (now.version, now.changed) == (then.version, then.changed):
            continue
        rewritten = here and now.version != then.version
        if not is_remote(now.path) and then.md5 and (rewritten or now.size <= left):
            whole.append(file)
            left -= now.size
        elif rewritten or (then.md5 and _etag_as_md5(now) and etags_are_md5()):
            changed.add(file)
        else:
            copies.append(file)

    def differs(file: int) -> bool:
        def build() -> Arrays:
            return {"md5": np.array([_md5(seen[file].path)])}

        known = cache.cached_arrays(resources, "md5-v1", seen[file], build)
        return known["md5"][0] != entries[file].md5

    def failing(probes: Sequence[tuple[int, int]]) -> set[int]:
        found = zip(probes, _probe(files, probes), strict=True)
        return {file for (file, i), crc in found if crc != entries[file].probes[i]}

    wrong = parallel_map(differs, whole, thread_count(resources))
    changed |= {file for file, is_wrong in zip(whole, wrong, strict=True) if is_wrong}
    every = [(file, i) for file in copies for i in range(PROBES)]
    few = every[:PROBES] + every[2 * PROBES - 1 :: PROBES][:_PROBED_OBJECTS]
    if changed or files.store.is_local or failing(few):
        changed |= failing(every)
    return changed, set(copies)


def entries_of(
    files: Files, numbers: Sequence[int], folder: str, resources: Resources
) -> dict[int, Entry]:
    crcs = iter(_probe(files, [(file, i) for file in numbers for i in range(PROBES)]))
    probes = {file: [next(crcs) for _ in range(PROBES)] for file in numbers}

    def one(file: int) -> Entry:
        path, size, version, changed = now = files.identities[file]
        md5 = _etag_as_md5(now) if is_remote(path) else _md5(path)
        if not is_remote(path):
            files.check_unchanged(file)
        inside = path.removeprefix(os.path.join(folder, ""))
        name = inside if inside != path else "/".join(path.split("/")[-3:]).lstrip("/")
        bar.update(size)
        return Entry(name, size, short_hash(path), version, changed, md5, probes[file])

    with progress("Summing files", sum(files.sizes[file] for file in numbers), "B") as bar:
        found = parallel_map(one, numbers, thread_count(resources))
    if len({entry.name for entry in found}) < len({files.paths[f] for f in numbers}):
        raise ConfigError(
            "Some of these files can be told apart only by distant folders. Index them "
            "separately, or give `out` a path in a folder that holds them all."
        )
    return dict(zip(numbers, found, strict=True))

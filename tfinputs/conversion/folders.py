"""The output folder: work in progress, and its publication.

Shards are written under `.unfinished`. Readers go by `dataset_info.json`, so new splits appear when
that one file is replaced. Where files in use must be replaced, the whole new dataset is first put
together under `.unfinished`, and `dataset_info.json` points there meanwhile. The folder thus holds
the old dataset or the new one at every moment, and a later run has nothing to repair.
"""

from __future__ import annotations

import contextlib
import fnmatch
import glob
import json
import os
import pathlib
import re
from collections.abc import Iterable, Iterator, Mapping

from tfinputs.conversion.metadata import Description
from tfinputs.errors import ConfigError, DataError
from tfinputs.sources.base import Source
from tfinputs.sources.tfds import builders, prepared
from tfinputs.sources.tfds.prepared import FEATURES, INFO, NOTES, UNFINISHED
from tfinputs.sources.wrapper import leaves
from tfinputs.storage import atomic, store
from tfinputs.storage.objects import check_writable
from tfinputs.storage.paths import absolute

# Written before anything else changes in the folder, for the run that follows a killed one. "files"
# are the names that conversions have used there, and "added" has the keys of the new splits.
_CLAIMS = "claims.json"
_SHARD = re.compile(r"\w+-[\w-]+\.tfrecord-[0-9]+-of-[0-9]+")


@contextlib.contextmanager
def held(out: str) -> Iterator[None]:
    """Makes the folder and, where the file system has locks, keeps other conversions out."""
    check_writable(out)
    with contextlib.ExitStack() as stack:
        if store.of(out).is_local:
            with atomic.explained(out):
                os.makedirs(out, exist_ok=True)
                try:
                    stack.enter_context(atomic.locked(out, wait=False))
                except BlockingIOError:
                    raise DataError(f"Another conversion is writing {out}. Wait for it.") from None
        yield


def check_apart(source: Source, shard: str) -> None:
    """Raises if `source` is a folder or glob that would take in the new file `shard`."""
    for leaf in leaves(source):
        # Only a source of record files, which can be streamed, would take shards for its own.
        given = getattr(leaf, "paths", ()) if leaf.stream_parts() else ()
        for path in given if isinstance(given, (list, tuple)) else [given]:
            # It may also be files that are open already, as T2T's are.
            if isinstance(path, (str, os.PathLike)) and _matches(absolute(path), shard):
                raise ConfigError(
                    f"The new shards in {os.path.dirname(shard)} would become part of the input "
                    f"{path}, which would then give each example twice. Give another folder."
                )


def _matches(path: str, file: str) -> bool:
    """Returns whether the folder or glob `path` would take in `file`, which is not there yet."""
    # `realpath` treats a remote path as a relative one, but it does so to both.
    path, file = os.path.realpath(path), os.path.realpath(file)
    if path == os.path.dirname(file):
        return True
    if "**" in path:
        return fnmatch.fnmatchcase(file, path.replace("**/", "*"))
    return glob.has_magic(path) and pathlib.PurePath(file).match(path)


class Output:
    """A folder that is `held`.

    Attributes:
        before: The dataset that it holds, with no splits if there is none.
        added: The key of each split that a killed run was adding, and may have added.
    """

    def __init__(self, out: str) -> None:
        self.out, self._unfinished = out, os.path.join(out, UNFINISHED)
        claims = prepared.read_json(os.path.join(self._unfinished, _CLAIMS))
        self.added: dict[str, str] = claims.get("added", {})
        self._home = out  # Where the dataset's files lie now.
        self.before = Description.new(out)
        self._own = set(claims.get("files", []))
        if store.exists(os.path.join(out, INFO)) and store.exists(os.path.join(out, NOTES)):
            info = builders.find(out).info
            self._home = absolute(info.data_dir)
            self.before = Description.of(info)
            self._own |= {*self.before.files(), *self.before.shards()}
        else:
            shards = filter(_SHARD.fullmatch, store.list_folder(out))
            self.check_free([INFO, FEATURES, NOTES, *shards])

    def check_free(self, names: Iterable[str]) -> None:
        """Raises if the folder has a file of one of `names` that no conversion wrote."""
        # Some file systems take names that differ only in case for one.
        wanted = {name.lower() for name in names}
        for name in store.list_folder(self.out):
            if name.lower() in wanted and name not in self._own:
                raise ConfigError(
                    f"{self.out} holds {name}, which convert did not write and so never replaces. "
                    "Move that file away, or give another folder."
                )

    def _clear(self, pattern: str, *, keep: str = "") -> None:
        for name in store.list_folder(self._unfinished):
            if re.fullmatch(pattern, name) and name != keep:
                store.remove(os.path.join(self._unfinished, name))

    def work_folder(self, split: str, key: str, *, resume: bool) -> str:
        """Returns where a split is written. With `resume`, the files made for `key` are kept."""
        self._clear(rf"{split}\.[0-9a-f]{{16}}", keep=f"{split}.{key}" if resume else "")
        return os.path.join(self._unfinished, f"{split}.{key}")

    def publish(self, after: Description, keys: Mapping[str, str]) -> None:
        """Makes the folder hold `after`, whose splits in `keys` lie in their work folders."""
        homes = {split: os.path.join(self._unfinished, f"{split}.{keys[split]}") for split in keys}
        shards = [
            os.path.join(homes.get(split, self._home), name)
            for name, split in after.shards().items()
        ]
        files = after.files()
        names = {*files, *after.shards()}
        self.check_free(names)
        added = {
            s: key for s, key in keys.items() if s in self.added or s not in self.before.splits
        }
        claims = {"files": sorted(self._own | names), "added": added}
        store.write_bytes(os.path.join(self._unfinished, _CLAIMS), json.dumps(claims).encode())
        # New shards are as private as the old ones, even where their names differ.
        like = next((os.path.join(self._home, name) for name in self.before.shards()), None)

        def fill(folder: str, sources: list[str]) -> None:
            store.copy_into(folder, sources, like=like)
            for name, data in files.items():
                store.write_bytes(os.path.join(folder, name), data, follow_link=False)

        if keys.keys() & self.before.splits.keys():
            whole = f"whole_{os.urandom(8).hex()}"
            fill(os.path.join(self._unfinished, whole), shards)
            pointer = {"name": after.name, "version": after.version, prepared.MOVED: whole}
            path = os.path.join(self.out, INFO)
            store.write_bytes(path, json.dumps(pointer).encode(), follow_link=False)
        fill(self.out, [path for path in shards if os.path.dirname(path) != self.out])
        for name in (self._own - names) & set(store.list_folder(self.out)):
            store.remove(os.path.join(self.out, name))
        self._clear(rf"whole_[0-9a-f]{{16}}|({'|'.join(keys)})\.[0-9a-f]{{16}}")
        store.remove(os.path.join(self._unfinished, _CLAIMS))
        if store.exists(self._unfinished) and not store.list_folder(self._unfinished):
            store.remove(self._unfinished)

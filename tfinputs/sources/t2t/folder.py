"""What a Tensor2Tensor folder holds, as told by the names of its files."""

from __future__ import annotations

import contextlib
import json
import os
import re
from typing import Any, NamedTuple

from tfinputs.errors import ConfigError, DataError, choices
from tfinputs.sources.tfds.prepared import prepare_command
from tfinputs.storage import index, store
from tfinputs.storage.paths import Path, absolute, is_web

PREFIX = "t2t_"  # What tells a problem from a TFDS dataset, where both may be named.
DESCRIPTION_VERSION = 1
DESCRIPTION_SUFFIX = ".tfinputs.json"

_SHARD = re.compile(
    r"(?P<stem>[^.].*?)(?<!-unshuffled)-(?P<split>train|dev|test)-(?P<number>\d{5})-of-(?P<of>\d{5})"
)


class ProblemName(NamedTuple):
    """A problem's name without its `_rev` and `_copy`, and which of those it had."""

    base: str
    reverse: bool
    copy: bool


def parse_name(problem: object) -> ProblemName:
    found = isinstance(problem, str) and re.fullmatch(
        r"(\w[\w.+-]*?)(_rev_copy|_copy_rev|_rev|_copy|)", problem
    )
    if not found:
        raise ConfigError(
            f"{problem!r} is not the name of a Tensor2Tensor problem. Give one such as "
            "'translate_ende_wmt32k', and its folder as data_dir."
        )
    return ProblemName(found[1], "_rev" in found[2], "_copy" in found[2])


class Folder:
    """The listing of one folder, which may hold several problems."""

    def __init__(self, path: Path) -> None:
        if not isinstance(path, (str, os.PathLike)):
            raise ConfigError(f"data_dir is {path!r}; give the folder that holds the shards.")
        self.path = absolute(path)
        # A web server lists nothing, but an index there knows the names of its shards.
        self.names = (index.names_in if is_web(self.path) else store.list_folder)(self.path)
        self._shards: dict[str, dict[str, list[re.Match[str]]]] = {}
        for shard in filter(None, map(_SHARD.fullmatch, self.names)):
            self._shards.setdefault(shard["stem"], {}).setdefault(shard["split"], []).append(shard)

    def join(self, name: str) -> str:
        return os.path.join(self.path, name)

    @property
    def stems(self) -> list[str]:
        """The beginnings of the shards' names, which are usually the problems' names."""
        return list(self._shards)

    def splits(self, stem: str) -> list[str]:
        return [split for split in ("train", "dev", "test") if split in self._shards.get(stem, ())]

    def some_shards(self, stem: str) -> list[str]:
        """Returns the first and last shard of each split, whether or not the sets are whole."""
        splits = self._shards[stem].values()
        return [self.join(shards[place][0]) for shards in splits for place in (0, -1)]

    def description(self, problem: str) -> dict[str, Any]:
        """Returns what `tfinputs prepare` noted about a problem; nothing if others generated it."""
        name = problem + DESCRIPTION_SUFFIX
        if not (store.exists(self.join(name)) if is_web(self.path) else name in self.names):
            return {}
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            found = json.loads(store.read_bytes(self.join(name)))
            whole = all(isinstance(facts, dict) for facts in found["features"].values())
            if whole and isinstance(found["stem"], str) and found["version"] == DESCRIPTION_VERSION:
                return found
        raise DataError(
            f"{self.join(name)} is damaged, or was written by a newer tfinputs. Upgrade, or "
            "delete it: the shards can be read without it."
        )

    def stem(self, problem: str) -> str | None:
        """Returns the stem of a problem's shards, if there are any here."""
        stem = self.description(problem).get("stem", problem)
        return stem if stem in self._shards else None

    def shards(self, stem: str, split: str) -> list[str]:
        """Returns the paths of a split's shards in order, or raises unless all are here."""
        if split not in self.splits(stem):
            hint = " Tensor2Tensor calls its evaluation split 'dev'." * (split != "train")
            raise DataError(
                f"{stem!r} in {self.path} has no split {split!r}.{hint} "
                f"{choices(split, self.splits(stem))}"
            )
        shards = self._shards[stem][split]
        totals = sorted({int(shard["of"]) for shard in shards})
        pattern = self.join(f"{stem}-{split}-*")
        if len(totals) > 1:
            raise DataError(
                f"{pattern} mixes sets of {' and '.join(map(str, totals))} shards, so examples "
                "would be read twice. Delete all sets but one."
            )
        missing = sorted(set(range(totals[0])) - {int(shard["number"]) for shard in shards})
        if missing:
            raise DataError(
                f"{pattern} lacks {len(missing)} of its {totals[0]} shards, first number "
                f"{missing[0]}. Copy the missing ones, or generate the problem again."
            )
        if len(shards) > totals[0]:
            raise DataError(
                f"{self.join(shards[-1][0])} is no part of a set of {totals[0]} shards, which are "
                "numbered from 0. Move it out of the folder."
            )
        return [self.join(shard[0]) for shard in shards]


def find(problem: str, data_dir: Path) -> tuple[Folder, str, ProblemName]:
    """Returns the folder and stem of a problem's shards: in `data_dir` or its `t2t_<problem>`."""
    name, top = parse_name(problem), Folder(data_dir)
    if problem in top.stems:  # Even if it ends in "_copy", as a problem's own name may.
        return top, problem, ProblemName(problem, False, False)
    inside = [PREFIX + problem, PREFIX + name.base]
    for folder in [top, *(Folder(top.join(sub)) for sub in inside if sub in top.names)]:
        if stem := folder.stem(name.base):
            return folder, stem, name
    if is_web(top.path):
        raise DataError(
            f"A web server lists no files, and no index in {top.path} has shards of {problem!r}. "
            "Run `tfinputs index` on each split, and upload the index too."
        )
    others = {*top.stems, *(sub[len(PREFIX) :] for sub in top.names if sub.startswith(PREFIX))}
    others -= {problem, name.base}
    command = prepare_command(PREFIX + problem.removeprefix(PREFIX), top.path)
    raise DataError(
        f"The problem {problem!r} is not prepared in {top.path}. "
        + (f"{choices(name.base, others)} To generate it, run" if others else "Run")
        + f" `{command}`."
    )

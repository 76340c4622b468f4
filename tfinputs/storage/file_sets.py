"""Refuses a set of files that mixes splits, lacks a shard, or would give some rows twice."""

from __future__ import annotations

import collections
import contextlib
import filecmp
import fnmatch
import functools
import operator
import os
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar, cast

from tfinputs.errors import DataError
from tfinputs.storage import globs, paths, store

_Key = TypeVar("_Key", bound=Hashable)

_SHARD = re.compile(
    r"(.*?)(?<!\d)(?!\d{1,3}.?of.?(?:19\d|20[1-3])\d(?!\d))"  # In "day7_of_2020" it is a year.
    r"(\d{1,6})([-_. ]?of[-_. ]?)(\d{1,6})(?!\d)(.*)",
    re.DOTALL | re.IGNORECASE,
)
# Hadoop and Spark's RDDs write each partition. Spark's DataFrames leave out the empty ones, so
# gaps are usual among their names, which go on with a job's id.
_PART = re.compile(r"(part-(?:[mr]-)?)(\d{5})((?:\.\w+)*)")
PACKED = re.compile(r"\.(gz|gzip|z|zz|zlib|deflate|bz2|xz|zst|zip)$", re.IGNORECASE)
_BACKUP = re.compile(r"[._-](bak|backup|old|orig)$|( - |[ _-])copy(?=\.|$)", re.IGNORECASE)
# How browsers, wget, file managers and people name a copy. Only its bytes tell whether it is one.
_REPEAT = re.compile(
    r"([ _.-]+\(?(copy|bak|backup|old|orig)[ _]?\(?\d*\)?| ?\(\d+\)| \d+)(?=\.|$)|\.\d$|^copy of ",
    re.IGNORECASE,
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SPLIT = re.compile(
    r"(trainval|train|val|valid|validation|dev|eval|evaluation|test|holdout|heldout)"
    r"(?:ing)?(?:set|data)?"
)
# These count as splits only in names that are otherwise alike, as "Xtrn.h5" and "Xtst.h5" are.
_TWIN = re.compile(
    r"(?P<train>train(ing)?|trn|(?<![a-z])tr(?![a-z]))|test(ing)?|tst|(?<![a-z])te(?![a-z])|t10k"
    r"|(mini|e)?val(id(ate|ation)?)?|dev(el(opment)?)?|tun(e|ing)|h[eo]ld.?out|query|gallery",
    re.IGNORECASE,
)
_TFDS_SPLIT = re.compile(r"\w+-([\w-]+)\.tfrecord-\d+-of-\d+")
_EMPTY_GZIP_BYTES = 20


def family(path: str) -> str:
    """Returns what the names of shards that were written together have in common."""
    return re.sub(r"\d+", "#", path)


def grouped(files: Iterable[str], key: Callable[[str], _Key]) -> dict[_Key, list[str]]:
    groups = collections.defaultdict(list)
    for file in files:
        groups[key(file)].append(file)
    return dict(groups)


def _common_start(names: Sequence[str]) -> str:
    first, last = min(names), max(names)
    return first[: next((i for i, letter in enumerate(first) if letter != last[i]), len(first))]


def _is_same(file: str, other: str) -> bool:
    if paths.is_remote(file):  # An ETag is a sum of the contents, unless they are encrypted.
        first, second = store.stat_all([file, other])
        return isinstance(first.version, str) and first[1:] == second[1:]
    return filecmp.cmp(file, other)


def _twins(files: Sequence[str], start: int) -> dict[frozenset[str], list[str]]:
    """Returns the files by split, if two names differ only in a split or in having one."""
    plain = {re.sub(r"[-_. ]", "", file[start:]) for file in files}
    trained, others = set(), []
    for file in files:
        for word in _TWIN.finditer(file, start):
            before, name, after = file[start : word.start()], word[0].lower(), file[word.end() :]
            form = family(f"{before}*{after}")
            # The training set may have no word, as in "cifar.h5" beside "cifar_test.h5".
            if word["train"] or (
                name.startswith(("test", "val")) and re.sub(r"[-_. ]", "", before + after) in plain
            ):
                trained.add(form)
            if not word["train"]:
                others.append((form, file, name))
    held = {file: [name] for form, file, name in others if form in trained}
    return grouped(files, lambda file: frozenset(held.get(file, ())))


def splits_of(files: Sequence[str]) -> dict[frozenset[str], list[str]]:
    """Returns the files by the splits that their names speak of, or nothing if they agree."""
    start = _common_start(files).rfind("/") + 1

    def words(name: str) -> list[str]:
        found = (_SPLIT.fullmatch(word.lower()) for word in _WORD.findall(name))
        return [split[1] if split else "" for split in found]

    # A word counts once for each time that it occurs, as in test_run/train and test_run/test.
    forms = {file: family(file[start:]) for file in files}
    counts = {form: collections.Counter(filter(None, words(form))) for form in {*forms.values()}}
    shared = functools.reduce(operator.and_, counts.values())
    own = {form: frozenset(count - shared) for form, count in counts.items()}
    groups = grouped(files, lambda file: own[forms[file]])
    if len(groups.keys() - {frozenset()}) > 1:
        return groups
    # Beside names of no split, "test_batch" is a split, but "stress_test" and "dev1" are not.
    for names, (first, *_) in groups.items():
        leading = {word for part in first[start:].split("/") for word in words(part)[:1]}
        if names & leading - {"train", "trainval", "dev"}:
            return groups
    twins = _twins(files, start)
    return twins if len(twins) > 1 else {}


def check_one_split(given: str, files: Sequence[str]) -> None:
    groups = splits_of(files)
    named = {file: _TFDS_SPLIT.fullmatch(os.path.basename(file)) for file in files}
    if not groups and all(named.values()):  # In a folder of TFDS, a split may have any name.
        info = os.path.join(os.path.dirname(files[0]), "dataset_info.json")
        by_name = grouped(files, lambda file: frozenset(cast(re.Match, named[file]).groups()))
        groups = by_name if len(by_name) > 1 and store.exists(info) else {}
    if groups:
        names = {"+".join(sorted(words)): group for words, group in groups.items()}
        best = next((name for name in ("train", "trainval", "") if name in names), min(names))
        raise DataError(
            f"{given} holds several splits, which would be mixed: "
            + ", ".join(f"{name or 'unnamed'} ({group[0]})" for name, group in names.items())
            + f". {_narrower(names[best], files, best)}"
        )


def check_one_set(given: str, files: Sequence[str]) -> None:
    """Raises for the same data in two numbers of shards, as a rerun of its writer leaves it."""
    known = set(files)
    counts: dict[str, dict[tuple[int, str], list[str]]] = collections.defaultdict(dict)
    for file in files:
        if shard := _SHARD.fullmatch(os.path.basename(file)):
            stem = os.path.join(os.path.dirname(file), shard[1])
            counts[stem].setdefault((int(shard[4]), shard[4]), []).append(file)
            if (whole := stem.rstrip("-_.") + shard[5]) in known:
                counts[stem][-1, ""] = [whole]
    for sets in counts.values():
        if len(sets) > 1:
            first, second, *_ = (sets[count] for count in sorted(sets, reverse=True))
            raise DataError(
                f"{given} holds two sets of shards, so rows may come twice: {first[0]} is of one "
                f"and {second[0]} of the other. {_narrower(first, files)}"
            )


def _narrower(group: Sequence[str], files: Sequence[str], word: str = "") -> str:
    """Returns advice with a glob that matches `group` and no other of `files`, if there is one."""

    def pattern(inner: str) -> str:
        parts = []
        for names in zip(*(file.split("/") for file in group), strict=False):
            # Any shard number must match, or the glob would hide that a shard is missing.
            names = tuple({_SHARD.sub(r"\1*\3\4\5", globs.escape(name)) for name in names})
            start = _common_start(names)
            end = _common_start([name[len(start) :][::-1] for name in names])[::-1]
            around = start.rstrip("0123456789") + inner + end.lstrip("0123456789")
            parts.append(names[0] if len(names) == 1 else around)
        return "/".join(parts)

    texts = map(pattern, ("*", f"*{word}*"))
    found = next((text for text in texts if fnmatch.filter(files, text) == list(group)), None)
    choice = f"a glob, such as {found!r}" if found else "a list of its files"
    return f"Choose one with {choice}. To join them on purpose, give a list of files or globs."


def check_reached_once(reached: Sequence[tuple[str, str | None]]) -> None:
    matched = {file for file, pattern in reached if pattern is not None}
    seen: dict[Hashable, str] = {}
    for file, _ in reached if matched else ():
        identity = _identity(file)
        if identity in seen and {file, seen[identity]} & matched:
            again = "" if seen[identity] == file else f", once as {seen[identity]}"
            raise DataError(
                f"{file} is reached twice{again}, so its rows would come twice. Narrow the globs "
                "or remove the link. To repeat it on purpose, give a list of files."
            )
        seen[identity] = file
    files = [file for file, _ in reached]
    known = set(files)
    for file in filter(matched.__contains__, files):
        folder, name = os.path.split(file)
        for mark in (PACKED, _BACKUP, _REPEAT):
            plain = mark.sub("", name)
            if plain == name or (original := os.path.join(folder, plain)) not in known:
                continue
            if mark is not _REPEAT or _is_same(file, original):
                originals = [other for other in files if not mark.search(other)]
                raise DataError(
                    f"{file} is named as a copy of {original}, so their rows would come twice. "
                    + _narrower(originals, files)
                )


def _identity(file: str) -> Hashable:
    """Returns what links to one file share. Empty shards may be links to one stored blob."""
    with contextlib.suppress(OSError):  # Whoever opens the file reports that.
        status = None if paths.is_remote(file) else os.stat(file)
        if status and status.st_ino and status.st_size > _EMPTY_GZIP_BYTES:
            return status.st_dev, status.st_ino
    return file


def _shard_names(form: tuple[str, int, str], numbers: range, glob: str) -> dict[int, str]:
    """Returns the names of a set of shards that `glob` matches, by number."""
    stem, width, end = form
    names = {f"{stem}{number:0{width}}{end}": number for number in numbers}
    return {names[name]: name for name in fnmatch.filter(names, glob)}


def check_no_shard_missing(reached: Sequence[tuple[str, str | None]]) -> None:
    """Raises if a glob would match a shard that the others' names promise, but it is not there."""
    patterns = dict(reached)
    promised = functools.cache(_shard_names)  # Many folders may hold shards of the same names.
    shards = {file: s for file in patterns if (s := _SHARD.fullmatch(os.path.basename(file)))}
    for (_, count), files in grouped(shards, lambda f: (shards[f][1], int(shards[f][4]))).items():
        # One set may be spread over folders, but where numbers repeat each folder has its own.
        spread = len({int(shards[file][2]) for file in files}) == len(files)
        for group in [files] if spread else grouped(files, os.path.dirname).values():
            numbers = {int(shards[file][2]) for file in group}
            first = int(count in numbers and 0 not in numbers)  # Some writers count from 1.
            stem, _, of, total, end = shards[group[0]].groups()
            width = min(len(shards[file][2]) for file in group)
            for pattern in dict.fromkeys(filter(None, map(patterns.get, group))):
                form, glob = (stem, width, f"{of}{total}{end}"), os.path.basename(pattern)
                names = promised(form, range(first, first + count), glob)
                if missing := [name for number, name in names.items() if number not in numbers]:
                    folder = os.path.dirname(pattern)
                    present = os.path.join(folder, f"{globs.escape(stem)}*{of}{total}{end}")
                    how = "" if paths.is_remote(pattern) else f": sorted(glob.glob({present!r}))"
                    raise DataError(
                        f"{os.path.dirname(group[0])} lacks {len(missing)} of {count} shards, "
                        f"first {missing[0]}. Copy the missing shards. To read only those that "
                        f"are there, give them as a list{how}."
                    )


def check_no_part_missing(reached: Sequence[tuple[str, str | None]]) -> None:
    """Raises for a gap in the numbers of Hadoop's parts, unless the glob leaves it out."""
    sets = collections.defaultdict(set)
    for file, pattern in reached:
        if pattern and (part := _PART.fullmatch(os.path.basename(file))):
            sets[os.path.dirname(file), os.path.basename(pattern), part[1], part[3]].add(
                int(part[2])
            )
    for (folder, glob, stem, end), numbers in sets.items():
        # Other writers use these names too, and may count from 1.
        first = 0 not in numbers and not store.exists(os.path.join(folder, "_SUCCESS"))
        names = _shard_names((stem, 5, end), range(first, max(numbers)), glob)
        if missing := [name for number, name in names.items() if number not in numbers]:
            raise DataError(
                f"{folder} lacks {len(missing)} of the parts up to number {max(numbers)}, first "
                f"{missing[0]}. Copy the missing parts. To read only those that are there, give "
                "them as a list."
            )

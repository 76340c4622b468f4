"""Chooses the data files of a folder or glob, and refuses those that would not give each row once.

Only names, links and sizes are judged here, so the rules are the same for every format. A file
that is named outright is always taken, so a list of files overrules any of them.
"""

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
from tfinputs.storage.foreign import foreign

_Key = TypeVar("_Key", bound=Hashable)

_NOT_DATA = re.compile(
    r"^\.|^_(SUCCESS|started|committed|(common_)?metadata)|tfevents"
    r"|^(README|LICEN[CS]E|NOTICE)$"
    r"|([.-](incomplete|partial|crdownload)\w*|[.-]tmp(\w{6,}|[\d_]*)|\.part|~|\$folder\$"
    r"|\.(crc\w*|md5\w*|sha\d+\w*|\w*index|idx|json|txt|md|csv|ya?ml|pbtxt|lock|done|log|py|sh))$",
    re.IGNORECASE,
)
_SHARD = re.compile(
    r"(.*?)(?<!\d)(?!\d{1,3}.?of.?(?:19\d|20[1-3])\d(?!\d))"  # In "day7_of_2020" it is a year.
    r"(\d{1,6})([-_. ]?of[-_. ]?)(\d{1,6})(?!\d)(.*)",
    re.DOTALL | re.IGNORECASE,
)
# Hadoop and Spark's RDDs write each partition. Spark's DataFrames leave out the empty ones, so
# gaps are usual among their names, which go on with a job's id.
_PART = re.compile(r"(part-(?:[mr]-)?)(\d{5})((?:\.\w+)*)")
_PACKED = re.compile(r"\.(gz|gzip|z|zz|zlib|deflate|bz2|xz|zst|zip)$", re.IGNORECASE)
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
# To word a refusal, this many files are looked into, and this many levels of subfolders.
_LOOKED_AT, _DEEPEST = 16, 4


@paths.listed_once()
def data_files(given: paths.Paths, recognises: Callable[[str], bool]) -> list[str]:
    """Returns the files that `given` names, less those of a folder or glob that are not data."""
    return Listing(given).chosen(recognises)


def check_chosen(given: str, files: Sequence[str]) -> None:
    """Raises if `files`, which a caller chose from the folder `given`, break a folder's rules."""
    _check_one_split(given, files)
    _check_one_set(given, files)
    reached = [(file, os.path.join(globs.escape(os.path.dirname(file)), "*")) for file in files]
    _check_reached_once(reached)
    _check_no_shard_missing(reached)


def may_be_data(path: str) -> bool:
    """Returns False for hidden and unfinished files, markers, checksums and notes, by name."""
    return not _NOT_DATA.search(os.path.basename(path))


def family(path: str) -> str:
    """Returns what the names of shards that were written together have in common."""
    return re.sub(r"\d+", "#", path)


class Listing:
    """The files that may be data. A format can look into `files` together before `chosen`."""

    def __init__(self, given: paths.Paths, *, suffixes: Iterable[str] = ()) -> None:
        """`suffixes` count as data, though they are usually those of notes, as ".txt" is."""
        self._suffixes = tuple(suffixes)
        self.matches = globs.match_all(given)
        self.named = {file for m in self.matches if m.pattern is None for file in m.files}
        self.files = [file for match in self.matches for file in _candidates(match, self._suffixes)]

    def chosen(self, recognises: Callable[[str], bool]) -> list[str]:
        """Returns the files named outright and those that `recognises` takes, or raises."""
        reached: list[tuple[str, str | None]] = []
        for match in self.matches:
            files = (
                match.files
                if match.pattern is None
                else _recognised(match, recognises, self._suffixes)
            )
            reached += [(file, match.pattern) for file in files]
        _check_reached_once(reached)
        _check_no_shard_missing(reached)
        _check_no_part_missing(reached)
        return [file for file, _ in reached]


def _candidates(match: globs.Match, suffixes: tuple[str, ...] = ()) -> list[str]:
    if match.pattern is None:
        return match.files
    unfinished = "/_temporary/"  # Where Spark and Hadoop write until a job commits.
    finished = (f for f in match.files if unfinished not in f or unfinished in match.pattern)
    return [
        file
        for file in finished
        if may_be_data(os.path.splitext(file)[0] if file.lower().endswith(suffixes) else file)
    ]


def _recognised(
    match: globs.Match, recognises: Callable[[str], bool], suffixes: tuple[str, ...]
) -> list[str]:
    groups = _grouped(_candidates(match, suffixes), lambda file: bool(recognises(file)))
    files = groups.get(True)
    if not files:
        raise no_data(match) or DataError(
            f"{match.path} holds no data files of this kind"
            + (f", though it has {os.path.basename(match.files[0])}" if match.files else "")
            + ". Check the path, or let tfinputs.open tell the format."
        )
    if len(files) < len(match.files):
        _check_none_ruined(files, groups.get(False, []))
        _check_none_downloading(files, match.files)
    _check_one_split(match.path, files)
    _check_one_set(match.path, files)
    return files


def no_data(match: globs.Match) -> DataError | None:
    """Returns what a folder or glob holds in place of data that we read, if that can be told."""
    if match.pattern is None:
        return None
    folder = [match.path] if store.is_folder(match.path) else []
    if error := _first_foreign(folder + _candidates(match)[:_LOOKED_AT]):
        return error
    for depth in range(1, _DEEPEST + 1):
        pattern = match.pattern + "/*" * depth
        if files := _candidates(globs.Match(pattern, pattern, globs.files_matching(pattern))):
            every = "" if _splits(files) else f", or read them all with the glob {pattern!r}"
            return DataError(
                f"{match.path} has no data files of its own, but there are files in its "
                f"subfolders. Name one, such as {os.path.dirname(files[0])!r}{every}."
            )
    tables = [f for f in match.files if re.search(r"(?i)(?<!readme)\.(csv|json|txt)$", f)]
    return _first_foreign(tables[:1])


def _first_foreign(files: Sequence[str]) -> DataError | None:
    return next(map(DataError, filter(None, map(foreign, files))), None)


def _grouped(files: Iterable[str], key: Callable[[str], _Key]) -> dict[_Key, list[str]]:
    groups = collections.defaultdict(list)
    for file in files:
        groups[key(file)].append(file)
    return dict(groups)


def _common_start(names: Sequence[str]) -> str:
    first, last = min(names), max(names)
    return first[: next((i for i, letter in enumerate(first) if letter != last[i]), len(first))]


def _suffix(file: str) -> str:
    suffix = os.path.splitext(_PACKED.sub("", file))[1].lower()
    return suffix if re.search("[a-z]", suffix) else ""


def _is_file(file: str) -> bool:
    return paths.is_remote(file) or os.path.isfile(file)


def _is_same(file: str, other: str) -> bool:
    if paths.is_remote(file):  # An ETag is a sum of the contents, unless they are encrypted.
        first, second = store.stat_all([file, other])
        return isinstance(first.version, str) and first[1:] == second[1:]
    return filecmp.cmp(file, other)


def _is_text(file: str) -> bool:
    with contextlib.suppress(DataError), store.open(file) as opened:
        return b"\0" not in opened.read(4096)
    return False


def _check_none_ruined(files: Sequence[str], others: Sequence[str]) -> None:
    """Raises for a file that is named like the data but is none: its rows would be lost."""
    known, families, suffixes = set(files), set(map(family, files)), set(map(_suffix, files))
    packings = {packed[0] for packed in map(_PACKED.search, files) if packed}
    for other in others:
        if os.path.splitext(other)[0] in known:  # It describes that file, or is a packed copy.
            continue
        # Without a suffix it may be a README, a licence or a marker, and those are text.
        alike = _suffix(other) in suffixes and (
            _suffix(other)
            or os.path.splitext(other)[1] in packings
            or (_is_file(other) and not _is_text(other) and not foreign(other))
        )
        if alike or family(other) in families:
            what = foreign(other)
            raise DataError(
                f"{other} is named like {os.path.basename(files[0])} but is not of its format, or "
                "is damaged at its start. Copy or write it again, or leave it out with a narrower "
                "glob or a list of files." + (f" {what}" if what else "")
            )


def _check_none_downloading(files: Sequence[str], matched: Sequence[str]) -> None:
    known, suffixes = set(files), set(map(_suffix, files)) - {""}
    for file in matched:
        whole, mark = os.path.splitext(file)
        if mark in (".part", ".crdownload") and whole not in known and _suffix(whole) in suffixes:
            raise DataError(
                f"{file} is an unfinished download, so its rows would be lost. Finish or delete "
                "it, or leave it out with a narrower glob or a list of files."
            )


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
    return _grouped(files, lambda file: frozenset(held.get(file, ())))


def _splits(files: Sequence[str]) -> dict[frozenset[str], list[str]]:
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
    groups = _grouped(files, lambda file: own[forms[file]])
    if len(groups.keys() - {frozenset()}) > 1:
        return groups
    # Beside names of no split, "test_batch" is a split, but "stress_test" and "dev1" are not.
    for names, (first, *_) in groups.items():
        leading = {word for part in first[start:].split("/") for word in words(part)[:1]}
        if names & leading - {"train", "trainval", "dev"}:
            return groups
    twins = _twins(files, start)
    return twins if len(twins) > 1 else {}


def _check_one_split(given: str, files: Sequence[str]) -> None:
    groups = _splits(files)
    named = {file: _TFDS_SPLIT.fullmatch(os.path.basename(file)) for file in files}
    if not groups and all(named.values()):  # In a folder of TFDS, a split may have any name.
        info = os.path.join(os.path.dirname(files[0]), "dataset_info.json")
        by_name = _grouped(files, lambda file: frozenset(cast(re.Match, named[file]).groups()))
        groups = by_name if len(by_name) > 1 and store.exists(info) else {}
    if groups:
        names = {"+".join(sorted(words)): group for words, group in groups.items()}
        best = next((name for name in ("train", "trainval", "") if name in names), min(names))
        raise DataError(
            f"{given} holds several splits, which would be mixed: "
            + ", ".join(f"{name or 'unnamed'} ({group[0]})" for name, group in names.items())
            + f". {_narrower(names[best], files, best)}"
        )


def _check_one_set(given: str, files: Sequence[str]) -> None:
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


def _check_reached_once(reached: Sequence[tuple[str, str | None]]) -> None:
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
        for mark in (_PACKED, _BACKUP, _REPEAT):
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


def _check_no_shard_missing(reached: Sequence[tuple[str, str | None]]) -> None:
    """Raises if a glob would match a shard that the others' names promise, but it is not there."""
    patterns = dict(reached)
    promised = functools.cache(_shard_names)  # Many folders may hold shards of the same names.
    shards = {file: s for file in patterns if (s := _SHARD.fullmatch(os.path.basename(file)))}
    for (_, count), files in _grouped(shards, lambda f: (shards[f][1], int(shards[f][4]))).items():
        # One set may be spread over folders, but where numbers repeat each folder has its own.
        spread = len({int(shards[file][2]) for file in files}) == len(files)
        for group in [files] if spread else _grouped(files, os.path.dirname).values():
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


def _check_no_part_missing(reached: Sequence[tuple[str, str | None]]) -> None:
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

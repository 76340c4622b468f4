"""Chooses the data files of a folder or glob, and has `file_sets` check them as a set.

Only names, links and sizes are judged here, so the rules are the same for every format. A file
that is named outright is always taken, so a list of files overrules any of them.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Sequence

from tfinputs.errors import DataError
from tfinputs.storage import file_sets, globs, paths, store
from tfinputs.storage.foreign import foreign

_NOT_DATA = re.compile(
    r"^\.|^_(SUCCESS|started|committed|(common_)?metadata)|tfevents"
    r"|^(README|LICEN[CS]E|NOTICE)$"
    r"|([.-](incomplete|partial|crdownload)\w*|[.-]tmp(\w{6,}|[\d_]*)|\.part|~|\$folder\$"
    r"|\.(crc\w*|md5\w*|sha\d+\w*|\w*index|idx|json|txt|md|csv|ya?ml|pbtxt|lock|done|log|py|sh))$",
    re.IGNORECASE,
)
# To word a refusal, this many files are looked into, and this many levels of subfolders.
_LOOKED_AT, _DEEPEST = 16, 4


@paths.listed_once()
def data_files(given: paths.Paths, recognises: Callable[[str], bool]) -> list[str]:
    """Returns the files that `given` names, less those of a folder or glob that are not data."""
    return Listing(given).chosen(recognises)


def check_chosen(given: str, files: Sequence[str]) -> None:
    """Raises if `files`, which a caller chose from the folder `given`, break a folder's rules."""
    file_sets.check_one_split(given, files)
    file_sets.check_one_set(given, files)
    reached = [(file, os.path.join(globs.escape(os.path.dirname(file)), "*")) for file in files]
    file_sets.check_reached_once(reached)
    file_sets.check_no_shard_missing(reached)


def may_be_data(path: str) -> bool:
    """Returns False for hidden and unfinished files, markers, checksums and notes, by name."""
    return not _NOT_DATA.search(os.path.basename(path))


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
        file_sets.check_reached_once(reached)
        file_sets.check_no_shard_missing(reached)
        file_sets.check_no_part_missing(reached)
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
    groups = file_sets.grouped(_candidates(match, suffixes), lambda file: bool(recognises(file)))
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
    file_sets.check_one_split(match.path, files)
    file_sets.check_one_set(match.path, files)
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
            every = (
                ""
                if file_sets.splits_of(files)
                else f", or read them all with the glob {pattern!r}"
            )
            return DataError(
                f"{match.path} has no data files of its own, but there are files in its "
                f"subfolders. Name one, such as {os.path.dirname(files[0])!r}{every}."
            )
    tables = [f for f in match.files if re.search(r"(?i)(?<!readme)\.(csv|json|txt)$", f)]
    return _first_foreign(tables[:1])


def _first_foreign(files: Sequence[str]) -> DataError | None:
    return next(map(DataError, filter(None, map(foreign, files))), None)


def _suffix(file: str) -> str:
    suffix = os.path.splitext(file_sets.PACKED.sub("", file))[1].lower()
    return suffix if re.search("[a-z]", suffix) else ""


def _is_file(file: str) -> bool:
    return paths.is_remote(file) or os.path.isfile(file)


def _is_text(file: str) -> bool:
    with contextlib.suppress(DataError), store.open(file) as opened:
        return b"\0" not in opened.read(4096)
    return False


def _check_none_ruined(files: Sequence[str], others: Sequence[str]) -> None:
    """Raises for a file that is named like the data but is none: its rows would be lost."""
    known, families, suffixes = (
        set(files),
        set(map(file_sets.family, files)),
        set(map(_suffix, files)),
    )
    packings = {packed[0] for packed in map(file_sets.PACKED.search, files) if packed}
    for other in others:
        if os.path.splitext(other)[0] in known:  # It describes that file, or is a packed copy.
            continue
        # Without a suffix it may be a README, a licence or a marker, and those are text.
        alike = _suffix(other) in suffixes and (
            _suffix(other)
            or os.path.splitext(other)[1] in packings
            or (_is_file(other) and not _is_text(other) and not foreign(other))
        )
        if alike or file_sets.family(other) in families:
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

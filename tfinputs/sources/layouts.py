"""Recognises, by their names, arrays that are not the columns of one table of examples.

These checks apply when no `features` are named, and naming them settles each refusal.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Collection, Iterable, Iterator, Mapping

from tfinputs.errors import ConfigError, DataError
from tfinputs.sources.array_features import Entry

SPARSE = (
    "is a sparse matrix, which tfinputs cannot read yet. {load} its .toarray() to tfinputs.Arrays, "
    "or if that is too large, write a reader of dense rows for tfinputs.Indexable"
)

_SPLIT = re.compile(
    r"train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval|trn|tst"
    r"|(?:(?<=^[xy])|(?<=^[xy]_))t[re]$",  # Elsewhere, TR and TE are the times of an MRI scan.
    re.IGNORECASE,
)
_BARE = re.compile(r"[xXyY]|data|images|labels")
# Arrays that mark each row as belonging to a split, and so are columns of one table.
_MARK = re.compile(r"mask|(^|[/_])(is|in)_", re.IGNORECASE)
# Like groups that hold views of the same examples, and not further examples.
_VIEW = re.compile(
    r"(?<![a-z])([a-z]*(cam|camera|view)|sensor|channel|band|layer|level|scale|robot|arm|agent|obs"
    r"|left|right|front|back|rear|top|bottom|wrist|side|input|output|target|feature|label)"
    r"s?(?![a-z])",
    re.IGNORECASE,
)
_PART = re.compile(
    r"(^|[_\W])(ep|episode|demo|traj|trajectory|sample|example|patient|subject|scan|trace|event"
    r"|batch|chunk|part|shard|fold|run|trial)[_\W]?\*",
    re.IGNORECASE,
)
_MANY = 8  # Like groups, or numbered arrays of several axes. Fewer may be the views of an example.


def pattern(name: str) -> str:
    """Returns a name with "*" for each number in it."""
    return re.sub(r"[0-9]+", "*", name)


def like_groups(paths: Iterable[str]) -> dict[str, list[str]]:
    """Returns sibling groups that hold the same names, by a pattern that matches them."""
    held = collections.defaultdict(set)
    for path in paths:
        parts = path.split("/")
        for cut in range(1, len(parts)):
            held["/".join(parts[:cut])].add("/".join(parts[cut:]))
    numbered, named = collections.defaultdict(list), collections.defaultdict(list)
    for group, names in held.items():
        parent, slash, name = group.rpartition("/")
        numbered[parent + slash + pattern(name)].append(group)
        named[parent + slash + "*", frozenset(names)].append(group)
    found = {key: groups for (key, _), groups in named.items() if len(groups) > 2}
    return {
        key: groups
        for key, groups in numbered.items()
        if len(groups) > 1 and held[groups[0]] & held[groups[1]]
    } or found


def check_not_sparse(file: str, paths: Collection[str], is_from_scipy: bool = False) -> None:
    """Raises if `paths` hold the values and the indices of a sparse matrix."""
    if is_from_scipy:
        raise DataError(f"{file} {SPARSE.format(load='Load it with scipy.sparse.load_npz. Give')}.")
    for path in paths:
        stem = path.removesuffix("indptr")
        if stem != path and f"{stem}indices" in paths:
            what = SPARSE.format(load="Build it with scipy.sparse. Give")
            raise DataError(f"'{stem}*' in {file} {what}. To read other arrays, name `features`.")


def check_one_split(file: str, arrays: Mapping[str, Entry]) -> None:
    """Raises for x_train beside x_test, whose rows have nothing to do with one another."""
    splits: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for path, entry in arrays.items():
        if entry.dtype.kind != "b" and not _MARK.search(path):
            for word in _SPLIT.finditer(path):
                splits[f"{path[: word.start()]}*{path[word.end() :]}"][word[0].lower()] = path
    for form, found in splits.items():
        # The training set may have no word, as in "x" beside "x_test"; "x_valid" may be a mask.
        if (bare := form.strip("_*")) in arrays and _BARE.fullmatch(bare) and "valid" not in found:
            found.setdefault("train", bare)
    for found in splits.values():
        if len(found) > 1 and (first := max(found, key=lambda word: word[:2] == "tr"))[0] == "t":
            own = [names[first] for names in splits.values() if first in names]
            raise ConfigError(
                f"{file} holds the splits {' and '.join(map(repr, found.values()))}, whose rows "
                f"would be joined side by side. Make a source for each, as in features={own[:12]}."
            )


def parts_among(arrays: Mapping[str, Entry]) -> Iterator[tuple[str, str, list[str]]]:
    """Yields a glob for groups or arrays that seem to be episodes or examples, which of the two
    they are, and their paths."""
    for key, groups in like_groups(arrays).items():
        names = [group.rpartition("/")[2] for group in groups]
        are_views = all(_VIEW.search(name) or _SPLIT.fullmatch(name) for name in names)
        if len(groups) > _MANY or not are_views:
            yield key, "group", groups
    numbered = collections.defaultdict(list)
    for path in arrays:
        group, slash, name = path.rpartition("/")
        # A long number is a time or an identifier, and the rest of such names may differ too.
        numbered[f"{group}{slash}*" if re.search("[0-9]{6}", name) else pattern(path)].append(path)
    for key, paths in numbered.items():
        name = key.rpartition("/")[2]
        many = len(paths) >= _MANY and len(arrays[paths[0]].shape) > 1 and not _VIEW.search(key)
        bare = name == "*" and 2 < len(paths) == len(arrays)
        if many or bare or (len(paths) > 1 and _PART.search(name)):
            yield key, "dataset", paths


def check_not_in_parts(
    file: str, arrays: Mapping[str, Entry], complete: bool = True, part: str | None = None
) -> None:
    """Raises if there is a group or an array for each episode or example.

    `complete` is False if the file has more arrays than were looked at. `part` is where in an HDF5
    file they lie, and None for other formats.
    """
    if found := next(parts_among(arrays), None):
        key, kind, paths = found
        count = f"{len(paths):,}{'' if complete else ' or more'}"
        what = "like groups," if kind == "group" else "arrays"
        what = f"{count} {what} {key!r}, so perhaps one {kind}"
        parts = repr(f"{part}/{key}".lstrip("/"))
        together = [path for path in arrays if f"{path}/".startswith(f"{paths[0]}/")]
    elif not complete:
        what = "over 1,000 nodes, so perhaps one dataset or group"
        parts, together = "a glob of them", list(arrays)[:2]
    else:
        return
    remedy = f"Pass parts={parts}, and whole=True if each is one example"
    raise ConfigError(
        f"{file} holds {what} for each example or episode. "
        f"{'Read such a file through tfinputs.Indexable' if part is None else remedy}; or, if the "
        f"first axis is the examples, name the arrays that belong together, as in "
        f"features={together[:6]}."
    )

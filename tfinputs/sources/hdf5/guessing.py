"""Guesses for `inspect`, from a few files and parts, the arguments that read a layout."""

from __future__ import annotations

import collections
import contextlib
import glob
import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import h5py

from tfinputs.errors import Error
from tfinputs.sources import layouts
from tfinputs.sources.array_features import Entry, entries, leaves
from tfinputs.sources.hdf5 import anndata, coordinates, tree
from tfinputs.sources.hdf5.open_part import OpenPart
from tfinputs.sources.hdf5.opening import opened
from tfinputs.sources.hdf5.parts import PartFinder
from tfinputs.sources.hdf5.source import HDF5, is_wanted
from tfinputs.storage import globs, listing, store
from tfinputs.storage.paths import Paths

_CHILDREN, _DEEPEST = 40, 4  # That are looked at in a group, and its levels.
_FILES = 8  # That are looked into.
_PARTS = 12  # That are looked at in a file.
_EPISODE = re.compile(r"(?i)demo|episode|traj|(^|/)ep[_\d*]|rollout|batch|chunk|shard")
_VOLUME = re.compile(r"(?i)(^|[/_])(raw|vol(ume)?s?|ct|mri?|em)($|[/_])")
_LABEL = re.compile(r"(?i)label|class|categor|target|patient|subject|arrival|task|problem")
_WHOLE = "It is not clear whether each {} is one example. If its first axis is {}, {} whole=True."


class Guess(NamedTuple):
    """The arguments of HDF5, the files to join side by side if there are any, and the doubts."""

    arguments: dict[str, Any]
    beside: list[str]
    doubts: list[str]


def spread(items: Sequence[Any], most: int) -> list[Any]:
    """Returns up to `most` of `items`, evenly spaced from the first to the last."""
    count = min(most, len(items))
    return [items[i * (len(items) - 1) // max(count - 1, 1)] for i in range(count)]


def some_files(paths: Paths) -> list[str]:
    few = spread(globs.listed(paths), _FILES)
    return spread(globs.expand(few, is_wanted), _FILES)


def _some_datasets(catalog: OpenPart, group: str = "") -> Iterator[str]:
    for name in spread(tree.names(catalog.dataset(group)), _CHILDREN):
        path = f"{group}/{name}".lstrip("/")
        if catalog.find(path):
            yield path
        elif isinstance(catalog.dataset(path), h5py.Group) and path.count("/") < _DEEPEST:
            yield from _some_datasets(catalog, path)


def _parts(catalog: OpenPart, doubts: list[str]) -> str | list[str] | None:
    if anndata.is_anndata(catalog.file):
        return None
    arrays = entries(catalog, _some_datasets(catalog))
    found: list[str] = []
    for pattern, *_ in layouts.parts_among({p: e for p, e in arrays.items() if e.shape}):
        group = pattern.rpartition("/")[0]
        # Names such as those of stations or patients have only some of their form in common.
        if group and not _EPISODE.search(pattern):
            pattern = f"{group}/*"
        if not any(f"{pattern}/".startswith(f"{outer}/") for outer in found):
            found.append(pattern)
    lists = [p for p, e in arrays.items() if p.startswith("mask/") and e.dtype.kind in "SO"]
    if len(found) == 1 and "mask/train" in lists:
        others = ", ".join(repr(path) for path in lists if path != "mask/train")
        others = others and f", or one of the lists {others}"
        doubts.append(f"For other episodes give parts={found[0]!r}{others}.")
        return "mask/train"
    return found if len(found) > 1 else next(iter(found), None)


def _shared(looks: list[dict[str, Entry]]) -> dict[str, list[tuple[int, ...]]]:
    """Returns the shapes of the arrays that every part has."""
    return {p: [look[p].shape for look in looks] for p in looks[0] if all(p in x for x in looks)}


def _look(catalog: OpenPart) -> dict[str, Entry]:
    """Returns the arrays of a part that could be features, and its single values like labels."""
    found = {
        path: entry
        for path, entry in entries(catalog, catalog.paths()).items()
        if not any(isinstance(leaf, str) for leaf in leaves(entry).values())
        and (entry.shape[0] and not path.rpartition("/")[2].startswith("_"))
    }
    for path in coordinates.off_axis({path: catalog.dataset(path) for path in found}):
        del found[path]
    owner = catalog.node("." if catalog.part else "/")
    names = [f"@{name}" for name in sorted(owner.marks if owner else ())]
    if owner and isinstance(owner.target, h5py.Group):
        names += [name for name in tree.names(owner.target)[:_CHILDREN] if name not in found]
    labels = [name for name in names if _LABEL.search(name) and "names" not in name.lower()]
    return found | {path: Entry() for path in labels if catalog.is_constant(path)}


def _is_whole(shapes: dict[str, list[tuple[int, ...]]], parts: Any, doubts: list[str]) -> bool:
    arrays = {path: each for path, each in shapes.items() if each[0]}
    firsts = [each[0] for each in arrays.values()]
    if firsts and all(len(shape) > 2 and shape[-3:] == firsts[0][-3:] for shape in firsts):
        depth, *plane = firsts[0][-3:]
        is_named = any(map(_VOLUME.search, arrays))
        if min(plane) > 4 and (is_named or (parts is None and depth <= 2 * max(plane))):
            if not (is_named and len(arrays) > 1):
                remedy = ("the examples", "leave out") if is_named else ("a depth", "add")
                doubts.append(_WHOLE.format("volume", *remedy))
            return is_named
    if parts is None or _EPISODE.search(str(parts)) or parts == "mask/train":
        return False
    is_even = len({shape[0] for shape in firsts}) == 1
    is_whole = not is_even or all(len(set(each)) == 1 for each in arrays.values())
    if not (is_whole and len(arrays) < len(shapes)):  # With a label of its own it is one example.
        remedy = ("the examples", "leave out") if is_whole else ("not the examples", "add")
        doubts.append(_WHOLE.format("part", *remedy))
    return is_whole


def _of_the_main_length(shapes: dict[str, list[tuple[int, ...]]]) -> list[str]:
    """Returns the single values, and the arrays that are as long as the bulk of the data."""
    sizes: collections.Counter[Any] = collections.Counter()
    lengths = {path: tuple(shape[:1] for shape in each) for path, each in shapes.items()}
    for path, each in shapes.items():
        sizes[lengths[path]] += math.prod(each[0]) * bool(each[0])
    main = [length for length, _ in sizes.most_common(1)]
    return [path for path, each in shapes.items() if lengths[path] in main or not each[0]]


def _beside(path: str, own: dict[str, Entry]) -> list[str]:
    """Returns files such as train_y.h5 for train_x.h5: other arrays, with as many rows."""
    folder, name = os.path.split(path)
    words = re.split(r"([-_. ])", name)
    found, rows = [], {entry.shape[0] for entry in own.values() if entry.shape}
    for i in {0, len(words) - 3} if len(words) > 2 else ():
        form = [glob.escape(word) if at != i else "*" for at, word in enumerate(words)]
        others = sorted(store.glob(f"{glob.escape(folder)}/{''.join(form)}"))
        for other in others if len(others) <= _PARTS else ():
            with opened(other) as file:
                look = _look(OpenPart(file, other, False))
            if (
                not look.keys() & own.keys()
                and {e.shape[0] for e in look.values() if e.shape} == rows
            ):
                found.append(other)
    return found


def _name(path: str) -> str:
    return "x" if path in (".", "X") else path.lstrip("@").removesuffix("/codes")


def guess(given: Paths) -> Guess:
    """Returns a guess that has been tried on the files and parts that were looked at."""
    files = some_files(given)
    doubts, looks, tried = list[str](), list[dict[str, Entry]](), dict[str, None]()
    with opened(files[0]) as file:
        parts = _parts(OpenPart(file, files[0], False), doubts)
    for path in files:
        with opened(path) as file:
            finder = PartFinder([parts] if isinstance(parts, str) else parts)
            for part in spread(finder.within(file, path), _PARTS):
                looks.append(_look(OpenPart(file, path, False, part)))
                tried[part] = None
    beside = list[str]()
    if parts is None and (len(files) == 1 or not _shared(looks)):
        with contextlib.suppress(Error):  # Those files were not asked for.
            beside = _beside(files[0], looks[0])
    if beside:
        if others := [path for path in files[1:] if path not in beside]:
            doubts.append(f"Other files, such as {others[0]}, are not read. Join those likewise.")
        given, files, looks = files[0], files[:1], looks[:1]
    shapes = _shared(looks)
    whole = not beside and _is_whole(shapes, parts, doubts)
    paths = list(shapes) if whole else _of_the_main_length(shapes)
    if left := [path for look in looks for path in look if path not in paths]:
        doubts.append(f"{sorted(set(left))[:12]} are left out: they do not go with every example.")
    arguments: dict[str, Any] = {"parts": parts, "whole": whole}
    arguments = {name: value for name, value in arguments.items() if value}
    features = {_name(path): path.removesuffix("/codes") for path in paths}

    def problem(features: Any) -> Error | None:
        sample = {"parts": list(tried)} if parts else {}
        try:
            HDF5(files, **{**arguments, **sample}, features=features)
        except Error as error:
            return error
        return None

    if features and problem(features):  # One may spoil the rest, such as a time in other units.
        main = max(paths, key=lambda path: math.prod(shapes[path][0]) * len(shapes[path][0]))
        for name in [] if problem({"main": main}) else list(features):
            if error := problem({"main": main, name: features[name]}):
                doubts.append(f"{features.pop(name)!r} is left out. {error}")
    try:
        listing.data_files(given, is_wanted)
        layouts.check_one_split(files[0], {path: looks[0][path] for path in paths})
    except Error as refusal:
        doubts.append(f"This call is not right as it stands. {refusal}")
    if error := problem(features):
        doubts.append(f"This call is not right as it stands. {error}")
    plain = all(name == path for name, path in features.items())
    arguments = {"paths": given, "features": list(features) if plain else features, **arguments}
    return Guess(arguments, beside, doubts)

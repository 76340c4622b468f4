"""Numbers the class folders, so that a held-out split agrees with the training split beside it."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator, Sequence

from tfinputs._process import parallel_map
from tfinputs.errors import ConfigError, DataError, choices
from tfinputs.sources.images.catalogue import Catalogue, is_image, some_files, subfolders, unpacked
from tfinputs.storage import store

_HUMP = "(?-i:(?<=[a-z])(?=[A-Z]))"  # Parts words, as in "trainImages".
_WORD = f"(?:(?<![a-z])|{_HUMP})(%s)(set|data)?(?:(?![a-z])|{_HUMP})"
_TRAIN = re.compile(_WORD % "train(ing|val)?", re.IGNORECASE)
_HELD_OUT = re.compile(
    _WORD % "test(ing)?|val(id(ation)?)?|eval(uation)?|dev|h[eo]ld_?out", re.IGNORECASE
)


def _is_twin(train: str, held_out: str) -> bool:
    """Returns whether two names are those of splits, as "seg_train" and "seg_test" are."""
    form = _TRAIN.sub("*", train)
    return bool(form != train and _HELD_OUT.search(held_out)) and (
        form.lower() == _HELD_OUT.sub("*", held_out).lower()
    )


def _training_splits(folder: str, depth: int = 2) -> Iterator[str]:
    """Yields the folders that are to training what `folder` is to a held-out split."""
    parent, name = os.path.split(folder)
    others = list(_training_splits(parent, depth - 1)) if depth > 1 else []
    if not _HELD_OUT.search(name):  # As in test/images and train/images.
        yield from filter(store.is_folder, (os.path.join(other, name) for other in others))
        return
    for base in (parent, *others):
        names = store.list_folder(base, denied_ok=True)
        twins = [other for other in names if _is_twin(other, name)]
        for twin in twins or filter(_TRAIN.fullmatch, names):
            if store.is_folder(path := os.path.join(base, twin)):
                yield path


def _splits_by_classes(folder: str, used: Sequence[str]) -> Iterator[str]:
    """Yields training splits whose names show less, as "train_256" beside "val", or "val/images".

    They may be of another dataset, so most of the classes must be theirs.
    """
    for held_out in (folder, os.path.dirname(folder)):
        parent, name = os.path.split(held_out)
        if _TRAIN.search(name):
            return
        if _HELD_OUT.search(name):
            for other in filter(_TRAIN.search, store.list_folder(parent, denied_ok=True)):
                path = os.path.join(parent, other)
                if 2 * len({*used} & {*store.list_folder(path, denied_ok=True)}) > len(used):
                    yield path


def _check_is_one_split(found: Catalogue) -> None:
    """Raises if the subfolders are not classes, but splits or a wrapper round the classes."""
    root, used = found.root, found.used
    inner = next(
        (a for a in filter(_TRAIN.search, used) if any(_is_twin(a, b) for b in used)), None
    )
    if inner is None and len(used) == 1:
        parts = [name.split("/") for name in unpacked(found.names)]
        if min(map(len, parts)) > 2 and len({path[1] for path in parts}) > 1:
            inner = used[0]
    if inner is not None:
        raise DataError(
            f"The subfolders of {root} seem to be splits or to hold the classes, not to be "
            f"classes. Name one, such as {os.path.join(root, inner)!r}. If they are the classes, "
            "list them in class_names."
        )


def _numbered(root: str, folders: Sequence[str], used: Sequence[str]) -> list[str]:
    """Returns `used`, those of the sorted `folders` that hold images, if their ranks are clear.

    A folder without images may be a class or a leftover, and a copy in a bucket may lack it.
    """
    for folder, name in zip(folders, used, strict=False):
        if folder != name:
            raise DataError(
                f"{os.path.join(root, folder)} holds no images, and the labels from {name!r} on "
                "depend on whether it counts as a class; a copy in a bucket would have no empty "
                "folder. Remove it, or give every split the same class_names: all classes, in the "
                "order of their labels."
            )
    return list(used)


def _classes_of_training(train: str, names: Sequence[str], used: Sequence[str]) -> list[str]:
    """Returns the classes among the subfolders `names` of `train`. A held-out split has `used`."""

    def is_empty(name: str) -> bool:
        files = some_files(os.path.join(train, name), most=2**12)
        return not any(map(is_image, files))

    # Only the others are looked into, as listing all of a training split takes long.
    others = sorted({*names} - {*used})
    empty = {
        *itertools.compress(others, parallel_map(is_empty, others, store.of(train).concurrency))
    }
    return _numbered(train, names, [name for name in names if name not in empty])


def class_names(found: Catalogue, given: Sequence[str] | None) -> list[str]:
    """Returns the name of each label: none for a folder that holds only images."""
    if (used := found.used) and found.counts.sum() < len(found):
        loose = next(name for name in unpacked(found.names) if "/" not in name)
        raise DataError(
            f"{os.path.join(found.root, loose)} is in no class, while other images are in class "
            "folders. Move it into one, or out of the way."
        )
    if given is not None:
        is_list = isinstance(given, Sequence) and not isinstance(given, str)
        if not (is_list and all(isinstance(n, str) for n in given) and len({*given}) == len(given)):
            raise ConfigError(f"class_names is {given!r:.80}; give a list of distinct names.")
        if not used:
            raise ConfigError(f"{found.root} has no class folders. Leave class_names out.")
        if unknown := sorted(set(used) - set(given)):
            raise ConfigError(
                f"class_names lacks {unknown[0]!r}, a folder of images in {found.root}. "
                f"{choices(unknown[0], given)} List every class."
            )
        return list(given)
    if not used:
        return []
    _check_is_one_split(found)
    for train in itertools.chain(
        _training_splits(found.root), _splits_by_classes(found.root, used)
    ):
        if names := subfolders(train):
            if unknown := sorted(set(used) - set(names)):
                raise DataError(
                    f"The class {unknown[0]!r} of {found.root} is not among those of {train}, so "
                    f"their labels would disagree. {choices(unknown[0], names, most=8)} Rename the "
                    "folder, or give class_names: all classes, in the order of their labels."
                )
            return _classes_of_training(train, names, used)
    return _numbered(found.root, found.folders, used)

"""What the reader and the writer agree on: the names of files and features, and image sizes."""

from __future__ import annotations

import collections
import os
import pathlib
import re
from collections.abc import Sequence

from tfinputs import ConfigError, DataError
from tfinputs.recipes.toolkit import Path, check_int, choices, globs, listing, normalized

IMAGE, LABEL = "image_raw", "label"
SIZES = "height", "width", "depth"
USUAL_SIZE = 128
STAGED = ".gan-split"  # Ends the name of a hidden folder whose split is being put in place.

_SUFFIX = re.compile(r"\.tfrecords?(-\d+-of-\d+)?(\.gz)?$", re.IGNORECASE)
_SPLIT = re.compile(r"(?<![a-z])(train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?|eval)(?![a-z])")


def height_and_width(image_size: int | Sequence[int]) -> tuple[int, int]:
    sizes = image_size if isinstance(image_size, (tuple, list)) else [image_size] * 2
    if len(sizes) != 2:
        raise ConfigError(f"image_size is {image_size!r}; give a number or (height, width).")
    return check_int("image_size", sizes[0]), check_int("image_size", sizes[1])


def written_as(name: str) -> str | None:
    """Returns the dataset and split, as in "pets_train", of a shard that `write_shards` names."""
    match = re.fullmatch(r"(.+)-\d{5,}-of-\d{5,}\.tfrecords", name)
    return match[1] if match else None


def staged_splits(folder: Path) -> list[pathlib.Path]:
    """Returns the folders of whole splits that a writer has not finished putting in place."""
    return sorted(pathlib.Path(normalized(folder)).glob(f".*{STAGED}"))


def is_shard(path: str) -> bool:
    return bool(_SUFFIX.search(path))


def parse_name(path: str, dataset_name: str) -> tuple[str, str | None]:
    """Returns a file's dataset, and its split: "train", "test", "validation" or None."""
    name, known = os.path.basename(path).lower(), dataset_name.lower()
    ours = re.match(rf"{re.escape(known)}(?![a-z0-9])", name)
    # After the dataset's own name first, which may hold such a word itself.
    word = (ours and _SPLIT.search(name, ours.end())) or _SPLIT.search(name)
    if word is None:
        return (known if ours else ""), None
    split = next((s for s in ("train", "test") if word[0].startswith(s)), "validation")
    return name[: word.start()].rstrip("-_. "), split


def _shards_in(data_dir: Path) -> list[str]:
    """Returns a folder's shards, with a staged split in place of the one that it replaces."""
    staged = staged_splits(data_dir) if isinstance(data_dir, (str, os.PathLike)) else []
    new = globs.expand(staged, is_shard) if staged else []
    try:
        files = globs.expand(data_dir, is_shard)
    except DataError as error:
        if new:
            return new
        raise DataError(
            f"No *.tfrecords files were found. {error} tfinputs.recipes.gan.write_shards makes "
            "them from folders of images."
        ) from None
    replaced = {written_as(os.path.basename(file)) for file in new}
    return [file for file in files if written_as(os.path.basename(file)) not in replaced] + new


def _is_in_held_out_folder(file: str) -> bool:
    word = _SPLIT.fullmatch(os.path.basename(os.path.dirname(file)).lower())
    return word is not None and not word[0].startswith("train")


def files_of(data_dir: Path, dataset_name: str, is_training: bool) -> list[str]:
    """Returns the files of the dataset's training or evaluation split."""
    parsed = {file: parse_name(file, dataset_name) for file in _shards_in(data_dir)}
    datasets = {dataset for dataset, _ in parsed.values()}
    if dataset_name.lower() not in datasets and len(datasets) > 1:
        raise ConfigError(
            f"{data_dir} holds several datasets, and none is {dataset_name!r}. "
            f"{choices(dataset_name, datasets)} Give one as dataset_name, or the files as `files`."
        )
    splits = collections.defaultdict(list)
    for file, (dataset, split) in parsed.items():
        if len(datasets) == 1 or dataset == dataset_name.lower():
            splits[split].append(file)
    unmarked = splits.pop(None, [])
    files = splits["train"] if is_training else splits["test"] or splits["validation"]
    if is_training and files and unmarked:
        raise DataError(
            f"The name of {unmarked[0]} says neither 'train' nor 'test', so it may be training "
            "data or held out. Put one of those words in it, or give the files as `files`."
        )
    if not files and is_training:
        files = unmarked
    elif not files and not splits["train"]:
        files = list(filter(_is_in_held_out_folder, unmarked))
    if not files:
        word = "train" if is_training else "test"
        raise DataError(
            f"{data_dir} has no file of {dataset_name!r} with {word!r} in its name. Add some, as "
            f"with tfinputs.recipes.gan.write_shards(..., split={word!r}), or give the files to "
            "read as `files`."
        )
    try:
        listing.check_chosen(str(data_dir), files)
    except DataError as error:
        raise DataError(f"{error} Pass a glob or list as `files`.") from None
    return files

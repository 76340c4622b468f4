"""What the reader and the writer agree on: the names of files and features, and image sizes."""

from __future__ import annotations

import collections
import os
import re
from collections.abc import Sequence

from tfinputs._process import log
from tfinputs.errors import ConfigError, DataError, check_int
from tfinputs.storage.paths import Path, expand

IMAGE, LABEL = "image_raw", "label"
SIZES = "height", "width", "depth"
USUAL_SIZE = 128

_SUFFIX = re.compile(r"\.tfrecords?(-\d+-of-\d+)?(\.gz)?$", re.IGNORECASE)
_SHARD = re.compile(r"-(\d+)-of-(\d+)")
_SPLIT = re.compile(r"(?<![a-z])(train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?|eval)(?![a-z])")


def height_and_width(image_size: int | Sequence[int]) -> tuple[int, int]:
    sizes = image_size if isinstance(image_size, (tuple, list)) else [image_size] * 2
    if len(sizes) != 2:
        raise ConfigError(f"image_size is {image_size!r}; give a number or (height, width).")
    return check_int("image_size", sizes[0]), check_int("image_size", sizes[1])


def shard_name(dataset_name: str, split: str, shard: int, shards: int) -> str:
    return f"{dataset_name}_{split}-{shard:05d}-of-{shards:05d}.tfrecords"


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


def _check_complete(files: Sequence[str]) -> None:
    found = collections.defaultdict(set)
    for file in files:
        if shard := _SHARD.search(name := os.path.basename(file)):
            found[name.replace(shard[0], f"-*-of-{shard[2]}"), int(shard[2])].add(shard[1])
    for (pattern, count), numbers in found.items():
        if len(numbers) < count:
            raise DataError(
                f"{os.path.dirname(files[0])} holds only {len(numbers)} of the {count} shards "
                f"{pattern}. Copy or write the rest."
            )


def files_of(data_dir: Path, dataset_name: str, is_training: bool) -> list[str]:
    """Returns the files of the dataset's training or evaluation split."""
    try:
        parsed = {file: parse_name(file, dataset_name) for file in expand(data_dir, is_shard)}
    except DataError as error:
        raise DataError(
            f"No *.tfrecords files were found. {error} tfinputs.recipes.gan.write_shards makes "
            "them from folders of images."
        ) from None
    datasets = sorted({dataset for dataset, _ in parsed.values()})
    if dataset_name.lower() in datasets:
        datasets = [dataset_name.lower()]
    elif len(datasets) > 1:
        log.warning("%s has no dataset %r; reading all of %s.", data_dir, dataset_name, datasets)
    splits = collections.defaultdict(list)
    for file, (dataset, split) in parsed.items():
        if dataset in datasets:
            splits[split].append(file)
    unmarked = splits.pop(None, [])
    files = splits["train"] if is_training else splits["test"] or splits["validation"]
    if not files and (not unmarked or (splits["train"] and not is_training)):
        word, other = ("train", "evaluation") if is_training else ("test", "training")
        raise DataError(
            f"{data_dir} has no file of {dataset_name!r} with {word!r} in its name, only {other} "
            f"data. Add some, as with tfinputs.recipes.gan.write_shards(..., split={word!r})."
        )
    if files and unmarked:
        log.warning("Passing over %s: its name says neither 'train' nor 'test'.", unmarked[0])
    if not files and not is_training:
        log.warning(
            "No file name in %s says 'train' or 'test': evaluating on the training files.", data_dir
        )
    _check_complete(files or unmarked)
    return files or unmarked

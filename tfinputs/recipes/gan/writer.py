"""Makes the GAN's shards from a folder of class folders of images."""

from __future__ import annotations

import hashlib
import json
import os
import pathlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from tfinputs import ConfigError, DataError, ImageFolder, hashing
from tfinputs.recipes.gan import layout
from tfinputs.recipes.image_files import on_all_cores, read_rgb, visible
from tfinputs.recipes.toolkit import (
    Path,
    atomic,
    check_choice,
    check_int,
    choices,
    image_catalogue,
    normalized,
    progress,
    serialize_example,
    store,
    write_records,
)

_SHARD_BYTES = 2**27
_IMAGES_AT_ONCE = 128
_CLASSES_VERSION = 1
_NO_CLASSES: Any = {"version": _CLASSES_VERSION, "class_names": [], "shards": []}


def _images(image_dir: str, out: pathlib.Path) -> tuple[ImageFolder, list[str], np.ndarray]:
    """Returns the images, the names of their classes, and the class of each."""
    folders = image_catalogue.subfolders(image_dir)
    # Given, or ImageFolder would take them from a training folder and not from the written split.
    images = ImageFolder(image_dir, class_names=folders or None)
    if not folders:
        raise DataError(
            f"{images.file_of(0)} is in no class. Give a folder that has a folder of images for "
            "each class."
        )
    rows = np.arange(len(images))
    classes = np.array(folders, object)[images.narrowed(["label"]).read(rows, rows)["label"]]
    used, target = set(classes), out.resolve()
    names = [
        name  # An empty folder is a class too, unless it only holds the output.
        for name in folders
        if name in used or not target.is_relative_to(pathlib.Path(image_dir, name).resolve())
    ]
    return images, names, classes


def _not_ours(path: pathlib.Path, dataset_name: str) -> ConfigError:
    return ConfigError(
        f"{path} would count as part of {dataset_name!r}, but write_shards did not write it under "
        "that name, or it is damaged. Move it away, or give another data_dir or dataset_name."
    )


def _written(classes: pathlib.Path, name: str, split: str) -> tuple[list[str], list[str]]:
    """Returns the class names and the shards that earlier calls wrote for the dataset `name`.

    Raises if the folder has a file that the new split would replace, join or disagree with.
    """
    try:
        body = json.loads(classes.read_bytes()) if classes.exists() else _NO_CLASSES
        is_ours = body["version"] == _CLASSES_VERSION and isinstance(body["class_names"], list)
    except (ValueError, KeyError, TypeError):
        is_ours = False
    if not is_ours:
        raise _not_ours(classes, name)
    shards = []
    for path in visible(classes.parent):
        if path.name.lower() == classes.name.lower() and path != classes:
            raise _not_ours(path, name)
        dataset, its_split = layout.parse_name(path.name, name)
        if layout.is_shard(path.name) and dataset == name.lower():
            is_named_so = layout.written_as(path.name) == f"{name}_{its_split}"
            # The first version listed no shards, so there the name alone decides.
            if is_named_so and path.name in body.get("shards", [path.name]):
                shards.append(path.name)
            elif is_named_so or its_split in (split, None):
                raise _not_ours(path, name)
    return body["class_names"], shards


def _publish(staged: pathlib.Path) -> None:
    """Puts the files of a whole split in place. The reader uses `staged` until it is gone."""
    out, files = staged.parent, visible(staged)
    names = {path.name for path in files}
    stems = set(map(layout.written_as, names)) - {None}
    old = [path for path in visible(out) if layout.written_as(path.name) in stems]
    store.copy_into(out, files, like=old[0] if old else None)
    for path in old:
        if path.name not in names:
            path.unlink()
    with atomic.scratch(out) as trash:
        staged.rename(os.path.join(trash, staged.name))


def _records(
    images: ImageFolder, labels: Sequence[int], size: tuple[int, int], rows: np.ndarray
) -> Iterator[list[bytes]]:
    """Yields the records of the images at `rows`, some at a time."""
    sizes = dict(zip(layout.SIZES, (*size, 3), strict=True))

    def record(row: int, file: bytes) -> bytes:
        image = read_rgb(images.file_of(row), file)
        pixels = ImageOps.fit(image, size[::-1], Image.Resampling.BILINEAR).tobytes()
        return serialize_example({layout.IMAGE: pixels, layout.LABEL: labels[row], **sizes})

    for some in np.split(rows, range(_IMAGES_AT_ONCE, len(rows), _IMAGES_AT_ONCE)):
        yield on_all_cores(record, some, images.read(some, some)["image"])


def write_shards(
    image_dir: Path,
    *,
    data_dir: Path,
    dataset_name: str,
    split: str = "train",
    image_size: int | Sequence[int] = layout.USUAL_SIZE,
    seed: int = 0,
    overwrite: bool = False,
) -> list[str]:
    """Writes one split, shuffled, for `InputFunction`, and returns the class names by label.

    Each image is cropped about its centre to the right proportions, resized, and stored as RGB.

    Args:
        image_dir: A folder with a folder of images for each class. A label is the rank of its
            folder's name, or the label that the class has in the split written before.
        data_dir: The local folder to write to.
        dataset_name: What the files' names start with.
        split: "train" or "test".
        image_size: A number, or (height, width).
        seed: Decides the stored order.
        overwrite: Replaces the split if it is there, which is otherwise an error. Files that
            this function did not write are never replaced.
    """
    check_choice("split", split, ("train", "test"))
    size, seed = layout.height_and_width(image_size), check_int("seed", seed, least=-(2**63))
    if not isinstance(dataset_name, str) or not re.fullmatch(r"\w([\w.+-]*\w)?", dataset_name):
        raise ConfigError(f"dataset_name is {dataset_name!r}; give a name such as 'imagenet'.")
    if not store.of(data_dir).is_local:
        raise ConfigError("write_shards writes to a local folder. Copy the shards afterwards.")
    out = pathlib.Path(normalized(data_dir))
    images, found, class_of = _images(normalized(image_dir), out)
    key = hashlib.sha256(ascii([dataset_name, split, size, seed, images.cache_identity()]).encode())
    staged = out / f".{key.hexdigest()[:16]}{layout.STAGED}"
    classes = out / f"{dataset_name}_classes.json"
    with atomic.explained(out):
        out.mkdir(parents=True, exist_ok=True)
    # One call at a time, since each split takes its labels from the one before.
    with atomic.explained(out), atomic.locked(out):
        waiting = layout.staged_splits(out)
        for folder in waiting:
            _publish(folder)
        names, shards = _written(classes, dataset_name, split)
        if staged in waiting:  # The same call was killed before, while it published this split.
            return names
        kept = [name for name in shards if layout.written_as(name) != f"{dataset_name}_{split}"]
        if not overwrite and (old := sorted(set(shards) - set(kept))):
            raise ConfigError(f"{out / old[0]} exists. Pass overwrite=True to replace that split.")
        names = names if kept else found
        if unknown := sorted(set(found) - set(names)):
            raise DataError(
                f"The class {unknown[0]!r} is not among those of the other split. "
                f"{choices(unknown[0], names)} Rename it, or delete that split's shards, such as "
                f"{out / kept[0]}, and write the split that has all the classes first."
            )
        numbers, total = {name: label for label, name in enumerate(names)}, len(images)
        labels = [numbers[name] for name in class_of]
        order = np.argsort(hashing.fold(seed, np.arange(total)), kind="stable")
        count = min(-(-total * size[0] * size[1] * 3 // _SHARD_BYTES), total)
        files = [f"{dataset_name}_{split}-{i:05d}-of-{count:05d}.tfrecords" for i in range(count)]
        body = {"version": _CLASSES_VERSION, "class_names": names, "shards": sorted(kept + files)}
        with atomic.scratch(out) as scratch, progress("Writing images", total, "images") as bar:
            work = pathlib.Path(scratch, "split")
            for shard, file in enumerate(files):
                rows = order[total * shard // count : total * (shard + 1) // count]
                write_records(str(work / file), _records(images, labels, size, rows), bar.update)
            store.write_bytes(work / classes.name, f"{json.dumps(body, indent=2)}\n".encode())
            atomic.install(work, staged)
        _publish(staged)
    return names

"""Makes the GAN's shards from a folder of class folders of images."""

from __future__ import annotations

import hashlib
import json
import os
import pathlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from tfinputs import ConfigError, DataError, ImageFolder, Resources, hashing
from tfinputs.recipes.gan import layout
from tfinputs.recipes.image_files import read_rgb, visible
from tfinputs.recipes.toolkit import (
    Path,
    RecordWriter,
    atomic,
    check_choice,
    check_int,
    choices,
    image_catalogue,
    normalized,
    parallel_map,
    progress,
    serialize_example,
    store,
    thread_count,
)

_SHARD_BYTES = 2**27
_IMAGES_AT_ONCE = 128
_CLASSES_VERSION = 1


def _images(image_dir: str, out: pathlib.Path) -> tuple[ImageFolder, list[str], np.ndarray]:
    """Returns the images, the names of their classes, and the class of each."""
    folders = image_catalogue.subfolders(image_dir)
    # Named outright, since the other split's classes are taken from its shards.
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
        name  # The output is no class.
        for name in folders
        if name in used or not target.is_relative_to(pathlib.Path(image_dir, name).resolve())
    ]
    return images, names, classes


def _not_ours(path: pathlib.Path, dataset_name: str) -> ConfigError:
    return ConfigError(
        f"{path} would count as part of {dataset_name!r}, but write_shards did not write it under "
        "that name, or it is damaged. Move it away, or give another data_dir or dataset_name."
    )


def _read_classes(path: pathlib.Path, dataset_name: str) -> dict[str, Any]:
    try:
        body = json.loads(path.read_bytes())
        if body["version"] == _CLASSES_VERSION and isinstance(body["class_names"], list):
            return body
    except (ValueError, KeyError, TypeError):
        pass
    raise _not_ours(path, dataset_name)


def _written(classes: pathlib.Path, name: str, split: str) -> tuple[list[str], list[str]]:
    """Returns the class names and the shards that earlier calls wrote for the dataset `name`.

    Raises if the folder has a file that the new split would replace, join or disagree with.
    """
    body = _read_classes(classes, name) if classes.exists() else {"shards": []}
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
    return body.get("class_names", []), shards


def _check_known(found: Sequence[str], names: Sequence[str], other: pathlib.Path) -> None:
    if (name := min(set(found) - set(names), default=None)) is not None:
        raise DataError(
            f"The class {name!r} is not among those of the other split. {choices(name, names)} "
            f"Rename it, or delete that split's shards, such as {other}, and write the split "
            "that has all the classes first."
        )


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


def _write(
    paths: Sequence[pathlib.Path],
    images: ImageFolder,
    rows: Sequence[tuple[int, int]],
    size: tuple[int, int],
) -> None:
    """Writes `rows`, each an image's index and its label, as shards of about equal size."""
    sizes = dict(zip(layout.SIZES, (*size, 3), strict=True))

    def record(row: tuple[int, int], file: bytes) -> bytes:
        image = read_rgb(images.file_of(row[0]), file)
        pixels = ImageOps.fit(image, size[::-1], Image.Resampling.BILINEAR).tobytes()
        return serialize_example({layout.IMAGE: pixels, layout.LABEL: row[1], **sizes})

    def records(chunk: Sequence[tuple[int, int]]) -> list[bytes]:
        indices = np.array([index for index, _ in chunk])
        pairs = zip(chunk, images.read(indices, indices)["image"], strict=True)
        return parallel_map(lambda pair: record(*pair), pairs, thread_count(Resources()))

    with progress("Writing images", len(rows), "images") as bar:
        for shard, path in enumerate(paths):
            own = rows[len(rows) * shard // len(paths) : len(rows) * (shard + 1) // len(paths)]
            with RecordWriter(path) as writer:
                for start in range(0, len(own), _IMAGES_AT_ONCE):
                    chunk = own[start : start + _IMAGES_AT_ONCE]
                    for serialized in records(chunk):
                        writer.write(serialized)
                    bar.update(len(chunk))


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
        if staged in waiting:  # This very call was killed, with only that step left.
            return names
        kept = [name for name in shards if layout.written_as(name) != f"{dataset_name}_{split}"]
        if not overwrite and (old := sorted(set(shards) - set(kept))):
            raise ConfigError(f"{out / old[0]} exists. Pass overwrite=True to replace that split.")
        if kept:
            _check_known(found, names, out / kept[0])
        else:
            names = found
        labels = {name: label for label, name in enumerate(names)}
        rows = list(enumerate(labels[name] for name in class_of))
        order = np.argsort(hashing.fold(seed, np.arange(len(rows))), kind="stable")
        count = min(-(-len(rows) * size[0] * size[1] * 3 // _SHARD_BYTES), len(rows))
        files = [layout.shard_name(dataset_name, split, shard, count) for shard in range(count)]
        body = {"version": _CLASSES_VERSION, "class_names": names, "shards": sorted(kept + files)}
        with atomic.scratch(out) as scratch:
            work = pathlib.Path(scratch, "split")
            _write([work / file for file in files], images, [rows[i] for i in order], size)
            store.write_bytes(work / classes.name, f"{json.dumps(body, indent=2)}\n".encode())
            atomic.install(work, staged)
        _publish(staged)
    return names

"""Makes the GAN's shards from a folder of class folders of images."""

from __future__ import annotations

import json
import os
import pathlib
import re
import shutil
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps

from tfinputs import Resources, hashing
from tfinputs._process import log, parallel_map, progress
from tfinputs.errors import ConfigError, DataError, check_choice, check_int, choices
from tfinputs.recipes._images import FORMATS, read_rgb
from tfinputs.recipes.gan import layout
from tfinputs.resources import thread_count
from tfinputs.sources.tfrecord.writing import RecordWriter, serialize_example
from tfinputs.storage.paths import Path, is_remote

_SHARD_BYTES = 2**27
_IMAGES_AT_ONCE = 256
_CLASSES_VERSION = 1


def _visible(folder: pathlib.Path) -> list[pathlib.Path]:
    found = (path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))
    return sorted(found, key=lambda path: path.name)


def _images_in(folder: pathlib.Path, above: frozenset[pathlib.Path]) -> list[pathlib.Path]:
    """Returns the images in `folder` and below it. A link back to a folder `above` is passed."""
    if folder.resolve() in above:
        return []
    suffixes, images = Image.registered_extensions(), []
    for path in _visible(folder):
        if path.is_dir():
            images += _images_in(path, above | {folder.resolve()})
        elif suffixes.get(path.suffix.lower()) in FORMATS:
            images.append(path)
        else:
            log.warning("Passing over %s, which is not named like an image.", path)
    return images


def _class_names(stored: pathlib.Path, found: Sequence[str], reuse: bool) -> list[str]:
    """Returns the classes in label order: those of the other split, if it has been written."""
    if not reuse or not stored.exists():
        return list(found)
    try:
        body = json.loads(stored.read_bytes())
        names = list(body["class_names"]) if body["version"] == _CLASSES_VERSION else None
    except (ValueError, KeyError, TypeError):
        names = None
    if names is None:
        raise DataError(f"{stored} is damaged, or of a later version. Write both splits again.")
    for name in found:
        if name not in names:
            raise DataError(
                f"The class {name!r} is not among those of the other split, in {stored}. "
                f"{choices(name, names)} Write the split with all the classes first."
            )
    return names


def _pixels(path: pathlib.Path, height: int, width: int) -> bytes:
    return ImageOps.fit(read_rgb(path), (width, height), Image.Resampling.BILINEAR).tobytes()


def _write(
    paths: Sequence[pathlib.Path], rows: Sequence[tuple[pathlib.Path, int]], size: tuple[int, int]
) -> None:
    sizes = dict(zip(layout.SIZES, (*size, 3), strict=True))

    def record(row: int) -> bytes:
        image, label = rows[row]
        return serialize_example(
            {layout.IMAGE: _pixels(image, *size), layout.LABEL: label, **sizes}
        )

    with progress("Writing images", len(rows), "images") as bar:
        for shard, path in enumerate(paths):
            own = range(len(rows) * shard // len(paths), len(rows) * (shard + 1) // len(paths))
            with RecordWriter(path) as writer:
                for start in range(0, len(own), _IMAGES_AT_ONCE):
                    chunk = own[start : start + _IMAGES_AT_ONCE]
                    for serialized in parallel_map(record, chunk, thread_count(Resources())):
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
        overwrite: Replaces the split if it is there, which is otherwise an error.
    """
    check_choice("split", split, ("train", "test"))
    size, seed = layout.height_and_width(image_size), check_int("seed", seed, least=-(2**63))
    if not isinstance(dataset_name, str) or not re.fullmatch(r"\w([\w.+-]*\w)?", dataset_name):
        raise ConfigError(f"dataset_name is {dataset_name!r}; give a name such as 'imagenet'.")
    if is_remote(os.fspath(data_dir)) or is_remote(os.fspath(image_dir)):
        raise ConfigError("write_shards works on local folders. Copy the shards afterwards.")
    source, out = (pathlib.Path(path).expanduser() for path in (image_dir, data_dir))
    staging = out / f".{dataset_name}_{split}.partial"
    classes = out / f"{dataset_name}_classes.json"
    try:
        folders = [path for path in _visible(source) if path.is_dir()]
        images = {path.name: _images_in(path, frozenset([source.resolve()])) for path in folders}
        if not any(images.values()):
            raise DataError(f"{source} has no folders of images. Give it one for each class.")
        written: dict[str | None, list[pathlib.Path]] = {split: []}
        for path in _visible(out) if out.is_dir() else []:
            dataset, its_split = layout.parse_name(path.name, dataset_name)
            if layout.is_shard(path.name) and dataset == dataset_name.lower():
                written.setdefault(its_split, []).append(path)
        old = written.pop(split)
        if old and not overwrite:
            raise ConfigError(f"{old[0]} exists. Pass overwrite=True to replace that split.")
        names = _class_names(classes, list(images), reuse=any(written.values()))
        rows = [(path, label) for label, name in enumerate(names) for path in images.get(name, [])]
        order = np.argsort(hashing.fold(seed, np.arange(len(rows))), kind="stable")
        shards = min(-(-len(rows) * size[0] * size[1] * 3 // _SHARD_BYTES), len(rows))
        files = [layout.shard_name(dataset_name, split, shard, shards) for shard in range(shards)]

        staging.mkdir(parents=True, exist_ok=True)
        _write([staging / file for file in files], [rows[i] for i in order], size)
        body = {"version": _CLASSES_VERSION, "class_names": names}
        (staging / classes.name).write_text(json.dumps(body, indent=2) + "\n")
        # Stopped from here on, it leaves too few shards, which the reader refuses; never a mix.
        for path in old:
            path.unlink()
        for file in [classes.name, *files]:
            (staging / file).replace(out / file)
    except OSError as error:
        raise DataError(
            f"Cannot use {error.filename or out}: {error.strerror}. Check the path, its "
            "permissions and the free space."
        ) from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return names

"""ImageFolder: image files in a folder for each class."""

from __future__ import annotations

import copy
import dataclasses
import functools
import hashlib
import itertools
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tfinputs.errors import DataError
from tfinputs.resources import Resources
from tfinputs.sources.base import Source, Traits, check_indices
from tfinputs.sources.formats import FORMATS
from tfinputs.sources.images import catalogue, classes
from tfinputs.sources.parts import PartTable
from tfinputs.spec import STRING, Arrays, Feature
from tfinputs.storage import globs, store
from tfinputs.storage.files import Files
from tfinputs.storage.index import Index, Section
from tfinputs.storage.paths import Path, absolute, listed_once

IMAGE, LABEL = "image", "label"

_MOST_BYTES = 2**30  # Of one image file.
_LOOKED_AT = 128  # Files by which `recognises` judges.
_HASHED = 16  # Images whose bytes are in the fingerprint. Resume states hold it, so it must stay.


@listed_once()
def recognises(path: str) -> bool:
    """Returns whether a folder holds many images, and no data of another format at its top."""
    signed = (entry for entry in FORMATS.values() if entry.reads != "folder" and not entry.suffixes)
    readers = [entry.module for entry in signed]
    images = others = 0
    for file in itertools.islice(catalogue.some_files(path), _LOOKED_AT):
        if catalogue.is_image(file):
            images += 1
            continue
        others += 1
        is_own = os.path.dirname(file) == path.rstrip("/") and not catalogue.is_sidecar(file)
        is_plain = not store.of(file).is_local or os.path.isfile(file)
        if is_own and is_plain and any(reader.recognises(file) for reader in readers):
            return False
    # Each image may have an annotation or two, but one picture beside other files is a figure.
    return images > bool(others) and 2 * images >= others


def _read_local(path: str) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A pipe would wait for ever.
        try:
            size = _checked_size(path, os.fstat(descriptor).st_size)
            data = os.read(descriptor, size)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise store.unreadable(path, error.strerror) from None
    if len(data) < size:
        raise store.unreadable(path, "a read ended before the file does")
    return data


def _checked_size(path: str, size: int) -> int:
    if size > _MOST_BYTES:
        raise DataError(f"{path} is over {_MOST_BYTES:,} bytes, the limit for an image. Remove it.")
    return size


@dataclasses.dataclass(frozen=True, eq=False)
class ImageFolder(Source):
    """The images below a folder: `image` is a file's bytes, and `label` the rank of its subfolder.

    A folder with no subfolders of images has no `label`. A held-out split takes its classes from
    the training split beside it, so that pets/val agrees with pets/train even if it lacks some.

    Attributes:
        folder: Local, or in a bucket.
        class_names: All classes, in the order of their labels, in place of the sorted subfolders.
        index: The file that `tfinputs.index` wrote. None: the one in the folder, if there is one.
        resources: Limits on memory, threads and the cache.
    """

    folder: Path
    _: dataclasses.KW_ONLY
    class_names: Sequence[str] | None = None
    index: Path | None = None
    resources: Resources = dataclasses.field(default_factory=Resources)

    fingerprints_every_row = True  # By name and size. A checksum would read every image.

    _found: catalogue.Catalogue = dataclasses.field(init=False, repr=False)
    _labels: np.ndarray = dataclasses.field(init=False, repr=False)
    _index: Index = dataclasses.field(init=False, repr=False)

    @listed_once()
    def __post_init__(self) -> None:
        if not store.is_folder(root := absolute(self.folder)):
            if store.exists(root):
                raise DataError(f"{root} is a file. Give ImageFolder the folder of the images.")
            raise globs.not_found(root)
        if not len(found := catalogue.Catalogue(root, self.resources)):
            raise DataError(
                f"{root} holds no images. Give a folder with a subfolder for each class."
            )
        names = classes.class_names(found, self.class_names)
        numbers = {name: label for label, name in enumerate(names)}
        labels = np.repeat([numbers.get(name, -1) for name in found.folders], found.counts)
        spec = {IMAGE: Feature((), STRING), **({LABEL: Feature((), np.int64)} if names else {})}
        # An index knows a source by its files' names. One that stands for all saves a million.
        digest = hashlib.sha256(found.names.data).hexdigest()
        named = Files([], [found.stat(0), store.Stat(os.path.join(root, digest), 0, 0)])
        vars(self).update(
            _found=found,
            _labels=labels.astype(np.int64),
            _index=Index(named, self.index, self.resources, root),
            spec=spec,
            metadata={"class_names": names} if names else {},
        )

    def __len__(self) -> int:
        return len(self._found)

    def __str__(self) -> str:
        return self._found.root

    def file_of(self, index: int) -> str:
        """Returns the path of the image at `index`."""
        return self._found[int(check_indices(self, [index])[0])]

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        indices, batch = check_indices(self, indices), {}
        if IMAGE in self.spec:
            batch[IMAGE] = np.empty(len(indices), STRING)
            batch[IMAGE][:] = self._contents(indices.tolist())
        if LABEL in self.spec:
            batch[LABEL] = self._labels[indices]
        return batch

    def _contents(self, rows: Sequence[int]) -> list[bytes]:
        if store.of(self._found.root).is_local:
            return [_read_local(self._found[row]) for row in rows]
        objects = [self._found.stat(row) for row in rows]
        sizes = np.array([_checked_size(found.path, found.size) for found in objects], np.int64)
        files = np.flatnonzero(sizes)
        data = Files([], objects, resources=self.resources).gather(files, 0 * files, sizes[files])
        return [piece.tobytes() for piece in np.split(data, np.cumsum(sizes))[:-1]]

    @functools.cached_property
    def _stamps(self) -> tuple[str, str]:
        """Hashes of every image's name, label and size, and of every image's times."""
        sizes, times = self._found.stamps()
        parts = self._found.names, self._labels.astype("<i8"), sizes.astype("<i8")
        digest = hashlib.sha256(b"".join(part.tobytes() for part in parts))
        return digest.hexdigest(), hashlib.sha256(times).hexdigest()

    def fingerprint(self) -> str:
        rows = sorted({(len(self) - 1) * i // (_HASHED - 1) for i in range(_HASHED)})
        hashed = b"".join([self._stamps[0].encode(), *self._contents(rows)])
        return hashlib.sha256(hashed).hexdigest()[:16]

    def cache_identity(self) -> Any:
        return [self._found.root, *self._stamps, list(self.spec)]

    @property
    def traits(self) -> Traits:
        remote = not store.of(self._found.root).is_local
        return Traits(stored=True, remote=remote, concurrent=remote, resources=self.resources)

    def narrowed(self, names: Sequence[str]) -> Source:
        twin = copy.copy(self)
        spec = {name: feature for name, feature in self.spec.items() if name in names}
        vars(twin).update(spec=spec or self.spec)
        return twin

    def part_table(self) -> PartTable:
        return PartTable(np.arange(len(self) + 1), self._found)

    def shared_index(self) -> Index:
        return self._index

    def index_sections(self) -> Iterable[Section]:
        return ()  # The listing is not kept there, since nothing would show that it is stale.

    def storage_layout(self) -> dict[str, Any]:
        found, notes = self._found, []
        if found.hidden:
            notes.append(f"Hidden files and folders passed over: {found.hidden:,}.")
        if found.stray:
            examples = ", ".join(found.first_stray)
            notes.append(f"Files passed over as no images: {found.stray:,}, such as {examples}.")
        return {"notes": notes}

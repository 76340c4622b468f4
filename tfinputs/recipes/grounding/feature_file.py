"""A `<split>_features.h5`, whose many small datasets are looked up once and kept as an index."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import h5py
import numpy as np

from tfinputs import DataError, Feature, Resources, Source, Traits
from tfinputs.recipes.toolkit import Files, aligned_empty, cache, choices, opening, progress, store

# What the index keeps of a region's overlap with a pair's true box: one bit for each.
POSITIVE, FAR, FAIRLY_FAR = range(3)
_FAR_IOU, _FAIRLY_FAR_IOU = 0.3, 0.4

ANNOTATED = {b"1": True, b"0": False, b"true": True, b"false": False}
_ROWS_AT_A_TIME = 2**16


def text(name: str | bytes) -> str:
    """Returns a phrase or an id as text. Bytes that are not UTF-8 stay distinct."""
    return name.decode(errors="surrogateescape") if isinstance(name, bytes) else str(name)


@dataclasses.dataclass(frozen=True, eq=False)
class Index:
    """Images in the order in which `pairs` first names them, and their pairs end to end."""

    phrases: np.ndarray  # Byte strings.
    image_ids: np.ndarray  # Byte strings.
    image_shapes: np.ndarray  # Regions and columns.
    image_places: np.ndarray  # Offset and float size; size 0 if only h5py can read it.
    first_pairs: np.ndarray  # Of each image, and then the number of pairs.
    pair_phrases: np.ndarray
    annotated: np.ndarray
    overlaps: np.ndarray  # [pair, POSITIVE or FAR or FAIRLY_FAR, region], packed.

    def overlap_bits(self, pairs: np.ndarray, regions: int) -> np.ndarray:
        """Returns bool [pair, kind, region], False beyond an image's last region."""
        return np.unpackbits(self.overlaps[pairs], axis=2, count=regions).view(bool)


class FeatureFile(Source):
    """Each image's first regions and first columns, as "regions" of `shape`, padded with zeros.

    It reads the file as it was at construction, and holds nothing open, so it pickles and forks.
    """

    def __init__(
        self,
        path: str,
        shape: tuple[int, int],
        threshold: float,
        augmented: bool,
        resources: Resources,
    ) -> None:
        def scan() -> dict[str, np.ndarray]:
            with self._opened() as file:
                return vars(_Scan(path, file).index(threshold, augmented))

        opening.check_closed(path)
        self.path, self._shape, self._pinned = path, shape, Files([path], resources=resources)
        self.augmented, self._resources = augmented, resources
        self._key = key = [*self._pinned.identities[0], threshold, augmented]
        self.index = Index(**cache.cached_arrays(resources, "grounding-index-v2", key, scan))

    def __len__(self) -> int:
        return len(self.index.image_ids)

    @property
    def spec(self) -> dict[str, Feature]:
        return {"regions": Feature(self._shape, np.float32)}

    @property
    def traits(self) -> Traits:
        return Traits(stored=True, resources=self._resources)

    def cache_identity(self) -> Any:
        return [*self._key, *self._shape]

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> dict[str, np.ndarray]:
        shape = len(indices), *self._shape
        (offsets, sizes), stored = (
            self.index.image_places[indices].T,
            self.index.image_shapes[indices],
        )
        if ((sizes == 4) & (stored[:, 0] >= shape[1]) & (stored[:, 1] == shape[2])).all():
            read = self._pinned.gather(0, offsets, 4 * math.prod(self._shape))
            return {"regions": read.view(np.float32).reshape(shape)}
        regions = aligned_empty(4 * math.prod(shape)).view(np.float32).reshape(shape)
        counts = np.minimum(stored[:, 0], shape[1])
        outs = [padded[:count] for padded, count in zip(regions, counts, strict=True)]
        self.read_regions(indices, outs)
        for padded, count in zip(regions, counts, strict=True):
            padded[count:] = 0
        return {"regions": regions}

    @contextlib.contextmanager
    def _opened(self) -> Iterator[h5py.File]:
        try:
            with opening.opened(self.path) as file:
                yield file
        finally:
            self._pinned.check_unchanged(0)

    def read_regions(self, images: np.ndarray, outs: Sequence[np.ndarray]) -> None:
        """Fills each of `outs`, float32, with an image's first regions and first columns."""
        offsets, sizes = self.index.image_places[images].T
        columns = self.index.image_shapes[images, 1]
        lengths = sizes * columns * [len(out) for out in outs]
        left = np.ones(len(images), bool)
        for i in np.flatnonzero(sizes == 4).tolist() if self._pinned.store.is_local else ():
            left[i] = not self._scattered(outs[i], int(offsets[i]), int(columns[i]))
        lengths *= left
        data = self._pinned.gather(0, offsets[lengths > 0], lengths[lengths > 0])
        pieces = np.split(data, np.cumsum(lengths))
        for i in np.flatnonzero(left).tolist():
            if len(pieces[i]):
                stored = pieces[i].view(f"<f{sizes[i]}").reshape(len(outs[i]), -1)
                outs[i][:] = stored[:, : outs[i].shape[1]]
            elif outs[i].size:
                with self._opened() as file:
                    stored = file[self.index.image_ids[images[i]]]
                    outs[i][:] = stored[: len(outs[i]), : outs[i].shape[1]]

    def _scattered(self, out: np.ndarray, offset: int, columns: int) -> bool:
        """Reads float32 rows straight into `out`, less their last columns. Returns whether it did.

        Copying them there afterwards would take as long as reading does.
        """
        if not out.size or 2 * len(out) > os.sysconf("SC_IOV_MAX"):
            return False
        memory, width = out.data.cast("B"), out[0].nbytes
        buffers: list[Any] = [bytearray(4 * columns - width)] * (2 * len(out))
        buffers[::2] = [memory[start : start + width] for start in range(0, len(memory), width)]
        with store.open(self.path) as file:
            is_whole = os.preadv(file.fileno(), buffers, offset) == 4 * columns * len(out)
            self._pinned.check_unchanged(0, file.fileno())
        return is_whole


@dataclasses.dataclass(frozen=True)
class _Scan:
    """Checks every entry that will be used, through h5py's low level, which costs far less."""

    path: str
    file: h5py.File

    def index(self, threshold: float, augmented: bool) -> Index:
        phrases = {phrase: None for (phrase,) in self._strings("phrases", ())}
        numbers = {phrase: number for number, phrase in enumerate(phrases)}
        images = self._pairs_by_image(numbers, augmented)
        described = np.array([self._image(image) for image in images], np.int64)
        pairs = [pair for own in images.values() for pair in own]
        first_pairs = np.cumsum([0, *map(len, images.values())])
        overlaps = np.zeros((len(pairs), 3, -(-described[:, 0].max() // 8)), np.uint8)
        with progress("Indexing", len(pairs), "pairs") as bar:
            for number, (image, own) in enumerate(images.items()):
                names = [b"_".join((image, phrase, instance)) for phrase, instance, _ in own]
                iou = self._overlaps(names, int(described[number, 0]))
                kinds = np.stack([iou >= threshold, iou < _FAR_IOU, iou < _FAIRLY_FAR_IOU], axis=1)
                bits = np.packbits(kinds, axis=2)
                overlaps[first_pairs[number] : first_pairs[number + 1], :, : bits.shape[2]] = bits
                bar.update(len(own))
        return Index(
            phrases=np.array(list(phrases)),
            image_ids=np.array(list(images)),
            image_shapes=described[:, :2],
            image_places=described[:, 2:],
            first_pairs=first_pairs,
            pair_phrases=np.array([numbers[phrase] for phrase, _, _ in pairs], np.int32),
            annotated=np.array([annotated for _, _, annotated in pairs]),
            overlaps=overlaps,
        )

    def _strings(self, name: str, row_shape: tuple[int, ...]) -> Iterator[list[bytes]]:
        dataset = self.file.get(name)
        if not isinstance(dataset, h5py.Dataset):
            raise DataError(
                f"{self.path} has no dataset {name!r}, so it is not a file of region features. "
                f"{choices(name, self.file, most=8)}"
            )
        if not dataset.size:
            raise DataError(f"{name!r} in {self.path} is empty. Check the data.")
        shaped = dataset.ndim and dataset.shape[1:] == row_shape
        if not shaped or h5py.check_string_dtype(dataset.dtype) is None:
            raise DataError(
                f"{name!r} in {self.path} is {dataset.dtype} of shape {dataset.shape}. It must be "
                f"byte strings of shape {('n', *row_shape)}."
            )
        for start in range(0, len(dataset), _ROWS_AT_A_TIME):
            rows = dataset[start : start + _ROWS_AT_A_TIME]
            yield from rows.reshape(len(rows), -1).tolist()

    def _pairs_by_image(
        self, phrases: dict[bytes, int], augmented: bool
    ) -> dict[bytes, list[tuple[bytes, bytes, bool]]]:
        images: dict[bytes, list[tuple[bytes, bytes, bool]]] = {}
        for row, (image, phrase, instance, is_gt) in enumerate(self._strings("pairs", (4,))):
            annotated = ANNOTATED.get(is_gt.strip().lower())
            if annotated is None:
                raise DataError(
                    f"Row {row} of 'pairs' in {self.path} has is_gt {text(is_gt)!r}. It must be "
                    "'1' for an annotated pair or '0' for an augmented one."
                )
            if phrase not in phrases:
                raise DataError(
                    f"Row {row} of 'pairs' in {self.path} gives the image {text(image)!r} the "
                    f"phrase {text(phrase)!r}, which is not in 'phrases'. Add it, or drop the pair."
                )
            if annotated or augmented:
                images.setdefault(image, []).append((phrase, instance, annotated))
        if not images:
            raise DataError(
                f"All pairs in {self.path} are augmented, and those serve only in training, with "
                "use_augmented. Set that, or check the is_gt column."
            )
        return images

    def _numbers(self, name: bytes, holds: str) -> Any:
        """Returns the low-level dataset `name`, which must be numbers stored in this file."""
        try:
            dataset = h5py.h5d.open(self.file.id, name)
        except (KeyError, ValueError):
            raise DataError(
                f"{self.path} has no dataset {text(name)!r}, {holds} that 'pairs' names. Add it, "
                "or drop the pair."
            ) from None
        elsewhere = dataset.fileno != self.file.id.fileno
        if not elsewhere and dataset.get_offset() is None:
            layout = dataset.get_create_plist()
            elsewhere = layout.get_layout() == h5py.h5d.VIRTUAL or layout.get_external_count()
        if elsewhere:
            raise DataError(
                f"{text(name)!r} in {self.path} is stored in another file, whose changes would go "
                "unnoticed. Copy it into this one."
            )
        if not dataset.get_storage_size() and dataset.shape and all(dataset.shape):
            raise DataError(
                f"{text(name)!r} in {self.path} was created but never written, and would read as "
                "zeros. Finish writing the file, or drop the pair."
            )
        if dataset.get_type().get_class() not in (h5py.h5t.FLOAT, h5py.h5t.INTEGER):
            raise DataError(f"{text(name)!r} in {self.path} is {dataset.dtype}, not numbers.")
        return dataset

    def _image(self, name: bytes) -> tuple[int, int, int, int]:
        """Returns an image's shape and place, as `Index` keeps them."""
        dataset = self._numbers(name, "the regions of an image")
        if dataset.shape is None or dataset.shape[:1] == (0,):
            return 0, 0, 0, 0
        if len(dataset.shape) != 2:
            raise DataError(
                f"The image {text(name)!r} in {self.path} has the shape {dataset.shape}. It must "
                "be (regions, features)."
            )
        (regions, columns), kind = dataset.shape, dataset.get_type()
        plain = kind in (h5py.h5t.IEEE_F32LE, h5py.h5t.IEEE_F64LE) or dataset.dtype == "<f2"
        if not plain or dataset.get_offset() is None:
            return regions, columns, 0, 0
        return regions, columns, dataset.get_offset(), kind.get_size()

    def _overlaps(self, names: list[bytes], regions: int) -> np.ndarray:
        """Returns the IoU of each of an image's pairs with each of its regions."""
        stored = np.empty((len(names), regions + 4))
        for name, row in zip(names, stored, strict=True):
            dataset = self._numbers(name, "the overlaps of a pair")
            if dataset.shape != row.shape:
                raise DataError(
                    f"{text(name)!r} in {self.path} has the shape {dataset.shape}. Its image has "
                    f"{regions} regions, so it must be {row.shape}: their overlaps, then the box."
                )
            dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, row, h5py.h5t.NATIVE_DOUBLE)
        iou = stored[:, :regions]
        if (outside := np.abs(iou - 0.5) > 0.501).any():
            pair, region = np.argwhere(outside)[0]
            raise DataError(
                f"{text(names[pair])!r} in {self.path} gives region {region} the overlap "
                f"{iou[pair, region]}. An IoU lies from 0 to 1, and the box comes last."
            )
        return iou

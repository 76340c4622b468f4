"""Where the files keep their images, factors and metadata, and checks that these agree."""

from __future__ import annotations

import dataclasses
import math
import zipfile
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import tfinputs
from tfinputs import DataError
from tfinputs.recipes.factors.pickled import read_pickle
from tfinputs.recipes.toolkit import NpyFile, log, store

_ABOUT = ("title", "description", "date", "version", "author")
_DSPRITES_NAMES = ("color", "shape", "scale", "orientation", "posX", "posY")
_SHAPES3D_NAMES = ("floor_hue", "wall_hue", "object_hue", "scale", "shape", "orientation")
_LARGEST_METADATA = 2**20  # dSprites' own is a few kilobytes.


class Layout(NamedTuple):
    """A file's images, as the feature "image", and the grid of factors that they lie on."""

    images: tfinputs.Source
    values: dict[str, np.ndarray]  # Of each factor's classes.
    about: dict[str, Any]


class _File:
    """An HDF5 or .npz file. In the latter, `table` may show that each factor has its own axis."""

    def __init__(self, path: str, resources: tfinputs.Resources, table: str = "") -> None:
        with store.open(path) as file:
            self.path, self.resources, self.is_npz = path, resources, file.read(2) == b"PK"
        self._npz = NpyFile(path, resources) if self.is_npz and table else None
        if self._npz and (entry := self._npz.find(table)) and len(grid := entry.shape[:-1]) > 1:
            for name, member in self._npz.members.items():  # Those axes become one, of rows.
                if member.entry.shape[: len(grid)] == grid and not member.column_major:
                    shape = math.prod(grid), *member.entry.shape[len(grid) :]
                    entry = dataclasses.replace(member.entry, shape=shape)
                    self._npz.members[name] = dataclasses.replace(member, entry=entry)
        else:
            self._npz = None

    def source(self, feature: str, dataset: str) -> tfinputs.Source:
        kind: Any = tfinputs.Arrays if self.is_npz else tfinputs.HDF5
        return kind(self._npz or self.path, features={feature: dataset}, resources=self.resources)

    def images(self, dataset: str) -> tfinputs.Source:
        images = self.source("image", dataset)
        feature = images.spec["image"]
        if feature.dtype != np.uint8 or len(feature.shape) not in (2, 3) or None in feature.shape:
            raise DataError(
                f"{dataset!r} in {self.path} has rows of {feature!r}. They must be uint8 images."
            )
        if not len(images):
            raise DataError(f"{dataset!r} in {self.path} has no images. Check the data.")
        return images

    def table(self, dataset: str, rows: int) -> np.ndarray:
        source = self.source("table", dataset)
        feature = source.spec["table"]
        is_table = len(feature.shape) == 1 and feature.shape[0] and feature.dtype.kind in "iuf"
        if len(source) != rows or not is_table:
            raise DataError(
                f"{dataset!r} in {self.path} has {len(source):,} rows of {feature!r}. It must have "
                f"a row of numbers for each of the {rows:,} images."
            )
        return source.read(np.arange(rows), np.zeros(rows, np.int64))["table"]

    def check_grid(self, dataset: str, table: np.ndarray, values: Sequence[np.ndarray]) -> None:
        """Raises unless `table` lists each combination of `values` once, the last fastest."""
        sizes = [len(own) for own in values]
        remedy = "Factors could not find their images; read such a file with tfinputs.open."
        if math.prod(sizes) != len(table):
            raise DataError(
                f"{dataset!r} in {self.path} has factors of {sizes} values, which make "
                f"{math.prod(sizes):,} combinations, but it has {len(table):,} rows. {remedy}"
            )
        for factor, own in enumerate(values):
            column = table[:, factor].reshape(math.prod(sizes[:factor]), len(own), -1)
            if (misplaced := column != own[:, None]).any():
                row = misplaced.argmax()
                raise DataError(
                    f"Row {row:,} of {dataset!r} in {self.path} is {table[row].tolist()}: column "
                    f"{factor} is out of order, as the last factor must vary fastest. {remedy}"
                )


def _pickled_metadata(path: str) -> dict[str, Any]:
    """Returns the dict in an .npz's member "metadata", or nothing if that is no plain data."""
    with store.open(path) as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if "metadata.npy" not in archive.namelist():
                    return {}
                content = archive.open("metadata.npy").read(_LARGEST_METADATA + 1)
            if len(content) > _LARGEST_METADATA:
                raise ValueError(f"it has more than {_LARGEST_METADATA:,} bytes")
            # A .npy header is 10 or 12 bytes and a line of text.
            if isinstance(found := read_pickle(content[content.index(b"\n", 12) + 1 :]), dict):
                return found
            raise ValueError("it is not a dict")
        except Exception as error:  # Refused, or damaged in any way in which zipfile can fail.
            if store.is_io_error(error) or isinstance(error, DataError):
                raise
            log.warning("Left out the metadata of %s: %s. The arrays are read.", path, error)
            return {}


def _as_python(value: Any, depth: int = 0) -> Any:
    """Returns one value, or a flat list, in Python's types, with text in place of bytes."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if isinstance(value, (list, tuple)) and not depth:
        return [_as_python(item, 1) for item in value]
    value = value.decode(errors="replace") if isinstance(value, bytes) else value
    return value if isinstance(value, (str, int, float)) else None


def _names(usual: Sequence[str], count: int) -> list[str]:
    return list(usual) if len(usual) == count else [f"factor_{i}" for i in range(count)]


def dsprites(path: str, resources: tfinputs.Resources) -> Layout:
    file = _File(path, resources)
    images = file.images("imgs")
    if file.is_npz:
        prefix, declared = "latents_", _pickled_metadata(path)
        about = {field: declared.get(field) for field in _ABOUT}
        names, sizes = declared.get("latents_names"), declared.get("latents_sizes")
    else:
        prefix, attributes = "latents/", images.metadata
        about = {field: attributes.get(f"imgs/{field}") for field in _ABOUT}
        names, sizes = attributes.get("latents/names"), attributes.get("latents/sizes")

    classes = file.table(f"{prefix}classes", len(images))
    found = [len(np.unique(column)) for column in classes.T]
    names = _as_python(names) or _names(_DSPRITES_NAMES, len(found))
    sizes = _as_python(sizes) or found
    named = isinstance(names, list) and all(isinstance(name, str) for name in names)
    if sizes != found or not named or not len(set(names)) == len(names) == len(found):
        raise DataError(
            f"{path} declares the factors {names!r:.200} with the sizes {sizes!r:.200}, but "
            f"'{prefix}classes' has the sizes {found}. Correct the file's metadata."
        )
    file.check_grid(f"{prefix}classes", classes, [np.arange(size) for size in found])

    table = file.table(f"{prefix}values", len(images))
    if table.shape != classes.shape:
        raise DataError(
            f"'{prefix}values' in {path} has {table.shape[1]} columns for {len(found)} factors."
        )
    values = [
        table[np.arange(size) * math.prod(found[factor + 1 :]), factor].astype(np.float64)
        for factor, size in enumerate(found)
    ]
    file.check_grid(f"{prefix}values", table, values)
    about = {field: _as_python(value) for field, value in about.items()}
    return Layout(images, dict(zip(names, values, strict=True)), about)


def shapes3d(path: str, resources: tfinputs.Resources) -> Layout:
    file = _File(path, resources, "labels")
    images = file.images("images")
    table = file.table("labels", len(images))
    values = [np.unique(column).astype(np.float64) for column in table.T]
    file.check_grid("labels", table, values)
    about = {field: _as_python(images.metadata.get(field)) for field in _ABOUT}
    names = _names(_SHAPES3D_NAMES, len(values))
    return Layout(images, dict(zip(names, values, strict=True)), about)

"""Decodes every image file whole, since a job's crop can miss the damage, and reads its EXIF."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import io
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from PIL import Image

from tfinputs._process import parallel_map
from tfinputs._tf import tf
from tfinputs.checks.places import listed, place, places
from tfinputs.checks.report import Report, counted
from tfinputs.resources import thread_count
from tfinputs.sources.base import Source
from tfinputs.sources.images.source import ImageFolder
from tfinputs.sources.wrapper import leaves
from tfinputs.spec import STRING, Arrays

_JPEG = b"\xff\xd8\xff"
_STARTS = (_JPEG, b"\x89PNG", b"GIF87a", b"GIF89a")
_ORIENTATION = 0x0112
_PATIENCE = 256  # Values, after which a feature that has held no image is taken for text.
_NO_IMAGE = "it is no JPEG, PNG, GIF or BMP"
_LEAVE_OUT = "`check --json` lists them all, for source.select or a `select` step's `without`."


def _starts_like_an_image(file: bytes) -> bool:
    is_bmp = file.startswith(b"BM") and file[6:10] == bytes(4)
    return file.startswith(_STARTS) or is_bmp or (file[:4], file[8:12]) == (b"RIFF", b"WEBP")


def _fault(file: bytes) -> str | None:
    try:
        with tf.device("CPU"):
            tf.raw_ops.DecodeImage(contents=file, channels=3, expand_animations=False)
    except tf.errors.OpError:
        return f"its {len(file):,} bytes are cut short or damaged"
    return None


def _is_turned(file: bytes) -> bool:
    if file.startswith(_JPEG) and b"Exif\0\0" in file[: 2**18]:
        # Pillow fails in many ways on damaged EXIF data, which no decoder then applies.
        with contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return Image.open(io.BytesIO(file)).getexif().get(_ORIENTATION) in range(2, 9)
    return False


def _orients(op: Any, name: str) -> bool:
    keys = getattr(op, "keys", None) or getattr(op, "key", ())
    is_named = name in ([keys] if isinstance(keys, str) else keys)
    inner = getattr(op, "op", None)
    return (getattr(op, "orient", False) and is_named) or (bool(inner) and _orients(inner, name))


@dataclasses.dataclass
class _Column:
    """What one string feature has held so far. The keys are examples."""

    images: int = 0
    others: int = 0
    bad: dict[int, str] = dataclasses.field(default_factory=dict)
    turned: dict[int, None] = dataclasses.field(default_factory=dict)


class Images:
    """Looks at each string feature that mostly holds image files, in rows as they are stored."""

    def __init__(self, source: Source, ops: Sequence[Any], what: str) -> None:
        self._source, self._ops, self._what = source, ops, what
        self._columns: dict[str, _Column] = collections.defaultdict(_Column)
        self._threads, self._next = thread_count(source.traits.resources), 0
        # All files of a folder are meant to be images, whatever their format.
        self._known = (
            {"image"} if all(isinstance(x, ImageFolder) for x in leaves(source)) else set()
        )

    def see(self, indices: np.ndarray, stored: Arrays) -> None:
        new = indices >= self._next  # Rows that fail together come again, in halves.
        self._next = max(self._next, int(indices[-1]) + 1)
        for name, values in stored.items():
            if values.dtype != STRING:
                continue
            column = self._columns[name]
            if column.images or column.others <= _PATIENCE or name in self._known:
                rows = zip(indices[new].tolist(), values[new], strict=True)
                frames = ((index, file) for index, row in rows for file in row.flat if file)
                self._see(name, column, list(frames if values.ndim > 1 else rows))

    def _see(self, name: str, column: _Column, rows: Sequence[tuple[int, bytes]]) -> None:
        images = []
        for index, file in rows:
            if _starts_like_an_image(file):
                images.append((index, file))
            else:
                column.bad.setdefault(index, _NO_IMAGE if file else "it is empty")
        column.images += len(images)
        column.others += len(rows) - len(images)
        column.turned.update({index: None for index, file in images if _is_turned(file)})
        # Where the source decodes the files, it is about to, and the scan reports what fails.
        if name in self._source.spec and self._source.spec[name].dtype == STRING:
            faults = parallel_map(_fault, [file for _, file in images], self._threads)
            for (index, _), fault in zip(images, faults, strict=True):
                if fault:
                    column.bad.setdefault(index, fault)

    def conclude(self, report: Report, reported: Collection[int]) -> set[int]:
        """Adds the findings but for the examples `reported`, and returns those with bad images."""
        source, all_bad = self._source, set()
        for name, column in self._columns.items():
            if name not in self._known and (not column.images or column.images < column.others):
                continue
            report.saw_images = True
            if bad := sorted(column.bad.keys() - reported):
                all_bad.update(bad)
                report.add(
                    "images",
                    f"{name!r} cannot be decoded in {counted(len(bad))} of {self._what}: "
                    f"{listed(bad)}. The first is {place(source, bad[0])}: {column.bad[bad[0]]}.",
                    f"Replace those files, or leave them out: {_LEAVE_OUT}",
                    examples=bad,
                    places=places(source, bad),
                )
            if (turned := [*column.turned]) and not any(_orients(op, name) for op in self._ops):
                report.add(
                    "images",
                    f"{name!r} has an EXIF orientation in {counted(len(turned))} of {self._what}: "
                    f"{listed(turned)}. The first is {place(source, turned[0])}. The model would "
                    "see them turned or mirrored, unlike whoever labelled them in a viewer.",
                    f"Give orient=True to the op that decodes the bytes, or leave them out: "
                    f"{_LEAVE_OUT}",
                    examples=turned,
                    places=places(source, turned),
                )
        report.saw_bad_images |= bool(all_bad)
        return all_bad

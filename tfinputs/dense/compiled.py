"""The compiled module for JPEGs, in NumPy's terms. Its source is in native/.

It takes plain JPEGs, and gives the very pixels of TensorFlow's decoder and bilinear resize. Any
other file it declines, and TensorFlow decodes it.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

MISSING = (
    "The compiled module for JPEGs is missing. Install a C compiler and Python's headers (on "
    "Debian, gcc and python3-dev), and then install tfinputs again."
)

_VERSION = 2  # Of the module's functions. A checkout may hold a build older than its source.

# What `render` makes an image from: a file, RGB bytes, or floats that lie in the result already.
JPEG, PIXELS, RESIZED = range(3)
UNSCALED = (0, 0, 0), (1, 1, 1)
DECLINED, DONE, DONE_BY_NOTES = range(3)

JOB = np.dtype(
    [
        ("kind", "i4"),
        ("stride", "i4"),  # The width of PIXELS.
        ("box", "i4", 4),  # Top, left, height and width.
        ("sides", "i4", 2),  # What the box is resized to.
        ("corner", "i4", 2),  # Where in that the result starts.
        ("flips", "i4", 2),
    ]
)


@functools.cache
def _module() -> Any:
    try:
        module = importlib.import_module("tfinputs.dense._native")
    except ImportError:
        return None
    return module if module.VERSION == _VERSION else None


def available() -> bool:
    """Returns whether the module was built. The other functions need it."""
    return _module() is not None


def measure(files: Sequence[bytes]) -> np.ndarray:
    """Returns the height and width of each plain JPEG, and zeros for other files."""
    _module().measure(list(files), sides := np.empty((len(files), 2), np.int32))
    return sides


def checksums(files: Sequence[bytes]) -> np.ndarray:
    _module().checksums(list(files), keys := np.empty(len(files), np.uint64))
    return keys


def notes_of(file: bytes) -> bytes:
    """Returns the places where a file can be entered; none unless it is a plain and whole JPEG."""
    return _module().notes_of(file)


def render(
    inputs: Sequence[Any],
    jobs: np.ndarray,
    out: np.ndarray,
    jitters: Any = b"",
    scale: Any = UNSCALED,
    notes: tuple[Sequence[Any], np.ndarray] | None = None,
) -> np.ndarray:
    """Makes each row of `out` from an input, and returns what became of each, such as DECLINED.

    Args:
        inputs: Bytes, as each job's kind says.
        jobs: A `JOB` for each. One whose box does not fit is declined.
        out: [rows, height, width, 3]. As uint8, it gets each box as it is, in its top left corner.
        jitters: Empty, or for each row 13 float32: a matrix, an offset, the weight with which the
            image's mean luma is added, and the lowest and highest result.
        scale: A shift for each channel, and then a factor. They come last.
        notes: What `notes_of` gave for each file, and the files' `checksums`. Notes that are
            damaged, or are another file's, are passed over.
    """
    results = np.empty(len(jobs), np.uint8)
    pieces, keys = notes or ([b""] * len(jobs), np.zeros(len(jobs), np.uint64))
    _module().render(
        *(list(inputs), list(pieces), keys, jobs, jitters),
        *(b"" if out.dtype == np.uint8 else np.array(scale, np.float32), out, out.shape[1:3]),
        results,
    )
    return results

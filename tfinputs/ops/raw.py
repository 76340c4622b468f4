"""Reads bytes as the memory of an array."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfinputs._tf import tf
from tfinputs.dense.graph import checked, first, row_count
from tfinputs.dense.tensors import bytes_at, decode_raw
from tfinputs.ops import padding
from tfinputs.ops.base import BuiltIn, OfKey
from tfinputs.spec import Batch

_WITH_MAP = "Read it in source.map."
_AS_IMAGE = "Use ops.DecodeImage."

# How files start, with "?" for any byte and "#" for one from 1 to 31. Bare values hardly ever match
# so many bytes.
_HEADERS = {
    b"RIFF????WAVE": "a WAV file. Use tf.audio.decode_wav in ops.ApplyPerExample.",
    b"RF64????WAVE": f"a WAV file. {_WITH_MAP}",
    b"FORM????AIF": f"an AIFF file. {_WITH_MAP}",
    b"fLaC?\0\0\x22": f"a FLAC file. {_WITH_MAP}",
    b"OggS\0\2": f"an Ogg file. {_WITH_MAP}",
    b"ID3\3\0": f"an MP3 file. {_WITH_MAP}",
    b"ID3\4\0": f"an MP3 file. {_WITH_MAP}",
    b"\0\0\0?ftyp": f"an MP4 file. {_WITH_MAP}",
    b"\x93NUMPY": "a .npy file. Read it with np.load in source.map.",
    b"PK\3\4?\0": f"a zip file, such as .npz or torch.save writes. {_WITH_MAP}",
    b"II*\0\x08\0\0\0": f"a TIFF file. {_WITH_MAP}",
    b"\x89PNG\r\n": f"a PNG file. {_AS_IMAGE}",
    b"\xff\xd8\xff???JFIF": f"a JPEG file. {_AS_IMAGE}",
    b"\xff\xd8\xff???Exif": f"a JPEG file. {_AS_IMAGE}",
    b"GIF8?a": f"a GIF file. {_AS_IMAGE}",
    b"BM????\0\0\0\0??\0\0(": f"a BMP file. {_AS_IMAGE}",
    b"\x08#\x12#\x12#\x08": "a serialized tensor, as from tf.io.serialize_tensor. Use "
    "tf.io.parse_tensor and tf.ensure_shape in ops.ApplyPerExample.",
}
_HEAD = max(map(len, _HEADERS))
_LOWEST, _HIGHEST = (
    np.array([list(header.ljust(_HEAD, b"?").translate(table)) for header in _HEADERS], np.uint8)
    for table in (bytes.maketrans(b"?#", b"\x00\x01"), bytes.maketrans(b"?#", b"\xff\x1f"))
)


def encoded(op: BuiltIn, batch: Batch, key: str) -> tf.Tensor:
    """Returns the feature `key` as a vector, if it holds one string for each example."""
    value = op._ranked(batch, key)
    if value.dtype != tf.string or value.shape[1:].num_elements() != 1:
        raise op._refuse(
            f"each {key!r} is {value.dtype.name} of shape {value.shape[1:]}, not one string of "
            "bytes. If the source has decoded it already, leave this op out."
        )
    return value if value.shape.rank == 1 else tf.reshape(value, [row_count(value)])


@dataclasses.dataclass(frozen=True, repr=False)
class DecodeRaw(OfKey):
    """Reads each example's bytes as a little-endian array. If `shape` starts with -1, it varies.

    Bytes that start as a file of a known format does are refused, unless `keep_header`.
    """

    dtype: Any
    shape: Sequence[int]
    _: dataclasses.KW_ONLY
    # It changes no value, so it is not compared when a job resumes.
    keep_header: bool = dataclasses.field(default=False, compare=False)

    def _check_arguments(self) -> None:
        if str(getattr(self.dtype, "byteorder", self.dtype)).startswith(">"):
            raise self._refuse("bytes are read little-endian. Swap them with source.map.")
        self._set(dtype=self._dtype(self.dtype), shape=self._shape(self.shape))
        if -1 in self.shape[1:]:
            raise self._refuse("only the first axis may be -1.")

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        strings, dtype = encoded(self, batch, self.key), tf.as_dtype(self.dtype)
        counts, varies = tf.strings.length(strings), -1 in self.shape
        unit = abs(math.prod(self.shape)) * dtype.size
        wrong = tf.not_equal(counts % unit, 0) if varies else tf.not_equal(counts, unit)
        if not self.keep_header:
            # A fixed number of bytes leaves no room for a header, unless the user counted it.
            wrong = self._headless(strings, wrong | varies, wrong)
        strings = checked(
            strings,
            ~tf.reduce_any(wrong),
            f"{self!r}: an example's {self.key!r} has ",
            first(counts, wrong),
            f" bytes, but this shape and dtype take {'a multiple of ' * varies}{unit}. Correct "
            "them, or use ops.DecodeImage for a JPEG or PNG.",
        )
        shape, sizes, length = [row_count(strings), *self.shape], {}, None
        if varies:
            sizes = {1: counts // unit}
            shape[1] = tf.maximum(tf.reduce_max(sizes[1]), 0)
            length = tf.maximum(shape[1], 1) * unit  # The kernel refuses a length of 0.
        value = decode_raw(strings, dtype, length)
        value = tf.reshape(value[: math.prod(shape)] if varies else value, shape)
        return padding.put(batch, self.key, value, sizes, fill=0)

    def _headless(self, strings: tf.Tensor, among: tf.Tensor, result: tf.Tensor) -> tf.Tensor:
        """Returns `result`, once no string `among` them has been found to be a whole file."""
        heads = bytes_at(strings, 0, _HEAD)
        found = tf.reduce_all((heads[:, None] >= _LOWEST) & (heads[:, None] <= _HIGHEST), 2)
        found = tf.reduce_any(found & among[:, None], 0)
        return checked(
            result,
            ~tf.reduce_any(found),
            f"{self!r}: an example's {self.key!r} is ",
            first(tf.constant(list(_HEADERS.values())), found),
            " To take its header for values too, give keep_header=True.",
        )

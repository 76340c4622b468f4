"""The one decoder of image files: JPEG, PNG, GIF and BMP, told apart by their content."""

from __future__ import annotations

import dataclasses
import functools
import struct
import zlib
from collections.abc import Sequence
from typing import Any

from tfinputs._tf import plain, tf
from tfinputs.dense.graph import checked, first, in_dry_run
from tfinputs.dense.roles import CLASSES, PICTURE, role_of
from tfinputs.dense.tensors import as_numbers, bytes_at, has_at, text_at

# How a file is decoded. A PNG that needs more than one call of TensorFlow's decoder is _OTHER.
JPEG, PNG, _OTHER = range(3)
_PNG_START, _PNG_DEPTH, _PNG_COLOR, _PNG_CHUNKS = b"\x89PN", 24, 25, 33
_ENDS = b"\xff\xd9", b"\x60\x82", b"\0;"  # The last two bytes of a JPEG, a PNG and a GIF.

# TensorFlow's decoder always looks colours up. With this palette in place of a file's own, the red
# of a pixel is its index, and green and blue show that this was the palette in use.
_MARKER = bytes(value for index in range(256) for value in (index, 1, 1))
_MARKER_CHUNK = struct.pack(">I4s768sI", 768, b"PLTE", _MARKER, zlib.crc32(b"PLTE" + _MARKER))


@dataclasses.dataclass(frozen=True)
class Decoder:
    """Decodes files to (height, width, `channels`).

    A `subject` starts a message: strings, and tensors that have a value for each file.

    Attributes:
        name: The feature's name.
        channels: 1, 3 or 4.
        dtype: "uint16" keeps the values of all files, and "uint8" the top 8 bits of a 16-bit PNG.
            None gives uint8, and refuses such a PNG.
        palette: Whether one channel holds a palette file's "indices" or the grey of its "colors".
            None goes by the name, and if that does not tell, refuses a file where they differ.
    """

    name: str
    channels: int
    dtype: str | None = None
    palette: str | None = None

    @property
    def result_dtype(self) -> tf.DType:
        return tf.as_dtype(self.dtype or "uint8")

    @property
    def _palette(self) -> str | None:
        if self.channels > 1:
            return "colors"
        return self.palette or {CLASSES: "indices", PICTURE: "colors"}.get(role_of(self.name) or "")

    def kinds(self, files: tf.Tensor, subject: Sequence[Any], *, whole: bool = False) -> tf.Tensor:
        """Checks a vector of files, and returns what `sides` and `pixels` need to know of each.

        `whole` says that no file can be cut short. In eager mode that is left to the caller too,
        who can catch the decoder's error.
        """

        def required(value: tf.Tensor, wrong: tf.Tensor, *problem: Any) -> tf.Tensor:
            parts = [first(p, wrong) if tf.is_tensor(p) else p for p in (*subject, *problem)]
            return checked(value, ~tf.reduce_any(wrong), *parts)

        starts, head = tf.strings.substr(files, 0, 3), bytes_at(files, 0, _PNG_CHUNKS)
        jpeg, png = tf.equal(starts, b"\xff\xd8\xff"), tf.equal(starts, _PNG_START)
        deep = png & tf.equal(head[:, _PNG_DEPTH], 16)
        simple = deep if self.dtype == "uint16" else png
        if self._palette != "colors":
            simple &= tf.not_equal(head[:, _PNG_COLOR], 3)
        kinds = tf.where(jpeg, JPEG, tf.where(simple, PNG, _OTHER))
        known = jpeg | png | tf.equal(starts, b"GIF") | has_at(files, 0, b"BM")
        known |= tf.equal(starts, b"RIF")  # Newer TensorFlows also read WebP.
        kinds = required(
            kinds,
            ~known,
            *(" has no JPEG or PNG file, nor a GIF or BMP, in its ", tf.strings.length(files)),
            " bytes. Leave it out with source.filter, or use ops.DecodeRaw for bare pixels.",
        )
        if not (whole or tf.executing_eagerly() or in_dry_run()):
            kinds = required(
                kinds,
                _cut_short(files, known & ~end_as_usual(files)),
                " is a JPEG, PNG, GIF or BMP file that is cut short. Replace it, or leave it out "
                "with source.select; `tfinputs check --json` lists all such.",
            )
        if self.dtype is None:
            kinds = required(
                kinds,
                deep,
                " is a 16-bit PNG. Give the dtype 'uint16' to keep its values, or give the op that "
                "decodes it dtype='uint8' to keep their top 8 bits.",
            )
        return kinds

    def sides(self, file: tf.Tensor, kind: Any) -> tf.Tensor:
        """Returns a file's height and width. Only rare formats are decoded for it."""

        def other() -> tf.Tensor:
            png = has_at(file, 0, _PNG_START)
            return tf.cond(png, lambda: png_sides(file), lambda: tf.shape(_any(file, 3))[:2])

        if isinstance(kind, int) and kind == JPEG:
            return tf.io.extract_jpeg_shape(file)[:2]
        return tf.cond(tf.equal(kind, JPEG), lambda: self.sides(file, JPEG), other)

    def pixels(
        self, file: tf.Tensor, kind: Any, subject: Sequence[Any], box: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Returns one file's pixels: all, or those in the box (top, left, height, width)."""

        def cut(image: tf.Tensor) -> tf.Tensor:
            if box is None:
                return image
            return tf.slice(image, [box[0], box[1], 0], [box[2], box[3], -1])

        branches = [
            lambda: tf.cast(self._jpeg(file, box), self.result_dtype),
            lambda: cut(_any(file, self.channels, self.result_dtype)),
            lambda: tf.cast(cut(self._other(file, subject)), self.result_dtype),
        ]
        if isinstance(kind, int):
            image = branches[kind]()
        else:  # A cond is inlined, whereas a case is a call, which costs 10 microseconds.
            rest = functools.partial(tf.switch_case, kind - 1, branches[1:])
            image = tf.cond(tf.equal(kind, JPEG), branches[JPEG], rest)
        image.set_shape([None, None, self.channels])
        return image

    def _jpeg(self, file: tf.Tensor, box: tf.Tensor | None) -> tf.Tensor:
        def decoded(channels: int) -> tf.Tensor:
            if box is None:
                return tf.io.decode_jpeg(file, channels)
            return tf.io.decode_and_crop_jpeg(file, box, channels)  # Skips the other blocks.

        if self.channels > 1:
            return _from_rgb(decoded(3), self.channels)
        cmyk = tf.equal(tf.io.extract_jpeg_shape(file)[2], 4)  # The decoder cannot make it grey.
        return tf.cond(cmyk, lambda: _from_rgb(decoded(3), 1), lambda: decoded(1))

    def _other(self, file: tf.Tensor, subject: Sequence[Any]) -> tf.Tensor:
        head, png, gif = bytes_at(file, 0, 32), has_at(file, 0, _PNG_START), has_at(file, 0, b"GIF")
        small_bmp = has_at(file, 0, b"BM") & tf.equal(head[28], 8)

        def bmp_colors() -> tf.Tensor:
            # TensorFlow takes the indices of an 8-bit BMP for grey. The palette follows two headers
            # and has blue first.
            palette = tf.reshape(bytes_at(file, 14 + tf.cast(head[14], tf.int32), 1024), [256, 4])
            return tf.gather(palette[:, 2::-1], tf.cast(_any(file, 0)[:, :, 0], tf.int32))

        def through_rgb() -> tf.Tensor:
            return _from_rgb(tf.cond(small_bmp, bmp_colors, lambda: _any(file, 3)), self.channels)

        def colors() -> tf.Tensor:
            if self.channels == 3:
                return through_rgb()
            return tf.cond(png, lambda: _any(file, self.channels), through_rgb)

        def marked() -> tf.Tensor:
            image = _any(tf.cond(png, lambda: _marked_png(file), lambda: _marked_gif(file)), 3)
            return checked(
                image[:, :, :1],
                tf.reduce_all(tf.equal(image[:, :, 1:], 1)),
                *subject,
                " is a GIF with transparency or a palette for each frame, so its indices cannot "
                "be read. Save it as a PNG, or use ops.DecodeImage with palette='colors'.",
            )

        def indices() -> tf.Tensor:
            found = tf.cond(small_bmp, lambda: _any(file, 0), marked)
            if self._palette == "indices":
                return found
            return checked(
                found,
                tf.reduce_all(tf.equal(found, colors())),
                *subject,
                " has a palette. Decode its bytes with ops.DecodeImage, and give "
                "palette='indices' for class numbers or palette='colors' for a grey picture.",
            )

        if self._palette == "colors":
            return colors()
        return tf.cond(gif | small_bmp | (png & tf.equal(head[_PNG_COLOR], 3)), indices, colors)


def _big_endian(files: tf.Tensor, start: Any, size: int) -> tf.Tensor:
    """Returns the int32 words in `size` bytes of each file."""
    words = tf.strings.substr(files, start, size)
    return tf.io.decode_raw(words, tf.int32, little_endian=False, fixed_length=size)


def png_sides(files: tf.Tensor) -> tf.Tensor:
    """Returns the height and width of each PNG, which are its sixth and fifth words."""
    return _big_endian(files, 0, 24)[..., :3:-1]


def end_as_usual(files: tf.Tensor) -> tf.Tensor:
    """Returns whether each file has the last bytes of a JPEG, a PNG or a GIF."""
    ends = text_at(files, tf.maximum(tf.strings.length(files) - 2, 0), 2)
    return tf.reduce_any(tf.equal(tf.expand_dims(ends, 1), _ENDS), 1)


def _cut_short(files: tf.Tensor, odd: tf.Tensor) -> tf.Tensor:
    """Returns which of the files with an `odd` end the decoder fails on. Its error names none."""

    def examined() -> tf.Tensor:
        # Many cameras write more after a JPEG's end, so that is looked for after its last scan.
        scan = _after_last(tf.where(odd, files, b""), b"\xff\xda")
        whole = has_at(files, 0, b"\xff\xd8") & tf.not_equal(_after_last(scan, _ENDS[0]), scan)
        # A BMP and a WebP have no end, but their size in the header.
        head, lengths = bytes_at(files, 0, 8), tf.cast(tf.strings.length(files), tf.int64)
        whole |= tf.equal(as_numbers(head[:, 2:6])[0], lengths)
        whole |= tf.equal(as_numbers(head[:, 4:])[0] + 8, lengths)
        doubtful = odd & ~whole
        return tf.cond(tf.reduce_any(doubtful), lambda: tried(doubtful), lambda: doubtful)

    def tried(doubtful: tf.Tensor) -> tf.Tensor:
        # A dataset is the only thing in a graph that can catch an error.
        rows = tf.data.Dataset.from_tensor_slices(tf.where(doubtful))
        decoded = rows.map(plain(lambda row: (row, _any(files[row[0]], 3)))).ignore_errors()
        cleared = plain(lambda left, done: tf.tensor_scatter_nd_update(left, [done[0]], [False]))
        return decoded.reduce(doubtful, cleared)

    # Not a cond, whose many operations would be inlined, and passed over one by one in each batch.
    return tf.switch_case(tf.cast(tf.reduce_any(odd), tf.int32), [lambda: odd, examined])


def _after_last(files: tf.Tensor, mark: bytes) -> tf.Tensor:
    """Returns what follows the last `mark` in each file, or all of one that has none."""
    places, pieces, _ = tf.raw_ops.StringSplitV2(input=files, sep=mark)
    last = tf.math.unsorted_segment_max(tf.range(tf.size(pieces)), places[:, 0], tf.size(files))
    return tf.gather(pieces, last)


def _marked_png(file: tf.Tensor) -> tf.Tensor:
    """Returns a palette PNG with the marker palette as the only chunk before its pixels."""
    (start,) = tf.while_loop(
        lambda at: ~has_at(file, at + 4, b"IDAT"),
        lambda at: [at + 12 + tf.clip_by_value(_big_endian(file, at, 4)[0], 0, 2**30)],
        [_PNG_CHUNKS],
    )
    header, pixels = tf.strings.substr(file, 0, _PNG_CHUNKS), tf.strings.substr(file, start, -1)
    return tf.strings.join([header, _MARKER_CHUNK, pixels])


def _marked_gif(file: tf.Tensor) -> tf.Tensor:
    """Returns a GIF with the marker palette as its global one, whose size byte 10 gives."""
    sizes = [6 << flags % 8 if flags >= 128 else 0 for flags in range(256)]
    size = tf.gather(sizes, tf.cast(bytes_at(file, 10, 1)[0], tf.int32))
    header, rest = tf.strings.substr(file, 0, 13), tf.strings.substr(file, 13 + size, -1)
    return tf.strings.join([header, tf.strings.substr(_MARKER, 0, size), rest])


def _any(file: tf.Tensor, channels: int, dtype: Any = "uint8") -> tf.Tensor:
    """Returns what TensorFlow's own decoder gives. 0 channels: as many as the file has."""
    image = tf.raw_ops.DecodeImage(
        contents=file, channels=channels, dtype=dtype, expand_animations=False
    )
    image.set_shape([None, None, channels or None])
    return image


def _from_rgb(image: tf.Tensor, channels: int) -> tf.Tensor:
    if channels == 1:
        luma = tf.reduce_sum(tf.cast(image, tf.int32) * [299, 587, 114], 2, keepdims=True)
        return tf.cast((luma + 500) // 1000, tf.uint8)
    return image if channels == 3 else tf.pad(image, [[0, 0], [0, 0], [0, 1]], constant_values=255)

"""Decides how each feature is best seen: as pictures or as text."""

from __future__ import annotations

import dataclasses
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from tfinputs.sources.numbering import table_of
from tfinputs.spec import length_key

MOST_FRAMES = 8
_SMALLEST_SIDE = 4
_MOST_NUMBERS = 8
_MOST_CHARACTERS = 400
_CHANNELS = (1, 3, 4)
_USUAL_RANGES = ((0, 1), (-0.5, 0.5), (-1, 1), (0, 255))
_NOT_FINITE = (255, 0, 255)


@dataclasses.dataclass(frozen=True)
class View:
    """One feature of every example: a list of frames for each, or else a text for each."""

    name: str
    note: str
    frames: Sequence[Sequence[Image.Image]] = ()
    texts: Sequence[str] = ()


def of_examples(examples: Sequence[Mapping[str, Any]], metadata: Mapping[str, Any]) -> list[View]:
    """Returns a view of each of the users' features."""
    views = []
    for name in examples[0]:
        if not name.startswith("_"):
            rows = [_unpadded(example, name) for example in examples]
            vocabulary = table_of(metadata, "vocabularies").get(name)
            if hasattr(vocabulary, "decode") and rows[0].dtype.kind in "iu" and rows[0].ndim == 1:
                texts = [
                    _decoded(vocabulary, row, example.get(f"{name}_segment_ids"))
                    for row, example in zip(rows, examples, strict=True)
                ]
                views.append(View(name, f"{_about(rows)}, decoded", texts=texts))
            else:
                names = table_of(metadata, "class_names").get(name)
                if not isinstance(names, Mapping):
                    names = dict(enumerate(names)) if np.ndim(names) else {}
                view = _pictures(name, rows)
                views.append(
                    view or View(name, _about(rows), texts=[_text(r, names) for r in rows])
                )
    return views


def _unpadded(example: Mapping[str, Any], name: str) -> np.ndarray:
    value = example[name]
    row = np.asarray(value, object if isinstance(value, bytes) else None)
    if row.dtype.name == "bfloat16":
        row = row.astype(np.float32)
    sizes = np.ravel(example.get(length_key(name), []))
    return row[tuple(map(slice, sizes[: row.ndim]))] if row.ndim else row


def _about(rows: Sequence[np.ndarray]) -> str:
    sizes = zip(*(row.shape for row in rows), strict=True)
    shape = tuple(axis[0] if len(set(axis)) == 1 else None for axis in sizes)
    return f"{'string' if rows[0].dtype == object else rows[0].dtype} {shape}"


def _decoded(vocabulary: Any, ids: np.ndarray, segments: np.ndarray | None) -> str:
    parts = [np.trim_zeros(ids, "b")]
    if segments is not None and segments.shape == ids.shape:
        parts = [ids[segments == number] for number in np.unique(segments) if number]
    return _short(" | ".join(vocabulary.decode(part.tolist()) for part in parts))


def _short(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."


def as_frames(row: np.ndarray) -> np.ndarray | None:
    """Returns an image or a clip as (frames, height, width, 1 or 3), or None if it is neither."""
    shape = row.shape
    if row.ndim == 2:
        frames = row[None, :, :, None]
    elif row.ndim == 3 and shape[2] in _CHANNELS:
        frames = row[None]
    elif row.ndim == 3 and shape[0] in (1, 3):
        frames = np.moveaxis(row, 0, 2)[None]
    elif row.ndim == 3:  # Grey frames, or channels that are no colours, each drawn by itself.
        channels_last = shape[2] < min(shape[:2]) and (shape[0] == shape[1] or shape[2] < 8)
        frames = (np.moveaxis(row, 2, 0) if channels_last else row)[..., None]
    elif row.ndim == 4 and shape[3] in _CHANNELS:
        frames = row
    elif row.ndim == 4 and (shape[0] == 3 or (shape[0] == 1 and shape[1] != 3)):
        frames = np.moveaxis(row, 0, 3)
    elif row.ndim == 4 and shape[1] in _CHANNELS:
        frames = np.moveaxis(row, 1, 3)
    else:
        return None
    if not len(frames) or min(frames.shape[1:3]) < _SMALLEST_SIDE:
        return None
    drawn = np.linspace(0, len(frames) - 1, min(len(frames), MOST_FRAMES)).round().astype(int)
    return frames[drawn, :, :, :3]


def value_range(low: float, high: float) -> tuple[float, float]:
    """Returns the values to draw black and white: a usual range if that suits, else their own."""
    for black, white in _USUAL_RANGES:
        slack = (white - black) / 1000
        if black - slack <= low and high <= white + slack and not 0 < high - low < slack * 250:
            return black, white
    return low, high if high > low else low + 1


def _pictures(name: str, rows: Sequence[np.ndarray]) -> View | None:
    if rows[0].dtype == object:
        return _encoded(name, rows)
    clips = [as_frames(row) for row in rows] if rows[0].dtype.kind in "biuf" else []
    if all(clip is None for clip in clips):
        return None
    finite = [clip[np.isfinite(clip)] for clip in clips if clip is not None]
    low = min((float(values.min()) for values in finite if values.size), default=0.0)
    high = max((float(values.max()) for values in finite if values.size), default=0.0)
    black, white = value_range(low, high)
    frames = [[] if clip is None else [_image(f, black, white) for f in clip] for clip in clips]
    note = f"{_about(rows)}, from {low:.4g} to {high:.4g}; black is {black:.4g}, white {white:.4g}"
    if any(len(clip) == MOST_FRAMES for clip in frames):
        note += f"; {MOST_FRAMES} frames, evenly spaced"
    if not all(np.isfinite(clip).all() for clip in clips if clip is not None):
        note += "; NaN and infinity are magenta"
    return View(name, note, frames=frames)


def _image(frame: np.ndarray, black: float, white: float) -> Image.Image:
    with np.errstate(all="ignore"):
        scaled = (frame.astype(np.float64) - black) / (white - black) * 255
    pixels = np.empty((*frame.shape[:2], 3), np.uint8)
    pixels[:] = np.nan_to_num(scaled).clip(0, 255).round()
    pixels[~np.isfinite(frame).all(axis=2)] = _NOT_FINITE
    return Image.fromarray(pixels)


def _encoded(name: str, rows: Sequence[np.ndarray]) -> View | None:
    def opened(data: bytes) -> list[Image.Image]:
        try:
            return [Image.open(io.BytesIO(data), formats=("JPEG", "PNG")).convert("RGB")]
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
            return []

    frames = [[image for data in row.flat[:MOST_FRAMES] for image in opened(data)] for row in rows]
    note = f"{_about(rows)}, still encoded: a model needs ops.DecodeImage"
    return View(name, note, frames=frames) if any(frames) else None


def _text(row: np.ndarray, names: Mapping[int, str]) -> str:
    is_per_class = len(names) > 1 and row.shape == (len(names),) and np.isin(row, (0, 1)).all()
    if is_per_class and (row.dtype.kind in "bf" or row.sum() == 1):  # One-hot, or several of them.
        row = np.flatnonzero(row)
    words = [_word(value, names) for value in row.flat[:_MOST_NUMBERS]]
    if row.size == 1:
        return words[0]
    return f"[{', '.join(words)}{', ...' if row.size > _MOST_NUMBERS else ''}]"


def _word(value: Any, names: Mapping[int, str]) -> str:
    if isinstance(value, bytes):
        text = _short(value[: 8 * _MOST_CHARACTERS].decode(errors="replace"))
        odd = sum(c == "\ufffd" or not (c.isprintable() or c.isspace()) for c in text)
        return f"<{len(value):,} bytes>" if odd > len(text) / 4 else text
    if isinstance(value, np.integer) and int(value) in names:
        return f"{names[int(value)]} ({value})"
    return f"{value:.4g}" if isinstance(value, np.inexact) else str(value)

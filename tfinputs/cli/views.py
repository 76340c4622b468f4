"""Decides how each feature is best seen: as pictures or as text."""

from __future__ import annotations

import colorsys
import dataclasses
import io
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from tfinputs.dense.roles import CLASSES, POINTS, role_of
from tfinputs.ops.boxes import corners_of
from tfinputs.ops.notes import Tie
from tfinputs.sources.numbering import table_of
from tfinputs.spec import length_key

MOST_FRAMES = 8
_SMALLEST_SIDE = 4
_MOST_NUMBERS = 8
_MOST_CHARACTERS = 400
_CHANNELS = (1, 3, 4)
_USUAL_RANGES = ((0, 1), (-0.5, 0.5), (-1, 1), (0, 255))
_NOT_FINITE = (255, 0, 255)
_MOST_CLASSES_LISTED = 12


@dataclasses.dataclass(frozen=True)
class View:
    """One feature of every example: a list of frames for each, or else a text for each."""

    name: str
    note: str
    frames: Sequence[Sequence[Image.Image]] = ()
    texts: Sequence[str] = ()
    boxes: Sequence[Sequence[Box]] = ()  # To draw on each example's frames.


class Box(NamedTuple):
    corners: Sequence[float]  # Top, left, bottom and right, from 0 to 1.
    caption: str
    color: tuple[int, ...]


def color_of(number: int) -> tuple[int, ...]:
    """Returns a class's colour. Steps of the golden ratio keep neighbours' hues far apart."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(number * 0.618 % 1, 0.9, 1))


def of_examples(
    examples: Sequence[Mapping[str, Any]],
    metadata: Mapping[str, Any],
    ties: Mapping[str, Tie] | None = None,
    padded: Mapping[str, Sequence[int]] | None = None,
) -> list[View]:
    """Returns a view of each of the users' features.

    `ties` say which hold boxes, and in what. `padded` has the axes that each feature's lengths
    describe, which are by default the first.
    """
    features = {name: (padded or {}).get(name, ()) for name in examples[0] if name[0] != "_"}
    columns = {n: [_unpadded(row, n, axes) for row in examples] for n, axes in features.items()}
    views, masks, ties = {}, {}, ties or {}
    for name, rows in columns.items():
        vocabulary, view = table_of(metadata, "vocabularies").get(name), None
        if hasattr(vocabulary, "decode") and rows[0].dtype.kind in "iu" and rows[0].ndim == 1:
            texts = [
                _decoded(vocabulary, row, example.get(f"{name}_segment_ids"))
                for row, example in zip(rows, examples, strict=True)
            ]
            view = View(name, f"{_about(rows)}, decoded", texts=texts)
        elif name not in ties and (role_of(name) != POINTS or rows[0].ndim > 2):
            view = _pictures(name, rows)
        if view and view.frames and role_of(name) == CLASSES:
            masks[name] = list(map(_classes, rows))
        names = _class_names(metadata, name)
        views[name] = view or View(name, _about(rows), texts=[_text(row, names) for row in rows])
    pictures = [view for view in views.values() if view.frames and view.name not in masks]
    for name, clips in masks.items():
        if all(clip is not None for clip in clips):
            views[name] = _overlaid(name, columns[name], clips, pictures)
    for name, tie in ties.items():
        if tie.of in views and views[tie.of].frames:
            kind = next((n for n in tie.along if columns[n][0].ndim == 1), None)
            kinds = columns[kind] if kind else [np.zeros(0)] * len(examples)
            names, image = _class_names(metadata, kind), views[tie.of]
            drawn = zip(image.boxes or [()] * len(kinds), columns[name], kinds, strict=True)
            boxes = [[*old, *_boxes(row, tie.format, own, names)] for old, row, own in drawn]
            views[tie.of] = dataclasses.replace(image, boxes=boxes)
            views[name] = View(name, f"{views[name].note}, drawn on {tie.of}")
    return list(views.values())


def _class_names(metadata: Mapping[str, Any], name: str | None) -> Mapping[int, str]:
    names: Any = table_of(metadata, "class_names").get(name or "")
    if name == "label" and isinstance(metadata.get("class_names"), list):
        names = metadata["class_names"]
    if isinstance(names, Mapping):
        return names
    return dict(enumerate(names)) if np.ndim(names) else {}


def _boxes(row: np.ndarray, form: str, kinds: np.ndarray, names: Mapping[int, str]) -> list[Box]:
    boxes = []
    for box, kind in itertools.zip_longest(row.reshape(-1, 4).tolist(), kinds[: row.size // 4]):
        number = int(kind) if isinstance(kind, np.integer) else 0
        caption = "" if kind is None else _word(kind, names)
        boxes.append(Box(corners_of(box, form), caption, color_of(number)))
    return boxes


def _classes(row: np.ndarray) -> np.ndarray | None:
    """Returns a mask as (frames, height, width) of class numbers, or None if it is none."""
    if row.dtype.kind == "f" and row.ndim > 2 and row.shape[-1] > 1 and np.allclose(row.sum(-1), 1):
        row = row.argmax(-1)  # One-hot.
    whole = row.dtype.kind in "biu" or (row.dtype.kind == "f" and np.all(row % 1 == 0))
    frames = as_frames(row) if whole else None
    return None if frames is None or frames.shape[-1] > 1 else frames[..., 0].astype(np.int64)


def _overlaid(name: str, rows: Any, clips: Sequence[Any], pictures: Sequence[View]) -> View:
    """Returns a mask in a colour for each class, over the first picture that has its size."""
    classes = np.unique(np.concatenate([clip.ravel() for clip in clips]))
    colors = np.array([color_of(n) if n else (0, 0, 0) for n in classes.tolist()], np.uint8)
    sizes = [[frame.shape[::-1] for frame in clip] for clip in clips]
    fitting = (v for v in pictures if [[f.size for f in clip] for clip in v.frames] == sizes)
    under, drawn = next(fitting, None), []
    for row, clip in enumerate(clips):
        frames = colors[np.searchsorted(classes, clip)]
        if under:
            behind = np.array(under.frames[row])
            frames = np.where(clip[..., None] == 0, behind, behind // 2 + frames // 2)
        drawn.append([Image.fromarray(frame) for frame in frames])
    listed = ", ".join(map(str, classes[:_MOST_CLASSES_LISTED]))
    note = f"{_about(rows)}, classes {listed}{', ...' * (len(classes) > _MOST_CLASSES_LISTED)}"
    return View(name, f"{note}; in colour{f', over {under.name}' if under else ''}", frames=drawn)


def _unpadded(example: Mapping[str, Any], name: str, axes: Sequence[int]) -> np.ndarray:
    value = example[name]
    row = np.asarray(value, object if isinstance(value, bytes) else None)
    if row.dtype.name == "bfloat16":
        row = row.astype(np.float32)
    sizes = np.ravel(example.get(length_key(name), []))
    ends = dict(zip(axes or range(row.ndim), sizes, strict=False))
    return row[tuple(slice(ends.get(axis)) for axis in range(row.ndim))] if row.ndim else row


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
    elif row.ndim > 3 and row.size:  # Several volumes or clips, of which the first is drawn.
        return as_frames(row[0])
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
    elif _is_weights(row, len(names)):  # Smoothed or mixed classes.
        first, second = np.argsort(-row, kind="stable")[:2]
        heavy = [first, second] if row[second] > row.min() else [first]
        return " + ".join(f"{row[n]:.2f} {_word(n, names)}" for n in heavy)
    words = [_word(value, names) for value in row.flat[:_MOST_NUMBERS]]
    if row.size == 1:
        return words[0]
    return f"[{', '.join(words)}{', ...' if row.size > _MOST_NUMBERS else ''}]"


def _is_weights(row: np.ndarray, classes: int) -> bool:
    listed = row.ndim == 1 and (len(row) == classes > 1 or len(row) > _MOST_NUMBERS)
    return listed and row.dtype.kind == "f" and row.min() >= 0 and abs(row.sum() - 1) < 1e-3


def _word(value: Any, names: Mapping[int, str]) -> str:
    if isinstance(value, bytes):
        text = _short(value[: 8 * _MOST_CHARACTERS].decode(errors="replace"))
        odd = sum(c == "\ufffd" or not (c.isprintable() or c.isspace()) for c in text)
        return f"<{len(value):,} bytes>" if odd > len(text) / 4 else text
    if isinstance(value, np.integer) and int(value) in names:
        return f"{names[int(value)]} ({value})"
    return f"{value:.4g}" if isinstance(value, np.inexact) else str(value)

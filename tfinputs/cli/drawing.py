"""Lays views out on one sheet, with a card of pictures and captions for each example."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont, ImageOps

from tfinputs.cli.output import printable
from tfinputs.cli.views import Box, View

_WIDTH = 1280
_PICTURE = 144  # The longer side of a frame, roughly.
_GAP = 10
_FONT_SIZE, _LINE = 13, 17
_MOST_CAPTIONS = 8
_MOST_PICTURES = 8
_INK, _FAINT = "#111111", "#666666"
_FONT = ImageFont.load_default(_FONT_SIZE)


@functools.cache
def _glyph(character: str) -> str:
    """Returns a character, or its escape if the font would draw an empty box for it."""
    if character.isascii() or bytes(_FONT.getmask(character)) != bytes(_FONT.getmask("\uffff")):
        return character
    return ascii(character)[1:-1]


def _lines(text: str, width: int, most: int) -> list[str]:
    """Returns `text` folded to `width` pixels, at spaces where it can be."""
    lines: list[str] = []
    rest = "".join(map(_glyph, printable(text)))
    while rest and len(lines) < most:
        end = min(len(rest), width // 3)
        while end > 1 and (length := _FONT.getlength(rest[:end])) > width:
            end = max(min(end - 1, int(end * width / length) + 1), 1)
        if end < len(rest) and " " in rest[1 : end + 1] and len(lines) < most - 1:
            end = rest.rindex(" ", 1, end + 1)
        lines.append(rest[:end])
        rest = rest[end:].lstrip(" ")
    if rest:
        lines[-1] = lines[-1][:-2] + "..."
    return lines or [""]


def _block(lines: Sequence[str], width: int, ink: str = _INK) -> Image.Image:
    image = Image.new("RGB", (width, max(len(lines), 1) * _LINE), "white")
    for number, line in enumerate(lines):
        ImageDraw.Draw(image).text((0, number * _LINE), line, ink, _FONT)
    return image


def _joined(images: Sequence[Image.Image], *, across: bool, gap: int = _GAP) -> Image.Image:
    along, other = (0, 1) if across else (1, 0)
    size, corner = [0, 0], [0, 0]
    size[along] = sum(image.size[along] + gap for image in images) - gap
    size[other] = max(image.size[other] for image in images)
    joined = Image.new("RGB", (size[0], size[1]), "white")
    for image in images:
        joined.paste(image, (corner[0], corner[1]))
        corner[along] += image.size[along] + gap
    return joined


def _scaled(frame: Image.Image) -> Image.Image:
    """Enlarges by a whole factor, so that pixels stay sharp, or shrinks smoothly."""
    longer = max(frame.size)
    factor = _PICTURE // longer or _PICTURE / longer
    size = (max(round(frame.width * factor), 1), max(round(frame.height * factor), 1))
    return frame.resize(size, Image.Resampling.NEAREST if factor >= 1 else Image.Resampling.LANCZOS)


def _boxed(frame: Image.Image, boxes: Sequence[Box]) -> Image.Image:
    pen = ImageDraw.Draw(frame)
    for corners, caption, color in boxes:
        rows, columns = sorted(corners[0::2]), sorted(corners[1::2])
        top, bottom = (round(end * (frame.height - 1)) for end in rows)
        left, right = (round(end * (frame.width - 1)) for end in columns)
        pen.rectangle((left, top, right, bottom), outline=color, width=2)
        text = _lines(caption, frame.width, 1)[0]
        pen.text((left + 3, top + 1), text, color, _FONT, stroke_width=1, stroke_fill="black")
    return frame


def _card(views: Sequence[View], row: int) -> Image.Image:
    pictured = [view for view in views if view.frames][:_MOST_PICTURES]
    strips = []
    for view in pictured:
        boxes = view.boxes[row] if view.boxes else ()
        frames = [_boxed(_scaled(frame), boxes) for frame in view.frames[row]]
        strip = _joined(frames or [_block(["no picture"], _PICTURE)], across=True, gap=2)
        if len(pictured) > 1:
            title = _block(_lines(view.name, strip.width, 1), strip.width, _FAINT)
            strip = _joined([title, strip], across=False, gap=0)
        strips.append(strip)
    fit = sum(strip.width + _GAP for strip in strips) <= _WIDTH
    pictures = _joined(strips, across=fit, gap=4)
    width = max(pictures.width, _PICTURE)
    captions = [f"{view.name}: {view.texts[row]}" for view in views if view.texts]
    lines = [line for text in captions[:_MOST_CAPTIONS] for line in _lines(text, width, 3)]
    if len(captions) > _MOST_CAPTIONS:
        lines.append(f"and {len(captions) - _MOST_CAPTIONS} more")
    return _joined([pictures, _block(lines, width)], across=False, gap=3) if lines else pictures


def sheet(views: Sequence[View], title: str) -> Image.Image:
    """Returns the picture of all examples, under a heading that says what is drawn."""
    pictured = [view for view in views if view.frames]
    cards = [_card(views, row) for row in range(len(pictured[0].frames))]
    widest = max(card.width for card in cards)
    cards = [ImageOps.expand(card, (0, 0, widest - card.width, 0), "white") for card in cards]
    columns = max(_WIDTH // (widest + _GAP), 1)
    rows = [_joined(cards[n : n + columns], across=True) for n in range(0, len(cards), columns)]
    width = max(rows[0].width, _WIDTH // 2)
    notes = [title, *(f"{view.name}: {view.note}" for view in pictured[:_MOST_PICTURES])]
    heading = _block([line for note in notes for line in _lines(note, width, 2)], width, _FAINT)
    return ImageOps.expand(_joined([heading, *rows], across=False), _GAP, "white")

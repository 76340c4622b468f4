"""What ops know of each feature beyond its shape and dtype. It is passed from op to op by name."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from tfinputs._tf import tf
from tfinputs.spec import Batch


@dataclasses.dataclass(frozen=True)
class Tie:
    """What `ops.Boxes` has declared of a feature. It is `stale` once an op has changed that."""

    of: str
    format: str
    along: tuple[str, ...]
    stale: bool = False


@dataclasses.dataclass(frozen=True)
class Note:
    """Facts about one feature, all known while tracing. Axes count the batch's too.

    Attributes:
        padded: The axes that its lengths describe. None: those whose size varies.
        fill: What its padding holds. None: anything, since a user's op has changed it.
        marked: Whether a row of length 0 holds the mark of a missing value in place of padding.
        unmeasured: Whether it is padded, and a user's op has dropped its lengths.
        plane: The axes of height and width, once an op has settled them.
        range: Its nominal lowest and highest value, each a number or one for each channel.
        blended: Whether it holds integer pixels that resizing or jitter has given fractions.
        doubt: Why it would be wrong as a label, as a whole message.
        doubt_in_pixels: The same for coordinates that are wrong unless they run from 0 to 1.
        tie: The image that it follows, if it holds boxes.
        stranded: Why these boxes may be wrong since the last op, unless they are declared again.
    """

    padded: tuple[int, ...] | None = None
    fill: Any = 0
    marked: bool = False
    unmeasured: bool = False
    plane: tuple[int, int] | None = None
    range: tuple[Any, Any] | None = None
    blended: bool = False
    doubt: str | None = None
    doubt_in_pixels: str | None = None
    tie: Tie | None = None
    stranded: str | None = None

    @property
    def stale_tie(self) -> Tie | None:
        return self.tie and dataclasses.replace(self.tie, stale=True)


class Noted(dict[str, Any]):
    """A batch with notes on its features. To TensorFlow and to a user's op it is a dict."""

    notes: Mapping[str, Note] = {}


def noted(features: Batch, notes: Mapping[str, Note]) -> Noted:
    batch = Noted(features)
    batch.notes = {name: note for name, note in notes.items() if name in batch}
    return batch


def notes_of(batch: Batch) -> Mapping[str, Note]:
    return batch.notes if isinstance(batch, Noted) else {}


def note_of(batch: Batch, key: str) -> Note:
    """Returns the note on a feature, with the range that its dtype implies."""
    note = notes_of(batch).get(key, Note())
    if note.range is None and key in batch and batch[key].dtype in (tf.uint8, tf.bool):
        return dataclasses.replace(note, range=(0, 255 if batch[key].dtype == tf.uint8 else 1))
    return note


def replaced(batch: Batch, key: str, value: tf.Tensor, **changes: Any) -> Noted:
    """Returns `batch` with a new value for a feature, and `changes` to its note."""
    note = note_of(batch, key)
    if value is not batch.get(key):
        changes = {"tie": note.stale_tie, **changes}
    note = dataclasses.replace(note, **changes)
    return noted({**batch, key: value}, {**notes_of(batch), key: note})


def renamed_notes(batch: Batch, names: Mapping[str, str | None]) -> dict[str, Note]:
    """Returns the notes once features have new `names`. None stands for one that is dropped."""
    notes = {}
    for old, note in notes_of(batch).items():
        if tie := note.tie:
            of, *along = (names.get(name, name) for name in (tie.of, *tie.along))
            tie = dataclasses.replace(tie, of=of, along=tuple(filter(None, along))) if of else None
        if new := names.get(old, old):
            notes[new] = dataclasses.replace(note, tie=tie)
    return notes

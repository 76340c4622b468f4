"""Works out the notes on the features that a user's op returns, and checks their lengths."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from tfinputs._tf import tf
from tfinputs.dense.graph import checked
from tfinputs.errors import ConfigError
from tfinputs.ops import graphs, labels, moves, padding
from tfinputs.ops.notes import Note, note_of, noted, notes_of
from tfinputs.spec import Batch, length_key

# Whether these hand on their input or compute something cannot be seen from outside.
_OPAQUE = ("PartitionedCall", "If", "Case", "While", "PyFunc", "PyFuncStateless", "IdentityN")


def _origin(tensor: tf.Tensor) -> tf.Tensor:
    while tf.is_symbolic_tensor(tensor) and tensor.op.type in ("Identity", "EnsureShape"):
        tensor = tensor.op.inputs[0]
    return tensor


def followed(name: str, operations: Sequence[Any], before: Batch, after: Batch) -> Batch:
    """Returns `after`, checked and with notes. The op made it of `before` by `operations`."""
    stranded = moves.stranded_boxes(name, operations, before, after, notes_of(before), batched=True)
    after, notes = dict(after), {}
    features = {length_key(old): old for old in before}
    names_of = collections.defaultdict(list)  # By the id of a tensor's origin.
    for old, value in before.items():
        names_of[id(_origin(value))].append(old)
    padded = [
        (value, True)
        for old, value in before.items()
        if length_key(old) in before or note_of(before, old).unmeasured
    ]
    from_padded = graphs.propagate(operations, padded, lambda _, given: any(given), False)
    for key in [key for key in after if not key.startswith("_")]:
        value, lengths = after[key], after.get(length_key(key))
        # The op may have renamed the feature. Then its values or its lengths show what it was.
        unchanged = names_of[id(_origin(value))]
        measured = [features[old] for old in names_of[id(_origin(lengths))] if old in features]
        candidates = unchanged or measured or [key]
        old = key if key in candidates else candidates[0]
        note = note_of(before, old)
        was = padding.padded_axes(before, old) if old in before else ()
        if not unchanged:
            kept = old in before and before[old].shape == value.shape
            note = Note(
                fill=None,
                marked=note.marked,
                plane=note.plane if kept else None,
                unmeasured=note.unmeasured or (old not in before and from_padded(value)),
                doubt=labels.lasting_doubt(before, old, value),
                tie=note.stale_tie,
            )
        if lengths is None:
            lost = (note.unmeasured or was != ()) and bool(padding.varying(value.shape))
            notes[key] = dataclasses.replace(note, padded=None, unmeasured=lost)
            continue
        axes = _padded_axes(value, lengths, before.get(old), was or ())
        notes[key] = dataclasses.replace(note, padded=axes, unmeasured=False)
        if axes and not (unchanged and old in measured):
            after[key] = _fitting(name, key, after, axes, before, old)
    for key, refusal in stranded:
        notes[key] = dataclasses.replace(notes[key], stranded=refusal)
    return noted(after, notes)


def _padded_axes(
    value: tf.Tensor, lengths: tf.Tensor, old: tf.Tensor | None, was: tuple[int, ...]
) -> tuple[int, ...] | None:
    count, varying = padding.columns_of(lengths), padding.varying(value.shape)
    if old is None or len(was) != count:
        return varying if len(varying) == count else None
    if len(varying) == count and set(was) <= set(padding.varying(old.shape)):
        return varying
    gone = value.shape.rank is not None and value.shape.rank <= was[-1]
    return () if gone else was


def _fitting(
    name: str, key: str, after: Batch, axes: tuple[int, ...], before: Batch, old: str
) -> tf.Tensor:
    """Returns the feature `key`, checked against its lengths. It was called `old` before."""
    value, lengths = after[key], after[length_key(key)]
    message = (
        f"The op {name} changed the size of a padded axis of {key!r}, and {length_key(key)!r} no "
        "longer fits. Use ops.ApplyPerExample, which measures its results, or ops.PadOrTrim; or "
        f"have the op compute {length_key(key)!r} anew, or remove it if nothing is padded any more."
    )
    sizes = tf.gather(tf.concat([tf.shape(value), [0] * axes[-1]], 0), axes)
    table = tf.reshape(tf.cast(lengths, tf.int32), [-1, len(axes)])
    fits = tf.reduce_all(table <= sizes)
    was = padding.padded_axes(before, old) if old in before else None
    if was and len(was) == len(axes):
        old_lengths, old_shape = before[length_key(old)], before[old].shape
        as_large = tf.reduce_all(tf.equal(sizes, tf.gather(tf.shape(before[old]), was)))
        if _origin(old_lengths) is _origin(lengths):
            known = old_shape.rank and value.shape.rank
            pairs = [
                (old_shape[a], value.shape[b]) for a, b in zip(was, axes, strict=True) if known
            ]
            if any(None not in pair and pair[0] != pair[1] for pair in pairs):
                raise ConfigError(message)
            fits = as_large
        elif tf.is_symbolic_tensor(lengths) and _origin(lengths).op.type.endswith(_OPAQUE):
            old_table = tf.reshape(tf.cast(old_lengths, tf.int32), [-1, len(axes)])
            fits &= as_large | tf.reduce_any(tf.not_equal(table, old_table))
    return checked(value, fits, message)

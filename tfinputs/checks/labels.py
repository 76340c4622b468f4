"""Which features are labels, and what their classes are called."""

from __future__ import annotations

from collections.abc import Sequence, Sized

from tfinputs.sources import numbering
from tfinputs.sources.base import Source

_USUAL_NAMES = ("label", "labels", "image/class/label")


def label_names(source: Source, label: str | Sequence[str] | None = None) -> list[str]:
    """Returns the labels: those named, or else those that the data declares or calls so."""
    if label is not None:
        return [label] if isinstance(label, str) else list(label)
    keys = source.metadata.get("supervised_keys")
    declared = [*keys[1:2]] if isinstance(keys, (list, tuple)) else []
    for candidates in (declared, class_names(source), _USUAL_NAMES):
        if found := [name for name in candidates if isinstance(name, str) and name in source.spec]:
            return found
    return []


def class_names(source: Source) -> dict[str, dict[int, str]]:
    """Returns each feature's class names by number. Those of an enum may have gaps."""
    if isinstance(source.metadata.get("class_names"), list) and "label" in source.spec:
        return numbering.classes_of(source, {"label": ()})
    declared = numbering.table_of(source.metadata, "class_names")
    return numbering.classes_of(source, {}) if declared else {}


def vocabulary_sizes(source: Source) -> dict[str, int]:
    """Returns the number of ids of each feature that has a vocabulary of known size."""
    return {
        name: len(known) if isinstance(known, Sized) else known.vocab_size
        for name, known in numbering.table_of(source.metadata, "vocabularies").items()
        if isinstance(known, Sized) or hasattr(known, "vocab_size")  # The second is TFDS's.
    }


def numbered(source: Source) -> dict[str, dict[int, str]]:
    """Returns what each number stands for, in the features that have class names or tokens."""
    tokens = {}
    for name, vocabulary in numbering.table_of(source.metadata, "vocabularies").items():
        match numbering.entries_of(vocabulary):
            case (type(), list(entries)):
                tokens[name] = dict(enumerate(entries))
    return {**tokens, **class_names(source)}

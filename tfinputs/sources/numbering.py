"""What a feature's integers stand for (class names, vocabularies), through `map` and mixtures."""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs.dense.arrays import unstack
from tfinputs.errors import ConfigError, DataError
from tfinputs.sources.base import Source, require_feature
from tfinputs.spec import Arrays

# The entries of `metadata` that are keyed by feature.
_TABLES = ("class_names", "vocabularies", "n_classes")
_UNKNOWN = "<the feature with the labels>"


def table_of(metadata: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    table = metadata.get(key)
    return table if isinstance(table, Mapping) else {}


def as_metadata(names: dict[int, str]) -> list[str] | dict[int, str]:
    """Returns class names as `metadata` has them: a list, unless their numbers have gaps."""
    return list(names.values()) if list(names) == list(range(len(names))) else names


def _listed_classes(metadata: Mapping[str, Any]) -> list[Any]:
    """Returns the class names that a file's attribute lists without naming their feature."""
    found: Any = metadata.get("class_names")
    return list(found) if isinstance(found, (list, tuple)) or np.ndim(found) == 1 else []


def _label_features(source: Source) -> list[str]:
    """Returns the features that such a list is likely to describe."""
    integers = [name for name, feature in source.spec.items() if feature.dtype.kind in "iu"]
    likely = [name for name in integers if re.search("label|class|target|^y$", name.lower())]
    return integers if len(integers) < 2 else likely or [_UNKNOWN]


def with_tables(metadata: Mapping[str, Any], tables: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns `metadata` with `tables` in place of its own, and lazy if it was."""
    changed = {key: table for key, table in tables.items() if table or table_of(metadata, key)}
    if changed and isinstance(metadata, dict):
        return {**metadata, **changed}
    return collections.ChainMap(changed, metadata) if changed else metadata  # type: ignore[arg-type]


def numbered(source: Source) -> list[str]:
    """Returns the features whose integers are known to stand for something."""
    metadata = source.metadata
    tables = [source.numberings(), *(table_of(metadata, key) for key in _TABLES)]
    if _listed_classes(metadata):
        tables.append(dict.fromkeys(_label_features(source)))
    return [name for name in source.spec if any(name in table for table in tables)]


def renamed(source: Source, former: Mapping[str, str]) -> Mapping[str, Any]:
    """Returns metadata for the features that `former` maps to their old names, and no others."""
    metadata, tables = source.metadata, {}
    for key in _TABLES:
        table = table_of(metadata, key)
        tables[key] = {new: table[old] for new, old in former.items() if old in table}
    if _listed_classes(metadata) and not {_UNKNOWN, *former.values()} & {*_label_features(source)}:
        metadata = collections.ChainMap({"class_names": {}}, metadata)  # type: ignore[arg-type]
    return with_tables(metadata, tables)


def side_by_side(one: Source, other: Source) -> Mapping[str, Any]:
    """Returns the metadata of two joined sources. Where both have an entry, `one` decides."""
    both = one.metadata, other.metadata
    tables = {key: {**table_of(both[1], key), **table_of(both[0], key)} for key in _TABLES}
    return with_tables(collections.ChainMap(*both), tables)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class United:
    """One numbering for several sources.

    Attributes:
        tables: The entries for their common `metadata`.
        numberings: Their common `Source.numberings`.
        new_labels: By source and feature, the new label for each old one, where any differs.
    """

    tables: dict[str, Any]
    numberings: dict[str, Any]
    new_labels: dict[int, dict[str, dict[int, int]]]

    @property
    def digest(self) -> str:
        """Text that changes with the renumbering, and is empty if there is none."""
        digest = hashlib.sha256(repr(self.new_labels).encode()).hexdigest()
        return f".renumbered({digest[:16]})" if self.new_labels else ""

    def renumbered(self, number: int, source: Source, batch: Arrays) -> Arrays:
        """Returns a batch of the source with that `number` in the common labels."""
        for name, table in self.new_labels.get(number, {}).items():
            if name in batch:
                feature, batch = source.spec[name], {**batch, name: batch[name].copy()}
                # Row by row where lengths vary, so that padding is not taken for class 0.
                for rows in (
                    unstack(name, feature, batch) if None in feature.shape else [batch[name]]
                ):
                    rows[...] = _looked_up(rows, table, name, source)
        return batch


def _looked_up(labels: np.ndarray, table: dict[int, int], name: str, source: Source) -> np.ndarray:
    distinct, inverse = np.unique(labels, return_inverse=True)
    # A negative number, or an unsigned type's greatest, marks an example that has no label.
    greatest = np.iinfo(labels.dtype).max
    new = [table.get(old, None if 0 <= old < greatest else old) for old in distinct.tolist()]
    if None in new:
        raise DataError(
            f"{source} has the label {distinct[new.index(None)]} in {name!r}, but no class name "
            "for it, so it cannot be renumbered. Leave such examples out with source.filter."
        )
    return np.array(new, labels.dtype)[inverse].reshape(labels.shape)


def _text(name: Any) -> str:
    return name.decode(errors="replace") if isinstance(name, bytes) else str(name)


def classes_of(source: Source, wanted: Mapping[str, Any]) -> dict[str, dict[int, str]]:
    """Returns the name of each label, by feature."""
    found = table_of(source.metadata, "class_names")
    if listed := _listed_classes(source.metadata):
        found = dict.fromkeys(wanted or _label_features(source), listed)
    return {
        feature: {
            int(label): _text(name)
            for label, name in (names.items() if isinstance(names, Mapping) else enumerate(names))
        }
        for feature, names in found.items()
        if feature in (*source.spec, _UNKNOWN)
    }


def entries_of(vocabulary: Any) -> Any:
    """Returns what two vocabularies with the same ids have in common: Tensor2Tensor's or TFDS's."""
    for attribute in ("_entries", "subwords", "tokens", "additional_tokens"):
        if hasattr(vocabulary, attribute):
            return type(vocabulary), list(getattr(vocabulary, attribute))
    return type(vocabulary) if hasattr(vocabulary, "decode") else vocabulary


def _common(tables: Sequence[Mapping[str, Any]], sources: Sequence[Source], wanted: Any) -> Any:
    """Returns each feature's vocabulary, or raises if two sources have different ones."""
    firsts: dict[str, tuple[Source, Any]] = {}
    for source, table in zip(sources, tables, strict=True):
        for name, own in table.items():
            if name in source.spec and name not in wanted:
                other, first = firsts.setdefault(name, (source, own))
                if own is not first and entries_of(own) != entries_of(first):
                    raise ConfigError(
                        f"{other} and {source} number {name!r} by "
                        "different vocabularies or classes, so one id would mean two things. Open "
                        "both with the same, or convert one's ids with source.map. To mix the "
                        f"numbers as they are, give Mixture(class_names={{{name!r}: []}})."
                    )
    return {name: first for name, (_, first) in firsts.items()}


def first_conflict(known: Mapping[int, str], other: Mapping[int, str]) -> int | None:
    """Returns a number of `other` whose name, or whose name's number, differs in `known`."""
    texts = set(known.values())
    differing = (number for number, text in other.items() if known.get(number) != text)
    return next((n for n in differing if n in known or other[n] in texts), None)


def _agreed(name: str, classes: Sequence[Mapping[int, str]], sources: Sequence[Source]) -> Any:
    """Returns a feature's class names, or raises if the sources number them differently."""
    names: dict[int, str] = {}
    for source, own in zip(sources, classes, strict=True):
        if (label := first_conflict(names, own)) is not None:
            union = list(dict.fromkeys(text for each in classes for text in each.values()))
            listed = repr(union) if len(union) <= 20 else "names"
            raise ConfigError(
                f"The sources number the classes of {name!r} differently: {label} is "
                f"{own[label]!r} in {source}, but not in an earlier one. To renumber them by "
                f"name, give Mixture(class_names={{{name!r}: {listed}}}), which lists all "
                "class names in the order wanted; to keep the numbers, give an empty list."
            )
        names.update(own)
    return as_metadata(dict(sorted(names.items())))


def _new_labels(
    source: Source, name: str, own: Mapping[int, str], wanted: Sequence[str]
) -> dict[int, int]:
    dtype, numbers = source.spec[name].dtype, {text: i for i, text in enumerate(wanted)}
    if dtype.kind not in "iu" or len(wanted) - 1 > np.iinfo(dtype).max:
        raise ConfigError(
            f"{name!r} is {dtype}, which cannot number {len(wanted):,} classes. Make it int64 with "
            "source.map."
        )
    if missing := [text for text in own.values() if text not in numbers]:
        raise ConfigError(
            f"Mixture.class_names lacks {missing!r:.200}, which {source} has in "
            f"{name!r}. List every class."
        )
    return {label: numbers[text] for label, text in own.items()}


def unite(sources: Sequence[Source], class_names: Any) -> United:
    """Returns one numbering for the sources of a mixture with these `class_names`, or raises."""
    wanted = {} if class_names is None else class_names
    if not isinstance(wanted, Mapping) or not all(
        isinstance(names, (list, tuple, np.ndarray)) and len(set(names)) == len(names)
        for names in wanted.values()
    ):
        raise ConfigError(
            f"Mixture.class_names is {class_names!r:.80}; give a list of distinct names for each "
            "feature, such as {'label': ['cat', 'dog']}."
        )
    for name in wanted:
        require_feature(sources[0], name, "Mixture.class_names")
    classes = [classes_of(source, wanted) for source in sources]
    united: dict[str, Any] = {}
    counts: dict[str, int] = {}
    new_labels: dict[int, dict[str, dict[int, int]]] = {}
    for name in dict.fromkeys(name for table in (*classes, wanted) for name in table):
        own = [table.get(name, {}) for table in classes]
        if name not in wanted:
            united[name] = _agreed(name, own, sources)
        elif len(wanted[name]):
            united[name] = list(map(_text, wanted[name]))
            for number, source in enumerate(sources):
                table = _new_labels(source, name, own[number], united[name])
                if any(old != new for old, new in table.items()):
                    new_labels.setdefault(number, {})[name] = table
    for source in sources:
        for name, count in table_of(source.metadata, "n_classes").items():
            counts[name] = max(count, counts.get(name, 0), len(united.get(name, ())))
    vocabularies = [table_of(source.metadata, "vocabularies") for source in sources]
    tables: dict[str, Any] = {
        "class_names": united,
        "vocabularies": _common(vocabularies, sources, wanted),
        "n_classes": counts,
    }
    if not wanted and _listed_classes(sources[0].metadata) and len(united) == 1:
        (tables["class_names"],) = united.values()  # In the form in which the files have them.
    numberings = _common([source.numberings() for source in sources], sources, wanted)
    return United(tables, numberings, new_labels)

"""`join`: the features of two sources side by side, matched by position or by a key."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs.errors import ConfigError, DataError, choices
from tfinputs.sources import arrays, base, numbering, origins, scan, subset
from tfinputs.sources.base import Origin, Source, Traits
from tfinputs.sources.formats import source_class
from tfinputs.sources.mapped import require_unweighted
from tfinputs.sources.wrapper import Derived
from tfinputs.spec import STRING, Arrays, Batch, Feature, Spec, with_lengths


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Joined(Derived):
    """Each example of `source` with the features `names` of the same example of `other`.

    Attributes:
        by_key: Whether `other` is a table that was looked up. Examples that share one of its
            rows, such as their class's weight, may lie on both sides of a partition.
    """

    other: Source
    names: tuple[str, ...]
    by_key: bool = False

    def __post_init__(self) -> None:
        if twice := [
            n for n in self.names if n in self.source.spec or n in self.source.stored_spec
        ]:
            raise ConfigError(
                f"{self.source} and {self.other} both have {twice}. Rename or leave out one "
                "side's with its `features`, or match the examples by it with on=."
            )
        base.check_nesting(self)

    @property
    def children(self) -> tuple[Source, ...]:
        return self.source, self.other

    def _set_children(self, children: Sequence[Source]) -> None:
        vars(self).update(source=children[0], other=children[1])

    def child_rows(self, indices: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        return ((child, np.arange(len(indices)), indices) for child in (0, 1))

    def anchors(self, indices: np.ndarray) -> Iterator[tuple[Source, np.ndarray, np.ndarray]]:
        yield self.source, np.arange(len(indices)), indices

    def row_origins(self, indices: np.ndarray) -> list[Origin]:
        return self.source.row_origins(indices) if self.by_key else super().row_origins(indices)

    @property
    def _added(self) -> Spec:
        spec = self.other.spec
        return {name: spec[name] for name in self.names}

    @property
    def spec(self) -> Spec:
        return {**self.source.spec, **self._added}

    @property
    def stored_spec(self) -> Spec:
        return {**self.source.stored_spec, **self._added}

    @property
    def metadata(self) -> Mapping[str, Any]:
        return numbering.side_by_side(self.source, self.other)

    def numberings(self) -> dict[str, Any]:
        return {**self.other.numberings(), **self.source.numberings()}

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        added = base.load(self.other, indices, seeds)
        return self.source.read(indices, seeds) | {n: added[n] for n in with_lengths(self._added)}

    def decode(self, batch: Batch) -> Batch:
        own = dict(batch)
        added = {name: own.pop(name) for name in with_lengths(self._added)}
        return {**self.source.decode(own), **added}

    @property
    def decodes(self) -> bool:
        return self.source.decodes

    @property
    def traits(self) -> Traits:
        own, other = self.source.traits, self.other.traits
        return dataclasses.replace(
            own,
            stored=own.stored and other.stored and not self.other.decodes,
            in_memory=own.in_memory and other.in_memory,
            streamed=False,
        )

    def narrowed(self, names: Sequence[str]) -> Source:
        theirs = tuple(name for name in self.names if name in names)
        ours = [name for name in names if name not in theirs]
        if not theirs:
            return self.source.narrowed(ours)
        other = self.other.narrowed(theirs)
        if not ours and other.spec.keys() <= set(self.names):
            return other
        source = self.source.narrowed(ours or list(self.source.spec)[:1])
        return dataclasses.replace(self, source=source, other=other, names=theirs)

    def with_raw(self, name: str, feature: Feature) -> Source | None:
        raw = None if name in self.names else self.source.with_raw(name, feature)
        return None if raw is None else self.over(raw, self.other)

    def with_encoded_images(self) -> tuple[Source, Spec]:
        source, images = self.source.with_encoded_images()
        return self.over(source, self.other), images

    def fingerprint(self) -> str:
        return f"{self.source.fingerprint()}.join({self.other.fingerprint()})"

    def cache_identity(self) -> Any:
        both = [child.cache_identity() for child in self.children]
        return None if None in both else ["join", both, self.names]

    def __str__(self) -> str:
        return str(self.source)


def with_origin(source: Source) -> Source:
    other = origins.Origins(source)
    return Joined(source, other=other, names=tuple(other.spec), by_key=True)


def join(source: Source, other: Any, on: Any) -> Source:
    """See `Source.join`."""
    keys = _keys(source, on)
    if isinstance(other, (str, os.PathLike)):
        texts = [keys[n].lower() for n in keys if source.spec[n].dtype.kind in f"iu{STRING.kind}"]
        other = source_class("Table")(other, resources=source.traits.resources, _texts=texts)
    elif hasattr(other, "items"):  # A DataFrame too.
        other = arrays.Arrays(dict(other.items()), resources=source.traits.resources)
    elif not isinstance(other, Source):
        raise ConfigError(
            f"join was given a {type(other).__name__}; give a source, a dict of columns, or the "
            "path of a CSV file."
        )
    require_unweighted(other, "join")
    if not keys:
        if len(other) != len(source):
            raise DataError(
                f"{source} has {len(source):,} examples and {other} has {len(other):,}, so they "
                "cannot be joined by position. Name a feature that both have, as in on='id'."
            )
        return Joined(source, other=other, names=tuple(other.spec))
    keys = {ours: _column_named(other, theirs) for ours, theirs in keys.items()}
    if not (names := tuple(name for name in other.spec if name not in keys.values())):
        raise DataError(f"{other} has no columns but {list(other.spec)}, so nothing to add.")
    source, other = _matched(source, other, keys)
    return Joined(source, other=other.narrowed(names), names=names, by_key=True)


def _keys(source: Source, on: Any) -> dict[str, str]:
    """Returns the other side's name for each of the source's key features."""
    given = [] if on is None else [on] if isinstance(on, str) else on
    pairs = None
    if isinstance(given, (Mapping, list, tuple)):
        pairs = list(given.items()) if isinstance(given, Mapping) else [(n, n) for n in given]
    if pairs is None or not all(isinstance(name, str) for pair in pairs for name in pair):
        raise ConfigError(
            f"join's `on` is {on!r:.80}; give a feature's name, several, or a dict from this "
            "source's names to the other's."
        )
    for ours, _ in pairs:
        if ours.startswith("origin/") and ours not in source.spec:
            raise ConfigError(f"{source} has no {ours!r} yet. Call with_origin() before join.")
        base.require_feature(source, ours, "join")
    return dict(pairs)


def _column_named(other: Source, name: str) -> str:
    found = [name] if name in other.spec else [n for n in other.spec if n.lower() == name.lower()]
    if len(found) != 1:
        raise ConfigError(
            f"{other} has no column {name!r} to join by. {choices(name, other.spec)} Name it as "
            f"in on={{{name!r}: 'its column'}}."
        )
    return found[0]


def _comparable(ours: list[Any], theirs: np.ndarray, name: str, dtype: np.dtype) -> Any:
    """Returns both sides' keys in one form."""
    if dtype != STRING:
        if dtype.kind == "f" and theirs.dtype.kind == "f":
            theirs = theirs.astype(dtype)
        return ours, [_number(key) for key in theirs.tolist()]
    texts = [key if isinstance(key, bytes) else str(key).encode() for key in theirs.tolist()]
    if name not in (origins.FILE, origins.PART):
        return ours, texts
    # Tables name a file or a group with or without its folder and its ending.
    known = set(texts)
    forms: list[Any] = [bytes, os.path.basename, lambda key: os.path.splitext(key)[0]]
    forms.append(lambda key: os.path.splitext(os.path.basename(key))[0])
    distinct = set(ours)
    # A form that makes two of them equal would give one the other's row.
    forms = [form for form in forms if len(set(map(form, distinct))) == len(distinct)]
    form = max(forms, key=lambda form: sum(form(key) in known for key in distinct))
    if not any(form(key) in known for key in distinct):
        return ours, [text.replace(b"\\", b"/").rpartition(b"/")[2] for text in texts]
    return list(map(form, ours)), texts


def _number(key: Any) -> Any:
    if isinstance(key, bytes):
        for kind in (int, float):
            with contextlib.suppress(ValueError):
                return kind(key)
    return key


def _shown(key: tuple[Any, ...]) -> str:
    return ", ".join(repr(k.decode(errors="replace") if isinstance(k, bytes) else k) for k in key)


def _matched(source: Source, other: Source, keys: Mapping[str, str]) -> tuple[Source, Source]:
    """Returns `source`, and the row of `other` for each example. Damaged keys are marked."""
    columns, damaged, unread = [], set[int](), set[int]()
    for name, column in keys.items():
        ours, theirs = scan.column(source, name, "join"), scan.column(other, column, "join")
        values, dtype = ours.values.tolist(), source.spec[name].dtype
        for index in ours.damaged.tolist() if dtype == STRING else ():
            values[index] = b""
        columns.append(_comparable(values, theirs.values, name, dtype))
        damaged.update(ours.damaged.tolist())
        unread.update(theirs.damaged.tolist())
    source = subset.with_damage(source, np.array(sorted(damaged), np.int64), "join")
    other = subset.with_damage(other, np.array(sorted(unread), np.int64), "join")
    wanted, offered = (list(zip(*side, strict=True)) for side in zip(*columns, strict=True))
    row_of = {key: row for row, key in enumerate(offered) if row not in unread}
    if len(row_of) < len(offered) - len(unread):
        readable = (key for row, key in enumerate(offered) if row not in unread)
        key, count = collections.Counter(readable).most_common(1)[0]
        raise DataError(
            f"{other} has the key {_shown(key)} {count:,} times in {list(keys.values())}, first in "
            f"row {offered.index(key):,}. Keep one row for each key, or join by more columns."
        )
    rows = np.fromiter((row_of.get(key, -1) for key in wanted), np.int64, len(wanted))
    rows[list(damaged)] = 0
    missing = np.flatnonzero(rows < 0)
    if len({wanted[i] for i in missing.tolist()}) > len(unread):
        raise DataError(
            f"{other} has no key {_shown(wanted[missing[0]])} in {list(keys.values())}, for "
            f"{origins.describe(source, int(missing[0]))}; {len(missing):,} examples have no row. "
            f"Its keys look like {_shown(offered[0])}. Add the rows, or filter those examples out."
        )
    rows[missing] = min(unread, default=0)  # Their keys may be in the rows that cannot be read.
    return source, other.select(rows)

"""JSON objects as flat keys, and the feature that holds all the values of a key."""

from __future__ import annotations

import collections
import json
from collections.abc import Callable, Mapping
from typing import Any

from tfinputs.errors import DataError
from tfinputs.sources import arrow_columns
from tfinputs.sources.arrow_columns import Features, pa
from tfinputs.spec import STRING, Feature

MOST_KEYS = 10_000

# Of values, by the name that messages give them. Numbers widen to the last of theirs.
_DTYPES = {
    "text": "string",
    "true or false": "bool",
    "a whole number": "int64",
    "a negative number": "int64",
    "a number over 2**63": "uint64",
    "a number": "float64",
}
_KINDS = {str: "text", bool: "true or false", int: "a whole number", float: "a number"}
_EMPTY = "an empty list"


def _flatten(value: dict[str, Any], prefix: str, flat: dict[str, Any]) -> dict[str, Any]:
    for key, item in value.items():
        if type(item) is dict:
            _flatten(item, f"{prefix}{key}/", flat)
        elif type(item) is list and item and type(item[0]) is dict:
            if not all(type(each) is dict for each in item):
                raise ValueError(f"the list {key!r} holds both objects and other values")
            members = [_flatten(each, f"{prefix}{key}/", {}) for each in item]
            if len(names := dict.fromkeys(n for member in members for n in member)) > MOST_KEYS:
                raise ValueError(f"the list {key!r} is over the limit of {MOST_KEYS:,} keys")
            flat.update({name: [member.get(name) for member in members] for name in names})
        elif item is not None:
            flat[prefix + key] = item
    return flat


def parsed(line: bytes) -> dict[str, Any]:
    """Returns a line's values but for nulls. A list of objects gives a list for each key."""
    if type(value := json.loads(line.decode())) is not dict:
        raise ValueError("it does not start with {")
    return _flatten(value, "", {})


def _kinds(value: Any, depth: int = 0) -> set[tuple[int, str]]:
    """Returns what a value holds, and inside how many lists."""
    if type(value) is int and not 0 <= value < 2**63:
        return {(depth, "a negative number" if value < 0 else "a number over 2**63")}
    if type(value) is not list:
        return {(depth, _KINDS.get(type(value), "an object"))}
    if list in (types := set(map(type, value)) - {type(None)}):
        return set().union(*(_kinds(each, depth + 1) for each in value if each is not None))
    return {(depth + 1, _KINDS.get(each, "an object")) for each in types} or {(depth + 1, _EMPTY)}


class Census:
    """Notes where each key first holds each kind of value, and how many objects have the key."""

    def __init__(self, features: Features, place: Callable[[Any], str]) -> None:
        given = features.values() if isinstance(features, Mapping) else ()
        self._wanted = {key for key in (*(features or ()), *given) if isinstance(key, str)}
        self._place, self.good = place, 0
        self._seen: dict[tuple[str, int, str], Any] = {}
        self._counts: collections.Counter[str] = collections.Counter()

    def add(self, values: dict[str, Any], place: Any) -> None:
        self.good += 1
        for key, value in values.items():
            if key not in self._counts and len(self._counts) >= MOST_KEYS:
                if not self._wanted:
                    raise DataError(
                        f"{self._place(place)}: with {key!r}, the objects are over the limit of "
                        f"{MOST_KEYS:,} keys. Name those that you need in `features`."
                    )
                if key not in self._wanted:
                    continue
            self._counts[key] += 1
            for depth, kind in _kinds(value):
                self._seen.setdefault((key, depth, kind), place)

    def summary(self) -> dict[str, Any]:
        seen = [[*what, self._place(place)] for what, place in self._seen.items()]
        return {"seen": seen, "counts": self._counts, "good": self.good}


def keys_of(seen: list[list[Any]]) -> dict[str, list[list[Any]]]:
    """Returns each key's depths, kinds and places. An empty list of objects is not a key."""
    outer = {key.rsplit("/", n + 1)[0] for key, *_ in seen for n in range(key.count("/"))}
    keys = collections.defaultdict(list)
    for key, depth, kind, place in seen:
        if kind != _EMPTY or key not in outer:
            keys[key].append([depth, kind, place])
    return dict(keys)


def feature(key: str, seen: list[list[Any]], gaps: bool) -> Feature:
    """Returns the feature that holds all that was `seen` of a key, or raises if there is none."""
    real = [each for each in seen if each[1] != _EMPTY]
    first = real[0] if real else max(seen)
    for other in seen:
        are_alike = other[1] == first[1] or ("number" in other[1] and "number" in first[1])
        fits = other[0] <= first[0] if other[1] == _EMPTY else other[0] == first[0] and are_alike
        if not fits or other[1] == "an object":
            one, two = (
                f"{'a list of ' * (d - (k == _EMPTY))}{k} in {p}" for d, k, p in (first, other)
            )
            raise DataError(
                f"{key!r} is {one}, but {two}. Mend one of them, or in `features` leave it out or "
                "declare it as Feature((), 'string')."
            )
    kinds = {kind for _, kind, _ in real} or {"text"}
    dtype = [dtype for kind, dtype in _DTYPES.items() if kind in kinds][-1]
    return arrow_columns.inferred([None] * first[0], dtype, gaps, "a negative number" in kinds)


def array(values: list[Any], feature: Feature) -> pa.Array:
    """Returns one key's values. Where a single string is wanted, any other value is its JSON."""
    if feature.dtype == STRING and not feature.shape:
        texts = [v if v is None or type(v) is str else json.dumps(v) for v in values]
        return pa.array(texts, pa.large_string())
    is_huge = feature.dtype == "uint64" and list not in map(type, values)
    return pa.array(values, pa.uint64() if is_huge else None)

"""Turns a config's tables into arguments, by the annotations of whatever takes them."""

from __future__ import annotations

import collections.abc
import dataclasses
import functools
import glob
import os
import re
import string
import types
import typing
import urllib.parse
from collections.abc import Mapping
from typing import Any

from tfinputs.config import catalog
from tfinputs.config.document import Table, Typed, map_values, shown
from tfinputs.errors import ConfigError, Error, choices
from tfinputs.ops.base import Op
from tfinputs.sources.base import Source
from tfinputs.sources.formats import FORMATS, Format
from tfinputs.storage import globs, store
from tfinputs.storage.paths import Path, normalized

_LISTS = (list, tuple, collections.abc.Sequence, collections.abc.Iterable)
_TABLES = (dict, collections.abc.Mapping)
_SCALARS = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}
_SIDES = ("first", "rest")
MAX_STEPS = 64  # Between a file and the input function, through any mixtures.
_NONE = "none"  # TOML has no null.


@dataclasses.dataclass(frozen=True)
class Call:
    """Something to build later, because building it opens data."""

    factory: catalog.Factory
    arguments: dict[str, Any]

    @functools.cached_property
    def built(self) -> Any:
        arguments = map_values(lambda x: x.built if isinstance(x, Call) else x, self.arguments)
        return self.factory(**arguments)


def _derive(source: Source, step: catalog.Factory, side: int | None, arguments: Table) -> Source:
    made = step(source, **arguments)
    return made if side is None else made[side]


def _members(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def _origin(annotation: Any) -> Any:
    return typing.get_origin(annotation) or annotation


def _form(member: Any) -> tuple[tuple[type, ...], str] | None:
    """Returns the TOML values that can stand for a type, and words for them."""
    origin = _origin(member)
    if origin in _SCALARS:
        return ((int, float) if origin is float else (origin,)), _SCALARS[origin]
    if origin is os.PathLike:
        return (str,), "a path"
    if origin is typing.Literal:
        words = typing.get_args(member)
        return tuple(map(type, words)), " or ".join(map(shown, words))
    if origin in _LISTS:
        return (list,), "a list"
    if origin in _TABLES:
        return (dict,), "a table"
    if catalog.is_class(origin) and issubclass(origin, Source):
        return (dict,), "a table with a source's type"
    if origin is Op:
        return (dict,), "a table with an op's type"
    if dataclasses.is_dataclass(origin):
        return (dict,), f"a table of {', '.join(catalog.parameters(origin))}"  # type: ignore[arg-type]
    return None


@dataclasses.dataclass(frozen=True)
class Converter:
    """Checks tables and converts them, without touching any data.

    Attributes:
        folder: Where relative paths start.
        variables: What `$NAME` in a path stands for.
        paths: Each path met so far, made absolute, by its key.
        steps: How many steps will be applied to the source that is being converted.
    """

    folder: str
    variables: Mapping[str, str]
    paths: dict[str, str] = dataclasses.field(default_factory=dict)
    steps: int = 0

    def source(self, table: Any, key: str) -> Call:
        """Returns a source, with the steps of its `then` applied."""
        factory, rest = self._typed("source", table, key)
        steps = self._list(rest.pop("then", []), f"{key}.then")
        inner = dataclasses.replace(self, steps=self.steps + len(steps))
        if inner.steps > MAX_STEPS:
            raise ConfigError(
                f"{key}.then makes {inner.steps:,} steps in a row, above the limit of {MAX_STEPS}. "
                "Join some, as one select can do for several."
            )
        entry = FORMATS.get(table["type"])
        call = Call(factory, inner.arguments(factory, rest, key, ("type", "then"), entry=entry))
        for place, step in enumerate(steps):
            call = self._step(call, step, f"{key}.then.{place}")
        return call

    def _step(self, source: Call, table: Any, key: str) -> Call:
        step, rest = self._typed("step", table, key)
        side, also = None, ["type"]
        if step is Source.partition:
            word = rest.pop("side", None)
            if word not in _SIDES:
                found = "missing" if word is None else shown(word)
                raise ConfigError(f'{key}.side is {found}; give "first" (the fraction) or "rest".')
            side, also = _SIDES.index(word), ["type", "side"]
        arguments = self.arguments(step, rest, key, also=also, given=("self", "source"))
        return Call(_derive, {"source": source, "step": step, "side": side, "arguments": arguments})

    def recipe(self, table: Any, key: str) -> Call:
        factory, rest = self._typed("recipe", table, key)
        return Call(factory, self.arguments(factory, rest, key, also=("type",), given=("ops",)))

    def ops(self, tables: Any, key: str) -> list[Any]:
        return [self._op(table, f"{key}.{i}") for i, table in enumerate(self._list(tables, key))]

    def _op(self, table: Any, key: str) -> Any:
        factory, rest = self._typed("op", table, key)
        return self._construct(factory, rest, key, also=("type",))

    def arguments(
        self,
        factory: catalog.Factory,
        table: Any,
        key: str,
        also: collections.abc.Sequence[str] = (),
        given: collections.abc.Sequence[str] = (),
        entry: Format | None = None,
    ) -> dict[str, Any]:
        """Returns `factory`'s arguments. `also` are keys read elsewhere, and `given` not keys.

        `entry` is the factory's line in the table of formats, if it has one.
        """
        table = self._table(table, key)
        known = {name: p for name, p in catalog.parameters(factory).items() if name not in given}
        for name in table:
            if name not in known:
                raise ConfigError(
                    f"{key}.{name} is not an argument of {factory.__name__}. "
                    f"{choices(name, [*known, *also], most=40)}"
                )
        arguments: dict[str, Any] = {}
        for place, (name, (parameter, owner)) in enumerate(known.items()):
            if name in table:
                annotation = catalog.resolve(parameter.annotation, owner)
                # A format's first argument may take many things, but text is a name or a path.
                if entry and place == 0 and Any in _members(annotation):
                    arguments = self._by_name(entry, table[name], "data_dir" in table)
                    annotation = str if arguments else Path | Any
                arguments[name] = self._value(table[name], annotation, f"{key}.{name}")
            elif parameter.default is parameter.empty:
                raise ConfigError(f"{key}.{name} is missing; {factory.__name__} needs it.")
        return arguments

    def _by_name(self, entry: Format, value: Any, has_data_dir: bool) -> dict[str, Any]:
        """Returns the arguments for a dataset's name; none if `value` is no name, but a folder."""
        if not isinstance(value, str):
            return {}
        beside = os.path.join("" if isinstance(value, Typed) else self.folder, value)
        return {} if not has_data_dir and os.path.isdir(beside) else entry.from_name(value) or {}

    def _construct(self, factory: catalog.Factory, table: Table, key: str, **options: Any) -> Any:
        arguments = self.arguments(factory, table, key, **options)
        try:
            return factory(**arguments)
        except (Error, ValueError, TypeError, OverflowError, SyntaxError) as error:
            raise ConfigError(f"{key}: {error}") from None  # NumPy's dtype parser raises the last.

    def _typed(self, kind: str, table: Any, key: str) -> tuple[catalog.Factory, Table]:
        rest = dict(self._table(table, key))
        name = rest.pop("type", None)
        factory = catalog.find(kind, name) if isinstance(name, str) else None
        if factory is None:
            found = "is missing" if name is None else f"is {shown(name)}, which is no {kind}"
            raise ConfigError(
                f"{key}.type {found}. {choices(str(name or ''), catalog.names(kind), most=40)}"
            )
        return factory, rest

    def _table(self, value: Any, key: str) -> Table:
        if not isinstance(value, dict):
            raise ConfigError(f"{key} is {shown(value)}; give a table, as [{key}].")
        return value

    def _list(self, value: Any, key: str) -> list[Any]:
        if not isinstance(value, list):
            raise ConfigError(f"{key} is {shown(value)}; give a list of tables, each [[{key}]].")
        return value

    def _value(self, value: Any, annotation: Any, key: str) -> Any:
        members = _members(annotation)
        origins = list(map(_origin, members))
        if value == _NONE and type(None) in members and str not in members:
            return None
        words = [w for m in members if _origin(m) is typing.Literal for w in typing.get_args(m)]
        if isinstance(value, str) and os.PathLike in origins and value not in words:
            self.paths[key] = self._path(value, key)
            return self.paths[key]
        forms = [(member, form) for member in members if (form := _form(member))]
        kind = str if isinstance(value, str) else type(value)
        failures = []
        for member, (accepted, _) in forms:
            if kind in accepted:
                try:
                    return self._convert(value, member, key)
                except ConfigError as error:
                    failures.append(error)
        if failures:
            raise failures[0]
        if Any in members or object in members:
            return _plain(value, key)
        if not forms:
            raise ConfigError(
                f"{key} takes a Python object, and a config runs no code. Use Python."
            )
        wanted = dict.fromkeys(
            w for m, (_, w) in forms if m is not str or os.PathLike not in origins
        )
        raise ConfigError(f"{key} is {shown(value)}; give {' or '.join(wanted)}.")

    def _convert(self, value: Any, member: Any, key: str) -> Any:
        origin, inner = _origin(member), typing.get_args(member)
        if origin is typing.Literal and value not in inner:
            raise ConfigError(f"{key} is {shown(value)}. {choices(value, map(str, inner))}")
        if origin in _LISTS:
            if origin is not tuple or not inner or inner[-1] is ...:
                inner = (inner[0] if inner else Any,) * len(value)
            if len(inner) != len(value):
                raise ConfigError(f"{key} is {shown(value)}; give a list of {len(inner)}.")
            items = [self._value(item, inner[i], f"{key}.{i}") for i, item in enumerate(value)]
            return tuple(items) if origin is tuple else items
        if origin in _TABLES:
            wanted = inner[1] if inner else Any
            return {k: self._value(item, wanted, f"{key}.{k}") for k, item in value.items()}
        if isinstance(value, dict):
            if origin is Op:
                return self._op(value, key)
            if issubclass(origin, Source):
                return self.source(value, key)
            return self._construct(origin, value, key)
        return _plain(value, key)

    def _path(self, text: str, key: str) -> str:
        if not text or "\0" in text:
            raise ConfigError(f"{key} is {shown(text)}; give a path.")
        is_typed = isinstance(text, Typed)
        written = str(text) if is_typed else self._expanded(text, key)
        path = normalized(written)
        if written.startswith("file://") and not is_typed and not os.path.exists(path):
            path = os.fsdecode(urllib.parse.unquote_to_bytes(os.fsencode(path)))
        if os.path.isabs(path) or not store.of(path).is_local:
            return path
        folder, path = os.getcwd() if is_typed else self.folder, re.sub(r"\A(\./+)+", "", path)
        if glob.has_magic(path) and not os.path.exists(os.path.join(folder, path)):
            folder = globs.escape(folder)
        return os.path.join(folder, path)

    def _expanded(self, text: str, key: str) -> str:
        def look_up(match: re.Match[str]) -> str:
            name = match["named"] or match["braced"]
            if name is None:
                return "$"
            # An empty one counts as unset, or "$DATA/train" would quietly be "/train".
            if not (value := self.variables.get(name)):
                raise ConfigError(
                    f"{key} uses the variable {name}, which is not set. Export it, give the path "
                    f"with --set {key}=PATH, or write $$ for a dollar sign."
                )
            return value

        return string.Template.pattern.sub(look_up, text)


def _plain(value: Any, key: str) -> Any:
    """Returns a value of any type, with its text as plain `str`."""

    def plain(item: Any) -> Any:
        if not isinstance(item, (str, int, float)):
            raise ConfigError(f"{key} is the date or time {item}. Put it in quotes.")
        return str(item) if isinstance(item, str) else item

    return map_values(plain, value)

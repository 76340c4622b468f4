"""A config as plain tables: read from a file, and changed by `key=value`."""

from __future__ import annotations

import datetime
import json
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

from tfinputs.errors import ConfigError, DataError, nesting_depth
from tfinputs.storage import globs, store
from tfinputs.storage.text import decode

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Table = dict[str, Any]

VERSION = 1
MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_KEYS = 50_000  # Each part of a dotted key counts as one.

# An unclosed string matches too, so that no text is scanned twice.
_STRING_OR_COMMENT = re.compile(
    r'"""(?:\\.?|[^\\])*?(?:"{3,5}|\Z)|"(?:\\.|[^"\\\n])*"?'
    r"|'''.*?(?:'{3,5}|\Z)|'[^'\n]*'?|#[^\n]*",
    re.DOTALL,
)


class Typed(str):
    """Text from a command line: as a path, it starts at the working folder and has no variables."""


def read(path: str) -> Table:
    """Returns the tables of a TOML file."""
    try:
        if not store.exists(path):
            raise globs.not_found(path)
        data = store.read_bytes(path, most=MAX_BYTES)
    except DataError as error:
        raise ConfigError(str(error)) from None
    text = re.sub(r"\r\n?", "\n", decode(data, path, ConfigError))
    try:
        return _parse(text)
    except ConfigError as error:
        raise ConfigError(f"{path} {error}") from None
    except ValueError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}. {_advice(text, error)}") from None


def _advice(text: str, error: ValueError) -> str:
    place = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1] if place else ""
    if re.search("[“”‘’\N{NO-BREAK SPACE}]", line):
        return "Retype the line with straight quotes and plain spaces."
    if line.startswith("```"):
        return "Delete the lines of backticks, which were copied with it."
    if "\\" in line:
        return "Put text with backslashes in 'single quotes'."
    return "Correct it; text needs quotes, and true and false are in lower case."


def _parse(text: str) -> Table:
    too_deep = ConfigError(f"is nested more than {MAX_DEPTH} deep, the limit. Flatten it.")
    # The parser takes a kilobyte for each key, and for a dotted one the square of its length.
    keys = 0
    for run in re.finditer(r"([\w \t.-]+)([=\]]?)", _STRING_OR_COMMENT.sub("_", text)):
        if (dots := run[1].count(".")) > MAX_DEPTH:
            raise too_deep
        keys += dots + 1 if run[2] else 0
    if keys > MAX_KEYS:
        raise ConfigError(f"has more than {MAX_KEYS:,} keys, the limit. Use globs, or Python.")
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    if nesting_depth(document) > MAX_DEPTH + 1:  # The document itself is a table.
        raise too_deep
    return document


def map_values(function: Callable[[Any], Any], value: Any) -> Any:
    """Returns nested tables and lists with `function` of each value in them."""
    if isinstance(value, dict):
        return {key: map_values(function, item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(map_values(function, item) for item in value)
    return function(value)


def as_typed(value: Any) -> Any:
    """Returns `value` with all its text marked as coming from a command line."""
    return map_values(lambda item: Typed(item) if isinstance(item, str) else item, value)


def _value_of(text: str) -> Any:
    """Returns an override's value: TOML, or else the text itself, which so needs no quotes."""
    if text in ("True", "False"):
        return text == "True"
    try:
        value = _parse(f"value = {text}")["value"]
    except ValueError:
        return text
    return value if isinstance(value, (str, int, float, list, dict)) else text


def override(document: Table, overrides: Iterable[str]) -> None:
    """Applies each `dotted.key=value` in place. A number steps into a list; `key=` removes."""
    for setting in [overrides] if isinstance(overrides, str) else overrides:
        if not isinstance(setting, str) or "=" not in setting:
            raise ConfigError(f"Cannot set {setting!r}. Write key=value, as in input.seed=1.")
        key, _, text = (part.strip() for part in setting.partition("="))
        assign(document, key, as_typed(_value_of(text)) if text else None)


def assign(document: Table, key: str, value: Any) -> None:
    """Sets a dotted key, or removes it if `value` is None."""
    steps = key.split(".")
    if not all(steps) or len(steps) > MAX_DEPTH:
        raise ConfigError(f"Cannot set {key!r}. Write a dotted key, as in input.seed=1.")
    holder: Any = document
    for depth in range(len(steps) - 1):
        slot = _slot(holder, steps, depth)
        if isinstance(holder, dict) and slot not in holder:
            holder[slot] = [] if steps[depth + 1].isdecimal() else {}
        holder = holder[slot]
    slot = _slot(holder, steps, len(steps) - 1)
    if value is not None:
        holder[slot] = value
    elif isinstance(holder, list) or slot in holder:
        del holder[slot]
    else:
        raise ConfigError(f"Cannot remove {key}, which is not set. Give it a value.")


def _slot(holder: Any, steps: list[str], depth: int) -> Any:
    """Returns the key or index of a step in `holder`. One past a list's end adds an entry."""
    step, place = steps[depth], ".".join(steps[:depth])
    if isinstance(holder, dict):
        return step
    if not isinstance(holder, list):
        raise ConfigError(
            f"Cannot set {'.'.join(steps)}: {place} is {shown(holder)}, not a table. Set {place} "
            "as a whole."
        )
    if not re.fullmatch("[0-9]{1,9}", step) or int(step) > len(holder):
        raise ConfigError(
            f"Cannot set {'.'.join(steps)}: {place} is a list of {len(holder)}. Give a position "
            f"from 0, or {len(holder)} to add an entry."
        )
    if int(step) == len(holder):
        holder.append({})
    return int(step)


def shown(value: Any) -> str:
    """Returns the start of a value as a config would spell it, for a message."""
    if isinstance(value, (datetime.date, datetime.time)):
        return str(value)
    text = printable(json.dumps(value, ensure_ascii=False, separators=(", ", " = "), default=str))
    return text if len(text) <= 60 else f"{text[:57]}..."


def printable(toml: str) -> str:
    """Returns TOML with an escape for each character that a terminal would hide or obey."""
    return "".join(c if c.isprintable() or c == "\n" else f"\\U{ord(c):08X}" for c in toml)

"""A config as plain tables: read from a file, changed by `key=value`, and written as TOML."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterable
from typing import Any

from tfinputs.errors import ConfigError
from tfinputs.storage import globs
from tfinputs.storage.text import decode

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Table = dict[str, Any]

VERSION = 1
MAX_BYTES = 2**20
MAX_DEPTH = 32


class Typed(str):
    """Text from a command line: as a path, it starts at the working folder and has no variables."""


def read(path: str) -> Table:
    """Returns the tables of a TOML file."""
    if not os.path.exists(path):
        raise ConfigError(str(globs.not_found(path)))
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is over {MAX_BYTES:,} bytes, the limit for a config.")
    text = re.sub(r"\r\n?", "\n", decode(data, path, ConfigError))
    try:
        return _parse(text)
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
    try:
        document = tomllib.loads(text)
    except RecursionError:
        document = None
    if document is None or _is_deeper(document, MAX_DEPTH):
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    return document


def _is_deeper(value: Any, limit: int) -> bool:
    if not isinstance(value, (dict, list)):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return limit < 0 or any(_is_deeper(item, limit - 1) for item in inner)


def as_typed(value: Any) -> Any:
    """Returns `value` with all its text marked as coming from a command line."""
    if isinstance(value, dict):
        return {key: as_typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_typed(item) for item in value]
    return Typed(value) if isinstance(value, str) else value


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
            f"Cannot set {'.'.join(steps)}: {place} is {as_toml(holder)}, not a table. Set {place} "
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


def as_toml(value: Any) -> str:
    """Returns a value as inline TOML, in printable characters."""
    if isinstance(value, dict):
        return "{" + ", ".join(as_lines(value)) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ", ".join(map(as_toml, value)) + "]"
    if isinstance(value, str):
        quoted = json.dumps(value, ensure_ascii=False)
        return "".join(c if c.isprintable() else f"\\U{ord(c):08X}" for c in quoted)
    return str(value).lower() if isinstance(value, bool) else str(value)


def as_lines(table: Table) -> list[str]:
    """Returns a table's `key = value` lines."""
    return [f"{_as_key(key)} = {as_toml(value)}" for key, value in table.items()]


def _as_key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else as_toml(key)

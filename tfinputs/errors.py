"""The errors that tfinputs raises, and the pieces that their messages share."""

from __future__ import annotations

import difflib
import numbers
import re
from collections.abc import Iterable

import numpy as np

_SECRETS = re.compile(r"(https?://[^\s?]+)\?\S*[^\s'\".,:;)\]]|(://)[^\s/?]*:[^\s/?]*@")


def without_secrets(text: str) -> str:
    """Returns `text` without the queries and passwords of the URLs in it."""
    return _SECRETS.sub(r"\1\2", text)


class Error(Exception):
    """The base of every error that tfinputs raises."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(without_secrets(arg) if isinstance(arg, str) else arg for arg in args))


class ConfigError(Error, ValueError):
    """An argument, a config or a combination of them cannot work."""


class DataError(Error):
    """The data is missing, is not what was declared, or changed while it was being read."""


class DamageError(DataError):
    """A record or chunk is truncated or corrupt: the one kind that `on_error="skip"` passes."""


def choices(wrong: str, known: Iterable[str], *, most: int = 20) -> str:
    """Returns a sentence that lists the `known` names and suggests the one nearest to `wrong`."""
    names = sorted(known)
    if not names:
        return "There are none."
    listed = ", ".join(map(repr, names[:most]))
    if len(names) > most:
        listed += f" and {len(names) - most} more"
    lowered = {name.lower(): name for name in names}
    nearest = difflib.get_close_matches(str(wrong).lower(), lowered, n=1, cutoff=0.5)
    hint = f"Did you mean {lowered[nearest[0]]!r}? " if nearest else ""
    return f"{hint}The choices are {listed}."


def seems_misspelt(name: str, known: Iterable[str]) -> bool:
    """Returns whether `name` is so like one of the `known` names that that one is meant."""
    return bool(difflib.get_close_matches(name, known, cutoff=0.8))


def check_int(name: str, value: object, *, least: int = 1, most: int | None = None) -> int:
    """Returns `value` as an int, or raises unless it is a whole number from `least` to `most`."""
    if getattr(value, "shape", None) == ():  # A scalar array or variable, of any framework.
        value = np.asarray(value.numpy() if hasattr(value, "numpy") else value).item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ConfigError(f"{name} is {value!r}; give a whole number of at least {least}.")
    if most is not None and int(value) > most:
        raise ConfigError(f"{name} is {int(value):,}, above the limit of {most:,}. Give less.")
    return int(value)


def nesting_depth(value: object) -> int:
    """Returns how deep dicts and lists are nested in `value`. It does not recurse."""
    depth, level = 0, [value]
    while holders := [item for item in level if isinstance(item, (dict, list))]:
        depth += 1
        level = [x for item in holders for x in (item.values() if isinstance(item, dict) else item)]
    return depth


def check_choice(name: str, value: object, known: Iterable[str]) -> None:
    """Raises unless `value` is one of the `known` words."""
    known = list(known)
    if value not in known:
        raise ConfigError(f"{name} is {value!r}. {choices(str(value), known)}")

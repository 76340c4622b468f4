"""The flags that commands declare, and their parsing and help, which are absl's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from absl import flags as absl_flags

from tfinputs.errors import ConfigError, DataError, choices
from tfinputs.storage import store
from tfinputs.storage.paths import absolute
from tfinputs.storage.text import decode

Values = absl_flags.FlagValues

_LARGEST_FLAG_FILE = 2**20


class Flag(NamedTuple):
    """A flag of the `kind` that absl's DEFINE_ functions name, with an integer's bounds."""

    name: str
    kind: str
    help: str
    default: Any = None
    bounds: tuple[int, ...] = ()


JSON = Flag("json", "bool", "Print JSON.", False)
DEBUG = Flag("debug", "bool", "Show tracebacks and all logs.", False)


def defined(flags: Sequence[Flag]) -> Values:
    """Returns `flags` with their defaults, apart from absl's global flags."""
    values = Values()
    for flag in flags:
        define = getattr(absl_flags, f"DEFINE_{flag.kind}")
        define(flag.name, flag.default, flag.help, *flag.bounds, flag_values=values)
    listed = Values()  # A copy, whose help absl does not head with the name of this module.
    listed.append_flag_values(values)
    return listed


def parse(flags: Values, words: Sequence[str]) -> list[str]:
    """Sets `flags` and returns the other words."""
    try:
        return flags(["tfinputs", *_with_flag_files(words)])[1:]
    except absl_flags.UnrecognizedFlagError as error:
        known = [f"--{name}" for name in [*flags, "flagfile"]]
        flag = f"--{error.flagname}"
        raise ConfigError(f"{flag} is not a flag. {choices(flag, known)}") from None
    except (absl_flags.Error, ValueError, DataError) as error:
        raise ConfigError(f"{str(error).removeprefix('ERROR:: ').rstrip('.')}.") from None


def _with_flag_files(words: Sequence[str], within: Sequence[str] = ()) -> Iterator[str]:
    """Yields `words`, and a flag file's lines in its place. absl reads no Windows encoding."""
    rest = iter(words)
    for word in rest:
        name, equals, path = word.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            yield word
        elif (path := absolute(path if equals else next(rest, ""))) not in within:
            text = decode(store.read_bytes(path, most=_LARGEST_FLAG_FILE), path, ConfigError)
            lines = filter(None, map(str.strip, text.splitlines()))
            flags = [line for line in lines if not line.startswith(("#", "//"))]
            yield from _with_flag_files(flags, [*within, path])

"""The flags that commands declare, and their parsing and help, which are absl's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from absl import flags as absl_flags

from tfinputs.errors import ConfigError, choices

Values = absl_flags.FlagValues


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
        words = flags.read_flags_from_files(list(words), force_gnu=True)
        # absl keeps the byte order mark that Windows editors put before a flag file's first line.
        words = [w.removeprefix("\ufeff") for w in words if w != "\ufeff" and w[:2] != "\ufeff#"]
        return flags(["tfinputs", *words])[1:]
    except absl_flags.UnrecognizedFlagError as error:
        known = [f"--{name}" for name in [*flags, "flagfile"]]
        flag = f"--{error.flagname}"
        raise ConfigError(f"{flag} is not a flag. {choices(flag, known)}") from None
    except UnicodeDecodeError:
        raise ConfigError("The flag file is not UTF-8. Save it as UTF-8.") from None
    except (absl_flags.Error, ValueError) as error:
        raise ConfigError(f"{str(error).removeprefix('ERROR:: ').rstrip('.')}.") from None

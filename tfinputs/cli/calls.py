"""The Python that reads what `inspect` was given."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from tfinputs.config.loading import Config
from tfinputs.errors import Error
from tfinputs.sources.formats import FORMATS


class Suggestion(NamedTuple):
    code: str
    arguments: dict[str, Any]  # Those that were guessed.
    doubts: list[str]


def _written(name: str, arguments: dict[str, Any]) -> str:
    def shown(value: Any) -> str:
        return repr(os.fspath(value) if isinstance(value, os.PathLike) else value)

    first, *rest = arguments
    words = [shown(arguments[first]), *(f"{key}={shown(arguments[key])}" for key in rest)]
    return f"tfinputs.{name}({', '.join(words)})"


def suggest(pipeline: Config) -> Suggestion | None:
    """Returns the call of a format. HDF5 that is given only its files has its layout guessed."""
    call = pipeline.source_call
    if call is None or (name := call.factory.__name__) not in FORMATS:
        return None
    if name != "HDF5" or list(call.arguments) != ["paths"]:
        return Suggestion(_written(name, call.arguments), {}, [])
    from tfinputs.sources.hdf5 import guessing

    try:
        arguments, beside, doubts = guessing.guess(call.arguments["paths"])
    except Error as error:
        return Suggestion(_written(name, call.arguments), {}, [f"The layout is unknown. {error}"])
    code = _written(name, arguments)
    del arguments["paths"]
    code += "".join(f".join({_written(name, {'paths': other})})" for other in beside)
    return Suggestion(code, {} if beside else arguments, doubts)

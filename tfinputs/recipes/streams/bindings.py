"""Takes gin's bindings as defaults, where gin is installed, since trax's programs set them."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

_gin = importlib.import_module("gin") if importlib.util.find_spec("gin") else None


def bound(*names: str) -> dict[str, Any]:
    """Returns the arguments that gin has for the functions so named, be they ours or trax's."""
    found: dict[str, Any] = {}
    for name in names:
        with contextlib.suppress(ValueError):  # Nobody has registered that name.
            found |= _gin.get_bindings(name) if _gin else {}
    return found


def configurable(function: F) -> F:
    """Returns `function`, with gin's bindings for the arguments that a call leaves out."""
    parameters = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        defaults = bound(function.__name__.lstrip("_"))
        left_out = {name: defaults[name] for name in defaults.keys() - parameters[: len(arguments)]}
        return function(*arguments, **left_out | keywords)

    return cast(F, call)


def register(*functions: Callable[..., Any]) -> None:
    """Lets gin's files name these functions."""
    # trax registers the same names, and gin refuses a name that could mean two things.
    if _gin and not importlib.util.find_spec("trax"):
        with _gin.unlock_config():
            for function in functions:
                _gin.register(function, module=__package__)

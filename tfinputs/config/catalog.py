"""Everything that a config's `type` can name, and the arguments that each takes.

Only public sources, ops and input functions are here, so a config cannot import a module, reach an
attribute or call anything that writes or downloads.
"""

from __future__ import annotations

import dataclasses
import importlib
import inspect
import sys
import typing
from collections.abc import Callable
from typing import Any

import numpy as np

from tfinputs import ops
from tfinputs.errors import ConfigError
from tfinputs.input_fn import InputFn
from tfinputs.sources.base import Source, check_indices
from tfinputs.sources.formats import FORMATS, source_class
from tfinputs.sources.mixture import Mixture
from tfinputs.storage.paths import Path

Factory = Callable[..., Any]

RECIPES = ("factors", "gan", "grounding", "streams", "video")


def select(
    source: Source,
    *,
    indices: list[int] | None = None,
    without: list[int] | None = None,
    start: int | None = None,
    stop: int | None = None,
    step: int | None = None,
) -> Source:
    """`Source.select`, with a slice spelt out, as TOML has none; or all `without` some."""
    if without is not None and indices is None:
        indices = np.delete(np.arange(len(source)), check_indices(source, without)).tolist()
    elif without is not None:
        raise ConfigError("Give either indices or without.")
    if (indices is None) == ((start, stop, step) == (None, None, None)) or step == 0:
        raise ConfigError("Give either indices, or start, stop and a step other than 0.")
    return source.select(slice(start, stop, step) if indices is None else indices)


def join(
    source: Source, *, other: Source | Path, on: str | list[str] | dict[str, str] | None = None
) -> Source:
    """`Source.join`, where a table is a source."""
    return source.join(other, on=on)


STEPS: dict[str, Factory] = {
    "balance": Source.balance,
    "join": join,
    "cache": Source.cache,
    "pack": Source.pack,
    "partition": Source.partition,
    "patches": Source.patches,
    "predecode": Source.predecode,
    "select": select,
    "tiles": Source.tiles,
    "windows": Source.windows,
    "with_origin": Source.with_origin,
}


def find(kind: str, name: str) -> Factory | None:
    """Returns the "source", "op", "recipe" or "step" called `name`, importing only its module."""
    family, dot, _ = name.partition(".")
    if dot:
        return _of_recipe(kind, family).get(name) if family in RECIPES else None
    return source_class(name) if kind == "source" and name in FORMATS else _built_in(kind).get(name)


def names(kind: str) -> list[str]:
    """Returns all that `find` knows of one kind."""
    own = [*(FORMATS if kind == "source" else ()), *_built_in(kind)]
    return [*own, *(name for family in RECIPES for name in _of_recipe(kind, family))]


def _built_in(kind: str) -> dict[str, Factory]:
    if kind == "op":
        public = {name: getattr(ops, name) for name in ops.__all__}
        return {name: op for name, op in public.items() if _kind_of(op) == "op"}
    if kind == "source":
        return {"Mixture": Mixture}
    return STEPS if kind == "step" else {}


def _of_recipe(kind: str, family: str) -> dict[str, Factory]:
    module = importlib.import_module(f"tfinputs.recipes.{family}")
    public = {f"{family}.{name}": getattr(module, name) for name in module.__all__}
    return {name: value for name, value in public.items() if _kind_of(value) == kind}


def _kind_of(value: Any) -> str | None:
    made = value
    if inspect.isfunction(value):
        made = resolve(value.__annotations__.get("return", Any), value)
    if not is_class(made):
        return None
    if issubclass(made, Source):
        return "source"
    if issubclass(made, InputFn):
        return "recipe"
    is_op = dataclasses.is_dataclass(value) and "__call__" in dir(value)
    return "op" if is_op else None


def is_class(value: Any) -> bool:
    """Returns whether `value` is a class. In Python 3.10, `list[int]` passes for one too."""
    return isinstance(value, type) and typing.get_origin(value) is None and value is not Any


def parameters(factory: Factory) -> dict[str, tuple[inspect.Parameter, Factory]]:
    """Returns each argument and whose it is. A recipe's `**options` are those of InputFn."""
    found: dict[str, tuple[inspect.Parameter, Factory]] = {}
    for name, parameter in inspect.signature(factory).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD and _kind_of(factory) == "recipe":
            inherited = parameters(InputFn)
            del inherited["source"]
            found = {**inherited, **found}
        elif name.startswith("_"):
            continue
        elif parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            found[name] = parameter, factory
    return found


def resolve(annotation: Any, owner: Factory) -> Any:
    """Returns the type that one of `owner`'s annotations names."""
    if annotation is inspect.Parameter.empty:
        return Any
    namespace: dict[str, Any] = {}
    for definer in reversed(getattr(owner, "__mro__", [owner])):  # Fields can be inherited.
        namespace.update(vars(sys.modules[definer.__module__]))
    namespace.pop("tf", None)  # Looking inside it would import TensorFlow.

    def holder() -> None: ...

    holder.__annotations__ = {"value": annotation}
    try:
        return typing.get_type_hints(holder, namespace)["value"]
    except NameError:  # TensorFlow's, or for type checkers alone: the constructor checks the value.
        return Any

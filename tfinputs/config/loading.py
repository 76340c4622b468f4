"""A whole config: checked at once, and built only as far as it is used."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping

from tfinputs.config import catalog, document
from tfinputs.config.document import VERSION, Table, shown
from tfinputs.config.values import Call, Converter
from tfinputs.errors import ConfigError, choices
from tfinputs.input_fn import InputFn
from tfinputs.sources.base import Source
from tfinputs.storage.paths import Path, absolute, normalized

_KEYS = ("version", "source", "input", "ops", "recipe")


class Config:
    """The source and the input function of a config. Making one checks keys and opens no data."""

    def __init__(self, tables: Table, *, folder: str, variables: Mapping[str, str]) -> None:
        _check_outline(tables)
        self.tables = tables
        converter = Converter(folder, variables)
        self.source_call: Call | None = None  # A recipe has none, as it builds its own source.
        if "recipe" in tables:
            call = converter.recipe(tables["recipe"], "recipe")
            factory, arguments = call.factory, call.arguments
            if "ops" in tables and "ops" not in catalog.parameters(factory):
                raise ConfigError(f"The recipe {factory.__name__} takes no ops. Remove [[ops]].")
        else:
            self.source_call = converter.source(tables["source"], "source")
            factory = InputFn
            table = tables.get("input", {})
            arguments = converter.arguments(factory, table, "input", given=("source", "ops"))
            arguments["source"] = self.source_call
        if "ops" in tables:
            arguments["ops"] = converter.ops(tables["ops"], "ops")
        self.call = Call(factory, arguments)
        self.paths = converter.paths

    @classmethod
    def from_file(
        cls,
        path: Path,
        overrides: Iterable[str] = (),
        *,
        given: Table | None = None,
        variables: Mapping[str, str] = os.environ,
    ) -> Config:
        """Reads a config. `given` are arguments of its source or recipe, from a command line."""
        path = normalized(path)
        tables = document.read(path)
        try:
            table = "recipe" if "recipe" in tables else "source"
            for name, value in (given or {}).items():
                document.assign(tables, f"{table}.{name}", document.as_typed(value))
            document.override(tables, overrides)
            return cls(tables, folder=os.path.dirname(absolute(path)), variables=variables)
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None

    @functools.cached_property
    def source(self) -> Source:
        return self.input_fn.source if self.source_call is None else self.source_call.built

    @property
    def input_fn(self) -> InputFn:
        return self.call.built


def _check_outline(tables: Table) -> None:
    version = tables.get("version")
    # First, as a later version may well have keys that this one lacks.
    if version is not None and str(version) not in (f"{VERSION}", f"{VERSION}.0"):
        raise ConfigError(
            f"version is {shown(version)}, but this tfinputs reads version {VERSION}. "
            f"Write `version = {VERSION}`, or upgrade tfinputs for a later one."
        )
    for key in tables:
        if key not in _KEYS:
            raise ConfigError(f"{key} is not a key of a config. {_where_it_goes(key)}")
    if version is None:
        raise ConfigError(f"version is missing. Make `version = {VERSION}` the first line.")
    if "recipe" in tables and (extra := [key for key in ("source", "input") if key in tables]):
        raise ConfigError(
            f"A recipe is a whole input function, so [{extra[0]}] cannot stand beside [recipe]. "
            "Give its arguments under [recipe]."
        )
    if "recipe" not in tables and "source" not in tables:
        raise ConfigError("There is no data. Add a [source] or a [recipe] table.")


def _where_it_goes(key: str) -> str:
    if key in catalog.parameters(InputFn):
        return f"Did you mean 'input.{key}', or 'recipe.{key}' for a recipe?"
    return choices(key, _KEYS)

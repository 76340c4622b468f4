"""A user's Python function of each example, as a source."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs import hashing
from tfinputs.errors import ConfigError, DataError
from tfinputs.sources import base, inference
from tfinputs.sources.base import Derived, Example, Source
from tfinputs.spec import Arrays, Batch, Feature, Spec


@dataclasses.dataclass(frozen=True, eq=False)
class Computed(Derived):
    """A source whose `read` does all the work, its parent's decoding included."""

    @property
    def stored_spec(self) -> Spec:
        return self.spec

    def decode(self, batch: Batch) -> Batch:
        return batch

    def _decodes(self) -> bool:
        return False


def _wants_rng(function: Callable[..., Any]) -> bool:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # A built-in.
        return False
    if len(parameters) < 2 or parameters[1].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
        return False
    return parameters[1].default is inspect.Parameter.empty or parameters[1].name == "rng"


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Mapped(Computed):
    """See `Source.map`."""

    function: Callable[..., Example]
    features: Mapping[str, Feature] | None = None
    cache_key: str | None = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise ConfigError(f"map was given {self.function!r}; give a function of an example.")
        self.spec  # noqa: B018 (a broken function is an error now)

    @functools.cached_property
    def spec(self) -> Spec:
        if self.features is not None:
            return inference.declared(self.features, self._describe())
        indices = inference.sample_indices(len(self))
        return inference.infer(self._results(indices, hashing.fold(0, indices)), self._describe())

    def _where(self, index: int) -> str:
        return f"Example {index} of {self._describe()}"

    def _results(self, indices: np.ndarray, seeds: np.ndarray) -> list[Arrays]:
        examples = base.examples(self.source, indices, hashing.fold(seeds, -3))
        wants_rng = _wants_rng(self.function)
        own_seeds = hashing.fold(seeds, -4).view(np.uint64).tolist()
        results = []
        for index, example, seed in zip(indices.tolist(), examples, own_seeds, strict=True):
            rng = [np.random.Generator(np.random.PCG64(seed))] if wants_rng else []
            try:
                result = self.function(example, *rng)
            except Exception as error:
                raise DataError(f"{self._where(index)}: the function raised {error!r}.") from error
            results.append(inference.flattened(result, functools.partial(self._where, index)))
        return results

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        indices = base.check_indices(self, indices)
        results = self._results(indices, seeds)
        return inference.dense(self.spec, results, lambda row: self._where(indices[row]))

    def fingerprint(self) -> str:
        # Results may differ in their last bits between machines, so they are not hashed.
        return f"{self.source.fingerprint()}.map({self.cache_key or ''})"

    def _describe(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"{self.source._describe()}.map({name})"

    def _identity(self) -> Any:
        whole = self.source._identity()
        return None if whole is None or self.cache_key is None else [whole, self.cache_key]

    def _groups(self) -> tuple[Sequence[Any], Sequence[float]] | None:
        return self.source._groups()


def require_unweighted(source: Source, action: str) -> None:
    if source._groups() is not None:
        raise ConfigError(
            f"To {action} {source._describe()} would lose its weights. Do that to each source "
            "first, and mix the results."
        )

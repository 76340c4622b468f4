"""A user's Python function of each example, as a source."""

from __future__ import annotations

import copy
import dataclasses
import functools
import hashlib
import inspect
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs import hashing
from tfinputs.errors import ConfigError, DamageError, DataError
from tfinputs.sources import base, inference, numbering, user_code
from tfinputs.sources.base import Example, Source
from tfinputs.sources.wrapper import Computed
from tfinputs.spec import STRING, Arrays, Feature, Spec


def _wants_rng(function: Callable[..., Any]) -> bool:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # A built-in.
        return False
    if len(parameters) < 2 or parameters[1].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
        return False
    return parameters[1].default is inspect.Parameter.empty or parameters[1].name == "rng"


def _alike(first: Arrays, second: Arrays) -> bool:
    """Returns whether two results are equal, but for the last bits of floats."""

    def equal(a: np.ndarray, b: np.ndarray) -> bool:
        if a.shape == b.shape and a.dtype.kind == b.dtype.kind == "f":
            return np.allclose(a, b, rtol=1e-4, atol=1e-6, equal_nan=True)
        return a.shape == b.shape and bool(np.all((a == b) | (a != a)))

    return first.keys() == second.keys() and all(equal(first[n], second[n]) for n in first)


def _share_memory(first: Any, second: Any) -> bool:
    """Returns whether two results of a function, or any of their members, are one buffer."""
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return np.may_share_memory(first, second)
    if first is second:  # Python also shares small integers and strings, which cannot change.
        return not np.isscalar(first)
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return any(_share_memory(value, second.get(name)) for name, value in first.items())
    return isinstance(first, tuple) and any(map(_share_memory, first, second))


def _passed_on(
    names: Sequence[str], examples: Sequence[Example], results: Sequence[Arrays]
) -> dict[str, str]:
    """Returns, for each feature of the results that holds one of `names` unchanged, that name."""
    found: dict[str, str] = {}
    for new, old in itertools.product(results[0] if results else (), names):
        if all(
            new in result and _drawn_from(result[new], np.asarray(example[old]))
            for example, result in zip(examples, results, strict=True)
        ):
            found[new] = old if new == old else found.get(new, old)
    return found


def _drawn_from(new: np.ndarray, old: np.ndarray) -> bool:
    """Returns whether `new` is `old`, or that list of ids cut or extended."""
    if STRING in (new.dtype, old.dtype):
        return False
    if new.ndim == old.ndim == 1 and len(new) != len(old):
        return bool(np.isin(new, old).all() or np.isin(old, new).all())
    return new.size == old.size and np.array_equal(new.reshape(-1), old.reshape(-1))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Mapped(Computed):
    """See `Source.map`. The function is tried on samples at construction."""

    function: Callable[..., Example]
    features: Mapping[str, Feature] | None = None
    cache_key: str | None = None
    training_only: bool = False

    _spec: Spec = dataclasses.field(init=False, repr=False)
    _former_names: dict[str, str] = dataclasses.field(init=False, repr=False)
    _reuses_buffer: bool = dataclasses.field(init=False, repr=False)
    _function_digest: str = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise ConfigError(f"map was given {self.function!r}; give a function of an example.")
        if self.training_only and self.features not in (None, self.source.spec):
            raise ConfigError("With training_only, map keeps its source's spec. Leave `spec` out.")
        code = self.cache_key is not None and user_code.description(self.function)
        examples, results = self._try_samples()
        if self.training_only:
            spec = self.source.spec
            inference.dense(spec, results, self._sample_of_training_only, inferred=False)
        elif self.features is not None:
            spec = inference.declared(self.features, str(self))
        else:
            spec = inference.infer(results, str(self))
        # Two functions may be given one cache_key. Their code or their results tell them apart.
        facts = [code, repr(spec), code and list(map(inference.checksum, results))]
        vars(self).update(
            _spec=spec,
            _former_names=_passed_on(numbering.numbered(self.source), examples, results),
            _function_digest=hashlib.sha256(json.dumps(facts).encode()).hexdigest(),
        )

    def _sample_of_training_only(self, row: int) -> str:
        return f"With training_only, a function must keep the spec. A result of {self}"

    def _samples(self, indices: np.ndarray) -> list[tuple[int, Example, int]]:
        """Returns the index, example and seed of each of these rows that is not damaged."""
        try:
            examples, seeds = self._arguments(indices, hashing.fold(0, indices))
        except DamageError:  # The job itself raises or skips, when it comes to such a row.
            if len(indices) == 1:
                return []
            found = [sample for index in indices for sample in self._samples(np.array([index]))]
            if not found:
                raise
            return found
        return list(zip(indices.tolist(), examples, seeds, strict=True))

    def _try_samples(self) -> tuple[list[Example], list[Arrays]]:
        """Returns samples and their results, or raises if the function does not repeat them."""
        function, wants_rng = user_code.GlobalDraws(self.function), _wants_rng(self.function)
        examples, results, differs, reuses_buffer = [], [], False, False
        for index, example, seed in self._samples(inference.sample_indices(len(self))):
            call = functools.partial(self._call, function, index, seed=seed if wants_rng else None)
            try:
                with user_code.one_at_a_time(self.traits.resources, always=True):
                    result = self._flattened(first := call(copy.deepcopy(example)), index)
                    again = self._flattened(second := call(copy.deepcopy(example)), index)
            except DataError:
                if self.features is None:  # Else no result is needed yet, and the job will raise.
                    raise
                continue
            differs |= not _alike(result, again)
            reuses_buffer |= _share_memory(first, second)
            examples.append(example)
            results.append(result)
        vars(self).update(_reuses_buffer=reuses_buffer)
        if differs or function.in_every_call:
            raise ConfigError(
                f"{self} gives other results for the same example, or draws from a "
                "global random generator, so hosts, evaluations and resumed jobs would disagree. "
                "Write it as function(example, rng), and draw only from that NumPy generator."
            )
        return examples, results

    @property
    def spec(self) -> Spec:
        return self._spec

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The source's, but class names and vocabularies only for features that keep their ids."""
        if self.training_only:
            return self.source.metadata
        return numbering.renamed(self.source, self._former_names)

    def numberings(self) -> dict[str, Any]:
        known = self.source.numberings()
        return {new: known[old] for new, old in self._former_names.items() if old in known}

    def _where(self, index: int) -> str:
        return f"Example {index} of {self}"

    def _arguments(self, indices: np.ndarray, seeds: np.ndarray) -> tuple[list[Example], list[Any]]:
        """Returns the source's examples, and the seed of each one's `rng`."""
        examples = base.examples(
            self.source.spec, base.load(self.source, indices, hashing.fold(seeds, -3))
        )
        return examples, hashing.fold(seeds, -4).view(np.uint64).tolist()

    def _call(self, function: Any, index: int, example: Example, seed: int | None) -> Any:
        rng = [] if seed is None else [np.random.Generator(np.random.PCG64(seed))]
        try:
            return function(example, *rng)
        except Exception as error:
            raise DataError(f"{self._where(index)}: the function raised {error!r}.") from error

    def _flattened(self, result: Any, index: int) -> Arrays:
        return inference.flattened(result, functools.partial(self._where, index))

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        indices = base.check_indices(self, indices)
        examples, own_seeds = self._arguments(indices, seeds)
        wants_rng, results = _wants_rng(self.function), []
        with user_code.one_at_a_time(self.traits.resources, always=self._reuses_buffer):
            for index, example, seed in zip(indices.tolist(), examples, own_seeds, strict=True):
                result = self._call(self.function, index, example, seed if wants_rng else None)
                results.append(self._flattened(result, index))
        inferred = self.features is None and not self.training_only
        return inference.dense(
            self.spec, results, lambda row: self._where(indices[row]), inferred=inferred
        )

    def for_evaluation(self) -> Source:
        return self.source.for_evaluation() if self.training_only else super().for_evaluation()

    def fingerprint(self) -> str:
        # Results may differ in their last bits between machines, so they are not hashed.
        name = "map_in_training" if self.training_only else "map"
        return f"{self.source.fingerprint()}.{name}({self.cache_key or ''})"

    def __str__(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"{self.source}.map({name})"

    def cache_identity(self) -> Any:
        if self.cache_key is None or (whole := self.source.cache_identity()) is None:
            return None
        return [whole, self.cache_key, self._function_digest]

    def weighted_groups(self) -> tuple[Sequence[Any], Sequence[float]] | None:
        return self.source.weighted_groups()


def require_unweighted(source: Source, action: str) -> None:
    if source.weighted_groups() is not None:
        raise ConfigError(
            f"To {action} {source} would lose its weights. Do that to each source "
            "first, and mix the results."
        )

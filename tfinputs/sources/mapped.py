"""A user's Python function of each example, as a source."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import inspect
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tfinputs import hashing
from tfinputs._process import check_cancelled
from tfinputs.account import charged
from tfinputs.dense import missing, sizing
from tfinputs.dense.arrays import join
from tfinputs.errors import ConfigError, DamageError, DataError
from tfinputs.sources import (
    base,
    cells,
    function_identity,
    inference,
    numbering,
    scan,
    user_code,
    workers,
)
from tfinputs.sources.base import Example, Source
from tfinputs.sources.wrapper import Computed, decoding_in_read
from tfinputs.spec import STRING, Arrays, Feature, Spec

_SEEDS = "_seeds"
_PADDING = 2**20  # Up to this many padded values cost less than splitting a batch to avoid them.


def _wants_rng(function: Callable[..., Any]) -> bool:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # A built-in.
        return False
    if len(parameters) < 2 or parameters[1].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
        return False
    return parameters[1].default is inspect.Parameter.empty or parameters[1].name == "rng"


def _share_memory(first: Any, second: Any) -> bool:
    """Returns whether two results of a function, or any of their members, are one buffer."""
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return np.may_share_memory(first, second)
    if first is second:  # Python also shares small integers and strings, which cannot change.
        return not np.isscalar(first)
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return any(_share_memory(value, second.get(name)) for name, value in first.items())
    return isinstance(first, tuple) and any(map(_share_memory, first, second))


def _drawn_from(new: np.ndarray, old: np.ndarray) -> bool:
    """Returns whether `new` is `old`, or that list of ids cut or extended."""
    if STRING in (new.dtype, old.dtype):
        return False
    if new.ndim == old.ndim == 1 and len(new) != len(old):
        return bool(np.isin(new, old).all() or np.isin(old, new).all())
    return new.size == old.size and np.array_equal(new.reshape(-1), old.reshape(-1))


def _inputs(source: Source, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
    """Returns decoded rows, with the seed of each one's `rng`."""
    batch = base.load(source, indices, hashing.fold(seeds, -3))
    return {**batch, _SEEDS: hashing.fold(seeds, -4).view(np.uint64)}


def _unseeded(source: Source, then: Callable[[np.ndarray, Arrays], Arrays]) -> scan.Read:
    """Like `damage.loader`, but gives the indices and their `_inputs` to `then`."""
    source = decoding_in_read(source, skipping=True)
    return lambda indices: then(indices, _inputs(source, indices, hashing.fold(0, indices)))


@dataclasses.dataclass(frozen=True)
class _Mapping:
    """The function with all that its calls need. Worker processes get this, and not the source."""

    function: Callable[..., Example]
    wants_rng: bool
    results: user_code.Results
    source_spec: Spec
    spec: Spec = dataclasses.field(default_factory=dict)
    layout: cells.Layout | None = None  # If given, a call returns cells and not a batch.

    def arguments(self, indices: np.ndarray, batch: Arrays) -> list[tuple[int, Example, int]]:
        """Returns the index, the example and the seed for `rng` of each row."""
        examples = base.examples(self.source_spec, batch)
        return list(zip(indices.tolist(), examples, batch[_SEEDS].tolist(), strict=True))

    def result(self, index: int, example: Example, seed: int) -> tuple[Any, Arrays]:
        """Returns what the function gives, and a flat copy of that."""
        check_cancelled()
        where = self.results.where
        rng = [np.random.Generator(np.random.PCG64(seed))] if self.wants_rng else []
        try:
            result = self.function(example, *rng)
        except Exception as error:
            raise DataError(f"{where(index)}: the function raised {error!r}.") from error
        return result, inference.flattened(result, lambda: where(index))

    def __call__(self, indices: np.ndarray, batch: Arrays, lock: Any) -> Arrays:
        arguments = self.arguments(indices, batch)
        with lock:
            results = [self.result(*each)[1] for each in arguments]
        if self.layout:
            return self._cells(self.layout, indices, results)
        return self.results.dense(self.spec, indices, results)

    def _cells(self, layout: cells.Layout, indices: np.ndarray, results: list[Arrays]) -> Arrays:
        """Returns the "data" and "sizes" of cells, in halves if one long row would pad the rest."""
        sizes = [sum(array.size for array in each.values()) for each in results]
        if max(sizes) * len(sizes) > 4 * sum(sizes) + _PADDING:
            halves = slice(len(sizes) // 2), slice(len(sizes) // 2, None)
            return join([self._cells(layout, indices[half], results[half]) for half in halves])
        return layout.encode_batch(self.results.dense(self.spec, indices, results))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Mapped(Computed):
    """See `Source.map`. The function is tried on samples at construction."""

    function: Callable[..., Example]
    features: Mapping[str, Feature] | None = None
    cache_key: str | None = None
    training_only: bool = False

    _former_names: dict[str, str] = dataclasses.field(init=False, repr=False)
    _job: _Mapping = dataclasses.field(init=False, repr=False)
    _run: workers.Runner = dataclasses.field(init=False, repr=False)
    _row_bytes: int = dataclasses.field(init=False, repr=False)
    _opaque: str | None = dataclasses.field(init=False, repr=False)
    _function_digest: str = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise ConfigError(f"map was given {self.function!r}; give a function of an example.")
        if self.training_only and self.features not in (None, self.source.spec):
            raise ConfigError("With training_only, map keeps its source's spec. Leave `spec` out.")
        base.check_nesting(self)
        code = None if self.cache_key is None else function_identity.of(self.function)
        spec = self.source.spec
        results = user_code.Results(
            "Example", str(self), spec if self.training_only else self.features
        )
        mapping = _Mapping(self.function, _wants_rng(self.function), results, spec)
        sketches, checksums, reuses_buffer = self._try(mapping)
        if not self.training_only:
            spec = missing.after_map(results.spec(sketches), spec, sketches)
        job = dataclasses.replace(mapping, spec=spec)
        # Two functions may be given one cache_key. Their code or their results tell them apart.
        facts = json.dumps([code, repr(spec), checksums])
        vars(self).update(
            _job=job,
            _opaque=code and code.opaque,
            _run=workers.Runner(job, self.traits.resources, str(self), always_lock=reuses_buffer),
            _function_digest=hashlib.sha256(facts.encode()).hexdigest(),
        )

    def _samples(self, mapping: _Mapping) -> Iterator[tuple[int, Example, int]]:
        """Yields the arguments of each sample. The job raises or skips those that are damaged."""
        indices, damaged = inference.sample_indices(len(self)), 0
        read = _unseeded(self.source, lambda _, inputs: inputs)
        for these, batch in scan.chunks(self.source, indices=indices, read=read, parallel=False):
            if not isinstance(batch, DamageError):
                yield from mapping.arguments(these, batch)
            elif (damaged := damaged + 1) == len(indices):
                raise batch

    def _try(self, mapping: _Mapping) -> tuple[list[Arrays], list[int], bool]:
        """Calls the function twice on each sample, and raises if it does not repeat itself.

        Returns sketches and checksums of the results, and whether two were the same memory. Notes
        the size of the largest sample, and the numbered features that the function passes on.
        """
        watched = user_code.GlobalDraws(self.function)
        call = dataclasses.replace(mapping, function=watched).result
        sketches, checksums, pairs = [], [], None
        differs, reuses_buffer, row_bytes = False, False, 0
        lock = user_code.one_at_a_time(self.traits.resources, always=True)
        wrong = f"With training_only, a function must keep the spec. A result of {self}"
        for index, example, seed in self._samples(mapping):
            row_bytes = max(row_bytes, sizing.nbytes(example.values()))
            try:
                with lock:
                    first, result = call(index, copy.deepcopy(example), seed)
                    second, again = call(index, copy.deepcopy(example), seed)
            except DataError:
                if self.features is None:  # Else no result is needed yet, and the job will raise.
                    raise
                continue
            differs |= not user_code.alike(result, again)
            reuses_buffer |= _share_memory(first, second)
            if self.training_only:
                inference.dense(self.source.spec, [result], lambda _: wrong, inferred=False)
            if pairs is None:
                pairs = list(itertools.product(result, numbering.numbered(self.source)))
            pairs = [
                (new, old)
                for new, old in pairs
                if new in result and _drawn_from(result[new], np.asarray(example[old]))
            ]
            sketches.append(inference.sketch(result))
            checksums.append(self.cache_key is not None and inference.checksum(result))
        if differs or watched.in_every_call:
            raise ConfigError(
                f"{self} gives other results for the same example, or draws from a "
                "global random generator, so hosts, evaluations and resumed jobs would disagree. "
                "Write it as function(example, rng), and draw only from that NumPy generator."
            )
        former: dict[str, str] = {}
        for new, old in pairs or ():
            former[new] = old if new == old else former.get(new, old)
        vars(self).update(_former_names=former, _row_bytes=row_bytes)
        return sketches, checksums, reuses_buffer

    @property
    def spec(self) -> Spec:
        return self._job.spec

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The source's, but class names and vocabularies only for features that keep their ids."""
        if self.training_only:
            return self.source.metadata
        return numbering.renamed(self.source, self._former_names)

    def numberings(self) -> dict[str, Any]:
        known = self.source.numberings()
        return {new: known[old] for new, old in self._former_names.items() if old in known}

    def encoder(self, layout: cells.Layout, processes: int) -> scan.Read:
        """Returns a function from indices to the results as `layout` stores them, for `cache`."""
        run = self._run.with_job(dataclasses.replace(self._job, layout=layout), processes)
        return _unseeded(self.source, run)

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        indices = base.check_indices(self, indices)
        # In chunks, as the results may be far smaller than the examples that they are made from.
        rows, parts = sizing.rows_per_chunk(self._row_bytes), []
        for start in range(0, len(indices) or 1, rows):
            these = indices[start : start + rows]
            inputs = _inputs(self.source, these, seeds[start : start + rows])
            with charged("map"):
                parts.append(self._run(these, inputs))
        return join(parts)

    def for_evaluation(self) -> Source:
        return self.source.for_evaluation() if self.training_only else super().for_evaluation()

    def fingerprint(self) -> str:
        # Results may differ in their last bits between machines, so they are not hashed.
        name = "map_in_training" if self.training_only else "map"
        return f"{self.source.fingerprint()}.{name}({self.cache_key or ''})"

    def __str__(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"{self.source}.map({name})"

    def check_cacheable(self) -> None:
        """Raises unless each example has one result, and the function can be told from others."""
        if self.training_only or _wants_rng(self.function):
            raise ConfigError(
                f"{self} takes an rng or is training_only, and cache() would repeat one result in "
                "every epoch. Call cache() before that map."
            )
        if self.source.cache_identity() is None:  # The results will not outlive this process.
            return
        if self.cache_key is None:
            raise ConfigError(
                f"To keep the results of {self} for the next run, name this version of the "
                "function, as in map(function, cache_key='v1')."
            )
        if self._opaque:
            raise ConfigError(
                f"{self} uses a {self._opaque}, whose contents cannot be compared with those of "
                "an earlier run. Make it on first use, in a function with @functools.cache."
            )

    def cache_identity(self) -> Any:
        if self.cache_key is None or (whole := self.source.cache_identity()) is None:
            return None
        return [whole, self.cache_key, self._function_digest]


def require_unweighted(source: Source, action: str) -> None:
    if source.weighted_groups() is not None:
        raise ConfigError(
            f"To {action} {source} would lose its weights. Do that to each source "
            "first, and mix the results."
        )

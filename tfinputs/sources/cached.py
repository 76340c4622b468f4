"""`cache`: the examples of a source, computed once and then read from where they are kept."""

from __future__ import annotations

import copy
import dataclasses
import functools
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tfinputs import hashing
from tfinputs._process import PerProcess, log
from tfinputs.dense import flat
from tfinputs.errors import ConfigError, DamageError, Error
from tfinputs.resources import thread_count
from tfinputs.sources import base, cells, scan, user_code
from tfinputs.sources.base import Source, Traits
from tfinputs.sources.damage import loader
from tfinputs.sources.mapped import Mapped
from tfinputs.sources.wrapper import Computed
from tfinputs.spec import STRING, Arrays, Spec
from tfinputs.storage.row_store import RowStore

_SAMPLES = 8
_PATIENCE = 4.0  # A function that would take more seconds than this goes to worker processes.
_MOST_PROCESSES = 16


def _encoder(source: Source, layout: cells.Layout) -> scan.Read:
    """Returns a function from indices to the "data" and "sizes" of their cells.

    Unless its `Resources` say where to run, a `map` moves to worker processes once it proves slow.
    """
    if not isinstance(source, Mapped):
        load = loader(source)
        return lambda at: layout.encode_batch(load(at))
    resources = source.traits.resources
    here = source.encoder(layout, resources.processes)
    count = min(thread_count(resources), _MOST_PROCESSES)
    if resources.processes or resources.threads or count == 1:
        return here
    began, done, workers = time.monotonic(), 0, PerProcess[scan.Read]()

    def encode(indices: np.ndarray) -> Arrays:
        nonlocal done, count
        done, spent = done + len(indices), time.monotonic() - began
        if count and spent > _PATIENCE / 4 and spent * len(source) > _PATIENCE * done:
            try:
                return workers.get(lambda: source.encoder(layout, count))(indices)
            except DamageError:
                raise
            except Error as error:  # If the workers were not the cause, it is raised again here.
                result, count = here(indices), 0
                log.warning("%s Going on in this process.", error)
                return result
        return here(indices)

    return encode


def stored_rows(source: Source, encode: scan.Read, cell_count: int) -> Iterator[tuple[Any, Any]]:
    """Yields the "data" and "sizes" that `encode` gives, for a `RowStore`. Damage is absent."""
    for _, rows in scan.chunks(source, read=encode):
        if isinstance(rows, DamageError):
            yield b"", np.full((1, cell_count), -1)
        else:
            yield rows["data"], rows["sizes"]


def _produce(source: Source, layout: cells.Layout) -> Iterator[tuple[Any, Any]]:
    return stored_rows(source, _encoder(source, layout), layout.cells)


def check_repeatable(source: Source) -> None:
    """Raises for a source whose examples are drawn at random, or may be another function's."""
    for child in getattr(source, "children", ()):
        check_repeatable(child)
    if isinstance(source, Mapped):
        source.check_cacheable()
    elif source.for_evaluation() is not source or _follows_seeds(source):
        raise ConfigError(
            f"{source} draws at random, and cache() would repeat one draw in every epoch. Cache "
            "what it is made from."
        )


def _follows_seeds(source: Source) -> bool:
    if source.traits.stored:
        return False
    indices = np.arange(min(len(source), _SAMPLES))
    try:
        first, second = (source.read(indices, hashing.fold(key, indices)) for key in (0, 1))
    except DamageError:
        return False
    return not user_code.alike(first, second)


@dataclasses.dataclass(frozen=True, eq=False)
class Precomputed(Computed):
    """An example for each of `source`, made once and kept in a `RowStore`.

    A subclass sets the three fields. Its `read` raises the cause for a row that is absent.
    """

    _spec: Spec = dataclasses.field(init=False, repr=False)
    _layout: cells.Layout = dataclasses.field(init=False, repr=False)
    _store: RowStore = dataclasses.field(init=False, repr=False)

    @property
    def spec(self) -> Spec:
        return self._spec

    @property
    def traits(self) -> Traits:
        # The system keeps the file's pages in memory, so a second copy there would gain little.
        return Traits(stored=True, in_memory=True, resources=self.source.traits.resources)

    def with_spec(self, spec: Spec) -> Source:
        """Returns a source that reads the same store as other features."""
        twin = copy.copy(self)
        vars(twin).update(_spec=spec)
        return twin

    def narrowed(self, names: Sequence[str]) -> Source:
        return self.with_spec({n: f for n, f in self._spec.items() if n in names} or self._spec)

    def check_intact(self) -> None:
        if (first := self._store.first_absent) is not None:
            self.read(np.array([first]), np.zeros(1, np.int64))


@dataclasses.dataclass(frozen=True, eq=False)
class Cached(Precomputed):
    """See `Source.cache`. A damaged example is not kept: each read of it asks the source again."""

    def __post_init__(self) -> None:
        source, layout = self.source, cells.Layout(self.source.spec)
        check_repeatable(source)
        identity = source.cache_identity()
        store = RowStore(
            source.traits.resources,
            None if identity is None else ["cache", cells.VERSION, identity, repr(source.spec)],
            functools.partial(_produce, source, layout),
            name=str(source),
            advice="Narrower types take less, and only data from files is kept on disk.",
            count=len(source),
        )
        vars(self).update(_spec=source.spec, _layout=layout, _store=store)
        base.check_nesting(self)
        len(store)  # It is built now, and not while a job waits for its first batch.

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        buffer, starts, sizes = self._store.read(indices := base.check_indices(self, indices))
        if (sizes < 0).any():
            loader(self.source)(indices[sizes[:, 0] < 0])  # Raises, unless the fault has passed.
            return loader(self.source)(indices)
        return self._layout.decode(self._spec, buffer, starts, sizes)

    def _step_bytes(self, name: str) -> int:
        feature = self._spec[name]
        return flat.values_per_step(feature) * feature.dtype.itemsize

    def reads_pieces(self, name: str) -> bool:
        """Returns whether `lengths` and `pieces` work for a feature."""
        is_numeric = self._spec[name].dtype != STRING and self._step_bytes(name) > 0
        return is_numeric and self._store.first_absent is None

    def lengths(self, name: str, indices: np.ndarray) -> np.ndarray:
        """Returns the size of a feature's first axis in some examples, without reading them."""
        cell, step = self._layout.first_cells[name], self._step_bytes(name)
        return self._store.locate(indices)[1][:, cell] // step

    def pieces(self, name: str, indices: np.ndarray, skips: Any, sizes: np.ndarray) -> np.ndarray:
        """Returns `[skip : skip + size]` of a feature of each example, joined along that axis."""
        feature, step = self._spec[name], self._step_bytes(name)
        offsets = self._store.locate(indices)[0][:, self._layout.first_cells[name]]
        data = self._store.gather(offsets + skips * step, sizes * step)
        return data.view(feature.dtype).reshape(-1, *feature.shape[1:])

    def span(self, name: str, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray | None:
        """Returns ranges of all examples' values end to end, if they are stored that way."""
        if self._layout.cells > 1:
            return None
        feature, step = self._spec[name], self._step_bytes(name)
        data = self._store.gather(starts * step, sizes * step)
        return data.view(feature.dtype).reshape(-1, *feature.shape[1:])

    def fingerprint(self) -> str:
        return self.source.fingerprint()

    def cache_identity(self) -> Any:
        return self.source.cache_identity()

    def __str__(self) -> str:
        return f"{self.source}.cache()"

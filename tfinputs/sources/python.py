"""Users' own Python objects as sources: indexable ones, and generators."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from tfinputs._process import callback, check_cancelled
from tfinputs._tf import marked, tf
from tfinputs.dense import sizing, tensors
from tfinputs.errors import ConfigError, DamageError, DataError, Error
from tfinputs.resources import Resources
from tfinputs.sources import base, fingerprint, inference, user_code, workers
from tfinputs.sources.base import Example, Origin, Source, Traits
from tfinputs.sources.stream_parts import Parts
from tfinputs.sources.user_code import Features, Results
from tfinputs.spec import Arrays, Batch, Spec, with_lengths

_CHUNK_ROWS = 64  # The most that a generator hands to TensorFlow at a time.
_CHUNKS_HELD = 8  # TensorFlow reads ahead, so this many chunks share `sizing.CHUNK_BYTES`.
_GENERATOR_SAMPLES = 256
_CHECKED_EVERY = 61  # After those samples, one example in so many is compared between passes.


@dataclasses.dataclass
class _Items:
    """Reads the items of an `Indexable`. Worker processes get this, and not the source."""

    data: Any
    results: Results
    spec: Spec = dataclasses.field(default_factory=dict)
    draws: bool = False  # Whether an item has been seen to draw from a global generator.

    def _item(self, index: int) -> Arrays:
        check_cancelled()
        try:
            item = self.data[index]
        except Error:
            raise
        except Exception as error:
            raise DataError(f"{self.results.where(index)} raised {error!r}.") from error
        return self.results.flat(index, item)

    def items(self, indices: list[int], seeds: list[int]) -> list[Arrays]:
        if self.draws:
            return user_code.seeded(self._item, indices, seeds)
        return list(map(self._item, indices))

    def samples(self, size: int, repeatable: bool) -> Iterator[Arrays]:
        """Yields some items, and raises if one is random in a way that seeding does not reach."""
        for index in inference.sample_indices(size).tolist():
            with contextlib.suppress(DamageError):  # The job itself raises it, or skips the row.
                if not repeatable:
                    yield self._item(index)
                    continue
                watched = user_code.GlobalDraws(self._item)
                pair = [watched(index), watched(index)]
                if watched.in_every_call:
                    self.draws = True
                    pair = self.items([index] * 2, [index] * 2)
                if not user_code.alike(*pair):
                    raise ConfigError(
                        f"{self.results.where(index)} differs from one read to the next, so hosts, "
                        "evaluations and resumed jobs would disagree. Draw from `random`, "
                        "`numpy.random` or `torch`, which are seeded for each row, or in "
                        "source.map(function(example, rng)); or accept it with repeatable=False."
                    )
                yield pair[0]

    def __call__(self, indices: np.ndarray, batch: Arrays, lock: Any) -> Arrays:
        with lock:
            items = self.items(indices.tolist(), batch["seeds"].tolist())
        return self.results.dense(self.spec, indices, items)


@dataclasses.dataclass(frozen=True, eq=False)
class Indexable(Source):
    """An object with `__len__` and `__getitem__`, such as a PyTorch dataset.

    It is read by one thread at a time; for an object that is thread-safe, pass
    `Resources(threads=n)`, and for one that holds the GIL, `Resources(processes=n)`. If it draws
    from `random`, `numpy.random` or `torch`, it runs in a worker process, seeded for each row.

    Attributes:
        data: Its items are dicts, tuples or single arrays.
        features: Names for a tuple's members, or a spec in place of the one inferred from samples.
        repeatable: False accepts items that are random in any other way, and seeds nothing.
    """

    data: Any
    _: dataclasses.KW_ONLY
    features: Features = None
    repeatable: bool = True
    resources: Resources = dataclasses.field(default_factory=Resources)

    _run: workers.Runner = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        sized = hasattr(self.data, "__len__") or getattr(self.data, "shape", None)
        if not (sized and hasattr(self.data, "__getitem__")):
            raise ConfigError(
                f"A {type(self.data).__name__} lacks __len__ or __getitem__. For something that "
                "can only be iterated, use tfinputs.Generator."
            )
        items = _Items(self.data, Results("Item", str(self), self.features))
        with user_code.one_at_a_time(self.resources):
            items.spec = items.results.spec(items.samples(len(self), self.repeatable))
        resources = self.resources
        if items.draws:  # Here, the program's other threads would draw from the same generators.
            resources = dataclasses.replace(resources, processes=resources.processes or 1)
        try:
            run = workers.Runner(items, resources, str(self))
        except ConfigError as error:
            if self.resources.processes:
                raise
            raise ConfigError(
                f"{self} draws from a global generator, which can be seeded for each row only in a "
                "worker process, but it does not pickle. Open its files on first use, or pass "
                "repeatable=False to accept items that a resumed job does not repeat."
            ) from error
        vars(self).update(spec=items.spec, _run=run)

    def __len__(self) -> int:
        # Some arrays, such as Zarr's, have only a shape.
        return len(self.data) if hasattr(self.data, "__len__") else int(self.data.shape[0])

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        return self._run(base.check_indices(self, indices), {"seeds": seeds.astype(np.uint64)})

    def fingerprint(self) -> str:
        return "indexable"  # Its items may be random, so only its length and spec are compared.

    def __str__(self) -> str:
        return f"Indexable({type(self.data).__name__})"

    def row_origins(self, indices: np.ndarray) -> list[Origin]:
        if hasattr(self.data, "row_origins"):  # A source, or a recipe's dataset.
            return self.data.row_origins(indices)
        return [Origin(id(self.data), np.arange(len(indices)), indices)]


@dataclasses.dataclass(frozen=True, eq=False)
class Generator(Source):
    """A function that returns a new iterator of the same finite sequence each time it is called.

    It is always streamed, inside this process. Counting its examples takes one pass.

    Attributes:
        make_iterator: Its items are dicts, tuples or single arrays.
        features: Names for a tuple's members, or a spec in place of the one inferred from the
            first 256 examples.
    """

    make_iterator: Callable[[], Iterable[Any]]
    _: dataclasses.KW_ONLY
    features: Features = None

    _results: Results = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not callable(self.make_iterator):
            raise ConfigError(
                "Generator needs a function that makes a new iterator for each epoch, not a "
                f"{type(self.make_iterator).__name__}. Pass `read_rows`, not `read_rows()`."
            )
        first, second = self.make_iterator(), self.make_iterator()
        if first is second and isinstance(first, Iterator):
            raise ConfigError(
                f"{self} returns the same iterator at each call, so later epochs would "
                "be empty. Make the iterator inside the function."
            )
        vars(self).update(_results=Results("Item", str(self), self.features))
        for _ in range(2):  # A second pass that differs is an error now.
            samples = list(map(inference.sketch, self._flat(0, _GENERATOR_SAMPLES)))
        vars(self).update(spec=self._results.spec(samples), traits=Traits(streamed=True))

    def _check_repeats(self, index: int, item: Any) -> None:
        """Raises if an earlier pass had another item here, as hosts share a pass by position."""
        checksum = inference.checksum(self._results.flat(index, item))
        if vars(self).setdefault("_checksums", {}).setdefault(index, checksum) != checksum:
            raise DataError(
                f"{self._results.where(index)} differs from one pass to the next. Each call must "
                "yield the same examples in the same order: leave shuffling to InputFn, and random "
                "changes to its ops."
            )

    def _items(self) -> Iterator[Any]:
        count = 0
        try:
            for item in self.make_iterator():
                check_cancelled()
                if count < _GENERATOR_SAMPLES or count % _CHECKED_EVERY == 0:
                    self._check_repeats(count, item)
                yield item
                count += 1
        except Error:
            raise
        except Exception as error:
            raise DataError(f"{self._results.where(count)} raised {error!r}.") from error
        expected = vars(self).setdefault("_count", count)
        if count != expected or not count:
            before = f" after {expected} in an earlier pass" if expected else ""
            raise DataError(
                f"{self} yielded {count} examples{before}. Each call must return a new "
                "iterator of the same, non-empty sequence."
            )

    def _flat(self, start: int, stop: int | None) -> Iterator[Arrays]:
        for index, item in enumerate(itertools.islice(self._items(), start, stop), start):
            yield self._results.flat(index, item)

    def _chunks(self, start: int, stop: int | None, results: Results) -> Iterator[Arrays]:
        """Yields a range of the examples as dense batches."""
        examples = self._flat(start, stop)
        while True:
            chunk, size = [], 0
            for example in itertools.islice(examples, _CHUNK_ROWS):
                chunk.append(example)
                size += sizing.nbytes(example.values())
                if size * _CHUNKS_HELD >= sizing.CHUNK_BYTES:
                    break
            if not chunk:
                return
            yield results.dense(self.spec, range(start, start + len(chunk)), chunk)
            start += len(chunk)

    def __iter__(self) -> Iterator[Example]:
        for example in self._flat(0, None):
            yield {name: array[()] for name, array in example.items()}

    def __len__(self) -> int:
        return vars(self).get("_count") or sum(1 for _ in self._items())

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> NoReturn:
        self.check_intact()

    def check_intact(self) -> NoReturn:  # Only indexed reading asks.
        raise ConfigError(
            f"{self} can only be streamed, but this needs rows by index. Use "
            "tfinputs.Indexable(list(make_iterator())), or write it once with tfinputs.convert."
        )

    def fingerprint(self) -> str:
        rounding = dataclasses.replace(self._results, features=self.spec)
        return fingerprint.of_runs([lambda: self._chunks(0, fingerprint.RUN_ROWS, rounding)])

    def __str__(self) -> str:
        return f"Generator({getattr(self.make_iterator, '__name__', 'function')})"

    def stream_parts(self) -> Parts:
        return _GeneratorParts(self)


@dataclasses.dataclass(frozen=True)
class _GeneratorParts(Parts):
    source: Generator

    @property
    def sizes(self) -> Sequence[int]:
        return [1]

    def counts(self, parts: Sequence[int]) -> list[int]:
        return [len(self.source) for _ in parts]

    def _chunks(self, skip: int, take: int) -> Iterator[Arrays]:
        source, start = self.source, int(skip)
        stop = None if take < 0 else start + int(take)
        chunks = source._chunks(start, stop, source._results)
        try:
            while True:
                with callback():
                    batch = next(chunks, None)
                if batch is None:
                    break
                yield batch
                start += len(next(iter(batch.values())))
            if take > 0 and start < skip + take:
                raise DataError(f"{source} ended early, after {start} examples.")
        except Error as error:
            raise ValueError(marked(str(error))) from None

    def rows(self, part: tf.Tensor, skip: tf.Tensor, take: tf.Tensor) -> tf.data.Dataset:
        signature = {
            name: tf.TensorSpec([None, *feature.shape], tf.as_dtype(feature.dtype))
            for name, feature in with_lengths(self.source.spec).items()
        }
        return tf.data.Dataset.from_generator(
            self._chunks, output_signature=signature, args=(skip, take)
        )

    def parse(self, rows: Any) -> Batch:
        # Rows still carry the padding of the chunks they came in.
        return tensors.trimmed(self.source.spec, rows)

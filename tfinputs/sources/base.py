"""The Source protocol."""

from __future__ import annotations

import abc
import collections
import dataclasses
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfinputs import hashing
from tfinputs._tf import call_on_cpu
from tfinputs.dense.arrays import unstack
from tfinputs.errors import ConfigError, DamageError, choices
from tfinputs.resources import Resources
from tfinputs.sources import fingerprint
from tfinputs.sources.parts import PartTable
from tfinputs.sources.stream_parts import Parts
from tfinputs.spec import Arrays, Batch, Feature, Spec
from tfinputs.storage.paths import private_repr

Example = dict[str, Any]

# Limits on sources that are made of sources. Every call recurses through all that lie under it.
_DEEPEST = 100
_MOST_SOURCES = 10**6


if TYPE_CHECKING:
    from tfinputs.storage.index import Index

    _overridable = property
else:

    class _overridable:
        """Like `property`, but a subclass may also assign it, or make it a dataclass field."""

        def __init__(self, default):
            self._default = default

        def __get__(self, instance, owner=None):
            if instance is None:  # Or a dataclass would take this object for the field's default.
                raise AttributeError(f"{self._default.__name__} belongs to each instance.")
            return self._default(instance)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Traits:
    """What a source tells the pipeline about how to read it well. They never change its rows.

    Attributes:
        stored: `read` only fetches rows, quickly and whatever the seeds. Several batches are then
            read in one call, small data is kept in memory, and `Blocks` reads whole blocks.
        in_memory: The rows are in memory already, so that keeping them gains nothing.
        remote: Each row may cost a request, so batches are read singly, and several at once.
        concurrent: `read` fetches all its rows at once, so `Blocks` asks it for many together.
        streamed: `read="auto"` should stream `stream_parts()`, and not read by index.
        deterministic_decode: `decode` draws nothing at random, so decoded rows may be kept.
        resources: The limits on memory, threads and the cache.
    """

    stored: bool = False
    in_memory: bool = False
    remote: bool = False
    concurrent: bool = False
    streamed: bool = False
    deterministic_decode: bool = False
    resources: Resources = dataclasses.field(default_factory=Resources)


class Origin(NamedTuple):
    """Says that, of some examples, the one at `positions[i]` is made from `rows[i]` of `data`."""

    data: Any  # A source, or a key that is equal for the same data.
    positions: np.ndarray
    rows: np.ndarray


class Source(abc.ABC):
    """Examples that can be read by index. Subclass it for a format of your own.

    Define `__len__`, `spec` and `read`. If part of the work is better done in TensorFlow, also
    define `stored_spec` and `decode`. The specs and `metadata` may be attributes or properties.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        has_paths = "Path" in str(list(map(inspect.get_annotations, cls.__mro__)))
        if has_paths and "__repr__" not in vars(cls) and cls.__module__.startswith("tfinputs."):
            cls.__repr__ = private_repr  # type: ignore[method-assign]

    @abc.abstractmethod
    def __len__(self) -> int:
        """Returns the number of examples."""

    @_overridable
    def spec(self) -> Spec:
        """Each feature of one example, after `decode`."""
        raise ConfigError(
            f"{type(self).__name__} has no spec. Set self.spec to a dict of tfinputs.Feature."
        )

    @abc.abstractmethod
    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        """Returns the rows at int64 `indices` (any order, with repeats) as a dense batch.

        The batch has the features of `stored_spec`, and `_length_x` for each `x` that varies.
        Whatever is random in a row must come from its int64 seed. Several threads call at once.
        """

    @_overridable
    def metadata(self) -> Mapping[str, Any]:
        """What the data says about itself: attributes, class names and the like."""
        return {}

    @_overridable
    def stored_spec(self) -> Spec:
        """Each feature of one example as `read` returns it."""
        return self.spec

    def decode(self, batch: Batch) -> Batch:
        """Turns what `read` returned, now tensors, into a dense batch of `spec`."""
        return batch

    def for_evaluation(self) -> Source:
        """Returns the source that evaluation reads: the same rows, with random choices fixed."""
        return self

    def fingerprint(self) -> str:
        """Returns text that changes with the data but not with its place, for resume states.

        By default, a hash of 1,024 rows from 16 places, or of all rows if there are no more.
        """
        return fingerprint.of_source(self)

    def __getitem__(self, index: int) -> Example:
        """Returns one decoded example in NumPy, without padding. For a look, not for a loop."""
        position = operator.index(index)
        if not -len(self) <= position < len(self):
            raise IndexError(f"{position} is outside a source of {len(self)} examples.")
        indices = np.array([position % len(self)])
        return examples(self.spec, load(self, indices, hashing.fold(0, indices)))[0]

    def __iter__(self) -> Iterator[Example]:
        """Yields every decoded example in stored order."""
        from tfinputs.sources import scan

        for _, batch in scan.chunks(self, parallel=False):
            if isinstance(batch, DamageError):
                raise batch
            yield from examples(self.spec, batch)

    def select(self, indices: Any) -> Source:
        """Returns the examples at `indices`: numbers, a slice, a range or a boolean mask."""
        from tfinputs.sources import subset

        return subset.Subset(self, indices=indices)

    def partition(
        self,
        fraction: float,
        *,
        seed: int = 0,
        group: str | Sequence[Any] | None = None,
        stratify: str | Sequence[Any] | None = None,
        hash: str | Sequence[Any] | None = None,
    ) -> tuple[Source, Source]:
        """Returns a random `fraction` of the examples and the rest, the same in every process.

        Examples stay on one side if they share a value of `group`: a feature's name, or a value
        for each example. So do those that are made from one stored row or one episode.
        `stratify` cuts each of its values in proportion, as nearly as the groups allow. `hash` is
        a group whose side depends on its value alone, so that the data may grow.
        """
        from tfinputs.sources import partition

        return partition.partition(self, fraction, seed, group, stratify, hash)

    def with_origin(self) -> Source:
        """Adds "origin/file" (its name), "origin/part" and "origin/row" (in that part)."""
        from tfinputs.sources import join

        return join.with_origin(self)

    def join(
        self, other: Any, *, on: str | Sequence[str] | Mapping[str, str] | None = None
    ) -> Source:
        """Adds the features of `other`: a source, a dict of columns or the path of a CSV file.

        Examples are matched by position, or by the features `on`. A dict gives, for each of
        those, its name in `other`.
        """
        from tfinputs.sources import join

        return join.join(self, other, on)

    def windows(
        self,
        offsets: Mapping[str, int | Sequence[int] | Mapping[str, Any]],
        *,
        stride: int = 1,
        pad: str | None = None,
        across: bool | str = False,
    ) -> Source:
        """Returns an example for every `stride`-th row, with features of the rows about it.

        A list of `offsets` adds a first axis to a feature, one offset adds none, and
        `{"of": "image", "at": 8}` makes a new feature. No window leaves its part, unless `across`.
        Those that do not fit are left out, or with `pad` "edge" or "zero" gain `_valid_x`.
        """
        from tfinputs.sources import windows

        return windows.windows(self, offsets, stride, pad, across)

    def patches(
        self,
        keys: str | Sequence[str],
        *,
        size: Sequence[int],
        count: int = 1,
        foreground: str | None = None,
        axes: Sequence[int] | None = None,
    ) -> Source:
        """Returns `count` random boxes of each example, anew in each epoch, with their "corner".

        The features `keys` are cut along their last axes, or `axes`. A third of the boxes lie
        about a nonzero value of `foreground`.
        """
        from tfinputs.sources.patches import Patches

        return Patches(self, keys=keys, size=size, axes=axes, count=count, foreground=foreground)

    def tiles(
        self,
        keys: str | Sequence[str],
        *,
        size: Sequence[int],
        stride: Sequence[int] | None = None,
        axes: Sequence[int] | None = None,
    ) -> Source:
        """Like `patches`, but on a grid whose last box on each axis is flush with the edge."""
        from tfinputs.sources.patches import Tiles

        return Tiles(self, keys=keys, size=size, axes=axes, stride=stride)

    def filter(
        self, keep: Callable[[Example], Any], *, features: Sequence[str] | None = None
    ) -> Source:
        """Returns the examples for which `keep(example)` is true. Reads the data once, now.

        Name the `features` that `keep` needs, and the others are not read.
        """
        from tfinputs.sources import subset

        return subset.filtered(self, keep, features)

    def map(
        self,
        function: Callable[..., Example],
        *,
        spec: Mapping[str, Feature] | None = None,
        cache_key: str | None = None,
        training_only: bool = False,
    ) -> Source:
        """Returns `function(example)` or `function(example, rng)` of each example, in Python.

        `rng` is a `numpy.random.Generator` made from the row's seed. Without `spec`, it is
        inferred from samples. `cache_key` names this version of the function, so that lengths
        measured for buckets or packing can be kept for the next run. Evaluation leaves out a
        function that is `training_only`, which must therefore keep the spec.
        """
        from tfinputs.sources import mapped

        return mapped.Mapped(
            self, function=function, features=spec, cache_key=cache_key, training_only=training_only
        )

    def balance(self, key: str) -> Source:
        """Returns a source from which training draws every value of `key` equally often."""
        from tfinputs.sources import mixture

        return mixture.Balanced(self, key=key)

    def cache(self) -> Source:
        """Returns the same examples, computed once, now, and kept in the cache folder.

        A `map` under it needs a `cache_key`, and takes no `rng`. Data in memory stays in memory.
        """
        from tfinputs.sources import cached

        return cached.Cached(self)

    def predecode(self, key: str, *, short_side: int | None = None) -> Source:
        """Returns the examples with the image files `key` as RGB pixels, decoded once, now.

        They are kept in memory if they fit, and else in the cache folder. With `short_side`, larger
        images are shrunk to it. A crop that resizes reads only the lines that it needs.
        """
        from tfinputs.sources.images import predecoded

        return predecoded.Predecoded(self, key=key, short_side=short_side)

    def pack(
        self, lengths: int | Mapping[str, int], *, overlong: str = "error", split: bool = False
    ) -> Source:
        """Returns rows of fixed `lengths`, by feature name, that each hold several sequences.

        One number serves for every feature whose first axis varies. A feature `x` gains
        `x_segment_ids` (from 1; 0 is padding) and `x_positions`. An example that fits no row is an
        error, or with `overlong="drop"` is counted and left out. With `split`, the examples are
        laid end to end and cut where rows end, so that only the last row is padded.
        """
        from tfinputs.sources import packed

        kind = packed.PackedEndToEnd if split else packed.Packed
        return kind(self, lengths=lengths, overlong=overlong)

    def vocabulary(self, key: str | Sequence[str], *, size: int | None = None) -> Any:
        """Returns the `size` commonest values of a feature, commonest first, for `ops.Lookup`.

        For a list of names, it returns a dict of such lists. Reads the data once, now.
        """
        from tfinputs.sources import vocabulary

        return vocabulary.vocabulary(self, key, size)

    # The members below are optional. They make a source faster, or let it do more.

    @_overridable
    def traits(self) -> Traits:
        """How best to read this source."""
        return Traits(resources=getattr(self, "resources", None) or Resources())

    def __str__(self) -> str:
        """Returns a short name for messages."""
        return type(self).__name__

    def check_intact(self) -> None:
        """Raises DamageError for damage that is known without reading rows, such as a cut file."""
        return None

    def check_full_shuffle(self) -> None:
        """Raises ConfigError if training on single rows at random would be too slow or dear."""
        return None

    def cache_identity(self) -> Any:
        """Returns JSON that changes whenever the rows do, to key a cache by; None if unknown."""
        return None

    def narrowed(self, names: Sequence[str]) -> Source:
        """Returns a source of at least the features `names`, as cheap to read as it can be."""
        return self

    def with_raw(self, name: str, feature: Feature) -> Source | None:
        """Returns this source with the bytes `name` read as the array `feature`, if that is faster
        than decoding them afterwards."""
        return None

    def with_encoded_images(self) -> tuple[Source, Spec]:
        """Returns this source with its JPEGs and PNGs left as bytes, and what those decode to."""
        return self, {}

    def stream_parts(self) -> Parts | None:
        """Returns the means of streamed reading, if there are any."""
        return None

    def storage_layout(self) -> dict[str, Any]:
        """Returns what `inspect` and `check` show of the storage, such as "files" and "notes"."""
        return {}

    @property
    def decodes(self) -> bool:
        """Returns whether `decode` does anything. If not, rows can be had without TensorFlow."""
        return type(self).decode is not Source.decode

    def weighted_groups(self) -> tuple[Sequence[Any], Sequence[float]] | None:
        """Returns groups of indices and their weights, if training is to draw from them so."""
        return None

    def row_origins(self, indices: np.ndarray) -> list[Origin]:
        """Returns what the examples at `indices` are made from, which a partition must not cut."""
        return [Origin(self, np.arange(len(indices)), indices)]

    def part_table(self) -> PartTable:
        """Returns the files, episodes or volumes that the rows lie in. By default there is one."""
        return PartTable(np.array([0, len(self)]))

    def unrolled(self) -> Source:
        """Returns the rows that `windows` takes: the steps, if each example is a whole episode."""
        return self

    def shapes(self, name: str, indices: np.ndarray) -> np.ndarray | None:
        """Returns a feature's shape in each of some examples, if that takes no reading."""
        return None

    def read_boxes(
        self, name: str, indices: np.ndarray, corners: np.ndarray, sizes: np.ndarray
    ) -> Sequence[np.ndarray] | None:
        """Returns a box of a feature from each of some examples, if the rest need not be read.

        `corners` and `sizes` have a row for each index, and a column for each of its axes.
        """
        return None

    def confined_to(self, indices: np.ndarray) -> Source:
        """Returns this source such that the examples at `indices` draw partners only among them."""
        return self

    def shared_index(self) -> Index | None:
        """Returns the index of this source's own files, whether or not one has been written."""
        return None

    def index_sections(self) -> Iterable[tuple[str, Any, int | None]]:
        """Reads the files, and yields for `tfinputs.index` a kind, arrays and their file's number.

        It must not rely on an earlier index.
        """
        return ()

    def unwritten_rows(self) -> Iterable[tuple[int, str]] | None:
        """Returns, for `check`, each file's first row that was never written, and what shows it.

        None: there is no way to tell, or no need.
        """
        return None

    def numberings(self) -> dict[str, Any]:
        """Returns, by feature, what its integers stand for, where `metadata` does not say.

        A mixture needs its sources' values to be equal.
        """
        return {}


def check_indices(source: Source, indices: Any) -> np.ndarray:
    """Returns `indices` as an int64 vector, or raises if one lies outside `source`."""
    array = np.asarray(indices)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ConfigError(
            f"Indices into {source} are {array.dtype} of shape {array.shape}; give a "
            "list of whole numbers."
        )
    if array.size and (array.min() < 0 or array.max() >= len(source)):
        wrong = array[(array < 0) | (array >= len(source))][0]
        raise ConfigError(
            f"Index {wrong} is outside {source}, which has {len(source):,} examples. "
            f"Give indices from 0 to {len(source) - 1}."
        )
    return array.astype(np.int64, copy=False)


def check_nesting(source: Source) -> None:
    """Raises if absurdly many sources lie under `source`. One reached twice counts twice."""
    level, depth, total = [(source, 1)], 0, 0
    while level:
        found: dict[int, Source] = {}
        paths: collections.Counter[int] = collections.Counter()
        for parent, count in level:
            for child in getattr(parent, "children", ()):
                found[id(child)] = child
                paths[id(child)] += count
        level = [(found[key], count) for key, count in paths.items()]
        depth, total = depth + bool(level), total + paths.total()
        if depth > _DEEPEST or total > _MOST_SOURCES:
            raise ConfigError(
                f"Sources may be nested {_DEEPEST} deep, and {_MOST_SOURCES:,} may be combined. "
                "Give all the sources to one Mixture, and join several functions in one map."
            )


def require_feature(source: Source, name: str, needed_by: str) -> Feature:
    if name not in source.spec:
        raise ConfigError(
            f"{needed_by} needs the feature {name!r}, which {source} lacks. "
            f"{choices(name, source.spec)}"
        )
    return source.spec[name]


def load(source: Source, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
    """Returns a decoded dense batch in NumPy, using TensorFlow only if the source decodes."""
    stored = source.read(indices, seeds)
    if not source.decodes:
        return stored
    return call_on_cpu(source.decode, stored)


def examples(spec: Spec, batch: Arrays) -> list[Example]:
    """Returns the examples of a dense batch, without padding. The caller may edit them in place."""
    # Copied, because a source may return its own arrays, or read-only ones.
    batch = {name: np.array(rows) for name, rows in batch.items()}
    columns = [unstack(name, feature, batch) for name, feature in spec.items()]
    return [dict(zip(spec, row, strict=True)) for row in zip(*columns, strict=True)]

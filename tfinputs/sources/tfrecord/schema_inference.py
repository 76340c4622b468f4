"""Infers a schema from records spread over the data. Needs no TensorFlow for local files."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from tfinputs import hashing
from tfinputs._process import parallel_map
from tfinputs.errors import ConfigError, DamageError, DataError, choices, seems_misspelt
from tfinputs.sources.damage import damaged_rows
from tfinputs.sources.inference import sample_indices
from tfinputs.sources.tfrecord import framing, parse_numpy, schema, wire
from tfinputs.sources.tfrecord.records import Payloads, Records
from tfinputs.sources.tfrecord.schema import Field
from tfinputs.sources.tfrecord.shards import Shard
from tfinputs.spec import Arrays, Feature

Wanted = Mapping[str, Feature | str | None]

_SEARCH = 100_000, 2**26  # Records and bytes to look at for a wanted name that the samples lack.
_MOST_BYTES = 2**26  # Large records may overrun a sample's bytes up to this, to be enough.
_BAD_SAMPLES = 16
_STREAMED_FILES = 8
_STREAMED_FACTOR = 4  # More bytes are read from streams, since only their starts can be.


@dataclasses.dataclass(frozen=True)
class Samples:
    """Some records, and the file and number of each in words."""

    payloads: Payloads
    places: Sequence[str]

    def only(self, kept: np.ndarray) -> Samples:
        """Returns those records for which `kept` is true."""
        data, starts, ends = self.payloads
        places = list(itertools.compress(self.places, kept))
        return Samples(Payloads(data, starts[kept], ends[kept]), places)

    def parsed(self, fields: Sequence[Field]) -> Arrays:
        parser = parse_numpy.ExampleParser(fields, closed=False)
        return parser.parse(self.payloads, self.places.__getitem__)


def _spread(size: int, count: int) -> np.ndarray:
    """Returns about `count` indices, in short runs at uneven distances."""
    if size <= count:
        return np.arange(size)
    starts = sample_indices(size)
    return np.unique((starts[:, None] + np.arange(max(count // len(starts), 1))) % size)


def _by_index(records: Records, count: int, size: int) -> Samples:
    index = records.index
    indices = _spread(len(records), min(count, size * len(records) // int(index.bounds[-1])))
    indices = np.setdiff1d(indices, index.damaged)
    indices = indices[:: 1 + index.sizes(indices).sum() // max(_MOST_BYTES, 2 * size)]
    try:
        payloads = records.sampled(indices)
    except DamageError:  # For the job itself to raise or skip.
        damaged = damaged_rows(records, indices, hashing.fold(0, indices))
        indices = np.delete(indices, list(damaged))
        payloads = records.payloads(indices)
    return Samples(payloads, list(map(records.where, indices)))


def _from_starts(records: Records, count: int, size: int) -> Samples:
    shards = [shard for shard in records.shards if not shard.empty]
    chosen = np.unique(np.linspace(0, len(shards) - 1, _STREAMED_FILES).astype(int))

    def of_one(shard: Shard) -> Samples:
        block = shard.start(_STREAMED_FACTOR * size // len(chosen))
        first = framing.claimed_length(block) + framing.OVERHEAD
        most = framing.MAX_RECORD if shard is shards[0] else _MOST_BYTES // len(chosen)
        if framing.is_header(block) and len(block) < first <= most:
            block = shard.start(first)
        frames = framing.scan(lambda at, n: block[at : at + n], lambda: len(block), shard.path)
        numbers = np.setdiff1d(_spread(len(frames.ends), count // len(chosen)), list(frames.faults))
        bounds = np.concatenate([[0], frames.ends])
        starts, ends = bounds[numbers] + framing.HEADER, bounds[numbers + 1] - framing.FOOTER
        payloads = Payloads(np.frombuffer(block, np.uint8), starts, ends)
        samples = Samples(payloads, [f"{shard.path}, record {number}" for number in numbers])
        return samples.only(~payloads.corrupt())

    parts = parallel_map(of_one, [shards[i] for i in chosen], len(chosen))
    payloads = Payloads.of([record for part in parts for record in part.payloads.as_bytes()])
    return Samples(payloads, [place for part in parts for place in part.places])


def samples_of(records: Records, count: int = 2048, size: int = 2**22) -> Samples:
    """Returns about `count` intact records, or fewer if they would take far over `size` bytes."""
    samples = (_by_index if records.is_at_hand else _from_starts)(records, count, size)
    if not samples.places:
        records.check_intact()
        records.payloads(np.arange(1))  # Raises, with the place and the cause.
        raise DataError(f"No intact record was found in {records}. Check the files.")
    return samples


class _Missing(Exception):
    """A wanted name is in none of the samples."""


def _fields(
    entries: wire.Entries, places: Sequence[str], wanted: Wanted | None, owner: str
) -> list[Field]:
    keys = entries.keys()
    numbers = entries.numbered(keys)
    names = {key.decode(errors="replace"): number for number, key in enumerate(keys)}
    if not names:
        raise DataError(f"The records of {owner} have no features. Check what wrote them.")
    values_of, fields = entries.by_key(numbers), []
    counts, list_counts = (np.bincount(numbers + 1, each)[1:] for each in (None, entries.in_list))
    for name, feature in (wanted or dict.fromkeys(names)).items():
        stored_as = feature if isinstance(feature, str) else None
        key = name if stored_as is None else stored_as
        if key not in names:
            # With a default it may be absent throughout, unless it looks like a slip of the pen.
            unread = names.keys() - (wanted or {}).keys()
            is_optional = isinstance(feature, Feature) and feature.default is not None
            if is_optional and not seems_misspelt(key, unread):
                fields.append(Field(name, cast(Feature, feature), False, inferred=False))
                continue
            raise _Missing(f"{owner} has no feature {key!r}. {choices(key, names)}")
        if name.startswith("_"):
            raise DataError(
                f"{owner} has the feature {name!r}, but names that start with '_' are reserved. "
                f"Name the others in `features`, or rename it with features={{'new': {name!r}}}."
            )
        in_list = bool(list_counts[names[key]])
        if in_list and list_counts[names[key]] < counts[names[key]]:
            raise DataError(
                f"In {owner}, {key!r} names both a context feature and a feature list. Name the "
                "others in `features`, or write the two under different names."
            )
        column = values_of(names[key], 1, in_list)
        if isinstance(feature, Feature):
            field = Field(name, feature, in_list, inferred=False)
        else:
            field = schema.inferred(key, column, in_list, places)
        field = dataclasses.replace(
            field,
            name=name,
            stored_as=stored_as,
            missing=schema.missing_value(field, column),
            serializer=schema.serializer_of(column),
        )
        if not field.inferred:
            schema.check_declaration(field)
        fields.append(field)
    taken = {field.name for field in fields}
    for field in fields:
        if field.step_lengths in taken:
            raise DataError(
                f"{owner} has the feature {field.step_lengths!r}, a name that the lengths of the "
                f"steps of {field.name!r} need. Leave one of them out of `features`."
            )
    return fields


def _fitting(samples: Samples, wanted: Wanted | None, owner: str) -> list[Field]:
    """Returns the fields, having tried them on the samples so that a wrong one fails now.

    A few records that are no Examples are left for the job to report.
    """
    errors: list[parse_numpy.NotAnExample] = []
    while len(errors) <= _BAD_SAMPLES and (places := samples.places):
        try:
            use = functools.partial(_fields, places=places, wanted=wanted, owner=owner)
            fields = parse_numpy.with_entries(samples.payloads, places.__getitem__, use)
            if declared := [field for field in fields if not field.inferred]:
                samples.parsed(declared)
            return fields
        except parse_numpy.NotAnExample as error:
            errors.append(error)
            samples = samples.only(np.arange(len(places)) != error.row)
    raise DataError(str(errors[0]))


def declaration(records: Records, indices: np.ndarray, features: Any) -> str | None:
    """Returns a `features` argument that also fits the records `indices`, if this one does not."""
    wanted = schema.wanted(features)
    known = {field.name: field.feature for field in fields_of(records, wanted)}
    try:
        samples = samples_of(records).payloads.as_bytes()
        both = [*samples, *records.payloads(indices).as_bytes()]
        wider = _fitting(Samples(Payloads.of(both), [""] * len(both)), wanted, "")
    except (DataError, _Missing):
        return None
    changed = [field for field in wider if field.feature != known.get(field.name)]
    if not changed or any(field.stored_as for field in changed):
        return None
    entries = [
        f"{field.name!r}: tfinputs.{field.feature!r}"
        if field.feature != known.get(field.name) or not field.inferred
        else f"{field.name!r}: {field.stored_as!r}"
        for field in wider
    ]
    return f"features={{{', '.join(entries)}}}"


def fields_of(records: Records, wanted: Wanted | None) -> list[Field]:
    """Returns how each of the `wanted` features (None: all) is stored in `records`."""
    with contextlib.suppress(_Missing):
        return _fitting(samples_of(records), wanted, str(records))
    try:
        return _fitting(samples_of(records, *_SEARCH), wanted, str(records))
    except _Missing as missing:
        raise ConfigError(str(missing)) from None

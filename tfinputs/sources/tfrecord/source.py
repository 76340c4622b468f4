"""TFRecords: Examples and SequenceExamples in TFRecord files."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs.dense import images
from tfinputs.errors import DamageError, DataError
from tfinputs.resources import Resources
from tfinputs.sources.base import Source, Traits
from tfinputs.sources.parts import PartTable
from tfinputs.sources.stream_parts import Parts
from tfinputs.sources.tfrecord import (
    parse_numpy,
    parse_tf,
    schema,
    schema_inference,
    streaming,
    witnesses,
)
from tfinputs.sources.tfrecord.records import Records
from tfinputs.sources.tfrecord.schema import Field
from tfinputs.sources.tfrecord.shards import Shard, identified
from tfinputs.sources.tfrecord.streaming import PLACE, RECORD
from tfinputs.spec import STRING, Arrays, Batch, Feature, Spec
from tfinputs.storage.files import Files
from tfinputs.storage.index import Index, Section
from tfinputs.storage.paths import Path, Paths


def recognises(path: Path) -> bool:
    """Returns whether `path` is a TFRecord file, plain, gzip or zlib, that is not empty."""
    try:
        return (shard := identified(Shard(Files([path]), 0))) is not None and not shard.empty
    except DataError:
        return False


@dataclasses.dataclass(frozen=True, eq=False)
class TFRecords(Source):
    """The Examples or SequenceExamples in TFRecord files. Every record's checksum is verified.

    Attributes:
        paths: A file, glob, folder or `name@N`, or a list of those; local, or on `s3://`, `gs://`
            or `https://`. Compression is told by content.
        features: None reads all, with a schema inferred from samples. A list of names reads those.
            A dict declares each as a `Feature`, or leaves it to inference: with None, or with
            its name in the records if that is another.
        index: What `tfinputs.index` wrote. None: the one beside the files, if there is one.
        resources: Limits on memory, threads and the cache.
    """

    paths: Paths
    _: dataclasses.KW_ONLY
    features: Sequence[str] | Mapping[str, Feature | str | None] | None = None
    index: Path | None = None
    resources: Resources = dataclasses.field(default_factory=Resources)

    _records: Records = dataclasses.field(init=False, repr=False)
    _fields: tuple[Field, ...] = dataclasses.field(init=False, repr=False)
    # Whether all features were asked for, so that one which the samples lacked must not be lost.
    _closed: bool = dataclasses.field(init=False, repr=False)
    _parser: parse_numpy.ExampleParser = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        wanted = schema.wanted(self.features)
        records: Any = self.paths  # Other sources pass what they have opened already.
        if not isinstance(records, Records):
            records = Records(self.paths, index_path=self.index, resources=self.resources)
        vars(self).update(_records=records)
        self._set_fields(witnesses.fields_of(records, wanted), closed=wanted is None)

    def _set_fields(self, fields: Sequence[Field], *, closed: bool) -> None:
        spec, stored = (
            {name: f for field in fields for name, f in field.spec(stored=stored).items()}
            for stored in (False, True)
        )
        if any(field.feature.encoding == "image" for field in fields):
            stored[PLACE] = Feature((), np.int64)  # So that `decode` can name a record at fault.
        vars(self).update(_fields=tuple(fields), _closed=closed, spec=spec, stored_spec=stored)
        vars(self).update(_parser=parse_numpy.ExampleParser(fields, closed=closed))

    def __len__(self) -> int:
        return len(self._records)

    @property
    def metadata(self) -> Mapping[str, Any]:
        """Under "optional", the inferred numbers that some records lack, if there are any."""
        marked = [field for field in self._fields if field.missing is not None]
        optional = [field.name for field in marked if field.inferred and not field.in_list]
        return {"optional": optional} if optional else {}

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        indices = self._records.checked(indices)
        try:
            batch = self._parser.read(self._records, indices)
        except DamageError:
            raise
        except DataError as error:
            fitting = schema_inference.declaration(self._records, indices, self.features)
            advice = f" These records fit:\n    {fitting}" if fitting else ""
            raise DataError(f"{error}{advice}") from None
        if self.decodes:
            batch[PLACE] = streaming.place(*self._records.locate(indices))
        return batch

    def decode(self, batch: Batch) -> Batch:
        if not self.decodes:
            return batch
        batch = dict(batch)
        places = streaming.where(self._records.files, batch.pop(PLACE))
        for field in self._fields:
            if field.feature.encoding == "image":
                batch |= images.decode(field.name, field.feature, batch, places, field.misfit)
        return batch

    def fingerprint(self) -> str:
        renamed = sorted((field.name, field.key) for field in self._fields if field.stored_as)
        renamed += [(f.name, repr(f.feature)) for f in self._fields if f.has_default]
        return self._records.fingerprint() + "".join(f" {name}={key}" for name, key in renamed)

    def samples(self) -> tuple[Arrays, Sequence[str]]:
        """Returns some rows as `read` would, and their places, without unpacking any file."""
        samples = schema_inference.samples_of(self._records)
        return samples.parsed(self._fields), samples.places

    @property
    def decodes(self) -> bool:
        return PLACE in self.stored_spec

    def __str__(self) -> str:
        return str(self._records)

    def check_intact(self) -> None:
        self._records.check_intact()

    def check_full_shuffle(self) -> None:
        self._records.check_full_shuffle()

    def shared_index(self) -> Index:
        return self._records.shared_index()

    def index_sections(self) -> Iterator[Section]:
        yield from self._records.index_sections()
        yield from witnesses.sections(self._records)

    @property
    def traits(self) -> Traits:
        return dataclasses.replace(self._records.traits, deterministic_decode=True)

    def cache_identity(self) -> Any:
        files = self._records.cache_identity()
        return None if files is None else [files, repr(self._fields)]

    def _with(self, fields: Sequence[Field]) -> TFRecords:
        twin = copy.copy(self)
        twin._set_fields(fields, closed=self._closed and len(fields) == len(self._fields))
        return twin

    def part_table(self) -> PartTable:
        return PartTable(self._records.firsts, self._records.files)

    def narrowed(self, names: Sequence[str]) -> Source:
        wanted = set(names)
        kept = [field for field in self._fields if {field.name, field.step_lengths} & wanted]
        return self._with(kept) if kept else self

    def with_raw(self, name: str, feature: Feature) -> Source | None:
        if self.spec.get(name) != Feature((), STRING) or not all(feature.shape):
            return None
        (field,) = (field for field in self._fields if field.name == name)
        memory = Feature(feature.shape, feature.dtype, encoding="raw")
        raw = dataclasses.replace(field, feature=memory, inferred=False)
        if raw.serializer:
            schema.check_declaration(raw)
        return self._with([raw if other is field else other for other in self._fields])

    def with_encoded_images(self) -> tuple[Source, Spec]:
        # An image without an axis of channels stays decoded, because TFDS cannot describe it.
        images = {
            field.name: field.feature
            for field in self._fields
            if field.feature.encoding == "image" and len(field.feature.shape) > 2
        }
        fields = [
            dataclasses.replace(field, feature=field.stored) if field.name in images else field
            for field in self._fields
        ]
        return self._with(fields), images

    def stream_parts(self) -> Parts:
        return self._records.parts(self._parse)

    def _parse(self, rows: Batch) -> Batch:
        places = streaming.where(self._records.files, rows[PLACE])
        batch = parse_tf.parse(rows[RECORD], self._fields, places, closed=self._closed)
        return {**batch, PLACE: rows[PLACE]} if self.decodes else batch

    def storage_layout(self) -> dict[str, Any]:
        lists = [field.name for field in self._fields if field.in_list]
        notes = [f"SequenceExamples, with the feature lists {lists}."] if lists else []
        if any(field.inferred for field in self._fields):
            notes.append("The schema is inferred from samples; `features` can declare it.")
        return {**self._records.storage_layout(), "notes": notes}


class ShuffledRecords(TFRecords):
    """Records that were shuffled when written, so that a stream from a bucket mixes them well."""

    @property
    def traits(self) -> Traits:
        return dataclasses.replace(super().traits, streamed=self._records.remote is not None)

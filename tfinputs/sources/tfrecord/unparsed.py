"""Leaves the parsing of wide records of short lists, such as click logs, to TensorFlow.

NumPy parses a few large features faster, but takes a Python object for each string of a list.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tfinputs.sources.base import Source, Traits
from tfinputs.sources.subset import Selection
from tfinputs.sources.tfrecord import parse_tf, streaming
from tfinputs.sources.tfrecord.source import TFRecords
from tfinputs.sources.tfrecord.streaming import PLACE, RECORD
from tfinputs.sources.wrapper import Derived
from tfinputs.spec import STRING, Arrays, Batch, Feature, Spec

_FEWEST_LISTS = 8


class _Unparsed(Derived):
    """The records of a `TFRecords`, verified and with no unknown feature, and their places."""

    source: TFRecords

    @property
    def stored_spec(self) -> Spec:
        return {RECORD: Feature((), STRING), PLACE: Feature((), np.int64)}

    @property
    def traits(self) -> Traits:
        return self.source.traits

    def __str__(self) -> str:
        return str(self.source)

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        records = self.source._records
        payloads = records.payloads(indices := records.checked(indices))
        self.source._parser.check_keys(payloads, lambda row: records.where(indices[row]))
        return {RECORD: payloads.as_bytes(), PLACE: streaming.place(*records.locate(indices))}

    def parse(self, read: Batch) -> Batch:
        read, source = dict(read), self.source
        places = streaming.where(source._records.files, read.pop(PLACE))
        return parse_tf.parse(read.pop(RECORD), source._fields, places, closed=False) | read


def split(source: Source) -> tuple[Source, Callable[[Batch], Batch]]:
    """Returns what to read in place of `source`, and what turns that into its stored batch."""
    if isinstance(source, Selection):
        inner, parse = split(source.source)
        return source.over(inner), parse
    if type(source) is TFRecords and not source.decodes:
        lists = sum(not field.is_column or field.stored.dtype == STRING for field in source._fields)
        if lists >= _FEWEST_LISTS and not any(field.is_raw for field in source._fields):
            unparsed = _Unparsed(source)
            return unparsed, unparsed.parse
    return source, dict

"""The few records that show all that a schema's samples do, noted in the shared index.

Sampling a bucket takes a request for each run of records, on every host. These take a handful.
"""

from __future__ import annotations

import bisect
import contextlib
import hashlib
from collections.abc import Iterator

import numpy as np

from tfinputs.errors import Error
from tfinputs.sources.tfrecord import schema_inference
from tfinputs.sources.tfrecord.records import Records
from tfinputs.sources.tfrecord.schema import Field
from tfinputs.sources.tfrecord.schema_inference import Samples, Wanted, _fitting, _Missing
from tfinputs.spec import STRING, Feature
from tfinputs.storage.index import Section

_KIND = "witnesses-v1"  # A change in what is inferred needs a new version.
_MOST = 32


def _digest(records: Records) -> np.ndarray:
    return np.frombuffer(
        hashlib.sha256(records.index.digests.astype("<i8").data).digest(), np.uint8
    )


def sections(records: Records) -> Iterator[Section]:
    """Yields the section of witnesses, if few enough are found."""
    if not records.is_at_hand:
        return
    samples = schema_inference.samples_of(records)
    numbers, chosen = np.arange(len(samples.places)), list[int]()

    def inferred(first: int) -> str | None:
        """Returns the schema of the `first` samples and those chosen so far."""
        with contextlib.suppress(Error):
            some = samples.only((numbers < first) | np.isin(numbers, chosen))
            fields = _fitting(some, None, "")
            # What marks a missing number in a declared list depends on the samples too.
            fixed = [f for f in fields if f.feature.shape == () and f.feature.dtype != STRING]
            lists = {field.name: Feature((None,), field.feature.dtype) for field in fixed}
            return repr([fields, lists and _fitting(some, lists, "")])
        return None

    if (whole := inferred(len(numbers))) is None:
        return
    while not chosen or inferred(0) != whole:
        if len(chosen) == _MOST:
            return
        last = bisect.bisect(range(len(numbers)), False, key=lambda n: inferred(n + 1) == whole)
        chosen.append(last)
    firsts = dict(zip(records.files, records.firsts.tolist(), strict=False))
    places = (samples.places[number].rpartition(", record ") for number in sorted(chosen))
    rows = np.array([firsts[path] + int(record) for path, _, record in places], np.int64)
    yield Section(_KIND, {"rows": rows, "digest": _digest(records)})


def fields_of(records: Records, wanted: Wanted | None) -> list[Field]:
    """Like `schema_inference.fields_of`, from the witnesses if the records are remote."""
    found = records.remote and records.is_at_hand and records.shared_index().section(_KIND)
    if found and np.array_equal(found["digest"], _digest(records)):
        with contextlib.suppress(_Missing):
            samples = Samples(
                records.sampled(found["rows"]), list(map(records.where, found["rows"]))
            )
            return _fitting(samples, wanted, str(records))
    return schema_inference.fields_of(records, wanted)

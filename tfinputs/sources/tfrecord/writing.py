"""Writes TFRecord files and the Examples in them."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfinputs._tf import tf
from tfinputs.errors import DataError
from tfinputs.sources.inference import as_strings
from tfinputs.sources.tfrecord import framing
from tfinputs.storage import atomic, store
from tfinputs.storage.paths import Path, normalized


class RecordWriter:
    """A context manager that writes one uncompressed file, local or remote, whole or not at all.

    Attributes:
        count: The records written so far.
        size: The bytes written so far, with their framing.
    """

    def __init__(self, path: Path) -> None:
        self.path = normalized(path)
        self.count = 0
        self.size = 0

    def __enter__(self) -> RecordWriter:
        self._stack = contextlib.ExitStack()
        self._file = self._stack.enter_context(store.writing(self.path))
        return self

    def write(self, record: bytes) -> None:
        framing.check_length(len(record), self.path, self.count, self.size)
        with atomic.explained(self.path):
            self._file.write(framing.header(len(record)) + record + framing.checksum(record))
        self.count += 1
        self.size += len(record) + framing.OVERHEAD

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            self._stack.__exit__(kind, error, traceback)
        except atomic.WriteError:
            if error is None:  # Else the block's own error stands: it may be about an input.
                raise


def serialize_example(features: Mapping[str, Any]) -> bytes:
    """Returns a `tf.train.Example` of numbers, strings and arrays of them, flattened.

    Integers and booleans become int64, floats float32. Equal features give equal bytes.
    """
    example = tf.train.Example()
    for name, value in features.items():
        feature = example.features.feature[name]
        if isinstance(value, bytes):
            feature.bytes_list.value.append(value)
            continue
        array = np.asarray(value).reshape(-1)
        if array.dtype.kind in "biu" and (not array.size or int(array.max()) < 2**63):
            feature.int64_list.value.extend(array.astype(np.int64).tolist())
        elif array.dtype.kind == "f":
            feature.float_list.value.extend(array.tolist())
        elif all(isinstance(item, (str, bytes)) for item in array):
            feature.bytes_list.value.extend(as_strings(value).flat)
        else:
            raise DataError(
                f"The feature {name!r} is {array.dtype}, but an Example holds only int64, float32 "
                "and bytes. Convert it, or store its bytes."
            )
    return example.SerializeToString(deterministic=True)

"""Writes TFRecord files and the Examples in them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np

from tfinputs._tf import tf
from tfinputs.errors import DataError
from tfinputs.sources.inference import as_strings
from tfinputs.sources.tfrecord import framing
from tfinputs.storage.paths import Path, is_remote


class RecordWriter:
    """A context manager that writes one uncompressed file, local or remote, whole or not at all.

    The records go to a hidden file beside `path`, which takes its name when the block ends well.

    Attributes:
        count: The records written so far.
        size: The bytes written so far, with their framing.
    """

    def __init__(self, path: Path) -> None:
        self.path = os.path.expanduser(path)
        self.count = 0
        self.size = 0
        folder, name = os.path.split(self.path)
        self._partial = os.path.join(folder, f".{name}.partial")
        self._remote = is_remote(self.path)
        self._file: IO[bytes]

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        failure = tf.errors.OpError if self._remote else OSError
        try:
            yield
        except failure as error:
            cause = getattr(error, "strerror", None) or getattr(error, "message", error)
            raise DataError(
                f"Cannot write {self.path}: {cause}. Check the folder, its permissions and its "
                "free space."
            ) from None

    def __enter__(self) -> RecordWriter:
        with self._explained():
            self._file = (tf.io.gfile.GFile if self._remote else open)(self._partial, "wb")
            self._file.write(b"")  # A GFile is created by its first write.
        return self

    def write(self, record: bytes) -> None:
        framing.check_length(len(record), self.path, self.count, self.size)
        with self._explained():
            self._file.write(framing.header(len(record)) + record + framing.checksum(record))
        self.count += 1
        self.size += len(record) + framing.OVERHEAD

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._explained():
            try:
                with self._file:
                    if kind is None and not self._remote:
                        self._file.flush()
                        os.fsync(self._file.fileno())
                if kind is None and self._remote:
                    tf.io.gfile.rename(self._partial, self.path, overwrite=True)
                elif kind is None:
                    os.replace(self._partial, self.path)
            finally:
                if (tf.io.gfile.exists if self._remote else os.path.exists)(self._partial):
                    (tf.io.gfile.remove if self._remote else os.remove)(self._partial)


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

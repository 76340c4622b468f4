"""The records of ArrayRecord files, TFDS's other storage. Its own reader verifies each chunk."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfinputs._process import PerProcess
from tfinputs.errors import ConfigError, DamageError, DataError, Error
from tfinputs.resources import Resources
from tfinputs.sources.base import check_indices
from tfinputs.sources.subset import grouped
from tfinputs.sources.tfds.prepared import first_line
from tfinputs.sources.tfrecord.container import RecordContainer
from tfinputs.sources.tfrecord.remote import fetched, is_native
from tfinputs.sources.tfrecord.shards import Shard
from tfinputs.sources.tfrecord.streaming import RECORD
from tfinputs.spec import STRING, Arrays
from tfinputs.storage.files import Files
from tfinputs.storage.paths import is_remote
from tfinputs.storage.ranges import open_file_limit

_RANDOM_ACCESS = "readahead_buffer_size:0,max_parallelism:0"
_BUFFER_BYTES = 2**12


@dataclasses.dataclass(frozen=True, eq=False)
class ArrayRecords(RecordContainer):
    """Like `Records`, for `files` that hold `counts` records. They cannot be streamed."""

    files: Sequence[str]
    counts: Sequence[int]
    resources: Resources
    _pinned: Files = dataclasses.field(init=False, repr=False)
    _local: PerProcess[Sequence[str]] = dataclasses.field(
        default_factory=PerProcess, init=False, repr=False
    )
    # By file, the readers that no thread is using.
    _idle: PerProcess[dict] = dataclasses.field(default_factory=PerProcess, init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_pinned", Files(self.files, resources=self.resources))

    def _reachable(self) -> Sequence[str]:
        """Returns paths that ArrayRecord's reader can open. Of all stores it knows only GCS."""
        if all(is_native(path) for path in self.files if is_remote(path)):
            return self.files
        if (size := sum(self._pinned.sizes)) > self.resources.disk:
            raise ConfigError(
                f"ArrayRecord is read from a local copy, and {self} has {size:,} bytes. Give the "
                "source a larger Resources(disk=), or prepare it with file_format='tfrecord'."
            )
        return fetched([Shard(self._pinned, i) for i in range(len(self.files))], self.resources)

    def _open(self, file: int) -> Any:
        try:
            from array_record.python.array_record_module import ArrayRecordReader
        except ImportError:
            raise Error("To read ArrayRecord files, run `pip install array-record`.") from None
        path, count = self.files[file], self.counts[file]
        local = self._local.get(self._reachable)[file]
        reader = ArrayRecordReader(local, _RANDOM_ACCESS, file_reader_buffer_size=_BUFFER_BYTES)
        if not reader.ok():
            reader.close()  # A reader that failed to open raises its error only here.
        if reader.num_records() != count:
            raise DataError(
                f"{path} holds {reader.num_records():,} records, but its metadata says {count:,}. "
                "They do not belong together; copy or write both again."
            )
        return reader

    def _read_file(self, file: int, numbers: list[int]) -> list[bytes]:
        idle, place = self._idle.get(dict), self.files[file]
        try:
            reader = idle.pop(file, None) or self._open(file)
            place += f", record {numbers[0]}" if len(numbers) == 1 else ""
            records = reader.read(numbers) if numbers else []
        except RuntimeError as error:  # A reader fails for good, so it does not go back to `idle`.
            for number in numbers if len(numbers) > 1 else ():
                self._read_file(file, [number])  # To name the record.
            raise DamageError(
                f"{place} is damaged: {first_line(error)} Copy or write the file again, or pass "
                "on_error='skip' to InputFn."
            ) from None
        finally:
            if self._pinned.store.is_local:
                self._pinned.check_unchanged(file)
        if len(idle) < (4096 if (limit := open_file_limit()) < 0 else min(limit // 8, 4096)):
            idle[file] = reader
        return records

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        files, numbers = self.locate(check_indices(self, indices))
        records = np.empty(len(files), STRING)
        for file, rows in zip(*grouped(files), strict=False):
            records[rows] = np.array(self._read_file(int(file), numbers[rows].tolist()), STRING)
        return {RECORD: records}

    def check_intact(self) -> None:
        for file in range(len(self.files)):
            self._read_file(file, [])

    def cache_identity(self) -> Any:
        return ["ArrayRecords", self._pinned.identities]

    def storage_layout(self) -> dict[str, Any]:
        return {
            "files": list(self.files),
            "bytes": sum(self._pinned.sizes),
            "storage": "ArrayRecord",
            "plan": "read records through each file's own index",
        }

"""Chooses how each dataset is read, from its layout and the budgets. All give the same rows."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs.dense.arrays import join
from tfinputs.resources import Resources
from tfinputs.sources import columns
from tfinputs.sources.hdf5 import chunks, decoded, readers, tree
from tfinputs.sources.hdf5.datasets import Dataset
from tfinputs.spec import Arrays
from tfinputs.storage.files import Files, take_rows

FEW_ROWS = 8  # In a chunk that is decoded anew for each row.

_NARROW_BYTES = 2**26
_NARROW_SHARE = 32  # A narrow dataset has at most one part in this many of all the bytes.
_OBJECT_OVERHEAD = 16  # A small array takes this many times the bytes of a pointer to it.


@dataclasses.dataclass
class Plan:
    """How datasets that are stored alike are read, and the bytes that this keeps."""

    name: str
    stored: readers.Reader
    reader: columns.Reader
    memory: int = 0
    disk: int = 0
    note: str | None = None

    @property
    def size(self) -> int:
        return self.stored.count * self.stored.entry.row_bytes

    def describe(self) -> dict[str, Any]:
        first = self.stored.datasets[0]
        return {
            "dataset": first.path,
            "shape": [self.stored.count, *first.entry.shape[1:]],
            "dtype": tree.dtype_text(first.entry.dtype),
            "chunks": first.chunks and list(first.chunks),
            "filters": [step.name for step in first.filters],
            "plan": self.name,
            "memory": self.memory,
            "disk": self.disk,
        }


def _plain_plan(
    datasets: list[Dataset], files: Files, numbers: Mapping[str, int], resources: Resources
) -> Plan:
    """Returns the plan that keeps no rows."""
    first = datasets[0]
    reader: readers.Reader
    if first.transposed:
        reader = readers.Transposed(datasets, files, numbers)
        return Plan("h5py", reader, reader)
    if first.offset is not None:
        reader = readers.Contiguous(datasets, files, numbers)
        return Plan("contiguous", reader, reader)
    if first.raw_chunks:
        count = sum(math.prod(dataset.grid) for dataset in datasets)
        if 0 < count <= chunks.MAX_CHUNKS:
            reader = chunks.RawChunks(datasets, files, numbers, resources)
            return Plan("chunks", reader, reader, memory=16 * count)
    reader = readers.ThroughH5py(datasets, files, numbers)
    return Plan("h5py", reader, reader)


def _is_tall(plan: Plan) -> bool:
    first = plan.stored.datasets[0]
    if not first.chunks or first.entry.dtype.hasobject or not plan.size:
        return False
    tallest = min(first.chunks[0], max(dataset.entry.shape[0] for dataset in plan.stored.datasets))
    return tallest > FEW_ROWS and not (plan.name == "chunks" and chunks.gathers_pieces(first))


def _spend(plans: list[Plan], resources: Resources) -> None:
    """Gives the budgets to tall chunks, smallest first, then to objects, then to narrow rows."""
    memory, disk = resources.memory, resources.disk
    for plan in sorted(filter(_is_tall, plans), key=lambda plan: plan.size):
        stored = plan.stored
        if plan.size <= memory:
            memory -= plan.size
            plan.name, plan.reader = "memory", decoded.InMemory(stored)
            plan.memory += plan.size
        elif (size := plan.size + 4 * stored.count) <= disk:
            disk -= size
            plan.name, plan.reader, plan.disk = "disk", decoded.OnDisk(stored, resources), size
            plan.memory += 4 * stored.count
        else:
            height = (stored.datasets[0].chunks or (1,))[0]
            if (slab := height * stored.entry.row_bytes) <= memory:
                memory -= slab
                plan.reader = decoded.LastSlab(stored)
                plan.memory += slab
            plan.note = (
                f"{stored.datasets[0].path!r} has chunks of {height:,} rows, and its {plan.size:,} "
                "bytes fit neither budget, so a full shuffle is slow. Raise Resources(disk=...), "
                f"or train with shuffle=tfinputs.Blocks({height}) and a window that fits memory."
            )
    for plan in plans:
        stored = plan.stored
        if stored.entry.dtype.hasobject:
            # Their bytes are not recorded, but heaps are never compressed: the files bound them.
            size = stored.stored_bytes() + plan.size * _OBJECT_OVERHEAD
            if size <= memory and not any(dataset.others for dataset in stored.datasets):
                memory -= size
                plan.name, plan.reader, plan.memory = "memory", decoded.Objects(stored), size
    # A label costs as much to fetch as the small image beside it.
    narrow = min(_NARROW_BYTES, sum(plan.size for plan in plans) // _NARROW_SHARE)
    for plan in sorted(plans, key=lambda plan: plan.size):
        if plan.name == "contiguous" and 0 < plan.size <= min(narrow, memory):
            memory -= plan.size
            plan.name, plan.reader, plan.memory = "memory", decoded.InMemory(plan.stored), plan.size


class Joined:
    """The datasets of one path in all files, end to end. Those stored alike share a plan."""

    def __init__(
        self,
        datasets: Sequence[Dataset],
        files: Files,
        numbers: Mapping[str, int],
        resources: Resources,
    ) -> None:
        datasets = [dataset for dataset in datasets if dataset.entry.shape[0]]
        self._starts = readers.starts_of([dataset.entry.shape[0] for dataset in datasets])
        alike: dict[Any, list[int]] = {}
        for i, d in enumerate(datasets):
            kind = (d.entry.shape[1:], d.entry.dtype, d.offset is None, d.chunks, d.filters)
            alike.setdefault((*kind, d.raw_chunks), []).append(i)
        self.plans: list[Plan] = []
        self._plan_of, self._shifts = np.zeros((2, len(datasets)), np.int64)
        for members in alike.values():
            plan = _plain_plan([datasets[i] for i in members], files, numbers, resources)
            self._plan_of[members] = len(self.plans)
            self._shifts[members] = plan.stored.starts[:-1] - self._starts[members]
            self.plans.append(plan)

    def read(self, indices: np.ndarray, wanted: Mapping[str, columns.Column]) -> Arrays:
        if len(self.plans) == 1:
            return columns.features_of(self.plans[0].reader.read(indices), wanted, indices)
        which = np.searchsorted(self._starts, indices, side="right") - 1
        order = np.argsort(self._plan_of[which], kind="stable")
        plans, rows = self._plan_of[which[order]], (indices + self._shifts[which])[order]
        parts = [
            columns.features_of(
                self.plans[plans[run.start]].reader.read(rows[run]), wanted, indices[order[run]]
            )
            for run in readers.runs(plans)
        ]
        back = np.argsort(order)
        return {name: take_rows(values, back) for name, values in join(parts).items()}


def plan(
    datasets: Mapping[str, Sequence[Dataset]], files: Files, resources: Resources
) -> dict[str, Joined]:
    """Returns a reader for each path. Reads nothing."""
    numbers = {path: number for number, path in enumerate(files.paths)}
    joined = {path: Joined(parts, files, numbers, resources) for path, parts in datasets.items()}
    _spend([plan for array in joined.values() for plan in array.plans], resources)
    return joined

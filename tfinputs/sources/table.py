"""The base of the HDF5 and NumPy sources: stored arrays with a common first axis."""

from __future__ import annotations

import abc
import contextlib
import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs._process import log
from tfinputs.dense.arrays import stack
from tfinputs.errors import DataError
from tfinputs.resources import Resources
from tfinputs.sources.base import Source, Traits, check_indices
from tfinputs.sources.read_plans import ArrayReader, ReadPlan, choose_plans
from tfinputs.sources.table_features import TableColumn
from tfinputs.spec import Arrays, Spec
from tfinputs.storage.budget import Budget
from tfinputs.storage.files import Files


class Table(Source):
    """A source whose features are the columns of stored arrays."""

    resources: Resources
    _columns: dict[str, TableColumn]
    _readers: Mapping[str, Sequence[ArrayReader]]
    _plans: dict[ArrayReader, ReadPlan]
    _size: int
    _notes: list[str]

    def _set(self, **attributes: Any) -> None:
        """Sets what a frozen subclass works out from its arguments."""
        self.__dict__.update(attributes)

    def _start(
        self,
        columns: dict[str, TableColumn],
        readers: Mapping[str, Sequence[ArrayReader]],
        size: int,
        notes: list[str],
    ) -> None:
        """Ends construction. `readers` has those of each array that is read from a file."""
        every = [reader for group in readers.values() for reader in group]
        plans = choose_plans(every, Budget(self.resources.memory), self.resources)
        notes = notes + [plan.note for plan in plans.values() if plan.note]
        self._set(_columns=columns, _readers=readers, _plans=plans, _size=size, _notes=notes)
        if not size:
            raise DataError(f"{self} is empty: it has 0 rows. Give it some examples.")
        if notes:
            more = f" And {len(notes) - 3} more." if len(notes) > 3 else ""
            log.warning("%s: %s%s", str(self), " ".join(notes[:3]), more)

    @abc.abstractmethod
    def _read_array(
        self, array: str, indices: np.ndarray, wanted: dict[str, TableColumn]
    ) -> Arrays:
        """Returns the `wanted` columns, which all come from `array`."""

    def __len__(self) -> int:
        return self._size

    @property
    def spec(self) -> Spec:
        return {name: column.feature for name, column in self._columns.items()}

    def _by_array(self) -> dict[str, dict[str, TableColumn]]:
        arrays: dict[str, dict[str, TableColumn]] = {}
        for name, column in self._columns.items():
            arrays.setdefault(column.array, {})[name] = column
        return arrays

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        indices = check_indices(self, indices)
        batch = {}
        if not len(indices):
            for name, feature in self.spec.items():
                batch.update(stack(name, feature, []))
            return batch
        for array, columns in self._by_array().items():
            batch.update(self._read_array(array, indices, columns))
        return batch

    def narrowed(self, names: Sequence[str]) -> Source:
        columns = {name: column for name, column in self._columns.items() if name in names}
        twin = copy.copy(self)  # Shares the readers, and so all that they have decoded.
        twin._set(_columns=columns or self._columns)
        return twin

    def _column_identity(self) -> list[Any]:
        return [[name, column.array, *column.fields] for name, column in self._columns.items()]

    def read_plans(self) -> list[ReadPlan]:
        """Returns how each array behind the features is read."""
        return [self._plans[r] for array in self._by_array() for r in self._readers.get(array, ())]

    def kept_bytes(self) -> int:
        """Returns the most memory that this source keeps."""
        return sum(plan.memory + plan.reader.index_bytes for plan in self.read_plans())

    def within(self, budget: Budget) -> Source:
        """Returns this source, with other read plans if it must, and charges what they keep."""
        twin, plans = copy.copy(self), self.read_plans()
        if is_over := plans and self.kept_bytes() > budget.left:
            readers = [plan.reader for plan in plans]
            with contextlib.suppress(DataError):  # Only memory can serve, so the plans stay.
                twin._set(_plans=choose_plans(readers, Budget(budget.left), self.resources))
        budget.charge(twin.kept_bytes())
        return twin if is_over else self

    @property
    def traits(self) -> Traits:
        held = all(plan.name == "memory" for plan in self.read_plans())
        return Traits(stored=True, in_memory=held, resources=self.resources)

    def _layout(self, kind: str, files: Files | None, notes: list[str]) -> dict[str, Any]:
        arrays = [plan.describe() for plan in self.read_plans()]
        return {
            "format": kind,
            "files": files.paths if files else [],
            "bytes": sum(files.sizes) if files else 0,
            "datasets": arrays,
            "memory": self.kept_bytes(),
            "disk": sum(array["disk"] for array in arrays),
            "notes": notes + self._notes,
        }

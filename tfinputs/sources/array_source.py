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
from tfinputs.errors import ConfigError, DataError
from tfinputs.resources import Resources
from tfinputs.sources.array_features import ArrayColumn
from tfinputs.sources.base import Source, Traits, check_indices
from tfinputs.sources.read_plans import ArrayReader, Plans, ReadPlan, choose_plans
from tfinputs.spec import Arrays, Spec
from tfinputs.storage.budget import Budget
from tfinputs.storage.files import Files


class NamedArray(abc.ABC):
    """One array of a source, wherever its rows lie.

    Attributes:
        readers: Those that it reads through. The source chooses their `plans`.
        loaded_bytes: The memory that it has taken by itself.
    """

    readers: Sequence[ArrayReader] = ()
    loaded_bytes = 0

    @abc.abstractmethod
    def read(self, indices: np.ndarray, wanted: Mapping[str, ArrayColumn], plans: Plans) -> Arrays:
        """Returns a dense batch of the `wanted` columns. There is at least one index."""

    def shapes(self, indices: np.ndarray, column: ArrayColumn) -> np.ndarray | None:
        """Returns a column's shape in each row, or None if no boxes can be cut from it."""
        return None

    def read_boxes(
        self,
        indices: np.ndarray,
        corners: np.ndarray,
        sizes: np.ndarray,
        column: ArrayColumn,
        plans: Plans,
    ) -> Sequence[np.ndarray] | None:
        """Returns a box within `shapes` of each row, or None if whole rows are read anyway."""
        return None


class ArraySource(Source):
    """A source whose features are the columns of stored arrays."""

    resources: Resources
    _files: Files | None
    _columns: dict[str, ArrayColumn]
    _arrays: Mapping[str, NamedArray]
    _plans: Plans
    _size: int
    _notes: list[str]

    def _set(self, **attributes: Any) -> None:
        """Sets what a frozen subclass works out from its arguments."""
        self.__dict__.update(attributes)

    def _start(
        self,
        columns: dict[str, ArrayColumn],
        arrays: Mapping[str, NamedArray],
        size: int,
        notes: list[str],
    ) -> None:
        """Ends construction. `arrays` has those that `columns` name."""
        readers = [reader for array in arrays.values() for reader in array.readers]
        left = self.resources.memory - sum(array.loaded_bytes for array in arrays.values())
        plans = choose_plans(readers, Budget(max(left, 0)), self.resources)
        notes = notes + [plan.note for plan in plans.values() if plan.note]
        self._set(_columns=columns, _arrays=arrays, _plans=plans, _size=size, _notes=notes)
        if not size:
            raise DataError(f"{self} is empty: it has 0 rows. Give it some examples.")
        if notes:
            more = f" And {len(notes) - 3} more." if len(notes) > 3 else ""
            log.warning("%s: %s%s", str(self), " ".join(notes[:3]), more)

    def __len__(self) -> int:
        return self._size

    @property
    def spec(self) -> Spec:
        return {name: column.feature for name, column in self._columns.items()}

    def _by_array(self) -> dict[str, dict[str, ArrayColumn]]:
        arrays: dict[str, dict[str, ArrayColumn]] = {}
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
            batch.update(self._arrays[array].read(indices, columns, self._plans))
        return batch

    def shapes(self, name: str, indices: np.ndarray) -> np.ndarray | None:
        column = self._columns[name]
        return self._arrays[column.array].shapes(check_indices(self, indices), column)

    def read_boxes(
        self, name: str, indices: np.ndarray, corners: np.ndarray, sizes: np.ndarray
    ) -> Sequence[np.ndarray] | None:
        indices, column = check_indices(self, indices), self._columns[name]
        if (shapes := self._arrays[column.array].shapes(indices, column)) is None:
            return None
        corners, sizes = (np.broadcast_to(x, shapes.shape).astype(int) for x in (corners, sizes))
        if ((corners < 0) | (sizes < 0) | (corners + sizes > shapes)).any():
            raise ConfigError(f"A box lies outside {name!r} of {self}. Keep it within `shapes`.")
        return self._arrays[column.array].read_boxes(indices, corners, sizes, column, self._plans)

    def narrowed(self, names: Sequence[str]) -> Source:
        columns = {name: column for name, column in self._columns.items() if name in names}
        twin = copy.copy(self)  # Shares the readers, and so all that they have decoded.
        twin._set(_columns=columns or self._columns)
        return twin

    def read_plans(self) -> list[ReadPlan]:
        """Returns how each array behind the features is read."""
        return [self._plans[r] for array in self._by_array() for r in self._arrays[array].readers]

    def kept_bytes(self) -> int:
        """Returns the most memory that this source keeps."""
        planned = sum(plan.memory + plan.reader.index_bytes for plan in self.read_plans())
        return planned + sum(array.loaded_bytes for array in self._arrays.values())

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
        remote = not (held or self._files is None or self._files.store.is_local)
        return Traits(
            stored=True, in_memory=held, remote=remote, concurrent=remote, resources=self.resources
        )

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

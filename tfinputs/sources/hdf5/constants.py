"""Features with one value for each part: attributes, and scalar datasets."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tfinputs.dense.arrays import stack, trimmed
from tfinputs.errors import DataError
from tfinputs.sources.array_features import ArrayColumn, delivered, features_of
from tfinputs.sources.array_source import NamedArray
from tfinputs.sources.hdf5 import tree
from tfinputs.sources.inference import common_shape
from tfinputs.sources.parts import PartTable
from tfinputs.sources.read_plans import owners, starts_of
from tfinputs.spec import STRING, Arrays, Feature, length_key

# What writers put where a number is missing, since an attribute cannot be None.
_BLANKS = {b"", b"none", b"nan", b"na", b"n/a", b"null"}


class ConstantWriter:
    """Is given the value of each part, and then returns them as arrays of numbers."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._values: list[np.ndarray] = []  # The distinct ones.
        self._known: dict[Any, int] = {}
        self._codes: list[int] = []

    def add(self, value: Any, where: str) -> None:
        array = np.array(value, object) if isinstance(value, (str, bytes)) else np.asarray(value)
        if array.dtype.kind in "biufc":
            array = array.astype(delivered(array.dtype).newbyteorder("=").str)
            key: Any = array.dtype, array.shape, array.tobytes()
        elif all(isinstance(item, (str, bytes)) for item in array.ravel().tolist()):
            items = [tree.encoded(tree.text(item)) for item in array.ravel().tolist()]
            array, key = np.array(items, object).reshape(array.shape), (array.shape, *items)
        else:
            raise DataError(
                f"{self._path!r} in {where} is {value!r:.60}, which is neither numbers nor text. "
                "Leave it out of `features`."
            )
        self._codes.append(self._known.setdefault(key, len(self._values)))
        if self._codes[-1] == len(self._values):
            self._values.append(array)

    def finish(self, parts: PartTable) -> tuple[Feature, Arrays]:
        values = self._values
        if numbers := [value for value in values if value.dtype != STRING]:
            blank = np.full(numbers[0].shape, np.nan, np.float32)
            values = [
                blank if v.dtype == STRING and not v.ndim and v.item().lower() in _BLANKS else v
                for v in values
            ]
        forms = [(value.dtype == STRING, value.ndim) for value in values]
        if len(set(forms)) > 1:
            other = next(i for i, form in enumerate(forms) if form != forms[0])
            first, second = (
                f"{values[i].tolist()!r:.60} in {parts.describe(self._codes.index(i))}"
                for i in (0, other)
            )
            raise DataError(
                f"The parts disagree: {self._path!r} is {first}, but is {second}. Store it as one "
                "type, or leave it out of `features`."
            )
        shape = common_shape({value.shape for value in values})
        feature = Feature(shape, np.result_type(*{value.dtype for value in values}))
        arrays = stack("values", feature, values if shape else [value[()] for value in values])
        if feature.dtype == STRING:  # End to end, since one long text must not pad all others.
            texts = arrays["values"].ravel().tolist()
            arrays["text"] = np.frombuffer(b"".join(texts), np.uint8)
            arrays["ends"] = starts_of(list(map(len, texts)))
            arrays["values"] = np.arange(len(texts)).reshape(arrays["values"].shape)
        return feature, {**arrays, "codes": np.array(self._codes, np.int32)}


class Constant(NamedArray):
    """Repeats each part's value for its rows. `arrays` are a `ConstantWriter`'s."""

    def __init__(self, arrays: Arrays, starts: np.ndarray) -> None:
        self._arrays, self._starts = arrays, starts

    def read(self, indices: np.ndarray, wanted: Mapping[str, ArrayColumn], plans: Any) -> Arrays:
        arrays, batch = self._arrays, dict[str, np.ndarray]()
        codes = arrays["codes"][owners(self._starts, indices)]
        values = arrays["values"][codes]
        if "text" in arrays:
            distinct, back = np.unique(values, return_inverse=True)
            spans = zip(arrays["ends"][distinct], arrays["ends"][distinct + 1], strict=True)
            texts = np.array([arrays["text"][start:end].tobytes() for start, end in spans], object)
            values = texts[back].reshape(values.shape)
        for name, column in wanted.items():
            batch |= features_of(values, {name: column}, indices)
            if None in column.feature.shape:
                batch[length_key(name)] = arrays[length_key("values")][codes]
        return trimmed({name: column.feature for name, column in wanted.items()}, batch)

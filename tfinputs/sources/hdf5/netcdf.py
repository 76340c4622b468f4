"""netCDF's conventions for values: packed, unsigned and missing ones."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import h5py
import numpy as np

from tfinputs.errors import DataError
from tfinputs.sources.hdf5 import heaps, tree
from tfinputs.sources.hdf5.opening import FAILURES, raise_if_io
from tfinputs.sources.parts import PartTable
from tfinputs.sources.read_plans import owners

# What netCDF puts where nothing was written, in a variable that has no _FillValue. Bytes have
# no value to spare for that.
_DEFAULT_FILLS = {
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}

# The attributes by which this module can tell anything of a variable.
MARKS = {"scale_factor", "add_offset", "_Unsigned", "_FillValue", "missing_value", "units"}
MARKS |= {"valid_range", "valid_min", "valid_max"}
MARKS |= {"_Netcdf4Coordinates", "_Netcdf4Dimid", "DIMENSION_LIST"}


class Packing(NamedTuple):
    """How one file stores a variable. The missing and valid values are stored ones."""

    dtype: np.dtype  # Of the values that are meant.
    unsigned: bool = False
    scale: float = 1.0
    offset: float = 0.0
    missing: tuple[float, ...] = ()
    low: float = -math.inf
    high: float = math.inf
    declared: bool = False  # Whether attributes change values, and not only netCDF's defaults.

    @property
    def converts(self) -> bool:
        """Whether it does more than tell which integers are missing."""
        return self.unsigned or self.dtype.kind == "f"


def _numbers(dataset: h5py.Dataset, name: str) -> np.ndarray:
    """Returns an attribute as a vector of numbers, which is empty if there are none."""
    values = np.ravel(heaps.read_attribute(dataset, name) if name in dataset.attrs else [])
    if values.dtype.kind in "SUO":  # Some writers store a number as text.
        try:
            return values.astype(np.float64)
        except (ValueError, TypeError):
            return np.zeros(0)
    return values if values.dtype.kind in "iuf" else np.zeros(0)


def packing(dataset: h5py.Dataset, where: str, classes: Collection[int] | None) -> Packing | None:
    """Returns what a dataset's attributes say of its values, or None if they are as stored.

    For labels, `classes` has the numbers that have a name. A missing label does not count as such
    if it cannot be taken for a class: if it is named ("no_data"), negative, or the greatest.
    """
    stored, marks = dataset.dtype.newbyteorder("="), dataset.attrs
    if stored.kind not in "iuf" or not h5py.h5a.get_num_attrs(dataset.id):
        return None
    unsigned = stored.kind == "i" and tree.attribute(dataset, "_Unsigned") in ("true", "True")
    dtype = codes = np.dtype(f"u{stored.itemsize}") if unsigned else stored
    given = {n: _numbers(dataset, n) for n in ("scale_factor", "add_offset") if n in marks}
    for name, values in given.items():
        if len(values) != 1 or not np.isfinite(values[0]):
            raise DataError(
                f"{where} has the {name} {tree.attribute(dataset, name)!r:.60}, which is not one "
                "number. Pass unpack=False, and scale the stored values yourself."
            )
    scale, offset = given.get("scale_factor", [1])[0], given.get("add_offset", [0])[0]
    if scale != 1 or offset != 0:
        dtype = np.result_type(codes, *(values.dtype for values in given.values()), np.float32)
    elif len(given) == 2 and given["scale_factor"].dtype.kind == "f":
        dtype = np.result_type(codes, given["scale_factor"].dtype)
    packed_as = next((values.dtype for values in given.values()), stored)

    def as_codes(name: str, exactly: bool = True) -> list[float]:
        """Ignores values that the stored dtype cannot hold, as netCDF4 does."""
        values = _numbers(dataset, name)
        with np.errstate(invalid="ignore", over="ignore"):
            cast = values.astype(stored)
        # A range in the float type of the packing is of unpacked values, and so says nothing here.
        is_unpacked = stored.kind != "f" and values.dtype.kind == "f" and (scale, offset) != (1, 0)
        if name.startswith("valid") and is_unpacked and values.dtype == packed_as:
            return []
        if exactly and not np.array_equal(cast, values):
            return []
        return [value for value in cast.view(codes).tolist() if value == value]

    # A float32 variable often has its missing value as a float64, which it means rounded.
    missing = [v for n in ("_FillValue", "missing_value") for v in as_codes(n, stored.kind != "f")]
    valid = as_codes("valid_range")
    if len(valid) != 2:
        valid = [*as_codes("valid_min"), -math.inf][:1] + [*as_codes("valid_max"), math.inf][:1]
    low, high = valid
    is_masked = dtype.kind == "f" and (missing or np.isfinite(valid).any())
    declared = bool(dtype != stored or scale != 1 or offset != 0 or is_masked)
    is_netcdf = any(n in marks for n in ("_Netcdf4Coordinates", "_Netcdf4Dimid", "DIMENSION_LIST"))
    default = _DEFAULT_FILLS.get(stored.str[1:])
    # In a uint16 that is not packed, the default is as likely to be a saturated pixel.
    if is_netcdf and default and "_FillValue" not in marks and not unsigned and dtype != np.uint16:
        missing.append(default)
    if classes is not None and dtype.kind != "f":
        missing += [0] * (low > 0)  # Other numbers outside the valid range are outside the classes.
        missing = [v for v in missing if 0 <= v < np.iinfo(dtype).max and v not in classes]
        low, high = -math.inf, math.inf
    if not (declared or missing or np.isfinite([low, high]).any()):
        return None
    return Packing(
        dtype, unsigned, float(scale), float(offset), (*sorted(set(missing)),), low, high, declared
    )


def first_missing(dataset: h5py.Dataset, packing: Packing) -> int | None:
    """Returns the first missing value in a dataset of integers. Reads all of it."""
    try:
        values = np.ravel(heaps.read_all(dataset)).astype(packing.dtype, copy=False)
    except FAILURES as error:  # Reading those rows will report it.
        raise_if_io(error)
        return None
    is_missing = np.zeros(len(values), bool)
    for value in packing.missing:
        is_missing |= values == value
    if np.isfinite([packing.low, packing.high]).any():
        is_missing |= (values < packing.low) | (values > packing.high)
    return int(values[is_missing][0]) if is_missing.any() else None


def missing_error(name: str, where: str, value: int) -> DataError:
    return DataError(
        f"{where} holds {value}, which the file marks as missing, and an integer has no NaN. Say "
        f"what to give for such values: missing={{{name!r}: -1}} for labels, float('nan') in place "
        f"of -1 for measurements, or {value} if it is an ordinary value."
    )


class Unpacker:
    """Turns the stored rows of the feature `name` into `dtype`.

    Part i of `parts` has `packings[numbers[i]]`. Missing values become `fill`, or without one, NaN
    in floats and an error in integers.
    """

    def __init__(
        self,
        packings: Sequence[Packing | None],
        parts: PartTable,
        numbers: np.ndarray,
        name: str,
        dtype: np.dtype,
        fill: float | None,
    ) -> None:
        each = [found or Packing(dtype) for found in packings]
        each = each[:1] if len(set(each)) == 1 else each
        self._parts, self._name, self._dtype = parts, name, dtype
        self._fill = math.nan if fill is None and dtype.kind == "f" else fill
        self._numbers = numbers if len(each) > 1 else None
        _, unsigned, scale, offset, missing, low, high, _ = zip(*each, strict=True)
        self._unsigned = np.array(unsigned)

        def operands(by: Sequence[float]) -> np.ndarray:
            fits = dtype.kind == "f" or all(map(math.isfinite, by))
            return np.array(by, dtype if fits else np.float64)

        # For each step that any file needs: its operation, and its operand in each file.
        tests: list[Any] = [(np.less, low, -math.inf), (np.greater, high, math.inf)]
        tests += [(np.equal, by, None) for by in zip_longest(*missing, fillvalue=math.nan)]
        self._tests, self._sums = (
            [(step, operands(by)) for step, by, idle in steps if set(by) != {idle}]
            for steps in (tests, [(np.multiply, scale, 1), (np.add, offset, 0)])
        )

    def __call__(self, stored: np.ndarray, indices: np.ndarray) -> np.ndarray:
        files: Any = 0
        if self._numbers is not None:
            files = self._numbers[owners(self._parts.starts, indices, stored.ndim)]
        values = stored.astype(self._dtype, copy=self._fill is not None)
        if stored.dtype.kind == "i" and self._unsigned.any():
            unsigned = stored.view(stored.dtype.str.replace("i", "u"))
            np.copyto(values, unsigned, "unsafe", where=self._unsigned[files])
        missing = [test(values, by[files]) for test, by in self._tests]
        for step, by in self._sums:
            step(values, by[files], out=values)
        for mask in missing:
            if self._fill is not None:
                np.putmask(values, mask, self._fill)
            elif mask.any():
                part, row = self._parts.locate(indices[mask.nonzero()[0][0]])
                where = f"Row {row} of {self._name!r} in {self._parts.describe(int(part))}"
                raise missing_error(self._name, where, values[mask][0])
        return values

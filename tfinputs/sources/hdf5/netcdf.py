"""netCDF's conventions: packed and missing values, and coordinates beside the variables."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import h5py
import numpy as np

from tfinputs.errors import DataError
from tfinputs.sources.hdf5 import heaps, tree
from tfinputs.sources.read_plans import owners
from tfinputs.sources.table_features import as_python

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

# The spellings of units that are often confused. Others are too many to be compared as text.
_UNITS = {
    "kelvin": r"(deg(rees?)?_?)?k(elvin)?",
    "degrees Celsius": r"(deg(rees?)?_?|°)c(elsius)?|celsius",
    "degrees Fahrenheit": r"(deg(rees?)?_?|°)f(ahrenheit)?|fahrenheit",
    "Pa": r"pa(scals?)?",
    "hPa": r"hpa|mbar|millibars?",
    "km": r"km",
    "m": r"m|met(er|re)s?",
    "cm": r"cm",
    "mm": r"mm",
}
_CALENDARS = {"gregorian": "", "standard": "", "proleptic_gregorian": "", "365_day": "noleap"}


class Packing(NamedTuple):
    """How one file stores a variable. The missing and valid values are stored ones."""

    dtype: np.dtype  # Of the values that are meant.
    unsigned: bool = False
    scale: float = 1.0
    offset: float = 0.0
    missing: tuple[float, ...] = ()
    low: float = -math.inf
    high: float = math.inf
    declared: bool = False  # Whether attributes say any of this, and not only netCDF's defaults.


def _numbers(dataset: h5py.Dataset, name: str) -> np.ndarray:
    """Returns an attribute as a vector of numbers, which is empty if there are none."""
    values = np.ravel(heaps.read_attribute(dataset, name) if name in dataset.attrs else [])
    if values.dtype.kind in "SUO":  # Some writers store a number as text.
        try:
            return values.astype(np.float64)
        except (ValueError, TypeError):
            return np.zeros(0)
    return values if values.dtype.kind in "iuf" else np.zeros(0)


def packing(dataset: h5py.Dataset, where: str) -> Packing | None:
    """Returns what a dataset's attributes say of its values, or None if they are as stored."""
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
    if dtype.kind != "f":  # Integers have no NaN, and labels must stay integers.
        return Packing(dtype, True, declared=True) if unsigned else None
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
    declared = bool(
        dtype != stored or scale != 1 or offset != 0 or missing or np.isfinite(valid).any()
    )
    is_netcdf = any(n in marks for n in ("_Netcdf4Coordinates", "_Netcdf4Dimid", "DIMENSION_LIST"))
    default = _DEFAULT_FILLS.get(stored.str[1:])
    if is_netcdf and default and "_FillValue" not in marks and not unsigned:
        missing.append(default)
    if not (declared or missing):
        return None
    low, high = valid
    return Packing(
        dtype, unsigned, float(scale), float(offset), (*sorted(set(missing)),), low, high, declared
    )


class Unpacker:
    """Turns the stored rows of several parts into `dtype`.

    The part that begins at `starts[i]` has `packings[numbers[i]]`.
    """

    def __init__(
        self,
        packings: Sequence[Packing | None],
        starts: np.ndarray,
        numbers: np.ndarray,
        dtype: np.dtype,
    ) -> None:
        each = [found or Packing(dtype) for found in packings]
        each = each[:1] if len(set(each)) == 1 else each
        self._starts, self._dtype = starts, dtype
        self._numbers = numbers if len(each) > 1 else None
        _, unsigned, scale, offset, missing, low, high, _ = zip(*each, strict=True)
        self._unsigned = np.array(unsigned)
        # For each step that any file needs: its operation, and its operand in each file.
        tests: list[Any] = [(np.less, low, -math.inf), (np.greater, high, math.inf)]
        tests += [(np.equal, by, None) for by in zip_longest(*missing, fillvalue=math.nan)]
        self._tests, self._sums = (
            [(step, np.array(by, dtype)) for step, by, idle in steps if set(by) != {idle}]
            for steps in (tests, [(np.multiply, scale, 1), (np.add, offset, 0)])
        )

    def __call__(self, stored: np.ndarray, indices: np.ndarray) -> np.ndarray:
        files: Any = 0
        if self._numbers is not None:
            files = self._numbers[owners(self._starts, indices, stored.ndim)]
        values = stored.astype(self._dtype)
        if stored.dtype.kind == "i" and self._unsigned.any():
            unsigned = stored.view(stored.dtype.str.replace("i", "u"))
            np.copyto(values, unsigned, "unsafe", where=self._unsigned[files])
        missing = [test(values, by[files]) for test, by in self._tests]
        for step, by in self._sums:
            step(values, by[files], out=values)
        for mask in missing:
            np.putmask(values, mask, np.nan)
        return values


def time_units(dataset: h5py.Dataset) -> str | None:
    """Returns units such as "days since 2000-01-01", and any calendar, in one spelling."""
    units = tree.attribute(dataset, "units")
    if isinstance(units, str) and " since " in units:
        units = re.sub(r"\b\d\b", r"0\g<0>", re.sub(r"(?<=\d)T", " ", units))
        units = re.sub(r" 00:00(:00(\.0+)?)? ?(Z|UTC)?$", "", units.strip())
        calendar = str(tree.attribute(dataset, "calendar") or "").lower()
        return f"{units} {_CALENDARS.get(calendar, calendar)}".strip()
    return None


def known_unit(dataset: h5py.Dataset) -> str | None:
    """Returns a variable's unit, if it is one of temperature, pressure or length."""
    units = str(tree.attribute(dataset, "units")).strip().lower().replace(" ", "_")
    return next((unit for unit, spelling in _UNITS.items() if re.fullmatch(spelling, units)), None)


def _dimensions(dataset: h5py.Dataset) -> list[Any]:
    """Returns, for each axis, the dataset that is its coordinate, or None."""
    if dataset.is_scale:
        return [dataset.id] + [None] * (dataset.ndim - 1)
    if "DIMENSION_LIST" not in dataset.attrs:
        return [None] * dataset.ndim
    heaps.read_attribute(dataset, "DIMENSION_LIST")  # `dims` would read it unchecked.
    return [axis[0].id if len(axis) else None for axis in dataset.dims]


def inner_axes(dataset: h5py.Dataset, skipped: int) -> tuple[tuple[str, int], ...]:
    """Returns the coordinate of each later axis, and whether it ascends (1) or descends (-1)."""
    found = []
    for scale in _dimensions(dataset)[skipped:]:
        name, way = "", 0
        if scale is not None and (values := h5py.Dataset(scale)).ndim == 1:
            name = as_python(values.name).rpartition("/")[2]
            if values.dtype.kind in "iuf" and len(values) > 1:
                first, second = values[:2].tolist()
                way = (second > first) - (second < first)
        found.append((name, way))
    return tuple(found)


def off_axis(arrays: dict[str, h5py.Dataset]) -> list[str]:
    """Returns the coordinates and fixed fields, such as `lat` and `mask(lat, lon)`.

    The examples are the first dimension of the variable with the most axes. Names tell the
    dimensions apart, since their lengths may be equal by chance.
    """
    arrays = {path: node for path, node in arrays.items() if isinstance(node, h5py.Dataset)}
    if not arrays:
        return []
    dimensions = {path: _dimensions(dataset) for path, dataset in arrays.items()}
    main = max(arrays, key=lambda path: (arrays[path].ndim, arrays[path].size))
    if (examples := dimensions[main][0]) is None:
        return []
    inner = {axis for axes in dimensions.values() if axes[0] == examples for axis in axes[1:]}
    return [path for path, axes in dimensions.items() if axes[0] in inner - {None, examples}]

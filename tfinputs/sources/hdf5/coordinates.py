"""What a netCDF variable's axes and units are, so that files which differ are not joined."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np

from tfinputs.sources.array_features import as_python
from tfinputs.sources.hdf5 import heaps, tree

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

# Along these axes each file may cover another stretch, as the tiles of a map do.
_PLACE_OR_TIME = re.compile(
    r"(^|_)([nr]?lat(itude)?|[nr]?lon(g|gitude)?|(east|north)(ing)?|[xyz]c?|t|x?time|date|row"
    r"|col(umn)?|(scan)?line|pixel|index|obs|sample|frame|event|record|profile)s?($|[_\d])",
    re.IGNORECASE,
)
_LONGITUDE = re.compile("lon", re.IGNORECASE)
_COMPARED = 1024  # The first values of a coordinate.


class Axis(NamedTuple):
    """A variable's axis, by its coordinate.

    Attributes:
        direction: 1 if the coordinate ascends, -1 if it descends, and 0 if that is not known.
        values: The first of its values, if they must be the same in all files.
    """

    name: str = ""
    direction: int = 0
    values: tuple[Any, ...] = ()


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


def _axis(coordinate: h5py.Dataset, features: Collection[str]) -> Axis:
    name = as_python(coordinate.name).rpartition("/")[2]
    if coordinate.ndim != 1 or not coordinate.id.get_storage_size():  # A dimension without values.
        return Axis(name)
    with heaps.guarded(coordinate) as checked:
        values = checked[:_COMPARED]
    is_numbers = values.dtype.kind in "iuf"
    step = np.median(np.diff(values.astype(float))) if is_numbers and len(values) > 1 else 0
    # A whole circle is no tile: from 0 and from -180 it is one map, rolled by half.
    is_circle = _LONGITUDE.search(name) and 359 < abs(step) * len(coordinate) <= 360 + 2 * abs(step)
    may_differ = name in features or (_PLACE_OR_TIME.search(name) and not is_circle)
    is_compared = not may_differ and (is_numbers or h5py.check_string_dtype(values.dtype))
    compared = as_python(values.tolist()) if is_compared else ()
    return Axis(name, int(step > 0) - int(step < 0), tuple(compared))


def inner_axes(dataset: h5py.Dataset, skipped: int, features: Collection[str]) -> tuple[Axis, ...]:
    """Returns all axes but the `skipped` first. A coordinate among the `features` may differ."""
    return tuple(
        Axis() if scale is None else _axis(h5py.Dataset(scale), features)
        for scale in _dimensions(dataset)[skipped:]
    )


def _differ(one: Any, other: Any) -> bool:
    if isinstance(one, float) and isinstance(other, float):  # One may have been a float32.
        return not np.isclose(one, other, rtol=1e-6, equal_nan=True)
    return one != other


def conflict(first: Sequence[Axis], second: Sequence[Axis]) -> tuple[str, str] | None:
    """Returns an account of each, if the same place in a row means other things in the two."""
    pairs = list(zip(first, second, strict=False))
    before, now = ([axis.name for axis in axes] for axes in (first, second))
    is_swapped = before != now and all(now) and sorted(before) == sorted(now)
    if is_swapped or any(one.direction * other.direction < 0 for one, other in pairs):
        ways = "", " ascending", " descending"
        said = [", ".join(a.name + ways[a.direction] for a in axes) for axes in (first, second)]
        return f"over ({said[0]})", f"over ({said[1]})"
    for one, other in pairs:
        for at, values in enumerate(zip(one.values, other.values, strict=False)):
            if _differ(*values):
                return (
                    f"at {one.name}[{at}] = {values[0]!r}",
                    f"at {other.name}[{at}] = {values[1]!r}",
                )
    return None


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

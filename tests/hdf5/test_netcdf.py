"""netCDF-4 files read as the netCDF4 library reads them."""

import pickle

import h5py
import netCDF4
import numpy as np
import pytest

from tests.hdf5.support import BUDGETS, noise, read, write
from tfinputs import HDF5, ConfigError, DataError
from tfinputs.sources.hdf5 import agreement

F4, F8, I2 = np.float32, np.float64, np.int16
CODES = [[685, -785, -32767, 1735], [0, 1, 2, -1]]
VARIABLES = {
    "packed": ("i2", CODES, {"scale_factor": 0.01, "add_offset": 273.15, "_FillValue": -32767}),
    "single": ("i2", CODES, {"scale_factor": F4(0.5), "missing_value": I2([1, 2])}),
    "offset": (">i2", CODES, {"add_offset": F8(10), "valid_range": I2([0, 700])}),
    "unsigned": ("i2", CODES, {"_Unsigned": "true", "scale_factor": F4(2), "_FillValue": -1}),
    "bytes": ("i1", [[-128, -1, 0, 127]] * 2, {"_Unsigned": "true"}),
    "scaled_bytes": ("u1", [[255, 1, 0, 127]] * 2, {"scale_factor": F4(0.1)}),
    "float": ("f4", CODES, {"_FillValue": -32767, "valid_max": F4(1000)}),
    "default_fill": ("f8", [[1, 2, 3, netCDF4.default_fillvals["f8"]]] * 2, {}),
    "unit_scale": ("i2", CODES, {"scale_factor": F4(1), "add_offset": F4(0)}),
}


def write_netcdf(path, sizes, **variables):
    """Writes variables given as (dimensions, dtype, stored values, attributes)."""
    with netCDF4.Dataset(path, "w") as file:
        for name, size in sizes.items():
            file.createDimension(name, size)
        for name, (dimensions, dtype, values, attributes) in variables.items():
            marks = dict(attributes)
            options = {"fill_value": marks.pop("_FillValue", None)}
            options["endian"] = "big" if dtype[0] == ">" else "native"
            variable = file.createVariable(name, dtype, dimensions.split(), **options)
            variable.setncatts(marks)
            variable.set_auto_maskandscale(False)
            variable[:] = np.array(values, dtype)
    return path


def write_variable(path, dtype, values, attributes):
    sizes = {"time": None, "x": len(values[0])}
    return write_netcdf(path, sizes, v=("time x", dtype, values, attributes))


def by_netcdf4(path):
    with netCDF4.Dataset(path) as file:
        values = file["v"][:]
    return values.filled(np.nan) if values.dtype.kind == "f" else values.data


@pytest.mark.parametrize("name", VARIABLES)
def test_a_variable_reads_as_in_netcdf4(tmp_path, name):
    path = write_variable(tmp_path / "a.nc", *VARIABLES[name])
    expected, source = by_netcdf4(path), HDF5(path)
    for _ in range(2):  # Rows that are kept in memory are not unpacked twice.
        np.testing.assert_array_equal(read(source)["v"], expected, strict=True)
    assert source.unpacked == (() if name == "default_fill" else ("v",))
    stored = HDF5(path, unpack=False)
    np.testing.assert_array_equal(read(stored)["v"], VARIABLES[name][1])
    assert stored.unpacked == () and stored.cache_identity() != source.cache_identity()
    # Unsigned bytes are the same bytes; a state tells them apart by the dtype.
    assert (stored.fingerprint() == source.fingerprint()) == (name in ("default_fill", "bytes"))


@pytest.mark.parametrize("budget", BUDGETS)
def test_each_file_has_its_own_packing(tmp_path, budget):
    names = [name for name in VARIABLES if name != "bytes"]
    paths = [write_variable(tmp_path / f"{name}.nc", *VARIABLES[name]) for name in names]
    expected = np.concatenate(list(map(by_netcdf4, paths)))
    source = pickle.loads(pickle.dumps(HDF5(paths, resources=BUDGETS[budget])))
    order = np.random.default_rng(0).integers(len(expected), size=40)
    np.testing.assert_allclose(read(source, order)["v"], expected[order], rtol=1e-6)


def test_labels_stay_integers_and_nan_as_fill_changes_nothing(tmp_path):
    path = write_netcdf(
        tmp_path / "a.nc",
        {"n": 2},
        label=("n", "i4", [3, -1], {"_FillValue": -1}),
        x=("n", "f4", [1, np.nan], {"_FillValue": np.nan}),
    )
    source = HDF5(path)
    np.testing.assert_array_equal(read(source)["label"], np.int32([3, -1]), strict=True)
    assert source.unpacked == ()


def test_a_missing_value_of_a_wider_type_is_still_missing(tmp_path):
    with h5py.File(write(tmp_path / "a.h5", v=F4([1, 1e20])), "a") as file:
        file["v"].attrs["missing_value"] = 1e20
    np.testing.assert_array_equal(read(HDF5(tmp_path))["v"], [1, np.nan])


def test_packed_grids_of_two_sizes_are_padded_with_zeros(tmp_path):
    for width in (1, 2):
        write_variable(tmp_path / f"{width}.nc", "i2", [[1] * width], {"add_offset": 10.0})
    batch = read(HDF5(tmp_path))
    assert (batch["v"].tolist(), batch["_length_v"].tolist()) == ([[11, 0], [11, 11]], [1, 2])


@pytest.mark.parametrize(("steps", "lat", "lon"), [(3, 10, 20), (4, 4, 4), (1, 2, 3)])
def test_the_examples_are_the_variable_and_not_its_coordinates(tmp_path, steps, lat, lon):
    sizes = {"time": steps, "lat": lat, "lon": lon, "ends": 2}
    dimensions = {"time": "time", "lat": "lat", "lon": "lon", "sst": "time lat lon"}
    dimensions |= {"land": "lat lon", "lat_bounds": "lat ends"}
    variables = {
        name: (axes, "f4", noise(*(sizes[axis] for axis in axes.split())), {})
        for name, axes in dimensions.items()
    }
    source = HDF5(write_netcdf(tmp_path / "a.nc", sizes, **variables))
    assert (len(source), sorted(source.spec)) == (steps, ["sst", "time"])


def test_times_from_different_origins_are_not_joined(tmp_path):
    for month in (1, 2):
        time = ("time", "i4", [0, 1], {"units": f"days since 2020-0{month}-01"})
        write_netcdf(tmp_path / f"{month}.nc", {"time": 2}, time=time, v=("time", "f4", [1, 2], {}))
    with pytest.raises(DataError, match=r"since 2020-01-01.*since 2020-02-01.*features=\['v'\]"):
        HDF5(tmp_path)
    assert len(HDF5(tmp_path, features=["v"])) == len(HDF5(tmp_path, unpack=False)) == 4


@pytest.mark.parametrize(
    ("first", "alike", "other"),
    [
        ({"units": "K"}, {"units": "kelvin"}, {"units": "degC"}),
        (
            {"units": "days since 2000-1-1"},
            {"units": "days since 2000-01-01T00:00:00Z", "calendar": "standard"},
            {"units": "days since 2000-1-1", "calendar": "360_day"},
        ),
    ],
)
def test_units_are_compared_by_their_meaning(tmp_path, first, alike, other):
    for number, marks in enumerate([first, alike, other]):
        write_variable(tmp_path / f"{number}.nc", "f4", [[1]], marks)
    assert len(HDF5(tmp_path / "[01].nc")) == 2
    with pytest.raises(DataError, match="disagree.*0.nc.*2.nc"):
        HDF5(tmp_path)


def test_a_valid_range_of_unpacked_values_does_not_mask_the_codes(tmp_path):
    marks = {"scale_factor": F4(0.5), "add_offset": F4(200), "valid_range": F4([150, 350])}
    path = write_variable(tmp_path / "a.nc", "i2", [[-20, 100]], marks)
    assert read(HDF5(path))["v"].tolist() == [[190, 250]]


def test_netcdf3_is_named_and_not_left_out_of_a_folder(tmp_path):
    write_variable(tmp_path / "a.nc", *VARIABLES["float"])
    netCDF4.Dataset(tmp_path / "b.nc", "w", format="NETCDF3_CLASSIC").close()
    with pytest.raises(DataError, match="b.nc is a netCDF-3 file"):
        HDF5(tmp_path)


@pytest.mark.parametrize(
    ("name", "dtype", "marks", "bad"),
    [
        ("label", "u1", {"_FillValue": 0}, 0),
        ("label", "i4", {"missing_value": np.int32(99)}, 99),
        ("label", "i2", {"valid_range": I2([1, 9])}, 0),
        ("height", ">i2", {"_FillValue": -9999}, -9999),
        ("height", "u1", {"valid_max": np.uint8(100)}, 250),
        ("count", "i8", {}, netCDF4.default_fillvals["i8"]),
    ],
)
def test_a_missing_integer_is_never_an_ordinary_one(tmp_path, monkeypatch, name, dtype, marks, bad):
    for file, values in {"a.nc": [3, 4], "b.nc": [5, bad]}.items():
        write_netcdf(tmp_path / file, {"n": 2}, **{name: ("n", dtype, values, marks)})
    whole = read(HDF5(tmp_path / "a.nc"))[name]
    assert (whole.tolist(), whole.dtype.name) == ([3, 4], np.dtype(dtype).name)
    with pytest.raises(DataError, match=rf"b.nc holds {bad},.*missing=\{{'{name}': -1\}}"):
        HDF5(tmp_path)
    for fill in (-1, np.nan, bad):
        values = read(HDF5(tmp_path, missing={name: fill}))[name]
        np.testing.assert_array_equal(values, [3, 4, 5, fill])
        assert (values.dtype.kind == "f") == np.isnan(fill)
    monkeypatch.setattr(agreement, "_SEARCHED_BYTES", 0)  # As in a large file.
    assert read(HDF5(tmp_path), [2, 0])[name].tolist() == [5, 3]
    with pytest.raises(DataError, match=f"Row 1 of '{name}' in .*b.nc holds {bad},"):
        read(HDF5(tmp_path))


def test_classes_with_a_fill_value_keep_their_names_and_are_united(tmp_path):
    for file, names in {"a.nc": "sea ice", "b.nc": "ice sea"}.items():
        marks = {"_FillValue": 0, "flag_values": np.uint8([1, 2]), "flag_meanings": names}
        write_variable(tmp_path / file, "u1", [[0, 1, 2]], marks)
    source = HDF5(tmp_path, missing={"v": -1})
    assert read(source)["v"].tolist() == [[-1, 1, 2], [-1, 2, 1]]
    assert source.metadata["class_names"] == {"v": {1: "sea", 2: "ice"}}
    marks = {"_FillValue": 0, "flag_values": np.uint8([0, 1]), "flag_meanings": "no_data sea"}
    path = write_variable(tmp_path / "c.nc", "u1", [[0, 1]], marks)
    assert read(HDF5(path))["v"].tolist() == [[0, 1]]
    for wrong in ({"w": 0}, {"v": "0"}, 0):
        with pytest.raises(ConfigError, match="missing"):
            HDF5(path, missing=wrong)


@pytest.mark.parametrize(
    ("axis", "first", "alike", "other"),
    [
        ("level", F8([0.1, 850]), F4([0.1, 850]), F8([0.1, 700])),
        ("band", [1, 2], [1, 2, 3], [2, 3]),
        ("channel", ["u", "v"], ["u", "v"], ["v", "u"]),
        ("lon", F4([0, 90, 180, 270]), F4([10, 11, 12, 13]), F4([-180, -90, 0, 90])),
    ],
)
def test_other_levels_bands_or_a_rolled_globe_are_not_joined(tmp_path, axis, first, alike, other):
    for number, values in enumerate(map(np.array, [first, alike, other])):
        with netCDF4.Dataset(tmp_path / f"{number}.nc", "w") as file:
            file.createDimension("time", 1), file.createDimension(axis, len(values))
            kind = str if values.dtype.kind == "U" else values.dtype
            file.createVariable(axis, kind, [axis])[:] = values
            file.createVariable("v", "f4", ["time", axis])[:] = 1
    assert len(HDF5(tmp_path / "[01].nc", features=["v"])) == 2
    with pytest.raises(DataError, match=rf"'v' is at {axis}\[.\] = .*, but is at .*2.nc"):
        HDF5(tmp_path, features=["v"])
    assert len(HDF5(tmp_path / "[02].nc", features=["v", axis], whole=True)) == 2

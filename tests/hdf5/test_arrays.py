"""Arrays in memory, .npy and .npz files."""

import contextlib
import io
import os
import pickle
import tracemalloc
import zipfile

import h5py
import netCDF4
import numpy as np
import pytest

import tfinputs
from tests.hdf5.support import BUDGETS, assert_rows, cached_copies, flip, noise, plans, read, write
from tfinputs import Arrays, ConfigError, DamageError, DataError, Error, Feature, InputFn, Resources
from tfinputs.sources import npy
from tfinputs.sources.arrays import recognises


def test_lists_text_and_scalars():
    source = Arrays(
        {
            "number": [1, 2, 3],
            "text": ["", "é", b"zero\0"],
            "words": np.array([["a", "é"]] * 3),
            "pairs": [["a", "b"]] * 3,
            "ids": [[1, 2], [], [3]],
            "tokens": [["a"], ["b", "c"], []],
            "boxes": [np.ones((size, 4), ">f4") for size in (2, 0, 1)],
            "title": "Three",
        }
    )
    assert source.spec == {
        "number": Feature((), "int64"),
        "text": Feature((), "string"),
        "words": Feature((2,), "string"),
        "pairs": Feature((2,), "string"),
        "ids": Feature((None,), "int64"),
        "tokens": Feature((None,), "string"),
        "boxes": Feature((None, 4), "float32"),
    }
    assert {name: rows.tolist() for name, rows in read(source, [2, 1]).items()} == {
        "number": [3, 2],
        "text": [b"zero\0", "é".encode()],
        "words": [[b"a", "é".encode()]] * 2,
        "pairs": [[b"a", b"b"]] * 2,
        "ids": [[3], [0]],
        "_length_ids": [1, 0],
        "tokens": [[b"", b""], [b"b", b"c"]],
        "_length_tokens": [0, 2],
        "boxes": [[[1] * 4], [[0] * 4]],
        "_length_boxes": [1, 0],
    }
    assert source.metadata == {"title": "Three"}
    assert source.traits.in_memory and source.cache_identity() is None


def test_one_array_views_and_renaming():
    data = noise(6, 4, dtype=">i2")
    assert Arrays(data[::2, ::-1])[1]["data"].tolist() == data[2, ::-1].tolist()
    assert list(Arrays({"x": data, "y": [1]}, features={"image": "x"}).spec) == ["image"]
    assert Arrays(np.array([1, 2.5], object))[1] == {"data": 2.5}
    assert len(repr(Arrays({"x": list(range(10_000))}))) < 100


def test_bfloat16_stays_itself():
    values = np.array([1.5, 2], pytest.importorskip("ml_dtypes").bfloat16)
    source = Arrays({"x": values})
    assert source.spec == {"x": Feature((), "bfloat16")}
    assert_rows(source, read(source), "x", values)


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ({"x": [1, 2], "y": [1, 2], "z": [1]}, DataError, "unequal lengths: 2 in 'x', 'y'; 1 in"),
        ({}, DataError, "no array of examples"),
        ({"x": []}, DataError, "is empty"),
        ({"x": 3}, DataError, "no array of examples"),
        ({"x": [1, None]}, DataError, "Row 1 .*'x'.*NoneType"),
        ({"x": [1, "a"]}, DataError, "'x' has no single.*int64.*string"),
        ({"x": [[1], 2]}, DataError, "'x' has no single rank"),
        ({"x": [{"a": 1}]}, DataError, "Row 0 .*'x'.*dict"),
        ({"x": [1], "nested": {"y": [1]}}, ConfigError, "'nested' is a dict"),
        ({"x": np.zeros(2, "datetime64[s]")}, DataError, "datetime64.*int64"),
        ({"_x": [1]}, ConfigError, "reserved"),
        ({0: [1]}, ConfigError, "key 0"),
        (([1], [2]), ConfigError, "given a tuple"),
        ("missing.npz", DataError, "does not exist"),
    ],
)
def test_bad_data(data, error, message):
    with pytest.raises(error, match=message):
        Arrays(data)


def test_a_large_array_stays_out_of_the_graph():
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        InputFn(Arrays(np.zeros((50_000, 1000), "u1")), batch_size=8, training=True)()
    assert graph.as_graph_def().ByteSize() < 10**6


DTYPES = ["u1", ">i2", "<f2", ">f8", "?", "c8", "S3", "<U2", ">U2", "i1,(2,)>f4"]


@pytest.mark.parametrize("seed", range(6))
def test_random_files_read_as_in_numpy(tmp_path, monkeypatch, seed):
    if seed % 2:  # Many blocks and passes, as large files have.
        monkeypatch.setattr(npy, "_BLOCK_BYTES", 50)
        monkeypatch.setattr(npy, "PASS_BYTES", 300)
        monkeypatch.setattr(npy, "_SMALL_BYTES", 0)
    rng, seen = np.random.default_rng(seed), set()
    for case, dtype in enumerate(DTYPES):
        shape = (rng.integers(1, 30), *rng.integers(1, 5, rng.integers(0, 4)))
        data = rng.integers(0, 100, shape).astype(dtype, order=rng.choice(["C", "F"]))
        paths = [tmp_path / f"{case}{end}" for end in (".npy", ".npz", "-packed.npz")]
        np.save(paths[0], data)
        np.savez(paths[1], data=data)
        np.savez_compressed(paths[2], data=data)
        indices = rng.integers(0, len(data), 40)
        sources = [Arrays(p, resources=BUDGETS[b]) for p in paths for b in ("memory", "disk")]
        for source in [Arrays(data), *sources]:
            seen.update(plans(source))
            batch = read(pickle.loads(pickle.dumps(source)), indices)
            for name in source.spec:
                expected = (data[name[5:]] if data.dtype.names else data)[indices]
                text = expected.dtype.kind == "U"
                assert_rows(source, batch, name, expected.astype("S") if text else expected)
        assert len({source.fingerprint() for source in sources}) == 1
        assert all(map(recognises, paths))
    assert seen == {"contiguous", "memory", "disk"}


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_pickled_member_runs_no_code_and_the_others_load(tmp_path, save):
    trap, path = tmp_path / "ran", tmp_path / "a.npz"
    save(path, x=[1, 2], meta=np.array(Trap(trap)), title="é", rate=0.5, none=np.zeros((2, 0)))
    source = Arrays(path)
    assert {name: rows.tolist() for name, rows in read(source).items()} == {
        "x": [1, 2],
        "none": [[], []],
    }
    assert source.metadata == {"title": "é", "rate": 0.5}
    assert "'meta' is left out: it is pickled" in source.storage_layout()["notes"][0]
    with pytest.raises(DataError, match="'meta'.*is pickled"):
        Arrays(path, features=["meta"])
    np.save(tmp_path / "a.npy", np.array([Trap(trap)]))
    with pytest.raises(DataError, match="is pickled"):
        Arrays(tmp_path / "a.npy")
    assert not trap.exists()


def test_headers_of_python_2_and_in_utf8(tmp_path):
    header = b"{'descr': '<i2', 'fortran_order': False, 'shape': (2L, 1L), }\n"
    path = tmp_path / "a.npy"
    path.write_bytes(b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header + b"\5\0\6\0")
    assert read(Arrays(path))["data"].tolist() == [[5], [6]]
    with open(path, "wb") as file:
        np.lib.format.write_array(file, np.array([(7,)], [("年", "i4")]), version=(3, 0))
    assert Arrays(path)[0] == {"data/年": 7}


def test_what_else_an_archive_holds_is_ignored(tmp_path):
    np.save(member := io.BytesIO(), [1, 2])
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("README", "Two numbers.")
        archive.writestr("set/x.npy", member.getvalue())
        archive.writestr("__MACOSX/set/._x.npy", "Not an array.")
    assert recognises(tmp_path / "a.zip") and not recognises(__file__)
    assert Arrays(tmp_path / "a.zip")[1] == {"set/x": 2}
    with pytest.raises(DataError, match="not a .npy or .npz file"):
        Arrays(__file__)


def test_a_member_is_unpacked_once_if_it_fits_a_budget(tmp_path):
    path, resources = tmp_path / "a.npz", Resources(memory=100, cache_dir=tmp_path)
    np.savez_compressed(path, x=noise(100, 8), y=noise(100))
    source = Arrays(path, resources=resources)
    assert (plans(source), cached_copies(tmp_path)) == (["disk", "memory"], [])
    read(source, [5])
    (copy,) = cached_copies(tmp_path)
    built = copy.stat().st_mtime_ns
    np.testing.assert_array_equal(read(Arrays(path, resources=resources))["x"], noise(100, 8))
    assert copy.stat().st_mtime_ns == built
    with pytest.raises(DataError, match=r"fit neither budget.*Resources\(disk"):
        Arrays(path, resources=BUDGETS["neither"])


@pytest.mark.parametrize("budget", ["memory", "disk"])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_fuzzed_archives_give_an_error_or_the_right_values(tmp_path, save, budget):
    # Longer than what zipfile reads ahead, so that opening does not check the CRC.
    data, path, rng = noise(80, 100), tmp_path / "a.npz", np.random.default_rng(0)
    save(path, x=data)
    whole, failures = path.read_bytes(), 0
    positions = np.r_[0:200:3, -90:0:2, rng.integers(0, len(whole), 20)] % len(whole)
    for position in positions:
        path.write_bytes(whole)
        if rng.random() < 0.2:
            os.truncate(path, position)
        else:
            flip(path, position, int(rng.integers(1, 256)))
        try:
            batch = read(Arrays(path, resources=BUDGETS[budget]))
        except DataError as error:
            assert "a.npz" in str(error)
            failures += 1
        else:
            np.testing.assert_equal(batch, {"x": data})
    assert failures > len(positions) / 2


def test_a_cut_file_is_refused_and_one_that_shrinks_is_an_error(tmp_path):
    path = tmp_path / "a.npy"
    np.save(path, noise(100, 100))
    source = Arrays(path)
    read(source, [0])
    os.truncate(path, 5000)
    with pytest.raises(DataError, match="changed while it was being read"):
        read(source, [99])
    with pytest.raises(DamageError, match="needs 10,128 bytes, and it ends at offset 5,000"):
        Arrays(path)


def test_masked_values_are_nan_or_refused():
    masked = np.ma.array([[288, -32767]] * 2, mask=[[False, True], [False, False]])
    for rows in (masked.astype("f4"), list(masked.astype("f4"))):
        np.testing.assert_array_equal(
            read(Arrays({"x": rows}))["x"], [[288, np.nan], [288, -32767]]
        )
    ragged = Arrays({"x": [masked[0].astype("f4"), np.ones(3)]})
    np.testing.assert_array_equal(ragged[0]["x"], [288, np.nan])
    for rows in (masked, list(masked)):
        with pytest.raises(DataError, match="'x'.*masked.*filled"):
            Arrays({"x": rows})
    assert read(Arrays(masked[1:]))["data"].tolist() == [[288, -32767]]


@pytest.mark.parametrize("library", ["h5py", "h5py, writable", "netCDF4", "zarr", "memmap"])
def test_arrays_on_disk_are_read_by_rows(tmp_path, library):
    data, path = noise(400, 5000, dtype="f4"), tmp_path / "a"
    with contextlib.ExitStack() as stack:
        if library == "netCDF4":
            file = stack.enter_context(netCDF4.Dataset(path, "w"))
            axes = [file.createDimension(f"d{size}", size) for size in data.shape]
            array = file.createVariable("x", "f4", axes, fill_value=7)
            array[:], data = data, np.where(data == 7, np.nan, data)
        elif library == "zarr":
            zarr = pytest.importorskip("zarr")
            array = zarr.open(str(path), mode="w", shape=data.shape, chunks=(20, 5000), dtype="f4")
            array[:] = data
        elif library == "memmap":
            data.tofile(path)
            array = np.memmap(path, "f4", "r", shape=data.shape)
        else:
            mode = "r" if library == "h5py" else "r+"
            array = stack.enter_context(h5py.File(write(path, x=data), mode))["x"]
        tracemalloc.start()
        source = Arrays({"x": array}, resources=Resources(memory=0))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < data.nbytes / 2
        for rows in ([399, 3, 3, 17], [5, 6], [9]):
            np.testing.assert_array_equal(read(source, rows)["x"], data[rows])
        loaded = Arrays(array)
    np.testing.assert_array_equal(read(loaded)["data"], data)  # It fits, so its file may close.
    if library == "h5py":
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(source))[8]["x"], data[8])
    elif library in ("netCDF4", "h5py, writable"):
        with pytest.raises(DataError, match="must stay open"):
            source[8]


def test_a_ruined_file_is_not_left_out_of_a_folder(tmp_path):
    np.save(tmp_path / "a.npy", [1])
    (tmp_path / "b.npy").write_bytes(bytes(200))
    with pytest.raises(Error, match="2 files|b.npy"):
        Arrays(tmp_path)


@pytest.mark.parametrize("scheme", ["s3", "gs", "http"])
def test_a_remote_file_is_read_in_place(bucket, scheme):
    large, small = noise(40, 20_000, dtype="f4"), noise(50_000, 3, dtype="f4")
    np.save(bucket.folder / "large.npy", large)
    np.save(bucket.folder / "small.npy", small)
    np.savez_compressed(bucket.folder / "both.npz", x=small[:9], y=np.arange(9))
    source = tfinputs.open(bucket.url("large.npy", scheme))
    bucket.reset()
    np.testing.assert_array_equal(read(source, [31, 2])["data"], large[[31, 2]])
    assert bucket.counts()["bytes"] == 2 * large[0].nbytes
    source, rows = Arrays(bucket.url("small.npy", scheme)), np.arange(0, 50_000, 9_000)
    read(source, [0])
    bucket.reset()
    np.testing.assert_array_equal(read(source, rows)["data"], small[rows])
    assert not bucket.log  # Small rows come a block at a time, and are kept.
    assert Arrays(bucket.url("both.npz", scheme))[8]["y"] == 8


@pytest.mark.parametrize("kind", ["npy", "npz", "fortran", "zarr", "h5py"])
def test_tiles_are_cut_from_any_array_on_disk(tmp_path, kind):
    data = noise(3, 2, 9, 7, dtype=">f4" if kind == "npy" else "f4")
    with contextlib.ExitStack() as stack:
        if kind == "zarr":
            given = pytest.importorskip("zarr").array(data, chunks=(2, 1, 4, 4))
        elif kind == "h5py":
            given = stack.enter_context(h5py.File(write(tmp_path / "a.h5", x=data)))["x"]
        elif kind == "npz":
            np.savez(given := tmp_path / "a.npz", data=data)
        else:
            np.save(given := tmp_path / "a.npy", data.copy("F" if kind == "fortran" else "C"))
        source = Arrays(given, resources=Resources(memory=0)).with_origin()
    tiles = list(source.tiles("data", size=(5, 4)))
    assert len(tiles) == 12
    for tile in tiles:
        y, x = tile["corner"]
        np.testing.assert_equal(tile["data"], data[tile["origin/row"], :, y : y + 5, x : x + 4])


def test_a_patch_of_a_npy_file_is_read_without_the_rest(bucket):
    np.save(bucket.folder / "a.npy", np.zeros((2, 4000, 256), np.uint8))
    patches = Arrays(bucket.url("a.npy")).patches("data", size=(8, 8))
    bucket.reset()
    patches[1]
    assert bucket.counts()["bytes"] == 7 * 256 + 8


def test_zarr_chunks_are_decoded_once_and_only_when_asked_for(tmp_path):
    zarr = pytest.importorskip("zarr")
    data = noise(40, 5, dtype="f4")
    array = zarr.open(str(tmp_path / "a"), mode="w", shape=data.shape, chunks=(20, 5), dtype="f4")
    array[:] = data
    source = Arrays(array)
    read(source, [3])
    array[:] = 0
    np.testing.assert_equal(read(source, [19, 20])["data"], [data[19], np.zeros(5)])
    array.attrs["scale_factor"] = 0.5
    with pytest.raises(Error, match="packed codes.*xarray.open_zarr"):
        Arrays(array)


def test_a_fixed_field_of_xarray_is_no_feature_even_if_its_length_fits():
    xarray = pytest.importorskip("xarray")
    fields = {"t": (("time", "lat"), np.ones((3, 3))), "land": ("lat", np.ones(3))}
    with pytest.raises(Error, match=r"\['land'\] do not start with .*features=\['t'\]"):
        Arrays(xarray.Dataset(fields))
    assert len(Arrays(xarray.Dataset(fields), features=["t"])) == 3

"""Finding features, links, virtual datasets, metadata and the description of a file."""

import json

import h5py
import numpy as np
import pytest

from tests.hdf5.support import gzipped, noise, plans, read, run, write
from tfinputs import HDF5, ConfigError, DamageError, DataError
from tfinputs.cli.output import jsonable
from tfinputs.sources.hdf5 import description, tree
from tfinputs.sources.hdf5.source import recognises


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.h5"


def nodes(path):
    described = json.loads(json.dumps(jsonable(description.describe(path)), allow_nan=False))
    return {node["path"]: node for node in described["nodes"]}


def test_features_are_found_named_or_renamed(path):
    write(path, **{"imgs": noise(6, 2), "latents/classes": np.arange(6), "version": 2})
    assert list(HDF5(path).spec) == ["imgs", "latents/classes"]
    assert list(HDF5(path, features=["/latents/classes"]).spec) == ["latents/classes"]
    twice = HDF5(path, features={"a": "latents/classes", "b": "latents/classes"})
    assert twice[4] == {"a": 4, "b": 4}


@pytest.mark.parametrize(
    ("features", "error", "message"),
    [
        (["img"], ConfigError, "no array 'img'. Did you mean 'imgs'.*'group/table'"),
        (["group"], ConfigError, "no array 'group'.*'group/table'"),
        (["group/table/f3"], ConfigError, "'group/table/f0', 'group/table/f1'"),
        (["imgs/x"], ConfigError, "no array 'imgs/x'"),
        (["version"], DataError, "single value.*metadata"),
        ("imgs", ConfigError, "give a list"),
        ([], ConfigError, "give a list"),
        ({"a": 1}, ConfigError, "give a list"),
        ({"_a": "imgs"}, ConfigError, "reserved"),
        ({"t": "group/table", "t/f0": "imgs"}, ConfigError, "Two features.*'t/f0'"),
    ],
)
def test_wrong_features(path, features, error, message):
    write(path, **{"imgs": noise(6, 2), "group/table": np.zeros(6, "i4,f4"), "version": 2})
    with pytest.raises(error, match=message):
        HDF5(path, features=features)


@pytest.mark.parametrize(
    "lengths", [{"x": 10, "y": 9}, {"x": 10, "y": 10, "z": 9}, {"x": 10, "y": 10, "u": 2, "v": 2}]
)
def test_unequal_lengths(path, lengths):
    write(path, **{name: np.arange(size) for name, size in lengths.items()})
    with pytest.raises(DataError, match=r"unequal lengths: 10 in 'x'.*features=\['x'"):
        HDF5(path)


def test_a_short_table_is_left_out_with_a_warning(path, caplog):
    source = HDF5(write(path, x=noise(10, 2), y=np.arange(10), names=["cat", "dog"]))
    assert list(source.spec) == ["x", "y"]
    assert "'names' is left out: it has 2 rows, not 10" in caplog.text
    with pytest.raises(DataError, match="unequal lengths"):
        HDF5(path, features=["x", "y", "names"])


def test_what_is_no_source(tmp_path, path):
    with pytest.raises(DataError, match="does not exist"):
        HDF5(path)
    with pytest.raises(DataError, match="No data file matches"):
        HDF5(tmp_path / "*.h5")
    with pytest.raises(DataError, match="is empty"):
        HDF5(write(path, x=np.zeros((0, 3))))
    with pytest.raises(DataError, match="no array of examples"):
        HDF5(write(path))
    whole = write(path, x=noise(100, 100)).read_bytes()
    for contents, error, message in [
        (b"", DataError, "it is empty"),
        (b"\0not a signature", DataError, "not an HDF5 file"),
        (b"version https://git-lfs.github.com/spec/v1\n", DataError, "a Git pointer"),
        (whole[:-5], DamageError, f"truncated: it ends at offset {len(whole) - 5:,}"),
    ]:
        path.write_bytes(contents)
        assert recognises(path) == (error is DamageError)
        with pytest.raises(error, match=f"a.h5.*{message}"):
            HDF5(tmp_path)  # Not left out of a folder.


def test_a_folder_gives_its_hdf5_files_in_natural_order(tmp_path):
    for number in (10, 2, 1):
        write(tmp_path / f"part{number}", x=[number])
    (tmp_path / "README.txt").write_text("Not data.")
    assert read(HDF5(tmp_path))["x"].tolist() == [1, 2, 10]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"x": np.zeros((2, 3), "f8")}, "disagree.*float32.*a.h5.*float64.*b.h5"),
        ({"x": np.zeros((2, 3, 1), "f4")}, r"disagree.*\(3,\).*\(3, 1\)"),
        ({"x": 1.0}, "disagree.*single value"),
        ({"xs": np.zeros((2, 3), "f4")}, "b.h5 lacks 'x'.*Did you mean 'xs'"),
    ],
)
def test_files_that_disagree(tmp_path, path, second, message):
    with pytest.raises(DataError, match=message):
        HDF5([write(path, x=np.zeros((2, 3), "f4")), write(tmp_path / "b.h5", **second)])


def test_files_may_differ_in_byte_order_and_string_width(tmp_path, path):
    write(path, x=np.array([1], "<i4"), s=np.array([b"a"], "S1"))
    write(tmp_path / "b.h5", x=np.array([2], ">i4"), s=["long"])
    assert list(HDF5(tmp_path)) == [{"s": b"a", "x": 1}, {"s": b"long", "x": 2}]


def test_links(tmp_path, path, caplog, monkeypatch):
    (tmp_path / "more").mkdir()
    write(tmp_path / "more/b.h5", flat=np.arange(3), packed=gzipped(np.arange(3) + 5, 1))
    with h5py.File(path, "w") as file:
        file["real/own"] = [7, 8, 9]
        file["alias"] = h5py.SoftLink("/real")
        file["real/up"] = file["/"]
        file["flat"] = h5py.ExternalLink("more/b.h5", "/flat")
        file["packed"] = h5py.ExternalLink("more/b.h5", "/packed")
        file["self"] = h5py.ExternalLink("a.h5", "/")
        file["lost"] = h5py.ExternalLink("gone.h5", "/x")
        file["ping"], file["pong"] = h5py.SoftLink("/pong"), h5py.SoftLink("/ping")
    monkeypatch.chdir("/")
    source = HDF5(path)
    assert source[1] == {"flat": 1, "packed": 6, "real/own": 8}
    assert plans(source) == ["contiguous", "chunks", "contiguous"]
    assert "'lost' is left out: it is a dangling link: gone.h5:/x" in caplog.text
    with pytest.raises(DataError, match="dangling link: gone.h5"):
        HDF5(path, features=["lost/inner"])
    with pytest.raises(DataError, match="cycle of links"):
        HDF5(path, features=["ping"])
    found = nodes(path)
    assert [found[name]["same_as"] for name in ("alias", "real/up", "self")] == ["real", "/", "/"]
    assert (found["lost"]["kind"], found["flat"]["link"]) == ("dangling", "more/b.h5:/flat")
    write(tmp_path / "more/b.h5", flat=np.arange(4))
    with pytest.raises(DataError, match="b.h5 changed"):
        read(source)


def virtual(folder, interleaved):
    """Writes a.h5, whose "x" has the rows of two files, and returns what it holds."""
    layout, data = h5py.VirtualLayout((8, 3), "i4"), noise(8, 3, dtype="i4")
    for i in range(2):
        rows = slice(i, None, 2) if interleaved else slice(4 - 4 * i, 8 - 4 * i)
        write(folder / f"part{i}.h5", data=data[rows])
        layout[rows] = h5py.VirtualSource(f"part{i}.h5", "data", (4, 3))
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_virtual_dataset("x", layout, fillvalue=-1)
    return data


@pytest.mark.parametrize(("interleaved", "plan"), [(False, "contiguous"), (True, "h5py")])
def test_virtual_datasets_never_give_fill_values_for_a_lost_source(
    tmp_path, path, interleaved, plan
):
    data, part = virtual(tmp_path, interleaved), tmp_path / "part1.h5"
    source, unread = HDF5(path), HDF5(path)
    assert plans(source) == [plan]
    with h5py.File(part):  # A user's own handle, with other settings than ours.
        np.testing.assert_array_equal(read(source, [7, 0, 1, 4])["x"], data[[7, 0, 1, 4]])
    part.unlink()
    with pytest.raises(DataError, match="part1.h5"):
        read(unread)
    with pytest.raises(DataError, match="part1.h5 is missing"):
        HDF5(path)
    write(part, other=data)
    with pytest.raises(DataError, match="'data' in .*part1.h5 is missing"):
        HDF5(path)
    write(part, data=data[:2])
    with pytest.raises(DataError, match="takes more from 'data' in .*part1.h5"):
        HDF5(path)


def test_a_source_found_from_the_working_folder_is_not_lost_by_leaving_it(tmp_path, monkeypatch):
    data = virtual(tmp_path, interleaved=True)
    (tmp_path / "elsewhere").mkdir()
    moved = (tmp_path / "a.h5").rename(tmp_path / "elsewhere/a.h5")
    monkeypatch.chdir(tmp_path)
    source = HDF5(moved)
    np.testing.assert_array_equal(read(source)["x"], data)
    monkeypatch.chdir("/")
    with pytest.raises(DataError, match="part0.h5 is missing"):
        read(source)


def test_virtual_parts_gaps_and_cycles(path):
    with h5py.File(path, "w") as file:
        file["stored"] = np.arange(10)
        layout = h5py.VirtualLayout((5,), "i8")
        layout[:3] = h5py.VirtualSource(".", "stored", (10,))[6:9]
        file.create_virtual_dataset("part", layout, fillvalue=-1)
        layout = h5py.VirtualLayout((5,), "i8")
        layout[:] = h5py.VirtualSource(".", "loop", (5,))
        file.create_virtual_dataset("loop", layout)
    assert read(HDF5(path, features=["part"]), [4, 2, 0])["part"].tolist() == [-1, 8, 6]
    with pytest.raises(DataError, match="cycle"):
        HDF5(path, features=["loop"])


def test_bytes_kept_in_a_plain_file(tmp_path, path):
    raw = tmp_path / "x.bin"
    raw.write_bytes(bytes(range(8)))
    with h5py.File(path, "w") as file:
        file.create_dataset("x", (3, 2), "u1", external=[(str(raw), 2, h5py.h5f.UNLIMITED)])
    assert read(HDF5(path), [2, 0])["x"].tolist() == [[6, 7], [2, 3]]
    raw.write_bytes(bytes(7))
    with pytest.raises(DataError, match="x.bin, which is missing or too short"):
        HDF5(path)


def test_matlab_axes_are_reversed(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        file["a"] = data = np.arange(120.0).reshape(4, 3, 10).T
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    source = HDF5(path)
    assert (len(source), source.spec["a"].shape, recognises(path)) == (10, (3, 4), True)
    np.testing.assert_array_equal(read(source)["a"], data)
    assert "axes are reversed" in source.storage_layout()["notes"][0]
    assert "axes are reversed" in description.describe(path)["notes"][0]


def test_every_attribute_is_metadata(path):
    with h5py.File(path, "w") as file:
        file["imgs"], file["a/b/rate"] = np.arange(3), 0.5
        file.attrs.update({"title": "é", "nan": np.nan, "none": h5py.Empty("f4"), "m/s": 3})
        file["imgs"].attrs.update({"author": np.bytes_(b"\xffx"), "points": file["a"].ref})
        file["a/b"].attrs.update({"names": np.array([b"x", b"y"]), "sizes": [1, 3], "rate": 2})
    expected = {
        "title": "é",
        "nan": np.nan,
        "none": None,
        "m/s": 3,
        "imgs/author": "\\xffx",
        "imgs/points": "/a",
        "a/b/names": ["x", "y"],
        "a/b/sizes": np.array([1, 3]),
        "a/b/rate": 0.5,
        "a/b/@rate": 2,
    }
    np.testing.assert_equal(dict(HDF5(path).metadata), expected)
    unwalked = HDF5(path).metadata
    np.testing.assert_equal({key: unwalked[key] for key in expected}, expected)
    assert not any(key in unwalked for key in ("", "a", "imgs", "a/b/c", "imgs/x/y", 3))
    found = nodes(path)
    assert found["a/b"]["attributes"] == {"names": ["x", "y"], "sizes": [1, 3], "rate": 2}
    assert (found["a/b/rate"]["value"], found["/"]["attributes"]["nan"]) == (0.5, "nan")


def test_describe_gives_storage_also_where_there_is_no_source(path):
    write(path, x=gzipped(noise(9, 4, dtype=">i2"), 3, 2, shuffle=True), y=["a"])
    assert nodes(path)["x"] == {
        "path": "x",
        "kind": "dataset",
        "attributes": {},
        "shape": [9, 4],
        "dtype": "int16 big-endian",
        "storage": "chunked",
        "chunks": [3, 2],
        "filters": ["shuffle", "gzip"],
    }
    assert [description.describe(path, most=most)["complete"] for most in (2, 3)] == [False, True]


def test_names_that_are_not_utf8(path):
    with h5py.File(path, "w") as file:
        file[b"caf\xe9"] = [1, 2]
        file.attrs[b"\xe9"] = 1
    assert "caf\\xe9" in nodes(path)
    assert HDF5(path).metadata == {"\\xe9": 1}
    assert HDF5(path)[1] == {"caf\\xe9": 2}


def test_named_features_do_not_walk_the_file(path, monkeypatch):
    with h5py.File(path, "w") as file:
        file["x"] = np.arange(3)
        file["x"].attrs["unit"] = "m"
        for i in range(1100):
            file[f"image{i}"] = file["x"]
    with pytest.raises(ConfigError, match="over 1,000 nodes"):
        HDF5(path)
    monkeypatch.delattr(tree, "walk")
    source = HDF5(path, features=["x"])
    assert (source.metadata["x/unit"], source.metadata.get("class_names")) == ("m", None)
    assert (plans(source), source[2]) == (["contiguous"], {"x": 2})


def test_groups_nested_too_deep(path):
    deep = "g/" * (tree.MAX_DEPTH + 1) + "x"
    write(path, **{deep: [1]})
    with pytest.raises(DataError, match="more than 256 deep"):
        HDF5(path)
    assert HDF5(path, features={"x": deep})[0] == {"x": 1}


def test_a_missing_plugin_names_the_filter_and_the_extra_and_nothing_imports_tensorflow(
    path, monkeypatch
):
    monkeypatch.delenv("HDF5_PLUGIN_PATH", raising=False)  # Importing netCDF4 sets it.
    write(path, x=(noise(4, 50), dict(pytest.importorskip("hdf5plugin").BZip2())))
    code = """
        import sys, tfinputs
        from tfinputs.sources.hdf5 import description
        sys.modules["hdf5plugin"] = None  # As if it were not installed.
        try:
            tfinputs.HDF5(sys.argv[1])
        except tfinputs.DataError as error:
            print(error, description.describe(sys.argv[1])["nodes"][1]["filters"])
        del sys.modules["hdf5plugin"]
        print(len(list(tfinputs.HDF5(sys.argv[1]))), "tensorflow" in sys.modules)
    """
    refusal, result = run(code, path).splitlines()
    assert "filter bzip2 (307)" in refusal and refusal.endswith("['bzip2']")
    assert "pip install hdf5plugin" in refusal
    assert result == "4 False"

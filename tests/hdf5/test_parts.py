"""Parts, whole examples, attributes, boxes and the cached catalogue, against plain h5py."""

import io
import pickle

import h5py
import netCDF4
import numpy as np
import pytest
from PIL import Image

from tests.hdf5.support import assert_rows, flip, gzipped, noise, plans, read, write
from tfinputs import HDF5, ConfigError, DamageError, DataError, Feature, InputFn, Resources, ops
from tfinputs.sources.hdf5 import catalogue, filters
from tfinputs.storage.files import Files

STORAGES = {
    "contiguous": {},
    "chunks": {"chunks": (2, 2, 3)},
    "gzip": {"chunks": (2, 3, 2), "compression": "gzip", "shuffle": True},
    "h5py": {"chunks": (2, 2, 2), "scaleoffset": 0},
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.h5"


def write_demos(path, lengths, seed=0, **options):
    demos = [noise(length, 3, 4, dtype="i2", seed=seed + i) for i, length in enumerate(lengths)]
    with h5py.File(path, "w") as file:
        for i, demo in enumerate(demos):
            group = file.create_group(f"data/demo_{i}")
            group.create_dataset("obs/x", data=demo, **options if len(demo) else {})
            group["reward"], group["task"] = np.full(len(demo), seed + i), f"task {i % 2}"
            group.attrs["number"] = seed + i
        file["data"].attrs["env"] = f"env {seed}"
        file["mask/train"] = np.array([f"demo_{i}" for i in range(len(demos))][:0:-1], "S")
    return demos


@pytest.mark.parametrize("storage", STORAGES)
def test_parts_of_several_files_are_joined_in_natural_order(tmp_path, storage):
    lengths = [3, 0, 9, 2, 2, 4, 2, 2, 3, 2, 5, 6]
    demos = write_demos(tmp_path / "0.h5", lengths, **STORAGES[storage])
    demos += write_demos(tmp_path / "1.h5", [4], seed=12)
    features = {"x": "obs/x", "r": "reward", "n": "@number", "env": "/data/@env", "task": "task"}
    source = pickle.loads(pickle.dumps(HDF5(tmp_path, features=features, parts="data/demo_*")))
    order = np.random.default_rng(0).integers(len(source), size=70)
    batch, parts = read(source, order), np.arange(13).repeat([*lengths, 4])[order]
    assert_rows(source, batch, "x", np.concatenate(demos)[order])
    assert batch["r"].tolist() == batch["n"].tolist() == parts.tolist()
    assert batch["env"].tolist() == [b"env 12" if part == 12 else b"env 0" for part in parts]
    assert batch["task"].tolist() == [b"task %d" % (part % 2) for part in parts]
    table = source.part_table()
    assert np.diff(table.starts).tolist() == [*lengths, 4]
    assert (table.name_of(10), table.file_of(12)) == ("data/demo_10", str(tmp_path / "1.h5"))


def test_parts_by_a_list_and_by_a_dataset_of_names(tmp_path, path):
    write_demos(path, [1] * 12)
    write(tmp_path / "b.h5", **{"other/reward": [99]})

    def rewards(paths, parts):
        return read(HDF5(paths, parts=parts, features=["reward"]))["reward"].tolist()

    assert rewards(path, "mask/train") == list(range(1, 12))
    assert rewards(path, np.array(["data/demo_7", "/data/demo_1?"])) == [7, 10, 11]
    assert rewards(tmp_path, ["other", "data/demo_3"]) == [3, 99]
    assert sorted(HDF5(path, parts="data/*").spec) == ["obs/x", "reward"]
    for paths, parts, message in [
        (path, "data/dem_*", "Nothing in .*a.h5 matches.*'data/demo_0'"),
        (tmp_path, "data/*", "Nothing in .*b.h5 matches"),
        (tmp_path, "other", "a.h5 has no part 'other'"),
        (tmp_path, ["other", "data/demo_12"], "1 of `parts` are not in .*'data/demo_12'"),
        (path, ["data/*", "data/demo_1"], "'data/demo_1' in .* twice"),
        (path, "**", "no '\\*\\*'"),
        (path, 3, "give a glob"),
    ]:
        with pytest.raises(ConfigError, match=message):
            rewards(paths, parts)
    with pytest.raises(ConfigError, match=r"parts='data/demo_\*'"):
        HDF5(path)


def test_a_part_that_lacks_a_feature_or_is_uneven_is_named(path):
    write_demos(path, [2, 2, 2])
    with h5py.File(path, "a") as file:
        del file["data/demo_1/reward"], file["data/demo_2"].attrs["number"]
    with pytest.raises(DataError, match="'data/demo_1' of .*a.h5 lacks 'reward'"):
        HDF5(path, parts="data/*")
    with pytest.raises(ConfigError, match="'data/demo_2' of .* no attribute '@number'"):
        HDF5(path, parts="data/*", features=["obs/x", "@number"])
    with h5py.File(path, "a") as file:
        file["data/demo_1/reward"] = [1]
    with pytest.raises(DataError, match="'data/demo_1' of .* unequal lengths"):
        HDF5(path, parts="data/*")


def test_a_dataset_for_each_example_with_attributes_as_labels(path):
    traces = noise(4, 6, 3, dtype="f4")
    marks = [("noise", "", [1]), ("quake", 7, [1, 2]), ("quake", 8.5, [3]), ("é", "None", [])]
    with h5py.File(path, "w") as file:
        for name, trace, (category, arrival, picks) in zip("abcd", traces, marks, strict=True):
            dataset = file.create_dataset(f"data/{name}", data=trace)
            dataset.attrs.update(category=category, arrival=arrival, picks=np.int16(picks))
            dataset.attrs["odd"] = "high" if name == "c" else 1
    features = {"x": ".", "label": "@category", "at": "@arrival", "picks": "@picks"}
    source = HDF5(path, features=features, parts="data/*", whole=True)
    batch = read(source, [3, 0, 1, 2])
    assert plans(source) == ["contiguous"]
    assert_rows(source, batch, "x", traces[[3, 0, 1, 2]])
    assert_rows(source, batch, "at", np.array([np.nan, np.nan, 7, 8.5]))
    assert_rows(source, batch, "picks", [[], [1], [1, 2], [3]])
    assert batch["label"].tolist() == ["é".encode(), b"noise", b"quake", b"quake"]
    assert HDF5(path, parts="data/*").spec == {"data": Feature((3,), "float32")}
    with pytest.raises(DataError, match="'@odd' is 1 in 'data/a' of .*b'high' in 'data/c' of"):
        HDF5(path, features=["@odd"], parts="data/*", whole=True)


def test_classes_of_attributes_are_united_too(tmp_path):
    for number, names in enumerate((["cat", "dog"], ["dog", "cat"])):
        with h5py.File(write(tmp_path / f"{number}.h5", **{"a/x": [1], "b/x": [2]}), "a") as file:
            file.attrs["classes"] = names
            file["a"].attrs["label"], file["b"].attrs["label"] = 0, 1
    source = HDF5(tmp_path, parts="*", features={"x": "x", "y": "@label"})
    assert read(source)["y"].tolist() == [0, 1, 1, 0]


def random_boxes(shapes, rng):
    corners = rng.integers(shapes)
    return corners, rng.integers(1, shapes - corners + 1)


@pytest.mark.parametrize("memory", [0, 2000, 2**20])
@pytest.mark.parametrize("storage", [*STORAGES, "mixed", "transposed", "gaps"])
def test_whole_volumes_and_their_boxes(tmp_path, storage, memory):
    rng, shapes = np.random.default_rng(0), [(5, 7, 4), (3, 7, 2100), (6, 7, 5), (2, 7, 3)]
    shapes[1] = shapes[1] if storage == "contiguous" else (3, 7, 9)
    volumes = [noise(*shape, dtype="><"[i % 2] + "i2", seed=i) for i, shape in enumerate(shapes)]
    for i, volume in enumerate(volumes):
        options = list(STORAGES.values())[i] if storage == "mixed" else STORAGES.get(storage, {})
        with h5py.File(tmp_path / f"{i}.h5", "w") as file:
            file["label"] = i
            if storage == "gaps":
                volume[:2] = i
                options = {**STORAGES["gzip"], "fillvalue": i}
                file.create_dataset("raw", volume.shape, volume.dtype, **options)[2:] = volume[2:]
            else:
                stored = volume.T if storage == "transposed" else volume
                file.create_dataset("raw", data=stored, **options)
    source = HDF5(
        tmp_path, whole=True, transpose=storage == "transposed", resources=Resources(memory=memory)
    )
    assert source.spec == {"label": Feature((), "int64"), "raw": Feature((None, 7, None), "int16")}
    order = rng.integers(4, size=12)
    assert_rows(source, read(source, order), "raw", [volumes[i] for i in order])
    assert read(source, order)["label"].tolist() == order.tolist()
    assert source.shapes("raw", order).tolist() == [list(shapes[i]) for i in order]
    corners, sizes = random_boxes(source.shapes("raw", order), rng)
    boxes = source.read_boxes("raw", order, corners, sizes)
    for i, corner, size, box in zip(order, corners, sizes, boxes, strict=True):
        np.testing.assert_array_equal(box, volumes[i][tuple(map(slice, corner, corner + size))])
        assert box.dtype == np.int16


@pytest.fixture
def gathered(monkeypatch):
    """The bytes of each real read of rows."""
    sizes, gather = [], Files.gather
    monkeypatch.setattr(
        Files, "gather", lambda *given: (out := gather(*given), sizes.append(len(out)))[0]
    )
    return sizes


def test_a_box_reads_and_decodes_only_what_it_touches_once(path, monkeypatch, gathered):
    volume, decoded, decode = noise(8, 8, 5000), [], filters.decode
    monkeypatch.setattr(filters, "decode", lambda *given: (decoded.append(1), decode(*given))[1])
    write(path, plain=volume, packed=gzipped(volume, 4, 4, 500))
    box = np.array([0]), np.array([[1, 3, 490]]), np.array([[2, 2, 20]])
    for whole in (True, False):
        HDF5(path, whole=whole).read_boxes("plain", box[0], *(x[:, 1 - whole :] for x in box[1:]))
    assert gathered == [2 * 2 * 20, 2 * 20]
    for memory, expected in [(0, 8), (2**20, 4)]:
        decoded.clear()
        source = HDF5(path, whole=True, resources=Resources(memory=memory))
        for _ in range(2):
            np.testing.assert_equal(source.read_boxes("packed", *box), [volume[1:3, 3:5, 490:510]])
        assert len(decoded) == expected


def test_a_volume_too_large_for_an_example_gives_boxes_and_a_state(path):
    with h5py.File(path, "w") as file:
        options = {"chunks": (32, 32, 32), "compression": "gzip", "fillvalue": 3}
        file.create_dataset("raw", (2048, 1024, 1025), "u1", **options)[5, 6, 7] = 9
    source = HDF5(path, whole=True)
    assert source.read_boxes("raw", [0], [[5, 6, 6]], [[1, 1, 2]])[0].tolist() == [[[3, 9]]]
    assert source.fingerprint() and source.run_checksums("raw")
    with pytest.raises(DataError, match="above the limit.*source.patches"):
        source[0]


def test_a_damaged_chunk_fails_only_the_boxes_that_touch_it(path):
    volume = noise(4, 4) // 20
    with h5py.File(write(path, raw=gzipped(volume, 2, 2))) as file:
        chunk = file["raw"].id.get_chunk_info_by_coord((2, 0))
    flip(path, chunk.byte_offset + chunk.size - 1)
    source = HDF5(path, whole=True)
    np.testing.assert_equal(source.read_boxes("raw", [0], [[0, 2]], [[4, 2]]), [volume[:, 2:]])
    with pytest.raises(DamageError, match=r"in 'raw', the chunk at \(2, 0\)"):
        source[0]


@pytest.mark.parametrize("storage", STORAGES)
def test_rows_of_many_widths_are_one_read(tmp_path, storage, gathered):
    slices = [noise(2, 3, 3 + i, seed=i) for i in range(10)]
    for i, values in enumerate(slices):
        write(tmp_path / f"{i}.h5", x=(values, STORAGES[storage]))
    source, order = HDF5(tmp_path), np.random.default_rng(0).permutation(20)
    assert_rows(source, read(source, order), "x", [slices[i // 2][i % 2] for i in order])
    assert len(gathered) == (storage != "h5py")


def picture(colour, kind):
    Image.new("RGB", (32, 24), colour).save(file := io.BytesIO(), kind)
    return file.getvalue()


@pytest.mark.parametrize("how", ["padded", "lists", "datasets", "opaque"])
def test_encoded_images_are_bytes(tmp_path, how):
    images = [picture("teal", "JPEG"), picture("red", "PNG"), picture("red", "JPEG")] * 2
    for number in range(2):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            if how in ("padded", "lists"):
                dtype = "u1" if how == "padded" else h5py.vlen_dtype("u1")
                dataset = file.create_dataset("x", (3, 900 + number)[: 1 + (dtype == "u1")], dtype)
            for i, image in enumerate(images[:3]):
                values = np.frombuffer(image, "u1")
                if how in ("datasets", "opaque"):
                    file[f"{i}/x"] = values if how == "datasets" else np.void(image)
                else:
                    dataset[(i, slice(len(image))) if how == "padded" else i] = values
    arguments = {"parts": "*", "whole": True} if how in ("datasets", "opaque") else {}
    source = HDF5(tmp_path, **arguments)
    assert read(source)["x"].tolist() == images and source.unpacked == ("x",)
    assert HDF5(tmp_path, unpack=False, **arguments).spec["x"] == Feature((None,), "uint8")
    if how == "lists":
        fn = InputFn(source, batch_size=2, training=False, ops=[ops.DecodeImage("x")])
        assert next(iter(fn.numpy()))["x"][1, 0, 0].tolist() == [255, 0, 0]


def write_year(path, seed, latitudes=(0, 10, 20), axes=("lat", "lon")):
    with netCDF4.Dataset(path, "w") as file:
        for name, values in [("time", range(4)), ("lat", latitudes), ("lon", (0, 1, 2))]:
            file.createDimension(name, len(values))
            file.createVariable(name, "f4", (name,))[:] = values
        variable = file.createVariable("t", "i2", ("time", *axes), fill_value=-32767)
        variable.setncatts({"scale_factor": 0.5 + seed, "add_offset": 200.0 * seed})
        values = noise(4, 3, 3, dtype="f8", seed=seed)
        variable[:] = np.ma.masked_less(values, 10)
        file.year = 2000 + seed
        return variable[:].filled(np.nan)


def test_boxes_and_cached_catalogues_keep_each_files_packing(tmp_path):
    years = np.concatenate([write_year(tmp_path / f"{i}.nc", i % 3) for i in range(16)])
    for _ in range(2):
        source = HDF5(tmp_path, features=["t", "@year"])
        np.testing.assert_array_equal(read(source)["t"], years)
        assert read(source, [0, 5])["@year"].tolist() == [2000, 2001]
        boxes = source.read_boxes("t", [9, 2], [[1, 0]] * 2, [[2, 2]] * 2)
        np.testing.assert_array_equal(boxes, years[[9, 2], 1:, :2])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"latitudes": (20, 10, 0)}, r"lat ascending.*0.nc, but is over \(lat descending.*1.nc"),
        ({"axes": ("lon", "lat")}, r"0.nc, but is over \(lon ascending, lat ascending\)"),
    ],
)
def test_maps_that_run_the_other_way_are_not_joined(tmp_path, other, message):
    write_year(tmp_path / "0.nc", 0)
    write_year(tmp_path / "2.nc", 0, latitudes=(30, 40, 50))  # Another region is no mistake.
    assert len(HDF5(tmp_path, features=["t"])) == 8
    write_year(tmp_path / "1.nc", 0, **other)
    with pytest.raises(DataError, match=message):
        HDF5(tmp_path, features=["t"])
    assert len(HDF5(tmp_path, features=["t"], unpack=False)) == 12


def test_a_second_opening_scans_nothing_until_a_file_changes(tmp_path, path, monkeypatch):
    scans, scan = [], catalogue.scan
    monkeypatch.setattr(catalogue, "scan", lambda *given: (scans.append(1), scan(*given))[1])
    for seed in (0, 5):
        demos = write_demos(path, [2, 3], seed=seed)
        for _ in range(2):
            source = HDF5(path, parts="data/*", features=["obs/x", "@number"])
            np.testing.assert_array_equal(read(source)["obs/x"], np.concatenate(demos))
            assert read(source, [4])["@number"] == seed + 1
    assert len(scans) == 2


def test_a_catalogue_is_not_trusted_for_linked_files(tmp_path, path):
    with h5py.File(path, "w") as file:
        file["episode"] = h5py.ExternalLink("b.h5", "/")
    for length in (2, 3):
        write(tmp_path / "b.h5", x=np.arange(length))
        assert read(HDF5(path, parts="*"))["x"].tolist() == list(range(length))

"""Every layout, type and plan gives what h5py gives."""

import ctypes
import dataclasses
import math
import zlib

import h5py
import numpy as np
import pytest

from tests.hdf5.support import BUDGETS, assert_rows, gzipped, noise, plans, read, write
from tfinputs import HDF5, DataError, Feature, Resources
from tfinputs.sources import read_plans
from tfinputs.sources.hdf5 import chunks, filters
from tfinputs.storage.files import Files

DTYPES = ["u1", "<i2", ">i4", "<u8", "<f2", ">f4", "<f8", "?", "c8", "S5", "i2,>f4"]
FILTERS = [
    {},
    {"compression": "gzip"},
    {"compression": "gzip", "shuffle": True},
    {"compression": "gzip", "shuffle": True, "fletcher32": True},
    {"fletcher32": True},
    {"shuffle": True},
    {"compression": "lzf"},
]


def random_file(path, rng, row_shape, dtype):
    """Writes "x" with a random layout, perhaps with a part that is never written."""
    shape = (int(rng.integers(1, 60)), *row_shape)
    options = {}
    if rng.random() < 0.85:
        options = dict(FILTERS[rng.integers(len(FILTERS))])
        options["maxshape"] = tuple(None if rng.random() < 0.3 else size for size in shape)
        options["chunks"] = tuple(
            int(rng.integers(1, (most or size + 3) + 1))
            for size, most in zip(shape, options["maxshape"], strict=True)
        )
    if np.dtype(dtype).kind in "iuf":
        options["fillvalue"] = rng.integers(0, 9)
    libver, block = rng.choice(["earliest", "latest"]), int(rng.choice([0, 512]))
    with h5py.File(path, "w", libver=str(libver), userblock_size=block) as file:
        dataset = file.create_dataset("x", shape, dtype, **options)
        cut = tuple(slice(rng.integers(size) if rng.random() < 0.3 else 0, None) for size in shape)
        dataset[cut] = rng.integers(0, 100, shape).astype(dtype)[cut]
    with h5py.File(path) as file:
        return file["x"][()]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_random_files_read_as_in_h5py_under_every_budget(tmp_path, monkeypatch, seed):
    if seed % 2:  # Many tasks and passes, as large files have.
        monkeypatch.setattr(chunks, "_TASK_BYTES", 1024)
        monkeypatch.setattr(read_plans, "PASS_BYTES", 2000)
        monkeypatch.setattr(read_plans, "_STEP_BYTES", 1000)
    if seed % 3 == 0:
        monkeypatch.setattr(chunks, "_SHORT_RUN", 0)
    rng = np.random.default_rng(seed)
    seen = set()
    for case in range(12):
        row_shape = tuple(rng.integers(1, 7, rng.integers(0, 4)).tolist())
        dtype = DTYPES[rng.integers(len(DTYPES))]
        paths = [tmp_path / f"{case}-{i}.h5" for i in range(rng.choice([1, 1, 3]))]
        whole = np.concatenate([random_file(path, rng, row_shape, dtype) for path in paths])
        prints = set()
        for resources in [*BUDGETS.values(), Resources(memory=whole.nbytes - 1, disk=0)]:
            source = HDF5(paths, resources=resources)
            seen.update(plans(source))
            for indices in (rng.integers(0, len(whole), 20), np.arange(len(whole))):
                batch = read(source, indices)
                for name in source.spec:
                    expected = whole[name[2:]] if whole.dtype.names else whole
                    assert_rows(source, batch, name, expected[indices])
            prints.add(source.fingerprint())
        assert len(prints) == 1
    assert seen >= {"chunks", "memory", "disk"}


def test_files_stored_alike_are_read_together(tmp_path):
    data = noise(70, 6, 6)
    for resources in BUDGETS.values():
        parts = np.split(data, [25, 25, 48])  # One is empty.
        options = {"maxshape": (None, 6, 6)}
        paths = [
            write(tmp_path / f"{i}.h5", a=part, b=gzipped(part, 10, 4, 4, **options))
            for i, part in enumerate(parts)
        ]
        source = HDF5(paths, resources=resources)
        assert len(plans(source)) == 2
        indices = np.random.default_rng(0).permutation(70)
        np.testing.assert_equal(read(source, indices), {"a": data[indices], "b": data[indices]})


@pytest.mark.parametrize(
    ("options", "resources", "plan"),
    [
        ({}, Resources(), "contiguous"),
        ({"chunks": (1, 8, 8), "compression": "gzip"}, Resources(), "chunks"),
        ({"chunks": (8, 8, 8), "compression": "gzip", "shuffle": True}, Resources(), "chunks"),
        ({"chunks": (50, 8, 8)}, Resources(), "chunks"),
        ({"chunks": (50, 2, 4), "compression": "gzip"}, Resources(), "memory"),
        ({"chunks": (50, 2, 4), "compression": "lzf"}, Resources(), "memory"),
        ({"chunks": (50, 2, 4), "compression": "gzip"}, Resources(memory=6399), "disk"),
        ({"chunks": (50, 2, 4), "compression": "gzip"}, Resources(memory=0, disk=6400), "chunks"),
        ({"chunks": (1, 8, 8), "compression": "lzf"}, Resources(), "chunks"),
        ({"chunks": (1, 8, 8), "scaleoffset": 0}, Resources(), "h5py"),
    ],
)
def test_the_plan_follows_layout_and_budget(tmp_path, options, resources, plan):
    data = noise(100, 8, 8)
    source = HDF5(write(tmp_path / "a.h5", x=(data, options)), resources=resources)
    assert plans(source) == [plan]
    np.testing.assert_array_equal(read(source, [3, 0, 3])["x"], data[[3, 0, 3]])
    assert read(source, [])["x"].shape == (0, 8, 8)


@pytest.mark.parametrize(("memory", "plan"), [(140_002, "memory"), (140_001, "contiguous")])
def test_labels_beside_wide_rows_are_kept_if_they_fit(tmp_path, memory, plan):
    images, labels = noise(70_001, 64), noise(70_001, dtype=">i2")
    paths = [
        write(tmp_path / f"{i}.h5", image=images[part], label=labels[part])
        for i, part in enumerate([slice(66_000), slice(66_000, None)])
    ]
    source = HDF5(paths, resources=Resources(memory=memory))
    assert plans(source) == ["contiguous", plan]
    for rows in ([70_000, 3], np.arange(70_001)[::-1]):
        np.testing.assert_array_equal(read(source, rows)["label"], labels[rows])


def test_tall_chunks_that_fit_nowhere_suggest_blocks(tmp_path):
    path = write(tmp_path / "a.h5", x=gzipped(noise(100, 8), 50, 2))
    (note,) = HDF5(path, resources=BUDGETS["neither"]).storage_layout()["notes"]
    assert "Blocks(50)" in note


@pytest.fixture
def decodings(monkeypatch):
    """The number of chunks in each call of the real decoder."""
    counts, decode = [], filters.decode
    monkeypatch.setattr(
        filters, "decode", lambda *given: (counts.append(len(given[1])), decode(*given))[1]
    )
    return counts


def test_a_shuffled_epoch_decodes_each_tall_chunk_once(tmp_path, decodings):
    data = (np.arange(4096)[:, None, None] % 61 > np.add.outer(*[np.arange(64)] * 2)).view("u1")
    path = write(tmp_path / "a.h5", x=gzipped(data, 2048, 2, 4, compression_opts=1))
    for budget, expected in [("memory", 1024), ("disk", 1024), ("disk", 0)]:  # 0: it is cached.
        decodings.clear()
        source = HDF5(path, resources=BUDGETS[budget])
        source.storage_layout(), dict(source.metadata)
        assert not decodings
        for indices in np.random.default_rng(0).permutation(4096).reshape(-1, 256):
            assert np.array_equal(read(source, indices)["x"], data[indices])
        assert sum(decodings) == expected


def test_stored_order_decodes_each_chunk_once_with_room_for_one_slab(tmp_path, decodings):
    data = noise(200, 8)
    path = write(tmp_path / "a.h5", x=gzipped(data, 50, 2))
    source = HDF5(path, resources=Resources(memory=400 + 16 * 16, disk=0))
    for indices in np.arange(200).reshape(-1, 8):
        np.testing.assert_array_equal(read(source, indices)["x"], data[indices])
    assert sum(decodings) == 16


def test_a_batch_is_one_read_of_only_its_own_rows(tmp_path, monkeypatch, decodings):
    data = noise(1024, 4, 4)
    path = write(tmp_path / "a.h5", plain=data, packed=gzipped(data, 1, 4, 4))
    sizes, gather = [], Files.gather
    monkeypatch.setattr(
        Files, "gather", lambda *given: (out := gather(*given), sizes.append(len(out)))[0]
    )
    clips = np.add.outer([900, 17, 400, 64], np.arange(64)).ravel()
    read(HDF5(path, features=["plain"]), clips)
    assert sizes == [256 * 16]
    read(HDF5(path, features=["packed"]), clips)
    assert (len(sizes), decodings) == (2, [len(set(clips))])


@pytest.mark.parametrize("options", [{}, {"chunks": (1,)}, {"chunks": (2,), "compression": "lzf"}])
def test_big_endian(tmp_path, options):
    source = HDF5(write(tmp_path / "a.h5", x=(np.array([1, 2], ">f4"), options)))
    assert source.spec == {"x": Feature((), "float32")}
    assert read(source)["x"].tobytes() == np.array([1, 2], "=f4").tobytes()


def test_compound_columns(tmp_path):
    path = write(tmp_path / "a.h5", t=np.array([(1, 2.5), (2, 3.5)], [("a", "i4"), ("b", "f8")]))
    np.testing.assert_equal(read(HDF5(path)), {"t/a": [1, 2], "t/b": [2.5, 3.5]})
    np.testing.assert_equal(read(HDF5(path, features={"b": "t/b"})), {"b": [2.5, 3.5]})
    assert list(HDF5(path, features={"row": "/t"}).spec) == ["row/a", "row/b"]


@pytest.mark.parametrize("budget", ["memory", "neither"])
def test_strings_and_a_scalar_beside_them(tmp_path, budget):
    grid = np.array([["a", "bb"], ["", "é"]], h5py.string_dtype())
    path = write(tmp_path / "a.h5", text=["", "é"], grid=grid, fixed=[b"ab", b"c"], title="Hi")
    source = HDF5(path, resources=BUDGETS[budget])
    assert {name: rows.tolist() for name, rows in read(source, [1, 0]).items()} == {
        "text": ["é".encode(), b""],
        "grid": [[b"", "é".encode()], [b"a", b"bb"]],
        "fixed": [b"c", b"ab"],
    }
    assert source.metadata == {"title": "Hi"}


@pytest.mark.parametrize("padding", [h5py.h5t.STR_SPACEPAD, h5py.h5t.STR_NULLTERM])
def test_strings_padded_by_fortran_and_c(tmp_path, padding):
    kind = h5py.h5t.C_S1.copy()
    kind.set_size(4)
    kind.set_strpad(padding)
    stored = b"ab  c   " if padding == h5py.h5t.STR_SPACEPAD else b"ab\0xc\0yz"
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = h5py.h5d.create(file.id, b"x", kind, h5py.h5s.create_simple((2,)))
        dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, np.frombuffer(stored, "S4"), kind)
    assert read(HDF5(tmp_path / "a.h5"))["x"].tolist() == [b"ab", b"c"]


@pytest.mark.parametrize("budget", ["memory", "neither"])
@pytest.mark.parametrize("dtype", ["<i4", ">i4", ">f8"])
def test_rows_of_varying_length(tmp_path, budget, dtype):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", (4,), h5py.vlen_dtype(np.dtype(dtype)), chunks=(2,))
        dataset[0], dataset[2] = np.array([1, 2, 3], dtype), np.array([4], dtype)
    assert np.array([1, 2, 3], dtype).tobytes() in (tmp_path / "a.h5").read_bytes()
    source = HDF5([tmp_path / "a.h5"] * 2, resources=BUDGETS[budget])
    assert source.spec == {"x": Feature((None,), dtype)}
    np.testing.assert_equal(read(source, [6, 1]), {"x": [[4], [0]], "_length_x": [1, 0]})
    assert read(source, [0, 3])["x"].tolist() == [[1, 2, 3], [0, 0, 0]]


@pytest.mark.parametrize("options", [{}, {"chunks": (10,), "compression": "gzip"}])
@pytest.mark.parametrize("budget", BUDGETS)
def test_rarer_types(tmp_path, options, budget):
    numbers = np.arange(20)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("long", data=numbers.astype(np.longdouble) / 4, **options)
        colours = h5py.enum_dtype({"red": 0, "blue": 1}, "i2")
        file.create_dataset("enum", data=numbers % 2, dtype=colours, **options)
        file.create_dataset("opaque", data=numbers.astype("<u2").view("V2"), **options)
        file.create_dataset("array", (20,), "(3,)>i2", **options)[...] = numbers[:, None] + [
            0,
            1,
            2,
        ]
        file.create_dataset("nothing", (20, 0), "f4")
        file.create_dataset("unwritten", (20, 30), "i1", fillvalue=-3)
    source = HDF5(tmp_path / "a.h5", resources=BUDGETS[budget])
    assert source.spec["long"] == Feature((), "float64")
    assert {name: rows.tolist() for name, rows in read(source, [13, 2]).items()} == {
        "long": [3.25, 0.5],
        "enum": [1, 0],
        "opaque": [[13, 0], [2, 0]],
        "array": [[13, 14, 15], [2, 3, 4]],
        "nothing": [[], []],
        "unwritten": [[-3] * 30] * 2,
    }


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("height", [1, 10])
def test_a_raw_chunk_an_unwritten_chunk_and_a_fill_value(tmp_path, height, budget):
    data = noise(3 * height, 4, dtype="i4")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset(
            "x", data.shape, "i4", chunks=(height, 4), compression="gzip", fillvalue=7
        )
        dataset.id.write_direct_chunk((0, 0), data[:height].tobytes(), filter_mask=1)
        dataset.id.write_direct_chunk((2 * height, 0), zlib.compress(data[-height:].tobytes()))
    data[height:-height] = 7
    source = HDF5(tmp_path / "a.h5", resources=BUDGETS[budget])
    np.testing.assert_array_equal(read(source)["x"], data)


def create(file, data, chunk, creation):
    creation.set_chunk(chunk)
    kind, space = h5py.h5t.py_create(data.dtype), h5py.h5s.create_simple(data.shape)
    h5py.Dataset(h5py.h5d.create(file.id, b"x", kind, space, creation))[...] = data


@pytest.mark.parametrize(
    ("order", "plan"),
    [
        ("fletcher32 shuffle deflate", "chunks"),  # As netCDF writes.
        ("shuffle fletcher32 deflate fletcher32", "chunks"),
        ("deflate shuffle", "h5py"),
        ("deflate deflate", "h5py"),
    ],
)
def test_filters_in_any_order(tmp_path, order, plan):
    data, creation = noise(9, 5, dtype="f8"), h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    for name in order.split():
        getattr(creation, f"set_{name}")()
    with h5py.File(tmp_path / "a.h5", "w") as file:
        create(file, data, (2, 3), creation)
    source = HDF5(tmp_path / "a.h5")
    assert plans(source) == [plan]
    np.testing.assert_array_equal(read(source)["x"], data)


@pytest.mark.parametrize("value", [0, 255])
def test_checksums_of_long_and_extreme_chunks(tmp_path, value):
    data = np.full((2, 2**20 + 1), value, "u1")
    data[1] = noise(2**20 + 1)
    path = write(tmp_path / "a.h5", x=(data, {"chunks": (1, 2**20 + 1), "fletcher32": True}))
    assert np.array_equal(read(HDF5(path))["x"], data)


@pytest.mark.parametrize("step", ["shuffle", "deflate"])
def test_partial_chunks_that_the_writer_left_unfiltered(tmp_path, step):
    library = ctypes.CDLL(h5py.h5p.__file__)  # Its symbols include those of h5py's own HDF5.
    data, creation = noise(5, 5, dtype="i4"), h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_chunk((2, 2))
    getattr(creation, f"set_{step}")()
    assert library.H5Pset_chunk_opts(ctypes.c_int64(creation.id), 2) == 0
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        kind, space = h5py.h5t.py_create(data.dtype), h5py.h5s.create_simple(data.shape)
        h5py.Dataset(h5py.h5d.create(file.id, b"x", kind, space, creation))[...] = data
    np.testing.assert_array_equal(read(HDF5(tmp_path / "a.h5"))["x"], data)


@pytest.mark.parametrize("name", ["Zstd", "Blosc"])
def test_plugin_filters(tmp_path, name):
    # Importing netCDF4 offers HDF5 its own plugins, which cannot write through h5py.
    pytest.importorskip("hdf5plugin").register(force=True)
    options, data = getattr(pytest.importorskip("hdf5plugin"), name)(), noise(40, 50) // 50
    path = write(
        tmp_path / "a.h5",
        flat=(data, {"chunks": (1, 50), **options}),
        tall=(data, {"chunks": (30, 20), **options}),
    )
    for resources in BUDGETS.values():
        batch = read(HDF5(path, resources=resources), [39, 0, 39])
        np.testing.assert_equal(batch, dict.fromkeys(["flat", "tall"], data[[39, 0, 39]]))


def test_a_huge_sparse_dataset_takes_no_memory(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (10**12, 20), "u1", chunks=(1, 20), fillvalue=5)[10**11] = 9
    batch = read(HDF5(tmp_path / "a.h5"), [10**11, 10**12 - 1, 0])
    assert batch["x"][:, 0].tolist() == [9, 5, 5]


def test_limits_are_refused_at_construction(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        shape = (2**11, 2**20)
        file.create_dataset("chunk", shape, "u1", chunks=shape, compression="gzip")
        file.create_dataset("row", (2, 2**40), "u1", chunks=(1, 1024))
    with pytest.raises(DataError, match=f"'chunk'.*{math.prod(shape):,} bytes, above the limit"):
        HDF5(tmp_path / "a.h5", features=["chunk"])
    with pytest.raises(DataError, match="'row'.*above the limit"):
        HDF5(tmp_path / "a.h5", features=["row"])


def test_fingerprint_follows_the_data_and_identity_the_file(tmp_path):
    data = noise(30, 4)
    first = HDF5(write(tmp_path / "a.h5", x=data, y=data[:, 0]))
    moved = HDF5(write(tmp_path / "b.h5", x=gzipped(data, 10, 2), y=data[:, 0]))
    other = HDF5(write(tmp_path / "c.h5", x=data + 1, y=data[:, 0]))
    assert first.fingerprint() == moved.fingerprint() != other.fingerprint()
    assert (
        first.cache_identity()
        == dataclasses.replace(first).cache_identity()
        != moved.cache_identity()
    )
    only = moved.narrowed(["x"])
    assert list(read(only)) == ["x"] and list(moved.spec) == ["x", "y"]
    assert only.cache_identity() != moved.cache_identity()
    assert only.traits.in_memory and not moved.traits.in_memory


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize(("shape", "chunks"), [((7,), (2,)), ((7, 3), (2, 2))])
@pytest.mark.parametrize("length", [1, 20_000])
def test_unwritten_strings_are_their_fill_value_and_no_damage(
    tmp_path, budget, shape, chunks, length
):
    """Plain h5py cannot read these from a read-only file. netCDF's strings all have one."""
    expected = np.full(shape, b"none", object)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        x = file.create_dataset("x", shape, h5py.string_dtype(), chunks=chunks, fillvalue=b"none")
        for corner in (0, -1):
            x[(corner,) * len(shape)] = expected[(corner,) * len(shape)] = b"a" * length
    source = HDF5(tmp_path / "a.h5", resources=BUDGETS[budget])
    assert read(source)["x"].tolist() == expected.tolist()


def test_written_strings_are_kept_where_hdf5_lists_chunks_wrongly(tmp_path):
    expected = np.full((4, 3), b"none", object)
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        layout = {"chunks": (1, 1), "maxshape": (4, None), "fillvalue": b"none"}
        x = file.create_dataset("x", (4, 3), h5py.string_dtype(), **layout)
        for place in [(0, 1), (2, 0), (3, 2)]:
            x[place] = expected[place] = b"%d %d" % place
    assert read(HDF5(tmp_path / "a.h5"))["x"].tolist() == expected.tolist()

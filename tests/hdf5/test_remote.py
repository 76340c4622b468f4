"""HDF5 in a bucket gives the batches and states of a local copy, and little of it is fetched."""

import gc
import itertools
import pickle
import shutil

import h5py
import numpy as np
import pytest

import tfinputs
from tests.hdf5.support import gzipped, noise, plans, read, write
from tests.hdf5.test_parts import STORAGES, write_demos, write_year
from tests.hdf5.test_sparse import cells, write_cells
from tfinputs import HDF5, DamageError, DataError, InputFn, Resources
from tfinputs.sources.hdf5 import readers


def write_layouts(folder):
    """Returns the arguments for each."""
    for i, options in enumerate(STORAGES.values()):
        write_demos(folder / f"demos-{i}.h5", [3, 12], seed=2 * i, **options)
        write(folder / f"scan-{i}.h5", raw=(noise(4, 4, 4 + i), options), names=["a", "b"])
    for i in range(2):
        write_year(folder / f"year-{i}.nc", i)
        write_cells(folder / f"cells-{i}.h5ad", cells(9, i), compression=[None, "gzip"][i])
    return {
        "demos-*": {"parts": "mask/train", "features": ["obs/x", "@number", "task"]},
        "scan-*": {"whole": True},
        "year-*": {"features": ["t"]},
        "cells-*": {},
    }


def on_a_new_machine(tmp_path, numbers=itertools.count()):  # noqa: B008
    return Resources(cache_dir=tmp_path / f"cache-{next(numbers)}")


@pytest.mark.parametrize(("scheme", "indexed"), [("s3", False), ("gs", True)])
def test_every_layout_reads_as_on_a_disk(bucket, tmp_path, scheme, indexed):
    (local := tmp_path / "local").mkdir()
    for name, arguments in write_layouts(local).items():
        here = HDF5(local / name, **arguments)
        if indexed:
            tfinputs.index(here)
        shutil.copytree(local, bucket.folder, dirs_exist_ok=True)
        bucket.reset()
        there = HDF5(bucket.url(name, scheme), **arguments, resources=on_a_new_machine(tmp_path))
        one, other = (InputFn(s, batch_size=4, training=True).state(3) for s in (here, there))
        assert one.to_json() == other.to_json()
        fetched = {request.key for request in bucket.log if request.method == "GET"}
        assert (fetched == {"tfinputs.index"}) == indexed
        order = np.random.default_rng(0).integers(len(here), size=20)
        np.testing.assert_equal(read(pickle.loads(pickle.dumps(there)), order), read(here, order))


def test_with_an_index_the_first_batch_takes_a_hundredth_of_the_file(bucket, tmp_path):
    images = noise(6000, 48, 48)
    path = write(bucket.folder / "a.h5", images=gzipped(images, 1, 48, 48, compression_opts=1))
    tfinputs.index(HDF5(path), out=bucket.folder / "kept.index")
    source = HDF5(
        bucket.url("a.h5", "http"),
        index=bucket.url("kept.index", "http"),
        resources=on_a_new_machine(tmp_path),
    )
    InputFn(source, batch_size=8, training=True).state(0)
    np.testing.assert_array_equal(read(source, [5000, 3, 700])["images"], images[[5000, 3, 700]])
    assert bucket.counts()["bytes"] < path.stat().st_size / 100


def test_an_index_serves_other_names_and_no_other_data(bucket, tmp_path):
    for seed in (0, 1):
        images = noise(4000, 200, seed=seed)
        path = write(bucket.folder / "a.h5", images=(images, {"chunks": (1, 200)}), y=images[:, 0])
        if not seed:
            tfinputs.index(HDF5(path))
        bucket.reset()
        arguments = {"features": {"x": "images"}, "resources": on_a_new_machine(tmp_path)}
        source = HDF5(bucket.url("a.h5"), **arguments)
        assert source.run_checksums("x") == HDF5(path).run_checksums("images")
        np.testing.assert_array_equal(read(source, [3999, 0])["x"], images[[3999, 0]])
        assert (bucket.counts()["bytes"] < images.nbytes / 2) == (not seed)


def test_a_refusal_by_the_store_is_not_damage(bucket):
    texts = [b"%d" % i * 70_000 for i in range(3)]
    write(bucket.folder / "a.h5", x=texts)
    source = HDF5(bucket.url("a.h5"))
    for allowed, work in [(1, lambda: read(source)), (0, lambda: source.metadata["x"])]:
        bucket.reset()
        bucket.fault = lambda request, allowed=allowed: 403 if len(bucket.log) > allowed else None
        with pytest.raises(DataError, match="a.h5.*403") as caught:
            work()
        assert not isinstance(caught.value, DamageError)
    bucket.fault = lambda request: None
    assert read(source)["x"].tolist() == texts


@pytest.mark.parametrize(
    ("options", "user_block"),
    [
        ({}, 0),
        ({"chunks": (1,), "maxshape": (None,)}, 512),
        ({"chunks": (7,), "compression": "gzip", "shuffle": True}, 0),
        ({}, 1024),
    ],
)
def test_variable_length_rows_are_fetched_together(
    bucket, tmp_path, monkeypatch, options, user_block
):
    rng = np.random.default_rng(0)
    sizes = [0, 1, 70_000, 3, 9_000, *rng.integers(20_000, 60_000, 35)]
    with h5py.File(path := bucket.folder / "a.h5", "w", userblock_size=user_block) as file:
        lists = file.create_dataset("lists", (40,), h5py.vlen_dtype(np.int16), **options)
        texts = file.create_dataset("texts", (40,), h5py.string_dtype(), **options)
        for row in [*range(len(sizes)), 3, 2]:  # Interleaved, and some rows written again.
            lists[row], texts[row] = rng.integers(999, size=sizes[row]), "é" * (row * 7 % 40)
        expected = {"lists": lists[:], "texts": texts[:]}
    tfinputs.index(HDF5(path))
    resources = Resources(memory=0, cache_dir=tmp_path / "new")
    source, order = HDF5(bucket.url("a.h5"), resources=resources), rng.integers(40, size=60)
    assert set(plans(source)) == {"heaps"}
    order = np.concatenate([order, range(5)])
    bucket.reset()
    bucket.fault = lambda request: None if gc.isenabled() else 403  # It is off while h5py reads.
    batch = read(source, order)
    assert batch["texts"].tolist() == expected["texts"][order].tolist()
    for row, length, wanted in zip(batch["lists"], batch["_length_lists"], order, strict=True):
        np.testing.assert_array_equal(row[:length], expected["lists"][wanted])
    monkeypatch.setattr(
        readers.ThroughH5py, "read", None
    )  # On a disk, long rows do without it too.
    local = HDF5(path, features=["lists"], resources=resources)
    np.testing.assert_equal(read(local, order)["lists"], batch["lists"])


def test_a_vast_dataset_of_few_strings_gets_no_table_of_its_rows(bucket):
    with h5py.File(bucket.folder / "a.h5", "w") as file:
        x = file.create_dataset("x", (2**40,), h5py.string_dtype(), chunks=(4,))
        x[0], x[-1] = "first", "last"
    assert read(HDF5(bucket.url("a.h5")), [2**40 - 1, 0])["x"].tolist() == [b"last", b"first"]


def test_a_damaged_heap_in_a_bucket_is_named_and_spares_other_rows(bucket):
    texts = [b"%d" % i * 70_000 for i in range(3)]
    whole = write(bucket.folder / "a.h5", x=texts).read_bytes()
    at = whole.index(texts[1]) - 16  # Its number in the heap, and its size.
    (bucket.folder / "a.h5").write_bytes(whole[:at] + bytes(16) + whole[at + 16 :])
    source = HDF5(bucket.url("a.h5"), resources=Resources(memory=0))
    assert read(source, [2, 0])["x"].tolist() == [texts[2], texts[0]]
    with pytest.raises(DamageError, match="a.h5 is damaged: in 'x', a row from 1 to 1"):
        read(source)


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_a_virtual_dataset_that_joins_files_reads_as_on_a_disk(bucket, scheme):
    rows = noise(9, 80)
    rows[:, :8] = np.frombuffer(b"\x89PNG\r\n\x1a\n", np.uint8)  # So each row is one string.
    (bucket.folder / "all").mkdir()
    layout = h5py.VirtualLayout(rows.shape, rows.dtype)
    for start, name in [(0, "a.h5"), (3, "../b.h5"), (6, "/where/it/was/written/c.h5")]:
        path = bucket.folder / "all" / name.removeprefix("/where/it/was/written/")
        write(path, x=gzipped(rows[start : start + 3], 1, 80))
        layout[start : start + 3] = h5py.VirtualSource(name, "x", (3, 80))
    with h5py.File(bucket.folder / "all/joined.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    here, there = HDF5(bucket.folder / "all/joined.h5"), HDF5(bucket.url("all/joined.h5", scheme))
    assert read(there)["x"].tolist() == [row.tobytes().rstrip(b"\0") for row in rows]
    one, other = (InputFn(s, batch_size=4, training=True).state(3) for s in (here, there))
    assert one.to_json() == other.to_json()
    (bucket.folder / "b.h5").unlink()
    with pytest.raises(DataError, match="is virtual, and its file .*bucket/b.h5 is missing"):
        HDF5(bucket.url("all/joined.h5", scheme))


def test_the_collector_cannot_run_while_h5py_waits_for_a_request(bucket):
    """On the thread of the requests it would wait for h5py's lock, to free an object."""
    source, seen = HDF5(bucket.url(write(bucket.folder / "a.h5", x=[["a"]]).name)), set()
    bucket.fault = lambda request: seen.add(gc.isenabled())
    assert read(source)["x"].tolist() == [[b"a"]]
    assert seen == {False} and gc.isenabled()


def test_what_cannot_be_read_in_a_bucket_is_named(bucket):
    whole = write(bucket.folder / "b.h5", x=[1, 2]).read_bytes()
    (bucket.folder / "cut.h5").write_bytes(whole[:-1])
    (bucket.folder / "text.h5").write_text("hello")
    with h5py.File(write(bucket.folder / "a.h5", x=[3, 4]), "a") as file:
        file["linked"], file["soft"] = h5py.ExternalLink("b.h5", "x"), h5py.SoftLink("linked")
        layout = h5py.VirtualLayout((2,), "i8")
        layout[1:] = h5py.VirtualSource("b.h5", "x", (2,))[:1]
        file.create_virtual_dataset("virtual", layout)
    for name, feature, message in [
        ("a.h5", "linked", "not followed in a bucket"),
        ("a.h5", "soft", "dangling link"),
        ("a.h5", "virtual", "not followed in a bucket"),
        ("cut.h5", "x", "is truncated"),
        ("text.h5", "x", "is not an HDF5 file"),
    ]:
        with pytest.raises(DataError, match=message):
            HDF5(bucket.url(name), features=[feature])


@pytest.mark.slow
def test_episodes_in_minio(minio, tmp_path):
    demos = write_demos(tmp_path / "a.h5", [3, 12], **STORAGES["gzip"])
    tfinputs.storage.store.copy_into(minio, [tmp_path / "a.h5"])
    tfinputs.index(tfinputs.open(minio, parts="data/*"))
    source = HDF5(minio, parts="data/*", resources=on_a_new_machine(tmp_path))
    np.testing.assert_array_equal(read(source)["obs/x"], np.concatenate(demos))

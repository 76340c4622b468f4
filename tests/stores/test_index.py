"""The shared index spares the scan, and one that does not fit never gives a wrong record."""

import os
import shutil

import h5py
import numpy as np
import pytest

import tfinputs
from tests.stores import server
from tests.stores.test_records import shards
from tests.tfrecord.files import cut, example, flip, numbered, read, write
from tfinputs import ConfigError, DamageError, DataError, InputFn, TFRecords
from tfinputs.cli.main import run
from tfinputs.sources.tfrecord import framing

FIRST = "train-00000-of-00003"


def ids(source):
    return read(source)["id"].tolist()


@pytest.fixture
def scans(monkeypatch, tmp_path):
    """The paths that are scanned from now on, with an empty cache."""
    found, scan = [], framing.scan
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    monkeypatch.setattr(framing, "scan", lambda *given: found.append(given[2]) or scan(*given))
    return found


@pytest.fixture
def folder(tmp_path):
    tfinputs.index(TFRecords(shards(tmp_path / "d")))
    return tmp_path / "d"


def test_an_index_serves_a_copy_of_its_folder_and_is_no_data_itself(folder, tmp_path, scans):
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy)
    for paths in (copy, f"{copy}/*", f"{copy}/train@3"):
        assert ids(tfinputs.open(paths)) == list(range(60))
    assert ids(TFRecords(copy / FIRST)) == list(range(20))
    assert not scans


def test_splits_share_one_index_and_only_new_files_are_scanned(folder, scans):
    tfinputs.index(TFRecords(numbered(folder / "test", [7, 8])))
    new = numbered(folder / "more", [9])
    scans.clear()
    assert ids(TFRecords([folder / "test", new, folder / FIRST])) == [7, 8, 9, *range(20)]
    assert scans == [str(new)]


@pytest.mark.parametrize("place", ["here", "copy", "bucket", "bucket without MD5"])
def test_a_file_that_changed_but_kept_its_size_and_time_is_noticed(bucket, tmp_path, place, caplog):
    rows = [example(id=[n], x=[b"x" * (20 + n % 7)]) for n in range(100)]
    (folder := tmp_path / "d").mkdir()
    tfinputs.index(TFRecords(path := write(folder / "a.tfrecord", rows)))
    status = path.stat()
    write(path, rows[::-1])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    shutil.copytree(folder, bucket.folder / "d")
    bucket.md5 = place == "bucket"
    where = {"here": folder, "copy": bucket.folder / "d"}.get(place, bucket.url("d"))
    assert ids(TFRecords(where)) == list(range(100))[::-1]
    assert "a.tfrecord has changed since the index" in caplog.text


def test_a_change_that_no_probe_sees_is_an_error_and_not_damage(bucket):
    rows = [example(id=[n], x=[b"x" * (2000 + n)]) for n in range(100)]
    tfinputs.index(TFRecords(path := write(bucket.folder / "a.tfrecord", rows)))
    source = {"paths": bucket.url("a.tfrecord"), "features": {"id": tfinputs.Feature((), "int64")}}
    write(path, [*rows[:5], rows[6], rows[5], *rows[7:]])
    bucket.md5 = False
    with pytest.raises(DataError, match="has changed since the index") as raised:
        ids(TFRecords(**source))
    assert not isinstance(raised.value, DamageError)


def test_an_edit_that_moves_no_record_is_noticed_when_that_record_is_read(bucket):
    rows = [example(id=[n], x=[b"x" * 2000]) for n in range(100)]
    tfinputs.index(TFRecords(path := write(bucket.folder / "a.tfrecord", rows)))
    write(path, [*rows[:5], example(id=[77], x=[b"x" * 2000]), *rows[6:]])
    bucket.md5 = False
    source = TFRecords(bucket.url("a.tfrecord"))
    assert read(source, [4, 6])["id"].tolist() == [4, 6]
    with pytest.raises(DataError, match=r"a\.tfrecord has changed since the index") as raised:
        read(source, [6, 5])
    assert not isinstance(raised.value, DamageError)


@pytest.mark.parametrize("md5", [True, False])
def test_hdf5_that_changed_between_the_probes_is_read_as_it_is(bucket, caplog, md5):
    bucket.md5 = md5
    rows = np.random.default_rng(0).integers(256, size=(200, 500), dtype="u1")

    def store(order):
        with h5py.File(bucket.folder / "a.h5", "w") as file:
            x = file.create_dataset("x", rows.shape, "u1", chunks=(1, 500), compression="gzip")
            for row in order:
                x[row] = rows[row]
                file.flush()

    store(range(200))
    tfinputs.index(tfinputs.HDF5(bucket.folder / "a.h5"))
    store([*range(10), 11, 10, *range(12, 200)])
    assert (read(tfinputs.HDF5(bucket.url("a.h5")))["x"] == rows).all()
    assert "has changed since the index" in caplog.text
    tfinputs.index(tfinputs.HDF5(bucket.url("a.h5")))
    caplog.clear()
    assert len(tfinputs.HDF5(bucket.url("a.h5"))) == 200 and not caplog.text


@pytest.mark.parametrize("parts", [None, "demo_*"])
def test_an_index_serves_hdf5_that_was_uploaded_in_parts(bucket, tmp_path, monkeypatch, parts):
    rows = np.random.default_rng(0).integers(256, size=(300, 4000), dtype="u1")
    groups = ["demo_0", "demo_1"] if parts else ["/"]
    with h5py.File(path := bucket.folder / "é.h5", "w") as file:
        for group, some in zip(groups, np.split(rows, len(groups)), strict=True):
            group = file.require_group(group)
            group.create_dataset("x", data=some, chunks=(1, 4000), compression="gzip")
            group.attrs["who"] = "Ann"
    request = {"features": {"x": "x", "who": "@who"}, "parts": parts}
    tfinputs.index(tfinputs.HDF5(path, **request))
    bucket.md5 = False
    with monkeypatch.context() as patched:
        patched.delattr(h5py, "File")
        source = tfinputs.HDF5(bucket.url("é.h5"), **request)
        assert (source.read(*[np.array([299, 7])] * 2)["x"] == rows[[299, 7]]).all()
    # What is noted of the values is not believed, and neither is an attribute that has changed.
    before = InputFn(source, batch_size=4, training=True).state(1)
    with open(path, "r+b") as file:
        file.seek(path.read_bytes().index(b"Ann"))
        file.write(b"Bea")
    changed = tfinputs.HDF5(bucket.url("é.h5"), **request)
    assert changed[0]["who"] == b"Bea"
    with pytest.raises(tfinputs.Error, match="data"):
        InputFn(changed, batch_size=4, training=True).resume(before)


def test_an_index_may_be_named_by_its_folder_in_a_bucket(bucket, scans):
    shards(bucket.folder / "d")
    (bucket.folder / "own").mkdir()
    (bucket.folder / "own/notes.txt").write_text("A folder in a bucket holds something.")
    path = tfinputs.index(TFRecords(bucket.url("d")), out=bucket.url("own"))
    assert path == bucket.url("own/tfinputs.index")
    scans.clear()
    assert ids(TFRecords(bucket.url("d"), index=bucket.url("own"))) == list(range(60)) and not scans


def test_etags_of_encrypted_objects_show_no_change(bucket, monkeypatch, caplog):
    monkeypatch.setattr(server, "_etag", lambda *_: f'"{"0" * 32}"')
    tfinputs.index(TFRecords(numbered(bucket.folder / "a", [7, 8])))
    assert ids(TFRecords(bucket.url("a"))) == [7, 8] and "has changed" not in caplog.text


def flip_a_section(path):
    flip(path, 40 + int.from_bytes(path.read_bytes()[12:20], "little"))


@pytest.mark.parametrize("spoil", [lambda p: cut(p, 100), lambda p: flip(p, 60), flip_a_section])
def test_a_spoiled_index_is_passed_over_unless_it_was_asked_for(folder, spoil, caplog):
    spoil(folder / "tfinputs.index")
    assert ids(TFRecords(folder)) == list(range(60))
    assert "damaged. Run `tfinputs index`" in caplog.text
    with pytest.raises(DataError, match="damaged"):
        TFRecords(folder, index=folder / "tfinputs.index")
    tfinputs.index(TFRecords(folder))
    assert len(TFRecords(folder, index=folder / "tfinputs.index")) == 60


def test_an_index_of_other_data_or_of_a_later_version_is_refused(folder, tmp_path):
    other, index = shards(tmp_path / "other", start=500), folder / "tfinputs.index"
    with pytest.raises(DataError, match="made for other data"):
        TFRecords(other, index=index)
    index.write_bytes(index.read_bytes()[:8] + b"\2" + index.read_bytes()[9:])
    with pytest.raises(ConfigError, match=r"version 2.*Upgrade"):
        TFRecords(folder, index=index)


def test_a_file_that_is_no_index_is_not_replaced(folder):
    before = (folder / FIRST).read_bytes()
    with pytest.raises(ConfigError, match="is not an index"):
        tfinputs.index(TFRecords(folder), out=folder / FIRST)
    assert (folder / FIRST).read_bytes() == before


def test_the_command_writes_the_index_that_a_config_names(bucket, tmp_path, capsys, scans):
    shards(bucket.folder / "d")
    config = tmp_path / "job.toml"
    config.write_text(
        f'version = 1\n[source]\ntype = "TFRecords"\npaths = "{bucket.url("d/*")}"\n'
        'index = "own/d.index"\n[input]\nbatch_size = 4\ntraining = true\n'
    )
    assert run(["inspect", str(config)]) == 1
    assert "There is no index at" in capsys.readouterr().err
    assert run(["index", str(config)]) == 0
    assert f"Indexed 60 examples in {tmp_path}/own/d.index" in capsys.readouterr().out
    assert run(["index", bucket.url("d")]) == 0
    assert (bucket.folder / "d/tfinputs.index").exists()
    scans.clear()
    assert InputFn(TFRecords(bucket.folder / "d"), batch_size=4).steps() == 15
    assert not scans

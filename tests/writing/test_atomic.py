"""The atomic write leaves the old file or the new one, and keeps links and modes."""

import concurrent.futures
import itertools
import os
import pathlib

import pytest
import tensorflow as tf

from tests.writing.support import contents, killed_at, mode, room_for
from tfinputs import DataError
from tfinputs.sources.tfrecord.writing import RecordWriter
from tfinputs.storage import atomic, store


def test_a_link_is_followed_and_the_mode_is_kept(tmp_path):
    real, link = tmp_path / "lasting" / ("x" * 255), tmp_path / "link"
    link.symlink_to(real)
    store.write_bytes(link, b"old")
    (tmp_path / "plain").touch()
    assert mode(real) == mode(tmp_path / "plain")
    real.chmod(0o640)
    with atomic.writing(f"file://{link}") as partial:
        pathlib.Path(partial).write_bytes(b"new")
        assert mode(pathlib.Path(partial).parent) == 0o700
        assert real.read_bytes() == b"old"
    assert link.is_symlink() and mode(real) == 0o640
    assert contents(real.parent) == {real.name: b"new"}


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: os.symlink(path, path)])
def test_only_a_regular_file_is_replaced(tmp_path, make):
    make(tmp_path / "x")
    with pytest.raises(DataError, match="Cannot write .*x"):
        store.write_bytes(tmp_path / "x", b"new")
    assert os.listdir(tmp_path) == ["x"] and not (tmp_path / "x").is_file()


def test_a_full_disk_leaves_the_old_file(tmp_path):
    store.write_bytes(tmp_path / "x", b"old")
    with pytest.raises(DataError, match="x: File too large.*free space"), room_for(100):
        store.write_bytes(tmp_path / "x", bytes(101))
    assert contents(tmp_path) == {"x": b"old"}


def test_writers_at_once_all_succeed_and_one_file_stays_whole(tmp_path):
    versions = [bytes([n]) * 10_000 for n in range(64)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda data: store.write_bytes(tmp_path / "x", data), versions))
    assert contents(tmp_path) in [{"x": data} for data in versions]


@pytest.mark.slow
def test_a_kill_leaves_either_file_and_the_next_write_clears_up(tmp_path):
    path, seen = tmp_path / "x", set()
    for step in itertools.count():
        store.write_bytes(path, b"old")
        assert contents(tmp_path) == {"x": b"old"}
        if not killed_at(step, lambda: store.write_bytes(path, b"new"), tmp_path):
            break
        seen.add(path.read_bytes())
    assert seen == {b"old", b"new"}


def test_a_remote_file_is_replaced_only_by_a_whole_one():
    store.write_bytes("ram://whole/a/x", b"")
    store.write_bytes("ram://whole/a/x", b"old")
    with pytest.raises(KeyError), store.writing("ram://whole/a/x") as file:
        file.write(b"ne")
        raise KeyError
    assert tf.io.gfile.listdir("ram://whole/a") == ["x"]
    assert tf.io.read_file("ram://whole/a/x") == b"old"


def test_an_input_that_fails_is_not_blamed_on_the_record_file(tmp_path):
    with pytest.raises(FileNotFoundError), RecordWriter(tmp_path / "out") as writer:
        writer.write((tmp_path / "in").read_bytes())
    assert contents(tmp_path) == {}

import dataclasses
import gzip
import os
import shutil

import numpy as np
import pytest

import tfinputs
from tests.cli.support import tfinputs_command, write_hdf5, write_records
from tests.helpers import corpus
from tfinputs._tf import tf
from tfinputs.sources.formats import FORMATS, Format

EXAMPLES = [{"x": np.int64(value)} for value in range(3)]


def recognises(path):
    with open(path, "rb") as file:
        return file.read(3) == b"TOY"


@dataclasses.dataclass(frozen=True)
class Toy(tfinputs.Source):
    """A format with one byte for each example, after a signature."""

    path: str | os.PathLike[str]
    scale: int = 1

    @property
    def spec(self):
        return {"x": tfinputs.Feature((), "uint8")}

    def __len__(self):
        return os.path.getsize(self.path) - 3

    def read(self, indices, seeds=None):
        return {"x": np.fromfile(self.path, np.uint8, offset=3)[indices] * self.scale}


def test_a_new_format_is_a_module_and_one_line(tmp_path, monkeypatch):
    monkeypatch.setitem(FORMATS, "Toy", Format(__name__, "file", "Toy"))
    (tmp_path / "a").write_bytes(b"TOY\1\2\3")
    (tmp_path / "job.toml").write_text('version = 1\n[source]\ntype = "Toy"\npath = "a"')
    loaded = tfinputs.load_config(tmp_path / "job.toml", overrides=["source.scale=2"]).source
    assert loaded == tfinputs.open(tmp_path / "a", scale=2) == tfinputs.Toy(f"{tmp_path}/a", 2)
    assert [example["x"] for example in loaded] == [2, 4, 6]
    assert 'type = "Toy"' in tfinputs_command("inspect", tmp_path / "a", "--config").out
    (tmp_path / "b").write_bytes(bytes(range(99)))
    with pytest.raises(tfinputs.DataError, match="not HDF5, NumPy, TFRecord or Toy"):
        tfinputs.open(tmp_path / "b")


def write_gzip(path):
    path.write_bytes(gzip.compress(write_records(path, EXAMPLES).read_bytes()))


def write_npz(path):
    with path.open("wb") as file:
        np.savez(file, x=np.arange(3))


@pytest.mark.parametrize("name", ["data", "data.h5", "data.tfrecord", "data.npz"])
@pytest.mark.parametrize(
    ("kind", "write"),
    [
        ("HDF5", lambda path: write_hdf5(path, x=np.arange(3))),
        ("TFRecords", lambda path: write_records(path, EXAMPLES)),
        ("TFRecords", write_gzip),
        ("Arrays", write_npz),
    ],
)
def test_content_decides_and_not_the_suffix(tmp_path, monkeypatch, name, kind, write):
    write(tmp_path / name)
    monkeypatch.chdir(tmp_path)
    source = tfinputs.open(name)
    assert type(source) is getattr(tfinputs, kind)
    assert [example["x"] for example in source] == [0, 1, 2]


def test_folders_globs_lists_and_shard_counts(tmp_path):
    shards = [tmp_path / f"part-0000{number}-of-00003" for number in range(3)]
    for shard, examples in zip(shards, ([], EXAMPLES, EXAMPLES), strict=True):
        write_records(shard, examples)
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "README.txt").write_text("Three shards.")
    for target in (tmp_path, f"{tmp_path}/part-*", shards, f"{tmp_path}/part@3"):
        assert len(tfinputs.open(target)) == 6


def test_arguments_reach_the_source(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", x=np.arange(3), y=np.arange(3))
    assert list(tfinputs.open(path, features={"z": "y"}).spec) == ["z"]
    with pytest.raises(tfinputs.ConfigError, match="is HDF5, which takes no split"):
        tfinputs.open(path, split="train")


def test_tfds_by_name_or_folder():
    by_name = tfinputs.open("squad/v1.1:3.0.0", data_dir=corpus("tfds"), split="validation")
    by_folder = tfinputs.open(corpus("tfds/squad/v1.1/3.0.0"), split="validation")
    assert isinstance(by_name, tfinputs.TFDS)
    assert by_name.fingerprint() == by_folder.fingerprint()


def test_t2t_by_name_or_folder():
    folder = corpus("t2t/translate_ende_wmt32k")
    by_name = tfinputs.open("t2t_translate_ende_wmt32k", data_dir=folder)
    by_folder = tfinputs.open(folder)
    assert isinstance(by_name, tfinputs.T2T) and isinstance(by_folder, tfinputs.T2T)
    assert by_name.fingerprint() == by_folder.fingerprint()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.h5", b"", "a.h5 is empty"),
        ("a.dat", bytes(range(99)), "a.dat is not HDF5, NumPy or TFRecord"),
        ("a.h5", b"<!DOCTYPE html><title>404</title>", "a.h5 is a web page"),
        ("a.h5", b"version https://git-lfs.github.com/spec/v1\n", "is a Git pointer"),
        ("a.toml", b"version = 1\n", "Use tfinputs.load_config"),
    ],
)
def test_says_what_a_file_is_if_it_is_no_data(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(tfinputs.DataError, match=message):
        tfinputs.open(tmp_path / name)


def test_refuses_to_guess(tmp_path, monkeypatch):
    write_hdf5(tmp_path / "a.h5", x=np.arange(3))
    write_records(tmp_path / "b", EXAMPLES)
    with pytest.raises(tfinputs.DataError, match=r"holds HDF5 \(a.h5\) and TFRecords \(b\)"):
        tfinputs.open(tmp_path)
    write_npz(tmp_path / "c.npz")
    shutil.copy(tmp_path / "c.npz", tmp_path / "d.npz")
    with pytest.raises(tfinputs.ConfigError, match="names 2 NumPy files"):
        tfinputs.open(tmp_path / "*.npz")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tfinputs.DataError, match="aa.h5 does not exist. Did you mean 'a.h5'"):
        tfinputs.open("aa.h5")


def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(tfinputs.DataError, match="not a regular file"):
        tfinputs.open(tmp_path / "pipe")


@pytest.mark.slow
def test_remote_files(tmp_path):
    folder = f"ram://{tmp_path.name}"
    tf.io.gfile.makedirs(folder)
    tf.io.gfile.copy(write_records(tmp_path / "a", EXAMPLES), f"{folder}/part-0")
    assert len(tfinputs.open(f"{folder}/part-*")) == 3
    assert tfinputs_command("check", f"{folder}/part-*", "--batch_size=2").status == 0
    tf.io.gfile.rmtree(folder)

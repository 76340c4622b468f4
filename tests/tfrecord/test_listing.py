"""A folder or glob gives each row once or is refused, and the advice in a refusal works."""

import contextlib
import cProfile
import glob
import gzip
import os
import re
import shutil

import h5py
import pytest

import tfinputs
from tests.tfrecord.files import flip, numbered
from tfinputs import DataError
from tfinputs.storage import listing
from tfinputs.storage.files import Files


@pytest.fixture(params=["TFRecords", "HDF5"])
def folder(request, tmp_path):
    """Returns a function that writes a file for each name, whose one row is its position."""

    def write(*names):
        home = tmp_path / "test [1]"
        for number, name in enumerate(names):
            (path := home / name).parent.mkdir(parents=True, exist_ok=True)
            if request.param == "TFRecords":
                numbered(path, [number])
            else:
                with h5py.File(path, "w") as file:
                    file["id"] = [number]
        return home

    return write


def ids(paths):
    return [int(example["id"]) for example in tfinputs.open(paths)]


def inside(home, pattern):
    return f"{glob.escape(str(home))}/{pattern}"


def advised(paths, cause):
    """Returns the rows of the glob or list that the refusal of `paths` gives."""
    with pytest.raises(DataError, match=cause) as caught:
        tfinputs.open(paths)
    advice = re.search(
        r"(?:glob, such as|the glob|as a list:) ('.*'|sorted.*\))", str(caught.value)
    )
    return ids(eval(advice[1], {"glob": glob}))


@pytest.mark.parametrize(
    ("names", "missing"),
    [
        (["a-00000-of-00003", "a-00002-of-00003"], "a-00001-of-00003"),
        (["a-00001-of-00003.x", "a-00002-of-00003.x"], "a-00000-of-00003.x"),
        (["a_1_of_3.x", "a_3_of_3.x"], "a_2_of_3.x"),
        (["a.9of11", "a.10of11"], "a.0of11"),
        (["a 1 OF 3.x", "a 3 OF 3.x"], "a 2 OF 3.x"),
    ],
)
def test_a_missing_shard(folder, names, missing):
    home = folder(*names)
    for paths in (home, inside(home, "a*")):
        assert sorted(advised(paths, f"lacks .* shards, first {missing}")) == [0, 1]


def test_each_folder_needs_all_its_shards_unless_they_share_one_set(folder):
    home = folder("x/a-0-of-2", "y/a-1-of-2", "z/a-0-of-2", "z/a-1-of-2")
    assert ids(inside(home, "[xy]/*")) == ids([home / "x", home / "y"]) == [0, 1]
    with pytest.raises(DataError, match="/x lacks 1 of 2 shards"):
        ids(inside(home, "[xz]/*"))


def test_a_glob_may_choose_some_shards(folder):
    home = folder(*(f"a-{n:02}-of-12" for n in range(12)))
    assert ids(inside(home, "a-0[1-2]-*")) == [1, 2]
    assert ids(inside(home, "a-1*")) == [10, 11]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["train-0-of-2", "train-1-of-2", "validation-0-of-1"], "splits.*train.*validation"),
        (["a_train.x", "b_train.x", "a_test.x", "b_test.x"], "splits"),
        (["TrainSet1.x", "TrainSet2.x", "ValSet.x"], "splits"),
        (["test_run_train0", "test_run_train1", "test_run_test0"], "splits"),
        (["data_batch_1", "data_batch_2", "test_batch"], "splits"),
        (["mnisttrain0.x", "mnisttrain1.x", "mnisttest0.x"], "splits"),
        (["X_tr_0.x", "X_tr_1.x", "X_te_0.x"], "splits"),
        (["train-0", "train-1", "held_out-0"], "splits"),
        (["train-0", "train-1", "t10k-0"], "splits"),
        (["a-0-of-2", "a-1-of-2", "a-00-of-02", "a-01-of-02"], "two sets"),
        (["a-0-of-2", "a-1-of-2", "a-0-of-1"], "two sets"),
        (["a-0-of-2.x", "a-1-of-2.x", "a.x"], "two sets"),
        (["a.x", "b.x", "a.x.bak"], "a.x.bak is named as a copy"),
    ],
)
def test_two_splits_two_sets_and_copies(folder, names, cause):
    home = folder(*names)
    assert advised(home, cause) == [0, 1]
    assert ids([home / name for name in names]) == list(range(len(names)))


def test_a_training_set_whose_name_does_not_say_so(folder):
    assert advised(folder("cifar.x", "cifar_test.x"), "splits") == [0]


def test_splits_by_folder(folder):
    home = folder("split=train/part-0", "split=train/part-1", "split=dev/part-0")
    assert advised(inside(home, "**"), "splits") == [0, 1]
    assert ids([home / "split=train", home / "split=dev"]) == [0, 1, 2]
    with pytest.raises(DataError, match=r"subfolders. Name one, such as '[^']*'\.$"):
        ids(home)


def test_partitions_in_subfolders(folder):
    home = folder("y=1/c=a/part-0", "y=2/c=b/part-0", "_temporary/0/part-0")
    (home / "_SUCCESS").touch()
    (home / "README").write_text("Two partitions, by year\nand, within it, by country.\n")
    assert advised(home, "subfolders") == advised(inside(home, "y=*"), "subfolders") == [0, 1]


@pytest.mark.parametrize(
    "names",
    [
        ["contest.x", "latest.x", "restrain.x", "train.x", "interval.x"],
        ["baseline.x", "stress_test.x"],
        ["baseline.x", "dev1.x"],
        ["day1_of_2020.x", "day2_of_2020.x"],
        ["gfs.tmp2m", "gfs.prate"],
        ["faces.x", "faces_old.x", "faces 2.x"],
        ["test-0", "test-1", "test-7"],
        ["cats-0-of-1", "dogs-1-of-2", "dogs-2-of-2"],
        ["_background_.x", "a (1).x", "a.x"],
    ],
)
def test_ordinary_folders_are_read(folder, names):
    home = folder(*names)
    for name in ("README", "SHA256SUMS", "make_records.py", "test.log", f"{names[0]}.meta"):
        (home / name).write_text("Some text that is long enough for a header.")
    for name in ("_SUCCESS", "test_done"):
        (home / name).touch()
    shutil.make_archive(str(home / "download"), "zip", home, "README")
    (home / "labels.csv.gz").write_bytes(gzip.compress(b"a,b\n1,2\n"))
    numbered(home / "events.out.tfevents.1.host", [99])
    assert sorted(ids(home)) == list(range(len(names)))


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_one_file_reached_twice(folder, link):
    home = folder("a.x", "b.x")
    for paths in ([inside(home, "*.x"), inside(home, "a*")], [home, home / "a.x"]):
        with pytest.raises(DataError, match="a.x is reached twice"):
            ids(paths)
    assert ids([home / "a.x", home / "a.x"]) == [0, 0]
    link(home / "b.x", home / "latest.x")
    with pytest.raises(DataError, match="latest.x is reached twice, once as .*b.x"):
        ids(home)


@pytest.mark.parametrize(
    "name", ["a (1).x", "a copy 2.x", "Copy of a.x", "a - Copy (2).x", "a_backup.x", "a 2.x"]
)
def test_a_copy_under_another_name(folder, name):
    home = folder("a.x", "b.x")
    shutil.copy(home / "a.x", home / name)
    with pytest.raises(DataError, match=f"{re.escape(name)} is named as a copy"):
        ids(home)


def test_an_unfinished_download(folder):
    home = folder("a.x", "b.x.part")
    with pytest.raises(DataError, match="b.x.part is an unfinished download"):
        ids(home)
    assert ids(inside(home, "*.x")) == [0]


def test_the_splits_of_a_converted_folder_may_have_any_names(tmp_path):
    sides = {"fit": tfinputs.Arrays({"id": [0]}), "held": tfinputs.Arrays({"id": [1]})}
    tfinputs.convert(sides, tmp_path / "data")
    assert advised(inside(tmp_path, "data/*.tfrecord-*"), "splits") == [0]


def test_a_compressed_copy(tmp_path):
    numbered(tmp_path / "a.tfrecord", [0])
    numbered(tmp_path / "b.tfrecord", [1])
    numbered(tmp_path / "a.tfrecord.gz", [0], "GZIP")
    assert advised(tmp_path, "a.tfrecord.gz is named as a copy") == [0, 1]
    (tmp_path / "a.tfrecord.gz").rename(tmp_path / "packed")
    with pytest.raises(DataError, match="a.tfrecord and .*packed start with the same records"):
        ids(tmp_path)


@pytest.mark.parametrize("names", [("cats.nc", "dogs.nc"), ("cats", "dogs"), ("a0", "a1")])
def test_a_ruined_file_is_not_passed_over(folder, names):
    home = folder(*names)
    (home / names[1]).write_bytes(bytes(300))
    with pytest.raises(DataError, match=f"{names[1]} is .*damaged"):
        ids(home)


@pytest.mark.parametrize("harm", [lambda path: flip(path, 0), lambda path: path.write_bytes(b"")])
def test_a_ruined_compressed_file_is_not_passed_over(tmp_path, harm):
    numbered(tmp_path / "cats.gz", [0], "GZIP")
    numbered(tmp_path / "emus.gz", [], "GZIP")
    assert ids(tmp_path) == [0]
    harm(numbered(tmp_path / "dogs.gz", [1], "GZIP"))
    with pytest.raises(DataError, match="dogs.gz is .*damaged"):
        ids(tmp_path)


def test_a_folder_that_cannot_be_listed_is_not_taken_for_empty(folder):
    home = folder("a/x")
    os.symlink("b", home / "b")  # A loop fails for root too, as a lack of permission would not.
    with pytest.raises(DataError, match="Cannot list .*/b"):
        ids(inside(home, "*/*"))


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        (lambda i, n: f"a-{i:05}-of-{n:05}", "*"),
        (lambda i, n: f"a-{i:05}-of-{2 * n:05}", "*"),
        (lambda i, n: f"{i}/a-00000-of-{n:05}", "*/a-00000-*"),
        (lambda i, n: f"{('train', 'test')[i % 2]}-{i}", "*"),
        (lambda i, n: f"a-{i // 2}{'.bak' * (i % 2)}", "*"),
        (lambda i, n: f"{i}/a", "."),
    ],
    ids=["whole", "missing", "folders", "splits", "copies", "subfolders"],
)
def test_ten_times_the_files_take_ten_times_the_calls(tmp_path, name, pattern):
    def calls(count):
        for i in range(count):
            (path := tmp_path / str(count) / name(i, count)).parent.mkdir(
                parents=True, exist_ok=True
            )
            path.touch()
        with cProfile.Profile() as profile, contextlib.suppress(DataError):
            Files(listing.data_files(f"{tmp_path}/{count}/{pattern}", lambda file: True))
        return sum(entry.callcount for entry in profile.getstats())

    calls(2)  # Patterns are compiled once.
    assert calls(300) < 11 * calls(30)


def test_a_gap_in_hadoops_parts_is_refused_but_not_the_empty_parts_that_spark_leaves_out(tmp_path):
    for name in ("part-r-00001", "part-r-00002", "part-r-00004"):
        numbered(tmp_path / name, [1])
    with pytest.raises(DataError, match="first part-r-00003"):
        tfinputs.TFRecords(tmp_path)
    assert len(tfinputs.TFRecords(tmp_path / "part-r-0000[12]")) == 2
    (tmp_path / "_SUCCESS").touch()
    with pytest.raises(DataError, match="first part-r-00000"):
        tfinputs.TFRecords(tmp_path)
    for number in (0, 7):
        numbered(tmp_path / f"part-{number:05d}-1f0e9a52-77aa-c000.tfrecord", [1])
    assert len(tfinputs.TFRecords(tmp_path / "part-0*")) == 2

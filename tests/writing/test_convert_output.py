"""convert replaces only its own files, writes what reads back, and survives any failure."""

import itertools
import os
import shutil

import numpy as np
import pytest
import tensorflow_datasets as tfds

import tfinputs
from tests.helpers import ROOT
from tests.tfds.datasets import assert_same
from tests.tfds.test_convert import counting, numbers
from tests.tfrecord.files import example, write
from tests.writing.support import contents, killed_at, mode, room_for
from tfinputs import TFDS, Arrays, ConfigError, DataError, Feature, TFRecords, convert


def named(columns, class_names):
    return type("Named", (Arrays,), {"metadata": {"class_names": class_names}})(columns)


def test_other_files_in_the_folder_stay_even_with_overwrite(tmp_path):
    out = tmp_path / "x"
    convert(named({"n": [0, 1]}, {"n": ["a", "b"]}), out, shards=2, workers=1)
    mine = write(out / "raw-train.tfrecord-00000-of-00001", [example(m=[5])])
    (out / ".unfinished").mkdir()
    (out / ".unfinished/train.txt").touch()
    convert(TFRecords(mine), out, overwrite=True)
    assert sorted(os.listdir(out)) == [
        ".unfinished",
        "dataset_info.json",
        "features.json",
        "raw-train.tfrecord-00000-of-00001",
        "tfinputs.index",
        "tfinputs.json",
        "x-train.tfrecord-00000-of-00001",
    ]
    assert os.listdir(out / ".unfinished") == ["train.txt"]
    assert list(TFDS(out)) == [{"m": 5}]


@pytest.mark.parametrize("name", ["n.labels.txt", "x-test.tfrecord-00000-of-00001"])
def test_a_file_in_the_way_is_refused_until_it_is_moved(tmp_path, name):
    out, source = tmp_path / "x", named({"n": [1, 0]}, {"n": ["a", "b"]})
    convert(counting(2), out)
    (out / name).write_text("mine")
    before = contents(out)
    with pytest.raises(ConfigError, match=f"{name}, which convert did not write"):
        convert(source, out, split="test", overwrite=True)
    assert contents(out) == before
    (out / name).unlink()
    convert(source, out, split="test", shuffle=False)
    assert numbers(out, "test") == [1, 0]


@pytest.mark.parametrize(
    "pattern, out, refused",
    [("", "", True), ("*", "", True), ("**/*", "a/b", True), ("*", "a", False), ("in*", "", False)],
)
def test_the_output_never_becomes_part_of_its_input(tmp_path, pattern, out, refused):
    write(tmp_path / "input.tfrecord", [example(n=[5])])
    source = TFRecords(tmp_path / pattern).select([0])
    if refused:
        with pytest.raises(ConfigError, match="part of the input"):
            convert(source, tmp_path / out)
    else:
        convert(source, tmp_path / out)
    assert len(TFRecords(tmp_path / pattern)) == 1


def test_modes_and_a_link_to_the_folder_are_kept(tmp_path):
    out, link = tmp_path / "x", tmp_path / "link"
    convert(counting(), out)
    link.symlink_to(out)
    for path in out.iterdir():
        path.chmod(0o600)
    convert(counting(4), link, shards=2, workers=1, overwrite=True)
    assert link.is_symlink() and sorted(numbers(out)) == [0, 1, 2, 3]
    assert set(map(mode, out.iterdir())) == {0o600}


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_copy_made_of_links_is_overwritten_without_its_original(tmp_path, link):
    convert(counting(3), tmp_path / "x")
    before = contents(tmp_path / "x")
    shutil.copytree(tmp_path / "x", tmp_path / "copy", copy_function=link)
    convert(counting(1, 9), tmp_path / "copy", overwrite=True)
    assert numbers(tmp_path / "copy") == [9] and contents(tmp_path / "x") == before


def test_each_label_keeps_its_own_class_names(tmp_path):
    names = {"a/b": ["cat", "dog"], "a.b": ["day", "night"], ".c": ["no", "yes"], "d" * 300: ["e"]}
    convert(named({key: [0] for key in names}, names), tmp_path)
    assert TFDS(tmp_path).metadata["class_names"] == names
    features = tfds.builder_from_directory(tmp_path).info.features
    assert {n: features[n].names for n in names if hasattr(features[n], "names")} == {
        ".c": ["no", "yes"]
    }


def test_splits_that_number_classes_differently_are_refused_with_a_way_out(tmp_path):
    convert(named({"n": [0, 1]}, {"n": ["cat", "dog"]}), tmp_path)
    test = named({"n": [0, 1]}, {"n": ["dog", "eel"]})
    with pytest.raises(ConfigError, match=r"class_names=\{'n': \['cat', 'dog', 'eel'\]\}"):
        convert(test, tmp_path, split="test")
    renumbered = tfinputs.Mixture([test], class_names={"n": ["cat", "dog", "eel"]})
    convert(renumbered, tmp_path, split="test", shuffle=False)
    assert numbers(tmp_path, "test") == [1, 2]
    assert tfds.builder_from_directory(tmp_path).info.features["n"].names == ["cat", "dog", "eel"]


def test_classes_with_gaps_keep_their_numbers(tmp_path):
    for split, label, text in [("train", 7, "cat"), ("test", -2, "dog")]:
        convert(named({"n": [label]}, {"n": {label: text}}), tmp_path, split=split)
    assert TFDS(tmp_path).metadata["class_names"]["n"] == {-2: "dog", 7: "cat"}


def test_a_later_split_must_have_the_same_vocabulary(tmp_path):
    def source(*words):
        metadata = {"vocabularies": {"n": tfds.deprecated.text.TokenTextEncoder(list(words))}}
        return type("Text", (Arrays,), {"metadata": metadata})({"n": [1, 2]})

    convert(source("a", "b"), tmp_path)
    with pytest.raises(ConfigError, match="different vocabularies"):
        convert(source("b", "a"), tmp_path, split="test")
    convert(source("a", "b"), tmp_path, split="test")


def test_empty_axes_and_odd_names_read_back(tmp_path):
    spec = {
        "ids": Feature((2, 0), "uint32"),
        "words": Feature((0,), "string"),
        "waves": Feature((None, 0), "complex64"),
        "mouse_encoder": Feature((), "int64"),
    }
    rows = [
        {
            name: np.zeros([n if s is None else s for s in f.shape], f.dtype)
            for name, f in spec.items()
        }
        for n in (1, 2)
    ]
    convert(tfinputs.Indexable(rows, features=spec), tmp_path, shuffle=False)
    assert TFDS(tmp_path).spec == spec
    assert_same(list(TFDS(tmp_path)), rows)


def test_what_would_not_read_back_is_refused_before_the_work(tmp_path):
    source = tfinputs.Indexable([{"x": np.zeros(2, "u1")}]).map(lambda row: {"x\0\udce9": 1})
    with pytest.raises(ConfigError, match="cannot hold the features"):
        convert(source, tmp_path)
    with pytest.raises(ConfigError, match="is not UTF-8"):
        convert(counting(), tmp_path / os.fsdecode(b"donn\xe9es"))
    assert contents(tmp_path) == {}


def test_a_function_that_changed_in_one_row_leaves_no_old_shard(tmp_path):
    np.save(tmp_path / "n.npy", np.arange(4000))
    source = Arrays(tmp_path / "n.npy")

    def mapped(changes):
        return source.map(lambda row: {"n": changes.get(int(*row.values()), 0)})

    with pytest.raises(DataError):
        convert(mapped({105: 1, 3777: "bad"}), tmp_path / "x", shards=4, shuffle=False, workers=1)
    assert len(list(tmp_path.glob("x/.unfinished/*/*-of-*"))) == 3
    convert(mapped({}), tmp_path / "x", shards=4, shuffle=False, workers=1)
    assert numbers(tmp_path / "x") == [0] * 4000


def test_a_full_disk_leaves_the_old_split(tmp_path):
    convert(counting(1, 7), tmp_path)
    with pytest.raises(DataError, match="Cannot write .*free space"), room_for(10_000):
        convert(counting(1000), tmp_path, overwrite=True, workers=1)
    assert numbers(tmp_path) == [7]
    convert(counting(1000), tmp_path, overwrite=True, workers=1)
    assert sorted(numbers(tmp_path)) == list(range(1000))
    assert not list(tmp_path.glob(".*"))


def test_a_folder_of_the_first_version_gains_and_replaces_splits(tmp_path):
    notes = next((ROOT / "tests/stored").rglob("tfinputs.json"))
    old, out = TFDS(notes.parent), shutil.copytree(notes.parent, tmp_path / "x")
    convert(old.select([1]), out, split="more")
    convert(old.select([2, 0]), out, shuffle=False, overwrite=True)
    assert_same(list(TFDS(out, split="train+more")), [old[2], old[0], old[1]])
    assert len(list(out.glob("*-train.*"))) == 1


def held(out):
    """Returns all that a reader finds in a folder, or None if it finds no dataset."""
    if not (out / "dataset_info.json").exists():
        return None
    whole = tfinputs.open(out, split="all")
    rows = sorted(repr(sorted(row.items())) for row in whole)
    return whole.metadata["splits"], whole.metadata["class_names"], rows


OLD = {"train": named({"n": [0, 1, 1]}, {"n": ["a", "b"]}), "test": counting(1)}
CALLS = {
    "first": lambda out: convert(OLD, out, workers=1),
    "add": lambda out: convert(counting(2), out, split="dev", workers=1),
    "replace": lambda out: convert(counting(2), out, overwrite=True, workers=1),
    "in place": lambda out: convert(tfinputs.open(out), out, shards=2, overwrite=True, workers=1),
    "other features": lambda out: convert(
        dict.fromkeys(OLD, named({"m": [0]}, {"m": ["c"]})), out, overwrite=True, workers=1
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CALLS)
def test_a_kill_at_any_step_leaves_the_old_or_the_new_and_a_rerun_finishes(tmp_path, case):
    if case != "first":
        convert(OLD, tmp_path / "old/x", workers=1)

    def fresh(name):
        if case != "first":
            shutil.copytree(tmp_path / "old", tmp_path / name)
        return tmp_path / name / "x"

    whole = fresh("whole")
    old = held(whole)
    CALLS[case](whole)
    new, seen = held(whole), []
    for step in itertools.count():
        out = fresh(str(step))
        if not killed_at(step, lambda out=out: CALLS[case](out), out, in_scratch=False):
            break
        seen.append(held(out))
        assert seen[-1] in (old, new), step
        if seen[-1] == old or any(out.glob(".unfinished/*")):  # Else only the index is left.
            CALLS[case](out)
            assert held(out) == new and contents(out).keys() == contents(whole).keys(), step
    assert seen[0] == old and seen[-1] == new

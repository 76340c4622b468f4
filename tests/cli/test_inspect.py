import os
import re

import h5py
import numpy as np
import pytest

import tfinputs
from tests.cli.support import images, tfinputs_command, write_hdf5, write_records
from tests.helpers import corpus
from tests.layouts.catalogue import LAYOUTS
from tfinputs.cli import inspect

HOSTILE = "\x1b]0;title\x07\x1b[2J\r\n\x9b\u202e"


@pytest.fixture
def sprites(tmp_path):
    with h5py.File(tmp_path / "sprites.h5", "w") as file:
        file.create_dataset("imgs", data=images(64), chunks=(32, 2, 4), compression="gzip")
        file["latents/label"] = np.arange(64)
        file["latents"].attrs["sizes"] = [1, 3, 6]
        file.create_group("a/b/c").attrs["deep"] = np.nan
        file["a/scalar"] = "é"
        file.attrs["long"] = np.arange(1000)
    return tmp_path / "sprites.h5"


def test_json_has_features_layout_plan_and_every_attribute(sprites):
    report = tfinputs_command("inspect", sprites, "--json").json
    assert report["examples"] == 64
    assert report["features"]["imgs"] == {"shape": [8, 8], "dtype": "uint8"}
    assert report["metadata"] == {
        "latents/sizes": [1, 3, 6],
        "a/b/c/deep": "nan",
        "a/scalar": "é",
        "long": list(range(1000)),
    }
    assert report["metadata"].keys() == tfinputs.HDF5(sprites).metadata.keys()
    plan = report["layout"]["datasets"][0]
    assert (plan["chunks"], plan["filters"], plan["plan"]) == ([32, 2, 4], ["gzip"], "memory")
    assert plan["memory"] >= 64 * 64


def test_the_table_shows_the_same_and_says_what_it_cuts(sprites):
    lines = [
        " ".join(line.split()) for line in tfinputs_command("inspect", sprites).out.split("\n")
    ]
    assert lines[0] == "HDF5(sprites.h5): 64 examples"
    for line in ("@sizes [1, 3, 6]", "@deep nan", "imgs uint8 (64, 8, 8), chunks (32, 2, 4), gzip"):
        assert line in lines
    assert any(line.endswith("(1,000 in all; --all shows it)") for line in lines)
    assert "998, 999]" in tfinputs_command("inspect", sprites, "--all").out


def test_a_huge_dataset_is_not_read_nor_a_huge_tree_walked(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (10**10, 64, 64), "u1", chunks=(1, 64, 64), fillvalue=0)
        for number in range(20):
            file.create_group(f"group{number}")
    monkeypatch.setattr(inspect, "_MOST_NODES", 5)
    out = tfinputs_command("inspect", tmp_path / "a.h5").out
    assert "10,000,000,000 examples" in out and "only 5 nodes are listed" in out
    assert "group19" in tfinputs_command("inspect", tmp_path / "a.h5", "--all").out


def test_a_file_that_makes_no_source_is_still_shown(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", train=images(5), test=images(3))
    result = tfinputs_command("inspect", path)
    assert result.status == 0 and "unequal lengths" in result.out and "(3, 8, 8)" in result.out
    assert tfinputs_command("inspect", path, "--json", "--features=test").json["examples"] == 3
    assert "unequal lengths" in tfinputs_command("inspect", path, "--config").error


def test_control_characters_never_reach_the_terminal(tmp_path):
    path = write_hdf5(tmp_path / f"{HOSTILE}.h5", **{HOSTILE: np.array([1.0, np.nan])})
    with h5py.File(path, "a") as file:
        file.attrs[HOSTILE] = HOSTILE
        file[f"link{HOSTILE}"] = h5py.SoftLink(f"/gone{HOSTILE}")
    commands = [["inspect"], ["inspect", "--json"], ["inspect", "--config"], ["check"]]
    commands += [["inspect", "--features=x"], ["bench", "--seconds=0.01"]]
    for name, *flags in [*commands, ["preview", f"--out={tmp_path}/a.png"]]:
        result = tfinputs_command(name, path, *flags)
        printed = result.out + result.err
        assert "title" in printed and printed.replace("\n", "").isprintable(), printed
        assert not any(line.startswith("\\x9b") for line in printed.split("\n")), printed


def test_the_starter_config_loads_from_anywhere(tmp_path, monkeypatch):
    folder = tmp_path / '$odd [1] "é"'
    folder.mkdir()
    for number in range(2):
        write_hdf5(folder / f"part{number}.h5", x=images(3), y=np.arange(3), z=np.arange(3))
    monkeypatch.chdir(folder)
    text = tfinputs_command("inspect", "part*", "--features=image=x,label=y", "--config").out
    monkeypatch.chdir(tmp_path)
    suggested, _, op = text.partition("# [[ops]]")
    (tmp_path / "job.toml").write_text(f"{suggested}[[ops]]{op.replace('# ', '')}", "utf-8")
    train = tfinputs.load_config("job.toml")
    features, label = next(train.numpy())
    assert len(train.source) == 6
    np.testing.assert_allclose(features["image"], images(3)[label] / 255, atol=1e-6)


@pytest.mark.parametrize(
    ("target", "flags", "feature"),
    [
        ("tfrecord/tfx_cifar10/cifar10_train.tfrecord", [], "image"),
        ("tfrecord/tfx_taxi/data_tfrecord-00000-of-00012.gz", [], "fare"),
        ("tfds/squad", ["--split=validation"], "answers/text"),
        ("t2t/translate_ende_wmt32k", ["--split=dev"], "targets"),
    ],
)
def test_other_formats_and_their_starter_configs(tmp_path, target, flags, feature):
    report = tfinputs_command("inspect", corpus(target), "--json", *flags).json
    assert feature in report["features"] and report["examples"] > 0
    config = tmp_path / "job.toml"
    config.write_text(tfinputs_command("inspect", corpus(target), "--config", *flags).out)
    assert tfinputs_command("inspect", config, "--json").json == report
    assert f"{report['examples']:,} examples" in tfinputs_command("inspect", config).out


def test_every_real_hdf5_file_is_shown_or_refused_with_its_cause():
    for path in sorted(corpus("hdf5").glob("*/*")):
        result = tfinputs_command("inspect", path)
        assert f"Contents of {path}" in result.out or "open for writing" in result.error
    assert (
        "axes are reversed"
        in tfinputs_command("inspect", corpus("hdf5/pytables/matlab_file.mat")).out
    )


def test_files_that_the_shell_expanded_are_one_source(tmp_path):
    shards = [write_records(tmp_path / name, [{"x": 1}] * 3) for name in "ab"]
    assert tfinputs_command("inspect", *shards, "--json").json["examples"] == 6
    os.truncate(shards[1], shards[1].stat().st_size - 2)
    assert "truncated" in tfinputs_command("inspect", *shards).out


def test_like_groups_share_a_line(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number in range(60):
            file[f"data/demo_{number}/actions"] = np.zeros((30 + number % 40, 7))
            file[f"data/demo_{number}"].attrs["task"] = number
    out = tfinputs_command("inspect", tmp_path / "a.h5").out
    assert "  data/demo_* (60 groups): actions float64 (30..69, 7)\n" in out
    assert "@task  0 and others" in out and out.count("\n") < 15
    assert "data/demo_59/actions" in tfinputs_command("inspect", tmp_path / "a.h5", "--all").out


def test_a_folder_that_makes_no_source_shows_its_first_file(tmp_path):
    write_hdf5(tmp_path / "a.h5", x=images(3))
    write_hdf5(tmp_path / "b.h5", y=images(3))
    out = tfinputs_command("inspect", tmp_path).out
    assert "b.h5 lacks 'x'" in out and f"Contents of {tmp_path / 'a.h5'}" in out


def suggested(*target):
    call = tfinputs_command("inspect", *target, "--json").json["call"]
    return eval(call["code"], {"tfinputs": tfinputs}), " ".join(call["doubts"])


@pytest.mark.parametrize(
    ("layout", "examples", "features"),
    [
        ("fastMRI", 23, "kspace reconstruction_rss patient_id"),
        ("U-Net", 3, "raw label"),
        ("robomimic", 2 + 4 + 5 + 4 + 5, "actions obs/agentview_image"),
        ("LIBERO", 32 + 34, "actions obs/agentview_rgb"),
        ("ALOHA", 4 + 6 + 5, "action observations/qpos observations/images/top"),
        ("netCDF", 6 + 5 + 6, "t2m time"),
        ("h5ad", 18, "x obs/cell_type"),
        ("STEAD", 21, "x trace_category"),
        ("PCam", 22, "x y"),
    ],
)
def test_the_printed_call_reads_each_layout(tmp_path, layout, examples, features):
    LAYOUTS[layout].write(tmp_path)
    source, doubts = suggested(tmp_path)
    assert (len(source), set(source.spec)) == (examples, set(features.split()))
    assert "not clear" not in doubts and "not right" not in doubts


def test_traces_of_any_name_in_two_groups_and_their_config(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        for n in range(50):
            name = f"{['earthquake/local', 'non/noise'][n % 2]}/{chr(65 + n % 26)}X_2006{n:04}"
            file.create_dataset(name, data=np.ones((9, 3))).attrs["trace_category"] = str(n % 2)
    assert [row["trace_category"] for row in suggested(path)[0]] == [b"0"] * 25 + [b"1"] * 25
    (tmp_path / "job.toml").write_text(tfinputs_command("inspect", path, "--config").out)
    assert len(tfinputs.load_config(tmp_path / "job.toml").source) == 50


@pytest.mark.parametrize(
    ("files", "doubt"),
    [
        ({"a": ["x", "y"]}, "not clear whether each volume is one example"),
        ({"a": ["s1/x", "s2/x", "s3/x"]}, "not clear whether each part is one example"),
        ({"a": ["x_train", "x_test"]}, "not right as it stands.*holds the splits"),
        ({"train": ["x"], "test": ["x"]}, "not right as it stands.*several splits"),
        ({"test_x": ["x"], "test_y": ["y"], "train_x": ["x"]}, "train_x.h5, are not read"),
    ],
)
def test_a_guess_says_where_it_is_unsure(tmp_path, files, doubt):
    for name, datasets in files.items():
        write_hdf5(tmp_path / f"{name}.h5", **dict.fromkeys(datasets, images(8)))
    assert re.search(f"\n  # .*{doubt}", tfinputs_command("inspect", tmp_path).out)


def test_like_files_share_a_line(tmp_path):
    for number in range(3):
        write_hdf5(tmp_path / f"scan{number}.h5", x=images(2 + number))
    assert "/scan* (3 files): x uint8 (2..4, 8, 8)\n" in tfinputs_command("inspect", tmp_path).out


@pytest.mark.parametrize(
    ("name", "text"), [("a.txt", "x\ny\n"), ("a.jsonl", '{"a":1}\n{"a":2}'), ("a.csv", "a\n1\n2")]
)
def test_text_and_tables_have_their_calls(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert len(suggested(tmp_path / name)[0]) == 2

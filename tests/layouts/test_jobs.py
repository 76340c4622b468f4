"""The job that each common layout is for, from its files to batches."""

import functools
import pickle
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest

import tfinputs
from tests.helpers import ROOT, global_batches, real_rows, take
from tests.layouts import catalogue
from tests.layouts.catalogue import LAYOUTS
from tfinputs import InputFn, ops
from tfinputs.sources import origins
from tfinputs.sources.tfds.leaves import Leaf

each_layout = pytest.mark.parametrize("name", LAYOUTS)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def written(name):
        LAYOUTS[name].write(folder := tmp_path_factory.mktemp(name))
        return folder

    return written


def rows_of(batch):
    """Yields the real rows of a batch. In these layouts only the last axis may be padded."""
    for row in np.flatnonzero(batch.get("_mask", [True] * len(next(iter(batch.values()))))):
        example = {name: values[row] for name, values in batch.items()}
        if "_length_kspace" in example:
            example["kspace"] = example["kspace"][..., : example["_length_kspace"]]
        yield example


def in_step_order(fn, hosts, steps=None):
    shares = [take(fn.numpy(shard=(host, hosts)), steps) for host in range(hosts)]
    return [row for step in zip(*shares, strict=True) for batch in step for row in rows_of(batch)]


def assert_evaluates_as_its_library_reads(name, source, folder, hosts):
    layout = LAYOUTS[name]
    found = in_step_order(InputFn(source, batch_size=8, training=False, ops=layout.ops), hosts)
    expected = list(layout.expected(folder))
    assert len(found) == len(expected) > 8
    for ours, theirs in zip(found, expected, strict=True):
        for key, value in theirs.items():
            assert np.shape(ours[key]) == np.shape(value), key
            if isinstance(value, bytes):
                assert ours[key] == value
            else:
                np.testing.assert_allclose(ours[key] * 1.0, value, rtol=0, atol=layout.tolerance)


@each_layout
@pytest.mark.slow
def test_evaluation_gives_each_example_once_as_its_own_library_reads_it(name, folder_of):
    source = pickle.loads(pickle.dumps(LAYOUTS[name].source(str(folder_of(name)))))
    assert_evaluates_as_its_library_reads(name, source, folder_of(name), hosts=2)


@each_layout
@pytest.mark.slow
def test_training_resumes_on_other_hosts_and_from_a_bucket(name, folder_of, bucket):
    shutil.copytree(folder_of(name), bucket.folder / "data")
    local, remote = (LAYOUTS[name].source(r) for r in (str(folder_of(name)), bucket.url("data")))
    assert_evaluates_as_its_library_reads(name, remote, folder_of(name), hosts=1)
    train = functools.partial(InputFn, batch_size=6, training=True, ops=LAYOUTS[name].ops)
    whole = in_step_order(train(local), hosts=1, steps=8)
    resumed = train(LAYOUTS[name].source(str(folder_of(name)))).resume(train(local).state(3))
    np.testing.assert_equal(in_step_order(resumed, hosts=2, steps=5), whole[18:])
    np.testing.assert_equal(in_step_order(train(remote, start_step=3), 1, 5), whole[18:])


def test_fastmri_is_split_by_patient(folder_of):
    slices = catalogue.fastmri(folder_of("fastMRI"))
    for cut in (
        {"group": "patient"},
        {"group": "patient", "stratify": "Tear"},
        {"hash": "patient"},
    ):
        first, rest = slices.partition(0.6, **cut)
        assert len(first) + len(rest) == len(slices)
        assert not {row["patient"] for row in first} & {row["patient"] for row in rest}
        assert not origins.used_parts(first) & origins.used_parts(rest)
    assert origins.used_parts(slices.partition(0.5)[0]) & origins.used_parts(
        slices.partition(0.5)[1]
    )


def test_patches_are_boxes_of_the_volumes_and_are_augmented_with_their_labels(folder_of):
    both, axes = ["raw", "label"], (-3, -2, -1)
    source = catalogue.volumes(folder_of("U-Net"))
    patches = source.patches(both, size=(4, 6, 6), count=4, foreground="label")
    plain = InputFn(patches, batch_size=6, training=True)
    for row in in_step_order(plain.resume(plain.state(1)), hosts=2, steps=3):
        box = (..., *map(slice, row["corner"], row["corner"] + (4, 6, 6)))
        with h5py.File(folder_of("U-Net") / row["origin/file"].decode()) as file:
            np.testing.assert_equal([row[key] for key in both], [file[key][box] for key in both])
    flipped = InputFn(patches, batch_size=6, training=True, ops=[ops.RandomFlip(both, axes=axes)])
    (before,), (after,) = (global_batches(fn, steps=1) for fn in (plain, flipped))
    assert (before["raw"] != after["raw"]).any()
    np.testing.assert_equal(after["raw"][:, 0] > 0.99, after["label"] == 1)


def test_the_statistics_of_the_training_list_are_those_of_its_actions(folder_of):
    path = folder_of("robomimic") / "demos.hdf5"
    steps = tfinputs.HDF5(path, features=["actions"], parts="mask/valid")
    found = InputFn(steps).statistics(["actions"])["actions"]
    with h5py.File(path) as file:
        actions = np.concatenate([file[f"data/demo_{n}/actions"] for n in (1, 9)])
    np.testing.assert_allclose([found.mean, found.std], [actions.mean(0), actions.std(0)], 1e-6)


def test_rlds_decodes_only_the_frames_of_its_windows(folder_of, monkeypatch):
    counts, decode = [], Leaf._decode_items

    def counting(leaf, items, *places):
        if leaf.name.endswith("image"):
            counts.append(len(items[leaf.name].values))
        return decode(leaf, items, *places)

    monkeypatch.setattr(Leaf, "_decode_items", counting)
    windows = catalogue.rlds(folder_of("RLDS"))
    windows.read(np.array([0, 1, 6]), np.zeros(3, np.int64))
    assert counts == [5]


def test_rlds_is_partitioned_by_episode_before_or_after_its_windows_are_cut(folder_of):
    episodes = tfinputs.TFDS("robot", data_dir=folder_of("RLDS"), features=["steps/action"])
    pairs = {"steps/action": [0, 1]}
    before = [side.windows(pairs, pad="edge") for side in episodes.partition(0.6)]
    for sides in (before, episodes.windows(pairs, pad="edge").partition(0.6)):
        first, rest = ([tuple(row["steps/action"][0]) for row in side] for side in sides)
        assert len({*first, *rest}) == len(first + rest) == 20
        assert not dict(first).keys() & dict(rest).keys()
    with pytest.raises(tfinputs.ConfigError, match="Call windows on the dataset"):
        episodes.with_origin().windows(pairs)


def test_a_config_joins_partitions_and_cuts(folder_of, tmp_path):
    (config := tmp_path / "slices.toml").write_text(
        f"""
        version = 1
        [source]
        type = "HDF5"
        paths = "{folder_of("fastMRI")}/file*.h5"
        features = {{ target = "reconstruction_rss", patient = "@patient_id" }}
        then = [
          {{ type = "with_origin" }},
          {{ type = "join", other = "tears.csv", on = {{ "origin/file" = "file" }} }},
          {{ type = "partition", fraction = 0.5, hash = "patient", side = "first" }},
          {{ type = "windows", offsets = {{ target = [0, 1], next = {{ of = "Tear", at = 1 }} }} }},
          {{ type = "tiles", keys = ["target"], size = [2, 4] }},
        ]
        [input]
        batch_size = 4
        training = false
        """
    )
    shutil.copy(folder_of("fastMRI") / "labels.csv", tmp_path / "tears.csv")
    first = catalogue.fastmri(folder_of("fastMRI")).partition(0.5, hash="patient")[0]
    expected = first.windows({"target": [0, 1]}).tiles("target", size=(2, 4))
    found = real_rows(tfinputs.load_config(config))
    np.testing.assert_equal(found["target"], [row["target"] for row in expected])
    np.testing.assert_equal(found["next"], found["Tear"])


@pytest.mark.slow
def test_the_unet_example_stitches_a_good_prediction():
    run = subprocess.run(
        [sys.executable, "examples/unet3d.py"], cwd=ROOT, text=True, capture_output=True
    )
    assert run.returncode == 0, run.stderr
    assert float(run.stdout.split()[-1]) > 0.7

"""Every recipe gives from a bucket what it gives from a local copy."""

import pickle
import shutil

import numpy as np
import pytest

import tfinputs
from tests.helpers import ROOT, take
from tests.layouts import catalogue
from tests.recipes import grounding_files
from tests.tfds.datasets import prepare
from tfinputs.recipes import factors, gan, grounding, streams, video

DATA = ROOT / "tests/stored/data"


def phrases(root):
    tok2idx, _ = grounding.load_word_embeddings(f"{root}/hats.txt", 1)
    data = grounding.DataLoader({"datadir": root, "max_boxes": 6}, 4, "train", tok2idx)
    assert data.pairs[1, 1] == "ball" and data.data["10"].shape == (8, 5)
    return data.input_fn()


def clips(root):
    data = video.HDF5Dataset(f"{root}/videos.h5", 2, resolution=4)
    assert (data.prefix, data.size) == ("train", len(data.data["train_idx"]))
    return pickle.loads(pickle.dumps(data)).input_fn(batch_size=3)


OPTIONS = {"batch_size": 3, "training": True}
RECIPES = {
    "sprites": lambda root: factors.DSprites(f"{root}/dsprites.npz").input_fn(**OPTIONS),
    "shapes": lambda root: factors.Shapes3D(f"{root}/shapes3d.h5").input_fn(**OPTIONS),
    "gan": lambda root: gan.InputFunction(
        True, 2, "pets", 9, f"{root}/gan", batch_size=3, read="indexed"
    ),
    "grounding": phrases,
    "t2t": lambda root: streams.input_fn("t2t_translate_toy", data_dir=f"{root}/t2t"),
    "t2t video": lambda root: tfinputs.InputFn(
        tfinputs.T2T("video_toy", data_dir=f"{root}/t2t", target_frames=1), **OPTIONS
    ),
    "video": clips,
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_job_goes_on_from_a_bucket_with_the_same_batches(bucket, recipe):
    shutil.copytree(DATA, bucket.folder / "data")
    grounding_files.write(bucket.folder / "data")
    (bucket.folder / "data/hats.txt").write_text("hat 1\ndog 2\nball 3\n")
    local, remote = map(RECIPES[recipe], (str(bucket.folder / "data"), bucket.url("data")))
    np.testing.assert_equal(next(remote.resume(local.state(1)).numpy()), take(local.numpy(), 2)[1])


def test_the_steps_of_episodes_are_indexed_in_a_bucket_and_read_from_it(bucket):
    catalogue.write_rlds(bucket.folder)
    assert tfinputs.index(catalogue.rlds(bucket.url())).endswith("robot/1.0.0/tfinputs.index")
    local, remote = (catalogue.rlds(root) for root in (bucket.folder, bucket.url()))
    np.testing.assert_equal(list(remote), list(local))


def test_shuffled_tfds_is_read_by_index_on_request_and_converted_as_its_local_copy(
    bucket, tmp_path
):
    rows = [{"x": n, "y": n % 2} for n in range(20)]
    features, splits = dict.fromkeys("xy", np.int64), {"train": rows, "test": rows[:2]}
    prepare(
        bucket.folder, "d", features, splits, disable_shuffling=False, supervised_keys=("x", "y")
    )

    def read(root, out):
        batches = streams.inputs(1, "d", root, batch_size=4, read="indexed").train_stream()
        examples = streams.train_and_eval_dataset("d", root, read="indexed")[0]
        tfinputs.convert(tfinputs.TFDS("d", data_dir=root, split="train[3:]"), out)
        return take(batches, 2), list(examples.as_numpy_iterator()), list(tfinputs.TFDS(out))

    np.testing.assert_equal(read(bucket.url(), tmp_path / "a"), read(bucket.folder, tmp_path / "b"))


def test_tfds_streams_and_the_gans_writer_read_a_bucket(bucket, tmp_path):
    shutil.copytree(DATA / "tfds", bucket.folder / "tfds")
    names = {"input_name": "image", "target_name": "label"}
    local, remote = (
        list(streams.inputs(1, "stored_toy", root, **names).eval_stream())
        for root in (bucket.folder / "tfds", bucket.url("tfds", "gs"))
    )
    np.testing.assert_equal(remote, local)
    (bucket.folder / "pets/cat").mkdir(parents=True)
    (bucket.folder / "pets/cat/0.pgm").write_bytes(b"P5 1 1 255 \x07")
    assert gan.write_shards(bucket.url("pets"), data_dir=tmp_path, dataset_name="a") == ["cat"]
    assert gan.InputFunction(True, 2, "a", 1, tmp_path).source[0]["image_raw"].max() == 7

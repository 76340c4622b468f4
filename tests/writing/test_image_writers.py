"""The GAN's and the video recipe's writers take every image, and lose nothing when they fail."""

import concurrent.futures
import itertools
import json
import subprocess
import sys

import h5py
import pytest
from PIL import Image

from tests.helpers import ROOT
from tests.writing.support import contents, killed_at, mode, room_for
from tfinputs import ConfigError, DataError
from tfinputs.recipes import gan, video


def draw(path, grey=0, kind="PNG"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (8, 8), grey).save(path, kind)


def write_gan(root, split="train", name="pets", out="out", **options):
    options = {"dataset_name": name, "split": split, "image_size": 8, **options}
    return gan.write_shards(root / split, data_dir=root / out, **options)


def read_gan(root, training=True):
    source = gan.InputFunction(training, 2, "pets", 9, root / "out").source
    return sorted((int(row["label"]), int(row["image_raw"][0, 0, 0])) for row in source)


def through_gan(root, **options):
    write_gan(root, **options)
    return [grey for _, grey in read_gan(root)]


def through_video(root, **options):
    video.write_videos(root, root / "out/videos.h5", **options)
    with h5py.File(root / "out/videos.h5") as file:
        return file["train_data"][:, 0, 0, 0].tolist()


@pytest.fixture(params=[through_gan, through_video])
def through(request):
    return request.param


def test_images_are_told_by_content_and_each_folder_counts_once(tmp_path, through):
    take = tmp_path / "train/a"
    draw(take / "0", 0, "JPEG")
    draw(take / "1.jfif", 128, "JPEG")
    draw(take / "2.dat", 130, "GIF")
    draw(take / "b/0.png", 140)
    draw(tmp_path / "elsewhere/0.png", 150)
    (take / "BMW.txt").write_text("BM is how a bitmap starts")
    links = {"loop": take, "again": take / "b", "up": tmp_path, "c": tmp_path / "elsewhere"}
    for name, place in links.items():
        (take / name).symlink_to(place)
    assert through(tmp_path) == [0, 128, 130, 140, 150]


def stack(path):
    Image.new("L", (8, 8)).save(path, save_all=True, append_images=[Image.new("L", (8, 8), 9)])


@pytest.mark.parametrize(
    "name, make",
    [
        ("a/odd.heic", lambda path: path.write_bytes(b"\0\0\0\x18ftypheic")),
        ("a/odd", lambda path: path.write_bytes(b"\xff\xd8\xff")),
        ("a/odd.tif", lambda path: Image.new("F", (8, 8), 0.5).save(path)),
        ("a/odd.tif", lambda path: Image.new("I", (8, 8), -5).save(path)),
        ("a/odd.tif", stack),
        ("odd", lambda path: path.symlink_to("unmounted")),
        ("odd.png", draw),
    ],
)
def test_an_image_that_cannot_be_written_is_refused_by_name(tmp_path, through, name, make):
    draw(tmp_path / "train/a/0.png", 7)
    make(tmp_path / "train" / name)
    with pytest.raises(DataError, match=f"train/{name}"):
        through(tmp_path)
    (tmp_path / "train" / name).unlink()
    assert through(tmp_path) == [7]


def test_a_video_file_is_refused_until_its_frames_are_there(tmp_path):
    draw(tmp_path / "train/a/0.png", 1)
    (tmp_path / "train/b.mp4").touch()
    with pytest.raises(DataError, match="b.mp4 is a video file.*folder .*train/b,"):
        through_video(tmp_path)
    draw(tmp_path / "train/b/0.png", 2)
    assert through_video(tmp_path) == [1, 2]


def test_a_full_disk_leaves_the_old_result_and_modes_are_kept(tmp_path, through):
    draw(tmp_path / "train/a/0.png", 1)
    through(tmp_path)
    for path in (tmp_path / "out").iterdir():
        path.chmod(0o600)
    before = contents(tmp_path / "out")
    draw(tmp_path / "train/a/1.png", 2)
    with pytest.raises(DataError, match="Cannot write .*free space"), room_for(300):
        through(tmp_path, overwrite=True)
    assert contents(tmp_path / "out") == before
    assert through(tmp_path, overwrite=True) == [1, 2]
    assert set(map(mode, (tmp_path / "out").iterdir())) == {0o600}


def test_videos_are_written_through_a_link(tmp_path):
    draw(tmp_path / "train/a/0.png")
    (tmp_path / "link").symlink_to(tmp_path / "real")
    video.write_videos(tmp_path, tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and h5py.is_hdf5(tmp_path / "real")


FILLS_THE_DISK = """
import sys, tfinputs
from tests.writing.support import room_for
from tfinputs.recipes import video

for room in range(0, 6000, 250):
    for compress in (False, True):
        try:
            with room_for(room):
                video.write_videos(sys.argv[1], sys.argv[1] + "/videos.h5", compress=compress)
            sys.exit("It fitted.")
        except tfinputs.DataError:
            pass
"""


@pytest.mark.slow
def test_the_process_ends_normally_after_a_full_disk(tmp_path):
    for n in range(100):
        draw(tmp_path / f"train/a/{n}.png", n)
    subprocess.run([sys.executable, "-c", FILLS_THE_DISK, tmp_path], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    "name",
    [
        "pets_train_64.tfrecords",
        "PETS-training-backup.tfrecord.gz",
        "pets_train-00000-of-00001.tfrecords",
        "pets_test-00000-of-00001.tfrecords",
        "pets_classes.json",
        "Pets_classes.json",
    ],
)
def test_the_gan_writer_keeps_the_files_of_others(tmp_path, name):
    draw(tmp_path / "train/a/0.png")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_bytes(b"{}")
    with pytest.raises(ConfigError, match=f"{name} .*did not write"):
        write_gan(tmp_path, overwrite=True)
    assert contents(tmp_path / "out") == {name: b"{}"}


def test_gan_shards_of_the_first_version_can_be_replaced(tmp_path):
    draw(tmp_path / "train/a/0.png", 1)
    write_gan(tmp_path)
    (tmp_path / "out/pets_classes.json").write_text(
        json.dumps({"version": 1, "class_names": ["a"]})
    )
    draw(tmp_path / "train/a/0.png", 2)
    assert through_gan(tmp_path, overwrite=True) == [2]


def test_gan_splits_that_are_written_at_once_agree_on_labels(tmp_path):
    for name in ("train/cat", "train/dog", "test/dog"):
        draw(tmp_path / name / "0.png")
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        train, test = (pool.submit(write_gan, tmp_path, split) for split in ("train", "test"))
    if train.exception():
        assert "'cat' is not among" in str(train.exception()) and test.result() == ["dog"]
    else:
        assert read_gan(tmp_path, training=False) == [(1, 0)]


def test_a_gan_output_among_the_classes_is_no_class(tmp_path):
    draw(tmp_path / "train/cat/0.png")
    for overwrite in (False, True):
        assert write_gan(tmp_path, out="train/a/out", overwrite=overwrite) == ["cat"]


@pytest.mark.slow
@pytest.mark.parametrize("replacing", [False, True])
def test_a_kill_at_any_step_leaves_the_old_or_the_new_gan_split(tmp_path, monkeypatch, replacing):
    monkeypatch.setattr(gan.writer, "_SHARD_BYTES", 1)
    old, new = [(0, 1), (0, 2)] if replacing else None, [(0, 3), (1, 1), (1, 2)]
    for step in itertools.count():
        root = tmp_path / str(step)
        for grey in (1, 2):
            draw(root / f"train/b/{grey}.png", grey)
        if replacing:
            write_gan(root)
        draw(root / "train/a/0.png", 3)
        if not killed_at(step, lambda root=root: write_gan(root, overwrite=replacing), root):
            break
        found = read_gan(root) if list(root.glob("out/*.tfrecords")) else None
        assert found in (old, new), step
        if found == old or list(root.glob("out/.*.gan-split")):  # Else it had finished.
            assert write_gan(root, overwrite=replacing) == ["a", "b"]
            assert read_gan(root) == new and len(contents(root / "out")) == 4, step
    assert step > 10

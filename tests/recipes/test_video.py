import dataclasses
import multiprocessing
import pickle
import random
import re
import subprocess
import sys

import h5py
import numpy as np
import pytest
from PIL import Image

import tfinputs
from tests.helpers import ROOT, global_batches, real_rows
from tests.ops.helpers import bilinear, picture
from tfinputs import ConfigError, DataError, ops
from tfinputs.recipes.video import Clips, HDF5Dataset, preprocess, write_videos


def save(path, data, starts, **layout):
    with h5py.File(path, "w") as file:
        for split in ("train", "test"):
            file.create_dataset(f"{split}_data", data=data, **layout)
            file[f"{split}_idx"] = starts
    return path


def numbered(tmp_path, lengths, **layout):
    """Returns a file in which each pixel is (video, frame within it, 255)."""
    pixels = [(v, frame, 255) for v, length in enumerate(lengths) for frame in range(length)]
    data = np.tile(np.array(pixels, np.uint8)[:, None, None], (1, 4, 4, 1))
    return save(tmp_path / "videos.h5", data, np.cumsum([0, *lengths[:-1]]), **layout)


def content(clip):
    """Returns the video and the frames of a (3, T, R, R) clip."""
    videos, frames, _ = np.rint((clip[:, :, 0, 0] + 0.5) * 255).astype(int).tolist()
    assert len(set(videos)) == 1
    return videos[0], tuple(frames)


def test_every_start_is_drawn_the_last_too_and_an_exact_fit_works(tmp_path):
    dataset = HDF5Dataset(numbered(tmp_path, [4, 5, 6]), 4, resolution=4)
    random.seed(0)
    assert len(dataset) == 3 and list(dataset[0]) == ["video"]
    assert (dataset[0]["video"].shape, dataset[-1]["video"].dtype) == ((3, 4, 4, 4), np.float32)
    for video, starts in enumerate([[0], [0, 1], [0, 1, 2]]):
        seen = {content(dataset[video]["video"]) for _ in range(40)}
        assert seen == {(video, tuple(range(start, start + 4))) for start in starts}
    assert len(list(dataset)) == 3
    with pytest.raises(IndexError):
        dataset[3]


@pytest.mark.parametrize(("pad", "sizes"), [(None, [2, 1]), (True, [2, 2])])
def test_evaluation_is_padded_only_on_request(tmp_path, pad, sizes):
    test = HDF5Dataset(numbered(tmp_path, [2, 3, 2]), 2, False, 4).input_fn(batch_size=2, pad=pad)
    assert [len(batch["video"]) for batch in test.numpy()] == sizes


@pytest.mark.parametrize("size", [3, 8])
def test_an_image_op_finds_the_width_of_a_channels_first_clip(tmp_path, size):
    frames = np.random.default_rng(0).integers(256, size=(2, 8, 8, 3), dtype=np.uint8)
    dataset = HDF5Dataset(save(tmp_path / "videos.h5", frames, [0]), 2, resolution=size)
    train = dataset.input_fn(batch_size=1, ops=[ops.RandomFlip("video", rate=1.0)])
    expected = dataset[0]["video"][..., ::-1]
    np.testing.assert_allclose(next(train.numpy())["video"][0], expected, atol=1e-5)


def test_a_partition_keeps_the_clips_of_a_video_together(tmp_path):
    path = numbered(tmp_path, [6, 2, 9, 7, 8, 6])
    windows = Clips(path, sequence_length=3, every_window=True, too_short="skip")
    mixed = tfinputs.Mixture([windows, Clips(path, sequence_length=3, too_short="skip")])
    for source in (windows, windows.select(slice(None, None, -2)), mixed):
        fit, held_out = (
            {row["video"][0, 0, 0, 0] for row in side} for side in source.partition(0.6)
        )
        assert sorted([*fit, *held_out]) == [0, 2, 3, 4, 5]
    dataset = HDF5Dataset(path, 3, resolution=4, every_window=True, too_short="skip")
    sides = tfinputs.Indexable(dataset).partition(0.6)
    assert not set.intersection(*({content(row["video"])[0] for row in side} for side in sides))
    with pytest.raises(DataError, match="`group`"):
        windows.partition(0.6, group="start")


def test_starts_are_uniform_and_pinned(tmp_path):
    clips = Clips(numbered(tmp_path, [8]), sequence_length=4)
    starts = clips.read(np.zeros(5000, int), np.arange(5000))["start"]
    np.testing.assert_allclose(np.bincount(starts), [1000] * 5, rtol=0.1)
    assert starts[:8].tolist() == [1, 1, 4, 3, 1, 4, 2, 1]


def test_test_clips_come_from_the_test_split_and_start_at_the_first_frame(tmp_path):
    path = numbered(tmp_path, [9, 7, 8])
    with h5py.File(path, "a") as file:
        del file["train_data"]
    dataset = HDF5Dataset(path, 2, False, 4)
    expected = [(video, (0, 1)) for video in range(3)]
    assert [content(dataset[i % 3]["video"]) for i in range(9)] == expected * 3
    rows = real_rows(dataset.input_fn(batch_size=2), hosts=2)["video"]
    assert list(map(content, rows)) == expected
    with pytest.raises(tfinputs.Error, match="train_data.*test_data"):
        HDF5Dataset(path, 2)


@pytest.mark.parametrize("layout", [{}, {"compression": "gzip"}, {"chunks": (1, 4, 4, 3)}])
@pytest.mark.parametrize("stride", [1, 2])
def test_every_window_comes_once_each_videos_last_too(tmp_path, stride, layout):
    lengths = [5, 8, 2, 6]
    path = numbered(tmp_path, lengths, **layout)
    dataset = HDF5Dataset(path, 3, False, 4, stride=stride, every_window=True, too_short="skip")
    assert len(dataset) == {1: 3 + 6 + 4, 2: 1 + 4 + 2}[stride]
    assert [content(item["video"]) for item in dataset] == [
        (video, (start, start + stride, start + 2 * stride))
        for video, length in enumerate(lengths)
        for start in range(length - 2 * stride)
    ]
    assert {name: dataset.source[-1][name] for name in ("index", "start")} == {
        "index": 3,
        "start": 5 - 2 * stride,
    }


def test_only_the_clips_frames_are_read(tmp_path):
    path = numbered(tmp_path, [6], chunks=(1, 4, 4, 3), compression="gzip")
    with h5py.File(path, "a") as file:
        for frame in (1, 3, 5):
            file["test_data"].id.write_direct_chunk((frame, 0, 0, 0), b"not gzip")
    assert content(HDF5Dataset(path, 3, False, 4, stride=2)[0]["video"]) == (0, (0, 2, 4))
    with pytest.raises(tfinputs.DamageError):
        HDF5Dataset(path, 3, False, 4)[0]


def test_short_videos_are_refused_on_opening_or_skipped_and_counted(tmp_path, caplog):
    path = numbered(tmp_path, [4, 1, 5, 0, 4])
    with pytest.raises(DataError, match="2 of the 5 train videos.* video 1, which has 1.*'skip'"):
        HDF5Dataset(path, 4)
    dataset = HDF5Dataset(path, 4, resolution=4, too_short="skip")
    assert dataset.skipped == [1, 3] and "2 of the 5" in caplog.text
    assert [content(item["video"])[0] for item in dataset] == [0, 2, 4]
    with pytest.raises(DataError, match="the 7 frames.*longest video has 5"):
        HDF5Dataset(path, 4, stride=2, too_short="skip")


@pytest.mark.parametrize(
    ("starts", "message"),
    [
        ([0, 6, 3], r"train_idx\[2\] is 3, after 6"),
        (np.array([0, 6, 3], np.uint8), r"train_idx\[2\] is 3, after 6"),
        ([0, 10], r"train_idx\[1\] is 10.* 0 to 9"),
        ([-1, 4], r"train_idx\[0\] is -1"),
        (np.array([0, 2**63], np.uint64), r"train_idx\[1\] is 9223372036854775808"),
        ([0.0, 4.5], "one integer for each video"),
        ([[0, 4], [4, 10]], "one integer for each video"),
        (np.zeros(0, int), "empty"),
    ],
)
def test_bad_starts_are_named(tmp_path, starts, message):
    with pytest.raises(DataError, match=message):
        HDF5Dataset(save(tmp_path / "v.h5", np.zeros((10, 4, 4, 3), np.uint8), starts), 1)


def test_bad_frames_files_and_arguments_are_refused(tmp_path):
    for data in (np.zeros((9, 4, 4, 3), np.float32), np.zeros((9, 4, 4), np.uint8)):
        with pytest.raises(DataError, match="'train_data'.*Store uint8"):
            HDF5Dataset(save(tmp_path / "v.h5", data, [0]), 1)
    with pytest.raises(DataError, match="does not exist"):
        HDF5Dataset(tmp_path / "missing.h5", 1)
    path = numbered(tmp_path, [4])
    wrong = {"sequence_length": 0, "stride": 0, "resolution": 0.5, "too_short": "pad"}
    for name, value in (wrong | {"train": "test", "every_window": "no"}).items():
        with pytest.raises(ConfigError, match=name):
            HDF5Dataset(path, **{"sequence_length": 2, name: value})
    with h5py.File(path, "a") as file:
        file.attrs["tfinputs_video_version"] = 2
    with pytest.raises(DataError, match="Upgrade"):
        HDF5Dataset(path, 2)


def test_preprocess_by_hand():
    video = np.array([0, 255, 0, 255], np.uint8).reshape(1, 2, 2, 1)
    np.testing.assert_allclose(preprocess(video, 4)[0, 0], [[-0.5, -0.25, 0.25, 0.5]] * 4)
    frames = np.arange(3, dtype=np.uint8).reshape(3, 1, 1, 1) * 51
    np.testing.assert_allclose(preprocess(frames, 1, 2).ravel(), [-0.5, -0.3], atol=1e-7)
    with pytest.raises(ConfigError, match="sequence_length is 4, but the video has 3"):
        preprocess(frames, 1, 4)
    with pytest.raises(ConfigError, match=r"shape \(1, 1, 1\)"):
        preprocess(frames[0], 1)


@pytest.mark.parametrize(
    ("stored", "size", "resized", "corner", "channels_first"),
    [
        ((240, 320), 64, (64, 86), (0, 11), True),
        ((187, 187), 48, (48, 48), (0, 0), False),  # A float ceil would give 49 rows.
        ((9, 4), 8, (18, 8), (5, 0), True),
        ((32, 37), 32, (32, 37), (0, 2), True),
    ],
)
def test_items_and_batches_are_resized_and_cropped_as_specified(
    tmp_path, stored, size, resized, corner, channels_first
):
    video = np.stack([picture(*stored, seed) for seed in range(2)])
    expected = bilinear(video / 255, *resized)[:, corner[0] :, corner[1] :][:, :size, :size] - 0.5
    expected = expected.transpose(3, 0, 1, 2) if channels_first else expected
    path = save(tmp_path / "v.h5", video, [0])
    dataset = HDF5Dataset(path, 2, resolution=size, channels_first=channels_first)
    np.testing.assert_allclose(dataset[0]["video"], expected, atol=1e-5)
    batches = dataset.input_fn(batch_size=2, tpu=True)()
    assert {n: s.shape for n, s in batches.element_spec.items()} == {"video": (2, *expected.shape)}
    np.testing.assert_allclose(next(iter(batches))["video"], [expected] * 2, atol=1e-5)


def test_training_draws_fresh_clips_alike_on_any_hosts_and_resumes(tmp_path):
    path = numbered(tmp_path, [30, 20, 25])
    train = HDF5Dataset(path, 3, resolution=4).input_fn(batch_size=2, ops=[ops.RandomFlip("video")])
    whole = global_batches(train, steps=9)
    clips = [content(clip) for batch in whole for clip in batch["video"]]
    assert all(sorted(video for video, _ in clips[i : i + 3]) == [0, 1, 2] for i in range(0, 18, 3))
    assert len(set(clips)) > 12
    resumed = train.resume(train.state(4))
    np.testing.assert_equal(global_batches(resumed, hosts=2, steps=5), whole[4:])
    strided = dataclasses.replace(train, source=dataclasses.replace(train.source, stride=2))
    with pytest.raises(tfinputs.Error):
        strided.resume(train.state(4))


@pytest.mark.parametrize("layout", [{}, {"compression": "gzip"}], ids=str)
def test_only_compressed_frames_are_worth_keeping(tmp_path, layout):
    clips = Clips(numbered(tmp_path, [3, 4], **layout), sequence_length=2)
    assert clips.traits.in_memory == (not layout)


def send_starts(dataset, pipe):
    pipe.send([content(dataset[0]["video"])[1][0] for _ in range(12)])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_pickling_and_forking_leave_it_usable_and_workers_draw_their_own_clips(tmp_path):
    dataset = HDF5Dataset(numbered(tmp_path, [99, 2]), 2, resolution=4)
    before = dataset[1]
    np.testing.assert_equal([pickle.loads(pickle.dumps(dataset))[1], dataset[1]], [before] * 2)
    context, drawn = multiprocessing.get_context("fork"), []
    for _ in range(2):
        ours, theirs = context.Pipe()
        child = context.Process(target=send_starts, args=(dataset, theirs), daemon=True)
        child.start()
        assert ours.poll(60)
        drawn.append(ours.recv())
        child.join()
    assert drawn[0] != drawn[1]
    np.testing.assert_equal(dataset[1], before)


def draw(folder, name, frame):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(frame).save(folder / name, "PNG")


@pytest.mark.parametrize("compress", [False, True])
def test_the_writer_orders_frames_by_number_and_names_videos(tmp_path, compress):
    folder, path = tmp_path / "frames [1]", tmp_path / "new" / "videos.h5"
    frames = np.stack([picture(4, 6, seed) for seed in range(14)])
    for i in range(11):
        draw(folder, f"train/walk/clip2/{i}.png", frames[i])
    for i in range(3):
        draw(folder, f"train/walk/clip10/é{i}.PNG", frames[11 + i])
    (folder / "train/walk/clip2/notes.txt").write_text("x")
    (folder / "train/walk/clip2/._0.png").write_text("x")
    draw(folder, "test/grey/0.png", np.full((2, 2), 7, np.uint8))
    draw(folder, "test/grey/1.png", np.full((2, 2), 9 * 257, np.uint16))
    assert write_videos(folder, path, compress=compress) == {"train": 2, "test": 1}
    with h5py.File(path) as file:
        np.testing.assert_array_equal(file["train_data"], frames)
        assert file["train_idx"][:].tolist() == [0, 11] and file["train_idx"].dtype == np.int64
        assert file["test_data"][:, 0, 0].tolist() == [[7] * 3, [9] * 3]
        assert bool(file["train_data"].compression) == compress
    with pytest.raises(DataError, match=r"video 1 \('walk/clip10'\), which has 3"):
        HDF5Dataset(path, 4)


def test_the_writer_leaves_out_nothing_beside_train_and_test(tmp_path):
    folder, path = tmp_path / "frames", tmp_path / "frames" / "videos.h5"
    for name in ("train/a/0.png", "val/b/0.png", "val/c/0.png", "Test/d/0.png"):
        draw(folder, name, picture(4, 4, len(name)))
    (folder / "test").symlink_to("train")
    (folder / "loop").symlink_to(".")
    (folder / "originals").mkdir()
    (folder / "originals/a.mp4").write_text("x")
    assert write_videos(folder, path) == {"train": 1, "test": 1, "val": 2, "Test": 1}
    clip = Clips(path, sequence_length=1, split="val")[1]["video"]
    np.testing.assert_array_equal(clip, [picture(4, 4, 11)])
    for name, message in [
        ("0.png", "is in no video"),
        ("dev/0.png", "is in no video"),
        ("dev/e.mp4", "is a video file"),
        ("e.mp4", "is a video file"),
    ]:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("x")
        with pytest.raises(DataError, match=f"frames/{name} {message}"):
            write_videos(folder, path, overwrite=True)
        (folder / name).unlink()


def test_the_writer_refuses_bad_folders_and_leaves_no_partial_file(tmp_path):
    folder, path = tmp_path / "frames", tmp_path / "out" / "videos.h5"

    def refused(message):
        with pytest.raises(DataError, match=message):
            write_videos(folder, path)
        assert not list(tmp_path.glob("out/*"))

    refused("no folder 'train' or 'test'")
    (folder / "train").mkdir(parents=True)
    refused("holds no frames")
    draw(folder, "train/a/0.png", picture(4, 4))
    draw(folder, "train/0.png", picture(4, 4))
    refused("train/0.png is in no video")
    (folder / "train/0.png").unlink()
    (folder / "train/a/1.png").write_bytes((folder / "train/a/0.png").read_bytes()[:50])
    refused("Cannot read the image .*a/1.png")
    draw(folder, "train/a/1.png", picture(8, 12))
    refused("1.png is 8 x 12, but .*0.png is 4 x 4.*resolution")
    write_videos(folder, path, resolution=4)
    with h5py.File(path) as file:
        expected = bilinear(picture(8, 12), 4, 6)[:, 1:5]
        np.testing.assert_allclose(file["train_data"][1], expected, atol=0.5)
    with pytest.raises(ConfigError, match="overwrite=True"):
        write_videos(folder, path, resolution=2)
    write_videos(folder, path, resolution=2, overwrite=True)
    assert Clips(path, sequence_length=2).spec["video"].shape == (2, 2, 2, 3)


def test_the_config_gives_the_datasets_batches(tmp_path, monkeypatch):
    video = np.random.default_rng(0).integers(256, size=(40, 8, 10, 3), dtype=np.uint8)
    path = save(tmp_path / "bair.hdf5", video, [0, 20])
    monkeypatch.setenv("DATA_DIR", str(tmp_path))
    configured = tfinputs.load_config(ROOT / "configs/video.toml", overrides=["input.batch_size=2"])
    direct = HDF5Dataset(path, 16).input_fn(batch_size=2)
    np.testing.assert_equal(next(configured.numpy()), next(direct.numpy()))


@pytest.mark.slow
def test_the_example_learns():
    result = subprocess.run(
        [sys.executable, "examples/video.py"], cwd=ROOT, text=True, capture_output=True
    )
    found = re.search(r"from ([\d.]+) to ([\d.]+)", result.stdout)
    assert found, result.stderr
    assert float(found[2]) < float(found[1]) / 10

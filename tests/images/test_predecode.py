"""`predecode` keeps pixels, and crops read them from there."""

import io
import pickle
import re

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import tfinputs
from tests.images import jpegs
from tests.images.test_photos import (  # noqa: F401
    BAD,
    CROP,
    FLIP,
    JITTER,
    either,
    first_batch,
    photographs,
    records,
)
from tfinputs import ops
from tfinputs.dense import compiled
from tfinputs.sources.images import predecoded

KINDS = [jpegs.PLAIN["4:4:4"], jpegs.PLAIN["grey"], jpegs.OTHERS["PNG"], jpegs.OTHERS["CMYK"]]
FILES = [make(jpegs.picture(40 + 9 * i, 70 - 7 * i, i)) for i, make in enumerate(KINDS)]


def opened(folder, files=FILES, **limits):
    path = folder / "photos.tfrecord"
    if not path.exists():
        records(folder, files)
    resources = tfinputs.Resources(cache_dir=folder / "cache", **limits)
    return tfinputs.TFRecords(path, resources=resources)


def kept_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("cache/rows*/*"))


@pytest.mark.parametrize("memory", [0, 2**20])
def test_examples_are_the_decoded_files_from_memory_or_the_cache(tmp_path, memory, either):  # noqa: F811
    source = pickle.loads(pickle.dumps(opened(tmp_path, memory=memory).predecode("image")))
    assert source.spec["image"] == tfinputs.Feature((None, None, 3), "uint8")
    for label, (example, file) in enumerate(zip(source, FILES, strict=True)):
        np.testing.assert_equal(
            example, {"image": tf.io.decode_image(file, 3).numpy(), "label": label}
        )
    assert bool(kept_bytes(tmp_path)) == (not memory)


def test_a_second_run_decodes_nothing(tmp_path, monkeypatch):
    expected = opened(tmp_path, memory=0).predecode("image")[2]
    monkeypatch.delattr(predecoded.Predecoded, "_rows")
    np.testing.assert_equal(opened(tmp_path, memory=0).predecode("image")[2], expected)


@pytest.mark.parametrize(
    ("recipe", "training", "memory", "module"),
    [
        ([ops.Rename({"image": "x"}), ops.RandomResizedCrop("x", 9)], True, 0, True),
        pytest.param([CROP, JITTER, FLIP], False, 2**20, True, marks=pytest.mark.slow),
        pytest.param([CROP], True, 0, False, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_crops_read_kept_lines_and_equal_those_of_the_files(
    tmp_path, monkeypatch, recipe, training, memory, module
):
    if not module:
        monkeypatch.setattr(compiled, "_module", lambda: None)
    files = opened(tmp_path, memory=memory)
    sources = [tfinputs.Mixture([s.select([3, 1]), s]) for s in (files, files.predecode("image"))]
    read = predecoded.Predecoded.read

    def unpadded(self, indices, seeds):
        assert len(indices) == 1 or self.spec["image"].shape == ()
        return read(self, indices, seeds)

    monkeypatch.setattr(predecoded.Predecoded, "read", unpadded)
    expected, found = (first_batch(source, recipe, training) for source in sources)
    np.testing.assert_equal(found, expected)


@pytest.mark.slow
def test_other_ops_get_padded_pixels(tmp_path):
    files, crop = opened(tmp_path), ops.RandomCrop("image", 30)
    for op in (crop, ops.Resize("image", 12)):
        expected = first_batch(files, [ops.DecodeImage("image"), op], False)
        np.testing.assert_equal(first_batch(files.predecode("image"), [op], False), expected)


def test_short_side_shrinks_only_larger_images_and_counts_in_the_state(tmp_path):
    source = opened(tmp_path).predecode("image", short_side=45)
    assert [e["image"].shape[:2] for e in source] == [(40, 70), (45, 58), (47, 45), (62, 45)]
    expected = Image.open(io.BytesIO(FILES[2])).resize((45, 47), Image.BILINEAR)
    np.testing.assert_array_equal(source[2]["image"], expected)
    fn = tfinputs.InputFn(source, batch_size=2, training=True, ops=[CROP])
    other = tfinputs.InputFn(
        source.source.predecode("image"), batch_size=2, training=True, ops=[CROP]
    )
    fn.resume(fn.state(1))
    with pytest.raises(tfinputs.ConfigError, match="fingerprint|data"):
        other.resume(fn.state(1))


def test_beyond_the_budgets_it_names_a_short_side_that_fits(tmp_path):
    files = opened(tmp_path, photographs(8), memory=0, disk=100_000)
    with pytest.raises(tfinputs.ConfigError, match="Resources.disk") as refusal:
        files.predecode("image")
    side = int(re.search(r"short_side=(\d+)", str(refusal.value))[1])
    assert files.predecode("image", short_side=side)[0]["image"].shape[0] == side > 40


def test_a_bad_image_is_named_or_skipped(tmp_path):
    source = opened(tmp_path, [*FILES, BAD["cut"]]).predecode("image")
    with pytest.raises(tfinputs.DataError, match="photos.tfrecord, record 4"):
        source[4]
    assert set(first_batch(source, [CROP], False, on_error="skip")["label"]) == {0, 1, 2, 3}


def test_it_refuses_what_is_no_file(tmp_path):
    with pytest.raises(tfinputs.ConfigError, match="needs an image file"):
        opened(tmp_path).predecode("label")


def test_other_channels_than_the_kept_ones_are_refused(tmp_path):
    grey = tfinputs.ops.RandomResizedCrop("image", 8, channels=1)
    with pytest.raises(tfinputs.ConfigError, match="channels=1 would do nothing"):
        first_batch(opened(tmp_path).predecode("image"), [grey])

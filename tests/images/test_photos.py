"""Ops on image files give the same batches with and without the compiled module or an index."""

import contextlib
import pickle

import numpy as np
import pytest
import tensorflow as tf

import tfinputs
from tests.helpers import global_batches, joined, take
from tests.images import jpegs
from tfinputs import ops
from tfinputs.dense import compiled
from tfinputs.dense.decoder import Decoder
from tfinputs.dense.photos import Photos
from tfinputs.ops import rendering
from tfinputs.sources.images import notes
from tfinputs.sources.images.access import SourceAccess
from tfinputs.sources.indexing import index
from tfinputs.storage.index import Section

needs_module = pytest.mark.skipif(not compiled.available(), reason=compiled.MISSING)
slow = pytest.mark.slow

CROP, FLIP = ops.RandomResizedCrop("image", (20, 27)), ops.RandomFlip("image")
JITTER = ops.ColorJitter("image", 0.4, 0.4, 0.4, 0.1)
NORMALIZE = ops.Normalize("image", [123, 116, 103], [0.9, 1, 1.1])
RECIPES = {
    "flip and scale": [CROP, FLIP, ops.Rescale("image", -128, 127)],
    "jitter": [CROP, JITTER, FLIP, ops.RandomFlip("image", vertical=True), NORMALIZE],
    "twice": [ops.DecodeImage("image", size=(9, 30)), FLIP, FLIP, JITTER, JITTER, NORMALIZE],
    "centre": [ops.ResizeShortSide("image", 24, crop=(20, 24)), NORMALIZE, NORMALIZE],
    "bicubic": [ops.RandomResizedCrop("image", 16, method="bicubic", antialias=True), FLIP],
    "whole": [ops.DecodeImage("image"), FLIP],
}


@pytest.fixture(params=[pytest.param(True, marks=needs_module), False], ids=["module", "none"])
def either(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(compiled, "_module", lambda: None)


@pytest.fixture
def outcomes(monkeypatch):
    """What the module has made of each file that it was given."""
    seen, render = [], compiled.render

    def watched(inputs, jobs, *arguments, **options):
        results = render(inputs, jobs, *arguments, **options)
        seen.extend(results[jobs["kind"] == compiled.JPEG].tolist())
        return results

    monkeypatch.setattr(compiled, "render", watched)
    return seen


def records(folder, files):
    with tf.io.TFRecordWriter(path := str(folder / "photos.tfrecord")) as writer:
        for label, file in enumerate(files):
            example = tf.train.Example()
            example.features.feature["image"].bytes_list.value.append(file)
            example.features.feature["label"].int64_list.value.append(label)
            writer.write(example.SerializeToString())
    return tfinputs.TFRecords(path)


def photographs(count, sides=(120, 160)):
    return [jpegs.PLAIN["4:4:4"](jpegs.picture(*sides, seed)) for seed in range(count)]


@pytest.fixture(scope="module")
def every_kind(tmp_path_factory):
    makers = [*jpegs.PLAIN.values(), *jpegs.OTHERS.values()]
    files = [make(jpegs.picture(40 + i, 70 - i, i)) for i, make in enumerate(makers)]
    files += [jpegs.encoded(jpegs.picture(1, 1)), *photographs(1, (200, 150))]
    return records(tmp_path_factory.mktemp("kinds"), files)


def first_batch(source, recipe, training=True, **options):
    fn = tfinputs.InputFn(source, batch_size=25, training=training, ops=recipe, **options)
    return take(fn.numpy(), 1)[0]


@needs_module
@pytest.mark.parametrize(
    "name", [name if name == "jitter" else pytest.param(name, marks=slow) for name in RECIPES]
)
def test_every_kind_of_file_gives_what_the_graph_alone_does(
    every_kind, name, monkeypatch, outcomes
):
    found = first_batch(every_kind, RECIPES[name])
    assert compiled.DONE in outcomes
    monkeypatch.setattr(rendering, "hosted", lambda *_: contextlib.nullcontext())
    for key, expected in first_batch(every_kind, RECIPES[name]).items():
        np.testing.assert_allclose(found[key], expected, atol=0.01, rtol=0)


def test_without_the_module_every_kind_of_file_is_measured_as_the_graph_does(
    every_kind, monkeypatch
):
    monkeypatch.setattr(compiled, "_module", lambda: None)
    found = first_batch(every_kind, [CROP])
    monkeypatch.setattr(rendering, "hosted", lambda *_: contextlib.nullcontext())
    np.testing.assert_equal(found, first_batch(every_kind, [CROP]))


@needs_module
def test_each_image_is_decoded_once_and_by_the_module(tmp_path, outcomes):
    source, recipe = records(tmp_path, photographs(5)), RECIPES["jitter"]
    for batch in tfinputs.InputFn(source, batch_size=2, training=False, ops=recipe).numpy():
        assert batch["image"].shape[1:] == (20, 27, 3)
    assert outcomes == [compiled.DONE] * 5


@needs_module
def test_jitter_flip_and_scale_join_the_call_that_decodes(tmp_path):
    fn = tfinputs.InputFn(
        records(tmp_path, photographs(2)), batch_size=2, training=True, ops=RECIPES["jitter"]
    )
    with fn.numpy() as batches:
        next(batches)
        stages = list(fn.pipeline.meters[0].account().seconds)
    assert stages[-1] == "RandomResizedCrop + ColorJitter + RandomFlip + RandomFlip + Normalize"


@slow
def test_batches_are_equal_on_any_hosts_and_stay_as_they_were_delivered(every_kind):
    fn = tfinputs.InputFn(every_kind, batch_size=4, training=True, ops=RECIPES["jitter"])
    held = take(iter(fn()), 12)  # Tensors, which share the memory that the images were made in.
    shared = global_batches(pickle.loads(pickle.dumps(fn)), hosts=2, steps=12)
    np.testing.assert_array_equal(joined(shared)["image"], joined(held)["image"])


def test_a_stream_needs_no_python(every_kind):
    fn = tfinputs.InputFn(every_kind, batch_size=2, training=True, ops=[CROP], read="streamed")
    assert b"PyFunc" not in fn()._as_serialized_graph().numpy()


def _cut(file):
    return file[: len(file) // 2]


def _wrong_table(file):
    return file.replace(b"\xff\xc4\0\x1f\0\0", b"\xff\xc4\0\x1f\0\7")


BAD = {
    "cut": _cut(photographs(1)[0]),
    "cut after a thumbnail": _cut(jpegs.PLAIN["thumbnail"](jpegs.picture(120, 160))),
    "a wrong table": _wrong_table(photographs(1)[0]),
    "a wrong header": photographs(1)[0].replace(b"\xff\xc0\0\x11", b"\xff\xc0\0\x12"),
    "a flipped bit": jpegs.OTHERS["PNG"](jpegs.picture(30, 30)).replace(b"IDATx", b"IDATy"),
    "a cut GIF": _cut(jpegs.OTHERS["GIF"](jpegs.picture(30, 30))),
    "a cut BMP": _cut(jpegs.OTHERS["BMP"](jpegs.picture(30, 30))),
    "a cut PNG": _cut(jpegs.OTHERS["PNG"](jpegs.picture(30, 30))),
    "empty": b"",
    "text": b"<html>Not found</html>",
}


@pytest.mark.parametrize("name", sorted(BAD.keys() - {"a wrong table"}))
def test_a_bad_file_is_named_before_anything_is_cropped(tmp_path, name, either):
    source = _folder(tmp_path, [*photographs(1), BAD[name]])
    files = source.read(rows := np.arange(2), rows)["image"]
    with pytest.raises(tfinputs.DataError, match=r"1.jpg \(example 1\): the image 'image'"):
        Photos(SourceAccess(source), Decoder("image", 3), files, rows).measure()


@pytest.mark.parametrize(
    ("name", "channels"), [("cut", 1), pytest.param("a wrong table", 3, marks=needs_module)]
)
def test_a_job_names_the_record_and_never_skips_it(tmp_path, name, channels):
    source = records(tmp_path, [*photographs(3), BAD[name]]).select([0, 3])
    # A crop that would miss most damage.
    recipe = [ops.RandomResizedCrop("image", 8, scale=(0.01, 0.01), channels=channels)]
    with pytest.raises(tfinputs.DataError, match=r"photos.tfrecord, record 3 \(example 1\)"):
        first_batch(source, recipe, on_error="skip")


@pytest.mark.parametrize(
    ("name", "training"), [("cut", True), pytest.param("text", False, marks=slow)]
)
def test_a_stream_names_the_record(tmp_path, name, training):
    source = records(tmp_path, [*photographs(3), BAD[name]])
    recipe = [ops.RandomResizedCrop("image", 8, scale=(0.01, 0.01))]
    with pytest.raises(tfinputs.DataError, match="photos.tfrecord, record 3: the image 'image'"):
        first_batch(source, recipe, training, read="streamed")


@slow
def test_a_bad_frame_of_a_window_is_named_by_its_example():
    files = np.array([*photographs(3, (8, 8)), BAD["text"]], object).reshape(2, 2)
    with pytest.raises(tfinputs.DataError, match=r"\(example 1\): the image 'image'"):
        first_batch(tfinputs.Arrays({"image": files}), [ops.DecodeImage("image")], False)


def test_a_graph_names_a_file_that_is_cut_and_takes_one_with_more_after_its_end():
    good = [make(jpegs.picture(30, 30)) for make in jpegs.OTHERS.values()]
    good += [photographs(1)[0] + trailer for trailer in (bytes(9), b"a video \xff\xda")]

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
    def kinds(files):
        return Decoder("image", 3).kinds(files, [tf.strings.as_string(tf.range(tf.size(files)))])

    assert len(kinds(good)) == len(good) and not len(kinds(np.array([], object)))
    for name in filter(lambda name: "cut" in name, BAD):
        with pytest.raises(tf.errors.InvalidArgumentError, match=rf"\[{len(good)}\] \[ is .* cut"):
            kinds([*good, BAD[name], good[0]])


def _folder(path, files):
    for number, file in enumerate(files):
        (path / f"{number}.jpg").write_bytes(file)
    return tfinputs.ImageFolder(path)


@needs_module
@pytest.mark.parametrize("write", [records, pytest.param(_folder, marks=slow)])
@pytest.mark.slow
def test_an_index_is_small_is_used_and_changes_no_batch(tmp_path, write, outcomes):
    files = photographs(12)
    expected = first_batch((source := write(tmp_path, files)).select(range(1, 9)), [CROP])
    assert set(outcomes) == {compiled.DONE}
    path = tmp_path / index(source, images="image")
    assert path.stat().st_size < 0.05 * sum(map(len, files))
    reopened = tfinputs.open(tmp_path).select(range(1, 9))
    np.testing.assert_equal(first_batch(reopened, [CROP]), expected)
    assert compiled.DONE_BY_NOTES in outcomes[-24:]


@slow
@needs_module
def test_a_changed_image_and_a_damaged_index_change_no_batch(tmp_path):
    files = photographs(7)
    path = tmp_path / index(_folder(tmp_path, files[:6]), images="image")
    source = _folder(tmp_path, files[1:][::-1][:5] + files[:1])
    intact = path.read_bytes()
    path.unlink()
    expected = first_batch(source, [CROP])
    rng = np.random.default_rng(0)
    for damage in (0, 200):
        data = np.frombuffer(intact, np.uint8).copy()
        data[rng.integers(len(data) // 8, len(data) - 400, damage)] ^= 4
        path.write_bytes(data)
        np.testing.assert_equal(first_batch(tfinputs.ImageFolder(tmp_path), [CROP]), expected)


@needs_module
def test_a_forged_table_of_notes_is_passed_over_or_refused(tmp_path):
    source, files = _folder(tmp_path, photographs(2)), photographs(2)
    shared, keys = source.shared_index(), np.sort(compiled.checksums(files))
    rng, values = np.random.default_rng(0), [0, 1, -1, 20, 2**31, 2**62, -(2**63)]
    for _ in range(40):
        offsets, sizes = (rng.choice(values, rng.choice([1, 2, 2, 2])) for _ in range(2))
        table = {"keys": keys, "offsets": offsets, "sizes": sizes}
        shared.write([Section(notes._NOTES, [bytes(99)]), Section(notes._TABLE, table)])
        with contextlib.suppress(tfinputs.DataError):
            found = SourceAccess(source).notes(files)
            assert found is None or all(len(piece) <= 20 for piece in found[0])


def test_indexing_images_is_refused_without_the_module(tmp_path, monkeypatch):
    monkeypatch.setattr(compiled, "_module", lambda: None)
    with pytest.raises(tfinputs.ConfigError, match="C compiler"):
        index(records(tmp_path, photographs(1)), images="image")
    assert not list(tmp_path.glob("*.index"))

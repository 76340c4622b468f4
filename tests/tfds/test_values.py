"""Values equal what TFDS itself reads, in every way of reading."""

import io
import pickle

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from PIL import Image

from tests.helpers import corpus, take
from tests.tfds.datasets import F, assert_same, delivered, prepare, reference
from tfinputs import TFDS, ConfigError, DataError, Feature, InputFn, Resources, ops
from tfinputs.dense import png
from tfinputs.sources.tfds import prepared

ROW_LENGTHS = ["lines/ragged_row_lengths_0"]


def pixels(rng, *shape, dtype=np.uint8):
    return rng.integers(0, np.iinfo(dtype).max, shape, dtype)


def every_kind(n):
    rng = np.random.default_rng(n)
    k = 0 if n < 3 else n % 4  # The first batch has only empty sequences.
    return {
        "png": pixels(rng, 4, 5, 3),
        "jpeg": pixels(rng, 8 + n, 16 - n, 3),
        "deep": pixels(rng, 2, 2, 1, dtype=np.uint16),
        "depth": rng.random((2, 3, 1), np.float32),
        "label": n % 3,
        "text": "é" * n,
        "flag": n % 2 == 0,
        "huge": 2**64 - 1 - n,
        "half": np.float16(n / 7),
        "matrix": rng.integers(-9, 9, (2, 3), np.int16),
        "wide": rng.integers(0, 9, (2, k, 3), np.int32),
        "exact": rng.random(3),
        "zipped": rng.random((k, 2), np.float32),
        "free": rng.integers(0, 9, (1 + n % 2, 2, 1 + n % 3), np.int64),
        "sound": rng.integers(-99, 99, 5 + n),
        "video": [pixels(rng, 2, 2, 3) for _ in range(k)],
        "pair": [pixels(rng, 2 + n, 2, 1) for _ in range(2)],
        "lines": [list(range(line % 3)) for line in range(1, k + 1)],
        "objects": [{"box": F.BBox(0.1, 0.2, 0.5, i / 8 + 0.5), "kind": i % 2} for i in range(k)],
        "steps": [{"reward": i / 2, "seen": pixels(rng, 2, 2, 1)} for i in range(1 + k)],
        "said": {"de": f"ja {n}", "en": ["yes", "yeah"][: 1 + n % 2]},
        "meta": {"inner": {"id": n}},
    }


@pytest.fixture(scope="module")
def rich(tmp_path_factory):
    features = {
        "png": F.Image(shape=(4, 5, 3)),
        "jpeg": F.Image(encoding_format="jpeg"),
        "deep": F.Image(shape=(2, 2, 1), dtype=np.uint16),
        "depth": F.Image(shape=(None, None, 1), dtype=np.float32),
        "label": F.ClassLabel(names=["cat", "dog", "é"]),
        "text": F.Text(),
        "flag": np.bool_,
        "huge": np.uint64,
        "half": np.float16,
        "matrix": F.Tensor(shape=(2, 3), dtype=np.int16),
        "wide": F.Tensor(shape=(2, None, 3), dtype=np.int32),
        "exact": F.Tensor(shape=(3,), dtype=np.float64, encoding="bytes"),
        "zipped": F.Tensor(shape=(None, 2), dtype=np.float32, encoding="zlib"),
        "free": F.Tensor(shape=(None, 2, None), dtype=np.int64, encoding="zlib"),
        "sound": F.Audio(),
        "video": F.Video(shape=(None, 2, 2, 3)),
        "pair": F.Sequence(F.Image(shape=(None, 2, 1)), length=2),
        "lines": F.Sequence(F.Sequence(np.int32)),
        "objects": F.Sequence({"box": F.BBoxFeature(), "kind": F.ClassLabel(num_classes=2)}),
        "steps": F.Dataset({"reward": np.float32, "seen": F.Image(shape=(2, 2, 1))}),
        "said": F.TranslationVariableLanguages(["de", "en"]),
        "meta": {"inner": {"id": np.int64}},
    }
    rows = {"train": [every_kind(n) for n in range(8)]}
    folder = tmp_path_factory.mktemp("rich")
    return prepare(folder, "rich", features, rows, shards=2, supervised_keys=("png", "label"))


@pytest.fixture(scope="module")
def expected(rich):
    return reference(rich)


def test_every_kind_of_feature_by_index_and_after_pickling(rich, expected):
    source = pickle.loads(pickle.dumps(TFDS(rich.data_dir)))
    assert_same(list(source), expected, extra=ROW_LENGTHS)
    assert_same([source[0]], expected[:1], extra=ROW_LENGTHS)
    assert source[7]["lines/ragged_row_lengths_0"].tolist() == [1, 2, 0]


@pytest.mark.parametrize("read", ["indexed", pytest.param("streamed", marks=pytest.mark.slow)])
def test_every_kind_of_feature_in_batches(rich, expected, read):
    evaluation = InputFn(TFDS(rich), batch_size=3, training=False, read=read)
    assert_same(delivered(evaluation), expected, extra=ROW_LENGTHS)


def test_varying_features_are_padded_and_have_lengths(rich):
    source = TFDS(rich, features=["jpeg", "objects/kind"])
    assert source.spec == {
        "jpeg": Feature((None, None, 3), "uint8"),
        "objects/kind": Feature((None,), "int64"),
    }
    batch = next(InputFn(source, batch_size=4, training=False).numpy())
    assert batch["jpeg"].shape == (4, 11, 16, 3)
    assert batch["_length_jpeg"].tolist() == [[8, 16], [9, 15], [10, 14], [11, 13]]
    assert not batch["jpeg"][0, 8:].any()
    assert batch["objects/kind"].tolist() == [[0, 0, 0]] * 3 + [[0, 1, 0]]
    assert batch["_length_objects/kind"].tolist() == [0, 0, 0, 3]


@pytest.mark.parametrize(
    "read, memory", [("indexed", 2**20), ("indexed", 0), ("streamed", 2**20), ("streamed", 0)]
)
@pytest.mark.slow
def test_rows_of_fixed_size_are_the_same_with_and_without_memory(rich, expected, read, memory):
    names = ["png", "deep", "label", "exact", "huge", "flag"]
    source = TFDS(rich, features=names, resources=Resources(memory=memory))
    got = delivered(InputFn(source, batch_size=3, training=False, read=read))
    assert_same(got, [{name: example[name] for name in names} for example in expected])


def test_plain_numbers_are_gathered_without_decoding(rich, expected):
    names = ["label", "exact", "flag", "half", "matrix"]
    source = TFDS(rich, features=names, resources=Resources(memory=0))
    assert source.stored_spec == source.spec
    assert_same(list(source), [{name: example[name] for name in names} for example in expected])


def test_training_in_graph_mode_sees_each_example_once_an_epoch(rich, expected):
    source = TFDS(rich, features=["png", "jpeg", "video", "meta"])
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        dataset = InputFn(source, batch_size=8, training=True)()
        batch = tf.compat.v1.data.make_one_shot_iterator(dataset).get_next()
        epochs = [session.run(batch) for _ in range(2)]
    for epoch in epochs:
        assert sorted(epoch["meta/inner/id"]) == list(range(8))
        np.testing.assert_equal(epoch["png"], [expected[n]["png"] for n in epoch["meta/inner/id"]])


def test_names_classes_and_supervised_keys_follow_the_features(rich):
    source = TFDS(rich.data_dir, features={"x": "png", "y": "label", "things": "objects"})
    assert list(source.spec) == ["x", "y", "things/box", "things/kind"]
    assert source.metadata["supervised_keys"] == ("x", "y")
    assert source.metadata["class_names"] == {"y": ["cat", "dog", "é"], "things/kind": ["0", "1"]}
    assert source.metadata["splits"] == {"train": 8}


def test_skipped_decoding_gives_image_ops_the_bytes(rich):
    source = TFDS(rich, features=["jpeg"], decoders={"jpeg": tfds.decode.SkipDecoding()})
    assert source[0]["jpeg"].startswith(b"\xff\xd8")
    assert TFDS(rich, decoders={"jpeg": "skip"}).spec["jpeg"] == Feature((), "string")
    crops = InputFn(source, batch_size=4, training=True, ops=[ops.RandomResizedCrop("jpeg", 6)])
    assert take(crops.numpy(), 1)[0]["jpeg"].shape == (4, 6, 6, 3)


@tfds.decode.make_decoder(tf.float32)
def halved(stored, feature):
    return tf.cast(feature.decode_example(stored), tf.float32) / 2


class FirstFrames(tfds.decode.Decoder):
    def decode_example(self, stored):
        return self.feature.decode_example(stored)

    def decode_batch_example(self, stored):
        return super().decode_batch_example(stored[:1])


def test_decoders_of_the_user(rich):
    wanted = {"png": True, "pair": True, "video": True, "steps": True}
    decoders = {"png": halved(), "pair": FirstFrames(), "video": tfds.decode.SkipDecoding()}
    partial = tfds.decode.PartialDecoding(wanted, decoders=decoders)
    source, theirs = TFDS(rich, decoders=partial), reference(rich, decoders=partial)
    assert_same(list(source), theirs)
    assert_same(delivered(InputFn(source, batch_size=3, training=False)), theirs)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"features": ["lable"]}, "no feature 'lable'. Did you mean 'label'"),
        ({"features": "png"}, "give a list of names"),
        ({"features": {"a": "objects", "a/box": "png"}}, "two features the name 'a/box'"),
        ({"decoders": {"jpg": "skip"}}, "Did you mean 'jpeg'"),
        ({"decoders": {"png": "raw"}}, "give a tfds.decode.Decoder, or 'skip'"),
        (
            {"decoders": {"text": tfds.decode.make_decoder()(lambda x, _: x.y)()}},
            "The decoder of 'text'",
        ),
    ],
)
def test_wrong_features_and_decoders(rich, arguments, message):
    with pytest.raises(ConfigError, match=message):
        TFDS(rich, **arguments)


@pytest.mark.parametrize("skip", ["skip", tfds.decode.SkipDecoding()])
def test_skipping_a_group_leaves_all_its_features_as_stored(rich, skip):
    decoders = {"steps": tfds.decode.SkipDecoding()}
    theirs = reference(rich, decoders=tfds.decode.PartialDecoding({"steps": True}, decoders))
    assert theirs[0]["steps/seen"][0].startswith(b"\x89PNG")
    assert_same(list(TFDS(rich, features=["steps"], decoders={"steps": skip})), theirs)
    with pytest.raises(ConfigError, match="is a group.*'steps/reward': decoder"):
        TFDS(rich, decoders={"steps": halved()})


# Each is stored in examples 0 and 2: the feature, its value, and what stands for a missing one.
OPTIONAL = {
    "age": (F.Scalar(np.float32, optional=True), 30.0, np.nan),
    "exact": (
        F.Tensor(shape=(2,), dtype=np.float64, encoding="zlib", optional=True),
        [0.1, 0.0],
        [np.nan] * 2,
    ),
    "count": (F.Scalar(np.int32, optional=True), -(2**31), -(2**31)),
    "kind": (F.Tensor(shape=(2,), dtype=np.uint8, optional=True), [0, 1], [255, 255]),
    "huge": (F.Scalar(np.uint64, optional=True), 2**63, 2**64 - 1),
    "flag": (F.Scalar(np.bool_, optional=True), False, -1),
    "name": (F.Scalar(np.str_, optional=True), b"", b""),
}


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    features = {name: feature for name, (feature, _, _) in OPTIONAL.items()}
    whole = {name: value for name, (_, value, _) in OPTIONAL.items()} | {"note": "ok"}
    rows = [whole if n in (0, 2) else dict.fromkeys(whole) for n in range(5)]
    features["note"] = F.Text(optional=True)
    return prepare(tmp_path_factory.mktemp("sparse"), "sparse", features, {"train": rows})


@pytest.mark.parametrize("read", ["indexed", "streamed"])
def test_a_missing_optional_value_is_nan_or_is_marked(sparse, read):
    source = TFDS(sparse.data_dir, features=list(OPTIONAL))
    present = [True, False, True, False, False]
    for examples in (
        list(source),
        delivered(InputFn(source, batch_size=3, training=False, read=read)),
    ):
        for name, (_, value, missing) in OPTIONAL.items():
            got = [np.asarray(example[name]).tolist() for example in examples]
            np.testing.assert_equal(got, [value if held else missing for held in present])
            if name not in ("age", "exact"):
                assert [example[f"{name}/present"] for example in examples] == present
    assert "age/present" not in source.spec


def test_optional_text_is_known_only_to_the_builder(sparse):
    with pytest.raises(DataError, match="lacks the text 'note'.*give the dataset's builder"):
        list(TFDS(sparse.data_dir))
    notes = TFDS(sparse, features={"x": "note"}).filter(lambda example: example["x/present"])
    assert [example["x"] for example in notes] == [b"ok", b"ok"]


def encoded(array, kind="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(array.squeeze()).save(file, kind, **options)
    return file.getvalue()


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_png_batches_equal_the_pixels_that_were_encoded(channels):
    rng = np.random.default_rng(channels)
    ramp = np.add.outer(np.arange(90), np.arange(70))[..., None]
    # Smooth and rough images get different filters, and rough ones several chunks.
    images = [(ramp * n + rng.integers(0, 4**n, (90, 70, channels))).astype("u1") for n in range(5)]
    files = [*tf.io.encode_png(np.stack(images)).numpy(), *map(encoded, images)]
    np.testing.assert_equal(png.decode(files, 90, 70, channels), images * 2)
    assert png.decode([*files, files[0][:50] + files[0][-12:]], 90, 70, channels) is None
    assert png.decode(files, 70, 90, channels) is None


def test_damaged_pngs_give_the_right_pixels_or_are_left_to_tensorflow():
    image = pixels(np.random.default_rng(0), 5, 4, 3)
    file = encoded(image)
    cuts = [file[:at] + file[-12:] for at in range(len(file))]
    flips = [file[:at] + bytes([file[at] ^ 129]) + file[at + 1 :] for at in range(len(file))]
    results = [png.decode([file, damaged], 5, 4, 3) for damaged in cuts + flips]
    assert sum(result is None for result in results) > len(results) * 0.9
    assert all(result is None or (result == image).all() for result in results)


class Span(F.FeatureConnector):
    """Stores two numbers, and decodes to a dict with all that lie between them."""

    def get_tensor_info(self):
        return {"all": F.TensorInfo((None,), np.int64)}

    def get_serialized_info(self):
        return {end: F.TensorInfo((), np.int64) for end in ("start", "stop")}

    def encode_example(self, ends):
        return {"start": ends[0], "stop": ends[1]}

    def decode_example(self, stored):
        return {"all": tf.range(stored["start"], stored["stop"])}


def test_a_feature_class_of_the_user_and_a_text_encoder(tmp_path):
    features = {"span": Span(), "text": F.Text(encoder=tfds.deprecated.text.ByteTextEncoder())}
    rows = [{"span": (n, 2 * n), "text": "ab" * n} for n in range(3)]
    builder = prepare(tmp_path, "own", features, {"train": rows})
    source = TFDS(builder)
    assert_same(delivered(InputFn(source, batch_size=2, training=False)), reference(builder))
    assert source[2]["span/all"].tolist() == [2, 3]
    assert source.metadata["vocabularies"]["text"].decode(source[2]["text"].tolist()) == "abab"


def test_unusual_images_are_decoded_as_tfds_does_and_a_wrong_one_is_named(tmp_path):
    image = pixels(np.random.default_rng(0), 8, 8, 3)
    files = [encoded(image), encoded(image, "JPEG"), encoded(image[..., :1])]
    files += [encoded(image, transparency=(1, 2, 3)), encoded(image[:7])]
    rows = {"train": [{"image": file} for file in files]}
    builder = prepare(tmp_path, "odd", {"image": F.Image(shape=(8, 8, 3))}, rows)
    assert_same(list(TFDS(builder, split="train[:4]")), reference(builder, "train[:4]"))
    with pytest.raises(DataError, match="odd-train.*, record 4: the image 'image' has the shape"):
        list(TFDS(builder))
    with pytest.raises(DataError, match="shape"):
        native = TFDS(builder, resources=Resources(memory=0))
        list(InputFn(native, batch_size=5, training=False).numpy())


@pytest.mark.parametrize("shape, memory", [((8, 8, 3), 2**20), ((8, 8, 3), 0), ((None, 8, 3), 0)])
@pytest.mark.slow
def test_a_broken_image_is_skipped_whatever_the_memory(tmp_path, shape, memory):
    file = encoded(pixels(np.random.default_rng(0), 8, 8, 3))
    rows = [{"image": file[:60] if n == 2 else file, "n": n} for n in range(4)]
    builder = prepare(
        tmp_path, "cut", {"image": F.Image(shape=shape), "n": np.int64}, {"train": rows}
    )
    source = TFDS(builder, resources=Resources(memory=memory))
    for training in (True, False):
        skipping = InputFn(source, batch_size=4, training=training, on_error="skip")
        assert set(next(skipping.numpy())["n"]) == {0, 1, 3}
        assert len(skipping.skipped) == 1


@pytest.mark.parametrize(
    "name, split", [("para_crawl/ende", "train"), ("squad", "train"), ("squad/v1.1", "validation")]
)
def test_datasets_that_older_releases_wrote(name, split):
    with prepared.offline():
        theirs = reference(tfds.builder(name, data_dir=corpus("tfds")), split)
    assert len(theirs) == 10
    assert_same(list(TFDS(name, split=split, data_dir=corpus("tfds"))), theirs)
    folder = TFDS(corpus("tfds") / name, split=split)
    assert_same(delivered(InputFn(folder, batch_size=4, training=False)), theirs)

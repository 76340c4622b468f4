"""The GAN recipe, on records written as the original's converter writes them."""

import json
import pickle
import types

import numpy as np
import PIL.Image
import pytest
import tensorflow as tf

import tfinputs
from tests.helpers import ROOT, global_batches, joined, take
from tests.tfrecord.files import WAYS, example, write
from tfinputs import ConfigError, DataError
from tfinputs.recipes.gan import InputFunction, write_shards, writer


def pixels(label, shape=(4, 6, 3)):
    return ((np.arange(np.prod(shape)) * 7 + label) % 256).astype(np.uint8).reshape(shape)


def shard(path, labels, shape=(4, 6, 3), sizes=True):
    fields = dict(zip(["height", "width", "depth"], [[n] for n in shape], strict=True))
    records = [
        example(image_raw=[pixels(n, shape).tobytes()], label=[n], **(fields if sizes else {}))
        for n in labels
    ]
    return write(path, records)


def stored_labels(input_fn):
    return [int(row["label"]) for row in input_fn.source]


@pytest.fixture
def data(tmp_path):
    shard(tmp_path / "imagenet_train_labeled_128.tfrecords", range(120, 132))
    shard(tmp_path / "imagenet_test_labeled_128.tfrecords", range(5))
    return tmp_path


@pytest.mark.parametrize("size", [1, 3])
def test_the_original_call_gives_static_batches_from_records_without_size_fields(tmp_path, size):
    shard(tmp_path / "imagenet_train_labeled_128.tfrecords", [0, 128, 999], (128, 128, 3), False)
    dataset = InputFunction(True, 128, "imagenet2012", 1000, tmp_path)({"batch_size": size})
    assert dataset.element_spec == (
        {
            "real_images": tf.TensorSpec((size, 128, 128, 3), tf.float32),
            "random_noise": tf.TensorSpec((size, 128), tf.float32),
            "fake_labels": tf.TensorSpec((size,), tf.int64),
        },
        tf.TensorSpec((size,), tf.int32),
    )
    features, labels = joined(take(dataset.as_numpy_iterator(), 3 // size))
    assert sorted(labels) == [0, 128, 999]
    expected = [pixels(label, (128, 128, 3)) * 2.0 / 255 - 1 for label in labels]
    np.testing.assert_allclose(features["real_images"], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("way", "options", "padding"), [("indexed", {}, 0), ("streamed", {"tpu": True}, 3)]
)
def test_evaluation_reads_the_test_files_once_and_masks_any_padding(data, way, options, padding):
    evaluation = InputFunction(False, 2, "imagenet", 1000, data, batch_size=4, read=way, **options)
    features, labels = joined(list(evaluation.numpy()))
    assert labels[:5].tolist() == [0, 1, 2, 3, 4]
    assert features["_mask"].tolist() == [True] * 5 + [False] * padding
    np.testing.assert_allclose(features["real_images"][4], pixels(4) / 127.5 - 1, atol=1e-6)


@pytest.mark.parametrize("way", ["indexed", pytest.param("streamed", marks=pytest.mark.slow)])
def test_hosts_share_one_file_and_draw_their_own_noise_which_resumes(data, way):
    train = InputFunction(True, 2, "imagenet", 1000, data, batch_size=4, read=way)
    steps = global_batches(train, hosts=2, steps=6)
    features, labels = joined(steps)
    assert sorted(labels[:12]) == sorted(labels[12:]) == list(range(120, 132))
    assert len(np.unique(features["random_noise"], axis=0)) == 24
    resumed = pickle.loads(pickle.dumps(train)).resume(train.state(4, hosts=2), hosts=2)
    np.testing.assert_equal(global_batches(resumed, hosts=2, steps=2), steps[4:])


def test_noise_is_standard_normal_and_fake_labels_are_uniform_and_independent(tmp_path):
    shard(tmp_path / "a_train.tfrecords", range(4))
    train = InputFunction(True, 16, "a", 4, tmp_path, batch_size=4096)
    features, labels = next(train.numpy())
    noise = features["random_noise"]
    np.testing.assert_allclose([noise.mean(), noise.std()], [0, 1], atol=0.02)
    assert np.mean(np.abs(noise) < 1) == pytest.approx(0.683, abs=0.01)
    pairs = np.bincount(4 * labels + features["fake_labels"])
    np.testing.assert_allclose(pairs, np.full(16, 256), atol=60)


def test_fake_labels_are_int32_for_a_tpu(data):
    context = types.SimpleNamespace(
        current_input_fn_deployment=lambda: (None, 0, 1, 1), num_replicas=1
    )
    config = types.SimpleNamespace(tpu_config=types.SimpleNamespace(per_host_input_for_training=2))
    told = InputFunction(True, 2, "imagenet", 1000, data, tpu=True)({"batch_size": 2})
    with tf.Graph().as_default():
        train = InputFunction(True, 2, "imagenet", 1000, data)
        found = train({"batch_size": 2, "context": context}, "train", config)
    for dataset in (told, found):
        assert dataset.element_spec[0]["fake_labels"] == tf.TensorSpec((2,), tf.int32)


@pytest.mark.parametrize(
    ("names", "dataset", "train", "test"),
    [
        (["a_train", "a_test", "a_val"], "a", [0], [1]),
        (["TRAIN-0", "Train-1", "validation"], "a", [0, 1], [2]),
        (["c10_train", "c100_train", "c10_test", "c100_test"], "c10", [0], [2]),
        (["a_train", "a_small_train", "a_test"], "a", [0], [2]),
        (["my_test_set_train", "my_test_set_test"], "my_test_set", [0], [1]),
        (["latest_strains_train", "latest_strains_test"], "x", [0], [1]),
        (["images", "test"], "a", [0], [1]),
    ],
)
def test_files_are_chosen_by_dataset_and_split(tmp_path, names, dataset, train, test):
    for label, name in enumerate(names):
        shard(tmp_path / f"{name}.tfrecords", [label])
    assert stored_labels(InputFunction(True, 2, dataset, 9, tmp_path)) == train
    assert stored_labels(InputFunction(False, 2, dataset, 9, tmp_path)) == test


@pytest.mark.parametrize(
    ("names", "dataset", "training", "message"),
    [
        (["a_0", "a_1"], "a", False, "with 'test' in its name"),
        (["cars_train", "pets_train"], "pest", True, "Did you mean 'pets'"),
        (["a_train", "a_holdout"], "a", True, "a_holdout.tfrecords says neither"),
    ],
)
def test_files_that_names_do_not_settle_must_be_given(tmp_path, names, dataset, training, message):
    files = [shard(tmp_path / f"{name}.tfrecords", [n]) for n, name in enumerate(names)]
    with pytest.raises(tfinputs.Error, match=f"{message}.*`files`"):
        InputFunction(training, 2, dataset, 9, tmp_path)
    assert stored_labels(InputFunction(training, 2, dataset, 9, files=files[1])) == [1]


def test_training_files_are_never_evaluated(tmp_path):
    (tmp_path / "val").mkdir()
    shard(tmp_path / "val/images.tfrecords", [1])
    assert stored_labels(InputFunction(False, 2, "a", 9, tmp_path / "val")) == [1]
    shard(tmp_path / "a_train.tfrecords", [2])
    shard(tmp_path / "b_test.tfrecords", [3])
    with pytest.raises(DataError, match="no file of 'a' with 'test' in its name"):
        InputFunction(False, 2, "a", 9, tmp_path)


def test_the_size_comes_from_the_argument_or_the_size_fields(tmp_path):
    shard(tmp_path / "a_train.tfrecords", [1], (5, 5, 1))
    shard(tmp_path / "b_train.tfrecords", [1], sizes=False)
    assert InputFunction(True, 2, "a", 9, tmp_path).source.spec["image_raw"].shape == (5, 5, 1)
    source = InputFunction(True, 2, "b", 9, tmp_path, image_size=(4, 6)).source
    np.testing.assert_equal(source[0]["image_raw"], pixels(1))
    with pytest.raises(DataError, match=r"record 0.*72 bytes.*\(128, 128, 3\).*image_size"):
        InputFunction(True, 2, "b", 9, tmp_path)


def test_remote_files_are_streamed():
    shard("ram://gan/a_train.tfrecords", [3, 3])
    features, labels = next(InputFunction(True, 2, "a", 9, "ram://gan", batch_size=2).numpy())
    assert (features["real_images"].shape, labels.tolist()) == ((2, 4, 6, 3), [3, 3])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"num_classes": 125}, DataError, "record 5 has the label 125, but num_classes is 125"),
        ({"image_size": (6, 4)}, DataError, "record 0 has the height 4"),
        ({"data_dir": "no/such/folder"}, DataError, r"No \*.tfrecords.*write_shards"),
        ({"noise_dim": 0}, ConfigError, "noise_dim"),
        ({"is_training": "no"}, ConfigError, "is_training"),
        ({"label": "x"}, ConfigError, "sets 'label' itself"),
    ],
)
def test_bad_arguments_are_refused_at_construction(data, change, error, message):
    usual = {"is_training": True, "noise_dim": 2, "dataset_name": "imagenet", "num_classes": 1000}
    with pytest.raises(error, match=message):
        InputFunction(**{**usual, "data_dir": data, **change})


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["a_train-0-of-1", "a_train-0-of-2", "a_train-1-of-2"], "two sets"),
        (["a_train_1_of_3", "a_train_3_of_3"], "lacks 1 of 3"),
        (["atrain", "atest"], "several splits"),
        (["a_train", "a_train copy"], "named as a copy"),
    ],
)
def test_a_folder_gives_each_image_once(tmp_path, names, cause):
    files = [tmp_path / f"{name}.tfrecords" for name in names]
    for label, file in enumerate(files):
        shard(file, [label])
    with pytest.raises(DataError, match=f"{cause}.*`files`"):
        InputFunction(True, 2, "a", 9, tmp_path)
    InputFunction(True, 2, "a", 9, files=files)


def test_a_missing_shard_is_refused(tmp_path):
    shard(tmp_path / "a_train-00001-of-00002.tfrecords", [1])
    with pytest.raises(DataError, match="lacks 1 of 2 shards, first a_train-00000-of-00002"):
        InputFunction(True, 2, "a", 9, tmp_path)


@pytest.mark.parametrize(
    ("image", "label", "message"),
    [(b"abc", 9, "'label' holds 9.*0 to 8"), (b"ab", 0, "record 40.*2 bytes.*3 bytes")],
)
def test_a_bad_record_that_the_samples_miss_is_an_error_later(tmp_path, image, label, message):
    usual = [example(image_raw=[b"abc"], label=[1])]
    records = usual * 40 + [example(image_raw=[image], label=[label])] + usual * 5000
    write(tmp_path / "a_test.tfrecords", records)
    evaluation = InputFunction(False, 2, "a", 9, tmp_path, image_size=1, batch_size=64)
    with pytest.raises(DataError, match=message):
        list(evaluation.numpy())


def test_the_config_runs(data):
    train = tfinputs.load_config(ROOT / "configs/gan.toml", overrides=[f"recipe.data_dir={data}"])
    features, labels = next(train.numpy())
    assert features["random_noise"].shape == (64, 128)
    assert set(labels) == set(range(120, 132))


def save(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def test_the_writer_makes_shards_that_the_original_reader_parses(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_SHARD_BYTES", 100)
    wide = np.zeros((4, 12, 3), np.uint8)
    wide[:, 4:8] = 200
    save(tmp_path / "in/cat/wide.png", PIL.Image.fromarray(wide))
    save(tmp_path / "in/ant/more/grey.PNG", PIL.Image.new("L", (9, 9), 10))
    save(tmp_path / "in/ant/deep.png", PIL.Image.fromarray(np.full((4, 4), 30 * 257, np.uint16)))
    save(tmp_path / "in/bee/cmyk.JPEG", PIL.Image.new("CMYK", (8, 8), (0, 0, 0, 255)))
    (tmp_path / "in/bee/notes.txt").write_text("not an image")
    (tmp_path / "in/bee/loop").symlink_to(tmp_path / "in")
    out = {"data_dir": tmp_path / "out", "dataset_name": "pets", "image_size": 4}
    assert write_shards(tmp_path / "in", **out) == ["ant", "bee", "cat"]

    files = sorted(map(str, (tmp_path / "out").glob("*.tfrecords")))
    assert len(files) == 2
    found = []
    for record in tf.data.TFRecordDataset(files).as_numpy_iterator():
        features = tf.train.Example.FromString(record).features.feature
        image = features["image_raw"].bytes_list.value[0]
        assert len(image) == 48
        found.append((features["label"].int64_list.value[0], *set(image)))
    assert sorted(found) == [(0, 10), (0, 30), (1, 0), (2, 200)]

    save(tmp_path / "held/cat/a.png", PIL.Image.new("RGB", (4, 4)))
    write_shards(tmp_path / "held", split="test", **out)
    assert stored_labels(InputFunction(False, 2, "pets", 3, tmp_path / "out")) == [2]
    save(tmp_path / "held/cats/a.png", PIL.Image.new("RGB", (4, 4)))
    with pytest.raises(DataError, match="'cats' is not among.*Did you mean 'cat'"):
        write_shards(tmp_path / "held", split="test", overwrite=True, **out)


def test_the_writer_replaces_a_split_only_on_request_and_only_with_a_whole_one(tmp_path):
    out = {"data_dir": tmp_path / "out", "dataset_name": "a", "image_size": 2}
    with pytest.raises(DataError, match="holds no images"):
        write_shards(tmp_path, **out)
    save(tmp_path / "in/x/a.png", PIL.Image.new("RGB", (4, 4)))
    write_shards(tmp_path / "in", **out)
    before = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    with pytest.raises(ConfigError, match="overwrite=True"):
        write_shards(tmp_path / "in", **out)
    save(tmp_path / "in/w/b.png", PIL.Image.new("RGB", (4, 4)))
    (tmp_path / "in/w/bad.png").write_bytes(b"\x89PNG")
    with pytest.raises(DataError, match="bad.png"):
        write_shards(tmp_path / "in", overwrite=True, **out)
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before
    (tmp_path / "in/w/bad.png").unlink()
    write_shards(tmp_path / "in", overwrite=True, **out)
    assert sorted(stored_labels(InputFunction(True, 2, "a", 2, tmp_path / "out"))) == [0, 1]
    assert json.loads((tmp_path / "out/a_classes.json").read_text())["class_names"] == ["w", "x"]


@pytest.mark.slow
@pytest.mark.estimator
@pytest.mark.skipif(not tf.__version__.startswith("2.15."), reason="needs Estimator")
@pytest.mark.parametrize("way", WAYS)
def test_estimator_trains_from_it_and_goes_on_where_it_stopped(data, tmp_path, way):
    seen = []

    def model_fn(features, labels, mode, params):
        record = tf.numpy_function(
            lambda *a: seen.append(a), [labels, features["random_noise"]], []
        )
        step = tf.compat.v1.train.get_global_step().assign_add(1)
        loss = tf.reduce_mean(features["real_images"])
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=tf.group(record, step))

    train = InputFunction(True, 2, "imagenet", 1000, data, read=way)
    estimator = tf.estimator.Estimator(model_fn, tmp_path / "model", params={"batch_size": 4})
    estimator.train(train, steps=2).train(train, steps=2)
    batches = take(train({"batch_size": 4}).as_numpy_iterator(), 4)
    np.testing.assert_equal(seen, [(labels, x["random_noise"]) for x, labels in batches])


@pytest.mark.parametrize("way", ["indexed", pytest.param("streamed", marks=pytest.mark.slow)])
def test_data_files_and_parser_are_read_when_a_dataset_is_built(data, way):
    fn = InputFunction(False, 2, "imagenet", 1000, data, batch_size=9, read=way)
    assert (fn.is_training, fn.noise_dim, fn.num_classes) == (False, 2, 1000)
    assert fn.data_files == [str(data / "imagenet_test_labeled_128.tfrecords")]
    fn.data_files.append(shard(data / "more", [7]))
    features, labels = next(iter(fn({})))
    assert labels.numpy().tolist() == [0, 1, 2, 3, 4, 7]

    usual = fn.parser
    fn.parser = lambda record: (-usual(record)[0], usual(record)[1] + 1)
    [(negated, labels)] = fn.numpy()
    assert labels.tolist() == [1, 2, 3, 4, 5, 8] and negated["random_noise"].shape == (6, 2)
    np.testing.assert_allclose(negated["real_images"], -features["real_images"], atol=1e-6)

    fn.data_files = [write(data / "bare", [b"ab", b"abc"])]  # Only the next parser can read it.
    fn.parser = lambda record: (tf.zeros([1, 1, 1]), tf.strings.length(record))
    assert next(fn.resume(fn.state(0)).numpy())[1].tolist() == [2, 3]
    with pytest.raises(AttributeError, match="Give noise_dim to InputFunction"):
        fn.noise_dim = 3

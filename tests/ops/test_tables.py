"""Lookup, Hash, Stack and `source.vocabulary`."""

import json
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfinputs
from tests.helpers import joined, real_rows
from tests.ops.helpers import padded, run, strings
from tfinputs import ConfigError, DataError, InputFn, ops

equal = np.testing.assert_equal
ROWS = [
    {"city": [b"oslo"], "tags": [b"b", b"", b"a"], "ids": [0, 7], "n": [3], "x": [0.5]},
    {"city": [b"\xff"], "tags": [b"a"], "ids": [7], "x": [np.nan]},
    {"city": [b"oslo"], "n": [-1], "x": [2.0]},
    {"city": ["köln".encode()], "tags": [b"c", b"a", b"b"], "ids": [-5], "n": [0], "x": [1.0]},
]


@pytest.fixture
def clicks(tmp_path):
    with tf.io.TFRecordWriter(str(tmp_path / "clicks.tfrecord")) as writer:
        for row in ROWS:
            example = tf.train.Example()
            for name, values in row.items():
                kind = {bytes: "bytes_list", int: "int64_list", float: "float_list"}
                getattr(example.features.feature[name], kind[type(values[0])]).value.extend(values)
            writer.write(example.SerializeToString())
    return tfinputs.TFRecords(tmp_path / "clicks.tfrecord")


def evaluation(source, *steps, batch_size=4):
    return InputFn(source, batch_size=batch_size, training=False, ops=steps)


def test_a_vocabulary_is_in_order_of_frequency_then_of_value_and_counts_no_padding(clicks):
    assert clicks.vocabulary("tags") == ["a", "b", "", "c"]
    assert clicks.select([3, 2, 1, 0]).vocabulary("tags", size=3) == ["a", "b", ""]
    expected = {"ids": [7, -5, 0], "n": [-1, 0, 3], "city": ["oslo", "köln", "\udcff"]}
    assert clicks.vocabulary(list(expected)) == expected == clicks.vocabulary(list(expected))
    with pytest.raises(ConfigError, match="strings or integers, but 'x'"):
        clicks.vocabulary("x")


@pytest.mark.parametrize("graph", [False, True])
def test_lookup_keeps_0_for_padding_and_gives_1_to_unknown_values(clicks, graph):
    words = {"tags": ["a", ""], "ids": [0, 7], "city": [b"\xff", "köln"], "n": [-1]}
    test = pickle.loads(pickle.dumps(evaluation(clicks, ops.Lookup(list(words), words))))
    with tf.Graph().as_default() if graph else tf.device("CPU"):
        result = joined(list(test.numpy()))
    equal(result["tags"], [[1, 3, 2], [2, 0, 0], [0, 0, 0], [1, 2, 1]])
    equal(result["_length_tags"], [3, 1, 0, 3])
    equal(result["ids"], [[2, 3], [3, 0], [0, 0], [1, 0]])
    equal([result["city"], result["n"][:, 0]], [[1, 2, 1, 3], [1, 0, 2, 1]])


def test_a_config_takes_a_vocabulary_as_a_list_or_from_a_file(clicks, tmp_path):
    (tmp_path / "ids.txt").write_bytes(b"\xef\xbb\xbf7\r\n\r\n-5")
    (tmp_path / "all.json").write_text(json.dumps(clicks.vocabulary(["city", "tags"])))
    (tmp_path / "job.toml").write_text("""
        version = 1
        source = { type = "TFRecords", paths = "clicks.tfrecord" }
        input = { batch_size = 4, training = false }
        ops = [
          { type = "Lookup", keys = "ids", vocabulary = "ids.txt" },
          { type = "Lookup", keys = ["city"], vocabulary = "all.json" },
          { type = "Lookup", keys = "tags", vocabulary = ["b"] },
          { type = "Stack", keys = ["n", "x"], into = "dense", default = 0 },
        ]
    """)
    result = real_rows(tfinputs.load_config(tmp_path / "job.toml"))
    equal([result["ids"][:, 0], result["city"]], [[1, 2, 0, 3], [2, 4, 2, 3]])
    equal(result["tags"][:, 0], [2, 1, 0, 1])
    equal(result["dense"], [[3, 0.5], [0, 0], [-1, 2], [0, 1]])


def test_a_dataset_with_a_lookup_can_be_sent_to_another_machine(clicks):
    steps = [ops.Select("city"), ops.Lookup("city", ["köln"])]
    dataset = InputFn(clicks, batch_size=4, training=False, read="streamed", ops=steps)()
    sent = tf.raw_ops.DatasetFromGraph(graph_def=dataset._as_serialized_graph())
    received = tf.data.experimental.from_variant(sent, dataset.element_spec)
    equal(next(received.as_numpy_iterator())["city"], [1, 1, 1, 2])


def test_a_state_notices_another_vocabulary(clicks):
    def train(words):
        return InputFn(clicks, batch_size=2, training=True, ops=[ops.Lookup("city", words)])

    words = list(map(str, range(500)))
    state = train(words).state(3)
    assert train(words).resume(state).start_step == 3
    with pytest.raises(ConfigError, match="vocabulary"):
        train([*words[:-1], "other"]).resume(state)


@pytest.mark.parametrize(
    ("key", "words", "message"),
    [
        ("city", ["a", b"a"], "'a' twice"),
        ("city", ["a", 1], "either strings or integers"),
        ("city", {"oslo": 0}, "none for 'city'"),
        ("city", {"a", "b"}, "Give a list"),
        ("city", [1, 2], r"'city' is string, but its vocabulary starts with \(1, 2\)"),
        ("ids", ["oslo"], "'ids' is int64"),
        ("x", [1], "'x' is float32"),
    ],
)
def test_a_vocabulary_that_does_not_fit_is_refused(clicks, key, words, message):
    with pytest.raises(ConfigError, match=message):
        evaluation(clicks, ops.Lookup(key, words))


def test_hash_gives_the_ids_of_the_keras_layer(clicks):
    result = real_rows(evaluation(clicks, ops.Hash(["city", "tags", "ids"], 1000)))
    for key, mask in (("city", "none"), ("tags", "none"), ("ids", 99)):
        layer = keras.layers.Hashing(1000, mask_value=mask)
        for row, ids in zip(ROWS, result[key].reshape(4, -1).tolist(), strict=True):
            real = np.array(layer(tf.constant(row[key]))).tolist() if key in row else []
            assert ids == real + [0] * (len(ids) - len(real))
    equal(run([ops.Hash("x", 2)], {"x": strings(b"a", b"", b"c")})["x"], [1, 1, 1])


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("default", [None, 9])
def test_stack_marks_or_fills_what_is_missing(clicks, batch_size, default):
    steps = ops.Select(["n", "x"]), ops.Stack(["n", "x"], "dense", default)
    result = real_rows(evaluation(clicks, *steps, batch_size=batch_size))
    gap = np.nan if default is None else default
    equal(result, {"dense": [[3, 0.5], [gap, gap], [-1, 2], [0, 1]]})
    assert result["dense"].dtype == np.float32


def test_stack_keeps_integers_whole_and_refuses_a_list_among_scalars(clicks):
    result = run([ops.Stack(["a", "b"], "a")], {"a": [2**60 + 1], "b": np.uint8([[3]])})
    equal(result, {"a": [[2**60 + 1, 3]]})
    planes = {"u": np.zeros((1, 2, 3)), "v": np.ones((1, 2, 3))}
    equal(run([ops.Stack(["v", "u"], "wind")], planes)["wind"], np.tile([1, 0], (1, 2, 3, 1)))
    with pytest.raises(DataError, match="ids has several values"):
        real_rows(evaluation(clicks, ops.Stack(["n", "ids"])))
    with pytest.raises(ConfigError, match="one fixed shape"):
        run([ops.Stack(["a", "b"])], {"a": [1], "b": [[1, 2]]})


def test_stack_keeps_the_lengths_of_lists():
    batch = padded(top=[[1, 2], [3]], left=[[4, 5], [6]], other=[[7], [8, 9]])
    result = run([ops.Stack(["top", "left"], "boxes")], batch)
    equal(
        [result["boxes"], result["_length_boxes"]], [[[[1, 4], [2, 5]], [[3, 6], [0, 0]]], [2, 1]]
    )
    with pytest.raises(DataError, match="'other' and 'top' differ in length"):
        run([ops.Stack(["top", "other"])], batch)


@pytest.mark.slow
@pytest.mark.estimator
@pytest.mark.skipif(not hasattr(tf, "estimator"), reason="needs TensorFlow 2.15")
def test_an_estimator_predicts_from_looked_up_ids(clicks, tmp_path):
    def model_fn(features, mode):
        return tf.estimator.EstimatorSpec(mode, predictions=features["city"])

    test = evaluation(clicks, ops.Lookup("city", clicks.vocabulary("city", size=2)), batch_size=3)
    model = tf.estimator.Estimator(model_fn, tmp_path / "model")
    assert [list(model.predict(test)) for _ in range(2)] == [[2, 1, 2, 3]] * 2

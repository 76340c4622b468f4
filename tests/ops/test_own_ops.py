"""Users' ops: their lengths, what would break exactness, and what they capture."""

import numpy as np
import pytest
import tensorflow as tf

import tfinputs
from tests.helpers import global_batches
from tests.ops.helpers import padded, run
from tfinputs import ConfigError, DataError, InputFn, ops

equal = np.testing.assert_equal
SIGNALS = padded(x=[np.ones(2, "f4"), np.ones(3, "f4")])
HALVE = ops.Normalize("x", -1, 4)


def on_x(function):
    return ops.Apply(lambda batch: {**batch, "x": function(batch["x"])})


@pytest.mark.parametrize(
    "function",
    [
        lambda batch: {name: tf.identity(value) for name, value in batch.items()},
        lambda batch: {name: value + 0 for name, value in batch.items()},
        tf.function(lambda batch: batch),
        lambda batch: ops.Normalize("x", 0, 1)(batch, None),
    ],
)
def test_the_padded_axis_is_remembered_through_a_users_op(function):
    batch = padded(x=[np.ones((4, 1), "f4"), np.ones((4, 2), "f4")])
    result = run([ops.PadOrTrim("x", 4), ops.Apply(lambda b: function(b)), HALVE], batch)
    equal(result["x"], [[[0.5, 0, 0, 0]] * 4, [[0.5, 0.5, 0, 0]] * 4])


def doubled(batch):
    return {**batch, "x": tf.repeat(batch["x"], 2, axis=1)}


def test_stale_lengths_are_refused_and_new_ones_are_used():
    compiled = tf.function(doubled)
    for function in (doubled, lambda batch: compiled(batch)):
        with pytest.raises(DataError, match="'_length_x' no longer fits"):
            run([ops.Apply(function)], SIGNALS)
    with pytest.raises(ConfigError, match="'_length_x' no longer fits"):
        run([ops.PadOrTrim("x", 4), on_x(lambda x: x[:, 1:])], SIGNALS)
    measured = ops.Apply(lambda batch: {**doubled(batch), "_length_x": 2 * batch["_length_x"]})
    per_example = ops.ApplyPerExample(lambda example: {"x": tf.repeat(example["x"], 2)})
    for op in (measured, per_example):
        equal(
            run([op, HALVE], SIGNALS), {"x": [[0.5] * 4 + [0] * 2, [0.5] * 6], "_length_x": [4, 6]}
        )


def test_padding_without_its_lengths_is_not_taken_for_values():
    bare = ops.Apply(lambda batch: {"x": batch["x"] * 2})
    with pytest.raises(ConfigError, match="has dropped '_length_x'"):
        run([bare, HALVE], SIGNALS)
    equal(run([bare, ops.Normalize("x", 0, 2), ops.PadOrTrim("x", 3)], SIGNALS)["x"], SIGNALS["x"])


IMAGES = tfinputs.Arrays({"x": np.random.default_rng(0).random((8, 4, 4, 3), np.float32)})


def training(*steps, source=IMAGES):
    return InputFn(source, batch_size=4, training=True, ops=steps)


def test_an_op_with_a_state_is_refused():
    count, generator = tf.Variable(0.0), tf.random.Generator.from_seed(0)
    layer = tf.keras.layers.GaussianNoise(1.0)
    functions = [
        lambda x: tf.image.random_brightness(x, 0.5),
        lambda x: tf.map_fn(lambda row: row + tf.random.normal([], seed=1), x),
        lambda x: x + generator.normal([]),
        lambda x: x + count.assign_add(1.0),
        lambda x: layer(x, training=True),
    ]
    per_example = ops.ApplyPerExample(lambda example: {"x": functions[0](example["x"])})
    for op in (*map(on_x, functions), per_example, ops.TrainingOnly(per_example)):
        with pytest.raises(ConfigError, match="a resumed job would get other batches"):
            training(op)


def test_the_remedy_for_stateful_draws_is_exact():
    def jitter(example, seed):
        return {"x": tf.image.stateless_random_brightness(example["x"], 0.5, seed=[seed, 0])}

    train = training(ops.ApplyPerExample(jitter))
    whole = global_batches(train, steps=3)
    equal(global_batches(train.resume(train.state(1)), hosts=2, steps=2), whole[1:])
    assert not np.isin(whole[0]["x"], IMAGES[0]["x"]).any()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, _: (x + tf.roll(x, 1, 0)) / 2,
        lambda x, _: x * 0.5 + x[::-1] * 0.5,
        lambda x, _: tf.function(lambda y: tf.roll(y, 1, 0))(x) + 1,
        lambda x, _: x - tf.reduce_mean(x),
        lambda x, _: x / tf.reduce_max(tf.abs(x), axis=0),
        lambda x, _: tf.concat([x[1:], x[:1]], 0),
        lambda x, seeds: tf.gather(x, tf.argsort(seeds)),
        lambda x, seeds: x * ops.uniform(seeds)[0],
        lambda x, seeds: tf.image.stateless_random_brightness(x, 0.5, seeds[:2]),
        lambda x, _: x + tf.random.stateless_normal(x.shape, [1, 2]),
    ],
)
def test_an_op_that_mixes_rows_is_refused(function):
    with pytest.raises(ConfigError, match="would differ with the number of hosts"):
        training(ops.Apply(lambda batch, seeds: {"x": function(batch["x"], seeds)}))


def in_python(function):
    return lambda x: tf.ensure_shape(tf.numpy_function(function, [x], x.dtype), x.shape)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tf.tensordot(tf.ones([x.shape[0]] * 2), x, 1),
        lambda x: tf.stack(tf.unstack(x)[::-1]),
        lambda x: x - tf.reduce_min(tf.reshape(x[:, 0, 0, 0], [-1, 2])),
        lambda x: tf.scan(tf.add, x),
        in_python(lambda x: x * 0.9 + np.roll(x, 1, 0) * 0.1),
        in_python(lambda x: x + np.random.default_rng().random(x.shape, np.float32)),
    ],
)
def test_mixing_that_a_graph_does_not_show_is_found_in_a_sample(function):
    with pytest.raises(ConfigError, match="another result among other rows"):
        training(on_x(function))()


def test_ops_that_keep_to_their_rows_are_not_refused():
    functions = [
        tf.image.per_image_standardization,
        tf.function(tf.image.flip_left_right),
        lambda x: x[..., ::-1][:, None][:, 0],
        lambda x: tf.reshape(x, [-1, *tf.unstack(tf.shape(x[0]))]),
        lambda x: tf.map_fn(lambda row: row - tf.reduce_mean(row, 0), x),
        lambda x: tf.stack([row - tf.reduce_mean(row) for row in tf.unstack(x)]),
        lambda x: x - tf.reduce_mean(tf.ones([4, 3]), 0),
        lambda x: x @ tf.random.stateless_normal([3, 3], [1, 2]),
        in_python(lambda x: np.where(x > 0, np.sort(x, 1), np.float32("nan"))),
    ]
    assert next(training(*map(on_x, functions)).numpy())["x"].shape == (4, 4, 4, 3)


def test_a_mean_over_padding_is_refused():
    source = tfinputs.Arrays({"x": [np.ones(n, "f4") for n in (2, 3)]})
    with pytest.raises(ConfigError, match="takes padding for values.*ApplyPerExample"):
        training(on_x(lambda x: x - tf.reduce_mean(x, 1, keepdims=True)), source=source)


def table_of(*words):
    numbers = tf.range(1, len(words) + 1, dtype=tf.int64)
    return tf.lookup.KeyValueTensorInitializer(list(words), numbers)


def test_a_tensor_that_an_op_keeps_from_its_first_call_is_refused():
    kept = []

    def lazy(x):
        kept.append(tf.ones(3))
        return x + kept[0]

    with pytest.raises(ConfigError, match="from an earlier call.*build the layer"):
        training(on_x(lazy))()


def capturing():
    """Returns an input function whose ops capture all that they may, and its first batch."""
    table = tf.lookup.StaticHashTable(table_of("a", "b"), 0)
    vocabulary = tf.lookup.StaticVocabularyTable(table_of("z"), 1)
    layer = tf.keras.layers.StringLookup(vocabulary=["z", "a"])
    one, many, weight = tf.constant(1, tf.int64), tf.range(200.0), tf.Variable(2.0)

    def function(batch):
        word = batch["word"]
        number = table.lookup(word)
        inner = tf.lookup.StaticHashTable(table_of("b"), 7)
        return {
            "table": number + one,
            "vocabulary": vocabulary.lookup(word),
            "layer": layer(word),
            "inner": inner.lookup(word),
            "tensors": tf.gather(many, number) * weight,
        }

    def per_example(example):
        return {**example, "again": table.lookup(tf.constant("b")) * example["table"]}

    steps = [ops.Apply(function), ops.ApplyPerExample(per_example)]
    source = tfinputs.Arrays({"word": ["b", "a", "z"]})
    expected = {"table": [3, 2, 1], "vocabulary": [1, 1, 1], "layer": [0, 2, 1], "inner": [1, 7, 7]}
    expected |= {"tensors": [4, 2, 0], "again": [6, 4, 2]}
    return InputFn(source, batch_size=3, training=False, ops=steps), expected


def test_what_ops_capture_works_in_a_new_graph_as_in_eager_mode():
    input_fn, expected = capturing()
    equal(next(input_fn.numpy(mode="infer")), expected)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        iterator = tf.compat.v1.data.make_initializable_iterator(input_fn(mode="infer"))
        session.run([tf.compat.v1.tables_initializer(), iterator.initializer])
        equal(session.run(iterator.get_next()), expected)


@pytest.mark.slow
@pytest.mark.estimator
@pytest.mark.skipif(not hasattr(tf, "estimator"), reason="needs TensorFlow 2.15")
def test_what_ops_capture_works_under_estimator(tmp_path):
    def model_fn(features, mode):
        return tf.estimator.EstimatorSpec(mode, predictions=features)

    input_fn, expected = capturing()
    estimator = tf.estimator.Estimator(model_fn, str(tmp_path))
    for _ in range(2):
        equal(list(estimator.predict(input_fn, yield_single_examples=False)), [expected])

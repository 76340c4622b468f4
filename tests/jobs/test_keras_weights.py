"""keras(weight=): the loss of an evaluation is the mean over the real tokens."""

import numpy as np
import pytest
import tensorflow as tf

from tfinputs import Arrays, ConfigError, Indexable, InputFn

RNG = np.random.default_rng(0)
LENGTHS = RNG.integers(1, 7, 11)
IDS = RNG.integers(0, 5, (11, 6))
REAL = np.arange(6) < LENGTHS[:, None]
TOKENS = Arrays({"x": IDS, "y": IDS[:, ::-1], "w": REAL.astype(np.float32)})
TABLE = RNG.normal(size=(5, 5)).astype(np.float32)
LOSSES = np.log(np.exp(TABLE).sum(1))[IDS] - TABLE[IDS, IDS[:, ::-1]]


def compiled(**arguments):
    start = tf.keras.initializers.Constant(TABLE)
    model = tf.keras.Sequential([tf.keras.layers.Embedding(5, 5, embeddings_initializer=start)])
    model.compile("sgd", tf.keras.losses.SparseCategoricalCrossentropy(True), **arguments)
    return model


def evaluation(source, model, **arguments):
    return InputFn(source, training=False, **arguments).keras(y="y", weight="w", model=model)


@pytest.mark.parametrize(("size", "pad"), [(4, False), (11, False), (4, True)])
def test_the_loss_and_metrics_are_means_over_real_tokens(size, pad):
    model = compiled(weighted_metrics=["sparse_categorical_accuracy"])
    scores = model.evaluate(evaluation(TOKENS, model, batch_size=size, pad=pad), verbose=0)
    right = TABLE.argmax(1)[IDS] == IDS[:, ::-1]
    np.testing.assert_allclose(scores, [LOSSES[REAL].mean(), right[REAL].mean()], 1e-5)


def test_the_loss_is_that_mean_where_batches_differ_in_length():
    rows = [{k: v[:n] for k, v in TOKENS[i].items()} for i, n in enumerate(LENGTHS)]
    model = compiled()
    loss = model.evaluate(evaluation(Indexable(rows), model, batch_size=2), verbose=0)
    np.testing.assert_allclose(loss, LOSSES[REAL].mean(), 1e-5)
    with pytest.raises(ConfigError, match="Fix the length"):
        evaluation(Indexable(rows), compiled(weighted_metrics=["accuracy"]), batch_size=2)


def test_a_metric_that_would_count_padding_is_refused():
    with pytest.raises(ConfigError, match="weighted_metrics"):
        evaluation(TOKENS, compiled(metrics=["accuracy"]), batch_size=4)


@pytest.mark.parametrize("pad", [False, True])
def test_other_weights_count_as_they_do_for_arrays(pad):
    weights = RNG.random(11, np.float32)
    source = Arrays({"x": IDS[:, 0], "y": IDS[:, -1], "w": weights})
    model = compiled()
    loss = model.evaluate(evaluation(source, model, batch_size=4, pad=pad), verbose=0)
    np.testing.assert_allclose(loss, (LOSSES[:, 0] * weights).mean(), 1e-5)


def test_training_gets_the_weights_as_they_are():
    fn = InputFn(TOKENS, batch_size=11, training=True, shuffle=False, label="y")
    x, _, weights = next(iter(fn.keras(weight="w")))
    np.testing.assert_equal([x.numpy(), weights.numpy()], [IDS, REAL])

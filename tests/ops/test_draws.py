"""Random draws, which must never change, and the ops that make noise of them."""

import statistics

import numpy as np
import pytest
import tensorflow as tf

from tests.ops.helpers import padded, run
from tfinputs import ConfigError, hashing, ops
from tfinputs.ops import draws

SEEDS = np.array([0, 1, -1, 2**63 - 1, -(2**63), 123456789])


def test_fold_is_the_numpy_hash_bit_for_bit():
    for value in (0, 7, -3, 2**40):
        np.testing.assert_array_equal(
            draws.fold(tf.constant(SEEDS), value), hashing.fold(SEEDS, value)
        )
    folded = draws.fold(tf.constant(SEEDS)[:, None], tf.constant(SEEDS))
    np.testing.assert_array_equal(folded, hashing.fold(SEEDS[:, None], SEEDS))


def test_draws_follow_from_the_hash():
    counters = (np.arange(6).reshape(2, 3) << 32) + 5
    chances = hashing.uniform(SEEDS[:, None, None], counters)
    np.testing.assert_array_equal(ops.uniform(SEEDS, (2, 3), draw=5), chances * 2**24 // 1 / 2**24)
    quantiles = np.vectorize(statistics.NormalDist().inv_cdf)(chances)
    np.testing.assert_allclose(ops.normal(SEEDS, [2, 3], draw=5), quantiles, rtol=1e-6)
    counts = np.arange(1, 7) * 1000
    np.testing.assert_array_equal(ops.integers(SEEDS, counts), hashing.randint(SEEDS, counts))


def test_values_are_pinned_whatever_tensorflows_seed():
    tf.random.set_seed(5)
    # The first output of SplitMix64 from the state 0.
    assert int(draws.fold(tf.constant(0, tf.int64), 0)) % 2**64 == 0xE220A8397B1DCDAF
    assert (ops.uniform([0, 1]).numpy() * 2**24).tolist() == [14819496, 9505325]
    assert ops.integers([0, 1], 1000, [2], draw=1).numpy().tolist() == [[700, 147], [711, 869]]
    np.testing.assert_allclose(ops.normal([0, 1]), [1.1917013, 0.1676268], atol=1e-6)
    tf.random.set_seed(None)


def test_generated_features_have_their_distributions_in_evaluation_too():
    steps = [ops.RandomNormal("a", [50]), ops.RandomNormal("b", 50), ops.RandomInteger("c", 4)]
    result = run(steps, {"x": np.zeros(2000)}, training=False)
    a, b, c = result["a"], result["b"], result["c"]
    assert (a.dtype, a.shape, c.dtype, c.shape) == (np.float32, (2000, 50), np.int64, (2000,))
    np.testing.assert_allclose([a.mean(), a.var(), (a * b).mean()], [0, 1, 0], atol=0.015)
    assert abs((a[:, 1:] * a[:, :-1]).mean()) < 0.015 and np.abs(a).max() > 4
    np.testing.assert_allclose(np.bincount(c), [500] * 4, rtol=0.15)
    with pytest.raises(ConfigError, match="'x' already"):
        run([ops.RandomNormal("x", [])], {"x": np.zeros(2)})


def test_noise_leaves_padding_alone_and_does_not_depend_on_it():
    small, noise = np.full((30, 40), 9, np.uint8), [ops.AddNoise("x", 2)]
    one, other = (
        run(noise, padded(x=[small, np.ones(shape, np.uint8)]))["x"][0]
        for shape in ((31, 45), (50, 41))
    )
    np.testing.assert_array_equal(one[:30, :40], other[:30, :40])
    assert not one[30:].any() and not one[:, 40:].any()
    np.testing.assert_allclose([one[:30, :40].mean(), one[:30, :40].std()], [9, 2], atol=0.15)


def test_noise_can_be_for_training_only():
    batch = {"x": np.ones((2, 3), np.uint8)}
    assert (run([ops.AddNoise("x", 1)], batch, training=False)["x"] != 1).all()
    quiet = run([ops.AddNoise("x", 1, training_only=True)], batch, training=False)["x"]
    assert quiet.dtype == np.float32 and (quiet == 1).all()

import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfinputs
from tests.helpers import take
from tests.jobs import programs

X = np.arange(1.0, 6.0, dtype=np.float32)[:, None]
FIVE = tfinputs.Arrays({"x": X, "y": 0 * X})  # For the identity, the mean squared error is 11.


def identity():
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((1,)), layer])
    model.compile(keras.optimizers.SGD(0.01), "mse", weighted_metrics=["mae"])
    return model


def weight_after(batches):
    """Returns the weight of `identity` after a step on each batch, worked out in NumPy."""
    weight = 1.0
    for x, _ in batches:
        weight -= 0.01 * 2 * weight * np.mean(x**2)
    return weight


def weight_of(model):
    return model.get_weights()[0].item()


def test_evaluation_and_prediction_are_exact_over_padded_batches():
    test = tfinputs.InputFn(FIVE, batch_size=4, training=False, label="y")
    model = identity()
    assert len(test.keras()) == test.steps() == 2
    assert model.evaluate(test.keras(), verbose=0) == pytest.approx([11, 3])
    np.testing.assert_equal(model.predict(test.keras(mode="infer"), verbose=0), X)


def test_fit_takes_the_stream_step_by_step_across_epochs():
    both = tfinputs.InputFn(FIVE, batch_size=2, label="y")
    model = identity()
    history = model.fit(
        both.keras(mode="train"),
        epochs=3,
        steps_per_epoch=both.steps(),
        validation_data=both.keras(mode="eval"),
        shuffle=False,
        verbose=0,
    )
    batches = [(features["x"], y) for features, y in take(both.numpy(mode="train"), 9)]
    weights = np.array([weight_after(batches[:steps]) for steps in (3, 6, 9)])
    assert history.history["val_loss"] == pytest.approx(11 * weights**2, rel=1e-5)


class Crash(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.fatal = epoch == 2

    def on_train_batch_end(self, batch, logs=None):
        if self.fatal and batch == 1:
            raise InterruptedError


@pytest.mark.skipif(keras.__version__ < "3", reason="needs Keras 3")
def test_resumes_beside_backup_and_restore(tmp_path):
    train = tfinputs.InputFn(FIVE, batch_size=2, training=True, label="y")

    def run(*callbacks):
        state, progress = train.state(0), tmp_path / "training_metadata.json"
        if progress.exists():
            state = tfinputs.ResumeState.load(tmp_path / "inputs.json")
            state.step = json.loads(progress.read_text())["epoch"] * train.steps()
        state.save(tmp_path / "inputs.json")
        model, backup = identity(), keras.callbacks.BackupAndRestore(str(tmp_path))
        dataset = train.resume(state).keras()
        options = {"epochs": 4, "steps_per_epoch": train.steps(), "shuffle": False, "verbose": 0}
        return model, model.fit(dataset, callbacks=[backup, *callbacks], **options)

    with pytest.raises(InterruptedError):
        run(Crash())
    model, history = run()

    assert history.epoch == [2, 3]
    whole = take(train.keras().as_numpy_iterator(), 12)
    assert weight_of(model) == pytest.approx(weight_after(whole), rel=1e-5)
    assert weight_of(model) != pytest.approx(weight_after(whole[:6] * 2), rel=1e-4)


def distributed_run(by_function, strategy=None):
    strategy = strategy or tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(2)])
    both = tfinputs.InputFn(FIVE, batch_size=4, label="y")

    def dataset(mode):
        if not by_function:
            return both.keras(mode=mode)
        return strategy.distribute_datasets_from_function(
            lambda context: both.keras(mode=mode, input_context=context)
        )

    with strategy.scope():
        model = identity()
    scores = model.evaluate(dataset("eval"), steps=both.steps(), verbose=0)
    model.fit(dataset("train"), epochs=2, steps_per_epoch=both.steps(), verbose=0)
    return scores, weight_of(model)


def assert_equals_one_device(scores, weight):
    train = tfinputs.InputFn(FIVE, batch_size=4, training=True, label="y")
    assert scores == pytest.approx([11, 3])
    assert weight == pytest.approx(weight_after(take(train.keras().as_numpy_iterator(), 4)))


@pytest.mark.slow
@pytest.mark.parametrize("by_function", [False, True])
def test_mirrored_keras_equals_one_device(on_eight_devices, by_function):
    assert_equals_one_device(*on_eight_devices(distributed_run, by_function))


@pytest.mark.slow
@pytest.mark.estimator  # For TensorFlow 2.15's Keras.
@pytest.mark.skipif(keras.__version__ >= "3", reason="Keras 3 fails on several workers")
def test_keras_on_two_workers_equals_one_device(start_confined):
    for worker in [start_confined(programs.keras_worker, index) for index in (0, 1)] * 2:
        assert_equals_one_device(*worker.hear()["result"])

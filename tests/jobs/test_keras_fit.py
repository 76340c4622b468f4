"""With `keras(model=)`, each training step gets its own batch."""

import dataclasses
import pickle
import warnings

import keras
import numpy as np
import pytest

from tests.helpers import take
from tfinputs import Arrays, ConfigError, InputFn

KERAS_2 = keras.__version__ < "3"
STEPS = np.arange(200, dtype=np.float32).repeat(2)[:, None]  # Each row holds its batch's step.


@keras.saving.register_keras_serializable("tests")
class Recorder(keras.layers.Layer):
    """Keeps the steps of the batches that it was trained on, and saves them with the weights."""

    def build(self, shape):
        self.log = self.add_weight(name="log", shape=(64,), initializer="zeros", trainable=False)

    def call(self, steps, training=False):
        if training:
            moved = self.log[None] @ np.eye(64, k=-1, dtype=np.float32)
            self.log.assign(moved[0] + (steps[0, 0] + 1) * np.eye(64, dtype=np.float32)[-1])
        return steps / 200


def recording(optimizer="sgd", **options):
    model = keras.Sequential([keras.Input((1,)), Recorder(), keras.layers.Dense(1)])
    model.compile(optimizer, "mse", **options)
    return model


def taken(model):
    return [int(step) - 1 for step in model.layers[0].get_weights()[0] if step]


def stream(**options):
    source = Arrays({"x": STEPS, "y": STEPS})
    return InputFn(source, batch_size=2, training=True, label="y", shuffle=False, **options)


def fit(model, steps, dataset=None, **options):
    dataset = stream().keras(model=model) if dataset is None else dataset
    return model.fit(dataset, steps_per_epoch=steps, shuffle=False, verbose=0, **options)


def overflowing():
    """Returns an optimizer that skips its first steps."""
    return keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=2.0**127)


def test_the_stream_goes_on_through_fits_compiles_and_other_data():
    model = recording()
    dataset = stream().keras(model=model)
    fit(model, 3, dataset, epochs=2)
    fit(model, 2, dataset.prefetch(4), epochs=3, initial_epoch=2)
    model.fit(STEPS[-2:], STEPS[-2:], verbose=0)
    model.compile(overflowing(), "mse", steps_per_execution=2)
    fit(model, 4)
    assert int(model.optimizer.iterations.numpy()) < 4 or KERAS_2
    fit(model, 2)
    assert taken(model) == [*range(8), 199, *range(8, 14)]


@pytest.mark.skipif(KERAS_2, reason="needs Keras 3")
def test_accumulated_batches_count():
    model = recording(keras.optimizers.SGD(gradient_accumulation_steps=4))
    fit(model, 5)
    fit(model, 6)
    fit(model, 2)
    assert taken(model) == list(range(13))


def test_a_start_step_moves_the_model_once():
    model, train = recording(), stream()
    for _ in range(2):
        fit(model, 2, train.resume(train.state(50)).keras(model=model))
    fit(model, 2, stream(start_step=0).keras(model=model))
    for x, y in take(train.keras(model=model), 2):
        model.train_on_batch(x.numpy(), y.numpy())
    fit(model, 1)
    assert taken(model) == [50, 51, 52, 53, 0, 1, 2, 3, 4]


class Crash(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.fatal = epoch == 2

    def on_train_batch_end(self, batch, logs=None):
        if self.fatal and batch > 4:
            raise InterruptedError


@pytest.mark.parametrize(("save_freq", "together"), [("epoch", 4), (3, 1)])
def test_backup_and_restore_goes_on_with_the_next_batch(tmp_path, save_freq, together):
    def run(*callbacks):
        model = recording(overflowing(), steps_per_execution=together)
        backup = keras.callbacks.BackupAndRestore(str(tmp_path), save_freq=save_freq)
        return model, fit(model, 7, epochs=4, callbacks=[backup, *callbacks])

    with pytest.raises(InterruptedError):
        run(Crash())
    model, history = run()
    assert history.epoch == [2, 3]
    assert len(taken(model)) >= 28 and taken(model) == list(range(len(taken(model))))


def test_the_count_is_saved_with_the_model_and_harms_no_other(tmp_path):
    whole, weights, old = (str(tmp_path / n) for n in ("a.keras", "a.weights.h5", "b.weights.h5"))
    model = recording()
    fit(model, 3, stream().keras())
    model.save_weights(old)
    fit(model, 2, stream(start_step=3).keras(model=model))
    model.compile("sgd", "mse")  # So that the optimizer's count is of no use.
    fit(model, 1)
    model.save(whole)
    model.save_weights(weights)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        loaded = keras.models.load_model(whole)
        loaded.load_weights(weights)
    assert len(loaded.weights) == len(model.weights) == 3
    fit(loaded, 1)
    assert taken(loaded) == list(range(7))
    loaded.load_weights(old)  # These have no count.
    with pytest.raises(ConfigError, match="no count"):
        fit(loaded, 1)
    loaded.load_weights(weights)
    fit(loaded, 1)
    assert taken(loaded) == list(range(7))
    copy = pickle.loads(pickle.dumps(loaded))
    assert next(iter(stream().keras(model=copy)))[0].numpy().tolist() == [[7], [7]]


@pytest.mark.skipif(not KERAS_2, reason="needs Keras 2")
def test_a_saved_model_loads_and_goes_on(tmp_path):
    model = recording()
    fit(model, 2)
    model.save(str(tmp_path))
    loaded = keras.models.load_model(str(tmp_path))
    fit(loaded, 1)
    assert taken(loaded) == [0, 1, 2] and len(loaded.weights) == 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Skipping variable loading", "ignore:You are saving your model")
def test_a_trained_model_without_a_count_is_refused_until_told_where_to_go_on(tmp_path):
    weights, whole, legacy = (str(tmp_path / n) for n in ("a.weights.h5", "a.keras", "a.h5"))
    model = recording("adam")
    model.compile("adam", keras.losses.MeanSquaredError())
    fit(model, 2)
    model.save(whole)
    fit(model, 1)
    model.save_weights(weights)
    model.save(legacy)
    early, late = recording("adam"), recording("adam")
    stream().keras(model=early)
    recompiled, reloaded, old = map(keras.models.load_model, (whole, whole, legacy))
    recompiled.compile("sgd", "mse")
    for each in (early, late, reloaded):
        each.load_weights(weights)
    for each in (late, recompiled, reloaded, old):
        with pytest.raises(ConfigError, match="before load_weights.*start_step=0"):
            fit(each, 1)
    with pytest.raises(Exception, match="no count"):  # Raised inside TensorFlow.
        take(stream().keras(model=late), 1)
    fit(early, 1)
    fit(late, 1, stream(start_step=3).keras(model=late))
    fit(recompiled, 2, epochs=2, initial_epoch=1)
    assert taken(early) == taken(late) == taken(recompiled) == [0, 1, 2, 3]

    new_head = keras.Sequential([keras.Input((1,)), old, keras.layers.Dense(1)])
    assert take(stream().keras(model=new_head), 1)[0][0].numpy().tolist() == [[0], [0]]


def test_without_the_model_a_second_pass_is_refused():
    model, train = recording(), stream()
    dataset = train.keras()
    for _ in range(2):
        assert len(take(dataset, 3)) == 3
    fit(model, 1, dataset)
    for again in (dataset, train.keras()):
        with pytest.raises(ConfigError, match=r"model=model.*start_step=0"):
            fit(model, 1, again)
    with pytest.raises(Exception, match="model=model"):  # Raised inside TensorFlow.
        take(dataset, 20)
    for _ in range(2):
        fit(model, 1, dataclasses.replace(train, start_step=0).keras())
    assert taken(model) == [0, 0, 0]


def test_the_dataset_of_one_model_is_refused_to_another():
    first = recording()
    with pytest.raises(ConfigError, match="another model"):
        fit(recording(), 1, stream().keras(model=first))

"""Usage: tfinputs demo [--out=DIR]

Draws sprites into an HDF5 file laid out like dSprites, and trains a small Keras model to name their
shapes. Halfway it stops, and resumes from saved files; then it evaluates on held-out images.
Nothing is downloaded, and nothing is left behind unless --out is given.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import pathlib
import shlex
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import tfinputs
from tfinputs._process import progress
from tfinputs._tf import tf
from tfinputs.cli.flags import Flag, Values
from tfinputs.cli.output import show
from tfinputs.errors import ConfigError, Error
from tfinputs.spec import Batch
from tfinputs.storage import atomic, store
from tfinputs.storage.paths import normalized

_BATCH_SIZE = 64
_COMPARED_STEPS = 20
_TIMED_SECONDS = 1.0
_DATA, _MODEL, _STATE = "sprites.h5", "model.keras", "input_state.json"

FLAGS = [
    Flag("out", "string", "Keep the data and the checkpoint in this folder."),
    Flag("steps", "integer", "Training steps in all.", 400, bounds=(2,)),
]


def run(flags: Values, arguments: Sequence[str]) -> int:
    if arguments:
        raise ConfigError(f"demo takes no {arguments[0]!r}. To keep its files, give --out=DIR.")
    with tempfile.TemporaryDirectory(prefix="tfinputs-demo-") as scratch, _keras_in(scratch):
        folder = pathlib.Path(normalized(flags.out or scratch))
        _demonstrate(folder, flags.steps, tfinputs.Resources(cache_dir=scratch))
    if flags.out:
        show(f"\nNext: tfinputs inspect {shlex.quote(str(folder / _DATA))}")
    return 0


@contextlib.contextmanager
def _keras_in(folder: str) -> Iterator[None]:
    """Keeps Keras on TensorFlow, and its settings file out of the user's home."""
    before = dict(os.environ)
    os.environ.update(KERAS_HOME=folder, KERAS_BACKEND="tensorflow")
    try:
        yield
    finally:
        del os.environ["KERAS_HOME"], os.environ["KERAS_BACKEND"]
        os.environ.update(before)


def _demonstrate(folder: pathlib.Path, steps: int, resources: tfinputs.Resources) -> None:
    from tfinputs.cli import sprites

    contents = io.BytesIO()  # The HDF5 library crashes if a write of its own fails.
    sprites.write(contents)
    data, stop = contents.getvalue(), steps // 2
    # The model is written last, so a run that failed leaves only what this one would write too.
    _refuse_other_file(folder / _MODEL, lambda path: False)
    _refuse_other_file(folder / _DATA, lambda path: path.read_bytes() == data)
    _refuse_other_file(folder / _STATE, lambda path: (folder / _DATA).exists())
    store.write_bytes(folder / _DATA, data)
    train, evaluation = _inputs(folder / _DATA, resources)
    state = train.state(stop)
    saved = state.to_json().encode().strip()
    _refuse_other_file(folder / _STATE, lambda path: path.read_bytes().strip() == saved)
    show(
        f"Data      {_DATA}: 64 x 64 squares, ellipses and hearts, sorted by shape\n"
        f"          {len(train.source):,} to train on, {len(evaluation.source):,} held out"
    )

    model = _model(len(sprites.SHAPES), steps)
    _fit(model, train, 0, stop)
    state.save(folder / _STATE)
    with atomic.writing(folder / _MODEL) as partial:
        model.save(partial)
    show(f"Stop      saved {_MODEL} and {_STATE} at step {stop}")

    # As a new process would: everything comes from the three files.
    model = tf.keras.models.load_model(str(folder / _MODEL))
    state = tfinputs.ResumeState.load(folder / _STATE)
    resumed = _inputs(folder / _DATA, resources)[0].resume(state)
    _compare(train, resumed, stop)
    show(
        f"Resume    the next {_COMPARED_STEPS} batches, random flips included, equal those of an "
        "uninterrupted run"
    )
    _fit(model, resumed, stop, steps)

    scores = model.evaluate(evaluation.keras(), verbose=0, return_dict=True)
    counted = sum(len(labels) for _, labels in evaluation.numpy(shard=(0, 1)))
    show(
        f"Evaluate  accuracy {scores['accuracy']:.1%} on {counted:,} examples, each counted once, "
        f"in {evaluation.steps()} batches of {_BATCH_SIZE}"
    )
    show(f"Speed     the input alone delivers {_examples_a_second(train):,.0f} examples a second")


def _refuse_other_file(path: pathlib.Path, is_ours: Callable[[pathlib.Path], bool]) -> None:
    if os.path.lexists(path) and not (path.is_file() and is_ours(path)):
        raise ConfigError(f"{path} exists already. Give another --out.")


def _shape_as_label(batch: Batch) -> Batch:
    return {"image": batch["image"], "label": batch["classes"][:, 1]}


def _inputs(path: pathlib.Path, resources: tfinputs.Resources) -> list[tfinputs.InputFn]:
    """Returns the input functions for training and for evaluation."""
    features = {"image": "imgs", "classes": "latents/classes"}
    source = tfinputs.HDF5(path, features=features, resources=resources)
    ops = [
        tfinputs.ops.Apply(_shape_as_label),
        tfinputs.ops.Reshape("image", (64, 64, 1)),
        tfinputs.ops.RandomFlip("image"),
        tfinputs.ops.Cast("image", "float32"),
    ]
    return [
        tfinputs.InputFn(part, batch_size=_BATCH_SIZE, training=training, label="label", ops=ops)
        for part, training in zip(source.partition(0.9), (True, False), strict=True)
    ]


def _model(classes: int, steps: int) -> Any:
    keras = tf.keras
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((64, 64, 1)),
            keras.layers.Conv2D(16, 6, strides=3, activation="relu"),
            keras.layers.Conv2D(32, 3, strides=2, activation="relu"),
            keras.layers.Conv2D(32, 3, activation="relu"),
            keras.layers.GlobalMaxPooling2D(),
            keras.layers.Dense(classes, activation="softmax"),
        ]
    )
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(5e-3, steps)),
        "sparse_categorical_crossentropy",
        metrics=["accuracy"],
    )
    return model


def _fit(model: Any, train: tfinputs.InputFn, first: int, end: int) -> None:
    with progress("Training", end - first, "steps") as bar:

        def advance(step: int, logs: dict[str, Any]) -> None:
            bar.set_postfix_str(f"loss {logs['loss']:.3f}", refresh=False)
            bar.update()

        history = model.fit(
            train.keras(model=model),
            steps_per_epoch=end - first,
            shuffle=False,
            verbose=0,
            callbacks=[tf.keras.callbacks.LambdaCallback(on_train_batch_end=advance)],
        )
    show(f"Train     steps {first} to {end}: mean loss {history.history['loss'][0]:.3f}")


def _compare(whole: tfinputs.InputFn, resumed: tfinputs.InputFn, stop: int) -> None:
    expected = itertools.islice(whole.numpy(shard=(0, 1)), stop, stop + _COMPARED_STEPS)
    for step, pair in enumerate(zip(expected, resumed.numpy(shard=(0, 1)), strict=False), stop):
        if not all(map(np.array_equal, *map(tf.nest.flatten, pair))):
            raise Error(f"The resumed batch at step {step} differs. This is a bug in tfinputs.")


def _examples_a_second(train: tfinputs.InputFn) -> float:
    from tfinputs.timing import batches_a_second

    batches = iter(train())
    next(batches)
    return batches_a_second(batches, _TIMED_SECONDS) * _BATCH_SIZE

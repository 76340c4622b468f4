"""What a TPU demands, checked without one: XLA on eight logical CPUs."""

import dataclasses
import itertools
import os
import pathlib

import pytest

from tests.jobs import catalogue, programs
from tfinputs._tf import tf

pytestmark = pytest.mark.slow

INFEED_DTYPES = {"bool", "int8", "uint8", "int32", "uint32", "int64", "bfloat16", "float32"}
TRAINING_STEPS = 12


def compilations():
    """Returns how many times XLA has compiled a step in this process."""
    dumps = pathlib.Path(os.environ[programs.XLA_DUMPS])
    return len(list(dumps.glob("*compiled_step*before_optimizations.txt")))


def run_steps(name, folder, mode):
    """Returns the real rows of each step, what was fed, and the number of compilations."""
    case = catalogue.RECIPES[name](folder)
    input_fn = dataclasses.replace(case.train if mode == "train" else case.test, tpu=True)
    strategy = tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(8)])
    dataset = strategy.distribute_datasets_from_function(
        lambda context: input_fn(catalogue.PARAMS, mode, input_context=context)
    )

    @tf.function(jit_compile=True)
    def compiled_step(batch):
        columns = [tf.cast(value, tf.float32) for value in tf.nest.flatten(batch)]
        scores = tf.add_n([tf.reduce_sum(x, range(1, x.shape.rank)) for x in columns])
        features = batch[0] if isinstance(batch, tuple) else batch
        real = features.get("_mask", tf.ones_like(scores, tf.bool))
        return tf.reduce_sum(tf.cast(real & tf.math.is_finite(scores), tf.float32))

    @tf.function(input_signature=[dataset.element_spec])
    def step(batch):
        return strategy.reduce("SUM", strategy.run(compiled_step, (batch,)), axis=None)

    before = compilations()
    rows = [int(step(batch)) for batch in itertools.islice(dataset, TRAINING_STEPS)]
    specs = tf.nest.flatten(input_fn(catalogue.PARAMS, mode).element_spec)
    return {
        "rows": rows,
        "dtypes": {spec.dtype.name for spec in specs},
        "static": all(spec.shape.is_fully_defined() for spec in specs),
        "compilations": compilations() - before,
        "examples": case.examples,
        "shapes": case.shapes,
    }


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("name", catalogue.RECIPES)
def test_a_step_compiles_once_for_each_bucket(on_eight_devices, tmp_path, name, mode):
    run = on_eight_devices(run_steps, name, tmp_path, mode)
    assert run["compilations"] == run["shapes"]
    assert run["static"] == (run["shapes"] == 1)
    assert run["dtypes"] <= INFEED_DTYPES
    if mode == "train":
        assert len(run["rows"]) == TRAINING_STEPS and set(run["rows"]) <= {8, 16}
    else:
        assert sum(run["rows"]) == run["examples"] and run["rows"][-1] % 8


def test_construction_leaves_the_devices_for_a_strategy_to_start(tmp_path, start):
    assert start(programs.devices_started_by_construction, str(tmp_path)).hear() == {"by": []}

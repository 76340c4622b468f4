"""Estimator and TPUEstimator. Run them on TensorFlow 2.15 with `pytest -m estimator`."""

import dataclasses
import importlib.util
import json
import os
import re

import numpy as np
import pytest
import tensorflow as tf

import tfinputs
from tests.helpers import joined, take
from tests.jobs import catalogue, estimators, programs
from tests.jobs.support import keep_seeds, numbered, write_shards
from tfinputs import InputFn

pytestmark = [
    pytest.mark.slow,
    pytest.mark.estimator,
    pytest.mark.skipif(
        not importlib.util.find_spec("tensorflow_estimator"), reason="needs TensorFlow 2.15"
    ),
]

v1 = tf.compat.v1


@pytest.mark.parametrize("name", catalogue.ALL)
def test_trains_evaluates_and_predicts_from(name, tmp_path):
    case, seen = catalogue.ALL[name](tmp_path), []
    model = estimators.estimator(tmp_path / "model", seen.append, catalogue.PARAMS)

    model.train(case.train, steps=2).train(case.train, steps=1)
    np.testing.assert_equal(
        seen, take(case.train(catalogue.PARAMS, "train").as_numpy_iterator(), 3)
    )
    assert model.evaluate(case.test)["examples"] == case.examples
    in_order = dataclasses.replace(case.test, buckets=None, batch_size=None)
    assert len(list(model.predict(in_order))) == case.examples


def test_one_input_function_serves_every_mode(tmp_path):
    both, seen = InputFn(numbered(10), batch_size=4, label="id"), []
    model = estimators.estimator(tmp_path, seen.append)

    spec = v1.estimator.TrainSpec(both, max_steps=5), v1.estimator.EvalSpec(both, steps=None)
    scores, _ = v1.estimator.train_and_evaluate(model, *spec)

    assert scores["examples"] == 10
    np.testing.assert_equal(seen, take(both.numpy(mode="train"), 5) + list(both.numpy(mode="eval")))
    assert [row["x"].item() for row in model.predict(both)] == list(range(10))


@pytest.mark.parametrize("read", ["indexed", "streamed"])
def test_short_calls_of_train_go_on_where_the_last_stopped(tmp_path, read):
    source, seen = tfinputs.TFRecords(write_shards(tmp_path / "data", [4, 6])), []
    train = InputFn(source, batch_size=4, training=True, read=read, ops=[keep_seeds])
    for steps in (1, 3, 2):
        estimators.estimator(tmp_path, seen.append).train(train, steps=steps)
    np.testing.assert_equal(seen, take(train.numpy(), 6))


def test_a_wrapper_that_hides_the_config_goes_on_too(tmp_path):
    first, second = (InputFn(numbered(n), batch_size=4, training=True) for n in (10, 7))
    seen = []
    model = estimators.estimator(tmp_path, seen.append)
    for _ in range(2):
        model.train(lambda: tf.data.Dataset.zip(first(), second()), steps=2)
    np.testing.assert_equal(seen, take(zip(first.numpy(), second.numpy(), strict=False), 4))


def test_a_restart_with_other_settings_is_refused_until_the_state_is_deleted(tmp_path):
    train, seen = InputFn(numbered(10), batch_size=4, training=True), []
    model, changed = estimators.estimator(tmp_path, seen.append), dataclasses.replace(train, seed=1)
    model.train(train, steps=2)
    with pytest.raises(tfinputs.ConfigError, match="step 2: seed was 0 and is now 1") as caught:
        model.train(changed, steps=1)
    os.remove(re.search(r"delete (\S+)", str(caught.value))[1])
    model.train(changed, steps=1)
    np.testing.assert_equal(seen[2], take(changed.numpy(), 3)[2])
    with pytest.raises(tfinputs.ConfigError, match="seed was 1 and is now 0"):
        model.train(train, steps=1)


@pytest.mark.parametrize("read", ["indexed", "streamed"])
def test_a_recovered_session_goes_on_from_its_checkpoint(tmp_path, read):
    source, seen = tfinputs.TFRecords(write_shards(tmp_path / "data", [4, 6])), []
    train = InputFn(source, batch_size=4, training=True, read=read)

    def see(batch):
        seen.append(batch)
        if len(seen) == 4:
            raise tf.errors.AbortedError(None, None, "A worker was preempted.")

    estimators.estimator(tmp_path, see, save_checkpoints_steps=2).train(train, max_steps=6)
    whole = take(train.numpy(), 6)
    assert len(seen) in (6, 8)  # The hook that saves step 4 may run before the one that fails.
    np.testing.assert_equal(seen, whole[:4] + whole[10 - len(seen) :])


def test_a_canned_estimator_never_counts_padding(tmp_path):
    def regressor(**arguments):
        columns = [tf.feature_column.numeric_column("x")]
        return tf.estimator.LinearRegressor(columns, str(tmp_path), **arguments)

    source = tfinputs.Arrays({"x": np.ones(10, "float32"), "y": np.arange(10, dtype="float32")})
    test = InputFn(source, batch_size=8, label="y")
    scores = regressor().evaluate(test)
    assert (scores["label/mean"], scores["average_loss"]) == (4.5, 28.5)  # It predicts 0.
    with pytest.raises(tfinputs.ConfigError, match="weight_column='_mask'"):
        regressor().evaluate(dataclasses.replace(test, tpu=True))
    padded = dataclasses.replace(test, tpu=True, pad=True)
    assert regressor(weight_column="_mask").evaluate(padded)["label/mean"] == 4.5


def test_a_killed_job_goes_on_from_its_checkpoint(tmp_path, start):
    job, seen = start(estimators.training_job, str(tmp_path), 8), []
    before = job.hear()["batches"]
    job.kill()
    model = estimators.estimator(tmp_path, seen.append)
    saved = model.get_variable_value("global_step")
    model.train(programs.training_input(), max_steps=12)

    assert saved == 6
    whole = take(programs.training_input().numpy(), 12)
    np.testing.assert_equal([joined([batch]) for batch in before], whole[:8])
    np.testing.assert_equal(seen, whole[6:])


def test_goes_on_under_a_strategy(tmp_path, start):
    job = start(estimators.mirrored_job, str(tmp_path))
    sums = np.cumsum([batch["id"].sum() for batch in take(programs.training_input().numpy(), 4)])
    assert [job.hear()["total"] for _ in range(2)] == [sums[1], sums[3]]


def test_workers_of_parameter_servers_get_their_own_slices(monkeypatch, tmp_path):
    both, slices = InputFn(numbered(12), batch_size=6), []
    cluster = {"chief": ["a:1"], "worker": ["b:1", "c:1"], "ps": ["d:1"]}  # Never contacted.
    for kind, index in [("chief", 0), ("worker", 0), ("worker", 1)]:
        task = {"type": kind, "index": index}
        monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": task}))
        config = v1.estimator.RunConfig(str(tmp_path))
        slices.append(next(both(mode="train", config=config).as_numpy_iterator()))
        assert (
            len(both(mode="eval", config=config).unbatch().batch(99).get_single_element()["id"])
            == 12
        )
    np.testing.assert_equal(joined(slices), next(both.numpy(mode="train")))


def test_tpu_estimator_on_the_cpu(tmp_path):
    both, seen = InputFn(numbered(10), tpu=True), []
    model = v1.estimator.tpu.TPUEstimator(
        estimators.model_fn_for(seen.append),
        config=v1.estimator.tpu.RunConfig(model_dir=str(tmp_path)),
        use_tpu=False,
        train_batch_size=4,
        eval_batch_size=8,
        predict_batch_size=3,
    )
    model.train(both, steps=2).train(both, steps=2)
    np.testing.assert_equal(
        seen, take(dataclasses.replace(both, batch_size=4).numpy(mode="train"), 4)
    )
    assert model.evaluate(both, steps=both.steps(8))["examples"] == 10
    assert [row["id"] for row in model.predict(both)] == list(range(10))


def pod_batches(input_fn, folder, mode, steps, **tpu_config):
    """Returns the batches of each call that TPUEstimator makes for 2 hosts of 4 cores.

    Only the description of the hardware stands in. TPUEstimator's own code makes the contexts and
    builds the infeed, which checks shapes and dtypes; the datasets then run on the CPU.
    """
    from tensorflow_estimator.python.estimator.tpu import tpu_estimator

    config = v1.estimator.tpu.RunConfig(
        v1.estimator.tpu.TPUConfig(**tpu_config), model_dir=str(folder)
    )
    model = v1.estimator.tpu.TPUEstimator(
        estimators.model_fn_for(None), config=config, train_batch_size=16, eval_batch_size=16
    )
    hardware = tf.tpu.experimental.TPUSystemMetadata(8, 2, 4, None, [])
    model._ctx._lazy_tpu_system_metadata_dict[""] = hardware
    elements = []

    def watched(params, mode):  # Without `config`, as many wrappers are.
        dataset = input_fn(params, mode)
        elements.append(v1.data.make_one_shot_iterator(dataset).get_next())
        # TPUEstimator takes no dataset when it calls once for each core.
        return elements[-1] if ctx.is_input_sharded_per_core() else dataset

    with tf.Graph().as_default() as graph, model._ctx.with_mode(mode) as ctx:
        v1.train.create_global_step()
        pipeline = tpu_estimator._InputPipeline(model._call_input_fn(watched, mode), None, ctx)
        pipeline.generate_infeed_enqueue_ops_and_dequeue_fn()
        draws = 4 if ctx.is_input_per_host_with_iterators() and len(elements) > 1 else 1

    definition = graph.as_graph_def()
    for nodes in (definition.node, *(f.node_def for f in definition.library.function)):
        for node in nodes:
            node.device = ""
    without_infeed = v1.ConfigProto(graph_options={"place_pruned_graph": True})
    names = tf.nest.map_structure(lambda tensor: tensor.name, elements)
    with v1.Session(graph=tf.Graph(), config=without_infeed) as session:
        v1.import_graph_def(definition, name="")
        return [[session.run(call) for call in names for _ in range(draws)] for _ in range(steps)]


def pod_input(**arguments):
    source = tfinputs.Arrays({"id": np.arange(21), "image": np.ones((21, 2), np.uint8)})
    return InputFn(source, ops=[keep_seeds], **arguments)


@pytest.mark.parametrize(
    ("deployment", "mode", "rows"),
    [
        ("PER_SHARD_V1", "train", [2] * 8),
        ("PER_HOST_V1", "train", [8] * 2),
        ("PER_HOST_V2", "train", [2] * 8),
        ("BROADCAST", "train", [16]),
        ("PER_HOST_V2", "eval", [2] * 8),
        ("BROADCAST", "eval", [16]),
    ],
)
def test_the_calls_of_a_pod_add_up_to_the_global_batch(tmp_path, deployment, mode, rows):
    estimators.estimator(tmp_path, len).train(pod_input(batch_size=16), steps=3)
    number = getattr(v1.estimator.tpu.InputPipelineConfig, deployment)
    steps = pod_batches(pod_input(), tmp_path, mode, 2, per_host_input_for_training=number)

    assert [[len(batch["id"]) for batch in step] for step in steps] == [rows] * 2
    assert steps[0][0]["image"].dtype == np.int32
    whole = take(pod_input(batch_size=16, pad=True).numpy(mode=mode), 5)
    np.testing.assert_equal(list(map(joined, steps)), whole[3:] if mode == "train" else whole)


def test_a_sliced_evaluation_is_one_global_batch(tmp_path):
    modes = v1.estimator.tpu.InputPipelineConfig
    config = {
        "per_host_input_for_training": modes.PER_HOST_V2,
        "eval_training_input_configuration": modes.SLICED,
    }
    steps = pod_batches(pod_input(), tmp_path, "eval", 2, **config)
    np.testing.assert_equal(
        steps, [[b] for b in pod_input(batch_size=16, pad=True).numpy(mode="eval")]
    )


def test_remote_hosts_are_given_only_what_they_can_run(tmp_path):
    source = tfinputs.TFRecords(write_shards(tmp_path / "data", [8, 8]))
    with pytest.raises(tfinputs.ConfigError, match="tfinputs convert"):
        pod_batches(pod_input(), tmp_path, "train", 0, tpu_job_name="tpu_worker")
    with pytest.raises(tfinputs.ConfigError, match="read='streamed'"):
        pod_batches(InputFn(source), tmp_path, "train", 0, tpu_job_name="tpu_worker")
    streamed = InputFn(source, read="streamed")
    (step,) = pod_batches(streamed, tmp_path, "train", 1, tpu_job_name="tpu_worker")
    assert sorted(joined(step)["id"]) == list(range(16))

"""An Estimator that takes any features, and shows which batches it was given."""

import sys

import tensorflow as tf

from tests.jobs import programs
from tests.jobs.support import say

v1 = tf.compat.v1


class Watch(v1.train.SessionRunHook):
    def __init__(self, tensors, see):
        self._tensors, self._see = tensors, see

    def before_run(self, run_context):
        return v1.train.SessionRunArgs(self._tensors)

    def after_run(self, run_context, run_values):
        self._see(run_values.results)


def model_fn_for(see):
    """Returns a model function that calls `see` with each batch of training or evaluation."""

    def model_fn(features, labels, mode, params):
        if mode == "infer":
            return v1.estimator.EstimatorSpec(mode, predictions=features)
        hooks = [Watch(features if labels is None else (features, labels), see)]
        numbers = [x for x in tf.nest.flatten(features) if x.dtype != tf.string]
        mean = tf.add_n([tf.reduce_mean(tf.cast(x, tf.float32)) for x in numbers])
        loss = tf.abs(v1.get_variable("guess", initializer=0.0) - mean)
        if mode == "eval":
            count = v1.metrics.true_positives(features["_mask"], features["_mask"])
            return v1.estimator.EstimatorSpec(
                mode, loss=loss, eval_metric_ops={"examples": count}, evaluation_hooks=hooks
            )
        step = v1.train.GradientDescentOptimizer(0.1).minimize(loss, v1.train.get_global_step())
        return v1.estimator.EstimatorSpec(mode, loss=loss, train_op=step, training_hooks=hooks)

    return model_fn


def estimator(folder, see, params=None, **config):
    config = v1.estimator.RunConfig(str(folder), save_summary_steps=0, **config)
    return v1.estimator.Estimator(model_fn_for(see), config=config, params=params)


def training_job(folder, stop):
    """Trains with a checkpoint at every third step, and waits to be killed within step `stop`."""
    batches = []

    def see(batch):
        batches.append(batch)
        if len(batches) == stop:
            say(batches=batches)
            sys.stdin.read()
            sys.exit()

    estimator(folder, see, save_checkpoints_steps=3).train(programs.training_input())


def mirrored_job(folder):
    """Says the sum of the ids trained on by two replicas, after each of two calls of `train`."""
    programs.use_devices(2)

    def model_fn(features, mode):
        total = v1.get_variable("total", initializer=0.0, aggregation=tf.VariableAggregation.SUM)
        own = tf.reduce_sum(features["x"])
        step = tf.group(total.assign_add(own), v1.train.get_global_step().assign_add(1))
        return v1.estimator.EstimatorSpec(mode, loss=own, train_op=step)

    strategy = v1.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    devices = v1.ConfigProto(device_count={"CPU": 2})
    config = v1.estimator.RunConfig(folder, train_distribute=strategy, session_config=devices)
    model = v1.estimator.Estimator(model_fn, config=config)
    for _ in range(2):
        say(total=model.train(programs.training_input(), steps=2).get_variable_value("total"))

"""tf.distribute, with real devices and processes."""

import dataclasses
import itertools

import numpy as np
import pytest

import tfinputs
from tests.helpers import joined, take
from tests.jobs import programs
from tests.jobs.support import numbered, write_shards
from tfinputs._tf import tf

pytestmark = pytest.mark.slow


def mirrored_batches(input_fn, steps, by_function):
    strategy = tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(8)])
    if by_function:
        dataset = strategy.distribute_datasets_from_function(input_fn)
    else:
        dataset = strategy.experimental_distribute_dataset(input_fn())
    batches = map(strategy.experimental_local_results, itertools.islice(dataset, steps))
    return [tf.nest.map_structure(np.asarray, list(replicas)) for replicas in batches]


@pytest.mark.parametrize("by_function", [True, False])
@pytest.mark.parametrize("read", ["indexed", "streamed"])
@pytest.mark.parametrize(("training", "steps"), [(True, 5), (False, 2)])
def test_mirrored_replicas_split_the_global_batch(
    on_eight_devices, tmp_path, training, steps, read, by_function
):
    source = tfinputs.TFRecords(write_shards(tmp_path, [12, 7]))
    input_fn = tfinputs.InputFn(source, batch_size=16, training=training, read=read)
    padded = dataclasses.replace(input_fn, pad=True)
    input_fn = input_fn if by_function else padded  # A plain dataset is not told of the replicas.
    batches = on_eight_devices(mirrored_batches, input_fn, 5, by_function)
    assert [[len(rows["id"]) for rows in step] for step in batches] == [[2] * 8] * steps
    np.testing.assert_equal(list(map(joined, batches)), take(padded.numpy(), 5))


def test_a_batch_that_the_replicas_do_not_divide_is_refused(on_eight_devices):
    train = tfinputs.InputFn(numbered(40), batch_size=30, training=True)
    with pytest.raises(tfinputs.ConfigError, match="30 cannot be divided among 8.*24 or 32"):
        on_eight_devices(mirrored_batches, train, 1, True)


def test_two_workers_get_each_example_once_and_end_together(tmp_path, start_confined):
    pattern = write_shards(tmp_path, [12, 7, 1])
    workers = [start_confined(programs.evaluating_worker, index, pattern) for index in (0, 1)]

    for size, steps in [(20, 3)] * 4 + [(1, 1)] * 2:
        first, second = (worker.hear() for worker in workers)
        assert sorted(first["ids"] + second["ids"]) == list(range(size))
        assert first["steps"] == second["steps"] == steps
        assert first["counted"] == second["counted"] == size
    for _ in ("indexed", "streamed"):
        batches = np.concatenate([worker.hear()["ids"] for worker in workers], axis=1)
        assert batches.shape == (5, 8)
        np.testing.assert_equal(np.sort(batches.reshape(2, 20)), [np.arange(20)] * 2)


def test_a_job_killed_on_two_workers_goes_on_with_one(tmp_path, start_confined):
    whole = take(programs.training_input().numpy(), 14)
    whole = [{name: rows.tolist() for name, rows in batch.items()} for batch in whole]

    workers = [start_confined(programs.training_worker, i, 2, str(tmp_path), 8) for i in (0, 1)]
    halves = [worker.hear()["batches"] for worker in workers]
    for worker in workers:
        worker.kill()
    rest = start_confined(programs.training_worker, 0, 1, str(tmp_path), 14).hear()

    np.testing.assert_equal([joined(step) for step in zip(*halves, strict=True)], whole[:8])
    assert rest["first"] == 6
    assert rest["batches"] == whole[6:]
    assert rest["total"] == sum(sum(batch["id"]) for batch in whole)


def test_a_remote_worker_is_given_only_what_it_can_run(tmp_path, start_confined):
    cluster = {"worker": ["127.0.0.1:6060"]}
    start_confined(programs.remote_server, cluster, "worker", 0)
    said = start_confined(programs.coordinator, cluster, write_shards(tmp_path, [8])).hear()
    assert "/job:worker" in said["refusal"] and "read='streamed'" in said["refusal"]
    assert sorted(np.ravel(said["ids"])) == list(range(8))


def test_parameter_servers_are_refused_the_same_batches_on_every_worker(tmp_path, start_confined):
    cluster = {"worker": ["127.0.0.1:6060"], "ps": ["127.0.0.1:6061"]}
    for job in cluster:
        start_confined(programs.remote_server, cluster, job, 0)
    said = start_confined(programs.coordinator, cluster, write_shards(tmp_path, [8])).hear()
    assert "service=" in said["refusal"]

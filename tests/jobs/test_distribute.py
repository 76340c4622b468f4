"""tf.distribute and JAX, with real devices and processes."""

import importlib.util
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
    batches = on_eight_devices(mirrored_batches, input_fn, 5, by_function)
    assert [[len(rows["id"]) for rows in step] for step in batches] == [[2] * 8] * steps
    np.testing.assert_equal(list(map(joined, batches)), take(input_fn.numpy(), 5))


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


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs jax")
def test_jax_shards_by_process_and_splits_by_device(start_confined):
    processes = [start_confined(programs.jax_process, rank) for rank in (0, 1)]
    expected = [batch["id"].tolist() for batch in take(programs.training_input().numpy(), 5)]
    for process in processes:
        assert process.hear() == {"batches": expected, "totals": [120, 231]}  # 0..15 and 16..26.

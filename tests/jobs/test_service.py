import collections
import json

import numpy as np
import pytest
import tensorflow as tf

import tfinputs
from tests.helpers import joined, real_rows
from tests.jobs import programs
from tests.jobs.support import numbered, write_shards
from tfinputs import ConfigError, InputFn, hashing, ops, plan
from tfinputs.reading import service

COUNTS = [50, 0, 70, 30, 50]
ADDRESS = programs.DISPATCHER  # Nothing in this process connects to it.


@pytest.fixture(scope="module")
def pattern(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"), COUNTS)


@pytest.mark.parametrize("shuffle", [True, False])
def test_the_tasks_of_an_epoch_hold_each_example_once(pattern, shuffle):
    parts = tfinputs.TFRecords(pattern).stream_parts()
    pieces = [(part, 0, -1) for part in range(len(COUNTS))]
    rows = service.rows(
        parts, pieces, seed=0, start_step=0, shuffle=shuffle, cycle_length=2, buffer_size=99
    )
    unparsed, seeds = next(iter(rows.batch(600)))
    epochs = parts.parse(unparsed)["id"].numpy().reshape(3, 200)
    np.testing.assert_equal(np.sort(epochs), [np.arange(200)] * 3)
    assert len({tuple(epoch) for epoch in epochs}) == (3 if shuffle else 1)
    assert (epochs[0] == np.arange(200)).all() != shuffle
    assert len(set(seeds.numpy())) == 600


def in_python(batch, seeds):
    return {"id": tf.numpy_function(np.negative, [batch["id"]], tf.int64)}


def in_a_loop(batch, seeds):
    return {"id": tf.map_fn(lambda row: tf.py_function(abs, [row], tf.int64), batch["id"])}


@pytest.mark.parametrize("op", [in_python, in_a_loop])
def test_an_op_in_python_is_refused_at_construction(pattern, op):
    with pytest.raises(ConfigError, match=rf"ops\[1\] \({op.__name__}\).*tfinputs convert"):
        InputFn(tfinputs.TFRecords(pattern), ops=[ops.Select(["id"]), op], service=ADDRESS)


def test_a_source_in_python_is_refused_at_construction(pattern):
    mapped = tfinputs.TFRecords(pattern).map(dict)
    for source in (numbered(4), mapped, tfinputs.Generator(lambda: iter([{"id": 1}]))):
        with pytest.raises(ConfigError, match="tfinputs convert"):
            InputFn(source, service=ADDRESS)


@pytest.mark.parametrize(
    "address", ["", "host", "host:", "grpc://:1", "a:99999", "a:1/b", "a:1 ", 1]
)
def test_a_malformed_address_is_refused(pattern, address):
    with pytest.raises(ConfigError, match="grpc://HOST:PORT"):
        InputFn(tfinputs.TFRecords(pattern), service=address)


def test_evaluation_stays_in_the_process_and_is_exact(pattern):
    test = InputFn(tfinputs.TFRecords(pattern), batch_size=64, training=False, service=ADDRESS)
    assert real_rows(test)["id"].tolist() == list(range(200))


def visits(batches, start_step=0):
    """Returns the (epoch, id) of each row, found from its seed. Any other seed is a KeyError."""
    part = np.repeat(np.arange(len(COUNTS)), COUNTS)
    record = np.concatenate([np.arange(count) for count in COUNTS])
    epoch = np.arange(500)[:, None]
    seeds = hashing.fold(0, plan.TRAINING_SEEDS, start_step, epoch, part, record, 0)
    known = {seed: visit for visit, seed in np.ndenumerate(seeds)}
    rows = joined(batches)
    found = [known[seed] for seed in rows["seed"]]
    assert [id_ for _, id_ in found] == rows["id"].tolist()
    return found


@pytest.mark.slow
def test_two_hosts_get_their_own_rows_and_outlive_a_killed_worker(pattern, start_confined):
    def read(client, steps, **request):
        client.tell(json.dumps({"steps": steps, **request}))
        return client.hear()["batches"]

    servers = [start_confined(programs.dispatcher)]
    servers += [start_confined(programs.data_worker) for _ in range(2)]
    hosts = [start_confined(programs.service_client, pattern) for _ in range(2)]
    for server in servers:
        server.hear()
    stored_order = read(hosts[0], 1, shard=[0, 1], shuffle=False)
    assert np.diff(stored_order[0]["id"]).tolist() == [1] * 19

    def both(steps):
        first = read(hosts[0], steps, shard=[0, 2])
        return first + read(hosts[1], steps, shard=[1, 2], graph=True)

    before = both(50) + both(50)
    servers[1].kill()
    after = both(200) + both(200)

    assert {len(batch["id"]) for batch in before + after} == {10}
    found = visits(before + after)
    assert len(set(found)) == len(found) == 10_000
    # Only what the dead worker held, and what is still on its way, is missing.
    whole = [count == 200 for count in collections.Counter(epoch for epoch, _ in found).values()]
    assert sum(whole) >= 25

    # Two experiments that are alike in every way each see all examples.
    for host in hosts:
        assert sorted(joined(read(host, 10, shard=[0, 1], shuffle=False, seed=1))["id"]) == [
            *range(200)
        ]

    # Neither a changed op nor a resumed run is served from the job that is still running.
    changed = joined(read(hosts[0], 3, shard=[0, 2], high=7))
    np.testing.assert_equal(changed["high"], changed["id"] * 7)
    assert len(visits(read(hosts[0], 3, shard=[0, 2], start_step=500), start_step=500)) == 30


@pytest.mark.slow
def test_a_missing_dispatcher_is_an_error_and_not_a_hang(pattern, start_confined):
    error = start_confined(programs.impatient_client, pattern).hear()["error"]
    assert f"No tf.data service dispatcher answered at {ADDRESS}" in error

"""Real JAX: eight logical devices, in one process and in two."""

import importlib.util
import os
import sys

import numpy as np
import pytest

import tfinputs
from tests.helpers import take
from tests.jobs.programs import refusal, training_input
from tests.jobs.support import numbered, say

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("orbax"), reason="needs jax and orbax"),
]


def start_jax(rank, processes):
    os.environ["JAX_PLATFORMS"] = "cpu"
    import jax

    jax.config.update("jax_num_cpu_devices", 8 // processes)
    if processes > 1:
        address = "127.0.0.1:7070"  # On a private network.
        jax.distributed.initialize(address, processes, rank, cluster_detection_method="deactivate")
    return jax


def sharding(jax, devices, *spec):
    mesh = jax.sharding.Mesh(devices, ("data", "model")[: devices.ndim])
    return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*spec))


def whole(jax, array):
    from jax.experimental import multihost_utils

    return np.asarray(multihost_utils.process_allgather(array, tiled=True))


def ids_only():
    return tfinputs.InputFn(numbered(27), batch_size=8, training=True, seed=5)


def job(rank, processes, folder, stop):
    """Sums ids up to step `stop`, from the checkpoint in `folder` if there is one, and saves."""
    jax = start_jax(rank, processes)
    import orbax.checkpoint as ocp

    by_row = sharding(jax, np.array(jax.devices()), "data")
    train, total = ids_only(), 0
    with ocp.CheckpointManager(folder) as manager:
        if (step := manager.latest_step()) is not None:
            saved = manager.restore(step, args=ocp.args.JsonRestore())
            train, total = train.resume(tfinputs.ResumeState.from_json(saved["inputs"])), saved["n"]
        with train.jax(by_row) as batches:
            seen = []
            while batches.step < stop:
                batch = next(batches)
                assert batch["x"].sharding.is_equivalent_to(by_row, 2)
                total += int(jax.jit(lambda ids: ids.sum())(batch["id"]))
                seen.append(whole(jax, batch["id"]))
            item = {"inputs": batches.state().to_json(), "n": total}
            manager.save(batches.step, args=ocp.args.JsonSave(item))
    say(seen=seen, total=total)
    if processes > 1:
        layouts(jax)
    else:
        limits(jax, by_row)
    sys.stdin.read()


def layouts(jax):
    """Says what evaluation gives and reads under shardings that place a process's rows apart."""
    devices, read = np.array(jax.devices()), set()

    class Watched(tfinputs.Source):
        spec = {"id": tfinputs.Feature((), "int64"), "x": tfinputs.Feature((2,), "int64")}  # noqa: RUF012

        def __len__(self):
            return 27

        def read(self, indices, seeds):
            read.update(indices.tolist())
            return {"id": indices, "x": np.stack([indices, -indices], axis=1)}

    test = tfinputs.InputFn(Watched(), batch_size=16, training=False)
    for placed in (
        sharding(jax, devices, "data"),
        sharding(jax, devices.reshape(2, 2, 2).transpose(1, 0, 2).ravel(), "data"),
        sharding(jax, devices.reshape(4, 2), "data", "model"),
        sharding(jax, devices.reshape(2, 4).T, "data"),
    ):
        read.clear()
        batches = [{k: whole(jax, v) for k, v in batch.items()} for batch in test.jax(placed)]
        say(x=np.concatenate([b["x"][b["_mask"]] for b in batches]), read=len(read))
    ragged = tfinputs.InputFn(tfinputs.Arrays({"x": [[1], [1, 2]]}), batch_size=8, training=True)
    by_row = sharding(jax, devices, "data")
    say(ragged=refusal(lambda: ragged.jax(by_row)), unsharded=refusal(ids_only().numpy))
    place = {"shard": (jax.process_index(), 2), "devices": 4}
    gathered = jax.pmap(lambda ids: jax.lax.all_gather(ids, "replica"), "replica")
    say(pmap=np.asarray(gathered(next(training_input().numpy(**place))["id"]))[0].reshape(-1))


def limits(jax, by_row):
    large = tfinputs.InputFn(tfinputs.Arrays({"n": [2**31] * 8}), batch_size=8, training=True)
    try:
        next(large.jax(by_row))
    except tfinputs.DataError as error:
        jax.config.update("jax_enable_x64", True)
        late = tfinputs.InputFn(numbered(8), batch_size=8, start_step=jax.numpy.int32(7))
        say(refusal=str(error), kept=next(large.jax(by_row))["n"], step=late.start_step)


def test_a_job_of_two_processes_goes_on_in_one_through_orbax(tmp_path, start_confined):
    expected = [batch["id"].tolist() for batch in take(ids_only().numpy(), 9)]
    first = next(training_input().numpy())["id"].tolist()
    pair = [start_confined(job, rank, 2, str(tmp_path / "run"), 5) for rank in (0, 1)]
    for process, rows_read in zip(pair, [(16, 15, 16, 27), (11, 13, 11, 27)], strict=True):
        assert process.hear()["seen"] == expected[:5]
        for count in rows_read:
            assert process.hear() == {"x": [[i, -i] for i in range(27)], "read": count}
        refusals = process.hear()
        assert "ops.PadOrTrim" in refusals["ragged"] and "shard=" in refusals["unsharded"]
        assert process.hear()["pmap"] == first
    for process in pair:
        process.kill()

    alone = start_confined(job, 0, 1, str(tmp_path / "run"), 9)
    assert alone.hear() == {"seen": expected[5:], "total": np.sum(expected)}
    said = alone.hear()
    assert "2147483648" in said["refusal"] and "jax_enable_x64" in said["refusal"]
    assert (said["kept"], said["step"]) == ([2**31] * 8, 7)

"""What the tests run in processes of their own. Each waits on stdin, so none outlives its test."""

import contextlib
import itertools
import json
import os
import pathlib
import sys

import numpy as np

import tfinputs
from tests.jobs.support import keep_seeds, numbered, say, write_shards
from tfinputs._tf import tf

DISPATCHER = "127.0.0.1:5050"  # On a private network, so the port is free.
XLA_DUMPS = "TFINPUTS_TEST_XLA_DUMPS"


def use_devices(count):
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_visible_devices([cpu])
    tf.config.set_logical_device_configuration(
        cpu, [tf.config.LogicalDeviceConfiguration()] * count
    )


def use_eight_devices(dumps):
    """Also has XLA leave a file in the folder `dumps` for each compilation of a step."""
    os.environ[XLA_DUMPS] = dumps
    os.environ["XLA_FLAGS"] = f"--xla_dump_to={dumps} --xla_dump_hlo_module_re=compiled_step"
    use_devices(8)


def local_rows(strategy, batch):
    """Returns this process's part of a distributed batch, its replicas' rows end to end."""
    replicas = strategy.experimental_local_results(batch)
    return tf.nest.map_structure(lambda *rows: np.concatenate(rows), *replicas)


def dispatcher():
    service = tf.data.experimental.service
    server = service.DispatchServer(service.DispatcherConfig(port=int(DISPATCHER.split(":")[1])))
    say(target=server.target)
    sys.stdin.read()


def data_worker():
    service = tf.data.experimental.service
    config = service.WorkerConfig(DISPATCHER, worker_address="127.0.0.1:%port%")
    server = service.WorkerServer(config)
    say(address=server._address)
    sys.stdin.read()


def service_client(pattern):
    """For each line of stdin, gives `steps` batches of the pipeline and host that it describes."""
    streams = {}
    for line in sys.stdin:
        request = json.loads(line)
        steps, key = request.pop("steps"), json.dumps(request)
        if key not in streams:
            shard, high = request.pop("shard"), request.pop("high", 1)
            graph = request.pop("graph", False)
            train = tfinputs.InputFn(
                tfinputs.TFRecords(pattern),
                batch_size=20,
                training=True,
                service=f"grpc://{DISPATCHER}",
                cycle_length=2,
                ops=[keep_seeds, lambda batch, _, high=high: {**batch, "high": batch["id"] * high}],
                **request,
            )
            with tf.Graph().as_default() if graph else contextlib.nullcontext():
                streams[key] = train.numpy(shard=shard)
        say(batches=list(itertools.islice(streams[key], steps)))


def impatient_client(pattern):
    from tfinputs.reading import service

    service._PATIENCE = 1
    source = tfinputs.TFRecords(pattern)
    try:
        tfinputs.InputFn(source, batch_size=2, training=True, service=DISPATCHER)()
    except tfinputs.ConfigError as error:
        say(error=str(error))


def training_input():
    return tfinputs.InputFn(numbered(27), batch_size=8, training=True, seed=5, ops=[keep_seeds])


def _strategy(index, count):
    workers = [f"127.0.0.1:{6060 + worker}" for worker in range(count)]
    task = {"type": "worker", "index": index}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": task})
    return tf.distribute.MultiWorkerMirroredStrategy()


def training_worker(index, count, folder, stop):
    """Trains up to step `stop` with a checkpoint at every third, and then waits to be killed."""
    train = training_input()  # Before the strategy, which refuses devices that have started.
    strategy = _strategy(index, count)
    with strategy.scope():
        total = tf.Variable(0.0, aggregation=tf.VariableAggregation.SUM)
    state = train.state(0)
    checkpoint = tf.train.Checkpoint(total=total, inputs=state)
    checkpoint.restore(tf.train.latest_checkpoint(f"{folder}/0"))
    manager = tf.train.CheckpointManager(checkpoint, f"{folder}/{index}", max_to_keep=2)

    @tf.function
    def step(batch):
        strategy.run(lambda rows: total.assign_add(tf.reduce_sum(rows["x"])), (batch,))

    first, batches = state.step, []
    for batch in strategy.distribute_datasets_from_function(train.resume(state)):
        step(batch)
        batches.append(local_rows(strategy, batch))
        state.step += 1
        if state.step % 3 == 0:
            manager.save()
        if state.step == stop:
            break
    say(first=first, batches=batches, total=total.numpy())
    sys.stdin.read()


def evaluating_worker(index, pattern):
    """Says what this one of two workers, each with two replicas, gets in each way of feeding it."""
    use_devices(2)
    strategy = _strategy(index, 2)
    records = tfinputs.TFRecords(pattern)

    @tf.function
    def count(batch):  # Collective: it would hang if one worker had fewer steps.
        real = strategy.run(lambda rows: tf.reduce_sum(tf.cast(rows["_mask"], tf.int32)), (batch,))
        return strategy.reduce("SUM", real, axis=None)

    for source, read in [(records, "indexed"), (records, "streamed"), (numbered(1), "indexed")]:
        test = tfinputs.InputFn(source, batch_size=8, training=False, read=read)
        for dataset in (
            strategy.distribute_datasets_from_function(test),
            strategy.experimental_distribute_dataset(test()),
        ):
            steps = [(local_rows(strategy, batch), count(batch)) for batch in dataset]
            say(
                steps=len(steps),
                ids=np.concatenate([rows["id"][rows["_mask"]] for rows, _ in steps]),
                counted=sum(real for _, real in steps),
            )
    # What Keras does with a plain dataset.
    for read in ("indexed", "streamed"):
        train = tfinputs.InputFn(records, batch_size=8, training=True, read=read)
        dataset = strategy.experimental_distribute_dataset(train.keras(x="id"))
        say(ids=[local_rows(strategy, batch) for batch in itertools.islice(dataset, 5)])
    sys.stdin.read()


def devices_started_by_construction(folder):
    """Says which input functions start TensorFlow's devices by being made."""
    from tensorflow.python.eager import context

    from tests.jobs import catalogue

    def served(folder):
        tfinputs.InputFn(tfinputs.TFRecords(write_shards(folder, [1])), service=DISPATCHER)

    def per_example(folder):
        tfinputs.InputFn(numbered(1), ops=[tfinputs.ops.ApplyPerExample(dict)])

    guilty = []
    for name, make in {**catalogue.ALL, "service": served, "per example": per_example}.items():
        own = pathlib.Path(folder, name)
        own.mkdir()
        if "tfds" in name:
            catalogue.prepare_tfds(own)  # TFDS encodes images with TensorFlow.
        context._reset_context()
        make(own)
        try:
            use_devices(2)
        except RuntimeError:
            guilty.append(name)
    say(by=guilty)


def remote_server(cluster, job, index):
    server = tf.distribute.Server(cluster, job_name=job, task_index=index, protocol="grpc")
    say(target=str(server.target))
    sys.stdin.read()


def refusal(call):
    try:
        call()
    except tfinputs.ConfigError as error:
        return str(error)


def coordinator(cluster, pattern):
    """Says what becomes of pipelines that are built here for other processes."""
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(cluster), rpc_layer="grpc"
    )
    indexed, streamed = (
        tfinputs.InputFn(tfinputs.TFRecords(pattern), batch_size=4, training=True, read=read)
        for read in ("indexed", "streamed")
    )
    if "ps" in cluster:
        strategy = tf.distribute.ParameterServerStrategy(resolver)
        per_worker = tf.function(
            lambda: strategy.distribute_datasets_from_function(streamed), autograph=False
        )
        workers = tf.distribute.coordinator.ClusterCoordinator(strategy)
        say(refusal=refusal(lambda: workers.create_per_worker_dataset(per_worker)))
    else:
        tf.config.experimental_connect_to_cluster(resolver, make_master_device_default=False)
        with tf.device("/job:worker/replica:0/task:0/device:CPU:0"):  # As TPUStrategy does.
            say(refusal=refusal(indexed), ids=[batch["id"] for batch in streamed().take(2)])
    sys.stdin.read()

"""Training through tf.data service: the dispatcher deals out tasks, and its workers do the rest.

Each host has a job for its own rows, and a task is one group of an epoch's files.
Tasks are numbered from 0 without end, because a finite job never ends once a worker has died with a
task in hand.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import socket
import time
import urllib.parse
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from tfinputs import hashing, plan
from tfinputs._process import log
from tfinputs._tf import plain, tf
from tfinputs.errors import ConfigError
from tfinputs.ops import draws
from tfinputs.reading.shuffle_buffer import shuffled
from tfinputs.reading.streamed import (
    Piece,
    batched,
    interleaved,
    parsed,
    training_pieces,
)
from tfinputs.share import Share
from tfinputs.sources.base import Source
from tfinputs.sources.python import Generator
from tfinputs.sources.stream_parts import Parts
from tfinputs.spec import Batch, with_lengths
from tfinputs.transform import SEEDS, Transform

_PYTHON_OPS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})
_CONVERT = "`tfinputs convert TARGET --out=DIR`"
_PATIENCE = 60.0  # Seconds for which a dispatcher may be starting. TensorFlow would wait an hour.


def check(address: str, transform: Transform) -> None:
    """Raises unless `address` is well formed and the pipeline can run on other machines."""
    _host_and_port(address)
    if reason := obstacle(transform):
        raise ConfigError(f"This pipeline cannot be sent to tf.data service. {reason}")


def obstacle(transform: Transform) -> str | None:
    """Returns why the pipeline cannot run on another machine, and the remedy; None if it can."""
    source = transform.source
    in_python = source.stream_parts() is None or isinstance(source, Generator)
    if in_python or _calls_python(transform, 0):
        return (
            f"{source} is read by Python code, which other machines do not have. "
            f"Write it as TFRecords with {_CONVERT}, and read those."
        )
    if not _calls_python(transform, len(transform.ops)):
        return None
    place = next(i for i in range(len(transform.ops)) if _calls_python(transform, i + 1))
    name = getattr(transform.ops[place], "__name__", type(transform.ops[place]).__name__)
    return (
        f"ops[{place}] ({name}) calls Python code, which other machines do not have. Write it "
        f"with TensorFlow's own ops, or move it to source.map and store the result with {_CONVERT}."
    )


def _calls_python(transform: Transform, ops: int) -> bool:
    """Returns whether decoding and the first `ops` ops put a call to Python in the graph."""
    first = dataclasses.replace(
        transform, ops=transform.ops[:ops], label=None, tpu=False, bucket_keys=()
    )

    with tf.__internal__.FuncGraph("tfinputs_service").as_default() as graph:
        stored = {
            name: tf.raw_ops.Placeholder(
                dtype=tf.as_dtype(feature.dtype), shape=[8, *feature.shape]
            )
            for name, feature in with_lengths(transform.source.stored_spec).items()
        }
        first({**stored, SEEDS: tf.raw_ops.Placeholder(dtype=tf.int64, shape=[8])})
    definition = graph.as_graph_def()
    graphs = [definition.node, *(function.node_def for function in definition.library.function)]
    return any(node.op in _PYTHON_OPS for nodes in graphs for node in nodes)


def _host_and_port(address: Any) -> tuple[str, int]:
    with contextlib.suppress(TypeError, ValueError, AttributeError):
        parts = urllib.parse.urlsplit(address if "://" in address else f"grpc://{address}")
        if parts.hostname and parts.port and not parts.path and address.split() == [address]:
            return parts.hostname, parts.port
    raise ConfigError(f"service is {address!r}; give the dispatcher's 'grpc://HOST:PORT'.")


def _wait_for(address: str) -> None:
    deadline = time.monotonic() + _PATIENCE
    for attempt in itertools.count():
        try:
            return socket.create_connection(_host_and_port(address), timeout=5).close()
        except OSError as error:
            if time.monotonic() >= deadline:
                raise ConfigError(
                    f"No tf.data service dispatcher answered at {address} in {_PATIENCE:.0f} s "
                    f"({error}). Start it, or correct `service`."
                ) from None
        if not attempt:
            log.warning("Waiting for the tf.data service dispatcher at %s.", address)
        time.sleep(0.5)


def rows(
    parts: Parts,
    pieces: Sequence[Piece],
    *,
    seed: int,
    start_step: int,
    shuffle: bool,
    cycle_length: int,
    buffer_size: int,
) -> tf.data.Dataset:
    """Returns the (unparsed row, seed) pairs of all tasks. A worker gets those of its own."""
    groups = -(-len(pieces) // cycle_length)
    # Nobody knows which rows an earlier run got, so a resumed one begins epochs of its own.
    order_key = int(hashing.fold(seed, plan.ORDER, start_step)[0])
    seeds_key = int(hashing.fold(seed, plan.TRAINING_SEEDS, start_step)[0])

    def one_task(task: tf.Tensor) -> tf.data.Dataset:
        epoch, group = task // groups, task % groups

        def seeded_chunks(part: tf.Tensor, skip: tf.Tensor, take: tf.Tensor) -> tf.data.Dataset:
            key = draws.fold(draws.fold(tf.constant(seeds_key, tf.int64), epoch), part)

            def numbered(first: tf.Tensor, chunk: Any) -> Any:
                end = first + tf.shape(tf.nest.flatten(chunk)[0], tf.int64)[0]
                return end, (chunk, draws.fold(key, tf.range(first, end)))

            return parts.blocks(part, skip, take).scan(skip, plain(numbered))

        order = draws.fold(tf.constant(order_key, tf.int64), epoch)
        rows = interleaved(
            *(pieces, seeded_chunks, parts.block_length, order),
            shuffle=shuffle,
            cycle_length=cycle_length,
            threads=cycle_length,  # The workers' cores are unknown.
            group=group,
            groups=groups,
        ).unbatch()
        return shuffled(rows, buffer_size, order + 1 + group) if shuffle else rows

    return tf.data.Dataset.range(2**62).flat_map(plain(one_task))


def training(
    address: str, source: Source, share: Share, transform: Callable[[Batch], Any], **order: Any
) -> tf.data.Dataset:
    """Returns this caller's batches from a job of its own. `order` is for `rows`."""
    parts = source.stream_parts()
    assert parts is not None

    def element(unparsed: Any, seeds: tf.Tensor) -> Any:
        return transform({**parsed(parts, unparsed), SEEDS: seeds})

    batches = batched(rows(parts, training_pieces(parts, share), **order), share.rows_per_batch)
    batches = batches.map(plain(element), num_parallel_calls=tf.data.AUTOTUNE)
    _wait_for(address)
    # Clients that name one job divide its batches, so no other host or experiment may have this
    # name. Copies of this dataset, as on ParameterServerStrategy's workers, do share the job.
    job_name = f"tfinputs-{uuid.uuid4().hex}"
    service = tf.data.experimental.service
    served = batches.apply(
        service.distribute(service.ShardingPolicy.DYNAMIC, address, job_name=job_name)
    )
    options = tf.data.Options()
    # Whole global batches, which a strategy may distribute by itself, differ between jobs too.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return served.prefetch(2 * share.batches_per_step).with_options(options)

"""Usage: tfinputs bench TARGET [--step_time=SECONDS] [--json]

Runs the input function with no model behind it, and reports examples a second, the time to the
first batch, peak memory and what each stage costs. With --step_time, it says whether an accelerator
that takes so long for a step would wait for its input.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tfinputs._process import progress
from tfinputs._tf import plain, tf
from tfinputs.cli import output, target
from tfinputs.cli.flags import JSON, Flag, Values
from tfinputs.errors import ConfigError
from tfinputs.spec import MASK

if TYPE_CHECKING:
    from tfinputs.input_fn import InputFn
    from tfinputs.pipeline import Pipeline
    from tfinputs.share import Share

_STAGE_SHARE = 0.1  # Of --seconds, for timing each stage.
_BUFFERED_BATCHES = 4  # Reading runs ahead while the first batch is awaited.

FLAGS = [
    *target.FLAGS,
    target.BATCH_SIZE_FLAG,
    Flag("seconds", "float", "How long to measure.", 5.0),
    Flag("step_time", "float", "Seconds that the accelerator takes for a step."),
    Flag("hosts", "integer", "Measure the share of one of so many.", 1, bounds=(1,)),
    JSON,
]


def run(flags: Values, arguments: Sequence[str]) -> int:
    for name in ("seconds", "step_time"):
        if (value := flags[name].value) is not None and not 0 < value < math.inf:
            raise ConfigError(f"--{name} is {value}; give a number of seconds above 0.")
    pipeline = target.from_flags(flags, arguments)
    target.hide_gpus()
    tf.constant(0)  # TensorFlow's own start is not the pipeline's time or memory.
    bare = _peak_memory()
    start = time.perf_counter()
    input_fn = target.with_batch_size(pipeline.input_fn, flags.batch_size, flags.hosts)
    report = _measure(input_fn, flags.hosts, flags.seconds, start)
    report["peak_memory_above_tensorflow_bytes"] = report["peak_memory_bytes"] - bare
    if flags.step_time:
        wait = max(1 / report["steps_per_second"] - flags.step_time, 0.0)
        report["step_time_seconds"] = flags.step_time
        report["accelerator_waits"] = wait > 0
        report["idle_fraction"] = wait / (wait + flags.step_time)
    if flags.json:
        output.show_json({"version": 1, **report})
    else:
        output.show(_as_text(report))
    return 0


def _measure(input_fn: InputFn, hosts: int, seconds: float, start: float) -> dict[str, Any]:
    from tfinputs.share import share_for

    mode = target.mode_of(input_fn)
    bucket_sizes = input_fn.buckets and input_fn.buckets.batch_sizes
    share = share_for(bucket_sizes[0] if bucket_sizes else input_fn.batch_size, shard=(0, hosts))
    dataset = input_fn(mode=mode, input_context=tf.distribute.InputContext(hosts, 0, hosts))
    batches = iter(dataset.repeat())
    next(batches)
    first_batch = time.perf_counter() - start
    sizes: list[int] = []
    varies = input_fn.buckets is not None or mode == "eval"  # Its last batch may be short.
    with progress("Measuring", None, "batches") as bar:

        def counted() -> Iterator[None]:
            for batch in batches:
                sizes.append(_rows(batch) if varies else share.rows_per_batch)
                bar.update()
                yield

        steps = batches_a_second(counted(), seconds)
    peak = _peak_memory()
    batches = None  # Stops its threads, which would slow the stages.
    stages = _stages(input_fn, share, mode, seconds * _STAGE_SHARE)
    return {
        "source": str(input_fn.source),
        "mode": mode,
        "reading": input_fn.pipeline.read,
        "batch_size": share.global_batch,
        "hosts": hosts,
        "examples_measured": sum(sizes),
        "examples_per_second": steps * sum(sizes) / len(sizes),
        "steps_per_second": steps,
        "first_batch_seconds": first_batch,
        "peak_memory_bytes": peak,
        "stage_seconds_per_batch": stages,
        "slowest_stage": max(stages, key=stages.__getitem__),
    }


def _rows(batch: Any) -> int:
    return tf.nest.flatten(batch)[0].shape[0]


def batches_a_second(batches: Iterator[Any], seconds: float) -> float:
    """Returns the pace of an endless iterator, once what it had buffered is gone."""
    for _ in range(_BUFFERED_BATCHES):
        next(batches)
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds or not count:
        next(batches)
        count += 1
    return count / elapsed


def _peak_memory() -> int:
    # On Linux, getrusage also counts the peak of whatever program started this one.
    with contextlib.suppress(OSError, IndexError), open("/proc/self/status") as status:
        return int(status.read().split("VmHWM:")[1].split()[0]) * 1024
    import resource  # Not at the top: Windows lacks it, and another module says so.

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _stages(input_fn: InputFn, share: Share, mode: str, seconds: float) -> dict[str, float]:
    """Returns the seconds that each stage takes for a batch when it runs alone, on real input."""
    from tfinputs.transform import SEEDS

    pipeline = input_fn.pipeline
    transform = dataclasses.replace(pipeline.transform(mode == "train", tpu=False), label=None)
    costs, together = {}, 1

    def timed(stage: Callable[..., Any], given: Any) -> tuple[float, Any]:
        # Inside a dataset, as in the pipeline: a call from Python would cost more than most ops.
        results = tf.data.Dataset.from_tensors(given).repeat().map(plain(stage))
        return _seconds_each(results, seconds) / together, next(iter(results))

    if pipeline.streams:
        stream = pipeline.stream(transform.source, share, mode, 0)
        costs["read"] = _seconds_each(stream.batches.repeat(), seconds)
        costs["parse"], stored = timed(stream.stored, next(iter(stream.batches)))
    else:
        batches, together = _indexed(pipeline, share, mode)
        costs["read"] = _seconds_each(batches.repeat(), seconds)
        group = batches.rebatch(together * share.rows_per_batch) if together > 1 else batches
        stored = next(iter(group))
    decode = dataclasses.replace(transform, ops=())
    if transform.source.decodes:
        costs["decode"] = timed(decode, stored)[0]
    decoded = {name: value for name, value in decode(stored).items() if name != MASK}
    # Ever more of the ops are timed together, since each may need what the ones before it noted.
    before = 0.0
    for place, op in enumerate(input_fn.ops):
        so_far = dataclasses.replace(transform, ops=transform.ops[: place + 1])

        def apply(batch: Any, so_far: Any = so_far) -> Any:
            # A job does not know the sizes of the axes that vary, though this one batch has them.
            for name, feature in transform.source.spec.items():
                shape = [batch[name].shape[0], *feature.shape]
                batch = {**batch, name: tf.compat.v1.placeholder_with_default(batch[name], shape)}
            return dict(so_far.after_decoding(batch, stored[SEEDS], None))

        total = max(timed(apply, decoded)[0], before)
        costs[f"op {place}: {getattr(op, '__name__', type(op).__name__)}"] = total - before
        before = total
    return costs


def _indexed(pipeline: Pipeline, share: Share, mode: str) -> tuple[tf.data.Dataset, int]:
    """Returns the batches as a job reads them, and how many of them go through the ops as one."""
    transform, rows = pipeline.transform(mode == "train", tpu=False), []
    reader = pipeline.reader(transform.source, share, mode, 0)
    traced = transform.trace(share.rows_per_batch)

    def noting_rows(stored: Any) -> Any:
        rows.append(_rows(stored))
        return stored

    if mode == "train" and traced.row_wise:
        batches = reader.transformed_together(noting_rows, traced.row_bytes)
        if batches is not None:
            return batches, rows[0] // share.rows_per_batch
    return reader.dataset(), 1


def _seconds_each(dataset: tf.data.Dataset, seconds: float) -> float:
    """Returns the time for one element of an endless dataset, taken in ever longer runs."""
    count, options = tf.Variable(1, dtype=tf.int64), tf.data.Options()
    options.threading.max_intra_op_parallelism = 1
    elements = iter(dataset.with_options(options))

    @tf.function(autograph=False)
    def take() -> Any:
        def step(done: tf.Tensor) -> list[tf.Tensor]:
            with tf.control_dependencies(tf.nest.flatten(elements.get_next())):
                return [done + 1]

        return tf.while_loop(lambda done: done < count, step, [tf.constant(0, tf.int64)])

    take()
    total, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds or not total:
        total += int(take()[0])
        count.assign(total)
    return elapsed / total


def _as_text(report: dict[str, Any]) -> str:
    share = f" for one of {report['hosts']} hosts" if report["hosts"] > 1 else ""
    above = output.size(report["peak_memory_above_tensorflow_bytes"])
    steps = f"{report['steps_per_second']:,.1f} steps a second"
    rows = [
        ("Examples a second", f"{report['examples_per_second']:,.0f}{share} ({steps})"),
        ("First batch", f"{report['first_batch_seconds']:.2f} s, opening the data included"),
        ("Peak memory", f"{output.size(report['peak_memory_bytes'])} ({above} above TensorFlow)"),
        ("Slowest stage", report["slowest_stage"]),
    ]
    if "step_time_seconds" in report:
        margin = report["steps_per_second"] * report["step_time_seconds"]
        verdict = f"would not wait: the input is {margin:,.1f} times as fast as needed"
        if report["accelerator_waits"]:
            verdict = f"would wait {report['idle_fraction']:.0%} of the time"
        rows.append(("Accelerator", verdict))
    costs = report["stage_seconds_per_batch"]
    stages = [
        (name, f"{cost * 1000:9.3f} ms", f"{cost / sum(costs.values()):4.0%}")
        for name, cost in costs.items()
    ]
    title = f"{report['source']}: {report['mode']}, {report['reading']}"
    return (
        f"{output.printable(title)}, batch {report['batch_size']}\n"
        f"{output.table(rows)}\n\nEach stage alone, for one batch\n{output.table(stages)}"
    )

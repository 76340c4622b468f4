"""Runs an input function with no model behind it, and says what would make it faster."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from tfinputs import remedies
from tfinputs._process import progress
from tfinputs._tf import tf
from tfinputs.account import Account
from tfinputs.callers import share_of, usual_mode
from tfinputs.errors import ConfigError, Error, check_int
from tfinputs.input_fn import InputFn

_BUFFERED_BATCHES = 4  # Reading runs ahead while the first batch is awaited.
_TRIAL_SHARE = 0.4  # Of `seconds`, for each remedy.
_LEAST_GAIN = 1.15  # Less is within the noise of so short a run.


@dataclasses.dataclass(frozen=True)
class Remedy:
    advice: str
    gain: float  # The rate with it, over the rate without.
    examples: int  # That it was measured on.


@dataclasses.dataclass(frozen=True)
class Report:
    """What `bench` measured. Printing it gives the command's text, and `--json` has its fields."""

    source: str
    mode: str
    reading: str
    batch_size: int
    hosts: int
    examples_measured: int
    examples_per_second: float
    steps_per_second: float
    first_batch_seconds: float
    peak_memory_bytes: int
    peak_memory_above_tensorflow_bytes: int
    stage_seconds_per_batch: dict[str, float]
    slowest_stage: str
    remedies: list[Remedy]  # Best first.
    notes: list[str]
    account: Account
    step_time_seconds: float | None = None
    accelerator_waits: bool | None = None
    idle_fraction: float | None = None

    def __str__(self) -> str:
        share = f" for one of {self.hosts} hosts" if self.hosts > 1 else ""
        peak, above = self.peak_memory_bytes / 1e6, self.peak_memory_above_tensorflow_bytes / 1e6
        steps = f"{self.steps_per_second:,.1f} steps a second"
        lines = [
            f"{self.source}: {self.mode}, {self.reading}, batch {self.batch_size}",
            f"  Examples a second  {self.examples_per_second:,.0f}{share} ({steps})",
            f"  First batch        {self.first_batch_seconds:.2f} s",
            f"  Peak memory        {peak:,.0f} MB ({above:,.0f} MB above TensorFlow)",
            f"  Slowest stage      {self.slowest_stage}",
        ]
        if self.accelerator_waits:
            lines.append(f"  Accelerator        would wait {self.idle_fraction:.0%} of the time")
        elif self.step_time_seconds:
            margin = f"{self.steps_per_second * self.step_time_seconds:,.1f} times"
            lines.append(f"  Accelerator        would not wait: the input is {margin} as fast")
        gains = [f"{r.gain:.1f}x on {r.examples:,} examples: {r.advice}" for r in self.remedies]
        return "\n".join([*lines, "", str(self.account), "", *gains, *self.notes]).rstrip()


def bench(
    input_fn: InputFn, *, seconds: float = 5.0, step_time: float | None = None, hosts: int = 1
) -> Report:
    """Measures `input_fn` for `seconds`, and then each remedy for its slowest stage.

    Args:
        input_fn: It runs in training mode, unless it has `training=False`.
        seconds: How long to measure.
        step_time: The seconds that the accelerator takes for a step. If it would not wait, no
            remedy is tried.
        hosts: Measures the share of one of so many.
    """
    if not isinstance(input_fn, InputFn):
        raise ConfigError(f"input_fn is {input_fn!r:.80}; give a tfinputs.InputFn.")
    check_seconds({"seconds": seconds, "step_time": step_time})
    return report(input_fn, seconds, step_time, check_int("hosts", hosts), starting_point())


def check_seconds(arguments: dict[str, float | None]) -> None:
    for name, value in arguments.items():
        if value is not None and not 0 < value < math.inf:
            raise ConfigError(f"{name} is {value}; give a number of seconds above 0.")


def starting_point() -> tuple[float, int]:
    """Returns the time and the peak memory, once TensorFlow's own start is behind them."""
    tf.constant(0)
    return time.perf_counter(), _peak_memory()


def report(
    fn: InputFn, seconds: float, step_time: float | None, hosts: int, start: tuple[float, int]
) -> Report:
    with progress("Measuring", None, "batches") as bar:
        run, peak = _run(fn, hosts, seconds, bar), _peak_memory()
    wait = max(1 / run.steps_per_second - (step_time or 0), 0)
    idle = wait / (wait + (step_time or 0))
    slowest, found, tried = run.account.slowest or "", [], []
    # A sample is as large as the job gets through in a trial, as preparing it costs about that.
    rows = int(run.examples_per_second * seconds * _TRIAL_SHARE)
    for advice, build in remedies.for_stage(fn, slowest, hosts, rows) if wait else ():
        with contextlib.suppress(Error), build() as changed:  # It may not suit this pipeline.
            rate = _run(changed, hosts, seconds * _TRIAL_SHARE).examples_per_second
            tried.append(advice)
            if (gain := rate / run.examples_per_second) >= _LEAST_GAIN:
                found.append(Remedy(advice, gain, len(changed.source)))
    notes = remedies.notes(fn)
    if wait and not found:
        notes.append(remedies.otherwise(slowest, tried))
    return Report(
        source=str(fn.source),
        mode=usual_mode(fn),
        reading=fn.pipeline.read,
        batch_size=share_of(fn).global_batch,
        hosts=hosts,
        examples_measured=run.examples,
        examples_per_second=run.examples_per_second,
        steps_per_second=run.steps_per_second,
        first_batch_seconds=run.first_batch - start[0],
        peak_memory_bytes=peak,
        peak_memory_above_tensorflow_bytes=peak - start[1],
        stage_seconds_per_batch={name: s / run.batches for name, s in run.account.seconds.items()},
        slowest_stage=slowest,
        remedies=sorted(found, key=lambda remedy: -remedy.gain),
        notes=notes,
        account=dataclasses.replace(run.account, waited=idle),
        step_time_seconds=step_time,
        accelerator_waits=step_time and wait > 0,  # type: ignore[arg-type]
        idle_fraction=step_time and idle,
    )


class _Run(NamedTuple):
    first_batch: float  # The clock at its arrival.
    batches: int
    examples: int
    steps_per_second: float
    examples_per_second: float
    account: Account


def _run(fn: InputFn, hosts: int, seconds: float, bar: Any = None) -> _Run:
    sizes: list[int] = []
    totals: dict[str, float] = {}

    def passes() -> Iterator[None]:
        while True:  # An evaluation ends, and is repeated.
            with fn.numpy(shard=(0, hosts), mode=usual_mode(fn)) as batches:
                try:
                    for batch in batches:
                        sizes.append(len(tf.nest.flatten(batch)[0]))
                        if bar is not None:
                            bar.update()
                        yield
                finally:
                    for name, spent in batches.account().seconds.items():
                        totals[name] = totals.get(name, 0) + spent

    with contextlib.closing(passes()) as batches:  # type: ignore[type-var]
        next(batches)
        first = time.perf_counter()
        steps = batches_a_second(batches, seconds)
    rate = steps * sum(sizes) / len(sizes)
    return _Run(first, len(sizes), sum(sizes), steps, rate, Account(1.0, totals))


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

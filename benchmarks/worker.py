"""One contender's process. It answers each line on stdin, a number of seconds, with measures."""

from __future__ import annotations

import importlib
import json
import os
import pathlib
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import psutil

from benchmarks.harness import Checker, Contender, Workload

_CHECK_SECONDS = 3.0


def _rows(batch: Any) -> int:
    while isinstance(batch, (tuple, list, Mapping)):
        batch = next(iter(batch.values())) if isinstance(batch, Mapping) else batch[0]
    return len(batch)


def _as_numpy(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return {name: _as_numpy(value) for name, value in batch.items()}
    if isinstance(batch, (tuple, list)):
        return tuple(map(_as_numpy, batch))
    return np.asarray(batch) if hasattr(batch, "__array__") else batch


def _megabytes(field: str) -> float:
    status = pathlib.Path("/proc/self/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) * 1024 / 1e6


class _Meter:
    """CPU time and peak memory from now on, worker processes included."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        pathlib.Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
        self._memory = _megabytes("VmRSS")

    def cpu(self) -> float:
        workers = self._process.children(recursive=True)
        return time.process_time() + sum(sum(worker.cpu_times()[:2]) for worker in workers)

    def memory(self) -> float:
        workers = self._process.children(recursive=True)
        own = _megabytes("VmHWM") - self._memory
        return own + sum(worker.memory_full_info().uss for worker in workers) / 1e6


def _check(checker: Checker, batch: Any, batches: Iterator[Any]) -> int:
    """Checks batches until the checker has enough or time is up; returns how many examples."""
    rows, deadline = 0, time.perf_counter() + _CHECK_SECONDS
    while True:
        rows += _rows(batch)
        if checker(_as_numpy(batch)) or time.perf_counter() > deadline:
            return rows
        batch = next(batches)


def _timed(batches: Iterator[Any], seconds: float, meter: _Meter) -> dict[str, float]:
    rows, cpu, start = 0, meter.cpu(), time.perf_counter()
    for batch in batches:
        rows += _rows(batch)
        if time.perf_counter() - start >= seconds:
            break
    elapsed = time.perf_counter() - start
    return {"examples": rows, "seconds": elapsed, "cpu": meter.cpu() - cpu}


def serve(workload: Workload, contender: Contender, folder: pathlib.Path, answers: Any) -> None:
    def answer(**measures: float) -> None:
        print(json.dumps({**measures, "memory": meter.memory()}), file=answers, flush=True)

    for module in contender.imports:
        importlib.import_module(module)
    checker = workload.checker(folder) if contender.check else None
    meter = _Meter()
    cpu, start = meter.cpu(), time.perf_counter()
    batches = iter(contender.batches(folder))
    batch = next(batches)
    first = time.perf_counter() - start
    if workload.once:
        rows, seconds = _rows(batch), first
        for later in batches:  # Timed to the last batch: ending waits for reads under way.
            rows, seconds = rows + _rows(later), time.perf_counter() - start
        cpu = meter.cpu() - cpu
        if checker:
            checker(_as_numpy(batch))
        checked = _rows(batch) if checker else 0
        answer(
            first=first,
            examples=rows,
            seconds=seconds,
            cpu=cpu,
            checked=checked,
            **workload.extra(),
        )
        return
    answer(first=first, checked=_check(checker, batch, batches) if checker else 0)
    for line in sys.stdin:
        answer(**_timed(batches, float(line), meter), **workload.extra())


if __name__ == "__main__":
    module_name, workload_name, contender_name, data = sys.argv[1:]
    pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints must not mix with the answers.
    found = next(
        w for w in importlib.import_module(module_name).WORKLOADS if w.name == workload_name
    )
    chosen = next(c for c in found.contenders if c.name == contender_name)
    serve(found, chosen, pathlib.Path(data), pipe)

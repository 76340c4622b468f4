"""Memory against the number of threads."""

from __future__ import annotations

import pathlib
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.formats import common
from benchmarks.harness import Checker, Contender, Limit, Ratio, Workload, made

ROWS, BATCH = 4000, 64  # 600 MB, which is beyond the default budget.
BATCH_MB = BATCH * 224 * 224 * 3 * 4 / 1e6


def _prepare(folder: pathlib.Path) -> pathlib.Path:
    def write(path: pathlib.Path) -> None:
        np.save(path, np.random.default_rng(0).integers(256, size=(ROWS, 224, 224, 3), dtype="u1"))

    return made(folder / "photographs.npy", write)


def _on(threads: int) -> Callable[[pathlib.Path], Any]:
    def batches(folder: pathlib.Path) -> Any:
        import tfinputs

        source = tfinputs.Arrays(_prepare(folder), resources=tfinputs.Resources(threads=threads))
        ops = [tfinputs.ops.RandomFlip("data"), tfinputs.ops.Rescale("data", 0.0, 1.0)]
        return tfinputs.InputFn(source, batch_size=BATCH, training=True, ops=ops).numpy()

    return batches


def _checker(folder: pathlib.Path) -> Checker:
    def check(batch: Any) -> bool:
        images = batch["data"]
        if images.shape != (BATCH, 224, 224, 3) or not 0.49 < images.mean() < 0.51:
            raise AssertionError("The batch is not of the stored noise, scaled to 0 to 1.")
        return True

    return check


WORKLOADS = [
    Workload(
        "threads-memory",
        "Batches of 64 x 224 x 224 x 3, flipped and as float32, on more and more threads",
        _prepare,
        [Contender(f"{n} threads", _on(n), common.OURS) for n in (2, 16, 48)],
        checker=_checker,
        targets=[
            Ratio(1 / 1.5, ["2 threads"], "48 threads", measure="memory"),
            Limit("memory", most=537 + 4 * BATCH_MB, of="48 threads"),
        ],
    )
]

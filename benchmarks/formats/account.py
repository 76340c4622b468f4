"""What the running account costs, on small batches, where it weighs most."""

from __future__ import annotations

import functools
import pathlib
from typing import Any

from benchmarks import data
from benchmarks.formats import common, tfrecord
from benchmarks.harness import Contender, Ratio, Workload


def _batches(read: str, counted: bool, folder: pathlib.Path) -> Any:
    import tfinputs
    from tfinputs.pipeline import Pipeline

    if not counted:
        Pipeline.new_meter = lambda self: None
    resources = tfinputs.Resources(memory=common.SMALL_MEMORY)
    records = data.fashion_records(folder)
    return tfrecord.ours(records, tfrecord.FASHION, common.BATCH, resources, read=read)


WORKLOADS = [
    Workload(
        "account",
        "The running account, on 784-byte records",
        data.fashion_records,
        [
            Contender(
                read + ("" if counted else ", no account"),
                functools.partial(_batches, read, counted),
                common.OURS,
            )
            for read in ("indexed", "streamed")
            for counted in (True, False)
        ],
        checker=common.fashion_checker,
        targets=[Ratio(0.98, [f"{read}, no account"], read) for read in ("indexed", "streamed")],
    )
]

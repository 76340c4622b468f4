"""Checks of the pipeline against where it will run: a TPU, many hosts, remote workers."""

from __future__ import annotations

import dataclasses

from tfinputs.callers import usual_mode
from tfinputs.checks.report import JobFacts, Report, counted
from tfinputs.errors import ConfigError, Error
from tfinputs.input_fn import InputFn
from tfinputs.reading import service
from tfinputs.spec import Batch


def tpu(input_fn: InputFn, report: Report) -> None:
    """Reports every feature that a TPU refuses, where InputFn would stop at the first."""
    if input_fn.pad is False and input_fn.training is not True:
        report.add("tpu", "A TPU needs batches of one size.", "Leave pad = false out.")
    strict = input_fn.pipeline.transform(input_fn.training is not False, tpu=True)

    def try_each(decoded: Batch, batch: Batch) -> Batch:
        for name, value in batch.items():
            try:
                strict.for_tpu(name, value)
            except ConfigError as error:
                report.add_error("tpu", error)
        return batch

    dataclasses.replace(strict, tpu=False, guard=try_each).trace(8)


def remote(input_fn: InputFn, report: Report) -> None:
    obstacle = service.obstacle(input_fn.pipeline.transform(True, tpu=False))
    if obstacle is not None:
        report.add_error("remote", obstacle)
        return
    try:
        InputFn(
            input_fn.source,
            read="streamed",
            buckets=input_fn.buckets,
            shuffle=input_fn.shuffle,
            on_error=input_fn.on_error,
        )
    except ConfigError as error:
        report.add(
            "remote",
            f"{str(error).partition('. ')[0]}, and remote workers can only stream.",
            "Do without it, or prepare the data beforehand with `tfinputs convert`.",
        )


def hosts(input_fn: InputFn, job: JobFacts, report: Report) -> None:
    source = input_fn.source
    parts = source.stream_parts() if input_fn.pipeline.streams or job.remote else None
    files = 0 if parts is None else sum(size > 0 for size in parts.sizes)
    if input_fn.training is not False and 0 < files < job.hosts:
        otherwise = "" if job.remote else ', or set read = "indexed"'
        report.add(
            "hosts",
            f"{job.hosts} hosts would stream from {counted(files, 'shard')}, so in each epoch most "
            "would read past other hosts' records to reach their own.",
            f"Write more shards with `tfinputs convert TARGET --out=DIR --shards={job.hosts}`"
            f"{otherwise}.",
        )
    try:
        input_fn.numpy(shard=(job.hosts - 1, job.hosts), mode=usual_mode(input_fn))
    except Error as error:
        report.add_error("hosts", error)

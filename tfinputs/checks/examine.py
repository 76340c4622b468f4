"""Runs all checks on one pipeline, reading its data once."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

from tfinputs import unlabelled
from tfinputs.callers import usual_mode
from tfinputs.checks import machines, overlap, shuffle, unseen, unwritten, values
from tfinputs.checks.labels import label_names
from tfinputs.checks.report import CHECKS, JobFacts, Report
from tfinputs.checks.scan import Scan
from tfinputs.errors import DamageError, DataError, Error
from tfinputs.input_fn import InputFn
from tfinputs.sources.base import Source, require_feature
from tfinputs.transform import Transform, names

_TRIAL_STEPS = 2
_OF_THE_SCAN = ("damage", "schema", "images", "nan", "labels", "overlap")
_OF_THE_INPUT_FN = ("pipeline", "shuffle", "hosts", "tpu", "remote")


def examine(
    get_source: Callable[[], Source],
    get_input_fn: Callable[[], InputFn],
    job: JobFacts,
    get_evaluation: Callable[[], Source] | None = None,
) -> Report:
    """Returns all that is wrong. The parts come as functions, since making one can fail too."""
    report = Report()
    if job.hosts == 1:
        report.skip("give --hosts", "hosts")
    if get_evaluation is None:
        report.skip("give --eval", "overlap")
    source = _opened(get_source, report)
    if source is None:
        report.skip("the data cannot be opened", *CHECKS)
        return report
    evaluation = None if get_evaluation is None else _opened(get_evaluation, report)
    input_fn, refusal = None, None
    try:
        with unseen.noting_warnings(report):
            input_fn = get_input_fn()
        job = dataclasses.replace(job, allow_unlabelled=input_fn.allow_unlabelled)
    except Error as error:
        refusal = error
        report.skip("the input function cannot be made", *_OF_THE_INPUT_FN)
    try:
        columns = _scan(source, input_fn, evaluation, job, report)
    except DataError as error:  # Compressed shards are counted, and so checked, before any is read.
        report.add_error("open", error)
        report.skip("the error stops the scan", *CHECKS[1:])
        return report
    if input_fn is not None:
        _try_out(input_fn, columns, job, report)
    elif refusal is not None and not (isinstance(refusal, DamageError) and report.has("damage")):
        report.add_error("pipeline", refusal)
    return report


def _opened(get: Callable[[], Source], report: Report) -> Source | None:
    """Returns a source, or reports what prevents it."""
    try:
        with unseen.noting_warnings(report):
            return get()
    except Error as error:
        report.add_error("open", error)
        return None


def _transform(
    input_fn: InputFn | None, source: Source, job: JobFacts, *, training: bool = True
) -> Transform | None:
    """Returns the job's transform for `source` itself, with no op moved into the reading."""
    if input_fn is None:
        return None
    own = input_fn.pipeline.transform(training and input_fn.training is not False, tpu=False)
    source, tpu = source.for_evaluation(), job.tpu or bool(input_fn.tpu)
    # `values` finds a missing label by its name in the source, and so not one that an op renames.
    renamed = [name for name in names(input_fn.label or ()) if name not in source.spec]
    guard = None if job.allow_unlabelled else unlabelled.guard(source, renamed)
    return dataclasses.replace(own, source=source, ops=input_fn.ops, tpu=tpu, guard=guard)


def _scan(
    source: Source,
    input_fn: InputFn | None,
    evaluation: Source | None,
    job: JobFacts,
    report: Report,
) -> shuffle.Columns:
    if job.label is not None and not getattr(input_fn, "ops", ()):
        require_feature(source, job.label, "--label")
    labels = label_names(source, job.label or getattr(input_fn, "label", None))

    def watch(data: Source, transform: Any, what: str, judge: Any, *watchers: Any) -> None:
        scan = Scan(data.for_evaluation(), transform, report, what)
        for rows in scan:
            for watcher in filter(None, (judge, *watchers)):
                watcher.see(rows)
        if judge:
            judge.conclude(report)
        if not scan.whole:
            report.skip("the scan gave up early", *_OF_THE_SCAN)
        unwritten.report(data, report)

    content = (
        overlap.content_names(source.spec, evaluation.spec, labels)
        if evaluation is not None
        else []
    )
    if not content:
        report.skip("no evaluation data with the same features", "overlap")
    columns, trained = shuffle.Columns(source, labels), overlap.Digests(source.spec, content)
    measured = input_fn is not None and shuffle.needs_measuring(input_fn)
    judge, transform = values.Values(source, labels, job, ""), _transform(input_fn, source, job)
    watch(source, transform, str(source), judge, measured and columns, content and trained)
    unseen.of_source(source, report)
    if evaluation is not None:
        alike = overlap.compare_specs(source.spec, evaluation.spec, report)
        overlap.compare_classes(source, evaluation, report)
        evaluated = overlap.Digests(evaluation.spec, content)
        what = f"the evaluation data, {evaluation},"
        transform = _transform(input_fn, evaluation, job, training=False) if alike else None
        judge = values.Values(source, labels, job, " of the evaluation data")
        watch(evaluation, transform, what, alike and judge, content and evaluated)
        overlap.compare(trained, evaluated, report)
        overlap.compare_parts(source, evaluation, report)
    if not report.saw_images:
        report.skip("no feature holds image files", "images")
    return columns


def _try_out(input_fn: InputFn, columns: shuffle.Columns, job: JobFacts, report: Report) -> None:
    """Makes the checks that need the input function, and takes its first steps."""
    if job.tpu or input_fn.tpu:
        machines.tpu(input_fn, report)
    else:
        report.skip("give --tpu", "tpu")
    if job.remote or input_fn.service:
        machines.remote(input_fn, report)
    else:
        report.skip("give --remote", "remote")
    if input_fn.service:
        report.skip("it would send work to the tf.data service", "pipeline", "shuffle", "hosts")
        return
    if job.hosts > 1:
        machines.hosts(input_fn, job, report)
    if report.has("damage", "schema", "pipeline") or report.saw_bad_images:
        report.skip("some examples cannot be read", "pipeline", "shuffle")
        return
    if report.has("labels"):  # Or the first steps would report the missing ones again.
        input_fn = dataclasses.replace(input_fn, allow_unlabelled=True)
    try:
        batches = input_fn.numpy(shard=(0, 1), mode=usual_mode(input_fn))
        list(itertools.islice(batches, _TRIAL_STEPS))
    except Error as error:
        report.add_error("pipeline", error)
        report.skip("the input function fails", "shuffle")
        return
    if input_fn.training is False:
        report.skip("evaluation is not shuffled", "shuffle")
    elif shuffle.needs_measuring(input_fn):
        shuffle.measure(input_fn, columns, report)

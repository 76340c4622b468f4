"""Usage: tfinputs check TARGET [--eval=TARGET] [--tpu] [--hosts=N] [--remote] [--num_classes=N]

Reads every example, tries the input function, and says whether a job would work and be right. Each
finding comes with a remedy, and the exit status is 1 if there is any. It also says what it did not
look at.
"""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Sequence
from typing import Any

from tfinputs.checks.report import CHECKS, JobFacts, Report, counted
from tfinputs.cli import output, target
from tfinputs.cli.flags import JSON, Flag, Values
from tfinputs.config.loading import Config

FLAGS = [
    *target.FLAGS,
    target.BATCH_SIZE_FLAG,
    Flag("eval", "string", "The evaluation data, as a TARGET: is any of it in the training data?"),
    Flag("eval_split", "string", "The evaluation data's split. Without --eval, a split of TARGET."),
    Flag("eval_set", "multi_string", "Like --set, for --eval or else for a copy of TARGET", []),
    Flag("label", "string", "The feature with the class. Default: the config's or the data's."),
    Flag("num_classes", "integer", "Labels must be below this. Default: the data's.", bounds=(1,)),
    Flag("hosts", "integer", "How many hosts will read.", 1, bounds=(1,)),
    Flag("tpu", "bool", "The batches must suit a TPU.", False),
    Flag("remote", "bool", "The pipeline must run on remote workers or tf.data service.", False),
    JSON,
]


def run(flags: Values, arguments: Sequence[str]) -> int:
    pipeline = target.from_flags(flags, arguments)
    evaluation = _evaluation(flags, arguments)
    from tfinputs.checks.examine import examine

    target.hide_gpus()
    job = JobFacts(
        hosts=flags.hosts,
        tpu=flags.tpu,
        remote=flags.remote,
        label=flags.label,
        num_classes=flags.num_classes,
    )
    report = examine(
        lambda: pipeline.source,
        lambda: target.with_batch_size(pipeline.input_fn, flags.batch_size, job.hosts),
        job,
        None if evaluation is None else lambda: evaluation.source,
    )
    if flags.json:
        output.show_json({"version": 1, **_as_json(report)})
    else:
        output.show(_as_text(report))
    return 1 if report.findings else 0


def failure_json(message: str) -> dict[str, Any]:
    """Returns the report of a run that an error has ended."""
    report = Report()
    report.add_error("open", message)
    report.skip("an error ended the command", *CHECKS)
    return _as_json(report)


def _as_json(report: Report) -> dict[str, Any]:
    statuses = {check: report.status(check) for check in CHECKS}
    return {
        "passed": not report.findings,
        "examples_scanned": report.examples,
        "checks": statuses,
        "findings": [dataclasses.asdict(finding) for finding in report.findings],
        "not_checked": {c: why for c, why in report.unchecked.items() if statuses[c] != "failed"},
        "not_looked_at": list(dict.fromkeys(report.unseen)),
    }


def _evaluation(flags: Values, arguments: Sequence[str]) -> Config | None:
    if flags.eval is None and flags.eval_split is None and not flags.eval_set:
        return None
    given = target.source_flags(flags)
    if flags.eval is None:
        words, settings = arguments, [*flags.set, *flags.eval_set]
    else:
        words, settings = [flags.eval], flags.eval_set
        given = {} if target.is_config(words) else given
        given.pop("split", None)
    if flags.eval_split is not None:
        given["split"] = flags.eval_split
    return target.resolve(words, given, settings)


def _as_text(report: Report) -> str:
    rows = []
    for check in CHECKS:
        status = report.status(check)
        reason = f" ({report.unchecked[check]})" if status == "not checked" else ""
        rows.append((check, "FAILED" if status == "failed" else status + reason))
    paragraphs = [output.table(rows)]
    if report.unseen:
        notes = (_folded(note, "  - ") for note in dict.fromkeys(report.unseen))
        paragraphs.append("\n".join(["Not looked at:", *notes]))
    for finding in report.findings:
        paragraphs.append(
            f"{_folded(f'{finding.check}: {finding.problem}', '')}\n"
            f"{_folded(f'Remedy: {finding.remedy}', '  ')}"
        )
    verdict = f"FAIL: {counted(len(report.findings), 'finding')}" if report.findings else "PASS"
    return "\n\n".join([*paragraphs, f"{verdict} ({counted(report.examples)} scanned)"])


def _folded(text: str, indent: str) -> str:
    return textwrap.fill(
        output.printable(text),
        100,
        initial_indent=indent,
        subsequent_indent=" " * max(len(indent), 2),
        break_long_words=False,  # Paths stay whole, to be copied.
        break_on_hyphens=False,
    )

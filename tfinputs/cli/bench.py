"""Usage: tfinputs bench TARGET [--step_time=SECONDS] [--json]

Runs the input function with no model behind it, and reports examples a second, the time to the
first batch, peak memory and what each stage costs. It then measures the remedies for the slowest
stage. With --step_time, it says whether an accelerator that takes so long for a step would wait.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tfinputs import timing
from tfinputs.cli import output, target
from tfinputs.cli.flags import JSON, Flag, Values

FLAGS = [
    *target.FLAGS,
    target.BATCH_SIZE_FLAG,
    Flag("seconds", "float", "How long to measure.", 5.0),
    Flag("step_time", "float", "Seconds that the accelerator takes for a step."),
    Flag("hosts", "integer", "Measure the share of one of so many.", 1, bounds=(1,)),
    JSON,
]


def run(flags: Values, arguments: Sequence[str]) -> int:
    timing.check_seconds({"--seconds": flags.seconds, "--step_time": flags.step_time})
    pipeline = target.from_flags(flags, arguments)
    target.hide_gpus()
    start = timing.starting_point()  # The first batch's time includes opening the data.
    input_fn = target.with_batch_size(pipeline.input_fn, flags.batch_size, flags.hosts)
    report = timing.report(input_fn, flags.seconds, flags.step_time, flags.hosts, start)
    if flags.json:
        fields = {n: v for n, v in dataclasses.asdict(report).items() if v is not None}
        output.show_json({"version": 1, **fields})
    else:
        output.show(str(dataclasses.replace(report, source=output.printable(report.source))))
    return 0

"""Runs tasks on Apache Beam. They are the ones that local processes run, so the files are too."""

from __future__ import annotations

import importlib.util
import shlex
from collections.abc import Sequence
from typing import Any

from tfinputs.conversion.jobs import Job, Task
from tfinputs.errors import ConfigError, DataError, Error


def options_of(words: Any) -> Any:
    """Returns Beam's pipeline options for a command line, whole or in words."""
    if importlib.util.find_spec("apache_beam") is None:
        raise Error(
            "beam_options needs Apache Beam. In the tfinputs checkout, run "
            "`pip install '.[beam]'`; or leave the options out, to convert on local processes."
        )
    from apache_beam.options import pipeline_options

    try:
        words = shlex.split(words) if isinstance(words, str) else list(words)
        if not all(isinstance(word, str) for word in words):
            raise TypeError
        options = pipeline_options.PipelineOptions(words)
        standard = options.view_as(pipeline_options.StandardOptions)
    except (TypeError, ValueError, SystemExit):
        raise ConfigError(
            f"beam_options is {words!r}; give Beam's flags, as in ['--runner=FnApiRunner']."
        ) from None
    standard.runner = standard.runner or "FnApiRunner"  # Beam's own default downloads a program.
    return options


def run(jobs: Sequence[Job], tasks: Sequence[Task], options: Any) -> None:
    import apache_beam as beam

    try:
        with beam.Pipeline(options=options) as pipeline:
            # Reshuffled, or a runner may keep all the tasks on one worker.
            spread = pipeline | beam.Create(tasks) | beam.Reshuffle()
            spread | "Write" >> beam.Map(lambda task: jobs[task[0]].run(task[1]))
    except Error:
        raise
    except Exception as error:
        cause = (str(error).strip().splitlines() or [repr(error)])[-1]
        raise DataError(f"The Beam pipeline failed: {cause}") from error

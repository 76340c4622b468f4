"""Reports rows that were never written, and so read as the fill value."""

from __future__ import annotations

import itertools

from tfinputs.checks.report import Report
from tfinputs.errors import DataError
from tfinputs.sources.base import Source
from tfinputs.sources.wrapper import leaves

_CHECK = "unwritten"


def report(source: Source, report: Report) -> None:
    """Adds a finding for each file under `source` that has rows which were never written."""
    try:
        able = [found for leaf in leaves(source) if (found := leaf.unwritten_rows()) is not None]
        if not able:
            report.skip("the data is not HDF5, or allow_unwritten is set", _CHECK)
        for first, problem in dict.fromkeys(itertools.chain(*able)):
            report.add(
                _CHECK,
                f"{problem}; such rows read as the fill value.",
                f"Finish writing the file from row {first}. If the rows are meant so, or you leave "
                "them out with source.select, pass allow_unwritten=True.",
            )
    except DataError:  # The scan reports what cannot be read.
        report.skip("some rows cannot be read", _CHECK)

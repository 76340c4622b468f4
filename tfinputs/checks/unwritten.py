"""Reports rows that were never written, and so read as the fill value."""

from __future__ import annotations

from typing import Any

from tfinputs.checks.report import Report
from tfinputs.errors import DataError
from tfinputs.sources.base import Source
from tfinputs.sources.wrapper import leaves

_CHECK = "unwritten"


def report(source: Source, report: Report) -> None:
    """Adds a finding for each file under `source` that has rows which were never written."""
    able: list[Any] = [leaf for leaf in leaves(source) if hasattr(leaf, "unwritten_rows")]
    if not (sources := [leaf for leaf in able if not leaf.allow_unwritten]):
        report.skip("allow_unwritten is set" if able else "the data is not HDF5", _CHECK)
    try:
        for first, problem in {found: 0 for leaf in sources for found in leaf.unwritten_rows()}:
            report.add(
                _CHECK,
                f"{problem}; such rows read as the fill value.",
                f"Finish writing the file from row {first}. If the rows are meant so, or you leave "
                "them out with source.select, pass allow_unwritten=True.",
            )
    except DataError:  # The scan reports what cannot be read.
        report.skip("some rows cannot be read", _CHECK)

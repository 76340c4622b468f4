"""Says what no check looks at, so that a pass is not taken for more than it is."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Sequence

from tfinputs._process import log
from tfinputs.checks.report import Report
from tfinputs.sources.base import Source
from tfinputs.sources.images.source import ImageFolder
from tfinputs.sources.windows import Windows
from tfinputs.sources.wrapper import Wrapper

_FILTERS_WITH_CHECKSUM = {"gzip", "fletcher32", "zip"}


def _some(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(map(repr, names[:most])) + " and more" * (len(names) > most)


@contextlib.contextmanager
def noting_warnings(report: Report) -> Iterator[None]:
    """Notes the warnings with which a source that is being opened leaves out files or arrays."""

    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            report.unseen.append(record.getMessage())
        return record.levelno < logging.WARNING

    log.addFilter(note)
    try:
        yield
    finally:
        log.removeFilter(note)


def of_source(source: Source, report: Report) -> None:
    """Notes the parts of the data that a scan of `source` does not reach, or cannot verify."""
    if source.for_evaluation() is not source:
        report.unseen.append("The source's other random choices: each example was read once.")
    if isinstance(source, Wrapper) and not hasattr(source, "split"):
        for child in [source.source] if isinstance(source, Windows) else source.children:
            of_source(child, report)
        return
    name, layout = str(source), source.storage_layout()
    if not layout:
        return
    if isinstance(source, ImageFolder):  # What it passed over.
        report.unseen += layout["notes"]
    if getattr(source, "features", None) is not None:
        report.unseen.append(f"Any feature of {name} other than {_some(list(source.spec))}.")
    if hasattr(source, "split") and len(splits := list(source.metadata.get("splits", ()))) > 1:
        report.unseen.append(f"Any example outside {name}; the splits are {_some(splits)}.")
    unverified = [
        array["dataset"]
        for array in layout.get("datasets", ())
        if not _FILTERS_WITH_CHECKSUM.intersection(array["filters"])
    ]
    if unverified:
        report.unseen.append(
            f"Changed bytes in {_some(unverified)} of {name}, as no checksum is verified."
        )

"""What the checks are told, and what they answer."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from tfinputs.errors import DamageError, Error

CHECKS = (
    "open",
    "damage",
    "unwritten",
    "schema",
    "images",
    "nan",
    "labels",
    "pipeline",
    "shuffle",
    "hosts",
    "tpu",
    "remote",
    "overlap",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class JobFacts:
    """What the checks are told of the job."""

    hosts: int = 1
    tpu: bool = False
    remote: bool = False
    label: str | None = None
    num_classes: int | None = None
    allow_unlabelled: bool = False


@dataclasses.dataclass(frozen=True)
class Finding:
    """`examples` are all that have the problem, if it is theirs, and `places` where each lies."""

    check: str
    problem: str
    remedy: str
    examples: Sequence[int] = ()
    places: Sequence[str] = ()


@dataclasses.dataclass
class Report:
    """The findings, the reason for each check that was not made, and what no check looked at."""

    findings: list[Finding] = dataclasses.field(default_factory=list)
    unchecked: dict[str, str] = dataclasses.field(default_factory=dict)
    unseen: list[str] = dataclasses.field(default_factory=list)
    examples: int = 0
    saw_images: bool = False
    saw_bad_images: bool = False

    def add(self, check: str, problem: str, remedy: str, **rows: Any) -> None:
        self.findings.append(Finding(check, problem, remedy, **rows))

    def add_error(self, check: str, error: Error | str) -> None:
        """Adds one of our own errors, whose last sentence is its remedy."""
        problem, _, remedy = str(error).rpartition(". ")
        check = "damage" if isinstance(error, DamageError) else check
        self.add(check, f"{problem}." if problem else remedy, remedy if problem else "Correct it.")

    def skip(self, reason: str, *checks: str) -> None:
        for check in checks:
            self.unchecked.setdefault(check, reason)

    def has(self, *checks: str) -> bool:
        return any(finding.check in checks for finding in self.findings)

    def status(self, check: str) -> str:
        if self.has(check):
            return "failed"
        return "not checked" if check in self.unchecked else "ok"


def counted(count: int, noun: str = "example") -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

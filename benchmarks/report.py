"""Measures as Markdown tables, and the verdict on each target."""

from __future__ import annotations

import statistics
from collections.abc import Mapping

from benchmarks.harness import Limit, Ratio, Workload
from benchmarks.runner import Measures

_COMMON = {"rate", "seconds", "examples", "first", "memory", "cpu", "checked"}
_WORDS = {"rate": "speed", "seconds": "time", "first": "time to the first batch"}


def _number(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _value(measures: Measures, name: str) -> float:
    return max(measures[name]) if name == "memory" else statistics.median(measures[name])


def _spread(values: list[float]) -> str:
    middle = _number(statistics.median(values))
    if len(values) == 1:
        return middle
    return f"{middle} ({_number(min(values))} to {_number(max(values))})"


def verdict(target: Ratio | Limit, results: Mapping[str, Measures]) -> tuple[bool, str]:
    """Returns whether a target is met, and a line that says by how much."""
    ours, word = _value(results[target.of], target.measure), _WORDS.get(target.measure)
    if isinstance(target, Limit):
        met = target.least <= ours <= target.most
        bound = f"at least {target.least:g}" if target.least > 0 else f"at most {target.most:g}"
        line = f"{target.of}: {word or target.measure} {_number(ours)}"
    else:
        ratios = {}
        for name in target.over:
            theirs = _value(results[name], target.measure)
            ratios[name] = ours / theirs if target.measure == "rate" else theirs / ours
        rival = min(ratios, key=lambda name: ratios[name])
        met, bound = ratios[rival] >= target.least, f"{target.least:.3g}x"
        line = f"{target.of} against {rival}, {word or target.measure}: {_number(ratios[rival])}x"
    return met, f"- {line} (target {bound}: {'met' if met else '**missed**'})"


def section(workload: Workload, results: Mapping[str, Measures]) -> str:
    """Returns a workload's table and verdicts."""
    extra = sorted({name for measures in results.values() for name in measures} - _COMMON)
    main, cpu = ("Seconds", "CPU s") if workload.once else ("Examples/s", "CPU s per 100,000")
    header = ["", main, "First batch, s", "Peak MB", cpu, "Checked", *extra]
    rows = [header, ["---", *["--:"] * (len(header) - 1)]]
    for name, measures in results.items():
        spent = sum(measures["cpu"]) / sum(measures["examples"]) * 1e5
        rows.append(
            [
                name,
                _spread(measures["seconds" if workload.once else "rate"]),
                _number(_value(measures, "first")),
                f"{_value(measures, 'memory'):,.0f}",
                _number(_value(measures, "cpu") if workload.once else spent),
                f"{measures['checked'][0]:,}",
                *(_number(_value(measures, key)) if key in measures else "" for key in extra),
            ]
        )
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    verdicts = "".join(f"{verdict(target, results)[1]}\n" for target in workload.targets)
    return f"### {workload.title} (`{workload.name}`)\n\n{table}\n\n{verdicts}".rstrip() + "\n"

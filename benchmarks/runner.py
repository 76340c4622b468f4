"""Runs a workload's contenders in turns, each in its own process, and collects their measures."""

from __future__ import annotations

import contextlib
import json
import os
import pathlib
import signal
import subprocess
import sys
import tempfile

from benchmarks.harness import Workload

Measures = dict[str, list[float]]


class _Process:
    """A contender that is frozen between its turns, so that it neither competes nor reads ahead."""

    def __init__(self, module: str, workload: str, contender: str, folder: pathlib.Path) -> None:
        self._name = f"{workload}: {contender}"
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed by `close`)
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.worker", module, workload, contender, str(folder)],
            cwd=pathlib.Path(__file__).parents[1],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            start_new_session=True,
        )

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def turn(self, measures: Measures, seconds: float | None = None) -> None:
        assert self._process.stdin and self._process.stdout
        if seconds is not None:
            print(seconds, file=self._process.stdin, flush=True)
            self._signal(signal.SIGCONT)
        line = self._process.stdout.readline()
        self._signal(signal.SIGSTOP)
        if not line:
            self._log.seek(0)
            raise RuntimeError(f"{self._name} failed:\n{self._log.read()[-3000:]}")
        answer = json.loads(line)
        if "seconds" in answer:
            answer["rate"] = answer["examples"] / answer["seconds"]
        for name, value in answer.items():
            measures.setdefault(name, []).append(value)

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        self._process.communicate()
        self._log.close()


def run(
    module: str, workload: Workload, folder: pathlib.Path, rounds: int, seconds: float
) -> dict[str, Measures]:
    """Returns every round's measures, by contender."""
    results: dict[str, Measures] = {contender.name: {} for contender in workload.contenders}

    def start(name: str) -> contextlib.closing[_Process]:
        return contextlib.closing(_Process(module, workload.name, name, folder))

    rounds = min(rounds, workload.rounds or (3 if workload.once else rounds))
    if workload.once:
        for _ in range(rounds):
            for name, measures in results.items():
                if workload.before:
                    workload.before(folder)
                with start(name) as process:
                    process.turn(measures)
        return results
    with contextlib.ExitStack() as stack:
        processes = {}
        for name, measures in results.items():
            processes[name] = stack.enter_context(start(name))
            processes[name].turn(measures)
        for _ in range(rounds):
            for name, measures in results.items():
                processes[name].turn(measures, seconds)
    return results

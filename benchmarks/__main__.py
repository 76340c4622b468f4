"""Runs tfinputs and its peers on the same files and prints the tables of docs/benchmarks.md.

python -m benchmarks [NAME ...] [--data_dir=DIR] [--rounds=N] [--seconds=S] [--photos=DIR] [--list]

A NAME chooses the workloads that start with it. Linux only; needs the `benchmarks` extra.
"""

from __future__ import annotations

import importlib
import os
import pathlib
import pkgutil
import sys
import tempfile

from absl import app, flags

from benchmarks import formats, recipes, report, runner

_DATA_DIR = flags.DEFINE_string(
    "data_dir", os.path.join(tempfile.gettempdir(), "tfinputs-benchmarks"), "Made once, then kept."
)
_ROUNDS = flags.DEFINE_integer("rounds", 5, "Turns for each contender.", lower_bound=1)
_SECONDS = flags.DEFINE_float("seconds", 1.0, "The length of a turn.", lower_bound=0.01)
_PHOTOS = flags.DEFINE_string("photos", None, "A folder of real JPEGs, for the photos workloads.")
_LIST = flags.DEFINE_bool("list", False, "Only list the workloads.")


def main(argv: list[str]) -> int:
    folder = pathlib.Path(_DATA_DIR.value).expanduser().resolve()
    folder.mkdir(parents=True, exist_ok=True)
    os.environ.update(
        NO_GCE_CHECK="true", TF_CPP_MIN_LOG_LEVEL="2", XDG_CACHE_HOME=str(folder / "cache")
    )
    if _PHOTOS.value:
        os.environ["TFINPUTS_PHOTOS"] = os.path.abspath(_PHOTOS.value)
    modules = [
        module.name
        for package in (formats, recipes)
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    ]
    chosen = [
        (module, workload)
        for module in modules
        for workload in getattr(importlib.import_module(module), "WORKLOADS", ())
        if workload.name.startswith(tuple(argv[1:]) or "")
    ]
    if not chosen:
        raise app.UsageError(f"No workload starts with {' or '.join(argv[1:])}. Try --list.")
    verdicts = []
    for module, workload in chosen:
        if _LIST.value:
            print(f"{workload.name:24}{workload.title}")
            continue
        print(f"Running {workload.name}", file=sys.stderr)
        workload.prepare(folder)
        results = runner.run(module, workload, folder, _ROUNDS.value, _SECONDS.value)
        print(report.section(workload, results), flush=True)
        verdicts += [report.verdict(target, results)[0] for target in workload.targets]
    if not _LIST.value:
        print(f"{sum(verdicts)} of {len(verdicts)} targets met.")
    return 0


if __name__ == "__main__":
    app.run(main)

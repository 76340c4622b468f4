"""Generating a problem, by running the real tensor2tensor in an interpreter that has it."""

from __future__ import annotations

import filecmp
import json
import os
import pathlib
import re
import shutil
import subprocess
import sys
from typing import Any

from tfinputs._process import progress
from tfinputs.errors import ConfigError, DataError, choices
from tfinputs.sources.t2t import folder
from tfinputs.storage import atomic
from tfinputs.storage.paths import Path, absolute, normalized

PYTHON_VARIABLE = "TFINPUTS_T2T_PYTHON"


def is_generated(problem: str, data_dir: str) -> bool:
    """Returns whether `data_dir` holds all of a problem, whoever generated it."""
    listing, base = folder.Folder(data_dir), folder.parse_name(problem).base
    stem = listing.stem(base)
    if stem is None or _finished_name(base) in listing.names:
        return False
    # t2t-datagen writes train before dev, so train alone may be what an interruption left.
    splits = listing.description(base).get("splits") or ["train", "dev"]
    try:
        return all(listing.shards(stem, split) for split in splits)
    except DataError:
        return False


def generate(
    problem: str, data_dir: str, download_dir: str, python: Path | None, usr_dir: Path | None
) -> None:
    """Generates a problem into `data_dir`. The caller keeps other processes from doing the same.

    Files are made in a hidden folder and moved out only when all are there, because
    tensor2tensor takes whatever it finds, half a vocabulary too, for finished.
    """
    base, top = folder.parse_name(problem).base, pathlib.Path(data_dir).absolute()
    finished = top / _finished_name(base)
    description = top / f"{base}{folder.DESCRIPTION_SUFFIX}"
    if not finished.is_dir():
        # What is left of an earlier generation, which wrote the description, is ours to replace.
        noted = folder.Folder(top).description(base)
        own = [path for path in top.iterdir() if noted and _is_shard(path.name, noted["stem"])]
        for path in sorted(top.iterdir()):
            if _is_shard(path.name, base) and path not in own:
                raise _not_ours(path, "which is part of the problem, but not all of it")
        command = [_interpreter(python), str(pathlib.Path(__file__).with_name("_datagen.py"))]
        usr_dir = _usr_dir(usr_dir)
        with atomic.scratch(top) as scratch:
            (work := pathlib.Path(scratch, base)).mkdir()
            _generate_in(work, top, command, os.path.abspath(download_dir), usr_dir)
            for path in own:  # Or a kill could leave a full set of old and new shards.
                path.unlink()
            atomic.install(work, finished)
    # Training shards last: once they can be read, so can everything else.
    files = sorted(filter(os.path.isfile, finished.rglob("*")), key=lambda p: "-train-" in p.name)
    moves = [(made, top / made.relative_to(finished)) for made in files]
    for made, path in moves:
        if path != description and path.exists() and not filecmp.cmp(made, path, shallow=False):
            raise _not_ours(path, "in the place of a generated file")
    for made, path in moves:
        path.parent.mkdir(parents=True, exist_ok=True)
        atomic.install(made, path)
    shutil.rmtree(finished)


def _is_shard(name: str, stem: str) -> bool:
    return bool(re.fullmatch(rf"{re.escape(stem)}-(train|dev|test)-\d+-of-\d+", name))


def _not_ours(path: pathlib.Path, what: str) -> DataError:
    return DataError(
        f"{path.parent} holds {path.name}, {what}. prepare did not write that file, and so never "
        "replaces it. Move it and its like away and run this again, or give another data_dir."
    )


def _finished_name(base: str) -> str:
    return f".{base}.generated"


def _interpreter(python: Path | None) -> str:
    wanted = normalized(python or os.environ.get(PYTHON_VARIABLE) or sys.executable)
    found = shutil.which(os.path.join(wanted, "bin", "python") if os.path.isdir(wanted) else wanted)
    if found is None:
        raise ConfigError(
            f"{wanted} is not a program. Give --t2t_python or {PYTHON_VARIABLE} the path of a "
            "Python that has tensor2tensor."
        )
    return found


def _usr_dir(usr_dir: Path | None) -> str:
    if not usr_dir:
        return ""
    path = absolute(usr_dir)
    if not os.path.isfile(os.path.join(path, "__init__.py")):
        raise ConfigError(
            f"{path} has no __init__.py. Give --t2t_usr_dir a package that registers its problems "
            "when it is imported."
        )
    return path


def _generate_in(
    work: pathlib.Path, top: pathlib.Path, command: list[str], download_dir: str, usr_dir: str
) -> None:
    """Generates the problem that `work` is named for, with the vocabularies in `top` at hand."""
    base = work.name
    # A problem may use a vocabulary that its user wrote, or that another problem made.
    given = [path for path in top.glob("*vocab*") if path.is_file()]
    given = [path for path in given if "-of-" not in path.name and path.suffix != ".json"]
    for path in given:
        shutil.copyfile(path, work / path.name)
    os.makedirs(download_dir, exist_ok=True)
    log_path = os.path.join(download_dir, f"{folder.PREFIX}{base}.log")
    description = work / f"{base}{folder.DESCRIPTION_SUFFIX}"
    arguments = [base, str(work), download_dir, usr_dir, str(description)]
    status = _run([*command, *arguments], f"Generating {base}", log_path)
    if status or not description.is_file():
        report = {"failure": "other", "cause": f"{command[0]} ended with status {status}"}
    else:
        report = json.loads(description.read_text())
    if "failure" in report:
        raise _explained(report, base, command[0], log_path)
    splits = folder.Folder(work).splits(report["stem"])
    if not splits:
        raise DataError(
            f"The problem {base!r} wrote no shards of its own; it may read another problem's. "
            f"Prepare that one. The log is {log_path}."
        )
    description.write_text(
        json.dumps({"version": folder.DESCRIPTION_VERSION, "splits": splits, **report}, indent=1)
    )
    for path in given:
        (work / path.name).unlink(missing_ok=True)


def _run(command: list[str], what: str, log_path: str) -> int:
    """Runs `command` with its output in a log, and its latest line on the terminal."""
    with (
        open(log_path, "w", encoding="utf-8", buffering=1) as log,
        progress(what, None, "log lines") as bar,
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "PYTHONUNBUFFERED": "1"},
            encoding="utf-8",
            errors="replace",
        ) as child,
    ):
        assert child.stdout is not None
        try:
            for line in child.stdout:
                log.write(line)
                latest = "".join(filter(str.isprintable, line)).rpartition("] ")[2]
                bar.set_postfix_str(latest.removeprefix("INFO:tensorflow:")[:60], refresh=False)
                bar.update()
        except BaseException:
            child.kill()
            raise
    return child.returncode


def _explained(report: dict[str, Any], base: str, python: str, log_path: str) -> Exception:
    cause = " ".join(report.get("cause", "").split())[:300]
    if report["failure"] == "unknown":
        return ConfigError(
            f"tensor2tensor has no problem {base!r}. {choices(base, report['known'], most=5)} For "
            "a problem of your own, give --t2t_usr_dir."
        )
    if report["failure"] == "import":
        return ConfigError(
            f"Generating {base!r} needs tensor2tensor, which {python} cannot import ({cause}). "
            "It needs an older TensorFlow: build an environment with `.ci/t2t-env DIR` in the "
            f"tfinputs checkout, and give DIR/bin/python as --t2t_python or {PYTHON_VARIABLE}."
        )
    if report["failure"] == "offline":
        return DataError(
            f"Cannot download the files of {base!r} ({cause}). This machine may be offline: "
            "connect and run this again, or prepare it elsewhere and copy the folder."
        )
    return DataError(f"Generating {base!r} failed: {cause}. The whole log is {log_path}.")

"""Finds the command, parses its flags, and turns every outcome into an exit status."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import logging
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import tfinputs
from tfinputs._process import after_interrupt, log
from tfinputs._quiet import quiet_tensorflow
from tfinputs.cli import output
from tfinputs.cli.flags import DEBUG, defined, parse
from tfinputs.errors import ConfigError, Error, choices

COMMANDS = {
    "demo": "Make a dataset, train on it, evaluate, stop and resume. Downloads nothing.",
    "inspect": "Show features, counts, attributes, layout and read plan.",
    "preview": "Draw a batch, after the ops, as a PNG.",
    "check": "Say whether a job would work and be right.",
    "bench": "Measure speed and memory, and find the slowest stage.",
    "prepare": "Download and prepare a TFDS dataset or a Tensor2Tensor problem.",
    "index": "Write the index by which any machine counts and shuffles data without a scan.",
    "convert": "Write any source as shuffled TFRecord shards.",
}
_HELP = ("--help", "-help", "-h", "--helpfull")
FAILED, MISUSED, INTERRUPTED, PIPE_CLOSED = 1, 2, 128 + signal.SIGINT, 128 + signal.SIGPIPE
_GRACE_SECONDS = 1.5  # For KeyboardInterrupt to unwind and clean up, if native code lets it.


def main() -> NoReturn:
    """Runs the command line as a program: quiet, and quick to stop."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")  # For terminals that are not UTF-8.
    after_interrupt(_GRACE_SECONDS, lambda: os._exit(INTERRUPTED))
    if "--debug" not in sys.argv:
        quiet_tensorflow()
        # After Ctrl-C, loky's helper process frees the workers' semaphores, and would warn of it.
        os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")
    try:
        status = run(sys.argv[1:])
        if sys.stdout:
            sys.stdout.flush()
    except KeyboardInterrupt:
        _end_now(INTERRUPTED)
    except BrokenPipeError:  # The reader has seen enough, as `head` does.
        _end_now(PIPE_CLOSED)
    except OSError as error:
        output.complain(f"Cannot write the output: {error.strerror}.")
        _end_now(FAILED)
    sys.exit(status)


def _end_now(status: int) -> NoReturn:
    """Exits without waiting for reading threads."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    if status == INTERRUPTED:  # By the signal itself, which tells a shell's loop to stop too.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    os._exit(status)


def run(argv: Sequence[str]) -> int:
    """Runs one command in this process and returns its exit status."""
    name, *rest = argv or ["--help"]
    if name == "help":
        name, rest = (rest[0], ["--help"]) if rest else ("--help", [])
    if name in (*_HELP, "--version"):
        output.show(f"tfinputs {tfinputs.__version__}" if name == "--version" else _overview())
        return 0 if argv else MISUSED
    if name not in COMMANDS:
        output.complain(f"{name!r} is not a command. {choices(name, COMMANDS)}")
        return MISUSED
    command = importlib.import_module(f"tfinputs.cli.{name}")
    flags = defined([*command.FLAGS, DEBUG])
    if any(word in _HELP for word in rest):
        output.show(f"{inspect.getdoc(command)}\n\nFlags:\n{flags.get_help('  ')}")
        return 0

    def fail(message: str) -> None:
        output.complain(message)
        # The word itself counts too, because parsing stops at the first flag that is wrong.
        if "json" in flags and (flags["json"].value or "--json" in rest):
            report = command.failure_json(message) if hasattr(command, "failure_json") else {}
            output.show_json({"version": 1, **report, "error": message})

    try:
        arguments = parse(flags, rest)
    except ConfigError as error:
        fail(f"{error} See `tfinputs {name} --help`.")
        return MISUSED
    try:
        with _plain_warnings(flags.debug):
            return command.run(flags, arguments)
    except BrokenPipeError:
        raise
    except Exception as error:
        if flags.debug:
            output.show(traceback.format_exc(), file=sys.stderr)
        fail(_explain(error))
        return FAILED


def _explain(error: Exception) -> str:
    if isinstance(error, Error):
        return str(error)
    if isinstance(error, MemoryError):
        return "Out of memory. Use a smaller batch, or lower source.resources.memory with --set."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    if "tensorflow" in sys.modules:
        from tfinputs._tf import as_error, tf

        if isinstance(error, tf.errors.OpError):
            return str(as_error(error))
    return f"Unexpected {type(error).__name__}: {error!s:.300}. Add --debug for the traceback."


class _OneLine(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        output.complain(record.getMessage(), kind=record.levelname.lower())


@contextlib.contextmanager
def _plain_warnings(debug: bool) -> Iterator[None]:
    """Shows our log and Python's warnings as single printable lines."""

    def show(message: Any, *_: Any, **__: Any) -> None:
        output.complain(str(message), kind="warning")

    handler, level, propagate = _OneLine(), log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO if debug else logging.WARNING)
    log.propagate = False
    try:
        with warnings.catch_warnings():
            if not debug:
                warnings.showwarning = show
                warnings.simplefilter("ignore", FutureWarning)  # For a library's developers.
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


def _overview() -> str:
    return "\n".join(
        [
            "Usage: tfinputs COMMAND [TARGET] [--flag=value ...]\n",
            output.table(COMMANDS.items()),
            "\nTARGET is a data file, a folder, a quoted glob, a TFDS name, t2t_PROBLEM or a .toml",
            "config. `tfinputs COMMAND --help` lists a command's flags.",
        ]
    )

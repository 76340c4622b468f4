"""Usage: tfinputs prepare --dataset_name=NAME [--data_dir=DIR]

Downloads and prepares a TFDS dataset, or generates the Tensor2Tensor problem t2t_PROBLEM, and
prints the folder to give as data_dir. It does nothing if that is done, and is safe to run again
after an interruption.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Sequence

from tfinputs.cli import output
from tfinputs.cli.flags import Flag, Values
from tfinputs.errors import ConfigError

_FOLDERS = {
    "data_dir": "Where the prepared data goes. Default: $TFDS_DATA_DIR or ~/tensorflow_datasets.",
    "download_dir": "Where downloads are kept. Default: download in the data folder.",
    "manual_dir": "The files that a TFDS dataset asks you to download yourself.",
    "t2t_python": "A Python that has tensor2tensor. Default: $TFINPUTS_T2T_PYTHON, or this one.",
    "t2t_usr_dir": "A package that registers Tensor2Tensor problems of your own.",
}

FLAGS = [
    Flag("dataset_name", "string", "A TFDS name, as name[/config][:version], or t2t_PROBLEM."),
    *(Flag(name, "string", text) for name, text in _FOLDERS.items()),
    Flag("file_format", "string", "How TFDS stores it: tfrecord (the default) or array_record."),
    Flag("imports", "list", "Modules that define TFDS datasets of your own.", []),
]


def _import(modules: Sequence[str]) -> None:
    """Imports `modules`, looking in the working folder too, as `python -m` would."""
    sys.path.append(os.getcwd())
    try:
        for module in modules:
            importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(f"Cannot import {module!r}: {error}. Check --imports.") from None
    finally:
        sys.path.pop()


def run(flags: Values, arguments: Sequence[str]) -> int:
    from tfinputs.preparing import prepare

    names = [*arguments, *filter(None, [flags.dataset_name])]
    if len(names) != 1:
        raise ConfigError("Name one dataset, as in --dataset_name=mnist.")
    _import(flags.imports)
    given = {name: flags[name].value for name in (*_FOLDERS, "file_format")}
    output.show(prepare(names[0], **given))
    return 0

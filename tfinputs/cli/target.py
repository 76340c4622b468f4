"""TARGET and its flags, as a pipeline. Data that is named outright becomes a config in memory."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tfinputs import detect
from tfinputs._tf import tf
from tfinputs.cli.flags import Flag, Values
from tfinputs.config import document
from tfinputs.config.document import Table
from tfinputs.config.loading import Config
from tfinputs.errors import ConfigError

if TYPE_CHECKING:
    from tfinputs.input_fn import InputFn

BATCH_SIZE = 256

FLAGS = [  # Of every command that takes a TARGET.
    Flag("set", "multi_string", "Change a config key, as in input.seed=1. Works on data too", []),
    Flag("split", "string", "The split of a TFDS dataset or Tensor2Tensor problem."),
    Flag("data_dir", "string", "The folder that holds a named dataset."),
    Flag("features", "list", "Read only these, as in imgs,labels; or renamed, as in image=imgs."),
]
BATCH_SIZE_FLAG = Flag(
    "batch_size",
    "integer",
    f"The global batch size. Default: the config's, or else {BATCH_SIZE}.",
    bounds=(1,),
)


def from_flags(flags: Values, arguments: Sequence[str]) -> Config:
    """Returns the pipeline, with `.source` and `.input_fn`, that a command line names."""
    return resolve(arguments, source_flags(flags), flags.set)


def source_flags(flags: Values) -> Table:
    """Returns the source's arguments that were given as flags."""
    given = {name: flags[name].value for name in ("split", "data_dir", "features")}
    if flags.features and any("=" in entry for entry in flags.features):
        pairs = (entry.partition("=") for entry in flags.features)
        given["features"] = {name: stored or name for name, _, stored in pairs}
    return {name: value for name, value in given.items() if value is not None}


def is_config(words: Sequence[str]) -> bool:
    return len(words) == 1 and words[0].lower().endswith(".toml")


def resolve(words: Sequence[str], given: Table, settings: Sequence[str] = ()) -> Config:
    """Returns the pipeline for a config or for data: several words are files of one source."""
    if not words or not all(words):
        raise ConfigError(
            "Give a TARGET: a data file, a folder, a quoted glob, a TFDS name, t2t_PROBLEM or a "
            ".toml config."
        )
    if is_config(words):
        return Config.from_file(words[0], settings, given=given)
    target = words[0] if len(words) == 1 else list(words)
    kind, implied = detect.identify(target, named="data_dir" in given)
    known = detect.argument_names(kind)
    for name in given:
        if name not in known:
            raise ConfigError(f"{words[0]} is read as {kind}, which has no --{name}. Leave it out.")
    source = document.as_typed({"type": kind, **implied, **given})
    tables = {"version": document.VERSION, "source": source}
    document.override(tables, settings)
    return Config(tables, folder=os.getcwd(), variables={})


def with_batch_size(
    input_fn: InputFn, batch_size: int | None, multiple: int, usual: int = BATCH_SIZE
) -> InputFn:
    """Returns `input_fn` with `batch_size`, else its own, else `usual` rounded up to `multiple`."""
    if not batch_size and (input_fn.batch_size or getattr(input_fn.buckets, "batch_sizes", None)):
        return input_fn
    return dataclasses.replace(input_fn, batch_size=batch_size or -(-usual // multiple) * multiple)


def hide_gpus() -> None:
    """Keeps a command that only reads from taking the memory of a GPU that a job may be using."""
    with contextlib.suppress(RuntimeError):  # TensorFlow has started already.
        tf.config.set_visible_devices([], "GPU")

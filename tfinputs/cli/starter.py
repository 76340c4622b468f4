"""Writes a first config for some data."""

from __future__ import annotations

import codecs
import copy
import os
import re
import sys
import textwrap
import urllib.parse
from collections.abc import Sequence

import numpy as np
import tomli_w

from tfinputs.checks.labels import label_names
from tfinputs.cli import output
from tfinputs.cli.target import BATCH_SIZE
from tfinputs.config import document
from tfinputs.config.loading import Config
from tfinputs.spec import dtype_name

_NOT_UTF8 = re.compile("[\udc80-\udcff]")  # How Python holds such bytes of a file's name.


def _as_written(path: str) -> str:
    """Returns what a config, which is UTF-8 and expands variables, must say to mean `path`."""
    if _NOT_UTF8.search(path):
        return f"file://{urllib.parse.quote(os.fsencode(path), safe='/*?[]@')}"
    return path.replace("$", "$$")


def config_for(pipeline: Config, doubts: Sequence[str] = ()) -> str:
    """Returns TOML that loads, wherever it is saved, as `pipeline` set up for training."""
    source, tables = pipeline.source, copy.deepcopy(pipeline.tables)
    for key, path in pipeline.paths.items():
        document.assign(tables, key, _as_written(path))
    arguments: document.Table = {"batch_size": BATCH_SIZE, "training": True}
    if labels := label_names(source):
        arguments["label"] = labels[0]
    features = [(name, f.shape, dtype_name(f.dtype)) for name, f in source.spec.items()]
    arguments |= tables.pop("input", {})
    parts = [
        tomli_w.dumps(tables) + textwrap.indent(output.table(features), "#") + "\n",
        tomli_w.dumps({"input": arguments}),
    ]
    for name, feature in source.spec.items():
        if "ops" not in tables and feature.dtype == np.uint8 and len(feature.shape) >= 2:
            # Only suggested: the stored range is not known without reading the data.
            op = {"type": "Rescale", "key": name, "low": 0.0, "high": 1.0, "from_range": [0, 255]}
            parts.append(textwrap.indent(f"[[ops]]\n{tomli_w.dumps(op)}", "# "))
    parts += [output.table([(f"# {doubt}",)], indent=0) for doubt in doubts]
    text = document.printable("\n".join(parts).rstrip())
    if codecs.lookup(sys.stdout.encoding or "utf-8").name != "utf-8":
        # The text would be saved in the terminal's encoding, and ASCII is the same in all.
        text = re.sub(r"[^\0-\x7f]", lambda found: f"\\U{ord(found[0]):08X}", text)
    return text

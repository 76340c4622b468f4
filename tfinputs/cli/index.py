"""Usage: tfinputs index TARGET [--out=PATH] [--images=FEATURE]

Reads TARGET once, and writes an index by which any machine can count and shuffle it without a scan.
The index lies beside the data, and stays valid when the folder is copied to a bucket. Run it for
each split: they share one file.
"""

from __future__ import annotations

from collections.abc import Sequence

from tfinputs.cli import output, target
from tfinputs.cli.flags import Flag, Values
from tfinputs.sources.indexing import index
from tfinputs.storage import store
from tfinputs.storage.index import rebuilding

FLAGS = [
    *target.FLAGS,
    Flag("out", "string", "The file to write, to be given as `index`. By default beside the data."),
    Flag("images", "string", "A feature of JPEGs: also note where a crop can enter each."),
]


def run(flags: Values, arguments: Sequence[str]) -> int:
    outer = rebuilding.set(True)
    try:
        source = target.from_flags(flags, arguments).source
    finally:
        rebuilding.reset(outer)
    path = index(source, out=flags.out, images=flags.images)
    size = output.size(store.stat(path).size)
    output.show(f"Indexed {len(source):,} examples in {path}: {size}.")
    return 0

"""Usage: tfinputs convert TARGET --out=DIR

Writes TARGET as shuffled, evenly sized TFRecord shards with TFDS metadata, which tfinputs, TFDS and
plain tf.data read. Of a config it writes the source, before the ops. Run it again after an
interruption and it finishes; run it with another split and the folder gains that one.
"""

from __future__ import annotations

from collections.abc import Sequence

import tfinputs
from tfinputs.cli import output, target
from tfinputs.cli.flags import Flag, Values
from tfinputs.errors import ConfigError
from tfinputs.storage.paths import absolute

FLAGS = [
    *target.FLAGS,
    Flag("out", "string", "The folder to write."),
    Flag("out_split", "string", "The split's name there. By default the source's own, else train."),
    Flag("beam_options", "string", "Run on Apache Beam with these flags. Empty: run it locally."),
    Flag("shards", "integer", "The number of files. By default one for every 64 MiB."),
    Flag("seed", "integer", "Decides the order.", 0),
    Flag("workers", "integer", "The number of processes. By default one for each core."),
    Flag("shuffle", "bool", "--noshuffle keeps the stored order.", True),
    Flag("overwrite", "bool", "Replace the split if it is there.", False),
]


def run(flags: Values, arguments: Sequence[str]) -> int:
    from tfinputs.conversion.convert import splits_of

    if not flags.out:
        raise ConfigError("Give the folder to write, as --out=DIR.")
    sources = splits_of(target.from_flags(flags, arguments).source, flags.out_split)
    names = ("shards", "shuffle", "seed", "workers", "beam_options", "overwrite")
    tfinputs.convert(sources, flags.out, **{name: getattr(flags, name) for name in names})
    (split,) = sources
    written = tfinputs.TFDS(absolute(flags.out), split=split)
    layout = written.storage_layout()
    output.show(
        f"Wrote the split {split!r} to {flags.out}: {len(written):,} examples in "
        f"{len(layout['files']):,} shard(s), {output.size(layout['bytes'])}."
    )
    return 0

"""Usage: tfinputs convert TARGET --out=DIR

Writes TARGET as shuffled, evenly sized TFRecord shards with TFDS metadata, which tfinputs, TFDS and
plain tf.data read. Of a config it writes the source, before the ops. Run it again after an
interruption and it finishes; run it with another split and the folder gains that one.
"""

from __future__ import annotations

from collections.abc import Sequence

from absl import flags as absl_flags

import tfinputs
from tfinputs.cli import output, target
from tfinputs.errors import ConfigError
from tfinputs.storage.paths import absolute


def define_flags(flag_values: absl_flags.FlagValues) -> None:
    target.define_flags(flag_values)
    for name, text in (
        ("out", "The folder to write."),
        ("out_split", "The name of the split there. By default the source's own, else train."),
        ("beam_options", "Run on Apache Beam with these flags, as one word. Empty: locally."),
    ):
        absl_flags.DEFINE_string(name, None, text, flag_values=flag_values)
    for name, number, text in (
        ("shards", None, "The number of files. By default one for every 64 MiB."),
        ("seed", 0, "Decides the order."),
        ("workers", None, "The number of processes. By default one for each core."),
    ):
        absl_flags.DEFINE_integer(name, number, text, flag_values=flag_values)
    for name, on, text in (
        ("shuffle", True, "--noshuffle keeps the stored order."),
        ("overwrite", False, "Replace the split if it is there."),
    ):
        absl_flags.DEFINE_bool(name, on, text, flag_values=flag_values)


def run(flags: absl_flags.FlagValues, arguments: Sequence[str]) -> int:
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

"""Writes the shared index of a source's files."""

from __future__ import annotations

import itertools

from tfinputs.errors import ConfigError
from tfinputs.sources.base import Source
from tfinputs.sources.images import notes
from tfinputs.sources.wrapper import leaves
from tfinputs.storage.paths import Path


def index(source: Source, *, out: Path | None = None, images: str | None = None) -> str:
    """Reads a source's files once, and writes what lets any machine open them without a scan.

    An index that is there already keeps what it holds of other files, such as another split's.

    Args:
        source: Any source over files. Each source of a mixture is indexed.
        out: The file to write. None: the source's `index`, or else one beside the data.
        images: A feature of JPEGs. The index then also notes where a crop can enter each.

    Returns:
        The path of the index; of the first, if there are several.
    """
    if not isinstance(source, Source):
        raise ConfigError(f"source is {source!r:.80}; give a source, as from tfinputs.open.")
    if images is not None:
        notes.check(source, images)
    paths = [
        shared.write(
            itertools.chain(leaf.index_sections(), notes.sections(leaf, images) if images else ()),
            out,
        )
        for leaf in {id(leaf): leaf for leaf in leaves(source)}.values()
        if (shared := leaf.shared_index()) is not None
    ]
    if not paths:
        raise ConfigError(f"{source} has nothing to index. Read it as it is.")
    return paths[0]

"""What reading a source by index would cost, and one pass over its stream in place of that."""

from __future__ import annotations

from typing import Any

from tfinputs._tf import plain, tf
from tfinputs.sources.base import Source
from tfinputs.sources.stream_parts import Parts
from tfinputs.sources.wrapper import leaves


def sequential_parts(source: Source) -> Parts | None:
    """Returns the parts of `source` if reading it by index would take a copy, or many requests."""
    if (parts := source.stream_parts()) is None:
        return None
    return parts if parts.remote or parts.compressed or source.traits.streamed else None


def needs_download(source: Source) -> bool:
    """Returns whether `source` streams remote files whose records only a scan would find."""
    parts = source.stream_parts()
    return parts is not None and parts.needs_download


def count(source: Source, streams: bool) -> int:
    """Returns `len(source)`, which for a stream may take a download of any size."""
    parts = source.stream_parts() if streams and needs_download(source) else None
    return sum(parts.counts(range(len(parts.sizes)))) if parts else len(source)


def check_indexed(source: Source, full_shuffle: bool, *, skipping: bool) -> None:
    """Raises for what stands against reading remote records by index.

    It waits until they are read, as a resumed job may turn out to stream them.
    """
    if needs_download(source) and not skipping:
        source.check_intact()
    for leaf in leaves(source) if full_shuffle else ():
        leaf.check_full_shuffle()


def whole_part(parts: Parts, part: Any) -> tf.data.Dataset:
    """Returns all rows of one part, unparsed, in the chunks of `Parts.rows`."""
    piece = tuple(tf.cast(number, tf.int64) for number in (part, 0, -1))
    return tf.data.Dataset.from_tensors(piece).flat_map(plain(parts.rows))

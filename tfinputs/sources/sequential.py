"""One pass over a streamed source, a part at a time, for work that needs each row only once."""

from __future__ import annotations

from typing import Any

from tfinputs._tf import plain, tf
from tfinputs.sources.base import Parts, Source


def sequential_parts(source: Source) -> Parts | None:
    """Returns the parts of `source` if reading it by index would first need a copy of them."""
    parts = source.stream_parts()
    return parts if parts is not None and (parts.compressed or source.traits.streamed) else None


def whole_part(parts: Parts, part: Any) -> tf.data.Dataset:
    """Returns all rows of one part, unparsed, in the chunks of `Parts.rows`."""
    piece = tuple(tf.cast(number, tf.int64) for number in (part, 0, -1))
    return tf.data.Dataset.from_tensors(piece).flat_map(plain(parts.rows))

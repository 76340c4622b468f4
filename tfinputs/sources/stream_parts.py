"""`Parts`, the protocol of streamed reading, which `Source.stream_parts` returns."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any

from tfinputs._tf import tf
from tfinputs.spec import Batch


class Parts(abc.ABC):
    """A source as consecutive parts, usually files, that TensorFlow reads from start to end."""

    @property
    @abc.abstractmethod
    def sizes(self) -> Sequence[int]:
        """The stored bytes of each part."""

    @property
    def declared(self) -> bool:
        """Whether `counts` is known from metadata, and so costs nothing."""
        return False

    @property
    def compressed(self) -> bool:
        """Whether reading by index would first unpack the parts, which one pass need not do."""
        return False

    @property
    def remote(self) -> bool:
        """Whether reads mostly wait for a network, so that more parts are read at once."""
        return False

    @property
    def needs_download(self) -> bool:
        """Whether `counts` would download the parts, so that a stream had better do without it."""
        return False

    @property
    def block_length(self) -> int:
        """How many chunks in a row interleaving takes from one part. Some may be empty."""
        return 1

    @property
    def record_bytes(self) -> int | None:
        """About how long a record is, if rows are serialized ones. Short ones then shuffle faster.

        `blocks` must then yield up to 64 rows at a time, as a dict of "record", a string, and
        "_place", any int64 that is not negative. The order is the same either way.
        """
        return None

    @abc.abstractmethod
    def counts(self, parts: Sequence[int]) -> list[int]:
        """Returns the number of rows in each of `parts`, from metadata or one cached scan."""

    @abc.abstractmethod
    def rows(self, part: tf.Tensor, skip: tf.Tensor, take: tf.Tensor) -> tf.data.Dataset:
        """Returns rows [skip, skip + take) of a part, or to its end if `take` is -1.

        The arguments are int64 scalars. An element is a chunk of consecutive rows: a structure of
        tensors with a common first axis. Damage must raise, and never end the dataset early.
        """

    def blocks(self, part: tf.Tensor, skip: tf.Tensor, take: tf.Tensor) -> tf.data.Dataset:
        """Like `rows`, in the chunks by which training interleaves parts, if those are smaller."""
        return self.rows(part, skip, take)

    @abc.abstractmethod
    def parse(self, rows: Any) -> Batch:
        """Turns a batch of those rows into a batch that the source's `decode` takes."""

    def places(self, rows: Any) -> tf.Tensor | None:
        """Returns a string for each of a batch of rows, by which an op's error can name it."""
        return None

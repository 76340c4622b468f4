"""Ops for the columns of a table: words and ids to small integers, and numbers to one vector."""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs._tf import tf
from tfinputs.dense.graph import checked, first, in_dry_run
from tfinputs.dense.tensors import Sizes, filled
from tfinputs.errors import ConfigError, choices
from tfinputs.ops import padding
from tfinputs.ops.base import BuiltIn, Key, Keys
from tfinputs.ops.notes import note_of, noted, notes_of, replaced
from tfinputs.spec import Batch, check_name, length_key
from tfinputs.storage import store, text
from tfinputs.storage.paths import Path

_UNKNOWN, _FIRST_ID = 1, 2  # 0 is padding.
_OPTIONAL = [1], [None]  # The shapes of a scalar that is stored as a list.


@dataclasses.dataclass(frozen=True, repr=False)
class _Numbering(BuiltIn):
    keys: Keys

    def _ids(self, key: str, values: tf.Tensor) -> tf.Tensor:
        """Returns an int64 above 0 for each of `values`, which are strings or int64."""
        raise NotImplementedError

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        for key in self.keys:
            values = self._ranked(batch, key)
            if values.dtype.is_integer or values.dtype.is_bool:
                values = tf.cast(values, tf.int64)
            elif values.dtype != tf.string:
                raise self._refuse(
                    f"{key!r} is {values.dtype.name}. Give strings or integers; ops.Cast makes "
                    "integers of whole numbers."
                )
            ids = filled(self._ids(key, values), padding.measured_sizes(self, batch, key))
            batch = replaced(batch, key, ids, fill=0, marked=False, range=None)
        return batch


@dataclasses.dataclass(frozen=True, repr=False)
class Lookup(_Numbering):
    """Turns strings or integers into int64 ids: `vocabulary[i]` becomes i + 2.

    Any other value becomes 1, and padding stays 0. `vocabulary` is a list for all of `keys`, a
    dict with a list for each, or a file: either of those in .json, or else one value on each line.
    """

    vocabulary: Sequence[str | int] | Mapping[str, Sequence[str | int]] | Path

    def __post_init__(self) -> None:
        # The words stay out of the general checks, which would walk through millions of them.
        given = self.vocabulary
        self._set(vocabulary=())
        super().__post_init__()
        if isinstance(given, (str, os.PathLike)):
            given = _load(os.fspath(given))
        if not isinstance(given, Mapping):
            self._set(vocabulary=self._words(given))
            return
        for key in sorted({*self.keys} - {*given}):
            raise self._refuse(
                f"a dict must hold a list of values for each feature, and has none for {key!r}. "
                f"{choices(key, map(str, given))}"
            )
        self._set(vocabulary={key: self._words(given[key]) for key in self.keys})

    def _words(self, given: Any) -> tuple[Any, ...]:
        given = given.tolist() if isinstance(given, np.ndarray) else given
        if not isinstance(given, (list, tuple, range)):
            raise self._refuse(
                f"the vocabulary is {given!r:.60}. Give a list, as source.vocabulary returns."
            )
        words = tuple(map(_word, given))
        if {*map(type, words)} not in ({str}, {int}, set()):
            raise self._refuse("a vocabulary holds either strings or integers, and nothing else.")
        if len(set(words)) < len(words):
            twice = collections.Counter(words).most_common(1)[0][0]
            raise self._refuse(f"the vocabulary has {twice!r:.60} twice. Keep one.")
        return words

    def __repr__(self) -> str:
        return f"Lookup(keys={self.keys!r})"

    def __hash__(self) -> int:
        return hash(tuple(self.keys))

    def _ids(self, key: str, values: tf.Tensor) -> tf.Tensor:
        given: Any = self.vocabulary
        words = given[key] if isinstance(given, dict) else given
        try:
            if values.dtype == tf.string:
                known = np.array([word.encode("utf-8", "surrogateescape") for word in words], "O")
            else:  # The lines of a file are strings. Ids of 64 bits wrap, as the values have.
                known = np.array([int(word) % 2**64 for word in words], np.uint64).view(np.int64)
        except (AttributeError, ValueError):
            raise self._refuse(
                f"{key!r} is {values.dtype.name}, but its vocabulary starts with {words[:3]!r:.80}."
                " Give the vocabulary of this feature."
            ) from None
        if in_dry_run() or not words:  # Making a table would start TensorFlow's devices.
            return tf.ones_like(values, tf.int64)
        ids = tf.raw_ops.LookupTableFindV2(
            table_handle=_table(known, values.dtype), keys=values, default_value=np.int64(_UNKNOWN)
        )
        ids.set_shape(values.shape)
        return ids


def _word(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    value = value.item() if isinstance(value, np.generic) else value
    return int(value) if isinstance(value, bool) else value


def _load(path: str) -> Any:
    content = text.decode(store.read_bytes(path), path, ConfigError)
    if not path.lower().endswith(".json"):
        return [line for line in content.replace("\r\n", "\n").split("\n") if line]
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not JSON: {error}. Write it with json.dump.") from None


def _table(known: np.ndarray, dtype: tf.DType) -> tf.Tensor:
    """Returns a handle to a filled table. Unlike tf.lookup's, it needs no initializer to be run."""
    # Named by content, as TensorFlow never frees it: each new dataset finds the same one again.
    digest = hashlib.sha256(repr(known.tolist()).encode()).hexdigest()
    with tf.init_scope():
        table = tf.raw_ops.HashTableV2(key_dtype=dtype, value_dtype=tf.int64, shared_name=digest)
        ids = tf.range(_FIRST_ID, _FIRST_ID + len(known), dtype=tf.int64)
        filling = tf.raw_ops.LookupTableImportV2(
            table_handle=table, keys=tf.constant(known, dtype), values=ids
        )
        with tf.control_dependencies([filling]):
            return tf.identity(table)


@dataclasses.dataclass(frozen=True, repr=False)
class Hash(_Numbering):
    """Turns strings or integers into int64 ids from 1 to `buckets` - 1. Padding stays 0.

    They are the ids of Keras's `Hashing(buckets, mask_value=...)`, so a served model can use that.
    """

    buckets: int

    def _check_arguments(self) -> None:
        self._set(buckets=self._int("buckets", self.buckets, least=2, most=2**63 - 1))

    def _ids(self, key: str, values: tf.Tensor) -> tf.Tensor:
        words = values if values.dtype == tf.string else tf.strings.as_string(values)
        return tf.strings.to_hash_bucket_fast(words, self.buckets - 1) + 1


@dataclasses.dataclass(frozen=True, repr=False)
class Stack(BuiltIn):
    """Replaces the features `keys` by one, `into`, which has them along a new last axis.

    They have one shape, or are lists of equal lengths. With `default`, or beside a scalar, a list
    of at most one number is a scalar that may be missing. `default` takes the place of what is
    missing or NaN; without one, that is NaN. Mixed dtypes give int64 if all are integers and none
    can be NaN, and else float32; float64 stays.
    """

    keys: Keys
    into: Key = "dense"
    default: int | float | None = None

    def _check_arguments(self) -> None:
        check_name(self.into, repr(self))
        if self.default is not None:
            self._set(default=self._number("default", self.default))

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        if self.into in batch and self.into not in self.keys:
            raise self._refuse(f"the batch has a feature {self.into!r} already. Give a new name.")
        sizes = self._shared_sizes(batch)
        columns, lengths = zip(*(self._column(batch, key, sizes) for key in self.keys), strict=True)
        for key, column in zip(self.keys, columns, strict=True):
            if column.shape.as_list()[1:] != columns[0].shape.as_list()[1:]:
                raise self._refuse(
                    f"each {self.keys[0]!r} has the shape {columns[0].shape[1:]}, and each {key!r} "
                    f"{column.shape[1:]}. Give them one fixed shape, as ops.PadOrTrim does."
                )
        optional = any(length is not None for length in lengths)
        dtypes = {column.dtype for column in columns}
        filler = np.nan if self.default is None else self.default
        if any(d.is_floating for d in dtypes) or (optional and not float(filler).is_integer()):
            dtype = tf.float64 if tf.float64 in dtypes else tf.float32
        else:
            dtype = dtypes.pop() if len(dtypes) == 1 and not optional else tf.int64
        value = tf.stack([tf.cast(column, dtype) for column in columns], axis=-1)
        if optional:
            ones = tf.ones_like(seeds, tf.int32)
            counts = tf.stack([ones if length is None else length for length in lengths], axis=1)
            wrong = tf.reduce_max(counts, axis=0) > 1
            value = checked(
                tf.where(counts > 0, value, tf.constant(np.array(filler, dtype.name))),
                ~tf.reduce_any(wrong),
                *(f"{self!r}: an example's ", first(tf.constant(self.keys), wrong)),
                " has several values. Give it a fixed length with ops.PadOrTrim, or leave it out.",
            )
        if self.default is not None and dtype.is_floating:
            value = tf.where(tf.math.is_nan(value), tf.constant(filler, dtype), value)
        ranges: list[Any] = [note_of(batch, key).range for key in self.keys]
        shared = not optional and all(np.array_equal(ends, ranges[0]) for ends in ranges)
        gone = {*self.keys, *map(length_key, self.keys)}
        rest = noted({key: batch[key] for key in batch if key not in gone}, notes_of(batch))
        return padding.put(rest, self.into, value, sizes, range=ranges[0] if shared else None)

    def _shared_sizes(self, batch: Batch) -> Sizes:
        """Returns the real sizes of the result. It has none unless all features are lists."""
        for key in self.keys:
            self._numeric(batch, key)
        own = [padding.measured_sizes(self, batch, key) for key in self.keys]
        marked = any(note_of(batch, key).marked for key in self.keys)
        scalars = marked or (
            self.default is not None and batch[self.keys[0]].shape.as_list()[1:] in _OPTIONAL
        )
        return {} if scalars or any(sizes.keys() != own[0].keys() for sizes in own) else own[0]

    def _column(self, batch: Batch, key: str, shared: Sizes) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Returns a feature, and how many numbers each row has if it may be missing."""
        value, sizes = batch[key], padding.real_sizes(batch, key)
        if shared:
            equal = tf.reduce_all([tf.equal(sizes[axis], shared[axis]) for axis in shared])
            problem = (
                f"{self!r}: an example's {key!r} and {self.keys[0]!r} differ in length. If they "
                "are numbers that may be missing, give a default."
            )
            return checked(padding.zeroed(batch, key), equal, problem), None
        if value.shape.as_list()[1:] not in _OPTIONAL:
            if sizes:
                raise self._refuse(
                    f"only some features are padded, such as {key!r}. Stack those apart."
                )
            return value, None
        if value.shape[1] is None:  # It has no column at all if every row lacks it.
            value = tf.pad(value, [[0, 0], [0, 1]])
        return value[:, 0], sizes.get(1)

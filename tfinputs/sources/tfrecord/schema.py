"""How each feature is stored: declared by the user, or worked out from sample records."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs.dense.missing import mark_for
from tfinputs.errors import ConfigError, DataError
from tfinputs.sources.tfrecord import wire
from tfinputs.spec import STRING, Feature, Spec, check_name, dtype_name

DTYPES = {wire.BYTES: STRING, wire.FLOAT: np.dtype(np.float32), wire.INT64: np.dtype(np.int64)}
# Features with such names list an image's objects, so having none is not a missing value.
_OBJECTS = re.compile(r"(^|[/_])(objects?|b?box(es)?)($|[/_])", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Field:
    """One wanted feature of the records."""

    name: str
    feature: Feature
    in_list: bool  # Among a SequenceExample's feature lists.
    inferred: bool
    stored_as: str | None = None  # Its name in the records, if that is another.
    missing: float | None = None  # Fills a row or step that has no value, in place of zeros.
    serializer: str | None = None  # The key in `_SERIALIZERS` of what wrote its bytes.

    @functools.cached_property
    def key(self) -> str:
        return self.stored_as or self.name

    @functools.cached_property
    def kind(self) -> int:
        if self.feature.encoding or self.feature.dtype == STRING:
            return wire.BYTES
        return wire.INT64 if self.feature.dtype.kind in "biu" else wire.FLOAT

    @functools.cached_property
    def is_raw(self) -> bool:
        return self.feature.encoding == "raw"

    @functools.cached_property
    def stored(self) -> Feature:
        """The feature after parsing, when images are still bytes."""
        if self.feature.encoding == "image":
            return Feature(self.feature.shape[:-3], STRING)
        return Feature(self.feature.shape, self.feature.dtype)

    @functools.cached_property
    def has_default(self) -> bool:
        return self.feature.default is not None

    @functools.cached_property
    def varies(self) -> bool:
        """Whether the first axis varies."""
        return self.stored.shape[:1] == (None,)

    @functools.cached_property
    def is_column(self) -> bool:
        """Whether it is a fixed number of values under its own name, as in a wide table."""
        return not (self.varies or self.in_list or self.is_raw or self.stored_as)

    @functools.cached_property
    def unit(self) -> int:
        """The values (if raw, the bytes) of an example, or of one index of a varying first axis."""
        count = math.prod(size for size in self.stored.shape if size is not None)
        return count * self.feature.dtype.itemsize if self.is_raw else count

    @functools.cached_property
    def width(self) -> int | None:
        """The values in each step of a feature list, if that is fixed."""
        if not self.in_list or self.is_raw or self.step_lengths:
            return None
        return math.prod(size or 0 for size in self.stored.shape[1:])

    @functools.cached_property
    def step_lengths(self) -> str | None:
        """The name of the feature that counts each step's values, if they vary."""
        return f"{self.name}_step_lengths" if None in self.stored.shape[1:] else None

    def spec(self, *, stored: bool) -> Spec:
        feature = self.stored if stored else self.feature
        spec = {self.name: Feature(feature.shape, feature.dtype, missing=self.missing)}
        if self.step_lengths:
            spec[self.step_lengths] = Feature(self.feature.shape[:1], np.int32)
        return spec

    def misfit(self, where: Any, *found: Any, in_shape: bool = False) -> tuple[Any, ...]:
        """Returns the parts of the message for a record whose feature has something else."""
        origin = "inferred from other records" if self.inferred else "declared"
        size = f", {self.unit} bytes" if self.is_raw and not self.varies else ""
        expected = f"{dtype_name(self.feature.dtype)} of shape {self.feature.shape}{size}"
        wider = Feature((None,) * max(len(self.feature.shape), 1), self.feature.dtype)
        such = f", such as {self.key!r}: tfinputs.{wider!r}" if self.inferred and in_shape else ""
        return (
            *(where, f": the feature {self.key!r} has ", *found),
            f", but {expected} was {origin}. Declare it in `features` as it is stored, with None "
            f"for an axis that varies, or a default for a value that may be missing{such}.",
        )

    def count_misfit(self, where: Any, count: Any) -> tuple[Any, ...]:
        if self.is_raw:
            return self.misfit(where, count, " bytes")
        return self.misfit(where, "the shape (", count, ",)", in_shape=True)

    def list_misfit(self, where: Any, steps: Any, width: Any) -> tuple[Any, ...]:
        return self.misfit(where, "the shape (", steps, ", ", width, ")", in_shape=True)


def unknown_feature(where: Any, name: Any) -> tuple[Any, ...]:
    """Returns the parts of the message for a feature that none of the samples had."""
    return (
        *(where, " has the feature '", name, "', which the records that the schema was inferred "),
        "from lack. Say which features to read with `features`.",
    )


def misplaced(where: Any, name: Any) -> tuple[Any, ...]:
    """Returns the parts of the message for a feature in the other half of a SequenceExample."""
    return (
        *(where, " has '", name, "' as a feature list where other records have it as a context "),
        "feature, or the reverse. Write the records alike, or leave it out of `features`.",
    )


def no_example(where: Any) -> tuple[Any, ...]:
    """Returns the parts of the message for a record of another kind."""
    return (
        where,
        " is not a tf.train.Example or SequenceExample. Write it again as one. For another "
        "protocol buffer, such as TF-Ranking's ExampleListWithContext, give tfinputs.Generator a "
        "function that reads tf.data.TFRecordDataset and yields each parsed record as a dict.",
    )


def error(parts: Sequence[Any]) -> DataError:
    return DataError("".join(map(str, parts)))


def _fixed(sizes: np.ndarray) -> int | None:
    """Returns the one size of all, unless that is 0: what is always empty may yet be filled."""
    return int(sizes[0]) if len(sizes) and sizes[0] and (sizes == sizes[0]).all() else None


def inferred(name: str, column: wire.Values, in_list: bool, places: Sequence[str]) -> Field:
    """Returns the narrowest field that the samples, which came from `places`, all fit."""
    steps = column.piece_steps
    kinds = column.step_kinds[steps]
    kind = int(kinds[0] if len(kinds) else column.step_kinds.max(initial=0)) or wire.BYTES
    if len(others := steps[kinds != kind]):
        first, second = (
            f"{wire.KIND_NAMES[column.step_kinds[step]]} in {places[column.step_rows[step]]}"
            for step in (steps[0], others[0])
        )
        raise DataError(
            f"The feature {name!r} is {first}, but {second}. Make them agree, or leave it out of "
            "`features`."
        )
    widths = column.widths(column.values(kind)[1])
    if in_list:
        length = _fixed(np.bincount(column.step_rows, minlength=len(places)))
        width = _fixed(widths) if len(widths) else 1
        shape = (length,) if width == 1 else (length, width)
    else:
        count = _fixed(widths) if len(widths) == len(places) else None
        shape = () if count == 1 else (count,)  # type: ignore[assignment]
    return Field(name, Feature(shape, DTYPES[kind]), in_list, inferred=True)


def missing_value(field: Field, column: wire.Values) -> float | None:
    """Returns what marks a missing value, if the samples have one number of values or none.

    Such a feature is a value that some records lack, and zeros would pass for real values. A
    feature whose number of values truly varies is a list, and is padded with zeros as usual.
    """
    dtype, shape = field.feature.dtype, field.feature.shape
    varies = field.step_lengths if field.in_list else shape == (None,)
    if varies and field.feature.missing is not None:
        return field.feature.missing
    if not varies or field.kind == wire.BYTES or dtype.kind == "b" or _OBJECTS.search(field.key):
        return None
    if (column.step_kinds[column.piece_steps] != field.kind).any():  # Parsing reports that.
        return None
    values, counts = column.values(field.kind)
    widths = column.widths(counts)
    sizes = set(widths[widths > 0].tolist())
    has_empty_list = (column.step_kinds[widths == 0] != wire.NO_KIND).any()
    if len(sizes) > 1 or (not field.inferred and (sizes - {1} or has_empty_list)):
        return None
    assert values is not None
    return mark_for(dtype, has_negatives=bool((values < 0).any()))


# What puts a header before an array's memory: how its bytes start, and how to read them.
_SERIALIZERS = {
    "tf.io.serialize_tensor": (
        re.compile(rb'\x08[\x01-\x17]\x12(\0|.(?:\x12[\x02-\x06]\x08.{1,5}?)+)"', re.DOTALL),
        "tf.make_ndarray(tf.make_tensor_proto(0).FromString({}))",
    ),
    "np.save": (re.compile(rb"\x93NUMPY"), "np.load(io.BytesIO({}))"),
}


def serializer_of(column: wire.Values) -> str | None:
    """Returns what serialized the samples' byte strings, if each is an array with a header."""
    pieces = column.pieces[(column.step_kinds[column.piece_steps] == wire.BYTES).nonzero()[0][:8]]
    heads = [column.data[start : start + 64].tobytes() for start in pieces.starts.tolist()]
    found = (name for name, (start, _) in _SERIALIZERS.items() if all(map(start.match, heads)))
    return next(found, None) if heads else None


def check_declaration(field: Field) -> None:
    """Raises unless records can hold such a feature."""
    shape, dtype = field.feature.shape, field.feature.dtype
    stored = field.stored.shape
    ragged_list = field.in_list and not field.feature.encoding and stored[1:] == (None,)
    if field.is_raw and field.serializer:
        parsed = _SERIALIZERS[field.serializer][1].format(f"e[{field.name!r}]")
        raise ConfigError(
            f"The feature {field.key!r} was written by {field.serializer}, which puts a header "
            "before the values. Leave it as bytes, and read it with "
            f"source.map(lambda e: {{**e, {field.name!r}: {parsed}}})."
        )
    if field.feature.encoding == "image" and (
        dtype not in (np.uint8, np.uint16)
        or len(shape) not in (2, 3, 4)
        or (len(shape) > 2 and shape[-1] not in (1, 3, 4))
        or (len(shape) == 4 and None in shape[1:])
    ):
        fault = (
            "an image is uint8 or uint16, of shape (height, width) or (height, width, 1, 3 or 4), "
            "and frames are (frames, height, width, channels) with only the first None"
        )
    elif field.is_raw and dtype == STRING:
        fault = "raw bytes hold numbers; for the bytes themselves, leave `encoding` out"
    elif dtype.kind in "cmM" and not (field.is_raw and dtype.kind == "c"):
        fault = "records hold only integers, floats and bytes"
    elif None in stored[1:] and not ragged_list:
        fault = "its values are stored flat, so only the first axis can be None"
    elif 0 in shape:
        fault = "no axis can be 0"
    elif field.in_list and field.has_default:
        fault = "it is a feature list, which has no default"
    elif field.in_list and not shape:
        fault = "it is a feature list, so its first axis counts the steps"
    else:
        return
    raise ConfigError(f"The feature {field.name!r} is declared as {field.feature!r}, but {fault}.")


def wanted(features: Any) -> dict[str, Feature | str | None] | None:
    """Returns the `features` argument as names, each with its declaration or its stored name."""
    if features is None:
        return None
    if isinstance(features, str):
        features = [features]
    if not isinstance(features, (Mapping, Sequence)) or not features:
        raise ConfigError(
            f"features is {features!r}; give None, a list of names, or a dict of tfinputs.Feature."
        )
    for name in features:
        check_name(name, "TFRecords")
    named = dict(features) if isinstance(features, Mapping) else dict.fromkeys(features)
    for name, feature in named.items():
        if not isinstance(feature, (Feature, str, type(None))):
            raise ConfigError(
                f"The feature {name!r} is declared as {feature!r}. Give a tfinputs.Feature, or its "
                "name in the records."
            )
    # TOML has no None, and configs write it as "none".
    return {name: None if given in (name, "none") else given for name, given in named.items()}

"""The leaves of TFDS's tree of features, each parsed and decoded a batch at a time.

TFDS parses and decodes one example at a time. Here a leaf's items (its values, or the elements
of its sequences) are first laid along one axis for the whole batch, then decoded together, and
then nested again.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs._tf import tf
from tfinputs.dense import images
from tfinputs.dense.decoder import Decoder
from tfinputs.dense.tensors import Padded, Shape, decode_raw
from tfinputs.errors import ConfigError, DataError
from tfinputs.sources.inference import as_strings
from tfinputs.sources.tfds import padded
from tfinputs.sources.tfds.prepared import first_line, tfds
from tfinputs.sources.tfrecord.schema import Field
from tfinputs.sources.tfrecord.streaming import PLACE
from tfinputs.spec import STRING, Batch, Feature, Spec

SKIP = "skip"  # A decoder that a config can name: `tfds.decode.SkipDecoding()`.
_NO_TEXT = b"\xff\0absent\0\xff"  # It is not UTF-8, so no stored text equals it.

# How a leaf's items are decoded: not at all, as the bytes of arrays, as images, or by code of
# which nothing is known but what tracing it shows.
PLAIN, RAW, IMAGE, CUSTOM = "plain", "raw", "image", "custom"


def flat(tree: Any, name: str = "") -> dict[str, Any]:
    """Returns the leaves of nested dicts by their path under `name`."""
    if not isinstance(tree, Mapping):
        return {name: tree}
    inner = (flat(value, f"{name}/{key}" if name else key) for key, value in tree.items())
    return {path: leaf for leaves in inner for path, leaf in leaves.items()}


def _as_spec(infos: Any, name: str) -> Spec:
    return {key: Feature(info.shape, info.np_dtype) for key, info in flat(infos, name).items()}


def _list_dtype(dtype: np.dtype) -> np.dtype:
    """Returns the type of the list in which an Example holds values of `dtype`."""
    if dtype == STRING:
        return STRING
    return np.dtype(np.int64 if dtype.kind in "biu" else np.float32)


@dataclasses.dataclass(frozen=True, eq=False)
class Leaf:
    """One leaf of the features. `outer` has the lengths of the sequences that it lies in."""

    name: str
    connector: Any
    outer: Shape = ()
    decoder: Any = None

    @functools.cached_property
    def kind(self) -> str:
        features, connector = tfds.features, self.connector
        if self.takes_sequences:
            return CUSTOM
        if self.decoder is not None:
            return PLAIN if type(self.decoder) is tfds.decode.SkipDecoding else CUSTOM
        method = type(connector).decode_example
        if method is features.Audio.decode_example and not connector._lazy_decode:
            method = features.Tensor.decode_example
        if method is features.Tensor.decode_example and connector._encoded_to_bytes:
            return RAW
        if method in (features.Tensor.decode_example, features.FeatureConnector.decode_example):
            return PLAIN
        return IMAGE if method is features.Image.decode_example else CUSTOM

    @functools.cached_property
    def stored(self) -> Spec:
        """One item as it is stored, by its key in the Example."""
        return _as_spec(self.connector.get_serialized_info(), self.name)

    @functools.cached_property
    def takes_sequences(self) -> bool:
        """Whether the decoder takes a whole sequence at once, for example to cut a clip."""
        if len(self.outer) != 1:
            return False
        usual = (tfds.decode.Decoder, tfds.features.FeatureConnector, tfds.features.Tensor)
        method = type(self.decoder or self.connector).decode_batch_example
        return all(method is not c.decode_batch_example for c in usual)

    def _decode_one(self, item: Batch) -> Batch:
        owner = self.decoder or self.connector
        if self.decoder is not None:
            self.decoder.setup(feature=self.connector)  # One decoder may serve several leaves.
        method = owner.decode_batch_example if self.takes_sequences else owner.decode_example
        tree = {self.name: self.connector.get_serialized_info()}
        return flat(method(tfds.core.utils.pack_as_nest_dict(item, tree)[self.name]), self.name)

    @functools.cached_property
    def _decoded(self) -> Spec:
        """One item after decoding, or one sequence if the decoder takes those."""
        if self.kind == PLAIN:
            return self.stored
        if self.kind != CUSTOM:
            return _as_spec(self.connector.get_tensor_info(), self.name)
        outer = self.outer if self.takes_sequences else ()
        try:
            with tf.__internal__.FuncGraph("tfinputs_decoder").as_default():
                item = {
                    key: tf.raw_ops.Placeholder(dtype=f.dtype, shape=[*outer, *f.shape])
                    for key, f in self.stored.items()
                }
                results = self._decode_one(item)
                tensors = {key: tf.convert_to_tensor(value) for key, value in results.items()}
                return {key: Feature(t.shape.as_list(), t.dtype) for key, t in tensors.items()}
        except Exception as error:
            raise ConfigError(
                f"The decoder of {self.name!r} must return dense tensors of known rank, but "
                f"failed: {first_line(error)} Correct it, or give the decoder {SKIP!r}."
            ) from error

    @functools.cached_property
    def field(self) -> Field | None:
        """The leaf as `TFRecords` would declare it, if it is plain numbers of a fixed shape."""
        if self.outer or self.kind not in (PLAIN, RAW) or list(self.stored) != [self.name]:
            return None
        feature, info = self.spec[self.name], self.connector.get_serialized_info()
        if None in feature.shape or 0 in feature.shape or info.default_value is not None:
            return None
        if self.kind == RAW and self.connector._encoding.value == "bytes":
            feature = Feature(feature.shape, feature.dtype, encoding="raw")
        elif self.kind == RAW or feature.dtype in (STRING, np.uint64):
            return None
        return Field(self.name, feature, in_list=False, inferred=False)

    def skipped(self) -> Leaf:
        """Returns this leaf as it is stored."""
        return dataclasses.replace(self, decoder=tfds.decode.SkipDecoding())

    def _level_keys(self, key: str) -> list[str]:
        """Returns the keys of the lengths of sequences within sequences, the outermost first."""
        return [f"{key}/ragged_row_lengths_{level}" for level in range(len(self.outer) - 1)]

    @property
    def _levels(self) -> list[str]:
        return self._level_keys(next(iter(self.stored)))

    @functools.cached_property
    def spec(self) -> Spec:
        for key, feature in self.stored.items():
            # What is stored as one list of values can have only one open size.
            listed = (*(self.outer if len(self.outer) < 2 else [None]), *feature.shape)
            if listed.count(None) > 1:
                raise DataError(
                    f"The feature {key!r} varies along several axes, and TFDS stores no shape for "
                    "it. Leave it out with `features`."
                )
        outer = () if self.takes_sequences else self.outer
        spec = {key: Feature((*outer, *f.shape), f.dtype) for key, f in self._decoded.items()}
        for depth, key in enumerate(self._level_keys(self.name), 1):
            spec[key] = Feature(self.outer[:depth], np.int32)
        return spec

    @property
    def _is_text(self) -> bool:
        text = isinstance(self.connector, tfds.features.Text) and not self.connector.encoder
        return text and not self.outer

    def _values_key(self, key: str) -> str:
        return f"{key}/ragged_flat_values" if self._levels else key

    def parse_spec(self) -> dict[str, Any]:
        """Returns what `tf.io.parse_example` needs for this leaf."""
        counts = tf.io.RaggedFeature(tf.int64, row_splits_dtype=tf.int32)
        wanted: dict[str, Any] = dict.fromkeys(self._levels, counts)
        infos = flat(self.connector.get_serialized_info(), self.name)
        for key, feature in self.stored.items():
            listed, shape = _list_dtype(feature.dtype), (*self.outer, *feature.shape)
            if self._levels or None in shape:
                ragged = tf.io.RaggedFeature(tf.as_dtype(listed), row_splits_dtype=tf.int32)
                wanted[self._values_key(key)] = ragged
                continue
            default = infos[key].default_value if self.kind != RAW else None
            if default is None and self._is_text:
                default = _NO_TEXT
            if default is not None:
                with np.errstate(over="ignore"):
                    default = np.broadcast_to(default, [size or 0 for size in shape])
                    default = as_strings(default) if listed == STRING else default.astype(listed)
            wanted[key] = tf.io.FixedLenFeature(shape, tf.as_dtype(listed), default)
        return wanted

    def items(self, key: str, parsed: Batch) -> tuple[Padded, tf.Tensor | None]:
        """Returns a key's items for the whole batch and, if that varies, each example's number."""
        feature, value = self.stored[key], parsed[self._values_key(key)]
        shape, dtype = feature.shape, tf.as_dtype(feature.dtype)
        if isinstance(value, tf.RaggedTensor):
            splits = value.row_splits
            counts, values = splits[1:] - splits[:-1], tf.cast(value.values, dtype)
            if None not in shape:
                each = math.prod(size or 0 for size in shape)
                counts = padded.whole_items(counts, each, key)
                return Padded(tf.reshape(values, [tf.reduce_sum(counts), *shape]), shape), counts
            whole = padded.from_flat(values, counts, (*self.outer, *shape), key)
        else:
            if self._is_text:
                message = (
                    f"A record lacks the text {key!r}. TFDS does not save that a Text is optional: "
                    "if this one is, give the dataset's builder in place of its name or folder, or "
                    "leave the text out with `features`."
                )
                value = padded.require(tf.not_equal(value, _NO_TEXT), value, message)
            whole = Padded(tf.cast(value, dtype), (*self.outer, *shape))
        if not self.outer:
            return whole, None
        size = tf.shape(whole.values)
        values = tf.reshape(whole.values, tf.concat([[size[0] * size[1]], size[2:]], axis=0))
        values.set_shape([None, *shape])
        sizes = None if whole.sizes is None else tf.repeat(whole.sizes, size[1], axis=0)
        return Padded(values, shape, sizes), tf.fill(size[:1], size[1])

    def _from_bytes(self, items: dict[str, Padded]) -> Padded:
        feature = self._decoded[self.name]
        strings = items.get(self.name, items.get(f"{self.name}/value")).values  # type: ignore[union-attr]
        if self.connector._encoding.value == "zlib":
            strings = tf.io.decode_compressed(strings, "ZLIB")
        dtype, sizes = tf.as_dtype(feature.dtype), tf.strings.length(strings)
        if None in feature.shape:
            counts = padded.whole_items(sizes, dtype.size, self.name)
            values = decode_raw(tf.strings.reduce_join(strings), dtype)
            if self.name in items:
                return padded.from_flat(values, counts, feature.shape, self.name)
            shapes = items[f"{self.name}/shape"].values
            return padded.from_shapes(values, counts, shapes, feature.shape, self.name)
        wanted = feature.nbytes
        message = f"A record's {self.name!r} does not have the {wanted} bytes of {feature!r}."
        strings = padded.require(tf.equal(sizes, wanted), strings, message)
        values = tf.reshape(decode_raw(strings, dtype), [tf.size(strings), *feature.shape])
        return Padded(values, feature.shape)

    def _misfit(self, place: Any, *found: Any) -> tuple[Any, ...]:
        declared = f", but {self._decoded[self.name].shape} is declared. Prepare the data again."
        return place, f": the image {self.name!r} has ", *found, declared

    def _decode_items(
        self, items: dict[str, Padded], places: Any = "A record"
    ) -> dict[str, Padded]:
        """Returns the items decoded. `places` name the record of each, or of all, for errors."""
        if self.kind == PLAIN:
            return items
        if self.kind == RAW:
            return {self.name: self._from_bytes(items)}
        if self.kind == IMAGE:
            shape, dtype = self._decoded[self.name].shape, self._decoded[self.name].dtype
            if dtype.kind == "u" and len(shape) == 3 and shape[-1] in (1, 3, 4):
                decoder = Decoder(self.name, shape[-1], dtype.name, "colors")
                files = items[self.name].values
                places = tf.broadcast_to(places, tf.shape(files))
                return {self.name: images.decode_files(decoder, files, shape, places, self._misfit)}
        return padded.map_items(self._decode_one, items, self._decoded, self.name)

    def _nested(self, items: Padded, levels: Sequence[tf.Tensor]) -> Padded:
        """Returns items as sequences. `levels` has the lengths at each depth, outermost first."""
        for lengths, size in reversed(list(zip(levels, self.outer, strict=False))):
            items = padded.nested(items, lengths, size, self.name)
        return items

    def decode(self, parsed: Batch) -> dict[str, Padded]:
        """Returns the features of `spec` from what `parse_spec` asked for, and PLACE in words."""
        found = {key: self.items(key, parsed) for key in self.stored}
        items = {key: pair[0] for key, pair in found.items()}
        levels = [next(iter(found.values()))[1]] if self.outer else []
        if self._levels:
            inner = [tf.cast(parsed[key].values, tf.int32) for key in self._levels]
            levels = [parsed[self._levels[0]].row_lengths(), *inner]
        if self.takes_sequences:
            return self._decode_items({key: self._nested(items[key], levels) for key in items})
        decoded = self._decode_items(items, "A record" if self.outer else parsed[PLACE])
        features = {key: self._nested(value, levels) for key, value in decoded.items()}
        for depth, key in enumerate(self._level_keys(self.name), 1):
            features[key] = self._nested(Padded(levels[depth], ()), levels[:depth])
        return features


Picks = dict[str, tuple[Leaf, str]]  # Each delivered feature's leaf, and its name there.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class FlattenedLeaf(Leaf):
    """What `convert` stored as a "value" list and a "shape", for want of a TFDS feature."""

    shape: Shape

    @functools.cached_property
    def spec(self) -> Spec:
        return {self.name: Feature(self.shape, self.stored[f"{self.name}/value"].dtype)}

    def decode(self, parsed: Batch) -> dict[str, Padded]:
        value, shapes = parsed[f"{self.name}/value"], parsed[f"{self.name}/shape"]
        values = tf.cast(value.values, self.spec[self.name].dtype)
        counts, shapes = value.row_lengths(), tf.cast(shapes, tf.int32)
        return {self.name: padded.from_shapes(values, counts, shapes, self.shape, self.name)}


def _missing_value(dtype: np.dtype) -> Any:
    """Returns the value of `dtype` that is least like data."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if dtype.kind == "i" else np.iinfo(dtype).max
    return b"" if dtype == STRING else np.nan


@dataclasses.dataclass(frozen=True, eq=False)
class OptionalLeaf(Leaf):
    """A feature that a record may lack. TFDS would fill in a number, 0 for an unsigned one.

    A missing float is NaN. No other type has such a value, so it comes with a boolean "x/present".
    """

    field = None

    @functools.cached_property
    def spec(self) -> Spec:
        spec = {
            key: Feature(f.shape, np.int8) if f.dtype == np.bool_ else f
            for key, f in self._decoded.items()
        }
        if any(f.dtype.kind in "iuO" for f in spec.values()):
            spec[f"{self.name}/present"] = Feature((), np.bool_)
        return spec

    def parse_spec(self) -> dict[str, Any]:
        listed = tf.as_dtype(_list_dtype(self.stored[self.name].dtype))
        return {self.name: tf.io.RaggedFeature(listed, row_splits_dtype=tf.int32)}

    def decode(self, parsed: Batch) -> dict[str, Padded]:
        items, counts = self.items(self.name, parsed)
        assert counts is not None
        counts = padded.require(counts <= 1, counts, padded.misfit(self.name))
        places = tf.cumsum(counts) * counts  # Place 0 is added for the missing value.
        features = {f"{self.name}/present": Padded(tf.cast(counts, tf.bool), ())}
        for key, found in self._decode_items({self.name: items}).items():
            dtype = self.spec[key].dtype
            value = -1 if self._decoded[key].dtype == np.bool_ else _missing_value(dtype)
            values = tf.cast(found.values, tf.as_dtype(dtype))
            missing = tf.constant(np.array(value, dtype), values.dtype)
            first = [[1, 0]] + [[0, 0]] * len(found.shape)
            values = tf.gather(tf.pad(values, first, constant_values=missing), places)
            sizes = found.sizes
            sizes = None if sizes is None else tf.gather(tf.pad(sizes, [[1, 0], [0, 0]]), places)
            features[key] = Padded(values, found.shape, sizes)
        return features

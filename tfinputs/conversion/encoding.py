"""How each feature is stored, so that TFDS reads it and no value changes."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs.dense.arrays import unstack
from tfinputs.errors import ConfigError
from tfinputs.sources.base import Source
from tfinputs.sources.tfds.prepared import tfds
from tfinputs.sources.tfrecord.writing import serialize_example
from tfinputs.spec import STRING, Arrays, Feature, Spec, dtype_name

# A Spec here describes the converted data. Its `encoding` is "image" or None.


def with_encoded_images(source: Source) -> tuple[Source, Spec]:
    """Returns `source` with stored JPEGs and PNGs left as bytes, and the spec to convert it to."""
    encoded, images = source.with_encoded_images()
    return encoded, {
        name: Feature(f.shape, f.dtype, encoding="image" if name in images else None)
        for name, f in source.spec.items()
    }


def joined(specs: Mapping[str, Spec]) -> Spec:
    """Returns the one spec that fits those of all splits: axes that differ become None."""

    def outline(spec: Spec) -> dict[str, Any]:
        return {name: (len(f.shape), f.dtype, f.encoding) for name, f in spec.items()}

    (first, model), *others = specs.items()
    for split, spec in others:
        if outline(spec) != outline(model):
            raise ConfigError(
                f"A folder's splits share their features, but {first!r} has {model} and {split!r} "
                f"has {spec}. Align them with `features` or source.map, or use another folder."
            )
    whole = {}
    for name, feature in model.items():
        axes = zip(*(spec[name].shape for spec in specs.values()), strict=True)
        shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in axes]
        whole[name] = Feature(shape, feature.dtype, encoding=feature.encoding)
    for name, feature in whole.items():
        for key in (f"{name}/value", f"{name}/shape") if _has_shape(feature) else ():
            if key in whole:
                raise ConfigError(f"To store {name!r} takes the name {key!r}. Rename that feature.")
    return whole


def as_json(spec: Spec) -> dict[str, Any]:
    return {
        name: {"shape": list(f.shape), "dtype": dtype_name(f.dtype), "encoding": f.encoding}
        for name, f in spec.items()
    }


def _is_list(feature: Feature) -> bool:
    """Returns whether a feature is stored as an Example's list of values, and not as bytes."""
    if feature.dtype in (STRING, np.uint32):  # TFDS cannot read uint32 from bytes.
        return True
    exact = feature.dtype.kind in "biu" or feature.dtype in (np.float16, np.float32)
    return not feature.shape and exact and feature.dtype != np.uint64


def _has_shape(feature: Feature) -> bool:
    """Returns whether a shape is stored, since the number of values does not tell it."""
    open_axes = feature.shape.count(None)
    # TensorFlow's parser also takes no list whose fixed shape has an axis of 0.
    is_empty = 0 in feature.shape and (open_axes == 1 or _is_list(feature))
    return feature.encoding is None and (open_axes > 1 or is_empty)


def is_flattened(feature: Feature) -> bool:
    """Returns whether TFDS has no such feature, and so reads a flat "value" and its "shape"."""
    return _has_shape(feature) and (_is_list(feature) or feature.shape.count(None) == 1)


def _connector(feature: Feature, class_names: Sequence[str]) -> Any:
    features, shape = tfds.features, feature.shape
    dtype = np.object_ if feature.dtype == STRING else feature.dtype.type
    if feature.encoding == "image":
        image = features.Image(shape=shape[-3:], dtype=dtype)
        return image if len(shape) == 3 else features.Sequence(image, length=shape[0])
    if is_flattened(feature):
        return {
            "value": features.Tensor(shape=(None,), dtype=dtype),
            "shape": features.Tensor(shape=(len(shape),), dtype=np.int32),
        }
    # TFDS keeps the names as lines of a file.
    lines = {name.strip() for name in class_names if name.strip() and name.isprintable()}
    if feature == Feature((), np.int64) and lines and sorted(lines) == sorted(class_names):
        return features.ClassLabel(names=class_names)
    encoding = "none" if _is_list(feature) else "bytes"
    return features.Tensor(shape=shape, dtype=dtype, encoding=encoding)


def tfds_features(spec: Spec, class_names: Mapping[str, Any]) -> Any:
    # TFDS keeps class names in a file that it names after the feature. Where that name is not the
    # feature's alone, or too long, only our own notes keep them.
    files = {name: name.replace("/", ".").lower() for name in class_names}
    uses = collections.Counter(files.values())
    named = {
        name: class_names[name]
        for name, file in files.items()
        if isinstance(class_names[name], list)  # TFDS has no classes with gaps.
        if uses[file] == 1 and file.isprintable() and len(file.encode()) <= 200
    }
    return tfds.features.FeaturesDict(
        {name: _connector(feature, named.get(name, ())) for name, feature in spec.items()}
    )


def serialized(batch: Arrays, read_as: Spec, spec: Spec) -> list[bytes]:
    """Returns the rows of a dense batch of `read_as` as Examples of `spec`."""
    lists: dict[str, list[Any]] = {}
    for name, feature in spec.items():
        rows, key = unstack(name, read_as[name], batch), name
        if _has_shape(feature):
            lists[f"{name}/shape"], key = [row.shape for row in rows], f"{name}/value"
        if is_flattened(feature) and feature.dtype.kind == "c":
            rows = [row.real for row in rows]  # They are empty, and TFDS expects a list of floats.
        as_they_are = feature.encoding or _is_list(feature) or is_flattened(feature)
        lists[key] = rows if as_they_are else [np.asarray(row).tobytes() for row in rows]
    examples = zip(*lists.values(), strict=True)
    return [serialize_example(dict(zip(lists, row, strict=True))) for row in examples]

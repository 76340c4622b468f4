"""What a problem's records hold. They come with no schema, so it is told from samples."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs.dense.arrays import unstack
from tfinputs.errors import DataError
from tfinputs.sources.t2t.vocabulary import Vocabulary
from tfinputs.sources.tfrecord import schema_inference, witnesses
from tfinputs.sources.tfrecord.records import Records
from tfinputs.sources.tfrecord.schema import Field
from tfinputs.spec import Feature, Spec

IMAGE, LABEL, FRAME_NUMBER = "image/encoded", "image/class/label", "frame_number"
ROLES = ("inputs", "targets")

_PIXEL_VALUES = 256
# Problems whose number of classes is only in their code. `tfinputs prepare` notes that of others.
_CLASSES = {
    "image_(fashion_)?mnist(_tune)?": 10,
    "image_cifar10(_.+)?": 10,
    "image_cifar20(_.+)?": 20,
    "image_cifar100(_.+)?": 100,
}


@dataclasses.dataclass(frozen=True)
class Contents:
    """A problem's kind, how each key of its records is stored, and which are its two `roles`."""

    kind: str  # "text", "image" or "video".
    stored: Spec
    roles: dict[str, str]
    samples: dict[str, list[np.ndarray]]  # Of each role that is a sequence of ids.


def _values(records: Records, fields: Sequence[Field]) -> dict[str, list[Any]]:
    """Returns the values of `fields` in sample records. Faults are left for the job to report."""
    samples, batches = schema_inference.samples_of(records, 256), []
    try:
        batches.append(samples.parsed(fields))
    except DataError:
        for one in np.eye(len(samples.places), dtype=bool):
            with contextlib.suppress(DataError):
                batches.append(samples.only(one).parsed(fields))
    return {
        field.name: [row for batch in batches for row in unstack(field.name, field.feature, batch)]
        for field in fields
    }


def _image_feature(images: Sequence[bytes], owner: str) -> Feature:
    """Returns the images' own shape: `image/height` and `image/width` are often swapped."""
    import PIL.Image

    sizes, modes = set(), set()
    for encoded in images:
        with contextlib.suppress(OSError, ValueError, PIL.Image.DecompressionBombError):
            image = PIL.Image.open(io.BytesIO(encoded), formats=["PNG", "JPEG"])
            sizes.add((image.height, image.width))
            modes.add(image.mode)
    if not sizes:
        raise DataError(f"{IMAGE!r} of {owner} is neither PNG nor JPEG. Use tfinputs.TFRecords.")
    channels = 1 if modes <= {"1", "L"} else 4 if modes == {"RGBA"} else 3
    size = sizes.pop() if len(sizes) == 1 else (None, None)
    return Feature((*size, channels), np.uint8, encoding="image")


def of(records: Records, description: Mapping[str, Any]) -> Contents:
    """Returns what `records` hold. `description` has what the problem's code said of each role."""
    owner = str(records)
    fields = {field.name: field for field in witnesses.fields_of(records, None)}
    found = {name: field.feature for name, field in fields.items()}
    if IMAGE in found:
        kind = "video" if FRAME_NUMBER in found else "image"
        roles = {"inputs": IMAGE, "targets": IMAGE if kind == "video" else LABEL}
    elif "targets" in found:
        kind, roles = "text", {role: role for role in ROLES}
    else:
        raise DataError(
            f"The records of {owner} have {sorted(found)}, but neither 'targets' nor {IMAGE!r}. "
            "Read them with tfinputs.TFRecords."
        )
    roles = {role: key for role, key in roles.items() if key in found}
    values = _values(records, [fields[key] for key in dict.fromkeys(roles.values())])
    # Equal lengths in the samples prove nothing about text, so every list is taken to vary.
    stored = {
        key: Feature((None,), feature.dtype) if kind == "text" else feature
        for key, feature in found.items()
    }
    samples = {}
    for role, key in roles.items():
        if key == IMAGE:
            stored[key] = _image_feature(values[key], owner)
            continue
        is_label = role == "targets" and "inputs" in roles and found[key].shape == ()
        shape = description.get(role, {}).get("shape") or [1 if is_label else None]
        stored[key] = Feature(shape, found[key].dtype)
        if stored[key].shape == (None,) and stored[key].dtype == np.int64:
            samples[role] = [np.atleast_1d(row) for row in values[key]]
    return Contents(kind, stored, roles, samples)


def class_counts(
    contents: Contents, stem: str, description: Mapping[str, Any], known: Mapping[str, Vocabulary]
) -> dict[str, int]:
    """Returns how many values each role can take, where that is known."""
    counts = {}
    for role, key in contents.roles.items():
        usual = (count for name, count in _CLASSES.items() if re.fullmatch(name, stem))
        if role in known:
            counts[role] = len(known[role])
        elif key == IMAGE:
            counts[role] = _PIXEL_VALUES
        elif count := description.get(role, {}).get("n_classes") or next(usual, None):
            counts[role] = count
    return counts

"""All that decides an input function's batches, as JSON for a resume state, and how two differ.

Users keep states for months. What `describe` writes for a given input function and version must
not change. An entry that is added later must be optional when a state is read.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np

from tfinputs import order, schedules
from tfinputs._tf import tf
from tfinputs.pipeline import Pipeline
from tfinputs.share import Share
from tfinputs.sources import contents, fingerprint, mixture, sequential
from tfinputs.sources.python import Generator
from tfinputs.spec import Feature, as_dtype, dtype_name

_LONGEST_VALUE = 200  # Characters. A longer argument of an op is kept as its hash.
_DEEPEST = 8  # Levels of an op's arguments that are compared.

REQUIRED = ("order_version", "read", "training", "seed", "batch_size", "shuffle", "features", "ops")

# What messages call an entry, where its key does not say it.
_WORDS = {
    "batch_changes": "the batch size from later steps on",
    "bucket_members": "the bucket of each example in the data",
    "data": "the fingerprint of the data",
    "examples": "the number of examples",
    "files": "the layout of the files",
    "groups": "the class or source of each example in the data",
    "hosts": "the number of hosts",
    "order_version": "the version of the order",
    "read": "the way of reading",
    "results": "the checksum of what preprocess_fun gives",
    "rows": "the checksum of the data's rows",
    "weight_changes": "the weights from later examples on",
}


def describe(pipeline: Pipeline, share: Share, *, training: bool, version: int) -> dict[str, Any]:
    """Returns all that decides the rows and the random draws of each step, but for the hosts.

    Version 1 leaves out arguments at their default, and has no checksum of all rows.
    """
    source, served = pipeline.source, training and pipeline.service is not None
    plain = functools.partial(_plain, defaults=version > 1)
    sizes = list(pipeline.batch_sizes(share))
    found: dict[str, Any] = {
        "order_version": order.VERSION,
        "read": "service" if served else pipeline.read,
        "training": training,
        "seed": pipeline.seed,
        "batch_size": sizes[0] if len(sizes) == 1 else sizes,
        "shuffle": plain(pipeline.shuffle) if training else False,
        "buckets": plain(pipeline.buckets),
        "features": {name: plain(source.spec[name]) for name in sorted(source.spec)},
        "ops": [plain(op) for op in pipeline.ops],
    }
    is_generator = isinstance(source, Generator)
    by_sizes = pipeline.streams and sequential.needs_download(source)
    found["data"] = fingerprint.by_sizes(source) if by_sizes else source.fingerprint()
    parts = source.stream_parts() if pipeline.streams else None
    # Counting streamed files would read them all; their sizes say as much.
    if parts is None or parts.declared or is_generator:
        found["examples"] = len(source)
    if parts is not None:
        found["files"] = f"{len(parts.sizes)} parts, {_digest([int(n) for n in parts.sizes])}"
        if pipeline.unevenness:
            found["unevenness"] = pipeline.unevenness
        if found["shuffle"]:
            found["cycle_length"] = min(pipeline.cycle_length, len(parts.sizes))
            found["shuffle_buffer_size"] = pipeline.buffer_rows
    elif version > 1:
        found["rows"] = contents.checksum(source)
        sampled = (getattr(part, "sample_results", None) for part in mixture.within(source))
        found["results"] = [results() for results in sampled if results]
        if training and pipeline.weights:
            found["groups"] = _members_digest(pipeline.weights[0][0])
        if pipeline.buckets is not None:
            found["bucket_members"] = _members_digest(pipeline.bucketed.members)
    if training and pipeline.batch_changes:
        found["batch_changes"] = plain(list(pipeline.batch_changes.items()))
    if training and len(pipeline.weights) > 1:
        found["weight_changes"] = [
            [position, _short(plain(weights)), _members_digest(groups)]
            for position, (groups, weights) in pipeline.weights.items()
            if position
        ]
    return found


def _up_to(described: Mapping[str, Any], step: int) -> dict[str, Any]:
    """Returns a description with only those entries of its schedules that came before `step`."""
    sizes = [change for change in described.get("batch_changes", ()) if change[0] < step]
    weights = described.get("weight_changes", [])
    if weights:
        examples = schedules.examples_before({0: described["batch_size"], **dict(sizes)}, step)
        weights = [change for change in weights if change[0] < examples]
    return {**described, "batch_changes": sizes, "weight_changes": weights}


def changes(
    then: Mapping[str, Any], now: Mapping[str, Any], pipeline: Pipeline, step: int
) -> list[str]:
    """Returns a clause for each difference, before `step`, between a state and today's pipeline."""
    then, now = _up_to(then, step), _up_to(now, step)
    # An entry that only one of the two has would merely repeat that the way of reading changed.
    now = {key: value for key, value in now.items() if key in then}
    if len(then["ops"]) == len(now["ops"]):
        now["ops"] = list(map(_as_then, then["ops"], now["ops"], pipeline.ops))
    now["shuffle"] = _as_then(then["shuffle"], now["shuffle"], pipeline.shuffle)
    now["buckets"] = _as_then(then.get("buckets"), now.get("buckets"), pipeline.buckets)
    if differing := [key for key in now if then.get(key) != now[key]]:
        download = differing == ["data"]  # It is not worth one if the state is refused anyway.
        if "data" in differing and fingerprint.matches(pipeline.source, then["data"], download):
            del now["data"]
    return [
        change for key in now for change in _changes(_WORDS.get(key, key), then.get(key), now[key])
    ]


def _as_then(then: Any, now: Any, setting: Any) -> Any:
    """Returns `now` without the arguments that were added since `then` and are at their default."""
    if not (isinstance(then, dict) and isinstance(now, dict)):
        return now
    given = _plain(setting, defaults=False)
    return {key: value for key, value in now.items() if key in then or key in given}


def _members_digest(groups: Sequence[Any]) -> str:
    digest = hashlib.sha256()
    for group in groups:
        digest.update(
            repr(group).encode() if isinstance(group, range) else group.astype("<i8").data
        )
        digest.update(b";")
    return digest.hexdigest()[:16]


def _plain(value: Any, depth: int = 0, *, defaults: bool) -> Any:
    """Returns JSON for a setting, the same in every process and in later releases."""
    inner = functools.partial(_plain, depth=depth + 1, defaults=defaults)
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, (np.ndarray, np.generic)):
        return inner(value.tolist())
    if isinstance(value, float):  # Some JSON tools rewrite 1.0 as 1, and none has infinity.
        return int(value) if value.is_integer() else value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, (bool, int, str)):
        return value
    if isinstance(value, bytes):
        return value.decode("latin-1")
    if isinstance(value, os.PathLike):
        return "a path"  # Files may move.
    if isinstance(value, (np.dtype, tf.DType)):
        return dtype_name(as_dtype(value))
    if isinstance(value, Feature):
        axes = ", ".join("?" if size is None else str(size) for size in value.shape)
        return f"{dtype_name(value.dtype)}[{axes}]"
    if isinstance(value, functools.partial):
        return {"type": inner(value.func), "arguments": _short(inner([value.args, value.keywords]))}
    if depth < _DEEPEST:
        if isinstance(value, Mapping):
            return {str(inner(key)): inner(item) for key, item in value.items()}
        if isinstance(value, Set):
            return sorted(map(inner, value), key=canonical)
        if isinstance(value, (list, tuple, range)):
            return list(map(inner, value))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            arguments = {name: _short(inner(item)) for name, item in _arguments(value, defaults)}
            return {"type": type(value).__name__, **arguments}
    return getattr(value, "__name__", type(value).__name__)


def _arguments(instance: Any, defaults: bool) -> Iterator[tuple[str, Any]]:
    """Yields a dataclass's arguments; those at their default only with `defaults`."""
    for field in dataclasses.fields(instance):
        if field.init and field.compare:
            value, default = getattr(instance, field.name), field.default
            if field.default_factory is not dataclasses.MISSING:
                default = field.default_factory()
            if (
                defaults
                or default is dataclasses.MISSING
                or _plain(value, 1, defaults=False) != _plain(default, 1, defaults=False)
            ):
                yield field.name, value


def canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def _digest(value: Any) -> str:
    return hashlib.sha256(canonical(value).encode()).hexdigest()[:16]


def _short(value: Any) -> Any:
    return value if len(canonical(value)) <= _LONGEST_VALUE else f"hash {_digest(value)}"


def _changes(name: str, then: Any, now: Any) -> Iterator[str]:
    """Yields a clause for each smallest part of `then` that differs in `now`."""
    if then == now:
        return
    if name == "features":
        for key in sorted({*then, *now}):
            yield from _changes(
                f"the feature {key!r}", then.get(key, "absent"), now.get(key, "absent")
            )
    elif name == "ops" and len(then) == len(now):
        for place, pair in enumerate(zip(then, now, strict=True)):
            yield from _changes(f"ops[{place}]", *pair)
    else:
        yield f"{name} was {_shown(then)} and is now {_shown(now)}"


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_shown, value))}]"
    if isinstance(value, dict) and "type" in value:
        arguments = (f"{key}={_shown(item)}" for key, item in value.items() if key != "type")
        return f"{value['type']}({', '.join(arguments)})"
    return str(value)

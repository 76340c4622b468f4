"""What to save beside a checkpoint: the step, and all that decides the batch at that step.

Users keep these states for months. What `_pipeline` writes for a given input function must not
change; a new layout needs a new `_VERSION`, and a reader for the old one.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import hashlib
import json
import math
import os
import zlib
from collections.abc import Iterator, Mapping, Set
from typing import TYPE_CHECKING, Any

import numpy as np

from tfinputs import order
from tfinputs._process import log
from tfinputs._tf import tf
from tfinputs.errors import ConfigError, DataError, check_int
from tfinputs.share import share_for
from tfinputs.sources.python import Generator
from tfinputs.spec import Feature, as_dtype, dtype_name
from tfinputs.storage.paths import Path, is_remote

if TYPE_CHECKING:
    from tfinputs.input_fn import InputFn

__all__ = ["ResumeState"]

_FORMAT, _VERSION = "tfinputs.ResumeState", 1
_LARGEST = 4 * 2**20  # Bytes. A state is about 500, and 50 more for each feature.
_LONGEST_VALUE = 200  # Characters. A longer argument of an op is kept as its hash.
_DEEPEST = 8  # Levels of an op's arguments that are compared.
_CHANGES_SHOWN = 8

# What messages call an entry, where its key does not say it.
_WORDS = {
    "data": "the fingerprint of the data",
    "examples": "the number of examples",
    "files": "the layout of the files",
    "hosts": "the number of hosts",
    "order_version": "the version of the order",
    "read": "the way of reading",
}


class ResumeState(tf.train.experimental.PythonState):
    """How far a job has come, and through what. `InputFn.state` makes one for `InputFn.resume`.

    Keep it in a file of its own, or as a member of a `tf.train.Checkpoint`, which restores it in
    place.

    Attributes:
        step: The number of global batches consumed. Set it before each save.
    """

    def __init__(self, step: int, pipeline: Mapping[str, Any]) -> None:
        self.step = step
        self._pipeline = dict(pipeline)

    @property
    def step(self) -> int:
        return self._step

    @step.setter
    def step(self, step: Any) -> None:
        if getattr(step, "shape", None) == ():  # An optimizer's counter, in any framework.
            step = np.asarray(step.numpy() if hasattr(step, "numpy") else step).item()
        self._step = check_int("step", step, least=0)

    def __repr__(self) -> str:
        return f"ResumeState(step={self.step})"

    def to_json(self) -> str:
        """Returns the text that `save` writes."""
        body = {"format": _FORMAT, "version": _VERSION, "step": self.step}
        body["pipeline"] = self._pipeline
        return json.dumps({**body, "checksum": _checksum(body)}, indent=2) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> ResumeState:
        """Returns the state that `to_json` wrote."""
        return cls(*_parsed(text, "The text"))

    def save(self, path: Path) -> None:
        """Writes the state to any `tf.io.gfile` path: all of it, or leaving the old file whole."""
        target = _expanded(path)
        partial = f"{target}.{os.urandom(8).hex()}.partial"
        try:
            tf.io.gfile.makedirs(os.path.dirname(target) or ".")
            with tf.io.gfile.GFile(partial, "w") as file:
                file.write(self.to_json())
            if not is_remote(partial):
                with open(partial, "rb") as written:
                    os.fsync(written.fileno())
            tf.io.gfile.rename(partial, target, overwrite=True)
        except (tf.errors.OpError, OSError) as error:
            with contextlib.suppress(tf.errors.OpError):
                tf.io.gfile.remove(partial)
            raise DataError(
                f"Cannot write the resume state {target}: {error}. Name a file in a folder that "
                "can be written and has space."
            ) from None

    @classmethod
    def load(cls, path: Path) -> ResumeState:
        """Returns the state that `save` wrote."""
        target = _expanded(path)
        try:
            with tf.io.gfile.GFile(target, "rb") as file:
                text = file.read(_LARGEST + 1)
        except tf.errors.OpError as error:
            raise DataError(
                f"Cannot read the resume state {target}: {error}. Check the path; a first run has "
                "no state, and starts from InputFn.state(0)."
            ) from None
        return cls(*_parsed(text, target))

    # The rest is for tf.train.Checkpoint.

    def serialize(self) -> str:
        return self.to_json()

    def deserialize(self, string_value: str | bytes) -> None:
        self.step, self._pipeline = _parsed(string_value, "The checkpoint's member")

    def _copy_trackable_to_cpu(self, object_map: Any) -> None:
        # An asynchronous save writes later, when `step` has gone on; it writes this copy.
        if self not in object_map:
            object_map[self] = ResumeState(0, {})
        copy = object_map[self]
        # This method is traced only once, so the copying has to be an op.
        with tf.device("CPU"):
            tf.numpy_function(lambda: copy.deserialize(self.to_json()), [], [])


def state_of(input_fn: InputFn, step: int, batch_size: int | None, hosts: int) -> ResumeState:
    return ResumeState(step, _pipeline(input_fn, batch_size, hosts))


def checked_step(
    input_fn: InputFn, state: ResumeState, batch_size: int | None, hosts: int, allow_changes: bool
) -> int:
    """Returns the state's step, or raises if `input_fn` would give other batches from there."""
    if not isinstance(state, ResumeState):
        raise ConfigError(
            f"state is {state!r:.80}; give a ResumeState, as from ResumeState.load(path). To start "
            "at a step without any check, use InputFn(start_step=...)."
        )
    now = _pipeline(input_fn, batch_size, hosts)
    # The rest of an entry that only one way of reading has would repeat that the way changed.
    shared = [key for key in now if key in state._pipeline]
    changes = [
        change
        for key in shared
        for change in _changes(_WORDS.get(key, key), state._pipeline[key], now[key])
    ]
    if changes:
        listed = "; ".join(changes[:_CHANGES_SHOWN])
        if len(changes) > _CHANGES_SHOWN:
            listed += f"; and {len(changes) - _CHANGES_SHOWN} more"
        if not allow_changes:
            raise ConfigError(
                f"Cannot resume {input_fn.source._describe()} at step {state.step}: {listed}. Undo "
                "that, or pass allow_changes=True to go on from this step with other batches."
            )
        log.warning("Resuming at step %d with other batches: %s.", state.step, listed)
        state._pipeline = now  # Or a checkpoint's member would be refused at every restart.
    return state.step


def _pipeline(input_fn: InputFn, batch_size: int | None, hosts: int) -> dict[str, Any]:
    """Returns, as JSON, all that decides the rows and the random draws of each step."""
    source, params = input_fn.source, {"batch_size": batch_size}
    hosts = check_int("hosts", hosts)
    training = input_fn.training is not False
    served = training and input_fn.service is not None
    share = share_for(input_fn._batch_size(params), params)
    sizes = list(input_fn._batch_sizes(share))
    found: dict[str, Any] = {
        "order_version": order.VERSION,
        "read": "service" if served else input_fn._way,
        "training": training,
        "seed": input_fn.seed,
        "batch_size": sizes[0] if len(sizes) == 1 else sizes,
        "shuffle": _plain(input_fn.shuffle) if training else False,
        "buckets": _plain(input_fn.buckets),
        "features": {name: _plain(source.spec[name]) for name in sorted(source.spec)},
        "data": source.fingerprint(),
        "ops": [_plain(op) for op in input_fn.ops],
    }
    parts = source._parts() if input_fn._streams else None
    # Counting streamed files would read them all; their sizes say as much.
    if parts is None or parts.declared or isinstance(source, Generator):
        found["examples"] = len(source)
    if parts is not None:
        found["files"] = f"{len(parts.sizes)} parts, {_digest([int(n) for n in parts.sizes])}"
        if not served:
            found["hosts"] = hosts
        if found["shuffle"]:
            found["cycle_length"] = min(input_fn.cycle_length, len(parts.sizes))
            found["shuffle_buffer_size"] = input_fn.shuffle_buffer_size
    return found


def _plain(value: Any, depth: int = 0) -> Any:
    """Returns JSON for a setting, the same in every process and in later releases."""
    inner = functools.partial(_plain, depth=depth + 1)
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
            return sorted(map(inner, value), key=_canonical)
        if isinstance(value, (list, tuple, range)):
            return list(map(inner, value))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            arguments = {name: _short(inner(item)) for name, item in _arguments(value)}
            return {"type": type(value).__name__, **arguments}
    return getattr(value, "__name__", type(value).__name__)


def _arguments(instance: Any) -> Iterator[tuple[str, Any]]:
    """Yields a dataclass's arguments but those at their default, which a later release may add."""
    for field in dataclasses.fields(instance):
        if field.init and field.compare:
            value, default = getattr(instance, field.name), field.default
            if field.default_factory is not dataclasses.MISSING:
                default = field.default_factory()
            if default is dataclasses.MISSING or _plain(value, 1) != _plain(default, 1):
                yield field.name, value


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def _digest(value: Any) -> str:
    return hashlib.sha256(_canonical(value).encode()).hexdigest()[:16]


def _short(value: Any) -> Any:
    return value if len(_canonical(value)) <= _LONGEST_VALUE else f"hash {_digest(value)}"


def _checksum(body: Mapping[str, Any]) -> str:
    return f"{zlib.crc32(_canonical(body).encode()):08x}"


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


def _expanded(path: Path) -> str:
    if not isinstance(path, (str, os.PathLike)):
        raise ConfigError(f"{path!r:.80} is not a path. Give the name of a .json file.")
    return os.path.expanduser(os.fspath(path).removeprefix("file://"))


def _parsed(text: str | bytes, where: str) -> tuple[int, dict[str, Any]]:
    """Returns the step and the pipeline of a state's JSON, or raises."""

    def refused(why: str) -> DataError:
        return DataError(
            f"{where} is damaged or is no resume state: {why}. Use an earlier copy, or give the "
            "step yourself with InputFn(start_step=...)."
        )

    if len(text) > _LARGEST:
        raise refused(f"it is larger than {_LARGEST // 2**20} MiB")
    try:
        body = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    except (ValueError, RecursionError) as error:
        raise refused(f"it is not JSON ({error})") from None
    if not isinstance(body, dict) or body.get("format") != _FORMAT:
        raise refused(f'its "format" is not "{_FORMAT}"')
    if isinstance(body.get("version"), int) and body["version"] > _VERSION:
        raise DataError(
            f"{where} is a resume state of version {body['version']}, and this tfinputs reads up "
            f"to version {_VERSION}. Upgrade tfinputs."
        )
    if body.pop("checksum", None) != _checksum(body):
        raise refused("its checksum does not match, so it was changed after it was written")
    if not isinstance(body.get("step"), int) or not isinstance(body.get("pipeline"), dict):
        raise refused('it lacks "step" or "pipeline"')
    return body["step"], body["pipeline"]

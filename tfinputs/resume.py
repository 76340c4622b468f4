"""What to save beside a checkpoint: the step, and a description of what decides its batch."""

from __future__ import annotations

import dataclasses
import json
import zlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tfinputs import description
from tfinputs._process import log
from tfinputs._tf import tf
from tfinputs.callers import share_of
from tfinputs.errors import ConfigError, DataError, check_int, nesting_depth
from tfinputs.sources import contents
from tfinputs.sources.python import Generator
from tfinputs.storage import store
from tfinputs.storage.paths import Path, normalized

if TYPE_CHECKING:
    from tfinputs.input_fn import InputFn

__all__ = ["ResumeState"]

_FORMAT, _VERSION = "tfinputs.ResumeState", 2
_LARGEST = 4 * 2**20  # Bytes. A state is about 500, and 50 more for each feature.
_DEEPEST = 64  # Levels of nesting in the JSON. A state has about 5.
_CHANGES_SHOWN = 8
_UNEVENNESS_OF_VERSION_1 = 0.02  # Such jobs dealt whole files to hosts that differ by this much.


class ResumeState(tf.train.experimental.PythonState):
    """How far a job has come, and through what. `InputFn.state` makes one for `InputFn.resume`.

    Keep it in a file of its own, or as a member of a `tf.train.Checkpoint`, which restores it in
    place.

    Attributes:
        step: The number of global batches consumed. Set it before each save.
    """

    def __init__(self, step: int, pipeline: Mapping[str, Any], version: int = _VERSION) -> None:
        self.step = step
        self._pipeline, self._version = dict(pipeline), version
        # For streamed training, the pipeline's own list of the number of hosts that it was built
        # for. A state is often made before the dataset, when that number is not known yet.
        self._hosts: Sequence[int] = ()

    @property
    def step(self) -> int:
        return self._step

    @step.setter
    def step(self, step: Any) -> None:
        self._step = check_int("step", step, least=0)

    def __repr__(self) -> str:
        return f"ResumeState(step={self.step})"

    def _described(self) -> dict[str, Any]:
        return {**self._pipeline, "hosts": self._hosts[0]} if self._hosts else self._pipeline

    def to_json(self) -> str:
        """Returns the text that `save` writes."""
        body = {"format": _FORMAT, "version": self._version, "step": self.step}
        body["pipeline"] = self._described()
        return json.dumps({**body, "checksum": _checksum(body)}, indent=2) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> ResumeState:
        """Returns the state that `to_json` wrote."""
        return cls(*_parsed(text, "The text"))

    def save(self, path: Path) -> None:
        """Writes the state to a local or remote path: all of it, or leaving the old file whole."""
        store.write_bytes(path, self.to_json().encode())

    @classmethod
    def load(cls, path: Path) -> ResumeState:
        """Returns the state that `save` wrote."""
        target = normalized(path)
        try:
            with store.open(target) as file:
                text = file.read(_LARGEST + 1)
        except DataError as error:
            raise DataError(
                f"{error} A first run has no resume state, and starts from InputFn.state(0)."
            ) from None
        return cls(*_parsed(text, target))

    # The rest is for tf.train.Checkpoint.

    def serialize(self) -> str:
        return self.to_json()

    def deserialize(self, string_value: str | bytes) -> None:
        self.step, self._pipeline, self._version = _parsed(string_value, "The checkpoint's member")
        self._hosts = ()

    def _copy_trackable_to_cpu(self, object_map: Any) -> None:
        # An asynchronous save writes later, when `step` has gone on; it writes this copy.
        if self not in object_map:
            object_map[self] = ResumeState(0, {})
        copy = object_map[self]
        # This method is traced only once, so the copying has to be an op.
        with tf.device("CPU"):
            tf.numpy_function(lambda: copy.deserialize(self.to_json()), [], [])


@dataclasses.dataclass(frozen=True)
class Resumed:
    """What an input function keeps of the state that it was resumed from."""

    step: int
    training: bool
    hosts: int | None  # For a stream, the number on which it must go on.
    unevenness: float


def state_of(fn: InputFn, step: int, *, batch_size: int | None, hosts: int | None) -> ResumeState:
    """See `InputFn.state`."""
    state = ResumeState(step, _describe(fn, batch_size, hosts, _VERSION))
    if hosts is None and state._pipeline["read"] == "streamed":
        state._hosts = fn.pipeline.hosts
    return state


def _describe(
    fn: InputFn, batch_size: int | None, hosts: int | None, version: int
) -> dict[str, Any]:
    share, training = share_of(fn, {"batch_size": batch_size}), fn.training is not False
    key = (share.global_batch, version)
    if key not in fn.pipeline.descriptions:  # Describing reads data, and jobs save many states.
        fn.pipeline.descriptions[key] = description.describe(
            fn.pipeline, share, training=training, version=version
        )
    found = dict(fn.pipeline.descriptions[key])
    if hosts is not None and check_int("hosts", hosts) and found["read"] == "streamed":
        found["hosts"] = int(hosts)
    return found


def resumed(
    fn: InputFn,
    state: ResumeState,
    *,
    batch_size: int | None,
    hosts: int | None,
    allow_changes: bool,
    remedy: str = "pass allow_changes=True",
) -> InputFn:
    """Returns `fn` from the state's step on, or raises if it would give other batches there."""
    if not isinstance(state, ResumeState):
        raise ConfigError(
            f"state is {state!r:.80}; give a ResumeState, as from ResumeState.load(path). To start "
            "at a step without any check, use InputFn(start_step=...)."
        )
    then = dict(state._described())
    if missing := [key for key in description.REQUIRED if key not in then]:
        raise ConfigError(
            f"The state does not say what it was made for: it lacks {missing[0]!r}. Make states "
            "with InputFn.state, or start at a step without any check by InputFn(start_step=...)."
        )
    old_stream = state._version == 1 and then["read"] == "streamed"
    origin = Resumed(
        state.step,
        fn.training is not False,
        then.get("hosts", 1) if then["read"] == "streamed" and state.step else None,
        _UNEVENNESS_OF_VERSION_1 if old_stream else then.get("unevenness", 0.0),
    )
    read = fn.read
    if read == "auto" and fn.service is None and then["read"] != "service":
        can_stream = not fn._needs_index() and fn.source.stream_parts() is not None
        if then["read"] != fn.pipeline.read and can_stream and not isinstance(fn.source, Generator):
            read = then["read"]
    buffer_size = fn.shuffle_buffer_size or then.get("shuffle_buffer_size")
    fn = dataclasses.replace(
        fn, start_step=state.step, read=read, shuffle_buffer_size=buffer_size, _resumed=origin
    )
    now = _describe(fn, batch_size, hosts, state._version)
    if state._version == 1:  # Optional TFDS features had no companion, and some another dtype.
        features = dict(now["features"])
        for name in then["features"].keys() & features.keys():
            if f"{name}/present" not in then["features"] and features.pop(f"{name}/present", None):
                features[name] = then["features"][name]
        now["features"] = features
    if changes := description.changes(then, now, fn.pipeline, state.step):
        listed = "; ".join(changes[:_CHANGES_SHOWN])
        if len(changes) > _CHANGES_SHOWN:
            listed += f"; and {len(changes) - _CHANGES_SHOWN} more"
        if not allow_changes:
            undo = "Undo that"
            leaves = contents.innermost(fn.source) if state._version == 1 else ()
            if unpacked := [name for leaf in leaves for name in getattr(leaf, "unpacked", ())]:
                undo = (
                    f"When the state was saved, {unpacked[0]!r} was read as it is stored, and not "
                    "as the file declares. Give HDF5(unpack=False)"
                )
            raise ConfigError(
                f"Cannot resume {fn.source} at step {state.step}: {listed}. {undo}, or "
                f"{remedy} to go on from this step with other batches."
            )
        log.warning("Resuming at step %d with other batches: %s.", state.step, listed)
    if allow_changes:
        object.__setattr__(fn, "_resumed", dataclasses.replace(origin, hosts=None))
    # Or a checkpoint's member would be refused, or checked less well, at every restart.
    kept = {"hosts": then["hosts"]} if "hosts" in then else {}
    state._pipeline = {**kept, **_describe(fn, batch_size, hosts, _VERSION)}
    state._version = _VERSION
    state._pipeline, state._hosts = state._described(), fn.pipeline.hosts
    return fn


def _checksum(body: Mapping[str, Any]) -> str:
    return f"{zlib.crc32(description.canonical(body).encode()):08x}"


def _parsed(text: str | bytes, where: str) -> tuple[int, dict[str, Any], int]:
    """Returns the step, the description and the version of a state's JSON, or raises."""

    def refused(why: str) -> DataError:
        return DataError(
            f"{where} is damaged or is no resume state: {why}. Use an earlier copy, or give the "
            "step yourself with InputFn(start_step=...)."
        )

    if len(text) > _LARGEST:
        raise refused(f"it is larger than {_LARGEST // 2**20} MiB")
    try:
        body = json.loads(text.encode() if isinstance(text, str) else text)  # Bytes may have a BOM.
    except (ValueError, RecursionError) as error:
        raise refused(f"it is not JSON ({error})") from None
    if not isinstance(body, dict) or body.get("format") != _FORMAT:
        raise refused(f'its "format" is not "{_FORMAT}"')
    if isinstance(body.get("version"), int) and body["version"] > _VERSION:
        raise DataError(
            f"{where} is a resume state of version {body['version']}, and this tfinputs reads up "
            f"to version {_VERSION}. Upgrade tfinputs."
        )
    if nesting_depth(body) > _DEEPEST:
        raise refused(f"it is nested more than {_DEEPEST} deep")
    if body.pop("checksum", None) != _checksum(body):
        raise refused("its checksum does not match, so it was changed after it was written")
    kinds = {"step": int, "pipeline": dict, "version": int}
    for key, kind in kinds.items():
        if not isinstance(body.get(key), kind):
            raise refused(f'it lacks "{key}"')
    return body["step"], body["pipeline"], body["version"]

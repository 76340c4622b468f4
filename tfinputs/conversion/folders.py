"""The output folder: work in progress, and its publication.

Shards are written under `.unfinished`. When all are there, the metadata and a plan join them, and
from then on the rest is renames, which a later run can complete. `dataset_info.json`, without
which no reader opens the folder, comes last.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping

from tfinputs._tf import tf
from tfinputs.errors import ConfigError, DataError
from tfinputs.sources.tfds import prepared
from tfinputs.sources.tfds.prepared import FEATURES, INFO, NOTES, UNFINISHED, children, exists
from tfinputs.storage.paths import is_remote

ATTEMPT = ".attempt-"
SPILL = ".spill"

_METADATA = "metadata"
_PLAN = "plan.json"
_PLAN_VERSION = 1
_SHARD = re.compile(r"\w+-([\w-]+)\.tfrecord-[0-9]+-of-[0-9]+")


@contextlib.contextmanager
def writing(path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, tf.errors.OpError) as error:
        cause = getattr(error, "strerror", None) or getattr(error, "message", error)
        raise DataError(
            f"Cannot write {path}: {cause}. Check the path, its permissions and its free space."
        ) from None


def work_folder(out: str, split: str, key: str) -> str:
    """Returns where a split is written. `key` covers all that its records depend on."""
    return os.path.join(out, UNFINISHED, f"{split}.{key}")


@contextlib.contextmanager
def held(out: str) -> Iterator[None]:
    """Makes the folder and, where the file system has locks, keeps other conversions out."""
    with contextlib.ExitStack() as stack:
        with writing(out):
            if not is_remote(out):
                os.makedirs(out, exist_ok=True)
                descriptor = os.open(out, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise DataError(f"Another conversion is writing {out}. Wait for it.") from None
                except OSError:
                    pass
        yield


def _shards(out: str) -> dict[str, str]:
    """Returns the split of each file that is named like a shard."""
    return {name: match[1] for name in children(out) if (match := _SHARD.fullmatch(name))}


def check_ours(out: str) -> None:
    """Raises if `out` has files that a conversion would replace, but that none wrote."""
    if not exists(os.path.join(out, NOTES)):
        for name in [*_shards(out), *({INFO, FEATURES} & set(children(out)))]:
            raise ConfigError(
                f"{out} holds {name}, which convert did not write and so never replaces. Give "
                "another folder."
            )


def start(out: str, split: str, key: str) -> None:
    """Makes a split's work folder, and clears what earlier runs left that is of no use to it."""
    work, unfinished = work_folder(out, split, key), os.path.join(out, UNFINISHED)
    with writing(out):
        for name in children(unfinished):
            if name.startswith(f"{split}.") and name != os.path.basename(work):
                tf.io.gfile.rmtree(os.path.join(unfinished, name))
        for folder in (work, os.path.join(work, SPILL)):
            tf.io.gfile.makedirs(folder)
            for name in children(folder):
                if ATTEMPT in name:
                    tf.io.gfile.remove(os.path.join(folder, name))


def publish(out: str, keys: Mapping[str, str], describe: Callable[[str], None]) -> None:
    """Moves the splits into `out`, with the metadata that `describe` writes in a local folder."""
    staged = os.path.join(out, UNFINISHED, _METADATA)
    with writing(out), tempfile.TemporaryDirectory() as local:
        describe(local)
        if exists(staged):
            tf.io.gfile.rmtree(staged)
        tf.io.gfile.makedirs(staged)
        for name in os.listdir(local):
            tf.io.gfile.copy(os.path.join(local, name), os.path.join(staged, name))
        partial = os.path.join(staged, f".{_PLAN}")
        with tf.io.gfile.GFile(partial, "w") as file:
            json.dump({"version": _PLAN_VERSION, "splits": dict(keys)}, file)
        tf.io.gfile.rename(partial, os.path.join(staged, _PLAN))
    complete(out)


def complete(out: str) -> dict[str, str]:
    """Carries out the plan in `out`, if there is one, and returns the keys of its splits."""
    unfinished = os.path.join(out, UNFINISHED)
    staged = os.path.join(unfinished, _METADATA)
    plan = prepared.read_json(os.path.join(staged, _PLAN))
    if not plan:
        return {}
    keys = plan.get("splits")
    if plan.get("version") != _PLAN_VERSION or not isinstance(keys, dict):
        raise DataError(f"Another version of tfinputs began {out}. Finish it with that one.")
    works = [os.path.basename(work_folder(out, *pair)) for pair in keys.items()]
    works = [os.path.join(unfinished, name) for name in children(unfinished) if name in works]

    def move(folder: str, name: str) -> None:
        tf.io.gfile.rename(os.path.join(folder, name), os.path.join(out, name), overwrite=True)

    with writing(out):
        if exists(os.path.join(staged, INFO)):
            if exists(os.path.join(out, INFO)):
                tf.io.gfile.remove(os.path.join(out, INFO))
            # The new notes move only once the old shards have gone, and so say that they have.
            if exists(os.path.join(staged, NOTES)):
                for name, split in _shards(out).items():
                    if split in keys:
                        tf.io.gfile.remove(os.path.join(out, name))
                move(staged, NOTES)
            for folder in (*works, staged):
                for name in children(folder):
                    if not name.startswith(".") and name not in (INFO, _PLAN):
                        move(folder, name)
            move(staged, INFO)
        for folder in (*works, staged):
            tf.io.gfile.rmtree(folder)
        if exists(unfinished) and not children(unfinished):
            tf.io.gfile.rmtree(unfinished)
    return keys

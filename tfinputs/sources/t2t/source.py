"""T2T: a Tensor2Tensor problem's shards and vocabularies as a source."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar

import numpy as np

from tfinputs.errors import ConfigError, Error, check_choice, check_int, choices
from tfinputs.resources import Resources
from tfinputs.sources.base import Source, Traits
from tfinputs.sources.stream_parts import Parts
from tfinputs.sources.t2t import contents, folder, matching, video
from tfinputs.sources.t2t.contents import FRAME_NUMBER, IMAGE, LABEL, ROLES, Contents
from tfinputs.sources.tfds import prepared
from tfinputs.sources.tfrecord.records import Records
from tfinputs.sources.tfrecord.source import ShuffledRecords, TFRecords
from tfinputs.sources.windows import Pick
from tfinputs.sources.wrapper import Derived
from tfinputs.spec import Arrays
from tfinputs.storage.paths import Path, listed_once

__all__ = ["T2T"]

T = TypeVar("T")
VocabularyName = Path | Literal["characters"]

_MOST_FRAMES = 2**20
_IMAGE_KEYS = {IMAGE, LABEL, "image/format", "image/height", "image/width"}


def recognises(path: Path) -> bool:
    """Returns whether `path` is a folder with shards that Tensor2Tensor wrote."""
    with contextlib.suppress(Error):  # Other readers will say what is wrong with the files.
        listing = folder.Folder(path)
        for shard in listing.some_shards(listing.stems[0]) if listing.stems else ():
            with contextlib.suppress(Error):  # One ruined shard does not change what the rest are.
                keys = set(TFRecords(shard).spec)
                is_image = IMAGE in keys and (FRAME_NUMBER in keys or keys <= _IMAGE_KEYS)
                return is_image or "targets" in keys
    return False


def from_folder(path: str) -> dict[str, Any]:
    """Returns the arguments for the one problem in a folder."""
    problem, *others = folder.Folder(path).stems
    if others:
        raise ConfigError(
            f"{path} holds the problems {', '.join([problem, *others])}. Name one, as "
            f"{folder.PREFIX}{problem}, and give the folder as data_dir."
        )
    return {"problem": problem, "data_dir": path}


def from_name(text: str) -> dict[str, Any] | None:
    """Returns the arguments for `t2t_` and a problem's name."""
    if not (text.startswith(folder.PREFIX) and prepared.looks_like_name(text)):
        return None
    return {"problem": text.removeprefix(folder.PREFIX), "data_dir": prepared.default_data_dir()}


class _ByRole(dict[str, T]):
    """What is known of each role. Asking for one whose vocabulary is in doubt says why."""

    def __init__(self, known: Mapping[str, T], doubts: Mapping[str, str]) -> None:
        super().__init__(known)
        self.doubts = doubts

    def __missing__(self, role: str) -> T:
        raise ConfigError(self.doubts[role])


def _as_named(features: Mapping[str, T], name: folder.ProblemName) -> dict[str, T]:
    """Returns `features` after the problem's `_rev` and then its `_copy`."""

    def other_side(key: str) -> str:
        return re.sub("^(input|target)", lambda m: "target" if m[0] == "input" else "input", key)

    if name.reverse:
        features = {other_side(key): value for key, value in features.items()}
    if name.copy:
        kept = {key: value for key, value in features.items() if not key.startswith("target")}
        features = {**kept, **{other_side(key): value for key, value in kept.items()}}
    return dict(sorted(features.items()))


def _offered(held: Contents, input_frames: int, target_frames: int) -> dict[str, Pick]:
    """Returns every feature that can be read: its key in the records, and a video's frames."""
    others = [key for key in held.stored if key not in held.roles.values()]
    if held.kind != "video":
        return {role: (key, 0) for role, key in held.roles.items()} | {x: (x, 0) for x in others}
    frames = tuple(range(input_frames + target_frames))
    sides = {"input": frames[:input_frames], "target": frames[input_frames:]}
    fixed = [key for key in others if None not in held.stored[key].shape]
    extras = {f"{side}_{key}": (key, at) for key in fixed for side, at in sides.items()}
    return {"inputs": (IMAGE, sides["input"]), "targets": (IMAGE, sides["target"]), **extras}


def _by_role(given: Any) -> Mapping[str, Path]:
    """Returns the argument `vocabulary` as a dict."""
    # `dataclasses.replace` passes the method of that name, since the argument is not kept there.
    if isinstance(original := getattr(given, "__self__", None), T2T):
        return original._vocabulary
    if isinstance(given, (str, os.PathLike)):
        return dict.fromkeys(ROLES, given)
    if not isinstance(given, (Mapping, type(None))):
        raise ConfigError(f"vocabulary is {given!r}; give a path or a dict of them.")
    for role in given or ():
        check_choice("A key of vocabulary", role, ROLES)
    return given or {}


@dataclasses.dataclass(frozen=True, eq=False)
class T2T(Derived):
    """A split of a Tensor2Tensor problem, read without the tensor2tensor package.

    The features are `inputs`, unless it is a language model, and `targets`. `metadata` has their
    `vocabularies` and `n_classes`, where those are known.

    Attributes:
        problem: Its name. `_rev` at the end swaps inputs and targets; `_copy` makes the targets
            the inputs.
        data_dir: The folder of its shards, or one that holds that folder as `t2t_<problem>`.
        split: "train", "dev" or "test".
        features: The names to read, which may include others that the records hold.
        vocabulary: A vocabulary's file or "characters", or one of those for each of the stored
            "inputs" and "targets". None: found in the folder.
        input_frames: The frames in a video's inputs, from frame 0.
        target_frames: The frames in its targets, which follow those.
        too_short: A video with too few frames for both is an "error", or left out ("skip").
        index: What `tfinputs.index` wrote. None: the one beside the shards, if there is one.
        resources: Limits on memory, threads and the cache.
    """

    problem: str
    _: dataclasses.KW_ONLY
    data_dir: Path
    split: str = "train"
    features: Sequence[str] | None = None
    vocabulary: VocabularyName | Mapping[str, VocabularyName] | None = dataclasses.field(  # type: ignore[assignment]
        default=None, repr=False
    )
    input_frames: int = 1
    target_frames: int = 15
    too_short: str = "error"
    index: Path | None = None
    resources: Resources = dataclasses.field(default_factory=Resources)

    _records: Records = dataclasses.field(init=False, repr=False)
    source: Source = dataclasses.field(init=False, repr=False)
    _vocabulary: Mapping[str, Path] = dataclasses.field(init=False, repr=False)
    _notes: list[str] = dataclasses.field(init=False, repr=False)
    _metadata: dict[str, Any] = dataclasses.field(init=False, repr=False)

    @listed_once()
    def __post_init__(self) -> None:
        check_int("input_frames", self.input_frames, most=_MOST_FRAMES)
        check_int("target_frames", self.target_frames, most=_MOST_FRAMES)
        check_choice("too_short", self.too_short, ("error", "skip"))
        vars(self).update(_vocabulary=_by_role(vars(self).pop("vocabulary")))
        listing, stem, name = folder.find(self.problem, self.data_dir)
        files = listing.shards(stem, self.split)
        records = Records(files, index_path=self.index, resources=self.resources)
        description = listing.description(name.base).get("features", {})
        held = contents.of(records, description)
        if (name.reverse or name.copy) and "inputs" not in held.roles:
            raise ConfigError(f"{name.base!r} has no inputs to swap or copy. Use that plain name.")
        offered = _as_named(_offered(held, self.input_frames, self.target_frames), name)
        picks = self._chosen(offered)

        vocabularies, doubts = matching.vocabularies(
            held.samples, listing, stem, description, self._vocabulary
        )
        class_names = {r: f["class_names"] for r, f in description.items() if "class_names" in f}
        per_role: dict[str, Mapping[str, Any]] = {
            "vocabularies": vocabularies,
            "n_classes": contents.class_counts(held, stem, description, vocabularies),
            "class_names": class_names,
        }
        metadata: dict[str, Any] = {"problem": self.problem, "kind": held.kind}
        metadata["splits"] = listing.splits(stem)
        for key, values in per_role.items():
            known = {r: v for r, v in _as_named(values, name).items() if r in picks}
            metadata[key] = _ByRole(known, {} if key == "class_names" else _as_named(doubts, name))

        unread = [key for key in offered if key not in picks]
        notes = [f"`features` can also name {', '.join(unread)}."] if unread else []
        notes += dict.fromkeys(doubts.values())

        if held.kind == "video":
            length = self.input_frames + self.target_frames
            fixed = {key: (key, 0) for key, f in held.stored.items() if None not in f.shape}
            frames = self._parsed(records, held, fixed)
            source, metadata["short_videos"] = video.windows(frames, picks, length, self.too_short)
            notes.append(f"{len(records):,} frames, one to a record.")
        else:
            source = self._parsed(records, held, picks)
        vars(self).update(source=source, _records=records, _notes=notes, _metadata=metadata)

    def _parsed(self, records: Any, held: Contents, picks: Mapping[str, Pick]) -> Source:
        """Returns the features of each record under the names in `picks`."""
        features = {key: held.stored[key] for key, _ in picks.values()}
        stored = ShuffledRecords(records, features=features, resources=self.resources)
        fields = {field.name: field for field in stored._fields}
        return stored._with(
            [
                dataclasses.replace(fields[key], name=name, stored_as=None if key == name else key)
                for name, (key, _) in picks.items()
            ]
        )

    def _chosen(self, offered: Mapping[str, Pick]) -> dict[str, Pick]:
        if self.features is None:
            return {role: offered[role] for role in ROLES if role in offered}
        if isinstance(self.features, (str, Mapping)) or not self.features:
            raise ConfigError(f"features is {self.features!r}; give a list of names, or None.")
        for name in self.features:
            if name not in offered:
                raise ConfigError(f"{self} has no feature {name!r}. {choices(name, offered)}")
        return {name: offered[name] for name in self.features}

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self._metadata

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        return self.source.read(indices, seeds)

    def fingerprint(self) -> str:
        ending = self.problem.removeprefix(folder.parse_name(self.problem).base)
        is_video = self._metadata["kind"] == "video"
        window = f"({self.input_frames}+{self.target_frames})" if is_video else ""
        return self._records.fingerprint() + window + ending

    def __str__(self) -> str:
        return f"T2T({self.problem}, {self.split})"

    @property
    def traits(self) -> Traits:
        return Traits(stored=True, streamed=self.source.traits.streamed, resources=self.resources)

    def cache_identity(self) -> Any:
        return self.source.cache_identity()

    def narrowed(self, names: Sequence[str]) -> Source:
        return self.over(self.source.narrowed(names))

    def stream_parts(self) -> Parts | None:
        # None for video: a window may lie in two files, which a stream would not read together.
        return self.source.stream_parts()

    def storage_layout(self) -> dict[str, Any]:
        layout = self._records.storage_layout()
        if self.traits.streamed:
            layout["plan"] = f"stream; with read='indexed', {layout['plan']}"
        if self._metadata["kind"] == "video":
            layout["plan"] = "gather each window's frames at indexed offsets"
        storage = f"Tensor2Tensor {self._metadata['kind']}, {layout['storage']}"
        return {**layout, "storage": storage, "notes": list(self._notes)}


del T2T.vocabulary  # The argument's default would hide the method `Source.vocabulary`.

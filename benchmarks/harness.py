"""What a benchmark is made of. A module lists its own in `WORKLOADS`; `runner` runs them.

    def prepare(folder): ...                  # Makes the files, once; returns nothing.
    def ours(folder): return iter(dataset)    # Any iterator of batches.

    WORKLOADS = [
        Workload(
            "video",
            "Clips of 16 frames, batch 32",
            prepare,
            [Contender("tfinputs", ours), Contender("h5py loop", plain)],
            checker=checker,
            targets=[Ratio(3, over=["h5py loop"])],
        )
    ]

Import TensorFlow and other heavy libraries inside the functions, and name them in `imports`:
they are then loaded before the clock starts, and only by the contenders that use them.
"""

from __future__ import annotations

import collections
import dataclasses
import os
import pathlib
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

Checker = Callable[[Any], bool | None]


@dataclasses.dataclass(frozen=True)
class Contender:
    """One way of doing the work, in a process of its own."""

    name: str
    batches: Callable[[pathlib.Path], Iterable[Any]]
    imports: Sequence[str] = ("tensorflow",)
    check: bool = True  # False for a bound that does less than the whole work.


@dataclasses.dataclass(frozen=True)
class Ratio:
    """A target: `of` is `least` times as good as the best of `over`.

    `measure` is "rate" (examples a second), "seconds", "first" (batch) or "memory".
    """

    least: float
    over: Sequence[str]
    of: str = "tfinputs"
    measure: str = "rate"


@dataclasses.dataclass(frozen=True)
class Limit:
    """A target: a measure of `of`, such as "memory" in MB, lies from `least` to `most`."""

    measure: str
    least: float = 0.0
    most: float = float("inf")
    of: str = "tfinputs"


@dataclasses.dataclass(frozen=True)
class Workload:
    """The same files and the same work for several contenders.

    Attributes:
        prepare: Makes the files in the data folder unless they are there; see `made`.
        checker: Returns a function that is given a contender's batches in turn, as NumPy arrays,
            and raises if one is wrong. It may return True once it has seen enough.
        once: False: the batches are endless, and their rate is measured in interleaved rounds.
            True: they end, and each round times a new process from its start to the last batch.
        rounds: For slow work, fewer rounds than the command asks for.
        before: Runs before each round of a `once` workload, to empty a cache, say.
        extra: Returns more measures by name, in the contender's process, after its last round.
    """

    name: str
    title: str
    prepare: Callable[[pathlib.Path], Any]
    contenders: Sequence[Contender]
    _: dataclasses.KW_ONLY
    checker: Callable[[pathlib.Path], Checker]
    targets: Sequence[Ratio | Limit] = ()
    once: bool = False
    rounds: int | None = None
    before: Callable[[pathlib.Path], Any] | None = None
    extra: Callable[[], Mapping[str, float]] = dict


def made(path: pathlib.Path, make: Callable[[pathlib.Path], Any]) -> pathlib.Path:
    """Returns `path`, a file or folder, after calling `make` on a stand-in if it is not there."""
    if not path.exists():
        partial = path.with_name(f"partial-{os.getpid()}-{path.name}")
        make(partial)
        partial.rename(path)
    return path


def example_keys(images: np.ndarray, labels: np.ndarray) -> list[int]:
    """Returns a checksum of each uint8 image with its label."""
    return [
        zlib.crc32(np.ascontiguousarray(image), int(label))
        for image, label in zip(images, labels, strict=True)
    ]


def one_epoch_of(reference: Iterable[Any], keys: Callable[[Any], Sequence[Any]]) -> Checker:
    """Returns a checker: the first epoch holds only examples of `reference`, and none twice."""
    left = collections.Counter(reference)
    remaining = left.total()

    def check(batch: Any) -> bool:
        nonlocal remaining
        for key in keys(batch)[:remaining]:
            if not left[key]:
                raise AssertionError("An example is not in the data, or came twice in one epoch.")
            left[key] -= 1
            remaining -= 1
        return remaining == 0

    return check

"""Lines: each line of some text files as an example."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from tfinputs.sources.unpacked import Unpacked, numbered_lines
from tfinputs.spec import STRING, Feature
from tfinputs.storage import text
from tfinputs.storage.files import Files

SUFFIXES = (".txt", ".text")


def recognises(path: str) -> bool:
    return text.suffix(path) in SUFFIXES


def _produce(files: Files) -> Iterator[tuple[bytes, list[int]]]:
    for _, _, lines in numbered_lines(files):
        yield b"".join(lines), list(map(len, lines))


@dataclasses.dataclass(frozen=True, eq=False)
class Lines(Unpacked):
    """Each line that is not blank, without its line end, as the UTF-8 feature "text".

    Attributes:
        paths: A file, glob or folder, or a list of those. Compression is told by content.
        resources: Limits on the copy from which lines are read by index.
    """

    def __post_init__(self) -> None:
        self._find_files(SUFFIXES, lambda path: recognises(path) or not text.suffix(path))
        self._keep({"text": Feature((), STRING)}, functools.partial(_produce, self._files))

    def cache_identity(self) -> Any:
        return ["Lines", self._files.identities]

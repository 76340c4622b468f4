"""Tensor2Tensor's three vocabularies: subwords, whole tokens and bytes."""

from __future__ import annotations

import abc
import functools
import itertools
import os
import re
from collections.abc import Iterable, Sequence

from tfinputs.errors import ConfigError, DataError
from tfinputs.storage import store
from tfinputs.storage.text import decode

PAD, EOS = 0, 1
RESERVED = ("<pad>", "<EOS>")

# Letters and numbers (Unicode's L and N) are `\w` without the underscore.
_RUNS = re.compile(r"[^\W_]+|[\W_]+")
_ESCAPES = re.compile(r"\\(u|\\|[0-9]+;)")
_ESCAPE_ALPHABET = "\\_u;0123456789"
_UNKNOWN_TOKENS = ("<unk>", "<UNK>", "UNK")
_CACHED_RUNS = 2**17


class Vocabulary(abc.ABC):
    """Turns text into ids and back. Its length is the number of ids."""

    name: str

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def encode(self, text: str) -> list[int]:
        """Returns the ids of `text`, without the EOS (1) that ends a stored sequence."""

    @abc.abstractmethod
    def _text(self, ids: list[int]) -> str: ...

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of `ids`, less the padding and EOS at their end."""
        numbers = [int(number) for number in ids]
        for number in numbers:
            if not 0 <= number < len(self):
                raise DataError(
                    f"The id {number} is outside {self!r}. Use the vocabulary that made the data."
                )
        while numbers and self._is_reserved(numbers[-1]):
            numbers.pop()
        return self._text(numbers)

    def _is_reserved(self, number: int) -> bool:
        return number in (PAD, EOS)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, {len(self):,} ids)"


class Characters(Vocabulary):
    """UTF-8 bytes, after the two reserved ids."""

    name = "UTF-8"

    def __len__(self) -> int:
        return 256 + len(RESERVED)

    def encode(self, text: str) -> list[int]:
        return [byte + len(RESERVED) for byte in text.encode()]

    def _text(self, ids: list[int]) -> str:
        pieces = (RESERVED[i].encode() if i <= EOS else bytes([i - len(RESERVED)]) for i in ids)
        return b"".join(pieces).decode(errors="replace")


class _Listed(Vocabulary):
    """A vocabulary whose ids are the line numbers of a file."""

    def __init__(self, name: str, entries: Sequence[str]) -> None:
        self.name = name
        self._entries = tuple(entries)

    def __len__(self) -> int:
        return len(self._entries)

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return {entry: number for number, entry in enumerate(self._entries) if entry}

    def _is_reserved(self, number: int) -> bool:
        return number <= EOS and self._entries[number].removesuffix("_") in RESERVED


class Tokens(_Listed):
    """Whole words, separated by white space."""

    def encode(self, text: str) -> list[int]:
        unknown = next((self._ids[word] for word in _UNKNOWN_TOKENS if word in self._ids), None)
        ids = []
        for word in text.split():
            number = self._ids.get(word, unknown)
            if number is None:
                raise DataError(
                    f"{word!r} is not in {self!r}, which has no entry for unknown words "
                    f"({', '.join(_UNKNOWN_TOKENS)}). Replace or remove the word."
                )
            ids.append(number)
        return ids

    def _text(self, ids: list[int]) -> str:
        return " ".join(self._entries[number] for number in ids)


def _unescaped(match: re.Match[str]) -> str:
    escape = match[1]
    if not escape.endswith(";"):
        return "_" if escape == "u" else escape
    try:
        return chr(int(escape[:-1]))
    except (ValueError, OverflowError):  # A model may write any digits.
        return "\N{REPLACEMENT CHARACTER}"


class Subwords(_Listed):
    """Pieces of words, with escapes that make any text encodable."""

    def __init__(self, name: str, entries: Sequence[str]) -> None:
        super().__init__(name, entries)
        self._alphabet = frozenset("".join(entries) + _ESCAPE_ALPHABET)
        self._longest = max(map(len, entries))
        self._cached: dict[str, list[int]] = {}

    def encode(self, text: str) -> list[int]:
        runs = _RUNS.findall(text)
        ids = []
        for place, run in enumerate(runs):
            if run == " " and 0 < place < len(runs) - 1:
                continue  # Implied by the two words that it separates.
            pieces = self._cached.get(run) or self._pieces(run)
            if len(self._cached) < _CACHED_RUNS:
                self._cached[run] = pieces
            ids += pieces
        return ids

    def _pieces(self, run: str) -> list[int]:
        plain = run.replace("\\", "\\\\").replace("_", "\\u")
        escaped = "".join(c if c in self._alphabet else f"\\{ord(c)};" for c in plain) + "_"
        ids, start = [], 0
        while start < len(escaped):
            for end in range(min(start + self._longest, len(escaped)), start, -1):
                if escaped[start:end] in self._ids:
                    break
            else:
                raise DataError(
                    f"{self!r} cannot spell {run!r}: it has no entry for {escaped[start]!r}. The "
                    "file may have been cut short; copy it again."
                )
            ids.append(self._ids[escaped[start:end]])
            start = end
        return ids

    def _text(self, ids: list[int]) -> str:
        joined = "".join(self._entries[number] for number in ids)
        pieces, after_word = [], False
        for escaped in filter(None, joined.split("_")):
            run = _ESCAPES.sub(_unescaped, escaped)
            is_word = run[0].isalnum()
            pieces.append(f" {run}" if is_word and after_word else run)
            after_word = is_word
        return "".join(pieces)


def _lines(path: str) -> dict[int, str]:
    """Returns the lines that are not blank, by their number in the file."""
    text = decode(store.read_bytes(path), path, DataError)
    # Not `splitlines`: entries hold form feeds and Unicode's line separators. Tensor2Tensor's own
    # reader drops every carriage return.
    lines = text.replace("\r", "" if "\n" in text else "\n").split("\n")
    filled = {number: line.strip() for number, line in enumerate(lines, 1) if line.strip(" \t")}
    if not filled:
        raise DataError(f"The vocabulary {path} is empty. Copy or generate it again.")
    return filled


def _is_quoted(line: str) -> bool:
    return len(line) >= 2 and line[0] == line[-1] and line[0] in "'\""


def _check_numbering(path: str, lines: dict[int, str], quoted: bool, size: int | None) -> None:
    """Raises if the file's lines may not be the ids that the data was made with."""
    numbers, entries = list(lines), [line.strip("'\"_") for line in lines.values()]
    if quoted and not _is_quoted(lines[numbers[-1]]):
        raise DataError(f"{path} was cut within line {numbers[-1]}. Copy or generate it again.")
    if size not in (None, len(lines)):
        raise DataError(
            f"{path} has {len(lines):,} entries, but the data was made with {size:,}. Copy that "
            "file again, or name the right one with `vocabulary`."
        )
    for place in range(1, len(entries) - 1):
        if entries[place] == RESERVED[PAD] != entries[0] and entries[place + 1] == RESERVED[EOS]:
            raise ConfigError(
                f"{path} has {RESERVED[PAD]}, whose id is 0, in line {numbers[place]}. Delete the "
                "lines above it."
            )
    # An empty entry among quoted ones would be a pair of quotes. Blank lines between all entries
    # are an editor's spacing.
    steps = [later - number for number, later in itertools.pairwise(numbers)]
    if not quoted and size is None and len(set(steps)) > 1:
        place = next(place for place, step in enumerate(steps) if step > min(steps))
        raise ConfigError(
            f"{path}, line {numbers[place] + 1}, is blank, and may or may not have an id. Delete "
            "it, or if the data was made with it, write any unused word there."
        )


def load(path: str, size: int | None = None) -> Vocabulary:
    """Returns the vocabulary in a file, whose kind its name tells, or else its first line.

    `size` is its number of ids, if that is known. A ConfigError says that the file is ambiguous.
    """
    name, lines = os.path.basename(path), _lines(path)
    span = range(min(lines), max(lines) + 1)
    if size == len(span):  # Then the blank lines have ids too.
        lines = {number: lines.get(number, "") for number in span}
    entries = list(lines.values())
    quoted = _is_quoted(entries[0]) and not name.endswith(".tokens")
    _check_numbering(path, lines, quoted, size)
    if not (quoted or entries[0] == f"{RESERVED[PAD]}_" or name.endswith(".subwords")):
        return Tokens(name, entries)
    return Subwords(name, [line[1:-1] if _is_quoted(line) else line for line in entries])

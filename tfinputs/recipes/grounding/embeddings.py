"""Word vectors from the text files of GloVe, word2vec and fastText."""

from __future__ import annotations

import collections
import contextlib
import functools
import io
import itertools
import os
import re
from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np

from tfinputs import ConfigError, DamageError, DataError, Resources
from tfinputs.recipes.grounding.decimals import number, rows_of_numbers
from tfinputs.recipes.toolkit import (
    check_choice,
    check_int,
    log,
    one_file,
    parallel_map,
    progress,
    store,
    text,
    thread_count,
)

_SAMPLED_LINES = 100
_SAMPLED_NUMBERS = 20
_NAMED_LINES = 5


class _Block(NamedTuple):
    """What some consecutive lines hold. Lines are numbered from 0 within the block."""

    tokens: list[str]
    vectors: np.ndarray
    skipped: list[int]
    lines: int


def load_word_embeddings(
    word_embedding_filename: str | os.PathLike[str],
    embedding_length: int,
    *,
    on_error: str = "raise",
) -> tuple[dict[str, int], np.ndarray]:
    """Returns each token's id, from 1, and a float32 table of vectors whose row 0 is zeros.

    A line is a token and `embedding_length` numbers. Tokens are lower-cased and may hold spaces;
    the first occurrence wins. The file may be compressed and may start with word2vec's header line.
    Any other line is an error, as is a file that was cut; `on_error="skip"` reads the other lines.
    """
    check_choice("on_error", on_error, ("raise", "skip"))
    length = check_int("embedding_length", embedding_length)
    path = one_file(word_embedding_filename)
    tok2idx: dict[str, int] = {}
    skipped: list[int] = []
    lines = entries = 0
    with contextlib.closing(_texts(path, on_error == "raise")) as texts:
        head, promised = _checked_head(path, next(texts, b""), length)
        # A guess at the rows: memory that is allocated at once is far cheaper to fill.
        line_bytes = max(0.9 * len(head) / head.count(b"\n"), 4 * length)
        vecs = np.zeros((int(store.stat(path).size / line_bytes) + 1, length), np.float32)
        for block in _parsed(itertools.chain([head], texts), length):
            start = len(tok2idx) + 1
            new: list[int] = []
            for row, token in enumerate(block.tokens):
                if token not in tok2idx:
                    tok2idx[token] = start + len(new)
                    new.append(row)
            end = start + len(new)
            if end > len(vecs):  # In place: joining blocks at the end would hold the table twice.
                vecs.resize((end, length), refcheck=False)
            vecs[start:end] = block.vectors if len(new) == len(block.tokens) else block.vectors[new]
            skipped += [lines + line + 1 for line in block.skipped]
            lines += block.lines
            entries += len(block.tokens) + len(block.skipped)
    vecs.resize((len(tok2idx) + 1, length), refcheck=False)
    if not tok2idx:
        raise DataError(f"No line of {path} is a UTF-8 token and {length} finite numbers.")
    faults = []
    if promised is not None and entries < promised:
        faults.append(f"its header promises {promised} vectors, but only {entries} follow")
    if skipped:
        named = ", ".join(map(str, skipped[:_NAMED_LINES]))
        faults.append(
            f"{len(skipped)} of its {entries} lines are not a UTF-8 token and {length} finite "
            f"numbers (line {named}{', ...' * (len(skipped) > _NAMED_LINES)})"
        )
    if faults and on_error == "raise":
        raise DamageError(
            f"{path} is cut or damaged: {', and '.join(faults)}. Copy it again, correct those "
            "lines, or give load_word_embeddings on_error='skip' to read the others."
        )
    if faults:
        log.warning("Read only the intact lines of %s: %s.", path, ", and ".join(faults))
    return tok2idx, vecs


def _texts(path: str, whole: bool) -> Generator[bytes, None, None]:
    """Yields the file as UTF-8 in blocks of whole lines, each line ending in a line feed.

    With `whole`, a file that ends within a number is an error.
    """
    before = last = b""
    with progress("Reading vectors", None, "B") as bar:
        try:
            for _, block in text.blocks(path, "surrogateescape"):
                before, last = last, block
                yield block
                bar.update(len(block))
        except text.UnpackingError as error:
            why = error.__cause__
            raise DamageError(f"{path} is truncated or corrupt ({why}). Copy it again.") from None
    # The last block is what follows the file's last line break.
    if whole and _is_cut_short(last[:-1], before):
        raise DamageError(
            f"{path} was cut within its last number, {last.split()[-1].decode()}. Copy it again, "
            "or if that number is whole, end it with a line break."
        )


def _is_cut_short(unended: bytes, before: bytes) -> bool:
    """Returns whether a last line's last number lacks decimals that all numbers `before` have."""
    last = re.search(rb"\s-?[0-9]+\.?([0-9]*)\Z", unended[-40:])
    sample = before[-(2**12) :].partition(b"\n")[2]  # Its first line may be the header.
    numbers = re.findall(rb"[ \t]-?[0-9]+\.?([0-9]*)(?=\s)", sample) if last else []
    places = set(map(len, numbers))
    enough = len(numbers) >= _SAMPLED_NUMBERS and len(places) == 1
    return last is not None and enough and len(last[1]) < min(places)


def _width(line: bytes) -> int:
    """Returns how many numbers end a line, leaving one field for the token."""
    numbers = map(number, reversed(line.split()[1:]))
    return sum(1 for _ in itertools.takewhile(lambda value: value is not None, numbers))


def _checked_head(path: str, head: bytes, length: int) -> tuple[bytes, int | None]:
    """Returns the first block with its header blanked, and the header's count if there is one.

    Raises unless the vectors have `length`. The lines decide that, not the header, and by
    majority, since a few may be broken.
    """
    lines = list(itertools.islice(filter(bytes.strip, io.BytesIO(head)), _SAMPLED_LINES))
    first = lines[0].split() if lines else []
    counts = len(first) == 2 and all(field.isdigit() and len(field) < 19 for field in first)
    widths = collections.Counter(filter(None, map(_width, lines[counts:])))
    if head.startswith(b"PK\3\4"):
        raise DataError(f"{path} is a zip archive. Unpack it, and name the text.")
    if b"\0" in head and widths.total() < len(lines) / 2:
        raise DataError(f"{path} is binary, not text. Give the .txt or .vec form of the vectors.")
    if not widths:
        raise DataError(
            f"{path} holds no word vectors: none of its first lines is a token and numbers, "
            f"separated by spaces{f' (it starts {lines[0][:40]!r})' if lines else ''}. Check it."
        )
    usual, most = widths.most_common(1)[0]
    if widths[length] < most:
        raise ConfigError(
            f"embedding_length is {length}, but the vectors in {path} have {usual} numbers. "
            f"Give embedding_length={usual}."
        )
    if counts and (length > 1 or int(first[1]) == 1):  # At length 1, "7 3" is a token's vector.
        return head.replace(lines[0], b"\n", 1), int(first[0])
    return head, None


def _parsed(texts: Iterator[bytes], length: int) -> Iterator[_Block]:
    """Yields each block parsed, in order, with a few at a time in progress on several cores."""
    threads = min(thread_count(Resources()), 4)  # More would only wait for the GIL.
    # Freeing one large block tells glibc to keep that much at hand. Otherwise it gives each
    # block's temporaries back to the system, and faulting them in again doubles the work.
    np.empty(2**24, np.uint8)
    while some := list(itertools.islice(texts, 16 * threads)):
        yield from parallel_map(functools.partial(_parse, length=length), some, threads)


def _parse(text: bytes, length: int) -> _Block:
    edges, ends = _fields(text)
    fields = np.diff(ends, prepend=0)
    lines = np.flatnonzero(fields > length)
    firsts = ends[lines] - length  # The field that is each such line's first number.
    vectors = rows_of_numbers(text, edges, firsts, length)
    starts = edges[2 * (ends - fields)[lines]]
    spans = zip(starts.tolist(), edges[2 * firsts - 1].tolist(), strict=True)
    raw = [text[start:end] for start, end in spans]
    tokens = _decoded(raw)
    intact = np.isfinite(vectors).all(axis=1) & np.fromiter(map(bool, tokens), bool)
    for row in np.flatnonzero(fields[lines] > length + 1).tolist():
        # A number after the first word is no part of a token, but of a vector that is too long.
        intact[row] &= all(word.isalpha() or number(word) is None for word in raw[row].split()[1:])
    if not intact.all():
        tokens, vectors = list(itertools.compress(tokens, intact)), vectors[intact]
    fields[lines[intact]] = 0
    return _Block(tokens, vectors, np.flatnonzero(fields).tolist(), len(ends))


def _fields(text: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Returns each field's start and then its end, and how many fields precede each line's end.

    Only ASCII white space separates fields: published tokens hold no-break spaces.
    """
    data = np.frombuffer(text, np.uint8)
    in_field = np.empty(len(data) + 1, bool)
    in_field[0] = False
    np.greater(data, ord(" "), out=in_field[1:])
    controls = np.flatnonzero(data < ord(" "))
    codes = data[controls]
    in_field[controls + 1] = (codes < ord("\t")) | (codes > ord("\r"))
    edges = np.flatnonzero(in_field[1:] != in_field[:-1])
    return edges, np.searchsorted(edges, controls[codes == ord("\n")], side="right") // 2


def _decoded(tokens: list[bytes]) -> list[str]:
    """Returns the tokens as lower-case text, with "" for one that is not UTF-8."""
    try:
        return b"\n".join(tokens).decode().lower().split("\n") if tokens else []
    except UnicodeDecodeError:
        return [_decoded([token])[0] for token in tokens] if len(tokens) > 1 else [""]

"""Loading a text file of the size and number format of GloVe's 6B vectors. Nothing is cached."""

from __future__ import annotations

import pathlib
from collections.abc import Iterator

import numpy as np

from benchmarks.harness import Checker, Contender, Ratio, Workload, made
from tfinputs.recipes.grounding import load_word_embeddings

WORDS, LENGTH = 400_000, 300
_ROWS = 1000  # Made and checked at a time.

Table = tuple[np.ndarray, dict[str, int]]


def _numbers() -> np.ndarray:
    """Returns the numbers that vectors are drawn from, as text."""
    return np.array([f"{x:.5g}" for x in np.random.default_rng(0).normal(0, 0.4, 2**17)], object)


def _picks(start: int) -> np.ndarray:
    return np.random.default_rng(start).integers(2**17, size=(_ROWS, LENGTH))


def vectors_file(folder: pathlib.Path) -> pathlib.Path:
    def write(path: pathlib.Path) -> None:
        numbers = _numbers()
        with path.open("w", encoding="utf-8") as file:
            for start in range(0, WORDS, _ROWS):
                for word, row in enumerate(numbers[_picks(start)].tolist(), start):
                    file.write(f"Word{word} {' '.join(row)}\n")

    return made(folder / f"vectors-{WORDS}x{LENGTH}.txt", write)


def ours(folder: pathlib.Path) -> Iterator[Table]:
    tok2idx, vecs = load_word_embeddings(vectors_file(folder), LENGTH)
    yield vecs[1:], tok2idx


def plain(folder: pathlib.Path) -> Iterator[Table]:
    tok2idx, rows = {}, [np.zeros(LENGTH, np.float32)]
    with vectors_file(folder).open(encoding="utf-8") as file:
        for line in file:
            word, *numbers = line.split()
            if len(numbers) == LENGTH and word.lower() not in tok2idx:
                tok2idx[word.lower()] = len(rows)
                rows.append(np.array([float(number) for number in numbers], np.float32))
    yield np.stack(rows)[1:], tok2idx


def checker(folder: pathlib.Path) -> Checker:
    def check(table: Table) -> bool:
        vecs, tok2idx = table
        if len(vecs) != WORDS or tok2idx != {f"word{word}": word + 1 for word in range(WORDS)}:
            raise AssertionError("The tokens are not the file's.")
        values = np.array(list(map(float, _numbers())), np.float32)
        for start in range(0, WORDS, _ROWS):
            np.testing.assert_array_equal(vecs[start : start + _ROWS], values[_picks(start)])
        return True

    return check


WORKLOADS = [
    Workload(
        "embeddings",
        "Word vectors from text, 400,000 x 300",
        vectors_file,
        [Contender("tfinputs", ours, imports=()), Contender("float loop", plain, imports=())],
        checker=checker,
        targets=[Ratio(5, over=["float loop"], measure="seconds")],
        once=True,
        rounds=3,
    )
]

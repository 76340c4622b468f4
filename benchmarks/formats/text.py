"""How much of a batch is real tokens, with padding, buckets and packing."""

from __future__ import annotations

import collections
import pathlib
import re
import zlib
from collections.abc import Iterator
from pydoc_data import topics
from typing import Any

import numpy as np

import tfinputs
from benchmarks.formats.common import OURS
from benchmarks.harness import Checker, Contender, Limit, Workload

LENGTH = 128
SHARE = "Real tokens, %"

_measured: dict[str, float] = {}


def tokenise(example: dict[str, Any]) -> dict[str, np.ndarray]:
    """Words and punctuation marks, hashed to ids from 1."""
    tokens = re.findall(rb"\w+|[^\w\s]", example["text"])
    return {"ids": np.array([1 + zlib.crc32(token) % 32_000 for token in tokens], np.int32)}


def sentences() -> list[bytes]:
    """Returns the sentences of the Python language reference, which every Python carries."""
    found = {
        sentence.encode()
        for text in topics.topics.values()
        for paragraph in text.split("\n\n")
        if not paragraph.startswith("   ")  # Code.
        for sentence in re.split(r"(?<=[.?!]) (?=[A-Z])", " ".join(paragraph.split()))
        if sentence.endswith(".")
    }
    return sorted(text for text in found if len(tokenise({"text": text})["ids"]) <= LENGTH)


def _one_pass(source: tfinputs.Source, **arguments: Any) -> Iterator[np.ndarray]:
    """Yields all real tokens. Rows that pad the last batch are not counted on either side."""
    test = tfinputs.InputFn(source, batch_size=32, training=False, **arguments)
    ids = np.concatenate([batch["ids"][batch["_mask"]].reshape(-1) for batch in test.numpy()])
    _measured[SHARE] = 100 * np.count_nonzero(ids) / len(ids)
    yield ids[ids > 0]


def _tokenised() -> tfinputs.Source:
    return tfinputs.Arrays({"text": sentences()}).map(tokenise)


def _checker(folder: pathlib.Path) -> Checker:
    expected = collections.Counter(
        i for text in sentences() for i in tokenise({"text": text})["ids"]
    )

    def check(ids: np.ndarray) -> None:
        if collections.Counter(ids) != expected:
            raise AssertionError("Tokens were lost or made up.")

    return check


WORKLOADS = [
    Workload(
        "text-packing",
        f"Real tokens in rows of up to {LENGTH}: the sentences of the Python reference",
        lambda folder: None,
        [
            Contender("packed", lambda _: _one_pass(_tokenised().pack({"ids": LENGTH})), OURS),
            Contender(
                "buckets of 16, 32, 64 and 128",
                lambda _: _one_pass(_tokenised(), buckets=tfinputs.Buckets([16, 32, 64, 128])),
                OURS,
            ),
            Contender("padded to each batch's longest", lambda _: _one_pass(_tokenised()), OURS),
        ],
        checker=_checker,
        targets=[Limit(SHARE, least=95, of="packed")],
        once=True,
        rounds=1,
        extra=lambda: _measured,
    )
]

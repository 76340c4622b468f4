"""Work that is done in Python: a function that holds the GIL, and the packing of many pairs."""

from __future__ import annotations

import functools
import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np

import tfinputs
from benchmarks.formats import common
from benchmarks.harness import Checker, Contender, Ratio, Workload, one_epoch_of

BATCH, EXAMPLES = 64, 20_000
ROOM = {"inputs": 1024, "targets": 256}


def slow(example: dict[str, Any]) -> dict[str, Any]:
    """About a millisecond of pure Python, as a tokeniser might take."""
    state = number = int(example["number"])
    for _ in range(15_000):
        state = (state * 31 + 7) % 32_000
    return {"number": number, "ids": np.full(128, state, np.int32)}


def mapped(processes: int, folder: pathlib.Path) -> Iterator[Any]:
    resources = tfinputs.Resources(processes=processes)
    source = tfinputs.Arrays({"number": np.arange(EXAMPLES)}, resources=resources).map(slow)
    return tfinputs.InputFn(source, batch_size=BATCH, training=True).numpy()


class Items:
    def __getitem__(self, index: int) -> dict[str, Any]:
        return slow({"number": index})


def pytorch(folder: pathlib.Path) -> Any:
    import torch

    torch.set_num_threads(1)
    order = (indices.tolist() for indices in common.permutations(EXAMPLES, BATCH))
    return torch.utils.data.DataLoader(Items(), batch_sampler=order, num_workers=common.CORES)


def packed(count: int, folder: pathlib.Path) -> Iterator[np.ndarray]:
    """Packs pairs with long-tailed lengths, as articles and their summaries have."""
    from tfinputs.sources import packing

    rng, room = np.random.default_rng(0), np.array(list(ROOM.values()))
    sizes = rng.lognormal([5.7, 4.0], [0.6, 0.5], (count, 2)).clip(1, room).astype(np.int32)
    yield packing.pack(sizes, room)["members"]


def _each_once(folder: pathlib.Path) -> Checker:
    return lambda members: np.testing.assert_array_equal(np.sort(members), range(len(members)))


WORKLOADS = [
    Workload(
        "python-map",
        f"A millisecond of pure Python for each example, on {common.CORES} worker processes",
        lambda folder: None,
        [
            Contender("tfinputs", functools.partial(mapped, common.CORES)),
            Contender("tfinputs, no workers", functools.partial(mapped, 0)),
            Contender("PyTorch DataLoader", pytorch, ["torch"]),
        ],
        checker=lambda folder: one_epoch_of(range(EXAMPLES), lambda batch: batch["number"]),
        targets=[Ratio(0.95, over=["PyTorch DataLoader"])],
        rounds=3,
    ),
    Workload(
        "packing-pairs",
        "Packing pairs of lengths into rows of 1,024 and 256",
        lambda folder: None,
        [
            Contender(f"{count:,} pairs", functools.partial(packed, count), [])
            for count in (10**5, 10**6)
        ],
        checker=_each_once,
        targets=[Ratio(0.1, over=["100,000 pairs"], of="1,000,000 pairs", measure="seconds")],
        once=True,
        rounds=1,
    ),
]

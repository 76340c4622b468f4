"""Small data that stays in memory after its first epoch, against peers that keep it too."""

from __future__ import annotations

import pathlib
from collections.abc import Iterator
from typing import Any

from benchmarks import data
from benchmarks.formats import common, tfds
from benchmarks.formats.common import BATCH
from benchmarks.harness import Contender, Ratio, Workload

LOAD = "tfds.load with its cache"
TORCH = "PyTorch, batches indexed from tensors"
GATHER = "tf.data, batches gathered from tensors"


def _pytorch(folder: pathlib.Path) -> Iterator[Any]:
    import torch

    images, labels = map(torch.tensor, data.fashion())
    for indices in common.permutations(len(labels), BATCH):
        rows = torch.from_numpy(indices)
        yield images.index_select(0, rows).float().mul_(1 / 255), labels[rows]


def _load(folder: pathlib.Path) -> Any:
    rows = tfds._tfds().load(
        tfds.NAME, split="train", data_dir=data.fashion_tfds(folder), download=False
    )
    rows = rows.map(lambda row: (row["image"], row["label"])).cache()
    for _ in rows.batch(4096):  # Fills the cache, which the timed turns then read.
        pass
    return common.scaled_batches(rows.shuffle(60_000).repeat().batch(BATCH))


def _ours(folder: pathlib.Path) -> Any:
    import tfinputs

    return tfds.ours(folder, tfinputs.Resources())


WORKLOADS = [
    Workload(
        "memory",
        "From memory: Fashion-MNIST in TFDS, after its first epoch",
        data.fashion_tfds,
        [
            Contender("tfinputs", _ours, (*common.OURS, *tfds.IMPORTS)),
            Contender(LOAD, _load, tfds.IMPORTS),
            Contender(GATHER, common.ceiling),
            Contender(TORCH, _pytorch, ["torch"]),
        ],
        checker=common.fashion_checker,
        targets=[Ratio(1, [LOAD]), Ratio(0.7, [GATHER, TORCH])],
    )
]

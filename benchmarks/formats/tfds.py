"""TFDS with PNG images."""

from __future__ import annotations

import operator
import pathlib
from typing import Any

from benchmarks import data
from benchmarks.formats import common
from benchmarks.harness import Contender, Ratio, Workload

NAME = "local_fashion_mnist"
LOAD = "tfds.load, tuned, without its cache"
IMPORTS = ("tensorflow", "tensorflow_datasets")


def _tfds() -> Any:
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    return tfds


def ours(folder: pathlib.Path, resources: Any) -> Any:
    import tfinputs

    return common.ours(tfinputs.TFDS(NAME, data_dir=data.fashion_tfds(folder), resources=resources))


def load(folder: pathlib.Path) -> Any:
    tfds = _tfds()
    dataset = tfds.load(
        NAME,
        split="train",
        data_dir=data.fashion_tfds(folder),
        download=False,
        read_config=tfds.ReadConfig(try_autocache=False, skip_prefetch=True),
    )
    batches = dataset.shuffle(10_000).repeat().batch(common.BATCH)
    return common.scaled_batches(batches.map(lambda batch: (batch["image"], batch["label"])))


def grain(folder: pathlib.Path) -> Any:
    prepared = data.fashion_tfds(folder, "array_record") / NAME / "1.0.0"
    rows = _tfds().builder_from_directory(prepared).as_data_source(split="train")
    return common.grain_batches(rows, operator.itemgetter("image", "label"))


WORKLOADS = [
    Workload(
        "tfds-png",
        "TFDS, PNG images: Fashion-MNIST",
        lambda folder: (data.fashion_tfds(folder), data.fashion_tfds(folder, "array_record")),
        [
            *common.both(ours, (*common.OURS, *IMPORTS)),
            Contender(LOAD, load, IMPORTS),
            Contender("Grain, on ArrayRecord", grain, ("tensorflow_datasets", "grain")),
        ],
        checker=common.fashion_checker,
        targets=[
            Ratio(least, [over], common.UNKEPT)
            for least, over in ((1.5, LOAD), (1, "Grain, on ArrayRecord"))
        ],
    )
]

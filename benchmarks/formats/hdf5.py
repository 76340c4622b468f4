"""HDF5: contiguous, a gzip chunk for each row, and h5py's automatic chunks."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import pathlib
import shutil
from collections.abc import Callable, Iterator
from typing import Any

import h5py
import numpy as np

from benchmarks import data
from benchmarks.formats import common
from benchmarks.formats.common import BATCH, UNKEPT
from benchmarks.harness import Checker, Contender, Ratio, Workload, made

Locate = Callable[[pathlib.Path], pathlib.Path]

ROWS = "from_generator, a row at a time"
PEERS = ["tf.data, sorted batch reads", "PyTorch DataLoader", "Grain"]


@dataclasses.dataclass
class Rows:
    """The usual map-style dataset over h5py, which each worker process opens for itself."""

    path: pathlib.Path
    image: str = "image"
    label: str = "label"

    @functools.cached_property
    def _arrays(self) -> tuple[h5py.Dataset, np.ndarray]:
        file = h5py.File(self.path, "r")
        return file[self.image], file[self.label][:]

    def __post_init__(self) -> None:
        with h5py.File(self.path, "r") as file:
            self._size = len(file[self.label])

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        images, labels = self._arrays
        return images[index], labels[index]

    def sorted_batch(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        images, labels = self._arrays
        ascending, back = np.unique(indices, return_inverse=True)
        return images[ascending][back], labels[indices]


def _signature(rows: Rows, leading: tuple[int, ...]) -> Any:
    import tensorflow as tf

    return tuple(tf.TensorSpec((*leading, *part.shape[1:]), part.dtype) for part in rows._arrays)


def row_generator(rows: Rows) -> Any:
    import tensorflow as tf

    def generate() -> Iterator[Any]:
        for indices in common.permutations(len(rows), BATCH):
            yield from map(rows.__getitem__, indices.tolist())

    dataset = tf.data.Dataset.from_generator(generate, output_signature=_signature(rows, ()))
    return common.scaled_batches(dataset.batch(BATCH))


def sorted_batches(rows: Rows, batch_size: int = BATCH) -> Any:
    import tensorflow as tf

    dataset = tf.data.Dataset.from_generator(
        lambda: map(rows.sorted_batch, common.permutations(len(rows), batch_size)),
        output_signature=_signature(rows, (batch_size,)),
    )
    return common.scaled_batches(dataset)


def pytorch(rows: Rows, whole_batches: bool = False) -> Iterator[Any]:
    import torch

    class Batches:
        __getitem__ = staticmethod(rows.sorted_batch)

    torch.set_num_threads(1)
    order = common.permutations(len(rows), BATCH)
    sampling: dict[str, Any] = {"batch_sampler": (indices.tolist() for indices in order)}
    if whole_batches:
        sampling = {"sampler": order, "batch_size": None}
    loader = torch.utils.data.DataLoader(
        Batches() if whole_batches else rows,
        num_workers=common.CORES,
        prefetch_factor=4,
        **sampling,
    )
    for images, labels in loader:
        yield images.float().mul_(1 / 255), labels


def fashion_contenders(locate: Locate) -> list[Contender]:
    import tfinputs

    def rows(folder: pathlib.Path) -> Rows:
        return Rows(locate(folder))

    return [
        *common.both(
            lambda folder, given: common.ours(tfinputs.HDF5(locate(folder), resources=given))
        ),
        Contender(ROWS, lambda folder: row_generator(rows(folder))),
        Contender(PEERS[0], lambda folder: sorted_batches(rows(folder))),
        Contender(PEERS[1], lambda folder: pytorch(rows(folder)), ["torch"]),
        Contender(BATCHED_TORCH, lambda folder: pytorch(rows(folder), True), ["torch"]),
        Contender(PEERS[2], lambda folder: common.grain_batches(rows(folder), tuple), ["grain"]),
    ]


BATCHED_TORCH = "PyTorch DataLoader, sorted batch reads"


def dsprites(folder: pathlib.Path) -> pathlib.Path:
    """Returns a file that links dSprites' images to each row's number, as its label."""

    def write(path: pathlib.Path) -> None:
        with h5py.File(path, "w") as file:
            file["image"] = h5py.ExternalLink(data.dsprites_hdf5(folder).name, "imgs")
            file["label"] = np.arange(data.DSPRITES_ROWS)

    return made(folder / "dsprites-numbered.h5", write)


def dsprites_checker(folder: pathlib.Path) -> Checker:
    sprites, seen = data.dsprites_sprites(), np.zeros(data.DSPRITES_ROWS, np.int8)

    def check(batch: Any) -> bool:
        images, numbers = batch
        np.testing.assert_array_equal(np.rint(images * 255), data.dsprites_images(sprites, numbers))
        np.add.at(seen, numbers, 1)
        if seen[numbers].max() > 1:
            raise AssertionError("An example came twice in one epoch.")
        return len(numbers) < BATCH or seen.sum(dtype=np.int64) >= 20_000

    return check


def dsprites_ours(folder: pathlib.Path) -> Any:
    import tfinputs

    return common.ours(tfinputs.HDF5(dsprites(folder), features=["image", "label"]))


def dsprites_slabs(folder: pathlib.Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """One sequential pass, a whole row of chunks at a time, so that each is decoded once."""
    with h5py.File(dsprites(folder)) as file:
        images = file["image"]
        for start in range(0, len(images), height := images.chunks[0]):
            yield images[start : start + height], file["label"][start : start + height]


def dsprites_buffer(folder: pathlib.Path) -> Any:
    import tensorflow as tf

    slabs = tf.data.Dataset.from_generator(
        lambda: dsprites_slabs(folder), output_signature=_signature(Rows(dsprites(folder)), (None,))
    )
    return common.scaled_batches(slabs.prefetch(1).unbatch().shuffle(100_000).repeat().batch(BATCH))


def empty_cache(folder: pathlib.Path) -> None:
    shutil.rmtree(folder / "cache", ignore_errors=True)


SORTED_TALL = "tf.data, sorted batch reads"
BUFFER = "sequential reads into a buffer of 100,000 (no full shuffle)"
SEQUENTIAL = "one sequential h5py pass, unshuffled and unscaled"

WORKLOADS = [
    Workload(
        "hdf5-contiguous",
        "HDF5, contiguous: Fashion-MNIST",
        data.fashion_hdf5,
        [*fashion_contenders(data.fashion_hdf5), Contender("ceiling", common.ceiling)],
        checker=common.fashion_checker,
        targets=[
            Ratio(least, over, of)
            for of in ("tfinputs", UNKEPT)
            for least, over in ((80, [ROWS]), (8, [*PEERS, BATCHED_TORCH]), (0.7, ["ceiling"]))
        ],
    ),
    Workload(
        "hdf5-gzip-rows",
        "HDF5, a gzip chunk for each row: Fashion-MNIST",
        data.fashion_gzip,
        fashion_contenders(data.fashion_gzip),
        checker=common.fashion_checker,
        targets=[
            Ratio(least, over, of)
            for of in ("tfinputs", UNKEPT)
            for least, over in ((25, [ROWS]), (10, [*PEERS, BATCHED_TORCH]))
        ],
    ),
    Workload(
        "hdf5-tall-rate",
        "HDF5, automatic gzip chunks: dSprites' shape",
        dsprites,
        [
            Contender("tfinputs", dsprites_ours, common.OURS),
            Contender(SORTED_TALL, lambda folder: sorted_batches(Rows(dsprites(folder)))),
            Contender(BUFFER, dsprites_buffer),
        ],
        checker=dsprites_checker,
        targets=[Ratio(100, [SORTED_TALL])],
        rounds=2,
    ),
    Workload(
        "hdf5-tall-epoch",
        "The same file: one whole epoch from an empty cache",
        dsprites,
        [
            Contender(
                "tfinputs",
                lambda folder: itertools.islice(dsprites_ours(folder), data.DSPRITES_ROWS // BATCH),
                common.OURS,
            ),
            Contender(SEQUENTIAL, dsprites_slabs, (), check=False),
        ],
        checker=dsprites_checker,
        targets=[Ratio(1 / 3, [SEQUENTIAL], measure="seconds")],
        once=True,
        rounds=2,
        before=empty_cache,
    ),
]

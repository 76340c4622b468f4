"""Training batches for phrase grounding, with the default settings, against a plain h5py loop."""

from __future__ import annotations

import pathlib
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from benchmarks.harness import Checker, Contender, Ratio, Workload, made
from tfinputs.recipes.grounding import DataLoader

IMAGES, BOXES, BATCH = 300, 300, 6
STORED_COLUMNS, COLUMNS = 2053, 2048  # The five spatial features are stored, and not used.
FEWEST_PAIRS, MOST_PAIRS, LONGEST = 4, 24, 5
TOK2IDX = {f"w{i}": i + 1 for i in range(1000)}


def features_folder(folder: pathlib.Path) -> pathlib.Path:
    def write(path: pathlib.Path) -> None:
        rng = np.random.default_rng(0)
        words = (rng.choice(list(TOK2IDX), 1 + i % LONGEST) for i in range(2000))
        phrases, pairs = list(dict.fromkeys(map("+".join, words))), []
        path.mkdir()
        with h5py.File(path / "train_features.h5", "w") as file:
            for image in range(IMAGES):
                file[str(image)] = rng.random((BOXES, STORED_COLUMNS), np.float32)
                for instance in range(FEWEST_PAIRS + image % (MOST_PAIRS - FEWEST_PAIRS + 1)):
                    pairs.append((image, phrases[rng.integers(len(phrases))], instance, 1))
                    overlaps = [*rng.beta(0.5, 3, BOXES), 0, 0, 99, 99]
                    file["{}_{}_{}".format(*pairs[-1])] = overlaps
            file["phrases"], file["pairs"] = np.array(phrases, "S"), np.array(pairs, "S")

    return made(folder / f"grounding-{IMAGES}", write)


def ours(folder: pathlib.Path) -> Any:
    return DataLoader({"datadir": features_folder(folder)}, COLUMNS, "train", TOK2IDX).input_fn()()


def _opened(folder: pathlib.Path) -> tuple[h5py.File, list[list[tuple[str, list[int]]]]]:
    """Returns the file and, for each image, its pairs' dataset names and word ids."""
    file = h5py.File(features_folder(folder) / "train_features.h5", "r")
    pairs: list[list[tuple[str, list[int]]]] = [[] for _ in range(IMAGES)]
    for image, phrase, instance, _ in file["pairs"].asstr()[:]:
        ids = [TOK2IDX[word] for word in phrase.split("+")]
        pairs[int(image)].append((f"{image}_{phrase}_{instance}", ids))
    return file, pairs


def plain(folder: pathlib.Path) -> Any:
    import tensorflow as tf

    file, pairs = _opened(folder)
    rng = np.random.default_rng(0)

    def batch_of(images: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        regions = np.zeros((BATCH, BOXES, COLUMNS), np.float32)
        phrases = np.zeros((BATCH, MOST_PAIRS, LONGEST), np.int32)
        labels = np.zeros((BATCH, MOST_PAIRS, BOXES), np.float32)
        for row, image in enumerate(images):
            regions[row] = file[str(image)][:BOXES][:, :COLUMNS]
            for slot, (name, ids) in enumerate(pairs[image]):
                overlaps = file[name][:BOXES]
                phrases[row, slot, : len(ids)] = ids
                labels[row, slot] = overlaps >= 0.6
                wanted = 2 * int(labels[row, slot].sum())
                far = np.flatnonzero(overlaps < 0.3)
                if len(far) < wanted:
                    far = np.flatnonzero(overlaps < 0.4)
                labels[row, slot, rng.permutation(far)[:wanted]] = -1
        return {"regions": regions, "phrases": phrases, "image_index": images}, labels

    def batches() -> Iterator[Any]:
        while True:
            yield from map(batch_of, rng.permutation(IMAGES).reshape(-1, BATCH))

    signature = tf.nest.map_structure(
        lambda array: tf.TensorSpec(array.shape, array.dtype), batch_of(np.arange(BATCH))
    )
    dataset = tf.data.Dataset.from_generator(batches, output_signature=signature)
    return dataset.prefetch(tf.data.AUTOTUNE)


def checker(folder: pathlib.Path) -> Checker:
    file, pairs = _opened(folder)
    unseen = set(range(IMAGES))

    def check(batch: tuple[dict[str, np.ndarray], np.ndarray]) -> bool:
        features, labels = batch
        for row, image in enumerate(features["image_index"].tolist()):
            unseen.remove(image)
            np.testing.assert_array_equal(features["regions"][row], file[str(image)][:, :COLUMNS])
            assert not labels[row, len(pairs[image]) :].any()
            for slot, (name, ids) in enumerate(pairs[image]):
                overlaps, own = file[name][:BOXES], labels[row, slot]
                assert np.trim_zeros(features["phrases"][row, slot]).tolist() == ids
                np.testing.assert_array_equal(own == 1, overlaps >= 0.6)
                assert (own == -1).sum() == 2 * (own == 1).sum()
                assert (overlaps[own == -1] < 0.3).all()
        return not unseen

    return check


WORKLOADS = [
    Workload(
        "grounding",
        "Images of 300 regions x 2,048 features with 14 phrases on average, batch 6",
        features_folder,
        [Contender("tfinputs", ours), Contender("h5py loop", plain)],
        checker=checker,
        targets=[Ratio(5, over=["h5py loop"])],
    )
]

"""Trains a model that finds the region which a phrase describes, then adds hard negatives.

    python examples/grounding.py

The data is made up, in the real layout: a region's features encode a colour and a thing, and
phrases such as "a+red+ball" name them.
"""

from __future__ import annotations

import argparse
import itertools
import pathlib
import tempfile

import h5py
import numpy as np

from tfinputs.recipes.grounding import DataLoader, load_word_embeddings

COLOURS, THINGS = ("red", "green", "blue", "white"), ("ball", "dog", "hat", "car", "boat")
REGIONS, REGION_DIM, EMBEDDING_LENGTH = 12, 16, 24


def write_scenes(folder: pathlib.Path) -> pathlib.Path:
    """Writes words.txt and the features of the splits "train" and "val"."""
    rng = np.random.default_rng(0)
    with (folder / "words.txt").open("w", encoding="utf-8") as words:
        for word in ("a", *COLOURS, *THINGS):
            print(word, *rng.normal(size=EMBEDDING_LENGTH).round(4), file=words)
    looks = {word: rng.normal(size=REGION_DIM) for word in (*COLOURS, *THINGS)}
    kinds = list(itertools.product(COLOURS, THINGS))
    phrases = [f"a+{colour}+{thing}" for colour, thing in kinds]
    features = np.array([looks[colour] + looks[thing] for colour, thing in kinds])
    for split, images in (("train", 200), ("val", 50)):
        with h5py.File(folder / f"{split}_features.h5", "w") as file:
            pairs = []
            for image in map(str, range(images)):
                shown = rng.choice(len(kinds), REGIONS, replace=False)
                file[image] = features[shown] + rng.normal(0, 0.3, (REGIONS, REGION_DIM))
                for region in rng.choice(REGIONS, rng.integers(1, 5), replace=False):
                    pairs.append((image, phrases[shown[region]], str(region), "1"))
                    overlaps = np.eye(REGIONS)[region] * 0.9
                    file["_".join(pairs[-1][:3])] = [*overlaps, 0, 0, 10, 10]
            file["phrases"], file["pairs"] = np.array(phrases, "S"), np.array(pairs, "S")
    return folder


def train(folder: pathlib.Path) -> tuple[list[float], float]:
    """Returns the loss of each stretch of training, and the share of phrases then placed right."""
    import tensorflow as tf

    tok2idx, vecs = load_word_embeddings(folder / "words.txt", EMBEDDING_LENGTH)
    args = argparse.Namespace(datadir=folder, batch_size=16, max_boxes=REGIONS, npa=True)
    fit = DataLoader(args, REGION_DIM, "train", tok2idx)
    val = DataLoader(args, REGION_DIM, "val", tok2idx, fit.phrases)

    weights = tf.Variable(tf.zeros((EMBEDDING_LENGTH, REGION_DIM)))
    bias = tf.Variable(0.0)
    optimizer = tf.keras.optimizers.Adam(3e-3)

    def score(regions: tf.Tensor, phrases: tf.Tensor) -> tf.Tensor:
        meanings = tf.reduce_sum(tf.gather(vecs, phrases), axis=-2)  # Padding adds zeros.
        return tf.matmul(meanings @ weights, regions, transpose_b=True) + bias

    @tf.function
    def step(features: dict[str, tf.Tensor], labels: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            losses = tf.nn.softplus(-labels * score(features["regions"], features["phrases"]))
            counted = tf.abs(labels)  # The label 0 means "ignore", and is also the padding.
            loss = tf.reduce_sum(losses * counted) / tf.reduce_sum(counted)
        variables = [weights, bias]
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        return loss

    losses, steps = [], 100
    for stretch in range(4):
        if stretch >= 2:
            fit.update_confusion_table(val, score)
        batches = fit.input_fn(start_step=stretch * steps)().take(steps)
        losses.append(float(np.mean([step(features, labels) for features, labels in batches])))
        print(f"Step {(stretch + 1) * steps}: loss {losses[-1]:.3f}")

    hits = []
    for features, labels in val.input_fn().numpy():
        scores = score(features["regions"], features["phrases"]).numpy()
        best = np.where(features["region_mask"][:, None], scores, -np.inf).argmax(axis=2)
        right = np.take_along_axis(labels, best[..., None], axis=2)[..., 0] == 1
        hits += right[features["phrase_mask"] & features["_mask"][:, None]].tolist()
    return losses, float(np.mean(hits))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        print(f"Validation phrases placed right: {train(write_scenes(pathlib.Path(name)))[1]:.1%}")

"""Pretrains a small language model: from text, JSON lines or Parquet to the loss.

    pip install 'tokenizers>=1'
    python examples/pretraining.py [--text='corpus/*.jsonl'] [--tokenizer=tokenizer.json]
        [--framework=keras|jax|estimator] [--steps=200]

Without --text it learns from the Python language reference, which every Python carries. Without
--tokenizer it trains one on the text. The tokens are kept in the cache folder for the next run.

The model predicts each token from the one before, and is the same in each framework.
A transformer would also take `ids_segment_ids` and `ids_positions`, which every batch has.
"""

from __future__ import annotations

import collections
import dataclasses
import pathlib
import re
import tempfile
from pydoc_data import topics
from typing import Any

import numpy as np
import tokenizers
from absl import app, flags

import tfinputs
from tfinputs import InputFn, ops

END = "<|endoftext|>"
WIDTH, RATE = 32, 0.02


def train_tokenizer(text: tfinputs.Source, size: int = 1000) -> tokenizers.CompiledTokenizer:
    """Returns a tokenizer of the commonest words and marks."""
    counts = collections.Counter(
        word for example in text for word in re.findall(r"\w+|[^\w\s]+", example["text"].decode())
    )
    words = [END, "<unknown>", *(word for word, _ in counts.most_common(size - 2))]
    ids = {word: number for number, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<unknown>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens([END])
    return tokenizer.compile()


def inputs(
    text: tfinputs.Source, tokenizer: tokenizers.CompiledTokenizer, length: int, batch_size: int
) -> tuple[InputFn, InputFn]:
    """Returns the input functions for training and for evaluation, which share no document."""

    def tokenise(example: dict[str, Any]) -> dict[str, np.ndarray]:
        return {"ids": np.array(tokenizer.encode(example["text"].decode() + END).ids, np.int32)}

    tokens = text.map(tokenise, cache_key="v1").cache()
    train, test = (part.pack(length, split=True) for part in tokens.partition(0.9))
    fn = InputFn(train, batch_size=batch_size, training=True, ops=[ops.NextToken("ids")])
    return fn, dataclasses.replace(fn, source=test, training=False)


def initial_weights(vocabulary: int) -> list[np.ndarray]:
    """The logits after the token `i` are `first[i] @ second`."""
    rng = np.random.default_rng(0)
    shapes = (vocabulary, WIDTH), (WIDTH, vocabulary)
    return [rng.normal(0, 0.3, shape).astype(np.float32) for shape in shapes]


# Each of these trains for some steps, and returns the mean loss of a token in `test`.


def with_keras(train: InputFn, test: InputFn, weights: list[np.ndarray], steps: int) -> float:
    import keras

    embed = keras.layers.Embedding(len(weights[0]), WIDTH)
    logits = keras.layers.Dense(len(weights[0]), use_bias=False)
    model = keras.Sequential([keras.Input((None,), dtype="int32"), embed, logits])
    model.set_weights(weights)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(RATE), loss, weighted_metrics=[])
    if steps:
        batches = train.keras("inputs", "targets", weight="weights", model=model)
        model.fit(batches, steps_per_epoch=steps, shuffle=False, verbose=0)
    return model.evaluate(test.keras("inputs", "targets", weight="weights", model=model), verbose=0)


def with_jax(train: InputFn, test: InputFn, weights: Any, steps: int) -> float:
    import jax

    @jax.jit
    def total_loss(weights: Any, batch: Any) -> Any:
        logs = jax.nn.log_softmax(weights[0][batch["inputs"]] @ weights[1])
        chosen = jax.numpy.take_along_axis(logs, batch["targets"][..., None], -1)[..., 0]
        return -(chosen * batch["weights"]).sum()

    @jax.jit
    def step(weights: Any, batch: Any) -> Any:
        slopes = jax.grad(total_loss)(weights, batch)
        return jax.tree.map(lambda w, slope: w - RATE * jax.numpy.sign(slope), weights, slopes)

    mesh = jax.sharding.Mesh(jax.devices(), ["data"])
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
    with train.jax(sharding) as batches:
        for _ in range(steps):
            weights = step(weights, next(batches))
    sums = [(total_loss(weights, batch), batch["weights"].sum()) for batch in test.jax(sharding)]
    loss, count = np.sum(sums, axis=0, dtype=np.float64)
    return loss / count


def with_estimator(train: InputFn, test: InputFn, weights: list[np.ndarray], steps: int) -> float:
    import tensorflow.compat.v1 as tf  # Estimator needs TensorFlow 2.15.

    def model_fn(features: Any, mode: str) -> Any:
        first, second = (tf.get_variable(f"w{i}", initializer=w) for i, w in enumerate(weights))
        logits = tf.gather(first, features["inputs"]) @ second
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
            labels=features["targets"], logits=logits
        )
        loss = tf.losses.compute_weighted_loss(losses, features["weights"])
        step = tf.train.AdamOptimizer(RATE).minimize(loss, tf.train.get_global_step())
        # Estimator's own "loss" is a mean of the batches' means, which depends on the batch size.
        metrics = {"token_loss": tf.metrics.mean(losses, features["weights"])}
        return tf.estimator.EstimatorSpec(mode, None, loss, step, metrics)

    with tempfile.TemporaryDirectory() as folder:
        estimator = tf.estimator.Estimator(model_fn, folder)
        if steps:
            estimator.train(train, steps=steps)
        return estimator.evaluate(test)["token_loss"]


FRAMEWORKS = {"keras": with_keras, "jax": with_jax, "estimator": with_estimator}


def main(argv: list[str]) -> None:
    given = flags.FLAGS
    with tempfile.TemporaryDirectory() as scratch:
        reference = pathlib.Path(scratch, "reference.txt")
        reference.write_text("\n".join(topics.topics.values()), "utf-8")
        text = tfinputs.open(given.text or reference)
        load = tokenizers.Tokenizer.from_file
        tokenizer = load(given.tokenizer).compile() if given.tokenizer else train_tokenizer(text)
        train, test = inputs(text, tokenizer, given.length, given.batch_size)
        weights = initial_weights(tokenizer.get_vocab_size())
        loss = FRAMEWORKS[given.framework](train, test, weights, given.steps)
    print(
        f"The loss of a held-out token is {loss:.3f}; guessing has {np.log(len(weights[0])):.3f}."
    )


if __name__ == "__main__":
    flags.DEFINE_string("text", None, "Text, or JSON lines or Parquet with a column 'text'.")
    flags.DEFINE_string("tokenizer", None, f"A tokenizer.json that knows {END}.")
    flags.DEFINE_enum("framework", "keras", FRAMEWORKS, "What trains the model.")
    flags.DEFINE_integer("length", 128, "Tokens in a row.")
    flags.DEFINE_integer("batch_size", 16, "Rows in a batch.")
    flags.DEFINE_integer("steps", 200, "Training steps.")
    app.run(main)

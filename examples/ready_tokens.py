"""Trains on shards of token ids, in a mixture whose weights and batch size follow a schedule.

    python examples/ready_tokens.py

It writes three small corpora, as .npy, flat .bin and TFRecord shards, whose ids are the bytes of
some modules of Python's library. It stops halfway, and resumes from a saved state.
"""

from __future__ import annotations

import importlib
import inspect
import pathlib
import tempfile

import keras
import numpy as np
import tensorflow as tf

import tfinputs
from tfinputs import InputFn, ops

LENGTH, STEPS = 64, 60


def write(folder: pathlib.Path) -> None:
    def ids(module: str) -> np.ndarray:
        return np.frombuffer(inspect.getsource(importlib.import_module(module)).encode(), np.uint8)

    for shard, module in enumerate(["argparse", "pathlib"]):
        np.save(folder / f"web-{shard}.npy", ids(module).astype(np.uint16))
    ids("textwrap").astype("<u2").tofile(folder / "books-0.bin")
    with tf.io.TFRecordWriter(str(folder / "code-0.tfrecord")) as writer:
        for module in ["bisect", "heapq", "queue"]:
            example = tf.train.Example()
            example.features.feature["ids"].int64_list.value.extend(ids(module).tolist())
            writer.write(example.SerializeToString())


def training_input(folder: str) -> InputFn:
    web = tfinputs.Tokens(f"{folder}/web-*.npy", length=LENGTH)
    books = tfinputs.Tokens(f"{folder}/books-*.bin", length=LENGTH, dtype="uint16")
    code = tfinputs.TFRecords(f"{folder}/code-*.tfrecord").cache().pack(LENGTH, split=True)
    mixture = tfinputs.Mixture([web, books, code], weights={0: [8, 1, 1], 400: [1, 1, 2]})
    return InputFn(mixture, batch_size={0: 8, 20: 32}, training=True, ops=[ops.NextToken("ids")])


def main() -> None:
    model = keras.Sequential([keras.layers.Embedding(256, 256)])  # The logits after each byte.
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.1), loss, weighted_metrics=[])
    with tempfile.TemporaryDirectory() as folder:
        write(pathlib.Path(folder))
        state = training_input(folder).state(0)
        for _ in range(2):  # As two jobs would.
            with training_input(folder).resume(state).numpy() as batches:
                for _, batch in zip(range(STEPS // 2), batches, strict=False):
                    value = model.train_on_batch(
                        batch["inputs"], batch["targets"], batch["weights"]
                    )
                state = batches.state()
                print(f"Step {batches.step}: {len(batch['ids'])} rows a batch, loss {value:.3f}")


if __name__ == "__main__":
    main()

"""Small data, and real processes, for the tests of training jobs."""

import json
import os
import queue
import subprocess
import sys
import threading

import numpy as np

import tfinputs
from tests.helpers import ROOT

PATIENCE = 300  # Seconds after which a silent process counts as hung.


def numbered(size):
    """Returns a source whose rows are known by their `id`."""
    ids = np.arange(size)
    return tfinputs.Arrays({"id": ids, "x": ids[:, None].astype(np.float32)})


def write_shards(folder, counts):
    """Writes consecutive ids with TensorFlow's own writer, and returns the files' pattern."""
    import tensorflow as tf

    os.makedirs(folder, exist_ok=True)
    ids = iter(range(sum(counts)))
    for shard, count in enumerate(counts):
        with tf.io.TFRecordWriter(f"{folder}/data-{shard}.tfrecord") as writer:
            for _ in range(count):
                example = tf.train.Example()
                example.features.feature["id"].int64_list.value.append(next(ids))
                writer.write(example.SerializeToString())
    return f"{folder}/data-*.tfrecord"


def keep_seeds(batch, seeds):
    """An op that shows the seeds, from which every random draw comes."""
    return {**batch, "seed": seeds}


def say(**values):
    """Sends one message from a program to the test that started it."""
    print(json.dumps(values, default=lambda value: np.asarray(value).tolist()), flush=True)


class Program:
    """A function of `tests.jobs.programs`, running in a process of its own."""

    def __init__(self, function, *arguments, log, prefix=(), environment=None):
        # A proxy would take the loopback traffic of gRPC.
        inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        call = f"from {function.__module__} import {function.__name__} as f; f(*{arguments!r})"
        self._log, self._lines = log, queue.Queue()
        with log.open("w") as errors:
            self._process = subprocess.Popen(
                [*prefix, sys.executable, "-c", call],
                cwd=ROOT,
                env={**inherited, **(environment or {})},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        with self._process.stdout as lines:
            for line in lines:
                if line.startswith("{") and line.endswith("\n"):
                    self._lines.put(json.loads(line))
        self._lines.put(None)

    def hear(self):
        """Returns the program's next message, or fails with its log if it ended or hung."""
        try:
            message = self._lines.get(timeout=PATIENCE)
        except queue.Empty:
            message = None
        assert message is not None, self._log.read_text()[-6000:]
        return message

    def tell(self, line=""):
        print(line, file=self._process.stdin, flush=True)

    def kill(self):
        self._process.kill()
        self._process.wait()
        self._process.stdin.close()

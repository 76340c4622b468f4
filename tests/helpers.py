"""What several test modules share."""

import itertools
import pathlib

import numpy as np
import pytest

ROOT = pathlib.Path(__file__).resolve().parents[1]


def corpus(name=""):
    """Returns the path of a real file that other software wrote, or skips the test."""
    folder = ROOT.parent / "shared" / "corpus"
    if not folder.is_dir():
        pytest.skip("needs the corpus of real files in ../shared/corpus")
    return folder / name


def take(batches, count):
    return list(itertools.islice(batches, count))


def joined(batches):
    """Returns batches of one structure, dicts or (features, labels), as a single batch."""
    if isinstance(batches[0], tuple):
        return tuple(joined(part) for part in zip(*batches, strict=True))
    if isinstance(batches[0], dict):
        return {name: joined([batch[name] for batch in batches]) for name in batches[0]}
    return np.concatenate(batches)


def global_batches(input_fn, *, hosts=1, steps=None):
    """Returns each step's batch with the hosts' shares joined. Hosts must agree on the steps."""
    shares = [take(input_fn.numpy(shard=(host, hosts)), steps) for host in range(hosts)]
    return [joined(step) for step in zip(*shares, strict=True)]


def real_rows(input_fn, *, hosts=1):
    """Returns the features of an evaluation without a label, less the padding rows."""
    batch = joined(global_batches(input_fn, hosts=hosts))
    mask = batch.pop("_mask")
    return {name: values[mask] for name, values in batch.items()}

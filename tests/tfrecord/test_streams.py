"""Streams of small records read and transform many at a time, in the order that states rely on."""

import zlib

import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import take
from tests.tfrecord.files import example, numbered
from tfinputs import InputFn, TFRecords, ops
from tfinputs.reading import streamed
from tfinputs.sources.tfrecord import sizes_tf


def checksum(folder, shard, start_step):
    for number, (start, stop) in enumerate([(0, 1500), (1500, 1600), (1600, 4101)]):
        numbered(folder / f"part-{number}", range(start, stop))
    options = {"shuffle_buffer_size": 100, "ops": [ops.RandomInteger("draw", 1000)], "seed": 5}
    fn = InputFn(
        TFRecords(folder),
        batch_size=96,
        training=True,
        read="streamed",
        start_step=start_step,
        **options,
    )
    batches = take(fn.numpy(shard=shard), 50)
    return zlib.crc32(np.array([[b["id"], b["draw"]] for b in batches], "<i8"))


# As version 0.1.0 gives them. The second host's rows start within a block.
@pytest.mark.parametrize(
    ("shard", "start_step", "expected"), [((0, 1), 0, 2727082119), ((1, 3), 7, 129186106)]
)
def test_the_order_and_draws_of_a_long_stream_stay(
    tmp_path, monkeypatch, shard, start_step, expected
):
    monkeypatch.delattr(streamed, "batched")  # Shuffling in bulk does without it.
    assert checksum(tmp_path, shard, start_step) == expected


@pytest.mark.parametrize(
    ("buffer", "shard", "start_step"),
    [(1, (0, 1), 0), (2, (1, 2), 3), (4100, (0, 1), 70), (20_000, (1, 2), 250)],
)
@pytest.mark.slow
def test_a_buffer_shuffles_alike_in_bulk(tmp_path, monkeypatch, buffer, shard, start_step):
    for number, (start, stop) in enumerate([(0, 6001), (6001, 6030), (6030, 9500)]):
        numbered(tmp_path / f"part-{number}", range(start, stop))
    options = {"shuffle_buffer_size": buffer, "start_step": start_step, "read": "streamed"}
    fn = InputFn(TFRecords(tmp_path), batch_size=250, training=True, **options)

    def ids(setting):
        with monkeypatch.context() as patched:
            patched.setattr(streamed, *setting)
            return [batch["id"].tolist() for batch in take(fn.numpy(shard=shard), 50)]

    # Only TensorFlow's own buffer, which is the reference, needs `batched`.
    assert ids(("batched", None)) == ids(("_BULK_RECORD_BYTES", 0))


def test_sizes_account_for_a_record_only_if_all_its_features_are_parsed():
    known = {"a": [0, 127, 128, -1, 2**40], "b": [b"x" * 200, b""], "c": [0.5] * 40}
    kinds = {"a": tf.int64, "b": tf.string, "c": tf.float32}

    def accounted(*records):
        wanted = {
            key: tf.io.RaggedFeature(kind, row_splits_dtype=tf.int64) for key, kind in kinds.items()
        }
        return bool(sizes_tf.accounted_for(records, tf.io.parse_example(records, wanted)))

    assert accounted(example(**known), example(a=[3]))
    assert not accounted(example(**known), example(a=[3], d=None))

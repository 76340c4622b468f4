"""The ways of reading. Each yields batches of stored features, with the keys below among them."""

from __future__ import annotations

from tfinputs._tf import tf

SEEDS = "_seeds"  # int64, one for each row.
BUCKET_LENGTH = "_bucket_length"  # A scalar, only with buckets.


def with_options(dataset: tf.data.Dataset, threads: int, *, divided: bool) -> tf.data.Dataset:
    """Returns a finished dataset with threads of its own. A `divided` one is a caller's share."""
    options = tf.data.Options()
    # A share must not be sharded again. Whole global batches, which Keras distributes by itself,
    # are the same on every worker, so each worker can keep its own rows of them.
    policy = tf.data.experimental.AutoShardPolicy
    options.experimental_distribute.auto_shard_policy = policy.OFF if divided else policy.DATA
    # Reads block, and on TensorFlow's shared threads they would hold up the model's ops.
    options.threading.private_threadpool_size = threads
    options.threading.max_intra_op_parallelism = 1
    # An autotuned prefetch grows until it holds half of the machine's memory.
    options.experimental_optimization.inject_prefetch = False
    return dataset.with_options(options)

"""A stream's shuffle buffer, a row at a time or thousands at a time. Both give the same order.

TensorFlow's own buffer holds a tensor for each row. For small records, allocating and freeing those
at random takes longer than reading and parsing do.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tfinputs._tf import plain, tf
from tfinputs.reading import slices
from tfinputs.sources.tfrecord.streaming import BLOCK, PLACE, RECORD
from tfinputs.spec import Batch

_SECOND_SEED = 1  # Two zeros would mean "unseeded".
_LEAST_ROWS = 4096  # That enter the buffer at a time.


def shuffled(dataset: tf.data.Dataset, buffer_size: int, seed: tf.Tensor) -> tf.data.Dataset:
    """Like `Dataset.shuffle`, whose order would also depend on `tf.random.set_seed`."""
    variant = tf.raw_ops.ShuffleDataset(
        input_dataset=tf.data.experimental.to_variant(dataset),
        buffer_size=buffer_size,
        seed=seed,
        seed2=_SECOND_SEED,
        reshuffle_each_iteration=False,
        **dataset._flat_structure,
    )
    return tf.data.experimental.from_variant(variant, dataset.element_spec)


def _after_draws(
    rows: tf.Tensor, draws: tf.Tensor, buffer_size: int, seed: tf.Tensor, earlier: tf.Tensor
) -> tf.Tensor:
    """Returns the order of `rows` rows once `shuffled` has made `draws` more draws from them.

    The drawn rows come first. Draw i is a step of Fisher and Yates: it swaps place i with one of
    the `buffer_size` places from i on, by the next number of a Philox generator. `earlier` counts
    the draws that were made with this seed before.
    """
    used = tf.cast(earlier % 4, tf.int32)  # Each count of the generator gives four numbers.
    numbers = tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=[used + draws],
        key=tf.bitcast(seed, tf.uint64)[None],
        counter=tf.bitcast(tf.stack([earlier // 4, _SECOND_SEED]), tf.uint64),
        alg=tf.random.Algorithm.PHILOX.value,
        dtype=tf.uint32,
    )[used:]
    turns = tf.range(draws)
    choices = tf.cast(tf.minimum(rows - turns, buffer_size), tf.int64)
    picked = turns + tf.cast(tf.cast(numbers, tf.int64) % choices, tf.int32)
    # A place ends up with the row that stood at the turn which picked it last. That row may have
    # been moved there in the same way, so these chains are followed to their starts, by doubling.
    last = tf.math.unsorted_segment_max(tf.where(picked > turns, turns, -1), picked, rows)
    (origins,) = tf.while_loop(
        lambda found: tf.reduce_any(tf.gather(found, found) < found),
        lambda found: [tf.gather(found, found)],
        [tf.where(last < 0, tf.range(rows), last)],
    )
    # A draw gets the row that began at the picked place, or what its previous picker left there.
    places, pickers = tf.math.top_k(picked, draws)  # Sorted by place, and then by turn.
    is_again = tf.equal(places, tf.concat([[-1], places], 0)[:-1])
    drawn = tf.where(is_again, tf.gather(origins, tf.roll(pickers, 1, 0)), places)
    return tf.concat([tf.gather(drawn, tf.math.invert_permutation(pickers)), origins[draws:]], 0)


def shuffled_in_bulk(
    epochs: tf.data.Dataset,
    blocks_of: Callable[[tf.Tensor], tf.data.Dataset],
    seed_of: Callable[[tf.Tensor], tf.Tensor],
    buffer_size: int,
    skip: Any,
    size: int,
) -> tf.data.Dataset:
    """Returns the records of one `shuffled` epoch after another, less `skip`, `size` at a time.

    `blocks_of` gives an epoch's records and their places, in chunks of up to BLOCK.
    """
    padding = {RECORD: b"", PLACE: np.int64(-1)}
    nothing = {RECORD: tf.zeros([0], tf.string), PLACE: tf.zeros([0], tf.int64)}

    def arrivals(epoch: tf.Tensor) -> tf.data.Dataset:
        many = blocks_of(epoch).padded_batch(
            max(buffer_size, _LEAST_ROWS) // BLOCK, padding_values=padding
        )
        end = tf.data.Dataset.from_tensors({name: empty[None] for name, empty in nothing.items()})
        return many.concatenate(end).map(plain(lambda rows: (seed_of(epoch), rows)))

    def step(state: Any, arrival: tuple[tf.Tensor, Batch]) -> Any:
        # The first `ready` rows that are held have been drawn, and wait for a batch to fill.
        (held, ready, earlier, skip), (seed, new) = state, arrival
        before = tf.size(held[PLACE])
        added = tf.cast(tf.where(tf.reshape(new[PLACE], [-1]) >= 0)[:, 0], tf.int32)
        waiting = tf.concat([tf.range(ready, before), before + added], 0)
        rows, is_end = tf.size(waiting), tf.size(added) < 1
        draws = tf.where(is_end, rows, tf.maximum(rows - buffer_size, 0))
        order = tf.gather(waiting, _after_draws(rows, draws, buffer_size, seed, earlier))
        skipped = tf.minimum(skip, tf.cast(draws, tf.int64))
        order = tf.concat([tf.range(ready), order[skipped:]], 0)
        ready += draws - tf.cast(skipped, tf.int32)
        full = ready - ready % size
        pool = {name: tf.concat([held[name], tf.reshape(new[name], [-1])], 0) for name in held}
        batches, held = (
            {name: tf.gather(values, these) for name, values in pool.items()}
            for these in (tf.reshape(order[:full], [-1, size]), order[full:])
        )
        earlier = tf.where(is_end, np.int64(0), earlier + tf.cast(draws, tf.int64))
        return (held, ready - full, earlier, skip - skipped), batches

    start = nothing, np.int32(0), np.int64(0), tf.cast(skip, tf.int64)
    # Both stages work ahead, or the batches would stall whenever the buffer is refilled.
    groups = epochs.flat_map(plain(arrivals)).prefetch(1).scan(start, plain(step)).prefetch(1)
    return slices(groups)

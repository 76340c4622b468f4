"""trax's functions of any `tf.data.Dataset`, which has no indices by which to plan batches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tfinputs import ConfigError
from tfinputs.recipes.streams import bindings
from tfinputs.recipes.streams.settings import BATCH_FN, batching, settings_from
from tfinputs.recipes.streams.tuples import WEIGHTS, Pair, Triple, as_tuple, members_of
from tfinputs.recipes.toolkit import check_choice, check_int, plain, tf


def batch_fn(
    dataset: tf.data.Dataset, training: bool, shapes: Any, *arguments: Any, **keywords: Any
) -> tf.data.Dataset:
    """Returns padded batches of a dataset of (features, target), by the rules of `inputs`.

        batch_fn(dataset, training, shapes, [target_names,] n_devices, batch_size_per_device, ...)

    `shapes` are those of the features and the target. The last batches may be short.
    """
    if arguments and isinstance(arguments[0], (list, tuple)):  # trax never used target_names.
        arguments = arguments[1:]
    keywords.pop("target_names", None)
    given = dict(zip(("n_devices", *BATCH_FN), arguments, strict=False))
    given = bindings.bound("batch_fn") | given | keywords
    for name in given:
        check_choice("An argument of batch_fn", name, ("n_devices", *BATCH_FN, "overlong", "seed"))
    n_devices = check_int("n_devices", given.pop("n_devices", None))
    settings = settings_from(given)
    if not isinstance(dataset, tf.data.Dataset):
        raise ConfigError(
            f"dataset is a {type(dataset).__name__}; give a tf.data.Dataset of (features, target). "
            "shuffle_and_batch_data batches a tfinputs.Source."
        )
    padded = tf.__internal__.nest.map_structure_up_to(
        dataset.element_spec, tf.TensorShape, tuple(shapes), check_types=False
    )
    varies = [not shape[:1].is_fully_defined() for shape in tf.nest.flatten(padded)]
    target = tf.nest.flatten(padded[1])[0].as_list()
    lengths, sizes = batching(settings, n_devices, training, target, any(varies))
    if not lengths:
        batches = dataset.padded_batch(sizes[0], padded)
    else:

        def length(*pair: Any) -> tf.Tensor:
            values = zip(tf.nest.flatten(pair), varies, strict=True)
            return tf.reduce_max([tf.shape(value)[0] for value, varying in values if varying])

        if settings.overlong == "drop":
            dataset = dataset.filter(plain(lambda *pair: length(*pair) <= lengths[-1]))
        batches = dataset.bucket_by_sequence_length(
            plain(length),
            [end + 1 for end in lengths],
            [*sizes, n_devices],
            padded_shapes=padded,
            pad_to_bucket_boundary=True,
        )
    return batches.shuffle(settings.batch_shuffle_size, settings.seed) if training else batches


def dataset_to_stream(
    dataset: tf.data.Dataset, input_name: str, n_chunks: int = 0
) -> Iterator[Pair | Triple]:
    """Yields a dataset's batches of (features, target) as those of `Inputs` are."""
    with tf.__internal__.eager_context.eager_mode():
        batches = iter(dataset)
    while True:
        with tf.__internal__.eager_context.eager_mode():
            if (batch := next(batches, None)) is None:
                return
        features, target = batch
        check_choice("input_name", input_name, features)
        tensors = [features[input_name], target, *(features[x] for x in {WEIGHTS} & {*features})]
        members = members_of([input_name, "the target", WEIGHTS], tensors, n_chunks)
        mask = features["_mask"].numpy() if "_mask" in features else None
        yield as_tuple(members, [tensor.numpy() for tensor in tensors], mask)

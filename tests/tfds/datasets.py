"""Real TFDS builders over made-up examples, and TFDS's own reading of them."""

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds

from tfinputs.dense.arrays import unstack
from tfinputs.sources.tfds import leaves, prepared

F = tfds.features


def prepare(data_dir, name, features, splits, *, version="1.0.0", shards=1, storage=None, **info):
    """Returns a prepared builder whose `splits` hold the given lists of examples, in order."""

    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version(version)

        def _info(self):
            return tfds.core.DatasetInfo(
                builder=self,
                features=F.FeaturesDict(features),
                **{"disable_shuffling": True, **info},
            )

        def _split_generators(self, dl_manager):
            return {split: self._generate_examples(rows) for split, rows in splits.items()}

        def _generate_examples(self, rows):
            yield from enumerate(rows)

    Builder.name = name
    with prepared.offline():
        builder = Builder(data_dir=data_dir, file_format=storage)
        config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=shards)
        builder.download_and_prepare(download_config=config)
    return builder


def numbered(data_dir, count=10, *, name="numbered", start=0, **options):
    splits = {
        "train": [{"n": start + n} for n in range(count)],
        "test": [{"n": 100 + n} for n in range(4)],
    }
    return prepare(data_dir, name, {"n": np.int64}, splits, **options)


def _in_numpy(value):
    if isinstance(value, tf.data.Dataset):
        steps = list(value.as_numpy_iterator())
        return {key: np.stack([step[key] for step in steps]) for key in value.element_spec}
    return (value.to_tensor() if isinstance(value, tf.RaggedTensor) else value).numpy()


def reference(builder, split="train", **options):
    """Returns the examples as TFDS reads them, flattened, in stored order."""
    config = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    dataset = builder.as_dataset(split=split, read_config=config, **options)
    return [
        leaves.flat({name: _in_numpy(value) for name, value in leaves.flat(example).items()})
        for example in dataset
    ]


def delivered(input_fn):
    """Returns the real examples of an evaluation, without their padding."""
    examples = []
    for batch in input_fn.numpy():
        rows = {name: unstack(name, f, batch) for name, f in input_fn.source.spec.items()}
        examples += [{name: rows[name][i] for name in rows} for i in np.flatnonzero(batch["_mask"])]
    return examples


def assert_same(got, expected, *, extra=()):
    """Checks names, shapes, dtypes and values."""
    assert len(got) == len(expected)
    for number, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        assert set(ours) == {*theirs, *extra}
        for name in theirs:
            a, b = (
                np.asarray(x, object if isinstance(x, bytes) else None)
                for x in (ours[name], theirs[name])
            )
            assert (name, a.dtype, a.shape) == (name, b.dtype, b.shape), f"example {number}"
            assert a.tolist() == b.tolist(), f"{name} of example {number}"

"""The promises of InputFn, on every kind of source, in both ways of reading."""

import dataclasses

import h5py
import numpy as np
import pytest
import tensorflow as tf

import tfinputs
from examples import fashion_mnist
from tests.helpers import global_batches, joined, real_rows, take
from tfinputs import Feature, InputFn, ops

SIZE, BATCH = 19, 8  # Two epochs are five steps, and the first ends in mid-batch.
IMAGES = np.random.default_rng(0).integers(256, size=(SIZE, 28, 28), dtype=np.uint8)
LABELS = np.arange(SIZE)
RAW = {"image": Feature((28, 28), "uint8", encoding="raw"), "label": Feature((), "int64")}
AUGMENT = [ops.RandomCrop("image", (20, 20)), ops.RandomFlip("image")]


def rows():
    return [{"image": image, "label": label} for image, label in zip(IMAGES, LABELS, strict=True)]


def arrays(folder):
    return tfinputs.Arrays({"image": IMAGES, "label": LABELS})


def npz(folder):
    np.savez(folder / "data.npz", image=IMAGES, label=LABELS)
    return tfinputs.Arrays(folder / "data.npz")


def hdf5(folder, **layout):
    fashion_mnist.write_hdf5(folder / "data.h5", IMAGES, LABELS, **layout)
    with h5py.File(folder / "data.h5") as file:
        np.testing.assert_array_equal(file["image"], IMAGES)
    return tfinputs.HDF5(folder / "data.h5", resources=tfinputs.Resources(memory=0))


def hdf5_gzip(folder):
    return hdf5(folder, chunks=(1, 28, 28), compression="gzip")


def tfrecords(folder, shards=3):
    fashion_mnist.write_tfrecords(folder, IMAGES, LABELS, shards)
    return tfinputs.TFRecords(folder, features=RAW)


def one_tfrecord_file(folder):
    return tfrecords(folder, shards=1)


def gzip_tfrecords(folder):
    import gzip

    fashion_mnist.write_tfrecords(folder, IMAGES, LABELS, 4)
    for path in folder.iterdir():
        path.write_bytes(gzip.compress(path.read_bytes()))
    return tfinputs.TFRecords(folder, features=RAW)


def tfds(folder):
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    builder = tfds.dataset_builders.store_as_tfds_dataset(
        "guarantees",
        "1.0.0",
        tfds.features.FeaturesDict(
            {"image": tfds.features.Image(shape=(28, 28, 1)), "label": np.int64}
        ),
        {"train": [(i, {**row, "image": row["image"][..., None]}) for i, row in enumerate(rows())]},
        data_dir=folder,
        download_config=tfds.download.DownloadConfig(try_download_gcs=False),
        disable_shuffling=True,
    )
    return tfinputs.TFDS(builder)


def indexable(folder):
    return tfinputs.Indexable(rows())


def generator(folder):
    return tfinputs.Generator(rows)


def derived(folder):
    parts = [arrays(folder).select(slice(7)), hdf5(folder).select(np.arange(7, SIZE))]
    return tfinputs.Mixture(parts).map(dict)


def input_fn(request, tmp_path_factory, read):
    source = request.param(tmp_path_factory.mktemp("data"))
    return InputFn(
        source,
        batch_size=BATCH,
        training=True,
        seed=3,
        ops=AUGMENT,
        read=read,
        shuffle_buffer_size=8,
    )


@pytest.fixture(
    scope="module", params=[arrays, npz, hdf5, hdf5_gzip, tfrecords, tfds, indexable, derived]
)
def indexed(request, tmp_path_factory):
    return input_fn(request, tmp_path_factory, "indexed")


@pytest.fixture(scope="module", params=[one_tfrecord_file, gzip_tfrecords, tfds, generator])
def streamed(request, tmp_path_factory):
    return input_fn(request, tmp_path_factory, "streamed")


@pytest.fixture(scope="module")
def reference():
    """Five steps of the one source for which every host count and start step is tried."""
    train = InputFn(arrays(None), batch_size=BATCH, training=True, seed=3, ops=AUGMENT)
    return train, global_batches(train, steps=5)


def assert_same(batches, expected):
    def flat(batch):
        return {name: values.reshape(len(values), -1) for name, values in batch.items()}

    np.testing.assert_equal(list(map(flat, batches)), list(map(flat, expected)))


def assert_evaluates_exactly(train, hosts):
    test = dataclasses.replace(train, training=False, ops=())
    assert len(list(test.numpy(shard=(hosts - 1, hosts)))) == test.steps() == 3
    found = real_rows(test, hosts=hosts)  # It fails unless all hosts have as many steps.
    assert sorted(found["label"]) == LABELS.tolist()
    np.testing.assert_array_equal(found["image"].reshape(SIZE, 28, 28), IMAGES[found["label"]])
    return found["label"].tolist()


def test_each_epoch_holds_each_example_once_with_fresh_augmentation(reference):
    batch = joined(reference[1])
    first, second = batch["label"][:SIZE], batch["label"][SIZE : 2 * SIZE]
    assert sorted(first) == sorted(second) == LABELS.tolist()
    assert first.tolist() != second.tolist()
    assert len({image.tobytes() for image in batch["image"]}) > 2 * SIZE - 2


@pytest.mark.parametrize("hosts", [2, 4, 8])
def test_the_shares_of_any_number_of_hosts_join_to_the_one_host_batch(reference, hosts):
    train, whole = reference
    assert_same(global_batches(train, hosts=hosts, steps=5), whole)


@pytest.mark.parametrize("step", range(1, 5))
def test_every_start_step_gives_the_uninterrupted_run(reference, step):
    train, whole = reference
    resumed = dataclasses.replace(train, start_step=step)
    assert_same(global_batches(resumed, steps=5 - step), whole[step:])


def test_every_indexed_source_gives_the_same_batches(indexed, reference):
    assert_same(global_batches(indexed, steps=5), reference[1])
    resumed = dataclasses.replace(indexed, start_step=2)
    assert_same(global_batches(resumed, hosts=2, steps=3), reference[1][2:])


@pytest.mark.slow
def test_every_indexed_source_on_every_host_count_and_start_step(indexed, reference):
    for step, hosts in enumerate([8, 4, 2, 1, 2]):
        resumed = dataclasses.replace(indexed, start_step=step)
        assert_same(global_batches(resumed, hosts=hosts, steps=5 - step), reference[1][step:])


def test_indexed_evaluation_holds_each_example_once_in_stored_order(indexed):
    assert assert_evaluates_exactly(indexed, hosts=2) == LABELS.tolist()


@pytest.mark.slow
def test_streamed_evaluation_holds_each_example_once(streamed):
    assert_evaluates_exactly(streamed, hosts=2)


@pytest.mark.parametrize("read", ["indexed", "streamed"])
def test_evaluation_of_fewer_examples_than_hosts(tmp_path, read):
    fashion_mnist.write_tfrecords(tmp_path, IMAGES[:3], LABELS[:3], 1)
    test = InputFn(
        tfinputs.TFRecords(tmp_path, features=RAW), batch_size=8, training=False, read=read
    )
    (batch,) = global_batches(test, hosts=4)
    assert sorted(batch["label"][batch["_mask"]]) == [0, 1, 2]
    np.testing.assert_array_equal(batch["image"], IMAGES[batch["label"]])


@pytest.mark.slow
def test_streamed_shares_are_disjoint_and_complete_and_resume(streamed):
    shares = [take(streamed.numpy(shard=(host, 2)), 6) for host in range(2)]
    owned = []
    for share in shares:
        labels = joined(share)["label"].tolist()
        size = len(set(labels))
        assert sorted(labels[:size]) == sorted(labels[size : 2 * size]) == sorted(set(labels))
        assert labels[:size] != labels[size : 2 * size]
        owned += labels[:size]
    assert sorted(owned) == LABELS.tolist()
    for step in (1, 4):
        resumed = dataclasses.replace(streamed, start_step=step)
        assert_same(take(resumed.numpy(shard=(1, 2)), 6 - step), shares[1][step:])


def test_streamed_hosts_own_equal_numbers_of_rows_whatever_their_bytes(tmp_path):
    ids = iter(range(12))
    for shard, (count, size) in enumerate([(2, 50_000), (10, 10_000)]):
        with tf.io.TFRecordWriter(f"{tmp_path}/data-{shard}.tfrecord") as writer:
            for _ in range(count):
                example = tf.train.Example()
                example.features.feature["id"].int64_list.value.append(next(ids))
                example.features.feature["blob"].bytes_list.value.append(bytes(size))
                writer.write(example.SerializeToString())
    source = tfinputs.TFRecords(tmp_path, features=["id"])
    train = InputFn(source, batch_size=4, training=True, read="streamed")
    assert sorted(joined(global_batches(train, hosts=2, steps=3))["id"]) == list(range(12))


@pytest.mark.slow
def test_a_streamed_order_depends_on_our_seed_alone(tmp_path):
    train = InputFn(tfrecords(tmp_path), batch_size=SIZE, training=True, read="streamed")
    order = next(train.numpy())["label"].tolist()
    tf.random.set_seed(12)
    try:
        assert next(train.numpy())["label"].tolist() == order
    finally:
        tf.random.set_seed(None)
    assert next(dataclasses.replace(train, seed=1).numpy())["label"].tolist() != order


def test_streamed_rows_get_the_seeds_of_their_global_positions(tmp_path):
    def noise(read, hosts):
        train = InputFn(
            source, batch_size=BATCH, training=True, read=read, ops=[ops.RandomNormal("z", (2,))]
        )
        return joined(global_batches(train, hosts=hosts, steps=3))["z"]

    source = tfrecords(tmp_path)
    np.testing.assert_array_equal(noise("streamed", hosts=2), noise("indexed", hosts=1))

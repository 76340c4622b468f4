import contextlib
import dataclasses
import errno
import gc
import os
import pickle
import threading
import tracemalloc

import numpy as np
import psutil
import pytest
import tensorflow as tf

import tfinputs
from tests.helpers import global_batches, joined, real_rows, take
from tfinputs import Arrays, Feature, InputFn, ops
from tfinputs._tf import check


def numbers(size=10):
    return Arrays({"x": np.arange(size), "y": np.arange(size) % 3})


class Squares(tfinputs.Source):
    """A user's own source, which counts its reads and can hold damaged rows."""

    def __init__(self, size, damaged=()):
        self.size, self.damaged, self.reads = size, set(damaged), []

    def __len__(self):
        return self.size

    @property
    def spec(self):
        return {"x": Feature((), "int64")}

    def read(self, indices, seeds):
        self.reads.append(indices)
        for index in self.damaged.intersection(indices.tolist()):
            raise tfinputs.DamageError(f"Row {index} is damaged.")
        return {"x": indices**2}


class StoredSquares(Squares):
    traits = tfinputs.Traits(stored=True)


def test_evaluation_pads_ten_rows_to_three_batches_of_four():
    test = InputFn(numbers(), batch_size=4, training=False, label="y", pad=True)
    batches = list(test.numpy())
    assert len(batches) == test.steps() == 3
    features, labels = batches[-1]
    np.testing.assert_equal(features, {"x": [8, 9, 9, 9], "_mask": [True, True, False, False]})
    assert labels.tolist() == [2, 0, 0, 0]


@pytest.mark.parametrize("size", [3, 8, 10, 70])
def test_evaluation_on_one_replica_has_a_short_last_batch_and_no_padding(size):
    test = InputFn(numbers(size), batch_size=4, training=False)
    batches = list(test.numpy())
    assert len(batches) == test.steps() == test().cardinality()
    assert joined(batches)["x"].tolist() == list(range(size))
    assert joined(batches)["_mask"].all()
    assert test().element_spec["x"].shape == [None if size % 4 else 4]


def test_evaluation_is_padded_wherever_shapes_or_step_counts_must_be_equal():
    test = InputFn(numbers(), batch_size=8, training=False)
    two_replicas = test(tf.distribute.InputContext(1, 0, 2)).as_numpy_iterator()
    for batches, rows in [
        (dataclasses.replace(test, tpu=True).numpy(), 16),
        (test.numpy(devices=2), 16),
        (two_replicas, 16),
        (test.numpy(shard=(1, 2)), 8),
        (dataclasses.replace(test, pad=False).numpy(shard=(1, 2)), 4),
    ]:
        assert joined(list(batches))["x"].size == rows
    with pytest.raises(tfinputs.ConfigError, match="TPU needs batches of one size"):
        dataclasses.replace(test, tpu=True, pad=False)()


def test_padding_rows_of_packed_text_hold_no_token():
    packed = tfinputs.Indexable([{"ids": [n + 1] * 3} for n in range(5)]).pack({"ids": 3})
    rows = joined(list(InputFn(packed, batch_size=4, training=False, pad=True).numpy()))
    for name in ("ids", "ids_segment_ids"):
        assert (rows[name] > 0).sum(axis=1).tolist() == [3] * 5 + [0] * 3


def test_a_source_and_an_op_never_draw_the_same_numbers():
    class Draws(Squares):
        def read(self, indices, seeds):
            return {"x": tfinputs.hashing.fold(seeds, 0)}  # As the first op's seeds are made.

    def keep_seeds(batch, seeds):
        return {**batch, "seed": seeds}

    batch = next(InputFn(Draws(64), batch_size=64, training=True, ops=[keep_seeds]).numpy())
    assert len({*batch["x"], *batch["seed"]}) == 128


def test_three_rows_fill_training_batches_of_eight():
    rows = joined(take(InputFn(numbers(3), batch_size=8, training=True).numpy(), 3))["x"]
    assert np.sort(rows.reshape(8, 3)).tolist() == [[0, 1, 2]] * 8


def test_the_first_batch_of_sorted_classes_is_mixed():
    source = Arrays({"label": np.repeat(np.arange(10), 1000)})
    assert len(set(next(InputFn(source, batch_size=100, training=True).numpy())["label"])) >= 8


def test_without_shuffling_training_repeats_the_stored_order():
    train = InputFn(numbers(5), batch_size=4, training=True, shuffle=False)
    assert joined(take(train.numpy(), 3))["x"].tolist() == [0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 0, 1]


def test_1024_rows_at_batch_256_take_four_reads():
    source = Squares(1024)
    assert len(list(InputFn(source, batch_size=256, training=False).numpy())) == 4
    assert len(source.reads) == 4


def test_a_small_stored_source_is_not_read_again_in_later_epochs():
    source = StoredSquares(64)
    rows = joined(take(InputFn(source, batch_size=4, training=True).numpy(), 400))["x"]
    assert (np.sort(rows.reshape(25, 64)) == np.arange(64) ** 2).all()
    assert sum(map(len, source.reads)) <= 64 * max(os.cpu_count(), 2)  # Threads may overlap once.


def test_a_mode_that_evaluates_is_obeyed_and_held_out_data_is_never_trained_on():
    either = InputFn(numbers(), batch_size=4, start_step=2)
    assert either(mode="train").cardinality() == tf.data.INFINITE_CARDINALITY
    assert either(mode="eval").cardinality() == 3
    assert dataclasses.replace(either, training=True)(mode="eval").cardinality() == 3
    with pytest.raises(tfinputs.ConfigError, match="training=False, but .* mode='train'"):
        dataclasses.replace(either, training=False)(mode="train")
    with pytest.raises(tfinputs.ConfigError, match="Neither `training` nor `mode`"):
        either()


@pytest.mark.parametrize(("hosts", "sizes"), [(1, [[4, 4, 1]]), (2, [[2, 2, 1], [2, 2]])])
def test_inference_is_not_padded(hosts, sizes):
    infer = InputFn(numbers(9), batch_size=4)
    shares = [list(infer.numpy(mode="infer", shard=(host, hosts))) for host in range(hosts)]
    assert [[len(batch["x"]) for batch in share] for share in shares] == sizes
    assert sorted(joined([batch for share in shares for batch in share])["x"]) == list(range(9))
    assert shares[0][0].keys() == {"x", "y"}


def test_the_batch_size_comes_from_either_place_but_not_two_that_disagree():
    train = InputFn(numbers(), training=True)
    assert train({"batch_size": 6}).element_spec["x"].shape == [6]
    assert train.steps(6) == 2
    with pytest.raises(tfinputs.ConfigError, match="no batch size"):
        train({})
    with pytest.raises(tfinputs.ConfigError, match="batch_size is 4, but .* 6"):
        dataclasses.replace(train, batch_size=4)({"batch_size": 6})


def test_replicas_take_consecutive_slices_or_the_batch_is_refused():
    train = InputFn(numbers(100), batch_size=32, training=True)
    context = tf.distribute.InputContext(2, 1, 8)
    batches = take(train(context).as_numpy_iterator(), 8)
    assert [len(batch["x"]) for batch in batches] == [4] * 8
    whole = take(train.numpy(), 2)
    assert joined(batches)["x"].tolist() == [*whole[0]["x"][16:], *whole[1]["x"][16:]]
    with pytest.raises(tfinputs.ConfigError, match="30 cannot be divided among 8 .* 24 or 32"):
        dataclasses.replace(train, batch_size=30)(input_context=context)


def test_numpy_splits_a_share_by_device():
    test = InputFn(numbers(16), batch_size=8, training=False)
    assert next(test.numpy(shard=(1, 2), devices=2))["x"].tolist() == [[4, 5], [6, 7]]
    with pytest.raises(tfinputs.ConfigError, match="among 6"):
        test.numpy(shard=(1, 2), devices=3)


@pytest.mark.parametrize("variable", ["SLURM_STEP_NUM_TASKS", "WORLD_SIZE", "OMPI_COMM_WORLD_SIZE"])
def test_several_processes_are_refused_the_same_training_batches(monkeypatch, variable):
    monkeypatch.setenv(variable, "4")
    train = InputFn(numbers(), batch_size=4, training=True)
    for call in (train, train.numpy):
        with pytest.raises(tfinputs.ConfigError, match=f"{variable} is 4.*same batches.*shard"):
            call()
    assert len(next(train.numpy(shard=(0, 4)))["x"]) == 1
    assert len(next(iter(train(input_context=tf.distribute.InputContext(4, 0, 4))))["x"]) == 1
    assert len(list(train.numpy(mode="eval"))) == 3  # One process may well evaluate alone.


def test_tpu_casts_keep_every_value():
    casts = {
        "uint8": "int32",
        "int16": "int32",
        "uint16": "int32",
        "uint32": "uint32",
        "int64": "int64",
        "float16": "float32",
    }
    top = {name: (np.iinfo if "int" in name else np.finfo)(name).max for name in casts}
    data = {name: np.array([value], name) for name, value in top.items()}
    data.update(float64=np.array([0.1]), uint64=np.array([2**40], np.uint64))
    test = InputFn(Arrays(data), batch_size=1, training=False, tpu=True)
    batch = next(test.numpy())
    assert {name: batch[name].dtype.name for name in casts} == casts
    assert {name: batch[name][0] for name in casts} == top
    assert (batch["float64"][0], batch["uint64"][0]) == (np.float32(0.1), 2**40)
    assert dataclasses.replace(test, keep_uint8=True)().element_spec["uint8"].dtype == tf.uint8


def test_tpu_refuses_what_cannot_fit():
    def on_tpu(rows):
        return InputFn(tfinputs.Indexable(rows), batch_size=2, training=False, tpu=True)

    with pytest.raises(tfinputs.ConfigError, match="'name' is a string.*ops.Select"):
        on_tpu([{"name": "a"}])
    with pytest.raises(tfinputs.ConfigError, match="'ids' has the shape.*ops.PadOrTrim"):
        on_tpu([{"ids": [1]}, {"ids": [1, 2]}])
    with pytest.raises(tfinputs.DataError, match="^The uint64 feature 'id' exceeds int64"):
        list(on_tpu([{"id": np.uint64(2**63)}]).numpy())


def test_several_labels_come_as_a_dict():
    features, labels = InputFn(
        numbers(), batch_size=2, training=False, label=["x", "y"]
    )().element_spec
    assert (set(features), set(labels)) == ({"_mask"}, {"x", "y"})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"label": "Y"}, "Did you mean 'y'"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"batch_size": 2.5}, "batch_size is 2.5"),
        ({"start_step": -1}, "start_step is -1"),
        ({"batch_size": 10**12}, "above the limit of 134,217,728"),
        ({"start_step": 10**17}, "above the limit"),
        ({"seed": None}, "seed is None"),
        ({"training": "train"}, "training is 'train'"),
        ({"read": "stream"}, "Did you mean 'streamed'"),
        ({"read": "streamed"}, "tfinputs convert"),
        ({"on_error": "ignore"}, "'raise', 'skip'"),
        ({"shuffle": 1000}, "shuffle is 1000"),
        ({"ops": ["Rescale"]}, "give a list of ops"),
        ({"ops": [ops.Rescale("z", 0, 1)]}, "'x', 'y'"),
        ({"batch_size": 12, "shuffle": tfinputs.Blocks(lanes=8)}, "lanes must divide"),
    ],
)
def test_a_wrong_argument_is_refused_at_construction(arguments, message):
    with pytest.raises(tfinputs.ConfigError, match=message):
        InputFn(numbers(), **arguments)


def test_an_empty_source_and_a_path_are_refused():
    with pytest.raises(tfinputs.DataError, match="has no examples"):
        InputFn(numbers().select([]))
    with pytest.raises(tfinputs.ConfigError, match="tfinputs.open"):
        InputFn("shapes.h5")


def test_a_read_error_is_ours_in_numpy_and_keeps_its_text_in_a_dataset():
    test = InputFn(Squares(10, damaged=[6]), batch_size=4, training=False)
    with pytest.raises(tfinputs.DamageError, match="^Row 6 is damaged.$"):
        list(test.numpy())
    with pytest.raises(tf.errors.OpError, match="Row 6 is damaged"):
        list(test())


def test_a_source_cannot_end_an_epoch_early_or_break_its_spec():
    class Stops(Squares):
        def read(self, indices, seeds):
            raise StopIteration

    class Short(Squares):
        def read(self, indices, seeds):
            return {"x": indices[1:]}

    with pytest.raises(tfinputs.DataError, match="raised StopIteration"):
        list(InputFn(Stops(8), batch_size=4, training=False).numpy())
    with pytest.raises(tfinputs.DataError, match=r"4 rows .* returned int64 \(3,\)"):
        list(InputFn(Short(8), batch_size=4, training=False).numpy())


def test_skipping_damage_shifts_no_other_row(caplog):
    sound = InputFn(Squares(12), batch_size=4, training=True, on_error="skip")
    damaged = dataclasses.replace(sound, source=StoredSquares(12, damaged=[2, 7]))
    expected = joined(global_batches(sound, steps=6))["x"]
    rows = joined(global_batches(damaged, steps=6))["x"]
    kept = ~np.isin(expected, [4, 49])
    np.testing.assert_array_equal(rows[kept], expected[kept])
    assert not np.isin(rows, [4, 49]).any()
    np.testing.assert_array_equal(joined(global_batches(damaged, hosts=2, steps=6))["x"], rows)
    assert damaged.skipped == [2, 7]
    assert "Row 7 is damaged" in caplog.text

    test = dataclasses.replace(damaged, training=False, batch_size=1)
    assert [batch["x"].tolist() for batch in test.numpy()] == [
        [i * i] for i in range(12) if i not in (2, 7)
    ]
    batch = joined(list(dataclasses.replace(damaged, training=False, pad=True).numpy()))
    assert np.flatnonzero(~batch["_mask"]).tolist() == [2, 7]
    assert (batch["x"] == np.arange(12) ** 2)[batch["_mask"]].all()


def test_skipping_gives_up_on_data_that_is_all_damage():
    train = InputFn(Squares(2, damaged=[0, 1]), batch_size=2, training=True, on_error="skip")
    with pytest.raises(tfinputs.DataError, match="Nearly all"):
        next(train.numpy())


def test_a_block_order_reads_whole_blocks_and_hosts_read_each_about_once():
    blocks = tfinputs.Blocks(50, lanes=4, window=2)
    rows, read = [], []
    for host in range(4):
        source = StoredSquares(40_000)
        train = InputFn(source, batch_size=40, training=True, shuffle=blocks)
        rows += take(train.numpy(shard=(host, 4)), 1000)
        read += source.reads
    assert (np.sort(joined(rows)["x"]) == np.arange(40_000) ** 2).all()
    assert all(block.tolist() == list(range(block[0], block[0] + 50)) for block in read)
    assert len(read) * 50 <= 1.2 * 40_000 * max(os.cpu_count() / 2, 1)  # Threads read ahead.


def test_damage_in_a_block_costs_only_its_own_row():
    blocks = tfinputs.Blocks(4, lanes=2, window=2)
    source = StoredSquares(16, damaged=[5])
    train = InputFn(source, batch_size=16, training=True, shuffle=blocks, on_error="skip")
    assert set(next(train.numpy())["x"]) == {i * i for i in range(16) if i != 5}
    assert train.skipped == [5]


def test_in_graph_mode_the_batches_are_the_same_and_the_data_stays_out_of_the_graph():
    source = Arrays({"x": np.arange(50 * 2**17, dtype=np.int64).reshape(-1, 128)})  # 50 MB.
    train = InputFn(source, batch_size=4, training=True)
    with tf.Graph().as_default() as graph:
        tf.compat.v1.data.make_initializable_iterator(train()).get_next()
        batches = take(train.numpy(), 3)
    assert graph.as_graph_def().ByteSize() < 2**20
    np.testing.assert_equal(batches, take(train.numpy(), 3))


def test_a_used_input_function_pickles():
    train = InputFn(numbers(), batch_size=4, training=True, ops=[ops.Cast("x", "float32")])
    batches = take(train.numpy(), 3)
    np.testing.assert_equal(take(pickle.loads(pickle.dumps(train)).numpy(), 3), batches)


@pytest.mark.slow
def test_dropped_iterators_leave_no_memory_threads_or_files(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((2000, 10_000), np.uint8))
    source = Arrays(tmp_path / "x.npy", resources=tfinputs.Resources(memory=0))
    train, process = InputFn(source, batch_size=100, training=True), psutil.Process()

    def after(iterators):
        for _ in range(iterators):
            next(train.numpy())
        gc.collect()
        threads = process.num_threads() + threading.active_count()
        return np.array([process.memory_info().rss / 1e6, threads, process.num_fds()])

    before = after(5)
    # Each iterator holds over 20 MB, several threads and a file while it lives.
    assert (after(50) - before < [400, 10, 3]).all()


@pytest.mark.slow
def test_dropped_input_functions_give_back_the_rows_that_they_kept(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((2000, 10_000), np.uint8))
    tracemalloc.start()
    try:
        for _ in range(10):
            train = InputFn(Arrays(tmp_path / "x.npy"), batch_size=100, training=True)
            assert sum(1 for _ in train.keras().take(20)) == 20
        del train
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 100e6  # Each kept 20 MB.
    finally:
        tracemalloc.stop()


def test_a_graph_goes_on_after_its_dataset_is_dropped(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(8))
    dataset = InputFn(Arrays(tmp_path / "x.npy"), batch_size=4, training=True, shuffle=False)()
    copy = tf.data.experimental.from_variant(
        tf.data.experimental.to_variant(dataset), dataset.element_spec
    )
    del dataset
    gc.collect()
    assert [batch["data"].numpy().sum() for batch in copy.take(3)] == [6, 22, 6]


def test_an_evaluation_starts_late_only_from_a_state_of_its_own():
    train = InputFn(numbers(), batch_size=4, training=True)
    test = dataclasses.replace(train.resume(train.state(2)), training=False)
    assert real_rows(test)["x"].tolist() == list(range(10))
    assert real_rows(test.resume(test.state(2)))["x"].tolist() == [8, 9]
    with pytest.raises(tfinputs.ConfigError, match="start_step=2 would leave"):
        InputFn(numbers(), batch_size=4, training=False, start_step=2).numpy()


class Flaky(Squares):
    """Fails the first `times` reads of row 12."""

    def __init__(self, error, times):
        super().__init__(10_000)
        self.errors = [error] * times

    def read(self, indices, seeds):
        if 12 in indices and self.errors:
            raise self.errors.pop()
        return super().read(indices, seeds)


def test_a_passing_io_error_is_retried():
    source = Flaky(OSError(errno.EIO, "Input/output error"), 2)
    train = InputFn(source, batch_size=4, training=True, shuffle=False)
    assert joined(take(train.numpy(), 6))["x"].tolist() == [i * i for i in range(24)]
    assert not source.errors


@pytest.mark.parametrize("stored", [False, True])
def test_a_loop_that_catches_an_error_loses_no_step(stored):
    def train():
        source = Flaky(RuntimeError("No luck."), 1)
        source.traits = tfinputs.Traits(stored=stored)  # Then read several batches at a time.
        return InputFn(source, batch_size=4, training=True, shuffle=False)

    def firsts(batches):
        found = []
        for _ in range(8):
            with contextlib.suppress(tfinputs.DataError, tf.errors.OpError):
                found.append(int(next(batches)["x"][0]))
        return found

    expected = [(4 * step) ** 2 for step in range(7)]
    assert firsts(train().numpy()) == expected
    assert firsts(iter(train()())) == expected[: 0 if stored else 3]  # And then it fails for good.


def test_an_iterator_knows_its_step_and_its_state_and_closes():
    train = InputFn(numbers(), batch_size=4, training=True, start_step=np.array(2))
    with train.numpy() as batches:
        take(batches, 3)
        assert batches.step == 5
        state, following = batches.state(), next(batches)
    assert next(batches, None) is None
    np.testing.assert_equal(next(train.resume(state).numpy()), following)


def test_a_message_from_inside_the_graph_arrives_as_it_was_written():
    def refuse(batch, seeds):
        with tf.control_dependencies([check(batch["x"][0] > 0, "l'été\\1 has ", batch["x"][1])]):
            return {"x": batch["x"] + 0}

    with pytest.raises(tfinputs.DataError) as caught:
        list(InputFn(numbers(), batch_size=2, training=False, ops=[refuse]).numpy())
    assert str(caught.value) == "l'été\\1 has 1"

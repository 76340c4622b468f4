"""Ops in an InputFn: users' functions, what is pushed down, what is compiled, and many hosts."""

import dataclasses
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import tfinputs
from tests.helpers import ROOT, global_batches, joined, real_rows
from tests.ops.helpers import bilinear, decode, encode, padded, picture, run, strings, traced
from tfinputs import ConfigError, DataError, Feature, InputFn, hashing, ops
from tfinputs.push_down import push_down

equal = np.testing.assert_equal
NUMBERS = tfinputs.Arrays({"x": np.arange(6)})


def evaluated(source, *steps):
    return real_rows(InputFn(source, batch_size=4, training=False, ops=steps))


def test_functions_get_autograph_and_may_capture_tensors_and_tables():
    offset = tf.constant(100, tf.int64)
    keys, values = tf.range(2, dtype=tf.int64), tf.constant(["zero", "one"])
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), "many")

    def collatz(example):
        if example["x"] % 2 == 0:
            return {"x": example["x"] // 2}
        return {"x": 3 * example["x"] + 1}

    def shift(batch, seeds):
        x = batch["x"]
        if tf.reduce_min(x) >= 0:
            x += offset
        return {"x": x, "word": table.lookup(batch["x"])}

    result = evaluated(NUMBERS, ops.ApplyPerExample(collatz), shift)
    equal(result["x"], [100, 104, 101, 110, 102, 116])
    assert result["word"].tolist() == b"zero many one many many many".split()


def test_each_op_gets_seeds_of_its_own_place():
    def bare(batch, seeds):
        return {**batch, "a": seeds}

    steps = [
        ops.Select("x"),
        bare,
        ops.Apply(lambda batch, seeds: {**batch, "b": ops.integers(seeds, 1000)}),
        ops.ApplyPerExample(lambda example, seed: {**example, "c": ops.integers(seed, 1000)}),
    ]
    result, rows = run(steps, {"x": np.zeros(5)}), np.arange(5)
    equal(result["a"], hashing.fold(rows, 1))
    equal(
        [result["b"], result["c"]], [hashing.randint(hashing.fold(rows, p), 1000) for p in (2, 3)]
    )


def test_a_function_per_example_sees_no_padding_and_its_results_are_padded():
    def function(example):
        assert sorted(example) == ["x"]
        return {"twice": tf.concat([example["x"]] * 2, 0), "last": example["x"][-1]}

    result = run([ops.ApplyPerExample(function)], padded(x=[[1, 0], [3]]))
    equal(result, {"twice": [[1, 0, 1, 0], [3, 3, 0, 0]], "_length_twice": [4, 2], "last": [0, 3]})


def test_ops_keep_the_shapes_of_buckets():
    rows = [{"x": np.ones(n, np.int64), "y": np.ones(n, np.int64)} for n in (2, 4, 10)]
    steps = [
        ops.Select("x"),
        ops.Reshape("x", [-1, 2]),
        ops.ApplyPerExample(lambda example: {**example, "sum": tf.reduce_sum(example["x"])}),
    ]
    buckets = tfinputs.Buckets([8, 16])
    test = InputFn(
        tfinputs.Indexable(rows), batch_size=2, training=False, buckets=buckets, ops=steps
    )
    batches = [(b["x"].shape, b["sum"][b["_mask"]].tolist()) for b in test.numpy()]
    assert batches == [((2, 4, 2), [2, 4]), ((1, 8, 2), [10])]


def test_statistics_leave_out_the_padding_of_a_static_shape():
    source = tfinputs.Arrays({"x": [np.ones((2, 1)), np.full((2, 3), 5.0)]})
    found = InputFn(source, ops=[ops.PadOrTrim("x", 4)]).statistics("x")["x"]
    assert (found.mean, found.min, found.count) == (4, 1, 8)


def test_your_own_op_may_stand_down_in_evaluation():
    class Negate:
        def __call__(self, batch, seeds):
            return {"x": -batch["x"]}

        def for_evaluation(self):
            return ops.Select("x")

    equal(run([Negate()], {"x": [1]})["x"], [-1])
    equal(run([Negate()], {"x": [1]}, training=False)["x"], [1])


def forgets(batch, seeds):
    batch["x"] += 1


def halves(batch):
    return {"x": batch["x"][:2]}


def misspells(batch):
    return {"x": batch["y"]}


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (forgets, "forgets returned None. Return a dict"),
        (halves, r"halves failed on a batch of 'x' \(int64 \(4,\)\): TypeError"),
        (ops.Apply(halves), r"Apply\(halves\) returned 'x' with the shape \(2,\).* 4 rows"),
        (ops.Apply(lambda batch: {"x": 1}), r"shape \(\) for a batch of 4 rows"),
        (ops.Apply(lambda batch: {"_mask": batch["x"]}), "reserved"),
        (ops.Apply(lambda batch: {"x": batch}), "returned a dict as 'x'"),
        (ops.ApplyPerExample(misspells), r"(?s)ApplyPerExample\(misspells\) failed.*KeyError.*'y'"),
        (ops.RandomFlip, "RandomFlip is a class"),
        (ops.Rescale("image", 0, 1), "Rescale.*no feature 'image'"),
    ],
)
def test_a_wrong_op_is_named_at_construction(op, message):
    with pytest.raises(ConfigError, match=message):
        InputFn(NUMBERS, batch_size=4, training=True, ops=[op])


def test_an_op_may_return_a_feature_of_unknown_rank():
    def negated(batch):
        return {"x": tf.numpy_function(np.negative, [batch["x"]], tf.int64)}

    equal(evaluated(NUMBERS, ops.Apply(negated))["x"], -np.arange(6))


def test_rows_that_are_lost_at_run_time_are_an_error():
    def drops(batch):
        return {"x": batch["x"][batch["x"] != 2]}

    with pytest.raises(DataError, match="drops.* returned 'x' with 3 rows.*source.filter"):
        evaluated(NUMBERS, ops.Apply(drops))


def write_records(path, rows):
    with tf.io.TFRecordWriter(str(path)) as writer:
        for row in rows:
            example = tf.train.Example()
            for name, value in row.items():
                feature = example.features.feature[name]
                (
                    feature.bytes_list if isinstance(value, bytes) else feature.int64_list
                ).value.append(value)
            writer.write(example.SerializeToString())
    return path


def test_leading_ops_go_to_the_source_and_move_no_seed(tmp_path):
    rows = [{"a": bytes([i, 1]), "b": bytes([i, 2]), "c": i} for i in range(5)]
    source = tfinputs.TFRecords(write_records(tmp_path / "records", rows))
    steps = [ops.Select(["a", "b"]), ops.DecodeRaw("a", "uint8", [2]), ops.RandomNormal("z", [2])]
    steps.append(ops.DecodeRaw("b", "uint8", [2]))
    assert push_down(source, steps)[0].spec == {"a": Feature([2], "uint8"), "b": Feature([], bytes)}
    in_memory = tfinputs.Arrays({n: strings(*(row[n] for row in rows)) for n in "ab"})
    result = evaluated(source, *steps)
    equal(result, evaluated(in_memory, *steps))
    equal(result["a"], [[i, 1] for i in range(5)])
    with pytest.raises(ConfigError, match="DecodeRaw.*no feature 'b'"):
        evaluated(source, ops.Select("a"), steps[-1])
    with pytest.raises(ConfigError, match="Select.*choices are 'a', 'b', 'c'"):
        evaluated(source, ops.Select("d"))


def kernels(steps, batch):
    return [operation.type for operation in traced(steps, batch).graph.get_operations()]


@pytest.mark.parametrize("rows", [1, 64])
def test_only_costly_runs_on_large_fixed_rows_are_compiled_whatever_the_batch_size(rows):
    def compiled(steps, batch):
        return kernels(steps, batch).count("PartitionedCall")

    small, large = ({"x": np.zeros((rows, side, side, 3), np.uint8)} for side in (16, 64))
    costly = [ops.RandomFlip("x"), ops.Normalize("x", [1, 2, 3], 2), ops.Cast("x", "bfloat16")]
    assert (compiled(costly, small), compiled(costly, large)) == (0, 1)
    assert compiled(costly, padded(x=[np.zeros((64, n, 3)) for n in (64, 65)])) == 0
    # No seeds are worked out either.
    assert set(kernels([ops.Rescale("x", -1, 1)], large)) <= {
        *("Placeholder", "Const", "Bitcast", "Dequantize", "Identity")
    }


def test_compiled_ops_give_what_they_give_one_by_one_and_lose_no_check():
    batch = {"x": np.stack([picture(32, 40, seed) for seed in range(6)])}
    steps = [ops.RandomFlip("x"), ops.Rescale("x", -1, 1), ops.Transpose("x", (2, 0, 1))]
    flipped = hashing.uniform(hashing.fold(np.arange(6), 0)) < 0.5
    expected = (
        np.where(flipped[:, None, None, None], batch["x"][:, :, ::-1], batch["x"]) / 127.5 - 1
    )
    np.testing.assert_allclose(run(steps, batch)["x"], expected.transpose(0, 3, 1, 2), atol=2e-7)
    with pytest.raises(DataError, match="which int8 cannot hold"):
        run([steps[0], ops.Cast("x", "int8"), *steps[1:]], batch)


AUGMENT = [
    ops.RandomResizedCrop("x", 35),
    ops.ColorJitter("x", 0.4, 0.4, 0.4, 0.1),
    ops.RandomCrop("x", 33),
    ops.RandomFlip("x"),
    ops.Rescale("x", 0.1, 0.8),
    ops.Normalize("x", [0.4, 0.5, 0.6], [0.21, 0.22, 0.23]),
    ops.AddNoise("x", 0.1),
    ops.RandomNormal("z", [3]),
]


@pytest.mark.slow
def test_augmented_batches_are_identical_on_any_number_of_hosts_and_after_resuming():
    files = strings(*(encode(picture(40 + i, 50 - i, i)) for i in range(5)))
    train = InputFn(tfinputs.Arrays({"x": files}), batch_size=3, training=True, ops=AUGMENT)
    whole = global_batches(train, steps=8)
    resumed = dataclasses.replace(train, start_step=1)
    equal(global_batches(resumed, hosts=3, steps=7), whole[1:])


def test_equal_images_get_crops_that_vary_by_row_epoch_and_host():
    source = tfinputs.Arrays({"x": np.tile(np.arange(90_000).reshape(300, 300), (4, 1, 1))})
    train = InputFn(source, batch_size=4, training=True, ops=[ops.RandomCrop("x", 1)])
    tf.random.set_seed(0)
    crops = joined(global_batches(train, hosts=2, steps=4))["x"]
    tf.random.set_seed(None)
    assert len(np.unique(crops)) == 16
    equal(joined(global_batches(train, steps=4))["x"], crops)


def test_image_ops_work_in_graph_mode_on_batches_of_unknown_size():
    files = strings(*(encode(picture(40 + i, 50 - i, i)) for i in range(3)))
    steps = [ops.DecodeImage("x"), ops.CenterCrop("x", 39), *AUGMENT]
    test = InputFn(tfinputs.Arrays({"x": files}), batch_size=2, training=False, ops=steps)
    with tf.Graph().as_default():
        predicted = joined(list(test.numpy(mode="infer")))
    equal(predicted, real_rows(test))


def test_the_other_ops_work_on_batches_of_unknown_size():
    source = tfinputs.Arrays({"x": strings(b"\1\0", b"\0\1\1\1", b"\1\1"), "y": [0, 5, 9]})
    steps = [
        ops.DecodeRaw("x", "uint8", [-1]),
        ops.Reshape("x", [-1, 2]),
        ops.Apply(lambda batch: {**batch, "x": batch["x"] * 2}),
        ops.ApplyPerExample(lambda example: {**example, "x": example["x"] // 2}),
        ops.PadOrTrim("x", 2, 9),
        ops.CheckRange("x", 0, 1),
        ops.OneHot("x", 2),
        ops.Transpose("x", (1, 0, 2)),
        ops.RandomInteger("z", 1),
        ops.Cast("y", "float32"),
        ops.Rescale("y", 0, 255),
    ]
    test = InputFn(source, batch_size=2, training=False, ops=steps)
    result = joined(list(test.numpy(mode="infer")))
    equal(result["x"][..., 1], [[[1, 0], [0, 0]], [[0, 1], [1, 1]], [[1, 0], [1, 0]]])
    equal([result["_length_x"], result["y"], result["z"]], [[1, 2, 1], [0, 5, 9], [0, 0, 0]])


@pytest.mark.slow
def test_one_imagenet_config_serves_training_and_evaluation(tmp_path, monkeypatch):
    kinds = [("JPEG", "RGB"), ("JPEG", "L"), ("JPEG", "CMYK"), ("PNG", "RGB")]
    files = [encode(picture(60, 80 + 40 * (i % 2), i), *kind) for i, kind in enumerate(kinds)]
    rows = [
        {"image/encoded": file, "image/class/label": 1000 - i, "image/format": b"JPEG"}
        for i, file in enumerate(files)
    ]
    write_records(tmp_path / "train-00000-of-00001", rows)
    write_records(tmp_path / "validation-00000-of-00001", rows[:3])
    monkeypatch.setenv("DATA_DIR", str(tmp_path))
    config, overrides = ROOT / "configs/imagenet.toml", ["input.batch_size=4", "input.tpu=true"]
    features, labels = next(tfinputs.load_config(config, overrides=overrides).numpy())
    assert features["image"].shape == (4, 224, 224, 3) and sorted(labels) == [997, 998, 999, 1000]
    assert np.abs(features["image"]).max() < 2.7
    overrides += [f"source.paths={tmp_path}/validation-*", "input.training=false"]
    ((features, labels),) = tfinputs.load_config(config, overrides=overrides).numpy()
    assert labels[features["_mask"]].tolist() == [1000, 999, 998]
    pixels = features["image"][0] * [58.395, 57.12, 57.375] + [123.675, 116.28, 103.53]
    expected = bilinear(decode(files[0]), 256, 342)[16:240, 59:283]
    np.testing.assert_allclose(pixels, expected, atol=7)


@pytest.mark.slow
def test_checking_ops_leaves_the_devices_to_be_set_up():
    code = """if True:
        import numpy as np, tensorflow as tf, tfinputs
        from tests.ops.test_pipelines import AUGMENT, ops
        steps = [*AUGMENT, ops.Cast("x", "int32"), ops.ApplyPerExample(dict)]
        source = tfinputs.Arrays({"x": np.array([b""], object)})
        tfinputs.InputFn(source, batch_size=2, training=True, ops=steps)
        cpu = tf.config.list_physical_devices("CPU")[0]
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, halves)
        print(len(tf.config.list_logical_devices("CPU")))
    """
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, text=True, capture_output=True)
    assert result.stdout == "2\n", result.stderr

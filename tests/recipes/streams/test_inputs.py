import contextlib
import types

import numpy as np
import pytest
import tensorflow as tf

import tfinputs
from tests.helpers import ROOT, corpus, take
from tests.t2t import made
from tfinputs.recipes import streams
from tfinputs.recipes.streams import preprocessing

DIGITS = "streams_digits"
# Of input and target. The first three agree, and the fourth's input is the longer.
LENGTHS = [(3, 3), (3, 3), (3, 3), (12, 2), (8, 8), (9, 16), (30, 20), (5, 70)]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    records = [made.pair(i, *lengths) for i, lengths in enumerate(LENGTHS)]
    made.write(folder, "toy", "train", records[:3], records[3:])
    made.write(folder, "toy", "dev", records[2:5])
    made.write(folder, "toy", "test", records[:1])
    for split in ("train", "dev"):
        made.write(folder, "lm", split, [{"targets": r["targets"]} for r in records[:5]])
    return folder


def numbers(batches):
    """Returns which digits the real rows are."""
    return [int(n) for batch in batches for n in batch[0][batch.real, 0, 0, 0]]


def as_lists(dataset):
    return [{k: v.tolist() for k, v in example.items()} for example in dataset.as_numpy_iterator()]


@pytest.fixture(scope="module")
def usual(digits):
    return streams.inputs(2, DIGITS, digits, batch_size_per_device=5, eval_batch_size=5)


def test_batches_are_what_is_declared_and_uint8_is_int32(usual):
    assert usual[3:] == ((4, 2, 1), np.int32, (), np.int64)
    images, labels = next(usual.train_stream())
    assert (images.shape, images.dtype, labels.shape) == ((10, 4, 2, 1), np.int32, (10,))
    np.testing.assert_equal(labels, images[:, 0, 0, 0] % 3)


@pytest.fixture(scope="module")
def order(digits):
    """The digits of two epochs of training."""
    return numbers(take(streams.inputs(1, DIGITS, digits, batch_size=10).train_stream(), 20))


def test_training_is_whole_shuffled_epochs(order):
    assert sorted(order[:100]) == sorted(order[100:]) == list(range(100))
    assert sorted(order[:100]) != order[:100] != order[100:]


def test_training_goes_on_in_each_new_generator_and_in_two_at_once(digits, order):
    made = streams.inputs(1, DIGITS, digits, batch_size=10, start_step=2)
    first, unused = made.train_stream(), made.train_stream()
    assert isinstance(first, types.GeneratorType)
    seen = take(first, 3) + take(made.train_stream(), 9) + [next(unused), next(first)]
    first.close()
    assert numbers(seen + take(made.train_stream(), 4)) == order[20:]


def test_training_loses_nothing_when_the_number_of_devices_changes(digits, order):
    later = streams.inputs(DIGITS, digits, batch_size_per_device=5)
    next(later.train_stream(1))  # As trax does, to learn the shapes.
    seen = take(later.train_stream(4), 2) + take(later.train_stream(2), 3)
    assert numbers(seen) == order[:70]


def test_training_goes_on_with_the_batch_that_failed(digits, order):
    failing = {order[25]}

    def fail_once(images):
        if found := failing & set(images[:, 0, 0, 0].tolist()):
            failing.difference_update(found)
            raise OSError("The disk is away.")
        return images

    def flaky(batch):
        images = tf.numpy_function(fail_once, [batch["image"]], tf.uint8)
        return {**batch, "image": tf.ensure_shape(images, batch["image"].shape)}

    made = streams.inputs(1, DIGITS, digits, batch_size=10, ops=[tfinputs.ops.Apply(flaky)])
    seen = take(made.train_stream(), 2)
    with pytest.raises(Exception, match="The disk is away"):
        next(made.train_stream())
    assert numbers(seen + take(made.train_stream(), 2)) == order[:40]


@pytest.mark.parametrize(("devices", "sizes"), [(1, [7, 3]), (2, [6, 4]), (5, [5, 5])])
def test_evaluation_is_once_in_order_with_no_row_to_miscount(digits, devices, sizes):
    batches = list(streams.inputs(devices, DIGITS, digits, eval_batch_size=7).eval_stream())
    assert [len(labels) for _, labels in batches] == sizes
    assert np.concatenate([labels for _, labels in batches]).tolist() == [n % 3 for n in range(10)]
    assert numbers(batches) == list(range(10))
    assert tf.nest.map_structure(len, batches[0]) == (sizes[0], sizes[0])


@pytest.mark.parametrize(
    ("devices", "shards", "rows"), [(4, [None], 12), (1, [(0, 2), (1, 2)], 16)]
)
def test_padding_that_would_pass_for_class_zero_needs_weights(digits, devices, shards, rows):
    def evaluation(shard, **settings):
        made = streams.inputs(devices, DIGITS, digits, eval_batch_size=8, shard=shard, **settings)
        return list(made.eval_stream())

    with pytest.raises(tfinputs.ConfigError, match=f"{rows - 10} rows of padding.*weights=True"):
        evaluation(shards[0])
    batches = [batch for shard in shards for batch in evaluation(shard, weights=True)]
    _, labels, weights = map(np.concatenate, zip(*batches, strict=True))
    assert len(labels) == rows
    assert np.bincount(labels, weights).tolist() == [4, 3, 3]


def test_pad_gives_full_batches_with_the_real_rows_marked(digits):
    batches = list(streams.inputs(1, DIGITS, digits, eval_batch_size=4, pad=True).eval_stream())
    assert batches[-1].real.tolist() == [True, True, False, False]
    assert batches[-1][1].tolist() == [8 % 3, 9 % 3, 0, 0]


def test_the_2020_form_takes_devices_per_stream_and_has_its_own_train_eval_stream(digits):
    later = streams.inputs(DIGITS, digits, "outline", eval_batch_size=60)
    outlines, _ = next(later.train_stream(3))
    assert len(outlines) == 96
    assert outlines.min() > 155
    batches = list(later.train_eval_stream(25))
    assert [len(labels) for _, labels in batches] == [50, 50]
    assert numbers(batches) == list(range(255, 155, -1))
    with pytest.raises(tfinputs.ConfigError, match="100 evaluation examples among 8 devices"):
        later.train_eval_stream(8)


def test_hosts_share_each_epoch_and_resume(digits):
    def host(number, **settings):
        made = streams.inputs(
            1, DIGITS, digits, batch_size=25, shard=(number, 2), pad=True, **settings
        )
        return numbers(take(made.train_stream(), 2))

    first, second = host(0), host(1)
    assert sorted(first + second) == list(range(100))
    assert host(1, start_step=1)[:25] == second[25:]


def test_one_of_several_processes_needs_its_shard(digits, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(tfinputs.ConfigError, match="shard="):
        next(streams.inputs(1, DIGITS, digits).train_stream())
    made = streams.inputs(1, DIGITS, digits, shard=(1, 2), weights=True)
    assert len(numbers(take(made.train_stream(), 1))) == 32
    train = streams.train_and_eval_dataset(DIGITS, digits)[0]
    with pytest.raises(tfinputs.ConfigError, match="shard="):
        streams.shuffle_and_batch_data(train, ["label"], None, True, 1)
    batches = streams.shuffle_and_batch_data(train, ["label"], None, True, 1, shard=(1, 2))
    assert len(next(iter(batches))[1]) == 32


def test_switches_for_order_repeating_and_weights(digits):
    chosen = streams.inputs(
        n_devices=1,
        dataset_name=DIGITS,
        data_dir=digits,
        train_shuffle_files=False,
        eval_shuffle_files=True,
        repeat_eval=True,
        weights=True,
    )
    assert numbers(take(chosen.train_stream(), 1)) == list(range(32))
    first, again = take(chosen.eval_stream(), 2)
    assert sorted(numbers([first])) == list(range(10)) != numbers([first]) == numbers([again])
    assert first[2].tolist() == [1.0] * 10


def test_a_target_loses_its_last_axis_of_one_and_chunks_go_by_their_own_lengths(digits):
    chunked = streams.inputs(1, DIGITS, digits, n_chunks=2, target_name="outline", batch_size=3)
    assert chunked.input_shape == ((2, 2, 1), (2, 2, 1))
    assert chunked.target_shape == ((2, 2), (2, 2))
    assert chunked.input_dtype == chunked.target_dtype == (np.int32, np.int32)
    _, outlines = next(chunked.train_stream())
    assert [(part.shape, part.dtype) for part in outlines] == [((3, 2, 2), np.int32)] * 2


@pytest.mark.slow
def test_graph_mode_gives_the_same_batches(text):
    def first_batches():
        made = streams.inputs(1, "t2t_toy", text, batch_size=2)
        return [tuple(batch) for batch in take(made.train_stream(), 3) + list(made.eval_stream())]

    with tf.Graph().as_default():
        in_graph = first_batches()
        dev = streams.train_and_eval_dataset("t2t_lm", text)[1]
        example = tf.compat.v1.data.make_one_shot_iterator(dev).get_next()
        with tf.compat.v1.Session() as session:
            assert session.run(example)["targets"].tolist() == [502, 502, 1]
    np.testing.assert_equal(in_graph, first_batches())


def test_evaluation_is_validation_before_test_and_info_describes_the_features(digits):
    train, held, info, keys = streams.train_and_eval_dataset(f"{DIGITS}/full", digits)
    assert (len(train), len(held), keys) == (4, 3, (["image"], ["label"]))
    assert info["label"] == ((), 3, np.int64)
    assert info["image"] == ((4, 2, 1), None, np.uint8)


def test_the_holdout_is_exact_and_the_switches_choose_the_order(digits):
    def order(**arguments):
        splits = streams.train_and_eval_dataset(DIGITS, digits, 0.29, **arguments)[:2]
        return [[example["image"][0][0][0] for example in as_lists(split)] for split in splits]

    train, held = order()
    assert sorted(train) == list(range(71)) != train
    assert held == list(range(71, 100))
    train, held = order(train_shuffle_files=False, eval_shuffle_files=True)
    assert train == list(range(71))
    assert sorted(held) == list(range(71, 100)) != held


def test_a_problem_is_evaluated_on_dev_and_its_text_is_variable(text):
    _, dev, info, keys = streams.train_and_eval_dataset("t2t_toy", text)
    assert as_lists(dev) == [made.pair(i, *LENGTHS[i]) for i in (2, 3, 4)]
    assert keys == (["inputs"], ["targets"])
    assert info == {"inputs": ((None,), 10, np.int64), "targets": ((None,), 510, np.int64)}


def test_without_inputs_the_targets_are_both(text):
    model = streams.inputs(4, "t2t_lm", text, buckets=([9], [4, 1]), weights=True)
    _, (inputs, targets, weights) = model.eval_stream()
    assert inputs[0].tolist() == targets[0].tolist() == [506] * 7 + [1]
    assert not targets[1:].any()
    assert weights.sum(axis=1).tolist() == [8, 0, 0, 0]
    assert next(model.eval_stream())[2].sum(axis=1).tolist() == [3, 3, 3, 2]


@pytest.mark.parametrize(
    ("stream", "devices", "settings", "lengths", "sizes"),
    [
        ("train", 1, {}, [8, 16, 32, 64, 128, 256, 512], [128, 64, 32, 16, 8, 4, 2]),
        ("eval", 1, {}, [8, 16, 32, 64, 128, 256, 1024], [128, 64, 32, 16, 8, 4, 1]),
        ("train", 3, {"batch_size": 20}, [8, 16, 32, 64, 128, 256, 512], [72, 36, 18, 9, 3, 3, 3]),
        ("eval", 2, {"max_eval_length": 20, "eval_batch_size": 80}, [8, 16, 20], [320, 160, 4]),
        ("train", 2, {"buckets": ([11, 71], [5, 1, 1])}, [10, 70], [4, 2]),
    ],
)
def test_bucket_lengths_and_batch_sizes(text, stream, devices, settings, lengths, sizes):
    buckets = streams.input_fn(
        "t2t_toy",
        data_dir=text,
        stream=stream,
        n_devices=devices,
        settings=streams.Settings(**settings),
    ).buckets
    assert (list(buckets.lengths), list(buckets.batch_sizes)) == (lengths, sizes)


def test_a_row_goes_in_the_first_bucket_that_holds_its_input_and_its_target(text):
    chunked = streams.inputs(1, "t2t_toy", text, n_chunks=4, eval_batch_size=4)
    assert chunked.input_shape == chunked.target_shape == ((None,),) * 4
    padded_to = {}
    for batch in chunked.train_eval_stream():
        assert len(batch[0]) == len(batch[1]) == 4
        inputs, targets = (np.concatenate(chunks, axis=1)[batch.real] for chunks in batch)
        for row, target in zip(inputs, targets, strict=True):
            number = row[0] - 2
            assert np.trim_zeros(target).tolist() == made.pair(number, *LENGTHS[number])["targets"]
            padded_to[number] = len(row), len(target)
    assert [padded_to[i] for i in range(8)] == [(n, n) for n in (8, 8, 8, 16, 8, 16, 32, 128)]


def test_a_row_beyond_the_last_bucket_is_an_error_or_is_dropped_with_a_count(text, caplog):
    with pytest.raises(tfinputs.DataError, match="1 of the 8 examples .* longer than"):
        streams.inputs(1, "t2t_toy", text, bucket_length=4)
    dropping = streams.inputs(1, "t2t_toy", text, buckets=([33], [7, 1]), overlong="drop")
    assert "1 of the 8 examples" in caplog.text
    assert sorted(next(dropping.train_stream())[0][:, 0]) == list(range(2, 9))


def test_fixed_targets_give_plain_batches_padded_to_the_longest_row(tmp_path):
    records = [{"inputs": [5] * n + [1], "targets": [n % 2]} for n in (1, 4, 2)]
    for split in ("train", "dev"):
        made.write(tmp_path, "mood", split, records)
    moods = streams.inputs(1, "t2t_mood", tmp_path, eval_batch_size=2)
    assert (moods.input_shape, moods.target_shape) == ((None,), ())
    (first, labels), (second, _) = moods.eval_stream()
    assert (first.tolist(), labels.tolist()) == ([[5, 1, 0, 0, 0], [5, 5, 5, 5, 1]], [1, 0])
    assert second.shape == (1, 3)


def test_bair_is_one_sequence_with_a_mask_that_is_chunked_too(tmp_path):
    name = "video_bair_robot_pushing"
    frames = made.frames(30, 30, 30, size=64)
    for split in ("train", "dev"):
        made.write(tmp_path, name, split, frames[:40], frames[40:])
    info = streams.train_and_eval_dataset(f"t2t_{name}", tmp_path)[2]
    assert info["inputs"] == ((1, 64, 64, 3), 256, np.uint8)
    assert info["targets"] == ((15, 64, 64, 3), 256, np.uint8)
    settings = {"preprocess_fun": streams.bair_robot_pushing_preprocess, "eval_batch_size": 4}
    bair = streams.inputs(2, f"t2t_{name}", tmp_path, n_chunks=2, **settings)
    assert bair.input_shape == bair.target_shape == ((196608 // 2,),) * 2
    (batch,) = bair.eval_stream()
    inputs, targets, mask = (np.concatenate([a, b], axis=1) for a, b in batch)
    assert (inputs.dtype, targets.dtype, mask.dtype) == (np.int32, np.int32, np.float32)
    expected = np.repeat(40 * np.arange(3)[:, None] + np.arange(16), 12288, axis=1)
    np.testing.assert_equal([inputs[:3], targets[:3]], [expected, expected])
    np.testing.assert_equal(mask[:3], np.tile(np.arange(196608) >= 12288, (3, 1)))
    assert not mask[3].any()
    hparams = types.SimpleNamespace()
    streams.bair_robot_pushing_hparams(hparams)
    assert tuple(vars(hparams).values()) == streams.bair_robot_pushing_hparams() == (1, 15)


def test_a_video_that_is_too_short_is_an_error_or_is_skipped(tmp_path):
    for split in ("train", "dev"):
        made.write(tmp_path, "video_toy", split, made.frames(3, 2, 4))
    arguments = {
        "dataset_name": "t2t_video_toy",
        "data_dir": tmp_path,
        "video_num_target_frames": 2,
    }
    with pytest.raises(tfinputs.Error, match="too_short"):
        streams.inputs(1, **arguments)
    ((first_frames, _),) = streams.inputs(1, **arguments, too_short="skip").eval_stream()
    assert first_frames[:, 0, 0, 0, 0].tolist() == [0, 80]
    assert len(streams.train_and_eval_dataset(**arguments, too_short="skip")[0]) == 2


def test_mnist_is_standardised_as_its_problem_does(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (28, 28, 1), np.uint8)
    for split in ("train", "dev"):
        made.write(tmp_path, "image_mnist", split, [made.image(pixels, 7)])
    _, dev, info, _ = streams.train_and_eval_dataset("t2t_image_mnist", tmp_path)
    assert info["targets"] == ((1,), 10, np.int64)
    (example,) = dev.as_numpy_iterator()
    np.testing.assert_allclose(
        example["inputs"], (pixels - pixels.mean()) / pixels.std(), atol=1e-5
    )


@pytest.mark.slow
def test_an_image_problem_that_only_its_code_explains_needs_standardize(tmp_path):
    images = [np.arange(n * 6, dtype=np.uint8).reshape(n, 6, 1) ** 2 for n in (2, 5)]
    for split in ("train", "dev"):
        made.write(tmp_path, "image_own", split, [made.image(pixels, 1) for pixels in images])

    def first_image(**settings):
        inputs, _ = next(streams.inputs(1, "t2t_image_own", tmp_path, **settings).eval_stream())
        return inputs[0]

    with pytest.raises(tfinputs.ConfigError, match="standardize=True"):
        first_image()
    np.testing.assert_equal(first_image(standardize=False)[:2], images[0])
    own = [tfinputs.ops.Rescale("inputs", 0.0, 510.0)]
    np.testing.assert_allclose(first_image(ops=own)[:2], 2.0 * images[0], rtol=1e-6)
    # The smaller image is padded to the larger, which must not shift its mean.
    expected = np.pad((images[0] - images[0].mean()) / images[0].std(), [(0, 3), (0, 0), (0, 0)])
    np.testing.assert_allclose(first_image(standardize=True), expected, atol=1e-5)


def join_short_pairs(dataset, training, shapes):
    def join(features, targets):
        both = tf.concat([features["inputs"], targets], 0)
        mask = tf.concat([tf.zeros_like(features["inputs"]), tf.ones_like(targets)], 0)
        return {"inputs": both, "mask": mask}, both

    if training:
        dataset = dataset.filter(lambda _, targets: tf.size(targets) < 3)
    return dataset.map(join, num_parallel_calls=2), shapes


@pytest.mark.slow
def test_a_preprocess_fun_maps_and_filters_before_the_buckets(text):
    joined = streams.inputs(1, "t2t_toy", text, preprocess_fun=join_short_pairs, batch_size=1)
    inputs, targets, mask = next(joined.train_stream())
    assert inputs.tolist() == targets.tolist() == [[5] * 11 + [1, 505, 1, 0, 0]] * 2
    assert mask[0].tolist() == [0] * 12 + [1, 1, 0, 0]
    shapes = [(batch[0].shape[1], batch.real.sum()) for batch in joined.eval_stream()]
    assert shapes == [(8, 1), (16, 2)]


def translate_by_table(dataset, training, shapes):
    keys = tf.constant([504, 505, 1], tf.int64)
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, keys * 10), 0)
    least = tf.constant(10, tf.int64)
    dataset = dataset.map(lambda features, targets: (features, table.lookup(targets)))
    return dataset.filter(lambda _, targets: targets[0] >= least), shapes


@pytest.mark.parametrize("context", [contextlib.nullcontext, lambda: tf.Graph().as_default()])
@pytest.mark.slow
def test_a_preprocess_fun_may_build_tables_and_constants(text, context):
    with context():
        made = streams.inputs(1, "t2t_toy", text, preprocess_fun=translate_by_table)
        found = [np.trim_zeros(row).tolist() for batch in made.eval_stream() for row in batch[1]]
    assert found == [[5040, 5040, 10], [5050, 10]]


@pytest.mark.parametrize(
    "step",
    [
        lambda data: data.map(lambda x, y: (x, tf.random.shuffle(y))),
        lambda data: data.filter(lambda x, y: tf.random.uniform([]) < 0.9),
    ],
)
def test_a_preprocess_fun_that_hosts_could_not_repeat_is_refused(text, step):
    with pytest.raises(tfinputs.ConfigError, match="preprocess_fun.*ops="):
        streams.inputs(1, "t2t_toy", text, preprocess_fun=lambda d, _, shapes: (step(d), shapes))


def unchanged(dataset, training, shapes):
    return dataset, shapes


def test_preprocessing_keeps_weights_partitions_and_the_check_for_cut_files(tmp_path):
    def preprocessed(source):
        return preprocessing.preprocessed(source, unchanged, True, "y", "y")

    source = tfinputs.Arrays({"y": [0] * 18 + [1, 1], "row": np.arange(20)})
    balanced = tfinputs.InputFn(preprocessed(source.balance("y")), batch_size=40, training=True)
    assert next(balanced.numpy())["y"].sum() == 20
    sides = preprocessed(source.select(list(range(10)) * 2)).partition(0.5)
    assert not set.intersection(*({int(example["row"]) for example in side} for side in sides))

    (shard,) = made.write(tmp_path, "cut", "train", [{"y": [n]} for n in range(9)]).iterdir()
    shard.write_bytes(shard.read_bytes()[:-3])
    cut = tfinputs.TFRecords(shard, features={"y": tfinputs.Feature((), "int64")})
    with pytest.raises(tfinputs.DamageError, match=shard.name):
        tfinputs.InputFn(preprocessed(cut), batch_size=2, training=True)


def test_shuffle_and_batch_data_gives_no_row_to_miscount():
    source = tfinputs.Arrays({"y": np.arange(1, 7), "x": np.zeros(6)})

    def targets(data, devices, **settings):
        batches = streams.shuffle_and_batch_data(
            data, ["y"], None, False, devices, eval_batch_size=4, **settings
        )
        return [target.tolist() for _, target in batches.as_numpy_iterator()]

    assert targets(source, 1) == targets(source, 2) == [[1, 2, 3, 4], [5, 6]]
    with pytest.raises(tfinputs.ConfigError, match="2 rows of padding.*pad=True"):
        targets(source, 4)
    assert targets(source, 4, pad=True) == [[1, 2, 3, 4], [5, 6, 0, 0]]
    weighted = source.map(lambda example: {**example, "mask": [1.0, 2.0]})
    *_, (last, _) = streams.shuffle_and_batch_data(weighted, ["y"], None, False, 4)
    assert last["mask"].numpy().tolist() == [[1, 2]] * 6 + [[0, 0]] * 2


def test_shuffle_and_batch_data_never_ignores_a_holdout(digits):
    def batches(held_out_before):
        train = streams.train_and_eval_dataset(DIGITS, digits, held_out_before)[0]
        return streams.shuffle_and_batch_data(
            train, ["label"], None, True, 5, eval_holdout_size=0.2
        )

    with pytest.raises(tfinputs.ConfigError, match="nothing would be held out"):
        batches(0)
    features, _ = next(batches(0.2).as_numpy_iterator())
    assert sorted(features["image"][:, 0, 0, 0]) == sorted(2 * list(range(80)))


def test_shuffle_and_batch_data_takes_what_train_and_eval_dataset_gives(text):
    _, dev, info, (_, target_names) = streams.train_and_eval_dataset("t2t_lm", text)
    batches = streams.shuffle_and_batch_data(
        dev, target_names, info, False, 2, buckets=([9], [2, 1]), shard=(1, 2)
    )
    (features, targets), (last, _) = batches.as_numpy_iterator()
    assert targets[:, 0].tolist() == features["targets"][:, 0].tolist() == [504, 505]
    assert not last["_mask"].any()
    with pytest.raises(tfinputs.ConfigError, match="Move any map or filter"):
        streams.shuffle_and_batch_data(dev.take(1), target_names, info, False, 2)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        (DIGITS, {"n_chunks": 3}, "does not divide the length 4 of 'image'"),
        (DIGITS, {"n_chunks": 2}, "'label' is one value for each example"),
        ("t2t_toy", {"n_chunks": 16}, "does not divide the length 8 of 'inputs'"),
        (f"{DIGITS}/bare", {}, "no 'validation' or 'test' split.*eval_holdout_size"),
        (f"{DIGITS}/bare", {"eval_holdout_size": 0.5}, "Give input_name and target_name"),
        (DIGITS, {"eval_holdout_size": 0.001}, "leaves one side empty"),
        (DIGITS, {"eval_holdout_size": 10}, "give a fraction"),
        ("t2t_toy", {"standardize": True}, "whose inputs are images"),
        (DIGITS, {"input_name": "imag"}, "Did you mean 'image'"),
        (DIGITS, {"bucket_lenght": 8}, "Did you mean 'bucket_length'"),
        (DIGITS, {"buckets": ([8], [4])}, "one more batch size"),
        (DIGITS, {"preprocess_fun": lambda d, t, s: (d.repeat(), s)}, "uses dataset.repeat"),
        (DIGITS, {"preprocess_fun": lambda d, t, s: d}, r"must return \(dataset, shapes\)"),
        ("streams_digts", {}, "Did you mean 'streams_digits'"),
        ("t2t_toi", {}, "Did you mean 'toy'"),
    ],
)
def test_bad_input_is_refused_at_once(digits, text, name, arguments, message):
    with pytest.raises(tfinputs.Error, match=message):
        streams.inputs(1, name, text if name.startswith("t2t_") else digits, **arguments)


def test_real_translation_data_is_delivered_whole():
    name = "translate_ende_wmt32k"
    folder = corpus(f"t2t/{name}")
    assert streams.train_and_eval_dataset(f"t2t_{name}", folder)[2]["inputs"].n_classes == 33288
    batches = streams.inputs(2, f"t2t_{name}", folder).eval_stream()
    got = [np.trim_zeros(row).tolist() for batch in batches for row in batch[1][batch.real]]
    stored = tfinputs.T2T(name, data_dir=folder, split="dev")
    assert sorted(got) == sorted(example["targets"].tolist() for example in stored)


def test_the_streams_config(text):
    overrides = ["recipe.dataset_name=t2t_toy", f"recipe.data_dir={text}"]
    train = tfinputs.load_config(ROOT / "configs" / "streams.toml", overrides=overrides)
    for batch in take(train.numpy(), 4):
        assert batch["inputs"].shape == batch["targets"].shape
        assert batch["inputs"].size == 256 * 32


def test_the_packed_translation_config(text):
    overrides = ["source.problem=toy", f"source.data_dir={text}"]
    train = tfinputs.load_config(ROOT / "configs" / "t2t_packed.toml", overrides=overrides)
    batch = next(train.numpy())
    assert batch["targets_segment_ids"].shape == (64, 256)
    assert np.count_nonzero(batch["targets"][0]) == sum(target for _, target in LENGTHS)

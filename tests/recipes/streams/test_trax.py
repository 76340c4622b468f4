"""What programs that were written for trax call, beside `inputs`."""

import functools

import gin
import numpy as np
import pytest
import tensorflow as tf

import tfinputs
from tests.helpers import take
from tests.t2t import made
from tfinputs.recipes import streams

VARYING = ({"inputs": [None]}, [None])


def pairs(*lengths):
    """Returns examples of these lengths of input and target. All ids of number i are i + 1."""
    ids = [
        tf.ragged.constant([[i + 1] * pair[side] for i, pair in enumerate(lengths)])
        for side in (0, 1)
    ]
    return tf.data.Dataset.range(len(lengths)).map(
        tf.autograph.experimental.do_not_convert(lambda i: ({"inputs": ids[0][i]}, ids[1][i]))
    )


@pytest.fixture(autouse=True)
def no_bindings():
    yield
    gin.clear_config()


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    for split in ("train", "dev"):
        made.write(folder, "toy", split, [made.pair(i, 2, 2 + i) for i in range(4)])
    return folder


def test_batch_fn_buckets_by_the_longer_of_input_and_target():
    def batches(*arguments, **settings):
        dataset = pairs((1, 1), (4, 1), (2, 2), (1, 3), (1, 9))
        found = streams.batch_fn(dataset, False, VARYING, *arguments, **settings)
        return [(x.shape, y[:, 0].tolist()) for x, y in streams.dataset_to_stream(found, "inputs")]

    settings = {"buckets": ([3, 5], [5, 2, 1]), "overlong": "drop"}
    assert batches(2, **settings) == [((2, 4), [2, 4]), ((2, 2), [1, 3])]
    assert batches(["targets"], 2, **settings) == batches(n_devices=2, **settings)
    assert batches(1, 32, None, 2) == [((4, 8), [1, 2, 3, 4]), ((1, 16), [5])]
    with pytest.raises(tfinputs.ConfigError, match="Did you mean 'batch_size'"):
        batches(1, batchsize=2)


def test_fixed_shapes_give_plain_batches_and_streams_of_int32_also_in_graph_mode():
    images, labels = np.arange(5, dtype=np.uint8), np.arange(5)[:, None]
    rows = tf.data.Dataset.from_tensor_slices(({"x": images, "mask": labels * 0.5}, labels))
    batches = streams.batch_fn(rows, True, ({"x": [], "mask": [1]}, [1]), 2, batch_size=3)
    with tf.Graph().as_default():
        found = sorted(streams.dataset_to_stream(batches, "x"), key=lambda batch: batch[0][0])
    assert [[x.tolist() for x in batch] for batch in found[1:]] == [
        [[2, 3], [2, 3], [1, 1.5]],
        [[4], [4], [2]],
    ]
    assert found[0][0].dtype == np.int32


@pytest.mark.parametrize(
    "function, arguments, expected",
    [
        (streams.no_preprocess, {}, [[1], [2, 2, 2], [3]]),
        (streams.lm1b_preprocess, {"max_target_length": 2}, [[1], [3]]),
        (streams.lm1b_preprocess, {"max_eval_target_length": 2}, [[1], [2, 2, 2], [3]]),
        (streams.wmt_preprocess, {"max_length": 2}, [[1]]),
        (streams.wmt_concat_preprocess, {"max_length": 2}, [[1, 1, 0, 1]]),
        (streams.concat_preprocess, {"pad_symbol": 9}, [[9, 1, 1, 9, 1]]),
    ],
)
def test_the_preprocessing_functions(function, arguments, expected):
    dataset, _ = function(pairs((2, 1), (1, 3), (3, 1)), True, VARYING, **arguments)
    found = list(dataset.as_numpy_iterator())[: 1 if function is streams.concat_preprocess else 3]
    assert [target.tolist() for _, target in found] == expected
    if function is streams.wmt_concat_preprocess:
        assert found[0][0]["mask"].tolist() == [0, 0, 0, 1]


def test_c4_by_gin_as_trax_configures_it():
    gin.parse_config(
        """
        shuffle_and_batch_data.preprocess_fun = @c4_preprocess
        c4_preprocess.max_target_length = 3
        batch_fn.buckets = ([4], [2, 1])
        """
    )
    source = tfinputs.Arrays({"text": ["é€", "too long", "abc"]})
    [(features, target)] = streams.shuffle_and_batch_data(source, ["text"], None, False, 1)
    assert target.numpy().tolist() == [[233, 8364, 0], [97, 98, 99]]
    np.testing.assert_equal(features["inputs"].numpy(), target.numpy())


def test_gin_gives_what_a_call_leaves_out(digits):
    gin.bind_parameter("inputs.dataset_name", "streams_digits")
    gin.bind_parameter("inputs.data_dir", str(digits))
    gin.bind_parameter("batch_fn.batch_size_per_device", 3)
    gin.bind_parameter("batch_fn.eval_batch_size", 3)
    gin.bind_parameter("train_and_eval_dataset.eval_holdout_size", 0.05)
    data = streams.inputs(eval_batch_size=4)
    assert len(next(data.train_stream(1))[0]) == 3
    assert [batch[0][:, 0, 0, 0].tolist() for batch in data.eval_stream(1)] == [
        [95, 96, 97, 98],
        [99],
    ]


def test_a_restarted_trainer_names_its_step(digits):
    data = streams.inputs("streams_digits", digits, batch_size=4, start_step=2)
    whole = [batch[0] for batch in take(data.train_stream(1, start_step=0), 5)]
    np.testing.assert_equal(next(data.train_stream(1, start_step=3))[0], whole[3])
    np.testing.assert_equal(next(data.train_stream(1))[0], whole[4])


def test_the_later_inputs_class_peeks_at_a_batch():
    def stream(value):
        return lambda n_devices: iter([(np.zeros((2, 3)), np.full(2, value), np.ones((2, 7)))])

    data = streams.Inputs(stream(1), stream(2))
    assert data[3:] == ((3,), np.float64, (), np.int64)
    assert [next(each(1))[1][0] for each in data[:3]] == [1, 1, 2]


def test_a_state_notices_another_preprocess_fun(text):
    def train(function, **arguments):
        settings = streams.Settings(preprocess_fun=functools.partial(function, **arguments))
        return streams.input_fn("t2t_toy", data_dir=text, settings=settings)

    state = train(streams.concat_preprocess).state(3)
    assert train(streams.concat_preprocess, pad_symbol=0).resume(state).start_step == 3
    with pytest.raises(tfinputs.ConfigError, match="what preprocess_fun gives"):
        train(streams.concat_preprocess, pad_symbol=1).resume(state)


def test_a_mixture_keeps_its_schedule_under_a_preprocess_fun():
    sources = [tfinputs.Arrays({"image": [n] * 8, "label": [n] * 8}) for n in (0, 1)]
    mixed = tfinputs.Mixture(sources, weights={0: [1, 0], 8: [0, 1]})
    function = streams.cifar10_no_augmentation_preprocess
    batches = streams.shuffle_and_batch_data(
        mixed, ["label"], None, True, 1, 9, function, batch_size=4
    )
    found = take(batches.as_numpy_iterator(), 3)
    assert [labels.tolist() for _, labels in found] == [[0] * 4, [0] * 4, [1] * 4]
    assert found[2][0]["image"][0] == pytest.approx(1 / 255)

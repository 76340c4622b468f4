"""Keras's `evaluate` and `predict` give on `keras()` what they give on the plain arrays."""

import dataclasses

import keras
import numpy as np
import pytest

import tfinputs
from tests.jobs.support import write_shards
from tfinputs import Arrays, Buckets, ConfigError, InputFn, ops

RNG = np.random.default_rng(0)
X = RNG.normal(size=(10, 3, 3, 2)).astype(np.float32)
LABELS = {
    "kind": RNG.integers(3, size=10),
    "pixels": RNG.integers(3, size=(10, 3, 3)),
    "picture": RNG.integers(2, size=(10, 3, 3, 2)).astype(np.float32),
}
# Tracing a step takes longer than running these few. Some tests, and all on JAX, do trace.
EAGER = {"run_eagerly": keras.backend.backend() == "tensorflow"}
SPARSE = "sparse_categorical_crossentropy"
FIVE = Arrays({"x": np.arange(1.0, 6.0, dtype=np.float32)[:, None], "y": np.zeros((5, 1), "f4")})


def identity(loss="mse", *layers, **options):
    """Returns a model whose mean squared error on FIVE is 11, and mean absolute error 3."""
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((1,)), dense, *layers])
    model.compile(keras.optimizers.SGD(0.01), loss, **options)
    return model


def evaluation(source=FIVE, batch_size=4, label="y", **options):
    return InputFn(source, batch_size=batch_size, training=False, label=label, **options)


def three_outputs(argument):
    image, layers = keras.Input(X.shape[1:]), keras.layers
    outputs = {
        "kind": layers.Dense(3, "softmax", name="kind")(layers.Flatten()(image)),
        "pixels": layers.Dense(3, "softmax", name="pixels")(image),
        "picture": layers.Dense(2, "sigmoid", name="picture")(image),
    }
    metrics = {"kind": ["accuracy"], "pixels": ["accuracy"], "picture": [keras.metrics.Precision()]}
    model = keras.Model(image, outputs)
    model.compile(
        "sgd", {"kind": SPARSE, "pixels": SPARSE, "picture": "bce"}, **{argument: metrics}, **EAGER
    )
    return model


@pytest.mark.parametrize("pad", [None, True])
def test_labels_of_any_rank_and_several_outputs_score_as_on_arrays(pad):
    model = three_outputs("weighted_metrics" if pad else "metrics")
    test = evaluation(Arrays({"x": X, **LABELS}), label=list(LABELS), pad=pad)
    scores = model.evaluate(test.keras(model=model), verbose=0, return_dict=True)
    rows = 10 if pad else 4  # Keras 3 averages each output's loss over batches, short or not.
    expected = model.evaluate(X, LABELS, batch_size=rows, verbose=0, return_dict=True)
    assert scores == pytest.approx(expected, rel=1e-5)


def test_a_padded_iou_is_that_of_the_arrays():
    model = keras.Sequential([keras.Input(X.shape[1:]), keras.layers.Dense(3, "softmax")])
    model.compile("sgd", SPARSE, weighted_metrics=[keras.metrics.MeanIoU(3, sparse_y_pred=False)])
    test = evaluation(Arrays({"x": X, "y": LABELS["pixels"]}), pad=True)
    scores = model.evaluate(test.keras(model=model), verbose=0)
    assert scores == pytest.approx(model.evaluate(X, LABELS["pixels"], verbose=0), rel=1e-5)


def test_one_dataset_serves_evaluate_predict_and_validation():
    model, test = identity(metrics=["mae"], **EAGER), evaluation().keras()
    assert len(test) == 2
    assert model.evaluate(test, verbose=0) == pytest.approx([11, 3])
    for dataset in (test, evaluation(pad=True).keras(mode="infer")):
        assert model.predict(dataset, verbose=0).ravel().tolist() == [1, 2, 3, 4, 5]
    zeros = np.zeros((1, 1))  # Which teach it nothing.
    history = model.fit(zeros, zeros, epochs=2, validation_data=test, verbose=0).history
    assert history["val_mae"] == pytest.approx([3, 3])


def test_padding_rows_need_a_model_and_never_reach_predict():
    model, test = identity(weighted_metrics=["mae"]), evaluation(pad=True)
    with pytest.raises(ConfigError, match=r"3 padding rows.*model=model"):
        test.keras()
    dataset = test.keras(model=model)
    with pytest.raises(ConfigError, match="Give steps=2"):
        model.evaluate(dataset, steps=1, verbose=0)
    with pytest.raises(ConfigError, match="mode='infer'"):
        model.predict(dataset, verbose=0)
    with pytest.raises(Exception, match="mode='infer'"):  # Wrapped, it fails inside TensorFlow.
        model.predict(dataset.prefetch(1), verbose=0)
    assert model.get_weights()[0].item() == 1
    model.compile("sgd", "mse", metrics=["mae"])
    with pytest.raises(ConfigError, match="weighted_metrics="):
        model.evaluate(dataset, verbose=0)
    whole = evaluation(batch_size=5, pad=True).keras()
    assert model.evaluate(whole, verbose=0) == pytest.approx([11, 3])


def batch_mean(labels, outputs):
    return ((labels - outputs) ** 2)[0, 0]


class Rows(keras.metrics.Sum):
    def update_state(self, labels, outputs, sample_weight=None):
        super().update_state(0 * labels + 1)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: identity(metrics=["mae"]), "would count"),
        (lambda: identity(weighted_metrics=[keras.metrics.TruePositives()]), "on a count"),
        (lambda: identity(weighted_metrics=["FalsePositives"]), "on a count"),
        (lambda: identity(weighted_metrics=[Rows()]), "update_state of its own"),
        (lambda: identity(weighted_metrics=[batch_mean]), "one number"),
        (lambda: identity(batch_mean), "one number"),
        (lambda: identity(keras.losses.MeanSquaredError(reduction="sum")), "reduction='sum'"),
        (lambda: identity("mse", keras.layers.ActivityRegularization(l2=1)), "adds a loss"),
    ],
)
def test_what_padding_rows_would_spoil_is_refused(make, reason):
    with pytest.raises(ConfigError, match=reason):
        evaluation(pad=True).keras(model=make())


@pytest.mark.parametrize(("pad", "batch_size"), [(None, 1), (None, 4), (True, 2)])
def test_skipping_scores_the_sound_rows_and_predicts_nothing(tmp_path, pad, batch_size):
    pattern = write_shards(tmp_path, [4])
    contents = bytearray((tmp_path / "data-0.tfrecord").read_bytes())
    contents[len(contents) // 2 - 6] ^= 0xFF  # In the record of id 1.
    (tmp_path / "data-0.tfrecord").write_bytes(contents)

    def pair(batch):
        return {"x": batch["id"][:, None], "y": 0 * batch["id"]}

    options = {"pad": pad, "on_error": "skip", "ops": [ops.Cast("id", "float32"), ops.Apply(pair)]}
    test, model = evaluation(tfinputs.TFRecords(pattern), batch_size, **options), identity(**EAGER)
    assert model.evaluate(test.keras(model=model), verbose=0) == pytest.approx((0 + 4 + 9) / 3)
    for mode in (None, "infer"):
        with pytest.raises(ConfigError, match="on_error"):
            model.predict(test.keras(model=model, mode=mode), verbose=0)


ROWS = [
    {"ids": np.arange(1, size + 1), "tags": np.arange(size) % 2, "y": np.float32(size % 3)}
    for size in (1, 5, 2, 3, 6, 1, 2)
]
TAGGED = tfinputs.Indexable(
    ROWS,
    features={
        "ids": tfinputs.Feature((None,), "int64"),
        "tags": tfinputs.Feature((None,), "int64"),
        "y": tfinputs.Feature((), "float32"),
    },
)


@pytest.mark.parametrize("pad", [None, True])
def test_with_buckets_the_loss_is_that_over_all_examples(pad):
    count = ops.Apply(lambda batch: {**batch, "x": batch["_length_ids"][:, None]})
    buckets = Buckets([2, 6], batch_sizes=[3, 2])
    test = evaluation(TAGGED, None, buckets=buckets, pad=pad, ops=[count, ops.Cast("x", "float32")])
    model, expected = (
        identity(**EAGER),
        np.mean([(len(row["ids"]) - row["y"]) ** 2 for row in ROWS]),
    )
    assert model.evaluate(test.keras("x", model=model), verbose=0) == pytest.approx(expected)


def tagger(loss=SPARSE, mask_zero=False):
    embedding = keras.layers.Embedding(7, 4, mask_zero=mask_zero)
    model = keras.Sequential([keras.Input((None,)), embedding, keras.layers.Dense(7, "softmax")])
    model.compile("sgd", loss, **EAGER)
    return model


def test_the_padding_of_a_label_is_never_class_zero():
    test = evaluation(TAGGED, 7, "tags")
    for fn in (test, dataclasses.replace(test, ops=[ops.PadOrTrim("tags", 6)])):
        with pytest.raises(ConfigError, match=r"'tags' varies in length.*value=-1"):
            tagger().evaluate(fn.keras("ids"), verbose=0)
    with pytest.raises(ConfigError, match="'tags' varies in length"):
        tagger().fit(dataclasses.replace(test, training=True).keras("ids"), steps_per_epoch=1)

    filled = dataclasses.replace(test, ops=[ops.PadOrTrim("tags", 6, value=-1)])
    ignoring = tagger(keras.losses.SparseCategoricalCrossentropy(ignore_class=-1))
    ids, tags = (np.concatenate([row[name] for row in ROWS]) for name in ("ids", "tags"))
    for model, fn in ((ignoring, filled), (tagger(mask_zero=True), test)):
        expected = -np.log(np.asarray(model(ids[None]))[0, np.arange(len(ids)), tags]).mean()
        assert model.evaluate(fn.keras("ids"), verbose=0) == pytest.approx(expected, rel=1e-5)


def test_a_loss_of_the_users_may_mask_zeros_only_if_no_class_is_zero():
    model, test = tagger(lambda labels, outputs: labels), evaluation(TAGGED, 7, None)
    test.keras("ids", "ids", model=model)
    with pytest.raises(ConfigError, match="'tags' varies in length"):
        test.keras("ids", "tags", model=model)


def test_lengths_can_be_named_as_inputs_and_targets():
    test = evaluation(TAGGED, 3, "tags")
    dataset = test.keras(["ids", "_length_ids"], ["tags", "_length_tags"], model=tagger())
    x, y = next(dataset.as_numpy_iterator())
    assert x["_length_ids"].tolist() == y["_length_tags"].tolist() == [1, 5, 2]


def test_adapting_a_layer_is_no_pass():
    train = InputFn(FIVE, batch_size=5, training=True, label="y")
    layer = keras.layers.Normalization()
    layer.adapt(train.keras().map(lambda x, y: x).take(20))
    assert float(layer.mean[0, 0]) == pytest.approx(3)
    history = identity(**EAGER).fit(train.keras(), steps_per_epoch=1, shuffle=False, verbose=0)
    assert history.history["loss"] == pytest.approx([11])


def test_a_padded_label_that_an_op_has_made_is_refused_unless_masked():
    source = tfinputs.Indexable([{"x": np.arange(1, length)} for length in (3, 6, 4, 5)])
    shift = ops.Apply(lambda batch: {"x": batch["x"][:, :-1], "y": batch["x"][:, 1:]})

    def model(mask_zero):
        embedding = keras.layers.Embedding(6, 6, mask_zero=mask_zero)
        result = keras.Sequential([keras.Input((None,)), embedding, keras.layers.Dense(6)])
        result.compile("sgd", SPARSE)
        return result

    test = evaluation(source, ops=[shift])
    with pytest.raises(ConfigError, match="zeros that pad it"):
        test.keras(model=model(False))
    assert next(iter(test.keras(model=model(True))))[1][0].numpy().tolist() == [2, 0, 0, 0]


def test_a_mask_that_is_left_behind_by_its_image_is_refused_as_y():
    source = tfinputs.Arrays({"image": np.zeros((4, 8, 8, 3)), "mask": np.zeros((4, 8, 8), int)})
    flip = tfinputs.ops.RandomFlip("image")
    train = tfinputs.InputFn(source, batch_size=2, training=True, ops=[flip])
    with pytest.raises(tfinputs.ConfigError, match="'mask' would no longer match"):
        train.keras(x="image", y="mask")

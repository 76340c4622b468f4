"""No op assumes a range, a bit depth, an order of axes or a kind of value that a feature lacks."""

import io
import wave

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import tfinputs
from tests.helpers import real_rows
from tests.ops.helpers import bilinear, decode, encode, padded, picture, run, strings
from tests.ops.test_pipelines import write_records
from tfinputs import ConfigError, DataError, Feature, InputFn, hashing, ops

close = np.testing.assert_allclose
equal = np.testing.assert_array_equal
PICTURES = np.stack([picture(8, 10, seed) for seed in range(4)])


def test_jitter_takes_the_range_that_the_ops_before_have_made():
    jitter = ops.ColorJitter("x", 0.9, 0.9, 0.9, 0.2)
    expected = run([ops.Cast("x", "float32"), jitter], {"x": PICTURES})["x"]
    close(
        run([ops.Rescale("x", -1, 1), jitter], {"x": PICTURES})["x"],
        expected / 127.5 - 1,
        atol=1e-4,
    )
    close(
        run([ops.Normalize("x", 100, 50), jitter], {"x": PICTURES})["x"],
        expected / 50 - 2,
        atol=1e-4,
    )
    with pytest.raises(ConfigError, match="range of its own.*Put this op before"):
        run([ops.Normalize("x", [1, 2, 3], 50), jitter], {"x": PICTURES})


@pytest.mark.parametrize(
    ("values", "ends"),
    [
        (PICTURES / 255, (0, 1)),
        (PICTURES / 16 - 8, (-8, 8)),
        (PICTURES.astype("u2") * 16, (0, 4080)),
    ],
)
def test_values_on_another_scale_are_not_taken_for_bytes(values, ends):
    error = ConfigError if values.dtype.kind == "f" else DataError
    with pytest.raises(error, match="does not look like 0 to 255.*value_range"):
        next(built({"x": values}, ops.ColorJitter("x", 0.1)).numpy())
    with pytest.raises(error, match="does not look like 0 to 255.*from_range"):
        next(built({"x": values}, ops.Rescale("x", 0, 1)).numpy())
    close(run([ops.Rescale("x", 0, 1, ends)], {"x": values})["x"], PICTURES / 255, atol=0.01)


@pytest.mark.parametrize("read", ["indexed", "streamed"])
def test_the_range_of_floats_is_judged_once_and_not_by_a_dark_batch(read):
    rows = [{"x": np.full(1 + i % 2, 200 if i == 70 else 0.5, "f4")} for i in range(80)]
    source = tfinputs.Indexable(rows) if read == "indexed" else tfinputs.Generator(rows.__iter__)
    steps = [ops.Rescale("x", 0, 1)]
    with tf.Graph().as_default():
        test = InputFn(source, batch_size=1, training=False, ops=steps)
        test()
    close([b["x"].max() for b in test.numpy()], [row["x"][0] / 255 for row in rows], rtol=1e-6)
    steps.insert(0, ops.Apply(lambda batch: {**batch, "x": batch["x"] / 200}))
    with pytest.raises(ConfigError, match="runs from 0 to 1 in a sample"), tf.Graph().as_default():
        InputFn(source, batch_size=1, training=True, ops=steps)()


def test_an_op_that_cannot_leave_its_graph_is_not_sampled():
    with tf.Graph().as_default():
        offset = tf.constant(100.0)
        shift = ops.Apply(lambda batch: {"x": batch["x"] + offset})
        dataset = built({"x": np.zeros(4, "f4")}, shift, ops.Rescale("x", 0, 255))()
        iterator = tf.compat.v1.data.make_initializable_iterator(dataset)
        with tf.compat.v1.Session() as session:
            session.run(iterator.initializer)
            equal(session.run(iterator.get_next())["x"], [100] * 4)


def test_a_range_that_is_given_is_believed_and_resumes_a_state_without_it():
    with pytest.raises(ConfigError, match="runs from 0 to 1, not from 0 to 255.*from_range"):
        run([ops.Rescale("x", 0, 1)] * 2, {"x": PICTURES})
    close(run([ops.Rescale("x", 0, 1)], {"x": [True, False]})["x"], [1, 0])
    source = tfinputs.Arrays({"x": np.ones(2, "f4")})
    assumed, given = (
        InputFn(source, batch_size=1, training=True, ops=[ops.Rescale("x", 0, 1, *ends)])
        for ends in ([], [(0, 255)])
    )
    close(next(given.resume(assumed.state(1)).numpy())["x"], [1 / 255])


def test_a_cast_changes_no_label_unless_it_is_told_to_round():
    batch = {"x": np.float32([2.999, -0.75])}
    with pytest.raises(DataError, match="holds 2.99.*no whole number"):
        run([ops.Cast("x", "int32")], batch)
    equal(run([ops.Cast("x", "int32", rounding="nearest")], batch)["x"], [3, -1])
    equal(run([ops.Cast("x", "int32", rounding="toward_zero")], batch)["x"], [2, 0])
    pixels = run([ops.Resize("x", 1), ops.Cast("x", "uint8")], {"x": np.uint8([[[1, 2]]])})
    equal(pixels["x"], [[[1]]])
    for dtype, wrong in (("bfloat16", 257), ("float32", 2**24 + 1), ("float32", -(2**63))):
        with pytest.raises(DataError, match=f"holds {wrong}, but {dtype} holds every whole"):
            run([ops.Cast("x", dtype)], {"x": [wrong]})
    equal(run([ops.Cast("x", "float32", rounding="nearest")], {"x": [2**24 + 1]})["x"], [2**24])
    with pytest.raises(DataError, match="holds 70000, which float16 cannot hold"):
        run([ops.Cast("x", "float16")], {"x": np.float32([np.inf, 7e4])})
    with pytest.raises(DataError, match=f"holds {-(2**63)}, which is outside"):
        run([ops.OneHot("x", 3)], {"x": [-(2**63)]})


def test_class_names_are_sent_to_a_lookup():
    with pytest.raises(ConfigError, match="class names.*lookup table"):
        run([ops.OneHot("x", 2)], {"x": strings(b"cat")})


GEOMETRY = [
    ops.RandomFlip("x"),
    ops.RandomCrop("x", (7, 9), padding=1),
    ops.CenterCrop("x", (6, 8)),
    ops.ResizeShortSide("x", 8),
    ops.RandomResizedCrop("x", (4, 3)),
    ops.Resize("x", (2, 3)),
    ops.RandomFlip("x", vertical=True),
]


@pytest.mark.parametrize("order", [(0, 3, 1, 2), (0, 4, 1, 2, 3)])
def test_channels_first_get_what_channels_last_get(order):
    last = PICTURES if len(order) == 4 else np.stack([PICTURES // n for n in range(1, 7)], 1)
    expected = run(GEOMETRY, {"x": last})["x"].transpose(order)
    equal(run(GEOMETRY, {"x": last.transpose(order)})["x"], expected)
    with pytest.raises(ConfigError, match="channels first, use ops.Transpose"):
        run([ops.ColorJitter("x", 0.1)], {"x": last.transpose(order)})


def test_axes_settle_a_shape_that_does_not_show_height_and_width():
    video = np.random.default_rng(0).random((9, 6, 8, 10), np.float32)
    with pytest.raises(ConfigError, match="grey video, give axes=-1;"):
        run([ops.RandomFlip("x")], {"x": video})
    with pytest.raises(ConfigError, match=r"grey video, give axes=\(-2, -1\);"):
        run([ops.Resize("x", 2)], {"x": video})
    equal(run([ops.RandomFlip("x", rate=1, axes=-1)], {"x": video})["x"], video[..., ::-1])
    result = run([ops.Resize("x", 5, axes=(-2, -1)), ops.RandomFlip("x", rate=1)], {"x": video})
    close(result["x"], bilinear(video[..., None], 5, 5)[..., ::-1, 0], atol=1e-5)
    assert run([ops.Resize("x", 2)], {"x": np.zeros((1, 16, 16, 13))})["x"].shape == (1, 2, 2, 13)


def test_each_named_axis_flips_on_its_own_draw():
    volumes = np.tile(np.arange(24).reshape(2, 3, 4), (12, 1, 1, 1))
    seeds, expected = hashing.fold(np.arange(12), 0), volumes.copy()
    for draw, axis in enumerate((3, 1)):
        rows = ops.uniform(seeds.astype(np.int64), draw=draw).numpy() < 0.5
        expected[rows] = np.flip(expected[rows], axis)
    equal(run([ops.RandomFlip("x", axes=(2, 0))], {"x": volumes})["x"], expected)
    assert len(np.unique(expected, axis=0)) == 4


CLASSES = np.tile([0, 4], (4, 8, 5))


def built(features, *steps, **arguments):
    return InputFn(tfinputs.Arrays(features), batch_size=4, training=True, ops=steps, **arguments)


@pytest.mark.parametrize(
    ("keys", "dtype", "label"),
    [(["mask"], "u1", None), (["y"], "i4", None), (["x", "y"], "u1", None), (["y"], "u1", "y")],
)
def test_what_may_be_a_mask_is_not_interpolated_unasked(keys, dtype, label):
    key, features = keys[-1], {"x": PICTURES, keys[-1]: CLASSES.astype(dtype)}
    with pytest.raises(ConfigError, match=f"nearest='{key}'.*interpolate='{key}'"):
        built(features, ops.RandomResizedCrop(keys, 4), label=label)
    for argument, value in (("nearest", 4), ("interpolate", 2)):
        resize = ops.Resize(keys, (4, 5), **{argument: key})
        built(features, resize, label=label)
        equal(run([resize], features)[key], value)


def test_boxes_and_masks_are_neither_moved_as_pixels_nor_left_behind():
    boxes = [np.ones((n, 4), "f4") for n in (1, 2, 3, 1)]
    features = {"x": PICTURES, "y": boxes, "objects/bbox": boxes, "mask": CLASSES}
    for keys in (["x", "y"], ["objects/bbox"]):
        with pytest.raises(ConfigError, match="seems to hold boxes"):
            built(features, ops.RandomFlip(keys))
    for op in (ops.RandomFlip("x"), ops.CenterCrop("x", 4), ops.RandomResizedCrop("x", 4)):
        with pytest.raises(ConfigError, match="'objects/bbox' would no longer match 'x'"):
            built(features, op)
        built(features, op, ops.Select("x"))
    fractions = built(features, ops.Resize("x", 4), label="objects/bbox")
    assert next(fractions.numpy())[1].max() == 1
    pixels = {"x": PICTURES, "boxes": [7 * box for box in boxes]}
    with pytest.raises(DataError, match="'boxes' count pixels"):
        next(built(pixels, ops.Resize("x", 4)).numpy())
    with pytest.raises(ConfigError, match="mask 'mask' would no longer match 'x'"):
        built(features, ops.RandomFlip("x"), label="mask")
    built(features, ops.RandomFlip(["x", "mask"]), label="mask")


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def declared(tmp_path, name, files, shape, dtype="uint8"):
    path = write_records(tmp_path / f"{name}{shape}{dtype}", [{name: file} for file in files])
    source = tfinputs.TFRecords(path, features={name: Feature(shape, dtype, encoding="image")})
    return next(InputFn(source, batch_size=len(files), training=False).numpy())[name]


def test_sixteen_bits_are_kept_or_refused(tmp_path):
    deep = np.uint16([[1, 200, 300], [4096, 30000, 65535]])
    files = strings(*(saved(Image.fromarray(x)) for x in (deep, deep.astype(np.uint8))))
    with pytest.raises(DataError, match="16-bit PNG.*uint16"):
        run([ops.ResizeShortSide("x", 2)], {"x": files})
    with pytest.raises(DataError, match="record 0.*16-bit PNG.*uint16"):
        declared(tmp_path, "x", files, (2, 3))
    equal(declared(tmp_path, "x", files, (2, 3), "uint16"), [deep, deep % 256])
    for dtype, first in (("uint16", deep), ("uint8", deep >> 8)):
        result = run([ops.DecodeImage("x", 1, dtype=dtype)], {"x": files})["x"]
        equal(result[..., 0], [first, deep % 256])


def test_a_palette_gives_a_masks_numbers_and_a_pictures_grey(tmp_path):
    numbers = np.uint8([[0, 1, 2], [3, 2, 2]])
    image = Image.fromarray(numbers)
    image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0])
    files = [saved(image), saved(image, bits=8, transparency=3), saved(image, "BMP")]
    files = strings(*files, saved(image, "GIF"))
    equal(declared(tmp_path, "mask", files, (2, 3)), [numbers] * 4)
    steps = [ops.DecodeImage("x", 1, palette="indices"), ops.DecodeImage("image", 1)]
    result = run(steps, {"x": files, "image": files})
    equal(result["x"][..., 0], [numbers] * 4)
    close(result["image"][..., 0].astype(int), [np.asarray(image.convert("L"))] * 4, atol=1)
    with pytest.raises(DataError, match="has a palette.*palette='indices'"):
        run([ops.DecodeImage("x", 1)], {"x": files})


@pytest.mark.parametrize(("channels", "mode"), [(1, "L"), (4, "RGBA")])
def test_a_declared_image_may_be_any_kind_of_file(tmp_path, channels, mode):
    kinds = [("BMP", "RGB"), ("JPEG", "CMYK"), ("JPEG", "RGB"), ("GIF", "P")]
    files = [encode(PICTURES[0], *kind) for kind in kinds]
    expected = [np.atleast_3d(decode(file, mode)) for file in files]
    close(declared(tmp_path, "image", files, (8, 10, channels)).astype(int), expected, atol=7)


def test_a_header_is_not_taken_for_values():
    samples = np.arange(4, dtype="<i2")
    with wave.open(wav := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 8000, 4, "NONE", ""))
        writer.writeframes(samples.tobytes())
    np.save(npy := io.BytesIO(), samples)
    files = {"WAV": wav.getvalue(), ".npy": npy.getvalue(), "PNG": encode(PICTURES[0], "PNG")}
    files["serialized tensor"] = tf.io.serialize_tensor(samples).numpy()
    for kind, file in files.items():
        for shape in ([-1], [4]):
            with pytest.raises(DataError, match=f"'x' is a {kind}"):
                run([ops.DecodeRaw("x", "int16", shape)], {"x": strings(bytes(samples), file)})
    tokens = np.int16([8, 18, 18, 8])  # Every other byte is that of a serialized tensor.
    equal(run([ops.DecodeRaw("x", "int16", [-1])], {"x": strings(bytes(tokens))})["x"], [tokens])
    whole = run([ops.DecodeRaw("x", "uint8", [-1], keep_header=True)], {"x": strings(files["WAV"])})
    assert whole["x"].tobytes() == files["WAV"]
    remedy = ops.ApplyPerExample(lambda example: {"x": tf.audio.decode_wav(example["x"], 1).audio})
    equal(run([remedy], {"x": strings(files["WAV"])})["x"][0, :, 0] * 2**15, samples)


def test_padding_of_another_value_is_kept_and_leaks_into_nothing():
    labels = padded(x=[[1, 0], [1]])
    marked = ops.PadOrTrim("x", 3, -1)
    equal(run([marked, ops.Normalize("x", 1, 2)], labels)["x"], [[0, -0.5, -1], [0, -1, -1]])
    equal(run([marked, ops.OneHot("x", 2)], labels)["x"].sum(2), [[1, 1, 0], [1, 0, 0]])
    equal(run([marked, ops.PadOrTrim("x", 2)], labels)["x"], labels["x"])
    batch = padded(x=[picture(5, 6), picture(8, 7)])
    for op in (ops.ColorJitter("x", contrast=0.5), ops.RandomCrop("x", 7, padding=2)):
        plain, white = (run([ops.PadOrTrim("x", (8, 8), v), op], batch)["x"] for v in (0, 255))
        equal(white[0, :5, :6], plain[0, :5, :6])


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        (ops.Select("x"), [[2, 0], [-1, -1]]),
        (ops.Rescale("x", 0, 510), [[4, 0], [np.nan, np.nan]]),
        (ops.Apply(lambda batch: {**batch, "x": batch["x"] * 3}), [[6, 0], [-3, -3]]),
        (ops.ApplyPerExample(lambda example: {"x": example["x"] * 3}), [[6, 0], [-1, -1]]),
        (ops.OneHot("x", 3), [[[0, 0, 1], [0, 0, 0]], [[0, 0, 0]] * 2]),
    ],
)
def test_a_missing_value_does_not_become_zero(op, expected):
    rows = [{"x": np.int64([2])}, {"x": np.int64([])}]
    source = tfinputs.Indexable(rows, features={"x": Feature([None], "int64", missing=-1)})
    test = InputFn(source, batch_size=1, training=False, ops=[op, ops.PadOrTrim("x", 2)])
    equal([batch["x"][0] for batch in test.numpy()], expected)


@pytest.mark.parametrize("encoded", [False, True])
@pytest.mark.slow
def test_a_mask_with_a_neutral_name_is_known_by_its_values(encoded):
    def resized(image, **options):
        rows = strings(*[encode(image, "PNG", "L")] * 3) if encoded else np.stack([image] * 3)
        steps = [ops.ResizeShortSide("x", 13, channels=1, **options)]
        return real_rows(
            InputFn(tfinputs.Arrays({"x": rows}), batch_size=3, training=False, ops=steps)
        )

    grey = picture(30, 30)[:, :, 0]
    mask = grey // 100 * 7
    with pytest.raises(ConfigError, match="'x' may hold classes.*nearest='x'"):
        resized(mask)
    assert set(resized(mask, nearest="x")["x"].flat) == {0, 7, 14}
    assert resized(mask, interpolate="x")["x"].dtype == resized(grey)["x"].dtype == np.float32

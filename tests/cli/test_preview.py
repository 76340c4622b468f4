import io

import numpy as np
import pytest
from PIL import Image

from tests.cli.support import tfinputs_command, write_hdf5
from tests.helpers import corpus
from tests.writing.support import contents, room_for
from tfinputs import T2T
from tfinputs.cli import drawing, main, views

RED, BLUE = (255, 0, 0), (0, 0, 255)


def flag(frames=None):
    """Returns an image, or a clip of them, that is red on the left and blue on the right."""
    image = np.zeros((6, 8, 3), np.uint8)
    image[:, :4], image[:, 4:] = RED, BLUE
    return image if frames is None else np.stack([image] * frames)


def view_of(*rows, metadata=None, **others):
    return views.of_examples([{"x": row, **others} for row in rows], metadata or {})[0]


def area(picture, colour):
    return int((np.asarray(picture.convert("RGB")) == colour).all(axis=2).sum())


@pytest.mark.parametrize(
    ("row", "frames"),
    [
        (flag(), 1),
        (flag().transpose(2, 0, 1), 1),
        (flag() / 255, 1),
        (flag() / 127.5 - 1, 1),
        ((flag() / 255 - 0.5).astype(np.float16), 1),
        (flag() / 10 - 7, 1),
        (flag().astype(np.uint16) * 257, 1),
        (flag() > 0, 1),
        (flag(5), 5),
        (flag(5).transpose(3, 0, 1, 2), 5),
        (flag(5).transpose(0, 3, 1, 2), 5),
        (flag(30), views.MOST_FRAMES),
    ],
)
def test_any_order_of_axes_and_any_range_give_the_same_picture(row, frames):
    np.testing.assert_array_equal([np.asarray(f) for f in view_of(row).frames[0]], flag(frames))


def test_nan_stands_out_and_padding_is_cut():
    row = np.zeros((8, 8), np.float32)
    row[0, 0], row[1, 1] = np.nan, 1
    [frame] = view_of(row, _length_x=np.array([5, 6])).frames[0]
    assert frame.size == (6, 5)
    assert [frame.getpixel((i, i)) for i in range(3)] == [(255, 0, 255), (255,) * 3, (0,) * 3]


def test_encoded_images_are_drawn_and_other_bytes_are_counted():
    encoded = io.BytesIO()
    Image.fromarray(flag()).save(encoded, "PNG")
    np.testing.assert_array_equal(view_of(encoded.getvalue()).frames[0][0], flag())
    assert view_of(bytes(range(128, 256)), "né".encode()).texts == ["<128 bytes>", "né"]


def test_labels_get_their_class_names():
    metadata = {"class_names": {"x": ["cat", "dog"]}}
    assert view_of(np.int64(1), np.int64(-1), metadata=metadata).texts == ["dog (1)", "-1"]
    assert view_of(np.array([0.0, 1.0]), metadata=metadata).texts == ["dog (1)"]


def test_token_ids_are_decoded_also_when_packed():
    source = T2T("translate_ende_wmt32k", data_dir=corpus("t2t/translate_ende_wmt32k"))
    vocabulary = source.metadata["vocabularies"]["inputs"]
    metadata = {"vocabularies": {"x": vocabulary}}
    one, two = vocabulary.encode("Guten Tag"), vocabulary.encode("Grüße")
    assert view_of(np.array([*one, 0, 0]), metadata=metadata).texts == ["Guten Tag"]
    segments = np.array([1] * len(one) + [2] * len(two) + [0])
    packed = view_of(np.array([*one, *two, 0]), metadata=metadata, x_segment_ids=segments)
    assert packed.texts == ["Guten Tag | Grüße"]


def test_the_command_draws_each_real_example_after_the_ops(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", image=flag(5), label=np.arange(5))
    settings = ["input.training=false", "input.batch_size=4", "input.label=label"]
    settings += ["ops=[{type='CenterCrop', keys='image', size=[4, 4]}]"]
    out = tmp_path / "a.png"
    result = tfinputs_command("preview", path, f"--out={out}", *(f"--set={s}" for s in settings))
    assert "Drew 5 examples" in result.out and "uint8 (4, 4, 3)" in result.out
    with Image.open(out) as picture:
        assert area(picture, RED) == area(picture, BLUE) == 5 * 144 * 72


def test_captions_of_any_text_fit_their_card():
    texts = ["", "word " * 300, "W" * 500, "日本語\x00"]
    shown = [view_of(*flag(4)), views.View("a", "", texts=texts)]
    assert drawing.sheet(shown, "title").size < (700, 300)


def test_examples_without_pictures_are_printed(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", **{f"x{i}": np.array([i, 10 + i]) for i in range(7)})
    result = tfinputs_command(
        "preview", path, f"--out={tmp_path}/a.png", "--set=input.shuffle=false"
    )
    assert "  x0  x1  x2  x3  x4\n  0   1   2   3   4\n  10  11  12  13  14\n" in result.out
    assert "  x5  x6\n  5   6\n  15  16\n" in result.out
    assert result.status == 0 and not (tmp_path / "a.png").exists()


def test_only_an_earlier_preview_or_the_named_file_is_replaced(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", flag(2))
    Image.fromarray(flag()).save("preview.png")
    before = contents(tmp_path)
    assert main.run(["preview", "x.npy"]) == 1
    with room_for(100):
        assert main.run(["preview", "x.npy", "--out=preview.png"]) == 1
    refused, full = capsys.readouterr().err.splitlines()[-2:]
    assert "--out=preview.png" in refused and "Cannot write preview.png" in full
    assert contents(tmp_path) == before
    assert main.run(["preview", "x.npy", "--out=preview.png"]) == 0
    assert main.run(["preview", "x.npy"]) == 0
    assert contents(tmp_path) != before


def test_classes_with_gaps_are_shown_by_name():
    view = view_of(np.array(7), np.array(1), metadata={"class_names": {"x": {7: "cat"}}})
    assert view.texts == ["cat (7)", "1"]


def test_smoothed_and_mixed_labels_show_their_heaviest_classes():
    rows = np.array([[0.1, 0.3, 0.6], [0.9, 0.05, 0.05]])
    view = views.of_examples([{"label": row} for row in rows], {"class_names": list("abc")})[0]
    assert view.texts == ["0.60 c (2) + 0.30 b (1)", "0.90 a (0)"]


@pytest.mark.parametrize("one_hot", [False, True])
def test_a_mask_is_drawn_over_its_image_in_a_colour_for_each_class(one_hot):
    mask = np.zeros((6, 8), np.uint8)
    mask[:2], mask[5] = 1, 4
    example = {"mask": np.eye(5)[mask] if one_hot else mask, "image": flag()}
    view = views.of_examples([example], {})[0]
    expected = flag()
    for number in (1, 4):
        expected[mask == number] = (
            flag()[mask == number] // 2 + np.array(views.color_of(number)) // 2
        )
    np.testing.assert_array_equal(view.frames[0][0], expected)
    assert "classes 0, 1, 4; in colour, over image" in view.note


def test_a_patch_with_channels_is_drawn_slice_by_slice_under_its_labels():
    example = {"raw": np.zeros((2, 10, 12, 12)), "label": np.ones((10, 12, 12), bool)}
    raw, label = views.of_examples([example], {})
    assert len(raw.frames[0]) == len(label.frames[0]) == 8 and "over raw" in label.note


def test_padding_is_cut_from_the_axes_that_have_it():
    example = {"x": np.zeros((3, 9, 9), np.uint8), "_length_x": np.array([5, 6])}
    (view,) = views.of_examples([example], {}, padded={"x": [1, 2]})
    assert [frame.size for frame in view.frames[0]] == [(6, 5)]


def test_declared_boxes_are_drawn_where_the_ops_have_moved_them(tmp_path):
    boxes = np.array([[[0, 0, 0.25, 1]] * 4], np.float32)
    path = write_hdf5(tmp_path / "a.h5", image=np.zeros((1, 16, 16, 3), np.uint8), b=boxes)
    steps = "{type='Boxes', key='b', format='xywh'}, {type='RandomFlip', keys='image', rate=1}"
    result = tfinputs_command("preview", path, f"--out={tmp_path}/a.png", f"--set=ops=[{steps}]")
    assert "drawn on image" in result.out
    pixels = np.asarray(Image.open(tmp_path / "a.png"))
    y, x = np.nonzero((pixels == views.color_of(0)).all(axis=2))
    assert (x.min() - 10, x.max() - 10, np.ptp(y)) == (107, 143, 143)

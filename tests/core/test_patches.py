"""`patches` and `tiles`."""

import h5py
import numpy as np
import pytest

import tfinputs
from tests.helpers import global_batches, joined
from tfinputs import Arrays, InputFn, Mixture
from tfinputs.sources import boxes

SHAPES = [(9, 12), (5, 20), (4, 4)]


def volumes():
    raw = [np.random.default_rng(0).random((2, *shape)) for shape in SHAPES]
    label = [np.zeros(shape, np.uint8) for shape in SHAPES]
    label[0][7, 1] = label[1][0, 19] = 3
    return {"raw": raw, "label": label, "n": [0, 1, 2]}


def box(array, corner, size):
    return array[(..., *map(slice, corner, np.add(corner, size)))]


WRAPPERS = {
    "plain": lambda source: source,
    "mapped": lambda source: source.map(dict),
    "nested": lambda source: Mixture([source.select([0]), source.select([1, 2])]).with_origin(),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_tiles_cover_each_example_and_the_last_is_flush(wrap):
    data = volumes()
    tiles = list(wrap(Arrays(data)).tiles(["raw", "label"], size=(4, 4), stride=(4, 3)))
    corners = [[tuple(t["corner"]) for t in tiles if t["n"] == n] for n in range(3)]
    assert corners[0] == [(y, x) for y in (0, 4, 5) for x in (0, 3, 6, 8)]
    assert (len(corners[1]), corners[1][-1], corners[2]) == (14, (1, 16), [(0, 0)])
    for tile in tiles:
        for name in ("raw", "label"):
            np.testing.assert_equal(tile[name], box(data[name][tile["n"]], tile["corner"], 4))


def test_patches_are_drawn_anew_in_each_epoch_and_reach_every_corner():
    data = volumes()
    source = Arrays(data).patches(["raw", "label"], size=(4, 4), count=100)
    train = InputFn(source, batch_size=300, training=True, shuffle=False)
    epochs = global_batches(train, hosts=2, steps=6)
    assert np.bincount(epochs[0]["n"]).tolist() == [100] * 3
    assert (epochs[0]["corner"] != epochs[1]["corner"]).any()
    rows = joined(epochs)
    assert len({tuple(c) for c in rows["corner"][rows["n"] == 0]}) == 6 * 9
    for raw, n, corner in zip(rows["raw"], rows["n"], rows["corner"], strict=True):
        np.testing.assert_equal(raw, box(data["raw"][n], corner, 4))


def test_a_third_of_the_patches_hold_foreground_from_all_of_it(monkeypatch):
    monkeypatch.setattr(boxes, "_SLAB_VALUES", 400 * 150)
    label = np.zeros((2, 400, 400), np.int8)
    label[0, 3, 5] = label[0, 200, 200] = label[0, 399, 399] = 1
    label[0] *= np.arange(400)[:, None] // 150 + 1
    source = Arrays({"label": label}).patches("label", size=(8, 8), count=1800, foreground="label")
    seen = source.read(np.arange(3600), np.arange(3600))["label"].max(axis=(1, 2))
    assert np.abs(np.bincount(seen[:1800])[1:] - 200).max() < 50
    assert not seen[1800:].any()


@pytest.mark.parametrize("damaged", [False, True])
def test_compressed_volumes_beyond_memory_are_decoded_once_to_disk(tmp_path, damaged):
    data = [np.random.default_rng(0).random(shape, "f4") for shape in [(5, 9, 2000), (4, 6, 30)]]
    for n, volume in enumerate(data):
        with h5py.File(tmp_path / f"{n}.h5", "w") as file:
            stored = file.create_dataset("x", data=volume, compression="gzip")
            if damaged and not n:
                stored.id.write_direct_chunk((0, 0, 0), b"no gzip")
    limits = tfinputs.Resources(memory=0, cache_dir=tmp_path / "cache")
    source = tfinputs.HDF5(tmp_path / "*.h5", whole=True, resources=limits)
    source, rows = source.patches("x", size=(2, 3, 4), count=9), np.arange(9 * damaged, 18)
    batch = source.read(rows, rows)
    for row, x, corner in zip(rows, batch["x"], batch["corner"], strict=True):
        np.testing.assert_equal(x, box(data[row // 9], corner, (2, 3, 4)))
    kept = sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*") if path.is_file())
    assert (kept > data[0].nbytes) != damaged


def test_axes_name_what_is_cut_and_a_partition_keeps_an_example_whole():
    images = np.arange(4 * 6 * 5 * 3).reshape(4, 6, 5, 3)
    tiles = Arrays({"image": images, "n": range(4)}).tiles("image", size=(3, 5), axes=(0, 1))
    np.testing.assert_equal(tiles[3]["image"], images[1, 3:])
    first, rest = ({int(tile["n"]) for tile in side} for side in tiles.partition(0.5, seed=1))
    assert (len(first), first | rest) == (2, {0, 1, 2, 3})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": (5, 5)}, r"example 2 .*\(2, 4, 4\).* at most \(4, 4\)"),
        ({"size": (2, 2), "axes": (0, 1)}, r"\(2, 9, 12\) and 'label' has \(9, 12\)"),
        ({"size": (2, 2, 2)}, "'label' is .* no 3 distinct axes"),
        ({"size": 4}, "a whole number for each axis"),
        ({"size": (2, 2), "foreground": "lable"}, "Did you mean 'label'"),
    ],
)
def test_boxes_that_do_not_fit_are_refused(options, message):
    with pytest.raises(tfinputs.Error, match=message):
        Arrays(volumes()).patches(["raw", "label"], **options)

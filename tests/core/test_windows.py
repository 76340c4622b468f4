"""`windows`, on sources whose parts are those of a mixture. tests/layouts has real files."""

import dataclasses
import io
import pickle

import h5py
import numpy as np
import pytest
from PIL import Image

import tfinputs
from tests.helpers import real_rows
from tfinputs import Arrays, ConfigError, DataError, InputFn, Mixture, ops


def episodes(*sizes):
    """Returns rows whose `x` is 100 times their episode, from 1, plus their step."""
    rows = [100 * number + np.arange(size) for number, size in enumerate(sizes, 1)]
    return Mixture([Arrays({"x": x, "y": np.stack([x, -x], 1) / 2}) for x in rows])


def column(source, name="x"):
    return [np.asarray(example[name]).tolist() for example in source]


@dataclasses.dataclass
class Counting(tfinputs.Source):
    """Notes how many rows of each feature are read."""

    source: tfinputs.Source
    counts: dict

    def __len__(self):
        return len(self.source)

    @property
    def spec(self):
        return self.source.spec

    def narrowed(self, names):
        return Counting(self.source.narrowed(names), self.counts)

    def read(self, indices, seeds):
        self.counts.update({name: self.counts.get(name, 0) + len(indices) for name in self.spec})
        return self.source.read(indices, seeds)


def test_a_list_adds_an_axis_one_offset_adds_none_and_a_table_adds_a_feature():
    source = episodes(4, 2, 5).windows({"x": [0, -1], "goal": {"of": "x", "at": 2}})
    source = pickle.loads(pickle.dumps(source))
    assert column(source) == [[101, 100], [301, 300], [302, 301]]
    assert column(source, "goal") == [103, 303, 304]
    assert column(source, "y") == [[50.5, -50.5], [150.5, -150.5], [151, -151]]
    assert column(source.narrowed(["y"]), "y") == column(source, "y")
    assert column(source.with_origin(), "origin/row") == [1, 1, 2]


@pytest.mark.parametrize(
    ("pad", "expected"),
    [
        ("edge", [[100, 100, 101], [101, 102, 102], [200, 200, 200]]),
        ("zero", [[0, 100, 101], [101, 102, 0], [0, 200, 0]]),
    ],
)
def test_padding_keeps_every_anchor_and_marks_the_real_steps(pad, expected):
    source = episodes(3, 1).windows(
        {"x": [-1, 0, 1], "at": {"of": "x", "at": 1}}, pad=pad, stride=2
    )
    steps = [ops.Select(["x", "at"]), ops.Rename({"x": "z"})]
    rows = real_rows(InputFn(source, batch_size=2, training=False, ops=steps), hosts=2)
    assert rows["z"].tolist() == expected
    assert rows["_valid_z"].tolist() == [[0, 1, 1], [1, 1, 0], [0, 1, 0]]
    assert rows["_valid_at"].tolist() == [True, False, False]


def test_padded_windows_are_mapped_cached_and_read_in_blocks(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(8), y=np.arange(8))
    source = Arrays(tmp_path / "a.npz").windows({"x": [0, 1]}, pad="zero")
    expected = [[True, True]] * 7 + [[True, False]]
    assert column(source.map(dict, cache_key="v1").cache(), "_valid_x") == expected
    for each in (source, source.with_origin()):
        train = InputFn(each, batch_size=8, training=True, shuffle=tfinputs.Blocks(2, lanes=1))
        assert sorted(next(train.numpy())["x"].tolist())[-2:] == [[6, 7], [7, 0]]


def test_across_joins_parts_but_no_window_spans_rows_that_were_left_out():
    source = episodes(3, 3)
    pairs = {"x": [0, 1]}
    assert column(source.windows(pairs, across=True))[2] == [102, 200]
    holed = source.select([0, 1, 2, 4, 5]).windows(pairs, across=True)
    assert column(holed) == [[100, 101], [101, 102], [201, 202]]
    slower = episodes(6).select(slice(None, None, 2))
    assert column(slower.windows(pairs)) == [[100, 102], [102, 104]]
    with pytest.raises(ConfigError, match="Make the windows first"):
        episodes(50, 50).partition(0.8)[0].windows({"x": range(16)}, pad="edge")


@pytest.mark.parametrize(
    ("names", "whole"),
    [
        ("2019 2021", "2019 2020"),
        ("t_8 t_9 t_11", "t_0 t_500 t_1000"),
        ("2019-11 2019-12 2020-02", "2019-12 2020-01 2020-02"),
        ("v2_20200101 v2_20200301", "v2_20191201_0.5 v2_20200101_0.5 v2_20200201_0.5"),
        ("2020_2_27 2020_2_28 2020_3_1", "2021_2_27 2021_2_28 2021_3_1"),
        ("2020010112 2020010118 2020010206", "2020010112 2020010118 2020010200"),
        ("200001-200412 201001-201412", "200001-200412 200501-200912 201001-201112"),
        ("a1_b1 a2_b0 a2_b2", "a1_b1 a2_b0 a2_b1"),
        ("2020 2019", "spring summer"),
    ],
)
def test_no_window_leaps_over_a_file_that_the_names_show_to_be_missing(tmp_path, names, whole):
    def pairs(names, across):
        paths = [tmp_path / f"{name}.h5" for name in names.split()]
        for number, path in enumerate(paths):
            with h5py.File(path, "w") as file:
                file["x"] = [2 * number, 2 * number + 1]
        return column(tfinputs.HDF5(paths).windows({"x": [0, 1]}, across=across))

    def all_pairs(names):
        return [[i, i + 1] for i in range(2 * len(names.split()) - 1)]

    assert pairs(whole, True) == all_pairs(whole)
    *_, before, after = names.split()
    with pytest.raises(DataError, match=f"{after}.h5 does not follow .*{before}.h5"):
        pairs(names, True)
    *early, leap, last = all_pairs(names)
    assert pairs(names, "except_gaps") == [*early, last]
    assert pairs(names, "always") == [*early, leap, last]


def test_each_feature_is_read_at_its_own_offsets_only():
    counts = {}
    source = Counting(episodes(40), counts).windows({"x": range(16), "y": [-1, 0]})
    source.read(np.arange(3), np.arange(3))
    assert counts == {"x": 48, "y": 6}


def test_a_partition_keeps_episodes_whole_and_cuts_a_lone_series_only_between_windows():
    sides = episodes(5, 6, 4, 7).windows({"x": [0, 1]}).partition(0.5)
    first, rest = ({window[0] // 100 for window in column(side)} for side in sides)
    assert first | rest == {1, 2, 3, 4}
    assert not first & rest
    assert list(map(len, episodes(20).windows({"x": [0, 1]}, stride=2).partition(0.7))) == [7, 3]
    with pytest.raises(DataError, match="before cutting any windows"):
        episodes(20).windows({"x": [0, 2]}).partition(0.7)


@pytest.mark.parametrize(
    ("offsets", "options", "message"),
    [
        ({"x": range(9)}, {}, "spans 9 rows, but the longest part .* has 4"),
        ({"z": [0]}, {}, "needs the feature 'z'"),
        ({"x": []}, {}, "a list of 1 to"),
        ({"x": [0.5]}, {}, "whole number"),
        ({"y": {"of": "x", "at": 1}}, {}, "has a feature 'y' already"),
        ({"x": [0]}, {"pad": "mirror"}, "'edge', 'zero'"),
    ],
)
def test_a_wrong_window_is_refused(offsets, options, message):
    with pytest.raises(tfinputs.Error, match=message):
        episodes(4, 2).windows(offsets, **options)


def test_rows_of_varying_shape_keep_their_lengths_or_are_refused():
    rows = Arrays({"v": [np.ones(n) for n in (2, 2, 3)]})
    assert column(rows.windows({"w": {"of": "v", "at": 1}}), "w") == [[1, 1], [1, 1, 1]]
    assert rows.windows({"v": [0, 1]})[0]["v"].shape == (2, 2)
    with pytest.raises(DataError, match="differs in shape"):
        rows.windows({"v": [0, 1]})[1]


@pytest.mark.parametrize("size", [None, (2, 3)])
def test_a_window_of_files_is_decoded_and_its_zero_padding_is_black(size):
    files = []
    for level in (10, 20):
        Image.new("RGB", (3, 2), (level,) * 3).save(file := io.BytesIO(), "PNG")
        files.append(file.getvalue())
    source = Arrays({"image": files}).windows({"image": [-1, 0]}, pad="zero")
    fn = InputFn(source, batch_size=2, training=False, ops=[ops.DecodeImage("image", size=size)])
    images = real_rows(fn)["image"]
    assert images.shape == (2, 2, 2, 3, 3)
    assert images.mean(axis=(2, 3, 4)).tolist() == [[0, 10], [10, 20]]

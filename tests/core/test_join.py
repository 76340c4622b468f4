"""`join` and `with_origin`."""

import h5py
import numpy as np
import pytest

import tfinputs
from tests.helpers import real_rows
from tfinputs import Arrays, ConfigError, DataError, InputFn, ops


def column(source, name):
    return [np.asarray(example[name]).tolist() for example in source]


SAVED = {
    "plain": "id,grade\n007,1\n12,2\n0100,3\n",
    "excel": "\ufeffid;grade\r\n007;1\r\n12;2\r\n0100;3\r\n;\r\n",
    "tabs": "ID\tgrade\n\n007\t1\n12\t2\n\n0100\t3",
    "title": "Grades of 2020\n\nId,grade\n007,1\n12,2\n0100,3\n",
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize("keys", [["12", "007", "0100", "12"], [12, 7, 100, 12]])
def test_a_csv_file_reads_as_people_save_it(tmp_path, text, keys):
    (path := tmp_path / "grades.csv").write_bytes(text.encode())
    joined = Arrays({"id": keys}).join(path, on="id")
    assert list(joined.spec) == ["id", "grade"]
    assert column(joined, "grade") == [2, 1, 3, 2]


def test_keys_that_are_text_are_not_read_as_numbers(tmp_path):
    (path := tmp_path / "a.csv").write_text("id,grade\n1.1,1\n1.10,2\n1e3,3\n")
    assert column(Arrays({"id": ["1.10", "1e3"]}).join(path, on="id"), "grade") == [2, 3]


@pytest.mark.parametrize("keys", [["2", "1"], [2, 1]])
@pytest.mark.parametrize("other", ["6a", "", "1.10"])
def test_an_odd_key_does_not_spoil_the_others(tmp_path, keys, other):
    (path := tmp_path / "a.csv").write_text(f"id;y\n1;1,5\n2;2,5\n3;0\n4;0\n{other};0\n")
    assert column(Arrays({"id": keys}).join(path, on="id"), "y") == [2.5, 1.5]


def test_a_missing_or_repeated_key_is_shown():
    source = Arrays({"id": ["a", "b", "c"]})
    with pytest.raises(DataError, match="no key 'b' .* example 1 .* 2 examples have no row"):
        source.join({"id": ["a", "z"], "y": [1, 2]}, on="id")
    with pytest.raises(DataError, match="the key 'b' 2 times"):
        source.join({"id": list("abcb"), "y": range(4)}, on="id")
    with pytest.raises(DataError, match="3 examples and .* has 2"):
        source.join({"y": [1, 2]})
    with pytest.raises(ConfigError, match=r"both have \['id'\]"):
        source.join({"id": [1, 2, 3]})
    with pytest.raises(ConfigError, match="no column 'id'.*'name'"):
        source.join({"name": list("abc"), "y": range(3)}, on="id")


def test_several_keys_and_rows_that_vary():
    source = Arrays({"a": [1, 1, 2], "b": ["x", "y", "x"]})
    other = {"a": [2, 1, 1], "c": ["x", "y", "x"], "ids": [[1], [2, 3], []]}
    joined = source.join(
        {**other, "ids": list(map(np.int64, other["ids"]))}, on={"a": "a", "b": "c"}
    )
    rows = real_rows(InputFn(joined, batch_size=3, training=False))
    assert (rows["ids"].tolist(), rows["_length_ids"].tolist()) == (
        [[0, 0], [2, 3], [1, 0]],
        [0, 2, 1],
    )


def test_sources_that_decode_are_joined_with_their_class_names(tmp_path):
    from tests.tfds.datasets import F, prepare

    images = np.arange(3 * 12, dtype="u1").reshape(3, 2, 2, 3)
    for name, features, rows in [
        ("left", {"x": F.Image(shape=(2, 2, 3))}, [{"x": image} for image in images]),
        (
            "right",
            {"t": F.Text(), "y": F.ClassLabel(names="abc")},
            [{"t": c, "y": c} for c in "cab"],
        ),
    ]:
        prepare(tmp_path, name, features, {"train": rows})
    joined = tfinputs.TFDS("left", data_dir=tmp_path).join(
        tfinputs.TFDS("right", data_dir=tmp_path)
    )
    assert joined.metadata["class_names"]["y"] == ["a", "b", "c"]
    rows = real_rows(InputFn(joined, batch_size=2, training=False))
    np.testing.assert_equal([rows["x"], rows["y"]], [images, [2, 0, 1]])
    only = InputFn(joined, batch_size=2, training=False, ops=[ops.Select(["t"])])
    assert real_rows(only)["t"].tolist() == [b"c", b"a", b"b"]
    sliced = tfinputs.TFDS("left", data_dir=tmp_path, split="train[1:]").with_origin()
    assert column(sliced, "origin/row") == [1, 2]


def test_a_data_frame_is_a_dict_of_columns():
    frame = pytest.importorskip("pandas").DataFrame({"id": ["b", "a"], "y": [1, 2]}, index=[7, 3])
    assert column(Arrays({"id": ["a", "b"]}).join(frame, on="id"), "y") == [2, 1]


def test_a_shared_row_of_a_table_does_not_tie_examples_to_one_side():
    source = Arrays({"label": np.arange(40) % 2}).join({"label": [0, 1], "w": [1, 9]}, on="label")
    assert [sorted(set(column(side, "w"))) for side in source.partition(0.5)] == [[1, 9]] * 2


def test_origins_follow_selections_and_tell_files_of_one_name_apart(tmp_path):
    for n, patient in enumerate(["p1", "p2"]):
        (tmp_path / patient).mkdir()
        with h5py.File(tmp_path / patient / "scan.h5", "w") as file:
            file["x"] = np.arange(3 + n)
    source = tfinputs.HDF5(tmp_path / "*" / "scan.h5").select([6, 1]).with_origin()
    assert column(source, "origin/file") == [b"p2/scan.h5", b"p1/scan.h5"]
    assert column(source, "origin/row") == [3, 1]
    table = {"path": ["p1/scan", "p2/scan"], "y": [1, 2]}
    assert column(source.join(table, on={"origin/file": "path"}), "y") == [2, 1]
    with pytest.raises(DataError, match="no key 'p2/scan.h5'"):
        source.join({"path": ["scan.h5"], "y": [1]}, on={"origin/file": "path"})
    (tmp_path / "p2" / "scan.h5").write_bytes(b"")
    assert column(source.narrowed(["origin/row"]), "origin/row") == [3, 1]  # It reads no rows.

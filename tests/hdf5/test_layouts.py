"""Files that are not one plain table are read as they are meant, or refused for what they are."""

import ast
import re

import anndata
import h5py
import numpy as np
import pandas
import pytest
import scipy.sparse

import tfinputs
from tests.hdf5.support import BUDGETS, gzipped, noise, read, write
from tfinputs import HDF5, Arrays, ConfigError, DataError, Error
from tfinputs.checks import unwritten
from tfinputs.checks.report import Report
from tfinputs.sources.hdf5 import datasets


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.h5"


def advice(argument, match, make, *arguments, **options):
    """Returns the value that a refusal suggests for `argument`."""
    with pytest.raises(Error, match=match) as caught:
        make(*arguments, **options)
    return ast.literal_eval(re.search(rf"{argument}=(True|\[.*?\])", str(caught.value))[1])


def write_matlab(path, chunks=None, **arrays):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array.T, chunks=chunks, compression=chunks and "gzip")
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    return path


@pytest.mark.parametrize(
    ("x", "y", "examples_axis"),
    [
        ((10, 3), (10, 1), 0),
        ((10, 300), (10, 1), 0),
        ((10, 10), (10, 1), 0),
        ((10, 3), (10, 3), 0),
        ((10, 3), (1, 10), 0),
        ((10, 4, 3), (10, 1), 0),
        ((40, 10), (10, 1), -1),
        ((4, 4, 3, 10), (10, 1), -1),
    ],
)
def test_matlab_tables_open_by_the_argument_that_the_refusal_names(path, x, y, examples_axis):
    x, y = noise(*x), noise(*y, seed=1)
    write_matlab(path, X=x, y=y, rate=np.ones((1, 1)), count=np.ones((1, 1)))
    batch = read(HDF5(path, transpose=advice("transpose", "last axis", HDF5, path)))
    expected = {"X": x.T if examples_axis else x, "y": y if len(y) == 10 else y.T}
    np.testing.assert_equal(batch, expected)


def test_matlab_columns_as_examples_need_no_argument_where_labels_agree(path):
    assert len(HDF5(write_matlab(path, X=noise(40, 10), y=noise(1, 10)))) == 10
    assert advice("transpose", "'X' is 40 x 10", HDF5, path, features=["X"]) is True
    assert len(HDF5(path, features=["X"], transpose=False)) == 10
    with pytest.raises(ConfigError, match="transpose names 'x'.*Did you mean 'X'"):
        HDF5(path, transpose=["x"], features=["X"])


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("chunks", [None, (2, 7)])
def test_transposed_rows_in_every_plan_and_from_no_other_cache(
    tmp_path, monkeypatch, budget, chunks
):
    monkeypatch.setattr(datasets, "_TRANSPOSED_BYTES", 300)
    data, order = noise(40, 20), np.random.default_rng(0).integers(40, size=50)
    for half in range(2):
        write_matlab(tmp_path / f"{half}.mat", chunks, X=data[20 * half :][:20])
    read(HDF5(tmp_path, transpose=False, resources=BUDGETS[budget]))
    source = HDF5(tmp_path, transpose=True, resources=BUDGETS[budget])
    np.testing.assert_array_equal(read(source, order)["X"], data[order])


@pytest.mark.parametrize(
    ("marks", "message"),
    [
        ({"MATLAB_empty": 1}, "is empty"),
        ({"MATLAB_object_decode": 3, "MATLAB_class": "table"}, "is a MATLAB table object"),
    ],
)
def test_what_matlab_stores_in_place_of_values_is_no_example(path, marks, message):
    with h5py.File(write_matlab(path, x=np.uint64([0, 10])), "a") as file:
        file["x"].attrs.update(marks)
    for features in (None, ["x"]):
        with pytest.raises(DataError, match=message):
            HDF5(path, features=features)


def write_cells(path, types, genes="abcd", matrix=np.array, **columns):
    obs = pandas.DataFrame({"type": pandas.Categorical(types), **columns})
    obs.index = obs.index.astype(str)
    x = matrix(noise(len(types), len(genes), dtype="f4"))
    anndata.AnnData(x, obs, pandas.DataFrame(index=list(genes))).write_h5ad(path)
    return path


def labels(source, name):
    names = source.metadata["class_names"][name]
    return [None if code == -1 else names[code] for code in read(source)[name].tolist()]


def test_categories_are_united_by_name_and_a_missing_one_is_no_class(tmp_path):
    many = [f"c{i:03}" for i in range(200)]
    files = [["B", "T", None, "B"], ["NK", "T", None], many]
    for number, types in enumerate(files):
        write_cells(tmp_path / f"{number}.h5ad", types)
    source = HDF5(tmp_path, features={"x": "X", "label": "obs/type"})
    assert labels(source, "label") == [name for types in files for name in types]
    assert source.unpacked == ("label",)
    assert sorted(HDF5(tmp_path / "0.h5ad").spec) == ["X", "obs/_index", "obs/type/codes"]


def test_cells_with_other_genes_or_missing_counts_are_refused(tmp_path):
    first = write_cells(tmp_path / "0.h5ad", ["B", "T"], age=pandas.array([3, None], "Int64"))
    write_cells(tmp_path / "1.h5ad", ["B", "T"], genes="abdc")
    with pytest.raises(DataError, match="columns of 'X'.*0.h5ad.*1.h5ad"):
        HDF5(tmp_path, features=["X"])
    with pytest.raises(DataError, match="missing values.*'obs/age/mask'"):
        HDF5(first, features=["obs/age/values"])
    assert read(HDF5(first))["obs/age/mask"].tolist() == [False, True]


def write_classes(path, how, names, codes):
    numbers = {name: number for number, name in enumerate(names)}
    dtype = h5py.enum_dtype(numbers, "u1") if how == "enum" else "u1"
    with h5py.File(write(path, x=noise(len(codes), 2), label=np.array(codes, dtype)), "a") as file:
        if how == "dataset":
            file["classes"] = names
        elif how == "flags":
            file["label"].attrs.update(flag_values=range(len(names)), flag_meanings=" ".join(names))
        elif how != "enum":
            file[how].attrs["class_names"] = names


@pytest.mark.parametrize("how", ["enum", "dataset", "flags", "label", "/"])
def test_classes_that_files_number_differently_are_united(tmp_path, how):
    write_classes(tmp_path / "0.h5", how, ["dog", "cat"], [0, 1, 1, 0])
    write_classes(tmp_path / "1.h5", how, ["dog", "cat", "fox"], [2, 1, 0, 0, 0, 0])
    assert HDF5(tmp_path).unpacked == ()  # These two agree, so their numbers stay.
    write_classes(tmp_path / "2.h5", how, ["ant", "dog"], [1, 0, 0, 1])
    expected = [
        "dog",
        "cat",
        "cat",
        "dog",
        "fox",
        "cat",
        "dog",
        "dog",
        "dog",
        "dog",
        "dog",
        "ant",
        "ant",
        "dog",
    ]
    assert labels(HDF5(tmp_path), "label") == expected
    assert read(HDF5(tmp_path, unpack=False))["label"][-4:].tolist() == [1, 0, 0, 1]


def test_classes_that_cannot_be_united_are_refused(tmp_path):
    for number, names in enumerate((["cat", "dog"], ["dog", "cat"])):
        write(tmp_path / f"{number}.h5", x=noise(4, 3), y=np.eye(2)[[0, 1, 0, 1]], classes=names)
    with pytest.raises(DataError, match="number their classes differently: 'classes'"):
        HDF5(tmp_path)
    assert len(HDF5(tmp_path, features=["x"])) == 8
    write_classes(tmp_path / "0.h5", "dataset", ["b", "a"], [0, 2, 0, 0])
    write_classes(tmp_path / "1.h5", "dataset", ["c", "a"], [0, 1, 0, 0])
    with pytest.raises(DataError, match="0.h5 holds the class 2, which has no name"):
        read(HDF5(tmp_path))


@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "dia"])
def test_sparse_matrices_are_named(tmp_path, kind):
    matrix = getattr(scipy.sparse, f"{kind}_matrix")
    scipy.sparse.save_npz(tmp_path / "m.npz", matrix(np.eye(4)))
    for data in (tmp_path / "m.npz", matrix(np.eye(4)), {"x": matrix(np.eye(2)), "y": [0, 1]}):
        with pytest.raises(Error, match="is a sparse matrix"):
            Arrays(data)
    if kind == "csc":
        path = write_cells(tmp_path / "a.h5ad", ["B", "T", "B"], matrix=matrix)
        for features in (None, ["X"]):
            with pytest.raises(
                DataError, match="'X' in .* is a sparse matrix stored by columns.*tocsr"
            ):
                HDF5(path, features=features)
        assert len(HDF5(path, features=["obs/type/codes"])) == 3


@pytest.mark.parametrize("format", ["fixed", "table"])
def test_a_pandas_store_is_refused_with_lines_that_read_it(path, format):
    frame = pandas.DataFrame({"a": [1.0, 2, 3], "b": [4.0, 5, 6], "city": list("xyz")})
    frame.to_hdf(path, key="df", format=format)
    with pytest.raises(DataError, match="is a pandas store") as caught:
        HDF5(path)
    load, make = re.search(r"with (frame = .*\)), and use (.*\))", str(caught.value)).groups()
    names = {"pandas": pandas, "tfinputs": tfinputs, "path": path}
    exec(f"{load}; source = {make}", names)
    assert names["source"][1] == {"a": 2, "b": 5, "city": b"y"}


@pytest.mark.parametrize(
    ("names", "message", "suggested"),
    [
        ("x_train y_train x_test y_test", "splits", ["x_train", "y_train"]),
        ("X_tr X_te", "splits", ["X_tr"]),
        ("data_trn data_tst", "splits", ["data_trn"]),
        ("x y x_val y_val", "splits", ["x", "y"]),
        ("trainX valX", "splits", ["trainX"]),
        ("train/x test/x validation/x", "splits", ["train/x"]),
        ("data/demo_0/a data/demo_1/a", "2 like groups, 'data/demo_.'", ["data/demo_0/a"]),
        ("ann/scan bob/scan cy/scan", "3 like groups", ["ann/scan"]),
        ("farm_0/a farm_1/a", "2 like groups", ["farm_0/a"]),
        ("episode_0 episode_1", "one dataset for each", ["episode_0"]),
    ],
)
def test_splits_and_episodes_are_not_joined_side_by_side(tmp_path, names, message, suggested):
    arrays = {name: noise(5, 2) for name in names.split()}
    np.savez(tmp_path / "a.npz", **arrays)
    for make, path in ((HDF5, write(tmp_path / "a.h5", **arrays)), (Arrays, tmp_path / "a.npz")):
        assert advice("features", message, make, path) == suggested
        assert list(make(path, features=suggested).spec) == suggested


@pytest.mark.parametrize(
    "names",
    [
        "x train_mask test_mask",
        "x valid std_dev std_val scan_tr scan_te",
        "cam0/rgb cam1/rgb obs/x next_obs/x",
        "left/rgb right/rgb front/rgb",
        "x1 x2 x3 image_0 image_1",
    ],
)
def test_columns_that_only_look_so_are_read(path, names):
    assert len(HDF5(write(path, **{n: noise(5, 2) for n in names.split()})).spec) > 2


def test_npz_files_that_number_their_classes_differently_are_not_mixed(tmp_path):
    for classes in ("ab", "ba"):
        np.savez(tmp_path / classes, x=noise(4), y=[0, 0, 0, 1], classes=list(classes))
    sources = [Arrays(tmp_path / name) for name in ("ab.npz", "ba.npz")]
    with pytest.raises(tfinputs.Error, match="class_names"):
        tfinputs.Mixture(sources)
    mixed = tfinputs.Mixture(sources, class_names={"y": ["a", "b"]})
    assert [example["y"] for example in mixed] == [0, 0, 0, 1, 1, 1, 1, 0]


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        ("@patent", "no attribute.*Did you mean '@patient'"),
        ("patient", "attribute; name it '@patient'"),
        ("data/demo_*/a", "no wildcards"),
        ("data", "is a group"),
    ],
)
def test_a_feature_that_is_no_dataset_is_named_for_what_it_is(path, feature, message):
    with h5py.File(write(path, **{"data/demo_0/a": [1]}), "a") as file:
        file.attrs["patient"] = "p1"
    with pytest.raises(ConfigError, match=message):
        HDF5(path, features={"x": feature})


def test_axes_that_differ_between_files_vary(tmp_path):
    volumes = [noise(2, 3, 4), noise(3, 3, 5)]
    write(tmp_path / "0.h5", x=volumes[0])
    write(tmp_path / "1.h5", x=gzipped(volumes[1], 1, 3, 5))
    source = HDF5(tmp_path)
    assert source.spec["x"].shape == (3, None)
    np.testing.assert_equal([row["x"] for row in source], [*volumes[0], *volumes[1]])


def findings(source):
    report = Report()
    unwritten.report(source, report)
    return " ".join(finding.problem for finding in report.findings)


def write_partly(path, rows, **options):
    with h5py.File(path, "w") as file:
        image = file.create_dataset("image", (100, 8), "u1", **options)
        label = file.create_dataset("label", (100,), "i8")
        image[rows], label[rows] = 9, 1
    return path


@pytest.mark.parametrize(("height", "first", "sure"), [(1, 60, 60), (25, 75, 50)])
def test_a_writer_that_stopped_is_refused_with_the_rows_that_are_sound(path, height, first, sure):
    write_partly(path, slice(60), chunks=(height, 4))
    with pytest.raises(DataError, match=rf"Rows {first} to 99 .*never written.*range\({sure}\)"):
        HDF5(path)
    assert (read(HDF5(path, allow_unwritten=True).select(range(sure)))["image"] == 9).all()


def test_check_finds_images_that_end_before_their_labels(path):
    images = np.repeat([[9] * 8, [0] * 8], [6, 4], axis=0)
    assert "blank from row 6" in findings(HDF5(write(path, x=images, y=np.arange(10))))
    assert not findings(HDF5(write(path, x=images[[0, 9] * 5], y=np.arange(10))))


def test_labels_that_were_never_written_are_not_class_0(path):
    with h5py.File(write(path, x=noise(5, 2)), "a") as file:
        file.create_dataset("label", (5,), "i8")
    with pytest.raises(DataError, match="Rows 0 to 4 of 'label'.*never written"):
        HDF5(path)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (slice(60), {}, "blank from row 60"),
        (slice(90), {"chunks": (50, 8)}, "blank from row 90"),
        (slice(60), {"chunks": (1, 8), "fillvalue": 7}, "blank from row 60"),
        (slice(0, 100, 2), {"chunks": (1, 8)}, "50 rows never written, first row 1"),
        (slice(0, 100, 2), {"chunks": (1, 8), "fillvalue": 0}, None),
        (slice(100), {}, None),
    ],
)
def test_check_finds_unwritten_rows(path, rows, options, message):
    found = findings(HDF5(write_partly(path, rows, **options)).select(range(100)))
    assert message in found if message else not found

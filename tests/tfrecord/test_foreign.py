"""Formats that tfinputs does not read are named, and the lines in the error do read them."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import shutil
import textwrap

import h5py
import numpy as np
import PIL.Image
import pytest

import tfinputs
from tests.tfrecord.files import example, numbered

X = [3, 1, 2]


def table():
    return pytest.importorskip("pandas").DataFrame({"x": X, "word": ["a", "b,c", "é"]})


def netcdf3(path):
    with pytest.importorskip("netCDF4").Dataset(path, "w", format="NETCDF3_CLASSIC") as file:
        file.createDimension("time", 3)
        file.createDimension("lat", 2)
        file.createVariable("lat", "f4", ["lat"])[:] = [0, 1]
        file.createVariable("x", "i4", ["time"])[:] = X


def hdf5(path):
    with h5py.File(path, "w") as file:
        file["x"] = X


def array_record(path):
    module = pytest.importorskip("array_record.python.array_record_module")
    writer = module.ArrayRecordWriter(str(path), "group_size:1")
    for x in X:
        writer.write(example(x=[x]))
    writer.close()


def packed(module, write):
    return lambda path: (write(path), path.write_bytes(module.compress(path.read_bytes())))


def archive(kind):
    def write(path):
        (folder := path.parent / "inside").mkdir()
        hdf5(folder / "a.h5")
        shutil.move(shutil.make_archive(str(path.parent / "made"), kind, folder), path)

    return write


def zarr_store(path):
    group = pytest.importorskip("zarr").open_group(str(path), mode="w")
    group["x"], group["lat"] = np.array(X), np.zeros(2)


def text(content):
    return lambda path: path.write_bytes(content.encode())


def matlab(path):
    pytest.importorskip("scipy.io").savemat(path, {"x": X}, appendmat=False)


def parquet(path):
    pytest.importorskip("pyarrow", exc_type=ImportError)  # The newest needs NumPy 2.
    table().to_parquet(path)


IDX = b"\0\0\x08\x01\0\0\0\3" + bytes(X)
CASES = {
    "netCDF-3": netcdf3,
    "MATLAB 5": matlab,
    "HDF5 file compressed with gzip": packed(gzip, hdf5),
    "HDF5 file compressed with bz2": packed(bz2, hdf5),
    "compressed with lzma": packed(lzma, lambda path: numbered(path, X)),
    "IDX file.* gzip": packed(gzip, lambda path: path.write_bytes(IDX)),
    "Parquet": parquet,
    "JSON lines": text("\ufeff" + "".join(json.dumps({"x": x}) + "\r\n\r\n" for x in X)),
    "JSON list": text(json.dumps([{"x": x} for x in X], indent=2)),
    "CSV file": lambda path: table().to_csv(path, index=False),
    "CSV file compressed": packed(gzip, text("\ufeffx;y\r\n3;a\r\n\r\n1;b\r\n2;c\r\n")),
    "CSV": text("x\ty\n3\ta\n1\tb\n2\tc\n"),
    "ArrayRecord": array_record,
    "pickle": lambda path: path.write_bytes(pickle.dumps({"x": np.array(X)})),
    "tar archive": archive("tar"),
    "a tar archive": archive("gztar"),
    "zip archive": archive("zip"),
    "Zarr store": zarr_store,
}


def followed(call, path, name):
    with pytest.raises(tfinputs.DataError, match=f"^{path} is .*{name}") as caught:
        call(path)
    scope = {"tfinputs": tfinputs}
    exec(textwrap.dedent(str(caught.value).split("\n", 1)[1]), scope)
    return list(scope["source"])


@pytest.mark.parametrize("name", CASES)
def test_the_lines_in_the_error_read_the_file(tmp_path, name):
    CASES[name](path := tmp_path / "NEW PATH's.bin")
    rows = followed(tfinputs.open, path, name)
    assert [row["x"] if "x" in row else next(iter(row.values())) for row in rows] == X


@pytest.mark.parametrize("name", ["Parquet", "Zarr store", "CSV file compressed"])
def test_tfrecords_names_them_too(tmp_path, name):
    CASES[name](path := tmp_path / "data")
    assert [row["x"] for row in followed(tfinputs.TFRecords, path, name)] == X


def test_class_folders(tmp_path):
    images = []
    for shade, name in enumerate(["cat/1.PNG", "cat/2.png", "dog/1.png"]):
        PIL.Image.new("L", (2, 2), shade).save(out := io.BytesIO(), "PNG")
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(out.getvalue())
        images.append(out.getvalue())
    (path.parent / "._1.png").write_bytes(b"What macOS leaves beside a file.")
    (tmp_path / "README.txt").write_text("Pets.")
    rows = followed(tfinputs.TFRecords, tmp_path, "images")
    assert [(row["image"], row["label"]) for row in rows] == list(
        zip(images, [0, 0, 1], strict=True)
    )

"""Names the formats that tfinputs does not read, and gives the lines of Python that do."""

from __future__ import annotations

import contextlib
import csv
import glob
import importlib
import json
import os
import pathlib
import re
import textwrap
import zipfile

_HEAD_BYTES = 2**16
_IMAGES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp")
_PACKERS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "lzma"}

# Each of these programs ends by defining `source`. PATH stands for the file's name, and NEW for
# the name of a file or folder that the program makes.
_OURS = "\nsource = tfinputs.{}(PATH)"
_TABLE = """
import pandas
table = pandas.{}
source = tfinputs.Arrays({{str(name): column.to_numpy() for name, column in table.items()}})"""
_NETCDF = """
import netCDF4
variables = netCDF4.Dataset(PATH).variables
rows = max(variables.values(), key=lambda v: v.size).dimensions[:1]
source = tfinputs.Arrays({n: v[:] for n, v in variables.items() if v.dimensions[:1] == rows})"""
_MATLAB = """
import scipy.io
arrays = scipy.io.loadmat(PATH, squeeze_me=True)  # Transpose any with an example in each column.
source = tfinputs.Arrays({name: a for name, a in arrays.items() if not name.startswith("__")})"""
_ARRAY_RECORD = """
import tensorflow as tf
from array_record.python.array_record_data_source import ArrayRecordDataSource
records = ArrayRecordDataSource([PATH])
with tf.io.TFRecordWriter(NEW) as writer:
    for i in range(len(records)):
        writer.write(records[i])
source = tfinputs.TFRecords(NEW)"""
_IDX = """
import numpy as np
data = np.fromfile(PATH, np.uint8)
start = 4 + 4 * int(data[3])
source = tfinputs.Arrays(data[start:].reshape(data[4:start].view(">i4")))"""
_PICKLE = """
import pathlib, pickle
# Loading a pickle runs the code in it. Do so only if you trust whoever made the file.
source = tfinputs.Arrays(pickle.loads(pathlib.Path(PATH).read_bytes(), encoding="latin1"))"""
_TAR = """
import os, subprocess
os.mkdir(NEW)
subprocess.run(["tar", "-xf", PATH, "-C", NEW], check=True)
source = tfinputs.open(NEW)"""
_ZIP = """
import shutil
shutil.unpack_archive(PATH, NEW, "zip")
source = tfinputs.open(NEW)"""
_ZARR = """
import zarr
store = zarr.open(PATH, mode="r")
arrays = dict(store.arrays()) if isinstance(store, zarr.Group) else {"data": store}
size = max(arrays.values(), key=lambda a: a.size).shape[0]
source = tfinputs.Arrays({name: a for name, a in arrays.items() if a.shape[:1] == (size,)})"""
_XARRAY = """
import xarray; source = tfinputs.Arrays(xarray.open_zarr(PATH, chunks=None))"""

# A pattern for a file's first bytes, what the file then is, and a program or a sentence of advice.
_SIGNATURES = [
    (rb"CDF[\x01\x02\x05]", "a netCDF-3 file (only netCDF-4 is HDF5)", _NETCDF),
    (rb"MATLAB 5\.0", "a MATLAB 5 file (only those saved with -v7.3 are HDF5)", _MATLAB),
    (rb"PAR1", "a Parquet file", _OURS.format("Table")),
    (rb"ARROW1", "an Arrow (Feather) file", _TABLE.format("read_feather(PATH)")),
    (rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f", "an ArrayRecord file", _ARRAY_RECORD),
    (rb"\0\0\x08[\x01-\x04]\0", "an IDX file, as MNIST's are", _IDX),
    (rb".{257}ustar", "a tar archive", _TAR),
    (rb"\x80[\x02\x03][]}(c]|\x80[\x04\x05]\x95", "a Python pickle", _PICKLE),
    (rb"\x0e\x03\x13\x01", "an HDF4 file", "Convert it with The HDF Group's h4toh5."),
    (rb"\x28\xb5\x2f\xfd", "compressed with Zstandard", "Unpack it with `zstd -d`."),
    (rb"SQLite format 3\0", "an SQLite database", "Give a query's columns to tfinputs.Arrays."),
    (rb"\xff\xd8\xff|\x89PNG", "a single image", "Give tfinputs.open the folder of the images."),
    (rb"version https://git-lfs|/annex/objects/", "a Git pointer", "Fetch the data itself."),
    (rb"(?i)\s*<(!doctype html|html)", "a web page", "Its download may have failed; repeat it."),
]


def foreign(path: str | os.PathLike[str]) -> str | None:
    """Returns what a local file or folder is and how to read it, if its format is not one of ours.

    Ask only once our own formats have been ruled out: a TFRecord file can start with any bytes.
    The text is a whole message. Its indented lines, if any, are a program that defines `source`.
    """
    path = os.fspath(path)
    try:
        found = _folder(path) if os.path.isdir(path) else _file(path)
    except OSError:
        return None
    if found is None:
        return None
    what, advice = found
    if not advice.startswith("\n"):
        return f"{path} is {what}. {advice}"
    program = textwrap.indent(advice, "    ")
    if advice.count("\n") == 1:
        return f"{path} is {what}. This line reads it:\n{program}"
    return f"{path} is {what}, which tfinputs does not read by itself. These lines do:\n{program}"


def _filled(advice: str, **names: str) -> str:
    return re.sub("|".join(names), lambda name: repr(names[name[0]]), advice)


def _new_name(path: str) -> str:
    """Returns a name beside `path` that nothing has, without its last suffix if that is free."""
    name = os.path.splitext(path)[0]
    while os.path.lexists(name):
        name += ".unpacked"
    return name


def _file(path: str) -> tuple[str, str] | None:
    if not os.path.isfile(path):  # Opening a pipe would wait for ever.
        return None
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    for magic, module in _PACKERS.items():
        if head.startswith(magic):
            return _packed(path, module)
    found = _zip(path) if head.startswith(b"PK\3\4") else _plain(path, head)
    return found and (found[0], _filled(found[1], PATH=path, NEW=_new_name(path)))


def _packed(path: str, module: str) -> tuple[str, str] | None:
    try:
        with importlib.import_module(module).open(path) as file:
            head = file.read(_HEAD_BYTES)
    except Exception:  # Each of the three modules has errors of its own for a broken stream.
        return None
    new = _new_name(path)
    what, advice = _plain(new, head) or ("a file", "\nsource = tfinputs.open(PATH)")
    if advice is _TAR:
        return what, _filled(advice, PATH=path, NEW=new)
    if what in ("a CSV file", "a file of JSON lines", "a text file"):  # These are read packed.
        return f"{what} compressed with {module}", _filled(advice, PATH=path)
    if head.startswith((b"\x89HDF", b"MATLAB 7.3", b"\x93NUMPY")):
        what = "a NumPy file" if head.startswith(b"\x93") else "an HDF5 file"
    elif what == "a file" and module == "gzip":  # TFRecords are read in this form.
        return None
    if advice.startswith("\n"):
        advice = f"""
import {module}, shutil
with {module}.open({path!r}) as packed, open({new!r}, "xb") as plain:
    shutil.copyfileobj(packed, plain){_filled(advice, PATH=new, NEW=_new_name(f"{new}.new.0"))}"""
    return f"{what} compressed with {module}", advice


def _zip(path: str) -> tuple[str, str] | None:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return None
    if any(name.endswith("/data.pkl") for name in names):
        return "a PyTorch file", "Load it with torch.load, and give its arrays to tfinputs.Arrays."
    return None if all(name.endswith(".npy") for name in names) else ("a zip archive", _ZIP)


def _plain(name: str, head: bytes) -> tuple[str, str] | None:
    for pattern, what, advice in _SIGNATURES:
        if re.match(pattern, head, re.DOTALL):
            return what, advice
    if re.search(rb"[\0-\x08]", head):
        return None
    text = head.decode("utf-8-sig", "replace")
    lines = [line for line in re.split(r"[\r\n]+", text) if line.strip()]
    if re.match(r'\s*\{\s*"', text) and (name.lower().endswith("jsonl") or _is_json(lines[0])):
        return "a file of JSON lines", _OURS.format("JSONLines")
    if re.match(r"\s*\[\s*\{", text):
        read = "read_json(PATH, dtype=False, convert_dates=False, encoding='utf-8-sig')"
        return "a JSON list", _TABLE.format(read)
    for sep in ",\t;" if len(lines) > 1 and not name.endswith(".txt") else "":
        widths = {len(row) for row in csv.reader(lines[:3], delimiter=sep)}
        if len(widths) == 1 and widths != {1}:
            return "a CSV file", _OURS.format("Table")
    if name.lower().endswith((".csv", ".tsv")):
        return "a CSV file", _OURS.format("Table")
    is_text = lines and name.lower().endswith(".txt")
    return ("a text file", _OURS.format("Lines")) if is_text else None


def _is_json(line: str) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        return isinstance(json.loads(line), dict)
    return False


def _folder(path: str) -> tuple[str, str] | None:
    marks = ("zarr.json", ".zgroup", ".zarray")
    if any(os.path.isfile(os.path.join(path, mark)) for mark in marks):
        notes = [*pathlib.Path(path).glob("*/.zattrs"), *pathlib.Path(path).glob("*/zarr.json")]
        # Only xarray applies the packing and the missing values that it wrote.
        named = any(re.search(b"_ARRAY_DIMENSIONS|dimension_names", f.read_bytes()) for f in notes)
        return "a Zarr store", _filled(_XARRAY if named else _ZARR, PATH=path)
    names = (
        name for depth in (1, 2, 3) for name in glob.iglob("/".join("*" * depth), root_dir=path)
    )
    if any(name.lower().endswith(_IMAGES) for name in names):
        return "a folder of images", _filled("\nsource = tfinputs.ImageFolder(PATH)", PATH=path)
    return None

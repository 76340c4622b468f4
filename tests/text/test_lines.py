"""Lines and JSONLines, on files as people save them."""

import bz2
import gzip
import json
import lzma
import pickle

import numpy as np
import pyarrow as pa
import pytest

import tfinputs
from tests.helpers import real_rows
from tfinputs import DamageError, DataError, Feature, Resources
from tfinputs.storage import text

LINES = ["first line", "  indented, é 🙂", "a\u2028b\x0cc", "last"]
SAVED = {
    "clean": lambda s: s.encode(),
    "BOM": lambda s: s.encode("utf-8-sig"),
    "UTF-16": lambda s: s.encode("utf-16"),
    "CRLF": lambda s: s.replace("\n", "\r\n").encode(),
    "CR": lambda s: s.replace("\n", "\r").encode(),
    "no last newline": lambda s: s[:-1].encode(),
    "empty rows": lambda s: ("\n" + s.replace("\n", "\n \t\n\n")).encode(),
    "gzip in two members": lambda s: gzip.compress(s.encode()[:9]) + gzip.compress(s.encode()[9:]),
    "bz2": lambda s: bz2.compress(s.encode()),
    "xz": lambda s: lzma.compress(s.encode()),
    "zstd": lambda s: pa.compress(s.encode(), "zstd", asbytes=True),
}
ON_DISK = Resources(memory=0)


def texts(source):
    return [row["text"].decode() for row in source]


def write(path, objects):
    path.write_text("".join(json.dumps(each) + "\n" for each in objects))
    return path


def plain(source):
    return [
        {name: np.asarray(value, object).tolist() for name, value in row.items()} for row in source
    ]


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("block", [1, 7, 2**20])
def test_any_way_of_saving_gives_the_same_rows(tmp_path, monkeypatch, form, block):
    monkeypatch.setattr(text, "_BLOCK_BYTES", block)
    (tmp_path / "a.txt").write_bytes(SAVED[form]("\n".join(LINES) + "\n"))
    assert texts(tfinputs.open(tmp_path / "a.txt")) == LINES
    objects = "".join(json.dumps({"text": line}, ensure_ascii=False) + "\n" for line in LINES)
    (tmp_path / "a.jsonl").write_bytes(SAVED[form](objects))
    assert texts(tfinputs.open(tmp_path / "a.jsonl")) == LINES


def test_a_folder_or_glob_gives_its_files_in_order_without_the_notes(tmp_path):
    for name in ["part-10.txt", "part-2.TXT", "README.txt", "LICENSE", "a.md", "b.md", "info.json"]:
        (tmp_path / name).write_text(name)
    assert texts(tfinputs.Lines(tmp_path)) == ["part-2.TXT", "part-10.txt"]
    assert texts(tfinputs.open(tmp_path)) == ["part-2.TXT", "part-10.txt"]
    assert texts(tfinputs.Lines(tmp_path / "*.md")) == ["a.md", "b.md"]


def test_notes_beside_other_data_are_not_taken_for_it(tmp_path):
    (tmp_path / "labels.txt").write_text("cat\n")
    (tmp_path / "train").mkdir()
    np.save(tmp_path / "train/x.npy", [1, 2])
    with pytest.raises(DataError, match="subfolders"):
        tfinputs.open(tmp_path)
    write(tmp_path / "train/meta.jsonl", [{"a": 1}])
    assert isinstance(tfinputs.open(tmp_path / "train"), tfinputs.Arrays)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\n\ncaf\xe9\n", "line 3, is not UTF-8"),
        (b"a\n" + b"x" * 101 + b"\n", "line 2, is over the limit of 100 bytes"),
        (gzip.compress(b"some text\n" * 9, mtime=0)[:-9], "cannot be unpacked"),
        ("abc\n".encode("utf-16-le"), "UTF-8"),
        (b"\n\n", "holds no rows"),
    ],
)
def test_a_bad_file_is_named(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(text, "_BLOCK_BYTES", 16)
    monkeypatch.setattr(text, "LONGEST_LINE", 100)
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(DataError, match=f"a.txt.* {message}"):
        tfinputs.Lines(tmp_path / "a.txt")


def test_the_copy_is_made_once_and_follows_the_file(bucket):
    (bucket.folder / "a.txt.gz").write_bytes(gzip.compress(b"one\ntwo\n"))
    assert texts(tfinputs.Lines(bucket.url("*.gz"), resources=ON_DISK)) == ["one", "two"]
    bucket.reset()
    again = tfinputs.Lines(bucket.url("*.gz"), resources=ON_DISK)
    assert texts(pickle.loads(pickle.dumps(again))) == ["one", "two"]
    assert bucket.counts()["requests"] <= 4  # They only list.
    (bucket.folder / "a.txt.gz").write_bytes(gzip.compress(b"uno\ndos\n"))
    assert texts(tfinputs.Lines(bucket.url("*.gz"), resources=ON_DISK)) == ["uno", "dos"]


def test_every_key_becomes_a_feature_that_holds_all_its_values(tmp_path):
    chat = [{"role": "user", "n": 1}, {"n": 2}]
    first = {"_id": 7, "x": 1, "ids": [], "meta": {"ok": True}, "chat": [], "big": 2**63}
    last = {"x": 2.5, "ids": [4, 5], "meta": {"ok": False}, "chat": chat, "big": 1}
    last |= {"late": -3, "note": "hi", "grid": [[1, 2], [3, 4]]}
    source = tfinputs.JSONLines(write(tmp_path / "a.jsonl", [first] * 300 + [last]))
    assert plain(source.select([0, 300])) == [
        {"x": 1.0, "ids": [], "meta/ok": True, "big": 2**63, "chat/role": [], "chat/n": []}
        | {"late": [], "note": b"", "grid": []},
        {"x": 2.5, "ids": [4, 5], "meta/ok": False, "big": 1, "chat/role": [b"user", b""]}
        | {"chat/n": [1, 2], "late": [-3], "note": b"hi", "grid": [[1, 2], [3, 4]]},
    ]
    assert source.spec["late"].missing == -(2**31)
    features = {"late": Feature((), "int8", default=9), "ids": Feature((2,), "float32", default=0)}
    declared = tfinputs.JSONLines(tmp_path / "a.jsonl", features={**features, "ok": "meta/ok"})
    assert plain(declared.select([0, 300])) == [
        {"late": 9, "ids": [0, 0], "ok": True},
        {"late": -3, "ids": [4, 5], "ok": False},
    ]


def test_values_of_two_kinds_are_named_and_the_remedies_work(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"id": 1, "x": 1}, {"id": "b", "x": 2}])
    with pytest.raises(DataError, match="'id' is a whole number in .*line 1, but text in .*line 2"):
        tfinputs.JSONLines(path)
    assert plain(tfinputs.JSONLines(path, features=["x"])) == [{"x": 1}, {"x": 2}]
    strings = tfinputs.JSONLines(path, features={"id": Feature((), "string")})
    assert plain(strings) == [{"id": b"1"}, {"id": b"b"}]


@pytest.mark.parametrize("bad", ['{"x": ', "[1]", "[" * 10**5, r'{"x": 0, "s": "\ud800"}'], ids=len)
def test_a_bad_line_is_named_by_file_and_number_or_skipped(tmp_path, bad):
    write(tmp_path / "a.jsonl", [{"x": 1, "s": ""}])
    (tmp_path / "b.jsonl").write_text(f'{{"x": 2}}\n\n{bad}\n{{"x": 3}}')
    source = tfinputs.JSONLines(tmp_path, resources=ON_DISK)
    for each in (source, source.cache()):
        with pytest.raises(DamageError, match=r"b.jsonl, line 3\b"):
            list(each)
        skipping = tfinputs.InputFn(each, batch_size=2, training=False, on_error="skip")
        assert real_rows(skipping)["x"].tolist() == [1, 2, 3]


def test_one_json_value_is_told_from_lines(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"x": 1}], indent=2))
    with pytest.raises(DataError, match="is a JSON list"):
        tfinputs.JSONLines(tmp_path / "a.json")


def test_two_objects_without_a_last_newline_are_known_as_lines(tmp_path):
    (tmp_path / "a.json").write_text('{"x": 1}\n{"x": 2}')
    assert plain(tfinputs.open(tmp_path / "a.json")) == [{"x": 1}, {"x": 2}]


def test_a_key_with_a_default_may_be_null_throughout(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"age": null, "height": 2}\n')
    default = Feature((), "int32", default=7)
    assert plain(tfinputs.JSONLines(path, features={"age": default})) == [{"age": 7}]
    with pytest.raises(tfinputs.ConfigError, match="Did you mean 'height'"):
        tfinputs.JSONLines(path, features={"heigth": default})

"""Table, on CSV as people save it and on Parquet."""

import csv
import datetime
import decimal
import io
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tfinputs
from tests.helpers import global_batches, joined, real_rows
from tests.text.test_lines import ON_DISK, SAVED, plain
from tfinputs import Blocks, ConfigError, DataError, Feature, InputFn, Resources, Table
from tfinputs.storage import text

CELLS = [
    ["key", "age", "weight", "note", "ok"],
    ["007", "31", "70.5", 'says "hi", twice; or\nmore', "true"],
    ["012", "", "-1e3", "NA", "FALSE"],
    ["120", "5", "8", "", "True"],
]
ROWS = [
    {"key": b"007", "age": [31], "weight": 70.5, "note": CELLS[1][3].encode(), "ok": True},
    {"key": b"012", "age": [], "weight": -1000, "note": b"NA", "ok": False},
    {"key": b"120", "age": [5], "weight": 8, "note": b"", "ok": True},
]


def written(cells=CELLS, **options):
    csv.writer(out := io.StringIO(), lineterminator="\n", **options).writerows(cells)
    return out.getvalue()


LAYOUTS = {
    "tab": written(delimiter="\t"),
    "bar": written(delimiter="|"),
    "decimal comma": written(delimiter=";").replace("70.5", "70,5"),
    "all quoted": written(quoting=csv.QUOTE_ALL),
    "spaces": written(delimiter="|", quoting=csv.QUOTE_ALL).replace("|", ", "),
    "title": "Patients\n" + written(),
    "title with a comma": "Patients, May 2024\n\n" + written(delimiter=";"),
    "a spreadsheet's title": written(
        [["Patients", *[""] * 4], ["By", "Ana", *[""] * 3], [""] * 5, *CELLS]
    ),
    "sep line": "sep=;\n" + written(delimiter=";"),
    "empty rows": written([CELLS[0], [], CELLS[1], [""] * 5, [" "], *CELLS[2:], []]),
    "trailing separators": written([[*row, ""] for row in CELLS]),
}
FORMS = {name: form(written()) for name, form in SAVED.items() if name != "empty rows"}
FORMS |= {name: content.encode() for name, content in LAYOUTS.items()}


@pytest.mark.parametrize("form", FORMS)
def test_any_way_of_saving_gives_the_same_rows(tmp_path, monkeypatch, form):
    (tmp_path / "a.csv").write_bytes(FORMS[form])
    assert plain(tfinputs.open(tmp_path / "a.csv")) == ROWS
    monkeypatch.setattr(text, "_BLOCK_BYTES", 25)
    assert plain(Table(tmp_path / "a.csv", resources=ON_DISK)) == ROWS


MANY = "".join(f"{i},{i}\n" for i in range(9))


@pytest.mark.parametrize(
    ("content", "message", "remedy", "last"),
    [
        ("1,2\n3,4\n", "line 1, holds the number 1", {"header": ["a", "b"]}, {"a": 3, "b": 4}),
        ("a,2020\nx,4\n", "header=1", {"header": 1}, {"a": b"x", "2020": 4}),
        ("a;b\n1,234;2\n", "line 2: '1,234' may have", {"decimal": ","}, {"a": 1.234, "b": 2}),
        ("tags\na;b\nc;d\ne;f\n", "Line 1 or line 2", {"separator": ","}, {"tags": b"e;f"}),
        ('a\tb\n1\tx\n2\t"y" z\n', "line 3: .* quote", {"quoted": False}, {"a": 2, "b": b'"y" z'}),
        ('a,b\n1,"x\n2,y\n', "line 2: .* quote", {"quoted": False}, {"a": 2, "b": b"y"}),
        (f"a,b\n{MANY}\n9,#DIV/0!\n", "line 12: 'b' .*DIV", {"features": ["a"]}, {"a": 9}),
        (f'a,b\n0,0\n1,"x\ny"\n\n{MANY}1,2,3\n', "line 15, has 3 cells", None, None),
        (f"a,b\n1\n{MANY}", "line 2, has 1 cells", None, None),
        ("a,b\nr,x,y\ns,x,z\nt,x,z\n", "[Ll]ine 2", None, None),
        (
            "a,b,c\nx,y,1\nTotal,,1\n",
            "line 3, .* totals",
            {"header": 1},
            {"a": b"Total", "b": b"", "c": 1},
        ),
        ('a,b\n1,"1,234.5"\n', "line 2: 'b' .*1,234.5", {"features": ["a"]}, {"a": 1}),
        ("My pets\n\npet\ncat\ndog\n", "title above line 3", {"header": 3}, {"pet": b"dog"}),
        ("Ages\nage\n1\n2\n", "title above line 2", {"header": 2}, {"age": 2}),
        ("x,cat\ny,dog\nz,cat\n", "'cat', like", {"header": ["a", "b"]}, {"a": b"z", "b": b"cat"}),
        ("x.png\ny.png\n", "'x.png', like", {"header": ["a"]}, {"a": b"y.png"}),
        ("a,b\nx,1\nSum,1\n", "line 3, .* totals", {"header": 1}, {"a": b"Sum", "b": 1}),
        ("t,w\ns,kg\n1,2\n3,4\n", "skip=1 if it holds", {"skip": 1}, {"t": 3, "w": 4}),
        ("a,b,w\n,,kg\nx,y,2\n", "line 2, .*skip=1", {"skip": 1}, {"a": b"x", "b": b"y", "w": 2}),
        ("t,w\n1/s,%\n-,sum\n01,2\n03,4\n", "skip=2", {"skip": 2}, {"t": b"03", "w": 4}),
        ("a,b\nx,y\nz,1\n", "skip=0", {"skip": 0}, {"a": b"z", "b": b"1"}),
        ("a,b\n1,1\n2,７\n3,3\n", "line 3: 'b' .*７", {"features": ["a"]}, {"a": 3}),
        ("a,a\n1,2\n", "two columns 'a'", None, None),
        ("a,b\n", "holds no rows", None, None),
        ("", "holds no rows", None, None),
    ],
)
def test_what_is_unclear_or_wrong_is_named(tmp_path, content, message, remedy, last):
    (path := tmp_path / "a.csv").write_text(content)
    with pytest.raises(DataError, match=message) as caught:
        Table(path)
    assert str(path) in str(caught.value)
    assert remedy is None or plain(Table(path, **remedy))[-1] == last


def test_commas_in_each_line_of_a_file_of_tabs_are_text(tmp_path):
    (tmp_path / "a.tsv").write_text("n\ttext, raw\n1\tgood, very\n0\tbad, so\n")
    assert plain(Table(tmp_path / "a.tsv"))[0] == {"n": 1, "text, raw": b"good, very"}


@pytest.mark.parametrize("title", ["Labels\n", "Labels,\n", "Labels, May\n\n"])
def test_a_title_above_two_columns_is_no_header(tmp_path, title):
    (tmp_path / "a.csv").write_text(title + "id,y\na,1\nb,2\n")
    assert plain(Table(tmp_path / "a.csv")) == [{"id": b"a", "y": 1}, {"id": b"b", "y": 2}]


@pytest.mark.parametrize(
    ("title", "table"),
    [
        ("Staff list", "name\nAnn\nBob\n"),
        ("Staff", "name\nAnn\nBob\n"),
        ("Staff, by town", "who,town\nAnn,Rome\nBob,Oslo\n"),
        ("Staff;May 2024", "Who;Town\nAnn;Rome\nBob;Oslo\n"),
        ("Staff list,Spring term", "who,town\nAnn,Rome\nBob,Oslo\n"),
        ("Staff,Spring,", "Who,Town,Job\nAnn,Rome,Cook\nBob,Oslo,Vet\n"),
        ("Staff,", "Who,Town\nAnn,Rome\nBob,Oslo\n"),
        ("Staff,by,town", "who,town,born\nann,rome,1990-01-02\nbob,oslo,1991-03-04\n"),
        ("List of pets", "pet\ncat\ndog\n"),
        ("Pets", "pet\n" + "cat\ndog\n" * 4),
    ],
)
def test_a_title_as_wide_as_the_table_is_never_taken_for_its_header(tmp_path, title, table):
    separator = ";" if ";" in table else ","
    rows = csv.DictReader(io.StringIO(table), delimiter=separator)
    rows = [{name: cell.encode() for name, cell in row.items()} for row in rows]
    (path := tmp_path / "a.csv").write_text(table)
    assert plain(Table(path)) == rows
    path.write_text(f"{title}\n{table}")
    with pytest.raises(DataError, match="header=2"):
        Table(path)
    assert plain(Table(path, header=2)) == rows


@pytest.mark.parametrize("header", [None, 3])
def test_units_under_a_title_and_a_header_are_left_out_on_request(tmp_path, header):
    (path := tmp_path / "a.csv").write_text("Weights, May\n\nid,weight\ncode,kg\n01,2\n02,3\n")
    with pytest.raises(DataError, match="line 4, .* units.*skip=1"):
        Table(path, header=header)
    assert [row["weight"] for row in Table(path, header=header, skip=1)] == [2, 3]


@pytest.mark.parametrize("empty", ["", "\ufeff", '""\n', "\r\n;\r\n", "a;b", "Title\n\na;b\n"])
def test_a_file_without_rows_among_others_adds_none(tmp_path, empty):
    for name, content in enumerate([empty, "a;b\n1,5;x\n", empty, "a;b\n2,5;y\n"]):
        (tmp_path / f"{name}.csv").write_text(content)
    rows = plain(tfinputs.open(tmp_path).with_origin())
    assert [(row["a"], row["origin/file"]) for row in rows] == [(1.5, b"1.csv"), (2.5, b"3.csv")]


@pytest.mark.parametrize(
    "table",
    [
        "Home town,Pet's kind\nRome,Cat\nNew York,Dog\nOslo,Dog\nRome,Cat\n",
        "Image Index,Finding Labels\n1.png,Mass\n2.png,No Finding\n3.png,No Finding\n",
        "word,tag\nname,NOUN\nrun,VERB\nbig,ADJ\n",
    ],
)
def test_a_header_of_phrases_or_a_row_of_names_is_no_sign_of_a_title(tmp_path, table):
    (tmp_path / "a.csv").write_text(table)
    assert list(Table(tmp_path / "a.csv").spec) == table.partition("\n")[0].split(",")


def test_a_lone_column_keeps_its_missing_values(tmp_path):
    (tmp_path / "a.csv").write_text(written([["y"], [1], [None], [], [3]]))
    assert plain(Table(tmp_path / "a.csv")) == [{"y": [1]}, {"y": []}, {"y": [3]}]


def test_infinity_is_no_name_of_a_column(tmp_path):
    (tmp_path / "a.csv").write_text("y\n-inf\n1\n2\n")
    assert plain(Table(tmp_path / "a.csv"))[0] == {"y": -np.inf}


def test_columns_are_matched_by_name_and_typed_by_all_files(tmp_path):
    (tmp_path / "1.csv").write_text("a,b,c\n1,2,3.0\n")
    (tmp_path / "2.csv").write_text("c;b;a\n;x;0.25\n")
    assert plain(Table(tmp_path)) == [
        {"a": 1, "b": b"2", "c": [3]},
        {"a": 0.25, "b": b"x", "c": []},
    ]
    declared = Table(tmp_path, features={"c": Feature((), "uint8", default=7), "word": "b"})
    assert plain(declared) == [{"c": 3, "word": b"2"}, {"c": 7, "word": b"x"}]
    with pytest.raises(DataError, match="2.csv, line 2: 'a' does not fit"):
        Table(tmp_path, features={"a": Feature((), "int64")})
    with pytest.raises(ConfigError, match="Did you mean 'a'"):
        Table(tmp_path, features=["A"])


@pytest.mark.parametrize("statistics", [True, False])
def test_parquet_columns_of_every_kind(bucket, statistics):
    columns = {
        "n": [2**60, None, -4],
        "x": pa.array([0.5, 1, 2], pa.float32()),
        "city": pa.array(["a", None, "é"]).dictionary_encode(),
        "tags": [["a", "b"], None, []],
        "pair": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int8(), 2)),
        "grid": [[[1], [2]], [], [[3, 4]]],
        "image": [{"bytes": b"\xff\0"}, None, {"bytes": b""}],
        "chat": [[{"n": 1}, {"n": 2}], [], None],
        "map": pa.array([[("k", 1)], [], None], pa.map_(pa.string(), pa.int32())),
        "day": [datetime.date(1970, 1, 3)] * 3,
        "price": [decimal.Decimal("1.25")] * 3,
    }
    path = bucket.folder / "a.parquet"
    pq.write_table(pa.table(columns), path, row_group_size=2, write_statistics=statistics)
    source = pickle.loads(pickle.dumps(tfinputs.open(bucket.url("*.parquet"))))
    rows = plain(source)
    assert {name: [row[name] for row in rows] for name in source.spec} == {
        "n": [[2**60], [], [-4]],
        "x": [0.5, 1, 2],
        "city": [b"a", b"", "é".encode()],
        "tags": [[b"a", b"b"], [], []],
        "pair": [[1, 2], [3, 4], [5, 6]],
        "grid": [[[1], [2]], [], [[3, 4]]],
        "image/bytes": [b"\xff\0", b"", b""],
        "chat/n": [[1, 2], [], []],
        "map/key": [[b"k"], [], []],
        "map/value": [[1], [], []],
        "day": [2, 2, 2],
        "price": [1.25] * 3,
    }
    assert real_rows(InputFn(source, batch_size=3, training=False))["n"][1] == -(2**31)


def test_parquet_that_does_not_fit_is_named(tmp_path):
    pq.write_table(pa.table({"x": [1], "y": [[[1]]]}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"x": ["a"] * 2, "y": [[], [[1], []]]}), tmp_path / "2.parquet")
    with pytest.raises(DataError, match="'x' is int64 in .*1.parquet, but string in .*2.parquet"):
        Table(tmp_path)
    with pytest.raises(DataError, match="2.parquet, row 1: 'y' .* differ in length"):
        list(Table(tmp_path, features=["y"]))
    (tmp_path / "2.parquet").write_bytes((tmp_path / "1.parquet").read_bytes()[:-9])
    with pytest.raises(DataError, match="2.parquet is damaged"):
        Table(tmp_path)


def test_parquet_too_large_to_copy_is_read_by_row_groups(tmp_path):
    table = pa.table({"x": range(20_000), "ids": [[i] * (i % 3) for i in range(20_000)]})
    pq.write_table(table, path := tmp_path / "a.parquet", row_group_size=2000)
    source = Table(path, resources=Resources(memory=0, disk=0, cache_dir=tmp_path / "cache"))
    train = InputFn(source, batch_size=100, training=True, shuffle=Blocks(2000, lanes=2))
    copied = InputFn(Table(path), batch_size=100, training=True, shuffle=Blocks(2000, lanes=2))
    batch = joined([{"x": b["x"]} for b in global_batches(train, hosts=2, steps=200)])
    assert sorted(batch["x"]) == list(range(20_000))
    np.testing.assert_equal(global_batches(train, steps=3), global_batches(copied, steps=3))
    assert not list(tmp_path.glob("cache/*/*"))
    with pytest.raises(ConfigError, match=r"shuffle=Blocks\(2000\)"):
        global_batches(InputFn(source, batch_size=100, training=True), steps=1)


@pytest.mark.parametrize("suffix", ["txt", "jsonl", "csv", "parquet"])
def test_each_row_knows_its_file(tmp_path, suffix):
    for name, count in {"a": 2, "b": 1}.items():
        if suffix == "parquet":
            pq.write_table(pa.table({"x": [1] * count}), tmp_path / f"{name}.parquet")
        else:
            content = "x\n" + "1\n\n" * count if suffix == "csv" else '{"x": 1}\n\n' * count
            (tmp_path / f"{name}.{suffix}").write_text(content)
    rows = plain(tfinputs.open(tmp_path).with_origin())
    assert [(row["origin/file"][:1], row["origin/row"]) for row in rows] == [
        (b"a", 0),
        (b"a", 1),
        (b"b", 0),
    ]


def test_hives_partitions_are_columns(tmp_path):
    rows = [{"x": 1, "label": 3, "city": "São/P"}, {"x": 2, "label": 10, "city": "007"}]
    pq.write_to_dataset(pa.Table.from_pylist(rows), tmp_path / "lr=1", ["label", "city"])
    files = tmp_path / "lr=1/*/*/*.parquet"
    found = sorted(plain(Table(files)), key=lambda row: row["x"])
    assert found == [{**row, "city": row["city"].encode()} for row in rows]
    assert sorted(row["label"] for row in Table(files, features=["label"])) == [3, 10]


def test_headers_may_differ_in_letter_case(tmp_path):
    (tmp_path / "a.csv").write_text("id,Age\na,1\n")
    (tmp_path / "b.csv").write_text("AGE,ID\n2,b\n")
    assert plain(Table(tmp_path)) == [{"id": b"a", "Age": 1}, {"id": b"b", "Age": 2}]

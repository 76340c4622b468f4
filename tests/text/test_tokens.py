"""`cache`, `pack(split=True)`, `NextToken` and `Tokens`."""

import concurrent.futures
import dataclasses
import functools
import os
import pickle
import sqlite3

import numpy as np
import pytest

import tfinputs
from tests.helpers import global_batches, real_rows
from tests.text.test_lines import ON_DISK, plain
from tfinputs import ConfigError, DataError, InputFn, Resources, Tokens, ops
from tfinputs.sources import cached

SIZES = [3, 1, 40, 0, 7, 8, 2, 9000, 5]
DOCUMENTS = [list(range(10 * i + 1, 10 * i + 1 + n)) for i, n in enumerate(SIZES)]


def tokenise(example):
    return {"ids": np.array(DOCUMENTS[int(example["text"])], np.int64)}


@pytest.fixture
def lines(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(map(str, range(len(SIZES)))))
    return tfinputs.Lines(tmp_path / "a.txt", resources=Resources(cache_dir=tmp_path / "cache"))


def cut(documents, length):
    """Returns the rows of tokens, segment ids and positions, in plain Python."""
    flat = [(token, number) for number, each in enumerate(documents) for token in each]
    rows = []
    for start in range(0, len(flat), length):
        ids, owners = zip(*flat[start : start + length], strict=True)
        segments = [sorted(set(owners)).index(owner) + 1 for owner in owners]
        positions = [i - owners.index(owner) for i, owner in enumerate(owners)]
        row = {"ids": ids, "ids_segment_ids": segments, "ids_positions": positions}
        rows.append({name: [*each, *[0] * (length - len(ids))] for name, each in row.items()})
    return rows


@pytest.mark.parametrize("kept", [False, True])
def test_splitting_loses_no_token(lines, kept):
    tokens = lines.map(tokenise, cache_key="v1")
    tokens = pickle.loads(pickle.dumps(tokens.cache())) if kept else tokens
    assert plain(tokens.pack(44, split=True)) == cut(DOCUMENTS, 44)
    assert plain(tokens.select([5, 3, 0]).pack(4, split=True)) == cut(
        [DOCUMENTS[5], DOCUMENTS[0]], 4
    )
    whole = tokens.select(range(7))
    assert plain(whole.pack(40)) == plain(tfinputs.Arrays({"ids": DOCUMENTS[:7]}).pack(40))


def test_kept_tokens_resume_on_other_hosts_and_evaluate_each_once(lines):
    rows = lines.map(tokenise, cache_key="v1").cache().pack(1000, split=True)
    train = InputFn(rows, batch_size=4, training=True, ops=[ops.NextToken("ids")])
    again = lines.map(tokenise, cache_key="v1").cache().pack(1000, split=True)
    resumed = dataclasses.replace(train, source=again).resume(train.state(3))
    np.testing.assert_equal(
        global_batches(resumed, hosts=2, steps=4), global_batches(train, steps=7)[3:]
    )
    batch = real_rows(dataclasses.replace(train, training=False), hosts=2)
    assert batch["ids"][batch["ids_segment_ids"] > 0].tolist() == [
        t for each in DOCUMENTS for t in each
    ]


def test_a_target_counts_only_if_it_is_real_and_in_the_same_segment():
    source = tfinputs.Arrays({"ids": [[5, 0, 7], [8], [3, 4]]})

    def shifted(source, batch_size):
        fn = InputFn(
            source, batch_size=batch_size, training=False, pad=True, ops=[ops.NextToken("ids")]
        )
        (batch,) = fn.numpy()
        return [batch[name].tolist() for name in ("targets", "weights")]

    assert shifted(source.pack(4, split=True), 3) == [
        [[0, 7, 0, 0], [4, 0, 0, 0], [0, 0, 0, 0]],
        [[1, 1, 0, 0], [1, 0, 0, 0], [0, 0, 0, 0]],
    ]
    assert shifted(source, 4)[1] == [[1, 1, 0], [0, 0, 0], [1, 0, 0], [0, 0, 0]]


def test_the_function_runs_once_whoever_asks(lines, tmp_path):
    log = tmp_path / "calls"

    def noted(example):
        with open(log.parent / "calls", "a") as file:
            file.write("x")
        return tokenise(example)

    mapped = [lines.map(functools.partial(noted), cache_key="v1")] * 3
    log.write_text("")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for kept in pool.map(tfinputs.Source.cache, mapped):
            assert [row["ids"] for row in plain(kept)] == DOCUMENTS
    assert log.read_text() == "x" * len(SIZES)


def test_the_cache_is_never_read_for_another_function_or_other_data(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("\n".join(map(str, range(3000))))

    class Table:
        def __init__(self, changes):
            self.words = {str(i).encode(): i for i in range(3000)} | changes

    def row_2(table):  # No sample is that row, so only the function's identity tells.
        source = tfinputs.Lines(path).map(lambda e: {"x": table.words[e["text"]]}, cache_key="v1")
        return source.cache()[2]["x"]

    assert row_2(Table({})) == 2
    assert row_2(Table({b"2": 9})) == 9
    path.write_text(path.read_text().replace("\n2\n", "\n7\n"))
    assert row_2(Table({})) == 7


def test_a_damaged_cache_is_built_again(lines, tmp_path):
    lines.map(tokenise, cache_key="v1").cache()
    (entry,) = (path for path in tmp_path.glob("cache/rows*/*") if not path.suffix)
    with entry.open("r+b") as file:
        file.write(b"\xff")
    assert lines.map(tokenise, cache_key="v1").cache()[0]["ids"].tolist() == DOCUMENTS[0]


def test_what_cannot_be_kept_rightly_is_refused(lines):
    database = sqlite3.connect(":memory:")
    for source, message in [
        (lines.map(tokenise), "cache_key='v1'"),
        (lines.map(lambda e, rng: {"x": rng.random()}, cache_key="v1"), "takes an rng"),
        (lines.map(lambda e: {"x": database.total_changes}, cache_key="v1"), "uses a Connection"),
    ]:
        with pytest.raises(ConfigError, match=message):
            source.cache()
    small = dataclasses.replace(lines, resources=Resources(disk=1000))
    with pytest.raises(ConfigError, match=r"Resources\(disk="):
        small.map(tokenise, cache_key="v1").cache()


@pytest.mark.slow
@pytest.mark.parametrize("works_there", [True, False])
def test_slow_work_goes_to_worker_processes_if_it_can(lines, monkeypatch, tmp_path, works_there):
    monkeypatch.setattr(cached, "_PATIENCE", 0)
    monkeypatch.setattr(cached, "thread_count", lambda resources: 2)
    here = os.getpid()

    def where(example):
        assert works_there or os.getpid() == here
        return {"x": int(example["text"]), "is_here": os.getpid() == here}

    rows = plain(lines.map(where, cache_key="v1").cache())
    assert rows == [{"x": i, "is_here": not works_there} for i in range(len(SIZES))]


def test_shards_are_read_end_to_end(bucket):
    shards = [[1, 2, 3, 4, 5], [], [70_000], [6, 7, 8, 9, 10, 11, 12]]
    np.array(shards[0], "<u2").tofile(bucket.folder / "0.bin")
    np.save(bucket.folder / "1.npy", np.array(shards[1], "u1"))
    np.save(bucket.folder / "2.npy", np.array(shards[2], ">i4"))
    header = np.array([20240520, 1, 7, *[0] * 253], "<i4")
    (bucket.folder / "3.bin").write_bytes(header.tobytes() + np.array(shards[3], "<u2").tobytes())
    for place in (bucket.folder, bucket.url("*")):
        assert plain(Tokens(place, length=4, dtype="uint16", resources=ON_DISK)) == cut(shards, 4)


@pytest.mark.parametrize("dtype", ["uint16", "int32"])
def test_ids_of_a_narrower_type_mix_with_ready_tokens(tmp_path, dtype):
    np.save(tmp_path / "a.npy", [2**40, 2])
    narrow = tfinputs.Arrays({"ids": [np.array([3, 4], dtype)]}).pack({"ids": 2}, split=True)
    both = tfinputs.Mixture([narrow, Tokens(tmp_path / "a.npy", length=2)])
    assert both[0]["ids"].dtype == both.spec["ids"].dtype == np.int64
    for source in (both, both.narrowed(["ids"]).cache()):
        ids = real_rows(InputFn(source, batch_size=1, training=False))["ids"]
        assert ids.tolist() == [[3, 4], [2**40, 2]]


def test_shards_that_do_not_say_enough_are_refused(tmp_path):
    (tmp_path / "a.bin").write_bytes(bytes(range(1, 7)))
    with pytest.raises(ConfigError, match="dtype='uint16'"):
        tfinputs.open(tmp_path / "a.bin", length=2)
    with pytest.raises(DataError, match="6 bytes, which is not 1 ids of uint32"):
        Tokens(tmp_path / "a.bin", length=2, dtype="uint32")
    np.save(tmp_path / "rows.npy", np.arange(6).reshape(2, 3))
    assert Tokens(tmp_path / "rows.npy")[1]["ids"].tolist() == [3, 4, 5]
    with pytest.raises(ConfigError, match=r"rows of \[2, 3\]"):
        Tokens(tmp_path / "rows.npy", length=2)

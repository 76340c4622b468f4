"""Finding files, the index and its cache, compression, and the writer."""

import gzip
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import zlib

import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import global_batches, joined, real_rows
from tests.tfrecord.files import WAYS, evaluated, example, numbered, read, write
from tfinputs import ConfigError, DataError, InputFn, Resources, TFRecords
from tfinputs.sources.tfrecord import framing, index, shards, streaming
from tfinputs.sources.tfrecord.records import Records
from tfinputs.sources.tfrecord.source import recognises
from tfinputs.sources.tfrecord.writing import RecordWriter, serialize_example


def ids(source):
    return read(source)["id"].tolist()


@pytest.fixture
def scans(monkeypatch):
    """The names of the files that get scanned."""
    names, frames = [], shards.Shard.frames
    monkeypatch.setattr(
        shards.Shard, "frames", lambda s: names.append(os.path.basename(s.path)) or frames(s)
    )
    return names


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_compression_is_told_by_content(tmp_path, compression):
    path = numbered(tmp_path / "a", [4, 5, 6], compression)
    assert recognises(path)
    assert ids(TFRecords(path)) == [4, 5, 6]
    assert (
        TFRecords(path).fingerprint() == Records(numbered(tmp_path / "b", [4, 5, 6])).fingerprint()
    )


@pytest.mark.parametrize("length", [0x8B1F, 0x9C78])
def test_a_length_that_looks_like_compression_is_a_length(tmp_path, length):
    path = write(tmp_path / "a", [bytes(length)])
    assert read(Records(path))["record"].tolist() == [bytes(length)]


@pytest.mark.parametrize("way", WAYS)
def test_shards_of_every_kind_and_empty_ones_are_one_source(tmp_path, way):
    numbered(tmp_path / "a-0", [0, 1], "ZLIB")
    numbered(tmp_path / "a-1", [])
    numbered(tmp_path / "a-2", [], "GZIP")
    numbered(tmp_path / "a-3", [2, 3, 4])
    members = [gzip.compress(numbered(tmp_path / "a-10", [n]).read_bytes()) for n in (5, 6)]
    (tmp_path / "a-10").write_bytes(b"".join(members))
    assert evaluated(TFRecords(tmp_path), way)["id"].tolist() == list(range(7))


def test_globs_lists_folders_and_shard_counts(tmp_path):
    for shard, numbers in enumerate([[0, 1], [], [2, 3, 4]]):
        numbered(tmp_path / f"a-0000{shard}-of-00003", numbers)
    for paths in (tmp_path, tmp_path / "a-*", tmp_path / "a@3", sorted(tmp_path.iterdir())):
        assert ids(TFRecords(paths)) == [0, 1, 2, 3, 4]
    records = Records(tmp_path)
    np.testing.assert_equal(records.locate(np.array([1, 2, 4])), ([0, 2, 2], [1, 0, 2]))
    assert records.where(3) == f"{tmp_path}/a-00002-of-00003, record 1"


def test_no_records_is_an_error_at_once(tmp_path):
    with pytest.raises(DataError, match="No data file matches"):
        TFRecords(tmp_path / "*")
    numbered(tmp_path / "a-0", [])
    numbered(tmp_path / "a-1", [], "GZIP")
    with pytest.raises(DataError, match="every file is empty"):
        TFRecords(tmp_path)


def test_a_folder_gives_its_records_alone(tmp_path):
    path = numbered(tmp_path / "part-0", [1, 2])
    for name in (".hidden", "part-1.incomplete", "part-2.tmp"):
        numbered(tmp_path / name, [9])
    for name in ("part-0.crc", "part-0.md5", "part-0.tfindex", "README", "info.json", "vocab.de"):
        (tmp_path / name).write_text("some text that is long enough for a header")
    for name in ("_SUCCESS", "DONE"):
        (tmp_path / name).touch()
    (tmp_path / "logs").mkdir()
    assert Records(tmp_path).files == Records(tmp_path / "*").files == [str(path)]
    assert not any(map(recognises, [tmp_path / "README", tmp_path / "DONE", tmp_path / "logs"]))


def test_a_ruined_shard_does_not_pass_for_a_stray_file(tmp_path):
    numbered(tmp_path / "a0", [1])
    (tmp_path / "a1").write_text("<html>404 Not Found</html>")
    for paths in (tmp_path, tmp_path / "a1"):
        with pytest.raises(DataError, match="a1 is a web page"):
            TFRecords(paths)


def test_an_archive_of_shards_is_not_taken_for_one(tmp_path):
    (tmp_path / "in").mkdir()
    numbered(tmp_path / "in/a", range(5))
    for kind in ("tar", "gztar", "zip"):
        assert not recognises(shutil.make_archive(str(tmp_path / "a"), kind, tmp_path / "in"))


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_the_index_finds_runs_of_any_length(tmp_path, compression):
    rng = np.random.default_rng(0)
    runs = zip(
        rng.choice([0, 1, 17, 700], 60), rng.choice([1, 31, 32, 33, 34, 400], 60), strict=True
    )
    records = [rng.bytes(size) for size, count in runs for _ in range(count)]
    records += [rng.bytes(20_000) for _ in range(40)] + [b"end"] * 50
    source = Records(write(tmp_path / "a", records, compression))
    order = rng.integers(0, len(records), 2 * len(records))
    assert len(source) == len(records)
    assert read(source, order)["record"].tolist() == [records[i] for i in order]
    assert read(source, [])["record"].shape == (0,)


def test_the_index_is_cached_outside_the_data_and_rebuilt_when_a_file_changes(tmp_path, scans):
    path = numbered(tmp_path / "a", [1, 300])
    first = TFRecords(path).fingerprint()
    assert ids(TFRecords(path)) == [1, 300]
    assert (scans, list(tmp_path.iterdir())) == (["a"], [path])
    before = path.stat()
    numbered(tmp_path / "new", [300, 1]).replace(path)
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.touch()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # As `cp -p` leaves it.
    assert ids(TFRecords(path)) == [300, 1]
    assert TFRecords(path).fingerprint() != first


def test_a_new_shard_does_not_cost_the_scan_of_large_ones(tmp_path, scans, monkeypatch):
    monkeypatch.setattr(index, "_OWN_ENTRY_BYTES", 0)
    for shard in range(3):
        numbered(tmp_path / f"a-{shard}", [shard])
        if shard:
            assert len(Records(tmp_path)) == shard + 1
    assert sorted(scans) == ["a-0", "a-1", "a-2"]


def test_the_fingerprint_notices_any_one_record(tmp_path):
    prints = {
        Records(numbered(tmp_path / f"a{odd}", [int(n == odd) for n in range(300)])).fingerprint()
        for odd in (-1, 0, 31, 32, 33, 200, 299)
    }
    assert len(prints) == 7


def test_a_damaged_index_is_never_used(tmp_path):
    path = numbered(tmp_path / "a", [1, 300, 70_000])
    resources = Resources(cache_dir=tmp_path / "cache")
    expected = read(Records(path, resources=resources))["record"].tolist()
    (entry,) = (file for file in (tmp_path / "cache").glob("*/*") if not file.suffix)
    sound = entry.read_bytes()
    for at in range(0, len(sound), 13):
        for damaged in (sound[:at], sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :]):
            entry.write_bytes(damaged)
            assert read(Records(path, resources=resources))["record"].tolist() == expected


def test_compressed_files_are_unpacked_only_to_be_read_by_index_and_within_a_limit(tmp_path):
    path = numbered(tmp_path / "a", [7] * 1000, "GZIP")
    source = TFRecords(path, resources=Resources(cache_dir=tmp_path / "cache", disk=10_000))
    assert (len(source), list(source.spec), len(source.fingerprint())) == (1000, ["id"], 16)
    with pytest.raises(ConfigError, match=r'Resources\(disk=\).*read="streamed"'):
        evaluated(source, "auto")
    assert evaluated(source, "streamed")["id"].tolist() == [7] * 1000
    assert [kind.name for kind in (tmp_path / "cache").iterdir()] == ["record-index-v3"]


def test_a_compressed_file_is_shuffled_like_a_plain_one(tmp_path):
    plain, packed = (
        next(InputFn(TFRecords(path), batch_size=50, training=True).numpy())["id"].tolist()
        for path in (numbered(tmp_path / f"a{kind}", range(500), kind) for kind in ("", "GZIP"))
    )
    assert packed == plain != sorted(plain)


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_any_gfile_path(compression):
    folder = f"ram://shards{compression}"
    numbered(f"{folder}/a-0", [0, 1], compression)
    numbered(f"{folder}/a-1", [2], compression)
    source = TFRecords(f"{folder}/a-*")
    assert evaluated(source, "streamed")["id"].tolist() == ids(source) == [0, 1, 2]
    tf.io.gfile.remove(f"{folder}/a-1")
    numbered(f"{folder}/a-1", [3], compression)  # The same size, and this file system has no times.
    assert ids(TFRecords(folder)) == [0, 1, 3]


@pytest.mark.slow
def test_hosts_stream_disjoint_and_complete_shares_of_one_file(tmp_path):
    source = TFRecords(numbered(tmp_path / "a", range(150), "GZIP"), features=["id"])
    train = InputFn(source, batch_size=30, training=True, read="streamed")
    assert sorted(joined(global_batches(train, hosts=2, steps=5))["id"]) == list(range(150))
    evaluation = InputFn(source, batch_size=200, training=False, read="streamed")
    assert real_rows(evaluation, hosts=2)["id"].tolist() == list(range(150))


def test_declared_counts_need_no_scan(tmp_path, scans):
    records = Records([numbered(tmp_path / "a", [1, 2], "GZIP")], counts=[2])
    assert evaluated(records, "streamed")["record"].tolist() == [example(id=[1]), example(id=[2])]
    assert (records.where(1), scans) == (f"{tmp_path}/a, record 1", [])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_source_survives_pickle_and_fork(tmp_path):
    source = TFRecords(numbered(tmp_path / "a", range(20)))
    assert ids(source) == ids(pickle.loads(pickle.dumps(source))) == list(range(20))
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(ids(source) != list(range(20)))
    )
    child.start()
    child.join()
    assert (child.exitcode, ids(source)) == (0, list(range(20)))


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_a_pickle_reads_a_copy_with_another_mtime_but_no_other_data(tmp_path, compression):
    path = numbered(tmp_path / "a", [1, 2], compression)
    stored = pickle.dumps(TFRecords(path, resources=Resources(cache_dir=tmp_path / "cache")))
    for numbers in ([1, 2], [2, 1]):
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        os.utime(numbered(path, numbers, compression), (9, 9))
        if numbers == [1, 2]:
            assert ids(pickle.loads(stored)) == numbers
        else:
            with pytest.raises(DataError, match="changed"):
                ids(pickle.loads(stored))


@pytest.mark.slow
def test_ten_thousand_shards_need_few_open_files_and_no_tensorflow(tmp_path):
    for shard in range(10_000):
        record = example(id=[shard])
        frame = framing.header(len(record)) + record + framing.checksum(record)
        (tmp_path / f"a-{shard}").write_bytes(frame)
    program = """if True:
        import resource, sys
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        import numpy as np, tfinputs
        order = np.random.default_rng(0).permutation(10_000)
        assert (tfinputs.TFRecords(sys.argv[1]).read(order, order)["id"] == order).all()
        assert "tensorflow" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", program, str(tmp_path)], check=True)


@pytest.mark.parametrize("remote", [False, True])
def test_the_writer_writes_what_tensorflow_does_whole_or_not_at_all(tmp_path, remote):
    folder = "ram://written" if remote else str(tmp_path)
    record = serialize_example({"i": [[1, 2]], "b": True, "f": 0.5, "s": ["é", b"\0"], "r": b"a\0"})
    expected = example(i=[1, 2], b=[1], f=[0.5], s=["é".encode(), b"\0"], r=[b"a\0"])
    assert tf.train.Example.FromString(record) == tf.train.Example.FromString(expected)
    with RecordWriter(f"{folder}/a") as writer:
        writer.write(record)
        writer.write(b"")
    with pytest.raises(zlib.error), RecordWriter(f"{folder}/a") as failed:
        failed.write(b"other")
        raise zlib.error
    assert tf.io.gfile.listdir(folder) == ["a"]
    written = tf.io.gfile.GFile(f"{folder}/a", "rb").read()
    assert written == write(tmp_path / "b", [record, b""]).read_bytes()
    assert (writer.count, writer.size) == (2, len(written))


@pytest.mark.parametrize("value", [np.uint64(2**63), 1j, None, 2**70])
def test_the_writer_refuses_what_an_example_cannot_hold(value):
    with pytest.raises(DataError, match="'x'"):
        serialize_example({"x": value})


@pytest.mark.slow
def test_large_records_stream_in_small_chunks_and_in_the_same_order(tmp_path, monkeypatch):
    for file, ids in enumerate(np.split(np.arange(700), [150, 278, 283, 520])):
        numbered(tmp_path / f"a-{file}", ids.tolist())

    def order_and_chunk():
        source = TFRecords(tmp_path)
        options = {"read": "streamed", "cycle_length": 2, "shuffle_buffer_size": 5}
        stream = InputFn(source, batch_size=100, training=True, **options)
        ids = [batch["id"].tolist() for batch in global_batches(stream, hosts=2, steps=8)]
        return ids, max(len(chunk["record"]) for chunk in source.stream_parts().rows(0, 0, -1))

    order, chunk = order_and_chunk()
    monkeypatch.setattr(streaming, "_CHUNK_BYTES", 200)
    assert (chunk, order_and_chunk()) == (150, (order, 8))  # Small ones: the whole first file.


def test_a_count_that_the_files_cannot_hold_is_refused(tmp_path):
    with pytest.raises(DataError, match="holds 3,000,000,000 records"):
        Records(numbered(tmp_path / "a", [1, 2]), counts=[3 * 10**9])

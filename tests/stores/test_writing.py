"""convert into buckets and back: on our server for counts, and on MinIO for the real protocol."""

import numpy as np
import pytest

import tfinputs
from tests.cli.support import tfinputs_command, write_records
from tests.helpers import global_batches
from tfinputs import TFDS, Arrays, InputFn, convert
from tfinputs.storage import store
from tfinputs.storage.files import Files

ROWS = np.random.default_rng(0).integers(0, 256, (60, 20_000), np.uint8)
SOURCE = Arrays({"n": np.arange(60), "x": ROWS})


def batches(source, hosts=1):
    train = InputFn(source, batch_size=12, training=True, read="indexed")
    return global_batches(train, hosts=hosts, steps=6)


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_each_byte_is_uploaded_once_and_indexed(bucket, tmp_path, scheme):
    stream = tfinputs.Generator(lambda: iter(SOURCE))
    convert(stream if scheme == "gs" else SOURCE, out := bucket.url("x", scheme), shards=3)
    assert ROWS.size < bucket.counts()["uploaded"] < 1.05 * ROWS.size
    convert(SOURCE, tmp_path / "x", shards=3)
    names = sorted(path.name for path in (tmp_path / "x").iterdir())
    assert store.list_folder(out) == names and "tfinputs.index" in names

    expected = batches(TFDS(tmp_path / "x"))
    for number, url in enumerate([out, bucket.url("x", "http")]):
        bucket.reset()
        resources = tfinputs.Resources(cache_dir=tmp_path / str(number))
        source = tfinputs.open(url, resources=resources)
        assert source[7]["x"].tolist() == ROWS[source[7]["n"]].tolist()
        assert any(request.key == "x/tfinputs.index" and request.sent > 1 for request in bucket.log)
        np.testing.assert_equal(batches(source), expected)


def test_a_split_that_was_not_shuffled_is_not_left_to_a_shuffle_buffer(bucket):
    convert(SOURCE, out := bucket.url("x", "gs"), shuffle=False)
    convert(SOURCE, out, split="mixed")
    assert [TFDS(out, split=s).traits.streamed for s in ("train", "mixed")] == [False, True]


def test_refusals_keep_their_status(bucket):
    bucket.fault = lambda request: 403 if request.method == "PUT" else None
    with pytest.raises(tfinputs.DataError, match="Cannot write s3://bucket/x/.*403.*credentials"):
        convert(SOURCE, bucket.url("x"))
    bucket.fault = lambda request: None
    convert(SOURCE, bucket.url("x/1.0.0"))
    bucket.fault = lambda request: 403 if request.method == "LIST" else None
    assert len(TFDS(bucket.url("x/1.0.0"))) == 60
    with pytest.raises(tfinputs.DataError, match="HTTP 403"):
        TFDS("x", data_dir=bucket.url())


@pytest.mark.slow
def test_minio_takes_a_conversion_and_gives_the_local_batches(minio, tmp_path):
    for out in (f"{minio}/x", tmp_path / "x"):
        convert({"train": SOURCE.select(range(9)), "test": SOURCE.select([3])}, out, shards=1)
        convert(SOURCE, out, shards=4, overwrite=True)
    assert store.list_folder(f"{minio}/x") == store.list_folder(tmp_path / "x")
    assert [example["n"] for example in TFDS(f"{minio}/x", split="test")] == [3]
    np.testing.assert_equal(batches(TFDS(f"{minio}/x"), hosts=3), batches(TFDS(tmp_path / "x")))


@pytest.mark.slow
def test_minio_serves_the_commands(minio):
    for shard in range(3):
        write_records(f"{minio}/a b+c/train-{shard}", [{"n": shard}] * 4)
    for command in (["index"], ["inspect"], ["check", "--batch_size=2"]):
        result = tfinputs_command(*command, f"{minio}/a b+c/train-*")
        assert result.status == 0, result.err
    assert [example["n"] for example in tfinputs.open(f"{minio}/a b+c")] == sorted([0, 1, 2] * 4)


@pytest.mark.slow
def test_minio_with_parts_replacements_and_a_wrong_key(minio, monkeypatch):
    data = np.random.default_rng(0).bytes(20_000_000)
    store.write_bytes(path := f"{minio}/large", data)
    files = Files([path])
    assert files.identities[0].version.endswith("-3") and store.read_bytes(path) == data
    store.write_bytes(path, data[::-1])
    with pytest.raises(tfinputs.DataError, match="changed while"):
        files.read(0, 5, 5)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    with pytest.raises(tfinputs.DataError, match=r"HTTP 403 Forbidden \(SignatureDoesNotMatch\)"):
        tfinputs.open(f"{minio}/*")

"""TFRecords, TFDS and T2T in a bucket: the batches of a local copy, for few requests."""

import json
import pickle
import shutil

import numpy as np
import pytest

import tfinputs
from tests.helpers import global_batches, joined, real_rows, take
from tests.t2t import made
from tests.tfds import datasets
from tests.tfrecord.files import example, flip, read, write
from tfinputs import T2T, TFDS, Blocks, InputFn, Mixture, Resources, ResumeState, TFRecords
from tfinputs.sources import fingerprint
from tfinputs.sources.tfrecord import records, remote

NO_DISK = Resources(disk=0, memory=0)


def shards(folder, count=3, rows=20, size=50, compression="", start=0):
    """Writes records of varying size, numbered in order."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(start)
    for shard in range(count):
        numbers = range(start + shard * rows, start + (shard + 1) * rows)
        examples = [example(id=[n], ids=[n] * (1 + n % 5), x=[random.bytes(size)]) for n in numbers]
        write(folder / f"train-{shard:05d}-of-{count:05d}", examples, compression)
    return folder


def data_bytes(bucket):
    return sum(r.sent for r in bucket.log if r.method == "GET" and "-of-" in r.key)


def train(source, **options):
    return InputFn(source, batch_size=8, training=True, seed=3, **options)


@pytest.fixture(autouse=True)
def new_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(records, "_SAMPLED_BYTES", 2**16)


@pytest.mark.parametrize(
    ("scheme", "compression", "indexed", "way"),
    [
        ("s3", "", True, "auto"),
        ("gs", "", False, "auto"),
        ("http", "GZIP", True, "auto"),
        ("s3", "GZIP", False, "streamed"),
        ("gs", "", True, "streamed"),
    ],
)
@pytest.mark.slow
def test_a_bucket_gives_the_batches_and_states_of_a_local_copy(
    bucket, tmp_path, scheme, compression, indexed, way
):
    source = TFRecords(shards(tmp_path / "d", compression=compression))
    if indexed:
        tfinputs.index(source)
    names = sorted(path.name for path in (tmp_path / "d").glob("train*"))
    shutil.copytree(tmp_path / "d", bucket.folder / "d")
    urls = [bucket.url(f"d/{name}", scheme) for name in names]
    here = train(source, read=way)
    there = train(pickle.loads(pickle.dumps(TFRecords(urls))), read=way)
    np.testing.assert_equal(take(there.numpy(), 9), take(here.numpy(), 9))
    assert there.steps() == 8
    if indexed or way == "auto":
        assert there.state(4).to_json() == here.state(4).to_json()
    here.resume(there.state(4))
    np.testing.assert_equal(take(there.resume(here.state(4)).numpy(), 2), take(here.numpy(), 6)[4:])


def test_mixtures_packing_and_partitions_read_in_place_on_any_hosts(bucket):
    def pipeline(place, **options):
        first, second = (TFRecords(place(name), features=["ids"], **options) for name in "ab")
        sources = [first.partition(0.8)[0].pack(8), second.pack(8)]
        return train(Mixture(sources, weights=[2, 1]), shuffle=Blocks(4, lanes=2, window=2))

    for number, name in enumerate("ab"):
        tfinputs.index(TFRecords(shards(bucket.folder / name, start=100 * number)))
    here, there = (
        pipeline(lambda name: bucket.folder / name),
        pipeline(bucket.url, resources=NO_DISK),
    )
    ours = joined(global_batches(there.resume(here.state(2)), hosts=2, steps=3))
    np.testing.assert_equal(ours, joined(global_batches(here, steps=5)[2:]))


def test_opening_many_indexed_shards_takes_few_requests_and_counting_none(bucket):
    tfinputs.index(TFRecords(shards(bucket.folder / "d", count=300, rows=2)))
    bucket.delay, bucket.page, bucket.md5 = 0.02, 200, False
    fn = train(TFRecords(bucket.url("d/train-*")))
    assert bucket.counts()["requests"] <= 40
    assert fn.source.spec == TFRecords(bucket.folder / "d").spec
    assert bucket.counts()["in_series"] <= 10
    bucket.reset()
    assert fn.steps() == 75
    fn.resume(fn.state(10**6))
    assert not bucket.log


def test_an_index_gives_the_schema_of_a_local_copy_however_rare_a_feature_is(bucket):
    rows = [
        example(a=[n], b=[1.5] * (1 + (n == 77)), **({"c": [-4]} if n == 301 else {}))
        for n in range(400)
    ]
    here = TFRecords(write(bucket.folder / "a.tfrecord", rows))
    tfinputs.index(here)
    there = TFRecords(bucket.url("a.tfrecord"))
    assert there.spec == here.spec
    np.testing.assert_equal(read(there), read(here))


def test_a_stream_without_an_index_is_described_by_sizes_and_old_states_still_fit(bucket):
    folder = shards(bucket.folder / "d", size=2000)
    fn = train(TFRecords(bucket.url("d")), read="streamed")
    bucket.reset()
    state = fn.state(0)
    assert not bucket.log
    tfinputs.index(TFRecords(folder))
    train(TFRecords(bucket.url("d")), read="streamed").resume(state)
    by_checksums = train(TFRecords(folder), read="streamed").state(3).to_json()
    (folder / "tfinputs.index").unlink()
    train(TFRecords(bucket.url("d"))).resume(ResumeState.from_json(by_checksums))
    flip(folder / "train-00001-of-00003", -1)  # The last record's checksum.
    with pytest.raises(tfinputs.ConfigError, match="fingerprint of the data"):
        train(TFRecords(bucket.url("d"))).resume(ResumeState.from_json(by_checksums))


@pytest.mark.slow
def test_data_too_large_to_scan_is_refused_but_its_streamed_job_goes_on(bucket):
    folder = shards(bucket.folder / "d", size=2000)
    fn = train(TFRecords(bucket.url("d"), resources=NO_DISK))
    with pytest.raises(tfinputs.ConfigError, match=r'`tfinputs index`.*read="streamed"'):
        next(fn.numpy())
    stream = train(TFRecords(folder), read="streamed")
    resumed = fn.resume(stream.state(2, hosts=1))
    np.testing.assert_equal(next(resumed.numpy()), take(stream.numpy(), 3)[2])
    assert resumed.steps() == 8


def test_small_records_are_fetched_whole_once_or_else_refused(bucket, tmp_path):
    folder = shards(bucket.folder / "d", rows=400)
    size = sum(path.stat().st_size for path in folder.iterdir())
    wide = {"batch_size": 200, "training": True}
    expected = take(InputFn(TFRecords(folder), **wide).numpy(), 12)
    for cache in ("unindexed", "indexed"):
        resources = Resources(memory=0, cache_dir=tmp_path / cache)
        source = TFRecords(bucket.url("d"), resources=resources)
        bucket.reset()
        np.testing.assert_equal(take(InputFn(source, **wide).numpy(), 12), expected)
        assert size <= data_bytes(bucket) < 1.01 * size
        tfinputs.index(TFRecords(folder))
    source = TFRecords(bucket.url("d"), resources=NO_DISK)
    for whole in (source, Mixture([source, source.select(range(9))], weights=[1, 1])):
        with pytest.raises(tfinputs.ConfigError, match=r"shuffle=tfinputs\.Blocks\(\)"):
            next(train(whole).numpy())
    assert real_rows(InputFn(source, batch_size=600, training=False))["id"].tolist() == [
        *range(1200)
    ]


def test_large_records_and_blocks_are_read_in_place(bucket, tmp_path):
    tfinputs.index(TFRecords(shards(bucket.folder / "large", size=remote.SMALL_RECORD)))
    tfinputs.index(TFRecords(shards(bucket.folder / "small", rows=800)))
    for name, shuffle, steps in (("large", True, 40), ("small", Blocks(8, lanes=2), 200)):
        source = TFRecords(bucket.url(name), features=["id"], resources=Resources(memory=0))
        take(train(source, shuffle=shuffle).numpy(shard=(0, 2)), steps)
    assert not list((tmp_path / "cache").rglob("fetched*"))


@pytest.mark.slow
def test_damage_is_skipped_as_in_a_local_copy_and_an_outage_is_not(bucket):
    folder = shards(bucket.folder / "d", size=remote.SMALL_RECORD, rows=4)
    flip(folder / "train-00001-of-00003", 1000)
    tfinputs.index(TFRecords(folder))
    here, there = (train(TFRecords(p), on_error="skip") for p in (folder, bucket.url("d")))
    np.testing.assert_equal(take(there.numpy(), 3), take(here.numpy(), 3))
    assert there.skipped == [4]
    with pytest.raises(tfinputs.DataError, match=r"train-00001-of-00003, record 0 .*damaged"):
        real_rows(InputFn(there.source, batch_size=4, training=False, read="streamed"))
    bucket.fault = lambda request: 403
    for options in ({"on_error": "skip"}, {"read": "streamed"}):
        with pytest.raises(tfinputs.DataError, match=r"d/train-0000.*HTTP 403"):
            next(train(there.source, **options).numpy())


def test_only_three_of_many_like_named_shards_are_looked_into(bucket):
    shards(bucket.folder / "d", count=20, rows=1, size=2000, compression="GZIP")
    found = records.Records(bucket.url("d"))
    assert len({request.key for request in bucket.log if request.method == "GET"}) == 3
    assert {shard.compression for shard in found.shards} == {"GZIP"}


def test_tensorflow_streams_gcs_itself_so_that_remote_hosts_can(monkeypatch):
    monkeypatch.delenv("STORAGE_EMULATOR_HOST", raising=False)
    paths = ["/a", "gs://b/a", "s3://b/a", "https://b/a"]
    assert list(map(remote.is_native, paths)) == [True, True, False, False]
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", "http://127.0.0.1:1")
    assert not remote.is_native("gs://b/a")


@pytest.fixture(scope="module")
def tfds_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("tfds")
    features = {"n": np.int64, "y": datasets.F.ClassLabel(names=["cat", "dog"])}
    rows = {"train": [{"n": n, "y": n % 2} for n in range(80)]}
    datasets.prepare(home, "pets", features, rows, shards=40, disable_shuffling=False)
    datasets.numbered(home, name="ordered", shards=2)
    datasets.numbered(home, name="arrays", storage="array_record", shards=2)
    tfinputs.index(TFDS("pets", data_dir=home))
    return home


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_tfds_is_streamed_or_read_as_its_local_copy(bucket, tfds_home, scheme):
    shutil.copytree(tfds_home, bucket.folder / "t")
    bucket.delay = 0.02
    source = TFDS(bucket.url("t/pets/1.0.0", scheme), split="train[4:]")
    there = train(source, read="indexed")
    state = there.state(3)
    assert data_bytes(bucket) < 100 * (scheme == "http") + 1  # It is asked for each file's size.
    assert scheme == "http" or bucket.counts()["in_series"] <= 10
    here = train(TFDS("pets", data_dir=tfds_home, split="train[4:]"))
    assert source.metadata == here.source.metadata
    assert source.metadata["class_names"] == {"y": ["cat", "dog"]}
    assert state.to_json() == here.state(3).to_json()
    assert train(source).pipeline.read == "streamed"
    np.testing.assert_equal(next(train(source).resume(state).numpy()), take(here.numpy(), 4)[3])


def test_tfds_that_was_written_in_order_is_not_streamed(bucket, tfds_home):
    shutil.copytree(tfds_home, bucket.folder / "t")
    for name in ("ordered", "arrays"):
        fn = InputFn(TFDS(name, data_dir=bucket.url("t")), batch_size=4, training=False)
        assert fn.pipeline.read == "indexed"
        assert real_rows(fn)["n"].tolist() == list(range(10))


def test_a_state_that_knows_remote_tfds_by_its_sizes_resumes(bucket, tfds_home):
    shutil.copytree(tfds_home, bucket.folder / "t")
    local = TFRecords(shards(bucket.folder / "d"), features={"n": "id"})
    sources = [TFDS("pets", data_dir=bucket.url("t"), features=["n"]), local]
    fn = train(Mixture(sources, weights=[1, 1]))
    described = json.loads(fn.state(3).to_json())["pipeline"]
    old = {**described, "data": fingerprint.by_sizes(fn.source, "declared remote")}
    assert old != described
    assert fn.resume(ResumeState(3, old)).start_step == 3
    other = [sources[0], TFRecords(shards(bucket.folder / "e", start=5), features={"n": "id"})]
    with pytest.raises(tfinputs.ConfigError, match="fingerprint of the data"):
        train(Mixture(other, weights=[1, 1])).resume(ResumeState(3, old))


@pytest.mark.parametrize("scheme", ["gs", "http"])
def test_t2t_is_read_as_its_local_copy(bucket, scheme):
    pairs = [made.pair(n, 2 + n % 3, 3) for n in range(24)]
    folder = made.write(bucket.folder / "t", "toy", "train", pairs[:10], pairs[10:])
    here = train(T2T("toy", data_dir=folder))
    tfinputs.index(here.source)
    there = train(T2T("toy", data_dir=bucket.url("t", scheme)), read="indexed")
    assert there.source.traits.streamed
    assert there.state(1).to_json() == here.state(1).to_json()
    np.testing.assert_equal(take(there.numpy(), 4), take(here.numpy(), 4))

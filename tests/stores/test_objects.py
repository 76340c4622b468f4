"""The store for buckets and web servers, against a server on loopback."""

import concurrent.futures
import glob
import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import tfinputs
from tests.helpers import ROOT
from tfinputs import _process
from tfinputs.storage import globs, listing, paths, store, transfers
from tfinputs.storage.files import Files

DATA = np.random.default_rng(0).bytes(10_000_000)
FAR = np.arange(100) * 100_000  # Offsets that are not joined.
SCHEMES = pytest.mark.parametrize("scheme", ["s3", "gs", "http"])


@pytest.fixture
def bucket(bucket):
    (bucket.folder / "data").write_bytes(DATA)
    return bucket


def put(bucket, *names):
    for name in names:
        (bucket.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (bucket.folder / name).write_text(name)


def wanted(offsets, size):
    return b"".join(DATA[offset : offset + size] for offset in offsets)


def first_times(count, fault):
    numbers = itertools.count()
    return lambda request: fault if next(numbers) < count else None


def ranges(bucket):
    return {request.headers["range"] for request in bucket.log}  # A hedge repeats one.


@SCHEMES
def test_ranges_in_any_order_from_any_mix_of_stores(bucket, scheme):
    files = Files([bucket.url("data", scheme), bucket.folder / "data"])
    offsets = np.array([9_000_000, 5, 5, 7, 0, 100, 4_000_000, len(DATA)])
    sizes = [1_000_000, 10, 10, 0, 9_500_000, 3, 77, 0]
    expected = b"".join(DATA[at : at + size] for at, size in zip(offsets, sizes, strict=True))
    assert files.gather(0, offsets, sizes).tobytes() == expected
    assert files.gather(np.arange(8) % 2, offsets, sizes).tobytes() == expected
    with pytest.raises(tfinputs.DamageError, match="truncated"):
        files.read(0, len(DATA) - 1, 2)


def test_near_ranges_are_one_request_and_nothing_else_is_asked(bucket):
    files = Files([bucket.url("data")])
    bucket.reset()
    offsets = np.array([3000, 2_000_000, 1000, 2000])
    assert files.gather(0, offsets, 10).tobytes() == wanted(offsets, 10)
    assert ranges(bucket) == {"bytes=1000-3009", "bytes=2000000-2000009"}


@SCHEMES
def test_an_open_object_seeks_and_reads_ahead(bucket, scheme):
    put(bucket, "a b/50%+é#.txt")
    (bucket.folder / "empty").touch()
    odd = "a%20b/50%25+%C3%A9%23.txt" if scheme == "http" else "a b/50%+é#.txt"
    assert store.read_bytes(bucket.url(odd, scheme)).decode() == "a b/50%+é#.txt"
    assert store.read_bytes(bucket.url("empty", scheme)) == b""
    with store.open(bucket.url("data", scheme)) as file:
        file.seek(-5, os.SEEK_END)
        assert file.read() == DATA[-5:]
        file.seek(3)
        bucket.reset()
        assert b"".join(iter(lambda: file.read(1000), b"")) == DATA[3:]
    assert len(ranges(bucket)) < 12


def test_threads_share_the_requests_and_the_bytes_in_flight(bucket, monkeypatch):
    monkeypatch.setattr(transfers.Server, "may_hedge", lambda self: False)
    monkeypatch.setattr(transfers, "_LEAST_BYTES", 0)
    bucket.delay = 0.05

    def most_at_once(**limits):
        files = Files([bucket.url("data")], resources=tfinputs.Resources(threads=1, **limits))
        bucket.reset()
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda part: files.gather(0, part, 1000), np.split(FAR, 4)))
        return bucket.most_at_once

    assert 5 < most_at_once(requests=20) <= 20
    assert 5 < most_at_once(memory=8 * 15_000) <= 15
    assert most_at_once() > 20


@pytest.mark.parametrize("fault", [408, 429, 500, 503, "reset", "short"])
def test_passing_faults_are_retried(bucket, fault):
    files = Files([bucket.url("data")])
    bucket.fault = first_times(5, fault)
    assert files.read(0, 7, 5000).tobytes() == DATA[7:5007]


def test_a_stalled_request_is_hedged(bucket):
    files = Files([bucket.url("data")])
    files.gather(0, FAR, 10)
    bucket.fault = first_times(3, 3600.0)
    bucket.reset()
    assert files.gather(0, FAR, 10).tobytes() == wanted(FAR, 10)
    assert sum(not request.sent for request in bucket.log) >= 3


def test_a_request_that_gets_no_answer_times_out(bucket, monkeypatch):
    monkeypatch.setattr(transfers.Server, "may_hedge", lambda self: False)
    monkeypatch.setitem(sys.modules["tfinputs.storage.clients"]._OPTIONS, "read_timeout", "50ms")
    files = Files([bucket.url("data")])
    bucket.fault = first_times(4, 3600.0)
    assert files.read(0, 7, 50).tobytes() == DATA[7:57]


@SCHEMES
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (403, r"HTTP 403 Forbidden.*(credentials|signed)"),
        (404, r"HTTP 404 Not Found.*Check the path"),
        (503, r"HTTP 503 .* in every attempt for 0.05 s. Start the job again"),
        ("whole", "the server ignores Range"),
    ],
)
def test_lasting_faults_name_the_object_and_are_no_damage(
    bucket, monkeypatch, scheme, fault, message
):
    monkeypatch.setattr(transfers, "DEADLINE", 0.05)
    monkeypatch.setattr(_process.time, "sleep", None)  # No second round of retries.
    files = Files([url := bucket.url("data", scheme)])
    bucket.fault = lambda request: fault
    with pytest.raises(tfinputs.DataError, match=f"Cannot read {url}: {message}") as raised:
        _process.retrying(lambda: files.gather(0, FAR, 10))
    assert not isinstance(raised.value, tfinputs.DamageError)
    bucket.fault = lambda request: None
    assert files.read(0, 1, 2).tobytes() == DATA[1:3]


@SCHEMES
def test_a_missing_or_closed_object_gives_its_status(bucket, scheme):
    with pytest.raises(tfinputs.DataError, match="nothing: HTTP 404"):
        tfinputs.open(bucket.url("nothing", scheme))
    bucket.fault = lambda request: 403
    for name in ["data"] if scheme == "http" else ["data", "folder/a-*"]:
        with pytest.raises(tfinputs.DataError, match="HTTP 403"):
            tfinputs.open(bucket.url(name, scheme))
    assert not store.exists(bucket.url("optional", scheme), denied_ok=True)


@SCHEMES
@pytest.mark.parametrize("new", [DATA[::-1], DATA[:10], b""], ids=["same size", "cut", "empty"])
def test_a_replaced_object_is_an_error(bucket, scheme, new):
    files = Files([url := bucket.url("data", scheme)])
    with store.open(url) as file:
        (bucket.folder / "data").write_bytes(new)
        for read in (lambda: files.read(0, 500, 5), lambda: file.read(5)):
            with pytest.raises(tfinputs.DataError, match="changed while it was being read"):
                read()


@pytest.mark.parametrize(
    "pattern",
    ["*", "a/*", "*/x-?", "**", "**/x-1", "a/**/x-[12]", "*/b/*", "a/.*", "[[]c]/*", "z/*"],
)
def test_a_glob_matches_as_on_a_disk(bucket, pattern):
    put(bucket, "a/x-1", "a/x-10", "a/.x-1", "a/b/x-2", "a/b/c/x-1", "a/.d/x-1", "[c]/x-1", "x-1")
    bucket.page = 2
    expected = glob.glob(pattern, root_dir=bucket.folder, recursive=True)
    expected = {bucket.url(name, "gs") for name in expected if (bucket.folder / name).is_file()}
    assert sorted(globs.files_matching(bucket.url(pattern, "gs"))) == sorted(expected)


@pytest.mark.parametrize("given", ["set/train-*", "set", "set/train@1024"])
def test_a_thousand_shards_take_one_paged_list(bucket, given):
    put(bucket, *(f"set/train-{shard:05d}-of-01024" for shard in range(1024)))
    with paths.listed_once():
        files = Files(listing.data_files(bucket.url(given), bool))
    assert files.sizes == [len("set/train-00000-of-01024")] * 1024
    assert [request.method for request in bucket.log if request.key == "set/"] == ["LIST"] * 2
    assert len(bucket.log) <= (5 if "@" in given else 2)
    assert files.read(1023, 10, 5).tobytes() == b"01023"


@SCHEMES
def test_a_list_of_files_is_asked_for_together_and_once(bucket, monkeypatch, scheme):
    monkeypatch.setattr(transfers.Server, "may_hedge", lambda self: False)
    put(bucket, *(names := [f"set/{number}" for number in range(60)]))
    bucket.delay = 0.03
    with paths.listed_once():
        Files(listing.data_files([bucket.url(name, scheme) for name in names], bool))
    assert len(bucket.log) == (60 if scheme == "http" else 1) and bucket.in_series < 20


def test_objects_are_read_where_their_folder_may_not_be_listed(bucket):
    put(bucket, *(names := [f"set/{number}" for number in range(40)]))
    bucket.fault = lambda request: 403 if request.method == "LIST" else None
    assert Files(globs.expand(list(map(bucket.url, names)))).sizes == list(map(len, names))


def test_a_web_server_has_no_globs_and_takes_no_files(bucket):
    put(bucket, "a-00000-of-00002", "a-00001-of-00002")
    assert Files(globs.expand(bucket.url("a@2", "http"))).sizes == [16, 16]
    with pytest.raises(tfinputs.ConfigError, match="list of URLs"):
        globs.expand(bucket.url("a-*", "http"))
    with pytest.raises(tfinputs.ConfigError, match="Write to a folder"):
        store.write_bytes(bucket.url("b", "http"), b"")


def test_a_copy_in_a_bucket_is_not_read_twice(bucket):
    put(bucket, "set/a.bin")
    (bucket.folder / "set/a (1).bin").write_text("set/a.bin")
    with pytest.raises(tfinputs.DataError, match="named as a copy"):
        listing.data_files(bucket.url("set"), bool)


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_writing_copying_and_removing_outlast_faults(bucket, scheme):
    bucket.failing = 0.2
    store.write_bytes(bucket.url("a/.b/x", scheme), DATA)
    store.copy_into(bucket.url("c", scheme), [bucket.url("a/.b/x", scheme)])
    store.remove(bucket.url("a", scheme))
    assert sorted(os.listdir(bucket.folder)) == ["c", "data"]
    assert (bucket.folder / "c/x").read_bytes() == DATA


def test_files_survive_a_pickle_and_a_fork(bucket):
    files = Files([bucket.url("data")])
    assert pickle.loads(pickle.dumps(files)).read(0, 1, 4).tobytes() == DATA[1:5]
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            os._exit(files.gather(0, FAR, 10).tobytes() != wanted(FAR, 10))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert files.read(0, 1, 4).tobytes() == DATA[1:5]


def test_a_cancelled_read_ends_and_frees_its_requests(bucket):
    files = Files([bucket.url("data")], resources=tfinputs.Resources(requests=2))
    cancellation = _process.Cancellation()
    bucket.fault = lambda request: setattr(cancellation, "until", float("inf")) or 3600.0
    with pytest.raises(_process.Cancelled), _process.callback(cancellation):
        files.gather(0, FAR, 10)
    bucket.fault = lambda request: None
    assert files.read(0, 1, 4).tobytes() == DATA[1:5]


BUSY = """
import signal, sys, threading, numpy as np
from tfinputs.storage.files import Files
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
files = Files([sys.argv[1]])
def read():
    while True:
        files.gather(0, np.arange(100) * 100_000, 1000)
threading.Thread(target=read, daemon=True).start()
files.read(0, 1, 1)
"""


@pytest.mark.parametrize("interrupted", [False, True])
def test_a_program_ends_cleanly_with_requests_in_flight(bucket, interrupted):
    waiting = threading.Event()

    def hold(request):
        if request.headers.get("range") == "bytes=1-1":
            waiting.set()
            return 3600.0 if interrupted else 0.2

    bucket.fault = hold
    command = [sys.executable, "-c", BUSY, bucket.url("data", "gs")]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as program:
        assert waiting.wait(60)
        if interrupted:
            time.sleep(0.1)
            program.send_signal(signal.SIGINT)
        errors = program.communicate(timeout=30)[1]
    assert program.returncode == (-signal.SIGINT if interrupted else 0)
    assert errors.endswith("KeyboardInterrupt\n") if interrupted else not errors, errors

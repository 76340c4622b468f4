import errno
import multiprocessing
import os
import pickle
import pwd
import queue
import signal
import threading
import time

import numpy as np
import psutil
import pytest

import tfinputs
from tfinputs import _process
from tfinputs.dense.gathering import aligned_empty
from tfinputs.storage import atomic, cache, globs, ranges, store
from tfinputs.storage.files import Files

spawn = multiprocessing.get_context("spawn")


def write_files(folder, count, size=500):
    contents = [np.random.default_rng(i).bytes(size) for i in range(count)]
    for i, content in enumerate(contents):
        (folder / f"part-{i}").write_bytes(content)
    return Files([folder / f"part-{i}" for i in range(count)]), contents


@pytest.mark.parametrize("one_call", [True, False])
@pytest.mark.parametrize(("count", "wanted"), [(1, 3), (1, 1500), (7, 700)])
def test_gathers_what_slicing_gives(tmp_path, monkeypatch, one_call, count, wanted):
    if not one_call:
        monkeypatch.setattr(ranges, "_libc", None)  # As on a system without io_submit.
    files, contents = write_files(tmp_path, count)
    rng = np.random.default_rng(0)
    which, offsets, sizes = (rng.integers(top, size=wanted) for top in (count, 20, 6))
    expected = b"".join(
        contents[f][o : o + s] for f, o, s in zip(which, offsets, sizes, strict=True)
    )
    assert files.gather(which, offsets, sizes).tobytes() == expected
    assert pickle.loads(pickle.dumps(files)).gather(which, offsets, sizes).tobytes() == expected


def test_remote_ranges_are_gathered_and_a_change_is_noticed(tmp_path):
    local, contents = write_files(tmp_path, 1)
    store.write_bytes(remote := f"ram://{tmp_path.name}/a", b"0123456789")
    files = Files([remote, *local.paths])
    assert files.gather([0, 1, 0], [7, 5, 1], 2).tobytes() == b"78" + contents[0][5:7] + b"12"
    store.write_bytes(remote, b"01234567890")
    with pytest.raises(tfinputs.DataError, match="a changed"):
        files.read(0, 0, 2)
    store.remove(remote)
    with pytest.raises(tfinputs.DataError, match=f"Cannot read {remote}"):
        files.read(0, 0, 2)


@pytest.fixture
def kernel(monkeypatch):
    """Counts AIO contexts, apart from other tests', and refuses the system calls in `refused`."""
    if ranges._libc is None:
        pytest.skip("needs Linux")
    real = ranges._syscall

    def syscall(number, *arguments, **options):
        if number in syscall.refused:
            raise OSError(errno.EPERM, "Operation not permitted")
        result = real(number, *arguments, **options)
        if number in syscall.calls:
            syscall.calls[number].put(arguments)
        return result

    syscall.refused = set()
    syscall.calls = {ranges._SETUP: queue.Queue(), ranges._DESTROY: queue.Queue()}
    monkeypatch.setattr(ranges, "_syscall", syscall)
    monkeypatch.setattr(ranges, "_pool", type(ranges._pool)())
    return syscall


def every_other_byte(files):
    return files.gather(0, np.arange(0, files.sizes[0], 2), 1).tobytes()


def test_many_ranges_take_no_read_each_and_few_contexts(tmp_path, monkeypatch, kernel):
    files, contents = write_files(tmp_path, 1, size=5000)
    monkeypatch.setattr(os, "preadv", lambda *_: pytest.fail("The fast path is off."))
    monkeypatch.setattr(ranges, "_MOST_CONTEXTS", 2)
    results, start = [], threading.Barrier(8)

    def read(files):
        start.wait()
        results.extend(every_other_byte(files) for _ in range(3))

    threads = [threading.Thread(target=read, args=[files]) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [contents[0][::2]] * 24
    made = kernel.calls[ranges._SETUP].qsize()
    assert made in (1, 2)
    del files
    assert len({kernel.calls[ranges._DESTROY].get(timeout=30) for _ in range(made)}) == made


@pytest.mark.parametrize("call", ["_SETUP", "_SUBMIT", "_GET_EVENTS"])
def test_a_refusal_of_the_kernel_is_logged_once_and_the_bytes_are_right(
    tmp_path, caplog, kernel, call
):
    files, contents = write_files(tmp_path, 1)
    kernel.refused.add(getattr(ranges, call))
    assert every_other_byte(files) == every_other_byte(files) == contents[0][::2]
    assert caplog.text.count("refused asynchronous reads (Operation not permitted)") == 1
    assert kernel.calls[ranges._DESTROY].qsize() >= kernel.calls[ranges._SETUP].qsize()


def test_a_range_past_the_end_is_damage(tmp_path):
    files, _ = write_files(tmp_path, 1)
    with pytest.raises(tfinputs.DamageError, match="part-0 is truncated.*offset 498"):
        files.gather(0, np.array([*range(0, 100, 5), 498]), 4)


@pytest.mark.parametrize("content", [b"short", bytes(500)])
def test_a_file_changed_in_place_is_an_error_that_cannot_be_skipped(tmp_path, content):
    files, _ = write_files(tmp_path, 1)
    files.read(0, 0, 4)
    (tmp_path / "part-0").write_bytes(content)
    os.utime(tmp_path / "part-0", ns=(1, 1))  # The clock may not have ticked since the first write.
    with pytest.raises(tfinputs.DataError, match="part-0 changed") as caught:
        files.gather(0, np.arange(0, 400, 10), 4)
    assert not isinstance(caught.value, tfinputs.DamageError)


def test_a_replaced_file_goes_on_being_read_as_it_was(tmp_path):
    files, contents = write_files(tmp_path, 1)
    files.read(0, 0, 4)
    (tmp_path / "new").write_bytes(bytes(600))
    (tmp_path / "new").replace(tmp_path / "part-0")
    assert files.read(0, 0, 500).tobytes() == contents[0]
    with pytest.raises(tfinputs.DataError, match="changed"):
        pickle.loads(pickle.dumps(files)).read(0, 0, 4)


@pytest.mark.parametrize("change", [None, 0, 250, 499])
def test_a_pickle_opens_on_a_copy_but_never_on_other_bytes(tmp_path, change):
    files, contents = write_files(tmp_path, 1)
    pickled, copy = pickle.dumps(files), bytearray(contents[0])
    if change is not None:
        copy[change] ^= 1
    (tmp_path / "part-0").write_bytes(copy)
    os.utime(tmp_path / "part-0", ns=(1, 1))
    moved = pickle.loads(pickle.dumps(pickle.loads(pickled)))
    if change is None:
        assert moved.read(0, 0, 500).tobytes() == contents[0]
        (tmp_path / "part-0").write_bytes(bytes(500))
    with pytest.raises(tfinputs.DataError, match="part-0 changed"):
        moved.read(0, 0, 4)


def test_files_close_with_their_owner(tmp_path):
    files, _ = write_files(tmp_path, 20)

    def opened():
        return sum(file.path.startswith(str(tmp_path)) for file in psutil.Process().open_files())

    files.gather(np.arange(20), np.zeros(20), 1)
    assert opened() == 20
    del files
    assert opened() == 0


def test_paths_keep_a_lists_order_and_sort_a_glob_by_number(tmp_path):
    write_files(tmp_path, 11)
    names = [
        os.path.basename(path) for path in globs.expand([tmp_path / "part-9", f"{tmp_path}/*"])
    ]
    assert names == ["part-9", *(f"part-{i}" for i in range(11))]


def test_a_folder_with_brackets_in_its_name_is_no_pattern(tmp_path):
    (folder := tmp_path / "run [1]").mkdir()
    write_files(folder, 2)
    assert len(globs.expand(folder)) == 2
    assert globs.expand(folder / "part-1") == [str(folder / "part-1")]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("prat-0", "does not exist. Did you mean 'part-0'"),
        ("x-*", "No data file matches"),
        ("gone/part-0", "nor does the folder"),
        ("part@2", "lacks 2 of its 2 shards, first .*part-00000-of-00002"),
    ],
)
def test_a_wrong_path_says_what_is_wrong(tmp_path, name, message):
    write_files(tmp_path, 1)
    with pytest.raises(tfinputs.DataError, match=message):
        globs.expand(tmp_path / name)


def numbers(folder, build=lambda: {"x": np.arange(50)}):
    return cache.cached_arrays(tfinputs.Resources(cache_dir=folder), "test-v1", "key", build)


def test_a_damaged_cache_entry_is_rebuilt_and_never_used(tmp_path):
    numbers(tmp_path)
    assert numbers(tmp_path, pytest.fail)["x"].tolist() == list(range(50))
    entry = cache.entry_path(tfinputs.Resources(cache_dir=tmp_path), "test-v1", "key")
    whole = entry.read_bytes()
    for place in range(0, len(whole), 7):
        flipped = bytearray(whole)
        flipped[place] ^= 1 << place % 8
        for damaged in (whole[:place], flipped):
            entry.write_bytes(damaged)
            np.testing.assert_equal(numbers(tmp_path), {"x": np.arange(50)})


def test_a_cache_folder_that_cannot_be_written_costs_only_time(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert len(numbers(tmp_path / "file")["x"]) == 50
    assert "Cannot write the cache" in caplog.text


def test_a_user_without_a_home_folder_goes_on_without_a_cache(tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    assert len(numbers(None)["x"]) == 50
    assert "no home folder" in caplog.text and not os.listdir(tmp_path)


def large_entry(folder, write):
    return cache.cached_file(tfinputs.Resources(cache_dir=folder), "test-v1", "key", write, size=4)


def entries(folder):
    return [path for path in (folder / "test-v1").iterdir() if path.suffix != ".lock"]


def test_a_full_disk_is_an_error_and_leaves_no_entry(tmp_path):
    def write(path):
        path.write_bytes(b"da")
        with open("/dev/full", "wb", buffering=0) as full:
            full.write(b"ta")

    with pytest.raises(tfinputs.DataError, match="No space left.*XDG_CACHE_HOME"):
        large_entry(tmp_path, write)
    assert entries(tmp_path) == []


def test_a_wait_for_another_builder_ends_when_the_read_is_cancelled(tmp_path):
    entry = cache.entry_path(tfinputs.Resources(cache_dir=tmp_path), "test-v1", "key")
    cancellation = _process.Cancellation()
    with atomic.locked(f"{entry}.lock"), _process.callback(cancellation):
        cancellation.until = float("inf")
        for build in (lambda: numbers(tmp_path), lambda: large_entry(tmp_path, pytest.fail)):
            with pytest.raises(_process.Cancelled):
                build()


def build_slowly(folder, start, die=False):
    def write(path):
        (folder / f"built-by-{os.getpid()}").touch()
        path.write_bytes(b"da")
        if die:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.2)
        path.write_bytes(b"data")

    start.wait()
    assert large_entry(folder, write).read_bytes() == b"data"


def test_after_a_kill_in_mid_write_two_processes_build_the_entry_once(tmp_path):
    alone, together = spawn.Barrier(1), spawn.Barrier(2)
    killed = spawn.Process(target=build_slowly, args=(tmp_path, alone, True))
    killed.start()
    killed.join()
    assert [path.suffix for path in entries(tmp_path)] == [".partial"]
    both = [spawn.Process(target=build_slowly, args=(tmp_path, together)) for _ in range(2)]
    for process in both:
        process.start()
    for process in both:
        process.join()
    assert [process.exitcode for process in both] == [0, 0]
    assert [path.read_bytes() for path in entries(tmp_path)] == [b"data"]
    assert len(list(tmp_path.glob("built-by-*"))) == 2  # The killed one, and one of the two.


def test_a_large_buffer_is_used_again_only_once_no_view_of_it_is_left():
    def address(array):
        return array.__array_interface__["data"][0]

    size = 5 * 2**20
    first = aligned_empty(size)
    first[:], start = 7, address(first)
    views = [first[64:].view(np.int32).reshape(2, -1), np.ndarray(9, np.uint8, first), first.data]
    del first
    others = []
    while views:
        others.append(aligned_empty(size))
        assert address(others[-1]) != start and address(others[-1]) % 64 == 0
        views.pop()
    again = aligned_empty(size + 1)
    assert address(again) == start and again[0] == 7 and len(again) == size + 1

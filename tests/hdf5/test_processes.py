"""Pickles, forks, threads, locks, and the limits of a process."""

import concurrent.futures
import errno
import fcntl
import pickle

import h5py
import numpy as np
import pytest

from tests.hdf5.support import cached_copies, gzipped, noise, plans, read, run, write
from tests.helpers import take
from tfinputs import HDF5, InputFn, Resources

DATA = noise(200, 8)


@pytest.fixture
def source(tmp_path):
    """A feature for each plan, all with the same values."""
    wide = np.tile(DATA, 2)
    path = write(
        tmp_path / "a.h5",
        a=DATA,
        b=gzipped(DATA, 1, 8),
        c=gzipped(DATA, 50, 2),
        d=gzipped(wide, 50, 2),
        e=gzipped(DATA, 1, 8, scaleoffset=0),
    )
    source = HDF5(
        path, resources=Resources(memory=DATA.nbytes + 16 * (len(DATA) + 48), cache_dir=tmp_path)
    )
    assert plans(source) == ["contiguous", "chunks", "memory", "disk", "h5py"]
    return source


def check(source, indices):
    for rows in read(source, indices).values():
        np.testing.assert_array_equal(rows[:, :8], DATA[indices])


def test_pickled_and_forked_while_another_thread_reads(tmp_path, source):
    check(source, [3, 0, 3])
    (tmp_path / "pickle").write_bytes(pickle.dumps(source))
    code = """
        import os, pickle, signal, sys, threading
        source = pickle.load(open(sys.argv[1], "rb"))
        def row():
            return {tuple(values[:8].tolist()) for values in source[7].values()}
        def keep_reading():
            while not done.is_set():
                row()
        done, first = threading.Event(), row()
        threading.Thread(target=keep_reading).start()
        for _ in range(10):
            if not os.fork():
                signal.alarm(60)
                os._exit(row() != first)
        codes = [os.wait()[1] for _ in range(10)]
        done.set()
        print(set(codes), row())
    """
    assert run(code, tmp_path / "pickle") == f"{ ({0}) } { ({tuple(DATA[7].tolist())}) }\n"
    check(source, [199, 7])


def test_threads_and_copies_share_one_cache(tmp_path, source):
    sources = [source, pickle.loads(pickle.dumps(source))] * 8
    batches = np.random.default_rng(0).integers(0, 200, (16, 30))
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(check, sources, batches))
    assert len(cached_copies(tmp_path)) == 1


def test_no_lock_is_held_or_needed(source, monkeypatch):
    check(source, [5, 1])
    with open(source.paths, "rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        check(pickle.loads(pickle.dumps(source)), [5, 1])

    def unsupported(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    check(HDF5(source.paths), [5, 1])


def test_the_user_can_open_the_file_before_and_after(source):
    before = source.paths.read_bytes()
    with h5py.File(source.paths) as own:
        check(HDF5(source.paths), [5, 1])
        assert own["a"].shape == DATA.shape
    check(source, [2])
    h5py.File(source.paths).close()
    assert source.paths.read_bytes() == before


def test_three_rows_fill_training_batches_of_eight(tmp_path):
    path = write(tmp_path / "a.h5", x=gzipped(np.arange(3, dtype=">f2"), 1), s=["a", "b", "c"])
    batches = take(InputFn(HDF5(path), batch_size=8, training=True).numpy(), 3)
    pairs = [pair for batch in batches for pair in zip(batch["x"], batch["s"], strict=True)]
    assert sorted(pairs) == [(0, b"a")] * 8 + [(1, b"b")] * 8 + [(2, b"c")] * 8


@pytest.mark.parametrize("count", [300, pytest.param(10_000, marks=pytest.mark.slow)])
def test_more_files_than_may_be_open(tmp_path, count):
    marker = np.array([0x1122334455667788])
    write(tmp_path / "0.h5", a=marker, b=(marker, {"chunks": (1,)}))
    template = (tmp_path / "0.h5").read_bytes()
    for i in range(count):
        contents = template.replace(marker.tobytes(), np.array([i]).tobytes())
        (tmp_path / f"{i}.h5").write_bytes(contents)
    code = """
        import resource, sys, numpy as np, tfinputs
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        source = tfinputs.HDF5(sys.argv[1])
        order = np.random.default_rng(0).permutation(len(source))
        print(len(source), [np.array_equal(x, order) for x in source.read(order, order).values()])
    """
    assert run(code, tmp_path) == f"{count} [True, True]\n"


def test_a_virtual_dataset_of_more_files_than_may_be_open_is_refused(tmp_path):
    layout = h5py.VirtualLayout((80,), "i8")
    for i in range(40):
        layout[i::40] = h5py.VirtualSource(write(tmp_path / f"{i}.h5", x=[i, i]), "x", (2,))
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    code = """
        import resource, sys, tfinputs
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        try:
            tfinputs.HDF5(sys.argv[1])
        except tfinputs.DataError as error:
            print(error)
    """
    assert "ulimit -n 80" in run(code, tmp_path / "all.h5")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["h5", "npz"])
def test_a_large_compressed_file_streams_in_little_memory(tmp_path, kind):
    """Eight slabs of dSprites' shape, 755 MB. Memory follows the slab, not the file."""
    code = """
        import pathlib, re, sys, zipfile, zlib, h5py, numpy as np, tfinputs
        path, height, shape = sys.argv[1], 23040, (8 * 23040, 64, 64)
        if path.endswith("h5"):
            with h5py.File(path, "w") as file:
                x = file.create_dataset("x", shape, "u1", chunks=(height, 2, 4), compression="gzip")
                for slab in range(8):
                    chunk = zlib.compress(bytes([slab]) * (8 * height))
                    for i, j in np.ndindex(32, 16):
                        x.id.write_direct_chunk((slab * height, 2 * i, 4 * j), chunk)
        else:
            with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                with archive.open("x.npy", "w") as member:
                    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_1_0(member, header)
                    for part in range(80):
                        member.write(bytes([part // 10]) * (height * 4096 // 10))
        kind = tfinputs.HDF5 if path.endswith("h5") else tfinputs.Arrays
        source = kind(path, resources=tfinputs.Resources(cache_dir=sys.argv[2], threads=2))
        for order in np.random.default_rng(0).permutation(len(source)).reshape(-1, 1024):
            assert (source.read(order, order)["x"][:, 63, ::9].T == order // height).all()
        print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
    """
    peak = 1024 * int(run(code, tmp_path / f"a.{kind}", tmp_path))
    (copy,) = cached_copies(tmp_path)
    copy.unlink()
    assert peak < 350 * 2**20

"""Damaged chunks and caches, and files that change."""

import dataclasses
import os
import zlib

import h5py
import numpy as np
import pytest

from tests.hdf5.support import (
    BUDGETS,
    cached_copies,
    chunk_at,
    flip,
    gzipped,
    noise,
    plans,
    read,
    run,
    write,
)
from tests.helpers import real_rows
from tfinputs import HDF5, DamageError, DataError, InputFn, Resources
from tfinputs.sources import read_plans
from tfinputs.sources.damage import damaged_rows
from tfinputs.sources.hdf5 import readers

DATA = noise(50, 8) // 20
LZF = {"compression": "lzf", "fletcher32": True}


def check_only_these_fail(source, rows, message):
    everything = np.arange(len(DATA))
    errors = damaged_rows(source, everything, everything)
    assert sorted(errors) == list(rows)
    assert all(message in str(error) for error in errors.values())
    sound = np.delete(everything, rows)[::-1]
    np.testing.assert_array_equal(read(source, sound)["x"], DATA[sound])


@pytest.mark.parametrize("resources", [*BUDGETS.values(), Resources(memory=100, disk=0)])
@pytest.mark.parametrize("height", [1, 10])
@pytest.mark.parametrize("options", [{}, {"compression": None, "fletcher32": True}, LZF])
def test_a_damaged_chunk_fails_only_its_own_rows(tmp_path, resources, height, options):
    path = write(tmp_path / "a.h5", x=gzipped(DATA, height, 4, **options))
    chunk = chunk_at(path, "x", (20, 4))
    flip(path, chunk.byte_offset + chunk.size - 1)
    message = (
        f"a.h5 is damaged: in 'x', the chunk at (20, 4) (rows 20 to {19 + height}, "
        f"offset {chunk.byte_offset:,})"
    )
    for _ in range(2):  # The second finds any cache that the first left.
        check_only_these_fail(HDF5(path, resources=resources), range(20, 20 + height), message)


@pytest.mark.parametrize("budget", ["memory", "disk"])
def test_damage_in_a_slab_of_several_passes_in_a_later_file(tmp_path, monkeypatch, budget):
    monkeypatch.setattr(read_plans, "PASS_BYTES", 24)
    monkeypatch.setattr(read_plans, "_STEP_BYTES", 24)
    write(tmp_path / "a.h5", x=gzipped(DATA[:25], 10, 4))
    path = write(tmp_path / "b.h5", x=gzipped(DATA[25:], 10, 4))
    flip(path, chunk_at(path, "x", (20, 0)).byte_offset)
    source = HDF5(tmp_path, resources=BUDGETS[budget])
    check_only_these_fail(source, range(45, 50), "b.h5 is damaged: in 'x', the chunk at (20, 0)")


@pytest.mark.parametrize(
    ("stored", "mask"),
    [
        (zlib.compress(bytes(7)), 0),
        (zlib.compress(bytes(9)), 0),
        (zlib.compress(bytes(10**7)), 0),
        (zlib.compress(bytes(8))[:-1], 0),
        (bytes(7), 1),
    ],
    ids=["short", "long", "bomb", "cut", "short and raw"],
)
def test_a_chunk_of_the_wrong_size_is_damage(tmp_path, stored, mask):
    path = write(tmp_path / "a.h5", x=gzipped(DATA[:3], 1, 8, maxshape=(None, 8)))
    with h5py.File(path, "r+") as file:
        file["x"].resize(50, axis=0)
        file["x"].id.write_direct_chunk((3, 0), stored, filter_mask=mask)
        file["x"][4:] = DATA[4:]
    check_only_these_fail(HDF5(path), [3], "the chunk at (3, 0)")


@pytest.mark.parametrize("budget", ["memory", "neither"])
def test_a_damaged_heap_fails_only_the_strings_in_it(tmp_path, budget):
    texts = [letter * 70_000 for letter in (b"a", b"b", b"c")]
    path = write(tmp_path / "a.h5", x=texts)
    contents = path.read_bytes()
    flip(path, contents.rindex(b"GCOL", 0, contents.index(texts[1])))
    source = HDF5(path, resources=BUDGETS[budget])
    with pytest.raises(DamageError, match="a.h5 is damaged: in 'x'"):
        read(source, [1])
    assert read(source, [2, 0])["x"].tolist() == [texts[2], texts[0]]


@pytest.mark.parametrize("damaged", ["all.h5", "a.h5"])
def test_a_damaged_heap_behind_a_virtual_dataset_is_no_hang(tmp_path, damaged):
    layout = h5py.VirtualLayout((4,), h5py.string_dtype())
    layout[::2] = h5py.VirtualSource(write(tmp_path / "a.h5", x=["a", "b"]), "x", (2,))
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    contents = bytearray((tmp_path / damaged).read_bytes())
    first = contents.index(b"GCOL") + 16
    contents[first : first + 16] = bytes(16)  # An object of no size.
    (tmp_path / damaged).write_bytes(contents)
    with pytest.raises(DataError, match=f"{damaged} is damaged.*heap at offset"):
        read(HDF5(tmp_path / "all.h5"))


def test_skipping_damage_shifts_no_other_row(tmp_path):
    path = write(tmp_path / "a.h5", x=gzipped(DATA, 10, 4), i=np.arange(50))
    flip(path, chunk_at(path, "x", (10, 0)).byte_offset)
    source = HDF5(path, resources=BUDGETS["disk"])
    rows = real_rows(InputFn(source, batch_size=16, training=False, on_error="skip"))
    kept = [*range(10), *range(20, 50)]
    np.testing.assert_equal(rows, {"i": kept, "x": DATA[kept]})


@pytest.mark.parametrize(
    "options",
    [{}, {"shuffle": True, "fletcher32": True}, {"compression": None, "fletcher32": True}],
)
@pytest.mark.slow
def test_fuzzed_chunks_give_an_error_or_the_right_values(tmp_path, options):
    data, rng = noise(12, 6, dtype="i2"), np.random.default_rng(0)
    path = write(tmp_path / "a.h5", x=gzipped(data, 4, 6, **options))
    whole, chunk, failures = path.read_bytes(), chunk_at(path, "x", (4, 0)), 0
    for position in range(chunk.size):
        for cut in (False, True):
            path.write_bytes(whole)
            if cut:
                with h5py.File(path, "r+") as file:
                    start = chunk.byte_offset
                    file["x"].id.write_direct_chunk((4, 0), whole[start:][: position or 1])
            else:
                flip(path, chunk.byte_offset + position, int(rng.integers(1, 256)))
            try:
                np.testing.assert_array_equal(read(HDF5(path))["x"], data)
            except DamageError:
                failures += 1
    assert failures > 1.8 * chunk.size


def test_a_damaged_index_entry_asks_for_no_memory(tmp_path):
    path = write(tmp_path / "a.h5", x=gzipped(DATA, 1, 8))
    address = chunk_at(path, "x", (7, 0)).byte_offset.to_bytes(8, "little")
    flip(path, path.read_bytes().index(address) - 29)  # The top byte of the chunk's size.
    check_only_these_fail(HDF5(path), [7], "do not fit the file")


def damage(path, rng):
    size = path.stat().st_size
    if rng.random() < 0.3:
        os.truncate(path, rng.integers(size))
    else:
        flip(path, rng.integers(size), int(rng.integers(1, 256)))


@pytest.mark.parametrize("width", [1, 8, 21])
def test_a_fuzzed_row_cache_is_built_again(tmp_path, width):
    data, rng = noise(30, width), np.random.default_rng(width)
    path = write(tmp_path / "a.h5", x=gzipped(data, 10, 1))
    running = HDF5(path, resources=Resources(memory=0, cache_dir=tmp_path))
    read(running)
    for attempt in range(30):
        (copy,) = cached_copies(tmp_path)
        damage(copy, rng)
        source = running if attempt % 2 else dataclasses.replace(running)
        np.testing.assert_array_equal(read(source)["x"], data)


def test_a_fuzzed_chunk_table_is_built_again_and_a_sound_one_is_used(tmp_path):
    data, rng = noise(2048, 2), np.random.default_rng(0)
    path = write(tmp_path / "a.h5", x=(data, {"chunks": (1, 2)}))
    resources = Resources(cache_dir=tmp_path)
    read(HDF5(path, resources=resources), [0])
    (table,) = (p for p in tmp_path.glob("hdf5-chunks-v2/*") if not p.suffix)
    built = table.stat().st_ino
    read(HDF5(path, resources=resources), [0])
    assert table.stat().st_ino == built
    for _ in range(15):
        damage(table, rng)
        np.testing.assert_array_equal(read(HDF5(path, resources=resources))["x"], data)


def test_a_cache_is_not_used_for_a_rewritten_file(tmp_path):
    for data in (DATA, DATA[::-1]):
        path = write(tmp_path / "a.h5", x=gzipped(data, 10, 4, compression=None, shuffle=True))
        os.utime(path, (0, 0))  # Same size, same time.
        np.testing.assert_array_equal(read(HDF5(path, resources=BUDGETS["disk"]))["x"], data)


def test_a_full_disk_or_a_kill_leaves_no_cache(tmp_path):
    data = noise(500, 100)
    path = write(tmp_path / "a.h5", x=gzipped(data, 100, 10))
    code = """
        import os, resource, signal, sys, tfinputs
        resources = tfinputs.Resources(memory=0, cache_dir=sys.argv[2])
        source = tfinputs.HDF5(sys.argv[1], resources=resources)
        import filelock, tqdm  # Now, while their bytecode can still be written.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        try:
            source[0]
        except tfinputs.DataError as error:
            print(error, flush=True)
        if not os.fork():
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # Dies in the middle of the write.
            source[0]
        print(os.WTERMSIG(os.wait()[1]) == signal.SIGXFSZ)
    """
    refusal, killed = run(code, path, tmp_path).splitlines()
    assert "Cannot write the cache" in refusal and killed == "True"
    assert [copy.suffix for copy in cached_copies(tmp_path)] == [".partial"]
    source = HDF5(path, resources=Resources(memory=0, cache_dir=tmp_path))
    np.testing.assert_array_equal(read(source)["x"], data)
    assert [copy.suffix for copy in cached_copies(tmp_path)] == [""]


@pytest.mark.parametrize("change", ["shrink", "overwrite", "replace", "delete"])
@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize(
    ("options", "budget", "plan"),
    [
        ({}, "memory", "contiguous"),
        ({"chunks": (1, 8), "compression": "gzip"}, "memory", "chunks"),
        ({"chunks": (10, 4), "compression": "gzip"}, "memory", "memory"),
        ({"chunks": (10, 4), "compression": "gzip"}, "disk", "disk"),
        ({"chunks": (1, 8), "scaleoffset": 0}, "memory", "h5py"),
    ],
)
def test_a_changed_file_is_an_error_or_reads_as_it_was(
    tmp_path, change, started, options, budget, plan
):
    path = write(tmp_path / "a.h5", x=(DATA, options))
    os.utime(path, (1, 1))  # So that the change falls in another tick of the clock.
    source = HDF5(path, resources=BUDGETS[budget])
    assert plans(source) == [plan]
    if started:
        read(source, [0])
    if change == "shrink":
        os.truncate(path, path.stat().st_size - 200)
    elif change == "overwrite":
        write(path, x=(DATA + 1, options))
    elif change == "replace":
        write(tmp_path / "b.h5", x=(DATA + 1, options)).replace(path)
    else:
        path.unlink()
    try:
        rows = read(source)["x"]
    except DataError as error:
        assert "a.h5" in str(error) and not isinstance(error, DamageError)  # Not to be skipped.
    else:
        assert started
        np.testing.assert_array_equal(rows, DATA)


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("stored", [gzipped(DATA, 10, 4, scaleoffset=0), [[b"a" * 9000]] * 50])
def test_a_read_that_fails_for_a_while_is_neither_damage_nor_remembered(
    tmp_path, monkeypatch, budget, stored
):
    path = write(tmp_path / "a.h5", y=noise(2**16), x=stored, z=noise(2**16))
    source = HDF5(path, features=["x"], resources=BUDGETS[budget])
    real = readers._read_sorted

    def during_an_outage(dataset, rows, out):
        """Puts a folder, which the system cannot read, in the place of HDF5's descriptor."""
        links = {int(n): os.path.realpath(f"/dev/fd/{n}") for n in os.listdir("/dev/fd")}
        folder = os.open(tmp_path, os.O_RDONLY)
        os.dup2(folder, max(n for n, target in links.items() if target == str(path)))
        os.close(folder)
        real(dataset, rows, out)

    with monkeypatch.context() as patch, pytest.raises(DataError, match="Cannot read") as caught:
        patch.setattr(readers, "_read_sorted", during_an_outage)
        read(source)
    assert not isinstance(caught.value, DamageError)
    with h5py.File(path) as file:
        for again in (source, dataclasses.replace(source)):
            np.testing.assert_array_equal(read(again)["x"], file["x"][()])


def test_a_file_that_is_open_for_writing_is_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", DATA.shape, "u1")[:5] = DATA[:5]
        file.flush()
        with pytest.raises(DataError, match="a.h5 is open for writing"):
            HDF5(tmp_path)
        file["x"][5:] = DATA[5:]
    np.testing.assert_array_equal(read(HDF5(tmp_path))["x"], DATA)


def test_a_newer_format_is_not_called_damage(tmp_path):
    path = write(tmp_path / "a.h5", x=DATA)
    with h5py.File(path) as file:
        layout = b"\x03\x01" + file["x"].id.get_offset().to_bytes(8, "little")
    flip(path, path.read_bytes().index(layout), 3 ^ 99)  # The version of the layout message.
    for features in (None, ["x"]):
        with pytest.raises(DataError, match="newer format than HDF5 .*Upgrade h5py"):
            HDF5(path, features=features)


def test_a_tagged_opaque_type_is_read(tmp_path):
    kind = h5py.h5t.create(h5py.h5t.OPAQUE, 8)
    kind.set_tag(b"sensor packet")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = h5py.h5d.create(file.id, b"x", kind, h5py.h5s.create_simple((50,)))
        dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, DATA.view("V8").ravel(), kind)
    np.testing.assert_array_equal(read(HDF5(tmp_path), [7, 1])["x"], DATA[[7, 1]])

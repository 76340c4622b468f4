"""Chunks are decoded without their file's plugin, and damage is an error and never a hang."""

import h5py
import hdf5plugin
import numpy as np
import pytest

from tests.hdf5.support import noise, plans, read, run, write
from tfinputs import HDF5, DamageError

CODECS = {
    "zstd": hdf5plugin.Zstd(),
    "blosc": hdf5plugin.Blosc(),
    "blosc, zstd, bits": hdf5plugin.Blosc("zstd", shuffle=hdf5plugin.Blosc.BITSHUFFLE),
    "lz4": hdf5plugin.LZ4(),
    "lz4 in blocks": hdf5plugin.LZ4(nbytes=300),
    "lzf": {"compression": "lzf"},
}


@pytest.fixture(autouse=True)
def _plugins():
    hdf5plugin.register(force=True)  # Those that netCDF4 offers cannot write through h5py.


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize(("width", "shuffle"), [(50, False), (500, True), (40_000, False)])
def test_raw_chunks_give_the_written_rows(tmp_path, codec, width, shuffle):
    data = noise(9, width, dtype="i2") // 40
    data[4] = np.random.default_rng(0).integers(-(2**15), 2**15, width)  # It cannot shrink.
    options = {"chunks": (1, width), "shuffle": shuffle, "fletcher32": shuffle, **CODECS[codec]}
    source = HDF5(write(tmp_path / "a.h5", x=(data, options)))
    assert plans(source) == ["chunks"]
    for rows in ([8, 4, 0, 4], [3]):
        np.testing.assert_array_equal(read(source, rows)["x"], data[rows])


@pytest.mark.parametrize("codec", ["zstd", "blosc", "lz4"])
@pytest.mark.parametrize(("width", "cut"), [(499, 0), (501, 0), (10**6, 0), (500, 1)])
def test_a_chunk_of_another_size_is_damage(tmp_path, codec, width, cut):
    def stored(rows, width):
        return np.ones((rows, width), "u1"), {"chunks": (1, width), **CODECS[codec]}

    path = write(tmp_path / "a.h5", x=stored(3, 500), other=stored(1, width))
    with h5py.File(path, "r+") as file:
        chunk = file["other"].id.read_direct_chunk((0, 0))[1]
        file["x"].id.write_direct_chunk((1, 0), chunk[: len(chunk) - cut])
    source = HDF5(path, features=["x"])
    with pytest.raises(DamageError, match=rf"chunk at \(1, 0\).*(not valid {codec}|do not fit)"):
        read(source)
    assert read(source, [2, 0])["x"].all()


@pytest.mark.parametrize("codec", ["zstd", "blosc", "lz4"])
def test_a_short_and_a_long_chunk_do_not_make_up_for_each_other(tmp_path, codec):
    widths = {"x": 500, "short": 499, "long": 501}
    stored = {
        n: (np.ones((2, w), "u1"), {"chunks": (1, w), **CODECS[codec]}) for n, w in widths.items()
    }
    with h5py.File(path := write(tmp_path / "a.h5", **stored), "r+") as file:
        for row, name in enumerate(["short", "long"]):
            file["x"].id.write_direct_chunk((row, 0), file[name].id.read_direct_chunk((0, 0))[1])
    with pytest.raises(DamageError, match=r"chunk at \(0, 0\)"):
        read(HDF5(path, features=["x"]))


def test_a_heap_on_which_hdf5_would_loop_for_ever_is_damage(tmp_path):
    path = write(tmp_path / "a.h5", x=[b"one", b"two"])
    with h5py.File(path, "r+") as file:
        file["x"].attrs["units"] = "m"
    contents = bytearray(path.read_bytes())
    for text in (b"two", b"m" + bytes(7)):  # Each now ends among the zeros of the free space.
        contents[contents.index(text, contents.index(b"GCOL")) - 8] = 200
    path.write_bytes(contents)
    code = """
        import signal, sys, tfinputs
        signal.alarm(120)
        source = tfinputs.HDF5(sys.argv[1])
        print(source.metadata["x/units"])
        try:
            source[0]
        except tfinputs.DamageError as error:
            print(error)
    """
    attribute, row = run(code, path).splitlines()
    assert attribute.startswith("<unreadable: the heap at offset")
    assert "a.h5 is damaged: in 'x'" in row and "the heap at offset" in row

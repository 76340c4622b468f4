"""Cut and corrupt files: an error that names the place, or the right values."""

import errno
import gzip
import io
import os
import re

import numpy as np
import pytest

from tests.helpers import real_rows, take
from tests.tfrecord.files import WAYS, cut, evaluated, example, flip, numbered, read, write
from tfinputs import DamageError, DataError, Feature, InputFn, Resources, TFRecords
from tfinputs.sources.tfrecord import framing
from tfinputs.sources.tfrecord.records import Records
from tfinputs.storage import store

RECORDS = [b"first", b"", b"the third one", b"x" * 40, b"last"]
FRAME = 16 + 15  # Of `numbered`, below 128.


@pytest.fixture
def no_cache(tmp_path):
    (tmp_path / "no-cache").touch()  # Nothing can be written under a file, and that is quick.
    return Resources(cache_dir=tmp_path / "no-cache")


def outcomes(source):
    """Returns each record, or None where it is damaged."""
    found = []
    for row in range(len(source)):
        try:
            found.append(read(source, [row])["record"][0])
        except DamageError as error:
            assert f"{source.where(row)} (offset" in str(error)
            found.append(None)
    return found


def streamed(source):
    train = InputFn(source, batch_size=50, training=True, read="streamed")
    return take(train.numpy(), 10)


def test_any_flipped_byte_damages_its_own_record_and_no_other(tmp_path, no_cache):
    owners = np.repeat(range(len(RECORDS)), [len(record) + 16 for record in RECORDS])
    for at, owner in enumerate(owners):
        flip(path := write(tmp_path / f"a{at}", RECORDS), at)
        expected = [None if row == owner else record for row, record in enumerate(RECORDS)]
        assert outcomes(Records(path, resources=no_cache)) == expected, at


def test_any_cut_is_a_damaged_last_record(tmp_path, no_cache):
    ends = np.cumsum([len(record) + 16 for record in RECORDS])
    for size in sorted(set(range(1, ends[-1])) - set(ends)):
        cut(path := write(tmp_path / f"a{size}", RECORDS), size)
        whole = int(np.searchsorted(ends, size))
        with pytest.raises(DataError, match=rf"a{size}.* record {whole} \(offset \d+\)"):
            source = Records(path, resources=no_cache)
            assert outcomes(source) == [*RECORDS[:whole], None]
            source.check_intact()


@pytest.mark.parametrize("compression", ["GZIP", "ZLIB"])
@pytest.mark.parametrize("harm", [cut, flip])
def test_a_harmed_compressed_file_is_an_error_or_right(tmp_path, compression, harm):
    size = write(tmp_path / "a", RECORDS, compression).stat().st_size
    noticed = 0
    for at in range(1, size):
        harm(path := write(tmp_path / f"a{at}", RECORDS, compression), at)
        try:
            source = Records(path)
            source.check_intact()
            assert outcomes(source) == RECORDS
        except DataError as error:
            assert str(path) in str(error)
            noticed += 1
    assert noticed >= size - (1 if harm is cut else 8)  # Nothing guards gzip's date and system.


def test_what_precedes_a_fault_in_a_compressed_file_is_kept(tmp_path):
    flip(path := write(tmp_path / "a", RECORDS, "GZIP"), -5)
    assert outcomes(Records(path)) == [*RECORDS, None]


def test_frames_inside_a_record_are_not_taken_for_records(tmp_path):
    inner = write(tmp_path / "inner", RECORDS).read_bytes()
    for at in (0, 9):
        flip(path := write(tmp_path / f"a{at}", [b"a", inner, b"c"]), 17 + at)
        assert outcomes(Records(path)) == [b"a", None, b"c"]


def test_a_corrupt_header_before_a_large_record(tmp_path):
    flip(path := write(tmp_path / "a", [b"a", b"\1" * 2_500_000, b"c"]), 17)
    assert outcomes(Records(path)) == [b"a", None, b"c"]
    flip(path := write(tmp_path / "b", [b"\1" * 2_500_000, b"c"]), 2)
    assert outcomes(Records(path)) == [None, b"c"]


@pytest.mark.parametrize("equal", [True, False])
def test_a_lost_page_shifts_no_row_where_sizes_or_counts_tell(tmp_path, equal):
    records = [bytes([n]) * (84 if equal else 84 + n % 2 * 2 - 1) for n in range(100)]
    with write(tmp_path / "a", records).open("r+b") as file:
        file.seek(5050)
        file.write(bytes(400))
    source = Records(tmp_path / "a", counts=None if equal else [100])
    assert outcomes(source) == [*records[:50], *[None] * 5, *records[55:]]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("harm", "at"), [(cut, -5), (cut, 3 - FRAME), (flip, -9), (flip, -FRAME)])
def test_damage_is_an_error_with_the_path_record_and_offset(tmp_path, way, harm, at):
    numbered(tmp_path / "a-0", range(10))
    harm(numbered(tmp_path / "a-1", range(100)), at)
    with pytest.raises(DataError, match=rf"a-1, record 99 \(offset {99 * FRAME}\) is damaged"):
        train = InputFn(Records(tmp_path), batch_size=50, training=True, read=way)
        take(train.numpy(), 3)


def test_skipping_clears_the_mask_of_damaged_rows_alone(tmp_path):
    path = numbered(tmp_path / "a", range(10))
    flip(path, 2)
    flip(path, 4 * FRAME + 20)
    cut(path, -5)
    evaluation = InputFn(TFRecords(path), batch_size=4, training=False, on_error="skip")
    assert real_rows(evaluation)["id"].tolist() == [1, 2, 3, 5, 6, 7, 8]
    assert evaluation.skipped == [0, 4, 9]


def test_a_compressed_file_cut_between_records_does_not_end_the_epoch(tmp_path):
    plain = numbered(tmp_path / "plain", range(100)).read_bytes()
    # Stored, not deflated, so that the cut can fall where TensorFlow sees a clean end.
    (tmp_path / "a").write_bytes(gzip.compress(plain, 0)[: 15 + 70 * FRAME])
    for counts in (None, [100]):
        with pytest.raises(DataError, match=r"/a, record 70 \(offset"):
            streamed(Records(tmp_path / "a", counts=counts))


@pytest.mark.parametrize("way", WAYS)
def test_a_file_that_disagrees_with_its_declared_count(tmp_path, way):
    path = numbered(tmp_path / "a", range(5))
    with pytest.raises(DataError, match="/a, record 5 .*truncated"):
        evaluated(Records(path, counts=[6]), way)
    with pytest.raises(DataError, match="/a holds (5 records, but.* 4|more than the 4)"):
        evaluated(Records(path, counts=[4]), way)


def test_a_file_that_changes_or_goes_under_a_job_is_an_error(tmp_path):
    source = Records(path := numbered(tmp_path / "a", range(100)))
    read(source)
    os.truncate(path, 50 * FRAME)
    with pytest.raises(DataError, match="/a changed while it was being read"):
        read(source, [0])
    with pytest.raises(DataError, match=str(path)):
        streamed(source)
    path.unlink()
    with pytest.raises(DataError, match=str(path)):
        streamed(source)


@pytest.mark.parametrize("before", [0, 3])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_record_beyond_the_limit_is_refused_without_reading_it(tmp_path, before, pack):
    path = numbered(tmp_path / "a", range(before))
    path.write_bytes(pack(path.read_bytes() + framing.header(2**62)))
    with pytest.raises(DataError, match=f"record {before} .* the limit is 1,073,741,824"):
        TFRecords(path)


UNEQUAL = [bytes([n + 1]) * (20 + n) for n in range(12)]
STARTS = np.cumsum([0, *(len(record) + 16 for record in UNEQUAL)]).tolist()


def erase(path, start, end):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(end - start))


def test_corrupt_headers_in_a_row_shift_no_row(tmp_path):
    path = write(tmp_path / "a", UNEQUAL)
    flip(path, STARTS[3] + 9)
    flip(path, STARTS[4])
    erase(path, STARTS[5], STARTS[5] + 12)
    assert outcomes(Records(path)) == [*UNEQUAL[:3], None, None, None, *UNEQUAL[6:]]


def test_records_that_cannot_be_counted_are_refused_with_a_way_on(tmp_path):
    erase(path := write(tmp_path / "a", UNEQUAL), STARTS[3], STARTS[5] + 20)
    with pytest.raises(DataError, match="from record 3 .* cannot be numbered") as caught:
        InputFn(Records(path), batch_size=4, training=False, on_error="skip").steps()
    mended = eval(re.search("`(.*)`", str(caught.value))[1], {"data": path.read_bytes()})
    (tmp_path / "b").write_bytes(mended)
    assert outcomes(Records(tmp_path / "b")) == UNEQUAL[:3] + UNEQUAL[6:]


def test_a_declared_count_numbers_only_the_rows_that_it_can(tmp_path):
    erase(path := write(tmp_path / "a", UNEQUAL), STARTS[1], STARTS[2] + 20)
    flip(path, STARTS[10])
    expected = [UNEQUAL[0], None, None, *UNEQUAL[3:10], None, UNEQUAL[11]]
    assert outcomes(Records(path, counts=[12])) == expected
    erase(path, STARTS[5], STARTS[6] + 20)
    assert outcomes(Records(path, counts=[12])) == [*expected[:3], *[None] * 4, *expected[7:]]


@pytest.mark.parametrize("size", [3, 301])
def test_every_read_is_verified(tmp_path, size):
    rows = np.random.default_rng(0).integers(0, 256, (4, size), np.uint8)
    path = write(tmp_path / "a", [example(x=[row.tobytes()]) for row in rows])
    source = TFRecords(path, features={"x": Feature((size,), "uint8", encoding="raw")})
    before, frame = path.stat(), path.stat().st_size // 4
    for row in range(4):
        for _ in range(2):
            np.testing.assert_equal(read(source, [3, 0, 1, 2, 0])["x"], rows[[3, 0, 1, 2, 0]])
        for harmed in (True, False):  # As a failing disk does it: no time changes.
            flip(path, (row + 1) * frame - 5)
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
            if harmed:
                with pytest.raises(DamageError, match=f"record {row} .*checksum"):
                    read(source, [3, 0, 1, 2, 0])


def test_one_pass_verifies_a_batch_of_frames(tmp_path):
    stored = write(tmp_path / "a", RECORDS).read_bytes()
    ends = np.cumsum([len(record) + 16 for record in RECORDS]) - 4
    starts = ends - list(map(len, RECORDS))
    assert framing.all_intact(np.frombuffer(stored, np.uint8).copy(), ends + 4)
    for at in np.concatenate(list(map(np.arange, starts, ends + 4))):
        data = np.frombuffer(stored, np.uint8).copy()
        data[at] ^= 1
        assert not framing.all_intact(data, ends + 4)


def fail(data):
    raise OSError(errno.EIO, "Input/output error")


@pytest.mark.parametrize("compression", ["", "GZIP"])
@pytest.mark.parametrize("indexed_before", [False, True])
@pytest.mark.parametrize("harm", [fail, lambda data: b"", lambda data: b"\xff" * len(data)])
def test_an_outage_leaves_nothing_in_the_cache(
    tmp_path, monkeypatch, compression, indexed_before, harm
):
    class Failing(io.FileIO):
        def read(self, size):
            return harm(super().read(size))

    path = write(tmp_path / "a", UNEQUAL, compression)
    source = Records(path)
    if indexed_before:
        len(source)
    with monkeypatch.context() as patch:
        patch.setattr(store.LocalStore, "open", lambda self, path: Failing(path))
        try:
            assert read(source)["record"].tolist() == UNEQUAL
        except DamageError:
            assert harm(b"x") == b"\xff", "Only wrong bytes can pass for damage."
        except DataError as error:
            assert str(path) in str(error)
    assert outcomes(Records(path)) == UNEQUAL

"""Cut and corrupt files: an error that names the place, or the right values."""

import gzip
import os

import numpy as np
import pytest

from tests.helpers import real_rows, take
from tests.tfrecord.files import WAYS, cut, evaluated, flip, numbered, read, write
from tfinputs import DamageError, DataError, InputFn, Resources, TFRecords
from tfinputs.sources.tfrecord import framing
from tfinputs.sources.tfrecord.records import Records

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
            source._check_whole()


@pytest.mark.parametrize("compression", ["GZIP", "ZLIB"])
@pytest.mark.parametrize("harm", [cut, flip])
def test_a_harmed_compressed_file_is_an_error_or_right(tmp_path, compression, harm):
    size = write(tmp_path / "a", RECORDS, compression).stat().st_size
    noticed = 0
    for at in range(1, size):
        harm(path := write(tmp_path / f"a{at}", RECORDS, compression), at)
        try:
            source = Records(path)
            source._check_whole()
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

"""The TFRecord frame, and the scan that finds every frame of a file.

A frame is a header (the payload's length in 8 bytes, and a checksum of those), the payload, and
the payload's checksum. Numbers are little-endian, and a checksum is a masked CRC-32C.
"""

from __future__ import annotations

import array
import enum
import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from tfinputs._process import check_cancelled
from tfinputs.errors import DataError

HEADER, FOOTER = 12, 4
OVERHEAD = HEADER + FOOTER
MAX_RECORD = 2**30
_MASK_DELTA = 0xA282EAD8
_RESTART = 0x641F6454  # The four bytes that take a CRC-32C register from all zeros to all ones.

SEARCH_BYTES = 2**20  # Looked through at a time for the header that follows a corrupt one.
_GAP_BYTES = 2**26  # Within this, records whose headers are corrupt are found by their checksums.
_STREAK = 32  # Equal headers in a row, after which more of them are looked for in bulk.
_RUN_BYTES = 2**20  # The most that each scanning thread reads for that at a time.
_SMALL_FRAME = 2**14  # Beyond this, seeking past the payloads is quicker than reading them.

# Returns `size` bytes at `offset`, fewer at the end. The offsets of successive calls never fall.
Read = Callable[[int, int], bytes]


class Fault(enum.IntEnum):
    """Why a row cannot be read. The numbers are stored in the index."""

    HEADER = 0
    CUT = 1
    STREAM = 2
    MISSING = 3
    UNCOUNTED = 4  # Bytes between two intact frames, which held an unknown number of records.


class Frames(NamedTuple):
    """The frames of one file. They tile it: bytes that are no frame count as damaged ones."""

    ends: np.ndarray
    faults: dict[int, Fault]  # By record number.
    digest: int  # Of the stored checksums, and so of every payload.
    checksums: bytes = b""  # Those themselves, end to end. Only a scan gives them.


def masked(crc: Any) -> Any:
    """Returns the stored form of a CRC: of an int, or of each in an int64 array."""
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF


def checksum(data: Any) -> bytes:
    return masked(google_crc32c.value(data)).to_bytes(FOOTER, "little")


def all_intact(data: np.ndarray, ends: np.ndarray) -> bool:
    """Returns whether every frame's payload matches its checksum.

    `data` is whole frames, which end at the ascending `ends`. Their headers and checksums are
    overwritten. That lets one call check them all: a payload followed by its inverted CRC clears
    the CRC's register, zeros leave it clear, and `_RESTART` then sets it as at the start of a CRC.
    """
    footers = ends - FOOTER
    rotated = words(data, "<u4")[footers] - np.uint32(_MASK_DELTA)
    seams = np.zeros((len(ends), 4), "<u4")  # Each is a checksum, and the header after it.
    seams[:, 0], seams[:, 3] = ~(rotated << 15 | rotated >> 17), _RESTART
    words(data, f"V{OVERHEAD}")[footers[:-1]] = seams[:-1].view(f"V{OVERHEAD}")[:, 0]
    data[-FOOTER:] = seams[-1, :1].view(np.uint8)
    return google_crc32c.value(data[HEADER:]) == 0xFFFFFFFF


@functools.lru_cache(maxsize=4096)
def header(length: int) -> bytes:
    stored = length.to_bytes(8, "little")
    return stored + checksum(stored)


def claimed_length(head: bytes) -> int:
    return int.from_bytes(head[:8], "little")


def is_header(head: bytes) -> bool:
    return head[:HEADER] == header(claimed_length(head))


def intact_records(block: bytes) -> tuple[list[bytes], int]:
    """Returns the records that `block` starts with, as far as they are intact, and their end."""
    records, at = [], 0
    while is_header(head := block[at : at + HEADER]):
        end = at + HEADER + claimed_length(head)
        if checksum(record := block[at + HEADER : end]) != block[end : end + FOOTER]:
            break
        records.append(record)
        at = end + FOOTER
    return records, at


def words(data: Any, dtype: str) -> np.ndarray:
    """Returns a view whose item i is the number that starts at byte i of `data`."""
    count = max(len(data) - np.dtype(dtype).itemsize + 1, 0)
    return np.ndarray((count,), dtype, data, strides=(1,))


def check_length(length: int, path: str, record: int, offset: int) -> None:
    if length > MAX_RECORD:
        raise DataError(
            f"{path}, record {record} (offset {offset}) claims {length:,} bytes, and the limit is "
            f"{MAX_RECORD:,}. Split the example into several records."
        )


@functools.cache
def _length_crcs() -> np.ndarray:
    """Returns the CRC of a length that is v in its byte i and otherwise zero, as [i, v]."""
    lengths = [[(value << 8 * i).to_bytes(8, "little") for value in range(256)] for i in range(4)]
    return np.array([list(map(google_crc32c.value, row)) for row in lengths], np.int64)


def _length_checksums(*parts: np.ndarray) -> np.ndarray:
    """Returns the stored checksum of each length, given as its four low bytes."""
    # A CRC is affine: that of a length is the XOR of those of its four bytes and that of zero.
    crcs = _length_crcs()[0, 0]
    for table, part in zip(_length_crcs(), parts, strict=True):
        crcs = crcs ^ table[part]
    return masked(crcs)


def header_positions(block: bytes) -> list[int]:
    """Returns every position in `block` where an intact header stands."""
    numbers, data = words(block, "<u4"), np.frombuffer(block, np.uint8)
    stored = numbers[8:]
    found = np.flatnonzero((numbers[4:-4] == 0) & (stored != 0))
    expected = _length_checksums(*(data[found + i] for i in range(4)))
    return found[expected == stored[found]].tolist()


def half_matches(head: bytes, frame: int) -> bool:
    """Returns whether the length or the checksum in a corrupt header is that of `frame` bytes."""
    if frame < OVERHEAD:
        return False
    intact = header(frame - OVERHEAD)
    return head[:8] == intact[:8] or head[8:HEADER] == intact[8:]


def _resynchronise(read: Read, offset: int, head: bytes) -> tuple[int, bytes, bytes]:
    """Returns the offset of the frame after a corrupt header, and its header (none at the end).

    The third value is the bytes in between, or none if they are too many.
    """
    start, passed = offset, list[bytes]()
    while True:
        check_cancelled()
        block = read(start, SEARCH_BYTES + HEADER)
        found = header_positions(block)
        if len(block) < SEARCH_BYTES + HEADER:
            found.append(len(block))
        is_near = start - offset < _GAP_BYTES
        if found:
            # A payload may itself hold frames, so what is left of the header has the first say.
            best = next((at for at in found if half_matches(head, start + at - offset)), found[0])
            gap = b"".join([*passed, block[:best]]) if is_near else b""
            return start + best, block[best : best + HEADER], gap
        passed = [*passed, block[:SEARCH_BYTES]] if is_near else []
        start += SEARCH_BYTES


def _possible_lengths(head: bytes, most: int) -> Iterator[int]:
    """Yields what the length in a corrupt header may have been, with `most` bytes to fill."""
    yield from (claimed_length(head), most)
    lengths = np.arange(min(most, SEARCH_BYTES), dtype="<u4")
    checksums = _length_checksums(*lengths.view(np.uint8).reshape(-1, 4).T)
    yield from np.flatnonzero(checksums == int.from_bytes(head[8:], "little")).tolist()


def _recovered_ends(gap: bytes) -> list[int]:
    """Returns where the frames in `gap` end, if the payloads' checksums prove every one."""
    ends = [0]
    while (start := ends[-1] + HEADER) < len(gap):
        for length in _possible_lengths(gap[ends[-1] : start], len(gap) - start - FOOTER):
            stop = start + length
            if 0 <= length <= len(gap) and checksum(gap[start:stop]) == gap[stop : stop + FOOTER]:
                ends.append(stop + FOOTER)
                break
        else:
            break
    return ends[1:] if ends[-1] == len(gap) else []


def _equal_frames(read: Read, offset: int, head: bytes, most: int) -> np.ndarray:
    """Returns the whole frames from `offset` on that have the header `head`, a row each."""
    frame = claimed_length(head) + OVERHEAD
    block = np.frombuffer(read(offset, min(most, _RUN_BYTES // frame) * frame), np.uint8)
    rows = block[: len(block) // frame * frame].reshape(-1, frame)
    same = (rows[:, :HEADER] == np.frombuffer(head, np.uint8)).all(axis=1)
    return rows if same.all() else rows[: same.argmin()]


def scan(read: Read, size: Callable[[], int], path: str) -> Frames:
    """Finds the frames of a file, checking their headers. Payloads are checked when read.

    `size` is called only once `read` has met the end.
    """
    ends, faults, sums = array.array("q"), {}, bytearray()
    offset, streak, previous, next_check = 0, 0, b"", 0
    head = read(0, HEADER)
    while head:
        if offset >= next_check:
            check_cancelled()
            next_check = offset + _RUN_BYTES
        length = claimed_length(head)
        if head != header(length):
            fault = Fault.HEADER if len(head) == HEADER else Fault.CUT
            end, following, gap = _resynchronise(read, offset, head)
            size_lost = end - offset
            stops = [size_lost] if half_matches(head, size_lost) else _recovered_ends(gap)
            # Between frames of one size, a gap that is a multiple of it hides that many.
            frame = claimed_length(previous or following) + OVERHEAD
            alike = bool(previous or following) and following in (previous or following, b"")
            if not stops and alike and not size_lost % frame:
                stops = list(range(frame, size_lost + 1, frame))
            if not stops and following:
                fault = Fault.UNCOUNTED
            for stop in stops or [size_lost]:
                faults[len(ends)] = fault
                ends.append(offset + stop)
            offset, head, streak = end, following, 0
            continue
        check_length(length, path, len(ends), offset)
        streak = streak + 1 if head == previous else 0
        previous, frame = head, length + OVERHEAD
        if streak >= _STREAK and frame <= _SMALL_FRAME:
            run = _equal_frames(read, offset, head, 4 * streak)
            if len(run):
                ends.frombytes((offset + frame * np.arange(1, len(run) + 1)).tobytes())
                sums += run[:, -FOOTER:].tobytes()
                offset, streak = ends[-1], streak + len(run)
                head = read(offset, HEADER)
                continue
        tail = read(offset + HEADER + length, OVERHEAD)
        if len(tail) < FOOTER:
            faults[len(ends)] = Fault.CUT
            ends.append(size())
            break
        sums += tail[:FOOTER]
        offset, head = offset + frame, tail[FOOTER:]
        ends.append(offset)
    digest = int.from_bytes(hashlib.blake2b(sums, digest_size=7).digest(), "little")
    return Frames(np.array(ends, np.int64), faults, digest, bytes(sums))

"""Videos that are stored one frame to a record, as windows of their first frames."""

from __future__ import annotations

import numpy as np

from tfinputs._process import log
from tfinputs.errors import DataError
from tfinputs.sources import scan
from tfinputs.sources.base import Source
from tfinputs.sources.t2t.contents import FRAME_NUMBER, IMAGE
from tfinputs.sources.windows import Pick, Windows


def _frame_numbers(frames: Source) -> np.ndarray:
    numbers, damaged = scan.scan(
        frames,
        "Finding videos",
        lambda batch: batch[FRAME_NUMBER].reshape(-1),
        np.zeros((), np.int32),
        key=FRAME_NUMBER,
        read=lambda indices: frames.read(indices, indices),
    )
    numbers = numbers.copy()
    numbers[damaged] = -1
    # A damaged frame keeps the place that its neighbours give it. Its video is then an error when
    # it is read, or is skipped, and does not vanish.
    for index in damaged[::-1]:
        if index + 1 < len(numbers) and numbers[index + 1] > 0:
            numbers[index] = numbers[index + 1] - 1
    for index in damaged[numbers[damaged] < 0]:
        numbers[index] = numbers[index - 1] + 1 if index else 0
    return numbers


def windows(
    frames: Source, picks: dict[str, Pick], length: int, too_short: str
) -> tuple[Source, int]:
    """Returns `picks` of each video's first `length` frames, and how many videos have too few.

    Those are an error, unless `too_short` is "skip".
    """
    if IMAGE not in frames.spec:
        raise DataError(
            f"The frames of {frames} differ in size, so they make no windows. Read them one by "
            "one with tfinputs.TFRecords."
        )
    numbers = _frame_numbers(frames.narrowed([FRAME_NUMBER]))
    starts = np.flatnonzero(numbers == 0)
    run_ends = np.append(np.flatnonzero(np.diff(numbers) != 1) + 1, len(numbers))
    counts = run_ends[np.searchsorted(run_ends, starts, side="right")] - starts
    whole = counts >= length
    if not whole.any():
        raise DataError(
            f"No video of {frames} has {length} frames in a row from frame 0. Lower "
            "input_frames or target_frames."
        )
    if short := int(np.count_nonzero(~whole)):
        problem = (
            f"{short:,} of the {len(starts):,} videos of {frames} have fewer than "
            f"{length} frames in a row"
        )
        if too_short != "skip":
            raise DataError(
                f"{problem}; the shortest has {counts.min()}. Lower input_frames or "
                "target_frames, or pass too_short='skip'."
            )
        log.warning("%s, and are left out.", problem)
    first = Windows(frames, picks=picks, firsts=starts[whole], sizes=counts[whole], choose="first")
    return first, short

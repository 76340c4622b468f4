"""The random choices of training, for a whole batch at once and from its rows' seeds alone."""

from __future__ import annotations

from typing import Any

import numpy as np

from tfinputs import hashing
from tfinputs.recipes.grounding.feature_file import FAIRLY_FAR, FAR, POSITIVE

# What a row's seed is folded with, for each use of it. Users' runs depend on these numbers.
PAIRS, NEGATIVES, HARD_NEGATIVES = range(3)


def ranges(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns, for ranges end to end, each item's range, its place in it, and its value."""
    owner = np.repeat(np.arange(len(counts)), counts)
    place = np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
    return owner, place, starts[owner] + place


def drawn_order(
    row: np.ndarray, place: np.ndarray, seeds: np.ndarray, annotated: np.ndarray, counts: Any
) -> np.ndarray:
    """Returns the order in which each row's pairs are drawn, without replacement.

    Without `counts`, the draws are uniform. They hold, for each pair, how often its phrase is
    annotated in the whole split: annotated pairs then come first, and rare phrases before common.
    """
    if counts is None:
        return np.lexsort((hashing.fold(seeds[row], PAIRS, place), row))
    counts = np.where(annotated, 0, counts)
    weights = 1 - counts / np.maximum(np.bincount(row, counts), 1)[row]
    last = weights == 0  # The only phrase of its image that is ever annotated.
    # Sorting exponential waits is drawing by weight without replacement, whatever the weights' sum.
    waits = -np.log1p(-hashing.uniform(hashing.fold(seeds[row], PAIRS), place))
    return np.lexsort((waits / np.where(last, 1, weights), last, ~annotated, row))


def negative_regions(overlaps: np.ndarray, seeds: np.ndarray, ratio: float) -> np.ndarray:
    """Returns bool [pair, region]: `ratio` distant regions for each of a pair's own positives."""
    positive = overlaps[:, POSITIVE]
    wanted = (positive.sum(axis=1) * ratio + 1e-9).astype(np.int64)  # 100 * 0.29 is not 28.
    far = overlaps[:, FAR] & ~positive
    too_few = far.sum(axis=1) < wanted
    far[too_few] = (overlaps[:, FAIRLY_FAR] & ~positive)[too_few]
    # The keys of one seed never tie, since `fold` is one to one.
    keys = hashing.fold(seeds[:, None], np.arange(far.shape[1]))
    np.putmask(keys, ~far, np.iinfo(np.int64).max)
    cut = np.sort(keys, axis=1)[np.arange(len(keys)), np.clip(wanted, 1, far.shape[1]) - 1]
    return far & (keys <= cut[:, None]) & (wanted > 0)[:, None]

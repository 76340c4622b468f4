"""`partition(stratify=)`: each class in proportion. Held-out sets depend on this cut, so it must
never change, and it uses integers wherever machines could round differently."""

from __future__ import annotations

import numpy as np

from tfinputs import hashing

_ONE = 2**20  # A whole class, in the units of `_improve`.
_CANDIDATES = 256  # The groups of each side that may be exchanged.
_MOST_CLASSES = 1024  # With more, each group simply counts for its rarest class.


def first_side(
    class_of: np.ndarray, unit_of: np.ndarray, fraction: float, key: np.ndarray
) -> np.ndarray:
    """Returns which examples go to the first side, given each one's class and unit, from 0."""
    totals, sizes = np.bincount(class_of), np.bincount(unit_of)
    rarity = np.argsort(np.argsort(totals, kind="stable"), kind="stable")
    stratum = np.full(len(sizes), len(totals))
    np.minimum.at(stratum, unit_of, rarity[class_of])
    draws = hashing.fold(key, np.arange(len(sizes)))
    order = np.lexsort((draws, stratum))
    ends, sorted_strata = np.cumsum(sizes[order]), stratum[order]
    starts = ends - sizes[order]
    low = starts[sorted_strata.searchsorted(sorted_strata, "left")]
    high = ends[sorted_strata.searchsorted(sorted_strata, "right") - 1]
    # Rounded as a running sum, so that small classes do not all round the same way.
    wanted = np.rint(fraction * high) - np.rint(fraction * low)
    first = np.empty(len(sizes), bool)
    first[order] = starts + ends - 2 * low < 2 * wanted
    if first.all() or not first.any():
        first[order[-1]] ^= True
    if len(sizes) < len(unit_of) and len(totals) <= _MOST_CLASSES:
        _improve(first, draws, class_of, unit_of, fraction)
    return first[unit_of]


def _improve(
    first: np.ndarray, draws: np.ndarray, class_of: np.ndarray, unit_of: np.ndarray, fraction: float
) -> None:
    """Moves one or two groups at a time, while that brings the classes nearer to `fraction`."""
    totals, shuffled = np.bincount(class_of), np.argsort(draws, kind="stable")
    movable = np.concatenate([shuffled[first[shuffled] == side][:_CANDIDATES] for side in (1, 0)])
    place_of = np.full(len(first), len(movable))
    place_of[movable] = np.arange(len(movable))
    # Each movable group's share of each class. The last row stands for moving no second group.
    shares = np.zeros((len(movable) + 1, len(totals)), np.int64)
    np.add.at(shares, (place_of[unit_of], class_of), _ONE)
    shares //= totals
    shares[-1] = 0
    products = shares @ shares.T
    errors = np.bincount(class_of[first[unit_of]], minlength=len(totals)) * _ONE // totals
    errors -= round(fraction * _ONE)
    for _ in movable:
        signs = np.append(np.where(first[movable], -1, 1), 0)
        alone = 2 * signs * (shares @ errors) + products.diagonal()
        # How the sum of the squared errors would change, for each pair of moves.
        changes = alone[:, None] + alone + 2 * np.outer(signs, signs) * products
        count = np.count_nonzero(first) + signs[:, None] + signs
        changes[(count <= 0) | (count >= len(first)) | np.eye(len(signs), dtype=bool)] = 0
        if changes.min() >= 0:
            return
        for place in np.unravel_index(changes.argmin(), changes.shape):
            errors += signs[place] * shares[place]
            first[movable[place : place + 1]] ^= True

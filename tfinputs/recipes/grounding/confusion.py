"""The confusion table: for each training phrase, the phrases of the regions that it mistakes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from tfinputs import ConfigError, DataError
from tfinputs.recipes.grounding.feature_file import POSITIVE
from tfinputs.recipes.grounding.sampling import ranges
from tfinputs.recipes.grounding.source import PhraseRegions
from tfinputs.recipes.toolkit import progress

Score = Callable[[np.ndarray, np.ndarray], Any]

# The most that one call of the scoring function is given.
_PHRASES, _REGIONS = 256, 1024


@dataclasses.dataclass(frozen=True)
class _Candidates:
    """Validation regions, and the training phrases that truly describe each, end to end."""

    features: np.ndarray
    starts: np.ndarray
    phrases: np.ndarray

    def confused_with(self, phrase: int, scores: np.ndarray, most: int) -> np.ndarray:
        """Returns up to `most` distinct phrases of the regions that wrongly score highest."""
        looked_at = 2 * most  # Sorting all regions for every phrase would take most of the time.
        while True:
            cut = max(len(scores) - looked_at, 0)
            best = np.flatnonzero(scores >= np.partition(scores, cut)[cut])
            best = best[np.argsort(-scores[best], kind="stable")]
            region, _, places = ranges(self.starts[best], self.starts[best + 1] - self.starts[best])
            phrases = self.phrases[places]
            described = np.zeros(len(best), bool)
            described[region[phrases == phrase]] = True
            phrases = phrases[~described[region]]
            distinct = phrases[np.sort(np.unique(phrases, return_index=True)[1])]
            if len(distinct) >= most or not cut:
                return distinct[:most]
            looked_at *= 4


def _candidates(train: PhraseRegions, val: PhraseRegions, allowed: Collection[str]) -> _Candidates:
    index = val._file.index
    numbers = {phrase: number for number, phrase in enumerate(train._phrases) if phrase in allowed}
    in_training = np.array([numbers.get(phrase, -1) for phrase in val._phrases])[index.pair_phrases]
    features, counts, phrases = [], [], []
    for image, boxes in enumerate(index.image_shapes[:, 0].tolist()):
        pairs = np.arange(*index.first_pairs[image : image + 2])
        pairs = pairs[in_training[pairs] >= 0]
        region, pair = np.nonzero(index.overlap_bits(pairs, boxes)[:, POSITIVE].T)
        if len(region):
            regions, count = np.unique(region, return_counts=True)
            stored = np.empty((regions[-1] + 1, val.region_dim), np.float32)
            val._file.read_regions(np.array([image]), [stored])
            features.append(stored[regions])
            counts.append(count)
            phrases.append(in_training[pairs[pair]])
    if not features:
        raise DataError(
            f"No region in {val._file.path} is positive for a training phrase, so there is nothing "
            "to confuse. Check train_phrases and test_success_thresh."
        )
    starts = np.cumsum(np.concatenate([[0], *counts]))
    return _Candidates(np.concatenate(features), starts, np.concatenate(phrases))


def _scores(score: Score, regions: np.ndarray, phrases: np.ndarray) -> np.ndarray:
    scores = np.asarray(score(regions, phrases), np.float64)
    if scores.shape != (len(phrases), len(regions)):
        raise ConfigError(
            f"The scoring function returned the shape {scores.shape}. It must score each phrase "
            f"with each region: {(len(phrases), len(regions))}."
        )
    if np.isnan(scores).any():
        raise ConfigError("The scoring function returned NaN. Check the model.")
    return scores


def confusion_table(
    train: PhraseRegions, val: PhraseRegions, score: Score, allowed: Collection[str], most: int
) -> dict[str, list[str]]:
    """Returns up to `most` of the `allowed` phrases for each of `train`'s, most confused first."""
    candidates = _candidates(train, val, allowed)
    blocks = np.split(candidates.features, range(_REGIONS, len(candidates.features), _REGIONS))
    names = np.array(train._phrases, object)
    table = {}
    with progress("Finding hard negatives", len(names), "phrases") as bar:
        for phrases in np.split(np.arange(len(names)), range(_PHRASES, len(names), _PHRASES)):
            ids = train._token_ids(phrases)
            scores = np.concatenate([_scores(score, block, ids) for block in blocks], axis=1)
            for phrase, own in zip(phrases.tolist(), scores, strict=True):
                table[names[phrase]] = names[candidates.confused_with(phrase, own, most)].tolist()
            bar.update(len(phrases))
    return table

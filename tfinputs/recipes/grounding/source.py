"""Images with their phrases and region labels, as a Source of static shapes."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import hashlib
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs import (
    ConfigError,
    DamageError,
    DataError,
    Feature,
    Origin,
    Resources,
    Source,
    hashing,
)
from tfinputs.recipes.grounding import sampling
from tfinputs.recipes.grounding.embeddings import load_word_embeddings
from tfinputs.recipes.grounding.feature_file import POSITIVE, FeatureFile, text
from tfinputs.recipes.toolkit import (
    Computed,
    Path,
    check_choice,
    check_indices,
    check_int,
    log,
    one_file,
)

_FINGERPRINT_IMAGES = 16


@dataclasses.dataclass(frozen=True, eq=False)
class PhraseRegions(Computed):
    """The images of `<datadir>/<split>_features.h5`, each with its phrases, padded and masked.

    The split decides the labels: only "train" has negatives, subsampling and augmented pairs.

    Attributes:
        tok2idx: Each lower-case word's id, from 1.
        embeddings: Instead of `tok2idx`, a file of vectors of `embedding_length` numbers.
        region_dim: How many of the regions' first columns are used.
        max_boxes: How many of an image's first regions are used.
        max_phrases: Pairs drawn from a training image that has more. -1 keeps all.
        max_tokens: A longer phrase keeps its last words.
        max_length: What phrases are padded to. None: the longest in this split.
        neg_to_pos_ratio: Regions labelled -1 for each one labelled 1.
        train_success_thresh: The least IoU of a positive region in "train".
        test_success_thresh: The same in "val" and "test".
        use_augmented: Also trains on pairs whose `is_gt` is 0.
        ifs: Implies `use_augmented`; under `max_phrases`, prefers annotated pairs, then rare ones.
        confusion_table: For training phrases, others that a model confuses them with.
    """

    datadir: Path
    _: dataclasses.KW_ONLY
    split: str = "train"
    tok2idx: Mapping[str, int] | None = dataclasses.field(default=None, repr=False)
    embeddings: Path | None = None
    embedding_length: int = 6000
    region_dim: int = 2048
    max_boxes: int = 300
    max_phrases: int = -1
    max_tokens: int = 10
    max_length: int | None = None
    neg_to_pos_ratio: float = 2
    train_success_thresh: float = 0.6
    test_success_thresh: float = 0.5
    use_augmented: bool = False
    ifs: bool = False
    confusion_table: Mapping[str, Sequence[str]] | None = dataclasses.field(
        default=None, repr=False
    )
    resources: Resources = dataclasses.field(default_factory=Resources)

    source: Source = dataclasses.field(init=False, repr=False)  # `_file`, or a cache of its rows.
    _file: FeatureFile = dataclasses.field(init=False, repr=False)
    _phrases: list[str] = dataclasses.field(init=False, repr=False)
    _tokens: np.ndarray = dataclasses.field(init=False, repr=False)  # As wide as the longest.
    _annotations: np.ndarray = dataclasses.field(init=False, repr=False)  # Of each phrase.
    _word_ids: Mapping[str, int] = dataclasses.field(init=False, repr=False)
    _most_phrases: int = dataclasses.field(init=False, repr=False)
    # Where each phrase's entries start, and all entries end to end.
    _confusions: tuple[np.ndarray, np.ndarray] | None = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        self._check_arguments()
        file = FeatureFile(
            one_file(os.path.join(self.datadir, f"{self.split}_features.h5")),
            (self.max_boxes, self.region_dim),
            float(self.train_success_thresh if self._trains else self.test_success_thresh),
            self._trains and bool(self.use_augmented or self.ifs),
            self.resources,
        )
        index = file.index
        most = int(np.diff(index.first_pairs).max())
        self._set(
            source=file,
            _file=file,
            _phrases=list(map(text, index.phrases.tolist())),
            _annotations=np.bincount(index.pair_phrases, index.annotated, len(index.phrases)),
            _most_phrases=min(most, self.max_phrases)
            if self._trains and self.max_phrases > 0
            else most,
        )
        self._check_images()
        self._set(_tokens=self._token_table())
        self._check_max_length()
        self._set(_confusions=self._confusion_arrays())

    def _set(self, **values: Any) -> None:
        self.__dict__.update(values)

    def _with(self, **values: Any) -> PhraseRegions:
        """Returns a copy with other values. `dataclasses.replace` would load the index again."""
        twin = copy.copy(self)
        twin._set(**values)
        twin._check_max_length()
        if "confusion_table" in values:
            twin._set(_confusions=twin._confusion_arrays())
        return twin

    @property
    def _trains(self) -> bool:
        return self.split == "train"

    def _check_arguments(self) -> None:
        check_choice("split", self.split, ("train", "val", "test"))
        if not isinstance(self.datadir, (str, os.PathLike)):
            raise ConfigError(f"datadir is {self.datadir!r}; give the folder of the feature files.")
        for name in ("region_dim", "max_boxes", "max_tokens"):
            self._set(**{name: check_int(name, getattr(self, name))})
        self._set(max_phrases=check_int("max_phrases", self.max_phrases, least=-1))
        ratio = self.neg_to_pos_ratio
        if not isinstance(ratio, numbers.Real) or not 0 <= float(ratio) < 2**31:
            raise ConfigError(f"neg_to_pos_ratio is {ratio!r}; give a number of at least 0.")
        for name in ("train_success_thresh", "test_success_thresh"):
            value = getattr(self, name)
            if not isinstance(value, numbers.Real) or not 0 < float(value) <= 1:
                raise ConfigError(f"{name} is {value!r}; give an IoU above 0 and at most 1.")
        for name in ("use_augmented", "ifs"):
            if getattr(self, name) not in (True, False):
                raise ConfigError(f"{name} is {getattr(self, name)!r}; give True or False.")
        if not isinstance(self.tok2idx, Mapping if self.embeddings is None else type(None)):
            raise ConfigError(
                "Give either tok2idx, the dict that load_word_embeddings returns first, or "
                "embeddings, a file of word vectors."
            )

    def _check_images(self) -> None:
        ids, (regions, columns) = self._file.index.image_ids, self._file.index.image_shapes.T
        if (narrow := (regions > 0) & (columns < self.region_dim)).any():
            image = narrow.argmax()
            raise DataError(
                f"The image {text(ids[image])!r} in {self._file.path} has {columns[image]} "
                f"features for each region, but region_dim is {self.region_dim}. Lower it."
            )
        if not regions.all():
            log.warning(
                "%s: %d of %d images have no boxes, first %r. All their labels are 0.",
                self._file.path,
                np.count_nonzero(regions == 0),
                len(regions),
                text(ids[regions.argmin()]),
            )

    def _token_table(self) -> np.ndarray:
        tok2idx = self.tok2idx or {}
        if self.embeddings is not None:
            tok2idx = load_word_embeddings(self.embeddings, self.embedding_length)[0]
        self._set(_word_ids=tok2idx)
        rows = [
            [tok2idx[word] for word in phrase.lower().split("+") if word in tok2idx]
            for phrase in self._phrases
        ]
        if not any(rows):
            raise ConfigError(
                f"No word of the phrases in {self._file.path}, such as {self._phrases[0]!r}, is "
                "in tok2idx. Its keys must be lower-case text, not bytes."
            )
        if wrong := [i for row in rows for i in row if not 0 < i < 2**31]:
            raise ConfigError(f"tok2idx holds the id {wrong[0]}. Count from 1, since 0 is padding.")
        table = np.zeros((len(rows), min(max(map(len, rows)), self.max_tokens)), np.int32)
        for padded, row in zip(table, rows, strict=True):
            padded[: len(row)] = row[-self.max_tokens :]
        return table

    def _check_max_length(self) -> None:
        if self.max_length is not None:
            name = f"max_length, which must hold the longest phrase of {self.split!r},"
            self._set(max_length=check_int(name, self.max_length, least=self._tokens.shape[1]))

    def _confusion_arrays(self) -> tuple[np.ndarray, np.ndarray] | None:
        if self.confusion_table is None:
            return None
        if not self._trains or not isinstance(self.confusion_table, Mapping):
            raise ConfigError(
                "A confusion table is a dict of phrases to lists of phrases, and only the split "
                f"'train' takes one; {self.split!r} got a {type(self.confusion_table).__name__}."
            )
        known: dict[str | bytes, int] = {}
        for names in (self._phrases, self._file.index.phrases.tolist()):
            known.update(zip(names, range(len(names)), strict=True))
        rows = [np.empty(0, np.int32)] * len(self._phrases)
        try:
            for phrase, entries in self.confusion_table.items():
                rows[known[phrase]] = np.fromiter(map(known.__getitem__, entries), np.int32)
        except KeyError as error:
            raise ConfigError(
                f"The confusion table names the phrase {error}, which is not in {self._file.path}. "
                "Build the table again from this data."
            ) from None
        return np.cumsum([0, *map(len, rows)]), np.concatenate(rows)

    @property
    def _length(self) -> int:
        return self.max_length or self._tokens.shape[1]

    def _slots(self, phrases: int) -> int:
        """Returns the room for that many phrases and their hard negatives."""
        return phrases if self._confusions is None else phrases + -(-phrases // 4)

    @property
    def spec(self) -> dict[str, Feature]:
        slots = self._slots(self._most_phrases)
        return {
            **self.source.spec,
            "phrases": Feature((slots, self._length), np.int32),
            "labels": Feature((slots, self.max_boxes), np.float32),
            "region_mask": Feature((self.max_boxes,), bool),
            "phrase_mask": Feature((slots,), bool),
            "num_phrases": Feature((), np.int32),
            "image_index": Feature((), np.int32),
            "phrase_indices": Feature((slots,), np.int32),
        }

    @property
    def metadata(self) -> Mapping[str, Any]:
        """`image_ids` and `phrases`, which `image_index` and `phrase_indices` point into."""
        image_ids = list(map(text, self._file.index.image_ids.tolist()))
        return {"image_ids": image_ids, "phrases": list(self._phrases)}

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> dict[str, np.ndarray]:
        indices, seeds = check_indices(self, indices), np.asarray(seeds, np.int64)
        index, slots = self._file.index, self._slots(self._most_phrases)
        row, slot, pairs = self._chosen_pairs(indices, seeds)
        counts = np.bincount(row, minlength=len(indices))
        overlaps = index.overlap_bits(pairs, self.max_boxes)
        phrases = np.full((len(indices), slots), -1, np.int32)
        labels = np.zeros((len(indices), slots, self.max_boxes), np.float32)
        phrases[row, slot] = index.pair_phrases[pairs]
        signs = positive = overlaps[:, POSITIVE].view(np.int8)
        if self._trains:
            draws = hashing.fold(seeds[row], sampling.NEGATIVES, slot)
            signs = positive - sampling.negative_regions(overlaps, draws, self.neg_to_pos_ratio)
        labels[row, slot] = signs
        if self._confusions is not None:
            starts, entries = self._confusions
            first, end = starts[phrases[row, slot]], starts[phrases[row, slot] + 1]
            given = (end > first) & (counts[row] + slot < slots)
            draws = hashing.fold(seeds[row], sampling.HARD_NEGATIVES, slot)[given]
            spare = row[given], (counts[row] + slot)[given]
            phrases[spare] = entries[first[given] + hashing.randint(draws, (end - first)[given])]
            labels[spare] = -positive[given]
        return {
            **self.source.read(indices, seeds),
            "phrases": self._token_ids(phrases),
            "labels": labels,
            "region_mask": np.arange(self.max_boxes) < index.image_shapes[indices, :1],
            "phrase_mask": phrases >= 0,
            "num_phrases": counts.astype(np.int32),
            "image_index": indices.astype(np.int32),
            "phrase_indices": phrases,
        }

    def _chosen_pairs(
        self, indices: np.ndarray, seeds: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns each chosen pair's row in the batch, its slot there, and its number."""
        index = self._file.index
        starts = index.first_pairs[indices]
        counts = index.first_pairs[indices + 1] - starts
        row, slot, pairs = sampling.ranges(starts, counts)
        # In stored order, only an image's first phrases would ever get hard negatives.
        drawn = (counts > self._most_phrases)[row] | (self._confusions is not None)
        if drawn.any():
            annotations = self._annotations[index.pair_phrases[pairs]] if self.ifs else None
            order = sampling.drawn_order(row, slot, seeds, index.annotated[pairs], annotations)
            pairs = np.where(drawn, pairs[order], pairs)
        kept = slot < self._most_phrases
        return row[kept], slot[kept], pairs[kept]

    def _token_ids(self, phrases: np.ndarray) -> np.ndarray:
        """Returns the padded words of each phrase number; -1 gives none."""
        ids = np.zeros((*phrases.shape, self._length), np.int32)
        ids[..., : self._tokens.shape[1]] = self._tokens[phrases] * (phrases >= 0)[..., None]
        return ids

    def fingerprint(self) -> str:
        """Returns a hash of the index, the settings, and the regions of 16 images."""
        index = self._file.index
        settings = float(self.neg_to_pos_ratio), bool(self.ifs), int(self._most_phrases)
        digest = hashlib.sha256(repr(settings).encode())
        arrays = [index.first_pairs, index.pair_phrases, index.annotated, index.overlaps]
        for array in (*arrays, index.image_shapes, self._tokens, *(self._confusions or ())):
            digest.update(array.tobytes())
        for image in np.unique(np.linspace(0, len(self) - 1, _FINGERPRINT_IMAGES).astype(int)):
            with contextlib.suppress(DamageError):  # For the job itself to raise or skip.
                digest.update(self._file.read(image[None], image[None])["regions"].tobytes())
        return digest.hexdigest()[:16]

    def row_origins(self, indices: np.ndarray) -> list[Origin]:
        # By id, since an image's number depends on the split and on use_augmented.
        ids = self._file.index.image_ids[indices].tolist()
        hashes = b"".join(hashlib.sha256(name).digest()[:8] for name in ids)
        rows = np.frombuffer(hashes, "<i8") >> 16  # Leaves room to number several sources.
        return [
            Origin(
                os.path.realpath(os.path.dirname(self._file.path)), np.arange(len(indices)), rows
            )
        ]

    def confined_to(self, indices: np.ndarray) -> Source:
        """Returns this source without the hard negatives that only other images have."""
        if self._confusions is None:
            return self
        index, (starts, entries) = self._file.index, self._confusions
        inside = np.repeat(np.isin(np.arange(len(self)), indices), np.diff(index.first_pairs))
        kept = ~np.isin(entries, np.setdiff1d(index.pair_phrases, index.pair_phrases[inside]))
        return self._with(_confusions=(np.append(0, np.cumsum(kept))[starts], entries[kept]))

    def numberings(self) -> dict[str, Any]:
        return {"phrases": self._word_ids}

    def __str__(self) -> str:
        return self._file.path

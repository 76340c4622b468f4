"""DataLoader: batches by number, for a training loop of the user's own."""

from __future__ import annotations

import collections
import dataclasses
import functools
import os
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs import ConfigError, InputFn, hashing
from tfinputs.recipes.grounding import confusion
from tfinputs.recipes.grounding.feature_file import ANNOTATED, text
from tfinputs.recipes.grounding.source import PhraseRegions
from tfinputs.recipes.toolkit import PerProcess, check_choice, check_int, choices, h5py_file

_SOURCE_SETTINGS = (
    "max_boxes",
    "max_phrases",
    "max_tokens",
    "neg_to_pos_ratio",
    "train_success_thresh",
    "test_success_thresh",
    "use_augmented",
    "ifs",
    "resources",
)
_OWN_SETTINGS = {
    "datadir": "data",
    "dataset": None,
    "batch_size": 6,
    "npa": False,
    "num_confusion_phrases": 500,
    "fixed_shapes": False,
    "seed": 0,
}
_ORDER, _DRAWS = range(2)  # What the seed is folded with, for each use of it.


def _settings(args: Any) -> dict[str, Any]:
    """Returns what `args` sets, over our own defaults. A namespace may hold other things too."""
    names = (*_OWN_SETTINGS, *_SOURCE_SETTINGS)
    if isinstance(args, Mapping):
        for name in args:
            check_choice("A key of args", name, names)
    else:
        args = {name: getattr(args, name, None) for name in names}
    return {**_OWN_SETTINGS, **{name: value for name, value in args.items() if value is not None}}


class DataLoader:
    """Batches of images with their phrases from `<split>_features.h5`.

    `args` is a namespace, such as argparse's, or a dict. It gives `datadir`, and may give
    `dataset`, `batch_size`, `npa`, `num_confusion_phrases`, `fixed_shapes`, `seed` and the
    settings of `PhraseRegions`. In the split "val", `train_phrases` limits the phrases that can
    become hard negatives. `source` holds the examples, with the present confusion table.

    Attributes:
        pair_index: The numbers of the images, in the order in which `get_batch` takes them.
    """

    def __init__(
        self,
        args: Any,
        region_dim: int,
        split: str,
        tok2idx: Mapping[str, int],
        train_phrases: Iterable[str | bytes] | None = None,
    ) -> None:
        settings = _settings(args)
        datadir = settings["datadir"]
        if isinstance(datadir, (str, os.PathLike)) and os.fspath(datadir) == "data":
            datadir = os.path.join(datadir, settings["dataset"] or "")
        self.batch_size = check_int("batch_size", settings["batch_size"])
        self._confusions = check_int("num_confusion_phrases", settings["num_confusion_phrases"])
        self._seed = check_int("seed", settings["seed"], least=-(2**63))
        self._npa, self._fixed_shapes = settings["npa"], settings["fixed_shapes"]
        self._train_phrases = None if train_phrases is None else set(map(text, train_phrases))
        self.source = PhraseRegions(
            datadir,
            split=split,
            tok2idx=tok2idx,
            region_dim=region_dim,
            **{name: settings[name] for name in _SOURCE_SETTINGS if name in settings},
        )
        self._shuffles = 0
        self._data: PerProcess[Any] = PerProcess()
        self.args, self.pair_index = args, np.arange(len(self))

    def __len__(self) -> int:
        return len(self.source)

    split = property(lambda self: self.source.split)
    is_train = property(lambda self: self.source._trains)
    region_feature_dim = property(lambda self: self.source.region_dim)

    @property
    def neg_to_pos_ratio(self) -> float:
        return self.source.neg_to_pos_ratio

    @neg_to_pos_ratio.setter
    def neg_to_pos_ratio(self, ratio: float) -> None:
        self.source = dataclasses.replace(self.source, neg_to_pos_ratio=ratio)

    @property
    def success_thresh(self) -> float:
        """The least IoU of a positive region in this split. A new one needs a scan of its own."""
        return getattr(self.source, self._threshold_name)

    @success_thresh.setter
    def success_thresh(self, threshold: float) -> None:
        changes: dict[str, Any] = {self._threshold_name: threshold}
        self.source = dataclasses.replace(self.source, **changes)

    @property
    def _threshold_name(self) -> str:
        return "train_success_thresh" if self.is_train else "test_success_thresh"

    @property
    def data(self) -> Any:
        """The `h5py.File`, which each process opens when it first asks."""
        return self._data.get(lambda: h5py_file(self.source._file.path))

    @functools.cached_property
    def pairs(self) -> np.ndarray:
        """The file's [n, 4] table of image, phrase, instance and is_gt, as text."""
        with h5py_file(self.source._file.path) as file:
            return np.frompyfunc(text, 1, 1)(file["pairs"][()])

    @functools.cached_property
    def im2pairs(self) -> dict[str, list[int]]:
        """Each image's rows of `pairs`: the annotated ones, and any augmented ones in use."""
        rows = collections.defaultdict(list)
        for row, (image, _, _, is_gt) in enumerate(self.pairs):
            if self.source._file.augmented or ANNOTATED[is_gt.strip().lower().encode()]:
                rows[image].append(row)
        return dict(rows)

    @functools.cached_property
    def im2numgt(self) -> dict[str, int]:
        """How many annotated pairs each image has."""
        index = self.source._file.index
        counts = np.add.reduceat(index.annotated, index.first_pairs[:-1], dtype=np.int64)
        return dict(zip(self.im_ids, counts.tolist(), strict=True))

    @property
    def im_ids(self) -> list[str]:
        """The images' ids, in stored order."""
        return self.source.metadata["image_ids"]

    @property
    def phrases(self) -> list[str]:
        """The split's phrases, in stored order."""
        return list(self.source._phrases)

    @property
    def token_dict(self) -> dict[str, list[int]]:
        """Each phrase's word ids, without padding."""
        rows = zip(self.source._phrases, self.source._tokens.tolist(), strict=True)
        return {phrase: list(filter(None, ids)) for phrase, ids in rows}

    @property
    def max_length(self) -> int:
        """What phrases are padded to: at first, the longest in this split."""
        return self.source._length

    @property
    def max_phrases(self) -> int:
        """The most phrases that an image has, hard negatives aside."""
        return self.source._most_phrases

    @property
    def confusion_table(self) -> Mapping[str, Sequence[str]] | None:
        """The phrases from which each training phrase's hard negatives are drawn. Can be set."""
        table = self.source.confusion_table
        return None if table is None else types.MappingProxyType(table)  # Edits would be lost.

    @confusion_table.setter
    def confusion_table(self, table: Mapping[str, Sequence[str]] | None) -> None:
        if table is not None:
            self._check_npa()
        self.source = self.source._with(
            confusion_table=dict(table) if isinstance(table, Mapping) else table
        )

    def _check_npa(self) -> None:
        if not (self._npa and self.source._trains):
            raise ConfigError("Hard negatives are for the 'train' loader, with args.npa set.")

    def update_confusion_table(self, *arguments: Any, **keywords: Any) -> None:
        """Sets `confusion_table` from a model's mistakes on the validation regions. Two forms:

            update_confusion_table(val_loader, score)
            update_confusion_table(model, val_loader, plh, sess)

        `score(regions, phrases)` takes float32 [n, region_dim] and int32 [k, max_length], and
        returns [k, n]: higher where the model finds that a phrase fits a region better. In the
        second form, `sess.run(model[3], ...)` gives those, with a first axis for the images.
        """
        is_original = len(arguments) + len(keywords) > 2
        (self._update_in_session if is_original else self._update)(*arguments, **keywords)

    def _update_in_session(self, model: Any, val_loader: DataLoader, plh: Any, sess: Any) -> None:
        def scores(regions: np.ndarray, phrases: np.ndarray) -> np.ndarray:
            feed = {
                "regions": regions[None],
                "phrases": phrases[None],
                "labels": np.zeros((1, len(phrases), len(regions)), np.float32),
                **_counts(len(phrases), len(phrases), len(regions)),
                "train_phase": False,
            }
            return sess.run(model[3], feed_dict=_keyed(feed, plh))[0]

        def score(regions: np.ndarray, phrases: np.ndarray) -> np.ndarray:
            # The model holds a vector for each phrase and region, so it gets no more than a batch.
            blocks = np.split(phrases, range(self.max_phrases, len(phrases), self.max_phrases))
            return np.concatenate([scores(regions, block) for block in blocks])

        self._update(val_loader, score)

    def _update(self, val_loader: DataLoader, score: confusion.Score) -> None:
        self._check_npa()
        if not isinstance(val_loader, DataLoader) or val_loader.source.split != "val":
            raise ConfigError("Hard negatives come from validation data. Give the 'val' loader.")
        allowed = val_loader._train_phrases
        self.confusion_table = confusion.confusion_table(
            self.source,
            val_loader.source,
            score,
            set(self.phrases) if allowed is None else allowed,
            self._confusions,
        )

    def set_max_length(self, val: int) -> None:
        """Pads phrases to `val` words: usually the largest `max_length` of all splits."""
        self.source = self.source._with(max_length=val)

    def shuffle(self) -> None:
        """Starts an epoch: a new order of images and new random draws, both from the seed."""
        self._shuffles += 1
        keys = hashing.fold(self._seed, _ORDER, self._shuffles, np.arange(len(self)))
        self.pair_index = np.argsort(keys)

    def num_batches(self) -> int:
        return -(-len(self) // self.batch_size)

    def num_batches_phrases(self) -> int:
        return -(-len(self.source._phrases) // self.max_phrases)

    def get_batch(
        self, batch_id: int, plh: Mapping[str, Any] | None = None
    ) -> tuple[dict[Any, Any], np.ndarray, list[int]]:
        """Returns the feed, the labels, and the number of phrases of each real image.

        With `plh`, the feed is keyed by `plh[name]` and holds the names that `plh` has.
        """
        images = np.asarray(self.pair_index[_block(batch_id, self.num_batches(), self.batch_size)])
        feed: dict[str, Any] = self.source.read(
            images, hashing.fold(self._seed, _DRAWS, self._shuffles, images)
        )
        counts = feed["num_phrases"].tolist()
        slots = self.source._slots(self.max_phrases if self._fixed_shapes else max(counts))
        for name in ("phrases", "labels", "phrase_mask", "phrase_indices"):
            feed[name] = np.ascontiguousarray(feed[name][:, :slots])
        if missing := self.batch_size - len(images):
            for name, array in feed.items():
                fill = -1 if name in ("image_index", "phrase_indices") else 0
                padding = np.full((missing, *array.shape[1:]), fill, array.dtype)
                feed[name] = np.concatenate([array, padding])
        feed.update(
            image_mask=np.arange(self.batch_size) < len(images),
            train_phase=self.source._trains,
            **_counts(sum(counts), slots, self.source.max_boxes),
        )
        return feed if plh is None else _keyed(feed, plh), feed["labels"], counts

    def get_phrase_batch(self, batch_id: int) -> tuple[np.ndarray, int, list[str]]:
        """Returns a block of all phrases: int32 [1, max_phrases, max_length], count and texts."""
        block = _block(batch_id, self.num_batches_phrases(), self.max_phrases)
        phrases, numbers = self.source._phrases[block], np.arange(block.start, block.stop)
        numbers[len(phrases) :] = -1
        return self.source._token_ids(numbers[None]), len(phrases), phrases

    def input_fn(self, **options: Any) -> InputFn:
        """Returns the examples as an InputFn of `(features, labels)` with static shapes.

        `options` are InputFn's. Later changes to this loader do not reach it.
        """
        defaults: dict[str, Any] = {"batch_size": self.batch_size, "training": self.source._trains}
        defaults |= {"seed": self._seed, "label": "labels"}
        return InputFn(self.source, **(defaults | options))


def _counts(phrases: int, slots: int, boxes: int) -> dict[str, Any]:
    count = np.float32(phrases + 1e-6)
    return {"phrase_count": count, "phrases_per_image": slots, "boxes_per_image": boxes}


def _keyed(feed: Mapping[str, Any], plh: Mapping[str, Any]) -> dict[Any, Any]:
    if "regions" not in plh:
        raise ConfigError(f"plh has no placeholder 'regions'. {choices('regions', plh)}")
    return {plh[name]: feed[name] for name in feed if name in plh}


def _block(batch_id: int, batches: int, size: int) -> slice:
    if check_int("batch_id", batch_id, least=0) >= batches:
        raise ConfigError(f"batch_id is {batch_id}; give one from 0 to {batches - 1}.")
    return slice(batch_id * size, (batch_id + 1) * size)

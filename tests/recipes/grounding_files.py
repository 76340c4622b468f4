"""Small files of region features, written with h5py alone."""

import h5py
import numpy as np

TOK2IDX = {"a": 1, "red": 2, "dog": 3, "cat": 4, "ball": 5, "big": 6, "hat": 7}

# Image, phrase, instance, is_gt, and the IoU with each of the image's regions.
PAIRS = [
    ("10", "A+Red+dog", "1", "1", [0.9, 0.6, 0.5, 0.1, 0.0, 0.2, 0.29, 0.35]),
    ("10", "ball", "2", "1", [0.0, 0.1, 0.2, 0.7, 0.1, 0.1, 0.1, 0.1]),
    ("10", "dog", "1", "0", [0.9, 0.6, 0.5, 0.1, 0.0, 0.2, 0.29, 0.35]),
    ("2_b", "a+big+fluffy+red+cat", "3", "1", [0.8, 0.3, 0.4, 0.1]),
    ("3", "hat", "4", "0", [0.7, 0.0]),
    ("4", "unheard_of", "5", "1", [0.2, 0.55, 0.1]),
]


def features_of(image, regions, columns=5):
    """Returns numbers that tell image, region and column apart."""
    return sum(image.encode()) * 1000.0 + np.arange(regions)[:, None] * 10 + np.arange(columns)


def write(folder, pairs=PAIRS, split="train", *, strings="S", dtype="f4", file=None, **layout):
    path = folder / f"{split}_features.h5"
    with h5py.File(path, "w", **(file or {})) as out:
        phrases = list(dict.fromkeys(pair[1].encode() for pair in pairs))
        out["phrases"] = np.array(phrases, strings)
        out["pairs"] = np.array([[cell.encode() for cell in pair[:4]] for pair in pairs], strings)
        for image, phrase, instance, _, iou in pairs:
            if image not in out:
                out.create_dataset(image, data=features_of(image, len(iou)), dtype=dtype, **layout)
            out.create_dataset(
                f"{image}_{phrase}_{instance}", data=[*iou, 5.0, 5, 90, 90], **layout
            )
    return path


def replace(path, name, value):
    """Puts `value` in place of a dataset; None removes it."""
    with h5py.File(path, "r+") as file:
        del file[name]
        if value is not None:
            file[name] = value

"""Every source and recipe, on small data that their own tests' writers make.

Each entry takes an empty folder and returns a Case.
"""

import dataclasses

import h5py
import numpy as np

import tfinputs
from tests.jobs.support import keep_seeds, numbered, write_shards
from tfinputs import InputFn, ops

BATCH = 8
PARAMS = {"batch_size": BATCH}
SIZE = 11  # So that evaluation ends in a padded batch.


@dataclasses.dataclass
class Case:
    train: InputFn
    test: InputFn
    examples: int = SIZE  # In evaluation.
    shapes: int = 1


def _of(source, examples=SIZE, **arguments):
    both = InputFn(source, **{"ops": [keep_seeds], **arguments})
    return Case(both, both, examples)


def _rows():
    return ({"id": i, "tokens": np.arange(i % 5 + 1)} for i in range(SIZE))


def _hdf5(folder):
    with h5py.File(folder / "data.h5", "w") as file:
        file.create_dataset("x", data=np.arange(SIZE * 3.0).reshape(SIZE, 3), compression="gzip")
    return _of(tfinputs.HDF5(folder / "data.h5"))


def _npz(folder):
    np.savez(folder / "data.npz", x=np.arange(SIZE))
    return _of(tfinputs.Arrays(folder / "data.npz"))


def prepare_tfds(folder):
    from tests.tfds import datasets

    features = {"image": datasets.F.Image(shape=(4, 4, 3)), "label": np.int64}
    rows = [{"image": np.full((4, 4, 3), i, np.uint8), "label": i % 3} for i in range(SIZE)]
    splits = {"train": rows, "test": rows}
    datasets.prepare(folder, "squares", features, splits, supervised_keys=("image", "label"))


def _tfds(folder, read):
    prepare_tfds(folder)
    return _of(tfinputs.TFDS("squares", data_dir=folder), read=read, label="label")


def _write_t2t(folder):
    from tests.t2t import made

    pairs = [made.pair(i, 2 + i, 2) for i in range(SIZE)]  # Inputs of 2 to 12 tokens.
    for split in ("train", "dev"):
        made.write(folder, "words", split, pairs[:4], pairs[4:])


def _t2t(folder, read):
    _write_t2t(folder)
    return _of(tfinputs.T2T("words", data_dir=folder), read=read)


def _gan(folder):
    from tests.t2t import made
    from tfinputs.recipes import gan

    rows = [{"image_raw": bytes([i]) * (128 * 128 * 3), "label": [i % 3]} for i in range(SIZE)]
    for split in ("train", "test"):
        made.write(folder, "images", split, rows)
        (folder / f"images-{split}-00000-of-00001").rename(folder / f"images_{split}.tfrecords")
    return Case(*(gan.InputFunction(on, 4, "images", 3, folder) for on in (True, False)))


def _streams(name, folder, **settings):
    from tfinputs.recipes import streams

    settings = streams.Settings(batch_size=BATCH, eval_batch_size=BATCH, **settings)
    return [
        streams.input_fn(name, data_dir=folder, stream=stream, n_devices=8, settings=settings)
        for stream in ("train", "eval")
    ]


def _tfds_streams(folder):
    prepare_tfds(folder)
    return Case(*_streams("squares", folder))


def _t2t_streams(folder):
    _write_t2t(folder)
    return Case(*_streams("t2t_words", folder, buckets=([5, 9, 17], [16, 8, 8, 8])), shapes=3)


def _packed(folder):
    rows = [{"tokens": np.arange(length)} for length in [5, 3] * SIZE]
    return _of(tfinputs.Indexable(rows).pack({"tokens": 8}))


def _factors(folder):
    from tests.recipes.test_factors import write_hdf5
    from tfinputs.recipes import factors

    data = factors.NoisyDSprites(write_hdf5(folder / "sprites.hdf5"))
    return _of(data.select(range(0, 143, 13)), label="factors")


def _video(folder):
    from tests.recipes import test_video
    from tfinputs.recipes import video

    path = test_video.numbered(folder, range(3, 3 + SIZE))
    return Case(*(video.HDF5Dataset(path, 3, on, 2).input_fn() for on in (True, False)))


def _grounding(folder):
    from tests.recipes import grounding_files
    from tfinputs.recipes import grounding

    arguments = {"datadir": folder, "batch_size": BATCH, "max_boxes": 8}
    loaders = []
    for split in ("train", "val"):
        grounding_files.write(folder, split=split)
        loaders.append(grounding.DataLoader(arguments, 5, split, grounding_files.TOK2IDX))
    # One of the file's four images has no annotated phrase.
    return Case(*(loader.input_fn() for loader in loaders), examples=3)


def _jpegs(folder):
    from tests.t2t import made

    pictures = [np.full((9 + i, 20 - i, 3), i, np.uint8) for i in range(SIZE)]
    rows = [{"image": made.image(pixels, kind="jpeg")["image/encoded"]} for pixels in pictures]
    made.write(folder, "photos", "train", rows)
    source = tfinputs.TFRecords(folder, features={"image": tfinputs.Feature((), "string")})
    steps = [ops.RandomResizedCrop("image", 8), ops.RandomFlip("image"), ops.ColorJitter("image")]
    return _of(source, ops=steps)


SOURCES = {
    "arrays": lambda folder: _of(numbered(SIZE)),
    "npz": _npz,
    "hdf5": _hdf5,
    "tfrecords": lambda folder: _of(tfinputs.TFRecords(write_shards(folder, [4, 7]))),
    "tfrecords-streamed": lambda folder: _of(
        tfinputs.TFRecords(write_shards(folder, [4, 7])), read="streamed"
    ),
    "tfds": lambda folder: _tfds(folder, "indexed"),
    "tfds-streamed": lambda folder: _tfds(folder, "streamed"),
    "t2t": lambda folder: _t2t(folder, "indexed"),
    "t2t-streamed": lambda folder: _t2t(folder, "streamed"),
    "indexable": lambda folder: _of(tfinputs.Indexable(list(_rows()))),
    "generator": lambda folder: _of(tfinputs.Generator(_rows)),
    "derived": lambda folder: _of(
        tfinputs.Mixture([numbered(4), numbered(7)], weights=[1, 1]).map(dict)
    ),
}
RECIPES = {
    "gan": _gan,
    "streams-tfds": _tfds_streams,
    "streams-t2t": _t2t_streams,
    "packed": _packed,
    "jpegs": _jpegs,
    "factors": _factors,
    "video": _video,
    "grounding": _grounding,
}
ALL = {**SOURCES, **RECIPES}

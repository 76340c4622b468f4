"""The input functions whose states and rows are pinned, written as a user would write them.

A case stays as it is once a release has pinned it. To pin something new, add a case.
"""

import argparse
import dataclasses
import pathlib
from collections.abc import Callable

import numpy as np
import tensorflow as tf

import tfinputs
from tfinputs import ops
from tfinputs.recipes import factors, gan, grounding, streams, video

HERE = pathlib.Path(__file__).resolve().parent
DATA = HERE / "data"

STEP = 7  # In the second epoch of most cases.
STEPS_PINNED = 3


@dataclasses.dataclass(frozen=True)
class Case:
    """A pipeline to pin.

    Attributes:
        make: Returns the input function, which trains.
        hosts: The number of hosts that the state is made for and the rows are read on.
        unpinned: Features that the source draws at random, which no release promises to keep.
        evaluate: Whether the rows of an evaluation are pinned too.
    """

    make: Callable[[], tfinputs.InputFn]
    hosts: int = 1
    unpinned: tuple[str, ...] = ()
    evaluate: bool = False

    def training_rows(self, input_fn):
        """Returns the next batches of each host in turn, as JSON."""
        shares = (input_fn.numpy(shard=(host, self.hosts)) for host in range(self.hosts))
        return [self._as_json(next(share)) for share in shares for _ in range(STEPS_PINNED)]

    def evaluation_rows(self, input_fn):
        """Returns the real rows of each batch of an evaluation, as JSON."""
        evaluation = dataclasses.replace(input_fn, training=False)
        return [self._as_json(batch) for batch in evaluation.numpy()]

    def _as_json(self, batch):
        if isinstance(batch, tuple):
            batch = {**batch[0], "(label)": batch[1]}
        real = batch.get("_mask", slice(None))
        return {
            name: _array_as_json(values[real])
            for name, values in sorted(batch.items())
            if name != "_mask" and name not in self.unpinned
        }


def _array_as_json(values):
    flat = values.ravel().tolist()
    if values.dtype == object:
        flat = [text.decode("latin-1") for text in flat]
    elif values.dtype.kind == "f":
        flat = [float(f"{number:.7g}") for number in flat]
    return {"dtype": values.dtype.name, "shape": list(values.shape), "values": flat}


def columns(count=21):
    rows = np.arange(count)
    return {"id": rows, "x": (rows[:, None] / [2, 4]).astype("float32"), "label": rows**2 % 5}


def pixels(count=21):
    return (np.arange(count * 6 * 5 * 3) * 37 % 251).astype("uint8").reshape(count, 6, 5, 3)


def table():
    return tfinputs.Arrays(columns())


def images():
    return tfinputs.Arrays({"image": pixels(), "mask": pixels()[..., :1] % 4})


def sentence(number):
    return {"ids": np.full(1 + number * 5 % 7, number + 2), "id": number}


def sentences():
    return tfinputs.Indexable([sentence(number) for number in range(21)])


def generate():
    yield from map(sentence, range(21))


def is_odd(example):
    return example["id"] % 2 == 1


def doubled(example):
    return {"id": example["id"], "twice": 2 * example["id"]}


def jittered(example, rng):
    return {"id": example["id"], "noise": rng.normal()}


def with_a_draw(batch, seeds):
    return {**batch, "drawn": ops.normal(seeds, (2,), draw=3)}


def example_with_a_draw(example, seed):
    return {**example, "drawn": ops.integers(seed[None], 1000)[0]}


@dataclasses.dataclass(frozen=True)
class NoisyLabels:
    rate: float
    classes: int = 5

    def __call__(self, batch, seeds):
        wrong = ops.uniform(seeds, draw=0) < self.rate
        other = ops.integers(seeds, self.classes, draw=1)
        return {**batch, "label": tf.where(wrong, other, batch["label"])}


class Squares(tfinputs.Source):
    spec = {"id": tfinputs.Feature((), "int64"), "square": tfinputs.Feature((), "int64")}  # noqa: RUF012

    def __len__(self):
        return 21

    def read(self, indices, seeds):
        return {"id": indices, "square": indices**2}


def train(source, **options):
    return tfinputs.InputFn(source, **{"batch_size": 4, "training": True, "seed": 3, **options})


def augmented(*steps):
    return train(images(), batch_size=2, ops=[ops.Select(["image"]), *steps])


def translation():
    return tfinputs.T2T("translate_toy", data_dir=DATA / "t2t")


def toy(**options):
    return tfinputs.TFDS("stored_toy", data_dir=DATA / "tfds", **options)


def stream(dataset_name, folder, **settings):
    settings = streams.Settings(batch_size_per_device=2, seed=3, **settings)
    return streams.input_fn(dataset_name, data_dir=DATA / folder, n_devices=2, settings=settings)


def joined_pair(features, targets):
    both = tf.concat([features["inputs"], targets], 0)
    return {"inputs": both}, both


def as_language_model(dataset, training, shapes):
    return dataset.filter(lambda features, targets: targets[0] % 3 > 0).map(joined_pair), shapes


def sprites(kind=factors.DSprites):
    return kind(DATA / "dsprites.npz", [1, 2, 4])


def phrases():
    tok2idx, _ = grounding.load_word_embeddings(DATA / "words.txt", 2)
    args = argparse.Namespace(datadir=str(DATA / "flickr"), batch_size=2, max_boxes=4, seed=3)
    return grounding.DataLoader(args, 2, "train", tok2idx).input_fn()


def config(name):
    return Case(lambda: tfinputs.load_config(HERE / "configs" / f"{name}.toml"))


STREAMED = {"read": "streamed", "cycle_length": 2, "shuffle_buffer_size": 5}

CASES = {
    # Sources.
    "arrays": Case(lambda: train(table(), label="label"), evaluate=True),
    "arrays_defaults": Case(lambda: tfinputs.InputFn(table(), batch_size=4, training=True)),
    "arrays_unshuffled": Case(lambda: train(table(), shuffle=False)),
    "arrays_text": Case(lambda: train(tfinputs.Arrays({"text": list("abcdé"), "id": range(5)}))),
    "npy": Case(lambda: train(tfinputs.Arrays(DATA / "table.npy"))),
    "npz": Case(lambda: train(tfinputs.Arrays(DATA / "table.npz"))),
    "hdf5": Case(lambda: train(tfinputs.HDF5(DATA / "table-0.h5"))),
    "hdf5_files": Case(
        lambda: train(tfinputs.HDF5(DATA / "table-*.h5", features={"row": "id", "x": "x"})), hosts=2
    ),
    "tfrecords": Case(lambda: train(tfinputs.TFRecords(DATA / "records")), evaluate=True),
    "tfrecords_gzip": Case(lambda: train(tfinputs.TFRecords(DATA / "gzip")), evaluate=True),
    "tfrecords_gzip_selected": Case(
        lambda: train(tfinputs.TFRecords(DATA / "gzip").select(slice(3, None)))
    ),
    "tfrecords_streamed": Case(
        lambda: train(tfinputs.TFRecords(DATA / "records"), **STREAMED), hosts=2
    ),
    "tfds": Case(lambda: train(toy(), label="label")),
    "tfds_sliced": Case(lambda: train(toy(split="train[:50%]+test", features=["id"]))),
    "tfds_streamed": Case(lambda: train(toy(features=["id"]), **STREAMED), hosts=2),
    "t2t_text": Case(lambda: train(translation())),
    "t2t_reversed": Case(lambda: train(tfinputs.T2T("translate_toy_rev", data_dir=DATA / "t2t"))),
    "t2t_video": Case(
        lambda: train(tfinputs.T2T("video_toy", data_dir=DATA / "t2t", target_frames=2))
    ),
    "indexable": Case(lambda: train(sentences())),
    "generator": Case(lambda: train(tfinputs.Generator(generate), shuffle_buffer_size=5), hosts=2),
    "own_source": Case(lambda: train(Squares())),
    # Derived sources and orders.
    "select": Case(lambda: train(table().select([20, 3, 5, 8, 13, 1]))),
    "partition": Case(lambda: train(table().partition(0.7)[0]), evaluate=True),
    "partition_rest": Case(lambda: train(table().partition(0.7, seed=5)[1]), evaluate=True),
    "partition_group": Case(lambda: train(table().partition(0.6, group="label")[0]), evaluate=True),
    "filter": Case(lambda: train(table().filter(is_odd, features=["id"]))),
    "map": Case(lambda: train(table().map(doubled, cache_key="v1"))),
    "map_rng": Case(lambda: train(table().map(jittered)), unpinned=("noise",)),
    "balance": Case(lambda: train(table().balance("label"))),
    "pack": Case(lambda: train(sentences().pack({"ids": 9})), evaluate=True),
    "pack_split": Case(
        lambda: train(sentences().cache().pack({"ids": 5}, split=True)), evaluate=True
    ),
    "pack_pairs": Case(
        lambda: train(translation().pack({"inputs": 6, "targets": 8}, overlong="drop"))
    ),
    "concatenation": Case(lambda: train(tfinputs.Mixture(table().partition(0.3)))),
    "mixture": Case(
        lambda: train(tfinputs.Mixture(table().partition(0.3), weights=[3, 1])), evaluate=True
    ),
    "blocks": Case(lambda: train(table(), shuffle=tfinputs.Blocks(3, lanes=2, window=2)), hosts=2),
    "blocks_defaults": Case(
        lambda: train(tfinputs.Arrays(columns(5000)), batch_size=8, shuffle=tfinputs.Blocks())
    ),
    "buckets": Case(lambda: train(sentences(), buckets=tfinputs.Buckets([3, 7])), evaluate=True),
    "buckets_sized": Case(
        lambda: train(
            sentences(),
            batch_size=None,
            buckets=tfinputs.Buckets([2, 5], batch_sizes=[4, 2], overlong="drop"),
        )
    ),
    # Ops. One that is given only its required arguments shows when a default has changed.
    "flip_and_crop": Case(lambda: augmented(ops.RandomCrop("image", 3), ops.RandomFlip("image"))),
    "flip_and_crop_arguments": Case(
        lambda: train(
            images(),
            batch_size=2,
            ops=[
                ops.RandomFlip(["image", "mask"], rate=0.7, vertical=True),
                ops.RandomCrop(["image", "mask"], (3, 2), padding=1),
            ],
        )
    ),
    "resized_crop": Case(lambda: augmented(ops.RandomResizedCrop("image", 2)), evaluate=True),
    "resized_crop_arguments": Case(
        lambda: train(
            images(),
            batch_size=2,
            ops=[
                ops.RandomResizedCrop(
                    ["image", "mask"], 2, scale=(0.3, 0.8), ratio=(0.5, 2), nearest="mask"
                )
            ],
        )
    ),
    "encoded_images": Case(
        lambda: train(
            toy(features=["image"], decoders={"image": "skip"}),
            ops=[ops.RandomResizedCrop("image", 2)],
        )
    ),
    "color": Case(
        lambda: augmented(ops.CenterCrop("image", 2), ops.ColorJitter("image", 0.4, 0.3, 0.2, 0.1))
    ),
    "color_range": Case(
        lambda: augmented(
            ops.Resize("image", 2),
            ops.Rescale("image", 0.0, 1.0),
            ops.ColorJitter("image", brightness=0.5, value_range=(0, 1)),
        )
    ),
    "noise": Case(
        lambda: train(
            table(),
            ops=[
                ops.AddNoise("x", 0.5),
                ops.RandomNormal("z", (2,)),
                ops.RandomInteger("fake", 1000),
                ops.AddNoise("z", 2.0, training_only=True),
            ],
        ),
        evaluate=True,
    ),
    "fixed_image_ops": Case(
        lambda: train(
            toy(decoders={"image": "skip"}),
            ops=[
                ops.DecodeImage("image"),
                ops.ResizeShortSide("image", 3, crop=2),
                ops.Normalize("image", [1.0, 2.0, 3.0], 50.0),
                ops.Transpose("image", (2, 0, 1)),
                ops.Reshape("image", (-1,)),
                ops.CheckRange("label", 0, 4),
                ops.OneHot("label", 5),
                ops.Cast("id", "int32"),
                ops.Rename({"id": "row"}),
            ],
        )
    ),
    "affine": Case(lambda: augmented(ops.RandomAffine("image", 30, (0.8, 1.2), 0.1))),
    "rand_augment": Case(lambda: augmented(ops.RandAugment("image"), ops.RandomErase("image"))),
    "mix": Case(
        lambda: train(
            toy(features=["image", "label"]),
            batch_size=8,
            ops=[ops.OneHot("label", 5, 0.1), ops.Mix("image", "label")],
        ),
        evaluate=True,
    ),
    "lookup": Case(lambda: train(sentences(), ops=[ops.Lookup("ids", [3, 2]), ops.Hash("id", 7)])),
    "pad_or_trim": Case(lambda: train(sentences(), ops=[ops.PadOrTrim("ids", 4)])),
    "own_ops": Case(lambda: train(table(), ops=[NoisyLabels(0.5), ops.Apply(with_a_draw)])),
    "own_op_per_example": Case(
        lambda: train(table(), ops=[ops.ApplyPerExample(example_with_a_draw)])
    ),
    "windows": Case(lambda: train(table().windows({"x": [-1, 0, 2]}, pad="zero")), evaluate=True),
    "tiles": Case(lambda: train(images().tiles("image", size=(4, 4), axes=(0, 1))), evaluate=True),
    "patches": Case(
        lambda: train(images().patches("image", size=(4, 4), axes=(0, 1), count=2)),
        unpinned=("image", "corner"),
    ),
    "join": Case(
        lambda: train(table().with_origin().join({"label": range(5), "w": range(5)}, on="label"))
    ),
    "partition_stratified": Case(lambda: train(table().partition(0.7, stratify="label")[0])),
    "partition_hashed": Case(lambda: train(table().partition(0.7, hash="id")[0])),
    # Recipes.
    "gan": Case(lambda: gan.InputFunction(True, 2, "pets", 2, DATA / "gan", batch_size=4)),
    "streams_tfds": Case(lambda: stream("stored_toy", "tfds", eval_holdout_size=0.2)),
    "streams_t2t": Case(lambda: stream("t2t_translate_toy", "t2t", bucket_length=4)),
    "streams_preprocessed": Case(
        lambda: stream("t2t_translate_toy", "t2t", preprocess_fun=as_language_model)
    ),
    "factors": Case(lambda: sprites().input_fn(batch_size=4, training=True, label="factors")),
    "factors_color": Case(lambda: train(sprites(factors.ColorDSprites)), unpinned=("image",)),
    "factors_subset": Case(lambda: train(sprites().subset(classes={"shape": [0, 2]}))),
    "factors_pairs": Case(
        lambda: train(sprites().pairs("shape")),
        unpinned=("other_image", "other_factors", "other_values"),
    ),
    "factors_shapes3d": Case(lambda: train(factors.Shapes3D(DATA / "shapes3d.h5"))),
    "video_clips": Case(
        lambda: train(video.Clips(DATA / "videos.h5", sequence_length=2)),
        unpinned=("video", "start"),
    ),
    "video_windows": Case(
        lambda: video.HDF5Dataset(DATA / "videos.h5", 2, resolution=2, every_window=True).input_fn(
            batch_size=2
        )
    ),
    "grounding": Case(phrases, unpinned=("(label)",)),
    # Configs.
    **{f"config_{name}": config(name) for name in ("derived", "records", "packed", "gan", "trax")},
}

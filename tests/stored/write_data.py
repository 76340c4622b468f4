"""Writes the files in `data` that are missing: `python -m tests.stored.write_data`.

The files are committed and never rewritten. A fingerprint can cover their very bytes, and the
libraries that write them do not promise the same bytes in each version.
"""

import itertools
import pathlib
import tempfile

import h5py
import numpy as np
import PIL.Image
import tensorflow as tf
import tensorflow_datasets as tfds

from tests.stored.cases import DATA, columns, pixels, sentence
from tfinputs.recipes import gan


def write_records(path, records, compression=""):
    path.parent.mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            example = tf.train.Example()
            for name, value in record.items():
                feature = example.features.feature[name]
                if isinstance(value, bytes):
                    feature.bytes_list.value.append(value)
                else:
                    feature.int64_list.value.extend(np.ravel(value).tolist())
            writer.write(example.SerializeToString())


def write_sentences(folder, compression=""):
    for shard, rows in enumerate([range(12), range(12, 21)]):
        write_records(folder / f"train-0000{shard}-of-00002", map(sentence, rows), compression)


def write_hdf5(path, arrays, **options):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, **options)


def write_table(path, rows, **options):
    write_hdf5(path, {name: values[rows] for name, values in columns().items()}, **options)


def write_t2t(folder):
    def pair(n):
        return {"inputs": [n + 2] * (n % 6) + [1], "targets": [n + 32] * (n * 3 % 5) + [1]}

    def frame(number, time):
        png = tf.io.encode_png(np.full((2, 2, 3), 10 * number + time, "uint8")).numpy()
        sizes = {"image/height": 2, "image/width": 2}
        return {"image/encoded": png, "image/format": b"png", **sizes, "frame_number": time}

    write_records(folder / "translate_toy-train-00000-of-00002", map(pair, range(1, 11)))
    write_records(folder / "translate_toy-train-00001-of-00002", map(pair, range(11, 22)))
    write_records(folder / "translate_toy-dev-00000-of-00001", map(pair, range(22, 27)))
    frames = [frame(number, time) for number in range(7) for time in range(3 + number % 2)]
    write_records(folder / "video_toy-train-00000-of-00002", frames[:12])
    write_records(folder / "video_toy-train-00001-of-00002", frames[12:])


def write_tfds(folder):
    class StoredToy(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "id": np.int64,
                "image": tfds.features.Image(shape=(3, 4, 3)),
                "label": tfds.features.ClassLabel(names=list("abcde")),
            }
            return tfds.core.DatasetInfo(
                builder=self,
                features=tfds.features.FeaturesDict(features),
                supervised_keys=("image", "label"),
            )

        def _split_generators(self, dl_manager):
            splits = {"train": range(16), "test": range(16, 21)}
            return {name: self._generate_examples(rows) for name, rows in splits.items()}

        def _generate_examples(self, rows):
            for row in rows:
                yield row, {"id": row, "image": pixels()[row, :3, :4], "label": row % 5}

    options = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=2)
    with tempfile.TemporaryDirectory() as downloads:
        builder = StoredToy(data_dir=folder)
        builder.download_and_prepare(download_dir=downloads, download_config=options)


def write_gan(folder):
    with tempfile.TemporaryDirectory() as photos:
        for number, image in enumerate(pixels(9)):
            path = pathlib.Path(photos, ["cat", "dog"][number % 2], f"{number}.png")
            path.parent.mkdir(exist_ok=True)
            PIL.Image.fromarray(image[:2, :2]).save(path)
        gan.write_shards(photos, data_dir=folder, dataset_name="pets", image_size=2)


def write_dsprites(path):
    grid = [1], [1, 2, 3], [0.5, 1], [0, np.pi], [0, 1], [0]
    np.savez_compressed(
        path,
        imgs=np.unpackbits(np.arange(24, dtype="uint8")).reshape(24, 2, 4),
        latents_classes=list(np.ndindex(*map(len, grid))),
        latents_values=list(itertools.product(*grid)),
    )


def write_shapes3d(path):
    labels = list(itertools.product([0, 0.5], [0, 0.5], [0], [0.75], [0, 1, 2], [-30, 30]))
    write_hdf5(path, {"images": pixels(24)[:, :2, :2], "labels": labels})


def write_videos(path):
    frames = pixels()[:, :2, :3]
    arrays = {"train_data": frames[:17], "train_idx": [0, 4, 6, 11, 14]}
    write_hdf5(path, {**arrays, "test_data": frames[17:], "test_idx": [0]})


def write_flickr(folder):
    arrays, pairs = {"phrases": [b"dog", b"red+ball"]}, []
    for image in range(5):
        arrays[str(image)] = np.arange(8, dtype="float32").reshape(4, 2) + 10 * image
        for instance, phrase in enumerate(["dog", "red+ball"][: 1 + image % 2]):
            pairs.append([str(image), phrase, str(instance), "1"])
            overlaps = np.roll([0.9, 0, 0.1, 0.2], image + instance)
            arrays[f"{image}_{phrase}_{instance}"] = [*overlaps, 0, 0, 9, 9]
    write_hdf5(folder / "train_features.h5", {**arrays, "pairs": np.array(pairs, "S")})


WRITERS = {
    "table.npy": lambda path: np.save(path, columns()["x"]),
    "table.npz": lambda path: np.savez_compressed(path, **columns()),
    "table-0.h5": lambda path: write_table(path, slice(12)),
    "table-1.h5": lambda path: write_table(path, slice(12, None), compression="gzip"),
    "records": write_sentences,
    "gzip": lambda folder: write_sentences(folder, "GZIP"),
    "t2t": write_t2t,
    "tfds": write_tfds,
    "gan": write_gan,
    "dsprites.npz": write_dsprites,
    "shapes3d.h5": write_shapes3d,
    "videos.h5": write_videos,
    "flickr": write_flickr,
    "words.txt": lambda path: path.write_text("red 1 0\ndog 0 1\nball 1 1\n"),
}

if __name__ == "__main__":
    DATA.mkdir(exist_ok=True)
    for name, write in WRITERS.items():
        if not (DATA / name).exists():
            write(DATA / name)

"""Small Tensor2Tensor folders, written with TensorFlow and Pillow alone."""

import io

import numpy as np
import PIL.Image
import tensorflow as tf


def _feature(values):
    if isinstance(values, bytes):
        return tf.train.Feature(bytes_list=tf.train.BytesList(value=[values]))
    if np.asarray(values).dtype.kind == "f":
        return tf.train.Feature(float_list=tf.train.FloatList(value=values))
    return tf.train.Feature(int64_list=tf.train.Int64List(value=values))


def write(folder, stem, split, *shards):
    """Writes each of `shards`, a list of dicts, as one file."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, records in enumerate(shards):
        name = f"{stem}-{split}-{number:05d}-of-{len(shards):05d}"
        with tf.io.TFRecordWriter(str(folder / name)) as writer:
            for record in records:
                features = tf.train.Features(feature={k: _feature(v) for k, v in record.items()})
                writer.write(tf.train.Example(features=features).SerializeToString())
    return folder


def pair(number, inputs, targets):
    """Returns a text example of those lengths, EOS included, whose ids tell its `number`."""
    return {
        "inputs": [number + 2] * (inputs - 1) + [1],
        "targets": [number + 502] * (targets - 1) + [1],
    }


def image(pixels, label=None, kind="png"):
    file = io.BytesIO()
    PIL.Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(file, kind)
    # Swapped, as Tensor2Tensor's own image generator writes them.
    sizes = {"image/height": [pixels.shape[1]], "image/width": [pixels.shape[0]]}
    record = {"image/encoded": file.getvalue(), "image/format": kind.encode(), **sizes}
    return record if label is None else {**record, "image/class/label": [label]}


def frames(*lengths, size=4):
    """Returns the frames of videos end to end. Frame f of video v has the value 40 v + f."""
    return [
        {
            **image(np.full((size, size, 3), 40 * video + frame, np.uint8)),
            "frame_number": [frame],
            "action": [video, frame, 0.5, 0.25],
        }
        for video, length in enumerate(lengths)
        for frame in range(length)
    ]

"""Record files written and read by TensorFlow and protobuf, not by the code under test."""

import numpy as np
import tensorflow as tf

import tfinputs
from tests.helpers import real_rows

WAYS = ["indexed", "streamed"]


def feature(values):
    """Returns a Feature of a list of ints, floats or bytes. None gives one with no kind."""
    if values is None:
        return tf.train.Feature()
    if values and isinstance(values[0], bytes):
        return tf.train.Feature(bytes_list={"value": values})
    if values and isinstance(values[0], float):
        return tf.train.Feature(float_list={"value": values})
    return tf.train.Feature(int64_list={"value": values})


def example(**features):
    features = {name: feature(values) for name, values in features.items()}
    return tf.train.Example(features={"feature": features}).SerializeToString()


def sequence_example(context, **lists):
    return tf.train.SequenceExample(
        context={"feature": {name: feature(values) for name, values in context.items()}},
        feature_lists={
            "feature_list": {
                name: tf.train.FeatureList(feature=map(feature, steps))
                for name, steps in lists.items()
            }
        },
    ).SerializeToString()


def write(path, records, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            writer.write(record)
    return path


def numbered(path, numbers, compression=""):
    return write(path, [example(id=[number]) for number in numbers], compression)


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def read(source, indices=None):
    indices = np.arange(len(source)) if indices is None else np.array(indices, np.int64)
    return source.read(indices, indices)


def evaluated(source, way, batch_size=None, **arguments):
    """Returns all rows through InputFn, by default in one batch."""
    size = batch_size or len(source)
    return real_rows(
        tfinputs.InputFn(source, batch_size=size, training=False, read=way, **arguments)
    )

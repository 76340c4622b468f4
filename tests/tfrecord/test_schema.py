"""Schemas, given and inferred, and the two parsers against protobuf."""

import cProfile
import io
import os
import pstats
import re
import tracemalloc

import numpy as np
import PIL.Image
import pytest
import tensorflow as tf

import tfinputs
from tests.helpers import corpus
from tests.tfrecord.files import WAYS, evaluated, example, read, sequence_example, write
from tfinputs import ConfigError, DamageError, DataError, Feature, TFRecords, ops
from tfinputs.sources.tfrecord import parse_numpy, wire
from tfinputs.sources.tfrecord.records import Payloads

both_ways = pytest.mark.parametrize("way", WAYS)


def delimited(tag, body):
    assert len(body) < 128
    return bytes([tag, len(body)]) + body


def entry(key, feature):
    return delimited(0x0A, delimited(0x0A, key) + delimited(0x12, feature))


RANKING_LIST = delimited(0x0A, example(grade=[1])) * 2 + delimited(0x12, example(query=[b"tea"]))


def encoded(pixels, kind="PNG"):
    out = io.BytesIO()
    PIL.Image.fromarray(pixels).save(out, kind)
    return out.getvalue()


def lists(batch):
    return {name: values.tolist() for name, values in batch.items()}


def values_of(feature):
    kind = feature.WhichOneof("kind")
    return list(getattr(feature, kind).value) if kind else []


def assert_equal_to_protobuf(source, records):
    assert len(source) == len(records)
    for row, record in zip(source, records, strict=True):
        message = tf.train.SequenceExample.FromString(record)
        expected = {name: [] for name in row}
        expected |= {name: values_of(value) for name, value in message.context.feature.items()}
        for name, steps in message.feature_lists.feature_list.items():
            expected[name] = [value for step in steps.feature for value in values_of(step)]
        got = {name: np.array(value, object).ravel().tolist() for name, value in row.items()}
        assert got == expected


@pytest.mark.parametrize(
    ("pattern", "compression"),
    [
        ("tfrecord/tfx_cifar10/*", ""),
        ("tfrecord/tfx_sequence/*", "GZIP"),
        ("tfrecord/tfx_taxi/*", "GZIP"),
        ("t2t/*/*-of-*", ""),
    ],
)
def test_the_corpus_reads_as_tensorflow_reads_it(pattern, compression):
    files = sorted(map(str, corpus().glob(pattern)))
    records = next(iter(tf.data.TFRecordDataset(files, compression).batch(10_000))).numpy()
    source = TFRecords(files)
    assert_equal_to_protobuf(source, records)
    np.testing.assert_equal(evaluated(source, "streamed"), read(source))


@pytest.mark.parametrize("seed", range(3))
def test_random_examples_read_as_protobuf_reads_them(tmp_path, seed):
    rng = np.random.default_rng(seed)

    def integers(count):
        return (rng.integers(-(2**63), 2**63, count) >> rng.integers(0, 64, count)).tolist()

    records = []
    for _ in range(200):
        features = {
            "a": integers(3),
            "b": integers(rng.integers(0, 200)),
            "bb": rng.normal(size=rng.integers(0, 50)).tolist(),
            "é" * 70: [rng.bytes(rng.integers(0, 300)) for _ in range(rng.integers(0, 4))],
            "ba": [rng.bytes(int(2 ** rng.uniform(0, 15)))],
        }
        # Joined messages merge, so this gives every key order.
        names = rng.permutation(list(features))
        records.append(b"".join(example(**{n: features[n]}) for n in names if features[n]))
    assert_equal_to_protobuf(TFRecords(write(tmp_path / "a", records)), records)


def test_unusual_but_valid_encodings_read_as_protobuf_reads_them(tmp_path):
    def record(*entries):
        return delimited(0x0A, b"".join(entries))

    packed = delimited(0x1A, delimited(0x0A, b"\x01\x02"))
    records = [
        example(x=[7, 8]),
        record(entry(b"x", delimited(0x1A, b"\x08\x03\x08\x04"))),  # Not packed.
        record(entry(b"x", delimited(0x1A, delimited(0x0A, b"\x05") * 2))),  # Packed in two runs.
        record(delimited(0x0A, delimited(0x12, packed) + delimited(0x0A, b"x"))),  # Key last.
        example(x=[0, 0]) + example(x=[9, 9]),  # The later one counts.
        record(entry(b"x", packed)) + b"\x78\x01",  # An unknown field.
    ]
    source = TFRecords(write(tmp_path / "a", records))
    assert read(source)["x"].tolist() == [[7, 8], [3, 4], [5, 5], [1, 2], [9, 9], [1, 2]]


def test_garbled_examples_are_refused_or_read_as_protobuf_reads_them(tmp_path):
    sound = example(i=[1, 300], f=[0.5], s=[b"ab", b""])
    garbled = [sound[:size] for size in range(1, len(sound))]
    for at in range(len(sound)):
        garbled += [sound[:at] + bytes([sound[at] ^ bit]) + sound[at + 1 :] for bit in (1, 8, 128)]
    path = write(tmp_path / "a", [sound])
    kinds = {"i": "int64", "f": "float32", "s": "string"}
    fields = TFRecords(path, features={n: Feature((None,), k) for n, k in kinds.items()})._fields
    refused = 0
    for record in garbled:
        try:
            batch = parse_numpy.ExampleParser(fields, closed=True).parse(Payloads.of([record]), str)
        except DataError:
            refused += 1
        else:
            message = tf.train.SequenceExample.FromString(record).context
            for name in kinds:
                assert batch[name][0].tolist() == values_of(message.feature[name])
    assert len(sound) < refused < len(garbled)


@both_ways
def test_what_varies_or_is_missing_is_padded_and_has_lengths(tmp_path, way):
    records = [
        example(one=[1], two=[0.5, 1.5], some=[0, 3], text=[b"a\0"], blank=None, rare=None),
        example(one=[-(2**63)], two=[2.5, 3.5], some=[], text=[b""], blank=None, rare=[2.0]),
        example(one=[2**40], two=[0.0, 0.0], text=[b"c"]),
    ]
    source = TFRecords(write(tmp_path / "a", records))
    assert source.spec == {
        "blank": Feature((None,), "string"),
        "one": Feature((), "int64"),
        "rare": Feature((None,), "float32"),
        "some": Feature((None,), "int64"),
        "text": Feature((), "string"),
        "two": Feature((2,), "float32"),
    }
    batch = evaluated(source, way)
    np.testing.assert_equal(batch.pop("rare"), [[np.nan], [2.0], [np.nan]])
    assert lists(batch) == {
        "blank": [[], [], []],
        "_length_blank": [0, 0, 0],
        "one": [1, -(2**63), 2**40],
        "_length_rare": [0, 1, 0],
        "some": [[0, 3], [-1, -1], [-1, -1]],
        "_length_some": [2, 0, 0],
        "text": [b"a\0", b"", b"c"],
        "two": [[0.5, 1.5], [2.5, 3.5], [0.0, 0.0]],
    }


@both_ways
def test_sequence_examples(tmp_path, way):
    records = [
        sequence_example({"id": [1]}, t=[[1], [2]], xy=[[0.5, 1.0]] * 2, r=[[1], [], [2, 0]]),
        sequence_example({"id": [2]}, t=[[3], [4], [5]], xy=[[2.0, 3.0]] * 2, r=[[7]]),
    ]
    source = TFRecords(write(tmp_path / "a", records))
    assert source.spec == {
        "id": Feature((), "int64"),
        "r": Feature((None, None), "int64"),
        "r_step_lengths": Feature((None,), "int32"),
        "t": Feature((None,), "int64"),
        "xy": Feature((2, 2), "float32"),
    }
    assert lists(evaluated(source, way)) == {
        "id": [1, 2],
        "r": [[[1, 0], [0, 0], [2, 0]], [[7, 0], [0, 0], [0, 0]]],
        "_length_r": [[3, 2], [1, 1]],
        "r_step_lengths": [[1, 0, 2], [1, 0, 0]],
        "_length_r_step_lengths": [3, 1],
        "t": [[1, 2, 0], [3, 4, 5]],
        "_length_t": [2, 3],
        "xy": [[[0.5, 1.0]] * 2, [[2.0, 3.0]] * 2],
    }
    with pytest.raises(ConfigError, match="no feature 'xyz'. Did you mean 'xy'.*'id', 'r', 't'"):
        TFRecords(source.paths, features=["xyz"])


@both_ways
def test_declared_shapes_dtypes_and_raw_bytes(tmp_path, way):
    big = np.random.default_rng(0).integers(0, 256, (2, 3, 5000), np.uint8)
    words = np.arange(6, dtype="<f2").reshape(3, 2)
    records = [
        sequence_example(
            {
                "grid": [1, 2, 3, 4],
                "pairs": [0.5, 1.5] * row or None,
                "flag": [row],
                "big": [big[row].tobytes()],
                "words": [words[: 3 * row].tobytes()],
                "bits": [b"\0\2"],
                "unwanted": [b"x" * row],
            },
            clip=[[b"\1\0"]] * (row + 1),
        )
        for row in range(2)
    ]
    features = {
        "grid": Feature((2, 2), "uint8"),
        "pairs": Feature((None, 2), "float64"),
        "flag": Feature((), "bool"),
        "big": Feature((3, 5000), "uint8", encoding="raw"),
        "words": Feature((None, 2), "float16", encoding="raw"),
        "bits": Feature((2,), "bool", encoding="raw"),
        "clip": Feature((None,), "int16", encoding="raw"),
    }
    source = TFRecords(write(tmp_path / "a", records), features=features)
    batch = evaluated(source, way)
    assert {name: batch[name].dtype for name in features} == {
        name: feature.dtype for name, feature in features.items()
    }
    assert lists(batch) == {
        "grid": [[[1, 2], [3, 4]]] * 2,
        "pairs": [[[0.0, 0.0]], [[0.5, 1.5]]],
        "_length_pairs": [0, 1],
        "flag": [False, True],
        "big": big.tolist(),
        "words": [[[0.0, 0.0]] * 3, words.tolist()],
        "_length_words": [0, 3],
        "bits": [[False, True]] * 2,
        "clip": [[1, 0], [1, 1]],
        "_length_clip": [1, 2],
    }


@both_ways
def test_decode_raw_becomes_a_gather(tmp_path, way):
    images = np.random.default_rng(0).integers(0, 256, (5, 64, 64, 3), np.uint8)
    records = [example(x=[image.tobytes()], y=[100 * i]) for i, image in enumerate(images)]
    source = TFRecords(write(tmp_path / "a", records))
    raw = source.with_raw("x", Feature((64, 64, 3), "uint8", encoding="raw"))
    assert not raw.decodes
    batch = read(raw, [3, 0, 3])
    np.testing.assert_equal(batch, {"x": images[[3, 0, 3]], "y": [300, 0, 300]})
    assert batch["x"].ctypes.data % 64 == 0
    decode = [ops.DecodeRaw("x", "uint8", (64, 64, 3))]
    np.testing.assert_equal(evaluated(source, way, 2, ops=decode)["x"], images)


def test_records_of_differing_layout_give_the_same_rows(tmp_path):
    rng = np.random.default_rng(0)
    raw, floats = rng.integers(0, 999, (9, 200), np.int16), rng.random((9, 64), np.float32)
    records = []
    for row in range(9):
        parts = [example(r=[raw[row].tobytes()]), example(f=floats[row].tolist(), y=[9**row])]
        records.append(b"".join(parts[:: 1 if row % 2 else -1]))
    records[7] += b"\x78\x01"  # An unknown field.
    halves = [half.tobytes() for half in np.split(raw[8], 2)]
    records[8] = example(r=halves, f=floats[8].tolist(), y=[9**8])
    write(tmp_path / "a-0", records[:4])
    write(tmp_path / "a-1", records[4:])
    features = {"r": Feature((200,), "int16", encoding="raw"), "f": None, "y": None}
    source = TFRecords(tmp_path, features=features)
    for rows in range(7), [6, 0, 3, 6], [7], [8], range(9):
        rows = np.array(rows)
        np.testing.assert_equal(
            read(source, rows), {"r": raw[rows], "f": floats[rows], "y": 9**rows}
        )


@both_ways
@pytest.mark.slow
def test_a_wide_table_with_its_keys_in_any_order(tmp_path, way):
    rng = np.random.default_rng(0)
    table = {f"f{i}": rng.random((7, 1), np.float32) for i in range(60)}
    table |= {f"n{i}": rng.integers(-(2**i), 2**i, (7, 1 + i % 2)) for i in range(60)}

    def row(number, **changes):
        values = {name: column[number].tolist() for name, column in table.items()} | changes
        return b"".join(example(**{name: values[name]}) for name in rng.permutation(list(values)))

    records = [row(number) for number in range(7)]
    records[3] = example(f7=[0.0]) + records[3]  # The later value counts.
    source = TFRecords(write(tmp_path / "a", records))
    np.testing.assert_equal(evaluated(source, way), {n: c.squeeze() for n, c in table.items()})
    odd = write(tmp_path / "b", [records[0]] * 4 + [row(0, f9=[0.5, 0.5])] + [records[0]] * 2)
    with pytest.raises(DataError, match="b, record 4: the feature 'f9' has"):
        TFRecords(odd, features=source.spec)


def test_records_like_earlier_ones_are_not_walked_again(tmp_path, monkeypatch):
    labels = [1, 300, -1, 2, 500]
    records = [example(x=[n / 2]) + example(y=[n]) + example(other=[b"%03d" % n]) for n in labels]
    # These have the size of the first record, but other keys in the same places.
    swapped = example(y=[7]) + example(x=[9.0]) + example(other=[b"abc"])
    lacking = example(z=[0.5]) + example(y=[1]) + example(other=[b"abc"])
    features = {"x": Feature((), "float32"), "y": Feature((), "int32")}
    path = write(tmp_path / "a", records * 8 + [lacking, swapped] + records * 999)
    source = TFRecords(path, features=features)
    read(source, range(5))
    with monkeypatch.context() as patch:
        patch.delattr(wire, "Entries")
        assert lists(read(source, range(5, 10))) == {"x": [n / 2 for n in labels], "y": labels}
    assert lists(read(source, [0, 41])) == {"x": [0.5, 9.0], "y": [1, 7]}
    with pytest.raises(DataError, match="record 40: the feature 'x'"):
        read(source, [0, 40])


def test_large_records_are_held_only_a_few_at_a_time(tmp_path, monkeypatch):
    path = write(tmp_path / "a", [example(big=[bytes(2**18)], y=[n]) for n in range(40)])
    source = TFRecords(path, features=["y"])
    monkeypatch.setattr(parse_numpy, "_HELD_BYTES", 2**20)
    tracemalloc.start()
    batch = read(source)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batch["y"].tolist() == list(range(40))
    assert peak < 2**22


def test_columns_are_parsed_together(tmp_path):
    def calls(count):
        record = example(**{f"f{i}": [0.5] for i in range(count)})
        source = TFRecords(write(tmp_path / str(count), [record] * 4))
        read(source)
        with cProfile.Profile() as profile:
            read(source)
        return pstats.Stats(profile).total_calls

    assert calls(300) - calls(100) < 200 * 30  # A feature that is parsed alone takes over 70.


@both_ways
def test_images(tmp_path, way):
    rng = np.random.default_rng(0)
    small, large = (rng.integers(0, 256, shape, np.uint8) for shape in [(2, 5, 3), (4, 3, 3)])
    jpeg = encoded(large, "JPEG")
    records = [
        example(any=[encoded(small)], jpeg=[jpeg], grey=[encoded(small[..., 0])], clip=None),
        example(
            any=[encoded(large)],
            jpeg=[jpeg],
            grey=[encoded(small[..., 1])],
            clip=[encoded(small)] * 2,
        ),
    ]
    shapes = {"any": (None, None, 3), "jpeg": (4, 3, 3), "grey": (2, 5), "clip": (None, 2, 5, 3)}
    features = {name: Feature(shape, "uint8", encoding="image") for name, shape in shapes.items()}
    source = TFRecords(write(tmp_path / "a", records), features=features)
    padded = np.zeros((2, 4, 5, 3), np.uint8)
    padded[0, :2], padded[1, :, :3] = small, large
    expected = {
        "any": padded,
        "_length_any": [[2, 5], [4, 3]],
        "jpeg": [tf.io.decode_image(jpeg).numpy()] * 2,
        "grey": [small[..., 0], small[..., 1]],
        "clip": [[0 * small] * 2, [small] * 2],
        "_length_clip": [0, 2],
    }
    np.testing.assert_equal(evaluated(source, way), expected)
    np.testing.assert_equal(source[0]["any"], small)
    assert source[0]["clip"].shape == (0, 2, 5, 3)


IMAGE = Feature((2, 2), "uint8", encoding="image")
SQUARE, WIDE = (encoded(np.zeros(shape, np.uint8)) for shape in [(2, 2), (2, 3)])
MISFITS = {
    "shape": (None, example(x=[1, 2]), example(x=[1, 2, 3]), r"'x' has the shape \(3,\).*\(2,\)"),
    "missing": (None, example(x=[1]), example(), r"'x' has the shape \(0,\).*shape \(\)"),
    "kind": (None, example(x=None), example(x=[1, 2]), r"\bx\b.*(int64|types don't match)"),
    "stranger": (None, example(y=[1]), example(y=[1], x=[1, 2]), "has the feature 'x'"),
    "list for context": (
        None,
        sequence_example({"x": []}, y=[[1]]),
        sequence_example({}, x=[[1]], y=[[1]]),
        "has 'x' as a feature list",
    ),
    "steps": (
        None,
        sequence_example({}, x=[[1], [2]]),
        sequence_example({}, x=[[1], [2], [3]]),
        r"'x' has the shape \(3, 1\).*\(2,\)",
    ),
    "width": (
        None,
        sequence_example({}, x=[[1, 2], [3, 4]]),
        sequence_example({}, x=[[1, 2, 3], [4]]),
        r"'x' has the shape \(2, [13]\).*\(2, 2\)",
    ),
    "range": (Feature((), "uint8"), example(x=[1]), example(x=[256]), "value 256, but uint8"),
    "raw": (
        Feature((2, 2), "uint8", encoding="raw"),
        example(x=[b"abcd"]),
        example(x=[b"abc"]),
        r"'x' has 3 bytes, but uint8 of shape \(2, 2\), 4 bytes",
    ),
    "image": (IMAGE, example(x=[SQUARE]), example(x=[WIDE]), r"shape \(2, 3, 1\).*\(2, 2\)"),
    "no image": (IMAGE, example(x=[SQUARE]), example(x=[b"text"]), "'x' has no JPEG or PNG"),
}


@both_ways
@pytest.mark.parametrize("case", MISFITS)
def test_a_later_record_that_breaks_the_schema_is_named(tmp_path, way, case):
    feature, usual, odd, message = MISFITS[case]
    write(tmp_path / "a-0", [usual] * 10)
    write(tmp_path / "a-1", [usual] * 30 + [odd] + [usual] * 5000)
    source = TFRecords(tmp_path, features=feature and {"x": feature})
    with pytest.raises(DataError, match=f"a-1, record 30.*{message}"):
        evaluated(source, way, 64)


def test_a_feature_that_is_empty_at_first_is_kept(tmp_path):
    source = TFRecords(write(tmp_path / "a", [example(x=[])] * 5000 + [example(x=[1, 2])]))
    assert (source[0]["x"].tolist(), source[5000]["x"].tolist()) == ([], [1, 2])


def test_a_rare_feature_can_be_named(tmp_path):
    records = [example(y=[1])] * 40 + [example(y=[1], x=[1, 2])] + [example(y=[1])] * 5000
    source = TFRecords(write(tmp_path / "a", records), features=["x"])
    assert lists(read(source, [39, 40])) == {"x": [[-1, -1], [1, 2]], "_length_x": [0, 2]}


def test_the_schema_is_inferred_in_graph_mode(tmp_path):
    path = write(tmp_path / "a", [example(x=[1]), example(x=[1, 2])], "GZIP")
    with tf.Graph().as_default():
        dataset = tfinputs.InputFn(TFRecords(path), batch_size=2, training=False, read="streamed")()
        batch = tf.compat.v1.data.make_one_shot_iterator(dataset).get_next()
        with tf.compat.v1.Session() as session:
            assert session.run(batch)["x"].tolist() == [[1, 0], [1, 2]]


@pytest.mark.parametrize(
    ("features", "error", "message"),
    [
        (["lable"], ConfigError, "Did you mean 'label'"),
        ([], ConfigError, "features is"),
        ({"label": tf.io.FixedLenFeature((), tf.int64)}, ConfigError, "Give a tfinputs.Feature"),
        ({"label": Feature((2, None), "int64")}, ConfigError, "only the first axis"),
        ({"label": Feature((), "float32")}, DataError, "record 0.*int64 values, but float32"),
        ({"label": Feature((2,), "int64")}, DataError, r"record 0.*shape \(1,\)"),
        ({"image": Feature((3,), "uint8", encoding="raw")}, DataError, "record 0.*4 bytes"),
        ({"image": Feature((), "string", encoding="raw")}, ConfigError, "hold numbers"),
        ({"image": Feature((2, 2, 5), "uint8", encoding="image")}, ConfigError, "an image is"),
    ],
)
def test_a_wrong_schema_is_refused_at_construction(tmp_path, features, error, message):
    path = write(tmp_path / "a", [example(label=[1], image=[b"abcd"])])
    with pytest.raises(error, match=message):
        TFRecords(path, features=features)


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([b"plain text"] * 100, "record 0 is not a tf.train.Example"),
        ([RANKING_LIST] * 3, "record 0 is not a tf.train.Example.*ExampleListWithContext"),
        # A message whose first field holds a message with a name, and which has a third field.
        ([delimited(0x0A, delimited(0x0A, b"\x0a\x01x")) + b"\x18\x01"], "not a tf.train.Example"),
        ([b""], "have no features"),
        ([example(x=[1]), example(x=[1.0])], "'x' is int64 in .*record 0, but float in .*record 1"),
        ([example(_x=[1])], "reserved"),
        ([sequence_example({"x": [1]}, x=[[1]])], "both a context feature and a feature list"),
    ],
)
def test_records_without_a_schema_are_refused(tmp_path, records, message):
    with pytest.raises(DataError, match=message):
        TFRecords(write(tmp_path / "a", records))


def test_one_record_that_is_no_example_is_a_damaged_row(tmp_path):
    source = TFRecords(write(tmp_path / "a", [example(x=[1]), b"\xff", example(x=[3])]))
    assert read(source, [0, 2])["x"].tolist() == [1, 3]
    with pytest.raises(DamageError, match="record 1 is not a tf.train.Example"):
        read(source)
    with pytest.raises(DataError, match="record 1 is not a tf.train.Example"):
        evaluated(source, "streamed")


@both_ways
@pytest.mark.parametrize("declared", [False, True])
def test_a_missing_value_is_no_ordinary_number(tmp_path, way, declared):
    records = [
        sequence_example({"y": [0], "sign": [-1], "t": [0.0], "tags": [0, 1]}, act=[[0], None]),
        sequence_example({"t": None, "boxes": None}, act=[[2]]),
        sequence_example({"y": [3], "sign": [1], "tags": [4], "boxes": [0.5]}, act=[None, [1]]),
    ]
    path = write(tmp_path / "a", records)
    source = TFRecords(path)
    assert source.metadata == {"optional": ["sign", "t", "y"]}
    if declared:
        source = TFRecords(path, features={n: f for n, f in source.spec.items() if "_" not in n})
    batch = evaluated(source, way)
    np.testing.assert_equal(batch["t"], [[0.0], [np.nan], [np.nan]])
    assert batch["y"].tolist() == [[0], [-1], [3]]
    assert batch["sign"].tolist() == [[-1], [-(2**31)], [1]]
    assert batch["act"].tolist() == [[[0], [-1]], [[2], [0]], [[-1], [1]]]
    assert batch["tags"].tolist() == [[0, 1], [0, 0], [4, 0]]
    assert batch["boxes"].tolist() == [[0.0], [0.0], [0.5]]


def test_a_record_unlike_the_samples_gives_the_declaration_to_paste(tmp_path):
    def detection(boxes, **more):
        objects = {"image/object/xmin": [0.5] * boxes, "image/object/label": [7] * boxes}
        return example(id=[1], **objects, **more)

    path = write(
        tmp_path / "a", [detection(1)] * 40 + [detection(3, hard=[1])] + [detection(1)] * 5000
    )
    with pytest.raises(DataError, match="record 40") as caught:
        evaluated(TFRecords(path), "auto", 64)
    pasted = eval(f"dict({str(caught.value).splitlines()[-1]})", {"tfinputs": tfinputs})
    rows = list(TFRecords(path, **pasted).select([39, 40]))
    assert [row["image/object/label"].tolist() for row in rows] == [[7], [7, 7, 7]]
    assert [(row["id"], row["hard"].tolist()) for row in rows] == [(1, []), (1, [1])]


@both_ways
def test_features_can_be_renamed(tmp_path, way):
    records = [example(**{"image/encoded": [bytes([n, n])], "_y": [n], "z": [9]}) for n in (1, 2)]
    path = write(tmp_path / "a", records)
    source = TFRecords(path, features={"image": "image/encoded", "y": "_y", "again": "_y"})
    batch = evaluated(source, way, ops=[ops.DecodeRaw("image", "uint8", (2,))])
    assert lists(batch) == {"image": [[1, 1], [2, 2]], "y": [1, 2], "again": [1, 2]}
    prints = {TFRecords(path, features={"y": key}).fingerprint() for key in ("_y", "z")}
    assert len(prints) == 2


def test_a_config_renames_and_infers(tmp_path):
    write(tmp_path / "a", [example(x=[1], y=[2])])
    (tmp_path / "job.toml").write_text(
        'version = 1\n[source]\ntype = "TFRecords"\npaths = "a"\n'
        'features = {x = "none", label = "y"}\n[input]\nbatch_size = 1\n'
    )
    assert tfinputs.load_config(tmp_path / "job.toml").source[0] == {"x": 1, "label": 2}


def saved(array):
    np.save(out := io.BytesIO(), array)
    return out.getvalue()


@pytest.mark.parametrize("shape", [(), (3, 4), (300,)])
@pytest.mark.parametrize("serialize", [saved, lambda x: tf.io.serialize_tensor(x).numpy()])
def test_an_array_with_a_header_is_not_taken_for_raw_memory(tmp_path, serialize, shape):
    array = np.random.default_rng(0).integers(0, 9, shape, np.int16)
    path = write(tmp_path / "a", [example(x=[serialize(array)])] * 2)
    with pytest.raises(ConfigError, match="serialize_tensor|np.save"):
        TFRecords(path, features={"x": Feature((None,), "uint8", encoding="raw")})
    source = TFRecords(path)
    with pytest.raises(ConfigError, match="serialize_tensor|np.save") as caught:
        evaluated(source, "auto", ops=[ops.DecodeRaw("x", "int16", shape)])
    advice = re.search(r"source.map.*\)", str(caught.value))[0]
    mapped = eval(advice, {"source": source, "tf": tf, "np": np, "io": io})
    np.testing.assert_equal(mapped[1]["x"], array)


@both_ways
def test_a_folder_whose_name_is_not_utf8(tmp_path, way):
    write(tmp_path / "a", [example(x=[SQUARE])])
    (folder := tmp_path / os.fsdecode(b"donn\xe9es")).mkdir()
    (tmp_path / "a").rename(folder / "a")
    source = TFRecords(folder, features={"x": IMAGE})
    assert evaluated(source, way)["x"].tolist() == [[[0, 0], [0, 0]]]


def test_a_generator_reads_other_protocol_buffers(tmp_path):
    path = str(
        write(tmp_path / "a", [tf.train.Int64List(value=[n]).SerializeToString() for n in (4, 5)])
    )
    with pytest.raises(DataError, match="not a tf.train.Example.*tfinputs.Generator"):
        TFRecords(path)

    def parsed():
        for record in tf.data.TFRecordDataset(path):
            yield {"n": tf.train.Int64List.FromString(record.numpy()).value[0]}

    assert evaluated(tfinputs.Generator(parsed), "auto")["n"].tolist() == [4, 5]


@pytest.mark.parametrize(
    "change, steps, key",
    [
        (lambda source: source.map(lambda e: e), [], "y"),
        (lambda source: source.map(lambda e: {"label": e["y"] * 1}), [], "label"),
        (lambda source: tfinputs.Mixture([source.select([0]), source.select([1, 2])]), [], "y"),
        (lambda source: source, [ops.PadOrTrim("y", 1)], "y"),
        (lambda source: source, [ops.ApplyPerExample(lambda e: {"y": e["y"] * 1})], "y"),
    ],
)
def test_a_missing_label_never_becomes_class_0(tmp_path, change, steps, key):
    path = write(tmp_path / "a", [example(n=[0], y=[0]), example(n=[1]), example(n=[2], y=[3])])
    for batch_size in (1, 3):  # In the first case, no row of one batch has a value.
        batch = evaluated(change(TFRecords(path)), "indexed", batch_size, ops=steps)
        assert batch[key].tolist() == [[0], [-1], [3]]

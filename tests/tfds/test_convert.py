"""convert: what it writes, who can read it, and what it refuses."""

import gzip
import json
import os

import h5py
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

import tfinputs
from tests.helpers import ROOT, real_rows, take
from tests.tfds.datasets import F, assert_same, delivered, prepare, reference
from tfinputs import TFDS, Arrays, ConfigError, DataError, Feature, InputFn, convert
from tfinputs.cli import main
from tfinputs.conversion import folders
from tfinputs.sources.tfrecord.writing import RecordWriter, serialize_example


def counting(count=23, start=0):
    return Arrays({"n": np.arange(start, start + count)})


def numbers(folder, split="train"):
    return [int(example["n"]) for example in TFDS(folder, split=split)]


def contents(folder):
    """An index notes when its files were written, so only its presence is compared."""
    return {p.name: p.name == "tfinputs.index" or p.read_bytes() for p in folder.iterdir()}


def strings(*shape):
    return np.array([b"\0\xff" * i for i in range(np.prod(shape, dtype=int))], object).reshape(
        shape
    )


def every_kind(n):
    rng = np.random.default_rng(n)
    return {
        "n": n,
        "exact": np.float64(0.1 + n * 2**-50),
        "doubles": rng.random((2, 3)),
        "huge": np.uint64(2**64 - 1 - n),
        "huges": np.full(2, 2**63 + n, np.uint64),
        "wide": np.full(n % 3, 2**32 - 1, np.uint32),
        "flag": n % 2 == 0,
        "flags": rng.random(3) < 0.5,
        "half": np.float16(n / 7),
        "halves": rng.random(n % 4).astype(np.float16),
        "brain": rng.random(2).astype(ml_dtypes.bfloat16),
        "wave": np.complex64(n + 0.5j),
        "tiny": np.int8(-n),
        "text": "é".encode() * n + b"\0",
        "words": strings(n % 3),
        "group/picture": rng.integers(0, 255, (n % 3, 2 + n % 2, 3), np.uint8),
        "columns": rng.random((2, n % 3), np.float32),
    }


@pytest.fixture(scope="module")
def rich(tmp_path_factory):
    source, out = (
        tfinputs.Indexable([every_kind(n) for n in range(7)]),
        tmp_path_factory.mktemp("r"),
    )
    convert(source, out, shards=2, shuffle=False, workers=1)
    return source, out


def test_we_read_the_same_shapes_dtypes_and_values_with_no_schema(rich):
    source, out = rich
    converted = tfinputs.open(out)
    assert converted.spec == source.spec
    assert_same(list(converted), list(source))
    streamed = InputFn(converted, batch_size=3, training=False, read="streamed")
    assert_same(delivered(streamed), list(source))


def test_tfds_reads_the_same_values(rich):
    source, out = rich
    assert_same(reference(tfds.builder_from_directory(out)), list(source))


def test_plain_tensorflow_reads_the_same_values(rich):
    _, out = rich
    wanted = {
        "n": tf.io.FixedLenFeature((), tf.int64),
        "exact": tf.io.FixedLenFeature((), tf.string),
    }
    records = next(iter(tf.data.TFRecordDataset(sorted(map(str, out.glob("*-of-*")))).batch(99)))
    parsed = tf.io.parse_example(records, wanted)
    assert parsed["n"].numpy().tolist() == list(range(7))
    exact = tf.io.decode_raw(parsed["exact"], tf.float64).numpy()[:, 0]
    assert exact.tolist() == [0.1 + n * 2**-50 for n in range(7)]


def test_fixed_shapes_of_every_dtype_need_no_decoding(rich):
    source, out = rich
    names = [n for n, f in source.spec.items() if None not in f.shape and f.dtype != object]
    converted = TFDS(out, features=names, resources=tfinputs.Resources(memory=0))
    assert converted.stored_spec == converted.spec
    assert_same(list(converted), [{name: row[name] for name in names} for row in source])


def test_shapes_that_tfds_has_no_feature_for(tmp_path):
    rows = [
        {"table": strings(n, 3 - n), "ids": np.full((n, n), 2**31, "u4"), "none": np.zeros((n, 0))}
        for n in range(4)
    ]
    source = tfinputs.Indexable(rows)
    convert(source, tmp_path, shuffle=False)
    assert TFDS(tmp_path).spec == source.spec
    assert_same(delivered(InputFn(TFDS(tmp_path), batch_size=3, training=False)), rows)
    theirs = reference(tfds.builder_from_directory(tmp_path))[1]
    assert theirs["table/value"].reshape(theirs["table/shape"]).tolist() == [[b"", b"\0\xff"]]


def test_shards_are_even_and_shuffled_by_the_seed(tmp_path):
    labels = Arrays({"n": np.arange(1003) // 101})
    for name, seed in [("a/x", 0), ("b/x", 0), ("c/x", 1)]:
        convert(labels, tmp_path / name, shards=4, seed=seed, workers=1)
    split = tfds.builder_from_directory(tmp_path / "a/x").info.splits["train"]
    assert sorted(split.shard_lengths) == [250, 251, 251, 251]
    assert split.num_bytes == sum(map(os.path.getsize, split.filepaths))
    order = numbers(tmp_path / "a/x")
    assert sorted(order) == [n // 101 for n in range(1003)]
    assert len(set(order[:50])) >= 8
    assert contents(tmp_path / "a/x") == contents(tmp_path / "b/x")
    assert numbers(tmp_path / "c/x") != order


def test_the_order_is_pinned(tmp_path):
    convert(counting(8), tmp_path)
    assert numbers(tmp_path) == [0, 2, 7, 1, 4, 5, 3, 6]


@pytest.mark.slow
def test_streams_give_the_files_that_an_indexed_source_gives(tmp_path):
    for part, rows in enumerate([range(9), [], range(9, 23)]):
        with RecordWriter(tmp_path / "plain") as writer:
            for n in rows:
                writer.write(serialize_example({"n": n}))
        (tmp_path / f"in-{part}").write_bytes(gzip.compress((tmp_path / "plain").read_bytes()))
    no_copy = tfinputs.Resources(disk=0)
    sources = {
        "arrays": counting(),
        "generator": tfinputs.Generator(lambda: ({"n": n} for n in range(23))),
        "gzip": tfinputs.TFRecords(tmp_path / "in-*", resources=no_copy),
    }
    for name, source in sources.items():
        convert(source, tmp_path / name / "out", shards=3, workers=1)
        assert contents(tmp_path / name / "out") == contents(tmp_path / "arrays/out")


def test_mapped_and_packed_sources(tmp_path):
    tokens = counting(12, 1).map(lambda row, rng: {"x": np.full(row["n"] % 4 + 1, row["n"])})
    packed = tokens.pack({"x": 6})
    convert(packed, tmp_path, shards=2, shuffle=False, workers=1)
    assert_same(list(TFDS(tmp_path)), list(packed))


def test_images_stay_encoded_and_labels_keep_their_names(tmp_path):
    images = [np.full((8 + n, 8, 3), 40 * n, np.uint8) for n in range(4)]
    jpegs = [tf.io.encode_jpeg(image).numpy() for image in images]
    features = {
        "image": F.Image(),
        "clip": F.Video(shape=(None, 8, 8, 3)),
        "label": F.ClassLabel(names=["even", "odd"]),
    }
    rows = [{"image": jpegs[n], "clip": jpegs[:1] * n, "label": n % 2} for n in range(4)]
    builder = prepare(
        tmp_path, "pets", features, {"test": rows}, supervised_keys=("image", "label")
    )
    declared = {"image": Feature((None, 8, 3), "uint8", encoding="image"), "label": None}
    sources = {
        "from_tfds": TFDS(builder, split="test[:100%]"),
        "from_records": tfinputs.TFRecords(builder.data_dir, features=declared),
    }
    for name, source in sources.items():
        convert(source.select([3, 0]), tmp_path / name, split="test", shuffle=False)
        stored = TFDS(tmp_path / name, split="test", decoders={"image": "skip"})
        assert [row["image"] for row in stored] == [jpegs[3], jpegs[0]]
        assert_same(list(TFDS(tmp_path / name, split="test")), [source[3], source[0]])
    info = tfds.builder_from_directory(tmp_path / "from_tfds").info
    assert (info.supervised_keys, info.features["label"].names) == (
        ("image", "label"),
        ["even", "odd"],
    )
    assert TFDS(tmp_path / "from_tfds", split="test").metadata["class_names"] == {
        "label": ["even", "odd"]
    }


def test_splits_are_added_and_replaced_only_on_request(tmp_path):
    out = tmp_path / "My data/2.0.0"
    convert({"train": counting(5), "train-extra": counting(2, 50)}, out, shards=2, workers=1)
    convert(counting(3, 100), out, split="test")
    before = contents(out)
    with pytest.raises(ConfigError, match="--overwrite"):
        convert(counting(4, 10), out)
    with pytest.raises(ConfigError, match="share their features"):
        convert(Arrays({"n": np.zeros(3)}), out, overwrite=True)
    assert contents(out) == before
    convert(counting(4, 10), out, overwrite=True)
    assert sorted(numbers(out, "all")) == [10, 11, 12, 13, 50, 51, 100, 101, 102]
    assert [p.name for p in out.glob("*-train.*")] == ["my_data-train.tfrecord-00000-of-00001"]
    assert TFDS(out).metadata["version"] == "2.0.0"


def test_a_split_that_is_converted_from_tfds_keeps_its_name(tmp_path):
    convert(counting(), tmp_path / "a", split="dev")
    convert(TFDS(tmp_path / "a", split="dev[:5]").select([0, 1]), tmp_path / "b")
    assert TFDS(tmp_path / "b", split="dev").metadata["splits"] == {"dev": 2}


def test_splits_whose_lengths_differ_share_a_varying_axis(tmp_path):
    short, long = Arrays({"x": np.ones((2, 1))}), Arrays({"x": np.ones((2, 3))})
    convert({"train": short, "test": long}, tmp_path / "both", workers=1)
    convert(long, tmp_path / "both", split="more")
    assert [len(row["x"]) for row in TFDS(tmp_path / "both", split="train+more")] == [1, 1, 3, 3]
    convert(short, tmp_path / "one")
    with pytest.raises(ConfigError, match="all splits in one call"):
        convert(long, tmp_path / "one", split="test")


def test_splits_must_agree_on_class_names(tmp_path):
    def named(*names):
        return type("Named", (Arrays,), {"metadata": {"class_names": {"n": names}}})({"n": [0, 1]})

    convert(named("cat", " dog\n"), tmp_path)
    convert(counting(2), tmp_path, split="test")
    assert TFDS(tmp_path).metadata["class_names"] == {"n": ["cat", " dog\n"]}
    with pytest.raises(ConfigError, match="different names"):
        convert(named("dog", "cat"), tmp_path, split="dev")


def test_a_dataset_of_others_is_never_replaced(tmp_path):
    builder = prepare(tmp_path, "theirs", {"n": np.int64}, {"train": [{"n": 1}]})
    with pytest.raises(ConfigError, match="convert did not write"):
        convert(counting(), builder.data_dir, overwrite=True)
    assert numbers(builder.data_dir) == [1]


def test_a_newer_format_is_refused(tmp_path):
    convert(counting(), tmp_path)
    notes = json.loads((tmp_path / "tfinputs.json").read_text())
    (tmp_path / "tfinputs.json").write_text(json.dumps({**notes, "version": 2}))
    for use in (tfinputs.open, lambda out: convert(counting(), out, overwrite=True)):
        with pytest.raises(DataError, match="version 2.*Upgrade tfinputs"):
            use(tmp_path)


@pytest.mark.parametrize("changed", [False, True])
def test_an_interrupted_conversion_goes_on_unless_the_data_changed(tmp_path, monkeypatch, changed):
    path, out = tmp_path / "a.npz", tmp_path / "a/x"

    def function(row):
        if row["n"] == 3777 and "INTERRUPT" in os.environ:
            raise KeyboardInterrupt
        return row

    monkeypatch.setenv("INTERRUPT", "")
    np.savez(path, n=np.arange(4000))
    options = {"shards": 10, "shuffle": False, "workers": 1}
    with pytest.raises(KeyboardInterrupt):
        convert(Arrays(path).map(function, cache_key="v1"), out, **options)
    assert os.listdir(out) == [".unfinished"]
    with pytest.raises(DataError, match="has not finished"):
        tfinputs.open(out)
    if changed:
        np.savez(path, n=np.where(np.arange(4000) == 105, -1, np.arange(4000)))
    monkeypatch.delenv("INTERRUPT")
    (first,) = out.glob(".unfinished/*/*-00000-of-*")
    os.utime(first, (0, 0))
    convert(Arrays(path).map(function, cache_key="v1"), out, **options)
    assert ((out / first.name).stat().st_mtime != 0) == changed
    convert(Arrays(path), tmp_path / "b/x", **options)
    assert contents(out) == contents(tmp_path / "b/x")


def test_two_conversions_do_not_share_a_folder(tmp_path):
    with folders.held(str(tmp_path)), pytest.raises(DataError, match="Another conversion"):
        convert(counting(), tmp_path)


def test_a_remote_folder(remote):
    convert(counting(5), remote + "/x", shards=2, workers=1)
    convert(tfinputs.Generator(lambda: ({"n": n} for n in [7, 8])), remote + "/x", split="test")
    both = InputFn(TFDS(remote + "/x", split="all"), batch_size=4, training=False)
    assert sorted(real_rows(both)["n"]) == [0, 1, 2, 3, 4, 7, 8]
    convert(counting(1, 9), remote + "/x", overwrite=True)
    assert sorted(numbers(remote + "/x", "all")) == [7, 8, 9]
    assert len(tf.io.gfile.listdir(remote + "/x")) == 6


@pytest.mark.parametrize(
    "source, options, message",
    [
        ("data.h5", {}, "give a source"),
        (counting(), {"shards": 24}, "23 examples cannot fill 24 shards"),
        (counting(), {"shards": 0}, "at least 1"),
        (counting(), {"split": "../x"}, "cannot name a split"),
        (counting(), {"workers": 2, "beam_options": []}, "not both"),
        ({"train": counting()}, {"split": "test"}, "names its own splits"),
        (counting().select([]), {}, "has no examples"),
        (counting().balance("n"), {}, "would lose its weights"),
    ],
)
def test_wrong_arguments(tmp_path, source, options, message):
    with pytest.raises(tfinputs.Error, match=message):
        convert(source, tmp_path, **options)
    assert os.listdir(tmp_path) == []


def test_a_file_in_place_of_the_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DataError, match="Cannot write .*file"):
        convert(counting(), tmp_path / "file")


def test_the_command_with_a_file_and_with_a_config(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with h5py.File("a.h5", "w") as file:
        file["n"], file["other"] = np.arange(9), np.zeros(9)
    (tmp_path / "a.toml").write_text(
        'version = 1\n[source]\ntype = "HDF5"\npaths = "a.h5"\nfeatures = ["n"]\n'
    )
    assert (
        main.run(["convert", "a.h5", "--out=o", "--features=n", "--shards=2", "--workers=1"]) == 0
    )
    assert "9 examples in 2 shard(s)" in capsys.readouterr().out
    assert main.run(["convert", "a.toml", "--out=o", "--out_split=test", "--noshuffle"]) == 0
    assert numbers("./o", "test") == sorted(numbers("./o")) == list(range(9))
    assert main.run(["convert", "a.toml", "--out=o"]) == main.run(["convert", "a.toml"]) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert main.run(["convert", "a.toml", "--out=o", "--overwrite"]) == 0


@pytest.mark.parametrize(
    "config, name, shape",
    [
        ("tfds_fashion_mnist", "fashion_mnist", (28, 28, 1)),
        ("tfds_imagenet", "imagenet2012", (224, 224, 3)),
    ],
)
def test_the_configs_for_tfds(tmp_path, config, name, shape):
    small = shape[-1] == 1
    features = {
        "image": F.Image(shape=shape) if small else F.Image(encoding_format="jpeg"),
        "label": F.ClassLabel(num_classes=10),
        "file_name": F.Text(),
    }
    white = np.full((28, 28, shape[-1]), 255, np.uint8)
    prepare(
        tmp_path, name, features, {"train": [{"image": white, "label": 7, "file_name": ""}] * 10}
    )
    settings = [f"source.data_dir={tmp_path}", "input.batch_size=4"]
    train = tfinputs.load_config(ROOT / "configs" / f"{config}.toml", overrides=settings)
    ((batch, labels),) = take(train.numpy(), 1)
    assert batch["image"].shape == (4, *shape)
    np.testing.assert_allclose(batch["image"], 1, atol=1e-5)
    assert labels.tolist() == [7] * 4

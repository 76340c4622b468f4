"""Finding a prepared dataset, its splits, and what is said when that fails."""

import json
import pathlib
import pickle
import shlex
import shutil
import socket
import sys

import numpy as np
import pytest
import tensorflow_datasets as tfds
from tensorflow_datasets.core.utils import gcs_utils

import tfinputs
from tests.helpers import corpus, global_batches, joined, real_rows
from tests.tfds.datasets import numbered, prepare, reference
from tfinputs import TFDS, ConfigError, DamageError, DataError, InputFn
from tfinputs.sources.tfds import builders
from tfinputs.sources.tfds.source import recognises


def numbers(source):
    return [int(example["n"]) for example in source]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    numbered(home, version="1.1.0", shards=3)
    numbered(home, version="1.1.1", start=20)
    numbered(home, name="indexed", storage="array_record", shards=3)
    return home


@pytest.fixture
def copied(home, tmp_path):
    return lambda name: pathlib.Path(shutil.copytree(home / name, tmp_path / "copy"))


def test_a_version_is_the_one_asked_for_or_else_the_newest(home):
    assert numbers(TFDS("numbered:1.1.0", data_dir=home)) == list(range(10))
    for name in ("numbered", "numbered:1.*.*", "Numbered"):
        assert numbers(TFDS(name, data_dir=home)) == list(range(20, 30))
    with pytest.raises(DataError, match="numbered:1.1.0, numbered:1.1.1"):
        TFDS("numbered:2.0.0", data_dir=home)


def test_folders_are_opened_and_recognised(home, monkeypatch):
    assert tfinputs.open(home / "numbered/1.1.0").metadata["version"] == "1.1.0"
    assert TFDS(home / "numbered").metadata["version"] == "1.1.1"
    monkeypatch.chdir(home)
    assert len(TFDS("numbered/1.1.0", split="test")) == 4
    assert not recognises(home / "numbered/1.1.0/features.json")
    assert not recognises(home)
    with pytest.raises(DataError, match="holds no dataset_info.json"):
        TFDS(home)


def test_data_dir_comes_before_the_variable_and_the_home_folder_is_left_alone(
    home, tmp_path, monkeypatch
):
    numbered(tmp_path / "other", start=50)
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "other"))
    assert TFDS("numbered")[0]["n"] == 50
    assert TFDS("numbered", data_dir=home)[0]["n"] == 20
    assert not (tmp_path / "user").exists()
    monkeypatch.delenv("TFDS_DATA_DIR")
    shutil.copytree(tmp_path / "other", tmp_path / "user/tensorflow_datasets")
    assert TFDS("numbered")[0]["n"] == TFDS("numbered", data_dir="~/tensorflow_datasets")[0]["n"]


def test_nothing_is_looked_up_and_the_settings_stay(home, monkeypatch):
    squad, tried = corpus("tfds/squad"), []

    def refuse(*arguments, **_):
        tried.append(arguments)
        raise OSError("refused by the test")

    for owner, name in [(socket.socket, "connect"), (socket, "getaddrinfo")]:
        monkeypatch.setattr(owner, name, refuse)
    monkeypatch.setattr(gcs_utils, "gcs_path", refuse)  # Buckets are reached by native code.
    monkeypatch.setattr(tfds.core.community, "community_register", refuse)
    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", False)
    assert len(numbers(TFDS("numbered", data_dir=home))) == len(TFDS(squad)) == 10
    for name in ("mnist", "no_such_thing", "kubric:movi_a", "huggingface:mnist"):
        with pytest.raises(tfinputs.Error):
            TFDS(name, data_dir=home)
    assert tried == []
    assert gcs_utils._is_gcs_disabled is False


@pytest.mark.parametrize(
    "name, split, message",
    [
        ("fashon_mnist", "train", "Did you mean 'fashion_mnist'"),
        ("numberd", "train", "Did you mean 'numbered'"),
        ("squad/v1", "train", "no config 'v1'. Did you mean 'v1.1'"),
        ("kubric:movi_a", "train", "community dataset"),
        ("numbered:1.1", "train", "neither a folder nor a TFDS name"),
        (7, "train", "give a name, a folder or a builder"),
        ("numbered", "train+tset[:2]", "no split 'tset'. Did you mean 'test'"),
        ("numbered", "train[:11]", "incompatible with 10 examples"),
        ("numbered", "train[half]", "Slices look like"),
        ("numbered", ["train", "test"], "give one"),
        ("numbered", "train[:1%]", "has no examples"),
        ("numbered", "train[5:]+test+train[:6]", "names some examples twice, first record 5"),
        ("numbered", "all+test", "names some examples twice"),
        ("numbered", "train+train[2:3]", "names some examples twice"),
    ],
)
def test_wrong_names(home, name, split, message):
    with pytest.raises(tfinputs.Error, match=message):
        TFDS(name, split=split, data_dir=home)


def test_an_unprepared_dataset_gives_the_command(tmp_path):
    folder = tmp_path / "my data; $x"
    with tfinputs.sources.tfds.prepared.offline():
        builder = tfds.builder("mnist", data_dir=folder)
    for dataset, name in [("mnist", "mnist"), (builder, f"mnist:{builder.version}")]:
        with pytest.raises(DataError, match="is not prepared") as error:
            TFDS(dataset, data_dir=folder)
        command = shlex.split(str(error.value).split("Run: ")[1])
        assert command == ["tfinputs", "prepare", f"--dataset_name={name}", f"--data_dir={folder}"]
    assert not folder.exists()


def test_the_default_config_is_the_one_noted_on_disk(home, tmp_path):
    for config, version in [("a", "1.1.0"), ("b", "1.1.1")]:
        shutil.copytree(home / "numbered" / version, tmp_path / "numbered" / config / version)
    with pytest.raises(DataError, match="numbered/a:1.1.0, numbered/b:1.1.1"):
        TFDS("numbered", data_dir=tmp_path)
    with pytest.raises(ConfigError, match="holds a, b"):
        TFDS(tmp_path / "numbered")
    (tmp_path / "numbered/.config").mkdir()
    (tmp_path / "numbered/.config/metadata.json").write_text('{"default_config_name": "a"}')
    assert TFDS("numbered", data_dir=tmp_path)[0]["n"] == 0
    assert TFDS("numbered/b", data_dir=tmp_path)[0]["n"] == 20


@pytest.mark.parametrize(
    "split",
    [
        "all",
        "train[2:-2]",
        "train[:55%]",
        "test+train[7:]+train[1:7]",
        "train[1shard]",
        tfds.even_splits("train+test", 3)[1],
    ],
)
def test_slices_and_unions_equal_those_of_tfds(home, split):
    folder = home / "numbered/1.1.0"
    expected = numbers(reference(tfds.builder_from_directory(folder), split))
    assert numbers(TFDS(folder, split=split)) == expected
    if split != "all":  # Its order is that of the metadata.
        assert numbers(TFDS("indexed", split=split, data_dir=home)) == expected


@pytest.mark.parametrize("read", ["indexed", "streamed"])
def test_one_shard_is_evaluated_exactly_on_four_hosts(home, read):
    evaluation = InputFn(TFDS("numbered", data_dir=home), batch_size=4, training=False, read=read)
    assert sorted(real_rows(evaluation, hosts=4)["n"]) == list(range(20, 30))


@pytest.mark.slow
def test_a_streamed_union_is_shared_out_among_hosts(home):
    source = TFDS("numbered:1.1.0", split="train[2:-2]+test[2:]", data_dir=home)
    train = InputFn(source, batch_size=4, training=True, read="streamed")
    epoch = joined(global_batches(train, hosts=2, steps=2))
    assert sorted(epoch["n"]) == [2, 3, 4, 5, 6, 7, 102, 103]


def test_array_records_are_read_by_index_only(home):
    source = pickle.loads(pickle.dumps(TFDS("indexed", data_dir=home)))
    theirs = tfds.builder_from_directory(home / "indexed/1.0.0").as_data_source(split="train")
    indices = np.array([9, 0, 4, 9])
    assert [row["n"] for row in source.select(indices)] == [theirs[i]["n"] for i in [9, 0, 4, 9]]
    assert real_rows(InputFn(source, batch_size=4, training=False))["n"].tolist() == [*range(10)]
    with pytest.raises(ConfigError, match="tfinputs convert"):
        InputFn(source, batch_size=4, read="streamed")


def test_jpegs_in_array_records_are_cropped_and_need_no_index(tmp_path):
    rows = {"train": [{"x": np.full((16, 16, 3), 128, np.uint8)}] * 2}
    features = {"x": tfds.features.Image(encoding_format="jpeg")}
    builder = prepare(tmp_path, "grey", features, rows, storage="array_record")
    source, crop = TFDS(builder, decoders={"x": "skip"}), tfinputs.ops.RandomResizedCrop("x", 4)
    batch = next(InputFn(source, batch_size=2, training=True, ops=[crop]).numpy())
    np.testing.assert_equal(batch["x"], np.full((2, 4, 4, 3), 128))
    with pytest.raises(ConfigError, match="nothing to index"):
        tfinputs.index(source)


def test_fingerprints_follow_the_data_and_the_slice_but_not_the_folder(home, copied):
    here = TFDS("numbered:1.1.0", data_dir=home).fingerprint()
    assert TFDS(copied("numbered/1.1.0")).fingerprint() == here
    assert TFDS("numbered:1.1.1", data_dir=home).fingerprint() != here
    assert TFDS("numbered:1.1.0", split="train[1:]", data_dir=home).fingerprint() != here


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize("change", [-1, 1])
@pytest.mark.parametrize(
    "name, read",
    [("numbered/1.1.0", "indexed"), ("numbered/1.1.0", "streamed"), ("indexed/1.0.0", "indexed")],
)
def test_shard_lengths_that_disagree_with_the_files(copied, name, read, change):
    def miscount(info):
        lengths = next(s for s in info["splits"] if s["name"] == "train")["shardLengths"]
        lengths[1] = str(int(lengths[1]) + change)

    folder = copied(name)
    edit(folder / "dataset_info.json", miscount)
    with pytest.raises(DataError, match="00001-of-00003"):
        list(InputFn(TFDS(folder), batch_size=4, training=False, read=read).numpy())


@pytest.mark.parametrize("name", ["numbered/1.1.0", "indexed/1.0.0"])
def test_missing_and_cut_shards(copied, name):
    folder = copied(name)
    (shard,) = folder.glob("*-train.*00001-of-00003")
    shard.write_bytes(shard.read_bytes()[:-5])
    with pytest.raises(DamageError, match=shard.name):
        InputFn(TFDS(folder), batch_size=4)
    skipping = InputFn(TFDS(folder), batch_size=4, training=False, on_error="skip")
    rows = real_rows(skipping)["n"].tolist()
    assert 6 in skipping.skipped and sorted(rows + skipping.skipped) == list(range(10))
    shard.unlink()
    with pytest.raises(DataError, match=f"lacks 1 of its 3 shards, first .*{shard.name}"):
        TFDS(folder)
    assert numbers(TFDS(folder, split="train[:2]")) == [0, 1]


def test_only_the_set_of_shards_that_the_metadata_names_is_read(home, copied):
    folder = copied("numbered/1.1.0")
    shutil.copy(next((home / "numbered/1.1.1").glob("*-train.*")), folder)
    assert len(list(folder.glob("*-train.*"))) == 4
    assert numbers(tfinputs.open(folder)) == list(range(10))


def test_edited_labels_and_metadata_are_read_or_named(tmp_path):
    features = {"y": tfds.features.ClassLabel(names=["cat", "é"])}
    folder = pathlib.Path(prepare(tmp_path, "pets", features, {"train": [{"y": 1}]}).data_dir)
    labels, info = folder / "y.labels.txt", folder / "dataset_info.json"
    for encoding in ("utf-8-sig", "utf-16"):
        labels.write_bytes("cat \r\n\r\né\r\n".encode(encoding))
        assert TFDS(folder).metadata["class_names"] == {"y": ["cat", "é"]}
    labels.write_text("Classes\ncat\ndog\n")
    with pytest.raises(DataError, match="y.labels.txt has 3 names for the 2 classes"):
        TFDS(folder)
    for path, encoding in [(labels, "latin-1"), (info, "utf-8-sig")]:
        labels.write_text("cat\né\n", "utf-8")
        text = path.read_text("utf-8")
        path.write_text(text, encoding)
        with pytest.raises(DataError, match=f"{path.name}.*Save .* as UTF-8"):
            TFDS(folder)
        path.write_text(text, "utf-8")
    assert TFDS(folder).metadata["class_names"] == {"y": ["cat", "é"]}


@pytest.mark.parametrize("storage", ["tfrecord", "array_record"])
def test_a_flipped_byte_is_never_delivered(tmp_path, storage):
    noise = [np.random.default_rng(n).bytes(64) for n in range(4)]
    rows = {"train": [{"x": x} for x in noise]}
    builder = prepare(tmp_path, "noise", {"x": np.object_}, rows, storage=storage)
    (shard,) = pathlib.Path(builder.data_dir).glob("*-of-*")
    data = bytearray(shard.read_bytes())
    data[data.index(noise[2][8:24])] ^= 1
    shard.write_bytes(data)
    source = TFDS(builder)
    with pytest.raises(DamageError, match=f"{shard.name}, record 2"):
        list(source)
    assert source[3]["x"] == noise[3]


@pytest.mark.parametrize(
    "file, text, message",
    [
        ("dataset_info.json", '{"name": "numb', "Cannot read .*dataset_info.json"),
        ("dataset_info.json", '{"builder_name": "x"}', "TFDS did not write it"),
        ("features.json", '{"featuresDict": 3}', "TFDS cannot open"),
        ("features.json", None, "no features.json.*TFRecords"),
    ],
)
def test_bad_metadata(copied, file, text, message):
    path = copied("numbered/1.1.0") / file
    path.unlink() if text is None else path.write_text(text)
    with pytest.raises(DataError, match=message):
        TFDS(path.parent)


def test_millions_of_classes_are_not_named_by_number(tmp_path):
    label = tfds.features.ClassLabel(num_classes=10**6 + 1)
    assert builders.class_names(str(tmp_path), "y", label) == []
    assert builders.class_names(str(tmp_path), "y", type(label)(num_classes=2)) == ["0", "1"]


def test_metadata_cannot_make_a_module_run(copied, monkeypatch):
    folder = copied("numbered/1.1.0")
    (folder / "planted.py").write_text("")
    monkeypatch.syspath_prepend(folder)
    edit(
        folder / "features.json",
        lambda top: top["featuresDict"]["features"]["n"].update(pythonClassName="planted.Feature"),
    )
    with pytest.raises(DataError, match="planted.Feature"):
        TFDS(folder)
    assert "planted" not in sys.modules


@pytest.mark.parametrize("name", ["numbered:1.1.0", "indexed"])
def test_overlapping_slices_can_be_mixed_and_then_partitioned(home, name):
    slices = [TFDS(name, split=split, data_dir=home) for split in ("train[:8]", "train[3:]")]
    first, rest = map(numbers, tfinputs.Mixture(slices).partition(0.5))
    assert not set(first) & set(rest)
    assert sorted(first + rest) == sorted([*range(8), *range(3, 10)])


def test_metadata_has_sample_rates_and_what_the_builder_noted(tmp_path):
    features = {"sound": tfds.features.Audio(sample_rate=8000), "n": np.int64}
    rows = {"train": [{"sound": [1, 2], "n": 0}]}
    prepare(tmp_path, "beeps", features, rows, metadata=tfds.core.MetadataDict(mean=1.5))
    source = TFDS("beeps", data_dir=tmp_path, features={"wave": "sound"})
    tfinputs.convert(source, tmp_path / "out", workers=1)
    for metadata in (source.metadata, TFDS(tmp_path / "out").metadata):
        assert metadata["sample_rates"] == {"wave": 8000}
    assert source.metadata["builder"] == {"mean": 1.5}

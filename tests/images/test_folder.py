"""ImageFolder gives every image once, with labels that agree between splits."""

import os
import pickle
import shutil

import pytest
from PIL import Image

import tfinputs
from tests.helpers import take
from tfinputs import ConfigError, DataError, ImageFolder, InputFn, ops
from tfinputs.sources.images import catalogue


def draw(root, *names, kind="PNG"):
    """Writes images whose grey is 10 times their place among `names`."""
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (6, 4), 10 * number).save(root / name, kind)
    return root


def rows(source):
    names = source.metadata.get("class_names")
    return [
        (os.path.relpath(source.file_of(i), str(source)), names and names[row["label"]])
        for i, row in enumerate(source)
    ]


def messy(root):
    images = ["Dog/1.JPG", "Dog/deep/er/2.Png", "cat/10.jpeg", "cat/2.jfif", "cat/no_suffix"]
    draw(root, *images, "cat/._2.jfif", ".git/x.png", "__MACOSX/cat/1.png", "cat/2.jfif.part")
    for name in ("README", "labels.csv", "cat/Thumbs.db", "cat/10.xml"):
        (root / name).write_text("BM is how a bitmap starts")
    return [(name, name.split("/")[0]) for name in images]


def test_every_image_is_read_and_the_rest_is_counted(tmp_path):
    expected = messy(tmp_path / "pets")
    source = pickle.loads(pickle.dumps(tfinputs.open(tmp_path / "pets")))
    assert isinstance(source, ImageFolder) and rows(source) == expected
    assert source.metadata["class_names"] == ["Dog", "cat"]
    assert [row["image"] for row in source] == [
        (tmp_path / "pets" / name).read_bytes() for name, _ in expected
    ]
    assert source.storage_layout()["notes"] == [
        "Hidden files and folders passed over: 3.",
        "Files passed over as no images: 5, such as README, cat/10.xml, cat/2.jfif.part.",
    ]


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_bucket_reads_like_its_local_copy(bucket, scheme):
    expected = messy(bucket.folder / "pets/train")
    draw(bucket.folder / "pets/val", "cat/0.png")
    local, remote = ImageFolder(bucket.folder / "pets/train"), bucket.url("pets/train", scheme)
    source = pickle.loads(pickle.dumps(tfinputs.open(remote)))
    assert rows(source) == expected and list(source) == list(local)
    assert source.fingerprint() == local.fingerprint()
    assert source.storage_layout() == local.storage_layout()
    assert ImageFolder(bucket.url("pets/val", scheme))[0]["label"] == 1
    bucket.reset()
    ImageFolder(remote)
    assert bucket.counts()["requests"] <= 10  # 4 folders, and 2 for each of 3 odd names.
    draw(bucket.folder / "pets/train", "Dog/0.png", "Dog/1.JPG", kind="BMP")
    with pytest.raises(DataError, match="1.JPG changed"):
        source[0]


def test_a_config_trains_from_a_folder_and_a_state_follows_a_copy(tmp_path):
    draw(tmp_path / "pets", "a/0.png", "a/1.png", "b/2.png", "c/3.png")
    (tmp_path / "pets.toml").write_text(
        'version = 1\n[source]\ntype = "ImageFolder"\nfolder = "pets"\n'
        '[[ops]]\ntype = "DecodeImage"\nkey = "image"\n[input]\nbatch_size = 4\ntraining = true\n'
    )
    (batch,) = take(tfinputs.load_config(tmp_path / "pets.toml").numpy(), 1)
    pairs = zip(batch["image"][:, 0, 0, 0], batch["label"], strict=True)
    assert sorted(pairs) == [(0, 0), (10, 0), (20, 1), (30, 2)]

    def train(folder):
        steps = [ops.DecodeImage("image")]
        return InputFn(ImageFolder(folder), batch_size=2, training=True, ops=steps)

    state = train(tmp_path / "pets").state(3)
    copy = shutil.copytree(tmp_path / "pets", tmp_path / "copy", copy_function=shutil.copyfile)
    assert train(copy).resume(state).start_step == 3
    (copy / "a/1.png").rename(copy / "b/1.png")
    with pytest.raises(ConfigError):
        train(copy).resume(state)


def test_a_folder_of_images_alone_has_no_label(tmp_path):
    source = tfinputs.open(draw(tmp_path / "photos", "b.png", "a.png"))
    assert list(source.spec) == ["image"] and rows(source) == [("a.png", None), ("b.png", None)]


@pytest.mark.parametrize(
    "train, held_out",
    [
        ("train", "val"),
        ("Training", "Testing"),
        ("img_train2017", "img_val2017"),
        ("train", "test_hard"),
        ("trainImages", "testImages"),
        ("PetsTrain", "PetsTest"),
        ("train_256", "val"),
        ("train2017", "val2018"),
        ("train", "val/images"),
        ("train/images", "valid/images"),
        ("seg_train/seg_train", "seg_test/seg_test"),
    ],
)
def test_a_held_out_split_numbers_its_classes_as_training_does(tmp_path, train, held_out):
    draw(tmp_path / train, "ant/0.png", "bee/0.png", "cow/0.png")
    draw(tmp_path / held_out, "ant/0.png", "cow/0.png")
    assert [row["label"] for row in ImageFolder(tmp_path / held_out)] == [0, 2]
    draw(tmp_path / held_out, "Bee/0.png")
    with pytest.raises(DataError, match="'Bee' .* labels would disagree. Did you mean 'bee'"):
        ImageFolder(tmp_path / held_out)
    named = ImageFolder(tmp_path / held_out, class_names=["cow", "ant", "bee", "Bee"])
    assert [row["label"] for row in named] == [3, 1, 0]


def test_an_empty_class_folder_shifts_no_label_between_a_disk_and_a_bucket(bucket):
    train = draw(bucket.folder / "pets/train", "ant/0.png", "cow/0.png")
    val = draw(bucket.folder / "pets/val", "cow/0.png")
    (train / "zebu").mkdir()
    (val / "ant").mkdir()
    for split, labels in (("train", [0, 1]), ("val", [1])):
        for folder in (bucket.folder / "pets" / split, bucket.url(f"pets/{split}", "s3")):
            source = ImageFolder(folder)
            assert [row["label"] for row in source] == labels
            assert source.metadata["class_names"] == ["ant", "cow"]
    (train / "bee").mkdir()
    for folder in (train, val):
        with pytest.raises(DataError, match="train/bee holds no images.*'cow'.*class_names"):
            ImageFolder(folder)
    assert ImageFolder(val, class_names=["ant", "bee", "cow"])[0]["label"] == 2
    (train / "bee/.gitkeep").touch()  # Now the bucket has the folder too.
    for split in ("train", "val"):
        with pytest.raises(DataError, match="train/bee holds no images"):
            ImageFolder(bucket.url(f"pets/{split}", "s3"))


def test_another_datasets_training_split_gives_no_classes(tmp_path):
    draw(tmp_path / "pets_train", "ant/0.png", "bee/0.png")
    source = ImageFolder(draw(tmp_path / "farm_test", "bee/0.png", "cow/0.png"))
    assert source.metadata["class_names"] == ["bee", "cow"]


@pytest.mark.parametrize(
    "names, arguments, message",
    [
        (["train/a/0.png", "val/a/0.png"], {}, "splits.*pets/train'"),
        (["images/a/0.png", "images/b/0.png"], {}, "hold the classes.*pets/images'"),
        (["a/0.png", "1.png"], {}, "pets/1.png is in no class"),
        (["a/0.png", "b/0.png"], {"class_names": ["a"]}, "lacks 'b'"),
        (["a/0.png"], {"class_names": "a"}, "list of distinct names"),
        ([".a/0.png"], {}, "holds no images"),
        ([], {}, "does not exist"),
    ],
)
def test_a_folder_that_would_give_wrong_labels_is_refused(tmp_path, names, arguments, message):
    with pytest.raises(tfinputs.Error, match=message):
        ImageFolder(draw(tmp_path / "pets", *names), **arguments)


def test_a_train_may_be_a_class_and_pictures_do_not_hide_other_data(tmp_path):
    draw(tmp_path, "things/train/0.png", "things/test_tube/0.png", "data/0.png", "data/1.png")
    assert ImageFolder(tmp_path / "things").metadata["class_names"] == ["test_tube", "train"]
    shutil.copy(
        os.path.join(os.path.dirname(__file__), "../stored/data/table.npy"), tmp_path / "data"
    )
    assert isinstance(tfinputs.open(tmp_path / "data"), tfinputs.Arrays)


def test_the_listing_is_kept_and_is_never_stale(tmp_path, monkeypatch):
    root = draw(tmp_path / "pets", "a/0.png", "a/deep/1.png", "b/2.png")
    (root / "b/download").touch()
    walks, walk = [], catalogue.walk
    monkeypatch.setattr(catalogue, "walk", lambda root: walks.append(root) or walk(root))

    def opened():
        walks.clear()
        return len(ImageFolder(root)), len(walks)

    monkeypatch.setattr(catalogue, "_SETTLED_NS", 10**12)
    assert [opened(), opened()] == [(3, 1), (3, 1)]  # It has only just been written.
    monkeypatch.setattr(catalogue, "_SETTLED_NS", 0)
    for folder in (root, *root.rglob("*")):
        os.utime(folder, (0, 0))  # So that each change below moves a time, however coarse.
    assert [opened(), opened()] == [(3, 1), (3, 0)]
    draw(root, "a/deep/3.png")
    assert [opened(), opened()] == [(4, 1), (4, 0)]
    draw(root, "b/download")
    assert opened() == (5, 1)
    shutil.rmtree(root / "a")
    assert opened() == (2, 1)
    before = ImageFolder(root).cache_identity()
    Image.new("L", (60, 40)).save(root / "b/2.png")
    assert ImageFolder(root).cache_identity() != before

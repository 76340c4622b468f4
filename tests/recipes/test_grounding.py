import argparse
import collections
import dataclasses
import os
import pickle
import shutil

import h5py
import numpy as np
import pytest
import tensorflow as tf

import tfinputs
from tests.helpers import ROOT, global_batches, joined
from tests.recipes.grounding_files import PAIRS, TOK2IDX, features_of, replace, write
from tfinputs.recipes.grounding import DataLoader, PhraseRegions


def loader(folder, split="train", train_phrases=None, **args):
    args = {"datadir": str(folder), "batch_size": 2, "max_boxes": 8, **args}
    return DataLoader(argparse.Namespace(**args), 4, split, TOK2IDX, train_phrases)


def visits(data, image=0, count=2000):
    """Returns one image as many different seeds draw it."""
    no_regions = tfinputs.Arrays({"regions": np.zeros(len(data))})  # They take most of the time.
    return data.source.over(no_regions).read(np.full(count, image), np.arange(count))


def shares(data, batch):
    """Returns how often each phrase is in a row."""
    seen = collections.Counter(batch["phrase_indices"][batch["phrase_mask"]].tolist())
    return {data.phrases[i]: count / len(batch["labels"]) for i, count in seen.items()}


def test_evaluation_batches_worked_by_hand(tmp_path):
    write(tmp_path, split="val")
    val = loader(tmp_path, "val", max_boxes=6, max_tokens=3, max_phrases=1, use_augmented=True)
    assert (val.im_ids, len(val), val.num_batches()) == (["10", "2_b", "4"], 3, 2)

    feed, labels, num_phrases = val.get_batch(0)
    assert num_phrases == [2, 1]
    assert feed["phrases"].tolist() == [[[1, 2, 3], [5, 0, 0]], [[6, 2, 4], [0, 0, 0]]]
    assert labels.tolist() == [
        [[1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 0, 0]],
        [[1, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0]],
    ]
    regions = np.zeros((2, 6, 4))
    regions[0], regions[1, :4] = features_of("10", 6, 4), features_of("2_b", 4, 4)
    np.testing.assert_array_equal(feed["regions"], regions)
    assert feed["labels"] is labels
    assert feed["region_mask"].sum(axis=1).tolist() == [6, 4]
    assert feed["phrase_mask"].tolist() == [[True, True], [True, False]]
    assert feed["phrase_count"] == np.float32(3.000001)
    assert (feed["phrases_per_image"], feed["boxes_per_image"], feed["train_phase"]) == (
        2,
        6,
        False,
    )
    dtypes = [feed[name].dtype for name in ("regions", "phrases", "labels", "phrase_count")]
    assert dtypes == [np.float32, np.int32, np.float32, np.float32]

    feed, labels, num_phrases = val.get_batch(1)
    assert num_phrases == [1]
    assert labels.tolist() == [[[0, 1, 0, 0, 0, 0]], [[0, 0, 0, 0, 0, 0]]]
    assert feed["image_mask"].tolist() == [True, False]
    assert feed["image_index"].tolist() == [2, -1]
    assert feed["phrase_mask"].tolist() == [[True], [False]]  # Real, though no word is known.
    assert not feed["phrases"].any()
    assert not feed["regions"][1].any()


def test_fixed_shapes_and_placeholders(tmp_path):
    write(tmp_path)
    train = loader(tmp_path, fixed_shapes=True)
    assert [train.get_batch(i)[1].shape for i in range(2)] == [(2, 2, 8)] * 2
    plh = {"regions": "R", "labels": "L", "train_phase": "T", "dropout": "D"}
    feed, labels, _ = train.get_batch(0, plh)
    assert sorted(feed) == ["L", "R", "T"]
    assert feed["L"] is labels
    assert feed["T"] is True
    with pytest.raises(tfinputs.ConfigError, match="Did you mean 'region'"):
        train.get_batch(0, {"region": "R"})


def test_defaults_and_the_dataset_folder(tmp_path, monkeypatch):
    (tmp_path / "data" / "flickr").mkdir(parents=True)
    write(tmp_path / "data" / "flickr")
    monkeypatch.chdir(tmp_path)
    train = DataLoader(argparse.Namespace(datadir="data", dataset="flickr"), 5, "train", TOK2IDX)
    assert train.get_batch(0)[0]["regions"].shape == (6, 300, 5)


def test_token_tables_and_phrase_batches(tmp_path):
    write(tmp_path)
    train = loader(tmp_path)
    assert train.token_dict["A+Red+dog"] == [1, 2, 3]
    assert train.token_dict["a+big+fluffy+red+cat"] == [1, 6, 2, 4]
    assert (train.max_length, train.max_phrases, train.num_batches_phrases()) == (4, 2, 3)
    train.set_max_length(5)
    ids, count, phrases = train.get_phrase_batch(0)
    assert ids.dtype == np.int32
    assert ids.tolist() == [[[1, 2, 3, 0, 0], [5, 0, 0, 0, 0]]]
    assert (count, phrases) == (2, ["A+Red+dog", "ball"])
    assert train.get_batch(0)[0]["phrases"].shape == (2, 2, 5)
    with pytest.raises(tfinputs.ConfigError, match="at least 4"):
        train.set_max_length(3)

    write(tmp_path, PAIRS[:5])
    ids, count, phrases = loader(tmp_path).get_phrase_batch(2)
    assert (ids.tolist(), count, phrases) == ([[[7, 0, 0, 0], [0, 0, 0, 0]]], 1, ["hat"])


@pytest.mark.parametrize("option", ["use_augmented", "ifs"])
def test_augmented_pairs_serve_only_in_training_and_on_request(tmp_path, option):
    write(tmp_path)
    write(tmp_path, split="test")
    assert loader(tmp_path, batch_size=4).get_batch(0)[2] == [2, 1, 1]
    assert loader(tmp_path, batch_size=4, **{option: True}).get_batch(0)[2] == [3, 1, 1, 1]
    assert loader(tmp_path, "test", batch_size=4, **{option: True}).get_batch(0)[2] == [2, 1, 1]


def test_an_images_pairs_need_not_be_adjacent(tmp_path):
    write(tmp_path, [PAIRS[0], PAIRS[3], PAIRS[1]])
    assert loader(tmp_path).get_batch(0)[0]["phrase_indices"].tolist() == [[0, 2], [1, -1]]


def test_negatives_are_counted_for_each_phrase_and_drawn_evenly(tmp_path):
    write(tmp_path)
    dog, ball = visits(loader(tmp_path))["labels"].transpose(1, 0, 2)
    assert (dog == [1, 1, 0, -1, -1, -1, -1, 0]).all()  # Two positives; just four lie below 0.3.
    assert (ball[:, 3] == 1).all()
    assert ((ball == -1).sum(axis=1) == 2).all()
    np.testing.assert_allclose(np.delete(ball, 3, axis=1).mean(axis=0), -2 / 7, atol=0.04)


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({"neg_to_pos_ratio": 0}, [1, 0, 0, 0]),
        ({"neg_to_pos_ratio": 1.5}, [1, 0, 0, -1]),
        ({"neg_to_pos_ratio": 2}, [1, -1, 0, -1]),  # Too few below 0.3, so those below 0.4.
        ({"neg_to_pos_ratio": 50}, [1, -1, 0, -1]),
        ({"train_success_thresh": 0.3}, [1, 1, 1, -1]),  # A positive is never a negative.
        ({"train_success_thresh": 0.9}, [0, 0, 0, 0]),
        ({"max_boxes": 3}, [1, -1, 0]),
    ],
)
def test_negatives_at_the_edges(tmp_path, args, expected):
    write(tmp_path)
    labels = visits(loader(tmp_path, **args), image=1, count=50)["labels"][:, 0]
    assert (labels[:, :4] == expected).all()
    assert not labels[:, 4:].any()


def counted(*groups):
    """Returns pairs from (image, phrase, is_gt, how many)."""
    return [
        (image, phrase, str(instance), is_gt, [0.9, 0.1])
        for image, phrase, is_gt, count in groups
        for instance in range(count)
    ]


def test_subsampling_is_even_and_without_replacement(tmp_path):
    words = ["dog", "cat", "ball", "hat"]
    write(tmp_path, [("i", word, "0", "1", np.eye(4)[i]) for i, word in enumerate(words)])
    train = loader(tmp_path, max_phrases=3)
    batch = visits(train)
    assert all(len(set(row)) == 3 for row in batch["phrase_indices"].tolist())
    assert shares(train, batch) == pytest.approx(dict.fromkeys(words, 0.75), abs=0.04)
    np.testing.assert_array_equal(batch["labels"].argmax(axis=2), batch["phrase_indices"])
    np.testing.assert_array_equal(
        batch["phrases"][..., 0], np.array([3, 4, 5, 7])[batch["phrase_indices"]]
    )


@pytest.mark.parametrize(
    ("dogs", "cats", "hats", "room", "expected"),
    [
        # Weights 1 - c/6 are 5/6, 4/6 and 3/6, which sum to 2.
        (1, 2, 3, 1, [5 / 12, 4 / 12, 3 / 12]),
        # Two draws leave out the dog with probability 4/12 * 3/8 + 3/12 * 4/9, and so on.
        (1, 2, 3, 2, [1 - 17 / 72, 1 - 5 / 28 - 5 / 36, 1 - 5 / 21 - 5 / 24]),
        (0, 0, 0, 1, [1 / 3, 1 / 3, 1 / 3]),
        (0, 0, 4, 1, [1 / 2, 1 / 2, 0]),
        (0, 0, 4, 3, [1, 1, 1]),
    ],
)
def test_inverse_frequency_sampling(tmp_path, dogs, cats, hats, room, expected):
    words = {"dog": dogs, "cat": cats, "hat": hats}
    pairs = counted(
        ("i", "ball", "1", 1),
        *(("i", word, "0", 1) for word in words),
        *(("j", word, "1", count) for word, count in words.items()),
    )
    write(tmp_path, pairs)
    train = loader(tmp_path, ifs=True, max_phrases=1 + room)
    seen = shares(train, visits(train, count=8000))
    assert seen["ball"] == 1
    assert [seen.get(word, 0) for word in words] == pytest.approx(expected, abs=0.02)


def test_inverse_frequency_sampling_with_too_many_annotated_pairs(tmp_path):
    write(tmp_path)
    train = loader(tmp_path, ifs=True, max_phrases=1)
    assert shares(train, visits(train)) == pytest.approx({"A+Red+dog": 0.5, "ball": 0.5}, abs=0.04)


def test_shuffle_gives_seeded_epochs_of_every_image(tmp_path):
    write(tmp_path, [(str(i), *PAIRS[1][1:]) for i in range(11)])

    def epochs(seed):
        train = loader(tmp_path, batch_size=4, seed=seed)
        for _ in range(2):
            train.shuffle()
            feeds = [train.get_batch(i)[0] for i in range(train.num_batches())]
            yield {name: joined([f[name] for f in feeds]) for name in ("image_index", "labels")}

    first, second = epochs(0)
    assert sorted(first["image_index"]) == sorted(second["image_index"]) == list(range(-1, 11))
    assert (first["image_index"] != second["image_index"]).any()
    by_image = [epoch["labels"][np.argsort(epoch["image_index"])] for epoch in (first, second)]
    assert (by_image[0] != by_image[1]).any()
    np.testing.assert_equal(list(epochs(0)), [first, second])
    assert (next(epochs(1))["image_index"] != first["image_index"]).any()


VALIDATION = [
    ("a", "dog", "1", "1", [0.9, 0.0, 0.0, 0.0]),
    ("a", "hat", "2", "1", [0.5, 0.0, 0.0, 0.0]),
    ("a", "cat", "3", "1", [0.0, 0.0, 0.0, 0.7]),
    ("a", "big", "4", "1", [0.0, 0.9, 0.0, 0.0]),  # Not a training phrase.
    ("a", "red", "5", "0", [0.0, 0.0, 0.9, 0.0]),  # Augmented.
    ("b", "cat", "6", "1", [0.8, 0.0]),
    ("b", "ball", "7", "1", [0.0, 0.8]),
    ("c", "dog", "8", "1", [0.4]),  # No positive region.
]


@pytest.fixture
def with_validation(tmp_path):
    write(
        tmp_path, counted(*(("i", word, "1", 1) for word in ("dog", "cat", "ball", "hat", "red")))
    )
    write(tmp_path, VALIDATION, "val")
    return tmp_path


def test_confusion_table_worked_by_hand(with_validation):
    offered = []

    def score(regions, phrases):
        """Cats prefer the early regions, and everything else the late ones."""
        offered.append(regions[:, 0].tolist())
        assert (regions.dtype, regions.shape[1], phrases.dtype) == (np.float32, 4, np.int32)
        return np.where(phrases[:, :1] == TOK2IDX["cat"], -1, 1) * regions[:, 0]

    train = loader(with_validation, npa=True)
    train.update_confusion_table(loader(with_validation, "val", batch_size=1), score)
    assert offered == [[97000, 97030, 98000, 98010]]
    assert train.confusion_table == {
        "dog": ["ball", "cat"],  # Not the hat, whose region is a dog too; the cat only once.
        "cat": ["dog", "hat", "ball"],
        "ball": ["cat", "dog", "hat"],
        "hat": ["ball", "cat"],
        "red": ["ball", "cat", "dog", "hat"],
    }

    train = loader(with_validation, npa=True, num_confusion_phrases=1)
    train.update_confusion_table(loader(with_validation, "val", [b"cat", "hat"]), score)
    assert [train.confusion_table[word] for word in ("dog", "cat")] == [["cat"], ["hat"]]


def test_confusion_table_equals_a_plain_search_on_many_regions(tmp_path):
    rng = np.random.default_rng(0)
    words = [f"dog+{i}" for i in range(260)]
    write(tmp_path, counted(*(("i", word, "1", 1) for word in words)))
    pairs = [
        (str(image), words[word], "0", "1", (rng.random(60) < 0.5) * 0.9)
        for image in range(25)
        for word in rng.choice(12, 3, replace=False)
    ]
    write(tmp_path, pairs, "val")
    truth = collections.defaultdict(list)
    for image, word, _, _, iou in pairs:
        for region in np.flatnonzero(iou):
            truth[int(image), region].append(word)
    assert len(truth) > 1024

    def value(key):
        return features_of(str(key[0]), 60)[key[1], 0] % 970  # With ties.

    train = loader(tmp_path, npa=True, num_confusion_phrases=9)
    train.update_confusion_table(
        loader(tmp_path, "val"), lambda regions, ids: np.tile(regions[:, 0] % 970, (len(ids), 1))
    )
    ranked = [truth[key] for key in sorted(truth, key=lambda key: (-value(key), key))]
    for word in words:
        others = [other for described in ranked if word not in described for other in described]
        assert train.confusion_table[word] == list(dict.fromkeys(others))[:9]


def test_hard_negative_phrases(tmp_path):
    words = ["dog", "cat", "ball", "hat", "red"]
    pairs = [("i", word, "0", "1", np.eye(8)[i]) for i, word in enumerate(words)]
    write(tmp_path, [*pairs, ("j", "dog", "0", "1", [0, 0.9]), ("k", "big", "0", "1", [0.9])])
    train = loader(tmp_path, npa=True, batch_size=1)
    train.confusion_table = {"dog": ["big", "hat"], **{word: ["big"] for word in words[1:]}}
    assert [train.get_batch(i)[0]["phrases_per_image"] for i in range(3)] == [7, 2, 2]
    assert train.get_batch(0)[2] == [5]

    full = visits(train, 0)
    assert full["phrase_mask"].all()
    np.testing.assert_array_equal(full["labels"][:, 5:], -np.eye(8)[full["phrase_indices"][:, :2]])
    assert set(full["phrase_indices"][:, 0]) == set(range(5))  # Every phrase has its turn.

    lone = visits(train, 1)
    assert (lone["phrase_mask"] == [True, True] + [False] * 5).all()
    assert (lone["labels"][:, 1] == [0, -1, 0, 0, 0, 0, 0, 0]).all()
    assert set(lone["phrases"][:, 1, 0]) == {6, 7}
    assert lone["phrases"][:, 1, 0].mean() == pytest.approx(6.5, abs=0.04)
    assert visits(train, 2)["phrase_mask"].sum(axis=1).max() == 1  # It has no entries.

    train.confusion_table = None
    assert train.get_batch(0)[1].shape == (1, 5, 8)


def test_a_partition_keeps_an_image_and_its_own_phrases_on_one_side(tmp_path):
    words = ["dog", "cat", "ball", "hat"]
    write(tmp_path, [(f"im{i}", word, "0", "1", [0.9]) for i, word in enumerate(words)])
    train = loader(tmp_path, npa=True)
    train.confusion_table = dict.fromkeys(words, words)
    twice = tfinputs.Mixture([train.source, train.source])
    for source in (train.source, twice):
        for side in source.partition(0.5):
            phrases = side.read(np.arange(100) % len(side), np.arange(100))["phrase_indices"]
            assert set(phrases[:, 0]) == set(phrases[:, 1])
            assert len(set(phrases[:, 0])) == 2


@pytest.mark.parametrize("name", ["4", "10_ball_2"])
def test_an_unfinished_file_is_refused(tmp_path, name):
    with h5py.File(write(tmp_path), "r+") as file:
        shape = file.pop(name).shape
        file.create_dataset(name, shape, "f4")
        with pytest.raises(tfinputs.DataError, match="open for writing"):
            loader(tmp_path)
    with pytest.raises(tfinputs.DataError, match=f"'{name}'.*never written"):
        loader(tmp_path)


def test_mixed_phrases_need_the_same_word_ids(tmp_path):
    write(tmp_path)
    shifted = {word: number + 1 for word, number in TOK2IDX.items()}
    sources = [PhraseRegions(tmp_path, tok2idx=ids, region_dim=4) for ids in (TOK2IDX, shifted)]
    with pytest.raises(tfinputs.ConfigError, match="'phrases' by different vocabularies"):
        tfinputs.Mixture(sources)


def test_mistakes_with_hard_negatives(with_validation):
    train, val = loader(with_validation, npa=True), loader(with_validation, "val")
    with pytest.raises(tfinputs.ConfigError, match=r"shape \(4, 5\).*\(5, 4\)"):
        train.update_confusion_table(val, lambda regions, phrases: np.zeros((4, 5)))
    with pytest.raises(tfinputs.ConfigError, match="NaN"):
        train.update_confusion_table(val, lambda regions, phrases: np.full((5, 4), np.nan))
    with pytest.raises(tfinputs.ConfigError, match="'val' loader"):
        train.update_confusion_table(train, np.dot)
    with pytest.raises(tfinputs.DataError, match="nothing to confuse"):
        train.update_confusion_table(loader(with_validation, "val", ["red"]), np.dot)
    with pytest.raises(tfinputs.ConfigError, match="phrase 'wolf'"):
        train.confusion_table = {"dog": ["wolf"]}
    with pytest.raises(tfinputs.ConfigError, match="args.npa"):
        loader(with_validation).confusion_table = {}


@pytest.mark.parametrize(
    "layout",
    [
        {"dtype": "f2"},
        {"dtype": "f8"},
        {"dtype": ">f4"},
        {"dtype": "i4"},
        {"compression": "gzip"},
        {"file": {"userblock_size": 512, "libver": "latest"}},
        {"strings": h5py.string_dtype()},
    ],
    ids=str,
)
@pytest.mark.parametrize("region_dim", [4, 5])
def test_every_layout_reads_as_h5py_does(tmp_path, layout, region_dim):
    path = write(tmp_path, [("1", "dog+é/x", *PAIRS[0][2:])], "test", **layout)
    row = PhraseRegions(tmp_path, split="test", tok2idx=TOK2IDX, region_dim=region_dim)[0]
    with h5py.File(path) as file:
        np.testing.assert_array_equal(row["regions"][:8], file["1"][:, :region_dim])
    assert np.flatnonzero(row["labels"]).tolist() == [0, 1, 2]


def test_wide_float64_regions_are_converted_in_pieces(tmp_path):
    stored = np.random.default_rng(0).random((70, 2053))
    replace(write(tmp_path, [("1", "dog", "0", "1", np.zeros(70))]), "1", stored)
    regions = PhraseRegions(tmp_path, tok2idx=TOK2IDX, max_boxes=65)[0]["regions"]
    np.testing.assert_array_equal(regions, stored[:65, :2048].astype(np.float32))


@pytest.mark.parametrize("count", [300, 1090])  # One system call takes 512 rows.
def test_unwanted_columns_are_dropped_by_the_kernel_where_it_can(tmp_path, monkeypatch, count):
    stored = np.random.default_rng(0).random((1100, 9), np.float32)
    replace(write(tmp_path, [("1", "dog", "0", "1", np.zeros(1100))]), "1", stored)
    source = PhraseRegions(tmp_path, tok2idx=TOK2IDX, max_boxes=count, region_dim=4)
    buffers, read = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *given: buffers.append(len(given[1])) or read(*given))
    np.testing.assert_array_equal(source[0]["regions"], stored[:count, :4])
    assert (2 * count in buffers) == (count == 300)


@pytest.mark.parametrize("empty", [np.zeros((0, 5)), []])
def test_an_image_with_no_boxes_is_all_padding(tmp_path, caplog, empty):
    replace(write(tmp_path, [("bare", "dog", "0", "1", []), PAIRS[0]]), "bare", empty)
    feed, labels, counts = loader(tmp_path).get_batch(0)
    assert "1 of 2 images have no boxes, first 'bare'" in caplog.text
    assert counts == [1, 1]
    assert not (labels[0].any() or feed["regions"][0].any() or feed["region_mask"][0].any())
    assert labels[1].any()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("10_ball_2", None, "no dataset '10_ball_2', the overlaps"),
        ("2_b", None, "no dataset '2_b', the regions"),
        ("pairs", None, "no dataset 'pairs'"),
        ("phrases", [b"A+Red+dog"], "Row 1 of 'pairs'.*'10' the phrase 'ball'"),
        ("phrases", np.array([], "S1"), "'phrases' in .* is empty"),
        ("phrases", [1, 2], "must be byte strings"),
        ("pairs", [[b"10", b"ball", b"2"]], r"shape \(1, 3\)"),
        ("pairs", [[b"10", b"ball", b"2", b"maybe"]], "Row 0 .* is_gt 'maybe'"),
        ("pairs", [[b"10", b"ball", b"2", b"0"]], "All pairs .* are augmented"),
        ("10_ball_2", np.zeros(8), r"'10_ball_2'.* must be \(12,\)"),
        ("10_ball_2", [5.0, 5, 90, 90] + [0] * 8, "'10_ball_2'.* region 0 the overlap 5.0"),
        ("10_ball_2", [b"x"] * 12, "'10_ball_2'.* not numbers"),
        ("4", np.zeros(3), r"image '4'.* shape \(3,\)"),
        ("4", np.zeros((3, 2)), "image '4'.* has 2 features.*region_dim is 4"),
        ("4", h5py.ExternalLink("val_features.h5", "4"), "'4'.* stored in another file"),
    ],
)
def test_a_bad_entry_is_named_on_opening(tmp_path, name, value, message):
    write(tmp_path, split="val")
    replace(write(tmp_path), name, value)
    with pytest.raises(tfinputs.DataError, match=message):
        loader(tmp_path)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"max_box": 3}, "Did you mean 'max_boxes'"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"max_tokens": 0}, "max_tokens is 0"),
        ({"neg_to_pos_ratio": -1}, "neg_to_pos_ratio is -1"),
        ({"train_success_thresh": 60}, "train_success_thresh is 60"),
        ({"use_augmented": "0"}, "use_augmented is '0'"),
    ],
)
def test_bad_settings(tmp_path, args, message):
    with pytest.raises(tfinputs.ConfigError, match=message):
        DataLoader({"datadir": tmp_path, **args}, 4, "train", TOK2IDX)


def test_bad_files_vocabularies_and_batch_numbers(tmp_path):
    path = write(tmp_path)
    for tok2idx, message in [({b"dog": 1}, "No word"), ({"dog": 0}, "the id 0"), (None, "Give")]:
        with pytest.raises(tfinputs.ConfigError, match=message):
            PhraseRegions(tmp_path, tok2idx=tok2idx, region_dim=4)
    for get in (loader(tmp_path).get_batch, loader(tmp_path).get_phrase_batch):
        with pytest.raises(tfinputs.ConfigError, match="batch_id is 3"):
            get(3)
    with pytest.raises(tfinputs.ConfigError, match="Did you mean 'val'"):
        loader(tmp_path, "valid")
    with pytest.raises(tfinputs.DataError, match="val_features.h5 does not exist"):
        loader(tmp_path, "val")
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(tfinputs.DamageError, match="train_features.h5 is truncated"):
        loader(tmp_path)


def test_the_cache_is_used_is_no_pickle_and_notices_changes(tmp_path, monkeypatch):
    resources = tfinputs.Resources(cache_dir=tmp_path / "cache")
    path = write(tmp_path, split="val")

    def ball(**args):
        return loader(tmp_path, "val", resources=resources, **args).get_batch(0)[1][0, 1].tolist()

    assert ball() == [0, 0, 0, 1, 0, 0, 0, 0]
    (entry,) = (p for p in (tmp_path / "cache" / "grounding-index-v2").iterdir() if not p.suffix)
    assert entry.read_bytes().startswith(b"PK")
    with monkeypatch.context() as patch:
        for module, name in [(h5py, "File"), (pickle, "load"), (pickle, "loads")]:
            patch.delattr(module, name)
        assert ball() == [0, 0, 0, 1, 0, 0, 0, 0]
    entry.write_bytes(entry.read_bytes()[:100])
    assert ball() == [0, 0, 0, 1, 0, 0, 0, 0]
    assert ball(test_success_thresh=0.2) == [0, 0, 1, 1, 0, 0, 0, 0]

    before = path.stat()
    with h5py.File(path, "r+") as file:
        file["10_ball_2"][0] = 0.9
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert ball() == [1, 0, 0, 1, 0, 0, 0, 0]


@pytest.mark.parametrize("layout", [{}, {"compression": "gzip"}], ids=str)
def test_a_file_that_changes_or_vanishes_under_a_job_is_an_error(tmp_path, layout):
    path = write(tmp_path, **layout)
    train = loader(tmp_path)
    write(tmp_path, PAIRS[:2], **layout)
    with pytest.raises(tfinputs.DataError, match="changed while it was being read"):
        train.get_batch(0)
    path.unlink()
    with pytest.raises(tfinputs.DataError, match="Cannot read|changed while"):
        train.get_batch(0)


@pytest.fixture
def busy(tmp_path):
    """A training loader in which every kind of draw happens."""
    write(tmp_path)
    train = loader(tmp_path, batch_size=4, ifs=True, npa=True, max_phrases=1, seed=3)
    train.confusion_table = {"ball": ["hat", "dog"], "hat": ["ball"]}
    return train


def test_a_row_depends_on_its_seed_alone_and_survives_a_pickle(busy):
    indices, seeds = np.array([0, 1, 0, 3, 0, 2, 0]), np.arange(7)
    copy = pickle.loads(pickle.dumps(busy)).source
    rows = [copy.read(indices[i : i + 1], seeds[i : i + 1]) for i in range(7)]
    np.testing.assert_equal(joined(rows), busy.source.read(indices, seeds))


def test_input_fn_is_static_shards_and_resumes(busy):
    train = busy.input_fn(tpu=True)
    features, labels = train().element_spec
    assert (features["regions"].shape, features["phrases"].shape) == ((4, 8, 4), (4, 2, 4))
    assert labels.shape == (4, 2, 8)
    whole = global_batches(train, steps=5)
    assert sorted(whole[0][0]["image_index"]) == [0, 1, 2, 3]
    resumed = dataclasses.replace(train, start_step=2)
    np.testing.assert_equal(global_batches(resumed, hosts=2, steps=3), whole[2:])


def test_evaluation_input_fn_marks_images_and_agrees_with_get_batch(tmp_path):
    write(tmp_path, split="val")
    val = loader(tmp_path, "val", batch_size=4)
    ((features, labels),) = global_batches(val.input_fn(), hosts=2)
    assert features.pop("_mask").tolist() == [True, True, True, False]
    feed = val.get_batch(0)[0]
    for name, values in {**features, "labels": labels}.items():
        np.testing.assert_array_equal(values[:3], feed[name][:3])


def test_the_fingerprint_follows_data_and_settings_but_not_the_folder(tmp_path):
    path = write(tmp_path)
    (tmp_path / "moved").mkdir()
    shutil.copy(path, tmp_path / "moved")
    first = loader(tmp_path).source.fingerprint()
    assert loader(tmp_path / "moved").source.fingerprint() == first
    assert loader(tmp_path, neg_to_pos_ratio=3).source.fingerprint() != first
    assert loader(tmp_path, train_success_thresh=0.5).source.fingerprint() != first
    replace(path, "4", np.ones((3, 5), np.float32))
    assert loader(tmp_path).source.fingerprint() != first


def test_the_config_runs(tmp_path):
    write(tmp_path)
    (tmp_path / "words.txt").write_text("dog 1 2\nball 3 4\n")
    overrides = [
        f"source.datadir={tmp_path}",
        f"source.embeddings={tmp_path / 'words.txt'}",
        "source.embedding_length=2",
        "source.region_dim=4",
    ]
    train = tfinputs.load_config(ROOT / "configs" / "grounding.toml", overrides=overrides)
    features, labels = next(train.numpy())
    assert (features["phrases"].shape, labels.shape) == ((6, 2, 10), (6, 2, 300))
    assert np.unique(features["phrases"]).tolist() == [0, 1, 2]


@pytest.mark.slow
def test_the_example_learns(tmp_path):
    from examples import grounding

    losses, accuracy = grounding.train(grounding.write_scenes(tmp_path))
    assert losses[-1] < losses[0] / 2
    assert accuracy > 0.8


@pytest.mark.parametrize("augmented", [False, True])
def test_the_originals_attributes(tmp_path, augmented):
    write(tmp_path)
    data = loader(tmp_path, use_augmented=augmented, batch_size=1)
    assert (data.split, data.is_train, data.args.max_boxes) == ("train", True, 8)
    assert (data.success_thresh, data.region_feature_dim, data.neg_to_pos_ratio) == (0.6, 4, 2)
    assert data.pairs.tolist() == [list(pair[:4]) for pair in PAIRS]
    assert data.data["_".join(data.pairs[1, :3])][3] == 0.7
    data = pickle.loads(pickle.dumps(data))
    more = {"10": [0, 1, 2], "3": [4]} if augmented else {}
    assert data.im2pairs == {"10": [0, 1], "2_b": [3], "4": [5], **more}
    assert data.im2numgt == {"10": 2, "2_b": 1, "4": 1, **({"3": 0} if augmented else {})}
    data.pair_index = list(data.pair_index)[::-1]
    assert data.get_batch(0)[1].tolist() == [[[0] * 8]]  # The image "4", whose best IoU is 0.55.
    data.success_thresh, data.neg_to_pos_ratio = 0.5, 0
    assert data.get_batch(0)[1].tolist() == [[[0, 1] + [0] * 6]]


def test_the_originals_update_runs_the_model_in_its_session(with_validation):
    train, val = loader(with_validation, npa=True, max_phrases=2), loader(with_validation, "val")
    train.update_confusion_table(val, lambda regions, ids: np.outer(ids[:, 0] - 3.5, regions[:, 0]))
    expected, train.confusion_table = dict(train.confusion_table), None
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        types = {"regions": "float32", "phrases": "int32", "boxes_per_image": "int32"}
        plh = {name: tf.compat.v1.placeholder(dtype) for name, dtype in types.items()}
        regions = tf.reshape(plh["regions"], [-1, 1, plh["boxes_per_image"], 4])[..., 0]
        scores = (tf.cast(plh["phrases"][..., :1], "float32") - 3.5) * regions
        train.update_confusion_table([None, None, None, scores], val, plh, session)
    assert train.confusion_table == expected and expected["dog"] != expected["ball"]

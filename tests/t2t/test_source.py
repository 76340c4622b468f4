import dataclasses
import json
import pickle

import numpy as np
import pytest
import tensorflow as tf

import tfinputs
from tests.helpers import corpus, real_rows, take
from tests.t2t import made
from tfinputs.sources.t2t.source import recognises

WMT = "translate_ende_wmt32k"
WAYS = pytest.mark.parametrize("read", ["indexed", "streamed"])


def listed(source):
    return [{name: value.tolist() for name, value in example.items()} for example in source]


@pytest.fixture
def pairs(tmp_path):
    records = [made.pair(i, 2 + i, 6 - i) for i in range(5)]
    made.write(tmp_path, "toy", "train", records[:2], [], records[2:])
    made.write(tmp_path, "toy", "dev", records[:1])
    return records


@pytest.mark.parametrize("split", ["train", "dev"])
def test_real_shards_equal_tensorflows_read_and_encode_back(split):
    folder = corpus(f"t2t/{WMT}")
    source = tfinputs.T2T(WMT, data_dir=folder, split=split)
    records = tf.data.TFRecordDataset(str(folder / f"{WMT}-{split}-00000-of-00001"))
    parsed = [tf.train.Example.FromString(r).features.feature for r in records.as_numpy_iterator()]
    expected = [{name: list(f[name].int64_list.value) for name in f} for f in parsed]
    assert listed(source) == expected
    assert len(expected) == 10
    assert source.metadata["n_classes"] == {"inputs": 33288, "targets": 33288}
    for name, subwords in source.metadata["vocabularies"].items():
        for example in expected:
            assert [*subwords.encode(subwords.decode(example[name])), 1] == example[name]


@WAYS
@pytest.mark.parametrize(
    ("suffix", "inputs", "targets"),
    [
        ("", "inputs", "targets"),
        ("_rev", "targets", "inputs"),
        ("_copy", "inputs", "inputs"),
        ("_copy_rev", "targets", "targets"),
    ],
)
def test_rev_swaps_and_copy_repeats(tmp_path, pairs, read, suffix, inputs, targets):
    source = pickle.loads(pickle.dumps(tfinputs.T2T(f"toy{suffix}", data_dir=tmp_path)))
    rows = real_rows(tfinputs.InputFn(source, batch_size=6, training=False, read=read))
    for name, stored in (("inputs", inputs), ("targets", targets)):
        got = [row[:n].tolist() for row, n in zip(rows[name], rows[f"_length_{name}"], strict=True)]
        assert got == [record[stored] for record in pairs]


def test_a_reversed_problem_is_other_data_to_caches_and_resume_states(tmp_path, pairs):
    plain, reverse = (tfinputs.T2T(name, data_dir=tmp_path) for name in ("toy", "toy_rev"))
    assert plain.fingerprint() != reverse.fingerprint()
    for source, longest in ((plain, 6), (reverse, 6)):
        packed = source.select([0, 1]).pack({"inputs": 2 * longest})
        assert np.count_nonzero(packed[0]["inputs"]) == (5 if source is plain else 11)


def test_text_is_variable_even_if_all_lengths_agree(tmp_path):
    made.write(tmp_path, "lm", "train", [{"targets": [0, 1, 0]}] * 4)
    source = tfinputs.T2T("lm", data_dir=tmp_path)
    assert source.spec == {"targets": tfinputs.Feature((None,), np.int64)}
    assert listed(source) == [{"targets": [0, 1, 0]}] * 4
    assert source.metadata["vocabularies"] == {}
    with pytest.raises(tfinputs.ConfigError, match="has no inputs"):
        tfinputs.T2T("lm_rev", data_dir=tmp_path)


def test_a_class_is_one_label_and_has_no_vocabulary(tmp_path):
    made.write(tmp_path, "mood", "train", [{"inputs": [2, 1], "targets": [i]} for i in (1, 0)])
    (tmp_path / "vocab.mood.tokens").write_text("<pad>\n<EOS>\nglad\n")
    source = tfinputs.T2T("mood", data_dir=tmp_path)
    assert source.spec["targets"] == tfinputs.Feature((1,), np.int64)
    assert list(source.metadata["vocabularies"]) == ["inputs"]
    assert list(tfinputs.T2T("mood_rev", data_dir=tmp_path).metadata["vocabularies"]) == ["targets"]


def test_other_stored_features_are_given_on_request(tmp_path):
    record = {**made.pair(0, 2, 3), "inputs_position": [0, 1], "targets_position": [0, 1, 2]}
    made.write(tmp_path, "toy", "train", [record])
    assert list(tfinputs.T2T("toy", data_dir=tmp_path).spec) == ["inputs", "targets"]
    source = tfinputs.T2T("toy_rev", data_dir=tmp_path, features=["inputs_position"])
    assert listed(source) == [{"inputs_position": [0, 1, 2]}]
    with pytest.raises(tfinputs.ConfigError, match="Did you mean 'targets'"):
        tfinputs.T2T("toy", data_dir=tmp_path, features=["target"])


def test_characters_are_known_by_their_ids_and_digits_are_not_taken_for_them(tmp_path):
    made.write(tmp_path, "plays", "train", [{"targets": [byte + 2 for byte in b"To be"] + [1]}])
    made.write(tmp_path, "sums", "train", [{"targets": [3, 11, 12, 2, 1]}])
    plays = tfinputs.T2T("plays", data_dir=tmp_path)
    assert plays.metadata["vocabularies"]["targets"].decode(plays[0]["targets"]) == "To be"
    assert plays.metadata["n_classes"] == {"targets": 258}
    assert tfinputs.T2T("sums", data_dir=tmp_path).metadata["vocabularies"] == {}


def words(count, prefix="w"):
    return "<pad>\n<EOS>\n" + "".join(f"{prefix}{n}\n" for n in range(2, count))


def test_a_small_vocabulary_is_not_taken_for_characters(tmp_path):
    made.write(tmp_path, "lm_toy", "train", [{"targets": [n, n + 1, 1]} for n in range(34, 120)])
    assert tfinputs.T2T("lm_toy", data_dir=tmp_path).metadata["n_classes"] == {}
    (tmp_path / "vocab.toy.200").write_text(words(200))
    metadata = tfinputs.T2T("lm_toy", data_dir=tmp_path).metadata
    assert metadata["vocabularies"]["targets"].decode([100, 101]) == "w100 w101"
    assert metadata["n_classes"] == {"targets": 200}


@pytest.mark.parametrize(
    ("files", "doubt"),
    [
        ({"vocab.lm8k.300.subwords": 300, "vocab.lm8k.400.subwords": 400}, "which differ"),
        ({"vocab.lm8k.8192.en": 300, "vocab.lm8k.8192.zh": 301}, "which differ"),
        ({"vocab.words.8192": 300}, "or bytes of text"),
    ],
)
def test_a_vocabulary_in_doubt_is_refused_when_asked_for(tmp_path, files, doubt):
    records = [{"targets": [byte + 2 for byte in b"To be"]}]
    made.write(tmp_path, "lm8k", "train", records)
    for name, size in files.items():
        (tmp_path / name).write_text(words(size))
    source = pickle.loads(pickle.dumps(tfinputs.T2T("lm8k", data_dir=tmp_path)))
    assert listed(source) == records
    for key in ("vocabularies", "n_classes"):
        with pytest.raises(tfinputs.ConfigError, match=f"{doubt}. Give T2T's `vocabulary`"):
            source.metadata[key]["targets"]
    for choice, count in [(tmp_path / name, size), ("characters", 258)]:
        settled = tfinputs.T2T("lm8k", data_dir=tmp_path, vocabulary=choice)
        assert settled.metadata["n_classes"] == {"targets": count}
        assert dataclasses.replace(settled).metadata["n_classes"] == {"targets": count}
    assert source.vocabulary("targets", size=1) == settled.vocabulary("targets", size=1) == [34]


def test_a_vocabulary_of_another_size_is_not_the_problems(tmp_path):
    made.write(tmp_path, "ende_wmt8k", "train", [{"targets": [2, 1]}])
    (tmp_path / "vocab.ende.32768").write_text(words(9))
    assert tfinputs.T2T("ende_wmt8k", data_dir=tmp_path).metadata["n_classes"] == {}
    facts = {"targets": {"n_classes": 10, "vocabulary": "vocab.ende.32768"}}
    description = {"version": 1, "stem": "ende_wmt8k", "features": facts}
    (tmp_path / "ende_wmt8k.tfinputs.json").write_text(json.dumps(description))
    with pytest.raises(tfinputs.DataError, match="has 9 entries, but the data was made with 10"):
        tfinputs.T2T("ende_wmt8k", data_dir=tmp_path)


def test_a_vocabulary_is_found_by_name_or_given(tmp_path):
    for stem in ("translate_ende", "translate_enfr"):
        made.write(tmp_path, stem, "train", [{"inputs": [2, 1], "targets": [3, 1]}])
    (tmp_path / "vocab.ende.32768").write_text("'<pad>_'\n'<EOS>_'\n'yes_'\n'ja_'\n")
    (tmp_path / "french.txt").write_text("<pad>\n<EOS>\nnon\noui\n")

    def target_text(problem, **arguments):
        source = tfinputs.T2T(problem, data_dir=tmp_path, **arguments)
        found = source.metadata["vocabularies"].get("targets")
        return found and found.decode(source[0]["targets"])

    assert target_text("translate_ende") == "ja"
    assert target_text("translate_ende_rev") == "yes"
    assert target_text("translate_enfr") is None
    assert target_text("translate_enfr", vocabulary={"targets": tmp_path / "french.txt"}) == "oui"
    (tmp_path / "vocab.translate_enfr.tokens").write_text("<pad>\n<EOS>\nnon\n")
    with pytest.raises(tfinputs.DataError, match=r"holds the id 3.*vocab\.translate_enfr\.tokens"):
        target_text("translate_enfr")


@WAYS
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.slow
def test_images_have_their_own_shape_whatever_the_size_fields_say(tmp_path, read, channels):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 5, 7, channels), np.uint8)
    made.write(tmp_path, "image_toy", "train", [made.image(p, i) for i, p in enumerate(pixels)])
    source = tfinputs.T2T("image_toy", data_dir=tmp_path)
    assert source.spec["inputs"] == tfinputs.Feature((5, 7, channels), np.uint8)
    rows = real_rows(tfinputs.InputFn(source, batch_size=2, training=False, read=read))
    np.testing.assert_equal(rows, {"inputs": pixels, "targets": [[0], [1], [2]]})


def test_jpegs_may_differ_in_size_and_be_grey(tmp_path):
    shapes = [(8, 16, 3), (16, 8, 1)]
    records = [made.image(np.full(shape, 128, np.uint8), 0, "jpeg") for shape in shapes]
    source = tfinputs.T2T("image_toy", data_dir=made.write(tmp_path, "image_toy", "train", records))
    assert [example["inputs"].shape for example in source] == [(8, 16, 3), (16, 8, 3)]
    assert all((example["inputs"] == 128).all() for example in source)


def test_a_video_gives_one_window_from_frame_0_even_across_shards(tmp_path):
    frames = made.frames(30, 30, 30)
    made.write(tmp_path, "video", "train", frames[:35], frames[35:62], frames[62:])
    names = ["inputs", "targets", "target_action"]
    source = tfinputs.T2T("video", data_dir=tmp_path, features=names)
    assert len(source) == 3
    assert source.spec["inputs"].shape == (1, 4, 4, 3)
    assert source.spec["targets"].shape == (15, 4, 4, 3)
    batch = take(tfinputs.InputFn(source, batch_size=3, training=True).numpy(), 1)[0]
    videos = batch["inputs"][:, 0, 0, 0, 0] // 40
    assert sorted(videos) == [0, 1, 2]
    np.testing.assert_equal(batch["targets"][:, :, 3, 3, 2], 40 * videos[:, None] + range(1, 16))
    np.testing.assert_equal(batch["target_action"][0, :, 1], np.arange(1, 16))
    with pytest.raises(tfinputs.ConfigError, match="Streamed reading cannot serve"):
        tfinputs.InputFn(source, batch_size=3, training=True, read="streamed")


def test_text_and_the_windows_of_video_are_converted(tmp_path, pairs):
    tfinputs.convert(tfinputs.T2T("toy", data_dir=tmp_path), tmp_path / "text", shuffle=False)
    assert listed(tfinputs.open(tmp_path / "text")) == pairs
    made.write(tmp_path, "video", "train", made.frames(3, 3))
    clips = tfinputs.T2T("video", data_dir=tmp_path, target_frames=2)
    tfinputs.convert(clips, tmp_path / "clips", shuffle=False)
    converted = tfinputs.open(tmp_path / "clips")
    assert [row["targets"][:, 0, 0, 0].tolist() for row in converted] == [[1, 2], [41, 42]]


def test_short_and_broken_videos_are_counted_and_never_joined(tmp_path):
    frames = made.frames(4, 2, 4, 4)
    del frames[7]  # The third video's frame 1.
    made.write(tmp_path, "video", "train", frames)
    window = {"data_dir": tmp_path, "input_frames": 2, "target_frames": 1}
    with pytest.raises(tfinputs.DataError, match="2 of the 4 videos .* too_short='skip'"):
        tfinputs.T2T("video_rev", **window)
    source = tfinputs.T2T("video_rev", too_short="skip", **window)
    assert [example["targets"][:, 0, 0, 0].tolist() for example in source] == [[0, 1], [120, 121]]
    assert source.metadata["short_videos"] == 2
    with pytest.raises(tfinputs.DataError, match="No video .* has 16 frames"):
        tfinputs.T2T("video", data_dir=tmp_path)


def test_unfinished_files_and_other_problems_are_ignored(tmp_path, pairs):
    made.write(tmp_path, "toy-unshuffled", "train", pairs)
    made.write(tmp_path, "toy_large", "train", pairs)
    (tmp_path / "toy-train-00000-of-00003.incomplete").write_bytes(b"half")
    assert listed(tfinputs.T2T("toy", data_dir=tmp_path)) == pairs


def test_a_problem_is_also_found_in_its_own_subfolder(tmp_path):
    made.write(tmp_path / "t2t_toy", "toy", "train", [made.pair(0, 2, 2)])
    assert len(tfinputs.T2T("toy_rev", data_dir=tmp_path)) == 1


def test_an_unknown_problem_gets_a_near_name_and_the_command(tmp_path, pairs):
    with pytest.raises(tfinputs.DataError, match="Did you mean 'toy'.*--dataset_name=t2t_toi "):
        tfinputs.T2T("toi", data_dir=tmp_path)
    with pytest.raises(tfinputs.DataError, match="tfinputs prepare .* --data_dir='.*/no such'"):
        tfinputs.T2T("toy", data_dir=tmp_path / "no such")
    with pytest.raises(tfinputs.ConfigError, match="not the name of"):
        tfinputs.T2T("../toy", data_dir=tmp_path)


@pytest.mark.parametrize("split", ["test", "validation"])
def test_a_missing_split_lists_those_there_are(tmp_path, pairs, split):
    with pytest.raises(tfinputs.DataError, match=f"no split '{split}'.*'dev', 'train'"):
        tfinputs.T2T("toy", data_dir=tmp_path, split=split)


def test_missing_and_doubled_shards_are_refused(tmp_path, pairs):
    (tmp_path / "toy-train-00003-of-00003").touch()
    with pytest.raises(tfinputs.DataError, match="00003-of-00003 is no part of a set of 3"):
        tfinputs.T2T("toy", data_dir=tmp_path)
    for name in ("train-00003-of-00003", "train-00001-of-00003", "dev-00000-of-00001"):
        (tmp_path / f"toy-{name}").unlink()
    with pytest.raises(tfinputs.DataError, match="lacks 1 of its 3 shards, first number 1"):
        tfinputs.open(tmp_path)
    made.write(tmp_path, "toy", "train", pairs)
    with pytest.raises(tfinputs.DataError, match="mixes sets of 1 and 3 shards"):
        tfinputs.T2T("toy", data_dir=tmp_path)


def test_damage_is_an_error_or_is_skipped(tmp_path, pairs):
    shard = tmp_path / "toy-train-00002-of-00003"
    data = bytearray(shard.read_bytes())
    data[-6] ^= 1
    shard.write_bytes(data)
    source = tfinputs.T2T("toy", data_dir=tmp_path)
    with pytest.raises(tfinputs.DamageError, match=f"{shard.name}.*record 2"):
        list(source)
    skipping = tfinputs.InputFn(source, batch_size=5, training=False, on_error="skip")
    assert real_rows(skipping)["inputs"][:, 0].tolist() == [2, 3, 4, 5]


def test_records_of_another_kind_are_refused(tmp_path):
    made.write(tmp_path, "toy", "train", [{"x": [1]}])
    with pytest.raises(tfinputs.DataError, match="'x'.*tfinputs.TFRecords"):
        tfinputs.T2T("toy", data_dir=tmp_path)
    assert not recognises(tmp_path)


def test_a_description_gives_the_stem_and_sizes(tmp_path, pairs):
    facts = {"n_classes": 999, "shape": [-1]}
    description = {"version": 1, "stem": "toy", "features": {"inputs": facts, "targets": facts}}
    (tmp_path / "alias.tfinputs.json").write_text(json.dumps(description))
    source = tfinputs.T2T("alias", data_dir=tmp_path)
    assert listed(source) == pairs
    assert source.metadata["n_classes"] == {"inputs": 999, "targets": 999}
    (tmp_path / "alias.tfinputs.json").write_text(json.dumps({**description, "version": 2}))
    with pytest.raises(tfinputs.DataError, match="newer tfinputs"):
        tfinputs.T2T("alias", data_dir=tmp_path)


def test_open_knows_a_problem_by_its_folder(tmp_path, pairs):
    source = tfinputs.open(tmp_path, split="dev")
    assert listed(source) == pairs[:1]
    assert json.loads(json.dumps(source.storage_layout()))["files"] == [
        str(tmp_path / "toy-dev-00000-of-00001")
    ]


def test_a_remote_folder_is_streamed_with_its_vocabulary(tmp_path, pairs):
    (tmp_path / "vocab.toy.tokens").write_text("".join(f"w{i}\n" for i in range(600)))
    remote = f"ram://{tmp_path.name}"
    tf.io.gfile.makedirs(remote)
    for path in tmp_path.iterdir():
        with tf.io.gfile.GFile(f"{remote}/{path.name}", "wb") as file:
            file.write(path.read_bytes())
    source = tfinputs.T2T("toy", data_dir=remote)
    assert source.traits.streamed
    assert source.metadata["n_classes"] == {"inputs": 600, "targets": 600}
    rows = real_rows(tfinputs.InputFn(source, batch_size=6, training=False))
    assert rows["inputs"][:, 0].tolist() == [2, 3, 4, 5, 6]


def test_a_video_with_a_damaged_first_frame_keeps_its_place(tmp_path):
    frames = made.frames(3, 3, 3)
    shard = (
        made.write(tmp_path, "video", "train", frames[:4], frames[4:])
        / "video-train-00000-of-00002"
    )
    data = bytearray(shard.read_bytes())
    data[-6] ^= 1
    shard.write_bytes(data)
    source = tfinputs.T2T("video", data_dir=tmp_path, target_frames=2)
    assert [source[i]["inputs"].max() for i in (0, 2)] == [0, 80]
    with pytest.raises(tfinputs.DamageError, match="record 3"):
        source[1]

import dataclasses
import functools
import json
import pickle
import shutil

import h5py
import numpy as np
import pytest
import tensorflow as tf

import tfinputs
from tests.helpers import take
from tests.jobs import catalogue
from tests.jobs.support import keep_seeds, numbered, write_shards
from tfinputs import ConfigError, DataError, InputFn, ResumeState, ops, order

# As the first release wrote it. It must resume for ever: never edit this text.
VERSION_1 = """\
{
  "format": "tfinputs.ResumeState",
  "version": 1,
  "step": 7,
  "pipeline": {
    "order_version": 1,
    "read": "indexed",
    "training": true,
    "seed": 3,
    "batch_size": 4,
    "shuffle": true,
    "buckets": null,
    "features": {
      "id": "int64[]",
      "x": "float32[1]"
    },
    "data": "9d4ae17b8fdcd751",
    "ops": [
      {
        "type": "Rescale",
        "key": "x",
        "low": -1,
        "high": 1
      },
      {
        "type": "AddNoise",
        "key": "x",
        "stddev": 0.5
      },
      "keep_seeds"
    ],
    "examples": 10
  },
  "checksum": "c3442cf7"
}
"""


@dataclasses.dataclass(frozen=True)
class Shift:
    amount: object = 0

    def __call__(self, batch, seeds):
        return batch


def train(**changes):
    arguments = {"batch_size": 4, "training": True, "seed": 3, "ops": [keep_seeds], **changes}
    return InputFn(arguments.pop("source", numbered(10)), **arguments)


def pinned_input():
    return train(ops=[ops.Rescale("x", -1.0, 1.0), ops.AddNoise("x", 0.5), keep_seeds])


def test_a_state_of_version_1_resumes_with_the_same_batch():
    resumed = pinned_input().resume(ResumeState.from_json(VERSION_1))
    assert next(resumed.numpy())["id"].tolist() == [4, 1, 9, 6]


@pytest.mark.parametrize(
    "place", ["{}/new folder/state.json", "file://{}/s.json", "ram://a/s.json"]
)
def test_a_saved_state_goes_on_with_the_next_batch(tmp_path, place):
    path = place.format(tmp_path)
    train().state(1).save(path)
    train().state(5).save(path)
    resumed = train().resume(ResumeState.load(path))
    np.testing.assert_equal(take(resumed.numpy(), 3), take(train().numpy(), 8)[5:])
    assert len(tf.io.gfile.listdir(path.rpartition("/")[0])) == 1


def test_a_failed_save_keeps_the_old_state(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    train().state(1).save(tmp_path / "state.json")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(DataError, match="state.json.*No space"):
        train().state(2).save(tmp_path / "state.json")
    assert ResumeState.load(tmp_path / "state.json").step == 1
    assert [path.name for path in tmp_path.iterdir()] == ["state.json"]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_is_a_member_of_a_checkpoint(tmp_path, asynchronous):
    state = train().state(0)
    checkpoint = tf.train.Checkpoint(weight=tf.Variable(1.0), inputs=state)
    options = tf.train.CheckpointOptions(enable_async=asynchronous)
    paths = {}
    for state.step in (3, 6, 9):
        paths[state.step] = checkpoint.save(tmp_path / "model", options)
    state.step = 10
    checkpoint.sync()

    for step, path in paths.items():
        restored = train(seed=4).state(0)
        tf.train.Checkpoint(weight=tf.Variable(0.0), inputs=restored).restore(
            path
        ).assert_consumed()
        assert train().resume(restored).start_step == step
        with pytest.raises(ConfigError, match="seed was 3 and is now 4"):
            train(seed=4).resume(restored)


def other_values():
    return tfinputs.Arrays({"id": np.arange(10), "x": np.ones((10, 1), np.float32)})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 4}, "seed was 3 and is now 4"),
        ({"batch_size": 2}, "batch_size was 4 and is now 2"),
        ({"shuffle": False}, "shuffle was True and is now False"),
        ({"shuffle": tfinputs.Blocks(2, lanes=2)}, r"is now Blocks\(size=2, lanes=2, window=16\)"),
        ({"training": False}, "training was True and is now False"),
        ({"source": numbered(11)}, "the number of examples was 10 and is now 11"),
        ({"source": other_values()}, "the fingerprint of the data was"),
        ({"source": numbered(10).select(slice(None, None, -1))}, "the fingerprint of the data"),
        (
            {"source": tfinputs.Arrays({"id": np.arange(10, dtype=np.int32)})},
            r"'id' was int64\[\] and is now int32\[\]; .*'x' was float32\[1\] and is now absent",
        ),
        ({"ops": []}, r"ops was \[keep_seeds\] and is now \[\]"),
        ({"ops": [Shift(2)]}, r"ops\[0\] was keep_seeds and is now Shift\(amount=2\)"),
    ],
)
def test_a_change_is_refused_by_name_unless_allowed(changes, message, caplog):
    state, changed = train().state(7), train(**changes)
    with pytest.raises(ConfigError, match=f"step 7: .*{message}.*allow_changes=True"):
        changed.resume(state)
    assert changed.resume(state, allow_changes=True).start_step == 7
    assert "with other batches" in caplog.text
    assert changed.resume(state).start_step == 7  # The state now describes the job that goes on.


@pytest.mark.parametrize(
    "changes",
    [
        {"tpu": True},
        {"label": "id"},
        {"on_error": "skip"},
        {"start_step": 2},
        {"training": None},
        {"cycle_length": 3, "shuffle_buffer_size": 5},
    ],
)
def test_what_leaves_the_rows_alone_is_no_change(changes):
    assert train(**changes).resume(train().state(7, hosts=2), hosts=4).start_step == 7


def test_the_batch_size_may_come_from_params():
    state = train(batch_size=None).state(7, batch_size=4)
    assert train().resume(state).start_step == 7
    with pytest.raises(ConfigError, match="batch_size was 4 and is now 8"):
        train(batch_size=None).resume(state, batch_size=8)


def test_another_version_of_the_order_is_refused(monkeypatch):
    state = train().state(7)
    monkeypatch.setattr(order, "VERSION", 2)
    with pytest.raises(ConfigError, match="the version of the order was 1 and is now 2"):
        train().resume(state)


@pytest.mark.parametrize("read", ["indexed", "streamed"])
def test_moved_files_are_no_change_but_rewritten_ones_are(tmp_path, read):
    def from_files(pattern):
        return train(source=tfinputs.TFRecords(pattern), read=read)

    state = from_files(write_shards(tmp_path / "old", [4, 6])).state(7)
    shutil.copytree(tmp_path / "old", tmp_path / "new", copy_function=shutil.copy)
    shutil.rmtree(tmp_path / "old")
    assert from_files(tmp_path / "new").resume(state).start_step == 7
    with pytest.raises(ConfigError, match="the fingerprint of the data"):
        from_files(write_shards(tmp_path / "new", [4, 7])).resume(state)


@pytest.mark.slow
@pytest.mark.parametrize("name", catalogue.ALL)
def test_every_source_and_recipe_resumes_in_another_folder(tmp_path, name):
    made = []
    for folder in (tmp_path / "old", tmp_path / "new"):
        folder.mkdir()
        made.append(catalogue.ALL[name](folder).train)
    state = ResumeState.from_json(made[0].state(2, batch_size=catalogue.BATCH).to_json())
    resumed = made[1].resume(state, batch_size=catalogue.BATCH)
    whole, rest = (fn(catalogue.PARAMS, "train").as_numpy_iterator() for fn in (made[0], resumed))
    np.testing.assert_equal(take(rest, 2), take(whole, 4)[2:])


def test_a_stream_depends_on_its_hosts_and_its_shuffle(tmp_path):
    streamed = train(source=tfinputs.TFRecords(write_shards(tmp_path, [4, 6])), read="streamed")
    state = streamed.state(7, hosts=2)
    assert streamed.resume(state, hosts=2).start_step == 7
    with pytest.raises(ConfigError, match="the number of hosts was 2 and is now 1"):
        streamed.resume(state, hosts=1)
    with pytest.raises(ConfigError, match="the number of hosts was 2 and is now 4"):
        streamed.resume(state).numpy(shard=(0, 4))
    for name, value in [("cycle_length", 1), ("shuffle_buffer_size", 3), ("read", "indexed")]:
        with pytest.raises(ConfigError, match=f"and is now {value}"):
            dataclasses.replace(streamed, **{name: value}).resume(state, hosts=2)


@pytest.mark.slow
def test_a_state_learns_the_hosts_of_a_stream_that_is_built_after_it(tmp_path):
    streamed = train(source=tfinputs.TFRecords(write_shards(tmp_path, [4, 6])), read="streamed")
    state = streamed.state(0)
    streamed.resume(state).numpy(shard=(0, 2))
    state.step = 3
    saved = state.to_json()
    assert streamed.resume(ResumeState.from_json(saved)).numpy(shard=(1, 2)).step == 3
    with pytest.raises(ConfigError, match="hosts was 2 and is now 1.*allow_changes"):
        streamed.resume(ResumeState.from_json(saved)).numpy()
    assert streamed.resume(ResumeState.from_json(saved), allow_changes=True).numpy().step == 3


def test_an_edit_anywhere_in_the_data_is_refused_and_another_layout_is_not(tmp_path):
    def stored(values, name, **layout):
        with h5py.File(tmp_path / name, "w") as file:
            file.create_dataset("x", data=values, **layout)
        return train(source=tfinputs.HDF5(tmp_path / name).select(slice(0, None)))

    values = np.arange(300_000)
    state = stored(values, "a.h5").state(3)
    assert stored(values, "b.h5", compression="gzip").resume(state).start_step == 3
    values[200_001] = 0
    with pytest.raises(ConfigError, match="the checksum of the data's rows"):
        stored(values, "c.h5").resume(state)


def test_labels_that_a_function_gives_count_where_they_decide_the_order():
    def balanced(classes):
        return train(source=numbered(12).map(lambda row: {"y": row["id"] % classes}).balance("y"))

    with pytest.raises(ConfigError, match="the class or source of each example"):
        balanced(3).resume(balanced(2).state(1))


def test_a_state_that_describes_nothing_is_refused():
    with pytest.raises(ConfigError, match="does not say what it was made for"):
        train().resume(ResumeState.from_json(ResumeState(3, {}).to_json()))


def test_a_changed_default_is_noticed():
    def shift(default):
        return dataclasses.make_dataclass(
            "Shift", [("axis", int, default)], bases=(Shift,), frozen=True
        )

    with pytest.raises(ConfigError, match=r"axis=1\) and is now .*axis=2"):
        train(ops=[shift(2)(5)]).resume(train(ops=[shift(1)(5)]).state(7))


def test_a_generator_that_grew_is_refused():
    def generated(size):
        return train(source=tfinputs.Generator(lambda: ({"id": i} for i in range(size))))

    with pytest.raises(ConfigError, match="examples was 2000 and is now 2001"):
        generated(2001).resume(generated(2000).state(1))


def test_ops_are_compared_by_value_and_never_by_address(tmp_path):
    def made(table, folder):
        cycle = []
        cycle.append(cycle)
        held = [object(), {"b", "a"}, folder, float("nan"), tf.float16, b"\xff", cycle]
        scaled = functools.partial(lambda batch, seeds, by: batch, by=2.0)
        return train(ops=[lambda batch, seeds: batch, scaled, Shift(held), Shift(table)])

    text = made(np.arange(5000.0), tmp_path).state(7).to_json()
    assert len(text) < 2000
    assert made(np.arange(5000), tmp_path / "moved").state(7).to_json() == text
    with pytest.raises(ConfigError, match=r"step 7: ops\[3\] was Shift\(amount=hash"):
        made(np.arange(5000.0) % 4999, tmp_path).resume(ResumeState.from_json(text))


def test_an_op_may_gain_an_argument_with_a_default():
    later = dataclasses.make_dataclass("Shift", [("axis", int, 1)], bases=(Shift,), frozen=True)
    assert train(ops=[later(2)]).resume(train(ops=[Shift(2)]).state(7)).start_step == 7


def test_damage_is_refused_wherever_it_lies():
    whole = train().state(1234).to_json().encode()
    for end in range(len(whole) - 1):
        with pytest.raises(DataError, match="damaged"):
            ResumeState.from_json(whole[:end])
    for place in range(len(whole)):
        for bit in (1, 4, 128):
            with pytest.raises(DataError, match="damaged|Upgrade"):
                ResumeState.from_json(
                    whole[:place] + bytes([whole[place] ^ bit]) + whole[place + 1 :]
                )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"epoch": 3}', "no resume state"),
        ("[" * 100_000, "not JSON"),
        (" " * 5_000_000, "larger than 4 MiB"),
        ('{"format": "tfinputs.ResumeState", "version": 3}', "version 3.*Upgrade tfinputs"),
    ],
    ids=["other", "deep", "huge", "newer"],
)
def test_other_files_are_refused_by_name(tmp_path, text, message):
    (tmp_path / "state.json").write_text(text)
    with pytest.raises(DataError, match=f"state.json .*{message}"):
        ResumeState.load(tmp_path / "state.json")


def test_a_missing_file_or_a_folder_is_refused(tmp_path):
    for path in (tmp_path / "state.json", tmp_path):
        with pytest.raises(DataError, match="Cannot read .* has no resume state"):
            ResumeState.load(path)
    with pytest.raises(DataError, match="Cannot write .* not a regular file"):
        train().state(0).save(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_state_saved_again_by_an_editor_loads(tmp_path, encoding):
    text = json.dumps(json.loads(train().state(7).to_json()), sort_keys=True, indent="\t")
    (tmp_path / "state.json").write_text(text, encoding, newline="\r\n")
    assert train().resume(ResumeState.load(tmp_path / "state.json")).start_step == 7


def test_the_step_may_be_any_whole_scalar():
    for step in (np.int32(7), np.array(7), tf.constant(7), tf.Variable(7, dtype=tf.int64)):
        assert pickle.loads(pickle.dumps(train().state(step))).step == 7
    for step in (-1, 1.5, "7", None, True):
        with pytest.raises(ConfigError, match="step is"):
            train().state(step)
    with pytest.raises(ConfigError, match="give a ResumeState"):
        train().resume("state.json")

"""What each release stored still opens, and goes on with the same rows.

If a test here fails, the code is wrong. Never edit a file in `releases`, `data` or `configs`.
"""

import json

import numpy as np
import pytest
import tensorflow as tf

import tfinputs
from tests.stored.cases import CASES, HERE, STEP, Case, train

RELEASES = sorted((HERE / "releases").iterdir())
PINNED = [path for release in RELEASES for path in sorted(release.glob("cases/*.json"))]

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def assert_same_batches(found, pinned):
    assert [sorted(batch) for batch in found] == [sorted(batch) for batch in pinned]
    for number, (batch, pinned_batch) in enumerate(zip(found, pinned, strict=True)):
        for name, array in pinned_batch.items():
            if array["dtype"].startswith("float"):
                array = {**array, "values": pytest.approx(array["values"], rel=1e-5, abs=1e-4)}
            assert batch[name] == array, f"{name} in batch {number}"


def assert_goes_on(case, path):
    pinned = json.loads(path.read_text(encoding="utf-8"))
    input_fn = case.make()
    assert input_fn.source.fingerprint() == pinned["fingerprint"]
    resumed = input_fn.resume(tfinputs.ResumeState.from_json(pinned["state"]), hosts=case.hosts)
    assert_same_batches(case.training_rows(resumed), pinned["training"])
    if "evaluation" in pinned:
        assert_same_batches(case.evaluation_rows(input_fn), pinned["evaluation"])


@pytest.mark.parametrize("path", PINNED, ids=lambda path: f"{path.parents[1].name}-{path.stem}")
def test_a_stored_state_goes_on_with_the_same_rows(path):
    assert_goes_on(CASES[path.stem], path)


@each_release
@pytest.mark.parametrize("name", ["sentences", "table"])
def test_a_converted_dataset_opens_and_resumes(release, name):
    case = Case(lambda: train(tfinputs.open(release / name)))
    assert_goes_on(case, release / f"{name}.json")


@each_release
def test_a_converted_dataset_has_all_its_splits(release):
    splits = [tfinputs.open(release / "sentences", split=split) for split in ("train", "test")]
    found = {int(row["id"]): row["ids"].tolist() for split in splits for row in split}
    assert sum(map(len, splits)) == 21
    assert found == {n: [n + 2] * (1 + n * 5 % 7) for n in range(21)}


@each_release
def test_a_state_opens_from_its_file_and_from_a_checkpoint(release):
    case = CASES["arrays"]
    input_fn = case.make()
    weight, member = tf.Variable(0.0), input_fn.state(0)
    checkpoint = tf.train.Checkpoint(weight=weight, inputs=member)
    checkpoint.read(str(release / "checkpoint")).assert_consumed()
    np.testing.assert_equal(weight.numpy(), 1.5)

    pinned = json.loads((release / "cases" / "arrays.json").read_text(encoding="utf-8"))
    for state in (member, tfinputs.ResumeState.load(release / "state.json")):
        assert state.step == STEP
        assert_same_batches(case.training_rows(input_fn.resume(state)), pinned["training"])


@each_release
def test_a_stored_state_still_notices_a_change(release):
    state = tfinputs.ResumeState.load(release / "state.json")
    with pytest.raises(tfinputs.ConfigError, match="seed was 3"):
        CASES["arrays_defaults"].make().resume(state)

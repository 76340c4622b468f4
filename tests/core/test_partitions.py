"""`partition(stratify=, hash=)`, and `InputFn.statistics`."""

import numpy as np
import pytest

import tfinputs
from tfinputs import Arrays, InputFn, ops


def values(source, name):
    return source.read(np.arange(len(source)), np.arange(len(source)))[name]


def test_stratify_cuts_each_class_in_proportion():
    labels = np.random.default_rng(0).permutation(np.repeat([5, 1, 9], [200, 35, 5]))
    source = Arrays({"label": labels, "n": np.arange(240)})
    for seed in range(5):
        first, rest = source.partition(0.8, stratify="label", seed=seed)
        assert np.unique(values(rest, "label"), return_counts=True)[1].tolist() == [7, 40, 1]
        assert sorted([*values(first, "n"), *values(rest, "n")]) == list(range(240))
    assert len(source.partition(0.8, stratify="n")[0]) == 192  # Classes of one do not all round up.


def test_stratify_keeps_groups_whole_and_comes_near_the_proportions():
    rng = np.random.default_rng(0)
    patients = np.repeat(np.arange(60), rng.integers(1, 40, 60))
    sick = rng.random(60) ** 4
    labels = (rng.random(len(patients)) < sick[patients]) * (1 + patients % 2)
    source = Arrays({"patient": patients, "label": labels})
    held_out = set()
    for seed in range(5):
        first, rest = source.partition(0.75, group="patient", stratify="label", seed=seed)
        assert not {*values(first, "patient")} & {*values(rest, "patient")}
        shares = np.bincount(values(first, "label")) / np.bincount(labels)
        assert np.abs(shares - 0.75).max() < 0.015
        held_out.add(tuple(values(rest, "patient")))
    assert len(held_out) == 5


def test_a_hashed_value_keeps_its_side_as_the_data_grows_or_changes_type():
    def first(ids):
        return {int(n) for n in values(Arrays({"id": ids}).partition(0.8, hash="id")[0], "id")}

    grown = first(np.arange(2000).repeat(2)[::-1])
    assert abs(len(grown) - 1600) < 60
    for ids in (np.arange(50), np.arange(50.0), list(map(str, range(50)))):
        assert first(ids) == grown & set(range(50))


def test_the_cuts_never_change():
    source = Arrays({"n": np.arange(24), "label": np.arange(24) % 2, "g": np.arange(24) // 3})
    cuts = [{"hash": "n"}, {"stratify": "label"}, {"stratify": "label", "group": "g"}]
    assert [values(source.partition(0.75, **cut)[1], "n").tolist() for cut in cuts] == [
        [0, 10, 18],
        [1, 5, 8, 10, 16, 23],
        [0, 1, 2, 3, 4, 5],
    ]


def test_a_hash_that_cannot_keep_its_promise_is_refused():
    source = Arrays({"n": np.arange(24), "same": np.zeros(24)})
    with pytest.raises(tfinputs.ConfigError, match="Leave out `group` and `stratify`"):
        source.partition(0.5, hash="n", stratify="same")
    with pytest.raises(tfinputs.DataError, match="fall on one side"):
        source.partition(0.5, hash="same")
    with pytest.raises(tfinputs.DataError, match="on both sides"):
        source.windows({"same": [0, 1]}).partition(0.5, hash="n")


def test_statistics_are_of_the_last_axis_after_the_ops_whatever_the_batch_size():
    rng = np.random.default_rng(0)
    x = 1e6 + rng.normal(size=(2500, 2, 3)) * [1, 2, 3]
    x[::7, 0, 1] = np.nan
    source = Arrays({"x": x, "label": np.arange(2500), "text": ["a"] * 2500})
    steps = [ops.Normalize("x", 1e6, 2)]
    found = InputFn(source, training=True, ops=steps, label="label").statistics(["x", "label"])
    rows = (x.reshape(-1, 3) - 1e6) / 2
    for name in ("mean", "std", "min", "max"):
        assert getattr(found["x"], name).dtype == np.float32
        expected = getattr(np, f"nan{name}")(rows, axis=0)
        np.testing.assert_allclose(getattr(found["x"], name), expected, rtol=1e-6)
    assert found["x"].count.tolist() == [5000, 5000 - 358, 5000]
    assert (found["label"].mean, found["label"].max) == (1249.5, 2499)
    ops.Normalize("x", found["x"].mean, found["x"].std)
    with pytest.raises(tfinputs.ConfigError, match="real numbers"):
        InputFn(source).statistics("text")


def test_statistics_leave_out_padding():
    ragged = Arrays({"v": [[1.0], [2.0, 6.0]], "m": [np.ones((1, 2)), np.full((3, 2), 5.0)]})
    found = InputFn(ragged).statistics(["v", "m"])
    assert (found["v"].mean, found["v"].min, found["m"].mean.tolist()) == (3, 1, [4, 4])
    windows = Arrays({"a": [[3.0], [6.0]]}).windows({"a": [0, 1]}, pad="zero")
    assert InputFn(windows).statistics("a")["a"].mean.tolist() == [5]

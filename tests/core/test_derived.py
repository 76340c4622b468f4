import collections
import dataclasses
import subprocess
import sys

import numpy as np
import pytest

import tfinputs
from tests.helpers import ROOT, global_batches, joined, real_rows, take
from tfinputs import Arrays, Feature, InputFn, Mixture


def numbers(size=10, start=0):
    return Arrays({"x": np.arange(start, start + size), "group": np.arange(size) // 4})


def xs(source):
    return [int(example["x"]) for example in source]


def drawn(source, count):
    return next(InputFn(source, batch_size=count, training=True).numpy())["x"]


@pytest.mark.parametrize(
    ("indices", "expected"),
    [
        ([3, 0, 3], [3, 0, 3]),
        (slice(-3, None), [7, 8, 9]),
        (slice(None, None, -4), [9, 5, 1]),
        (range(2, 4), [2, 3]),
        (np.arange(10) % 5 == 1, [1, 6]),
        ([], []),
    ],
)
def test_select(indices, expected):
    assert xs(numbers().select(indices)) == expected


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([10], "Index 10"),
        ([-1], "Index -1"),
        (range(11), "Index 10"),
        ([True], "one boolean"),
        ([0.5], "whole"),
    ],
)
def test_select_refuses_wrong_indices(indices, message):
    with pytest.raises(tfinputs.ConfigError, match=message):
        numbers().select(indices)


def test_a_partition_is_disjoint_complete_and_the_same_in_another_process():
    fit, held_out = map(xs, numbers(100).partition(0.29, seed=1))
    assert (len(fit), sorted(fit + held_out)) == (29, list(range(100)))
    assert fit != xs(numbers(100).partition(0.29, seed=2)[0])
    code = (
        "import tfinputs; source = tfinputs.Arrays({'x': list(range(100))});"
        "print([int(e['x']) for e in source.partition(0.29, seed=1)[0]])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == f"{fit}\n"


def test_no_group_is_on_both_sides_of_a_partition():
    fit, held_out = map(xs, numbers(102).partition(0.8, group="group"))
    assert sorted(fit + held_out) == list(range(102))
    assert not {x // 4 for x in fit} & {x // 4 for x in held_out}
    assert abs(len(fit) - 81.6) <= 2
    with pytest.raises(tfinputs.DataError, match="1 distinct values of 'group'"):
        numbers(4).partition(0.5, group="group")
    with pytest.raises(tfinputs.ConfigError, match="Did you mean 'group'"):
        numbers().partition(0.5, group="groups")
    with pytest.raises(tfinputs.ConfigError, match="between 0 and 1"):
        numbers().partition(80)


def test_filter():
    assert xs(numbers().filter(lambda e: e["group"] == 1, features=["group"])) == [4, 5, 6, 7]


def test_map_draws_from_each_rows_own_seed():
    source = numbers(4).map(lambda example, rng: {"x": example["x"], "noise": rng.random()})
    train = InputFn(source, batch_size=4, training=True)
    whole = global_batches(train, steps=4)
    assert len(set(joined(whole)["noise"])) == 16
    resumed = dataclasses.replace(train, start_step=1)
    np.testing.assert_equal(global_batches(resumed, hosts=2, steps=3), whole[1:])


def test_map_does_not_mistake_an_optional_argument_for_the_generator():
    assert xs(numbers(2).map(lambda example, scale=3: {"x": example["x"] * scale})) == [0, 3]


def test_map_infers_what_varies_and_pads_it():
    source = numbers(3).map(lambda e: {"ids": [7] * e["x"], "text": "é" * e["x"]})
    assert source.spec == {"ids": Feature((None,), "int64"), "text": Feature((), "string")}
    rows = real_rows(InputFn(source, batch_size=3, training=False))
    assert rows["ids"].tolist() == [[0, 0], [7, 0], [7, 7]]
    assert rows["_length_ids"].tolist() == [0, 1, 2]
    assert rows["text"].tolist() == [b"", "é".encode(), "éé".encode()]


def test_an_example_that_breaks_the_guess_is_named_with_both_shapes():
    def odd_one_out(example):
        return {"ids": np.zeros(3 if example["x"] == 5001 else 2)}

    source = numbers(10_000).map(odd_one_out)
    with pytest.raises(tfinputs.DataError, match=r"Example 5001 .*'ids'.*\(3,\).*\(2,\)"):
        source[5001]
    declared = numbers(10_000).map(odd_one_out, spec={"ids": Feature((None,), "float32")})
    assert declared[5001]["ids"].shape == (3,)


def test_a_value_is_never_cut_to_fit_a_dtype():
    source = numbers().map(lambda e: {"x": e["x"] * 100}, spec={"x": Feature((), "uint8")})
    assert source[2]["x"] == 200
    with pytest.raises(tfinputs.DataError, match="Example 3 .*uint8"):
        source[3]


def test_a_failing_function_is_named_with_its_example():
    with pytest.raises(tfinputs.DataError, match="Example 0 .*KeyError") as caught:
        numbers().map(lambda example: example["missing"])
    assert isinstance(caught.value.__cause__, KeyError)


def test_a_mixture_keeps_its_weights_and_each_source_its_epochs():
    mixture = Mixture([numbers(5), numbers(30, start=100)], weights=[3, 1])
    rows = drawn(mixture, 400)
    small, large = rows[rows < 100], rows[rows >= 100]
    assert abs(len(small) - 300) <= 1
    assert (np.sort(small[:295].reshape(-1, 5)) == np.arange(5)).all()
    assert (np.sort(large[:90].reshape(-1, 30)) == np.arange(100, 130)).all()
    evaluated = real_rows(InputFn(mixture, batch_size=4, training=False))["x"]
    assert evaluated.tolist() == [*range(5), *range(100, 130)]


def test_weights_survive_nesting_mapping_and_selecting():
    inner = Mixture([numbers(2), numbers(50, start=100)], weights=[1, 1])
    outer = Mixture([inner, numbers(4, start=200), numbers(4, start=300)], weights=[1, 1, 0])
    source = outer.map(lambda example: example).select(slice(1, None))
    counts = collections.Counter(drawn(source, 400) // 100)
    assert counts.keys() == {0, 1, 2}
    np.testing.assert_allclose([counts[0], counts[1], counts[2]], [100, 100, 200], atol=2)


def test_balance_draws_every_class_equally_and_every_example_in_turn():
    labels = np.repeat([b"cat", b"dog", b"eel"], [90, 9, 1])
    rows = drawn(Arrays({"x": np.arange(100), "label": labels}).balance("label"), 300)
    np.testing.assert_allclose(np.unique(labels[rows], return_counts=True)[1], 100, atol=1)
    assert sorted(rows[rows < 90][:90]) == list(range(90))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Mixture([numbers()], weights=[1, 2]), "give 1 numbers"),
        (lambda: Mixture([numbers(), numbers()], weights=[1, -1]), "none negative"),
        (lambda: Mixture([numbers(), Arrays({"x": [1.0]})]), "equal features"),
        (lambda: Mixture([numbers(), numbers().select([])]), "has no examples"),
        (lambda: Mixture([numbers().balance("group"), numbers()]), "lose its weights"),
        (lambda: Arrays({"x": np.ones((2, 3))}).balance("x"), "one value for each example"),
    ],
)
def test_a_wrong_mixture_is_refused(make, message):
    with pytest.raises(tfinputs.Error, match=message):
        make()


def test_indexable_takes_tuples_nested_dicts_and_bare_values():
    pairs = tfinputs.Indexable([(np.ones(2, np.uint8), 1)], features=["image", "label"])
    assert pairs.spec == {"image": Feature((2,), "uint8"), "label": Feature((), "int64")}
    assert tfinputs.Indexable([{"a": {"b": b"x\0"}}])[0] == {"a/b": b"x\0"}
    assert tfinputs.Indexable([1, 2.5])[0] == {"data": 1.0}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no examples"),
        ([{"x": None}], "Item 0 .*'x' is not an array"),
        ([{"x": [[1], [1, 2]]}], "'x' is not an array"),
        ([{"x": 1}, {"x": [1]}], "no single rank"),
        ([{"_x": 1}], "reserved"),
        (iter([1]), "tfinputs.Generator"),
    ],
)
def test_unusable_items_are_refused_at_construction(rows, message):
    with pytest.raises(tfinputs.Error, match=message):
        tfinputs.Indexable(rows)


def test_indexable_is_read_by_several_threads_at_once():
    import threading

    class Waits(list):
        together = threading.Barrier(3, timeout=20)

        def __getitem__(self, index):
            self.together.wait()
            return index

    source = tfinputs.Indexable(
        Waits(range(3)),
        features={"data": Feature((), "int64")},
        resources=tfinputs.Resources(threads=3),
    )
    assert real_rows(InputFn(source, batch_size=1, training=False))["data"].tolist() == [0, 1, 2]


def test_a_generator_may_reuse_its_buffer_and_vary_in_length():
    def rows():
        buffer = np.zeros(5, np.int32)
        for i in range(5):
            buffer[:] = i
            yield {"ids": buffer[:i]}

    batches = list(InputFn(tfinputs.Generator(rows), batch_size=3).numpy(mode="infer"))
    assert [batch["ids"].tolist() for batch in batches] == [
        [[0, 0], [1, 0], [2, 2]],
        [[3, 3, 3, 0], [4, 4, 4, 4]],
    ]


def test_a_generator_that_changes_or_fails_is_an_error_not_a_short_epoch():
    size = [6]
    train = InputFn(tfinputs.Generator(lambda: range(size[0])), batch_size=2, training=True)
    size[0] = 0
    with pytest.raises(tfinputs.DataError, match="yielded 0 examples after 6"):
        take(train.numpy(), 10)
    fails = tfinputs.Generator(lambda: (1 // (400 - i) for i in range(500)))
    with pytest.raises(tfinputs.DataError, match="Item 400 .*ZeroDivisionError"):
        next(InputFn(fails, batch_size=2, training=True).numpy())


def test_what_a_generator_cannot_do_is_refused_at_once():
    once = iter(range(3))
    with pytest.raises(tfinputs.ConfigError, match="same iterator"):
        tfinputs.Generator(lambda: once)
    with pytest.raises(tfinputs.ConfigError, match="Pass `read_rows`"):
        tfinputs.Generator(once)
    source = tfinputs.Generator(lambda: range(3))
    for make in (
        lambda: InputFn(source, on_error="skip"),
        lambda: InputFn(source, read="indexed"),
        lambda: InputFn(source.select([0])),
        lambda: source.map(dict),
    ):
        with pytest.raises(tfinputs.ConfigError, match="only be streamed.*convert"):
            make()

import collections
import dataclasses
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import h5py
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


def test_a_group_may_be_given_as_a_value_for_each_example():
    source = numbers(40)
    by_name = xs(source.partition(0.5, group="group")[0])
    assert xs(source.partition(0.5, group=np.arange(40) // 4)[0]) == by_name
    assert xs(source.partition(0.5, group=[f"p{i // 4}" for i in range(40)])[0]) == by_name
    for wrong in ([0, 1], ["group", "x"], [None, 1] * 20, np.ma.masked_less(np.arange(40), 3), 3):
        with pytest.raises(tfinputs.ConfigError, match="each of the 40 examples"):
            source.partition(0.5, group=wrong)


def as_sequence(example):
    return {"x": np.full(1 + example["x"] % 3, example["x"] + 1)}


ROWS = [{"x": i} for i in range(40)]
TWICE = np.arange(80) % 40
SHARING_ROWS = {
    "select": lambda: numbers(40).select(TWICE),
    "mixture": lambda: Mixture([numbers(40)] * 2, weights=[1, 2]),
    "opened twice": lambda: Mixture([numbers(40), numbers(40)]),
    "mapped": lambda: Mixture([numbers(40), numbers(40).map(dict)]),
    "overlap": lambda: Mixture([numbers(40).select(range(30)), numbers(40).select(range(9, 40))]),
    "indexable": lambda: Mixture([tfinputs.Indexable(ROWS), tfinputs.Indexable(ROWS)]),
    "balance": lambda: numbers(40).select(TWICE).balance("group"),
    "pack": lambda: numbers(40).map(as_sequence).select([*range(40), *range(12)]).pack(4),
    "side": lambda: numbers(40).select(TWICE).partition(0.9)[0],
}


@pytest.mark.parametrize("make", SHARING_ROWS.values(), ids=SHARING_ROWS)
def test_no_stored_row_is_on_both_sides_of_a_partition(make):
    source = make()
    for seed in range(3):
        sides = source.partition(0.7, seed=seed)
        fit, held_out = ({int(x) for row in side for x in row["x"].flat} for side in sides)
        assert sum(map(len, sides)) == len(source)
        assert abs(len(sides[0]) / len(source) - 0.7) < 0.15
        assert fit & held_out <= ({0} if "packing" in source.metadata else set())


def test_a_partition_follows_chains_of_groups_and_shared_rows():
    source = numbers(40).select(TWICE)
    chains = np.concatenate([np.arange(40) // 2, 100 + (np.arange(40) + 1) // 2])
    with pytest.raises(tfinputs.DataError, match="`group`"):
        source.partition(0.5, group=chains)
    chains[40 + 20] = -1  # Rows 19 and 20 are no longer linked.
    assert sorted(sorted(set(xs(side))) for side in source.partition(0.5, group=chains)) == [
        list(range(20)),
        list(range(20, 40)),
    ]


def test_sources_that_share_no_row_are_cut_like_one():
    whole = numbers(40)
    for parts in (
        [whole.select(range(20)), whole.select(range(20, 40))],
        [numbers(20), numbers(20, 20)],
    ):
        assert xs(Mixture(parts).partition(0.7)[0]) == xs(whole.partition(0.7)[0])


def test_filter():
    assert xs(numbers().filter(lambda e: e["group"] == 1, features=["group"])) == [4, 5, 6, 7]


def test_map_draws_from_each_rows_own_seed():
    source = numbers(4).map(lambda example, rng: {"x": example["x"], "noise": rng.random()})
    train = InputFn(source, batch_size=4, training=True)
    whole = global_batches(train, steps=4)
    assert len(set(joined(whole)["noise"])) == 16
    resumed = dataclasses.replace(train, start_step=1)
    np.testing.assert_equal(global_batches(resumed, hosts=2, steps=3), whole[1:])


@pytest.mark.parametrize("spec", [None, {"x": Feature((), "float64")}])
@pytest.mark.parametrize(
    "draw",
    [
        np.random.rand,
        random.random,
        np.random.default_rng(0).random,
        lambda: float(np.random.rand() < 1e-9),
    ],
)
def test_a_map_that_draws_outside_its_seed_is_refused(draw, spec):
    with pytest.raises(tfinputs.ConfigError, match=r"function\(example, rng\)"):
        numbers().map(lambda example: {"x": example["x"] + draw()}, spec=spec)


def test_a_filter_may_remember_but_not_draw():
    with pytest.raises(tfinputs.ConfigError, match="source.partition"):
        numbers().filter(lambda _: random.random() < 0.5)
    seen = set()
    firsts = numbers().filter(lambda e: e["group"] not in seen and not seen.add(e["group"]))
    assert xs(firsts) == [0, 4, 8]


def test_evaluation_leaves_out_a_map_that_is_for_training_only():
    def shift(example):
        return {**example, "x": example["x"] + 100}

    source = Mixture([numbers(3).map(shift, training_only=True), numbers(2, 10)]).select([0, 2, 4])
    assert sorted(drawn(source, 3)) == [11, 100, 102]
    assert real_rows(InputFn(source, batch_size=2, training=False))["x"].tolist() == [0, 2, 11]
    with pytest.raises(tfinputs.DataError, match="training_only.*keep the spec"):
        numbers().map(lambda example: {"x": example["x"]}, training_only=True)


def test_a_function_that_edits_its_example_leaves_the_data_alone():
    class Views(tfinputs.Source):
        def __init__(self):
            self.rows, self.spec = np.zeros((4, 2)), {"x": Feature((2,), "float64")}

        def __len__(self):
            return 4

        def read(self, indices, seeds):
            return {"x": self.rows[: len(indices)]}

    def add_one(example):
        example["x"] += 1
        return example

    for source in (Views(), Arrays({"x": np.zeros((4, 2))})):
        edited = source.filter(add_one).map(add_one)
        assert [row["x"].tolist() for row in edited] == [[1, 1]] * 4
        assert not any(row["x"].any() for row in source)


class Tape:
    """Like a file: reading takes a seek and then a read, and fills one buffer."""

    def __init__(self):
        self.position, self.buffer = 0, np.zeros(2, np.int64)

    def __len__(self):
        return 24

    def __getitem__(self, index):
        self.position = index
        time.sleep(1e-4)
        self.buffer[:] = self.position
        return {"x": self.buffer}


def test_user_code_is_safe_from_other_threads_and_may_reuse_its_buffer():
    tape, threads = Tape(), tfinputs.Resources(threads=4)
    sources = [
        tfinputs.Indexable(tape),
        tfinputs.Indexable(tape),
        Arrays({"i": np.arange(24)}).map(lambda e: {"x": tape[e["i"]]["x"].copy()}),
        Arrays({"i": np.arange(24)}, resources=threads).map(lambda e: tape[e["i"]]),
    ]
    batches = np.arange(24).reshape(-1, 4)
    with ThreadPoolExecutor(4) as pool:
        reads = [[pool.submit(s.read, rows, rows) for s in sources] for rows in batches]
    for rows, results in zip(batches, reads, strict=True):
        assert [result.result()["x"][:, 0].tolist() for result in results] == [rows.tolist()] * 4


FROM_PYTHON = {
    "Indexable": tfinputs.Indexable,
    "Generator": lambda rows: tfinputs.Generator(lambda: iter(rows)),
    "map": lambda rows: numbers(len(rows)).map(lambda e: rows[e["x"]]),
}


@pytest.mark.parametrize("make", FROM_PYTHON.values(), ids=FROM_PYTHON)
def test_masked_floats_become_nan_and_masked_integers_are_refused(make):
    row = np.ma.masked_equal(np.float32([288, -999]), -999)
    (found,) = make(
        [{"row": row, "one": row[1], "rows": [[row], [row]], "int": row[:1].astype(int)}]
    )
    expected = {"row": [288, np.nan], "one": np.nan, "rows": [[[288, np.nan]]] * 2, "int": [288]}
    np.testing.assert_equal(found, expected)
    with pytest.raises(tfinputs.DataError, match=r"'label'.*masked.*\.filled"):
        make([{"label": row.astype(int)}])


@pytest.mark.parametrize(
    ("usual", "odd"),
    [(np.float32(1), 0.1), (np.float16(1), 70_000), (1.0, 2**53 + 1), (True, 2), (1.0, 1j)],
)
def test_no_value_is_rounded_to_a_dtype_that_was_only_inferred(usual, odd):
    source = numbers(10_000).map(lambda e: {"x": odd if e["x"] == 5001 else usual})
    with pytest.raises(tfinputs.DataError, match="Example 5001 .*inferred"):
        source[5001]


def test_a_declared_float_rounds_but_does_not_overflow():
    source = tfinputs.Indexable([0.1, np.nan, 1e6], features={"data": Feature((), "float16")})
    np.testing.assert_equal([source[0]["data"], source[1]["data"]], np.float16([0.1, np.nan]))
    with pytest.raises(tfinputs.DataError, match="Item 2 .*declared"):
        source[2]


def test_a_source_of_ones_own_may_assign_its_spec_and_metadata():
    @dataclasses.dataclass(frozen=True)
    class Ones(tfinputs.Source):
        spec: dict
        size: int

        def __len__(self):
            return self.size

        def read(self, indices, seeds):
            return {"x": np.ones(len(indices), self.stored_spec["x"].dtype)}

    class Assigned(tfinputs.Source):
        __len__, read, size = Ones.__len__, Ones.read, 2

        def __init__(self):
            self.spec = self.stored_spec = {"x": Feature((), "int8")}
            self.metadata = {"author": "me"}

    assert xs(Ones({"x": Feature((), "int8")}, 2)) == xs(Assigned()) == [1, 1]
    assert Assigned().select([0]).metadata == {"author": "me"}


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


def pets(*names, labels=None, key="class_names"):
    """Example i has the class i, whose name is also its feature "truth"."""

    class Pets(Arrays):
        metadata = property(lambda _: {key: {"label": list(names)}})

    labels = list(range(len(names))) if labels is None else labels
    return Pets({"truth": names, "label": labels})


def test_classes_that_are_numbered_differently_are_refused_or_renumbered_by_name():
    sources = [pets("cat", "dog"), pets("eel", "cat", "dog", labels=[0, 1, -1])]
    with pytest.raises(tfinputs.ConfigError, match=r"\{'label': \['cat', 'dog', 'eel'\]\}"):
        Mixture(sources)
    mixed = Mixture(sources, class_names={"label": ["cat", "dog", "eel"]})
    assert [row["label"] for row in mixed] == [0, 1, 2, 0, -1]
    assert mixed.metadata["class_names"] == {"label": ["cat", "dog", "eel"]}
    assert sorted(next(InputFn(mixed, batch_size=5, training=True).numpy())["label"]) == [
        -1,
        0,
        0,
        1,
        2,
    ]
    kept = Mixture(sources, class_names={"label": []})
    assert [row["label"] for row in kept] == [0, 1, 0, 1, -1]
    assert not kept.metadata["class_names"]
    assert kept.fingerprint() != mixed.fingerprint()
    with pytest.raises(tfinputs.ConfigError, match=r"lacks \['eel'\]"):
        Mixture(sources, class_names={"label": ["cat", "dog"]})


def test_class_names_that_agree_are_united():
    mixed = Mixture([pets("cat"), pets("cat", "dog").select([1])])
    assert mixed.metadata["class_names"] == {"label": ["cat", "dog"]}


def test_class_names_that_a_file_lists_without_a_feature_are_compared_too(tmp_path):
    sources = []
    for names in (["cat", "dog"], ["dog", "cat"]):
        with h5py.File(tmp_path / names[0], "w") as file:
            file["id"], file["y"], file.attrs["class_names"] = [7, 8], [0, 1], names
        sources.append(tfinputs.HDF5(tmp_path / names[0]))
    with pytest.raises(tfinputs.ConfigError, match=r"\{'y': \['cat', 'dog'\]\}"):
        Mixture([source.map(dict) for source in sources])
    by_name = Mixture(sources, class_names={"y": ["cat", "dog"]})
    by_hand = Mixture([sources[0], sources[1].map(lambda e: {**e, "y": 1 - e["y"]})])
    assert [row["y"] for row in by_name] == [row["y"] for row in by_hand] == [0, 1, 1, 0]
    assert by_hand.metadata["class_names"] == ["cat", "dog"]


@pytest.mark.parametrize(
    ("change", "kept"),
    [(lambda ids: ids[:2], True), (lambda ids: [*ids, 1], True), (lambda ids: ids + 1, False)],
)
def test_a_vocabulary_survives_a_map_that_cuts_or_extends_the_ids(change, kept):
    class Text(tfinputs.Indexable):
        metadata = property(lambda _: {"vocabularies": {"data": "abcdef"}})

    mapped = Text([[2, 3, 4], [5, 2]]).map(lambda example: change(example["data"]))
    assert mapped.metadata["vocabularies"] == ({"data": "abcdef"} if kept else {})


def test_renumbering_leaves_padding_alone():
    class Boxes(tfinputs.Indexable):
        metadata = property(lambda _: {"class_names": {"data": {0: "cat", 7: "dog"}}})

    mixed = Mixture([Boxes([[0], [7, 0]])], class_names={"data": ["eel", "dog", "cat"]})
    assert mixed.read(np.arange(2), np.arange(2))["data"].tolist() == [[2, 0], [1, 2]]


@pytest.mark.parametrize("key", ["class_names", "vocabularies"])
def test_class_names_follow_the_labels_through_map(key):
    first, second = pets("cat", "dog", key=key), pets("dog", "cat", key=key)
    with pytest.raises(tfinputs.ConfigError, match="'y'"):
        Mixture([source.map(lambda e: {"y": int(e["label"])}) for source in (first, second)])
    aligned = second.map(lambda e: {**e, "label": 1 - e["label"]})
    assert not aligned.metadata[key]
    mixed = Mixture([aligned, first])
    assert all(mixed.metadata[key]["label"][e["label"]] == e["truth"].decode() for e in mixed)


def test_indexable_takes_an_array_that_has_a_shape_but_no_length():
    class Chunked:
        shape = (3, 2)

        def __getitem__(self, index):
            return np.full(2, index)

    assert [row["data"][0] for row in tfinputs.Indexable(Chunked())] == [0, 1, 2]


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


def test_indexable_is_read_by_several_threads_on_request():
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


@pytest.mark.parametrize("features", [None, {"data": Feature((), "int64")}])
def test_a_generator_that_shuffles_is_refused(features):
    rng = np.random.default_rng(0)
    with pytest.raises(tfinputs.DataError, match="same order"):
        tfinputs.Generator(lambda: rng.permutation(100), features=features)
    late = tfinputs.Generator(lambda: [*range(300), *rng.permutation(300)], features=features)
    with pytest.raises(tfinputs.DataError, match="same order"):
        list(InputFn(late, batch_size=100, training=False).numpy(shard=(1, 2)))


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

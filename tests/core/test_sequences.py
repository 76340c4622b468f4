"""Length buckets and packing."""

import collections
import dataclasses
import functools

import numpy as np
import pytest

import tfinputs
from tests.core.test_input_fn import Squares
from tests.helpers import global_batches, take
from tfinputs import Arrays, Buckets, InputFn
from tfinputs.sources import packing, scan

SENTENCES = [" ".join(["w" * (i + 1)] * (1 + i * 7 % 11)) for i in range(23)]
COILS = tfinputs.Indexable([np.ones((4, 8)), np.ones((4, 9))])


def tokenise(example):
    """Sentence i becomes its number of words times the token i + 1."""
    return {"ids": np.array([len(word) for word in example["text"].split()], np.int32)}


def tokenised():
    return Arrays({"text": SENTENCES}).map(tokenise)


def bucketed(**arguments):
    buckets = Buckets([3, 7, 11], batch_sizes=[8, 4, 2])
    return InputFn(tokenised(), buckets=buckets, tpu=True, **arguments)


def test_buckets_have_fixed_shapes_alike_on_all_hosts_and_resume_after_a_tokeniser():
    train = bucketed(training=True)
    whole = global_batches(train, steps=12)
    assert {batch["ids"].shape for batch in whole} == {(8, 3), (4, 7), (2, 11)}
    for batch in whole:
        assert ((batch["ids"] > 0).sum(axis=1) == batch["_length_ids"]).all()
        assert batch["_length_ids"].min() > {3: 0, 7: 3, 11: 7}[batch["ids"].shape[1]]
    for step in (0, 1, 5, 11):
        resumed = dataclasses.replace(train, start_step=step)
        np.testing.assert_equal(global_batches(resumed, hosts=2, steps=12 - step), whole[step:])


def test_all_buckets_go_through_their_epochs_at_one_pace():
    batches = take(bucketed(training=True).numpy(), 300)
    visits = collections.Counter(token for batch in batches for token in batch["ids"][:, 0])
    assert len(visits) == 23
    assert max(visits.values()) - min(visits.values()) <= 3  # Of about 45.


def test_bucketed_evaluation_holds_each_example_once():
    test = bucketed(training=False)
    batches = global_batches(test, hosts=2)
    assert len(batches) == test.steps()
    tokens = [token for batch in batches for token in batch["ids"][batch["_mask"], 0]]
    assert sorted(tokens) == list(range(1, 24))


def test_an_overlong_example_is_refused_or_counted(caplog):
    with pytest.raises(tfinputs.DataError, match="2 of the 23 .* first example 3.*bucket of 11"):
        InputFn(tokenised(), batch_size=2, buckets=Buckets([10]))
    test = InputFn(
        tokenised(), batch_size=2, training=False, buckets=Buckets([10], overlong="drop")
    )
    assert test.dropped == 2
    assert "2 of the 23" in caplog.text
    assert sum(batch["_mask"].sum() for batch in test.numpy()) == 21


def test_evaluation_is_bucketed_by_its_own_lengths():
    cropped = tokenised().map(lambda e: {"ids": e["ids"][:3]}, training_only=True)
    both = InputFn(cropped, batch_size=1, buckets=Buckets([3, 11]))
    assert {batch["ids"].shape[1] for batch in take(both.numpy(mode="train"), 23)} == {3}
    found = {int(b["ids"][0, 0]): int(b["_length_ids"][0]) for b in both.numpy(mode="eval")}
    assert found == {i + 1: len(text.split()) for i, text in enumerate(SENTENCES)}


def test_the_longer_of_a_pair_picks_the_bucket():
    pairs = tfinputs.Indexable([{"a": [1], "b": [1, 2, 3]}, {"a": [4, 5], "b": [6]}])
    batches = list(InputFn(pairs, batch_size=1, training=False, buckets=Buckets([2, 4])).numpy())
    assert [(batch["a"].tolist(), batch["b"].tolist()) for batch in batches] == [
        ([[1, 0, 0, 0]], [[1, 2, 3, 0]]),
        ([[4, 5]], [[6, 0]]),
    ]


def test_buckets_keep_a_mixtures_weights():
    short = tfinputs.Indexable([[1], [1, 1, 1]])
    long = tfinputs.Indexable([[2] * (1 + i % 4) for i in range(40)])
    mixture = tfinputs.Mixture([short, long], weights=[3, 1])
    train = InputFn(mixture, batch_size=8, training=True, buckets=Buckets([1, 4]))
    firsts = np.concatenate([batch["data"][:, 0] for batch in take(train.numpy(), 100)])
    assert (firsts == 1).mean() == pytest.approx(0.75, abs=0.02)


def test_buckets_go_past_damage_only_on_request():
    source = Squares(200, damaged=[100]).map(
        lambda e: {"ids": [1] * (e["x"] % 3)}, spec={"ids": tfinputs.Feature([None], "int32")}
    )
    with pytest.raises(tfinputs.DamageError, match="Row 100"):
        InputFn(source, batch_size=50, buckets=Buckets([2]))
    test = InputFn(source, batch_size=50, training=False, buckets=Buckets([2]), on_error="skip")
    assert (sum(batch["_mask"].sum() for batch in test.numpy()), test.skipped) == (199, [100])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Buckets([8, 4]), "ascending"),
        (lambda: Buckets([4, 8], batch_sizes=[2]), "one for each length"),
        (lambda: InputFn(Arrays({"x": [1]}), buckets=Buckets([4])), "nothing to bucket"),
        (lambda: InputFn(tokenised(), buckets=Buckets([11], keys="id")), "Did you mean 'ids'"),
        (lambda: InputFn(COILS, buckets=Buckets([9], keys="data")), r"\(4, None\).*source.map"),
        (lambda: bucketed(read="streamed"), "buckets.*tfinputs convert"),
        (lambda: bucketed(training=True).numpy(devices=4), "size 2 cannot be divided among 4"),
        (lambda: bucketed().numpy(mode="infer"), "reorder"),
        (lambda: bucketed(batch_size=4), "batch_sizes"),
    ],
)
def test_wrong_buckets_are_refused(make, message):
    with pytest.raises(tfinputs.ConfigError, match=message):
        make()


def test_pairs_are_packed_with_segment_ids_and_positions():
    pairs = [{"a": [1, 0, 1], "b": [4]}, {"a": [2], "b": [5, 5]}, {"a": [3] * 4, "b": [6, 6]}]
    source = tfinputs.Indexable(pairs).pack({"a": 4, "b": 4})
    rows = [{name: value.tolist() for name, value in row.items()} for row in source]
    assert rows == [
        {
            "a": [3, 3, 3, 3],
            "a_segment_ids": [1, 1, 1, 1],
            "a_positions": [0, 1, 2, 3],
            "b": [6, 6, 0, 0],
            "b_segment_ids": [1, 1, 0, 0],
            "b_positions": [0, 1, 0, 0],
        },
        {
            "a": [1, 0, 1, 2],
            "a_segment_ids": [1, 1, 1, 2],
            "a_positions": [0, 1, 2, 0],
            "b": [4, 5, 5, 0],
            "b_segment_ids": [1, 2, 2, 0],
            "b_positions": [0, 0, 1, 0],
        },
    ]
    assert source.metadata["packing"] == {"examples": 3, "dropped": 0, "fill": {"a": 1, "b": 5 / 8}}


@pytest.mark.parametrize("case", range(20))
def test_packing_places_every_example_once_and_overfills_no_row(case):
    rng = np.random.default_rng(case)
    room = rng.integers(1, 40, size=1 + case % 2)
    sizes = rng.integers(room + 1, size=(rng.integers(1, 200), len(room)))
    rows = packing.pack(sizes, room)
    assert sorted(rows["members"]) == list(range(len(sizes)))
    assert (np.add.reduceat(sizes[rows["members"]], rows["starts"][:-1]) <= room).all()


def test_a_released_packing_never_changes():
    rows = packing.pack(np.array([[3], [5], [2], [3], [1], [5], [3]]), np.array([8]))
    assert rows["members"].tolist() == [1, 0, 5, 6, 3, 2, 4]
    assert rows["starts"].tolist() == [0, 2, 4, 7]


def test_packed_sentences_unpack_to_the_originals_and_resume():
    source = tokenised().pack({"ids": 16})
    found = [
        row["ids"][row["ids_segment_ids"] == segment].tolist()
        for row in source
        for segment in range(1, row["ids_segment_ids"].max() + 1)
    ]
    assert sorted(found) == [[i + 1] * len(text.split()) for i, text in enumerate(SENTENCES)]
    train = InputFn(source, batch_size=4, training=True, tpu=True)
    resumed = dataclasses.replace(train, start_step=3)
    np.testing.assert_equal(global_batches(resumed, hosts=2, steps=3), take(train.numpy(), 6)[3:])


def test_packing_refuses_or_counts_what_does_not_fit(caplog):
    with pytest.raises(tfinputs.DataError, match=r"2 of the 23 .*\{'ids': 11\}"):
        tokenised().pack({"ids": 10})
    packing = tokenised().pack(10, overlong="drop").metadata["packing"]
    assert (packing["dropped"], packing["dropped_tokens"]) == (2, {"ids": 22})
    assert f"22 of the {len(' '.join(SENTENCES).split())} tokens" in caplog.text


def test_one_length_packs_every_feature_that_varies():
    pairs = tfinputs.Indexable([{"a": [1], "b": [2, 2], "n": 0}, {"a": [3, 3], "b": [4], "n": 1}])
    np.testing.assert_equal(list(pairs.pack(3)), list(pairs.pack({"a": 3, "b": 3})))
    with pytest.raises(tfinputs.ConfigError, match="no feature that varies"):
        Arrays({"x": [1]}).pack(3)


def test_random_lengths_are_an_error_not_a_garbled_row():
    source = Arrays({"x": np.arange(20)}).map(lambda _, rng: {"ids": np.ones(rng.integers(1, 6))})
    with pytest.raises(tfinputs.DataError, match="when it was packed"):
        list(source.pack({"ids": 8}))


def test_lengths_are_measured_once_under_a_cache_key(tmp_path):
    np.savez(tmp_path / "x.npz", x=np.arange(300))
    calls = []

    def repeat(example):
        calls.append(example)
        return {"ids": np.ones(example["x"] % 5)}

    def calls_to_pack(cache_key):
        calls.clear()
        source = Arrays(tmp_path / "x.npz").map(repeat, cache_key=cache_key)
        calls.clear()
        source.pack({"ids": 8})
        return len(calls)

    assert [calls_to_pack(key) for key in ("a", "a", "b", None, None)] == [300, 0, 300, 300, 300]


def test_functions_with_one_cache_key_keep_their_own_lengths(tmp_path):
    np.savez(tmp_path / "x.npz", x=np.arange(1000))

    def tokens(example, odd):  # The functions differ in one example, which is not a sample.
        return {"ids": np.ones(odd if example["x"] == 501 else example["x"] % 2)}

    def closing_over(odd):
        return lambda example: tokens(example, odd)

    functions = {
        2: lambda example: tokens(example, 2),
        3: lambda example: tokens(example, 3),
        4: closing_over(4),
        5: closing_over(5),
        6: functools.partial(tokens, odd=6),
        7: functools.partial(tokens, odd=7),
    }
    for odd, function in functions.items():
        source = Arrays(tmp_path / "x.npz").map(function, cache_key="v1")
        assert scan.lengths(source, ["ids"]).values.max() == odd


def test_a_verdict_of_damage_is_not_taken_from_the_cache(tmp_path):
    class Stored(Squares):
        def cache_identity(self):
            return str(tmp_path)

    def skipped(damaged):
        source = Stored(200, damaged=damaged).map(lambda e: [1] * (e["x"] % 3), cache_key="v1")
        return scan.lengths(source, ["data"]).damaged.tolist()

    assert [skipped(damaged) for damaged in ([100, 101], [101], [])] == [[100, 101], [101], []]

"""Schedules of weights and batch sizes, and block order through mixtures."""

import collections
import dataclasses
import itertools

import numpy as np
import pytest

import tfinputs
from tfinputs import Arrays, Blocks, ConfigError, InputFn, Mixture, ResumeState

SIZES = (37, 50, 13)


def sources():
    """Source n holds the ids from 1000 * n on."""
    return [Arrays({"id": 1000 * n + np.arange(size)}) for n, size in enumerate(SIZES)]


def batches(fn, steps, **arguments):
    with fn.numpy(**arguments) as iterator:
        return [batch["id"].tolist() for batch in itertools.islice(iterator, steps)]


def stream(fn, steps):
    return [number for batch in batches(fn, steps) for number in batch]


def train(source, batch_size=8, **arguments):
    return InputFn(source, batch_size=batch_size, training=True, **arguments)


def assert_whole_epochs(ids):
    for n, size in enumerate(SIZES):
        own = [number for number in ids if number // 1000 == n]
        assert len(own) > size
        for start in range(0, len(own), size):
            assert len(set(own[start : start + size])) == len(own[start : start + size])


def test_a_batch_schedule_cuts_the_same_stream_at_other_places():
    fn = train(sources()[0], {0: 4, 3: 12, 5: 2})
    found = batches(fn, 8)
    assert list(map(len, found)) == [4, 4, 4, 12, 12, 2, 2, 2]
    assert list(itertools.chain(*found)) == stream(train(sources()[0], 42), 1)
    halves = [batches(fn, 8, shard=(rank, 2)) for rank in range(2)]
    assert [left + right for left, right in zip(*halves, strict=True)] == found
    assert batches(fn.resume(fn.state(4)), 4) == found[4:]
    assert fn.steps() == 6  # 4 + 4 + 4 + 12 + 12 = 36, and the 37th example takes one more.
    evaluation = dataclasses.replace(fn, training=False)
    assert evaluation.steps() == len(batches(evaluation, 99)) == 10


def test_weights_change_at_their_example_and_each_source_goes_on_where_it_was():
    weights = {0: [1, 0, 0], 21: [1, 3, 0], 421: [0, 1, 1], 521: [2, 0, 0]}
    ids = stream(train(Mixture(sources(), weights=weights)), 80)
    counts = [
        collections.Counter(number // 1000 for number in ids[start:end])
        for start, end in itertools.pairwise([*weights, 640])
    ]
    expected = [{0: 21}, {0: 100, 1: 300}, {1: 50, 2: 50}, {0: 119}]
    assert counts == [pytest.approx(count, abs=1) for count in expected]
    assert_whole_epochs(ids)


def test_a_schedule_holds_through_a_subset_and_an_outer_mixture():
    first, second, third = sources()
    inner = Mixture([first, second], weights={0: [1, 0], 40: [0, 1]}).select(slice(0, None, 2))
    ids = stream(train(Mixture([inner, third], weights=[1, 1])), 10)
    assert [{number // 1000 for number in part} for part in (ids[:40], ids[40:])] == [
        {0, 2},
        {1, 2},
    ]


def test_resume_accepts_a_schedule_that_differs_only_in_the_future():
    def job(batch_size, weights):
        return train(Mixture(sources(), weights=weights), batch_size)

    text = job(8, [0, 2, 1]).state(5).to_json()
    later = job({0: 8, 5: 16}, {0: [0, 2, 1], 40: [1, 1, 1]})
    state = ResumeState.from_json(text)
    assert_whole_epochs(stream(job(8, [0, 2, 1]), 5) + stream(later.resume(state), 20))
    state.step = 9  # As a checkpoint's member, it now describes the new schedule.
    assert batches(later.resume(state), 1) == batches(later, 10)[9:]
    with pytest.raises(ConfigError, match="batch size from later steps"):
        job({0: 8, 4: 16}, [0, 2, 1]).resume(ResumeState.from_json(text))
    with pytest.raises(ConfigError, match="weights from later examples"):
        job(8, {0: [0, 2, 1], 39: [1, 1, 1]}).resume(ResumeState.from_json(text))
    with pytest.raises(ConfigError, match="weights from later examples"):
        job({0: 8, 5: 16}, [0, 2, 1]).resume(state)


def test_blocks_through_a_mixture_keep_the_weights_the_epochs_and_the_hosts():
    mixture = Mixture(sources(), weights={0: [1, 2, 1], 400: [1, 0, 0]})
    fn = train(mixture, {0: 4, 100: 8}, shuffle=Blocks(4, lanes=4, window=2))
    found = batches(fn, 110)
    ids = list(itertools.chain(*found))
    counts = collections.Counter(number // 1000 for number in ids[:400])
    assert counts == pytest.approx({0: 100, 1: 200, 2: 100}, abs=4) and max(ids[400:]) < 1000
    assert_whole_epochs(ids[:400])
    halves = [batches(fn, 110, shard=(rank, 2)) for rank in range(2)]
    assert [left + right for left, right in zip(*halves, strict=True)] == found


def test_each_source_of_a_mixture_has_its_own_blocks():
    parts = [Arrays({"id": 10**4 * n + np.arange(4096)}) for n in range(2)]
    ids = stream(
        train(Mixture(parts, weights=[1, 1]), 64, shuffle=Blocks(64, lanes=1, window=2)), 3
    )
    # A window is two blocks, and each source gives 96 rows of its first.
    assert len({(number // 10**4, number % 10**4 // 64) for number in ids}) == 4


def test_a_config_holds_schedules(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros(9, int))
    np.save(tmp_path / "b.npy", np.ones(9, int))
    (tmp_path / "job.toml").write_text("""version = 1
[source]
type = "Mixture"
sources = [{type = "Arrays", data = "a.npy"}, {type = "Arrays", data = "b.npy"}]
weights = {0 = [1, 0], 0_002 = [0, 1]}
[input]
training = true
batch_size = {0 = 2, 1 = 3}""")
    found = itertools.islice(tfinputs.load_config(tmp_path / "job.toml").numpy(), 2)
    assert [batch["data"].tolist() for batch in found] == [[0, 0], [1, 1, 1]]


@pytest.mark.parametrize(
    ("batch_size", "weights", "arguments", "message"),
    [
        ({5: 8}, [1, 1, 1], {}, "0 among them"),
        ({0: 8, "0": 4}, [1, 1, 1], {}, "each once"),
        ({0: 8, 1: 0}, [1, 1, 1], {}, "batch_size is 0"),
        ({0: 8, -1: 4}, [1, 1, 1], {}, "A key of batch_size"),
        (8, {0: [1, 1, 1], 9: [0, 0, 0]}, {}, "not all 0"),
        (8, {0: 1}, {}, "give 3 numbers"),
        ({0: 8, 1: 4}, [1, 1, 1], {"shuffle": Blocks(lanes=8)}, "lanes must divide"),
        ({0: 8, 1: 4}, [1, 1, 1], {"buckets": tfinputs.Buckets([4])}, "cannot follow a schedule"),
    ],
)
def test_a_wrong_schedule_is_refused(batch_size, weights, arguments, message):
    with pytest.raises(ConfigError, match=message):
        train(Mixture(sources(), weights=weights), batch_size, **arguments)


def test_a_later_batch_size_that_the_hosts_cannot_divide_is_refused_at_the_start():
    with pytest.raises(ConfigError, match="size 6 cannot be divided among 4"):
        train(sources()[0], {0: 8, 10**6: 6}).numpy(shard=(0, 4))

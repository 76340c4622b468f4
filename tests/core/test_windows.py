import numpy as np

import tfinputs
from tfinputs.sources.windows import Windows


def windows(choose):
    """Returns windows of two rows, two apart, in the episodes 0 to 4 and 7 to 10."""
    rows = tfinputs.Arrays({"x": np.arange(11), "y": np.zeros((11, 3))})
    cuts = {"firsts": np.array([0, 7]), "counts": np.array([3, 2])}
    return Windows(rows, **cuts, length=2, stride=2, choose=choose)


def test_every_window_lies_inside_its_episode():
    source = windows("all")
    assert [example["x"].tolist() for example in source] == [
        [0, 2],
        [1, 3],
        [2, 4],
        [7, 9],
        [8, 10],
    ]
    assert source.spec["y"].shape == (2, 3)
    assert list(source.narrowed(["x"]).spec) == ["x"]
    sides = [sorted(example["x"][0] for example in side) for side in source.partition(0.5)]
    assert sorted(sides) == [[0, 1, 2], [7, 8]]


def test_training_draws_a_start_and_evaluation_takes_the_first():
    source = windows("random")
    evaluated = source.for_evaluation()
    indices, seeds = np.arange(100) % 2, np.arange(100)
    assert len(source) == len(evaluated) == 2
    assert set(source.read(indices, seeds)["x"][:, 0]) == {0, 1, 2, 7, 8}
    assert evaluated.read(indices, seeds)["x"][:, 0].tolist() == [0, 7] * 50

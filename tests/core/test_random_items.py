"""An `Indexable` that draws from a global generator is a function of the step too."""

import dataclasses
import random

import numpy as np
import pytest

import tfinputs
from tests.helpers import global_batches


@dataclasses.dataclass
class Noisy:
    draw: object

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return {"i": index, "noise": self.draw()}


@pytest.mark.slow
def test_random_items_resume_exactly_and_differ_between_epochs():
    source = tfinputs.Indexable(Noisy(lambda: random.random() + np.random.rand()))

    def train(**options):
        return tfinputs.InputFn(source, batch_size=4, training=True, **options)

    whole = global_batches(train(), steps=6)
    assert len({noise for batch in whole for noise in batch["noise"]}) == 24
    np.testing.assert_equal(global_batches(train(start_step=2), hosts=2, steps=4), whole[2:])


def test_a_generator_that_seeding_cannot_reach_is_refused():
    with pytest.raises(tfinputs.ConfigError, match="differs from one read to the next"):
        tfinputs.Indexable(Noisy(np.random.default_rng().random))
    accepted = tfinputs.Indexable(Noisy(np.random.default_rng().random), repeatable=False)
    assert accepted[0]["noise"] != accepted[0]["noise"]

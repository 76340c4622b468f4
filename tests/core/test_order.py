import tracemalloc

import numpy as np
import pytest

import tfinputs
from tfinputs import hashing, order, plan
from tfinputs.share import share_for


def training(size, batch, *, seed=0, shuffle=True, shard=None):
    return plan.Training(
        share_for(batch, shard=shard), size, seed, shuffle, weights={}, sizes={0: batch}
    )


def test_the_hash_is_splitmix64():
    # The generator's published first outputs for the state 0.
    expected = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert hashing.fold(0, np.arange(3)).view(np.uint64).tolist() == expected


def test_released_orders_never_change():
    assert training(7, 7).rows(0, 2).indices.tolist() == [6, 0, 3, 4, 1, 2, 5, 1, 5, 4, 6, 0, 2, 3]
    assert training(100, 6).rows(16, 1).indices.tolist() == [76, 99, 57, 96, 80, 9]
    assert training(10**10, 2, seed=7).rows(10**6, 1).indices.tolist() == [4895349881, 9899143828]
    assert training(10, 2).rows(0, 1).seeds.tolist() == [5095610196844313600, 3982070227906906278]
    in_blocks = training(14, 14, shuffle=tfinputs.Blocks(3, lanes=2, window=2)).rows(0, 1)
    assert in_blocks.indices.tolist() == [10, 9, 8, 6, 11, 7, 3, 4, 12, 5, 1, 0, 13, 2]
    mixed = order.Draws([range(3), range(3, 9)], [1, 3], 0, True).at(np.arange(12))
    assert mixed.tolist() == [2, 8, 3, 6, 1, 5, 7, 4, 6, 0, 7, 4]


@pytest.mark.parametrize("size", [1, 2, 3, 9, 63, 64, 65, 66, 97, 1000, 1024, 1025, 65_537])
def test_every_epoch_holds_every_index_once(size):
    epochs = order.epochs(np.arange(4 * size), size, 5).reshape(4, size)
    assert (np.sort(epochs) == np.arange(size)).all()
    if size > 8:
        assert len({tuple(epoch) for epoch in epochs}) == 4


def test_a_seed_does_not_repeat_another_seeds_epoch():
    epochs = [training(50, 50, seed=s).rows(e, 1).indices for s in range(4) for e in range(4)]
    assert len(set(map(tuple, epochs))) == 16


@pytest.mark.parametrize("size", [3, 5, 10, 65])
def test_every_index_and_pair_is_equally_likely(size):
    count = 20_000
    epochs = order.epochs(np.arange(count * size), size, 1).reshape(count, size)
    places = np.bincount((epochs * size + np.arange(size)).ravel())
    pairs = np.bincount(epochs[:, 0] * size + epochs[:, 1], minlength=size * size)
    for seen in (places, pairs[~np.eye(size, dtype=bool).ravel()]):
        chi_square = ((seen - seen.mean()) ** 2 / seen.mean()).sum()
        assert chi_square < len(seen) + 5 * np.sqrt(2 * len(seen))


def test_ten_billion_examples_take_constant_memory():
    tracemalloc.start()
    indices = training(10**10, 256).rows(10**9, 16).indices
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20
    assert len(set(indices.tolist())) == 4096
    assert np.bincount(indices // 10**9, minlength=10).min() > 300
    assert indices.max() < 10**10


@pytest.mark.parametrize("case", range(40))
def test_a_block_order_holds_every_index_once_an_epoch(case):
    rng = np.random.default_rng(case)
    size, block, lanes, window = (int(rng.integers(1, top)) for top in (300, 40, 9, 5))
    blocks = tfinputs.Blocks(block, lanes=lanes, window=window)
    epochs = order.block_epochs(np.arange(3 * size), size, case, blocks).reshape(3, size)
    assert (np.sort(epochs) == np.arange(size)).all()


def test_hosts_own_their_blocks_and_join_to_the_one_host_batch():
    blocks = tfinputs.Blocks(10, lanes=4, window=3)
    whole = training(2003, 16, shuffle=blocks).rows(0, 125).indices.reshape(125, 16)
    shares = [
        training(2003, 16, shuffle=blocks, shard=(host, 4)).rows(0, 125).indices.reshape(125, 4)
        for host in range(4)
    ]
    np.testing.assert_array_equal(np.hstack(shares), whole)
    # 201 blocks; only those at the three borders between hosts may be shared.
    assert sum(len(np.unique(share // 10)) for share in shares) <= 201 + 3


def test_a_schedule_keeps_to_its_weights_and_counts_each_choice_in_turn():
    weights = np.array([0.5, 0.2, 0.2999, 0.0001, 0])
    choice, before = order.Schedule(list(weights), 3).at(np.arange(100_000))
    for number, weight in enumerate(weights):
        assert before[choice == number].tolist() == list(range((choice == number).sum()))
        assert np.abs(np.cumsum(choice == number) - weight * np.arange(100_000)).max() < 5
    far = order.Schedule(list(weights), 3).at(np.array([10**12]))
    assert abs(far[1][0] - weights[far[0][0]] * 10**12) < 5

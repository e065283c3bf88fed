"""Seeded properties of the order: every position once an epoch, however the work is divided."""

from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from lmkiln.data.batching.batch import NO_TARGET
from lmkiln.data.batching.blocks import TokenBlocks, cut_rows
from lmkiln.data.batching.order import Mixture, shuffled

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)
seeds = st.integers(0, 2**63 - 1)


@seeded
@given(st.integers(1, 1500), seeds)
def test_the_shuffle_is_a_permutation(count, seed):
    assert sorted(order := shuffled(np.arange(count), count, (seed,))) == list(range(count))
    assert shuffled(np.arange(count)[-3:], count, (seed,)).tolist() == order[-3:].tolist()


def test_the_shuffle_is_global_and_needs_no_index():
    tenths = Counter(shuffled(np.arange(5000), 10**15, (0,)) // 10**14)
    assert len(tenths) == 10 and all(400 < count < 600 for count in tenths.values())


@seeded
@given(st.integers(2, 700), st.integers(1, 8), st.sampled_from([1, 2, 4]), st.integers(1, 9), st.integers(1, 12), seeds)
def test_each_token_is_a_target_once_an_epoch_for_any_number_of_ranks(count, length, cuts, ranks, per_step, seed):
    def blocks():
        return TokenBlocks(np.arange(1, count + 1), length * cuts, 0, (seed,))

    per_epoch = blocks().per_epoch()
    views = [blocks() for _ in range(ranks)]
    for epoch in range(2):
        seen = []
        for first in range(epoch * per_epoch, (epoch + 1) * per_epoch, per_step):
            step = range(first, min(first + per_step, (epoch + 1) * per_epoch))
            for rank, view in enumerate(views):
                if mine := step[rank::ranks]:
                    batch = cut_rows(view.take(np.array(mine)), length, 0, 0)
                    counted = batch.labels != NO_TARGET
                    assert (batch.labels[counted] == batch.input_ids[counted] + 1).all()
                    seen += batch.labels[counted].tolist()
        assert sorted(seen) == list(range(1, count + 1))


def test_epochs_and_seeds_have_their_own_orders():
    def order(seed, epoch):
        blocks = TokenBlocks(np.arange(1, 101), 2, 0, (seed,))
        return tuple(blocks.take(50 * epoch + np.arange(50))[:, 1])

    assert len({order(0, 0), order(0, 1), order(1, 0)}) == 3


@seeded
@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=6))
def test_a_mixture_deals_each_source_its_share_in_order(weights):
    mixture = Mixture(weights)
    taken = Counter()
    for position in range(300):
        source, index = mixture.locate(position)
        assert index == taken[source]
        taken[source] += 1
    assert all(
        abs(taken[source] - 300 * weight / sum(weights)) <= len(weights) for source, weight in enumerate(weights)
    )

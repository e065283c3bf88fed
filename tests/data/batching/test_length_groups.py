from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lmkiln.data.batching.example_data import row_sizes
from lmkiln.data.batching.length_groups import GroupedExamples
from lmkiln.data.preparing.example_store import ENTRY, Examples
from lmkiln.data.preparing.token_store import StoredTokens


def examples_of(count, group=0):
    index = np.zeros(count, ENTRY)
    index["start"] = np.arange(count)
    index["group"] = group
    index["first"] = np.random.default_rng(count).integers(1, 40, count)
    return Examples(index, None)


def batches(grouped, start, stop):
    while start < stop:
        count = grouped.in_batch(start)
        yield grouped.entries(start, count)
        start += count


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(1, 3000), st.integers(1, 300), st.integers(0, 9) | st.none())
def test_each_example_comes_once_an_epoch(count, batch_tokens, seed):
    grouped = GroupedExamples([examples_of(count)], None, partial(row_sizes, 0, 99), batch_tokens, 20, seed)
    for epoch in (0, 1):
        seen = np.concatenate(list(batches(grouped, epoch * count, (epoch + 1) * count)))["start"].tolist()
        assert (seen if seed is None else sorted(seen)) == list(range(count))


def test_batches_keep_to_their_tokens_with_little_padding():
    grouped = GroupedExamples([examples_of(9000)], None, partial(row_sizes, 2, 99), 512, 22, 0)
    lengths = [entries["first"] + 2 for entries in batches(grouped, 0, 9000)]
    padded = [len(each) * each.max() for each in lengths]
    assert max(padded) <= 512 and sum(map(sum, lengths)) > 0.97 * sum(padded)
    assert abs(np.corrcoef([each.max() for each in lengths[:200]], range(200))[0, 1]) < 0.3


def test_groups_come_in_their_shares():
    grouped = GroupedExamples([examples_of(100), examples_of(900, 1)], [1, 1], partial(row_sizes, 0, 99), 256, 20, 0)
    assert np.concatenate(list(batches(grouped, 0, 1000)))["group"].mean() == pytest.approx(0.5)


def test_an_index_too_large_for_memory_gives_the_same_entries(tmp_path):
    index = examples_of(9000).entries(np.arange(9000))
    index.tofile(tmp_path / "index")
    on_disk = Examples(StoredTokens([(tmp_path / "index", 0, 9000)], ENTRY), None, in_memory=False)
    for count in (0, 3, 5000):
        numbers = np.random.default_rng(count).integers(0, 9000, count)
        assert on_disk.entries(numbers).tolist() == index[numbers].tolist()

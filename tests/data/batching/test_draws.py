import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from lmkiln.data.batching.draws import Draws

numbers = st.integers(0, 9) | st.integers(2**32 - 2, 2**32 + 1) | st.integers(0, 2**64 - 1)
keys_of_one_length = st.integers(1, 4).flatmap(lambda n: st.lists(st.tuples(*[numbers] * n), min_size=1, max_size=6))


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(keys_of_one_length, st.integers(1, 600))
def test_the_draws_are_those_of_a_numpy_generator_for_each_key(keys, count):
    found = Draws(np.array(keys, np.uint64), count).at(np.arange(len(keys))[:, None], np.arange(count))
    assert np.array_equal(found, [np.random.default_rng(key).random(count) for key in keys])

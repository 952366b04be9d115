"""Memoization by count, against direct evaluation."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mcstudy.kernels.statistics.memoization import once_per_count


@given(st.lists(st.tuples(st.integers(3, 6), st.sampled_from([0, 1, 2, 2.5])), min_size=1, max_size=60))
def test_once_per_count_equals_direct_evaluation(pairs):
    a, b = np.array(pairs, float).T
    np.testing.assert_array_equal(once_per_count(lambda x, y: np.array([x * 10 + y, y]), a, b), [a * 10 + b, b])

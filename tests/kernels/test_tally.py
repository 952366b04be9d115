"""Accumulation and merging of tallies, against moments computed directly."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mcstudy.kernels import tally
from mcstudy.kernels.compilation.jit import as_readonly_float_array


@given(st.integers(0, 2**32), st.lists(st.integers(1, 50), min_size=1, max_size=6), st.sampled_from([0.0, 1e8]))
def test_merged_tallies_match_moments_of_pooled_values(seed, block_sizes, origin):
    layout = tally.TallyLayout(pairs=1, averages=1)
    x, y, weights = np.random.default_rng(seed).exponential(size=(3, sum(block_sizes)))
    x = (x + origin) - origin  # so that adding the origin below is exact
    tallies = np.zeros((len(block_sizes), layout.size))
    block_indices = np.split(np.arange(len(x)), np.cumsum(block_sizes)[:-1])
    for block_tally, indices in zip(tallies, block_indices, strict=True):
        block_x = as_readonly_float_array(x[indices] + origin)
        block_y = as_readonly_float_array(y[indices])
        block_weights = as_readonly_float_array(weights[indices])
        tally.add_pair(block_tally[: tally.PAIR_SIZE], block_x, origin, block_y, False, block_weights)
        tally.add_average(block_tally[tally.PAIR_SIZE :], block_y, block_weights)
    x_mean = np.average(x, weights=weights)
    y_mean = np.average(y, weights=weights)
    moments = {(i, j): weights @ ((x - x_mean) ** i * (y - y_mean) ** j) for i, j in tally.POWERS}
    expected = [weights.sum(), x_mean, y_mean, *moments.values(), weights.sum(), y_mean, moments[0, 2]]
    actual = tally.merge_tallies(layout, [0] * len(block_sizes), 1, tallies)[0]
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-9)

"""Ranks and the U statistic, against SciPy and a count over all pairs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from mcstudy.kernels.ranking.ranks import midranks, rank_with_tags
from mcstudy.kernels.ranking.u_statistic import pairs_above

SHAPES = [(1, 9), (2, 1), (3, 33), (17, 7), (20, 131), (129, 65), (601, 70), (4096, 9), (5001, 3), (8193, 8)]


def compute_u_by_brute_force(y1, y2):
    return (y2[:, None] > y1).sum(axis=(0, 1)) + (y2[:, None] == y1).sum(axis=(0, 1)) / 2


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("decimals", [0, 12])
def test_midranks_match_scipy_and_tie_statistics_match_formulas(shape, decimals):
    y = np.random.default_rng(2).normal(size=shape).round(decimals)
    assert np.array_equal(midranks(y), stats.rankdata(y, axis=0))
    n = len(y)
    actual = rank_with_tags(y, np.zeros((n, 1)))
    tie_sizes = [np.unique(column, return_counts=True)[1] for column in y.T]
    assert list(actual.tied_pairs) == [(t * (t - 1)).sum() / 2 for t in tie_sizes]
    assert list(actual.squares) == [(n**3 - n - (t**3 - t).sum()) / 12 for t in tie_sizes]


@pytest.mark.parametrize(
    ("n1", "n2", "replicate_count"), [(1, 1, 9), (2, 5, 1), (10, 10, 333), (31, 70, 65), (300, 301, 130)]
)
@pytest.mark.parametrize(("mean", "sd"), [(0, 1), (1e9, 1), (1, 1e-6), (1, 1e-15), (0, 1e-60), (0, 1e60)])
def test_u_matches_brute_force_at_any_magnitude(n1, n2, replicate_count, mean, sd):
    y = np.random.default_rng(3).normal(mean, sd, (n1 + n2, replicate_count))
    assert np.array_equal(pairs_above(y[:n1], y[n1:]).above, compute_u_by_brute_force(y[:n1], y[n1:]))


def test_ties_near_ties_and_nans_affect_only_their_own_replicates():
    y = np.random.default_rng(4).normal(size=(12, 200))
    y[7, 3] = y[2, 3]
    y[1, 70] = y[4, 70]
    y[8, 71] = np.nextafter(y[3, 71], -9)
    y[[0, 2, 9], 80] = 0.0, -0.0, 0.0
    y[9, 90], y[2, 91] = np.inf, -np.inf
    y[0, 100], y[11, 150], y[5, 199] = np.nan, np.nan, -np.nan
    actual = pairs_above(y[:6], y[6:])
    expected = np.where(np.isnan(y).any(axis=0), np.nan, compute_u_by_brute_force(y[:6], y[6:]))
    np.testing.assert_array_equal(actual.above, expected)
    assert {r: actual.tied_pairs[r] for r in np.flatnonzero(actual.tied_pairs > 0)} == {3: 1, 70: 1, 80: 3}
    np.testing.assert_array_equal(midranks(y), stats.rankdata(y, axis=0))


@settings(max_examples=60, deadline=None)
@given(arrays(float, st.tuples(st.integers(2, 12), st.integers(1, 20)), elements=st.floats()), st.data())
def test_midranks_and_u_match_references_for_arbitrary_floats(y, data):
    n1 = data.draw(st.integers(1, len(y) - 1))
    np.testing.assert_array_equal(midranks(y), stats.rankdata(y, axis=0))
    expected = np.where(np.isnan(y).any(axis=0), np.nan, compute_u_by_brute_force(y[:n1], y[n1:]))
    np.testing.assert_array_equal(pairs_above(y[:n1], y[n1:]).above, expected)

"""The studentized range distribution, against SciPy."""

import numpy as np
import pytest
from scipy import stats

from mcstudy.kernels.special.studentized_range import create_studentized_range


@pytest.mark.parametrize("df", [1, 4, 36, 1e4, 1e7])
def test_range_of_two_means_matches_scaled_t_into_the_tail(df):
    distribution = create_studentized_range(2)
    q = np.array([0, 0.01, 1, 3, 10, 25])
    np.testing.assert_allclose(distribution.sf(q, df), 2 * stats.t.sf(q / np.sqrt(2), df), rtol=1e-10)
    probabilities = np.array([1e-9, 0.001, 0.05, 0.9])
    expected = np.sqrt(2) * stats.t.isf(probabilities / 2, df)
    np.testing.assert_allclose(distribution.isf(probabilities, df), expected, rtol=1e-9)


@pytest.mark.parametrize(("group_count", "df"), [(3, 1), (4, 36), (50, 2), (50, 1000)])
def test_survival_function_matches_scipy(group_count, df):
    q = np.array([-np.inf, 0.5, 4, 7, np.inf])
    actual = create_studentized_range(group_count).sf(q, df)
    np.testing.assert_allclose(actual, stats.studentized_range.sf(q, group_count, df), atol=1e-10)

"""The exact binomial test, against SciPy."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from mcstudy.estimators.binomial import compute_exact_binomial_p_value

ALTERNATIVES = ("two-sided", "less", "greater")


@given(
    st.integers(1, 40),
    st.sampled_from([0, 1, 0.5, 0.25, 0.1, 1 / 3]) | st.floats(1e-6, 1),
    st.sampled_from(ALTERNATIVES),
)
def test_exact_p_value_matches_scipy_for_every_count(n, p, alternative):
    expected = [stats.binomtest(k, n, p, alternative).pvalue for k in range(n + 1)]
    actual = compute_exact_binomial_p_value(np.arange(n + 1.0), n, p, alternative)
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-300)

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import assert_near, get_row, run, run_with_samples

from mcstudy.kernels.special.noncentral_t import compute_noncentrality_interval


@given(t=st.floats(-150, 150), df=st.sampled_from([3, 9, 31, 5000]), level=st.sampled_from([0.5, 0.95, 0.99]))
def test_noncentrality_interval_inverts_scipy(t, df, level):
    lower, upper = compute_noncentrality_interval(np.array([t]), df, level)
    tails = [stats.nct.sf(t, df, lower[0]), stats.nct.cdf(t, df, upper[0])]
    assert tails == pytest.approx([(1 - level) / 2] * 2, rel=1e-4)


@pytest.mark.parametrize("alternative", ["two-sided", "less", "greater"])
@pytest.mark.parametrize("null_value", [0, 0.5])
def test_estimate_limits_and_p_value_match_scipy(null_value, alternative):
    parameters = {"n": 24, "n2": 9, "sd2": 90, "difference": 40}
    settings = {"null_values": {"standardized": null_value}, "alternative": alternative}
    d_per_t = np.sqrt(1 / 24 + 1 / 9)
    for sample, actual in run_with_samples("two_groups", "pooled_d", "standardized", parameters, 8, **settings):
        t = stats.ttest_ind(sample["y2"], sample["y1"]).statistic
        below = stats.nct.cdf(t, 31, null_value / d_per_t)
        p_value = {"less": below, "greater": 1 - below, "two-sided": 2 * min(below, 1 - below)}[alternative]
        assert [actual.estimate, actual.p_value] == pytest.approx([t * d_per_t, p_value])
        assert stats.nct.cdf(t, 31, np.array([actual.lower, actual.upper]) / d_per_t) == pytest.approx([0.95, 0.05])


def test_coverage_is_exact_with_equal_sds():
    results = run("two_groups", ["pooled_d"], {"n": 4, "n2": 7, "difference": 90}, replicates=100_000)
    assert_near(get_row(results), "coverage", 0.9)

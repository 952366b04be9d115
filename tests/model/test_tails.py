"""P values that are compared with thresholds through critical values, against SciPy."""

import numpy as np
import pytest
from scipy import stats

from mcstudy import tails
from mcstudy.scoring.tallies import THRESHOLDS


@pytest.mark.parametrize("alternative", ["two-sided", "less", "greater"])
@pytest.mark.parametrize("df_varies", [False, True])
def test_rejection_counts_match_scipy_p_values_at_every_threshold(alternative, df_varies):
    rng = np.random.default_rng(2)
    df = rng.uniform(0.8, 40, 5001) if df_varies else 7.0
    cases = [
        (stats.t(df), tails.t, (df,)),
        (stats.chi2(df), tails.chi_square, (df,)),
        (stats.f(3, df), tails.f, (3, df)),
    ]
    for distribution, build_p_value, dfs in cases:
        statistic = distribution.rvs(5001, random_state=rng)
        p_value = build_p_value(statistic, *dfs, alternative)
        one_sided = {"less": distribution.cdf(statistic), "greater": distribution.sf(statistic)}
        expected = one_sided.get(alternative, 2 * np.minimum(*one_sided.values()))
        rejection_counts = np.zeros(len(THRESHOLDS))
        p_value.accumulate_rejections(rejection_counts, THRESHOLDS, np.ones(len(statistic)))
        assert rejection_counts.tolist() == [(expected <= threshold).sum() for threshold in THRESHOLDS]
        assert np.array_equal(p_value.is_significant(0.05), expected <= 0.05)
        np.testing.assert_allclose(np.asarray(p_value), expected, rtol=1e-9)


def test_p_value_above_alpha_by_rounding_error_is_significant():
    p_value = tails.wrap_p_values(np.array([0.05000000000000001, 0.0500001]))
    assert p_value.is_significant(0.05).tolist() == [True, False]

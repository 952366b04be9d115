"""Polynomial approximations of critical values, against SciPy."""

import numpy as np
import pytest
from scipy import stats

from mcstudy import kernels
from mcstudy.kernels.special.critical_values import NullDistribution


@pytest.mark.parametrize(("min_df", "max_df"), [(19, 38), (1, 30), (0.4, 3), (1, 1), (200, 1e7)])
@pytest.mark.parametrize("level", [0.5, 0.9, 0.9999])
def test_critical_values_match_scipy_for_varying_df(min_df, max_df, level):
    df = np.geomspace(min_df, max_df, 301)
    probabilities = np.array([[(1 - level) / 2], [(1 + level) / 2]])
    np.testing.assert_allclose(kernels.t_critical(level, df), stats.t.ppf(probabilities[1], df), rtol=1e-9)
    expected = stats.chi2.ppf(probabilities, df)
    np.testing.assert_allclose(kernels.chi_square_critical(level, df), expected, rtol=1e-9, atol=1e-13)
    expected = stats.f.ppf(probabilities, 3, df)
    np.testing.assert_allclose(kernels.f_critical(level, 3, df), expected, rtol=1e-9, atol=1e-13)


@pytest.mark.parametrize(("min_df", "max_df"), [(1, 8), (8, 200), (200, 1e7)])
def test_chi_square_critical_values_need_no_exact_evaluation_per_replicate(min_df, max_df, monkeypatch):
    df = np.geomspace(min_df, max_df, 4000)
    evaluation_counts = []
    original_isf = NullDistribution.isf

    def record_isf_call(distribution, probability, df):
        evaluation_counts.append(np.size(df))
        return original_isf(distribution, probability, df)

    monkeypatch.setattr(NullDistribution, "isf", record_isf_call)
    np.testing.assert_allclose(kernels.chi_square_critical(0.93, df), stats.chi2.interval(0.93, df), rtol=1e-9)
    assert sum(evaluation_counts) < 1000

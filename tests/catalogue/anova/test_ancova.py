"""ANCOVA, against statsmodels and reference values."""

import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support import assert_near, assert_reference, draw_samples, get_row, run

UNBALANCED = {"n": [5, 12, 8, 7], "means": [0, 1, 0.5, 0], "sd": [1, 2, 1, 3]}
COVARIATE = UNBALANCED | {"covariate_r": [0.5, 0.2, 0.7, 0.5], "covariate_means": [0, 1, 0, -1]}


def test_ancova_matches_nested_regressions():
    methods = ["ancova", "equal_slopes", "eta_squared"]
    estimates = run("k_groups", methods, COVARIATE, replicates=3, keep="estimates").estimates
    for replicate, sample in enumerate(draw_samples("k_groups", COVARIATE, 3), 1):
        formulas = ("y ~ x", "y ~ C(group) + x", "y ~ C(group) * x", "y ~ C(group)")
        reduced, pooled, separate, groups_only = (smf.ols(formula, pd.DataFrame(sample)).fit() for formula in formulas)
        actual = estimates[estimates.replicate == replicate].set_index("estimand")
        assert actual.p_value.equal_adjusted_means == pytest.approx(pooled.compare_f_test(reduced)[1], rel=1e-9)
        assert actual.p_value.equal_slopes == pytest.approx(separate.compare_f_test(pooled)[1], rel=1e-9)
        assert actual.estimate.partial_eta_squared == pytest.approx(1 - pooled.ssr / reduced.ssr, rel=1e-9)
        assert actual.estimate.eta_squared == pytest.approx(groups_only.rsquared, rel=1e-9)
        assert actual.estimate.adjusted_1_3 == pytest.approx(pooled.params.iloc[2], rel=1e-9)
        assert actual.se.adjusted_1_3 == pytest.approx(pooled.bse.iloc[2], rel=1e-9)


def test_difference_explained_by_covariate_is_null_with_biased_eta_squared():
    parameters = {"n": 10, "means": [0, 0.3, 0.9], "sd": 1, "covariate_r": 0.3, "covariate_means": [0, 1, 3]}
    results = run("k_groups", ["ancova"], parameters)
    for estimand in ("equal_adjusted_means", "adjusted_1_3"):
        assert get_row(results, estimand=estimand).null_true
        assert_near(get_row(results, estimand=estimand), "rejection", 0.05)
    summary_row = get_row(results, estimand="partial_eta_squared")
    assert_reference("anova_peta_null", summary_row.mean_estimate, summary_row.mean_estimate_mcse)

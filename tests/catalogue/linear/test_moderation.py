"""Moderation, against statsmodels and theory."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats
from support import assert_agrees, assert_reference, get_row, run, run_with_samples

from mcstudy.catalogue.linear.moderation import SimpleSlope

MODERATED = {"n": 40, "moderation": 0.3, "correlation": 0.4}


def fit_ols(y, *predictors):
    return sm.OLS(y, sm.add_constant(np.column_stack(predictors))).fit()


def fit_interaction(sample):
    """Fit with uncentred predictors, which must give the same results."""
    return fit_ols(sample["y"], sample["x"], sample["w"], sample["x"] * sample["w"])


def test_interaction_agrees_with_statsmodels():
    for sample, actual in run_with_samples("moderation", "simple_slopes", "moderation", MODERATED, count=5):
        assert_agrees(actual, fit_interaction(sample).t_test([0, 0, 0, 1]))


@pytest.mark.parametrize(("name", "z_score"), [("low", -1), ("mean", 0), ("high", 1)])
def test_simple_slopes_agree_with_statsmodels_and_truths_use_same_moderator_value(name, z_score):
    for sample, actual in run_with_samples("moderation", "simple_slopes", f"simple_slope_{name}", MODERATED, count=5):
        w = sample["w"].mean() + z_score * sample["w"].std(ddof=1)
        assert_agrees(actual, fit_interaction(sample).t_test([0, 1, 0, w]))
        assert actual.truth == pytest.approx(0.3 + 0.3 * w, rel=1e-9)


def test_johnson_neyman_boundary_matches_reference():
    _, upper, is_outside = SimpleSlope(0.2, 0.3, 0.01, 0.001, 0.0064).find_significance_region(stats.t.ppf(0.975, 96))
    assert is_outside
    assert_reference("mod_jn_upper", upper)


def test_johnson_neyman_region_matches_statsmodels_significance():
    proportions = []
    bounded_count = 0
    for sample, actual in run_with_samples("moderation", "johnson_neyman", "crossover", MODERATED, count=30):
        fit = fit_interaction(sample)
        proportions.append(np.mean(fit.t_test([[0, 1, 0, w] for w in sample["w"]]).pvalue < 0.1))
        assert np.isfinite(actual.lower) == (fit.pvalues[3] < 0.1)
        if np.isfinite(actual.lower):
            bounded_count += 1
            assert fit.t_test([[0, 1, 0, actual.lower], [0, 1, 0, actual.upper]]).pvalue == pytest.approx(0.1, rel=1e-9)
    assert 0 < bounded_count < 30
    extras = run("moderation", ["johnson_neyman"], MODERATED, replicates=30).extras
    assert get_row(extras, extra="significant_share").value == pytest.approx(np.mean(proportions))


def test_additive_percent_effects_have_interaction_on_raw_scale_only():
    parameters = {"slope": 30, "moderator_slope": 20, "moderation": 0, "error": 10, "units": "percent"}
    results = run("moderation", None, parameters, estimands=["moderation"], replicates=10)
    logs = np.log([1.3, 1.2, 1.1])
    raw = get_row(results, scale="raw", against="own")
    assert abs(raw.truth - logs[0] * logs[1] * 400 * np.exp(logs @ logs / 2)) <= 4 * raw.truth_mcse
    assert not raw.null_true
    assert get_row(results, scale="log", against="own").null_true

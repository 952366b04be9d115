"""Pearson's correlation and the partial correlation, against SciPy and statsmodels."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats
from support import assert_reference, draw_samples, get_row, run, run_with_samples

import mcstudy
from mcstudy.kernels.regression.least_squares import SINGULAR


@pytest.mark.parametrize("alternative", ["two-sided", "less", "greater"])
def test_correlation_agrees_with_scipy(alternative):
    for sample, actual in run_with_samples("correlation", "fisher_z", "r", count=5, alternative=alternative):
        reference = stats.pearsonr(sample["x"], sample["y"])
        p = stats.pearsonr(sample["x"], sample["y"], alternative=alternative).pvalue
        expected = reference.statistic, *reference.confidence_interval(0.9), p
        assert (actual.estimate, actual.lower, actual.upper, actual.p_value) == pytest.approx(expected, rel=1e-9)


def test_nonzero_null_is_tested_by_fisher_z():
    for sample, actual in run_with_samples("correlation", "fisher_z", "r", count=5, null_values={"r": 0.5}):
        z = (np.arctanh(np.corrcoef(sample["x"], sample["y"])[0, 1]) - np.arctanh(0.5)) * np.sqrt(27)
        assert actual.p_value == pytest.approx(2 * stats.norm.sf(abs(z)), rel=1e-9)


def test_partial_correlation_agrees_with_statsmodels():
    for sample, actual in run_with_samples(
        "correlation", "partial", "partial_r", {"controls": 3, "control_r": 0.4}, count=5
    ):
        controls = sm.add_constant(sample["z"])
        r = np.corrcoef([sm.OLS(sample[name], controls).fit().resid for name in "xy"])[0, 1]
        interval = np.tanh(stats.norm.interval(0.9, np.arctanh(r), (30 - 3 - 3) ** -0.5))
        p = sm.OLS(sample["y"], np.column_stack([controls, sample["x"]])).fit().pvalues[-1]
        assert (actual.estimate, actual.lower, actual.upper, actual.p_value) == pytest.approx(
            (r, *interval, p), rel=1e-9
        )


def test_partial_correlation_power_matches_reference():
    parameters = {"n": 50, "controls": 2, "control_r": 0.5, "r": 0.25 + 0.3 * 0.75}
    summary_row = get_row(run("correlation", ["partial"], parameters, replicates=50_000))
    assert summary_row.truth == pytest.approx(0.3)
    assert_reference("reg_partial_power", summary_row.rejection, summary_row.rejection_mcse)


def test_raw_correlation_in_percent_units_matches_lognormal_formula():
    results = run("correlation", None, {"r": 0.6, "sd": 100, "units": "percent"}, replicates=10)
    variance = np.log(2) ** 2
    assert get_row(results, scale="raw", against="own").truth == pytest.approx(
        np.expm1(0.6 * variance) / np.expm1(variance)
    )


@pytest.mark.parametrize(
    ("design", "estimand", "arrays", "reason"),
    [("correlation", "r", "xy", "a variable has no variation to correlate"), ("validity", "slope", "x", SINGULAR)],
)
def test_constant_variable_is_a_counted_failure(design, estimand, arrays, reason):
    parameters = {"n": 5, "rounding": 200}
    constant_count = sum(
        any(np.ptp(sample[name]) == 0 for name in arrays) for sample in draw_samples(design, parameters, 200)
    )
    results = run(design, None, parameters, estimands=[estimand], replicates=200)
    assert get_row(results.failures, reason=reason)["count"] == get_row(results).failed == constant_count > 0


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"control_r": 0.5}, "control_r = 0.5 requires controls"),
        ({"controls": 1, "control_r": 0.9}, "r must be above 0.62"),
        ({"controls": 28}, "n must be at least 31"),
    ],
)
def test_invalid_parameters_raise_input_error(parameters, message):
    with pytest.raises(mcstudy.InputError, match=message):
        run("correlation", None, parameters)

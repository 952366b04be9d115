"""Validity: fits against statsmodels and SciPy, and true values against theory."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats
from support import assert_agrees, assert_near, assert_reference, get_row, run, run_with_samples

# True scores with an SD of 10, measured with errors of 4 and 2
BOTH_IN_ERROR = {"n": 30, "sd": 116**0.5, "practical_error": 4, "error": 2}


def fit_reference(sample, **options):
    return sm.OLS(sample["y"], sm.add_constant(sample["x"])).fit(use_t=True, **options)


@pytest.mark.parametrize(("estimand", "column"), [("intercept", 0), ("slope", 1)])
def test_calibration_line_agrees_with_statsmodels(estimand, column):
    for sample, actual in run_with_samples("validity", "calibration", estimand, BOTH_IN_ERROR, count=5):
        assert_agrees(actual, fit_reference(sample).t_test(np.eye(2)[column]))


@pytest.mark.parametrize(
    ("estimand", "oracle"), [("r", stats.pearsonr), ("mean_bias", stats.ttest_rel)], ids=["r", "mean_bias"]
)
def test_correlation_and_mean_bias_agree_with_scipy(estimand, oracle):
    for sample, actual in run_with_samples("validity", "calibration", estimand, {"error": 80}, count=5):
        reference = oracle(sample["x"], sample["y"])
        expected = *reference.confidence_interval(0.9), reference.pvalue
        assert (actual.lower, actual.upper, actual.p_value) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("estimand", ["predicted_mean", "predicted_value"])
def test_predictions_agree_with_statsmodels(estimand):
    for sample, actual in run_with_samples("validity", "prediction", estimand, count=5):
        reference = fit_reference({name: values[:-1] for name, values in sample.items()}).get_prediction(
            [1, sample["x"][-1]]
        )
        expected = reference.conf_int(obs=estimand == "predicted_value", alpha=0.1)[0]
        assert (actual.lower, actual.upper) == pytest.approx(expected, rel=1e-9)


def test_raw_prediction_truths_in_percent_units_are_projection_and_raw_value():
    parameters = {"sd": 40, "error": 10, "units": "percent"}
    error = np.log(1.1)
    for sample, actual in run_with_samples("validity", "prediction", "predicted_mean", parameters, count=5):
        assert actual.truth == pytest.approx(sample["x"][-1] * np.exp(error**2 / 2), rel=1e-9)  # E[y | x] is a line
    for sample, actual in run_with_samples("validity", "prediction", "predicted_value", parameters, count=5):
        assert actual.truth == pytest.approx(sample["y"][-1], rel=1e-9)


def test_error_in_both_measures_attenuates_calibration_slope():
    results = run("validity", ["calibration"], BOTH_IN_ERROR, replicates=50_000)
    assert_reference("val_see", get_row(results, estimand="error").truth)
    assert get_row(results, estimand="slope").truth == pytest.approx(100 / 116)
    assert_near(get_row(results, estimand="slope"), "coverage", 0.9)
    summary_row = get_row(results, estimand="true_score_slope")
    assert_reference("val_cover_one", summary_row.coverage, summary_row.coverage_mcse)

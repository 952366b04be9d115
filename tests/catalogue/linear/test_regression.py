"""Multiple regression: fits against statsmodels, and true values against theory."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats
from support import assert_agrees, assert_near, assert_reference, draw_samples, get_row, run, run_with_samples

import mcstudy
from mcstudy.kernels.regression.least_squares import SINGULAR

ALL_FEATURES = {"n": 40, "slopes": [0.5, 0, -0.3], "correlation": 0.4, "categories": [1, -0.5], "scatter": 1.5}


def fit_reference(sample, **options):
    return sm.OLS(sample["y"], sm.add_constant(sample["x"])).fit(use_t=True, **options)


@pytest.mark.parametrize(("method", "covariance"), [("ols", "nonrobust"), ("hc3", "HC3")])
@pytest.mark.parametrize(("estimand", "column"), [("slope_1", 1), ("slope_3", 3), ("slope_5", 5), ("adjusted_mean", 0)])
def test_coefficients_agree_with_statsmodels(method, covariance, estimand, column):
    null_value = 400 * (column == 0)
    for sample, actual in run_with_samples("regression", method, estimand, ALL_FEATURES, count=5):
        assert_agrees(actual, fit_reference(sample, cov_type=covariance).t_test((np.eye(6)[column], null_value)))


def test_first_alone_agrees_with_scipy_and_has_omitted_variable_bias():
    for sample, actual in run_with_samples("regression", "first_alone", "slope_1", ALL_FEATURES, count=5):
        reference = stats.linregress(sample["x"][:, 0], sample["y"])
        assert (actual.estimate, actual.se, actual.p_value) == pytest.approx(
            (reference[0], reference[4], reference[3]), rel=1e-9
        )
    assert_near(get_row(run("regression", ["first_alone"], ALL_FEATURES, replicates=20_000)), "bias", -0.3 * 0.4)


@pytest.mark.parametrize(("method", "name"), [("overall_f", "rsquared"), ("adjusted_r_squared", "rsquared_adj")])
def test_r_squared_agrees_with_statsmodels(method, name):
    for sample, actual in run_with_samples("regression", method, "r_squared", ALL_FEATURES, count=5):
        reference = fit_reference(sample)
        assert (actual.estimate, actual.p_value) == pytest.approx(
            (getattr(reference, name), reference.f_pvalue), rel=1e-9
        )


@pytest.mark.parametrize("tested", [1, 3, 5])
def test_extra_f_agrees_with_statsmodels(tested):
    for sample, actual in run_with_samples(
        "regression", "extra_f", "partial_r_squared", ALL_FEATURES | {"tested": tested}, count=5
    ):
        full = fit_reference(sample)
        reduced = sm.OLS(sample["y"], sm.add_constant(sample["x"])[:, :-tested]).fit()
        expected = 1 - full.ssr / reduced.ssr, full.compare_f_test(reduced)[1]
        assert (actual.estimate, actual.p_value) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(("design", "method"), [("regression", "residual_sd"), ("validity", "calibration")])
def test_residual_sd_has_chi_square_interval(design, method):
    for sample, actual in run_with_samples(design, method, "error", count=5):
        reference = fit_reference(sample)
        expected = np.sqrt(reference.ssr / np.r_[reference.df_resid, stats.chi2.ppf([0.95, 0.05], reference.df_resid)])
        assert (actual.estimate, actual.lower, actual.upper) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("studentized", [False, True])
def test_residual_screens_agree_with_statsmodels_residuals(studentized):
    parameters = {"n": 100, "distribution": "t(8)"}
    flags = []
    for reference in map(fit_reference, draw_samples("regression", parameters, 100)):
        absolute_residuals = abs(
            reference.get_influence().resid_studentized_internal if studentized else reference.resid_pearson
        )
        flags.append(
            [
                (absolute_residuals > 3.29).sum() > 0,
                (absolute_residuals > 2.58).sum() > 1,
                (absolute_residuals > 1.96).sum() > 5,
            ]
        )
    method = {"name": "residual_screens", "studentized": studentized}
    actual = run("regression", [method], parameters, replicates=100).extras.set_index("extra").value
    names = ["any_beyond_3_29", "over_1_percent_beyond_2_58", "over_5_percent_beyond_1_96", "any_screen"]
    assert list(actual[names]) == pytest.approx([*np.mean(flags, axis=0), np.any(flags, axis=1).mean()])


def test_residual_screen_false_positive_rate_matches_reference():
    extras = run("regression", ["residual_screens"], {"n": 100, "slopes": 1}, replicates=50_000).extras
    summary_row = get_row(extras, extra="over_5_percent_beyond_1_96")
    assert_reference("reg_residual_rule", summary_row.value, summary_row.value_mcse)


def test_sample_r_squared_is_biased_upward():
    summary_row = get_row(run("regression", ["overall_f"], {"n": 30, "slopes": [15**-0.5] * 5}, replicates=50_000))
    assert summary_row.truth == pytest.approx(0.25)
    assert_reference("reg_r2_mean", summary_row.mean_estimate, summary_row.mean_estimate_mcse)


def test_extra_f_power_matches_reference():
    summary_row = get_row(run("regression", ["extra_f"], {"slopes": [1, 1, 0.3 / 0.91**0.5]}, replicates=50_000))
    assert summary_row.truth == pytest.approx(0.3**2)
    assert_reference("reg_partial_power", summary_row.rejection, summary_row.rejection_mcse)


@pytest.mark.parametrize("tested", [1, 2, 3, 4, 5])
def test_partial_r_squared_truth_matches_predictor_covariances(tested):
    probabilities = np.array([0.3, 0.2])
    covariance = np.zeros((5, 5))
    slopes = np.array([0.5, 0, -0.3, 1, -0.5])
    covariance[:3, :3] = 0.4 + 0.6 * np.eye(3)
    covariance[3:, 3:] = np.diag(probabilities) - np.outer(probabilities, probabilities)
    tested_slopes = slopes[-tested:]
    extra_variance = tested_slopes @ np.linalg.solve(np.linalg.inv(covariance)[-tested:, -tested:], tested_slopes)
    summary_row = get_row(
        run("regression", ["extra_f"], ALL_FEATURES | {"shares": [5, 3, 2], "tested": tested}, replicates=10)
    )
    assert summary_row.truth == pytest.approx(extra_variance / (1 + extra_variance), rel=1e-9)


def test_raw_slopes_in_percent_units_follow_stein_lemma():
    parameters = {"slopes": [30, -10], "correlation": 0.5, "error": 20, "units": "percent"}
    a, b, error = np.log([1.3, 0.9, 1.2])
    mean = 400 * np.exp((a**2 + a * b + b**2 + error**2) / 2)
    truths = run("regression", ["ols"], parameters, replicates=10).summary.query("scale == 'raw' and against == 'own'")
    expected = {"slope_1": a * mean, "slope_2": b * mean, "adjusted_mean": mean}
    assert dict(zip(truths.estimand, truths.truth, strict=True)) == pytest.approx(expected, rel=1e-8)


def test_heteroscedasticity_lowers_ols_coverage_but_not_hc3_coverage():
    results = run("regression", ["ols", "hc3"], {"n": 2000, "scatter": 1.5}, estimands=["slope_1"], replicates=2000)
    inflation = 1 + 4 * np.log(1.5) ** 2  # E[x² σ²(x)]
    assert_near(get_row(results, method="ols"), "coverage", 2 * stats.norm.cdf(1.645 / inflation**0.5) - 1)
    assert_near(get_row(results, method="hc3"), "coverage", 0.9)


@pytest.mark.parametrize(
    ("design", "estimand", "parameters"),
    [
        ("validity", "slope", {"distribution": "t(2)", "practical_error": 20}),
        ("regression", "slope_1", {"scatter": 1.5, "units": "percent"}),
        ("regression", "slope_1", {"scatter": 1.5, "units": "percent", "rounding": 1}),
        ("moderation", "moderation", {"moderation": 200, "units": "percent", "rounding": 1}),
    ],
)
def test_undefined_projection_has_nan_truth(design, estimand, parameters):
    summary = run(design, None, parameters, estimands=[estimand], scales=["raw"], replicates=10).summary
    assert list(summary.query("against == 'own'").truth.isna().unique()) == [True]


def test_empty_category_is_singular_and_singleton_category_fails_hc3():
    parameters = {"n": 10, "categories": 1, "shares": [4, 1]}
    counts = np.array([sample["x"][:, 2].sum() for sample in draw_samples("regression", parameters, 300)])
    results = run("regression", ["ols", "hc3"], parameters, estimands=["slope_1"], replicates=300)
    for method in ("ols", "hc3"):
        assert get_row(results.failures, method=method, reason=SINGULAR)["count"] == np.isin(counts, [0, 10]).sum() > 0
    assert get_row(results, method="hc3").failed == np.isin(counts, [0, 1, 9, 10]).sum()


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"slopes": [[1, 2], [3]]}, "slopes must not contain nested lists"),
        ({"slopes": [1, 1, 1], "correlation": -0.5}, "correlation must be above -0.5"),
        ({"shares": [1, 2]}, "shares requires categories"),
        ({"categories": [1, 2], "shares": [1, 2]}, "shares must have 3 values"),
        ({"tested": 3}, "tested must be at most 2"),
        ({"n": 3}, "n must be at least 4"),
    ],
)
def test_invalid_parameters_raise_input_error(parameters, message):
    with pytest.raises(mcstudy.InputError, match=message):
        run("regression", None, parameters)

"""Mediation, against statsmodels, SciPy and published power."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats
from support import assert_agrees, assert_near, assert_reference, draw_samples, get_row, run, run_with_samples

import mcstudy
from mcstudy.kernels.regression.least_squares import SINGULAR

WEAK_PATHS = {"n": 12, "a": 0.4, "b": -0.4, "direct": -0.2}


def fit_ols(y, *predictors):
    return sm.OLS(y, sm.add_constant(np.column_stack(predictors))).fit()


def fit_paths(sample):
    """Fit the models for a, for the direct effect and b, and for the total effect."""
    return (
        fit_ols(sample["m"], sample["x"]),
        fit_ols(sample["y"], sample["x"], sample["m"]),
        fit_ols(sample["y"], sample["x"]),
    )


def test_sobel_test_matches_statsmodels_slopes():
    for sample, actual in run_with_samples("mediation", "sobel", "indirect", WEAK_PATHS, count=5):
        first, second, _ = fit_paths(sample)
        a, b = first.params[1], second.params[2]
        se = np.hypot(b * first.bse[1], a * second.bse[2])
        expected = a * b, se, *stats.norm.interval(0.9, a * b, se), 2 * stats.norm.sf(abs(a * b / se))
        assert (actual.estimate, actual.se, actual.lower, actual.upper, actual.p_value) == pytest.approx(
            expected, rel=1e-9
        )


@pytest.mark.parametrize("alternative", ["two-sided", "less"])
def test_joint_test_p_value_is_larger_of_statsmodels_p_values(alternative):
    for sample, actual in run_with_samples(
        "mediation", "joint", "indirect", WEAK_PATHS, count=150, alternative=alternative
    ):
        first, second, _ = fit_paths(sample)
        p = max(first.pvalues[1], second.pvalues[2])
        if alternative == "less":
            p = p / 2 if actual.estimate < 0 else 1 - p / 2
        assert actual.p_value == pytest.approx(p, rel=1e-9)


def test_causal_steps_require_significant_and_attenuated_total_effect():
    for sample, actual in run_with_samples("mediation", "causal_steps", "indirect", WEAK_PATHS, count=100):
        first, second, total = fit_paths(sample)
        p = max(first.pvalues[1], second.pvalues[2], total.pvalues[1])
        assert actual.p_value == pytest.approx(p if abs(second.params[1]) < abs(total.params[1]) else 1, rel=1e-9)


@pytest.mark.parametrize(("estimand", "fit_index", "weights"), [("direct", 1, [0, 1, 0]), ("total", 2, [0, 1])])
def test_direct_and_total_effects_agree_with_statsmodels(estimand, fit_index, weights):
    for sample, actual in run_with_samples("mediation", "path_slopes", estimand, WEAK_PATHS, count=5):
        assert_agrees(actual, fit_paths(sample)[fit_index].t_test(weights))


@pytest.mark.parametrize(("interval", "scipy_method"), [("percentile", "percentile"), ("bca", "BCa")])
def test_bootstrap_interval_agrees_with_scipy_within_resampling_error(interval, scipy_method):
    def compute_indirect(x, m, y, axis):
        x, m, y = (values - values.mean(axis, keepdims=True) for values in (x, m, y))
        a = np.sum(x * m, axis, keepdims=True) / np.sum(x * x, axis, keepdims=True)
        return a[..., 0] * np.sum((m - a * x) * y, axis) / np.sum((m - a * x) ** 2, axis)

    method = {"name": "bootstrap", "interval": interval, "resamples": 19_999}
    for sample, actual in run_with_samples("mediation", method, "indirect", {"n": 40}, count=2):
        arrays = [sample[name] for name in "xmy"]
        options = {"paired": True, "method": scipy_method, "confidence_level": 0.9, "n_resamples": 19_999}
        result = stats.bootstrap(arrays, compute_indirect, rng=np.random.default_rng(1), **options)
        assert actual.estimate == pytest.approx(compute_indirect(*arrays, axis=-1), rel=1e-9)
        # Two 5% points from 20,000 resamples each differ by about 0.03 SD, and more in a long tail.
        assert (actual.lower, actual.upper) == pytest.approx(
            result.confidence_interval, abs=0.16 * result.standard_error
        )


@pytest.mark.parametrize(
    ("method", "n", "replicates"), [("joint", 74, 100_000), ("sobel", 90, 100_000), ("bootstrap", 78, 4000)]
)
def test_power_for_medium_paths_matches_published_values(method, n, replicates):
    summary_row = get_row(run("mediation", [method], {"n": n}, replicates=replicates))
    assert_reference(f"med_{method}", summary_row.rejection, summary_row.rejection_mcse)


@pytest.mark.parametrize(("a", "b", "size"), [(0, 0, 0.05**2), (0, 3, 0.05), (3, 0, 0.05)])
def test_joint_test_size_matches_theory_under_all_nulls(a, b, size):
    summary_row = get_row(run("mediation", ["joint"], {"n": 30, "a": a, "b": b}))
    assert summary_row.null_true
    assert_near(summary_row, "rejection", size)


def test_mediator_collinear_with_predictor_is_a_singular_fit():
    parameters = {"n": 5, "distribution": "poisson(0.5)"}
    drawn_samples = draw_samples("mediation", parameters, 200)
    singular_count = sum(np.ptp(sample["m"] - 0.39 * sample["x"]) < 1e-9 for sample in drawn_samples)
    failures = run("mediation", ["sobel", "joint", "causal_steps"], parameters, replicates=200).failures
    assert list(zip(failures.reason, failures["count"], strict=True)) == [(SINGULAR, singular_count)] * 3


@pytest.mark.parametrize(
    ("design", "constant"), [("moderation", "w"), ("mediation", "x"), ("two_groups_covariate", "x")]
)
def test_constant_predictor_in_real_data_is_a_singular_fit(design, constant):
    subjects = mcstudy.sample({"design": design})
    subjects[constant] = 2.0
    analysis = mcstudy.analyse({"design": design}, subjects).query("method != 'unadjusted'")
    assert set(analysis.failure) == {SINGULAR}

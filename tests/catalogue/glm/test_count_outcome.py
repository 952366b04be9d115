"""The count outcome's draws, true values and methods, against SciPy and statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from support import assert_near, assert_reference, draw_samples, get_row, run, run_with_samples

import mcstudy

ALL_FEATURES = {"n2": 13, "rate_ratio": 1.5, "dispersion": 2, "covariate_rate_ratio": 2, "imbalance": 0.5}
ALL_FEATURES |= {"exposure_mean": 0.5, "exposure_mean2": 2, "exposure_cv": 0.6}


def test_overdispersion_lowers_poisson_coverage_but_not_quasi_poisson_coverage():
    results = run("count_outcome", ["poisson", "quasi_poisson"], {"dispersion": 3}, levels=[0.95], replicates=200_000)
    for name, method in (("count_poisson_cover", "poisson"), ("count_quasi_cover", "quasi_poisson")):
        summary_row = get_row(results, method=method)
        assert_reference(name, summary_row.coverage, summary_row.coverage_mcse)


def test_root_sd_truth_matches_reference():
    summary_row = get_row(run("count_outcome", ["root"], {"rate": 10}, replicates=10), estimand="root_sd")
    assert_reference("count_root_sd", summary_row.truth)


@pytest.mark.parametrize(("rate", "dispersion"), [(1e-4, 1), (0.5, 1), (5, 3), (2, 40), (1e4, 1.5)])
def test_root_difference_truth_matches_sum_over_counts(rate, dispersion):
    def compute_expected_sqrt(mean):
        distribution = stats.poisson(mean) if dispersion == 1 else stats.nbinom(mean / (dispersion - 1), 1 / dispersion)
        return np.sqrt(np.arange(30_000)) @ distribution.pmf(np.arange(30_000))

    results = run("count_outcome", ["root"], {"rate": rate, "rate_ratio": 2, "dispersion": dispersion}, replicates=10)
    assert get_row(results, estimand="root_difference").truth == pytest.approx(
        compute_expected_sqrt(2 * rate) - compute_expected_sqrt(rate), 1e-9
    )


def test_root_and_count_differences_are_unbiased_with_covariate_and_exposures():
    results = run("count_outcome", ["root", "welch"], ALL_FEATURES, replicates=50_000)
    for estimand in ("root_difference", "difference"):
        assert_near(get_row(results, estimand=estimand), "bias", 0)


@pytest.mark.parametrize("covariate_parameters", [{}, {"null_covariate": True}])
def test_overdispersed_counts_are_negative_binomial(covariate_parameters):
    counts = draw_samples("count_outcome", {"n": 100_000, "rate": 2, "dispersion": 4} | covariate_parameters, count=1)[
        0
    ]["y1"]
    distribution = stats.nbinom(2 / 3, 1 / 4)
    frequencies = np.bincount(np.minimum(counts, 25).astype(int))
    probabilities = np.r_[distribution.pmf(np.arange(25)), distribution.sf(24)]
    assert stats.chisquare(frequencies, 100_000 * probabilities).pvalue > 1e-4


@pytest.mark.parametrize("parameters", [ALL_FEATURES, {"n2": 13, "dispersion": 2}, {"n2": 13, "exposure_mean2": 3}])
@pytest.mark.parametrize("method", ["poisson", "quasi_poisson"])
def test_fits_agree_with_statsmodels(method, parameters):
    for sample, actual in run_with_samples("count_outcome", method, "log_rate_ratio", parameters, count=4):
        pooled = {
            key: np.r_[sample[f"{key}1"], sample[f"{key}2"]] for key in ("y", "x", "exposure") if f"{key}1" in sample
        }
        matrix = np.column_stack([np.ones(33), np.arange(33) >= 20, *([pooled["x"]] if "x" in pooled else [])])
        model = sm.GLM(pooled["y"], matrix, sm.families.Poisson(), exposure=pooled.get("exposure"))
        fit = model.fit(tol=1e-13, **({"scale": "X2", "use_t": True} if method == "quasi_poisson" else {}))
        expected = [fit.params[1], *fit.conf_int(0.1)[1], fit.pvalues[1]]
        np.testing.assert_allclose([actual.estimate, actual.lower, actual.upper, actual.p_value], expected, 1e-5, 1e-7)


def test_root_agrees_with_welch_test_of_square_roots():
    for sample, actual in run_with_samples("count_outcome", "root", "root_difference", ALL_FEATURES, count=4):
        reference = stats.ttest_ind(np.sqrt(sample["y2"]), np.sqrt(sample["y1"]), equal_var=False)
        np.testing.assert_allclose([actual.lower, actual.upper], reference.confidence_interval(0.9), 1e-9)


def test_zero_total_is_a_counted_failure():
    results = run("count_outcome", ["poisson", "quasi_poisson"], {"n": 10, "rate": 0.1}, replicates=20_000)
    probability = 1 - (1 - np.exp(-1)) ** 2
    assert (
        abs(results.summary.failed / 20_000 - probability) < 4 * np.sqrt(probability * (1 - probability) / 20_000)
    ).all()
    assert set(results.failures.reason) == {"a group's total count is zero"}


def test_coverage_is_nominal_with_priors():
    priors = {"rate": "uniform(3, 9)", "dispersion": "uniform(1, 3)", "rate_ratio": "uniform(1, 2)"}
    results = run("count_outcome", ["quasi_poisson", "root"], {"n": 100}, priors=priors, replicates=3000)
    for estimand in ("log_rate_ratio", "root_difference"):
        assert_near(get_row(results, estimand=estimand), "coverage", 0.9)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [({"dispersion": 0.5}, "dispersion must be at least 1"), ({"covariate_rate_ratio": 1e6}, "counts above")],
)
def test_invalid_parameters_raise_input_error(parameters, message):
    with pytest.raises(mcstudy.InputError, match=message):
        run("count_outcome", None, parameters)


def test_analyse_adjusts_for_covariate_and_exposure_that_the_study_does_not_draw():
    ((sample, simulated),) = run_with_samples("count_outcome", "quasi_poisson", "log_rate_ratio", ALL_FEATURES, count=1)
    columns = {key: np.r_[sample[f"{key}1"], sample[f"{key}2"]] for key in ("y", "x", "exposure")}
    table = pd.DataFrame(columns | {"group": np.repeat([1, 2], [20, 13])})
    summary_row = get_row(mcstudy.analyse({"design": "count_outcome"}, table), estimand="log_rate_ratio")
    assert (summary_row.lower, summary_row.upper) == pytest.approx((simulated.lower, simulated.upper))

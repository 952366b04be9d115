"""The controlled trial's mean effects, individual responses and errors, against SciPy and theory."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats
from support import assert_near, assert_reference, get_row, run, run_with_samples

import mcstudy

SMALL_TRIAL = {"n": 10, "error": 1}
WITH_RESPONSES = {"n": 9, "n2": 12, "effect": 8, "responses": 15}


def compute_changes(sample):
    return [np.ma.compressed(sample[f"post{group}"] - sample[f"pre{group}"]) for group in (1, 2)]


@pytest.mark.parametrize("responses", [0, 1, 2, 4])
def test_wald_interval_misses_nominal_coverage_and_mover_interval_holds_it(responses):
    results = run("controlled_trial", ["variance_difference", "mover"], SMALL_TRIAL | {"responses": responses})
    for estimand, truth in (("response_variance", responses**2), ("responses", responses)):
        wald_row, mover_row = (
            get_row(results, method=name, estimand=estimand) for name in ("variance_difference", "mover")
        )
        assert wald_row.truth == pytest.approx(truth, abs=0)
        assert_reference(f"ir_cover_{responses}", wald_row.coverage, wald_row.coverage_mcse)
        assert 0.90 - 4 * mover_row.coverage_mcse < mover_row.coverage < 0.91 + 4 * mover_row.coverage_mcse
    if responses == 0:
        assert_near(mover_row, "rejection", 0.05)


def test_untruncated_response_variance_is_unbiased():
    results = run("controlled_trial", ["variance_difference"], SMALL_TRIAL | {"responses": 1})
    negative = get_row(results.extras, extra="negative")
    assert_reference("ir_negative", negative.value, negative.value_mcse)
    assert_near(get_row(results, estimand="response_variance"), "bias", 0)


def test_shifted_null_is_rejected_exactly_when_interval_excludes_it():
    settings = {"null_values": {"responses": 2, "response_variance": 4}, "alpha": 0.1, "replicates": 5000}
    summary = run("controlled_trial", ["variance_difference"], SMALL_TRIAL | {"responses": 2}, **settings).summary
    assert summary.null_true.all()
    assert list(summary.rejection) == pytest.approx(list(1 - summary.coverage))


def test_mover_interval_for_signed_sd_matches_formula():
    for sample, actual in run_with_samples("controlled_trial", "mover", "responses", WITH_RESPONSES):
        control, treated = (values.var(ddof=1) for values in compute_changes(sample))
        control_lower, control_upper = control * 8 / stats.chi2.ppf([0.95, 0.05], 8)
        treated_lower, treated_upper = treated * 11 / stats.chi2.ppf([0.95, 0.05], 11)
        margins = [
            0,
            -np.hypot(treated - treated_lower, control_upper - control),
            np.hypot(treated_upper - treated, control - control_lower),
        ]
        signed_sds = np.array([actual.estimate, actual.lower, actual.upper])
        assert signed_sds * np.abs(signed_sds) == pytest.approx(treated - control + np.array(margins), rel=1e-9)


@pytest.mark.parametrize("dropout", [0, 0.25])
def test_effects_agree_with_scipy_and_statsmodels(dropout):
    parameters = WITH_RESPONSES | {"dropout": dropout}
    for sample, actual in run_with_samples("controlled_trial", "change_scores", "effect", parameters, count=8):
        test = stats.ttest_ind(*compute_changes(sample)[::-1], equal_var=False)
        assert [actual.lower, actual.p_value] == pytest.approx(
            [test.confidence_interval(0.9)[0], test.pvalue], rel=1e-9
        )
    for sample, actual in run_with_samples("controlled_trial", "ancova", "effect", parameters, count=8):
        sample = {name: np.ma.compressed(values) for name, values in sample.items()}
        pre, post = (np.r_[sample[f"{name}1"], sample[f"{name}2"]] for name in ("pre", "post"))
        fit = sm.OLS(post, np.c_[np.ones(len(pre)), np.arange(len(pre)) >= len(sample["pre1"]), pre]).fit()
        expected = [fit.params[1], fit.bse[1], fit.pvalues[1]]
        assert [actual.estimate, actual.se, actual.p_value] == pytest.approx(expected, rel=1e-9)


def test_moderator_slope_agrees_with_scipy():
    for sample, actual in run_with_samples("controlled_trial", "moderated", "moderator_slope", WITH_RESPONSES, count=5):
        first, second = map(stats.linregress, (sample["x1"], sample["x2"]), compute_changes(sample), strict=True)
        expected = [second.slope - first.slope, np.hypot(first.stderr, second.stderr)]
        assert [actual.estimate, actual.se] == pytest.approx(expected, rel=1e-9)


def test_moderated_estimates_are_unbiased_with_nominal_coverage():
    parameters = {"n": 60, "effect": 15, "responses": 30, "moderator_r": 0.8}
    results = run("controlled_trial", ["moderated"], parameters, replicates=10_000)
    for name, truth in {"effect": 15, "moderator_slope": 24, "unexplained_variance": 324}.items():
        summary_row = get_row(results, estimand=name)
        assert summary_row.truth == pytest.approx(truth)
        assert_near(summary_row, "bias", 0)
        assert summary_row.coverage == pytest.approx(0.9, abs=0.005 + 4 * summary_row.coverage_mcse)


def test_per_test_errors_effects_and_responses_are_unbiased():
    parameters = {"pre_tests": 2, "post_tests": 2, "error": [12, 8, 6, 4], "effect": [10, 4], "responses": [0, 5]}
    methods = ["change_scores", "control_error", "each_post_test", "each_response", "each_error"]
    results = run("controlled_trial", methods, parameters | {"change": [3, 7]}, replicates=10_000)
    truths = {"effect": 4, "effect_1": 10, "mean_effect": 7, "response_variance_1": 0, "response_variance_2": 25}
    for name, truth in (truths | {"error_variance_1": 144, "error_variance_4": 16}).items():
        assert get_row(results, estimand=name).truth == pytest.approx(truth)
        assert_near(get_row(results, estimand=name), "bias", 0)
    assert get_row(results, estimand="typical_error").truth == pytest.approx(np.sqrt((64 + 16) / 2))
    assert_near(get_row(results, estimand="effect"), "empirical_se", np.sqrt((2 * ((144 + 64) / 4 + 16) + 25) / 20))


def test_error_variance_from_three_tests_matches_formula():
    for sample, actual in run_with_samples(
        "controlled_trial", "each_error", "error_variance_1", {"post_tests": 2}, count=5
    ):
        a, (b, c) = sample["pre1"], sample["post1"].T
        expected = (np.var(a - b, ddof=1) + np.var(a - c, ddof=1) - np.var(b - c, ddof=1)) / 2
        assert actual.estimate == pytest.approx(expected, rel=1e-9)


def test_negative_responder_proportion_matches_theory():
    parameters = {"n": 3000, "effect": 10, "responses": 20}
    summary_row = get_row(run("controlled_trial", ["normal_responders"], parameters, replicates=60))
    assert summary_row.truth == pytest.approx(stats.norm.cdf(-0.5))
    assert_near(summary_row, "bias", 0)
    skewed = get_row(
        run("controlled_trial", ["normal_responders"], parameters | {"distribution": "exponential"}, replicates=2)
    )
    assert skewed.truth == pytest.approx(stats.expon.cdf(0.5), abs=4 * skewed.truth_mcse)


@pytest.mark.parametrize("units", ["raw", "percent"])
def test_dropout_below_two_subjects_is_a_counted_failure(units):
    parameters = {"n": 4, "dropout": 0.1, "dropout2": 0.5, "units": units, "pre_tests": 2}
    results = run("controlled_trial", None, parameters, replicates=4000)
    expected = 1 - stats.binom.sf(1, 4, 0.9) * stats.binom.sf(1, 4, 0.5)
    failed = get_row(results, method="change_scores", scale="raw", against="own").failed
    assert stats.binomtest(int(failed), 4000, expected).pvalue > 1e-4
    assert set(results.failures.reason) == {"fewer than 2 subjects are left in a group"}


def test_zero_response_is_exactly_null_on_every_scale():
    settings = {"scales": ["raw", "log", "root"], "replicates": 10}
    summary = run("controlled_trial", ["mover", "change_scores"], {"units": "percent", "change": 5}, **settings).summary
    assert (summary.truth == 0).all()
    assert summary.null_true.all()


def test_estimates_are_calibrated_with_priors():
    priors = {"effect": "normal(0, 10)", "responses": "uniform(0, 20)", "error": "uniform(5, 15)"}
    results = run("controlled_trial", None, {"post_tests": 2}, priors=priors, replicates=10_000)
    assert_near(get_row(results, method="mover", estimand="response_variance"), "bias", 0)
    assert_near(get_row(results, method="control_error"), "coverage", 0.9)


def test_list_of_wrong_length_raises_input_error():
    with pytest.raises(mcstudy.InputError, match=r"effect must be one number, or a list of 1 \(one for each post-test"):
        run("controlled_trial", None, {"effect": [1, 2]})

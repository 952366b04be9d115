"""Reliability, against statsmodels, SciPy and reference values."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from statsmodels.formula.api import ols
from statsmodels.stats.anova import anova_lm
from support import as_batch, assert_near, assert_reference, get_row, run, run_with_samples

import mcstudy
from mcstudy.catalogue.measurement.reliability import two_way_anova

SIX_SUBJECTS = np.transpose([[12, 15, 14, 10, 18, 15], [14, 16, 15, 13, 19, 15], [13, 18, 14, 11, 21, 17]])


def estimate_by_anova(y, estimand):
    return two_way_anova.function(as_batch(y), 0.5, "two-sided")[estimand]()


@pytest.mark.parametrize("k", [2, 3, 10])
def test_typical_error_coverage_matches_reference_for_both_df_rules(k):
    methods = ["consecutive_pairs", "rule_of_thumb"]
    results = run("reliability", methods, {"trials": k}, estimands=["typical_error"], replicates=200_000)
    rule_row, pairs_row = get_row(results, method="rule_of_thumb"), get_row(results, method="consecutive_pairs")
    assert_reference(f"rel_rule_k{k}", rule_row.coverage, rule_row.coverage_mcse)
    if k == 2:
        assert_near(pairs_row, "coverage", 0.9)
    else:
        assert_reference(f"rel_satt_k{k}", pairs_row.coverage, pairs_row.coverage_mcse)


def test_icc_lower_limit_matches_reference():
    assert_reference("rel_icc_lower", estimate_by_anova(SIX_SUBJECTS, "icc").limits(0.9)[0][0])


def test_retest_correlation_is_biased_downward():
    summary_row = get_row(run("reliability", ["retest_correlation"], {"n": 10, "sd": 50, "error": 20}))
    assert summary_row.truth == pytest.approx(2500 / 2900)
    assert_reference("rel_retest_mean", summary_row.mean_estimate, summary_row.bias_mcse)


def test_two_way_anova_agrees_with_statsmodels():
    for sample, _ in run_with_samples(
        "reliability", "two_way_anova", "icc", {"n": 6, "trials": 4, "change": 9}, count=3
    ):
        long_table = pd.DataFrame(sample["y"]).stack().rename_axis(["subject", "trial"]).reset_index(name="y")
        subjects, _, residual = anova_lm(ols("y ~ C(subject) + C(trial)", long_table).fit()).mean_sq
        expected = {
            "typical_error": np.sqrt(residual),
            "icc": (subjects - residual) / (subjects + 3 * residual),
            "observed_sd": np.sqrt(sample["y"].var(axis=0, ddof=1).mean()),
        }
        assert {name: estimate_by_anova(sample["y"], name).estimate[0] for name in expected} == pytest.approx(
            expected, rel=1e-9
        )


def test_pair_estimates_agree_with_scipy():
    for sample, actual in run_with_samples("reliability", "each_pair", "change_2", {"trials": 4}, count=5):
        assert actual.p_value == pytest.approx(stats.ttest_rel(sample["y"][:, 2], sample["y"][:, 1]).pvalue, rel=1e-9)
    for sample, actual in run_with_samples("reliability", "each_pair", "retest_r_3", {"trials": 4}, count=5):
        expected = stats.pearsonr(sample["y"][:, 2], sample["y"][:, 3]).confidence_interval(0.9)
        assert (actual.lower, actual.upper) == pytest.approx(expected, rel=1e-9)


def test_per_trial_errors_and_changes_have_nominal_coverage():
    parameters = {"trials": 3, "error": [30, 20, 10], "change": [8, 2]}
    results = run("reliability", ["each_pair", "consecutive_pairs"], parameters, replicates=20_000)
    truths = {"change_1": 8, "change_2": 2, "change": 5, "typical_error_1": 650**0.5, "typical_error_2": 250**0.5}
    for name, truth in truths.items():
        assert get_row(results, estimand=name).truth == pytest.approx(truth)
        assert_near(get_row(results, estimand=name), "coverage", 0.9)


def test_within_subject_sd_includes_changes_in_mean():
    parameters = {"n": 2000, "trials": 3, "error": 10, "change": 10}
    summary_row = get_row(run("reliability", ["within_subject"], parameters, replicates=50))
    assert summary_row.mean_estimate == pytest.approx(np.sqrt(100 + 100), abs=4 * summary_row.bias_mcse)


@pytest.mark.parametrize(("sd", "settings"), [(0, {}), (20, {"null_values": {"icc": 0.5}, "alternative": "greater"})])
def test_icc_test_has_exact_size(sd, settings):
    parameters = {"n": 6, "trials": 3, "sd": sd}
    summary_row = get_row(
        run("reliability", ["two_way_anova"], parameters, estimands=["icc"], replicates=40_000, **settings)
    )
    assert summary_row.null_true
    assert_near(summary_row, "rejection", 0.05)
    assert_near(summary_row, "coverage", 0.9)  # requires untruncated negative limits


@given(st.floats(-1e9, 1e9), st.floats(0, 1e7))
def test_typical_error_is_invariant_to_mean_and_subject_effects(mean, subject_spacing):
    shifted = SIX_SUBJECTS + mean + subject_spacing * np.arange(6)[:, None]
    expected = estimate_by_anova(SIX_SUBJECTS, "typical_error").estimate
    assert estimate_by_anova(shifted, "typical_error").estimate == pytest.approx(expected, rel=1e-6)


def test_list_of_wrong_length_raises_input_error():
    with pytest.raises(mcstudy.InputError, match="error must be one number, or a list of 3"):
        run("reliability", None, {"trials": 3, "error": [1, 2]})

"""Percent effects, null values and thresholds refer to each estimand's own reference, as an analyst computes it."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import assert_near, get_row, run

import mcstudy

SPREAD = np.array([0.99, 1, 1.01])
PERCENT = {"units": "percent"}


def analyse_stated(design, method, table, **keys):
    analysis = mcstudy.analyse(
        {"design": design, "methods": [method], "parameters": PERCENT, **keys}, pd.DataFrame(table)
    )
    return analysis.query("scale == 'raw' and against == 'stated'").set_index("estimand").estimate


def test_pairwise_percent_refers_to_the_first_group_of_its_pair():
    table = {"group": np.repeat([1, 2, 3], 3), "y": np.outer([100, 200, 250], SPREAD).ravel()}
    assert list(analyse_stated("k_groups", "tukey", table).dropna()) == pytest.approx([100, 150, 25])


def test_change_between_trials_refers_to_the_earlier_trial():
    table = {"y_1": 100 * SPREAD, "y_2": 150 * SPREAD, "y_3": 225 * SPREAD}
    assert list(analyse_stated("reliability", "each_pair", table)[["change_1", "change_2"]]) == pytest.approx([50, 50])
    assert analyse_stated("reliability", "consecutive_pairs", table)["change"] == pytest.approx(50)


@pytest.mark.parametrize(
    ("design", "method", "estimand", "parameters"),
    [
        ("k_groups", "unadjusted", "difference_2_3", {"means": [100, 200, 250], "sd": 2}),
        ("k_groups", "ancova", "adjusted_1_2", {"means": [200, 250, 900], "sd": 2, "covariate_r": 0.3}),
        ("reliability", "consecutive_pairs", "change", {"change": 25, "trials": 4, "sd": 2, "error": 1}),
        ("regression", "ols", "slope_3", {"slopes": [1], "categories": [200, 25]}),
        ("controlled_trial", "change_scores", "effect", {"effect": 25, "change": 80, "sd": 2, "error": 1}),
        ("crossover", "anova", "effect", {"effect": 25, "period_effect": 80, "sd": 2, "error": 1}),
    ],
)
def test_raw_analysis_recovers_a_percent_effect_of_25(design, method, estimand, parameters):
    keys = {"estimands": [estimand], "null_values": {estimand: 25}, "replicates": 500}
    results = run(design, [method], PERCENT | parameters, **keys)
    assert get_row(results, scale="raw", against="stated").mean_estimate == pytest.approx(25, abs=0.2)
    assert results.summary.null_true.all()


def test_run_has_the_size_of_the_test_that_uses_the_sample_mean():
    y1, y2 = np.exp(np.random.default_rng(1).normal(0, np.log(1.3), (2, 100_000, 30)))
    p = stats.ttest_ind(
        1.5 * y2 - 0.5 * y1.mean(1, keepdims=True), y1, axis=1, equal_var=False, alternative="greater"
    ).pvalue
    parameters = PERCENT | {"sd": 30, "difference": 50, "n": 30}
    keys = {"null_values": {"difference": 50}, "alternative": "greater", "replicates": 20_000}
    assert_near(
        get_row(run("two_groups", ["welch"], parameters, **keys), scale="raw", against="own"),
        "rejection",
        np.mean(p <= 0.05),
    )


def test_null_value_without_a_log_at_the_sample_mean_is_a_failure():
    results = run("two_groups", ["welch"], scales=["log"], null_values={"difference": -400}, replicates=2000)
    assert get_row(results).failure_rate == pytest.approx(0.5, abs=0.05)
    assert "no equivalent on this scale" in get_row(results.failures).reason


def test_target_width_is_converted_to_each_scale():
    results = run("two_groups", ["welch"], {"n": 50}, scales=["raw", "log", "root"], target_width=38, replicates=2000)
    assert (results.extras.value > 0.8).all()
    results = run("two_groups", ["welch"], {"n": 50}, scales=["raw", "log", "root"], target_width=28, replicates=2000)
    assert (results.extras.value < 0.1).all()


def test_truth_inside_a_one_sided_null_gives_a_type_i_error_rate():
    keys = {"null_values": {"difference": -10}, "alternative": "greater", "replicates": 2000}
    summary = run("two_groups", ["welch"], grid={"difference": [-20, -10, 0]}, **keys).summary
    assert list(summary.null_true) == [True, True, False]
    assert list(summary.size_verdict.notna()) == [False, True, False]


def test_one_sided_familywise_error_counts_pairs_inside_the_null():
    keys = {"alternative": "greater", "estimands": ["familywise", "equal_means"], "replicates": 20_000}
    results = run("k_groups", ["unadjusted"], {"means": [400, 395]}, **keys)
    assert_near(
        get_row(results, estimand="familywise"), "rejection", stats.nct.sf(stats.t.isf(0.05, 38), 38, -0.1 * 10**0.5)
    )


def test_magnitude_rates_of_a_method_without_se_follow_its_intervals():
    results = run(
        "correlation", ["fisher_z"], {"r": 0.3}, smallest_effect={"r": 0.1}, keep="estimates", replicates=2000
    )
    beneficial = get_row(results.magnitudes, inference="non_clinical", outcome="beneficial").rate
    assert beneficial == pytest.approx((results.estimates.lower > 0.1).mean())


def test_true_effect_equal_to_the_smallest_effect_in_sds_is_substantial():
    results = run("two_groups", ["welch"], {"difference": 10}, smallest_effect={"difference": "0.2 SD"}, replicates=100)
    assert "type_2_authors" in set(results.magnitudes.outcome)
    assert "type_1_authors" not in set(results.magnitudes.outcome)

"""Performance measures, their Monte Carlo standard errors, and verdicts."""

import math

import numpy as np
import pandas as pd
import pytest
from support import assert_near, assert_reference, get_row, run

import mcstudy
from mcstudy.scoring import measures
from mcstudy.scoring.tallies import LAYOUTS, THRESHOLDS, view_averages, view_tallies

SKEWED = {"n": 6, "n2": 12, "sd2": 80, "difference": 20, "distribution": "exponential"}


def test_every_measure_equals_its_formula_on_the_stored_estimates():
    results = run("two_groups", ["welch", "student"], SKEWED, replicates=30_000, keep="estimates", levels=[0.8, 0.95])
    estimates = results.estimates.query("level == 0.95")
    student, welch = (estimates[estimates.method == name].set_index("replicate") for name in ("student", "welch"))
    count = len(student)
    error = student.estimate - 20
    empirical_se = student.estimate.std()
    model_se = math.sqrt((student.se**2).mean())
    kurtosis = ((student.estimate - student.estimate.mean()) ** 4).mean() / empirical_se**4
    squared_z = (student.estimate - student.estimate.mean()) ** 2 / empirical_se**2
    rmse = math.sqrt((error**2).mean())

    def compute_mean_and_mcse(values):
        return values.mean(), values.std() / math.sqrt(count)

    def compute_rate_and_mcse(flags):
        return flags.mean(), math.sqrt(flags.mean() * (1 - flags.mean()) / count)

    def is_covering(rows):
        return (rows.lower <= 20) & (rows.upper >= 20)

    actual = get_row(results, method="student", level=0.95)
    for name, expected in {
        "mean_estimate": compute_mean_and_mcse(student.estimate),
        "bias": compute_mean_and_mcse(error),
        "relative_bias": compute_mean_and_mcse(error / 20),
        "empirical_se": (empirical_se, empirical_se / 2 * math.sqrt((kurtosis - (count - 3) / (count - 1)) / count)),
        "rmse": (rmse, compute_mean_and_mcse(error**2)[1] / (2 * rmse)),
        "model_se": (model_se, compute_mean_and_mcse(student.se**2)[1] / (2 * model_se)),
        "model_se_error": (
            model_se / empirical_se - 1,
            model_se / empirical_se * compute_mean_and_mcse(student.se**2 / model_se**2 - squared_z)[1] / 2,
        ),
        "coverage": compute_rate_and_mcse(is_covering(student)),
        "miss_low": compute_rate_and_mcse(student.upper < 20),
        "miss_high": compute_rate_and_mcse(student.lower > 20),
        "width": compute_mean_and_mcse(student.upper - student.lower),
        "rejection": compute_rate_and_mcse(student.p_value <= 0.05),
    }.items():
        assert (actual[name], actual[f"{name}_mcse"]) == pytest.approx(expected, rel=1e-9), name
    actual = get_row(results.comparisons, level=0.95)
    assert (actual.method, actual.reference) == ("student", "welch")
    for name, differences in {
        "coverage": 1.0 * is_covering(student) - is_covering(welch),
        "width": (student.upper - student.lower) - (welch.upper - welch.lower),
        "rejection": 1.0 * (student.p_value <= 0.05) - (welch.p_value <= 0.05),
    }.items():
        assert (actual[name], actual[f"{name}_mcse"]) == pytest.approx(compute_mean_and_mcse(differences), rel=1e-9), (
            name
        )
    rejection_rates = results.p_values.query("method == 'student' and level == 0.95")
    assert rejection_rates.rejection.tolist() == [(student.p_value <= threshold).mean() for threshold in THRESHOLDS]


@mcstudy.method(batch=True)
def compare_medians(y1, y2):
    return {"difference": mcstudy.Estimate(np.median(y2, axis=0) - np.median(y1, axis=0), se=y1.std(axis=0) / 2)}


@pytest.mark.parametrize("distribution", ["normal", "exponential"])
def test_each_mcse_matches_the_sd_over_repeated_studies(distribution):
    """`mean` changes only the random stream, so each cell is an independent repetition of one study."""
    study_count = 400
    parameters = SKEWED | {"distribution": distribution}
    results = run(
        "two_groups", ["welch", compare_medians], parameters, grid={"mean": range(study_count)}, replicates=2000
    )
    for table in (results.summary.query("method == 'welch'"), results.comparisons):
        for name in (column.removesuffix("_mcse") for column in table if column.endswith("_mcse")):
            if name != "truth":
                ratio = table[name].std() / math.sqrt((table[f"{name}_mcse"] ** 2).mean())
                assert abs(ratio - 1) < 4.5 / math.sqrt(2 * study_count), name


def classify_coverage(misses, failed=0, replicates=100_000, **criteria):
    tallies = np.zeros((1, LAYOUTS["summary"].size))
    summary = view_tallies("summary", tallies)
    summary["drawn_count"] = replicates
    summary["valid_weight"] = view_averages(summary["widths"])["weight"] = replicates - failed
    summary["failed_weight"] = failed
    summary["misses"] = misses
    view_averages(summary["truths"])["weight"] = 1
    columns = measures.compute_summary_measures(tallies, np.array([0.9]), measures.VerdictCriteria(**criteria))
    return columns["coverage_verdict"][0]


def test_verdicts_account_for_monte_carlo_error_failures_and_the_alternative():
    assert classify_coverage([5000, 5000]) == "holds"
    assert classify_coverage([5000, 6300]) == "liberal"
    assert classify_coverage([5000, 3700]) == "conservative"
    assert classify_coverage([5000, 6100]) == "undecided"
    assert classify_coverage([5000, 6100], exact=True) == "liberal"
    assert classify_coverage([5000, 6300], tolerance=0.2) == "holds"
    assert classify_coverage([50, 50], replicates=1000) == "undecided"
    assert classify_coverage([5000, 5000], failed=2000) == "undecided"
    assert classify_coverage([9000, 9000], failed=2000) == "liberal"
    assert classify_coverage([9000, 1000], alternative="greater") == "conservative"
    assert classify_coverage([9000, 1000], alternative="less") == "liberal"


def test_overflow_invalidates_moments_but_not_rates():
    @mcstudy.method(batch=True)
    def inflate_estimate(y):
        return {"mean": mcstudy.Estimate(1e100 * y.mean(axis=0), se=1e100 * y.std(axis=0, ddof=1) / 20**0.5, df=19)}

    actual = get_row(run("one_sample", [inflate_estimate], {"mean": 0}, replicates=20_000))
    assert pd.isna(actual.empirical_se_mcse)
    assert_near(actual, "coverage", 0.9)


def test_coverage_mcse_matches_the_published_replicate_count():
    actual = get_row(run("one_sample", ["t"], replicates=1900, levels=95))
    assert_reference("perf_reps", actual.coverage * (1 - actual.coverage) / actual.coverage_mcse**2)

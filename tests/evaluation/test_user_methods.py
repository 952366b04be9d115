"""Users' methods, evaluated in whole studies."""

import math
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import assert_near, get_row, run
from user_code_examples import estimate_mean, exponential_groups, normal_batch

import mcstudy
from mcstudy import Estimate

MEASURE_COLUMNS = slice("replicates", None)


def reject_negative_mean(y):
    if y.mean() < 0:
        raise ValueError(f"negative mean {y.mean()}")
    return estimate_mean(y)


@mcstudy.method(batch=True)
def reject_negative_mean_batch(y, rng):
    jitter = rng.normal()
    if (y.mean(axis=0) < 0).any():
        raise ValueError("negative mean")
    return {"mean": Estimate(y.mean(axis=0), se=y.std(axis=0, ddof=1) / len(y) ** 0.5, df=len(y) - 1, jitter=jitter)}


def test_per_replicate_batch_and_built_in_methods_agree_on_any_design():
    @mcstudy.method(batch=True)
    def estimate_pooled(y1, y2):
        n1, n2 = len(y1), len(y2)
        variance = (y1.var(axis=0) * n1 + y2.var(axis=0) * n2) / (n1 + n2 - 2)
        return Estimate(y2.mean(axis=0) - y1.mean(axis=0), se=(variance * (1 / n1 + 1 / n2)) ** 0.5, df=n1 + n2 - 2)

    def call_scipy(y1, y2, level):
        test = stats.ttest_ind(y2, y1)
        lower, upper = test.confidence_interval(level)
        return Estimate((lower + upper) / 2, lower=lower, upper=upper, p=test.pvalue)

    for design in (exponential_groups, "two_groups"):
        summary = run(design, ["student", estimate_pooled, call_scipy], replicates=150, levels=[0.8, 0.9]).summary
        for name in ("coverage", "rejection", "width", "bias"):
            assert np.ptp(summary[name].to_numpy().reshape(3, 2), axis=0).max() < 1e-9


def test_exception_fails_only_its_method_and_replicate():
    expected = get_row(run(normal_batch, ["t"], replicates=2000))[MEASURE_COLUMNS]
    for methods in (
        [reject_negative_mean, reject_negative_mean_batch, "t"],
        ["t", reject_negative_mean_batch, reject_negative_mean],
    ):
        results = run(normal_batch, methods, replicates=2000, keep="estimates")
        pd.testing.assert_series_equal(
            get_row(results, method="t")[MEASURE_COLUMNS], expected, check_names=False, rtol=1e-9
        )
        negative_replicates = results.estimates.query("method == 't' and estimate < 0").replicate
        assert abs(len(negative_replicates) - 1000) < 4 * math.sqrt(500)
        for name in ("reject_negative_mean", "reject_negative_mean_batch"):
            summary_row = get_row(results, method=name)
            failure = get_row(results.failures, method=name)
            assert summary_row.failed == failure["count"] == len(negative_replicates)
            assert failure.first_replicate == negative_replicates.min()
            assert failure.reason.startswith("ValueError: negative mean")
            assert summary_row.coverage_verdict == "undecided"
        assert set(results.comparisons.replicates) == {2000 - len(negative_replicates)}


def test_bisected_batch_keeps_its_random_numbers():
    @mcstudy.method(batch=True, name="reject_negative_mean_batch")
    def return_nan_for_negative_mean(y, rng):
        return {"mean": Estimate(np.where(y.mean(axis=0) < 0, np.nan, 1.0), jitter=rng.normal())}

    actual, expected = (
        get_row(run(normal_batch, [method], replicates=300).extras).value
        for method in (reject_negative_mean_batch, return_nan_for_negative_mean)
    )
    assert actual == pytest.approx(expected)


def test_invalid_values_are_failures_and_degenerate_ses_are_valid():
    def return_edge_cases(y):
        case = int(abs(y[0]) * 1e6) % 8
        if case == 7:
            warnings.warn("slow convergence", stacklevel=1)
        estimates = [
            Estimate(np.nan, 1),
            Estimate(np.inf, 1),
            Estimate(0, -1),
            None,
            Estimate(0, 0),
            Estimate(0, np.inf),
        ]
        return estimates[case] if case < 6 else Estimate(0, 1, failed={"did not converge": case == 6})

    results = run(normal_batch, [return_edge_cases], replicates=4000)
    counts = results.failures.set_index("reason")["count"]
    expected_eighths = {
        "the estimate is NaN or infinite": 2,
        "the SE is NaN or negative": 1,
        "no answer was returned": 1,
    }
    expected_eighths |= {"did not converge": 1, "UserWarning: slow convergence": 1}
    assert set(counts.index) == set(expected_eighths)
    assert all(
        abs(counts[reason] - 500 * eighths) < 4 * math.sqrt(500 * eighths)
        for reason, eighths in expected_eighths.items()
    )
    assert get_row(results).failed == counts.sum() - counts["UserWarning: slow convergence"]
    assert (get_row(results).coverage, get_row(results).rejection) == (1, 0)


def test_rejection_rate_is_missing_in_a_cell_where_every_replicate_fails():
    summary = run(
        normal_batch, [reject_negative_mean], grid={"mean": [-50, 50]}, null_values={"mean": 0}, replicates=50
    ).summary
    assert summary.failed.tolist() == [50, 0]
    assert summary.rejection.isna().tolist() == [True, False]


def test_interval_without_estimate_is_scored_at_its_requested_or_declared_level():
    def use_requested_level(y, level=0.99):
        return stats.norm.ppf([(1 - level) / 2, (1 + level) / 2]) / 8**0.5 + y.mean()

    @mcstudy.method(level=0.95)
    def use_declared_level(y):
        return y.mean() - 1.959964 / 8**0.5, y.mean() + 1.959964 / 8**0.5

    results = run(normal_batch, [use_requested_level, use_declared_level], replicates=1500, levels=[0.8])
    assert results.summary.level.tolist() == [0.8, 0.95]
    for _, summary_row in results.summary.iterrows():
        assert_near(summary_row, "coverage", summary_row.level)
        assert summary_row[["bias", "model_se"]].isna().all()
    assert pd.isna(get_row(results, level=0.8).rejection)  # only limits at 1 - alpha are a test
    assert_near(get_row(results, level=0.95), "rejection", 0.05)


def test_p_value_with_unknown_null_has_no_size_verdict():
    summary_row = get_row(run(normal_batch, [lambda y: Estimate(p=float(y[0] > 0))], replicates=50))
    assert pd.isna(summary_row.null_true)
    assert pd.isna(summary_row.size_verdict)


def test_options_labels_and_extras_survive_name_clashes():
    @mcstudy.design(batch=True, truth={"mean": 0})
    def clashing_names(rng, level_=1, bias=2, scale=3.0, weights=(1, 2)):
        return {"y": rng.normal(0, scale, size=len(weights))}

    def shift_estimate(y, weights, bias=0):
        return Estimate(bias + weights[1], first=y[0], only_sometimes=1 if y[0] > 0 else None)

    results = run(
        clashing_names,
        [{"name": shift_estimate, "bias": 0}, {"name": shift_estimate, "label": "[red]", "bias": 5}],
        replicates=2000,
    )
    assert results.summary[["method", "bias", "param_bias", "weights"]].values.tolist() == [
        ["shift_estimate", 2, 2, "[1, 2]"],
        ["[red]", 7, 2, "[1, 2]"],
    ]
    assert "[red]" in repr(results)
    extra = get_row(results.extras, method="shift_estimate", extra="first")
    assert_near(extra, "value", 0)
    assert extra.value_mcse == pytest.approx(3 / math.sqrt(2000), rel=0.1)
    assert get_row(results.extras, method="shift_estimate", extra="only_sometimes").value == 1


def test_batch_and_per_replicate_methods_agree_on_variable_length_samples():
    @mcstudy.design(truth={"mean": 0})
    def dropout(rng, n=6):
        return {"y": rng.normal(size=rng.integers(0, n))}

    results = run(dropout, ["t", estimate_mean], replicates=3000)
    batch = get_row(results, method="t")
    per_replicate = get_row(results, method="estimate_mean")
    assert abs(batch.failed - 1000) < 4 * math.sqrt(3000 * 2 / 9)
    assert (batch.failed, batch.coverage, batch.width) == (
        per_replicate.failed,
        per_replicate.coverage,
        pytest.approx(per_replicate.width),
    )
    assert_near(batch, "coverage", 0.9)


def test_method_can_call_a_user_kernel():
    @mcstudy.kernel
    def get_first_row(y):
        return y[0] + 0.0

    summary_row = get_row(run(normal_batch, [mcstudy.method(lambda y: Estimate(get_first_row(y), se=1), batch=True)]))
    assert_near(summary_row, "coverage", 0.9)


def test_intervals_stay_two_sided_when_a_library_follows_the_alternative():
    def call_scipy(y, level, alternative, null_value):
        test = stats.ttest_1samp(y, null_value, alternative=alternative, axis=0)
        lower, upper = test.confidence_interval(level)
        return {"mean": Estimate(y.mean(axis=0), lower=lower, upper=upper, p=test.pvalue)}

    results = run(normal_batch, [mcstudy.method(call_scipy, batch=True), "t"], alternative="greater", replicates=500)
    for measure in ("miss_low", "miss_high", "width", "rejection"):
        assert get_row(results, method="call_scipy")[measure] == pytest.approx(get_row(results, method="t")[measure])


def test_estimate_without_df_is_normal_beside_estimates_with_df():
    def estimate_with_optional_df(y):
        return Estimate(y.mean(), se=len(y) ** -0.5, df=None if y[0] > 0 else 1e9)

    summary_row = get_row(run(normal_batch, [estimate_with_optional_df], replicates=2000))
    assert summary_row.failed == 0
    assert_near(summary_row, "coverage", 0.9)

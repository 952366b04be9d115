"""Compute performance measures and verdicts from tallies, each with its Monte Carlo standard error (MCSE).

Formulas follow Morris, White and Crowther (2019), Statistics in Medicine 38, 2074-2102, except that no MCSE assumes
normal estimates. Tallies have shape (row, float). Results are columns of shape (row,), with NaN where a measure does
not apply. Where `exact` is true the outcomes were enumerated, so every MCSE is 0.
"""

from typing import Any, NamedTuple

import numpy as np

from mcstudy.estimators.binomial import compute_wilson_bounds
from mcstudy.kernels.compilation.jit import Array, BoolArray, FloatArray
from mcstudy.scoring.tallies import PAIRED_DIFFERENCES, THRESHOLDS, view_averages, view_pairs, view_tallies
from mcstudy.scoring.target import INSIDE_NULL

WILSON_Z = 2.5758293035489004  # verdicts allow for Monte Carlo error at 99%
# Relative to the empirical SE. A truth with this much error changes a 5% tail probability by a tenth of itself.
MAX_RELATIVE_TRUTH_MCSE = 0.05

type Columns = dict[str, Array]


class VerdictCriteria(NamedTuple):
    """The study settings on which verdicts depend. The field names are keys of the manifest."""

    alpha: float = 0.05
    alternative: str = "two-sided"
    tolerance: float = 0.1
    exact: bool = False


def build_columns(name: str, value: FloatArray, mcse: FloatArray, exact: bool) -> Columns:
    """Return the columns `name` and `name`_mcse, with NaN for what is not finite."""
    value = np.where(np.isfinite(value), value, np.nan)  # an overflow invalidates only this measure
    mcse = np.zeros_like(value) if exact else np.where(np.isfinite(mcse), mcse, np.nan)
    return {name: value, f"{name}_mcse": np.where(np.isnan(value), np.nan, mcse)}


def _build_rate_columns(name: str, event_weight: FloatArray, total_weight: FloatArray, exact: bool) -> Columns:
    rate = np.clip(event_weight / total_weight, 0, 1)
    return build_columns(name, rate, np.sqrt(rate * (1 - rate) / total_weight), exact)


def _get_means(averages: FloatArray) -> FloatArray:
    fields = view_averages(averages)
    return np.where(fields["weight"] > 0, fields["mean"], np.nan)


@np.errstate(all="ignore")
def compute_average(name: str, averages: FloatArray, exact: bool) -> Columns:
    """Return the mean of each of `averages` and its MCSE, as the columns `name` and `name`_mcse."""
    fields = view_averages(averages)
    mcse = np.sqrt(fields["sum_of_squares"] / (fields["weight"] - 1) / fields["weight"])
    return build_columns(name, _get_means(averages), mcse, exact)


@np.errstate(all="ignore")
def compute_rate(name: str, averages: FloatArray, exact: bool) -> Columns:
    """Return each of `averages`, which are of zeros and ones, as a rate with its binomial MCSE."""
    fields = view_averages(averages)
    return _build_rate_columns(name, fields["weight"] * fields["mean"], fields["weight"], exact)


def compute_agresti_coull_mcse(rate: FloatArray, count: Array) -> FloatArray:
    """Return an MCSE of `rate` that stays positive when the observed rate is 0 or 1."""
    adjusted = (rate * count + 2) / (count + 4)
    return np.sqrt(adjusted * (1 - adjusted) / (count + 4))


def _classify_error_rates(
    errors: FloatArray, valid: FloatArray, failed: FloatArray, nominal: float | FloatArray, criteria: VerdictCriteria
) -> Array:
    """Classify each error rate against `nominal` × (1 ± tolerance) by its 99% Wilson interval.

    Failed replicates count as non-errors for the lower bound and as errors for the upper.
    """
    z = 0.0 if criteria.exact else WILSON_Z
    total = valid + failed
    # Sums of probabilities can exceed their total by rounding.
    lower, _ = compute_wilson_bounds(np.minimum(errors, total), total, z)
    _, upper = compute_wilson_bounds(np.minimum(errors + failed, total), total, z)
    floor = nominal * (1 - criteria.tolerance) - 1e-12
    ceiling = nominal * (1 + criteria.tolerance) + 1e-12
    conditions = [lower > ceiling, upper < floor, (lower >= floor) & (upper <= ceiling)]
    return np.select(conditions, ["liberal", "conservative", "holds"], "undecided").astype(object)


def select_verdict_misses(miss_low: Any, miss_high: Any, level: Any, alternative: str) -> tuple[Any, Any]:
    """Return the misses on which a coverage verdict is based, and their nominal rate. Inputs are scalars or arrays."""
    if alternative == "two-sided":
        return miss_low + miss_high, 1 - level
    return miss_high if alternative == "greater" else miss_low, (1 - level) / 2


def _compute_estimate_measures(summary: Array, truth: FloatArray, exact: bool) -> Columns:
    """Compute the measures of the point estimates and their standard errors."""
    errors = view_pairs(summary["errors"])  # x is estimate - truth, and y is SE²
    count = errors["weight"]
    xx = errors["xx"]
    xxxx = errors["xxxx"]
    df = count if exact else np.where(count > 1, count - 1, np.nan)
    variance = xx / df

    mean_error = np.where(count > 0, errors["mean_x"], np.nan)
    mean_mcse = np.sqrt(variance / count)
    bias = np.where(np.isnan(truth), np.nan, mean_error)
    bias_mcse = np.hypot(mean_mcse, summary["truth_mcse"])

    empirical_se = np.sqrt(variance)
    kurtosis = xxxx / count / variance**2
    empirical_se_mcse = empirical_se / 2 * np.sqrt(np.abs(kurtosis - (count - 3) / df) / count)

    mse = xx / count + bias**2
    squared_error_sum_of_squares = np.abs(xxxx - xx**2 / count + 4 * bias * (errors["xxx"] + bias * xx))
    mse_mcse = np.hypot(np.sqrt(squared_error_sum_of_squares / df / count), 2 * bias * summary["truth_mcse"])

    model_variance = np.where(summary["se_weight"] > 0, errors["mean_y"], np.nan)
    model_se = np.sqrt(model_variance)
    model_se_mcse = np.where(errors["yy"] == 0, 0.0, np.sqrt(errors["yy"] / df / count) / (2 * model_se))
    ratio_sum_of_squares = (
        errors["yy"] / model_variance**2
        - 2 * errors["xxy"] / (model_variance * variance)
        + (xxxx - xx**2 / count) / variance**2
    )
    ratio_mcse = model_se / empirical_se * np.sqrt(np.abs(ratio_sum_of_squares) / df / count) / 2

    nonzero_truth = _mask_near_zero_truths(summary, truth, empirical_se, exact)
    return {
        **build_columns("mean_estimate", mean_error + np.nan_to_num(truth), mean_mcse, exact),
        **build_columns("bias", bias, bias_mcse, exact),
        **build_columns("relative_bias", bias / nonzero_truth, bias_mcse / np.abs(nonzero_truth), exact),
        **build_columns("empirical_se", empirical_se, np.where(xx == 0, 0.0, empirical_se_mcse), exact),
        **build_columns("mse", mse, mse_mcse, exact),
        **build_columns("rmse", np.sqrt(mse), np.where(mse == 0, 0.0, mse_mcse / (2 * np.sqrt(mse))), exact),
        **build_columns("model_se", model_se, model_se_mcse, exact),
        **build_columns("model_se_error", model_se / empirical_se - 1, ratio_mcse, exact),
    }


def _mask_near_zero_truths(summary: Array, truth: FloatArray, empirical_se: FloatArray, exact: bool) -> FloatArray:
    """Return `truth` with NaN where it is within Monte Carlo error of 0, and so cannot divide a bias."""
    truths = view_averages(summary["truths"])
    uncertainty = summary["truth_mcse"] + (0 if exact else np.sqrt(truths["sum_of_squares"]) / truths["weight"])
    return np.where(np.abs(truth) > 4 * uncertainty + 1e-9 * np.nan_to_num(empirical_se), truth, np.nan)


def _classify_nulls(summary: Array, empirical_se: FloatArray) -> FloatArray:
    """Return 1 where the null hypothesis is true to within rounding, 0 where it is false, and NaN if unknown."""
    distance = np.where(summary["drawn_count"] > 0, summary["null_distance"], np.nan)
    tolerance = np.where(empirical_se > 0, 1e-9 * np.minimum(empirical_se, 1e3), 1e-12)
    return np.where(np.isnan(distance), np.nan, distance <= tolerance)


def _detect_heavy_tails(summary: Array, exact: bool) -> FloatArray:
    """Return 1 where a few extreme estimates dominate the moments, 0 where they do not, and NaN without estimates."""
    errors = view_pairs(summary["errors"])
    count = errors["weight"]
    kurtosis = count * errors["xxxx"] / errors["xx"] ** 2
    is_dominated = ((kurtosis > 15) & (kurtosis > count / 200)) | ~np.isfinite(errors["xxxx"])
    return np.where(count > 0, is_dominated & (not exact), np.nan)


def _is_truth_imprecise(summary: Array, empirical_se: FloatArray) -> BoolArray:
    # Without a point estimate, a quarter of the interval width substitutes for the empirical SE.
    reference_se = np.where(np.isnan(empirical_se), _get_means(summary["widths"]) / 4, empirical_se)
    is_imprecise: BoolArray = summary["truth_mcse"] > MAX_RELATIVE_TRUTH_MCSE * reference_se
    return is_imprecise


@np.errstate(all="ignore")
def compute_summary_measures(tallies: FloatArray, levels: FloatArray, criteria: VerdictCriteria) -> Columns:
    """Return the columns of summary.parquet from `failure_rate` on. `null_true` and `heavy_tails` are 1, 0 or NaN."""
    summary = view_tallies("summary", tallies)
    exact = criteria.exact
    failed_weight = summary["failed_weight"]
    truth = _get_means(summary["truths"])
    estimate_measures = _compute_estimate_measures(summary, truth, exact)
    empirical_se = estimate_measures["empirical_se"]
    null_true = _classify_nulls(summary, empirical_se)

    interval_weight = view_averages(summary["widths"])["weight"]
    coverage_weight = np.where(np.isnan(truth) | (interval_weight == 0), np.nan, interval_weight)
    miss_low, miss_high = summary["misses"].T
    misses, nominal_miss_rate = select_verdict_misses(miss_low, miss_high, levels, criteria.alternative)
    coverage_verdict = _classify_error_rates(misses, coverage_weight, failed_weight, nominal_miss_rate, criteria)

    tested_weight = summary["tested_weight"]
    rejections = summary["rejections"][:, 0]
    size_verdict = _classify_error_rates(rejections, tested_weight, failed_weight, criteria.alpha, criteria)

    is_truth_imprecise = _is_truth_imprecise(summary, empirical_se)
    coverage_verdict[is_truth_imprecise] = size_verdict[is_truth_imprecise] = "undecided"
    all_failed = (summary["valid_weight"] == 0) & (failed_weight > 0)
    coverage_verdict[np.isnan(coverage_weight) & ~(all_failed & ~np.isnan(truth))] = None
    # Inside a one-sided null hypothesis a valid test rejects less often than alpha, so only an excess is a finding.
    size_verdict[(summary["null_distance"] == INSIDE_NULL) & (size_verdict != "liberal")] = None
    size_verdict[(null_true != 1) | ((tested_weight == 0) & ~all_failed)] = None
    return {
        "failure_rate": failed_weight / (failed_weight + summary["valid_weight"]),
        "truth": truth,
        "truth_mcse": np.where(np.isnan(truth), np.nan, summary["truth_mcse"]),
        "null_value": _get_means(summary["null_values"]),
        "null_true": null_true,
        **estimate_measures,
        **_build_rate_columns("coverage", coverage_weight - miss_low - miss_high, coverage_weight, exact),
        **_build_rate_columns("miss_low", miss_low, coverage_weight, exact),
        **_build_rate_columns("miss_high", miss_high, coverage_weight, exact),
        **compute_average("width", summary["widths"], exact),
        **_build_rate_columns("rejection", rejections, tested_weight, exact),
        "coverage_verdict": coverage_verdict,
        "size_verdict": size_verdict,
        "heavy_tails": _detect_heavy_tails(summary, exact),
    }


@np.errstate(all="ignore")
def compute_p_value_measures(tallies: FloatArray, exact: bool) -> Columns:
    """Return the rejection rate of each summary tally at each of THRESHOLDS, with the threshold varying fastest."""
    summary = view_tallies("summary", tallies)
    tested_weight = np.repeat(summary["tested_weight"], len(THRESHOLDS))
    rejections = summary["rejections"][:, 1:].ravel()
    return {
        "threshold": np.tile(THRESHOLDS, len(tallies)),
        **_build_rate_columns("rejection", rejections, tested_weight, exact),
    }


@np.errstate(all="ignore")
def compute_comparison_measures(tallies: FloatArray, exact: bool) -> Columns:
    """Return the mean differences, method minus reference, and reference variance / method variance - 1."""
    comparison = view_tallies("comparisons", tallies)
    columns: Columns = {}
    for name in PAIRED_DIFFERENCES:
        columns |= compute_average(name, comparison[name], exact)

    errors = view_pairs(comparison["errors"])  # x is the method's error, and y is the reference's
    count = errors["weight"]
    variance_ratio = errors["yy"] / errors["xx"]
    # The delta-method variance of the log of the ratio, first as if the two methods were independent.
    independent_variance = errors["xxxx"] / errors["xx"] ** 2 + errors["yyyy"] / errors["yy"] ** 2
    log_variance = independent_variance - 2 * errors["xxyy"] / (errors["xx"] * errors["yy"])
    # For two methods with the same estimates, what remains is rounding error.
    log_variance = np.where(log_variance < 1e-12 * independent_variance, 0, log_variance)
    ratio_mcse = variance_ratio * np.sqrt(log_variance * (count - 1) / count)
    return columns | build_columns("relative_precision", variance_ratio - 1, ratio_mcse, exact)

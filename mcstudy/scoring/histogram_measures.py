"""The measures that need histograms, and so are computed only if the study's `measures` lists them."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.scoring.accumulate import ScoringInput
from mcstudy.scoring.histograms import HistogramDistribution, build_histogram
from mcstudy.scoring.measures import Columns, build_columns
from mcstudy.scoring.tallies import TallyAccumulator, TallyKey, view_averages, view_pairs, view_tallies

HISTOGRAM_MEASURES = ("median_bias", "median_width", "bias_eliminated_coverage")
_Z_SCORES = np.arange(-20, 21) / 5
_Z_WEIGHTS = np.exp(-(_Z_SCORES**2) / 2) / np.exp(-(_Z_SCORES**2) / 2).sum()

type RowHistograms = Mapping[str, FloatArray]  # of "error", "width", "lower" and "upper"; limits less the truth


def _list_median_probabilities(count: float) -> FloatArray:
    """Return the probability at each of `_Z_SCORES` in the sampling distribution of the median of `count` values."""
    return np.clip(0.5 + _Z_SCORES / (2 * math.sqrt(count)), 0, 1)


def accumulate_histograms(
    accumulator: TallyAccumulator,
    row: TallyKey,
    scored: ScoringInput,
    measures: Collection[str],
    *,
    is_whole_cell: bool = False,
) -> None:
    """Add a block to the histograms that `measures` need. If `is_whole_cell`, they are exact but not mergeable."""
    if not len(scored.replicates.weights):
        return
    weights = None if scored.replicates.probabilities is None else scored.replicates.weights
    truth = scored.valid_truth
    has_truth = not np.isnan(truth).any()
    origin = truth if has_truth else 0.0
    errors = None if scored.inference.estimate is None else scored.inference.estimate - origin

    def add_values(name: str, level: float | None, values: FloatArray, edge: float | None = None) -> None:
        edges = None
        if is_whole_cell and edge is not None:
            edges = np.array([np.nextafter(edge, -np.inf), edge])
        elif is_whole_cell:
            edges = np.quantile(values, _list_median_probabilities(len(values)), method="inverted_cdf")
        key = TallyKey("histograms", row.scale, row.estimand, row.against, level, name=name)
        accumulator.add_histogram(key, build_histogram(values, weights, edges))

    if "median_bias" in measures and errors is not None and has_truth:
        add_values("error", None, errors)
    for level, interval in scored.inference.intervals.items():
        # As in the coverage, a limit that a change of units leaves undefined is no miss: fmax and fmin replace NaN.
        if "median_width" in measures:
            add_values("width", level, np.fmin(interval.upper - interval.lower, np.inf))
        if "bias_eliminated_coverage" in measures and errors is not None:
            bias = float(errors.mean())
            add_values("lower", level, np.fmax(interval.lower - origin, -np.inf), bias)
            add_values("upper", level, np.fmin(interval.upper - origin, np.inf), bias)


def _compute_median(histogram: FloatArray | None) -> tuple[float, float]:
    """Return the median and its bootstrap SD, which needs no density and so also suits discrete values.

    This is the estimator of Maritz and Jarrett (1978), with a normal approximation of its beta weights.
    """
    if histogram is None:
        return math.nan, math.nan
    distribution = HistogramDistribution(histogram)
    quantiles = distribution.compute_quantiles(_list_median_probabilities(distribution.total_weight))
    median = quantiles[len(quantiles) // 2]
    deviations = quantiles - median
    variance = _Z_WEIGHTS @ (deviations - _Z_WEIGHTS @ deviations) ** 2
    return median, np.sqrt(variance) if distribution.total_weight > 1 else math.nan


def _compute_coverage(histograms: RowHistograms, value: float, tolerance: float) -> tuple[float, float]:
    """Return the proportion of intervals that contain `value` to within `tolerance`, and its binomial MCSE."""
    if "lower" not in histograms or not math.isfinite(value + tolerance):
        return math.nan, math.nan
    lower, upper = (HistogramDistribution(histograms[name]) for name in ("lower", "upper"))
    coverage = max(lower.cdf(value + tolerance) - upper.cdf(math.nextafter(value - tolerance, -math.inf)), 0.0)
    return coverage, math.sqrt(coverage * (1 - coverage) / lower.total_weight)


@np.errstate(all="ignore")
def compute_histogram_measures(
    tallies: FloatArray, histograms: Sequence[RowHistograms], measures: Collection[str], exact: bool
) -> Columns:
    """Return the columns of `measures`, given each row's summary tally and histograms."""
    summary = view_tallies("summary", tallies)
    errors = view_pairs(summary["errors"])
    biases = errors["mean_x"]
    # Intervals are closed, to within the rounding of the truth and of the mean error.
    truth_magnitudes = np.abs(np.nan_to_num(view_averages(summary["truths"])["mean"]))
    tolerances = 1e-15 * (truth_magnitudes + np.abs(biases))
    columns: Columns = {}
    for name in (name for name in HISTOGRAM_MEASURES if name in measures):
        if name == "bias_eliminated_coverage":
            pairs = list(map(_compute_coverage, histograms, biases, tolerances, strict=True))
        else:
            pairs = [_compute_median(row.get("error" if name == "median_bias" else "width")) for row in histograms]
        values, mcses = np.reshape(pairs, (-1, 2)).T
        if name == "median_bias":
            mcses = np.hypot(mcses, summary["truth_mcse"])
        columns |= build_columns(name, values, mcses, exact)
    return columns

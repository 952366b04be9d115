"""The sign test and Wilcoxon's signed-rank test, of paired changes or of one sample. Both drop differences of 0."""

import functools
from typing import Any, NamedTuple

import numpy as np

from mcstudy.catalogue.shared.rank_estimands import INCREASE_PROBABILITY, MEDIAN, PSEUDOMEDIAN, RANK_BISERIAL
from mcstudy.estimators.binomial import compute_binomial_upper_tail, compute_sign_test_p_value
from mcstudy.estimators.rank_p_values import (
    ExactOption,
    compute_normal_p_value,
    compute_permutation_p_values,
    find_nan_failures,
    look_up_p_values,
    parse_exact_option,
    select_exact_or_approximate,
    tabulate_p_values,
)
from mcstudy.kernels.compilation.jit import TILE, Array, FloatArray, get_tile_range, kernel
from mcstudy.kernels.ranking.ranks import get_rank, rank_with_tags
from mcstudy.kernels.ranking.rounded_differences import count_signs, decompose_differences
from mcstudy.kernels.ranking.sorting import sort_pooled
from mcstudy.model import tails
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method

_ALL_CHANGES_ZERO = "every change is 0"


@method(batch=True, estimands=[INCREASE_PROBABILITY], designs=["paired"], order=90, usual=False)
def sign(pre: Array, post: Array, alternative: str) -> dict[str, Estimate]:
    """The exact sign test, and the proportion of the nonzero changes that are positive."""
    positive_count, negative_count = count_signs(post, pre)
    nonzero_count = positive_count + negative_count
    p = compute_sign_test_p_value(positive_count, negative_count, alternative)
    failed = find_nan_failures(positive_count) | {_ALL_CHANGES_ZERO: nonzero_count == 0}
    return {"chance_of_rise": Estimate(positive_count / nonzero_count, p=p, failed=failed)}


@functools.lru_cache(maxsize=64)
def _find_lower_bound_index(n: int, level: float) -> int:
    """Find the largest index such that order statistics index and n - 1 - index cover the median at `level`, or -1."""
    candidates = np.arange(max(n // 2 - 5 * int(n**0.5 + 1), 0), n // 2 + 1)
    miss_probabilities = 2 * compute_binomial_upper_tail(n - candidates, n, 0.5)
    return int(candidates[0] + np.sum(miss_probabilities <= (1 - level) * (1 + 1e-9))) - 1


@method(batch=True, name="sign", estimands=[MEDIAN], designs=["one_sample"], order=90, usual=False)
def sign_of_one_sample(y: Array, null_value: float, alternative: str) -> dict[str, Estimate]:
    """The median, with the exact sign test and the interval between two order statistics that inverts it."""
    n = len(y)
    sorted_y = sort_pooled(y)

    def compute_interval(level: float) -> tuple[Any, Any]:
        index = _find_lower_bound_index(n, level)
        return (sorted_y[index], sorted_y[n - 1 - index]) if index >= 0 else (-np.inf, np.inf)

    positive_count, negative_count = count_signs(y, null_value)
    p = compute_sign_test_p_value(positive_count, negative_count, alternative)
    median = (sorted_y[(n - 1) // 2] + sorted_y[n // 2]) / 2
    return {"median": Estimate(median, limits=compute_interval, p=p, failed=find_nan_failures(y.max(axis=0)))}


@kernel
def _sum_signed_ranks(ranks: Array | None, is_positive: Array, zero_count: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the sum of the positive differences' ranks, and the sum of all squared ranks.

    `ranks` and `is_positive` are (observation, replicate), sorted by absolute difference. The ranks are renumbered to
    exclude the first `zero_count` rows.
    """
    n, replicate_count = is_positive.shape
    positive_sum = np.zeros(replicate_count)
    rank_ss = np.zeros(replicate_count)
    for start in range(0, replicate_count, TILE):
        for i in range(n):
            for r in get_tile_range(start, replicate_count):
                rank = 0.0 if i < zero_count[r] else get_rank(ranks, i, r) - zero_count[r]
                positive_sum[r] += rank * is_positive[i, r]
                rank_ss[r] += rank * rank
    return positive_sum, rank_ss


@functools.lru_cache(maxsize=256)
def _tabulate_signed_rank_p_values(scores: tuple[int, ...], alternative: str) -> FloatArray:
    """Compute the p value of each sum, when each of `scores` is included independently with probability 1/2."""
    frequencies = np.zeros(sum(scores) + 1)
    frequencies[0] = 1.0
    support_size = 1
    for score in scores:
        frequencies[score : score + support_size] += frequencies[:support_size]
        support_size += score
    return tabulate_p_values(frequencies, alternative)


class _SignedRankResult(NamedTuple):
    """The signed-rank test, with a value for each replicate."""

    positive_sum: FloatArray  # of the positive differences' ranks
    total_sum: FloatArray  # of all nonzero differences' ranks
    p: FloatArray | tails.PValue


def _run_signed_rank_test(
    y: Array, baseline: Array | float, alternative: str, exact: ExactOption, continuity: bool
) -> _SignedRankResult:
    """Test whether the differences `y` - `baseline`, shaped (observation, replicate), are symmetric about 0."""
    n = len(y)
    mode = parse_exact_option(exact, n, max_size=500, size_name="n")
    positive_count, negative_count, magnitudes, is_positive = decompose_differences(y, baseline)
    nonzero_count = positive_count + negative_count
    zero_count = n - nonzero_count
    ranked = rank_with_tags(magnitudes, is_positive)
    positive_sum, rank_ss = _sum_signed_ranks(ranked.ranks, ranked.tags, zero_count)
    total_sum = nonzero_count * (nonzero_count + 1) / 2
    has_ties_or_zeros = (ranked.tied_pairs > 0) | (zero_count > 0)

    def approximate_p_value() -> tails.PValue:
        return compute_normal_p_value(positive_sum - total_sum / 2, rank_ss / 4, alternative, continuity)

    def compute_tied_p_values(doubled_ranks: tuple[int, ...], statistic: FloatArray) -> FloatArray:
        return look_up_p_values(_tabulate_signed_rank_p_values(doubled_ranks, alternative), 2 * statistic)

    p: FloatArray | tails.PValue
    if mode == "true" and has_ties_or_zeros.any():
        nonzero_ranks = np.fmax(ranked.materialize_ranks() - zero_count, 0)
        p = compute_permutation_p_values(compute_tied_p_values, nonzero_ranks, positive_sum)
    elif mode == "true" or (mode == "auto" and n < 50):
        table = _tabulate_signed_rank_p_values(tuple(range(1, n + 1)), alternative)
        p = select_exact_or_approximate(has_ties_or_zeros, table, positive_sum, approximate_p_value)
    else:
        p = approximate_p_value()
    return _SignedRankResult(positive_sum=positive_sum, total_sum=total_sum, p=p)


@method(batch=True, estimands=[RANK_BISERIAL], designs=["paired"], order=90, usual=False)
def signed_rank(
    pre: Array, post: Array, alternative: str, exact: ExactOption = "auto", continuity: bool = True
) -> dict[str, Estimate]:
    """Wilcoxon's signed-rank test, and the rank-biserial correlation.

    That is the positive changes' proportion of the rank sum minus the negative changes'. The test is exact without
    zeros or ties while n is under 50, and otherwise normal, corrected for ties; exact = true or false forces either.
    Its size is nominal only for symmetric changes.
    """
    result = _run_signed_rank_test(post, pre, alternative, exact, continuity)
    failed = find_nan_failures(result.positive_sum) | {_ALL_CHANGES_ZERO: result.total_sum == 0}
    return {"rank_biserial": Estimate(2 * result.positive_sum / result.total_sum - 1, p=result.p, failed=failed)}


@method(batch=True, name="signed_rank", estimands=[PSEUDOMEDIAN], designs=["one_sample"], order=90, usual=False)
def signed_rank_of_one_sample(
    y: Array, null_value: float, alternative: str, exact: ExactOption = "auto", continuity: bool = True
) -> dict[str, Estimate]:
    """Wilcoxon's signed-rank test of the pseudomedian, the median of the pairwise means.

    It is exact without zeros or ties while n is under 50. Its size is nominal only for a symmetric population.
    """
    result = _run_signed_rank_test(y, null_value, alternative, exact, continuity)
    return {"pseudomedian": Estimate(p=result.p, failed=find_nan_failures(y.max(axis=0)))}

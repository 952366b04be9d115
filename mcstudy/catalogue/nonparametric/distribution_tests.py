"""Tests of whether two groups have the same distribution, from the order of their pooled values.

The kernels take the pooled sample in ascending order: `ranks` (None if there are no ties) and `groups` (0 or 1) are
shaped (observation, replicate).
"""

import functools
import math
from typing import Annotated

import numpy as np
from scipy import special

from mcstudy.catalogue.shared.rank_estimands import EQUAL_DISTRIBUTIONS
from mcstudy.estimators.rank_p_values import (
    ExactOption,
    compute_normal_p_value,
    find_nan_failures,
    look_up_p_values,
    parse_exact_option,
    tabulate_p_values,
)
from mcstudy.kernels.compilation.jit import TILE, Array, FloatArray, IntArray, get_tile_range, kernel
from mcstudy.kernels.ranking.ranks import get_rank, is_last_of_ties, rank_two_groups
from mcstudy.kernels.statistics.memoization import once_per_count
from mcstudy.model import tails
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method
from mcstudy.model.parameters import ParameterSpec


def _compute_log_combinations(n: IntArray | int, k: IntArray | int) -> FloatArray:
    return special.gammaln(n + 1) - special.gammaln(k + 1) - special.gammaln(n - k + 1)


@kernel
def _find_path_extremes(
    ranks: Array | None, groups: Array, step_up: float, step_down: float
) -> tuple[FloatArray, FloatArray]:
    """Find how far above and below 0 a path goes that steps up for the first group and down for the second.

    The path is the scaled difference of the empirical distribution functions, so it counts only at the end of a tie.
    """
    n, replicate_count = groups.shape
    heights = np.zeros(replicate_count)
    max_above = np.zeros(replicate_count)
    max_below = np.zeros(replicate_count)
    for start in range(0, replicate_count, TILE):
        for i in range(n - 1):
            for r in get_tile_range(start, replicate_count):
                height = heights[r] + (-step_down if groups[i, r] else step_up)
                observed = height if is_last_of_ties(ranks, i, r) else 0.0
                above = max(max_above[r], observed)
                below = max(max_below[r], -observed)
                heights[r] = height
                max_above[r] = above
                max_below[r] = below
    return max_above, max_below


@kernel
def _compute_crossing_probabilities(n1: int, n2: int, step_up: int, step_down: int, two_sided: bool) -> FloatArray:
    """Compute for each height the proportion of lattice paths that reach it.

    Counting the paths that reach it, and not those that do not, keeps a small p value accurate.
    """
    probabilities = np.empty(n1 * step_up + 1)
    chunk_size = 64
    for min_height in range(0, len(probabilities), chunk_size):
        height_count = min(chunk_size, len(probabilities) - min_height)
        reached = np.zeros((n2 + 2, chunk_size))  # row j + 1: the paths that have taken i steps up and j down
        for i in range(n1 + 1):
            for j in range(n2 + 1):
                height = abs(i * step_up - j * step_down) if two_sided else i * step_up - j * step_down
                current = reached[j + 1]
                previous = reached[j]
                p_up = i / max(i + j, 1)  # the probability that the last step was up
                for h in range(height_count):
                    current[h] = 1.0 if height >= min_height + h else p_up * current[h] + (1.0 - p_up) * previous[h]
        for h in range(height_count):
            probabilities[min_height + h] = reached[n2 + 1, h]
    return probabilities


_tabulate_smirnov_p_values = functools.lru_cache(maxsize=64)(_compute_crossing_probabilities)


@method(batch=True, estimands=[EQUAL_DISTRIBUTIONS], designs=["two_groups"], order=30, usual=False)
def kolmogorov_smirnov(y1: Array, y2: Array, alternative: str, exact: ExactOption = "auto") -> dict[str, Estimate]:
    """The Kolmogorov-Smirnov test of the largest difference between the groups' distribution functions.

    "greater" means that the second group's values are greater. It counts lattice paths while n × n2 is at most 10,000,
    and otherwise uses Kolmogorov's limiting distribution; exact = true or false forces either. Ties make it
    conservative.
    """
    n1, n2 = len(y1), len(y2)
    mode = parse_exact_option(exact, n1 * n2, max_size=100_000, size_name="n × n2")
    denominator = math.lcm(n1, n2)  # makes every distance an integer
    step_up = denominator // n1
    step_down = denominator // n2
    pooled = rank_two_groups(y1, y2)
    above, below = _find_path_extremes(pooled.ranks, pooled.tags, float(step_up), float(step_down))
    height = {"greater": above, "less": below}.get(alternative, np.maximum(above, below))

    def compute_asymptotic_p_value(height: FloatArray) -> FloatArray:
        z = height / denominator * math.sqrt(n1 * n2 / (n1 + n2))
        return special.kolmogorov(z) if alternative == "two-sided" else np.exp(-2 * z * z)

    if mode == "true" or (mode == "auto" and n1 * n2 <= 10_000):
        p = look_up_p_values(_tabulate_smirnov_p_values(n1, n2, step_up, step_down, alternative == "two-sided"), height)
    else:
        p = once_per_count(compute_asymptotic_p_value, height)
    return {
        "equal_distributions": Estimate(p=p, failed=find_nan_failures(pooled.squares), distance=height / denominator)
    }


@kernel
def _compute_rank_span(ranks: Array | None, groups: Array, lowest: int, highest: int) -> FloatArray:
    """Subtract the pooled ranks of the first group's order statistics `highest` and `lowest`, counted from 1."""
    n, replicate_count = groups.shape
    counts = np.zeros(replicate_count)  # the first group's values so far
    span = np.zeros(replicate_count)
    for start in range(0, replicate_count, TILE):
        for i in range(n):
            for r in get_tile_range(start, replicate_count):
                count = counts[r] + (0.0 if groups[i, r] else 1.0)
                sign = (1.0 if count == highest else 0.0) - (1.0 if count == lowest else 0.0)
                span[r] += get_rank(ranks, i, r) * (0.0 if groups[i, r] else sign)
                counts[r] = count
    return span


@functools.lru_cache(maxsize=8)
def _tabulate_moses_p_values(n1: int, n2: int, trimmed_count: int) -> FloatArray:
    """Compute the p value for each number of the second group's values that lie inside the first group's span."""
    inside = np.arange(n2 + 1)
    log_frequencies = _compute_log_combinations(inside + n1 - 2 * trimmed_count - 2, inside)
    log_frequencies += _compute_log_combinations(n2 + 2 * trimmed_count + 1 - inside, n2 - inside)
    return tabulate_p_values(np.exp(log_frequencies - log_frequencies.max()), "less")


@method(batch=True, estimands=[EQUAL_DISTRIBUTIONS], designs=["two_groups"], order=30, usual=False)
def moses(
    y1: Array, y2: Array, trim: Annotated[float, ParameterSpec(at_least=0, below=0.5)] = 0.05
) -> dict[str, Estimate]:
    """Moses's exact test of extreme reactions in the second group: whether the first group's rank span is too small.

    The proportion `trim` of the first group (at least one value, unless it is 0) is first dropped from each end. A
    shift also makes it reject, and many ties make it liberal.
    """
    n1, n2 = len(y1), len(y2)
    trimmed_count = max(math.floor(round(trim * n1, 9)), 1) if trim else 0
    retained_count = n1 - 2 * trimmed_count
    if retained_count < 2:
        return {"equal_distributions": Estimate(failed={"trimming leaves fewer than 2 of the first group": True})}
    pooled = rank_two_groups(y1, y2)
    span = np.ceil(_compute_rank_span(pooled.ranks, pooled.tags, trimmed_count + 1, n1 - trimmed_count)) + 1
    failed = find_nan_failures(span) | {"the first group's trimmed values are all tied": span == 1}
    p = look_up_p_values(_tabulate_moses_p_values(n1, n2, trimmed_count), span - retained_count)
    return {"equal_distributions": Estimate(p=p, failed=failed, span=span)}


@kernel
def _count_max_runs(ranks: Array, groups: Array) -> FloatArray:
    """Count the runs of the two groups, maximized over the orders of tied values."""
    n, replicate_count = groups.shape
    # Each group's count of values in the current tie.
    tied_counts1 = np.zeros(replicate_count)
    tied_counts2 = np.zeros(replicate_count)
    # The maximum number of runs before that tie, for a sequence that ends with each group.
    max_runs1 = np.zeros(replicate_count)
    max_runs2 = np.zeros(replicate_count)
    for start in range(0, replicate_count, TILE):
        for i in range(n):
            for r in get_tile_range(start, replicate_count):
                count1 = tied_counts1[r] + (1 - groups[i, r])
                count2 = tied_counts2[r] + groups[i, r]
                previous1 = max_runs1[r]
                previous2 = max_runs2[r]
                # The runs before a tie that starts with each group. A run that continues is counted once.
                base1 = max(previous1 - 1, previous2)
                base2 = max(previous2 - 1, previous1)
                # The runs within a tie that starts and ends with different groups, with group 1, or with group 2.
                mixed_ends = 2 * min(count1, count2) if min(count1, count2) > 0 else -np.inf
                both_ends1 = 2 * min(count1 - 1, count2) + 1 if count1 > min(count2, 1.0) else -np.inf
                both_ends2 = 2 * min(count2 - 1, count1) + 1 if count2 > min(count1, 1.0) else -np.inf
                is_tie_end = is_last_of_ties(ranks, i, r)
                max_runs1[r] = max(base1 + both_ends1, base2 + mixed_ends) if is_tie_end else previous1
                max_runs2[r] = max(base2 + both_ends2, base1 + mixed_ends) if is_tie_end else previous2
                tied_counts1[r] = 0.0 if is_tie_end else count1
                tied_counts2[r] = 0.0 if is_tie_end else count2
    for r in range(replicate_count):
        max_runs1[r] = max(max_runs1[r], max_runs2[r])
    return max_runs1


@functools.lru_cache(maxsize=8)
def _tabulate_runs_p_values(n1: int, n2: int) -> FloatArray:
    """Compute the p value for each number of runs, from 2. The two groups' numbers of runs differ by at most one."""
    run_counts = np.arange(2, 2 * min(n1, n2) + 2)
    fewer_breaks = run_counts // 2 - 1
    more_breaks = (run_counts + 1) // 2 - 1
    log_frequencies = np.logaddexp(
        _compute_log_combinations(n1 - 1, fewer_breaks) + _compute_log_combinations(n2 - 1, more_breaks),
        _compute_log_combinations(n1 - 1, more_breaks) + _compute_log_combinations(n2 - 1, fewer_breaks),
    )
    return tabulate_p_values(np.exp(log_frequencies - log_frequencies.max()), "less")


@method(batch=True, estimands=[EQUAL_DISTRIBUTIONS], designs=["two_groups"], order=30, usual=False)
def wald_wolfowitz(y1: Array, y2: Array, exact: bool = True) -> dict[str, Estimate]:
    """The Wald-Wolfowitz test of whether the groups form too few runs in the pooled order.

    It is exact, or with exact = false normal with a continuity correction. Tied values are ordered to maximize the
    number of runs, which is conservative.
    """
    n1, n2 = len(y1), len(y2)
    pooled = rank_two_groups(y1, y2)
    if pooled.ranks is None:
        run_count = 1.0 + (pooled.tags[1:] ^ pooled.tags[:-1]).sum(0, np.int32)
    else:
        run_count = _count_max_runs(pooled.ranks, pooled.tags)
    p: FloatArray | tails.PValue
    if exact:
        p = look_up_p_values(_tabulate_runs_p_values(n1, n2), run_count - 2)
    else:
        null_mean = 1 + 2 * n1 * n2 / (n1 + n2)
        null_variance = (null_mean - 1) * (null_mean - 2) / (n1 + n2 - 1)
        p = compute_normal_p_value(run_count - null_mean, null_variance, "less", continuity=True)
    return {"equal_distributions": Estimate(p=p, failed=find_nan_failures(pooled.squares), runs=run_count)}

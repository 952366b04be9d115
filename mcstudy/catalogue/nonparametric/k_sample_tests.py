"""Rank tests of several independent groups: Kruskal-Wallis, Jonckheere-Terpstra and the median test."""

import functools
import itertools
from typing import Literal, NamedTuple

import numpy as np

from mcstudy.catalogue.shared.rank_estimands import EQUAL_DISTRIBUTIONS, EQUAL_MEDIANS, ORDERED_SUPERIORITY
from mcstudy.estimators.anova import require_upper_tail
from mcstudy.estimators.rank_p_values import (
    AUTO_EXACT_PAIR_LIMIT,
    compute_normal_p_value,
    compute_permutation_p_values,
    compute_u_pmf,
    find_nan_failures,
    select_exact_or_approximate,
    tabulate_p_values,
)
from mcstudy.estimators.rank_sum_distributions import build_kruskal_wallis_sf, require_enumerable_groups
from mcstudy.kernels.compilation.jit import (
    TILE,
    Array,
    BoolArray,
    FloatArray,
    IntArray,
    as_readonly_float_array,
    get_tile_range,
    kernel,
)
from mcstudy.kernels.ranking.ranks import rank_with_tags, sum_ranks_by_tag
from mcstudy.kernels.ranking.sorting import sort_pooled
from mcstudy.kernels.ranking.u_statistic import UStatistic, pairs_above
from mcstudy.kernels.statistics.groups import split
from mcstudy.model import tails
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method


@method(batch=True, estimands=[EQUAL_DISTRIBUTIONS], designs=["k_groups"], order=80, usual=False, ordinal=True)
def kruskal_wallis(y: Array, group: Array, alternative: str, exact: bool = False) -> dict[str, Estimate]:
    """The Kruskal-Wallis test of the groups' mean ranks, corrected for ties.

    It uses chi-square, or with exact = true is exact for a few small groups. Its null hypothesis is equal
    distributions, which is false for equal means with unequal SDs.
    """
    require_upper_tail(alternative)
    n = len(y)
    sizes = tuple(map(len, split(y, group)))
    size_column = np.array(sizes)[:, None]
    _, group_indices = np.unique(group[:, 0], return_inverse=True)
    pooled = rank_with_tags(y, group_indices[:, None])
    deviations = sum_ranks_by_tag(pooled, range(len(sizes))) - size_column * ((n + 1) / 2)
    between_ss = (deviations * deviations / size_column).sum(axis=0)

    def compute_exact_p_values(doubled_ranks: tuple[int, ...], statistic: FloatArray) -> FloatArray:
        return build_kruskal_wallis_sf(doubled_ranks, sizes)(statistic)

    p: FloatArray | tails.PValue
    if exact:
        require_enumerable_groups(sizes)
        p = compute_permutation_p_values(compute_exact_p_values, pooled.materialize_ranks(), between_ss)
    else:
        p = tails.chi_square((n - 1) * between_ss / np.where(pooled.squares == 0, 1.0, pooled.squares), len(sizes) - 1)
    return {"equal_distributions": Estimate(p=p, failed=find_nan_failures(pooled.squares))}


def _count_concordant_pairs(y: Array, boundaries: list[int]) -> UStatistic:
    """Count the pairs in which a later group's value is greater. `boundaries` are the rows that delimit the groups."""
    middle = len(boundaries) // 2
    across_halves = pairs_above(y[boundaries[0] : boundaries[middle]], y[boundaries[middle] : boundaries[-1]])
    halves = (half for half in (boundaries[: middle + 1], boundaries[middle:]) if len(half) > 2)
    within_halves = sum(_count_concordant_pairs(y, half).above for half in halves)
    return across_halves._replace(above=across_halves.above + within_halves)


@functools.lru_cache(maxsize=64)
def _tabulate_jonckheere_p_values(sizes: tuple[int, ...], alternative: str) -> FloatArray:
    """Convolve each group's U against all earlier groups. Without ties these statistics are independent."""
    pmfs = map(compute_u_pmf, itertools.accumulate(sizes[:-1]), sizes[1:], strict=True)
    return tabulate_p_values(functools.reduce(np.convolve, pmfs), alternative)


@method(batch=True, estimands=[ORDERED_SUPERIORITY], designs=["k_groups"], order=80, usual=False, ordinal=True)
def jonckheere_terpstra(
    y: Array, group: Array, alternative: str, exact: Literal["auto", "false"] = "auto"
) -> dict[str, Estimate]:
    """The Jonckheere-Terpstra test of a trend over ordered groups.

    It estimates the proportion of between-group pairs in which the later group's value is greater. It is exact without
    ties under 2,500 such pairs, unless exact = false, and otherwise normal, corrected for ties. Its size is nominal
    only for equal distributions.
    """
    n = len(y)
    samples = split(y, group)
    sizes = tuple(map(len, samples))
    u = _count_concordant_pairs(np.concatenate(samples), [0, *itertools.accumulate(sizes)])
    pair_count = (n * n - sum(size * size for size in sizes)) // 2

    def approximate_p_value() -> tails.PValue:
        # Kendall's variance of a count of concordant pairs, in terms that stay exact when nearly all values are tied.
        group_rank_ss = (n**3 - sum(size**3 for size in sizes)) / 12
        untied_pairs = n * (n - 1) / 2 - u.tied_pairs
        triple_term = (2 * group_rank_ss - pair_count) * (2 * u.squares - untied_pairs) / (n * (n - 1) * max(n - 2, 1))
        variance = triple_term + pair_count * untied_pairs / (2 * n * (n - 1))
        return compute_normal_p_value(u.above - pair_count / 2, variance, alternative, continuity=False)

    if exact == "auto" and pair_count < AUTO_EXACT_PAIR_LIMIT:
        table = _tabulate_jonckheere_p_values(sizes, alternative)
        p = select_exact_or_approximate(u.tied_pairs > 0, table, u.above, approximate_p_value)
    else:
        p = approximate_p_value()
    return {"ordered_superiority": Estimate(u.above / pair_count, p=p, failed=find_nan_failures(u.above))}


@kernel
def _count_above(y: FloatArray, threshold: FloatArray) -> FloatArray:
    """Count the values of `y` (observation, replicate) above `threshold`. The count is NaN if a value is."""
    n, replicate_count = y.shape
    counts = np.zeros(replicate_count)
    for start in range(0, replicate_count, TILE):
        for i in range(n):
            for r in get_tile_range(start, replicate_count):
                counts[r] += 1.0 if y[i, r] > threshold[r] else 0.0 if y[i, r] == y[i, r] else np.nan
    return counts


class _MedianTable(NamedTuple):
    """The groups' counts of values above the pooled median."""

    deviations: FloatArray  # (group, replicate): observed minus expected counts
    sizes: IntArray  # (group, 1)
    indicator_variance: FloatArray  # of the indicator that one value is above the median
    failed: dict[str, BoolArray]


def _build_median_table(samples: list[Array]) -> _MedianTable:
    sizes = np.array([[len(sample)] for sample in samples])
    pooled = sort_pooled(*samples)
    median = pooled[(len(pooled) - 1) // 2]
    counts = np.array([_count_above(as_readonly_float_array(sample), median) for sample in samples])
    proportion = counts.sum(axis=0) / len(pooled)
    return _MedianTable(
        deviations=counts - sizes * proportion,
        sizes=sizes,
        indicator_variance=proportion * (1 - proportion),
        failed=find_nan_failures(proportion) | {"no value is above the median": proportion == 0},
    )


@method(
    batch=True, name="median_test", estimands=[EQUAL_MEDIANS], designs=["k_groups"], order=80, usual=False, ordinal=True
)
def median_test_of_groups(y: Array, group: Array, alternative: str) -> dict[str, Estimate]:
    """Mood's median test: Pearson's chi-square on the counts above the pooled median and not above it."""
    require_upper_tail(alternative)
    table = _build_median_table(split(y, group))
    statistic = (table.deviations * table.deviations / table.sizes).sum(axis=0) / table.indicator_variance
    return {"equal_medians": Estimate(p=tails.chi_square(statistic, len(table.sizes) - 1), failed=table.failed)}


@method(batch=True, estimands=[EQUAL_MEDIANS], designs=["two_groups"], order=80, usual=False)
def median_test(y1: Array, y2: Array, alternative: str, continuity: bool = True) -> dict[str, Estimate]:
    """Mood's median test of the counts above the pooled median and not above it, with Yates's continuity correction."""
    n1, n2 = len(y1), len(y2)
    table = _build_median_table([y1, y2])
    variance = table.indicator_variance * (n1 * n2 / (n1 + n2))
    p = compute_normal_p_value(table.deviations[1], variance, alternative, continuity)
    return {"equal_medians": Estimate(p=p, failed=table.failed)}

"""The Mann-Whitney test, also known as Wilcoxon's rank-sum test."""

import functools
from typing import Any

import numpy as np

from mcstudy.catalogue.shared.rank_estimands import SUPERIORITY
from mcstudy.estimators.rank_p_values import (
    AUTO_EXACT_PAIR_LIMIT,
    ExactOption,
    compute_normal_p_value,
    compute_permutation_p_values,
    compute_u_pmf,
    count_subset_sums,
    find_nan_failures,
    look_up_p_values,
    parse_exact_option,
    select_exact_or_approximate,
    tabulate_p_values,
)
from mcstudy.kernels.compilation.jit import Array, FloatArray
from mcstudy.kernels.ranking.ranks import rank_two_groups
from mcstudy.kernels.ranking.u_statistic import pairs_above
from mcstudy.model import tails
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method


@functools.lru_cache(maxsize=256)
def _tabulate_untied_p_values(n1: int, n2: int, alternative: str) -> FloatArray:
    return tabulate_p_values(compute_u_pmf(n1, n2), alternative)


@functools.lru_cache(maxsize=256)
def _tabulate_tied_p_values(doubled_ranks: tuple[int, ...], n1: int, n2: int, alternative: str) -> FloatArray:
    """Compute the p value of each value of 2U, conditional on the ties in `doubled_ranks`."""
    size = min(n1, n2)  # enumerating the smaller group's rank sums is faster
    counts = count_subset_sums(np.array(doubled_ranks), size)[size * (size + 1) :]
    frequencies = np.zeros(2 * n1 * n2 + 1)
    frequencies[: len(counts)] = counts
    return tabulate_p_values(frequencies if size == n2 else frequencies[::-1], alternative)


@method(batch=True, estimands=[SUPERIORITY], designs=["two_groups"], order=50)
def mann_whitney(
    y1: Array,
    y2: Array,
    alternative: str,
    exact: ExactOption = "auto",
    continuity: bool = True,
    effect_size: bool = False,
) -> dict[str, Estimate]:
    """The Mann-Whitney test, and the proportion of pairs in which the second group's value is greater.

    A tied pair counts as a half. The test is exact without ties while n × n2 is under 2,500, and otherwise normal,
    corrected for ties; exact = true or false forces either. Its size is nominal only for equal distributions. With
    effect_size, r = z / √N is an extra.
    """
    n1, n2 = len(y1), len(y2)
    n = n1 + n2
    pair_count = n1 * n2
    mode = parse_exact_option(exact, pair_count, max_size=10_000, size_name="n × n2")
    u = pairs_above(y1, y2)
    variance = u.squares * (pair_count / (n * (n - 1)))

    def approximate_p_value() -> tails.PValue:
        return compute_normal_p_value(u.above - pair_count / 2, variance, alternative, continuity)

    def compute_tied_p_values(doubled_ranks: tuple[int, ...], statistic: FloatArray) -> FloatArray:
        return look_up_p_values(_tabulate_tied_p_values(doubled_ranks, n1, n2, alternative), 2 * statistic)

    p: FloatArray | tails.PValue
    if mode == "true" and np.any(u.tied_pairs):
        p = compute_permutation_p_values(compute_tied_p_values, rank_two_groups(y1, y2).materialize_ranks(), u.above)
    elif mode == "true" or (mode == "auto" and pair_count < AUTO_EXACT_PAIR_LIMIT):
        table = _tabulate_untied_p_values(n1, n2, alternative)
        p = select_exact_or_approximate(u.tied_pairs > 0, table, u.above, approximate_p_value)
    else:
        p = approximate_p_value()
    extras: dict[str, Any] = {"r": (u.above - pair_count / 2) / np.sqrt(variance * n)} if effect_size else {}
    return {"superiority": Estimate(u.above * (1 / pair_count), p=p, failed=find_nan_failures(u.above), **extras)}

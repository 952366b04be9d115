"""P values of rank tests: exact, from the null distribution of the statistic, or by normal approximation.

If all values are tied the p value is 1, since every permutation gives the same statistic.
"""

import functools
from collections.abc import Callable
from typing import Literal

import numpy as np

from mcstudy.errors import InputError
from mcstudy.kernels.compilation.jit import BoolArray, FloatArray, IntArray, kernel
from mcstudy.model import tails

ExactOption = Literal["auto", "true", "false"]

AUTO_EXACT_PAIR_LIMIT = 2500  # tests of U are exact by default with fewer pairs than this: 50 in each of two groups


def parse_exact_option(exact: ExactOption | bool, size: int, *, max_size: int, size_name: str) -> str:
    """Return the option `exact` as text. Raise `InputError` if it is true and `size` exceeds `max_size`."""
    mode = str(exact).lower()
    if mode == "true" and size > max_size:
        raise InputError(f"exact = true requires {size_name} to be at most {max_size:,}, not {size:,}.")
    return mode


def find_nan_failures(statistic: FloatArray) -> dict[str, BoolArray]:
    """Mark as failed the replicates whose `statistic` is NaN."""
    return {"a value is NaN": np.isnan(statistic)}


def tabulate_p_values(frequencies: FloatArray, alternative: str) -> FloatArray:
    """Compute the p value of each value of a statistic, from the values' null `frequencies` in ascending order.

    The two-sided p value doubles the smaller tail.
    """
    lower_tail = np.cumsum(frequencies)
    upper_tail = np.cumsum(frequencies[::-1])[::-1]
    tail = {"less": lower_tail, "greater": upper_tail}.get(alternative, 2 * np.minimum(lower_tail, upper_tail))
    return np.minimum(tail / lower_tail[-1], 1.0)


def look_up_p_values(table: FloatArray, indices: FloatArray) -> FloatArray:
    """Return `table` at integer-valued `indices`. A NaN index, whose replicate fails, gets an arbitrary entry."""
    with np.errstate(invalid="ignore"):
        return table.take(indices.astype(np.intp), mode="clip")


def compute_permutation_p_values(
    compute_p_values: Callable[[tuple[int, ...], FloatArray], FloatArray], ranks: FloatArray, statistic: FloatArray
) -> FloatArray:
    """Compute exact p values conditional on the ties, with one call for each distinct pattern of ties.

    Args:
        compute_p_values: Takes one pattern's doubled ranks, and the statistics of the replicates with that pattern.
        ranks: The sorted midranks, shaped (observation, replicate).
        statistic: Shaped (replicate,). Where it is NaN, so is the p value.
    """
    p = np.full(len(statistic), np.nan)
    valid_indices = np.flatnonzero(~np.isnan(statistic))
    doubled_ranks = (2 * ranks[:, valid_indices]).astype(int)
    patterns, pattern_indices = np.unique(doubled_ranks, axis=1, return_inverse=True)
    for pattern_index, pattern in enumerate(patterns.T):
        indices = valid_indices[pattern_indices.ravel() == pattern_index]
        p[indices] = compute_p_values(tuple(pattern.tolist()), statistic[indices])
    return p


def compute_normal_p_value(
    deviation: FloatArray, variance: FloatArray | float, alternative: str, continuity: bool
) -> tails.PValue:
    """Approximate the p value from a statistic's `deviation` from its null mean, corrected by 1/2 if `continuity`."""
    if alternative == "two-sided":
        deviation = np.abs(deviation)
    elif alternative == "less":
        deviation = -deviation
    with np.errstate(divide="ignore", invalid="ignore"):
        z = (deviation - (0.5 if continuity else 0.0)) / np.sqrt(variance)
    z[np.equal(variance, 0)] = -np.inf
    return tails.normal(np.maximum(z, 0.0)) if alternative == "two-sided" else tails.normal(z, "greater")


def select_exact_or_approximate(
    has_ties: BoolArray, table: FloatArray, statistic: FloatArray, approximate: Callable[[], tails.PValue]
) -> FloatArray | tails.PValue:
    """Return the p value in `table` for replicates without ties, and that of `approximate()` for the others."""
    if not np.any(has_ties):
        return look_up_p_values(table, statistic)
    if np.all(has_ties):
        return approximate()
    p = look_up_p_values(table, statistic)
    p[has_ties] = np.asarray(approximate()[has_ties])
    return p


@kernel
def count_subset_sums(scores: IntArray, size: int) -> FloatArray:
    """Count the subsets of `size` of the ascending integer `scores` that have each sum, from 0."""
    n = len(scores)
    prefix_sums = np.zeros(n + 1, np.int64)
    for i in range(n):
        prefix_sums[i + 1] = prefix_sums[i] + scores[i]
    counts = np.zeros((size + 1, prefix_sums[n] - prefix_sums[n - size] + 1))  # (subset size, sum)
    counts[0, 0] = 1.0
    for i in range(n):
        # Extend only the subsets that can still grow to `size`.
        for subset_size in range(min(i, size - 1), max(size - n + i, 0) - 1, -1):
            min_sum = prefix_sums[subset_size]
            max_sum = prefix_sums[i] - prefix_sums[i - subset_size]
            source = counts[subset_size, min_sum : max_sum + 1]
            destination = counts[subset_size + 1, min_sum + scores[i] :]
            for offset in range(len(source)):
                destination[offset] += source[offset]
    return counts[size]


@functools.lru_cache(maxsize=256)
def compute_u_pmf(n1: int, n2: int) -> FloatArray:
    """Compute the null probability of each Mann-Whitney U from 0 to `n1` × `n2`, without ties."""
    size = min(n1, n2)
    counts = count_subset_sums(np.arange(n1 + n2), size)[size * (size - 1) // 2 :]
    return counts / counts.sum()

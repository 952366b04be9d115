"""Statistics of contingency tables, whose counts have shape (row, column, replicate)."""

from typing import NamedTuple

import numpy as np

from mcstudy.kernels.compilation.jit import Array, FloatArray, allocate_aligned, as_readonly_float_array, inline, kernel
from mcstudy.kernels.special.elementary import compute_log_unchecked

_DIRECTION_BY_ALTERNATIVE = {"less": -1.0, "two-sided": 0.0, "greater": 1.0}


class IndependenceStatistic(NamedTuple):
    """A chi-square statistic and its expected-count diagnostics. Each field has shape (replicate,).

    Attributes:
        statistic: Pearson's or the likelihood-ratio chi-square.
        min_expected: The smallest expected count, which is 0 if and only if a row or column total is 0.
        sparse_cell_count: The number of expected counts below 5.
    """

    statistic: FloatArray
    min_expected: FloatArray
    sparse_cell_count: FloatArray


@kernel
def _compute_margins(counts: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    row_count, column_count, replicate_count = counts.shape
    row_totals = np.zeros((row_count, replicate_count))
    column_totals = np.zeros((column_count, replicate_count))
    total = np.zeros(replicate_count)
    for i in range(row_count):
        for j in range(column_count):
            observed = counts[i, j]
            row_total, column_total = row_totals[i], column_totals[j]
            for r in range(replicate_count):
                row_total[r] += observed[r]
                column_total[r] += observed[r]
                total[r] += observed[r]
    return row_totals, column_totals, total


@kernel
def _compare_with_expected(
    counts: FloatArray, row_totals: FloatArray, column_totals: FloatArray, total: FloatArray, likelihood_ratio: bool
) -> tuple[FloatArray, FloatArray, FloatArray]:
    replicate_count = len(total)
    statistic = allocate_aligned(replicate_count)
    min_expected = allocate_aligned(replicate_count)
    sparse_cell_count = allocate_aligned(replicate_count)
    for r in range(replicate_count):
        statistic[r] = 0.0
        min_expected[r] = np.inf
        sparse_cell_count[r] = 0.0
    expected = allocate_aligned(replicate_count)
    for i in range(len(row_totals)):
        for j in range(len(column_totals)):
            observed = counts[i, j]
            row_total, column_total = row_totals[i], column_totals[j]
            for r in range(replicate_count):
                expected[r] = row_total[r] * column_total[r] / total[r]
                min_expected[r] = expected[r] if expected[r] < min_expected[r] else min_expected[r]
                sparse_cell_count[r] += 1.0 if expected[r] < 5.0 else 0.0
            if likelihood_ratio:
                for r in range(replicate_count):
                    term = 2.0 * observed[r] * compute_log_unchecked(observed[r] / expected[r])
                    statistic[r] += term if observed[r] > 0.0 else observed[r]  # a NaN count propagates
            else:
                for r in range(replicate_count):
                    statistic[r] += (observed[r] - expected[r]) ** 2 / expected[r]
    return statistic, min_expected, sparse_cell_count


def compute_independence_statistic(counts: Array, likelihood_ratio: bool = False) -> IndependenceStatistic:
    """Compute Pearson's chi-square for (row, column, replicate) `counts`, or G² if `likelihood_ratio` is true."""
    counts = as_readonly_float_array(counts)
    margins = _compute_margins(counts)
    statistic, min_expected, sparse_cell_count = _compare_with_expected(counts, *margins, likelihood_ratio)
    np.abs(statistic, out=statistic)  # rounding error can make G² slightly negative
    return IndependenceStatistic(statistic=statistic, min_expected=min_expected, sparse_cell_count=sparse_cell_count)


@inline
def _compute_pmf_ratio(a: float, b: float, c: float, d: float, step: float) -> float:
    """Compute P(first cell = a + step) / P(first cell = a), given the margins of [[a, b], [c, d]]. `step` is ±1."""
    return b * c / ((a + 1.0) * (d + 1.0)) if step > 0.0 else a * d / ((b + 1.0) * (c + 1.0))


@kernel
def _sum_hypergeometric_tails(
    a_counts: FloatArray, b_counts: FloatArray, c_counts: FloatArray, d_counts: FloatArray, direction: float
) -> FloatArray:
    out = np.full(len(a_counts), np.nan)
    for r in range(len(out)):
        a, b, c, d = a_counts[r], b_counts[r], c_counts[r], d_counts[r]
        if not (a + b + c + d < 1e15 and min(a, b, c, d) >= 0.0 and a % 1.0 + b % 1.0 + c % 1.0 + d % 1.0 == 0.0):
            continue
        # A table is indexed by its first cell's offset from the observed one. Weights are relative to the modal table.
        mode = np.floor((a + b + 1.0) * (a + c + 1.0) / (a + b + c + d + 2.0)) - a
        mode = min(max(mode, -min(a, d)), min(b, c))
        observed_weight = 1.0
        offset = mode
        while offset != 0.0 and observed_weight > 1e-300:
            observed_weight *= _compute_pmf_ratio(a + offset, b - offset, c - offset, d + offset, -np.sign(offset))
            offset -= np.sign(offset)
        total_weight = extreme_weight = 0.0
        for step in (-1.0, 1.0):
            weight = 1.0
            offset = mode
            while weight > max(1e-20 * observed_weight, 1e-305):
                if offset != mode or step > 0.0:
                    total_weight += weight
                    if (weight <= observed_weight * (1.0 + 1e-7)) if direction == 0.0 else (offset * direction >= 0.0):
                        extreme_weight += weight
                weight *= _compute_pmf_ratio(a + offset, b - offset, c - offset, d + offset, step)
                offset += step
        out[r] = extreme_weight / total_weight if observed_weight > 1e-300 or mode * direction > 0.0 else 0.0
    return out


def compute_fisher_p(a: Array, b: Array, c: Array, d: Array, alternative: str) -> FloatArray:
    """Compute the p value of Fisher's exact test for the table [[a, b], [c, d]] of (replicate,) counts.

    The `alternative` "greater" means a larger `a`. "two-sided" sums the probabilities of all tables with the same
    margins that are no more probable than the observed one. Counts that are not non-negative integers give NaN.
    """
    return _sum_hypergeometric_tails(
        *map(as_readonly_float_array, (a, b, c, d)), _DIRECTION_BY_ALTERNATIVE[alternative]
    )

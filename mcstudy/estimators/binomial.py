"""Binomial tail probabilities, and the tests and confidence intervals of proportions that are built on them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from mcstudy.errors import InputError
from mcstudy.kernels.compilation.jit import Array, FloatArray, as_readonly_float_array, kernel
from mcstudy.kernels.special.critical_values import t_critical
from mcstudy.kernels.statistics.memoization import once_per_count

_TABLE_ENTRIES_PER_TAIL = 100  # entries that Pascal's rule fills in the time that SciPy takes for one tail


def compute_binomial_lower_tail(events: Any, n: Any, p: Any) -> FloatArray:
    """Compute P(X <= `events`) for X ~ Binomial(`n`, `p`), elementwise."""
    return np.where(events < 0, 0.0, np.where(events >= n, 1.0, special.betaincc(events + 1, n - events, p)))


def compute_binomial_upper_tail(events: Any, n: Any, p: Any) -> FloatArray:
    """Compute P(X >= `events`) for X ~ Binomial(`n`, `p`), elementwise."""
    return np.where(events > n, 0.0, np.where(events <= 0, 1.0, special.betainc(events, n - events + 1, p)))


def select_tail_p_value(lower_tail: FloatArray, upper_tail: FloatArray, alternative: str) -> FloatArray:
    """Return the tail probability that `alternative` tests. The two-sided p value doubles the smaller tail."""
    if alternative == "two-sided":
        return np.minimum(2 * np.minimum(lower_tail, upper_tail), 1)
    return upper_tail if alternative == "greater" else lower_tail


def _compute_poisson_log_pmf(k: Array, mean: Any) -> FloatArray:
    """Compute the log pmf without cancellation, which would make equally probable counts differ at large n."""
    with np.errstate(divide="ignore", invalid="ignore"):
        stirling_series = np.log(2 * np.pi * k) / 2 + 1 / (12 * k)
        remainder = np.where(k > 1000, stirling_series, special.gammaln(k + 1) - special.xlogy(k, k) + k)
        return (k - mean) - np.where(k > 0, k * np.log1p((k - mean) / mean), 0.0) - remainder


def compute_exact_binomial_p_value(events: Array, n: Any, p: Any, alternative: str) -> FloatArray:
    """Test the null proportion `p` exactly, given `events` in `n` trials.

    The two-sided p value sums the probabilities of all counts that are no more probable than `events`.
    """
    if alternative == "greater":
        return compute_binomial_upper_tail(events, n, p)
    if alternative == "less":
        return compute_binomial_lower_tail(events, n, p)

    def compute_unnormalized_log_pmf(k: Array) -> FloatArray:
        return _compute_poisson_log_pmf(k, n * p) + _compute_poisson_log_pmf(n - k, n * (1 - p))

    # Bisect the opposite tail for its first count that is no more probable than `events`.
    is_below_mean = events < n * p
    threshold = compute_unnormalized_log_pmf(events) + 1e-7
    inner = np.where(is_below_mean, np.ceil(n * p) - 1, np.floor(n * p) + 1)
    outer = np.where(is_below_mean, n + 1.0, -1.0)
    while (active_mask := np.abs(outer - inner) > 1).any():
        midpoint = np.floor((inner + outer) / 2)
        is_in_tail = compute_unnormalized_log_pmf(midpoint) <= threshold
        outer = np.where(active_mask & is_in_tail, midpoint, outer)
        inner = np.where(active_mask & ~is_in_tail, midpoint, inner)
    lower_tail = compute_binomial_lower_tail(np.where(is_below_mean, events, outer), n, p)
    upper_tail = compute_binomial_upper_tail(np.where(is_below_mean, outer, events), n, p)
    return np.minimum(lower_tail + upper_tail, 1)


@kernel
def _apply_pascals_rule(first_row: FloatArray, first_column: FloatArray, rows: Array, columns: Array) -> FloatArray:
    """Fill a table of tail probabilities from its first row and column, and return its entries at (rows, columns).

    Each entry is the mean of the entries above it and to its left.
    """
    table = np.empty((len(first_column), len(first_row)))
    for j in range(len(first_row)):
        table[0, j] = first_row[j]
    for i in range(1, len(first_column)):
        table[i, 0] = tail = first_column[i]
        for j in range(1, len(first_row)):
            table[i, j] = tail = (tail + table[i - 1, j]) * 0.5
    entries = np.empty(len(rows))
    for r in range(len(entries)):
        entries[r] = table[int(rows[r]), int(columns[r])]
    return entries


def _compute_sign_upper_tail(successes: Array, failures: Array) -> FloatArray:
    """Compute P(X >= `successes`) for X ~ Binomial(`successes` + `failures`, 1/2)."""
    totals = successes + failures
    if totals.min() == totals.max():
        return once_per_count(lambda count: compute_binomial_upper_tail(count, totals[0], 0.5), successes)
    row_count = np.ptp(successes) + 1
    column_count = np.ptp(failures) + 1
    table_cost = row_count + column_count + row_count * column_count / _TABLE_ENTRIES_PER_TAIL
    # A user's design may return counts that are not integers.
    are_integers = (np.rint(successes) == successes).all() and (np.rint(failures) == failures).all()
    if not (are_integers and table_cost < len(successes)):
        return compute_binomial_upper_tail(successes, totals, 0.5)
    success_range = np.arange(successes.min(), successes.max() + 1)
    failure_range = np.arange(failures.min(), failures.max() + 1)
    first_row = compute_binomial_upper_tail(success_range[0], success_range[0] + failure_range, 0.5)
    first_column = compute_binomial_upper_tail(success_range, success_range + failure_range[0], 0.5)
    arguments = (first_row, first_column, successes - success_range[0], failures - failure_range[0])
    return _apply_pascals_rule(*map(as_readonly_float_array, arguments))


def compute_sign_test_p_value(positive_count: Array, negative_count: Array, alternative: str) -> FloatArray:
    """Test exactly whether positive and negative differences are equally probable. Counts are shaped (replicate,)."""
    # A replicate with a NaN count fails regardless of its p value.
    positive_count = np.fmax(positive_count, 0)
    negative_count = np.fmax(negative_count, 0)
    if alternative == "greater":
        return _compute_sign_upper_tail(positive_count, negative_count)
    if alternative == "less":
        return _compute_sign_upper_tail(negative_count, positive_count)
    larger_count = np.maximum(positive_count, negative_count)
    smaller_count = np.minimum(positive_count, negative_count)
    return np.minimum(2 * _compute_sign_upper_tail(larger_count, smaller_count), 1.0)


def compute_wilson_bounds(events: Array, n: Any, z: float) -> tuple[FloatArray, FloatArray]:
    """Compute the Wilson score interval at the normal critical value `z`. `events` and `n` may be weighted counts."""
    centre = events + z * z / 2
    half_width = z * np.sqrt(events * (n - events) / n + z * z / 4)
    return (centre - half_width) / (n + z * z), (centre + half_width) / (n + z * z)


def compute_wilson_interval(events: Array, n: int, level: float) -> tuple[FloatArray, FloatArray]:
    """Compute the Wilson score interval at `level`. It reaches exactly 0 with no events, and exactly 1 with `n`."""
    lower, upper = compute_wilson_bounds(events, n, t_critical(level))
    return np.where(events == 0, 0.0, lower), np.where(events == n, 1.0, upper)


def validate_null_proportion(null_value: Any) -> None:
    """Raise `InputError` if `null_value` is a number outside [0, 1]."""
    if not np.ndim(null_value) and (null_value < 0 or null_value > 1):
        raise InputError(f"null_values.p must be between 0 and 1, not {null_value:g}.")


def compute_p_value_per_count(events: Array, null_value: Any, compute_p_value: Callable[[Array], Array]) -> FloatArray:
    """Call `compute_p_value` once for each distinct count in `events`, and return a p value for each replicate.

    With priors `null_value` differs among replicates, so every replicate is computed separately.
    """
    validate_null_proportion(null_value)
    return compute_p_value(events) if np.ndim(null_value) else once_per_count(compute_p_value, events)


def compute_pooled_z(events1: Array, events2: Array, n: Any, n2: Any, correction: float = 0.0) -> FloatArray:
    """Compute the signed square root of Pearson's chi-square for `events1` of `n` against `events2` of `n2`.

    Each cell first moves toward its expected count by at most the continuity `correction`.
    """
    total = n + n2
    events = events1 + events2
    deviation = (events2 * n - events1 * n2) / total
    if correction:
        deviation -= np.clip(deviation, -correction, correction)
    return deviation / np.sqrt(events * (total - events) * (n * n2 / total**3))

"""Exact tests of several rank sums, by enumerating every vector of sums that a permutation can give."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from mcstudy.errors import InputError
from mcstudy.estimators.rank_p_values import tabulate_p_values
from mcstudy.kernels.compilation.jit import BoolArray, FloatArray, IntArray

type PValueFunction = Callable[[FloatArray], FloatArray]

_MAX_ASSIGNMENTS = 20_000_000  # three groups of six have 17 million
_MAX_GROUPS = 5
_MAX_SUBJECTS_BY_TRIAL_COUNT = {2: 100, 3: 30, 4: 10, 5: 4}
_COUNT_UNIT = 2**40  # a group's count and rank sum are packed as count × _COUNT_UNIT + sum


def _enumerate_totals(
    steps: Iterable[IntArray], canonicalize: Callable[[IntArray], tuple[IntArray, BoolArray]]
) -> tuple[IntArray, FloatArray]:
    """Return the distinct totals of one row from each array in `steps`, and the frequency of each total.

    `canonicalize` returns totals in a canonical form, and a mask of those that are feasible.
    """
    totals: IntArray = np.zeros((1, 1), np.int64)
    frequencies = np.ones(1)
    for rows in steps:
        totals, is_feasible = canonicalize((totals[:, None] + rows).reshape(-1, rows.shape[1]))
        totals = totals[is_feasible]
        frequencies = np.repeat(frequencies, len(rows))[is_feasible]
        order = np.lexsort(totals.T)
        run_starts = np.flatnonzero(np.append(True, np.diff(totals[order], axis=0).any(axis=1)))
        totals = totals[order[run_starts]]
        frequencies = np.add.reduceat(frequencies[order], run_starts)
    return totals, frequencies


def _build_upper_tail_function(statistics: FloatArray, frequencies: FloatArray) -> PValueFunction:
    distinct_values, value_indices = np.unique(statistics, return_inverse=True)
    table = tabulate_p_values(np.bincount(value_indices, frequencies), "greater")
    return lambda observed: table[distinct_values.searchsorted(observed * (1 - 1e-11))]


def require_enumerable_groups(sizes: Sequence[int]) -> None:
    """Raise `InputError` if groups of these `sizes` are too many or too large for the exact Kruskal-Wallis test."""
    log_assignment_count = math.lgamma(sum(sizes) + 1) - sum(math.lgamma(size + 1) for size in sizes)
    if len(sizes) > _MAX_GROUPS or log_assignment_count > math.log(_MAX_ASSIGNMENTS):
        raise InputError(
            f"exact = true requires at most {_MAX_GROUPS} groups and at most {_MAX_ASSIGNMENTS:,} possible assignments "
            f"to them, as with three groups of 6, not {len(sizes):,} groups with {sum(sizes):,} observations."
        )


@functools.lru_cache(maxsize=1024)
def build_kruskal_wallis_sf(doubled_ranks: tuple[int, ...], sizes: tuple[int, ...]) -> PValueFunction:
    """Build the p value function of Σ (rank sum - null mean)² / size, with ranks assigned to groups at random."""
    steps = ((_COUNT_UNIT + rank) * np.eye(len(sizes), dtype=np.int64) for rank in doubled_ranks)
    totals, frequencies = _enumerate_totals(
        steps, lambda totals: (totals, (totals // _COUNT_UNIT <= sizes).all(axis=1))
    )
    deviations = (totals % _COUNT_UNIT - np.multiply(sizes, sum(sizes) + 1)) / 2
    return _build_upper_tail_function((deviations**2 / sizes).sum(axis=1), frequencies)


def require_enumerable_subjects(n: int, trial_count: int) -> None:
    """Raise `InputError` if `n` subjects in `trial_count` trials are too many for the exact Friedman test."""
    if n > _MAX_SUBJECTS_BY_TRIAL_COUNT.get(trial_count, 0):
        maxima = ", ".join(f"{subjects} in {trials}" for trials, subjects in _MAX_SUBJECTS_BY_TRIAL_COUNT.items())
        raise InputError(
            f"exact = true requires at most these numbers of subjects: {maxima} trials; not {n:,} in {trial_count}."
        )


@functools.lru_cache(maxsize=1024)
def build_friedman_sf(doubled_ranks: tuple[tuple[int, ...], ...]) -> PValueFunction:
    """Build the p value function of Σ (rank sum - null mean)² over trials, with each subject's ranks permuted."""
    steps = (np.array(list(set(itertools.permutations(subject_ranks)))) for subject_ranks in doubled_ranks)
    totals, frequencies = _enumerate_totals(steps, lambda totals: (np.sort(totals, axis=1), np.ones(len(totals), bool)))
    deviations = (totals - len(doubled_ranks) * (totals.shape[1] + 1)) / 2
    return _build_upper_tail_function((deviations**2).sum(axis=1), frequencies)

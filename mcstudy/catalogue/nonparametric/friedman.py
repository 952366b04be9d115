"""Ranks within subjects: Friedman's test and Kendall's W. Samples are shaped (subject, trial, replicate)."""

from typing import NamedTuple

import numpy as np

from mcstudy.catalogue.shared.rank_estimands import CONCORDANCE
from mcstudy.estimators.anova import require_upper_tail
from mcstudy.estimators.rank_p_values import compute_permutation_p_values, find_nan_failures
from mcstudy.estimators.rank_sum_distributions import build_friedman_sf, require_enumerable_subjects
from mcstudy.kernels.compilation.jit import Array, FloatArray, as_readonly_float_array, kernel
from mcstudy.kernels.ranking.ranks import midranks
from mcstudy.model import tails
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method

_MAX_TRIALS_WITHOUT_SORTING = 32  # up to here, comparing every pair of trials is faster than sorting


class _FriedmanResult(NamedTuple):
    """Kendall's W and its test, with a value for each replicate."""

    w: FloatArray
    p: FloatArray | tails.PValue
    rank_ss: FloatArray  # 0 where every subject's values are all tied


@kernel
def _sum_ranks_by_comparison(y: FloatArray) -> tuple[FloatArray, FloatArray]:
    n, trial_count, replicate_count = y.shape
    rank_sums = np.zeros((trial_count, replicate_count))
    rank_ss = np.zeros(replicate_count)
    centred_rank = np.zeros(replicate_count)
    for i in range(n):
        for j in range(trial_count):
            row = y[i, j]
            rank_sum = rank_sums[j]
            for other_trial in range(trial_count):
                other = y[i, other_trial]
                for r in range(replicate_count):
                    centred_rank[r] += 0.5 if row[r] > other[r] else -0.5 if row[r] < other[r] else 0.0
            for r in range(replicate_count):
                rank_sum[r] += centred_rank[r]
                rank_ss[r] += centred_rank[r] * centred_rank[r] if row[r] == row[r] else np.nan
                centred_rank[r] = 0.0
    return rank_sums, rank_ss


def _sum_centred_ranks(y: Array) -> tuple[FloatArray, FloatArray]:
    """Return the sums (trial, replicate) of the centred within-subject ranks, and their total sum of squares."""
    if y.ndim != 3 or y.shape[1] < 2:
        raise ValueError("y must hold two or more trials of each subject")
    if y.shape[1] <= _MAX_TRIALS_WITHOUT_SORTING:
        return _sum_ranks_by_comparison(as_readonly_float_array(y))
    centred_ranks = midranks(y.swapaxes(0, 1)) - (y.shape[1] + 1) / 2
    return centred_ranks.sum(axis=1), np.einsum("jir,jir->r", centred_ranks, centred_ranks)


def _compute_exact_p_values(y: Array, between_ss: FloatArray) -> FloatArray:
    n, trial_count = y.shape[:2]
    require_enumerable_subjects(n, trial_count)

    def compute_p_values(doubled_ranks: tuple[int, ...], statistic: FloatArray) -> FloatArray:
        ranks_by_subject = tuple(sorted(doubled_ranks[i::n] for i in range(n)))
        return build_friedman_sf(ranks_by_subject)(statistic)

    ranks = np.sort(midranks(y.swapaxes(0, 1)), axis=0).reshape(n * trial_count, -1)
    return compute_permutation_p_values(compute_p_values, ranks, between_ss)


def _run_friedman_test(y: Array, alternative: str, exact: bool) -> _FriedmanResult:
    require_upper_tail(alternative)
    rank_sums, rank_ss = _sum_centred_ranks(y)
    n, trial_count = y.shape[:2]
    between_ss = (rank_sums * rank_sums).sum(axis=0)
    w = between_ss / (n * np.where(rank_ss == 0, 1.0, rank_ss))
    p: FloatArray | tails.PValue
    if exact:
        p = _compute_exact_p_values(y, np.where(np.isnan(w), np.nan, between_ss))
    else:
        p = tails.chi_square(n * (trial_count - 1) * w, trial_count - 1)
    return _FriedmanResult(w=w, p=p, rank_ss=rank_ss)


@method(batch=True, estimands=[CONCORDANCE], designs=["repeated_measures"], order=10, usual=False)
def friedman(y: Array, alternative: str, exact: bool = False) -> dict[str, Estimate]:
    """Friedman's test of the trials' mean ranks within subjects, corrected for ties.

    It uses chi-square, or with exact = true is exact for a few subjects and trials. Its size is nominal only if the
    trials are exchangeable.
    """
    result = _run_friedman_test(y, alternative, exact)
    return {"concordance": Estimate(p=result.p, failed=find_nan_failures(result.rank_ss))}


@method(batch=True, estimands=[CONCORDANCE], designs=["repeated_measures"], order=10, usual=False)
def kendall_w(y: Array, alternative: str, exact: bool = False) -> dict[str, Estimate]:
    """Kendall's W, the subjects' agreement from 0 to 1 on the order of the trials, with Friedman's test.

    It is corrected for ties, and its mean is 1 / n when there is no agreement.
    """
    result = _run_friedman_test(y, alternative, exact)
    failed = find_nan_failures(result.rank_ss) | {"every subject's values are all tied": result.rank_ss == 0}
    return {"concordance": Estimate(result.w, p=result.p, failed=failed)}

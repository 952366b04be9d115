"""Scores and variances of log-rank tests with Fleming-Harrington weights."""

from typing import NamedTuple

import numpy as np

from mcstudy.kernels.compilation.jit import FloatArray, allocate_aligned, kernel
from mcstudy.kernels.special.elementary import compute_exp, compute_log
from mcstudy.kernels.survival.risk_sets import CountArray, RiskTable


class LogrankMoments(NamedTuple):
    """Sums over the event times. F is 1 minus the pooled Kaplan-Meier estimate just before each.

    Attributes:
        scores: Row j is Σ w F^j (observed - expected events in group 2), shaped (degree + 1, replicate).
        variances: Row j is Σ w² F^j × the hypergeometric variance, shaped (2 degree + 1, replicate).
    """

    scores: FloatArray
    variances: FloatArray


@kernel
def _sum_moments(
    at_risk1: CountArray,
    at_risk2: CountArray,
    events1: CountArray,
    events2: CountArray,
    rho: float,
    gamma: float,
    degree: int,
) -> tuple[FloatArray, FloatArray]:
    row_count, replicate_count = at_risk1.shape
    scores = np.zeros((degree + 1, replicate_count))
    variances = np.zeros((2 * degree + 1, replicate_count))
    score, variance = allocate_aligned(replicate_count), allocate_aligned(replicate_count)
    failed, hazard = np.zeros(replicate_count), allocate_aligned(replicate_count)
    for i in range(row_count):
        for r in range(replicate_count):
            size = np.float64(at_risk1[i, r] + at_risk2[i, r])
            count = np.float64(events1[i, r] + events2[i, r])
            divisor = max(size - 1.0, 1.0)
            inverse = 1.0 / (size * divisor)
            proportion = at_risk2[i, r] * divisor * inverse
            hazard[r] = count * divisor * inverse
            score[r] = events2[i, r] - count * proportion
            variance[r] = count * proportion * at_risk1[i, r] * (size - count) * inverse
        for r in range(replicate_count if rho or gamma else 0):
            log_survival = rho * compute_log(max(1.0 - failed[r], 1e-300))
            weight = compute_exp(log_survival + (gamma * compute_log(failed[r]) if gamma else 0.0))
            score[r] *= weight
            variance[r] *= weight * weight
        for terms, sums in ((score, scores), (variance, variances)):
            for row in sums:
                for r in range(replicate_count):
                    row[r] += terms[r]
                    terms[r] *= failed[r]
        for r in range(replicate_count):
            failed[r] += (1.0 - failed[r]) * hazard[r]
    return scores, variances


def compute_logrank_moments(table: RiskTable, rho: float = 0.0, gamma: float = 0.0, degree: int = 0) -> LogrankMoments:
    """Compute the moments for the weight w = (1 - F)^`rho` F^`gamma`, times the powers of F up to `degree`."""
    return LogrankMoments(*_sum_moments(*table[1:], float(rho), float(gamma), degree))

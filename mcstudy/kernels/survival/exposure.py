"""Weighted moments of a group's exposure, from which parametric proportional-hazards fits follow."""

import numpy as np

from mcstudy.kernels.compilation.jit import BoolArray, FloatArray, kernel
from mcstudy.kernels.special.elementary import compute_exp


@kernel
def _fill_exposures(log_times: FloatArray, x: FloatArray, shape: float, slope: float, exposures: FloatArray) -> None:
    for i in range(len(log_times)):
        exposures[i] = compute_exp(shape * log_times[i] + slope * x[i])


@kernel(reorder_sums=True)
def compute_exposure_moments(
    log_times: FloatArray, x: FloatArray, coefficients: FloatArray, is_active: BoolArray
) -> FloatArray:
    """Weight each subject by time^shape × exp(slope × x), in the active replicates.

    `log_times` and `x` are (replicate, subject), and `coefficients` is (shape, slope) by replicate. The result's rows
    are the total weight, the means of the log time and x, and their variance, covariance and variance.
    """
    replicate_count, subject_count = log_times.shape
    results = np.ones((6, replicate_count))
    exposures = np.empty(subject_count)
    for r in np.flatnonzero(is_active):
        _fill_exposures(log_times[r], x[r], coefficients[0, r], coefficients[1, r], exposures)
        total = sum_t = sum_x = sum_tt = sum_tx = sum_xx = 0.0
        for i in range(subject_count):
            weight, log_time, value = exposures[i], log_times[r, i], x[r, i]
            total += weight
            sum_t += weight * log_time
            sum_x += weight * value
            sum_tt += weight * log_time * log_time
            sum_tx += weight * log_time * value
            sum_xx += weight * value * value
        mean_t, mean_x = sum_t / total, sum_x / total
        results[0, r], results[1, r], results[2, r] = total, mean_t, mean_x
        results[3, r] = sum_tt / total - mean_t * mean_t
        results[4, r] = sum_tx / total - mean_t * mean_x
        results[5, r] = sum_xx / total - mean_x * mean_x
    return results

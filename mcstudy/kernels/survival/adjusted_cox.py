"""Cox's partial likelihood for two groups and a covariate."""

import numpy as np

from mcstudy.kernels.compilation.intrinsics import cast_to_bits
from mcstudy.kernels.compilation.jit import BoolArray, FloatArray, kernel
from mcstudy.kernels.special.elementary import compute_exp, compute_log
from mcstudy.kernels.survival.risk_sets import IS_CENSORED, IS_SECOND_GROUP, decode_time


@kernel
def evaluate_with_covariate(
    keys: FloatArray, x: FloatArray, is_efron: bool, coefficients: FloatArray, is_active: BoolArray
) -> FloatArray:
    """Evaluate the partial likelihood of the group and a centred covariate, in the active replicates.

    `keys` and `x` are (replicate, subject), sorted by key, and `coefficients` is (2, replicate). The result's rows
    are the log likelihood, its two derivatives, and the three distinct elements of the information matrix.
    """
    replicate_count, subject_count = keys.shape
    results = np.zeros((6, replicate_count))
    predictors, risks = np.empty(subject_count), np.empty(subject_count)
    # Sums of risk × (1, group, x, group × x, x²) over the risk set, and over the current tied events.
    sums, tied_sums = np.empty(5), np.empty(5)
    for r in np.flatnonzero(is_active):
        for i in range(subject_count):
            group = 1.0 if cast_to_bits(keys[r, i]) & IS_SECOND_GROUP else 0.0
            predictors[i] = coefficients[0, r] * group + coefficients[1, r] * x[r, i]
            risks[i] = compute_exp(predictors[i])
        sums[:] = tied_sums[:] = 0.0
        tied_count = 0
        out = results[:, r]
        for i in range(subject_count - 1, -1, -1):
            bits = cast_to_bits(keys[r, i])
            group, value = 1.0 if bits & IS_SECOND_GROUP else 0.0, x[r, i]
            is_event = not bits & IS_CENSORED
            for j, factor in enumerate((1.0, group, value, group * value, value * value)):
                sums[j] += risks[i] * factor
                tied_sums[j] += risks[i] * factor * (is_event and is_efron)
            if is_event:
                tied_count += 1
                out[0] += predictors[i]
                out[1] += group
                out[2] += value
            if i and decode_time(keys[r, i]) == decode_time(keys[r, i - 1]):
                continue
            for j in range(tied_count):
                fraction = j / tied_count
                inverse = 1.0 / (sums[0] - fraction * tied_sums[0])
                mean_group = (sums[1] - fraction * tied_sums[1]) * inverse
                mean_x = (sums[2] - fraction * tied_sums[2]) * inverse
                out[0] += compute_log(inverse)
                out[1] -= mean_group
                out[2] -= mean_x
                out[3] += mean_group * (1.0 - mean_group)
                out[4] += (sums[3] - fraction * tied_sums[3]) * inverse - mean_group * mean_x
                out[5] += (sums[4] - fraction * tied_sums[4]) * inverse - mean_x * mean_x
            tied_sums[:] = 0.0
            tied_count = 0
    return results

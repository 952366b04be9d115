"""The intraclass correlation (ICC) of a subject's trials or of a cluster's members."""

import numpy as np

from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.kernels.special.critical_values import f_critical
from mcstudy.model import tails
from mcstudy.model.estimate import Estimate


def estimate_intraclass_correlation(
    between_mean_square: FloatArray,
    within_mean_square: FloatArray,
    dfs: tuple[float, float],
    class_size: float,
    null_value: float,
    alternative: str,
) -> Estimate:
    """Estimate the ICC from ANOVA mean squares, with the F interval and test. Negative estimates are not truncated.

    Args:
        between_mean_square: The mean square between classes, for each replicate.
        within_mean_square: The mean square within classes, for each replicate.
        dfs: The degrees of freedom of those two mean squares.
        class_size: The number of observations in a class, or the effective number if classes are unequal.
        null_value: The ICC under the null hypothesis.
        alternative: "two-sided", "less" or "greater".
    """

    def compute_icc(f_quantile: float) -> FloatArray:
        numerator = between_mean_square - f_quantile * within_mean_square
        return numerator / (between_mean_square + (class_size - 1) * f_quantile * within_mean_square)

    def compute_interval(level: float) -> tuple[FloatArray, FloatArray]:
        lower_quantile, upper_quantile = f_critical(level, *dfs)
        return compute_icc(upper_quantile), compute_icc(lower_quantile)

    null_mean_square_ratio = np.divide(1 + (class_size - 1) * null_value, 1 - null_value)
    f_statistic = between_mean_square / (within_mean_square * null_mean_square_ratio)
    is_constant = (between_mean_square == 0) & (within_mean_square == 0)
    return Estimate(
        compute_icc(1.0),
        limits=compute_interval,
        p=tails.f(f_statistic, *dfs, alternative),
        failed={"the values do not vary": is_constant},
    )

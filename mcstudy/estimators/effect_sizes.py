"""Standardized effects and their small-sample bias correction."""

from typing import Any

import numpy as np

from mcstudy.kernels.compilation.jit import FloatArray, allocate_aligned, as_readonly_float_array, kernel
from mcstudy.kernels.special.elementary import compute_exp, sqrt
from mcstudy.model.estimate import Estimate


@kernel
def _evaluate_gamma_ratio(df: FloatArray) -> FloatArray:
    """Evaluate Γ(x + 1/2) / (Γ(x) √(x + 1/2)) at x = (df - 1) / 2: eight recurrence steps, then Stirling's series."""
    ratios = allocate_aligned(len(df))
    for r in range(len(df)):
        x = (df[r] - 1.0) / 2.0
        numerator = denominator = 1.0
        for step in range(8):
            numerator *= x + step
            denominator *= x + step + 0.5
        w = 1.0 / (x + 8.0)
        series = w * (-1 / 8 + w * w * (1 / 192 + w * w * (-1 / 640 + w * w * 17 / 14336)))
        ratios[r] = numerator / denominator * compute_exp(series) * np.sqrt((x + 8.0) / (x + 0.5))
    return ratios


def compute_hedges_factor(df: Any) -> FloatArray:
    """Compute J, the factor that removes the bias of a standardized effect on `df` degrees of freedom (Hedges 1981)."""
    return _evaluate_gamma_ratio(as_readonly_float_array(df))


def standardize_effect(
    effect: Estimate, sd: FloatArray, sd_df: Any, corrected: bool, sd_error: bool = True
) -> Estimate:
    """Divide `effect` by a standardizing SD.

    Args:
        effect: The unstandardized estimate, with its SE and df.
        sd: The standardizing SD, shaped (replicate,).
        sd_df: The degrees of freedom of `sd`.
        corrected: Whether to remove the small-sample bias.
        sd_error: Whether the SE includes the sampling error of `sd`.
    """
    correction = compute_hedges_factor(sd_df) if corrected else 1.0
    standardized = correction * effect.estimate / sd
    se = effect.se / sd
    failed = {"the standardizing SD is 0": sd == 0}
    if sd_error:
        # The interval is normal, because a t interval would allow for the error of `sd` a second time.
        return Estimate(standardized, se=sqrt(se * se + standardized * standardized / (2 * sd_df)), failed=failed)
    return Estimate(standardized, se=correction * se, df=effect.df, failed=failed)

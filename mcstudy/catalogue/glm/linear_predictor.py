"""The linear predictor that binary and count outcomes share: two groups and an optional normal covariate."""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np

from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.kernels.regression.glm import GlmFit
from mcstudy.model.estimand import Estimand
from mcstudy.model.estimate import Estimate
from mcstudy.model.parameters import ParameterSpec

COVARIATE_SLOPE = Estimand("covariate_slope", "unitless", 0.0)

Ratio = Annotated[float, ParameterSpec(above=0, at_least=1e-12, at_most=1e12)]
Imbalance = Annotated[float, ParameterSpec(at_least=-100, at_most=100)]


def has_covariate(ratio_per_2_sd: float, imbalance: float, null_covariate: bool) -> bool:
    """Return whether a design with these parameters draws a covariate."""
    return bool(null_covariate or np.any(ratio_per_2_sd != 1) or np.any(imbalance != 0))


def compute_covariate_slope(ratio_per_2_sd: float) -> float:
    """Compute the linear predictor's slope per SD of the covariate, from the odds or rate ratio per 2 SD."""
    return np.log(ratio_per_2_sd) / 2


def compute_covariate_means(n: int, n2: int, imbalance: float) -> tuple[float, float]:
    """Compute the two groups' covariate means, which differ by `imbalance` and average 0 over all subjects."""
    return -imbalance * n2 / (n + n2), imbalance * n / (n + n2)


def compute_normal_expectation(function: Callable[[Any], Any], mean: float, sd: float) -> Any:
    """Compute E[function(X)] for a normal X, to about 1e-14 for a logistic-like or exponential `function`.

    It uses the trapezoid rule, whose step can shrink with the function's steepness, unlike Gauss-Hermite nodes.
    """
    max_sd = float(np.max(np.abs(sd)))
    if max_sd == 0:
        return function(mean)
    nodes = np.arange(-9 - max_sd, 9 + max_sd, 0.4 / max(max_sd, 1))
    weights = np.exp(-nodes * nodes / 2)
    weights /= weights.sum()
    return sum(weight * function(mean + sd * node) for node, weight in zip(nodes, weights, strict=True))


def pair_optional_arrays(name: str, first: FloatArray | None, second: FloatArray | None) -> list[FloatArray] | None:
    """Return the two groups' arrays of the optional variable `name`, or None if neither group has it."""
    if first is None and second is None:
        return None
    if first is None or second is None:
        raise ValueError(f"the arrays {name}1 and {name}2 must both be present or both be absent")
    return [first, second]


def build_coefficient_estimates(
    fit: GlmFit, effect_name: str, se_factor: float | FloatArray = 1.0, df: int | None = None
) -> dict[str, Any]:
    """Build lazy Wald estimates of the group effect and of the covariate's slope, if there is one covariate.

    Args:
        fit: A model with an intercept for each of two groups.
        effect_name: The estimand's name for the second group's linear predictor minus the first's.
        se_factor: The multiplier of both SEs, such as the square root of an estimated dispersion.
        df: The degrees of freedom for t intervals, or None for normal intervals.
    """

    def estimate_group_effect() -> Estimate:
        contrast = fit.build_design_row(1, fit.centres[0])
        contrast[0] = -1.0
        effect, se = fit.estimate_contrast(contrast)
        return Estimate(effect, se * se_factor, df, failed=fit.failed)

    def estimate_slope() -> Estimate:
        return Estimate(fit.slopes[0], np.sqrt(fit.covariance[2, 2]) * se_factor, df, failed=fit.failed)

    return {effect_name: estimate_group_effect, "covariate_slope": estimate_slope if len(fit.slopes) == 1 else None}

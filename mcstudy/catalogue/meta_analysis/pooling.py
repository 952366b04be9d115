"""Inverse-variance pooling of studies' estimates, under a common effect or random effects."""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from mcstudy.catalogue.meta_analysis.meta_analysis import EFFECT, NEW_EFFECT, TAU2
from mcstudy.kernels.compilation.jit import BoolArray, FloatArray
from mcstudy.kernels.special.critical_values import chi_square_critical
from mcstudy.kernels.statistics.heterogeneity import Criterion, RandomEffectsFit, fit_random_effects
from mcstudy.model import tails
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method

type Tau2Estimator = Literal["reml", "dersimonian_laird", "paule_mandel"]

_CRITERIA = {
    "reml": Criterion.REML,
    "dersimonian_laird": Criterion.DERSIMONIAN_LAIRD,
    "paule_mandel": Criterion.Q_EQUALS_TARGET,
}


def _find_failures(variance: FloatArray, fit: RandomEffectsFit) -> dict[str, BoolArray]:
    distinct_variances = variance[:, :1] if variance.strides[-1] == 0 else variance
    return {
        "a sampling variance is not positive": np.broadcast_to(distinct_variances.min(axis=0) <= 0, len(fit.mean)),
        "the estimate of tau2 did not converge": np.isnan(fit.tau2),
    }


def _test_tau2(y: FloatArray, variance: FloatArray, null_value: Any, alternative: str) -> tails.PValue:
    """Test tau² by the generalized Q statistic. At 0, the end of its range, a two-sided test is the upper tail."""
    if alternative == "two-sided" and not np.any(null_value):
        alternative = "greater"
    q = fit_random_effects(y, variance, Criterion.FIXED, null_value).q
    return tails.chi_square(np.where(np.less(null_value, 0), math.nan, q), len(y) - 1, alternative)


@method(batch=True, estimands=[EFFECT, TAU2, NEW_EFFECT], designs=["meta_analysis"])
def random_effects(
    y: FloatArray,
    variance: FloatArray,
    null_value: Any,
    alternative: str,
    estimator: Tau2Estimator = "reml",
    hartung_knapp: bool = False,
) -> dict[str, Callable[[], Estimate]]:
    """The random-effects mean, with a z interval or Hartung and Knapp's t interval, which is not truncated.

    `estimator` is "reml", "dersimonian_laird" or "paule_mandel". tau2 has the Q-profile interval and Cochran's Q test.
    new_effect is the prediction interval for the true effect of a new study, on t with k - 2 df.
    """
    df = len(y) - 1
    fit = fit_random_effects(y, variance, _CRITERIA[estimator], df)
    failed = _find_failures(variance, fit)
    mean_variance = fit.mean_variance * fit.q / df if hartung_knapp else fit.mean_variance

    def compute_q_profile_interval(level: float) -> tuple[FloatArray, FloatArray]:
        low_q, high_q = chi_square_critical(level, df)
        lower = fit_random_effects(y, variance, Criterion.Q_EQUALS_TARGET, high_q).tau2
        return lower, fit_random_effects(y, variance, Criterion.Q_EQUALS_TARGET, low_q).tau2

    def estimate_effect() -> Estimate:
        return Estimate(fit.mean, se=np.sqrt(mean_variance), df=df if hartung_knapp else None, failed=failed)

    def estimate_tau2() -> Estimate:
        p = _test_tau2(y, variance, null_value, alternative)
        return Estimate(fit.tau2, limits=compute_q_profile_interval, p=p, failed=failed, zero_tau2=fit.tau2 == 0)

    def predict_new_effect() -> Estimate:
        too_few = {"a prediction interval needs at least 3 studies": df < 2}
        return Estimate(fit.mean, se=np.sqrt(fit.tau2 + mean_variance), df=df - 1, failed=failed | too_few)

    return {"effect": estimate_effect, "tau2": estimate_tau2, "new_effect": predict_new_effect}


@method(batch=True, estimands=[EFFECT], designs=["meta_analysis"], for_data=False)
def common_effect(y: FloatArray, variance: FloatArray) -> dict[str, Estimate]:
    """The inverse-variance weighted mean with a z interval, which assumes that all studies have one true effect."""
    fit = fit_random_effects(y, variance, Criterion.FIXED)
    return {"effect": Estimate(fit.mean, se=np.sqrt(fit.mean_variance), failed=_find_failures(variance, fit))}

"""R², adjusted R², and F tests of all regression slopes or of a subset."""

import numpy as np

from mcstudy.catalogue.linear.regression import PARTIAL_R_SQUARED, R_SQUARED
from mcstudy.errors import InputError
from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.kernels.regression.least_squares import LeastSquaresFit, fit_least_squares, sweep
from mcstudy.model import tails
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method


def _estimate_partial_r_squared(
    fit: LeastSquaresFit, explained_ss: FloatArray, numerator_df: int, alternative: str
) -> Estimate:
    """Estimate `explained_ss` as a proportion of itself plus the residual sum of squares, with its F test."""
    total_ss = explained_ss + fit.rss
    tail = "less" if alternative == "less" else "greater"  # slopes of either sign make F large
    p_value = tails.f(explained_ss / numerator_df / fit.variance, numerator_df, fit.df, tail)
    failed = fit.failed | {"there is no variation to explain": total_ss == 0}
    return Estimate(explained_ss / total_ss, p=p_value, failed=failed)


def _estimate_r_squared(fit: LeastSquaresFit, alternative: str) -> Estimate:
    return _estimate_partial_r_squared(fit, np.maximum(fit.tss - fit.rss, 0), len(fit.slopes), alternative)


@method(batch=True, deferred=True, estimands=[R_SQUARED], designs=["regression"])
def overall_f(x: FloatArray, y: FloatArray, alternative: str) -> dict[str, Estimate]:
    """The sample R², and the F test that every slope is 0."""
    return {"r_squared": _estimate_r_squared(fit_least_squares([x], y), alternative)}


@method(batch=True, deferred=True, estimands=[R_SQUARED], designs=["regression"])
def adjusted_r_squared(x: FloatArray, y: FloatArray, alternative: str) -> dict[str, Estimate]:
    """R² adjusted for the number of slopes, with the overall F test. Negative estimates are not truncated."""
    fit = fit_least_squares([x], y)
    r_squared = _estimate_r_squared(fit, alternative)
    r_squared.estimate = 1 - fit.variance * (fit.n - 1) / fit.tss
    return {"r_squared": r_squared}


@method(batch=True, deferred=True, estimands=[PARTIAL_R_SQUARED], designs=["regression"], usual=False)
def extra_f(x: FloatArray, y: FloatArray, tested: int, alternative: str) -> dict[str, Estimate]:
    """The extra-sum-of-squares F test of the last `tested` slopes, and their partial R² given the others."""
    fit = fit_least_squares([x], y)
    if not 1 <= tested <= len(fit.slopes):
        raise InputError(f"tested must be from 1 to {len(fit.slopes)}, the number of slopes, got {tested}.")
    tested_slopes = fit.slopes[-tested:]
    precision = sweep(fit.inverse[-tested:, -tested:]).matrix
    extra_ss = np.einsum("ir,ijr,jr->r", tested_slopes, precision, tested_slopes)
    return {"partial_r_squared": _estimate_partial_r_squared(fit, extra_ss, tested, alternative)}

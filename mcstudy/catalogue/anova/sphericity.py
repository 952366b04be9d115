"""Sphericity in repeated measures: Mauchly's test, and F tests with corrected df."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mcstudy.catalogue.anova.estimands import EQUAL_MEANS, SPHERICITY
from mcstudy.catalogue.anova.repeated_measures import compute_contrasts
from mcstudy.estimators.anova import ZERO_ERROR_VARIANCE, require_upper_tail
from mcstudy.kernels.compilation.jit import Array, FloatArray
from mcstudy.kernels.regression.least_squares import cross_products, sweep
from mcstudy.kernels.special.critical_values import NullDistribution
from mcstudy.kernels.special.elementary import exp, log
from mcstudy.model import tails
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method


class _CorrectedF(NullDistribution):
    """The F distribution with `df` numerator and `shape_parameter` × `df` denominator degrees of freedom.

    Both vary among replicates, but in proportion, so the critical values lie on one curve in `df`.
    """

    __slots__ = ()

    def sf(self, x: Any, df: Any) -> Any:
        return NullDistribution("f", df).sf(x, self.shape_parameter * df)

    def isf(self, probability: Any, df: Any) -> Any:
        return NullDistribution("f", df).isf(probability, self.shape_parameter * df)


def _run_corrected_f_test(
    y: Array, alternative: str, adjust_df: Callable[[FloatArray], FloatArray]
) -> dict[str, Estimate]:
    """Test equal trial means. `adjust_df` converts the Greenhouse-Geisser numerator df, epsilon × (trials - 1)."""
    require_upper_tail(alternative)
    n = len(y)
    means, products = cross_products(compute_contrasts(y))
    contrast_count = len(means)
    error_ss = np.trace(products)
    f = np.einsum("jr,jr->r", means, means) / error_ss * (n * (n - 1))
    df: FloatArray | float = 1.0  # the contrasts of two subjects, or of two trials, span one dimension
    if min(n - 1, contrast_count) > 1:
        greenhouse_geisser_df = error_ss**2 / np.einsum("ijr,ijr->r", products, products)
        df = np.clip(adjust_df(greenhouse_geisser_df), 1, contrast_count)
    p = tails.PValue(tails.Tail(f, _CorrectedF("corrected f", n - 1.0), df, 1))
    return {"equal_means": Estimate(p=p, failed={ZERO_ERROR_VARIANCE: error_ss == 0}, epsilon=df / contrast_count)}


@method(batch=True, deferred=True, estimands=[EQUAL_MEANS], designs=["repeated_measures"], order=20)
def greenhouse_geisser(y: Array, alternative: str) -> dict[str, Estimate]:
    """The F test with both df multiplied by Greenhouse and Geisser's (1959) epsilon, which is an extra."""
    return _run_corrected_f_test(y, alternative, lambda df: df)


@method(batch=True, deferred=True, estimands=[EQUAL_MEANS], designs=["repeated_measures"], order=20)
def huynh_feldt(y: Array, alternative: str) -> dict[str, Estimate]:
    """The F test with both df multiplied by Huynh and Feldt's (1976) less biased epsilon, capped at 1."""
    n = len(y)
    return _run_corrected_f_test(y, alternative, lambda df: (n * df - 2) / np.maximum(n - 1 - df, 1e-12))


@method(batch=True, deferred=True, estimands=[SPHERICITY], designs=["repeated_measures"], order=20, usual=False)
def mauchly(y: Array, alternative: str) -> dict[str, Estimate]:
    """Mauchly's chi-square test, with W as the extra w.

    It requires three or more trials, and at least as many subjects. The truth is the coefficient of variation of the
    variances of the differences between trials.
    """
    require_upper_tail(alternative)
    n = len(y)
    _, products = cross_products(compute_contrasts(y))
    q = len(products)  # the number of contrasts
    swept = sweep(products)
    log_w = log(swept.pivots * (q / np.trace(products))).sum(axis=0)
    statistic = log_w * ((2 * q * q + q + 2) / (6 * q) - (n - 1))
    failed = {
        "sphericity needs three or more trials": q < 2,
        "there are fewer subjects than trials": n <= q,
        "the covariance of the differences between trials is singular": swept.singular,
    }
    return {"sphericity": Estimate(p=tails.chi_square(statistic, q * (q + 1) / 2 - 1), failed=failed, w=exp(log_w))}

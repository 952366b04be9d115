"""The reasons for which a regression fit fails in one replicate."""

import numpy as np

from mcstudy.kernels.compilation.jit import BoolArray, FloatArray
from mcstudy.kernels.mixed_models.projected_newton import CONVERGED, FLAT

NOT_FINITE = "the outcome, a predictor or the offset is NaN or infinite"
TOO_FEW_ROWS = "there are no more observations than coefficients"
RANK_DEFICIENT = "the fixed effects are rank deficient: a column is constant, or a combination of the others"
RANDOM_RANK_DEFICIENT = "the columns of a random term are rank deficient"
ZERO_RESIDUAL = "the residual variance is 0"
UNIT_LEVERAGE = "an observation has leverage 1, so HC3 is undefined"
INVALID_BINOMIAL = "an outcome is not an integer from 0 to the number of trials"
INVALID_COUNT = "an outcome is not a non-negative integer"
INVALID_CATEGORY = "an outcome is not an integer category code from 0 to 63"
ONE_CATEGORY = "all outcomes are in one category"
SEPARATED = "separation: the predictors determine some outcomes exactly, so a coefficient diverges"
SEPARATED_BY_GROUP = "separation: the random effects determine the outcomes exactly, so a variance diverges"
NOT_CONVERGED = "the fit did not converge"
NOT_IDENTIFIED = "the sample does not identify the variance parameters"
INVALID_CORRELATION = "the estimated working correlation matrix is not positive definite"
TOO_FEW_CLUSTERS = "there are fewer than two clusters"
INFLUENTIAL_CLUSTER = "one cluster alone determines a coefficient, so the Mancl-DeRouen correction is undefined"
SINGULAR_TEST = "the covariance matrix of the tested contrasts is singular"
INVALID_DF = "the Kenward-Roger approximation gives no valid F distribution"

_RANK_TOLERANCE = 1e-7  # a column's norm after orthogonalisation, as a share of its own; that of R's lm
_RESIDUAL_TOLERANCE = 1e-13


class Failures:
    """The first reason for which each replicate failed."""

    def __init__(self, replicate_count: int) -> None:
        self.reasons: dict[str, BoolArray] = {}
        self.mask = np.zeros(replicate_count, bool)

    def add(self, reason: str, mask: BoolArray) -> None:
        """Record `reason` where `mask` is set and no reason is recorded yet."""
        is_new = mask & ~self.mask
        self.reasons[reason] = self.reasons.get(reason, False) | is_new
        self.mask = self.mask | is_new

    def check_factor(self, factor: FloatArray, reason: str = RANK_DEFICIENT, has_outcome: bool = False) -> None:
        """Check the triangular `factor` (column, column, replicate), whose last column is y if `has_outcome`."""
        squares = factor * factor
        norms = squares.sum(axis=0)
        remaining = squares[range(len(factor)), range(len(factor))]
        count = len(factor) - has_outcome
        self.add(NOT_FINITE, ~np.isfinite(norms).all(axis=0))
        self.add(reason, (remaining[:count] <= _RANK_TOLERANCE**2 * norms[:count]).any(axis=0))
        if has_outcome:
            self.add(ZERO_RESIDUAL, remaining[-1] <= _RESIDUAL_TOLERANCE**2 * norms[-1])

    def check_minimum(self, status: FloatArray) -> None:
        """Check the `status` (replicate,) of `minimize_deviance`."""
        self.add(NOT_IDENTIFIED, status == FLAT)
        self.add(NOT_CONVERGED, status != CONVERGED)

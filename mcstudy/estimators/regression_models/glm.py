"""The data of a binomial or count model in tiles, and its fit without random effects or dispersion."""

import functools

import numpy as np

from mcstudy.estimators.regression_models import failures as reasons
from mcstudy.estimators.regression_models.data import RegressionData, count_observed, sum_observed
from mcstudy.estimators.regression_models.failures import Failures
from mcstudy.kernels.compilation.jit import FloatArray, IntArray
from mcstudy.kernels.mixed_models import families
from mcstudy.kernels.mixed_models.columns import compute_basis
from mcstudy.kernels.mixed_models.fixed_effects import accumulate_glm
from mcstudy.kernels.mixed_models.lanes import allocate_tiles, pack_tiles, unpack_tiles
from mcstudy.kernels.mixed_models.newton import Maximum, maximize_likelihood
from mcstudy.kernels.mixed_models.projected_newton import (
    CONVERGED,
    DIVERGED,
)
from mcstudy.kernels.regression.least_squares import sweep

FAMILY_CODES = {
    "binomial": families.BINOMIAL,
    "poisson": families.POISSON,
    "negative_binomial": families.NEGATIVE_BINOMIAL,
    "gaussian": families.GAUSSIAN,
}


def tile_response(data: RegressionData, outcome: FloatArray, base: FloatArray | None, failures: Failures) -> FloatArray:
    """Return (tile, 3, row, lane) of `outcome`, `base` (by default 1) and the offset, with 0 in unobserved rows."""
    ones = np.ones((len(outcome), 1))
    if data.offset is not None:
        failures.add(reasons.NOT_FINITE, ~np.isfinite(sum_observed(data, data.offset)))
    columns = [outcome, ones if base is None else base, 0 * ones if data.offset is None else data.offset]
    return compute_basis(columns, [-1] * 3, data.observed, data.y.shape).values


class GlmProblem:
    """The tiled data of a binomial or count model, and the failures so far."""

    def __init__(self, data: RegressionData, family: str) -> None:
        self.data, self.family = data, family
        self.row_count, self.replicate_count = data.y.shape
        self.failures = Failures(self.replicate_count)
        self.design = compute_basis(data.columns, [0] * len(data.columns), data.observed, data.y.shape)
        self.factor = self.unpack(self.design.factors)
        self.outcome_totals = sum_observed(data, data.y)
        self.failures.add(reasons.NOT_FINITE, ~np.isfinite(self.outcome_totals))
        is_invalid = (data.y < 0) | (data.y != np.floor(data.y))
        base = None
        if family == "binomial":
            base = (1.0 if data.trials is None else data.trials) - data.y
            is_invalid |= base < 0 if data.trials is None else ~((base >= 0) & (base % 1 == 0))
        if is_invalid.any():
            reason = reasons.INVALID_BINOMIAL if family == "binomial" else reasons.INVALID_COUNT
            self.failures.add(reason, sum_observed(data, is_invalid) > 0)
        self.response = tile_response(data, data.y, base, self.failures)
        self.failures.add(reasons.TOO_FEW_ROWS, count_observed(data) == 0)
        self.failures.check_factor(self.factor)

    def unpack(self, tiles: FloatArray) -> FloatArray:
        """Convert (tile, ..., lane) to (..., replicate)."""
        return unpack_tiles(tiles, self.replicate_count)

    def compute_system(self, point: FloatArray, dispersion: FloatArray | None = None) -> FloatArray:
        """Return the GLM's system (size + 1, size + 1, replicate) at the tiled `point` and `dispersion`."""
        systems = allocate_tiles(len(point), point.shape[1] + 1, point.shape[1] + 1, fill=0.0)
        self._accumulate(dispersion, False, np.arange(len(point)), np.ascontiguousarray(point), systems)
        return self.unpack(systems)

    def _accumulate(
        self, dispersion: FloatArray | None, is_initial: bool, tiles: IntArray, point: FloatArray, systems: FloatArray
    ) -> None:
        code = families.BINOMIAL if self.family == "binomial" else families.POISSON
        if dispersion is None:
            dispersion = allocate_tiles(len(point), fill=float(self.family == "binomial"))
        accumulate_glm(code, self.design.values, self.response, dispersion, is_initial, tiles, point, systems)

    def fit_fixed_effects(self) -> Maximum:
        """Fit the binomial or Poisson GLM. If it separates, so does any model that adds to it."""
        tile_count, size = len(self.response), len(self.factor)
        systems = allocate_tiles(tile_count, size + 1, size + 1, fill=0.0)
        self._accumulate(None, True, np.arange(tile_count), allocate_tiles(tile_count, size, fill=0.0), systems)
        start = sweep(self.unpack(systems).swapaxes(0, 1), size).matrix[size, :size]
        is_excluded = pack_tiles(self.failures.mask) > 0
        accumulate = functools.partial(self._accumulate, None, False)
        maximum = maximize_likelihood(accumulate, pack_tiles(start), is_excluded, self.row_count)
        self.failures.add(reasons.SEPARATED, self.unpack(maximum.status) == DIVERGED)
        self.failures.add(reasons.NOT_CONVERGED, self.unpack(maximum.status) != CONVERGED)
        return maximum

"""Profile penalised-likelihood inference for Firth's logistic regression on two groups and any covariates."""

import functools
from collections.abc import Callable

import numpy as np

from mcstudy.kernels.compilation.jit import FloatArray, as_readonly_float_array
from mcstudy.kernels.regression.firth_profile import FirthProfile
from mcstudy.kernels.regression.glm import GlmFit
from mcstudy.kernels.special.critical_values import t_critical
from mcstudy.kernels.statistics.memoization import memoize_by_count
from mcstudy.model import tails
from mcstudy.model.estimate import Estimate

GROUP_COEFFICIENT = 1
FIRST_SLOPE = 2


@functools.lru_cache(maxsize=16)
def _memoize_table_solver(
    solve: Callable[[FirthProfile, float], FloatArray], goal: float, n1: int, n2: int
) -> Callable[[FloatArray], FloatArray]:
    """Return `solve` as a function of 2 × 2 tables, each encoded as events1 × (n2 + 1) + events2."""

    def solve_tables(keys: FloatArray) -> FloatArray:
        sizes = np.array([n1, n2], float)
        events = np.column_stack(np.divmod(keys, n2 + 1))
        logits = np.log((events + 0.5) / (sizes - events + 0.5))  # the penalty adds 0.5 to each cell
        x = np.broadcast_to([[1.0, 1.0], [0.0, 1.0]], (len(keys), 2, 2))
        return solve(FirthProfile(x, events, sizes, np.diff(logits, prepend=0.0)), goal)

    return memoize_by_count(solve_tables)


def _estimate_from_table(y: list[FloatArray], fit: GlmFit, null_value: float, alternative: str) -> Estimate:
    n1, n2 = map(len, y)
    events1, events2 = (np.count_nonzero(values, axis=0) for values in y)
    keys = events1 * (n2 + 1.0) + events2

    def compute_interval(level: float) -> tuple[FloatArray, FloatArray]:
        z = t_critical(level)
        lower, upper = (_memoize_table_solver(FirthProfile.find_limit, goal, n1, n2)(keys) for goal in (-z, z))
        return lower, upper

    p = tails.normal(_memoize_table_solver(FirthProfile.compute_z, null_value, n1, n2)(keys), alternative)
    return Estimate(fit.coefficients[1] - fit.coefficients[0], limits=compute_interval, p=p, failed=fit.failed)


def _build_regression_profile(
    y: list[FloatArray], x: list[FloatArray] | None, fit: GlmFit, coefficient: int
) -> FirthProfile:
    """Build the profile of `coefficient`, among the intercept, the group's effect and the slopes."""
    n = sum(map(len, y))
    replicate_count = y[0].shape[1]
    centred = np.concatenate(x or [np.empty(0)]).reshape(n, *fit.slopes.shape) - fit.centres[0]
    columns = [np.ones((n, 1)), (np.arange(n) >= len(y[0]))[:, None], *centred.swapaxes(0, 1)]
    second_intercept = np.einsum("ir,ir->r", fit.build_design_row(1, fit.centres[0]), fit.coefficients)
    estimates = np.array([fit.coefficients[0], second_intercept - fit.coefficients[0], *fit.slopes])
    order = [*(index for index in range(len(columns)) if index != coefficient), coefficient]
    matrices = np.empty((replicate_count, len(columns), n))
    for position, index in enumerate(order):
        matrices[:, position] = columns[index].T
    return FirthProfile(matrices, as_readonly_float_array(np.concatenate(y).T), np.ones(n), estimates[order].T)


def estimate_profiled_coefficient(
    y: list[FloatArray],
    x: list[FloatArray] | None,
    fit: GlmFit,
    coefficient: int,
    null_value: float,
    alternative: str,
) -> Estimate:
    """Estimate `coefficient` of the Firth `fit` of each group's `y` on `x`, with a profile interval and test."""
    if x is None and not np.ndim(null_value):
        return _estimate_from_table(y, fit, float(null_value), alternative)
    profile = _build_regression_profile(y, x, fit, coefficient)

    def compute_interval(level: float) -> tuple[FloatArray, FloatArray]:
        return profile.find_limit(-t_critical(level)), profile.find_limit(t_critical(level))

    p = tails.normal(profile.compute_z(null_value), alternative)
    return Estimate(profile.estimates[:, -1], limits=compute_interval, p=p, failed=fit.failed)

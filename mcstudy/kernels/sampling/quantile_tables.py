"""Quantile functions as piecewise cubics, for sampling by inversion.

A table's argument w is uniform on (-1, 1). Positive w is the lower tail probability w / 2, and negative w the upper
tail probability -w / 2, so both tails have full precision. The bits of w select the piece.
"""

import functools
from collections.abc import Callable

import numpy as np
from scipy import special

from mcstudy.kernels.compilation.jit import FloatArray, as_readonly_float_array
from mcstudy.kernels.sampling.pair_samplers import PIECE_BITS, evaluate_quantile_table

type QuantileFunction = Callable[[FloatArray], FloatArray]

_ABSOLUTE_TOLERANCE = 1e-9  # in probability
_RELATIVE_TOLERANCE = 1e-6  # in tail probability
_PIECE_COUNT = 1 << PIECE_BITS
_EXPONENTS = np.arange(-52, 0)
_NODE_COUNT = 16
_NODES = np.polynomial.chebyshev.chebpts1(_NODE_COUNT)
# The ends of pieces are where a cubic's error is largest.
_CHECKED_MANTISSAS = np.array([1, 1 + 1 / 128, 1 + 5 / 64, 1.25, 1.5, 1.75, 2 - 1 / 128, 2 - 1e-12])


@functools.cache
def _build_piece_matrices() -> tuple[FloatArray, FloatArray]:
    """Build the maps from a function's values at `_NODES`, moved to [1, 2], to each piece's cubic.

    The first gives the coefficients about the piece's centre, and the second converts them to coefficients about 0.
    Their product would lose six digits to cancellation.
    """
    chebyshev = np.polynomial.chebyshev
    centres = 1 + (np.arange(_PIECE_COUNT) + 0.5) / _PIECE_COUNT
    offsets = chebyshev.chebpts1(4) / (2 * _PIECE_COUNT)
    to_coefficients = np.linalg.inv(chebyshev.chebvander(_NODES, _NODE_COUNT - 1))
    to_piece_values = chebyshev.chebvander(2 * (centres[:, None] + offsets) - 3, _NODE_COUNT - 1) @ to_coefficients
    powers = np.arange(4)
    shifts = special.binom(powers, powers[:, None]) * (-centres[:, None, None]) ** (powers - powers[:, None])
    return np.linalg.solve(offsets[:, None] ** powers, to_piece_values), shifts


@np.errstate(all="ignore")
def fit_quantile_table(ppf: QuantileFunction, isf: QuantileFunction) -> FloatArray | None:
    """Fit a table to the inverse CDF `ppf` and the inverse survival function `isf`; None if it is not accurate."""
    table = np.zeros((2, 64, _PIECE_COUNT, 4))
    to_centred, shifts = _build_piece_matrices()
    binades = 2.0 ** _EXPONENTS[:, None]
    for side, (sign, quantile) in enumerate([(1.0, ppf), (-1.0, isf)]):
        values = quantile(binades * (_NODES + 3) / 4)
        # Fitting differences from one value keeps the coefficients accurate where the location is large.
        coefficients = (shifts @ (to_centred @ (values - values[:, :1]).T)).transpose(2, 0, 1)
        coefficients[..., 0] += values[:, :1]
        table[side, (_EXPONENTS + 1023) % 64] = coefficients / (sign * binades[..., None]) ** np.arange(4)
    flat_table = as_readonly_float_array(table).ravel()
    is_accurate = _is_accurate(flat_table, 1.0, ppf) and _is_accurate(flat_table, -1.0, isf)
    return flat_table if is_accurate else None


def _is_accurate(table: FloatArray, sign: float, quantile: QuantileFunction) -> bool:
    """Return whether the tail `sign` of `table` lies between the exact quantiles at a tolerance on either side."""
    probabilities = np.outer(2.0**_EXPONENTS, _CHECKED_MANTISSAS).ravel() / 2
    tolerances = np.minimum(_ABSOLUTE_TOLERANCE, _RELATIVE_TOLERANCE * probabilities)
    fitted = evaluate_quantile_table(table, 2 * sign * probabilities)
    bounds = np.array([quantile(probabilities - tolerances), quantile(probabilities + tolerances)])
    rounding_error = 1e-15 * np.abs(fitted)
    return bool(
        np.all((bounds.min(axis=0) - rounding_error <= fitted) & (fitted <= bounds.max(axis=0) + rounding_error))
    )


# Each family has a table only well within the range where the fit is accurate, so that the choice of sampler, and with
# it the sample, cannot depend on a machine's rounding.


@functools.lru_cache(maxsize=64)
def fit_gamma_table(shape: float) -> FloatArray | None:
    """Fit the table of the gamma distribution with `shape` and scale 1, or return None."""
    if not 0.25 <= shape <= 1e4:
        return None
    return fit_quantile_table(lambda p: special.gammaincinv(shape, p), lambda p: special.gammainccinv(shape, p))


@functools.lru_cache(maxsize=64)
def fit_t_table(df: float) -> FloatArray | None:
    """Fit the table of Student's t distribution with `df` degrees of freedom, or return None."""
    if not 0.5 <= df <= 1e4:
        return None
    return fit_quantile_table(lambda p: special.stdtrit(df, p), lambda p: -special.stdtrit(df, p))


@functools.lru_cache(maxsize=64)
def fit_weibull_table(shape: float) -> FloatArray | None:
    """Fit the table of the Weibull distribution with `shape` and scale 1, or return None."""
    if not 0.25 <= shape <= 1e3:
        return None
    return fit_quantile_table(lambda p: (-np.log1p(-p)) ** (1 / shape), lambda p: (-np.log(p)) ** (1 / shape))


@functools.lru_cache(maxsize=64)
def fit_lognormal_table(log_sd: float) -> FloatArray | None:
    """Fit the table of the lognormal distribution whose log has mean 0 and SD `log_sd`, or return None."""
    if not 1e-3 <= log_sd <= 3:
        return None
    return fit_quantile_table(lambda p: np.exp(log_sd * special.ndtri(p)), lambda p: np.exp(-log_sd * special.ndtri(p)))

"""The binomial, Poisson and negative binomial likelihoods of one row, in one form.

With e = exp(eta), a row's log likelihood is y eta - (base + a y) log(1 + a e) / a, apart from terms without eta.
For the binomial, a is 1 and base is the number of failures. For counts base is 1, and a is 0 for the Poisson and the
dispersion 1 / theta for the negative binomial. An unobserved row has y and base 0, and so contributes nothing.
"""

from typing import NamedTuple

from mcstudy.kernels.compilation.jit import inline
from mcstudy.kernels.mixed_models.arithmetic import add_multiple, compute_log, evaluate_series, fill_vector
from mcstudy.kernels.mixed_models.lanes import LaneArray, Lanes, broadcast, has_any, maximum, minimum, select

BINOMIAL, POISSON, NEGATIVE_BINOMIAL, GAUSSIAN = range(4)
OUTCOME, BASE, OFFSET = range(3)  # rows of a tile's response
SUMMED_COUNT = 16  # counts up to this enter the likelihood term by term, and larger ones by Euler-Maclaurin

_SERIES_LIMIT = 1 / 32
_LOG_RATIO_SERIES = tuple((-1) ** k / (k + 1) for k in reversed(range(12)))
_LOG_RATIO_SLOPE_SERIES = tuple((-1) ** k * k / (k + 1) for k in reversed(range(1, 13)))


class RowTerms(NamedTuple):
    """Derivatives of a row's log likelihood in eta."""

    residual: Lanes  # the first derivative
    weight: Lanes  # minus the second
    weight_slope: Lanes  # minus the third
    ratio: Lanes  # e / (1 + a e)


@inline
def clip_predictor(eta: Lanes) -> Lanes:
    """Limit `eta` to a range in which no product of the likelihood overflows."""
    return minimum(maximum(eta, -200.0), 200.0)


@inline
def compute_predictor(design: LaneArray, coefficients: LaneArray, offset: LaneArray, eta: LaneArray) -> None:
    """Set `eta` to `offset` plus the columns of `design` (column, row) times the first `coefficients`."""
    for row in range(len(eta)):
        eta[row] = offset[row]
    for column in range(len(design)):
        add_multiple(eta, coefficients[column], design[column])


@inline
def compute_row_terms(y: Lanes, base: Lanes, a: Lanes, e: Lanes) -> RowTerms:
    """Return the derivatives in eta. The residual keeps its precision for a probability near 1."""
    complement = 1.0 / (1.0 + a * e)
    ratio = e * complement
    weight = (base + a * y) * ratio * complement
    return RowTerms(y * complement - base * ratio, weight, weight * (complement - a * ratio), ratio)


@inline
def _compute_log_ratio(z: Lanes) -> tuple[Lanes, Lanes]:
    """Return log(1 + z) / z and its derivative, for z >= 0."""
    is_small = z < _SERIES_LIMIT
    inverse = 1.0 / z
    ratio = compute_log(1.0 + z) * inverse
    slope = (1.0 / (1.0 + z) - ratio) * inverse
    return (
        select(is_small, evaluate_series(_LOG_RATIO_SERIES, z), ratio),
        select(is_small, evaluate_series(_LOG_RATIO_SLOPE_SERIES, z), slope),
    )


@inline
def compute_log_likelihood(family: int, y: Lanes, base: Lanes, a: Lanes, eta: Lanes, e: Lanes) -> tuple[Lanes, Lanes]:
    """Return the row's log likelihood, and for the negative binomial its derivative in `a`."""
    if family == BINOMIAL:
        return y * eta - (base + y) * compute_log(1.0 + e), broadcast(0.0)
    if family == POISSON:
        return y * eta - base * e, broadcast(0.0)
    ratio, slope = _compute_log_ratio(a * e)
    size = base + a * y
    return y * eta - size * e * ratio, -e * (y * ratio + size * e * slope)


@inline
def compute_dispersion_slopes(y: Lanes, a: Lanes, terms: RowTerms) -> tuple[Lanes, Lanes]:
    """Return the derivatives in `a` of a negative binomial row's residual and weight."""
    return -terms.ratio * terms.residual, terms.ratio * (y * (1.0 - a * terms.ratio) - 2.0 * terms.weight)


@inline
def count_exceedances(y: LaneArray, counts: LaneArray) -> None:
    """Set `counts[j]` to the number of rows with y > j."""
    fill_vector(counts, 0.0)
    for row in range(len(y)):
        for j in range(1, SUMMED_COUNT):
            counts[j] += select(y[row] > j, 1.0, 0.0)


@inline
def _sum_by_euler_maclaurin(x: Lanes, a: Lanes) -> tuple[Lanes, Lanes]:
    """Return the sum of log(1 + a j) over j < x, up to a constant, and its derivative in `a`."""
    z = a * x
    ratio, slope = _compute_log_ratio(z)
    inverse = 1.0 / (1.0 + z)
    u = a * inverse
    value = x * ((1.0 + z) * ratio - 1.0) - 0.5 * z * ratio
    value += u * evaluate_series((-1 / 1680, 1 / 1260, -1 / 360, 1 / 12), u * u)
    derivative = x * x * (ratio + (1.0 + z) * slope) - 0.5 * x * inverse
    derivative += inverse * inverse * evaluate_series((-1 / 240, 1 / 252, -1 / 120, 1 / 12), u * u)
    return value, derivative


@inline
def sum_count_terms(y: LaneArray, exceedances: LaneArray, a: Lanes) -> tuple[Lanes, Lanes]:
    """Return the negative binomial's terms without eta, and their derivative in `a`.

    A row's term is log(gamma(y + theta) / gamma(theta) / theta^y), the sum of log(1 + a j) over j < y. Unlike the
    gamma functions, that sum is accurate down to a = 0.
    """
    value = derivative = broadcast(0.0)
    for j in range(1, SUMMED_COUNT):
        value += exceedances[j] * compute_log(1.0 + a * j)
        derivative += exceedances[j] * j / (1.0 + a * j)
    start_value, start_derivative = _sum_by_euler_maclaurin(broadcast(SUMMED_COUNT), a)
    for row in range(len(y)):
        is_large = y[row] > SUMMED_COUNT
        if has_any(is_large):
            stop_value, stop_derivative = _sum_by_euler_maclaurin(y[row], a)
            value += select(is_large, stop_value - start_value, 0.0)
            derivative += select(is_large, stop_derivative - start_derivative, 0.0)
    return value, derivative

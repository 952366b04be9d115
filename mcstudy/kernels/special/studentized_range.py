"""The studentized range: the range of k normal values divided by an independent estimate of their SD."""

import functools
import math
from typing import Any

import numpy as np
from scipy import special

from mcstudy.kernels.compilation.jit import FloatArray, as_readonly_float_array, kernel
from mcstudy.kernels.special.critical_values import NullDistribution
from mcstudy.kernels.special.elementary import compute_exp
from mcstudy.kernels.special.tail_probabilities import interpolate_log_sf, tabulate_log_sf

_STEP_SIZE = 0.125  # the trapezoid rule converges geometrically on integrands as smooth as these


def _compute_range_sf(w: FloatArray, k: float) -> FloatArray:
    """Compute P(range > w) for `k` standard normal values, by integrating over their maximum z."""
    z = w[..., None] / 2 + np.arange(-8, 8, _STEP_SIZE)
    cdf = special.ndtr(z)
    with np.errstate(divide="ignore"):
        # The conditional probability that at least one other value is below z - w.
        any_below = -np.expm1((k - 1) * np.log1p(-np.minimum(special.ndtr(z - w[..., None]) / cdf, 1)))
    integrand = np.exp(-z * z / 2) * cdf ** (k - 1) * any_below
    return integrand.sum(axis=-1) * (k * _STEP_SIZE / math.sqrt(2 * math.pi))


@functools.lru_cache(maxsize=64)
def _tabulate_range(k: float) -> FloatArray:
    return tabulate_log_sf(lambda w: _compute_range_sf(w, k))


@functools.lru_cache(maxsize=64)
def _build_log_sd_nodes(df: float) -> tuple[FloatArray, float]:
    """Return nodes u for ln(estimated SD), and the sum that normalises its density exp(df (u - (e^2u - 1) / 2))."""
    sd_of_u = 1 / math.sqrt(2 * df)
    u = np.arange(-9 * sd_of_u - 30 / df, min(13 * sd_of_u, 4.0), min(0.06, sd_of_u / 2))
    return as_readonly_float_array(u), float(np.exp(df * (u - np.expm1(2 * u) / 2)).sum())


@kernel
def _integrate_over_sd(table: FloatArray, q: FloatArray, df: float, nodes: FloatArray) -> FloatArray:
    # A large q mostly arises from a small SD, so the nodes are shifted down to where the integrand has its mass.
    shrinkage, shift, complement = np.empty((3, len(q)))
    for r in range(len(q)):
        ratio = q[r] * q[r] / (2.0 * df)
        shrinkage[r], shift[r], complement[r] = 1.0 / (1.0 + ratio), -0.5 * math.log1p(ratio), ratio / (1.0 + ratio)
    scaled_q = np.empty(len(q))
    total = np.zeros(len(q))
    for r in range(len(q)):
        scaled_q[r] = q[r] * math.sqrt(shrinkage[r])
    for u in nodes:
        sd = math.exp(u)
        variance_minus_one = math.expm1(2.0 * u)
        for r in range(len(q)):
            log_density = df * (u + shift[r] - (variance_minus_one * shrinkage[r] - complement[r]) / 2.0)
            total[r] += compute_exp(log_density + interpolate_log_sf(table, scaled_q[r] * sd))
    return total


class StudentizedRange(NullDistribution):
    """The studentized range of `shape_parameter` means, with one df for all replicates. Accurate to about 1e-10."""

    __slots__ = ()

    def sf(self, x: Any, df: Any) -> Any:
        """Compute the survival function P(Q >= x) for `x` of any shape and a scalar `df`."""
        nodes, normalizer = _build_log_sd_nodes(float(df))
        q = as_readonly_float_array(np.clip(x, 0, 1e100)).ravel()
        tail_areas = _integrate_over_sd(_tabulate_range(self.shape_parameter), q, float(df), nodes) / normalizer
        return np.minimum(tail_areas, 1.0).reshape(np.shape(x))

    def isf(self, probability: Any, df: Any) -> Any:
        """Compute the inverse survival function for `probability` of any shape and a scalar `df`."""
        log_q = np.zeros(np.shape(probability))
        for step in 32 * 0.5 ** np.arange(52):  # bisection, from e^-64 to e^64
            log_q += np.where(self.sf(np.exp(log_q), df) > probability, step, -step)
        return np.exp(log_q)


def create_studentized_range(group_count: int) -> NullDistribution:
    """Create the distribution of the studentized range of `group_count` means."""
    return StudentizedRange(family="studentized range", shape_parameter=float(group_count))

"""Group-sequential boundaries from alpha-spending functions (Lan and DeMets 1983).

At information fractions s < t, corr(Z_s, Z_t) = √(s / t). Given Z_t, the earlier statistics do not depend on the
effect, so one recursion gives crossing probabilities under every effect.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special
lazy from scipy import optimize

from mcstudy.kernels.compilation.jit import FloatArray

type Spending = str | float
"""One of "obrien_fleming", "pocock" and "none", or the power ρ in alpha × t^ρ."""

_Z_LIMIT = 10.0  # beyond ±this, the continuation probability is treated as constant
_MIN_SPENT_ALPHA = 1e-15  # a look that spends less has no boundary
_get_legendre_rule = functools.cache(special.roots_legendre)


def compute_normal_density(z: FloatArray) -> FloatArray:
    """Compute the standard normal density."""
    return np.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)


def build_quadrature(low: float, high: float, feature_width: float) -> tuple[FloatArray, FloatArray]:
    """Return Gauss-Legendre nodes and weights for a function that is as smooth as a normal of SD `feature_width`."""
    nodes, weights = _get_legendre_rule(16 * (1 + math.ceil((high - low) / feature_width / 8)))
    return low + (high - low) * (nodes + 1) / 2, weights * (high - low) / 2


class Continuation(NamedTuple):
    """The probability that a trial reaches a look, as a function of that look's z statistic.

    Attributes:
        correlation: That of this look's statistic with the previous one; 0 at the first look.
        nodes: Quadrature nodes over the previous look's continuation region.
        weights: Their weights, multiplied by the probability of reaching that look.
        tail_probabilities: That probability below and above ±_Z_LIMIT, where the region extends so far; otherwise 0.
    """

    correlation: float = 0.0
    nodes: FloatArray = np.zeros(0)
    weights: FloatArray = np.zeros(0)
    tail_probabilities: tuple[float, float] = (0.0, 0.0)

    @property
    def conditional_sd(self) -> float:
        """The SD of the previous statistic, given this one."""
        return math.sqrt(1 - self.correlation**2)

    def compute_probabilities(self, z: FloatArray) -> FloatArray:
        """Compute P(no earlier look stopped | Z = z)."""
        if not self.correlation:
            return np.ones(len(z))
        means, sd = self.correlation * z, self.conditional_sd
        below, above = self.tail_probabilities
        inside = compute_normal_density((self.nodes - means[:, None]) / sd) @ self.weights / sd
        return inside + below * special.ndtr((-_Z_LIMIT - means) / sd) + above * special.ndtr((means - _Z_LIMIT) / sd)

    def compute_upper_probability(self, boundary: float, mean: FloatArray | float = 0.0) -> FloatArray:
        """Compute P(the look is reached and Z ≥ `boundary`), where Z has this `mean`."""
        if boundary == math.inf:
            return np.zeros(np.shape(mean))
        end = max(boundary, float(np.max(mean))) + _Z_LIMIT
        if self.correlation:  # no path from the continuation region ends further out
            reach = math.inf if self.tail_probabilities[1] else self.nodes.max(initial=0) + 9 * self.conditional_sd
            end = max(boundary, min(end, reach / self.correlation))
        nodes, weights = build_quadrature(boundary, end, self.conditional_sd)
        densities = compute_normal_density(nodes - np.asarray(mean)[..., None])
        probability: FloatArray = densities @ (weights * self.compute_probabilities(nodes))
        return probability

    def advance(self, lower: float, upper: float, correlation: float) -> Continuation:
        """Return the next look's continuation, if the trial continues from this one for `lower` < Z < `upper`."""
        feature_width = min(self.conditional_sd, math.sqrt(1 - correlation**2))
        nodes, weights = build_quadrature(max(lower, -_Z_LIMIT), min(upper, _Z_LIMIT), feature_width)
        below, above = self.compute_probabilities(np.array([-_Z_LIMIT, _Z_LIMIT]))
        tail_probabilities = (below * (lower < -_Z_LIMIT), above * (upper > _Z_LIMIT))
        return Continuation(correlation, nodes, weights * self.compute_probabilities(nodes), tail_probabilities)


def compute_spent_alpha(spending: Spending, alpha: float, fractions: Sequence[float]) -> FloatArray:
    """Compute the cumulative one-sided `alpha` that `spending` allows at the information `fractions`."""
    t = np.asarray(fractions)
    if spending == "obrien_fleming":
        return 2 * special.ndtr(special.ndtri(alpha / 2) / np.sqrt(t))
    if spending == "pocock":
        return alpha * np.log1p((math.e - 1) * t)
    return alpha * t ** float(spending)


def _solve_boundary(continuation: Continuation, spent_alpha: float) -> float:
    if spent_alpha < _MIN_SPENT_ALPHA:
        return math.inf
    single_look_boundary = float(-special.ndtri(spent_alpha))

    def compute_excess(boundary: float) -> float:
        return float(continuation.compute_upper_probability(boundary)) / spent_alpha - 1

    if compute_excess(single_look_boundary) > -1e-10:  # the earlier looks almost never stop
        return single_look_boundary
    return float(optimize.brentq(compute_excess, -_Z_LIMIT, single_look_boundary, xtol=1e-10))


@functools.lru_cache(maxsize=1024)
def compute_boundaries(spending: Spending, fractions: tuple[float, ...], alpha: float, sides: int) -> tuple[float, ...]:
    """Compute the z boundary at each of the information `fractions`; infinite where a look cannot reject.

    With `sides` = 2 they apply to |z|, and each side spends alpha / 2. Futility bounds are non-binding, so they do not
    enter.
    """
    if spending == "none":
        return (float(-special.ndtri(alpha / sides)),) * len(fractions)
    increments = np.diff(compute_spent_alpha(spending, alpha / sides, fractions), prepend=0.0)
    continuation = Continuation()
    boundaries: list[float] = []
    for index, increment in enumerate(increments):
        if index:
            lower = -boundaries[-1] if sides == 2 else -math.inf
            correlation = math.sqrt(fractions[index - 1] / fractions[index])
            continuation = continuation.advance(lower, boundaries[-1], correlation)
        boundaries.append(_solve_boundary(continuation, increment))
    return tuple(boundaries)

"""Posterior distributions of a proportion under beta and logit-normal priors, for each of an array of event counts."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.kernels.posterior.quadrature import get_legendre_rule

_PANEL_COUNT = 96
_NODES_PER_PANEL = 12


class Quantile(NamedTuple):
    """A posterior quantile of the proportion, and the unnormalised log density there."""

    value: FloatArray
    log_density: FloatArray


class Posterior(NamedTuple):
    """The posterior mean, and functions from a lower or upper tail probability to its quantile."""

    mean: FloatArray
    ppf: Callable[[float | FloatArray], Quantile]
    isf: Callable[[float | FloatArray], Quantile]

    def compute_equal_tailed_interval(self, level: float) -> tuple[FloatArray, FloatArray]:
        """Compute the credible interval with the probability (1 - `level`) / 2 in each tail."""
        tail = (1 - level) / 2
        return self.ppf(tail).value, self.isf(tail).value

    def compute_highest_density_interval(self, level: float) -> tuple[FloatArray, FloatArray]:
        """Compute the highest-density interval by bisection on the lower tail probability.

        For a monotonic density, the interval ends at 0 or 1.
        """
        min_tail = np.zeros_like(self.mean)
        max_tail = np.full_like(self.mean, 1 - level)
        for _ in range(44):
            tail = (min_tail + max_tail) / 2
            log_density_ratio = self.ppf(tail).log_density - self.isf(1 - level - tail).log_density
            min_tail = np.where(log_density_ratio <= 0, tail, min_tail)
            max_tail = np.where(log_density_ratio >= 0, tail, max_tail)
        return self.ppf(min_tail).value, self.isf(1 - level - max_tail).value


def build_beta_posterior(events: FloatArray, n: int, prior_a: float, prior_b: float) -> Posterior:
    """Build the posterior for `events` in `n` trials under the prior Beta(`prior_a`, `prior_b`)."""
    a = prior_a + events
    b = prior_b + (n - events)

    def build_quantile(p: FloatArray) -> Quantile:
        return Quantile(value=p, log_density=special.xlogy(a - 1, p) + special.xlog1py(b - 1, -p))

    return Posterior(
        mean=a / (a + b),
        ppf=lambda tail: build_quantile(special.betaincinv(a, b, tail)),
        isf=lambda tail: build_quantile(special.betainccinv(a, b, tail)),
    )


class _LogitPosterior:
    """The posterior of logit p, by quadrature on panels that widen with their distance from the mode."""

    def __init__(self, events: FloatArray, n: int, prior_sd: float) -> None:
        self._events = events
        self._n = n
        self._prior_sd = prior_sd
        mode = np.zeros_like(events)
        for step in 32 * 0.5 ** np.arange(40):
            mode += step * np.sign(events - n * special.expit(mode) - mode / prior_sd**2)
        information = n * special.expit(mode) * special.expit(-mode) + 1 / prior_sd**2
        scale = np.minimum(1 / np.sqrt(information), 1)
        # The posterior decays at least as fast as the prior, so 10 prior SDs either side of the mode suffice.
        grid = np.multiply.outer(np.linspace(-1, 1, _PANEL_COUNT + 1), np.arcsinh(10 * prior_sd / scale))
        self._edges = mode + scale * np.sinh(grid)
        self._max_log_density = self.compute_log_density(mode)
        logits, masses = self._compute_node_masses(self._edges[:-1], self._edges[1:])
        self._cumulative_masses = np.cumsum(np.vstack([0 * mode, masses.sum(0)]), axis=0)
        self.mean_proportion = (special.expit(logits) * masses).sum((0, 1)) / self._cumulative_masses[-1]

    def compute_log_density(self, logit: FloatArray) -> FloatArray:
        """Compute the unnormalised log posterior density at `logit`."""
        non_events = self._n - self._events
        log_likelihood = self._events * special.log_expit(logit) + non_events * special.log_expit(-logit)
        return log_likelihood - (logit / self._prior_sd) ** 2 / 2

    def compute_quantile(self, probability: float | FloatArray) -> FloatArray:
        """Compute the logit with `probability` below it, by Newton's method within the panel that contains it."""
        mass = probability * self._cumulative_masses[-1]
        columns = np.arange(len(self._events))
        panel = (self._cumulative_masses[1:-1] < mass).sum(0)
        start = self._edges[panel, columns]
        end = self._edges[panel + 1, columns]
        mass_in_panel = mass - self._cumulative_masses[panel, columns]
        logit = np.where(panel < _PANEL_COUNT // 2, end, start)  # from the denser end, the steps never overshoot
        for _ in range(60):
            mass_error = self._compute_node_masses(start, logit)[1].sum(0) - mass_in_panel
            if not (abs(mass_error) > 1e-11 * mass + 1e-20).any():
                break
            density = np.exp(self.compute_log_density(logit) - self._max_log_density)
            logit = np.clip(logit - mass_error / (density + 1e-300), start, end)
        return np.where(mass == 0, -1e4, logit)  # expit(-1e4) is exactly 0

    def _compute_node_masses(self, start: FloatArray, end: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the Gauss-Legendre nodes from `start` to `end`, along a new first axis, and their masses."""
        offsets, weights = (np.multiply.outer(values, end - start) for values in get_legendre_rule(_NODES_PER_PANEL))
        logits = start + offsets
        return logits, weights * np.exp(self.compute_log_density(logits) - self._max_log_density)


def build_logit_normal_posterior(events: FloatArray, n: int, prior_sd: float) -> Posterior:
    """Build the posterior for `events` in `n` trials under the prior logit p ~ N(0, `prior_sd`²)."""
    posterior = _LogitPosterior(events, n, prior_sd)
    reflected_posterior = _LogitPosterior(n - events, n, prior_sd)

    def build_quantile(logit: FloatArray) -> Quantile:
        log_jacobian = special.log_expit(logit) + special.log_expit(-logit)
        return Quantile(value=special.expit(logit), log_density=posterior.compute_log_density(logit) - log_jacobian)

    return Posterior(
        mean=posterior.mean_proportion,
        ppf=lambda tail: build_quantile(posterior.compute_quantile(tail)),
        isf=lambda tail: build_quantile(-reflected_posterior.compute_quantile(tail)),
    )

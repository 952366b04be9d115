"""The event-time distribution of the design `survival`: Weibull, with a hazard ratio that may start after a delay."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.kernels.sampling.streams import BatchGenerator
from mcstudy.kernels.special.elementary import exp, log

# The trapezoid rule converges geometrically for a smooth function of a normal variable.
_COVARIATE_NODES = np.linspace(-8.0, 8.0, 161)[:, None]
_COVARIATE_WEIGHTS = special.softmax(-(_COVARIATE_NODES[:, 0] ** 2) / 2)
_MAX_EXPONENT = 600.0


class HazardModel(NamedTuple):
    """One group's distribution. With priors, a field is an array shaped (replicate,)."""

    median: Any
    shape: Any
    hazard_ratio: Any
    delay: Any
    covariate_hazard_ratio: Any

    def compute_baseline(self, time: Any) -> Any:
        """Return the cumulative hazard at `time`, without the hazard ratios."""
        return math.log(2) * (time / self.median) ** self.shape

    def draw_times(self, rng: BatchGenerator, size: int, x: FloatArray | None) -> FloatArray:
        """Draw event times, shaped (subject, replicate), by inverting the cumulative hazard at exponential values."""
        is_exponential = np.all(self.shape == 1)
        scale = (self.median if is_exponential else 1.0) / (math.log(2) * self.hazard_ratio)
        hazards = rng.exponential(scale, size)
        if x is not None:
            hazards *= exp(x * -np.log(self.covariate_hazard_ratio))
        if np.any(self.delay):
            hazards += (self.hazard_ratio - 1) * np.minimum(hazards, scale * self.compute_baseline(self.delay))
        return hazards if is_exponential else self.median * exp(log(hazards) / self.shape)

    def _average_over_covariate(self, values: FloatArray) -> Any:
        return np.squeeze(_COVARIATE_WEIGHTS @ values if len(values) > 1 else values[0])[()]

    def _get_relative_risks(self) -> FloatArray:
        return (
            self.covariate_hazard_ratio**_COVARIATE_NODES
            if np.any(self.covariate_hazard_ratio != 1)
            else np.ones((1, 1))
        )

    def compute_survival(self, time: Any) -> Any:
        """Return the probability of no event by `time`, averaged over the covariate."""
        before = self.compute_baseline(np.minimum(time, self.delay))
        hazard = before + self.hazard_ratio * (self.compute_baseline(time) - before)
        return self._average_over_covariate(np.exp(-self._get_relative_risks() * hazard))

    def compute_restricted_mean(self, horizon: Any) -> Any:
        """Return the area under the survival function up to `horizon`, from incomplete gamma functions."""
        risks = self._get_relative_risks()
        order = 1 / self.shape
        before = risks * self.compute_baseline(np.minimum(horizon, self.delay))
        start = self.hazard_ratio * before
        end = self.hazard_ratio * risks * self.compute_baseline(horizon)
        # Subtract in whichever tail is smaller. A subject with a greater hazard than _MAX_EXPONENT does not survive.
        mass = np.where(
            start > order,
            special.gammaincc(order, start) - special.gammaincc(order, end),
            special.gammainc(order, end) - special.gammainc(order, start),
        )
        later_area = np.exp(np.minimum(start, _MAX_EXPONENT) - before) * mass / self.hazard_ratio**order
        mean_times = self.median * special.gamma(1 + order) / (math.log(2) * risks) ** order
        return self._average_over_covariate(mean_times * (special.gammainc(order, before) + later_area))

"""Priors: distributions from which a parameter is drawn independently in each replicate."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mcstudy.errors import require
from mcstudy.kernels.compilation.jit import Array
from mcstudy.kernels.sampling.streams import BatchGenerator, derive_stream_key
from mcstudy.model.call_syntax import parse_call

_QUANTILE_DRAW_COUNT = 10_000
_NORMAL_RANGE_SDS = 10  # a draw is beyond this with probability 2e-23, so never in 1e12 replicates


class Prior(NamedTuple):
    """A function that draws an array shaped (replicate,), and the bounds of its draws."""

    draw: Callable[[BatchGenerator], Array]
    low: float = -math.inf
    high: float = math.inf


class PriorQuantiles(NamedTuple):
    """Order statistics of a large sample from a prior."""

    median: float
    minimum: float
    maximum: float


def _build_normal(mean: float, sd: float) -> Prior:
    require(sd > 0, "sd must be positive")
    return Prior(
        lambda rng: rng.normal(mean, sd), low=mean - _NORMAL_RANGE_SDS * sd, high=mean + _NORMAL_RANGE_SDS * sd
    )


def _build_half_normal(sd: float) -> Prior:
    normal = _build_normal(0.0, sd)
    return Prior(lambda rng: abs(normal.draw(rng)), low=0)


def _build_lognormal(log_mean: float, log_sd: float) -> Prior:
    require(log_sd > 0, "log_sd must be positive")
    return Prior(lambda rng: rng.lognormal(log_mean, log_sd), low=0)


def _build_logit_normal(mean: float, sd: float) -> Prior:
    inverse_odds = _build_lognormal(-mean, sd)
    return Prior(lambda rng: 1 / (1 + inverse_odds.draw(rng)), low=0, high=1)


def _build_uniform(low: float, high: float) -> Prior:
    require(low < high, "low must be below high")
    return Prior(lambda rng: rng.uniform(low, high), low=low, high=high)


def _build_beta(a: float, b: float) -> Prior:
    require(min(a, b) >= 0.05, "both shapes, a and b, must be at least 0.05")
    return Prior(lambda rng: rng.beta(a, b), low=0, high=1)


def _build_gamma(shape: float, scale: float) -> Prior:
    require(shape >= 0.05 and scale > 0, "shape must be at least 0.05, and scale must be positive")
    return Prior(lambda rng: rng.gamma(shape, scale), low=0)


# The argument names of these factories are public: a study may write "normal(mean=0, sd=5)".
PRIORS: dict[str, Callable[..., Prior]] = {
    "normal": _build_normal,
    "half_normal": _build_half_normal,
    "lognormal": _build_lognormal,
    "logit_normal": _build_logit_normal,
    "uniform": _build_uniform,
    "beta": _build_beta,
    "gamma": _build_gamma,
}


class PriorSpec(str):
    """The canonical text of a prior, which a cell holds in place of the parameter's value.

    Attributes:
        owner: The parameter for which the study sets the prior. It enters the stream key, so a parameter that
            defaults to the owner, as `sd2` does to `sd`, has the same draws.
    """

    owner = ""

    def __canonical__(self) -> tuple[str, str]:
        return self.owner, str(self)

    @property
    def prior(self) -> Prior:
        """The distribution that the text names."""
        return _parse_text(self)[0]


@functools.lru_cache(maxsize=64)
def _parse_text(text: str) -> tuple[Prior, str]:
    return parse_call("prior", text, PRIORS)


@functools.lru_cache(maxsize=64)
def compute_prior_quantiles(text: str) -> PriorQuantiles:
    """Compute the values of the prior `text` at which a design's `check` is called."""
    prior, _ = _parse_text(text)
    draws = prior.draw(BatchGenerator(derive_stream_key(str(text)), 0, _QUANTILE_DRAW_COUNT))
    median, minimum, maximum = np.quantile(draws, [0.5, 0, 1]).tolist()
    return PriorQuantiles(median=median, minimum=minimum, maximum=maximum)


def parse_prior(text: str, owner: str = "") -> PriorSpec:
    """Validate `text`, such as "beta(1, 1)", as the prior of the parameter `owner`."""
    _, canonical_text = _parse_text(text)
    spec = PriorSpec(canonical_text)
    spec.owner = owner
    return spec

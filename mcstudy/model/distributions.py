"""Distributions of random terms, standardized to mean 0 and SD 1 where those moments exist."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, override

import numpy as np
from scipy import special
lazy from scipy import optimize, stats

from mcstudy.errors import InputError, require
from mcstudy.kernels.compilation.jit import Array, FloatArray
from mcstudy.kernels.sampling import pair_samplers, quantile_tables
from mcstudy.kernels.sampling.streams import (
    MAX_VALUES,
    ArrayShape,
    BatchGenerator,
    InversionTable,
    build_poisson_table,
    is_scalar,
)
from mcstudy.model.call_syntax import parse_call

# A tanh-sinh quadrature rule on (0, 1), which stays accurate where a quantile function is unbounded.
_STEPS = np.arange(-800, 801) / 256
_PROBABILITIES = special.expit(np.pi * np.sinh(_STEPS))
_WEIGHTS = np.pi * np.cosh(_STEPS) * _PROBABILITIES * _PROBABILITIES[::-1] / 256


class NoClosedFormError(Exception):
    """A true value has neither a closed form nor a quadrature, and must be simulated."""


class _Component(NamedTuple):
    weight: float
    distribution: Any  # a frozen SciPy distribution


class Distribution:
    """A standardized distribution.

    A subclass implements `draw_standardized`, and if possible `compute_log_mgf` and `_build_components`.

    Attributes:
        text: The canonical text, such as "t(5)".
        moment_limit: The moments of lower order than this exist.
        zero_probability: In percent units, the probability that the outcome is 0. Moments are conditional on a
            positive outcome.
    """

    text = ""
    moment_limit = math.inf
    zero_probability = 0.0

    def __repr__(self) -> str:
        return self.text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Distribution) and self.identity == other.identity

    def __hash__(self) -> int:
        return hash(self.identity)

    def __canonical__(self) -> str:
        return self.identity

    @property
    def identity(self) -> str:
        """The text that enters stream keys and storage keys."""
        return self.text

    @property
    def may_be_zero(self) -> bool:
        """Whether an outcome in percent units can be 0, which has no log."""
        return self.zero_probability > 0

    def draw_standardized(self, rng: BatchGenerator, size: ArrayShape) -> Array:
        """Draw X as an array shaped (*size, replicate)."""
        raise NotImplementedError

    def draw(self, rng: BatchGenerator, mean: float | Array, sd: float | Array, size: ArrayShape) -> Array:
        """Draw `mean` + `sd` × X as an array shaped (*size, replicate). Array arguments are broadcast."""
        values = self.draw_standardized(rng, size)
        values *= sd
        values += mean
        return values

    def compute_log_mgf(self, t: Any) -> Any:
        """Compute ln E[exp(tX)] for a number or an array `t`. It is NaN where the expectation does not exist."""
        return np.where(t == 0, 0.0, np.nan)

    def compute_quadrature(self, low: float = -math.inf, high: float = math.inf) -> tuple[FloatArray, FloatArray]:
        """Return (points, weights) that integrate over `low` <= X <= `high`. The weights sum to its probability."""
        points = []
        weights = []
        for weight, distribution in self._components:
            lower_tail = distribution.cdf(low)
            upper_tail = distribution.sf(high)
            mass = 1 - lower_tail - upper_tail
            lower_half = distribution.ppf(lower_tail + mass * _PROBABILITIES)
            upper_half = distribution.isf(upper_tail + mass * _PROBABILITIES[::-1])
            points.append(np.where(_PROBABILITIES < 0.5, lower_half, upper_half))
            weights.append(weight * mass * _WEIGHTS)
        return np.concatenate(points), np.concatenate(weights)

    def compute_mid_cdf(self, x: Array) -> Array:
        """Compute P(X < x) + P(X = x) / 2 elementwise."""
        return np.sum([weight * distribution.cdf(x) for weight, distribution in self._components], axis=0)

    def _build_components(self) -> list[_Component]:
        """Express the distribution as a mixture of SciPy distributions."""
        raise NoClosedFormError

    @functools.cached_property
    def _components(self) -> list[_Component]:
        return self._build_components()


class OnePassDistribution(Distribution):
    """A distribution whose sampler applies the mean and the SD as it draws. A subclass implements `draw_scaled`."""

    def draw_scaled(self, rng: BatchGenerator, mean: float, sd: float, size: ArrayShape) -> Array:
        """Draw `mean` + `sd` × X as an array shaped (*size, replicate). `sd` may be negative."""
        raise NotImplementedError

    @override
    def draw_standardized(self, rng: BatchGenerator, size: ArrayShape) -> Array:
        return self.draw_scaled(rng, 0.0, 1.0, size)

    @override
    def draw(self, rng: BatchGenerator, mean: float | Array, sd: float | Array, size: ArrayShape) -> Array:
        if is_scalar(mean) and is_scalar(sd):
            return self.draw_scaled(rng, float(mean), float(sd), size)
        return super().draw(rng, mean, sd, size)


class _TabulatedDistribution(OnePassDistribution):
    """X = `location` + `scale` × Y, where Y is drawn by inversion if its quantile function has a table."""

    location = 0.0
    scale = 1.0

    def _fit_table(self) -> FloatArray | None:
        raise NotImplementedError

    def _draw_without_table(self, rng: BatchGenerator, size: ArrayShape) -> Array:
        raise NotImplementedError

    @override
    def draw_scaled(self, rng: BatchGenerator, mean: float, sd: float, size: ArrayShape) -> Array:
        location, scale = mean + sd * self.location, sd * self.scale
        if (table := self._fit_table()) is None:
            return self._draw_without_table(rng, size) * scale + location
        return rng.draw_scaled(pair_samplers.draw_by_inversion, location, scale, size, table)


def _compute_log_mean_exp(t: Any, points: Array, weights: Array) -> Any:
    """Compute the log MGF at `t` of the discrete distribution with these `points` and `weights`."""
    return np.log1p(np.expm1(np.multiply.outer(t, points)) @ weights)


class Normal(Distribution):
    """The standard normal distribution."""

    @override
    def draw_standardized(self, rng: BatchGenerator, size: ArrayShape) -> Array:
        return rng.normal(size=size)

    @override
    def draw(self, rng: BatchGenerator, mean: float | Array, sd: float | Array, size: ArrayShape) -> Array:
        return rng.normal(mean, sd, size)

    @override
    def compute_log_mgf(self, t: Any) -> Any:
        return t * t / 2

    @override
    def _build_components(self) -> list[_Component]:
        return [_Component(1.0, stats.norm())]


class StudentT(_TabulatedDistribution):
    """Student's t distribution. It is not rescaled if `df` <= 2, since its SD is then infinite."""

    def __init__(self, df: float) -> None:
        require(df >= 0.5, "df must be at least 0.5")
        self.df = df
        self.moment_limit = df
        self.scale = math.sqrt(1 - 2 / df) if df > 2 else 1.0

    @override
    def _fit_table(self) -> FloatArray | None:
        return quantile_tables.fit_t_table(self.df)

    @override
    def _draw_without_table(self, rng: BatchGenerator, size: ArrayShape) -> Array:
        return rng.standard_t(self.df, size)

    @override
    def _build_components(self) -> list[_Component]:
        return [_Component(1.0, stats.t(self.df, scale=self.scale))]


class Lognormal(_TabulatedDistribution):
    """The lognormal distribution whose natural log has the SD `log_sd`."""

    def __init__(self, log_sd: float = 1.0) -> None:
        require(1e-6 <= log_sd <= 10, "log_sd must lie between 1e-6 and 10")
        cv = math.sqrt(math.expm1(log_sd**2))
        self.log_sd = log_sd
        self.scale = math.exp(-(log_sd**2) / 2) / cv
        self.location = -1 / cv

    @override
    def _fit_table(self) -> FloatArray | None:
        return quantile_tables.fit_lognormal_table(self.log_sd)

    @override
    def _draw_without_table(self, rng: BatchGenerator, size: ArrayShape) -> Array:
        return rng.lognormal(0.0, self.log_sd, size)

    @override
    def compute_log_mgf(self, t: Any) -> Any:
        if np.all(t >= 0):
            return super().compute_log_mgf(t)
        return np.where(t <= 0, _compute_log_mean_exp(np.minimum(t, 0), *self.compute_quadrature()), np.nan)

    @override
    def _build_components(self) -> list[_Component]:
        return [_Component(1.0, stats.lognorm(self.log_sd, self.location, self.scale))]


class Gamma(_TabulatedDistribution):
    """The gamma distribution with the shape parameter `shape`."""

    def __init__(self, shape: float) -> None:
        require(shape > 0, "shape must be positive")
        self.shape = shape
        self.rate = math.sqrt(shape)  # gives an SD of 1, and a mean equal to the rate
        self.location = -self.rate
        self.scale = 1 / self.rate

    @override
    def _fit_table(self) -> FloatArray | None:
        return quantile_tables.fit_gamma_table(self.shape)

    @override
    def _draw_without_table(self, rng: BatchGenerator, size: ArrayShape) -> Array:
        return rng.gamma(self.shape, size=size)

    @override
    def compute_log_mgf(self, t: Any) -> Any:
        return -self.shape * np.log1p(np.where(t < self.rate, -t / self.rate, np.nan)) - t * self.rate

    @override
    def _build_components(self) -> list[_Component]:
        return [_Component(1.0, stats.gamma(self.shape, -self.rate, 1 / self.rate))]


class Weibull(_TabulatedDistribution):
    """The Weibull distribution with the shape parameter `shape`."""

    def __init__(self, shape: float) -> None:
        require(0.1 <= shape <= 1000, "shape must lie between 0.1 and 1000")
        self.shape = shape
        mean = math.gamma(1 + 1 / shape)
        self.scale = 1 / math.sqrt(math.gamma(1 + 2 / shape) - mean**2)
        self.location = -mean * self.scale

    @override
    def _fit_table(self) -> FloatArray | None:
        return quantile_tables.fit_weibull_table(self.shape)

    @override
    def _draw_without_table(self, rng: BatchGenerator, size: ArrayShape) -> Array:
        return rng.weibull(self.shape, size)

    @override
    def compute_log_mgf(self, t: Any) -> Any:
        if self.shape == 1:
            return Gamma(1.0).compute_log_mgf(t)
        # The trapezoidal rule in the log of an exponential variable, which reaches the mode of the tilted density.
        logs = np.arange(-36 * 32, 8 * 32) / 32
        log_weights = logs - np.exp(logs) - math.log(32)
        exponents = np.multiply.outer(t, self.location + self.scale * np.exp(logs / self.shape))
        with np.errstate(over="ignore", invalid="ignore"):
            terms = np.where(
                exponents > 1,
                np.exp(exponents + log_weights) - np.exp(log_weights),
                np.expm1(exponents) * np.exp(log_weights),
            )
        total = terms.sum(axis=-1)
        exists = ((t <= 0) | (self.shape > 1)) & (terms[..., -1] <= 1e-15 * (1 + total)) & np.isfinite(total)
        return np.where(exists, np.log1p(total), np.nan)

    @override
    def _build_components(self) -> list[_Component]:
        return [_Component(1.0, stats.weibull_min(self.shape, self.location, self.scale))]


class SkewNormal(OnePassDistribution):
    """The skew-normal distribution, whose density before standardization is 2 φ(z) Φ(`shape` × z)."""

    def __init__(self, shape: float) -> None:
        require(abs(shape) <= 1e6, "shape must lie between -1e6 and 1e6")
        self.shape = shape
        self.delta = shape / math.hypot(1, shape)
        mean = self.delta * math.sqrt(2 / math.pi)
        self.scale = 1 / math.sqrt(1 - mean**2)
        self.location = -mean * self.scale

    @override
    def draw_scaled(self, rng: BatchGenerator, mean: float, sd: float, size: ArrayShape) -> Array:
        scale = sd * self.scale
        parameters = mean + sd * self.location, scale * self.delta, scale / math.hypot(1, self.shape)
        return rng.run_sampler(pair_samplers.draw_skew_normal, parameters, size)

    @override
    def compute_log_mgf(self, t: Any) -> Any:
        x = self.delta * self.scale * t
        # ln 2Φ(x). The first form is precise near 0, and the second in the lower tail.
        log_factor = np.where(
            x > -1, np.log1p(special.erf(np.maximum(x, -1) / 2**0.5)), math.log(2) + special.log_ndtr(x)
        )
        return t * self.location + (t * self.scale) ** 2 / 2 + log_factor

    @override
    def compute_quadrature(self, low: float = -math.inf, high: float = math.inf) -> tuple[FloatArray, FloatArray]:
        # The rule of a normal, reweighted. It is split at 0, where Φ(shape × z) is steep.
        z_low, z_high = (low - self.location) / self.scale, (high - self.location) / self.scale
        bounds = [z_low, 0.0, z_high] if z_low < 0 < z_high else [z_low, z_high]
        z, weights = np.hstack([NORMAL.compute_quadrature(*interval) for interval in itertools.pairwise(bounds)])
        return self.location + self.scale * z, 2 * special.ndtr(self.shape * z) * weights

    @override
    def compute_mid_cdf(self, x: Array) -> Array:
        z = (x - self.location) / self.scale
        return np.clip(special.ndtr(z) - 2 * special.owens_t(z, self.shape), 0.0, 1.0)


class Uniform(OnePassDistribution):
    """The continuous uniform distribution."""

    @override
    def draw_scaled(self, rng: BatchGenerator, mean: float, sd: float, size: ArrayShape) -> Array:
        return rng.draw_scaled(pair_samplers.draw_uniform, mean - sd * math.sqrt(3), sd * math.sqrt(12), size)

    @override
    def compute_log_mgf(self, t: Any) -> Any:
        x = np.abs(t) * math.sqrt(3)
        return np.where(x < 1e-2, x**2 / 6 - x**4 / 180, x + np.log(special.exprel(-2 * x)))

    @override
    def _build_components(self) -> list[_Component]:
        return [_Component(1.0, stats.uniform(-math.sqrt(3), 2 * math.sqrt(3)))]


class Laplace(OnePassDistribution):
    """The Laplace (double exponential) distribution."""

    @override
    def draw_scaled(self, rng: BatchGenerator, mean: float, sd: float, size: ArrayShape) -> Array:
        return rng.draw_scaled(pair_samplers.draw_laplace, mean, sd * math.sqrt(0.5), size)

    @override
    def compute_log_mgf(self, t: Any) -> Any:
        return -np.log1p(np.where(t * t < 2, -t * t / 2, np.nan))

    @override
    def _build_components(self) -> list[_Component]:
        return [_Component(1.0, stats.laplace(0, math.sqrt(0.5)))]


class NormalMixture(OnePassDistribution):
    """A mixture of two normals, the second with the weight `second_weight`. The weighted mean of `means` must be 0."""

    def __init__(self, second_weight: float, means: tuple[float, float], sds: tuple[float, float]) -> None:
        self.weights = np.array([1 - second_weight, second_weight])
        mixture_sd = math.sqrt(self.weights @ (np.square(means) + np.square(sds)))
        self.means = np.array(means) / mixture_sd
        self.sds = np.array(sds) / mixture_sd

    @override
    def draw_scaled(self, rng: BatchGenerator, mean: float, sd: float, size: ArrayShape) -> Array:
        means, sds = (mean + sd * self.means).tolist(), (sd * self.sds).tolist()
        parameters = means[0], sds[0], means[1], sds[1], float(self.weights[1])
        return rng.run_sampler(pair_samplers.draw_normal_mixture, parameters, size)

    @override
    def compute_log_mgf(self, t: Any) -> Any:
        t = np.asarray(t)[..., None]
        return np.log1p(np.expm1(t * self.means + (t * self.sds) ** 2 / 2) @ self.weights)

    @override
    def _build_components(self) -> list[_Component]:
        parameters = zip(self.weights, self.means, self.sds, strict=True)
        return [_Component(weight, stats.norm(mean, sd)) for weight, mean, sd in parameters]


def _build_bimodal(separation: float = 3.0) -> Distribution:
    require(separation >= 0, "separation must not be negative")
    return NormalMixture(0.5, means=(-separation / 2, separation / 2), sds=(1.0, 1.0))


def _build_contaminated(share: float = 0.05, sd_ratio: float = 3.0) -> Distribution:
    require(0 <= share <= 1 and sd_ratio > 0, "share must lie between 0 and 1, and sd_ratio must be positive")
    return NormalMixture(share, means=(0.0, 0.0), sds=(1.0, sd_ratio))


class Discrete(Distribution):
    """The distribution of a `table` of ascending values.

    Attributes:
        mean: The mean of the table's values before standardization.
        sd: Their SD.
        points: The standardized values.
    """

    def __init__(self, table: InversionTable) -> None:
        self.table = table
        self.mean = float(table.probabilities @ table.values)
        self.sd = math.sqrt(table.probabilities @ (table.values - self.mean) ** 2)
        self.points = (table.values - self.mean) / self.sd

    @override
    def draw_standardized(self, rng: BatchGenerator, size: ArrayShape) -> Array:
        return self.draw(rng, 0.0, 1.0, size)

    @override
    def draw(self, rng: BatchGenerator, mean: float | Array, sd: float | Array, size: ArrayShape) -> Array:
        # In this order of operations the table's own mean and SD reproduce its values exactly, so a 0 stays 0.
        sd_ratio = sd / self.sd
        return rng.from_table(self.table, size, mean - sd_ratio * self.mean, sd_ratio)

    @override
    def compute_log_mgf(self, t: Any) -> Any:
        return _compute_log_mean_exp(t, self.points, self.table.probabilities)

    @override
    def compute_quadrature(self, low: float = -math.inf, high: float = math.inf) -> tuple[FloatArray, FloatArray]:
        in_range = (self.points >= low) & (self.points <= high)
        return self.points[in_range], self.table.probabilities[in_range]

    @override
    def compute_mid_cdf(self, x: Array) -> Array:
        cumulative = np.concatenate([[0.0], self.table.cumulative])
        return (cumulative[self.points.searchsorted(x - 1e-12)] + cumulative[self.points.searchsorted(x + 1e-12)]) / 2


def _build_poisson(mean: float) -> Distribution:
    require(1e-9 <= mean <= 1e9, "mean must lie between 1e-9 and 1e9")
    return Discrete(build_poisson_table(mean))


def _build_zipf(exponent: float = 1.0, largest: float = 100.0) -> Distribution:
    require(0 <= exponent <= 20, "exponent must lie between 0 and 20")
    require(2 <= largest <= MAX_VALUES and largest.is_integer(), f"largest must be an integer from 2 to {MAX_VALUES:,}")
    values = np.arange(1, largest + 1)
    return Discrete(InversionTable(values, values**-exponent))


def _evaluate_cubic(coefficients: Array, z: Array) -> Array:
    b, c, d = coefficients
    return ((d * z + c) * z + b) * z - c


class Fleishman(OnePassDistribution):
    """The cubic in a normal variable that has this `skewness` and `excess_kurtosis` (Fleishman 1978)."""

    def __init__(self, skewness: float, excess_kurtosis: float) -> None:
        z, weights = special.roots_hermitenorm(7)  # exact for polynomials up to degree 13

        def compute_residuals(coefficients: Array) -> Array:
            moments = weights / weights.sum() @ _evaluate_cubic(coefficients, z)[:, None] ** np.arange(2, 5)
            return moments - [1, skewness, excess_kurtosis + 3]

        self.coefficients = optimize.root(compute_residuals, [0.95, 0.1 * skewness, 0.01], tol=1e-14).x
        is_solved = np.abs(compute_residuals(self.coefficients)).max() < 1e-8
        require(is_solved, "no cubic has these moments; excess_kurtosis must be above about 1.64 skewness² - 1.15")

    @override
    def draw_scaled(self, rng: BatchGenerator, mean: float, sd: float, size: ArrayShape) -> Array:
        b, c, d = (sd * self.coefficients).tolist()
        return rng.run_sampler(pair_samplers.draw_normal_cubic, (d, c, b, mean - c), size)


class Reflected(OnePassDistribution):
    """The distribution of -X, where X has the distribution `original`."""

    def __init__(self, original: Distribution) -> None:
        self.original = original
        self.text = f"-{original.text}"
        self.moment_limit = original.moment_limit

    @override
    def draw_scaled(self, rng: BatchGenerator, mean: float, sd: float, size: ArrayShape) -> Array:
        if isinstance(self.original, OnePassDistribution):
            return self.original.draw_scaled(rng, mean, -sd, size)
        return mean - sd * self.original.draw_standardized(rng, size)

    @override
    def compute_log_mgf(self, t: Any) -> Any:
        return self.original.compute_log_mgf(-t)

    @override
    def compute_quadrature(self, low: float = -math.inf, high: float = math.inf) -> tuple[FloatArray, FloatArray]:
        points, weights = self.original.compute_quadrature(-high, -low)
        return -points, weights

    @override
    def compute_mid_cdf(self, x: Array) -> Array:
        return 1 - self.original.compute_mid_cdf(-x)


# The argument names of these factories are public: a study may write "contaminated(share=0.1)".
DISTRIBUTIONS: dict[str, Callable[..., Distribution]] = {
    "normal": Normal,
    "t": StudentT,
    "lognormal": Lognormal,
    "exponential": lambda: Gamma(1.0),
    "gamma": Gamma,
    "weibull": Weibull,
    "skew_normal": SkewNormal,
    "uniform": Uniform,
    "laplace": Laplace,
    "bimodal": _build_bimodal,
    "contaminated": _build_contaminated,
    "poisson": _build_poisson,
    "zipf": _build_zipf,
    "fleishman": Fleishman,
}


@functools.lru_cache(maxsize=256)
def _parse_text(text: str) -> Distribution:
    if text.startswith(("-", "−")):
        return Reflected(_parse_text(text[1:].strip()))
    distribution, canonical_text = parse_call("distribution", text, DISTRIBUTIONS)
    distribution.text = canonical_text
    return distribution


def parse_distribution(value: object) -> Distribution:
    """Return the distribution that `value` names, such as "t(5)" or "-gamma(2)", or `value` if it is one already."""
    if isinstance(value, Distribution):
        return value
    if not isinstance(value, str):
        raise InputError(f'expected text such as "normal" or "t(5)", not {value!r}.')
    return _parse_text(value.strip())


NORMAL = parse_distribution("normal")

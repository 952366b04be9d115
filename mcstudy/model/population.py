"""A design's population as algebra, so that one truth function serves every scale, unit and distribution.

A truth function builds the design's latent linear model from independent terms, marks its outcomes, and reads their
moments:

    def truth(population, mean, sd, distribution):
        y = population.outcome(mean + sd * population.term(distribution))
        return {"mean": y.mean, "sd": y.sd}

The moments come from a closed form or from quadrature. If there is neither, the engine calls the function again on
large simulated populations. A moment that does not exist is NaN. On the log and root scales, moments are conditional
on the value being in the transformation's domain. With priors, parameters are arrays shaped (replicate,), so use
NumPy and not `math`.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, override

import numpy as np
from scipy import special

from mcstudy.kernels.compilation.jit import Array, FloatArray
from mcstudy.kernels.sampling.streams import BatchGenerator
from mcstudy.model.distributions import NORMAL, Distribution, NoClosedFormError
from mcstudy.model.scales import Scale

# Constants, weights and moments are annotated `Any`: they are numbers, or with priors arrays shaped (replicate,).
type Component = Term | TransformedOutcome | SimulatedValues

# The mean of the reference outcome is resolved like an estimand. The space keeps it distinct from real names.
REFERENCE_MEAN = " reference"
_BOUNDARY_TOLERANCE = 1e-12


class ConditionalTruth(NamedTuple):
    """A true value that depends on the sample, on any scale: `value` + `slope` × `offset`.

    An example is an effect at the sample mean of a covariate. The arguments of `offset` name latent arrays, and it
    returns an array shaped (replicate,). If `slope` is simulated the offset must be near 0, since only the MCSE of
    `value` is retained.
    """

    value: Any
    slope: Any
    offset: Callable[..., Array]

    def resolve_value(self) -> Any:
        """Return a function of the arrays that `offset` takes, or a value if the truth does not depend on them."""
        if not np.any(self.slope) or not np.isfinite(self.value).all():
            return np.where(np.isfinite(self.value), self.value, np.nan)[()]
        return functools.wraps(self.offset)(lambda **arrays: self.value + self.slope * self.offset(**arrays))


class Term:
    """A standardized random variable that is independent of all other terms."""

    def __init__(self, distribution: Distribution) -> None:
        self.distribution = distribution


class TransformedOutcome:
    """The outcome of the latent linear `model` on a nonlinear scale."""

    def __init__(self, model: LinearCombination) -> None:
        self.model = model


class SimulatedValues:
    """A random variable that is represented by a large sample of its `values`."""

    def __init__(self, values: Array) -> None:
        self.values = values


class LinearCombination:
    """A constant plus a weighted sum of components. It supports `+`, `-`, `*` and division by a number."""

    __array_ufunc__ = None  # so that array * combination calls __rmul__

    def __init__(self, population: Population, constant: Any, weights: dict[Any, Any]) -> None:
        self.population = population
        self.constant = constant
        # Drop a component whose weight cancels, or its undefined moments would make the sum's NaN.
        self.weights = {
            component: weight for component, weight in weights.items() if isinstance(weight, np.ndarray) or weight != 0
        }

    def __add__(self, other: Any) -> LinearCombination:
        if not isinstance(other, LinearCombination):
            return LinearCombination(self.population, self.constant + other, self.weights)
        sums = {component: self.weights.get(component, 0.0) + weight for component, weight in other.weights.items()}
        return LinearCombination(self.population, self.constant + other.constant, self.weights | sums)

    def __mul__(self, factor: Any) -> LinearCombination:
        population = self.population
        if isinstance(factor, LinearCombination):
            products = population.get_simulated_values(self) * population.get_simulated_values(factor)
            return population.wrap_simulated_values(products)
        weights = {component: weight * factor for component, weight in self.weights.items()}
        return LinearCombination(population, self.constant * factor, weights)

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Any) -> LinearCombination:
        return self + other * -1.0

    def __truediv__(self, divisor: Any) -> LinearCombination:
        return self * (1 / divisor)

    @property
    def has_priors(self) -> bool:
        """Whether the constant or a weight varies between replicates."""
        return any(np.ndim(coefficient) for coefficient in (self.constant, *self.weights.values()))

    @property
    def is_normal(self) -> bool:
        """Whether every component is a normal term."""
        return all(isinstance(component, Term) and component.distribution == NORMAL for component in self.weights)

    @property
    def mean(self) -> Any:
        """The population mean."""
        compute_mean = self.population.compute_mean
        return self.constant + sum(weight * compute_mean(component) for component, weight in self.weights.items())

    @property
    def variance(self) -> Any:
        """The population variance."""
        return np.abs(self.covariance(self))

    @property
    def sd(self) -> Any:
        """The population SD."""
        return np.sqrt(self.variance)

    def covariance(self, other: LinearCombination) -> Any:
        """Return the population covariance with `other`."""
        return sum(
            weight * other_weight * self.population.compute_covariance(component, other_component)
            for component, weight in self.weights.items()
            for other_component, other_weight in other.weights.items()
        )

    def correlation(self, other: LinearCombination) -> Any:
        """Return the population correlation with `other`."""
        return self.covariance(other) / (self.sd * other.sd)


class _Quadrature(NamedTuple):
    """Quadrature nodes for an outcome with one term."""

    points: FloatArray  # the term's standardized values
    values: FloatArray  # the transformed outcome at those points
    weights: FloatArray


class Population:
    """Moments on one scale, by closed form or quadrature. Methods raise `NoClosedFormError` if there is neither.

    Attributes:
        outcomes: The outcomes that have been marked. The first is the default reference for percent effects.
        references: By estimand, the variable whose mean its percents refer to. It matches `Estimand.reference`.
    """

    def __init__(self, scale: Scale) -> None:
        self.scale = scale
        self.is_linear = scale.is_linear
        self.outcomes: list[LinearCombination] = []
        self.references: dict[str, LinearCombination] = {}

    def term(self, shape: Distribution = NORMAL) -> LinearCombination:
        """Create an independent random term with the distribution `shape`, mean 0 and SD 1."""
        return LinearCombination(self, 0.0, {Term(shape): 1.0})

    def outcome(self, model: LinearCombination) -> LinearCombination:
        """Mark the latent `model` as an outcome, and return it on the analysis scale."""
        outcome = model if self.is_linear else LinearCombination(self, 0.0, {TransformedOutcome(model): 1.0})
        self.outcomes.append(outcome)
        return outcome

    def get_simulated_values(self, variable: LinearCombination) -> Array:
        """Return a large sample of `variable`, for a true value that is not a function of moments."""
        raise NoClosedFormError

    def create_sample_generator(self, row_count: int) -> BatchGenerator:
        """Return a generator for enough samples of `row_count` rows to represent the population, in place of terms."""
        raise NoClosedFormError

    def wrap_simulated_values(self, values: Array) -> LinearCombination:
        """Return the variable whose large sample is `values`, for a model that is not linear."""
        return LinearCombination(self, 0.0, {SimulatedValues(values): 1.0})

    def get_latent_model(self, outcome: LinearCombination) -> LinearCombination:
        """Return the latent model of `outcome`. Every scale preserves its order, although rounding adds ties."""
        return outcome if self.is_linear else next(iter(outcome.weights)).model

    def is_exchangeable(self, outcomes: list[LinearCombination]) -> bool:
        """Return whether the form of their models shows that `outcomes` are exchangeable."""
        models = [self.get_latent_model(outcome) for outcome in outcomes]
        if any(_get_distribution_key(model) != _get_distribution_key(models[0]) for model in models):
            return False
        # One transposition and one rotation generate every permutation.
        transposed = [*models[1::-1], *models[2:]]
        rotated = [*models[1:], models[0]]
        return _count_loadings(models) == _count_loadings(transposed) == _count_loadings(rotated)

    def compute_superiority(self, upper: LinearCombination, lower: LinearCombination) -> Any:
        """Compute P(`upper` > `lower`) + P(`upper` = `lower`) / 2 for two independent outcomes."""
        upper_model = self.get_latent_model(upper)
        lower_model = self.get_latent_model(lower)
        if _get_distribution_key(upper_model) == _get_distribution_key(lower_model):
            return 0.5
        if not self.scale.rounding:
            difference = upper_model - lower_model
            if difference.is_normal:
                return special.ndtr(difference.mean / difference.sd)
            if _has_single_term(upper_model) and _has_single_term(lower_model):
                return self._integrate_superiority(upper_model, lower_model)
        differences = self.get_simulated_values(upper) - self.get_simulated_values(lower)
        return (1 + np.nanmean(np.sign(differences))) / 2

    def _integrate_superiority(self, upper: LinearCombination, lower: LinearCombination) -> float:
        """Compute the probability of superiority by quadrature, for latent models with one term each."""
        ((upper_term, upper_weight),) = upper.weights.items()
        ((lower_term, lower_weight),) = lower.weights.items()
        points, weights = upper_term.distribution.compute_quadrature()
        thresholds = (upper.constant - lower.constant + upper_weight * points) / lower_weight
        mean_cdf = lower_term.distribution.compute_mid_cdf(thresholds) @ weights
        nonzero_superiority = mean_cdf if lower_weight > 0 else 1 - mean_cdf
        if self.scale.is_logarithmic:  # zeros have no log, so they are not in this population
            return nonzero_superiority
        upper_zero = upper_term.distribution.zero_probability
        lower_zero = lower_term.distribution.zero_probability
        return upper_zero * lower_zero / 2 + (1 - upper_zero) * (lower_zero + (1 - lower_zero) * nonzero_superiority)

    def compute_mean(self, component: Any) -> Any:
        """Compute the mean of a term or a transformed outcome."""
        if isinstance(component, Term):
            return 0.0 if self._has_moment(component, 1) else math.nan
        if rate := self.scale.rate:
            return np.exp(rate * component.model.constant + _sum_log_mgfs(rate, component.model))
        quadrature = self._compute_quadrature(component)
        return quadrature.values @ quadrature.weights if self._has_moment(component, 1) else math.nan

    def compute_covariance(self, first: Any, second: Any) -> Any:
        """Compute the covariance of two components, each a term or a transformed outcome."""
        if isinstance(first, Term):
            if not isinstance(second, Term):
                return self.compute_covariance(second, first)
            if first is not second:
                return 0.0
            return 1.0 if self._has_moment(first, 2) else math.nan
        if first.model.weights.keys().isdisjoint([second] if isinstance(second, Term) else second.model.weights):
            return 0.0
        if rate := self.scale.rate:
            return self._compute_exponential_covariance(rate, first, second)
        if not (first is second or isinstance(second, Term)):
            raise NoClosedFormError
        points, values, weights = self._compute_quadrature(first)
        if not self._has_moment(first, 2):
            return math.nan
        deviations = values - values @ weights
        return deviations * (deviations if first is second else points) @ weights

    def _compute_exponential_covariance(
        self, rate: float, outcome: TransformedOutcome, other: Term | TransformedOutcome
    ) -> Any:
        """Compute a covariance from log MGFs, on a scale where outcomes are exp(`rate` × latent value)."""
        if isinstance(other, Term):  # E[X exp(tX)] / E[exp(tX)] is the derivative of the log MGF
            t = rate * outcome.model.weights[other]
            increment = other.distribution.compute_log_mgf(t * 1.00001) - other.distribution.compute_log_mgf(
                t * 0.99999
            )
            return self.compute_mean(outcome) * increment / (2e-5 * t)
        log_ratio = (
            _sum_log_mgfs(rate, outcome.model + other.model)
            - _sum_log_mgfs(rate, outcome.model)
            - _sum_log_mgfs(rate, other.model)
        )
        return self.compute_mean(outcome) * self.compute_mean(other) * np.expm1(log_ratio)

    def _compute_quadrature(self, outcome: TransformedOutcome) -> _Quadrature:
        """Return the quadrature of an `outcome` with one term, conditional on the scale's domain."""
        if self.scale.rounding or not _has_single_term(outcome.model):
            raise NoClosedFormError
        ((term, weight),) = outcome.model.weights.items()
        boundary = -outcome.model.constant / weight  # the term's value at which the outcome is 0
        if weight > 0:
            points, weights = term.distribution.compute_quadrature(low=boundary - _BOUNDARY_TOLERANCE)
        else:
            points, weights = term.distribution.compute_quadrature(high=boundary + _BOUNDARY_TOLERANCE)
        raw = np.where(np.abs(points - boundary) <= _BOUNDARY_TOLERANCE, 0.0, weight * (points - boundary))
        values = self.scale.transform(raw)
        is_valid = np.isfinite(values)
        return _Quadrature(
            points=points[is_valid], values=values[is_valid], weights=weights[is_valid] / weights[is_valid].sum()
        )

    def _has_moment(self, component: Component, order: int) -> bool:
        """Return whether `component` has a finite moment of this `order`."""
        if isinstance(component, SimulatedValues):
            return True
        if isinstance(component, Term):
            return component.distribution.moment_limit > order
        weights = {term: weight for term, weight in component.model.weights.items() if isinstance(term, Term)}
        raw_order = order * self.scale.moment_order_factor
        if not self.scale.percent:
            return all(term.distribution.moment_limit > raw_order for term in weights)
        if self.scale.is_logarithmic:
            return all(term.distribution.moment_limit > order for term in weights)
        return all(
            np.isfinite(term.distribution.compute_log_mgf(0.01 * raw_order * weight))
            for term, weight in weights.items()
        )


class SimulatedPopulation(Population):
    """Moments of one large sample. None depends on which other moments are computed, or in what order.

    `create_generator(index)` returns the generator of the term with that index, in the order of creation.
    """

    def __init__(self, scale: Scale, create_generator: Callable[[int], BatchGenerator]) -> None:
        super().__init__(scale)
        self._create_generator = create_generator
        self._generators: dict[Term, BatchGenerator] = {}
        self._representatives: dict[Hashable, TransformedOutcome] = {}
        self._values: dict[Component, Array] = {}
        self._moments: dict[Hashable, float] = {}

    @override
    def term(self, shape: Distribution = NORMAL) -> LinearCombination:
        variable = super().term(shape)
        self._generators[next(iter(variable.weights))] = self._create_generator(len(self._generators))
        return variable

    @override
    def outcome(self, model: LinearCombination) -> LinearCombination:
        variable = super().outcome(model)
        if not self.is_linear:
            self._representatives.setdefault(_get_distribution_key(model), next(iter(variable.weights)))
        return variable

    @override
    def create_sample_generator(self, row_count: int) -> BatchGenerator:
        generator = self._create_generator(0)
        return BatchGenerator(generator.seeds()[:2].copy(), 0, math.ceil(generator.replicates / row_count))

    @override
    def get_simulated_values(self, variable: LinearCombination) -> Array:
        total = np.full(self._create_generator(0).replicates, float(variable.constant))
        for component, weight in variable.weights.items():
            total += weight * self._get_component_values(component)
        return total

    @override
    def compute_mean(self, component: Any) -> Any:
        if isinstance(component, Term):
            return super().compute_mean(component)
        component = self._get_representative(component)
        if component not in self._moments:
            exists = self._has_moment(component, 1)
            self._moments[component] = _compute_nanmean(self._get_component_values(component)) if exists else math.nan
        return self._moments[component]

    @override
    def compute_covariance(self, first: Any, second: Any) -> Any:
        if isinstance(first, Term) and isinstance(second, Term):
            return super().compute_covariance(first, second)
        if first is second:
            first = second = self._get_representative(first)
        key = frozenset((first, second))
        if key not in self._moments:
            x = self._get_component_values(first)
            y = self._get_component_values(second)
            if self._has_moment(first, 2) and self._has_moment(second, 2):
                self._moments[key] = _compute_nanmean((x - _compute_nanmean(x)) * (y - _compute_nanmean(y)))
            else:
                self._moments[key] = math.nan
        return self._moments[key]

    def _get_representative(self, component: Component) -> Component:
        """Return the first outcome that is distributed like `component`, so that a null effect is exactly null."""
        if isinstance(component, TransformedOutcome):
            return self._representatives[_get_distribution_key(component.model)]
        return component

    def _get_component_values(self, component: Component) -> Array:
        if isinstance(component, SimulatedValues):
            return component.values
        if component not in self._values:
            if isinstance(component, Term):
                self._values[component] = component.distribution.draw_standardized(self._generators[component], None)
            else:
                values = self.scale.transform(self.get_simulated_values(component.model))
                self._values[component] = np.where(np.isfinite(values), values, np.nan)
        return self._values[component]


def _compute_nanmean(values: Array) -> float:
    """Compute `np.nanmean(values)` without its copy if no value is NaN, and without its warning if all are."""
    mean = values.mean()
    if math.isnan(mean):
        values = values[~np.isnan(values)]
        return values.mean() if len(values) else math.nan
    return mean


def _get_component_key(component: Component) -> str:
    return component.distribution.identity if isinstance(component, Term) else repr(component)


def _get_distribution_key(model: LinearCombination) -> Hashable:
    """Return a key that two latent models share only if they have the same distribution."""
    if model.has_priors:
        return model
    loadings = sorted((_get_component_key(component), weight) for component, weight in model.weights.items())
    return model.constant, tuple(loadings)


def _count_loadings(models: list[LinearCombination]) -> Counter[Hashable]:
    """Count the components by distribution and weight in each of `models`. This fixes the joint distribution."""
    components = {component for model in models for component in model.weights}
    return Counter(
        (_get_component_key(component), *(model.weights.get(component, 0.0) for model in models))
        for component in components
    )


def _has_single_term(model: LinearCombination) -> bool:
    """Return whether `model` is a fixed constant plus a fixed multiple of one term."""
    return [type(component) for component in model.weights] == [Term] and not model.has_priors


def _sum_log_mgfs(t: float, model: LinearCombination) -> Any:
    """Compute the log MGF at `t` of `model` without its constant."""
    return sum(term.distribution.compute_log_mgf(t * weight) for term, weight in model.weights.items())

"""Pearson's and Spearman's correlations, and the partial correlation."""

from typing import Annotated, Any, NamedTuple

import numpy as np

from mcstudy.catalogue.shared.estimands import R
from mcstudy.catalogue.shared.linear_projection import compute_linear_projection
from mcstudy.catalogue.shared.rounding import round_negligible_to_zero
from mcstudy.errors import require
from mcstudy.estimators.linear import estimate_correlation
from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.kernels.ranking.ranks import midranks
from mcstudy.kernels.regression.least_squares import add_combination
from mcstudy.kernels.sampling.streams import BatchGenerator
from mcstudy.kernels.special.critical_values import t_critical
from mcstudy.model import tails
from mcstudy.model.design import design
from mcstudy.model.distributions import NORMAL, Distribution
from mcstudy.model.estimand import Estimand
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method
from mcstudy.model.parameters import Correlation, Location, OutcomeDistribution, ParameterSpec, Size, Spread
from mcstudy.model.population import LinearCombination, Population
from mcstudy.model.schema import Schema, Variable
from mcstudy.model.subjects import select_generator

PARTIAL_R = Estimand("partial_r", "unitless", 0.0)
RHO = Estimand("rho", "unitless", 0.0)


class _Loadings(NamedTuple):
    """The decomposition of standardized x and y into a part that the controls explain and a residual."""

    control: float
    residual: float
    partial_r: float  # the correlation of the two residuals


def _compute_loadings(r: float, controls: int, control_r: float) -> _Loadings:
    control = control_r if controls else 0.0
    partial_r = round_negligible_to_zero(r - control**2, r) / (1 - control**2)
    return _Loadings(control=control, residual=np.sqrt(1 - control**2), partial_r=partial_r)


def _validate_parameters(n: int, r: float, controls: int, control_r: float) -> None:
    require(controls or not control_r, f"control_r = {control_r:g} requires controls to be at least 1, got 0.")
    min_r = 2 * control_r**2 - 1
    require(r > min_r, f"r must be above {min_r:g} when control_r = {control_r:g}, got {r:g}.")
    require(n >= controls + 3, f"n must be at least {controls + 3} when controls = {controls}, got {n}.")


def _compute_true_rho(population: Population, x: LinearCombination, y: LinearCombination) -> Any:
    """Compute the correlation of the population midranks, which no scale changes."""
    latent_x, latent_y = map(population.get_latent_model, (x, y))
    if not any(np.any(weight * latent_y.weights.get(term, 0.0)) for term, weight in latent_x.weights.items()):
        return 0.0  # they share no term, so they are independent
    if latent_x.is_normal and latent_y.is_normal and not population.scale.rounding:
        return 6 / np.pi * np.arcsin(round_negligible_to_zero(latent_x.correlation(latent_y), 1.0) / 2)
    values = np.column_stack([population.get_simulated_values(x), population.get_simulated_values(y)])
    return np.asarray(np.corrcoef(midranks(values[~np.isnan(values).any(axis=1)]).T))[0, 1]


def _compute_truths(
    population: Population,
    r: float,
    mean: float,
    sd: float,
    controls: int,
    control_r: float,
    distribution: Distribution,
) -> dict[str, Any]:
    loadings = _compute_loadings(r, controls, control_r)
    z = population.term()
    x_residual = population.term(distribution)
    y_residual = loadings.partial_r * x_residual + np.sqrt(1 - loadings.partial_r**2) * population.term(distribution)
    y = population.outcome(mean + sd * (loadings.control * z + loadings.residual * y_residual))
    x = population.outcome(mean + sd * (loadings.control * z + loadings.residual * x_residual))

    def compute_partial_r() -> float:
        adjusted_x = compute_linear_projection(x, z).residual
        adjusted_y = compute_linear_projection(y, z).residual
        return round_negligible_to_zero(adjusted_x.correlation(adjusted_y), 1.0)

    truths: dict[str, Any] = {"r": lambda: round_negligible_to_zero(x.correlation(y), 1.0)}
    truths["rho"] = lambda: _compute_true_rho(population, x, y)
    if controls:
        truths["partial_r"] = compute_partial_r
    return truths


@design(
    batch=True,
    deferred=True,
    truth=_compute_truths,
    outcome=("y", "x"),
    pool_ranks=False,
    check=_validate_parameters,
    schema=Schema(Variable("x"), Variable("y"), Variable("z"), size_parameters=("n",)),
    estimands=[R, PARTIAL_R, RHO],
)
def correlation(
    rng: BatchGenerator,
    n: Size = 30,
    r: Correlation = 0.3,
    mean: Location = 400.0,
    sd: Spread = 50.0,
    controls: Annotated[int, ParameterSpec(is_integer=True, at_least=0, at_most=500)] = 0,
    control_r: Annotated[float, ParameterSpec(at_least=0, below=1)] = 0.0,
    distribution: OutcomeDistribution = NORMAL,
) -> dict[str, FloatArray]:
    """Two correlated measures (arrays x, y), and optional normal control variables (z). A scale transforms x and y.

    n: the number of pairs
    r: the correlation of x and y
    mean: the mean of both x and y
    sd: the SD of both x and y
    controls: the number of variables that the method partial controls for
    control_r: their multiple correlation with each of x and y; the partial r is (r - control_r²) / (1 - control_r²)
    """
    loadings = _compute_loadings(r, controls, control_r)
    residual_sd = sd * loadings.residual
    rng = select_generator(rng, n, 2 + controls, distribution)
    x = distribution.draw(rng, mean, residual_sd, n)
    y = distribution.draw(rng, mean, residual_sd * np.sqrt(1 - loadings.partial_r**2), n)
    y = add_combination(y, [x], loadings.partial_r, mean)
    if not controls:
        return {"x": x, "y": y}
    z = rng.normal(size=(n, controls))
    control_slope = sd * loadings.control / np.sqrt(controls)
    return {"x": add_combination(x, [z], control_slope), "y": add_combination(y, [z], control_slope), "z": z}


@method(batch=True, deferred=True, estimands=[R], designs=["correlation"])
def fisher_z(x: FloatArray, y: FloatArray, null_value: float, alternative: str) -> dict[str, Estimate]:
    """Pearson's r, with Fisher's z interval. A null value of 0 is tested by the exact t, and any other by z."""
    return {"r": estimate_correlation(x, y, null_value, alternative)}


@method(batch=True, deferred=True, estimands=[PARTIAL_R], designs=["correlation"], usual=False)
def partial(x: FloatArray, y: FloatArray, z: FloatArray, null_value: float, alternative: str) -> dict[str, Estimate]:
    """The partial correlation of x and y given z. The interval and test are fisher_z's, with n - controls pairs."""
    return {"partial_r": estimate_correlation(x, y, null_value, alternative, [z])}


@method(batch=True, estimands=[RHO], designs=["correlation"], usual=False, for_data=True)
def spearman(x: FloatArray, y: FloatArray, null_value: float, alternative: str) -> dict[str, Estimate]:
    """Spearman's rho, the correlation of midranks, with Bonett and Wright's (2000) interval.

    A null value of 0 is tested by t on n - 2 df, as in SciPy and SPSS, where R's test is exact. Any other is tested by
    inverting the interval.
    """
    result = estimate_correlation(midranks(x), midranks(y), 0.0, alternative)
    if len(x) <= 3:  # z has no finite variance
        return {"rho": estimate_correlation(midranks(x), midranks(y), null_value, alternative)}
    rho = result.estimate
    z = np.arctanh(rho)
    z_se = np.sqrt((1 + rho * rho / 2) / (len(x) - 3))

    def compute_interval(level: float) -> tuple[FloatArray, FloatArray]:
        half_width = t_critical(level) * z_se
        return np.tanh(z - half_width), np.tanh(z + half_width)

    p = tails.normal((z - np.arctanh(null_value)) / z_se, alternative) if np.any(null_value) else result.p
    return {"rho": Estimate(rho, limits=compute_interval, p=p, failed=result.failed)}

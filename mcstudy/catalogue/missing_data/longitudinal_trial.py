"""A two-arm trial with several visits and dropout: the design and its true values."""

from typing import Annotated, Any, Literal

import numpy as np

from mcstudy.catalogue.shared import correlated_terms
from mcstudy.catalogue.shared.list_parameters import Effects, require_length
from mcstudy.kernels.compilation.jit import Array, BoolArray, FloatArray
from mcstudy.kernels.sampling.streams import BatchGenerator, check_size
from mcstudy.kernels.special.elementary import exp
from mcstudy.kernels.statistics.moments import mean as compute_mean
from mcstudy.model.design import design
from mcstudy.model.distributions import NORMAL, Distribution
from mcstudy.model.estimand import Estimand
from mcstudy.model.parameters import (
    Correlation,
    Location,
    OutcomeDistribution,
    ParameterSpec,
    Size,
    Spread,
    same_as,
)
from mcstudy.model.population import Population
from mcstudy.model.schema import Schema, Variable

_MAX_VISITS = 50
_MIXING_BUILDERS = {
    "ar1": correlated_terms.build_autoregressive_weights,
    "exchangeable": correlated_terms.build_exchangeable_weights,
}

DropoutProbability = Annotated[float, ParameterSpec(at_least=0, below=1)]


def _compute_final_control_mean(y1: FloatArray) -> FloatArray:
    return compute_mean(y1[:, -1])


EFFECT = Estimand("effect", "effect", 0.0, reference=_compute_final_control_mean)


def _list_effects(effect: Effects, visits: int) -> tuple[Any, ...]:
    return effect if isinstance(effect, tuple) else tuple(effect * (visit / visits) for visit in range(1, visits + 1))


def _validate_parameters(
    n: int, n2: int, visits: int, baseline: bool, effect: Effects, correlation: float, structure: str
) -> None:
    require_length("effect", effect, visits, "visit")
    if structure == "exchangeable":
        correlated_terms.validate_exchangeable_correlation(visits + baseline, correlation, "exchangeable measurements")
    check_size((n + n2) * (visits + baseline))


def _compute_truths(
    population: Population,
    visits: int,
    baseline: bool,
    mean: float,
    sd: float,
    effect: Effects,
    correlation: float,
    structure: str,
    distribution: Distribution,
) -> dict[str, Any]:
    mixing = _MIXING_BUILDERS[structure](visits + baseline, correlation)
    untreated = mean + sd * correlated_terms.build_marginal_terms(population, distribution, mixing)[-1]
    control = population.outcome(untreated)
    treated = population.outcome(untreated + _list_effects(effect, visits)[-1])
    population.references["effect"] = control
    return {"effect": lambda: (treated - control).mean}


def _find_missing(
    uniforms: FloatArray, y: FloatArray, mean: float, sd: float, dropout: float, slopes: tuple[float, float]
) -> BoolArray:
    """Return which of `y` (subject, measurement, replicate) are lost, given `uniforms` for all but the first."""
    odds: Any = dropout / (1 - dropout)
    for slope, values in zip(slopes, (y[:, :-1], y[:, 1:]), strict=True):
        if np.any(slope):
            odds = odds * exp((values - mean) * (slope / sd))
    is_missing = np.zeros(y.shape, bool)
    is_missing[:, 1:] = uniforms < odds * (1 - uniforms)
    for index in range(2, y.shape[1]):
        is_missing[:, index] |= is_missing[:, index - 1]
    return is_missing


@design(
    batch=True,
    truth=_compute_truths,
    outcome=("y1", "y2", "baseline1", "baseline2"),
    check=_validate_parameters,
    schema=Schema(
        Variable("baseline", ("baseline1", "baseline2")),
        Variable("y", ("y1", "y2"), column_count_parameter="visits"),
        size_parameters=("n", "n2"),
    ),
    estimands=[EFFECT],
)
def longitudinal_trial(
    rng: BatchGenerator,
    n: Size = 20,
    n2: Size = same_as("n"),
    visits: Annotated[int, ParameterSpec(is_integer=True, at_least=1, at_most=_MAX_VISITS)] = 4,
    baseline: bool = True,
    mean: Location = 400.0,
    sd: Spread = 50.0,
    effect: Effects = 0.0,
    correlation: Correlation = 0.6,
    structure: Literal["ar1", "exchangeable"] = "ar1",
    dropout: DropoutProbability = 0.0,
    dropout2: DropoutProbability = same_as("dropout"),
    dropout_slope: float = 0.0,
    dropout_slope_current: float = 0.0,
    distribution: OutcomeDistribution = NORMAL,
) -> dict[str, Array]:
    """A control and a treated group, measured at several visits, with dropout (arrays baseline1, y1, baseline2, y2).

    The arrays y1 and y2 are shaped subject × visit, and are masked after dropout. The effect is the difference at the
    last visit if no subject dropped out.

    n: the size of the control group
    n2: the size of the treated group
    visits: the number of visits after the baseline
    baseline: whether subjects are also measured before treatment
    mean: the mean without treatment, at every visit
    sd: the SD between subjects, at every visit
    effect: the treatment's effect at the last visit, which it reaches linearly; or a list, one for each visit
    correlation: between two adjacent measurements
    structure: "ar1" for that correlation's power of the lag, or "exchangeable" for that correlation at every lag
    dropout: the probability that a control subject at `mean` drops out before each measurement but the first
    dropout2: the same for the treated group
    dropout_slope: the log odds of dropout for each `sd` by which the previous value exceeds `mean` (missing at random)
    dropout_slope_current: the same for the value that would be lost (missing not at random)
    """
    count = visits + baseline
    mixing = _MIXING_BUILDERS[structure](count, correlation)
    treated_means = [mean] * baseline + [mean + visit_effect for visit_effect in _list_effects(effect, visits)]
    arrays: dict[str, Array] = {}
    for group, size, means, probability in ((1, n, [mean] * count, dropout), (2, n2, treated_means, dropout2)):
        y = correlated_terms.draw_correlated(rng, distribution, size, means, [sd] * count, mixing)
        if baseline:
            arrays[f"baseline{group}"] = y[:, 0]
        arrays[f"y{group}"] = y[:, -visits:]
        if count > 1 and np.any(probability):
            uniforms = rng.random((size, count - 1))
            is_missing = _find_missing(uniforms, y, mean, sd, probability, (dropout_slope, dropout_slope_current))
            arrays[f"y{group}"] = np.ma.MaskedArray(y[:, -visits:], is_missing[:, -visits:])
        else:
            rng.seeds()  # so that cells with common random numbers use the same streams
    return arrays

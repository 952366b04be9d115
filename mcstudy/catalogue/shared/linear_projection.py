"""The linear projection: what least squares estimates in a population, even if the true relation is not linear."""

import math
from typing import NamedTuple

from mcstudy.catalogue.shared.rounding import round_negligible_to_zero
from mcstudy.model.population import LinearCombination, SimulatedPopulation


class LinearProjection(NamedTuple):
    """The population slopes of an outcome on some predictors, and the outcome minus slopes × predictors."""

    slopes: list[float]
    residual: LinearCombination

    @property
    def intercept(self) -> float:
        """The projection's value with every predictor at 0."""
        return self.residual.mean

    @property
    def residual_sd(self) -> float:
        """The SD of the outcome about the projection."""
        return self.residual.sd


def _select_complete_cases(*variables: LinearCombination) -> tuple[LinearCombination, ...]:
    """Restrict simulated `variables` to the same cases, so their moments are consistent even in a near-perfect fit."""
    population = variables[0].population
    if not isinstance(population, SimulatedPopulation):
        return variables
    columns = [population.get_simulated_values(variable) for variable in variables]
    nan_where_incomplete = 0.0 * sum(columns)
    nan_if_no_variance = [1.0 if math.isfinite(variable.variance) else math.nan for variable in variables]
    return tuple(
        population.wrap_simulated_values(column + nan_where_incomplete) * factor
        for column, factor in zip(columns, nan_if_no_variance, strict=True)
    )


def _project_recursively(y: LinearCombination, predictors: list[LinearCombination]) -> LinearProjection:
    """Find the last slope by the Frisch-Waugh-Lovell theorem, and then project the remainder on the others."""
    if not predictors:
        return LinearProjection(slopes=[], residual=y)
    *others, last = predictors
    orthogonal_part = _project_recursively(last, others).residual
    slope = y.covariance(orthogonal_part) / orthogonal_part.variance
    slope = round_negligible_to_zero(slope, y.sd / orthogonal_part.sd)
    remainder = _project_recursively(y - last * slope, others)
    return LinearProjection(slopes=[*remainder.slopes, slope], residual=remainder.residual)


def compute_linear_projection(y: LinearCombination, *predictors: LinearCombination) -> LinearProjection:
    """Compute the linear function of a few `predictors` that minimises the mean squared error of `y`."""
    y, *complete_predictors = _select_complete_cases(y, *predictors)
    return _project_recursively(y, complete_predictors)

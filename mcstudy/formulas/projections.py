"""The least-squares projection of a transformed outcome on the generating terms, in the population."""

import functools
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from mcstudy.formulas.columns import ModelColumns
from mcstudy.formulas.layout import count_rows
from mcstudy.formulas.model import FormulaModel
from mcstudy.formulas.population_rows import PopulationRows, build_population_rows
from mcstudy.formulas.probes import Probe, draw_probe, get_layout_key
from mcstudy.formulas.references import list_zeroed_coefficients
from mcstudy.formulas.sampling import Values, add_fixed_effects, compute_offset, draw_outcome, draw_predictors
from mcstudy.model.distributions import Distribution
from mcstudy.model.population import Population
from mcstudy.model.scales import Scale


def _has_mean(scale: Scale, distribution: Distribution, sd: float) -> bool:
    """Return whether an outcome whose residuals have `distribution` and `sd` has a mean on `scale`."""
    if scale.percent and not scale.is_logarithmic:
        return bool(np.isfinite(distribution.compute_log_mgf(0.01 * scale.moment_order_factor * sd)))
    return distribution.moment_limit > (1 if scale.percent else scale.moment_order_factor)


def project_simulated_outcome(
    model: FormulaModel, columns: ModelColumns, values: Values, population: Population
) -> dict[str, float]:
    """Return the least-squares coefficients of the transformed outcome on `columns`, in a large sample."""
    row_count = count_rows(model, values)
    rng = population.create_sample_generator(row_count)
    arrays = draw_predictors(model, values, rng)
    latent = draw_outcome(model, values, arrays, rng)
    outcome = population.scale.transform(latent)
    if (offset := compute_offset(model.formula, arrays, row_count)) is not None:
        outcome = outcome - offset
    matrix = Probe(arrays, row_count, rng.replicates).build_matrix(columns.fixed.values())
    is_valid = np.isfinite(outcome).ravel()
    if is_valid.all() and values["distribution"].moment_limit > 2 and not values["distribution"].may_be_zero:
        # The noise has mean 0 given the predictors, so as a control variate it removes most of the Monte Carlo error.
        fitted = np.zeros(latent.shape)
        add_fixed_effects(fitted, model.formula, columns, arrays, values)
        matrix = np.column_stack([matrix, (latent - fitted).ravel()])
    coefficients = np.linalg.lstsq(matrix[is_valid], outcome.ravel()[is_valid])[0]
    has_mean = is_valid.any() and _has_mean(population.scale, values["distribution"], values["sd"])
    return dict(zip(columns.fixed, coefficients if has_mean else coefficients * math.nan, strict=False))


class MeanProjection:
    """The least-squares projection of the outcome on a scale where each row's mean is known. It is lazy."""

    def __init__(self, model: FormulaModel, columns: ModelColumns, values: Values) -> None:
        self._model = model
        self._columns = columns
        self._values = values

    @staticmethod
    def is_available(values: Values) -> bool:
        """Return whether the scale of `values["population"]` is linear or exponential in the latent outcome."""
        scale = values["population"].scale
        return bool(scale.is_linear or scale.rate) and not values["distribution"].may_be_zero

    @functools.cached_property
    def _rows(self) -> PopulationRows:
        return build_population_rows(self._model, self._columns, self._values)

    @functools.cached_property
    def _means(self) -> Any:
        rows = self._rows
        if not (rate := self._values["population"].scale.rate):
            return rows.linear_predictor
        residual_term = np.reshape(self._values["distribution"].compute_log_mgf(rate * self._values["sd"]), (-1, 1))
        return np.exp(rate * rows.linear_predictor + rate**2 * rows.random_variance / 2 + residual_term)

    @functools.cached_property
    def coefficients(self) -> dict[str, Any]:
        """The coefficients, by name."""
        rows = self._rows
        return rows.name_coefficients(self._columns, np.matvec(np.linalg.pinv(rows.matrix), self._means - rows.offset))

    def compute_reference_mean(self, coefficient_names: Collection[str]) -> Any:
        """Return the mean that percents of an effect with these coefficients refer to."""
        columns = self._columns
        probe = draw_probe(self._model, get_layout_key(self._model, self._values))
        terms = [columns.fixed[name].term for name in coefficient_names]
        column_means = dict(zip(columns.fixed, self._rows.matrix.mean(axis=1).T, strict=True))
        zeroed_names = list_zeroed_coefficients(self._model, columns, terms, probe.arrays)
        means = self._means.mean(axis=1) - sum(self.coefficients[name] * column_means[name] for name in zeroed_names)
        return means if self._rows.has_priors else means[0]


class _ReferenceMean(NamedTuple):
    """An entry of `Population.references`."""

    projection: MeanProjection
    coefficient_names: Collection[str]

    @property
    def mean(self) -> Any:
        """The population mean."""
        return self.projection.compute_reference_mean(self.coefficient_names)


def declare_references(model: FormulaModel, columns: ModelColumns, values: Values, prefix: str = "") -> None:
    """Give the population the reference mean of each effect, so that a null value in percent converts exactly."""
    if model.family == "gaussian" and MeanProjection.is_available(values):
        projection = MeanProjection(model, columns, values)
        effects = {name: [name] for name in columns.fixed if name not in columns.location_names} | model.contrasts
        for name, coefficient_names in effects.items():
            values["population"].references[prefix + name] = _ReferenceMean(projection, coefficient_names)

"""The rows of a population, with the mean and the variance of their linear predictor, for true values."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mcstudy.formulas.columns import ModelColumns
from mcstudy.formulas.layout import build_shared_arrays, count_rows
from mcstudy.formulas.model import FormulaModel
from mcstudy.formulas.probes import Probe
from mcstudy.formulas.sampling import Values, add_fixed_effects, compute_offset, draw_predictors
from mcstudy.kernels.compilation.jit import Array, FloatArray

_ZERO_TOLERANCE = 1e-11


class PopulationRows(NamedTuple):
    """Arrays shaped (population, row). There is one population, or with priors one for each replicate."""

    matrix: FloatArray  # with a last axis of coefficients
    offset: FloatArray
    linear_predictor: FloatArray  # with the offset, and without the random effects
    random_variance: FloatArray
    has_priors: bool

    def name_coefficients(self, columns: ModelColumns, coefficients: FloatArray) -> dict[str, Any]:
        """Return `coefficients` (population, coefficient) by name, with rounding error about 0 removed."""
        contributions = np.abs(coefficients) * np.abs(self.matrix).max(axis=1)
        is_zero = contributions < _ZERO_TOLERANCE * np.maximum(
            contributions.max(axis=1, keepdims=True, initial=0), 1e-3
        )
        rounded = np.where(is_zero, 0.0, coefficients)
        return dict(zip(columns.fixed, rounded.T if self.has_priors else rounded[0], strict=True))


def _compute_random_variance(columns: ModelColumns, arrays: Mapping[str, Array], values: Values, row_count: int) -> Any:
    """Return the variance of the sum of the random effects in each row."""
    variance = np.zeros((row_count, 1))
    for block in columns.random_blocks:
        pairs = zip(block.sd_names, block.columns, strict=True)
        loadings = [values[name] * column.evaluate(arrays, row_count) for name, column in pairs]
        variance = variance + sum(map(np.square, loadings))
        for name, _, first, second in block.correlations:
            variance = variance + 2 * values.get(name, 0.0) * loadings[first] * loadings[second]
    return np.maximum(variance, 0.0)


def build_population_rows(model: FormulaModel, columns: ModelColumns, values: Values) -> PopulationRows:
    """Return the layout's rows. If a predictor is drawn, they are those of a large sample of replicates."""
    row_count = count_rows(model, values)
    prior_count = max((len(value) for value in values.values() if isinstance(value, np.ndarray)), default=0)
    if model.has_drawn_predictors:
        rng = values["population"].create_sample_generator(row_count)
        probe = Probe(draw_predictors(model, values, rng), row_count, rng.replicates)
    else:
        probe = Probe(build_shared_arrays(model, values), row_count, prior_count or 1)
    linear_predictor = np.zeros((row_count, probe.replicate_count))
    add_fixed_effects(linear_predictor, model.formula, columns, probe.arrays, values)
    offset = compute_offset(model.formula, probe.arrays, row_count)

    def arrange_rows(array: Any) -> FloatArray:
        return np.broadcast_to(array, linear_predictor.shape).reshape(-1, prior_count or 1).T

    matrix = probe.build_matrix(columns.fixed.values())
    return PopulationRows(
        matrix=matrix.reshape(len(matrix) // (prior_count or 1), prior_count or 1, -1).swapaxes(0, 1),
        offset=arrange_rows(0.0 if offset is None else offset),
        linear_predictor=arrange_rows(linear_predictor),
        random_variance=arrange_rows(_compute_random_variance(columns, probe.arrays, values, row_count)),
        has_priors=bool(prior_count),
    )

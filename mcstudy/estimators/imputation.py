"""Multiple imputation of a set of arrays, and Rubin's rules."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from mcstudy.errors import InputError
from mcstudy.kernels.compilation.jit import Array, BoolArray, FloatArray, as_readonly_float_array
from mcstudy.kernels.regression import chained_equations
from mcstudy.kernels.sampling.continuous import WordArray
from mcstudy.model.estimate import Estimate

MAX_VARIABLES = 200

_IMPUTERS = {
    "normal": chained_equations.NORMAL,
    "pmm": chained_equations.PMM,
    "stochastic": chained_equations.STOCHASTIC,
    "regression": chained_equations.REGRESSION,
}
_FAILURE_REASONS = {
    chained_equations.TOO_FEW_VALUES: "a variable has too few observed values for its imputation model",
    chained_equations.EXACT_FIT: "other variables determine an incomplete one exactly; omit them from `variables`",
    chained_equations.NOT_FINITE: "a variable of the imputation model has an unmasked value that is NaN or infinite",
}


class ImputationSettings(NamedTuple):
    """The options of `multiple_imputation`, and what the design declares about its arrays."""

    imputation_count: int
    imputer: str
    iteration_count: int
    discrete_names: Collection[str] = ()  # imputed by matching, so that each imputed value is a possible one
    nominal_names: Collection[str] = ()  # as predictors, these are replaced by indicators


def repeat_replicates(values: Array, count: int) -> Array:
    """Repeat each replicate of `values` `count` times. An array that all replicates share is not copied."""
    if values.strides[-1]:
        return np.repeat(values, count, axis=-1)
    return np.broadcast_to(values[..., :1], (*values.shape[:-1], values.shape[-1] * count))


def _encode_columns(values: Array, is_nominal: bool) -> Array:
    """Return `values` as (replicate, column, row). Collinear and constant indicators are dropped by the kernel."""
    columns = np.ma.getdata(values).reshape(len(values), -1, values.shape[-1]).T
    if not is_nominal:
        return columns
    levels = np.unique(columns if columns.strides[0] else columns[:1])
    if len(levels) > MAX_VARIABLES:
        raise InputError(f"A predictor has {len(levels):,} categories; the limit for imputation is {MAX_VARIABLES}.")
    return np.concatenate([columns == level for level in levels], axis=1)


def impute_arrays(
    arrays: Mapping[str, Array], settings: ImputationSettings, seeds: WordArray
) -> tuple[dict[str, Array], dict[str, BoolArray]]:
    """Impute each of the masked `arrays`, shaped (row, ..., replicate), from all the others.

    Returns:
        The arrays that were incomplete, with consecutive columns for each replicate's imputations, and the masks of
        the failed replicates by reason.
    """
    incomplete_names = [name for name, values in arrays.items() if np.ma.is_masked(values)]
    if not incomplete_names:
        return {}, {}
    row_count, replicate_count = len(arrays[incomplete_names[0]]), len(seeds)
    columns = [np.ones((replicate_count, 1, row_count))]
    observed: list[Array] = [columns[0]]
    imputers, output_indices, bounds = [0], [0], [0]
    for name, values in arrays.items():
        is_text = values.dtype.kind not in "biuf"
        is_incomplete = name in incomplete_names
        if is_text and is_incomplete:
            raise InputError(f"The array '{name}' has missing text. To impute it, code its categories as integers.")
        columns.append(_encode_columns(values, not is_incomplete and (is_text or name in settings.nominal_names)))
        column_count = columns[-1].shape[1]
        is_discrete = name in settings.discrete_names or values.dtype.kind != "f"
        imputers += [chained_equations.PMM if is_discrete else _IMPUTERS[settings.imputer]] * column_count
        output_indices += range(bounds[-1], bounds[-1] + column_count)
        if is_incomplete:
            bounds.append(bounds[-1] + column_count)
        is_observed = _encode_columns(~np.ma.getmaskarray(values), False) if is_incomplete else np.True_
        observed.append(np.broadcast_to(is_observed, columns[-1].shape))
    if len(imputers) - 1 > MAX_VARIABLES:
        raise InputError(f"The imputation model has {len(imputers) - 1:,} variables; the limit is {MAX_VARIABLES}.")
    # Each observed value is repeated. Where imputation fails, the placeholder 0 is analysed and the result discarded.
    filled = [np.ma.filled(arrays[name], 0).reshape(row_count, -1, replicate_count) for name in incomplete_names]
    stacked = np.ascontiguousarray(np.concatenate(filled, axis=1).swapaxes(0, 1), float)
    out = np.repeat(stacked[..., None], settings.imputation_count, axis=-1)
    failures = chained_equations.impute_replicates(
        as_readonly_float_array(np.concatenate(columns, axis=1)),
        np.ascontiguousarray(np.concatenate(observed, axis=1), float),
        np.array(imputers),
        settings.iteration_count,
        seeds,
        np.array(output_indices),
        out,
    )
    completed = {}
    for name, part in zip(incomplete_names, np.split(out, bounds[1:-1]), strict=True):
        values = part.reshape(len(part), row_count, -1).swapaxes(0, 1)
        completed[name] = values.reshape(*arrays[name].shape[:-1], -1).astype(arrays[name].dtype, copy=False)
    return completed, {reason: failures == code for code, reason in _FAILURE_REASONS.items()}


@np.errstate(divide="ignore", invalid="ignore")
def pool_estimates(estimates: FloatArray, se: FloatArray, complete_df: FloatArray | float) -> Estimate:
    """Pool (replicate, imputation) `estimates` and their `se` by Rubin's rules, with Barnard and Rubin's (1999) df.

    `complete_df` may be infinite. A single imputation is analysed as if its values had been observed.
    """
    count = estimates.shape[1]
    if count == 1:
        return Estimate(estimates[:, 0], se[:, 0], complete_df)
    deviations = estimates - estimates[:, :1]  # exactly 0 if nothing was imputed
    between = (1 + 1 / count) * deviations.var(axis=1, ddof=1)
    total = np.square(se).mean(axis=1) + between
    missing_fraction = np.where(total > 0, between / total, 0.0)
    observed_df = complete_df * (1 - missing_fraction) * (1 - 2 / (complete_df + 3))
    df = 1 / (missing_fraction**2 / (count - 1) + np.where(np.isinf(complete_df), 0.0, 1 / observed_df))
    return Estimate(estimates[:, 0] + deviations.mean(axis=1), np.sqrt(total), df, missing_variance=missing_fraction)

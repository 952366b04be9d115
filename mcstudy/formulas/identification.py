"""Reject a fitted formula that no sample of a layout can identify, or that exceeds a size limit."""

from collections.abc import Mapping, Sequence

import numpy as np

from mcstudy.errors import InputError
from mcstudy.estimators.regression_models import RandomTerm
from mcstudy.formulas.columns import Column, ModelColumns, RandomBlock, compute_group_codes
from mcstudy.formulas.probes import Probe
from mcstudy.kernels.compilation.jit import Array, FloatArray, IntArray

_RANK_TOLERANCE = 1e-7  # that of R's lm
_MAX_LISTED_NAMES = 8


def _validate_rank(matrix: FloatArray, names: Sequence[str]) -> None:
    """Name the first column of `matrix` that is not finite, or that is a combination of the earlier columns."""
    for name, is_finite in zip(names, np.isfinite(matrix).all(axis=0), strict=True):
        if not is_finite:
            raise InputError(f"the column of {name} is NaN or infinite in some rows.")
    factor = np.linalg.qr(matrix, mode="r")
    norms = np.linalg.norm(factor, axis=0)
    for index, name in enumerate(names):
        if not norms[index]:
            raise InputError(f"the layout cannot identify {name}, because its column is 0 in every row.")
        if index >= len(factor) or abs(factor[index, index]) <= _RANK_TOLERANCE * norms[index]:
            weights = np.linalg.solve(factor[:index, :index], factor[:index, index]) * norms[:index] / norms[index]
            others = [other for other, weight in zip(names, weights, strict=False) if abs(weight) > 1e-6]
            raise InputError(
                f"the layout cannot identify {name}, because its column is a combination of those of "
                f"{', '.join(others[:_MAX_LISTED_NAMES])}{' and others' * (len(others) > _MAX_LISTED_NAMES)}."
            )


def _is_absorbed(column: FloatArray, groups: IntArray, fixed: FloatArray) -> bool:
    """Return whether the columns of `fixed` (row, coefficient) span `column` (row,) within every level of `groups`."""
    if len(np.unique(groups[column != 0])) > fixed.shape[1]:
        return False
    # If they span one combination of the levels with irrational weights, they span each.
    combination = column * np.cos(np.sqrt(2.0) * (groups + 1.0) ** 1.5)
    residuals = combination - fixed @ np.linalg.lstsq(fixed, combination)[0]
    return bool(np.linalg.norm(residuals) <= _RANK_TOLERANCE * np.linalg.norm(combination))


def _validate_block(block: RandomBlock, term: RandomTerm, probe: Probe, fixed: FloatArray, family: str) -> None:
    group = ":".join(block.group)
    level_count = int(term.groups.max()) + 1
    if level_count < 2:
        raise InputError(f"the layout cannot identify {block.sd_names[0]}, because {group} has only one level.")
    if family == "gaussian" and level_count * len(block.columns) >= probe.row_count:
        raise InputError(
            f"the layout cannot separate {', '.join(block.sd_names)} from sd: {group} has "
            f"{level_count * len(block.columns):,} random effects, and there are {probe.row_count:,} rows."
        )
    matrix = probe.build_matrix(block.columns)
    _validate_rank(matrix, block.sd_names)
    groups = np.repeat(term.groups, probe.replicate_count)
    for name, column in zip(block.sd_names, matrix.T, strict=True):
        if _is_absorbed(column, groups, fixed):
            raise InputError(f"the layout cannot identify {name}, because the fixed effects fit each level of {group}.")


def _validate_covariances(blocks: Sequence[RandomBlock], terms: Sequence[RandomTerm], probe: Probe) -> None:
    """Reject a variance or covariance whose contribution to the covariance of the rows is a combination of others'.

    The contribution of the columns a and b is a b' + b a' within each level. Its product with one generic vector
    stands for the matrix.
    """
    vector = np.cos(np.sqrt(3.0) * np.arange(1.0, probe.row_count * probe.replicate_count + 1) ** 1.5)
    products: dict[str, FloatArray] = {}
    for block, term in zip(blocks, terms, strict=True):
        groups = (term.groups[:, None] * probe.replicate_count + np.arange(probe.replicate_count)).ravel()
        columns = probe.build_matrix(block.columns).T
        # Centred slopes span the same covariances, and a large mean then costs no precision.
        if not block.columns[0].parts:
            columns[1:] -= columns[1:].mean(axis=1, keepdims=True)
        sums = [np.bincount(groups, column * vector)[groups] for column in columns]
        products |= {name: columns[index] * sums[index] for index, name in enumerate(block.sd_names)}
        for name, _, first, second in block.correlations:
            products[name] = columns[first] * sums[second] + columns[second] * sums[first]
    try:
        _validate_rank(np.transpose(list(products.values())), list(products))
    except InputError as error:
        reason = str(error).replace("its column is a combination of those of", "it is confounded with")
        raise InputError(
            f"{reason} A random slope needs a variable that varies within its groups, and groupings must differ."
        ) from None


def build_random_terms(columns: ModelColumns, arrays: Mapping[str, Array], row_count: int) -> list[RandomTerm]:
    """Return the groups and the columns of each random block, for a sample's `arrays`."""
    groups = dict.fromkeys(block.group for block in columns.random_blocks)
    codes = {group: compute_group_codes(group, arrays, row_count) for group in groups}
    return [
        RandomTerm(codes[block.group], [column.evaluate(arrays, row_count) for column in block.columns])
        for block in columns.random_blocks
    ]


def validate_identification(columns: ModelColumns, family: str, probe: Probe) -> None:
    """Raise `InputError`, naming the parameter, if the predictors in `probe` cannot identify `columns`."""
    named_columns = ({"the thresholds": Column(())} if family == "ordinal" else {}) | columns.fixed
    if probe.row_count <= len(named_columns) - (family != "gaussian"):
        raise InputError(f"the layout has too few rows ({probe.row_count:,}) for {len(named_columns)} coefficients.")
    terms = build_random_terms(columns, probe.arrays, probe.row_count)
    fixed = probe.build_matrix(named_columns.values())
    _validate_rank(fixed, list(named_columns))
    for block, term in zip(columns.random_blocks, terms, strict=True):
        _validate_block(block, term, probe, fixed, family)
    if len(columns.sd_names) > 1:
        _validate_covariances(columns.random_blocks, terms, probe)

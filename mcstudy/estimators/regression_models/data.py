"""The input of a regression fit."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mcstudy.kernels.compilation.jit import Array, BoolArray, FloatArray, IntArray


class RandomTerm(NamedTuple):
    """Correlated random effects of `columns`, independent between the levels of `groups`."""

    groups: IntArray  # (row,) labels, shared by all replicates
    columns: Sequence[FloatArray]  # a column of ones gives an intercept


class RegressionData(NamedTuple):
    """A block of samples. A column is shaped (row, replicate), or (row, 1) or (row,) if all replicates share it."""

    y: FloatArray  # (row, replicate): successes for the binomial family, and codes from 0 for the ordinal
    columns: Sequence[FloatArray]  # the fixed effects, with the intercept except in the ordinal family
    random_terms: Sequence[RandomTerm] = ()
    offset: FloatArray | None = None  # a column
    observed: BoolArray | None = None  # a column; values in the other rows are ignored
    trials: FloatArray | None = None  # a column, for the binomial family; 1 by default


def map_columns(data: RegressionData, convert: Callable[[Array], Array]) -> RegressionData:
    """Apply `convert` to the outcome and to every column of `data`."""
    optional: dict[str, Any] = {name: getattr(data, name) for name in ("offset", "observed", "trials")}
    return RegressionData(
        y=convert(data.y),
        columns=[convert(column) for column in data.columns],
        random_terms=[RandomTerm(groups, list(map(convert, columns))) for groups, columns in data.random_terms],
        **{name: None if column is None else convert(column) for name, column in optional.items()},
    )


def select_rows(data: RegressionData, rows: IntArray) -> RegressionData:
    """Return `data` with the rows `rows`, in that order."""
    selected = map_columns(data, lambda column: column[rows])
    return selected._replace(random_terms=[term._replace(groups=term.groups[rows]) for term in selected.random_terms])


def select_replicates(data: RegressionData, replicates: slice | IntArray) -> RegressionData:
    """Return the replicates `replicates` of normalised `data`."""
    return map_columns(data, lambda column: column[:, replicates] if column.shape[1] > 1 else column)


def sort_by_cluster(data: RegressionData, clusters: IntArray) -> tuple[RegressionData, IntArray]:
    """Return `data` with each cluster's rows adjacent, and the bounds (cluster + 1,) of those rows."""
    if (clusters[1:] < clusters[:-1]).any():
        rows = np.argsort(clusters, kind="stable")
        data, clusters = select_rows(data, rows), clusters[rows]
    return data, np.flatnonzero(np.concatenate([[True], clusters[1:] != clusters[:-1], [True]]))


def normalize_data(data: RegressionData) -> RegressionData:
    """Return `data` with two-dimensional float columns, and with no mask if every row is observed.

    Raises:
        ValueError: The shapes do not match. Kernels check no index.
    """
    if np.ndim(data.y) != 2 or not np.size(data.y):
        raise ValueError(f"y must be shaped (row, replicate) with at least one of each, got {np.shape(data.y)}")
    row_count, replicate_count = data.y.shape

    def convert_column(column: Array) -> Array:
        if np.shape(column) not in ((row_count,), (row_count, 1), (row_count, replicate_count)):
            raise ValueError(f"a column shaped {np.shape(column)} does not match y shaped {data.y.shape}")
        values = np.asarray(column, np.float64).reshape(row_count, -1)
        return values[:, :1] if values.strides[1] == 0 else values

    terms = [RandomTerm(np.asarray(groups), columns) for groups, columns in data.random_terms]
    for groups, columns in terms:
        if groups.shape != (row_count,) or not len(columns):
            raise ValueError(f"a random term needs groups shaped {(row_count,)} and a column, got {groups.shape}")
    observed = None if data.observed is None or np.all(data.observed) else np.asarray(data.observed, bool)
    converted = map_columns(data._replace(random_terms=terms, observed=observed), convert_column)
    return converted._replace(y=np.ascontiguousarray(data.y, np.float64))


def count_observed(data: RegressionData) -> FloatArray:
    """Return the number of observed rows (replicate,) of normalised `data`."""
    counts = len(data.y) if data.observed is None else data.observed.sum(axis=0)
    return np.zeros(data.y.shape[1]) + counts


def sum_observed(data: RegressionData, values: Array) -> FloatArray:
    """Sum `values` (row, replicate) over the observed rows of normalised `data`."""
    return (values if data.observed is None else np.where(data.observed, values, 0)).sum(axis=0)

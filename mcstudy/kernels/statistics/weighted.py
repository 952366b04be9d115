"""Moments of weighted and of incomplete samples, for a whole block in one call."""

import functools
from typing import Any, Self, override

import numpy as np

from mcstudy.kernels.compilation.jit import Array, BoolArray, FloatArray, as_readonly_float_array, kernel
from mcstudy.kernels.regression import least_squares
from mcstudy.kernels.statistics import moments
from mcstudy.kernels.statistics.deferred import DeferredArray
from mcstudy.kernels.statistics.sharing import share_within_block


class Mask:
    """Which values of an array are observed.

    Attributes:
        observed: True for those values. It has the array's shape, or (row, replicate) if it applies to whole rows.
    """

    def __init__(self, observed: BoolArray) -> None:
        self.observed = observed

    @functools.cached_property
    def complete_rows(self) -> BoolArray:
        """Whether every value of a row is observed, (row, replicate)."""
        observed = self.observed
        return observed if observed.ndim == 2 else np.asarray(observed.all(axis=tuple(range(1, observed.ndim - 1))))

    @functools.cached_property
    def counts(self) -> FloatArray:
        """The number of complete rows, (replicate,)."""
        return as_readonly_float_array(self.complete_rows.sum(axis=0, dtype=np.int32))

    def broadcast_to(self, shape: tuple[int, ...]) -> BoolArray:
        """Return `observed` with the array's `shape`."""
        return np.broadcast_to(
            np.expand_dims(self.observed, tuple(range(1, 1 + len(shape) - self.observed.ndim))), shape
        )


class PrefixMask(Mask):
    """The mask of `row_count` rows, of which the first `counts[r]` are observed in replicate r."""

    def __init__(self, row_count: int, counts: FloatArray) -> None:
        self.row_count = row_count
        self.counts = as_readonly_float_array(counts)

    @functools.cached_property
    def observed(self) -> BoolArray:  # type: ignore[override]
        """Built on demand, because sufficient statistics need only `counts`."""
        return np.arange(self.row_count, dtype=np.int32)[:, None] < self.counts.astype(np.int32)


class PaddedArray(DeferredArray):
    """The complete rows of each replicate, in a rectangular array whose other rows hold their mean.

    The means and centred cross-products of `values`, and of any affine function of them, are those of the complete
    rows. Their number is `counts`, so `len` and conversion to a NumPy array raise `TypeError`.
    """

    def __init__(self, values: Any, counts: FloatArray) -> None:
        self.values = values
        self.counts = counts
        self.shape = values.shape

    @override
    def _compute_observations(self) -> FloatArray:
        raise TypeError("a PaddedArray has a different number of observations in each replicate")

    @override
    def __len__(self) -> int:
        raise TypeError("a PaddedArray has no single length; use count_observations")

    @override
    def __getitem__(self, key: Any) -> Any:
        if type(key) is not tuple or not isinstance(key[0], slice) or key[0] != slice(None):
            raise TypeError(f"only the columns of a PaddedArray can be indexed, got {key!r}")
        return self.with_values(self.values[key])

    def with_values(self, values: Any) -> Self:
        """Return the array of the same rows that has the padded `values`."""
        return type(self)(values, self.counts)

    def mean(self, axis: int) -> Self:
        """Average over the columns, which are `axis` 1."""
        if axis != 1 or self.ndim < 3:
            raise TypeError(f"only the columns of a PaddedArray can be averaged, got {axis=} for shape {self.shape}")
        return self.with_values(self.values.mean(axis=1))

    def take(self, indices: Array, axis: int) -> Self:
        """Select the replicates at `indices`, which are `axis` -1."""
        return type(self)(self.values.take(indices, axis=axis), self.counts[indices])


def count_observations(y: Any) -> Any:
    """Return the length of `y`: an integer, or for a `PaddedArray` a (replicate,) array."""
    return y.counts if type(y) is PaddedArray else len(y)


def get_padded_values(y: Any) -> Any:
    """Return the rectangular values of a `PaddedArray`, and any other `y` unchanged."""
    return y.values if type(y) is PaddedArray else y


@kernel
def _compute_weighted_means(values: FloatArray, weights: Array) -> FloatArray:
    """Compute the (column, replicate) means of (row, column, replicate) `values`. Rows of weight 0 may be NaN."""
    row_count, column_count, replicate_count = values.shape
    # Sums about the first weighted value are accurate for any mean, and exact for constant data.
    origins = np.zeros((column_count, replicate_count))
    sums = np.zeros((column_count, replicate_count))
    totals = np.zeros(replicate_count)
    for i in range(row_count):
        weight = weights[i]
        for j in range(column_count):
            row, origin, total = values[i, j], origins[j], sums[j]
            for r in range(replicate_count):
                value, previous = row[r], origin[r]
                centre = value if totals[r] == 0.0 else previous
                product = weight[r] * (value - centre)
                origin[r] = centre
                total[r] += product if weight[r] != 0 else 0.0
        for r in range(replicate_count):
            totals[r] += weight[r]
    for j in range(column_count):
        for r in range(replicate_count):
            origins[j, r] += sums[j, r] / totals[r]
    return origins


@kernel
def _fill_rows(values: FloatArray, observed: Array, fill: FloatArray) -> FloatArray:
    row_count, column_count, replicate_count = values.shape
    filled = np.empty(values.shape)
    for i in range(row_count):
        is_observed = observed[i]
        for j in range(column_count):
            row, target, replacement = values[i, j], filled[i, j], fill[j]
            for r in range(replicate_count):
                value, other = row[r], replacement[r]
                target[r] = value if is_observed[r] != 0 else other
    return filled


def _as_columns(values: Array) -> FloatArray:
    column_count = int(np.prod(values.shape[1:-1]))
    return as_readonly_float_array(values).reshape(len(values), column_count, values.shape[-1])


def pad_rows(values: Array, observed: BoolArray) -> FloatArray:
    """Fill the rows of `values` (row, ..., replicate) that are not `observed` (row, replicate) with the mean."""
    columns = _as_columns(values)
    flags = np.ascontiguousarray(np.broadcast_to(observed, columns.shape[::2]), bool).view(np.uint8)
    flags.setflags(write=False)
    return _fill_rows(columns, flags, _compute_weighted_means(columns, flags)).reshape(values.shape)


def _centre_columns(columns: FloatArray, weights: Array) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the weighted means, the deviations from them times √weight, and the sum of the `weights`."""
    if np.ndim(weights) != 2 or np.shape(weights) not in (columns.shape[::2], (len(columns), 1)):
        raise ValueError(
            f"weights must have shape {columns.shape[::2]} or {(len(columns), 1)}, got {np.shape(weights)}"
        )
    weights = as_readonly_float_array(np.broadcast_to(weights, columns.shape[::2]))
    if (weights < 0).any():
        raise ValueError(f"weights must not be negative, got {weights.min():g}")
    means = _compute_weighted_means(columns, weights)
    deviations = np.where(weights[:, None] != 0, (columns - means) * np.sqrt(weights)[:, None], 0.0)
    return means, deviations, weights.sum(axis=0)


@share_within_block
def _compute_padded_moments(y: PaddedArray) -> tuple[FloatArray, FloatArray]:
    means, variances = moments.mean_variance(y.values)
    return means, variances * ((len(y.values) - 1) / (y.counts - 1))


def mean_variance(y: Any, weights: Array | None = None) -> tuple[FloatArray, FloatArray]:
    """Compute the mean and the n - 1 variance along the first axis of (observation, ..., replicate) `y`.

    `weights` (observation, replicate) are frequencies, so n is their sum. A value of weight 0, or a masked one, is
    ignored even if it is NaN.
    """
    if type(y) is PaddedArray:
        return _compute_padded_moments(y)
    if isinstance(y, np.ma.MaskedArray):  # each column has its own mask, so columns are treated as replicates
        is_observed = ~np.ma.getmaskarray(y)
        frequencies = is_observed * (1 if weights is None else np.expand_dims(weights, tuple(range(1, y.ndim - 1))))
        means, variances = mean_variance(y.data.reshape(len(y), -1), frequencies.reshape(len(y), -1))
        return means.reshape(y.shape[1:]), variances.reshape(y.shape[1:])
    if weights is None:
        return moments.mean_variance(y)
    means, deviations, totals = _centre_columns(_as_columns(y), weights)
    variances = np.einsum("ijr,ijr->jr", deviations, deviations) / np.where(totals > 1, totals - 1, np.nan)
    return means.reshape(y.shape[1:]), variances.reshape(y.shape[1:])


def mean(y: Any, weights: Array | None = None) -> FloatArray:
    """Compute the mean along the first axis of (observation, ..., replicate) `y`, as `mean_variance` does."""
    return mean_variance(y, weights)[0]


def cross_products(*variables: Any, weights: Array | None = None) -> tuple[FloatArray, FloatArray]:
    """Compute the means (p, replicate) and centred sums of cross-products (p, p, replicate) of p variables.

    Each of `variables` has shape (observation, replicate) or (observation, column, replicate), and `weights` has the
    first. An observation of weight 0, or with a masked value, is ignored even if it has NaN.
    """
    for variable in variables:
        if isinstance(variable, np.ma.MaskedArray):
            weights = Mask(~np.ma.getmaskarray(variable)).complete_rows * (1 if weights is None else weights)
    if weights is None:
        return least_squares.cross_products(*map(get_padded_values, variables))
    columns = as_readonly_float_array(np.concatenate([_as_columns(variable) for variable in variables], axis=1))
    means, deviations, _ = _centre_columns(columns, weights)
    offsets, products = least_squares.cross_products(deviations)
    return means, products + len(columns) * offsets[:, None] * offsets

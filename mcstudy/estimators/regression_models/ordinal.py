"""Cumulative logit models (McCullagh 1980, Journal of the Royal Statistical Society B 42, 109-142)."""

import functools

import numpy as np

from mcstudy.estimators.regression_models import failures as reasons
from mcstudy.estimators.regression_models.data import RegressionData, sum_observed
from mcstudy.estimators.regression_models.failures import Failures
from mcstudy.estimators.regression_models.glm import tile_response
from mcstudy.estimators.regression_models.inference import RegressionFit
from mcstudy.estimators.regression_models.matrices import invert_triangular
from mcstudy.kernels.compilation.jit import FloatArray, IntArray
from mcstudy.kernels.mixed_models.columns import compute_basis
from mcstudy.kernels.mixed_models.fixed_effects import accumulate_ordinal
from mcstudy.kernels.mixed_models.lanes import pack_tiles, unpack_tiles
from mcstudy.kernels.mixed_models.newton import maximize_likelihood
from mcstudy.kernels.mixed_models.projected_newton import CONVERGED, DIVERGED

MAX_CATEGORIES = 64


def _count_categories(data: RegressionData, failures: Failures) -> tuple[IntArray, IntArray]:
    """Return the codes (row, replicate), which are 0 where not valid, and their counts (category, replicate)."""
    replicate_count = data.y.shape[1]
    is_valid = (data.y >= 0) & (data.y < MAX_CATEGORIES) & (data.y == np.floor(data.y))
    failures.add(reasons.INVALID_CATEGORY, sum_observed(data, ~is_valid) > 0)
    if data.observed is not None:
        is_valid &= data.observed > 0
    codes = np.where(is_valid, data.y, 0).astype(np.int64)
    category_count = max(int(codes.max()) + 1, 2)
    cells = codes * replicate_count + np.arange(replicate_count)
    counts = np.bincount(cells[is_valid], minlength=category_count * replicate_count)
    return codes, counts.reshape(category_count, replicate_count)


def _pack_occupied(values: FloatArray, counts: IntArray) -> FloatArray:
    """Move the `values` (category, replicate) of the occupied categories to the front."""
    return np.take_along_axis(values, np.argsort(counts == 0, axis=0, kind="stable"), axis=0)


def fit_ordinal_model(data: RegressionData) -> RegressionFit:
    """Fit normalised `data`. An empty category has no threshold, as in ordinal::clm, and the covariance is observed."""
    row_count, replicate_count = data.y.shape
    size = len(data.columns)
    failures = Failures(replicate_count)
    codes, counts = _count_categories(data, failures)
    ranks = np.maximum(np.cumsum(counts > 0, axis=0) - 1, 0)
    threshold_counts = ranks[-1]
    failures.add(reasons.ONE_CATEGORY, threshold_counts == 0)
    response = tile_response(data, np.take_along_axis(ranks.astype(float), codes, axis=0), None, failures)
    # The thresholds stand for the intercept, so the basis is orthogonal to a column of ones.
    basis = compute_basis([np.ones((row_count, 1)), *data.columns], [0] * (size + 1), data.observed, data.y.shape)
    factor = unpack_tiles(basis.factors, replicate_count)
    failures.check_factor(factor)

    unit = row_count**-0.5  # gives the thresholds the scale of the orthonormal columns' coefficients
    cumulative = _pack_occupied(np.cumsum(counts, axis=0) / counts.sum(axis=0), counts)[:-1]
    mean_offset = 0.0 if data.offset is None else sum_observed(data, data.offset) / counts.sum(axis=0)
    is_used = np.arange(len(cumulative))[:, None] < threshold_counts
    start = np.where(is_used, np.log(cumulative / (1 - cumulative)) + mean_offset, 0.0) / unit
    design = np.ascontiguousarray(basis.values[:, 1:])
    maximum = maximize_likelihood(
        functools.partial(accumulate_ordinal, design, response, pack_tiles(threshold_counts), unit),
        pack_tiles(np.vstack([np.zeros((size, replicate_count)), start])),
        pack_tiles(failures.mask) > 0,
        row_count,
    )
    point, covariance, deviance, status = (unpack_tiles(tiles, replicate_count) for tiles in maximum)
    failures.add(reasons.SEPARATED, status == DIVERGED)
    failures.add(reasons.NOT_CONVERGED, status != CONVERGED)

    inverse = invert_triangular(factor)
    thresholds = point[size:] * unit - np.einsum("jr,jr->r", inverse[0, 1:], point[:size])
    has_threshold = (counts[:-1] > 0) & (ranks[:-1] < threshold_counts)
    return RegressionFit(
        family="ordinal",
        failed=failures.reasons,
        singular=np.zeros(replicate_count, bool),
        transform=inverse[1:, 1:],
        basis_coefficients=point[:size],
        basis_covariance=covariance[:size, :size],
        partial_deviance=deviance,
        thresholds=np.where(has_threshold, np.take_along_axis(thresholds, ranks[:-1], axis=0), np.nan),
    )

"""Linear mixed models by REML or maximum likelihood."""

import numpy as np

from mcstudy.estimators.regression_models.assembly import compute_cross_products
from mcstudy.estimators.regression_models.data import RegressionData, count_observed
from mcstudy.estimators.regression_models.failures import NOT_IDENTIFIED, TOO_FEW_ROWS, Failures
from mcstudy.estimators.regression_models.inference import DfMethod, RegressionFit
from mcstudy.estimators.regression_models.linear import list_gaussian_columns
from mcstudy.estimators.regression_models.matrices import invert_triangular
from mcstudy.estimators.regression_models.random_structure import (
    SINGULAR_EIGENVALUE,
    RandomStructure,
    get_structure,
    has_shared_columns,
)
from mcstudy.estimators.regression_models.small_sample import Satterthwaite, adjust_kenward_roger
from mcstudy.kernels.compilation.jit import BoolArray, FloatArray, IntArray
from mcstudy.kernels.mixed_models.columns import build_column_table
from mcstudy.kernels.mixed_models.lanes import allocate_tiles, count_tiles, pack_tiles, unpack_tiles
from mcstudy.kernels.mixed_models.linear_mixed import evaluate_deviance
from mcstudy.kernels.mixed_models.projected_newton import CONVERGED, Minimum, list_block_indices, minimize_deviance
from mcstudy.kernels.mixed_models.random_slope import MAX_TRAILING_COUNT, evaluate_random_slope_deviance

# A few large levels can favour a variance near 0 while the small ones favour a large one.
_MULTIMODAL_SIZE_RATIO = 8
_GRID_STEP = 0.4  # in log(1 + parameter)


class _Deviance:
    """The profiled deviance of each replicate, as a function of the relative covariance parameters.

    The parameters are scaled so that an average level's Z'Z is the identity.
    """

    def __init__(self, data: RegressionData, is_restricted: bool) -> None:
        has_shared_products = data.observed is None and has_shared_columns(data.random_terms)
        fixed_columns = list_gaussian_columns(data)
        self.structure = structure = get_structure(data.random_terms, len(fixed_columns), has_shared_products)
        random_columns, first_columns = structure.order_columns(data.random_terms)
        first_columns += [len(random_columns)] * len(fixed_columns)
        row_count, self.replicate_count = data.y.shape
        tile_count = count_tiles(self.replicate_count)
        table = build_column_table(random_columns + fixed_columns, data.observed)
        self._products, factor_tiles = compute_cross_products(
            table, first_columns, structure, has_shared_products, row_count, tile_count
        )
        self.factors = unpack_tiles(factor_tiles, self.replicate_count)
        self.df = count_observed(data) - (len(data.columns) if is_restricted else 0)
        self._df_tiles = pack_tiles(self.df)
        self._is_restricted = is_restricted
        point_count = len(structure.locations) + 1
        self.swept_tiles = allocate_tiles(tile_count, point_count, len(fixed_columns), len(fixed_columns), fill=np.nan)

    def _evaluate(self, df_tiles: FloatArray, tiles: IntArray, point_count: int, *arrays: FloatArray) -> None:
        pattern, locations, units = self.structure.pattern, self.structure.locations, self.structure.level_counts
        arguments = (units, self._products, df_tiles, self._is_restricted, tiles, point_count, *arrays)
        if self.structure.term_widths == [2] and pattern.trailing_count <= MAX_TRAILING_COUNT:
            evaluate_random_slope_deviance(tuple(range(pattern.trailing_count)), *arguments)
        else:
            evaluate_deviance(pattern, locations, *arguments)

    def __call__(self, tiles: IntArray, point_count: int, points: FloatArray, results: FloatArray) -> None:
        """Evaluate as `minimize_deviance` requires, and keep the swept cross-products of the last points."""
        self._evaluate(self._df_tiles, tiles, point_count, points, results, self.swept_tiles)

    def evaluate_point(self, parameters: FloatArray, has_residual_term: bool) -> tuple[FloatArray, FloatArray]:
        """Return the gradient with the value appended, and the swept cross-products, at `parameters`.

        Without the residual term, the gradient is that of the log determinants alone.
        """
        tile_count, point_count, size, _, _ = self.swept_tiles.shape
        points = pack_tiles(np.broadcast_to(parameters, (1, len(parameters), self.replicate_count)))
        results = allocate_tiles(tile_count, 1, point_count)
        swept = allocate_tiles(tile_count, 1, size, size)
        self._evaluate(self._df_tiles * has_residual_term, np.arange(tile_count), 1, points, results, swept)
        return unpack_tiles(results[:, 0], self.replicate_count), unpack_tiles(swept[:, 0], self.replicate_count)


def _estimate_moments(deviance: _Deviance, structure: RandomStructure) -> tuple[FloatArray, FloatArray]:
    """Equate each term's quadratic form to its expectation, with the weights of relative covariance I.

    In a balanced design these are the analysis-of-variance estimates.

    Returns:
        The parameters and their approximate information in local coordinates, both (parameter, replicate).
    """
    rows, columns, widths = list_block_indices(structure.term_widths).T
    identity = (rows == columns).astype(float)[:, None]
    gradient = 2 * deviance.evaluate_point(identity, True)[0][:-1]
    traces = 2 * deviance.evaluate_point(identity, False)[0][:-1] * identity
    first_parameters = np.flatnonzero(columns == 0)
    term_indices = np.cumsum(columns == 0) - 1
    term_df = np.maximum(np.add.reduceat(traces, first_parameters)[term_indices] / widths[:, None], 0.1)
    within_df = deviance.df - traces.sum(axis=0)
    residual_ratio = np.where(within_df > 1, 1 + (gradient * identity).sum(axis=0) / within_df, 1.0)
    return 2 * (identity - gradient / term_df) / np.maximum(residual_ratio, 1e-3) - identity, term_df


def _scan_term(deviance: _Deviance, parameters: FloatArray, term: int) -> tuple[FloatArray, BoolArray]:
    """Replace the covariance of `term` in `parameters` by a grid of multiples of the identity.

    Returns:
        The parameters at the grid's local minimum that is farthest from `parameters`, and where that is another one.
    """
    rows, columns, _ = list_block_indices(deviance.structure.term_widths).T
    is_replaced = (np.cumsum(columns == 0) == term + 1)[:, None]
    identity = (rows == columns)[:, None]
    levels = np.arange(0, np.log(20 * deviance.structure.size_ratio), _GRID_STEP)
    points = (np.where(is_replaced, np.expm1(level) * identity, parameters) for level in levels)
    values = np.array([deviance.evaluate_point(point, True)[0][-1] for point in points])
    is_falling = np.diff(values, axis=0, prepend=np.inf, append=np.inf) < 0
    fitted_level = np.log1p(np.abs(parameters).mean(axis=0, where=is_replaced & identity))
    distances = np.abs(levels[:, None] - np.minimum(fitted_level, levels[-1])) * (is_falling[:-1] & ~is_falling[1:])
    start = np.where(is_replaced, np.expm1(levels[distances.argmax(axis=0)]) * identity, parameters)
    return start, distances.max(axis=0) > _GRID_STEP


def _find_minimum(deviance: _Deviance, is_excluded: BoolArray, row_count: int) -> Minimum:
    """Minimise `deviance` from the moment estimates, and again from any other minimum that a grid shows."""
    structure = deviance.structure
    moments, curvatures = _estimate_moments(deviance, structure)

    def minimize_from(start: FloatArray, is_skipped: BoolArray) -> Minimum:
        arrays = pack_tiles(start), pack_tiles(curvatures)
        return minimize_deviance(deviance, *arrays, structure.term_widths, pack_tiles(is_skipped) > 0, row_count)

    minimum = minimize_from(moments, is_excluded)
    for term in range(len(structure.term_widths) if structure.size_ratio >= _MULTIMODAL_SIZE_RATIO else 0):
        start, has_other = _scan_term(deviance, unpack_tiles(minimum.point, deviance.replicate_count), term)
        swept = deviance.swept_tiles.copy()
        other = minimize_from(start, is_excluded | ~has_other)
        is_better = (other.status == CONVERGED) & (other.value < minimum.value - 1e-6)
        minimum = Minimum(*(_select_lanes(is_better, *arrays) for arrays in zip(other, minimum, strict=True)))
        deviance.swept_tiles[:] = _select_lanes(is_better, deviance.swept_tiles, swept)
    return minimum


def _select_lanes(mask: BoolArray, if_true: FloatArray, if_false: FloatArray) -> FloatArray:
    """Choose between arrays (tile, ..., lane) by `mask` (tile, lane)."""
    return np.where(np.expand_dims(mask, tuple(range(1, if_true.ndim - 1))), if_true, if_false)


def _build_satterthwaite(deviance: _Deviance, minimum: Minimum) -> Satterthwaite:
    swept = deviance.swept_tiles
    covariances = swept[:, :, :-1, :-1] * swept[:, :, -1:, -1:]
    slopes = (covariances[:, 1:] - covariances[:, :1]) / minimum.difference_step[:, None, None, None]
    count = deviance.replicate_count
    return Satterthwaite(
        covariance=unpack_tiles(covariances[:, 0], count),
        slopes=unpack_tiles(slopes, count),
        inverse_hessian=unpack_tiles(minimum.inverse_hessian, count),
        residual_df=deviance.df,
    )


def fit_linear_mixed_model(data: RegressionData, inference: str) -> RegressionFit:
    """Fit normalised `data` by REML, or by maximum likelihood if `inference` is "likelihood_ratio"."""
    is_restricted = inference != "likelihood_ratio"
    size = len(data.columns)
    row_count, count = data.y.shape
    deviance = _Deviance(data, is_restricted)
    structure = deviance.structure
    factor = deviance.factors[-size - 1 :, -size - 1 :]
    failures = Failures(count)
    failures.add(TOO_FEW_ROWS, count_observed(data) <= size)
    failures.check_factor(factor, has_outcome=True)
    structure.check_factors(deviance.factors, failures)

    minimum = _find_minimum(deviance, failures.mask, row_count)
    failures.check_minimum(unpack_tiles(minimum.status, count))

    parameters = unpack_tiles(minimum.point, count)
    swept = unpack_tiles(deviance.swept_tiles[:, 0], count)
    scale = factor[size, size]  # the norm of the least-squares residuals, which the kernels divide by
    variance = swept[size, size] * scale**2 / deviance.df
    covariance = swept[:size, :size]
    df_method: DfMethod | None = None
    if inference == "satterthwaite":
        df_method = _build_satterthwaite(deviance, minimum)
    elif inference == "kenward_roger":
        frame = unpack_tiles(minimum.frame, count)
        df_method, covariance = adjust_kenward_roger(deviance.evaluate_point, parameters, frame, deviance.df)
        failures.add(NOT_IDENTIFIED, np.isnan(covariance).any(axis=(0, 1)))
    criterion = unpack_tiles(minimum.value, count) + deviance.df * (1 + np.log(2 * np.pi * scale**2 / deviance.df))
    if is_restricted:
        criterion += 2 * np.log(factor[range(size), range(size)]).sum(axis=0)
    absolute_parameters = parameters * structure.level_counts[:, None] * variance
    return RegressionFit(
        family="gaussian",
        failed=failures.reasons,
        singular=unpack_tiles(minimum.smallest_eigenvalue, count) < SINGULAR_EIGENVALUE,
        transform=invert_triangular(factor[:size, :size]),
        basis_coefficients=factor[:size, size] + swept[:size, size] * scale,
        basis_covariance=covariance * variance,
        df_method=df_method,
        partial_deviance=criterion,
        is_restricted=is_restricted,
        residual_sd=np.sqrt(variance),
        random_covariances=structure.build_covariances(absolute_parameters, deviance.factors),
    )

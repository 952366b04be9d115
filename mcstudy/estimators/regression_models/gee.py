"""Marginal models by generalised estimating equations."""

import numpy as np

from mcstudy.estimators.regression_models import failures as reasons
from mcstudy.estimators.regression_models.data import RegressionData, sort_by_cluster
from mcstudy.estimators.regression_models.failures import Failures
from mcstudy.estimators.regression_models.glm import FAMILY_CODES, GlmProblem, tile_response
from mcstudy.estimators.regression_models.inference import RegressionFit
from mcstudy.estimators.regression_models.linear import list_gaussian_columns
from mcstudy.estimators.regression_models.matrices import invert_triangular, subtract_rounding_error
from mcstudy.kernels.compilation.jit import FloatArray, IntArray
from mcstudy.kernels.mixed_models import estimating_equations as equations
from mcstudy.kernels.mixed_models.columns import compute_basis
from mcstudy.kernels.mixed_models.families import OUTCOME
from mcstudy.kernels.mixed_models.lanes import allocate_tiles, pack_tiles, unpack_tiles


def fit_marginal_model(
    data: RegressionData, clusters: IntArray, family: str, is_exchangeable: bool, is_corrected: bool
) -> RegressionFit:
    """Fit normalised `data`, from the solution under independence."""
    data, cluster_starts = sort_by_cluster(data, clusters)
    row_count, count = data.y.shape
    size = len(data.columns)
    origin: FloatArray | float = 0.0
    scale: FloatArray | float = 1.0
    if family == "gaussian":
        # The kernel fits the least-squares residuals, scaled to unit mean square.
        failures = Failures(count)
        basis = compute_basis(list_gaussian_columns(data), [0] * (size + 1), data.observed, data.y.shape)
        factor = unpack_tiles(basis.factors, count)
        failures.check_factor(factor, has_outcome=True)
        origin, scale = factor[:size, size], factor[size, size] / np.sqrt(row_count)
        design = np.ascontiguousarray(basis.values[:, :size])
        response = tile_response(data._replace(offset=None), data.y, None, failures)
        response[:, OUTCOME] = basis.values[:, size] * np.sqrt(row_count)
        start = np.zeros((size, count))
        model_variance = np.ones(count)
    else:
        problem = GlmProblem(data, family)
        independence = problem.fit_fixed_effects()
        start = problem.unpack(independence.point)
        model_variance = np.einsum("iir->r", problem.unpack(independence.covariance))
        failures, factor, design, response = problem.failures, problem.factor, problem.design.values, problem.response
    points = pack_tiles(np.where(failures.mask, np.nan, start))
    covariances = allocate_tiles(len(points), size, size)
    diagnostic_tiles = allocate_tiles(len(points), 5)
    options = (cluster_starts, is_exchangeable, is_corrected)
    equations.solve_equations(FAMILY_CODES[family], design, response, *options, points, covariances, diagnostic_tiles)
    diagnostics = unpack_tiles(diagnostic_tiles, count)
    failures.add(reasons.TOO_FEW_CLUSTERS, diagnostics[equations.CLUSTER_COUNT] < 2)
    failures.add(reasons.INVALID_CORRELATION, diagnostics[equations.SMALLEST_EIGENVALUE] < 1e-8)
    failures.add(reasons.NOT_CONVERGED, ~(diagnostics[equations.STEP_LENGTH] <= equations.TOLERANCE))
    failures.add(reasons.INFLUENTIAL_CLUSTER, ~(diagnostics[equations.SMALLEST_PIVOT] > 1e-9))
    return RegressionFit(
        family=family,
        failed=failures.reasons,
        singular=np.zeros(count, bool),
        transform=invert_triangular(factor[:size, :size]),
        basis_coefficients=origin + unpack_tiles(points, count) * scale,
        basis_covariance=subtract_rounding_error(unpack_tiles(covariances, count), model_variance) * scale**2,
        partial_deviance=np.full(count, np.nan),
        working_correlation=diagnostics[equations.CORRELATION],
    )

"""Linear models by least squares."""

import numpy as np

from mcstudy.estimators.regression_models.data import RegressionData, count_observed
from mcstudy.estimators.regression_models.failures import TOO_FEW_ROWS, UNIT_LEVERAGE, Failures
from mcstudy.estimators.regression_models.inference import RegressionFit, ResidualDf
from mcstudy.estimators.regression_models.matrices import invert_triangular, subtract_rounding_error
from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.kernels.mixed_models.columns import compute_basis
from mcstudy.kernels.mixed_models.fixed_effects import sum_hc3_products
from mcstudy.kernels.mixed_models.lanes import allocate_tiles, unpack_tiles


def list_gaussian_columns(data: RegressionData) -> list[FloatArray]:
    """Return the fixed effects' columns, and then the outcome less the offset."""
    return [*data.columns, data.y if data.offset is None else data.y - data.offset]


def fit_linear_model(data: RegressionData, inference: str) -> RegressionFit:
    """Fit normalised `data`. HC3 is that of MacKinnon and White (1985), Journal of Econometrics 29, 305-325."""
    size = len(data.columns)
    replicate_count = data.y.shape[1]
    basis = compute_basis(
        list_gaussian_columns(data), [0] * (size + 1), data.observed, data.y.shape, inference == "hc3"
    )
    factor = unpack_tiles(basis.factors, replicate_count)
    row_counts = count_observed(data)
    failures = Failures(replicate_count)
    failures.add(TOO_FEW_ROWS, row_counts <= size)
    failures.check_factor(factor, has_outcome=True)
    rss = factor[size, size] ** 2
    variance = rss / (row_counts if inference == "likelihood_ratio" else row_counts - size)
    covariance = np.eye(size)[..., None] * variance
    if inference == "hc3":
        product_tiles = allocate_tiles(len(basis.values), size + 1, size + 1)
        sum_hc3_products(basis.values, product_tiles)
        products = unpack_tiles(product_tiles, replicate_count)
        failures.add(UNIT_LEVERAGE, products[size, size] > 1 - 1e-10)
        covariance = subtract_rounding_error(products[:size, :size] * rss, variance)
    return RegressionFit(
        family="gaussian",
        failed=failures.reasons,
        singular=np.zeros(replicate_count, bool),
        transform=invert_triangular(factor[:size, :size]),
        basis_coefficients=factor[:size, size],
        basis_covariance=covariance,
        df_method=ResidualDf(row_counts - size) if inference in ("t", "hc3") else None,
        partial_deviance=row_counts * (1 + np.log(2 * np.pi * rss / row_counts)),
        residual_sd=np.sqrt(variance),
    )

"""Bootstrap the indirect effect of a mediation model from resampled moments."""

import functools
from typing import Any

import numpy as np

from mcstudy.estimators.bootstrap import bootstrap
from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.kernels.regression.least_squares import SINGULAR
from mcstudy.kernels.statistics.moments import mean_variance
from mcstudy.model.estimate import Estimate


def _estimate_indirect_from_moments(moments: FloatArray, n: int) -> Estimate:
    """Estimate a × b from the means of x, m, y and their products. Add Sobel's SE if `moments` ends with y²."""
    x, m, y, xx, xm, mm, xy, my, *yy = moments
    x_variance = xx - x * x
    xm_covariance = xm - x * m
    xy_covariance = xy - x * y
    a = xm_covariance / x_variance
    m_residual_variance = mm - m * m - a * xm_covariance
    b = (my - m * y - a * xy_covariance) / m_residual_variance
    is_singular = (x_variance <= 1e-10 * xx) | (m_residual_variance <= 1e-10 * mm)
    estimate = Estimate(a * b, failed={SINGULAR: is_singular})
    if yy:
        y_residual_variance = np.maximum(yy[0] - y * y - xy_covariance**2 / x_variance - b * b * m_residual_variance, 0)
        variance_from_a = b * b * m_residual_variance / x_variance / (n - 2)
        variance_from_b = a * a * y_residual_variance / m_residual_variance / (n - 3)
        estimate.se = np.sqrt(variance_from_a + variance_from_b)
    return estimate


def estimate_indirect_by_bootstrap(
    x: FloatArray, m: FloatArray, y: FloatArray, *, interval: str, **options: Any
) -> Estimate:
    """Bootstrap a × b by case. `interval` and `options` are passed to `bootstrap`. Bootstrap-t uses Sobel's SE."""
    x, m, y = (values - mean_variance(values)[0] for values in (x, m, y))
    products = [x, m, y, x * x, x * m, m * m, x * y, m * y]
    if interval == "t":
        products.append(y * y)
    statistic = functools.partial(_estimate_indirect_from_moments, n=len(x))
    return bootstrap(statistic, np.stack(products, axis=1), interval=interval, of_means=True, **options)

"""Least-squares and REML random-intercept fits for two groups of clusters and at most one covariate.

With `ratio` the between-cluster variance over the residual variance, a cluster of size n has the weight
w = n / (1 + ratio n). Clusters of one size in one group share it, so they are first pooled into a size class, and a
balanced fit has two classes however many clusters it has. The residual variance is profiled out, which leaves the
deviance

    df ln RSS + sum of ln(1 + ratio n) + ln det(X' inv(V) X)

to minimise over ratio >= 0. Its derivatives have a closed form, since dw / d ratio = -w².
"""

import math
from typing import NamedTuple

import numpy as np

from mcstudy.kernels.compilation.jit import BoolArray, FloatArray, as_readonly_float_array, inline, kernel
from mcstudy.kernels.regression.least_squares import NO_RESIDUAL_DF, SINGULAR
from mcstudy.kernels.statistics.clusters import ClusterSums, compute_cluster_sums

_MAX_ITERATIONS = 100
_STEP_TOLERANCE = 1e-9  # steps are in ln(ratio + 1 / the mean cluster size)
_MAX_STEP = 1.5
_MAX_RATIO = 1e14  # beyond this, the variation within clusters is rounding error


class RandomInterceptData(NamedTuple):
    """The sufficient statistics of a block of replicates.

    Attributes:
        sums: `ClusterSums.sums` of the cluster means in each size class, (replicate, class, 5).
        within: The cross-products xx, xy and yy about the cluster means, (replicate, 3).
        counts: The number of clusters in each class.
        sizes: The cluster size in each class.
        group2_start: The index of the second group's first class.
        df: The number of observations minus the number of coefficients.
        adjusted: Whether x is a covariate.
    """

    sums: FloatArray
    within: FloatArray
    counts: FloatArray
    sizes: FloatArray
    group2_start: int
    df: float
    adjusted: bool


@inline
def _compute_weighted_moments(
    data: RandomInterceptData, r: int, ratio: float, start: int, stop: int
) -> tuple[float, ...]:
    """Return the total weight, weighted means (x, y) and cross-products (xx, xy, yy) of classes `start` to `stop`."""
    total = x = y = xx = xy = yy = 0.0
    for k in range(start, stop):
        w = data.sizes[k] / (1.0 + ratio * data.sizes[k])
        weight = w * data.counts[k]
        dx, dy = data.sums[r, k, 0] - x, data.sums[r, k, 1] - y
        fraction = weight / (total + weight)
        xx += w * data.sums[r, k, 2] + fraction * total * dx * dx
        xy += w * data.sums[r, k, 3] + fraction * total * dx * dy
        yy += w * data.sums[r, k, 4] + fraction * total * dy * dy
        total += weight
        x += fraction * dx
        y += fraction * dy
    return total, x, y, xx, xy, yy


class _PowerSums(NamedTuple):
    """Sums over one group's clusters of w² and w³ times products of 1, d (the centred x) and e (the residual)."""

    w2: float
    w2_d: float
    w2_dd: float
    w2_e: float
    w2_de: float
    w2_ee: float
    w3: float
    w3_dd: float
    w3_ee: float


@inline
def _sum_weight_powers(
    data: RandomInterceptData, r: int, ratio: float, start: int, stop: int, x: float, y: float, slope: float
) -> _PowerSums:
    """Sum over classes `start` to `stop`, with residuals about the line through (`x`, `y`) with `slope`."""
    w2 = w2_d = w2_dd = w2_e = w2_de = w2_ee = w3 = w3_dd = w3_ee = 0.0
    for k in range(start, stop):
        w = data.sizes[k] / (1.0 + ratio * data.sizes[k])
        count = data.counts[k]
        d = data.sums[r, k, 0] - x
        e = data.sums[r, k, 1] - y - slope * d
        xx, xy, yy = data.sums[r, k, 2], data.sums[r, k, 3], data.sums[r, k, 4]
        dd = xx + count * d * d
        de = xy - slope * xx + count * d * e
        ee = yy - slope * (2.0 * xy - slope * xx) + count * e * e
        square, cube = w * w, w * w * w
        w2 += square * count
        w2_d += square * count * d
        w2_e += square * count * e
        w2_dd += square * dd
        w2_de += square * de
        w2_ee += square * ee
        w3 += cube * count
        w3_dd += cube * dd
        w3_ee += cube * ee
    return _PowerSums(w2, w2_d, w2_dd, w2_e, w2_de, w2_ee, w3, w3_dd, w3_ee)


class _GlsFit(NamedTuple):
    """The generalised least-squares fit at one variance ratio. Derivatives are with respect to that ratio."""

    ratio: float
    difference: float
    variance_factor: float  # the difference's variance over the residual variance
    rss: float
    determinant: float
    gradient: float  # of the deviance
    curvature: float  # of the deviance
    log_variance_gradient: float  # of the difference's variance


@inline
def _fit_gls(data: RandomInterceptData, r: int, ratio: float) -> _GlsFit:
    class_count = len(data.sizes)
    total1, x1, y1, xx1, xy1, yy1 = _compute_weighted_moments(data, r, ratio, 0, data.group2_start)
    total2, x2, y2, xx2, xy2, yy2 = _compute_weighted_moments(data, r, ratio, data.group2_start, class_count)
    xx = data.within[r, 0] + xx1 + xx2
    xy = data.within[r, 1] + xy1 + xy2
    # With an intercept for each group and x centred within groups, inv(X' inv(V) X) is diagonal: c1, c2 and cx.
    c1, c2, cx = 1.0 / total1, 1.0 / total2, 1.0 / xx if data.adjusted else 0.0
    slope = xy * cx
    x_difference = x2 - x1
    rss = max(data.within[r, 2] + yy1 + yy2 - slope * xy, 0.0)
    variance_factor = c1 + c2 + x_difference * x_difference * cx

    s1 = _sum_weight_powers(data, r, ratio, 0, data.group2_start, x1, y1, slope)
    s2 = _sum_weight_powers(data, r, ratio, data.group2_start, class_count, x2, y2, slope)
    b1, b2, bx = c1 * s1.w2, c2 * s2.w2, cx * (s1.w2_dd + s2.w2_dd)
    de = s1.w2_de + s2.w2_de
    # The first and second derivatives of RSS, divided by RSS.
    rss_1 = -(s1.w2_ee + s2.w2_ee) / rss
    rss_2 = 2.0 * (s1.w3_ee + s2.w3_ee - c1 * s1.w2_e * s1.w2_e - c2 * s2.w2_e * s2.w2_e - cx * de * de) / rss
    # The first and second derivatives of the deviance's two log-determinants.
    log_det_1 = total1 + total2 - b1 - b2 - bx
    log_det_2 = 2.0 * (
        c1 * s1.w3 + c2 * s2.w3 + cx * (s1.w3_dd + s2.w3_dd - c1 * s1.w2_d * s1.w2_d - c2 * s2.w2_d * s2.w2_d)
    )
    log_det_2 -= s1.w2 + s2.w2 + b1 * b1 + b2 * b2 + bx * bx
    factor_1 = c1 * b1 + c2 * b2 + x_difference * cx * (x_difference * bx + 2.0 * (c1 * s1.w2_d - c2 * s2.w2_d))
    return _GlsFit(
        ratio=ratio,
        difference=y2 - y1 - slope * x_difference,
        variance_factor=variance_factor,
        rss=rss,
        determinant=total1 * total2 * (xx if data.adjusted else 1.0),
        gradient=data.df * rss_1 + log_det_1,
        curvature=data.df * (rss_2 - rss_1 * rss_1) + log_det_2,
        log_variance_gradient=factor_1 / variance_factor + rss_1,
    )


@inline
def _compute_deviance(data: RandomInterceptData, fit: _GlsFit) -> float:
    total = data.df * math.log(fit.rss) + math.log(fit.determinant)
    for k in range(len(data.sizes)):
        total += data.counts[k] * math.log1p(fit.ratio * data.sizes[k])
    return total


@inline
def _choose_next_ratio(fit: _GlsFit, offset: float, low: float, high: float) -> float:
    """Take a safeguarded Newton step in ln(ratio + offset), in which a balanced fit's deviance is convex.

    `low` and `high` bracket a minimum. `low` is -1 until a negative gradient has been observed.
    """
    shifted_ratio = fit.ratio + offset
    curvature = shifted_ratio * fit.curvature + fit.gradient
    step = -fit.gradient / curvature if curvature > 0.0 else math.copysign(_MAX_STEP, -fit.gradient)
    step = min(max(step, -_MAX_STEP), _MAX_STEP)
    if abs(step) < _STEP_TOLERANCE or high - low < _STEP_TOLERANCE * shifted_ratio:
        return fit.ratio
    ratio = max(shifted_ratio * (2.0 + step) / (2.0 - step) - offset, 0.0)  # exp(step), to second order
    return ratio if low < ratio < high else math.sqrt((max(low, 0.0) + offset) * (high + offset)) - offset


@inline
def _estimate_initial_ratio(data: RandomInterceptData, r: int, cluster_count: float, observation_count: float) -> float:
    """Divide the variance of the cluster means by the variance within clusters, both about the within-cluster slope."""
    slope = data.within[r, 1] / data.within[r, 0] if data.adjusted and data.within[r, 0] > 0.0 else 0.0
    between_ss = 0.0
    for start, stop in ((0, data.group2_start), (data.group2_start, len(data.sizes))):
        # Every weight tends to 1 / ratio as the ratio grows.
        _, _, _, xx, xy, yy = _compute_weighted_moments(data, r, _MAX_RATIO, start, stop)
        between_ss += (yy - slope * (2.0 * xy - slope * xx)) * _MAX_RATIO
    within_ss = data.within[r, 2] - slope * data.within[r, 1]
    return abs(between_ss / within_ss * (observation_count - cluster_count) / (cluster_count - 2))


@kernel
def _minimise_deviance(data: RandomInterceptData, r: int, ratio: float, offset: float) -> _GlsFit:
    """Find the nearest local minimum from `ratio`, or fit at `ratio` if `offset` is 0. Failure gives a NaN ratio."""
    low, high = -1.0, math.inf
    for _ in range(_MAX_ITERATIONS):
        fit = _fit_gls(data, r, ratio)
        if offset == 0.0:
            return fit
        if math.isnan(fit.gradient) or ratio > _MAX_RATIO:
            break
        low, high = (ratio, high) if fit.gradient < 0.0 else (low, ratio)
        ratio = _choose_next_ratio(fit, offset, low, high) if high > 0.0 else 0.0
        if ratio == fit.ratio:
            return fit
    return _GlsFit(math.nan, math.nan, math.nan, math.nan, fit.determinant, math.nan, math.nan, math.nan)


class _BlockFit(NamedTuple):
    """The rows that `_fit_replicates` returns, each (replicate,)."""

    difference: FloatArray
    se: FloatArray
    df: FloatArray
    ratio: FloatArray
    determinant: FloatArray
    initial_ratio: FloatArray


@kernel
def _fit_replicates(data: RandomInterceptData, cluster_count: float, estimate_ratio: bool) -> FloatArray:
    """Return the fields of `_BlockFit` as a (6, replicate) array. Unless `estimate_ratio`, the ratio is fixed at 0."""
    out = np.empty((6, len(data.sums)))
    observation_count = data.df + 2.0 + data.adjusted
    offset = cluster_count / observation_count if estimate_ratio else 0.0
    # With equal sizes and no covariate, REML is the ANOVA estimator truncated at 0.
    is_balanced = estimate_ratio and not data.adjusted and data.sizes.min() == data.sizes.max()
    for r in range(len(data.sums)):
        initial_ratio = _estimate_initial_ratio(data, r, cluster_count, observation_count) if estimate_ratio else 0.0
        # The deviance can have one minimum at or near 0 and another far from it, so the search starts from both sides.
        has_closed_form = is_balanced and initial_ratio < _MAX_RATIO
        start = max(initial_ratio - offset, 0.0) if has_closed_form else 0.0
        best = _minimise_deviance(data, r, start, 0.0 if has_closed_form else offset)
        out[4, r] = best.determinant
        out[5, r] = initial_ratio
        if estimate_ratio and not has_closed_form:
            candidate = _minimise_deviance(data, r, initial_ratio, offset)
            if not abs(candidate.ratio - best.ratio) < 1e-6 * (best.ratio + offset):
                best = best if _compute_deviance(data, best) < _compute_deviance(data, candidate) else candidate
        out[0, r], out[1, r] = best.difference, math.sqrt(best.variance_factor * best.rss / data.df)
        # Satterthwaite's df, from the observed information. A variance on the boundary at 0 adds no uncertainty.
        out[2, r] = (
            1.0 / (1.0 / data.df + best.log_variance_gradient**2 / best.curvature) if best.ratio > 0.0 else data.df
        )
        out[3, r] = best.ratio
    return out


class ClusterFit(NamedTuple):
    """A comparison of two groups of clusters. Each array has shape (replicate,).

    Attributes:
        difference: The second group's mean minus the first's, at equal values of any covariate.
        se: The standard error of `difference`.
        df: The degrees of freedom of `se`.
        ratio: The between-cluster variance over the residual variance.
        failed: The masks of failed replicates by reason, for `Estimate(failed=...)`.
    """

    difference: FloatArray
    se: FloatArray
    df: FloatArray | float
    ratio: FloatArray
    failed: dict[str, BoolArray]


def _pool_size_classes(groups: list[ClusterSums], adjusted: bool) -> RandomInterceptData:
    # Using the cluster sizes as labels pools the cluster means by size.
    classes_by_group = [compute_cluster_sums(group.sums[0], group.sums[1], group.sizes) for group in groups]
    sizes = np.concatenate([classes.labels for classes in classes_by_group])
    counts = np.concatenate([classes.sizes for classes in classes_by_group])
    sums = np.concatenate([classes.sums for classes in classes_by_group], axis=1)
    within = groups[0].sums[2:].sum(axis=1) + groups[1].sums[2:].sum(axis=1)
    return RandomInterceptData(
        sums=as_readonly_float_array(sums.T),
        within=as_readonly_float_array(within.T),
        counts=as_readonly_float_array(counts),
        sizes=as_readonly_float_array(sizes),
        group2_start=len(classes_by_group[0].sizes),
        df=float(sizes @ counts - 2 - adjusted),
        adjusted=adjusted,
    )


def _fit_ordinary_least_squares(data: RandomInterceptData) -> ClusterFit:
    fit = _BlockFit(*_fit_replicates(data, data.counts.sum(), False))
    failed = {NO_RESIDUAL_DF: np.full(len(fit.se), data.df < 1), SINGULAR: fit.determinant == 0}
    return ClusterFit(difference=fit.difference, se=fit.se, df=data.df, ratio=fit.ratio, failed=failed)


def fit_observations(groups: list[ClusterSums], adjusted: bool) -> ClusterFit:
    """Fit the two `groups` by least squares, ignoring the clustering. If `adjusted`, x is a covariate."""
    return _fit_ordinary_least_squares(_pool_size_classes(groups, adjusted))


def fit_cluster_means(groups: list[ClusterSums], adjusted: bool) -> ClusterFit:
    """Fit the cluster means of the two `groups` by unweighted least squares. If `adjusted`, x is a covariate."""
    data = _pool_size_classes([group._replace(sizes=np.ones_like(group.sizes)) for group in groups], adjusted)
    return _fit_ordinary_least_squares(data._replace(within=as_readonly_float_array(np.zeros_like(data.within))))


def fit_random_intercept(groups: list[ClusterSums], adjusted: bool) -> ClusterFit:
    """Fit the two `groups` with a random intercept per cluster, by REML. If `adjusted`, x is a covariate.

    Satterthwaite's df are computed as in lmerTest (Kuznetsova, Brockhoff and Christensen 2017).
    """
    data = _pool_size_classes(groups, adjusted)
    if data.sizes.max() == 1:  # the two variances are not identifiable, and every ratio gives the same fit
        return _fit_ordinary_least_squares(data)
    cluster_count = data.counts.sum()
    fit = _BlockFit(*_fit_replicates(data, cluster_count, True))
    has_finite_data = np.isfinite(data.within[:, 2])  # other replicates fail later, for their NaN estimate
    failed = {
        "too few clusters to estimate their variance": np.full(len(fit.se), cluster_count < 3),
        SINGULAR: fit.determinant == 0,
        "no variation is left within clusters": ~(fit.initial_ratio < _MAX_RATIO) & has_finite_data,
        "REML did not converge": np.isnan(fit.ratio) & has_finite_data,
    }
    # A nearly flat deviance can give df such as 0.01, whose interval of width 1e100 would dominate the mean width.
    df = np.maximum(fit.df, 1.0)
    return ClusterFit(difference=fit.difference, se=fit.se, df=df, ratio=fit.ratio, failed=failed)

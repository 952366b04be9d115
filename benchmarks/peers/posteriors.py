"""The responders' posteriors for one replicate, in NumPy and SciPy, to the 1e-6 that mcstudy reaches.

The fixed grids are the coarsest, in steps of 8, that reach it at the design's defaults. They suit no other setting.
"""

import functools

import numpy as np
from scipy import integrate, optimize, special

legendre = functools.cache(special.roots_legendre)


def build_legendre_rule(low, high, count):
    nodes, weights = legendre(count)
    return low + (nodes + 1) / 2 * (high - low), weights * (high - low)


def build_error_posterior(y):
    """Return the plausible range of the error's log variance, and a function from it to the SE and log density."""
    n, repeats = y.shape
    df, within = n * (repeats - 1) - 1, n * repeats * y.var(1).mean()
    bounds = np.log(within / special.chdtri(df, [1e-9, 1 - 1e-9]))
    return bounds, lambda u: (np.sqrt(np.exp(u) / repeats), -(df * u + within * np.exp(-u)) / 2)


def build_error_grid(y, error):
    """Return a column of SEs, and their log weights."""
    if error:
        return np.array([[error / np.sqrt(y.shape[1])]]), 0.0
    bounds, evaluate_error = build_error_posterior(y)
    nodes, weights = build_legendre_rule(*bounds, 32)
    se, logs = evaluate_error(nodes[:, None])
    return se, logs + np.log(weights[:, None])


def fit_hierarchical(y, error=None):
    n, means, (se, logs) = len(y), y.mean(1), build_error_grid(y, error)
    centre, squares = means.mean(), n * means.var()
    response_sds, weights = build_legendre_rule(0, np.sqrt(squares / special.chdtri(n - 2, 1 - 1e-9)), 40)
    total = se**2 + response_sds**2
    weights = special.softmax(logs + np.log(weights) - ((n - 1) * np.log(total) + squares / total) / 2).ravel()
    shrinkage = se**2 / total
    sds, results = (se * np.sqrt(1 - shrinkage * (1 - 1 / n))).ravel(), []
    for observed_mean in (means[0], means.max()):
        centres = (observed_mean + shrinkage * (centre - observed_mean)).ravel()

        def compute_cdf_offset(x, probability=0.0, centres=centres):
            return weights @ special.ndtr((x - centres) / sds) - probability

        mean, half_width = weights @ centres, 5 * (weights @ sds)
        limits = [
            optimize.brentq(compute_cdf_offset, mean - half_width, mean + half_width, (probability,), 1e-7)
            for probability in (0.05, 0.95)
        ]
        results.append([mean, *limits, 1 - compute_cdf_offset(0.0)])
    return results


def compute_class_integrands(means, proportion, effect, se, logs):
    """Return the density, and its products with the first and the best subject's response probability and response."""
    responder_density = proportion * (np.exp(-0.5 * ((means - effect) / se) ** 2) / se)
    mixture_density = responder_density + (1 - proportion) * (np.exp(-0.5 * (means / se) ** 2) / se)
    density = np.exp(logs + np.log(mixture_density).sum(0))
    parts = [density * responder_density[j] / mixture_density[j] for j in (0, means.argmax())]
    return np.stack([density, *parts, *(part * effect for part in parts)], -1)


def fit_two_classes(y, error=None):
    means, (bounds, evaluate_error) = y.mean(1)[:, None], build_error_posterior(y)

    def compute_integrands(points):
        proportion, effect, *u = points.T
        return compute_class_integrands(
            means, proportion, effect, *(evaluate_error(*u) if u else (error / np.sqrt(y.shape[1]), 0.0))
        )

    low, high = np.transpose([(0, 1), (0, 10), *[bounds] * (error is None)])
    sums = integrate.cubature(compute_integrands, low, high, rtol=1e-6).estimate
    return sums[1:] / sums[0]


def fit_two_classes_on_grid(y, error=None):
    (effects, effect_weights), (proportions, proportion_weights) = (
        build_legendre_rule(0, 10, 40 if error else 48),
        build_legendre_rule(0, 1, len(y) // 2 + 1),
    )
    (se, logs), weights = build_error_grid(y, error), proportion_weights[:, None, None] * effect_weights
    sums = compute_class_integrands(
        y.mean(1)[:, None, None, None], proportions[:, None, None], effects, se, logs + np.log(weights)
    )
    return sums[..., 1:].sum((0, 1, 2)) / sums[..., 0].sum()

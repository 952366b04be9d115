"""Hand-written Numba loops that draw sufficient statistics instead of observations, so that n costs nothing."""

import functools

import numpy as np
from scipy import special
from timing import main
from with_numba import jit, rng, run_welch


@jit
def run_ols_loop(rng, n, replicates, critical_90, critical_95):
    """Five slopes of 0.2. The triangular factor of the centred predictors and errors is drawn directly (Bartlett)."""
    factor, inverse_row, covered, rejected = np.zeros((6, 6)), np.empty(5), 0, 0
    for _ in range(replicates):
        for j in range(6):
            for i in range(j):
                factor[i, j] = rng.standard_normal()
            factor[j, j] = np.sqrt(2 * rng.standard_gamma((n - 1 - j) / 2))
        error = variance_factor = 0.0
        for j in range(5):  # the first row of the factor's inverse
            total = 1.0 if j == 0 else 0.0
            for i in range(j):
                total -= inverse_row[i] * factor[i, j]
            inverse_row[j] = total / factor[j, j]
            error += inverse_row[j] * factor[j, 5]
            variance_factor += inverse_row[j] ** 2
        se = factor[5, 5] * np.sqrt(variance_factor / (n - 6))
        covered += abs(error) <= critical_90 * se
        rejected += abs(0.2 + error) > critical_95 * se
    return covered / replicates, rejected / replicates


def run_ols(n, replicates):
    critical_values = special.stdtrit(n - 6, 0.95), special.stdtrit(n - 6, 0.975)
    coverage, rejection = run_ols_loop(rng, n, replicates, *critical_values)
    return {"coverage": coverage, "rejection": rejection}


main("numba_statistics", {"welch": functools.partial(run_welch, "statistics"), "ols": run_ols})

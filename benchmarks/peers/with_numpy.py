"""The workloads as a competent user vectorises them with NumPy and SciPy, in cache-sized blocks."""

import numpy as np
from scipy import linalg, special, stats
from timing import main

rng = np.random.default_rng(1)


def wrap_in_blocks(block, values_per_replicate):
    def run(n, replicates):
        size = max(1, min(replicates, 200_000 // values_per_replicate(n)))
        parts = [block(n, min(size, replicates - start)) for start in range(0, replicates, size)]
        return {key: np.concatenate([part[key] for part in parts]).mean() for key in parts[0]}

    return run


def summarise_t_test(estimate, se, df, truth):
    half = special.stdtrit(df, 0.95) * se
    p = 2 * special.stdtr(df, -np.abs(estimate / se))
    return {"coverage": np.abs(estimate - truth) <= half, "rejection": p < 0.05, "width": 2 * half}


def run_welch(n, reps):
    a, b = rng.standard_normal((reps, n)), 2 * rng.standard_normal((reps, n))
    va, vb = a.var(1, ddof=1) / n, b.var(1, ddof=1) / n
    return summarise_t_test(b.mean(1) - a.mean(1), np.sqrt(va + vb), (va + vb) ** 2 * (n - 1) / (va**2 + vb**2), 0)


def run_raw_vs_log(n, reps):
    y = np.exp(np.log(400) + np.log(2) * rng.standard_normal((reps, n)))
    logs, crit = np.log(y), special.stdtrit(n - 1, 0.95) / np.sqrt(n)
    return {
        "coverage": np.abs(y.mean(1) - 400 * np.exp(np.log(2) ** 2 / 2)) <= crit * y.std(1, ddof=1),
        "log_coverage": np.abs(logs.mean(1) - np.log(400)) <= crit * logs.std(1, ddof=1),
    }


def run_ols(n, reps):
    x = np.ones((reps, 6, n))
    x[:, 1:] = rng.standard_normal((reps, 5, n))
    y = 0.2 * x[:, 1:].sum(1) + rng.standard_normal((reps, n))
    inverse, xy = np.linalg.inv(x @ x.mT), x @ y[..., None]
    beta = inverse @ xy
    variance = ((y * y).sum(1) - (beta * xy).sum((1, 2))) / (n - 6)
    return summarise_t_test(beta[:, 1, 0], np.sqrt(variance * inverse[:, 1, 1]), n - 6, 0.2)


def run_wide_ols(n, replicates):
    """One of 300 slopes, by a loop over BLAS and a Cholesky factorisation."""
    first_slope = np.eye(301)[1]
    estimates = np.empty((2, replicates))
    x = np.ones((301, n))
    for replicate in range(replicates):
        rng.standard_normal(out=x[1:])
        y = 0.2 * x[1:].sum(0) + rng.standard_normal(n)
        xy = x @ y
        factor = linalg.cho_factor(x @ x.T, check_finite=False)
        beta, inverse_column = linalg.cho_solve(factor, np.column_stack([xy, first_slope]), check_finite=False).T
        estimates[:, replicate] = beta[1], np.sqrt((y @ y - beta @ xy) / (n - 301) * inverse_column[1])
    return {name: values.mean() for name, values in summarise_t_test(*estimates, n - 301, 0.2).items()}


def run_logistic(n, reps):
    x = np.ones((reps, 3, n))
    x[:, 1], x[:, 2] = np.arange(n) % 2, rng.standard_normal((reps, n))
    y = rng.random((reps, n)) < special.expit(special.logit(0.3) + 0.5 * x[:, 1] + 0.3 * x[:, 2])
    beta = np.zeros((reps, 1, 3))
    for _ in range(25):
        p = special.expit((beta @ x)[:, 0])
        inverse = np.linalg.inv((x * (p * (1 - p))[:, None]) @ x.mT)
        step = inverse @ (x @ (y - p)[..., None])
        beta += step.mT
        if np.abs(step).max() < 1e-6:
            break
    return summarise_t_test(beta[:, 0, 1], np.sqrt(inverse[:, 1, 1]), np.inf, 0.5)


def run_mann_whitney(n, reps):
    a, b = rng.standard_normal((2, reps, n))
    return {"rejection": stats.mannwhitneyu(a, b, axis=1, method="asymptotic").pvalue < 0.05}


def run_bootstrap(n, reps):
    y = rng.standard_normal((reps, n))
    indices = rng.integers(0, n, (reps, 999 * n), dtype=np.uint16)
    means = np.take_along_axis(y, indices, 1).reshape(reps, 999, n).mean(2)
    lower, upper = np.quantile(means, [0.05, 0.95], axis=1)
    return {"coverage": (lower <= 0) & (upper >= 0)}


main(
    "numpy",
    {
        "welch": wrap_in_blocks(run_welch, lambda n: 2 * n),
        "raw_vs_log": wrap_in_blocks(run_raw_vs_log, lambda n: 2 * n),
        "ols": wrap_in_blocks(run_ols, lambda n: 7 * n),
        "wide_ols": run_wide_ols,
        "logistic": wrap_in_blocks(run_logistic, lambda n: 8 * n),
        "mann_whitney": wrap_in_blocks(run_mann_whitney, lambda n: 2 * n),
        "bootstrap": wrap_in_blocks(run_bootstrap, lambda n: 999 * n),
    },
)

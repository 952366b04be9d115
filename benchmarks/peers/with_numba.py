"""The workloads as hand-written Numba loops.

Each is one fused loop with the fastest NumPy generator, fast-math and tabulated critical values, and keeps only counts.
"""

import functools

import numba
import numpy as np
from scipy import special
from timing import main

jit = numba.njit(fastmath=True, error_model="numpy")
Z_90, Z_95 = special.ndtri(0.95), special.ndtri(0.975)
rng = np.random.Generator(np.random.SFC64(1))


SAMPLERS = {
    "uniform": lambda rng: rng.random(),
    "exponential": lambda rng: rng.standard_exponential(),
    "laplace": lambda rng: rng.standard_exponential() - rng.standard_exponential(),
    "gamma": lambda rng: rng.standard_gamma(2.0),
    "t": lambda rng: rng.standard_t(5.0),
    "lognormal": lambda rng: np.exp(rng.standard_normal()),
    "contaminated": lambda rng: rng.standard_normal() * (3.0 if rng.random() < 0.05 else 1.0),
}


@functools.cache
def compile_welch_loop(distribution):
    """Compile Welch's test for `distribution`. Normal groups have the SDs 1 and 2, and may be drawn as "statistics"."""
    draw_value = jit(SAMPLERS.get(distribution, lambda rng: rng.standard_normal()))
    sd2 = 1.0 if distribution in SAMPLERS else 2.0
    draws_statistics = distribution == "statistics"

    @jit
    def draw_moments(rng, n):
        if draws_statistics:
            return rng.standard_normal() / np.sqrt(n), 2 * rng.standard_gamma((n - 1) / 2) / (n - 1)
        total = squares = 0.0
        for _ in range(n):
            y = draw_value(rng)
            total += y
            squares += y * y
        return total / n, (squares - total * total / n) / (n - 1)

    @jit
    def run_loop(rng, n, replicates, critical_90, critical_95):
        covered = rejected = 0
        for _ in range(replicates):
            mean1, variance1 = draw_moments(rng, n)
            mean2, variance2 = draw_moments(rng, n)
            mean2, variance2 = sd2 * mean2, sd2 * sd2 * variance2
            t = abs(mean2 - mean1) / np.sqrt((variance1 + variance2) / n)
            row = int(((variance1 + variance2) ** 2 / (variance1**2 + variance2**2) - 1) * 1000 + 0.5)
            covered += t <= critical_90[row]
            rejected += t > critical_95[row]
        return covered / replicates, rejected / replicates

    return run_loop


def run_welch(distribution, n, replicates):
    df = np.linspace(n - 1, 2 * n - 2, 1001)
    critical_values = special.stdtrit(df, 0.95), special.stdtrit(df, 0.975)
    coverage, rejection = compile_welch_loop(distribution)(rng, n, replicates, *critical_values)
    return {"coverage": coverage, "rejection": rejection}


@jit
def run_raw_vs_log_loop(rng, n, reps, crit):
    mu, sigma, raw, log = np.log(400.0), np.log(2.0), 0, 0
    for _ in range(reps):
        s = ss = ls = lss = 0.0
        for _ in range(n):
            z = mu + sigma * rng.standard_normal()
            y = np.exp(z)
            s, ss, ls, lss = s + y, ss + y * y, ls + z, lss + z * z
        raw += abs(s / n - np.exp(mu + sigma**2 / 2)) <= crit * np.sqrt((ss - s * s / n) / (n - 1) / n)
        log += abs(ls / n - mu) <= crit * np.sqrt((lss - ls * ls / n) / (n - 1) / n)
    return raw / reps, log / reps


def run_raw_vs_log(n, reps):
    coverage, log_coverage = run_raw_vs_log_loop(rng, n, reps, special.stdtrit(n - 1, 0.95))
    return {"coverage": coverage, "log_coverage": log_coverage}


@jit
def sweep(a, pivots):
    for k in range(pivots):
        d = 1 / a[k, k]
        for i in range(len(a)):
            for j in range(len(a)):
                if i != k and j != k:
                    a[i, j] -= a[i, k] * a[k, j] * d
        for i in range(len(a)):
            a[i, k] *= d
            a[k, i] = a[i, k]
        a[k, k] = -d


@jit
def compute_cross_products(a, x, w):
    for j in range(len(x)):
        for k in range(j + 1):
            total = 0.0
            for i in range(x.shape[1]):
                total += w[i] * x[j, i] * x[k, i]
            a[j, k] = a[k, j] = total


@jit
def run_ols_loop(rng, n, reps, crit90, crit95):
    x, a, w, covered, rejected = np.ones((7, n)), np.empty((7, 7)), np.ones(n), 0, 0
    for _ in range(reps):
        for i in range(n):
            y = rng.standard_normal()
            for j in range(1, 6):
                x[j, i] = rng.standard_normal()
                y += 0.2 * x[j, i]
            x[6, i] = y
        compute_cross_products(a, x, w)
        sweep(a, 6)
        se = np.sqrt(-a[1, 1] * a[6, 6] / (n - 6))
        covered += abs(a[1, 6] - 0.2) <= crit90 * se
        rejected += abs(a[1, 6]) > crit95 * se
    return covered / reps, rejected / reps


def run_ols(n, reps):
    coverage, rejection = run_ols_loop(rng, n, reps, special.stdtrit(n - 6, 0.95), special.stdtrit(n - 6, 0.975))
    return {"coverage": coverage, "rejection": rejection}


@jit
def run_logistic_loop(rng, n, reps):
    x, y, w, a, covered, rejected = np.ones((4, n)), np.empty(n), np.empty(n), np.empty((4, 4)), 0, 0
    intercept = np.log(0.3 / 0.7)
    for _ in range(reps):
        for i in range(n):
            x[1, i], x[2, i] = i % 2, rng.standard_normal()
            y[i] = rng.random() * (1 + np.exp(-intercept - 0.5 * x[1, i] - 0.3 * x[2, i])) < 1
        b0, b1, b2 = np.log(y.mean() / (1 - y.mean())), 0.0, 0.0
        for _ in range(25):
            for i in range(n):
                p = 1 / (1 + np.exp(-b0 - b1 * x[1, i] - b2 * x[2, i]))
                w[i] = p * (1 - p)
                x[3, i] = (y[i] - p) / w[i]
            compute_cross_products(a, x, w)
            sweep(a, 3)
            b0, b1, b2 = b0 + a[0, 3], b1 + a[1, 3], b2 + a[2, 3]
            if max(abs(a[0, 3]), abs(a[1, 3]), abs(a[2, 3])) < 1e-6:
                break
        se = np.sqrt(-a[1, 1])
        covered += abs(b1 - 0.5) <= 1.6448536 * se
        rejected += abs(b1) > 1.959964 * se
    return covered / reps, rejected / reps


def run_logistic(n, reps):
    coverage, rejection = run_logistic_loop(rng, n, reps)
    return {"coverage": coverage, "rejection": rejection}


@jit
def run_mann_whitney_loop(rng, n, reps):
    a, b, rejected = np.empty(n), np.empty(n), 0
    for _ in range(reps):
        for i in range(n):
            a[i], b[i] = rng.standard_normal(), rng.standard_normal()
        u = 0
        for i in range(n):
            for j in range(n):
                u += a[i] > b[j]
        rejected += abs(u - n * n / 2) - 0.5 > 1.959964 * np.sqrt(n * n * (2 * n + 1) / 12)
    return rejected / reps


@jit
def run_bootstrap_loop(rng, n, reps):
    y, means, covered = np.empty(n), np.empty(999), 0
    for _ in range(reps):
        for i in range(n):
            y[i] = rng.standard_normal()
        for b in range(999):
            total = 0.0
            for _ in range(n):
                total += y[int(rng.random() * n)]
            means[b] = total / n
        partitioned = np.partition(means, (49, 949))
        covered += partitioned[49] <= 0 <= partitioned[949]
    return covered / reps


@jit
def run_cox_loop(rng, n, replicates):
    """Two arms of n; hazards 0.1 and 0.07; censoring at time 10. The arm is the lowest bit of each sort key."""
    times, at_risk = np.empty(2 * n), np.empty((2, 2 * n))
    keys = times.view(np.int64)
    covered = rejected = 0
    for _ in range(replicates):
        event_count = treated_events = 0
        for arm in range(2):
            scale = 1 / 0.07 if arm else 10.0
            for _ in range(n):
                time = scale * rng.standard_exponential()
                times[event_count] = time
                keys[event_count] = keys[event_count] & ~1 | arm
                event_count += time < 10.0
        keys[:event_count].sort()
        for i in range(event_count):
            at_risk[0, i], at_risk[1, i] = n - (i - treated_events), n - treated_events
            treated_events += keys[i] & 1
        beta = information = 0.0
        for _ in range(20):
            ratio, expected, information = np.exp(beta), 0.0, 0.0
            for i in range(event_count):
                p = at_risk[1, i] * ratio / (at_risk[0, i] + at_risk[1, i] * ratio)
                expected += p
                information += p * (1 - p)
            step = (treated_events - expected) / information
            beta += step
            if abs(step) < 1e-6:
                break
        covered += abs(beta - np.log(0.7)) * np.sqrt(information) <= Z_90
        rejected += abs(beta) * np.sqrt(information) > Z_95
    return covered / replicates, rejected / replicates


@jit
def run_meta_loop(rng, variances, replicates):
    """Effect 0.3 and tau² 0.05, by REML with Fisher scoring and z limits."""
    y, covered, rejected = np.empty(len(variances)), 0, 0
    sds = np.sqrt(variances + 0.05)
    for _ in range(replicates):
        for i in range(len(y)):
            y[i] = 0.3 + sds[i] * rng.standard_normal()
        tau2, mean, w1 = 0.05, 0.0, 0.0
        for _ in range(100):
            w1 = w2 = w3 = wy = wwy = wwyy = 0.0
            for i in range(len(y)):
                w = 1 / (variances[i] + tau2)
                w1, w2, w3 = w1 + w, w2 + w * w, w3 + w * w * w
                wy, wwy, wwyy = wy + w * y[i], wwy + w * w * y[i], wwyy + w * w * y[i] * y[i]
            mean = wy / w1
            score = wwyy - 2 * mean * wwy + mean * mean * w2 - (w1 - w2 / w1)
            updated = max(0.0, tau2 + score / (w2 - 2 * w3 / w1 + (w2 / w1) ** 2))
            if abs(updated - tau2) < 1e-6:
                break
            tau2 = updated
        covered += abs(mean - 0.3) * np.sqrt(w1) <= Z_90
        rejected += abs(mean) * np.sqrt(w1) > Z_95
    return covered / replicates, rejected / replicates


def label_rates(rates):
    return dict(zip(["coverage", "rejection"], rates, strict=True))


if __name__ == "__main__":
    main(
        "numba",
        {
            "welch": functools.partial(run_welch, "normal"),
            **{f"welch_{name}": functools.partial(run_welch, name) for name in SAMPLERS},
            "raw_vs_log": run_raw_vs_log,
            "ols": run_ols,
            "cox": lambda n, reps: label_rates(run_cox_loop(rng, n, reps)),
            "meta_reml": lambda n, reps: label_rates(run_meta_loop(rng, np.linspace(0.02, 0.2, n), reps)),
            "logistic": run_logistic,
            "mann_whitney": lambda n, reps: {"rejection": run_mann_whitney_loop(rng, n, reps)},
            "bootstrap": lambda n, reps: {"coverage": run_bootstrap_loop(rng, n, reps)},
        },
    )

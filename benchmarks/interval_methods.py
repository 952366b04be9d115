"""Time pooled_d, spearman and firth_profile in simulations, beside SciPy and R's logistf on one sample at a time."""

import shutil
import subprocess
import time

import numpy as np
from scipy import optimize, stats

import mcstudy

RNG = np.random.default_rng(1)
LOGISTF = """
library(logistf); group <- rep(0:1, each = 100)
seconds <- system.time(for (i in 1:200) {{
  x <- rnorm(200); y <- rbinom(200, 1, plogis(-1 + group + 0.7 * x)); logistf({formula})
}})
cat(sum(seconds[1:2]) / 200)
"""


def time_study(design, method, parameters, replicate_count):
    study = {"design": design, "methods": [method], "parameters": parameters}
    mcstudy.run(study, replicates=100, jobs=1, progress=False)
    start = time.process_time()
    mcstudy.run(study, replicates=replicate_count, jobs=1, progress=False)
    return (time.process_time() - start) / replicate_count


def time_function(function, call_count=300):
    start = time.process_time()
    for _ in range(call_count):
        function()
    return (time.process_time() - start) / call_count


def compute_pooled_d_interval():
    t = stats.ttest_ind(*RNG.normal(size=(2, 20))).statistic
    return [optimize.brentq(lambda shift, p=p: stats.nct.cdf(t, 38, shift) - p, t - 4, t + 4) for p in (0.95, 0.05)]


def time_logistf(formula):
    if not shutil.which("Rscript"):
        return np.nan
    command = ["Rscript", "-e", LOGISTF.format(formula=formula)]
    return float(subprocess.run(command, capture_output=True, text=True, check=False).stdout or "nan")


def main():
    binary = {"n": 100, "odds_ratio": 3}
    rows = {
        "pooled_d, n = 20 | SciPy": (
            time_study("two_groups", "pooled_d", {"n": 20}, 2_000_000),
            time_function(compute_pooled_d_interval),
        ),
        "spearman, n = 30 | SciPy": (
            time_study("correlation", "spearman", {"n": 30}, 1_000_000),
            time_function(lambda: stats.spearmanr(*RNG.normal(size=(2, 30)))),
        ),
        "firth_profile, n = 100 | logistf": (
            time_study("binary_outcome", "firth_profile", binary, 500_000),
            time_logistf("y ~ group"),
        ),
        "firth_profile with a covariate | logistf": (
            time_study("binary_outcome", "firth_profile", binary | {"covariate_odds_ratio": 4}, 10_000),
            time_logistf("y ~ group + x"),
        ),
    }
    print("| method | peer | mcstudy, µs per replicate | peer, µs | speed-up |\n|" + " --- |" * 5)
    for name, (seconds, peer_seconds) in rows.items():
        print(f"| {name} | {1e6 * seconds:.2f} | {1e6 * peer_seconds:,.0f} | {peer_seconds / seconds:,.0f} |")


if __name__ == "__main__":
    main()

"""The workloads as mcstudy studies, on one core: the whole job, with every measure stored as Parquet."""

import functools
import math
import tempfile

from timing import main

import mcstudy


def build_study(design, method, parameters, **keys):
    return {"design": design, "methods": [method], "parameters": parameters, **keys}


def build_welch_study(distribution, n):
    return build_study("two_groups", "welch", {"n": n, "distribution": distribution})


DISTRIBUTIONS = ["uniform", "exponential", "laplace", "gamma(2)", "t(5)", "lognormal(1)", "contaminated(0.05, 3)"]
# As for the peers, n is the total for `logistic` and `mixed`.
STUDIES = {
    "welch": lambda n: build_study("two_groups", "welch", {"n": n, "sd": 1, "sd2": 2}),
    **{f"welch_{text.partition('(')[0]}": functools.partial(build_welch_study, text) for text in DISTRIBUTIONS},
    "wide_ols": lambda n: build_study("regression", "ols", {"n": n, "slopes": [0.2] * 300}, estimands=["slope_1"]),
    "raw_vs_log": lambda n: build_study("one_sample", "t", {"n": n, "units": "percent", "sd": 100}),
    "ols": lambda n: build_study("regression", "ols", {"n": n, "slopes": [0.2] * 5, "error": 1}, estimands=["slope_1"]),
    "logistic": lambda n: build_study(
        "binary_outcome",
        "logistic",
        {"n": n // 2, "risk": 0.3, "odds_ratio": math.exp(0.5), "covariate_odds_ratio": math.exp(0.6)},
        estimands=["log_odds_ratio"],
    ),
    "cox": lambda n: build_study(
        "survival", "cox", {"n": n, "median": 10 * math.log(2), "hazard_ratio": 0.7, "follow_up": 10}
    ),
    "meta_reml": lambda n: build_study(
        "meta_analysis",
        "random_effects",
        {"effect": 0.3, "tau": 0.05**0.5, "variances": [0.02 + 0.18 * i / (n - 1) for i in range(n)]},
        estimands=["effect"],
    ),
    "mann_whitney": lambda n: build_study("two_groups", "mann_whitney", {"n": n}),
    "bootstrap": lambda n: build_study("one_sample", "bootstrap", {"n": n}, estimands=["mean"]),
    "mixed": lambda n: build_study(
        "clustered",
        "mixed",
        {"clusters": n // 20, "size": 10, "icc": 0.15, "difference": 0.3, "sd": 1, "covariate_r": 0.2},
        estimands=["difference"],
    ),
}


def run_study(create_study, n, replicates):
    with tempfile.TemporaryDirectory() as directory:
        results = mcstudy.run(create_study(n), out=directory, jobs=1, progress=False, replicates=replicates)
    first = results.arrow("summary").slice(0, 1).to_pylist()[0]
    return {name: first[name] for name in ("coverage", "rejection") if first[name] is not None}


if __name__ == "__main__":
    main("mcstudy", {name: functools.partial(run_study, create_study) for name, create_study in STUDIES.items()})

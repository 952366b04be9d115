"""Mixed models from a formula beside MCPower (pip install mcpower), on one core.

Usage: python benchmarks/mixed_models.py [WORKLOAD ...]

mcstudy does the whole job: every estimand and measure, stored as Parquet. MCPower gives the power of x.
"""

import functools
import math
import statistics
import sys
import tempfile
import time

from mcpower import MCPower, _engine
from peers.timing import measure_nanoseconds

import mcstudy

SUBJECT_COUNTS = {"random_slope": (10, 30, 150), "crossed": (13, 40, 200), "logistic_glmm": (10, 30, 150)}
ROWS_PER_SUBJECT = {"random_slope": 10, "crossed": 20, "logistic_glmm": 20}
FORMULAS = {
    "random_slope": "y ~ x + (1 + x | subject)",
    "crossed": "y ~ x + (1 | subject) + (1 | item)",
    "logistic_glmm": "y ~ x + (1 | subject)",
}
# Each intercept's variance is a quarter of the residual's, which is MCPower's ICC of 0.2.
PARAMETERS = {
    "random_slope": {"b_x": 0.2, "sd_subject": 0.5, "sd_subject_x": math.sqrt(0.1)},
    "crossed": {"b_x": 0.1, "sd_subject": 0.5, "sd_item": 0.5},
    "logistic_glmm": {"b_intercept": math.log(0.3 / 0.7), "b_x": 0.25, "sd_subject": math.pi / math.sqrt(12)},
}


def build_study(workload, **parameters):
    family = "binomial" if workload == "logistic_glmm" else "gaussian"
    return {
        "design": "formula",
        "methods": ["fit"],
        "model": {"formula": FORMULAS[workload], "family": family, "index": ["subject", "item"]},
        "parameters": PARAMETERS[workload] | {"n_item": ROWS_PER_SUBJECT[workload]} | parameters,
    }


def run_mcstudy(workload, subject_count, replicates):
    study = build_study(workload, n_subject=subject_count)
    with tempfile.TemporaryDirectory() as directory:
        results = mcstudy.run(study, out=directory, jobs=1, progress=False, replicates=replicates)
    return next(row["rejection"] for row in results.arrow("summary").to_pylist() if row["estimand"] == "b_x")


def run_mcpower(workload, subject_count, replicates):
    formula = FORMULAS[workload].replace("~", "=").replace(" | ", "|")
    model = MCPower(formula, family="logit" if workload == "logistic_glmm" else "lme")
    model.set_effects(f"x={PARAMETERS[workload]['b_x']}")
    slopes = {"random_slopes": ["x"], "slope_variance": 0.1} if workload == "random_slope" else {}
    model.set_cluster("subject", ICC=0.2, n_clusters=subject_count, **slopes)
    if workload == "crossed":
        model.set_cluster("item", ICC=0.2, n_clusters=ROWS_PER_SUBJECT[workload])
    if workload == "logistic_glmm":
        model.set_baseline_probability(0.3)
    row_count = subject_count * ROWS_PER_SUBJECT[workload]
    result = model.find_power(row_count, target_test="x", n_sims=replicates, progress_callback=False, verbose=False)
    return result["power_uncorrected"][0][-1]


def measure_plan():
    """Print the wall time of a plan for the number of subjects in the crossed design."""
    plan = {"solve": "n_subject", "between": [4, 400], "goal": "rejection", "at_least": 0.8}
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as directory:
        study = build_study("crossed") | {"estimands": ["b_x"], "plan": plan}
        subject_count = mcstudy.plan(study, out=directory, jobs=1, progress=False).plan.value[0]
    print(
        f"The plan for 80% power in `crossed` found {subject_count:g} subjects in {time.perf_counter() - start:.1f} s."
    )


def main():
    _engine.set_n_threads(1)
    workloads = sys.argv[1:] or list(SUBJECT_COUNTS)
    print("Microseconds of CPU time for each replicate.\n")
    print("| workload | subjects | mcstudy | MCPower | speed-up | power: mcstudy, MCPower |\n|" + " --- |" * 6)
    ratios = []
    for workload in workloads:
        for subject_count in SUBJECT_COUNTS[workload]:
            (own_time, own_power), (peer_time, peer_power) = (
                measure_nanoseconds(functools.partial(run, workload, subject_count), runs=2)
                for run in (run_mcstudy, run_mcpower)
            )
            ratios.append(peer_time / own_time)
            times = f"{own_time / 1000:,.1f} | {peer_time / 1000:,.1f} | {ratios[-1]:.1f}"
            print(f"| {workload} | {subject_count} | {times} | {own_power:.3f}, {peer_power:.3f} |", flush=True)
    print(f"\nSpeed-up: geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}.")
    if "crossed" in workloads:
        measure_plan()


if __name__ == "__main__":
    main()

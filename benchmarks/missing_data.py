"""MMRM and multiple imputation beside R's mmrm and mice, and the cost of dropout, on one core.

Usage: python benchmarks/missing_data.py

mcstudy does the whole job: every estimand and measure, stored as Parquet. R gives only the power, of 50 replicates.
"""

import functools
import os
import subprocess
import tempfile
from pathlib import Path

from peers.timing import ONE_CORE, measure_nanoseconds

import mcstudy

MMRM = {
    "design": "longitudinal_trial",
    "methods": ["mmrm"],
    "parameters": {"n": 50, "baseline": False, "mean": 0, "sd": 1, "effect": 0.5, "dropout": 0.1},
}
IMPUTATION = {
    "design": "formula",
    "methods": [{"name": "multiple_imputation", "method": "fit", "imputations": 20}],
    "model": {"formula": "y ~ x", "missing": {"x": 0.3}},
    "parameters": {"n": 100, "b_x": 0.3},
}
STUDIES_BY_PEER = {"mmrm": MMRM, "mice": IMPUTATION, "mice_one_pass": IMPUTATION}
TRIALS = [{"n": 20}, {"n": 200}, {"n": 20, "distribution": "exponential"}, {"n": 20, "units": "percent"}]


def run_mcstudy(study, replicates):
    with tempfile.TemporaryDirectory() as directory:
        results = mcstudy.run(study, out=directory, jobs=1, progress=False, replicates=replicates)
    return next(
        row["rejection"] for row in results.arrow("summary").to_pylist() if row["estimand"] in ("effect", "b_x")
    )


def measure_study(study):
    return measure_nanoseconds(functools.partial(run_mcstudy, study), runs=2)


def measure_peer(workload):
    command = ["Rscript", Path(__file__).parent / "peers" / "missing_data.R", workload]
    return map(float, subprocess.check_output(command, env=os.environ | ONE_CORE, text=True).split())


def main():
    print("Microseconds of CPU time for each replicate.\n")
    print("| peer | mcstudy | R | speed-up | power: mcstudy, R |\n|" + " --- |" * 5)
    for workload, study in STUDIES_BY_PEER.items():
        (own_time, own_power), (peer_time, peer_power) = measure_study(study), measure_peer(workload)
        times = f"{own_time / 1000:,.1f} | {peer_time / 1000:,.0f} | {peer_time / own_time:,.0f}"
        print(f"| {workload} | {times} | {own_power:.3f}, {peer_power:.2f} |", flush=True)
    print("\nNanoseconds for each replicate of controlled_trial with its default methods.\n")
    print("| parameters | no dropout | 20% dropout | ratio |\n|" + " --- |" * 4)
    for parameters in TRIALS:
        complete_time, dropout_time = (
            measure_study({"design": "controlled_trial", "parameters": parameters | {"dropout": dropout}})[0]
            for dropout in (0, 0.2)
        )
        label = ", ".join(f"{name} = {value}" for name, value in parameters.items())
        print(
            f"| {label} | {complete_time:,.0f} | {dropout_time:,.0f} | {dropout_time / complete_time:.2f} |", flush=True
        )


if __name__ == "__main__":
    main()

"""Trials with three looks beside rpact, on one core. It needs Rscript with rpact on the PATH.

Usage: python benchmarks/sequential.py [WORKLOAD ...]

Both use O'Brien-Fleming spending at a one-sided 0.025, with 100 subjects in each group. mcstudy does the whole job:
every measure, stored as Parquet.
"""

import functools
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from peers.timing import ONE_CORE, measure_nanoseconds

import mcstudy

WORKLOADS = {
    "means": {
        "design": "two_groups",
        "methods": [{"name": "sequential", "method": "student"}],
        "alternative": "greater",
        "parameters": {"n": 100, "sd": 1, "difference": 0.4},
    },
    "logrank": {
        "design": "survival",
        "methods": [{"name": "sequential", "method": "logrank"}],
        "alternative": "less",
        "parameters": {"n": 100, "median": math.log(2) / 0.1, "hazard_ratio": 0.7, "accrual": 12, "events": 120},
    },
}


def run_mcstudy(workload, replicates):
    study = WORKLOADS[workload] | {"alpha": 0.025}
    with tempfile.TemporaryDirectory() as directory:
        results = mcstudy.run(study, out=directory, jobs=1, progress=False, replicates=replicates)
        return results.arrow("summary")["rejection"][0].as_py()


def measure_rpact(workload):
    command = ["Rscript", Path(__file__).parent / "peers" / "with_rpact.R", workload]
    return tuple(map(float, subprocess.check_output(command, env=os.environ | ONE_CORE).split()))


def main():
    print("| workload | mcstudy, µs | rpact, µs | ratio | mcstudy's power | rpact's power |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for workload in sys.argv[1:] or WORKLOADS:
        nanoseconds, power = measure_nanoseconds(functools.partial(run_mcstudy, workload), seconds=1)
        peer_nanoseconds, peer_power = measure_rpact(workload)
        timings = f"{nanoseconds / 1000:.2f} | {peer_nanoseconds / 1000:.1f} | {peer_nanoseconds / nanoseconds:.1f}"
        print(f"| {workload} | {timings} | {power:.3f} | {peer_power:.3f} |", flush=True)


if __name__ == "__main__":
    main()

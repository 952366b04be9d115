"""mcstudy beside its peers, in one run.

Usage: python benchmarks/compare.py [WORKLOAD ...] [--sizes all] [--avx2] [--seconds 0.4]

MCPower takes part if it is installed, and SimDesign if Rscript is on the path and has it. The workload
`wide_ols`, with 300 slopes, runs only if it is named.
"""

import argparse
import importlib.util
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from peers.timing import ONE_CORE

PEERS = Path(__file__).parent / "peers"
DISTRIBUTIONS = ["uniform", "exponential", "laplace", "gamma", "t", "lognormal", "contaminated"]
DEFAULT_SIZES = {
    "welch": 20,
    "raw_vs_log": 20,
    "ols": 100,
    "logistic": 200,
    "mann_whitney": 30,
    "bootstrap": 30,
    "mixed": 300,
    **{f"welch_{name}": 20 for name in DISTRIBUTIONS},
    "wide_ols": 400,
}
# These run only when they are named, and have their own ranges of sizes.
MODEL_SIZES = {"cox": [30, 100, 1000], "meta_reml": [5, 10, 100]}
MIN_SIZES = {"mixed": 40, "wide_ols": 400}  # mixed has at least two clusters of ten in each group
STATISTICS_WORKLOADS = {"welch", "ols", "mixed"}  # mcstudy draws their sufficient statistics, unless n is small
STATISTICS_PEER = "numba_statistics"
SIMDESIGN_WORKLOADS = {"welch", "raw_vs_log", "ols", "logistic", "mann_whitney", "bootstrap"}
MAX_RATIO = 6  # a cap in the geometric mean, so that a few workloads cannot dominate it
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+bmi,+bmi2"}


def parse_sizes(workload, specification):
    if workload in MODEL_SIZES and specification in ("usual", "all"):
        return MODEL_SIZES[workload]
    default = DEFAULT_SIZES.get(workload, 0)
    sizes_by_name = {"usual": [default], "all": [10, round(default / 3), default, 5 * default, 2000]}
    return sorted(
        {max(int(n), MIN_SIZES.get(workload, 2)) for n in sizes_by_name.get(specification) or specification.split(",")}
    )


def run_peer(command, environment):
    output = subprocess.run(
        command, env=os.environ | environment, stdout=subprocess.PIPE, text=True, check=False
    ).stdout
    return [json.loads(record) for record in output.splitlines() if record.startswith("{")]


def measure_cases(cases, environment, rounds):
    """Return each program's best time. Programs alternate, so that drift in the machine's speed affects all."""
    peers = ["mcstudy", "numba", STATISTICS_PEER, "numpy", *["mcpower"] * bool(importlib.util.find_spec("mcpower"))]
    records = []
    for _, family_cases in itertools.groupby(cases, key=lambda case: case[0].startswith("welch_") or case[0]):
        arguments = [f"{workload}:{n}" for workload, n in family_cases]
        has_statistics_peer = arguments[0].startswith(("welch:", "ols:"))
        for peer in peers * rounds:
            if peer != STATISTICS_PEER or has_statistics_peer:
                records += run_peer([sys.executable, PEERS / f"with_{peer}.py", *arguments], environment)
    for workload, n in cases if shutil.which("Rscript") else ():
        if workload in SIMDESIGN_WORKLOADS and n == DEFAULT_SIZES[workload]:
            records += run_peer(["Rscript", PEERS / "with_simdesign.R", workload, str(n), "2000"], environment)
    best = {}
    for record in records:
        key = record["workload"], record["n"], record["peer"]
        best[key] = min(best.get(key, record), record, key=lambda record: record["ns"])
    return best


def print_table(cases, records_by_case):
    """Print a row for each of `cases`, and return the speed-ups over the fastest peer that draws observations."""
    peers = list(dict.fromkeys(peer for *case, peer in records_by_case if tuple(case) in cases))
    headers = ["workload", "n", *peers, "speed-up", *[f"over {STATISTICS_PEER}"] * (STATISTICS_PEER in peers), "check"]
    print(f"| {' | '.join(headers)} |\n|{' --- |' * len(headers)}")
    ratios = []
    for case in cases:
        records = {peer: records_by_case[*case, peer] for peer in peers if (*case, peer) in records_by_case}
        cells = [*map(str, case), *(f"{records[peer]['ns']:,.0f}" if peer in records else "" for peer in peers)]
        own_record, statistics_record = records.pop("mcstudy"), records.pop(STATISTICS_PEER, None)
        check = ""
        if best := min(records.values(), key=lambda record: record["ns"], default=None):
            ratios.append(best["ns"] / own_record["ns"])
            measure = next(name for name in ("coverage", "rejection") if name in own_record and name in best)
            check = f"{measure} {own_record[measure]:.3f}, {best[measure]:.3f}"
        cells.append(f"{ratios[-1]:.1f}" if best else "")
        if STATISTICS_PEER in peers:
            cells.append(f"{statistics_record['ns'] / own_record['ns']:.1f}" if statistics_record else "")
        print(f"| {' | '.join(cells)} | {check} |")
    return ratios


def print_summary(title, ratios):
    if ratios:
        mean = statistics.geometric_mean(min(ratio, MAX_RATIO) for ratio in ratios)
        print(f"\n{title}: geometric mean {mean:.2f} with each ratio capped at {MAX_RATIO}, least {min(ratios):.2f}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=[name for name in DEFAULT_SIZES if name != "wide_ols"])
    parser.add_argument("--sizes", default="usual", help="usual, all, or a list such as 5,1000")
    parser.add_argument("--avx2", action="store_true", help="limit Numba to AVX2, for us and for the Numba peer")
    parser.add_argument("--rounds", type=int, default=1, help="turns for each program; use several on a busy machine")
    parser.add_argument("--seconds", default="0.4", help="the least CPU time of one timed run")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(DEFAULT_SIZES | MODEL_SIZES):
        parser.error(f"unknown workload {min(unknown)}; choose from {', '.join(DEFAULT_SIZES | MODEL_SIZES)}")
    cases = [(workload, n) for workload in options.workloads for n in parse_sizes(workload, options.sizes)]
    environment = ONE_CORE | {"BENCHMARK_SECONDS": options.seconds} | (AVX2 if options.avx2 else {})
    records_by_case = measure_cases(cases, environment, options.rounds)
    print("Nanoseconds of CPU time for each replicate; the check is mcstudy's figure beside the fastest peer's.\n")
    all_ratios = []
    for title, draws_statistics in (("Drawing observations", False), ("Drawing statistics", True)):
        if selected_cases := [case for case in cases if (case[0] in STATISTICS_WORKLOADS) == draws_statistics]:
            ratios = print_table(selected_cases, records_by_case)
            print_summary(title, ratios)
            all_ratios += ratios
    print_summary("All workloads", all_ratios)


if __name__ == "__main__":
    main()

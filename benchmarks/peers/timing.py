"""Command line shared by the Python peers: PEER.py WORKLOAD:N ... prints one JSON line for each that it can do."""

import json
import os
import sys
import time

SECONDS = float(os.environ.get("BENCHMARK_SECONDS", "0.4"))
ONE_CORE = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")


def measure_cpu_seconds(work, *arguments):
    start = time.process_time()
    result = work(*arguments)
    return time.process_time() - start, result


def measure_nanoseconds(work, seconds=SECONDS, runs=3, min_replicates=16):
    """Return the CPU time for each replicate of work(replicates): the best of several sufficiently long runs."""
    work(min_replicates)  # compile and warm up
    # Long enough that what a call costs whatever its size, such as writing files, is a small part.
    replicates, seconds = (
        min_replicates,
        max(seconds, min(20 * measure_cpu_seconds(work, min_replicates)[0], 5 * seconds)),
    )
    while (elapsed := measure_cpu_seconds(work, replicates)[0]) < seconds / 2:
        replicates = int(replicates * min(16, seconds / max(elapsed, 1e-4)))
    elapsed, figures = min((measure_cpu_seconds(work, replicates) for _ in range(runs)), key=lambda run: run[0])
    return elapsed / replicates * 1e9, figures


def main(peer, workloads):
    for name, n in (argument.split(":") for argument in sys.argv[1:]):
        if name in workloads:
            try:
                ns, figures = measure_nanoseconds(lambda replicates: workloads[name](int(n), replicates))  # noqa: B023
            except Exception as error:  # a peer that cannot do a size, as with a singular fit, is left out there
                print(f"{peer} cannot do {name} at n = {n}: {error}", file=sys.stderr)
                continue
            figures = {key: round(float(value), 4) for key, value in figures.items()}
            print(json.dumps({"peer": peer, "workload": name, "n": int(n), "ns": ns, **figures}), flush=True)

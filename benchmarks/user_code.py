"""Users' per-replicate Welch test, compiled and not, beside a hand-written Numba loop.

Usage: python benchmarks/user_code.py [N ...]
"""

import sys
from pathlib import Path

import numpy as np

import mcstudy

sys.path.insert(0, str(Path(__file__).parent / "peers"))
from timing import measure_nanoseconds
from with_numba import run_welch


def two_normal_groups(rng, n=20):
    return {"y1": rng.normal(0, 1, n), "y2": rng.normal(0, 2, n)}


def welch(y1, y2):
    v1, v2 = y1.var(ddof=1) / len(y1), y2.var(ddof=1) / len(y2)
    df = (v1 + v2) ** 2 / (v1**2 / (len(y1) - 1) + v2**2 / (len(y2) - 1))
    return {"shift": mcstudy.Estimate(y2.mean() - y1.mean(), se=(v1 + v2) ** 0.5, df=df)}


def build_study_runner(design, method, n, is_compiled):
    study = {
        "design": mcstudy.design(design, truth={"shift": 0}, compile=is_compiled),
        "methods": [mcstudy.method(method, compile=is_compiled)],
        "parameters": {"n": n},
        "null_values": {"shift": 0},
    }
    return lambda replicates: mcstudy.run(study, jobs=1, progress=False, replicates=replicates)


def measure_engine_nanoseconds(n):
    """Time the engine alone, on uncompiled functions that return constants, less their own time."""
    arrays = {"y1": np.zeros(n), "y2": np.ones(n)}

    def constant_design(rng, n=20):
        return arrays

    def constant_method(y1, y2):
        return {"shift": mcstudy.Estimate(0.1, se=1.0, df=10.0)}

    def call_directly(replicates):
        for _ in range(replicates):
            constant_method(**constant_design(None, n=n))

    total = measure_nanoseconds(build_study_runner(constant_design, constant_method, n, False))[0]
    return total - measure_nanoseconds(call_directly)[0]


def measure_row(n):
    loop = measure_nanoseconds(lambda replicates: run_welch("normal", n, replicates))[0]
    compiled, uncompiled = (
        measure_nanoseconds(build_study_runner(two_normal_groups, welch, n, is_compiled))[0]
        for is_compiled in (True, False)
    )
    times = (f"{nanoseconds:,.0f}" for nanoseconds in (loop, compiled, uncompiled, measure_engine_nanoseconds(n)))
    return [str(n), *times, f"{compiled / loop:.2f}", f"{uncompiled / compiled:.0f}"]


if __name__ == "__main__":
    print("| n | Numba loop, ns | compiled, ns | uncompiled, ns | engine's part of it, ns | compiled / loop | gain |")
    print("| --- " * 7 + "|")
    for size in sys.argv[1:] or (10, 20, 200, 2000):
        print(f"| {' | '.join(measure_row(int(size)))} |", flush=True)

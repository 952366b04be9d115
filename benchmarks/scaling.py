"""How time and memory grow, and what each interface costs.

Usage: python benchmarks/scaling.py [CHECK ...]
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import mcstudy

PEERS = Path(__file__).parent / "peers"
sys.path.append(str(PEERS))
from timing import measure_nanoseconds  # noqa: E402

COMMAND = [sys.executable, "-m", "mcstudy"]
WELCH = ["run", "two_groups", "methods=welch", "sd2=100", "--quiet"]
# A child's peak counts the memory of the process that forked it, so a small process stands between.
MEASURING_PROGRAM = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def time_process(*arguments, program=COMMAND, runs=1, cwd=None, **environment):
    """Return the minimum seconds of a command in an empty directory, and the peak MB of its largest process."""
    results = []
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as directory:
            command = [sys.executable, "-c", MEASURING_PROGRAM, *program, *map(str, arguments)]
            output = subprocess.check_output(command, cwd=cwd or directory, env=os.environ | environment, text=True)
            results.append(tuple(map(float, output.split())))
    return min(results)


def time_replicate(study):
    return measure_nanoseconds(
        lambda replicates: mcstudy.run(study, jobs=1, progress=False, replicates=replicates), 1.0
    )[0]


def measure_start_up():
    imports = time_process(
        "import numba, pandas, pyarrow.parquet, scipy.special", program=[sys.executable, "-c"], runs=5
    )[0]
    yield "importing Numba, pandas, pyarrow.parquet and scipy.special", f"{imports:.2f} s"
    for name, arguments in (("a small study, warm", ["run", "two_groups", "--quiet"]), ("`--help`", ["--help"])):
        seconds = time_process(*arguments, runs=5)[0]
        yield name, f"{seconds:.2f} s, {seconds / imports:.2f} × the imports"
    with tempfile.TemporaryDirectory() as cache:
        study = PEERS.parents[1] / "configs" / "coverage.toml"
        yield (
            "the very first run of `coverage.toml`",
            f"{time_process('run', study, '--quiet', NUMBA_CACHE_DIR=cache)[0]:.1f} s",
        )


def measure_cores():
    def time_run(replicates, jobs):
        return time_process(*WELCH, "--replicates", replicates, "--jobs", jobs)[0]

    def time_two_runs():
        with ThreadPoolExecutor() as threads:
            return max(threads.map(time_run, ["5e8"] * 2, [1] * 2))

    one, two, concurrent = np.min([(time_run("1e9", 1), time_run("1e9", 2), time_two_runs()) for _ in range(2)], axis=0)
    yield "10⁹ `welch` replicates on one core, and on two", f"{one:.1f} s, {two:.1f} s: {one / two:.2f} ×"
    yield (
        "the same as two separate runs at once, the most that two cores can give",
        f"{concurrent:.1f} s: {one / concurrent:.2f} ×",
    )


def measure_memory():
    small, large = (time_process(*WELCH, "--replicates", count, "--jobs", 1)[1] for count in ("1e7", "1e8"))
    yield "peak memory at 10⁷ and 10⁸ replicates", f"{small:.0f} MB, {large:.0f} MB"


def measure_many_cells():
    one = time_process(*WELCH, "--replicates", "2e8", "--jobs", 1)[0]
    many = time_process(*WELCH, "difference=1..20000", "--replicates", "1e4", "--jobs", 1)[0]
    yield (
        "20,000 cells of 10,000 replicates, and the same in one cell",
        f"{many:.1f} s, {one:.1f} s: {many / one:.2f} ×",
    )
    seconds, peak = time_process(*WELCH, "difference=1..100000", "--replicates", 100)
    yield "100,000 cells of 100 replicates", f"{seconds:.0f} s, {peak:.0f} MB"


def measure_large_sample():
    n, rng = 2_000_000, np.random.default_rng()
    parameters = {"n": n, "distribution": "exponential"}  # normal data would be drawn as statistics
    own_time = time_replicate({"design": "one_sample", "methods": "t", "parameters": parameters}) / n
    peer_time = (
        measure_nanoseconds(lambda replicates: [rng.standard_exponential(n).size for _ in range(replicates)])[0] / n
    )
    peak = time_process(
        "run", "one_sample", f"n={n}", "distribution=exponential", "--replicates", 200, "--jobs", 1, "--quiet"
    )[1]
    yield (
        "n = 2,000,000, exponential: the whole job, and NumPy's draws alone",
        f"{own_time:.1f} ns, {peer_time:.1f} ns a value; {peak:.0f} MB",
    )


def measure_user_code():
    def draw_groups(rng, n=20):
        return {"y1": rng.normal(size=n), "y2": rng.normal(size=n)}

    def subtract_first_values(y1, y2):
        return {"shift": mcstudy.Estimate(y2[0] - y1[0], se=2**0.5)}

    @mcstudy.method(batch=True)
    def pooled(y1, y2):
        n1, n2 = len(y1), len(y2)
        variance = (y1.var(axis=0) * n1 + y2.var(axis=0) * n2) / (n1 + n2 - 2)
        se = (variance * (1 / n1 + 1 / n2)) ** 0.5
        return {"difference": mcstudy.Estimate(y2.mean(axis=0) - y1.mean(axis=0), se=se, df=n1 + n2 - 2)}

    rng = np.random.default_rng()
    direct_time = measure_nanoseconds(
        lambda replicates: all(subtract_first_values(**draw_groups(rng)) for _ in range(replicates))
    )[0]
    engine_time = time_replicate(
        {
            "design": mcstudy.design(draw_groups, truth={"shift": 0}),
            "methods": subtract_first_values,
            "null_values": {"shift": 0},
        }
    )
    yield (
        "what the engine adds to a plain design and method",
        f"{(engine_time - direct_time) / 1000:.1f} µs a replicate",
    )
    own_time = time_replicate({"design": "two_groups", "methods": pooled})
    peer_time = json.loads(subprocess.check_output([sys.executable, PEERS / "with_numpy.py", "welch:20"]))["ns"]
    yield (
        "a batch method in NumPy, and the NumPy peer's `welch`",
        f"{own_time:.0f} ns, {peer_time:.0f} ns: {peer_time / own_time:.1f} ×",
    )


def measure_planning():
    study = {"design": "two_groups", "methods": "student", "parameters": {"sd": 1, "difference": 0.5}}
    times = []
    for seed in range(6):
        start = time.perf_counter()
        results = mcstudy.plan(study | {"seed": seed, "plan": {"at_least": 0.8, "between": [2, 2000]}}, progress=False)
        times.append(time.perf_counter() - start)
    yield (
        "the d = 0.5 plan, warm (median of five seeds)",
        f"{np.median(times[1:]):.2f} s, n = {results.plan.value[0]:g}",
    )
    if shutil.which("Rscript"):
        runs = [
            json.loads(subprocess.check_output(["Rscript", PEERS / "simsolve.R"]).splitlines()[-1]) for _ in range(3)
        ]
        seconds, solutions = np.median([run["seconds"] for run in runs]), ", ".join(f"{run['n']:.1f}" for run in runs)
        yield (
            "SimSolve on the same (median of three)",
            f"{seconds:.2f} s, n = {solutions}: {seconds / np.median(times[1:]):.1f} ×",
        )


def measure_commands():
    rng = np.random.default_rng(1)
    for cells, rows in ((4, 1000), (10_000, 1_000_000)):
        with tempfile.TemporaryDirectory() as directory:
            for shard in ("1/2", "2/2"):
                time_process(
                    *WELCH,
                    f"difference=1..{cells}",
                    "--replicates",
                    1000,
                    "--shard",
                    shard,
                    "--out",
                    "a",
                    cwd=directory,
                )
            yield f"`merge` of {cells:,} cells", f"{time_process('merge', 'a', '--quiet', cwd=directory)[0]:.1f} s"
            seconds, size = (
                time_process("report", "a", cwd=directory)[0],
                Path(directory, "a", "report.html").stat().st_size,
            )
            yield f"`report` on {cells:,} cells", f"{seconds:.1f} s, {size / 1e6:.1f} MB"
            table = np.column_stack([rng.normal(size=rows), np.ones(rows), np.arange(rows) % 4])
            np.savetxt(Path(directory, "t.csv"), table, "%.8g", ",", header="b,se,method", comments="")
            arguments = ["t.csv", "--estimate", "b", "--se", "se", "--truth", 0, "--method", "method"]
            yield (
                f"`summarise` of {rows:,} rows of CSV",
                f"{time_process('summarise', *arguments, cwd=directory)[0]:.1f} s",
            )


CHECKS = [
    measure_start_up,
    measure_cores,
    measure_memory,
    measure_many_cells,
    measure_large_sample,
    measure_user_code,
    measure_planning,
    measure_commands,
]

if __name__ == "__main__":
    print("| what | measured |\n| --- | --- |")
    for check in CHECKS:
        if check.__name__.removeprefix("measure_") in sys.argv[1:] or not sys.argv[1:]:
            for description, measured in check():
                print(f"| {description} | {measured} |", flush=True)

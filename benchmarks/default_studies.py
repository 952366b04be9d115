"""Each design's default study, with all its default methods, beside a checkout of another commit.

Usage: python benchmarks/default_studies.py CHECKOUT [DESIGN ...] [--rounds 2]

CHECKOUT is the root of the other source tree, as from `git worktree add ../old COMMIT`. Times are CPU time on one core,
less the set-up that a study of 16 replicates takes. The two versions take turns, and each keeps its best time.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent / "peers"))

from timing import ONE_CORE, measure_cpu_seconds

lazy import mcstudy

SECONDS = 0.3


def time_design(design, replicate_counts):
    """Return the nanoseconds for each replicate. `replicate_counts` remembers how many take about `SECONDS`."""

    def time_study(replicates):
        return measure_cpu_seconds(
            lambda: mcstudy.run({"design": design}, jobs=1, progress=False, replicates=replicates)
        )[0]

    setup_seconds = min(time_study(16) for _ in range(2))
    if design not in replicate_counts:
        time_study(2000)  # loads the kernels that only wide blocks use
        replicate_counts[design] = int(20_000 * SECONDS / max(time_study(20_000) - setup_seconds, 0.003))
    return (time_study(replicate_counts[design]) - setup_seconds) / replicate_counts[design] * 1e9


def serve_requests():
    """Print the time of each design that is named on standard input, or null if this version lacks it."""
    replicate_counts = {}
    for line in sys.stdin:
        try:
            print(json.dumps(time_design(line.strip(), replicate_counts)), flush=True)
        except mcstudy.InputError:
            print("null", flush=True)


def start_server(checkout):
    environment = os.environ | ONE_CORE | {"PYTHONPATH": str(checkout.resolve()), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, __file__, "--serve"]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def request_time(server, design):
    print(design, file=server.stdin, flush=True)
    return json.loads(server.stdout.readline())


def main():
    from mcstudy.catalogue import registry  # not at the top, since the other checkout may lack it

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("designs", nargs="*", default=list(registry.get_designs()))
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    if not (options.checkout / "mcstudy" / "__init__.py").exists():
        parser.error(f"{options.checkout} has no package mcstudy")
    ratios = []
    print("| design | other checkout, ns | this one, ns | speed-up |\n|" + " --- |" * 4)
    with start_server(options.checkout) as other, start_server(Path(__file__).parents[1]) as own:
        for design in options.designs:
            other_times, own_times = [], []
            while len(own_times) < options.rounds and (other_time := request_time(other, design)):
                other_times.append(other_time)
                own_times.append(request_time(own, design))
            if own_times:
                ratios.append(min(other_times) / min(own_times))
                print(f"| {design} | {min(other_times):,.0f} | {min(own_times):,.0f} | {ratios[-1]:.1f} |", flush=True)
    print(f"\nSpeed-up: geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


if __name__ == "__main__":
    serve_requests() if sys.argv[1:] == ["--serve"] else main()

"""The CPU time of plans for 80% power on one core in a warm process, beside the exact sample sizes.

Usage: python benchmarks/plans.py [--seeds COUNT]

With --seeds, count instead how often the 99% ranges of Student's t plans miss the exact sample size.
"""

import argparse
import math

from peers.timing import measure_cpu_seconds
from scipy import optimize, stats

import mcstudy

MIXED_MODEL = {
    "design": "formula",
    "methods": ["fit"],
    "model": {"formula": "y ~ x + (1 + x | subject)", "index": ["subject", "visit"]},
    "parameters": {"n_visit": 10, "b_x": 0.3, "sd_subject": 1, "sd_subject_x": 0.5},
    "estimands": ["b_x"],
    "plan": {"solve": "n_subject", "between": [5, 500], "at_least": 0.8},
}


def compute_exact_size(difference):
    def compute_margin(n):
        distribution = stats.nct(2 * n - 2, difference * math.sqrt(n / 2))
        critical_value = stats.t.isf(0.025, 2 * n - 2)
        return distribution.sf(critical_value) + distribution.cdf(-critical_value) - 0.8

    return math.ceil(optimize.brentq(compute_margin, 12 / difference**2, 24 / difference**2))


def build_student_study(difference, distribution="normal"):
    return {
        "design": "two_groups",
        "methods": ["student"],
        "parameters": {"sd": 1, "difference": difference, "distribution": distribution},
        "plan": {"between": [2, 20_000], "at_least": 0.8},
    }


def solve_study(study):
    return mcstudy.plan(study, jobs=1, progress=False).plan.iloc[0]


def print_times():
    cases = [
        *((f"Student, d = {d}", build_student_study(d), compute_exact_size(d), 1) for d in (0.5, 0.2, 0.04)),
        ("Student, d = 0.2, gamma(2)", build_student_study(0.2, "gamma(2)"), "", 5),
        ("Student, d = 0.2, lognormal(1)", build_student_study(0.2, "lognormal(1)"), "", 5),
        ("random slopes, 10 visits", MIXED_MODEL, "", 30),
    ]
    print("| plan | solution | 99% range | exact | seconds | target |\n" + "| --- " * 6 + "|")
    for name, study, exact, target_seconds in cases:
        solve_study(study | {"replicates": 16})  # loads the kernels
        seconds, solution = measure_cpu_seconds(solve_study, study)
        interval = f"{solution.lower:.0f} to {solution.upper:.0f}"
        print(
            f"| {name} | {solution.value:.0f} | {interval} | {exact} | {seconds:.2f} | {target_seconds} |", flush=True
        )


def print_misses(seed_count):
    print("| d | exact | plans | ranges that miss it | solutions that equal it |\n" + "| --- " * 5 + "|")
    for difference in (0.5, 0.2, 0.04):
        exact = compute_exact_size(difference)
        solutions = [solve_study(build_student_study(difference) | {"seed": seed}) for seed in range(seed_count)]
        miss_count = sum(not solution.lower <= exact <= solution.upper for solution in solutions)
        equal_count = sum(solution.value == exact for solution in solutions)
        print(f"| {difference} | {exact} | {seed_count} | {miss_count} | {equal_count} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int)
    if seed_count := parser.parse_args().seeds:
        print_misses(seed_count)
    else:
        print_times()

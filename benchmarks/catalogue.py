"""Every method in the registry, on one core.

Usage: python benchmarks/catalogue.py [DESIGN[.METHOD] ...] [--times 5] [--hard]

mcstudy does the whole job; its set-up, which includes any simulated truth and the files, is shown apart. A peer draws
the table of counts, or as many normal values as the sample has, and makes one call. Where neither SciPy nor
statsmodels has the method, the loop is over mcstudy's own formula, one replicate at a time.
"""

import argparse
import copy
import functools
import itertools
import math
import os
import sys
import warnings
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"
sys.path.append(str(Path(__file__).parent / "peers"))

import numpy as np
from timing import measure_cpu_seconds, measure_nanoseconds
from with_scipy import LOOPED, TUNED, VECTORISED

import mcstudy
from mcstudy.catalogue import registry
from mcstudy.model.declaration import call_with_available, get_required_arguments
from mcstudy.simulation.block import ScaledBlock
from mcstudy.simulation.cell import CellSimulator
from mcstudy.study.study import Study

GOALS = {"SciPy": 3, "library loop": 100, "own loop": 100}
ROUNDS = 3
# What some methods need that their design lacks by default.
REQUIRED_PARAMETERS = {
    "contingency.yates": {"table": [[1, 1], [1, 1]]},
    "contingency.fisher": {"table": [[1, 1], [1, 1]]},
    "k_groups.ancova": {"covariate_r": 0.5},
    "k_groups.equal_slopes": {"covariate_r": 0.5},
    "correlation.partial": {"controls": 2, "control_r": 0.3},
    "controlled_trial.moderated": {"responses": 10, "moderator_r": 0.5},
    "controlled_trial.each_error": {"post_tests": 2},
    "crossover.abel": {"sequences": ["TRTR", "RTRT"], "units": "percent"},
    "crossover.rsabe": {"sequences": ["TRTR", "RTRT"], "units": "percent"},
}
UNSET_SIZES = {"meta_analysis": {"studies": 10}}  # defaults that the design infers
rng = np.random.Generator(np.random.SFC64(1))


def time_call(work):
    return measure_nanoseconds(work, seconds=0.1, runs=1, min_replicates=1)[0]


def build_study(design, method, times, hard):
    defaults = design.defaults | UNSET_SIZES.get(design.name, {})
    size = next(name for name in ("n", "clusters", "studies") if defaults.get(name))
    parameters = {size: max(math.ceil(defaults[size] * times), 4)} | REQUIRED_PARAMETERS.get(
        f"{design.name}.{method.name}", {}
    )
    study = {"design": design.name, "methods": method.name, "parameters": parameters}
    if "raw" not in method.scales:
        study["scales"] = method.scales[0]
    if hard:
        parameters |= {"distribution": "gamma(4)"} if "distribution" in design.defaults else {}
        has_null = any(getattr(item, "null", None) is not None for item in method.estimands)
        scales = [scale for scale in ["raw", "log", "root", *["rank"] * has_null] if scale in method.scales]
        study |= {"levels": [0.9, 0.95, 0.99]} | ({"scales": scales} if design.outcome else {})
    return study


def time_numpy_draws(design, sample):
    """Return NumPy's nanoseconds to draw one replicate: its table of counts, or its number of normal values."""
    arrays = list(sample.groups[0].arrays.values())
    if design.counts and arrays[0].ndim == 3:
        cells = arrays[0].mean(-1).ravel()
        return time_call(lambda count: rng.multinomial(round(cells.sum()), cells / cells.sum(), count).size)
    value_count = sum(item.size for item in arrays if item.strides[-1]) / sample.replicate_count
    return value_count * time_call(lambda count: rng.standard_normal(count).size)


def build_peer_timers(design, method, simulator):
    """Return, by kind, functions that time the peers, in nanoseconds for each replicate."""
    size, scale = simulator.draw(0, 1).values_per_replicate, simulator.get_scales()[0]
    sample = simulator.draw(0, max(2, min(2000, 2**17 // size // (200 if "rng" in method.requested_arguments else 1))))
    values, draws = simulator.cell.values, time_numpy_draws(design, sample)
    configured_method = simulator.spec.configured_methods[0]
    single = ScaledBlock(simulator.draw_block(0, 1), scale)

    def time_vectorised(call):
        arguments = values | sample.groups[0].arrays
        return (
            draws
            + time_call(lambda blocks: [call_with_available(call, arguments) for _ in range(blocks)])
            / sample.replicate_count
        )

    def time_loop(call):
        arguments = [values | copy.deepcopy(item) for item in sample.replicates]  # some libraries write to their input
        return draws + time_call(
            lambda count: [call_with_available(call, arguments[r % len(arguments)]) for r in range(count)]
        )

    def time_own_loop():
        return draws + time_call(lambda count: [single.evaluate(configured_method) for _ in range(count)])

    kinds = (
        ("SciPy", VECTORISED, time_vectorised),
        ("library loop", LOOPED, time_loop),
        ("tuned loop", TUNED, time_loop),
    )
    timers = {
        kind: functools.partial(timer, calls[key])
        for kind, calls, timer in kinds
        for key in (method.name, f"{design.name}.{method.name}")
        if key in calls and {*get_required_arguments(calls[key])} <= {*values, *sample.names}
    }
    return timers or {"own loop": time_own_loop}


def measure_method(design, method, times, hard):
    """Return a row for each peer. mcstudy and its peers alternate, and each keeps its best time."""
    study = build_study(design, method, times, hard)
    seeds = itertools.count()  # a new one each time, or simulated truths would be remembered

    def time_study(replicates):
        seeded = study | {"seed": next(seeds)}
        return measure_cpu_seconds(lambda: mcstudy.run(seeded, jobs=1, progress=False, replicates=replicates))[0]

    setup_seconds, replicates = min(time_study(16) for _ in range(3)), 16
    for _ in range(2):  # the first search may stop early, at a kernel that only wide blocks compile
        while (elapsed := time_study(replicates) - setup_seconds) < max(0.15, setup_seconds):
            replicates *= 8 if elapsed < 0.03 else 2
    parsed_study = Study.read(study)
    simulator = CellSimulator(parsed_study.spec, parsed_study.cells[0])
    block_size = max(8, min(4088, 2**19 // simulator.draw(0, 1).values_per_replicate))
    draws = time_call(lambda blocks: all(simulator.draw(0, block_size) for _ in range(blocks))) / block_size
    peers = {"": lambda: math.nan} if hard else build_peer_timers(design, method, simulator)
    timers = [lambda: (time_study(replicates) - setup_seconds) / replicates * 1e9, *peers.values()]
    own_time, *peer_times = np.min([[timer() for timer in timers] for _ in range(ROUNDS)], axis=0)
    name = f"{design.name}.{method.name}"
    return [
        (name, own_time, own_time / draws, kind, item / own_time, setup_seconds)
        for kind, item in zip(peers, peer_times, strict=True)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--times", type=float, default=1, help="a multiple of each design's default size")
    parser.add_argument("--hard", action="store_true", help="skewed data, three levels and every scale, with no peer")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    rows = [
        row
        for design in registry.get_designs().values()
        if not design.is_factory  # mixed_models.py times the design formula
        for method in registry.get_design_methods(design)
        if not options.names or {design.name, f"{design.name}.{method.name}"} & {*options.names}
        for row in measure_method(design, method, options.times, options.hard)
    ]
    print("| method | set-up, s | ns a replicate | × its draws | peer | speed-up |\n|" + " --- |" * 6)
    rows.sort(key=lambda x: x[4] / GOALS.get(x[3], 100) if x[3] else -x[2])
    for name, own_time, over_draws, kind, ratio, setup_seconds in rows:
        speed_up = f"{ratio:,.1f}" if kind else ""
        print(f"| {name} | {setup_seconds:.2f} | {own_time:,.0f} | {over_draws:.1f} | {kind} | {speed_up} |")
    for kind, goal in GOALS.items():
        if ratios := [row[4] for row in rows if row[3] == kind]:
            met, median = sum(ratio >= goal for ratio in ratios), np.median(ratios)
            print(f"\n{kind}: {met} of {len(ratios)} reach {goal} ×; least {min(ratios):.1f}, median {median:.0f}")


if __name__ == "__main__":
    main()

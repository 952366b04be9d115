"""The adaptive search on synthetic curves whose crossing is known, and in plans."""

import math

import numpy as np
import pytest
from scipy import stats
from support import get_row

import mcstudy
from mcstudy.planning.evaluations import Evaluation, Precision
from mcstudy.planning.pooling import fit_crossing
from mcstudy.planning.search import ReplicateBudget, SearchGrid, StochasticRootSearch

PRECISION = Precision(
    get_tolerance=lambda point, replicate_count: max(1, point // 100),
    is_smooth=lambda point: True,
    max_point_replicates=10**6,
    max_replicates=4 * 10**6,
)


def search_curve(compute_power, rng):
    """Search a binomial curve for 80% power, and return the result and the number of replicates that it used."""
    coarse_grid = SearchGrid.from_bounds(0, 20_000, 1).build_coarse_grid()
    steps = StochasticRootSearch(coarse_grid, ReplicateBudget(512, 4096), True, False, PRECISION).find_crossing(False)
    tallies = {}
    evaluations = None
    try:
        while request := steps.send(evaluations):
            evaluations = {}
            for point, count in request.replicate_counts.items():
                successes, stored_count = tallies.get((point, request.is_independent), (0, 0))
                successes += rng.binomial(max(count - stored_count, 0), compute_power(point))
                count = max(count, stored_count)
                tallies[point, request.is_independent] = successes, count
                evaluations[point] = Evaluation(successes / count - 0.8, math.sqrt(0.16 / count), count)
    except StopIteration as stop:
        return stop.value, sum(count for _, count in tallies.values())


@pytest.mark.parametrize("crossing", [12.5, 30.9, 63.77, 105.05, 393.4, 9812.2])
def test_range_has_nominal_coverage_and_required_width(crossing):
    def compute_power(n):
        return math.erfc((1.959964 - 2.801585 * math.sqrt(n / crossing)) / math.sqrt(2)) / 2

    rng = np.random.default_rng(1)
    results, costs = zip(*(search_curve(compute_power, rng) for _ in range(200)), strict=True)
    miss_count = sum(not result.lower <= math.ceil(crossing) <= result.upper for result in results)
    assert stats.binom.sf(miss_count - 1, len(results), 0.01) > 1e-4
    assert all(result.upper - result.lower <= max(1, result.value // 100) for result in results)
    assert np.mean(costs) < 700_000


def test_step_in_curve_is_not_smoothed():
    result, _ = search_curve(lambda n: 0.79 if n < 500 else 0.81, np.random.default_rng(1))
    assert result.lower <= 500 <= result.upper <= result.lower + 5


def test_fit_recovers_root_of_quadratic_and_rejects_other_curves():
    points = (80, 95, 100, 120)
    crossing = fit_crossing({x: Evaluation((x - 98) * (300 - x) / 1e5, 1e-3, 1) for x in points})
    assert crossing.lower < crossing.estimate == pytest.approx(98, abs=1e-3)
    assert fit_crossing({x: Evaluation(0.05 if x > 97 else -0.05, 1e-3, 1) for x in points}) is None


@pytest.mark.parametrize(("difference", "expected"), [(0.2, 394), (0.04, 9813)])
def test_default_plan_stops_at_one_percent_and_shows_progress(difference, expected, capsys):
    study = {
        "design": "two_groups",
        "methods": ["student"],
        "parameters": {"sd": 1, "difference": difference},
        "plan": {"between": [2, 20_000], "at_least": 0.8},
    }
    results = mcstudy.plan(study, jobs=1, progress=True)
    solution = get_row(results.plan)
    assert solution.upper - solution.lower <= 0.01 * solution.value
    assert solution.value == pytest.approx(expected, rel=0.01)
    assert results.curve.replicates.sum() < 1_500_000
    assert "Refining n, between" in capsys.readouterr().err

"""Plans agree with expected power, coverage and width calculations."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from support import REFERENCE, assert_near, assert_reference, get_row, run

import mcstudy
from mcstudy import Estimate

POWER = {"solve": "n", "between": [2, 2000], "goal": "rejection", "at_least": 0.8}


def run_plan(design, methods, parameters, plan=POWER, out=None, **keys):
    return mcstudy.plan({"design": design, "methods": methods, "parameters": parameters, "plan": plan, **keys}, out, 1)


def solve_plan(*arguments, **keys):
    return get_row(run_plan(*arguments, **keys).plan)


def compute_t_power(d, n1, n2=None):
    n2 = n2 or n1
    df = n1 + n2 - 2
    noncentrality = d / math.sqrt(1 / n1 + 1 / n2)
    return stats.nct.sf(stats.t.isf(0.025, df), df, noncentrality) + stats.nct.sf(
        stats.t.isf(0.025, df), df, -noncentrality
    )


def assert_in_range(solution, expected):
    """Check against the 99% interval, widened by half so that a correct result fails for about 1 in 10,000 seeds."""
    tolerance = (solution.upper - solution.lower) / 4
    assert (
        solution.lower - math.ceil(tolerance) * solution.value.is_integer() - tolerance
        <= expected
        <= solution.upper + tolerance + 1e-9
    )


@pytest.mark.parametrize(("d", "n"), [(0.5, 64), (0.8, 26), (5, 3)])
def test_student_t_sample_size_is_exact(d, n):
    solution = solve_plan("two_groups", ["student"], {"sd": 1, "difference": d})
    assert (solution.value, solution.n, solution.n2, solution.holds_from, solution.status) == (n, n, n, n, "found")
    assert_near(solution, "achieved", compute_t_power(d, n))
    assert_near(solution, "coverage", 0.9)
    assert_near(solution, "size", 0.05)
    assert f"n = {n}" in solution.sentence
    assert "seed 1" in solution.sentence


def test_small_effect_sample_size_is_within_one_percent():
    assert solve_plan(
        "two_groups", ["student"], {"sd": 1, "difference": 0.2}, replicates=200_000
    ).value == pytest.approx(394, rel=0.01)
    assert_reference("n_two_sample", optimize.brentq(lambda n: compute_t_power(0.5, n) - 0.8, 10, 100))


def test_correlation_sample_size_matches_reference():
    solution = solve_plan("correlation", ["fisher_z"], {"r": 0.3}, estimands=["r"])
    assert solution.upper - solution.lower <= 1
    assert solution.lower <= float(REFERENCE["n_correlation"]["value"]) <= solution.upper
    assert_near(solution, "size", 0.05)


@pytest.mark.parametrize("solve", ["n", "difference"])
def test_solution_interval_has_nominal_coverage_and_achieved_is_unbiased(solve):
    parameters = {"n": {"difference": 0.6}, "difference": {"n": 10}}[solve]
    expected = 45 if solve == "n" else optimize.brentq(lambda d: compute_t_power(d, 10) - 0.8, 0.1, 3)
    plan = POWER | {"solve": solve, "between": [2, 200] if solve == "n" else [0, 3]}
    solutions = pd.DataFrame(
        solve_plan("two_groups", ["student"], parameters | {"sd": 1}, plan, seed=s, replicates=2000) for s in range(80)
    )
    assert stats.binom.sf(((solutions.lower > expected) | (solutions.upper < expected)).sum() - 1, 80, 0.01) > 1e-4
    assert (solutions.upper - solutions.lower).median() < 0.25 * expected
    errors = solutions.achieved - [
        compute_t_power(d, n) for d, n in zip(solutions.difference, solutions.n, strict=True)
    ]
    assert abs(errors.mean()) < 4 * errors.sem()


@pytest.mark.parametrize(("p", "first_n", "stable_n"), [(0.75, 23, 28), (0.7, "n_binomial_first", "n_binomial_holds")])
def test_sawtooth_power_is_enumerated(p, first_n, stable_n):
    solution = solve_plan("proportion", ["clopper_pearson"], {"p": p}, null_values={"p": 0.5}, alternative="greater")
    for value, expected in ((solution.value, first_n), (solution.holds_from, stable_n)):
        assert_reference(expected, value) if isinstance(expected, str) else np.testing.assert_equal(value, expected)
    critical_value = stats.binom.isf(0.05, solution.value, 0.5)
    assert (solution.achieved, solution["size"]) == pytest.approx(
        stats.binom.sf(critical_value, solution.value, [p, 0.5])
    )
    assert (solution.achieved_mcse, solution.lower, solution.upper) == (0, solution.value, solution.value)


@pytest.mark.parametrize(("difference", "keys"), [(0, {}), (-20, {"alternative": "greater"})])
def test_unreachable_goal_has_status_not_reached(difference, keys):
    solution = solve_plan("two_groups", ["student"], {"difference": difference}, **keys)
    assert solution.status == "not_reached"
    assert solution[["value", "n", "holds_from", "sentence"]].isna().all()
    assert 0.01 < solution.achieved < 0.06


def test_goal_met_at_lower_bound_has_status_met_at_start():
    solution = solve_plan(
        "two_groups", ["student"], {"difference": 100}, POWER | {"between": [30, 60]}, replicates=5000
    )
    assert (solution.status, solution.value) == ("met_at_start", 30)


def test_dependent_parameters_follow_the_solution_in_each_cell():
    plan = POWER | {"solve": "total", "between": [3, 1000]}
    parameters = {"n": "total / (1 + ratio)", "n2": "ratio * n", "sd": 1, "difference": 0.8}
    for solution in run_plan(
        "two_groups", ["student"], parameters, plan, grid={"ratio": [1, 2]}, replicates=200_000
    ).plan.itertuples():
        assert solution.n2 == solution.ratio * solution.n
        assert (
            compute_t_power(0.8, solution.n - 1, solution.n2 - solution.ratio) < 0.804
            and compute_t_power(0.8, solution.n, solution.n2) > 0.796
        )


def test_decreasing_objective_gives_largest_value():
    solution = solve_plan(
        "two_groups", ["student"], {"difference": 1}, POWER | {"solve": "sd", "between": [0.1, 5]}, replicates=5e4
    )
    assert_in_range(solution, 1 / optimize.brentq(lambda d: compute_t_power(d, 20) - 0.8, 0.1, 3))


def test_non_inferiority_equivalence_width_and_assurance_match_theory():
    keys = {"replicates": 100_000}
    n = np.arange(3, 300)
    df = 2 * n - 2
    se = 50 * np.sqrt(2 / n)
    critical_value = stats.t.isf(0.05, df)
    solution = solve_plan("two_groups", ["student"], {}, null_values={"difference": -25}, alternative="greater", **keys)
    assert_in_range(solution, n[stats.nct.sf(critical_value, df, 25 / se) >= 0.8][0])
    assert_near(solution, "size", 0.05)
    solution = solve_plan(
        "two_groups", ["student"], {}, POWER | {"goal": "equivalence"}, equivalence_margins={"difference": 25}, **keys
    )
    assert_in_range(solution, n[2 * stats.nct.sf(critical_value, df, 25 / se) - 1 >= 0.8][0])
    assert_near(solution, "size", 0.05)
    solution = solve_plan("two_groups", ["student"], {}, {"goal": "width", "at_most": 40}, **keys)
    assert_in_range(solution, n[2 * critical_value * se * stats.chi.mean(df) / np.sqrt(df) <= 40][0])
    solution = solve_plan(
        "two_groups", ["student"], {}, {"goal": "width_assurance", "width": 40, "at_least": "90%"}, **keys
    )
    assert_in_range(solution, n[stats.chi2.cdf(df * (20 / (critical_value * se)) ** 2, df) >= 0.9][0])


def test_coverage_goal_matches_theory():
    solution = solve_plan(
        "one_sample", ["z"], {}, {"goal": "coverage", "at_least": 0.88, "between": [2, 100]}, replicates=300_000
    )
    n = np.arange(2, 100)
    assert_in_range(solution, n[2 * stats.t.cdf(stats.norm.isf(0.05), n - 1) - 1 >= 0.88][0])
    assert "liberal" in solution.note


def test_clear_outcome_goal_matches_run():
    keys = {"smallest_effect": {"difference": 20}, "replicates": 50_000}
    solution = solve_plan(
        "two_groups", ["student"], {}, {"goal": "clear", "inference": "clinical", "at_least": 0.95}, **keys
    )
    rates = run("two_groups", ["student"], {"n": int(solution.value)}, **keys).magnitudes.query(
        "inference == 'clinical'"
    )
    assert solution.achieved == pytest.approx(get_row(rates, outcome="clear").rate)
    assert solution.clear_but_wrong == pytest.approx(get_row(rates, outcome="use").rate)
    assert 0.95 - 4 * solution.achieved_mcse < solution.achieved < 0.97


def test_user_design_supports_extra_goal_and_failure_limited_solution():
    @mcstudy.design(truth=lambda shift: {"mean": shift})
    def shifted(rng, n=10, shift=9.0):
        return {"y": rng.normal(shift, size=n)}

    def estimate_from_twelve(y):
        if len(y) < 12:
            raise ValueError("too few")
        return Estimate(y.mean(), se=1, length=len(y))

    solution = solve_plan(
        shifted, [estimate_from_twelve], {}, POWER | {"between": [2, 100]}, null_values={"mean": 0}, replicates=300
    )
    assert (solution.status, solution.upper, solution.limited_by) == ("undetermined", 12, "failures")
    assert "Failures, not power" in solution.note
    assert (
        solve_plan(
            shifted,
            [estimate_from_twelve],
            {},
            {"goal": "length", "at_least": 29.5, "between": [2, 100]},
            replicates=50,
        ).value
        == 30
    )


def test_liberal_test_is_noted():
    solution = solve_plan(
        "two_groups", ["student"], {"n2": "4 * n", "sd": 150, "sd2": 50, "difference": 100}, replicates=20_000
    )
    assert solution["size"] > 0.15
    assert "the test is liberal" in solution.note


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["one_sample", "plan.at_least=0.8"], "null_values"),
        (["two_groups"], "[plan]"),
        (["two_groups", "plan.goal=power"], "at_least"),
        (["two_groups", "plan.goal=powr", "plan.at_least=0.8"], "Did you mean 'power'"),
        (["two_groups", "plan.solve=diference", "plan.at_least=0.8"], "Did you mean 'difference'"),
        (["two_groups", "plan.solve=difference", "plan.at_least=0.8"], "between"),
        (["two_groups", "plan.goal=clear", "plan.at_least=0.8"], "smallest_effect"),
        (["two_groups", "n=5,6", "plan.at_least=0.8"], "keep one"),
    ],
)
def test_invalid_plan_is_rejected_without_output(arguments, expected_message, command, tmp_path):
    status, _, stderr = command("plan", *arguments, "--quiet")
    assert (status, expected_message in stderr) == (2, True), stderr
    assert not list(tmp_path.iterdir())


def test_plan_is_printed_stored_and_resumed(command, tmp_path):
    arguments = ["plan", "two_groups", "methods=student", "difference=50", "plan.at_least=0.8", "replicates=20000"]
    status, stdout, _ = command(*arguments)
    assert status == 0
    assert "With n = 17" in stdout
    assert max(map(len, stdout.splitlines())) <= 100
    parts = sorted(tmp_path.rglob("parts/*"))
    assert command(*arguments)[1] == stdout
    assert sorted(tmp_path.rglob("parts/*")) == parts
    assert get_row(mcstudy.load("results/two_groups").plan).value == 17
    assert command("status", "results/two_groups")[1].startswith("Complete")


def test_large_sample_space_is_sampled(tmp_path, capsys):
    sds = math.sqrt(2 * 0.11 * 0.89), math.sqrt(0.1 * 0.9 + 0.12 * 0.88)
    expected = ((stats.norm.isf(0.025) * sds[0] + stats.norm.isf(0.2) * sds[1]) / 0.02) ** 2
    for _ in range(2):
        solution = solve_plan(
            "two_proportions", ["pearson"], {"p": 0.1, "p2": 0.12}, {"at_least": 0.8}, tmp_path, replicates=20_000
        )
        assert solution.value == pytest.approx(expected, rel=0.04)
    assert "Changed" not in capsys.readouterr().err
    with pytest.raises(mcstudy.InputError, match="contains a plan"):
        mcstudy.merge(tmp_path)


def test_non_enumerable_sample_space_is_sampled():
    parameters = {"odds_ratio": 9, "covariate_odds_ratio": 2}
    keys = {"estimands": "log_odds_ratio", "replicates": 500}
    solution = solve_plan("binary_outcome", ["logistic"], parameters, **keys)
    assert solution.status == "found"
    assert solution.achieved_mcse > 0


@pytest.mark.parametrize("null_values", [{}, {"log_risk_ratio": 0.1}])
def test_null_cell_changes_effect_and_not_baseline(null_values):
    plan = {"between": [20, 120], "at_least": 0.8}
    keys = {"estimands": "log_risk_ratio", "null_values": null_values}
    assert 0.03 < solve_plan("binary_outcome", ["logistic"], {"odds_ratio": 5}, plan, **keys)["size"] < 0.06


@pytest.mark.parametrize(
    ("plan", "parameters", "expected"),
    [
        ({"solve": "sd", "between": [1, 500], "step": 4}, {"n": 26, "difference": 40}, 49),
        ({"solve": "n", "between": [500, 2]}, {"difference": 40}, 26),
    ],
)
def test_range_that_starts_above_target_gives_boundary_value(plan, parameters, expected):
    assert (
        solve_plan("two_groups", ["student"], parameters, plan | {"at_least": 0.8}, replicates=50_000).value == expected
    )


def test_untyped_parameter_that_rejects_fractions_is_searched_in_integers():
    @mcstudy.design(batch=True, truth={"mean": 0})
    def untyped_size(rng, animals=10):
        return {"y": rng.normal(0, 1, size=animals)}

    plan = {"solve": "animals", "between": [3, 200], "goal": "rmse", "at_most": 10.5**-0.5}
    assert solve_plan(untyped_size, ["t"], {}, plan, replicates=50_000).value == 11


def test_power_is_averaged_over_prior():
    solution = solve_plan(
        "two_groups", ["student"], {"sd": 1}, priors={"difference": "uniform(0.6, 1)"}, replicates=20_000
    )
    assert_near(solution, "achieved", np.mean([compute_t_power(d, solution.value) for d in np.arange(0.605, 1, 0.01)]))
    assert_near(solution, "size", 0.05)


def test_preflight_is_retried_with_larger_sample_when_method_always_fails():
    @mcstudy.method(batch=True)
    def estimate_from_200(y1, y2):
        se = np.nan if len(y1) < 200 else 1.0
        return {"difference": Estimate(y2.mean(axis=0) - y1.mean(axis=0), se=se)}

    solution = solve_plan("two_groups", [estimate_from_200], {"difference": 50}, replicates=256)
    assert (solution.status, solution.upper, solution.limited_by) == ("undetermined", 200, "failures")


def test_enumerated_plan_with_failures_has_zero_mcse():
    solution = solve_plan("two_proportions", ["pearson"], {"p": 0.05, "p2": 0.5})
    assert solution.failure_rate > 0
    assert solution.achieved_mcse == 0


def test_goal_met_only_near_interior_maximum_is_found():
    parameters = {"sd": 1, "difference": 0.404, "n": "share * 200", "n2": "200 - n"}
    plan = {"solve": "share", "between": [0.01, 0.8], "at_least": 0.8}
    expected = next(n for n in range(2, 100) if compute_t_power(0.404, n, 200 - n) >= 0.8)
    assert solve_plan("two_groups", ["student"], parameters, plan, replicates=100_000).n == pytest.approx(
        expected, abs=3
    )

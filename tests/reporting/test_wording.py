"""The words beside a number say what it is."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import get_row, run

import mcstudy
from mcstudy.reporting.findings import findings
from mcstudy.reporting.result_frame import read_result_frame
from mcstudy.reporting.text.methods import write_methods_paragraph


def test_one_sided_study_states_its_null_and_separates_type_i_error_from_power():
    keys = {"null_values": {"difference": -10}, "alternative": "greater", "replicates": 2000}
    results = run("two_groups", ["welch"], grid={"difference": [-20, 20]}, **keys)
    inside, outside = results.summary.rejection
    sentence = "Tests are one-sided (greater), of difference ≤ -10."
    assert sentence in repr(results)
    assert "verdict is for the lower limit alone" in repr(results)
    assert f"{100 * (1 - results.summary.miss_high[0]):.1f}" in repr(results)
    assert f"Its power is {outside:.1%}." in str(findings(results)[0])
    assert f"Its Type I error rate is {inside:.1%}" in str(findings(results)[0])
    assert "tests of difference ≤ -10" in write_methods_paragraph(read_result_frame(results, "summary"), [])
    assert any(
        sentence in " ".join(text.get_text().split())
        for text in results.plot("power").findobj(lambda item: hasattr(item, "get_text"))
    )


def test_rates_have_the_digits_that_alpha_and_the_level_need():
    results = run("two_groups", ["welch"], alpha=0.0005, levels=0.9999, replicates=50_000)
    for text in (repr(results), str(findings(results)[0])):
        assert f"{get_row(results).rejection:.3%}" in text
        assert f"{100 * get_row(results).coverage:.3f}" in text


def test_bias_column_is_in_the_units_of_the_estimand_with_its_mcse():
    def add_bias(y):
        return {"mean": mcstudy.Estimate(y.mean() + 0.05)}

    results = run("one_sample", [add_bias], {"sd": 0.1}, grid={"mean": [-0.5, 0, 2]}, replicates=500)
    printed = re.findall(r"([+-][\d.]+) ± ([\d.]+)", repr(results))
    np.testing.assert_allclose(np.array(printed, float), results.summary[["bias", "bias_mcse"]], atol=6e-4)
    assert "by as much as +0.05" in str(findings(results)[0])


def test_level_below_one_half_draws_a_warning(command, tmp_path):
    pd.DataFrame({"b": [1.0, 2.0], "se": 1.0}).to_csv(tmp_path / "b.csv", index=False)
    for arguments in (
        ["run", "one_sample", "levels=0.05", "--replicates", 10, "--jobs", 1],
        ["summarise", "b.csv", "--estimate", "b", "--se", "se", "--level", 0.05],
        ["from-p", "--estimate", 1, "--p", 0.1, "--level", 0.05],
    ):
        assert "For 95% intervals, write 0.95" in command(*arguments)[2]


def test_summarised_p_values_of_ratios_are_not_called_power():
    log_ratios = np.random.default_rng(1).normal(0, 0.3, 400)
    table = pd.DataFrame({"or": np.exp(log_ratios), "p": 2 * stats.norm.sf(abs(log_ratios) / 0.3)})
    results = mcstudy.summarise(table, "or", truth=1, p="p")
    assert pd.isna(get_row(results).null_true)
    assert "rejects" in repr(results)
    assert get_row(mcstudy.summarise(table, "or", truth=1, p="p", null_value=1)).null_true


def solve_plan(methods, plan, **keys):
    return mcstudy.plan({"design": "two_groups", "methods": methods, "plan": plan, "replicates": 4000, **keys}, jobs=1)


@pytest.mark.parametrize(("goal", "target", "expected_n"), [("width", 40, 35), ("rmse", 10, 50)])
def test_goal_in_the_units_of_the_design_gives_similar_sizes_on_every_scale(goal, target, expected_n):
    plan = solve_plan(["welch"], {"goal": goal, "at_most": target}, scales=["raw", "log", "root"]).plan
    assert list(plan.value) == pytest.approx([expected_n] * 3, rel=0.16)
    assert list(plan.sentence.str.contains("converted to the design's units")) == [False, True, True]


def test_equivalence_plan_uses_a_stated_alpha():
    keys = {"alpha": 0.025, "equivalence_margins": {"difference": 10}, "parameters": {"difference": 2, "sd": 20}}
    goal = {"goal": "equivalence", "at_least": 0.8}
    solution = get_row(solve_plan(["student"], goal, **keys).plan)
    assert (solution.level, solution.alpha) == (0.95, 0.025)
    assert solution.value == pytest.approx(102, abs=6)  # exact power of the two one-sided tests; 82 at alpha 0.05
    with pytest.raises(mcstudy.InputError, match=r"requires the confidence level 0\.95"):
        solve_plan(["student"], goal, levels=0.9, **keys)


def test_sizes_at_which_every_replicate_fails_have_no_power_and_give_no_solution():
    @mcstudy.method(batch=True)
    def estimate_from_ten(y1, y2):
        return {"difference": mcstudy.Estimate(y2.mean(0) - y1.mean(0), se=1, failed={"too few": len(y1) < 10})}

    results = solve_plan([estimate_from_ten], {"between": [4, 20], "at_least": 0.8}, parameters={"difference": 200})
    failed_points = results.curve.query("value < 10")
    assert failed_points.achieved.isna().all()
    assert (failed_points.failed == failed_points.replicates).all()
    assert get_row(results.plan)[["value", "sentence"]].isna().all()
    assert "undetermined" in repr(results)
    assert " 0.0%" not in repr(results).partition("\npower")[2]
    assert results.plot().axes

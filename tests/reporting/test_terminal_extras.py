"""Printed tables and plans show equivalence decisions, and a trial's events and duration."""

import re

import pytest

import mcstudy
from mcstudy.reporting.findings import findings

BIOEQUIVALENCE = {
    "design": "crossover",
    "methods": ["anova", "abel"],
    "scales": ["log"],
    "parameters": {"units": "percent", "cv": 45, "effect": -10, "sequences": "TRTR/RTRT"},
    "replicates": 400,
}
SURVIVAL = {"design": "survival", "methods": ["logrank"], "replicates": 400}


def test_table_has_the_equivalence_rate_of_each_method_and_level():
    results = mcstudy.run(BIOEQUIVALENCE | {"equivalence_margins": {"effect": [-20, 25]}, "levels": [0.9, 0.95]})
    printed = repr(results).partition("equivalence %")[2]
    rates = results.extras.query("extra == 'equivalence'")
    assert len(rates) == 4
    for rate in rates.itertuples():
        assert re.search(rf"{rate.method} +{100 * rate.level:g}%.* {100 * rate.value:.1f} ± ", printed)


def test_table_has_the_mean_events_and_duration_of_each_cell():
    results = mcstudy.run(SURVIVAL | {"grid": {"events": [50, 150]}})
    printed = repr(results)
    assert re.search("mean events +mean duration", printed)
    durations = results.extras.query("extra == 'duration'").value.tolist()
    assert re.search(rf" 50\.0 +{durations[0]:.3g}\n.* 150\.0 +{durations[1]:.1f}\n", printed)


def test_plan_sentence_has_the_mean_events_and_duration():
    plan = mcstudy.plan(SURVIVAL | {"parameters": {"hazard_ratio": 0.5}, "plan": {"at_least": 0.8}}).plan.iloc[0]
    match = re.search(r"the number of events is ([\d.]+) and the duration is 24\.", plan.sentence)
    assert float(match[1]) == pytest.approx(plan.n * (0.75 + 0.5), abs=1)  # 1 - S(24) in the two groups


def test_plan_for_a_scaled_rule_is_not_described_as_two_one_sided_tests():
    printed = repr(
        mcstudy.plan(BIOEQUIVALENCE | {"methods": ["abel"], "plan": {"goal": "equivalence", "at_least": 0.8}})
    )
    assert "own rule" in printed
    assert "two one-sided tests" not in printed


def test_report_has_the_equivalence_rates_and_the_events(tmp_path):
    results = mcstudy.run(BIOEQUIVALENCE | {"methods": ["abel"]})
    page = mcstudy.report(results, tmp_path / "abel.html").read_text(encoding="utf-8")
    rate = results.extras.query("extra == 'equivalence'").value.item()
    assert f"concludes equivalence in {100 * rate:.1f}% of samples" in page
    assert "How often equivalence is concluded." in page
    (finding,) = findings(mcstudy.run(SURVIVAL | {"grid": {"events": [50, 150]}}))
    assert "The mean number of events is 50 to 150." in finding.sentences


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_range_of_events_has_an_upper_limit_although_the_largest_values_fail(seed):
    parameters = {"n": 220, "hazard_ratio": 0.7, "accrual": 24, "dropout_hazard": 0.002}
    study = SURVIVAL | {"parameters": parameters, "plan": {"solve": "events", "at_least": 0.8}, "seed": seed}
    plan = mcstudy.plan(study | {"replicates": 1000}).plan.iloc[0]
    assert plan.lower <= 250 <= plan.upper < 320  # Schoenfeld's formula gives 247, and is slightly optimistic

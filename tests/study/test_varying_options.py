"""An option that is an expression gives, in each cell, the results of the same option as a constant."""

import pandas as pd
import pytest
from support import assert_near, assert_same, get_row, run

import mcstudy
from mcstudy.errors import InputError

MEASURES = ["estimand", "bias", "coverage", "width", "rejection"]


def shift_mean(y, shift=0.0, rule=None):
    return {"mean": mcstudy.Estimate(y.mean() + shift, se=1.0, rule_length=len(rule or ""))}


@mcstudy.method(bind=True)
def scale_mean(design, factor=1.0):
    return mcstudy.method(lambda y: {"mean": mcstudy.Estimate(factor * y.mean(), se=1.0)})


@pytest.mark.parametrize(
    ("design", "build_entry", "values"),
    [
        ("two_groups", lambda value: {"name": "bootstrap", "resamples": value}, [49, 99]),
        ("one_sample", lambda value: {"name": shift_mean, "shift": value}, [0, 2.5]),
        ("one_sample", lambda value: {"name": scale_mean, "factor": value}, [1, 2]),
        ("two_groups", lambda value: {"name": "sequential", "method": "welch", "looks": value}, [2, 4]),
        (
            "one_sample",
            lambda value: {"name": "bootstrap", "resamples": 19, "method": {"name": shift_mean, "shift": value}},
            [0, 2.5],
        ),
    ],
    ids=["built-in", "user", "factory", "wrapper", "wrapped"],
)
def test_each_cell_equals_study_with_constant_option(design, build_entry, values):
    varying = run(design, [build_entry("B")], grid={"B": values}, replicates=60).summary
    assert varying.groupby("B").width.first().nunique() + varying.groupby("B").bias.first().nunique() > 2
    for value in values:
        expected = run(design, [build_entry(value)], replicates=60).summary[MEASURES]
        pd.testing.assert_frame_equal(varying[value == varying.B][MEASURES].reset_index(drop=True), expected)


def test_extended_axis_and_changed_expression_use_no_wrong_stored_work(tmp_path):
    for text, values in (("B", [49]), ("B", [99, 49]), ("B + n", [99, 49])):
        study = {"design": "two_groups", "methods": ["welch", {"name": "bootstrap", "resamples": text}]}
        study |= {"grid": {"B": values}, "replicates": 50}
        assert_same(mcstudy.run(study, tmp_path, jobs=1), mcstudy.run(study, jobs=1))
    stored = mcstudy.load(tmp_path)
    assert stored.manifest["study"]["methods"][1]["resamples"] == "B + n"
    assert stored.plot("coverage", x="B").axes
    for method in ("welch", "bootstrap"):
        assert stored.plot("zip", B=49, method=method, estimand="difference").axes


def test_plan_solves_for_option():
    def widen_interval(y, extra=0.0):
        return {"mean": mcstudy.Estimate(y.mean(), se=(50 + extra) / len(y) ** 0.5)}

    study = {"design": "one_sample", "methods": [{"name": widen_interval, "extra": "E"}], "replicates": 200}
    plan = {"solve": "n", "goal": "width", "at_most": 40, "between": [2, 200]}
    solutions = mcstudy.plan(study | {"grid": {"E": [0, 50]}, "plan": plan}, jobs=1).plan
    assert solutions.value.tolist() == [17, 68]  # (2 × 1.645 × SD / 40)², rounded up


def test_analyse_and_replay_use_option_of_their_cell():
    study = {"design": "one_sample", "methods": [{"name": shift_mean, "shift": "S / 2"}], "grid": {"S": [0, 6]}}
    data = mcstudy.sample(study)
    assert mcstudy.analyse(study, data, cell=2).estimate[0] == pytest.approx(data.y.mean() + 3)
    assert mcstudy.replay_replicate(study, cell=2).estimate[0] == pytest.approx(data.y.mean() + 3)


def test_text_option_named_like_design_parameter_stays_text():
    results = run("one_sample", [{"name": shift_mean, "rule": "mean"}], {"mean": 3}, replicates=5)
    assert get_row(results.extras, extra="rule_length").value == 4


@pytest.mark.parametrize(
    ("design", "text", "grid", "message"),
    [
        ("two_groups", "B", {"B": [99, 0]}, "cell with B = 0: bootstrap: resamples must be at least"),
        ("two_groups", "B", {"B": [99.5]}, "must be an integer"),
        ("two_groups", "C", {}, "Unknown name in an expression: 'C'"),
        ("two_groups", "N", {"N": [99]}, "differs only in letter case from the parameter n"),
    ],
)
def test_invalid_option_axis_is_rejected(design, text, grid, message):
    with pytest.raises(InputError, match=message):
        run(design, [{"name": "bootstrap", "resamples": text}], grid=grid)


def test_plan_measures_size_with_the_option_of_its_cell():
    study = {
        "design": "two_groups",
        "replicates": 4000,
        "parameters": {"difference": 20},
        "methods": [{"name": "sequential", "method": "welch", "spending": "none", "looks": "K"}],
        "grid": {"K": [1, 2]},
        "plan": {"solve": "n", "at_least": 0.8},
    }
    solutions = mcstudy.plan(study, jobs=1, progress=False).plan
    # Two unadjusted looks at 5% have a size of 0.0831 (Armitage, McPherson and Rowe 1969).
    for look_count, expected in ((1, 0.05), (2, 0.0831)):
        assert_near(get_row(solutions, K=look_count), "size", expected)


def test_analysis_says_that_an_option_uses_a_value_from_the_study():
    study = {"design": "one_sample", "methods": [{"name": shift_mean, "shift": "n"}]}
    frame = mcstudy.analyse(study, pd.DataFrame({"y": [1.0, 2.0, 6.0]}))
    assert get_row(frame).estimate == 3 + 20
    assert "The options of shift_mean use n = 20 from the study, not from the data." in frame.attrs["notes"]

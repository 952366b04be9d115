"""Category order, text predictors and the keys of [data]."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from support import get_row

import mcstudy

TREND = {"design": "k_groups", "methods": ["jonckheere_terpstra"]}
LEVELS = ["Low", "Medium", "High"]


def build_doses(labels):
    return pd.DataFrame({"group": np.repeat(labels, 3), "y": range(9)}).sample(frac=1, random_state=3)


def assert_perfect_trend(table, **data):
    actual = get_row(mcstudy.analyse(TREND | {"data": data}, table))
    assert [actual.estimate, actual.p_value] == pytest.approx([1, 2 / 1680])


@pytest.mark.parametrize(
    "labels",
    [
        ["5 mg", "10 mg", "20 mg"],
        ["Placebo", "0,5 mg", "1,000 mg"],
        ["1 = Poor", "2 = Fair", "3 = Good"],
        ["<5", "5-10", ">10"],
        ["Week 2", "Week 10", "Week 11"],
        ["-10 °C", "-5 °C", "3 °C"],
    ],
)
def test_numbers_in_labels_give_the_order(labels):
    assert_perfect_trend(build_doses(labels))


@pytest.mark.parametrize("labels", [LEVELS, ["500 mg", "1 g", "2 g"], ["3 days", "2 weeks", "1 month"]])
def test_unknown_order_is_requested_and_then_used(labels):
    with pytest.raises(mcstudy.InputError, match="needs the order of the categories of group"):
        mcstudy.analyse(TREND, build_doses(labels))
    for data in ({"order": {"group": labels}}, {"order.group": labels}, {"order": labels}, {"groups": labels}):
        assert_perfect_trend(build_doses(labels), **data)


def test_stored_order_is_used(tmp_path):
    table = build_doses(LEVELS).astype({"group": pd.CategoricalDtype(LEVELS, ordered=True)})
    table.to_parquet(tmp_path / "a.parquet")
    table.to_stata(tmp_path / "a.dta")
    labels = {"group": dict(enumerate(LEVELS))}
    pyreadstat.write_sav(build_doses([0.0, 1, 2]), tmp_path / "a.sav", variable_value_labels=labels)
    for source in (table, *tmp_path.iterdir()):
        assert_perfect_trend(source)


@pytest.mark.parametrize("arms", [{0: "Waitlist", 1: "Exercise"}, {1: "Control", 0: "Exercise"}])
def test_value_labels_give_the_reference_and_the_event(tmp_path, arms):
    table = pd.DataFrame({"group": np.repeat([*arms], 4), "y": [1, 2, 2, 2, 1, 1, 1, 2]}, dtype=float)
    labels = {"group": arms, "y": {1: "Yes", 2: "No"}}
    pyreadstat.write_sav(table, tmp_path / "a.sav", variable_value_labels=labels)
    study = {"design": "two_proportions", "methods": ["newcombe"]}
    assert get_row(mcstudy.analyse(study, tmp_path / "a.sav")).estimate == pytest.approx(0.5)
    by_code = study | {"data": {"reference": [*arms][1]}}
    assert get_row(mcstudy.analyse(by_code, tmp_path / "a.sav")).estimate == pytest.approx(-0.5)


def test_ordinal_shift_needs_an_order_and_counts_levels_that_do_not_occur():
    table = {"first": ["Low", "Low", "High"], "second": ["High", "Low", "Low"], "count": [6, 3, 1]}
    unordered = mcstudy.analyse({"design": "paired_categories"}, table)
    assert list(unordered.method) == ["stuart_maxwell"]
    assert any("Did not run ordinal_homogeneity" in note for note in unordered.attrs["notes"])
    ordered = mcstudy.analyse({"design": "paired_categories", "data": {"order": {"second": LEVELS}}}, table)
    assert get_row(ordered, method="ordinal_homogeneity").estimate == pytest.approx(2 * (6 - 1) / 10)
    assert get_row(ordered, method="stuart_maxwell").p_value == pytest.approx(stats.chi2.sf(25 / 7, 1))


def test_order_scores_text_outcomes():
    table = {"y": ["Low", "High", "High", "Medium"]}
    study = {"design": "one_sample", "methods": ["t"], "data": {"order": {"y": LEVELS}}}
    assert get_row(mcstudy.analyse(study, table)).estimate == pytest.approx(9 / 4)
    study = {"design": "proportion", "methods": ["wilson"], "data": {"order": {"y": ["well", "hurt"]}}}
    assert get_row(mcstudy.analyse(study, {"y": ["hurt", "well", "well", "well"]})).estimate == pytest.approx(0.25)


def test_text_predictors_match_statsmodels():
    table = pd.DataFrame(np.random.default_rng(1).normal(size=(18, 2)), columns=["y", "age"])
    table = table.assign(sex=["F", "M"] * 9, site=["only here", *"abc" * 5, "a", "b"])
    table.loc[0, "y"] = np.nan
    study = {"design": "regression", "methods": ["ols"], "data": {"x": ["sex", "site", "age"]}}
    fit = smf.ols("y ~ sex + site + age", table.dropna()).fit()
    assert list(mcstudy.analyse(study, table).p_value[:4]) == pytest.approx(list(fit.pvalues[1:]))
    study = {"design": "moderation", "estimands": ["moderation"], "data": {"x": "age", "w": "sex"}}
    expected = smf.ols("y ~ sex * age", table).fit().pvalues["sex[T.M]:age"]
    assert get_row(mcstudy.analyse(study, table)).p_value == pytest.approx(expected)


def test_labelled_predictor_is_read_as_data_says(tmp_path):
    table = pd.DataFrame({"x": [1.0, 2, 3] * 3, "y": [1.0, 5, 6, 2, 4, 9, 0, 6, 7]})
    pyreadstat.write_dta(table, tmp_path / "a.dta", variable_value_labels={"x": dict(enumerate(LEVELS, 1))})
    study = {"design": "regression", "methods": ["ols"]}
    with pytest.raises(mcstudy.InputError, match=r"data\.order.*data\.numeric"):
        mcstudy.analyse(study, tmp_path / "a.dta")
    for data, formula in (({"numeric": "x"}, "y ~ x"), ({"order": {"x": LEVELS}}, "y ~ C(x)")):
        slopes = mcstudy.analyse(study | {"data": data}, tmp_path / "a.dta").estimate[:-1]
        assert list(slopes) == pytest.approx(list(smf.ols(formula, table).fit().params[1:]))


TWO_GROUPS = {"group": list("aabb"), "y": [1, 2, 4, 8]}
TESTS = {"Pre1": [4, 7, 5, 9], "Pre2": [5, 8, 5, 7], "Post1": [5, 7, 9, 14], "Post2": [4, 9, 11, 12]}


@pytest.mark.parametrize(
    ("design", "data", "table", "message"),
    [
        ("controlled_trial", {}, TESTS, r"data\.group=.*data\.pre1="),
        ("controlled_trial", {}, TESTS | {"Arm": list("aabb")}, r'data\.group="Arm"'),
        ("two_groups", {}, {"y1": [1, 2, 4, 8], "y2": [3, 1, 4, 9], "Arm": list("aabb")}, r'data\.group="Arm"'),
        ("two_groups", {}, {"group": list("aabb"), "y": [None, None, 1, 2]}, "only b. Left out rows 1, 2: no y"),
        ("regression", {}, {"x": ["1 kg", "2 kg", "3 kg"] * 2, "y": range(6)}, "may be categories or numbers"),
        ("one_sample", {"reference": "a"}, TWO_GROUPS, r"data\.reference would be ignored"),
        ("one_sample", {"groups": ["a"]}, TWO_GROUPS, r"data\.groups would be ignored"),
        ("one_sample", {"order": {"group": ["a", "b"]}}, TWO_GROUPS, r"data\.order would be ignored"),
        ("one_sample", {"numeric": "y"}, TWO_GROUPS, r"data\.numeric would be ignored"),
        ("one_sample", {"sheet": "May"}, TWO_GROUPS, "only to a workbook"),
        ("one_sample", {"subject": "group"}, TWO_GROUPS, "Unknown key"),
        ("one_sample", {"summary_rows": [9]}, TWO_GROUPS, "must list the numbers of some rows"),
        ("two_groups", {"order": {"group": ["a", "c"]}}, TWO_GROUPS, "but not its b"),
        ("two_groups", {"reference": ["a", "b"]}, TWO_GROUPS, "takes one value"),
        ("paired", {"occasions": ["a", "b"]}, {"pre": [1, 3], "post": [2, 7]}, r"requires data\.subject"),
        ("contingency", {"groups": ["a", "b"]}, {"row": list("abab"), "column": list("aabb")}, r"use data\.order"),
    ],
)
def test_ambiguous_table_or_unused_key_is_rejected(design, data, table, message):
    with pytest.raises(mcstudy.InputError, match=message):
        mcstudy.analyse({"design": design, "data": data}, table)


def test_one_key_settles_whether_numbered_columns_are_tests_or_groups():
    study = {"design": "controlled_trial", "methods": ["change_scores"], "estimands": ["effect"]}
    table = TESTS | {"Arm": list("aabb")}
    assert get_row(mcstudy.analyse(study | {"data": {"group": "Arm"}}, table)).estimate == pytest.approx(4.75 - 0.25)
    assert get_row(mcstudy.analyse(study | {"data": {"pre1": "Pre1"}}, table)).estimate == pytest.approx(2.75 - 2.5)

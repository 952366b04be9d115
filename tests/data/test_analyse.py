import io

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.stats.proportion import proportion_confint
from support import assert_reference, draw_samples, get_row

import mcstudy

CONTROL, TREATED = np.array([10.0, 12, 9, 14]), np.array([15.0, 13, 19, 22, 17])
SHEET = """Jump test, May

Athlete;Arm;Height
Ann;Caffeine;15
Bo;placebo;10
Cy;Placebo;12
Di;Caffeine;13
Ed;Placebo;
Flo;Placebo;9
Gus;Caffeine;19,0
Hal;Caffeine;22
Ivy;;11
Jo;Placebo;14
Kim;Caffeine;17
Mean;Caffeine;17,2
"""
JUMPS = {"design": "two_groups", "data": {"y": "height", "Group": "arm"}}


@pytest.fixture
def sheet(tmp_path):
    (tmp_path / "jumps.csv").write_text(SHEET)
    return tmp_path / "jumps.csv"


def test_analyse_matches_welch_test_and_reports_exclusions(sheet):
    analysis = mcstudy.analyse(JUMPS, sheet)
    actual, test = get_row(analysis, estimand="difference"), stats.ttest_ind(TREATED, CONTROL, equal_var=False)
    assert actual.method == "welch"
    assert [actual.lower, actual.upper, actual.p_value] == pytest.approx([*test.confidence_interval(0.9), test.pvalue])
    notes = " ".join(analysis.attrs["notes"])
    for fragment in ("9 of 12", "row 8: no Height", "row 12: no Arm", "row 15: a summary", "The reference is placebo"):
        assert fragment in notes


def test_reference_group_is_configurable_and_groups_may_have_their_own_columns(sheet):
    reverse = mcstudy.analyse(JUMPS | {"data": JUMPS["data"] | {"reference": "caffeine"}}, sheet)
    assert get_row(reverse, method="welch").estimate == pytest.approx(CONTROL.mean() - TREATED.mean())
    wide = pd.DataFrame({"A": pd.Series(CONTROL), "B": TREATED[:5]}, index=range(5))
    analysis = mcstudy.analyse({"design": "two_groups", "data": {"y1": "a", "y2": "b"}}, wide)
    assert get_row(analysis, method="welch").estimate == pytest.approx(TREATED.mean() - CONTROL.mean())


@pytest.mark.parametrize("keys", [{"parameters": {"units": "percent"}}, {"scales": ["log"]}])
def test_percent_effects_and_their_magnitudes(sheet, keys):
    smallest = 20 if "parameters" in keys else 0.2 * CONTROL.mean()
    analysis = mcstudy.analyse(JUMPS | keys | {"smallest_effect": {"difference": smallest}}, sheet)
    actual = get_row(analysis, method="welch", scale="log", units="%")
    test = stats.ttest_ind(np.log(TREATED), np.log(CONTROL), equal_var=False)
    assert [actual.lower, actual.upper] == pytest.approx(100 * np.expm1(test.confidence_interval(0.9)))
    effect = np.log(TREATED).mean() - np.log(CONTROL).mean()
    assert actual.beneficial == pytest.approx(stats.t.cdf((effect - np.log(1.2)) * test.statistic / effect, test.df))
    assert actual.non_clinical == "likely beneficial"


def test_only_a_natural_or_named_value_is_tested():
    study = {"design": "one_sample", "methods": ["t", "chi_square"]}
    assert mcstudy.analyse(study, {"y": TREATED}).p_value.isna().all()
    untested = mcstudy.analyse(study | {"methods": ["signed_rank"]}, {"y": TREATED})
    assert "null_values.pseudomedian" in get_row(untested).failure
    analysis = mcstudy.analyse(study | {"null_values": {"mean": 15}}, {"y": TREATED})
    assert get_row(analysis, method="t").p_value == pytest.approx(stats.ttest_1samp(TREATED, 15).pvalue)


def test_zero_value_fails_only_the_log_scale():
    analysis = mcstudy.analyse({"design": "one_sample", "parameters": {"units": "percent"}}, {"y": [0, 1, 5]})
    assert get_row(analysis, method="t", scale="raw", against="own").estimate == 2
    assert analysis.query("scale == 'log'").failure.str.contains("not positive").all()


@pytest.mark.parametrize(
    "table", [{"y": [1] * 3 + [0] * 11}, {"Y": ["Yes", "no"], "count": [3, 11]}, {"events": [3], "n": [14]}]
)
def test_barker_and_schofields_3_of_14(table):
    usual = mcstudy.analyse({"design": "proportion", "levels": 95}, table)
    assert "wald" not in set(usual.method)
    assert usual.p_value.isna().all()
    for method_name, reference_name in (("wilson", "wilson"), ("clopper_pearson", "beta"), ("jeffreys", "jeffreys")):
        assert list(get_row(usual, method=method_name)[["lower", "upper"]]) == pytest.approx(
            proportion_confint(3, 14, 0.05, reference_name)
        )
    methods = ["wald", "uniform_prior", {"name": "uniform_prior", "label": "hpd", "interval": "highest_density"}]
    named = mcstudy.analyse({"design": "proportion", "levels": 95, "methods": methods}, table)
    assert named[["lower", "upper"]].round(3).to_numpy().tolist() == [[0, 0.429], [0.078, 0.481], [0.062, 0.456]]
    assert_reference("bayes_hpd_lower", get_row(named, method="hpd").lower)


def test_categories_are_counted_from_their_labels():
    table = pd.DataFrame({"row": list("aaabbbbbaa"), "column": list("xyzzzyxzxx")})
    expected = stats.chi2_contingency(pd.crosstab(table.row, table.column), correction=False).pvalue
    analysis = mcstudy.analyse({"design": "contingency", "methods": ["pearson"]}, table)
    assert get_row(analysis).p_value == pytest.approx(expected)


def test_group_and_trial_counts_come_from_the_data():
    y = np.random.default_rng(1).normal(size=(5, 4))
    table = {"y": y.ravel(), "group": np.tile([30, 5, 10, 20], 5)}
    analysis = mcstudy.analyse({"design": "k_groups", "methods": ["anova"]}, table)
    assert get_row(analysis).p_value == pytest.approx(stats.f_oneway(*y.T).pvalue)
    study = {"design": "repeated_measures", "methods": ["friedman"], "data": {"y": list("abcd")}}
    analysis = mcstudy.analyse(study, pd.DataFrame(y, columns=list("abcd")))
    assert get_row(analysis).p_value == pytest.approx(stats.friedmanchisquare(*y.T).pvalue)


def test_notes_list_column_roles_and_unused_keys():
    table = pd.DataFrame(np.random.default_rng(1).normal(size=(9, 4)), columns=[*"abcy"])
    analysis = mcstudy.analyse({"design": "regression", "methods": ["ols"], "data": {"x": [*"cab"]}}, table)
    slopes = np.linalg.lstsq(table.assign(one=1)[[*"cab", "one"]], table.y)[0]
    assert list(analysis.estimate) == pytest.approx(slopes)
    assert "x: 1 = c, 2 = a, 3 = b." in analysis.attrs["notes"]
    study = {"design": "correlation", "parameters": {"controls": 1}, "data": {"x": "a", "z": "b"}}
    with pytest.raises(mcstudy.InputError, match=r"data\.z would be ignored"):
        mcstudy.analyse(study, table)


def test_controlled_trial_workbook_needs_no_study_file(command):
    pre = np.array([50.0, 52, 47, 55, 49, 51, 53, 48])
    post, group = pre + np.array([3, 0, 4, 1, 6, -1, 2, 1]), ["Plyo", "Control"] * 4
    sheet = pd.DataFrame({"Athlete": list("ABCDEFGH"), "Group": group, "Pre": pre, "Post": post})
    sheet.to_excel("trial.xlsx", index=False, startrow=2)
    status, output, _ = command("analyse", "controlled_trial", "trial.xlsx", "--out", "found.csv")
    assert (status, "The reference is Control" in output) == (0, True)
    test = stats.ttest_ind((post - pre)[::2], (post - pre)[1::2], equal_var=False)
    actual = get_row(pd.read_csv("found.csv"), method="change_scores", estimand="effect")
    assert [actual.lower, actual.upper] == pytest.approx(test.confidence_interval(0.9))


PLYO = [("Ann", "Caffeine", 41, 44.1), ("Cy", "Caffeine", 45.2, 47), ("Min", "Caffeine", 36.9, 39.8)]
USUAL = [("Bo", "Control group", 38.5, 38.9), ("SD", "Control group", 43, 42.6), ("Max", "Control group", 40.4, 41.2)]


def build_summary_rows(group, *names):
    return [(name, group, 40, 3) for name in names]


@pytest.mark.parametrize(
    "rows",
    [
        PLYO + build_summary_rows("Caffeine", "Mean", "SD") + USUAL + build_summary_rows("Control group", "Mean", "SD"),
        PLYO
        + build_summary_rows("Caffeine", "Caffeine mean")
        + USUAL
        + build_summary_rows("Control group", "Control mean"),
        PLYO + USUAL + build_summary_rows("Caffeine", "Average:", "St Dev", "CV (%)", "n", "Min", "Max"),
        [
            values
            for group in (PLYO, USUAL)
            for values in [(k, *rest) for k, (_, *rest) in enumerate(group)]
            + build_summary_rows(group[0][1], "Mean", "SD")
        ],
        [*PLYO, *USUAL, ("Mean ± SD", None, "41 ± 3", "42 ± 3"), ("* Ed was injured", None, None, None)],
    ],
)
def test_summary_rows_are_excluded_but_a_subject_named_max_is_not(rows):
    table = pd.DataFrame(rows, columns=["Athlete", "Group", "Pre (cm)", "Post [cm]"])
    test = stats.ttest_ind(*([post - pre for *_, pre, post in group] for group in (PLYO, USUAL)), equal_var=False)
    actual = get_row(
        mcstudy.analyse({"design": "controlled_trial", "methods": ["change_scores"]}, table), estimand="effect"
    )
    assert [actual.lower, actual.upper] == pytest.approx(test.confidence_interval(0.9))


def test_a_category_called_total_is_kept():
    table = {"group": ["partial"] * 3 + ["total"] * 3, "y": [1, 2, 3, 5, 6, 10], "note": [*"abc", "", "", "total rest"]}
    assert get_row(mcstudy.analyse({"design": "two_groups"}, table), method="welch").estimate == pytest.approx(5)


@pytest.mark.parametrize(
    ("study", "table", "message"),
    [
        ({"design": "one_sample"}, {"mass": [1, 2]}, "no column 'y'; it has mass"),
        ({"design": "one_sample"}, {"y": [1, "12 kg"]}, "row 2, column y: '12 kg'"),
        ({"design": "one_sample"}, {"y": [1, None]}, "too few usable rows"),
        ({"design": "one_sample", "data": {"yy": "a"}}, {"a": [1, 2]}, "Did you mean 'y'"),
        ({"design": "two_groups"}, {"y": range(6), "group": list("aabbcc")}, r"3 groups \(a, b, c\)"),
        ({"design": "two_groups", "data": {"reference": "c"}}, {"y": range(4), "group": list("aabb")}, "Unknown group"),
        ({"design": "one_sample"}, {"id": [*"abc", "Mean", "SWC"], "y": range(5)}, "row 5, below the summary"),
        ({"design": "paired", "data": {"pre": "a", "post": "A"}}, {"a": [1, 2, 3]}, "column 'a' twice"),
        ({"design": "reliability"}, {"y": [1, 2, 3]}, "two or more columns"),
        ({"design": "proportion"}, {"y": [1, 2]}, "'2' is not 1 or 0"),
        ({"design": "proportion"}, {"events": [5], "n": [4]}, "more than its n"),
    ],
)
def test_bad_data_are_refused(study, table, message):
    with pytest.raises(mcstudy.InputError, match=message):
        mcstudy.analyse(study, table)


def test_sample_writes_data_and_a_separate_truth_file(command):
    status, _, _ = command("sample", "one_sample", "units=percent", "sd=100", "--replicate", 7, "--out", "s.csv")
    written = pd.read_csv("s.csv", engine="pyarrow")
    assert (status, list(written)) == (0, ["y"])
    assert list(written.y) == list(draw_samples("one_sample", {"units": "percent", "sd": 100}, 7)[6]["y"])
    truth = get_row(pd.read_csv("s.truth.csv"), estimand="mean", scale="raw", against="own").truth
    assert truth == pytest.approx(400 * np.exp(np.log(2) ** 2 / 2))
    assert pd.read_csv(io.StringIO(command("sample", "two_groups", "n2=3,4", "--cell", 2)[1])).shape == (24, 2)
    for wrong in (["--replicate", 0], ["--cell", 2], ["--out", "s.doc"]):
        assert command("sample", "one_sample", *wrong)[0] == 2


def test_prior_draws_are_in_the_truth_and_not_in_the_sample():
    study = {"design": "one_sample", "parameters": {"sd": 1e-6}, "priors": {"mean": "uniform(0, 100)"}}
    subjects = mcstudy.sample(study, 5)
    assert list(subjects) == ["y"]
    assert subjects.attrs["truth"][0]["truth"] == pytest.approx(subjects.y.mean(), abs=1e-5)


def test_an_odds_ratio_is_printed_as_a_ratio(command):
    sheet = pd.DataFrame({"group": ["a"] * 20 + ["b"] * 20, "y": [1] * 5 + [0] * 15 + [1] * 10 + [0] * 10})
    sheet.to_csv("events.csv", index=False)
    output = command("analyse", "two_proportions", "events.csv")[1]
    actual = next(actual.split() for actual in output.splitlines() if actual.startswith("odds_ratio"))
    reach = np.exp(stats.norm.ppf(0.95) * np.sqrt(1 / 5 + 1 / 15 + 1 / 10 + 1 / 10))
    assert [float(actual[i]) for i in (2, 4, 5, 7)] == pytest.approx([3, 3 / reach, 3 * reach, 1], abs=0.005)


@pytest.mark.parametrize(
    ("headings", "data"), [(["Pre 1 (W)", "Pre 2 (W)"], {}), (["pre1", "pre2"], {}), (["a", "b"], {"pre": ["a", "b"]})]
)
def test_pre_test_count_comes_from_the_data(headings, data):
    y = np.random.default_rng(1).normal(size=(12, 3))
    table = pd.DataFrame(y, columns=[*headings, "Post (W)"]).assign(group=[1, 2] * 6)
    analysis = mcstudy.analyse({"design": "controlled_trial", "data": data}, table)
    change = y[:, 2] - y[:, :2].mean(axis=1)
    expected = stats.ttest_ind(change[1::2], change[::2], equal_var=False).pvalue
    assert get_row(analysis, method="change_scores", estimand="effect").p_value == pytest.approx(expected)


def test_formula_analysis_refuses_margins_that_no_method_can_use():
    study = {"design": "formula", "model": {"formula": "y ~ x"}, "equivalence_margins": {"sd": [0.5, 2]}}
    table = pd.DataFrame({"x": [1.0, 2.0, 3.0, 4.0, 5.0], "y": [2.0, 1.0, 4.0, 3.0, 7.0]})
    with pytest.raises(mcstudy.InputError, match=r"equivalence_margins\.sd cannot be used"):
        mcstudy.analyse(study, table)

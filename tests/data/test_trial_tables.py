"""`analyse` on crossover and survival tables as trials store them, against statsmodels and direct formulas."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support import get_row

import mcstudy
from mcstudy.reporting.terminal.analysis import build_analysis_view
from mcstudy.reporting.terminal.console import render_text

LONG_FORM = {"subject": "subject", "occasion": "period"}


def build_trial(sequences, missing_rows=()):
    rng = np.random.default_rng(1)
    rows = [
        (subject, sequence, period, letter)
        for subject, sequence in enumerate(sequences * 8)
        for period, letter in enumerate(sequence, 1)
    ]
    table = pd.DataFrame(rows, columns=["subject", "sequence", "period", "treatment"])
    table["auc"] = np.exp(rng.normal(5, 0.5, 100)[table.subject] + rng.normal(0.05 * table.period, 0.45))
    return table.drop(index=list(missing_rows)).sample(frac=1, random_state=1)


def analyse_trial(table, methods=("anova",), data=LONG_FORM, **keys):
    study = {"design": "crossover", "methods": methods, "scales": ["log"], "parameters": {"units": "percent"}}
    return mcstudy.analyse(study | {"data": data} | keys, table)


def render_analysis(analysis):
    return " ".join(render_text(build_analysis_view(analysis)).split())


@pytest.mark.parametrize("dropped_column", ["sequence", "treatment"])
@pytest.mark.parametrize("sequences", [["RT", "TR"], ["TRTR", "RTRT"], ["TRR", "RTR", "RRT"]])
def test_anova_uses_the_remaining_periods_of_incomplete_subjects(sequences, dropped_column):
    table = build_trial(sequences, missing_rows=[1, 6, 7, 12, 23])
    expected = smf.ols("I(100 * np.log(auc)) ~ C(subject) + C(period) + treatment", table).fit()
    actual = get_row(analyse_trial(table.drop(columns=dropped_column)), against="own")
    assert (actual.estimate, actual.se, actual.df) == pytest.approx(
        (expected.params["treatment[T.T]"], expected.bse["treatment[T.T]"], expected.df_resid)
    )


@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")  # on R alone, the periods are not connected
def test_scaled_rules_use_incomplete_subjects_and_print_the_reference_cv():
    table = build_trial(["TRTR", "RTRT"], missing_rows=[0, 6, 7, 13, 23]).assign(log_auc=lambda rows: np.log(rows.auc))
    analysis = analyse_trial(table.drop(columns="log_auc"), ["abel", "rsabe"])
    reference = table[table.treatment == "R"].sort_values("period")
    abel_variance = smf.ols("log_auc ~ C(subject) + C(period)", reference).fit().scale
    changes = reference.assign(change=reference.groupby("subject").log_auc.diff()).dropna()
    rsabe_variance = smf.ols("change ~ sequence", changes).fit().scale / 2
    for method, variance in (("abel", abel_variance), ("rsabe", rsabe_variance)):
        expected_cv = 100 * np.sqrt(np.expm1(variance))
        assert get_row(analysis, method=method, against="own").reference_cv == pytest.approx(expected_cv)
        assert f"CV is {expected_cv:.2f}%, so the limits are scaled." in render_analysis(analysis)
    complete = table[table.groupby("subject").period.transform("size") == 4]
    means = complete.pivot_table("log_auc", ["sequence", "subject"], "treatment")
    expected = 100 * (means["T"] - means["R"]).groupby("sequence").mean().mean()
    assert get_row(analysis, method="rsabe", against="own").estimate == pytest.approx(expected)


def test_percent_effect_on_the_raw_scale_refers_to_observed_values_only():
    table = build_trial(["RT", "TR"], missing_rows=[0, 3]).drop(columns="treatment")
    analysis = analyse_trial(table, scales=["raw"], equivalence_margins={"effect": [-20, 25]})
    reference_mean = table[table.period == table.sequence.str.index("R") + 1].groupby("period").auc.mean().mean()
    expected = 100 * get_row(analysis, against="own").estimate / reference_mean
    assert get_row(analysis, against="stated").estimate == pytest.approx(expected)
    assert "between -20% and 25%" in render_analysis(analysis)


def test_treatment_labels_determine_the_sequences():
    table = build_trial(["RT", "TR"])
    expected = get_row(analyse_trial(table.drop(columns="treatment")), against="own").estimate
    table["sequence"] = table.sequence.map({"RT": 1, "TR": 2})
    named = table.replace({"treatment": {"R": "Reference", "T": "Generic"}})
    assert get_row(analyse_trial(named), against="own").estimate == pytest.approx(expected)
    lettered = table.replace({"treatment": {"R": "B", "T": "A"}}).rename(columns={"treatment": "product"})
    data = LONG_FORM | {"treatment": "product"}
    with pytest.raises(mcstudy.InputError, match=r"data\.reference"):
        analyse_trial(lettered, data=data)
    analysis = analyse_trial(lettered, data=data | {"reference": "B"})
    assert get_row(analysis, against="own").estimate == pytest.approx(expected)
    assert "period 2: n 16," in render_analysis(analysis)


def test_missing_treatment_column_or_label_is_an_error():
    table = build_trial(["RT", "TR"]).drop(columns="sequence")
    with pytest.raises(mcstudy.InputError, match="no column 'treatment' or 'sequence'; it has subject, period, auc"):
        analyse_trial(table.drop(columns="treatment"))
    with pytest.raises(mcstudy.InputError, match="column treatment"):
        analyse_trial(table.assign(treatment=table.treatment.mask(table.index == 3)))


def test_survival_notes_count_events():
    table = {"group": [1, 1, 1, 2, 2, 2], "time": [1, 4, 5, 2, 3, 6], "event": ["yes", "yes", "no", "no", "yes", "no"]}
    notes = mcstudy.analyse({"design": "survival", "methods": ["logrank"]}, table).attrs["notes"]
    assert {"event in 1: n 3, 2 events, 1 censored.", "event in 2: n 3, 1 event, 2 censored."} <= {*notes}


@pytest.mark.parametrize(("column", "data"), [("SE", {}), ("sei", {"se": "sei"})])
def test_meta_analysis_accepts_standard_errors(column, data):
    study = {"design": "meta_analysis", "methods": ["common_effect"], "data": data}
    y, se = np.array([0.1, 0.5, 0.2]), np.array([0.2, 0.4, 0.1])
    actual = get_row(mcstudy.analyse(study, {"y": y, column: se}))
    assert (actual.estimate, actual.se) == pytest.approx((np.average(y, weights=se**-2), (se**-2).sum() ** -0.5))
    with pytest.raises(mcstudy.InputError, match="not an SE"):
        mcstudy.analyse(study, {"y": y, column: -se})
    with pytest.raises(mcstudy.InputError, match="no column 'variance' or 'se'"):
        mcstudy.analyse({"design": "meta_analysis"}, {"y": y, "weight": se})

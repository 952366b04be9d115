import pandas as pd
import pytest

import mcstudy

KEYS = {"subject": "id", "occasion": "time"}
LONG = pd.DataFrame({"id": [1, 2, 3] * 2, "time": ["pre"] * 3 + ["post"] * 3, "score": [10, 12, 11, 13, 13, 16]})


def analyse_paired(table, **data):
    return mcstudy.analyse({"design": "paired", "methods": ["paired_t"], "data": KEYS | data}, table)


@pytest.mark.parametrize(
    ("design", "parameters"),
    [
        ("paired", {"units": "percent"}),
        ("controlled_trial", {}),
        ("controlled_trial", {"pre_tests": 2, "post_tests": 3}),
        ("reliability", {"trials": 11}),
        ("repeated_measures", {}),
        ("repeated_binary", {}),
        ("paired_binary", {}),
        ("paired_categories", {}),
        ("multivariate", {}),
    ],
)
def test_shuffled_long_form_equals_wide_form(design, parameters, tmp_path):
    wide = mcstudy.sample({"design": design, "parameters": parameters})
    long = wide.reset_index(names="id").melt(["id", *wide.columns.intersection(["group", "x"])], var_name="time")
    long.sample(frac=1, random_state=1).to_csv(tmp_path / "long.csv", index=False)
    study = {"design": design, "parameters": {key: parameters[key] for key in parameters.keys() & {"units"}}}
    actual = mcstudy.analyse(study | {"data": KEYS}, tmp_path / "long.csv")
    pd.testing.assert_frame_equal(actual, mcstudy.analyse(study, wide), rtol=1e-7)


@pytest.mark.parametrize(
    ("first", "second", "data"),
    [
        ("Before", "After", {"occasions": ["before", "after"]}),
        ("Before", "After", {"order": {"time": ["before", "after"]}}),
        ("Before", "After", {"pre": "Before", "post": "After"}),
        ("Week 2", "Week 10", {}),
        ("Pre-test", "Post-test", {}),
        ("2025-12-30", "2026-01-02", {}),
        (0, 6, {}),
    ],
)
def test_occasions_are_ordered_by_name_number_or_key(first, second, data):
    table = LONG.assign(time=[first] * 3 + [second] * 3)[::-1]
    assert analyse_paired(table, **data).estimate[0] == pytest.approx(3)


def test_unlisted_occasions_and_incomplete_subjects_are_reported():
    table = pd.concat([LONG, pd.DataFrame({"id": [1, 4], "time": ["mid", "pre"], "score": [99, 98]})])
    analysis = analyse_paired(table, occasions=["pre", "post"])
    assert analysis.estimate[0] == pytest.approx(3)
    assert {"Left out subject 4: no post.", "Left out row 7: another time."} <= {*analysis.attrs["notes"]}


def test_groups_may_number_their_own_subjects():
    table = pd.concat([LONG.assign(group="a"), LONG.assign(group="b", score=LONG.score * 3)])
    study = {"design": "controlled_trial", "methods": ["change_scores"], "estimands": ["effect"], "data": KEYS}
    assert mcstudy.analyse(study, table).estimate[0] == pytest.approx(6)
    with pytest.raises(mcstudy.InputError, match="column group: 'b' differs from another row of the same subject"):
        mcstudy.analyse(study, LONG.assign(group=list("aabbab")))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (LONG.assign(time=["Before"] * 3 + ["After"] * 3), "order is unknown"),
        (LONG.assign(time=[1, 1, 2, 2, 3, 3]), r"Select 2 with data\.occasions"),
        (LONG.assign(id=[1, 2, 3, 1, 2, 2]), "row 6, column id: '2' has the same occasion in row 5"),
        (LONG.assign(mass=range(6)), r"score, mass\. Name one with data\.value"),
        (LONG.assign(id=[1, 2, 3, None, 2, 3]), "row 4, column id: '' is missing"),
        (LONG.assign(score=[1, 2, 3, 4, "5 kg", 6]), "row 5, column score: '5 kg' is not a number"),
    ],
)
def test_ambiguous_long_form_is_rejected(table, message):
    with pytest.raises(mcstudy.InputError, match=message):
        analyse_paired(table)


def test_row_index_and_nested_columns_are_not_measurements():
    assert analyse_paired(LONG.reset_index().assign(tags=[["a"]] * 6)).estimate[0] == pytest.approx(3)


def test_pre_and_post_are_ordered_as_trials():
    study = {"design": "reliability", "methods": ["consecutive_pairs"], "estimands": ["change"], "data": KEYS}
    assert mcstudy.analyse(study, LONG[::-1]).estimate[0] == pytest.approx(3)

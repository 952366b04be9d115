"""`analyse` and pilot studies on long-form tables, against statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support import get_row

import mcstudy
from mcstudy.errors import InputError
from mcstudy.study.study import Study


@pytest.fixture
def table():
    """An unbalanced, shuffled table with text labels."""
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"athlete": np.repeat(np.arange(16), 6), "week": np.tile(np.arange(6) * 2.0, 16)})
    frame["diet"] = np.array(["usual", "keto"])[frame.athlete % 2]
    frame["mass"] = rng.normal(70, 8, 16)[frame.athlete]
    frame["speed"] = 20 + 0.3 * frame.week + rng.normal(size=16)[frame.athlete] + rng.normal(size=96)
    frame["athlete"] = "A" + frame.athlete.astype(str)
    return frame.sample(frac=0.9, random_state=1).reset_index(drop=True)


def analyse(formula, table, methods=None, data=None, **model):
    study = {"design": "formula", "model": {"formula": formula} | model, "methods": methods, "data": data}
    return mcstudy.analyse(study, table)


def test_mixed_model_matches_statsmodels_without_incomplete_rows(table, tmp_path):
    table.loc[3, "speed"] = table.loc[5, "diet"] = table.loc[8, "athlete"] = None
    table.rename(columns={"speed": "Top speed"}).to_csv(tmp_path / "trial.csv", index=False)
    analysis = analyse("y ~ diet * week + (1 | athlete)", tmp_path / "trial.csv", data={"y": "Top speed"})
    complete = table.dropna()
    expected = smf.mixedlm("speed ~ C(diet, Treatment('usual')) * week", complete, groups=complete.athlete).fit(
        gtol=1e-9
    )
    sds = np.sqrt([expected.cov_re.iloc[0, 0], expected.scale])
    np.testing.assert_allclose(analysis.estimate, [*expected.fe_params, *sds], rtol=1e-4)
    assert f"from {len(table) - 3} of {len(table)} rows" in analysis.attrs["notes"][0]


def test_declared_levels_set_the_reference_and_methods_may_use_other_columns(table):
    methods = ["fit", {"name": "fit", "formula": "speed ~ diet + mass", "inference": "hc3", "label": "adjusted"}]
    analysis = analyse("speed ~ diet", table, methods, variables={"diet": {"levels": ["Keto", "Usual"]}})
    expected = smf.ols("speed ~ diet + mass", table).fit(cov_type="HC3", use_t=True)
    actual = get_row(analysis, method="adjusted", estimand="b_diet")
    name = "diet[T.usual]"
    assert [actual.estimate, actual.se, actual.p_value] == pytest.approx(
        [expected.params[name], expected.bse[name], expected.pvalues[name]]
    )
    with pytest.raises(InputError, match=r"has the label '\w+', but model.variables.diet"):
        analyse("speed ~ diet", table, variables={"diet": {"levels": ["control", "treated"]}})


def test_degenerate_data_give_failures_and_warnings(table):
    table["is_fast"] = np.where(table.speed > 21, "yes", "no")
    table["kilograms"] = table.mass
    assert analyse("is_fast ~ speed", table, family="binomial").failure.str.startswith("separation").all()
    assert analyse("speed ~ mass + kilograms", table).failure.str.contains("rank deficient").all()
    table["speed"] -= table.groupby("athlete").speed.transform("mean")
    boundary = get_row(analyse("speed ~ (1 | athlete)", table), estimand="sd_athlete")
    assert boundary.estimate == 0
    assert "singular" in boundary.warning


def test_ordinal_outcome_needs_an_order(table):
    table["grade"] = pd.cut(table.speed, [0, 21, 22.5, 99], labels=["c", "a", "b"]).astype(str)
    with pytest.raises(InputError, match="order of the categories of grade"):
        analyse("grade ~ week", table, family="ordinal")
    ordered = analyse("grade ~ week", table, data={"order": {"grade": ["c", "a", "b"]}}, family="ordinal")
    table["grade"] = table.grade.map({"c": 10, "a": 20, "b": 40})
    assert get_row(ordered).estimate == pytest.approx(
        get_row(analyse("grade ~ week", table, family="ordinal")).estimate
    )


def test_pilot_sets_the_layout_the_variables_and_the_parameters(table, tmp_path):
    table.to_csv(tmp_path / "pilot.csv", index=False)
    formula = "speed ~ diet + week + mass + (1 | athlete)"
    keys = {"design": "formula", "model": {"formula": formula, "data": "pilot.csv"}, "parameters": {"b_diet": 0.5}}
    study = Study(keys, tmp_path)
    estimates = analyse(formula, table).set_index("estimand").estimate.to_dict()
    values = study.cells[0].values
    assert {name: values[name] for name in estimates} == pytest.approx(estimates | {"b_diet": 0.5}, rel=1e-4)
    assert (values["n_athlete"], values["n_row"]) == (16, 5)
    variables = study.spec.design.structure["variables"]
    masses = table.groupby("athlete").mass.first()
    assert variables["diet"] == {"levels": ["usual", "keto"], "per": ["athlete"]}
    assert variables["week"]["values"] == [0, 2, 4, 6, 8, 10]
    assert [variables["mass"]["mean"], variables["mass"]["sd"]] == pytest.approx(
        [masses.mean(), masses.std()], rel=1e-4
    )

    table.assign(speed=2 * table.speed).to_csv(tmp_path / "pilot.csv", index=False)
    assert Study(keys, tmp_path).cells[0].key != study.cells[0].key


def test_pilot_in_percent_units_is_fitted_to_logs(table):
    keys = {
        "design": "formula",
        "model": {"formula": "speed ~ week", "data": table},
        "parameters": {"units": "percent"},
    }
    values = Study.read(keys).cells[0].values
    intercept, slope = np.exp(smf.ols("np.log(speed) ~ week", table).fit().params)
    assert [values["b_intercept"], values["b_week"]] == pytest.approx([intercept, 100 * (slope - 1)], rel=1e-4)


def test_pilot_with_nested_labels_needs_a_nested_formula(table):
    table["club"] = table.athlete.str[1:].astype(int) // 4
    model = {"formula": "speed ~ (1 | club) + (1 | athlete)", "data": table}
    with pytest.raises(InputError, match=r"\(1 \| club/athlete\)"):
        Study.read({"design": "formula", "model": model})
    values = (
        Study.read({"design": "formula", "model": model | {"formula": "speed ~ (1 | club / athlete)"}}).cells[0].values
    )
    assert (values["n_club"], values["n_athlete"], values["n_row"]) == (4, 4, 5)


def test_user_method_analyses_the_table(table):
    def estimate_slope(speed, week):
        return {"b_week": mcstudy.Estimate(np.polyfit(week, speed, 1)[0])}

    analysis = analyse("speed ~ week", table, [estimate_slope, "fit"]).query("estimand == 'b_week'")
    assert analysis.estimate.iloc[0] == pytest.approx(analysis.estimate.iloc[1])


def test_percent_effect_refers_to_the_mean_of_the_reference_level(table):
    study = {"design": "formula", "model": {"formula": "speed ~ name"}, "parameters": {"units": "percent"}}
    analysis = mcstudy.analyse(study, table.rename(columns={"diet": "name"}))
    means = table.groupby("diet").speed.mean()
    actual = get_row(analysis, estimand="b_name", scale="raw", against="stated")
    assert actual.estimate == pytest.approx(100 * (means["keto"] / means["usual"] - 1))


def test_counterbalanced_pilot_gives_a_counterbalanced_layout():
    subject, item = np.indices((8, 6)).reshape(2, -1)
    rng = np.random.default_rng(1)
    pilot = pd.DataFrame({"subject": subject, "item": item, "prime": np.array(["a", "b"])[(subject + item) % 2]})
    pilot["y"] = rng.normal(size=8)[subject] + rng.normal(size=6)[item] + rng.normal(size=48)
    model = {"formula": "y ~ prime + (1 | subject) + (1 | item)", "data": pilot}
    simulated = mcstudy.sample({"design": "formula", "model": model})
    assert simulated.prime.tolist() == pilot.prime.tolist()

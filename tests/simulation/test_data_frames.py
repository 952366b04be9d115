"""DataFrames as a design's sample, as a method's argument `data`, and as `cells`."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support import assert_same, get_row, run

import mcstudy
from mcstudy.errors import InputError


@mcstudy.design(truth=lambda effect: {"shift": effect})
def draw_frame(rng, n=12, effect=1.0):
    is_active = np.arange(n) % 2
    return pd.DataFrame(
        {
            "body mass": rng.normal(size=n) + effect * is_active,
            "arm": pd.Categorical.from_codes(is_active, ["placebo", "active"]),
            "class": pd.Categorical(np.arange(n) % 3, [2, 1, 0]),
        }
    )


def fit_formula(data):
    fit = smf.ols('Q("body mass") ~ arm', data).fit()
    data["arm"] = 0  # the frame is the method's own
    return {"shift": mcstudy.Estimate(fit.params["arm[T.active]"], se=fit.bse["arm[T.active]"], df=fit.df_resid)}


def test_formula_method_receives_categories_in_their_order_in_run_sample_and_analyse():
    study = {"design": draw_frame, "methods": [fit_formula], "replicates": 5, "keep": "estimates"}
    data = mcstudy.sample(study, 4)
    pd.testing.assert_series_equal(data.dtypes, draw_frame(np.random.default_rng()).dtypes)
    means = data.groupby("arm")["body mass"].mean()
    expected = pytest.approx(means["active"] - means["placebo"])
    assert get_row(mcstudy.run(study, jobs=1).estimates, replicate=4).estimate == expected
    assert mcstudy.analyse(study, data.astype({"arm": str, "class": int})).estimate[0] == expected


def test_frame_design_equals_dict_design_with_built_in_method():
    def draw_arrays(rng):
        return {"y": rng.normal(size=9), "group": np.repeat(["a", "b", "c"], 3)}

    functions = (draw_arrays, lambda rng: pd.DataFrame(draw_arrays(rng)))
    designs = [mcstudy.design(function, name="groups", truth={"equal_means": 0}) for function in functions]
    assert_same(*(run(design, ["k_groups.anova"], replicates=50) for design in designs))


def test_numbered_columns_of_frame_are_not_groups():
    study = {"design": lambda rng: pd.DataFrame(rng.normal(size=(4, 2)), columns=["x1", "x2"])}
    assert list(mcstudy.sample(study | {"methods": [lambda data: mcstudy.Estimate(data.x2.mean())]})) == ["x1", "x2"]


@pytest.mark.parametrize(
    ("design", "method", "estimand", "parameters"),
    [
        ("two_groups", "welch", "difference", {"units": "percent", "n2": 7}),
        ("two_proportions", "wald", "risk_difference", {"n2": 70}),
    ],
)
def test_data_of_built_in_design_is_its_exported_sample_on_each_scale(design, method, estimand, parameters):
    def subtract_means(data):
        return {estimand: mcstudy.Estimate(data.groupby("group").y.mean().diff().iloc[1])}

    study = {"design": design, "methods": [method, subtract_means], "parameters": parameters, "estimands": [estimand]}
    simulated = mcstudy.run(study | {"replicates": 5, "keep": "estimates"}, jobs=1).estimates
    for table in (simulated, mcstudy.analyse(study, mcstudy.sample(study)[3:])):
        expected, actual = (table[table.method == label].estimate for label in (method, "subtract_means"))
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-12)


def test_wrappers_pass_data_to_inner_method():
    def take_data(data):
        return {"difference": mcstudy.Estimate(data.y[data.group == 2].mean() - data.y[data.group == 1].mean(), se=20)}

    def take_arrays(y1, y2):
        return {"difference": mcstudy.Estimate(y2.mean() - y1.mean(), se=20)}

    for wrapper in ({"name": "bootstrap", "resamples": 19}, {"name": "sequential"}):
        entries = [wrapper | {"method": function} for function in (take_data, take_arrays)]
        assert_same(*(run("two_groups", [entry], {"n": 9}, replicates=4) for entry in entries))


def test_array_named_data_is_passed_as_array():
    design = mcstudy.design(lambda rng: {"data": np.arange(3.0)}, truth={"total": 3})
    assert get_row(run(design, [lambda data: mcstudy.Estimate(data[1:].sum())], replicates=3)).bias == 0


def test_batch_method_cannot_take_data():
    with pytest.raises(InputError, match="cannot have batch=True"):
        run("one_sample", [mcstudy.method(lambda data: None, batch=True)])


def test_cells_frame_equals_list_of_tables():
    tables = [{"n": 5, "sd": 2.0}, {"n": 8, "distribution": "uniform"}]
    expected = run("one_sample", ["t"], cells=tables, replicates=20)
    for frame in (pd.DataFrame(tables), pd.DataFrame(tables).set_index("n")):
        assert_same(run("one_sample", ["t"], cells=frame, replicates=20), expected)


def test_factor_of_formula_has_its_reference_level_first():
    def get_reference_code(data):
        return {"b_arm": mcstudy.Estimate(data.arm.cat.categories.get_loc("placebo"))}

    model = {"formula": "y ~ arm", "variables": {"arm": {"levels": ["placebo", "active"]}}}
    assert get_row(run("formula", [get_reference_code], {"n": 8}, model=model, replicates=2)).mean_estimate == 0

"""Layouts, variables and random effects have the distributions that a study declares."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from support import draw_samples

import mcstudy


def draw_table(model, parameters):
    return mcstudy.sample({"design": "formula", "model": model, "parameters": parameters})


def draw_arrays(model, parameters, count):
    replicates = draw_samples("formula", parameters, count, model=model)
    return {name: np.array([replicate[name] for replicate in replicates]) for name in replicates[0]}


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(2, 3), st.integers(2, 4), st.integers(1, 3), st.integers(1, 5))
def test_rotated_factors_are_balanced_and_crossed(first_count, second_count, repeats, visit_count):
    variables = {
        "a": {"levels": list(range(first_count)), "per": "subject"},
        "b": {"levels": list(range(second_count)), "per": "subject"},
        "c": {"levels": ["x", "y"]},
    }
    model = {"formula": "y ~ c + a + b", "index": ["subject", "visit"], "variables": variables}
    table = draw_table(model, {"n_subject": 2 * repeats * first_count * second_count, "n_visit": visit_count})
    assert (table.groupby("subject")[["a", "b"]].nunique() == 1).all().all()
    assert table.value_counts(["a", "b", "c"]).tolist() == [repeats * visit_count] * (2 * first_count * second_count)


def test_list_of_sizes_repeats_over_the_previous_index():
    model = {"formula": "y ~ 1", "index": ["school", "class", "pupil"]}
    table = draw_table(model, {"n_school": 2, "n_class": 3, "n_pupil": [2, 4]})
    assert table.groupby(["school", "class"]).pupil.agg(list).tolist() == [[0, 1], [0, 1, 2, 3], [0, 1]] * 2


def test_expressions_use_indices_variables_and_parameters():
    variables = {"late": "treated * (period == n_period - 1)", "treated": "period > cluster % steps"}
    model = {"formula": "y ~ late + treated", "index": ["cluster", "period"], "variables": variables}
    table = draw_table(model, {"n_cluster": 6, "n_period": 4, "steps": 3})
    assert (table.treated == (table.period > table.cluster % 3)).all()
    assert (table.late == (table.period == 3)).all()


def test_drawn_variables_have_their_distributions():
    variables = {
        "age": {"distribution": "gamma(4)", "mean": 40, "sd": 10, "per": "subject"},
        "smoker": {"levels": ["no", "yes"], "probabilities": [0.7, 0.3], "per": "subject"},
    }
    model = {"formula": "y ~ x + age + smoker", "index": ["subject", "visit"], "variables": variables}
    arrays = draw_arrays(model, {"n_subject": 10, "n_visit": 2, "r_age_x": 0.6}, 2000)
    for name in variables:
        assert (arrays[name][:, ::2] == arrays[name][:, 1::2]).all()
    age, smoker, x = (arrays[name][:, ::2].ravel() for name in ("age", "smoker", "x"))
    assert stats.kstest(age, stats.gamma(4, 20, 5).cdf).pvalue > 1e-4
    assert stats.binomtest(int(smoker.sum()), len(smoker), 0.3).pvalue > 1e-4
    np.testing.assert_allclose(np.cov(age / 10, x), [[1, 0.6], [0.6, 1]], atol=4 * np.sqrt(3.5 / len(x)))


@pytest.mark.parametrize("correlation", [-0.5, 1])
def test_outcome_has_the_mean_and_covariance_of_the_mixed_model(correlation):
    model = {"formula": "y ~ item + offset(2 * subject) + (item | subject) + (1 | item)", "index": ["subject", "item"]}
    parameters = {"n_subject": 2, "n_item": 3, "b_intercept": 1, "b_item": -1, "sd": 0.5, "sd_item": 0.7}
    parameters |= {"sd_subject": 1, "sd_subject_item": 2, "r_subject_item": correlation}
    count = 10_000
    y = draw_arrays(model | {"index": ["subject", "item"]}, parameters, count)["y"]
    z = np.column_stack([np.ones(3), np.arange(3)])
    within_subject = z @ [[1, 2 * correlation], [2 * correlation, 4]] @ z.T
    expected = np.kron(np.eye(2), within_subject) + 0.49 * np.kron(np.ones((2, 2)), np.eye(3)) + 0.25 * np.eye(6)
    sds = np.sqrt(np.diag(expected))
    assert (np.abs(y.mean(axis=0) - [1, 0, -1, 3, 2, 1]) < 4.5 * sds / count**0.5).all()
    assert (np.abs(np.cov(y.T) - expected) < 4.5 * np.outer(sds, sds) * (2 / count) ** 0.5).all()


@pytest.mark.parametrize(
    ("formula", "family", "parameters", "expected"),
    [
        ("cbind(y, 5 - y)", "binomial", {"b_intercept": "log(1 / 3)"}, stats.binom(5, 0.25).pmf(range(3))),
        ("y", "negative_binomial", {"b_intercept": "log(2)", "theta": 0.5}, stats.nbinom(0.5, 0.2).pmf(range(3))),
        ("y", "ordinal", {"category_probabilities": [0.1, 0.6, 0.3]}, [0, 0.1, 0.6]),
    ],
)
def test_outcome_has_the_distribution_of_its_family(formula, family, parameters, expected):
    variables = {"size": 5} if "cbind" in formula else {}
    model = {"formula": f"{formula.replace('5', 'size')} ~ x", "family": family, "variables": variables}
    y = draw_table(model, parameters | {"n": 20_000}).y
    for value, probability in enumerate(expected):
        assert stats.binomtest(int((y == value).sum()), len(y), probability).pvalue > 1e-4


def test_sum_coding_gives_deviations_from_the_grand_mean():
    model = {"formula": "y ~ dose", "variables": {"dose": {"levels": ["low", "mid", "high"], "coding": "sum"}}}
    table = draw_table(model, {"n": 6, "b_intercept": 10, "b_dose_mid": 1, "b_dose_high": 2, "sd": 1e-9})
    assert table.groupby("dose").y.mean().to_dict() == pytest.approx({"low": 7, "mid": 11, "high": 12})


def test_sample_does_not_depend_on_the_order_of_the_declarations():
    variables = {"u": {"sd": 2}, "b": {"levels": [1, 2]}, "w": {"distribution": "uniform"}, "a": {"levels": [1, 2]}}
    tables = [
        draw_table({"formula": "y ~ a + u", "variables": dict(items)}, {"n": 8})
        for items in (variables.items(), reversed(variables.items()))
    ]
    pd.testing.assert_frame_equal(*tables)


@pytest.mark.parametrize("item_count", [6, 7, 8, 12])
@pytest.mark.parametrize("level_count", [2, 3, 4])
def test_row_factor_is_counterbalanced_over_crossed_subjects_and_items(level_count, item_count):
    model = {
        "formula": "y ~ condition + (1 | subject) + (1 | item)",
        "index": ["subject", "item"],
        "variables": {"condition": {"levels": list("abcd"[:level_count])}},
    }
    table = draw_table(model, {"n_subject": 12, "n_item": item_count, "sd_subject": 1, "sd_item": 1})
    assert (pd.crosstab(table["item"], table.condition) == 12 // level_count).all().all()
    by_subject = pd.crosstab(table.subject, table.condition)
    assert (by_subject.max(axis=1) - by_subject.min(axis=1) <= 1).all()


def test_counterbalanced_factors_are_crossed_with_subject_and_item_factors():
    two_levels = {"levels": ["x", "y"]}
    variables = {
        "a": two_levels,
        "b": two_levels,
        "c": two_levels | {"per": "subject"},
        "d": two_levels | {"per": "item"},
    }
    formula = "y ~ a * b * c * d + (1 | subject) + (1 | item)"
    model = {"formula": formula, "index": ["subject", "item"], "variables": variables}
    table = draw_table(model, {"n_subject": 8, "n_item": 8, "sd_subject": 1, "sd_item": 1})
    assert table.value_counts(["subject", "a", "b", "d"]).tolist() == [1] * 64
    assert table.value_counts(["item", "a", "b", "c"]).tolist() == [1] * 64


def test_row_factor_varies_within_subjects_when_each_period_is_a_stratum():
    variables = {"treatment": {"levels": ["R", "T"]}, "phase": {"levels": ["early", "late"], "per": "period"}}
    model = {"formula": "y ~ treatment + phase", "index": ["subject", "period"], "variables": variables}
    table = draw_table(model, {"n_subject": 4, "n_period": 2})
    assert table.groupby("subject").treatment.agg("".join).tolist() == ["RT", "TR", "RT", "TR"]

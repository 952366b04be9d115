"""A study that cannot work is rejected by name before any replicate is drawn."""

import pytest

from mcstudy.errors import InputError
from mcstudy.study.study import Study

ARM = {"arm": {"levels": ["control", "treated"], "per": "subject"}}
SD = {"sd_subject": 1}


@pytest.mark.parametrize(
    ("model", "parameters", "message"),
    [
        ({"formula": "y ~ amr", "variables": ARM}, {}, "Unknown variable 'amr'.*Did you mean 'arm'"),
        ({"formula": "y ~ vist"}, {}, "Did you mean 'visit'"),
        ({"formula": "y ~ t", "variables": {"t": "vist + 1"}}, {}, "'vist'. Did you mean 'visit'"),
        ({"formula": "y ~ (1 | subjet)"}, {}, "grouping variable 'subjet'"),
        ({"formula": "y ~ x"}, {"b_z": 1}, "Unknown parameter of formula: 'b_z'"),
        ({"formula": "y ~ C(visit)"}, {"b_visit_4": 1}, "this cell's levels: 'b_visit_4'"),
        ({"formula": "y ~ C(x)"}, {}, "needs fixed levels"),
        ({"formula": "y ~ (1 | subject)"}, {}, "sd_subject has no default"),
        ({"formula": "y ~ x", "contrasts": {"c": "b_x - b_w"}}, {}, "model.contrasts.c: 'b_w'"),
        ({"formula": "y ~ x", "contrasts": {"sd": "b_x"}}, {}, "name of a contrast"),
        ({"formula": "y ~ x:z + x_z"}, {}, "both have the parameter b_x_z"),
        ({"formula": "y ~ a + b", "variables": {"a": "b", "b": "a"}}, {}, "Circular"),
        ({"formula": "y ~ x", "variables": {"x": {"per": "subjet"}}}, {}, "Did you mean 'subject'"),
        ({"formula": "y ~ x", "variables": {"x": {"levels": [1, 2], "sd": 1}}}, {}, "key in model.variables.x: 'sd'"),
        ({"formula": "y ~ x", "variables": {"x": {"levels": [1, 2], "probabilities": [0.5, 0.4]}}}, {}, "sum to 1"),
        ({"formula": "y ~ x", "famly": "poisson"}, {}, "Did you mean 'family'"),
        (
            {"formula": "y ~ x + z + w"},
            {"r_x_z": 0.9, "r_x_w": 0.9},
            "No variables can have the correlations r_x_z, r_x_w",
        ),
        ({"formula": "y ~ (1 | subject)", "family": "ordinal"}, SD, "fixed effects only"),
        ({"formula": "cbind(y, size - y) ~ 1", "family": "binomial"}, {}, "trials, size, must be a positive integer"),
        ({"formula": "y ~ x", "family": "poisson"}, {"units": "percent"}, "Unknown parameter of formula: 'units'"),
        ({"formula": "y ~ visit + t", "variables": {"t": "2 * visit + 1"}}, {}, "identify b_t.*b_intercept, b_visit"),
        ({"formula": "y ~ C(visit) + t", "variables": {"t": "visit > 1"}}, {}, "cannot identify b_t"),
        ({"formula": "y ~ log(visit)"}, {}, "b_log_visit is NaN or infinite"),
        ({"formula": "y ~ C(subject) + (1 | subject)"}, SD, "cannot identify sd_subject"),
        ({"formula": "y ~ (1 | subject)"}, SD | {"n_visit": 1}, "cannot separate sd_subject from sd"),
        ({"formula": "y ~ (1 | subject)"}, SD | {"n_subject": 1}, "subject has only one level"),
        ({"formula": "y ~ (arm | subject)", "variables": ARM}, SD | {"sd_subject_arm": 1}, "identify sd_subject_arm"),
        (
            {"formula": "y ~ (1 | subject / arm)", "variables": ARM},
            SD | {"sd_subject_arm": 1},
            "confounded with sd_subject",
        ),
        ({"formula": "y ~ C(subject) * C(visit)"}, {"n_subject": 60}, "limit of 200 coefficients"),
        ({"formula": "y ~ x"}, {"n_subject": 10**8}, "the limit is 10,000,000"),
        ({"formula": "y ~ x"}, {"n_subject": 2, "n_visit": [3, 4, 5]}, "at most n_subject = 2 values"),
    ],
)
def test_invalid_model_is_rejected(model, parameters, message):
    study = {"design": "formula", "model": {"index": ["subject", "visit"]} | model}
    with pytest.raises(InputError, match=message):
        Study.read(study | {"parameters": {"n_subject": 12, "n_visit": 4} | parameters})


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ({"name": "fit", "formula": "y ~ arm * tiem"}, "'tiem'. Did you mean 'time'"),
        ({"name": "fit", "formula": "z ~ arm"}, "outcome in a fitted formula: 'z'"),
        ({"name": "fit", "formula": "y ~ time + visit"}, "cannot identify b_visit"),
        ({"name": "fit", "inference": "hc3"}, "'hc3' is not available"),
        ({"name": "fit", "quadrature_points": 5}, "quadrature_points = 5"),
        ({"name": "gee", "cluster": "subjet"}, "Did you mean 'subject'"),
        ({"name": "gee", "formula": "y ~ arm"}, "option of gee: 'formula'"),
    ],
)
def test_invalid_method_is_rejected(method, message):
    with pytest.raises(InputError, match=message):
        Study.read({"design": "formula", "methods": [method]})


def test_model_and_fit_require_the_design_formula():
    with pytest.raises(InputError, match=r"takes no \[model\]"):
        Study.read({"design": "two_groups", "model": {"formula": "y ~ x"}})
    with pytest.raises(InputError, match='requires design = "formula"'):
        Study.read({"design": "two_groups", "methods": ["fit"]})


def test_only_fitted_formulas_need_to_be_identified():
    model = {"formula": "y ~ (1 | subject) + (1 | subject:visit)", "index": ["subject", "visit"]}
    parameters = {"n_subject": 5, "n_visit": 3, "sd_subject": 1, "sd_subject_visit": 1}
    methods = [{"name": "fit", "formula": "y ~ (1 | subject)"}]
    assert Study.read({"design": "formula", "model": model, "parameters": parameters, "methods": methods}).cells

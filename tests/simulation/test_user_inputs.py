"""Users' code is converted where its meaning is unambiguous and refused where it is not."""

import numpy as np
import pytest
from support import assert_near, assert_same, get_row, run

import mcstudy


@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint64, np.int8, np.float16, bool])
def test_built_in_method_gives_the_same_results_for_any_numeric_type(dtype, batch):
    def run_with_type(array_type):
        @mcstudy.design(batch=batch, truth={"change": 0})
        def scores(rng, n=20):
            step = 1 if dtype is bool else 120
            return {name: (step * rng.integers(0, 2, n)).astype(array_type) for name in ("pre", "post")}

        return run(scores, ["paired_t"], replicates=100)

    assert_same(run_with_type(dtype), run_with_type(float))


@mcstudy.design(truth=lambda alpha: {"mean": alpha})
def gamma(rng, n=30, alpha=2.0):
    return {"y": rng.gamma(alpha, 1, n), "weights": np.ones(n)}


def test_parameter_named_like_a_study_setting_is_refused():
    def use_shape(y, alpha):
        return mcstudy.Estimate(y.mean(), se=(alpha / len(y)) ** 0.5)

    with pytest.raises(mcstudy.InputError, match="has its own `alpha`"):
        run(gamma, [use_shape], replicates=10)


def test_default_that_hides_a_parameter_or_an_array_is_refused():
    def use_known_sd(y, sd=1.0):
        return {"mean": mcstudy.Estimate(y.mean(), se=sd / len(y) ** 0.5)}

    def use_weights(y, weights=None):
        return mcstudy.Estimate(np.average(y, weights=weights))

    with pytest.raises(mcstudy.InputError, match="hides the parameter sd = 2"):
        run("one_sample", [use_known_sd], grid={"sd": [1, 2]}, replicates=10)
    with pytest.raises(mcstudy.InputError, match="hides the array `weights`"):
        run(gamma, [use_weights], replicates=10)
    assert_near(get_row(run("one_sample", [{"name": use_known_sd, "sd": 50}], replicates=500)), "coverage", 0.9)


@pytest.mark.parametrize(
    ("definition", "null_value", "expected"),
    [
        (lambda y1, y2: np.median(y2) - np.median(y1), 10, 100 * np.log(1.1)),
        (lambda y1: np.median(y1), 410, 100 * np.log(410)),
        (lambda y1, y2: y2.std() / y1.std(), 2, 2),
        (lambda y1, y2: y2.mean() / y1.mean(), 2, None),
    ],
)
def test_null_value_of_estimand_without_kind_is_converted_by_its_definition_or_refused(
    definition, null_value, expected
):
    def estimate(y1):
        return {"quantity": mcstudy.Estimate(y1.mean(), se=1)}

    keys = {"estimands": [mcstudy.estimand(definition, name="quantity")], "null_values": {"quantity": null_value}}
    keys |= {"parameters": {"units": "percent"}, "scales": ["log"], "replicates": 5}
    if expected is None:
        with pytest.raises(mcstudy.InputError, match="has no kind"):
            run("two_groups", [estimate], **keys)
    else:
        assert get_row(run("two_groups", [estimate], **keys)).null_value == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "notice", "null_value"),
    [
        ("effect", "takes from it the null value 0", 0),
        ("difference", "the mean of y2 minus the mean of y1", 0),
        ("effect_size", "", 0.5),
    ],
)
def test_estimand_borrowed_from_the_catalogue_is_announced(name, notice, null_value, capsys):
    @mcstudy.design(batch=True, truth={"effect": 0.5, "effect_size": 0.5})
    def shifted(rng):
        return {"y1": rng.normal(size=20), "y2": rng.normal(0.5, size=20)}

    def estimate(y1, y2):
        return {name: mcstudy.Estimate(y2.mean() - y1.mean(), se=0.1**0.5)}

    results = run(shifted, [estimate], replicates=10)
    printed = capsys.readouterr().err
    assert notice in printed
    assert ("catalogue" in printed) == bool(notice)
    assert f"{name} = {null_value}." in repr(results)


def test_method_that_sometimes_raises_is_accepted_for_every_seed():
    def estimate_positive_mean(y):
        if y.mean() < 0:
            raise ValueError("negative mean")
        return mcstudy.Estimate(y.mean(), se=y.std(ddof=1) / 2, df=3)

    keys = {"parameters": {"n": 4, "mean": 0, "sd": 1}, "estimands": ["mean"], "replicates": 20}
    failed = [get_row(run("one_sample", [estimate_positive_mean], seed=seed, **keys)).failed for seed in range(1, 21)]
    assert sum(failed) == pytest.approx(200, abs=45)


@pytest.mark.parametrize(
    ("design", "methods", "n"), [("two_proportions", ["odds_ratio"], 300), ("contingency", None, 30)]
)
def test_exact_study_is_accepted_where_its_first_outcomes_are_degenerate(design, methods, n):
    assert (run(design, methods, {"n": n}, exact=True).summary.failure_rate < 0.01).all()


@pytest.mark.parametrize(
    ("design", "parameters"),
    [
        ("one_sample", {"sd": 1e-13}),
        ("one_sample", {"mean": 1e17}),
        ("one_sample", {"sd": 1e-13, "units": "percent"}),
        ("one_sample", {"sd": 1e40, "units": "percent"}),
        ("two_groups_covariate", {"covariate_sd": 1e-200}),
        ("two_groups_covariate", {"covariate_mean": 1e17}),
        ("responders", {"effect": 1e17}),
    ],
)
def test_unrepresentable_parameters_are_refused(design, parameters):
    with pytest.raises(mcstudy.InputError, match="floating point"):
        run(design, None, parameters, replicates=10)


def test_unrepresentable_arrays_of_a_user_design_are_refused_by_a_built_in_method():
    def draw_tiny(rng):
        return {"y": rng.normal(0, 1e-170, 20)}

    with pytest.raises(mcstudy.InputError, match="floating point"):
        run(draw_tiny, ["t"], replicates=10)

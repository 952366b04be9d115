"""The preflight's results and its rejection of invalid studies."""

import dataclasses

import numpy as np
import pytest
from scipy import stats
from support import run
from user_code_examples import exponential_groups, normal_batch

import mcstudy
from mcstudy import Estimate, InputError, RunError
from mcstudy.simulation.preflight import run_preflight
from mcstudy.study.study import Study


def test_method_that_always_raises_stops_the_study_with_its_traceback(tmp_path):
    def divide_by_zero(y):
        return 1 / 0

    with pytest.raises(RunError, match=r"(?s)divide_by_zero. never succeeded.*return 1 / 0.*ZeroDivisionError"):
        mcstudy.run(
            {"design": normal_batch, "methods": ["t", divide_by_zero], "replicates": 10**9}, out=tmp_path / "out"
        )
    assert not (tmp_path / "out").exists()


def return_constant_p(y1, y2):
    return Estimate(p=0.5)


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        (lambda y1: (0, 1), {}, "at an unknown level"),
        (return_constant_p, {"alternative": "less"}, "no `alternative` parameter"),
        (return_constant_p, {"null_values": {"difference": 1}}, "no `null_value` parameter"),
        (lambda y1, y2: stats.ttest_ind(y1, y2), {}, "unsupported value"),
        (lambda y1: 0.03, {}, "unsupported value"),
        (lambda y1: {"estimate": 1, "se": 1}, {}, "keys must be estimands"),
        (lambda y1: Estimate(1, pvalue=0.5), {}, "names it p"),
        (lambda y1: {"diference": Estimate(1)}, {}, "Did you mean 'difference'"),
        (lambda y: Estimate(1), {}, "argument of the method"),
        (lambda y1, alpha=0.1: Estimate(1), {}, "the study's alpha is 0.05"),
        (lambda y1: Estimate(np.random.normal()), {}, "two different results"),
        (mcstudy.method(lambda y1: Estimate(y1.mean()), batch=True), {}, "two different results"),
        (mcstudy.method(lambda y1: Estimate(y1.mean(axis=1)), batch=True), {}, "axis=0"),
    ],
)
def test_preflight_rejects_ambiguous_or_irreproducible_methods(method, settings, message):
    with pytest.raises(InputError, match=message):
        run(exponential_groups, [method], replicates=10, **settings)


def test_preflight_rejects_invalid_designs_and_method_arguments():
    with pytest.raises(InputError, match="two different samples"):
        run(lambda rng: {"y": np.random.normal(size=5)}, ["t"])
    with pytest.raises(InputError, match="does not name its estimand"):
        run("one_sample", [lambda y: Estimate(1)])
    with pytest.raises(InputError, match="only in raw units"):
        run("one_sample", [lambda y, sd: {"mean": Estimate(y.mean(), sd)}], {"units": "percent"})
    with pytest.raises(RunError, match="read-only"):
        run(normal_batch, [lambda y: y.sort()])
    with pytest.raises(InputError, match="must be an integer"):
        run(exponential_groups, ["welch"], {"n": 10.5})


def test_exact_study_rejects_a_method_that_takes_rng():
    with pytest.raises(InputError, match="needs sampling"):
        run("proportion", [lambda events, rng: {"p": rng.random()}], exact=True)


def test_preflight_result_is_immutable():
    result = run_preflight(Study.read({"design": "one_sample", "methods": ["t"]}))
    assert [key.estimand for key in result.summary_keys["t"]] == ["mean"]
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.truths = {}
    with pytest.raises(TypeError):
        result.cell_errors["key"] = "error"

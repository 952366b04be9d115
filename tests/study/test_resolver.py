"""The precedence and the scope of estimands."""

import sys
from types import ModuleType

import pytest

import mcstudy
from mcstudy.model.estimand import Estimand
from mcstudy.study.study import Study

ESTIMAND_SOURCE = """
import mcstudy

def define_estimand(null):
    @mcstudy.estimand(null=null)
    def difference(y):
        return y.mean()

define_estimand(5)
define_estimand(7)
"""
METHOD_SOURCE = "def estimate_mean(y): ...\n"


def draw_values(rng):
    return {"y": rng.normal(size=5)}


def estimate_mean(y):
    return mcstudy.Estimate(y.mean())


def find_null(design, method, **settings):
    return Study.read({"design": design, "methods": [method], **settings}).spec.find_estimand("difference").null


@pytest.fixture
def create_module(monkeypatch):
    def execute_source(name, source):
        module = ModuleType(name)
        monkeypatch.setitem(sys.modules, name, module)
        exec(source, vars(module))
        return module

    return execute_source


def test_estimands_resolve_in_the_order_study_design_method_catalogue():
    design = mcstudy.design(draw_values, estimands=[Estimand("difference", null=2)])
    method = mcstudy.method(estimate_mean, estimands=[Estimand("difference", null=1)])
    study_estimand = Estimand("difference", null=3, definition=lambda y: y.mean())
    assert find_null(design, method, estimands=[study_estimand]) == 3
    assert find_null(design, method) == 2
    assert find_null(draw_values, method) == 1
    assert find_null(draw_values, estimate_mean) == 0


def test_latest_estimand_of_a_module_applies_to_its_methods(create_module):
    module = create_module("notebook", ESTIMAND_SOURCE + METHOD_SOURCE)
    assert find_null(draw_values, module.estimate_mean) == 7


def test_estimand_of_an_imported_module_applies(create_module):
    create_module("definitions", ESTIMAND_SOURCE)
    module = create_module("notebook", "import definitions\n" + METHOD_SOURCE)
    assert find_null(draw_values, module.estimate_mean) == 7


def test_imported_estimand_applies(create_module):
    create_module("definitions", "import mcstudy\n@mcstudy.estimand(null=7)\ndef difference(y): ...")
    module = create_module("notebook", "from definitions import difference\n" + METHOD_SOURCE)
    assert find_null(draw_values, module.estimate_mean) == 7


def test_estimand_of_the_main_module_applies_to_any_function(create_module):
    create_module("__main__", ESTIMAND_SOURCE)
    assert find_null(draw_values, estimate_mean) == 7


def test_estimand_of_an_unrelated_module_does_not_apply(create_module):
    create_module("unrelated", ESTIMAND_SOURCE)
    assert find_null(draw_values, estimate_mean) == 0

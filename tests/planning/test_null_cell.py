"""The null cell changes the parameter that sets the effect."""

import pytest

import mcstudy
from mcstudy.catalogue import registry
from mcstudy.planning.null_cell import find_null_cell
from mcstudy.scoring.tallies import TallyKey
from mcstudy.study.study import Study


def find_changes(design, method, estimand, null_value, **parameters):
    study = Study.read({"design": design, "methods": [method], "parameters": parameters})
    (cell,) = study.cells
    null_cell = find_null_cell(study.spec, study.grid, cell, TallyKey("summary", "raw", estimand, "own"), null_value)
    return {name: value for name, value in null_cell.values.items() if value != cell.values[name]}


def define_design(**settings):
    @mcstudy.design(batch=True, truth=lambda offset, mean_shift: {"mean": offset + mean_shift}, **settings)
    def shifted(rng, offset=1.0, mean_shift=2.0):
        return {"y": rng.normal(offset + mean_shift, 1, size=10)}

    return shifted


def test_built_in_design_changes_its_declared_parameter():
    method = registry.get_design_methods(registry.get_design("validity"))[0].name
    # With a slope of 1, r = sd / sqrt(sd² + error²), which either parameter could set to 0.6.
    assert find_changes("validity", method, "r", 0.6, sd=30, error=10) == {"error": pytest.approx(40)}


def test_user_design_changes_the_parameter_that_is_named_after_the_estimand():
    assert find_changes(define_design(), "t", "mean", 0.5) == {"mean_shift": pytest.approx(-0.5)}


def test_declared_parameter_takes_precedence_over_names():
    design = define_design(null_parameters={"mean": "offset"})
    assert find_changes(design, "t", "mean", 0.5) == {"offset": pytest.approx(-1.5)}


def test_unknown_null_parameter_is_rejected():
    with pytest.raises(mcstudy.InputError, match="Did you mean 'offset'"):
        define_design(null_parameters={"mean": "ofset"})


def test_built_in_parameters_declare_their_types():
    """A plan infers that a parameter is an integer only if it is untyped."""
    designs = registry.get_designs().values()
    assert [name for design in designs for name, spec in design.parameters.items() if spec.is_untyped] == []

"""Requirements of every registered design and method. A new one is tested as soon as it is declared.

The files in cases/ may set these keys under a design's name:

    parameters  values that make its effects nonzero, and make it draw its optional arrays
    large       the parameters of a large sample, if not n = 1500
    exact       each "method.estimand" whose interval and test are exact for normal data
    biased      each "method.estimand" that is inconsistent by design, with the reason in a comment
"""

import inspect
import tomllib

import numpy as np
import pytest
from support import ROOT, assert_near, get_row, run

import mcstudy
from mcstudy.catalogue import help as catalogue_help
from mcstudy.catalogue import registry
from mcstudy.evaluation.evaluator import suppress_warnings
from mcstudy.model.binding import bind_design
from mcstudy.model.parameters import Shape
from mcstudy.scoring.tallies import TallyAccumulator, Track
from mcstudy.simulation.block import accumulate_block
from mcstudy.simulation.cell import CellSimulator
from mcstudy.study.study import Study

DESIGNS = {name: bind_design(design) for name, design in registry.get_designs().items()}


def read_cases():
    cases = {name: {"parameters": {}, "large": {"n": 1500}, "exact": [], "biased": []} for name in DESIGNS}
    for path in sorted((ROOT / "tests" / "catalogue" / "cases").glob("*.toml")):
        for name, case in tomllib.loads(path.read_text("utf-8")).items():
            for key, value in case.items():
                cases[name][key] = cases[name][key] + value if isinstance(value, list) else value
    return cases


CASES = read_cases()
DESIGNS_AND_UNITS = [
    (name, units) for name, design in DESIGNS.items() for units in (["raw", "percent"] if design.has_units else ["raw"])
]


def list_methods(name):
    """Return every method of the design `name`, with few resamples for those that resample."""
    return [
        {"name": method.name} | ({"resamples": 99} if "resamples" in method.options else {})
        for method in registry.get_design_methods(DESIGNS[name])
    ]


def get_parameters(name, units="raw"):
    return CASES[name]["parameters"] | ({"units": units} if DESIGNS[name].has_units else {})


def select_consistent_rows(name, summary):
    rows = summary.dropna(subset="bias")
    return rows[~(rows.method + "." + rows.estimand).isin(CASES[name]["biased"])]


def assert_negligible_bias(rows):
    # A consistent estimator's bias shrinks faster than its SE.
    is_within_tolerance = rows.bias.abs() <= 4.5 * rows.bias_mcse + 0.3 * rows.empirical_se + 1e-9
    columns = ["method", "scale", "estimand", "against", "truth", "mean_estimate", "bias_mcse"]
    assert is_within_tolerance.all(), rows[~is_within_tolerance][columns]


@pytest.mark.parametrize("name", DESIGNS)
def test_study_template_gives_the_same_results_as_the_defaults(name, tmp_path):
    (tmp_path / "study.toml").write_text(mcstudy.new(name), encoding="utf-8")
    actual = mcstudy.run(tmp_path / "study.toml", jobs=1, progress=False, replicates=300).summary
    assert actual.equals(run(name, replicates=300).summary)
    assert (actual.failed < 30).all()


@pytest.mark.parametrize("name", DESIGNS)
def test_parameters_and_methods_are_documented_and_follow_the_conventions(name):
    assert all(catalogue_help.get_parameter_descriptions(DESIGNS[name]).values())
    for method in registry.get_design_methods(DESIGNS[name]):
        assert catalogue_help.get_description(method)
        assert method.batch
        assert not (method.is_default and "rng" in method.requested_arguments)


@pytest.mark.parametrize("name", DESIGNS)
def test_distribution_parameters_declare_what_pilot_data_set(name):
    for argument in inspect.signature(DESIGNS[name].function).parameters.values():
        assert argument.annotation != Shape, f"annotate {argument.name} as OutcomeDistribution or SecondDistribution"


@pytest.mark.parametrize("name", DESIGNS)
def test_design_declares_its_estimands_consistently_with_its_methods(name):
    design = DESIGNS[name]
    assert design.estimands
    attributes = {}
    for estimand in [*design.estimands, *registry.collect_estimands(registry.get_design_methods(design))]:
        actual = (estimand.kind, estimand.null, estimand.display, estimand.function)
        assert attributes.setdefault(estimand.name, actual) == actual, estimand.name


def assert_values_match_kind(values, kind):
    if kind == "binary":
        assert np.isin(values, (0, 1)).all()
    elif kind in ("count", "category"):
        assert (values == np.rint(values)).all()
        assert values.min() >= (1 if kind == "category" else 0)
    elif kind == "text":
        assert values.dtype.kind == "U"
    else:
        assert kind == "number"
        assert (values != np.rint(values)).any() or np.ptp(values) == 0


def assert_sample_matches_schema(schema, arrays, cell_values):
    """Check one cell's `arrays`, each shaped (row, ..., replicate), against `schema`."""
    row_counts = {}
    for name, values in arrays.items():
        variable = schema.find_variable(name)
        assert variable, f"the schema does not declare {name}"
        assert_values_match_kind(values, variable.kind)
        assert row_counts.setdefault(variable.arrays.index(name), len(values)) == len(values), name
        if variable.column_count_parameter:
            assert values[0, ..., 0].size == cell_values[variable.column_count_parameter], name
    if schema.size_parameters:
        assert list(row_counts.values()) == [cell_values[parameter] for parameter in schema.size_parameters]
    columns = list(dict.fromkeys(schema.find_variable(name).column for name in arrays))
    assert columns == [variable.column for variable in schema.variables if variable.column in columns]


@pytest.mark.parametrize("name", DESIGNS)
def test_schema_matches_the_drawn_arrays(name):
    design = DESIGNS[name]
    assert design.schema or design.counts
    drawn_names = set()
    distinct_sizes = dict(zip(design.schema.size_parameters, (11, 13), strict=False)) if design.schema else {}
    for parameters in (distinct_sizes, CASES[name]["parameters"]):
        study = Study.read({"design": name, "parameters": parameters})
        (group,) = CellSimulator(study.spec, study.cells[0]).draw(0, 16).groups
        drawn_names.update(group.arrays)
        if design.schema:
            assert_sample_matches_schema(design.schema, group.arrays, study.cells[0].values)
    if design.schema:
        assert drawn_names == {array for variable in design.schema.variables for array in variable.arrays}
    else:
        assert drawn_names == set(design.counts)


@pytest.mark.parametrize(("name", "units"), DESIGNS_AND_UNITS)
def test_estimates_converge_to_the_true_value_on_every_scale(name, units):
    parameters = get_parameters(name, units) | CASES[name]["large"]
    scales = ["raw", "log", "root"] if DESIGNS[name].outcome else ["raw"]
    summary = run(name, list_methods(name), parameters, scales=scales, replicates=48).summary
    # A raw-scale analysis of percent data does not estimate the stated parameter.
    rows = select_consistent_rows(name, summary).query("not (against == 'stated' and scale == 'raw') and failed < 24")
    assert len(rows) or summary.mean_estimate.isna().all()
    assert_negligible_bias(rows)


@pytest.mark.parametrize("name", [name for name in DESIGNS if "distribution" in DESIGNS[name].parameters])
def test_design_supports_skewed_distributions_and_the_rank_scale(name):
    parameters = get_parameters(name) | CASES[name]["large"] | {"distribution": "gamma(4)"}
    assert_negligible_bias(select_consistent_rows(name, run(name, None, parameters, replicates=48).summary))
    estimands = registry.collect_estimands(registry.get_design_methods(DESIGNS[name]))
    if DESIGNS[name].outcome and any(estimand.null is not None for estimand in estimands):
        summary = run(name, None, get_parameters(name), scales=["raw", "rank"], replicates=48).summary
        rank_rows = summary.query("scale == 'rank'")
        assert rank_rows.rejection.notna().any()
        assert rank_rows[["truth", "bias", "coverage"]].isna().all().all()


@pytest.mark.parametrize(
    ("name", "units"), [(name, units) for name, units in DESIGNS_AND_UNITS if CASES[name]["exact"]]
)
def test_exact_methods_have_nominal_coverage_and_size(name, units):
    pairs = [text.split(".") for text in CASES[name]["exact"]]
    methods = list(dict.fromkeys(method for method, _ in pairs))
    estimands = list(dict.fromkeys(estimand for _, estimand in pairs))
    levels = [0.5, 0.9, 0.99]
    scale = "log" if units == "percent" else "raw"
    parameters = get_parameters(name, units)
    results = run(name, methods, parameters, replicates=20_000, levels=levels, estimands=estimands, scales=[scale])
    for method, estimand in pairs:
        for level in levels:
            summary_row = get_row(results, method=method, estimand=estimand, level=level, against="own")
            if not np.isnan(summary_row.coverage):
                assert_near(summary_row, "coverage", level)
            else:
                assert summary_row.null_true
            if summary_row.null_true and not np.isnan(summary_row.rejection):
                assert_near(summary_row, "rejection", 0.05)


@pytest.mark.parametrize("name", DESIGNS)
def test_replicate_gives_the_same_estimates_in_any_block(name):
    units = "raw" if all("raw" in method.scales for method in registry.get_design_methods(DESIGNS[name])) else "percent"
    keys = {
        "design": name,
        "methods": list_methods(name),
        "parameters": get_parameters(name, units),
        "keep": "estimates",
    }
    study = Study.read(keys)

    def compute_estimates(ranges):
        accumulators = {Track("", index): TallyAccumulator() for index in range(len(study.spec.configured_methods))}
        with suppress_warnings():
            for start, count in ranges:
                accumulate_block(CellSimulator(study.spec, study.cells[0]), start, count, accumulators)
        return {
            (track.method_index, key): estimates
            for track, accumulator in accumulators.items()
            for key, estimates in accumulator.tallies.items()
            if key.table == "estimates"
        }

    indices = [0, 41, 74]
    expected = compute_estimates([(0, 75)])
    actual = compute_estimates([(index, 1) for index in indices])
    assert actual
    assert actual.keys() == expected.keys()
    for key, estimates in actual.items():
        np.testing.assert_allclose(estimates, expected[key][indices], rtol=1e-7, atol=1e-9, err_msg=str(key))

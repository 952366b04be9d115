"""Seeded properties of every registered design under random combinations of settings."""

import tomllib
import zlib

import numpy as np
import pandas as pd
import pytest
from support import ROOT, get_row, run

import mcstudy
from mcstudy.catalogue import registry
from mcstudy.evaluation.evaluator import evaluate_method, suppress_warnings
from mcstudy.model.sample import build_batch_sample
from mcstudy.model.scales import Scale
from mcstudy.simulation.block import ScaledBlock
from mcstudy.simulation.cell import CellSimulator
from mcstudy.simulation.method_context import build_context
from mcstudy.simulation.sample_units import get_stated_null_value
from mcstudy.study.study import Study

DESIGNS = registry.get_designs()
PARAMETERS = {name: {} for name in DESIGNS}
SETTINGS = {name: {} for name in DESIGNS}
for path in sorted((ROOT / "tests" / "catalogue" / "cases").glob("*.toml")):
    for name, case in tomllib.loads(path.read_text("utf-8")).items():
        PARAMETERS[name] |= case.get("parameters", {})
        SETTINGS[name] |= case.get("settings", {})
KEY = ["method", "scale", "estimand", "against", "level"]
RATES = ["coverage", "rejection", "failure_rate"]


def build_study(name, **keys):
    return {"design": name, "parameters": PARAMETERS[name], **SETTINGS[name], **keys}


STUDIES = {name: Study.read(build_study(name)) for name in DESIGNS}
DESIGNS_WITH_UNITS = [name for name, study in STUDIES.items() if study.spec.design.has_units]


def create_rng(name, index=0):
    return np.random.default_rng([zlib.crc32(name.encode()), index])


def run_study(study, **keys):
    return mcstudy.run(study | keys, jobs=1, progress=False)


def list_methods(name, scales=("raw",)):
    return [
        {"name": method.name} | ({"resamples": 99} if "resamples" in method.options else {})
        for method in registry.get_design_methods(DESIGNS[name])
        if set(scales) & set(method.scales)
    ]


def draw_study(name, rng):
    """Draw a study of the design `name` with random units, scales, rounding, methods, levels and alternative."""
    design = STUDIES[name].spec.design
    parameters = dict(PARAMETERS[name])
    scales = ["raw"]
    if design.has_units:
        parameters |= {"units": str(rng.choice(["raw", "percent"])), "rounding": float(rng.choice([0, 0, 0.1]))}
        scales += rng.choice(["log", "root"], rng.integers(3), replace=False).tolist()
    alternative = str(rng.choice(["two-sided", "less", "greater"]))
    methods = list_methods(name, scales)
    methods = [methods[index] for index in rng.permutation(len(methods))[:2]]
    study = build_study(name, parameters=parameters, methods=methods, scales=scales, seed=int(rng.integers(10**6)))
    return study | {"alternative": alternative, "alpha": rng.choice([0.01, 0.2]), "levels": [rng.choice([0.6, 0.95])]}


def draw_thresholds(study, summary, rng):
    """Draw a null value, margins, a smallest effect and a target width near the true value of one estimand."""
    rows = summary.query("scale == 'raw' and width > 0 and width < 1e9 and estimand != 'familywise'")
    rows = rows.dropna(subset="truth").sort_values("against").drop_duplicates(["method", "estimand"], keep="last")
    if rows.empty:
        return []
    selected = rows.iloc[rng.integers(len(rows))]
    name, truth, width = selected.estimand, selected.truth, selected.width
    smallest_effect = min(width, 50) * rng.choice([-0.3, 0.3])
    estimand = Study.read(study).spec.find_estimand(name)
    if estimand and estimand.kind == "effect" and rng.random() < 0.3:
        smallest_effect = "0.2 sd"
    return [
        {} if np.isnan(selected.rejection) else {"null_values": {name: truth + 0.1 * width}},
        {"equivalence_margins": {name: [max(truth - 0.8 * width, -99), truth + 0.8 * width]}, "target_width": width},
        {"smallest_effect": {name: smallest_effect}},
    ]


def assert_same_estimates(stored, analysis):
    assert list(analysis.failure.notna()) == list(stored.failed)
    columns = ["estimate", "se", "lower", "upper"]
    pd.testing.assert_frame_equal(analysis[columns], stored[columns], rtol=1e-6, atol=1e-8)
    is_tested = analysis.null_value.notna()  # where a study tests the true value, real data have no test
    np.testing.assert_allclose(analysis.p_value[is_tested], stored.p_value[is_tested], rtol=1e-5, atol=1e-12)


def assert_same_decisions(results, analyses):
    """Assert that each rate of a decision in `results` is its proportion among the rows of `analyses`."""
    rows = analyses.query("estimand != 'familywise'")
    for extra, column in (("equivalence", "equivalent"), ("width_assurance", "within_target_width")):
        if column in rows:
            stored = results.extras.query("extra == @extra and estimand != 'familywise'").set_index(KEY).value
            actual = rows[column].astype(float).groupby(KEY).mean()
            np.testing.assert_allclose(actual.loc[stored.index], stored, err_msg=extra)
    if "clinical" in rows:
        stored = results.magnitudes.query("inference == 'clinical' and outcome == 'use'").set_index(KEY[:4]).rate
        actual = rows.clinical.dropna().str.endswith(": use").groupby(KEY[:4]).mean()
        np.testing.assert_allclose(actual.loc[stored.index], stored)


def run_with_accepted_settings(study, settings):
    """Run `study` with as many of the leading `settings` as it accepts: methods may refuse a one-sided test, say."""
    while True:
        keys = study | {key: value for setting in settings for key, value in setting.items()}
        try:
            return keys, run_study(keys)
        except mcstudy.InputError:
            if not settings:
                raise
            settings = settings[:-1]


def check_analysis_equals_run(name, index):
    rng = create_rng(name, index)
    study = draw_study(name, rng) | {"replicates": 2, "keep": "estimates"}
    one_sided = {"alternative": study.pop("alternative")}
    study, results = run_with_accepted_settings(study, [one_sided])
    settings = draw_thresholds(study, results.summary, rng)
    study, results = run_with_accepted_settings(study, [settings[i] for i in rng.permutation(len(settings))])
    analyses = []
    for replicate in (1, 2):
        stored = results.estimates.query("replicate == @replicate and estimand != 'familywise'").set_index(KEY)
        analyses.append(mcstudy.analyse(study, mcstudy.sample(study, replicate), replicate=replicate).set_index(KEY))
        assert_same_estimates(stored, analyses[-1].loc[stored.index])
    assert_same_decisions(results, pd.concat(analyses))


@pytest.mark.parametrize("name", DESIGNS)
def test_analysis_of_exported_replicates_equals_the_run_under_random_settings(name):
    check_analysis_equals_run(name, 0)


def multiply_values(value, factor):
    return [multiply_values(element, factor) for element in value] if isinstance(value, tuple) else value * factor


def rescale_parameters(name, factor, spread_factor=1.0):
    """Return the parameters of `name` in units `factor` times smaller, with errors also times `spread_factor`."""
    study = STUDIES[name]
    values = study.cells[0].values
    specs = {key: spec for key, spec in study.spec.design.parameters.items() if spec.kind and values[key] is not None}
    spreads = [key for key, spec in specs.items() if spec.kind == "spread" and spec.above == 0]
    errors = [key for key in spreads if key.startswith("error")] or spreads
    return PARAMETERS[name] | {
        key: multiply_values(values[key], factor * (spread_factor if key in errors else 1)) for key in specs
    }


def assert_same_rates(actual, expected):
    columns = [*KEY, *RATES, "null_true"]
    pd.testing.assert_frame_equal(actual[columns], expected[columns])


@pytest.mark.parametrize("name", DESIGNS_WITH_UNITS)
def test_rates_do_not_depend_on_the_units_of_the_outcome(name):
    has_prior = {
        method.name
        for method in registry.get_design_methods(DESIGNS[name])
        if {"prior_sd", "max_sd"} & {*method.options}
    }
    methods = [method for method in list_methods(name) if method["name"] not in has_prior]  # a prior has units
    study = build_study(name, methods=methods, replicates=40, common_random_numbers=True)
    expected = run_study(study).summary
    rng = create_rng(name)
    for exponent in (rng.uniform(-26, -10), rng.uniform(10, 26)):
        assert_same_rates(run_study(study, parameters=rescale_parameters(name, 10**exponent)).summary, expected)


def compute_p_values_of_rounded_data(name, error_factor, divisor):
    """Return each method's p values for outcomes rounded to 20 units, in units `divisor` times that, NaN if failed."""
    study = Study.read(
        build_study(name, methods=list_methods(name), parameters=rescale_parameters(name, 1, error_factor))
    )
    spec, cell = study.spec, study.cells[0]
    simulator = CellSimulator(spec, cell)
    block = simulator.draw_block(0, 64)
    arrays = block.sample.groups[0].arrays
    sample = build_batch_sample(arrays | {key: np.rint(arrays[key] / 20) / divisor for key in spec.design.outcome}, 64)
    p_values = {}
    for method in spec.configured_methods:
        estimands = block.targets.list_applicable_estimands(method, Scale("raw"))
        null_values = {estimand: get_stated_null_value(spec, Scale("raw"), estimand) for estimand in estimands}
        context = build_context(
            spec, cell, method, Scale("raw"), sample, start=0, null_values=null_values, true_values={}
        )
        for estimand, result in evaluate_method(method, sample, context).items():
            if result.inference.p_value is not None:
                p_values[method.label, estimand] = result.expand(np.asarray(result.inference.p_value))
    return pd.DataFrame(p_values)


@pytest.mark.parametrize("name", DESIGNS_WITH_UNITS)
@pytest.mark.parametrize("error_factor", [1e-3, 0.2])
def test_rounding_error_in_decimal_data_is_not_taken_for_variation(name, error_factor):
    """With errors far below the rounding many samples are degenerate, and must be so in tenths as in integers."""
    in_integers, in_tenths = (compute_p_values_of_rounded_data(name, error_factor, divisor) for divisor in (1, 10))
    pd.testing.assert_frame_equal(in_tenths, in_integers, atol=1e-6)


@pytest.mark.parametrize("name", DESIGNS_WITH_UNITS)
def test_unrepresentable_scales_are_refused(name):
    for parameters in (
        rescale_parameters(name, 1e-90),
        rescale_parameters(name, 1e90),
        rescale_parameters(name, 1, 1e-16),
    ):
        with pytest.raises(mcstudy.InputError, match="floating point"):
            Study.read(build_study(name, parameters=parameters))


@pytest.mark.parametrize("name", DESIGNS_WITH_UNITS)
def test_sample_and_population_agree_on_the_reference_of_each_percent(name):
    parameters = PARAMETERS[name] | {"units": "percent"}
    spec_study = Study.read(build_study(name, parameters=parameters, methods=list_methods(name)))
    simulator = CellSimulator(spec_study.spec, spec_study.cells[0])
    with suppress_warnings():
        block = ScaledBlock(simulator.draw_block(0, 2000), simulator.get_scale("raw"))
        for estimand in block.block.targets.truths.names:
            if spec_study.spec.get_kind(estimand) in ("effect", "spread", "variance"):
                means = block.sample_converter.get_reference_mean(estimand, block.scale)
                expected = block.population_converter.get_reference_mean(estimand, block.scale)
                assert np.nanmean(means) == pytest.approx(expected, abs=5 * np.nanstd(means) / 2000**0.5), estimand


@pytest.mark.parametrize("name", DESIGNS)
def test_analysis_does_not_depend_on_row_order_group_names_or_units(name):
    rng = create_rng(name)
    study = build_study(name)
    table = mcstudy.sample(study)
    expected = mcstudy.analyse(study, table).query("estimand != 'first_response'")  # that of the first row's subject
    changed = table.sample(frac=1, random_state=rng)
    if "group" in changed:
        names = dict(zip(sorted(set(changed.group)), rng.permutation(list("pqrstuvw")).tolist(), strict=False))
        changed["group"] = changed.group.map(names)
        study["data"] = {"groups": list(names.values())}
    actual = mcstudy.analyse(study, changed).query("estimand != 'first_response'")
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-5)

    if name in DESIGNS_WITH_UNITS:
        design = STUDIES[name].spec.design
        variables = {design.schema.find_variable(array).column for array in design.outcome}
        columns = [column for column in changed if column in variables or column.rpartition("_")[0] in variables]
        rescaled = changed.copy()
        rescaled[columns] *= 10 ** rng.uniform(-20, 20)
        actual = mcstudy.analyse(study, rescaled).query("estimand != 'first_response'")
        np.testing.assert_allclose(actual.p_value, expected.p_value, rtol=1e-4, atol=1e-12)
        rescaled[columns] *= 1e-90
        with pytest.raises(mcstudy.InputError, match="floating point"):
            mcstudy.analyse(study, rescaled)


def draw_coinciding_studies(rng):
    """Yield pairs of (design, method, estimand, parameters) that describe one population and one analysis."""
    n, effect, sd, error = int(rng.integers(5, 30)), rng.uniform(20, 60), rng.uniform(15, 40), rng.uniform(10, 20)
    for units in ("raw", "percent"):
        second_mean = 400 + effect if units == "raw" else 4 * (100 + effect)
        yield (
            ("two_groups", "student", "difference", {"units": units, "n": n, "sd": sd, "difference": effect}),
            (
                "k_groups",
                "unadjusted",
                "difference_1_2",
                {"units": units, "n": n, "sd": sd, "means": [400, second_mean]},
            ),
        )
        parameters = {"units": units, "n": n, "sd": sd, "error": error, "change": effect}
        yield ("paired", "paired_t", "change", parameters), ("reliability", "consecutive_pairs", "change", parameters)
        yield ("paired", "paired_t", "change", parameters), ("reliability", "each_pair", "change_1", parameters)


@pytest.mark.parametrize(
    "studies", list(draw_coinciding_studies(np.random.default_rng(0))), ids=lambda pair: pair[1][1]
)
def test_coinciding_designs_give_the_same_rates(studies):
    first, second = (
        run(
            design,
            [method],
            parameters,
            estimands=[estimand],
            null_values={estimand: 30},
            alternative="greater",
            equivalence_margins={estimand: [10, 70]},
            replicates=20_000,
        )
        for design, method, estimand, parameters in studies
    )
    for table, measures in (("summary", ("coverage", "rejection", "mean_estimate", "width")), ("extras", ("value",))):
        for _, expected in getattr(first, table).iterrows():
            actual = get_row(getattr(second, table), scale=expected.scale, against=expected.against)
            for measure in measures:
                mcse = np.hypot(actual[f"{measure}_mcse"], expected[f"{measure}_mcse"])
                assert actual[measure] == pytest.approx(expected[measure], abs=4.5 * mcse + 1e-4), measure

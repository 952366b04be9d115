"""Write a methods paragraph: aims, data, estimands, methods and performance measures (ADEMP), seed and versions."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from mcstudy.catalogue.help import get_description
from mcstudy.formatting import format_count, format_key_value, format_level, format_list
from mcstudy.replay import find_built_in_declaration
from mcstudy.reporting.measure_styles import get_goal_title
from mcstudy.reporting.result_frame import ResultFrame
from mcstudy.reporting.text.hypotheses import describe_sidedness, format_null_hypotheses

_OMITTED_DEFAULTS = {"rounding": 0, "units": "raw"}
_LIBRARY_NAMES = {"mcstudy": "mcstudy", "numpy": "NumPy", "scipy": "SciPy", "numba": "Numba"}
_MAX_LISTED_NAMES = 40
_MAX_LISTED_METHODS = 60
_MAX_LISTED_VALUES = 10


def _get_catalogue_description(manifest: Mapping[str, Any], label: str) -> str:
    """Return the first sentence of the help for a method `label` or "design", without array names; "" for user code."""
    declaration = find_built_in_declaration(manifest, label)
    return get_description(declaration).split(". ")[0].split(" (array")[0].rstrip(".") if declaration else ""


def _format_fixed_value(value: object) -> str:
    """Format a parameter value. A computed float, such as the mean of pilot data, is rounded to 6 digits."""
    is_computed = isinstance(value, float) and float(f"{value:.10g}") != value
    return f"{value:.6g}" if is_computed else format_key_value(value)


def _format_axis_values(values: list[Any]) -> str:
    texts = list(map(format_key_value, values))
    if len(texts) > _MAX_LISTED_VALUES:
        return f"{len(texts):,} values from {texts[0]} to {texts[-1]}"
    return ", ".join(texts)


def _describe_design(manifest: Mapping[str, Any], searched_parameters: list[str]) -> str:
    study = manifest["study"]
    if "summarised" in manifest:
        return f"The replicates were simulated elsewhere, and read from {study['design']}."
    sentence = f"Data came from the design {study['design']}"
    if description := _get_catalogue_description(manifest, "design"):
        sentence += f" ({description[0].lower()}{description[1:]})"
    assignments = [
        f"{name} = {_format_fixed_value(value)}"
        for name, value in study["parameters"].items()
        if value is not None
        and value != _OMITTED_DEFAULTS.get(name)
        and name not in (*study["priors"], *searched_parameters)
    ]
    if assignments:
        sentence += f", with {format_list(assignments, _MAX_LISTED_NAMES)}"
    return f"{sentence}."


def _format_settings(table: Mapping[str, Any]) -> str:
    """Format the nested `table` as "key = value; key (key = value)"."""
    return "; ".join(
        f"{key} ({_format_settings(value) or 'the defaults'})"
        if isinstance(value, Mapping)
        else f"{key} = {format_key_value(value)}"
        for key, value in table.items()
    )


def _describe_grid(study: Mapping[str, Any], axes: Mapping[str, list[Any]], searched_parameters: list[str]) -> str:
    axis_list = format_list(
        (f"{name} ({_format_axis_values(values)})" for name, values in axes.items()), _MAX_LISTED_NAMES
    )
    if len(axes) == 1:
        scenarios = f"the values of {axis_list}"
    elif math.prod(map(len, axes.values())) == study["cells"]:
        scenarios = f"every combination of {axis_list}"
    else:
        scenarios = f"selected combinations of {axis_list}"
    if derived := format_list(name for name in study["grid"] if name not in (*axes, *searched_parameters)):
        scenarios += f", from which {derived} followed"
    return f"The {study['cells']:,} scenarios were {scenarios}."


def _describe_data_generation(manifest: Mapping[str, Any], searched_parameters: list[str]) -> Iterator[str]:
    study = manifest["study"]
    yield _describe_design(manifest, searched_parameters)
    if study.get("model"):
        yield f"Its structure was {_format_settings(study['model'])}."
    if study["priors"]:
        yield f"Each replicate drew {format_list(f'{name} from {prior}' for name, prior in study['priors'].items())}."
    if axes := {name: study["grid"][name] for name in manifest["varied"] if name not in searched_parameters}:
        yield _describe_grid(study, axes, searched_parameters)
    if "percent" in [study["parameters"].get("units"), *study["grid"].get("units", [])]:
        yield "In percent units the outcome is exponentiated: the mean is geometric, and SDs and effects are percents."


def _describe_method(manifest: Mapping[str, Any], method: Mapping[str, Any]) -> str:
    options = [f"{key} = {format_key_value(value)}" for key, value in method.items() if key not in ("name", "label")]
    details = "; ".join(filter(None, [_get_catalogue_description(manifest, method["label"]), *options]))
    return f"{method['label']} ({details})" if details else method["label"]


def _describe_analyses(rows: ResultFrame) -> Iterator[str]:
    estimands = rows["estimand"].unique().tolist()
    subject = "estimands were" if len(estimands) > 1 else "estimand was"
    yield f"The {subject} {format_list(estimands, _MAX_LISTED_NAMES)}."
    labels = set(rows["method"])
    methods = [_describe_method(rows.manifest, method) for method in rows.study["methods"] if method["label"] in labels]
    scales = rows["scale"].unique().tolist()
    scale_clause = "" if scales == ["raw"] else f", on the {format_list(scales)} scale{'s' if len(scales) > 1 else ''}"
    yield f"Each sample was analysed by {format_list(methods, _MAX_LISTED_METHODS)}{scale_clause}."
    if (rows["against"] == "stated").any():
        yield "Results were scored against what each analysis estimates (own) or the parameter as written (stated)."
    if "truth_mcse" in rows.frame and (rows["truth_mcse"] > 0).any():
        yield "True values with no closed form were approximated by Monte Carlo simulation."


def format_coverage_levels(summary: ResultFrame) -> str:
    """Format the confidence levels for which `summary` has coverage: "90% and 95%"."""
    return format_list(map(format_level, summary.drop_missing("coverage")["level"].unique()))


def _list_measure_descriptions(summary: ResultFrame) -> list[str]:
    study = summary.study
    hypotheses = format_null_hypotheses(summary.list_distinct_tests(), study)
    tests = f"{describe_sidedness(study['alternative'])} tests of {hypotheses}"
    descriptions = {
        "bias": "bias",
        "empirical_se": "empirical standard error",
        "rmse": "root mean squared error",
        "coverage": f"the coverage and width of {format_coverage_levels(summary)} limits",
        "rejection": f"the rejection rate of {tests} at alpha {study['alpha']:g}",
    }
    return [description for column, description in descriptions.items() if summary[column].notna().any()]


def describe_replicate_counts(summary: ResultFrame) -> str:
    """Describe the range of replicate counts in `summary`: "1,000 to 4,000 replicates"."""
    if summary.study["exact"]:
        return "every outcome enumerated"
    min_count = summary["replicates"].min()
    max_count = summary["replicates"].max()
    prefix = f"{min_count:,} to " if min_count < max_count else ""
    return prefix + format_count(max_count, "replicate")


def _describe_performance_measures(summary: ResultFrame) -> Iterator[str]:
    study = summary.study
    if study["exact"]:
        yield "Every possible sample was enumerated and weighted by its probability, so there is no Monte Carlo error."
    else:
        targets = format_list(f"{rate} was {mcse:g}" for rate, mcse in study["target_mcse"].items())
        stopping_clause = f", stopping once the Monte Carlo standard error of {targets} or less" if targets else ""
        subject = "Each scenario had" if study["cells"] > 1 else "There were"
        yield f"{subject} {describe_replicate_counts(summary)}{stopping_clause}."
    if measures := _list_measure_descriptions(summary):
        mcse_clause = "" if study["exact"] else ", each with its Monte Carlo standard error"
        yield f"We measured {format_list(measures)}{mcse_clause}."
    if summary["coverage_verdict"].notna().any() or summary["size_verdict"].notna().any():
        criterion = "it" if study["exact"] else "its 99% Wilson interval"
        yield (
            f"An error rate was taken to hold if {criterion} lay between {1 - study['tolerance']:g} and "
            f"{1 + study['tolerance']:g} times the nominal rate, and to be liberal or conservative if wholly outside."
        )
    if (summary["failed"] > 0).any():
        yield (
            "Replicates in which a method failed were counted and excluded from its measures, not replaced; "
            "a verdict had to be the same whether or not they counted as errors."
        )


def _describe_software(manifest: Mapping[str, Any]) -> str:
    study = manifest["study"]
    versions = manifest["versions"]
    software = format_list(f"{name} {versions[key]}" for key, name in _LIBRARY_NAMES.items() if key in versions)
    if study["exact"] or "summarised" in manifest:
        return f"We used {software}."
    suffix = ", with common random numbers across scenarios" if study["common_random_numbers"] else ""
    return f"We used {software}, and the seed {study['seed']}{suffix}."


def _describe_plan_aim(plan_settings: Mapping[str, Any], searched_parameters: list[str]) -> str:
    bound_key = "at_least" if plan_settings["at_least"] is not None else "at_most"
    bound = f"{bound_key.replace('_', ' ')} {plan_settings[bound_key]:g}"
    title = get_goal_title(plan_settings["goal"])
    goal = title if title.isupper() else title[0].lower() + title[1:]
    parameter = plan_settings["solve"]
    if dependents := format_list(name for name in searched_parameters if name != plan_settings["solve"]):
        parameter += f" (and with it {dependents})"
    return f"We searched for the value of {parameter} at which the {goal} is {bound}."


def write_methods_paragraph(rows: ResultFrame, searched_parameters: list[str]) -> str:
    """Write the methods paragraph of a study or a plan.

    Args:
        rows: The `summary` table of a study, or the `plan` table of a plan.
        searched_parameters: For a plan, the parameter that was solved for and those that depend on it.
    """
    manifest = rows.manifest
    if manifest.get("kind") == "plan":
        aim = _describe_plan_aim(rows.study["plan"], searched_parameters)
        performance = [
            "Every possible sample was enumerated, so there is no Monte Carlo error."
            if rows.study["exact"]
            else "Each solution was found by simulation and confirmed on independent replicates."
        ]
    else:
        method_count = rows.count_groups(["method"])
        verb = "compare" if method_count > 1 else "assess"
        aim = f"We aimed to {verb} the performance of {format_count(method_count, 'method')}."
        performance = list(_describe_performance_measures(rows))
    data_generation = _describe_data_generation(manifest, searched_parameters)
    return " ".join([aim, *data_generation, *_describe_analyses(rows), *performance, _describe_software(manifest)])

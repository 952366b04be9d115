"""Describe a cell of a study from a formula, for `--dry-run`."""

from collections.abc import Mapping, Sequence
from typing import Any

from mcstudy.formatting import format_value
from mcstudy.formulas.layout import build_shared_arrays
from mcstudy.formulas.model import FormulaModel
from mcstudy.formulas.parameters import Parameter, iterate_column_parameters
from mcstudy.formulas.probes import draw_probe, get_layout_key
from mcstudy.model.priors import PriorSpec, compute_prior_quantiles

_LISTED_ROW_COUNT = 12


def _format_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]


def describe_cell(model: FormulaModel, parameters: Mapping[str, Parameter], values: Mapping[str, Any]) -> str:
    """List the parameters with their `values`, and the first rows of the layout."""
    medians = {
        name: compute_prior_quantiles(item).median for name, item in values.items() if isinstance(item, PriorSpec)
    }
    layout_key = get_layout_key(model, {**values, **medians})
    columns = model.expand(model.formula, model.family, build_shared_arrays(model, layout_key))
    listed = {name: parameters[name] for name in model.size_names} | dict(iterate_column_parameters(model, columns))
    listed |= {name: parameter for name, parameter in parameters.items() if name not in listed}
    parameter_rows = [
        (f"{name} = {format_value(values.get(name, parameter.default))}", parameter.description)
        for name, parameter in listed.items()
    ]
    probe = draw_probe(model, layout_key)
    table = []
    for name, array in probe.arrays.items():
        levels = getattr(model.variables.get(name), "levels", ())
        cells = [levels[int(value)] if levels else f"{value:.6g}" for value in array[:_LISTED_ROW_COUNT, 0]]
        table.append([f"{name}*" if name in model.drawn_names else name, *cells])
    legend = " (* is drawn anew in each replicate)" if model.drawn_names else ""
    lines = [
        f"{model.formula.text} ({model.family})",
        "Parameters",
        *_format_columns(parameter_rows),
        f"The first of the layout's {probe.row_count:,} rows{legend}",
        *_format_columns(list(zip(*table, strict=True))),
    ]
    return "\n".join(lines)

"""Read from a user's table the arrays that each method takes."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mcstudy.data.cell_context import CellContext
from mcstudy.data.descriptives import Descriptives, compute_descriptives
from mcstudy.data.table_to_arrays import has_group_columns, read_arrays
from mcstudy.errors import InputError
from mcstudy.kernels.compilation.jit import Array
from mcstudy.model.configured_method import ConfiguredMethod
from mcstudy.model.count_tables import count_subjects, insert_empty_levels
from mcstudy.model.scales import Scale
from mcstudy.table_io.subject_table import SubjectTable

# A method that lists this optional array also gets the subjects who missed a trial. It marks the outcome's real values.
_OBSERVED = "observed"

type _Methods = tuple[ConfiguredMethod, ...]


class MethodInputs(NamedTuple):
    """Methods that take the same arrays."""

    configured_methods: _Methods
    arrays: Mapping[str, Array]
    sizes: Mapping[str, int]  # the values of the design's size parameters


def _partition_methods(methods: _Methods, condition: Callable[[ConfiguredMethod], bool]) -> tuple[_Methods, _Methods]:
    """Return the `methods` that meet `condition`, and the others."""
    return tuple(filter(condition, methods)), tuple(entry for entry in methods if not condition(entry))


def _has_pooled_scale(context: CellContext) -> bool:
    return any(Scale(name).is_pooled for name in context.spec.get_scales(context.cell))


def _find_missing_arrays(context: CellContext, subjects: SubjectTable) -> dict[str, str]:
    """Map each array that the table has no column for to its variable's name."""
    by_group = has_group_columns(context.data_layout, subjects)
    return {
        name: variable.name
        for variable in context.data_layout.variables
        for name in variable.arrays
        if not subjects.has_role(name if by_group else variable.name) and len(variable.shape or ()) < 2
    }


def _select_applicable_methods(context: CellContext, subjects: SubjectTable) -> tuple[ConfiguredMethod, ...]:
    """Drop the default methods that need a column which the table lacks, unless that drops them all."""
    missing_arrays = _find_missing_arrays(context, subjects)
    applicable = []
    notes = []
    for configured_method in context.spec.configured_methods:
        missing = [missing_arrays[name] for name in configured_method.method.required_inputs if name in missing_arrays]
        if missing:
            notes.append(f"Did not run {configured_method.label}, which needs a column {missing[0]}.")
        else:
            applicable.append(configured_method)
    if not applicable:
        return context.spec.configured_methods
    subjects.notes += notes
    return tuple(applicable)


def _read_required_arrays(
    context: CellContext,
    subjects: SubjectTable,
    configured_methods: Sequence[ConfiguredMethod],
    incomplete_names: Sequence[str],
) -> dict[str, Array]:
    """Read the arrays that the methods require, and the optional ones that the table has."""
    outcome = context.design.outcome
    required = set(outcome[:1])
    optional: set[str] = set()
    layout = context.data_layout
    all_names = [name for variable in layout.variables for name in variable.arrays]
    for configured_method in configured_methods:
        required.update(configured_method.method.required_inputs)
        optional.update(configured_method.method.list_arrays(all_names))
    if _has_pooled_scale(context):
        optional.update(outcome)
    names = required | (optional - _find_missing_arrays(context, subjects).keys())
    variables = [spec for spec in layout.variables if names.intersection(spec.arrays)]
    return read_arrays(layout, variables, subjects, incomplete_names)


def _measure_sizes(context: CellContext, arrays: Mapping[str, Array]) -> dict[str, int]:
    """Return the values that the design's size parameters have in the data."""
    layout = context.data_layout
    lengths = [len(values) for values in arrays.values() if np.ndim(values)]
    if len(set(lengths)) > max(layout.group_count, 1):  # no parameter describes several sets of subjects
        return {}
    sizes = dict(zip(layout.schema.size_parameters, lengths, strict=False))
    if context.design.schema is None and "n2" in sizes:  # a user's design may call the first size n or n1
        sizes["n1"] = lengths[0]
    return {name: size for name, size in sizes.items() if name in context.design.parameters}


def _require_category_order(methods: _Methods, subjects: SubjectTable, uses_default_methods: bool) -> _Methods:
    """Drop the default methods that need an order which the table does not give. Raise InputError for named ones."""
    unordered = [categories for categories in subjects.categories.values() if not categories.is_ordered]
    ordinal, others = _partition_methods(methods, lambda entry: entry.method.is_ordinal)
    if not (unordered and ordinal):
        return methods
    requirement = unordered[0].describe_missing_order()
    if not (uses_default_methods and others):
        raise InputError(f"{subjects.table.source}: {ordinal[0].label} needs {requirement}.")
    subjects.notes += [f"Did not run {entry.label}, which needs {requirement}." for entry in ordinal]
    return others


def _find_incomplete_outcome(context: CellContext, methods: _Methods) -> str | None:
    """Return the outcome with several trials, if one of `methods` takes subjects who missed some of them."""
    layout = context.data_layout
    if layout.group_count or _has_pooled_scale(context) or layout.schema.find_variable(_OBSERVED):
        return None
    if not any(_OBSERVED in entry.method.optional for entry in methods):
        return None
    return next((spec.name for spec in layout.variables if spec.is_outcome and len(spec.shape or ()) == 1), None)


def _split_incomplete_subjects(
    context: CellContext, subjects: SubjectTable, methods: _Methods, arrays: Mapping[str, Array], outcome: str
) -> list[MethodInputs]:
    """Give all subjects to the methods that take `observed`, and only the complete ones to the others."""
    observed = ~np.ma.getmaskarray(arrays[outcome])
    outcome_values = np.ma.getdata(arrays[outcome])
    is_complete = observed.all(axis=1)
    pairwise, listwise = _partition_methods(methods, lambda entry: _OBSERVED in entry.method.optional)
    is_incomplete_row = np.zeros(len(subjects.table), bool)
    is_incomplete_row[subjects.included_mask] = ~is_complete
    if not observed.any(axis=0).all() or (listwise and is_complete.sum() < 2):
        raise InputError(
            f"{subjects.table.source} has too few usable rows for {outcome}: a trial is missing in "
            f"{subjects.describe_rows(is_incomplete_row)}. Select the trials in data.{outcome}."
        )
    note = f"A value is missing in {subjects.describe_rows(is_incomplete_row)}. The remaining values are used by "
    note += ", ".join(entry.label for entry in pairwise)
    if listwise:
        note += f"; only the {is_complete.sum():,} complete subjects by {', '.join(entry.label for entry in listwise)}"
    subjects.add_note(f"{note}.")
    # The placeholders are valid on every scale on which the data are, and leave each trial's mean unchanged.
    filled = np.where(observed, outcome_values, np.mean(outcome_values, axis=0, where=observed))
    all_arrays = {**arrays, outcome: filled, _OBSERVED: observed}
    complete_arrays = {
        name: values[is_complete] if np.ndim(values) else values
        for name, values in (dict(arrays) | {outcome: filled}).items()
    }
    return [
        MethodInputs(pairwise, all_arrays, _measure_sizes(context, all_arrays)),
        MethodInputs(listwise, complete_arrays, _measure_sizes(context, complete_arrays)),
    ]


def _list_maskable_names(context: CellContext) -> list[str]:
    """Return the variables, and their arrays, in which a `masked` method can receive missing values."""
    variables = context.data_layout.variables
    numeric = [spec for spec in variables if spec.shape is not None and spec.kind not in ("text", "category")]
    return [name for spec in numeric for name in (spec.name, *spec.arrays)]


def _describe_missing_values(methods: _Methods, arrays: Mapping[str, Array]) -> str:
    count = sum(int(np.ma.getmaskarray(values).sum()) for values in arrays.values())
    masked, others = _partition_methods(methods, lambda entry: entry.method.masked)
    note = f"Missing values: {count:,}. Incomplete subjects are passed to {', '.join(entry.label for entry in masked)}"
    return f"{note}; only complete ones to {', '.join(entry.label for entry in others)}." if others else f"{note}."


def _read_count_inputs(context: CellContext, subjects: SubjectTable, uses_default_methods: bool) -> list[MethodInputs]:
    arrays, sizes = count_subjects(context.design, subjects)
    methods = _require_category_order(context.spec.configured_methods, subjects, uses_default_methods)
    ordinal, nominal = _partition_methods(methods, lambda entry: entry.method.is_ordinal)
    ordinal_arrays = insert_empty_levels(context.design, arrays, subjects) if ordinal else {}
    return [MethodInputs(nominal, arrays, sizes), MethodInputs(ordinal, ordinal_arrays, sizes)]


def read_method_inputs(
    context: CellContext, subjects: SubjectTable, uses_default_methods: bool
) -> tuple[list[MethodInputs], list[Descriptives]]:
    """Return the methods that apply to `subjects`, grouped by the arrays that they take, and the descriptives."""
    descriptives = []
    if context.design.counts:
        inputs = _read_count_inputs(context, subjects, uses_default_methods)
    else:
        methods = context.spec.configured_methods
        if uses_default_methods:
            methods = _select_applicable_methods(context, subjects)
        has_masked_method = any(entry.method.masked for entry in methods)
        outcome = None if has_masked_method else _find_incomplete_outcome(context, methods)
        incomplete_names = _list_maskable_names(context) if has_masked_method else [outcome] if outcome else []
        arrays = _read_required_arrays(context, subjects, methods, incomplete_names)
        if has_masked_method and any(map(np.ma.is_masked, arrays.values())):
            subjects.add_note(_describe_missing_values(methods, arrays))
        methods = _require_category_order(methods, subjects, uses_default_methods)
        descriptives = compute_descriptives(context.data_layout, arrays, subjects)
        if outcome and np.ma.is_masked(arrays[outcome]):
            inputs = _split_incomplete_subjects(context, subjects, methods, arrays, outcome)
        else:
            inputs = [MethodInputs(methods, arrays, _measure_sizes(context, arrays))]
    return [entry for entry in inputs if entry.configured_methods], descriptives

"""Expansion of [parameters], [grid], [[cells]] and priors into validated cells."""

import contextlib
import functools
import graphlib
import itertools
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mcstudy.errors import InputError, build_unknown_name_error
from mcstudy.hashing import compute_digest, to_canonical
from mcstudy.model.declaration import call_with_available
from mcstudy.model.design import REQUIRED, Design
from mcstudy.model.parameters import ParameterSpec, SameAs, flatten_value
from mcstudy.model.priors import PriorSpec, parse_prior

# Lazy, since workers import this module only for `Cell`.
lazy from mcstudy.model.empirical_distribution import EmpiricalDistribution
lazy from mcstudy.model.expressions import Expression
lazy from mcstudy.study.constraints import clear_replaced_parameters, validate_constraints
lazy from mcstudy.study.pilot_data import PILOT_REFERENCE, derive_pilot_parameters, read_pilot_data, validate_zeros
lazy from mcstudy.study.ranges import parse_range
lazy from mcstudy.study.settings import StudySettings, is_collection
lazy from mcstudy.study.user_code.fingerprints import hash_referenced_contents

MAX_CELLS = 100_000
_AUXILIARY_SPEC = ParameterSpec(is_untyped=True)  # for a name that only expressions use


class Cell(NamedTuple):
    """One combination of parameter values.

    Attributes:
        values: Every parameter in the user's units, and any names that only expressions use.
        key: The key of its stored tallies.
        stream: The key of its random draws.
        values_per_replicate: An approximate size of one replicate, for dividing work.
        population_stream: The key of the draws for the design's simulated true values, which all cells share.
    """

    values: dict[str, Any]
    key: str
    stream: str
    values_per_replicate: int
    population_stream: str = ""

    def describe(self, names: list[str]) -> str:
        """Format the parameters in `names` as "n = 20, sd = 50"."""
        return ", ".join(f"{name} = {self.values.get(name)}" for name in names)


class _UnevaluatedValue:
    """A value, or a list of values, that contains expressions in the cell's other parameters."""

    def __init__(self, elements: list[Any], is_list: bool) -> None:
        self.elements = elements
        self.is_list = is_list
        self.names = tuple(
            sorted({name for element in elements if isinstance(element, Expression) for name in element.names})
        )

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        operands = {name: values[name] for name in self.names}
        results = [
            element.evaluate(operands) if isinstance(element, Expression) else element for element in self.elements
        ]
        # 3 × 0.1 must equal a typed 0.3, so that both draw the same samples.
        results = [float(f"{result:.15g}") if isinstance(result, float) else result for result in results]
        return results if self.is_list else results[0]


def _is_unresolved(value: Any) -> bool:
    return value is REQUIRED or isinstance(value, (_UnevaluatedValue, SameAs))


def _get_dependencies(value: Any) -> tuple[str, ...]:
    if isinstance(value, SameAs):
        return (value.name,)
    return value.names if isinstance(value, _UnevaluatedValue) else ()


@functools.lru_cache(maxsize=64)  # the cells of a grid mostly share one graph
def _sort_dependencies(graph: tuple[tuple[str, tuple[str, ...]], ...]) -> tuple[str, ...]:
    """Order the names in `graph`, which holds (name, dependencies) pairs, so that each follows its dependencies."""
    try:
        return tuple(graphlib.TopologicalSorter(dict(graph)).static_order())
    except graphlib.CycleError as error:
        raise InputError(f"Circular dependency between parameters: {' -> '.join(reversed(error.args[1]))}.") from None


def _validate_disjoint(tables: Mapping[str, Iterable[str]]) -> None:
    """Reject a name that is in two `tables`, except that [[cells]] may override [parameters]."""
    for first, second in itertools.combinations(tables, 2):
        duplicates = set(tables[first]).intersection(tables[second])
        if duplicates and (first, second) != ("[parameters]", "[[cells]]"):
            raise InputError(f"{min(duplicates)} is in both {first} and {second}; keep one.")


class Grid:
    """The parameter values of a study.

    Attributes:
        assignments: For each cell, the parsed values that the study sets. `build_cell` completes one.
        names: The design's parameters, then the names that only expressions use.
        varied: The names in [[cells]] and [grid].
        pilots: The pilot data that have been read, by their text in the study.
    """

    def __init__(self, settings: StudySettings, design: Design, design_fingerprint: str, base_directory: Path) -> None:
        self.design = design
        self.pilots: dict[str, EmpiricalDistribution] = {}
        self._base_directory = base_directory
        self._names_by_lowercase = {name.lower(): name for name in design.parameters}
        self._integer_names = [name for name, spec in design.parameters.items() if spec.is_integer]
        self._option_names = [name for name in design.binding.option_operands if name not in design.parameters]
        self._common_random_numbers = settings.common_random_numbers
        self._stream_root = (settings.seed, design.name)
        structure = [] if design.structure is None else [to_canonical(design.structure)]
        self._population_stream = compute_digest(self._stream_root, *structure)
        self._key_root = compute_digest(
            design_fingerprint, self._stream_root, settings.common_random_numbers, settings.exact, *structure
        )

        fixed = self._parse_table(settings.parameters)
        axes = {name: self._parse_axis(name, values) for name, values in self._normalize_names(settings.grid).items()}
        if (cell_count := len(settings.cells) * math.prod(map(len, axes.values()))) > MAX_CELLS:
            raise InputError(f"The grid has {cell_count:,} cells; the limit is {MAX_CELLS:,}.")
        cell_tables = [self._parse_table(table) for table in settings.cells]
        priors = {name: self._parse_prior(name, text) for name, text in self._normalize_names(settings.priors).items()}
        cell_table_names = dict.fromkeys(name for table in cell_tables for name in table)
        _validate_disjoint({"[parameters]": fixed, "[grid]": axes, "[[cells]]": cell_table_names, "priors": priors})

        self.varied = [*cell_table_names, *axes]
        self.names = list(dict.fromkeys([*design.parameters, *fixed, *self.varied]))
        self._validate_names(itertools.chain(fixed.values(), *axes.values(), *map(dict.values, cell_tables)))
        self._defaults = {name: self._parse_default(name, default) for name, default in design.defaults.items()}
        self._canonical_defaults = {name: to_canonical(default) for name, default in self._defaults.items()}
        self.assignments = [
            fixed | priors | table | dict(zip(axes, point, strict=True))
            for table in cell_tables
            for point in itertools.product(*axes.values())
        ]

    def get_parameter_spec(self, name: str) -> ParameterSpec:
        """Return the specification of `name`, which is untyped if only expressions use it."""
        return self.design.parameters.get(name, _AUXILIARY_SPEC)

    def is_size_dependency(self, name: str) -> bool:
        """Return whether an expression for an integer parameter depends on `name`, directly or indirectly."""
        assignment = self.assignments[0]
        pending_names = [key for key in assignment if self.get_parameter_spec(key).is_integer]
        dependencies: set[str] = set()
        while pending_names:
            new_names = set(_get_dependencies(assignment.get(pending_names.pop()))) - dependencies
            dependencies |= new_names
            pending_names += new_names
        return name in dependencies

    def parse_value(self, name: str, value: Any) -> Any:
        """Validate `value` as far as is possible without a cell. Text is arithmetic unless `name` takes text."""
        spec = self.get_parameter_spec(name)
        if value is None and self.design.defaults.get(name, REQUIRED) is None:
            return None
        if spec.is_distribution and isinstance(value, str) and PILOT_REFERENCE.fullmatch(value):
            return self._read_pilot(name, value)
        is_list = isinstance(value, list | tuple)
        elements = list(value) if is_list else [value]
        if spec.is_distribution and spec.allow_list and is_list:
            elements = [self.parse_value(name, element) for element in elements]
        if not spec.parse and (spec.allow_list or spec.is_untyped or not is_list):
            elements = [
                self._parse_arithmetic(name, element) if isinstance(element, str) else element for element in elements
            ]
            if any(isinstance(element, Expression) for element in elements):
                return _UnevaluatedValue(elements, is_list)
        return spec.validate_value(name, elements if is_list else elements[0])

    def build_cell(self, assignment: Mapping[str, Any]) -> Cell:
        """Build the cell that has the parsed values in `assignment`, and the defaults for the rest."""
        values = self._resolve_and_validate(assignment)
        identity = self._format_identity(values)
        return Cell(
            values=values,
            key=self._compute_key(values, identity, self._option_names),
            stream=compute_digest(self._stream_root, "" if self._common_random_numbers else identity),
            values_per_replicate=max(self._count_values(values), 1),
            population_stream=self._population_stream,
        )

    def compute_cell_key(self, values: Mapping[str, Any], option_names: Iterable[str]) -> str:
        """Return the key that the cell with `values` has in a study whose methods' options use `option_names`."""
        return self._compute_key(values, self._format_identity(values), option_names)

    def _format_identity(self, values: Mapping[str, Any]) -> str:
        # Stream keys and storage keys hash this text. Changing its form changes every sample.
        return repr(sorted(self._find_non_default_values(values).items()))

    def _compute_key(self, values: Mapping[str, Any], identity: str, option_names: Iterable[str]) -> str:
        """Return a cell's storage key. Unlike its stream, that depends on the names that only options use."""
        file_hashes = [] if self.design.is_pure else [hash_referenced_contents(values[name]) for name in self._defaults]
        option_values = [(name, to_canonical(values[name])) for name in sorted(option_names)]
        return compute_digest(self._key_root, identity, file_hashes, *option_values)

    def _count_values(self, values: Mapping[str, Any]) -> int:
        if count_values := self.design.binding.count_values:
            return call_with_available(count_values, values)
        return sum(sum(flatten_value(values[name] or 0)) for name in self._integer_names)

    def _normalize_names(self, table: Mapping[str, Any]) -> dict[str, Any]:
        """Convert the keys of `table` to the design's letter case. `N` becomes `n`, unless `table` has both."""
        normalized = {}
        for name, value in table.items():
            canonical_name = self._names_by_lowercase.get(name.strip().lower(), name)
            is_distinct = name in self.design.parameters or canonical_name in table
            normalized[name if is_distinct else canonical_name] = value
        return normalized

    def _parse_table(self, table: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.parse_value(name, value) for name, value in self._normalize_names(table).items()}

    def _parse_default(self, name: str, default: Any) -> Any:
        if default is None or _is_unresolved(default):
            return default
        return self.get_parameter_spec(name).validate_value(name, default)

    def _read_pilot(self, name: str, text: str) -> EmpiricalDistribution:
        if text not in self.pilots:
            try:
                self.pilots[text] = read_pilot_data(text, self._base_directory)
            except InputError as error:
                raise InputError(f"{name}: {error}") from None
        return self.pilots[text]

    def _parse_arithmetic(self, name: str, text: str) -> float | str | Expression:
        with contextlib.suppress(ValueError):
            return float(text)
        if name not in self.design.parameters and name in StudySettings.model_fields:
            return text  # a misplaced study key, which `_validate_names` reports
        if ".." in text:
            raise InputError(f'{name} = "{text:.60}" is a range, which belongs under [grid].')
        try:
            return Expression(name, text)
        except InputError:
            if name in self.design.parameters:
                raise
            raise build_unknown_name_error(f"parameter of {self.design.name}:", name, self.design.parameters) from None

    def _parse_axis(self, name: str, entries: Any) -> list[Any]:
        """Parse the [grid] axis `name`, whose `entries` are values or ranges, and may be an unbounded iterator."""
        takes_text = bool(self.get_parameter_spec(name).parse)
        values: list[Any] = []
        for entry in entries if is_collection(entries) else [entries]:
            expanded = parse_range(name, entry, MAX_CELLS) if isinstance(entry, str) and not takes_text else None
            values += expanded or [entry]
            if len(values) > MAX_CELLS:
                raise InputError(f"The axis {name} has over {MAX_CELLS:,} values, which is the limit on cells.")
        if not values:
            raise InputError(f"The axis {name} under [grid] is empty.")
        return [self.parse_value(name, value) for value in values]

    def _parse_prior(self, name: str, text: str) -> PriorSpec:
        if name not in self.design.parameters:
            raise build_unknown_name_error("parameter in priors:", name, self.design.parameters)
        spec = self.get_parameter_spec(name)
        prior_spec = parse_prior(text, name)
        if spec.is_integer or spec.parse or name not in self.design.function_parameters:
            raise InputError(f"priors.{name}: a prior needs a real-valued parameter.")
        prior = prior_spec.prior
        if prior.low < max(spec.at_least, spec.above) or prior.high > min(spec.at_most, spec.below):
            raise InputError(f"priors.{name}: {prior_spec} can give values that {name} cannot take.")
        return prior_spec

    def _validate_names(self, values: Iterable[Any]) -> None:
        """Reject a name that neither the design nor an expression in `values` uses, and an undefined operand."""
        operands = {name for value in values for name in _get_dependencies(value)}
        for name in self._option_names:
            if name not in self.names and (parameter := self._names_by_lowercase.get(name.lower())):
                raise InputError(
                    f"A method's option uses {name}, which differs only in letter case from the parameter {parameter} "
                    f"of {self.design.name}. Write {parameter}, or choose another name for the axis."
                )
        operands.update(self._option_names)
        for name in self.names:
            if name in self.design.parameters or name in operands:
                continue
            if name in StudySettings.model_fields:
                raise InputError(f"{name} is a key of the study, not a parameter: put it above the first [table].")
            valid_names = [*self.design.parameters, *operands]
            raise build_unknown_name_error(f"parameter of {self.design.name}:", name, valid_names)
        if undefined := operands.difference(self.names):
            raise build_unknown_name_error("name in an expression:", min(undefined), self.names)

    def _resolve_and_validate(self, assignment: Mapping[str, Any]) -> dict[str, Any]:
        values = {**self._defaults, **self.design.get_presets(assignment), **assignment}
        try:
            if self.pilots:
                values |= derive_pilot_parameters(self.design, values, assignment)
            values |= clear_replaced_parameters(self.design, assignment)
            self._resolve_dependencies(values)
            validate_constraints(self.design, values)
            if self.pilots:
                validate_zeros(self.design, values)
        except ValueError as error:
            resolved_names = [name for name in self.varied if not _is_unresolved(values.get(name, REQUIRED))]
            description = ", ".join(f"{name} = {values[name]}" for name in resolved_names)
            raise InputError(f"In the cell with {description}: {error}" if description else str(error)) from None
        return values

    def _resolve_dependencies(self, values: dict[str, Any]) -> None:
        """Replace each expression and `SameAs` default in `values` by its value, in place."""
        graph = tuple([(name, _get_dependencies(value)) for name, value in values.items() if _is_unresolved(value)])
        for name in _sort_dependencies(graph):
            value = values.get(name, REQUIRED)
            if value is REQUIRED:
                raise InputError(f"{name} has no default, so it needs a value.")
            if isinstance(value, SameAs):
                values[name] = values[value.name]
            elif isinstance(value, _UnevaluatedValue):
                values[name] = self.get_parameter_spec(name).validate_value(name, value.evaluate(values), computed=True)

    def _find_non_default_values(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the canonical form of each value that differs from its default.

        Defaults are omitted so that adding a parameter to a design leaves its existing samples unchanged.
        """
        non_default = {}
        for name, default in self._defaults.items():
            default_value = values[default.name] if isinstance(default, SameAs) else default
            if values[name] is default_value:
                continue
            form = to_canonical(values[name])
            default_form = self._canonical_defaults[name] if default_value is default else to_canonical(default_value)
            if form != default_form:
                non_default[name] = form
        return non_default

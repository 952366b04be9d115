"""What each array of a design's sample means, so that general code infers nothing from array names."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

type VariableKind = Literal["number", "count", "binary", "category", "text"]
type VariableRole = Literal[
    "measurement", "group", "cluster", "latent", "time", "event", "entry", "sequence", "variance"
]

LATENT_PREFIX = "true_"  # marks a latent array in a design that has no schema
_GROUP_ARRAY_NAME = re.compile(r"(.*?[^\d_])_?([1-9])")


def find_group_arrays(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[str, ...]]:
    """Map each stem to its arrays by group, as y to (y1, y2). The result is empty unless all arrays are named so.

    `shapes` are those of one replicate's arrays.
    """
    names_by_stem: dict[str, dict[int, str]] = {}
    for name, shape in shapes.items():
        if shape and (match := _GROUP_ARRAY_NAME.fullmatch(name)):
            names_by_stem.setdefault(match[1], {})[int(match[2])] = name
        elif shape and not name.startswith(LATENT_PREFIX):
            return {}
    group_count = max((max(names) for names in names_by_stem.values()), default=0)
    complete = {
        stem: tuple(names[group] for group in sorted(names))
        for stem, names in names_by_stem.items()
        if len(names) == group_count
    }
    if group_count < 2 or any(stem not in complete and not stem.startswith(LATENT_PREFIX) for stem in names_by_stem):
        return {}
    shapes_by_stem = [[shapes[name] for name in names] for names in complete.values()]
    has_equal_lengths = len({tuple(shape[0] for shape in members) for members in shapes_by_stem}) == 1
    has_equal_columns = all(len({shape[1:] for shape in members}) == 1 for members in shapes_by_stem)
    return complete if has_equal_lengths and has_equal_columns else {}


@dataclass(frozen=True)
class Variable:
    """One variable that is recorded for each subject.

    Attributes:
        column: Its column in a table with a row for each subject. An array with a second axis has the columns
            column_1, column_2 and so on.
        group_arrays: The array that holds it in each group, such as ("y1", "y2"). If this is empty, one array named
            `column` holds it for all subjects.
        kind: Its values: any "number", a "count", "binary" 0 or 1, a "category" coded from 1, or "text".
        role: "group" or "cluster" if it identifies one, and "latent" for a true value that real data do not have.
            "time" is a follow-up that ends in an "event" or is censored, and "entry" is the date on which it starts.
            "sequence" is a crossover trial's order of treatments, with the letter R or T for each period.
            "variance" is an estimate's sampling variance, which a table may give as an SE.
        column_count_parameter: The design parameter that sets the length of the array's second axis, if real data
            with more columns than one must change that parameter.
        labels: The text that a table has for each of the codes 0, 1 and so on, if the array holds such codes.
    """

    column: str
    group_arrays: tuple[str, ...] = ()
    kind: VariableKind = "number"
    role: VariableRole = "measurement"
    column_count_parameter: str | None = None
    labels: tuple[str, ...] = ()

    @property
    def arrays(self) -> tuple[str, ...]:
        """The names of the arrays that hold the variable."""
        return self.group_arrays or (self.column,)


class Schema:
    """The variables of a design, optional ones included.

    Attributes:
        variables: In the order of their columns.
        size_parameters: The design parameters that equal the number of rows: one for each group where variables have
            `group_arrays`, otherwise one. It is empty if no parameter does, as when `n` counts each level of a factor.
    """

    def __init__(self, *variables: Variable, size_parameters: tuple[str, ...] = ()) -> None:
        self.variables = variables
        self.size_parameters = size_parameters

    @property
    def group_count(self) -> int:
        """The number of groups that have their own arrays, or 0 if all subjects share the arrays."""
        return max((len(variable.group_arrays) for variable in self.variables), default=0)

    def find_role(self, role: VariableRole) -> Variable | None:
        """Return the first variable that has `role`, or None."""
        return next((variable for variable in self.variables if variable.role == role), None)

    def find_variable(self, array: str) -> Variable | None:
        """Return the variable that `array` holds, or None if the schema does not declare `array`."""
        return next((variable for variable in self.variables if array in variable.arrays), None)

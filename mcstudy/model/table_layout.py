"""How a design's arrays map to the columns of a table with a row for each subject.

The arrays of groups are stacked: y1 and y2 become a column y, beside a column `group`. An array with a second axis
has the columns y_1, y_2 and so on. A scalar is repeated in every row.
"""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mcstudy.kernels.compilation.jit import Array
from mcstudy.model.design import Design
from mcstudy.model.schema import Schema, Variable, VariableKind
from mcstudy.model.schema_inference import Arrays, infer_schema
from mcstudy.table_io.long_form import GROUP

_INTEGER_KINDS = ("count", "binary", "category")


def _list_column_names(name: str, shape: tuple[int, ...]) -> list[str]:
    return ["_".join([name, *(str(i + 1) for i in index)]) for index in np.ndindex(shape)] if shape else [name]


class ColumnSpec(NamedTuple):
    """A variable of the schema, with the shape and type that its arrays have in one cell."""

    name: str
    arrays: tuple[str, ...]  # one for each group, or just one
    shape: tuple[int, ...] | None  # beyond the subject axis; None for a scalar
    dtype: np.dtype
    kind: VariableKind
    subject_set: tuple[int, ...] = ()  # variables with equal values here describe the same subjects
    is_outcome: bool = False
    labels: tuple[str, ...] = ()  # by code

    @property
    def columns(self) -> list[str]:
        """The names of the variable's columns."""
        return _list_column_names(self.name, self.shape or ())


def _drop_empty_rows(columns: dict[str, Array]) -> dict[str, Array]:
    """Drop the subjects who have no value other than their group."""
    masks = [np.ma.getmaskarray(values) for name, values in columns.items() if name != GROUP]
    if len({len(values) for values in columns.values()}) > 1 or not masks:
        return columns
    return {name: values[~np.all(masks, axis=0)] for name, values in columns.items()}


def _replace_masked(values: Array) -> Array:
    """Return `values` with NaN in place of masked numbers, and None in place of masked text."""
    if not np.ma.is_masked(values):
        return np.ma.getdata(values)
    placeholder = np.array(np.nan if values.dtype.kind in "biuf" else None)
    return np.where(np.ma.getmaskarray(values), placeholder, np.ma.getdata(values))


def _infer_frame_schema(examples: Sequence[Arrays]) -> Schema:
    """Infer the schema of a design that returns a DataFrame, whose columns such as x1 and x2 are never groups."""
    variables = [*infer_schema([{name: example[name]} for example in examples]).variables for name in examples[0]]
    return Schema(*variables, size_parameters=() if GROUP in examples[0] else ("n",))


class TableLayout:
    """The columns of one cell's samples.

    Attributes:
        schema: The design's schema, or one inferred from the examples.
        group_count: The number of groups whose arrays are stacked; 0 if none are.
        variables: The variables that the table has, in column order.
        frame_dtypes: The column types of a design that returns a DataFrame; otherwise empty.
    """

    def __init__(
        self,
        design: Design,
        examples: Sequence[Arrays],
        extra_arrays: Collection[str] = (),
        frame_dtypes: Mapping[str, Any] = frozendict(),
    ) -> None:
        """Lay out the arrays of the `examples`, several replicates, and the `extra_arrays` that the schema declares."""
        self.frame_dtypes = frame_dtypes
        self.schema = design.schema or (_infer_frame_schema if frame_dtypes else infer_schema)(examples)
        self.group_count = self.schema.group_count
        self.variables = [
            self._describe_variable(variable, examples, design)
            for variable in self.schema.variables
            if all(name in examples[0] for name in variable.arrays)
        ]
        subject_set = self.variables[0].subject_set
        self.variables += [
            ColumnSpec(variable.column, variable.arrays, (), np.dtype(float), variable.kind, subject_set)
            for variable in self.schema.variables
            if variable.arrays[0] in extra_arrays and variable.arrays[0] not in examples[0]
        ]

    @property
    def responses(self) -> list[ColumnSpec]:
        """The outcomes, or in a design that has none, the binary and count variables."""
        outcomes = [variable for variable in self.variables if variable.is_outcome]
        return outcomes or [variable for variable in self.variables if variable.kind in ("binary", "count")]

    def drop_latent_variables(self) -> TableLayout:
        """Return the layout without the true values that real data do not have."""
        latent_names = {variable.column for variable in self.schema.variables if variable.role == "latent"}
        observable = copy.copy(self)
        observable.variables = [variable for variable in self.variables if variable.name not in latent_names]
        return observable

    def _describe_variable(self, variable: Variable, examples: Sequence[Arrays], design: Design) -> ColumnSpec:
        arrays = [np.asarray(example[variable.arrays[0]]) for example in examples]
        is_scalar = not arrays[0].ndim
        return ColumnSpec(
            name=variable.column,
            arrays=variable.arrays,
            shape=None if is_scalar else arrays[0].shape[1:],
            dtype=arrays[0].dtype,
            kind=variable.kind,
            subject_set=() if self.group_count or is_scalar else tuple(map(len, arrays)),
            is_outcome=variable.arrays[0] in design.outcome,
            labels=variable.labels,
        )

    def build_columns(self, arrays: Arrays) -> dict[str, Array]:
        """Convert the `arrays` of one replicate to columns, which differ in length only where the arrays do."""
        if self.frame_dtypes:
            return {variable.name: arrays[variable.name] for variable in self.variables}
        columns: dict[str, Array] = {}
        has_masks = any(isinstance(values, np.ma.MaskedArray) for values in arrays.values())
        if self.group_count:
            group_sizes = [len(arrays[name]) for name in self.variables[0].arrays]
            columns[GROUP] = np.repeat(np.arange(1, self.group_count + 1), group_sizes)
        # Categories come first and scalars last.
        for variable in sorted(self.variables, key=lambda spec: (spec.shape is None, spec.kind != "category")):
            is_missing = None
            if variable.shape is None:
                values = np.full(max(map(len, columns.values()), default=1), arrays[variable.name])
                names = variable.columns
            elif not has_masks:  # np.ma takes several times as long
                values = np.concatenate([arrays[name] for name in variable.arrays])
                names = _list_column_names(variable.name, values.shape[1:])
            else:
                stacked = np.ma.concatenate([arrays[name] for name in variable.arrays])
                is_missing = np.ma.getmaskarray(stacked)
                values = stacked.filled(0) if is_missing.any() else stacked.data
                names = _list_column_names(variable.name, values.shape[1:])
            if variable.kind in _INTEGER_KINDS and not (values % 1).any():
                values = values.astype(np.int64)
            if variable.labels:
                values = np.array(variable.labels)[values]
            if is_missing is not None and is_missing.any():
                values = np.ma.MaskedArray(values, is_missing)
            columns |= zip(names, values.reshape(len(values), len(names)).T, strict=True)
        if not has_masks:
            return self._select_entrants(columns)
        return {
            name: _replace_masked(values) for name, values in self._select_entrants(_drop_empty_rows(columns)).items()
        }

    def _select_entrants(self, columns: dict[str, Array]) -> dict[str, Array]:
        """Drop the subjects who enter a trial after its analysis, whose follow-up time is 0."""
        time = self.schema.find_role("time")
        if time is None:
            return columns
        return {name: values[columns[time.column] > 0] for name, values in columns.items()}

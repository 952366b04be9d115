"""Infer a schema for a user's design that declares none, from the names and values of its arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mcstudy.model.schema import Schema, Variable, VariableKind, VariableRole, find_group_arrays

type Arrays = Mapping[str, Any]

_IDENTIFIER_ROLES: dict[str, VariableRole] = {"group": "group", "cluster": "cluster"}


def _infer_kind(column: str, arrays: Sequence[Any]) -> VariableKind:
    values = np.concatenate([np.ma.compressed(array) for array in arrays])
    if values.dtype.kind not in "biuf":
        return "text"
    if values.dtype.kind == "b":
        return "binary"
    is_coded_from_1 = not (values % 1).any() and values.min(initial=1) == 1
    return "category" if is_coded_from_1 and column in _IDENTIFIER_ROLES else "number"


def infer_schema(examples: Sequence[Arrays]) -> Schema:
    """Infer a schema from `examples`, the arrays of several replicates."""
    group_arrays = find_group_arrays({name: np.shape(values) for name, values in examples[0].items()})
    shared_arrays = {name: () for name, values in examples[0].items() if not (group_arrays and np.ndim(values))}
    variables = []
    for column, names in (group_arrays | shared_arrays).items():
        kind = _infer_kind(column, [example[names[0] if names else column] for example in examples])
        role = _IDENTIFIER_ROLES[column] if kind == "category" else "measurement"
        variables.append(Variable(column, names, kind, role))
    if group_arrays:
        return Schema(*variables, size_parameters=("n", "n2"))
    # With a group array, n may count one group or all of them.
    return Schema(*variables, size_parameters=() if "group" in examples[0] else ("n",))

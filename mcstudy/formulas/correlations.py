"""Correlated values from independent ones. A correlation is a number, or with a prior an array over replicates."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mcstudy.errors import InputError

type PairValues = Mapping[tuple[int, int], Any]  # by the indices of two variables, the lower first

_PIVOT_TOLERANCE = 1e-12
_EIGENVALUE_TOLERANCE = 1e-4  # accepts a singular matrix whose correlations are rounded


def factor_correlations(count: int, correlations: PairValues) -> list[list[Any]]:
    """Return the rows of the lower Cholesky factor. Unlike LAPACK's, it allows a singular matrix, as r = 1 gives."""
    rows: list[list[Any]] = []
    for index in range(count):
        row: list[Any] = []
        for other, other_row in enumerate(rows):
            remainder = correlations.get((other, index), 0.0) - sum(a * b for a, b in zip(row, other_row, strict=False))
            row.append(remainder / np.where(other_row[-1] > 0, other_row[-1], np.inf))
        variance = 1 - sum(weight * weight for weight in row)
        rows.append([*row, np.sqrt(np.where(variance > _PIVOT_TOLERANCE, variance, 0.0))])
    return rows


def validate_correlations(count: int, correlations: PairValues, names: Sequence[str]) -> None:
    """Raise `InputError` unless `correlations`, the parameters `names`, form a positive semidefinite matrix."""
    if count < 3 or not any(correlations.values()):
        return
    matrix = np.eye(count)
    for first, second in itertools.combinations(range(count), 2):
        matrix[second, first] = correlations.get((first, second), 0.0)
    if (smallest := np.linalg.eigvalsh(matrix)[0]) < -_EIGENVALUE_TOLERANCE:
        raise InputError(
            f"No variables can have the correlations {', '.join(names)}: "
            f"their matrix has the negative eigenvalue {smallest:.3g}."
        )

"""The arrangement of a model's random terms into grouping factors, columns of Z and covariance parameters."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mcstudy.errors import InputError
from mcstudy.estimators.regression_models.data import RandomTerm
from mcstudy.estimators.regression_models.failures import RANDOM_RANK_DEFICIENT, Failures
from mcstudy.estimators.regression_models.matrices import invert_triangular, transform_covariance
from mcstudy.kernels.compilation.jit import Array, FloatArray, IntArray
from mcstudy.kernels.mixed_models.projected_newton import list_block_indices
from mcstudy.kernels.mixed_models.sparsity import AssemblyPlan, Factor, Pattern, SymbolicFactorization

MAX_FACTORIZATION_COST = 100_000_000  # multiplications; the index tables take up to 4 bytes for each
SINGULAR_EIGENVALUE = 1e-8  # of a term's covariance, relative to the sampling variance of one level's effects


class RandomStructure(NamedTuple):
    """Index tables for a layout. Parameters follow the order of the terms, and columns that of the factors."""

    pattern: Pattern
    plan: AssemblyPlan
    term_widths: list[int]
    term_columns: list[int]  # each term's first column of Z
    level_counts: FloatArray  # (parameter,)
    locations: IntArray  # (parameter, 3): see `elimination.set_covariances`
    row_variables: Array  # (column, row)
    size_ratio: float  # the largest, over the factors, of the rows in the largest level over those in the smallest

    def order_columns(self, terms: Sequence[RandomTerm]) -> tuple[list[FloatArray], list[int]]:
        """Return the columns of Z, and the index of the first column of each one's term."""
        ordered = sorted(zip(self.term_columns, range(len(terms)), strict=True))
        columns = [column for _, index in ordered for column in terms[index].columns]
        return columns, [start for start, index in ordered for _ in terms[index].columns]

    def check_factors(self, factors: FloatArray, failures: Failures) -> None:
        """Check the triangular `factors` (column, column, replicate) of Z, which are 0 between terms."""
        count = sum(self.term_widths)
        failures.check_factor(factors[:count, :count], RANDOM_RANK_DEFICIENT)

    def build_covariances(self, parameters: FloatArray, factors: FloatArray) -> list[FloatArray]:
        """Convert `parameters` (parameter, replicate) of the orthonormal columns to each term's covariance matrix."""
        covariances = []
        position = 0
        for start, width in zip(self.term_columns, self.term_widths, strict=True):
            rows, columns, _ = list_block_indices([width]).T
            values = parameters[position : position + len(rows)] * np.where(rows == columns, 1, 0.5**0.5)[:, None]
            position += len(rows)
            matrix = np.empty((width, width, parameters.shape[1]))
            matrix[rows, columns] = matrix[columns, rows] = values
            inverse = invert_triangular(factors[start : start + width, start : start + width])
            covariance = transform_covariance(inverse, matrix)
            covariance[range(width), range(width)] = np.maximum(covariance[range(width), range(width)], 0.0)
            covariances.append(covariance)
        return covariances


class _TermKey(NamedTuple):
    groups: bytes
    width: int
    shared_columns: bytes | None


def _index_levels(groups: bytes) -> IntArray:
    """Number the levels in the order of their first rows, so that equal partitions get equal numbers."""
    _, first_rows, levels = np.unique(np.frombuffer(groups, np.int64), return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_rows))[levels]


def _build_factor(levels: IntArray, keys: Sequence[_TermKey]) -> Factor:
    width = sum(key.width for key in keys)
    if any(key.shared_columns is None for key in keys):
        return Factor(levels, width)
    return Factor(levels, width, np.frombuffer(b"".join(key.shared_columns or b"" for key in keys)).reshape(width, -1))


@functools.lru_cache(maxsize=8)
def _build_structure(keys: tuple[_TermKey, ...], trailing_count: int) -> RandomStructure:
    levels = [_index_levels(key.groups) for key in keys]
    members: dict[bytes, list[int]] = {}  # terms with the same levels share a factor
    for index, numbers in enumerate(levels):
        members.setdefault(numbers.tobytes(), []).append(index)
    level_counts = [int(numbers.max()) + 1 for numbers in levels]
    # A nested factor must precede its parent, and the larger of two crossed ones the smaller, to limit the fill-in.
    factor_terms = sorted(members.values(), key=lambda indices: -level_counts[indices[0]])
    factors = [_build_factor(levels[indices[0]], [keys[index] for index in indices]) for indices in factor_terms]
    symbolic = SymbolicFactorization(factors, trailing_count)
    if not symbolic.find_neighbors(MAX_FACTORIZATION_COST):
        counts = " and ".join(f"{level_counts[indices[0]]:,}" for indices in factor_terms)
        raise InputError(
            f"Grouping factors with {counts} levels need more than {MAX_FACTORIZATION_COST:,} multiplications for one "
            "factorization, which is the limit. Use fewer levels of the smaller factor, or fewer random slopes."
        )
    pattern, plan = symbolic.build_tables()
    term_columns = [0] * len(keys)
    term_locations: dict[int, list[tuple[int, int, int]]] = {}
    row_variables: list[Array] = []
    for factor, indices in enumerate(factor_terms):
        first_column = len(row_variables)
        width = factors[factor].width
        for index in indices:
            term_columns[index] = len(row_variables)
            start = term_columns[index] - first_column
            pairs = list_block_indices([keys[index].width])[:, :2] + start
            term_locations[index] = [(factor, a * width + b, b * width + a) for a, b in pairs]
            row_variables.extend(symbolic.get_row_variables(factor) + start + a for a in range(keys[index].width))
    return RandomStructure(
        pattern=pattern,
        plan=plan,
        term_widths=[key.width for key in keys],
        term_columns=term_columns,
        level_counts=np.array(
            [level_counts[index] for index in range(len(keys)) for _ in term_locations[index]], float
        ),
        locations=np.array([location for index in range(len(keys)) for location in term_locations[index]], np.int64),
        row_variables=np.array(row_variables, np.uint32),
        size_ratio=max(sizes.max() / sizes.min() for sizes in map(np.bincount, levels)),
    )


def has_shared_columns(terms: Sequence[RandomTerm]) -> bool:
    """Return whether all replicates share every column of `terms`."""
    return all(np.ndim(column) == 1 or column.shape[1] == 1 for term in terms for column in term.columns)


def get_structure(terms: Sequence[RandomTerm], trailing_count: int, has_shared_products: bool) -> RandomStructure:
    """Return the cached tables for `terms`. If `has_shared_products`, Z'Z is the same in all replicates.

    Raises:
        InputError: The factorization costs more than MAX_FACTORIZATION_COST.
    """
    keys = tuple(
        _TermKey(
            np.asarray(groups, np.int64).tobytes(),
            len(columns),
            np.asarray(columns, np.float64).tobytes() if has_shared_products and len(terms) > 1 else None,
        )
        for groups, columns in terms
    )
    return _build_structure(keys, trailing_count)

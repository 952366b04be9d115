"""Expand a formula's terms into named columns, and evaluate those on a sample's arrays."""

import functools
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mcstudy.errors import InputError
from mcstudy.formulas.syntax import Factor, Formula, Term
from mcstudy.kernels.compilation.jit import Array, FloatArray, IntArray

MAX_COLUMNS = 200
INTERCEPT = "intercept"
ANY_LEVEL = "*"


class Categories(NamedTuple):
    """The levels of a categorical factor. With `is_sum_coded` the first level is -1 in each contrast, and not 0."""

    labels: tuple[str, ...]
    values: tuple[float, ...]
    is_sum_coded: bool = False


# Stands for levels that depend on the cell. The names of its columns are patterns.
UNKNOWN_CATEGORIES = Categories(labels=(ANY_LEVEL, ANY_LEVEL), values=(0.0, 1.0))


class CodedFactor(NamedTuple):
    """A numeric factor, or an indicator that is 1 where a categorical one equals `value`, and -1 at `negated_value`."""

    factor: Factor
    label: str
    value: float | None = None
    negated_value: float | None = None

    def evaluate(self, arrays: Mapping[str, Array]) -> FloatArray:
        """Return the values, shaped (row, replicate), or (row, 1) if the arrays that it uses are."""
        values = self.factor.expression.evaluate(arrays)
        if self.value is None:
            return values
        indicator = (values == self.value).astype(np.float64)
        return indicator if self.negated_value is None else indicator - (values == self.negated_value)


class Column(NamedTuple):
    """A column of a model matrix: the product of `parts`, of which the intercept has none."""

    parts: tuple[CodedFactor, ...]

    @property
    def label(self) -> str:
        """The column's part of a parameter's name."""
        return "_".join(part.label for part in self.parts) or INTERCEPT

    @property
    def term(self) -> Term:
        """The term that the column belongs to."""
        return tuple(part.factor for part in self.parts)

    def evaluate(self, arrays: Mapping[str, Array], row_count: int) -> FloatArray:
        """Return the values, shaped (row, replicate), or (row, 1) if the arrays that it uses are."""
        if not self.parts:
            return np.ones((row_count, 1))
        return functools.reduce(operator.mul, (part.evaluate(arrays) for part in self.parts))


class Correlation(NamedTuple):
    """The correlation between two columns of a random block, with its name for each order of the columns."""

    name: str
    reversed_name: str
    first: int
    second: int


class RandomBlock(NamedTuple):
    """Correlated random effects of `columns`, for each combination of the variables in `group`."""

    group: tuple[str, ...]
    columns: tuple[Column, ...]

    def _format_name(self, prefix: str, *indices: int) -> str:
        labels = [self.columns[index].label for index in indices if self.columns[index].parts]
        return "_".join([prefix, *self.group, *labels])

    @property
    def sd_names(self) -> list[str]:
        """The name of each column's SD."""
        return [self._format_name("sd", index) for index in range(len(self.columns))]

    @property
    def correlations(self) -> list[Correlation]:
        """The correlation of each pair of columns."""
        return [
            Correlation(self._format_name("r", first, second), self._format_name("r", second, first), first, second)
            for first, second in itertools.combinations(range(len(self.columns)), 2)
        ]


class ModelColumns:
    """The columns of a formula, for given levels of its categorical factors.

    Attributes:
        fixed: The column of each coefficient, by the coefficient's name.
        random_blocks: The independent sets of random effects.
        joint_terms: The coefficients of each term that has several, by the name of its omnibus test.
        location_names: The coefficients that are means: the intercept, or without one those of a factor's levels.
    """

    def __init__(self, fixed: Sequence[Column], random_blocks: Sequence[RandomBlock], means: Sequence[Column]) -> None:
        self.fixed = {f"b_{column.label}": column for column in fixed}
        self.random_blocks = tuple(random_blocks)
        self.location_names = [name for name, column in self.fixed.items() if column in means]
        names_by_term: dict[Term, list[str]] = {}
        for name, column in self.fixed.items():
            names_by_term.setdefault(column.term, []).append(name)
        self.joint_terms = {
            "_".join(["joint", *(factor.label for factor in term)]): names
            for term, names in names_by_term.items()
            if len(names) > 1 or ANY_LEVEL in names[0]
        }
        self.sd_names = [name for block in random_blocks for name in block.sd_names]
        self.correlation_names = [correlation.name for block in random_blocks for correlation in block.correlations]
        _validate_unique([*(f"b_{column.label}" for column in fixed), *self.sd_names, *self.correlation_names])


def _validate_unique(names: Sequence[str]) -> None:
    for index, name in enumerate(names):
        if name in names[:index]:
            raise InputError(
                f"Two terms of the formula would both have the parameter {name}. Remove the repeated term, or rename "
                "a variable or a level, as with a variable under [model.variables] that equals it."
            )


def _code_factor(factor: Factor, categories: Categories | None, has_contrasts: bool) -> list[CodedFactor]:
    if categories is None:
        return [CodedFactor(factor, factor.label)]
    if categories is UNKNOWN_CATEGORIES:
        return [CodedFactor(factor, factor.label + ANY_LEVEL, 1.0)]
    levels = list(zip(categories.labels, categories.values, strict=True))
    if not has_contrasts:
        return [CodedFactor(factor, f"{factor.label}_{label}", value) for label, value in levels]
    negated_value = categories.values[0] if categories.is_sum_coded else None
    return [
        CodedFactor(factor, factor.label if len(levels) == 2 else f"{factor.label}_{label}", value, negated_value)
        for label, value in levels[1:]
    ]


def _iterate_columns(terms: Sequence[Term], categories: Mapping[Factor, Categories]) -> Iterator[Column]:
    """Yield the columns of `terms`. As in R, a factor has contrasts if the model spans the term without it."""
    for index, term in enumerate(terms):
        coded_factors = []
        for factor in term:
            margin = set(term) - {factor}
            is_spanned = any(margin <= set(other) <= margin | categories.keys() for other in terms[:index])
            coded_factors.append(_code_factor(factor, categories.get(factor), has_contrasts=is_spanned))
        # The first factor varies fastest.
        yield from (Column(parts[::-1]) for parts in itertools.product(*reversed(coded_factors)))


def _list_columns(terms: Sequence[Term], categories: Mapping[Factor, Categories]) -> list[Column]:
    columns = list(itertools.islice(_iterate_columns(terms, categories), MAX_COLUMNS + 1))
    if len(columns) > MAX_COLUMNS:
        labels = ":".join(factor.label for factor in columns[-1].term)
        raise InputError(f"With the term {labels}, the formula has more than the limit of {MAX_COLUMNS} coefficients.")
    return columns


@functools.lru_cache(maxsize=256)
def expand_formula(formula: Formula, categories: Mapping[Factor, Categories], has_thresholds: bool) -> ModelColumns:
    """Expand `formula` with the hashable `categories`. With `has_thresholds`, those replace the intercept."""
    terms = tuple(dict.fromkeys([(), *formula.terms])) if has_thresholds else formula.terms
    fixed = _list_columns(terms, categories)
    mean_term = next((term for term in terms if categories.keys() >= set(term)), None)
    blocks = []
    for part in formula.random_parts:
        columns = _list_columns(part.terms, categories)
        column_sets = [tuple(columns)] if part.is_correlated else [(column,) for column in columns]
        blocks += [RandomBlock(part.group, column_set) for column_set in column_sets]
    return ModelColumns(
        fixed=fixed[has_thresholds:],
        random_blocks=blocks,
        means=[column for column in fixed if column.term == mean_term],
    )


def format_level(value: float) -> str:
    """Return the label of the numeric level `value` in a parameter's name."""
    return f"{value + 0.0:.10g}".replace("-", "minus").replace(".", "_").replace("+", "")


def get_shared_values(values: Array, description: str) -> Array:
    """Return `values` (row, replicate) as (row,), or raise `ValueError` if they differ between replicates."""
    if values.shape[1] > 1 and values.strides[1] and (values != values[:, :1]).any():
        raise ValueError(f"{description} must be the same in every replicate")
    return values[:, 0]


def find_categories(factor: Factor, arrays: Mapping[str, Array]) -> Categories:
    """Return the distinct values that `factor` has in `arrays`, as its levels."""
    description = f"C({factor.expression.text})"
    values = np.unique(get_shared_values(factor.expression.evaluate(arrays), description))
    values = values[~np.isnan(values)].tolist()
    if not 2 <= len(values) <= MAX_COLUMNS:
        raise InputError(f"{description} has {len(values):,} level(s); it needs from 2 to {MAX_COLUMNS}.")
    return Categories(labels=tuple(map(format_level, values)), values=tuple(values))


@functools.lru_cache(maxsize=4)
def _encode_levels(buffer: bytes, dtype: np.dtype) -> tuple[int, IntArray]:
    """Return the level count and the read-only codes of the values in `buffer`, which every block of a cell repeats."""
    levels, codes = np.unique(np.frombuffer(buffer, dtype), return_inverse=True)
    codes.setflags(write=False)
    return len(levels), codes


def compute_group_codes(group: Sequence[str], arrays: Mapping[str, Array], row_count: int) -> IntArray:
    """Number the combinations of the variables in `group` from 0, in sorted order. The result is shaped (row,)."""
    codes: IntArray = np.zeros(row_count, np.int64)
    for index, name in enumerate(group):
        values = get_shared_values(arrays[name], f"the grouping variable {name}")
        level_count, level_codes = _encode_levels(values.tobytes(), values.dtype)
        codes = np.unique(codes * level_count + level_codes, return_inverse=True)[1] if index else level_codes.copy()
    return codes

"""Two crossed factors, with equal or unequal cell sizes."""

import functools
from typing import Annotated, Any, NamedTuple

import numpy as np

from mcstudy.catalogue.anova import effect_sizes
from mcstudy.catalogue.shared.list_parameters import Locations, Sizes, Spreads, broadcast_to_tuple, require_length
from mcstudy.errors import require
from mcstudy.estimators.anova import estimate_eta_squared, run_f_test
from mcstudy.kernels.compilation.jit import Array, FloatArray
from mcstudy.kernels.sampling.streams import BatchGenerator, check_size
from mcstudy.kernels.statistics.groups import GroupMoments, get_group_codes, split, summarise_groups
from mcstudy.kernels.statistics.sharing import share_within_block
from mcstudy.model.design import design
from mcstudy.model.distributions import NORMAL, Distribution
from mcstudy.model.estimand import Estimand
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method
from mcstudy.model.parameters import OutcomeDistribution, ParameterSpec, flatten_value
from mcstudy.model.population import Population
from mcstudy.model.schema import Schema, Variable
from mcstudy.model.subjects import draw_group, stack_groups

_MAX_LEVELS = 30
_TERMS = ("a", "b", "ab")

LevelCount = Annotated[int | None, ParameterSpec(is_integer=True, at_least=2, at_most=_MAX_LEVELS)]

TERM_EFFECTS = [Estimand(f"{term}_effect", "unitless", null=0.0) for term in _TERMS]
TERM_ETA_SQUARED = [Estimand(f"{term}_eta_squared", "unitless") for term in _TERMS]


def _is_table(value: Any) -> bool:
    return isinstance(value, tuple) and any(isinstance(row, tuple) for row in value)


def _infer_table_shape(a_levels: int | None, b_levels: int | None, *values: Any) -> tuple[int, int]:
    """Return the numbers of levels of A and B: as declared, or else those of the first table in `values`, or else 2."""
    table: Any = next(filter(_is_table, values), ((0, 0), (0, 0)))
    return a_levels or len(table), b_levels or len(flatten_value(table[0]))


def _expand_to_cells(value: Any, shape: tuple[int, int]) -> tuple[Any, ...]:
    """Return a parameter's value for each cell, in row-major order."""
    return flatten_value(broadcast_to_tuple(value, shape[0] * shape[1]))


def _validate_parameters(n: Sizes, means: Locations, sd: Spreads, a_levels: int | None, b_levels: int | None) -> None:
    shape = _infer_table_shape(a_levels, b_levels, means, n, sd)
    row_count, column_count = shape
    require(
        min(shape) >= 2 and max(shape) <= _MAX_LEVELS,
        f"Each factor must have 2 to {_MAX_LEVELS} levels, but the table is {row_count} by {column_count}.",
    )
    parameters: dict[str, Any] = {"means": means, "n": n, "sd": sd}
    for name, value in parameters.items():
        if _is_table(value):
            are_rows_valid = all(row == flatten_value(row) and len(row) == column_count for row in value)
            require(
                len(value) == row_count and are_rows_valid,
                f"{name} must have {row_count} rows, one for each level of A, of {column_count} numbers each.",
            )
        else:
            item_name = f"cell, with a_levels = {row_count} and b_levels = {column_count}"
            require_length(name, value, row_count * column_count, item_name)
    check_size(sum(_expand_to_cells(n, shape)))


@functools.lru_cache(maxsize=32)
def _build_projections(
    shape: tuple[int, int], sizes: tuple[float, ...], *, adjust_for_interaction: bool
) -> dict[str, FloatArray]:
    """Build for each term the matrix K (df, cell) such that its extra sum of squares is |K × cell means|²."""
    a_coding, b_coding = (np.vstack([np.eye(count - 1), -np.ones(count - 1)]) for count in shape)  # sum to zero
    a_columns = np.kron(a_coding, np.ones((shape[1], 1)))
    b_columns = np.kron(np.ones((shape[0], 1)), b_coding)
    ab_columns = np.kron(a_coding, b_coding)
    weights = np.sqrt(sizes)[:, None]

    def build_projection(term_columns: Array, *adjustment_columns: Array) -> FloatArray:
        model_matrix = np.hstack([np.ones_like(weights), *adjustment_columns, term_columns])
        basis = np.linalg.qr(weights * model_matrix).Q
        return np.ascontiguousarray((weights * basis[:, -term_columns.shape[1] :]).T)

    interaction = [ab_columns] if adjust_for_interaction else []
    return {
        "a": build_projection(a_columns, b_columns, *interaction),
        "b": build_projection(b_columns, a_columns, *interaction),
        "ab": build_projection(ab_columns, a_columns, b_columns),
    }


def _compute_term_ss(projection: FloatArray, cell_means: FloatArray) -> FloatArray:
    effects = projection @ (cell_means - cell_means[0])
    return effects[0] ** 2 if len(effects) == 1 else np.einsum("i...,i...->...", effects, effects)


def _compute_truths(
    population: Population,
    n: Sizes,
    means: Locations,
    sd: Spreads,
    a_levels: int | None,
    b_levels: int | None,
    distribution: Distribution,
) -> dict[str, Any]:
    shape = _infer_table_shape(a_levels, b_levels, means, n, sd)
    sizes = _expand_to_cells(n, shape)
    error = population.term(distribution)
    cells = zip(_expand_to_cells(means, shape), _expand_to_cells(sd, shape), strict=True)
    outcomes = [population.outcome(cell_mean + cell_sd * error) for cell_mean, cell_sd in cells]

    def compute_cohens_f(term: str) -> Any:
        true_means = np.array(np.broadcast_arrays(*(y.mean for y in outcomes)))
        projection = _build_projections(shape, sizes, adjust_for_interaction=True)[term]
        effect_sd = np.sqrt(_compute_term_ss(projection, true_means) / sum(sizes))
        effect_sd = effect_sizes.remove_rounding_error(effect_sd, [*true_means, 100 * np.ptp(true_means, axis=0)])
        return effect_sizes.standardize_effect_sd(effect_sd, effect_sizes.compute_pooled_variance(outcomes, sizes))

    def compute_eta_squared(term: str) -> Any:
        return effect_sizes.convert_to_eta_squared(compute_cohens_f(term))

    effects = {f"{term}_effect": lambda term=term: compute_cohens_f(term) for term in _TERMS}
    return effects | {f"{term}_eta_squared": lambda term=term: compute_eta_squared(term) for term in _TERMS}


@design(
    batch=True,
    deferred=True,
    truth=_compute_truths,
    outcome="y",
    check=_validate_parameters,
    schema=Schema(Variable("y"), Variable("a", kind="category"), Variable("b", kind="category")),
    estimands=[*TERM_EFFECTS, *TERM_ETA_SQUARED],
)
def factorial(
    rng: BatchGenerator,
    n: Sizes = 10,
    means: Locations = 400.0,
    sd: Spreads = 50.0,
    a_levels: LevelCount = None,
    b_levels: LevelCount = None,
    distribution: OutcomeDistribution = NORMAL,
) -> dict[str, Array]:
    """Two crossed factors, A and B, with independent subjects in each cell (arrays y, a, b).

    A main effect compares marginal means that weight the other factor's levels equally. Each effect's truth is
    Cohen's f.

    n: the size of every cell, or a table like means
    means: one for all cells, a table with a row for each level of A as in [[1, 0], [0, 0]], or its rows in one list
    sd: the SD within every cell, or a table like means
    a_levels: the number of levels of A; by default the number of rows of a table, or 2
    b_levels: the number of levels of B; by default the number of columns of a table, or 2
    """
    shape = _infer_table_shape(a_levels, b_levels, means, n, sd)
    sizes = _expand_to_cells(n, shape)
    cells = zip(_expand_to_cells(means, shape), _expand_to_cells(sd, shape), sizes, strict=True)
    samples = [
        draw_group(rng, distribution, cell_mean, cell_sd, size, size_margin=4) for cell_mean, cell_sd, size in cells
    ]
    a, b = (np.repeat(indices.ravel() + 1.0, sizes)[:, None] for indices in np.indices(shape))
    return {"y": stack_groups(rng, samples), "a": a, "b": b}


class _AnovaTable(NamedTuple):
    """Sums of squares, shaped (replicate,), and their df. The dictionaries are keyed by term."""

    term_ss: dict[str, FloatArray]
    term_df: dict[str, int]
    error_ss: FloatArray
    error_df: float

    def test_terms(self, alternative: str) -> dict[str, Estimate]:
        """Test each term against the error."""
        return {
            f"{term}_effect": run_f_test(ss, self.term_df[term], self.error_ss, self.error_df, alternative)
            for term, ss in self.term_ss.items()
        }


@share_within_block
def _summarise_cells(y: Array, a: Array, b: Array) -> tuple[tuple[int, int], GroupMoments]:
    """Return the numbers of levels of the two factors, and the moments of the cells in row-major order."""
    a_codes, row_indices = np.unique(get_group_codes(a), return_inverse=True)
    b_codes, column_indices = np.unique(get_group_codes(b), return_inverse=True)
    shape = len(a_codes), len(b_codes)
    if min(shape) < 2:
        raise ValueError("a factor has only one level")
    cell_indices = row_indices * shape[1] + column_indices
    cells = summarise_groups(split(y, cell_indices[:, None]))
    if len(cells.sizes) < shape[0] * shape[1]:
        raise ValueError("a combination of the factors' levels has no observations")
    return shape, cells


def _build_anova_table(y: Array, a: Array, b: Array, *, adjust_for_interaction: bool) -> _AnovaTable:
    shape, cells = _summarise_cells(y, a, b)
    projections = _build_projections(shape, tuple(cells.sizes), adjust_for_interaction=adjust_for_interaction)
    return _AnovaTable(
        term_ss={term: _compute_term_ss(projection, cells.means) for term, projection in projections.items()},
        term_df={term: len(projection) for term, projection in projections.items()},
        error_ss=cells.compute_within_ss(),
        error_df=cells.within_df,
    )


@method(batch=True, deferred=True, estimands=TERM_EFFECTS, designs=["factorial"])
def type_3(y: Array, a: Array, b: Array, alternative: str) -> dict[str, Estimate]:
    """F tests of each term adjusted for both the others, with sum-to-zero coding: type III sums of squares."""
    return _build_anova_table(y, a, b, adjust_for_interaction=True).test_terms(alternative)


@method(batch=True, deferred=True, estimands=TERM_EFFECTS, designs=["factorial"])
def type_2(y: Array, a: Array, b: Array, alternative: str) -> dict[str, Estimate]:
    """F tests of each factor adjusted only for the other factor: type II sums of squares.

    With unequal cell sizes, an interaction biases them.
    """
    return _build_anova_table(y, a, b, adjust_for_interaction=False).test_terms(alternative)


@method(batch=True, deferred=True, estimands=TERM_ETA_SQUARED, designs=["factorial"], usual=False)
def partial_eta_squared(y: Array, a: Array, b: Array) -> dict[str, Estimate]:
    """Each term's type III sum of squares as a proportion of itself plus the error sum of squares."""
    table = _build_anova_table(y, a, b, adjust_for_interaction=True)
    return {f"{term}_eta_squared": estimate_eta_squared(ss, table.error_ss) for term, ss in table.term_ss.items()}

"""A table of counts with any number of rows and columns, and tests of their independence."""

import numpy as np

from mcstudy.catalogue.categorical.tables import (
    EMPTY_MARGIN,
    FrequencyTable,
    draw_table,
    enumerate_tables,
    normalize_table,
    round_table_effect,
)
from mcstudy.errors import InputError, require
from mcstudy.estimators.binomial import compute_pooled_z
from mcstudy.kernels.compilation.jit import Array, FloatArray
from mcstudy.kernels.sampling.streams import BatchGenerator
from mcstudy.kernels.statistics.contingency import compute_fisher_p, compute_independence_statistic
from mcstudy.model import tails
from mcstudy.model.design import Crossed, design
from mcstudy.model.estimand import Estimand
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method
from mcstudy.model.parameters import Size

CRAMERS_V = Estimand("cramers_v", "unitless", null=0.0)


def _validate_parameters(table: FrequencyTable) -> None:
    probabilities = normalize_table(table)
    are_margins_positive = probabilities.sum(axis=0).all() and probabilities.sum(axis=1).all()
    require(are_margins_positive, "table must have no row or column that is all 0.")


def _compute_truths(table: FrequencyTable) -> dict[str, float]:
    probabilities = normalize_table(table)
    expected = np.outer(probabilities.sum(axis=1), probabilities.sum(axis=0))
    phi_squared = ((probabilities - expected) ** 2 / expected).sum()
    return {"cramers_v": round_table_effect(np.sqrt(phi_squared / (min(probabilities.shape) - 1)))}


@design(
    batch=True,
    truth=_compute_truths,
    check=_validate_parameters,
    outcomes=lambda n, table: enumerate_tables("counts", n, normalize_table(table)),
    counts={"counts": Crossed("row", "column")},
    estimands=[CRAMERS_V],
)
def contingency(rng: BatchGenerator, n: Size = 60, table: FrequencyTable = ((1, 1, 1), (1, 1, 1))) -> dict[str, Array]:
    """Subjects cross-classified by two variables, with only their total fixed (array counts, by row and column).

    n: the total number of subjects
    table: each cell's relative frequency in the population, as a list of rows
    """
    return {"counts": draw_table(rng, n, normalize_table(table))}


def _test_independence(counts: Array, *, likelihood_ratio: bool) -> Estimate:
    row_count, column_count = counts.shape[:2]
    statistic, min_expected, small_cell_count = compute_independence_statistic(counts, likelihood_ratio)
    cramers_v = None
    if not likelihood_ratio:
        cramers_v = np.sqrt(statistic / (counts.sum(axis=(0, 1)) * (min(row_count, column_count) - 1)))
    return Estimate(
        cramers_v,
        p=tails.chi_square(statistic, (row_count - 1) * (column_count - 1)),
        failed={EMPTY_MARGIN: min_expected == 0},
        chi_square=statistic,
        conditions_met=(5 * small_cell_count <= row_count * column_count) & (min_expected > 1),
    )


@method(batch=True, estimands=[CRAMERS_V], designs=["contingency"])
def pearson(counts: Array) -> dict[str, Estimate]:
    """Pearson's chi-square, and Cramér's V from it, which is biased upward.

    The extra conditions_met is Field's rule: every expected count is above 1, and at most a fifth are below 5 (so none
    in a 2 × 2 table).
    """
    return {"cramers_v": _test_independence(counts, likelihood_ratio=False)}


@method(batch=True, estimands=[CRAMERS_V], designs=["contingency"], for_data=False)
def likelihood_ratio(counts: Array) -> dict[str, Estimate]:
    """The likelihood-ratio chi-square, or G test."""
    return {"cramers_v": _test_independence(counts, likelihood_ratio=True)}


def _flatten_two_by_two(counts: Array, method_name: str) -> FloatArray:
    """Reshape a 2 × 2 table to (4, replicate), in row-major order. Raise `InputError` for any other table."""
    row_count, column_count = counts.shape[:2]
    if (row_count, column_count) != (2, 2):
        raise InputError(f"Method {method_name!r} requires a 2 × 2 table, not {row_count} × {column_count}.")
    return counts.reshape(4, -1).astype(float, copy=False)


@method(batch=True, estimands=[CRAMERS_V], designs=["contingency"], usual=False)
def yates(counts: Array) -> dict[str, Estimate]:
    """Pearson's chi-square with Yates's continuity correction, for a 2 × 2 table."""
    a, b, c, d = _flatten_two_by_two(counts, "yates")
    statistic = compute_pooled_z(a, c, a + b, c + d, correction=0.5) ** 2
    failed = {EMPTY_MARGIN: (a + b) * (c + d) * (a + c) * (b + d) == 0}
    return {"cramers_v": Estimate(p=tails.chi_square(statistic, 1), failed=failed, chi_square=statistic)}


@method(batch=True, estimands=[CRAMERS_V], designs=["contingency"], usual=False)
def fisher(counts: Array) -> dict[str, Estimate]:
    """Fisher's exact test, for a 2 × 2 table."""
    a, b, c, d = _flatten_two_by_two(counts, "fisher")
    return {"cramers_v": Estimate(p=compute_fisher_p(a, b, c, d, "two-sided"))}

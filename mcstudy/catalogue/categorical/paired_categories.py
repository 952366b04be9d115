"""The same subjects classified into several categories twice, and tests of marginal homogeneity."""

import numpy as np

from mcstudy.catalogue.categorical.paired_binary import compute_net_change_p_value
from mcstudy.catalogue.categorical.tables import (
    FrequencyTable,
    draw_table,
    enumerate_tables,
    normalize_table,
    round_table_effect,
)
from mcstudy.errors import require
from mcstudy.kernels.compilation.jit import Array
from mcstudy.kernels.sampling.streams import BatchGenerator
from mcstudy.model import tails
from mcstudy.model.design import Crossed, design
from mcstudy.model.estimand import Estimand
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method
from mcstudy.model.parameters import Count

EQUAL_MARGINS = Estimand("equal_margins", "unitless", null=0.0)
CATEGORY_SHIFT = Estimand("category_shift", "unitless", null=0.0)


def _validate_parameters(table: FrequencyTable) -> None:
    row_count, column_count = normalize_table(table).shape
    require(row_count == column_count, f"table must be square, not {row_count} × {column_count}.")


def _compute_truths(table: FrequencyTable) -> dict[str, float]:
    probabilities = normalize_table(table)
    margin_changes = probabilities.sum(axis=0) - probabilities.sum(axis=1)
    return {
        "equal_margins": round_table_effect(np.abs(margin_changes).sum() / 2),
        "category_shift": round_table_effect(float(margin_changes @ np.arange(len(margin_changes)))),
    }


@design(
    batch=True,
    truth=_compute_truths,
    check=_validate_parameters,
    outcomes=lambda n, table: enumerate_tables("pairs", n, normalize_table(table)),
    counts={"pairs": Crossed("first", "second", paired=True)},
    estimands=[EQUAL_MARGINS, CATEGORY_SHIFT],
)
def paired_categories(
    rng: BatchGenerator, n: Count = 60, table: FrequencyTable = ((4, 2, 1), (2, 4, 2), (1, 2, 4))
) -> dict[str, Array]:
    """Each subject's category on two occasions (array pairs: counts by first category and second).

    n: the number of subjects
    table: each pair's relative frequency in the population, as a list of rows; a row is a first category
    """
    return {"pairs": draw_table(rng, n, normalize_table(table))}


@method(batch=True, estimands=[EQUAL_MARGINS], designs=["paired_categories"])
def stuart_maxwell(pairs: Array) -> dict[str, Estimate]:
    """Stuart and Maxwell's test of marginal homogeneity, for unordered categories.

    The truth is the total variation distance between the margins: the proportion of subjects who would have to change
    category to make them equal.
    """
    category_count = len(pairs)
    replicate_count = pairs.shape[-1]
    transposed = pairs.transpose(1, 0, 2)
    margin_differences = (pairs - transposed).sum(axis=1, dtype=float)
    discordant_counts = np.add(pairs, transposed, dtype=float)
    statistic = np.zeros(replicate_count)
    singular = np.zeros(replicate_count, bool)
    # Compute d'V⁻¹d by Gaussian elimination. The rows of V sum to 0, so each pivot is a sum of non-negative
    # off-diagonal counts, and is exactly 0 where V is singular.
    for i in range(category_count - 1):
        off_diagonal = discordant_counts[i, i + 1 :]
        pivot = off_diagonal.sum(axis=0)
        singular |= pivot == 0
        statistic += margin_differences[i] ** 2 / pivot
        multipliers = off_diagonal / pivot
        margin_differences[i + 1 :] += multipliers * margin_differences[i]
        discordant_counts[i + 1 :, i + 1 :] += multipliers[:, None] * off_diagonal
    failed = {"some categories exchange no subject with the rest": singular}
    p = tails.chi_square(statistic, category_count - 1)
    return {"equal_margins": Estimate(p=p, failed=failed, chi_square=statistic)}


@method(batch=True, estimands=[CATEGORY_SHIFT], designs=["paired_categories"], ordinal=True)
def ordinal_homogeneity(pairs: Array, alternative: str) -> dict[str, Estimate]:
    """The test of marginal homogeneity for ordered categories, scored 1, 2, ..., and the mean change in score."""
    scores = np.arange(float(len(pairs)))
    changes = (scores - scores[:, None]).ravel()
    n, net_change, change_ss = np.array([changes**0, changes, changes**2]) @ pairs.reshape(len(changes), -1)
    return {
        "category_shift": Estimate(net_change / n, p=compute_net_change_p_value(net_change, change_ss, alternative))
    }

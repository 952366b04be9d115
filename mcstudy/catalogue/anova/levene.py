"""Tests of equal variances: an analysis of the absolute deviations from each group's mean or median."""

import numpy as np

from mcstudy.catalogue.anova.estimands import EQUAL_VARIANCES
from mcstudy.catalogue.shared.estimands import SD_RATIO
from mcstudy.estimators.anova import run_one_way_anova
from mcstudy.kernels.compilation.jit import (
    Array,
    BoolArray,
    FloatArray,
    allocate_aligned,
    as_readonly_float_array,
    kernel,
)
from mcstudy.kernels.ranking.sorting import sort_pooled
from mcstudy.kernels.statistics.groups import GroupMoments, split, summarise_groups
from mcstudy.model import tails
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method

_CONSTANT_DEVIATIONS = "within each group, every value is equally far from the centre"


@kernel
def _compute_absolute_deviations(y: FloatArray, central_rows: FloatArray) -> FloatArray:
    """Compute the absolute deviations of `y` from the mean of `central_rows`. Both are (observation, replicate).

    That mean is held as an offset from the first row, so that a large mean costs no precision.
    """
    n, replicate_count = y.shape
    origin = central_rows[0]
    offset = np.zeros(replicate_count)
    for i in range(1, len(central_rows)):
        row = central_rows[i]
        for r in range(replicate_count):
            offset[r] += row[r] - origin[r]
    for r in range(replicate_count):
        offset[r] /= len(central_rows)
    deviations = allocate_aligned(n * replicate_count).reshape(n, replicate_count)
    for i in range(n):
        row = y[i]
        deviation_row = deviations[i]
        for r in range(replicate_count):
            deviation_row[r] = abs(row[r] - origin[r] - offset[r])
    return deviations


def _compute_deviations_from_mean(y: Array) -> FloatArray:
    y = as_readonly_float_array(y)
    return _compute_absolute_deviations(y, y)


def _compute_deviations_from_median(y: Array) -> FloatArray:
    n = len(y)
    middle_rows = sort_pooled(y)[(n - 1) // 2 : n // 2 + 1]
    return _compute_absolute_deviations(as_readonly_float_array(y), as_readonly_float_array(middle_rows))


def _find_failures(groups: GroupMoments) -> dict[str, BoolArray]:
    """Find replicates whose deviations are constant within groups up to rounding error, as in groups of two."""
    return {_CONSTANT_DEVIATIONS: (groups.variances <= 1e-26 * np.square(groups.means)).all(axis=0)}


def _test_equal_variances(deviations: list[FloatArray], alternative: str) -> dict[str, Estimate]:
    groups = summarise_groups(deviations)
    test = run_one_way_anova(groups, alternative)
    return {"equal_variances": Estimate(p=test.p, failed=_find_failures(groups))}


@method(batch=True, estimands=[EQUAL_VARIANCES], designs=["k_groups"], order=40, usual=False)
def levene(y: Array, group: Array, alternative: str) -> dict[str, Estimate]:
    """Levene's (1960) F test of the absolute deviations from the group means.

    The truth is the coefficient of variation of the groups' SDs.
    """
    return _test_equal_variances([_compute_deviations_from_mean(values) for values in split(y, group)], alternative)


@method(batch=True, estimands=[EQUAL_VARIANCES], designs=["k_groups"], order=40, usual=False)
def brown_forsythe(y: Array, group: Array, alternative: str) -> dict[str, Estimate]:
    """Levene's test about the group medians (Brown and Forsythe 1974), which is more robust to skew."""
    return _test_equal_variances([_compute_deviations_from_median(values) for values in split(y, group)], alternative)


def _test_sd_ratio(
    deviations1: FloatArray, deviations2: FloatArray, null_ratio: float, alternative: str
) -> dict[str, Estimate]:
    """Run Levene's test of two groups as a t test, which has a direction. This overwrites `deviations2`.

    Deviations are proportional to the SD, so dividing the second group's by `null_ratio` tests that ratio.
    """
    groups = summarise_groups([deviations1, np.divide(deviations2, null_ratio, out=deviations2)])
    se = np.sqrt(groups.compute_within_ss() * ((1 / groups.sizes).sum() / groups.within_df))
    p = tails.t((groups.means[1] - groups.means[0]) / se, groups.within_df, alternative)
    return {"sd_ratio": Estimate(p=p, failed=_find_failures(groups))}


@method(batch=True, name="levene", estimands=[SD_RATIO], designs=["two_groups"], order=40, usual=False)
def levene_of_two(y1: Array, y2: Array, null_value: float, alternative: str) -> dict[str, Estimate]:
    """Levene's (1960) test of the absolute deviations from the group means."""
    return _test_sd_ratio(_compute_deviations_from_mean(y1), _compute_deviations_from_mean(y2), null_value, alternative)


@method(batch=True, name="brown_forsythe", estimands=[SD_RATIO], designs=["two_groups"], order=40, usual=False)
def brown_forsythe_of_two(y1: Array, y2: Array, null_value: float, alternative: str) -> dict[str, Estimate]:
    """Levene's test about the group medians (Brown and Forsythe 1974), which is more robust to skew."""
    return _test_sd_ratio(
        _compute_deviations_from_median(y1), _compute_deviations_from_median(y2), null_value, alternative
    )

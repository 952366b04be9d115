"""One-way analysis of variance, with pooled or separate variances."""

import numpy as np

from mcstudy.catalogue.anova.estimands import EQUAL_MEANS, ETA_SQUARED
from mcstudy.estimators.anova import estimate_eta_squared, require_upper_tail, run_one_way_anova
from mcstudy.kernels.compilation.jit import Array, FloatArray, allocate_aligned, kernel
from mcstudy.kernels.statistics.groups import split, summarise_groups
from mcstudy.model import tails
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method


@method(batch=True, deferred=True, estimands=[EQUAL_MEANS], designs=["k_groups"], for_data=False)
def anova(y: Array, group: Array, alternative: str) -> dict[str, Estimate]:
    """The one-way F test, which pools the variances."""
    return {"equal_means": run_one_way_anova(summarise_groups(split(y, group)), alternative)}


@method(batch=True, deferred=True, estimands=[ETA_SQUARED], designs=["k_groups"], usual=False)
def eta_squared(y: Array, group: Array) -> dict[str, Estimate]:
    """The between-groups proportion of the total sum of squares."""
    groups = summarise_groups(split(y, group))
    return {"eta_squared": estimate_eta_squared(groups.compute_between_ss(), groups.compute_within_ss())}


@kernel
def _compute_welch_f(sizes: Array, means: FloatArray, variances: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Compute Welch's F and its denominator df. `means` and `variances` are shaped (group, replicate)."""
    k, replicate_count = means.shape
    weights = np.empty((k, replicate_count))
    total_weight = np.zeros(replicate_count)
    weighted_sum = np.zeros(replicate_count)  # of the means' differences from the first mean
    for j in range(k):
        for r in range(replicate_count):
            weights[j, r] = sizes[j] / variances[j, r]
            total_weight[r] += weights[j, r]
            weighted_sum[r] += weights[j, r] * (means[j, r] - means[0, r])
    f = allocate_aligned(replicate_count)
    df = allocate_aligned(replicate_count)
    inverse_total = total_weight  # reuses the buffer
    for r in range(replicate_count):
        inverse_total[r] = 1.0 / inverse_total[r]
        f[r] = df[r] = 0.0
    for j in range(k):
        inverse_df = 1.0 / (sizes[j] - 1.0)
        for r in range(replicate_count):
            deviation = means[j, r] - means[0, r] - weighted_sum[r] * inverse_total[r]
            other_weight = 1.0 - weights[j, r] * inverse_total[r]
            f[r] += weights[j, r] * deviation * deviation
            df[r] += other_weight * other_weight * inverse_df
    for r in range(replicate_count):
        f[r] /= (k - 1.0) + 2.0 * (k - 2.0) / (k + 1.0) * df[r]
        df[r] = (k * k - 1.0) / (3.0 * df[r])
    return f, df


@method(batch=True, deferred=True, estimands=[EQUAL_MEANS], designs=["k_groups"])
def welch_anova(y: Array, group: Array, alternative: str) -> dict[str, Estimate]:
    """Welch's (1951) F test, which allows unequal variances."""
    require_upper_tail(alternative)
    groups = summarise_groups(split(y, group))
    f, denominator_df = _compute_welch_f(groups.sizes, groups.means, groups.variances)
    failed = {"a group has no variance": groups.variances.min(axis=0) == 0}
    return {"equal_means": Estimate(p=tails.f(f, len(groups.sizes) - 1, denominator_df), failed=failed)}

"""Splitting of observations by a group code, and summary statistics by group."""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from mcstudy.kernels.compilation.jit import (
    Array,
    FloatArray,
    IntArray,
    allocate_aligned,
    as_readonly_float_array,
    kernel,
)
from mcstudy.kernels.regression.least_squares import cross_products
from mcstudy.kernels.statistics.moments import mean_variance
from mcstudy.kernels.statistics.sharing import share_within_block


def get_group_codes(group: Array) -> Array:
    """Return the (observation,) codes of (observation, replicate) `group`, which all replicates must share."""
    codes = group[:, 0]
    if (codes != codes).any():
        raise ValueError("a group code is missing: group must not contain NaN")
    if group.strides[-1] and (group != group[:, :1]).any():
        # The evaluator responds by bisecting the block, until the replicates in each call share their codes.
        raise ValueError("the group codes differ among replicates; they must be equal in every column of group")
    return codes


def _find_group_rows(group: Array) -> list[slice | IntArray]:
    """Return each group's rows in ascending order of code: slices if the codes are sorted, and otherwise indices."""
    codes = get_group_codes(group)
    boundaries = [0, *(np.flatnonzero(codes[1:] != codes[:-1]) + 1).tolist(), len(codes)]
    run_codes = codes[boundaries[:-1]]
    if (run_codes[1:] > run_codes[:-1]).all():
        return [slice(start, stop) for start, stop in itertools.pairwise(boundaries)]
    return [np.flatnonzero(codes == code) for code in np.unique(codes)]


@share_within_block
def split(y: Array, group: Array) -> list[Array]:
    """Split (observation, ..., replicate) `y` into one array per code of `group`, in ascending order of code.

    `group` has shape (observation, replicate) and two or more distinct codes. If it is sorted, `y` is not copied.
    """
    if len(y) != len(group):
        raise ValueError(f"group must have one code per observation, got {len(group)} group codes for {len(y)}")
    samples = [y[rows] for rows in _find_group_rows(group)]
    if len(samples) < 2:
        raise ValueError("there is only one group; group must have at least 2 distinct codes")
    return samples


class GroupMoments(NamedTuple):
    """The size, mean and variance of each group.

    Attributes:
        sizes: The number of observations, (group,).
        means: The means, (group, replicate).
        variances: The n - 1 variances, (group, replicate). A group of size 1 has variance 0.
    """

    sizes: FloatArray
    means: FloatArray
    variances: FloatArray

    @property
    def within_df(self) -> float:
        """The within-group degrees of freedom."""
        return float((self.sizes - 1).sum())

    def compute_within_ss(self) -> FloatArray:
        """Compute each replicate's within-group sum of squares."""
        return _compute_weighted_sum(self.sizes - 1.0, self.variances)

    def compute_between_ss(self) -> FloatArray:
        """Compute each replicate's between-group sum of squares."""
        return _compute_between_products(self.sizes, self.means[:, None])[0, 0]


@share_within_block
def summarise_groups(samples: list[Array]) -> GroupMoments:
    """Compute the moments of `samples`, which has one (observation, replicate) array per group."""
    if samples[0].ndim != 2:
        raise ValueError(f"the outcome must have shape (observation, replicate), got {samples[0].shape}")
    means, variances = np.empty((2, len(samples), samples[0].shape[1]))
    for j, sample in enumerate(samples):
        means[j], variances[j] = mean_variance(sample) if len(sample) > 1 else (sample[0], 0.0)
    return GroupMoments(
        sizes=as_readonly_float_array([len(sample) for sample in samples]),
        means=as_readonly_float_array(means),
        variances=as_readonly_float_array(variances),
    )


class GroupProducts(NamedTuple):
    """The means and centred sums of squares and cross-products (SSCP) of p variables, by group.

    Attributes:
        sizes: The number of observations, (group,).
        means: The means, (group, p, replicate).
        products: For each group, its SSCP matrix, (p, p, replicate).
        within: The pooled within-group SSCP matrix, (p, p, replicate).
        between: The between-group SSCP matrix, (p, p, replicate).
    """

    sizes: FloatArray
    means: FloatArray
    products: list[FloatArray]
    within: FloatArray
    between: FloatArray

    @property
    def within_df(self) -> float:
        """The within-group degrees of freedom."""
        return float(self.sizes.sum()) - len(self.sizes)


@share_within_block
def compute_group_products(variables: list[Array], group: Array) -> GroupProducts:
    """Compute the cross-products of (observation, ..., replicate) `variables` for each code of `group`."""
    variables_by_group = zip(*(split(variable, group) for variable in variables), strict=True)
    means_and_products = [cross_products(*group_variables) for group_variables in variables_by_group]
    sizes = as_readonly_float_array([len(codes) for codes in split(group[:, :1], group)])
    means = as_readonly_float_array([group_means for group_means, _ in means_and_products])
    products = [group_products for _, group_products in means_and_products]
    return GroupProducts(
        sizes=sizes,
        means=means,
        products=products,
        within=functools.reduce(np.add, products),
        between=_compute_between_products(sizes, means),
    )


@kernel
def _compute_weighted_sum(weights: FloatArray, values: FloatArray) -> FloatArray:
    total = allocate_aligned(values.shape[1])
    for r in range(len(total)):
        total[r] = 0.0
    for j in range(len(weights)):
        weight = weights[j]
        row = values[j]
        for r in range(len(total)):
            total[r] += weight * row[r]
    return total


@kernel
def _compute_between_products(sizes: FloatArray, means: FloatArray) -> FloatArray:
    """Compute the (p, p, replicate) cross-products of (group, p, replicate) `means` about the grand means."""
    group_count, p, replicate_count = means.shape
    grand_means = means[0].copy()
    deviations = np.empty((p, replicate_count))
    products = np.zeros((p, p, replicate_count))
    merged_size = sizes[0]
    for j in range(1, group_count):  # merging one group at a time gives exactly 0 for equal means
        fraction = sizes[j] / (merged_size + sizes[j])
        weight = merged_size * fraction
        for a in range(p):
            mean, grand_mean, deviation = means[j, a], grand_means[a], deviations[a]
            for r in range(replicate_count):
                deviation[r] = mean[r] - grand_mean[r]
                grand_mean[r] += fraction * deviation[r]
        for a in range(p):
            for b in range(p):
                total = products[a, b]
                left, right = deviations[a], deviations[b]
                for r in range(replicate_count):
                    total[r] += weight * (left[r] * right[r])
        merged_size += sizes[j]
    return products

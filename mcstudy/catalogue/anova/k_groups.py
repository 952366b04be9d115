"""Several independent groups: the design and its true values."""

import functools
import itertools
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np

from mcstudy.catalogue.anova import estimands
from mcstudy.catalogue.anova.effect_sizes import (
    compute_cohens_f,
    compute_pooled_variance,
    compute_weighted_mean,
    compute_weighted_sd,
    convert_to_eta_squared,
    remove_rounding_error,
    standardize_effect_sd,
)
from mcstudy.catalogue.shared import rank_truths
from mcstudy.catalogue.shared.list_parameters import (
    Correlations,
    Locations,
    Sizes,
    Spreads,
    broadcast_to_tuple,
    build_group_codes,
    infer_list_length,
    require_length,
)
from mcstudy.catalogue.shared.rank_estimands import EQUAL_DISTRIBUTIONS, EQUAL_MEDIANS, ORDERED_SUPERIORITY
from mcstudy.catalogue.shared.schemas import GROUP_VARIABLE
from mcstudy.errors import require
from mcstudy.kernels.compilation.jit import Array
from mcstudy.kernels.regression.least_squares import add_combination
from mcstudy.kernels.sampling.streams import BatchGenerator, check_size
from mcstudy.model.design import design
from mcstudy.model.distributions import NORMAL, Distribution, parse_distribution
from mcstudy.model.parameters import MomentParameters, ParameterSpec
from mcstudy.model.population import LinearCombination, Population
from mcstudy.model.precision import require_resolvable_sd
from mcstudy.model.schema import Schema, Variable
from mcstudy.model.subjects import draw_group, select_generator, stack_groups

MAX_GROUPS = 1000
MAX_PAIRWISE_GROUPS = 50  # each of their 1,225 pairs is a row of the summary

CovariateMeans = Annotated[float | tuple[float, ...], ParameterSpec(allow_list=True)]
GroupDistributions = Annotated[
    Distribution | tuple[Distribution, ...],
    ParameterSpec(
        parse=parse_distribution, allow_list=True, moment_parameters=MomentParameters(mean=("means",), sd=("sd",))
    ),
]


class _Group(NamedTuple):
    """The parameters of one group. With priors, all but `size` may be arrays shaped (replicate,)."""

    size: int
    mean: Any
    sd: Any
    covariate_r: Any  # None if there is no covariate
    covariate_mean: Any
    distribution: Distribution


def _expand_groups(
    n: Sizes,
    means: Locations,
    sd: Spreads,
    groups: int | None,
    covariate_r: Correlations,
    covariate_means: CovariateMeans,
    distribution: GroupDistributions,
) -> list[_Group]:
    values = (n, means, sd, covariate_r, covariate_means, distribution)
    group_count = infer_list_length(groups, *values)
    return list(map(_Group, *(broadcast_to_tuple(value, group_count) for value in values), strict=True))


def _validate_parameters(
    n: Sizes,
    means: Locations,
    sd: Spreads,
    groups: int | None,
    covariate_r: Correlations,
    covariate_means: CovariateMeans,
    distribution: GroupDistributions,
) -> None:
    parameters: dict[str, Any] = {
        "means": means,
        "n": n,
        "sd": sd,
        "covariate_r": covariate_r,
        "covariate_means": covariate_means,
    }
    parameters["distribution"] = distribution
    group_count = infer_list_length(groups, *parameters.values())
    require(
        2 <= group_count <= MAX_GROUPS,
        f"A list parameter must have a value for each of 2 to {MAX_GROUPS:,} groups, not {group_count:,}.",
    )
    for name, value in parameters.items():
        require_length(name, value, group_count, "group")
    require(covariate_r is not None or not np.any(covariate_means), "covariate_means requires covariate_r.")
    require_resolvable_sd("the covariate's SD of 1", 1.0, "covariate_means", covariate_means, n)
    check_size(sum(broadcast_to_tuple(n, group_count)))


def _compute_ancova_truths(
    outcomes: list[LinearCombination], z: LinearCombination, sizes: Sequence[int], x_means: Sequence[Any]
) -> dict[str, Any]:
    """Return the true values of an ANCOVA with a pooled slope. `z` is the covariate, centred within groups."""

    @functools.cache
    def compute_slopes() -> list[Any]:
        return [y.covariance(z) for y in outcomes]

    @functools.cache
    def compute_adjusted_means() -> list[Any]:
        pooled_slope = compute_weighted_mean(compute_slopes(), sizes)
        return [y.mean - pooled_slope * x_mean for y, x_mean in zip(outcomes, x_means, strict=True)]

    def divide_by_residual_sd(effect_sd: Any) -> Any:
        pooled_variance = compute_pooled_variance(outcomes, sizes)
        pooled_slope = compute_weighted_mean(compute_slopes(), sizes)
        return standardize_effect_sd(effect_sd, pooled_variance - pooled_slope**2)

    def compute_adjusted_cohens_f() -> Any:
        # Where the covariate means differ, the covariate explains part of the adjusted differences.
        adjusted_means = compute_adjusted_means()
        x_centre = compute_weighted_mean(x_means, sizes)
        products = [(x - x_centre) * (y - adjusted_means[0]) for x, y in zip(x_means, adjusted_means, strict=True)]
        x_variance = 1 + compute_weighted_sd(x_means, sizes) ** 2
        explained_variance = compute_weighted_mean(products, sizes) ** 2 / x_variance
        effect_variance = compute_weighted_sd(adjusted_means, sizes) ** 2 - explained_variance
        effect_sd = remove_rounding_error(np.sqrt(np.maximum(effect_variance, 0)), [y.mean for y in outcomes])
        return divide_by_residual_sd(effect_sd)

    def compute_adjusted_difference(index: int) -> Any:
        adjusted_means = compute_adjusted_means()
        return remove_rounding_error(
            adjusted_means[index] - adjusted_means[0], [outcomes[0].mean, outcomes[index].mean]
        )

    truths: dict[str, Any] = {
        "equal_adjusted_means": compute_adjusted_cohens_f,
        "partial_eta_squared": lambda: convert_to_eta_squared(compute_adjusted_cohens_f()),
        "equal_slopes": lambda: divide_by_residual_sd(compute_weighted_sd(compute_slopes(), sizes)),
    }
    for index in range(1, len(outcomes)):
        truths[f"adjusted_1_{index + 1}"] = lambda index=index: compute_adjusted_difference(index)
    return truths


def _compute_pairwise_truths(population: Population, outcomes: list[LinearCombination]) -> dict[str, Any]:
    # familywise is 0, or NaN if a mean does not exist.
    truths: dict[str, Any] = {"familywise": lambda: 0.0 * np.max([np.max(np.abs(y.mean)) for y in outcomes])}
    if len(outcomes) <= MAX_PAIRWISE_GROUPS:
        for (i, first), (j, second) in itertools.combinations(enumerate(outcomes, 1), 2):
            truths[f"difference_{i}_{j}"] = lambda first=first, second=second: second.mean - first.mean
            population.references[f"difference_{i}_{j}"] = first
    return truths


def _compute_truths(
    population: Population,
    n: Sizes,
    means: Locations,
    sd: Spreads,
    groups: int | None,
    covariate_r: Correlations,
    covariate_means: CovariateMeans,
    distribution: GroupDistributions,
) -> dict[str, Any]:
    group_list = _expand_groups(n, means, sd, groups, covariate_r, covariate_means, distribution)
    sizes = [group.size for group in group_list]

    def build_outcome(group: _Group, z: LinearCombination, error: LinearCombination) -> LinearCombination:
        r = group.covariate_r
        standardized = error if r is None else r * z + np.sqrt(1 - r * r) * error
        return population.outcome(group.mean + group.sd * standardized)

    # Where only marginal distributions matter the groups share terms, so that identical groups simulate identically.
    z = population.term()
    get_error = functools.cache(population.term)
    outcomes = [build_outcome(group, z, get_error(group.distribution)) for group in group_list]

    def compute_sd_variation() -> Any:
        sds = [y.sd for y in outcomes]
        return compute_weighted_sd(sds, sizes) / compute_weighted_mean(sds, sizes)

    def compute_ordered_superiority() -> Any:
        independent = [
            build_outcome(group, population.term(), population.term(group.distribution)) for group in group_list
        ]
        return rank_truths.compute_ordered_superiority(population, independent, sizes)

    truths: dict[str, Any] = {
        "equal_means": lambda: compute_cohens_f(outcomes, sizes),
        "eta_squared": lambda: convert_to_eta_squared(compute_cohens_f(outcomes, sizes)),
        "equal_variances": compute_sd_variation,
        "equal_distributions": lambda: rank_truths.compute_kolmogorov_distance(population, outcomes),
        "equal_medians": lambda: rank_truths.compute_distance_at_median(population, outcomes, sizes),
        "ordered_superiority": compute_ordered_superiority,
    }
    if covariate_r is not None:
        truths |= _compute_ancova_truths(outcomes, z, sizes, [group.covariate_mean for group in group_list])
    return truths | _compute_pairwise_truths(population, outcomes)


@design(
    batch=True,
    deferred=True,
    truth=_compute_truths,
    outcome="y",
    check=_validate_parameters,
    schema=Schema(Variable("y"), GROUP_VARIABLE, Variable("x")),
    estimands=[
        estimands.EQUAL_MEANS,
        estimands.ETA_SQUARED,
        estimands.EQUAL_VARIANCES,
        EQUAL_DISTRIBUTIONS,
        EQUAL_MEDIANS,
        ORDERED_SUPERIORITY,
        estimands.EQUAL_ADJUSTED_MEANS,
        estimands.PARTIAL_ETA_SQUARED,
        estimands.EQUAL_SLOPES,
        estimands.ADJUSTED_DIFFERENCES,
        estimands.FAMILYWISE,
        estimands.PAIRWISE_DIFFERENCES,
    ],
)
def k_groups(
    rng: BatchGenerator,
    n: Sizes = 20,
    means: Locations = 400.0,
    sd: Spreads = 50.0,
    groups: Annotated[int | None, ParameterSpec(is_integer=True, at_least=2, at_most=MAX_GROUPS)] = None,
    covariate_r: Correlations = None,
    covariate_means: CovariateMeans = 0.0,
    distribution: GroupDistributions = NORMAL,
) -> dict[str, Array]:
    """Several independent groups (arrays y and group, and x if there is a covariate).

    The truth of equal_means is Cohen's f.

    n: the size of every group, or a list of the groups' sizes
    means: a list of the groups' means, or one for all
    sd: the SD within every group, or a list
    groups: the number of groups; by default the length of a list parameter, or 3
    covariate_r: adds a covariate with this correlation with the outcome within every group, or a list
    covariate_means: the covariate's mean in every group, or a list; its SD is 1
    distribution: the distribution within every group, or a list
    """
    group_list = _expand_groups(n, means, sd, groups, covariate_r, covariate_means, distribution)
    outcomes = []
    covariates = []
    for group in group_list:
        r = group.covariate_r
        if r is None:
            outcomes.append(draw_group(rng, group.distribution, group.mean, group.sd, group.size))
            continue
        group_rng = select_generator(rng, group.size, 2, group.distribution)
        x = group_rng.normal(group.covariate_mean, 1.0, group.size)
        y = group.distribution.draw(group_rng, group.mean, group.sd * np.sqrt(1 - r * r), group.size)
        outcomes.append(add_combination(y, [x], group.sd * r, group.covariate_mean))
        covariates.append(x)
    arrays = {"y": stack_groups(rng, outcomes), "group": build_group_codes([group.size for group in group_list])}
    if covariates:
        arrays["x"] = stack_groups(rng, covariates)
    return arrays

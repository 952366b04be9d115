"""Several groups with several correlated outcomes: multivariate analysis of variance."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import numpy as np

from mcstudy.catalogue.anova.effect_sizes import compute_cohens_f
from mcstudy.catalogue.anova.estimands import EQUAL_MEANS
from mcstudy.catalogue.shared import correlated_terms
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
from mcstudy.catalogue.shared.schemas import GROUP_VARIABLE
from mcstudy.errors import require
from mcstudy.estimators.anova import ZERO_ERROR_VARIANCE, require_upper_tail
from mcstudy.kernels.compilation.jit import Array, BoolArray, FloatArray
from mcstudy.kernels.regression.eigenvalues import compute_generalized_eigenvalues
from mcstudy.kernels.regression.least_squares import sweep
from mcstudy.kernels.sampling.streams import BatchGenerator, check_size
from mcstudy.kernels.special.elementary import exp, log
from mcstudy.kernels.statistics.groups import compute_group_products
from mcstudy.kernels.statistics.sharing import share_within_block
from mcstudy.model import tails
from mcstudy.model.design import design
from mcstudy.model.distributions import NORMAL, Distribution
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method
from mcstudy.model.parameters import OutcomeDistribution, ParameterSpec
from mcstudy.model.population import Population
from mcstudy.model.schema import Schema, Variable
from mcstudy.model.subjects import select_generator, stack_groups

_MAX_GROUPS = 100
_MAX_OUTCOMES = 100


class _Group(NamedTuple):
    """The parameters of one group. `means` and `sds` have a value for each outcome."""

    size: int
    means: tuple[Any, ...]
    sds: tuple[Any, ...]
    mixing: correlated_terms.MixingWeights


def _count_groups_and_outcomes(
    n: Sizes, means: Locations, sd: Spreads, correlation: Correlations, groups: int | None, outcomes: int | None
) -> tuple[int, int]:
    group_count = infer_list_length(groups, means, n, sd, correlation)
    group_entries = (*broadcast_to_tuple(means, group_count), *broadcast_to_tuple(sd, group_count))
    return group_count, infer_list_length(outcomes, *group_entries, default=2)


def _validate_parameters(
    n: Sizes, means: Locations, sd: Spreads, correlation: Correlations, groups: int | None, outcomes: int | None
) -> None:
    group_count, outcome_count = _count_groups_and_outcomes(n, means, sd, correlation, groups, outcomes)
    require(
        2 <= group_count <= _MAX_GROUPS,
        f"A list parameter must have an entry for each of 2 to {_MAX_GROUPS} groups, not {group_count:,}.",
    )
    require(
        outcome_count <= _MAX_OUTCOMES,
        f"A group's list in means or sd must have at most {_MAX_OUTCOMES} outcomes, not {outcome_count:,}.",
    )
    require_length("n", n, group_count, "group")
    require_length("correlation", correlation, group_count, "group")
    for name, value in {"means": means, "sd": sd}.items():
        entries = broadcast_to_tuple(value, group_count)
        require(
            len(entries) == group_count,
            f"{name} must be one number, or have an entry for each of {group_count} groups, not {len(entries)}.",
        )
        for entry in entries:
            require_length(f"A group's entry in {name}", entry, outcome_count, "outcome")
    min_correlation = min(broadcast_to_tuple(correlation, group_count))
    correlated_terms.validate_exchangeable_correlation(outcome_count, min_correlation, "outcomes")
    check_size(outcome_count * sum(broadcast_to_tuple(n, group_count)))


def _expand_groups(
    n: Sizes, means: Locations, sd: Spreads, correlation: Correlations, groups: int | None, outcomes: int | None
) -> list[_Group]:
    group_count, outcome_count = _count_groups_and_outcomes(n, means, sd, correlation, groups, outcomes)
    by_group = zip(*(broadcast_to_tuple(value, group_count) for value in (n, means, sd, correlation)), strict=True)
    return [
        _Group(
            size=size,
            means=broadcast_to_tuple(group_means, outcome_count),
            sds=broadcast_to_tuple(group_sds, outcome_count),
            mixing=correlated_terms.build_exchangeable_weights(outcome_count, r),
        )
        for size, group_means, group_sds, r in by_group
    ]


def _compute_truths(
    population: Population,
    n: Sizes,
    means: Locations,
    sd: Spreads,
    correlation: Correlations,
    groups: int | None,
    outcomes: int | None,
    distribution: Distribution,
) -> dict[str, Any]:
    group_list = _expand_groups(n, means, sd, correlation, groups, outcomes)
    sizes = [group.size for group in group_list]
    outcomes_by_group = []
    for group in group_list:
        # The outcomes are exchangeable, so one marginal term serves for all.
        term = correlated_terms.build_marginal_terms(population, distribution, group.mixing)[0]
        moments = zip(group.means, group.sds, strict=True)
        outcomes_by_group.append([population.outcome(mean + outcome_sd * term) for mean, outcome_sd in moments])

    def compute_root_mean_square_f() -> Any:
        f_values = [compute_cohens_f(by_group, sizes) for by_group in zip(*outcomes_by_group, strict=True)]
        return np.sqrt(sum(f**2 for f in f_values) / len(f_values))

    return {"equal_means": compute_root_mean_square_f}


@design(
    batch=True,
    deferred=True,
    truth=_compute_truths,
    outcome="y",
    check=_validate_parameters,
    schema=Schema(Variable("y"), GROUP_VARIABLE),
    estimands=[EQUAL_MEANS],
)
def multivariate(
    rng: BatchGenerator,
    n: Sizes = 20,
    means: Locations = 400.0,
    sd: Spreads = 50.0,
    correlation: Correlations = 0.5,
    groups: Annotated[int | None, ParameterSpec(is_integer=True, at_least=2, at_most=_MAX_GROUPS)] = None,
    outcomes: Annotated[int | None, ParameterSpec(is_integer=True, at_least=1, at_most=_MAX_OUTCOMES)] = None,
    distribution: OutcomeDistribution = NORMAL,
) -> dict[str, Array]:
    """Several independent groups with several outcomes (arrays y, subject by outcome, and group).

    The truth of equal_means is the root mean square of the outcomes' Cohen's f.

    n: the size of every group, or a list of the groups' sizes
    means: one for all, or a list by group; a group's entry may list its outcomes, as in [[0, 0], [0, 1]]
    sd: the SD within groups, in the same form as means
    correlation: between any two outcomes within every group, or a list by group
    groups: the number of groups; by default the length of a list parameter, or 3
    outcomes: the number of outcomes; by default the length of a group's list, or 2
    """
    group_list = _expand_groups(n, means, sd, correlation, groups, outcomes)
    samples = [
        correlated_terms.draw_correlated(
            select_generator(rng, group.size, len(group.means), distribution),
            distribution,
            group.size,
            group.means,
            group.sds,
            group.mixing,
        )
        for group in group_list
    ]
    return {"y": stack_groups(rng, samples), "group": build_group_codes([group.size for group in group_list])}


class _FApproximation(NamedTuple):
    """A MANOVA statistic, and its approximation F = ratio × denominator_df / numerator_df."""

    statistic: FloatArray
    ratio: FloatArray
    numerator_df: float
    denominator_df: float


# Takes the eigenvalues of inv(E) H as (outcome, replicate), the outcome count p, the contrast count q and the error df.
type _Approximator = Callable[[FloatArray, int, int, float], _FApproximation]


def _approximate_pillai(eigenvalues: FloatArray, p: int, q: int, error_df: float) -> _FApproximation:
    trace = (eigenvalues / (1 + eigenvalues)).sum(axis=0)
    s = min(p, q)
    return _FApproximation(
        statistic=trace,
        ratio=trace / np.maximum(s - trace, 0),
        numerator_df=p * q,
        denominator_df=s * (error_df - p + s),
    )


def _approximate_wilks(eigenvalues: FloatArray, p: int, q: int, error_df: float) -> _FApproximation:
    g = np.sqrt((p * p * q * q - 4) / (p * p + q * q - 5)) if p * q > 2 else 1.0
    inverse_lambda = (1 + eigenvalues).prod(axis=0)
    return _FApproximation(
        statistic=1 / inverse_lambda,
        ratio=exp(log(inverse_lambda), 1 / g, shift=-1),
        numerator_df=p * q,
        denominator_df=g * (error_df - (p - q + 1) / 2) - (p * q - 2) / 2,
    )


def _approximate_hotelling_lawley(eigenvalues: FloatArray, p: int, q: int, error_df: float) -> _FApproximation:
    trace = eigenvalues.sum(axis=0)
    s = min(p, q)
    return _FApproximation(
        statistic=trace, ratio=trace / s, numerator_df=p * q, denominator_df=s * (error_df - p - 1) + 2
    )


def _approximate_largest_root(eigenvalues: FloatArray, p: int, q: int, error_df: float) -> _FApproximation:
    largest = eigenvalues.max(axis=0)
    return _FApproximation(
        statistic=largest, ratio=largest, numerator_df=max(p, q), denominator_df=error_df - max(p, q) + q
    )


@share_within_block
def _compute_eigenvalues(between: FloatArray, within: FloatArray) -> tuple[FloatArray, BoolArray]:
    """Return the eigenvalues of inv(`within`) × `between`, and whether `within` is singular."""
    return compute_generalized_eigenvalues(between, within), sweep(within).singular


def _run_manova(y: Array, group: Array, alternative: str, approximate: _Approximator) -> dict[str, Estimate]:
    """Test equal mean vectors of `y`, shaped (subject, outcome, replicate). The statistic is returned as an extra."""
    require_upper_tail(alternative)
    groups = compute_group_products([y], group)
    outcome_count = len(groups.within)
    eigenvalues, is_singular = _compute_eigenvalues(groups.between, groups.within)
    result = approximate(eigenvalues, outcome_count, len(groups.sizes) - 1, groups.within_df)
    has_too_few_df = groups.within_df < outcome_count or result.denominator_df <= 0
    failed = {
        "there are too few subjects for this many outcomes": has_too_few_df,
        "an outcome is constant within groups, or the others determine it": is_singular,
    }
    f = result.ratio * (result.denominator_df / result.numerator_df)
    p = tails.f(f, result.numerator_df, result.denominator_df)
    return {"equal_means": Estimate(p=p, failed=failed, statistic=result.statistic)}


@method(batch=True, deferred=True, estimands=[EQUAL_MEANS], designs=["multivariate"])
def pillai(y: Array, group: Array, alternative: str) -> dict[str, Estimate]:
    """Pillai's trace, with its approximate F."""
    return _run_manova(y, group, alternative, _approximate_pillai)


@method(batch=True, deferred=True, estimands=[EQUAL_MEANS], designs=["multivariate"])
def wilks(y: Array, group: Array, alternative: str) -> dict[str, Estimate]:
    """Wilks's lambda, with Rao's F, which is exact for up to two outcomes or three groups."""
    return _run_manova(y, group, alternative, _approximate_wilks)


@method(batch=True, deferred=True, estimands=[EQUAL_MEANS], designs=["multivariate"])
def hotelling_lawley(y: Array, group: Array, alternative: str) -> dict[str, Estimate]:
    """The Hotelling-Lawley trace, with Pillai and Samson's approximate F."""
    return _run_manova(y, group, alternative, _approximate_hotelling_lawley)


@method(batch=True, deferred=True, estimands=[EQUAL_MEANS], designs=["multivariate"], for_data=False)
def largest_root(y: Array, group: Array, alternative: str) -> dict[str, Estimate]:
    """Roy's largest root. Its F is an upper bound, so it is liberal with more than two groups."""
    return _run_manova(y, group, alternative, _approximate_largest_root)


@method(batch=True, deferred=True, estimands=[EQUAL_MEANS], designs=["multivariate"], usual=False)
def separate_anovas(y: Array, group: Array, alternative: str) -> dict[str, Estimate]:
    """One unadjusted F test for each outcome, which rejects if any of them does."""
    require_upper_tail(alternative)
    groups = compute_group_products([y], group)
    effect_ss, error_ss = np.diagonal(groups.between).T, np.diagonal(groups.within).T
    effect_df = len(groups.sizes) - 1
    largest_f = (effect_ss / error_ss).max(axis=0) * (groups.within_df / effect_df)
    p = tails.f(largest_f, effect_df, groups.within_df)
    return {"equal_means": Estimate(p=p, failed={ZERO_ERROR_VARIANCE: error_ss.min(axis=0) == 0})}

"""The same subjects in several trials: the design and its F test."""

import functools
import itertools
from typing import Annotated, Any, Literal

import numpy as np

from mcstudy.catalogue.anova import effect_sizes
from mcstudy.catalogue.anova.estimands import EQUAL_MEANS, PARTIAL_ETA_SQUARED, SPHERICITY
from mcstudy.catalogue.shared import correlated_terms, rank_truths
from mcstudy.catalogue.shared.list_parameters import (
    MAX_TRIALS,
    Locations,
    Spreads,
    broadcast_to_tuple,
    infer_list_length,
    require_length,
)
from mcstudy.catalogue.shared.rank_estimands import CONCORDANCE
from mcstudy.catalogue.shared.schemas import ONE_SAMPLE
from mcstudy.errors import require
from mcstudy.estimators.anova import estimate_eta_squared, run_f_test
from mcstudy.estimators.differences import remove_subject_levels
from mcstudy.kernels.compilation.jit import Array, FloatArray, allocate_aligned, as_readonly_float_array, kernel
from mcstudy.kernels.sampling.streams import BatchGenerator, check_size
from mcstudy.kernels.statistics.deferred import map_rows
from mcstudy.kernels.statistics.moments import mean_variance
from mcstudy.kernels.statistics.sharing import share_within_block
from mcstudy.model.design import design
from mcstudy.model.distributions import NORMAL, Distribution
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method
from mcstudy.model.parameters import Correlation, OutcomeDistribution, ParameterSpec, Size
from mcstudy.model.population import LinearCombination, Population
from mcstudy.model.subjects import select_generator

_MIXING_BUILDERS = {
    "exchangeable": correlated_terms.build_exchangeable_weights,
    "autoregressive": correlated_terms.build_autoregressive_weights,
}


def _validate_parameters(
    n: int, means: Locations, sd: Spreads, trials: int | None, correlation: float, structure: str
) -> None:
    trial_count = infer_list_length(trials, means, sd)
    require(
        2 <= trial_count <= MAX_TRIALS,
        f"A list parameter must have a value for each of 2 to {MAX_TRIALS} trials, not {trial_count:,}.",
    )
    require_length("means", means, trial_count, "trial")
    require_length("sd", sd, trial_count, "trial")
    if structure == "exchangeable":
        correlated_terms.validate_exchangeable_correlation(trial_count, correlation, "exchangeable trials")
    check_size(n * trial_count)


def _compute_truths(
    population: Population,
    means: Locations,
    sd: Spreads,
    trials: int | None,
    correlation: float,
    structure: str,
    distribution: Distribution,
) -> dict[str, Any]:
    trial_count = infer_list_length(trials, means, sd)
    equal_weights = [1] * trial_count
    mixing = _MIXING_BUILDERS[structure](trial_count, correlation)

    def build_outcomes(terms: list[LinearCombination]) -> list[LinearCombination]:
        by_trial = zip(broadcast_to_tuple(means, trial_count), broadcast_to_tuple(sd, trial_count), terms, strict=True)
        return [population.outcome(trial_mean + trial_sd * term) for trial_mean, trial_sd, term in by_trial]

    marginal_outcomes = build_outcomes(correlated_terms.build_marginal_terms(population, distribution, mixing))

    @functools.cache
    def build_joint_outcomes() -> list[LinearCombination]:
        return build_outcomes(correlated_terms.build_correlated_terms(population, distribution, mixing))

    def compute_difference_variances() -> list[Any]:
        """Compute the variance of the difference between each pair of trials."""
        outcomes = build_joint_outcomes()
        are_trials_identical = all(len(set(value)) == 1 for value in (means, sd) if isinstance(value, tuple))
        if are_trials_identical and structure == "exchangeable":
            outcomes = outcomes[:2]  # one pair represents all, so that Monte Carlo error cannot make them differ
        return [(second - first).variance for first, second in itertools.combinations(outcomes, 2)]

    def compute_eta_squared() -> Any:
        effect_sd = effect_sizes.compute_weighted_sd([y.mean for y in marginal_outcomes], equal_weights)
        error_variance = np.mean(compute_difference_variances(), axis=0) * (trial_count - 1) / (2 * trial_count)
        return effect_sizes.convert_to_eta_squared(effect_sizes.standardize_effect_sd(effect_sd, error_variance))

    def compute_nonsphericity() -> Any:
        variances = compute_difference_variances()
        return effect_sizes.compute_weighted_sd(variances, [1] * len(variances)) / np.mean(variances, axis=0)

    truths = {
        "equal_means": lambda: effect_sizes.compute_cohens_f(marginal_outcomes, equal_weights),
        "partial_eta_squared": compute_eta_squared,
        "concordance": lambda: rank_truths.compute_concordance(population, build_joint_outcomes()),
    }
    if trial_count > 2:
        truths["sphericity"] = compute_nonsphericity
    return truths


@design(
    batch=True,
    deferred=True,
    truth=_compute_truths,
    outcome="y",
    check=_validate_parameters,
    schema=ONE_SAMPLE,
    estimands=[EQUAL_MEANS, PARTIAL_ETA_SQUARED, CONCORDANCE, SPHERICITY],
)
def repeated_measures(
    rng: BatchGenerator,
    n: Size = 20,
    means: Locations = 400.0,
    sd: Spreads = 50.0,
    trials: Annotated[int | None, ParameterSpec(is_integer=True, at_least=2, at_most=MAX_TRIALS)] = None,
    correlation: Correlation = 0.5,
    structure: Literal["exchangeable", "autoregressive"] = "exchangeable",
    distribution: OutcomeDistribution = NORMAL,
) -> dict[str, Array]:
    """The same subjects in several trials or conditions (array y, subject by trial).

    The truth of equal_means is Cohen's f.

    n: the number of subjects
    means: a list of the trials' means, or one for all
    sd: the SD between subjects in every trial, or a list
    trials: the number of trials; by default the length of a list parameter, or 3
    correlation: between two adjacent trials
    structure: "exchangeable" for that correlation at every lag, or "autoregressive" for its power of the lag
    """
    trial_count = infer_list_length(trials, means, sd)
    mixing = _MIXING_BUILDERS[structure](trial_count, correlation)
    trial_means = broadcast_to_tuple(means, trial_count)
    trial_sds = broadcast_to_tuple(sd, trial_count)
    rng = select_generator(rng, n, trial_count, distribution)
    return {"y": correlated_terms.draw_correlated(rng, distribution, n, trial_means, trial_sds, mixing)}


@kernel
def _apply_helmert_transform(y: FloatArray) -> FloatArray:
    n, trial_count, replicate_count = y.shape
    contrasts = np.empty((n, trial_count - 1, replicate_count))
    cumulative_change = allocate_aligned(replicate_count)
    for i in range(n):
        baseline = y[i, 0]
        for r in range(replicate_count):
            cumulative_change[r] = 0.0
        for j in range(1, trial_count):
            row = y[i, j]
            contrast = contrasts[i, j - 1]
            scale = 1.0 / np.sqrt(j * (j + 1.0))
            for r in range(replicate_count):
                change = row[r] - baseline[r]  # so that neither the grand mean nor the subject's mean costs precision
                contrast[r] = (j * change - cumulative_change[r]) * scale
                cumulative_change[r] += change
    return contrasts


@share_within_block
def compute_contrasts(y: Array) -> FloatArray:
    """Transform `y` (subject, trial, replicate) to orthonormal contrasts (subject, trial - 1, replicate)."""
    if y.ndim != 3 or min(y.shape[:2]) < 2:
        raise ValueError("y must hold two or more trials of two or more subjects")
    return map_rows(lambda values: _apply_helmert_transform(as_readonly_float_array(values)), remove_subject_levels(y))


def _compute_sums_of_squares(y: Array) -> tuple[FloatArray, FloatArray]:
    """Compute the sums of squares of the trials and of the error."""
    means, variances = mean_variance(compute_contrasts(y))
    effect_ss = len(y) * np.einsum("jr,jr->r", means, means)
    error_ss = (len(y) - 1) * variances.sum(axis=0)
    return effect_ss, error_ss


@method(batch=True, deferred=True, estimands=[EQUAL_MEANS], designs=["repeated_measures"], for_data=False)
def rm_anova(y: Array, alternative: str) -> dict[str, Estimate]:
    """The repeated-measures F test, which assumes sphericity: equal variances of all differences between trials."""
    effect_ss, error_ss = _compute_sums_of_squares(y)
    effect_df = y.shape[1] - 1
    return {"equal_means": run_f_test(effect_ss, effect_df, error_ss, effect_df * (len(y) - 1), alternative)}


@method(batch=True, deferred=True, estimands=[PARTIAL_ETA_SQUARED], designs=["repeated_measures"], usual=False)
def partial_eta_squared(y: Array) -> dict[str, Estimate]:
    """The trials' sum of squares as a proportion of itself plus the error sum of squares."""
    return {"partial_eta_squared": estimate_eta_squared(*_compute_sums_of_squares(y))}

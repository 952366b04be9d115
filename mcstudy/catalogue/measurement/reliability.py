"""Reliability: the typical error, the change in the mean, the retest correlation and the ICC."""

import functools
import itertools
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np

from mcstudy.catalogue.shared.estimands import ICC, TYPICAL_ERROR
from mcstudy.catalogue.shared.list_parameters import (
    MAX_TRIALS,
    Effects,
    Spreads,
    broadcast_to_tuple,
    draw_trials,
    require_length,
)
from mcstudy.estimators.differences import subtract_measurements
from mcstudy.estimators.intraclass import estimate_intraclass_correlation
from mcstudy.estimators.linear import estimate_correlation
from mcstudy.estimators.means import combine_variances, estimate_mean, estimate_sd
from mcstudy.kernels.compilation.jit import BoolArray, FloatArray
from mcstudy.kernels.sampling.streams import BatchGenerator, check_size
from mcstudy.kernels.statistics.moments import mean_variance
from mcstudy.model.design import design
from mcstudy.model.distributions import NORMAL, Distribution
from mcstudy.model.estimand import Estimand
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method
from mcstudy.model.parameters import Location, OutcomeDistribution, ParameterSpec, Size, SpreadOrZero
from mcstudy.model.population import LinearCombination, Population, SimulatedPopulation
from mcstudy.model.reference import compute_overall_mean
from mcstudy.model.schema import Schema, Variable
from mcstudy.model.subjects import select_generator


def _compute_trial_mean(name: str, y: FloatArray, trial_count: int) -> FloatArray:
    """Compute the mean of `trial_count` trials, starting with the one whose number ends the estimand's `name`."""
    start = int(name.rpartition("_")[2]) - 1
    return compute_overall_mean(y[:, start : start + trial_count])


# Every trial but the last is the start of a change.
CHANGE = Estimand("change", "effect", reference=lambda y: compute_overall_mean(y[:, :-1]))
TOO_FEW_PAIRS = "fewer than 2 subjects have both trials"
RETEST_R = Estimand("retest_r", "unitless", 0.0)
OBSERVED_SD = Estimand("observed_sd", "spread")
# The suffix j refers to trials j and j + 1.
PER_PAIR_ESTIMANDS = [
    Estimand("change_*", "effect", reference=functools.partial(_compute_trial_mean, trial_count=1)),
    Estimand("typical_error_*", "spread", reference=functools.partial(_compute_trial_mean, trial_count=2)),
    Estimand("retest_r_*", "unitless", 0.0),
]


def _validate_parameters(n: int, trials: int, error: Spreads, change: Effects) -> None:
    require_length("error", error, trials, "trial")
    require_length("change", change, trials - 1, "trial after the first")
    check_size(n * trials)


def _accumulate_changes(change: Effects, trials: int) -> tuple[float, ...]:
    """Return each trial's mean minus the first trial's mean."""
    return tuple(itertools.accumulate(broadcast_to_tuple(change, trials - 1), initial=0.0))


def _compute_true_icc(population: Population, outcomes: list[LinearCombination]) -> float:
    """Compute the mean covariance of two trials divided by the mean variance of one trial."""
    total = sum(outcomes[1:], outcomes[0])
    variance_sum = sum(outcome.variance for outcome in outcomes)
    if isinstance(population, SimulatedPopulation):  # one pass over the values, not one for each pair of trials
        total = population.wrap_simulated_values(population.get_simulated_values(total))
    return (total.variance / variance_sum - 1) / (len(outcomes) - 1)


def _build_pair_truths(earlier: LinearCombination, later: LinearCombination, number: int) -> dict[str, Any]:
    return {
        f"change_{number}": lambda: later.mean - earlier.mean,
        f"typical_error_{number}": lambda: (later - earlier).sd / np.sqrt(2),
        f"retest_r_{number}": lambda: earlier.correlation(later),
    }


def _compute_truths(
    population: Population,
    trials: int,
    mean: float,
    sd: float,
    error: Spreads,
    change: Effects,
    distribution: Distribution,
) -> dict[str, Any]:
    true_score = mean + sd * population.term(distribution)
    outcomes = [
        population.outcome(true_score + shift + error_sd * population.term(distribution))
        for shift, error_sd in zip(_accumulate_changes(change, trials), broadcast_to_tuple(error, trials), strict=True)
    ]
    pairs = list(itertools.pairwise(outcomes))

    def compute_typical_error() -> float:
        return np.sqrt(sum((later - earlier).variance for earlier, later in pairs) / (2 * len(pairs)))

    truths: dict[str, Any] = {
        "typical_error": compute_typical_error,
        "change": lambda: (outcomes[-1].mean - outcomes[0].mean) / len(pairs),
        "retest_r": lambda: outcomes[-2].correlation(outcomes[-1]),
        "icc": lambda: _compute_true_icc(population, outcomes) * (sd != 0),  # exactly 0 under the null
        "observed_sd": lambda: np.sqrt(sum(outcome.variance for outcome in outcomes) / trials),
    }
    total = sum(outcomes[1:], outcomes[0])
    population.references |= dict.fromkeys(["typical_error", "observed_sd"], total / trials)
    population.references["change"] = (total - outcomes[-1]) / len(pairs)
    for number, (earlier, later) in enumerate(pairs, 1):
        population.references |= {f"change_{number}": earlier, f"typical_error_{number}": (earlier + later) / 2}
        truths |= _build_pair_truths(earlier, later, number)
    return truths


@design(
    batch=True,
    deferred=True,
    truth=_compute_truths,
    outcome="y",
    check=_validate_parameters,
    schema=Schema(Variable("y"), size_parameters=("n",)),
    estimands=[TYPICAL_ERROR, CHANGE, RETEST_R, ICC, OBSERVED_SD, *PER_PAIR_ESTIMANDS],
)
def reliability(
    rng: BatchGenerator,
    n: Size = 20,
    trials: Annotated[int, ParameterSpec(is_integer=True, at_least=2, at_most=MAX_TRIALS)] = 2,
    mean: Location = 400.0,
    sd: SpreadOrZero = 50.0,
    error: Spreads = 20.0,
    change: Effects = 0.0,
    distribution: OutcomeDistribution = NORMAL,
) -> dict[str, FloatArray]:
    """The same subjects in two or more trials, to estimate measurement error (array y, shaped subject × trial).

    n: the number of subjects
    trials: the number of measurements of each subject
    mean: the mean in the first trial
    sd: the SD of the subjects' true scores, free of error
    error: the typical error, which is the SD of a subject's error in one trial; or a list, one for each trial
    change: the change in the mean from each trial to the next, as with learning; or a list, one for each such step
    """
    rng = select_generator(rng, n, 1 + trials, distribution)
    true_scores = distribution.draw(rng, mean, sd, n)
    shifts = _accumulate_changes(change, trials) if np.any(change) else 0.0
    return {"y": draw_trials(rng, distribution, true_scores, shifts, error, trials)}


def _pool_error_variance(y: FloatArray) -> FloatArray:
    """Return the squared typical error of `y` (subject, trial, replicate), pooled over consecutive pairs of trials."""
    return mean_variance(subtract_measurements(y[:, 1:], y[:, :-1]))[1].mean(axis=0) / 2


def _select_pair(y: FloatArray, observed: BoolArray | None, first: int, second: int) -> tuple[FloatArray, FloatArray]:
    """Return the trials `first` and `second` of the subjects who have both.

    `observed` is shaped like `y`. It is given only for real data, which are one replicate.
    """
    rows = slice(None) if observed is None else observed[:, first, 0] & observed[:, second, 0]
    return y[rows, first], y[rows, second]


def _estimate_from_pair(
    estimator: Callable[[FloatArray, FloatArray], Estimate],
    y: FloatArray,
    observed: BoolArray | None,
    first: int,
    second: int,
) -> Estimate:
    earlier, later = _select_pair(y, observed, first, second)
    if len(earlier) < 2:
        return Estimate(np.zeros(y.shape[-1]), failed={TOO_FEW_PAIRS: np.ones(y.shape[-1], bool)})
    return estimator(earlier, later)


def _pool_incomplete_pairs(y: FloatArray, observed: BoolArray) -> tuple[FloatArray, float]:
    """Return the squared typical error of consecutive pairs, weighted by their df, and its Satterthwaite df."""
    changes = [subtract_measurements(*_select_pair(y, observed, trial + 1, trial)) for trial in range(y.shape[1] - 1)]
    total_df = sum(max(len(values) - 1, 0) for values in changes)
    if not total_df:
        return np.full(y.shape[-1], np.nan), 1.0
    sum_of_squares = sum((len(values) - 1) * mean_variance(values)[1] for values in changes if len(values) > 1)
    has_pair = observed[:, :-1, 0] & observed[:, 1:, 0]
    sizes = np.maximum(has_pair.sum(axis=0), 1)
    shared = (has_pair[:, :-1] & has_pair[:, 1:]).sum(axis=0)
    # Adjacent changes have correlation -1/2. This is the trace of the product of their centring matrices.
    shared_df = shared * (1 - 1 / sizes[:-1] - 1 / sizes[1:] + shared / (sizes[:-1] * sizes[1:]))
    return np.divide(sum_of_squares, 2 * total_df), total_df**2 / (total_df + shared_df.sum() / 2)


@method(batch=True, deferred=True, estimands=[TYPICAL_ERROR, CHANGE], designs=["reliability"], optional=["observed"])
def consecutive_pairs(
    y: FloatArray, null_value: float, alternative: str, observed: BoolArray | None = None
) -> dict[str, Any]:
    """The SD of changes divided by √2, pooled over consecutive pairs of trials, and their mean change.

    With k trials, that change is (last - first) / (k - 1). Adjacent pairs share a trial, so with complete data the
    error has 2(n - 1)(k - 1)² / (3k - 4) degrees of freedom.
    """
    n, k = y.shape[:2]

    def estimate_typical_error() -> Estimate:
        if observed is not None:
            return estimate_sd(*_pool_incomplete_pairs(y, observed), null_value, alternative)
        df = 2 * (n - 1) * (k - 1) ** 2 / (3 * k - 4)
        return estimate_sd(_pool_error_variance(y), df, null_value, alternative)

    def estimate_change(first: FloatArray, last: FloatArray) -> Estimate:
        return estimate_mean(subtract_measurements(last, first) / (k - 1))

    return {
        "typical_error": estimate_typical_error,
        "change": lambda: _estimate_from_pair(estimate_change, y, observed, 0, -1),
    }


@method(batch=True, deferred=True, estimands=[TYPICAL_ERROR], designs=["reliability"], usual=False)
def rule_of_thumb(y: FloatArray, null_value: float, alternative: str) -> dict[str, Estimate]:
    """The typical error of consecutive_pairs on 0.78(n - 1)(k - 1) df, a spreadsheet's approximation: a comparator."""
    n, k = y.shape[:2]
    df = 0.78 * (n - 1) * (k - 1)
    return {"typical_error": estimate_sd(_pool_error_variance(y), df, null_value, alternative)}


@method(batch=True, deferred=True, estimands=[TYPICAL_ERROR, ICC, OBSERVED_SD], designs=["reliability"])
def two_way_anova(y: FloatArray, null_value: float, alternative: str) -> dict[str, Any]:
    """The residual SD, ICC(3,1) and the observed SD between subjects, from an ANOVA of subjects by trials.

    It assumes the same error variance in every trial.
    """
    n, k = y.shape[:2]
    subject_df = n - 1
    residual_df = (n - 1) * (k - 1)
    changes = subtract_measurements(y[:, 1:], y[:, :1])  # removing subject effects first avoids cancellation
    mean_change = changes.sum(axis=1) / k
    residual_mean_square = np.abs(mean_variance(changes)[1].sum(axis=0) - k * mean_variance(mean_change)[1]) / (k - 1)
    subject_mean_square = k * mean_variance(y[:, 0] + mean_change)[1]

    def estimate_icc() -> Estimate:
        dfs = (subject_df, residual_df)
        return estimate_intraclass_correlation(
            subject_mean_square, residual_mean_square, dfs, k, null_value, alternative
        )

    def estimate_observed_sd() -> Estimate:
        weights = (1 / k, 1 - 1 / k)
        sd, df = combine_variances(subject_mean_square, subject_df, residual_mean_square, residual_df, weights)
        return estimate_sd(sd * sd, df, null_value, alternative)

    return {
        "typical_error": lambda: estimate_sd(residual_mean_square, residual_df, null_value, alternative),
        "icc": estimate_icc,
        "observed_sd": estimate_observed_sd,
    }


@method(batch=True, deferred=True, estimands=[RETEST_R], designs=["reliability"], optional=["observed"])
def retest_correlation(
    y: FloatArray, null_value: float, alternative: str, observed: BoolArray | None = None
) -> dict[str, Estimate]:
    """Pearson's r between the last two trials, with Fisher's z interval."""
    estimator = functools.partial(estimate_correlation, null_value=null_value, alternative=alternative)
    return {"retest_r": _estimate_from_pair(estimator, y, observed, -2, -1)}


@method(batch=True, deferred=True, estimands=[TYPICAL_ERROR], designs=["reliability"], usual=False)
def within_subject(y: FloatArray, null_value: float, alternative: str) -> dict[str, Estimate]:
    """The pooled within-subject SD over the trials: a comparator that counts changes in the mean as error."""
    n, k = y.shape[:2]
    changes = y - y[:, :1]  # exactly 0 for a subject whose values are equal
    means, variances = mean_variance(changes - changes.mean(axis=1, keepdims=True))
    variance = (means * means + variances * (1 - 1 / n)).sum(axis=0) / (k - 1)
    return {"typical_error": estimate_sd(variance, n * (k - 1), null_value, alternative)}


@method(
    batch=True,
    deferred=True,
    estimands=PER_PAIR_ESTIMANDS,
    designs=["reliability"],
    usual=False,
    for_data=True,
    optional=["observed"],
)
def each_pair(y: FloatArray, null_value: float, alternative: str, observed: BoolArray | None = None) -> dict[str, Any]:
    """The change, typical error and retest r for each consecutive pair of trials; suffix 1 is trials 1 and 2."""

    def estimate_typical_error(earlier: FloatArray, later: FloatArray) -> Estimate:
        return estimate_sd(
            mean_variance(subtract_measurements(later, earlier))[1] / 2, len(later) - 1, null_value, alternative
        )

    estimators = {
        "change": lambda earlier, later: estimate_mean(subtract_measurements(later, earlier)),
        "typical_error": estimate_typical_error,
        "retest_r": lambda earlier, later: estimate_correlation(earlier, later, null_value, alternative),
    }
    return {
        f"{name}_{number}": functools.partial(_estimate_from_pair, estimator, y, observed, number - 1, number)
        for name, estimator in estimators.items()
        for number in range(1, y.shape[1])
    }

"""The design for individual subjects' responses to a treatment, and the unpooled and fully pooled estimators."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import numpy as np

from mcstudy.kernels.compilation.jit import TILE, BoolArray, FloatArray, as_readonly_float_array, get_tile_range, kernel
from mcstudy.kernels.sampling.streams import BatchGenerator
from mcstudy.kernels.statistics.moments import mean
from mcstudy.kernels.statistics.sharing import share_within_block
from mcstudy.model.design import design
from mcstudy.model.distributions import NORMAL
from mcstudy.model.estimand import Estimand
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method
from mcstudy.model.parameters import Count, OutcomeDistribution, ParameterSpec, Positive, Probability, Size
from mcstudy.model.precision import require_resolvable_sd
from mcstudy.model.schema import Schema, Variable

RESPONSE_NAMES = ("first_response", "best_response")
RESPONSE_ESTIMANDS = [Estimand(name, "unitless") for name in RESPONSE_NAMES]


@kernel
def _select_at_max_total(y: FloatArray, values: FloatArray) -> FloatArray:
    """Select from `values` (subject, replicate) the first subject with the largest sum of `y` over repeats."""
    n, repeats, replicate_count = y.shape
    total = np.empty(replicate_count)
    max_total = np.full(replicate_count, -np.inf)
    selected = values[0].copy()
    for start in range(0, replicate_count, TILE):
        for i in range(n):
            for r in get_tile_range(start, replicate_count):
                total[r] = y[i, 0, r]
            for j in range(1, repeats):
                for r in get_tile_range(start, replicate_count):
                    total[r] += y[i, j, r]
            for r in get_tile_range(start, replicate_count):
                candidate = values[i, r]
                current = selected[r]
                is_larger = total[r] > max_total[r]
                new_max = max(max_total[r], total[r])
                selected[r] = candidate if is_larger else current
                max_total[r] = new_max
    return selected


def _select_first_response(true_response: FloatArray) -> FloatArray:
    return true_response[0]


def _select_best_response(y: FloatArray, true_response: FloatArray) -> FloatArray:
    return _select_at_max_total(as_readonly_float_array(y), as_readonly_float_array(true_response))


def _validate_parameters(n: int, effect: float, responses: float, error: float) -> None:
    require_resolvable_sd("error", error, "the true responses", (effect, responses), n)


@design(
    batch=True,
    check=_validate_parameters,
    truth={"first_response": _select_first_response, "best_response": _select_best_response},
    schema=Schema(Variable("y"), Variable("true_response", role="latent"), size_parameters=("n",)),
    estimands=RESPONSE_ESTIMANDS,
)
def responders(
    rng: BatchGenerator,
    n: Size = 20,
    repeats: Count = 2,
    effect: float = 2.0,
    responses: Annotated[float, ParameterSpec(at_least=0)] = 1.5,
    share: Probability = 1.0,
    error: Positive = 2.0,
    distribution: OutcomeDistribution = NORMAL,
) -> dict[str, FloatArray]:
    """Subjects' observed responses to a treatment (array y, shaped subject × repeat).

    The estimands are the true responses of two subjects: the first, who represents any subject, and the one with the
    largest observed mean.

    n: the number of subjects
    repeats: the number of observations of each subject's response
    effect: the mean true response of the responders
    responses: the SD of the responders' true responses
    share: the probability that a subject is a responder; the others have a true response of 0
    error: the SD of an observed response about the true response
    distribution: the distribution of the true responses and of the errors
    """
    true_response = distribution.draw(rng, effect, responses, n)
    y = distribution.draw(rng, 0.0, error, (n, repeats))
    if np.any(share < 1):
        true_response *= rng.binomial(1, share, n)
    y += true_response[:, None]
    return {"y": y, "true_response": true_response}


@share_within_block
def compute_subject_means(y: FloatArray) -> FloatArray:
    """Average `y` (subject, repeat, replicate) over its repeats."""
    return y.sum(1) / y.shape[1]


@share_within_block
def select_target_means(subject_means: FloatArray) -> FloatArray:
    """Select the observed means of the subjects that the estimands refer to, shaped (estimand, replicate)."""
    return np.array([subject_means[0], subject_means.max(0)])


def find_misclassified(
    is_classed_responder: BoolArray, truth: Mapping[str, Any] | None, estimand_name: str, threshold: float
) -> FloatArray:
    """Return 1 where the classification disagrees with the true response, else 0; NaN for real data without `truth`."""
    true_response = (truth or {}).get(estimand_name, np.nan)
    return np.where(np.isnan(true_response), np.nan, is_classed_responder != (true_response > threshold))


def _build_wald_estimates(
    responses: Iterable[FloatArray], se: float, truth: Mapping[str, Any], threshold: float
) -> dict[str, Estimate]:
    return {
        name: Estimate(response, se, misclassified=find_misclassified(response > threshold, truth, name, threshold))
        for name, response in zip(RESPONSE_NAMES, responses, strict=True)
    }


@method(batch=True, deferred=True, estimands=RESPONSE_ESTIMANDS, designs=["responders"])
def no_pooling(y: FloatArray, error: float, truth: Mapping[str, Any], threshold: float = 0.0) -> dict[str, Estimate]:
    """The subject's mean ± z SEs, from the known error SD.

    The extra `misclassified` is the rate at which the estimate and the true response are on opposite sides of the
    threshold.
    """
    target_means = select_target_means(compute_subject_means(y))
    return _build_wald_estimates(target_means, error / np.sqrt(y.shape[1]), truth, threshold)


@method(batch=True, deferred=True, estimands=RESPONSE_ESTIMANDS, designs=["responders"])
def full_pooling(y: FloatArray, error: float, truth: Mapping[str, Any], threshold: float = 0.0) -> dict[str, Estimate]:
    """The grand mean ± z SEs, from the known error SD, as if all subjects had the same response."""
    grand_mean = mean(compute_subject_means(y))
    return _build_wald_estimates([grand_mean, grand_mean], error / np.sqrt(y.shape[0] * y.shape[1]), truth, threshold)

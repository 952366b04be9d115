"""The pre-post controlled trial design and its true values."""

from typing import Annotated, Any

import numpy as np
from scipy import special

from mcstudy.catalogue.shared.estimands import STANDARDIZED, TYPICAL_ERROR
from mcstudy.catalogue.shared.list_parameters import (
    MAX_TRIALS,
    Effects,
    Spreads,
    broadcast_to_tuple,
    draw_trials,
    require_length,
    stack_trial_values,
)
from mcstudy.catalogue.trials.arms import ensure_test_axis
from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.kernels.sampling.streams import BatchGenerator, check_size
from mcstudy.kernels.statistics.weighted import PrefixMask
from mcstudy.model.design import design
from mcstudy.model.distributions import NORMAL, Distribution
from mcstudy.model.estimand import Estimand
from mcstudy.model.parameters import Location, OutcomeDistribution, ParameterSpec, Size, SpreadOrZero, same_as
from mcstudy.model.population import LinearCombination, Population
from mcstudy.model.reference import compute_overall_mean
from mcstudy.model.sample import DeferredMaskedArray
from mcstudy.model.schema import Schema, Variable
from mcstudy.model.subjects import select_generator


def _compute_control_mean(name: str, post1: FloatArray) -> FloatArray:
    """Compute the control group's mean at the post-test of the estimand `name`: the mean without treatment."""
    if name == "mean_effect":
        return compute_overall_mean(post1)
    suffix = name.rpartition("_")[2]
    return compute_overall_mean(ensure_test_axis(post1)[:, int(suffix) - 1 if suffix.isdigit() else -1])


def _declare_response_estimand(name: str, kind: str) -> Estimand:
    return Estimand(name, kind, 0.0, reference=_compute_control_mean)


# With several post-tests, a name without a suffix refers to the last, and the suffix j to post-test j.
EFFECT = _declare_response_estimand("effect", "effect")
PER_TEST_EFFECTS = [_declare_response_estimand(name, "effect") for name in ("effect_*", "mean_effect")]
RESPONSES, PER_TEST_RESPONSES = (
    [
        _declare_response_estimand(f"response_variance{suffix}", "variance"),
        _declare_response_estimand(f"responses{suffix}", "spread"),
    ]
    for suffix in ("", "_*")
)
MODERATOR_SLOPE = _declare_response_estimand("moderator_slope", "effect")
UNEXPLAINED_VARIANCE = _declare_response_estimand("unexplained_variance", "variance")
ERROR_VARIANCE = Estimand("error_variance_*", "variance")
NEGATIVE_RESPONDERS = Estimand("negative_responders", "unitless")

TestCount = Annotated[int, ParameterSpec(is_integer=True, at_least=1, at_most=MAX_TRIALS // 2)]
ResponseSds = Annotated[float | tuple[float, ...], ParameterSpec("spread", at_least=0, allow_list=True)]
DropoutProbability = Annotated[float, ParameterSpec(at_least=0, below=1)]


def compute_signed_sqrt(variance: Any) -> Any:
    """Compute the square root of the absolute value of `variance`, with its sign."""
    return np.copysign(np.sqrt(np.abs(variance)), variance)


def split_other_tests(test_index: int, test_count: int) -> tuple[list[int], list[int]]:
    """Split the indices other than `test_index` into two disjoint sets.

    A test's differences from the means of the two sets share only its own error, so their covariance is its variance.
    """
    other_indices = [index for index in range(test_count) if index != test_index]
    return other_indices[::2], other_indices[1::2]


def _validate_parameters(
    n: int,
    n2: int,
    pre_tests: int,
    post_tests: int,
    error: Spreads,
    change: Effects,
    effect: Effects,
    responses: ResponseSds,
) -> None:
    require_length("error", error, pre_tests + post_tests, "pre-test and post-test")
    for name, value in {"change": change, "effect": effect, "responses": responses}.items():
        require_length(name, value, post_tests, "post-test")
    check_size((n + n2) * (pre_tests + post_tests + 1))


def _average_variables(variables: list[LinearCombination]) -> LinearCombination:
    return sum(variables[1:], variables[0]) / len(variables)


def _build_response_truths(control: LinearCombination, treated: LinearCombination, suffix: str) -> dict[str, Any]:
    """Build the true mean, variance and SD of the responses from the `control` and `treated` change scores."""
    return {
        f"effect{suffix}": lambda: (treated - control).mean,
        f"response_variance{suffix}": lambda: treated.variance - control.variance,
        f"responses{suffix}": lambda: compute_signed_sqrt(treated.variance - control.variance),
    }


def _set_references(population: Population, control_post_tests: list[LinearCombination]) -> None:
    """Set the population counterparts of `_compute_control_mean`."""
    by_suffix = {f"_{number}": test for number, test in enumerate(control_post_tests, 1)} | {"": control_post_tests[-1]}
    for suffix, test in by_suffix.items():
        population.references |= {f"{name}{suffix}": test for name in ("effect", "response_variance", "responses")}
    population.references |= dict.fromkeys(["moderator_slope", "unexplained_variance"], control_post_tests[-1])
    population.references["mean_effect"] = _average_variables(control_post_tests)


def _build_error_variance_truth(tests: list[LinearCombination], test_index: int) -> dict[str, Any]:
    def compute_error_variance() -> float:
        first_difference, second_difference = (
            tests[test_index] - _average_variables([tests[index] for index in indices])
            for indices in split_other_tests(test_index, len(tests))
        )
        return first_difference.covariance(second_difference)

    return {f"error_variance_{test_index + 1}": compute_error_variance}


def _compute_negative_probability(population: Population, response: LinearCombination, is_normal: bool) -> float:
    """Compute the probability that `response` is negative, counting a response of exactly 0 as half."""
    if is_normal or not response.weights:
        return special.ndtr(np.nan_to_num(np.divide(-response.mean, response.sd)))
    return (1 - np.sign(population.get_simulated_values(response)).mean()) / 2


def _compute_truths(
    population: Population,
    pre_tests: int,
    post_tests: int,
    mean: float,
    sd: float,
    error: Spreads,
    change: Effects,
    effect: Effects,
    responses: ResponseSds,
    moderator_r: float,
    distribution: Distribution,
) -> dict[str, Any]:
    # The potential outcomes of one subject share every term but the response, so a null effect is exactly 0.
    true_score = mean + sd * population.term(distribution)
    x = population.term()
    shifts = (0.0,) * pre_tests + broadcast_to_tuple(change, post_tests)
    untreated_scores = [
        true_score + shift + error_sd * population.term(distribution)
        for shift, error_sd in zip(shifts, broadcast_to_tuple(error, len(shifts)), strict=True)
    ]
    effects = broadcast_to_tuple(effect, post_tests)
    response_sds = broadcast_to_tuple(responses, post_tests)
    subject_responses = [
        mean_response + response_sd * (moderator_r * x + np.sqrt(1 - moderator_r**2) * population.term(distribution))
        for mean_response, response_sd in zip(effects, response_sds, strict=True)
    ]
    control_tests = [population.outcome(score) for score in untreated_scores]
    _set_references(population, control_tests[pre_tests:])
    baseline = _average_variables(control_tests[:pre_tests])
    last_pre_test = control_tests[pre_tests - 1]
    control_changes = [post_test - baseline for post_test in control_tests[pre_tests:]]
    treated_changes = [
        population.outcome(score + response) - baseline
        for score, response in zip(untreated_scores[pre_tests:], subject_responses, strict=True)
    ]
    control = control_changes[-1]
    treated = treated_changes[-1]

    def compute_residual_variance(changes: LinearCombination) -> float:
        return changes.variance - changes.covariance(x) ** 2

    truths = _build_response_truths(control, treated, "") | {
        "standardized": lambda: (treated - control).mean / last_pre_test.sd,
        "typical_error": lambda: (control_tests[-1] - last_pre_test).sd / np.sqrt(2),
        "moderator_slope": lambda: treated.covariance(x) - control.covariance(x),
        "unexplained_variance": lambda: compute_residual_variance(treated) - compute_residual_variance(control),
        "negative_responders": lambda: _compute_negative_probability(
            population, subject_responses[-1], distribution == NORMAL
        ),
        "mean_effect": lambda: (_average_variables(treated_changes) - _average_variables(control_changes)).mean,
    }
    for index in range(post_tests):
        truths |= _build_response_truths(control_changes[index], treated_changes[index], f"_{index + 1}")
    if len(control_tests) > 2:
        for index in range(len(control_tests)):
            truths |= _build_error_variance_truth(control_tests, index)
    return truths


def _drop_single_test_axis(values: FloatArray) -> FloatArray:
    """Drop the test axis of a (subject, test, replicate) array if its length is 1."""
    return values[:, 0] if values.shape[1] == 1 else values


@design(
    batch=True,
    deferred=True,
    truth=_compute_truths,
    outcome=("pre1", "post1", "pre2", "post2"),
    check=_validate_parameters,
    null_parameters={"responses": "responses", "responses_*": "responses"},
    schema=Schema(
        Variable("pre", ("pre1", "pre2"), column_count_parameter="pre_tests"),
        Variable("post", ("post1", "post2"), column_count_parameter="post_tests"),
        Variable("x", ("x1", "x2")),
        size_parameters=("n", "n2"),
    ),
    estimands=[
        EFFECT,
        *PER_TEST_EFFECTS,
        STANDARDIZED,
        *RESPONSES,
        *PER_TEST_RESPONSES,
        NEGATIVE_RESPONDERS,
        MODERATOR_SLOPE,
        UNEXPLAINED_VARIANCE,
        TYPICAL_ERROR,
        ERROR_VARIANCE,
    ],
)
def controlled_trial(
    rng: BatchGenerator,
    n: Size = 20,
    n2: Size = same_as("n"),
    mean: Location = 400.0,
    sd: SpreadOrZero = 50.0,
    error: Spreads = 10.0,
    effect: Effects = 0.0,
    responses: ResponseSds = 0.0,
    change: Effects = 0.0,
    pre_tests: TestCount = 1,
    post_tests: TestCount = 1,
    moderator_r: Annotated[float, ParameterSpec(at_least=-1, at_most=1)] = 0.0,
    dropout: DropoutProbability = 0.0,
    dropout2: DropoutProbability = same_as("dropout"),
    distribution: OutcomeDistribution = NORMAL,
) -> dict[str, FloatArray | DeferredMaskedArray]:
    """A control and a treated group, tested before and after (arrays pre1, post1, x1 and pre2, post2, x2).

    Several pre-tests or post-tests are shaped subject × test. Effects are then changes from the mean of the pre-tests
    to the last post-test.

    n: the size of the control group
    n2: the size of the treated group
    mean: the mean before treatment
    sd: the SD of the subjects' true scores, free of error
    error: the typical error; or a list, one for each test in order
    effect: the treatment's mean effect; or a list, one for each post-test
    responses: the SD of individual responses, which are drawn anew at each post-test; or a list, one for each
    change: the change in both groups without treatment; or a list, one for each post-test
    pre_tests: the number of tests before treatment
    post_tests: the number of tests after treatment
    moderator_r: the correlation of individual responses with x, a standardized subject characteristic
    dropout: the probability that a control subject is missing from the analysis, completely at random
    dropout2: the same for the treated group
    """
    pre_error = error[:pre_tests] if isinstance(error, tuple) else error
    post_error = error[pre_tests:] if isinstance(error, tuple) else error
    arrays: dict[str, FloatArray | DeferredMaskedArray] = {}
    for group, size, dropout_probability in ((1, n, dropout), (2, n2, dropout2)):
        # Drawn even without dropout, so that cells with common random numbers use the same streams.
        dropout_counts = rng.binomial(size, dropout_probability)
        # Subjects are exchangeable, so those who drop out can be the last.
        mask = PrefixMask(size, size - dropout_counts) if np.any(dropout_probability) else None
        arm_rng = select_generator(rng, size, 2 + pre_tests + post_tests * group, distribution, mask=mask)
        true_scores = distribution.draw(arm_rng, mean, sd, size)
        x = arm_rng.normal(size=size)
        pre = draw_trials(arm_rng, distribution, true_scores, 0.0, pre_error, pre_tests)
        post = draw_trials(arm_rng, distribution, true_scores, change, post_error, post_tests)
        if group == 2:
            response_sds = stack_trial_values(responses)
            unexplained_sds = response_sds * np.sqrt(1 - moderator_r**2)
            post += distribution.draw(arm_rng, stack_trial_values(effect), unexplained_sds, (size, post_tests))
            if np.any(moderator_r):
                post += x[:, None] * (response_sds * moderator_r)
        for name, values in {"pre": _drop_single_test_axis(pre), "post": _drop_single_test_axis(post), "x": x}.items():
            arrays[f"{name}{group}"] = DeferredMaskedArray(values, mask) if mask else values
    return arrays

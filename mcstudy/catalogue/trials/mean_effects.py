"""Methods for the mean treatment effect in a controlled trial."""

import functools
from typing import Any

import numpy as np

from mcstudy.catalogue.shared.estimands import STANDARDIZED
from mcstudy.catalogue.trials.arms import Arm, analyse_arms, average_tests, ensure_test_axis
from mcstudy.catalogue.trials.controlled_trial import EFFECT, PER_TEST_EFFECTS
from mcstudy.estimators.effect_sizes import standardize_effect
from mcstudy.estimators.linear import estimate_ancova_difference
from mcstudy.estimators.means import estimate_welch_difference
from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.kernels.statistics.weighted import mean_variance
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method


def _estimate_net_change(control: Arm, treated: Arm, post_index: int = -1) -> Estimate:
    return estimate_welch_difference(control.compute_changes(post_index), treated.compute_changes(post_index))


@method(batch=True, deferred=True, padded=True, estimands=[EFFECT], designs=["controlled_trial"])
def change_scores(pre1: FloatArray, post1: FloatArray, pre2: FloatArray, post2: FloatArray) -> dict[str, Estimate]:
    """Welch's t on the post-minus-pre changes."""
    return {"effect": analyse_arms(_estimate_net_change, Arm(pre1, post1), Arm(pre2, post2))}


def _estimate_baseline_adjusted_effect(control: Arm, treated: Arm) -> Estimate:
    return estimate_ancova_difference(
        average_tests(control.pre), control.compute_changes(), average_tests(treated.pre), treated.compute_changes()
    )


@method(batch=True, deferred=True, padded=True, estimands=[EFFECT], designs=["controlled_trial"])
def ancova(pre1: FloatArray, post1: FloatArray, pre2: FloatArray, post2: FloatArray) -> dict[str, Estimate]:
    """The post-test adjusted for the pre-test, with a common slope and residual variance."""
    return {"effect": analyse_arms(_estimate_baseline_adjusted_effect, Arm(pre1, post1), Arm(pre2, post2))}


def _estimate_post_test_difference(control: Arm, treated: Arm) -> Estimate:
    return estimate_welch_difference(control.last_post, treated.last_post)


@method(batch=True, deferred=True, padded=True, estimands=[EFFECT], designs=["controlled_trial"], usual=False)
def post_only(post1: FloatArray, post2: FloatArray) -> dict[str, Estimate]:
    """Welch's t on the post-test alone: a comparator."""
    # Real data for this method need no pre-tests, so the post-tests also supply each arm's size.
    return {"effect": analyse_arms(_estimate_post_test_difference, Arm(post1, post1), Arm(post2, post2))}


@method(batch=True, deferred=True, padded=True, estimands=PER_TEST_EFFECTS, designs=["controlled_trial"], usual=False)
def each_post_test(pre1: FloatArray, post1: FloatArray, pre2: FloatArray, post2: FloatArray) -> dict[str, Any]:
    """Welch's t on the changes to each post-test, and to their mean."""

    def estimate_effect(post_index: int) -> Estimate:
        estimator = functools.partial(_estimate_net_change, post_index=post_index)
        return analyse_arms(estimator, Arm(pre1, post1), Arm(pre2, post2))

    post_test_count = ensure_test_axis(post1).shape[1]
    effects = {f"effect_{index + 1}": functools.partial(estimate_effect, index) for index in range(post_test_count)}
    mean_effect = analyse_arms(_estimate_net_change, Arm(pre1, average_tests(post1)), Arm(pre2, average_tests(post2)))
    return effects | {"mean_effect": mean_effect}


@method(batch=True, deferred=True, padded=True, estimands=[STANDARDIZED], designs=["controlled_trial"], usual=False)
def standardized_effect(
    pre1: FloatArray, post1: FloatArray, pre2: FloatArray, post2: FloatArray, corrected: bool = True
) -> dict[str, Estimate]:
    """The net change divided by the last pre-test's pooled SD; if corrected, with its small-sample bias removed."""

    def standardize_net_change(control: Arm, treated: Arm) -> Estimate:
        df = control.size + treated.size - 2
        sum_of_squares = sum(mean_variance(arm.last_pre)[1] * (arm.size - 1) for arm in (control, treated))
        return standardize_effect(_estimate_net_change(control, treated), np.sqrt(sum_of_squares / df), df, corrected)

    return {"standardized": analyse_arms(standardize_net_change, Arm(pre1, post1), Arm(pre2, post2))}

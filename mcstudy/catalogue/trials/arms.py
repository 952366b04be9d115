"""The measurements of one arm of a controlled trial, and the guard against arms emptied by dropout."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mcstudy.estimators.differences import subtract_measurements
from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.kernels.statistics.sharing import share_within_block
from mcstudy.kernels.statistics.weighted import count_observations
from mcstudy.model.estimate import Estimate

TOO_FEW_SUBJECTS = "fewer than 2 subjects are left in a group"


def ensure_test_axis(values: FloatArray) -> FloatArray:
    """Return `values` shaped (subject, test, replicate), even if there is only one test."""
    return values[:, None] if values.ndim == 2 else values


def average_tests(values: FloatArray) -> FloatArray:
    """Return each subject's mean over the tests in `values`, shaped (subject, replicate)."""
    return values if values.ndim == 2 else values.mean(axis=1)


class Arm(NamedTuple):
    """One group's pre-tests and post-tests, each shaped (subject, replicate) or (subject, test, replicate)."""

    pre: FloatArray
    post: FloatArray

    @property
    def size(self) -> Any:
        """The number of subjects; after dropout an array, at least 2 so that failed replicates have valid df."""
        count = count_observations(self.pre)
        return count if isinstance(count, int) else np.maximum(count, 2.0)

    @property
    def last_pre(self) -> FloatArray:
        """The last pre-test, shaped (subject, replicate)."""
        return ensure_test_axis(self.pre)[:, -1]

    @property
    def last_post(self) -> FloatArray:
        """The last post-test, shaped (subject, replicate)."""
        return ensure_test_axis(self.post)[:, -1]

    @share_within_block
    def compute_changes(self, post_index: int = -1) -> FloatArray:
        """Compute each subject's change from the mean of the pre-tests to post-test `post_index`, counted from 0."""
        return subtract_measurements(ensure_test_axis(self.post)[:, post_index], average_tests(self.pre))


def analyse_arms(estimator: Callable[..., Estimate], *arms: Arm) -> Estimate:
    """Return `estimator(*arms)`, which fails where dropout has left any arm with fewer than 2 subjects."""
    is_too_small: Any = False
    for arm in arms:
        is_too_small = is_too_small | (count_observations(arm.pre) < 2)
    if is_too_small is False:
        return estimator(*arms)
    estimate = Estimate() if np.all(is_too_small) else estimator(*arms)
    estimate.failed = {TOO_FEW_SUBJECTS: is_too_small, **(estimate.failed or {})}
    return estimate

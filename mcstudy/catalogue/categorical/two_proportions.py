"""Two independent proportions: a 2 × 2 table whose group sizes are fixed."""

from typing import Any

import numpy as np
from scipy import special

from mcstudy.catalogue.categorical.tables import EMPTY_MARGIN
from mcstudy.catalogue.shared.estimands import LOG_ODDS_RATIO, LOG_RISK_RATIO, RISK_DIFFERENCE
from mcstudy.errors import InputError
from mcstudy.estimators.binomial import compute_pooled_z, compute_wilson_interval
from mcstudy.kernels.compilation.jit import Array, FloatArray
from mcstudy.kernels.sampling.multinomial import check_enumeration_size
from mcstudy.kernels.sampling.streams import BatchGenerator, compute_binomial_pmf
from mcstudy.kernels.special.elementary import log
from mcstudy.kernels.statistics.contingency import compute_fisher_p, compute_independence_statistic
from mcstudy.kernels.statistics.memoization import once_per_count
from mcstudy.model import tails
from mcstudy.model.design import design
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method
from mcstudy.model.parameters import Count, Probability, same_as


def _compute_truths(p: float, p2: float) -> dict[str, Any]:
    with np.errstate(divide="ignore", invalid="ignore"):  # a ratio does not exist at a risk of 0 or 1
        return {
            "risk_difference": p2 - p,
            "log_odds_ratio": special.logit(p2) - special.logit(p),
            "log_risk_ratio": np.log(p2) - np.log(p),
        }


def _enumerate_samples(n: int, n2: int, p: float, p2: float) -> tuple[dict[str, Array], FloatArray]:
    check_enumeration_size((n + 1) * (n2 + 1), 2)
    events1, events2 = np.indices((n + 1, n2 + 1), float).reshape(2, -1)
    probabilities = np.outer(compute_binomial_pmf(n, p), compute_binomial_pmf(n2, p2))
    return {"events1": events1, "events2": events2}, probabilities.ravel()


@design(
    batch=True,
    truth=_compute_truths,
    outcomes=_enumerate_samples,
    counts={"events1": "n", "events2": "n2"},
    estimands=[RISK_DIFFERENCE, LOG_ODDS_RATIO, LOG_RISK_RATIO],
)
def two_proportions(
    rng: BatchGenerator, n: Count = 20, n2: Count = same_as("n"), p: Probability = 0.5, p2: Probability = same_as("p")
) -> dict[str, Array]:
    """The numbers of events in two independent groups (arrays events1, events2).

    n: the size of the first group
    n2: the size of the second group
    p: the probability of an event in the first group
    p2: the probability of an event in the second group
    """
    return {"events1": rng.binomial(n, p), "events2": rng.binomial(n2, p2)}


@method(batch=True, estimands=[RISK_DIFFERENCE], designs=["two_proportions"], for_data=False)
def wald(events1: Array, events2: Array, n: int, n2: int) -> dict[str, Estimate]:
    """The difference in risks ± z SEs, with unpooled variances."""
    risk1 = events1 / n
    risk2 = events2 / n2
    se = np.sqrt(risk1 * (1 - risk1) / n + risk2 * (1 - risk2) / n2)
    return {"risk_difference": Estimate(risk2 - risk1, se=se)}


def _compute_newcombe_interval(events1: Array, events2: Array, n: int, n2: int, level: float) -> FloatArray:
    """Compute the lower and upper bounds, shaped (2, replicate)."""
    risk1 = events1 / n
    risk2 = events2 / n2
    lower1, upper1 = compute_wilson_interval(events1, n, level)
    lower2, upper2 = compute_wilson_interval(events2, n2, level)
    lower_margin = np.sqrt((risk2 - lower2) ** 2 + (upper1 - risk1) ** 2)
    upper_margin = np.sqrt((upper2 - risk2) ** 2 + (risk1 - lower1) ** 2)
    return risk2 - risk1 + np.array([-lower_margin, upper_margin])


@method(batch=True, estimands=[RISK_DIFFERENCE], designs=["two_proportions"])
def newcombe(events1: Array, events2: Array, n: int, n2: int) -> dict[str, Estimate]:
    """Newcombe's interval, built from each group's Wilson interval. It has no test."""

    def compute_interval(level: float) -> tuple[FloatArray, FloatArray]:
        lower, upper = once_per_count(lambda k1, k2: _compute_newcombe_interval(k1, k2, n, n2, level), events1, events2)
        return lower, upper

    return {"risk_difference": Estimate(events2 / n2 - events1 / n, limits=compute_interval)}


def _build_chi_square_result(
    events1: Array, events2: Array, n: int, n2: int, z: FloatArray, alternative: str
) -> dict[str, Estimate]:
    """Build the result of a chi-square test from its signed square root `z`, which also gives one-sided tests."""
    events = events1 + events2
    failed = {EMPTY_MARGIN: (events == 0) | (events == n + n2)}
    return {"risk_difference": Estimate(events2 / n2 - events1 / n, p=tails.normal(z, alternative), failed=failed)}


def _compute_farrington_manning_z(events1: Array, events2: Array, n: int, n2: int, null_value: float) -> FloatArray:
    """Compute the score statistic at the maximum likelihood risks that differ by `null_value`: a root of a cubic."""
    risk1 = events1 / n
    risk2 = events2 / n2
    size_ratio = n / n2
    b = -(1 + size_ratio + risk2 + size_ratio * risk1 + null_value * (size_ratio + 2)) / (3 * (1 + size_ratio))
    c = (null_value**2 + null_value * (2 * risk2 + size_ratio + 1) + risk2 + size_ratio * risk1) / (1 + size_ratio)
    v = b**3 - b * c / 2 - risk2 * null_value * (1 + null_value) / (2 * (1 + size_ratio))
    u = np.sqrt(b**2 - c / 3)
    fitted2 = 2 * u * np.cos((np.pi + np.arccos(np.clip(v / u**3, -1, 1))) / 3) - b
    fitted1 = fitted2 - null_value
    return (risk2 - risk1 - null_value) / np.sqrt(fitted1 * (1 - fitted1) / n + fitted2 * (1 - fitted2) / n2)


@method(batch=True, estimands=[RISK_DIFFERENCE], designs=["two_proportions"])
def pearson(
    events1: Array, events2: Array, n: int, n2: int, null_value: float, alternative: str
) -> dict[str, Estimate]:
    """Pearson's chi-square, or the pooled z test. For a null value other than 0, it is Farrington and Manning's."""
    if not null_value:
        return _build_chi_square_result(events1, events2, n, n2, compute_pooled_z(events1, events2, n, n2), alternative)
    if abs(null_value) >= 1:
        raise InputError(f"null_values.risk_difference must lie between -1 and 1, not {null_value:g}.")
    z = once_per_count(lambda k1, k2: _compute_farrington_manning_z(k1, k2, n, n2, null_value), events1, events2)
    return {"risk_difference": Estimate(events2 / n2 - events1 / n, p=tails.normal(z, alternative))}


@method(batch=True, estimands=[RISK_DIFFERENCE], designs=["two_proportions"])
def yates(events1: Array, events2: Array, n: int, n2: int, alternative: str) -> dict[str, Estimate]:
    """Pearson's chi-square with Yates's continuity correction."""
    z = compute_pooled_z(events1, events2, n, n2, correction=0.5)
    return _build_chi_square_result(events1, events2, n, n2, z, alternative)


@method(batch=True, estimands=[RISK_DIFFERENCE], designs=["two_proportions"], for_data=False)
def likelihood_ratio(events1: Array, events2: Array, n: int, n2: int, alternative: str) -> dict[str, Estimate]:
    """The likelihood-ratio chi-square, or G test."""

    def compute_signed_root(k1: Array, k2: Array) -> FloatArray:
        statistic, _, _ = compute_independence_statistic(np.array([[k1, n - k1], [k2, n2 - k2]]), likelihood_ratio=True)
        return np.copysign(np.sqrt(statistic), k2 * n - k1 * n2)

    z = once_per_count(compute_signed_root, events1, events2)
    return _build_chi_square_result(events1, events2, n, n2, z, alternative)


@method(batch=True, estimands=[RISK_DIFFERENCE], designs=["two_proportions"])
def fisher(events1: Array, events2: Array, n: int, n2: int, alternative: str) -> dict[str, Estimate]:
    """Fisher's exact test. With no events or no non-events, only one table is possible and p is 1."""
    p = once_per_count(lambda k1, k2: compute_fisher_p(k2, n2 - k2, k1, n - k1, alternative), events1, events2)
    return {"risk_difference": Estimate(events2 / n2 - events1 / n, p=p)}


@method(batch=True, estimands=[LOG_ODDS_RATIO], designs=["two_proportions"])
def odds_ratio(events1: Array, events2: Array, n: int, n2: int, add_half: bool = False) -> dict[str, Estimate]:
    """The log odds ratio with Woolf's SE. An empty cell is a failure, unless add_half adds 0.5 to every cell."""
    a, b, c, d = (cell + 0.5 if add_half else cell for cell in (events2, n2 - events2, events1, n - events1))
    se = np.sqrt(1 / a + 1 / b + 1 / c + 1 / d)
    failed = {"a cell of the table is empty": se == np.inf}
    return {"log_odds_ratio": Estimate(log(a * d / (b * c)), se=se, failed=failed)}


@method(batch=True, estimands=[LOG_RISK_RATIO], designs=["two_proportions"], usual=False)
def risk_ratio(events1: Array, events2: Array, n: int, n2: int) -> dict[str, Estimate]:
    """The log of the second risk divided by the first, with its large-sample SE."""
    se = np.sqrt((1 / events1 - 1 / n) + (1 / events2 - 1 / n2))
    ratio = events2 * n / (events1 * n2)
    return {"log_risk_ratio": Estimate(log(ratio), se=se, failed={"a group has no events": se == np.inf})}

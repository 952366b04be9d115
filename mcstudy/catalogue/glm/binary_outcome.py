"""The design for a binary outcome in two groups, and its true values.

Estimands without a prefix are conditional: they hold at the covariate's mean. Marginal estimands compare all subjects,
were they in one group, with the same subjects in the other. The marginal odds ratio is nearer 1 than the conditional
one even without confounding.
"""

import functools
from typing import Annotated, Any

import numpy as np
from scipy import special

from mcstudy.catalogue.glm.linear_predictor import (
    COVARIATE_SLOPE,
    Imbalance,
    Ratio,
    compute_covariate_means,
    compute_covariate_slope,
    compute_normal_expectation,
    has_covariate,
)
from mcstudy.catalogue.shared.estimands import LOG_ODDS_RATIO, LOG_RISK_RATIO, RISK_DIFFERENCE
from mcstudy.errors import InputError
from mcstudy.kernels.compilation.jit import FloatArray, IntArray, allocate_aligned, as_readonly_float_array, kernel
from mcstudy.kernels.sampling.binary import draw_binary
from mcstudy.kernels.sampling.continuous import convert_to_uniform, generate_word
from mcstudy.kernels.sampling.streams import MAX_VALUES, BatchGenerator, compute_binomial_pmf
from mcstudy.kernels.special.elementary import compute_exp
from mcstudy.model.design import design
from mcstudy.model.estimand import Estimand
from mcstudy.model.parameters import ParameterSpec, Size, same_as
from mcstudy.model.schema import Schema, Variable

_RISK_ESTIMANDS = [
    LOG_ODDS_RATIO,
    LOG_RISK_RATIO,
    RISK_DIFFERENCE,
    Estimand("risk1", "unitless"),
    Estimand("risk2", "unitless"),
]
CONDITIONAL_ESTIMANDS = [*_RISK_ESTIMANDS, COVARIATE_SLOPE]
MARGINAL_ESTIMANDS = [
    Estimand(f"marginal_{estimand.name}", estimand.kind, estimand.null, display=estimand.display)
    for estimand in _RISK_ESTIMANDS
]

Risk = Annotated[float, ParameterSpec(above=0, below=1)]


def _compute_logits(risk: float, odds_ratio: float) -> tuple[float, float]:
    """Compute the two groups' log odds at the covariate's mean."""
    logit = special.logit(risk)
    return logit, logit + np.log(odds_ratio)


def _compute_truths(
    n: int, n2: int, risk: float, odds_ratio: float, covariate_odds_ratio: float, imbalance: float, null_covariate: bool
) -> dict[str, Any]:
    logits = _compute_logits(risk, odds_ratio)
    slope = compute_covariate_slope(covariate_odds_ratio)
    risk1, risk2 = map(special.expit, logits)

    @functools.cache
    def compute_marginal_risk(group: int, sign: int = 1) -> float:
        """Average the risk over all subjects, were they in `group`. A `sign` of -1 gives 1 - risk, precisely."""
        risk_in_first, risk_in_second = (
            compute_normal_expectation(special.expit, sign * (logits[group] + slope * covariate_mean), slope)
            for covariate_mean in compute_covariate_means(n, n2, imbalance)
        )
        return (n * risk_in_first + n2 * risk_in_second) / (n + n2)

    def compute_marginal_log_odds_ratio() -> float:
        risk_ratio = compute_marginal_risk(1) / compute_marginal_risk(0)
        return np.log(risk_ratio * (compute_marginal_risk(0, -1) / compute_marginal_risk(1, -1)))

    truths = {
        "log_odds_ratio": np.log(odds_ratio),
        "log_risk_ratio": np.log(risk2 / risk1),
        "risk_difference": risk2 - risk1,
        "risk1": risk,
        "risk2": risk2,
        "marginal_log_odds_ratio": compute_marginal_log_odds_ratio,
        "marginal_log_risk_ratio": lambda: np.log(compute_marginal_risk(1) / compute_marginal_risk(0)),
        "marginal_risk_difference": lambda: compute_marginal_risk(1) - compute_marginal_risk(0),
        "marginal_risk1": lambda: compute_marginal_risk(0),
        "marginal_risk2": lambda: compute_marginal_risk(1),
    }
    if has_covariate(covariate_odds_ratio, imbalance, null_covariate):
        truths["covariate_slope"] = slope
    return truths


def _enumerate_outcomes(
    n: int, n2: int, risk: float, odds_ratio: float, covariate_odds_ratio: float, imbalance: float, null_covariate: bool
) -> tuple[dict[str, FloatArray], FloatArray]:
    """Return one sample for each pair of event counts, with the events first, and the probability of each pair."""
    if has_covariate(covariate_odds_ratio, imbalance, null_covariate):
        raise InputError("exact: the sample space of binary_outcome cannot be enumerated when it has a covariate.")
    if (n + 1) * (n2 + 1) * (n + n2) > MAX_VALUES:
        raise InputError(f"exact: n = {n} and n2 = {n2} give too many outcomes to enumerate; use two_proportions.")
    events1, events2 = np.indices((n + 1, n2 + 1)).reshape(2, -1)
    risk2 = special.expit(_compute_logits(risk, odds_ratio)[1])
    arrays = {
        "y1": (np.arange(n)[:, None] < events1).astype(np.float64),
        "y2": (np.arange(n2)[:, None] < events2).astype(np.float64),
    }
    return arrays, np.outer(compute_binomial_pmf(n, risk), compute_binomial_pmf(n2, risk2)).ravel()


@kernel
def _draw_events(seeds: IntArray, x: FloatArray, intercept: FloatArray, slope: FloatArray) -> FloatArray:
    """Draw 0 or 1 for each entry of `x` (subject, replicate), with log odds intercept + slope × x."""
    n, replicate_count = x.shape
    y = allocate_aligned(n * replicate_count).reshape(n, replicate_count)
    for i in range(n):
        y_row = y[i]
        x_row = x[i]
        for r in range(replicate_count):
            inverse_risk = 1.0 + compute_exp(-intercept[r] - slope[r] * x_row[r])
            y_row[r] = 1.0 if convert_to_uniform(generate_word(seeds[r], i)) * inverse_risk < 1.0 else 0.0
    return y


@design(
    batch=True,
    deferred=True,
    truth=_compute_truths,
    outcomes=_enumerate_outcomes,
    schema=Schema(Variable("y", ("y1", "y2"), kind="binary"), Variable("x", ("x1", "x2")), size_parameters=("n", "n2")),
    estimands=[*CONDITIONAL_ESTIMANDS, *MARGINAL_ESTIMANDS],
)
def binary_outcome(
    rng: BatchGenerator,
    n: Size = 100,
    n2: Size = same_as("n"),
    risk: Risk = 0.3,
    odds_ratio: Ratio = 1.0,
    covariate_odds_ratio: Ratio = 1.0,
    imbalance: Imbalance = 0.0,
    null_covariate: bool = False,
) -> dict[str, FloatArray]:
    """An event, such as an injury, in two groups (arrays y1, y2 of 0 or 1), and an optional covariate (x1, x2).

    n: the size of the first group
    n2: the size of the second group
    risk: the probability of the event in the first group, at the covariate's mean
    odds_ratio: the second group's odds divided by the first's, at any fixed value of the covariate
    covariate_odds_ratio: the odds ratio per 2 SD of a normal covariate; at 1, with no imbalance, there is no covariate
    imbalance: the second group's mean of the covariate minus the first's, in SDs
    null_covariate: true to draw a covariate, and adjust for it, even if it has no effect
    """
    logit1, logit2 = _compute_logits(risk, odds_ratio)
    if not has_covariate(covariate_odds_ratio, imbalance, null_covariate):
        return {"y1": draw_binary(rng, risk, n), "y2": draw_binary(rng, special.expit(logit2), n2)}

    def broadcast_to_replicates(value: float) -> FloatArray:
        return as_readonly_float_array(np.full(rng.replicates, value))

    slope = broadcast_to_replicates(compute_covariate_slope(covariate_odds_ratio))
    x_mean1, x_mean2 = compute_covariate_means(n, n2, imbalance)
    x1 = rng.normal(x_mean1, 1.0, n)
    x2 = rng.normal(x_mean2, 1.0, n2)
    y1 = _draw_events(rng.seeds(), x1, broadcast_to_replicates(logit1), slope)
    y2 = _draw_events(rng.seeds(), x2, broadcast_to_replicates(logit2), slope)
    return {"y1": y1, "y2": y2, "x1": x1, "x2": x2}

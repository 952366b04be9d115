"""Methods for crossover trials: the ANOVA, and the two rules of reference-scaled bioequivalence.

The scaled rules receive 100·ln of the outcome, so their constants are in those units.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mcstudy.catalogue.trials.crossover import EFFECT
from mcstudy.catalogue.trials.crossover_anova import (
    MISSING_PERIOD,
    SequenceGroups,
    build_model,
    estimate_treatment_effect,
    fit_model,
    split_sequences,
)
from mcstudy.errors import InputError
from mcstudy.kernels.compilation.jit import Array, BoolArray, FloatArray
from mcstudy.kernels.special.critical_values import chi_square_critical, t_critical
from mcstudy.kernels.statistics.moments import mean_variance
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method

_MARGIN = 100 * math.log(1.25)
_SWITCHING_SD = 100 * math.sqrt(math.log1p(0.3**2))  # a CV of 30%
_CAP_SD = 100 * math.sqrt(math.log1p(0.5**2))
_ABEL_CONSTANT = 0.76
_RSABE_CONSTANT = math.log(1.25) / 0.25


class _PooledContrast(NamedTuple):
    mean: FloatArray  # the unweighted mean over sequences
    mean_variance: FloatArray
    variance: FloatArray  # pooled within sequences
    df: int


def _split_replicated_sequences(
    name: str, y: FloatArray, sequence: Array, observed: BoolArray | None
) -> SequenceGroups:
    groups = split_sequences(y, sequence, observed)
    if all(label.count("R") < 2 for label in groups.sequences):
        raise InputError(
            f'{name} needs a sequence that gives R twice, as in sequences = ["TRTR", "RTRT"]; '
            f"got {', '.join(groups.sequences)}."
        )
    return groups


def _compute_cv(sd: FloatArray) -> FloatArray:
    return 100 * np.sqrt(np.expm1(np.square(sd / 100)))


def _pool_contrast(outcomes: Sequence[FloatArray], weights: Sequence[FloatArray]) -> _PooledContrast:
    """Apply each sequence's period `weights` to its subjects' `outcomes`, and pool the results."""
    moments = [mean_variance(row @ y) for row, y in zip(weights, outcomes, strict=True)]
    sizes = [len(y) for y in outcomes]
    df = sum(sizes) - len(sizes)
    squares = sum(
        ((size - 1) * variances for size, (_, variances) in zip(sizes, moments, strict=True) if size > 1), 0.0
    )
    variance = np.divide(squares, df)
    return _PooledContrast(
        mean=np.mean([means for means, _ in moments], axis=0),
        mean_variance=variance * sum(1 / size for size in sizes) / len(sizes) ** 2,
        variance=variance,
        df=df,
    )


def _pool_treatment_contrast(groups: SequenceGroups) -> _PooledContrast:
    """Pool each subject's mean on T minus their mean on R. As the FDA specifies, only complete subjects count."""
    complete = {
        label: y for label, y in zip(groups.sequences, groups.outcomes, strict=True) if MISSING_PERIOD not in label
    }
    if not complete:
        raise InputError("rsabe needs subjects who have every period, but there are none.")
    is_test = np.array([[letter == "T" for letter in label] for label in complete])
    weights = is_test / is_test.sum(axis=1, keepdims=True) - ~is_test / (~is_test).sum(axis=1, keepdims=True)
    if not np.allclose(weights.sum(axis=0), 0):
        raise InputError(
            "rsabe needs sequences that each have both treatments, and over which period effects cancel, such as "
            f"TRTR/RTRT, TRT/RTR or TRR/RTR/RRT; got {'/'.join(complete)}."
        )
    return _pool_contrast(list(complete.values()), list(weights))


def _pool_reference_contrast(groups: SequenceGroups) -> _PooledContrast:
    """Pool each subject's difference between their first two periods on R, divided by √2."""
    pairs_by_periods = defaultdict(list)  # subjects who missed a period on T stay with their sequence
    for label, y in zip(groups.sequences, groups.outcomes, strict=True):
        periods = [period for period, letter in enumerate(label) if letter == "R"]
        if len(periods) >= 2:
            pairs_by_periods[tuple(periods)].append(y[:, periods[:2]])
    outcomes = [np.concatenate(pairs) for pairs in pairs_by_periods.values()]
    return _pool_contrast(outcomes, [np.array([1.0, -1.0]) / math.sqrt(2)] * len(outcomes))


@method(batch=True, estimands=[EFFECT], designs=["crossover"], optional=["observed"])
def anova(y: FloatArray, sequence: Array, observed: BoolArray | None = None) -> dict[str, Estimate]:
    """ANOVA with fixed effects of subject, period and treatment, and a t interval."""
    return {"effect": estimate_treatment_effect(split_sequences(y, sequence, observed))}


@method(
    batch=True,
    estimands=[EFFECT],
    designs=["crossover"],
    usual=False,
    scales=["log"],
    decides_equivalence=True,
    optional=["observed"],
)
def abel(y: FloatArray, sequence: Array, level: float, observed: BoolArray | None = None) -> dict[str, Estimate]:
    """The EMA's average bioequivalence with expanding limits, for replicate designs on the log scale.

    The ANOVA's interval must lie within 80% to 125%, or within exp(±0.76 s) if the reference's within-subject CV is
    above 30%, capped at a CV of 50%. The estimate must lie within 80% to 125%. The extra equivalence is the decision.
    """
    groups = _split_replicated_sequences("abel", y, sequence, observed)
    effect = estimate_treatment_effect(groups)
    reference_sd = np.sqrt(fit_model(build_model(groups.sequences, groups.sizes, "R"), groups).error_variance)
    is_scaled = reference_sd > _SWITCHING_SD
    margin = np.where(is_scaled, _ABEL_CONSTANT * np.minimum(reference_sd, _CAP_SD), _MARGIN)
    distance = np.abs(effect.estimate)
    is_equivalent = (distance + t_critical(level, effect.df) * effect.se <= margin) & (distance <= _MARGIN)
    effect.extras = {"equivalence": is_equivalent, "scaled": is_scaled, "reference_cv": _compute_cv(reference_sd)}
    effect.failed = {"too few subjects have R twice": ~np.isfinite(reference_sd)}
    return {"effect": effect}


@method(
    batch=True,
    estimands=[EFFECT],
    designs=["crossover"],
    usual=False,
    scales=["log"],
    decides_equivalence=True,
    optional=["observed"],
)
def rsabe(y: FloatArray, sequence: Array, level: float, observed: BoolArray | None = None) -> dict[str, Estimate]:
    """The FDA's reference-scaled average bioequivalence from within-subject contrasts, on the log scale.

    If the reference's within-subject CV is above 30%, Howe's upper bound of effect² - (0.893 s)² must not be positive
    and the estimate must lie within 80% to 125%; otherwise the interval must. The extra equivalence is the decision.
    """
    groups = _split_replicated_sequences("rsabe", y, sequence, observed)
    effect = _pool_treatment_contrast(groups)
    reference = _pool_reference_contrast(groups)
    se = np.sqrt(effect.mean_variance)
    distance = np.abs(effect.mean)
    far_limit = distance + t_critical(level, effect.df) * se
    squared_effect = effect.mean**2 - effect.mean_variance
    squared_margin = _RSABE_CONSTANT**2 * reference.variance
    margin_bound = squared_margin * reference.df / chi_square_critical(level, reference.df)[1]
    bound = squared_effect - squared_margin + np.hypot(far_limit**2 - squared_effect, margin_bound - squared_margin)
    reference_sd = np.sqrt(reference.variance)
    is_scaled = reference_sd > _SWITCHING_SD
    estimate = Estimate(
        effect.mean,
        se=se,
        df=effect.df,
        failed={"too few subjects have R twice": ~np.isfinite(reference_sd)},
        equivalence=np.where(is_scaled, (bound <= 0) & (distance <= _MARGIN), far_limit <= _MARGIN),
        scaled=is_scaled,
        reference_cv=_compute_cv(reference_sd),
    )
    return {"effect": estimate}

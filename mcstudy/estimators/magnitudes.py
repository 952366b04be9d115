"""Magnitude-based inference: its outcomes, and its error rates as defined by its authors and by its critics."""

import bisect
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from mcstudy.errors import InputError, build_unknown_name_error
from mcstudy.kernels.compilation.jit import BoolArray, FloatArray
from mcstudy.kernels.special.critical_values import T_DISTRIBUTION, compute_critical_value

_TERMS = ("most unlikely", "very unlikely", "unlikely", "possibly", "likely", "very likely", "most likely")
_TERM_UPPER_BOUNDS = (0.005, 0.05, 0.25, 0.75, 0.95, 0.995)
_SIZE_LABELS = ("trivial", "small", "moderate", "large", "very large", "extremely large")
# The lower bound of each size above trivial: Hopkins's scales for d and for a correlation, and Cohen's scale for d.
SIZE_THRESHOLDS = {"d": (0.2, 0.6, 1.2, 2.0, 4.0), "r": (0.1, 0.3, 0.5, 0.7, 0.9), "cohen": (0.2, 0.5, 0.8)}


def term(probability: float) -> str:
    """Return the qualitative term for `probability`, from "most unlikely" to "most likely"."""
    if not 0 <= probability <= 1:
        raise InputError(f"probability must be between 0 and 1, not {probability:g}.")
    return _TERMS[bisect.bisect_left(_TERM_UPPER_BOUNDS, probability)]


def magnitude(value: float, scale: str = "d") -> str:
    """Return the qualitative size of an effect, from "trivial" to "extremely large".

    Args:
        value: A standardized effect or a correlation.
        scale: "d" or "r" for Hopkins's thresholds, or "cohen" for Cohen's thresholds for d.
    """
    if scale not in SIZE_THRESHOLDS:
        raise build_unknown_name_error("scale of magnitudes", scale, SIZE_THRESHOLDS)
    if not abs(value) <= (1 if scale == "r" else math.inf):
        requirement = "between -1 and 1" if scale == "r" else "a number"
        raise InputError(f"value must be {requirement} for scale = {scale!r}, not {value:g}.")
    return _SIZE_LABELS[bisect.bisect_right(SIZE_THRESHOLDS[scale], abs(value))]


class MagnitudeThresholds(NamedTuple):
    """The probabilities at which an inference changes. The field names are the keys of `magnitude_rules`."""

    benefit: float = 0.25  # clinical: benefit is possible above this
    harm: float = 0.005  # clinical: harm is most unlikely below this
    clear: float = 0.05  # non-clinical: unclear if benefit and harm are both more probable than this
    possibly: float = 0.25
    likely: float = 0.75
    odds_ratio: float = 66.0  # the odds-ratio rule also accepts a treatment if odds(benefit) / odds(harm) exceeds this

    @property
    def probabilities(self) -> tuple[float, ...]:
        """The thresholds that are probabilities."""
        return self.benefit, self.harm, self.clear, self.possibly, self.likely


class SmallestEffect(NamedTuple):
    """The smallest important effect: `value` in the design's units, or if `in_sds` is true in baseline SDs."""

    value: float
    in_sds: bool = False

    def __str__(self) -> str:
        return f"{self.value:.15g} sd" if self.in_sds else f"{self.value:.15g}"


def _compute_t_statistic(difference: FloatArray, se: FloatArray) -> FloatArray:
    """Return `difference / se`. 0 / 0 is +inf, because a certain effect equal to the smallest effect is substantial."""
    with np.errstate(divide="ignore", invalid="ignore"):
        statistic = difference / se
    statistic[np.isnan(statistic)] = np.inf
    return statistic


class MagnitudeStatistics:
    """The t statistics of estimates against the smallest beneficial effect and the smallest harmful effect.

    `benefit_t` and `harm_t` are shaped (replicate,), and `df` is a scalar or has that shape.
    """

    def __init__(self, benefit_t: FloatArray, harm_t: FloatArray, df: float | FloatArray = math.inf) -> None:
        self._benefit_t = benefit_t
        self._harm_t = harm_t
        self._df = df

    @classmethod
    def from_se(
        cls, estimate: FloatArray, se: FloatArray, df: float | FloatArray, smallest_effect: float | FloatArray
    ) -> MagnitudeStatistics:
        """Compute the statistics of `estimate`. A negative `smallest_effect` means that lower values are beneficial."""
        benefit = estimate * np.sign(smallest_effect)
        threshold = np.abs(smallest_effect)
        is_undefined = np.where(threshold > 0, 0.0, np.nan)
        benefit_t = _compute_t_statistic(benefit - threshold, se) + is_undefined
        return cls(benefit_t, _compute_t_statistic(-benefit - threshold, se), df)

    @property
    def is_defined(self) -> BoolArray:
        """The replicates that have an inference."""
        return ~np.isnan(self._benefit_t)

    def compare_probabilities(self, probability: float) -> tuple[BoolArray, BoolArray]:
        """Return masks of where P(substantial benefit), and P(substantial harm), exceeds `probability`."""
        critical_value = compute_critical_value(T_DISTRIBUTION, 1 - probability, self._df)
        return self._benefit_t > critical_value, self._harm_t > critical_value

    def compute_probabilities(self, mask: BoolArray | slice = slice(None)) -> tuple[FloatArray, FloatArray]:
        """Return P(substantial benefit) and P(substantial harm) for the replicates in `mask`."""
        df = np.asarray(self._df)[mask] if np.ndim(self._df) else self._df
        return T_DISTRIBUTION.sf(-self._benefit_t[mask], df), T_DISTRIBUTION.sf(-self._harm_t[mask], df)


def classify_outcomes(
    statistics: MagnitudeStatistics, thresholds: MagnitudeThresholds
) -> dict[str, dict[str, BoolArray]]:
    """Return a mask of the replicates for each inference and outcome. An inference's outcomes partition them."""
    may_benefit, may_harm = statistics.compare_probabilities(thresholds.clear)
    beneficial, harmful = statistics.compare_probabilities(1 - thresholds.clear)
    benefit_is_possible, _ = statistics.compare_probabilities(thresholds.benefit)
    _, harm_is_possible = statistics.compare_probabilities(thresholds.harm)
    use = benefit_is_possible & ~harm_is_possible
    unclear = benefit_is_possible & harm_is_possible
    p_benefit, p_harm = statistics.compute_probabilities(unclear)
    use_by_odds_ratio = use.copy()
    use_by_odds_ratio[unclear] = p_benefit * (1 - p_harm) > thresholds.odds_ratio * p_harm * (1 - p_benefit)
    return {
        "non_clinical": {
            "beneficial": beneficial,
            "beneficial_or_trivial": may_benefit & ~may_harm & ~beneficial,
            "trivial": ~may_benefit & ~may_harm,
            "harmful_or_trivial": may_harm & ~may_benefit & ~harmful,
            "harmful": harmful,
            "unclear": may_benefit & may_harm,
        },
        "clinical": {"use": use, "do_not_use": ~benefit_is_possible, "unclear": unclear},
        "odds_ratio": {
            "use": use_by_odds_ratio,
            "do_not_use": ~benefit_is_possible,
            "unclear": benefit_is_possible & ~use_by_odds_ratio,
        },
    }


class Inference(NamedTuple):
    """The probabilities that an effect is beneficial, trivial and harmful, and the conclusion of each inference."""

    beneficial: float
    trivial: float
    harmful: float
    non_clinical: str
    clinical: str
    odds_ratio: str

    def __str__(self) -> str:
        return f"{self.non_clinical} (clinically {self.clinical})"


def _describe_outcome(outcome: str, probabilities: Mapping[str, float], thresholds: MagnitudeThresholds) -> str:
    """Return the conclusion for an `outcome` of `classify_outcomes`, such as "likely beneficial: use"."""
    if outcome == "unclear":
        return "unclear"
    if outcome == "use":
        return f"{term(probabilities['beneficial'])} beneficial: use"
    category = "harmful"
    if outcome != "do_not_use" and probabilities["beneficial"] >= probabilities["harmful"]:
        category = "beneficial"
    if not probabilities[category] > thresholds.possibly:
        category = "trivial"
    conclusion = f"{term(probabilities[category])} {category}"
    return f"{conclusion}: do not use" if outcome == "do_not_use" else conclusion


def describe(
    estimate: float, se: float, df: float | None, smallest: float, rules: MagnitudeThresholds | None = None
) -> Inference:
    """Compute the magnitude-based inference for one estimate.

    Args:
        estimate: The effect, as a difference from the null value.
        se: Its standard error.
        df: Its degrees of freedom. None means a normal distribution.
        smallest: The smallest beneficial effect. It is negative if lower values are beneficial.
        rules: The probability thresholds. None means the defaults.
    """
    thresholds = rules or MagnitudeThresholds()
    df = math.inf if df is None else float(df)
    if not (math.isfinite(estimate) and se >= 0 and df > 0 and 0 < abs(smallest) < math.inf):
        raise InputError(
            "An inference requires a finite estimate, se >= 0, df > 0 and a finite, nonzero smallest effect; "
            f"got estimate = {estimate:g}, se = {se:g}, df = {df:g} and smallest = {smallest:g}."
        )
    statistics = MagnitudeStatistics.from_se(np.array([estimate], float), np.array([se], float), df, smallest)
    return describe_statistics(statistics, thresholds)


def describe_statistics(statistics: MagnitudeStatistics, thresholds: MagnitudeThresholds) -> Inference:
    """Compute the magnitude-based inference for the only replicate of `statistics`."""
    p_benefit, p_harm = (float(values[0]) for values in statistics.compute_probabilities())
    probabilities = {"beneficial": p_benefit, "trivial": max(1 - p_benefit - p_harm, 0.0), "harmful": p_harm}
    conclusions = {}
    for inference, masks in classify_outcomes(statistics, thresholds).items():
        outcome = next(name for name, mask in masks.items() if mask[0])
        conclusions[inference] = _describe_outcome(outcome, probabilities, thresholds)
    return Inference(
        beneficial=p_benefit,
        trivial=probabilities["trivial"],
        harmful=p_harm,
        non_clinical=conclusions["non_clinical"],
        clinical=conclusions["clinical"],
        odds_ratio=conclusions["odds_ratio"],
    )


class RateMask(NamedTuple):
    """The replicates that make up one rate of the `magnitudes` table."""

    inference: str
    outcome: str  # an outcome of `classify_outcomes`, "clear", or an error
    occurred: BoolArray
    applicable: BoolArray | bool  # the rate's denominator: an error applies only to some true effects


def iterate_rate_masks(
    statistics: MagnitudeStatistics, relative_truth: FloatArray, thresholds: MagnitudeThresholds
) -> Iterator[RateMask]:
    """Yield the masks of each inference's outcomes and errors. `relative_truth` is in units of the smallest effect."""
    is_beneficial = relative_truth >= 1 - 1e-9
    is_harmful = relative_truth <= -1 + 1e-9
    is_trivial = np.abs(relative_truth) < 1 - 1e-9
    is_substantial = is_beneficial | is_harmful
    for inference, outcomes in classify_outcomes(statistics, thresholds).items():
        clear = ~outcomes["unclear"]
        for outcome, mask in (outcomes | {"clear": clear}).items():
            yield RateMask(inference, outcome, occurred=mask, applicable=True)
        if inference == "non_clinical":
            may_benefit, may_harm = statistics.compare_probabilities(thresholds.clear)
            type_1 = outcomes["beneficial"] | outcomes["harmful"]
            type_2 = (is_beneficial & ~may_benefit) | (is_harmful & ~may_harm)
            for suffix, probability in (("possibly", thresholds.possibly), ("likely", thresholds.likely)):
                claims_benefit, claims_harm = statistics.compare_probabilities(probability)
                claimed = clear & (claims_benefit | claims_harm)
                detected = clear & ((is_beneficial & claims_benefit) | (is_harmful & claims_harm))
                yield RateMask(inference, f"type_1_critics_{suffix}", occurred=claimed, applicable=is_trivial)
                yield RateMask(inference, f"type_2_critics_{suffix}", occurred=~detected, applicable=is_substantial)
        else:
            type_1 = outcomes["use"]
            type_2 = (is_beneficial & outcomes["do_not_use"]) | (is_harmful & outcomes["use"])
            yield RateMask(inference, "type_1_critics", occurred=type_1, applicable=is_trivial)
            yield RateMask(inference, "type_2_critics", occurred=~outcomes["use"], applicable=is_beneficial)
        yield RateMask(inference, "type_1_authors", occurred=type_1, applicable=is_trivial)
        yield RateMask(inference, "type_2_authors", occurred=type_2, applicable=is_substantial)
        either_error = (is_trivial & type_1) | type_2
        yield RateMask(inference, "clear_but_wrong", occurred=either_error, applicable=is_trivial | is_substantial)

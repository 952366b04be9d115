"""Measures that only some studies or methods produce.

To add one, subclass `OptionalMeasure` and list it in `build_optional_measures`. It is then validated, included in
the track keys and accumulated.
"""

import abc
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, override

import numpy as np

from mcstudy.estimators.magnitudes import MagnitudeThresholds, SmallestEffect, iterate_rate_masks
from mcstudy.evaluation.batch_estimate import Interval, PerReplicate
from mcstudy.kernels.compilation.jit import BoolArray, FloatArray, as_readonly_float_array
from mcstudy.kernels.tally import add_average, add_rate
from mcstudy.model.estimand import Estimand, match_either_name
from mcstudy.model.scales import Scale
from mcstudy.scoring.accumulate import ScoredEstimand, ScoringInput, accumulate_estimates
from mcstudy.scoring.histogram_measures import HISTOGRAM_MEASURES, accumulate_histograms
from mcstudy.scoring.smallest_effects import MagnitudeRules
from mcstudy.scoring.tallies import TallyAccumulator, TallyKey

# What a method must return for each setting that names estimands.
SETTING_REQUIREMENTS = {
    "equivalence_margins": "a confidence interval",
    "smallest_effect": "a standard error or an interval at every level",
}
# The rules' own probabilities are evaluated exactly, so this step affects only the odds-ratio rule.
_INVERSION_Z_STEP = 0.25
_SIMULATED_SD_TOLERANCE = 2e-3  # relative; at least 4 MCSEs of a simulated baseline SD


class MeasureSettings(Protocol):
    """The settings of a study that configure the optional measures."""

    @property
    def target_width(self) -> float | None:
        """The interval width of `WidthAssurance`."""

    @property
    def keep_estimates(self) -> bool:
        """Whether to use `StoredEstimates`."""

    @property
    def measures(self) -> Collection[str]:
        """The measures that the study lists, some of which need `Histograms`."""

    @property
    def equivalence_margins(self) -> Mapping[str, tuple[float, float]]:
        """The margins of `Equivalence`, by estimand."""

    @property
    def smallest_effect(self) -> Mapping[str, SmallestEffect]:
        """The smallest effects of `Magnitudes`, by estimand."""

    @property
    def magnitude_thresholds(self) -> MagnitudeThresholds:
        """The probabilities at which a magnitude inference changes."""

    @property
    def null_values(self) -> Mapping[str, float]:
        """The null values that the study sets, by estimand."""


class OptionalMeasure(abc.ABC):
    """A measure beyond the summary and the comparisons.

    Attributes:
        accepts_frequencies: Whether it is the same for k equal replicates as for one of weight k.
    """

    accepts_frequencies = False

    def get_named_estimands(self) -> Mapping[str, Collection[str]]:
        """Return the estimands that the study names for this measure, by study key. Each must be returned."""
        return {}

    def validate(self, name: str, estimand: Estimand, scale: Scale) -> None:  # noqa: B027
        """Raise `InputError` if the settings cannot apply to the estimand `name` on `scale`."""

    @abc.abstractmethod
    def get_cache_key(self, estimand_patterns: Sequence[str]) -> object:
        """Return every setting on which the tallies of these estimands depend, or None if there is none."""

    @abc.abstractmethod
    def accumulate(self, accumulator: TallyAccumulator, scored: ScoredEstimand) -> None:
        """Add one block to this measure's tallies, if the measure applies to `scored`."""


def build_optional_measures(settings: MeasureSettings) -> list[OptionalMeasure]:
    """Return the measures that `settings` enables, in the order of their rows in the result tables."""
    measures: list[OptionalMeasure] = []
    if settings.target_width:
        measures.append(WidthAssurance(settings.target_width))
    if settings.keep_estimates:
        measures.append(StoredEstimates())
    if names := tuple(name for name in HISTOGRAM_MEASURES if name in settings.measures):
        measures.append(Histograms(names))
    measures.append(MethodExtras())
    if settings.equivalence_margins:
        measures.append(Equivalence(settings.equivalence_margins))
    if settings.smallest_effect:
        measures.append(Magnitudes(settings.smallest_effect, settings.null_values, settings.magnitude_thresholds))
    return measures


def filter_by_estimand[T](values: Mapping[str, T], estimand_patterns: Sequence[str]) -> dict[str, T]:
    """Return the items of `values` whose estimand matches one of `estimand_patterns`."""
    return {
        name: value
        for name, value in values.items()
        if any(match_either_name(name, pattern) for pattern in estimand_patterns)
    }


def is_narrow(interval: Interval, max_width: PerReplicate) -> BoolArray:
    """Return for each replicate whether `interval` is at most `max_width` wide."""
    return interval.upper - interval.lower <= max_width * (1 + 1e-12)


def is_equivalent(interval: Interval, margins: Sequence[PerReplicate]) -> BoolArray:
    """Return for each replicate whether `interval` lies strictly between the lower and the upper of `margins`."""
    # A lower margin is NaN if it is below the scale's domain, and every value is then above it.
    return ~(interval.lower <= margins[0]) & (interval.upper < margins[1])


def _accumulate_interval_rate(
    accumulator: TallyAccumulator,
    row: TallyKey,
    scored: ScoringInput,
    name: str,
    predicate: Callable[[Interval], BoolArray],
) -> None:
    """Add, at each level, the proportion of intervals that satisfy `predicate` to the extra `name`."""
    replicates = scored.replicates
    for level, interval in scored.inference.intervals.items():
        tally = accumulator.get_tally(TallyKey("extras", row.scale, row.estimand, row.against, level, name=name))
        add_rate(tally["average"], replicates.valid_weight, float(replicates.weights @ predicate(interval)))


@dataclass(frozen=True)
class WidthAssurance(OptionalMeasure):
    """The proportion of intervals that are no wider than `target_width`, which is in the design's units."""

    accepts_frequencies = True

    target_width: float

    @override
    def get_cache_key(self, estimand_patterns: Sequence[str]) -> object:
        return self.target_width

    @override
    def accumulate(self, accumulator: TallyAccumulator, scored: ScoredEstimand) -> None:
        for row, row_input in scored.rows.items():
            if not row_input.inference.intervals:
                continue
            max_width = self.target_width
            if row.against == "own":
                converted = scored.source.sample_converter.convert_distance(row.estimand, max_width)
                max_width = row_input.replicates.select_valid(converted)
            predicate = functools.partial(is_narrow, max_width=max_width)
            _accumulate_interval_rate(accumulator, row, row_input, "width_assurance", predicate)


class StoredEstimates(OptionalMeasure):
    """The estimate, interval and p value of every replicate."""

    @override
    def get_cache_key(self, estimand_patterns: Sequence[str]) -> object:
        return True

    @override
    def accumulate(self, accumulator: TallyAccumulator, scored: ScoredEstimand) -> None:
        for row, row_input in scored.rows.items():
            replicate_numbers = scored.start + 1 + np.arange(row_input.replicates.drawn_count)
            accumulate_estimates(accumulator, row, scored.levels, row_input, replicate_numbers)


@dataclass(frozen=True)
class Histograms(OptionalMeasure):
    """The histograms from which the `measures`, of HISTOGRAM_MEASURES, follow."""

    accepts_frequencies = True

    measures: tuple[str, ...]

    @override
    def get_cache_key(self, estimand_patterns: Sequence[str]) -> object:
        return self.measures

    @override
    def accumulate(self, accumulator: TallyAccumulator, scored: ScoredEstimand) -> None:
        for row, row_input in scored.rows.items():
            accumulate_histograms(accumulator, row, row_input, self.measures)


class MethodExtras(OptionalMeasure):
    """The mean of each extra that a method returns. A NaN omits its replicate from that extra only."""

    accepts_frequencies = True

    @override
    def get_cache_key(self, estimand_patterns: Sequence[str]) -> object:
        return None

    @override
    def accumulate(self, accumulator: TallyAccumulator, scored: ScoredEstimand) -> None:
        row = scored.key
        for extra, all_values in scored.result.returned.extras.items():
            replicates = scored.rows[row].replicates
            values = replicates.select_valid(all_values)
            weights = replicates.weights
            if (is_missing := np.isnan(values)).any():
                values, weights = values[~is_missing], as_readonly_float_array(weights[~is_missing])
            if len(values):
                key = TallyKey("extras", row.scale, row.estimand, row.against, extra.level, name=extra.name)
                add_average(accumulator.get_tally(key)["average"], as_readonly_float_array(values), weights)


@dataclass(frozen=True)
class Equivalence(OptionalMeasure):
    """The proportion of intervals that lie strictly between an estimand's `margins`."""

    accepts_frequencies = True

    margins: Mapping[str, tuple[float, float]]

    @override
    def get_named_estimands(self) -> Mapping[str, Collection[str]]:
        return {"equivalence_margins": self.margins}

    @override
    def get_cache_key(self, estimand_patterns: Sequence[str]) -> object:
        return filter_by_estimand(self.margins, estimand_patterns) or None

    @override
    def accumulate(self, accumulator: TallyAccumulator, scored: ScoredEstimand) -> None:
        if any(extra.name == "equivalence" for extra in scored.result.returned.extras):
            return  # the method's own decision takes precedence
        name = scored.key.estimand
        own = scored.rows[scored.key]
        if name in self.margins and own.inference.intervals:
            converter = scored.source.sample_converter
            margins = [
                own.replicates.select_valid(converter.convert_value(name, value)) for value in self.margins[name]
            ]
            predicate = functools.partial(is_equivalent, margins=margins)
            _accumulate_interval_rate(accumulator, scored.key, own, "equivalence", predicate)


class Magnitudes(MagnitudeRules, OptionalMeasure):
    """The rates of the outcomes and errors of magnitude-based inference."""

    accepts_frequencies = True

    @override
    def get_named_estimands(self) -> Mapping[str, Collection[str]]:
        return {"smallest_effect": self.smallest_effects}

    @override
    def validate(self, name: str, estimand: Estimand, scale: Scale) -> None:
        if name in self.smallest_effects:
            self.validate_estimand(name, estimand, scale)

    @override
    def get_cache_key(self, estimand_patterns: Sequence[str]) -> object:
        smallest_effects = filter_by_estimand(self.smallest_effects, estimand_patterns)
        if not smallest_effects:
            return None
        return smallest_effects, filter_by_estimand(self.null_values, estimand_patterns), self.thresholds

    @override
    def accumulate(self, accumulator: TallyAccumulator, scored: ScoredEstimand) -> None:
        row = scored.key
        replicates = scored.rows[row].replicates
        if row.estimand not in self.smallest_effects or not len(replicates.weights):
            return
        statistics = self.compute_statistics(
            row.estimand,
            scored.result,
            scored.source.sample_converter,
            lambda levels: scored.source.evaluate(scored.configured_method, levels)[row.estimand],
            _INVERSION_Z_STEP,
        )
        if statistics is None:
            return
        is_defined = True if statistics.is_defined.all() else statistics.is_defined
        for rate in iterate_rate_masks(statistics, self._compute_relative_truth(scored), self.thresholds):
            applicable = rate.applicable & is_defined
            if isinstance(applicable, np.ndarray) and applicable.ndim:
                total_weight = replicates.sum_weights(applicable)
                outcome_weight = replicates.sum_weights(rate.occurred & applicable)
            elif applicable:
                total_weight = replicates.valid_weight
                outcome_weight = replicates.sum_weights(rate.occurred)
            else:
                continue
            key = TallyKey("magnitudes", row.scale, row.estimand, row.against, group=rate.inference, name=rate.outcome)
            add_rate(accumulator.get_tally(key)["average"], total_weight, outcome_weight)

    def _compute_relative_truth(self, scored: ScoredEstimand) -> FloatArray:
        """Return the valid replicates' true effect in units of the population's smallest effect."""
        name = scored.key.estimand
        own = scored.rows[scored.key]
        bounds = self.compute_bounds(name, scored.source.population_converter)
        ratio = np.asarray(
            own.replicates.select_valid((own.target.truth.value - bounds.origin) / bounds.smallest_effect)
        )
        if self.smallest_effects[name].in_sds:
            return np.where(np.abs(np.abs(ratio) - 1) < _SIMULATED_SD_TOLERANCE, np.sign(ratio), ratio)
        return ratio

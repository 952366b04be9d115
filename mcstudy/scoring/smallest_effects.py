"""The statistics of a magnitude-based inference on an analysis scale, for simulated and real data alike."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mcstudy.errors import InputError
from mcstudy.estimators.magnitudes import MagnitudeStatistics, MagnitudeThresholds, SmallestEffect
from mcstudy.evaluation.batch_estimate import PerReplicate, select_replicates
from mcstudy.evaluation.evaluator import EstimandResult
from mcstudy.model.estimand import Estimand
from mcstudy.model.scales import Scale
from mcstudy.model.units import UnitConverter
from mcstudy.scoring.confidence_distribution import ConfidenceDistribution, list_inversion_levels

type LevelEvaluator = Callable[[tuple[float, ...]], EstimandResult]
"""Evaluates a method again, for one estimand, at the given confidence levels."""

_SD_POWERS = {"location": 1, "effect": 1, "spread": 1, "variance": 2}


class EffectBounds(NamedTuple):
    """The value that means no effect, and the signed distance from it to the smallest important effect."""

    origin: PerReplicate
    smallest_effect: PerReplicate


@dataclass(frozen=True)
class MagnitudeRules:
    """A study's `smallest_effects` and `null_values` by estimand, and its probability `thresholds`."""

    smallest_effects: Mapping[str, SmallestEffect]
    null_values: Mapping[str, float]
    thresholds: MagnitudeThresholds

    def validate_estimand(self, name: str, estimand: Estimand, scale: Scale) -> None:
        """Raise `InputError` if the smallest effect of the estimand `name` has no meaning on `scale`."""
        smallest_effect = self.smallest_effects[name]
        if smallest_effect.in_sds and estimand.kind not in _SD_POWERS:
            raise InputError(
                f'smallest_effect.{name} is "{smallest_effect}", but {name} does not have the units of an outcome. '
                "Give a number."
            )
        if estimand.get_natural_null(scale) is not None or estimand.kind != "location":
            return
        origin = self.null_values.get(name, 0.0)
        if origin <= 0 and (scale.percent or scale.requires_positive):
            raise InputError(
                f"smallest_effect.{name} is a distance from null_values.{name}, which must be positive in percent "
                f"units and on the log and root scales; got {origin:g}."
            )

    def compute_bounds(self, name: str, converter: UnitConverter) -> EffectBounds:
        """Return the bounds on the converter's scale. Without a natural null, the origin is the study's null value."""
        value, in_sds = self.smallest_effects[name]
        estimand = converter.get_estimand(name)
        natural_null = estimand.get_natural_null(converter.scale)
        origin = self.null_values.get(name, 0.0) if natural_null is None else natural_null
        scaled_origin = converter.convert_value(name, origin)
        if in_sds:
            distance = (abs(value) * converter.get_baseline_sd()) ** _SD_POWERS[str(estimand.kind)]
            return EffectBounds(origin=scaled_origin, smallest_effect=np.copysign(distance, value))
        is_relative = converter.get_kind(name) == "location" and converter.scale.percent
        boundary = origin * (1 + value / 100) if is_relative else origin + value
        return EffectBounds(scaled_origin, converter.convert_value(name, boundary) - scaled_origin)

    def compute_statistics(
        self, name: str, result: EstimandResult, converter: UnitConverter, evaluate: LevelEvaluator, z_step: float
    ) -> MagnitudeStatistics | None:
        """Compute the statistics of the valid replicates of `result`, or None if the method gives no basis for them.

        They follow from the standard error if there is one. Otherwise `evaluate` supplies intervals at levels whose
        normal quantiles are `z_step` apart.
        """
        inference = result.inference
        has_se = inference.estimate is not None and inference.se is not None
        if not converter.scale.has_true_values or not (has_se or inference.intervals):
            return None
        bounds = self.compute_bounds(name, converter)
        if inference.estimate is not None and inference.se is not None:
            origin, smallest_effect = (select_replicates(values, result.valid_mask) for values in bounds)
            return MagnitudeStatistics.from_se(inference.estimate - origin, inference.se, inference.df, smallest_effect)

        at_many_levels = evaluate(list_inversion_levels(z_step, self.thresholds.probabilities))
        if len(at_many_levels.inference.intervals) < 2:  # the method has one fixed level
            return None
        distribution = ConfidenceDistribution(at_many_levels)
        sign = np.sign(bounds.smallest_effect)
        benefit_z = sign * distribution.compute_exceedance_z(bounds.origin + bounds.smallest_effect)
        harm_z = -sign * distribution.compute_exceedance_z(bounds.origin - bounds.smallest_effect)
        return MagnitudeStatistics(*(select_replicates(z, result.valid_mask) for z in (benefit_z, harm_z)))

"""Select the estimands on which each method is scored, and pair their true values with their null values."""

import functools
import math
from collections.abc import Collection

import numpy as np

from mcstudy.model.configured_method import ConfiguredMethod
from mcstudy.model.estimand import Estimand, match_name
from mcstudy.model.sample import Sample
from mcstudy.model.scales import Scale, convert_log_to_percent
from mcstudy.model.units import UnitConverter
from mcstudy.scoring.target import Target, Truth, build_target
from mcstudy.simulation.truth import TruthResolver
from mcstudy.study.specification import SimulationSpec

_get_undeclared_estimand = functools.cache(Estimand)


def get_estimand(spec: SimulationSpec, name: str) -> Estimand:
    """Return the declaration of `name`, or one without a kind or a null value if it is undeclared."""
    return spec.find_estimand(name) or _get_undeclared_estimand(name)


class TargetResolver:
    """The targets for one set of design arguments. Those that are the same in every sample are memoized."""

    def __init__(self, spec: SimulationSpec, truths: TruthResolver) -> None:
        self.truths = truths
        self._spec = spec
        self._scored_estimands: dict[Scale, dict[str, list[str]]] = {}
        self._constant_targets: dict[tuple[Scale, str, str], Target] = {}

    def list_applicable_estimands(self, configured_method: ConfiguredMethod, scale: Scale) -> list[str]:
        """Return the method's estimands that exist in this cell and on `scale`, requested or not."""
        if scale.name not in configured_method.method.scales:
            return []
        names = []
        truth = configured_method.method.truth
        for pattern in self.truths.list_names(truth) if truth else configured_method.estimands:
            if matches := [name for name in self.truths.names if match_name(name, pattern)]:
                names += matches
            elif "*" not in pattern and not self._is_excluded_by_design(pattern):
                names.append(pattern)
        if not scale.has_true_values:
            names = [name for name in names if get_estimand(self._spec, name).get_natural_null(scale) is not None]
        return list(dict.fromkeys(names))

    def _is_excluded_by_design(self, name: str) -> bool:
        """Return whether `name` is a catalogue estimand that the design would have stated if it applied."""
        estimand = self._spec.find_estimand(name)
        return bool(
            self._spec.design.states_all_truths and estimand and estimand.built_in and not estimand.has_definition
        )

    def list_scored_estimands(
        self, configured_method: ConfiguredMethod, scale: Scale, array_names: Collection[str]
    ) -> list[str]:
        """Return the applicable estimands that the study requests of a method.

        The first call for a scale resolves the true values of all methods, so that they share any simulation.
        """
        if scale not in self._scored_estimands:
            by_method = {
                method.label: list(filter(self._spec.is_requested, self.list_applicable_estimands(method, scale)))
                for method in self._spec.configured_methods
            }
            if scale.has_true_values:
                self.truths.prefetch(scale, [name for names in by_method.values() for name in names], array_names)
            self._scored_estimands[scale] = by_method
        return self._scored_estimands[scale][configured_method.label]

    def resolve(self, scale: Scale, name: str, against: str, sample: Sample) -> Target:
        """Return the target of `name` in the units of `scale` (`against` is "own") or of the study ("stated")."""
        if (scale, name, against) in self._constant_targets:
            return self._constant_targets[scale, name, against]
        estimand = get_estimand(self._spec, name)
        null_value = self._spec.null_values.get(name, estimand.get_natural_null(scale))
        alternative = "two-sided" if estimand.is_omnibus else self._spec.alternative
        if against == "stated":
            truth = self._resolve_stated_truth(name, str(estimand.kind), sample)
            target = Target(truth, math.nan, math.nan)
            if null_value is not None:
                target = build_target(truth, null_value, alternative)
        elif scale.has_true_values:
            if null_value is not None:
                null_value = self.build_converter(scale, sample).convert_value(name, null_value)
            target = build_target(self.truths.resolve(scale, name, sample), null_value, alternative)
            if estimand.null_proxy and math.isnan(target.null_distance) and np.all(null_value == estimand.null):
                proxy = build_target(self.truths.resolve(scale, estimand.null_proxy, sample), null_value, alternative)
                target = target._replace(null_distance=proxy.null_distance)
        else:  # ranks have no true value, but their null hypothesis is true wherever the latent model's is
            latent_truth = self.truths.resolve(self.truths.latent_scale, name, sample)
            latent_target = build_target(latent_truth, null_value, alternative)
            target = Target(Truth(), math.nan if null_value is None else null_value, latent_target.null_distance)
        if not self.truths.has_truth_functions:
            self._constant_targets[scale, name, against] = target
        return target

    def build_converter(self, scale: Scale, sample: Sample) -> UnitConverter:
        """Build the converter to `scale` that uses the population's statistics, which say what is true."""

        def get_reference_mean(name: str, reference_scale: Scale) -> object:
            return self.truths.resolve_reference_mean(
                reference_scale, get_estimand(self._spec, name), name, sample
            ).value

        return UnitConverter(
            scale=scale,
            get_estimand=functools.partial(get_estimand, self._spec),
            get_kind=self._spec.get_kind,
            get_reference_mean=get_reference_mean,
            get_baseline_sd=lambda: self.truths.resolve_baseline_sd(scale, sample).value,
        )

    def _resolve_stated_truth(self, name: str, kind: str, sample: Sample) -> Truth:
        latent = self.truths.resolve(self.truths.latent_scale, name, sample)
        value = convert_log_to_percent(kind, latent.value)
        mcse = np.max(abs(convert_log_to_percent(kind, latent.value + latent.mcse) - value)) if latent.mcse else 0.0
        # Rounding undoes the error of the conversion to logs and back, so that 10 is reported as 10.
        return Truth(value if np.ndim(value) else float(f"{value:.13g}"), mcse)

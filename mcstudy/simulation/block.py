"""Evaluate the methods on one block of replicates and add their results to the tallies."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mcstudy.evaluation.batch_estimate import PerReplicate
from mcstudy.evaluation.evaluator import EstimandResult, evaluate_method
from mcstudy.evaluation.failures import Failure
from mcstudy.model.configured_method import ConfiguredMethod
from mcstudy.model.estimand import match_name
from mcstudy.model.parameters import flatten_value
from mcstudy.model.sample import Sample
from mcstudy.model.scales import STATED_KINDS, Scale
from mcstudy.model.units import UnitConverter
from mcstudy.scoring.accumulate import (
    ReplicateWeights,
    ScoredEstimand,
    ScoringInput,
    accumulate_comparison,
    accumulate_failures,
    accumulate_summary,
)
from mcstudy.scoring.optional_measures import OptionalMeasure, build_optional_measures
from mcstudy.scoring.tallies import TallyAccumulator, TallyKey, Track
from mcstudy.scoring.target import Target, Truth
from mcstudy.simulation.cell import Block, CellSimulator
from mcstudy.simulation.distinct_samples import merge_equal_samples
from mcstudy.simulation.method_context import build_context, find_domain_failures, validate_own_p_value
from mcstudy.simulation.sample_units import build_sample_converter, convert_null_value
from mcstudy.simulation.targets import get_estimand
from mcstudy.simulation.user_inputs import prepare_for_built_in_method
from mcstudy.study.specification import SimulationSpec

type ScoreObserver = Callable[[int, Sequence[ScoredEstimand]], None]  # takes a method's index and its scores


def _get_scaled_sample(block: Block, samples: dict[Scale, Sample], scale: Scale) -> Sample:
    if scale not in samples:
        samples[scale] = block.sample.apply_scale(scale, block.spec.design.outcome)
    return samples[scale]


class ScaledBlock:
    """A block on one scale. `sample` has the values that methods receive."""

    def __init__(self, block: Block, scale: Scale) -> None:
        self.block = block
        self.scale = scale
        self.spec = block.spec
        self.sample = block.sample.apply_scale(scale, self.spec.design.outcome, self.spec.design.pools_ranks)
        self._sample_converter: UnitConverter | None = None
        self._domain_failures = self._find_domain_failures() if scale.requires_positive else []

    @property
    def sample_converter(self) -> UnitConverter:
        """Converts values in the design's units with each replicate's own statistics."""
        if self._sample_converter is None:
            # The closure must not refer to `self`: a cycle would keep the block's arrays until a garbage collection.
            get_sample = functools.partial(_get_scaled_sample, self.block, {self.scale: self.sample})
            self._sample_converter = build_sample_converter(self.spec, self.scale, get_sample)
        return self._sample_converter

    @property
    def population_converter(self) -> UnitConverter:
        """Converts values in the design's units with the population's statistics."""
        return self.block.targets.build_converter(self.scale, self.block.sample)

    def evaluate(
        self, configured_method: ConfiguredMethod, levels: tuple[float, ...] | None = None
    ) -> dict[str, EstimandResult]:
        """Evaluate a method for each estimand on which it is scored, at `levels` or at the study's."""
        block = self.block
        names = block.list_scored_estimands(configured_method, self.scale)
        if not names:
            return {}
        takes_truth = "truth" in configured_method.method.requested_arguments
        context = build_context(
            self.spec,
            block.cell,
            configured_method,
            self.scale,
            self.sample,
            start=block.start,
            null_values={name: self._resolve_null_value(name) for name in names},
            true_values=self._resolve_true_values(configured_method) if takes_truth else None,
            input_failures=self._domain_failures,
        )
        sample = self.sample
        if configured_method.method.built_in and not self.spec.design.built_in:
            sample = prepare_for_built_in_method(sample, configured_method, self.spec.design.outcome)
        return evaluate_method(configured_method, sample, context._replace(levels=levels) if levels else context)

    def score(self, configured_method: ConfiguredMethod) -> list[ScoredEstimand]:
        """Evaluate a method and pair each of its results with its targets."""
        results = self.evaluate(configured_method)
        return [self._attach_targets(configured_method, name, result) for name, result in results.items()]

    def _find_domain_failures(self) -> list[Failure]:
        if self.scale.percent and not self.scale.rounding:
            # The raw values are exponentials of the latent ones, so they are positive unless the design has zeros.
            values = flatten_value(tuple(self.block.cell.values.values()))
            may_be_zero = [getattr(value, "may_be_zero", False) for value in values]
            if not any(may_be_zero):
                return []
        return find_domain_failures(self.sample, self.scale, self.spec.design.outcome)

    def _resolve_null_value(self, name: str) -> PerReplicate:
        """Return the value that is tested. An analyst converts it with the sample's mean, not the population's."""
        if name in self.spec.null_values and not self.scale.has_design_units:
            return convert_null_value(self.spec, self.sample_converter, name)
        return self.block.resolve_target(self.scale, name).null_value

    def _resolve_true_values(self, configured_method: ConfiguredMethod) -> dict[str, PerReplicate]:
        """Return the `truth` argument, which covers all of the method's estimands, requested or not.

        Where the null hypothesis is true this is the null value, which is exact even if the true value is simulated
        or the scale has none.
        """
        block = self.block
        names = block.targets.list_applicable_estimands(configured_method, self.scale)
        if self.scale.has_true_values:
            block.targets.truths.prefetch(self.scale, names, block.sample.names)
        targets = {name: block.resolve_target(self.scale, name) for name in names}
        return {
            name: target.null_value if target.null_distance == 0 else target.truth.value
            for name, target in targets.items()
        }

    def _attach_targets(self, configured_method: ConfiguredMethod, name: str, result: EstimandResult) -> ScoredEstimand:
        block = self.block
        scale = self.scale
        estimand = get_estimand(self.spec, name)
        target = block.resolve_target(scale, name)
        if result.has_fixed_null:
            validate_own_p_value(self.spec, configured_method, name)
            if estimand.get_natural_null(scale) is None and name not in self.spec.null_values:
                # The p value tests whatever the method's author intended, which is unknown.
                target = Target(target.truth, null_value=math.nan, null_distance=math.nan)

        if not configured_method.method.has_true_values:
            target = Target(Truth(), target.null_value, null_distance=math.nan)

        replicates = ReplicateWeights(
            block.sample.replicate_count, result.valid_mask, block.probabilities, block.frequencies
        )
        inference = result.inference if scale.has_true_values else result.inference.drop_estimates()
        key = TallyKey("summary", scale.name, name, "own")
        rows = {key: ScoringInput(inference, target, replicates)}
        if scale.has_stated_rows and estimand.kind in STATED_KINDS and configured_method.method.has_true_values:
            rows[TallyKey("summary", scale.name, name, "stated")] = self._convert_row(name, estimand.kind, rows[key])
        return ScoredEstimand(
            key=key,
            rows=rows,
            result=result,
            estimand=estimand,
            scale=scale,
            levels=self.spec.get_levels(configured_method),
            start=block.start,
            source=self,
            configured_method=configured_method,
        )

    def _convert_row(self, name: str, kind: str, own: ScoringInput) -> ScoringInput:
        """Return the row `own` in the units of the study file."""
        target = self.block.resolve_target(self.scale, name, "stated")
        if not isinstance(target.null_value, np.ndarray) and math.isnan(target.null_value):
            # Without a null value in stated units, the hypothesis is that of the row in the scale's own units.
            target = Target(target.truth, target.null_value, own.target.null_distance)
        get_reference_mean = self.sample_converter.get_reference_mean
        inference = own.inference.convert_to_stated_units(
            self.scale, kind, lambda: own.replicates.select_valid(get_reference_mean(name, self.scale))
        )
        return ScoringInput(inference, target, own.replicates)


def accumulate_method(
    accumulator: TallyAccumulator,
    scored_estimands: Sequence[ScoredEstimand],
    optional_measures: Sequence[OptionalMeasure],
    alpha: float,
) -> None:
    """Add one method's results on one scale to the tallies of its own track."""
    for scored in scored_estimands:
        if scored.result.failures or scored.result.warnings:
            accumulate_failures(accumulator, scored)
        own_tally = None
        for row, row_input in scored.rows.items():
            own_tally = accumulate_summary(accumulator, row, scored.levels, row_input, alpha, own_tally)
        for measure in optional_measures:
            measure.validate(scored.key.estimand, scored.estimand, scored.scale)
            measure.accumulate(accumulator, scored)


def _accumulate_comparisons(
    accumulator: TallyAccumulator,
    track: Track,
    scored_estimands: Sequence[ScoredEstimand],
    scored_references: Sequence[ScoredEstimand],
    alpha: float,
) -> None:
    references = {scored.key: scored for scored in scored_references}
    for scored in scored_estimands:
        if scored.key in references and any(match_name(scored.key.estimand, pattern) for pattern in track.estimands):
            reference = references[scored.key]
            levels = [level for level in scored.levels if level in reference.levels]
            for row, row_input in scored.rows.items():
                accumulate_comparison(accumulator, row, levels, row_input, reference.rows[row], alpha)


def _accumulate_scale(
    spec: SimulationSpec,
    block: ScaledBlock,
    optional_measures: Sequence[OptionalMeasure],
    accumulators: Mapping[Track, TallyAccumulator],
    observe_scores: ScoreObserver | None,
) -> None:
    scores: dict[int, list[ScoredEstimand]] = {}
    for track, accumulator in accumulators.items():
        for index in (track.method_index, track.reference_index):
            if index is not None and index not in scores:
                scores[index] = block.score(spec.configured_methods[index])
                if observe_scores:
                    observe_scores(index, scores[index])
        method_scores = scores[track.method_index]
        if track.reference_index is None:
            accumulate_method(accumulator, method_scores, optional_measures, spec.alpha)
        else:
            _accumulate_comparisons(accumulator, track, method_scores, scores[track.reference_index], spec.alpha)


class BlockUsage(NamedTuple):
    """What a block needed: the values in memory for each replicate, and the fraction of replicates that it scored."""

    values_per_replicate: int
    scored_fraction: float = 1.0


def accumulate_block(
    simulator: CellSimulator,
    start: int,
    count: int,
    accumulators: Mapping[Track, TallyAccumulator],
    observe_scores: ScoreObserver | None = None,
) -> BlockUsage:
    """Simulate the replicates [start, start + count) on every scale."""
    block = simulator.draw_block(start, count)
    optional_measures = build_optional_measures(simulator.spec)
    block = merge_equal_samples(block, [item.method for item in simulator.spec.configured_methods], optional_measures)
    for scale in simulator.get_scales():
        _accumulate_scale(simulator.spec, ScaledBlock(block, scale), optional_measures, accumulators, observe_scores)
    return BlockUsage(block.sample.count_stored_values(), block.sample.replicate_count / count)

"""Add one block of a method's results to the summary, failure, comparison and estimate tallies."""

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np

from mcstudy.evaluation.batch_estimate import PerReplicate, select_replicates
from mcstudy.evaluation.evaluator import EstimandResult
from mcstudy.evaluation.intervals import BatchInference
from mcstudy.kernels.comparison_tally import (
    add_estimate_differences,
    add_interval_differences,
    add_rejection_differences,
)
from mcstudy.kernels.compilation.jit import Array, BoolArray, FloatArray, IntArray, as_readonly_float_array
from mcstudy.kernels.tally import add_average, add_intervals, add_pair
from mcstudy.model.configured_method import ConfiguredMethod
from mcstudy.model.estimand import Estimand
from mcstudy.model.scales import Scale
from mcstudy.model.units import UnitConverter
from mcstudy.scoring.messages import join_message
from mcstudy.scoring.tallies import ESTIMATE_COLUMNS, THRESHOLDS, TallyAccumulator, TallyKey, view_tallies
from mcstudy.scoring.target import Target

_COVERAGE_TOLERANCE = 1e-15  # relative; intervals are closed, to within rounding


@functools.lru_cache(maxsize=8)
def _get_unit_weights(count: int) -> FloatArray:
    return as_readonly_float_array(np.ones(count))


class SampleFrequencies(NamedTuple):
    """For each distinct sample of a block, how many replicates have it, and the index of the first, ascending."""

    counts: FloatArray
    first_indices: IntArray


class ReplicateWeights:
    """Which replicates of a block are valid, and their weights.

    Attributes:
        drawn_count: The number of replicates, valid or not.
        valid_mask: True for the valid replicates; None if all are valid.
        probabilities: The probability of each enumerated outcome; None if each replicate has weight 1.
        frequencies: If each replicate stands for all those with an equal sample, their number, which is its weight.
        weights: The weights of the valid replicates.
        valid_weight: The sum of `weights`.
    """

    __slots__ = ("drawn_count", "frequencies", "probabilities", "valid_mask", "valid_weight", "weights")

    def __init__(
        self,
        drawn_count: int,
        valid_mask: BoolArray | None = None,
        probabilities: FloatArray | None = None,
        frequencies: SampleFrequencies | None = None,
    ) -> None:
        self.drawn_count = drawn_count
        self.valid_mask = valid_mask
        self.frequencies = frequencies
        self.probabilities = probabilities = frequencies.counts if frequencies else probabilities
        if probabilities is None:
            valid_count = drawn_count if valid_mask is None else int(np.count_nonzero(valid_mask))
            self.weights = _get_unit_weights(1 << drawn_count.bit_length())[:valid_count]
            self.valid_weight = float(valid_count)
        else:
            self.weights = as_readonly_float_array(self.select_valid(probabilities))
            self.valid_weight = self.weights.sum()

    def select_valid(self, values: Any) -> Any:
        """Return the values of the valid replicates. A scalar is returned unchanged."""
        return values if self.valid_mask is None else select_replicates(values, self.valid_mask)

    def count_replicates(self, mask: BoolArray | None) -> int:
        """Return the number of replicates where `mask`, of shape (drawn_count,), is true; None selects all."""
        if self.frequencies:
            return int(self.frequencies.counts.sum(where=True if mask is None else mask))
        return self.drawn_count if mask is None else int(np.count_nonzero(mask))

    def get_block_index(self, index: int) -> int:
        """Return the index in the block of the first replicate that the one at `index` stands for."""
        return int(self.frequencies.first_indices[index]) if self.frequencies else index

    def sum_weights(self, mask: BoolArray) -> float:
        """Return the total weight of the valid replicates where `mask`, of shape (valid replicate,), is true."""
        return float(np.count_nonzero(mask) if self.probabilities is None else self.weights[mask].sum())


class ScoringInput(NamedTuple):
    """The inference of the valid replicates, with its target and their weights."""

    inference: BatchInference
    target: Target
    replicates: ReplicateWeights

    @property
    def valid_truth(self) -> PerReplicate:
        """The true value of the valid replicates."""
        truth: PerReplicate = self.replicates.select_valid(self.target.truth.value)
        return truth


class ScoredBlock(Protocol):
    """What optional measures need of the block on which a method ran."""

    @property
    def sample_converter(self) -> UnitConverter:
        """Converts with each replicate's own statistics. Every decision uses it, as it must with real data."""

    @property
    def population_converter(self) -> UnitConverter:
        """Converts with the population's statistics, to say what is true."""

    def evaluate(
        self, configured_method: ConfiguredMethod, levels: tuple[float, ...] | None = None
    ) -> dict[str, EstimandResult]:
        """Evaluate a method at `levels`, or at the study's."""


class ScoredEstimand(NamedTuple):
    """Everything that the tallies need of one method, estimand and scale in one block.

    Attributes:
        key: The summary key of the row in the units of `scale`, without a level.
        rows: That row first, then the row in stated units if there is one.
        result: The method's result.
        estimand: The estimand's declaration.
        scale: The scale on which the method ran.
        levels: The method's confidence levels.
        start: The index of the block's first replicate.
        source: The block on which the method ran.
        configured_method: The method.
    """

    key: TallyKey
    rows: dict[TallyKey, ScoringInput]
    result: EstimandResult
    estimand: Estimand
    scale: Scale
    levels: tuple[float, ...]
    start: int
    source: ScoredBlock
    configured_method: ConfiguredMethod


def accumulate_failures(accumulator: TallyAccumulator, scored: ScoredEstimand) -> None:
    """Count the failures and the warnings of `scored`."""
    row = scored.key
    replicates = scored.rows[row].replicates
    for failure in scored.result.failures:
        key = TallyKey("failures", row.scale, row.estimand, group="failure", name=failure.key)
        first_replicate = scored.start + 1 + replicates.get_block_index(int(failure.mask.argmax()))
        message = join_message(failure.message, failure.traceback)
        accumulator.record_failures(key, message, replicates.count_replicates(failure.mask), first_replicate)
    for name, warning in scored.result.warnings.items():
        key = TallyKey("failures", row.scale, row.estimand, group="warning", name=name)
        first_replicate = scored.start + 1 + replicates.get_block_index(min(warning.indices))
        accumulator.record_failures(key, join_message(warning.message, ""), len(warning.indices), first_replicate)


def accumulate_summary(
    accumulator: TallyAccumulator,
    row: TallyKey,
    levels: tuple[float, ...],
    scored: ScoringInput,
    alpha: float,
    own_tally: Array | None = None,
) -> Array:
    """Add a block to the summary tallies of `row` at each of `levels`, and return the tally of the first level.

    A row in stated units has the p values of the row in the scale's own units, so it copies them from `own_tally`.
    """
    inference = scored.inference
    weights = scored.replicates.weights
    truth = scored.valid_truth
    tally = accumulator.get_tally(TallyKey("summary", row.scale, row.estimand, row.against, levels[0]))
    _add_counts_and_target(tally, scored, truth)

    # A constant truth is subtracted inside the kernels, which saves an array.
    has_varying_truth = isinstance(truth, np.ndarray)
    origin = 0.0 if has_varying_truth or math.isnan(truth) else float(truth)
    if len(weights) and inference.estimate is not None:
        estimate = as_readonly_float_array(inference.estimate - truth if has_varying_truth else inference.estimate)
        se = weights if inference.se is None else as_readonly_float_array(inference.se)
        add_pair(tally["errors"], estimate, origin, se, True, weights)
        if inference.se is not None:
            tally["se_weight"] = tally["se_weight"][()] + scored.replicates.valid_weight
    if len(weights) and inference.p_value is not None:
        tally["tested_weight"] = tally["tested_weight"][()] + scored.replicates.valid_weight
        if own_tally is None:
            inference.p_value.accumulate_rejections(tally["rejections"], (alpha, *THRESHOLDS), weights)
        else:
            tally["rejections"] = own_tally["rejections"]

    tolerance = _COVERAGE_TOLERANCE * abs(origin)
    for level in levels:
        level_tally = tally
        if level != levels[0]:
            level_tally = accumulator.get_tally(TallyKey("summary", row.scale, row.estimand, row.against, level))
            _copy_shared_fields(tally, level_tally)
        if len(weights) and level in inference.intervals:
            interval = inference.intervals[level]
            add_intervals(
                level_tally["misses"],
                level_tally["widths"],
                as_readonly_float_array(interval.lower - truth if has_varying_truth else interval.lower),
                as_readonly_float_array(interval.upper - truth if has_varying_truth else interval.upper),
                origin - tolerance,
                origin + tolerance,
                weights,
            )
    return tally


def _add_counts_and_target(tally: Array, scored: ScoringInput, valid_truth: PerReplicate) -> None:
    replicates = scored.replicates
    # `[()]` reads a field as a scalar, whose arithmetic is faster than that of an array of shape ().
    tally["drawn_count"] = tally["drawn_count"][()] + replicates.count_replicates(None)
    tally["valid_weight"] = tally["valid_weight"][()] + replicates.valid_weight
    if replicates.valid_mask is not None:
        failed_count = replicates.count_replicates(~replicates.valid_mask)
        tally["failed_count"] += failed_count
        if replicates.probabilities is None:
            tally["failed_weight"] += failed_count
        else:
            tally["failed_weight"] += replicates.probabilities[~replicates.valid_mask].sum()
    tally["truth_mcse"] = scored.target.truth.mcse
    tally["null_distance"] = max(scored.target.null_distance, tally["null_distance"][()])
    _add_values(tally["truths"], valid_truth, replicates.weights)
    _add_values(tally["null_values"], replicates.select_valid(scored.target.null_value), replicates.weights)


def _add_values(average: FloatArray, values: PerReplicate, weights: FloatArray) -> None:
    """Add `values` to `average`. A constant is stored exactly, with weight 1, even if no replicate is valid."""
    if not isinstance(values, np.ndarray):
        average[:2] = 1.0, values
    elif len(values):
        add_average(average, as_readonly_float_array(values), weights)


def _copy_shared_fields(source: Array, target: Array) -> None:
    """Copy the fields of a summary tally that do not depend on the level."""
    misses = target["misses"].copy()
    widths = target["widths"].copy()
    target[...] = source
    target["misses"] = misses
    target["widths"] = widths


def accumulate_comparison(
    accumulator: TallyAccumulator,
    row: TallyKey,
    levels: Iterable[float],
    scored: ScoringInput,
    scored_reference: ScoringInput,
    alpha: float,
) -> None:
    """Add the paired differences between a method and its reference, over the replicates that are valid for both."""
    shared = scored.replicates
    method = scored.inference
    reference = scored_reference.inference
    masks = [mask for mask in (shared.valid_mask, scored_reference.replicates.valid_mask) if mask is not None]
    if masks:
        shared_mask = np.logical_and.reduce(masks)
        shared = ReplicateWeights(shared.drawn_count, shared_mask, shared.probabilities, shared.frequencies)
        method = method.select_replicates(scored.replicates.select_valid(shared.valid_mask))
        reference = reference.select_replicates(scored_reference.replicates.select_valid(shared.valid_mask))
    weights = shared.weights
    truth = shared.select_valid(scored.target.truth.value)
    if isinstance(truth, np.ndarray) and np.isnan(truth).any():
        truth = math.nan
    # A constant truth is subtracted inside the kernels, which saves an array.
    origin = 0.0 if isinstance(truth, np.ndarray) else float(truth)
    tolerance = _COVERAGE_TOLERANCE * abs(origin)

    def centre_values(*arrays: FloatArray) -> tuple[FloatArray, ...]:
        return tuple(
            as_readonly_float_array(values - truth if isinstance(truth, np.ndarray) else values) for values in arrays
        )

    for level in levels:
        tally = accumulator.get_tally(TallyKey("comparisons", row.scale, row.estimand, row.against, level))
        tally["shared_count"] = tally["shared_count"][()] + shared.count_replicates(shared.valid_mask)
        if not len(weights):
            continue
        if method.estimate is not None and reference.estimate is not None:
            estimates = centre_values(method.estimate, reference.estimate)
            add_estimate_differences(
                tally["errors"], tally["bias"], tally["squared_error"], *estimates, origin, weights
            )
        if method.p_value is not None and reference.p_value is not None:
            rejections = method.p_value.is_significant(alpha), reference.p_value.is_significant(alpha)
            add_rejection_differences(tally["rejection"], *rejections, weights)
        if level in method.intervals and level in reference.intervals:
            limits = centre_values(*method.intervals[level], *reference.intervals[level])
            add_interval_differences(
                tally["coverage"], tally["width"], limits, origin - tolerance, origin + tolerance, weights
            )


def accumulate_estimates(
    accumulator: TallyAccumulator,
    row: TallyKey,
    levels: tuple[float, ...],
    scored: ScoringInput,
    replicate_numbers: IntArray,
) -> None:
    """Store a row of ESTIMATE_COLUMNS for each level and each of `replicate_numbers`, which count from 1."""
    inference = scored.inference
    valid = slice(None) if scored.replicates.valid_mask is None else scored.replicates.valid_mask
    p_value = None if inference.p_value is None else np.asarray(inference.p_value)
    for level in levels:
        rows = np.full((len(replicate_numbers), len(ESTIMATE_COLUMNS)), np.nan)
        columns = view_tallies("estimates", rows)
        columns["replicate"] = replicate_numbers
        columns["truth"] = scored.target.truth.value
        columns["failed"] = 1.0
        valid_columns = {"estimate": inference.estimate, "se": inference.se, "p_value": p_value, "failed": 0.0}
        if level in inference.intervals:
            valid_columns |= inference.intervals[level]._asdict()
        for name, values in valid_columns.items():
            if values is not None:
                columns[name][valid] = values
        accumulator.append_estimates(TallyKey("estimates", row.scale, row.estimand, row.against, level), rows)

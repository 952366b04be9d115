"""Accumulate the tallies of replicates simulated by other software."""

import math

import numpy as np

from mcstudy.data.replicate_table import VALID, ReplicateTable
from mcstudy.errors import InputError
from mcstudy.evaluation.batch_estimate import BatchEstimate
from mcstudy.evaluation.intervals import derive_inference
from mcstudy.kernels.compilation.jit import BoolArray, IntArray
from mcstudy.scoring.accumulate import (
    ReplicateWeights,
    ScoringInput,
    accumulate_comparison,
    accumulate_estimates,
    accumulate_summary,
)
from mcstudy.scoring.histogram_measures import accumulate_histograms
from mcstudy.scoring.tallies import TallyAccumulator, TallyKey
from mcstudy.scoring.target import Truth, build_target
from mcstudy.study.settings import StudySettings


class ReplicateScorer:
    """Scores the rows of a `ReplicateTable`. The null value is unknown if `settings` has none for `estimand`."""

    def __init__(self, replicates: ReplicateTable, settings: StudySettings, estimand: str) -> None:
        self._replicates = replicates
        self._settings = settings
        self._levels = tuple(settings.levels)
        self._null_value = settings.null_values.get(estimand, math.nan)
        self._key = TallyKey("summary", "raw", estimand, "own")

    def accumulate_summary(self, method_index: int, rows: IntArray) -> TallyAccumulator:
        """Return the tallies of a method's `rows` in one cell."""
        accumulator = TallyAccumulator()
        scored = self._build_scoring_input(method_index, rows)
        replicate_numbers = self._replicates.replicate_numbers[rows]
        accumulate_summary(accumulator, self._key, self._levels, scored, self._settings.alpha)
        accumulate_estimates(accumulator, self._key, self._levels, scored, replicate_numbers)
        accumulate_histograms(accumulator, self._key, scored, self._settings.measures, is_whole_cell=True)
        failure_codes = self._replicates.failure_codes[rows]
        for code in np.unique(failure_codes[failure_codes != VALID]):
            reason = self._replicates.failure_reasons[code]
            failed_numbers = replicate_numbers[failure_codes == code]
            key = TallyKey("failures", self._key.scale, self._key.estimand, group="failure", name=reason)
            accumulator.record_failures(key, reason, len(failed_numbers), failed_numbers[0])
        return accumulator

    def accumulate_comparison(
        self, method_index: int, rows: IntArray, reference_index: int, reference_rows: IntArray
    ) -> TallyAccumulator:
        """Return the tallies of the paired differences, over the replicates that are valid for both methods."""
        numbers = self._replicates.replicate_numbers
        rows = rows[self._replicates.failure_codes[rows] == VALID]
        reference_rows = reference_rows[self._replicates.failure_codes[reference_rows] == VALID]
        _, shared, reference_shared = np.intersect1d(
            numbers[rows], numbers[reference_rows], assume_unique=True, return_indices=True
        )
        scored = self._build_scoring_input(method_index, rows[shared])
        scored_reference = self._build_scoring_input(reference_index, reference_rows[reference_shared])
        if not np.array_equal(scored.valid_truth, scored_reference.valid_truth):
            # Errors about different true values are not comparable.
            scored = scored._replace(target=build_target(Truth(), math.nan))
        accumulator = TallyAccumulator()
        accumulate_comparison(accumulator, self._key, self._levels, scored, scored_reference, self._settings.alpha)
        return accumulator

    def _build_scoring_input(self, method_index: int, rows: IntArray) -> ScoringInput:
        valid_mask = self._replicates.failure_codes[rows] == VALID
        valid = self._replicates.build_estimate(method_index, rows[valid_mask]) if valid_mask.any() else BatchEstimate()
        return ScoringInput(
            inference=derive_inference(
                valid, self._levels, self._null_value, self._settings.alternative, self._settings.alpha
            ),
            target=build_target(self._read_truth(rows, valid_mask), self._null_value, self._settings.alternative),
            replicates=ReplicateWeights(len(rows), None if valid_mask.all() else valid_mask),
        )

    def _read_truth(self, rows: IntArray, valid_mask: BoolArray) -> Truth:
        """Return one number if `rows` agree on the true value, and otherwise one for each row."""
        truths = self._replicates.truth[rows]
        is_missing = np.isnan(truths)
        if is_missing.all():
            return Truth()
        if (is_missing & valid_mask).any():
            table = self._replicates.table
            row_number = table.row_numbers[rows[is_missing & valid_mask][0]]
            raise InputError(f"{table.source}, row {row_number}: the truth is missing.")
        present = truths[~is_missing]
        return Truth(float(present[0]) if present.min() == present.max() else np.where(is_missing, present[0], truths))

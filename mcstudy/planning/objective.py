"""The objective of a plan: the measure that its goal names, and its margin over the target."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from mcstudy.planning.evaluations import Evaluation
from mcstudy.planning.settings import MEASURES, RATES, SIGNED_MEASURES, PlanSettings
from mcstudy.scoring.tallies import TallyKey

_MIN_RELATIVE_MCSE = 1e-9  # keeps z finite for a measure without Monte Carlo error


@dataclass(frozen=True, kw_only=True)
class CellMeasures:
    """The measures of one method in one cell.

    Attributes:
        is_exact: Whether they come from enumerating the sample space.
        summary: For each row of the summary table, its values by column name.
        averages: For each extra and each magnitude outcome, its mean and the mean's MCSE.
        unit_factors: For each row of the summary table, the factor that converts the objective to the design's units.
    """

    is_exact: bool
    summary: Mapping[TallyKey, dict[str, Any]]
    averages: Mapping[TallyKey, tuple[float, float]]
    unit_factors: Mapping[TallyKey, float] = frozendict()

    def get_auxiliary_measure(self, row: TallyKey, name: str, inference: str | None = None) -> tuple[float, float]:
        """Return the mean and MCSE for `row` of the extra `name`, or of the outcome `name` of a magnitude `inference`.

        Both are NaN if the method does not provide it.
        """
        table = "magnitudes" if inference else "extras"
        for against in (row.against, "own"):
            for level in (row.level, None):
                key = row._replace(table=table, against=against, level=level, group=inference, name=name)
                if key in self.averages:
                    return self.averages[key]
        return math.nan, math.nan


class ObjectiveValue(NamedTuple):
    """The objective in one cell.

    Attributes:
        achieved: Its value. For a rate, a failed replicate counts against the goal. NaN if all failed.
        mcse: The MCSE of `achieved`.
        among_valid: Its value among the replicates that did not fail.
        failure_rate: The proportion of replicates that failed.
        failed_count: Their number.
    """

    achieved: float
    mcse: float
    among_valid: float
    failure_rate: float
    failed_count: int = 0


def compute_objective(settings: PlanSettings, measures: CellMeasures, row: TallyKey) -> ObjectiveValue:
    """Compute the objective for the summary `row`. It is NaN if `measures` has no such row."""
    summary = measures.summary.get(row)
    if summary is None:
        return ObjectiveValue(achieved=math.nan, mcse=math.nan, among_valid=math.nan, failure_rate=0.0)
    if settings.goal == "clear":
        value, mcse = measures.get_auxiliary_measure(row, "clear", settings.inference)
    elif settings.goal in (*RATES, *MEASURES) and settings.goal in summary:
        value = summary[settings.goal]
        mcse = summary[f"{settings.goal}_mcse"]
    else:
        value, mcse = measures.get_auxiliary_measure(row, settings.goal)

    failure_rate = summary["failure_rate"]
    is_upper_bound = settings.at_most is not None
    if failure_rate == 1:
        achieved = mcse = math.nan
    elif settings.is_rate:
        achieved = value * (1 - failure_rate) + (failure_rate if is_upper_bound else 0.0)
        mcse = 0.0 if measures.is_exact else math.sqrt(abs(achieved * (1 - achieved)) / summary["replicates"])
    else:
        factor = measures.unit_factors.get(row, 1.0)
        achieved = value = factor * (abs(value) if is_upper_bound and settings.goal in SIGNED_MEASURES else value)
        mcse *= factor
    return ObjectiveValue(
        achieved=achieved, mcse=mcse, among_valid=value, failure_rate=failure_rate, failed_count=summary["failed"]
    )


def build_evaluation(settings: PlanSettings, objective: ObjectiveValue, replicates: int, is_exact: bool) -> Evaluation:
    """Express `objective` as a margin over the target, which is positive where the goal is met."""
    difference = objective.achieved - settings.target
    margin = difference if settings.at_most is None else -difference
    min_mcse = _MIN_RELATIVE_MCSE * (abs(settings.target) or 1)
    if math.isnan(margin):
        return Evaluation(margin=-math.inf, mcse=1.0, replicates=replicates)
    if is_exact:
        # The offset makes a value that equals the target, up to rounding error, meet it.
        return Evaluation(margin=margin + min_mcse / 1000, mcse=min_mcse, replicates=replicates)
    # A rate's MCSE is evaluated at the target, so that an observed rate of 0 or 1 does not appear certain.
    mcse = math.sqrt(settings.target * (1 - settings.target) / replicates) if settings.is_rate else objective.mcse
    mcse = max(min_mcse, mcse) if math.isfinite(mcse) else abs(margin) + min_mcse
    return Evaluation(margin=margin, mcse=mcse, replicates=replicates)

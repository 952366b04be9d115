"""The solution of a plan for one cell, method and estimand."""

from dataclasses import dataclass

from mcstudy.planning.evaluations import SearchResult
from mcstudy.planning.objective import CellMeasures, ObjectiveValue
from mcstudy.planning.search import SearchGrid
from mcstudy.scoring.tallies import TallyKey
from mcstudy.study.grid import Cell


@dataclass(frozen=True, kw_only=True)
class Solution:
    """One row of the plan table."""

    cell_index: int  # among the study's cells
    method_index: int
    row: TallyKey
    # By the solved parameter's value: the objective, and its number of replicates.
    curve: dict[float, tuple[ObjectiveValue, int | None]]
    search_result: SearchResult
    search_grid: SearchGrid
    cell: Cell  # at the solution, or at the best value evaluated
    confirmation_measures: CellMeasures
    null_cell: Cell | None
    null_measures: CellMeasures | None

    def find_previous_value(self) -> float | None:
        """Return the last evaluated value before the solution, or None if there is none."""
        solved_value = self.get_value(self.search_result.value)
        if solved_value is None:
            return None
        earlier_values = [value for value in self.curve if (value - solved_value) * self.search_grid.step < 0]
        return min(earlier_values, key=lambda value: abs(value - solved_value), default=None)

    @property
    def status(self) -> str:
        """The `status` column. Where the goal is met as soon as the method stops failing, no crossing was observed."""
        if self.search_result.value is None:
            return "not_reached"
        if self.search_result.value == 0:
            return "met_at_start"
        previous_value = self.find_previous_value()
        always_failed = previous_value is not None and self.curve[previous_value][0].failure_rate == 1
        return "undetermined" if always_failed else "found"

    @property
    def has_value(self) -> bool:
        """Whether the plan determined a value of the solved parameter."""
        return self.status in ("found", "met_at_start")

    def get_value(self, point: int | None) -> float | None:
        """Return the solved parameter's value at `point` of the search grid."""
        return None if point is None else self.search_grid.get_value(point)

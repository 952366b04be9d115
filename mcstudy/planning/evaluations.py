"""What a search requests, receives and returns.

A search is a generator. It yields a `PointRequest` and is sent an evaluation of each point, so that many searches can
share the workers. It knows nothing of designs or measures.
"""

from collections.abc import Callable, Generator
from typing import NamedTuple


class Evaluation(NamedTuple):
    """The objective at one point."""

    margin: float  # the amount by which the target is exceeded; -inf where nothing could be measured
    mcse: float
    replicates: int

    @property
    def z(self) -> float:
        """The margin in MCSEs."""
        return self.margin / self.mcse


class SearchResult(NamedTuple):
    """Points of the grid. `value` is None where the target is not reached, and `upper` where the range is open."""

    value: int | None
    lower: int | None = None
    upper: int | None = None
    holds_from: int | None = None


class PointRequest(NamedTuple):
    """A request for evaluations.

    Attributes:
        replicate_counts: The number of replicates at each point.
        is_independent: Whether each point has its own random numbers, instead of common ones.
        best_result: The solution so far, for the progress display.
    """

    replicate_counts: dict[int, int]
    is_independent: bool = False
    best_result: SearchResult | None = None


type Steps[T] = Generator[PointRequest, dict[int, Evaluation], T]


class Precision(NamedTuple):
    """The stopping rule of a search whose number of replicates is not set.

    Attributes:
        get_tolerance: Given the solution and the replicates spent on it, returns the largest acceptable number of
            points between the ends of its range.
        is_smooth: Returns whether the curve is smooth around a point, so that evaluations there may be pooled.
        max_point_replicates: The limit at one point, where evaluations are not pooled.
        max_replicates: The limit on the pooled replicates.
    """

    get_tolerance: Callable[[int, int], int]
    is_smooth: Callable[[int], bool]
    max_point_replicates: int
    max_replicates: int

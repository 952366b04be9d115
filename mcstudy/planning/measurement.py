"""Simulate the cells that a plan requests, and read their measures."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mcstudy.errors import CancelledError, RunError
from mcstudy.execution.job_queue import ReplicateRequest
from mcstudy.execution.scheduler import Scheduler
from mcstudy.planning.goal_units import compute_unit_factor
from mcstudy.planning.objective import CellMeasures
from mcstudy.planning.problem import PlanningProblem
from mcstudy.storage.manifest import Manifest
from mcstudy.storage.measures import read_measures
from mcstudy.storage.parts import PartStore
from mcstudy.study.grid import Cell


class EvaluationRequest(NamedTuple):
    """A request for the measures of one method in `cell`, from the first `replicates` replicates."""

    cell: Cell
    method_index: int
    replicates: int


@dataclass(frozen=True, kw_only=True)
class CellMeasurer:
    """Measures cells of `problem`, reusing the replicates in `store`. `manifest` is that of `problem.study`."""

    problem: PlanningProblem
    scheduler: Scheduler
    manifest: Manifest
    store: PartStore

    def measure_requests(self, requests: Sequence[EvaluationRequest]) -> list[CellMeasures]:
        """Simulate the missing replicates of `requests`, and return the measures of each request.

        Raises:
            CancelledError: If the run is cancelled.
            RunError: If a requested cell cannot be run.
        """
        requests = [
            request._replace(replicates=self.problem.resolve_replicate_count(request.cell, request.replicates))
            for request in requests
        ]
        for replicate_requests in self._group_into_rounds(requests):
            self.scheduler.run_requests(replicate_requests, self.store)
        if self.scheduler.cancellation_reason:
            raise CancelledError
        for request in requests:
            if (error := self.scheduler.cell_errors.get(request.cell.key)) is not None:
                raise RunError(f"The plan requires a cell that could not be run. {error}")
        return self._read_requests(requests)

    def _group_into_rounds(self, requests: Sequence[EvaluationRequest]) -> list[list[ReplicateRequest]]:
        """Combine the methods that share a cell and replicate count, and put each cell at most once in a round.

        Smaller counts come in earlier rounds, so that a stored range ends at each requested count.
        """
        cells = {request.cell.key: request.cell for request in reversed(requests)}
        methods_by_cell: defaultdict[str, defaultdict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
        for request in requests:
            methods_by_cell[request.cell.key][request.replicates].add(request.method_index)

        study_tracks = self.scheduler.resolved_study.tracks
        rounds: defaultdict[int, list[ReplicateRequest]] = defaultdict(list)
        for cell_key in sorted(methods_by_cell, reverse=True):
            for round_index, (count, method_indices) in enumerate(sorted(methods_by_cell[cell_key].items())):
                tracks = tuple(study_tracks[index] for index in sorted(method_indices))
                rounds[round_index].append(ReplicateRequest(cells[cell_key], stop=count, tracks=tracks))
        return list(rounds.values())

    def _read_requests(self, requests: Sequence[EvaluationRequest]) -> list[CellMeasures]:
        criteria = self.manifest.criteria
        settings = self.problem.plan_settings
        spec = self.scheduler.resolved_study.spec
        results: dict[int, CellMeasures] = {}
        for method_index in {request.method_index for request in requests}:
            indices = [index for index, request in enumerate(requests) if request.method_index == method_index]
            stored_measures = read_measures(
                self.store,
                cell_keys=[requests[index].cell.key for index in indices],
                replicate_targets=[requests[index].replicates for index in indices],
                track=self.manifest.tracks[method_index],
                criteria=criteria,
            )
            for index, stored in zip(indices, stored_measures, strict=True):
                cell = requests[index].cell
                results[index] = CellMeasures(
                    is_exact=criteria.exact,
                    summary=stored.summary,
                    averages=stored.averages,
                    unit_factors={row: compute_unit_factor(settings, spec, cell, row) for row in stored.summary},
                )
        return [results[index] for index in range(len(requests))]

"""The preflight's work for slow user code, where every call counts: few replicates, whose tallies are kept."""

from collections.abc import Sequence
from typing import NamedTuple

from mcstudy.errors import InputError
from mcstudy.evaluation.evaluator import suppress_warnings
from mcstudy.kernels.compilation.jit import get_compute_time
from mcstudy.scoring.accumulate import ScoredEstimand
from mcstudy.scoring.tallies import TallyAccumulator, TallyRecord, Track
from mcstudy.simulation.block import accumulate_block
from mcstudy.simulation.cell import CellSimulator
from mcstudy.simulation.check_values import CellChecks, CheckRecorder, compute_checks, find_differing_fields
from mcstudy.simulation.reproducibility import REQUIREMENTS
from mcstudy.simulation.worker import Worker
from mcstudy.study.grid import Cell

SLOW_REPLICATE_SECONDS = 0.05
_SLOW_DRAW_SECONDS = 0.004  # a simulated true value of the full size then takes over four minutes
_BATCH_TIMING_COUNT = 8


class ScoredReplicate(NamedTuple):
    """One replicate, scored for every track. `seconds` excludes the simulation of true values."""

    start: int
    accumulators: dict[Track, TallyAccumulator]
    checks: CellChecks
    values_per_replicate: int
    seconds: float

    def build_records(self, cell: Cell) -> list[TallyRecord]:
        """Return a record for each track."""
        return [
            accumulator.to_record(cell.key, track.key, self.start, self.start + 1)
            for track, accumulator in self.accumulators.items()
        ]


def score_replicate(simulator: CellSimulator, tracks: tuple[Track, ...], index: int) -> ScoredReplicate:
    """Score the replicate `index` as a run would."""
    accumulators = {track: TallyAccumulator() for track in tracks}
    recorder = CheckRecorder(index, 1)

    def observe_scores(method_index: int, scores: Sequence[ScoredEstimand]) -> None:
        simulator.heartbeat()
        recorder.record_scores(method_index, scores)

    simulator.heartbeat()
    start_time = get_compute_time() - simulator.truth_seconds
    values_per_replicate = accumulate_block(simulator, index, 1, accumulators, observe_scores).values_per_replicate
    return ScoredReplicate(
        start=index,
        accumulators=accumulators,
        checks=recorder.get_checks(index + 1),
        values_per_replicate=values_per_replicate,
        seconds=get_compute_time() - simulator.truth_seconds - start_time,
    )


def confirm_slow_replicate(simulator: CellSimulator, first: ScoredReplicate) -> bool:
    """Return whether the replicate `first` is slow again when it is repeated. A first call may include imports.

    Raises:
        InputError: If it is slow, and the two calls have different results.
    """
    if first.seconds < SLOW_REPLICATE_SECONDS:
        return False
    spec = simulator.spec
    # A second replicate in the block exposes batch code that reduces over the wrong axis.
    has_batch_code = any(function.batch for function in spec.user_functions)
    count = min(2 if has_batch_code else 1, simulator.outcome_count or 2)
    start_time = get_compute_time()
    repeated = compute_checks(simulator, first.checks, 0, count)
    if get_compute_time() - start_time < SLOW_REPLICATE_SECONDS * count:
        return False
    for method_index, checks in first.checks.items():
        if find_differing_fields(checks.drop_extras(), repeated[method_index].drop_extras()):
            label = spec.configured_methods[method_index].label
            suspects = f"Method '{label}'" + ("" if spec.design.is_pure else f" or design '{spec.design.name}'")
            raise InputError(f"{suspects} returned two different results for one replicate. {REQUIREMENTS}")
    return True


def is_design_slow(worker: Worker, cell: Cell) -> bool:
    """Return whether the design is too slow for simulated true values of the full size."""
    with suppress_warnings():
        simulator = worker.get_simulator(cell)
        for count in (1, _BATCH_TIMING_COUNT if simulator.design.batch else 1, 1):
            worker.heartbeat()
            start_time = get_compute_time()
            simulator.draw(0, min(count, simulator.outcome_count or count))
            if get_compute_time() - start_time < _SLOW_DRAW_SECONDS * count:
                return False
    return True

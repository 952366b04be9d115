"""Run a task: ranges of replicates from one or more cells, until they are complete or its time limit passes."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mcstudy.errors import InputError
from mcstudy.evaluation.evaluator import suppress_warnings
from mcstudy.evaluation.method_call import format_user_traceback
from mcstudy.kernels.compilation.jit import get_compute_time
from mcstudy.scoring.tallies import TallyAccumulator, TallyRecord, Track
from mcstudy.simulation.block import BlockUsage, accumulate_block
from mcstudy.simulation.cell import CellSimulator
from mcstudy.simulation.check_values import CellChecks, CheckRecorder
from mcstudy.simulation.truth_cache import SimulatedTruths, select_truth_cache
from mcstudy.study.grid import Cell
from mcstudy.study.specification import SimulationSpec
from mcstudy.study.user_code.file_tracking import watch_files
from mcstudy.study.user_code.numba_cache import disable_numba_cache

TASK_SECONDS = 2.0  # a task then returns its partial results, so that cancellation or a crash loses little
_BLOCK_SECONDS = 0.25
_BLOCK_VALUES = 2**19  # measured: larger blocks exceed the CPU cache, and smaller ones are dominated by Python
_ITERATIVE_BLOCK_FACTOR = 4  # measured: the fixed cost of a mixed-model fit outweighs the cache misses
_MAX_VECTORIZED_VALUES = 2**22  # in one replicate
# Not powers of two, whose rows would all map to the same cache sets.
_MAX_BATCH_BLOCK_SIZE = 65_528
_MAX_PER_REPLICATE_BLOCK_SIZE = 2040
_BLOCK_ALIGNMENT = 8  # replicates in a cache line


class Job(NamedTuple):
    """The replicates [start, stop) of one cell, for some tracks."""

    cell: Cell
    start: int
    stop: int
    tracks: tuple[Track, ...]
    replicate_seconds: float  # the current estimate, which sets the size of the first block
    truths: SimulatedTruths | None = None  # those that have already been simulated
    max_task_seconds: float = TASK_SECONDS
    records_checks: bool = False  # whether to return the check values of its first replicates


class TaskResult(NamedTuple):
    """The outcome of `Worker.run_jobs`. `errors`, `truths` and `checks` are keyed by cell key."""

    records: list[TallyRecord]
    unfinished: list[Job]
    errors: dict[str, str]
    seconds: float
    truths: dict[str, SimulatedTruths]
    checks: Mapping[str, CellChecks] = frozendict()


@dataclass(frozen=True)
class TaskFailure:
    """The result of a task that raised an exception, crashed or timed out."""

    message: str


@functools.cache
def _retain_freed_memory() -> None:
    """Free one large array, which raises glibc's thresholds so that blocks reuse memory without page faults."""
    np.empty(31 << 20, np.uint8)


class Worker:
    """Runs the tasks of one study.

    Attributes:
        heartbeat: Called before each block, for a watchdog.
        import_files: The state of each file that the import of user code opened in this process, by path.
        verified_cell_keys: The cells whose reference check values this worker need not compute before a task.
        unverified_seconds: The duration of the tasks since its last check.
    """

    def __init__(self, spec: SimulationSpec, heartbeat: Callable[[], None] = lambda: None) -> None:
        self.spec = spec
        self.heartbeat = heartbeat
        self.import_files: Mapping[str, str] = {}
        self.verified_cell_keys: set[str] = set()
        self.unverified_seconds = 0.0
        self._has_per_replicate_user_code = any(
            not (function.batch or function.compiled) for function in spec.user_functions
        )
        self._truth_cache = select_truth_cache(spec)
        self._simulators: dict[str, CellSimulator] = {}
        self._max_simulator_count = 2 if spec.exact else 64  # enumerated outcomes can be large
        self._sample_sizes: dict[tuple[int, ...], int] = {}
        self._max_block_size = (
            _MAX_BATCH_BLOCK_SIZE if spec.design.batch or spec.design.compiled else _MAX_PER_REPLICATE_BLOCK_SIZE
        )
        _retain_freed_memory()

    def get_simulator(self, cell: Cell) -> CellSimulator:
        """Return the simulator of `cell`. The most recent are cached, because even a closed form can be slow."""
        if cell.key not in self._simulators:
            if len(self._simulators) >= self._max_simulator_count:
                del self._simulators[next(iter(self._simulators))]
            # The lambda follows a later assignment to `heartbeat`.
            self._simulators[cell.key] = CellSimulator(self.spec, cell, lambda: self.heartbeat(), self._truth_cache)
        return self._simulators[cell.key]

    @contextlib.contextmanager
    def watch_files(self) -> Iterator[dict[str, str]]:
        """Yield a dict that on exit has `import_files`, and the state of each file that user code has opened since."""
        if self.spec.is_pure:
            yield {}
            return
        with watch_files() as states, disable_numba_cache():
            yield states
        states |= {path: state for path, state in self.import_files.items() if path not in states}

    def run_jobs(self, jobs: list[Job]) -> TaskResult:
        """Run `jobs` in order for about `max_task_seconds`. An exception stops only the cell that raises it."""
        start_time = get_compute_time()
        deadline = start_time + (jobs[0].max_task_seconds if jobs else 0.0)
        records: list[TallyRecord] = []
        unfinished: list[Job] = []
        errors: dict[str, str] = {}
        truths: dict[str, SimulatedTruths] = {}
        checks: dict[str, CellChecks] = {}
        with suppress_warnings():
            for index, job in enumerate(jobs):
                if index and get_compute_time() > deadline:
                    unfinished += jobs[index:]
                    break
                accumulators = {track: TallyAccumulator() for track in job.tracks}
                recorder = CheckRecorder(job.start) if job.records_checks else None
                try:
                    stop = self._run_job(job, accumulators, deadline, recorder)
                except Exception as error:
                    errors[job.cell.key] = str(error) if isinstance(error, InputError) else format_user_traceback(error)
                    continue
                for track, accumulator in accumulators.items():
                    records.append(accumulator.to_record(job.cell.key, track.key, job.start, stop))
                if recorder:
                    checks[job.cell.key] = recorder.get_checks(stop)
                if simulated_truths := self.get_simulator(job.cell).get_simulated_truths():
                    truths[job.cell.key] = simulated_truths
                if stop < job.stop:
                    unfinished.append(job._replace(start=stop))
        seconds = get_compute_time() - start_time
        return TaskResult(
            records=records, unfinished=unfinished, errors=errors, seconds=seconds, truths=truths, checks=checks
        )

    def _run_job(
        self, job: Job, accumulators: dict[Track, TallyAccumulator], deadline: float, recorder: CheckRecorder | None
    ) -> int:
        """Accumulate blocks until `job` is complete or `deadline` passes, and return the next replicate's index."""
        self.heartbeat()
        if job.truths:
            self._truth_cache.update(job.truths)
        simulator = self.get_simulator(job.cell)
        if self._has_per_replicate_user_code:
            # One replicate is timed first, because this cell may be far slower than the others.
            usage = BlockUsage(1)
            replicate_seconds = math.inf
        else:
            usage = BlockUsage(self._estimate_sample_size(simulator, job.start))
            replicate_seconds = job.replicate_seconds
        start = job.start
        while start < job.stop:
            count = self._choose_block_size(job.stop - start, usage, replicate_seconds)
            start_time = get_compute_time()
            self.heartbeat()
            usage = accumulate_block(
                simulator, start, count, accumulators, recorder.record_scores if recorder else None
            )
            start += count
            end_time = get_compute_time()
            elapsed = end_time - start_time
            if elapsed > _BLOCK_SECONDS or elapsed < replicate_seconds * count:
                replicate_seconds = elapsed / count
            if end_time > deadline:
                break
        return start

    def _estimate_sample_size(self, simulator: CellSimulator, start: int) -> int:
        """Return the values in one replicate, drawing once for each combination of integers and list lengths."""
        values = simulator.cell.values.values()
        key = tuple([len(value) if type(value) is tuple else value for value in values if type(value) in (int, tuple)])
        if key not in self._sample_sizes:
            self._sample_sizes[key] = simulator.draw(start, 1).values_per_replicate
        return self._sample_sizes[key]

    def _choose_block_size(self, remaining_count: int, usage: BlockUsage, replicate_seconds: float) -> int:
        """Return the number of replicates in the next block."""
        sample_size = usage.values_per_replicate
        # An iterative fit takes as long for one replicate as for a full SIMD vector of them.
        is_iterative = self.spec.has_iterative_method
        min_size = _BLOCK_ALIGNMENT if is_iterative and sample_size <= _MAX_VECTORIZED_VALUES else 1
        sample_size //= _ITERATIVE_BLOCK_FACTOR if is_iterative else 1
        if sample_size > _BLOCK_VALUES:
            return min(remaining_count, min_size)
        # Large samples still get enough replicates to fill the SIMD lanes, while memory allows.
        sample_size = max(sample_size, 1)
        cache_limit = max(_BLOCK_VALUES // sample_size, min(56, 2**20 // sample_size))
        cache_limit = cache_limit // _BLOCK_ALIGNMENT * _BLOCK_ALIGNMENT | _BLOCK_ALIGNMENT  # an odd multiple
        time_limit = max(min_size, int(_BLOCK_SECONDS / max(replicate_seconds, 1e-9)))
        limit = min(int(self._max_block_size / usage.scored_fraction), cache_limit, time_limit)
        if limit < _BLOCK_ALIGNMENT:
            return min(remaining_count, limit)
        # Blocks of equal size, so that no small remainder incurs the overhead of a whole block.
        equal_size = remaining_count / math.ceil(remaining_count / limit)
        return min(remaining_count, _BLOCK_ALIGNMENT * math.ceil(equal_size / _BLOCK_ALIGNMENT))


def run_step[Subject, Result](
    step: Callable[[Worker, Subject], Result], worker: Worker, subject: Subject
) -> Result | TaskFailure:
    """Return `step(worker, subject)`, or its traceback as a `TaskFailure`. `InputError` propagates to end the run."""
    try:
        return step(worker, subject)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        return TaskFailure(format_user_traceback(error))

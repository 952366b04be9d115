"""Tell the user, once in a long run, what `compile=True` might gain."""

from collections.abc import Callable

from mcstudy.execution.job_queue import JobQueue
from mcstudy.simulation.worker import Job, TaskResult
from mcstudy.study.specification import SimulationSpec

_MIN_RUN_SECONDS = 10.0  # of CPU time; compiling takes a few seconds
_MIN_MEASURED_SECONDS = 0.2
# Measured on Welch's test: a compiled replicate costs about this much, and this much more for each of its values.
_COMPILED_REPLICATE_SECONDS = 2e-7
_COMPILED_VALUE_SECONDS = 6e-9
_MIN_GAIN = 3
_MAX_GAIN = 100  # slower code is doing more work, which compiling does not remove


class CompileHint:
    """Times the tasks of a study, and calls `notify` at most once if it has uncompiled per-replicate functions."""

    def __init__(self, spec: SimulationSpec, notify: Callable[[str], None]) -> None:
        functions = [function for function in spec.user_functions if not (function.batch or function.compiled)]
        self._names = list(dict.fromkeys(function.name for function in functions))
        self._notify = notify
        self._seconds = 0.0
        self._compiled_seconds = 0.0
        self._replicate_count = 0

    def record_result(self, jobs: list[Job], result: TaskResult, queue: JobQueue) -> None:
        """Add the `result` of `jobs`. `queue` has the work that remains."""
        if not self._names or not result.records:
            return
        value_counts = {job.cell.key: job.cell.values_per_replicate for job in jobs}
        for cell_key, start, stop in {(record.cell, record.start, record.stop) for record in result.records}:
            replicate_seconds = _COMPILED_REPLICATE_SECONDS + _COMPILED_VALUE_SECONDS * value_counts[cell_key]
            self._compiled_seconds += (stop - start) * replicate_seconds
            self._replicate_count += stop - start
        self._seconds += result.seconds
        total_seconds = self._seconds + queue.remaining_cost * queue.seconds_per_cost_unit
        gain = min(self._seconds / self._compiled_seconds, _MAX_GAIN)
        if self._seconds > _MIN_MEASURED_SECONDS and total_seconds > _MIN_RUN_SECONDS and gain >= _MIN_GAIN:
            self._notify(
                f"A replicate takes {1e6 * self._seconds / self._replicate_count:,.0f} µs, with per-replicate Python "
                f"in {', '.join(self._names)}. If that code is mostly NumPy calls and loops, compile=True in its "
                f"decorators could make this run up to {float(f'{gain:.1g}'):.0f} times faster, with the same results."
            )
            self._names = []

"""Track submitted tasks, and classify each outcome as a result, a failure or a crash to retry."""

import contextlib
import queue
import time
from concurrent import futures
from dataclasses import dataclass

from mcstudy.errors import ConnectionLostError
from mcstudy.execution.backends import Backend
from mcstudy.execution.options import ExecutionOptions
from mcstudy.execution.worker_process import Step
from mcstudy.simulation.worker import TaskFailure
from mcstudy.study.specification import SimulationSpec

_MIN_DEFAULT_TIMEOUT_SECONDS = 120.0  # nothing distinguishes a hang from a slow first replicate
_TIMEOUT_IN_REPLICATES = 50  # the default timeout, as a multiple of the slowest replicate's duration


class RetryableCrash:
    """The outcome of a task whose worker process died. Each of its cells should be retried in a task of its own."""


@dataclass(frozen=True, kw_only=True)
class _SubmittedTask[Argument]:
    argument: Argument
    backend: Backend
    is_retryable: bool
    timeout_seconds: float | None
    submission_time: float


class TaskTracker[Argument, Result]:
    """The unfinished tasks that call `step`. Its length is their number.

    Args:
        step: The function that each task calls with a worker and its argument.
        spec: The study, which has a default timeout only if it includes user code.
        options: The options, whose `block_timeout_seconds` overrides the default timeout.
    """

    def __init__(self, step: Step[Argument, Result], spec: SimulationSpec, options: ExecutionOptions) -> None:
        self._step = step
        self._needs_timeout = spec.needs_timeout
        self._explicit_timeout_seconds = options.block_timeout_seconds
        self._tasks: dict[futures.Future[Result | TaskFailure], _SubmittedTask[Argument]] = {}
        # Not `futures.wait`, whose cost for each finished task is proportional to the number of unfinished ones.
        self._finished_futures: queue.SimpleQueue[futures.Future[Result | TaskFailure]] = queue.SimpleQueue()

    def __len__(self) -> int:
        return len(self._tasks)

    def submit_task(
        self,
        backend: Backend,
        argument: Argument,
        *,
        is_retry: bool,
        job_count: int = 1,
        max_replicate_seconds: float = 0.0,
    ) -> None:
        """Submit a task to `backend`.

        Args:
            backend: The backend that runs the task.
            argument: The second argument of the step.
            is_retry: Whether the task has already crashed once.
            job_count: The number of jobs in the task. A crash is attributed to a cell only if this is 1.
            max_replicate_seconds: The longest duration of a replicate so far, which scales the default timeout.
        """
        timeout_seconds = self._compute_timeout(max_replicate_seconds, is_retry)
        future = backend.submit_task(self._step, argument, timeout_seconds)
        self._tasks[future] = _SubmittedTask(
            argument=argument,
            backend=backend,
            is_retryable=not is_retry and not (job_count == 1 and backend.retries_crashes),
            timeout_seconds=timeout_seconds,
            submission_time=time.monotonic(),
        )
        future.add_done_callback(self._finished_futures.put)

    def collect_outcomes(
        self, wait_seconds: float | None = None
    ) -> list[tuple[Argument, Result | TaskFailure | RetryableCrash]]:
        """Wait up to `wait_seconds` for a task to finish, and return (argument, outcome) for each finished task."""
        finished = []
        with contextlib.suppress(queue.Empty):
            finished.append(self._finished_futures.get(timeout=wait_seconds if self._tasks else 0))
            while True:
                finished.append(self._finished_futures.get_nowait())
        outcomes = []
        for future in finished:
            task = self._tasks.pop(future)
            outcomes.append((task.argument, self._get_outcome(future, task)))
        return outcomes

    def _compute_timeout(self, max_replicate_seconds: float, is_retry: bool) -> float | None:
        if self._explicit_timeout_seconds is not None or not self._needs_timeout:
            return self._explicit_timeout_seconds
        timeout_seconds = max(_MIN_DEFAULT_TIMEOUT_SECONDS, _TIMEOUT_IN_REPLICATES * max_replicate_seconds)
        return 2 * timeout_seconds if is_retry else timeout_seconds

    def _get_outcome(
        self, future: futures.Future[Result | TaskFailure], task: _SubmittedTask[Argument]
    ) -> Result | TaskFailure | RetryableCrash:
        try:
            return future.result()
        except task.backend.crash_errors as error:
            if task.is_retryable:
                return RetryableCrash()
            elapsed_seconds = time.monotonic() - task.submission_time
            return TaskFailure(task.backend.describe_crash(error, elapsed_seconds, task.timeout_seconds))
        except futures.CancelledError:
            raise ConnectionLostError from None

"""Run short steps, such as the preflight's probes, on a backend until they finish or the run is cancelled."""

import math
import time
from collections.abc import Sequence

from mcstudy.errors import CancelledError
from mcstudy.execution.backends import Backend
from mcstudy.execution.options import ExecutionOptions
from mcstudy.execution.tasks import RetryableCrash, TaskTracker
from mcstudy.execution.worker_process import Step
from mcstudy.simulation.worker import TaskFailure
from mcstudy.study.specification import SimulationSpec

_POLL_INTERVAL_SECONDS = 0.25
_NOTICE_SECONDS = 30.0


def run_probes[Argument, Result](
    backend: Backend,
    spec: SimulationSpec,
    options: ExecutionOptions,
    step: Step[Argument, Result],
    arguments: Sequence[Argument],
    *,
    max_replicate_seconds: float,
    max_concurrency: float = math.inf,
) -> list[Result | TaskFailure]:
    """Run `step` on each of `arguments`, retrying once after a crash, and return the results in the same order.

    Args:
        backend: The backend, which has loaded `spec`.
        spec: The study.
        options: The options, with the cancellation token.
        step: The function that each task calls.
        arguments: The argument of each task.
        max_replicate_seconds: The longest duration of a replicate so far, which scales the default timeout.
        max_concurrency: The maximum number of tasks at a time.

    Raises:
        CancelledError: If the run is cancelled first.
    """
    tracker = TaskTracker(step, spec, options)
    pending = [(index, False) for index in reversed(range(len(arguments)))]  # a stack of (index, is_retry)
    indices = {id(argument): index for index, argument in enumerate(arguments)}
    results: dict[int, Result | TaskFailure] = {}
    notice_time = time.monotonic() + (math.inf if max_replicate_seconds else _NOTICE_SECONDS)
    while pending or tracker:
        # Built-in probes in this process are brief, and a run that completes them can still write its tables.
        if options.cancellation.reason and (backend.is_asynchronous or not spec.is_pure):
            raise CancelledError
        while pending and len(tracker) < min(backend.count_slots(), max_concurrency):
            index, is_retry = pending.pop()
            tracker.submit_task(
                backend, arguments[index], is_retry=is_retry, max_replicate_seconds=max_replicate_seconds
            )
        for argument, outcome in tracker.collect_outcomes(_POLL_INTERVAL_SECONDS):
            if isinstance(outcome, RetryableCrash):
                pending.append((indices[id(argument)], True))
            else:
                results[indices[id(argument)]] = outcome
        if tracker and time.monotonic() > notice_time:
            options.notify(f"The first replicates of the preflight have run for {_NOTICE_SECONDS:.0f} s.")
            notice_time = math.inf
    return [results[index] for index in range(len(arguments))]

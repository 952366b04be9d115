"""Backends that run tasks: in this process, in worker processes, or on a Dask cluster. All run the same worker code."""

import abc
import contextlib
import functools
import logging
import math
import os
import re
import time
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from typing import Any, override

lazy from joblib.externals import loky

from mcstudy.errors import ConnectionLostError, InputError, RunError
from mcstudy.execution.worker_process import Step, build_payload, initialize_process, run_task
from mcstudy.kernels.compilation.jit import compilation_listener
from mcstudy.simulation.verification import get_process_name
from mcstudy.simulation.worker import TaskFailure, Worker, run_step
from mcstudy.study.specification import SimulationSpec
from mcstudy.study.user_code.snapshot import Snapshot

_THREAD_COUNT_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
)
_WORKER_COUNT_REFRESH_SECONDS = 2.0
_DASK_LOGGERS = ("distributed.client", "distributed.utils", "distributed.batched")


class Backend(abc.ABC):
    """Runs the tasks of one study at a time.

    Attributes:
        is_asynchronous: Whether `submit_task` returns before the task has finished.
        crash_errors: The exceptions that a task's future raises if its worker process died.
        retries_crashes: Whether the backend has already retried a task when it reports a crash.
    """

    is_asynchronous = True
    crash_errors: tuple[type[BaseException], ...] = ()
    retries_crashes = False

    @abc.abstractmethod
    def count_workers(self) -> int:
        """Return the current number of workers."""

    def count_slots(self) -> int:
        """Return the number of tasks to keep submitted at a time."""
        return self.count_workers()

    def has_workers(self) -> bool:
        """Return whether a task that is submitted now has a worker to run it."""
        return True

    def reject_worker(self, process_name: str) -> bool:
        """Send no more tasks to the worker `process_name` if others can take them, and return whether they can."""
        return False

    @abc.abstractmethod
    def load_study(self, spec: SimulationSpec, snapshot: Snapshot) -> None:
        """Use `spec`, and the user's files in `snapshot`, for the tasks that are submitted from now on."""

    @abc.abstractmethod
    def submit_task[Argument, Result](
        self, step: Step[Argument, Result], argument: Argument, timeout_seconds: float | None
    ) -> Future[Result | TaskFailure]:
        """Run `step(worker, argument)`. A worker process is terminated if one block exceeds `timeout_seconds`."""

    @abc.abstractmethod
    def close(self) -> None:
        """Release the workers. Calling this again has no effect."""

    def describe_crash(self, error: BaseException, elapsed_seconds: float, timeout_seconds: float | None) -> str:
        """Explain `error`, one of `crash_errors`, from a task that was submitted `elapsed_seconds` ago."""
        # The elapsed time includes the worker's start-up. The watchdog exits without a signal, which loky would name.
        if signal_match := re.search(r"\bSIG[A-Z]+\b", str(error)):
            return f"Its worker process crashed with {signal_match[0]}, also when the cell was retried alone."
        if timeout_seconds and elapsed_seconds > timeout_seconds:
            return (
                f"A block of replicates timed out after {timeout_seconds:.0f} s. Increase the timeout with --patience."
            )
        return "Its worker process crashed, and crashed again when the cell was retried alone."


class InProcessBackend(Backend):
    """Runs each task synchronously in this process, without a timeout."""

    is_asynchronous = False

    @override
    def count_workers(self) -> int:
        return 1

    @override
    def load_study(self, spec: SimulationSpec, snapshot: Snapshot) -> None:
        self._worker = Worker(spec)

    @override
    def submit_task[Argument, Result](
        self, step: Step[Argument, Result], argument: Argument, timeout_seconds: float | None
    ) -> Future[Result | TaskFailure]:
        future: Future[Result | TaskFailure] = Future()
        future.set_result(run_step(step, self._worker, argument))
        return future

    @override
    def close(self) -> None:
        pass


class _RemoteBackend(Backend):
    @override
    def load_study(self, spec: SimulationSpec, snapshot: Snapshot) -> None:
        self._payload = build_payload(spec, snapshot)


class ProcessBackend(_RemoteBackend):
    """Runs tasks in up to `worker_count` processes. Each has its own executor, so a crash fails only its own task."""

    def __init__(self, worker_count: int) -> None:
        self.crash_errors = (loky.BrokenProcessPool,)
        self._worker_count = worker_count
        self._latest_futures: dict[Any, Future[Any]] = {}  # by executor

    @override
    def count_workers(self) -> int:
        return self._worker_count

    @override
    def submit_task[Argument, Result](
        self, step: Step[Argument, Result], argument: Argument, timeout_seconds: float | None
    ) -> Future[Result | TaskFailure]:
        idle_executors = (executor for executor, future in self._latest_futures.items() if future.done())
        executor = next(idle_executors, None) or self._create_executor()
        try:
            self._latest_futures[executor] = executor.submit(run_task, self._payload, step, argument, timeout_seconds)
        except self.crash_errors:
            del self._latest_futures[executor]
            executor.shutdown(kill_workers=True)
            return self.submit_task(step, argument, timeout_seconds)
        return self._latest_futures[executor]

    @override
    def close(self) -> None:
        for executor in self._latest_futures:
            executor.shutdown(kill_workers=True)
        self._latest_futures.clear()

    def _create_executor(self) -> loky.ProcessPoolExecutor:
        is_first = not self._latest_futures
        return loky.ProcessPoolExecutor(
            max_workers=1,
            initializer=initialize_process,
            initargs=(os.getpid(), compilation_listener.enabled and is_first),
            env=dict.fromkeys(_THREAD_COUNT_VARIABLES, "1"),
        )


class DaskBackend(_RemoteBackend):
    """Runs tasks on the Dask cluster whose scheduler is at `address`."""

    retries_crashes = True  # Dask reschedules the task of a dead worker several times before it reports the crash

    def __init__(self, address: str) -> None:
        try:
            import distributed
        except ImportError:
            raise InputError(
                '--scheduler requires Dask. Install mcstudy with its cluster extra: pip install ".[cluster]".'
            ) from None
        try:
            self._client = distributed.Client(address, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            raise RunError(f"Could not connect to a Dask scheduler at {address}: {error}") from None
        self.crash_errors = (distributed.KilledWorker,)
        self._executor: Executor = self._client.get_executor(pure=False)
        self._rejected_names: set[str] = set()
        self._worker_count = 1
        self._worker_count_time = -math.inf
        # The client logs a traceback for each attempt to reconnect. `ConnectionLostError` reports the cause once.
        for name in _DASK_LOGGERS:
            logging.getLogger(name).addFilter(self._is_connected)

    def _is_connected(self, _record: logging.LogRecord | None = None) -> bool:
        return self._client.status == "running"

    @contextlib.contextmanager
    def _convert_connection_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Dask raises several unrelated types once its client has closed
            if isinstance(error, OSError) or not self._is_connected():
                raise ConnectionLostError from None
            raise

    @override
    def has_workers(self) -> bool:
        return bool(self._client.nthreads())

    @override
    def reject_worker(self, process_name: str) -> bool:
        self._rejected_names.add(process_name)
        names = self._client.run(get_process_name, on_error="ignore")
        # Dask can only list the allowed workers, so any that join from now on are not used either.
        if addresses := [address for address, name in names.items() if name not in self._rejected_names]:
            self._executor = self._client.get_executor(pure=False, workers=addresses)
        return bool(addresses)

    @override
    def count_workers(self) -> int:
        # Workers join and leave, but the reply lists every one, so it is not requested for each task.
        if time.monotonic() > self._worker_count_time + _WORKER_COUNT_REFRESH_SECONDS:
            with self._convert_connection_errors():
                self._worker_count = max(len(self._client.nthreads()), 1)
            self._worker_count_time = time.monotonic()
        return self._worker_count

    @override
    def count_slots(self) -> int:
        return 2 * self.count_workers()  # one task running and one queued on each worker

    @override
    def submit_task[Argument, Result](
        self, step: Step[Argument, Result], argument: Argument, timeout_seconds: float | None
    ) -> Future[Result | TaskFailure]:
        # Bind the arguments here, because Dask would otherwise traverse them in search of nested tasks.
        with self._convert_connection_errors():
            return self._executor.submit(functools.partial(run_task, self._payload, step, argument, timeout_seconds))

    @override
    def close(self) -> None:
        self._client.close()
        for name in _DASK_LOGGERS:
            logging.getLogger(name).removeFilter(self._is_connected)

    @override
    def describe_crash(self, error: BaseException, elapsed_seconds: float, timeout_seconds: float | None) -> str:
        attempt_count = getattr(error, "allowed_failures", 0) + 1
        message = f"Its Dask worker crashed in each of {attempt_count} attempts"
        # The elapsed time includes queueing and restarts, so it can rule a timeout out but cannot establish one.
        if timeout_seconds and elapsed_seconds > attempt_count * timeout_seconds:
            message += f", or a block of replicates exceeded the timeout of {timeout_seconds:.0f} s (--patience)"
        return f"{message}. See the workers' logs."
